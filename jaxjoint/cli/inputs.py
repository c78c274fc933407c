"""Loading of the command's input files: the TOML model, and the visits and subjects tables."""

import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from jaxjoint.cli.console import print_error
from jaxjoint.cli.options import parse_key_value
from jaxjoint.data import adam
from jaxjoint.data.columns import normalize_label
from jaxjoint.data.dates import compute_elapsed_time, read_dates
from jaxjoint.data.identifiers import factorize_ids, match_ids
from jaxjoint.errors import DataError, ModelError, format_count, format_suggestion, format_values
from jaxjoint.formula.expression import Name
from jaxjoint.formula.functions import list_columns
from jaxjoint.io.tables.reader import read_table
from jaxjoint.model import JointModel
from jaxjoint.spec.serialization import parse_model_arguments

MAX_MODEL_BYTES = 2**20
ORIGIN_DATE_COLUMN = "(origin date)"
"""The column in which `TableOptions.read_tables` keeps the dates of --since."""
ENTRY_DATE_COLUMN = "(entry date)"
"""The column in which it keeps each subject's first start date, or that of --since if the model has no start times."""


def read_model(path: Path) -> JointModel:
    """Read a TOML file whose keys are the arguments of `JointModel`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_MODEL_BYTES + 1)
        if len(content) > MAX_MODEL_BYTES:
            raise ModelError(f"{path} is over {MAX_MODEL_BYTES:,} bytes, which is too long for a model.")
        return JointModel(**parse_model_arguments(tomllib.loads(content.decode("utf-8-sig"))))
    except OSError as error:
        raise ModelError(f"Cannot open the model {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise ModelError(f"The model {path} must be a TOML file, saved as UTF-8.") from error
    except (RecursionError, tomllib.TOMLDecodeError) as error:
        raise ModelError(
            f"The model {path} is not valid TOML: {error}. Text goes between straight double quotes, "
            "and true and false are in lower case."
        ) from error


def parse_table_path(text: str) -> tuple[Path, str | None]:
    """Split FILE or FILE#SHEET into a path and a sheet name or None. An existing path that contains # is not split."""
    filename, _, sheet = text.rpartition("#")
    if filename and Path(filename).is_file() and not Path(text).exists():
        return Path(filename), sheet
    return Path(text), None


