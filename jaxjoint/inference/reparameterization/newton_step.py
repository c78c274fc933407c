"""One damped Newton step for each subject's quadratic approximation, as a function of stacks for `map_stacks`.

Inside a step, the subject axes come first, so that the last two axes hold each subject's small matrices.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjoint.inference.target import EffectStack, QuadraticApproximation
from jaxjoint.numerics.pytree import Array, pytree_dataclass, static_field

SIGMA_POINT_RADIUS = 3**0.5  # With this radius, the average is exact up to the fourth moment on each axis.
_MAX_PRECISION_GROWTH = 1e4  # The largest factor by which one iteration can multiply a precision.

SubjectStack = Float[Array, "block subject"]


class Displacement(NamedTuple):
    """A change in the standardized parameters, arranged as the rows of the cross Hessian.

    Attributes:
        parameters: the change in each non-conjugate parameter.
        group_effects: for each grouping factor, the change in its effects, shaped (effect, level).
    """

    parameters: Float[Array, " nonconjugate_parameter"]
    group_effects: tuple[Float[Array, "_ _"], ...]

    def compute_linear_term_shift(self, cross_hessian: Any, group_indices: tuple[Any, ...]) -> EffectStack:
        """Return the change in the linear term, given the stacks of the cross Hessian and of each subject's groups."""
        row_count = len(self.parameters)
        shift = (self.parameters[:, None, None] * cross_hessian[:, :row_count]).sum(axis=1)
        for effects, group_index in zip(self.group_effects, group_indices, strict=True):
            for level_effects in effects:
                shift = shift + level_effects[group_index][:, None] * cross_hessian[:, row_count]
                row_count += 1
        return shift


@pytree_dataclass
class NewtonSettings:
    """The inputs of a step that all subjects share.

    Attributes:
        effect_indices: the non-conjugate effects.
        effect_scales: the scale of each of those, which limits its change in one step.
        point_weights: the weight of each sigma point.
        displacement: the change in the parameters since the approximation was fitted.
        tolerance: the size of a step, in SDs of the approximate posterior, above which a subject is unconverged.
        updates_all: whether converged subjects are also updated.
    """

    effect_indices: tuple[int, ...] = static_field()
    effect_scales: Float[Array, " nonconjugate_effect"]
    point_weights: Float[Array, " point"]
    displacement: Displacement
    tolerance: Float[Array, ""]
    updates_all: Bool[Array, ""]


class DampingState(NamedTuple):
    """Each subject's number of step halvings, and the trace of the last undamped change in its precision."""

    halving_count: SubjectStack
    precision_change: SubjectStack


class NewtonStacks(NamedTuple):
    """The stacks that a step reads. `b` and the `gradient` of the non-conjugate terms have one per sigma point."""

    is_valid: Bool[Array, "block subject"]
    group_indices: tuple[Int[Array, "block subject"], ...]
    approximation: QuadraticApproximation
    damping: DampingState
    b: list[EffectStack]
    gradient: list[Any]


def update_approximation(xp: Any, settings: NewtonSettings, stacks: NewtonStacks) -> tuple[Any, tuple[Any, ...]]:
    """Take one step.

    Returns:
        The number of unconverged subjects, and the new curvature, linear term and `DampingState`.
    """
    approximation = stacks.approximation
    indices = np.array(settings.effect_indices)

    def select_effects(stack: Any) -> Any:
        return xp.moveaxis(stack[:, indices], -1, 1)

    shift = settings.displacement.compute_linear_term_shift(approximation.cross_hessian, stacks.group_indices)
    linear_term = approximation.linear_term + shift
    new_curvature, new_linear_term, step_size, precision_change = _compute_newton_step(
        xp,
        settings,
        b=xp.stack([select_effects(stack) for stack in stacks.b], -1),
        gradient=xp.stack([select_effects(stack) for stack in stacks.gradient], -1),
        curvature=select_effects(approximation.curvature)[..., indices],
        linear_term=select_effects(linear_term),
        damping=xp.exp2(-stacks.damping.halving_count),
    )
    is_unconverged = stacks.is_valid & (step_size > settings.tolerance)
    is_updated = is_unconverged | (stacks.is_valid & settings.updates_all)
    # Near a steep boundary, such as a detection limit, the sigma points of a wide approximation cross it and those
    # of a narrow one do not, so the precision oscillates. Halve the subject's step whenever that happens.
    is_oscillating = is_updated & (precision_change * stacks.damping.precision_change < -0.05)
    damping = DampingState(
        halving_count=stacks.damping.halving_count + is_oscillating,
        precision_change=xp.where(is_updated, precision_change, stacks.damping.precision_change),
    )

    effect_count = linear_term.shape[1]
    is_nonconjugate = np.isin(np.arange(effect_count), indices)[:, None]
    source = (np.arange(effect_count)[:, None] == indices).argmax(axis=1)
    is_replaced = is_nonconjugate & is_updated[:, None]
    new_curvature = xp.moveaxis(new_curvature[..., source, :][..., source], 1, -1)
    curvature = xp.where(is_replaced[:, None] & is_nonconjugate[:, None], new_curvature, approximation.curvature)
    linear_term = xp.where(is_replaced, xp.moveaxis(new_linear_term[..., source], 1, -1), linear_term)
    return is_unconverged.sum(), (curvature, linear_term, damping)


