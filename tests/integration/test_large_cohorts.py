"""The shortcuts for large cohorts give the results of the plain computation. Lowered thresholds select them here."""

import logging
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from scenarios import SCENARIOS
from support.cohorts import LINEAR_MARKER, assert_same_posterior, configure_sampler, make_model, simulate_trial

import jaxjoint as jj
from jaxjoint import fitting
from jaxjoint.backend import devices, stacks
from jaxjoint.backend.devices import Devices
from jaxjoint.evaluation import loo
from jaxjoint.inference import subsampling
from jaxjoint.inference.gradients import compute_gradient
from jaxjoint.inference.mcmc import adaptation, hmc, sampler
from jaxjoint.inference.optimization import marginal_likelihood, mode_search
from jaxjoint.inference.optimization.laplace import LaplaceApproximation
from jaxjoint.inference.reparameterization.quadratic_approximation import fit_approximation

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def cohort():
    return simulate_trial(2_000)[:2]


@pytest.fixture(scope="module")
def fit(cohort):
    return sample_cohort(cohort)


def sample_cohort(cohort, model=None, **options):
    return (model or make_model()).sample(*cohort, seed=1, progress=False, **options)


def use_large_cohort_sampler(monkeypatch):
    configure_sampler(monkeypatch, min_float32_subject_count=0)
    monkeypatch.setattr(stacks, "MAX_HOST_SUBJECT_COUNT", 0)
    monkeypatch.setattr(hmc, "_MAX_SHARED_LOOP_ROW_COUNT", 0)


@pytest.mark.parametrize("selected_devices", [None, "all"])
def test_compiled_approximation_matches_numpy(cohort, monkeypatch, selected_devices):
    visits, subjects = cohort[0].assign(w=cohort[0]["y"].round() % 2), cohort[1].assign(site=cohort[1]["id"] % 7)
    markers = {"w": jj.Marker("w ~ t + (1 | id) + (1 | site)", family="bernoulli"), "y": LINEAR_MARKER}

    def fit_twice():
        task = fitting.prepare_task(make_model(markers), (visits, subjects), Devices.from_argument(selected_devices))
        problem = task.build_problem(0)
        for theta in 0.1 * np.random.default_rng(0).standard_normal((2, len(task.design.labels))):
            problem = fit_approximation(problem, theta, min_iterations=2, tolerance=0.3, average_cross_hessian=True)
        return jax.device_get((problem.target.approximation, problem.draw_latent(np.uint64(3))))

    with jax.enable_x64(True):
        expected = fit_twice()
        monkeypatch.setattr(stacks, "MAX_HOST_SUBJECT_COUNT", 0)
        actual = fit_twice()
    for actual_stack, expected_stack in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.abs(expected_stack).max() > 0.1
        np.testing.assert_allclose(actual_stack, expected_stack, rtol=1e-5, atol=1e-5)


def test_transfers_between_encoding_and_results_do_not_grow_with_cohort(cohort, monkeypatch):
    """On an accelerator, one block holds the cohort, so the length of a stack's last axis shows whose stack it is."""
    use_large_cohort_sampler(monkeypatch)
    monkeypatch.setattr(stacks, "MAX_HOST_SUBJECT_COUNT", 1_000)
    for name, value in {"MIN_SUBSAMPLE_SUBJECT_COUNT": 400, "MIN_SUBSAMPLE_EVENT_COUNT": 1}.items():
        monkeypatch.setattr(subsampling, name, value)
    sizes = []
    to_host, transfer_arrays, finish_run = devices.to_host, Devices._transfer_arrays, sampler._finish_run

    def record_download(array):
        sizes.extend(np.shape(array)[-1:])
        return to_host(array)

    def record_upload(self, tree, spec):
        sizes.extend(leaf.shape[-1] for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray) and leaf.ndim)
        return transfer_arrays(self, tree, spec)

    for name, module in list(sys.modules.items()):
        if name.startswith("jaxjoint") and vars(module).get("to_host") is to_host:
            monkeypatch.setattr(module, "to_host", record_download)
    monkeypatch.setattr(Devices, "_transfer_arrays", record_upload)
    monkeypatch.setattr(Devices, "is_accelerator", True)
    monkeypatch.setattr("jaxjoint.backend.batching._MAX_SHARED_CAPACITY", 0)
    build_problem = fitting.FitTask.build_problem
    monkeypatch.setattr(fitting.FitTask, "build_problem", lambda *args: (build_problem(*args), sizes.clear())[0])
    largest_sizes = []
    monkeypatch.setattr(sampler, "_finish_run", lambda *args: largest_sizes.append(max(sizes)) or finish_run(*args))

    fit = sample_cohort(cohort, make_model(baseline="weibull"))
    assert fit.converged and fit.run.chains.is_float32
    assert largest_sizes == [448]  # This is the subsample's block.
    assert max(sizes) >= 2_000  # The results include every subject.


