"""The result of `optimize`: estimates at the marginal mode, their intervals and draws, and convergence checks."""

from concurrent.futures import Future
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxjoint.backend.compilation import compile_in_background
from jaxjoint.backend.threads import map_in_threads
from jaxjoint.errors import format_count
from jaxjoint.inference.initialization import FitTask
from jaxjoint.inference.optimization.group_effects import compute_total_log_likelihood
from jaxjoint.inference.optimization.laplace import QUADRATURE_TOLERANCE, LaplaceApproximation
from jaxjoint.inference.optimization.marginal_likelihood import (
    compute_effect_moments,
    integrate_random_effects,
    integrate_to_tolerance,
    iterate_integration_rules,
)
from jaxjoint.inference.optimization.mode_search import MODE_TOLERANCE, SearchResult, find_marginal_mode
from jaxjoint.inference.optimization.objective import Objective
from jaxjoint.inference.optimization.profile import MIN_PROFILED_SD, compute_profile
from jaxjoint.inference.optimization.refinement import MAX_LOG_LIKELIHOOD_ERROR, refine_log_likelihoods
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.result import InferenceResult, describe_quadrature_failures
from jaxjoint.kernel.parameters import (
    ParameterTransform,
    constrain_draws,
)
from jaxjoint.numerics import collectives

LAPLACE_DRAW_COUNT = 4_000
_MAX_DISCONTINUITY_ERROR = 0.1
"""The largest disagreement between the objective's values and its gradients, in standard errors."""
_MAX_STANDARD_ERROR = 30.0
"""An entry of theta with a larger standard error is considered unidentified."""
_LOG_LIKELIHOOD_TOLERANCE_PER_SUBJECT = 5e-8


def _compile_marginal_objective(problem: Problem) -> Future[Any]:
    return compile_in_background(
        problem.jit_function(integrate_random_effects),
        problem.target,
        next(iterate_integration_rules(problem)),
        np.zeros(len(problem.design.labels)),
        np.False_,
    )


