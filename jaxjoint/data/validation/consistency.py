"""Checks for inconsistent tables: two codings of one covariate, a mistyped status label, or duplicated rows."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from jaxjoint.data.cohort import Measurements
from jaxjoint.data.columns import ColumnValues, normalize_label, to_sortable
from jaxjoint.data.joined_tables import JoinedTables
from jaxjoint.data.validation.checks import format_ids
from jaxjoint.errors import DataError
from jaxjoint.formula.expression import Const, Expr, walk_expr
from jaxjoint.formula.functions import list_columns
from jaxjoint.numerics.sorting import equals_previous

_MIN_LABEL_LENGTH = 4
_MIN_REPEAT_COUNT = 10
_ROUNDING_TOLERANCE = 0.1  # The number of SDs by which a numeric covariate may differ between the tables.


def _encode_jointly(first: pd.Series, second: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Encode two columns as floats that are equal where the values are equal, and NaN where they are missing."""
    if pd.api.types.is_numeric_dtype(first) and pd.api.types.is_numeric_dtype(second):
        return first.to_numpy(float, na_value=np.nan), second.to_numpy(float, na_value=np.nan)
    first_codes, first_levels = pd.factorize(first)
    second_codes, second_levels = pd.factorize(second)
    levels = [*first_levels.tolist(), *second_levels.tolist()]
    labels = pd.Series([str(normalize_label(level)).strip() for level in levels], dtype=object)
    keys = pd.to_numeric(labels, errors="coerce").to_numpy(float)
    if np.isnan(keys[labels != ""]).any():  # Some labels are not numbers.
        keys = -np.log(pd.factorize(labels)[0] + 2.0)
    first_keys, second_keys = np.split(np.where(labels == "", np.nan, keys), [len(first_levels)])
    # A missing value has the code -1, which selects the appended NaN.
    return np.append(first_keys, np.nan)[first_codes], np.append(second_keys, np.nan)[second_codes]


def _compute_subject_ranges(
    values: np.ndarray, subject_index: np.ndarray, subject_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each subject's minimum and maximum of the non-missing `values`, or NaN if it has none."""
    minima, maxima = np.full((2, subject_count), np.nan)
    np.fmin.at(minima, subject_index, values)
    np.fmax.at(maxima, subject_index, values)
    return minima, maxima


def check_covariate_codings(tables: JoinedTables, names: Iterable[str]) -> None:
    """Reject a column of `names` that is constant over each subject's visits, but has other values in `subjects`."""
    if tables.subjects is None:
        return
    subject_count = len(tables.ids)
    for name in names:
        if name not in tables.visits or name not in tables.subjects:
            continue
        visit_column = tables.visits[name]
        episode_column = tables.subjects[name].loc[tables.episode_row_index]
        visit_keys, episode_keys = _encode_jointly(visit_column, episode_column)
        visit_min, visit_max = _compute_subject_ranges(visit_keys, tables.subject_index, subject_count)
        episode_min, episode_max = _compute_subject_ranges(episode_keys, tables.episode_subject_index, subject_count)
        if (visit_min < visit_max).any():
            continue
        is_comparable = (episode_min == episode_max) & ~np.isnan(visit_min) & tables.is_included
        is_numeric = all(map(pd.api.types.is_numeric_dtype, (visit_column, episode_column)))
        tolerance = _ROUNDING_TOLERANCE * episode_min[is_comparable].std() if is_numeric and is_comparable.any() else 0
        is_mismatch = is_comparable & ~np.isclose(visit_min, episode_min, rtol=1e-6, atol=tolerance)
        if is_mismatch.any():
            first_subject = np.flatnonzero(is_mismatch)[0]
            visit_value = visit_column[tables.subject_index == first_subject].dropna().tolist()[0]
            episode_value = episode_column[tables.episode_subject_index == first_subject].dropna().tolist()[0]
            raise DataError(
                f"Column {name!r} differs between the two tables for {format_ids(tables.ids[is_mismatch], 'subject')}: "
                f"the first has {normalize_label(visit_value)!r} in visits and {normalize_label(episode_value)!r} in "
                "subjects. Code it one way, or keep it in one table."
            )


def _tokenize_label(label: str) -> list[str]:
    """Split `label` into words, digit sequences and the symbols -+<>=, also at camel-case boundaries."""
    return re.findall(r"[^\W\d_]+|\d+|[-+<>=]", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label))


def _is_single_edit(shorter: str, longer: str) -> bool:
    """Return whether one insertion, substitution or adjacent transposition converts `shorter` to `longer`."""
    character_pairs = zip(shorter, longer, strict=False)
    prefix_length = next((index for index, (a, b) in enumerate(character_pairs) if a != b), len(shorter))
    shorter_suffix = shorter[prefix_length:]
    longer_suffix = longer[prefix_length:]
    is_transposed = shorter_suffix[:2] == longer_suffix[:2][::-1] and shorter_suffix[2:] == longer_suffix[2:]
    return is_transposed or longer_suffix[1:] in (shorter_suffix, shorter_suffix[1:])


