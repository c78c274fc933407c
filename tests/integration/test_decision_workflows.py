"""Recalibration, ensembles, ArviZ's groups and the report, on trials from a simulator that shares no package code."""

import functools
import io
import re

import arviz_stats
import numpy as np
import pandas as pd
import pytest
import trials
from matplotlib import pyplot
from scipy import stats
from typer.testing import CliRunner

import jaxjoint as jj
from jaxjoint.cli import app

pytestmark = pytest.mark.integration

TRUTH = {
    ("y", "Intercept"): 0.0,
    ("y", "time"): 0.1,
    ("y", "trt"): -0.5,
    ("y", "sigma"): 0.5,
    ("death", "value(y)"): 0.9,
    ("random", "sd(y:Intercept)"): 1.0,
}
MARKER = "y ~ time + trt + (1 | id)"
FORMULA = "Surv(stop, status == 'death') ~ trt + value(y)"
MODEL = jj.JointModel({"y": MARKER}, {"death": FORMULA}, id="id", time="time", time_unit="years")
WINDOW = {"landmark": 2, "horizon": 3}
ORIGIN = pd.Timestamp("2015-03-01")


@functools.cache
def simulate_trial(seed=0, hazard_ratio=1.0, shape=1.0):
    log_baseline = np.log(0.06 * hazard_ratio) + (shape - 1) * np.log(trials.TIMES / 4)
    return trials.simulate_trial(TRUTH, {"death": log_baseline}, 400, np.random.default_rng(seed))


@functools.cache
def get_fit():
    return MODEL.optimize(*simulate_trial())


def get_observed_expected(fit, tables):
    scores = jj.evaluate(fit, *tables, landmark=[0, 3], horizon=3)
    return scores.query("metric == 'observed_expected'")


def test_recalibration_restores_observed_over_expected_and_changes_only_baseline(tmp_path):
    tables = simulate_trial(seed=1, hazard_ratio=2.5, shape=1.5)
    fit = get_fit().recalibrate(*tables)
    assert get_observed_expected(get_fit(), tables)["lower"].min() > 1
    ratios = get_observed_expected(fit, tables)
    assert ((ratios["lower"] < 1) & (ratios["upper"] > 1)).all()
    is_baseline = fit.summary().index.get_level_values("term").str.startswith("baseline")
    np.testing.assert_array_equal(fit.result.draws[..., ~is_baseline], get_fit().result.draws[..., ~is_baseline])
    times = np.array([1.0, 4, 7])
    baseline = fit.baseline_hazard(times)
    assert pd.Series(0.15 * np.sqrt(times / 4)).between(baseline["lower"], baseline["upper"]).all()
    fit.save(tmp_path / "fit.nc")
    assert "recalibrated" in jj.load(tmp_path / "fit.nc").verdict
    with pytest.raises(jj.ModelError, match="recalibrated"):
        fit.loo()
    with pytest.raises(jj.DataError, match="range"):
        get_fit().recalibrate(tables[0].assign(y=tables[0]["y"] * 100), tables[1])


def test_recalibrated_exponential_rate_has_its_closed_form():
    event = jj.Event("Surv(stop, status == 'death') ~ trt", baseline="exponential")
    fit = jj.JointModel({}, {"death": event}, id="id", time="time").optimize(None, simulate_trial()[1])
    _, subjects = simulate_trial(seed=1, hazard_ratio=2.5, shape=1.5)
    intercepts, coefficients = fit.recalibrate(None, subjects).result.draws[0].T
    event_count = np.sum(subjects["status"] == "death")
    exposure = np.exp(np.outer(coefficients, subjects["trt"])) @ subjects["stop"].to_numpy()
    z = (intercepts - np.log(event_count / exposure)) * np.sqrt(event_count)
    assert abs(z.mean()) < 0.1
    assert z.std() == pytest.approx(1, abs=0.05)


def test_ensemble_prefers_true_model_and_is_saved_and_scored_like_a_fit(tmp_path):
    tables = simulate_trial()
    survival_model = jj.JointModel({}, {"death": FORMULA.removesuffix(" + value(y)")}, id="id", time="time")
    ensemble = jj.stack_models({"joint": MODEL, "plain": survival_model}, *tables, **WINDOW, folds=2, method="optimize")
    assert ensemble.weights["joint"] > 0.7
    brier = ensemble.scores.query("metric == 'brier'").set_index("model")["estimate"]
    assert brier["ensemble"] <= brier[["joint", "plain"]].min() + 1e-12

    ensemble.weights[:] = [0.75, 0.25]
    ensemble.save(tmp_path / "ensemble.nc")
    loaded = jj.load(tmp_path / "ensemble.nc")
    pd.testing.assert_frame_equal(loaded.scores, ensemble.scores)
    assert all(fit.cohort is None for fit in loaded.fits.values())
    joint, plain = (fit.predict_risk(*tables, **WINDOW)["estimate"] for fit in ensemble.fits.values())
    risks = loaded.predict_risk(*tables, **WINDOW)
    np.testing.assert_allclose(risks["estimate"], 0.75 * joint + 0.25 * plain)
    scores = jj.evaluate({"ensemble": loaded, "table": risks}, *tables, **WINDOW).set_index(["model", "metric"])
    assert scores.loc[("table - ensemble", "brier"), "estimate"] == pytest.approx(0, abs=3e-4)


def test_arviz_loo_agrees_with_the_fits_own():
    fit = get_fit()
    tree = fit.build_draws()
    assert "log_likelihood" not in fit.draws
    assert tree["log_likelihood"]["joint"].shape == (1, 4000, 400)
    assert arviz_stats.loo(tree, reff=1).elpd == pytest.approx(fit.loo().elpd, abs=1)
    assert np.isfinite(tree["log_prior"].to_dataset().to_dataarray()).all()


