"""Predictions against integration on grids, for fits whose parameter draws are chosen by the test."""

import functools
import logging

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support.cohorts import make_model, make_schedule
from support.grid_oracles import (
    FIRST_PARAMS,
    MARKER_PARAMS,
    RANDOM_INTERCEPT_MARKER,
    SECOND_PARAMS,
    Z,
    compute_cumulative_hazard,
    compute_marker_log_density,
    compute_trajectory,
    compute_weibull_hazard,
    flatten_params,
    get_competing_risks_fit,
    get_mixture_fit,
    integrate_cumulatively,
    make_fit_stub,
    make_illness_death_fit,
    make_noise_tables,
    make_recurrent_event_fit,
    make_simple_model,
    simulate_cohort,
)

import jaxjoint as jj

VISITS = pd.DataFrame({"id": 7, "t": [0.0, 1.0, 3.0], "y": [1.2, 2.1, 1.9]})
PATIENT = pd.DataFrame({"id": [7], "trt": 1, "age": 65.0, "sex": "m"})


def compute_grid_weights(p, visits, landmark, subject_row):
    return special.softmax(
        compute_marker_log_density(p, visits[visits["t"] <= landmark], subject_row.trt)
        - compute_cumulative_hazard(p, landmark, subject_row)
    )


def compute_grid_risks(p, landmark, end, subject_row):
    return -np.expm1(
        compute_cumulative_hazard(p, landmark, subject_row) - compute_cumulative_hazard(p, end, subject_row)
    )


def assert_accurate(actual, expected):
    """Assert that one estimate is within the documented Monte Carlo error: 0.005 absolute and 5% relative."""
    actual, expected = np.asarray(actual, float), np.asarray(expected)
    assert actual.shape == expected.shape
    assert (abs(actual - expected) <= np.minimum(0.005, 0.05 * abs(expected)) + 1e-9).all(), (actual, expected)


def assert_summarises(row, values, mass):
    """Assert that the mean and tail probabilities are within three standard errors of 1,024 independent draws."""
    mean = mass @ values
    assert abs(row.estimate - mean) <= 3 * np.sqrt(mass @ (values - mean) ** 2 / 1024)
    tail_probabilities = [mass[values < row.lower].sum(), mass[values > row.upper].sum()]
    assert tail_probabilities == pytest.approx([0.025, 0.025], abs=3 * np.sqrt(0.025 * 0.975 / 1024))


def get_estimates(table, quantity, event):
    return table.loc[(table["quantity"] == quantity) & (table["event"] == event), "estimate"].to_numpy()


@pytest.mark.parametrize(("visit_count", "landmark"), [(3, 3.0), (3, 2.9), (3, 7.0), (1, 0.0), (0, 5.0)])
def test_risks_and_intervals_match_grid(visit_count, landmark):
    visits = VISITS[:visit_count]
    subject_row = PATIENT.iloc[0]
    table = get_mixture_fit().predict_risk(
        visits if visit_count else None, PATIENT, landmark=landmark, horizon=[0.1, 1, 3]
    )
    mass = (
        np.concatenate([compute_grid_weights(p, visits, landmark, subject_row) for p in (FIRST_PARAMS, SECOND_PARAMS)])
        / 2
    )
    assert table["time"].tolist() == pytest.approx(landmark + np.array([0.1, 1, 3]))
    for row in table.itertuples():
        values = np.concatenate(
            [compute_grid_risks(p, landmark, row.time, subject_row) for p in (FIRST_PARAMS, SECOND_PARAMS)]
        )
        assert_accurate(row.estimate, mass @ values)
        assert_summarises(row, values, mass)


def test_monte_carlo_error_across_seeds_is_within_documented_bound():
    tables = [
        get_mixture_fit().predict_risk(None, PATIENT, landmark=1, horizon=[0.05, 6], seed=seed) for seed in range(12)
    ]
    estimates = np.array([table["estimate"] for table in tables])
    assert (estimates.std(0) > 0).all()
    assert (estimates.std(0, ddof=1) < np.minimum(0.005, 0.05 * estimates.mean(0))).all()


