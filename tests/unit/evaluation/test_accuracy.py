"""Accuracy scores against scikit-survival, direct computation, and the uncensored outcomes of a simulation."""

import functools

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, optimize, special, stats
from sksurv import metrics
from sksurv.util import Surv
from support.cohorts import make_model
from support.grid_oracles import (
    MARKER_PARAMS,
    flatten_params,
    get_mixture_fit,
    make_fit_stub,
    make_noise_tables,
    make_simple_model,
    simulate_cohort,
)

import jaxjoint as jj

WINDOW = {"landmark": 2, "horizon": 4}


@functools.cache
def simulate_study():
    visits, subjects = simulate_cohort(200, seed=1)
    rng = np.random.default_rng(0)
    first_measurement = visits.groupby("id")["y"].first().to_numpy()
    return (
        visits,
        subjects,
        pd.DataFrame({"id": subjects["id"], "risk": special.expit(first_measurement - 1.5 + rng.normal(size=200))}),
    )


@functools.cache
def compute_scores():
    visits, subjects, table = simulate_study()
    models = {
        "joint": get_mixture_fit(),
        "table": table,
        "tied": table.round(1),
        "score": table.assign(risk=table["risk"] * 9),
    }
    return jj.evaluate(models, visits, subjects, **WINDOW).set_index(["model", "metric"]).sort_index()


def get_risk_set():
    _, subjects, table = simulate_study()
    is_at_risk = subjects["stop"] > 2
    rows = subjects[is_at_risk]
    return Surv.from_arrays(rows["dead"] == 1, rows["stop"]), table.loc[is_at_risk, "risk"].to_numpy()


def compute_concordance(risk, is_case):
    return stats.mannwhitneyu(risk[is_case], risk[~is_case]).statistic / is_case.sum() / (~is_case).sum()


def fit_logistic_regression(columns, outcome, weight):
    def compute_score(beta):
        return columns.T @ (weight * (outcome - special.expit(columns @ beta)))

    return optimize.root(compute_score, np.zeros(columns.shape[1]), tol=1e-12).x


def compute_censoring_weights(outcome, end=6):
    time, is_censored = outcome["time"], ~outcome["event"]
    survival_factors = 1 - is_censored / (time[None] >= time[:, None]).sum(1)
    censoring_survival = np.array([survival_factors[time < min(u, end)].prod() for u in time])
    return np.where(is_censored & (time < end), 0, 1 / censoring_survival), ~is_censored & (time <= end)


@pytest.mark.parametrize("name", ["table", "tied"])
def test_auc_and_brier_match_scikit_survival(name):
    outcome, risk = get_risk_set()
    if name == "tied":
        risk = risk.round(1)
    rows = compute_scores().loc[name]
    assert rows.loc["auc", "estimate"] == pytest.approx(compute_auc(outcome, risk), abs=1e-9)
    assert rows.loc["brier", "estimate"] == pytest.approx(compute_brier(outcome, risk, 6), abs=1e-9)
    assert rows.loc["auc", "at_risk"] == len(risk)
    assert rows.loc["auc", "cases"] == (outcome["event"] & (outcome["time"] <= 6)).sum()


def compute_auc(outcome, risk):
    return metrics.cumulative_dynamic_auc(outcome, outcome, risk, [6])[0][0]


def compute_brier(outcome, risk, time):
    weight, is_case = compute_censoring_weights(outcome, time)
    score = np.mean(weight * (is_case - risk) ** 2)
    if time >= outcome["time"].min():
        assert score == pytest.approx(metrics.brier_score(outcome, outcome, 1 - risk, [time])[1][0])
    return score


