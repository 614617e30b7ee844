"""Plots of the response: fitted curves, added-variable plots and forecasts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from betahat.analysis.diagnostics.auxiliary import FitResiduals, get_diagnostic_fit
from betahat.analysis.estimation_sample import EstimationSample, find_terms_using, is_only_binned
from betahat.analysis.interpretation.derived_columns import check_no_derived_columns
from betahat.analysis.interpretation.retransformation import (
    find_log_base,
    parse_response,
    predict_level,
)
from betahat.analysis.regression_table import resolve_named_fits, select_coefficient_names
from betahat.analysis.time_series.forecast import compute_forecast, find_last_periods
from betahat.data.columns import Array, Floats, as_floats
from betahat.data.design import ModelSpec
from betahat.data.formula.expressions import TIME_FUNCTIONS, list_called_names, unparse_expression
from betahat.data.key_conversion import normalize_key_value
from betahat.errors import InputError
from betahat.plot.axes import (
    GRAY,
    add_legend,
    ensure_axes,
    ensure_subplots,
    escape_label,
    set_date_axis,
    set_labels,
)
from betahat.plot.scatter import draw_scatter
from betahat.results.base_fit import BaseFit, get_state
from betahat.results.distributions import compute_t_interval
from betahat.results.estimate import Prediction
from betahat.results.fit import Fit
from betahat.results.restrictions import find_term_index
from betahat.validation import format_names

_MAX_SUBPLOTS = 16


def curve(
    fits: Any,
    variable: str | None = None,
    names: Sequence[str] | None = None,
    alpha: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Plot the response against one variable, with the fitted curve of each fit.

    A single fit also has a confidence band and a prediction band. Other numeric variables are
    fixed at their weighted means, and categories at their modes. If the fits have different
    responses, such as y and log(y), all curves are shown on the scale of y by `predict_level`.

    Args:
        fits: A Fit, a list of Fits, or a dict of Fits by name. The points are the first fit's.
        variable: The variable on the x axis. Optional if the model has one numeric variable.
        names: The legend label of each fit. The default is the dict's keys, or the formulas.
        alpha: The significance level: the bands have pointwise coverage 1 - alpha.
        ax: The Axes to draw on. The default is a new figure.
    """
    fits_by_name = resolve_named_fits(fits, names, _format_formula)
    fit_list = list(fits_by_name.values())
    first_fit = fit_list[0]
    sample = EstimationSample(first_fit)
    for fit in fit_list:
        _check_has_curve(fit)
    specs = [get_state(fit).spec for fit in fit_list]
    has_mixed_responses = len({spec.response for spec in specs}) > 1
    variable = variable or _find_only_variable(sample)
    find_terms_using(first_fit, variable)  # raises if the model does not use the variable
    if sample.is_category(variable):
        raise InputError(f"{variable!r} is a category, so it has no curve. Use plot.coefficients.")
    x = sample.get_values(sample.load_variable(variable))
    y = sample.response
    y_label = sample.state.spec.response
    if has_mixed_responses:
        y_label = _find_common_response(specs)
        if log_base := find_log_base(first_fit):
            y = log_base**y
    grid = np.linspace(np.nanmin(x), np.nanmax(x), 200)
    ax = ensure_axes(ax)
    draw_scatter(ax, x, y)
    fixed_values: dict[str, Any] = {}
    for fit_index, (name, fit) in enumerate(fits_by_name.items()):
        fit_sample = sample if fit is first_fit else EstimationSample(fit)
        if variable in fit_sample.variable_names:
            check_no_derived_columns(fit_sample, variable)
        typical_values = _compute_typical_values(fit_sample, variable)
        fixed_values |= typical_values
        grid_data = typical_values | {variable: grid}
        mean = _predict_curve(fit, grid_data, variable, retransforms=has_mixed_responses)
        ax.plot(grid, mean, color=f"C{fit_index}", label=escape_label(name))
        if len(fit_list) == 1:
            mean_weight = None if sample.weights is None else float(sample.weights.mean())
            _draw_bands(ax, grid, fit.prediction(grid_data, alpha, mean_weight), alpha)
    set_labels(ax, _format_x_label(variable, fixed_values), y_label)
    if sample.has_dates(variable):
        set_date_axis(ax)
    ax.autoscale_view()
    add_legend(ax, column_count=2)
    return ax


