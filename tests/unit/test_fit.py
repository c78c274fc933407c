"""The public API of models and fits: tables, draws, printing, separate fits and simulation."""

import arviz_stats
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from support.cohorts import DEATH_FORMULA, LINEAR_MARKER, TRUE_PARAMS, make_model, make_schedule, simulate_trial

import jaxjoint as jj

WEIBULL = make_model(baseline="weibull")
INTERVAL_COLUMNS = ["estimate", "lower", "upper"]


@pytest.fixture(scope="module")
def tables():
    return simulate_trial(100)[:2]


@pytest.fixture(scope="module")
def sampled(tables):
    return WEIBULL.sample(*tables, seed=1, progress=False)


@pytest.fixture(scope="module")
def optimised(tables):
    return WEIBULL.optimize(*tables)


@pytest.fixture(params=["sampled", "optimised"])
def fit(request):
    return request.getfixturevalue(request.param)


def get_draws(fit, submodel, term):
    return fit.draws["posterior"][submodel].sel({f"{submodel}_term": term}).to_numpy().ravel()


# Tables and draws


def test_summary_has_one_row_per_parameter(fit, sampled):
    summary = fit.summary()
    diagnostic_columns = ["ess_bulk", "ess_tail", "r_hat"] if fit is sampled else []
    assert summary.index.names == ["submodel", "term"]
    assert summary.index.tolist() == list(TRUE_PARAMS)
    assert summary.columns.tolist() == ["estimate", "sd", "lower", "upper", *diagnostic_columns]
    assert ((summary["lower"] < summary["estimate"]) & (summary["estimate"] < summary["upper"])).all()
    assert fit.converged is True


def test_summary_is_indexable_by_label_without_warning(fit):
    summary = fit.summary()
    assert summary.loc[("death", "age"), "sd"] == summary.loc["death"].loc["age", "sd"]
    assert summary.loc["death", "age"]["sd"] == summary["sd"]["death", "age"]


def test_mutating_result_does_not_change_fit(fit):
    for get_table in (fit.summary, fit.random_effects, fit.hazard_ratios):
        expected, mutated = get_table().copy(), get_table()
        mutated.loc[:, "estimate"] = 0.0
        pd.testing.assert_frame_equal(get_table(), expected)


def test_summary_matches_draws(sampled):
    for label, row in sampled.summary().iterrows():
        draws = get_draws(sampled, *label)
        expected = [draws.mean(), draws.std(ddof=1), *np.quantile(draws, [0.025, 0.975])]
        np.testing.assert_allclose(row.iloc[:4], expected, rtol=1e-3)


def test_draws_at_mode_match_interval_coverage(optimised):
    for label, row in optimised.summary().iterrows():
        draws = get_draws(optimised, *label)
        coverage = np.mean((row["lower"] < draws) & (draws < row["upper"]))
        assert abs(coverage - 0.95) < 4 * np.sqrt(0.95 * 0.05 / len(draws))


def test_arviz_accepts_draws(fit):
    assert fit.draws["posterior"]["death"].dims == ("chain", "draw", "death_term")
    table = arviz_stats.summary(fit.draws, kind="stats")
    assert table.index.tolist() == [f"{submodel}[{term}]" for submodel, term in TRUE_PARAMS]


def test_diagnostics_match_arviz(sampled):
    table = arviz_stats.summary(sampled.draws, round_to="none")
    np.testing.assert_allclose(table[["ess_bulk", "r_hat"]], sampled.summary()[["ess_bulk", "r_hat"]], rtol=1e-6)
    assert sampled.draws["sample_stats"]["diverging"].sum() == sampled.diagnostics["divergences"]


@pytest.mark.parametrize("name", ["cd4/cd8", "draw"])
def test_marker_name_is_rejected_or_present_in_draws(name, tables):
    try:
        joint_model = make_model(
            {name: LINEAR_MARKER}, DEATH_FORMULA.replace("value(y)", f"value(`{name}`)"), "weibull"
        )
    except jj.ModelError as error:
        assert name in str(error)
    else:
        assert len(joint_model.optimize(*tables).draws["posterior"].data_vars) == 3


def test_log_likelihood_is_marginal_likelihood_at_mode(optimised, sampled, tables):
    by_subject = WEIBULL.posterior(*tables).marginal_log_likelihood(optimised.summary()["estimate"])
    assert optimised.log_likelihood == pytest.approx(by_subject.sum(), abs=0.01)
    with pytest.raises(jj.ModelError, match=r"optimize\(\)"):
        _ = sampled.log_likelihood


