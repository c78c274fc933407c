"""The compiled Markov chain. Each iteration is a Metropolis step for every subject's z, followed by HMC on theta.

Compiling the kernel takes longer than sampling a small cohort, so the whole chain has one call site of it. The
Metropolis step evaluates its proposals as a trajectory of no steps, and a `GradientQuery` uses the same call site.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, UInt64

from jaxjoint.backend.batching import CPU_BLOCK_SIZE
from jaxjoint.backend.cache import cache_trace
from jaxjoint.inference.log_density import DensityEvaluation, SubjectTerms
from jaxjoint.inference.mcmc.hmc import Refinement, Trajectory, integrate_trajectory
from jaxjoint.inference.mcmc.metropolis import propose_effect_stack, update_running_moments
from jaxjoint.inference.mcmc.state import (
    CHUNK_ITERATION_COUNT,
    ChainState,
    ChunkSchedule,
    GradientQuery,
    IterationRecord,
    TuningParameters,
)
from jaxjoint.inference.target import EffectStack, Target
from jaxjoint.kernel.parameters import Theta
from jaxjoint.numerics.pytree import Array
from jaxjoint.numerics.random_bits import wrap_prng_key

_DIVERGENCE_THRESHOLD = 1_000
"""The increase in energy above which a trajectory has diverged, as in Stan."""
MAX_JOINT_MOVE_SUBJECT_COUNT = 16 * CPU_BLOCK_SIZE
"""The largest padded cohort for which HMC may move z, because the energy error grows with the number of subjects."""


def is_small_cohort(target: Target) -> bool:
    """Return whether the cohort fits in one block of at most `CPU_BLOCK_SIZE`, so may have a non-normal posterior."""
    return len(target.blocks.is_valid) == 1 and target.blocks.is_valid.size <= CPU_BLOCK_SIZE


def can_move_jointly(target: Target) -> bool:
    """Return whether HMC trajectories can move z along with theta."""
    is_on_single_device = target.mesh is None or target.mesh.size == 1
    return (
        is_on_single_device
        and target.dtype == np.float64
        and target.blocks.is_valid.size <= MAX_JOINT_MOVE_SUBJECT_COUNT
    )


class SharedArguments(NamedTuple):
    """The arguments of `advance_chain` that are the same for all chains."""

    target: Target
    tuning: TuningParameters
    schedule: ChunkSchedule
    query: GradientQuery


class _Point(NamedTuple):
    """A point in phase space, with the values that the chain needs if it is accepted. See `Trajectory`."""

    position: Array
    momentum: Array
    energy: Float[Array, ""]
    log_weight: Float[Array, "block subject"]
    b: EffectStack
    shared_log_density: Float[Array, ""]
    theta: Theta
    values: Theta
    kick: Float[Array, "2 parameter"]


def _compute_energy(position: Array, momentum: Array, parameter_count: int, log_density: Array) -> Float[Array, ""]:
    """Return the Hamiltonian. `log_density` omits log N(z | 0, I), which matters only if `position` includes z."""
    z = position[parameter_count:]
    return (momentum @ momentum + z @ z) / 2 - log_density


def _run_iteration(
    shared: SharedArguments, index: Array, keys: UInt64[Array, " 2"], state: ChainState, evaluation: DensityEvaluation
) -> tuple[ChainState, DensityEvaluation, IterationRecord]:
    """Run iteration `index` of the schedule, with BlackJAX's metric and proposal. `evaluation` is overwritten."""
    from blackjax.mcmc import metrics, proposal  # Importing BlackJAX initializes JAX's backend.

    target, tuning, schedule, query = shared
    parameter_count = len(state.position)
    includes_z = tuning.joint_move_mask is not None

    def build_position(z: EffectStack) -> Array:
        return jnp.concatenate([state.position, z.ravel()]) if includes_z else state.position

    proposed_z, threshold = propose_effect_stack(target, keys[0], tuning.local_proposal_probability, state.z)
    momentum_key, acceptance_key = jax.random.split(wrap_prng_key(keys[1]))
    position = build_position(state.z)
    momentum = metrics.default_metric(jnp.ones(len(position))).sample_momentum(momentum_key, position)
    no_kick = jnp.full((2, parameter_count), jnp.nan)

    def run_trial(carry: tuple) -> tuple:
        """Evaluate the proposals for z at refinement level -1, and integrate a trajectory at any other level."""
        refinement, z, has_moved, start, end, evaluation = carry
        is_effect_update = refinement.level < 0
        trial_z = jnp.where(is_effect_update & ~query.is_active, proposed_z, z)
        trial_start = Trajectory(
            position=jnp.where(refinement.is_backward, end.position, build_position(trial_z)),
            momentum=jnp.where(refinement.is_backward, -end.momentum, momentum),
            theta=start.theta,
            evaluation=evaluation,
            kick=no_kick,
        )
        step_count = schedule.step_count[index] * refinement.step_multiplier
        trial = integrate_trajectory(target, tuning, query, trial_start, trial_z, schedule.angle[index], step_count)
        evaluation = trial.evaluation
        log_weight, b, *_ = evaluation.subject_terms

        is_accepted = is_effect_update & (log_weight - start.log_weight > threshold)
        z = jnp.where(is_accepted[:, None], trial_z, z)
        start = start._replace(
            position=build_position(z),
            log_weight=jnp.where(is_accepted, log_weight, start.log_weight),
            b=jnp.where(is_accepted[:, None], b, start.b),
            theta=jnp.where(is_effect_update, trial.theta, start.theta),
        )
        start_log_density = start.shared_log_density + start.log_weight.sum(dtype=float)
        start = start._replace(energy=_compute_energy(start.position, momentum, parameter_count, start_log_density))

        log_density = evaluation.shared_log_density + log_weight.sum(dtype=float)
        trial_end = _Point(
            position=trial.position,
            momentum=trial.momentum,
            energy=_compute_energy(trial.position, trial.momentum, parameter_count, log_density),
            log_weight=log_weight,
            b=b,
            shared_log_density=evaluation.shared_log_density,
            theta=trial.theta,
            values=evaluation.values,
            kick=trial.kick,
        )
        energy_error = trial_end.energy - jnp.where(refinement.is_backward, end.energy, start.energy)
        refinement, is_selected = refinement.record_trial(energy_error, schedule.max_refinement_count)
        end = jax.tree.map(partial(jnp.where, is_selected), trial_end, end)
        return refinement, z, has_moved | is_accepted, start, end, evaluation

    def needs_trial(carry: tuple) -> Array:
        refinement = carry[0]
        return jnp.where(query.is_active, refinement.level < 0, ~refinement.is_finished)

    start = _Point(
        position=position,
        momentum=momentum,
        energy=jnp.zeros(()),
        log_weight=state.log_weight,
        b=state.b,
        shared_log_density=state.shared_log_density,
        theta=state.position,  # The first trial replaces this.
        values=state.values,
        kick=no_kick,
    )
    initial_carry = Refinement(np.int64(-1)), state.z, jnp.zeros(threshold.shape, bool), start, start, evaluation
    refinement, z, has_moved, start, end, evaluation = lax.while_loop(needs_trial, run_trial, initial_carry)

    energy_decrease = proposal.safe_energy_diff(start.energy, end.energy)
    point, (_, acceptance_probability, _) = proposal.static_binomial_sampling(
        acceptance_key, jnp.where(refinement.is_reversible, energy_decrease, -jnp.inf), start, end
    )
    record = IterationRecord(
        theta=point.theta,
        values=point.values,
        acceptance_probability=acceptance_probability,
        divergent=(-energy_decrease > _DIVERGENCE_THRESHOLD) & refinement.is_reversible,
        relative_gradient_count=refinement.relative_gradient_count,
        trajectory_theta=point.kick[0],
        trajectory_gradient=point.kick[1],
    )
    draw_count = state.draw_count + 1
    state = ChainState(
        position=point.position[:parameter_count],
        z=point.position[parameter_count:].reshape(z.shape) if includes_z else z,
        log_weight=point.log_weight,
        b=point.b,
        shared_log_density=point.shared_log_density,
        values=point.values,
        running_moments=update_running_moments(state.running_moments, point.b, has_moved, draw_count),
        draw_count=draw_count,
    )
    return state, evaluation, record


