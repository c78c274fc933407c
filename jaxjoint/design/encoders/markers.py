"""The design of a marker, and the encoding of its visits as observation chunks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxjoint.data.cohort import Measurements, concatenate_ranges
from jaxjoint.data.columns import evaluate_numeric
from jaxjoint.data.validation import checks
from jaxjoint.design.state import MarkerState
from jaxjoint.design.terms.columns import Column
from jaxjoint.design.terms.predictors import IndexAllocator, LinearPredictor
from jaxjoint.formula.functions import list_columns
from jaxjoint.kernel.longitudinal import MarkerStructure, ObservationChunks, PredictorColumns
from jaxjoint.numerics import collectives
from jaxjoint.numerics.row_batches import BATCH_SIZE, run_batches
from jaxjoint.numerics.sorting import is_run_start

_MAX_CHUNK_LENGTH = 512
_MAX_SMALL_COHORT_SIZE = 448
"""Up to this number of subjects, compilation dominates the time of a fit."""


@dataclass(frozen=True)
class MarkerDesign:
    """The design of one marker.

    Attributes:
        layout: the family and the parameter indices, as the kernel reads them.
        predictors: the linear predictors by their names in the summary, with the location first.
        initial_values: an initial value of each auxiliary parameter on its link scale, from `MarkerState`.
        initial_cutpoints: the initial cutpoints of an ordinal response.
        levels: the levels of an ordinal response.
        max_rank: the largest number of pseudo-visits that a subject with constant covariates can need.
    """

    layout: MarkerStructure
    predictors: Mapping[str, LinearPredictor]
    initial_values: Mapping[str, float]
    initial_cutpoints: tuple[float, ...]
    levels: tuple[Any, ...]
    max_rank: int

    @property
    def location_predictor(self) -> LinearPredictor:
        """The linear predictor of the marker's location."""
        return next(iter(self.predictors.values()))

    @property
    def trajectory_predictors(self) -> dict[str, LinearPredictor]:
        """The linear predictors that the marker's trajectory combines, by name."""
        return dict(list(self.predictors.items())[: self.layout.trajectory.predictor_count])

    @property
    def is_qr_compressed(self) -> bool:
        """Whether each subject's visits are Gaussian with a common SD, so that pseudo-visits can replace them."""
        _, *auxiliary_predictors = self.predictors.values()
        return self.layout.is_linear_gaussian and not any(
            column.factors
            for predictor in auxiliary_predictors
            for column in (*predictor.trajectory_columns, *predictor.offsets)
        )


def _evaluate_columns(columns: Sequence[Column], visits: Measurements, ids: pd.Index) -> Iterator[np.ndarray]:
    """Yield each of `columns` at `visits`, without copying. Raise `DataError` if a value is not finite."""
    for column in columns:
        values = evaluate_numeric(column.expr, visits.columns, len(visits.subject_index))
        yield checks.require_finite(values, column.label, ids, visits.subject_index, "visit")


def compute_design_matrix(columns: Sequence[Column], visits: Measurements, ids: pd.Index) -> np.ndarray:
    """Evaluate `columns` at `visits`, and return an array shaped (column, visit).

    Raises:
        DataError: if a value is not finite. The message identifies the subjects by their `ids`.
    """
    matrix = np.empty((len(columns), len(visits.subject_index)))
    for row, values in zip(matrix, _evaluate_columns(columns, visits, ids), strict=True):
        row[:] = values
    return matrix


def build_marker_design(name: str, state: MarkerState, allocator: IndexAllocator) -> MarkerDesign:
    """Build the design of the marker `name` from its fitted `state`, taking its indices from `allocator`."""
    model = allocator.model
    marker = model.markers[name]
    family = marker.distribution
    covariance_block = name if model.covariance == "independent" else ()
    predictors = {name: allocator.allocate_predictor(name, state.predictors[name], covariance_block)}
    constant_auxiliary_indices: list[tuple[str, int | range]] = []
    for auxiliary_name in family.auxiliary_names:
        if auxiliary_name in marker.auxiliary_formulas:
            continue
        if auxiliary_name == "cutpoints":
            cutpoint_indices = allocator.allocate_parameters(len(state.initial_cutpoints))
            constant_auxiliary_indices.append((auxiliary_name, cutpoint_indices))
        else:
            constant_auxiliary_indices.append((auxiliary_name, allocator.allocate_parameters(1).start))
    for auxiliary_name in marker.auxiliary_formulas:
        label = f"{name}.{auxiliary_name}"
        predictors[label] = allocator.allocate_predictor(label, state.predictors[label], covariance_block)
    layout = MarkerStructure(
        family=family,
        trajectory=marker.trajectory,
        predictors=tuple(predictor.layout for predictor in predictors.values()),
        modelled_auxiliary_names=tuple(marker.auxiliary_formulas),
        constant_auxiliary_indices=tuple(constant_auxiliary_indices),
    )
    time_functions = {
        tuple(factor for factor in column.factors if model.time in list_columns(factor))
        for column in predictors[name].trajectory_columns
    }
    return MarkerDesign(
        layout=layout,
        predictors=predictors,
        initial_values=state.initial_values,
        initial_cutpoints=state.initial_cutpoints,
        levels=state.levels,
        max_rank=len(time_functions) + 1,
    )


