"""Dynamic multipliers: the impulse response of a distributed lag model."""

import ast
from dataclasses import dataclass

import numpy as np

from betahat.analysis.estimation_sample import list_model_variables, list_variables_by_term
from betahat.analysis.interpretation.estimability import build_estimate, compute_standard_errors
from betahat.analysis.time_series.lag_polynomials import (
    apply_inverse_polynomial,
    apply_polynomials,
    build_term_polynomials,
    parse_autoregressive_structure,
    parse_lag_expression,
    require_schema,
    resize_polynomials,
    validate_step_count,
)
from betahat.data.columns import Floats
from betahat.data.formula.expressions import get_syntax_tree, unparse_expression
from betahat.data.formula.parser import Factor
from betahat.errors import InputError
from betahat.report.cells import format_number
from betahat.results.base_fit import BaseFit, get_state
from betahat.results.estimate import Estimate
from betahat.results.table import Table, TabularResult
from betahat.validation import format_names, format_suggestion


@dataclass(frozen=True, eq=False, repr=False)
class Multipliers(TabularResult):
    """The impulse response to a unit increase in a variable that lasts one period.

    Args:
        effects: The change in the response in each period, from period 0.
        se: The delta-method standard errors of `effects`.
        long_run: The sum of the effects over all periods, which is the effect of a permanent
            increase. None if the sum diverges.
        reason: The explanation if `long_run` is None.
    """

    effects: Floats
    se: Floats
    long_run: Estimate | None
    reason: str | None = None

    def _build_table(self) -> Table:
        columns = {"period": np.arange(len(self.effects)), "effect": self.effects, "se": self.se}
        columns["cumulative"] = self.effects.cumsum()
        return Table(columns, notes=[str(self.long_run or self.reason)])


def multipliers(fit: BaseFit, variable: str, horizon: int) -> Multipliers:
    """Return the dynamic multipliers of `variable`, through its lags and those of the response.

    Args:
        fit: A formula fit that is linear in the lags of `variable` and of the response.
        variable: A column name, or the expression that the formula lags, such as "log(x)".
        horizon: The last period to compute. The impulse is in period 0.
    """
    spec = get_state(fit).spec
    period_count = validate_step_count(horizon, "horizon", 0) + 1
    structure = parse_autoregressive_structure(fit)
    params = np.nan_to_num(fit.params)
    input_polynomials = _build_input_polynomials(fit, variable, structure.term_indices)
    numerator = params @ input_polynomials
    denominator = structure.compute_ar_polynomial(params)

    # In the notation of AutoregressiveStructure, with input polynomials B_j for the variable x,
    # u = (sum_j b_j B_j / A) x. So du / db_j = (B_j x + P_j u) / A. The response is R u.
    path = apply_inverse_polynomial(resize_polynomials(numerator, period_count), denominator)
    feedback = apply_polynomials(path, structure.coefficient_polynomials)
    path_gradient = apply_inverse_polynomial(
        resize_polynomials(input_polynomials, period_count) + feedback, denominator
    )
    effects = structure.apply_response_polynomial(path)
    gradient = np.array([structure.apply_response_polynomial(row) for row in path_gradient])
    se = compute_standard_errors(fit, gradient.T, f"The effect of {variable}")

    spectral_radius = np.abs(np.roots(denominator)).max(initial=0)
    if spectral_radius >= 1 - 1e-10:
        reason = (
            "There is no long-run effect: the autoregressive part is not stable (a root has "
            f"modulus {format_number(spectral_radius, 4)})."
        )
        return Multipliers(effects, se, long_run=None, reason=reason)
    # The sum over all periods is the transfer function at L = 1.
    path_sum = numerator.sum() / denominator.sum()
    feedback_sums = path_sum * structure.coefficient_polynomials.sum(axis=1)
    sum_gradient = (input_polynomials.sum(axis=1) + feedback_sums) / denominator.sum()
    response_gain = structure.response_polynomial.sum()
    name = f"Long-run effect of {variable} on {spec.response}"
    long_run = build_estimate(fit, name, response_gain * path_sum, response_gain * sum_gradient)
    return Multipliers(effects, se, long_run)


def _build_input_polynomials(
    fit: BaseFit, variable: str, autoregressive_terms: list[int]
) -> Floats:
    """Return each coefficient's lag polynomial on `variable`, ignoring `autoregressive_terms`."""
    schema = require_schema(fit)
    model_variables = list_model_variables(fit)
    try:
        series = get_syntax_tree(Factor(variable, variable in model_variables))
    except SyntaxError:  # it matches no term, which is reported below
        series = ast.Constant(None)
    series_variables = {
        unparse_expression(node).strip("`")
        for node in ast.walk(series)
        if isinstance(node, ast.Name)
    }
    term_indices = [
        term_index
        for term_index, names in enumerate(list_variables_by_term(fit))
        if series_variables.intersection(names) and term_index not in autoregressive_terms
    ]
    if not term_indices:
        suggestion = format_suggestion(variable, model_variables, "variables")
        raise InputError(f"No regressor uses {variable!r}. {suggestion}")
    if (polynomials := build_term_polynomials(fit, series, term_indices)) is None:
        terms = [schema.formula.terms[term_index] for term_index in term_indices]
        first_expression = parse_lag_expression(get_syntax_tree(terms[0].factors[0]), schema)
        lagged_series = unparse_expression(first_expression.series)
        suggestion = f" Pass variable={lagged_series!r}." if lagged_series != variable else ""
        raise InputError(
            f"{format_names(term.name for term in terms)} are not all lags of {variable}, so its "
            f"multipliers depend on the values of the regressors.{suggestion}"
        )
    return polynomials
