"""Regressions as Polars expressions. Importing this module registers `Expr.betahat`.

Each expression is one `map_batches` call, which passes all its rows to `ols_by` or `rolling`. It
must not be marked elementwise: Polars would then split its rows, pool the groups of `over`, and
push filters below it.
"""

import inspect
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from betahat.cov import Cluster, check_cov
from betahat.data.columns import Array
from betahat.data.time.period_ends import parse_period_alias
from betahat.engine.runtime.threads import get_thread_count
from betahat.errors import InputTypeError
from betahat.models.groups import ols_by
from betahat.models.windows import rolling
from betahat.polars.formula import flatten_nested
from betahat.polars.regression import (
    COLUMN_KEYWORDS,
    GROUP_OUTPUTS,
    PLACEHOLDER_FIELD,
    WINDOW_OUTPUTS,
    CallSite,
    InputReference,
    Method,
    Regression,
    map_nested,
)
from betahat.validation import check_choice, format_names

__all__ = ["BetahatNamespace"]

type ColumnLike = str | pl.Expr | pl.Series | Array
type Regressors = ColumnLike | Sequence[ColumnLike]


@pl.api.register_expr_namespace("betahat")
class BetahatNamespace:
    """Regressions whose response is a Polars expression: `pl.col("y").betahat.resid("x")`.

    Text and categorical regressors become dummies. A keyword that takes a column, such as `by`,
    `weights`, `time` or the key of a `Cluster`, takes a name or an expression.

    Args:
        response: The response. A multi-column expression gives one result for each column.
    """

    def __init__(self, response: pl.Expr) -> None:
        self._response = response

    def resid(self, *regressors: Regressors, **options: Any) -> pl.Expr:
        """Return each row's residual as Float64, or null if the row is dropped or has no fit.

        Args:
            *regressors: Column names, expressions, selectors, or lists of them.
            **options: The keywords of `ols_by`. Without `by`, all the rows are one group.
        """
        return _build_expression("resid", self._response, regressors, options)

    def fittedvalues(self, *regressors: Regressors, **options: Any) -> pl.Expr:
        """Return the response minus `resid`, as Float64. It includes any absorbed effects.

        Args:
            *regressors: Column names, expressions, selectors, or lists of them.
            **options: The keywords of `ols_by`. Without `by`, all the rows are one group.
        """
        return _build_expression("fittedvalues", self._response, regressors, options)

    def params(
        self, *regressors: Regressors, outputs: str | Sequence[str] = "params", **options: Any
    ) -> pl.Expr:
        """Return a struct with a field for each coefficient, or null if there is no fit.

        Without `by`, this is an aggregation, like `mean`. With `by`, each row has its group's
        struct.

        Args:
            *regressors: Column names, expressions, selectors, or lists of them. A categorical
                regressor must be an Enum, whose dtype lists the levels that become fields.
            outputs: The struct's contents: any of "params", "bse", "tvalues", "pvalues", "sigma",
                "rsquared", "rsquared_adj" and "nobs".
            **options: The keywords of `ols_by`.
        """
        outputs = _validate_outputs(outputs, GROUP_OUTPUTS)
        return _build_expression("params", self._response, regressors, options, outputs)

    def rolling(
        self, *regressors: Regressors, outputs: str | Sequence[str] = "params", **options: Any
    ) -> pl.Expr:
        """Return a struct of the coefficients of the window that ends on each row, or null.

        Args:
            *regressors: As in `params`.
            outputs: As in `params`, and also "resid" and "predicted".
            **options: The keywords of `betahat.rolling`, of which `window` is required.
        """
        outputs = _validate_outputs(outputs, WINDOW_OUTPUTS)
        return _build_expression("rolling", self._response, regressors, options, outputs)


def _validate_outputs(outputs: str | Sequence[str], choices: tuple[str, ...]) -> tuple[str, ...]:
    names = list(outputs) if isinstance(outputs, list | tuple) and outputs else [outputs]
    for name in names:
        check_choice("outputs", name, choices)
    return tuple(dict.fromkeys(map(str, names)))