def evaluate_predictor_columns(predictor: LinearPredictor, visits: Measurements, ids: pd.Index) -> PredictorColumns:
    """Evaluate the offset and the design matrices of `predictor`, with `visits` on the last axis."""
    offset = compute_design_matrix(predictor.offsets, visits, ids).sum(axis=0) if predictor.offsets else None
    return PredictorColumns(
        offset=offset,
        fixed=compute_design_matrix(predictor.fixed_columns, visits, ids),
        random=compute_design_matrix(predictor.random_columns, visits, ids),
    )


def encode_marker(
    design: MarkerDesign, visits: Measurements, ids: pd.Index, chunk_length: int | None = None
) -> ObservationChunks:
    """Encode one marker's visits as observation chunks.

    Args:
        design: the marker's design.
        visits: its measurements, ordered by subject.
        ids: the id of each subject.
        chunk_length: a length to use regardless of the data, or None for the most compact layout. For a QR-compressed
            marker, any length selects chunks of at least `design.max_rank` pseudo-visits.
    """
    visit_counts = np.bincount(visits.subject_index, minlength=len(ids))
    if design.is_qr_compressed:
        min_length = design.max_rank if chunk_length else 0
        return _build_compressed_chunks(design, visits, ids, visit_counts, min_length)
    columns = [evaluate_predictor_columns(predictor, visits, ids) for predictor in design.predictors.values()]
    return _build_padded_chunks(design, columns, visits, visit_counts, chunk_length)


def _build_compressed_chunks(
    design: MarkerDesign, visits: Measurements, ids: pd.Index, visit_counts: np.ndarray, min_length: int
) -> ObservationChunks:
    """Return one chunk of at least `min_length` pseudo-visits per subject."""
    location, *auxiliary_predictors = design.predictors.values()
    response = visits.observed.response
    if location.offsets:
        response = response - compute_design_matrix(location.offsets, visits, ids).sum(axis=0)
    fixed_columns = list(_evaluate_columns(location.fixed_columns, visits, ids))
    random_columns = list(_evaluate_columns(location.random_columns, visits, ids))
    r_factors = _compress_visits([*random_columns, *fixed_columns, response], visit_counts, min_length)
    random, fixed, data = np.split(r_factors, [len(random_columns), len(r_factors) - 1])
    # The predictor of the SD has only intercepts, so its columns are 1 at every pseudo-visit.
    auxiliary_columns = [evaluate_predictor_columns(predictor, visits, ids) for predictor in auxiliary_predictors]
    intercept_columns = jax.tree.map(lambda matrix: np.ones((len(matrix), *r_factors.shape[1:])), auxiliary_columns)
    return ObservationChunks(
        subject_index=None,
        data=data,
        is_observed=None,
        visit_count=visit_counts.astype(float),
        columns=(PredictorColumns(offset=None, fixed=fixed, random=random), *intercept_columns),
    )


