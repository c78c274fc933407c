"""Design columns and their summary statistics."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular

from jaxjoint.data.columns import ColumnValues, normalize_label
from jaxjoint.errors import DataError, format_values
from jaxjoint.formula import functions
from jaxjoint.formula.expression import Expr
from jaxjoint.numerics import collectives

INTERCEPT = "Intercept"
MAX_LEVEL_COUNT = 200


@dataclass(frozen=True)
class Column:
    """A design column: a product of scalar expressions that contain their fitted constants.

    The intercept has no `factors`.
    """

    label: str
    factors: tuple[Expr, ...]
    levels: tuple[tuple[str, tuple[Any, ...]], ...] = ()  # The name and fitted levels of each categorical variable.

    @property
    def expr(self) -> Expr:
        """The product of `factors`."""
        return functions.multiply_exprs(*self.factors)


def check_known_levels(columns: Sequence[Column], table: Mapping[str, ColumnValues]) -> None:
    """Raise `DataError` if `table` has a level that is new to `columns`, which would encode it as the reference."""
    for name, levels in dict.fromkeys(entry for column in columns for entry in column.levels):
        observed_levels = pd.unique(table.get(name, np.zeros(0))).tolist()
        unknown_levels = [normalize_label(level) for level in observed_levels if level not in levels]
        if unknown_levels:
            raise DataError(
                f"Column {name!r} has {format_values(unknown_levels)}, and the model has effects only for "
                f"{format_values(levels, 25)}."
            )


@dataclass(frozen=True)
class ColumnStatistics:
    """The mean and SD of each column. `coefficient_scale` is 1 over its SD conditional on the other columns."""

    mean: np.ndarray
    coefficient_scale: np.ndarray
    sd: np.ndarray


def compute_column_statistics(
    matrix: np.ndarray, columns: Sequence[Column], context: str, *, require_full_rank: bool, is_inlier: np.ndarray
) -> ColumnStatistics:
    """Compute the statistics of a design matrix over all processes.

    The columns are centred only if one of them is an intercept. Otherwise every mean is reported as 0.

    Args:
        matrix: the values of `columns`, shaped (column, row). It may be centred in place.
        columns: the design columns.
        context: the part of the model that an error message names.
        require_full_rank: whether to raise `DataError` for a constant or collinear column. If false, the
            coefficient scales of a rank-deficient matrix use the marginal SDs.
        is_inlier: a mask of the rows to use. All rows are used if these alone give a rank-deficient matrix.
    """
    if collectives.all_reduce_any(~is_inlier):
        with suppress(DataError):
            return _compute_statistics(matrix.compress(is_inlier, axis=1), columns, context, require_full_rank=True)
    return _compute_statistics(matrix, columns, context, require_full_rank=require_full_rank)


def _compute_statistics(
    matrix: np.ndarray, columns: Sequence[Column], context: str, *, require_full_rank: bool
) -> ColumnStatistics:
    labels = [column.label for column in columns]
    is_slope = np.array([bool(column.factors) for column in columns], bool)
    has_intercept = not is_slope.all()
    mean = collectives.all_reduce_mean(matrix) * is_slope * has_intercept
    matrix -= mean[:, None]
    gram = collectives.all_reduce_sum(matrix @ matrix.T) / collectives.all_reduce_sum(matrix.shape[1])
    root_mean_square = np.sqrt(np.diag(gram) + mean**2)
    sd = np.sqrt(np.diag(gram))
    is_constant = sd <= 1e-12 * root_mean_square
    sd = np.where(is_constant, np.where(root_mean_square > 0, root_mean_square, 1), sd)
    cholesky = np.linalg.cholesky(gram / np.outer(sd, sd) + 1e-13 * np.eye(len(labels)))
    inverse_cholesky = solve_triangular(cholesky, np.eye(len(labels)), lower=True) if labels else cholesky
    redundant_indices = np.flatnonzero(np.diag(cholesky) < 1e-5)
    if not len(redundant_indices):
        return ColumnStatistics(mean=mean, coefficient_scale=np.linalg.norm(inverse_cholesky, axis=0) / sd, sd=sd)
    if not require_full_rank:
        return ColumnStatistics(mean=mean, coefficient_scale=1 / sd, sd=sd)

    index = redundant_indices[0]
    null_vector = inverse_cholesky[index]
    collinear_labels = [labels[j] for j in range(index) if abs(null_vector[j] / null_vector[index]) > 1e-3]
    if is_constant[index] or not collinear_labels:
        reason = "is constant"
    else:
        reason = f"is collinear with {format_values(collinear_labels)}"
    raise DataError(f"In {context}, {labels[index]!r} {reason}, so its effect cannot be estimated. Leave it out.")
