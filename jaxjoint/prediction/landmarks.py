"""The data of new subjects, split at each landmark into the observed history and the future covariates."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.data.cohort import Cohort, FollowUp, is_first_row, is_last_row, select_rows, select_subject_rows
from jaxjoint.data.cohort_builder import CohortBuilder, list_limit_columns
from jaxjoint.data.columns import ColumnValues, evaluate_numeric, take_rows
from jaxjoint.data.frames import to_dataframe
from jaxjoint.data.joined_tables import JoinedTables, make_empty_visits
from jaxjoint.data.ties import tie_times
from jaxjoint.data.validation import checks
from jaxjoint.data.validation.consistency import check_covariate_codings, check_status_labels
from jaxjoint.data.validation.numeric_inputs import NumericInput
from jaxjoint.design.design import Design
from jaxjoint.design.ranges import check_input_ranges, iter_range_checked_inputs
from jaxjoint.errors import DataError, ModelError
from jaxjoint.formula.expression import Expr, Name
from jaxjoint.formula.functions import list_columns
from jaxjoint.prediction.episodes import (
    LANDMARK_COLUMN,
    STATE_COLUMN,
    build_follow_up,
    end_episodes_at_landmarks,
    read_episodes,
)
from jaxjoint.spec.model import Specification


@dataclass(frozen=True)
class LandmarkData:
    """The subjects at their landmarks, which is the input of a forecast.

    Attributes:
        cohort: the data to condition on. Its follow-up ends at each landmark without a terminal event.
        landmark: each subject's landmark time.
        state_index: each subject's state at its landmark, as an index into the model's `states`.
        future_follow_up: each event's intervals from the landmark to infinity, regardless of the subject's state.
    """

    cohort: Cohort
    landmark: np.ndarray
    state_index: np.ndarray
    future_follow_up: Mapping[str, FollowUp]

    def select_subjects(self, subject_indices: np.ndarray) -> LandmarkData:
        """Return the data of `subject_indices`, in that order."""
        return LandmarkData(
            cohort=self.cohort.select_subjects(subject_indices),
            landmark=self.landmark[subject_indices],
            state_index=self.state_index[subject_indices],
            future_follow_up={
                name: select_subject_rows(follow_up, subject_indices)
                for name, follow_up in self.future_follow_up.items()
            },
        )


@dataclass(frozen=True)
class NewSubjects:
    """The result of `read_new_subjects`. Its arrays follow the order of the subjects in `landmark_data`.

    Attributes:
        landmark_data: the subjects at their landmarks.
        out_of_range_reason: the reason why each subject is omitted, or "".
        terminal_event: the name of a terminal event that each subject's outcome shows by the landmark, or "".
        detection_limits: each subject's latest value of each column of detection limits.
    """

    landmark_data: LandmarkData
    out_of_range_reason: np.ndarray
    terminal_event: np.ndarray
    detection_limits: Mapping[str, np.ndarray]


def join_prediction_tables(model: Specification, design: Design, visits: Any, subjects: Any) -> JoinedTables:
    """Join the tables of new subjects.

    `visits` may be None or empty. The column of entry times may be absent if all subjects in the fit had the same
    entry time, which is then used.
    """
    visits = pd.DataFrame() if visits is None else to_dataframe(visits, "visits")
    subjects = None if subjects is None else to_dataframe(subjects, "subjects")
    if not len(visits):
        visits = make_empty_visits(model)
    start = model.episode_outcome.start if model.episode_outcome else None
    if isinstance(start, Name) and start.id not in visits and (subjects is None or start.id not in subjects):
        if design.state.common_entry_time is None:
            raise DataError(f"Neither table has a column {start.id!r}, and each subject's entry is needed.")
        entry_column = {start.id: design.state.common_entry_time}
        if subjects is None:
            visits = visits.assign(**entry_column)
        else:
            subjects = subjects.assign(**entry_column)
    return JoinedTables(design.with_ordinal_levels(model), visits, subjects, design.state.categorical_levels)


def read_new_subjects(
    source: JoinedTables,
    design: Design,
    landmark: float | str | np.ndarray | None,
    *,
    hold: bool | None,
    locf_covariates: Iterable[str] = (),
    out_of_range: str = "raise",
) -> NewSubjects:
    """Read the included subjects of `source`, and split their data at their landmarks.

    Args:
        source: the result of `join_prediction_tables`, which this function modifies.
        design: the design of the fit.
        landmark: as in `read_landmarks`, or the time of each subject of `source`.
        hold: whether to ignore episodes that start after the landmark, so that covariates keep their values at it.
            If None, they are ignored when the tables have a status column, because they then record what happened
            and do not describe a scenario.
        locf_covariates: covariates to carry forward in addition to `model.locf_covariates`.
        out_of_range: the policy for values far outside the range of the fit: "raise", "omit" or "allow".
    """
    model = source.model
    landmark_time = landmark if isinstance(landmark, np.ndarray) else read_landmarks(source, landmark)
    if not model.events:  # There is no entry time, so a landmark may be negative.
        source.episode_start = np.minimum(source.episode_start, landmark_time[source.episode_subject_index])
    source.tie_to_landmarks(landmark_time)
    constant_covariates = (name for name in model.locf_covariates if name not in design.state.time_varying_covariates)
    check_covariate_codings(source, constant_covariates)
    terminal_event, time_inputs = _find_terminal_events(source, landmark_time)
    time_inputs.append(NumericInput.from_times("the landmark", landmark_time, np.arange(len(source.ids))))
    if model.episode_outcome:
        time_inputs.append(
            NumericInput.from_times(model.episode_outcome.start, source.episode_start, source.episode_subject_index)
        )
    if hold is None:
        hold = any(source.has_columns(event.outcome.status) for event in model.events.values())

    _mask_future_visits(source, design, source.read_visit_column(model.time) > landmark_time[source.subject_index])
    builder = CohortBuilder(source, dict.fromkeys([*model.locf_covariates, *locf_covariates]), include_outcomes=True)
    episodes = end_episodes_at_landmarks(model, read_episodes(source, landmark_time, hold), landmark_time)
    follow_up = {name: build_follow_up(source, name, episodes) for name in model.events}
    is_future_visit = builder.time > landmark_time[source.subject_index]
    cohort = builder.build_cohort(episodes, follow_up, builder.find_measured_visits(~is_future_visit))

    # The cohort has its own order of subjects, and lacks the excluded ones.
    cohort_landmark = cohort.episodes.columns[LANDMARK_COLUMN][is_first_row(cohort.episodes.subject_index)]
    histories = dict(cohort.histories)
    for name, history in cohort.histories.items():
        if hold or name in source.visits:
            histories[name] = select_rows(history, history.time <= cohort_landmark[history.subject_index])
    landmark_data = _split_at_landmarks(model, replace(cohort, histories=histories), cohort_landmark)
    design.check_covariates(replace(landmark_data.cohort, follow_up=cohort.follow_up))

    visit_times = np.where(source.is_measured, builder.time, np.nan)
    time_inputs.insert(0, NumericInput.from_times(model.time, visit_times, source.subject_index))
    inputs = _iterate_numeric_inputs(source, landmark_data, time_inputs)
    out_of_range_reason = check_input_ranges(model, design.state.input_ranges, inputs, cohort.ids, out_of_range)
    source_index = source.ids.get_indexer(cohort.ids)
    return NewSubjects(
        landmark_data=landmark_data,
        out_of_range_reason=out_of_range_reason,
        terminal_event=terminal_event[source_index],
        detection_limits=_read_detection_limits(source, cohort, source_index),
    )


def read_landmarks(source: JoinedTables, landmark: float | str | None) -> np.ndarray:
    """Return each subject's landmark, given a time, a column, or None for the later of entry and the last visit."""
    if landmark is None:
        source.model.require_markers("landmark=None, the time of the last measurement,")
        times = source.episode_start[is_first_row(source.episode_subject_index)].copy()
        subject_index = source.subject_index[source.is_measured]
        if not source.model.events:
            times[subject_index] = -np.inf
        np.fmax.at(times, subject_index, source.read_visit_column(source.model.time)[source.is_measured])
        return times
    if isinstance(landmark, str):
        source.schema.add_expressions(numeric_exprs=[Name(landmark)])
        times = source.round_times(source.read_subject_column(landmark, "A subject has one landmark."))
        included_indices = np.flatnonzero(source.is_included)
        checks.require_finite(times[source.is_included], "The landmark", source.ids, included_indices, "subject")
        return times
    if isinstance(landmark, Real) and np.isfinite(landmark):
        return np.full(len(source.ids), float(landmark))
    raise ModelError(f"landmark must be a number, a column of subjects or None, not {landmark!r}.")


