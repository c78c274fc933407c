"""The lexicographic sort, against `np.lexsort`."""

import numpy as np
import pytest

from jaxjoint.numerics.sorting import argsort_lexicographic


@pytest.mark.parametrize("row_count", [0, 1, 2, 9, 500])
@pytest.mark.parametrize("level_count", [1, 3, 30, 2000])
def test_order_equals_lexsort(row_count, level_count):
    rng = np.random.default_rng(0)
    for _ in range(10):
        levels = np.r_[np.nan, -np.inf, -0.0, 0.0, rng.normal(size=level_count)]
        keys = [rng.integers(-1, level_count, row_count), *rng.choice(levels, (3, row_count))]
        keys = [keys[index] for index in rng.permutation(4)]
        expected_order = np.lexsort(keys[::-1])
        np.testing.assert_array_equal(argsort_lexicographic(keys, row_count), expected_order)
        sorted_keys = [key[expected_order] for key in keys]
        np.testing.assert_array_equal(argsort_lexicographic(sorted_keys, row_count), np.arange(row_count))


def test_keys_are_not_consumed_after_last_tie():
    keys = iter([np.array([1, 0, 1]), np.array([0.5, 0.5, 0.25]), np.zeros(3)])
    assert argsort_lexicographic(keys, 3).tolist() == [1, 2, 0]
    assert len(list(keys)) == 1
