"""Risks from fits or tables, paired with the outcomes of a common risk set for each landmark and horizon."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.data.frames import to_dataframe
from jaxjoint.data.identifiers import factorize_ids, match_ids
from jaxjoint.data.schema import ColumnSchema
from jaxjoint.data.validation.checks import format_ids
from jaxjoint.errors import DataError, ModelError, format_count, format_suggestion
from jaxjoint.evaluation.censoring import CENSORED, LandmarkOutcomes
from jaxjoint.evaluation.risk_sets import BRIER_STEP_COUNT, RiskSets, list_scorable_events
from jaxjoint.formula.expression import Name
from jaxjoint.inference.random_effects import ParameterDraws
from jaxjoint.prediction import dynamic
from jaxjoint.prediction.landmarks import LandmarkData, join_prediction_tables, read_new_subjects
from jaxjoint.prediction.monte_carlo import compute_risks
from jaxjoint.spec.model import Specification

_MIN_RELATIVE_GAP = 0.099
"""The smallest relative difference between times at which a risk curve is computed. One horizon keeps all its steps."""


@dataclass(frozen=True)
class RiskRequest:
    """The risks that one landmark needs.

    Attributes:
        ids: the subjects at risk.
        landmark: a time, or a column with one time per subject.
        landmark_times: the landmark of each of `ids`.
        durations: `BRIER_STEP_COUNT` consecutive times since the landmark per horizon. The last is the horizon.
        events: the names of the events.
    """

    ids: pd.Index
    landmark: float | str
    landmark_times: np.ndarray
    durations: np.ndarray
    events: Sequence[str]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the risks: (subject, event, duration)."""
        return len(self.ids), len(self.events), len(self.durations)

    def select_subjects(self, is_selected: np.ndarray) -> RiskRequest:
        """Return the request for the subjects in the mask `is_selected`."""
        return replace(self, ids=self.ids[is_selected], landmark_times=self.landmark_times[is_selected])


RiskPredictor = Callable[[RiskRequest], tuple[np.ndarray, np.ndarray]]
"""A function that returns the risks, with NaN where none is available, and a mask of the subjects not to score."""


def combine_predictors(predictors: Sequence[RiskPredictor], weights: Sequence[float]) -> RiskPredictor:
    """Return the weighted mean of `predictors`, which omits each subject that any of them omits."""

    def predict_risks(request: RiskRequest) -> tuple[np.ndarray, np.ndarray]:
        risks, omissions = zip(*(predictor(request) for predictor in predictors), strict=True)
        return np.minimum(np.tensordot(weights, risks, 1), 1), np.any(omissions, axis=0)

    return predict_risks


def _thin_durations(durations: np.ndarray) -> np.ndarray:
    """Return an increasing subset of `durations`, with both extremes and gaps of at least `_MIN_RELATIVE_GAP`."""
    kept = [durations.max()]
    for duration in np.sort(durations)[::-1]:
        if duration <= (1 - _MIN_RELATIVE_GAP) * kept[-1]:
            kept.append(duration)
    return np.unique([*kept, durations.min()])


def _compute_risk_curves(
    model: Specification,
    draws: ParameterDraws,
    landmark_data: LandmarkData,
    durations: np.ndarray,
    events: Sequence[str],
    seed: int,
) -> np.ndarray:
    """Return the risks at `durations` after each landmark, shaped (subject, event, duration).

    The Monte Carlo error is controlled at the horizons. One round on a grid gives the shape of each curve before its
    horizon, so that the cost of many horizons grows with the logarithm of their range.
    """
    from scipy.interpolate import PchipInterpolator

    horizons = durations[BRIER_STEP_COUNT - 1 :: BRIER_STEP_COUNT]
    grid = _thin_durations(durations)
    summaries, _ = compute_risks(
        model,
        draws,
        landmark_data,
        landmark_data.landmark[:, None] + np.r_[grid, horizons],
        [("risk", event) for event in events],
        seed,
        statistics="mean",
        error_control_slice=slice(len(grid), None),
    )
    grid_risks, horizon_risks = np.split(summaries[..., 0], [len(grid)], axis=-1)
    with np.errstate(over="ignore"):
        curves = PchipInterpolator(grid, grid_risks, axis=-1)(durations.reshape(-1, BRIER_STEP_COUNT))
    shapes = np.divide(curves, curves[..., -1:], out=np.ones_like(curves), where=curves[..., -1:] > 0)
    return (shapes * horizon_risks[..., None]).reshape(*grid_risks.shape[:-1], -1)