def find_last_record_times(source: JoinedTables) -> np.ndarray:
    """Return the time of each subject's last visit, or of its last recorded event if that is later."""
    times = read_landmarks(source, None)
    distant_time = np.full(len(times), 1e100)
    for event_times in _find_terminal_events(source, distant_time)[1]:
        np.fmax.at(times, event_times.subject_index, event_times.values)
    statuses = [event.outcome.status for event in source.model.events.values() if not event.is_terminal]
    if statuses and source.has_columns(*statuses):
        episodes = read_episodes(source, distant_time, hold=True)
        has_event = np.any(list(episodes.event_indicators.values()), axis=0)
        np.fmax.at(times, episodes.subject_index[has_event], episodes.stop[has_event])
    return times


def _iterate_numeric_inputs(
    source: JoinedTables, landmark_data: LandmarkData, time_inputs: Sequence[NumericInput]
) -> Iterator[NumericInput]:
    """Iterate lazily over the inputs whose ranges are checked: the times, the history and the future covariates.

    `time_inputs` index the subjects of `source`, and are converted to index those of `landmark_data`.
    """
    cohort = landmark_data.cohort
    cohort_index = cohort.ids.get_indexer(source.ids)
    cohort_time_inputs = (
        replace(
            time_input,
            values=np.where(source.is_included[time_input.subject_index], time_input.values, np.nan),
            subject_index=cohort_index[time_input.subject_index],
        )
        for time_input in time_inputs
    )
    future_cohort = replace(cohort.select_subjects(np.arange(0)), follow_up=landmark_data.future_follow_up)
    return chain(
        cohort_time_inputs,
        iter_range_checked_inputs(source.model, cohort),
        iter_range_checked_inputs(source.model, future_cohort),
    )