def _correct_skewness(
    objective: Objective, laplace: LaplaceApproximation, theta_draws: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """Map each skewed margin of the normal `theta_draws`, shaped (draw, parameter), to its profile's quantiles.

    Entries whose prior has an estimated scale stay normal: a spline's curvature, and the members of the hierarchy.

    Returns:
        The corrected draws, and the indices of the entries whose profile exceeds the value at the mode.
    """
    transform = laplace.problem.parameter_transform
    mode = laplace.theta
    covariance = laplace.covariance_factor @ laplace.covariance_factor.T
    sd = np.sqrt(np.diag(covariance))
    excluded_indices = [index for prior in transform.priors if prior.is_smoothing for index in prior.indices]
    if transform.hierarchy:
        excluded_indices.extend(transform.hierarchy.member_indices)
    profiled_indices = np.setdiff1d(np.flatnonzero(sd > MIN_PROFILED_SD), excluded_indices).tolist()
    mode_value = objective(mode)[0] if profiled_indices else 0.0
    profile_fn = partial(compute_profile, objective, mode, mode_value, covariance)
    profiles = map_in_threads(profile_fn, profiled_indices, laplace.problem.layout.devices)

    corrected_draws = theta_draws.copy()
    multimodal_indices = []
    for index, profile in zip(profiled_indices, profiles, strict=True):
        if profile is None:
            continue
        ranks = np.argsort(np.argsort(theta_draws[:, index]))
        normal_scores = special.ndtri((ranks + 0.5) / len(theta_draws))
        distance = profile.transform_scores(normal_scores, is_density=bool(transform.prior_weight))
        corrected_draws[:, index] = mode[index] + sd[index] * distance
        if profile.exceeds_mode:
            multimodal_indices.append(index)
    return corrected_draws, multimodal_indices


def _draw_antithetic_thetas(laplace: LaplaceApproximation) -> np.ndarray:
    """Return `LAPLACE_DRAW_COUNT` antithetic draws of theta from `laplace`, with a fixed seed."""
    # Unlike `covariance_factor`, the Cholesky factor is unique up to signs, so rounding errors cannot rotate it.
    cholesky_factor = np.linalg.qr(laplace.covariance_factor.T).R
    noise = np.random.default_rng(0).standard_normal((LAPLACE_DRAW_COUNT // 2, len(laplace.theta)))
    deviations = (noise * np.sign(np.diag(cholesky_factor))) @ cholesky_factor
    return laplace.theta + np.vstack([deviations, -deviations])


def _describe_convergence_failures(
    search: SearchResult, quadrature_error: float, theta_sd: np.ndarray, subject_errors: np.ndarray
) -> list[str]:
    """Return a message for each failed convergence check. `subject_errors` are those of the log-likelihoods."""
    failures = describe_quadrature_failures(quadrature_error)
    if not search.is_local_maximum or theta_sd.max() > _MAX_STANDARD_ERROR:
        failures.append(
            "The objective has no local maximum: its negative Hessian is nearly singular or indefinite, "
            "or it increases towards a boundary."
        )
    elif not search.distance_to_optimum <= MODE_TOLERANCE:
        failures.append(f"The search stopped about {search.distance_to_optimum:.2g} standard errors from the optimum.")
    if search.integration_error > QUADRATURE_TOLERANCE:
        failures.append(
            "The integral over the random effects could move an estimate by "
            f"{search.integration_error:.2g} standard errors."
        )
    unconverged_count = collectives.all_reduce_sum(np.sum(~(subject_errors <= MAX_LOG_LIKELIHOOD_ERROR)))
    if unconverged_count:
        failures.append(
            f"The integral over the random effects did not converge for {format_count(unconverged_count, 'subject')}."
        )
    if search.discontinuity_error > _MAX_DISCONTINUITY_ERROR:
        failures.append(
            "The likelihood is discontinuous, which could move an estimate by "
            f"{search.discontinuity_error:.2g} standard errors. Write each transformation of a functional form "
            "so that it is defined and continuous over the trajectories' range."
        )
    return failures


def optimize_posterior(task: FitTask) -> InferenceResult:
    """Find the marginal maximum a posteriori estimate for `task`.

    Returns:
        The estimates, their standard errors and 95% intervals, and one chain of `LAPLACE_DRAW_COUNT` draws from the
        normal approximation. If the search converged, the draws and intervals are corrected for skewness.
    """
    laplace = task.find_mode(_compile_marginal_objective)
    while True:
        search = find_marginal_mode(laplace)
        laplace, quadrature_error = search.laplace.refine_quadrature()
        if laplace is search.laplace:
            break

    problem = laplace.problem
    theta = laplace.theta
    transform = jax.device_get(problem.parameter_transform)
    estimate = constrain_draws(transform, theta[None])[0]
    sd = np.linalg.norm(laplace.compute_constrained_covariance_factor(), axis=1)
    integral, log_likelihood_error, subject_errors = integrate_to_tolerance(
        problem, theta, max(1e-3, _LOG_LIKELIHOOD_TOLERANCE_PER_SUBJECT * problem.total_subject_count)
    )
    subject_log_likelihoods, subject_errors = refine_log_likelihoods(
        problem, theta, problem.layout.gather(integral.log_likelihood), subject_errors
    )

    theta_sd = np.linalg.norm(laplace.covariance_factor, axis=1)
    failures = _describe_convergence_failures(search, quadrature_error, theta_sd, subject_errors)
    # A failure is attributed to the entries of theta with the largest SDs.
    unconverged_count = int(np.sum(theta_sd > theta_sd.max() / 3)) if failures else 0
    unconverged_indices = np.argsort(-theta_sd)[:unconverged_count]

    theta_draws = _draw_antithetic_thetas(laplace)
    draws = constrain_draws(transform, theta_draws)
    lower, upper = _compute_wald_intervals(problem.design.parameter_transform, estimate, sd)
    corrected_theta_draws = theta_draws
    if not failures:
        corrected_theta_draws, multimodal_indices = _correct_skewness(search.objective, laplace, theta_draws)
        if multimodal_indices:
            failures.append("The log posterior is higher elsewhere, so this is only a local mode.")
            unconverged_indices = np.array(multimodal_indices)
    if (corrected_theta_draws != theta_draws).any():
        normal_draws = draws
        draws = constrain_draws(transform, corrected_theta_draws)
        is_skewed = np.abs(draws - normal_draws).mean(axis=0) > 0.02 * sd
        lower[is_skewed], upper[is_skewed] = np.quantile(draws[:, is_skewed], [0.025, 0.975], axis=0)
    return InferenceResult(
        method="optimize",
        draws=draws[None],
        summary_columns={"estimate": estimate, "sd": sd, "lower": lower, "upper": upper},
        effect_moments=compute_effect_moments(problem, theta, integral),
        unconverged_indices=unconverged_indices,
        convergence_failures=tuple(failures),
        diagnostics={
            "distance_to_optimum": search.distance_to_optimum,
            "integration_shift": search.integration_error,
            "log_likelihood_error": log_likelihood_error,
            "quadrature_level": problem.quadrature_rule.level,
            "quadrature_shift": quadrature_error,
        },
        device=str(task.devices),
        log_likelihood=compute_total_log_likelihood(problem, theta, subject_log_likelihoods),
    )


def _compute_wald_intervals(transform: ParameterTransform, estimate: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return the lower and upper bounds of 95% Wald intervals, shaped (2, parameter).

    They are computed on the log scale for positive parameters, and on the arctanh scale for correlations.
    """
    margins = np.outer(special.ndtri([0.025, 0.975]), sd)
    bounds = estimate + margins
    positive = np.flatnonzero(transform.is_positive & transform.has_single_coordinate)
    correlations = transform.layout.correlations
    with np.errstate(all="ignore"):
        bounds[:, positive] = estimate[positive] * np.exp(margins[:, positive] / estimate[positive])
        arctanh_margins = margins[:, correlations] / (1 - estimate[correlations] ** 2)
        bounds[:, correlations] = np.tanh(np.arctanh(estimate[correlations]) + arctanh_margins)
    return bounds
