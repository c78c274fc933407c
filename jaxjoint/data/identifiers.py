"""Factorization, hashing and sorting of subject ids, and matching of them by value between tables."""

from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from jaxjoint.data.columns import normalize_label
from jaxjoint.errors import DataError, format_count, format_values
from jaxjoint.numerics.sorting import is_run_start


def _factorize_runs(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return `pd.factorize(column)`, hashing only the first of each run of equal integers, and none if sorted."""
    if not isinstance(column.dtype, np.dtype) or column.dtype.kind not in "iu":
        return pd.factorize(column)
    values = column.to_numpy()
    run_starts = np.flatnonzero(is_run_start(values))
    ids = pd.Index(values[run_starts])
    run_codes, ids = (np.arange(len(ids)), ids) if ids.is_monotonic_increasing else pd.factorize(ids)
    return np.repeat(run_codes, np.diff(run_starts, append=len(column))), ids


def factorize_ids(column: pd.Series, table_name: str) -> tuple[np.ndarray, pd.Index]:
    """Return each row's index among the distinct ids of `column`, and those ids in order of appearance.

    Raises:
        DataError: naming `table_name`, if an id is missing or is a float too large to represent an integer exactly.
    """
    codes, ids = _factorize_runs(column)
    missing_count = int(np.sum(codes < 0))
    if missing_count:
        missing_rows = format_values(column.index[codes < 0])
        message = (
            f"{column.name!r} is missing in {format_count(missing_count, 'row')} of {table_name} "
            f"(rows {missing_rows}). Fill it in, or pass missing='drop' to JointModel to leave them out."
        )
        if codes[0] < 0:
            message += " If the first row holds units or labels, delete it."
        raise DataError(message)
    if types.is_float_dtype(ids):
        exact_integer_limit = 2 ** (np.finfo(ids.to_numpy().dtype).nmant + 1)
        if np.any(np.abs(ids) >= exact_integer_limit):
            raise DataError(
                f"The ids in {table_name} are floating-point numbers too large to be exact, so some may have "
                f"merged. Read {column.name!r} as integers or text."
            )
    return codes, ids


def hash_ids(ids: pd.Index, salt: object = "") -> np.ndarray:
    """Return a 64-bit hash of `salt` and each of `ids`."""
    salted_ids = np.array([f"{salt} {normalize_label(subject_id)}" for subject_id in ids.tolist()], object)
    return pd.util.hash_array(salted_ids, categorize=False)


def match_ids(ids: pd.Index, reference_ids: pd.Index) -> np.ndarray:
    """Return the index in `reference_ids` of each of `ids`, or -1. A string matches the number that it represents."""
    if types.is_integer_dtype(ids) and ids.dtype == reference_ids.dtype:
        return reference_ids.get_indexer(ids)
    id_values = ids.tolist()
    reference_values = reference_ids.tolist()
    if all(isinstance(value, str) for values in (id_values, reference_values) for value in values):
        exact_matches = pd.Index(reference_values, dtype=object).get_indexer(id_values)
        # One exact match indicates that both tables format their ids in the same way.
        if not len(exact_matches) or exact_matches.max() >= 0:
            return exact_matches
    keys = pd.Index([_parse_numeric_id(value) for value in id_values], dtype=object)
    reference_keys = pd.Index([_parse_numeric_id(value) for value in reference_values], dtype=object)
    _require_unique_keys(ids, keys)
    _require_unique_keys(reference_ids, reference_keys)
    return reference_keys.get_indexer(keys)


def _parse_numeric_id(value: Any) -> Any:
    """Convert `value` to an int or a float, or return it unchanged if it does not represent a finite number."""
    try:
        number = Decimal(value) if isinstance(value, str) else value
        return int(number) if number == int(number) else float(number)
    except InvalidOperation, TypeError, ValueError, OverflowError:
        return value


def _require_unique_keys(ids: pd.Index, keys: pd.Index) -> None:
    if keys.has_duplicates:
        raise DataError(
            f"The ids {format_values(ids[keys.duplicated(keep=False)])} are one number spelt in different "
            "ways. Give the ids of both tables as text, or both as numbers."
        )


def argsort_ids(ids: pd.Index) -> np.ndarray:
    """Return the indices that sort `ids` by value, with numbers before strings."""
    values = np.asarray(ids)
    if values.dtype != object:
        return np.argsort(values)
    return np.array(sorted(range(len(values)), key=lambda index: (isinstance(values[index], str), values[index])), int)