def _find_terminal_events(source: JoinedTables, landmark: np.ndarray) -> tuple[np.ndarray, list[NumericInput]]:
    """Return the name of each subject's terminal event by its `landmark`, or "", and the times of all terminal events.

    Outcomes are optional here, so rows without one are skipped, and a status may have labels that the fit never saw.
    """
    model = source.model
    source = copy(source)
    source.schema = copy(source.schema)
    source.schema.labels = {}
    event_names = np.full(len(source.ids), "", object)
    event_times = []
    for name, event in model.events.items():
        time_expr = event.outcome.right_bound or event.outcome.stop
        status_expr = event.outcome.status
        is_visit_time = model.time in list_columns(time_expr) and not source.has_subject_column(model.time)
        if is_visit_time or not (event.is_terminal and source.has_columns(time_expr, status_expr)):
            continue
        subject_index, columns = _read_complete_outcomes(source, time_expr, status_expr)
        row_count = len(subject_index)
        if not row_count:
            continue
        time = tie_times(evaluate_numeric(time_expr, columns, row_count), landmark[subject_index])
        is_past = time <= landmark[subject_index]
        all_status_exprs = (other_event.outcome.status for other_event in model.events.values())
        check_status_labels(all_status_exprs, take_rows(columns, is_past), source.ids, subject_index[is_past])
        has_event = checks.compute_event_indicators(status_expr, columns, row_count, is_new_data=True) > 0
        event_names[subject_index[has_event & is_past]] = name
        event_times.append(NumericInput.from_times(time_expr, time[has_event], subject_index[has_event]))
    return event_names, event_times


