"""Outlier detection with wide quantile fences. Classical statistics of the remaining values are robust."""

import numpy as np

from jaxjoint.numerics import collectives

_TAIL_FRACTION = 1 / 8
"""The breakdown point on each side."""
_FENCE_WIDTHS = 2.0
"""The distance from an outer octile to its fence, in inter-octile ranges. Normal data have fences at ±5.75 SDs."""


def find_inliers(values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that are finite and inside the fences, which all processes share.

    The octiles exclude values equal to the median, so a nearly constant column's other values can be inliers.
    """
    is_finite = np.isfinite(values)
    finite_values = values if is_finite.all() else values[is_finite]
    finite_count = collectives.all_reduce_sum(len(finite_values))
    if not finite_count:
        return is_finite
    median = collectives.compute_order_statistics(finite_values, np.array([finite_count // 2])).item()
    local_counts = [np.count_nonzero(finite_values < median), np.count_nonzero(finite_values == median)]
    below_count, median_count = collectives.all_reduce_sum(local_counts)
    nonmedian_count = finite_count - median_count
    if nonmedian_count < 4:
        return is_finite
    tail_count = max(int(nonmedian_count * _TAIL_FRACTION), 1)
    nonmedian_ranks = np.array([tail_count, nonmedian_count - 1 - tail_count])
    octile_ranks = nonmedian_ranks + median_count * (nonmedian_ranks >= below_count)
    low, high = collectives.compute_order_statistics(finite_values, octile_ranks)
    low = min(low, median)
    high = max(high, median)
    margin = _FENCE_WIDTHS * (high - low)
    return (low - margin <= values) & (values <= high + margin)
