"""A formula's terms as polynomials in the lag operator L, and arithmetic on such polynomials.

A polynomial is an array whose element i is the coefficient of L^i. For example, diff(x) is
(1 - L) x, with the polynomial [1, -1].
"""

import ast
from typing import NamedTuple

import numpy as np
lazy from scipy.signal import lfilter

from betahat.analysis.estimation_sample import list_variables_by_term
from betahat.data.columns import Floats
from betahat.data.formula.expressions import (
    get_lag_periods,
    get_syntax_tree,
    list_called_names,
    list_term_variables,
    split_call,
)
from betahat.data.formula.model_matrix import FormulaSchema
from betahat.engine.residual_statistics import find_lagged_response
from betahat.errors import InputError
from betahat.results.base_fit import BaseFit, get_state
from betahat.results.fit import Fit
from betahat.validation import validate_integer

MAX_STEPS = 100_000
_ELEMENTWISE_FUNCTIONS = frozenset({"log", "log2", "log10", "log1p", "exp", "sqrt", "abs"})


class LagExpression(NamedTuple):
    """The expression polynomial(L) series."""

    series: ast.expr
    polynomial: Floats


class AutoregressiveStructure(NamedTuple):
    """The model in the form R(L) u = sum_j b_j P_j(L) u + exogenous terms.

    Attributes:
        series: The expression u. The formula's response is R(L) u.
        response_polynomial: R.
        coefficient_polynomials: P, with a row for each coefficient b_j: zero if it is exogenous.
        term_indices: The indices of the terms that are lags of u.
    """

    series: ast.expr
    response_polynomial: Floats
    coefficient_polynomials: Floats
    term_indices: list[int]

    def compute_ar_polynomial(self, params: Floats) -> Floats:
        """Return A = R - sum_j b_j P_j, for which A(L) u equals the exogenous terms."""
        return np.asarray(
            self.response_polynomial - np.nan_to_num(params) @ self.coefficient_polynomials
        )

    def apply_response_polynomial(self, series: Floats) -> Floats:
        """Return R(L) `series`, which converts a path of u to a path of the response."""
        return apply_polynomial(series, self.response_polynomial)


def require_schema(fit: BaseFit) -> FormulaSchema:
    """Return the fit's formula schema, or raise InputError if it has no formula."""
    if (schema := get_state(fit).spec.schema) is None:
        raise InputError(
            "fit must have a formula that identifies the lags, as in 'y ~ x + lag(y)'."
        )
    return schema


def _is_same_expression(left: ast.expr, right: ast.expr) -> bool:
    return ast.unparse(left).replace("np.", "") == ast.unparse(right).replace("np.", "")


def parse_lag_expression(
    node: ast.expr, schema: FormulaSchema, target_series: ast.expr | None = None
) -> LagExpression:
    """Factor the lags and differences out of `node`, stopping at `target_series` if it occurs."""
    function_name, arguments = split_call(node)
    if not arguments or (target_series and _is_same_expression(node, target_series)):
        return LagExpression(node, np.ones(1))
    operand = parse_lag_expression(arguments[0], schema, target_series)
    if function_name == "I":
        return operand
    assert isinstance(node, ast.Call)
    is_single_lag = np.count_nonzero(operand.polynomial) == 1
    if function_name in _ELEMENTWISE_FUNCTIONS and len(arguments) == 1 and is_single_lag:
        # An elementwise function commutes with a lag: log(lag(x)) is lag(log(x)).
        return LagExpression(ast.Call(node.func, [operand.series], []), operand.polynomial)
    if function_name in ("lag", "diff"):
        period_count = get_lag_periods(node, schema.transform_state.caller_objects)
        if period_count is not None:
            lag = np.eye(1, period_count + 1, period_count)[0]
            identity = np.eye(1, period_count + 1)[0]
            polynomial = lag if function_name == "lag" else identity - lag
            return operand._replace(polynomial=np.convolve(operand.polynomial, polynomial))
    return LagExpression(node, np.ones(1))


def build_term_polynomials(
    fit: BaseFit, series: ast.expr, term_indices: list[int]
) -> Floats | None:
    """Return each coefficient's lag polynomial on `series`: zero outside `term_indices`.

    Returns None if one of those terms is not a single column of the form polynomial(L) `series`.
    """
    schema = require_schema(fit)
    terms = get_state(fit).spec.list_terms()
    polynomials = {}
    for term_index in term_indices:
        factors = schema.formula.terms[term_index].factors
        _, column_indices = terms[term_index]
        expression = parse_lag_expression(get_syntax_tree(factors[0]), schema, series)
        is_single_column = len(factors) <= 1 and len(column_indices) <= 1
        if not (is_single_column and _is_same_expression(expression.series, series)):
            return None
        polynomials[column_indices[0]] = expression.polynomial
    matrix = np.zeros((len(fit.names), max(map(len, polynomials.values()), default=1)))
    for column_index, polynomial in polynomials.items():
        matrix[column_index, : len(polynomial)] = polynomial
    return matrix