def test_random_effects_have_one_row_per_subject_and_effect(sampled, optimised):
    effects, at_mode = sampled.random_effects(), optimised.random_effects()
    assert effects.columns.tolist() == ["id", "marker", "term", "estimate", "sd"]
    keys = [[subject_id, "y", term] for subject_id in range(100) for term in ("Intercept", "t")]
    assert effects.iloc[:, :3].to_numpy().tolist() == at_mode.iloc[:, :3].to_numpy().tolist() == keys
    assert (abs(effects["estimate"] - at_mode["estimate"]) < 0.3 * effects["sd"]).all()
    assert 1 < (effects["sd"] / at_mode["sd"]).mean() < 1.3  # the draws include uncertainty in theta


def test_hazard_ratios_exponentiate_hazard_coefficients(fit):
    ratios = fit.hazard_ratios()
    assert ratios.index.tolist() == [("death", "trt"), ("death", "age"), ("death", "value(y)")]
    assert ratios["unit"].tolist() == ["trt: yes vs no", "a rise of 1 in age", "a rise of 1 in y"]
    np.testing.assert_allclose(ratios[INTERVAL_COLUMNS], np.exp(fit.summary().loc[ratios.index, INTERVAL_COLUMNS]))


def test_hazard_ratios_scale_with_per(fit):
    unit_ratios = fit.hazard_ratios()[INTERVAL_COLUMNS].to_numpy()
    ratios = fit.hazard_ratios(per={("death", "age"): 10, "age": 5, "value(y)": -0.5})
    np.testing.assert_allclose(
        ratios[INTERVAL_COLUMNS], [unit_ratios[0], unit_ratios[1] ** 10, unit_ratios[2, [0, 2, 1]] ** -0.5]
    )
    assert ratios["per"].tolist() == [1, 10, -0.5]
    assert ratios["unit"].tolist() == ["trt: yes vs no", "a rise of 10 in age", "a fall of 0.5 in y"]


def test_hazard_ratios_name_their_units(tables):
    visits, subjects = tables
    visits = visits.assign(y=np.exp(visits["y"]))
    subjects = subjects.assign(arm=np.where(subjects["trt"], "new", "control"))
    joint_model = make_model("log(y) ~ t * trt + (t | id)", DEATH_FORMULA.replace("trt", "arm"), "weibull")
    units = joint_model.optimize(visits, subjects).hazard_ratios()["unit"].tolist()
    assert units[0] == "arm: new vs control"
    assert units[2] == "a rise of 1 in log(y)"


@pytest.mark.parametrize(
    ("per", "message"),
    [
        ({"Age": 10}, "Did you mean 'age'"),
        ({("y", "t"): 2}, "No hazard has the term"),
        ({"age": 0}, "other than 0"),
        ({"age": "sd"}, "a number"),
        (10, "must map terms"),
    ],
)
def test_hazard_ratios_reject_invalid_per(per, message, optimised):
    with pytest.raises(jj.ModelError, match=message):
        optimised.hazard_ratios(per=per)


def test_weibull_baseline_matches_closed_form(fit):
    times = [4, 0.5, 10, 12]
    intercept, shape = (get_draws(fit, "death", term) for term in ("Intercept", "shape"))
    table = fit.baseline_hazard(times)
    assert table.columns.tolist() == ["event", "time", *INTERVAL_COLUMNS, "extrapolated"]
    assert table["time"].tolist() == times
    assert table["extrapolated"].tolist() == [False, False, False, True]
    expected = np.exp([np.quantile(np.log(shape * t ** (shape - 1)) + intercept, [0.5, 0.025, 0.975]) for t in times])
    if fit.result.method == "optimize":
        intercept, shape = fit.summary()["estimate"]["death"][["Intercept", "shape"]]
        expected = np.c_[shape * np.power(times, shape - 1) * np.exp(intercept), np.array(expected)[:, 1:]]
    np.testing.assert_allclose(table[INTERVAL_COLUMNS], expected, rtol=1e-3)


@pytest.mark.parametrize("times", [[], -1, [1, np.nan], "soon", None])
def test_baseline_hazard_rejects_invalid_times(times, optimised):
    with pytest.raises(jj.DataError, match="times must be"):
        optimised.baseline_hazard(times)


@pytest.fixture(scope="module")
def spline_fit(tables):
    return make_model().optimize(*tables)


