"""A whitening that interpolates between quadratic approximations over the range of one parameter.

A hazard's curvature in b grows with the square of its association coefficient. If the data constrain that coefficient
weakly, no single approximation suits all its values, so z depends on it and the chains mix slowly. This module fits an
approximation at each of several knots along the coefficient, and these are interpolated smoothly. Any interpolation is
only a change of variables, so the posterior remains exact.
"""

from dataclasses import replace

import numpy as np

from jaxjoint.backend.devices import to_host
from jaxjoint.inference.mcmc.preconditioner import Preconditioner
from jaxjoint.inference.optimization.objective import build_surrogate_objective, draw_antithetic_pair
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.reparameterization.quadratic_approximation import compute_displacement, fit_approximation
from jaxjoint.inference.target import InterpolationWeights

INTERPOLATION_KNOT_COUNT = 10
_MARGIN_FRACTION = 0.3
"""The knots extend by this fraction of the draws' range on each side, because slowly mixing chains miss the tails."""
# A knot is too extreme, or its fit has failed, if the log density there drops by this constant plus this per subject.
_MAX_LOG_DENSITY_DROP = 50.0
_MAX_LOG_DENSITY_DROP_PER_SUBJECT = 0.05
_INTERPOLATED_FIELDS = ("curvature", "linear_term", "cross_hessian")


def interpolate_approximations(
    problem: Problem, preconditioner: Preconditioner, parameter_index: int, draws: np.ndarray
) -> Problem:
    """Fit quadratic approximations at evenly spaced values of one parameter, and interpolate between them.

    Args:
        problem: the problem whose approximation is replaced.
        preconditioner: supplies the values of the other parameters at each knot. Its shear must be along this one.
        parameter_index: the parameter's index in theta.
        draws: a vector of draws of that entry of theta, which determines the range of the knots.

    Returns:
        A problem whose fitted stacks are shaped (block, knot, ...).
    """
    margin = _MARGIN_FRACTION * np.ptp(draws)
    reference_coordinates = np.asarray(problem.target.reference_coordinates)
    knots, knot_spacing = np.linspace(
        draws.min() - margin, draws.max() + margin, INTERPOLATION_KNOT_COUNT, retstep=True
    )
    thetas = preconditioner.compute_conditional_centers(parameter_index, knots)
    central_index = int(np.abs(knots - np.median(draws)).argmin())

    central_problem = _refit_approximation(_reset_approximation(problem), thetas[central_index])
    descending_problems = _fit_successive_knots(central_problem, thetas[central_index::-1])
    ascending_problems = _fit_successive_knots(central_problem, thetas[central_index:])
    knot_problems = [*descending_problems[::-1], *ascending_problems[1:]]

    arrays_by_knot = [_recenter_approximation(knot_problem, reference_coordinates) for knot_problem in knot_problems]
    stacks = {
        name: np.stack(arrays, axis=1)
        for name, arrays in zip(_INTERPOLATED_FIELDS, zip(*arrays_by_knot, strict=True), strict=True)
    }
    interpolation = InterpolationWeights(
        direction=(np.arange(len(reference_coordinates)) == parameter_index) / knot_spacing,
        knots=(knots - reference_coordinates[parameter_index]) / knot_spacing,
    )
    return problem.replace_target(
        approximation=replace(central_problem.target.approximation, **stacks), interpolation=interpolation
    )


def _reset_approximation(problem: Problem) -> Problem:
    """Return a copy of `problem` with a single quadratic approximation, which is zero."""
    approximation = problem.target.approximation
    zeros = {}
    for name in _INTERPOLATED_FIELDS:
        stack = getattr(approximation, name)
        zeros[name] = np.zeros_like(stack if problem.target.interpolation is None else stack[:, 0])
    return problem.replace_target(approximation=replace(approximation, **zeros), interpolation=None)


def _recenter_approximation(problem: Problem, reference_coordinates: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the `_INTERPOLATED_FIELDS` on the host, with the linear term shifted to `reference_coordinates`."""
    curvature, linear_term, cross_hessian = (
        to_host(getattr(problem.target.approximation, name)) for name in _INTERPOLATED_FIELDS
    )
    group_indices = tuple(map(to_host, problem.target.blocks.group_indices))
    shift = compute_displacement(problem, reference_coordinates).compute_linear_term_shift(cross_hessian, group_indices)
    return curvature, linear_term + shift, cross_hessian


def _refit_approximation(problem: Problem, theta: np.ndarray) -> Problem:
    """Refit the approximation at `theta`, discarding the old cross Hessian, which would extrapolate poorly so far."""
    approximation = problem.target.approximation
    approximation = replace(approximation, cross_hessian=np.zeros_like(approximation.cross_hessian))
    return fit_approximation(
        problem.replace_target(approximation=approximation), theta, min_iterations=2, tolerance=0.15
    )


def _fit_successive_knots(initial_problem: Problem, thetas: np.ndarray) -> list[Problem]:
    """Return a problem for each row of `thetas`, starting each fit from the previous one.

    `initial_problem` is already fitted at `thetas[0]`. Once the log density is NaN or has dropped too far, the
    remaining knots repeat the last accepted problem.
    """
    problems = [initial_problem]
    z_pair = draw_antithetic_pair(initial_problem)
    initial_log_density = build_surrogate_objective(initial_problem, *z_pair)(thetas[0])[0]
    max_subject_drop = _MAX_LOG_DENSITY_DROP_PER_SUBJECT * initial_problem.total_subject_count
    min_log_density = initial_log_density - _MAX_LOG_DENSITY_DROP - max_subject_drop
    for theta in thetas[1:]:
        candidate = _refit_approximation(problems[-1], theta)
        log_density = build_surrogate_objective(candidate, *z_pair)(theta)[0]
        if not log_density > min_log_density:
            break
        problems.append(candidate)
    return problems + [problems[-1]] * (len(thetas) - len(problems))
