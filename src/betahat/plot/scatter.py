"""Scatter plots that become density plots for large samples."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm

from betahat.data.columns import Array, Floats
from betahat.plot.axes import GRAY

type AxisLimits = tuple[float, float]

_MAX_SCATTER_POINTS = 5000
_BIN_COUNTS = 160, 110  # along x and y
_CHUNK_SIZE = 1 << 16
_DENSITY_COLORMAP = LinearSegmentedColormap.from_list("density", ["0.8", "0.42"])


def draw_scatter(ax: Axes, x: Floats, y: Floats, show_binned_means: bool = False) -> None:
    """Draw the finite points, or their density if there are more than 5,000.

    With `show_binned_means`, also draw the mean of y in quantile bins of x, given 20 points.
    """
    if not np.isfinite(x.sum() + y.sum()):
        is_finite = np.isfinite(x) & np.isfinite(y)
        x = x[is_finite]
        y = y[is_finite]
    if len(x) == 0:
        return
    if len(x) <= 300:
        ax.scatter(x, y, s=18, color=GRAY, alpha=0.75, linewidths=0)
    elif len(x) <= _MAX_SCATTER_POINTS:
        ax.scatter(x, y, s=7, color=GRAY, alpha=0.4, linewidths=0)
    else:
        _draw_density(ax, x, y)
    if show_binned_means and len(x) >= 20:
        _draw_binned_means(ax, x, y)


def _draw_density(ax: Axes, x: Floats, y: Floats) -> None:
    x_limits = _compute_padded_limits(x)
    y_limits = _compute_padded_limits(y)
    counts = _compute_histogram(x, y, (x_limits, y_limits))
    ax.imshow(
        np.ma.masked_equal(counts, 0),
        cmap=_DENSITY_COLORMAP,
        norm=LogNorm(1, max(2, counts.max())),
        aspect="auto",
        origin="lower",
        extent=(*x_limits, *y_limits),
        interpolation="nearest",
    )


def _draw_binned_means(ax: Axes, x: Floats, y: Floats) -> None:
    """Draw a line through the means of up to 30 quantile bins of x, from at most 200,000 points."""
    stride = len(x) // 200_000 + 1
    order = np.argsort(x[::stride])
    bin_count = min(30, int(math.sqrt(len(x)) / 1.5))
    x_means, y_means = (
        [bin_values.mean() for bin_values in np.array_split(values[::stride][order], bin_count)]
        for values in (x, y)
    )
    ax.plot(x_means, y_means, color="C3", linewidth=1.3)


def _compute_padded_limits(values: Floats) -> AxisLimits:
    """Return the range of `values` with a 3% margin at each end. Its width is never 0."""
    low = float(values.min())
    high = float(values.max())
    margin = 0.03 * ((high - low) or abs(low) or 1)
    return low - margin, high + margin


def _compute_histogram(x: Floats, y: Floats, limits: tuple[AxisLimits, AxisLimits]) -> Array:
    """Return the number of points in each bin, with shape (y bins, x bins).

    Bin indices are computed arithmetically. np.histogram2d searches for them, ten times slower.
    """
    counts = np.zeros(math.prod(_BIN_COUNTS), np.int64)
    for start in range(0, len(x), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        x_bins, y_bins = (
            ((values[chunk] - low) * (bin_count / (high - low))).astype(np.int32)
            for values, (low, high), bin_count in zip((x, y), limits, _BIN_COUNTS, strict=True)
        )
        counts += np.bincount(y_bins * _BIN_COUNTS[0] + x_bins, minlength=len(counts))
    return counts.reshape(_BIN_COUNTS[::-1])
