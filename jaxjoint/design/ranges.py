"""The ranges of a fit's numeric inputs, and the validation of new subjects' values against them."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from jaxjoint.data.cohort import Cohort
from jaxjoint.data.validation.checks import format_ids
from jaxjoint.data.validation.numeric_inputs import NumericInput, list_numeric_inputs
from jaxjoint.design.state import DesignState, InputRange
from jaxjoint.errors import DataError, require_choice
from jaxjoint.formula.associations import ASSOCIATION_SPECS
from jaxjoint.formula.expression import COMPARISONS, find_calls
from jaxjoint.formula.functions import parse_transform_options
from jaxjoint.numerics import collectives
from jaxjoint.spec.model import Specification

OUT_OF_RANGE_ACTIONS = ("raise", "omit", "allow")
_DEFAULT_MARGIN = 1.0
_RAW_COLUMN_MARGIN = 5.0
"""The margin of a column that the model reads only through a transformation."""
_MIN_DISTANCE_FRACTION = 0.25
"""The distance that a margin multiplies is at least this fraction of the width of the range."""
_POSITIVE_LIMIT_SD_COUNT = 4.0
"""The lower limit of a positive column may approach or pass 0 if that is within this many SDs of the mean."""
_FORMAT_1_SD_COUNT = 5.0
"""A range that is estimated for file format 1 extends this many SDs to each side of the mean."""


def _iter_inputs_with_margins(model: Specification, cohort: Cohort) -> Iterator[tuple[NumericInput, float]]:
    """Yield each input that contains no comparison, and the raw columns of transformed inputs, with their margins."""
    for numeric_input in list_numeric_inputs(model, cohort):
        if not find_calls(numeric_input.expr, *COMPARISONS):
            yield numeric_input, _DEFAULT_MARGIN
        for raw_column in numeric_input.list_raw_columns(model):
            yield raw_column, _RAW_COLUMN_MARGIN


def iter_range_checked_inputs(model: Specification, cohort: Cohort) -> Iterator[NumericInput]:
    """Yield the inputs of `cohort` for which a fit stores ranges, excluding time."""
    return (numeric_input for numeric_input, _ in _iter_inputs_with_margins(model, cohort))


def _build_range(low: float, high: float, mean: float, sd: float, margin: float = _DEFAULT_MARGIN) -> InputRange:
    """Round the range [`low`, `high`] outwards, and compute its limits.

    The ends are rounded to one or two digits of the width, so that neither equals a subject's value. Each limit lies
    beyond its end by `margin` times the distance between that end and `mean`.
    """
    width = high - low or abs(high) or 1
    step = 10.0 ** math.floor(math.log10(width / 2))
    low = (math.ceil(low / step - 1e-6) - 1) * step
    high = (math.floor(high / step + 1e-6) + 1) * step
    min_distance = _MIN_DISTANCE_FRACTION * (high - low)
    lower_limit = low - margin * max(mean - low, min_distance)
    upper_limit = high + margin * max(high - mean, min_distance)
    if low > 0:
        lower_limit = max(lower_limit, min(low / 2, mean - _POSITIVE_LIMIT_SD_COUNT * sd))
    lower_limit = round(lower_limit / step, 1) * step
    upper_limit = round(upper_limit / step, 1) * step
    return InputRange(*(float(f"{value:.14g}") for value in (low, high, lower_limit, upper_limit)))


def compute_input_ranges(model: Specification, cohort: Cohort) -> dict[str, InputRange]:
    """Return the range of time and of each numeric input in `cohort`, by the text of its expression."""
    times = [visits.columns[model.time] for visits in cohort.markers.values()]
    for follow_up in cohort.follow_up.values():
        times += [follow_up.start, follow_up.right_bound]
    samples = {model.time: times}
    margins = {model.time: _DEFAULT_MARGIN}
    non_covariate_keys = {model.time}  # Time and the responses are never treated as binary.
    for numeric_input, margin in _iter_inputs_with_margins(model, cohort):
        key = str(numeric_input.expr)
        samples.setdefault(key, []).append(numeric_input.values)
        margins[key] = min(margins.get(key, margin), margin)
        if numeric_input.marker:
            non_covariate_keys.add(key)

    ranges = {}
    for key, arrays in samples.items():
        values = np.concatenate(arrays)
        low, high = collectives.all_reduce_min_max(values)
        is_binary_covariate = (
            key not in non_covariate_keys
            and (low, high) in ((0, 1), (1, 2))
            and not collectives.all_reduce_any((low < values) & (values < high))
        )
        if is_binary_covariate:
            ranges[key] = InputRange(low=low, high=high, lower_limit=low, upper_limit=high)
        elif low <= high:
            mean = collectives.all_reduce_mean(values)
            sd = collectives.all_reduce_sd(values)
            ranges[key] = _build_range(low, high, mean, sd, margins[key])
    for key, (min_break, max_break) in _iter_cut_limits(model):
        if input_range := ranges.get(key):
            ranges[key] = InputRange(
                low=max(input_range.low, min_break),
                high=min(input_range.high, max_break),
                lower_limit=max(input_range.lower_limit, min_break),
                upper_limit=min(input_range.upper_limit, max_break),
            )
    return ranges


def _iter_cut_limits(model: Specification) -> Iterator[tuple[str, tuple[float, float]]]:
    """Yield the argument's text and the two outer breaks of each cut() with explicit breaks, excluding cuts of time."""
    factors = (factor for formula in model.formulas.values() for factor in formula.factors)
    for factor in factors:
        for call in find_calls(factor, "cut"):
            breaks = parse_transform_options(call)["breaks"]
            if isinstance(breaks, tuple) and len(breaks) > 1 and str(call.args[0]) != model.time:
                yield str(call.args[0]), (float(min(breaks)), float(max(breaks)))


