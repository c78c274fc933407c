"""The episodes of follow-up of new subjects, whose outcomes are read only up to their landmarks."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from jaxjoint.data.cohort import Episodes, FollowUp, is_first_row, is_last_row, select_rows
from jaxjoint.data.columns import ColumnValues, evaluate_numeric, take_rows
from jaxjoint.data.follow_up import apply_clock_resets, check_states, raise_for_rows
from jaxjoint.data.joined_tables import JoinedTables
from jaxjoint.data.ties import tie_times
from jaxjoint.data.validation import checks
from jaxjoint.formula.expression import Expr
from jaxjoint.formula.functions import list_columns
from jaxjoint.spec.model import Specification

# These internal columns of `Episodes` hold the subject's landmark and the episode's state index.
LANDMARK_COLUMN = "(landmark)"
STATE_COLUMN = "(state)"
_TIME_VARYING_HINT = "Give its baseline value in subjects, or its changes as rows of Surv(start, stop, event)."


def get_state_indices(model: Specification, episodes: Episodes) -> np.ndarray:
    """Return the index of each episode's state in `model.states`, or zeros if the model has no states."""
    if not model.state:
        return np.zeros(len(episodes.subject_index), int)
    return pd.Index(model.states, dtype=object).get_indexer(np.asarray(episodes.columns[model.state], object))


def read_episodes(source: JoinedTables, landmark: np.ndarray, hold: bool) -> Episodes:
    """Read the included subjects' episodes. With `hold`, those that start after the `landmark` are dropped.

    Only non-terminal events are read, and only up to the landmark.
    """
    model = source.model
    outcome = model.episode_outcome
    subject_index = source.episode_subject_index
    start = source.episode_start
    episode_landmark = landmark[subject_index]
    source.exclude_incomplete_subjects(str(outcome and outcome.start), subject_index[np.isnan(start)])
    enters_late = source.is_included[subject_index] & is_first_row(subject_index) & (start > episode_landmark)
    message = "The landmark is before entry, or before time 0, for {}. Nothing is known of them yet."
    raise_for_rows(enters_late, source.ids, subject_index, message)
    is_past = start <= episode_landmark
    columns = _read_episode_covariates(source, is_past, hold)

    statuses = [event.outcome.status for event in model.events.values() if not event.is_terminal]
    needs_event_history = bool(statuses) and bool(
        (is_past & ~is_first_row(subject_index)).any() or source.has_columns(*statuses)
    )
    stop = _read_episode_stops(source, episode_landmark, needs_event_history)
    event_indicators = {name: np.zeros(len(subject_index)) for name in model.events}
    has_ended = stop <= episode_landmark
    for name, event in model.events.items():
        if needs_event_history and not event.is_terminal:
            event_indicators[name] = _read_event_indicators(source, event.outcome.status, has_ended)
            if event.transition:
                event_indicators[name] *= np.asarray(columns[str(model.state)] == event.transition[0])

    episodes = Episodes(
        subject_index=subject_index,
        row_index=source.episode_row_index,
        start=start,
        stop=stop,
        event_indicators=event_indicators,
        columns=columns | {LANDMARK_COLUMN: episode_landmark},
    )
    if model.state:
        past_states = columns[model.state][source.is_included[subject_index] & is_past]
        check_states(source, past_states, require_all_transitions=False)
    episodes = replace(episodes, columns={**episodes.columns, STATE_COLUMN: get_state_indices(model, episodes)})
    is_included = source.is_included[subject_index]
    return select_rows(episodes, is_included & is_past if hold else is_included)


def _read_episode_covariates(source: JoinedTables, is_past: np.ndarray, hold: bool) -> dict[str, ColumnValues]:
    """Read the hazards' covariates and the state for each episode, and exclude subjects who lack a required value."""
    model = source.model
    subject_index = source.episode_subject_index
    names = [name for event in model.events.values() for name in event.parsed_formula.covariates if name != model.time]
    if model.state:
        names.append(model.state)
    raw_columns = {name: source.read_episode_column(name, _TIME_VARYING_HINT) for name in dict.fromkeys(names)}
    columns = {
        name: _fill_transition_covariate(model, name, raw_columns, subject_index, is_past) for name in raw_columns
    }
    for name, values in columns.items():
        is_required_in_future = not hold and name != model.state
        source.exclude_incomplete_subjects(name, subject_index[pd.isna(values) & (is_past | is_required_in_future)])
    return columns


def _fill_transition_covariate(
    model: Specification,
    name: str,
    columns: Mapping[str, ColumnValues],
    subject_index: np.ndarray,
    is_past: np.ndarray,
) -> ColumnValues:
    """Return the column `name`, filling in its missing values in the states where no hazard reads it.

    A covariate that only transitions use may be missing outside their source states. There it takes the subject's
    previous value, or else its first value up to the landmark.
    """
    transitions = [event.transition for event in model.events.values() if name in event.parsed_formula.covariates]
    if not (transitions and all(transitions) and pd.isna(columns[name]).any()):
        return columns[name]
    source_states = [transition[0] for transition in transitions]
    is_unused = ~pd.Series(columns[str(model.state)]).isin(source_states)
    values = pd.Series(columns[name])
    forward_filled = values.groupby(subject_index).ffill()
    backward_filled = values.where(is_past).groupby(subject_index).bfill()
    return values.mask(is_unused & values.isna(), forward_filled.fillna(backward_filled)).values


