"""The surrogate objective, which is the whitened log density averaged over fixed draws of z."""

from collections.abc import Callable

import jax
import numpy as np

from jaxjoint.inference.gradients import compute_gradient
from jaxjoint.inference.problem import Problem

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""A function that maps theta to a log density and its gradient."""


def build_surrogate_objective(problem: Problem, *z_draws: jax.Array) -> Objective:
    """Return the whitened log density averaged over `z_draws`, which approximates the log marginal posterior.

    Each draw is a stack shaped (block, effect, subject).
    """

    def compute_value_and_gradient(theta: np.ndarray) -> tuple[float, np.ndarray]:
        results = [compute_gradient(problem, theta, z) for z in z_draws]
        with np.errstate(invalid="ignore", over="ignore"):
            value = np.mean([float(result.log_density) for result in results])
            gradient = np.mean([np.asarray(result.theta_gradient) for result in results], axis=0)
        return float(value), gradient

    return compute_value_and_gradient


def draw_antithetic_pair(problem: Problem, scale: float = 1.0) -> tuple[jax.Array, jax.Array]:
    """Return the stacks z and -z on the devices, where z is drawn from N(0, scale^2 I) with a fixed seed."""
    return problem.draw_latent(np.uint64(0), scale), problem.draw_latent(np.uint64(0), -scale)
