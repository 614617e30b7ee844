"""Keys and categories: missing levels, spellings and uncommon dtypes."""

import datetime as dt
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
from betahat.data.key_conversion import MISSING_KEY
from betahat.data.keys import encode_key, warn_key_spellings
from samples import SMALL_FIT_PARAMS, SMALL_X, SMALL_Y, make_regression_data


def make_ordered_dictionary(values, chunk_size):
    """Return an ordered dictionary column with nulls in its dictionaries, not its indices."""
    arrays = [
        pa.array(values[start : start + chunk_size], pa.string()).dictionary_encode("encode")
        for start in range(0, len(values), chunk_size)
    ]
    return pa.chunked_array(
        pa.DictionaryArray.from_arrays(array.indices, array.dictionary, ordered=True)
        for array in arrays
    )


TEXT_COLUMN_FACTORIES = {
    "list": list,
    "pandas str": pd.Series,
    "pandas object": lambda values: pd.Series(values, dtype=object),
    "pandas category": lambda values: pd.Series(values, dtype="category"),
    "pandas string_view": lambda values: pd.Series(values, dtype=pd.ArrowDtype(pa.string_view())),
    "polars String": pl.Series,
    "polars Object": lambda values: pl.Series(values, dtype=pl.Object),
    "polars Categorical": lambda values: pl.Series(values, dtype=pl.Categorical),
    "polars Enum": lambda values: pl.Series(values, dtype=pl.Enum(sorted(set(values) - {None}))),
    "arrow string": pa.array,
    "arrow string_view": lambda values: pa.array(values, pa.string_view()),
    "arrow dictionary": lambda values: make_ordered_dictionary(values, len(values)),
    "arrow chunked dictionary": lambda values: make_ordered_dictionary(values, 5),
}
each_text_column = pytest.mark.parametrize(
    "make_column", TEXT_COLUMN_FACTORIES.values(), ids=TEXT_COLUMN_FACTORIES
)


@each_text_column
def test_blank_levels_are_missing(make_column):
    labels = ["", "a", "b", None, "a", " ", "b", "a", "\t\xa0", "b", "a", "b"]
    y, x = make_regression_data(12, 1)
    data = {"y": y, "x": x[:, 0], "g": make_column(labels)}
    is_present = np.array([label in ("a", "b") for label in labels])
    matrix = np.c_[np.ones(12), x, np.array(labels) == "b"][is_present]
    expected = np.linalg.lstsq(matrix, y[is_present])[0]

    fit = bh.ols("y ~ x + g", data)
    assert (fit.names, fit.ndropped) == (["Intercept", "x", "g[T.b]"], 4)
    assert_allclose(fit.params, expected)
    assert_array_equal(np.isnan(fit.predict(data)), ~is_present)
    assert_allclose(bh.Accumulator("y ~ x + g").update(data).fit().params, expected)
    assert_allclose(bh.ols("y ~ x", data, absorb="g").params, expected[1])
    assert bh.ols_by("y ~ x", data, by="g").keys.tolist() == ["a", "b"]
    assert bh.ols("y ~ x", data, cov=bh.Cluster("g")).nobs == 8
    with pytest.raises(bh.InputError, match="'g' is missing in row 1"):
        bh.ols("y ~ x", data, cov=bh.Cluster("g"), missing="raise")


def test_blank_levels_are_missing_in_a_stream():
    source = pl.LazyFrame({"y": [1.0, 3, 50, 4, 6, 70], "g": ["a", "a", "", "b", "b", " "]})
    assert_allclose(bh.ols("y ~ g", source).params, [2, 3])


def test_blank_cells_among_python_numbers_are_missing():
    x = np.array(["", *SMALL_X, " "], object)
    assert_allclose(bh.ols("y ~ x", {"y": np.r_[0, SMALL_Y, 0], "x": x}).params, SMALL_FIT_PARAMS)


def test_nan_in_an_ordered_dictionary_is_missing():
    column = pa.DictionaryArray.from_arrays([0, 1, 2], [2.5, np.nan, 1.5], ordered=True)
    assert encode_key(column, "g", 3).sort_keys.tolist() == [0, MISSING_KEY, 2]


@each_text_column
def test_key_spellings_issue_one_warning(make_column):
    key = encode_key(make_column(["North", "north ", "South", "", " ", None]), "g", 6)
    with pytest.warns(bh.LevelSpellingWarning, match="'g' .*: 'North' and 'north '\\.") as record:
        warn_key_spellings([key, key])
    assert len(record) == 1


