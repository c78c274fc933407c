"""The fit of a quadratic in b to each subject's non-conjugate terms, averaged over its approximate posterior.

Unlike a Taylor series at the mode, the average suits skewed terms, such as those of a few Bernoulli observations.
It is computed from sigma points: z = 0, and a symmetric pair on the axis of each non-conjugate effect.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxjoint.backend.stacks import map_stacks
from jaxjoint.backend.threads import map_in_threads
from jaxjoint.inference.gradients import compute_gradient
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.reparameterization.newton_step import (
    SIGMA_POINT_RADIUS,
    DampingState,
    Displacement,
    NewtonSettings,
    NewtonStacks,
    update_approximation,
)
from jaxjoint.kernel.parameters import compute_jacobian_diagonal
from jaxjoint.numerics.finite_differences import compute_finite_difference, list_difference_steps
from jaxjoint.numerics.pytree import Array

_DEFAULT_MAX_ITERATIONS = 40
MAX_SUBJECT_ITERATIONS = 1_000
"""The iteration limit for a small batch of subjects. An iteration only about halves a very large exponential hazard."""
_CROSS_HESSIAN_STEP = 1e-6


def fit_approximation(
    problem: Problem,
    theta: np.ndarray,
    *,
    min_iterations: int = 0,
    tolerance: float = 3.0,
    average_cross_hessian: bool = False,
    update_cross_hessian: bool = True,
    max_iterations: int = _DEFAULT_MAX_ITERATIONS,
) -> Problem:
    """Fit each subject's quadratic approximation at `theta` by damped Newton iterations.

    Args:
        problem: the problem whose current approximation is the starting point.
        theta: the unconstrained parameters, which determine the new reference coordinates.
        min_iterations: the number of iterations in which every subject is updated. If it is 0, no subject's result
            depends on another subject.
        tolerance: after `min_iterations`, a subject is updated only if that would change its approximate posterior by
            more than this many SDs. The iterations stop when this holds for no subject.
        average_cross_hessian: whether to average the cross Hessian over the sigma points, instead of evaluating it
            only at z = 0.
        update_cross_hessian: whether to recompute the cross Hessian. If False, it is left unchanged.
        max_iterations: the maximum number of iterations.

    Returns:
        The problem with the fitted approximation, or `problem` itself if no random effect is non-conjugate.
    """
    effect_indices = problem.target.nonconjugate_effect_indices
    if not effect_indices:
        return problem
    outer_points, point_weights = _build_sigma_points(problem.design.layout.effect_count, len(effect_indices))
    z_points = [problem.zero_latent, *map(problem.broadcast_latent, outer_points)]
    damping = DampingState(problem.zero_stack, problem.zero_stack)
    for iteration in range(1, max_iterations + 1):
        target = problem.target
        evaluate_point = partial(compute_gradient, problem, theta, skip_entry=True)
        # The first call is made alone, because it may have to trace the function: see `compile_in_background`.
        evaluations = [
            evaluate_point(z_points[0]),
            *map_in_threads(evaluate_point, z_points[1:], problem.layout.devices),
        ]
        standardized = np.asarray(evaluations[0].standardized)
        settings = NewtonSettings(
            effect_indices=effect_indices,
            effect_scales=np.array([problem.design.subject_effects[k].scale for k in effect_indices]),
            point_weights=point_weights,
            displacement=compute_displacement(problem, standardized),
            tolerance=np.float64(tolerance),
            updates_all=np.bool_(iteration <= min_iterations),
        )
        b_points = [evaluation.subject_terms.b for evaluation in evaluations]
        stacks = NewtonStacks(
            is_valid=target.blocks.is_valid,
            group_indices=target.blocks.group_indices,
            approximation=replace(target.approximation, gram=None),  # type: ignore[arg-type]
            damping=damping,
            b=b_points,
            gradient=[evaluation.subject_terms.effect_gradient for evaluation in evaluations],
        )
        unconverged_count, (curvature, linear_term, damping) = map_stacks(
            problem.layout, update_approximation, settings, stacks
        )
        approximation = replace(target.approximation, curvature=curvature, linear_term=linear_term)
        problem = problem.replace_target(approximation=approximation, reference_coordinates=standardized)
        del evaluations, stacks
        if iteration >= min_iterations and not unconverged_count:
            break
    if not update_cross_hessian:
        return problem
    weighted_points = list(zip(point_weights, b_points, strict=True)) if average_cross_hessian else [(1, b_points[0])]
    cross_hessian = _estimate_cross_hessian(problem, theta, weighted_points)
    return problem.replace_target(approximation=replace(problem.target.approximation, cross_hessian=cross_hessian))


def _build_sigma_points(effect_count: int, nonconjugate_count: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Build the sigma points for N(0, I) on the last `nonconjugate_count` axes of z.

    Returns:
        The nonzero points, the positive ones first, and the weights of the origin and of those points.
    """
    axes = np.eye(effect_count)[-nonconjugate_count:]
    outer_points = [sign * SIGMA_POINT_RADIUS * axis for sign in (1, -1) for axis in axes]
    weights = np.r_[1 - nonconjugate_count / 3, np.full(2 * nonconjugate_count, 1 / 6)]
    return outer_points, weights