def test_spline_baseline_extrapolates_as_constant(spline_fit):
    table = spline_fit.baseline_hazard([0, 10, 11, 50])
    assert (table[INTERVAL_COLUMNS] > 0).all(axis=None)
    assert table["extrapolated"].tolist() == [False, False, True, True]
    np.testing.assert_allclose(table[INTERVAL_COLUMNS][2:], table[INTERVAL_COLUMNS].iloc[[1, 1]])


# Printing


def test_model_str_shows_formulas_and_priors():
    text = str(make_model(priors={("death", "age"): jj.Normal(0, 0.1)}))
    for fragment in (LINEAR_MARKER, DEATH_FORMULA, "gaussian", "pspline", "death: age", "Normal(0, 0.1)", "LKJ(2)"):
        assert fragment in text
    assert "maximum likelihood" in str(make_model(baseline="weibull", priors="flat"))


def test_fit_str_shows_data_priors_estimates_and_verdict(fit, tables):
    text = str(fit)
    visits, subjects = tables
    assert f"100 subjects, {len(visits)} y measurements, {subjects['dead'].sum()} death events" in text
    assert str(WEIBULL.posterior(*tables)).split("Priors")[1] in text
    for (_, term), estimate in fit.summary()["estimate"].items():
        assert any(term in line and f"{estimate:.4g}" in line for line in text.splitlines())
    assert " ".join(text.split()).endswith(fit.verdict)


def test_fit_str_omits_spline_coefficients(spline_fit):
    assert ("death", "baseline[1]") in spline_fit.summary().index
    assert "baseline[" not in str(spline_fit)
    assert "death: smoothing" in str(spline_fit)


def test_audit_reports_data_counts_and_checks(tables):
    visits, subjects = tables
    visits = visits[visits["id"] > 1]
    death_count = subjects["dead"].sum()
    audit = WEIBULL.posterior(visits, subjects).audit()
    assert audit.passed
    for fragment in (
        f"counts {len(visits)} of {len(visits)} measurements, each once; 2 subjects with none",
        f"dead = 0: {100 - death_count} subjects, censored",
        f"dead = 1: {death_count} subjects, event 'death'",
        f"of {subjects['stop'].sum():.8g} units of time at risk",
        "death depends on y:Intercept, y:t",
        "100 random-effects densities",
        "one prior for the whole cohort, over 13 parameters",
        "quadrature nodes",
        "gradient",
        "All checks passed.",
    ):
        assert fragment in str(audit)


# Separate fits


@pytest.mark.parametrize(
    ("rhs", "left_over"),
    [
        ("value(y)", []),
        ("trt * value(y) + abs(slope(y))", ["trt"]),
        ("value(y):ns(t, 2) + trt:t + I(age > 60)", ["I(age > 60)", "trt:t"]),
        ("`body mass` + factor(trt, ref=1) + value(y)", ["body mass", "factor(trt, ref=1)[T.0]"]),
    ],
)
def test_without_association_drops_only_marker_terms(rhs, left_over, tables):
    visits, subjects = tables
    separate = make_model(event=f"Surv(stop, dead) ~ {rhs}", baseline="exponential").without_association()
    labels = separate.posterior(visits, subjects.assign(**{"body mass": subjects["age"]})).labels
    assert [term for name, term in labels if name == "death"] == ["Intercept", *left_over]
    assert separate.without_association() == separate


def test_without_association_keeps_applicable_priors(tables):
    expected_priors = dict.fromkeys([("death", "age"), "y", "death"], jj.Normal(0, 1))
    priors = expected_priors | dict.fromkeys([("death", "value(y)"), ("death", "associations")], jj.Normal(0, 2))
    separate = make_model(priors=priors, late_visits="keep").without_association()
    assert (separate.priors, separate.late_visits) == (expected_priors, "keep")
    association_only_model = make_model(event="Surv(stop, dead) ~ value(y)", priors={"death": jj.Normal(0, 1)})
    assert association_only_model.without_association().posterior(*tables).labels


