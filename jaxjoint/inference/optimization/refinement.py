"""Error checks of each subject's marginal log-likelihood, and refinement of the integrals that have not converged.

The subjects to be refined form a separate problem, so that their extra iterations and nodes do not add to the cost
of the other subjects.
"""

import jax
import numpy as np

from jaxjoint.backend.batching import BlockLayout
from jaxjoint.backend.devices import Devices
from jaxjoint.data.cohort import Cohort
from jaxjoint.data.validation.checks import format_ids
from jaxjoint.errors import DataError
from jaxjoint.inference.encoding import build_problem
from jaxjoint.inference.gradients import compute_gradient
from jaxjoint.inference.optimization.laplace import MAX_QUADRATURE_LEVEL
from jaxjoint.inference.optimization.marginal_likelihood import integrate_to_tolerance
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.reparameterization.quadratic_approximation import MAX_SUBJECT_ITERATIONS, fit_approximation
from jaxjoint.numerics import collectives
from jaxjoint.numerics.quadrature import QuadratureRule

REFINEMENT_TOLERANCE = 0.01
"""The estimated error of a subject's log-likelihood above which its integral is refined."""
MAX_LOG_LIKELIHOOD_ERROR = 0.05
"""The estimated error of a subject's log-likelihood, after refinement, above which its integral has not converged."""
_SUBJECT_QUADRATURE_TOLERANCE = 1e-3
"""The largest change in a refined subject's log density that doubling the hazards' quadrature nodes may cause."""


def select_subjects(problem: Problem, subject_indices: np.ndarray) -> Problem:
    """Return a single-device problem for this process's subjects at `subject_indices`.

    Call this function, and use its result, inside `collectives.use_process_group(collectives.ProcessGroup())`.
    """
    design = problem.design
    cohort = problem.cohort.select_subjects(subject_indices)
    layout = BlockLayout.from_row_counts(design.estimate_row_counts(cohort), Devices())
    subproblem = build_problem(design, cohort, layout, problem.quadrature_rule.level)
    return subproblem.with_hierarchy(jax.device_get(problem.parameter_transform.hierarchy))


def _fit_approximation_to_convergence(problem: Problem, theta: np.ndarray) -> Problem:
    return fit_approximation(
        problem, theta, tolerance=0.003, update_cross_hessian=False, max_iterations=MAX_SUBJECT_ITERATIONS
    )


def integrate_subjects(problem: Problem, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit each subject's quadratic approximation to convergence at `theta`, and integrate out its random effects.

    Returns:
        The marginal log-likelihoods and their estimated errors, both shaped (subject,).
    """
    integral, _, errors = integrate_to_tolerance(_fit_approximation_to_convergence(problem, theta), theta)
    return problem.layout.gather(integral.log_likelihood), errors


def estimate_quadrature_errors(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """Return the absolute change in each subject's log density at z = 0 from doubling the hazards' quadrature nodes."""
    log_weights, *finer_log_weights = (
        variant.layout.gather(compute_gradient(variant, theta, problem.zero_latent).subject_terms.log_weight)
        for variant in (problem, *map(problem.with_quadrature, problem.finer_quadrature_rules))
    )
    with np.errstate(invalid="ignore"):
        return np.abs(np.mean(finer_log_weights, axis=0) - log_weights)


def refine_quadrature(problem: Problem, theta: np.ndarray) -> tuple[Problem, np.ndarray]:
    """Double the hazards' quadrature nodes until every subject's log density at `theta` converges.

    Doubling also stops once the level reaches `MAX_QUADRATURE_LEVEL`.

    Returns:
        The refined problem, whitened at `theta`, and its quadrature errors, shaped (subject,).
    """
    while True:
        problem = _fit_approximation_to_convergence(problem, theta)
        errors = estimate_quadrature_errors(problem, theta)
        level = problem.quadrature_rule.level
        if level >= MAX_QUADRATURE_LEVEL or not (errors > _SUBJECT_QUADRATURE_TOLERANCE).any():
            return problem, errors
        problem = problem.with_quadrature(QuadratureRule(min(level + 2, MAX_QUADRATURE_LEVEL)))


def refine_log_likelihoods(
    problem: Problem, theta: np.ndarray, log_likelihoods: np.ndarray, errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Recompute the `log_likelihoods` whose estimated `errors` exceed `REFINEMENT_TOLERANCE` or are NaN.

    Returns:
        The updated log-likelihoods and errors, both shaped (subject,). The arguments are not modified.
    """
    subject_indices = np.flatnonzero(~(errors <= REFINEMENT_TOLERANCE))
    if not len(subject_indices):
        return log_likelihoods, errors
    log_likelihoods = log_likelihoods.copy()
    errors = errors.copy()
    with collectives.use_process_group(collectives.ProcessGroup()):
        subproblem, quadrature_errors = refine_quadrature(select_subjects(problem, subject_indices), theta)
        log_likelihoods[subject_indices], errors[subject_indices] = integrate_subjects(subproblem, theta)
    errors[subject_indices] += quadrature_errors
    return log_likelihoods, errors


def require_convergence(cohort: Cohort, errors: np.ndarray) -> None:
    """Raise a `DataError` that names any subjects whose `errors` exceed `MAX_LOG_LIKELIHOOD_ERROR` or are NaN."""
    has_failed = ~(errors <= MAX_LOG_LIKELIHOOD_ERROR)
    if has_failed.any():
        raise DataError(
            "The integral over the random effects did not converge for "
            f"{format_ids(cohort.ids[has_failed], 'subject')}, "
            "whose data are nearly impossible at these parameter values. Check the values, and those subjects' rows."
        )


def compute_log_likelihoods(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """Return the marginal log-likelihoods at `theta`, shaped (subject,).

    Raises:
        DataError: if any subject's integral does not converge.
    """
    problem = fit_approximation(problem, theta, tolerance=0.003, update_cross_hessian=False)
    integral, _, errors = integrate_to_tolerance(problem, theta)
    errors = errors + estimate_quadrature_errors(problem, theta)
    log_likelihoods, errors = refine_log_likelihoods(
        problem, theta, problem.layout.gather(integral.log_likelihood), errors
    )
    require_convergence(problem.cohort, errors)
    return log_likelihoods
