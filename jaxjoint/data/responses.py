"""Conversion of a marker's raw column to the response that its family reads: censored, transformed or ordinal-coded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.data.columns import ColumnValues, evaluate_numeric, normalize_label
from jaxjoint.data.validation import checks
from jaxjoint.errors import DataError, format_values
from jaxjoint.formula.expression import Expr
from jaxjoint.formula.functions import differentiate_expr, list_columns
from jaxjoint.kernel.families import Observations
from jaxjoint.numerics import collectives
from jaxjoint.spec.submodels import Marker

MAX_ORDINAL_LEVELS = 50


def compute_detection_limits(
    marker: Marker, columns: Mapping[str, ColumnValues], row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper detection limits of the raw response column, each shaped (row_count,).

    A limit that is unspecified, or is missing in `columns`, is returned as an infinite one.
    """

    def evaluate_limit(option: str, default: float) -> np.ndarray:
        if option not in marker.numeric_options:
            return np.broadcast_to(default, row_count)
        limit = evaluate_numeric(marker.numeric_options[option], columns, row_count)
        return np.where(np.isnan(limit), default, limit)

    return evaluate_limit("lower", -np.inf), evaluate_limit("upper", np.inf)


def censor_responses(marker: Marker, columns: Mapping[str, ColumnValues], response: np.ndarray) -> np.ndarray:
    """Clip `response` to the detection limits of its visits.

    Args:
        marker: the marker that defines the limits. If it has none, `response` is returned unchanged.
        columns: the columns of the visits, each shaped (visit,).
        response: values on the scale of the formula's left-hand side, shaped (..., visit).
    """
    if not marker.is_censored:
        return response
    lhs = marker.parsed_formula.lhs
    (name,) = list_columns(lhs)
    limits = compute_detection_limits(marker, columns, response.shape[-1])
    for side, limit in zip((-1, 1), limits, strict=True):
        transformed_limit = evaluate_numeric(lhs, {name: limit}, len(limit))
        slope = evaluate_numeric(differentiate_expr(lhs, name), {name: limit}, len(limit))
        with np.errstate(invalid="ignore"):
            is_censored = np.isfinite(limit) & (side * slope * (response - transformed_limit) > 0)
            response = np.where(is_censored, transformed_limit, response)
    return response


def read_responses(
    marker: Marker,
    columns: Mapping[str, ColumnValues],
    ids: pd.Index,
    subject_index: np.ndarray,
    *,
    include_outcomes: bool,
) -> tuple[Observations, tuple[Any, ...]]:
    """Read and validate a marker's responses.

    Args:
        marker: the marker's specification.
        columns: the columns of the marker's visits, each shaped (visit,).
        ids: the id of each subject, for error messages.
        subject_index: the subject of each visit.
        include_outcomes: if False, placeholder responses are returned.

    Returns:
        The observations, and the levels of an ordinal marker or else an empty tuple.
    """
    lhs = marker.parsed_formula.lhs
    row_count = len(subject_index)
    trials = _read_trials(marker, columns, ids, subject_index)
    lower, upper = compute_detection_limits(marker, columns, row_count)
    is_invalid = lower >= upper
    if is_invalid.any():
        formatted_ids = checks.format_ids(ids[subject_index[is_invalid]], "visit")
        raise DataError(f"The lower detection limit of {lhs} is not below the upper one at {formatted_ids}.")
    levels = _resolve_ordinal_levels(marker, columns.get(str(lhs))) if marker.is_ordinal else ()
    censoring_side = np.broadcast_to(0.0, row_count)
    if not include_outcomes:
        return Observations(np.linspace(0.1, 0.9, row_count), trials, censoring_side), levels
    if levels:
        response = _encode_ordinal_response(lhs, columns[str(lhs)], levels, ids, subject_index)
        return Observations(response, trials, censoring_side), levels

    if np.isfinite(lower).any() or np.isfinite(upper).any():
        columns, censoring_side = _clip_to_detection_limits(lhs, columns, lower, upper)
    response = checks.require_finite(evaluate_numeric(lhs, columns, row_count), lhs, ids, subject_index, "visit")
    observations = Observations(response, trials, censoring_side)
    _require_in_support(marker, observations, ids, subject_index)
    return observations, levels


