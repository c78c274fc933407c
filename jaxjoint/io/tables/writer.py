"""Write a table of results, so that no text in it can become a spreadsheet's formula."""

from typing import Any

import pandas as pd
from pandas.api import types

from jaxjoint.atomic import PathLike, atomic_write, parse_path
from jaxjoint.errors import ModelError
from jaxjoint.io.tables.reader import import_extra

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
_FORMULA_PATTERN = r"^(\s*[-+=@\uff0b\uff0d\uff1d\uff20]|[\t\r])"
_MAX_SHEET_ROW_COUNT = 2**20 - 1


def _flatten_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with a named index as columns, and with columns of mixed types as text."""
    flat = table.reset_index(drop=not any(table.index.names))
    return flat.astype(dict.fromkeys((name for name in flat if types.infer_dtype(flat[name]).startswith("mixed")), str))


def _escape_formulas(values: Any) -> Any:
    """Prefix an apostrophe to each of `values` that a spreadsheet would evaluate as a formula."""
    if types.is_numeric_dtype(values) or types.is_datetime64_any_dtype(values):
        return values
    codes, labels = pd.factorize(values)
    labels = pd.Series(labels, dtype=object).map(str).astype(object)
    return pd.api.extensions.take(
        labels.str.replace(_FORMULA_PATTERN, r"'\1", regex=True).to_numpy(), codes, allow_fill=True
    )


def format_delimited(table: pd.DataFrame, separator: str = ",") -> str:
    """Return `table` as text delimited by `separator`, with formulas escaped."""
    flat = _flatten_table(table)
    safe = pd.DataFrame({index: _escape_formulas(column) for index, (_, column) in enumerate(flat.items())})
    return safe.to_csv(sep=separator, index=False, header=list(_escape_formulas(flat.columns)), lineterminator="\n")


def get_table_suffix(path: PathLike) -> str:
    """Return the extension of `path` in lower case. Raise if it is not in `TABLE_SUFFIXES`, or its writer is absent."""
    if (suffix := parse_path(path).suffix.lower()) not in TABLE_SUFFIXES:
        raise ModelError(f"Cannot tell what kind of table {path} is. End its name with {', '.join(TABLE_SUFFIXES)}.")
    if suffix == ".xlsx":
        import_extra("xlsxwriter")
    return suffix


def write_table(table: pd.DataFrame, path: PathLike) -> None:
    """Write CSV, TSV, Parquet or Excel, according to the path's extension. A named index becomes columns.

    In CSV and TSV, text that begins with =, +, - or @ gets an apostrophe before it.
    """
    suffix = get_table_suffix(path)
    if suffix == ".xlsx" and len(table) > _MAX_SHEET_ROW_COUNT:
        raise ModelError(
            f"A sheet holds {_MAX_SHEET_ROW_COUNT:,} rows, and this table has {len(table):,}. Write .csv or .parquet."
        )
    with atomic_write(path) as file:
        if suffix == ".parquet":
            _flatten_table(table).to_parquet(file, index=False)
        elif suffix == ".xlsx":
            flat, options = _flatten_table(table), {"strings_to_formulas": False, "strings_to_urls": False}
            long_integer_columns = [
                name for name in flat if types.is_integer_dtype(flat[name]) and flat[name].abs().max() >= 10**15
            ]
            with pd.ExcelWriter(file, engine="xlsxwriter", engine_kwargs={"options": options}) as writer:
                sheet = writer.book.add_worksheet("results")  # which would still take {=...} for an array formula
                sheet.add_write_handler(
                    str, lambda worksheet, *cell: worksheet.write_string(*cell) if cell[2] else None
                )
                flat.astype(dict.fromkeys(long_integer_columns, str)).to_excel(
                    writer, sheet_name="results", index=False
                )
        else:
            file.write(format_delimited(table, "\t" if suffix == ".tsv" else ",").encode())
