"""The effect of a variable on the response, through squares, logs and interactions."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from betahat.analysis.derivatives.formula_derivatives import DifferentiatingEvaluator
from betahat.analysis.estimation_sample import (
    EstimationSample,
    find_terms_using,
    is_only_binned,
    list_variables_by_term,
)
from betahat.analysis.expression_forms import (
    compute_term_degree,
    find_lagged_variables,
    is_untransformed,
)
from betahat.analysis.interpretation.column_means import ColumnAverager
from betahat.analysis.interpretation.derived_columns import (
    check_no_derived_columns,
    check_no_derived_columns_if_rows_exist,
)
from betahat.analysis.interpretation.estimability import (
    build_estimate,
    check_estimable,
    check_not_absorbed,
    evaluate_combination,
)
from betahat.analysis.interpretation.evaluation_points import (
    AtArgument,
    EvaluationGrid,
    EvaluationPoint,
    build_grid,
    check_estimate_count,
    compute_mean_point,
)
from betahat.analysis.interpretation.retransformation import (
    LogBase,
    find_log_base,
    parse_response,
    require_log_base,
)
from betahat.data.columns import Floats, as_floats
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.formula.expressions import get_syntax_tree, list_operations
from betahat.data.time.time_index import TimeIndex
from betahat.engine.covariance.absorbed_effects import compute_pooled_standard_error
from betahat.errors import InputError, InputTypeError
from betahat.results.base_fit import BaseFit, get_state
from betahat.results.estimate import Estimate, Estimates
from betahat.results.fit import Fit
from betahat.results.restrictions import find_term_index
from betahat.validation import format_names

_STEP_FUNCTIONS = frozenset(
    "compare ceil digitize floor rint round searchsorted sign trunc".split()
)


def marginal_effect(fit: Fit, variable: str, at: AtArgument = None) -> Estimate | Estimates:
    """Return the average marginal effect: the mean derivative of the response in `variable`.

    The response is the formula's left side, and the mean over the rows is weighted. For a 0/1
    variable the effect is the change from 0 to 1, and for a category it is the change from the
    reference level to each other level. Lags, comparisons and step functions are held fixed. The
    result's name lists the terms that use `variable`.

    Args:
        fit: A fit whose rows are in memory.
        variable: The name of a variable that the model's terms use.
        at: "means", or a dict of values at which to fix variables. Lists of values form a grid.
            Other variables keep their observed values.

    Returns:
        An Estimate, or Estimates for a category or a grid.

    Raises:
        InputError: The effect is not estimable, a derivative cannot be computed to 1e-6, or
            another column of the model was computed from `variable`.
    """
    term_indices = find_terms_using(fit, variable)
    sample = EstimationSample(fit)
    check_no_derived_columns(sample, variable)
    check_not_absorbed(sample, variable)
    averager = ColumnAverager(sample)
    grid = build_grid(sample, at)
    title = f"Effect of {variable}"
    if sample.is_category(variable) and not sample.is_binary(variable):
        reference, rows = _compute_level_contrasts(
            sample, averager, term_indices, variable=variable, grid=grid
        )
        title += f" against {reference}"
        key_names = [variable, *grid.names]
    else:
        rows = {
            key: _compute_slopes(sample, averager, term_indices, variable=variable, point=point)
            for key, point in zip(grid.keys, grid.points, strict=True)
        }
        key_names = grid.names
    title = _append_term_names(fit, title, term_indices)

    def estimate_effect(name: str, row: Floats) -> Estimate:
        return build_estimate(fit, name, evaluate_combination(fit, row), row)

    return _collect_estimates(
        fit, title, key_names=key_names, inputs=rows, compute_estimate=estimate_effect
    )


def elasticity(
    fit: Fit, variable: str, at: AtArgument = None, log_base: LogBase = None
) -> Estimate | Estimates:
    """Return the elasticity d ln y / d ln x of the fitted response y in the variable x.

    Args:
        fit: A fit whose response is y or log(y), and whose rows are in memory.
        variable: The name of x, a numeric variable that the model's terms use.
        at: A dict of values at which to fix variables. Lists of values form a grid. Other numeric
            variables are fixed at their weighted means, as all are with None or "means".
        log_base: The base of a response that is a precomputed logarithm: "e" or a number.

    Returns:
        An Estimate, or Estimates for a grid.
    """
    term_indices = find_terms_using(fit, variable)
    base = find_log_base(fit, log_base)
    _check_elasticity_response(fit, is_declared_log=log_base is not None)
    sample = EstimationSample(fit)
    if sample.is_category(variable):
        raise InputError(
            f"{variable!r} is a category, so it has no elasticity. Use marginal_effect or "
            "percent_effect."
        )
    check_no_derived_columns(sample, variable)
    check_not_absorbed(sample, variable)
    averager = ColumnAverager(sample)
    grid = build_grid(sample, at)
    means = compute_mean_point(sample)
    title = _append_term_names(fit, f"Elasticity in {variable}", term_indices)

    def estimate_elasticity(name: str, point: EvaluationPoint) -> Estimate:
        x = point[variable][0] if variable in point else sample.compute_variable_mean(variable)
        row = x * _compute_slopes(sample, averager, term_indices, variable=variable, point=point)
        check_estimable(fit, row[None], title)
        change = evaluate_combination(fit, row)
        if base:
            return build_estimate(fit, name, change * math.log(base), row * math.log(base))
        fitted, fitted_row = _predict_at_point(sample, averager, point, title)
        value = change / fitted
        gradient = (row - fitted_row * value) / fitted
        estimate = build_estimate(fit, name, value, gradient)
        if not sample.state.solution.fixed_effects:
            return estimate
        se = _compute_error_with_mean_response(
            sample, gradient, mean_gradient=-value / fitted, slope_error=estimate.se
        )
        return replace(estimate, se=se)

    points = {key: means | point for key, point in zip(grid.keys, grid.points, strict=True)}
    return _collect_estimates(
        fit, title, key_names=grid.names, inputs=points, compute_estimate=estimate_elasticity
    )


def percent_effect(
    fit: BaseFit, term: str, change: float = 1, log_base: LogBase = None
) -> Estimate:
    """Return the percentage change in y, 100 (exp(b change) - 1), in a model of log(y).

    Args:
        fit: A fit whose response is a logarithm.
        term: The name of the coefficient b.
        change: The increase in that coefficient's column.
        log_base: The base of a response that is a precomputed logarithm: "e" or a number.

    Raises:
        InputError: Another column changes whenever `term` does, or b is not estimable.
    """
    spec = get_state(fit).spec
    base = require_log_base(fit, log_base)
    if not isinstance(term, str):
        raise InputTypeError(f"term must be the name of a coefficient, not {term!r}.")
    column_index = find_term_index(term, fit.names)
    if not (isinstance(change, Real) and math.isfinite(change)):
        raise InputError(f"change must be a finite number, not {change!r}.")
    if dependent_names := _find_dependent_terms(fit, column_index):
        raise InputError(
            f"{fit.names[column_index]} cannot change while {format_names(dependent_names)} is "
            "held fixed. Use marginal_effect, which accounts for every term."
        )
    for (_, column_indices), variables in zip(
        spec.list_terms(), list_variables_by_term(fit), strict=True
    ):
        if column_index in column_indices:
            check_no_derived_columns_if_rows_exist(fit, variables)
    log_change = math.log(base) * float(change)
    row = np.eye(1, len(fit.names), column_index)[0]
    name = f"% change for {float(change):+g} in {fit.names[column_index]}"
    check_estimable(fit, row[None], name)
    exponent = log_change * fit.params[column_index]
    if exponent > 690:
        raise InputError(f"The {name} overflows. Pass a smaller change, or check log_base.")
    se = 100 * abs(log_change) * math.exp(exponent) * float(fit.bse[column_index])
    return Estimate(name, 100 * math.expm1(exponent), se, fit[fit.names[column_index]].df)


def turning_point(fit: BaseFit, variable: str) -> Estimate:
    """Return the location of a quadratic's maximum or minimum, with a delta-method `se`.

    Args:
        fit: A formula fit with terms such as `x + I(x**2)` or `poly(x, 2)`.
        variable: The name of x. The terms that use it must use no other variable.
    """
    term_indices = find_terms_using(fit, variable)
    if not _is_quadratic(fit, variable, term_indices):
        raise InputError(
            f"The model is not a quadratic in {variable!r} alone: it requires terms such as "
            f"{variable} + I({variable}**2), and no others that use it."
        )
    check_no_derived_columns_if_rows_exist(fit, [variable])
    # The derivative is linear, so any secant gives its slope. A large step avoids cancellation.
    step = 2.0**300
    derivatives_at_zero, derivatives_at_step = _differentiate_terms(
        fit, variable, term_indices, [0.0, step]
    )
    curvature_row = (derivatives_at_step - derivatives_at_zero) / step
    title = f"The turning point in {variable}"
    check_estimable(fit, curvature_row[None], title)
    curvature = evaluate_combination(fit, curvature_row)
    if curvature == 0:
        raise InputError(f"The fit is linear in {variable!r}, so it has no turning point.")
    location = -evaluate_combination(fit, derivatives_at_zero) / curvature
    (slope_row,) = _differentiate_terms(fit, variable, term_indices, [location])
    name = f"{'Minimum' if curvature > 0 else 'Maximum'} in {variable}"
    name = _append_term_names(fit, name, term_indices)
    slope = build_estimate(fit, name, 0.0, slope_row)
    return Estimate(name, location, slope.se / abs(curvature), slope.df)


def _compute_slopes(
    sample: EstimationSample,
    averager: ColumnAverager,
    term_indices: list[int],
    variable: str,
    point: EvaluationPoint,
) -> Floats:
    """Return each column's mean derivative in `variable`, or its change if that is binary."""
    if sample.is_binary(variable):
        values = [np.zeros(1), np.ones(1)]
        return _compute_contrasts(averager, term_indices, variable, values=values, point=point)[0]
    if is_only_binned(sample.fit, variable):
        raise InputError(
            f"{variable!r} enters the model only through a category that is computed from it, so "
            "it has no slope. Make the category a column of the data, and pass its name."
        )
    slopes = averager.average_derivatives(term_indices, variable, point)
    if not slopes.any() and _has_only_step_terms(sample.fit, term_indices):
        raise InputError(
            f"{variable!r} enters the model only through comparisons or step functions, so it has "
            "no slope. Use their coefficients, or make each a column of the data."
        )
    return slopes


