"""Trial forecasts, scheduled visits and patient reports, against grids, closed forms and other libraries."""

import functools
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv
from support.cohorts import make_model
from support.grid_oracles import (
    FIRST_PARAMS,
    MARKER_PARAMS,
    SECOND_PARAMS,
    compute_cumulative_hazard,
    compute_marker_log_density,
    flatten_params,
    get_mixture_fit,
    make_fit_stub,
    make_illness_death_fit,
    make_multistate_tables,
    make_noise_tables,
    simulate_cohort,
)

import jaxjoint as jj
from jaxjoint.prediction.log_rank import compare_arms

pytestmark = pytest.mark.unoptimized

CUT = {"entry": "entered", "cut": 5.0}
RATES = np.array([0.2, 0.1])  # of death, by arm
OTHER_RATE = 0.05


def get_dated_fit():
    fit = get_mixture_fit()
    return replace(fit, model=replace(fit.model, time_unit="years", units={"y": "mm"}))


@functools.cache
def make_interim_tables():
    visits, subjects = simulate_cohort(24, seed=2)
    subjects = subjects.assign(entered=subjects["id"] / 8)
    limit = 5 - subjects["entered"]
    subjects = subjects.assign(dead=subjects["dead"] * (subjects["stop"] <= limit))
    subjects["stop"] = subjects["stop"].where(subjects["dead"] == 1, limit)
    return visits[visits["t"] <= visits["id"].map(subjects["stop"])], subjects


def compute_risk(p, visits, row, landmark, end):
    past_hazard = compute_cumulative_hazard(p, landmark, row)
    mass = special.softmax(compute_marker_log_density(p, visits[visits["id"] == row.id], row.trt) - past_hazard)
    return mass @ -np.expm1(past_hazard - compute_cumulative_hazard(p, end, row))


def test_event_counts_match_grid_and_share_each_parameter_draw():
    visits, subjects = make_interim_tables()
    observed_count = subjects["dead"].sum()
    forecast = get_mixture_fit().forecast_trial(
        visits, subjects, **CUT, dates=[5, 8], target_events=[1, observed_count + 5, 25], dropout_rate=0, draws=True
    )
    survivors = list(subjects[subjects["dead"] == 0].itertuples())
    risks = np.array(
        [
            [compute_risk(p, visits, row, row.stop, row.stop + 3) for row in survivors]
            for p in (FIRST_PARAMS, SECOND_PARAMS)
        ]
    )
    variance = np.sum(risks * (1 - risks), axis=1).mean() + risks.sum(axis=1).var()
    counts = forecast.events["draws"][1]
    assert forecast.observed_count == observed_count
    assert forecast.events.loc[0, ["estimate", "lower", "upper"]].tolist() == [observed_count] * 3
    assert abs(counts.mean() - observed_count - risks.sum(axis=1).mean()) < 4 * np.sqrt(variance / 1024)
    assert counts.var() == pytest.approx(variance, rel=4 * np.sqrt(2 / 1024))
    first, later, impossible = forecast.milestones["draws"]
    np.testing.assert_allclose(first, subjects.eval("entered + stop")[subjects["dead"] == 1].min())
    np.testing.assert_array_equal(later <= 8, counts >= observed_count + 5)
    assert np.isnan(impossible).all()
    assert forecast.milestones["probability_reached"].iloc[-1] == 0


def test_dates_give_the_forecast_of_numbers():
    visits, subjects = make_interim_tables()
    origin = pd.Timestamp("2020-01-01")
    to_date = functools.partial(pd.to_datetime, unit="D", origin=origin)
    options = {"target_events": 15, "treatment": "trt", "replicates": 256}
    expected = get_mixture_fit().forecast_trial(visits, subjects, **CUT, dates=8, **options)
    dated_subjects = subjects.assign(entered=to_date(subjects["entered"] * 365.25))
    actual = get_dated_fit().forecast_trial(
        visits, dated_subjects, entry="entered", cut=to_date(5 * 365.25), dates="2028-01-01", **options
    )
    pd.testing.assert_frame_equal(actual.events.iloc[:, 1:], expected.events.iloc[:, 1:])
    assert abs(actual.milestones["estimate"][0] - to_date(expected.milestones["estimate"][0] * 365.25)).days < 1
    pd.testing.assert_frame_equal(actual.success, expected.success, atol=1e-6)
    assert "1 vs 0" in repr(actual)


