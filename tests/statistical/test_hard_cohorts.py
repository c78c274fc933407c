"""The default sampler converges and recovers the true values on cohorts where standard samplers mix slowly."""

import numpy as np
import pandas as pd
import pytest
import records
from scipy import stats
from support.cohorts import (
    DEATH_FORMULA,
    LINEAR_MARKER,
    assert_recovers,
    make_model,
    make_schedule,
    make_true_params,
    simulate_trial,
)

import jaxjoint as jj
from jaxjoint.inference.optimization import hessian
from jaxjoint.inference.reparameterization import quadratic_approximation
from jaxjoint.numerics.finite_differences import compute_finite_difference, list_difference_steps

pytestmark = pytest.mark.integration

THREE_MARKERS = {
    "y": LINEAR_MARKER,
    "u": "u ~ t + (t | id)",
    "w": jj.Marker("w ~ t + (1 | id)", family="bernoulli"),
}
SPLINE = "ns(t, knots=c(2, 5), Boundary.knots=c(0, 9))"
format_spline_label = "ns(t, knots=c(2, 5), Boundary.knots=c(0, 9))[{}]".format

CASES = {
    "40 subjects": {"subject_count": 40},
    "two visits": {"subject_count": 300, "visit_count": 2, "visit_interval": 1.5},
    "no variance in slopes": {
        "subject_count": 300,
        "overrides": {("random", "sd(y:t)"): 0.0, ("random", "cor(y:Intercept, y:t)"): 0.0},
    },
    "three markers on 80": {
        "subject_count": 80,
        "markers": THREE_MARKERS,
        "event": f"{DEATH_FORMULA} + value(u) + value(w)",
        "overrides": {
            ("u", "t"): -0.15,
            ("u", "sigma"): 0.5,
            ("w", "Intercept"): -1.0,
            ("w", "t"): 0.3,
            ("death", "value(u)"): -0.5,
            ("death", "value(w)"): 0.15,
            ("random", "sd(u:Intercept)"): 0.6,
            ("random", "sd(u:t)"): 0.12,
            ("random", "sd(w:Intercept)"): 1.2,
            ("random", "cor(y:Intercept, w:Intercept)"): 0.4,
        },
    },
    "spline effects": {
        "subject_count": 200,
        "markers": f"y ~ {SPLINE} + ({SPLINE} | id)",
        "overrides": {("y", format_spline_label(k)): 1.2 for k in (1, 2, 3)}
        | {("random", f"sd(y:{format_spline_label(k)})"): 0.8 for k in (1, 2, 3)},
    },
    "lone Bernoulli, two visits": {
        "subject_count": 300,
        "visit_count": 2,
        "visit_interval": 1.5,
        "markers": {"y": jj.Marker("y ~ t + (1 | id)", family="bernoulli")},
        "overrides": {("y", "Intercept"): -0.3, ("random", "sd(y:Intercept)"): 1.5, ("death", "value(y)"): 0.4},
    },
}


def assert_converges_to_truth(name, seed, **overrides):
    case = CASES[name] | overrides
    visits, subjects, truth = simulate_trial(**case, seed=seed)
    joint_model = make_model(case.get("markers", LINEAR_MARKER), case.get("event", DEATH_FORMULA))
    fit = joint_model.sample(visits, subjects, seed=seed, progress=False)
    assert_recovers(fit, truth)
    assert fit.summary()[["ess_bulk", "ess_tail"]].min(axis=None) >= 1000
    assert fit.summary()["r_hat"].max() <= 1.01


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_cases(
    "lone Bernoulli, two visits", "no variance in slopes", "spline effects", "three markers on 80", "two visits"
)
def test_sampler_recovers_truth(name):
    assert_converges_to_truth(name, seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 7))
