"""Everything that a patient report shows of one subject. No other subject's rows are read beyond their ids."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxjoint.data.calendar import Calendar, read_raw_column
from jaxjoint.data.cohort import Cohort, select_rows
from jaxjoint.data.frames import to_dataframe
from jaxjoint.data.identifiers import match_ids
from jaxjoint.design.design import Design
from jaxjoint.design.response_scales import invert_response, is_transformed_response
from jaxjoint.errors import DataError, ModelError, format_count, format_suggestion, require_choice
from jaxjoint.formula.expression import Name
from jaxjoint.formula.functions import list_columns
from jaxjoint.inference.random_effects import ParameterDraws
from jaxjoint.prediction.dynamic import PredictionRequest, describe_omissions, predict_marker
from jaxjoint.prediction.forecast import Quantity, describe_undefined_fraction, list_quantities
from jaxjoint.prediction.landmarks import LandmarkData, join_prediction_tables, read_new_subjects
from jaxjoint.prediction.monte_carlo import compute_risks
from jaxjoint.prediction.scheduling import schedule_visits
from jaxjoint.simulation.trajectories import score_responses
from jaxjoint.spec.model import Specification

_CURVE_POINT_COUNT = 25


class PatientRequest(NamedTuple):
    """The options of `Fit.write_patient_report`."""

    subject: Any
    landmark: Any
    horizon: float | None
    since: Any
    date_format: str | None
    max_risk: float
    event: str | None
    max_interval: float | None
    out_of_range: str


@dataclass(frozen=True)
class MarkerHistory:
    """One marker of one subject, on the scale of its data column if it has only one.

    Attributes:
        label: the name of that scale, with its unit.
        measurements: the `time`, the numeric `value` and its `text`, with a sign if it is at a detection limit.
        curve: the `estimate`, `lower` and `upper` of the underlying level by `time`, up to the horizon.
    """

    label: str
    measurements: pd.DataFrame
    curve: pd.DataFrame


@dataclass(frozen=True)
class PatientSummary:
    """One subject at its landmark.

    Attributes:
        subject_id: its id.
        calendar: its time axis.
        landmark: the time of the prediction.
        horizon: the duration of the risks.
        covariates: its current value of each covariate of a hazard, by column.
        markers: its measurements and their forecasts.
        quantities: the risks and counts.
        curve_times: times from the landmark to the horizon.
        curves: each quantity's estimate and limits, shaped (quantity, time, 3).
        last_result_time: the time of its last measurement, or None if it has none.
        earlier_estimates: each quantity at the horizon without the measurements of that time, or None.
        past_events: the name and time of each event up to the landmark, in order.
        next_visit: its row of `Fit.schedule_visit`.
        notes: any qualifications of the risks.
    """

    subject_id: Any
    calendar: Calendar
    landmark: float
    horizon: float
    covariates: dict[str, Any]
    markers: list[MarkerHistory]
    quantities: list[Quantity]
    curve_times: np.ndarray
    curves: np.ndarray
    last_result_time: float | None
    earlier_estimates: np.ndarray | None
    past_events: list[tuple[str, float]]
    next_visit: pd.Series
    notes: list[str]


def _select_subject(model: Specification, tables: tuple[Any, Any], subject: Any) -> tuple[tuple[Any, Any], pd.Index]:
    """Return the rows of `subject` in both tables, and an index of its id. If it is None, there must be only one."""
    frames = {
        name: to_dataframe(table, name)
        for name, table in zip(("visits", "subjects"), tables, strict=True)
        if table is not None
    }
    frames = {name: frame for name, frame in frames.items() if len(frame)}
    for name, frame in frames.items():
        if model.id not in frame:
            raise DataError(f"{name} has no column {model.id!r}. {format_suggestion(model.id, frame.columns)}")
    subject_count = max((frame[model.id].nunique() for frame in frames.values()), default=0)
    if subject is None and subject_count != 1:
        raise DataError(f"The tables have {format_count(subject_count, 'subject')}. Give the id of one as subject=.")
    # The id is resolved once, and the whole tables are then matched as in a join, so that '1.1' never selects '1.10'.
    ids = pd.Index([*frames.values()][-1][model.id].dropna().unique() if frames else [])
    (index,) = [0] if subject is None else match_ids(pd.Index([subject]), ids)
    if not 0 <= index < len(ids) or (
        isinstance(subject, str) and isinstance(ids[index], str) and ids[index] != subject
    ):
        raise DataError(f"The tables have no subject with the id {subject!r}.")
    if subject is not None:
        for name, frame in frames.items():
            codes, frame_ids = pd.factorize(frame[model.id])
            frames[name] = frame[np.append(match_ids(frame_ids, ids) == index, False)[codes]]
    return (frames.get("visits"), frames.get("subjects")), ids[[index]]


def _parse_calendar(
    model: Specification, tables: tuple[Any, Any], ids: pd.Index, request: PatientRequest
) -> tuple[Calendar, Any]:
    """Return the subject's calendar, and the landmark as `read_new_subjects` takes it."""
    if request.since is None:
        return Calendar(), request.landmark

    def read_option(value: Any) -> Any:
        is_column = isinstance(value, str) and any(table is not None and value in table for table in tables)
        return read_raw_column(model, tables, value, ids).iloc[0] if is_column else value

    landmark = read_option(request.landmark)
    is_date = not (landmark is None or isinstance(landmark, Real))
    columns = {"since": read_option(request.since)} | ({"landmark": landmark} if is_date else {})
    calendar, times = Calendar.parse_columns(model, columns, request.date_format)
    if calendar.origin is None or any(len(values) != 1 for values in times.values()):
        raise DataError(f"since must be one date or a column of dates, not {request.since!r}.")
    return calendar, times["landmark"].item() if is_date else landmark