def _read_trials(
    marker: Marker, columns: Mapping[str, ColumnValues], ids: pd.Index, subject_index: np.ndarray
) -> np.ndarray:
    """Return the number of trials at each visit, which is 1 if `marker.trials` is None."""
    if marker.trials is None:
        return np.broadcast_to(1.0, len(subject_index))
    trials = evaluate_numeric(marker.numeric_options["trials"], columns, len(subject_index))
    is_invalid = ~(np.isfinite(trials) & (trials >= 0) & (trials == np.round(trials)))
    if is_invalid.any():
        formatted_ids = checks.format_ids(ids[subject_index[is_invalid]], "visit")
        raise DataError(f"trials={marker.trials!r} must be an integer, 0 or more, and is not at {formatted_ids}.")
    return trials


def _encode_ordinal_response(
    lhs: Expr, values: ColumnValues, levels: tuple[Any, ...], ids: pd.Index, subject_index: np.ndarray
) -> np.ndarray:
    """Return the index in `levels` of each of `values`, as floats."""
    level_index = pd.Index(levels, dtype=object).get_indexer(np.asarray(values, object)) * 1.0
    is_unknown = level_index < 0
    if is_unknown.any():
        formatted_ids = checks.format_ids(ids[subject_index[is_unknown]], "visit")
        raise DataError(
            f"{lhs} is {format_values(map(normalize_label, values[is_unknown].tolist()))} at "
            f"{formatted_ids}, and its levels are {format_values(levels, 25)}."
        )
    return level_index


def _clip_to_detection_limits(
    lhs: Expr, columns: Mapping[str, ColumnValues], lower: np.ndarray, upper: np.ndarray
) -> tuple[dict[str, ColumnValues], np.ndarray]:
    """Return the raw response column clipped to its limits, and each visit's censoring side on the scale of `lhs`."""
    (name,) = list_columns(lhs)
    raw_side = (columns[name] >= upper) * 1.0 - (columns[name] <= lower)
    clipped_columns = {name: np.clip(columns[name], lower, upper)}
    slope_sign = np.sign(evaluate_numeric(differentiate_expr(lhs, name), clipped_columns, len(lower)))
    direction = np.where(raw_side != 0, slope_sign, 1)
    if not (np.abs(direction) == 1).all():
        raise DataError(f"{lhs} is not strictly monotonic in {name!r} at a detection limit.")
    return clipped_columns, raw_side * direction


def _require_in_support(marker: Marker, observations: Observations, ids: pd.Index, subject_index: np.ndarray) -> None:
    family = marker.distribution
    is_invalid = ~family.is_in_support(observations)
    if is_invalid.any():
        invalid_values = map(normalize_label, np.unique(observations.response[is_invalid]).tolist())
        formatted_ids = checks.format_ids(ids[subject_index[is_invalid]], "visit")
        raise DataError(
            f"{marker.parsed_formula.lhs} must be {family.support_description} for a {marker.family} marker, and is "
            f"{format_values(invalid_values)} at {formatted_ids}. Recode it, write a comparison, or change family."
        )


def _resolve_ordinal_levels(marker: Marker, values: ColumnValues | None) -> tuple[Any, ...]:
    """Return `marker.levels`, or else the distinct `values` in order if they are numeric or an ordered categorical."""
    levels = marker.levels
    if levels is None:
        if values is None or (isinstance(values, pd.Categorical) and not values.ordered):
            details = "" if values is None else f" Its values are {format_values(values.categories, 25)}."
            raise DataError(
                f"The order of {marker.parsed_formula.lhs}'s levels is unknown. List them, from the lowest, in "
                f"Marker(..., levels=[...]).{details}"
            )
        levels = [normalize_label(level) for level in collectives.unify_categories(values).categories.tolist()]
    if not 1 < len(levels) <= MAX_ORDINAL_LEVELS:
        raise DataError(
            f"The ordinal {marker.parsed_formula.lhs} has {len(levels):,} distinct values, and needs from 2 to "
            f"{MAX_ORDINAL_LEVELS}. Merge levels, or choose another family."
        )
    return tuple(levels)
