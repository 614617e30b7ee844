"""Retransformation: predictions of y from a model of log(y)."""

import ast
import math
from functools import reduce
from numbers import Real
from typing import Any, Literal

import numpy as np

from betahat.analysis.estimation_sample import EstimationSample
from betahat.analysis.expression_forms import get_constant
from betahat.data.columns import Floats
from betahat.data.formula.expressions import get_syntax_tree, split_call
from betahat.data.formula.model_matrix import FormulaSchema
from betahat.errors import InputError
from betahat.results.base_fit import BaseFit, get_state
from betahat.results.fit import Fit
from betahat.validation import check_choice

type LogBase = float | Literal["e"] | None

_BASES = {"log": math.e, "log2": 2.0, "log10": 10.0}


def parse_response(schema: FormulaSchema) -> tuple[float | None, ast.expr]:
    """Return the base and the operand of a response that is written as a logarithm.

    For any other response, return None and the response itself.
    """
    factors = map(get_syntax_tree, schema.formula.responses[0].factors)
    node = reduce(lambda left, right: ast.BinOp(left, ast.Mult(), right), factors)
    while split_call(node)[0] == "I":
        node = split_call(node)[1][0]
    name, arguments = split_call(node)
    name = name.removeprefix("numpy.")
    if name not in _BASES or not arguments or not isinstance(node, ast.Call):
        return None, node
    bases = [*arguments[1:], *(option.value for option in node.keywords)]
    base = get_constant(bases[0], schema.transform_state.caller_objects) if bases else _BASES[name]
    operand = arguments[0] if base else node
    return base, operand


def find_log_base(fit: BaseFit, log_base: LogBase = None) -> float | None:
    """Return the base of the response's logarithm, as written or as `log_base` declares it."""
    spec = get_state(fit).spec
    formula_base = parse_response(spec.schema)[0] if spec.schema else None
    if log_base is None:
        return formula_base
    declared_base = math.e if isinstance(log_base, str) and log_base == "e" else log_base
    if not (
        isinstance(declared_base, Real)
        and 0 < float(declared_base) < math.inf
        and declared_base != 1
    ):
        raise InputError(
            f"log_base must be 'e' or a positive number other than 1, not {log_base!r}."
        )
    if formula_base and not math.isclose(formula_base, declared_base):
        raise InputError(
            f"log_base={log_base!r} contradicts the response {spec.response}. Omit log_base."
        )
    return float(declared_base)


def require_log_base(fit: BaseFit, log_base: LogBase = None) -> float:
    """Return `find_log_base`, or raise InputError if the response is not a logarithm."""
    if (base := find_log_base(fit, log_base)) is None:
        raise InputError(
            f"The response must be a logarithm, as in 'log(y) ~ x', not "
            f"{get_state(fit).spec.response!r}. If it is a precomputed logarithm, pass "
            "log_base='e' or its base."
        )
    return base


def predict_level(
    fit: BaseFit,
    new: Any,
    method: Literal["smearing", "normal", "regression"] = "smearing",
    log_base: LogBase = None,
) -> Floats:
    """Predict y from a model of log(y): exp(Xb) times an estimate of the mean of exp(error).

    Args:
        fit: An unweighted fit whose response is a logarithm. Unless `method` is "normal", it must
            be a least-squares fit whose rows are in memory.
        new: The rows to predict, as for `Fit.predict`.
        method: The estimator of the mean of exp(error). "smearing" is the mean of exp(resid),
            "normal" is exp(sigma² / 2), and "regression" is the slope from regressing y on
            exp(fitted) without an intercept.
        log_base: The base of a response that is a precomputed logarithm: "e" or a number.
    """
    spec = get_state(fit).spec
    check_choice("method", method, ("smearing", "normal", "regression"))
    ln_base = math.log(require_log_base(fit, log_base))
    if spec.is_weighted:
        raise InputError(
            "predict_level does not support a weighted fit: the error variance differs by row, so "
            "there is no single retransformation factor. Fit without weights."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        factor = _estimate_retransformation_factor(fit, ln_base, method)
        predictions = factor * np.exp(ln_base * fit.predict(new))
    if not math.isfinite(factor) or np.isinf(predictions).any():
        raise InputError(
            f"The level of {spec.response} overflows or is undefined. Check that the "
            "response is a logarithm, and that the fit has residual degrees of freedom."
        )
    return predictions


def _estimate_retransformation_factor(fit: BaseFit, ln_base: float, method: str) -> float:
    """Return an estimate of the mean of exp(ln_base * error)."""
    if method == "normal":
        return float(np.exp(np.square(ln_base * fit.sigma * get_state(fit).error_std_ratio) / 2))
    sample = EstimationSample(fit)
    row_indices = sample.fit_row_indices
    fitted = ln_base * sample.fit.fittedvalues[row_indices]
    weights = None if method == "smearing" else np.exp(2 * (fitted - fitted.max()))
    return float(np.average(np.exp(ln_base * sample.fit.resid[row_indices]), weights=weights))


def level_rsquared(fit: Fit, log_base: LogBase = None) -> float:
    """Return the squared correlation of y with exp(fitted), comparable to the R² of a model of y.

    Args:
        fit: A fit whose response is a logarithm, and whose rows are in memory.
        log_base: The base of a response that is a precomputed logarithm: "e" or a number.
    """
    ln_base = math.log(require_log_base(fit, log_base))
    sample = EstimationSample(fit)
    log_values = [ln_base * sample.response, ln_base * fit.fittedvalues[sample.fit_row_indices]]
    cov = np.cov([np.exp(values - values.max()) for values in log_values], aweights=sample.weights)
    return float(cov[0, 1] ** 2 / (cov[0, 0] * cov[1, 1])) if cov[0, 0] * cov[1, 1] else math.nan
