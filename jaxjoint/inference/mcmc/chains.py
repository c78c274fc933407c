"""The Python driver that advances all chains, one chunk of iterations at a time.

The random numbers depend only on the seed, the chain index and the iteration index.
"""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxjoint.backend.stacks import map_stacks
from jaxjoint.backend.threads import run_chains
from jaxjoint.inference.checkpoint_state import CheckpointState
from jaxjoint.inference.gradients import compute_gradient
from jaxjoint.inference.mcmc.config import SamplerConfig
from jaxjoint.inference.mcmc.preconditioner import Preconditioner
from jaxjoint.inference.mcmc.program import (
    build_shared_arguments,
    build_state,
    build_tuning,
    evaluate_states,
    reset_moments,
    transfer_state,
)
from jaxjoint.inference.mcmc.state import (
    CHUNK_ITERATION_COUNT,
    ChainState,
    ChunkSchedule,
    IterationRecord,
    LikelihoodSurrogate,
    RunningMoments,
    TuningParameters,
    concatenate_records,
)
from jaxjoint.inference.mcmc.transitions import advance_chain
from jaxjoint.inference.optimization.laplace import LaplaceApproximation
from jaxjoint.inference.problem import Problem
from jaxjoint.numerics import collectives

QUARTER_TURN_ANGLE_RANGE = (1.3, 1.9)
LONG_ANGLE_RANGE = (0.8, 4.0)
LONGEST_ANGLE_RANGE = (2.0, 10.0)


@dataclass(frozen=True)
class HMCConfig:
    """The settings of the HMC transition, which warm-up adapts.

    Attributes:
        step_size: the largest step of the integrator.
        max_step_count: the limit on the integrator steps of a trajectory, before any refinement.
        angle_range: the bounds of the uniform distribution of a trajectory's integration time. The time is an angle
            in radians, because the dynamics under N(0, I) are a rotation.
        has_joint_moves: whether trajectories move z along with theta.
        max_refinement_count: the maximum number of times that a trajectory is integrated again with smaller steps.
        surrogate: the approximation of the likelihood that the kicks use, or None for its exact gradient.
    """

    step_size: float
    max_step_count: int
    angle_range: tuple[float, float] = QUARTER_TURN_ANGLE_RANGE
    has_joint_moves: bool = False
    max_refinement_count: int = 0
    surrogate: LikelihoodSurrogate | None = field(default=None, repr=False)

    def draw_schedule(self, rng: np.random.Generator, start: int, stop: int) -> ChunkSchedule:
        """Draw the trajectory lengths of a full chunk, of which iterations `start` to `stop - 1` are to be run."""
        angle = rng.uniform(*self.angle_range, CHUNK_ITERATION_COUNT)
        return ChunkSchedule(
            start=np.int64(start),
            stop=np.int64(stop),
            angle=angle,
            step_count=self._count_steps(angle),
            max_refinement_count=np.int64(self.max_refinement_count),
        )

    def _count_steps(self, angle: np.ndarray) -> np.ndarray:
        return np.minimum(np.ceil(angle / self.step_size), self.max_step_count).astype(np.int64)

    @property
    def gradients_per_iteration(self) -> float:
        """The mean cost, in gradient evaluations, of an iteration whose trajectory needs no refinement.

        The two evaluations of the subjects' log weights together count as 1.5 gradient evaluations.
        """
        return 1.5 if self.surrogate else float(1.5 + self._count_steps(np.linspace(*self.angle_range)).mean())


class SubjectSummary(NamedTuple):
    """Stacks that summarize each subject's draws in all chains since the last restart."""

    mean: jax.Array
    sd: jax.Array
    acceptance_rate: jax.Array
    local_proposal_probability: jax.Array  # It is higher the lower the acceptance rate.


def _summarize_subjects(xp: Any, draw_count: Any, moments: list[RunningMoments]) -> tuple[None, SubjectSummary]:
    means, sums_of_squares, acceptance_counts = map(xp.stack, zip(*moments, strict=True))
    acceptance_rate = acceptance_counts.mean(axis=0) / draw_count
    return None, SubjectSummary(
        mean=means.mean(axis=0).astype(float),
        sd=xp.sqrt(sums_of_squares.mean(axis=0) / draw_count + means.var(axis=0)),
        acceptance_rate=acceptance_rate,
        local_proposal_probability=xp.clip(1.2 - 1.5 * acceptance_rate, 0, 0.7).astype(means.dtype),
    )


