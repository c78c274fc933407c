"""The sampling loop, which draws from the exact posterior until the convergence diagnostics reach their targets."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from jaxjoint.errors import ModelError
from jaxjoint.inference.checkpoint_state import CheckpointState
from jaxjoint.inference.diagnostics import MixingDiagnostics, compute_mixing_diagnostics
from jaxjoint.inference.initialization import FitTask
from jaxjoint.inference.mcmc.adaptation import readapt_chains, run_warmup
from jaxjoint.inference.mcmc.chains import Chains
from jaxjoint.inference.mcmc.config import SamplerConfig
from jaxjoint.inference.mcmc.precision_check import FLOAT32_TOLERANCE, estimate_float32_error
from jaxjoint.inference.mcmc.program import CHAIN_GRADIENT_PROGRAM, compile_chains
from jaxjoint.inference.mcmc.state import CHUNK_ITERATION_COUNT, IterationRecord, concatenate_records
from jaxjoint.inference.optimization.laplace import LaplaceApproximation
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.result import InferenceResult, describe_quadrature_failures, summarize_parameter_draws
from jaxjoint.numerics import collectives

ProgressCallback = Callable[[str, float, float | None], None]
"""A callback that receives the stage's name, the completed iteration count, and the expected count or None."""

_MIN_BATCH_DRAW_COUNT = 8
"""The fewest draws per chain from which an ESS is estimated."""
_MAX_SHARED_PROGRAM_PARAMETER_COUNT = 200
"""Above this, the chain's dense matrices would slow the search for the mode more than a second compilation does."""

_logger = logging.getLogger(__name__)


class _ProgressTracker:
    """Counts the iterations of the current stage, and reports them to a `ProgressCallback`."""

    def __init__(self, callback: ProgressCallback, stage: str, expected_count: int | None = None) -> None:
        self.callback = callback
        self.begin_stage(stage, expected_count)

    def begin_stage(self, stage: str, expected_count: int | None = None) -> None:
        self.stage = stage
        self.completed_count = 0
        self.expected_count = expected_count
        self.add_iterations(0)

    def add_iterations(self, iteration_count: int) -> None:
        self.completed_count += iteration_count
        self.callback(self.stage, self.completed_count, self.expected_count)


@dataclass(frozen=True)
class SamplerRun:
    """A finished run: its chains, which `extend_run` can continue, the record of its kept draws, and its result."""

    chains: Chains
    record: IterationRecord
    result: InferenceResult

    @property
    def task(self) -> FitTask:
        """The design, cohort and devices of the run."""
        problem = self.chains.problem
        return FitTask(problem.design, problem.cohort, problem.layout.devices)


def sample_posterior(
    task: FitTask, config: SamplerConfig, checkpoint_state: CheckpointState, progress: ProgressCallback
) -> SamplerRun:
    """Find the posterior mode, warm up the chains, and sample.

    Args:
        task: the design, cohort and devices.
        config: the settings of the run.
        checkpoint_state: records the run's progress, and replays that of an earlier attempt if there was one.
        progress: the callback for progress reports.

    Returns:
        The finished run. Any failed convergence checks are listed in its result.
    """
    tries_float32 = collectives.all_reduce_sum(len(task.cohort.ids)) >= config.min_float32_subject_count
    has_few_parameters = len(task.design.labels) <= _MAX_SHARED_PROGRAM_PARAMETER_COUNT
    if has_few_parameters and not (tries_float32 or task.devices.is_accelerator):
        task = replace(task, gradient_program=CHAIN_GRADIENT_PROGRAM)

    def start_compilation(problem: Problem) -> Future[Any] | None:
        compilation = None
        if problem.gradient_program is not CHAIN_GRADIENT_PROGRAM:
            compilation = compile_chains(problem.to_float32() if tries_float32 else problem, config.chain_count)
        import_module("arviz_stats.base")  # The import overlaps with the compilation.
        return compilation

    tracker = _ProgressTracker(progress, "Compiling and locating the posterior")
    laplace = checkpoint_state.restore_or_find_mode(partial(task.find_mode, start_compilation), task.build_problem)
    float32_problem = laplace.problem.to_float32() if tries_float32 else None
    if float32_problem and estimate_float32_error(laplace, float32_problem, config.chain_count) > FLOAT32_TOLERANCE:
        float32_problem = None
    chains = Chains(laplace, config, checkpoint_state, float32_problem)
    del float32_problem  # The chains may replace it, and its memory must then be freed.
    return _warm_up_and_sample(chains, tracker)


