"""The `visits` and `subjects` tables joined by id, so that a column can be read by visit, by episode or by subject."""

from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.data import adam, ties
from jaxjoint.data.cohort import CovariateHistory, is_first_row, make_sort_keys
from jaxjoint.data.columns import ColumnValues, evaluate_numeric, take_values
from jaxjoint.data.frames import mask_blanks, to_dataframe
from jaxjoint.data.identifiers import factorize_ids, match_ids
from jaxjoint.data.notes import Note, format_id_list
from jaxjoint.data.schema import ColumnLabels, ColumnSchema
from jaxjoint.data.validation.checks import format_ids
from jaxjoint.errors import DataError, format_count, format_suggestion
from jaxjoint.formula.expression import Expr, Name
from jaxjoint.formula.functions import list_columns
from jaxjoint.numerics import collectives
from jaxjoint.spec.model import Specification


def _build_schema(model: Specification, labels: ColumnLabels) -> ColumnSchema:
    markers = model.markers.values()
    events = model.events.values()
    formulas = model.formulas.values()
    return ColumnSchema(
        numeric_exprs=[
            Name(model.time),
            model.origin_expr,
            *(marker.parsed_formula.lhs for marker in markers if not marker.is_ordinal),
            *(option for marker in markers for option in marker.numeric_options.values()),
            *(time for event in events for time in event.outcome.times),
            *(event.outcome.status for event in events if not isinstance(event.outcome.status, Name)),
            *(offset for formula in formulas for offset in formula.offsets),
        ],
        term_exprs=[factor for formula in formulas for factor in formula.factors],
        labels=labels,
    )


def make_empty_visits(model: Specification) -> pd.DataFrame:
    """Return a `visits` table with the id and time columns of `model` and no rows."""
    return pd.DataFrame({model.id: [], model.time: []})


def _arrange_survival_tables(model: Specification, visits: Any, subjects: Any) -> tuple[pd.DataFrame, Any]:
    """Return the `visits` and `subjects` of a model with no markers.

    `visits` may be None or empty. If it is the only table and has no time column, it is the table of subjects.
    """
    no_visits = make_empty_visits(model)
    table = no_visits if visits is None else to_dataframe(visits, "visits")
    if not len(table):
        return no_visits, subjects
    if subjects is None and model.time not in table:
        return no_visits, table
    return table, subjects