class Chains:
    """The mutable state of all the chains of a run, with their tuning parameters.

    Attributes:
        problem: the problem in float64.
        sampled_problem: the problem in the precision in which it is sampled.
        states: the state of each chain. The list is empty while `checkpoint_state` is replaying saved iterations.
        local_proposal_probability: a stack of each subject's probability of a local Metropolis proposal.
        on_iterations: an optional callback, which receives the number of newly completed iterations.
    """

    def __init__(
        self,
        laplace: LaplaceApproximation,
        config: SamplerConfig,
        checkpoint_state: CheckpointState,
        float32_problem: Problem | None = None,
    ) -> None:
        self.problem = laplace.problem
        self.sampled_problem = float32_problem or laplace.problem
        self.preconditioner = Preconditioner.from_affine(laplace.theta, laplace.covariance_factor)
        self.config = config
        self.chain_count = config.chain_count
        self.checkpoint_state = checkpoint_state
        self.on_iterations: Callable[[int], None] | None = None
        # The larger the cohort, the more nearly normal the posterior, and the more each step costs.
        is_large = self.problem.total_subject_count >= config.min_float32_subject_count
        self.hmc_config = HMCConfig(step_size=0.95 if is_large else 0.4, max_step_count=config.max_step_count)
        self.local_proposal_probability = self.sampled_problem.zero_stack
        self.states: list[ChainState] = []
        self._completed_iteration_count = 0
        self._max_iterations_per_call = 1
        if not checkpoint_state.is_replaying:
            rngs = (self._make_rng(chain + 1, 0) for chain in range(self.chain_count))
            self._reset_states(list(map(self._draw_initial_point, rngs)))

    @property
    def is_float32(self) -> bool:
        """Whether the subjects' terms are computed in float32."""
        return self.sampled_problem.target.dtype == np.float32

    def copy(self, checkpoint_state: CheckpointState) -> Chains:
        """Return a copy that records to `checkpoint_state`, and can be advanced without changing these chains."""
        copied = copy.copy(self)
        copied.checkpoint_state = checkpoint_state
        copied.on_iterations = None
        return copied

    def _make_rng(self, stream_index: int, chunk_number: int) -> np.random.Generator:
        """Return the generator of one stream and chunk.

        Stream 0 is the schedule, and stream k + 1 is chain k. Chunk number 0 is reserved for the initial points.
        """
        return np.random.default_rng(np.random.SeedSequence(self.config.seed, spawn_key=(stream_index, chunk_number)))

    def _draw_initial_point(self, rng: np.random.Generator) -> tuple[np.ndarray, jax.Array]:
        """Draw (theta, z), with theta twice as dispersed as in the Laplace approximation.

        The point is shrunk towards the center while its log density is far lower than that approximation predicts.
        """
        center = self.preconditioner.center
        covariance_factor = self.preconditioner.covariance_factor
        x = 2 * rng.standard_normal(len(center))
        key = rng.integers(2**64, dtype=np.uint64)
        for scale in 0.8 ** np.arange(60):
            theta = center + covariance_factor @ (scale * x)
            z = self.problem.draw_latent(key, scale)
            point_log_density, center_log_density = (
                float(compute_gradient(self.problem, point, z).log_density) for point in (theta, center)
            )
            if point_log_density > center_log_density - x @ x:
                break
        return theta, z

    def _reset_states(self, points: list[tuple[np.ndarray, jax.Array]]) -> None:
        """Replace the states by new ones at `points`, which has one (theta, z) per chain."""
        if not points:
            return
        problem = self.sampled_problem
        positions = self.preconditioner.to_position(np.array([theta for theta, _ in points]))
        states = [
            build_state(problem, position, z.astype(problem.target.dtype))
            for position, (_, z) in zip(positions, points, strict=True)
        ]
        self.states = [
            state._replace(
                log_weight=evaluation.subject_terms.log_weight,
                b=evaluation.subject_terms.b,
                shared_log_density=np.asarray(evaluation.shared_log_density),
                values=np.asarray(evaluation.values),
            )
            for state, evaluation in zip(states, evaluate_states(problem, self._build_tuning(), states), strict=True)
        ]

    def restart(
        self,
        problem: Problem | None = None,
        preconditioner: Preconditioner | None = None,
        *,
        use_float64: bool = False,
        **hmc_config_changes: object,
    ) -> None:
        """Reset the running moments, keeping each chain's theta and z.

        Args:
            problem: a replacement for the problem, such as one with another whitening or quadrature rule.
            preconditioner: a replacement for the preconditioner.
            use_float64: whether to stop sampling in float32.
            **hmc_config_changes: new values of fields of `hmc_config`.
        """
        self.hmc_config = replace(self.hmc_config, **hmc_config_changes)  # type: ignore[arg-type]
        if not (problem or preconditioner or use_float64):
            self.states = [reset_moments(self.sampled_problem, state) for state in self.states]
            return
        points = [(self.preconditioner.to_theta(state.position), state.z) for state in self.states]
        self.problem = problem or self.problem
        self.preconditioner = preconditioner or self.preconditioner
        self.sampled_problem = self.problem.to_float32() if self.is_float32 and not use_float64 else self.problem
        self.local_proposal_probability = self.local_proposal_probability.astype(self.sampled_problem.target.dtype)
        self._reset_states(points)

    def run_iterations(self, iteration_count: int) -> IterationRecord:
        """Advance every chain by `iteration_count` iterations, replaying any that the checkpoint already has.

        Returns:
            The record of these iterations, with arrays shaped (chain, iteration, ...).
        """
        records = []
        final_iteration_count = self._completed_iteration_count + iteration_count
        tuning = self._build_tuning()
        while self._completed_iteration_count < final_iteration_count:
            remaining_count = final_iteration_count - self._completed_iteration_count
            if self.checkpoint_state.is_replaying:
                record = self.checkpoint_state.replay_records(remaining_count)
                if not self.checkpoint_state.is_replaying:  # That was the last saved iteration.
                    self._restore_states()
                    tuning = self._build_tuning()
            else:
                record = self._advance_chunk(tuning, remaining_count)
            records.append(record)
            new_iteration_count = record.divergent.shape[1]
            self._completed_iteration_count += new_iteration_count
            if self.on_iterations:
                self.on_iterations(new_iteration_count)
        return concatenate_records(records)

    def _build_tuning(self) -> TuningParameters:
        return build_tuning(
            self.sampled_problem,
            self.preconditioner,
            surrogate=self.hmc_config.surrogate,
            has_joint_moves=self.hmc_config.has_joint_moves,
            local_proposal_probability=self.local_proposal_probability,
        )

    def _restore_states(self) -> None:
        """Load the states and the local proposal probabilities from the checkpoint."""
        problem = self.sampled_problem
        templates = [build_state(problem, self.preconditioner.center, problem.zero_latent)] * self.chain_count
        self.states, local_probability = self.checkpoint_state.restore_states(
            templates, partial(transfer_state, problem)
        )
        self.local_proposal_probability = problem.layout.devices.shard_arrays(local_probability)

    def _advance_chunk(self, tuning: TuningParameters, max_iteration_count: int) -> IterationRecord:
        """Run at most `max_iteration_count` iterations of the current chunk in one compiled call.

        A call is limited to about `target_call_seconds`, so that an interrupt is handled promptly. The number of
        iterations per call has no effect on the draws.
        """
        problem = self.sampled_problem
        start_time = time.perf_counter()
        chunk_index, start = divmod(self._completed_iteration_count, CHUNK_ITERATION_COUNT)
        stop = min(start + min(max_iteration_count, self._max_iterations_per_call), CHUNK_ITERATION_COUNT)
        schedule = self.hmc_config.draw_schedule(self._make_rng(0, chunk_index + 1), start, stop)
        keys = [
            self._make_rng(chain + 1, chunk_index + 1).integers(2**64, size=(CHUNK_ITERATION_COUNT, 2), dtype=np.uint64)
            for chain in range(self.chain_count)
        ]
        shared_args = build_shared_arguments(problem, tuning, schedule)
        chain_args = list(zip(self.states, keys, strict=True))
        results = run_chains(problem.jit_function(advance_chain), shared_args, chain_args, problem.layout.devices)
        chain_records = jax.device_get([chain_record for _, _, chain_record in results])
        record = IterationRecord(*(np.stack(arrays)[:, start:stop] for arrays in zip(*chain_records, strict=True)))
        self.states = [transfer_state(problem, state) for state, _, _ in results]

        elapsed_seconds = time.perf_counter() - start_time
        iterations_per_call = np.ceil(self.config.target_call_seconds * (stop - start) / elapsed_seconds)
        self._max_iterations_per_call = int(collectives.all_reduce_min(iterations_per_call))
        self.checkpoint_state.append_record(record, self.states, self.local_proposal_probability)
        return record

    def tune_local_proposals(self) -> None:
        """Set each subject's probability of a local proposal, which is higher the lower its acceptance rate."""
        if self.states:
            self.local_proposal_probability = self.summarize_subjects().local_proposal_probability

    def summarize_subjects(self) -> SubjectSummary:
        """Summarize each subject's draws since the last restart."""
        moments = [state.running_moments for state in self.states]
        return map_stacks(self.problem.layout, _summarize_subjects, self.states[0].draw_count, moments)[1]
