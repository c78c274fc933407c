"""The update of a fit's baseline hazards for another cohort, with every other parameter left as it is.

A shift delta is added to the baselines' entries of theta. Its posterior given theta is a normal approximation at the
mode, whose mean is linear in theta. Each draw of theta gets one draw of delta, so the new cohort informs delta alone.
"""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxjoint.backend.batching import BlockLayout
from jaxjoint.backend.devices import Devices
from jaxjoint.backend.threads import map_in_threads
from jaxjoint.data.cohort import Cohort
from jaxjoint.design.design import Design
from jaxjoint.errors import DataError, format_values
from jaxjoint.inference.encoding import build_problem
from jaxjoint.inference.optimization.laplace import QUADRATURE_TOLERANCE
from jaxjoint.inference.optimization.line_search import run_line_search
from jaxjoint.inference.optimization.marginal_likelihood import build_marginal_objective, iterate_integration_rules
from jaxjoint.inference.optimization.objective import Objective
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.random_effects import ParameterDraws
from jaxjoint.inference.reparameterization.quadratic_approximation import fit_approximation
from jaxjoint.inference.result import InferenceResult, summarize_parameter_draws
from jaxjoint.kernel.parameters import constrain_draws, unconstrain_draws

# The prior SDs of the change in a log baseline: of its level, of a stratum's deviation from that level, and of the
# difference between its two ends, which are joined by a random walk.
_LEVEL_SD = 5.0
_STRATUM_SD = 0.5
_SHAPE_SD = 1.0
_FINITE_DIFFERENCE_STEP = 1e-4
_MAX_STEP_COUNT = 30
_MAX_FINAL_DISTANCE = 0.3
"""The length, in posterior SDs, of a Newton step that is short enough to be the last."""


def _check_cohort(design: Design, cohort: Cohort) -> None:
    """Raise `DataError` unless `cohort` has every event, and only the factor levels and groups of `design`."""
    design.check_covariates(cohort)
    for name, follow_up in cohort.follow_up.items():
        if not follow_up.event.any():
            raise DataError(f"No subject has the event {name!r}, so its baseline hazard cannot be recalibrated.")
    for (column, labels), group_index in zip(cohort.groups.items(), design.get_group_indices(cohort), strict=True):
        if (group_index < 0).any():
            raise DataError(
                f"Column {column!r} has {format_values(labels[group_index < 0])}, for which the fit has no effects. "
                "A new group's effect is confounded with the baseline hazard. Fit the model to both cohorts instead."
            )