def _check_options(method: Method, options: dict[str, Any]) -> None:
    """Raise for the invalid keywords that can be detected before the query runs."""
    parameters = inspect.signature(rolling if method == "rolling" else ols_by).parameters
    keywords = [name for name in parameters if name not in ("y", "X", "data", "outputs")]
    if unknown_keywords := [name for name in options if name not in keywords]:
        raise InputTypeError(
            f"{method} has no keyword {unknown_keywords[0]!r}. Its keywords are "
            f"{format_names(keywords, max_count=len(keywords))}."
        )
    if method == "rolling" and "window" not in options:
        raise InputTypeError("rolling requires window, as a number of rows or a duration.")
    check_cov(options.get("cov", "classical"))


def _build_expression(
    method: Method,
    response: pl.Expr,
    regressors: Sequence[Regressors],
    options: dict[str, Any],
    outputs: tuple[str, ...] = (),
) -> pl.Expr:
    _check_options(method, options)
    inputs: list[pl.Expr] = []

    def add_input(argument: str, value: Any) -> InputReference:
        expression = _parse_column(value, argument)
        is_multi_column = expression.meta.has_multiple_outputs()
        # A struct makes a multi-column expression one input, and preserves the column names,
        # which Polars clears in groups. The placeholder makes an empty selection a valid struct.
        placeholders = [pl.lit(None).alias(PLACEHOLDER_FIELD)] if is_multi_column else []
        inputs.append(pl.struct(expression, *placeholders))
        return InputReference(
            input_index=len(inputs) - 1,
            description=f"{argument}={expression}",
            is_selection=expression.meta.is_column_selection(),
            is_multi_column=is_multi_column,
        )

    options = dict(options)
    if isinstance(at := options.get("at"), str) and parse_period_alias(at):
        # As in `rolling`, a column of that name takes precedence over the period.
        options["at_period"] = at
        options["at"] = pl.selectors.by_name(at, require_all=False)
    for keyword in COLUMN_KEYWORDS:
        value = options.pop(keyword, None)
        is_empty_list = isinstance(value, list | tuple) and not value
        if value is not None and not is_empty_list:
            options[keyword] = map_nested(partial(add_input, keyword), value)
    if isinstance(cov := options.get("cov"), Cluster):
        key = map_nested(partial(add_input, "Cluster key"), cov.keys)
        options["cov"] = replace(cov, key=key, key2=None)
    references = [add_input("regressor", regressor) for regressor in flatten_nested(regressors)]
    excluded_references = [key for key in flatten_nested(options.get("by", [])) if key.is_selection]
    if response.meta.is_column_selection():
        excluded_references.append(add_input("response", response))

    regression = Regression(
        method=method,
        response_name=response.meta.output_name(raise_if_undetermined=False),
        regressors=references,
        excluded_references=excluded_references,
        options=options,
        outputs=outputs,
        thread_count=get_thread_count(),
        call_site=CallSite(sys._getframe(2)),
    )
    dtype: pl.DataType | pl.DataTypeExpr = pl.Float64()
    if outputs:
        # To infer the dtype of a function, Polars calls it on dummy rows of the input dtypes. The
        # literal ensures that there is an input.
        dtype = pl.dtype_of(pl.map_batches([pl.lit(0), *inputs], regression.build_dummy_struct))
    return pl.map_batches(
        [response, *inputs], regression.evaluate, dtype, returns_scalar=regression.is_aggregation
    )


def _parse_column(value: Any, argument: str) -> pl.Expr:
    if isinstance(value, str):
        return pl.col(value)
    if isinstance(value, pl.Expr):
        return value
    if isinstance(value, pl.Series) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return pl.lit(pl.Series(value))
    raise InputTypeError(
        f"{argument} must be a column name, an expression, a Series or a 1-D array, not "
        f"{type(value).__name__}."
    )
