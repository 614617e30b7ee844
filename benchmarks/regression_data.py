"""Synthetic regression data, and conversions to the input formats that betahat accepts."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa


@dataclass(frozen=True)
class RegressionData:
    """The inputs of a fit.

    Attributes:
        y: The response, with shape (rows,) or (rows, responses).
        X: The regressors, without an intercept column.
        keyword_columns: Other columns, by the estimator's parameter: `weights`, `by` or `time`.
    """

    y: np.ndarray
    X: np.ndarray
    keyword_columns: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def regressor_names(self):
        return [f"x{j + 1}" for j in range(self.X.shape[1])]

    @property
    def formula(self):
        return "y ~ " + " + ".join(self.regressor_names)

    def to_dict(self):
        regressors = dict(zip(self.regressor_names, np.ascontiguousarray(self.X.T), strict=True))
        return regressors | {"y": self.y} | self.keyword_columns

    def to_pandas(self):
        return pd.DataFrame(self.to_dict())

    def to_polars(self):
        return pl.DataFrame(self.to_dict(), nan_to_null=True)

    def to_pyarrow(self):
        columns = self.to_dict()
        return pa.table({name: pa.array(columns[name], from_pandas=True) for name in columns})


def generate_normal_data(row_count, regressor_count):
    """Return a linear model's data, with independent standard normal regressors and noise."""
    rng = np.random.default_rng(row_count + regressor_count)
    X = rng.standard_normal((row_count, regressor_count))
    slopes = rng.uniform(0.5, 1.5, regressor_count)
    return RegressionData(y=1 + X @ slopes + rng.standard_normal(row_count), X=X)


def build_transformed_data(build_data, transform):
    return transform(build_data())


def add_keyword_columns(data, **columns):
    return replace(data, keyword_columns=data.keyword_columns | columns)


def add_random_weights(data):
    weights = np.random.default_rng(1).uniform(0.1, 10, len(data.y))
    return add_keyword_columns(data, weights=weights)


def add_missing_responses(data):
    """Return a copy of `data` in which each value of `y` is NaN with probability 0.01."""
    is_missing = np.random.default_rng(2).random(data.y.shape) < 0.01
    return replace(data, y=np.where(is_missing, np.nan, data.y))


def convert_to_float32(data):
    return replace(data, y=data.y.astype(np.float32), X=data.X.astype(np.float32))
