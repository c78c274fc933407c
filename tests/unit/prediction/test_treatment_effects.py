"""Treatment effects against integration on grids, for fits whose parameter draws are chosen by the test."""

import functools

import numpy as np
import pytest
from scipy import special
from support.cohorts import make_model
from support.grid_oracles import (
    MARKER_PARAMS,
    RANDOM_INTERCEPT_MARKER,
    Z,
    compute_trajectory,
    compute_weibull_hazard,
    flatten_params,
    get_mixture_fit,
    integrate_cumulatively,
    make_fit_stub,
    make_noise_tables,
)

import jaxjoint as jj

TIMES = np.linspace(0, 30, 3001)
MASS = special.softmax(-(Z[:, 0] ** 2) / 2)
PARAMS = flatten_params(MARKER_PARAMS, death={"Intercept": -3.2, "shape": 1.3, "trt": -0.3, "value(y)": 0.6})
POINTS = PARAMS, PARAMS | flatten_params(y={"trt": -0.2}, death={"trt": 0.1})


@functools.cache
def get_fit(entry=None, **options):
    visits, subjects = make_noise_tables()
    subjects = subjects.assign(start=subjects["id"] % 4 * 0.3)
    formula = f"Surv({'start, ' if entry else ''}stop, dead) ~ trt + value(y)"
    return make_fit_stub(make_model(RANDOM_INTERCEPT_MARKER, formula, "weibull", **options), visits, subjects, *POINTS)


def compute_cumulative_hazards(p, hazard_arm, marker_arm, hold_time=np.inf):
    trajectory = compute_trajectory(p, np.minimum(TIMES, hold_time), marker_arm)
    relative_hazard = np.exp(p["death", "trt"] * hazard_arm + p["death", "value(y)"] * trajectory)
    return integrate_cumulatively(compute_weibull_hazard(p, "death", TIMES) * relative_hazard, TIMES)


def compute_quantities(hazard_arm, marker_arm):
    """Return survival, its restricted mean and the risk at times 2 and 5, and the median, shaped (7, point)."""
    columns = []
    for p in POINTS:
        survival = MASS @ np.exp(-compute_cumulative_hazards(p, hazard_arm, marker_arm))
        curves = np.array([survival, integrate_cumulatively(survival, TIMES), 1 - survival])
        columns.append([*curves[:, [200, 500]].ravel(), np.interp(-0.5, -survival, TIMES)])
    return np.transpose(columns)


@pytest.mark.parametrize("contrast", ["difference", "ratio"])
def test_effects_match_grid(contrast):
    table = get_fit().estimate_treatment_effect("trt", times=[2, 5], contrast=contrast, draws=True)
    assert table["quantity"][:7].tolist() == ["survival", "survival", "rmst", "rmst", "risk", "risk", "median"]
    assert set(table["comparison"]) == {"1 vs 0"}
    reference, crossed, treated = (compute_quantities(*arms) for arms in [(0, 0), (1, 0), (1, 1)])
    compare = np.subtract if contrast == "difference" else np.divide
    expected_effects = {
        "total": compare(treated, reference),
        "direct": compare(crossed, reference),
        "indirect": compare(treated, crossed),
    }
    for effect, expected in expected_effects.items():
        rows = table[table["effect"] == effect]
        mean = expected.mean(1) if contrast == "difference" else np.sqrt(expected.prod(1))
        np.testing.assert_allclose(rows["estimate"], mean, rtol=0.01, atol=2e-4)
        np.testing.assert_allclose(rows[["lower", "upper"]], np.sort(expected), rtol=0.02, atol=1e-3)
        is_positive = expected > (contrast == "ratio")
        np.testing.assert_allclose(rows["probability_positive"], is_positive.mean(1), atol=0.002)
        is_beneficial = is_positive != (rows["quantity"] == "risk").to_numpy()[:, None]
        np.testing.assert_allclose(rows["probability_benefit"], is_beneficial.mean(1), atol=0.002)
    proportions = np.array(table.loc[table["effect"] == "proportion_mediated", "draws"].tolist())
    np.testing.assert_allclose(proportions[:, 0], ((treated - crossed) / (treated - reference))[:, 0], atol=0.01)
    total, direct, indirect, _ = table["estimate"].to_numpy().reshape(4, -1)
    np.testing.assert_allclose(compare(total, direct), indirect)