def make_fit_predictor(
    model: Specification, draws: ParameterDraws, data: tuple[Any, Any], seed: int, out_of_range: str
) -> RiskPredictor:
    """Create a predictor that computes risks from a fit, using only the data available at each landmark.

    Args:
        model: the specification of the fitted model.
        draws: the fit's parameter draws.
        data: the visit table and the subject table of the cohort to score.
        seed: the random seed of the predictions.
        out_of_range: the policy for subjects whose values are outside the range of the training data.
    """

    def predict_risks(request: RiskRequest) -> tuple[np.ndarray, np.ndarray]:
        ids = request.ids
        tables = join_prediction_tables(model, draws.design, *data)
        tables.is_included &= tables.ids.isin(ids)
        subjects = read_new_subjects(tables, draws.design, request.landmark, hold=True, out_of_range=out_of_range)
        subject_index = subjects.landmark_data.cohort.ids.get_indexer(ids)
        if subject_index.min() < 0:
            missing_ids = format_ids(ids[subject_index < 0], "subject")
            raise DataError(
                f"A fit cannot predict for {missing_ids}, for lack of a covariate. Fill it in, or leave them out."
            )
        is_omitted = subjects.out_of_range_reason != ""
        risks = np.full((len(is_omitted), *request.shape[1:]), np.nan)
        included_indices = np.flatnonzero(~is_omitted)
        if len(included_indices):
            landmark_data = subjects.landmark_data.select_subjects(included_indices)
            risks[included_indices] = _compute_risk_curves(
                model, draws, landmark_data, request.durations, request.events, seed
            )
        return risks[subject_index], is_omitted[subject_index]

    return predict_risks


