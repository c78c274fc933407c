"""Evaluation of NumPy code on batches of rows, whose intermediate arrays fit in the CPU cache, in several threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

BATCH_SIZE = 2**15
_MAX_THREAD_COUNT = 8
"""Each thread holds the GIL between NumPy calls, which limits the number that can run at once."""


def count_available_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def split_rows(row_count: int, batch_size: int | None = None) -> list[slice]:
    """Return consecutive slices that cover `row_count` rows, each of `batch_size` rows, by default `BATCH_SIZE`."""
    batch_size = batch_size or BATCH_SIZE
    return [slice(start, start + batch_size) for start in range(0, row_count, batch_size)]


def run_batches[Batch](function: Callable[[Batch], None], batches: Sequence[Batch]) -> None:
    """Call `function` on each of `batches` in threads, and raise the error of the first batch that fails.

    The calls must write to disjoint memory, and must not use collective operations.
    """
    thread_count = min(len(batches), count_available_cores(), _MAX_THREAD_COUNT)
    if thread_count <= 1:
        for batch in batches:
            function(batch)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(function, batches))


def map_rows(function: Callable[..., np.ndarray], *columns: Any) -> np.ndarray:
    """Return `function(*columns)`, evaluated in batches. Each row of the result must depend only on that row."""
    row_count = len(columns[0])
    if row_count <= BATCH_SIZE:
        return function(*columns)
    first_row = function(*(values[:1] for values in columns))
    result = np.empty((row_count, *first_row.shape[1:]), first_row.dtype)

    def evaluate_batch(batch: slice) -> None:
        result[batch] = function(*(values[batch] for values in columns))

    run_batches(evaluate_batch, split_rows(row_count))
    return result