def test_without_association_matches_two_separate_fits(tables):
    """The oracles are a mixed model fitted with SciPy and the occurrence/exposure rate in each baseline interval."""
    visits, subjects = tables
    event = jj.Event("Surv(stop, dead) ~ offset(trt) + value(y)", baseline="piecewise", knots=[4])
    fit = make_model("y ~ t + (1 | id)", {"death": event}, priors="flat").without_association().optimize(*tables)
    summary = fit.summary()
    t, y = visits["t"].to_numpy(), visits["y"].to_numpy()
    subject_index = visits["id"].to_numpy()
    visit_counts = np.bincount(visits["id"])

    def compute_deviance(x):
        residual = y - x[0] - x[1] * t
        within_variance, between_variance = x[2] ** 2, x[3] ** 2
        woodbury_correction = (
            between_variance
            * np.bincount(subject_index, residual) ** 2
            / (within_variance + visit_counts * between_variance)
        )
        log_det = (
            len(y) * np.log(2 * np.pi * within_variance)
            + np.log1p(visit_counts * between_variance / within_variance).sum()
        )
        return log_det + (residual @ residual - woodbury_correction.sum()) / within_variance

    mixed_fit = optimize.minimize(compute_deviance, [1, 0, 1, 1], method="Nelder-Mead", options={"xatol": 1e-8})
    np.testing.assert_allclose(summary["estimate"].drop("death", level=0), np.abs(mixed_fit.x), rtol=1e-3)

    stop, dead, trt = subjects["stop"], subjects["dead"], subjects["trt"]
    death_counts = np.array([dead[stop <= 4].sum(), dead[stop > 4].sum()])
    rate = death_counts / (np.array([stop.clip(upper=4), (stop - 4).clip(lower=0)]) @ np.exp(trt))
    np.testing.assert_allclose(summary.loc["death", "estimate"], np.log(rate), atol=1e-3)
    np.testing.assert_allclose(summary.loc["death", "sd"], death_counts**-0.5, rtol=1e-2)
    np.testing.assert_allclose(fit.baseline_hazard([1, 9])["estimate"], rate, rtol=0.03)
    survival_log_likelihood = death_counts @ (np.log(rate) - 1) + dead @ trt
    assert fit.log_likelihood == pytest.approx(survival_log_likelihood - mixed_fit.fun / 2, abs=1e-3)

    intercept, slope, sigma, sd = mixed_fit.x
    variance = 1 / (visit_counts / sigma**2 + 1 / sd**2)
    mean = variance * np.bincount(subject_index, y - intercept - slope * t) / sigma**2
    np.testing.assert_allclose(fit.random_effects()[["estimate", "sd"]].T, [mean, np.sqrt(variance)], atol=2e-3)


# Simulation

SUBJECT_COUNT = 4000
MARKER_PARAMS = {("y", "Intercept"): 1.0, ("y", "sigma"): 0.5, ("random", "sd(y:Intercept)"): 0.8}
HAZARD_PARAMS = {("death", "Intercept"): np.log(0.1)}


def plan_cohort(subject_count=SUBJECT_COUNT):
    """Return visits at times 0 and 2, and subjects censored at time 5."""
    ids = np.arange(subject_count)
    visits = pd.DataFrame({"id": ids.repeat(2), "t": np.tile([0.0, 2.0], subject_count)})
    return visits, pd.DataFrame({"id": ids, "stop": 5.0, "trt": ids % 2})


def build_intercept_model(response="y", outcome="stop, dead"):
    return make_model(f"{response} ~ 1 + (1 | id)", f"Surv({outcome}) ~ 1", "exponential")


def assert_mean(values, expected):
    assert abs(np.mean(values) - expected) < 4 * stats.sem(np.asarray(values, float))


def test_simulated_markers_match_model_moments():
    joint_model = make_model("y ~ t + trt + offset(2 * t) + (t | id)", "Surv(stop, dead) ~ 1", "exponential")
    params = MARKER_PARAMS | {("y", "t"): 0.3, ("y", "trt"): -1.0, ("death", "Intercept"): -50.0}
    params |= {("random", "sd(y:t)"): 0.4, ("random", "cor(y:Intercept, y:t)"): -0.6}
    visits, subjects = joint_model.simulate(params, *plan_cohort(), seed=1)
    assert not subjects["dead"].any()
    first_residual, second_residual = (
        (visits["y"] - (1 + 2.3 * visits["t"] - visits["id"] % 2)).to_numpy().reshape(-1, 2).T
    )
    covariance = -0.6 * 0.8 * 0.4
    assert_mean(first_residual, 0)
    assert_mean(second_residual, 0)
    assert_mean(first_residual**2, 0.8**2 + 0.5**2)
    assert_mean(first_residual * second_residual, 0.8**2 + 2 * covariance)
    assert_mean(second_residual**2, 0.8**2 + 4 * covariance + 4 * 0.4**2 + 0.5**2)


