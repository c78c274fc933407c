"""Plots of individual subjects' measurements and predictions."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from jaxjoint.errors import DataError, ModelError, require_choice
from jaxjoint.prediction.dynamic import tabulate_measurements
from jaxjoint.prediction.patients import PatientSummary
from jaxjoint.reporting.plots.panels import (
    create_figure,
    create_panels,
    escape_label,
    format_time_label,
    group_rows,
    plot_band,
    set_date_ticks,
)
from jaxjoint.reporting.results import FitResults

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def _plot_risk_panel(axes: "Axes", risks: pd.DataFrame, landmark: float, end_time: float, is_multi_state: bool) -> None:
    """Plot one subject's result of `Fit.predict_risk`. For a multi-state model, plot only the state occupancies."""
    if is_multi_state:
        risks = risks[risks["quantity"] == "occupancy"]
    for (quantity, event), rows in group_rows(risks, "quantity", "event"):
        suffix = " (expected number)" if quantity == "count" else ""
        plot_band(axes, rows, label=escape_label(event) + suffix)
    has_counts = (risks["quantity"] == "count").any()
    axes.set(xlim=(landmark, end_time), ylim=(0, None if has_counts else 1))
    if is_multi_state:
        axes.set_ylabel("Probability of each state")
    else:
        axes.set_ylabel("Risk or count" if has_counts else "Risk")
    axes.yaxis.tick_right()
    axes.yaxis.set_label_position("right")
    axes.spines["top"].set_visible(False)
    axes.spines["left"].set_linestyle((0, (4, 3)))
    axes.legend(loc="upper left", frameon=False)


def prediction(
    fit: FitResults,
    visits: Any,
    subjects: Any = None,
    *,
    landmark: float,
    horizon: float | None = None,
    out_of_range: Literal["raise", "allow"] = "raise",
) -> "Figure":
    """Plot one subject's markers up to a landmark time, and its predicted risks after it.

    Args:
        fit: the fitted model.
        visits: the subject's measurements.
        subjects: the subject's covariates.
        landmark: the time at which the prediction is made.
        horizon: the duration to plot after `landmark`. By default, the plot ends at the fit's last follow-up time.
        out_of_range: as in `Fit.predict_risk`.
    """
    model = fit.model
    model.require_markers("plot.prediction()")
    model.require_events("plot.prediction()")
    measurements = tabulate_measurements(model, fit.design, (visits, subjects), landmark)
    end_time = fit.design.state.max_follow_up_time if horizon is None else landmark + horizon
    if measurements.attrs["subjects"] != 1:
        raise ModelError("This plot takes one subject. Select its rows of both tables.")
    if not end_time > landmark:
        raise ModelError("Give a positive horizon=. By default it runs to the fit's last follow-up time.")
    first_visit_time = measurements["time"].min() if len(measurements) else landmark
    start_time = min(first_visit_time, measurements.attrs["entry"])
    marker_means = fit.predict_marker(
        visits, subjects, landmark=landmark, times=np.linspace(start_time, landmark, 50), out_of_range=out_of_range
    )
    risks = fit.predict_risk(
        visits,
        subjects,
        landmark=landmark,
        times=np.linspace(landmark, end_time, 25),
        future="hold",
        out_of_range=out_of_range,
    )
    subject_id = risks.iloc[0, 0]
    if risks["estimate"].isna().all():
        raise DataError(f"Subject {subject_id} has no risk to plot: {risks['note'].iloc[0]}.")

    marker_count = len(model.markers)
    figure = create_figure(8, 1.6 + 1.9 * marker_count)
    width_ratios = [max((landmark - start_time) / (end_time - landmark), 0.3), 1]
    grid = figure.add_gridspec(marker_count, 2, width_ratios=width_ratios, wspace=0)
    figure.get_layout_engine().set(w_pad=0.0, wspace=0, rect=(0.015, 0, 0.97, 1))  # type: ignore[union-attr, call-arg]
    time_span = end_time - start_time
    for row_index, (name, marker) in enumerate(model.markers.items()):
        axes = figure.add_subplot(grid[row_index, 0])
        marker_rows = measurements[measurements["marker"] == name]
        plot_band(axes, marker_means[marker_means["marker"] == name], color="0.3")
        axes.plot(marker_rows["time"], marker_rows["observed"], "o", color="black", markersize=4, clip_on=False)
        axes.set(
            ylabel=escape_label(model.format_label(marker.parsed_formula.lhs)),
            xlim=(start_time - 0.03 * time_span, landmark),
        )
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xticks([tick for tick in axes.get_xticks() if start_time <= tick < landmark - 0.04 * time_span])
        axes.tick_params(labelbottom=row_index == marker_count - 1)
    _plot_risk_panel(figure.add_subplot(grid[:, 1]), risks, landmark, end_time, is_multi_state=bool(model.state))
    figure.supxlabel(escape_label(format_time_label(fit)), fontsize="medium")
    figure.suptitle(escape_label(f"Subject {subject_id}, as known at {model.time} {landmark:g}"), fontsize="medium")
    return figure


