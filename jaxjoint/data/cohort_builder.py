"""Construction of a validated `Cohort` from the `visits` and `subjects` tables."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.data.cohort import Cohort, CovariateHistory, Episodes, FollowUp, Measurements, is_first_row, select_rows
from jaxjoint.data.columns import ColumnValues, require_compared_labels, simplify_index, take_rows, to_sortable
from jaxjoint.data.follow_up import build_visit_episodes, read_episode_columns, read_follow_up
from jaxjoint.data.identifiers import argsort_ids, hash_ids
from jaxjoint.data.joined_tables import JoinedTables
from jaxjoint.data.notes import Note, format_id_list
from jaxjoint.data.responses import read_responses
from jaxjoint.data.ties import SINGLE_TOLERANCE
from jaxjoint.data.validation import checks
from jaxjoint.data.validation.checks import format_ids
from jaxjoint.data.validation.consistency import check_covariate_codings, check_duplicate_measurements
from jaxjoint.errors import DataError, ModelError, format_count, format_suggestion
from jaxjoint.formula.functions import list_columns
from jaxjoint.numerics import collectives
from jaxjoint.numerics.row_batches import map_rows
from jaxjoint.numerics.sorting import argsort_lexicographic, equals_previous, is_run_start
from jaxjoint.spec.model import Specification
from jaxjoint.spec.submodels import Marker


def read_cohort(
    model: Specification, visits: Any, subjects: Any, *, include_outcomes: bool = True, is_format_1: bool = False
) -> Cohort:
    """Join and validate the tables, and return the cohort of this process.

    Args:
        model: the specification that determines which columns are read.
        visits: a table with one row per visit.
        subjects: a table with one row per subject or per episode, or None if `visits` has every column.
        include_outcomes: if False, the tables are a study plan, which needs no responses or event statuses.
        is_format_1: see `JoinedTables`.
    """
    tables = _select_local_subjects(JoinedTables(model, visits, subjects, is_format_1=is_format_1))
    if not is_format_1 and len(tables.visits) > len(tables.ids):
        covariates = dict.fromkeys(name for marker in model.markers.values() for name in marker.covariates)
        check_covariate_codings(tables, (name for name in covariates if name != model.time))
    episode_columns = read_episode_columns(tables, include_outcomes=include_outcomes)
    builder = CohortBuilder(tables, model.locf_covariates, include_outcomes=include_outcomes)
    if model.events:
        episodes, follow_up = read_follow_up(tables, episode_columns, include_outcomes=include_outcomes)
    else:
        episodes, follow_up = build_visit_episodes(tables, builder.time), {}
    measurement_masks = builder.find_measured_visits(np.full(len(tables.subject_index), True))
    if include_outcomes and model.markers and model.events:
        entry, end = compute_follow_up_bounds(episodes, follow_up, len(tables.ids))
        is_kept = _filter_late_visits(
            tables, builder.time, entry, end, np.any(list(measurement_masks.values()), axis=0)
        )
        measurement_masks = {name: mask & is_kept for name, mask in measurement_masks.items()}
    for name, marker in model.markers.items():
        if not collectives.all_reduce_any(measurement_masks[name]):
            raise DataError(f"No visit has a value of {marker.parsed_formula.lhs}, the response of {name!r}.")
    return builder.build_cohort(episodes, follow_up, measurement_masks)


def _select_local_subjects(tables: JoinedTables) -> JoinedTables:
    """Return the tables of this process's subjects.

    If all processes have identical tables, the subjects are partitioned round-robin in order of id. Otherwise the
    processes must already have disjoint subjects.
    """
    process_group = collectives.get_process_group()
    if process_group.size == 1:
        return tables
    table_hashes = [
        int(pd.util.hash_pandas_object(table, index=False).sum()) for table in tables.tables if table is not None
    ]
    if all(hashes == table_hashes for hashes in collectives.all_gather(table_hashes)):
        is_local = np.argsort(argsort_ids(tables.ids)) % process_group.size == process_group.rank
        local_tables = JoinedTables(
            tables.model, *tables.select_subject_tables(is_local), is_format_1=tables.is_format_1
        )
        if process_group.rank == 0:  # The notes on the full tables are reported only once.
            local_tables.notes[:0] = tables.notes
        return local_tables
    local_id_hashes = hash_ids(tables.ids)
    all_id_hashes = np.concatenate([np.array(hashes, np.uint64) for hashes in collectives.all_gather(local_id_hashes)])
    is_duplicated = np.isin(local_id_hashes, all_id_hashes[pd.Index(all_id_hashes).duplicated()])
    if is_duplicated.any():
        raise DataError(
            f"Another process too has {format_ids(tables.ids[is_duplicated], 'subject')}. Give each process subjects "
            "of its own, with all their rows and with ids that no other uses; or give all the same tables."
        )
    return tables


def compute_follow_up_bounds(
    episodes: Episodes, follow_up: Mapping[str, FollowUp], subject_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the entry time and the end of follow-up over all events, each shaped (subject_count,)."""
    entry = np.full(subject_count, np.inf)
    end = np.full(subject_count, -np.inf)
    bounds = [(intervals.subject_index, intervals.start, intervals.right_bound) for intervals in follow_up.values()]
    bounds.append((episodes.subject_index, episodes.start, episodes.stop))
    for subject_index, start, stop in bounds:
        np.minimum.at(entry, subject_index, start)
        np.maximum.at(end, subject_index, stop)
    return entry, end