def test_treatment_in_marker_alone_is_fully_mediated():
    table = get_mixture_fit().estimate_treatment_effect("trt", times=4).set_index("effect")
    assert (table.loc["direct", ["estimate", "lower", "upper"]] == 0).all(axis=None)
    assert (table.loc["proportion_mediated", "estimate"] == 1).all()
    standardized = get_mixture_fit().standardize(trt=[0, 1], times=4).query("contrast")
    np.testing.assert_allclose(table.loc["total", "estimate"][:3], standardized["estimate"])


def test_factor_in_hazard_alone_is_not_mediated_and_levels_set_the_reference():
    estimate_effect = functools.partial(get_mixture_fit().estimate_treatment_effect, "sex", times=4)
    table, reversed_table = estimate_effect(), estimate_effect(levels=["m", "f"])
    assert (table["comparison"][0], reversed_table["comparison"][0]) == ("m vs f", "f vs m")
    assert (table.query("effect in ['indirect', 'proportion_mediated']")["estimate"] == 0).all()
    np.testing.assert_allclose(table["estimate"], -reversed_table["estimate"])


def test_held_markers_match_grid():
    fit = get_fit()
    for hold_markers, hold_time in [(4.0, 4.0), (True, make_noise_tables()[0]["t"].max())]:
        table = fit.standardize(trt=0, times=[1, 12], hold_markers=hold_markers).query("quantity == 'survival'")
        curves = [MASS @ np.exp(-compute_cumulative_hazards(p, 0, 0, hold_time)) for p in POINTS]
        np.testing.assert_allclose(table["estimate"], np.mean(curves, 0)[[100, 1200]], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "enters_then"),
    [({}, False), ({"entry": True}, True), ({"entry": True, "truncation": "marginal"}, False)],
)
def test_risk_between_two_times_matches_grid(options, enters_then):
    table = get_fit(**options).standardize(trt=1, from_time=3, times=[3, 7])
    curves = []
    for p in POINTS:
        hazards = compute_cumulative_hazards(p, 1, 1)[:, 300:701]
        survival = MASS @ np.exp(hazards[:, :1] * enters_then - hazards)
        curves.append(survival / survival[0])
    survival = np.mean(curves, 0)
    expected = [1, survival[-1], 0, np.trapezoid(survival, dx=0.01), 0, 1 - survival[-1]]
    assert table["time"].tolist() == [3, 7] * 3
    np.testing.assert_allclose(table["estimate"], expected, rtol=0.002, atol=1e-3)


def test_unreached_median_and_zero_denominator_have_notes():
    table = get_fit().estimate_treatment_effect(
        "trt", times=[0, 2], contrast="ratio", hold_markers=0.0, levels=[0, 9], out_of_range="allow"
    )
    undefined = table[table["estimate"].isna()]
    assert set(undefined["quantity"]) == {"survival", "rmst", "risk", "median"}
    assert (undefined["note"] != "").all()
    assert undefined.query("quantity == 'median'")["note"].str.contains("exceeds 0.5").all()
    assert set(undefined["time"].dropna()) == {0}


@pytest.mark.parametrize(
    ("treatment", "options", "message"),
    [
        ("tr", {}, "'trt'"),
        ("age", {}, "levels="),
        ("sex", {"levels": ["f", "x"]}, "'x'"),
        ("trt", {"levels": [0]}, "at least one other"),
        ("trt", {"contrast": "odds"}, "contrast"),
        ("trt", {"covariates": {"trt": 1}}, "covariates"),
        ("trt", {"from_time": 50}, "outside"),
        ("trt", {"from_time": 3, "times": 2}, "precede"),
        ("trt", {"hold_markers": "last"}, "hold_markers"),
    ],
)
def test_invalid_argument_is_named_in_error(treatment, options, message):
    with pytest.raises((jj.DataError, jj.ModelError), match=message):
        get_mixture_fit().estimate_treatment_effect(treatment, **options)
