"""Fits by group (`ols_by`) and by response (`ols_many`)."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
import rational_reference
from samples import (
    SMALL_FIT_PARAMS,
    SMALL_X,
    SMALL_Y,
    each_frame_library,
    make_ill_conditioned_series,
    make_regression_data,
)

NAN = np.nan
OK = bh.Status.OK
TOO_FEW_ROWS = bh.Status.TOO_FEW_ROWS
ALIASED = bh.Status.ALIASED


def assert_fit_is_accurate(fits, fit_index, y, X, weights, intercept, resid):
    """Assert that fits[fit_index] and its residuals `resid` match the exact fit of y on X."""
    *_, is_valid = rational_reference.select_valid_rows(y, X, weights)
    assert fits.nobs[fit_index] == is_valid.sum()
    if is_valid.sum() <= len(fits.names):
        assert fits.status[fit_index] == TOO_FEW_ROWS
        assert np.isnan(resid).all()
        return
    expected = rational_reference.fit_ols(y, X, weights, intercept=intercept)
    rational_reference.assert_accuracy_guarantee(
        fits.params[fit_index], fits.bse[fit_index], expected
    )
    fit = fits[fits.keys[fit_index]]
    rational_reference.assert_accuracy_guarantee(fit.params, fit.bse, expected)
    if not expected.has_negligible_residuals:
        assert_allclose(resid, fit.resid, rtol=1e-6, atol=1e-6 * expected.sigma)


@pytest.mark.parametrize("seed", range(100))
def test_groups_meet_the_accuracy_guarantee(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([100, 1500]))
    y, X, weights, intercept = make_ill_conditioned_series(rng, row_count)
    by = rng.geometric(0.3, row_count)
    by = np.sort(by) if seed % 2 else by
    fits = bh.ols_by(y, X, by=by, weights=weights, intercept=intercept)
    assert_array_equal(fits.keys, np.unique(by))
    for fit_index in rng.integers(0, len(fits), 4):
        is_in_group = by == fits.keys[fit_index]
        group_weights = None if weights is None else weights[is_in_group]
        assert_fit_is_accurate(
            fits,
            fit_index,
            y=y[is_in_group],
            X=X[is_in_group],
            weights=group_weights,
            intercept=intercept,
            resid=fits.resid[is_in_group],
        )


@pytest.mark.parametrize("seed", range(100))
def test_responses_meet_the_accuracy_guarantee(seed):
    rng = np.random.default_rng(seed)
    response_count = int(rng.choice([1, 5, 50, 101]))
    row_count = int(rng.choice([13, 256, 1001]))
    Y, X, weights, intercept = make_ill_conditioned_series(rng, row_count, response_count)
    Y = np.asarray(Y, order="F" if seed % 2 else "C")
    fits = bh.ols_many(Y, X, weights=weights, intercept=intercept)
    for j in {0, response_count // 2, response_count - 1}:
        assert_fit_is_accurate(
            fits, j, y=Y[:, j], X=X, weights=weights, intercept=intercept, resid=fits.resid[:, j]
        )


def test_large_groups_and_responses_meet_the_accuracy_guarantee():
    y, X = make_regression_data(32, 2)
    y[5] = NAN
    expected = rational_reference.fit_ols(y, X + 1e6, copy_count=30_000)
    y = np.tile(y, 30_000)
    X = np.tile(X + 1e6, (30_000, 1))
    for fits in (bh.ols_many(np.c_[y, y], X), bh.ols_by(y, X, by=np.zeros(len(y)))):
        rational_reference.assert_accuracy_guarantee(fits.params[-1], fits.bse[-1], expected)


def test_results_are_bit_identical_at_any_thread_count():
    y, X = make_regression_data(200_000, 3)
    by = np.random.default_rng(0).integers(0, 5000, len(y))
    Y = y.reshape(400, 500)
    results = []
    for thread_count in (1, 3):
        with bh.threads(thread_count):
            batches = bh.ols_by(y, X, by=by), bh.ols_many(Y, X[:400])
            results.append(
                np.concatenate([np.r_[fits.bse.ravel(), fits.resid.ravel()] for fits in batches])
            )
    assert_array_equal(*results)


def test_degenerate_group_does_not_affect_other_groups():
    y = np.r_[SMALL_Y, SMALL_Y, 1, SMALL_Y * NAN]
    x = np.r_[SMALL_X, SMALL_X * 0, 1, SMALL_X]
    fits = bh.ols_by(y, x, by=["B"] * 6 + ["constant"] * 6 + ["singleton"] + ["unobserved"] * 6)
    assert list(fits.status) == [OK, ALIASED, TOO_FEW_ROWS, TOO_FEW_ROWS]
    assert_allclose(fits.params, [SMALL_FIT_PARAMS, [3.5, NAN], [NAN, NAN], [NAN, NAN]])
    assert_allclose(fits.resid[6:13], [*(SMALL_Y - 3.5), NAN])
    assert (list(fits.nobs), list(fits.ndropped)) == ([6, 6, 1, 0], [0, 0, 0, 6])
    with pytest.raises(ValueError, match="keys like 1"):
        fits.predict([7], by=[1])
    assert fits["constant"].aliased == ["x1"]
    with pytest.raises(ValueError, match="too few"):
        fits["singleton"]
    with pytest.raises(KeyError, match="no fit for 'b'"):
        fits["b"]
    predictions = fits.predict(
        [7, 0, 7, 7, 7], by=["B", "constant", "constant", "singleton", "unseen"]
    )
    assert_allclose(predictions, [6.6, 3.5, NAN, NAN, NAN])


def test_min_nobs_determines_the_status():
    by = [0, 0, 1, 1, 1, 1]
    assert list(bh.ols_by(SMALL_Y, SMALL_X, by=by).status) == [TOO_FEW_ROWS, OK]
    assert list(bh.ols_by(SMALL_Y, SMALL_X, by=by, min_nobs=1).status) == [OK, OK]
    assert list(bh.ols_by(SMALL_Y, SMALL_X, by=by, min_nobs=5).status) == [
        TOO_FEW_ROWS,
        TOO_FEW_ROWS,
    ]


def make_key_values(low, high):
    """Return 12 values that alternate between `high` and `low`, followed by a missing value."""
    return [high, low] * 6 + [None]


DATES = datetime.date(1969, 5, 1), datetime.date(2024, 1, 31)
DATETIMES = [datetime.datetime(2024, 1, 1, hour, tzinfo=datetime.UTC) for hour in (3, 20)]
LEVEL_PAIRS = [
    (-5, 2**60),
    (2**60, 2**60 + 1),
    (-1.5, -0.5),
    (False, True),
    ("a", "b"),
    (Decimal(1), Decimal(2)),
    DATES,
    DATETIMES,
]
# Each case is a key column and its two levels in sorted order.
KEY_CASES = [
    *(
        (make_column(make_key_values(*pair)), pair)
        for pair in LEVEL_PAIRS
        for make_column in (
            list,
            lambda values: pd.Series(values, dtype=object),
            pl.Series,
            pa.array,
        )
    ),
    (pd.array(make_key_values(1, 2), "Int8"), (1, 2)),
    (pl.Series(make_key_values(2**60, 2**60 + 1), dtype=pl.Int128), (2**60, 2**60 + 1)),
    (pa.chunked_array(pl.Series(make_key_values("a", "b"))), "ab"),
    (pa.chunked_array(pl.Series(make_key_values("a", "b"), dtype=pl.Categorical)), "ab"),
    (pd.Series(make_key_values(*DATETIMES)).dt.tz_convert("Asia/Tokyo"), DATETIMES),
    (np.array(make_key_values(*DATES), "M8[s]"), ("1969-05-01", pd.Timestamp(DATES[1]))),
    (pd.Series(make_key_values("a", "b")), "ab"),
    (pd.Categorical(make_key_values("z", "a"), ["z", "unused", "a"]), "za"),
    (pl.Series(make_key_values("z", "a"), dtype=pl.Enum(["z", "unused", "a"])), "za"),
    (pl.Series(make_key_values("a", "b"), dtype=pl.Categorical), "ab"),
    (
        pa.chunked_array(
            [pa.array(part).dictionary_encode() for part in (["b"], make_key_values(*"ab")[1:])]
        ),
        "ab",
    ),
    (np.ma.masked_invalid(np.array(make_key_values(1, 2), float)), (1, 2)),
]


@pytest.mark.parametrize(("key", "levels"), KEY_CASES)
def test_every_key_type_is_supported(key, levels):
    y = np.r_[np.c_[2 * SMALL_Y, SMALL_Y].ravel(), 9]
    x = np.r_[np.repeat(SMALL_X, 2), 9]
    fits = bh.ols_by(y, x, by=key)
    assert_allclose(fits.params, [SMALL_FIT_PARAMS, np.multiply(SMALL_FIT_PARAMS, 2)])
    assert_allclose([fits[level].params for level in levels], fits.params)
    assert_allclose([fits[level].params for level in fits.keys], fits.params)
    assert_allclose(fits.predict(x, by=key), y - fits.resid)
    assert np.isnan(fits.resid[-1])
    assert len(fits.to_frame()["by"]) == 2
    for make_table in (pl.DataFrame, pa.table):
        assert len(bh.ols_by(y, make_table({"x": x}), by=key).to_frame()) == 2


@each_frame_library
def test_multiple_keys_label_fits_and_output_frames(make_frame):
    rng = np.random.default_rng(0)
    y, x = make_regression_data(200, 1)
    data = {"y": y, "x": x[:, 0], "a": rng.choice(["q", "p"], 200), "b": rng.integers(0, 3, 200)}
    fits = bh.ols_by("y ~ x", make_frame(data), by=["a", "b"])
    assert list(fits.keys) == [(a, b) for a in "pq" for b in range(3)]
    is_in_group = (data["a"] == "q") & (data["b"] == 1)
    assert_allclose(fits["q", 1].resid, bh.ols(y[is_in_group], x[is_in_group]).resid)
    assert_allclose(fits.predict(make_frame(data)), y - fits.resid)
    assert type(fits.tidy()) is type(make_frame(data))
    assert list(np.asarray(fits.to_frame()["b"])) == [0, 1, 2] * 2
    assert list(np.asarray(fits.tidy()["a"])) == ["p"] * 6 + ["q"] * 6
    assert_array_equal(bh.ols_by(y, x, by=[data["a"], data["b"]]).params, fits.params)


@each_frame_library
def test_responses_are_keyed_by_column_name(make_frame):
    data = make_frame({"u": SMALL_Y, "v": 2 * SMALL_Y, "x": SMALL_X})
    fits = bh.ols_many("u + v ~ x", data)
    assert list(fits.keys) == ["u", "v"]
    assert_allclose(fits["v"].params, np.multiply(SMALL_FIT_PARAMS, 2))
    assert_allclose(fits.predict({"x": [7]}), [[6.6, 13.2]])
    assert list(np.asarray(fits.to_frame()["response"])) == ["u", "v"]
    assert_array_equal(
        bh.ols_many(make_frame({"u": SMALL_Y, "v": 2 * SMALL_Y}), SMALL_X).params, fits.params
    )


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (np.inf, {}, "'y2' is infinite in row 3"),
        (NAN, {"missing": "raise"}, "'y2' is missing in row 3"),
    ],
)
def test_invalid_value_error_names_the_response(value, options, message):
    responses = np.c_[SMALL_Y, SMALL_Y]
    responses[2, 1] = value
    for estimator in (bh.ols_many, bh.expanding):
        with pytest.raises(ValueError, match=message):
            estimator(responses, SMALL_X, **options)


def test_invalid_keys_raise_and_missing_keys_give_no_fits():
    with pytest.raises(TypeError, match="cannot be sorted"):
        bh.ols_by(SMALL_Y, SMALL_X, by=[1, "a"] * 3)
    with pytest.raises(ValueError, match="Did you mean 'stock'"):
        bh.ols_by("y ~ x", {"y": SMALL_Y, "x": SMALL_X, "stock": SMALL_X}, by=["stok"])
    with pytest.raises(ValueError, match="indexes"):
        bh.ols_by(pd.Series(SMALL_Y), SMALL_X, by=pd.Series(SMALL_X)[::-1])
    assert len(bh.ols_by(SMALL_Y, SMALL_X, by=SMALL_X * NAN)) == 0


def test_data_modified_after_fitting_raises():
    y, X = make_regression_data(100, 2)
    batches = bh.ols_by(y, X, by=np.arange(100) % 2), bh.ols_many(y[:, None], X)
    y += 1
    for fits in batches:
        for read_rows in (lambda fits: fits.resid, lambda fits: fits[0]):
            with pytest.raises(ValueError, match="changed in place"):
                read_rows(fits)
