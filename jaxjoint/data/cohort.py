"""The data that a model reads from the input tables, as arrays whose rows are sorted by subject and then by time."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.data.columns import ColumnValues, take_rows, take_values
from jaxjoint.data.notes import Note
from jaxjoint.kernel.families import Observations
from jaxjoint.numerics import collectives
from jaxjoint.numerics.row_batches import map_rows, split_rows
from jaxjoint.numerics.sorting import is_run_start


def concatenate_ranges(starts: np.ndarray | int, counts: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, start + count)` over `starts` and `counts`."""
    indices = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    for batch in split_rows(len(indices)):  # One array of all the offsets would double the memory.
        indices[batch] += np.arange(*batch.indices(len(indices)))
    return indices


def index_within_groups(counts: np.ndarray) -> np.ndarray:
    """Return each member's index within its group, for consecutive groups of sizes `counts`.

    For example, the counts [2, 3] give [0, 1, 0, 1, 2].
    """
    return concatenate_ranges(0, counts)


def select_rows[Rows](table: Rows, rows: np.ndarray, **replacements: np.ndarray) -> Rows:
    """Index every array of the dataclass `table` by `rows`, recursively.

    Tuple fields are left unchanged, and the fields in `replacements` take those values.
    """

    def select_field(value: Any) -> Any:
        if isinstance(value, Mapping):
            return take_rows(value, rows)
        if isinstance(value, tuple):
            return value
        if is_dataclass(value):
            return select_rows(value, rows)
        return take_values(value, rows)

    fields = {name: select_field(value) for name, value in vars(table).items() if name not in replacements}
    return type(table)(**fields, **replacements)


def select_subject_rows(table: Any, subjects: np.ndarray) -> Any:
    """Select the rows of `subjects`, and renumber each subject by its position in `subjects`.

    Args:
        table: a dataclass of arrays whose rows are sorted by its field `subject_index`.
        subjects: subject indices in any order, which may repeat.
    """
    if 32 * len(subjects) < len(table.subject_index):
        start_rows = np.searchsorted(table.subject_index, subjects, "left")
        row_counts = np.searchsorted(table.subject_index, subjects, "right") - start_rows
    else:  # For this many subjects, counting all rows is faster than binary search.
        offsets = np.r_[0, np.cumsum(np.bincount(table.subject_index, minlength=subjects.max(initial=0) + 1))]
        start_rows = offsets[subjects]
        row_counts = offsets[subjects + 1] - start_rows
    rows = concatenate_ranges(start_rows, row_counts)
    return select_rows(table, rows, subject_index=np.repeat(np.arange(len(subjects)), row_counts))


@dataclass(frozen=True)
class Measurements:
    """The visits at which one marker was measured."""

    subject_index: np.ndarray
    row_index: np.ndarray  # The row in the input table `visits`.
    observed: Observations
    levels: tuple[Any, ...]  # The labels that an ordinal response indexes.
    columns: Mapping[str, ColumnValues]  # These include the time column.