def _build_padded_chunks(
    design: MarkerDesign,
    columns: Sequence[PredictorColumns],
    visits: Measurements,
    visit_counts: np.ndarray,
    requested_length: int | None,
) -> ObservationChunks:
    """Split each subject's visits into zero-padded chunks."""
    chunk_length = requested_length or select_chunk_length(visit_counts)
    is_one_per_subject = requested_length is None and collectives.all_reduce_max(visit_counts.max()) <= chunk_length
    chunk_counts = np.maximum(-(-visit_counts // chunk_length), 1 if is_one_per_subject else 0)
    chunk_count = chunk_counts.sum()
    first_chunk_index = np.cumsum(chunk_counts) - chunk_counts
    chunk_index, index_in_chunk = np.divmod(
        concatenate_ranges(first_chunk_index * chunk_length, visit_counts), chunk_length
    )
    flat_index = index_in_chunk * chunk_count + chunk_index

    def split_into_chunks(array: np.ndarray) -> np.ndarray:
        padded = np.zeros((*array.shape[:-1], chunk_length, chunk_count), array.dtype)
        for row in np.ndindex(array.shape[:-1]):
            padded[row].ravel()[flat_index] = array[row]
        return padded

    unchunked = ObservationChunks(
        subject_index=None,
        data=np.array(design.layout.family.precompute_data(visits.observed), float),
        is_observed=np.ones(len(flat_index), bool),
        visit_count=None,
        columns=tuple(columns),
    )
    chunks = jax.tree.map(split_into_chunks, unchunked)
    if is_one_per_subject:
        return chunks
    return replace(chunks, subject_index=np.repeat(np.arange(len(visit_counts)), chunk_counts))


def select_chunk_length(visit_counts: np.ndarray) -> int:
    """Choose a power of 2 as the chunk length, given each subject's number of visits.

    A chunk costs its length plus 1. The shortest length that gives one chunk per subject is preferred if it is at most
    1.2 times the minimum cost per subject, and otherwise the cost is minimised. A small cohort has a different limit,
    which favours one chunk per subject so that refits have the same array shapes.
    """
    lengths = 2 ** np.arange(1, _MAX_CHUNK_LENGTH.bit_length())
    subject_count = collectives.all_reduce_sum(len(visit_counts))
    costs = collectives.all_reduce_sum([np.sum(-(-visit_counts // length)) * (length + 1) for length in lengths])
    single_chunk_lengths = lengths[lengths >= collectives.all_reduce_max(visit_counts.max())]
    if subject_count <= _MAX_SMALL_COHORT_SIZE:
        length_limit = max(16, 4 * collectives.all_reduce_mean(visit_counts))
    else:
        length_limit = 1.2 * costs.min() / subject_count
    if len(single_chunk_lengths) and single_chunk_lengths[0] <= length_limit:
        return int(single_chunk_lengths[0])
    return int(lengths[costs.argmin()])


def _batch_subjects(visit_counts: np.ndarray) -> list[np.ndarray]:
    """Split the subjects that have visits into batches of about `BATCH_SIZE` visits, with similar `visit_counts`."""
    subjects = np.argsort(visit_counts, kind="stable")[np.count_nonzero(visit_counts == 0) :]
    counts = visit_counts[subjects]
    if len(counts) * counts.max(initial=0) <= BATCH_SIZE:
        return [subjects] if len(subjects) else []
    is_batch_start = is_run_start(np.cumsum(counts) // BATCH_SIZE) | is_run_start(np.frexp(counts)[1])
    return np.split(subjects, np.flatnonzero(is_batch_start)[1:])


def _compress_visits(columns: Sequence[np.ndarray], visit_counts: np.ndarray, min_length: int) -> np.ndarray:
    """Replace each subject's visits by the rows of their R factor.

    An orthogonal transformation preserves every sum of squares, so the Gaussian density is unchanged, and its cost
    does not grow with the number of visits. Unlike X'X, the R factor loses no precision on uncentred data.

    Args:
        columns: the columns, with the response last. Each is shaped (visit,), and ordered by subject.
        visit_counts: the number of visits of each subject.
        min_length: the minimum number of rows in the result.

    Returns:
        The nonzero rows of each R factor, shaped (column, row, subject), and zero-padded alike in all processes.
    """
    first_rows = np.cumsum(visit_counts) - visit_counts
    row_shape = (len(columns), len(visit_counts))
    r_rows = {0: np.zeros(row_shape)}

    def compress_batch(subjects: np.ndarray) -> None:
        counts = visit_counts[subjects]
        visit_offsets = np.arange(counts.max())[:, None]
        rows = first_rows[subjects] + np.minimum(visit_offsets, counts - 1)
        padded = np.array([column[rows] for column in columns], float)
        padded *= visit_offsets < counts
        for row_index, row in enumerate(_compute_r_factors(padded)):
            if row_index not in r_rows:
                r_rows.setdefault(row_index, np.zeros(row_shape))  # Another thread may add the row first.
            r_rows[row_index][:, subjects] = row

    run_batches(compress_batch, _batch_subjects(visit_counts))
    r_factors = np.zeros((len(columns), collectives.all_reduce_max(max(len(r_rows), min_length)), len(visit_counts)))
    for row_index in range(len(r_rows)):
        r_factors[:, row_index] = r_rows.pop(row_index)
    return r_factors


def _compute_r_factors(columns: np.ndarray) -> list[np.ndarray]:
    """Compute the R factor of each subject's QR decomposition, by modified Gram-Schmidt.

    Args:
        columns: an array shaped (column, visit, subject), with the response last. It is overwritten.

    Returns:
        The nonzero rows of the R factors, zero-padded to the largest rank. Each is shaped (column, subject).
    """
    column_count, _, subject_count = columns.shape
    rank_tolerances = 1e-24 * np.einsum("cvs,cvs->cs", columns, columns)
    rank_tolerances[-1] = 0
    rows: list[np.ndarray] = [np.zeros((column_count, subject_count))]
    rank = np.zeros(subject_count, int)
    for j, column in enumerate(columns):
        squared_norm = np.einsum("vs,vs->s", column, column)
        is_independent = squared_norm > rank_tolerances[j]
        if not is_independent.any():
            continue
        unit_vector = column * (is_independent / np.sqrt(np.where(is_independent, squared_norm, 1)))
        new_row = np.zeros((column_count, subject_count))
        new_row[j] = np.sqrt(squared_norm)
        for k in range(j + 1, column_count):
            new_row[k] = np.einsum("vs,vs->s", unit_vector, columns[k])
            columns[k] -= unit_vector * new_row[k]
        if rank[is_independent].max() == len(rows):
            rows.append(np.zeros_like(new_row))
        for row_index, row in enumerate(rows):
            np.copyto(row, new_row, where=is_independent & (rank == row_index))
        rank += is_independent
    return rows