def test_prediction_is_invariant_to_batch_composition():
    visits, subjects = simulate_cohort(70)
    predict_risk = functools.partial(get_mixture_fit().predict_risk, landmark=2, times=[3, 6])
    full_batch = predict_risk(visits, subjects).set_index(["id", "time"]).sort_index()
    shuffled = (
        predict_risk(visits.sample(frac=1, random_state=0), subjects[::-1]).set_index(["id", "time"]).sort_index()
    )
    single_subject = predict_risk(visits[visits["id"] == 41], subjects.loc[[41], PATIENT.columns]).set_index(
        ["id", "time"]
    )
    pd.testing.assert_frame_equal(shuffled, full_batch, rtol=1e-9)
    pd.testing.assert_frame_equal(single_subject, full_batch.loc[[41]], rtol=1e-9)


def test_landmark_specifications_agree_and_later_visits_are_ignored():
    fit = get_mixture_fit()
    expected = fit.predict_risk(VISITS, PATIENT, landmark=3, times=5)
    extended_visits = pd.concat([VISITS, pd.DataFrame({"id": [7], "t": 3.001, "y": 9.0})])
    for table in (
        fit.predict_risk(extended_visits, PATIENT, landmark=3, times=5),
        fit.predict_risk(VISITS, PATIENT, landmark=None, horizon=2),
        fit.predict_risk(extended_visits, PATIENT.assign(seen=3.0, stop=3.5, dead=1), landmark="seen", horizon=2),
    ):
        pd.testing.assert_frame_equal(table, expected)


def test_unknown_level_raises_and_extrapolation_is_flagged():
    with pytest.raises(jj.DataError, match="unrecorded"):
        get_mixture_fit().predict_risk(VISITS, PATIENT.assign(sex="unrecorded"), landmark=3, times=5)
    table = get_mixture_fit().predict_risk(VISITS, PATIENT, landmark=3, times=[3, 10, 10.01, 15])
    assert table["extrapolated"].tolist() == [False, False, True, True]
    subject_row = PATIENT.iloc[0]
    expected = [
        [
            compute_grid_weights(p, VISITS, 3, subject_row) @ compute_grid_risks(p, 3, u, subject_row)
            for u in table["time"]
        ]
        for p in (FIRST_PARAMS, SECOND_PARAMS)
    ]
    assert_accurate(table["estimate"], np.mean(expected, 0))


def test_changing_visit_count_does_not_recompile(caplog):
    get_mixture_fit().predict_risk(VISITS, PATIENT, landmark=3, times=[4, 5])
    jax.config.update("jax_log_compiles", True)
    try:
        with caplog.at_level(logging.WARNING):
            for visit_count in (1, 6, 19):
                visits = pd.DataFrame({"id": visit_count, "t": np.linspace(0, 2, visit_count), "y": 1.0})
                get_mixture_fit().predict_risk(visits, PATIENT.assign(id=visit_count), landmark=2.5, times=[4, 6])
            assert "Compiling" not in caplog.text
            jax.jit(lambda x: x + 2)(1.0)
            assert "Compiling" in caplog.text
    finally:
        jax.config.update("jax_log_compiles", False)


def test_marker_predictions_match_grid():
    predict_marker = functools.partial(get_mixture_fit().predict_marker, VISITS, PATIENT, landmark=7, times=[1, 9])
    masses = [compute_grid_weights(p, VISITS, 7, PATIENT.iloc[0]) / 2 for p in (FIRST_PARAMS, SECOND_PARAMS)]
    table = predict_marker(quantity=["mean", "value", "slope", "observation"])
    assert len(table) == 8
    for row in table.itertuples():
        values, mass = (
            np.vstack([compute_trajectory(p, row.time) for p in (FIRST_PARAMS, SECOND_PARAMS)]),
            np.concatenate(masses),
        )
        if row.quantity == "slope":
            assert [row.estimate, row.lower, row.upper] == pytest.approx([0.15, 0.1, 0.2], abs=1e-5)
            continue
        if row.quantity == "observation":
            values = values + np.repeat([0.8, 0.5], len(Z))[:, None] * Z.T
            mass = np.outer(mass, special.softmax(-(Z**2) / 2))
        assert_summarises(row, values.ravel(), mass.ravel())
    assert predict_marker(population=True)["estimate"].tolist() == pytest.approx([0.4 + 0.15, 0.4 + 0.15 * 9])