CALLS_WITH_KEYS = {
    "absorb": lambda data: bh.ols("y ~ x", data, absorb="g", cov=bh.Cluster("g")).predict(data),
    "cluster": lambda data: bh.ols(data["y"], data["x"], cov=bh.Cluster(data["g"])).summary(),
    "with_cov": lambda data: bh.ols("y ~ x", data).with_cov(bh.Cluster("g")),
    "stream": lambda data: bh.ols("y ~ x", data.lazy(), cov=bh.Cluster("g")).summary(),
    "groups": lambda data: bh.ols_by("y ~ x", data, by="g")["North"].summary(),
    "rolling": lambda data: bh.rolling("y ~ lag(x)", data, window=4, min_nobs=3, by="g").to_frame(),
    "responses": lambda data: bh.ols_many("y ~ x", data, cov=bh.Cluster("g")).tidy(),
}


@pytest.mark.parametrize("call", CALLS_WITH_KEYS.values(), ids=CALLS_WITH_KEYS)
def test_each_call_warns_once_about_key_spellings(call):
    y, x = make_regression_data(30, 1)
    data = pl.DataFrame({"y": y, "x": x[:, 0], "g": ["North", "north ", "South"] * 10})
    with pytest.warns(bh.LevelSpellingWarning, match="'North' and 'north '") as record:
        call(data)
    assert [warning.filename for warning in record] == [__file__]


def test_unused_categories_issue_no_spelling_warning():
    warn_key_spellings([encode_key(pd.Categorical(["a", "b"], ["a", "A", "b"]), "g", 2)])


@pytest.mark.parametrize("is_private", [False, True])
def test_text_keys_leave_polars_global_categories_unchanged(is_private):
    retained = pl.Series(["retained"], dtype=pl.Categorical)  # keeps the global mapping alive
    expected = pl.Categories().to_series().to_list()
    dtype = pl.Categorical(pl.Categories.random()) if is_private else pl.String
    data = pl.DataFrame(
        {"y": SMALL_Y, "x": SMALL_X, "g": pl.Series(["key 1", "key 2"] * 3, dtype=dtype)}
    )
    bh.ols("y ~ x + g", data)
    bh.ols_by("y ~ x", data, by="g").to_frame()
    assert pl.Categories().to_series().to_list() == expected
    assert retained[0] in expected


@pytest.mark.parametrize(
    "key",
    [
        np.array([2, 1] * 3, ">i4"),
        pd.Series(np.array([2.5, 1.5] * 3, ">f8")),
        pd.MultiIndex.from_arrays([[1] * 6, [2, 1] * 3]),
        pl.Series([dt.time(2), dt.time(1)] * 3),
        pl.Series([2, 1] * 3).cast(pl.Time),
        pl.Series([2, 1] * 3, dtype=pl.Object),
        pa.array([Decimal(2), Decimal(1)] * 3, pa.decimal32(3, 1)),
        pa.array([b"b", b"a"] * 3, pa.binary_view()),
        pa.array([pa.MonthDayNano([0, days, 0]) for days in [9, *[2, 1] * 3]])[1:],
    ],
)
def test_uncommon_key_dtypes_group_correctly(key):
    expected = [np.polyfit(SMALL_X[start::2], SMALL_Y[start::2], 1)[::-1] for start in (1, 0)]
    assert_allclose(bh.ols_by(SMALL_Y, SMALL_X, by=key).params, expected, atol=1e-12)


def test_merged_dictionaries_may_exceed_the_index_type():
    indices = pa.array(range(100), pa.int8())
    column = pa.chunked_array(
        pa.DictionaryArray.from_arrays(indices, np.arange(start, start + 100)) for start in (0, 100)
    )
    assert_array_equal(encode_key(column, "g", 200).sort_keys, np.arange(200))


def test_duckdb_intervals_are_days():
    with duckdb.connect() as connection:
        source = connection.from_arrow(pa.table({"y": [*SMALL_Y, 0], "i": [*range(1, 7), None]}))
        fit = bh.ols("y ~ x", source.project("y, to_days(i::INT + 1) - to_hours(24) AS x"))
        assert_allclose(fit.params, SMALL_FIT_PARAMS)
        with pytest.raises(bh.InputTypeError, match="intervals with months"):
            bh.ols("y ~ x", source.project("y, to_months(i::INT) AS x"))


def test_expression_keys_raise():
    with pytest.raises(bh.InputTypeError, match=r"by is the expression col.*its name"):
        bh.ols_by(
            "y ~ x", pl.DataFrame({"y": SMALL_Y, "x": SMALL_X, "g": SMALL_X > 3}), by=pl.col("g")
        )


def test_wrong_weight_count_raises_with_a_categorical_term():
    with pytest.raises(bh.InputError, match="'weights' has 2 rows, but the data have 6"):
        bh.ols("y ~ C(g)", {"y": SMALL_Y, "g": SMALL_X > 3}, weights=[1, 2])