def _read_complete_outcomes(
    source: JoinedTables, time_expr: Expr, status_expr: Expr
) -> tuple[np.ndarray, Mapping[str, ColumnValues]]:
    """Return the subject index and the outcome columns of the included subjects' rows that have no missing outcome."""
    names = dict.fromkeys([*list_columns(time_expr), *list_columns(status_expr)])
    if all(map(source.has_subject_column, names)):
        subject_index = source.episode_subject_index
        columns = {name: source.read_covariate_history(name).values for name in names}
    else:
        subject_index = source.subject_index
        columns = {name: source.read_visit_column(name) for name in names}
    is_missing = np.any([pd.isna(values) for values in columns.values()], axis=0)
    rows = np.flatnonzero(source.is_included[subject_index] & ~is_missing)
    return subject_index[rows], take_rows(columns, rows)


def _read_detection_limits(source: JoinedTables, cohort: Cohort, source_index: np.ndarray) -> dict[str, np.ndarray]:
    """Return each subject's detection limits at its last measurement, or else from `subjects`. NaN means no limit.

    `source_index` is the index in `source` of each subject of `cohort`.
    """
    limits = {}
    for name, marker in source.model.markers.items():
        visits = cohort.markers[name]
        for column in list_limit_columns(marker):
            if source.has_subject_column(column):
                episode_values = source.read_covariate_history(column).values
                limits[column] = episode_values[is_first_row(source.episode_subject_index)][source_index]
            else:
                limits[column] = np.full(len(cohort.ids), np.nan)
            is_last_visit = is_last_row(visits.subject_index)
            limits[column][visits.subject_index[is_last_visit]] = visits.columns[column][is_last_visit]
    return limits


def _mask_future_visits(source: JoinedTables, design: Design, is_future_visit: np.ndarray) -> None:
    """Mask the markers' responses and covariates at future visits, except for the time and the constant covariates."""
    model = source.model
    hazard_covariates = {name for event in model.events.values() for name in event.parsed_formula.covariates}
    constant_covariates = {*model.locf_covariates, *hazard_covariates} - set(design.state.time_varying_covariates)
    marker_columns = {
        name
        for marker in model.markers.values()
        for name in (*marker.covariates, *list_columns(marker.parsed_formula.lhs))
    }
    source.visit_masks = dict.fromkeys(marker_columns - {model.time, *constant_covariates}, is_future_visit)


def _split_at_landmarks(model: Specification, cohort: Cohort, landmark: np.ndarray) -> LandmarkData:
    """Split each event's follow-up into the intervals at risk up to the `landmark`, and the intervals after it."""
    episodes = cohort.episodes
    state_index = episodes.columns[STATE_COLUMN]
    is_past = episodes.start <= landmark[episodes.subject_index]
    is_current = is_past & (is_last_row(episodes.subject_index) | ~np.roll(is_past, -1))
    past_follow_up, future_follow_up = {}, {}
    for name, event in model.events.items():
        follow_up = cohort.follow_up[name]
        is_at_risk = is_past
        if event.transition:
            is_at_risk = is_past & (state_index == model.states.index(event.transition[0]))
        past_follow_up[name] = follow_up.select_intervals(is_at_risk)
        if model.truncation == "marginal":
            past_follow_up[name] = past_follow_up[name].extend_to_origin(cohort.origin)
        future_follow_up[name] = extend_last_interval(follow_up.select_intervals(is_current | ~is_past), landmark)
    return LandmarkData(
        cohort=replace(cohort, follow_up=past_follow_up),
        landmark=landmark,
        state_index=state_index[is_current],
        future_follow_up=future_follow_up,
    )


def extend_last_interval(follow_up: FollowUp, start_time: np.ndarray) -> FollowUp:
    """Make each subject's intervals contiguous from its `start_time` to infinity.

    Each interval stops where the next one starts. The result has no events, and all of a subject's intervals have
    the clock origin of its first.
    """
    subject_index = follow_up.subject_index
    is_first = is_first_row(subject_index)
    start = np.where(is_first, start_time[subject_index], follow_up.start)
    stop = np.where(is_last_row(subject_index), np.inf, np.roll(start, -1))
    return replace(
        follow_up,
        start=start,
        stop=stop,
        right_bound=stop,
        event=0 * follow_up.event,
        clock_origin=follow_up.clock_origin[is_first][subject_index],
    )
