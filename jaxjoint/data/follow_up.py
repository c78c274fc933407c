"""Conversion of episodes to each event's at-risk intervals, the common representation of every event structure."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.data.cohort import Episodes, FollowUp, is_first_row, is_last_row, make_sort_keys
from jaxjoint.data.columns import ColumnValues, evaluate_numeric, normalize_label, take_rows, to_sortable
from jaxjoint.data.joined_tables import JoinedTables
from jaxjoint.data.notes import Note
from jaxjoint.data.ties import DOUBLE_TOLERANCE, merge_times, tie_times
from jaxjoint.data.validation import checks
from jaxjoint.data.validation.checks import format_ids
from jaxjoint.data.validation.consistency import check_status_labels
from jaxjoint.errors import DataError, format_count, format_suggestion, format_values
from jaxjoint.formula.functions import list_columns
from jaxjoint.numerics import collectives
from jaxjoint.spec.outcomes import Outcome
from jaxjoint.spec.submodels import Event

_VARYING_OUTCOME_HINT = "The columns of Surv() must be the same on each of a subject's visits."
_VARYING_COVARIATE_HINT = (
    "Give its baseline value in subjects, or model it as a marker and use value(). A hazard covariate that "
    "changes needs Surv(start, stop, event), with a row for each interval in which it is constant."
)


def read_episode_columns(tables: JoinedTables, *, include_outcomes: bool) -> dict[str, ColumnValues]:
    """Read the outcome, state and covariate columns of all events, each shaped (episode,).

    Args:
        tables: the joined tables. Subjects with missing values may be excluded from them.
        include_outcomes: if False, only the planned start and stop times are read of each outcome.
    """
    model = tables.model
    columns: dict[str, ColumnValues] = {}
    for event in model.events.values():
        outcome = event.outcome
        if include_outcomes:
            outcome_exprs = [*outcome.times, outcome.status]
        else:
            outcome_exprs = outcome.times[:2] if outcome.start else outcome.times[:1]
        # One bound of a censoring interval may be missing. `_require_interval_bounds` checks these columns.
        bound_columns: list[str] = []
        if outcome.right_bound and include_outcomes:
            bound_columns = [name for expr in outcome.times for name in list_columns(expr)]
        hints = {name: _VARYING_OUTCOME_HINT for expr in outcome_exprs for name in list_columns(expr)}
        if event.transition:
            hints[str(model.state)] = _VARYING_OUTCOME_HINT
        covariates = [name for name in event.parsed_formula.covariates if name not in (*hints, model.time)]
        hints |= dict.fromkeys(covariates, _VARYING_COVARIATE_HINT)

        for name, hint in hints.items():
            if name not in columns:
                columns[name] = tables.read_episode_column(name, hint, allow_missing=name in bound_columns)
            is_missing = pd.isna(columns[name]) & (name not in bound_columns)
            if event.transition and include_outcomes and name in covariates:
                is_missing &= np.asarray(columns[str(model.state)] == event.transition[0])
            tables.exclude_incomplete_subjects(name, tables.episode_subject_index[is_missing])
            if model.episode_outcome and not model.has_episode_times(event):
                start, stop = model.episode_outcome.times
                tables.require_constant(name, columns[name], f"Write that event too as Surv({start}, {stop}, ...).")
    if include_outcomes and any(event.outcome.right_bound for event in model.events.values()):
        _require_interval_bounds(tables, columns)
    return columns


def _require_interval_bounds(tables: JoinedTables, columns: Mapping[str, ColumnValues]) -> None:
    """Pass the subjects that lack a required bound of their censoring interval to `exclude_incomplete_subjects`.

    A subject with an event requires the right bound, and any other subject the left bound.
    """
    events = tables.model.events.values()
    rows = np.flatnonzero(tables.is_included[tables.episode_subject_index])
    columns = take_rows(columns, rows)
    subject_index = tables.episode_subject_index[rows]
    has_event = np.any(
        [
            checks.compute_event_indicators(event.outcome.status, columns, len(rows), is_new_data=tables.is_new_data)
            for event in events
        ],
        axis=0,
    )
    for event in events:
        for bound, is_required in zip(event.outcome.times, (~has_event, has_event), strict=True):
            for name in list_columns(bound):
                tables.exclude_incomplete_subjects(name, subject_index[is_required & pd.isna(columns[name])])


def read_follow_up(
    tables: JoinedTables, columns: Mapping[str, ColumnValues], *, include_outcomes: bool
) -> tuple[Episodes, dict[str, FollowUp]]:
    """Validate the episodes of the included subjects, and derive the intervals on which each event is at risk.

    Args:
        tables: the joined tables, to which notes may be added.
        columns: the result of `read_episode_columns`.
        include_outcomes: if False, every event indicator is 0.

    Returns:
        The episodes, and the at-risk intervals by event name.
    """
    model = tables.model
    rows = np.flatnonzero(tables.is_included[tables.episode_subject_index])
    subject_index = tables.episode_subject_index[rows]
    columns = take_rows(columns, rows)
    event_indicators = _read_event_indicators(tables, columns, subject_index, include_outcomes=include_outcomes)
    has_event = np.any(list(event_indicators.values()), axis=0)
    state = columns[model.state] if model.state else np.zeros(len(rows))
    if model.state:
        check_states(tables, state, require_all_transitions=include_outcomes and not tables.is_new_data)

    follow_up: dict[str, FollowUp] = {}
    unfiltered_follow_up: dict[str, FollowUp] = {}  # Before rows are filtered by state and merged.
    for name, event in model.events.items():
        is_used = np.full(len(rows), True) if model.has_episode_times(event) else is_last_row(subject_index)
        start, stop, right_bound = _read_interval_times(
            tables,
            event.outcome,
            take_rows(columns, is_used),
            subject_index[is_used],
            has_event[is_used],
            include_outcomes=include_outcomes,
        )
        for previous in unfiltered_follow_up.values():
            if len(previous.subject_index) == len(start):
                times = np.array([start, stop, right_bound])
                previous_times = [previous.start, previous.stop, previous.right_bound]
                start, stop, right_bound = tie_times(times, previous_times, DOUBLE_TOLERANCE)
        covariates = [column for column in event.parsed_formula.covariates if column != model.time]
        intervals = FollowUp(
            subject_index=subject_index[is_used],
            start=start,
            stop=stop,
            right_bound=right_bound,
            event=event_indicators[name][is_used],
            clock_origin=np.zeros(len(start)),
            columns={column: columns[column][is_used] for column in covariates},
        )
        unfiltered_follow_up[name] = intervals
        if event.transition and include_outcomes:
            is_used = np.asarray(state == event.transition[0])
            _check_transition_states(name, event, intervals, state, tables.ids)
        if event.clock == "reset":
            intervals = apply_clock_resets(intervals, state if event.transition else None)
        if event.transition and include_outcomes:
            intervals = intervals.select_intervals(is_used)
        follow_up[name] = _merge_adjacent_intervals(intervals)
        event_indicators[name] = event_indicators[name] * is_used
    _check_terminal_events(tables, follow_up)
    _check_simultaneous_events(tables, follow_up)

    episode_intervals = next(
        unfiltered_follow_up[name] for name, event in model.events.items() if model.has_episode_times(event)
    )
    has_right_bound = _has_right_bound(tables, columns, episode_intervals.stop, include_outcomes=include_outcomes)
    censored_count = int(np.sum(~has_event & has_right_bound))
    if censored_count:
        tables.notes.append(
            Note(f"Censored {format_count(censored_count, 'subject')} with no event at the left end of an interval.")
        )
    episodes = Episodes(
        subject_index=subject_index,
        row_index=tables.episode_row_index[rows],
        start=episode_intervals.start,
        stop=episode_intervals.stop,
        event_indicators=event_indicators,
        columns=columns,
    )
    return episodes, follow_up


def build_visit_episodes(tables: JoinedTables, visit_times: np.ndarray) -> Episodes:
    """Return the episodes of a model with no events: one for each included subject, from time 0 to its last visit."""
    last_visit_time = np.zeros(len(tables.ids))
    np.fmax.at(last_visit_time, tables.subject_index, visit_times)
    rows = np.flatnonzero(tables.is_included[tables.episode_subject_index])
    subject_index = tables.episode_subject_index[rows]
    return Episodes(
        subject_index=subject_index,
        row_index=tables.episode_row_index[rows],
        start=np.zeros(len(rows)),
        stop=last_visit_time[subject_index],
        event_indicators={},
        columns={},
    )


def _read_event_indicators(
    tables: JoinedTables, columns: Mapping[str, ColumnValues], subject_index: np.ndarray, *, include_outcomes: bool
) -> dict[str, np.ndarray]:
    """Return each event's 0/1 indicator for every row of `columns`, after validating the status labels."""
    events = tables.model.events
    row_count = len(subject_index)
    if not include_outcomes:
        return {name: np.zeros(row_count) for name in events}
    event_indicators = {
        name: checks.compute_event_indicators(event.outcome.status, columns, row_count, is_new_data=tables.is_new_data)
        for name, event in events.items()
    }
    if not tables.is_format_1:
        check_status_labels((event.outcome.status for event in events.values()), columns, tables.ids, subject_index)
    return event_indicators