def _select_horizon(design: Design) -> float:
    """Return the largest of 1, 2 and 5 times a power of 10 that is within a quarter of the fit's range of times."""
    quarter = min(np.ptp(hazard.baseline.edges) for hazard in design.hazards.values()) / 4
    power = 10 ** np.floor(np.log10(quarter))
    return float(max(factor * power for factor in (1, 2, 5) if factor * power <= quarter * (1 + 1e-9)))


def _build_marker_history(name: str, cohort: Cohort, request: PredictionRequest) -> MarkerHistory:
    model, design = request.model, request.draws.design.markers[name]
    marker = model.markers[name]
    response = marker.parsed_formula.lhs
    columns = list_columns(response)
    is_inverted = is_transformed_response(response) and len(columns) == 1
    quantity = "value" if is_inverted and marker.family != "gaussian" else "mean"
    curve = predict_marker(request, name, quantity, False, "original" if is_inverted else "model")

    visits = cohort.markers[name]
    values = score_responses(design, visits.observed.response)
    side = visits.observed.censoring_side
    if is_inverted:
        side = side * np.sign(
            invert_response(response, values + 1e-6 * (1 + np.abs(values))) - invert_response(response, values)
        )
        values = invert_response(response, values)
    if design.levels:
        texts = [str(design.levels[int(index)]) for index in visits.observed.response]
    else:
        prefixes = np.array(["\u2264 ", "", "\u2265 "])[np.nan_to_num(side).astype(int) + 1]
        texts = [f"{prefix}{value:.8g}" for prefix, value in zip(prefixes, values.round(12) + 0.0, strict=True)]
    measurements = pd.DataFrame({"time": visits.columns[model.time], "value": values, "text": texts})
    return MarkerHistory(model.format_label(Name(columns[0]) if is_inverted else response), measurements, curve)


def _drop_measurements(landmark_data: LandmarkData, time_column: str, first_dropped_time: float) -> LandmarkData:
    cohort = landmark_data.cohort
    markers = {
        name: select_rows(visits, visits.columns[time_column] < first_dropped_time)
        for name, visits in cohort.markers.items()
    }
    return replace(landmark_data, cohort=replace(cohort, markers=markers))