def _check_has_curve(fit: BaseFit) -> None:
    """Raise InputError if the fitted value depends on more than the variables of one row."""
    state = get_state(fit)
    terms = state.spec.schema.formula.terms if state.spec.schema else ()
    uses_time = any(list_called_names(term) & TIME_FUNCTIONS for term in terms)
    if state.solution.fixed_effects or uses_time:
        raise InputError(
            "plot.curve does not support absorbed effects, lags, trends or seasons. Use "
            "plot.added_variable or plot.forecast."
        )


def _predict_curve(
    fit: BaseFit, grid_data: dict[str, Any], variable: str, *, retransforms: bool
) -> Floats:
    """Return the predictions for `grid_data`. With `retransforms`, a fit of log(y) predicts y."""
    if retransforms and find_log_base(fit):
        mean = predict_level(fit, grid_data)
    else:
        mean = fit.predict(grid_data)
    if fit.aliased and np.isnan(mean).any():
        raise InputError(
            f"The curve in {variable!r} is not estimable, because {format_names(fit.aliased)} "
            "is aliased. Remove the redundant terms from the model."
        )
    return mean


def _draw_bands(ax: Axes, x: Floats, prediction: Prediction, alpha: float) -> None:
    coverage = f"{100 * (1 - alpha):g}%"
    ax.fill_between(
        x, *prediction.conf_int.T, alpha=0.35, linewidth=0, label=f"{coverage} confidence band"
    )
    ax.fill_between(
        x,
        *prediction.pred_int.T,
        facecolor=("C0", 0.12),
        edgecolor="C0",
        linewidth=0.6,
        label=f"{coverage} prediction band",
    )


def _format_x_label(variable: str, fixed_values: dict[str, Any]) -> str:
    """Return `variable`, followed by the values of the other variables if they are short enough."""
    if not fixed_values:
        return variable
    assignments = ", ".join(
        f"{name} = {value:.3g}" if isinstance(value, float) else f"{name} = {value}"
        for name, value in fixed_values.items()
    )
    return f"{variable}, at {assignments if len(assignments) < 70 else 'typical values'}"


def _format_formula(fit: BaseFit) -> str:
    """Return the fit's formula, with its right side truncated to 40 characters."""
    spec = get_state(fit).spec
    terms = " + ".join(name for name, _ in spec.list_terms())
    return f"{spec.response} ~ {terms if len(terms) <= 40 else terms[:37] + '...'}"


def _find_only_variable(sample: EstimationSample) -> str:
    """Return the model's only numeric variable, or raise InputError."""
    numeric_names = [
        name
        for name in sample.variable_names
        if not (sample.is_category(name) or is_only_binned(sample.fit, name))
    ]
    if len(numeric_names) != 1:
        raise InputError(f"variable is required. Pass one of {format_names(numeric_names)}.")
    return numeric_names[0]


def _find_common_response(specs: list[ModelSpec]) -> str:
    """Return the y for which every model's response is y or log(y), or raise InputError."""
    operands = set()
    for spec in specs:
        if spec.schema:
            _, operand = parse_response(spec.schema)
            operands.add(unparse_expression(operand).strip("`"))
        else:
            operands.add(spec.response)
    if len(operands) > 1:
        responses = format_names([spec.response for spec in specs])
        raise InputError(f"Each response must be the same y or its logarithm, not {responses}.")
    return operands.pop()


def _compute_typical_values(sample: EstimationSample, variable: str) -> dict[str, Any]:
    """Return the weighted mean of each other variable, or its mode if it is discrete."""
    return {
        name: sample.find_mode(name)
        if sample.is_discrete(name)
        else sample.compute_variable_mean(name)
        for name in sorted(set(sample.variable_names) - {variable})
    }


