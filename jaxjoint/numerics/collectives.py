"""Collective operations on a cohort that may be partitioned among processes. In one process they are plain NumPy.

Every process must make the same calls in the same order, so no call may be conditional on process-local data.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.errors import DataError, ModelError
from jaxjoint.numerics.row_batches import split_rows


@dataclass
class ProcessGroup:
    """The processes among which a cohort is partitioned.

    Attributes:
        rank: the index of this process.
        size: the number of processes.
        all_gather_bytes: sends this process's message, and returns every process's message in rank order.
        has_failed: whether this process has received another process's error.
    """

    rank: int = 0
    size: int = 1
    all_gather_bytes: Callable[[bytes], list[bytes]] = lambda message: [message]
    has_failed: bool = False


_ACTIVE_GROUP: ContextVar[ProcessGroup | None] = ContextVar("team", default=None)


def get_process_group() -> ProcessGroup:
    """Return the active process group, which by default contains only this process."""
    return _ACTIVE_GROUP.get() or ProcessGroup()


@contextmanager
def use_process_group(group: ProcessGroup) -> Iterator[None]:
    """Run collective operations over `group`. An input error in one process is raised in all of them."""
    token = _ACTIVE_GROUP.set(group)
    try:
        yield
        all_gather(None)
    except (DataError, ModelError) as error:
        if group.size > 1 and not group.has_failed:
            group.all_gather_bytes(json.dumps({"error": str(error)}).encode())
        raise
    finally:
        _ACTIVE_GROUP.reset(token)


def all_gather(value: Any) -> list[Any]:
    """Return every process's `value` in rank order. Between processes values are JSON, so arrays become lists.

    Raises:
        DataError: if another process has sent an error instead of a value.
    """
    group = get_process_group()
    if group.size == 1:
        return [value]
    local_message = json.dumps({"value": value}, default=lambda array: array.tolist())
    messages = [json.loads(encoded) for encoded in group.all_gather_bytes(local_message.encode())]
    for rank, message in enumerate(messages):
        if "error" in message:
            group.has_failed = True
            raise DataError(f"In process {rank}: {message['error']}")
    return [message["value"] for message in messages]


@contextmanager
def raise_on_majority() -> Iterator[None]:
    """Suppress the `DataError` of a heuristic check of local rows, unless more than half of the processes raise one."""
    try:
        yield
    except DataError:
        if 2 * sum(all_gather(True)) > get_process_group().size:
            raise
    else:
        all_gather(False)


def all_reduce_sum(value: Any) -> Any:
    """Return the elementwise sum of a scalar or array over all processes."""
    return np.sum(all_gather(value), axis=0).reshape(np.shape(value))[()]


def all_reduce_max(value: Any) -> Any:
    """Return the elementwise maximum of a scalar or array over all processes."""
    return np.max(all_gather(value), axis=0)


def all_reduce_min(value: Any) -> Any:
    """Return the elementwise minimum of a scalar or array over all processes."""
    return np.min(all_gather(value), axis=0)


def all_reduce_any(mask: Any) -> bool:
    """Return whether any element of `mask` is true in any process."""
    return any(all_gather(bool(np.any(mask))))


def all_reduce_mean(values: np.ndarray) -> Any:
    """Return the mean over the last axis of `values`, which is partitioned among the processes."""
    return all_reduce_sum(values.sum(axis=-1)) / all_reduce_sum(values.shape[-1])


def all_reduce_sd(values: np.ndarray) -> float:
    """Return the standard deviation, with `ddof=0`, of all processes' `values`."""
    mean = all_reduce_mean(values)
    sum_of_squares = sum(np.sum((values[batch] - mean) ** 2) for batch in split_rows(len(values)))
    return float(np.sqrt(all_reduce_sum(float(sum_of_squares)) / all_reduce_sum(len(values))))