def parse_autoregressive_structure(fit: BaseFit) -> AutoregressiveStructure:
    """Return how the response depends on its lags. Raises InputError unless that is linear."""
    schema = require_schema(fit)
    response = schema.formula.responses[0]
    term_indices = _find_autoregressive_terms(fit)
    response_node = get_syntax_tree(response.factors[0])
    # u is the response itself, or else its operand, as in diff(y) ~ lag(y).
    candidates = (
        LagExpression(response_node, np.ones(1)),
        parse_lag_expression(response_node, schema),
    )
    for series, response_polynomial in candidates:
        polynomials = build_term_polynomials(fit, series, term_indices)
        if polynomials is not None and not polynomials[:, 0].any() and len(response.factors) == 1:
            length = max(len(response_polynomial), polynomials.shape[1])
            return AutoregressiveStructure(
                series=series,
                response_polynomial=resize_polynomials(response_polynomial, length),
                coefficient_polynomials=resize_polynomials(polynomials, length),
                term_indices=term_indices,
            )
    raise InputError(
        f"The lags of the response must be linear terms, as in lag({response.name}, 2). They "
        "cannot be transformed or be part of an interaction."
    )


def find_response_lags(fit: Fit) -> dict[int, int]:
    """Map each lag order of the response among the regressors to its index in `fit.names`.

    The key 0 marks a term that uses the lagged response in any other form. A precomputed first lag
    is detected from its values.
    """
    state = get_state(fit)
    indices_by_lag = {}
    if schema := state.spec.schema:
        response = schema.formula.responses[0]
        for term_index in _find_autoregressive_terms(fit):
            matrix = build_term_polynomials(fit, get_syntax_tree(response.factors[0]), [term_index])
            lag = 0
            if matrix is not None and np.count_nonzero(matrix) == matrix.sum() == 1:
                lag = int(matrix.sum(axis=0).argmax())
            _, column_indices = state.spec.list_terms()[term_index]
            indices_by_lag[lag] = column_indices[0]
    if 1 not in indices_by_lag:
        regressor_index = find_lagged_response(state.get_rows())
        if regressor_index is not None:
            indices_by_lag[1] = regressor_index + state.spec.intercept
    return indices_by_lag


def _find_autoregressive_terms(fit: BaseFit) -> list[int]:
    """Return the indices of the terms that use a variable of the response, and lag or diff."""
    formula = require_schema(fit).formula
    response_variables = set(list_term_variables(formula.responses[0]))
    return [
        term_index
        for term_index, names in enumerate(list_variables_by_term(fit))
        if response_variables.intersection(names)
        and list_called_names(formula.terms[term_index]) & {"lag", "diff"}
    ]


def validate_step_count(value: object, parameter_name: str, minimum: int) -> int:
    """Return `value` as an int. Raises unless it is between `minimum` and MAX_STEPS."""
    if (step_count := validate_integer(value, parameter_name, minimum)) > MAX_STEPS:
        raise InputError(f"{parameter_name}={step_count:,} exceeds the limit of {MAX_STEPS:,}.")
    return step_count


def resize_polynomials(polynomials: Floats, length: int) -> Floats:
    """Return `polynomials` truncated or zero-padded to `length` along the last axis."""
    resized = np.zeros((*polynomials.shape[:-1], length))
    resized[..., : polynomials.shape[-1]] = polynomials[..., :length]
    return resized


def apply_polynomial(series: Floats, polynomial: Floats) -> Floats:
    """Return polynomial(L) `series`, where the series is 0 before its first element."""
    return np.convolve(series, polynomial)[: len(series)]


def apply_polynomials(series: Floats, polynomials: Floats) -> Floats:
    """Return `apply_polynomial` for each row of `polynomials`."""
    return np.array([apply_polynomial(series, polynomial) for polynomial in polynomials])


def apply_inverse_polynomial(series: Floats, polynomial: Floats) -> Floats:
    """Return the u that solves polynomial(L) u = `series` along the last axis, starting from 0."""
    return np.asarray(lfilter([1.0], polynomial, series))
