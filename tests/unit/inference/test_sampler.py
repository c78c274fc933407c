"""The behavior of `sample`: seeds, run lengths, verdicts and compilation."""

import logging
from dataclasses import replace

import jax
import numpy as np
import pytest
from support.cohorts import assert_recovers, configure_sampler, make_model, simulate_trial
from support.exact_posteriors import (
    SUBJECTS,
    VISITS,
    assert_matches_exact_posterior,
    get_exact_posterior,
    make_joint_model,
)

import jaxjoint as jj
from jaxjoint.inference.mcmc import adaptation, sampler
from jaxjoint.inference.optimization import laplace
from jaxjoint.inference.optimization.objective import build_surrogate_objective
from jaxjoint.inference.reparameterization import interpolation


@pytest.fixture(scope="module")
def cohort():
    return simulate_trial(1000)


@pytest.fixture(scope="module")
def fit(cohort):
    return sample_posterior(*cohort[:2])


def sample_posterior(visits, subjects, custom_model=None, seed=1, **options):
    return (custom_model or make_model()).sample(visits, subjects, seed=seed, progress=False, **options)


def test_default_run_reaches_target_ess(fit, cohort):
    assert_recovers(fit, cohort[2])
    assert fit.summary()[["ess_bulk", "ess_tail"]].min(axis=None) >= 1000
    assert fit.verdict.startswith("Converged")
    assert fit.diagnostics["divergences"] == fit.draws["sample_stats"]["diverging"].sum() == 0
    assert not jax.config.jax_enable_x64


def test_draws_depend_on_seed_but_not_on_ids_or_row_order(fit, cohort):
    visits, subjects = (table.assign(id=-3 * table["id"]).sample(frac=1, random_state=0) for table in cohort[:2])
    assert sample_posterior(visits, subjects).draws.identical(fit.draws)
    other_seed_draws = sample_posterior(visits, subjects, seed=2).draws["posterior"]["death"]
    assert not np.isin(other_seed_draws, fit.draws["posterior"]["death"]).any()


def test_chains_are_independent(fit):
    draws = fit.draws["posterior"]["death"].sel(death_term="value(y)").to_numpy()
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < 5 / np.sqrt(draws.shape[1])


def test_estimates_are_equivariant_to_units(fit, cohort):
    visits, subjects, _ = cohort
    seconds_per_year = 3.15e7
    marker_scale = 1e-6
    visits = visits.assign(t=visits["t"] * seconds_per_year, y=visits["y"] * marker_scale)
    rescaled_summary = sample_posterior(visits, subjects.assign(stop=subjects["stop"] * seconds_per_year)).summary()
    factors = {
        ("y", "t"): marker_scale / seconds_per_year,
        ("death", "value(y)"): 1 / marker_scale,
        ("death", "age"): 1,
    }
    for label, factor in factors.items():
        expected = fit.summary().loc[label, ["estimate", "sd"]] * factor
        np.testing.assert_allclose(rescaled_summary.loc[label, ["estimate", "sd"]], expected, rtol=1e-4)


def test_second_fit_does_not_recompile(fit, caplog):
    visits, subjects, truth = simulate_trial(1100, seed=5)
    jax.config.update("jax_log_compiles", True)  # the context manager would miss worker threads
    try:
        with caplog.at_level(logging.WARNING):
            assert_recovers(sample_posterior(visits, subjects), truth)
            assert "Compiling" not in caplog.text
            jax.jit(lambda x: x + 1)(1.0)
            assert "Compiling" in caplog.text
    finally:
        jax.config.update("jax_log_compiles", False)


def test_single_chain_recovers_parameters(cohort):
    fit = sample_posterior(*cohort[:2], chains=1)
    assert fit.draws["posterior"].sizes["chain"] == 1
    assert_recovers(fit, cohort[2])


def test_short_run_is_reported_as_unconverged(cohort):
    with pytest.warns(
        jj.ConvergenceWarning, match="lowest effective sample size are .* Try more draws .* simpler model"
    ):
        fit = sample_posterior(*cohort[:2], chains=3, draws=31)
    assert not fit.converged
    assert (fit.draws["posterior"].sizes["chain"], fit.draws["posterior"].sizes["draw"]) == (3, 31)
    assert "NOT CONVERGED" in repr(fit)


@pytest.mark.parametrize("target_ess", [400, 2_500])
def test_run_stops_soon_after_target_ess(cohort, target_ess):
    fit = sample_posterior(*cohort[:2], target_ess=target_ess)
    assert fit.converged
    assert target_ess <= fit.summary()[["ess_bulk", "ess_tail"]].min(axis=None) < 2 * target_ess


def test_run_stops_at_max_draw_count(cohort, monkeypatch):
    configure_sampler(monkeypatch, max_total_draw_count=600)
    with pytest.warns(jj.ConvergenceWarning, match="After 600 draws"):
        assert not sample_posterior(*cohort[:2]).converged


def test_divergences_are_counted_and_raise_convergence_warning(cohort, monkeypatch):
    def set_bad_step_size(run):
        run.restart(
            preconditioner=run.preconditioner._replace(covariance_factor=100 * run.preconditioner.covariance_factor),
            step_size=run.config.min_step_size,
            max_step_count=1,
        )

    monkeypatch.setattr(sampler, "run_warmup", set_bad_step_size)
    monkeypatch.setattr(laplace, "MAX_QUADRATURE_LEVEL", 0)
    with pytest.warns(jj.ConvergenceWarning, match="trajectories diverged"):
        fit = sample_posterior(*cohort[:2], draws=50)
    assert fit.diagnostics["divergences"] == fit.draws["sample_stats"]["diverging"].sum() > 100


