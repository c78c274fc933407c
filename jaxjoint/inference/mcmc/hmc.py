"""Split Hamiltonian Monte Carlo on theta: the integrator, and reversible refinement of its step size."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxjoint.backend.threads import reduce_any_chain
from jaxjoint.inference.log_density import DensityEvaluation, evaluate_log_density
from jaxjoint.inference.mcmc.state import GradientQuery, TuningParameters
from jaxjoint.inference.target import EffectStack, Target
from jaxjoint.kernel.parameters import Theta
from jaxjoint.numerics.pytree import Array

_MAX_ENERGY_ERROR = 2.0
"""The absolute energy error from which a trajectory is integrated again with smaller steps."""
_REFINEMENT_FACTOR = 4
"""The factor by which each refinement multiplies the number of steps."""
_MAX_SHARED_LOOP_ROW_COUNT = 2**15
"""The padded count of subjects and uncompressed visits above which a separate value loop repays its compilation."""


class Refinement(NamedTuple):
    """The progress of integrating a trajectory with ever smaller steps, until its energy error is small.

    Regions of high curvature need the smaller steps. Detailed balance holds only if the reverse trajectory would select
    the same step size, so every larger step size is then tried backwards from the end, and must fail.

    Attributes:
        level: the number of reductions of the step size in the next trial. Vectorised chains share it.
        is_backward: whether the next trial starts from the end. Vectorised chains share it.
        selected_level: the level of the proposal, or -1 if none has been selected.
        is_reversible: whether every backward trial so far has failed.
        relative_gradient_count: the sum of `step_multiplier` over the trials that this chain has needed.
    """

    level: Int[Array, ""]
    is_backward: Bool[Array, ""] = np.False_
    selected_level: Int[Array, ""] = np.int64(-1)
    is_reversible: Bool[Array, ""] = np.True_
    relative_gradient_count: Float[Array, ""] = np.float64(0)

    @property
    def step_multiplier(self) -> Int[Array, ""]:
        """The factor by which the next trial multiplies the number of steps. It is 0 at level -1."""
        return (_REFINEMENT_FACTOR ** (self.level + 1)) // _REFINEMENT_FACTOR

    @property
    def is_finished(self) -> Bool[Array, ""]:
        """Whether no chain needs another trial."""
        return self.is_backward & ((self.level < 0) | ~reduce_any_chain(self.is_reversible))

    def record_trial(self, energy_error: Array, max_level: Array) -> tuple[Refinement, Bool[Array, ""]]:
        """Return the state after a trial with that `energy_error`, and whether the trial's end is the proposal."""
        conserves_energy = jnp.abs(energy_error) < _MAX_ENERGY_ERROR
        is_searching = (self.level >= 0) & (self.selected_level < 0)
        is_checking = self.is_backward & self.is_reversible & (self.level < self.selected_level)
        is_selected = is_searching & (conserves_energy | (self.level == max_level))
        selected_level = jnp.where(is_selected, self.level, self.selected_level)
        is_backward = ~reduce_any_chain(selected_level < 0)
        refinement = Refinement(
            level=jnp.where(is_backward, self.level - 1, self.level + 1),
            is_backward=is_backward,
            selected_level=selected_level,
            is_reversible=self.is_reversible & ~(is_checking & conserves_energy),
            relative_gradient_count=self.relative_gradient_count + self.step_multiplier * (is_searching | is_checking),
        )
        return refinement, is_selected


class Trajectory(NamedTuple):
    """The state of the integrator.

    Attributes:
        position: the preconditioned theta, followed by the flattened z if joint moves are compiled.
        momentum: the momentum, whose mass matrix is the identity.
        theta: the point of the last evaluation.
        evaluation: the last evaluation. Its `shared_log_density` includes the log Jacobian of the preconditioner.
        kick: theta at the last kick, stacked on the gradient there.
    """

    position: Array
    momentum: Array
    theta: Theta
    evaluation: DensityEvaluation
    kick: Float[Array, "2 parameter"]


