"""Monte Carlo averages over the posterior of new subjects, with as many draws as each subject needs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from jaxjoint.backend.batching import PredictionLayout
from jaxjoint.backend.threads import map_in_threads
from jaxjoint.data.cohort import Cohort
from jaxjoint.inference.random_effects import (
    ParameterDraws,
    RandomEffectSampler,
    iterate_cohort_batches,
)
from jaxjoint.prediction.forecast import Forecast, ForecastBlock, Quantity
from jaxjoint.prediction.landmarks import LandmarkData
from jaxjoint.spec.model import Specification

MAX_MC_ERROR = 0.005
"""The tolerance of a risk: three Monte Carlo standard errors, or one if they are those of independent draws."""
MAX_RELATIVE_MC_ERROR = 0.05
"""The same tolerance as a fraction of the estimate. The stricter of the two applies."""
_MAX_ROUND_COUNT = 128
"""The limit on rounds. A round draws a subject's random effects once for each of a quarter of the parameter draws."""
_GROUP_COUNT = 8
"""The number of groups of a round's draws, from whose means its error is estimated."""
_MAX_VARIANCE_REDUCTION = 32
"""The largest factor by which Sobol points are credited with reducing the variance, whose estimate is noisy."""


def summarize_draws(values: np.ndarray, keep_draws: bool) -> np.ndarray:
    """Summarize `values`, shaped (..., draw), by their mean and equal-tailed 95% interval.

    Returns:
        An array shaped (..., statistic). The statistics are the mean, the lower limit and the upper limit, followed
        by the draws themselves if `keep_draws` is true.
    """
    sorted_values = np.sort(values)
    # The unbiased rank is 0.025 (n + 1) for independent draws, and 0.025 n + 0.5 for evenly spaced ones.
    rank, fraction = divmod(0.025 * values.shape[-1] + 0.25, 1)
    index = int(rank) - 1
    lower, upper = (
        tail[..., index] + fraction * (tail[..., index + 1] - tail[..., index])
        for tail in (sorted_values, sorted_values[..., ::-1])
    )
    summary = np.stack([values.mean(axis=-1), lower, upper], axis=-1)
    return np.concatenate([summary, values], axis=-1) if keep_draws else summary


def map_subject_blocks(
    draws: ParameterDraws,
    cohort: Cohort,
    block_size: int,
    seed: int,
    make_block_fn: Callable[[np.ndarray, RandomEffectSampler], Callable[[int], np.ndarray]],
    costs: np.ndarray | None = None,
    group_count: int = 1,
) -> np.ndarray:
    """Evaluate a function on every block of subjects, and return its results shaped (subject, quantity, time, ...).

    `make_block_fn` is called for each batch of `iterate_cohort_batches`, with the batch's subject indices and sampler.
    It returns a function that maps a block index to an array shaped (quantity, time, subject, ...). `costs` and
    `group_count` are passed to `iterate_cohort_batches` and `RandomEffectSampler`.
    """
    subject_indices, results = [], []
    for batch_indices, batch_cohort in iterate_cohort_batches(cohort, block_size, costs):
        sampler = RandomEffectSampler(draws, batch_cohort, block_size, seed, group_count)
        block_indices = range(sampler.layout.block_count)
        subject_indices += [batch_indices[sampler.get_subject_indices(block_index)] for block_index in block_indices]
        results += [
            np.moveaxis(result, 2, 0) for result in map_in_threads(make_block_fn(batch_indices, sampler), block_indices)
        ]
    return np.concatenate(results)[np.argsort(np.concatenate(subject_indices))]


def _count_required_rounds(values: np.ndarray, is_count: np.ndarray) -> np.ndarray:
    """Return the rounds that the mean of `values`, shaped (quantity, time, subject, draw), needs for each subject."""
    group_means = values.reshape(*values.shape[:-1], _GROUP_COUNT, -1).mean(axis=-1)
    mean = group_means.mean(axis=-1)
    independent_variance = values.var(axis=-1) / values.shape[-1]
    group_variance = group_means.var(axis=-1, ddof=1) / group_means.shape[-1]
    sobol_variance = np.maximum(group_variance, independent_variance / _MAX_VARIANCE_REDUCTION)
    absolute_tolerance = np.where(is_count, np.maximum(MAX_MC_ERROR, 0.02 * mean), MAX_MC_ERROR)
    tolerance = np.maximum(np.minimum(absolute_tolerance, MAX_RELATIVE_MC_ERROR * mean), 1e-9)
    sobol_count = np.ceil((sobol_variance / (tolerance / 3) ** 2).max(axis=(0, 1)))
    independent_count = 4 * np.ceil((independent_variance / tolerance**2).max(axis=(0, 1)) / 4)  # Use every quarter.
    return np.clip(np.minimum(sobol_count, independent_count), 1, _MAX_ROUND_COUNT)


def _count_covariate_changes(landmark_data: LandmarkData) -> int:
    """Return an upper bound on the number of times at which any one subject's covariates change."""
    tables: list[Any] = [*landmark_data.future_follow_up.values(), *landmark_data.cohort.histories.values()]
    return sum(int(np.bincount(table.subject_index, minlength=1).max()) - 1 for table in tables)


