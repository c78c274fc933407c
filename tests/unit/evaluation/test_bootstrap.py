"""Bootstrap replicates against direct computation with the same weights."""

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, optimize, special

from jaxjoint.evaluation import bootstrap, score_tables
from jaxjoint.evaluation.accuracy import EvaluationWindow
from jaxjoint.evaluation.censoring import CASE, CENSORED, COMPETING, LandmarkOutcomes

ROW_COUNT = 60


def make_window(horizon, seed=0, has_censoring_model=False):
    rng = np.random.default_rng(seed)
    time = np.sort(rng.exponential(3, ROW_COUNT))
    status = rng.choice([CENSORED, CASE, COMPETING], ROW_COUNT, p=[0.3, 0.6, 0.1])
    covariates = rng.normal(size=(ROW_COUNT, 1)) if has_censoring_model else None
    outcomes = LandmarkOutcomes(np.arange(ROW_COUNT), np.ones(ROW_COUNT), time, status, covariates)
    times = horizon * np.arange(1, 11) / 10
    hazard = np.exp(rng.normal(-1.5, 0.7, ROW_COUNT) - 0.15 * time).round(2) + 0.01  # Rounding creates tied risks.
    return EvaluationWindow({"horizon": horizon}, outcomes, times, {"a": -np.expm1(-np.outer(hazard, times))}, 0, 0)


def compute_censoring_weights(outcomes, multiplicity, end_time):
    time, is_censored = outcomes.time, outcomes.status == CENSORED
    hazard_ratio = outcomes.censoring_hazard_ratio
    is_at_risk = time >= time[:, None]
    is_earlier = time < np.minimum(time, end_time)[:, None]
    if hazard_ratio is None:
        survival = np.prod(1 - is_earlier * multiplicity * is_censored / (is_at_risk @ multiplicity), axis=1)
    else:
        increments = multiplicity * is_censored / (is_at_risk @ (multiplicity * hazard_ratio))
        survival = np.exp(-hazard_ratio * (is_earlier @ increments))
    return np.where(is_censored & (time < end_time), 0, multiplicity / survival)


def fit_logistic_regression(columns, is_case, weight):
    def compute_score(beta):
        return columns.T @ (weight * (is_case - special.expit(columns @ beta)))

    return optimize.root(compute_score, np.zeros(columns.shape[1])).x


def compute_log_losses(window):
    """Return minus the log-likelihoods under constant subdistribution hazards, with Fine and Gray's weights."""
    outcomes, horizon = window.outcomes, window.times[-1]
    hazard = -np.log1p(-window.risks["a"][:, -1]) / horizon
    exposure = np.minimum(outcomes.time, horizon)
    is_censored = outcomes.status == CENSORED
    hazard_ratio = outcomes.censoring_hazard_ratio
    increments = is_censored / np.cumsum((np.ones(ROW_COUNT) if hazard_ratio is None else hazard_ratio)[::-1])[::-1]
    for row in np.flatnonzero(outcomes.status == COMPETING):
        for end in window.times[window.times > outcomes.time[row]]:
            later = increments[(outcomes.time > outcomes.time[row]) & (outcomes.time < end - horizon / 20)]
            survival = np.prod(1 - later) if hazard_ratio is None else np.exp(-hazard_ratio[row] * later.sum())
            exposure[row] += survival * min(horizon / 10, end - outcomes.time[row])
    return hazard * exposure - np.log(hazard) * ((outcomes.status == CASE) & (outcomes.time <= horizon))