@pytest.mark.parametrize("name", CASES)
def test_sampler_recovers_truth_with_other_seeds(name, seed):
    assert_converges_to_truth(name, seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two visits", "no variance in slopes", "lone Bernoulli, two visits"])
def test_sampler_recovers_truth_with_3000_subjects(name):
    assert_converges_to_truth(name, seed=1, subject_count=3000)


@pytest.mark.slow
def test_sampler_recovers_rare_late_events_with_tied_censoring():
    visits, subjects = make_schedule(1500, visit_count=4, visit_interval=2)
    generating_model = make_model(baseline="weibull")
    subjects = subjects.assign(stop=10.0)
    param_overrides = {("death", "shape"): 8.0, ("death", "Intercept"): -27.2}
    truth = make_true_params(generating_model, (visits, subjects), param_overrides)
    visits, subjects = generating_model.simulate(truth, visits, subjects, seed=1)
    assert 0.01 < subjects["dead"].mean() < 0.025
    assert subjects["stop"].min() > 4

    fit = make_model().sample(visits, subjects, seed=1, progress=False)
    assert_recovers(fit, truth)
    times = np.array([1.0, 8.0, 9.5])
    hazard, expected = fit.baseline_hazard(times), 8 * times**7 * np.exp(-27.2)
    assert ((hazard["lower"] < expected) & (expected < hazard["upper"]))[1:].all()
    assert hazard["estimate"][0] < hazard["estimate"][1] / 10


def test_nonsmooth_standard_errors_are_invariant_to_finite_difference_step(monkeypatch):
    """The steps are enlarged, so that even in a small cohort some cross the point where `abs` is not smooth."""
    event = f"{DEATH_FORMULA} + abs(slope(y))"
    *tables, truth = simulate_trial(
        300, event=event, overrides={("death", "abs(slope(y))"): 2.0, ("y", "t"): 0.05}, seed=1
    )
    default_fit = make_model(event=event, baseline="weibull").optimize(*tables)
    assert_recovers(default_fit, truth)

    def list_larger_steps(step, **options):
        return list_difference_steps(100 * step, **options)

    def differentiate_with_larger_step(at_zero, displaced_gradients, step, **options):
        return compute_finite_difference(at_zero, displaced_gradients, 100 * step, **options)

    for module in (hessian, quadratic_approximation):
        monkeypatch.setattr(module, "list_difference_steps", list_larger_steps)
        monkeypatch.setattr(module, "compute_finite_difference", differentiate_with_larger_step)
    assert default_fit.model.optimize(*tables).summary()["sd"].tolist() == pytest.approx(
        default_fit.summary()["sd"], rel=0.01
    )


def test_nonsmooth_standard_errors_match_quadrature_hessian():
    rng = np.random.default_rng(0)
    subject_count = 500
    level = rng.normal(0.2, 1, subject_count)
    y = rng.normal(level, 0.8, (2, subject_count))
    times = rng.exponential(5 / np.exp(1.2 * np.abs(level)))
    dead, stop = times < 4, np.minimum(times, 4)
    visits = pd.DataFrame({"id": np.tile(np.arange(subject_count), 2), "t": 0.0, "y": y.ravel()})
    joint_model = make_model(
        "y ~ 1 + (1 | id)", "Surv(stop, dead) ~ abs(value(y))", "exponential", priors="flat", check_times=False
    )
    summary = joint_model.optimize(
        visits, pd.DataFrame({"id": range(subject_count), "stop": stop, "dead": dead})
    ).summary()
    nodes, weight = np.polynomial.legendre.leggauss(40)
    m, weight = 3 * np.r_[nodes - 1, nodes + 1][:, None], np.tile(weight, 2)  # a panel on either side of m = 0

    def compute_log_likelihood(steps):
        mean, sigma, intercept, association, sd = summary["estimate"] + steps * summary["sd"]
        log_hazard = intercept + association * np.abs(m)
        log_densities = stats.norm.logpdf(m, mean, sd) + stats.norm.logpdf(y[:, None], m, sigma).sum(axis=0)
        return np.log(weight @ np.exp(log_densities + dead * log_hazard - stop * np.exp(log_hazard))).sum()

    steps = 0.02 * np.eye(5)
    hessian = [
        [sum(u * v * compute_log_likelihood(u * a + v * b) for u in (1, -1) for v in (1, -1)) for a in steps]
        for b in steps
    ]
    np.testing.assert_allclose(np.diag(np.linalg.inv(np.divide(hessian, -(0.04**2)))) ** 0.5, 1, atol=0.005)


@pytest.mark.slow
def test_optimize_recovers_log_association_undefined_at_outer_nodes():
    generating_model = make_model("y ~ 1 + (1 | id)", "Surv(stop, dead) ~ log(value(y))", "weibull")
    truth = {("y", "Intercept"): 4.0, ("y", "sigma"): 1.5, ("random", "sd(y:Intercept)"): 1.0}
    truth |= {("death", "Intercept"): -1.0, ("death", "shape"): 1.2, ("death", "log(value(y))"): -1.5}
    assert_recovers(
        generating_model.optimize(*generating_model.simulate(truth, *make_schedule(300, visit_count=2), seed=1)), truth
    )


@pytest.mark.slow
def test_implicit_discontinuity_makes_optimize_unconverged():
    event = "Surv(stop, dead) ~ I(abs(value(y) - 1.5)/(value(y) - 1.5))"
    *tables, _ = simulate_trial(1000, seed=1)
    with pytest.warns(jj.ConvergenceWarning, match="The likelihood is discontinuous"):
        assert not make_model(event=event, baseline="weibull").optimize(*tables).converged


@pytest.mark.slow
def test_sampler_recovers_health_records_truth():
    assert_recovers(
        records.build_model().sample(*records.simulate_cohort(10_000), seed=1, progress=False), records.TRUTH
    )