def all_reduce_min_max(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and the maximum of all processes' `values`."""
    minimum = float(all_reduce_min(values.min(initial=np.inf)))
    maximum = float(all_reduce_max(values.max(initial=-np.inf)))
    return minimum, maximum


def has_distinct_values(values: np.ndarray) -> bool:
    """Return whether all processes' `values` together contain at least two different values."""
    minimum, maximum = all_reduce_min_max(values)
    return minimum < maximum


def _flip_negative_bits(bits: np.ndarray) -> np.ndarray:
    """Map float64 bit patterns, viewed as int64, to integers that sort like the floats. The map is its own inverse."""
    return np.where(bits < 0, bits ^ (2**63 - 1), bits)


def _to_ordered_integers(values: np.ndarray) -> np.ndarray:
    return _flip_negative_bits((values + 0.0).view(np.int64))  # Adding 0.0 converts -0.0 to 0.0.


def compute_order_statistics(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return the elements at the zero-based `ranks` of all processes' `values`, sorted in ascending order.

    With several processes the elements are found by bisection on the range, so counts are exchanged instead of data.
    """
    if get_process_group().size == 1:
        if ranks.size > 2:
            return np.sort(values)[ranks]
        ordered = values.copy()
        start = 0
        for rank in np.unique(ranks):  # NumPy vectorises a partition at one rank, but not at several.
            ordered[start:].partition(rank - start)
            start = rank + 1
        return ordered[ranks]
    values = np.sort(values)
    local_keys = _to_ordered_integers(values)
    min_key, max_key = _to_ordered_integers(np.array(all_reduce_min_max(values)))
    low = np.full(np.shape(ranks), min_key)
    high = np.full(np.shape(ranks), max_key)
    while (low < high).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)  # This form of the midpoint cannot overflow.
        is_upper_bound = all_reduce_sum(np.searchsorted(local_keys, middle, "right")) > ranks
        low = np.where(is_upper_bound, low, middle + 1)
        high = np.where(is_upper_bound, middle, high)
    return _flip_negative_bits(low).view(float)


def compute_quantiles(values: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return quantiles of all processes' `values` by linear interpolation, the default method in NumPy and R."""
    fractional_ranks = probabilities * (all_reduce_sum(len(values)) - 1)
    adjacent_ranks = np.array([np.floor(fractional_ranks), np.ceil(fractional_ranks)], int)
    lower, upper = compute_order_statistics(values, adjacent_ranks)
    return lower + (upper - lower) * (fractional_ranks % 1)


def unify_categories(values: Any) -> pd.Categorical:
    """Convert `values` to a categorical whose categories are those that occur in any process.

    The categories keep their declared order if all processes declare the same ones, and otherwise are sorted.

    Raises:
        DataError: if the column is ordered in any process, and the processes declare it differently.
    """
    categorical = pd.Categorical(values)
    observed = categorical.remove_unused_categories()
    if get_process_group().size == 1:
        return observed
    gathered = all_gather([categorical.categories.tolist(), observed.categories.tolist(), categorical.ordered])
    declared_by_rank, observed_by_rank, is_ordered_by_rank = zip(*gathered, strict=True)
    observed_levels = set().union(*observed_by_rank)
    declarations_match = declared_by_rank.count(declared_by_rank[0]) == len(declared_by_rank)
    if any(is_ordered_by_rank) and not (declarations_match and all(is_ordered_by_rank)):
        raise DataError(f"The processes give an ordered column different categories, such as {declared_by_rank[0]}.")
    if declarations_match:
        levels = declared_by_rank[0]
    else:
        levels = sorted(observed_levels, key=lambda level: (isinstance(level, str), level))
    return categorical.set_categories([level for level in levels if level in observed_levels])


def get_local_rng(rng: np.random.Generator) -> np.random.Generator:
    """Spawn an independent generator for this process from `rng`, which must be identical in all processes."""
    group = get_process_group()
    return rng.spawn(group.size)[group.rank]