def test_standardize_recovers_effect_mediated_by_marker():
    table = get_mixture_fit().standardize(trt=[0, 1], times=[4, 9])
    subjects = make_noise_tables()[1]
    t = np.linspace(0, 9, 181)
    mass = special.softmax(-(Z[:, 0] ** 2) / 2)
    hazard_ratios = np.exp(0.02 * subjects["age"] + 0.3 * (subjects["sex"] == "m"))

    def compute_survival(p, trt):
        cumulative_hazard = integrate_cumulatively(
            compute_weibull_hazard(p, "death", t) * np.exp(p["death", "value(y)"] * compute_trajectory(p, t, trt)), t
        )
        return np.mean([mass @ np.exp(-x * cumulative_hazard) for x in hazard_ratios], 0)

    control, treated = (np.array([compute_survival(p, trt) for p in (FIRST_PARAMS, SECOND_PARAMS)]) for trt in (0, 1))
    for setting, curves in {"trt=0": control, "trt=1": treated, "trt=1 - trt=0": treated - control}.items():
        rows = table[table["setting"] == setting]
        mean = curves.mean(0)
        assert_accurate(get_estimates(rows, "survival", "event-free"), mean[[80, 180]])
        assert get_estimates(rows, "rmst", "event-free") / [4, 9] == pytest.approx(
            integrate_cumulatively(mean, t)[[80, 180]] / [4, 9], abs=2e-3
        )
        bounds = rows.loc[rows["quantity"] == "survival", ["lower", "upper"]].to_numpy().T
        assert bounds == pytest.approx(np.sort(curves[:, [80, 180]], 0), abs=0.005)
    assert (get_estimates(table[table["contrast"]], "survival", "event-free") > 0.03).all()


@pytest.mark.parametrize(("entry", "future"), [(0.0, "rows"), (2.5, "rows"), (2.5, "hold")])
def test_competing_risks_match_grid_with_binary_marker_delayed_entry_and_varying_dose(entry, future):
    fit, p = get_competing_risks_fit()
    visits = pd.DataFrame({"id": 7, "t": [2.5, 3, 4], "y": [1, 1, 1]})
    rows = pd.DataFrame({"id": 7, "trt": 1, "start": [entry, 3, 5], "stop": [3, 5, 6], "dose": [1.5, 0, 2]})
    table = fit.predict_risk(visits, rows, landmark=4, times=[4.5, 6, 8], quantity=["risk", "occupancy"], future=future)
    edges = np.linspace(0, 8, 1601)
    t = edges[1:] - 0.0025
    dose = np.select([t < 3, t < 5], [1.5, 0], 2 if future == "rows" else 0)
    rates = np.array(
        [
            compute_weibull_hazard(p, "a", t) * np.exp(0.8 * dose + 0.6 * compute_trajectory(p, t)),
            np.exp(-2.5 + 0.1 * t - 0.3 * compute_trajectory(p, t)),
        ]
    )
    hazard_increments = 0.005 * rates.sum(0) * (t > entry)
    mass = special.softmax(
        special.log_expit(compute_trajectory(p, np.array([2.5, 3, 4]))).sum(1)
        - Z[:, 0] ** 2 / 2
        - hazard_increments[:, :800].sum(1)
    )
    survival = np.exp(-(hazard_increments * (t > 4)).cumsum(1))
    incidence = (mass @ (-np.diff(survival, prepend=1) * rates / rates.sum(0))).cumsum(1)[:, [899, 1199, 1599]]
    actual = np.array([get_estimates(table, "risk", "a"), get_estimates(table, "risk", "b")])
    assert_accurate(actual, incidence)
    assert (np.diff(actual) > 0).all()
    assert actual.sum(0) + get_estimates(table, "occupancy", "event-free") == pytest.approx(1, abs=1e-9)
    if future == "hold":
        assert_summarises(
            fit.predict_marker(visits, rows, landmark=4, times=6).iloc[0],
            special.expit(compute_trajectory(p, 6))[:, 0],
            mass,
        )