@pytest.mark.parametrize("name", ["gaussian", "ordinal", "negative_binomial", "interval_competing", "marginal_entry"])
def test_float32_density_matches_float64(name):
    with jax.enable_x64(True):
        problem = fitting.prepare_task(SCENARIOS[name].model, SCENARIOS[name].cohort(300), Devices()).build_problem(0)
        theta = 0.1 * np.random.default_rng(0).standard_normal(len(problem.design.labels))
        z = problem.draw_latent(np.uint64(0), 0.5)
        expected = compute_gradient(problem, theta, z)
        float32_problem = problem.to_float32()
        actual = compute_gradient(float32_problem, theta, z.astype(np.float32))
    assert (actual.subject_terms.log_weight.dtype, actual.log_density.dtype) == (np.float32, np.float64)
    np.testing.assert_allclose(actual.subject_terms.log_weight, expected.subject_terms.log_weight, rtol=1e-4, atol=1e-4)
    gradient_scale = np.abs(expected.theta_gradient).max()
    np.testing.assert_allclose(actual.theta_gradient, expected.theta_gradient, atol=1e-4 * gradient_scale)


def test_float32_posterior_matches_float64(cohort, fit, monkeypatch):
    use_large_cohort_sampler(monkeypatch)
    float32_fit = sample_cohort(cohort)
    assert float32_fit.run.chains.is_float32 and not fit.run.chains.is_float32
    assert 0 < float32_fit.diagnostics["float32_shift"] < 0.02
    assert_same_posterior(float32_fit, fit)
    effects, expected = float32_fit.random_effects(), fit.random_effects()
    assert np.abs((effects["estimate"] - expected["estimate"]) / expected["sd"]).max() < 0.25


def test_float32_falls_back_for_marker_with_large_mean(cohort, fit, monkeypatch):
    use_large_cohort_sampler(monkeypatch)
    shifted_fit = sample_cohort((cohort[0].assign(y=cohort[0]["y"] + 1e5), cohort[1]))
    assert not shifted_fit.run.chains.is_float32
    actual, expected = (each.summary().loc["death", "value(y)"] for each in (shifted_fit, fit))
    assert actual["estimate"] == pytest.approx(expected["estimate"], abs=0.2 * expected["sd"])


def test_float32_draws_are_discarded_if_final_check_fails(cohort, fit, monkeypatch):
    use_large_cohort_sampler(monkeypatch)
    errors = iter([0.0, 1.0])
    monkeypatch.setattr(sampler, "estimate_float32_error", lambda *_: next(errors))
    resampled_fit = sample_cohort(cohort)
    assert not resampled_fit.run.chains.is_float32
    assert_same_posterior(resampled_fit, fit)


def test_surrogate_kicks_match_exact_kicks(cohort, fit, monkeypatch):
    configure_sampler(monkeypatch, max_surrogate_rejection_rate=0)
    exact_fit = sample_cohort(cohort)
    assert fit.run.chains.hmc_config.surrogate and not exact_fit.run.chains.hmc_config.surrogate
    assert_same_posterior(fit, exact_fit)


def test_inaccurate_surrogate_leaves_posterior_unchanged(cohort, fit, monkeypatch):
    """Without the acceptance step, this surrogate would shift the association by 0.6 posterior SDs."""

    def warm_up(run):
        adaptation.run_warmup(run)
        index = run.problem.design.labels.index(("death", "value(y)"))
        surrogate = run.hmc_config.surrogate
        bias = 0.6 / np.linalg.norm(run.preconditioner.covariance_factor[index]) * np.eye(len(surrogate.slope))[index]
        run.restart(surrogate=surrogate._replace(intercept=surrogate.intercept + bias))

    monkeypatch.setattr(sampler, "run_warmup", warm_up)
    configure_sampler(monkeypatch, min_relative_ess=())
    biased_fit = sample_cohort(cohort)
    assert biased_fit.run.chains.hmc_config.surrogate
    assert biased_fit.diagnostics["acceptance"] < fit.diagnostics["acceptance"] - 0.1
    assert_same_posterior(biased_fit, fit)


