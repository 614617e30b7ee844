"""Forecasts for the periods after the estimation sample."""

import ast
from typing import Any

import numpy as np

from betahat.analysis.estimation_sample import EstimationSample, list_model_variables
from betahat.analysis.time_series.lag_polynomials import (
    AutoregressiveStructure,
    apply_inverse_polynomial,
    apply_polynomial,
    apply_polynomials,
    parse_autoregressive_structure,
    require_schema,
    resize_polynomials,
    validate_step_count,
)
from betahat.data.arguments import ArgumentResolver
from betahat.data.columns import Array, Floats, Integers, as_floats, split_columns
from betahat.data.conversion import as_column
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.formula import model_matrix
from betahat.data.formula.evaluator import FormulaEvaluator
from betahat.data.formula.expressions import (
    compute_max_lag,
    get_syntax_tree,
    list_term_variables,
    unparse_expression,
)
from betahat.data.formula.parser import Factor, Term
from betahat.data.grouping import GroupIndex, group_rows
from betahat.data.libraries import get_column_library, get_table_library
from betahat.data.prediction_design import as_table, build_prediction_design
from betahat.data.time.arguments import find_index_time
from betahat.data.time.frequency import FixedFrequency, Frequency
from betahat.data.time.time_index import TimeIndex
from betahat.data.time.values import TimeValues, decode_time
from betahat.errors import InputError
from betahat.results import hypotheses
from betahat.results.ar1 import AR1Fit
from betahat.results.base_fit import build_prediction
from betahat.results.estimate import Prediction
from betahat.results.fit import Fit


def forecast(
    fit: Fit, new: Any = None, steps: int | None = None, alpha: float = 0.05, weights: Any = None
) -> Prediction:
    """Forecast the response for the periods that follow the last fitted period.

    The response is the formula's left side. Trends and seasons are extended, forecasts are used
    recursively as lags of the response, and an AR(1) error is propagated.

    Args:
        fit: A fit of one time series, whose rows are in memory.
        new: The future values of the other regressors, with one row for each period.
        steps: The number of periods to forecast. Required without `new`.
        alpha: The significance level: the intervals have coverage 1 - alpha.
        weights: One weight for all future periods. A weighted fit needs it for `pred_int`.

    Returns:
        A Prediction. `conf_int` accounts for the uncertainty in the coefficients, by the delta
        method, and `pred_int` also for the accumulated future shocks.
    """
    sample = EstimationSample(fit)
    return compute_forecast(sample, new=new, steps=steps, alpha=alpha, weights=weights)


def compute_forecast(
    sample: EstimationSample, *, new: Any, steps: int | None, alpha: float, weights: Any
) -> Prediction:
    """Return `forecast` for `sample.fit`. Comments use the notation of AutoregressiveStructure."""
    fit = sample.fit
    spec = sample.state.spec
    solution = sample.state.solution
    params = np.nan_to_num(fit.params)
    _check_forecast_inputs(sample, new)
    if spec.schema:
        structure = parse_autoregressive_structure(fit)
        regressors, history = _build_formula_regressors(sample, structure, new, steps)
    else:
        structure = AutoregressiveStructure(
            series=ast.Constant(None),
            response_polynomial=np.ones(1),
            coefficient_polynomials=np.zeros((len(params), 1)),
            term_indices=[],
        )
        regressors = _build_array_regressors(sample, new, steps)
        history = np.zeros(0)
    if (is_missing := np.isnan(regressors)).any():
        column_index, period_index = np.argwhere(is_missing)[0]
        raise InputError(
            f"{fit.names[column_index]} is unknown {period_index + 1} period(s) ahead. Pass its "
            "columns in new=, with a row for each period."
        )
    period_count = regressors.shape[1]
    ar_polynomial = structure.compute_ar_polynomial(params)
    ar_order = len(history)
    expected_errors, error_gradient = _forecast_errors(sample, period_count)

    # Move the contribution of the history to the right side, then solve A(L) u = right side.
    padded_history = np.append(history, np.zeros(period_count))
    history_contribution = apply_polynomial(padded_history, ar_polynomial)[ar_order:]
    right_side = params @ regressors + expected_errors - history_contribution
    path = np.append(history, apply_inverse_polynomial(right_side, ar_polynomial))
    mean = structure.apply_response_polynomial(path)[ar_order:]

    # du / db_j = (x_j + d(error) / db_j + P_j u) / A.
    feedback = apply_polynomials(path, structure.coefficient_polynomials)[:, ar_order:]
    path_gradient = apply_inverse_polynomial(regressors + error_gradient + feedback, ar_polynomial)
    gradient = np.array([structure.apply_response_polynomial(row) for row in path_gradient])
    se = hypotheses.compute_standard_errors(spec, solution, gradient.T)

    if weights is not None and np.ndim(weights):
        raise InputError("weights must be one number, which applies to every future period.")
    weight_column = ArgumentResolver(None).resolve_numeric_column(
        None if weights is None else [weights], "weights"
    )
    return build_prediction(
        fit,
        mean,
        se,
        weights=weight_column,
        alpha=alpha,
        error_std_ratio=_compute_shock_scales(fit, structure, ar_polynomial, period_count),
        df=solution.df_test,
    )


