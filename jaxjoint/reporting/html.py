"""The self-contained HTML report of a fit. It contains no subject's id, data rows or random effects."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxjoint.atomic import PathLike, atomic_write, require_writable_path
from jaxjoint.errors import ModelError
from jaxjoint.reporting import narrative, text
from jaxjoint.reporting.pages import render_image, render_page
from jaxjoint.reporting.plots import accuracy, arms, checks, estimates
from jaxjoint.reporting.results import FitResults
from jaxjoint.spec.model import Specification

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_METHOD_DESCRIPTIONS = {
    "sample": "Estimates are posterior means, with 95% credible intervals.",
    "optimize": "Estimates are at the posterior mode, with 95% intervals from a skew-corrected normal approximation.",
    "prior": "These are draws from the prior alone: the data's outcomes play no part in them.",
    "recalibrate": "The baseline hazards are recalibrated to this cohort, and all else is from the original fit.",
    "pool": "Estimates are means over the posteriors of several imputations, with 95% credible intervals.",
}


_EFFECT_LABELS = {
    "survival": "Survival at {time:.3g}",
    "rmst": "Restricted mean survival to {time:.3g}",
    "median": "Median survival",
    "risk": "Risk of {event} by {time:.3g}",
    "count": "Number of {event} by {time:.3g}",
    "occupancy": "Probability of {event} at {time:.3g}",
}
_METRIC_LABELS = {
    "auc": "AUC",
    "brier": "Brier score",
    "integrated_brier": "Integrated Brier score",
    "calibration_slope": "Calibration slope",
    "ici": "Integrated calibration index",
    "calibration_intercept": "Calibration intercept",
    "observed_expected": "Observed over expected",
    "log_score": "Log score",
}
_VALIDATION_PLOTS = {
    "predicted": accuracy.calibration,
    "sensitivity": accuracy.roc,
    "threshold": accuracy.decision_curve,
}
"""The plot of each kind of table, by the first of these columns that it has."""


def _render_optional_image(make_figure: Callable[[], "Figure"]) -> dict[str, Any] | None:
    """Render a figure, or return None if `make_figure` raises `ModelError` because it does not apply to the fit."""
    with suppress(ModelError):
        return render_image(make_figure())
    return None


def _list_effect_rows(fit: FitResults, treatment: str, times: Any) -> list[dict[str, Any]]:
    """Return a row for each comparison, quantity and time, which holds the row of each effect."""
    table = fit.estimate_treatment_effect(treatment, times=times)
    if len(fit.model.events) == 1 and (table["quantity"] == "survival").any():
        table = table[table["quantity"] != "risk"]  # It is then 1 - survival.
    groups = table.groupby(["comparison", "quantity", "event", "time"], sort=False, dropna=False)
    return [
        {
            "comparison": comparison,
            "label": _EFFECT_LABELS[quantity].format(event=event, time=time),
            **{row["effect"]: row for row in rows.to_dict("records")},
        }
        for (comparison, quantity, event, time), rows in groups
    ]


def _list_validation_sections(validation: Any) -> list[dict[str, Any]]:
    """Return the heading of each validation table, with either its rows or its figure."""
    tables = validation if isinstance(validation, Mapping) else {} if validation is None else {"": validation}
    sections = []
    for heading, table in tables.items():
        columns = set(table) if isinstance(table, pd.DataFrame) else set()
        plot = next((plot for column, plot in _VALIDATION_PLOTS.items() if column in columns), None)
        if not ({"model", "event", "landmark", "horizon", "note"} <= columns and (plot or "metric" in columns)):
            raise ModelError(
                "validation takes results of evaluate, cross_validate, calibration, roc or compute_decision_curve."
            )
        rows = [] if plot else table.assign(note=accuracy.read_notes(table)).to_dict("records")
        for row in rows:
            row["window"] = accuracy.format_window(row["event"], row["landmark"], row["horizon"])
            row["metric"] = _METRIC_LABELS.get(row["metric"], row["metric"])
        sections.append({"heading": heading, "rows": rows, "image": plot and render_image(plot(table))})
    return sections


def _format_title(model: Specification) -> str:
    markers, events = ", ".join(model.markers), ", ".join(model.events)
    if markers and events:
        return f"Joint model of {markers} and {events}"
    return f"Mixed model of {markers}" if markers else f"Survival model of {events}"


def write_report(
    fit: FitResults,
    path: PathLike,
    title: str | None,
    per: Mapping[Any, float] | None,
    treatment: str | None,
    times: Any,
    validation: Any,
) -> None:
    """Render the template `report.html` for `fit`, and write it atomically to `path`. See `Fit.report`."""
    require_writable_path(path)
    if times is not None and treatment is None:
        raise ModelError("times are those of a treatment's effects, and need treatment=.")
    model = fit.model
    summary = fit.summary()
    hazard_ratios = fit.hazard_ratios(per=per) if model.events or per else pd.DataFrame()
    validation_sections = _list_validation_sections(validation)
    effect_rows = [] if treatment is None else _list_effect_rows(fit, treatment, times)
    figures = {
        "forest": lambda: estimates.forest(fit, per=per),
        "varying": lambda: estimates.time_varying_effects(fit),
        "baseline": lambda: estimates.baseline_hazard(fit),
        "traces": lambda: estimates.traces(fit),
    }
    if treatment is not None:
        figures["survival"] = lambda: arms.survival(fit, treatment)
        figures["means"] = lambda: arms.mean_trajectories(fit, treatment)
    if fit.has_all_subjects:
        figures["check"] = lambda: checks.predictive_check(fit.predictive_check(by=treatment))
    images = {name: _render_optional_image(make_figure) for name, make_figure in figures.items()}
    is_main = text.is_main_parameter(fit.design)
    marker_sections = [(name, narrative.describe_marker(model, name), marker) for name, marker in model.markers.items()]
    event_sections = [(name, narrative.describe_event(model, name), event) for name, event in model.events.items()]
    page = render_page(
        "report.html",
        title=title or _format_title(model),
        fit=fit,
        data_summary=fit.data_summary.anonymize_notes(),
        method_description=_METHOD_DESCRIPTIONS[fit.result.method],
        submodels=[*marker_sections, *event_sections],
        format_options=text.format_options,
        assumptions=narrative.ASSUMPTIONS,
        hazard_ratios=hazard_ratios.reset_index().to_dict("records"),
        main_parameters=summary[is_main].reset_index().to_dict("records"),
        other_parameters=summary[~is_main].reset_index().to_dict("records"),
        images=images,
        treatment=treatment,
        time_unit=model.get_unit(model.time) or f"units of {model.time}",
        effect_rows=effect_rows,
        validation_sections=validation_sections,
    )
    with atomic_write(path) as file:
        file.write(page)
