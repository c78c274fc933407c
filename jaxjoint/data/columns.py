"""Operations on typed columns: evaluation of expressions, selection of rows, and normalization of labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.errors import DataError, format_values
from jaxjoint.formula.expression import Call, Const, Expr, Name, walk_expr
from jaxjoint.formula.functions import evaluate_expr
from jaxjoint.numerics import collectives
from jaxjoint.numerics.row_batches import map_rows

ColumnValues = Any
"""A typed column: a float array with NaN for missing values, or a pandas Categorical."""


EQUALITY_OPERATORS = ("==", "!=", "%in%")


def evaluate_numeric(expr: Expr, columns: Mapping[Any, ColumnValues], shape: int | tuple[int, ...]) -> np.ndarray:
    """Evaluate `expr` as floats, broadcast to `shape`. The caller must check for non-finite results.

    The keys of `columns` are column names or expressions.
    """
    variables = {Name(key) if isinstance(key, str) else key: values for key, values in columns.items()}
    try:
        with np.errstate(all="ignore"):
            return np.broadcast_to(np.asarray(evaluate_expr(expr, variables), float), shape)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise DataError(f"{expr} must be a number here, but its columns hold non-numeric values: {error}") from error


def require_compared_labels(expr: Expr, columns: Mapping[str, ColumnValues], *, include_numeric: bool = False) -> None:
    """Raise a `DataError` if `expr` compares a column with a label that no row has in any process.

    Args:
        expr: the expression whose equality comparisons are checked.
        columns: the values of its columns.
        include_numeric: whether to check comparisons with numbers too, unless the number and all of the column's
            values are 0 or 1.
    """
    for node in walk_expr(expr):
        match node:
            case Call(operator, (Name(name), Const(constant)) | (Const(constant), Name(name))) if (
                operator in EQUALITY_OPERATORS
            ):
                values = columns.get(name, np.zeros(0))
                distinct_values = sorted(pd.Series(values).dropna().unique().tolist(), key=str)
                labels = constant if isinstance(constant, tuple) else (constant,)
                for label in labels:
                    is_text = isinstance(label, str) or isinstance(values, pd.Categorical)
                    is_required = is_text or (
                        include_numeric and collectives.all_reduce_any(not {label, *distinct_values} <= {0, 1})
                    )
                    if is_required and not collectives.all_reduce_any(label in distinct_values):
                        raise DataError(
                            f"No row has {name} == {label!r}, as {node} asks. "
                            f"The values of {name!r} are {format_values(map(normalize_label, distinct_values), 25)}."
                        )


def simplify_index(rows: np.ndarray) -> np.ndarray | slice:
    """Return a slice, which indexes without copying, if the mask or indices `rows` select all of the first rows."""
    selects_prefix = rows.all() if rows.dtype == bool else (rows[1:] > rows[:-1]).all() and (rows < len(rows)).all()
    return slice(len(rows)) if selects_prefix else rows


def take_values(values: ColumnValues, rows: np.ndarray | slice) -> ColumnValues:
    """Return `values[rows]`. Arrays are gathered in threads, and a broadcast constant remains one."""
    if not isinstance(values, np.ndarray) or isinstance(rows, slice) or rows.dtype == bool:
        return values[rows]
    if values.strides == (0,) and len(values) > 1:
        return np.broadcast_to(values[0], rows.shape)
    return map_rows(values.__getitem__, rows)


def take_rows(columns: Mapping[str, ColumnValues], rows: np.ndarray | slice) -> dict[str, ColumnValues]:
    """Index each of `columns` by `rows`, a mask, an array of indices or a slice."""
    return {name: take_values(values, rows) for name, values in columns.items()}


def to_sortable(values: ColumnValues) -> np.ndarray:
    """Convert a column to finite floats that are equal wherever its values are equal. The result may be `values`."""
    if isinstance(values, pd.Categorical):
        return values.codes.astype(float)
    return values if np.isfinite(values).all() else np.nan_to_num(values)


def to_label(value: Any) -> Any:
    """Convert a level to a Python scalar. Any other object, such as an interval from `pd.cut`, becomes a string."""
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, np.generic):
        return value.item()
    return str(value)


def normalize_label(value: Any) -> Any:
    """Convert an integer-valued float such as 2.0 to an int, and return any other `value` unchanged."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