def trajectories(fit: FitResults, visits: Any, subjects: Any = None, *, marker: str | None = None) -> "Figure":
    """Plot each subject's measurements, with its fitted mean given its data up to its last visit.

    Args:
        fit: the fitted model.
        visits: the measurements of at most 36 subjects, each of which gets a panel.
        subjects: their covariates.
        marker: the marker to plot. The default is the model's first marker.
    """
    model = fit.model
    model.require_markers("plot.trajectories()")
    marker_name = next(iter(model.markers)) if marker is None else marker
    require_choice("marker", marker_name, model.markers)
    measurements = tabulate_measurements(model, fit.design, (visits, subjects), None)
    last_visit_times = measurements.groupby(measurements.columns[0], sort=True, observed=True)["time"].max()
    figure, panels = create_panels(
        [f"{model.id} {subject_id}" for subject_id in last_visit_times.index],
        format_time_label(fit),
        model.format_label(model.markers[marker_name].parsed_formula.lhs),
    )
    times = np.linspace(measurements["time"].min(), measurements["time"].max(), 120)
    time_step = np.diff(times)[0]
    fitted = fit.predict_marker(visits, subjects, landmark=None, times=times, markers=marker_name, out_of_range="allow")
    for axes, subject_id in zip(panels, last_visit_times.index, strict=True):
        subject_rows = measurements[measurements.iloc[:, 0] == subject_id]
        curve = fitted[fitted.iloc[:, 0] == subject_id]
        start_time = subject_rows["time"].min() - time_step
        end_time = last_visit_times[subject_id] + time_step
        plot_band(axes, curve[curve["time"].between(start_time, end_time)])
        points = subject_rows.loc[subject_rows["marker"] == marker_name, ["time", "observed"]].to_numpy()
        axes.plot(*points.T, "o", color="black", markersize=3)
        if axes is not panels[0]:
            axes.sharey(panels[0])
    return figure


def plot_patient(patient: PatientSummary, time_label: str) -> "Figure":
    """Plot a panel for each marker and one for each kind of quantity, on one time axis, for a patient report."""
    kinds = list(dict.fromkeys(kind for kind, _ in patient.quantities))
    panel_count = len(patient.markers) + len(kinds)
    figure = create_figure(7.5, min(0.5 + 1.7 * panel_count, max(6, 1.1 * panel_count)))
    panels = figure.subplots(panel_count, sharex=True, squeeze=False)[:, 0]
    to_dates = patient.calendar.to_dates
    for axes, marker in zip(panels, patient.markers, strict=False):
        plot_band(axes, marker.curve.assign(time=to_dates(marker.curve["time"])), color="0.3", label="underlying level")
        axes.plot(
            to_dates(marker.measurements["time"]),
            marker.measurements["value"],
            "o",
            color="black",
            markersize=4,
            label="measured",
        )
        axes.set_ylabel(escape_label(marker.label, 18))
    for axes, panel_kind in zip(panels[len(patient.markers) :], kinds, strict=True):
        for index, ((kind, event), curve) in enumerate(zip(patient.quantities, patient.curves, strict=True)):
            if kind == panel_kind:
                table = pd.DataFrame(curve * (100 if kind == "risk" else 1), columns=["estimate", "lower", "upper"])
                plot_band(
                    axes, table.assign(time=to_dates(patient.curve_times)), color=f"C{index}", label=escape_label(event)
                )
        axes.set(ylabel="Risk (%)" if panel_kind == "risk" else "Expected number", ylim=(0, None))
    for index, axes in enumerate(panels):
        axes.axvline(to_dates(patient.landmark), color="0.5", linestyle="--", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
        if not 0 < index < len(patient.markers):
            axes.legend(frameon=False, loc="upper left", fontsize="small", ncols=2)
    if patient.calendar.origin is None:
        panels[-1].set_xlabel(escape_label(time_label))
    else:
        set_date_ticks(panels[-1].xaxis)
    figure.align_ylabels()
    return figure
