"""The search for an approximate posterior mode, with the covariance and the subjects' whitening at that mode."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np

from jaxjoint.errors import DataError
from jaxjoint.inference.gradients import GRADIENT_PROGRAM
from jaxjoint.inference.optimization.hessian import clip_covariance_factor, estimate_covariance_factor
from jaxjoint.inference.optimization.line_search import MAX_THETA_STEP, run_line_search
from jaxjoint.inference.optimization.objective import Objective, build_surrogate_objective, draw_antithetic_pair
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.reparameterization.hierarchy import whiten_hierarchy
from jaxjoint.inference.reparameterization.quadratic_approximation import fit_approximation
from jaxjoint.inference.subsampling import build_subsample
from jaxjoint.kernel.parameters import constrain_draws
from jaxjoint.numerics.quadrature import QuadratureRule

QUADRATURE_TOLERANCE = 0.05
"""The largest change in any estimate, in posterior SDs, that a finer quadrature rule may cause."""
MAX_QUADRATURE_LEVEL = 8
_MAX_APPROACH_STEP_COUNT = 6
_MAX_FINAL_STEP = 0.2

_logger = logging.getLogger(__name__)


def iterate_finer_problems(problem: Problem) -> Iterator[Problem]:
    """Yield `problem` under each of its `finer_quadrature_rules`. New shapes get the smallest gradient program."""
    for rule in problem.finer_quadrature_rules:
        finer = problem.with_quadrature(rule)
        yield (
            finer if rule.level == problem.quadrature_rule.level else replace(finer, gradient_program=GRADIENT_PROGRAM)
        )


@dataclass(frozen=True)
class LaplaceApproximation:
    """A normal approximation of the posterior of theta, with the whitened problem that it belongs to.

    Attributes:
        problem: the whitened problem.
        theta: the mean.
        covariance_factor: a matrix L such that the covariance is `L @ L.T`.
    """

    problem: Problem
    theta: np.ndarray
    covariance_factor: np.ndarray

    def compute_constrained_covariance_factor(self) -> np.ndarray:
        """Return a covariance factor of the constrained parameters, by the delta method with central differences."""
        steps = 1e-6 * np.eye(len(self.theta))
        transform = jax.device_get(self.problem.parameter_transform)
        forward_values, backward_values = np.split(
            constrain_draws(transform, self.theta + np.vstack([steps, -steps])), 2
        )
        jacobian = (np.subtract(forward_values, backward_values) / 2e-6).T
        return jacobian @ self.covariance_factor

    def estimate_quadrature_error(self) -> float:
        """Return the largest change in any estimate, in posterior SDs, from doubling the hazards' quadrature nodes.

        For a large cohort it is extrapolated from a subsample. That overstates errors that cancel between subjects,
        so the whole cohort is used if the result exceeds `QUADRATURE_TOLERANCE`.
        """
        subsample = build_subsample(self.problem)
        if subsample is not None:
            subsample = fit_approximation(subsample, self.theta, min_iterations=3, update_cross_hessian=False)
            error = self._extrapolate_quadrature_error(subsample)
            if error <= QUADRATURE_TOLERANCE:
                return error
        return self._extrapolate_quadrature_error(self.problem)

    def _extrapolate_quadrature_error(self, problem: Problem) -> float:
        """Return the quadrature error of a cohort whose subjects are like those of `problem`."""
        z = draw_antithetic_pair(problem)[0]
        finer_gradients = [
            build_surrogate_objective(finer, z)(self.theta)[1] for finer in iterate_finer_problems(problem)
        ]
        gradient_error = np.mean(finer_gradients, axis=0) - build_surrogate_objective(problem, z)(self.theta)[1]
        gradient_error *= self.problem.total_subject_count / problem.total_subject_count
        return float(np.linalg.norm(self.covariance_factor.T @ gradient_error))

    def refine_quadrature(self, tolerance: float = QUADRATURE_TOLERANCE) -> tuple[LaplaceApproximation, float]:
        """Raise the quadrature level, up to `MAX_QUADRATURE_LEVEL`, until the error is within `tolerance` SDs.

        Returns:
            The refined approximation, which is `self` if the level did not change, and its quadrature error.
        """
        quadrature_error = self.estimate_quadrature_error()
        level = self.problem.quadrature_rule.level
        if level == MAX_QUADRATURE_LEVEL or not quadrature_error > tolerance:
            return self, quadrature_error
        level_increment = 2 if level > 1 or quadrature_error > 30 * tolerance else 1
        finer_rule = QuadratureRule(min(level + level_increment, MAX_QUADRATURE_LEVEL))
        _logger.info("Raising quadrature_level to %d after quadrature_error=%.3g.", finer_rule.level, quadrature_error)
        return replace(self, problem=self.problem.with_quadrature(finer_rule)).refine_quadrature(tolerance)


def find_mode(problem: Problem, pilot: LaplaceApproximation | None = None) -> LaplaceApproximation:
    """Maximize the surrogate objective by Newton's method, refitting the quadratic approximations at each step.

    Args:
        problem: the problem to fit.
        pilot: the approximation for a subsample, from which to start. If None, the search starts at theta = 0.

    Returns:
        The approximation at the last iterate. Its problem is whitened there, or near it after a pilot.

    Raises:
        DataError: if the objective is not finite, even with z shrunk towards 0.
    """
    theta = np.zeros(len(problem.design.labels))
    unscaled_z_pair = draw_antithetic_pair(problem)
    z_pair = unscaled_z_pair
    covariance_factor = np.eye(len(theta)) / np.sqrt(problem.total_subject_count)
    refit = partial(fit_approximation, min_iterations=2)
    refit_accurately = partial(refit, tolerance=0.15, average_cross_hessian=True)
    max_distance = 1.0
    if pilot is not None:
        # The larger the cohort, the more posterior SDs the whitening and the Hessian are accurate for.
        max_distance = max(2, np.sqrt(problem.total_subject_count) / 100)
        subject_count_ratio = pilot.problem.total_subject_count / problem.total_subject_count
        covariance_factor = pilot.covariance_factor * np.sqrt(subject_count_ratio)
        problem = problem.with_hierarchy(pilot.problem.parameter_transform.hierarchy)
        problem, theta = _approach_mode(problem, pilot.theta, covariance_factor, z_pair, 3 * max_distance)
        # Usually only one step remains. The hazards alone are too nearly quadratic to need an average.
        is_conjugate = all(marker.is_conjugate for marker in problem.target.kernel.markers)
        refit = partial(refit_accurately, min_iterations=1, average_cross_hessian=not is_conjugate)
    for _ in range(80):
        problem, theta = whiten_hierarchy(refit(problem, theta), theta, z_pair[0])
        # Shrunk draws would lead to the joint mode of theta and b, so every step starts from the unscaled draws.
        z_pair, objective, (value, gradient) = _find_finite_objective(problem, theta, unscaled_z_pair)
        covariance_factor = _update_covariance_factor(problem, theta, z_pair[0], covariance_factor)
        whitened_gradient = covariance_factor.T @ gradient
        _logger.debug("Taking a Newton step: distance=%.3g.", np.linalg.norm(whitened_gradient))
        step = _compute_clipped_step(covariance_factor, whitened_gradient)
        line_search_result = run_line_search(objective, theta, (value, gradient), step)
        if line_search_result is None:
            break
        theta = line_search_result[0]
        # A parameter that few subjects inform is far from normal over such a distance, so the step must be short too.
        if np.linalg.norm(whitened_gradient) < (max_distance if np.abs(step).max() < _MAX_FINAL_STEP else 1):
            break
    if pilot is None:
        problem, theta = whiten_hierarchy(refit_accurately(problem, theta), theta, z_pair[0])
        covariance_factor = _update_covariance_factor(problem, theta, z_pair[0], covariance_factor)
    return LaplaceApproximation(problem, theta, covariance_factor)


def _compute_clipped_step(covariance_factor: np.ndarray, whitened_gradient: np.ndarray) -> np.ndarray:
    """Return the Newton step. Each principal direction is clipped separately, so that a flat one shortens no other."""
    max_whitened_step = MAX_THETA_STEP / np.abs(covariance_factor).max(axis=0)
    return covariance_factor @ np.clip(whitened_gradient, -max_whitened_step, max_whitened_step)


def _approach_mode(
    problem: Problem,
    theta: np.ndarray,
    covariance_factor: np.ndarray,
    z_pair: tuple[jax.Array, jax.Array],
    max_distance: float,
) -> tuple[Problem, np.ndarray]:
    """Take Newton steps with a fixed covariance and no cross Hessian, which cost a fraction of a full step.

    They end after a step of under `max_distance` posterior SDs, or at the last point at which the gradient decreased.
    """
    previous_theta = theta
    previous_distance = np.inf
    for step_index in range(_MAX_APPROACH_STEP_COUNT):
        problem = fit_approximation(problem, theta, min_iterations=1 if step_index else 2, update_cross_hessian=False)
        whitened_gradient = covariance_factor.T @ build_surrogate_objective(problem, *z_pair)(theta)[1]
        distance = np.linalg.norm(whitened_gradient)
        _logger.debug("Approaching the mode: distance=%.3g.", distance)
        if not distance < previous_distance:
            return problem, previous_theta
        previous_theta, previous_distance = theta, distance
        theta = theta + _compute_clipped_step(covariance_factor, whitened_gradient)
        if distance < max_distance:
            break
    return problem, theta


def _find_finite_objective(
    problem: Problem, theta: np.ndarray, unscaled_z_pair: tuple[jax.Array, jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], Objective, tuple[float, np.ndarray]]:
    """Halve the antithetic draws of z until the surrogate objective and its gradient are finite at `theta`.

    Returns:
        The draws, the objective that averages over them, and its value and gradient at `theta`.
    """
    for scale in 0.5 ** np.arange(20):
        z_pair = draw_antithetic_pair(problem, scale) if scale < 1 else unscaled_z_pair
        objective = build_surrogate_objective(problem, *z_pair)
        value, gradient = objective(theta)
        if np.isfinite([value, *gradient]).all():
            return z_pair, objective, (value, gradient)
    raise DataError(
        "The model's density is not finite at any starting point. Check that each transformation "
        "of a functional form, such as log(value(k)), is defined over the whole range of the marker."
    )


def _update_covariance_factor(
    problem: Problem, theta: np.ndarray, z: jax.Array, covariance_factor: np.ndarray
) -> np.ndarray:
    """Re-estimate `covariance_factor` from the Hessian of the surrogate objective at one `z`, and clip it."""
    objective = build_surrogate_objective(problem, z)
    updated_factor, _ = estimate_covariance_factor(objective, theta, covariance_factor, problem)
    return clip_covariance_factor(updated_factor)
