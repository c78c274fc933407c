"""The latest time for each subject's next visit at which its risk since the landmark is still below a threshold."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.data.identifiers import argsort_ids
from jaxjoint.data.notes import warn_of_data_loss
from jaxjoint.data.ties import tie_times
from jaxjoint.errors import ModelError, require_choice, require_integer
from jaxjoint.inference.random_effects import ParameterDraws
from jaxjoint.prediction.dynamic import describe_omissions
from jaxjoint.prediction.forecast import (
    ANY_RISK,
    Quantity,
    describe_undefined_fraction,
    list_live_state_indices,
    list_quantities,
)
from jaxjoint.prediction.landmarks import (
    LandmarkData,
    find_last_record_times,
    join_prediction_tables,
    read_new_subjects,
)
from jaxjoint.prediction.monte_carlo import compute_risks
from jaxjoint.spec.model import Specification

_GRID_FRACTIONS = 2.0 ** np.arange(-9, 1)
"""The fractions of the longest interval at which a first, rough risk curve is computed."""
_RELATIVE_TOLERANCE = 0.02
"""The search ends at a risk that is below the threshold by at most this fraction of it."""
_MAX_REFINING_STEP_COUNT = 4
"""After this many steps any risk below the threshold is accepted, because its Monte Carlo error is discontinuous."""
_MAX_STEP_COUNT = 30


def select_risk(model: Specification, event: str | None) -> Quantity:
    """Return the risk of `event`. None selects that of any event that ends follow-up, or of the model's only event."""
    names = [name for kind, name in list_quantities(model)[1] if kind == "risk"]
    absorbing_names = [name for name in names if model.is_absorbing_event(model.events[name])]
    if event is None and len(absorbing_names) > 1:
        return ANY_RISK
    if event is None and len(absorbing_names or names) == 1:
        return "risk", (absorbing_names or names)[0]
    require_choice("event with a risk", event, names)
    return "risk", event