def test_fit_is_scored_by_its_predicted_risks():
    visits, subjects, _ = simulate_study()
    times = np.linspace(2, 6, 11)
    outcome = get_risk_set()[0]
    rows = compute_scores().loc["joint", "estimate"]
    table = get_mixture_fit().predict_risk(visits, subjects, landmark=2, times=times)
    risk = table.pivot(index="id", columns="time", values="estimate")[subjects["stop"] > 2].to_numpy()
    brier_scores = [compute_brier(outcome, risk[:, i], time) for i, time in enumerate(times)]
    assert rows["auc"] == pytest.approx(compute_auc(outcome, risk[:, -1]), abs=0.002)
    assert rows["brier"] == pytest.approx(brier_scores[-1], abs=3e-4)
    assert rows["integrated_brier"] == pytest.approx(np.trapezoid(brier_scores, times) / 4, abs=3e-4)


def test_calibration_matches_weighted_logistic_regressions():
    outcome, risk = get_risk_set()
    weight, is_case = compute_censoring_weights(outcome)
    x = special.logit(risk)
    rows = compute_scores().loc["table", "estimate"]
    assert rows["calibration_slope"] == pytest.approx(
        fit_logistic_regression(np.c_[x**0, x], is_case, weight)[1], abs=1e-4
    )
    knots = np.quantile(x, [0.1, 0.5, 0.9])
    spline = interpolate.CubicSpline(knots, np.eye(3), bc_type="natural")
    clipped_x = x.clip(knots[0], knots[-1])
    columns = spline(clipped_x) + (x - clipped_x)[:, None] * spline(clipped_x, 1)
    curve = special.expit(columns @ fit_logistic_regression(columns, is_case, weight))
    assert rows["ici"] == pytest.approx(abs(curve - risk).mean(), abs=1e-4)


def test_roc_points_match_weighted_rates():
    visits, subjects, table = simulate_study()
    points = jj.roc({"joint": get_mixture_fit(), "tied": table.round(1)}, visits, subjects, **WINDOW).query(
        "model == 'tied'"
    )
    outcome, risk = get_risk_set()
    weight, is_case = compute_censoring_weights(outcome)
    is_positive = risk.round(1) >= points["threshold"].to_numpy()[:, None]
    assert points["sensitivity"].to_numpy() == pytest.approx(np.average(is_positive, 1, weight * is_case))
    assert points["specificity"].to_numpy() == pytest.approx(np.average(~is_positive, 1, weight * ~is_case))
    area = np.trapezoid(points["sensitivity"], 1 - points["specificity"])
    assert area == pytest.approx(compute_scores().loc[("tied", "auc"), "estimate"])


def test_differences_are_paired_and_non_probability_gets_only_auc():
    table = compute_scores()
    difference = table.loc["table", "estimate"] - table.loc["joint", "estimate"]
    assert table.loc["table - joint", "estimate"][["auc", "brier"]].tolist() == pytest.approx(
        difference[["auc", "brier"]]
    )
    assert table.loc[("score - table", "auc"), ["estimate", "lower", "upper"]].tolist() == pytest.approx([0, 0, 0])
    other_metrics = table.loc["score"].drop("auc")
    assert other_metrics["estimate"].isna().all()
    assert (other_metrics["note"] != "").all()


def test_interval_width_matches_nonparametric_bootstrap():
    outcome, risk = get_risk_set()
    rng = np.random.default_rng(0)
    replicates = []
    for _ in range(400):
        rows = rng.integers(len(risk), size=len(risk))
        weight, is_case = compute_censoring_weights(outcome[rows])
        replicates.append(np.average((is_case - risk[rows]) ** 2, weights=weight))
    row = compute_scores().loc["table", "brier"]
    assert (row["upper"] - row["lower"]) / 3.92 == pytest.approx(np.std(replicates), rel=0.17)  # 3 standard errors


