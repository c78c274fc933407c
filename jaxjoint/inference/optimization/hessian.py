"""The Hessian of an objective, by finite differences of its gradient."""

from collections.abc import Callable

import numpy as np

from jaxjoint.backend.threads import map_in_threads
from jaxjoint.inference.optimization.objective import Objective
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.reparameterization.quadratic_approximation import build_indicator_matrix
from jaxjoint.numerics.finite_differences import compute_finite_difference, list_difference_steps

_MAX_SD = 5.0
"""The largest SD of any direction of theta after clipping. It is about the SD of the priors."""
_LONG_STEP_SIZE = 0.3
"""The step, in SDs, of central differences that span kinks."""


def estimate_covariance_factor(
    objective: Objective,
    theta: np.ndarray,
    covariance_factor: np.ndarray,
    problem: Problem,
    *,
    across_kinks: bool = False,
) -> tuple[np.ndarray, bool]:
    """Estimate a factor L such that `L @ L.T` is the inverse of the negative Hessian of `objective` at `theta`.

    Args:
        objective: the log density and its gradient.
        theta: the point at which the Hessian is estimated.
        covariance_factor: an initial estimate of L, which sets the directions and scales of the differences.
        problem: gives the devices, the indices of the group effects, and whether the gradient can be discontinuous.
        across_kinks: whether to use long central differences. An integral over many kinks is smooth, and the kinks
            contribute to its curvature. Only long steps measure that contribution, and they need a
            `covariance_factor` that is already nearly correct.

    Returns:
        L, computed from the absolute eigenvalues, and whether the negative Hessian is positive definite. If the
        Hessian is not finite, the result is `(covariance_factor, False)`.
    """
    step_size = 1e-6 if problem.is_nonsmooth else 1e-4  # So short a step rarely crosses two kinks.
    _, gradient = objective(theta)

    def compute_product(direction: np.ndarray) -> np.ndarray:
        """Return the product of the negative Hessian and `direction`."""
        if across_kinks:
            _, backward_gradient = objective(theta - _LONG_STEP_SIZE * direction)
            _, forward_gradient = objective(theta + _LONG_STEP_SIZE * direction)
            return (backward_gradient - forward_gradient) / (2 * _LONG_STEP_SIZE)
        offsets = list_difference_steps(step_size, is_nonsmooth=problem.is_nonsmooth)
        displaced_gradients = [objective(theta + offset * direction)[1] for offset in offsets]
        return -compute_finite_difference(gradient, displaced_gradients, step_size)

    def compute_products(directions: np.ndarray) -> np.ndarray:
        return np.array(map_in_threads(compute_product, directions, problem.layout.devices))

    groupings = problem.design.layout.groupings
    if groupings:
        largest_grouping = max(groupings, key=lambda grouping: len(grouping.value_indices))
        group_effect_indices = np.array(largest_grouping.value_indices_by_effect)
        precision = _compute_grouped_precision(compute_products, covariance_factor, group_effect_indices)
        whitened_precision = covariance_factor.T @ precision @ covariance_factor
    else:
        whitened_precision = compute_products(covariance_factor.T) @ covariance_factor
    if not np.isfinite(whitened_precision).all():
        return covariance_factor, False
    eigenvalues, eigenvectors = np.linalg.eigh((whitened_precision + whitened_precision.T) / 2)
    updated_factor = covariance_factor @ eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), 1e-10))
    return updated_factor, bool(eigenvalues[0] > 1e-10)


def _compute_grouped_precision(
    compute_products: Callable[[np.ndarray], np.ndarray],
    covariance_factor: np.ndarray,
    group_effect_indices: np.ndarray,
) -> np.ndarray:
    """Return the negative Hessian, using one Hessian-vector product per group effect for all groups at once.

    This is valid because no term of the objective depends on two levels of one grouping factor.

    Args:
        compute_products: multiplies each row of its argument by the negative Hessian.
        covariance_factor: an approximate factor of the covariance, which scales the directions.
        group_effect_indices: indices into theta, shaped (effect, group).
    """
    parameter_count = len(covariance_factor)
    inverse_factor = np.linalg.inv(covariance_factor)
    other_indices = np.setdiff1d(np.arange(parameter_count), group_effect_indices)
    inverse_conditional_sd = np.linalg.norm(inverse_factor, axis=0)
    # This is a factor of the precision of the other parameters, given the group effects.
    precision_factor = np.linalg.qr(inverse_factor[:, other_indices]).R
    other_directions = np.linalg.inv(precision_factor).T @ np.eye(parameter_count)[other_indices]
    group_directions = build_indicator_matrix(group_effect_indices.tolist(), parameter_count) / inverse_conditional_sd
    products = compute_products(np.vstack([other_directions, group_directions]))

    precision = np.zeros((parameter_count, parameter_count))
    precision[other_indices] = precision_factor.T @ products[: len(other_indices)]
    flat_group_indices = group_effect_indices.ravel()
    precision[np.ix_(flat_group_indices, other_indices)] = precision[np.ix_(other_indices, flat_group_indices)].T
    for indices, product in zip(group_effect_indices, products[len(other_indices) :], strict=True):
        precision[indices, group_effect_indices] = product[group_effect_indices] * inverse_conditional_sd[indices]
    return precision


def clip_covariance_factor(covariance_factor: np.ndarray) -> np.ndarray:
    """Return a factor whose columns are the principal directions of the covariance, with SDs of at most `_MAX_SD`.

    The largest entry of each column is made positive, because rounding errors could otherwise flip its sign.
    """
    directions, sd, _ = np.linalg.svd(covariance_factor)
    largest_entries = np.take_along_axis(directions, np.abs(directions).argmax(axis=0)[None], 0)
    return directions * np.sign(largest_entries) * np.minimum(sd, _MAX_SD)