def integrate_trajectory(
    target: Target,
    tuning: TuningParameters,
    query: GradientQuery,
    start: Trajectory,
    fixed_z: EffectStack,
    angle: Float[Array, ""],
    step_count: Int[Array, ""],
) -> Trajectory:
    """Take `step_count` rotate-kick-rotate steps, and evaluate the log density at the end.

    The dynamics under N(0, I) are a rotation, which is integrated exactly. Only the posterior's deviation from
    N(0, I) contributes to the kicks. If that deviation is small, a quarter turn gives an independent draw for one
    gradient evaluation. Scaling a kick by 2 sin(step_size / 2) makes a constant force exact too, so an error in the
    preconditioner's center causes no energy error.

    The final evaluation is one more step, of size 0, so that the kernel has one call site.

    Args:
        target: the whitened posterior.
        tuning: the preconditioner, the surrogate, and the mask that determines whether z moves along with theta.
        query: if it is active, the final evaluation includes the gradients.
        start: the initial position and momentum, and the stacks to overwrite.
        fixed_z: the whitened random effects, unless the position holds them.
        angle: the integration time.
        step_count: the number of steps. With 0, the entry factors are evaluated only for an active `query`.
    """
    preconditioner = tuning.preconditioner
    surrogate = tuning.surrogate
    parameter_count = len(start.theta)
    includes_z = tuning.joint_move_mask is not None
    half_step_size = angle / (2 * jnp.maximum(step_count, 1))
    move_mask = jnp.ones(())
    if tuning.joint_move_mask is not None:
        move_mask = jnp.where(np.arange(len(start.position)) < parameter_count, 1, tuning.joint_move_mask)
    masks = target.blocks.is_valid, *(chunks.is_observed for chunks in target.blocks.chunks)
    row_count = sum(mask.size for mask in masks if mask is not None)
    skip_entry = jnp.where(query.is_active, query.skip_entry, step_count == 0)

    def take_step(step_index: Array, trajectory: Trajectory) -> Trajectory:
        is_kick = step_index < step_count
        cos = 1 + (jnp.cos(half_step_size * is_kick) - 1) * move_mask
        sin = jnp.sin(half_step_size * is_kick) * move_mask

        def rotate_half_step(position: Array, momentum: Array) -> tuple[Array, Array]:
            return cos * position + sin * momentum, cos * momentum - sin * position

        position, momentum = rotate_half_step(trajectory.position, trajectory.momentum)
        x = position[:parameter_count]
        theta = preconditioner.to_theta(x, jnp)
        evaluation = evaluate_log_density(
            replace(target, blocks_per_shard=jnp.where(is_kick & surrogate.is_enabled, 0, target.blocks_per_shard)),
            theta,
            position[parameter_count:].reshape(fixed_z.shape) if includes_z else fixed_z,
            query.perturbation,
            skip_entry,
            with_gradient=is_kick | query.is_active,
            buffers=trajectory.evaluation.subject_terms,
            has_separate_value_loop=row_count > _MAX_SHARED_LOOP_ROW_COUNT,
        )
        gradient = evaluation.theta_gradient + surrogate.intercept + surrogate.slope @ theta
        # Adding x removes the gradient of log N(0, I), which the rotation accounts for.
        force = preconditioner.transform_gradient(x, gradient, jnp) + x
        if evaluation.subject_terms.z_gradient is not None:
            force = jnp.concatenate([force, evaluation.subject_terms.z_gradient.ravel()])
        position, momentum = rotate_half_step(position, momentum + jnp.where(is_kick, 2 * sin * force, 0))
        shared_log_density = evaluation.shared_log_density + preconditioner.compute_log_jacobian(x, jnp)
        return Trajectory(
            position=position,
            momentum=momentum,
            theta=theta,
            evaluation=evaluation._replace(shared_log_density=shared_log_density),
            kick=jnp.where(is_kick, jnp.stack([theta, gradient]), trajectory.kick),
        )

    return lax.fori_loop(np.int64(0), step_count + 1, take_step, start)