def _check_forecast_inputs(sample: EstimationSample, new: Any) -> None:
    """Raise InputError unless the sample is one series, and `new` can be its next periods."""
    if isinstance(new, int) and sample.state.spec.schema:
        raise InputError(f"new must be a table of future periods. Did you mean steps={new}?")
    time_index = sample.data.time_index
    if time_index and (time_index.row_structure != "series" or time_index.has_panel_lags):
        raise InputError(
            "forecast requires a fit of one series, not panel data. Fit each series separately."
        )
    if time_index and time_index.time and new is not None:
        _check_new_times(sample, time_index, new)


def _compute_shock_scales(
    fit: Fit, structure: AutoregressiveStructure, ar_polynomial: Floats, period_count: int
) -> Floats:
    """Return the standard deviation of each period's accumulated shocks, divided by `sigma`."""
    # The impulse response to one shock is R / A, divided by 1 - rho L for an AR(1) error.
    impulse_response = apply_inverse_polynomial(
        resize_polynomials(structure.response_polynomial, period_count), ar_polynomial
    )
    if isinstance(fit, AR1Fit):
        impulse_response = apply_inverse_polynomial(impulse_response, np.array([1, -fit.rho]))
    return np.sqrt(np.cumsum(impulse_response**2))


def _forecast_errors(sample: EstimationSample, period_count: int) -> tuple[Floats, Floats]:
    """Return the expected error in each future period, and its gradient in the coefficients.

    An AR(1) error h periods ahead has the mean rho^h times the last residual. Other errors have 0.
    """
    fit = sample.fit
    if not isinstance(fit, AR1Fit):
        return np.zeros(period_count), np.zeros((1, 1))
    decay = fit.rho ** np.arange(1, period_count + 1)
    last_rows, _, _ = find_last_periods(sample, 1)
    last_regressors = [as_floats(column, last_rows)[0] for column in sample.regressors]
    if sample.state.spec.intercept:
        last_regressors.insert(0, 1.0)
    return decay * fit.resid[last_rows[0]], -np.outer(last_regressors, decay)


def _resolve_period_count(new_row_count: int | None, steps: int | None) -> int:
    """Return the forecast horizon from the length of `new` or `steps`, which must agree."""
    if new_row_count is None and steps is None:
        raise InputError(
            "The forecast horizon is required: pass steps=, or new= with a row for each period."
        )
    period_count = validate_step_count(new_row_count if steps is None else steps, "steps", 1)
    if new_row_count not in (None, period_count):
        raise InputError(f"new has {new_row_count:,} rows, but steps is {period_count:,}.")
    return period_count


