"""A survival model alone (`markers={}`) and a mixed model alone (`events={}`), against direct maximum likelihood."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import optimize, special, stats

import jaxjoint as jj
from jaxjoint.cli import app
from jaxjoint.inference.optimization.laplace import QUADRATURE_TOLERANCE
from jaxjoint.inference.optimization.mode_search import MODE_TOLERANCE
from jaxjoint.spec.serialization import parse_model_arguments

pytestmark = pytest.mark.unoptimized

VISITS, SUBJECTS = jj.datasets.pbc()
PATIENT = VISITS[VISITS["id"] == 21], SUBJECTS[SUBJECTS["id"] == 21]
DEATH = jj.Event("Surv(years, status == 'dead') ~ trt + age", baseline="weibull")
MARKER = "log(bili) ~ year + (1 | id)"


def build_model(markers, events, **options):
    return jj.JointModel(markers, events, id="id", time="year", **options)


def maximize(log_likelihood_fn, initial_values):
    options = {"xatol": 1e-8, "fatol": 1e-10, "maxiter": 10_000}
    solution = optimize.minimize(
        lambda x: -log_likelihood_fn(*x), initial_values, method="Nelder-Mead", options=options
    )
    return solution.x, -solution.fun


def compute_weibull_log_likelihood(intercept, shape, trt, age):
    rate = np.exp(intercept + trt * SUBJECTS["trt"] + age * SUBJECTS["age"])
    distribution = stats.weibull_min(shape, scale=rate ** (-1 / shape))
    years = SUBJECTS["years"]
    return np.where(SUBJECTS["status"] == "dead", distribution.logpdf(years), distribution.logsf(years)).sum()


def compute_mixed_log_likelihood(intercept, slope, sigma, sd):
    """Use the closed-form determinant and inverse of a compound-symmetric covariance matrix."""
    residuals = np.log(VISITS["bili"]) - intercept - slope * VISITS["year"]
    count, total = residuals.groupby(VISITS["id"]).agg(["size", "sum"]).to_numpy().T
    mean_variance = sigma**2 + count * sd**2
    quadratic_form = (residuals @ residuals - np.sum(sd**2 * total**2 / mean_variance)) / sigma**2
    log_determinant = np.sum((count - 1) * np.log(sigma**2) + np.log(mean_variance))
    return -(quadratic_form + log_determinant + len(residuals) * np.log(2 * np.pi)) / 2


@pytest.fixture(scope="module")
def survival_fit():
    return build_model({}, {"death": DEATH}, priors="flat").optimize(SUBJECTS)


@pytest.fixture(scope="module")
def mixed_fit():
    return build_model({"bili": MARKER}, {}, priors="flat").optimize(VISITS)


@pytest.mark.parametrize(
    ("fixture_name", "log_likelihood_fn", "initial_values"),
    [
        ("survival_fit", compute_weibull_log_likelihood, [-5, 1.1, -0.1, 0.04]),
        ("mixed_fit", compute_mixed_log_likelihood, [0.5, 0.1, 0.5, 1]),
    ],
)
def test_mode_is_maximum_likelihood_estimate(request, fixture_name, log_likelihood_fn, initial_values):
    fit = request.getfixturevalue(fixture_name)
    expected_estimates, expected_log_likelihood = maximize(log_likelihood_fn, initial_values)
    summary = fit.summary()
    assert fit.converged
    assert (np.abs(summary["estimate"] - expected_estimates) < 0.01 * summary["sd"]).all()
    assert fit.log_likelihood == pytest.approx(expected_log_likelihood, abs=0.02)


@pytest.mark.parametrize(
    "tables",
    [(None, SUBJECTS), (pd.DataFrame(), SUBJECTS), (VISITS, SUBJECTS), (VISITS[["id", "year"]].merge(SUBJECTS),)],
)
def test_survival_model_accepts_each_arrangement_of_tables(survival_fit, tables):
    pd.testing.assert_frame_equal(survival_fit.model.optimize(*tables).summary(), survival_fit.summary())


def test_interval_censoring_without_inspection_times_is_not_simulated():
    event = jj.Event("Interval(years, right, status == 'dead') ~ age", baseline="weibull")
    fit = build_model({}, {"death": event}).optimize(SUBJECTS.assign(right=SUBJECTS["years"] + 1))
    with pytest.raises(jj.ModelError, match="needs inspection times"):
        fit.predictive_check()


def test_bernoulli_mode_matches_dense_quadrature():
    """Rules of 5 and 7 nodes nearly agree here, although both are inaccurate."""
    marker = jj.Marker("hepato ~ year + (1 | id)", family="bernoulli")
    summary = build_model({"hepato": marker}, {}, priors="flat").optimize(VISITS).summary()
    visits = VISITS.dropna(subset="hepato")
    z = np.linspace(-7, 7, 141)
    sign, year = 2 * visits["hepato"].to_numpy(float)[:, None] - 1, visits["year"].to_numpy()[:, None]

    def compute_log_likelihood(intercept, slope, sd):
        log_probs = pd.DataFrame(special.log_expit(sign * (intercept + slope * year + sd * z)))
        return special.logsumexp(log_probs.groupby(visits["id"].to_numpy()).sum() - z**2 / 2, axis=1).sum()

    expected_estimates, _ = maximize(compute_log_likelihood, summary["estimate"])
    tolerance = QUADRATURE_TOLERANCE + MODE_TOLERANCE
    assert (np.abs(summary["estimate"] - expected_estimates) < tolerance * summary["sd"]).all()


def test_survival_model_rejects_repeated_subject(survival_fit):
    with pytest.raises(jj.DataError, match="more than one row for 3 subjects"):
        survival_fit.model.optimize(pd.concat([SUBJECTS, SUBJECTS.head(3)]))


def test_mixed_model_predicts_at_negative_times(mixed_fit):
    shifted_visits = VISITS.assign(year=VISITS["year"] - 20)
    shifted_fit = mixed_fit.model.optimize(shifted_visits)
    actual = shifted_fit.predict_marker(shifted_visits.query("id == 21"), landmark=None, horizon=[0, 20])
    expected = mixed_fit.predict_marker(PATIENT[0], landmark=None, horizon=[0, 20])
    np.testing.assert_allclose(actual["landmark"], expected["landmark"] - 20)
    np.testing.assert_allclose(actual["estimate"], expected["estimate"], atol=0.01)
    assert actual["extrapolated"].tolist() == [False, True]


def test_survival_model_predicts_weibull_risk(survival_fit):
    intercept, shape, trt, age = survival_fit.result.draws[0].T
    subject = PATIENT[1].iloc[0]
    rate = np.exp(intercept + trt * subject["trt"] + age * subject["age"])
    expected_risk = np.mean(1 - np.exp(-rate * (8**shape - 5**shape)))
    for tables in (PATIENT, (None, PATIENT[1]), PATIENT[1:]):
        actual_risk = survival_fit.predict_risk(*tables, landmark=5, times=8)["estimate"].item()
        assert actual_risk == pytest.approx(expected_risk, abs=0.003)


def test_mixed_model_predicts_best_linear_unbiased_predictor(mixed_fit):
    intercept, slope, sigma, sd = mixed_fit.summary()["estimate"]
    past_visits = PATIENT[0].query("year <= 5")
    residuals = np.log(past_visits["bili"]) - intercept - slope * past_visits["year"]
    expected_mean = intercept + 7 * slope + residuals.sum() / (len(residuals) + sigma**2 / sd**2)
    actual_mean = mixed_fit.predict_marker(PATIENT[0], landmark=5, times=7)["estimate"].item()
    assert actual_mean == pytest.approx(expected_mean, abs=0.01)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("markers", "events"),
    [
        ({"bili": MARKER, "hepato": jj.Marker("hepato ~ year + (1 | id)", family="bernoulli")}, {}),
        ({}, {"death": DEATH, "transplant": "Surv(years, status == 'transplant') ~ age"}),
        ({}, {"death": jj.Event(f"{DEATH.formula} + (1 | site)", baseline="weibull")}),
    ],
    ids=["mixed", "competing", "frailty"],
)
def test_sampled_fit_supports_every_applicable_call(markers, events, tmp_path):
    subjects = SUBJECTS.assign(site=SUBJECTS["id"] % 8)
    model = build_model(markers, events)
    fit = model.sample(VISITS, subjects, seed=1, progress=False)
    mode = model.optimize(VISITS, subjects).summary()
    assert fit.converged
    assert ((fit.summary()["estimate"] - mode["estimate"]).abs() < mode["sd"]).all()
    assert model.posterior(VISITS, subjects).audit().passed
    assert model.sample(VISITS, subjects, seed=1, prior_only=True).summary().index.equals(mode.index)
    assert len(fit.random_effects()) == len(subjects) * len(markers)
    assert 0 < fit.loo().p_loo < 5 * len(mode)
    assert np.isfinite(fit.prior_sensitivity()["prior"]).all()
    assert np.isfinite(fit.predictive_check(replicates=5)["estimate"]).all()
    assert abs(fit.residuals("quantile" if markers else "martingale")["residual"].mean()) < 0.1
    if events:
        assert fit.standardize(trt=[0, 1], times=5)["estimate"].notna().all()
        assert (
            jj.evaluate(fit, VISITS, subjects, landmark=3, horizon=5).query("metric == 'auc'")["estimate"].min() > 0.5
        )
        pyplot.close(jj.plot.forest(fit))
    else:
        pyplot.close(jj.plot.trajectories(fit, *PATIENT))
    fit.report(tmp_path / "report.html")
    assert ("Mixed model of" if markers else "Survival model of") in (tmp_path / "report.html").read_text()
    fit.save(tmp_path / "fit.nc", include_data=True)
    assert repr(jj.load(tmp_path / "fit.nc")) == repr(fit)


def test_simulated_cohorts_recover_parameters(survival_fit, mixed_fit):
    subject_plan = SUBJECTS[["id", "trt", "age"]].assign(years=12.0)
    for fit, plan in ((survival_fit, (None, subject_plan)), (mixed_fit, (VISITS[["id", "year"]],))):
        visits, subjects = fit.model.simulate(fit, *plan, seed=1)
        assert len(visits) == len(VISITS) * len(fit.model.markers)
        summary = fit.model.optimize(visits, subjects).summary()
        assert ((summary["estimate"] - fit.summary()["estimate"]).abs() < 4 * summary["sd"]).all()


def test_inapplicable_calls_name_the_missing_part(survival_fit, mixed_fit):
    for call in (
        mixed_fit.hazard_ratios,
        lambda: mixed_fit.predict_risk(*PATIENT, landmark=5, horizon=1),
        lambda: mixed_fit.standardize(times=1),
        lambda: mixed_fit.residuals("martingale"),
        lambda: mixed_fit.loo(part="events"),
        lambda: jj.evaluate(mixed_fit, VISITS, SUBJECTS, landmark=5, horizon=1),
        lambda: jj.plot.prediction(mixed_fit, *PATIENT, landmark=5),
    ):
        with pytest.raises(jj.ModelError, match="needs a model with an event"):
            call()
    for call in (
        survival_fit.residuals,
        lambda: survival_fit.predict_risk(*PATIENT, landmark=None, horizon=1),
        lambda: survival_fit.predict_marker(*PATIENT, landmark=5, horizon=1),
        lambda: jj.plot.trajectories(survival_fit, *PATIENT),
    ):
        with pytest.raises(jj.ModelError, match="needs a model with a marker"):
            call()
    with pytest.raises(jj.ModelError, match="both empty"):
        build_model({}, {})


def test_command_fits_model_without_markers_section(survival_fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toml = (
        f'id = "id"\ntime = "year"\npriors = "flat"\n[events.death]\nformula = "{DEATH.formula}"\nbaseline = "weibull"'
    )
    assert jj.JointModel(**parse_model_arguments(tomllib.loads(toml))) == survival_fit.model
    (tmp_path / "model.toml").write_text(toml)
    jj.write_table(SUBJECTS, "subjects.csv")
    arguments = ["--no-cache", "fit", "model.toml", "--subjects", "subjects.csv", "--map", "--out", "fit.nc"]
    assert not app(arguments, standalone_mode=False)
    pd.testing.assert_frame_equal(jj.load("fit.nc").summary(), survival_fit.summary(), rtol=1e-6)
