"""Plots of a fit's residuals."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy import special

from betahat.analysis.diagnostics.autocorrelation import MAX_LAGS
from betahat.analysis.diagnostics.auxiliary import FitResiduals, get_diagnostic_fit
from betahat.analysis.diagnostics.influence import find_most_influential_rows, influence
from betahat.data.columns import Array, Floats
from betahat.errors import InputError
from betahat.plot.axes import GRAY, ensure_axes, ensure_subplots, set_labels
from betahat.plot.scatter import draw_scatter
from betahat.results import distributions
from betahat.results.fit import Fit
from betahat.validation import validate_integer


def residuals(fit: Fit, ax: Any = None) -> Array:
    """Draw four diagnostic plots of the studentized residuals, and return their Axes.

    They are residuals against fitted values, a normal Q-Q plot, a scale-location plot, and
    residuals against leverage. The first and third show binned means in red. The last labels the
    row positions of the three largest Cook's distances.

    Args:
        fit: A fit whose rows are in memory.
        ax: Four Axes to draw on. The default is a new figure.
    """
    measures = influence(fit)
    studentized = measures.studentized
    fitted_values = fit.fittedvalues
    axes = ensure_subplots(ax, 4)
    fitted_ax, qq_ax, scale_ax, leverage_ax = axes
    y_label = "Studentized residual"

    draw_scatter(fitted_ax, fitted_values, studentized, show_binned_means=True)
    set_labels(fitted_ax, "Fitted value", y_label, "Residuals against fitted")

    _draw_normal_qq(qq_ax, studentized)
    set_labels(qq_ax, "Normal quantile", y_label, "Normal Q-Q")

    draw_scatter(scale_ax, fitted_values, np.sqrt(np.abs(studentized)), show_binned_means=True)
    set_labels(scale_ax, "Fitted value", "Root of |studentized residual|", "Scale-location")

    draw_scatter(leverage_ax, measures.leverage, studentized)
    set_labels(leverage_ax, "Leverage", y_label, "Leverage, and the most influential positions")
    leverage_ax.xaxis.set_major_locator(MaxNLocator(5))
    influential_rows = find_most_influential_rows(measures, 3)
    # A different vertical alignment for each label separates those of nearby points.
    for row, vertical in zip(influential_rows, ("bottom", "top", "center"), strict=False):
        point = measures.leverage[row], studentized[row]
        horizontal = "left" if point[0] < np.mean(leverage_ax.get_xlim()) else "right"
        leverage_ax.annotate(
            f" {row} ", point, ha=horizontal, va=vertical, fontsize="small", color="C0"
        )
        leverage_ax.plot(*point, "o", color="C0", markersize=4)

    for subplot in (fitted_ax, leverage_ax):
        subplot.axhline(0, color=GRAY, linewidth=0.7, linestyle=":")
    return axes


def _draw_normal_qq(ax: Axes, values: Floats) -> None:
    """Draw a normal Q-Q plot of the finite `values`.

    Above 1,000 values most points would overlap. Only the 30 most extreme in each tail are then
    drawn, with up to 900 others that are evenly spaced along the x axis.
    """
    values = np.sort(values[np.isfinite(values)])
    value_count = len(values)
    ranks = np.arange(value_count)
    if value_count > 1000:
        spaced_ranks = special.ndtr(np.linspace(-6, 6, 900)) * (value_count - 1)
        ranks = np.unique(np.concatenate([ranks[:30], spaced_ranks.astype(int), ranks[-30:]]))
    normal_quantiles = np.asarray(special.ndtri((ranks + 0.5) / value_count), float)
    draw_scatter(ax, normal_quantiles, values[ranks])
    ax.axline((0, 0), slope=1, color="C3", linewidth=1)


def autocorrelation(
    fit: Fit, lags: int | None = None, alpha: float = 0.05, ax: Axes | None = None
) -> Axes:
    """Plot the autocorrelation function of the residuals, with a band for independent errors.

    Args:
        fit: A fit of one time series, whose rows are in memory.
        lags: The highest lag: less than `nobs`, and at most 1,000. The default is the smallest of
            10 log10(nobs), nobs / 2 and 40.
        alpha: The probability that an autocorrelation of independent errors is outside the band.
        ax: The Axes to draw on. The default is a new figure.
    """
    distributions.check_alpha(alpha)
    diagnostic_fit = get_diagnostic_fit(fit, "An autocorrelation plot")
    nobs = diagnostic_fit.nobs
    if lags is None:
        lags = min(40, nobs // 2, int(10 * math.log10(nobs)))
    else:
        lags = validate_integer(lags, "lags")
    if lags > (max_lags := min(nobs - 1, MAX_LAGS)):
        raise InputError(f"lags={lags:,} is too large: the plot shows at most {max_lags:,} lags.")
    series, _ = FitResiduals(diagnostic_fit).build_padded_series(lags, "an autocorrelation plot")
    series /= np.abs(series).max()  # so that the products cannot overflow
    products = np.array([series[lag:] @ series[: len(series) - lag] for lag in range(lags + 1)])
    half_width = distributions.compute_t_critical_value(alpha / 2, math.inf) / math.sqrt(nobs)
    ax = ensure_axes(ax)
    ax.axhspan(-half_width, half_width, color="C0", alpha=0.15, linewidth=0)
    ax.stem(np.arange(1, lags + 1), products[1:] / products[0], basefmt=" ")
    ax.axhline(0, color=GRAY, linewidth=0.7)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    set_labels(ax, "Lag", "Autocorrelation of the residuals")
    return ax
