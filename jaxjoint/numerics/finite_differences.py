"""Second derivatives computed as finite differences of a compiled gradient."""

from typing import Any

import numpy as np


def list_difference_steps(step: float, *, is_nonsmooth: bool) -> list[float]:
    """Return the displacements at which `compute_finite_difference` needs the gradient.

    If `is_nonsmooth`, the gradient can be discontinuous, as at the kink of `abs(slope(k))`. A step across a
    discontinuity gives a very large difference, so both a forward and a backward step are taken.
    """
    return [step, -step] if is_nonsmooth else [step]


def compute_finite_difference(
    gradient_at_zero: Any, displaced_gradients: Any, step: Any, axis: int = 0, xp: Any = np
) -> Any:
    """Estimate the derivative of an array of gradient vectors by a one-sided difference.

    Args:
        gradient_at_zero: the gradients at a displacement of 0.
        displaced_gradients: the gradients at each of `list_difference_steps`. If there are two, the difference with
            the smaller L1 norm is returned for each gradient vector.
        step: the forward displacement.
        axis: the axis that indexes the components of a gradient vector.
        xp: the array namespace.
    """
    forward = (displaced_gradients[0] - gradient_at_zero) / step
    if len(displaced_gradients) == 1:
        return forward
    backward = (gradient_at_zero - displaced_gradients[1]) / step
    backward_norm = xp.abs(backward).sum(axis=axis, keepdims=True)
    forward_norm = xp.abs(forward).sum(axis=axis, keepdims=True)
    return xp.where(backward_norm < forward_norm, backward, forward)