def _build_prior_precision(design: Design, theta: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the prior precision of a shift of `theta` along the rows of `directions`."""
    thetas = np.vstack([theta, theta + _FINITE_DIFFERENCE_STEP * directions])
    values = constrain_draws(design.parameter_transform, thetas)
    rows = []
    for hazard in design.hazards.values():
        baseline = hazard.baseline
        time_count = 2 * len(baseline.parameter_labels) + 2
        knot_fractions = np.linspace(0, 1, len(baseline.edges))
        basis = baseline.evaluate_basis(
            np.interp((np.arange(time_count) + 0.5) / time_count, knot_fractions, baseline.edges)
        )
        log_baselines = np.array(
            [
                np.asarray(jax.vmap(baseline.compute_coefficients)(values[:, indices])) @ basis
                for indices in hazard.baseline_indices_by_stratum.values()
            ]
        )
        derivatives = (
            log_baselines[:, 1:] - log_baselines[:, :1]
        ).mT / _FINITE_DIFFERENCE_STEP  # (stratum, time, shift)
        levels = derivatives.mean(axis=1)
        rows += [levels.mean(axis=0) / _LEVEL_SD, (levels - levels.mean(axis=0)) / _STRATUM_SD]
        rows += list(np.diff(derivatives, axis=1) * np.sqrt(time_count - 1) / _SHAPE_SD)
    matrix = np.vstack(rows)
    return matrix.T @ matrix


def _find_shift(
    problem: Problem, theta: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Maximize the posterior of the shift by Newton's method, with finer integration rules until two agree.

    Returns:
        The mode, a factor of its covariance, and its derivative with respect to theta, shaped (shift, parameter).
    """
    prior_precision = _build_prior_precision(problem.design, theta, directions)
    rules = iterate_integration_rules(problem, allows_axis_rule=False)
    rule = next(rules)
    shift = np.zeros(len(directions))

    def evaluate_posterior(likelihood: Objective, shift: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = likelihood(theta + shift @ directions)
        return value - shift @ prior_precision @ shift / 2, directions @ gradient - prior_precision @ shift

    for _ in range(_MAX_STEP_COUNT):
        point = theta + shift @ directions
        problem = fit_approximation(problem, point, min_iterations=2, tolerance=0.15)
        likelihood = build_marginal_objective(problem, rule)
        objective = partial(evaluate_posterior, likelihood)
        value, gradient = objective(shift)
        _, full_gradient = likelihood(point)
        displaced = map_in_threads(likelihood, point + _FINITE_DIFFERENCE_STEP * directions, problem.layout.devices)
        information = (full_gradient - [result[1] for result in displaced]) / _FINITE_DIFFERENCE_STEP
        if not np.isfinite(information).all():
            break
        precision = information @ directions.T + prior_precision
        eigenvalues, eigenvectors = np.linalg.eigh((precision + precision.T) / 2)
        factor = eigenvectors / np.sqrt(np.abs(eigenvalues))
        if np.linalg.norm(gradient @ factor) > _MAX_FINAL_DISTANCE:
            result = run_line_search(objective, shift, (value, gradient), factor @ (gradient @ factor))
            if result is None:
                break
            shift, _ = result
            continue
        for finer_rule in rules:
            rule, coarse_gradient = finer_rule, gradient
            _, gradient = evaluate_posterior(build_marginal_objective(problem, rule), shift)
            if np.linalg.norm((gradient - coarse_gradient) @ factor) <= QUADRATURE_TOLERANCE:
                break
        if np.linalg.norm(gradient @ factor) <= 2 * _MAX_FINAL_DISTANCE:
            return shift + factor @ (gradient @ factor), factor, -factor @ factor.T @ information
    raise DataError(
        "The search for this cohort's baseline hazards did not converge. Check the tables' units and codes."
    )


def recalibrate_baselines(result: InferenceResult, draws: ParameterDraws, cohort: Cohort, seed: int) -> InferenceResult:
    """Return `result` with the baseline hazards of `cohort`. `draws` is the thinned subset of its draws."""
    design = draws.design
    _check_cohort(design, cohort)
    transform = design.parameter_transform
    flat_design = replace(design, parameter_transform=replace(transform, prior_weight=0 * transform.prior_weight))
    layout = BlockLayout.from_row_counts(design.estimate_row_counts(cohort), Devices())
    problem = build_problem(flat_design, cohort, layout, max(draws.quadrature_level, 1))
    indices = [index for hazard in design.hazards.values() for index in hazard.baseline_indices]
    directions = np.eye(len(design.labels))[indices]
    thetas = unconstrain_draws(transform, result.draws.reshape(-1, len(design.labels)))
    mode, factor, derivative = _find_shift(problem, thetas.mean(axis=0), directions)

    noise = np.random.default_rng(seed).standard_normal((len(thetas), len(indices)))
    shifts = mode + (thetas - thetas.mean(axis=0)) @ derivative.T + (noise - noise.mean(axis=0)) @ factor.T
    new_draws = result.draws.copy()
    new_draws[..., indices] = constrain_draws(transform, thetas + shifts @ directions)[:, indices].reshape(
        *new_draws.shape[:2], -1
    )
    is_baseline = directions.any(axis=0)
    return InferenceResult(
        method="recalibrate",
        draws=new_draws,
        summary_columns={
            name: np.where(is_baseline, values, result.summary_columns[name])
            for name, values in summarize_parameter_draws(new_draws).items()
        },
        effect_moments=None,
        unconverged_indices=result.unconverged_indices,
        convergence_failures=result.convergence_failures,
        diagnostics={"quadrature_level": draws.quadrature_level},
        device=str(layout.devices),
        seed=seed,
    )
