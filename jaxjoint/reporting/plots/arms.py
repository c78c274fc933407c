"""Plots that compare the arms of a study."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxjoint.errors import ModelError, require_choice
from jaxjoint.evaluation import group_summaries
from jaxjoint.prediction.treatment_effects import list_levels
from jaxjoint.prediction.trial_forecast import TrialForecast
from jaxjoint.reporting.plots.panels import (
    create_figure,
    create_panels,
    escape_label,
    format_time_label,
    group_rows,
    plot_band,
    require_columns,
    set_date_ticks,
)
from jaxjoint.reporting.results import FitResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_QUANTITY_LABELS = {
    "survival": "Survival probability",
    "rmst": "Restricted mean survival time",
    "risk": "Cumulative incidence",
    "count": "Mean number of events",
    "occupancy": "Probability of the state",
}


def standardized(table: pd.DataFrame, quantity: str = "survival") -> "Figure":
    """Plot one `quantity` in `table`, the result of `Fit.standardize`.

    Each setting gets a curve, and any contrasts get an adjacent panel.
    """
    require_columns(table, "setting", "contrast")
    require_choice("quantity", quantity, table["quantity"].unique())
    quantity_rows = table[table["quantity"] == quantity]
    sorted_rows = quantity_rows.sort_values("event", kind="stable", key=lambda events: events.astype(str))
    groups = list(group_rows(sorted_rows, "event", "contrast"))
    titles = [f"{event}{': difference' if is_contrast else ''}" for (event, is_contrast), _ in groups]
    figure, panels = create_panels(
        titles, table.attrs.get("time_label", "time since entry"), _QUANTITY_LABELS[quantity], max_column_count=2
    )
    for axes, ((_, is_contrast), rows) in zip(panels, groups, strict=True):
        for (setting,), curve in group_rows(rows, "setting"):
            plot_band(axes, curve, label=escape_label(setting))
        if is_contrast:
            axes.axhline(0, color="0.6", linewidth=0.8)
        axes.legend(frameon=False)
    return figure


def mean_trajectories(fit: FitResults, by: str | None = None) -> "Figure":
    """Plot each marker's mean trajectory in each arm, with the means of the measurements in bins of time.

    A curve is the mean over all the arm's subjects, as if none left the study. The points are of those who remained, so
    the two diverge if the marker predicts an event.

    Args:
        fit: a fit that holds its data.
        by: the covariate whose initial values define the arms, or None for the whole cohort.
    """
    model = fit.model
    model.require_markers("plot.mean_trajectories()")
    arms = group_summaries.split_cohort(fit.design, fit.get_full_cohort("plot.mean_trajectories"), by)
    figure, panels = create_panels([""] * len(model.markers), format_time_label(fit), "")
    for axes, name in zip(panels, model.markers, strict=True):
        axes.set_ylabel(escape_label(f"Mean of {model.format_submodel_label(name)}", 36))
        for index, (label, cohort) in enumerate(arms.items()):
            if not len(cohort.markers[name].subject_index):
                continue
            curve = group_summaries.compute_mean_trajectory(model, fit.thinned_draws, cohort, name)
            plot_band(axes, curve, color=f"C{index}", label=escape_label(f"{label}: model, without dropout"))
            means = group_summaries.compute_observed_means(model, fit.design, cohort, name)
            point_label = escape_label(f"{label}: observed")
            axes.plot(means["time"], means["observed"], "o", color=f"C{index}", markersize=4, label=point_label)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False, fontsize="small"
    )
    figure.set_figwidth(max(figure.get_figwidth(), 6.5))
    return figure


def survival(fit: FitResults, by: str | None = None) -> "Figure":
    """Plot standardized survival over the Kaplan-Meier curve of each arm, with the numbers at risk.

    The two estimate the same curve if the arms were randomised. The arguments are as in `mean_trajectories`.
    """
    model = fit.model
    if not any(map(model.is_absorbing_event, model.events.values())):
        raise ModelError("plot.survival() needs an event that ends follow-up, and this model has none.")
    cohort = fit.get_full_cohort("plot.survival")
    arms = group_summaries.split_cohort(fit.design, cohort, by)
    observed = [group_summaries.ObservedSurvival(model, arm_cohort) for arm_cohort in arms.values()]
    max_duration = max(arm.max_duration for arm in observed)
    settings = {} if by is None else {by: list_levels(fit.design, cohort, by, observed_only=True)}
    table = fit.standardize(settings, times=np.linspace(0, max_duration, 41))
    curves = group_rows(table[(table["quantity"] == "survival") & ~table["contrast"]], "setting")

    figure = create_figure(7, 4.4 + 0.25 * len(arms))
    axes, count_axes = figure.subplots(2, sharex=True, height_ratios=[3.6, 0.25 * len(arms) + 0.1])
    ticks = [tick for tick in axes.xaxis.get_major_locator().tick_values(0, max_duration) if 0 <= tick <= max_duration]
    for index, (label, arm, (_, curve)) in enumerate(zip(arms, observed, curves, strict=True)):
        color = f"C{index}"
        plot_band(axes, curve, color=color, label=escape_label(f"{label}: model"))
        axes.step(
            *arm.estimate_curve(),
            where="post",
            color=color,
            linewidth=0.9,
            label=escape_label(f"{label}: Kaplan-Meier"),
        )
        for tick, count in zip(ticks, arm.count_at_risk(np.array(ticks)), strict=True):
            count_axes.text(
                tick, -index, f"{count:,}", color=color, horizontalalignment="center", verticalalignment="center"
            )
    axes.set(
        xlabel=escape_label(table.attrs["time_label"]),
        ylabel=_QUANTITY_LABELS["survival"],
        xticks=ticks,
        ylim=(0, 1.02),
    )
    axes.tick_params(labelbottom=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small")
    count_axes.set_title("Number at risk", loc="left", fontsize="medium")
    count_axes.set_yticks(-np.arange(len(arms)), [escape_label(label, 24) for label in arms])
    count_axes.set_ylim(0.5 - len(arms), 0.5)
    count_axes.tick_params(length=0, labelbottom=False)
    count_axes.spines[:].set_visible(False)
    return figure


def trial_forecast(forecast: TrialForecast) -> "Figure":
    """Plot the number of events by date in `forecast`, the result of `Fit.forecast_trial`, with its milestones."""
    figure, (axes,) = create_panels([""], "Date", "Cumulative number of events")
    figure.set_size_inches(7, 4.2)
    plot_band(axes, forecast.events.sort_values("date"), "date", label="forecast")
    milestones = forecast.milestones.dropna(subset="estimate")
    if len(milestones):
        upper = milestones["upper"].fillna(max(forecast.events["date"].max(), milestones["estimate"].max()))
        axes.hlines(milestones["events"], milestones["lower"], upper, color="C3")
        axes.plot(milestones["estimate"], milestones["events"], "o", color="C3", label="date of the target number")
    if pd.api.types.is_datetime64_any_dtype(forecast.events["date"]):
        set_date_ticks(axes.xaxis)
    axes.legend(frameon=False, loc="upper left")
    return figure
