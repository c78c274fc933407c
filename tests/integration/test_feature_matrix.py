"""Every kind of model works with every call that follows a fit."""

import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scenarios import SCENARIOS

import jaxjoint as jj

COVERING_SCENARIOS = (
    "zero_inflated_poisson",
    "start_stop",
    "marginal_entry",
    "interval_competing",
    "multi_state_reset",
    "recurrent_gap_terminal",
    "centres",
)
"""The scenarios of `make test-integration`: every kind of follow-up, a grouping factor and a non-Gaussian marker."""


@cache
def fit_scenario(name):
    scenario = SCENARIOS[name]
    visits, subjects = scenario.cohort(160)
    with warnings.catch_warnings(action="ignore", category=jj.ConvergenceWarning):  # a small cohort, for speed
        if name == "horseshoe":
            fit = scenario.model.sample(visits, subjects, seed=1, draws=300, progress=False)
        else:
            fit = scenario.generating_model.optimize(visits, subjects)
    landmark = 60.0 if name == "age_scale" else 3.0
    entry = subjects.groupby("id")["start"].min() if "start" in subjects else subjects.set_index("id")["stop"] * 0
    is_absorbed = (subjects.groupby("id")["stop"].max() <= landmark) & (scenario.model.state is None)
    subset_ids = entry.index[(entry <= landmark) & ~is_absorbed][:12]
    return (
        fit,
        (visits, subjects),
        (visits[visits["id"].isin(subset_ids)], subjects[subjects["id"].isin(subset_ids)]),
        landmark,
    )


def select_subject(tables, subject):
    return tuple(table[table["id"] == subject] for table in tables)


def assert_valid_intervals(table, tolerance=0.0):
    assert np.isfinite(table[["estimate", "lower", "upper"]]).all(axis=None)
    assert (table["lower"] <= table["upper"] + tolerance).all()


def check_risk_predictions(fit, tables, subset, landmark):
    predictions = fit.predict_risk(*subset, landmark=landmark, horizon=[0, 1, 4, 30], quantity=["risk", "occupancy"])
    assert_valid_intervals(predictions)
    assert predictions["estimate"].between(0, 1).all()
    assert predictions["extrapolated"].sum() * 4 >= len(predictions) or landmark > 50
    risks = predictions[predictions["quantity"] == "risk"]
    assert (risks.groupby(["id", "event"])["estimate"].diff().dropna() > -1e-12).all()
    terminal_events = [] if fit.model.state else [name for name, event in fit.model.events.items() if event.is_terminal]
    state_probabilities = predictions[
        (predictions["quantity"] == "occupancy") | predictions["event"].isin(terminal_events)
    ]
    np.testing.assert_allclose(state_probabilities.groupby(["id", "time"])["estimate"].sum(), 1, atol=1e-9)
    subject = predictions["id"].iloc[-1]
    single_prediction = fit.predict_risk(
        *select_subject(subset, subject), landmark=landmark, horizon=[0, 1, 4, 30], quantity=["risk", "occupancy"]
    )
    pd.testing.assert_frame_equal(
        single_prediction, predictions[predictions["id"] == subject].reset_index(drop=True), rtol=1e-9
    )
    new_subject = (
        select_subject(subset, subject)[1]
        .head(1)
        .drop(columns=["stop", "right", "event", "status", "to", "admitted"], errors="ignore")
    )
    assert_valid_intervals(fit.predict_risk(None, new_subject, landmark=landmark, horizon=2))


def check_marker_predictions(fit, tables, subset, landmark):
    quantities = ["mean", "value", "slope", "observation"]
    predictions = fit.predict_marker(*subset, landmark=landmark, horizon=[-1, 0, 1], quantity=quantities, draws=True)
    assert_valid_intervals(predictions)
    draws = {kind: np.array(rows["draws"].tolist()) for kind, rows in predictions.groupby("quantity")}
    difference = draws["observation"] - draws["mean"]
    assert abs(difference.mean()) < 5 * difference.std() / np.sqrt(difference.size)
    values = draws["value"].reshape(-1, 3, 1024)
    np.testing.assert_allclose((values[:, 2] - values[:, 0]) / 2, draws["slope"][1::3], atol=1e-9)


def check_accuracy(fit, tables, subset, landmark):
    scores = jj.evaluate(fit, *tables, landmark=landmark, horizon=4)
    assert_valid_intervals(scores[scores["note"] == ""])
    assert (scores["note"] == "").any()
    assert scores["estimate"][scores["metric"] == "brier"].dropna().between(0, 0.3).all()


