"""Implementations that call a betahat estimator, one for each input format."""

from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

import betahat as bh
from regression_data import RegressionData

PANDAS_CONVERTERS = {"pandas": lambda frame: frame, "polars": pl.from_pandas, "pyarrow": pa.table}


def make_array_implementations(estimator, get_output, **options):
    """Return the implementations that pass a RegressionData as arrays in C and F order.

    Args:
        estimator: A function such as `bh.ols`.
        get_output: Maps the estimator's result to the values to compare. It is timed too.
        **options: Keyword arguments of `estimator`.
    """

    def prepare_call(order, data):
        X = np.asarray(data.X, order=order)
        return lambda: get_output(estimator(data.y, X, **data.keyword_columns, **options))

    return {"C order": partial(prepare_call, "C"), "F order": partial(prepare_call, "F")}


def make_implementations(estimator, get_output, **options):
    """Return `make_array_implementations`, and one with a formula for each data frame library."""

    def prepare_call(convert_to_frame, data):
        frame = convert_to_frame(data)
        formula = data.formula
        column_names = {name: name for name in data.keyword_columns}
        return lambda: get_output(estimator(formula, frame, **column_names, **options))

    return make_array_implementations(estimator, get_output, **options) | {
        "pandas": partial(prepare_call, RegressionData.to_pandas),
        "polars": partial(prepare_call, RegressionData.to_polars),
        "pyarrow": partial(prepare_call, RegressionData.to_pyarrow),
    }


def make_formula_implementations(formula, get_output, converters=PANDAS_CONVERTERS, **options):
    """Return the implementations that fit `formula` by `bh.ols`, for data in a pandas DataFrame.

    Args:
        formula: The model's formula.
        get_output: Maps the fit to the values to compare. It is timed too.
        converters: Functions from the pandas DataFrame to the input of `bh.ols`, by input format.
        **options: Keyword arguments of `bh.ols`.
    """

    def prepare_call(convert_frame, pandas_frame):
        frame = convert_frame(pandas_frame)
        return lambda: get_output(bh.ols(formula, frame, **options))

    return {name: partial(prepare_call, convert) for name, convert in converters.items()}


def select_formats(implementations, *format_names):
    """Return the entries of `implementations` for the input formats in `format_names`."""
    return {name: implementations[name] for name in format_names}
