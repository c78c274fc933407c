"""Prediction validates its input, labels its output scale, and is invariant to round-off and empty rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.cohorts import build_pbc_model, replace_cell
from support.paths import FILES

import jaxjoint as jj

pytestmark = pytest.mark.unoptimized

VISITS, SUBJECTS = (table[table["id"] <= 100] for table in jj.datasets.pbc())
HISTORY = pd.DataFrame({"id": 1, "year": [0.0, 1, 2], "bili": [1.0, 1.2, 9.0]})
PATIENT = pd.DataFrame({"id": [1], "age": [55.0], "trt": [1]})
PARAMS = {("y", "Intercept"): 0.5, ("y", "year"): 0.2, ("y", "sigma"): 0.4, ("random", "sd(y:Intercept)"): 1.0}
PARAMS |= {("death", "Intercept"): -6, ("death", "age"): 0.04, ("death", "trt"): -0.2, ("death", "value(y)"): 1.0}


def fix_parameters(model, values, *tables):
    """Return a fit whose draws are within 1e-4 of `values`."""
    priors = {label: jj.Normal(value, 1e-4) for label, value in values.items()}
    return replace(model, priors=priors).sample(*tables, seed=1, prior_only=True)


def build_model(marker="log(bili) ~ year + (1 | id)", terms="age + trt + value(y)", **options):
    return build_pbc_model(terms, marker, "exponential", **options)


@pytest.fixture(scope="module")
def fit():
    return fix_parameters(
        build_model(units={"bili": "mg/dL", "age": "years"}, time_unit="years"), PARAMS, VISITS, SUBJECTS
    )


@pytest.mark.parametrize(
    ("history", "patient", "message"),
    [
        (HISTORY.assign(bili=[1, 1, 999]), PATIENT, "bili = 999 mg/dL is far outside"),
        (
            HISTORY.assign(bili=[1, 1, 1e-5]),
            PATIENT,
            r"bili = 1e-05 mg/dL is far outside the fit's range of log\(bili\)",
        ),
        (
            HISTORY,
            PATIENT.assign(age=20_000),
            "age = 20000 years is far outside the fit's range of age, about 20 to 80 years",
        ),
        (HISTORY, PATIENT.assign(age=-9), "age = -9 years is far outside"),
        (HISTORY, PATIENT.assign(years=500.0, status="dead"), "years = 500 years is far outside"),
        (HISTORY, PATIENT.assign(trt=2), "trt = 2 is far outside"),
        (HISTORY.assign(year=[0, 365, 730]), PATIENT, "year = 365 years is far outside"),
    ],
)
def test_out_of_range_value_raises_unless_allowed_or_omitted(fit, history, patient, message):
    for predict in (fit.predict_risk, fit.predict_marker):
        with pytest.raises(jj.DataError, match=rf"{message}.*\(id 1\).*out_of_range"):
            predict(history, patient, landmark=2, horizon=3)
        assert predict(history, patient, landmark=2, horizon=3, out_of_range="allow")["estimate"].notna().all()
        tables = (
            pd.concat([invalid, valid.assign(id=2)]) for invalid, valid in ((history, HISTORY), (patient, PATIENT))
        )
        result = predict(*tables, landmark=2, horizon=3, out_of_range="omit")
        assert result["estimate"].isna().tolist() == result["note"].str.contains(message).tolist() == [True, False]
        single_subject = predict(HISTORY.assign(id=2), PATIENT.assign(id=2), landmark=2, horizon=3)
        assert result["estimate"][1] == pytest.approx(single_subject["estimate"].item(), rel=1e-9)


def test_input_ranges_do_not_disclose_patient_values(fit):
    for column, table in (("age", SUBJECTS), ("bili", VISITS)):
        input_range = fit.design.state.input_ranges[column]
        assert input_range.low < table[column].min() < table[column].max() < input_range.high
        assert input_range.low % 1 == input_range.high % 1 == 0


def test_format_1_range_check_uses_stored_means_and_sds():
    fit = jj.load(FILES / "format_1.nc")
    visits, subjects = (table[table["id"] == 21] for table in (VISITS, SUBJECTS))
    with pytest.raises(jj.DataError, match=r"year = .* is far outside"):
        fit.predict_risk(visits.assign(year=visits["year"] * 365.25), subjects, landmark=5, horizon=3)
    with pytest.raises(jj.DataError, match=r"bili = .* is far outside"):
        fit.predict_risk(visits.assign(bili=1e12), subjects, landmark=5, horizon=3)


def test_scores_omit_subject_for_every_model(fit):
    subjects = replace_cell(SUBJECTS, "age", 20_000, 2)
    options = {"landmark": 2, "horizon": 3}
    with pytest.raises(jj.DataError, match="age = 20000"):
        jj.evaluate(fit, VISITS, subjects, **options)
    models = {"age": SUBJECTS[["id"]].assign(risk=SUBJECTS["age"] / 100), "fit": fit}
    actual = jj.evaluate(models, VISITS, subjects, out_of_range="omit", **options)
    expected = jj.evaluate(models, *(table[table["id"] != 2] for table in (VISITS, SUBJECTS)), **options)
    pd.testing.assert_frame_equal(actual.drop(columns="note"), expected.drop(columns="note"))
    assert actual["note"].str.contains("omitted 1 subject out of range").all()


def test_standardize_rejects_out_of_range_settings(fit):
    with pytest.raises(jj.DataError, match="age = 20000 years"):
        fit.standardize(age=[20_000], times=1)


def test_risk_is_nan_after_terminal_event(fit):
    risks = fit.predict_risk(VISITS, SUBJECTS, landmark=5, horizon=3).merge(SUBJECTS)
    has_died = (risks["years"] <= 5) & (risks["status"] == "dead")
    assert risks["estimate"].isna().equals(has_died)
    assert set(risks["note"][has_died]) == {"the outcome shows death by the landmark"}
    without_outcomes = fit.predict_risk(VISITS, SUBJECTS[["id", "age", "trt"]], landmark=5, horizon=3)
    assert_allclose(risks["estimate"][~has_died], without_outcomes["estimate"][~has_died], rtol=1e-9)
    merged = fit.predict_risk(VISITS[["id", "year", "bili"]].merge(SUBJECTS), landmark=5, horizon=3)
    assert merged["estimate"].isna().equals(has_died)
    with pytest.raises(jj.DataError, match="no risk to plot: the outcome shows death"):
        jj.plot.prediction(fit, HISTORY, PATIENT.assign(years=2.5, status="dead"), landmark=3)


@pytest.mark.parametrize("outcome", [{"years": np.nan, "status": None}, {"years": 1.0, "status": "in follow-up"}])
def test_unknown_outcome_is_treated_as_event_free(fit, outcome):
    assert fit.predict_risk(HISTORY, PATIENT.assign(**outcome), landmark=2, horizon=3)["estimate"].item() > 0


def test_predict_marker_back_transforms_to_original_scale(fit):
    """With no random effects, log(bili) at year 3 is Normal(1.1, 0.4)."""
    options = {"landmark": 2, "times": 3, "population": True, "quantity": ["mean", "value", "slope", "observation"]}
    model_scale, original_scale = (
        fit.predict_marker(HISTORY, PATIENT, scale=scale, **options) for scale in ("model", "original")
    )
    assert model_scale["scale"].tolist() == ["log(bili)"] * 2 + ["log(bili) per unit of year", "log(bili)"]
    assert original_scale["scale"].tolist() == ["bili"] * 2 + ["bili per unit of year", "bili"]
    assert (model_scale["unit"][0], original_scale["unit"][0]) == ("bili in mg/dL", "mg/dL")
    distribution = stats.lognorm(0.4, scale=np.exp(1.1))
    assert_allclose(
        original_scale["estimate"][:3],
        [distribution.mean(), distribution.median(), 0.2 * distribution.median()],
        rtol=1e-3,
    )
    assert_allclose(original_scale.loc[3, ["lower", "upper"]].astype(float), distribution.interval(0.95), rtol=0.1)


def test_observations_respect_detection_limits():
    marker = jj.Marker("log(bili) ~ year + (1 | id)", lower="limit", upper=4.0)
    fit = fix_parameters(build_model(marker), PARAMS, VISITS.assign(limit=0.5), SUBJECTS)
    options = {
        "landmark": 2,
        "times": 3,
        "population": True,
        "quantity": "observation",
        "scale": "original",
        "draws": True,
    }
    for tables in ((HISTORY.assign(limit=[0.5, 0.5, 2.0]), PATIENT), (None, PATIENT.assign(limit=2.0))):
        draws = fit.predict_marker(*tables, **options)["draws"].item()
        assert_allclose([draws.min(), draws.max()], [2, 4])
        assert np.isclose(draws, 4).mean() == pytest.approx(stats.norm(1.1, 0.4).sf(np.log(4)), abs=0.05)


def test_units_label_outputs(fit, tmp_path):
    units = fit.hazard_ratios(per={"age": 10})["unit"]["death"]
    assert units.tolist() == [
        "a rise of 10 in age (years)",
        "trt: yes vs no",
        "a rise of 1 in log(bili) (bili in mg/dL)",
    ]
    fit.save(tmp_path / "fit.nc")
    assert jj.load(tmp_path / "fit.nc").model == fit.model
    with pytest.raises(jj.ModelError, match="Did you mean 'bili'"):
        build_model(units={"billi": "mg/dL"})


def test_draws_outside_domain_use_limit_of_hazard():
    """The hazard is 0.1 sqrt(max(1 + b - 0.1 t, 0)), and b is Normal(0, 0.2) at landmark 0."""
    values = {("y", "Intercept"): 1, ("y", "year"): -0.1, ("y", "sigma"): 0.4, ("random", "sd(y:Intercept)"): 0.2}
    values |= {("death", "Intercept"): np.log(0.1), ("death", "log(value(y))"): 0.5}
    fit = fix_parameters(build_model("albumin ~ year + (1 | id)", "log(value(y))"), values, VISITS, SUBJECTS)
    result = fit.predict_risk(None, PATIENT, landmark=0, times=8)
    level = stats.norm(1, 0.2).ppf(np.linspace(0.0005, 0.9995, 1_000))
    expected = np.mean(-np.expm1(-2 / 3 * (level**1.5 - np.maximum(level - 0.8, 0) ** 1.5)))
    assert result["estimate"].item() == pytest.approx(expected, abs=0.005)
    assert "of the draws a functional form leaves its transformation's domain" in result["note"].item()


def test_standardize_flags_extrapolation_by_age():
    visits = VISITS.assign(year=VISITS["year"] + VISITS["id"].map(SUBJECTS.set_index("id")["age"]))
    event = jj.Event("Surv(age, age + years, status == 'dead') ~ trt", baseline="exponential")
    model = jj.JointModel({"y": "log(bili) ~ 1 + (1 | id)"}, {"death": event}, id="id", time="year")
    max_supported_time = (SUBJECTS["age"] + SUBJECTS["years"]).max() - SUBJECTS["age"].max()
    assert max_supported_time + 0.1 < SUBJECTS["years"].max()
    curves = model.sample(visits, SUBJECTS, seed=1, prior_only=True).standardize(
        times=[max_supported_time, max_supported_time + 0.1]
    )
    assert curves["extrapolated"].equals(curves["time"] > max_supported_time)


@pytest.mark.parametrize(
    ("years", "landmark"),
    [
        (np.array([62.4, 63.4, 64.4]) - 62.4, 2),
        (np.float32([0, 1, 2.2]), 2.2),
        (np.float32([62.3, 63.3, 64.3]) - np.float32(62.3), 2),
        (np.array([0, 1, 700 / 365.25]) + 55.3 - 55.3, 700 / 365.25 - 3e-15),
    ],
)
def test_visit_at_landmark_is_included_despite_round_off(fit, years, landmark):
    assert np.float64(years[-1]) > landmark
    expected, actual = (
        fit.predict_risk(HISTORY.assign(year=visit_times), PATIENT, landmark=landmark, horizon=3)["estimate"].item()
        for visit_times in ([0, 1, landmark], years)
    )
    assert actual == pytest.approx(expected, rel=1e-6)


def test_scores_are_invariant_to_round_off(fit):
    subjects = SUBJECTS.assign(years=np.ceil(SUBJECTS["years"] * 3) / 3)
    noisy = subjects.assign(years=subjects["years"] + subjects["age"] - subjects["age"])
    expected, actual = (jj.evaluate(fit, VISITS, table, landmark=5 / 3, horizon=7 / 3) for table in (subjects, noisy))
    assert_allclose(actual["estimate"], expected["estimate"], rtol=1e-6)
    assert expected["cases"][0] == np.sum(subjects["years"].between(1.8, 4.1) & (subjects["status"] == "dead"))


def test_rows_without_measurement_do_not_change_default_landmark(fit):
    padded = pd.concat([HISTORY, HISTORY.assign(year=[3.0, 7.0, 700.0], bili=np.nan)])
    expected, actual = (fit.predict_risk(table, PATIENT, landmark=None, horizon=2) for table in (HISTORY, padded))
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.filterwarnings("ignore::jaxjoint.DataWarning")
@pytest.mark.parametrize(
    "terms",
    [
        "site + rare",
        *(pytest.param(term, marks=pytest.mark.slow) for term in ("factor(rare)", "strata(site)", "I(site == 'a')")),
    ],
)
@pytest.mark.integration
def test_cross_validation_scores_every_subject_with_rare_level(terms):
    site = np.select([SUBJECTS["id"] == 2, SUBJECTS["id"] % 2 == 0], ["a", "b"], "c")
    subjects = SUBJECTS.assign(site=site, rare=1.0 * (SUBJECTS["id"] == 6))
    options = {"landmark": 2, "horizon": 4, "folds": 2, "method": "optimize"}
    scores = jj.cross_validate(build_model(terms=f"{terms} + value(y)"), VISITS, subjects, **options).set_index(
        "metric"
    )
    assert scores.loc["auc", "at_risk"] == np.sum(subjects["years"] > 2)
    assert scores.loc["auc", "estimate"] > 0.7


def test_value_outside_cut_breaks_raises():
    visits, subjects = jj.datasets.pbc()
    visits = visits[["id", "year", "bili"]]
    patient = subjects[subjects["id"] == 21].assign(age=81)
    marker = "log(bili) ~ year + cut(age, c(20, 50, 80)) + (1 | id)"
    for model in (build_pbc_model("cut(age, c(20, 50, 80)) + value(y)"), build_pbc_model("value(y)", marker)):
        fit = model.sample(visits, subjects, seed=1, draws=8, chains=2, prior_only=True)
        with pytest.raises(jj.DataError, match=r"age = 81 is .* to 80, for 1 subject \(id 21\)"):
            fit.predict_risk(visits[visits["id"] == 21], patient, landmark=5, horizon=1)
        with pytest.raises(jj.DataError, match=r"age.* undefined for .*id 21"):
            fit.predict_risk(visits[visits["id"] == 21], patient, landmark=5, horizon=1, out_of_range="allow")
