"""Pareto-smoothed importance sampling (Vehtari et al. 2024), vectorised over subjects.

The conventions are those of `arviz_stats.psislw` with `r_eff=1`, which loops over subjects in Python.
"""

import math

import numpy as np
from scipy import special

_MIN_TAIL_COUNT = 5
_PRIOR_SHAPE = 0.5
_PRIOR_SAMPLE_SIZE = 10
_CONSTANT_TOLERANCE = 1e-6


def _fit_generalized_pareto(exceedances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a generalized Pareto distribution to each row by the empirical Bayes method of Zhang and Stephens (2009).

    Args:
        exceedances: increasing values, shaped (subject, draw).

    Returns:
        The shape k, shrunk towards `_PRIOR_SHAPE`, and the scale, each shaped (subject, 1). The shape is NaN if the
        first quartile equals the minimum.
    """
    draw_count = exceedances.shape[1]
    quartile = exceedances[:, [int(draw_count / 4 + 0.5) - 1]]
    # The grid has the prior's quantiles of theta = -k / scale.
    grid_size = 30 + math.isqrt(draw_count)
    grid = 1 / exceedances[:, -1:] + (1 - np.sqrt(grid_size / np.arange(0.5, grid_size))) / (3 * quartile)
    terms = np.einsum("sg,sd->sgd", -grid, exceedances)
    terms += 1
    grid_shape = np.log(terms, out=terms).mean(axis=2)  # np.log1p takes twice as long.
    profile_log_likelihood = draw_count * (np.log(-grid / grid_shape) - grid_shape - 1)
    theta = np.sum(grid * special.softmax(profile_log_likelihood, axis=1), axis=1, keepdims=True)
    shape = np.log1p(-theta * exceedances).mean(axis=1, keepdims=True)
    shrunk_shape = (draw_count * shape + _PRIOR_SAMPLE_SIZE * _PRIOR_SHAPE) / (draw_count + _PRIOR_SAMPLE_SIZE)
    return np.where(quartile > exceedances[:, :1], shrunk_shape, np.nan), -shape / theta


def _smooth_tail(log_tail: np.ndarray, log_cutoff: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace the largest importance ratios by the quantiles of a fitted generalized Pareto distribution.

    Args:
        log_tail: the increasing log ratios above the cutoff, shaped (subject, draw). The last column is 0.
        log_cutoff: the largest log ratio outside the tail, shaped (subject, 1).

    Returns:
        The smoothed log ratios, and each subject's Pareto k. If the fit fails, k is infinite and no ratio changes.
    """
    draw_count = log_tail.shape[1]
    shape, scale = _fit_generalized_pareto(-np.exp(log_tail) * np.expm1(log_cutoff - log_tail))
    exponential_quantiles = -np.log1p(-np.arange(0.5, draw_count) / draw_count)
    quantiles = np.exp(log_cutoff) + scale * exponential_quantiles * special.exprel(shape * exponential_quantiles)
    is_fitted = np.isfinite(shape)
    return np.where(is_fitted, np.minimum(np.log(quantiles), 0), log_tail), np.where(is_fitted, shape, np.inf)[:, 0]


@np.errstate(all="ignore")
def compute_pointwise_loo(log_likelihood: np.ndarray) -> np.ndarray:
    """Return each subject's `elpd`, `p_loo` and Pareto k, shaped (3, subject).

    Args:
        log_likelihood: the negated log importance ratios, shaped (draw, subject).
    """
    draw_count = len(log_likelihood)
    tail_count = max(int(min(draw_count / 5, 3 * math.sqrt(draw_count))), _MIN_TAIL_COUNT)
    body_count = max(draw_count - tail_count, 1)
    log_ratios = np.negative(log_likelihood.T, order="C")
    log_ratios.sort(axis=1)
    max_log_ratio = log_ratios[:, -1].copy()
    log_ratios -= max_log_ratio[:, None]
    log_body, log_tail = np.split(log_ratios, [body_count], axis=1)
    log_smoothed, pareto_k = _smooth_tail(log_tail, log_body[:, -1:])

    # Outside the tail, each draw's ratio times its likelihood is exp(-max_log_ratio).
    log_numerator = np.logaddexp(np.log(body_count), special.logsumexp(log_smoothed - log_tail, axis=1))
    total_weight = np.exp(log_body).sum(axis=1) + np.exp(log_smoothed).sum(axis=1)
    elpd = log_numerator - np.log(total_weight) - max_log_ratio
    min_log_ratio = log_ratios[:, 0]
    relative_likelihood = np.exp(min_log_ratio[:, None] - log_ratios)
    in_sample_lpd = np.log(relative_likelihood.mean(axis=1)) - min_log_ratio - max_log_ratio
    # A subject with no data has a constant log-likelihood, and therefore no tail to fit.
    pareto_k[min_log_ratio >= -_CONSTANT_TOLERANCE] = 0
    return np.array([elpd, in_sample_lpd - elpd, pareto_k])
