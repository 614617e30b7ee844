"""The fit does not depend on the container, dtype or memory layout of the input."""

import datetime
import tracemalloc
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
from betahat.data.columns import as_floats, drop_first_rows
from betahat.data.conversion import as_column
from samples import SMALL_FIT_PARAMS, SMALL_X, SMALL_Y, each_frame_library, make_regression_data


def copy_unaligned(array):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    copy[...] = array
    return copy


LAYOUTS = {
    "F order": np.asfortranarray,
    "every other row": lambda array: np.repeat(array, 2, axis=0)[::2],
    "every other column": lambda array: np.repeat(array, 2, axis=1)[:, ::2],
    "reversed rows": lambda array: array[::-1].copy()[::-1],
    "reversed columns": lambda array: array[:, ::-1].copy()[:, ::-1],
    "big-endian": lambda array: array.astype(">f8"),
    "unaligned": copy_unaligned,
    "lists": np.ndarray.tolist,
    "objects": lambda array: array.astype(object),
    "masked": np.ma.masked_invalid,
    "structured": lambda array: np.rec.fromarrays(array.T),
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "pyarrow": lambda array: pa.table(list(array.T), names=list("abcde")),
    "record batch": lambda array: pa.record_batch(list(array.T), names=list("abcde")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layout_does_not_affect_the_fit(layout):
    y, X = make_regression_data(1501, 5)
    X[::50, 2] = np.nan
    actual = bh.ols(y, LAYOUTS[layout](X))
    expected = bh.ols(y, X)
    assert_array_equal(actual.params, expected.params)
    assert_array_equal(actual.resid, expected.resid)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", "?bBhHiIlLqQefdg")
def test_numeric_dtypes_give_the_float64_fit(dtype, order):
    rng = np.random.default_rng(0)
    X = rng.integers(-100, 100, (1501, 4)).clip(0 if dtype in "?BHILQ" else -100)
    X = np.asarray(X * (2 if dtype == "B" else 1), dtype, order=order)
    actual = bh.ols(X[:, 0], X[:, 1:], weights=X[:, 1] ** 0 + (X[:, 2] > 0))
    X = X.astype(float)
    expected = bh.ols(X[:, 0], X[:, 1:], weights=1.0 + (X[:, 2] > 0))
    assert_array_equal(actual.params, expected.params)


INTEGERS = [1, 2, 3, 4, 5, 6, None]
DECIMALS = [None if value is None else Decimal(value) for value in INTEGERS]
COLUMNS_WITH_MISSING_VALUE = {
    "list": INTEGERS,
    "decimals": DECIMALS,
    "masked": np.ma.array([*SMALL_X, np.inf], mask=[0] * 6 + [1]),
    "masked float16": np.ma.array([*SMALL_X, 0], mask=[0] * 6 + [1], dtype="f2"),
    "pandas NA": pd.Series([*INTEGERS[:6], pd.NA], dtype=object),
    "pandas sparse": pd.Series([*SMALL_X, np.nan], dtype="Sparse[float]"),
    **{
        f"pandas {dtype}": pd.Series(INTEGERS, dtype=dtype)
        for dtype in ("float32", "Int8", "UInt64", "Float32", "Float64", "int16[pyarrow]")
    },
    **{
        f"polars {dtype}": pl.Series(INTEGERS).cast(dtype)
        for dtype in (pl.Int8, pl.UInt32, pl.Int128, pl.Float32, pl.Float64, pl.Decimal(9, 2))
    },
    "polars NaN": pl.Series([*SMALL_X, np.nan]),
    "pyarrow": pa.array(INTEGERS),
    "pyarrow NaN": pa.array([*SMALL_X, np.nan]),
    "pyarrow decimal": pa.array(DECIMALS),
}


@pytest.mark.parametrize("column_kind", COLUMNS_WITH_MISSING_VALUE)
def test_every_missing_value_representation_drops_the_row(column_kind):
    for fit in (
        bh.ols(np.r_[SMALL_Y, 9], COLUMNS_WITH_MISSING_VALUE[column_kind]),
        bh.ols(
            "y ~ I(x + 0)", {"y": np.r_[SMALL_Y, 9], "x": COLUMNS_WITH_MISSING_VALUE[column_kind]}
        ),
    ):
        assert_allclose(fit.params, SMALL_FIT_PARAMS, rtol=1e-14)
        assert (fit.nobs, fit.ndropped) == (6, 1)


BOOLEANS = [False, False, False, True, True, True, None]


@pytest.mark.parametrize(
    "column",
    [BOOLEANS, pd.Series(BOOLEANS, dtype="boolean"), pl.Series(BOOLEANS), pa.array(BOOLEANS)],
)
def test_nullable_booleans_are_read_as_zero_and_one(column):
    assert_allclose(bh.ols(np.r_[SMALL_Y, 9], column).params, [2, 3])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "convert_table", [pa.table, lambda table: pl.from_arrow(table, rechunk=False)]
)
def test_sliced_chunks_with_nulls_give_the_array_fit(seed, convert_table):
    rng = np.random.default_rng(seed)
    y, X = make_regression_data(3000, 3, seed)
    X[rng.random(X.shape) < 0.02] = np.nan
    columns = {}
    for name, values in zip("abcy", [*X.T, y], strict=True):
        padded = pa.array(np.r_[np.nan, 1, 2, values], from_pandas=True)
        boundaries = 3 + np.r_[0, 0, np.sort(rng.integers(0, 3000, 20)), 3000]
        columns[name] = pa.chunked_array(
            [padded[start:stop] for start, stop in pairwise(boundaries)]
        )
    table = convert_table(pa.table(columns))
    expected = bh.ols(y, X).resid
    for formula in ("y ~ a + b + c", "y ~ I(a) + b + c"):
        assert_array_equal(bh.ols(formula, table).resid, expected)


@pytest.mark.parametrize("dropped_row_count", [0, 5, 150])
@pytest.mark.parametrize(
    "make_column",
    [
        np.ma.masked_invalid,
        lambda values: pa.chunked_array(
            pa.array(values, from_pandas=True)[start:stop] for start, stop in pairwise([0, 99, 400])
        ),
    ],
    ids=["boolean mask", "validity bitmap"],
)
def test_masks_are_decoded_for_any_row_selection(make_column, dropped_row_count):
    values = np.where(np.arange(400) % 3 == 0, np.nan, np.arange(400))
    column = drop_first_rows(as_column(make_column(values), "x"), dropped_row_count)
    expected = values[dropped_row_count:]
    assert_array_equal(as_floats(column), expected)
    for rows in (np.array([200, 0, 1, 2, 98, 99, 100]), np.arange(0, 250, 2)):
        assert_array_equal(as_floats(column, rows), expected[rows])


DATES = [datetime.date(2024, 1, day) for day in range(1, 7)]
TIMESTAMPS = [datetime.datetime(2024, 1, day, tzinfo=datetime.UTC) for day in range(1, 7)]


@pytest.mark.parametrize(
    "column",
    [
        [*DATES, None],
        [*TIMESTAMPS, None],
        np.array([*DATES, "NaT"], "M8[D]"),
        np.array([*DATES, "NaT"], "M8[ns]"),
        pd.Series([*DATES, pd.NaT]),
        pd.Series([*TIMESTAMPS, None]).dt.tz_convert("Asia/Tokyo"),
        pl.Series([*DATES, None]),
        pl.Series([*TIMESTAMPS, None]).dt.convert_time_zone("Asia/Tokyo"),
        pa.array([*DATES, None]),
        pa.array([*TIMESTAMPS, None]),
    ],
)
def test_dates_are_days_since_1970(column):
    fit = bh.ols("y ~ when", {"y": np.r_[SMALL_Y, 9], "when": column})
    assert_allclose(fit.params, [0.4 - 19722 * 31 / 35, 31 / 35], rtol=1e-13)


@each_frame_library
def test_text_error_names_the_column_and_the_value(make_frame):
    data = make_frame({"y": [1.0, 2, 3], "price": ["950", "1,200", "n/a"]})
    with pytest.raises(TypeError, match=r"'price' holds text, such as '1,200' in row 2"):
        bh.ols("y ~ price", data)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (SMALL_X + 1j, "complex"),
        (SMALL_X.astype(str), "text"),
        ([1, 2, 3, 4, 5, "6"], "'6' in row 6"),
        (pd.Series(SMALL_X, dtype="category"), "categorical"),
        (pl.Series([[1, 2]] * 6), "Convert it to numbers|nested"),
        (3.0, "must be a column"),
    ],
)
def test_non_numeric_columns_raise(column, message):
    with pytest.raises(TypeError, match=message):
        bh.ols(SMALL_Y, column)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "make_table",
    [
        dict,
        pd.DataFrame,
        lambda columns: pd.DataFrame(columns).convert_dtypes(),
        lambda columns: pl.concat([pl.DataFrame(columns, nan_to_null=True)] * 2, rechunk=False),
        lambda columns: pa.Table.from_pandas(pd.DataFrame(columns)),
    ],
)
def test_floats_are_not_copied(make_table, dtype):
    y, X = make_regression_data(300_000, 2)
    y[::100] = np.nan
    columns = {"y": y, "a": X[:, 0], "w": np.abs(X[:, 1])}
    data = make_table({name: values.astype(dtype) for name, values in columns.items()})
    bh.ols("y ~ a", data)  # triggers lazy imports before memory is traced
    tracemalloc.start()
    with bh.threads(2):
        bh.ols("y ~ a", data, weights="w")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200_000


def test_big_endian_float32_uses_the_float32_rank_rule():
    x1 = np.float32([1, 4, 2, 8, 5, 7]) / np.float32(7)
    x2 = np.float32([2, 1, 5, 3, 9, 4]) / np.float32(3)
    with pytest.warns(bh.AliasedWarning, match="'x3'"):
        bh.ols(SMALL_Y, np.c_[x1, x2, x1 + x2].astype(">f4"))


class UnhashableExtensionType(pa.ExtensionType):
    """A subclass of `pa.ExtensionType` is unhashable unless it defines `__hash__`."""

    def __init__(self):
        super().__init__(pa.int64(), "tests.unhashable")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


def test_user_defined_arrow_type_raises_input_type_error():
    column = pa.ExtensionArray.from_storage(UnhashableExtensionType(), pa.array(range(6)))
    for arguments in ((SMALL_Y, column), ("y ~ x", pa.table({"y": SMALL_Y, "x": column}))):
        with pytest.raises(bh.InputTypeError, match="has the Arrow type"):
            bh.ols(*arguments)
