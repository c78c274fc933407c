"""Each subject's marginal log-likelihood under many draws of theta, computed one block of subjects at a time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxjoint.backend.batching import CPU_BLOCK_SIZE, BlockLayout
from jaxjoint.backend.devices import Devices
from jaxjoint.backend.threads import map_in_threads
from jaxjoint.data.cohort import Cohort
from jaxjoint.inference.encoding import build_problem
from jaxjoint.inference.optimization.marginal_likelihood import (
    IntegrationRule,
    integrate_random_effects,
    integrate_to_tolerance,
    iterate_integration_rules,
)
from jaxjoint.inference.optimization.refinement import (
    MAX_LOG_LIKELIHOOD_ERROR,
    REFINEMENT_TOLERANCE,
    estimate_quadrature_errors,
    integrate_subjects,
    refine_quadrature,
    require_convergence,
    select_subjects,
)
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.random_effects import ParameterDraws
from jaxjoint.inference.reparameterization.quadratic_approximation import MAX_SUBJECT_ITERATIONS, fit_approximation
from jaxjoint.inference.target import Target

_DRAW_BATCH_SIZE = 16
_DRAWS_PER_CHECKED_DRAW = 16
_MAX_BLOCK_SIZE = 32 * CPU_BLOCK_SIZE
"""The limit on the block size on an accelerator, because a block's values for all draws are in memory at once."""
_MAX_RMS_ERROR = 0.02
"""The limit on the root mean square error of the subjects' log-likelihoods under the rule that all draws share."""
_MAX_DRAW_ERROR = 0.25
"""The limit on the error under any single draw, such as an extreme draw with a small importance weight."""
_MAX_SHARED_NODE_COUNT = 1_024
"""A draw that needs more nodes than this is integrated with quadratic approximations fitted at that draw."""


def _integrate_draw_batch(target: Target, rule: IntegrationRule, thetas: jax.Array) -> jax.Array:
    """Return the log-likelihoods of the only block of `target`, shaped (draw, subject in block)."""
    return jax.lax.map(lambda theta: integrate_random_effects(target, rule, theta, np.False_).log_likelihood[0], thetas)


def _integrate_block(problem: Problem, rule: IntegrationRule, block_index: int, thetas: np.ndarray) -> np.ndarray:
    """Return one block's log-likelihoods, shaped (draw, subject in block), without the padding subjects.

    The length of `thetas` must be a multiple of `_DRAW_BATCH_SIZE`.
    """

    def select_block(stack: Any) -> np.ndarray:
        return np.asarray(stack)[block_index : block_index + 1]

    target = problem.target
    blocks, approximation, shifts = jax.tree.map(
        select_block, (target.blocks, target.approximation, rule.digital_shifts)
    )
    block_target, block_rule = jax.device_put(
        (
            replace(target, blocks_per_shard=np.int64(1), blocks=blocks, approximation=approximation),
            rule._replace(digital_shifts=shifts),
        )
    )

    integrate_draws = problem.jit_function(_integrate_draw_batch)

    def integrate_batch(batch: np.ndarray) -> np.ndarray:
        return np.asarray(integrate_draws(block_target, block_rule, batch))

    batches = thetas.reshape(-1, _DRAW_BATCH_SIZE, thetas.shape[1])
    # Trace in one thread only: see `compile_in_background`.
    integrate_draws.trace(block_target, block_rule, batches[0])
    log_likelihood = np.concatenate(map_in_threads(integrate_batch, batches))
    return log_likelihood[:, blocks.is_valid[0]]


def _list_subjects(problem: Problem, block_index: int) -> np.ndarray:
    """Return the indices of the subjects in block `block_index`."""
    return np.arange(block_index, problem.layout.subject_count, problem.layout.block_count)