def _build_array_regressors(sample: EstimationSample, new: Any, steps: int | None) -> Floats:
    """Return the future regressors of a fit of (y, X), with shape (coefficient, period).

    Without `new`, every regressor except the intercept is NaN.
    """
    spec = sample.state.spec
    design = None if new is None else build_prediction_design(spec, new)
    period_count = _resolve_period_count(design.row_count if design else None, steps)
    regressors = np.full((len(spec.names), period_count), np.nan)
    regressors[: int(spec.intercept)] = 1
    for regressor_index, column in enumerate(split_columns(design.regressors) if design else []):
        regressors[regressor_index + spec.intercept] = as_floats(column)
    return regressors


def _build_formula_regressors(
    sample: EstimationSample, structure: AutoregressiveStructure, new: Any, steps: int | None
) -> tuple[Floats, Floats]:
    """Return the future regressors of a formula fit, and the history that starts the recursion.

    The regressors have shape (coefficient, period), and are 0 for the lags of the response. The
    history is the last values of `structure.series`, one for each autoregressive lag.
    """
    spec = sample.state.spec
    schema = require_schema(sample.fit)
    table = None if new is None else as_table(spec, new) or DataFrameAdapter(new)
    period_count = _resolve_period_count(table.count_rows() if table else None, steps)
    evaluator, past_row_count = _make_extended_evaluator(sample, table, period_count)
    exogenous_terms = [i for i in range(len(schema.coded_terms)) if i not in structure.term_indices]
    regressors = np.zeros((len(spec.names), period_count))
    regressors[: int(spec.intercept)] = 1
    terms = spec.list_terms()
    column_indices = [j for term_index in exogenous_terms for j in terms[term_index][1]]
    columns = model_matrix.build_regressors(schema, evaluator, exogenous_terms)
    for column_index, column in zip(column_indices, columns, strict=True):
        regressors[column_index] = as_floats(column)[past_row_count:]

    if (ar_order := len(structure.response_polynomial) - 1) == 0:
        return regressors, np.zeros(0)
    text = unparse_expression(structure.series)
    series = model_matrix.evaluate_response(Term(text, (Factor(text, False),)), evaluator)
    past_values = as_floats(series)[:past_row_count]
    history = np.pad(past_values, (ar_order, 0), constant_values=np.nan)[-ar_order:]
    if np.isnan(history).any():
        raise InputError(
            f"The forecast requires the last {ar_order} period(s) of the response, but some are "
            "missing. Truncate the data so that they end with that many observed periods."
        )
    return regressors, history


def find_last_periods(
    sample: EstimationSample, period_count: float
) -> tuple[Integers, Integers, int]:
    """Find the rows in the `period_count` periods that end with the last fitted period.

    Returns:
        The row indices in time order; their periods, where the last fitted period is 0; and the
        number of periods from the start of the series to that period.
    """
    time_index = sample.data.time_index
    assert time_index
    series, period_indices, _, _ = time_index.get_serial_index("a forecast")
    rows = series.rows
    last_position = _find_last_position(sample, series)
    if period_indices is None:
        periods = np.arange(-last_position, 1)
    else:
        periods = period_indices[: last_position + 1] - period_indices[last_position]
    first_position = int(np.searchsorted(periods, 1 - period_count))
    if time_index.time:
        elapsed_periods = int(time_index.compute_trend("a forecast")[rows[last_position]]) - 1
    else:
        elapsed_periods = last_position
    return rows[first_position : last_position + 1], periods[first_position:], elapsed_periods


def _find_last_position(sample: EstimationSample, series: GroupIndex) -> int:
    """Return the position, in time order, of the last row that the fit used."""
    if series.order is None:
        return int(sample.row_indices[-1])
    is_used = np.zeros(len(series.order), bool)
    is_used[sample.row_indices] = True
    return len(is_used) - 1 - int(is_used[series.order[::-1]].argmax())