def test_adaptation_decisions_are_logged(cohort, caplog):
    with caplog.at_level(logging.INFO, "jaxjoint"):
        sample_posterior(*cohort[:2])
    assert "Tried the surrogate: rejection_score=" in caplog.text
    assert "draws per chain: min_ess=" in caplog.text


def test_progress_is_written_to_stderr(cohort, fit, capsys):
    fit_with_progress = make_model().sample(*cohort[:2], seed=1)
    stdout, stderr = capsys.readouterr()
    assert not stdout
    assert "Sampling" in stderr
    assert fit_with_progress.draws.identical(fit.draws)


@pytest.mark.parametrize("has_joint_moves", [False, True])
@pytest.mark.slow_cases("False")
@pytest.mark.integration
def test_inaccurate_whitening_leaves_posterior_exact(monkeypatch, has_joint_moves):
    fit_approximation = laplace.fit_approximation

    def corrupt_approximation(problem, theta, **options):
        """Bias the means, reverse their dependence on theta, and overstate the curvature."""
        problem = fit_approximation(problem, theta, **options)
        original = problem.target.approximation
        corrupted = replace(
            original,
            curvature=2 * original.curvature + 2,
            linear_term=original.linear_term + 1.5,
            cross_hessian=-original.cross_hessian + 0.3,
        )
        return replace(problem, target=replace(problem.target, approximation=corrupted))

    def warm_up(run):
        run.restart(
            corrupt_approximation(run.problem, run.preconditioner.center),
            step_size=0.2,
            has_joint_moves=has_joint_moves,
        )
        run.local_proposal_probability = run.local_proposal_probability + 0.3
        run.run_iterations(500)
        run.restart()

    monkeypatch.setattr(sampler, "run_warmup", warm_up)
    configure_sampler(monkeypatch, min_relative_ess=())
    fit = sample_posterior(VISITS, SUBJECTS, make_joint_model("value"), draws=15_000)
    assert fit.diagnostics["worst_subject_acceptance"] < 0.7
    assert_matches_exact_posterior(fit, get_exact_posterior("value"))


def warm_up_with_interpolation(run, monkeypatch):
    """Run the warmup, then readapt the chains as if the association were the slowest parameter."""
    adaptation.run_warmup(run)
    monkeypatch.setattr(
        adaptation,
        "_find_slowest_parameter_index",
        lambda *_: run.problem.design.labels.index(("death", "value(a)")),
    )
    adaptation.readapt_chains(run, run.run_iterations(200), relative_ess=0)


@pytest.mark.integration
def test_interpolation_shear_and_refined_steps_leave_posterior_exact(monkeypatch):
    def warm_up(run):
        warm_up_with_interpolation(run, monkeypatch)
        run.restart(
            preconditioner=run.preconditioner._replace(covariance_factor=1.5 * run.preconditioner.covariance_factor),
            step_size=1.0,
        )

    monkeypatch.setattr(sampler, "run_warmup", warm_up)
    configure_sampler(monkeypatch, min_relative_ess=())
    fit = sample_posterior(VISITS, SUBJECTS, make_joint_model("value"), draws=15_000)
    assert fit.run.chains.problem.target.interpolation is not None
    assert np.mean(fit.run.record.relative_gradient_count > 1) > 0.1
    assert_matches_exact_posterior(fit, get_exact_posterior("value"))


def test_failed_interpolation_knot_does_not_affect_other_knots(monkeypatch):
    refit_approximation = interpolation._refit_approximation
    call_counter = iter(range(100))

    def refit_with_nan(problem, theta):
        problem = refit_approximation(problem, theta)
        approximation = problem.target.approximation
        return problem.replace_target(
            approximation=replace(
                approximation, linear_term=approximation.linear_term * (np.nan if next(call_counter) == 2 else 1)
            )
        )

    monkeypatch.setattr(interpolation, "_refit_approximation", refit_with_nan)
    monkeypatch.setattr(sampler, "run_warmup", lambda run: warm_up_with_interpolation(run, monkeypatch))
    assert sample_posterior(VISITS, SUBJECTS, make_joint_model("value")).converged
    assert next(call_counter) > 3


def test_initialization_reaches_posterior_after_overflow(cohort, fit, monkeypatch):
    """The draws of z are shrunk until the density is finite. If left shrunk, they would lead to the joint mode."""
    call_counter = iter(range(10**6))
    positions = []

    def build_overflowing_objective(*args):
        return (lambda theta: (np.nan, theta)) if next(call_counter) < 3 else build_surrogate_objective(*args)

    def warm_up(run):
        positions.append(run.preconditioner.to_position(fit.run.record.theta.mean(axis=(0, 1))))
        raise KeyError

    monkeypatch.setattr(laplace, "build_surrogate_objective", build_overflowing_objective)
    monkeypatch.setattr(sampler, "run_warmup", warm_up)
    with pytest.raises(KeyError):
        sample_posterior(*cohort[:2])
    assert np.linalg.norm(positions[0]) < 3


@pytest.mark.parametrize(
    "options",
    [
        {"seed": None},
        {"seed": -1},
        {"chains": 0},
        {"draws": 2.5},
        {"draws": 1},
        {"target_ess": 100},
        {"target_ess": 500, "draws": 50},
    ],
)
def test_invalid_option_error_names_option(cohort, options):
    with pytest.raises(jj.ModelError, match=next(iter(options))):
        sample_posterior(*cohort[:2], **options)


def test_sample_rejects_flat_priors(cohort):
    with pytest.raises(jj.ModelError, match="improper"):
        sample_posterior(*cohort[:2], make_model(baseline="weibull", priors="flat"))
