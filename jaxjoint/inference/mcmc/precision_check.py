"""The check that computing the subjects' terms in float32 leaves the posterior unchanged."""

import logging

import numpy as np

from jaxjoint.inference.gradients import compute_gradient
from jaxjoint.inference.mcmc.program import build_state, build_tuning, evaluate_states
from jaxjoint.inference.optimization.laplace import LaplaceApproximation
from jaxjoint.inference.problem import Problem

FLOAT32_TOLERANCE = 0.02
"""The largest change in any estimate, in posterior SDs, that float32 may cause."""
_MAX_NOISE_SD = 0.5
"""The largest SD of the rounding error of the log density. More would cause too many rejections."""
_MIN_POINT_COUNT = 8
_DISPERSION = 1.5

_logger = logging.getLogger(__name__)


def estimate_float32_error(laplace: LaplaceApproximation, float32_problem: Problem, chain_count: int) -> float:
    """Estimate the largest change in any estimate, in posterior SDs, from sampling `float32_problem`.

    The two precisions are compared at overdispersed draws of theta and z. The error has two parts. The difference
    between the gradients, in posterior SDs, is the shift of the posterior, and it is also the width of the intervals
    on which a rounded parameter is constant. The difference between the log densities is noise that is independent
    between those intervals, so it moves an estimate by its SD over the square root of their number.

    Args:
        laplace: the problem in float64, and the region of theta to check.
        float32_problem: the same problem in float32.
        chain_count: the number of chains for which it is compiled.

    Returns:
        The estimate, or infinity if a log density is not finite or too noisy.
    """
    problem = laplace.problem
    if not problem.layout.devices.is_accelerator:  # Only vectorised chains must all be evaluated.
        chain_count = min(chain_count, _MIN_POINT_COUNT)
    rng = np.random.default_rng(0)
    value_errors: list[float] = []
    gradient_errors: list[np.ndarray] = []
    while len(value_errors) < _MIN_POINT_COUNT:
        offsets = _DISPERSION * rng.standard_normal((chain_count, len(laplace.theta))) @ laplace.covariance_factor.T
        z = problem.draw_latent(rng.integers(2**64, dtype=np.uint64))
        float32_z = z.astype(np.float32)
        states = [build_state(float32_problem, laplace.theta + offset, float32_z) for offset in offsets]
        evaluations = evaluate_states(float32_problem, build_tuning(float32_problem), states)
        for state, actual in zip(states[:_MIN_POINT_COUNT], evaluations, strict=False):
            expected = compute_gradient(problem, state.position, z)
            with np.errstate(invalid="ignore"):
                value_errors.append(float(actual.log_density) - float(expected.log_density))
                gradient_errors.append(np.asarray(actual.theta_gradient) - np.asarray(expected.theta_gradient))
    with np.errstate(invalid="ignore", over="ignore"):
        noise_sd = np.std(value_errors, ddof=1)
        shift = np.sqrt(np.mean(np.sum((np.array(gradient_errors) @ laplace.covariance_factor) ** 2, axis=1)))
    _logger.info("Compared float32 with float64: shift=%.2g, noise_sd=%.2g.", shift, noise_sd)
    if not (noise_sd <= _MAX_NOISE_SD and np.isfinite(shift)):
        return np.inf
    return float(shift + noise_sd * np.sqrt(shift))