def test_surrogate_is_not_used_for_skewed_likelihood(cohort, caplog):
    """Only two subjects of the rare group have the event, so its log hazard ratio has a long left tail."""
    subjects = cohort[1]
    rare_ids = [*subjects.query("dead == 1")["id"][:2], *subjects.query("dead == 0")["id"][:20]]
    model = make_model(event="Surv(stop, dead) ~ trt + rare + value(y)")
    with caplog.at_level(logging.INFO, "jaxjoint"):
        skewed_fit = sample_cohort((cohort[0], subjects.assign(rare=subjects["id"].isin(rare_ids))), model)
    assert "tail_excess=" in caplog.text and "Tried the surrogate" not in caplog.text
    assert skewed_fit.converged


def test_subsample_estimates_quadrature_error_of_cohort(monkeypatch):
    with jax.enable_x64(True):
        laplace = fitting.prepare_task(make_model(), simulate_trial(6_000)[:2], Devices()).find_mode(lambda _: None)
        expected = laplace.estimate_quadrature_error()
        monkeypatch.setattr(subsampling, "MIN_SUBSAMPLE_SUBJECT_COUNT", 1_000)
        actual = laplace.estimate_quadrature_error()
    assert actual != expected
    assert actual == pytest.approx(expected, rel=0.25)


def test_large_cohort_optimizer_matches_plain_one(cohort, monkeypatch, caplog):
    expected = make_model().optimize(*cohort)
    for module in (marginal_likelihood, mode_search):
        monkeypatch.setattr(module, "MIN_LARGE_COHORT_SIZE", 0)
    monkeypatch.setattr(marginal_likelihood, "_MIN_BLOCKS_PER_THREAD", 1)
    with caplog.at_level(logging.INFO, "jaxjoint"):
        actual = make_model().optimize(*cohort)
    assert "Compared the Hessians" in caplog.text
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.05)
    assert ((actual.summary() - expected.summary())["estimate"] / expected.summary()["sd"]).abs().max() < 0.05
    np.testing.assert_allclose(actual.summary()["sd"], expected.summary()["sd"], rtol=0.01)
    pd.testing.assert_frame_equal(actual.random_effects(), expected.random_effects(), atol=0.01)


def test_thinned_loo_matches_loo_from_all_draws(cohort, fit, monkeypatch):
    expected = fit.loo().pointwise
    monkeypatch.setattr(loo, "_MIN_THINNED_SUBJECT_COUNT", 0)
    with jax.enable_x64(True):
        actual = loo.compute_loo(fit.thinned_draws, fit.cohort, "joint").pointwise
    errors = (actual["elpd"] - expected["elpd"]).abs()
    assert 0 < errors.max() < 4 * 0.01
    assert errors[expected["p_loo"] > 0.05].max() < 0.002


def test_three_dimensional_axis_rule_is_checked_by_a_rule_that_differs_on_each_axis(cohort, monkeypatch):
    monkeypatch.setattr(marginal_likelihood, "MIN_LARGE_COHORT_SIZE", 0)
    model = make_model({"y": LINEAR_MARKER, "w": jj.Marker("w ~ 1 + (1 | id)", family="bernoulli")})
    with jax.enable_x64(True):
        tables = cohort[0].assign(w=cohort[0]["y"].round() % 2), cohort[1]
        rules = marginal_likelihood.iterate_integration_rules(
            fitting.prepare_task(model, tables, Devices()).build_problem(0)
        )
        sixth_moments = []
        for rule in jax.device_get([next(rules), next(rules)]):
            sixth_moments.append(np.exp(rule.log_weight[: rule.node_count]) @ rule.points[: rule.node_count, 0] ** 6)
    assert sixth_moments == pytest.approx([9, 15])


def test_posterior_refines_quadrature(cohort, monkeypatch):
    errors = iter([1.0, 0.0, 0.0])
    monkeypatch.setattr(LaplaceApproximation, "estimate_quadrature_error", lambda _: next(errors))
    with jax.enable_x64(True):
        assert make_model().posterior(*cohort)._laplace_approximation.problem.quadrature_rule.level == 1
