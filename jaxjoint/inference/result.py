"""The result type that sampling and optimization share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jaxjoint.inference.optimization.laplace import QUADRATURE_TOLERANCE
from jaxjoint.version import get_versions


@dataclass(frozen=True)
class InferenceResult:
    """Estimates in the user's units, in the order of the design's labels.

    Attributes:
        method: "sample", "optimize", "prior", "pool" or "recalibrate".
        draws: the parameter draws, shaped (chain, draw, parameter).
        summary_columns: the columns of the summary table, each with one value per parameter.
        effect_moments: the means and SDs of the random effects, each shaped (effect, subject). A saved fit may
            omit them.
        unconverged_indices: the indices of the parameters that did not converge, worst first.
        convergence_failures: a message for each reason not to trust the estimates. It is empty if there is none.
        divergent: whether each iteration diverged, shaped (chain, draw).
    """

    method: str
    draws: np.ndarray
    summary_columns: Mapping[str, np.ndarray]
    effect_moments: tuple[np.ndarray, np.ndarray] | None
    unconverged_indices: np.ndarray
    convergence_failures: tuple[str, ...]
    diagnostics: Mapping[str, float]
    device: str = "CPU"
    seed: int | None = None
    divergent: np.ndarray | None = None
    log_likelihood: float | None = None
    versions: Mapping[str, str] = field(default_factory=get_versions)

    def reorder_subjects(self, order: np.ndarray) -> InferenceResult:
        """Return a result whose subject i is this result's subject `order[i]`."""
        if self.effect_moments is None:
            return self
        means, sds = self.effect_moments
        return replace(self, effect_moments=(means[:, order], sds[:, order]))


def summarize_parameter_draws(draws: np.ndarray) -> dict[str, np.ndarray]:
    """Return the mean, SD and central 95% interval of `draws`, which are shaped (chain, draw, parameter)."""
    flat_draws = draws.reshape(-1, draws.shape[-1])
    lower, upper = np.quantile(flat_draws, [0.025, 0.975], axis=0)
    return {"estimate": flat_draws.mean(axis=0), "sd": flat_draws.std(axis=0, ddof=1), "lower": lower, "upper": upper}


def _pool_effect_moments(results: Sequence[InferenceResult]) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the means and SDs of the random effects in the mixture, or None if any result lacks its moments."""
    moments = [result.effect_moments for result in results if result.effect_moments]
    if len(moments) < len(results):
        return None
    means, sds = np.swapaxes(moments, 0, 1)
    return means.mean(axis=0), np.sqrt(np.mean(sds**2, axis=0) + means.var(axis=0))


def pool_results(results: Sequence[InferenceResult]) -> InferenceResult:
    """Return the equally weighted mixture of the posteriors in `results`.

    Each result is thinned to the same number of draws and becomes one chain. Because the results have different
    targets, ESS and R-hat are not recomputed across them: each parameter takes its worst value in any result.
    """
    draw_count = min(result.draws[..., 0].size for result in results)
    draw_sets = [result.draws.reshape(-1, result.draws.shape[-1]) for result in results]
    draws = np.array([draw_set[np.arange(draw_count) * len(draw_set) // draw_count] for draw_set in draw_sets])
    summary_columns = summarize_parameter_draws(draws)
    for column, select_worst in {"ess_bulk": np.min, "ess_tail": np.min, "r_hat": np.max}.items():
        if column in results[0].summary_columns:
            summary_columns[column] = select_worst([result.summary_columns[column] for result in results], axis=0)
    return InferenceResult(
        method="pool",
        draws=draws,
        summary_columns=summary_columns,
        effect_moments=_pool_effect_moments(results),
        unconverged_indices=np.concatenate([result.unconverged_indices for result in results]),
        convergence_failures=tuple(
            f"In fit {fit_number}: {failure}"
            for fit_number, result in enumerate(results, start=1)
            for failure in result.convergence_failures
        ),
        diagnostics={"quadrature_level": max(result.diagnostics.get("quadrature_level", 0) for result in results)},
        device=results[0].device,
    )


def describe_quadrature_failures(quadrature_error: float) -> list[str]:
    """Return a failure message if even the finest quadrature rule for the hazards was too coarse, or an empty list.

    Args:
        quadrature_error: the estimated error of the estimates in posterior SDs, or NaN if it could not be computed.
    """
    if quadrature_error <= QUADRATURE_TOLERANCE:
        return []
    if np.isnan(quadrature_error):
        return ["The hazard is infinite or undefined at some times, so its quadrature cannot be checked."]
    return [f"The hazard's quadrature error could move an estimate by {quadrature_error:.2g} SDs."]
