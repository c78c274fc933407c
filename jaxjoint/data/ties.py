"""Tie correction, which gives one value to times that differ only by floating-point round-off."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxjoint.numerics.row_batches import map_rows

DOUBLE_TOLERANCE = 1e-12
"""The error of a difference such as 64.4 - 62.4, relative to the larger of the time and 1."""
SINGLE_TOLERANCE = 2.0**-23
"""The relative error of a time that was stored in single precision."""
_DECIMAL_PLACES = 6
_SINGLE_AGE_ERROR = 2.0**-17  # The single-precision error of a difference of two numbers below 128.


def compute_tolerance(times: ArrayLike, relative_tolerance: float = DOUBLE_TOLERANCE) -> np.ndarray:
    """Return the largest difference from each of `times` that counts as round-off."""
    return np.maximum(relative_tolerance * np.abs(times), DOUBLE_TOLERANCE)


def tie_times(
    times: np.ndarray, reference_times: ArrayLike, relative_tolerance: float = SINGLE_TOLERANCE
) -> np.ndarray:
    """Replace each of `times` by the corresponding reference time, if that is finite and within round-off of it."""
    with np.errstate(invalid="ignore"):
        is_tied = np.isfinite(reference_times) & (
            np.abs(times - reference_times) <= compute_tolerance(reference_times, relative_tolerance)
        )
    return np.where(is_tied, reference_times, times)


def round_times(times: np.ndarray) -> np.ndarray:
    """Round the `times` that are within round-off of a short decimal, such as a user's knot or threshold."""

    def round_batch(batch_times: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            rounded = np.round(batch_times, _DECIMAL_PLACES) + 0.0  # The addition converts -0.0 to 0.0.
            return tie_times(batch_times, rounded, DOUBLE_TOLERANCE)

    return map_rows(round_batch, np.ravel(times)).reshape(np.shape(times))


def round_single_precision(times: np.ndarray) -> np.ndarray:
    """Round `times` to three decimal places where single-precision error explains the difference.

    The tolerance allows for times that were computed as differences of ages. No nonzero time is rounded to 0.
    """
    rounded = np.round(times, 3)
    with np.errstate(invalid="ignore"):
        return np.where((np.abs(times - rounded) <= _SINGLE_AGE_ERROR) & (rounded != 0), rounded, times)


def merge_times(times: np.ndarray) -> np.ndarray:
    """Assign one value to each cluster of `times` that differ only by round-off. No positive time becomes 0."""
    rounded = round_times(times)
    rounded = np.where(rounded == 0, times, rounded)
    distinct_times = np.unique(rounded)
    later_times = distinct_times[1:]
    with np.errstate(invalid="ignore"):
        is_tied = np.diff(distinct_times) < np.minimum(compute_tolerance(later_times), 1e-6 * np.abs(later_times))
    if not is_tied.any():
        return rounded
    cluster_starts = distinct_times[np.r_[True, ~is_tied]]
    is_merged = pd.Index(rounded.ravel()).isin(later_times[is_tied]).reshape(times.shape)
    rounded[is_merged] = cluster_starts[np.searchsorted(cluster_starts, rounded[is_merged]) - 1]
    return rounded
