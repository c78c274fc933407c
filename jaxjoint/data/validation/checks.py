"""Checks for tables that could be fitted, but that probably do not represent what the user intends."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from jaxjoint.data.columns import ColumnValues, evaluate_numeric, normalize_label, require_compared_labels
from jaxjoint.data.notes import format_id_list
from jaxjoint.data.ties import tie_times
from jaxjoint.errors import DataError, format_count, format_values
from jaxjoint.formula.associations import Association
from jaxjoint.formula.expression import Expr, Name
from jaxjoint.numerics.row_batches import map_rows
from jaxjoint.numerics.sorting import equals_previous
from jaxjoint.spec.model import Specification

_CENSORING_COLUMN_NAMES = ("cnsr", "censor", "censored", "censoring")
_OVERRIDE_HINT = "If the tables are right, pass check_times=False to JointModel."


def format_ids(ids: pd.Index, noun: str) -> str:
    """Format a count of `noun` with example ids, as in '3 visits (ids 4, 7)'. `ids` has one element per item."""
    return f"{format_count(len(ids), noun)} {format_id_list(ids)}"


def require_finite(
    values: np.ndarray, label: object, ids: pd.Index, subject_index: np.ndarray, noun: str
) -> np.ndarray:
    """Return `values` unchanged, or raise a `DataError` if any of them is infinite or NaN.

    Args:
        values: the values, shaped (row,).
        label: the name of `values` in the message.
        ids: the id of each subject.
        subject_index: the subject of each row.
        noun: the name of a row in the message, such as "visit".
    """
    is_finite = np.isfinite(values)
    if not is_finite.all():
        raise DataError(
            f"{label} is infinite or undefined for {format_ids(ids[subject_index[~is_finite]], noun)}. "
            "Correct those values, set them to NA, or use a transformation that allows them."
        )
    return values


def compute_event_indicators(
    status: Expr, columns: Mapping[str, ColumnValues], row_count: int, *, is_new_data: bool
) -> np.ndarray:
    """Evaluate `status` as floats shaped (row_count,), which are 1 where a row ends in the event and 0 elsewhere.

    Unless `is_new_data`, the labels that `status` compares with must occur in `columns`.
    """
    if not is_new_data:
        require_compared_labels(status, columns, include_numeric=True)
    if isinstance(status, Name) and status.id.lower() in _CENSORING_COLUMN_NAMES:
        raise DataError(
            f"A column called {status.id!r} usually marks censoring, and Surv() expects an event indicator. "
            f"Say which value is the event: Surv(..., {status} == 0) or Surv(..., {status} == 1)."
        )
    values = columns[status.id] if isinstance(status, Name) else evaluate_numeric(status, columns, row_count)
    distinct_values = sorted(map(normalize_label, pd.unique(values).tolist()), key=str)
    if not set(distinct_values) <= {0, 1}:
        raise DataError(
            f"The event flag {status} must be 0 or 1, and its values are {format_values(distinct_values, 12)}. "
            f"Say which value is the event, as in Surv(..., {status} == {distinct_values[-1]!r})."
        )
    return np.asarray(values, float)


def check_origin(model: Specification, origin: np.ndarray, entry: np.ndarray, ids: pd.Index) -> None:
    """Raise a `DataError` unless `origin` is finite and valid for look-back associations and marginal truncation.

    Both need an origin that is no later than `entry`. A look-back window that reaches the origin at a late entry also
    needs an explicit `model.origin`, and marginal truncation needs a non-negative one. All arrays are shaped
    (subject,).
    """
    require_finite(origin, "The origin", ids, np.arange(len(ids)), "subject")
    lookback_calls = [
        call
        for event in model.events.values()
        for call in event.association_calls
        if Association.from_call(call).lookback
    ]
    if model.origin is None:
        for call in lookback_calls:
            needs_origin = (entry > 0) & (entry < Association.from_call(call).lookback)
            if needs_origin.any():
                raise DataError(
                    f"{call} depends on the history since the origin, "
                    f"and {format_ids(ids[needs_origin], 'subject')} enter late. Say "
                    "where the marker's history begins: JointModel(origin=) takes a number, such as 0, or a column, "
                    "such as the time of entry."
                )
    is_marginal = model.truncation == "marginal"
    if lookback_calls or is_marginal:
        is_after_entry = tie_times(origin, entry) > entry
        if is_after_entry.any():
            raise DataError(
                f"The origin, {model.origin!r}, is after entry for {format_ids(ids[is_after_entry], 'subject')}."
            )
    if is_marginal:
        is_negative = origin < 0
        if is_negative.any():
            raise DataError(
                f"truncation='marginal' integrates the hazard from the origin, which is negative for "
                f"{format_ids(ids[is_negative], 'subject')}. Shift the time scale."
            )


def check_time_units(
    time: np.ndarray, stop: np.ndarray, subject_index: np.ndarray, time_name: str, stop_name: object
) -> None:
    """Raise a `DataError` if the ratios of `time` to `stop` suggest that they have different units.

    Args:
        time: the time of each visit.
        stop: the end of each subject's follow-up.
        subject_index: the subject of each visit.
        time_name: the name of `time` in the message.
        stop_name: the name of `stop` in the message.
    """

    def compute_ratios(time: np.ndarray, subject_index: np.ndarray) -> np.ndarray:
        visit_stop = stop[subject_index]
        return time / np.where((time > 0) & (visit_stop > 0), visit_stop, np.nan)

    ratios = map_rows(compute_ratios, time, subject_index)
    ratio_count = len(ratios) - np.count_nonzero(np.isnan(ratios))
    if ratio_count < 10:
        return
    if 2 * np.count_nonzero(ratios > 2) >= ratio_count and np.nanmedian(ratios) > 2:  # The count is faster.
        details = f"most visits fall long after follow-up ends (typically {np.nanmedian(ratios):.3g} times as late)"
    elif np.nanmax(ratios) < 0.15:
        details = f"every visit falls in the first {np.nanmax(ratios):.2%} of its subject's follow-up"
    else:
        return
    raise DataError(
        f"{time_name!r} and {str(stop_name)!r} seem to be in different time units: {details}. "
        f"Convert one of them. {_OVERRIDE_HINT}"
    )


def check_time_scale(
    time: np.ndarray, entry: np.ndarray, stop: np.ndarray, subject_index: np.ndarray, time_name: str
) -> None:
    """Raise a `DataError` if visits appear to be on the age scale while follow-up starts at 0, or the reverse.

    Args:
        time: the time of each visit.
        entry: the start of each subject's follow-up.
        stop: the end of each subject's follow-up.
        subject_index: the subject of each visit.
        time_name: the name of `time` in the message.
    """
    has_visits = np.bincount(subject_index, minlength=len(entry)) > 0
    if np.count_nonzero(has_visits) < 10:
        return
    entry = entry[has_visits]
    stop = stop[has_visits]

    def reduce_times(operation: np.ufunc) -> np.ndarray:
        subject_times = np.full(len(has_visits), np.nan)
        operation.at(subject_times, subject_index, time)
        return subject_times[has_visits]

    earliest_time = min(time.min(), stop.min())
    if entry.any():
        is_long_before_entry = (entry > 0) & (reduce_times(np.fmax) < entry / 2)
        if is_long_before_entry.mean() > 0.8:
            raise DataError(
                f"Most subjects' last visit is long before their entry, so {time_name!r} seems to be on another "
                f"scale than Surv(). On the age scale it must be the age at each visit. {_OVERRIDE_HINT}"
            )
    elif earliest_time > np.median(stop) / 4 and (reduce_times(np.fmin) > stop / 2).mean() > 0.8:
        raise DataError(
            f"No subject has a visit until {time_name} = {earliest_time:.4g}, yet everyone would be at risk from 0. "
            f"Count time from each subject's entry, or give it: Surv(entry, stop, event). {_OVERRIDE_HINT}"
        )


def check_time_proxy(
    name: str, values: ColumnValues, subject_index: np.ndarray, time: np.ndarray, time_name: str
) -> None:
    """Raise a `DataError` for a covariate that changes monotonically at most visits, or is a function of time.

    Args:
        name: the covariate's name.
        values: its value at each visit. Visits are sorted by subject and then by time.
        subject_index: the subject of each visit.
        time: the time of each visit.
        time_name: the name of `time` in the message.
    """
    numeric_values = values.codes.astype(float) if isinstance(values, pd.Categorical) else values
    is_later_visit = equals_previous(subject_index) & (time[1:] > time[:-1])
    if np.count_nonzero(is_later_visit) < 10 or not (is_later_visit & ~equals_previous(numeric_values)).any():
        return
    increments = np.diff(numeric_values)[is_later_visit]
    is_monotone = increments.min() >= 0 or increments.max() <= 0
    is_trend = is_monotone and np.mean(increments != 0) > 0.6 and len(np.unique(numeric_values)) > 2
    total_variation = np.abs(np.diff(numeric_values[np.argsort(time, kind="stable")])).sum()
    if is_trend or (total_variation <= 3 * np.ptp(numeric_values) and np.count_nonzero(increments) >= 10):
        raise DataError(
            f"The marker covariate {name!r} seems to be a second copy of time. Carried forward between "
            f"visits, it would become a step function in the hazard. Write it in terms of {time_name!r}, as in "
            f"I({time_name}^2), I({time_name} > 2) or I(age + {time_name}). {_OVERRIDE_HINT}"
        )