def compute_displacement(problem: Problem, standardized: np.ndarray) -> Displacement:
    """Return the change in the standardized parameters from the reference coordinates of `problem`."""
    change = standardized - np.asarray(problem.target.reference_coordinates)
    return Displacement(
        parameters=change[list(problem.target.nonconjugate_parameter_indices)],
        group_effects=tuple(
            change[np.array(grouping.value_indices_by_effect)] for grouping in problem.design.layout.groupings
        ),
    )


def _accumulate_difference(xp: Any, weight: Any, stacks: tuple[Any, ...]) -> tuple[None, Any]:
    """Add `weight` times a finite difference of the subjects' gradients to a total."""
    total, base_gradient, displaced_gradients = stacks
    return None, total + weight * compute_finite_difference(
        base_gradient, displaced_gradients, _CROSS_HESSIAN_STEP, axis=1, xp=xp
    )


def _stack_rows(xp: Any, _: None, rows: list[Any]) -> tuple[None, Any]:
    return None, xp.nan_to_num(xp.stack(rows, axis=1).astype(np.float32), posinf=0, neginf=0)


def _estimate_cross_hessian(
    problem: Problem, theta: np.ndarray, weighted_points: Sequence[tuple[float, Array]]
) -> jax.Array:
    """Estimate the derivative of the non-conjugate terms' gradient in b with respect to the standardized parameters.

    Finite differences are taken at fixed b, and averaged over the (weight, b) pairs in `weighted_points`. An entry that
    is not finite is set to 0. The result is a float32 stack shaped (block, parameter, effect, subject).
    """
    transform = problem.parameter_transform
    # A subject is in one level of each grouping factor, so all levels of an effect can be perturbed together.
    index_sets = [*([k] for k in problem.target.nonconjugate_parameter_indices), *transform.layout.group_effect_indices]
    if not index_sets:
        return problem.target.approximation.cross_hessian
    directions = build_indicator_matrix(index_sets, len(theta)) / compute_jacobian_diagonal(transform, theta)
    steps = list_difference_steps(_CROSS_HESSIAN_STEP, is_nonsmooth=problem.is_nonsmooth)

    def compute_effect_gradient(theta: np.ndarray, b: Array) -> Any:
        return compute_gradient(problem, theta, problem.zero_latent, b, skip_entry=True).subject_terms.effect_gradient

    base_gradients = [compute_effect_gradient(theta, b) for _, b in weighted_points]

    def estimate_row(direction: np.ndarray) -> jax.Array:
        row = problem.zero_latent
        for (weight, b), base_gradient in zip(weighted_points, base_gradients, strict=True):
            stacks = row, base_gradient, [compute_effect_gradient(theta + step * direction, b) for step in steps]
            _, row = map_stacks(problem.layout, _accumulate_difference, np.float64(weight), stacks)
        return row

    rows = map_in_threads(estimate_row, directions, problem.layout.devices)
    return map_stacks(problem.layout, _stack_rows, None, rows)[1]


def build_indicator_matrix(index_sets: Sequence[Sequence[int]], column_count: int) -> np.ndarray:
    """Build a matrix with one row for each of `index_sets`, which is 1 at that set's indices and 0 elsewhere."""
    matrix = np.zeros((len(index_sets), column_count))
    for row, indices in zip(matrix, index_sets, strict=True):
        row[list(indices)] = 1
    return matrix
