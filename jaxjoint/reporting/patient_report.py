"""The one-page HTML report of one subject. It contains nothing of any other subject."""

from typing import Any

import numpy as np

from jaxjoint.atomic import PathLike, atomic_write, require_writable_path
from jaxjoint.errors import format_count
from jaxjoint.formula.expression import Name
from jaxjoint.prediction.patients import PatientRequest, PatientSummary, summarize_patient
from jaxjoint.reporting.numbers import format_number, format_percentage
from jaxjoint.reporting.pages import render_image, render_page
from jaxjoint.reporting.plots.panels import format_time_label
from jaxjoint.reporting.plots.subjects import plot_patient
from jaxjoint.reporting.results import FitResults
from jaxjoint.spec.model import DAYS_PER_UNIT, Specification

_MAX_LISTED_VISIT_COUNT = 7


def _format_duration(model: Specification, duration: float) -> str:
    """Format `duration` in the largest calendar unit of which it has a whole number, or else at least three."""
    unit = model.get_unit(model.time)
    if unit not in DAYS_PER_UNIT:
        return f"{duration:.3g} {unit or f'(in units of {model.time})'}"
    for name in ("years", "months", "weeks", "days", "hours"):
        count = duration * DAYS_PER_UNIT[unit] / DAYS_PER_UNIT[name]
        if count >= 3 or (count > 0.5 and np.isclose(count, round(count))):
            break
    text = f"{count:.{3 if count >= 100 else 2}g}"
    return f"{text} {name.removesuffix('s') if text == '1' else name}"


def _format_time(model: Specification, patient: PatientSummary, time: float, preposition: str | None = None) -> str:
    """Return a phrase such as 'on 2024-03-01' or 'at year 2.5', or one that begins with `preposition`."""
    if patient.calendar.origin is None:
        return f"{preposition or 'at'} {model.time} {time:.4g}"
    return f"{preposition or 'on'} {patient.calendar.format_time(time)}"


def _list_risk_rows(patient: PatientSummary) -> list[dict[str, Any]]:
    rows = []
    for index, (kind, event) in enumerate(patient.quantities):
        format_value = format_percentage if kind == "risk" else format_number
        estimate, lower, upper = map(format_value, patient.curves[index, -1])
        earlier = None if patient.earlier_estimates is None else format_value(patient.earlier_estimates[index])
        label = f"risk of {event}" if kind == "risk" else f"expected occurrences of {event}"
        rows.append({"label": label, "estimate": estimate, "lower": lower, "upper": upper, "earlier": earlier})
    return rows


def _describe_next_visit(model: Specification, patient: PatientSummary, max_risk: float) -> str:
    visit = patient.next_visit
    if np.isnan(visit["time"]):
        return f"None is suggested: {visit['note']}."
    event = "any event that ends follow-up" if visit["event"] not in model.events else visit["event"]
    time = visit["time"]
    if patient.calendar.origin is not None and patient.calendar.unit != "hours":
        # The date is rounded down, so that it is never later than the risk allows.
        time = max(time - 0.499 / DAYS_PER_UNIT[patient.calendar.unit], patient.landmark)
    deadline, interval = _format_time(model, patient, time, "No later than"), _format_duration(model, visit["interval"])
    return (
        f"{deadline}, an interval of {interval}. Until then the risk of {event} is "
        f"{format_percentage(visit['risk'])}, within the limit of {100 * max_risk:g}%."
        + (f" Note: {visit['note']}." if visit["note"] else "")
    )


def _tabulate_measurements(patient: PatientSummary) -> dict[str, Any]:
    """Return the template's variables for the table of the latest measurements, which has a row for each marker."""
    all_times = np.unique(np.concatenate([[], *(marker.measurements["time"] for marker in patient.markers)]))
    times = all_times[-_MAX_LISTED_VISIT_COUNT:]
    rows = [
        (marker.label, [", ".join(marker.measurements["text"][marker.measurements["time"] == time]) for time in times])
        for marker in patient.markers
    ]
    earlier_count = len(all_times) - len(times)
    return {
        "measurement_times": list(map(patient.calendar.format_time, times)),
        "measurement_rows": rows,
        "earlier_visit_count": format_count(earlier_count, "visit") if earlier_count else "",
    }


def write_patient_report(
    fit: FitResults, path: PathLike, tables: tuple[Any, Any], request: PatientRequest, title: str | None
) -> None:
    """Render the template `patient.html`, and write it atomically to `path`. See `Fit.write_patient_report`."""
    require_writable_path(path)
    model = fit.model
    patient = summarize_patient(model, fit.thinned_draws, tables, request)
    last_result_time = patient.last_result_time
    page = render_page(
        "patient.html",
        title=title or f"Patient {patient.subject_id}",
        patient=patient,
        converged=fit.converged,
        landmark=_format_time(model, patient, patient.landmark),
        covariates={
            model.format_label(Name(name)): f"{value:.6g}" if isinstance(value, float) else value
            for name, value in patient.covariates.items()
        },
        horizon=_format_duration(model, patient.horizon),
        horizon_end=_format_time(model, patient, patient.curve_times[-1], "by"),
        risks=_list_risk_rows(patient),
        last_result=None if last_result_time is None else _format_time(model, patient, last_result_time),
        image=render_image(plot_patient(patient, format_time_label(fit))),
        next_visit=_describe_next_visit(model, patient, request.max_risk),
        past_events=[(name, _format_time(model, patient, time)) for name, time in patient.past_events],
        time_label=format_time_label(fit) if patient.calendar.origin is None else "Date",
        **_tabulate_measurements(patient),
    )
    with atomic_write(path, is_private=True) as file:
        file.write(page)
