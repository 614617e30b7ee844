"""Plots of coefficients with their confidence intervals."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from betahat.analysis.regression_table import (
    list_aligned_names,
    resolve_named_fits,
    select_coefficient_names,
)
from betahat.data.columns import Array, Floats, Integers
from betahat.data.design import INTERCEPT
from betahat.data.key_conversion import normalize_key_value
from betahat.data.keys import Key, combine_keys, encode_key, factorize_key, get_key_values
from betahat.errors import InputError, InputTypeError
from betahat.plot.axes import (
    GRAY,
    add_legend,
    ensure_axes,
    escape_label,
    set_category_axis,
    set_date_axis,
    set_labels,
)
from betahat.results import distributions
from betahat.results.fits import Fits, get_fits_state, get_test_df
from betahat.results.grouped import GroupFits
from betahat.results.restrictions import find_term_index
from betahat.results.windows import WindowFits
from betahat.validation import format_names

_DOWNSAMPLING_BUCKET_COUNT = 1500


def coefficients(
    fits: Any,
    names: Sequence[str] | None = None,
    keep: Sequence[str] | None = None,
    alpha: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Plot the coefficients of one or more fits, with their confidence intervals.

    Args:
        fits: A Fit, a list of Fits, or a dict of Fits by name.
        names: The legend label of each fit. The default is the dict's keys, or (1), (2), ...
        keep: The terms to show, as in `table`. The default is all except the intercept.
        alpha: The significance level: the intervals have coverage 1 - alpha.
        ax: The Axes to draw on. The default is a new figure.
    """
    fits_by_name = resolve_named_fits(fits, names)
    fit_list = list(fits_by_name.values())
    terms = select_coefficient_names(fit_list, keep)
    if not keep and terms != [INTERCEPT]:
        terms = [term for term in terms if term != INTERCEPT]
    ax = ensure_axes(ax, height=min(40, 1.3 + len(terms) * (0.15 + 0.15 * len(fit_list))))
    aligned_names = list_aligned_names(fit_list)
    for fit_index, (name, fit) in enumerate(fits_by_name.items()):
        indices_by_term = {term: j for j, term in enumerate(aligned_names[fit_index])}
        rows = np.array([row for row, term in enumerate(terms) if term in indices_by_term], int)
        coefficient_indices = [indices_by_term[terms[row]] for row in rows]
        y_positions = rows + 0.6 * ((fit_index + 0.5) / len(fit_list) - 0.5)
        color = f"C{fit_index}"
        ax.hlines(y_positions, *fit.conf_int(alpha)[coefficient_indices].T, color=color)
        ax.plot(
            fit.params[coefficient_indices], y_positions, "o", color=color, label=escape_label(name)
        )
    ax.axvline(0, color=GRAY, linewidth=0.7, linestyle=":")
    ax.set_yticks(range(len(terms)), map(escape_label, terms))
    ax.set_ylim(len(terms) - 0.5, -0.5)
    set_labels(ax, f"Coefficient, with its {100 * (1 - alpha):g}% interval", "")
    if len(fit_list) > 1:
        add_legend(ax)
    return ax