def summarize_patient(
    model: Specification, draws: ParameterDraws, tables: tuple[Any, Any], request: PatientRequest
) -> PatientSummary:
    """Compute the contents of a patient report."""
    require_choice("out_of_range", request.out_of_range, ("raise", "allow"))
    design = draws.design
    horizon = _select_horizon(design) if request.horizon is None else request.horizon
    if not (isinstance(horizon, Real) and 0 < float(horizon) < np.inf):
        raise ModelError(f"horizon is one length of time, above 0; not {horizon!r}.")
    tables, ids = _select_subject(model, tables, request.subject)
    calendar, landmark = _parse_calendar(model, tables, ids, request)
    schedule = schedule_visits(
        model,
        draws,
        tables,
        max_risk=request.max_risk,
        landmark=landmark,
        event=request.event,
        max_interval=request.max_interval,
        seed=0,
        out_of_range=request.out_of_range,
    )
    (landmark,) = schedule["landmark"].tolist()
    source = join_prediction_tables(model, design, *tables)
    subjects = read_new_subjects(source, design, landmark, hold=True, out_of_range="allow")
    (reason,) = describe_omissions(subjects)
    if reason:
        raise DataError(f"Subject {ids[0]} has no risk to report: {reason}. For an earlier time, give landmark=.")
    landmark_data = subjects.landmark_data
    cohort = landmark_data.cohort

    quantities = [(kind, name) for kind, name in list_quantities(model)[0] if kind != "occupancy"]
    curve_times = landmark + np.linspace(0, horizon, _CURVE_POINT_COUNT)

    def compute_summary(data: LandmarkData, times: np.ndarray) -> tuple[np.ndarray, float]:
        summary, undefined_fractions = compute_risks(model, draws, data, times[None], quantities, seed=0)
        return summary[0], undefined_fractions[0]

    curves, undefined_fraction = compute_summary(landmark_data, curve_times)
    curves[:, -1:], _ = compute_summary(landmark_data, curve_times[-1:])  # The stated risk is that of `predict_risk`.
    visit_times = np.concatenate([[], *(visits.columns[model.time] for visits in cohort.markers.values())])
    earlier_estimates = None
    if len(visit_times):
        earlier_data = _drop_measurements(landmark_data, model.time, visit_times.max())
        earlier_estimates = compute_summary(earlier_data, curve_times[-1:])[0][:, 0, 0]

    marker_times = np.linspace(visit_times.min(initial=landmark), landmark + horizon, 2 * _CURVE_POINT_COUNT)
    marker_request = PredictionRequest(model, draws, tables, landmark, marker_times, None, False, 0, "allow")
    past_events = [
        (name, time)
        for name, follow_up in cohort.follow_up.items()
        for time in follow_up.stop[follow_up.event > 0].tolist()
    ]
    notes = [note.format_text(include_ids=False) for note in cohort.notes]
    if undefined_fraction:
        notes.append(f"{describe_undefined_fraction(undefined_fraction).capitalize()}.")
    if curve_times[-1] > design.state.max_follow_up_time:
        notes.append("The risks are extrapolated: no subject in the fit was followed for this long.")
    return PatientSummary(
        subject_id=ids[0],
        calendar=calendar,
        landmark=landmark,
        horizon=float(horizon),
        covariates={
            name: values[0]
            for follow_up in landmark_data.future_follow_up.values()
            for name, values in follow_up.columns.items()
        },
        markers=[_build_marker_history(name, cohort, marker_request) for name in model.markers],
        quantities=quantities,
        curve_times=curve_times,
        curves=curves,
        last_result_time=visit_times.max() if len(visit_times) else None,
        earlier_estimates=earlier_estimates,
        past_events=sorted(past_events, key=lambda event: event[1]),
        next_visit=schedule.iloc[0],
        notes=notes,
    )