def is_probable_typo(label: str, expected: str) -> bool:
    """Return whether `label` equals `expected` up to case, spaces, punctuation, and one mistyped or transposed letter.

    Labels of a series, such as 'cause1' and 'cause2', or 'stage II' and 'stage III', do not count as typos.
    """
    label_tokens = _tokenize_label(label)
    expected_tokens = _tokenize_label(expected)
    shorter, longer = sorted(("".join(tokens).casefold() for tokens in (label_tokens, expected_tokens)), key=len)
    if shorter == longer:
        return True
    is_series = len(label_tokens) == len(expected_tokens) > 1 and all(
        a == b or max(len(a), len(b)) < _MIN_LABEL_LENGTH for a, b in zip(label_tokens, expected_tokens, strict=True)
    )
    if is_series or len(longer) < _MIN_LABEL_LENGTH or re.findall(r"\d+", shorter) != re.findall(r"\d+", longer):
        return False
    return _is_single_edit(shorter, longer)


def _collect_status_labels(statuses: Iterable[Expr]) -> dict[str, list[str]]:
    """Return, by column name, the string constants of the `statuses` that read that column."""
    labels_by_column: dict[str, list[str]] = {}
    for status in statuses:
        constants = [node.value for node in walk_expr(status) if isinstance(node, Const)]
        labels = [label for value in constants for label in (value if isinstance(value, tuple) else (value,))]
        for name in list_columns(status):
            labels_by_column.setdefault(name, []).extend(label for label in labels if isinstance(label, str))
    return labels_by_column


def check_status_labels(
    statuses: Iterable[Expr], columns: Mapping[str, ColumnValues], ids: pd.Index, subject_index: np.ndarray
) -> None:
    """Raise a `DataError` for a label that is in no status expression, but is a probable typo of one that is.

    Args:
        statuses: the status expression of each event.
        columns: the columns that they read, each shaped (row,).
        ids: the id of each subject.
        subject_index: the subject of each row.
    """
    for name, expected_labels in _collect_status_labels(statuses).items():
        values = columns.get(name)
        if not isinstance(values, pd.Categorical):
            continue
        for label in values.unique().dropna():
            if not isinstance(label, str) or label in expected_labels:
                continue
            expected = next((candidate for candidate in expected_labels if is_probable_typo(label, candidate)), None)
            if expected is not None:
                formatted_ids = format_ids(ids[np.unique(subject_index[np.asarray(values == label)])], "subject")
                raise DataError(
                    f"Column {name!r} has {label!r} for {formatted_ids}, which would not count as {expected!r}. "
                    f"Correct it; or, if it is another status, name it in the formula: ... & {name} != {label!r}."
                )


def check_duplicate_measurements(
    name: str, measurements: Measurements, time_name: str, ids: pd.Index, *, is_discrete: bool
) -> None:
    """Raise a `DataError` if all or a block of a marker's rows are duplicated. Replicates and a few repeats pass.

    Args:
        name: the marker's name.
        measurements: the marker's measurements.
        time_name: the name of the time column.
        ids: the id of each subject.
        is_discrete: whether the response is discrete, in which case more repeats are tolerated.
    """
    is_simultaneous = equals_previous(measurements.subject_index) & equals_previous(measurements.columns[time_name])
    if not is_simultaneous.any():
        return
    is_repeat = is_simultaneous & np.all(
        [equals_previous(to_sortable(column)) for column in measurements.columns.values()], axis=0
    )
    repeat_count = int(is_repeat.sum())
    row_count = len(measurements.subject_index)
    run_lengths = np.diff(np.flatnonzero(np.r_[True, ~is_repeat, True]))
    min_run_count = _MIN_REPEAT_COUNT if is_discrete else 2
    is_table_duplicated = np.gcd.reduce(run_lengths) > 1 and len(run_lengths) >= min_run_count
    min_fraction = 0.25 if is_discrete else 0.05
    is_block_duplicated = repeat_count >= max(_MIN_REPEAT_COUNT, min_fraction * row_count, 0.9 * is_simultaneous.sum())
    if is_table_duplicated or is_block_duplicated:
        formatted_ids = format_ids(ids[measurements.subject_index[1:][is_repeat]], f"{name!r} measurement")
        raise DataError(
            f"visits repeats the id, {time_name} and value of {formatted_ids}, of {row_count:,} in all, as if rows "
            "were pasted twice. Each would count twice: remove the duplicate rows."
        )