def _find_measured_rows(model: Specification, visits: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows that have the response of at least one marker.

    A response column that `visits` lacks, as in a study plan, counts as measured.
    """
    is_measured = np.zeros(len(visits), bool)
    for marker in model.markers.values():
        is_complete = np.ones(len(visits), bool)
        for name in list_columns(marker.parsed_formula.lhs):
            if name in visits:
                is_complete &= mask_blanks(visits[name]).notna().to_numpy()
        is_measured |= is_complete
    return is_measured


class JoinedTables:
    """The joined tables, with a mask of the subjects that have not been excluded.

    An *episode* is one row of follow-up. Episodes are sorted by subject, and then by start time.

    Attributes:
        ids: the id of each subject.
        is_included: whether each subject is still included. Reading a column with missing values can exclude subjects.
        subject_index: the subject of each visit.
        is_measured: whether each visit has the response of at least one marker.
        episode_subject_index: the subject of each episode.
        episode_start: the start time of each episode.
        visit_masks: by column name, a mask of the visits at which markers treat that column as missing.
        notes: the notes on rows that were skipped, dropped or kept so far.
    """

    def __init__(
        self,
        model: Specification,
        visits: Any,
        subjects: Any,
        labels: ColumnLabels | None = None,
        *,
        is_format_1: bool = False,
    ) -> None:
        """Join the tables.

        Args:
            model: the specification that names the id, time and other columns.
            visits: a table with one row per visit.
            subjects: a table with one row per subject or per episode, or None if `visits` has every column.
            labels: the labels of each text column in a fit's training data. If not None, the tables are new data,
                and may have few subjects.
            is_format_1: whether to read the tables as a fit saved in format 1 did: with every row and time unchanged,
                and without consistency checks.
        """
        self.model = model
        self.schema = _build_schema(model, labels or {})
        self.is_new_data = labels is not None
        self.is_format_1 = is_format_1
        self._landmark: np.ndarray | None = None
        self.notes: list[Note] = []
        self.visit_masks: dict[str, np.ndarray] = {}
        if not model.markers:
            visits, subjects = _arrange_survival_tables(model, visits, subjects)
        self.visits = adam.add_response_columns(model, self._prepare_table(visits, "visits"))
        self.subjects = None if subjects is None else self._prepare_table(subjects, "subjects")
        if collectives.get_process_group().size > 1:
            self._require_same_columns()

        start_expr = model.episode_outcome.start if model.episode_outcome else None
        visits_are_episodes = start_expr is not None and not all(map(self.has_subject_column, list_columns(start_expr)))
        self.is_measured = _find_measured_rows(model, self.visits) | is_format_1
        if not self.is_measured.all():
            self._drop_unmeasured_rows(visits_are_episodes=visits_are_episodes)
        self._join_by_id(allow_repeated_ids=start_expr is not None and not visits_are_episodes)
        self.is_included = np.ones(len(self.ids), bool)
        self.episode_start = np.zeros(len(self.episode_subject_index))
        self._visit_episode_index: np.ndarray | None = None
        if start_expr is None:
            return
        if visits_are_episodes:
            self._group_visits_into_episodes(start_expr)
        else:
            self._sort_episodes(start_expr)

    def _drop_unmeasured_rows(self, *, visits_are_episodes: bool) -> None:
        """Drop the visits with no measurement, and note any time-varying covariate values that they have.

        All rows are kept if `visits_are_episodes`. A subject with no measurement at all also keeps its rows, if they
        are the only source of that subject or of its covariates.
        """
        model = self.model
        visits = self.visits
        id_codes, ids = pd.factorize(visits[model.id])
        for name in model.locf_covariates:
            if name not in visits:
                continue
            is_time_varying = visits[name].groupby(id_codes).transform("nunique") > 1
            dropped_count = int(np.sum(is_time_varying & visits[name].notna() & ~self.is_measured))
            if dropped_count:
                text = f"Dropped {name!r} in {format_count(dropped_count, 'row')} of visits with no measurement."
                self.notes.append(Note(text, is_data_loss=True))
        if visits_are_episodes:
            return

        responses = [name for marker in model.markers.values() for name in list_columns(marker.parsed_formula.lhs)]
        visit_only_columns = {name for name in model.columns if name in visits and not self.has_subject_column(name)}
        visits_have_subject_data = self.subjects is None or bool(visit_only_columns - {model.time, *responses})
        is_needed = ~np.isin(id_codes, id_codes[self.is_measured]) & visits_have_subject_data
        if self.subjects is not None and is_needed.any():
            subject_ids = factorize_ids(self.subjects[model.id], "subjects")[1]
            is_needed &= match_ids(ids, subject_ids)[id_codes] >= 0
        is_kept = self.is_measured | is_needed
        self.visits = visits[is_kept]
        self.is_measured = self.is_measured[is_kept]

    @property
    def is_read_by_markers(self) -> np.ndarray:
        """A mask of the visits that supply marker covariates: those measured, and all of an unmeasured subject's."""
        if self.is_measured.all():
            return self.is_measured
        measured_counts = np.bincount(self.subject_index[self.is_measured], minlength=len(self.ids))
        return self.is_measured | (measured_counts == 0)[self.subject_index]

    def round_times(self, times: np.ndarray) -> np.ndarray:
        """Remove round-off error from `times`, unless the tables are read in format 1."""
        return times if self.is_format_1 else ties.round_times(times)

    def tie_to_landmarks(self, landmark: np.ndarray) -> None:
        """Replace each visit time and episode start that is within round-off of its subject's landmark by the landmark.

        Args:
            landmark: the landmark times, shaped (subject,).
        """
        self._landmark = landmark
        self.episode_start = ties.tie_times(self.episode_start, landmark[self.episode_subject_index])

    def _require_same_columns(self) -> None:
        local_columns = [None if table is None else list(table) for table in self.tables]
        expected_columns, *columns_by_process = collectives.all_gather(local_columns)
        for columns in columns_by_process:
            if columns != expected_columns:
                raise DataError(
                    f"Each table needs the same columns in every process, unlike {expected_columns} and {columns}."
                )

    def _prepare_table(self, raw_table: Any, table_name: str) -> pd.DataFrame:
        """Convert `raw_table` to pandas, require its key columns, and remove the rows that must be skipped."""
        id_column = self.model.id
        table = to_dataframe(raw_table, table_name)
        key_columns = [id_column, self.model.time] if table_name == "visits" else [id_column]
        for column in key_columns:
            if column not in table:
                raise DataError(f"{table_name} has no column {column!r}. {format_suggestion(column, table.columns)}")
        table = table.assign(**{id_column: mask_blanks(table[id_column])})
        return self._drop_rows_without_id(table, table_name)

    def _drop_rows_without_id(self, table: pd.DataFrame, table_name: str) -> pd.DataFrame:
        """Drop the empty rows of `table`, and also its other rows with no id if the model has `missing='drop'`."""
        id_column = self.model.id
        is_id_missing = table[id_column].isna()
        if not is_id_missing.any():
            return table
        rows_without_id = table[is_id_missing]
        dropped_rows = rows_without_id.index[rows_without_id.isna().all(axis=1)]
        empty_count = len(dropped_rows)
        if empty_count:
            self.notes.append(Note(f"Skipped {format_count(empty_count, 'empty row')} of {table_name}."))
        nonempty_count = len(rows_without_id) - empty_count
        if self.model.missing == "drop" and nonempty_count > 0:
            if table_name == "subjects" and self.model.episode_outcome and table[id_column].dropna().duplicated().any():
                raise DataError(
                    f"{id_column!r} is missing in {format_count(nonempty_count, 'row')} of "
                    "subjects. Dropping them could truncate the follow-up of the remaining subjects. Fill it in."
                )
            text = f"Dropped {format_count(nonempty_count, 'row')} of {table_name} with no id."
            self.notes.append(Note(text, is_data_loss=True))
            dropped_rows = rows_without_id.index
        return table.drop(dropped_rows) if len(dropped_rows) else table

    def _join_by_id(self, *, allow_repeated_ids: bool) -> None:
        """Assign an index to each subject, and map visits and episodes to those indices.

        This also sets `_episode_positions`, each episode's position in `subjects`, or in `visits` if that is None.
        """
        visit_id_codes, visit_ids = factorize_ids(self.visits[self.model.id], "visits")
        if self.subjects is None:
            self.ids = visit_ids
            self.subject_index = visit_id_codes
            self.episode_subject_index, self._episode_positions = np.unique(visit_id_codes, return_index=True)
        else:
            self.episode_subject_index, self.ids = factorize_ids(self.subjects[self.model.id], "subjects")
            if not allow_repeated_ids:
                is_repeated = np.bincount(self.episode_subject_index) > 1
                if is_repeated.any():
                    raise DataError(
                        f"subjects has more than one row for {format_ids(self.ids[is_repeated], 'subject')}. It takes "
                        "one row per subject, unless it holds the columns of Surv(start, stop, event); the table "
                        "with one row per visit goes first."
                    )
            matched_indices = match_ids(visit_ids, self.ids)
            is_unmatched = matched_indices < 0
            if is_unmatched.any():
                raise DataError(
                    f"visits has {format_ids(visit_ids[is_unmatched], 'subject')} that subjects lacks. "
                    "Add them to subjects or remove their visits."
                )
            self.subject_index = take_values(matched_indices, visit_id_codes)
            self._episode_positions = np.arange(len(self.subjects))
        if not len(self.ids):
            raise DataError("The tables have no subjects.")

    def _sort_episodes(self, start_expr: Expr) -> None:
        """Sort the episodes, which are the rows of `subjects`, by subject and then by start time."""
        columns = {name: self._read_from_subjects(name) for name in list_columns(start_expr)}
        start = self.round_times(evaluate_numeric(start_expr, columns, len(self._episode_positions)))
        self._episode_positions = np.lexsort([start, self.episode_subject_index])
        self.episode_subject_index = self.episode_subject_index[self._episode_positions]
        self.episode_start = start[self._episode_positions]

    def _group_visits_into_episodes(self, start_expr: Expr) -> None:
        """Make one episode of the visits that have the same subject and start time.

        A subject with no visits receives one episode, whose start time is NaN.
        """
        visit_count = len(self.subject_index)
        start = evaluate_numeric(
            start_expr, {name: self.read_visit_column(name) for name in list_columns(start_expr)}, visit_count
        )
        start = self.round_times(start)
        subjects_without_visits = np.flatnonzero(np.bincount(self.subject_index, minlength=len(self.ids)) == 0)
        subject_index = np.r_[self.subject_index, subjects_without_visits]
        start = np.r_[start, np.full(len(subjects_without_visits), np.nan)]
        sort_keys = make_sort_keys(subject_index, np.where(np.isnan(start), np.inf, start))
        _, first_rows, episode_index = np.unique(sort_keys, return_index=True, return_inverse=True)
        self._visit_episode_index = episode_index[:visit_count]
        self.episode_subject_index = subject_index[first_rows]
        self.episode_start = start[first_rows]
        self._episode_positions = first_rows if self.subjects is None else self.episode_subject_index

    @property
    def episode_row_index(self) -> np.ndarray:
        """Each episode's row label in `subjects`, or in `visits` if `subjects` is None."""
        table = self.visits if self.subjects is None else self.subjects
        return table.index.to_numpy()[self._episode_positions]

    @property
    def tables(self) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """`visits` and `subjects`, restricted to the columns that the model reads."""
        names = self.model.columns
        return self.visits.filter(names), None if self.subjects is None else self.subjects.filter(names)

    def select_subject_tables(self, is_selected: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """Return the rows of `visits` and `subjects` for the subjects in the mask `is_selected`, shaped (subject,)."""
        row_labels = np.unique(self.episode_row_index[is_selected[self.episode_subject_index]])
        visits = self.visits[is_selected[self.subject_index]]
        subjects = None if self.subjects is None else self.subjects.loc[row_labels]
        return visits, subjects

    def has_columns(self, *exprs: Expr) -> bool:
        """Return whether every column of `exprs` is in at least one of the tables."""
        return all(
            self.has_subject_column(name) or name in self.visits for expr in exprs for name in list_columns(expr)
        )

    def has_subject_column(self, name: str) -> bool:
        """Return whether `subjects` exists and has the column `name`."""
        return self.subjects is not None and name in self.subjects

    def _read_from_subjects(self, name: str) -> ColumnValues:
        """Read the column `name` of `subjects`, with one value per episode."""
        assert self.subjects is not None
        return self.schema.read_column(self.subjects[name])[self._episode_positions]

    def read_covariate_history(self, name: str) -> CovariateHistory:
        """Read the column `name` of `subjects` as a step function, with one step per episode."""
        step_start = np.where(is_first_row(self.episode_subject_index), -np.inf, np.nan_to_num(self.episode_start))
        return CovariateHistory(self.episode_subject_index, step_start, self._read_from_subjects(name))

    def read_visit_column(self, name: str, *, apply_mask: bool = False) -> ColumnValues:
        """Read a column with one value per visit.

        Args:
            name: a column of `visits`, or else of `subjects`. In the second case each visit takes the value in effect
                just before its time.
            apply_mask: whether the visits in `visit_masks[name]` are read as missing.
        """
        if name in self.visits:
            return self._read_from_visits(name, apply_mask=apply_mask)
        if self.is_new_data and not len(self.visits):
            return np.zeros(0)
        if not self.has_subject_column(name):
            if name in self.model.markers:
                hint = f"For the marker's value in a hazard, write value({name})."
            else:
                subject_columns = () if self.subjects is None else self.subjects
                hint = format_suggestion(name, [*self.visits, *subject_columns])
            raise DataError(f"Neither table has a column {name!r}. {hint}")
        history = self.read_covariate_history(name)
        time = np.nan_to_num(self.read_visit_column(self.model.time), posinf=0, neginf=0)
        if not self.is_format_1:
            time = time - ties.compute_tolerance(time)
        return history.values[history.find_step_indices(self.subject_index, time, right_continuous=False)]

    def _read_from_visits(self, name: str, *, apply_mask: bool) -> ColumnValues:
        """Read the column `name` of `visits`. If it is the time column, remove its round-off error."""
        column = self.visits[name]
        is_masked = apply_mask and name in self.visit_masks
        values = self.schema.read_column(column.mask(self.visit_masks[name]) if is_masked else column)
        if name != self.model.time:
            return values
        if column.dtype in (np.float32, pd.Float32Dtype()) and not self.is_format_1:
            values = ties.round_single_precision(values)
        times = self.round_times(values)
        return times if self._landmark is None else ties.tie_times(times, self._landmark[self.subject_index])

    def read_episode_column(self, name: str, hint: str, *, allow_missing: bool = False) -> ColumnValues:
        """Read a column with one value per episode.

        Args:
            name: a column of `subjects`, or else of `visits`. In the second case it must be constant over the visits
                of each episode, or of each subject if the episodes are not read from `visits`.
            hint: the remedy that the `DataError` suggests if the column is not constant.
            allow_missing: whether to omit the report of visits that lack a value which another visit supplies.
        """
        if self.has_subject_column(name):
            return self._read_from_subjects(name)
        if not len(self.visits):
            raise DataError(f"subjects has no column {name!r}, and there are no visits to read it from.")
        visit_values = self.read_visit_column(name)
        if self._visit_episode_index is None:
            group_index = self.subject_index
            group_count = len(self.ids)
        else:
            group_index = self._visit_episode_index
            group_count = len(self.episode_subject_index)
        is_present = ~pd.isna(visit_values)
        source_rows = np.full(group_count, -1)
        source_rows[group_index[is_present]] = np.flatnonzero(is_present)
        group_values = pd.api.extensions.take(visit_values, source_rows, allow_fill=True)
        is_inconsistent = is_present & (visit_values != group_values[group_index])
        if is_inconsistent.any():
            formatted_ids = format_ids(self.ids[np.unique(self.subject_index[is_inconsistent])], "subject")
            raise DataError(f"Column {name!r} varies between the visits of {formatted_ids}. {hint}")
        if not allow_missing:
            is_filled = ~is_present & (source_rows[group_index] >= 0) & self.is_measured
            self.report_missing_values(name, self.subject_index[is_filled], "visit", is_data_loss=False)
        return group_values[self.episode_subject_index] if self._visit_episode_index is None else group_values

    def require_constant(self, name: str, values: ColumnValues, hint: str) -> None:
        """Raise a `DataError` with `hint` if `values`, shaped (episode,), vary within an included subject."""
        subject_index = self.episode_subject_index
        is_change = ~is_first_row(subject_index)[1:] & (values[1:] != values[:-1]) & self.is_included[subject_index[1:]]
        if is_change.any():
            formatted_ids = format_ids(self.ids[np.unique(subject_index[1:][is_change])], "subject")
            raise DataError(f"Column {name!r} varies between the rows of {formatted_ids}. {hint}")

    def read_subject_column(self, name: str, hint: str) -> ColumnValues:
        """Read a column with one value per subject, and pass those that lack it to `exclude_incomplete_subjects`.

        Args:
            name: a column of either table. If both have it, they must agree.
            hint: the remedy that the `DataError` suggests if the column varies within a subject.
        """
        values = self.read_episode_column(name, hint)
        self.exclude_incomplete_subjects(name, self.episode_subject_index[pd.isna(values)])
        self.require_constant(name, values, hint)
        values = values[is_first_row(self.episode_subject_index)]
        if self.has_subject_column(name) and name in self.visits:
            visit_values = np.asarray(self.read_visit_column(name), object)
            expected_values = np.asarray(values, object)[self.subject_index]
            is_mismatch = (
                pd.notna(visit_values) & (visit_values != expected_values) & self.is_included[self.subject_index]
            )
            if is_mismatch.any():
                formatted_ids = format_ids(self.ids[np.unique(self.subject_index[is_mismatch])], "subject")
                raise DataError(f"Column {name!r} differs between the two tables for {formatted_ids}. Keep it in one.")
        return values

    def report_missing_values(
        self, name: str, subject_index: np.ndarray, noun: str, *, is_data_loss: bool = True
    ) -> None:
        """Raise a `DataError` for missing values if the model has `missing='raise'`, and otherwise add a note.

        Args:
            name: the column.
            subject_index: the subject of each missing value. If it is empty, nothing is reported.
            noun: the unit that the message counts, such as "visit".
            is_data_loss: whether the caller drops the rows that lack the value.
        """
        if not len(subject_index):
            return
        if self.model.missing == "raise":
            raise DataError(
                f"Column {name!r} is missing for {format_ids(self.ids[subject_index], noun)}. "
                "Fill it in, or pass missing='drop' to JointModel to leave them out."
            )
        verb = "Dropped" if is_data_loss else "Overlooked"
        note = Note(
            text=f"{verb} {format_count(len(subject_index), noun)}",
            id_list=format_id_list(self.ids[subject_index]),
            suffix=f" with no {name!r}.",
            is_data_loss=is_data_loss,
        )
        self.notes.append(note)

    def exclude_incomplete_subjects(self, name: str, subject_index: np.ndarray) -> None:
        """Exclude the subjects in `subject_index`, which lack a value of the column `name`.

        Raises:
            DataError: if one of them is still included and the model has `missing='raise'`, or if no subject remains.
        """
        self.report_missing_values(name, np.unique(subject_index[self.is_included[subject_index]]), "subject")
        self.is_included[subject_index] = False
        if not self.is_included.any():
            raise DataError(f"No subject is left once those with no {name!r} are dropped.")