def check_loo(fit, tables, subset, landmark):
    with warnings.catch_warnings(action="ignore", category=jj.ConvergenceWarning):
        joint_loo, event_loo = fit.loo(), fit.loo(part="events")
        assert jj.compare([fit, fit], part="events")["weight"].tolist() == pytest.approx([0.5, 0.5])
    assert np.isfinite(joint_loo.pointwise[["elpd", "p_loo"]]).all(axis=None)
    assert joint_loo.elpd < event_loo.elpd or fit.model.markers["y"].family == "beta"  # beta densities exceed 1
    unreliable_ids = {*joint_loo.unreliable, *event_loo.unreliable}
    assert len(unreliable_ids) < 16
    assert (
        0
        < event_loo.pointwise["p_loo"].drop(unreliable_ids).sum()
        < joint_loo.pointwise["p_loo"].drop(unreliable_ids).sum()
    )
    assert joint_loo.pointwise["p_loo"].drop(unreliable_ids).sum() < 5 * len(fit.summary())
    assert np.isfinite(fit.prior_sensitivity()[["prior", "likelihood"]]).all(axis=None)


def check_residuals(fit, tables, subset, landmark):
    quantile_residuals = fit.residuals("quantile")["residual"]
    assert len(quantile_residuals) == len(tables[0])
    assert abs(quantile_residuals.mean()) < 0.2
    assert 0.85 < quantile_residuals.std() < 1.15
    for kind in ("subject", "marginal", "martingale", "cox_snell"):
        table = fit.residuals(kind)
        assert (np.isfinite(table["residual"]) | table["observed"].isin([0, 0.3])).all()  # except at a detection limit
    assert table["fitted"].sum() == pytest.approx(table["observed"].sum(), rel=0.4)


def check_replicates(fit, tables, subset, landmark):
    statistics = fit.predictive_check(replicates=20)
    assert {"mean", "sd", "visits"} < set(statistics["statistic"])
    assert statistics["observed"].between(statistics["lower"], statistics["upper"]).mean() > 0.6


def check_standardized_effects(fit, tables, subset, landmark):
    curves = fit.standardize(trt=[0, 1], times=[0, 2, 6])
    assert_valid_intervals(curves)
    control, treated, difference = curves["estimate"].to_numpy().reshape(3, -1)
    np.testing.assert_allclose(treated - control, difference, atol=1e-12)
    pooled = jj.pool([fit, fit]).predict_risk(*subset, landmark=landmark, horizon=2)
    np.testing.assert_allclose(
        pooled["estimate"], fit.predict_risk(*subset, landmark=landmark, horizon=2)["estimate"], rtol=0.1, atol=0.02
    )


def check_decisions(fit, tables, subset, landmark):
    effects = fit.estimate_treatment_effect("trt", times=[2, 6])
    assert_valid_intervals(effects[effects["note"] == ""])
    total, direct, indirect, _ = effects["estimate"].to_numpy().reshape(4, -1)
    np.testing.assert_allclose(direct + indirect, total, atol=1e-12)
    schedule = fit.schedule_visit(*subset, landmark=landmark, max_interval=3)
    assert schedule["risk"].dropna().between(0, 0.05).all()
    assert (schedule["time"].notna() | (schedule["note"] != "")).all()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "patient.html"
        fit.write_patient_report(path, *subset, subject=schedule.dropna()["id"].iloc[0], landmark=landmark)
        assert "No later than" in path.read_text()

    absorbing_events = [name for name, event in fit.model.events.items() if fit.model.is_absorbing_event(event)]
    if absorbing_events and not any(event.outcome.right_bound for event in fit.model.events.values()):
        visits, subjects = tables
        options = {"events": absorbing_events, "ongoing": True, "planned_subjects": 5, "replicates": 256}
        forecast = fit.forecast_trial(visits, subjects.assign(entered=0.0), entry="entered", cut=15, **options)
        counts = forecast.events["estimate"]
        assert counts.is_monotonic_increasing
        assert forecast.observed_count < counts.iloc[-1] < 165


def check_plots(fit, tables, subset, landmark):
    single_subject = select_subject(subset, subset[1]["id"].iloc[0])
    figures = [jj.plot.prediction(fit, *single_subject, landmark=landmark), jj.plot.trajectories(fit, *single_subject)]
    figures += [jj.plot.forest(fit), jj.plot.baseline_hazard(fit), jj.plot.residuals(fit, "martingale")]
    figures.append(jj.plot.mean_trajectories(fit, "trt"))
    for figure in figures:
        assert all(axes.has_data() for axes in figure.axes)
        pyplot.close(figure)
    assert "<table" in fit._repr_html_()


CHECKS = {
    "risk": check_risk_predictions,
    "marker": check_marker_predictions,
    "accuracy": check_accuracy,
    "loo": check_loo,
    "residuals": check_residuals,
    "replicates": check_replicates,
    "effects": check_standardized_effects,
    "decisions": check_decisions,
    "plots": check_plots,
}


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.integration if name in COVERING_SCENARIOS else pytest.mark.slow)
        for name in SCENARIOS
    ],
)
def test_post_fit_call_supports_scenario(name, check):
    check(*fit_scenario(name))