class PointwiseIntegrator:
    """Integrates out the random effects under every draw of theta, using one coarse rule for all draws.

    The coarse rule captures the variation between draws. Its error is corrected by adding, for each subject, the
    difference between a fine rule and the coarse rule at `draws.central_theta`.

    Args:
        problem: the model and the subjects.
        draws: the posterior draws of the parameters.
        markers_only: whether to omit the likelihood of the events.

    Attributes:
        is_converged: whether each subject's integral at `draws.central_theta` meets `MAX_LOG_LIKELIHOOD_ERROR`.
        rules: the coarse rule and the next finer rule, each paired with the subjects' corrections.
    """

    def __init__(self, problem: Problem, draws: ParameterDraws, *, markers_only: bool = False) -> None:
        self.thetas = draws.theta_draws
        if markers_only:
            problem = _remove_follow_up(problem)
        problem = fit_approximation(problem, draws.central_theta, tolerance=0.03, average_cross_hessian=True)
        self.problem = problem
        fine_integral, _, errors = integrate_to_tolerance(problem, draws.central_theta, tolerance=0.02)
        if not markers_only:
            errors = errors + estimate_quadrature_errors(problem, draws.central_theta)
        self.is_converged = errors <= MAX_LOG_LIKELIHOOD_ERROR

        def compute_correction(rule: IntegrationRule) -> np.ndarray:
            """Return each subject's accurate log-likelihood minus that under `rule`, at `draws.central_theta`."""
            integrate = problem.jit_function(integrate_random_effects)
            coarse_log_likelihood = integrate(problem.target, rule, draws.central_theta, np.False_).log_likelihood
            with np.errstate(invalid="ignore"):
                return problem.layout.gather(fine_integral.log_likelihood - np.asarray(coarse_log_likelihood))

        corrected_rules = ((rule, compute_correction(rule)) for rule in iterate_integration_rules(problem))
        for rule_pair in pairwise(corrected_rules):
            self.rules = rule_pair
            _, correction = rule_pair[0]
            if np.sum(correction[self.is_converged] ** 2) <= _MAX_RMS_ERROR**2 * self.is_converged.sum():
                break

    def integrate_block(self, block_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Compute one block's log-likelihoods, and verify them with the next finer rule.

        The verification uses the draws under which some subject is least likely, because those draws have the
        largest importance weights in leave-one-out cross-validation.

        Returns:
            The log-likelihoods, shaped (draw, subject in block), and whether each subject's values are accurate.
        """
        subject_indices = _list_subjects(self.problem, block_index)
        (rule, correction), (finer_rule, finer_correction) = self.rules
        with np.errstate(invalid="ignore", over="ignore"):
            log_likelihood = (
                _integrate_block(self.problem, rule, block_index, self.thetas) + correction[subject_indices]
            )
            weights = special.softmax(-np.nan_to_num(log_likelihood, nan=-1e300, neginf=-1e300), axis=0)
            checked_batch_count = -(-len(self.thetas) // (_DRAWS_PER_CHECKED_DRAW * _DRAW_BATCH_SIZE))
            checked_draws = np.argsort(-weights.max(axis=1))[: checked_batch_count * _DRAW_BATCH_SIZE]
            finer_log_likelihood = (
                _integrate_block(self.problem, finer_rule, block_index, self.thetas[checked_draws])
                + finer_correction[subject_indices]
            )
            errors = np.abs(finer_log_likelihood - log_likelihood[checked_draws])
            weighted_error = np.sum(errors * weights[checked_draws], axis=0)
            rules_agree = (errors.max(axis=0) <= _MAX_DRAW_ERROR) & (weighted_error <= REFINEMENT_TOLERANCE)
        is_accurate = rules_agree & self.is_converged[subject_indices] & np.isfinite(log_likelihood).all(axis=0)
        return log_likelihood, is_accurate


def _integrate_adaptively(problem: Problem, draws: ParameterDraws) -> np.ndarray:
    """Return log-likelihoods shaped (draw, subject), refining the rule until the error is small under every draw.

    This is the fallback for the few subjects for which `PointwiseIntegrator` is not accurate.
    """
    problem = fit_approximation(
        problem, draws.central_theta, tolerance=0.03, average_cross_hessian=True, max_iterations=MAX_SUBJECT_ITERATIONS
    )
    log_likelihood = np.full((len(draws.theta_draws), problem.layout.subject_count), np.nan)
    errors = np.full(log_likelihood.shape, np.inf)
    for block_index in range(problem.layout.block_count):
        subject_indices = _list_subjects(problem, block_index)
        for rule in iterate_integration_rules(problem):
            if rule.node_count > _MAX_SHARED_NODE_COUNT:
                continue
            pending_draws = np.flatnonzero(~(errors[:, subject_indices] <= REFINEMENT_TOLERANCE).all(axis=1))
            if not len(pending_draws):
                break
            padded_count = -(-len(pending_draws) // _DRAW_BATCH_SIZE) * _DRAW_BATCH_SIZE
            thetas = draws.theta_draws[np.resize(pending_draws, padded_count)]
            finer_log_likelihood = _integrate_block(problem, rule, block_index, thetas)[: len(pending_draws)]
            entries = np.ix_(pending_draws, subject_indices)
            with np.errstate(invalid="ignore"):
                errors[entries] = np.abs(finer_log_likelihood - log_likelihood[entries])
            log_likelihood[entries] = finer_log_likelihood
    for draw_index in np.flatnonzero(~(errors <= MAX_LOG_LIKELIHOOD_ERROR).all(axis=1)):
        log_likelihood[draw_index], errors[draw_index] = integrate_subjects(problem, draws.theta_draws[draw_index])
    require_convergence(problem.cohort, errors.max(axis=0))
    return log_likelihood


def _remove_follow_up(problem: Problem) -> Problem:
    """Replace the follow-up with padding. The array shapes are unchanged, so nothing is recompiled."""
    blocks = problem.target.blocks
    padding = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), blocks.at_risk)
    return problem.replace_target(blocks=replace(blocks, at_risk=padding))


def iterate_log_likelihoods(
    draws: ParameterDraws, cohort: Cohort, *, events_only: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Compute every subject's log-likelihood under every draw, with the random effects integrated out.

    Args:
        draws: the posterior draws of the parameters.
        cohort: the subjects.
        events_only: whether to compute the likelihood of the events given the markers, instead of that of all data.

    Yields:
        The indices of a batch of subjects, and their log-likelihoods, shaped (draw, subject in batch). Each subject
        is in exactly one batch.
    """
    layout = BlockLayout.from_row_counts(draws.design.estimate_row_counts(cohort), Devices(), _MAX_BLOCK_SIZE)
    problem = build_problem(draws.design, cohort, layout, draws.quadrature_level)
    joint_integrator = PointwiseIntegrator(problem, draws)
    marker_integrator = PointwiseIntegrator(problem, draws, markers_only=True) if events_only else None
    inaccurate_indices = []
    for block_index in range(problem.layout.block_count):
        subject_indices = _list_subjects(problem, block_index)
        log_likelihood, is_accurate = joint_integrator.integrate_block(block_index)
        if marker_integrator is not None:
            marker_log_likelihood, is_marker_accurate = marker_integrator.integrate_block(block_index)
            with np.errstate(invalid="ignore"):
                log_likelihood = log_likelihood - marker_log_likelihood
            is_accurate = is_accurate & is_marker_accurate
        inaccurate_indices += subject_indices[~is_accurate].tolist()
        if is_accurate.any():
            yield subject_indices[is_accurate], log_likelihood[:, is_accurate]

    for batch_start in range(0, len(inaccurate_indices), CPU_BLOCK_SIZE):
        subject_indices = np.array(inaccurate_indices[batch_start : batch_start + CPU_BLOCK_SIZE])
        subproblem = select_subjects(problem, subject_indices)
        log_likelihood = _integrate_adaptively(refine_quadrature(subproblem, draws.central_theta)[0], draws)
        if events_only:
            log_likelihood = log_likelihood - _integrate_adaptively(_remove_follow_up(subproblem), draws)
        yield subject_indices, log_likelihood
