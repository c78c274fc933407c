"""The search for the mode of the marginal posterior of theta, by Optax's L-BFGS, and the Hessian at that mode."""

import logging
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from jaxjoint.backend.compilation import jit_for_devices
from jaxjoint.inference.optimization.group_effects import build_group_averaged_objective
from jaxjoint.inference.optimization.hessian import clip_covariance_factor, estimate_covariance_factor
from jaxjoint.inference.optimization.laplace import QUADRATURE_TOLERANCE, LaplaceApproximation
from jaxjoint.inference.optimization.line_search import run_line_search
from jaxjoint.inference.optimization.marginal_likelihood import (
    MIN_LARGE_COHORT_SIZE,
    RuleEvaluation,
    build_marginal_objective,
    evaluate_integration_rules,
    iterate_integration_rules,
    select_integration_rule,
)
from jaxjoint.inference.optimization.objective import Objective, build_surrogate_objective
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.reparameterization.hierarchy import whiten_hierarchy
from jaxjoint.inference.reparameterization.quadratic_approximation import fit_approximation

MODE_TOLERANCE = 0.005
"""The largest distance from the optimum, in standard errors, at which the search has converged."""
_MAX_ROUND_COUNT = 12
_MAX_LBFGS_STEP_COUNT = 25
_MAX_WHITENING_DISTANCE = 4.0
"""The distance, in standard errors, from the start of a round beyond which its whitening is no longer accurate."""
_COARSE_RULE_TOLERANCE = 0.005
"""A rule whose integration error is at most this many SDs times sqrt(subject count) gives an accurate Hessian."""
_MAX_HESSIAN_ERROR = 0.01
"""The largest norm of the relative error of a Hessian. No standard error then changes by over half of this."""
_PROBE_COUNT = 3
_PROBE_STEP = 1e-3

_logger = logging.getLogger(__name__)


@cache
def _get_lbfgs_functions() -> tuple[Any, Any]:
    """Return the jitted `init` and `update` functions of Optax's L-BFGS."""
    import optax

    solver = optax.scale_by_lbfgs(scale_init_precond=False)
    return jit_for_devices(solver.init), jit_for_devices(solver.update)


def _maximize_lbfgs(objective: Objective, theta: np.ndarray, covariance_factor: np.ndarray) -> np.ndarray:
    """Run L-BFGS from `theta`, in the coordinates x = covariance_factor^-1 theta where the Hessian is nearly -I."""
    init_state, update_state = _get_lbfgs_functions()
    state = init_state(np.zeros_like(theta))
    value, gradient = objective(theta)
    for _ in range(_MAX_LBFGS_STEP_COUNT):
        loss_gradient = -covariance_factor.T @ gradient
        direction, state = update_state(loss_gradient, state, np.linalg.solve(covariance_factor, theta))
        step = -covariance_factor @ np.asarray(direction)
        if not step @ gradient > 0:  # The L-BFGS history includes a non-concave region, so discard it.
            state = init_state(np.zeros_like(theta))
            step = covariance_factor @ (covariance_factor.T @ gradient)
        if step @ gradient < (MODE_TOLERANCE / 3) ** 2:
            break
        line_search_result = run_line_search(objective, theta, (value, gradient), step)
        if line_search_result is None:
            break
        theta, (value, gradient) = line_search_result
    return theta