def _has_only_step_terms(fit: Fit, term_indices: list[int]) -> bool:
    schema = get_state(fit).spec.schema
    terms = [schema.formula.terms[index] for index in term_indices] if schema else []
    return bool(terms) and all(list_operations(term) & _STEP_FUNCTIONS for term in terms)


def _compute_level_contrasts(
    sample: EstimationSample,
    averager: ColumnAverager,
    term_indices: list[int],
    variable: str,
    grid: EvaluationGrid,
) -> tuple[Any, dict[tuple[Any, ...], Floats]]:
    """Return a category's reference level, and each column's mean change from that level.

    The changes are keyed by the other level, followed by the key of the point of `grid`.
    """
    if variable in grid.names:
        raise InputError(
            f"The effect of the category {variable!r} compares all its levels. Remove it from at."
        )
    levels = sample.find_levels(variable)
    check_estimate_count(len(grid.points) * (len(levels) - 1))
    reference, *other_levels = levels
    values = list(levels.values())
    contrasts = [
        _compute_contrasts(averager, term_indices, variable, values=values, point=point)
        for point in grid.points
    ]
    rows: dict[tuple[Any, ...], Floats] = {}
    for level, level_rows in zip(other_levels, zip(*contrasts, strict=True), strict=True):
        rows |= {(level, *key): row for key, row in zip(grid.keys, level_rows, strict=True)}
    return reference, rows


