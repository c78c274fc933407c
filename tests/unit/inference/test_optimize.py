"""The marginal MAP, its verdict, and the kernel in user-written inference loops."""

from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from support.cohorts import assert_recovers, make_model, simulate_trial

import jaxjoint as jj
from jaxjoint.inference.optimization import mode_search
from jaxjoint.inference.optimization.hessian import estimate_covariance_factor
from jaxjoint.kernel.layout import GroupingFactor
from jaxjoint.numerics import quadrature

FLAT_PRIOR_MODEL = make_model(baseline="weibull", priors="flat")


@pytest.fixture(scope="module")
def cohort():
    return simulate_trial(400)


@pytest.fixture(scope="module")
def fit(cohort):
    return FLAT_PRIOR_MODEL.optimize(*cohort[:2])


def test_estimate_is_maximum_and_standard_errors_match_hessian(fit, cohort):
    """Along a column of the covariance, the log-likelihood decreases by 1/2 at one standard error."""
    assert_recovers(fit, cohort[2])
    posterior = FLAT_PRIOR_MODEL.posterior(*cohort[:2])
    summary = fit.summary()
    max_log_likelihood = posterior.marginal_log_likelihood(summary["estimate"]).sum()
    assert fit.log_likelihood == pytest.approx(max_log_likelihood, abs=2e-3)

    def compute_log_likelihood_ratio(offset):
        return posterior.marginal_log_likelihood(summary["estimate"] + offset).sum() - max_log_likelihood

    rng = np.random.default_rng(0)
    sd = summary["sd"].to_numpy()
    covariance = np.corrcoef(fit.result.draws[0].T) * np.outer(sd, sd)
    for k in rng.choice(len(sd), 4, replace=False):
        forward = compute_log_likelihood_ratio(covariance[k] / sd[k] / 4)
        backward = compute_log_likelihood_ratio(-covariance[k] / sd[k] / 4)
        assert abs(forward - backward) * 2 < 0.02  # the distance from the maximum, in standard errors
        assert -(forward + backward) * 16 == pytest.approx(1, abs=0.05)


def test_simultaneous_group_perturbations_recover_full_hessian():
    rng = np.random.default_rng(0)
    groups = (range(3, 13), range(13, 23))
    terms = np.zeros((60, 25))
    for k, row in enumerate(terms):
        row[[0, 1, 2, 23, 24, groups[0][k % 10], groups[1][k % 10]]] = rng.normal(size=7)
    hessian = terms.T @ terms
    calls = []

    def objective(theta):
        calls.append(theta)
        return 0.0, -hessian @ theta

    problem = SimpleNamespace(
        design=SimpleNamespace(layout=SimpleNamespace(groupings=[GroupingFactor(range(2), range(1, 3), range(3, 23))])),
        layout=SimpleNamespace(devices=None),
        is_nonsmooth=False,
    )
    covariance_factor, is_local_maximum = estimate_covariance_factor(
        objective, rng.normal(size=25), rng.normal(size=(25, 25)), problem
    )
    assert is_local_maximum
    assert len(calls) == 1 + 5 + 2
    np.testing.assert_allclose(covariance_factor.T @ hessian @ covariance_factor, np.eye(25), atol=1e-6)


def test_draws_follow_normal_approximation(fit):
    summary = fit.summary()
    assert list(summary) == ["estimate", "sd", "lower", "upper"]
    draws = fit.draws["posterior"]["death"].sel(death_term="value(y)")
    assert float(draws.mean()) == pytest.approx(summary["estimate"]["death", "value(y)"])
    assert float(draws.std()) == pytest.approx(summary["sd"]["death", "value(y)"], rel=4 / np.sqrt(4000))