def simulate_exponential_trial(subjects, planned_count, rng):
    """Complete the trial with competing risks, dropout at a rate of 0.03, and 20 new subjects per unit of time."""
    arm = np.r_[subjects["trt"], rng.integers(0, 2, planned_count)]
    entered = np.r_[subjects["entered"], 5 + rng.exponential(1 / 20, planned_count).cumsum()]
    latent_times = rng.exponential(1 / np.array([RATES[arm], np.full(len(arm), OTHER_RATE + 0.03)]))
    is_active = np.r_[subjects["cause"] == 0, np.ones(planned_count, bool)]
    duration = np.r_[subjects["stop"], np.zeros(planned_count)] + is_active * latent_times.min(0)
    is_death = np.where(
        is_active, latent_times.argmin(0) == 0, np.r_[subjects["cause"] == 1, np.zeros(planned_count)] > 0
    )
    date = np.sort((entered + duration)[is_death])[49]
    time, is_event = np.minimum(duration, date - entered), is_death & (entered + duration <= date)
    samples = [
        stats.CensoredData.right_censored(time[rows], ~is_event[rows])
        for rows in ((arm == k) & (time > 0) for k in (1, 0))
    ]
    return np.sum(is_death & (entered + duration <= 7)), date, stats.logrank(*samples).statistic < special.ndtri(0.025)


def test_enrolment_dropout_and_final_analysis_match_direct_simulation():
    _, subjects = make_noise_tables()
    subjects = subjects.assign(entered=subjects["id"] / 15, cause=(subjects["id"] % 6).map({0: 1, 1: 2}).fillna(0))
    subjects["stop"] = (5 - subjects["entered"]) * np.where(subjects["cause"] == 0, 1, 0.5)
    events = {
        "death": jj.Event("Surv(stop, cause == 1) ~ trt", baseline="exponential"),
        "other": jj.Event("Surv(stop, cause == 2) ~ 1", baseline="exponential"),
    }
    params = flatten_params(
        death={"Intercept": np.log(0.2), "trt": np.log(0.5)}, other={"Intercept": np.log(OTHER_RATE)}
    )
    fit = make_fit_stub(jj.JointModel({}, events, id="id", time="t"), None, subjects, params)
    plan = {"planned_subjects": 80, "enrollment_rate": 20, "dropout_rate": 0.03}
    forecast = fit.forecast_trial(
        None, subjects, **CUT, **plan, events="death", dates=7, target_events=50, treatment="trt", draws=True
    )
    rng = np.random.default_rng(0)
    counts, dates, successes = np.array([simulate_exponential_trial(subjects, 80, rng) for _ in range(600)]).T
    assert stats.ttest_ind(forecast.events["draws"][0], counts).pvalue > 1e-3
    assert stats.ks_2samp(forecast.milestones["draws"][0], dates).pvalue > 1e-3
    standard_error = successes.std() * np.sqrt(1 / 600 + 1 / 1024)
    assert abs(forecast.success["probability_log_rank"][0] - successes.mean()) < 4 * standard_error
    with pytest.raises(jj.ModelError, match="events="):
        fit.forecast_trial(None, subjects, **CUT)


@pytest.mark.parametrize("seed", range(3))
def test_arm_comparison_matches_scipy_and_scikit_survival(seed):
    rng = np.random.default_rng(seed)
    is_treated, is_event = rng.random((2, 80)) < [[0.5], [0.7]]
    time = np.ceil(rng.exponential(5 + 3 * is_treated))  # Rounding creates ties.
    result = compare_arms(time, is_event, is_treated, np.zeros(80))
    samples = [stats.CensoredData.right_censored(time[rows], ~is_event[rows]) for rows in (is_treated, ~is_treated)]
    assert result.z == pytest.approx(stats.logrank(*samples).statistic)
    cox = CoxPHSurvivalAnalysis(tol=1e-14).fit(is_treated[:, None] * 1.0, Surv.from_arrays(is_event, time))
    assert result.hazard_ratio == pytest.approx(np.exp(cox.coef_[0]), rel=1e-6)
    two_strata = compare_arms(
        np.r_[time, 3 * time], np.tile(is_event, 2), np.tile(is_treated, 2), np.repeat([0, 1], 80)
    )
    assert two_strata == pytest.approx((result.z * np.sqrt(2), result.hazard_ratio))


