"""Pareto-smoothed importance sampling against arviz-stats."""

import warnings

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import special

from jaxjoint.evaluation.psis import compute_pointwise_loo

SAMPLERS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "narrow": lambda rng, shape: 1e-5 * rng.normal(size=shape) - 30,
    "bounded": lambda rng, shape: rng.uniform(size=shape) - 2000,
    "heavy_tail": lambda rng, shape: -rng.exponential(size=shape) * np.linspace(0.5, 20, shape[1]),
    "underflowing_tail": lambda rng, shape: rng.standard_cauchy(shape),
    "ties": lambda rng, shape: rng.normal(size=shape).round(1),
    "repeated_draws": lambda rng, shape: np.repeat(rng.normal(size=shape), 4, axis=0)[: shape[0]],
    "constant_tail": lambda rng, shape: np.maximum(rng.normal(size=shape), 0),
    "dominant_draw": lambda rng, shape: rng.normal(size=shape) - 1000 * np.eye(shape[0], 1),
}


def compute_expected_estimates(log_likelihood):
    with warnings.catch_warnings(action="ignore"):
        log_weights, pareto_k = array_stats.psislw(log_likelihood.T)
    elpd = special.logsumexp(log_weights + log_likelihood.T, axis=1)
    in_sample_lpd = special.logsumexp(log_likelihood, axis=0) - np.log(len(log_likelihood))
    return np.array([elpd, in_sample_lpd - elpd, np.where(np.isnan(pareto_k), np.inf, pareto_k)])


@pytest.mark.parametrize("draw_count", [2, 5, 6, 40, 226, 1024])
@pytest.mark.parametrize("name", SAMPLERS)
def test_estimates_match_arviz_stats(name, draw_count):
    log_likelihood = SAMPLERS[name](np.random.default_rng(0), (draw_count, 40))
    is_varying = np.ptp(log_likelihood, axis=0) > 1e-6
    expected = compute_expected_estimates(log_likelihood[:, is_varying])
    np.testing.assert_allclose(compute_pointwise_loo(log_likelihood)[:, is_varying], expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("noise_sd", [0, 1e-9])
def test_constant_log_likelihood_has_zero_pareto_k(noise_sd):
    log_likelihood = np.random.default_rng(0).normal([0, -3], noise_sd, (1024, 2))
    np.testing.assert_allclose(compute_pointwise_loo(log_likelihood), [[0, -3], [0, 0], [0, 0]], atol=1e-8)


@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_nonfinite_log_likelihood_affects_only_its_subject(value):
    log_likelihood = np.random.default_rng(0).normal(size=(1024, 2))
    log_likelihood[3, 0] = value
    estimates = compute_pointwise_loo(log_likelihood)
    np.testing.assert_array_equal(estimates[:, 0], [np.nan, np.nan, np.inf])
    np.testing.assert_allclose(estimates[:, 1:], compute_expected_estimates(log_likelihood[:, 1:]), atol=1e-8)
