"""A Metropolis-Hastings step for each subject's whitened random effects z."""

import math
from functools import reduce

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, UInt64

from jaxjoint.backend.batching import map_reduce_blocks
from jaxjoint.inference.mcmc.state import RunningMoments
from jaxjoint.inference.target import EffectStack, Target
from jaxjoint.numerics.pytree import Array
from jaxjoint.numerics.random_bits import generate_uniforms
from jaxjoint.numerics.special import log, normal_quantile

EXTRA_UNIFORM_COUNT = 4
"""A proposal needs this many uniform variates besides one per effect."""
_STUDENT_T_PROPOSAL_PROBABILITY = 0.1
_LOCAL_PROPOSAL_CORRELATION = 0.8
"""The correlation between the current z and a local (preconditioned Crank-Nicolson) proposal."""


def propose_effects(uniform: Array, local_proposal_probability: Array, z: Array) -> tuple[Array, Array]:
    """Propose a new z for each subject.

    A proposal is an independent draw from N(0, I), an independent draw from a multivariate t distribution with
    4 degrees of freedom, or a local preconditioned Crank-Nicolson move.

    Args:
        uniform: uniform random numbers, shaped (effect + `EXTRA_UNIFORM_COUNT`, subject).
        local_proposal_probability: each subject's probability of a local proposal.
        z: the current whitened effects, shaped (effect, subject).

    Returns:
        The proposed z, and the increase in each subject's log weight above which it is accepted.
    """
    effect_count = len(z)
    noise = normal_quantile(uniform[:effect_count])
    acceptance_uniform, proposal_uniform, first_scale_uniform, second_scale_uniform = uniform[effect_count:]
    is_student_t = proposal_uniform < _STUDENT_T_PROPOSAL_PROBABILITY
    is_local = proposal_uniform > 1 - local_proposal_probability
    # For two uniforms, -2 log(u1 u2) is chi-squared with 4 degrees of freedom.
    student_t_scale = lax.rsqrt(-log(first_scale_uniform * second_scale_uniform) / 2)
    noise_scale = jnp.where(is_student_t, student_t_scale, 1)
    local_z = math.sqrt(1 - _LOCAL_PROPOSAL_CORRELATION**2) * noise + _LOCAL_PROPOSAL_CORRELATION * z
    proposed_z = jnp.where(is_local, local_z, noise_scale * noise)

    # The other two proposals are reversible with respect to N(0, I), so only the t needs a Hastings correction.
    squared_norm = reduce(jnp.add, z * z, jnp.zeros((), z.dtype))
    proposed_squared_norm = reduce(jnp.add, proposed_z * proposed_z, jnp.zeros((), z.dtype))
    student_t_log_ratio = (2 + effect_count / 2) * log((4 + proposed_squared_norm) / (4 + squared_norm))
    hastings_correction = student_t_log_ratio - (proposed_squared_norm - squared_norm) / 2
    return proposed_z, log(acceptance_uniform) - jnp.where(is_student_t, hastings_correction, 0)


def propose_effect_stack(
    target: Target, key: UInt64[Array, ""], local_proposal_probability: Float[Array, "block subject"], z: EffectStack
) -> tuple[EffectStack, Float[Array, "block subject"]]:
    """Apply `propose_effects` to every block, with random numbers from the SplitMix64 generator with seed `key`."""
    _, effect_count, block_size = z.shape
    if not effect_count:  # There is nothing to propose, so the step counts as accepted.
        return z, jnp.full_like(local_proposal_probability, -jnp.inf)

    def propose_block(key: Array, block_index: Array, inputs: tuple[Array, Array]) -> tuple[None, tuple[Array, Array]]:
        uniform = generate_uniforms(key, block_index, (effect_count + EXTRA_UNIFORM_COUNT, block_size), z.dtype)
        return None, propose_effects(uniform, *inputs)

    stacks = local_proposal_probability, z
    output_template = None, (z, local_proposal_probability)
    return map_reduce_blocks(propose_block, key, stacks, output_template, target.blocks_per_shard, target.mesh)[1]


def update_running_moments(
    moments: RunningMoments, b: EffectStack, is_accepted: Array, draw_count: Float[Array, ""]
) -> RunningMoments:
    """Add the draw `b` to `moments` by Welford's algorithm. `draw_count` includes this draw."""
    deviation = b - moments.mean
    weight = (1 / draw_count).astype(b.dtype)
    return RunningMoments(
        mean=moments.mean + deviation * weight,
        sum_squared_deviations=moments.sum_squared_deviations + deviation * deviation * (1 - weight),
        acceptance_count=moments.acceptance_count + is_accepted,
    )