def estimate_input_ranges(model: Specification, state: DesignState) -> dict[str, InputRange]:
    """Estimate the ranges for a fit in file format 1, which has only the means and SDs of responses and columns."""
    ranges = {model.time: _build_range(0, state.max_follow_up_time, mean=0, sd=0)}

    def add_range(key: str, mean: float, sd: float) -> None:
        is_binary = math.isclose(sd**2, mean * (1 - mean), rel_tol=1e-6)
        if is_binary:
            input_range = InputRange(low=0.0, high=1.0, lower_limit=0.0, upper_limit=1.0)
        else:
            input_range = _build_range(mean - _FORMAT_1_SD_COUNT * sd, mean + _FORMAT_1_SD_COUNT * sd, mean, sd)
        ranges.setdefault(key, input_range)

    for name, marker in model.markers.items():
        predictor = state.markers[name].predictors[name]
        if marker.link_name == "identity" and not predictor.offsets:
            add_range(str(marker.parsed_formula.lhs), predictor.location, predictor.scale)
        elif marker.link_name == "log" and not predictor.offsets:
            high = math.exp(min(predictor.location + _FORMAT_1_SD_COUNT * predictor.scale, 300))
            ranges[str(marker.parsed_formula.lhs)] = _build_range(0, high, mean=0, sd=0)
    column_sets = [(hazard.columns, hazard.column_statistics) for hazard in state.hazards.values()]
    column_sets += [
        (predictor.fixed_columns, predictor.column_statistics)
        for marker_state in state.markers.values()
        for predictor in marker_state.predictors.values()
    ]
    for columns, statistics in column_sets:
        for column, mean, sd in zip(columns, statistics.mean, statistics.sd, strict=True):
            if len(column.factors) == 1 and not find_calls(column.expr, *ASSOCIATION_SPECS):
                add_range(str(column.expr), mean, sd)
    return ranges


def iter_cohort_inputs(model: Specification, cohort: Cohort) -> Iterator[NumericInput]:
    """Yield the inputs whose ranges are checked in a cohort with outcomes: its times, and then all others."""
    for visits in cohort.markers.values():
        yield NumericInput.from_times(model.time, visits.columns[model.time], visits.subject_index)
    for name, follow_up in cohort.follow_up.items():
        yield NumericInput.from_times(model.events[name].outcome.stop, follow_up.stop, follow_up.subject_index)
    yield from iter_range_checked_inputs(model, cohort)


def check_input_ranges(
    model: Specification, ranges: Mapping[str, InputRange], inputs: Iterable[NumericInput], ids: pd.Index, action: str
) -> np.ndarray:
    """Compare the inputs of new subjects with the limits of a fit's ranges.

    Args:
        model: the model specification.
        ranges: the fit's ranges, by the text of each input's expression.
        inputs: the values to check. An input without a range is skipped.
        ids: the ids of the new subjects.
        action: one of `OUT_OF_RANGE_ACTIONS`. With "allow", nothing is checked.

    Returns:
        For each subject of `ids`, the reason to omit it, or "".

    Raises:
        DataError: if `action` is "raise" and a value is beyond its limits.
    """
    require_choice("out_of_range", action, OUT_OF_RANGE_ACTIONS)
    reasons = np.full(len(ids), "", object)
    if action == "allow":
        return reasons
    for numeric_input in inputs:
        key = model.time if numeric_input.is_time else str(numeric_input.expr)
        input_range = ranges.get(key)
        if input_range is None:
            continue
        values = numeric_input.values
        rows = np.flatnonzero((values < input_range.lower_limit) | (values > input_range.upper_limit))
        subject_indices, first_occurrences = np.unique(numeric_input.subject_index[rows], return_index=True)
        description = (
            f"far outside the fit's range of {key}, "
            f"about {input_range.low:g} to {model.format_value(key, input_range.high)}"
        )
        if len(rows) and action == "raise":
            affected_subjects = format_ids(ids[subject_indices], "subject")
            raise DataError(
                f"{numeric_input.format_row(model, rows[0])} is {description}, for {affected_subjects}. "
                "Check the values and their units. To give those subjects no result, pass out_of_range='omit'; to "
                "extrapolate, out_of_range='allow'."
            )
        for subject_index, row in zip(subject_indices, rows[first_occurrences], strict=True):
            if not reasons[subject_index]:
                reasons[subject_index] = f"{numeric_input.format_row(model, row)} is {description}"
    return reasons