def test_censoring_before_the_cut_is_ambiguous_unless_explained():
    visits, subjects = make_interim_tables()
    subjects = subjects.assign(followed=np.where(subjects["id"] % 2, "Y", "N"))
    forecast_trial = functools.partial(
        get_mixture_fit().forecast_trial,
        visits,
        subjects,
        entry="entered",
        cut=5.5,
        dates=9,
        replicates=256,
        dropout_rate=0,
    )
    with pytest.raises(jj.DataError, match="ongoing="):
        forecast_trial()
    counts = [forecast_trial(ongoing=ongoing).events["estimate"][0] for ongoing in (False, "followed", True)]
    assert subjects["dead"].sum() == counts[0] < counts[1] < counts[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cut": 4.0}, "ends after the cut"),
        ({"cut": "2024-01-01"}, "as dates"),
        ({"entry": "entred"}, "'entered'"),
        ({"alpha": 5}, "alpha"),
        ({"target_events": 0}, "target_events"),
        ({"treatment": "trt"}, "final_date"),
        ({"strata": "sex"}, "treatment="),
        ({"treatment": "trt", "final_date": -1}, "before the cut"),
        ({"enrollment_rate": 3}, "planned_subjects"),
        ({"dates": 20, "horizon": 2}, "horizon"),
        ({"planned_subjects": 10**6}, "limit"),
        ({"ongoing": "sex"}, "true or false"),
    ],
)
def test_invalid_forecast_argument_is_named_in_error(options, message):
    with pytest.raises((jj.DataError, jj.ModelError), match=message):
        get_mixture_fit().forecast_trial(*make_interim_tables(), **CUT | options)


@pytest.mark.parametrize("max_risk", [0.01, 0.2])
def test_scheduled_visit_matches_root_of_grid_risk(max_risk):
    visits, subjects = make_interim_tables()
    subjects = subjects[subjects["dead"] == 0][:5]
    visits = visits[visits["id"].isin(subjects["id"])]
    table = get_mixture_fit().schedule_visit(visits, subjects, max_risk=max_risk, max_interval=20)
    assert table["risk"].between(0.9 * max_risk, max_risk).all()
    for row, visit in zip(subjects.itertuples(), table.itertuples(), strict=True):
        assert visit.landmark == visits.loc[visits["id"] == row.id, "t"].max()

        def compute_excess(end, row=row, landmark=visit.landmark):
            return (
                np.mean([compute_risk(p, visits, row, landmark, end) for p in (FIRST_PARAMS, SECOND_PARAMS)]) - max_risk
            )

        expected_interval = optimize.brentq(compute_excess, visit.landmark, 30) - visit.landmark
        assert visit.interval == pytest.approx(expected_interval, rel=0.07)
    last = table.iloc[-1]
    risks = get_mixture_fit().predict_risk(visits, subjects, landmark=None, horizon=last["interval"])
    assert risks["estimate"].iloc[-1] == pytest.approx(last["risk"], rel=1e-9)


def test_schedule_explains_missing_and_capped_visits():
    visits, subjects = make_interim_tables()
    table = get_mixture_fit().schedule_visit(visits, subjects, landmark=5, max_risk=0.9, max_interval=0.5)
    assert table["time"].isna().tolist() == (subjects["dead"] == 1).tolist()
    assert set(table["interval"].dropna()) == {0.5}
    assert (table["note"] != "").all()
    with pytest.raises(jj.ModelError, match="max_risk"):
        get_mixture_fit().schedule_visit(visits, subjects, max_risk=5)


def test_several_landmarks_equal_separate_predictions():
    predict_risk = functools.partial(get_mixture_fit().predict_risk, *make_interim_tables(), horizon=[1, 2])
    separate = pd.concat([predict_risk(landmark=landmark) for landmark in (2, 1)])
    pd.testing.assert_frame_equal(
        predict_risk(landmark=[2, 1]), separate.sort_values("id", kind="stable", ignore_index=True)
    )