def compute_risks(
    model: Specification,
    draws: ParameterDraws,
    landmark_data: LandmarkData,
    times: np.ndarray,
    quantities: Sequence[Quantity],
    seed: int,
    *,
    statistics: Literal["mean", "interval", "draws"] = "interval",
    error_control_slice: slice | None = slice(None),
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate each subject's risks, counts or state occupancy, conditional on its data up to the landmark.

    The first round gives each subject's Monte Carlo error. The subjects that need more rounds are then regrouped, so
    that they do not add to the cost of the others.

    Args:
        model: the model's specification.
        draws: the draws of the parameters.
        landmark_data: the subjects at their landmarks.
        times: the prediction times, shaped (subject, time).
        quantities: the quantities to estimate.
        seed: the seed for the random effects.
        statistics: "mean" for the mean alone; "interval" to add the interval, averaged over the rounds; or "draws"
            to add the interval and the values of the first four rounds, which have one value for each of `draws`.
        error_control_slice: the part of the time axis on which the Monte Carlo error is controlled. The other times
            have only one round, as all do if it is None.

    Returns:
        The statistics in the order of `summarize_draws`, shaped (subject, quantity, time, statistic), and each
        subject's fraction of draws in which a trajectory left the domain of its transformation.
    """
    is_count = np.array([kind == "count" for kind, _ in quantities])[:, None, None]
    quarters = draws.quarters
    initial_round_count = len(quarters) if statistics == "draws" else 1
    time_count = times.shape[1] * len(quantities) + _count_covariate_changes(landmark_data)
    value_count = max(time_count, 16) * len(quarters[0].values) * initial_round_count
    block_size = PredictionLayout.select_block_size(len(times), value_count)

    def map_rounds(
        subject_indices: np.ndarray, times: np.ndarray, summarize: Callable, costs: np.ndarray | None = None
    ) -> np.ndarray:
        """Call `summarize(block_subject_indices, block, run_round)` for each block of those subjects."""

        def process_block(
            indices: np.ndarray, forecast: Forecast, sampler: RandomEffectSampler, index: int
        ) -> np.ndarray:
            block = forecast.build_block(sampler.get_subject_indices(index), block_size)

            def run_round(round_index: int) -> np.ndarray:
                quarter = quarters[round_index % len(quarters)]
                return block.compute_quantities(quarter, sampler.draw_block_effects(quarter, index, round_index))

            return summarize(indices[block.subject_indices], block, run_round)

        def make_block_fn(batch_indices: np.ndarray, sampler: RandomEffectSampler) -> Callable[[int], np.ndarray]:
            indices = subject_indices[batch_indices]
            forecast = Forecast(model, draws, landmark_data.select_subjects(indices), times[indices], quantities)
            return partial(process_block, indices, forecast, sampler)

        cohort = landmark_data.cohort.select_subjects(subject_indices)
        return map_subject_blocks(quarters[0], cohort, block_size, seed, make_block_fn, costs, _GROUP_COUNT)

    def summarize_round(values: np.ndarray) -> np.ndarray:
        """Return the statistics that are averaged over the rounds."""
        return summarize_draws(values, keep_draws=False) if statistics == "interval" else values.mean(-1, keepdims=True)

    def summarize_first_round(indices: np.ndarray, block: ForecastBlock, run_round: Callable) -> np.ndarray:
        values = run_round(0)
        if error_control_slice is not None:
            round_counts[indices] = _count_required_rounds(values[:, error_control_slice], is_count)
        undefined_fractions[indices] = block.undefined_fraction
        summary = summarize_round(values)
        if not is_regrouped:
            summary = summary + sum_later_rounds(indices, block, run_round)
        if statistics != "draws":
            return summary
        # Interleave the quarters, to restore the order of `draws`.
        all_values = np.stack([values, *map(run_round, range(1, len(quarters)))], axis=-1).reshape(
            *values.shape[:-1], -1
        )
        return np.concatenate([summary, summarize_draws(all_values, keep_draws=True)[..., 1:]], axis=-1)

    def sum_later_rounds(indices: np.ndarray, _: ForecastBlock, run_round: Callable) -> np.ndarray:
        counts = round_counts[indices, None]
        return sum(summarize_round(run_round(k)) * (k < counts) for k in range(1, counts.max()))

    is_regrouped = len(times) > block_size or error_control_slice != slice(None)
    round_counts = np.ones(len(times), int)
    undefined_fractions = np.zeros(len(times))
    results = map_rounds(np.arange(len(times)), times, summarize_first_round)
    if error_control_slice is None:
        return results, undefined_fractions
    pending_indices = np.flatnonzero(round_counts > 1)
    averaged = slice(None), error_control_slice, slice(3 if statistics == "interval" else 1)
    if is_regrouped and len(pending_indices):
        results[pending_indices, *averaged] += map_rounds(
            pending_indices, times[:, error_control_slice], sum_later_rounds, round_counts[pending_indices]
        )
    results[:, *averaged] /= round_counts[:, None, None, None]
    return results, undefined_fractions
