"""The arguments of the compiled chain, which advances the chains and also answers queries for gradients.

Stacks are always passed as device arrays, and all else as NumPy arrays, because a change would cause a recompilation.
"""

from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxjoint.backend.threads import precompile_chains, run_chains
from jaxjoint.inference.log_density import DensityEvaluation, EffectPerturbation
from jaxjoint.inference.mcmc.preconditioner import Preconditioner
from jaxjoint.inference.mcmc.state import (
    CHUNK_ITERATION_COUNT,
    ChainState,
    ChunkSchedule,
    GradientQuery,
    LikelihoodSurrogate,
    RunningMoments,
    TuningParameters,
)
from jaxjoint.inference.mcmc.transitions import SharedArguments, advance_chain, is_small_cohort
from jaxjoint.inference.problem import GradientProgram, Problem

_UNUSED_KEYS = np.zeros((CHUNK_ITERATION_COUNT, 2), np.uint64)
_QUERY_SCHEDULE = ChunkSchedule(
    start=np.int64(0),
    stop=np.int64(1),
    angle=np.zeros(CHUNK_ITERATION_COUNT),
    step_count=np.zeros(CHUNK_ITERATION_COUNT, np.int64),
    max_refinement_count=np.int64(0),
)


def build_tuning(
    problem: Problem,
    preconditioner: Preconditioner | None = None,
    *,
    surrogate: LikelihoodSurrogate | None = None,
    has_joint_moves: bool = False,
    local_proposal_probability: jax.Array | None = None,
) -> TuningParameters:
    """Return tuning parameters for `problem`. By default the position is theta, and no proposal is local."""
    zeros = np.zeros(len(problem.design.labels))
    # A small cohort often needs joint moves later, so they are compiled from the start to avoid recompiling.
    compiles_joint_moves = has_joint_moves or (is_small_cohort(problem.target) and problem.target.dtype == np.float64)
    return TuningParameters(
        preconditioner=preconditioner or Preconditioner.from_affine(zeros, np.eye(len(zeros))),
        surrogate=surrogate or LikelihoodSurrogate(np.False_, zeros, np.diag(zeros)),
        joint_move_mask=np.float64(has_joint_moves) if compiles_joint_moves else None,
        local_proposal_probability=problem.zero_stack
        if local_proposal_probability is None
        else local_proposal_probability,
    )


def build_state(problem: Problem, position: np.ndarray, z: jax.Array) -> ChainState:
    """Return a state with running moments of no draws, whose log density has not been evaluated."""
    return ChainState(
        position=position,
        z=z,
        log_weight=problem.zero_stack,
        b=problem.zero_latent,
        shared_log_density=np.float64(0),
        values=position,
        running_moments=RunningMoments(problem.zero_latent, problem.zero_latent, problem.zero_stack),
        draw_count=np.float64(0),
    )


def reset_moments(problem: Problem, state: ChainState) -> ChainState:
    """Return `state` with running moments of no draws."""
    empty_state = build_state(problem, state.position, state.z)
    return state._replace(running_moments=empty_state.running_moments, draw_count=empty_state.draw_count)


def transfer_state(problem: Problem, state: ChainState) -> ChainState:
    """Return `state` with its stacks on the devices, and its other arrays on the host."""
    fields = state._asdict()
    stacks = {name: fields.pop(name) for name in ("z", "log_weight", "b", "running_moments")}
    return ChainState(**problem.layout.devices.shard_arrays(stacks), **jax.device_get(fields))


def build_shared_arguments(
    problem: Problem, tuning: TuningParameters, schedule: ChunkSchedule | None = None
) -> SharedArguments:
    """Return the arguments that run `schedule`, or that evaluate the log density and its gradient if it is None."""
    perturbation = None
    if problem.gradient_program is CHAIN_GRADIENT_PROGRAM:
        perturbation = EffectPerturbation(np.float64(1), problem.zero_latent)
    query = GradientQuery(is_active=np.bool_(schedule is None), skip_entry=np.False_, perturbation=perturbation)
    return SharedArguments(problem.target, tuning, schedule or _QUERY_SCHEDULE, query)


def compile_chains(problem: Problem, chain_count: int, *, has_joint_moves: bool = False) -> Future[Any]:
    """Start compiling the transitions of `chain_count` chains in the background, and return the future."""
    shared = build_shared_arguments(problem, build_tuning(problem, has_joint_moves=has_joint_moves))
    chain_args = build_state(problem, np.zeros(len(problem.design.labels)), problem.zero_latent), _UNUSED_KEYS
    return precompile_chains(
        problem.jit_function(advance_chain), shared, [chain_args] * chain_count, problem.layout.devices
    )


def evaluate_states(problem: Problem, tuning: TuningParameters, states: list[ChainState]) -> list[DensityEvaluation]:
    """Evaluate the log density and its gradient at the position and z of one state per chain."""
    chain_args = [(state, _UNUSED_KEYS) for state in states]
    shared = build_shared_arguments(problem, tuning)
    results = run_chains(problem.jit_function(advance_chain), shared, chain_args, problem.layout.devices)
    return [evaluation for _, evaluation, _ in results]


def _build_query_arguments(
    problem: Problem, theta: np.ndarray, z: jax.Array, perturbation: EffectPerturbation, skip_entry: np.bool_
) -> tuple[Any, ...]:
    query = GradientQuery(is_active=np.True_, skip_entry=skip_entry, perturbation=perturbation)
    shared = SharedArguments(problem.target, build_tuning(problem), _QUERY_SCHEDULE, query)
    return shared, (build_state(problem, theta, z), _UNUSED_KEYS)


CHAIN_GRADIENT_PROGRAM = GradientProgram(advance_chain, _build_query_arguments, lambda result: result[1])
"""The compiled chain as a problem's gradient program, with which a fit compiles only one function."""