def compute_metrics(window, multiplicity):
    brier_scores = [0]
    for time, risk in zip(window.times, window.risks["a"].T, strict=True):
        weight = compute_censoring_weights(window.outcomes, multiplicity, time)
        is_case = (window.outcomes.status == CASE) & (window.outcomes.time <= time)
        brier_scores.append(weight @ (is_case - risk) ** 2 / multiplicity.sum())
    pair_weight = np.outer(weight * is_case, weight * ~is_case)
    auc = np.average((1 + np.sign(risk[:, None] - risk)) / 2, weights=pair_weight)
    x = special.logit(risk)
    slope = fit_logistic_regression(np.c_[x**0, x], is_case, weight)[1]
    knots = np.quantile(x, [0.1, 0.5, 0.9])
    spline = interpolate.CubicSpline(knots, np.eye(3), bc_type="natural")
    clipped_x = x.clip(knots[0], knots[-1])
    columns = spline(clipped_x) + (x - clipped_x)[:, None] * spline(clipped_x, 1)
    curve = special.expit(columns @ fit_logistic_regression(columns, is_case, weight))
    ici = np.average(np.abs(curve - risk), weights=multiplicity)
    intercept = optimize.brentq(lambda a: weight @ (is_case - special.expit(a + x)), -9, 9)
    ratio = weight @ is_case / (multiplicity @ risk)
    log_score = np.average(compute_log_losses(window), weights=multiplicity)
    return auc, brier_scores[-1], np.trapezoid(brier_scores) / 10, slope, ici, intercept, ratio, log_score


@pytest.mark.parametrize(("has_censoring_model", "batch_size"), [(False, 500), (True, 70)])
def test_intervals_match_direct_computation(monkeypatch, has_censoring_model, batch_size):
    monkeypatch.setattr(bootstrap, "_BATCH_ELEMENT_COUNT", batch_size * ROW_COUNT)
    window = make_window(3, has_censoring_model=has_censoring_model)
    (multiplicity,) = bootstrap.bootstrap_statistics(window.outcomes, [lambda weights: weights.multiplicity], seed=0)
    assert len(np.unique(multiplicity)) == ROW_COUNT * 500
    expected = np.quantile([compute_metrics(window, column) for column in multiplicity.T], [0.025, 0.975], axis=0)
    table = score_tables.tabulate_metrics([window])
    np.testing.assert_allclose(table["estimate"], compute_metrics(window, np.ones(ROW_COUNT)), atol=1e-6)
    np.testing.assert_allclose(table[["lower", "upper"]].T, expected, atol=1e-4)


@pytest.mark.parametrize("max_group_row_count", [1, 2 * ROW_COUNT, 2**19])
def test_scores_do_not_depend_on_other_windows(monkeypatch, max_group_row_count):
    monkeypatch.setattr(score_tables, "_MAX_GROUP_ROW_COUNT", max_group_row_count)
    windows = [make_window(1e-9), make_window(1), make_window(3), make_window(3, seed=1)]
    expected = pd.concat([score_tables.tabulate_metrics([window]) for window in windows], ignore_index=True)
    pd.testing.assert_frame_equal(score_tables.tabulate_metrics(windows), expected, rtol=1e-12)


def test_slope_interval_contains_estimate_under_separation():
    window = make_window(3)
    window.risks["a"][:] = np.where(window.outcomes.is_case(3), 0.51, 0.49)[:, None]
    row = score_tables.tabulate_metrics([window]).set_index("metric").loc["calibration_slope"]
    assert 10 < row["lower"] <= row["estimate"] + 1e-6 <= row["upper"] + 2e-6


@pytest.mark.parametrize("seed", range(4))
def test_stacking_weights_minimize_brier_score_on_the_simplex(seed):
    window = make_window(3, seed)
    rng = np.random.default_rng(seed)
    window.risks.update({name: window.risks["a"] ** np.exp(rng.normal(0, 0.6, (ROW_COUNT, 1))) for name in "bc"})
    risks = np.array([risk[:, -1] for risk in window.risks.values()])
    weight = compute_censoring_weights(window.outcomes, np.ones(ROW_COUNT), 3)
    expected = optimize.minimize(
        lambda shares: weight @ (shares @ risks - window.outcomes.is_case(3)) ** 2,
        np.full(3, 1 / 3),
        bounds=[(0, 1)] * 3,
        constraints={"type": "eq", "fun": lambda shares: shares.sum() - 1},
        tol=1e-13,
    )
    np.testing.assert_allclose(score_tables.fit_stacking_weights([window]), expected.x, atol=1e-5)