@dataclass(frozen=True)
class TableOptions:
    """The command-line options that locate the tables and control how they are parsed and filtered."""

    visits: str | None
    subjects: str | None
    keep: Sequence[str] | None
    since: str | None
    unit: str | None
    date_format: str | None
    decimal: str | None
    separator: str | None
    encoding: str | None

    @property
    def paths(self) -> list[Path]:
        """The file paths of --visits and --subjects, omitting any that is not set."""
        return [parse_table_path(text)[0] for text in (self.visits, self.subjects) if text]

    def with_time_unit(self, model: JointModel) -> JointModel:
        """Return `model` with the `time_unit` that dates are converted to, so that a fit records it.

        The model's unit takes precedence over --unit, and the default is years. Without --since, `model` is unchanged.
        """
        if not self.since:
            return model
        return replace(model, time_unit=model.time_unit or self.unit or "years")

    def read_tables(
        self, model: JointModel, landmark: object = None, extra_columns: Iterable[str] = ()
    ) -> tuple[pd.DataFrame | None, pd.DataFrame | None]:
        """Read the tables, filter their rows by --keep, and convert their dates to times if --since is set.

        Args:
            model: the model whose columns are parsed and type-checked.
            landmark: if it is text, a further time column. With --since, it may instead be a date for all subjects,
                which becomes a time column of that name.
            extra_columns: further columns to parse and type-check.

        Returns:
            The visits and subjects tables. A table whose option is not set is None.
        """
        self._check_options(model)
        filters = self._parse_filters()
        extra_time_columns = [landmark] if isinstance(landmark, str) else []
        required_columns = {*model.columns, *extra_time_columns, *extra_columns, *filters}
        if self.since:
            required_columns.add(self.since)
        required_columns |= {adam.PARAMETER_COLUMN, adam.VALUE_COLUMN}
        separator = self.separator and self.separator.replace("\\t", "\t")
        format_options = {"decimal": self.decimal, "separator": separator, "encoding": self.encoding}
        tables = {}
        for name, path_text in {"visits": self.visits, "subjects": self.subjects}.items():
            if path_text:
                path, sheet = parse_table_path(path_text)
                tables[name] = read_table(path, id=model.id, needs=required_columns, sheet=sheet, **format_options)
        for column, values in filters.items():
            _filter_rows(tables, column, values)
        if self.since:
            is_column = any(landmark in table for table in tables.values()) if isinstance(landmark, str) else True
            if not is_column and any(map(str.isdigit, str(landmark))):
                name = _find_tables_with_column(tables, self.since, "--since")[-1]
                tables[name] = tables[name].assign(**{str(landmark): landmark})
            self._convert_dates(tables, model, self.since, extra_time_columns)
        return tables.get("visits"), tables.get("subjects")

    def read_cohort_tables(
        self, models: Sequence[JointModel], landmark: object = None, censoring: str | None = None
    ) -> tuple[pd.DataFrame | None, pd.DataFrame | None]:
        """Call `read_tables` for the columns of all `models`, and for those of the formula `censoring`."""
        from jaxjoint.evaluation.risk_sets import parse_censoring_formula

        time_units = {model.time_unit for model in models} - {None}
        if len(time_units) > 1:
            raise ModelError(f"The models count time in different units: {' and '.join(sorted(map(str, time_units)))}.")
        extra_columns = [name for model in models[1:] for name in model.columns]
        if censoring:
            extra_columns += parse_censoring_formula(censoring).covariates
        return self.read_tables(models[0], landmark, extra_columns)

    def _check_options(self, model: JointModel) -> None:
        """Check that a table is specified, and that --since and --unit are consistent with `model.time_unit`."""
        if not self.paths:
            raise DataError("Give the tables: --visits FILE, and --subjects FILE unless the visits repeat its columns.")
        if self.unit and not self.since:
            raise ModelError("--unit is for dates, and needs --since. Times that are numbers are used as they are.")
        if self.unit and model.time_unit not in (None, self.unit):
            raise ModelError(f"The model counts time in {model.time_unit}, and not in {self.unit}.")
        if self.since and not (model.time_unit or self.unit):
            raise ModelError("The fit does not record its time unit. Give that unit as --unit.")

    def _parse_filters(self) -> dict[str, list[str]]:
        """Parse each COLUMN=A,B of --keep into the values to keep, by column."""
        filters: dict[str, list[str]] = {}
        for text in self.keep or ():
            column, values = parse_key_value(text, "--keep")
            filters.setdefault(column, []).extend(value.strip() for value in values.split(","))
        return filters

    def _convert_dates(
        self, tables: dict[str, pd.DataFrame], model: JointModel, origin_column: str, extra_time_columns: Iterable[str]
    ) -> None:
        """Replace the dates in the time columns of `tables` by the time since each subject's `origin_column` date."""
        time_exprs = [model.origin_expr, *(time for event in model.events.values() for time in event.outcome.times)]
        time_columns = {model.time, *(name for expr in time_exprs for name in list_columns(expr)), *extra_time_columns}
        origin_table = _find_tables_with_column(tables, origin_column, "--since")[-1]
        for name in tables:
            if model.id not in tables[name]:
                raise DataError(f"{name} has no column {model.id!r}. {format_suggestion(model.id, tables[name])}")
        date_columns = {
            f"{column} in {name}": (name, column)
            for name, table in tables.items()
            for column in table
            if column in time_columns or (name, column) == (origin_table, origin_column)
        }
        dates = read_dates(
            {key: tables[name][column] for key, (name, column) in date_columns.items()}, self.date_format
        )
        origin_codes, origin_ids = factorize_ids(tables[origin_table][model.id], origin_table)
        origins_by_subject = pd.Series(dates[f"{origin_column} in {origin_table}"]).groupby(origin_codes)
        has_invalid_origin = origins_by_subject.nunique().to_numpy() != 1
        if has_invalid_origin.any():
            raise DataError(
                f"{origin_column!r} must be one date for each subject, and is not for the ids "
                f"{format_values(origin_ids[has_invalid_origin])}."
            )
        # The trailing NaT is the origin of any id that is absent from `origin_table`.
        origins = np.append(origins_by_subject.first().to_numpy(), np.datetime64("NaT", "D"))
        tables[origin_table] = tables[origin_table].assign(**{ORIGIN_DATE_COLUMN: origins[origin_codes]})
        start = model.episode_outcome.start if model.episode_outcome else Name(origin_column)
        for key, (name, column) in date_columns.items():
            if start == Name(column):
                entry_dates = (
                    pd.Series(dates[key]).groupby(factorize_ids(tables[name][model.id], name)[0]).transform("min")
                )
                tables[name] = tables[name].assign(**{ENTRY_DATE_COLUMN: entry_dates.to_numpy()})
        time_unit = str(model.time_unit or self.unit)
        for key, (name, column) in date_columns.items():
            codes, ids = factorize_ids(tables[name][model.id], name)
            row_origins = origins[match_ids(ids, origin_ids)[codes]]
            tables[name] = tables[name].assign(**{column: compute_elapsed_time(dates[key], row_origins, time_unit)})


def _find_tables_with_column(tables: dict[str, pd.DataFrame], column: str, option: str) -> list[str]:
    """Return the names of the tables that have `column`, or raise a DataError that names `option` if none does."""
    table_names = [name for name, table in tables.items() if column in table]
    if not table_names:
        available_columns = [name for table in tables.values() for name in table]
        suggestion = format_suggestion(column, available_columns)
        raise DataError(f"Neither table has the column {column!r}, which {option} names. {suggestion}")
    return table_names


def _filter_rows(tables: dict[str, pd.DataFrame], column: str, values: list[str]) -> None:
    """Replace each table that has `column` by its rows with one of `values`. An empty string matches missing values."""
    labels_by_table: dict[str, list[str]] = {}
    for name in _find_tables_with_column(tables, column, "--keep"):
        codes, labels = pd.factorize(tables[name][column])
        labels_by_table[name] = [str(normalize_label(label)) for label in labels.tolist()]
        # A missing value has the code -1, which selects the trailing empty string.
        is_kept = np.isin([*labels_by_table[name], ""], values)[codes]
        print_error(f"Kept {is_kept.sum():,} of {format_count(len(is_kept), 'row')} of {name}, by {column}.")
        tables[name] = tables[name][is_kept]
    all_labels = [label for table_labels in labels_by_table.values() for label in table_labels]
    for value in values:
        if value and value not in all_labels:
            raise DataError(f"No row has {column} = {value!r}, as --keep asks. {format_suggestion(value, all_labels)}")
    for name, table_labels in labels_by_table.items():
        if len(tables[name]) == 0:
            raise DataError(
                f"--keep leaves no row of {name}, whose {column} is {format_values(table_labels)}. List those too."
            )
