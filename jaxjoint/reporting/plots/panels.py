"""The figures, panels, bands and labels that all plots share."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxjoint.errors import ModelError
from jaxjoint.formula.expression import Name
from jaxjoint.reporting.results import FitResults

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANEL_COUNT = 36


def escape_label(value: object, width: int = 60) -> str:
    """Wrap user-supplied text to at most two lines of `width` characters, and escape it for matplotlib.

    Matplotlib interprets dollar signs as mathematics, and omits labels that start with an underscore from legends.
    """
    label = textwrap.fill(str(value), width, max_lines=2, placeholder="...").replace("$", r"\$")
    return "\u200b" + label if label.startswith("_") else label


def create_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Install jaxjoint with its 'plot' extra.") from error
    return pyplot.figure(figsize=(width, height), layout="constrained")


def create_panels(
    titles: Sequence[object], xlabel: str, ylabel: str, max_column_count: int = 3
) -> tuple["Figure", list["Axes"]]:
    """Create a figure with a grid of panels, one for each of `titles`, and shared axis labels."""
    if not 0 < len(titles) <= MAX_PANEL_COUNT:
        raise ModelError(f"A figure takes from 1 to {MAX_PANEL_COUNT} panels, and this one would have {len(titles):,}.")
    column_count = min(len(titles), max_column_count)
    row_count = math.ceil(len(titles) / column_count)
    figure = create_figure(1.4 + 3.6 * column_count, 0.8 + 2.8 * row_count)
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(escape_label(title, 40), fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(escape_label(xlabel), fontsize="medium")
    figure.supylabel(escape_label(ylabel), fontsize="medium")
    return figure, panels


def plot_band(axes: "Axes", table: pd.DataFrame, x_column: str = "time", **line_style: Any) -> None:
    """Plot the column `estimate` as a line, with a shaded band from `lower` to `upper`."""
    (line,) = axes.plot(table[x_column], table["estimate"], **line_style)
    axes.fill_between(table[x_column], table["lower"], table["upper"], color=line.get_color(), alpha=0.2, linewidth=0)


def require_columns(table: pd.DataFrame, *columns: str) -> None:
    for column in columns:
        if column not in table:
            raise ModelError(f"That table has no column {column!r}, so it is not the one that this plot takes.")


def group_rows(table: pd.DataFrame, *columns: str) -> Iterator[tuple[Any, pd.DataFrame]]:
    """Group `table` by `columns`, and iterate over the (key tuple, rows) pairs in order of first appearance."""
    require_columns(table, *columns)
    return iter(table.groupby(list(columns), sort=False))


def set_decimal_log_ticks(axis: Any) -> None:
    """Label a logarithmic `axis` with 0.5, 1, 2, 5 and so on, if it spans fewer than three decades."""
    if np.ptp(np.log10(axis.get_view_interval())) < 3:
        axis.get_major_locator().set_params(subs=(1, 2, 5))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


def set_date_ticks(axis: Any) -> None:
    """Label an `axis` of dates concisely, so that the labels do not overlap."""
    from matplotlib import dates

    axis.set_major_formatter(dates.ConciseDateFormatter(axis.get_major_locator()))


def format_time_label(fit: FitResults) -> str:
    """Return the name of the time column, with any unit."""
    return fit.model.format_label(Name(fit.model.time))