def _compute_contrasts(
    averager: ColumnAverager,
    term_indices: list[int],
    variable: str,
    values: list[Any],
    point: EvaluationPoint,
) -> list[Floats]:
    """Return each column's mean change as `variable` moves from `values[0]` to each other value."""
    lag_cache = averager.record_lags(term_indices, point)
    reference_row, *other_rows = (
        averager.average_columns(term_indices, point | {variable: value}, lag_cache)
        for value in values
    )
    return [row - reference_row for row in other_rows]


def _predict_at_point(
    sample: EstimationSample, averager: ColumnAverager, point: EvaluationPoint, title: str
) -> tuple[float, Floats]:
    """Return the fitted response at `point`, which must not be 0, and its gradient."""
    fit = sample.fit
    spec = sample.state.spec
    term_indices = range(len(spec.list_terms()))
    row = averager.average_columns(term_indices, point)
    row[: int(spec.intercept)] = 1
    offset = 0.0
    if sample.state.solution.fixed_effects:  # at the mean of the absorbed effects
        mean_row = averager.average_columns(term_indices, {})
        row = np.where(np.isclose(row, mean_row, rtol=1e-13, atol=0), 0.0, row - mean_row)
        offset = sample.compute_means([sample.response_column])[0]
    check_estimable(fit, row[None], title)
    fitted = offset + evaluate_combination(fit, row)
    magnitude = np.abs(row) @ np.abs(np.nan_to_num(fit.params)) + np.nan_to_num(fit.sigma)
    if abs(fitted) <= 1e-12 * magnitude:
        raise InputError(
            f"The fitted {spec.response} is 0 at the evaluation point, so the "
            "elasticity is undefined. Use marginal_effect, or pass at= with other values."
        )
    return fitted, row