def test_patient_report_shows_one_subject_in_dates_and_units(tmp_path):
    visits = pd.DataFrame({"id": ["<b>7"] * 2 + ["other"], "t": [0, 366 / 365.25, 0], "y": [1.25, 2.875, 999.0]})
    subjects = pd.DataFrame({"id": ["<b>7", "other"], "trt": 1, "age": [65.0, 71.5], "sex": "m", "first": "2020-01-01"})
    fit = get_dated_fit()
    path = tmp_path / "patient.html"
    fit.write_patient_report(path, visits, subjects, subject="<b>7", since="first", landmark="2021-07-01", horizon=2)
    page = re.sub(r"base64,[^\"]*", "", path.read_text())
    assert not re.search(r"other\b|999|71\.5|<b>|<script", page)
    assert path.stat().st_mode & 0o777 == 0o600
    landmark = 547 / 365.25
    risk, earlier_risk = (
        100 * fit.predict_risk(visits[:count], subjects[:1], landmark=landmark, horizon=2)["estimate"][0]
        for count in (2, 1)
    )
    assert float(re.search(r'"risk">([\d.]+)%', page)[1]) == pytest.approx(risk, abs=0.5)
    assert float(re.search(r"on 2021-01-01, it would be ([\d.]+)%", page)[1]) == pytest.approx(earlier_risk, abs=0.5)
    time = fit.schedule_visit(visits[:2], subjects[:1], landmark=landmark)["time"][0]
    next_date = pd.Timestamp("2020-01-01") + pd.Timedelta(days=int(time * 365.25))
    for text in ("&lt;b&gt;7", "y (mm)", "2.875", "As known on 2021-07-01", f"No later than {next_date.date()}"):
        assert text in page
    for options, message in [({}, "subject="), ({"subject": 8}, "no subject"), ({"subject": "other"}, "range")]:
        with pytest.raises(jj.DataError, match=message):
            fit.write_patient_report(path, visits, subjects, **options)


def test_patient_report_does_not_match_text_ids_as_numbers(tmp_path):
    visits = pd.DataFrame({"id": "1.10", "t": [0.0, 1.0], "y": [1.125, 2.875]})
    subjects = pd.DataFrame({"id": ["1.1", "1.10"], "trt": 1, "age": 65.0, "sex": "m"})
    path = tmp_path / "patient.html"
    get_mixture_fit().write_patient_report(path, visits, subjects, subject="1.1", landmark=9.99)
    assert "2.875" not in path.read_text()
    assert "follow-up ends then" in path.read_text()
    with pytest.raises(jj.DataError, match="no subject"):
        get_mixture_fit().write_patient_report(path, visits, subjects[1:], subject="1.1")


def test_default_landmark_includes_events_after_the_last_visit(tmp_path):
    visits, subjects = make_interim_tables()
    has_died = subjects["dead"] == 1
    assert get_mixture_fit().schedule_visit(visits, subjects)["time"].isna().tolist() == has_died.tolist()
    path = tmp_path / "patient.html"
    with pytest.raises(jj.DataError, match="shows death"):
        get_mixture_fit().write_patient_report(path, visits, subjects, subject=subjects["id"][has_died].iloc[0])
    visits, rows = make_multistate_tables()
    make_illness_death_fit("forward")[0].write_patient_report(path, visits[visits["t"] < 1], rows, subject=1)
    assert "onset at t 1.025" in path.read_text()


def test_planned_subjects_take_covariates_first_measured_after_entry():
    visits, subjects = make_interim_tables()
    visits = visits.assign(t=visits["t"].clip(lower=1e-3), dose=np.arange(len(visits)) % 3)
    model = make_model("y ~ t + dose + (1 | id)", "Surv(stop, dead) ~ value(y)", "exponential")
    params = flatten_params(MARKER_PARAMS, y={"dose": 0.1}, death={"Intercept": np.log(0.2), "value(y)": 0})
    forecast = make_fit_stub(model, visits, subjects, params).forecast_trial(
        visits, subjects, **CUT, dates=7, planned_subjects=30, enrollment_rate=1e9, dropout_rate=0, replicates=256
    )
    at_risk_count, risk = np.sum(subjects["dead"] == 0) + 30, -np.expm1(-0.4)
    error = forecast.events["estimate"][0] - forecast.observed_count - at_risk_count * risk
    assert abs(error) < 4 * np.sqrt(at_risk_count * risk * (1 - risk) / 256)