def make_sort_keys(subject_index: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Encode (subject, time) pairs as complex numbers, which NumPy sorts by real part and then by imaginary part."""
    keys = np.empty(len(subject_index), complex)
    keys.real = subject_index
    keys.imag = time
    return keys


def is_first_row(subject_index: np.ndarray) -> np.ndarray:
    """Return a mask of each subject's first row, for rows that are sorted by `subject_index`."""
    return is_run_start(subject_index)


def is_last_row(subject_index: np.ndarray) -> np.ndarray:
    """Return a mask of each subject's last row, for rows that are sorted by `subject_index`."""
    return np.roll(is_run_start(subject_index), -1)


@dataclass(frozen=True)
class CovariateHistory:
    """A marker covariate as a step function of time. Each subject's first step starts at minus infinity."""

    subject_index: np.ndarray
    time: np.ndarray
    values: ColumnValues

    @property
    def is_time_varying(self) -> bool:
        """Whether any subject has more than one step."""
        return bool(np.isfinite(self.time).any())

    def find_step_indices(
        self, subject_index: np.ndarray, time: np.ndarray, *, right_continuous: bool = True
    ) -> np.ndarray:
        """Return the index of the step in effect for each pair of `subject_index` and `time`.

        At the start time of a step, this is that step if `right_continuous`, and otherwise the previous one.
        """
        if not self.is_time_varying:
            return subject_index
        side: Any = "right" if right_continuous else "left"
        step_keys = make_sort_keys(self.subject_index, self.time)
        return np.searchsorted(step_keys, make_sort_keys(subject_index, time), side) - 1

    def get_values_at(self, subject_index: np.ndarray, time: np.ndarray) -> ColumnValues:
        """Evaluate the right-continuous step function at each pair of `subject_index` and `time`."""
        return self.values[self.find_step_indices(subject_index, time)]


@dataclass(frozen=True)
class FollowUp:
    """The intervals (start, stop] on which subjects are at risk of one event."""

    subject_index: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    right_bound: np.ndarray  # Equal to `stop`, unless some event is interval-censored between the two.
    event: np.ndarray  # 1 if this event ends the interval, and otherwise 0.
    clock_origin: np.ndarray  # The time from which the baseline hazard's clock runs.
    columns: Mapping[str, ColumnValues]

    def select_intervals(self, rows: np.ndarray) -> FollowUp:
        """Select intervals by `rows`, a mask or an array of indices."""
        return select_rows(self, rows)

    def extend_to_origin(self, origin: np.ndarray) -> FollowUp:
        """Return a copy in which each subject's first interval starts at its `origin`, shaped (subject,)."""
        return replace(self, start=np.where(is_first_row(self.subject_index), origin[self.subject_index], self.start))

    def build_pre_entry_intervals(self, origin: np.ndarray) -> FollowUp:
        """Return an event-free interval from each subject's `origin` to its entry, with its covariates at entry."""
        first_intervals = self.select_intervals(is_first_row(self.subject_index))
        return replace(
            first_intervals,
            start=origin[first_intervals.subject_index],
            stop=first_intervals.start,
            right_bound=first_intervals.start,
            event=0 * first_intervals.event,
        )

    @property
    def midpoint_time(self) -> np.ndarray:
        """`stop`, or the midpoint of a censoring interval as an approximation of its event time."""
        return (self.stop + self.right_bound) / 2


@dataclass(frozen=True)
class Episodes:
    """The follow-up rows of the input: one per subject, unless an event has a start and a stop time."""

    subject_index: np.ndarray
    row_index: np.ndarray  # The row in `subjects`, or else the row of the episode's first visit.
    start: np.ndarray
    stop: np.ndarray
    event_indicators: Mapping[str, np.ndarray]
    columns: Mapping[str, ColumnValues]


def _combine_hashes(hashes: np.ndarray, *columns: ColumnValues) -> np.ndarray:
    """Combine each row's 64-bit hash with its values in `columns`."""
    for values in columns:
        if not isinstance(values, pd.Categorical):
            values = np.where(np.isnan(values), np.nan, values + 0.0)  # Give NaN and zero one bit pattern each.
        hashes = pd.util.hash_array(hashes + pd.util.hash_array(values))
    return hashes


@dataclass(frozen=True)
class Cohort:
    """A validated cohort, whose subject order depends on neither the input's row order nor its id labels."""

    ids: pd.Index
    origin: np.ndarray
    groups: Mapping[str, ColumnValues]  # Each subject's group, by the column of the grouping factor.
    episodes: Episodes
    follow_up: Mapping[str, FollowUp]
    markers: Mapping[str, Measurements]
    histories: Mapping[str, CovariateHistory]  # For the covariates of the markers that enter a hazard.
    notes: tuple[Note, ...]  # Notes on the input, such as the rows that were dropped.
    is_study_plan: bool  # A study plan has no responses or events.
    tables: tuple[pd.DataFrame, pd.DataFrame | None] | None  # The input columns that a fit read, before conversion.
    logical_columns: frozenset[str] = frozenset()  # The columns that were boolean in the input.
    parent: Cohort | None = None  # The full cohort, if this is a training set in cross-validation.

    @property
    def level_source(self) -> Cohort:
        """The cohort whose factor levels and strata a design must cover."""
        return self.parent or self

    def select_subjects(self, subjects: np.ndarray, *, include_rows: bool = True) -> Cohort:
        """Return the cohort that consists of `subjects`, in that order.

        Args:
            subjects: subject indices, which may repeat.
            include_rows: if False, the result has no measurements, episodes or follow-up intervals.
        """
        subjects_with_rows = subjects if include_rows else subjects[:0]
        return replace(
            self,
            ids=self.ids[subjects],
            origin=self.origin[subjects],
            groups=take_rows(self.groups, subjects),
            episodes=select_subject_rows(self.episodes, subjects_with_rows),
            follow_up={name: select_subject_rows(table, subjects_with_rows) for name, table in self.follow_up.items()},
            markers={name: select_subject_rows(table, subjects_with_rows) for name, table in self.markers.items()},
            histories={name: select_subject_rows(history, subjects) for name, history in self.histories.items()},
        )

    def get_locf_covariates(
        self, lagged_covariates: Mapping[str, tuple[str, float]], subject_index: np.ndarray, time: np.ndarray
    ) -> dict[str, ColumnValues]:
        """Look up marker covariates by last observation carried forward.

        Args:
            lagged_covariates: the (covariate, lag) of each name in the result. A lagged time is clipped at the origin.
            subject_index: the subject of each lookup.
            time: the time of each lookup.
        """
        return {
            name: self.histories[covariate].get_values_at(
                subject_index, np.maximum(time - lag, self.origin[subject_index]) if lag else time
            )
            for name, (covariate, lag) in lagged_covariates.items()
        }

    @cached_property
    def subject_hashes(self) -> np.ndarray:
        """A 64-bit hash for each subject, which depends on the subject's data and not on its id."""
        hashes = map_rows(_combine_hashes, np.zeros(len(self.ids), np.uint64), self.origin, *self.groups.values())
        tables: list[tuple[np.ndarray, Any]] = [(self.episodes.subject_index, self.episodes.columns.values())]
        tables += [(visits.subject_index, visits.columns.values()) for visits in self.markers.values()]
        tables += [(history.subject_index, [history.time, history.values]) for history in self.histories.values()]
        for salt, (subject_index, columns) in enumerate(tables, start=1):
            salts = np.broadcast_to(np.uint64(salt), len(subject_index))
            np.add.at(hashes, subject_index, map_rows(_combine_hashes, salts, *columns))
        return pd.util.hash_array(hashes)

    @property
    def requires_full_rank(self) -> bool:
        """Whether collinear design columns are an error.

        They are not in a study plan, nor where they can occur by chance: in a training set, or with few subjects.
        """
        return not self.is_study_plan and self.parent is None and bool(collectives.all_reduce_sum(len(self.ids)) >= 5)
