"""Alignment and validation of the arguments of `ols` and `predict`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
from samples import SMALL_FIT_PARAMS, SMALL_X, SMALL_Y, each_frame_library, make_regression_data


def replace_value(values, index, value):
    """Return a copy of `values` with `value` at `index`."""
    return np.r_[values[:index], value, values[index + 1 :]]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([], []), {}, "no rows"),
        (("y ~ x", pl.DataFrame({"y": [1.0], "x": [1.0]}).clear()), {}, "no rows"),
        ((SMALL_Y, SMALL_X[:5]), {}, "'x1' has 5 rows, but 'y' has 6"),
        ((SMALL_Y, SMALL_X), {"weights": [1, 2]}, "'weights' has 2 rows"),
        ((SMALL_Y, np.ones((2, 6))), {}, "'X' has 2 rows"),
        ((np.c_[SMALL_X, SMALL_X], SMALL_Y), {}, r"order is \(y, X\)"),
        ((pd.DataFrame({"a": SMALL_X, "b": SMALL_X}), SMALL_Y), {}, r"order is \(y, X\)"),
        ((SMALL_Y, np.ones((6, 1, 1))), {}, "one or two dimensions"),
        ((SMALL_Y[:2], [[1, 2], [3]]), {}, "differ in length"),
        (make_regression_data(3, 3), {}, r"fewer valid rows \(3\) than terms \(4\)"),
        ((SMALL_Y * np.nan, SMALL_X), {}, "6 of 6 have a missing value"),
        ((SMALL_Y, SMALL_X), {"weights": np.zeros(6)}, "weight of zero"),
        (
            (SMALL_Y, SMALL_X),
            {"weights": replace_value(SMALL_X, 3, -2)},
            r"row 4 .* is negative \(-2\)",
        ),
        ((replace_value(SMALL_Y, 2, -np.inf), SMALL_X), {}, "'y' is infinite in row 3"),
        (
            (replace_value(SMALL_Y, 2, np.nan), replace_value(SMALL_X, 2, np.inf)),
            {},
            "'x1' is infinite in row 3",
        ),
        (
            (SMALL_Y, SMALL_X),
            {"weights": replace_value(SMALL_X, 0, np.inf)},
            "'weights' is infinite in row 1",
        ),
        (
            (SMALL_Y, replace_value(SMALL_X, 4, np.nan)),
            {"missing": "raise"},
            "'x1' is missing in row 5",
        ),
        ((SMALL_Y, None), {"intercept": False}, "no terms"),
        ((SMALL_Y, {"Intercept": SMALL_X}), {}, "already named"),
        ((SMALL_Y, SMALL_X), {"weights": "w"}, "no table"),
        ((SMALL_Y, SMALL_X), {"missing": "skip"}, "'drop', 'raise'"),
        ((SMALL_Y, SMALL_X), {"method": "svd"}, "'auto', 'cholesky', 'qr'"),
        ((SMALL_Y, np.broadcast_to(0.0, (6, 10**9))), {}, "limit of 10,000"),
        (("y ~ x", {"y": SMALL_Y, "x": SMALL_X}), {"intercept": False}, "x - 1"),
        (
            ("y ~ x", pd.DataFrame(np.c_[SMALL_Y, SMALL_X, SMALL_X], columns=list("yxx"))),
            {},
            "More than one",
        ),
    ],
)
def test_invalid_values_raise_value_error(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        bh.ols(*arguments, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("y ~ x",), "must be a pandas"),
        (("y ~ x", np.c_[SMALL_Y, SMALL_X]), "must be a pandas"),
        (({"y": SMALL_Y, "x": SMALL_X}, "y ~ x"), "formula comes first"),
    ],
)
def test_invalid_types_raise_type_error(arguments, message):
    with pytest.raises(TypeError, match=message):
        bh.ols(*arguments)


def test_error_names_the_first_invalid_row_of_a_large_input():
    y, X = make_regression_data(500_000, 3)
    X[400_000, 0] = X[123_456, 2] = np.inf
    with pytest.raises(ValueError, match=r"'x3' is infinite in row 123457 \(position 123456\)"):
        bh.ols(y, X)


def test_misaligned_pandas_indexes_raise():
    y = pd.Series(SMALL_Y)
    frame = pd.DataFrame({"x": SMALL_X, "y": SMALL_Y})
    for call in (
        lambda: bh.ols(y[::-1], frame[["x"]]),
        lambda: bh.ols(y, frame.x[::-1]),
        lambda: bh.ols("y ~ x", frame, weights=y[::-1]),
        lambda: bh.ols("y ~ x", {"y": y[::-1], "x": frame.x}),
    ):
        with pytest.raises(ValueError, match=r"indexes .* differ"):
            call()


@each_frame_library
def test_term_and_response_names_are_the_column_names(make_frame):
    fit = bh.ols(
        make_frame({"price": SMALL_Y}),
        make_frame({"size": SMALL_X, "w": SMALL_X * 0 + 2}),
        weights="w",
    )
    assert fit.names == ["Intercept", "size"]
    assert "price" in fit.summary()
    assert_allclose(fit.params, SMALL_FIT_PARAMS)


def test_column_vector_range_series_and_data_keyword_are_accepted():
    assert bh.ols(SMALL_Y[:, None], range(1, 7)).names == ["Intercept", "x1"]
    assert bh.ols(SMALL_Y, pl.Series("size", SMALL_X)).names == ["Intercept", "size"]
    assert_allclose(bh.ols("y ~ x", data={"y": SMALL_Y, "x": SMALL_X}).params, SMALL_FIT_PARAMS)


@each_frame_library
def test_new_data_are_matched_by_name(make_frame):
    y, X = make_regression_data(20, 2)
    columns = {"a": X[:, 0], "b": X[:, 1]}
    reordered_table = make_frame({"b": X[:, 1], "other": y, "a": X[:, 0]})
    for fit in (
        bh.ols(y, make_frame(columns)),
        bh.ols("y ~ a + b", make_frame(columns | {"y": y})),
    ):
        assert_array_equal(fit.predict(reordered_table), fit.fittedvalues)
        assert_array_equal(fit.predict(X), fit.fittedvalues)
        for row in (X[0], {"b": X[0, 1], "a": X[0, 0]}, pd.Series({"b": X[0, 1], "a": X[0, 0]})):
            assert_array_equal(fit.predict(row), fit.fittedvalues[:1])
        with pytest.raises(ValueError, match="no column 'a'"):
            fit.predict(make_frame({"b": y, "c": y}))
        with pytest.raises(ValueError, match="are 3 columns wide"):
            fit.predict(np.c_[X, y])


def test_predict_propagates_nan_and_raises_for_infinity():
    fit = bh.ols(SMALL_Y, SMALL_X)
    assert_allclose(fit.predict([1, np.nan, 7]), [9 / 7, np.nan, 6.6])
    assert np.isnan(fit.prediction([1, np.nan]).pred_int[1]).all()
    assert fit.predict([]).shape == (0,)
    assert_allclose(fit.predict(7), [6.6])
    with pytest.raises(ValueError, match="'x1' is infinite in row 2"):
        fit.predict([1, np.inf])


def test_inputs_are_not_mutated():
    y, X = make_regression_data(5000, 3)
    X[7, 1] = np.nan
    weights = np.abs(y)
    expected = np.c_[y, X, weights]
    for method in ("auto", "qr"):
        assert bh.ols(y, X, weights=weights, method=method).resid.shape == y.shape
    assert_array_equal(np.c_[y, X, weights], expected)
    assert X.flags.writeable


def test_a_file_name_in_place_of_the_data_raises():
    with pytest.raises(bh.InputTypeError, match="read it first"):
        bh.ols("y ~ x", "data.csv")
