"""The integration of the marginal posterior over group effects, under a normal approximation of each."""

import numpy as np
from scipy.linalg import hadamard

from jaxjoint.inference.optimization.marginal_likelihood import (
    integrate_to_tolerance,
)
from jaxjoint.inference.optimization.objective import Objective
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.reparameterization.quadratic_approximation import build_indicator_matrix
from jaxjoint.kernel.parameters import (
    compute_hierarchy_precision,
    compute_jacobian_diagonal,
    constrain_parameters,
)
from jaxjoint.numerics import collectives


def _build_group_cubature_offsets(problem: Problem) -> np.ndarray:
    """Return equally weighted offsets of theta that integrate over each group's whitened effects.

    The rule is exact for cubic polynomials. The result is shaped (node, parameter), and is one row of zeros if the
    model has no group effects.
    """
    group_effect_indices = problem.parameter_transform.layout.group_effect_indices
    effect_count = len(group_effect_indices)
    hadamard_order = 1 << max(effect_count - 1, 0).bit_length()
    signs = hadamard(hadamard_order)[:, :effect_count]
    offsets = signs @ build_indicator_matrix(group_effect_indices, len(problem.design.labels))
    return np.vstack([offsets, -offsets]) if group_effect_indices else offsets


def build_group_averaged_objective(problem: Problem, objective: Objective) -> Objective:
    """Return the marginal `objective`, averaged over a normal approximation of any group effects.

    The means of that approximation remain entries of theta.
    """
    offsets = _build_group_cubature_offsets(problem)

    def compute_value_and_gradient(theta: np.ndarray) -> tuple[float, np.ndarray]:
        values, gradients = zip(*(objective(theta + offset) for offset in offsets), strict=True)
        return float(np.mean(values)), np.mean(gradients, axis=0)

    return compute_value_and_gradient


def compute_total_log_likelihood(problem: Problem, theta: np.ndarray, subject_log_likelihoods: np.ndarray) -> float:
    """Return the marginal log-likelihood of the cohort.

    With group effects, return the evidence lower bound under the approximation of `build_group_averaged_objective`.
    """
    transform = problem.parameter_transform
    if transform.hierarchy is None or not transform.layout.group_effect_indices:
        return float(collectives.all_reduce_sum(subject_log_likelihoods.sum()))
    group_indices = [index for indices in transform.layout.group_effect_indices for index in indices]
    is_group_effect = np.isin(transform.hierarchy.member_indices, group_indices)
    prior_precision = compute_hierarchy_precision(transform, theta)[is_group_effect]
    sd = compute_jacobian_diagonal(transform, theta)[group_indices]
    mean = np.asarray(constrain_parameters(transform, theta).standardized)[group_indices]
    kl_divergence = np.sum(prior_precision * (mean**2 + sd**2) - 1 - np.log(prior_precision * sd**2)) / 2
    node_log_likelihoods = [
        integrate_to_tolerance(problem, theta + offset)[0].log_likelihood.sum()
        for offset in _build_group_cubature_offsets(problem)
    ]
    return float(collectives.all_reduce_sum(np.mean(node_log_likelihoods)) - kl_divergence)
