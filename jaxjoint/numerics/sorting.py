"""Sorting by several keys, and runs of equal values."""

from collections.abc import Iterable

import numpy as np


def equals_previous(values: np.ndarray) -> np.ndarray:
    """Return whether each of `values[1:]` equals the element before it."""
    return values[1:] == values[:-1]


def is_run_start(values: np.ndarray) -> np.ndarray:
    """Return a mask of the first element of each run of equal `values`."""
    is_start = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start


def argsort_lexicographic(keys: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    """Return the stable sort order by `keys`, most significant first: `np.lexsort` of the reversed keys.

    Each key sorts only the rows that the earlier keys leave tied, and only if they are out of order. Keys are consumed
    until no tie remains. NaN is sorted as infinity. Integer keys times `row_count` must not overflow 64 bits.
    """
    order = np.arange(row_count)
    positions: np.ndarray | slice = slice(None)  # The positions in `order` that may still be tied.
    is_tied = np.ones(row_count, bool)[1:]  # Whether each of them is tied with the next.
    is_identity = True
    for key in keys:
        values = key[positions if is_identity else order[positions]]
        if (is_tied & ~(values[:-1] <= values[1:])).any():
            values = np.fmin(values, np.inf) if values.dtype.kind == "f" else values
            permutation = _argsort_within_groups(values, np.r_[0, np.cumsum(~is_tied)])
            order[positions] = order[positions][permutation]
            values = values[permutation]
            is_identity = False
        is_tied &= equals_previous(values)
        if not is_tied.any():
            break
        if 4 * np.count_nonzero(is_tied) < len(is_tied):
            remaining = np.flatnonzero(np.r_[is_tied, False] | np.r_[False, is_tied])
            positions = remaining if isinstance(positions, slice) else positions[remaining]
            is_tied = is_tied[remaining[:-1]]
    return order


def _argsort_within_groups(values: np.ndarray, group_index: np.ndarray) -> np.ndarray:
    """Return `np.lexsort([values, group_index])` for an ascending `group_index`."""
    row_count = len(values)
    if values.dtype.kind == "i" and group_index[-1] == 0:  # Unique keys allow NumPy's vectorised, unstable sort.
        return np.sort(values.astype(np.int64) * row_count + np.arange(row_count)) % row_count
    keys = np.empty(row_count, complex)  # NumPy sorts these by real part, and then by imaginary part.
    keys.real = group_index
    keys.imag = values
    return np.argsort(keys, kind="stable")