@cache_trace
def advance_chain(
    shared: SharedArguments, chain_args: tuple[ChainState, UInt64[Array, "iteration 2"]]
) -> tuple[ChainState, DensityEvaluation, IterationRecord]:
    """Run the scheduled iterations of one chunk for one chain.

    Args:
        shared: the target, tuning parameters, schedule and query. An active query needs a schedule of one iteration.
        chain_args: the chain's state, and two random keys per iteration, for the Metropolis step and for HMC.

    Returns:
        The final state; the last evaluation; and a record with `CHUNK_ITERATION_COUNT` rows, of which those of
        iterations that were not run are 0. For an active query, only the evaluation is valid.
    """
    state, keys = chain_args

    def run_iteration(index: Array, carry: tuple) -> tuple:
        state, evaluation, records = carry
        state, evaluation, record = _run_iteration(shared, index, keys[index], state, evaluation)
        records = jax.tree.map(lambda rows, row: lax.dynamic_update_index_in_dim(rows, row, index, 0), records, record)
        return state, evaluation, records

    zeros = jnp.zeros((CHUNK_ITERATION_COUNT, len(state.position)))
    records = IterationRecord(
        theta=zeros,
        values=zeros,
        acceptance_probability=zeros[:, 0],
        divergent=jnp.zeros(CHUNK_ITERATION_COUNT, bool),
        relative_gradient_count=zeros[:, 0],
        trajectory_theta=zeros,
        trajectory_gradient=zeros,
    )
    evaluation = DensityEvaluation(
        log_density=state.shared_log_density,
        shared_log_density=state.shared_log_density,
        theta_gradient=state.position,
        standardized=shared.target.reference_coordinates,
        values=state.values,
        subject_terms=SubjectTerms(
            log_weight=state.log_weight,
            b=state.b,
            z_gradient=None if shared.tuning.joint_move_mask is None else state.b,
            effect_gradient=None if shared.query.perturbation is None else state.b,
        ),
    )
    return lax.fori_loop(shared.schedule.start, shared.schedule.stop, run_iteration, (state, evaluation, records))