def _add_linear_correction(objective: Objective, gradient_correction: np.ndarray) -> Objective:
    """Return the function `objective(theta) + gradient_correction @ theta`, with its gradient."""

    def compute_value_and_gradient(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(theta)
        return value + gradient_correction @ theta, gradient + gradient_correction

    return compute_value_and_gradient


def _estimate_marginal_covariance(
    objective: Objective, theta: np.ndarray, covariance_factor: np.ndarray, problem: Problem
) -> tuple[np.ndarray, bool]:
    """Return the results of `estimate_covariance_factor` for the marginal `objective`.

    In a large cohort, the Hessian at one draw of z is often the same, and costs a fraction. It is used if its products
    with a few random vectors, whose mean squared error estimates the squared Frobenius norm, match the objective's.
    """
    if problem.total_subject_count >= MIN_LARGE_COHORT_SIZE and not problem.is_nonsmooth:
        surrogate = build_surrogate_objective(problem, problem.draw_latent(np.uint64(0)))
        factor, is_local_maximum = estimate_covariance_factor(surrogate, theta, covariance_factor, problem)
        _, gradient = objective(theta)
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBE_COUNT, len(theta)))
        errors = [
            (gradient - objective(theta + _PROBE_STEP * factor @ probe)[1]) @ factor / _PROBE_STEP - probe
            for probe in probes
        ]
        hessian_error = np.linalg.norm(errors) / np.sqrt(_PROBE_COUNT)
        _logger.info("Compared the Hessians of the marginal and surrogate objectives: error=%.3g.", hessian_error)
        if is_local_maximum and hessian_error <= _MAX_HESSIAN_ERROR:
            return factor, True
    return estimate_covariance_factor(objective, theta, covariance_factor, problem)