def _interpolate_crossings(risks: np.ndarray, target: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction at which each row of `risks` on `_GRID_FRACTIONS` reaches `target`, and its log-log slope."""
    upper_index = np.clip(np.sum(risks < target, axis=1), 1, risks.shape[1] - 1)
    log_risks = np.log(np.maximum(risks, 1e-300))
    lower, upper = np.take_along_axis(log_risks, np.column_stack([upper_index - 1, upper_index]), axis=1).T
    slope = np.maximum((upper - lower) / np.log(2), 0.05)
    return _GRID_FRACTIONS[upper_index] * np.exp(np.clip((np.log(target) - upper) / slope, -20, 20)), slope


def find_visit_intervals(
    model: Specification,
    draws: ParameterDraws,
    landmark_data: LandmarkData,
    quantity: Quantity,
    max_risk: float,
    max_intervals: np.ndarray,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the longest interval after each landmark, up to `max_intervals`, whose risk is at most `max_risk`.

    Returns:
        The intervals; the risk over each with its 95% interval, shaped (subject, 3); and the undefined fractions of
        `compute_risks`.
    """
    landmark = landmark_data.landmark
    grid = landmark[:, None] + max_intervals[:, None] * _GRID_FRACTIONS
    curves, _ = compute_risks(
        model, draws, landmark_data, grid, [quantity], seed, statistics="mean", error_control_slice=None
    )
    target = max_risk * (1 - _RELATIVE_TOLERANCE / 2)
    fractions, slopes = _interpolate_crossings(curves[:, 0, :, 0], target)
    intervals = max_intervals * np.minimum(fractions, 1)
    risks = np.zeros((len(landmark), 3))
    undefined_fractions = np.zeros(len(landmark))
    pending = np.arange(len(landmark))
    for step_index in range(_MAX_STEP_COUNT):
        times = (landmark + intervals)[pending, None]
        summary, undefined_fractions[pending] = compute_risks(
            model, draws, landmark_data.select_subjects(pending), times, [quantity], seed
        )
        risks[pending] = summary[:, 0, 0]
        is_too_early = (risks[:, 0] < max_risk * (1 - _RELATIVE_TOLERANCE)) & (intervals < max_intervals)
        pending = np.flatnonzero((risks[:, 0] > max_risk) | (is_too_early & (step_index < _MAX_REFINING_STEP_COUNT)))
        if not len(pending):
            return intervals, risks, undefined_fractions
        log_step = np.log(target / np.maximum(risks[pending, 0], 1e-300)) / slopes[pending]
        intervals[pending] = np.minimum(intervals[pending] * np.exp(np.clip(log_step, -5, 1)), max_intervals[pending])
    raise ModelError(f"No interval has a risk below max_risk={max_risk:g} for some subjects. Check their values.")


def check_schedule_options(max_risk: Any, max_interval: Any) -> None:
    """Raise `ModelError` unless `max_risk` is a probability, and `max_interval` is None or a positive duration."""
    if not (isinstance(max_risk, Real) and 1e-6 <= float(max_risk) < 1):
        raise ModelError(f"max_risk is a probability, from 0.000001 to below 1; not {max_risk!r}.")
    if not (max_interval is None or (isinstance(max_interval, Real) and 0 < float(max_interval) < np.inf)):
        raise ModelError(f"max_interval is a length of time, above 0; not {max_interval!r}.")


def schedule_visits(
    model: Specification,
    draws: ParameterDraws,
    tables: tuple[Any, Any],
    *,
    max_risk: float,
    landmark: float | str | None,
    event: str | None,
    max_interval: float | None,
    seed: int,
    out_of_range: str,
) -> pd.DataFrame:
    """Implement `Fit.schedule_visit`, which documents the arguments and the result."""
    require_integer("seed", seed, 0)
    check_schedule_options(max_risk, max_interval)
    if np.ndim(landmark):
        raise ModelError(f"landmark must be a number, a column of subjects or None, not {landmark!r}.")
    quantity = select_risk(model, event)
    source = join_prediction_tables(model, draws.design, *tables)
    landmarks = find_last_record_times(source) if landmark is None else landmark
    subjects = read_new_subjects(source, draws.design, landmarks, hold=True, out_of_range=out_of_range)
    landmark_data = subjects.landmark_data
    warn_of_data_loss(landmark_data.cohort.notes, stacklevel=4)
    max_time = draws.design.state.max_follow_up_time
    landmark_time = landmark_data.landmark
    max_intervals = (
        max_time - landmark_time if max_interval is None else np.full(len(landmark_time), max_interval, float)
    )
    notes = describe_omissions(subjects)
    live_indices = list_live_state_indices(model)
    notes[(notes == "") & ~np.isin(landmark_data.state_index, live_indices)] = "it is in an absorbing state"
    notes[(notes == "") & (max_intervals <= 0)] = "the landmark is past the fit's follow-up, so max_interval is needed"

    intervals = np.full(len(notes), np.nan)
    risks = np.full((len(notes), 3), np.nan)
    indices = np.flatnonzero(notes == "")
    if len(indices):
        intervals[indices], risks[indices], undefined_fractions = find_visit_intervals(
            model, draws, landmark_data.select_subjects(indices), quantity, max_risk, max_intervals[indices], seed
        )
        notes[indices] = list(map(describe_undefined_fraction, undefined_fractions))
        limit = "the fit's follow-up ends then" if max_interval is None else "that is the longest interval allowed"
        notes[(notes == "") & (intervals == max_intervals)] = f"the risk allows a later visit, but {limit}"
    time = landmark_time + intervals
    columns = {"landmark": landmark_time, "time": time, "interval": intervals, "event": quantity[1] or "any"}
    columns |= dict(zip(("risk", "lower", "upper"), risks.T, strict=True))
    columns |= {"extrapolated": tie_times(time, max_time) > max_time, "note": notes.tolist()}
    ids = landmark_data.cohort.ids
    if ids.name in columns:
        raise ModelError(f"A schedule has a column {ids.name!r} of its own, so the id cannot be called that.")
    return pd.DataFrame({ids.name: ids, **columns}).take(argsort_ids(ids)).reset_index(drop=True)