def rolling(
    fits: Fits,
    terms: str | Sequence[str] | None = None,
    series: Any = None,
    response: Any = None,
    alpha: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Plot coefficients against time or a group key, with their confidence bands.

    Args:
        fits: The result of `rolling` or `expanding`, or of `ols_by` with one key.
        terms: The names of the coefficients to show. The default is all except the intercept.
        series: The key of the series to show. Required for panel data with several series.
        response: The key of the response to show. Required if there are several responses.
        alpha: The significance level: the bands have pointwise coverage 1 - alpha.
        ax: The Axes to draw on. The default is a new figure.
    """
    state = get_fits_state(fits)
    fit_indices, x_key = _select_fits(fits, series)
    params, bse, df = _select_response(fits, response)
    if isinstance(terms, str):
        terms = [terms]
    elif not terms:
        terms = fits.names[state.spec.intercept :] or fits.names
    ax = ensure_axes(ax)
    get_x_values = _prepare_x_axis(ax, fits, fit_indices, x_key)
    bands = []
    for line_index, term in enumerate(terms):
        j = find_term_index(term, fits.names)
        indices = _downsample_min_max(params[:, j], fit_indices)
        estimates = params[indices, j]
        x = get_x_values(indices)
        band = distributions.compute_t_interval(estimates, bse[indices, j], df[indices], alpha)
        bands.append(band)
        color = f"C{line_index}"
        ax.fill_between(x, *band.T, color=color, alpha=0.2, linewidth=0)
        ax.plot(x, estimates, color=color, linewidth=1, label=escape_label(fits.names[j]))
    _set_robust_y_limits(ax, np.concatenate(bands))
    if math.prod(ax.get_ylim()) < 0:  # the y range contains 0
        ax.axhline(0, color=GRAY, linewidth=0.7, linestyle=":")
    x_label = x_key.name if x_key else "Row"
    set_labels(ax, x_label, f"Coefficient, with its {100 * (1 - alpha):g}% band")
    if x_key and x_key.time_unit is not None:
        set_date_axis(ax)
    add_legend(ax)
    return ax


def _select_fits(fits: Fits, series: Any) -> tuple[Integers, Key | None]:
    """Return the indices of the fits to plot, from left to right, and the key of the x axis."""
    state = get_fits_state(fits)
    if isinstance(fits, GroupFits) and len(state.group_keys) == 1:
        return np.arange(len(fits)), state.group_keys[0]
    if not isinstance(fits, WindowFits):
        raise InputTypeError(f"Expected the result of rolling, expanding or ols_by, not {fits!r}.")
    fit_indices = _find_series_fits(fits, series)
    x_key = state.time_key
    if x_key is None and str(getattr(state.pandas_index, "dtype", "")).startswith("datetime"):
        x_key = encode_key(state.pandas_index, state.pandas_index.name or "Time", len(fits))
    return fit_indices, x_key


def _select_response(fits: Fits, response: Any) -> tuple[Floats, Floats, Array]:
    """Return each fit's coefficients, standard errors and degrees of freedom for `response`."""
    df = get_test_df(fits)
    if not isinstance(fits, WindowFits) or fits.keys is None:
        return fits.params, fits.bse, df
    response_index = _find_key_index(response, list(fits.keys), "response")
    return fits.params[:, response_index], fits.bse[:, response_index], df[:, response_index]


def _prepare_x_axis(
    ax: Axes, fits: Fits, fit_indices: Integers, x_key: Key | None
) -> Callable[[Integers], Array]:
    """Return a function from fit indices to x values, and set the ticks of a categorical key."""
    if x_key is None:
        return np.asarray(getattr(fits, "rows", fit_indices)).take
    if x_key.take_values(fit_indices[:1]).dtype.kind in "iufMm":
        return x_key.take_values
    set_category_axis(ax, x_key.take_values(fit_indices))
    x_positions = np.zeros(len(fits), np.int64)
    x_positions[fit_indices] = np.arange(len(fit_indices))
    return x_positions.take


def _set_robust_y_limits(ax: Axes, bands: Floats) -> None:
    """Set the y limits from quantiles of `bands`, if a few wide intervals dominate their range."""
    bands = bands[np.isfinite(bands).all(axis=1)]
    if len(bands):
        low = np.quantile(bands[:, 0], 0.05)
        high = np.quantile(bands[:, 1], 0.95)
        if np.ptp(bands) > 3 * (high - low) > 0:
            ax.set_ylim(low - (high - low) / 2, high + (high - low) / 2)


def _find_key_index(key: Any, keys: list[Any], parameter_name: str) -> int:
    """Return the index of `key` in `keys`. `key` can be None if there is only one."""
    keys = [normalize_key_value(known_key) for known_key in keys]
    if key is None and len(keys) == 1:
        return 0
    if normalize_key_value(key) not in keys:
        raise InputError(f"{parameter_name}={key!r} must be one of {format_names(keys)}.")
    return keys.index(normalize_key_value(key))


def _find_series_fits(fits: WindowFits, series: Any) -> Integers:
    """Return the indices of the fits of the series with the key `series`, in time order."""
    state = get_fits_state(fits)
    fit_indices = np.arange(len(fits))
    if state.group_keys:
        levels = factorize_key(combine_keys(list(state.group_keys)))
        series_keys = list(get_key_values(list(state.group_keys), levels.first_row_indices))
        first_index = levels.first_row_indices[_find_key_index(series, series_keys, "series")]
        fit_indices = np.flatnonzero(levels.codes == levels.codes[first_index])
    if state.time_key and (np.diff(times := state.time_key.sort_keys[fit_indices]) < 0).any():
        fit_indices = fit_indices[np.argsort(times, kind="stable")]
    return fit_indices


def _downsample_min_max(values: Floats, indices: Integers) -> Array:
    """Return the last of `indices`, and those of the minimum and maximum value in each bucket.

    The line through these points has the same envelope as the full one. A short series is
    returned unchanged.
    """
    if len(indices) <= 2 * _DOWNSAMPLING_BUCKET_COUNT:
        return indices
    bucket_size = len(indices) // _DOWNSAMPLING_BUCKET_COUNT
    bucketed_count = len(indices) // bucket_size * bucket_size
    buckets = values[indices[:bucketed_count]].reshape(-1, bucket_size)
    is_missing = np.isnan(buckets)
    bucket_starts = np.arange(0, bucketed_count, bucket_size)
    min_positions = bucket_starts + np.where(is_missing, np.inf, buckets).argmin(axis=1)
    max_positions = bucket_starts + np.where(is_missing, -np.inf, buckets).argmax(axis=1)
    return np.asarray(indices[np.unique([*min_positions, *max_positions, len(indices) - 1])])