@pytest.mark.parametrize("clock", ["reset", "forward"])
def test_illness_death_predictions_match_grid(clock):
    fit, p = make_illness_death_fit(clock)
    t = np.linspace(0, 6, 601)

    def compute_hazard(name, origin=0):
        return compute_weibull_hazard(p, name, np.maximum(t - origin, 0)) * np.exp(
            p[name, "value(y)"] * compute_trajectory(p, t)
        )

    def integrate_late_hazard(onset_index):
        origin = t[onset_index] if clock == "reset" else 0.0
        cumulative_hazard = integrate_cumulatively(compute_hazard("late", origin), t)
        return cumulative_hazard - cumulative_hazard[:, [onset_index]]

    cumulative_exit_hazard = integrate_cumulatively(compute_hazard("onset") + compute_hazard("early"), t)
    mass = special.softmax(compute_marker_log_density(p, VISITS) - cumulative_exit_hazard[:, 300])
    well_probability = np.exp(cumulative_exit_hazard[:, [300]] - cumulative_exit_hazard)
    onset_density = well_probability * compute_hazard("onset")
    ill_probability = np.trapezoid(
        [mass @ (onset_density[:, i] * np.exp(-integrate_late_hazard(i)[:, -1])) for i in range(300, 601, 5)], dx=0.05
    )
    rows = PATIENT.assign(start=0.0, stop=3.0, state="well", first=0, dead=0)
    table = fit.predict_risk(VISITS, rows, landmark=3, times=6)
    actual = [get_estimates(table, "occupancy", state)[0] for state in ("well", "ill", "dead")]
    assert_accurate(
        actual, [mass @ well_probability[:, -1], ill_probability, 1 - ill_probability - mass @ well_probability[:, -1]]
    )
    assert_accurate(get_estimates(table, "risk", "onset"), [np.trapezoid(mass @ onset_density[:, 300:], dx=0.01)])

    rows = pd.concat([rows.assign(stop=1.5, first=1), rows.assign(start=1.5, stop=np.nan, state="ill")])
    cumulative_hazard = integrate_late_hazard(150)
    mass = special.softmax(
        compute_marker_log_density(p, VISITS)
        - cumulative_exit_hazard[:, 150]
        + np.log(compute_hazard("onset")[:, 150])
        - cumulative_hazard[:, 300]
    )
    table = fit.predict_risk(VISITS, rows, landmark=3, times=6)
    assert_accurate(
        get_estimates(table, "occupancy", "ill"), [mass @ np.exp(cumulative_hazard[:, 300] - cumulative_hazard[:, 600])]
    )
    assert get_estimates(table, "occupancy", "well").sum() == 0


@pytest.mark.parametrize("clock", ["reset", "forward"])
def test_recurrent_predictions_match_grid_with_frailty_history_and_terminal_event(clock):
    fit, p = make_recurrent_event_fit(clock)
    rows = pd.DataFrame({"id": 7, "trt": 1, "start": [0, 1, 2.2], "stop": [1, 2.2, np.nan], "first": [1, 1, 0]})
    table = fit.predict_risk(VISITS, rows.assign(dead=0), landmark=3, times=5, quantity=["risk", "count"])

    frailty = np.linspace(-3, 3, 61)
    edges = np.linspace(3, 5, 201)
    scale = np.exp(-1.8 + frailty)
    midpoints = edges[1:] - 0.005
    is_reset = clock == "reset"
    death_hazard_scale = np.exp(-3.2 + 0.5 * compute_trajectory(p, 0) + 0.8 * frailty) / 0.1  # times exp(0.1 t) - 1
    exposure = 1 + 1.2**2 + 0.8**2 if is_reset else 9
    history_log_density = 2 * frailty - scale * exposure + stats.norm.logpdf(frailty, 0, 0.6)
    mass = special.softmax(
        compute_marker_log_density(p, VISITS)[:, None] + history_log_density - death_hazard_scale * np.expm1(0.3)
    )
    survival = np.array(
        [(mass * np.exp(-death_hazard_scale * (np.exp(0.1 * u) - np.exp(0.3)))).sum(0) for u in [*midpoints, 5]]
    )

    def compute_next_flare_probabilities(last_flare_time):
        cumulative_baseline = (
            np.maximum(edges - last_flare_time, 0) ** 2 if is_reset else np.maximum(edges, last_flare_time) ** 2
        )
        return -np.diff(np.exp(-np.outer(cumulative_baseline - cumulative_baseline[0], scale)), axis=0)

    flares = compute_next_flare_probabilities(2.2)
    assert_accurate(get_estimates(table, "risk", "flare"), [(flares * survival[:-1]).sum()])
    for i, u in enumerate(midpoints):  # the renewal equation
        next_flares = compute_next_flare_probabilities(u)
        flares[i] /= 1 - next_flares[i]
        flares[i + 1 :] += flares[i] * next_flares[i + 1 :]
    assert get_estimates(table, "count", "flare") == pytest.approx([(flares * survival[:-1]).sum()], rel=0.01)
    assert_accurate(get_estimates(table, "risk", "death"), [1 - survival[-1].sum()])