def _estimate_covariance_across_kinks(
    objective: Objective, laplace: LaplaceApproximation
) -> tuple[np.ndarray, bool, float]:
    """Estimate the covariance factor with long finite differences, and check them for discontinuities.

    Returns:
        The two results of `estimate_covariance_factor`, and the discontinuity error. That is the largest slope, per
        standard error, that the differences of the values show and the gradients do not.
    """
    center_value, center_gradient = objective(laplace.theta)
    discontinuity_errors = [0.0]

    def evaluate_and_check(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(theta)
        step = theta - laplace.theta
        step_length = np.linalg.norm(np.linalg.solve(laplace.covariance_factor, step))
        if step_length:
            trapezoidal_change = (gradient + center_gradient) @ step / 2
            discontinuity_errors.append(abs(value - center_value - trapezoidal_change) / step_length)
        return value, gradient

    covariance_factor, is_local_maximum = estimate_covariance_factor(
        evaluate_and_check, laplace.theta, laplace.covariance_factor, laplace.problem, across_kinks=True
    )
    return covariance_factor, is_local_maximum, float(np.max(discontinuity_errors))


class SearchResult(NamedTuple):
    """The result of `find_marginal_mode`. The distance and the errors are in standard errors.

    Attributes:
        laplace: the normal approximation at the last iterate.
        is_local_maximum: whether the negative Hessian is positive definite there.
        distance_to_optimum: the estimated distance from there to the optimum.
        integration_error: how far the error of the integration rule for z could move an estimate.
        discontinuity_error: how far jumps in the objective, which its gradient omits, could move an estimate.
        objective: the cheapest objective with an accurate Hessian, corrected to have its mode at `laplace.theta`.
    """

    laplace: LaplaceApproximation
    is_local_maximum: bool
    distance_to_optimum: float
    integration_error: float
    discontinuity_error: float
    objective: Objective


def find_marginal_mode(laplace: LaplaceApproximation) -> SearchResult:
    """Maximize the marginal posterior in rounds, starting from `laplace`.

    Each round uses the whitening and the integration rules selected at its starting point. The search ends when a
    round converges near enough to that point for them to remain accurate, or after `_MAX_ROUND_COUNT` rounds.
    """
    for round_index in range(_MAX_ROUND_COUNT):
        is_last_round = round_index == _MAX_ROUND_COUNT - 1
        problem = laplace.problem
        covariance_factor = laplace.covariance_factor
        coarsest_objective = build_marginal_objective(problem, next(iterate_integration_rules(problem)))
        rule_evaluations = evaluate_integration_rules(laplace)
        coarse_tolerance = max(_COARSE_RULE_TOLERANCE * np.sqrt(problem.total_subject_count), QUADRATURE_TOLERANCE)
        coarse = select_integration_rule(rule_evaluations, coarse_tolerance)
        coarse_objective = build_group_averaged_objective(problem, coarse.objective)
        theta = _maximize_lbfgs(coarse_objective, laplace.theta, covariance_factor)
        if not is_last_round and _compute_mahalanobis_distance(laplace, theta) > _MAX_WHITENING_DISTANCE:
            covariance_factor, _ = estimate_covariance_factor(coarsest_objective, theta, covariance_factor, problem)
        else:
            fine = select_integration_rule(chain([coarse], rule_evaluations), QUADRATURE_TOLERANCE)
            fine_objective = build_group_averaged_objective(problem, fine.objective)
            # Maximize under the coarse rule, with a linear correction that gives it the fine rule's gradient.
            gradient_correction = fine.gradient - coarse.gradient
            for _ in range(4):
                corrected_objective = _add_linear_correction(coarse_objective, gradient_correction)
                theta = _maximize_lbfgs(corrected_objective, theta, covariance_factor)
                gradient = fine_objective(theta)[1]
                if np.linalg.norm(gradient @ covariance_factor) < MODE_TOLERANCE / 2 or coarse is fine:
                    break
                gradient_correction = gradient - coarse_objective(theta)[1]

            # With a hierarchy the limit is stricter, because the optimum depends on the hierarchy's whitening.
            max_displacement = 2 if problem.parameter_transform.hierarchy is None else 0.1
            displacement = _compute_mahalanobis_distance(laplace, theta)
            is_near_start = displacement < max_displacement
            hessian_objective = coarse_objective if is_near_start or is_last_round else coarsest_objective
            covariance_factor, is_local_maximum = _estimate_marginal_covariance(
                hessian_objective, theta, covariance_factor, problem
            )
            distance_to_optimum = float(np.linalg.norm(gradient @ covariance_factor)) if is_near_start else displacement
            integration_error = fine.integration_error
            if distance_to_optimum <= MODE_TOLERANCE:
                end_laplace = LaplaceApproximation(problem, theta, covariance_factor)
                integration_error = _recheck_integration_error(end_laplace, fine, displacement)
                # If only the displacement made the rule inaccurate, the next round selects one at this point.
                if integration_error <= QUADRATURE_TOLERANCE or fine.integration_error > QUADRATURE_TOLERANCE:
                    break
        laplace = _refit_whitening(problem, theta, covariance_factor)

    discontinuity_error = 0.0
    if is_local_maximum and problem.is_nonsmooth:
        covariance_factor, is_local_maximum, discontinuity_error = _estimate_covariance_across_kinks(
            fine_objective, LaplaceApproximation(problem, theta, covariance_factor)
        )
    return SearchResult(
        laplace=LaplaceApproximation(problem, theta, covariance_factor),
        is_local_maximum=is_local_maximum,
        distance_to_optimum=distance_to_optimum,
        integration_error=integration_error,
        discontinuity_error=discontinuity_error,
        objective=_add_linear_correction(coarse_objective, -coarse_objective(theta)[1]),
    )


def _recheck_integration_error(laplace: LaplaceApproximation, evaluation: RuleEvaluation, displacement: float) -> float:
    """Return the error of a rule at `laplace.theta`, which is `displacement` SEs from the point of `evaluation`.

    The error grows with the distance from the point at which z was whitened. It is not recomputed if it was far below
    the tolerance, or if the displacement is negligible.
    """
    if evaluation.integration_error < QUADRATURE_TOLERANCE / 10 or displacement < 0.1:
        return evaluation.integration_error
    node_count = evaluation.integration_rule.node_count
    new_evaluations = evaluate_integration_rules(laplace)
    return next(new.integration_error for new in new_evaluations if new.integration_rule.node_count == node_count)


def _compute_mahalanobis_distance(laplace: LaplaceApproximation, theta: np.ndarray) -> float:
    return float(np.linalg.norm(np.linalg.solve(laplace.covariance_factor, theta - laplace.theta)))


def _refit_whitening(problem: Problem, theta: np.ndarray, covariance_factor: np.ndarray) -> LaplaceApproximation:
    """Whiten the random effects and the hierarchy at `theta`, and return the start of the next round."""
    refitted = fit_approximation(problem, theta, min_iterations=2, tolerance=0.15, average_cross_hessian=True)
    refitted, theta = whiten_hierarchy(refitted, theta, problem.zero_latent)
    return LaplaceApproximation(refitted, theta, clip_covariance_factor(covariance_factor))