def _warm_up_and_sample(chains: Chains, tracker: _ProgressTracker) -> SamplerRun:
    """Warm up and sample, starting again after slow mixing, inaccurate numerics or too many divergences."""
    config = chains.config
    chains.on_iterations = tracker.add_iterations
    tracker.begin_stage("Warming up")
    run_warmup(chains)

    remaining_step_halvings = 2
    relative_ess_thresholds = list(config.min_relative_ess)
    while True:
        can_halve_step = remaining_step_halvings > 0 and chains.hmc_config.step_size > config.min_step_size
        record, mixing = _collect_draws(
            chains,
            tracker,
            can_halve_step=can_halve_step,
            relative_ess_thresholds=relative_ess_thresholds,
        )
        if _is_mixing_slowly(config, record, mixing, relative_ess_thresholds):
            relative_ess_thresholds.pop(0)
            tracker.begin_stage("Warming up again")
            readapt_chains(chains, record, mixing.ess.min() / record.divergent.size)
            continue
        laplace = LaplaceApproximation(
            problem=chains.problem,
            theta=record.theta.mean(axis=(0, 1)),
            covariance_factor=chains.preconditioner.linearized_covariance_factor,
        )
        refined_laplace, quadrature_error = laplace.refine_quadrature()
        float32_error = 0.0
        if chains.is_float32:
            float32_error = estimate_float32_error(laplace, chains.sampled_problem, chains.chain_count)
        if refined_laplace is not laplace or float32_error > FLOAT32_TOLERANCE:
            chains.restart(refined_laplace.problem, use_float64=float32_error > FLOAT32_TOLERANCE)
        elif chains.hmc_config.surrogate and _has_excess_divergences(config, record):
            readapt_chains(chains, record, mixing.ess.min() / record.divergent.size)
        elif can_halve_step and _has_excess_divergences(config, record):
            _logger.info("Halving the step size after divergence_count=%d.", record.divergent.sum())
            remaining_step_halvings -= 1
            chains.restart(step_size=chains.hmc_config.step_size / 2)
        else:
            min_ess = config.target_ess if config.draw_count is None else config.min_ess
            numerical_errors = {"quadrature_shift": quadrature_error, "float32_shift": float32_error}
            return _finish_run(chains, record, mixing, numerical_errors, min_ess)
        chains.run_iterations(CHUNK_ITERATION_COUNT)
        chains.restart()


def extend_run(
    run: SamplerRun, checkpoint_state: CheckpointState, *, draws: int, progress: ProgressCallback
) -> SamplerRun:
    """Return a new run with `draws` more draws per chain and the same tuning. `run` is not modified."""
    chains = run.chains.copy(checkpoint_state)
    chains.on_iterations = _ProgressTracker(progress, "Sampling", draws).add_iterations
    record = concatenate_records([run.record, chains.run_iterations(draws)])
    mixing = compute_mixing_diagnostics(record.values)
    numerical_errors = {name: run.result.diagnostics[name] for name in ("quadrature_shift", "float32_shift")}
    return _finish_run(chains, record, mixing, numerical_errors, chains.config.min_ess)


def _has_excess_divergences(config: SamplerConfig, record: IterationRecord) -> bool:
    """Return whether the divergence rate exceeds half of the rate at which the convergence check fails."""
    return bool(record.divergent.mean() > config.max_divergent_fraction / 2)


def _is_mixing_slowly(
    config: SamplerConfig, record: IterationRecord, mixing: MixingDiagnostics, relative_ess_thresholds: list[float]
) -> bool:
    """Return whether the ESS is so low, both in total and per draw, that repeating the warm-up would be faster.

    `relative_ess_thresholds` holds the unused entries of `config.min_relative_ess`. With none, the result is False.
    """
    total_draw_count = record.divergent.size
    if not relative_ess_thresholds or total_draw_count < config.initial_total_draw_count:
        return False
    return bool(mixing.ess.min() < min(relative_ess_thresholds[0] * total_draw_count, config.target_ess / 3))