def test_survival_plot_shows_kaplan_meier_curves_and_numbers_at_risk():
    _, subjects = simulate_trial()
    axes, count_axes = jj.plot.survival(get_fit(), "trt").axes
    for arm, rows in subjects.groupby("trt"):
        (line,) = (line for line in axes.lines if line.get_label() == f"trt = {arm}: Kaplan-Meier")
        sample = stats.CensoredData.right_censored(rows["stop"], rows["status"] != "death")
        np.testing.assert_allclose(line.get_ydata(), stats.ecdf(sample).sf.evaluate(line.get_xdata()))
        texts = [text for text in count_axes.texts if text.get_position()[1] == -arm]
        assert [int(text.get_text()) for text in texts] == [np.sum(rows["stop"] >= tick) for tick in axes.get_xticks()]
    pyplot.close("all")


def test_mean_trajectories_are_the_fixed_effects_of_a_linear_model():
    (axes,) = jj.plot.mean_trajectories(get_fit(), "trt").axes
    beta = get_fit().summary()["estimate"]["y"]
    for arm, line in enumerate(axes.lines[::2]):
        expected = beta["Intercept"] + beta["time"] * line.get_xdata() + beta["trt"] * arm
        np.testing.assert_allclose(line.get_ydata(), expected, atol=0.02)
    pyplot.close("all")


def run_command(command_line):
    result = CliRunner().invoke(app, ["--no-cache", *command_line.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def read_output(command_line):
    return pd.read_csv(io.StringIO(run_command(command_line)))


def test_commands_match_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit = get_fit()
    visits, subjects = simulate_trial()
    fit.save("fit.nc")
    visits.to_parquet("visits.parquet")
    subjects.assign(entered=0.0).to_parquet("subjects.parquet")
    options = "fit.nc --visits visits.parquet --subjects subjects.parquet"
    cases = {
        "effect {} --treatment trt --times 5 --hold-markers last": fit.estimate_treatment_effect(
            "trt", times=5, hold_markers=True
        ),
        "schedule {} --landmark 2 --max-risk 0.1": fit.schedule_visit(visits, subjects, landmark=2, max_risk=0.1),
        "evaluate {} --landmark 2 --horizon 3 --curve decision": jj.compute_decision_curve(
            fit, visits, subjects, **WINDOW
        ),
        "forecast {} --entry entered --cut 10 --ongoing none --date 12 --table events": fit.forecast_trial(
            visits, subjects.assign(entered=0.0), entry="entered", cut=10, ongoing=False, dates=12
        ).events,
    }
    for command_line, expected in cases.items():
        np.testing.assert_allclose(read_output(command_line.format(options))["upper"], expected["upper"], rtol=1e-5)

    assert "recalibrated" in run_command(f"recalibrate {options} --out new.nc")
    run_command(f"evaluate {options} --landmark 2 --horizon 3 --out scores.csv")
    run_command(f"evaluate {options} --landmark 2 --horizon 3 --curve calibration --out curve.csv")
    run_command(f"report {options} --treatment trt --validation scores.csv --validation curve.csv --out report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("The overall effect of trt", "Median survival", "Observed over expected"))
    assert not re.search(r"\bnan\b", re.sub(r'base64,[^"]*', "", page))


def test_commands_take_dates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    get_fit().save("fit.nc")
    days = np.array([0, 200, 500])
    visits = pd.DataFrame({"id": 1, "time": ORIGIN + pd.to_timedelta(days, "D"), "y": [0.1, 0.4, 0.9]})
    visits.to_csv("visits.csv", index=False)
    pd.DataFrame({"id": [1], "trt": 1, "first": ORIGIN}).to_csv("subjects.csv", index=False)
    options = "fit.nc --visits visits.csv --subjects subjects.csv --since first --landmark 2017-03-01"
    tables = visits.assign(time=days / 365.25), pd.DataFrame({"id": [1], "trt": 1})
    expected = get_fit().predict_risk(*tables, landmark=731 / 365.25, horizon=2)
    output = run_command(f"predict {options} --horizon 2")
    assert f",{expected['estimate'][0]:.6g}," in output
    run_command(f"patient {options} --out patient.html")
    assert "As known on 2017-03-01" in (tmp_path / "patient.html").read_text()


def test_forecast_command_dates_entry_by_the_start_column(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    days = np.where(np.arange(40) % 2, 1000, 400 + 10 * np.arange(40))
    subjects = pd.DataFrame({"id": range(40), "start": 365 / 365.25, "stop": days / 365.25, "dead": days < 1000})
    event = jj.Event("Surv(start, stop, dead) ~ 1", baseline="exponential")
    jj.JointModel({}, {"death": event}, id="id", time="time", time_unit="years").optimize(None, subjects).save("fit.nc")
    dates = {"diagnosed": ORIGIN, "start": ORIGIN + pd.Timedelta(days=365), "stop": ORIGIN + pd.to_timedelta(days, "D")}
    subjects.assign(**dates).to_csv("subjects.csv", index=False)
    cut = (ORIGIN + pd.Timedelta(days=1000)).date()
    table = read_output(
        f"forecast fit.nc --subjects subjects.csv --since diagnosed --cut {cut} --date {cut} --table events"
    )
    assert table.iloc[0].tolist() == [str(cut), 20, 20, 20]


@pytest.mark.parametrize("command", app.registered_commands, ids=lambda command: command.callback.__name__)
def test_help_shows_no_python_types(command):
    assert not re.search(r"[{}]|<list|<str>|<path>", run_command(f"{command.callback.__name__} --help"))
