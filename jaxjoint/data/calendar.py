"""The conversion between calendar dates and times in a model's unit, and the reading of raw subject columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from jaxjoint.data.dates import compute_elapsed_time, read_dates
from jaxjoint.data.frames import mask_blanks, to_dataframe
from jaxjoint.data.identifiers import match_ids
from jaxjoint.data.validation.checks import format_ids
from jaxjoint.errors import DataError, ModelError, format_suggestion
from jaxjoint.spec.model import DAYS_PER_UNIT, Specification

_MAX_DATE_OFFSET_DAYS = 365_000


def read_raw_column(
    model: Specification, tables: tuple[Any, Any], name: str, ids: pd.Index, *, is_required: Any = True
) -> pd.Series:
    """Return the unconverted value of a column for each of `ids`, from `subjects` if it has it and else from `visits`.

    Raises:
        DataError: if a subject has several values, or has none where the mask `is_required` is true.
    """
    frames = [
        to_dataframe(table, label)
        for table, label in zip(tables, ("visits", "subjects"), strict=True)
        if table is not None
    ]
    table = next((frame for frame in reversed(frames) if isinstance(name, str) and name in frame), None)
    if table is None:
        suggestion = format_suggestion(name, [column for frame in frames for column in frame])
        raise DataError(f"Neither table has a column {name!r}. {suggestion}")
    rows = pd.DataFrame({"id": table[model.id], "value": mask_blanks(table[name])}).dropna().drop_duplicates()
    is_repeated = rows["id"].duplicated()
    if is_repeated.any():
        repeated_ids = format_ids(pd.Index(rows["id"][is_repeated].unique()), "subject")
        raise DataError(f"Column {name!r} must have one value for each subject, and has several for {repeated_ids}.")
    values = rows["value"].reset_index(drop=True).reindex(match_ids(ids, pd.Index(rows["id"]))).reset_index(drop=True)
    is_missing = values.isna().to_numpy() & is_required
    if is_missing.any():
        raise DataError(f"Column {name!r} is missing for {format_ids(ids[is_missing], 'subject')}. Fill it in.")
    return values


@dataclass(frozen=True)
class Calendar:
    """A time axis on which 0 is `offset` after the date `origin`, in `unit`. Without an origin, dates are numbers."""

    origin: np.datetime64 | None = None
    unit: str = ""
    offset: float = 0.0

    @classmethod
    def parse_columns(
        cls, model: Specification, columns: Mapping[str, Any], date_format: str | None
    ) -> tuple[Calendar, dict[str, np.ndarray]]:
        """Convert `columns`, which are all numbers or all dates, to times. With dates, the very first is the origin."""
        series = {name: pd.Series(values if np.ndim(values) else [values]) for name, values in columns.items()}
        numeric_names = [name for name, values in series.items() if types.is_numeric_dtype(values)]
        if date_format is None and len(numeric_names) == len(series):
            calendar, times = cls(), {name: values.to_numpy(float) for name, values in series.items()}
        elif date_format is None and numeric_names:
            other_name = next(name for name in series if name not in numeric_names)
            raise DataError(
                f"{numeric_names[0]!r} is numeric and {other_name!r} is not. Give all as dates, or as numbers."
            )
        elif model.time_unit is None:
            raise ModelError(
                "Dates need the unit of the model's times. Fit it with JointModel(time_unit='years'), say."
            )
        else:
            dates = read_dates(series, date_format)
            calendar = cls(next(iter(dates.values()))[0], model.time_unit)
            times = {
                name: compute_elapsed_time(values, calendar.origin, calendar.unit) for name, values in dates.items()
            }
        for name, values in times.items():
            if not (len(values) and np.isfinite(values).all()):
                raise DataError(f"{name!r} is empty, or has a missing or infinite value.")
        return calendar, times

    def to_dates(self, times: Any) -> Any:
        """Convert `times` to dates. A time that is not finite becomes missing."""
        times = np.where(np.isfinite(times), times, np.nan) + self.offset
        if self.origin is None:
            return times
        days = np.clip(times * DAYS_PER_UNIT[self.unit], -_MAX_DATE_OFFSET_DAYS, _MAX_DATE_OFFSET_DAYS)
        resolution, steps_per_day = ("m", 24 * 60) if self.unit == "hours" else ("D", 1)
        offsets = np.round(days * steps_per_day).astype(f"timedelta64[{resolution}]")
        return (self.origin + offsets).astype("datetime64[us]")

    def format_time(self, time: float) -> str:
        """Format `time` as an ISO 8601 date, or as a number if there is no origin."""
        if self.origin is None:
            return f"{self.to_dates(time):.6g}"
        return str(np.datetime_as_string(self.to_dates(time), "m" if self.unit == "hours" else "D")).replace("T", " ")