def test_ties_at_landmark_and_horizon_match_direct_computation():
    subjects = pd.DataFrame({"stop": [2, 2, 3, 6, 6, 6.5, 9], "dead": [1, 0, 1, 1, 0, 1, 0]})
    subjects = subjects.assign(id=range(7), trt=0, age=60.0, sex="f", risk=[0.9, 0.9, 0.8, 0.3, 0.3, 0.5, 0.1])
    models = {"joint": get_mixture_fit(), "table": subjects[["id", "risk"]]}
    table = jj.evaluate(models, subjects[["id"]].assign(t=0.0, y=1.0), subjects, **WINDOW)
    rows = table[table["model"] == "table"].set_index("metric")
    assert rows.loc["auc", ["at_risk", "cases", "estimate"]].tolist() == pytest.approx([5, 2, 4.5 / 6])
    assert rows.loc["brier", "estimate"] == pytest.approx((0.2**2 + 0.7**2 + 0.3**2 + 0.5**2 + 0.1**2) / 5)


def test_empty_window_has_note_and_other_windows_are_scored():
    visits, subjects, _ = simulate_study()
    table = jj.evaluate(get_mixture_fit(), visits, subjects, landmark=2, horizon=[1e-6, 4]).query("metric == 'auc'")
    empty_window, nonempty_window = table.iloc[0], table.iloc[1]
    assert np.isnan(empty_window["estimate"])
    assert empty_window["cases"] == 0
    assert empty_window["note"]
    assert nonempty_window["estimate"] == pytest.approx(compute_scores().loc[("joint", "auc"), "estimate"], abs=0.002)


