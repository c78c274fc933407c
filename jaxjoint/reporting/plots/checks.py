"""Plots of residuals and of posterior predictive checks."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxjoint.backend.precision import with_float64
from jaxjoint.data.cohort import is_first_row
from jaxjoint.evaluation.residuals import simulate_marginal_residuals
from jaxjoint.formula.expression import Name
from jaxjoint.reporting.plots.panels import (
    MAX_PANEL_COUNT,
    create_panels,
    escape_label,
    format_time_label,
    group_rows,
    plot_band,
)
from jaxjoint.reporting.results import FitResults

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_POINT_COUNT = 5_000
_STATISTIC_TITLES = {
    "mean": "Mean of {}",
    "sd": "SD of {}",
    "visits": "Measurements of {}",
    "survival": "Survival",
    "risk": "Cumulative incidence of {}",
    "count": "Mean number of {}",
}


def _plot_residual_panel(
    axes: "Axes", rows: pd.DataFrame, x_column: str, *, with_means: bool, replicated_rows: pd.DataFrame | None
) -> None:
    """Plot at most `_MAX_POINT_COUNT` residuals against `x_column`.

    Args:
        axes: the panel to draw on.
        rows: a table with the columns `x_column` and `residual`.
        x_column: the column on the horizontal axis.
        with_means: whether to plot the mean residual in each decile bin of `x_column`.
        replicated_rows: the residuals of replicated studies, whose bin means give a 95% band. If None, a line at 0
            is drawn instead.
    """
    sampled_rows = rows.sample(min(len(rows), _MAX_POINT_COUNT), random_state=0)
    axes.plot(sampled_rows[x_column], sampled_rows["residual"], ".", color="0.4", markersize=3, alpha=0.5)
    bin_edges = np.unique(np.quantile(rows[x_column], np.arange(1, 10) / 10, method="lower"))
    bin_means = rows.groupby(np.searchsorted(bin_edges, rows[x_column]))[[x_column, "residual"]].mean()
    if with_means:
        axes.plot(bin_means[x_column], bin_means["residual"], "o-", color="C3", markersize=3)
    if replicated_rows is None:
        axes.axhline(0, color="0.6", linewidth=0.8)
        return
    replicated_bins = np.searchsorted(bin_edges, replicated_rows[x_column])
    replicated_means = replicated_rows.groupby([replicated_bins, "replicate"])["residual"].mean().groupby(level=0)
    lower, upper = (replicated_means.quantile(probability).reindex(bin_means.index) for probability in (0.025, 0.975))
    axes.fill_between(bin_means[x_column], lower, upper, color="C0", alpha=0.4, linewidth=0, zorder=2)


def _list_martingale_views(fit: FitResults, event_name: str, rows: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Pair an event's residuals with up to four numeric covariates at entry or, if it has none, with the id order.

    Returns:
        For each panel, the axis label and a table with the columns `residual` and `x`.
    """
    cohort = fit.get_local_cohort("residuals")
    follow_up = cohort.follow_up[event_name]
    first_intervals = follow_up.select_intervals(is_first_row(follow_up.subject_index))
    interval_indices = cohort.ids[first_intervals.subject_index].get_indexer(rows.iloc[:, 0])
    covariates = {
        fit.model.format_label(Name(column)): values[interval_indices]
        for column, values in first_intervals.columns.items()
        if not isinstance(values, pd.Categorical)
    }
    if not covariates:
        covariates = {"subject, in id order": np.arange(len(rows))}
    max_view_count = min(max(MAX_PANEL_COUNT // len(fit.model.events), 1), 4)
    return [(label, rows[["residual"]].assign(x=values)) for label, values in list(covariates.items())[:max_view_count]]


def _plot_cox_snell_residuals(groups: list[tuple[str, pd.DataFrame]]) -> "Figure":
    """Plot the Nelson-Aalen cumulative hazard of the residuals in each (event name, rows) pair."""
    figure, panels = create_panels([name for name, _ in groups], "Cox-Snell residual", "Its cumulative hazard")
    for axes, (_, rows) in zip(panels, groups, strict=True):
        sorted_rows = rows.sort_values("residual")
        at_risk_counts = np.arange(len(sorted_rows), 0, -1)
        axes.step(sorted_rows["residual"], np.cumsum(sorted_rows["observed"] / at_risk_counts), where="post")
        axes.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
    return figure


def residuals(fit: FitResults, kind: str = "quantile") -> "Figure":
    """Plot residuals against variables that are unrelated to them if the model is correct.

    Cox-Snell residuals are instead plotted as their cumulative hazard. Dropout causes a trend in marginal residuals,
    so their means are drawn over a 95% band from replicated studies. `kind` is as in `Fit.residuals`.
    """
    table = fit.residuals(kind)
    if kind == "subject":
        # Subject-level fitted values are shrunk towards the measurements, and so are correlated with the residuals.
        table["fitted"] = fit.residuals("marginal")["fitted"]
    # The first column holds the subject ids, and the second holds the marker or event names.
    groups = [(name, table.loc[rows.index]) for (name,), rows in group_rows(table.iloc[:, 1:], table.columns[1])]
    if kind == "cox_snell":
        return _plot_cox_snell_residuals(groups)
    xlabels = {"time": format_time_label(fit), "fitted": "fitted" if kind == "quantile" else "population mean"}
    # Each view is a tuple (submodel name, axis label, rows, x column) for one panel.
    views: list[tuple[str, str, pd.DataFrame, str]] = []
    for name, rows in groups:
        if kind == "martingale":
            views += [(name, xlabel, view_rows, "x") for xlabel, view_rows in _list_martingale_views(fit, name, rows)]
        else:
            views += [(name, xlabel, rows.iloc[:, 1:], x_column) for x_column, xlabel in xlabels.items()]
    replicates = None
    if kind == "marginal":
        replicates = with_float64(simulate_marginal_residuals)(
            fit.model, fit.residual_draws, fit.get_local_cohort("residuals"), 0
        )
    titles = [fit.model.format_submodel_label(name) for name, *_ in views]
    figure, panels = create_panels(titles, "", f"{kind.capitalize()} residual", max_column_count=2)
    for axes, (name, xlabel, rows, x_column) in zip(panels, views, strict=True):
        is_truncated = kind == "subject" and fit.model.markers[name].is_censored
        replicated_rows = None if replicates is None else replicates[replicates["marker"] == name]
        _plot_residual_panel(axes, rows, x_column, with_means=not is_truncated, replicated_rows=replicated_rows)
        axes.set_xlabel(escape_label(xlabel))
    return figure


def predictive_check(table: pd.DataFrame) -> "Figure":
    """Plot `table`, the result of `Fit.predictive_check`, with the data over the band of the replicates."""
    groups = list(group_rows(table, "submodel", "statistic"))
    labels = table.attrs.get("labels", {})
    titles = [_STATISTIC_TITLES[statistic].format(labels.get(name, name)) for (name, statistic), _ in groups]
    figure, panels = create_panels(titles, table.attrs.get("time_label", "time"), "")
    for axes, ((_, statistic), panel_rows) in zip(panels, groups, strict=True):
        line_format = "o" if statistic in ("mean", "sd", "visits") else "--"
        arms = group_rows(panel_rows, "group") if "group" in table else [((None,), panel_rows)]
        for index, ((arm,), rows) in enumerate(arms):
            prefix = "" if arm is None else f"{arm}: "
            plot_band(axes, rows, color=f"C{index}", label=escape_label(f"{prefix}simulated"))
            color = "black" if arm is None else f"C{index}"
            axes.plot(
                rows["time"],
                rows["observed"],
                line_format,
                color=color,
                markersize=3,
                label=escape_label(f"{prefix}observed"),
            )
        if axes is not panels[0]:
            axes.sharex(panels[0])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure
