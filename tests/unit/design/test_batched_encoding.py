"""The evaluation of a cohort in batches of rows, and the closed form of the baseline's B-splines."""

import jax
import numpy as np
import pytest
from scipy.interpolate import BSpline
from support.cohorts import build_pbc_model

import jaxjoint as jj
from jaxjoint import fitting
from jaxjoint.backend import batching
from jaxjoint.backend.devices import Devices
from jaxjoint.design.encoders import markers
from jaxjoint.kernel.baselines import PSpline
from jaxjoint.numerics import row_batches


@pytest.fixture
def use_small_batches(monkeypatch):
    """Return a function that makes later calls use four threads and batches of 37 rows."""

    def patch_batch_size():
        monkeypatch.setattr(row_batches, "BATCH_SIZE", 37)
        monkeypatch.setattr(markers, "BATCH_SIZE", 37)
        monkeypatch.setattr(batching, "_SCATTER_BLOCK_COUNT", 2)
        monkeypatch.setattr(row_batches, "count_available_cores", lambda: 4)

    return patch_batch_size


def test_encoding_does_not_depend_on_batch_size(use_small_batches, monkeypatch):
    monkeypatch.setattr(batching, "CPU_BLOCK_SIZE", batching.MIN_BLOCK_SIZE)

    def encode_cohort():
        task = fitting.prepare_task(build_pbc_model(), jj.datasets.pbc(), Devices())
        return task.cohort.subject_hashes, jax.tree.leaves(task.build_problem(1).target)

    with jax.enable_x64(True):
        expected_hashes, expected_arrays = encode_cohort()
        use_small_batches()
        hashes, arrays = encode_cohort()
    np.testing.assert_array_equal(hashes, expected_hashes)
    for array, expected_array in zip(arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(array, expected_array, rtol=1e-9, atol=1e-10)


def test_compressed_visits_preserve_cross_products(use_small_batches):
    use_small_batches()
    rng = np.random.default_rng(0)
    visit_counts = rng.permutation(np.r_[rng.integers(0, 9, 60), 200])
    columns = rng.normal(size=(4, visit_counts.sum()))
    columns[2] = columns[0] - columns[1]
    r_factors = markers._compress_visits(list(columns), visit_counts, 0)
    assert r_factors.shape == (4, 3, 61)
    for subject, visits in enumerate(np.split(columns, np.cumsum(visit_counts)[:-1], axis=1)):
        np.testing.assert_allclose(r_factors[..., subject] @ r_factors[..., subject].T, visits @ visits.T, atol=1e-11)


@pytest.mark.parametrize("edges", [(0.0, 3.0), (0.5, 0.6, 2.0, 2.5, 9.0)])
def test_pspline_equals_scipy_bspline(edges, use_small_batches):
    use_small_batches()
    widths = np.diff(edges)
    knots = np.r_[edges[0] - widths[0] * np.array([2, 1]), edges, edges[-1] + widths[-1] * np.array([1, 2])]
    time = np.r_[edges, np.linspace(-1, 10, 100), np.inf]
    expected_basis = BSpline.design_matrix(np.clip(time, edges[0], edges[-1]), knots, 2).toarray().T
    np.testing.assert_allclose(PSpline(edges).evaluate_basis(time), expected_basis, atol=1e-14)
    coefficients = np.random.default_rng(0).normal(size=(len(expected_basis), 2))
    splines = PSpline(edges).evaluate_splines(coefficients, time)
    np.testing.assert_allclose(splines, coefficients.T @ expected_basis, atol=1e-14)