def test_simulated_survival_follows_conditional_hazard():
    joint_model = make_model("y ~ 1 + (1 | id)", "Surv(stop, dead) ~ trt + value(y)", "weibull")
    hazard = {"Intercept": -3.0, "shape": 1.5, "trt": -0.7, "value(y)": 0.9}
    visits, subjects = joint_model.simulate(
        MARKER_PARAMS | {("death", k): v for k, v in hazard.items()}, *plan_cohort(), seed=2
    )
    assert ((subjects["stop"] < 5) == subjects["dead"]).all()
    assert visits.groupby("id").size().tolist() == (1 + (subjects["stop"] >= 2)).tolist()
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    marker = 1 + 0.8 * nodes
    weights = weights / weights.sum()
    subjects["first"] = visits.groupby("id")["y"].first()
    for trt, arm in subjects.groupby("trt"):
        for time in (0.5, 2, 5):
            survival = np.exp(-(time**1.5) * np.exp(-3 - 0.7 * trt + 0.9 * marker))
            assert_mean(arm["stop"] >= time, weights @ survival)
            assert_mean((arm["stop"] >= time) * arm["first"], weights @ (survival * marker))


def test_simulated_bernoulli_marker_has_expected_mean():
    marker = jj.Marker("y ~ t + (1 | id)", family="bernoulli")
    params = {("y", "Intercept"): -1.0, ("y", "t"): 0.8, ("random", "sd(y:Intercept)"): 1.5}
    joint_model = make_model({"y": marker}, "Surv(stop, dead) ~ 1", "exponential")
    visits, _ = joint_model.simulate(params | HAZARD_PARAMS, *plan_cohort(), seed=3)
    assert set(visits["y"]) == {0, 1}
    for time, rows in visits.groupby("t"):
        assert_mean(rows["y"], stats.norm(-1 + 0.8 * time, 1.5).expect(stats.logistic.cdf))


@pytest.mark.parametrize(("censored", "labels"), [("censored", ("dead", "moved")), (0, (1, 2))])
def test_simulated_competing_events_match_cumulative_incidence(censored, labels):
    events = {
        name: jj.Event(f"Surv(stop, status == {label!r}) ~ 1", baseline="exponential")
        for name, label in zip(("death", "exit"), labels, strict=True)
    }
    joint_model = make_model("y ~ 1 + (1 | id)", events)
    visits, subjects = joint_model.simulate(
        MARKER_PARAMS | HAZARD_PARAMS | {("exit", "Intercept"): np.log(0.3)}, *plan_cohort(), seed=4
    )
    assert set(subjects["status"]) == {censored, *labels}
    for label, fraction in zip(labels, (0.25, 0.75), strict=True):
        for time in (1, 5):
            assert_mean((subjects["status"] == label) & (subjects["stop"] <= time), fraction * -np.expm1(-0.4 * time))
    assert joint_model.posterior(visits, subjects).labels


def test_simulate_is_reproducible_and_does_not_mutate_inputs():
    inputs = make_schedule(100)
    first, same_seed, other_seed = (WEIBULL.simulate(TRUE_PARAMS, *inputs, seed=seed) for seed in (5, 5, 6))
    for index in (0, 1):
        pd.testing.assert_frame_equal(first[index], same_seed[index])
        pd.testing.assert_frame_equal(inputs[index], make_schedule(100)[index])
        assert not first[index].equals(other_seed[index])
    assert first[1].columns.tolist() == ["id", "stop", "trt", "age", "dead"]


@pytest.fixture(scope="module")
def reference_cohort():
    return build_intercept_model().simulate(MARKER_PARAMS | HAZARD_PARAMS, *plan_cohort(100), seed=7)


@pytest.mark.parametrize(
    ("response", "transform"),
    [
        ("log(bili)", np.log),
        ("log10(bili + 1)", lambda x: np.log10(x + 1)),
        ("I(bili / 100)", lambda x: x / 100),
        ("logit(bili)", stats.logistic.ppf),
        ("1 / bili", np.reciprocal),
        ("log(100 - bili)", lambda x: np.log(100 - x)),
    ],
)
def test_simulate_inverts_response_transformation(response, transform, reference_cohort):
    visits, _ = build_intercept_model(response).simulate(MARKER_PARAMS | HAZARD_PARAMS, *plan_cohort(100), seed=7)
    np.testing.assert_allclose(transform(visits["bili"]), reference_cohort[0]["y"])


