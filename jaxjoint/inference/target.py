"""The arrays that compiled functions read, and the terms of theta that all subjects share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Float, Int

from jaxjoint.kernel import factors
from jaxjoint.kernel.factors import Block, Kernel, PrecomputedTerms
from jaxjoint.kernel.parameters import Theta
from jaxjoint.numerics.batched_cholesky import BatchedMatrix, BatchedVector
from jaxjoint.numerics.jit import jit
from jaxjoint.numerics.pytree import Array, pytree_dataclass, static_field

EffectStack = Float[Array, "block effect subject"]


@pytree_dataclass
class QuadraticApproximation:
    """Each subject's approximation of its non-conjugate terms by a quadratic in its random effects b.

    The quadratic is `b' (linear_term + cross_hessian' displacement) - b' curvature b / 2`, where `displacement` is
    that of the standardized parameters from `Target.reference_coordinates`.

    Attributes:
        gram: Z'Z of the homoscedastic Gaussian markers, which are treated exactly.
        curvature: the negative Hessian in b, which is positive semidefinite.
        linear_term: the coefficient of b at the reference coordinates.
        cross_hessian: the mixed derivative in the parameters and b, as float32. Its last rows are for the effects of
            the subject's group.
    """

    gram: BatchedMatrix
    curvature: BatchedMatrix
    linear_term: BatchedVector
    cross_hessian: Float[Array, "nonconjugate_parameter effect subject"]


class InterpolationWeights(NamedTuple):
    """The rule that interpolates between several quadratic approximations, which are stacked on a leading axis.

    The k-th approximation was fitted where `direction @ displacement` equals `knots[k]`. The knots are 1 apart.
    """

    direction: Float[Array, " value"]
    knots: Float[Array, " knot"]

    def compute_weights(self, displacement: Float[Array, " value"]) -> Float[Array, " knot"]:
        """Return the weight of each approximation at `displacement`, from normalized quadratic B-splines.

        Their compact support gives zero weight to a distant approximation, which could be very inaccurate here.
        """
        position = jnp.clip(self.direction @ displacement, self.knots[0], self.knots[-1])
        distances = jnp.abs(position - self.knots)
        weights = jnp.where(distances < 0.5, 0.75 - distances**2, jnp.maximum(1.5 - distances, 0) ** 2 / 2)
        return weights / weights.sum()


@pytree_dataclass
class Target:
    """Everything that a compiled function needs to evaluate the whitened posterior.

    Attributes:
        kernel: the model's structure, and the arrays that all subjects share.
        first_block: the number of leading blocks to skip, so that threads can each evaluate a range.
        blocks_per_shard: the number of blocks in use on each device, including any that are skipped.
        blocks: the subjects' data, as stacks.
        approximation: the subjects' quadratic approximations, as stacks.
        reference_coordinates: the standardized parameters at which `approximation` was fitted.
        nonconjugate_parameter_indices: the parameters on which the non-conjugate terms depend, except group effects.
        nonconjugate_effect_indices: the random effects on which the non-conjugate terms depend. They come last in z.
        mesh: the device mesh, or None for a single device.
        interpolation: the interpolation rule, if `approximation` holds one quadratic per knot.
    """

    kernel: Kernel
    first_block: Int[Array, ""]
    blocks_per_shard: Int[Array, ""]
    blocks: Block
    approximation: QuadraticApproximation
    reference_coordinates: Float[Array, " value"]
    nonconjugate_parameter_indices: tuple[int, ...] = static_field()
    nonconjugate_effect_indices: tuple[int, ...] = static_field()
    mesh: Mesh | None = static_field()
    interpolation: InterpolationWeights | None = None

    @property
    def dtype(self) -> Any:
        """The precision of the stacks, in which each subject's terms are computed. Sums are always float64."""
        return self.approximation.linear_term.dtype


class GlobalTerms(NamedTuple):
    """The terms that all subjects' log weights share at one theta.

    Attributes:
        kernel_terms: the constrained parameters, and what the kernel precomputes from them.
        precision: the prior precision matrix of the random effects.
        displacement: the standardized parameters minus the reference coordinates.
        log_prior: the log prior density of theta, which includes the log Jacobian.
        knot_weights: the weight of each quadratic approximation, if several are interpolated.
    """

    kernel_terms: PrecomputedTerms
    precision: Float[Array, "effect effect"]
    displacement: Float[Array, " value"]
    log_prior: Float[Array, ""]
    knot_weights: Float[Array, " knot"] | None = None


@jit
def compute_global_terms_from_kernel(kernel: Kernel, theta: Theta, reference_coordinates: Array) -> GlobalTerms:
    """Compute the global terms at `theta` without a `Target`, and therefore without `knot_weights`."""
    kernel_terms = factors.precompute_terms(kernel, theta)
    parameters = kernel_terms.parameters
    return GlobalTerms(
        kernel_terms=kernel_terms,
        precision=parameters.inverse_cholesky.T @ parameters.inverse_cholesky,
        displacement=parameters.standardized - reference_coordinates,
        log_prior=parameters.log_prior + parameters.log_jacobian,
    )


def compute_global_terms(target: Target, theta: Theta) -> GlobalTerms:
    """Compute the terms that depend on `theta` but not on any subject."""
    global_terms = compute_global_terms_from_kernel(target.kernel, theta, target.reference_coordinates)
    if target.interpolation is None:
        return global_terms
    return global_terms._replace(knot_weights=target.interpolation.compute_weights(global_terms.displacement))