@pytest.mark.slow
def test_new_centre_effect_is_drawn_from_its_distribution():
    visits, subjects = make_noise_tables()
    joint_model = make_model(RANDOM_INTERCEPT_MARKER, "Surv(stop, dead) ~ value(y) + (1 | centre)", "exponential")
    effects = {"sd(death:Intercept)": 1.2, "death:Intercept[a]": 0.7, "death:Intercept[b]": 0, "death:Intercept[c]": -1}
    p = flatten_params(MARKER_PARAMS, death={"Intercept": -3, "value(y)": 0.5}, centre=effects)
    fit = make_fit_stub(joint_model, visits, subjects.assign(centre=list("abc") * 20), p)
    for centre, centre_effect in {
        "a": np.array([0.7]),
        "new": 1.2 * special.ndtri((np.arange(999) + 0.5) / 999),
    }.items():
        scale = np.exp(-3 + 0.5 * compute_trajectory(p, 0) + centre_effect) / 0.1
        values = -np.expm1(-scale * np.expm1(0.4))
        mass = special.softmax(compute_marker_log_density(p, VISITS[:1]))
        row = fit.predict_risk(VISITS, PATIENT.assign(centre=centre), landmark=0, times=4).iloc[0]
        assert_summarises(row, values.ravel(), np.repeat(mass, len(centre_effect)) / len(centre_effect))
        assert_accurate(row.estimate, mass @ values.mean(1))
        # Survival to the landmark is also informative about a new centre's effect.
        marker_density = np.exp(compute_marker_log_density(p, VISITS[VISITS["t"] <= 3]))
        survival = [marker_density @ np.exp(-scale * np.expm1(0.1 * t)).mean(1) for t in (3, 7)]
        landmark_prediction = fit.predict_risk(VISITS, PATIENT.assign(centre=centre), landmark=3, times=7)
        assert_accurate(landmark_prediction["estimate"].item(), 1 - survival[1] / survival[0])


@pytest.mark.slow
def test_risks_are_calibrated_on_large_cohort():
    visits, subjects = make_schedule(6000, visit_count=4, visit_interval=1.2, seed=3)
    subjects = subjects.assign(stop=10.0, sex=np.where(subjects["id"] % 3, "m", "f"))
    visits, subjects = make_simple_model().simulate(FIRST_PARAMS, visits, subjects, seed=3)
    subjects = subjects[subjects["stop"] > 3]
    visits = visits[visits["id"].isin(subjects["id"])]
    table = make_fit_stub(make_simple_model(), *make_noise_tables(), FIRST_PARAMS).predict_risk(
        visits, subjects, landmark=3, times=6
    )
    risk, has_died = table.set_index("id")["estimate"], subjects.set_index("id")["stop"] <= 6
    deciles = (
        pd.DataFrame({"error": has_died - risk, "variance": risk * (1 - risk)}).groupby(pd.qcut(risk, 10, False)).sum()
    )
    assert abs(deciles["error"].sum()) < 3 * np.sqrt(deciles["variance"].sum())
    assert stats.chi2.sf((deciles["error"] ** 2 / deciles["variance"]).sum(), 10) > 0.001


def test_wide_blocks_give_the_risks_of_single_subjects():
    fit = get_mixture_fit()
    visits, subjects = simulate_cohort(300)
    subjects = subjects[["id", "trt", "age", "sex"]]
    table = fit.predict_risk(visits, subjects, landmark=2, times=[4, 8])
    for subject_id in subjects["id"][::30]:
        single = fit.predict_risk(*(t[t["id"] == subject_id] for t in (visits, subjects)), landmark=2, times=[4, 8])
        columns = ["estimate", "lower", "upper"]
        np.testing.assert_allclose(single[columns], table.loc[table["id"] == subject_id, columns], rtol=0, atol=1e-9)
