"""The pytrees that hold a chain's state, its tuning parameters, and the record of an iteration."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjoint.inference.log_density import EffectPerturbation
from jaxjoint.inference.mcmc.preconditioner import Preconditioner
from jaxjoint.inference.target import EffectStack
from jaxjoint.kernel.parameters import Theta
from jaxjoint.numerics.pytree import Array

CHUNK_ITERATION_COUNT = 25
"""The number of iterations whose random numbers are drawn together. It is also the maximum per compiled call."""


class RunningMoments(NamedTuple):
    """Welford's running moments of each subject's random effects, and its number of accepted proposals.

    They are kept instead of the draws, so that memory does not grow with the length of the chain.
    """

    mean: EffectStack
    sum_squared_deviations: EffectStack
    acceptance_count: Float[Array, "block subject"]


class ChainState(NamedTuple):
    """The state of one chain.

    Attributes:
        position: the preconditioned parameters x, which `Preconditioner.to_theta` maps to theta.
        z: the whitened random effects.
        log_weight: each subject's log weight at this theta and z.
        b: the random effects that z maps to.
        shared_log_density: the terms of the log density of x that do not depend on z.
        values: the constrained parameters that are reported.
        running_moments: the moments of the random effects since the last restart.
        draw_count: the number of draws in `running_moments`.
    """

    position: Theta
    z: EffectStack
    log_weight: Float[Array, "block subject"]
    b: EffectStack
    shared_log_density: Float[Array, ""]
    values: Theta
    running_moments: RunningMoments
    draw_count: Float[Array, ""]


class LikelihoodSurrogate(NamedTuple):
    """A quadratic approximation of the log likelihood of theta, whose gradient is `intercept + slope @ theta`.

    HMC is exact under any deterministic force, so its kicks can use this and read no data. Both arrays are 0 unless
    `is_enabled`.
    """

    is_enabled: Bool[Array, ""]
    intercept: Theta
    slope: Float[Array, "parameter parameter"]


class TuningParameters(NamedTuple):
    """The parameters of the transitions that are adapted during warm-up.

    Attributes:
        preconditioner: the map from HMC's position to theta.
        surrogate: replaces the likelihood in HMC's kicks, if it is enabled.
        joint_move_mask: 1 if HMC moves z along with theta, and 0 if not. If None, joint moves are not compiled.
        local_proposal_probability: each subject's probability of a local Metropolis proposal.
    """

    preconditioner: Preconditioner
    surrogate: LikelihoodSurrogate
    joint_move_mask: Float[Array, ""] | None
    local_proposal_probability: Float[Array, "block subject"]


class ChunkSchedule(NamedTuple):
    """The trajectory lengths of a chunk's iterations. All chains share them, so that they can be vectorised.

    Attributes:
        start: the index of the first iteration to run.
        stop: the index after that of the last iteration to run.
        angle: the integration time of each trajectory, in radians.
        step_count: the number of integrator steps of each trajectory, before any refinement.
        max_refinement_count: the maximum number of times that a trajectory is integrated again with smaller steps.
    """

    start: Int[Array, ""]
    stop: Int[Array, ""]
    angle: Float[Array, " iteration"]
    step_count: Int[Array, " iteration"]
    max_refinement_count: Int[Array, ""]


class GradientQuery(NamedTuple):
    """A request to evaluate the log density and its gradient at a chain's state, instead of advancing the chain.

    Attributes:
        is_active: whether to do so.
        skip_entry: as in `evaluate_log_density`.
        perturbation: as in `evaluate_log_density`. Unless `is_active`, it must be None or have no effect.
    """

    is_active: Bool[Array, ""]
    skip_entry: Bool[Array, ""]
    perturbation: EffectPerturbation | None


class IterationRecord(NamedTuple):
    """The output of an iteration. In a record of several, each array has the leading axes (chain, iteration).

    Attributes:
        theta: the draw, in unconstrained coordinates.
        values: the same draw, as the constrained parameters that are reported.
        acceptance_probability: the acceptance probability of the HMC proposal.
        divergent: whether the trajectory diverged.
        relative_gradient_count: the number of gradient evaluations, relative to that without refinement.
        trajectory_theta: theta at the last kick of the trajectory, if it was accepted.
        trajectory_gradient: the gradient that was used at `trajectory_theta`, or NaN if the trajectory was rejected.
    """

    theta: Theta
    values: Theta
    acceptance_probability: Float[Array, ""]
    divergent: Bool[Array, ""]
    relative_gradient_count: Float[Array, ""]
    trajectory_theta: Theta
    trajectory_gradient: Theta


def concatenate_records(records: Sequence[IterationRecord]) -> IterationRecord:
    """Concatenate `records`, whose arrays are shaped (chain, iteration, ...), along the iteration axis."""
    return IterationRecord(*(np.concatenate(arrays, axis=1) for arrays in zip(*records, strict=True)))