def _multiply_matrices(left: Any, right: Any) -> Any:
    """Return `left @ right`. XLA's batched product is slow for tiny matrices, and NumPy's broadcast sum is."""
    if isinstance(left, np.ndarray):
        return left @ right
    return sum(left[..., :, k, None] * right[..., None, k, :] for k in range(left.shape[-1]))


def _multiply_vectors(matrices: Any, vectors: Any) -> Any:
    return _multiply_matrices(matrices, vectors[..., None])[..., 0]


def _compute_central_differences(values: Any) -> Any:
    """Estimate the derivative along each axis of z, from `values` whose last axis indexes the sigma points."""
    axis_count = values.shape[-1] // 2
    return (values[..., 1 : 1 + axis_count] - values[..., 1 + axis_count :]) / (2 * SIGMA_POINT_RADIUS)


def _compute_newton_step(
    xp: Any, settings: NewtonSettings, b: Any, gradient: Any, curvature: Any, linear_term: Any, damping: Any
) -> tuple[Any, ...]:
    """Compute one damped Newton step for each subject's quadratic. Only non-conjugate effects are included.

    Args:
        xp: the array namespace.
        settings: the scales of the effects and the weights of the sigma points.
        b: the random effects at the sigma points, shaped (..., effect, point).
        gradient: the gradient of the non-conjugate terms at `b`, with the same shape.
        curvature: the current curvature, shaped (..., effect, effect).
        linear_term: the current linear term, shaped (..., effect).
        damping: each subject's multiplier of the step.

    Returns:
        The new curvature; the new linear term; the size of the step in SDs of the approximate posterior, which is
        infinite if `effect_scales` limited it; and the trace of the undamped change in the precision of z.
    """
    jacobian = _compute_central_differences(b)  # This is db/dz.
    z_curvature = -_multiply_matrices(jacobian.mT, _compute_central_differences(gradient))

    # A subject with a non-finite value or a singular Jacobian is given harmless inputs, and a step of zero.
    is_usable = xp.isfinite(z_curvature).all(axis=(-2, -1)) & xp.isfinite(gradient).all(axis=(-2, -1))
    is_usable &= (xp.linalg.diagonal(jacobian) != 0).all(axis=-1)
    matrix_mask = is_usable[..., None, None]
    identity = np.eye(jacobian.shape[-1])
    central_b = xp.where(is_usable[..., None], b[..., 0], 0)
    mean_gradient = _multiply_vectors(xp.where(matrix_mask, gradient, 0), settings.point_weights)
    jacobian = xp.where(matrix_mask, jacobian, identity)
    z_curvature = xp.where(matrix_mask, z_curvature, 0)

    # Project the curvature to be positive semidefinite, and limit its largest eigenvalue.
    eigenvalues, eigenvectors = xp.linalg.eigh((z_curvature + z_curvature.mT) / 2)
    shrinkage = 1 / xp.maximum(eigenvalues[..., -1:] / _MAX_PRECISION_GROWTH, 1)
    z_curvature_factor = eigenvectors * xp.sqrt(xp.maximum(eigenvalues, 0) * shrinkage)[..., None, :]
    previous_z_curvature = _multiply_matrices(_multiply_matrices(jacobian.mT, curvature), jacobian)
    precision_change = _multiply_matrices(z_curvature_factor, z_curvature_factor.mT) - previous_z_curvature
    predicted_gradient = linear_term - _multiply_vectors(curvature, central_b)
    gradient_residual = (mean_gradient - predicted_gradient) * shrinkage

    # A full step can overshoot where the terms are far from quadratic, so take a fraction of it. Also let no effect
    # change by more than its scale, beyond which an exponential could overflow.
    z_gradient_norm = xp.linalg.norm(_multiply_vectors(jacobian.mT, mean_gradient), axis=-1)
    nonlinearity = xp.minimum(xp.maximum(eigenvalues[..., -1], z_gradient_norm / 4), 1)
    step_fraction = damping * is_usable / (1 + nonlinearity / 2)
    z_precision = identity * (1 + 1e-9) + step_fraction[..., None, None] * precision_change
    z_residual = _multiply_vectors(jacobian.mT, step_fraction[..., None] * gradient_residual)
    z_step = xp.linalg.solve(z_precision, z_residual[..., None])[..., 0]
    max_scaled_step = xp.max(xp.abs(_multiply_vectors(jacobian, z_step)) / settings.effect_scales, axis=-1)

    curvature_factor = xp.linalg.solve(jacobian.mT, z_curvature_factor)
    curvature_change = _multiply_matrices(curvature_factor, curvature_factor.mT) - curvature
    new_curvature = curvature + step_fraction[..., None, None] * curvature_change
    gradient_update = (step_fraction / xp.maximum(max_scaled_step, 1))[..., None] * gradient_residual
    new_linear_term = _multiply_vectors(new_curvature, central_b) + predicted_gradient + gradient_update
    relative_sd_change = step_fraction * xp.abs(precision_change).max(axis=(-2, -1)) / 2
    step_size = xp.maximum(xp.linalg.norm(z_step, axis=-1), relative_sd_change)
    step_size = xp.where(max_scaled_step > 1, np.inf, step_size)
    return new_curvature, new_linear_term, step_size, xp.linalg.trace(precision_change)
