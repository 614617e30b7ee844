"""Polars and PyArrow result tables have null for NaN."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import betahat as bh

COLUMNS = {
    "x": [1.0, 4, 2, 8, 5, 7, 3, 6],
    "y": [2.0, 1, 5, 3, 9, 4, 8, 6],
    "g": [1.0, 1, 1, 1, 1, 1, 2, np.nan],
}


def fit_aliased_model(data):
    with pytest.warns(bh.AliasedWarning):
        return bh.ols("y ~ x + I(2 * x)", data)


RESULT_TABLE_FACTORIES = {
    "rolling": lambda data: bh.rolling("y ~ x", data, window=4, by="g").to_frame(),
    "rolling tidy": lambda data: bh.rolling("y ~ x", data, window=4).tidy(),
    "groups": lambda data: bh.ols_by("y ~ x", data, by="g").to_frame(),
    "aliased": lambda data: fit_aliased_model(data).tidy(),
    "anova": lambda data: bh.anova(bh.ols("y ~ x", data)).to_frame(),
}


@pytest.mark.parametrize("make_table", [pl.DataFrame, pa.table])
@pytest.mark.parametrize("make_result", RESULT_TABLE_FACTORIES.values(), ids=RESULT_TABLE_FACTORIES)
def test_nan_is_returned_as_null(make_table, make_result):
    expected = make_result(pd.DataFrame(COLUMNS)).isna()
    actual = pl.DataFrame(make_result(make_table(COLUMNS))).select(pl.all().is_null())
    assert expected.any(axis=None)
    assert_array_equal(actual.to_numpy(), expected.to_numpy())


def test_polars_filter_excludes_unfitted_windows():
    frame = bh.rolling("y ~ x", pl.DataFrame(COLUMNS), window=4).to_frame()
    assert frame.filter(pl.col("x") > 2).is_empty()
