"""Detection of isolated values, such as missing-value codes, that would dominate a fit.

A value is isolated if it is separated from the remaining values by a gap that is both wide relative to their range and
improbable under their tail. The tail is modelled as a power law with Hill's (1975) index, so that skewed columns pass.
Each subject contributes only its most extreme value. Each process checks its local subjects.

Distances are measured from the opposite end of the column's range. The *gap ratio* of a value is its distance divided
by the largest distance of the remaining values. Their *tail weight* is their largest distance divided by the upper
quartile of their distances.
"""

from collections.abc import Iterator

import numpy as np

from jaxjoint.data.cohort import Cohort, is_first_row
from jaxjoint.data.validation.checks import format_ids
from jaxjoint.data.validation.numeric_inputs import NumericInput, list_numeric_inputs
from jaxjoint.errors import DataError
from jaxjoint.numerics.row_batches import run_batches, split_rows
from jaxjoint.spec.model import Specification

_MIN_SUBJECT_COUNT = 8
_MAX_ISOLATED_FRACTION = 0.02
"""This fraction of the subjects, or 3 if that is more, can be isolated together without a ratio in `_GROUP_RATIOS`."""
_MIN_RATIO = 3
"""The minimum gap ratio of an isolated value, apart from the next two cases."""
_MIN_CODE_RATIO = 2
"""The minimum gap ratio of a missing-value code."""
_MIN_HAZARD_RATIO = 2
"""The minimum gap ratio of a hazard covariate, which is exponentiated, if the remaining values look normal."""
_MAX_NORMAL_KURTOSIS = 3.5
"""The remaining values look normal if their kurtosis is below this."""
_LARGE_RATIO = 5
"""This gap ratio is necessary if the remaining values are discrete, and sufficient if their tail is light."""
_GROUP_RATIOS = {0.1: _LARGE_RATIO, 0.4: 100}
"""The minimum gap ratio of a larger group, such as a site with another unit, by its maximum fraction of subjects."""
_MAX_LIGHT_TAIL_WEIGHT = 2.5
_MIN_LIGHT_TAIL_COUNT = 20
"""The number of remaining values that is needed to classify their tail as light."""
_SUFFICIENT_RATIO_PER_TAIL_WEIGHT = 30
"""A gap ratio above this multiple of the tail weight is sufficient in a cohort of any size."""
_MIN_REMAINING_COUNT = 3
"""The minimum number of remaining values with a positive distance."""
_MAX_DISCRETE_LEVEL_COUNT = 10
_MAX_TAIL_COUNT = 30
"""The maximum number of order statistics in Hill's estimator, excluding the threshold."""
_FALSE_POSITIVE_RATE = 1e-3
_POSITIVE_CODES = np.array([99.9, 999.9, 9999.9, *(int(digit * length) for digit in "789" for length in range(2, 10))])
_MISSING_VALUE_CODES = np.r_[_POSITIVE_CODES, -_POSITIVE_CODES, -9]


