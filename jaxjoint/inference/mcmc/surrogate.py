"""The fit of a quadratic to the log likelihood of theta, with which HMC's kicks need not read the data.

In a large cohort the whitened likelihood is nearly normal, and nearly independent of z. What remains is the prior,
such as a spline's smoothing prior, whose exact gradient is cheap.
"""

import numpy as np

from jaxjoint.backend.threads import map_in_threads
from jaxjoint.inference.gradients import compute_gradient
from jaxjoint.inference.mcmc.preconditioner import Preconditioner
from jaxjoint.inference.mcmc.state import IterationRecord, LikelihoodSurrogate
from jaxjoint.inference.problem import Problem

_FINITE_DIFFERENCE_STEP = 1e-4
_MAX_CHECKED_GROUP_EFFECT_COUNT = 16
_TAIL_DISTANCE = 4.0


def fit_surrogate(
    problem: Problem, preconditioner: Preconditioner, record: IterationRecord
) -> tuple[LikelihoodSurrogate, float] | None:
    """Fit the surrogate to the Laplace approximation, and centre it on the exact gradients of some trajectories.

    Args:
        problem: the problem in float64.
        preconditioner: the affine map of the Laplace approximation.
        record: iterations whose kicks used the exact gradient.

    Returns:
        The surrogate and the root mean square error of its gradient, in posterior SDs; or None if too few trajectories
        were accepted.
    """
    is_accepted = np.isfinite(record.trajectory_gradient).all(axis=-1)
    if is_accepted.mean() < 0.5:
        return None
    empty_problem = problem.replace_target(blocks_per_shard=np.int64(0))

    def compute_prior_gradient(theta: np.ndarray) -> np.ndarray:
        return np.asarray(compute_gradient(empty_problem, theta, problem.zero_latent).theta_gradient)

    def compute_prior_gradients(thetas: np.ndarray) -> np.ndarray:
        return np.array(map_in_threads(compute_prior_gradient, thetas, problem.layout.devices))

    factor = preconditioner.covariance_factor
    inverse_factor = np.linalg.inv(factor)
    central_gradient = compute_prior_gradient(preconditioner.center)
    displaced_gradients = compute_prior_gradients(preconditioner.center + _FINITE_DIFFERENCE_STEP * factor.T)
    whitened_prior_hessian = (displaced_gradients - central_gradient) @ factor / _FINITE_DIFFERENCE_STEP
    whitened_slope = -np.eye(len(factor)) - (whitened_prior_hessian + whitened_prior_hessian.T) / 2
    slope = inverse_factor.T @ whitened_slope @ inverse_factor

    thetas = record.trajectory_theta[is_accepted]
    intercepts = record.trajectory_gradient[is_accepted] - compute_prior_gradients(thetas) - thetas @ slope
    error = np.sqrt(np.var(intercepts @ factor, axis=0, ddof=1).sum())
    return LikelihoodSurrogate(np.True_, intercepts.mean(axis=0), slope), float(error)


def estimate_tail_excess(problem: Problem, preconditioner: Preconditioner, surrogate: LikelihoodSurrogate) -> float:
    """Return the largest excess of the log likelihood over `surrogate`, `_TAIL_DISTANCE` SDs from the center.

    Trajectories seldom reach a tail that is heavier than the surrogate's, so their acceptance rate does not reveal it.
    Each entry of theta is checked on both sides, with the others at their conditional means. Of the group effects,
    only the least precise are checked.
    """
    center = preconditioner.center
    covariance = preconditioner.covariance_factor @ preconditioner.covariance_factor.T
    sd = np.sqrt(np.diag(covariance))
    group_indices = np.array(
        [index for indices in problem.design.layout.group_effect_indices for index in indices], int
    )
    skipped_indices = group_indices[np.argsort(-sd[group_indices])[_MAX_CHECKED_GROUP_EFFECT_COUNT:]]
    indices = np.setdiff1d(np.arange(len(center)), skipped_indices)
    z = problem.draw_latent(np.uint64(0))
    empty_problem = problem.replace_target(blocks_per_shard=np.int64(0))

    def evaluate_likelihood(offset: np.ndarray) -> tuple[float, np.ndarray]:
        posterior, prior = (compute_gradient(variant, center + offset, z) for variant in (problem, empty_problem))
        gradient = np.asarray(posterior.theta_gradient) - np.asarray(prior.theta_gradient)
        return float(posterior.log_density) - float(prior.log_density), gradient

    central_value, central_gradient = evaluate_likelihood(0 * center)

    def compute_excess(offset: np.ndarray) -> float:
        expected_value = central_value + central_gradient @ offset + offset @ surrogate.slope @ offset / 2
        return evaluate_likelihood(offset)[0] - expected_value

    offsets = [sign * _TAIL_DISTANCE * covariance[index] / sd[index] for index in indices for sign in (-1, 1)]
    with np.errstate(invalid="ignore"):
        return float(np.fmax.reduce(map_in_threads(compute_excess, offsets, problem.layout.devices)))