def added_variable(fit: Fit, terms: str | Sequence[str] | None = None, ax: Any = None) -> Any:
    """Draw added-variable (partial regression) plots.

    Each plots the response against one column, with the other regressors partialled out of both.
    The slope of its line is that column's coefficient.

    Args:
        fit: A fit whose rows are in memory.
        terms: The terms to plot, with at most 16 columns in all. The default is every column
            except the intercept and aliased columns.
        ax: One Axes for each column. The default is a new figure.

    Returns:
        One Axes if `terms` is a string that selects one column, otherwise an array of Axes.
    """
    spec = get_state(fit).spec
    diagnostic_fit = get_diagnostic_fit(fit, "An added-variable plot")
    diagnostic_spec = get_state(diagnostic_fit).spec
    regressor_names = diagnostic_spec.regressors
    if terms:
        selected_names = select_coefficient_names([fit], terms)
    else:
        selected_names = [name for name in spec.regressors if name not in fit.aliased]
    regressor_indices = [find_term_index(name, regressor_names) for name in selected_names]
    is_single_plot = isinstance(terms, str) and len(regressor_indices) == 1
    if not 0 < len(regressor_indices) <= _MAX_SUBPLOTS:
        raise InputError(
            f"terms must select 1 to {_MAX_SUBPLOTS} columns, not {len(regressor_indices)}. The "
            f"columns are {format_names(regressor_names)}."
        )
    residuals = FitResiduals(diagnostic_fit)
    axes = [ensure_axes(ax)] if is_single_plot else ensure_subplots(ax, len(regressor_indices))
    for subplot, regressor_index in zip(axes, regressor_indices, strict=True):
        name = regressor_names[regressor_index]
        slope = diagnostic_fit.params[regressor_index + diagnostic_spec.intercept]
        if np.isnan(slope):
            raise InputError(f"{name!r} is aliased, so it has no added-variable plot.")
        x = residuals.residualize_regressor(regressor_index)
        draw_scatter(subplot, x, residuals.values + slope * x)
        x_range = np.array([np.nanmin(x), np.nanmax(x)])
        subplot.plot(x_range, slope * x_range, color="C0")
        set_labels(subplot, f"{name}, given the others", f"{spec.response}, given the others")
    return axes[0] if is_single_plot else axes


def forecast(
    fit: Fit,
    new: Any = None,
    steps: int | None = None,
    history: int | None = None,
    weights: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a fan chart of `betahat.forecast`, with 50%, 80% and 95% prediction intervals.

    Args:
        fit: A fit of one time series, whose rows are in memory.
        new: The future values of the other regressors, with one row for each period.
        steps: The number of periods to forecast. Required without `new`.
        history: The number of past periods to show. The default is the larger of 60 and 4 times
            the number of future periods.
        weights: One weight for all future periods. Required for a weighted fit.
        ax: The Axes to draw on. The default is a new figure.
    """
    sample = EstimationSample(fit)
    prediction = compute_forecast(sample, new=new, steps=steps, alpha=0.05, weights=weights)
    period_count = len(prediction.mean)
    ax = ensure_axes(ax)
    rows, periods, _ = find_last_periods(sample, history or max(60, 4 * period_count))
    observed: Floats = np.full(1 - periods[0], np.nan)
    observed[periods - periods[0]] = as_floats(sample.response_column, rows)
    past_periods = np.arange(periods[0], 1)
    ax.plot(past_periods, observed, color=GRAY, marker=".", markersize=3, label="Observed")
    _draw_fan(ax, prediction, last_value=observed[-1], df=sample.state.solution.df_test)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    time_index = sample.data.time_index
    if time_index and (time_key := time_index.sorted_groups.time):
        last_period = f"{time_key.name} {normalize_key_value(time_key.take_values(rows[-1:])[0])}"
    else:
        last_period = "the last one fitted"
    set_labels(ax, f"Periods after {last_period}", sample.state.spec.response)
    add_legend(ax)
    return ax


def _draw_fan(ax: Axes, prediction: Prediction, *, last_value: float, df: int) -> None:
    """Draw the forecast and its prediction bands, starting from `last_value` in period 0."""
    periods: Array = np.arange(len(prediction.mean) + 1)
    for coverage, opacity in ((95, 0.15), (80, 0.25), (50, 0.35)):
        bounds = compute_t_interval(prediction.mean, prediction.se_obs, df, 1 - coverage / 100)
        bounds = np.vstack([[last_value, last_value], bounds])
        ax.fill_between(
            periods, *bounds.T, color="C0", alpha=opacity, linewidth=0, label=f"{coverage}%"
        )
    ax.plot(periods, [last_value, *prediction.mean], color="C0", label="Forecast")