def find_isolated_values(
    values: np.ndarray,
    subject_index: np.ndarray,
    lower_bound: float | None = None,
    *,
    is_hazard_covariate: bool = False,
    codes_only: bool = False,
) -> np.ndarray:
    """Return a mask of the isolated `values`.

    Args:
        values: the values, shaped (row,).
        subject_index: the subject of each row, in ascending order.
        lower_bound: the lower end of the column's range, if it is known. Only high values are then checked.
        is_hazard_covariate: whether `_MIN_HAZARD_RATIO` applies.
        codes_only: whether to check only for missing-value codes.
    """
    first_rows = np.flatnonzero(is_first_row(subject_index))
    subject_count = len(first_rows)
    is_isolated = np.zeros(len(values), bool)
    if subject_count < _MIN_SUBJECT_COUNT:
        return is_isolated
    max_isolated_count = min(max(3, int(_MAX_ISOLATED_FRACTION * subject_count)), subject_count // 4)
    if subject_count == len(values):
        minima = maxima = np.sort(values)
    else:
        minima, maxima = np.sort(_compute_subject_extremes(values, first_rows))
    # The lower tail is checked as the upper tail of the negated values.
    tails = [(1, maxima[::-1], minima[max_isolated_count] if lower_bound is None else lower_bound)]
    if lower_bound is None:
        tails.append((-1, -minima, -maxima[-1 - max_isolated_count]))
    for sign, extremes, opposite_end in tails:
        threshold = np.inf
        if not codes_only:
            threshold = _find_isolation_threshold(extremes - opposite_end, max_isolated_count, is_hazard_covariate)
        if sign * extremes[0] in _MISSING_VALUE_CODES:
            is_code = np.isin(values, _MISSING_VALUE_CODES)
            remaining_range = np.max(sign * values, where=~is_code, initial=-np.inf) - opposite_end
            if remaining_range > 0 and is_code.mean() < 0.5:
                threshold = min(threshold, _MIN_CODE_RATIO * remaining_range)
        if np.isfinite(threshold):
            is_isolated |= sign * values - opposite_end >= threshold
    return is_isolated


def _compute_subject_extremes(values: np.ndarray, first_rows: np.ndarray) -> np.ndarray:
    """Return each subject's minimum and maximum, shaped (2, subject), given the index of its first row."""
    extremes = np.empty((2, len(first_rows)))
    row_bounds = np.append(first_rows, len(values))

    def reduce_batch(subjects: slice) -> None:
        bounds = row_bounds[subjects.start : subjects.stop + 1]
        for result, operation in zip(extremes, (np.minimum, np.maximum), strict=True):
            operation.reduceat(values[: bounds[-1]], bounds[:-1], out=result[subjects])

    run_batches(reduce_batch, split_rows(len(first_rows)))
    return extremes


def _find_isolation_threshold(distances: np.ndarray, max_isolated_count: int, is_hazard_covariate: bool) -> float:
    """Return the smallest isolated value of `distances`, which are in descending order, or infinity if none is."""
    subject_count = len(distances)
    distances = distances[distances > 0]
    gap_ratios = distances[:-1] / distances[1:]
    isolated_counts = np.arange(len(gap_ratios)) + 1
    is_candidate = (isolated_counts <= max_isolated_count) & (gap_ratios >= _MIN_HAZARD_RATIO)
    for max_fraction, min_ratio in _GROUP_RATIOS.items():
        max_group_size = min(max_fraction * subject_count, len(distances) / 2)
        is_candidate |= (isolated_counts <= max_group_size) & (gap_ratios >= min_ratio)
    for index in np.flatnonzero(is_candidate)[::-1]:
        if _is_significant_gap(gap_ratios[index], distances[index + 1 :], subject_count, is_hazard_covariate):
            return float(distances[index])
    return np.inf


def _is_significant_gap(gap_ratio: float, remaining: np.ndarray, subject_count: int, is_hazard_covariate: bool) -> bool:
    """Return whether `gap_ratio` is too large for the tail of the `remaining` distances, in descending order."""
    remaining_count = len(remaining)
    if remaining_count < _MIN_REMAINING_COUNT:
        return False
    tail_weight = remaining[0] / np.quantile(remaining, 0.75)
    level_count = np.count_nonzero(np.diff(remaining)) + 1
    is_common_binary = level_count == 1 and remaining_count >= max(_MIN_LIGHT_TAIL_COUNT, subject_count / 10)
    if is_common_binary:
        return gap_ratio >= _MIN_RATIO
    if level_count <= _MAX_DISCRETE_LEVEL_COUNT and gap_ratio < _LARGE_RATIO:
        return False
    looks_normal = np.mean((remaining - remaining.mean()) ** 4) < _MAX_NORMAL_KURTOSIS * remaining.var() ** 2
    if is_hazard_covariate and looks_normal and remaining_count >= 2 * _MIN_LIGHT_TAIL_COUNT:
        return True
    if gap_ratio > _SUFFICIENT_RATIO_PER_TAIL_WEIGHT * tail_weight:
        return True
    is_light_tailed = remaining_count >= _MIN_LIGHT_TAIL_COUNT and tail_weight < _MAX_LIGHT_TAIL_WEIGHT
    if gap_ratio >= _LARGE_RATIO and is_light_tailed:
        return True
    log_tail = np.log(remaining[: min(_MAX_TAIL_COUNT, subject_count // 2) + 1])
    critical_log_ratio = np.sum(log_tail - log_tail[-1]) * (_FALSE_POSITIVE_RATE ** (-1 / (len(log_tail) - 1)) - 1)
    return bool(gap_ratio >= _MIN_RATIO and np.log(gap_ratio) > critical_log_ratio)


def _scan_follow_up_times(model: Specification, cohort: Cohort) -> Iterator[tuple[NumericInput, np.ndarray]]:
    """Yield each event's entry times with a mask of the isolated early ones, and its end times with the late ones."""
    for name, event in model.events.items():
        intervals = cohort.follow_up[name]
        outcome = event.outcome
        is_first = is_first_row(intervals.subject_index)
        entry = intervals.start[is_first]
        lower_bound = float(np.quantile(entry, _MAX_ISOLATED_FRACTION)) if len(entry) else 0.0
        if outcome.start and len(entry):
            subjects = intervals.subject_index[is_first]
            is_early = find_isolated_values(entry, subjects) & (entry < np.median(entry))
            yield NumericInput.from_times(outcome.start, entry, subjects), is_early
        for expr, times in ((outcome.stop, intervals.stop), (outcome.right_bound, intervals.right_bound)):
            if expr is not None:
                is_late = find_isolated_values(times, intervals.subject_index, lower_bound)
                yield NumericInput.from_times(expr, times, intervals.subject_index), is_late


def _scan_visit_times(model: Specification, cohort: Cohort) -> Iterator[tuple[NumericInput, np.ndarray]]:
    """Yield each marker's visit times with a mask of the isolated ones, if any is outside the cohort's follow-up.

    A visit within the cohort's follow-up is never an error, even if few other visits are as late.
    """
    first_entry = cohort.episodes.start.min(initial=np.inf)
    last_exit = max((intervals.right_bound.max(initial=0) for intervals in cohort.follow_up.values()), default=-np.inf)
    for measurements in cohort.markers.values():
        times = NumericInput.from_times(model.time, measurements.columns[model.time], measurements.subject_index)
        is_outside = (times.values < first_entry) | (times.values > last_exit)
        if is_outside.any():
            yield times, find_isolated_values(times.values, times.subject_index) & is_outside


def _scan_inputs(model: Specification, cohort: Cohort) -> Iterator[tuple[NumericInput, np.ndarray]]:
    """Yield each time, covariate and response with a mask of its isolated values. Skip heavy-tailed responses."""
    yield from _scan_follow_up_times(model, cohort)
    yield from _scan_visit_times(model, cohort)
    for numeric_input in list_numeric_inputs(model, cohort):
        if numeric_input.marker is not None and model.markers[numeric_input.marker].distribution.is_heavy_tailed:
            continue
        is_isolated = find_isolated_values(
            numeric_input.values, numeric_input.subject_index, is_hazard_covariate=numeric_input.is_hazard_covariate
        )
        yield numeric_input, is_isolated
        for raw_input in numeric_input.list_raw_columns(model):
            yield raw_input, find_isolated_values(raw_input.values, raw_input.subject_index, codes_only=True)


def check_outliers(model: Specification, cohort: Cohort) -> None:
    """Raise a `DataError` at the first column with an isolated value, unless the model has `outliers='keep'`."""
    if model.outliers != "raise":
        return
    for numeric_input, is_isolated in _scan_inputs(model, cohort):
        if not is_isolated.any():
            continue
        rows = np.flatnonzero(is_isolated)
        remaining_values = numeric_input.values[~is_isolated]
        formatted_ids = format_ids(cohort.ids[np.unique(numeric_input.subject_index[rows])], "subject")
        examples = "; ".join(dict.fromkeys(numeric_input.format_row(model, row) for row in rows[:3]))
        hint = "transform the column"
        if numeric_input.marker and model.markers[numeric_input.marker].link_name == "identity":
            hint += ", use family='student_t'"
        raise DataError(
            f"An isolated value would dominate the fit: {examples} for {formatted_ids}, while {numeric_input.expr} "
            f"otherwise runs from {remaining_values.min():.4g} to {remaining_values.max():.4g}. If it is an error or "
            f"a missing-value code, correct it or set it to NA. If it is real, {hint}, or pass outliers='keep' to "
            "JointModel."
        )
