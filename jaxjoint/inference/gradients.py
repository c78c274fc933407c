"""The gradients of a problem. One compiled function serves all the computation that precedes sampling."""

from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxjoint.backend.cache import cache_trace
from jaxjoint.backend.compilation import compile_in_background
from jaxjoint.inference.log_density import (
    DensityEvaluation,
    EffectPerturbation,
    differentiate_nonconjugate_terms,
    evaluate_log_density,
)
from jaxjoint.inference.problem import GradientProgram, Problem

GRADIENT_PROGRAM = GradientProgram(cache_trace(evaluate_log_density))
EFFECT_GRADIENT_PROGRAM = GradientProgram(cache_trace(differentiate_nonconjugate_terms))
"""The program for new subjects, to whom theta is never fitted."""


def _build_arguments(
    problem: Problem, theta: np.ndarray, z: jax.Array, b: jax.Array | None = None, *, skip_entry: bool = False
) -> tuple[Any, ...]:
    perturbation = EffectPerturbation(mask=np.float64(b is None), offset=problem.zero_latent if b is None else b)
    return problem.gradient_program.build_arguments(problem, theta, z, perturbation, np.bool_(skip_entry))


def compile_gradient(problem: Problem) -> Future[Any]:
    """Start compiling the gradient program of `problem` in another thread."""
    args = _build_arguments(problem, np.zeros(len(problem.design.labels)), problem.zero_latent)
    return compile_in_background(problem.jit_function(problem.gradient_program.function), *args)


def compute_gradient(
    problem: Problem, theta: np.ndarray, z: jax.Array, b: jax.Array | None = None, *, skip_entry: bool = False
) -> DensityEvaluation:
    """Evaluate the log density, its gradient in theta, and the gradient of its non-conjugate terms in b.

    Args:
        problem: the problem to differentiate.
        theta: the unconstrained parameters.
        z: the whitened random effects, a device stack shaped (block, effect, subject).
        b: the random effects at which to evaluate the non-conjugate terms. If None, those that `z` maps to are used.
        skip_entry: whether to omit the entry factors, which do not depend on b.
    """
    program = problem.gradient_program
    result = problem.jit_function(program.function)(*_build_arguments(problem, theta, z, b, skip_entry=skip_entry))
    return jax.block_until_ready(program.get_evaluation(result))
