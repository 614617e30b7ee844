"""Creation, labeling and decoration of the Axes of every plot."""

import math
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter

from betahat.data.columns import Array
from betahat.errors import InputError
from betahat.report.cells import escape_control_characters

GRAY = "0.45"
_MAX_CATEGORY_TICKS = 12


def ensure_axes(ax: Axes | None, height: float = 4.2) -> Axes:
    """Return `ax`, or if it is None, the Axes of a new figure that is `height` inches high."""
    return pyplot.subplots(figsize=(6.8, height), layout="constrained")[1] if ax is None else ax


def ensure_subplots(ax: Any, subplot_count: int) -> Array:
    """Return a flat array of `subplot_count` Axes: those in `ax`, or a new grid if it is None."""
    if ax is None:
        column_count = subplot_count if subplot_count < 4 else math.ceil(math.sqrt(subplot_count))
        row_count = math.ceil(subplot_count / column_count)
        figure_size = (0.8 + 4 * column_count, 0.4 + 3.2 * row_count)
        figure = pyplot.figure(figsize=figure_size, layout="constrained")
        ax = [figure.add_subplot(row_count, column_count, i + 1) for i in range(subplot_count)]
    if np.size(ax) != subplot_count:
        raise InputError(
            f"This plot has {subplot_count} subplots, so ax must contain {subplot_count} Axes, "
            f"not {np.size(ax)}."
        )
    return np.ravel(ax)


def escape_label(text: object) -> str:
    """Return `text` escaped so that matplotlib draws it literally.

    matplotlib parses text between dollar signs as mathtext, and omits legend labels that start
    with an underscore.
    """
    text = escape_control_characters(str(text))
    if pyplot.rcParams["text.parse_math"]:
        text = text.replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def set_labels(ax: Axes, x_label: object, y_label: object, title: str = "") -> None:
    """Set the escaped axis labels and title, and hide the top and right spines."""
    ax.set(xlabel=escape_label(x_label), ylabel=escape_label(y_label), title=escape_label(title))
    ax.spines[["top", "right"]].set_visible(False)


def set_date_axis(ax: Axes) -> None:
    """Format the x axis as dates. Its values are days since 1970-01-01."""
    ax.xaxis_date()
    formatter = ConciseDateFormatter(ax.xaxis.get_major_locator())  # type: ignore[no-untyped-call]
    ax.xaxis.set_major_formatter(formatter)


def set_category_axis(ax: Axes, labels: Array) -> None:
    """Label x = 0, 1, ... with `labels`, using at most 12 evenly spaced ticks."""
    indices = range(0, len(labels), math.ceil(len(labels) / _MAX_CATEGORY_TICKS))
    ax.set_xticks(indices, [escape_label(labels[index]) for index in indices])


def add_legend(ax: Axes, column_count: int = 5) -> None:
    """Add a legend above the Axes."""
    ax.legend(
        frameon=False, fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), ncols=column_count
    )