def find_absorbed_subjects(model: Specification, follow_up: Mapping[str, FollowUp], subject_count: int) -> np.ndarray:
    """Return a mask, shaped (subject_count,), of the subjects whose follow-up ended in an absorbing event."""
    absorbed_by_event = [
        intervals.subject_index[intervals.event > 0]
        for name, intervals in follow_up.items()
        if model.is_absorbing_event(model.events[name])
    ]
    return np.isin(np.arange(subject_count), np.concatenate([[], *absorbed_by_event]))


class CohortBuilder:
    """The contents of the tables other than follow-up, which `build_cohort` combines with the follow-up.

    Attributes:
        visit_columns: the columns that the markers read, each shaped (visit,). The first is the time column.
        time: the time of each visit.
        visit_order: the indices of the visits that the markers read, sorted by subject and then by time.
        groups: the group of each subject, by the column of the grouping factor.
        origin: the origin of each subject.
        histories: the step function of each covariate that is carried forward.
    """

    def __init__(self, tables: JoinedTables, locf_covariates: Iterable[str], *, include_outcomes: bool) -> None:
        """Read the columns of visits and of subjects.

        Args:
            tables: the joined tables. Subjects with missing values may be excluded from them.
            locf_covariates: the covariates that are needed between visits, by last observation carried forward.
            include_outcomes: if False, the tables are a study plan, which needs no responses.
        """
        model = tables.model
        self.joined_tables = tables
        self.include_outcomes = include_outcomes
        self.visit_columns = _read_visit_columns(tables, include_outcomes=include_outcomes)
        self.time = self.visit_columns[model.time]
        visit_order = _argsort_visits(tables.subject_index, self.visit_columns)
        self.visit_order = _filter_rows(visit_order, tables.is_read_by_markers)
        has_time = simplify_index(~np.isnan(self.time))
        checks.require_finite(
            self.time[has_time], f"Column {model.time!r}", tables.ids, tables.subject_index[has_time], "visit"
        )
        self.groups = {
            column: tables.read_subject_column(column, "Give subjects in different groups different ids.")
            for column in model.group_columns
        }
        if isinstance(model.origin, str):
            self.origin = tables.round_times(tables.read_subject_column(model.origin, "A subject has one origin."))
        else:
            self.origin = np.full(len(tables.ids), float(model.origin or 0))
        self.histories = {
            name: _build_history(tables, name, self.visit_columns, self.visit_order) for name in locf_covariates
        }

    def find_measured_visits(self, is_candidate: np.ndarray) -> dict[str, np.ndarray]:
        """Return, for each marker, a mask of the visits in the mask `is_candidate` that measure it."""
        return {
            name: _find_marker_visits(self.joined_tables, name, self.visit_columns, is_candidate)
            for name in self.joined_tables.model.markers
        }

    def build_cohort(
        self, episodes: Episodes, follow_up: Mapping[str, FollowUp], measurement_masks: Mapping[str, np.ndarray]
    ) -> Cohort:
        """Assemble the cohort of the included subjects, in an order that their data determine.

        Args:
            episodes: the follow-up rows.
            follow_up: the at-risk intervals of each event.
            measurement_masks: for each marker, a mask of the visits to use.
        """
        tables = self.joined_tables
        is_included = tables.is_included
        entry, end = compute_follow_up_bounds(episodes, follow_up, len(self.origin))
        checks.check_origin(tables.model, self.origin[is_included], entry[is_included], tables.ids[is_included])
        subject_order = self._argsort_subjects(episodes, follow_up, measurement_masks, entry, end)
        markers = {
            name: _build_measurements(
                tables,
                name,
                self.visit_columns,
                simplify_index(_filter_rows(self.visit_order, mask)),
                include_outcomes=self.include_outcomes,
            )
            for name, mask in measurement_masks.items()
        }
        unsorted_cohort = Cohort(
            ids=tables.ids.rename(tables.model.id),
            origin=self.origin,
            groups=self.groups,
            episodes=episodes,
            follow_up=follow_up,
            markers=markers,
            histories=self.histories,
            notes=tuple(tables.notes),
            is_study_plan=not self.include_outcomes,
            tables=None if tables.is_new_data else tables.tables,
            logical_columns=frozenset(tables.schema.logical_columns),
        )
        return unsorted_cohort.select_subjects(subject_order[is_included[subject_order]])

    def _argsort_subjects(
        self,
        episodes: Episodes,
        follow_up: Mapping[str, FollowUp],
        measurement_masks: Mapping[str, np.ndarray],
        entry: np.ndarray,
        end: np.ndarray,
    ) -> np.ndarray:
        """Return the indices that sort subjects by row count, then by `end` and `entry`, and then by their other data.

        Subjects with similar row counts are adjacent, so that round-robin assignment balances the load of the blocks.
        """
        subject_index = self.joined_tables.subject_index
        subject_count = len(self.origin)
        row_counts = np.bincount(episodes.subject_index, minlength=subject_count)
        for mask in measurement_masks.values():
            row_counts += np.bincount(subject_index[simplify_index(mask)], minlength=subject_count)

        def iter_sort_keys() -> Iterator[np.ndarray]:
            yield from (row_counts, end, entry)
            yield from map(to_sortable, reversed(self.groups.values()))
            yield self.origin
            for intervals in reversed(list(follow_up.values())):
                for values in reversed([intervals.event, intervals.stop, *intervals.columns.values()]):
                    yield np.bincount(intervals.subject_index, to_sortable(values), subject_count)
            rows = simplify_index(self.visit_order)
            for values in reversed(self.visit_columns.values()):
                yield np.bincount(subject_index[rows], to_sortable(values)[rows], subject_count)

        return argsort_lexicographic(iter_sort_keys(), subject_count)


