"""Plots of a fit's parameters."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxjoint.errors import ModelError, require_choice
from jaxjoint.reporting.numbers import format_number
from jaxjoint.reporting.plots.panels import (
    create_figure,
    create_panels,
    escape_label,
    format_time_label,
    group_rows,
    plot_band,
    set_decimal_log_ticks,
)
from jaxjoint.reporting.results import FitResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _make_time_grid(fit: FitResults) -> np.ndarray:
    """Return 100 equally spaced times after the earliest baseline edge, up to the last follow-up time."""
    start_time = min(hazard.baseline.edges[0] for hazard in fit.design.hazards.values())
    return np.linspace(start_time, fit.design.state.max_follow_up_time, 101)[1:]


def forest(fit: FitResults, *, per: Mapping[Any, float] | None = None) -> "Figure":
    """Draw a forest plot of the hazard ratios and their 95% intervals. `per` is as in `Fit.hazard_ratios`."""
    fit.model.require_events("plot.forest()")
    table = fit.hazard_ratios(per=per)
    if not len(table):
        raise ModelError("The hazards have no terms to plot.")
    figure = create_figure(8.5, 1 + 0.36 * len(table))
    axes = figure.add_subplot()
    y_positions = -np.arange(len(table))
    event_indices, _ = pd.factorize(table.index.get_level_values("event"))
    colors = [f"C{event_index}" for event_index in event_indices]
    axes.hlines(y_positions, table["lower"], table["upper"], colors=colors)
    axes.scatter(table["estimate"], y_positions, c=colors, zorder=3)
    axes.axvline(1, color="0.6", linewidth=0.8)
    has_one_event = len(fit.model.events) == 1
    labels = [unit if has_one_event else f"{event}: {unit}" for (event, _), unit in table["unit"].items()]
    axes.set_yticks(y_positions, [escape_label(label, 48) for label in labels])
    for y_position, (estimate, lower, upper) in zip(
        y_positions, table[["estimate", "lower", "upper"]].to_numpy(), strict=True
    ):
        text = f"{format_number(estimate)} ({format_number(lower)} to {format_number(upper)})"
        axes.text(1.03, y_position, text, transform=axes.get_yaxis_transform(), verticalalignment="center")
    subject = f" of {next(iter(fit.model.events))}" if has_one_event else ""
    axes.set(
        xscale="log", xlabel=escape_label(f"Hazard ratio{subject}, with its 95% interval"), ylim=(0.4 - len(table), 0.6)
    )
    set_decimal_log_ticks(axes.xaxis)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    return figure


def baseline_hazard(fit: FitResults) -> "Figure":
    """Plot each event's hazard on that event's time scale, with every covariate and association set to 0."""
    fit.model.require_events("plot.baseline_hazard()")
    figure, panels = create_panels(list(fit.model.events), format_time_label(fit), "Baseline hazard")
    for axes, (name, hazard) in zip(panels, fit.design.hazards.items(), strict=True):
        table = fit.baseline_hazard(np.linspace(hazard.baseline.edges[0], hazard.baseline.edges[-1], 201)[1:])
        group_columns = ["event", "stratum"] if hazard.strata else ["event"]
        for key, rows in group_rows(table[table["event"] == name], *group_columns):
            plot_band(axes, rows, label=escape_label(key[1]) if hazard.strata else None)
        axes.set(yscale="log", xlabel="since the clock restarted" if hazard.has_clock_reset else None)
        if hazard.strata:
            axes.legend(frameon=False)
    return figure


def time_varying_effects(fit: FitResults) -> "Figure":
    """Plot the hazard ratio of each term that interacts with time, as in `Fit.time_varying_effects`."""
    fit.model.require_events("plot.time_varying_effects()")
    groups = list(group_rows(fit.time_varying_effects(_make_time_grid(fit)), "event", "term"))
    figure, panels = create_panels([": ".join(key) for key, _ in groups], format_time_label(fit), "Hazard ratio")
    for axes, (_, rows) in zip(panels, groups, strict=True):
        plot_band(axes, rows)
        axes.axhline(1, color="0.6", linewidth=0.8)
        axes.set_yscale("log")
        set_decimal_log_ticks(axes.yaxis)
    return figure


def traces(fit: FitResults, labels: Sequence[tuple[str, str]] | None = None) -> "Figure":
    """Draw trace plots of each chain for the parameters in `labels`, by default the nine with the lowest ESS."""
    if fit.result.method != "sample":
        raise ModelError("traces() needs the chains of a fit from sample().")
    if labels is None:
        labels = fit.summary()[["ess_bulk", "ess_tail"]].min(axis=1).nsmallest(9).index.tolist()
    for label in labels:
        require_choice("parameter", label, fit.design.labels)
    figure, panels = create_panels([": ".join(label) for label in labels], "draw", "")
    for axes, label in zip(panels, labels, strict=True):
        axes.plot(fit.result.draws[..., fit.design.labels.index(label)].T, linewidth=0.5, alpha=0.7)
    return figure