def make_table_predictor(name: str, table: Any, model: Specification) -> RiskPredictor:
    """Create a predictor that looks up precomputed risks in a table.

    Args:
        name: the table's name in error messages.
        table: a data frame with the id column and either `estimate` or `risk`. Rows are also matched on `event`,
            `landmark`, and `time` or `horizon`, where those columns exist. If there is a `quantity` column, only the
            rows in which it is "risk" are used.
        model: the specification that names the id column.
    """
    risk_table = to_dataframe(table, name)
    if "quantity" in risk_table:
        risk_table = risk_table[risk_table["quantity"] == "risk"]
    if "estimate" in risk_table and "risk" in risk_table:
        raise DataError(f"The table {name!r} has both 'estimate' and 'risk'. Keep the one that is to be scored.")
    risk_column = "estimate" if "estimate" in risk_table else "risk"
    for column in (model.id, risk_column):
        if column not in risk_table:
            suggestion = format_suggestion(column, risk_table.columns)
            raise DataError(f"The table {name!r} has no column {column!r}. {suggestion}")
    numeric_columns = {
        column: ColumnSchema([Name(column)], [], {}).read_column(risk_table[column])
        for column in ("landmark", "time", "horizon", risk_column)
        if column in risk_table
    }
    id_codes, table_ids = factorize_ids(risk_table[model.id], name)
    requested_landmarks: set[float | str] = set()

    def require_key_columns(value_counts: Mapping[str, int]) -> None:
        """Raise a `DataError` if several values of a key are requested and the table has no column for that key."""
        for key, value_count in value_counts.items():
            has_column = key in risk_table or (key == "horizon" and "time" in risk_table)
            if value_count > 1 and not has_column:
                raise DataError(f"The table {name!r} needs a column {key!r}; or score one {key} at a time.")

    def look_up_risks(request: RiskRequest) -> tuple[np.ndarray, np.ndarray]:
        ids, events, durations = request.ids, request.events, request.durations
        requested_landmarks.add(request.landmark)
        require_key_columns(
            {"event": len(events), "landmark": len(requested_landmarks), "horizon": len(durations) // BRIER_STEP_COUNT}
        )
        risks = np.full(request.shape, np.nan)
        subject_index = match_ids(table_ids, ids)[id_codes]
        landmark = request.landmark_times[subject_index]
        matches_landmark = np.isclose(numeric_columns.get("landmark", landmark), landmark, rtol=1e-9, atol=0)
        is_candidate = (subject_index >= 0) & matches_landmark
        row_times = numeric_columns.get("time")
        if row_times is None and "horizon" in numeric_columns:
            row_times = landmark + numeric_columns["horizon"]

        for (event_index, event), (time_index, duration) in product(enumerate(events), enumerate(durations)):
            if row_times is None:  # A table without times gives the risks at the horizon only.
                is_horizon = time_index % BRIER_STEP_COUNT == BRIER_STEP_COUNT - 1
                is_match = is_candidate & is_horizon
            else:
                is_match = is_candidate & np.isclose(row_times, landmark + duration, rtol=1e-9, atol=0)
            if "event" in risk_table:
                is_match &= (risk_table["event"] == event).to_numpy(bool, na_value=False)
            is_duplicated = np.bincount(subject_index[is_match], minlength=len(ids)) > 1
            if is_duplicated.any():
                raise DataError(
                    f"The table {name!r} has several risks at landmark {request.landmark} and horizon {duration:g} for "
                    f"{format_ids(ids[is_duplicated], 'subject')}."
                )
            risks[subject_index[is_match], event_index, time_index] = numeric_columns[risk_column][is_match]
        return risks, np.zeros(len(ids), bool)

    return look_up_risks


@dataclass(frozen=True)
class EvaluationWindow:
    """The outcomes and predicted risks for one event, landmark and horizon.

    Attributes:
        key_columns: the `event`, `landmark` and `horizon` that label the window's rows in a result table.
        outcomes: the outcomes of the scored subjects.
        times: the `BRIER_STEP_COUNT` evaluation times since the landmark, the last of which is the horizon.
        risks: each model's risks, shaped (row of `outcomes`, time).
        seed: the random seed of the bootstrap.
        omitted_count: the number of subjects at risk who are omitted because their values are out of a fit's range.
    """

    key_columns: dict[str, Any]
    outcomes: LandmarkOutcomes
    times: np.ndarray
    risks: Mapping[str, np.ndarray]
    seed: int
    omitted_count: int

    def format_note(self, reason: str) -> str:
        """Return a row's note: the `reason` for any NaN, and the count of omitted subjects."""
        notes = [reason] if reason else []
        if self.omitted_count:
            notes.append(f"omitted {format_count(self.omitted_count, 'subject')} out of range")
        return "; ".join(notes)

    @cached_property
    def unscorable_reason(self) -> str:
        """The reason why no metric is defined for this window, or an empty string if it can be scored."""
        outcomes = self.outcomes
        end_time = self.times[-1]
        if not len(outcomes.time):
            return "nobody is at risk at the landmark"
        if not outcomes.is_case(end_time).any():
            return "no events in the window"
        if outcomes.time[-1] < end_time and outcomes.status[-1] == CENSORED:
            return "nobody is followed to the horizon"
        is_observed = (outcomes.time >= end_time) | (outcomes.status != CENSORED)
        is_control = is_observed & ~outcomes.is_case(end_time)
        return "" if is_control.any() else "no controls in the window"


def parse_scored_events(model: Specification, events: Any) -> list[str]:
    """Convert one or more event names to a list. None gives every event of `model` that has a risk."""
    scorable_events = list_scorable_events(model)
    if events is None:
        return scorable_events
    return dynamic.parse_choices("event with a risk to score", events, scorable_events)


def iterate_windows(
    risk_sets: RiskSets, predictors: Mapping[str, RiskPredictor], horizon: Any, events: Any, seed: int
) -> Iterator[EvaluationWindow]:
    """Yield a window for each landmark, event and horizon, calling each predictor once per landmark.

    Args:
        risk_sets: the follow-up of the cohort to score.
        predictors: the predictor of each model, by name. A subject that one predictor omits is omitted for all.
        horizon: one or more lengths of time after each landmark.
        events: the names of the events to score, or None for all that have a risk.
        seed: the random seed of the bootstrap.
    """
    horizons = dynamic.parse_finite_numbers("horizon", horizon)
    if horizons.min() <= 0:
        raise ModelError(f"A horizon is a length of time after the landmark, above 0; not {horizon!r}.")
    events = parse_scored_events(risk_sets.model, events)
    times = np.outer(horizons, np.arange(1, BRIER_STEP_COUNT + 1) / BRIER_STEP_COUNT)
    for landmark, landmark_times in risk_sets.landmarks:
        is_at_risk = risk_sets.is_at_risk(landmark_times)
        request = RiskRequest(risk_sets.ids, landmark, landmark_times, times.ravel(), events).select_subjects(
            is_at_risk
        )
        predictions = {name: np.zeros(request.shape) for name in predictors}
        is_scored = is_at_risk.copy()
        if is_at_risk.any():
            for name, predictor in predictors.items():
                predictions[name], is_omitted = predictor(request)
                is_scored[is_at_risk] &= ~is_omitted

        for event_index, event in enumerate(events):
            for horizon_index, horizon_length in enumerate(horizons.tolist()):
                outcomes = risk_sets.build_outcomes(event, is_scored, landmark_times, times[horizon_index])
                prediction_rows = (np.cumsum(is_at_risk) - 1)[outcomes.subject_index]
                time_slice = slice(horizon_index * BRIER_STEP_COUNT, (horizon_index + 1) * BRIER_STEP_COUNT)
                risks = {name: risk[prediction_rows, event_index, time_slice] for name, risk in predictions.items()}
                window = EvaluationWindow(
                    key_columns={"event": event, "landmark": landmark, "horizon": horizon_length},
                    outcomes=outcomes,
                    times=times[horizon_index],
                    risks=risks,
                    seed=seed,
                    omitted_count=int(np.sum(is_at_risk & ~is_scored)),
                )
                _require_horizon_risks(window, risk_sets.ids)
                yield window


def _require_horizon_risks(window: EvaluationWindow, ids: pd.Index) -> None:
    """Raise a `DataError` unless every model has a finite risk at the horizon for every scored subject."""
    keys = window.key_columns
    for name, risk in window.risks.items():
        is_missing = ~np.isfinite(risk[:, -1])
        if is_missing.any():
            missing_ids = format_ids(ids[window.outcomes.subject_index[is_missing]], "subject")
            raise DataError(
                f"{name!r} has no risk of {keys['event']!r} at landmark {keys['landmark']} and horizon "
                f"{keys['horizon']:g} for {missing_ids}. All are scored on one risk set; events= chooses the events."
            )