def test_random_effects_without_association_equal_blups(cohort):
    visits, subjects, _ = cohort
    fit = FLAT_PRIOR_MODEL.without_association().optimize(visits, subjects)
    estimate = fit.summary()["estimate"]
    sd, correlation = estimate["random"].to_numpy()[:2], estimate["random"].iloc[2]
    prior_precision = np.linalg.inv(np.outer(sd, sd) * [[1, correlation], [correlation, 1]])
    for subject, effects in fit.random_effects().head(20).groupby("id"):
        subject_visits = visits[visits["id"] == subject]
        trt = subjects["trt"][subject]
        z = np.c_[np.ones(len(subject_visits)), subject_visits["t"]] / estimate["y", "sigma"]
        residual = subject_visits["y"] / estimate["y", "sigma"] - np.c_[z, z * trt] @ estimate["y"].to_numpy()[:4]
        covariance = np.linalg.inv(prior_precision + z.T @ z)
        np.testing.assert_allclose(effects["estimate"], covariance @ z.T @ residual, atol=1e-9)
        np.testing.assert_allclose(effects["sd"], np.sqrt(np.diag(covariance)), rtol=1e-9)


def test_variance_at_boundary_is_reported_as_unconverged():
    true_params = {("random", "sd(y:t)"): 0.0, ("random", "cor(y:Intercept, y:t)"): 0.0}
    with pytest.warns(jj.ConvergenceWarning, match=r"no local maximum.*random: .*y:t.*simpler model"):
        assert not FLAT_PRIOR_MODEL.optimize(*simulate_trial(300, overrides=true_params, seed=1)[:2]).converged


def test_premature_termination_is_reported_as_unconverged(cohort, monkeypatch):
    monkeypatch.setattr(mode_search, "_maximize_lbfgs", lambda objective, theta, covariance_factor: theta)
    with pytest.warns(jj.ConvergenceWarning, match="standard errors from the optimum"):
        assert not FLAT_PRIOR_MODEL.optimize(*cohort[:2]).converged


@pytest.mark.slow
def test_coarse_quadrature_is_refined(cohort, monkeypatch):
    exponential = make_model(baseline="exponential")
    fine = exponential.optimize(*cohort[:2])
    monkeypatch.setattr(quadrature, "DEFAULT_NODE_COUNT", 2)
    coarse = exponential.optimize(*cohort[:2])
    assert (fine.diagnostics["quadrature_level"], coarse.diagnostics["quadrature_level"]) == (0, 1)
    standardized_difference = (coarse.summary()["estimate"] - fine.summary()["estimate"]) / fine.summary()["sd"]
    assert standardized_difference.abs().max() < 0.05


@pytest.mark.slow
def test_custom_optax_loop_finds_same_maximum(fit, cohort):
    posterior = FLAT_PRIOR_MODEL.posterior(*cohort[:2])
    solver = optax.lbfgs()

    def loss(theta):
        return -posterior.marginal_log_density(theta)

    @jax.jit
    def step(theta, state):
        value, gradient = jax.value_and_grad(loss)(theta)
        updates, state = solver.update(gradient, state, theta, value=value, grad=gradient, value_fn=loss)
        return theta + updates, state

    with jax.enable_x64(True):
        theta = posterior.initial_position["theta"] + 0.05
        state = solver.init(theta)
        for _ in range(50):
            theta, state = step(theta, state)
        actual = np.array(list(posterior.constrain(theta).values()))
    assert np.abs((actual - fit.summary()["estimate"]) / fit.summary()["sd"]).max() < 0.02


def test_density_is_factors_times_whitening_jacobian(cohort):
    """b is linear in z, so the log Jacobian is constant at fixed theta. The first call is inside `jax.jit`."""
    posterior = FLAT_PRIOR_MODEL.posterior(*cohort[:2])
    differences = []
    with jax.enable_x64(True):
        theta = np.zeros(len(posterior.labels))
        for z in np.random.default_rng(0).normal(size=(2, 400, 2)):
            position = {"theta": theta, "z": z}
            log_density = float(jax.jit(posterior.log_density)(position))
            params = {label: float(value) for label, value in posterior.constrain(position).items()}
            factors = posterior.factors(params, posterior.random_effects(position))
            differences.append(log_density - np.sum(factors.longitudinal + factors.survival + factors.random_effects))
    assert differences[0] == pytest.approx(differences[1], abs=1e-4)