def _has_right_bound(
    tables: JoinedTables, columns: Mapping[str, ColumnValues], left_bound: np.ndarray, *, include_outcomes: bool
) -> np.ndarray:
    """Return a mask of the rows in which the first event has a finite right bound that exceeds `left_bound`."""
    right_bound_expr = next(iter(tables.model.events.values())).outcome.right_bound
    right_bound = left_bound
    if right_bound_expr and include_outcomes:
        right_bound = evaluate_numeric(right_bound_expr, columns, len(left_bound))
    return np.isfinite(right_bound) & (right_bound > left_bound)


def raise_for_rows(is_invalid: Any, ids: pd.Index, subject_index: np.ndarray, message: str) -> None:
    """Raise a `DataError` if any row is invalid.

    Args:
        is_invalid: a mask of the invalid rows.
        ids: the id of each subject.
        subject_index: the subject of each row.
        message: the error message, whose first "{}" is replaced by the count and ids of the affected subjects.
    """
    if is_invalid.any():
        raise DataError(message.replace("{}", format_ids(ids[np.unique(subject_index[is_invalid])], "subject"), 1))


def _read_interval_times(
    tables: JoinedTables,
    outcome: Outcome,
    columns: Mapping[str, ColumnValues],
    subject_index: np.ndarray,
    has_event: np.ndarray,
    *,
    include_outcomes: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Evaluate and validate each row's start, stop and right bound, as `FollowUp` defines them."""
    ids = tables.ids
    row_count = len(subject_index)
    start = np.zeros(row_count)
    stop = evaluate_numeric(outcome.stop, columns, row_count)
    right_bound = stop
    if outcome.right_bound and include_outcomes:
        lacks_left_bound = np.any([pd.isna(columns[name]) for name in list_columns(outcome.stop)], axis=0)
        stop = np.where(lacks_left_bound | (has_event & (stop == -np.inf)), 0, stop)
        right_bound = np.where(has_event, evaluate_numeric(outcome.right_bound, columns, row_count), stop)
        checks.require_finite(
            np.where(has_event, right_bound, 0), f"For an event, {outcome.right_bound}", ids, subject_index, "subject"
        )
    checks.require_finite(stop, outcome.stop, ids, subject_index, "subject")
    if outcome.start:
        start = evaluate_numeric(outcome.start, columns, row_count)
        checks.require_finite(start, outcome.start, ids, subject_index, "subject")
    if not tables.is_format_1:
        start, stop, right_bound = merge_times(np.array([tables.round_times(start), stop, right_bound]))

    def reject_rows(is_invalid: np.ndarray, message: str) -> None:
        raise_for_rows(is_invalid, ids, subject_index, message)

    reject_rows(right_bound < stop, f"{outcome.right_bound} is before {outcome.stop} for {{}}. Correct them.")
    if outcome.start:
        previous_stop = np.where(is_first_row(subject_index), 0, np.roll(stop, 1))
        start = tie_times(start, previous_stop)
        reject_rows(
            stop <= start,
            f"{outcome.stop} is not after {outcome.start} for {{}}. Each row needs some time at risk: "
            "lengthen those rows, or leave them out.",
        )
        reject_rows(start < 0, f"{outcome.start} is negative for {{}}. Follow-up runs from time 0.")
        reject_rows(
            start < previous_stop,
            f"The intervals ({outcome.start}, {outcome.stop}] overlap for {{}}. Give each time interval "
            "one row, whichever events it is at risk of.",
        )
    reject_rows(stop < 0, "Follow-up is negative for {}. It runs from time 0.")
    reject_rows(
        has_event & (right_bound == 0),
        "The event is at time 0, with no time at risk, for {}. Give them a short follow-up, such as "
        "half a day, or leave them out.",
    )
    if not right_bound.any():
        raise DataError("Follow-up has length 0 for every subject.")
    return start, stop, right_bound


def check_states(tables: JoinedTables, state: ColumnValues, *, require_all_transitions: bool) -> None:
    """Raise a `DataError` for a state that the model lacks, and add a note for a state that no transition leaves.

    Args:
        tables: the joined tables, to which the notes are added.
        state: the state of each episode.
        require_all_transitions: whether the source state of every transition must occur in some process.
    """
    model = tables.model
    value_counts = pd.Series(state).value_counts(sort=False)
    row_counts = {normalize_label(label): count for label, count in value_counts.items() if count}
    events_by_source_state = {event.transition[0]: name for name, event in model.events.items() if event.transition}
    for label, name in events_by_source_state.items():
        if require_all_transitions and not collectives.all_reduce_any(label in row_counts):
            raise DataError(
                f"No row has {model.state} == {label!r}, which {name!r} starts from. "
                f"The values of {model.state!r} are {format_values(row_counts, 25)}."
            )
    for label, count in row_counts.items():
        if label not in model.states:
            raise DataError(
                f"{model.state!r} is {label!r} in {format_count(count, 'row')}, and no transition has that state. "
                f"{format_suggestion(label, model.states)} Correct those rows, or add a transition."
            )
        if label not in events_by_source_state:
            tables.notes.append(
                Note(f"No transition leaves {model.state} {label!r}, which has {format_count(count, 'row')}.")
            )


def _check_transition_states(name: str, event: Event, intervals: FollowUp, state: ColumnValues, ids: pd.Index) -> None:
    """Raise a `DataError` if the event indicator of a transition contradicts the state of the next row."""
    assert event.transition is not None
    source_state, target_state = event.transition
    subject_index = intervals.subject_index
    is_checked = np.asarray(state == source_state) & ~is_last_row(subject_index)
    next_is_target = np.roll(np.asarray(state == target_state), -1)
    hint = "A row's state is the one that its subject is in during that row."

    has_wrong_next_state = is_checked & (intervals.event > 0) & ~next_is_target
    message = f"The row after {name!r} is not in the state {target_state!r} for {{}}. {hint}"
    raise_for_rows(has_wrong_next_state, ids, subject_index, message)

    is_contiguous = intervals.stop == np.roll(intervals.start, -1)
    lacks_indicator = is_checked & next_is_target & (intervals.event == 0) & is_contiguous
    message = (
        f"The state goes from {source_state!r} to {target_state!r} for {{}}, but {event.outcome.status} does not hold "
        f"on the row before, so {name!r} would be missed. {hint}"
    )
    raise_for_rows(lacks_indicator, ids, subject_index, message)


def apply_clock_resets(intervals: FollowUp, state: ColumnValues | None) -> FollowUp:
    """Set the `clock_origin` of each interval to the time of the latest clock reset.

    Args:
        intervals: the follow-up of one event. The clock starts at each subject's entry.
        state: the state of each interval, whose changes reset the clock. If None, each event resets the clock.
    """
    changes = np.roll(intervals.event, 1) if state is None else np.diff(to_sortable(state), prepend=0)
    is_reset = is_first_row(intervals.subject_index) | (changes != 0)
    return replace(intervals, clock_origin=intervals.start[is_reset][np.cumsum(is_reset) - 1])


def _merge_adjacent_intervals(intervals: FollowUp) -> FollowUp:
    """Merge a subject's contiguous intervals, unless an event, a clock reset or a covariate change separates them."""
    is_continuation = (
        (intervals.start == np.roll(intervals.stop, 1))
        & (np.roll(intervals.event, 1) == 0)
        & ~is_first_row(intervals.subject_index)
    )
    if not is_continuation.any():
        return intervals
    for values in (intervals.clock_origin, *intervals.columns.values()):
        is_continuation[1:] &= values[1:] == values[:-1]
    last_intervals = intervals.select_intervals(~np.roll(is_continuation, -1))
    return replace(last_intervals, start=intervals.start[~is_continuation])


def _get_subject_bounds(intervals: FollowUp) -> list[np.ndarray]:
    """Return each subject's first start, last stop and last right bound."""
    is_last = is_last_row(intervals.subject_index)
    return [
        intervals.start[is_first_row(intervals.subject_index)],
        intervals.stop[is_last],
        intervals.right_bound[is_last],
    ]


def _check_terminal_events(tables: JoinedTables, follow_up: Mapping[str, FollowUp]) -> None:
    """Require all terminal events to have the same follow-up, and no event to be at risk after it ends."""
    ids = tables.ids
    terminal_names = [name for name, event in tables.model.events.items() if event.is_terminal]
    end = np.full(len(ids), np.inf)
    for name in terminal_names:
        intervals = follow_up[name]
        is_last = is_last_row(intervals.subject_index)
        message = f"Follow-up continues after {name!r} for {{}}. Flag it on the last row alone, or pass recurrent=True."
        raise_for_rows((intervals.event > 0) & ~is_last, ids, intervals.subject_index, message)

        bounds = _get_subject_bounds(intervals)
        expected_bounds = _get_subject_bounds(follow_up[terminal_names[0]])
        subjects = intervals.subject_index[is_last]
        message = (
            "Competing events share one follow-up time, and theirs differ for {}. "
            "Use the first of them in every Surv()."
        )
        is_different = [bound != expected for bound, expected in zip(bounds, expected_bounds, strict=True)]
        raise_for_rows(np.any(is_different, axis=0), ids, subjects, message)
        _, last_stop, _ = bounds
        end[subjects] = last_stop
    for name, intervals in follow_up.items():
        is_after_end = intervals.stop > end[intervals.subject_index] * (1 + DOUBLE_TOLERANCE)
        message = (
            f"{name!r} is at risk after the follow-up of {format_values(terminal_names)} ends for {{}}. "
            "End its rows there."
        )
        raise_for_rows(is_after_end, ids, intervals.subject_index, message)


def _check_simultaneous_events(tables: JoinedTables, follow_up: Mapping[str, FollowUp]) -> None:
    """Raise a `DataError` if a subject has two non-recurrent events at the same time, because such events compete."""
    competing_events = {name: follow_up[name] for name, event in tables.model.events.items() if not event.recurrent}
    keys_by_event = [
        make_sort_keys(intervals.subject_index, intervals.stop)[intervals.event > 0]
        for intervals in competing_events.values()
    ]
    sorted_keys = np.sort(np.concatenate([[], *keys_by_event]))
    message = (
        f"The events {format_values(competing_events)} compete, but more than one happens to {{}}. "
        "Give each status value to one event."
    )
    raise_for_rows(np.diff(sorted_keys) == 0, tables.ids, sorted_keys.real[1:].astype(int), message)
