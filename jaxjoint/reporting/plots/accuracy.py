"""Plots of the tables that score predicted risks."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxjoint.evaluation.score_tables import DEFAULT_STRATEGIES
from jaxjoint.reporting.plots.panels import create_panels, escape_label, group_rows, plot_band, require_columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def format_window(event: str, landmark: float | str, horizon: float) -> str:
    """Describe an event and the interval over which its risk is predicted."""
    if isinstance(landmark, str):
        return f"{event}, within {horizon:g} of {landmark}"
    return f"{event}, from {landmark:g} to {landmark + horizon:g}"


def _create_window_panels(
    table: pd.DataFrame, required_column: str, xlabel: str, ylabel: str
) -> tuple["Figure", list[tuple["Axes", pd.DataFrame]]]:
    """Create a panel for each event, landmark and horizon, and pair it with its rows."""
    require_columns(table, required_column)
    groups = list(group_rows(table, "event", "landmark", "horizon"))
    figure, panels = create_panels([format_window(*key) for key, _ in groups], xlabel, ylabel)
    return figure, [(axes, rows) for axes, (_, rows) in zip(panels, groups, strict=True)]


def read_notes(table: pd.DataFrame) -> pd.Series:
    """Return the column `note` as text. In a table that was read from a file, an empty note is missing."""
    return table["note"].astype("string").fillna("")


def _format_model_label(model_name: object, rows: pd.DataFrame) -> str:
    """Return the model's name, with the note of its `rows`."""
    return escape_label(": ".join(filter(None, [str(model_name), read_notes(rows).iloc[0]])))


def roc(table: pd.DataFrame) -> "Figure":
    """Plot the ROC curves in `table`, the result of `jj.roc`."""
    figure, panels = _create_window_panels(table, "sensitivity", "1 - specificity", "Sensitivity")
    for axes, rows in panels:
        for (model_name,), curve in group_rows(rows, "model"):
            false_positive_rate = 1 - curve["specificity"]
            auc = np.trapezoid(curve["sensitivity"], false_positive_rate)
            annotation = read_notes(curve).iloc[0] or f"AUC {auc:.3f}"
            axes.plot(false_positive_rate, curve["sensitivity"], label=escape_label(f"{model_name}: {annotation}"))
        axes.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
        axes.set(xlim=(-0.01, 1), ylim=(0, 1.01))
        axes.legend(frameon=False, loc="lower right")
    return figure


def calibration(table: pd.DataFrame) -> "Figure":
    """Plot `table`, the result of `jj.calibration`. With `groups=` it has grouped points and a histogram."""
    figure, panels = _create_window_panels(table, "predicted", "Predicted risk", "Observed risk")
    for axes, window_rows in panels:
        limit = min(1.05 * np.nanmax([0.01, *window_rows[["predicted", "estimate"]].max()]), 1)
        for index, ((model_name,), rows) in enumerate(group_rows(window_rows, "model")):
            color = f"C{index}"
            kinds = rows.get("kind", pd.Series("curve", rows.index))
            curve, points, bins = (rows[kinds == kind] for kind in ("curve", "group", "histogram"))
            plot_band(axes, curve, "predicted", label=_format_model_label(model_name, curve), color=color)
            if len(points):
                axes.vlines(points["predicted"], points["lower"], points["upper"], color=color, linewidth=0.8)
                axes.plot(points["predicted"], points["estimate"], "o", color=color, markersize=4, clip_on=False)
                heights = 0.14 * limit * bins["count"] / bins["count"].max()
                axes.bar(bins["predicted"], heights, 2 * bins["predicted"].min(), -0.17 * limit, color=color, alpha=0.5)
        axes.axline((0, 0), slope=1, color="0.6", linewidth=0.8, label="perfect calibration")
        ticks = [tick for tick in axes.xaxis.get_major_locator().tick_values(0, limit) if 0 <= tick <= limit]
        axes.set(xticks=ticks, yticks=ticks, xlim=(0, limit), ylim=(-0.17 * limit * ("kind" in table), limit))
        axes.legend(frameon=False, loc="upper left", fontsize="small")
    return figure


def decision_curve(table: pd.DataFrame) -> "Figure":
    """Plot the net benefit in `table`, the result of `jj.compute_decision_curve`."""
    require_columns(table, "estimate")
    figure, panels = _create_window_panels(table, "threshold", "Threshold risk", "Net benefit")
    for axes, rows in panels:
        for (model_name,), curve in group_rows(rows, "model"):
            label = _format_model_label(model_name, curve)
            if model_name in DEFAULT_STRATEGIES:
                line_style = "--" if DEFAULT_STRATEGIES[model_name] else ":"
                axes.plot(curve["threshold"], curve["estimate"], line_style, color="0.3", linewidth=1, label=label)
            else:
                plot_band(axes, curve, "threshold", label=label)
        limit = 1.05 * np.nanmax([0.01, rows["upper"].max()])
        axes.set(xlim=(0, None), ylim=(-0.2 * limit, limit))
        axes.legend(frameon=False, loc="upper right", fontsize="small")
    return figure