def _collect_draws(
    chains: Chains,
    tracker: _ProgressTracker,
    *,
    can_halve_step: bool,
    relative_ess_thresholds: list[float],
) -> tuple[IterationRecord, MixingDiagnostics]:
    """Sample in batches until there are enough draws, the budget is insufficient, or the chains need retuning.

    The draw counts in this function are per chain.
    """
    config = chains.config
    max_draw_count = config.draw_count or -(-config.max_total_draw_count // chains.chain_count)
    target_draw_count = min(
        max(-(-config.initial_total_draw_count // chains.chain_count), _MIN_BATCH_DRAW_COUNT), max_draw_count
    )
    tracker.begin_stage("Sampling", config.draw_count or target_draw_count)
    records: list[IterationRecord] = []
    while True:
        records.append(chains.run_iterations(target_draw_count - tracker.completed_count))
        record = concatenate_records(records)
        mixing = compute_mixing_diagnostics(record.values)
        _logger.info(
            "After %d draws per chain: min_ess=%.0f for %s, max_r_hat=%.3f.",
            target_draw_count,
            mixing.ess.min(),
            chains.problem.design.labels[mixing.ess.argmin()],
            mixing.r_hat.max(),
        )
        gradient_count = chains.hmc_config.gradients_per_iteration * float(record.relative_gradient_count.sum())
        budget_fraction = max(target_draw_count / max_draw_count, gradient_count / config.max_gradient_count)
        is_budget_insufficient = budget_fraction >= 1 or (
            budget_fraction >= config.early_stop_budget_fraction
            and mixing.ess.min() < config.target_ess * budget_fraction
        )
        needs_retuning = _is_mixing_slowly(config, record, mixing, relative_ess_thresholds) or (
            can_halve_step and _has_excess_divergences(config, record)
        )
        if target_draw_count >= max_draw_count or needs_retuning:
            return record, mixing
        if config.draw_count is None and (
            is_budget_insufficient or not mixing.is_unconverged(config.target_ess, config.max_r_hat).any()
        ):
            return record, mixing
        # The minimum of many noisy ESS estimates is biased low, so the run grows by less than that minimum suggests.
        growth_factor = np.clip((config.target_ess / max(mixing.ess.min(), 1)) ** 0.6, 1.05, 2)
        if config.draw_count:
            target_draw_count = config.draw_count
        else:
            chunk_count = int(np.ceil(target_draw_count * growth_factor / CHUNK_ITERATION_COUNT))
            target_draw_count = min(chunk_count * CHUNK_ITERATION_COUNT, max_draw_count)
        tracker.expected_count = target_draw_count


def _finish_run(
    chains: Chains, record: IterationRecord, mixing: MixingDiagnostics, numerical_errors: dict[str, float], min_ess: int
) -> SamplerRun:
    """Run the convergence checks on the draws in `record`, and build the result."""
    if chains.checkpoint_state.is_replaying:
        raise ModelError(
            "The resumed run does not reproduce the checkpoint, possibly because library versions differ. Delete it."
        )
    config = chains.config
    problem = chains.problem
    total_draw_count = record.divergent.size
    divergence_count = int(record.divergent.sum())
    subject_summary = chains.summarize_subjects()
    local_min_acceptance = problem.layout.gather(subject_summary.acceptance_rate).min()
    min_subject_acceptance = collectives.all_reduce_min(local_min_acceptance)
    unconverged_indices = np.flatnonzero(mixing.is_unconverged(min_ess, config.max_r_hat))

    failures = describe_quadrature_failures(numerical_errors["quadrature_shift"])
    if len(unconverged_indices):
        failures.append(
            f"After {total_draw_count:,} draws the smallest effective sample size is {mixing.ess.min():,.0f} "
            f"and the largest R-hat is {np.max(mixing.r_hat):.3f}; they should be at least {min_ess:,} "
            f"and at most {config.max_r_hat}."
        )
    chain_count, draws_per_chain = record.divergent.shape
    if divergence_count > config.max_divergent_fraction * chain_count * draws_per_chain:
        failures.append(f"{divergence_count:,} of {total_draw_count:,} trajectories diverged.")
    if min_subject_acceptance < config.min_subject_acceptance and not chains.hmc_config.has_joint_moves:
        failures.append(f"One subject's random effects moved in only {min_subject_acceptance:.1%} of the iterations.")

    gradients_per_draw = chains.hmc_config.gradients_per_iteration * float(record.relative_gradient_count.mean())
    result = InferenceResult(
        method="sample",
        draws=record.values,
        summary_columns=summarize_parameter_draws(record.values) | mixing._asdict(),
        effect_moments=(problem.layout.gather(subject_summary.mean), problem.layout.gather(subject_summary.sd)),
        unconverged_indices=unconverged_indices[np.argsort(mixing.ess[unconverged_indices])],
        convergence_failures=tuple(failures),
        diagnostics={
            "divergences": divergence_count,
            "acceptance": float(record.acceptance_probability.mean()),
            "worst_subject_acceptance": float(min_subject_acceptance),
            "gradients_per_draw": gradients_per_draw,
            "joint_moves": chains.hmc_config.has_joint_moves,
            "quadrature_level": problem.quadrature_rule.level,
            **numerical_errors,
        },
        device=str(problem.layout.devices),
        seed=config.seed,
        divergent=record.divergent,
    )
    return SamplerRun(chains.copy(CheckpointState()), record, result)
