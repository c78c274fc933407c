"""Warm-up of the chains: adaptation of the step size, the preconditioner and the whitening of the random effects.

Warm-up is short for a large cohort with a nearly normal posterior, and longer if the preconditioner must be
estimated from draws. Iteration counts in this module are for four chains, and are scaled up for fewer.
"""

import logging
from dataclasses import replace

import numpy as np

from jaxjoint.inference.mcmc.chains import (
    LONG_ANGLE_RANGE,
    LONGEST_ANGLE_RANGE,
    QUARTER_TURN_ANGLE_RANGE,
    Chains,
)
from jaxjoint.inference.mcmc.preconditioner import Preconditioner
from jaxjoint.inference.mcmc.program import compile_chains
from jaxjoint.inference.mcmc.state import IterationRecord
from jaxjoint.inference.mcmc.surrogate import estimate_tail_excess, fit_surrogate
from jaxjoint.inference.mcmc.transitions import can_move_jointly, is_small_cohort
from jaxjoint.inference.reparameterization.interpolation import interpolate_approximations
from jaxjoint.inference.reparameterization.quadratic_approximation import fit_approximation

_SURROGATE_STEP_SIZE = 0.5
_MAX_SURROGATE_ERROR = 1.5
"""The error of a surrogate's gradient, in posterior SDs, above which it is not tried."""
_MAX_TAIL_EXCESS = 2.0
"""The result of `estimate_tail_excess`, a log ratio, above which a surrogate is not tried."""

_logger = logging.getLogger(__name__)


def run_warmup(chains: Chains) -> None:
    """Run `chains` into the posterior and tune them in place, then reset their running moments."""
    if _try_surrogate(chains, chains.run_iterations(8)):
        chains.restart()
    else:
        _adapt_exact_hmc(chains)


def _adapt_exact_hmc(chains: Chains) -> None:
    """Tune chains whose kicks use the exact gradient, then reset their running moments."""
    iteration_multiplier = _compute_iteration_multiplier(chains)
    chains.hmc_config = replace(chains.hmc_config, step_size=QUARTER_TURN_ANGLE_RANGE[1])
    record = _tune_step_size(chains, 15 * iteration_multiplier)
    is_mixing_well = _check_mixing(chains, record, min_squared_jump=0.45)
    chains.hmc_config = replace(chains.hmc_config, max_refinement_count=chains.config.max_refinement_count)
    if not is_mixing_well:
        _adapt_reparameterization(chains, chains.run_iterations(50 * iteration_multiplier))
        record = _tune_step_size(chains, 25 * iteration_multiplier)
        if not _check_mixing(chains, record, min_squared_jump=0.25):
            _adapt_reparameterization(chains, chains.run_iterations(100 * iteration_multiplier))
            _tune_step_size(chains, 25 * iteration_multiplier)
    chains.restart()


