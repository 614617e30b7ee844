"""Detect a column that was computed from another variable of the model, as expersq from exper.

The formula does not show that dependence, so an effect would hold the column fixed.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from betahat.analysis.estimation_sample import EstimationSample
from betahat.analysis.expression_forms import find_lagged_variables
from betahat.data.columns import Floats, as_floats
from betahat.data.formula.expressions import get_syntax_tree
from betahat.errors import InputError
from betahat.results.base_fit import BaseFit, get_state
from betahat.results.fit import Fit

_SUBSAMPLE_SIZE = 300
_MIN_DISTINCT_VALUES = 8


def check_no_derived_columns(sample: EstimationSample, variable: str) -> None:
    """Raise InputError if another variable of the model is a function of `variable`.

    Detects polynomials, logarithms, square roots and reciprocals in either direction, and products
    of `variable` with a third variable. Candidates are found on a subsample of the rows.
    """
    names = [
        name for name in sample.variable_names if name != variable and not sample.has_labels(name)
    ]
    if not names or sample.has_labels(variable):
        return
    rows = sample.row_indices
    if len(rows) > _SUBSAMPLE_SIZE:
        rows = np.random.default_rng(0).choice(rows, _SUBSAMPLE_SIZE, replace=False)
    columns = np.array([as_floats(sample.get_column(name), rows) for name in (variable, *names)])
    x, *other_columns = columns[:, np.isfinite(columns).all(axis=0)]
    exempt_names = _find_variables_at_other_lags(sample.fit, variable)
    with np.errstate(all="ignore"):
        for name, other_column in zip(names, other_columns, strict=True):
            if name in exempt_names:
                continue
            is_square = np.allclose(other_column, x * x, rtol=1e-6, atol=0) and x.any()
            if (
                (is_square and _is_product(sample, name, variable, variable))
                or _is_nonlinear_function(other_column, x)
                or _is_nonlinear_function(x, other_column)
            ):
                raise InputError(
                    f"One of {name!r} and {variable!r} was computed from the other, so {name!r} "
                    "cannot be held fixed. Write the transform in a formula instead, as in "
                    "'y ~ x + I(x**2)' or 'y ~ x + log(x)'."
                )
        # Equal columns have equal absolute sums. Compare only such candidates on every row.
        magnitudes = np.abs(other_columns)
        sums = magnitudes.sum(axis=1)
        for factor, total in zip(names, (magnitudes * np.abs(x)).sum(axis=1), strict=True):
            for index in np.flatnonzero(np.abs(sums - total) < 1e-6 * total):
                if names[index] == factor or names[index] in exempt_names:
                    continue
                if _is_product(sample, names[index], variable, factor):
                    raise InputError(
                        f"{names[index]!r} is {variable!r} times {factor!r}, so it cannot be "
                        "held fixed. Write the product or ratio in a formula instead, as in "
                        f"{variable}:{factor} or I({names[index]} / {variable})."
                    )


def check_no_derived_columns_if_rows_exist(fit: BaseFit, variables: Iterable[str]) -> None:
    """Run `check_no_derived_columns` on each variable, unless the fit's rows are unavailable."""
    try:
        sample = EstimationSample(fit)
        if sample.state.spec.schema:
            sample.make_evaluator()
    except InputError:  # a pickled, streamed or Fama-MacBeth fit, or modified rows
        return
    for variable in variables:
        check_no_derived_columns(sample, variable)


def _find_variables_at_other_lags(fit: Fit, variable: str) -> set[str]:
    """Return the variables that the terms never read in the same period as `variable`."""
    if (schema := get_state(fit).spec.schema) is None:
        return set()
    lags = defaultdict(set)
    for term in schema.formula.terms:
        for factor in term.factors:
            for name, lag in find_lagged_variables(
                get_syntax_tree(factor), schema.transform_state.caller_objects
            ):
                lags[name].add(lag)
    variable_lags = lags.pop(variable, {math.inf})
    return {
        name
        for name, other_lags in lags.items()
        if math.inf not in variable_lags | other_lags and variable_lags.isdisjoint(other_lags)
    }


def _is_nonlinear_function(y: Floats, x: Floats) -> bool:
    """Whether y is a polynomial in x of degree 2 to 4, or affine in log(x), sqrt(x) or 1 / x."""
    distinct_rows = np.unique(x, return_index=True)[1]
    if len(distinct_rows) < _MIN_DISTINCT_VALUES:
        return False
    spread = np.median(np.abs(y[distinct_rows] - np.median(y[distinct_rows])))
    nonlinearity = min(spread, np.median(_compute_residuals(y, x, 1)))
    if not nonlinearity > 1e-11 * np.abs(y).max():
        return False
    candidates = [(x, 4), (np.log(x), 1), (np.log1p(x), 1), (np.sqrt(x), 1), (1 / x, 1)]
    return any(
        _compute_residuals(y, transformed, degree).max() < 1e-4 * nonlinearity
        for transformed, degree in candidates
    )


def _compute_residuals(y: Floats, x: Floats, degree: int) -> Floats:
    """Return the absolute residuals of y on a polynomial in x, or infinity if x is not finite."""
    scaled = (x - x.min()) / np.ptp(x)
    if not np.isfinite(scaled).all():
        return np.full(len(y), np.inf)
    basis = np.vander(2 * scaled - 1, degree + 1)
    return np.asarray(np.abs(y - basis @ np.linalg.lstsq(basis, y)[0]))


def _is_product(sample: EstimationSample, product: str, left: str, right: str) -> bool:
    """Whether the variable `product` equals `left` * `right`, and differs from `left`."""
    actual, left_values, right_values = (
        sample.get_values(sample.get_column(name)) for name in (product, left, right)
    )
    return np.allclose(
        actual, left_values * right_values, rtol=1e-6, atol=0, equal_nan=True
    ) and not np.array_equal(actual, left_values)