def _make_extended_evaluator(
    sample: EstimationSample, new_table: DataFrameAdapter | None, period_count: int
) -> tuple[FormulaEvaluator, int]:
    """Return an evaluator on past and future rows, and the number of past rows.

    The past rows cover the formula's longest lag. They are followed by `period_count` future rows,
    in which any variable that is not in `new_table` is missing.
    """
    schema = require_schema(sample.fit)
    transform_state = schema.transform_state
    past_evaluator = sample.make_evaluator()
    max_lag = max(
        compute_max_lag(get_syntax_tree(factor), transform_state.caller_objects)
        for term in (*schema.formula.responses, *schema.formula.terms)
        for factor in term.factors
    )
    past_rows, past_periods, elapsed_periods = find_last_periods(sample, 1 + max_lag)
    response_variables = [
        name
        for name in list_term_variables(schema.formula.responses[0])
        if name in past_evaluator.table
    ]

    def extend_variable(name: str) -> Array:
        past = past_evaluator.read_values(name)[past_rows]
        future = np.full(period_count, None if past.dtype == object else np.nan, past.dtype)
        if new_table and name in new_table:
            new_evaluator = FormulaEvaluator(
                new_table, transform_state, TimeIndex(period_count, "new")
            )
            if past.dtype == object:
                future = new_evaluator.read_labels(name)
            else:
                future = as_floats(as_column(new_evaluator.read_values(name), name))
        return np.concatenate([past, future])

    names = {*response_variables, *list_model_variables(sample.fit)}
    columns = {name: extend_variable(name) for name in names}
    label_columns = {name: column for name, column in columns.items() if column.dtype == object}
    time_index = TimeIndex(
        len(past_rows) + period_count,
        "series",
        time=[("time", np.append(past_periods, 1 + np.arange(period_count)))],
        frequency=FixedFrequency(1),
        offset=elapsed_periods + int(past_periods[0]),
    )
    evaluator = FormulaEvaluator(
        DataFrameAdapter(columns),
        transform_state,
        time_index,
        column_overrides=label_columns,
        level_check_rows=slice(len(past_rows), None),
    )
    return evaluator, len(past_rows)


def _check_new_times(sample: EstimationSample, time_index: TimeIndex, new: Any) -> None:
    """Raise if `new` has times, and they are not the periods that follow the last one fitted."""
    fitted_times = time_index.values
    name = fitted_times.key.name
    table = as_table(sample.state.spec, new)
    if table and name in table:
        column = table.get_native_column(name)
    else:
        is_pandas = "pandas" in (get_table_library(new), get_column_library(new))
        index_times = find_index_time(new.index) if is_pandas and fitted_times.has_dates else []
        if not index_times:
            return
        column = index_times[0][1]
    if len(column) == 0:
        return
    series = time_index.get_serial_index("a forecast").series
    rows = series.rows[_find_last_position(sample, series) :]
    future_times = decode_time(column, name, len(column))
    if future_times.has_dates == fitted_times.has_dates:
        frequency = time_index.get_frequency()
        periods = _compute_joint_periods(fitted_times, rows, future_times, frequency)
        is_consecutive = periods[len(rows) :] == periods[0] + 1 + np.arange(len(column))
        if is_consecutive.all() and frequency.allows_future(fitted_times, future_times):
            return
    raise InputError(
        f"The new rows must be the periods that follow {fitted_times.format_value(int(rows[0]))}, "
        f"the last {name!r} that was fitted, in order and with none skipped. One period is "
        f"{time_index.get_frequency().label}, and they run from {future_times.format_value(0)} to "
        f"{future_times.format_value(len(column) - 1)}."
    )


def _compute_joint_periods(
    fitted_times: TimeValues, rows: Integers, future_times: TimeValues, frequency: Frequency
) -> Integers:
    """Return the periods of `rows` of `fitted_times`, followed by those of `future_times`."""
    future_rows = np.arange(len(future_times.values))
    local_values = np.concatenate(
        [fitted_times.get_local_values(rows), future_times.get_local_values(future_rows)]
    )
    # Times without a zone are taken to be local to the zone of the others.
    has_zones = fitted_times.localize and future_times.localize
    values = (
        np.concatenate([fitted_times.values[rows], future_times.values])
        if has_zones
        else local_values
    )
    distinct_values, first_rows, indices = np.unique(values, return_index=True, return_inverse=True)
    time = decode_time(distinct_values, fitted_times.key.name, len(distinct_values))
    time = time._replace(localize=local_values[first_rows].take)
    return frequency.compute_periods(time, group_rows([], len(distinct_values)))[indices]
