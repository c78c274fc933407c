"""Dynamic predictions of events and of markers, returned as tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.backend.batching import PredictionLayout
from jaxjoint.data.columns import take_rows
from jaxjoint.data.identifiers import argsort_ids, hash_ids
from jaxjoint.data.notes import warn_of_data_loss
from jaxjoint.data.ties import tie_times
from jaxjoint.data.validation.checks import format_ids
from jaxjoint.design.design import Design
from jaxjoint.design.response_scales import RESPONSE_SCALES, describe_response_scale
from jaxjoint.errors import DataError, ModelError, require_choice, require_integer
from jaxjoint.inference.random_effects import ParameterDraws, RandomEffectSampler
from jaxjoint.prediction.forecast import describe_undefined_fraction, list_quantities
from jaxjoint.prediction.landmarks import LandmarkData, NewSubjects, join_prediction_tables, read_new_subjects
from jaxjoint.prediction.monte_carlo import compute_risks, map_subject_blocks, summarize_draws
from jaxjoint.simulation.trajectories import (
    MARKER_QUANTITIES,
    build_visit_grid,
    compute_marker_quantity,
    score_responses,
)
from jaxjoint.spec.model import Specification

MAX_TIME_COUNT = 1_000
MAX_DRAW_TABLE_SIZE = 2**27
"""The limit on rows times draws in a table that includes its draws."""


def parse_finite_numbers(name: str, value: Any) -> np.ndarray:
    """Convert `value`, the argument called `name`, to a flat array of 1 to `MAX_TIME_COUNT` finite numbers."""
    try:
        numbers = np.asarray(value, float).ravel()
    except TypeError, ValueError:
        numbers = np.zeros(0)
    if not 0 < len(numbers) <= MAX_TIME_COUNT or not np.isfinite(numbers).all():
        raise ModelError(f"{name} must be from 1 to {MAX_TIME_COUNT:,} finite numbers, not {value!r}.")
    return numbers


def parse_choices(name: str, value: Any, choices: Iterable[str]) -> list[str]:
    """Convert `value`, which must be one or several of `choices`, to a list without duplicates.

    `name` describes the argument in the error message.
    """
    selected = list(value) if isinstance(value, list | tuple | set) else [value]
    unique_choices = list(dict.fromkeys(choices))
    if not selected:
        require_choice(name, "", unique_choices)
    for choice in selected:
        require_choice(name, choice, unique_choices)
    return list(dict.fromkeys(selected))


@dataclass(frozen=True)
class PredictionRequest:
    """The arguments that `Fit.predict_risk` and `Fit.predict_marker` have in common.

    `tables` is the pair (visits, subjects). Exactly one of `times` and `horizon` must be given.
    """

    model: Specification
    draws: ParameterDraws
    tables: tuple[Any, Any]
    landmark: Any
    times: Any
    horizon: Any
    keep_draws: bool
    seed: int
    out_of_range: str
    landmark_count: int = 1

    def map_landmarks(self, predict: Callable[[PredictionRequest], pd.DataFrame]) -> pd.DataFrame:
        """Call `predict` once for each landmark, and sort the rows by id and then in the order of the landmarks."""
        if np.ndim(self.landmark) == 0:
            return predict(replace(self, landmark=np.asarray(self.landmark).item()))
        if isinstance(self.landmark, pd.Series):
            raise ModelError("landmark is a Series. For one time per subject give its column's name; else give a list.")
        landmarks = parse_finite_numbers("landmark", self.landmark).tolist()
        tables = [predict(replace(self, landmark=time, landmark_count=len(landmarks))) for time in landmarks]
        table = pd.concat(tables, ignore_index=True)
        codes, ids = pd.factorize(table.iloc[:, 0])
        return table.take(np.argsort(np.argsort(argsort_ids(ids))[codes], kind="stable")).reset_index(drop=True)

    def read_subjects(self, quantity_count: int, **options: Any) -> tuple[NewSubjects, np.ndarray]:
        """Validate the request, and return its subjects and their prediction times, shaped (subject, time).

        Args:
            quantity_count: the number of quantities to predict, which is needed to check the size of the table.
            **options: passed to `read_new_subjects`.
        """
        require_integer("seed", self.seed, 0)
        if (self.times is None) == (self.horizon is None):
            raise ModelError("Give either times, on the model's time scale, or horizon, as lengths after the landmark.")
        if self.horizon is None:
            requested_times = parse_finite_numbers("times", self.times)
        else:
            requested_times = parse_finite_numbers("horizon", self.horizon)

        design = self.draws.design
        source = join_prediction_tables(self.model, design, *self.tables)
        subjects = read_new_subjects(source, design, self.landmark, out_of_range=self.out_of_range, **options)
        warn_of_data_loss(subjects.landmark_data.cohort.notes, stacklevel=6)
        landmark = subjects.landmark_data.landmark[:, None]
        times = tie_times(requested_times, landmark) if self.horizon is None else landmark + requested_times

        row_count = times.size * quantity_count * self.landmark_count
        max_row_count = MAX_DRAW_TABLE_SIZE // len(self.draws.values)
        if self.keep_draws and row_count > max_row_count:
            raise ModelError(
                f"With draws=True the limit is {max_row_count:,} rows, and this asks for {row_count:,}. "
                "Predict in parts."
            )
        return subjects, times

    def allocate_results(self, times: np.ndarray, quantity_count: int) -> np.ndarray:
        """Return an array of NaN shaped (subject, quantity, time, statistic), for `times` shaped (subject, time)."""
        statistic_count = 3 + len(self.draws.values) if self.keep_draws else 3
        return np.full((len(times), quantity_count, times.shape[1], statistic_count), np.nan)

    def build_table(
        self,
        landmark_data: LandmarkData,
        times: np.ndarray,
        labels: Mapping[str, Sequence[Any]],
        results: np.ndarray,
        notes: np.ndarray,
    ) -> pd.DataFrame:
        """Build the table of predictions, with a row for each subject, quantity and time, sorted by id.

        Args:
            landmark_data: the subjects at their landmarks.
            times: the prediction times, shaped (subject, time).
            labels: the columns that identify a quantity, each with one value per quantity.
            results: the statistics of `summarize_draws`, shaped (subject, quantity, time, statistic).
            notes: the note for each subject, or "".
        """
        ids = landmark_data.cohort.ids
        subject_count, quantity_count, time_count, statistic_count = results.shape
        id_order = argsort_ids(ids)
        subject_index = np.repeat(id_order, quantity_count * time_count)
        quantity_index = np.tile(np.repeat(np.arange(quantity_count), time_count), subject_count)
        time = np.repeat(times[id_order], quantity_count, axis=0).ravel()
        statistics = results[id_order].reshape(-1, statistic_count)
        max_time = self.draws.design.state.max_follow_up_time

        columns = {"landmark": landmark_data.landmark[subject_index], "time": time}
        columns |= {name: pd.Index(values).take(quantity_index) for name, values in labels.items()}
        columns |= dict(zip(("estimate", "lower", "upper"), statistics.T, strict=False))
        columns["extrapolated"] = tie_times(time, max_time) > max_time
        columns["note"] = pd.Index(notes).take(subject_index)
        if statistic_count > 3:
            columns["draws"] = list(statistics[:, 3:])
        if ids.name in columns:
            raise ModelError(f"A prediction has a column {ids.name!r} of its own, so the id cannot be called that.")
        return pd.DataFrame({ids.name: ids[subject_index], **columns})


def tabulate_measurements(model: Specification, design: Design, tables: tuple[Any, Any], landmark: Any) -> pd.DataFrame:
    """Tabulate the responses in `tables` up to `landmark`, on the scale of the means from `predict_marker`.

    Returns:
        A table with the columns "subject", "marker", "time" and "observed". Its `attrs` hold the number of
        "subjects" and the earliest "entry" time.
    """
    subjects = read_new_subjects(
        join_prediction_tables(model, design, *tables), design, landmark, hold=True, out_of_range="allow"
    )
    cohort = subjects.landmark_data.cohort
    marker_tables = []
    for name, visits in cohort.markers.items():
        columns = {
            "subject": cohort.ids[visits.subject_index],
            "marker": name,
            "time": visits.columns[model.time],
            "observed": score_responses(design.markers[name], visits.observed.response),
        }
        marker_tables.append(pd.DataFrame(columns))
    table = pd.concat(marker_tables, ignore_index=True)
    table.attrs |= {"subjects": len(cohort.ids), "entry": cohort.episodes.start.min()}
    return table


def predict_risk(request: PredictionRequest, quantity: str | Sequence[str] | None, future: str | None) -> pd.DataFrame:
    """Implement `Fit.predict_risk`, which documents the arguments and the result."""
    request.model.require_events("predict_risk()")
    require_choice("future", future, (None, "rows", "hold"))
    quantities, available_quantities = list_quantities(request.model)
    if quantity is not None:
        kinds = parse_choices("quantity for this model", quantity, (kind for kind, _ in available_quantities))
        quantities = [(kind, name) for kind, name in available_quantities if kind in kinds]
    subjects, times = request.read_subjects(len(quantities), hold=None if future is None else future == "hold")
    landmark_data = subjects.landmark_data
    notes = describe_omissions(subjects)
    is_included = notes == ""
    has_early_time = (times < landmark_data.landmark[:, None]).any(axis=1) & is_included
    if has_early_time.any():
        affected_subjects = format_ids(landmark_data.cohort.ids[has_early_time], "subject")
        raise DataError(
            f"Some times are before the landmark of {affected_subjects}. For lengths of "
            "time after each subject's own landmark, give a positive horizon=."
        )

    results = request.allocate_results(times, len(quantities))
    included_indices = np.flatnonzero(is_included)
    if len(included_indices):
        results[included_indices], undefined_fractions = compute_risks(
            model=request.model,
            draws=request.draws,
            landmark_data=landmark_data.select_subjects(included_indices),
            times=times[included_indices],
            quantities=quantities,
            seed=request.seed,
            statistics="draws" if request.keep_draws else "interval",
        )
        notes[included_indices] = list(map(describe_undefined_fraction, undefined_fractions))
    labels = {"quantity": [kind for kind, _ in quantities], "event": [name for _, name in quantities]}
    return request.build_table(landmark_data, times, labels, results, notes)


def describe_omissions(subjects: NewSubjects) -> np.ndarray:
    """Return the reason why each subject has no predicted risk, or "" if it has one."""
    notes = subjects.out_of_range_reason.copy()
    for name in set(subjects.terminal_event) - {""}:
        notes[subjects.terminal_event == name] = f"the outcome shows {name} by the landmark"
    return notes


def _list_required_covariates(model: Specification, marker_names: Sequence[str], kinds: Sequence[str]) -> list[str]:
    """List the covariates, other than time, that are needed to predict the quantities `kinds` of `marker_names`."""
    is_latent_only = set(kinds) <= {"value", "slope"}
    covariates: list[str] = []
    for name in marker_names:
        marker = model.markers[name]
        covariates += marker.parsed_formula.trajectory_covariates if is_latent_only else marker.covariates
    return [covariate for covariate in covariates if covariate != model.time]


def predict_marker(
    request: PredictionRequest,
    markers: str | Sequence[str] | None,
    quantity: str | Sequence[str],
    population: bool,
    scale: str,
) -> pd.DataFrame:
    """Implement `Fit.predict_marker`, which documents the arguments and the result."""
    request.model.require_markers("predict_marker()")
    require_choice("scale", scale, RESPONSE_SCALES)
    model, draws = request.model, request.draws
    design = draws.design
    marker_names = list(model.markers) if markers is None else parse_choices("marker", markers, model.markers)
    kinds = parse_choices("quantity", quantity, MARKER_QUANTITIES)
    quantities = [(kind, name) for name in marker_names for kind in kinds]
    covariates = _list_required_covariates(model, marker_names, kinds)
    scales, units = zip(*(describe_response_scale(model, name, kind, scale) for kind, name in quantities), strict=True)
    subjects, times = request.read_subjects(len(quantities), hold=None, locf_covariates=covariates)
    landmark_data = subjects.landmark_data
    is_in_range = subjects.out_of_range_reason == ""
    included_indices = np.flatnonzero(is_in_range)

    def summarize_block(batch_indices: np.ndarray, sampler: RandomEffectSampler, block_index: int) -> np.ndarray:
        subject_indices = included_indices[batch_indices[sampler.get_subject_indices(block_index)]]
        subject_count = len(subject_indices)
        cohort = landmark_data.cohort.select_subjects(subject_indices)
        if population:
            effect_count = design.layout.effect_count + len(design.group_effects)
            b = np.zeros((len(draws.values), effect_count, subject_count))
        else:
            b = np.asarray(sampler.draw_block_effects(draws, block_index))[..., :subject_count]
        visits = build_visit_grid(cohort, model.time, times[subject_indices])
        detection_limits = take_rows(subjects.detection_limits, subject_indices[visits.subject_index])
        visits = replace(visits, columns=detection_limits | dict(visits.columns))
        subject_seeds = hash_ids(cohort.ids, request.seed)
        values = [
            compute_marker_quantity(
                model, design, name, kind, draws.values, b, visits, cohort.ids, subject_seeds, scale
            )
            for kind, name in quantities
        ]
        stacked_values = np.array(values).reshape(len(quantities), subject_count, times.shape[1], -1)
        return summarize_draws(stacked_values.swapaxes(1, 2), request.keep_draws)

    results = request.allocate_results(times, len(quantities))
    if len(included_indices):
        results[included_indices] = map_subject_blocks(
            draws,
            landmark_data.cohort.select_subjects(included_indices),
            PredictionLayout.select_block_size(len(included_indices), results[0, ..., 0].size * len(draws.values)),
            request.seed,
            lambda batch_indices, sampler: partial(summarize_block, batch_indices, sampler),
        )
    labels = {
        "quantity": [kind for kind, _ in quantities],
        "marker": [name for _, name in quantities],
        "scale": list(scales),
        "unit": list(units),
    }
    notes = np.where(is_in_range, describe_omissions(subjects), subjects.out_of_range_reason)
    return request.build_table(landmark_data, times, labels, results, notes)