def _try_surrogate(chains: Chains, record: IterationRecord) -> bool:
    """Switch the kicks to a surrogate of the likelihood if the chains then mix well, and return whether they do.

    `record` holds the first iterations, whose kicks used the exact gradient.
    """
    if is_small_cohort(chains.problem.target):
        return False
    iteration_count = record.divergent.shape[1]
    later_record = IterationRecord(*(array[:, iteration_count // 2 :] for array in record))
    fitted = fit_surrogate(chains.problem, chains.preconditioner, later_record)
    if fitted is None:
        return False
    surrogate, error = fitted
    _logger.info("Fitted a surrogate of the likelihood, with gradient_error=%.3g.", error)
    if not error < _MAX_SURROGATE_ERROR:
        return False
    tail_excess = estimate_tail_excess(chains.problem, chains.preconditioner, surrogate)
    _logger.info("Checked the surrogate's tails: tail_excess=%.3g.", tail_excess)
    if not tail_excess < _MAX_TAIL_EXCESS:
        return False
    exact_config = chains.hmc_config
    chains.restart(surrogate=surrogate, step_size=_SURROGATE_STEP_SIZE)
    record = chains.run_iterations(20 * _compute_iteration_multiplier(chains))
    rejection_score = _compute_rejection_score(record)
    _logger.info("Tried the surrogate: rejection_score=%.3f.", rejection_score)
    if rejection_score < chains.config.max_surrogate_rejection_rate and not record.divergent.any():
        chains.tune_local_proposals()
        return True
    chains.hmc_config = exact_config
    return False


def readapt_chains(chains: Chains, record: IterationRecord, relative_ess: float) -> None:
    """Repeat the warm-up of slowly mixing chains, using their draws.

    The usual cause is a weakly identified association coefficient. The whitening is accurate over only a part of its
    range, so that it can hardly move while z is fixed. The remedies are longer trajectories that also move z, and
    interpolation of the quadratic approximations along that coefficient, which requires a new compilation.

    Args:
        chains: the chains, which are modified in place.
        record: their draws, shaped (chain, iteration, ...).
        relative_ess: the smallest effective sample size of any parameter in `record`, divided by the number of draws.
    """
    hmc_config = chains.hmc_config
    if hmc_config.surrogate:
        _logger.info("Repeating warm-up with exact gradients after relative_ess=%.3g.", relative_ess)
        chains.hmc_config = replace(hmc_config, surrogate=None)
        _adapt_exact_hmc(chains)
        return
    has_joint_moves = can_move_jointly(chains.sampled_problem.target)
    if hmc_config.angle_range == LONG_ANGLE_RANGE and relative_ess < chains.config.longest_trajectory_relative_ess:
        proposed_angle_range = LONGEST_ANGLE_RANGE
    else:
        proposed_angle_range = LONG_ANGLE_RANGE
    step_size_divisor = 2 if has_joint_moves and not hmc_config.has_joint_moves else 1.5
    chains.hmc_config = replace(
        hmc_config,
        has_joint_moves=has_joint_moves,
        angle_range=max(hmc_config.angle_range, proposed_angle_range, key=sum),
        step_size=max(hmc_config.step_size / step_size_divisor, chains.config.min_step_size),
    )
    _logger.info("Repeating warm-up after relative_ess=%.3g, with %s.", relative_ess, chains.hmc_config)
    if np.ptp(record.theta, axis=(0, 1)).all():  # A preconditioner cannot be fitted to constant draws.
        should_interpolate = chains.problem.target.interpolation is not None or (
            has_joint_moves and relative_ess < chains.config.interpolation_relative_ess
        )
        slowest_parameter_index = _find_slowest_parameter_index(chains, record) if should_interpolate else None
        _adapt_reparameterization(chains, record, slowest_parameter_index)
    _tune_step_size(chains, 25 * _compute_iteration_multiplier(chains))
    chains.restart()


def _find_slowest_parameter_index(chains: Chains, record: IterationRecord) -> int | None:
    """Return the index of the slowest-mixing coefficient on which the quadratic approximations depend.

    Positive parameters and members of the hierarchy are excluded. If the target is not yet interpolated, the result
    is None unless some random effect is non-conjugate and the coefficient is about the slowest of all parameters.
    """
    target = chains.problem.target
    transform = chains.problem.design.parameter_transform
    squared_jumps = _compute_mean_squared_jumps(record.theta)
    excluded_indices = set(np.flatnonzero(transform.is_positive).tolist())
    if transform.hierarchy:
        excluded_indices.update(transform.hierarchy.member_indices)
    candidate_indices = [index for index in target.nonconjugate_parameter_indices if index not in excluded_indices]
    if not candidate_indices:
        return None
    slowest_index = min(candidate_indices, key=lambda index: squared_jumps[index])
    if target.interpolation is not None:
        return slowest_index
    if target.nonconjugate_effect_indices and squared_jumps[slowest_index] <= 2 * squared_jumps.min():
        return slowest_index
    return None


def _compute_mean_squared_jumps(theta: np.ndarray) -> np.ndarray:
    """Return each parameter's mean squared jump distance, scaled to be 1 for independent draws.

    `theta` is shaped (chain, iteration, parameter).
    """
    return np.mean(np.diff(theta, axis=1) ** 2, axis=(0, 1)) / (2 * theta.var(axis=(0, 1)))


def _compute_iteration_multiplier(chains: Chains) -> int:
    """Return ceil(4 / chain_count), which scales an iteration count that is meant for four chains."""
    return -(-4 // chains.chain_count)


def _compute_rejection_score(record: IterationRecord) -> float:
    """Return the rejection rate, raised if any chain accepts few trajectories or if trajectories are refined."""
    overall_acceptance = record.acceptance_probability.mean()
    min_chain_acceptance = record.acceptance_probability.mean(axis=1).min()
    # Refining a trajectory costs as much as several rejections.
    refinement_penalty = 0.25 * np.mean(np.minimum(record.relative_gradient_count, 6) - 1)
    return max(1 - overall_acceptance, 0.6 - min_chain_acceptance) + refinement_penalty


def _tune_step_size(chains: Chains, iteration_count: int) -> IterationRecord:
    """Adjust the step size until the rejection rate is small but not negligible, then tune the local proposals.

    Each step size is tried for `iteration_count` iterations. The record of the last trial is returned.
    """
    can_increase = True
    while True:
        chains.restart()
        record = chains.run_iterations(iteration_count)
        step_size = chains.hmc_config.step_size
        max_angle = chains.hmc_config.angle_range[1]
        rejection_score = _compute_rejection_score(record)
        _logger.debug(
            "Tried step_size=%.3g: rejection_score=%.3f, divergence_count=%d.",
            step_size,
            rejection_score,
            record.divergent.sum(),
        )
        is_rejection_negligible = (
            rejection_score < chains.config.target_rejection_rate / 6 and not record.divergent.any()
        )
        if can_increase and is_rejection_negligible and step_size < max_angle / 4:
            chains.hmc_config = replace(chains.hmc_config, step_size=2 * step_size)
            continue
        can_increase = False
        is_acceptable = rejection_score < 1.7 * chains.config.target_rejection_rate and record.divergent.mean() < 0.005
        if is_acceptable or step_size <= chains.config.min_step_size:
            _logger.info("Selected step_size=%.3g, with rejection_score=%.3f.", step_size, rejection_score)
            chains.tune_local_proposals()
            return record
        shrink_factor = np.clip(np.sqrt(chains.config.target_rejection_rate / rejection_score), 0.5, 0.75)
        min_step_count = max_angle // step_size + 1
        step_size = min(step_size * shrink_factor, max_angle / min_step_count)
        chains.hmc_config = replace(chains.hmc_config, step_size=max(float(step_size), chains.config.min_step_size))


def _check_mixing(chains: Chains, record: IterationRecord, min_squared_jump: float) -> bool:
    """Return whether short trajectories already give nearly independent draws.

    A small step size or a small cohort fails immediately. Otherwise the chains run for as many iterations again as
    `record` has, and every parameter's scaled mean squared jump over both runs must exceed `min_squared_jump`.
    """
    if chains.hmc_config.step_size < QUARTER_TURN_ANGLE_RANGE[1] / 3 or is_small_cohort(chains.problem.target):
        return False
    next_record = chains.run_iterations(record.theta.shape[1])
    theta = np.concatenate([record.theta, next_record.theta], axis=1)
    return bool(_compute_mean_squared_jumps(theta).min() > min_squared_jump)


def _adapt_reparameterization(
    chains: Chains, record: IterationRecord, slowest_parameter_index: int | None = None
) -> None:
    """Refit the preconditioner and the subjects' quadratic approximations to the draws in `record`.

    If `slowest_parameter_index` is not None, the approximations are interpolated along that parameter.
    """
    draws = np.concatenate(record.theta)
    positive_indices = np.flatnonzero(chains.problem.design.parameter_transform.is_positive)
    preconditioner = chains.preconditioner.fit_to_draws(draws, positive_indices, slowest_parameter_index)
    preconditioner = _adapt_covariance_factor(preconditioner, record)
    _logger.info("Refitting the mass matrix and the quadratic approximations to %d draws.", len(draws))
    if slowest_parameter_index is None:
        problem = fit_approximation(
            chains.problem, draws.mean(axis=0), min_iterations=2, tolerance=0.15, average_cross_hessian=True
        )
    else:
        _logger.info(
            "Interpolating the quadratic approximations along %s.",
            chains.problem.design.labels[slowest_parameter_index],
        )
        problem = interpolate_approximations(
            chains.problem, preconditioner, slowest_parameter_index, draws[:, slowest_parameter_index]
        )
        compile_chains(problem, chains.chain_count, has_joint_moves=chains.hmc_config.has_joint_moves).result()
    step_size = min(1.5 * chains.hmc_config.step_size, QUARTER_TURN_ANGLE_RANGE[1])
    chains.restart(problem, preconditioner, step_size=step_size)


def _adapt_covariance_factor(preconditioner: Preconditioner, record: IterationRecord) -> Preconditioner:
    """Re-estimate the inverse mass matrix from the accepted trajectories in `record`, if there are enough.

    The estimate is the matrix geometric mean of the positions' covariance and the inverse of the gradients'
    covariance. Their sampling errors cancel, exactly so for a normal posterior, so few draws are needed.
    """
    is_accepted = np.isfinite(record.trajectory_gradient).all(axis=-1)
    parameter_count = len(preconditioner.center)
    if is_accepted.sum() <= parameter_count:
        return preconditioner
    positions = preconditioner.to_position(record.trajectory_theta[is_accepted])
    gradients = preconditioner.transform_gradient(positions, record.trajectory_gradient[is_accepted])
    regularization = 10 / len(positions) * np.eye(parameter_count)
    position_covariance = np.cov(positions.T) + regularization
    gradient_covariance = np.cov(gradients.T) + regularization
    gradient_factor = _compute_matrix_power(gradient_covariance, 0.5)
    scaled_factor = _compute_matrix_power(gradient_factor @ position_covariance @ gradient_factor, 0.25)
    correction = np.linalg.solve(gradient_factor, scaled_factor)
    return preconditioner._replace(covariance_factor=preconditioner.covariance_factor @ correction)


def _compute_matrix_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    """Raise a symmetric matrix to `exponent`, with its eigenvalues bounded below by 1e-12 times the largest."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    eigenvalues = np.maximum(eigenvalues, 1e-12 * eigenvalues[-1])
    return (eigenvectors * eigenvalues**exponent) @ eigenvectors.T