def _compute_error_with_mean_response(
    sample: EstimationSample, gradient: Floats, *, mean_gradient: float, slope_error: float
) -> float:
    """Return the standard error of gradient . params + mean_gradient * mean(response).

    With absorbed effects, the weighted mean of the response is the fitted value at the regressors'
    means. `slope_error` is the standard error of the first summand. A robust covariance costs one
    pass over the rows.
    """
    fit = sample.fit
    solution = sample.state.solution
    if solution.meat_root is None:  # the mean is uncorrelated with the slopes
        return math.hypot(slope_error, mean_gradient * fit.sigma / math.sqrt(solution.weight_sum))
    if math.isnan(slope_error):
        return math.nan
    gradient = np.where(np.isnan(fit.params), 0.0, gradient)
    rows = sample.state.get_in_memory_rows()
    return compute_pooled_standard_error(solution, rows, gradient, mean_gradient)


def _check_elasticity_response(fit: Fit, is_declared_log: bool) -> None:
    """Raise InputError unless the response is untransformed, or the logarithm of such a value."""
    spec = get_state(fit).spec
    if (schema := spec.schema) is None:
        return
    base, operand = parse_response(schema)
    if (base or not is_declared_log) and not is_untransformed(
        operand, schema.transform_state.caller_objects
    ):
        raise InputError(
            f"An elasticity requires a response of y or log(y), not {spec.response}. Fit one "
            "of those, or make the quantity of interest a column of the data."
        )


def _find_dependent_terms(fit: BaseFit, column_index: int) -> list[str]:
    """Return the other terms and columns that change whenever this column does."""
    spec = get_state(fit).spec
    terms = spec.list_terms()
    term_index = next(
        (i for i, (_, column_indices) in enumerate(terms) if column_index in column_indices), None
    )
    if (schema := spec.schema) is None or term_index is None:
        return []
    caller_objects = schema.transform_state.caller_objects
    term_inputs = [
        {
            pair
            for factor in term.factors
            for pair in find_lagged_variables(get_syntax_tree(factor), caller_objects)
        }
        for term in schema.formula.terms
    ]
    # A term such as diff(x) changes through the latest value of each of its variables.
    lags = dict(sorted(term_inputs[term_index], reverse=True))
    changed_inputs = {(name, lag) for name, lag in lags.items() if math.isfinite(lag)}
    dependent_names = [
        terms[i][0]
        for i, inputs in enumerate(term_inputs)
        if i != term_index and inputs & changed_inputs
    ]
    factors = schema.formula.terms[term_index].factors
    if not any(factor.text in schema.transform_state.category_codings for factor in factors):
        dependent_names += [fit.names[j] for j in terms[term_index][1] if j != column_index]
    return dependent_names


def _is_quadratic(fit: BaseFit, variable: str, term_indices: list[int]) -> bool:
    """Whether the terms are numeric, use only `variable`, and have degree 2."""
    if (schema := get_state(fit).spec.schema) is None:
        return False
    variables = list_variables_by_term(fit)
    if any(set(variables[i]) != {variable} for i in term_indices):
        return False
    terms = [schema.formula.terms[i] for i in term_indices]
    codings = schema.transform_state.category_codings
    if any(factor.text in codings for term in terms for factor in term.factors):
        return False
    caller_objects = schema.transform_state.caller_objects
    return max(compute_term_degree(term, caller_objects) for term in terms) == 2


def _differentiate_terms(
    fit: BaseFit, variable: str, term_indices: list[int], points: list[float]
) -> Floats:
    """Return the columns' derivatives at each point, for terms that use only `variable`."""
    spec = get_state(fit).spec
    schema = spec.schema
    assert schema
    table = DataFrameAdapter({variable: np.array(points)})
    evaluator = DifferentiatingEvaluator(
        table, schema.transform_state, TimeIndex(len(points), "new"), variable
    )
    derivatives = np.zeros((len(fit.names), len(points)))
    for index in term_indices:
        for blocks in evaluator.differentiate_term(schema, index):
            derivatives[list(spec.list_terms()[index][1])] += list(map(as_floats, blocks))
    return derivatives.T


def _append_term_names(fit: BaseFit, title: str, term_indices: list[int]) -> str:
    terms = get_state(fit).spec.list_terms()
    return f"{title} (through {', '.join(terms[index][0] for index in term_indices)})"


def _collect_estimates[T](
    fit: Fit,
    title: str,
    key_names: list[str],
    inputs: dict[tuple[Any, ...], T],
    compute_estimate: Callable[[str, T], Estimate],
) -> Estimate | Estimates:
    """Call `compute_estimate` on each input. Without `key_names`, return a single Estimate."""
    if not key_names:
        return compute_estimate(title, inputs[()])
    entries = {}
    for key, value in inputs.items():
        location = ", ".join(f"{name} = {item}" for name, item in zip(key_names, key, strict=True))
        entries[key] = compute_estimate(f"{title} at {location}", value)
    return Estimates(title, key_names, entries, get_state(fit).spec.library)