def test_measurements_after_landmark_do_not_affect_scores():
    visits, subjects, _ = simulate_study()
    leaking_marker = visits["y"].where(visits["t"] <= 2, 9.0 * visits["id"].map(subjects["dead"]))
    table = (
        jj.evaluate(get_mixture_fit(), visits.assign(y=leaking_marker), subjects, **WINDOW)
        .set_index("metric")
        .sort_index()
    )
    assert table["estimate"].tolist() == pytest.approx(compute_scores().loc["joint", "estimate"].tolist(), abs=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("censoring", [None, "x"])
def test_intervals_cover_scores_of_uncensored_outcomes(censoring):
    subject_count = 3000
    rng = np.random.default_rng(5)
    x = rng.normal(size=subject_count)
    entry = rng.uniform(0, 2.5, subject_count)
    times = entry + rng.exponential(1 / np.array([0.1 * np.exp(x), 0.08 * np.exp(-0.5 * x)]))
    censoring_time = entry + rng.exponential(1 / (0.15 * np.exp(0.8 * x * bool(censoring))))
    event_time = times.min(0)
    cause = 1 + times.argmin(0)
    subjects = pd.DataFrame(
        {"id": range(subject_count), "trt": 0, "x": x, "start": entry, "stop": np.minimum(event_time, censoring_time)}
    )
    subjects["cause"] = cause * (event_time <= censoring_time)
    visits = pd.DataFrame({"id": range(subject_count), "t": entry, "y": x})
    events = {
        k: jj.Event(f"Surv(start, stop, cause == {i}) ~ value(y)", baseline="exponential") for k, i in ("a1", "b2")
    }
    hazard = {"Intercept": -3, "value(y)": 0.1}
    fit = make_fit_stub(
        make_model("y ~ 1 + (1 | id)", events), visits, subjects, flatten_params(MARKER_PARAMS, a=hazard, b=hazard)
    )
    risk = special.expit(x - 1.5)
    models = {"joint": fit, "table": pd.DataFrame({"id": range(subject_count), "risk": risk})}
    table = jj.evaluate(models, visits, subjects, **WINDOW, events="a", censoring=censoring)
    rows = table[table["model"] == "table"].set_index("metric")
    is_at_risk = (entry <= 2) & (subjects["stop"] > 2).to_numpy()
    risk, is_case = risk[is_at_risk], ((cause == 1) & (event_time <= 6))[is_at_risk]
    slope = fit_logistic_regression(np.c_[risk**0, special.logit(risk)], is_case, 1)[1]
    assert rows.loc["auc", "at_risk"] == is_at_risk.sum()
    expected = {
        "auc": compute_concordance(risk, is_case),
        "brier": np.mean((is_case - risk) ** 2),
        "calibration_slope": slope,
    }
    for metric, value in expected.items():
        assert rows.loc[metric, "lower"] < value < rows.loc[metric, "upper"], rows


@pytest.mark.slow
def test_cross_validation_scores_pooled_predictions_of_refits():
    visits, subjects, _ = simulate_study()
    subjects = subjects.assign(half=subjects["id"] // 100)
    folds = [(visits[visits["id"] // 100 == half], subjects[subjects["half"] == half]) for half in (0, 1)]
    held_out = [
        make_simple_model().optimize(*folds[1 - i]).predict_risk(*folds[i], landmark=2, times=6) for i in (0, 1)
    ]
    risk = pd.concat(held_out)["estimate"].to_numpy()[subjects["stop"] > 2]
    outcome = get_risk_set()[0]
    cross_validate = functools.partial(
        jj.cross_validate, make_simple_model(), visits, subjects, **WINDOW, method="optimize"
    )
    by_column, by_count = cross_validate(folds="half").set_index("metric"), cross_validate(folds=2).set_index("metric")
    assert by_column.loc["auc", "estimate"] == pytest.approx(compute_auc(outcome, risk), abs=0.002)
    assert by_column.loc["brier", "estimate"] == pytest.approx(compute_brier(outcome, risk, 6), abs=3e-4)
    assert by_count.loc["auc", "at_risk"] == len(risk)
    assert by_count.loc["auc", "estimate"] != by_column.loc["auc", "estimate"]
    assert by_column.loc["auc", "lower"] < by_count.loc["auc", "estimate"] < by_column.loc["auc", "upper"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 0}, "horizon"),
        ({"horizon": -1}, "horizon"),
        ({"events": "deth"}, "deth"),
        ({"censoring": "aje"}, "aje"),
    ],
)
def test_invalid_argument_is_named_in_error(options, message):
    with pytest.raises((jj.DataError, jj.ModelError), match=message):
        jj.evaluate(get_mixture_fit(), *make_noise_tables(), **WINDOW | options)


def test_invalid_risk_tables_and_folds_raise():
    visits, subjects, table = simulate_study()
    for models, message in [
        ({"table": table}, "at least one Fit"),
        ({"joint": get_mixture_fit(), "short": table[:100]}, "short"),
        ({"joint": get_mixture_fit(), "twice": pd.concat([table, table.round(1)])}, "twice"),
        ({"joint": get_mixture_fit(), "unnamed": table.rename(columns={"risk": "p"})}, "risk"),
    ]:
        with pytest.raises((jj.DataError, jj.ModelError), match=message):
            jj.evaluate(models, visits, subjects, **WINDOW)
    for options, message in [({"folds": 1}, "folds"), ({"folds": "site"}, "site"), ({"method": "mcmc"}, "method")]:
        with pytest.raises((jj.DataError, jj.ModelError), match=message):
            jj.cross_validate(make_simple_model(), visits, subjects, **WINDOW, **options)


def test_observed_expected_and_intercept_match_direct_computation():
    outcome, risk = get_risk_set()
    rows = compute_scores().loc["table", "estimate"]
    survival = stats.ecdf(stats.CensoredData.right_censored(outcome["time"], ~outcome["event"])).sf.evaluate(6)
    assert rows["observed_expected"] == pytest.approx((1 - survival) / risk.mean())
    weight, is_case = compute_censoring_weights(outcome)
    intercept = optimize.brentq(lambda a: weight @ (is_case - special.expit(a + special.logit(risk))), -5, 5)
    assert rows["calibration_intercept"] == pytest.approx(intercept, abs=1e-5)


def test_log_score_is_the_censored_log_likelihood_of_exponential_risks():
    visits, subjects, table = simulate_study()
    rates = table["risk"] / 3
    risks = pd.concat(table.assign(horizon=h, risk=-np.expm1(-rates * h)) for h in 0.4 * np.arange(1, 11))
    scores = jj.evaluate({"joint": get_mixture_fit(), "table": risks}, visits, subjects, **WINDOW)
    exposure = subjects["stop"].clip(upper=6) - 2
    losses = rates * exposure - subjects["dead"] * (subjects["stop"] <= 6) * np.log(rates)
    score = scores.query("model == 'table' and metric == 'log_score'")["estimate"].item()
    assert score == pytest.approx(losses[subjects["stop"] > 2].mean())


def test_net_benefit_and_calibration_groups_match_counts_without_censoring():
    visits, subjects, table = simulate_study()
    subjects = subjects.assign(stop=subjects["stop"].where(subjects["dead"] == 1, 10.0))
    arguments = {"joint": get_mixture_fit(), "table": table.round(1)}, visits, subjects
    curves = jj.compute_decision_curve(*arguments, **WINDOW, thresholds=[0.5, 0.1, 0.3]).set_index("model")
    is_at_risk = subjects["stop"] > 2
    risk, is_case = table.round(1)["risk"][is_at_risk], subjects["stop"][is_at_risk] <= 6
    for name, values in {"table": risk, "treat all": risk * 0 + 1, "treat none": risk * 0}.items():
        expected = [
            (np.sum((values >= p) & is_case) - np.sum((values >= p) & ~is_case) * p / (1 - p)) / len(risk)
            for p in (0.1, 0.3, 0.5)
        ]
        assert curves.loc[name, "estimate"].tolist() == pytest.approx(expected)
    assert (curves.loc["table", "lower"] < curves.loc["table", "estimate"]).all()

    rows = jj.calibration({"joint": get_mixture_fit(), "table": table}, visits, subjects, **WINDOW, groups=4).query(
        "model == 'table'"
    )
    risk = table["risk"][is_at_risk]
    expected = pd.DataFrame({"predicted": risk, "estimate": is_case}).groupby(pd.qcut(risk, 4, False)).mean()
    np.testing.assert_allclose(rows.query("kind == 'group'")[["predicted", "estimate"]], expected)
    assert rows.query("kind == 'histogram'")["count"].sum() == len(risk)


def test_landmark_column_scores_each_subject_from_its_own_time():
    visits, subjects, _ = simulate_study()
    subjects = subjects.assign(seen=1.0 + subjects["id"] % 3, same=2.0)
    fit = get_mixture_fit()
    same = jj.evaluate(fit, visits, subjects, landmark="same", horizon=4).set_index("metric").sort_index()
    assert same["estimate"].tolist() == pytest.approx(compute_scores().loc["joint", "estimate"].tolist())
    risks = fit.predict_risk(visits, subjects, landmark="seen", horizon=4)
    scores = jj.evaluate({"joint": fit, "table": risks}, visits, subjects, landmark="seen", horizon=4)
    rows = subjects[subjects["stop"] > subjects["seen"]]
    outcome = Surv.from_arrays(rows["dead"] == 1, rows["stop"] - rows["seen"] + 2)
    table_auc, joint_auc = (
        scores.query(f"model == '{name}' and metric == 'auc'").iloc[0] for name in ("table", "joint")
    )
    assert (table_auc["landmark"], table_auc["at_risk"]) == ("seen", len(rows))
    assert table_auc["estimate"] == pytest.approx(compute_auc(outcome, risks["estimate"][rows.index]))
    assert joint_auc["estimate"] == pytest.approx(table_auc["estimate"], abs=0.002)


def test_many_horizons_give_the_scores_of_one():
    visits, subjects, _ = simulate_study()
    table = jj.evaluate(get_mixture_fit(), visits, subjects, landmark=2, horizon=np.arange(1, 12) / 2).query(
        "horizon == 4"
    )
    metrics = ["brier", "integrated_brier", "log_score"]
    expected = compute_scores().loc["joint", "estimate"][metrics]
    np.testing.assert_allclose(table.set_index("metric")["estimate"][metrics], expected, rtol=2e-3)