@pytest.mark.parametrize(
    ("status", "is_event"),
    [
        ("status == 'dead'", lambda x: x == "dead"),
        ("status %in% c('dead', 'moved')", lambda x: x == "dead"),
        ("status == 0", lambda x: x == 0),
        ("status != 'alive'", lambda x: x != "alive"),
        ("status > 0", lambda x: x > 0),
    ],
)
def test_simulate_encodes_status_as_in_formula(status, is_event, reference_cohort):
    _, subjects = build_intercept_model(outcome=f"stop, {status}").simulate(
        MARKER_PARAMS | HAZARD_PARAMS, *plan_cohort(100), seed=7
    )
    assert is_event(subjects["status"]).tolist() == (reference_cohort[1]["dead"] == 1).tolist()


def test_simulate_returns_follow_up_in_column_units(reference_cohort):
    visits, subjects = plan_cohort(100)
    joint_model = build_intercept_model(outcome="days / 365, dead")
    subjects = subjects.assign(days=5 * 365)
    _, subjects = joint_model.simulate(MARKER_PARAMS | HAZARD_PARAMS, visits, subjects, seed=7)
    np.testing.assert_allclose(subjects["days"], 365 * reference_cohort[1]["stop"])


def test_simulate_rejects_non_invertible_response():
    for response in ("abs(y)", "sqrt(y)"):
        with pytest.raises(jj.ModelError, match=r"\(y\)"):
            build_intercept_model(response).simulate(MARKER_PARAMS | HAZARD_PARAMS, *plan_cohort(100), seed=7)


def test_simulate_accepts_single_arm():
    """Nothing is estimated, so a constant covariate is valid."""
    visits, subjects = make_schedule(100)
    assert len(WEIBULL.simulate(TRUE_PARAMS, visits, subjects.assign(trt=1), seed=0)[1]) == 100


def test_simulate_preserves_planned_missing_values():
    visits, subjects = plan_cohort(100)
    joint_model = make_model({"y": "y ~ 1 + (1 | id)", "z": "z ~ 1 + (1 || id)"}, "Surv(stop, dead) ~ 1", "exponential")
    params = (
        MARKER_PARAMS | HAZARD_PARAMS | {("z", "Intercept"): 0, ("z", "sigma"): 1, ("random", "sd(z:Intercept)"): 0}
    )
    visits, _ = joint_model.simulate(params, visits.assign(z=np.where(visits["t"], np.nan, 1)), subjects, seed=8)
    assert visits["y"].notna().all()
    assert (visits["z"].isna() == (visits["t"] > 0)).all()


def test_simulate_from_fit_uses_its_estimates(fit):
    expected_tables = WEIBULL.simulate(fit.summary()["estimate"].to_dict(), *make_schedule(100), seed=9)
    for table, expected in zip(WEIBULL.simulate(fit, *make_schedule(100), seed=9), expected_tables, strict=True):
        pd.testing.assert_frame_equal(table, expected, rtol=1e-4)


def test_simulate_from_spline_fit_reproduces_event_rate(spline_fit, tables):
    _, subjects = spline_fit.model.simulate(spline_fit, *make_schedule(100), seed=10)
    assert abs(subjects["dead"].mean() - tables[1]["dead"].mean()) < 4 * stats.sem(subjects["dead"])
    with pytest.raises(jj.ModelError, match="another model"):
        WEIBULL.simulate(spline_fit, *make_schedule(100), seed=10)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (MARKER_PARAMS, r"lacks \('death', 'Intercept'\)"),
        (MARKER_PARAMS | HAZARD_PARAMS | {("y", "sgima"): 1}, r"Did you mean \('y', 'sigma'\)"),
        (MARKER_PARAMS | HAZARD_PARAMS | {("y", "sigma"): -1}, "negative"),
        (MARKER_PARAMS | HAZARD_PARAMS | {("y", "sigma"): np.nan}, "finite"),
        ([1, 0.5, -2, 0.8], "must map labels"),
    ],
)
def test_simulate_rejects_invalid_params(params, message):
    with pytest.raises(jj.ModelError, match=message):
        build_intercept_model().simulate(params, *plan_cohort(100), seed=0)


@pytest.mark.parametrize("seed", [None, -1, 1.5, "1"])
def test_simulate_rejects_invalid_seed(seed):
    with pytest.raises(jj.ModelError, match="seed must be an integer"):
        build_intercept_model().simulate(MARKER_PARAMS | HAZARD_PARAMS, *plan_cohort(100), seed=seed)