def _filter_rows(rows: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Return the indices in `rows` at which the mask `is_kept` is true."""
    return rows if is_kept.all() else rows[is_kept[rows]]


def list_limit_columns(marker: Marker) -> list[str]:
    """Return the names of the columns that contain the detection limits of `marker`."""
    return [limit for limit in (marker.lower, marker.upper) if isinstance(limit, str)]


def _read_visit_columns(tables: JoinedTables, *, include_outcomes: bool) -> dict[str, ColumnValues]:
    """Read the time, followed by the responses, covariates and detection limits of all markers, at each visit."""
    names = [tables.model.time]
    for name, marker in tables.model.markers.items():
        response_columns = list_columns(marker.parsed_formula.lhs)
        if include_outcomes and len(tables.visits) and not any(column in tables.visits for column in response_columns):
            hint = format_suggestion(response_columns[0], tables.visits.columns)
            raise DataError(f"visits has no column for {marker.parsed_formula.lhs}, the response of {name!r}. {hint}")
        names += [column for column in response_columns if include_outcomes or column in tables.visits]
    for marker in tables.model.markers.values():
        names += [*marker.covariates, *list_limit_columns(marker)]
    return {name: tables.read_visit_column(name, apply_mask=True) for name in dict.fromkeys(names)}


def _argsort_visits(subject_index: np.ndarray, visit_columns: Mapping[str, ColumnValues]) -> np.ndarray:
    """Return the indices that sort visits by subject and then by time, the first column. Other columns break ties."""
    sort_keys = chain([subject_index], map(to_sortable, visit_columns.values()))
    return argsort_lexicographic(sort_keys, len(subject_index))


def _build_history(
    tables: JoinedTables, name: str, visit_columns: Mapping[str, ColumnValues], visit_order: np.ndarray
) -> CovariateHistory:
    """Build the step function of the covariate `name`, with a step at each time at which its value changes.

    A subject with no value in `visits` takes the value of its first row in `subjects`.
    """
    model = tables.model
    ids = tables.ids
    is_visit_column = name in tables.visits
    subject_index, time, values = _read_covariate_rows(tables, name, visit_columns, visit_order)
    if not isinstance(values, pd.Categorical):
        checks.require_finite(values, f"Column {name!r}", ids, subject_index, "visit" if is_visit_column else "row")
    if model.check_times and is_visit_column and not tables.is_new_data:
        with collectives.raise_on_majority():
            checks.check_time_proxy(name, values, subject_index, time, model.time)

    is_first = is_first_row(subject_index)
    is_change = is_run_start(to_sortable(values))
    is_conflict = is_change & ~is_first & ~is_run_start(time)
    if is_conflict.any():
        raise DataError(
            f"Column {name!r} has two values at one time for {format_ids(ids[subject_index[is_conflict]], 'visit')}, "
            "so the value to carry forward in the hazard is ambiguous. Make them agree."
        )
    step_rows = np.flatnonzero(is_first | is_change)
    subject_index = subject_index[step_rows]
    time = np.where(is_first[step_rows], -np.inf, time[step_rows])
    values = values[step_rows]

    lacks_value = np.bincount(subject_index, minlength=len(ids)) == 0
    if collectives.all_reduce_any(lacks_value) and tables.has_subject_column(name):
        fallback = tables.read_covariate_history(name)
        fallback_rows = np.flatnonzero(
            lacks_value[fallback.subject_index] & is_first_row(fallback.subject_index) & ~pd.isna(fallback.values)
        )
        values = pd.concat([pd.Series(values), pd.Series(fallback.values[fallback_rows])]).to_numpy()
        values = values if values.dtype == float else pd.Categorical(values)
        subject_index = np.r_[subject_index, fallback.subject_index[fallback_rows]]
        time = np.r_[time, fallback.time[fallback_rows]]
        lacks_value[fallback.subject_index[fallback_rows]] = False
    tables.exclude_incomplete_subjects(name, np.flatnonzero(lacks_value))
    return select_rows(CovariateHistory(subject_index, time, values), np.argsort(subject_index, kind="stable"))


def _read_covariate_rows(
    tables: JoinedTables, name: str, visit_columns: Mapping[str, ColumnValues], visit_order: np.ndarray
) -> tuple[np.ndarray, np.ndarray, ColumnValues]:
    """Return the subject index, time and value of the rows that have the covariate `name`, preferring `visits`.

    A visit with no time is used only if its subject has no value at a visit with a time.
    """
    if name in tables.visits:
        is_present = ~pd.isna(visit_columns[name])
        time = visit_columns[tables.model.time]
        has_time = ~np.isnan(time)
        has_timed_value = np.zeros(len(tables.ids), bool)
        has_timed_value[tables.subject_index[simplify_index(is_present & has_time)]] = True
        is_used = is_present & (has_time | ~has_timed_value[tables.subject_index])
        rows = simplify_index(_filter_rows(visit_order, is_used))
        return tables.subject_index[rows], time[rows], visit_columns[name][rows]
    if not tables.has_subject_column(name):
        raise DataError(f"Neither table has a column {name!r}. Give a subject with no visits its value in subjects.")
    history = tables.read_covariate_history(name)
    tables.exclude_incomplete_subjects(name, history.subject_index[pd.isna(history.values)])
    is_used = tables.is_included[history.subject_index]
    return history.subject_index[is_used], history.time[is_used], history.values[is_used]


def _find_marker_visits(
    tables: JoinedTables, name: str, visit_columns: Mapping[str, ColumnValues], is_candidate: np.ndarray
) -> np.ndarray:
    """Return a mask of the candidate visits of included subjects that have every value that the marker `name` needs.

    A visit that has the response, but lacks the time or a covariate, is reported as missing.
    """
    marker = tables.model.markers[name]
    is_measured = tables.is_included[tables.subject_index] & is_candidate
    for column in list_columns(marker.parsed_formula.lhs):
        if column in visit_columns:
            is_measured &= ~pd.isna(visit_columns[column])
    for column in dict.fromkeys([tables.model.time, *marker.covariates]):
        is_missing = is_measured & pd.isna(visit_columns[column])
        tables.report_missing_values(column, tables.subject_index[is_missing], f"{name!r} measurement")
        is_measured &= ~is_missing
    return is_measured


def check_visit_times(
    tables: JoinedTables, time: np.ndarray, entry: np.ndarray, end: np.ndarray, is_used: np.ndarray
) -> None:
    """Raise a `DataError` if the visit times appear to have a different time scale or unit from the follow-up.

    Args:
        tables: the joined tables.
        time: the time of each visit.
        entry: the start of each subject's follow-up.
        end: the end of each subject's follow-up.
        is_used: a mask of the visits to check.
    """
    model = tables.model
    rows = simplify_index(is_used)
    subject_index = tables.subject_index[rows]
    time = time[rows]
    with collectives.raise_on_majority():
        checks.check_time_scale(time, entry, end, subject_index, model.time)
        first_event = next(iter(model.events.values()))
        checks.check_time_units(time, end, subject_index, model.time, first_event.outcome.stop)


def _filter_late_visits(
    tables: JoinedTables, time: np.ndarray, entry: np.ndarray, end: np.ndarray, is_used: np.ndarray
) -> np.ndarray:
    """Apply the model's `late_visits` option to the mask `is_used`, and return the mask of the visits to keep.

    A visit is late if its `time` exceeds its subject's `end` by more than single-precision round-off.
    """
    model = tables.model
    if model.check_times:
        check_visit_times(tables, time, entry, end, is_used)
    time_limit = end * (1 + SINGLE_TOLERANCE)
    is_late = is_used & map_rows(lambda time, subjects: time > time_limit[subjects], time, tables.subject_index)
    if is_late.any():
        late_ids = tables.ids[tables.subject_index[is_late]]
        if model.late_visits == "raise":
            raise DataError(
                f"{model.time!r} is after the end of follow-up for {format_ids(late_ids, 'visit')}. Check that both "
                "tables use one time unit, or pass late_visits='drop' or 'keep' to JointModel."
            )
        verb = "Kept" if model.late_visits == "keep" else "Dropped"
        note = Note(
            text=f"{verb} {format_count(int(is_late.sum()), 'visit')}",
            id_list=format_id_list(late_ids),
            suffix=" after the end of follow-up.",
            is_data_loss=model.late_visits == "drop",
        )
        tables.notes.append(note)
    return is_used if model.late_visits == "keep" else is_used & ~is_late


def _build_measurements(
    tables: JoinedTables,
    name: str,
    visit_columns: Mapping[str, ColumnValues],
    rows: np.ndarray | slice,
    *,
    include_outcomes: bool,
) -> Measurements:
    """Read and validate the marker `name` at the visits `rows`, which are sorted by subject and then by time."""
    model = tables.model
    marker = model.markers[name]
    lhs = marker.parsed_formula.lhs
    subject_index = tables.subject_index[rows]
    if set(list_columns(lhs)) <= {*marker.covariates, model.time}:
        raise ModelError(f"Marker {name!r} has its response, {lhs}, among its own covariates.")
    required_columns = {model.time, *marker.covariates, *list_columns(lhs), *list_limit_columns(marker)}
    columns = take_rows({key: values for key, values in visit_columns.items() if key in required_columns}, rows)
    if include_outcomes and not tables.is_new_data and not marker.is_ordinal:
        require_compared_labels(lhs, columns)
    observed, levels = read_responses(marker, columns, tables.ids, subject_index, include_outcomes=include_outcomes)
    is_repeat = (
        equals_previous(subject_index) & equals_previous(columns[model.time]) & equals_previous(observed.response)
    )
    if is_repeat.any():
        note = Note(
            text=f"Kept {format_count(int(is_repeat.sum()), f'{name!r} measurement')}",
            id_list=format_id_list(tables.ids[subject_index[1:][is_repeat]]),
            suffix=" with the same time and value as another: are rows repeated?",
        )
        tables.notes.append(note)
    measurements = Measurements(
        subject_index=subject_index,
        row_index=tables.visits.index.to_numpy()[rows],
        observed=observed,
        levels=levels,
        columns=columns,
    )
    if include_outcomes and not tables.is_format_1:
        check_duplicate_measurements(
            name, measurements, model.time, tables.ids, is_discrete=marker.distribution.base_measure != "amounts"
        )
    return measurements