def _read_episode_stops(source: JoinedTables, episode_landmark: np.ndarray, is_required: bool) -> np.ndarray:
    """Read and validate the stop times. A missing one is the start of the subject's next episode, or infinity.

    Unless `is_required`, the tables may lack the columns of the stop time.
    """
    outcome = source.model.episode_outcome
    subject_index = source.episode_subject_index
    start = source.episode_start
    stop = np.full(len(subject_index), np.nan)
    if outcome and (is_required or source.has_columns(outcome.stop)):
        stop_columns = _read_outcome_columns(source, outcome.stop)
        stop = tie_times(evaluate_numeric(outcome.stop, stop_columns, len(subject_index)), episode_landmark)
    next_start = np.where(is_last_row(subject_index), np.inf, np.roll(start, -1))
    stop = np.where(np.isnan(stop), next_start, tie_times(stop, next_start))
    is_invalid = (stop > next_start) | (stop < start) | (next_start == start)
    message = "The rows of follow-up overlap, or stop before they start, for {}. Correct them."
    raise_for_rows(source.is_included[subject_index] & is_invalid, source.ids, subject_index, message)
    return stop


def _read_event_indicators(source: JoinedTables, status_expr: Expr, has_ended: np.ndarray) -> np.ndarray:
    """Evaluate `status_expr` on the episodes in `has_ended`, and return 0 for the others.

    Subjects with a missing status in such an episode are excluded.
    """
    subject_index = source.episode_subject_index
    status_columns = _read_outcome_columns(source, status_expr)
    for name, values in status_columns.items():
        source.exclude_incomplete_subjects(name, subject_index[pd.isna(values) & has_ended])
    rows = np.flatnonzero(has_ended & source.is_included[subject_index])
    indicators = np.zeros(len(subject_index))
    indicators[rows] = checks.compute_event_indicators(
        status_expr, take_rows(status_columns, rows), len(rows), is_new_data=True
    )
    return indicators


def _read_outcome_columns(source: JoinedTables, expr: Expr) -> dict[str, ColumnValues]:
    """Read the columns of `expr` for each episode, allowing missing values."""
    return {
        name: source.read_episode_column(name, _TIME_VARYING_HINT, allow_missing=True) for name in list_columns(expr)
    }


def _is_current_episode(episodes: Episodes, episode_landmark: np.ndarray) -> np.ndarray:
    """Return a mask of each subject's last episode that starts by its landmark."""
    has_no_started_successor = is_last_row(episodes.subject_index) | (np.roll(episodes.start, -1) > episode_landmark)
    return (episodes.start <= episode_landmark) & has_no_started_successor


def end_episodes_at_landmarks(model: Specification, episodes: Episodes, landmark: np.ndarray) -> Episodes:
    """Make each subject's current episode stop at its `landmark`, and give later episodes a length of 0.

    If the current episode ended in an event, a new episode without an event runs from there to the landmark.
    """
    has_event = np.any(list(episodes.event_indicators.values()), axis=0)
    needs_new_episode = _is_current_episode(episodes, landmark[episodes.subject_index]) & has_event
    extended = select_rows(episodes, np.repeat(np.arange(len(needs_new_episode)), 1 + needs_new_episode))
    new_rows = np.flatnonzero(needs_new_episode) + np.arange(needs_new_episode.sum()) + 1
    extended.start[new_rows] = extended.stop[new_rows]
    for name, event in model.events.items():
        if event.transition:
            rows_after_transition = new_rows[extended.event_indicators[name][new_rows] > 0]
            extended.columns[STATE_COLUMN][rows_after_transition] = model.states.index(event.transition[1])
        extended.event_indicators[name][new_rows] = 0

    episode_landmark = landmark[extended.subject_index]
    clipped_stop = np.maximum(np.minimum(extended.stop, episode_landmark), extended.start)
    is_current = _is_current_episode(extended, episode_landmark)
    return replace(extended, stop=np.where(is_current, episode_landmark, clipped_stop))


def build_follow_up(source: JoinedTables, event_name: str, episodes: Episodes) -> FollowUp:
    """Build the follow-up of one event, with an interval for every episode regardless of its state."""
    model = source.model
    event = model.events[event_name]
    subject_index = episodes.subject_index
    start = episodes.start
    if not model.has_episode_times(event):  # Subjects are also at risk of this event in the gaps between episodes.
        entry_time = np.zeros(len(source.ids))
        entry_expr = event.outcome.start
        if entry_expr is not None:
            entry_columns = {
                name: source.read_subject_column(name, _TIME_VARYING_HINT) for name in list_columns(entry_expr)
            }
            entry_time = evaluate_numeric(entry_expr, entry_columns, len(entry_time))
        previous_stop = np.where(is_first_row(subject_index), entry_time[subject_index], np.roll(episodes.stop, 1))
        is_past = start <= episodes.columns[LANDMARK_COLUMN]
        start = np.where(is_past, np.minimum(previous_stop, episodes.stop), start)
    follow_up = FollowUp(
        subject_index=subject_index,
        start=start,
        stop=episodes.stop,
        right_bound=episodes.stop,
        event=episodes.event_indicators[event_name],
        clock_origin=0 * start,
        columns={name: episodes.columns[name] for name in event.parsed_formula.covariates if name != model.time},
    )
    if event.clock == "forward":
        return follow_up
    return apply_clock_resets(follow_up, episodes.columns[STATE_COLUMN] if event.transition else None)
