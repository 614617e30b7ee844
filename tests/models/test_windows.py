"""Results, output frames, warnings and argument checks of `rolling` and `expanding`."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
from samples import SMALL_X, SMALL_Y, each_frame_library, make_regression_data

NAN = np.nan
OK = bh.Status.OK
TOO_FEW_ROWS = bh.Status.TOO_FEW_ROWS
ALIASED = bh.Status.ALIASED


def test_outlier_does_not_affect_later_windows():
    x = np.tile([-1.0, 0, 1, 2], 50)
    y = 3 + 2 * x
    x[0] = 1e9
    assert_array_equal(bh.rolling(y, x, window=4).params[4:], [[3, 2]] * 196)


def test_slope_on_timestamps_is_accurate():
    minutes = np.arange(500.0)
    fits = bh.rolling(2 * minutes, 1.7e9 + 60 * minutes, window=5)
    assert_allclose(fits.params[4:, 1] * 60, 2, rtol=1e-15)


@pytest.mark.filterwarnings("ignore::betahat.ShortWindowWarning")
def test_missing_value_reduces_nobs_of_its_windows():
    x = np.arange(1.0, 13)
    fits = bh.rolling(np.where(x == 5, NAN, x**2), x, window=3)
    assert_allclose(fits.params[6:11, 1], [NAN, 14, 16, 18, 20])
    assert_array_equal(fits.nobs[:8], [1, 2, 3, 3, 2, 2, 2, 3])


def test_constant_regressor_is_aliased_in_its_window():
    fits = bh.rolling(np.arange(1.0, 10), [0.3, 0.7, 0.2, 0.1, 0.1, 0.1, 0.1, 0.9, 0.4], window=3)
    assert list(fits.status) == [TOO_FEW_ROWS, TOO_FEW_ROWS, OK, OK, OK, ALIASED, ALIASED, OK, OK]
    assert_allclose(fits.params[5:8], [[5, NAN], [6, NAN], [6.3125, 1.875]])
    assert_allclose(fits.resid[5:7], [1, 1])
    # At x = 0.9, the prediction depends on the aliased slope of the previous window.
    assert_allclose(fits.predicted[6:8], [5, NAN])


def test_window_longer_than_the_series_requires_min_nobs():
    expected_slopes = [NAN, NAN, 0.5, 1.1, 0.8, 31 / 35]
    assert_allclose(
        bh.rolling(SMALL_Y, SMALL_X, window=20, min_nobs=3).params[:, 1], expected_slopes
    )
    assert_allclose(bh.expanding(SMALL_Y, SMALL_X).params[:, 1], expected_slopes)
    assert (bh.rolling(SMALL_Y, SMALL_X, window=20).status == TOO_FEW_ROWS).all()


@pytest.mark.parametrize("column_count", [0, 1, 2, 4, 6, 8, 9, 17, 40])
@pytest.mark.parametrize("window", [60, 400])
def test_window_statistics_equal_ols(column_count, window):
    y, X = make_regression_data(900, column_count)
    fits = bh.rolling(y, X, window=window)
    expected = bh.ols(y[-window:], X[-window:])
    names = "params bse tvalues pvalues nobs rank df_resid df_model rss ess tss sigma scale"
    for name in [*names.split(), "rsquared", "rsquared_adj", "fvalue", "f_pvalue"]:
        assert_allclose(
            getattr(fits, name)[-1], getattr(expected, name), rtol=1e-9, atol=1e-12, err_msg=name
        )
    assert_allclose(fits.conf_int(0.1)[-1], expected.conf_int(0.1))
    assert fits.names == expected.names


@pytest.mark.filterwarnings("ignore::betahat.ShortWindowWarning")
def test_multiple_responses_equal_separate_fits():
    y, X = make_regression_data(300, 2)
    Y = np.c_[y, y**2, -y]
    Y[100:110, 1] = NAN
    fits = bh.rolling(pd.DataFrame(Y, columns=list("abc")), X, window=30, min_nobs=25)
    assert fits.params.shape == (300, 3, 3)
    for j in range(3):
        expected = bh.rolling(Y[:, j], X, window=30, min_nobs=25)
        for name in ("params", "bse", "pvalues", "status", "resid", "predicted"):
            assert_array_equal(getattr(fits, name)[:, j], getattr(expected, name))
    assert_array_equal(fits.to_frame().query("response == 'b'")["x1"], fits.params[:, 1, 1])
    assert bh.rolling(Y[:, :1], X, window=30).params.shape == (300, 1, 3)


def make_panel():
    """Return two interleaved stocks over 6 days, in descending date order."""
    y, x = make_regression_data(12, 1)
    days = [datetime.date(2024, 1, day) for day in range(6, 0, -1) for _ in "ab"]
    return {"stock": ["b", "a"] * 6, "date": days, "y": y, "x": x[:, 0], "end": [True, False] * 6}


@each_frame_library
def test_results_keep_the_input_row_order_and_library(make_frame):
    data = make_panel()
    fits = bh.rolling("y ~ x", make_frame(data), window=4, by="stock", time="date")
    assert_allclose(fits.params[1], bh.ols(data["y"][1:8:2], data["x"][1:8:2]).params)
    wide_frame = fits.to_frame()
    tidy_frame = fits.tidy()
    assert type(wide_frame) is type(tidy_frame) is type(make_frame(data))
    assert list(
        getattr(wide_frame, "column_names", getattr(wide_frame, "columns", wide_frame))
    ) == ("stock date Intercept x Intercept_se x_se sigma rsquared nobs status".split())
    assert list(np.asarray(wide_frame["stock"])) == data["stock"]
    assert list(np.asarray(tidy_frame["term"])[:3]) == ["Intercept", "x", "Intercept"]
    assert_array_equal(np.asarray(tidy_frame["se"]), fits.bse.ravel())
    duration = datetime.timedelta(days=3, hours=1)
    selected_fits = bh.rolling(
        "y ~ x", make_frame(data), window=duration, min_nobs=4, by="stock", time="date", at="end"
    )
    assert_allclose(selected_fits.params, fits.params[::2])


def test_to_frame_keeps_a_pandas_index():
    data = pd.DataFrame(make_panel(), index=list("abcdefghijkl"))
    frame = bh.expanding("y ~ x + date", data, time="date", at="end").to_frame()
    assert list(frame.index) == list("acegik")
    assert list(frame["date"]) == list(data["date"][::2])
    assert "date_" in frame  # the coefficient, renamed because the time column is "date"


def test_rows_with_a_missing_key_have_no_fit():
    by = [1, None, 1, 1, None, 1]
    fits = bh.expanding(SMALL_Y, SMALL_X, by=by)
    assert list(fits.status) == [TOO_FEW_ROWS, TOO_FEW_ROWS, TOO_FEW_ROWS, OK, TOO_FEW_ROWS, OK]
    assert np.isnan(fits.params[[1, 4]]).all()
    assert list(bh.expanding(SMALL_Y, SMALL_X, by=by, at=SMALL_X > 3).status) == [
        OK,
        TOO_FEW_ROWS,
        OK,
    ]


def test_row_with_a_missing_response_is_predicted():
    fits = bh.expanding(np.r_[SMALL_Y, NAN], np.r_[SMALL_X, 7])
    assert_allclose([fits.predicted[-1], fits.resid[-1]], [6.6, NAN])
    assert_array_equal(fits.params[-1], fits.params[-2])


def test_mostly_short_windows_warn_once():
    y, X = make_regression_data(1000, 1)
    y[::50] = NAN
    with pytest.warns(bh.ShortWindowWarning, match="min_nobs") as recorded_warnings:
        bh.rolling(y, X, window=60)
    assert len(recorded_warnings) == 1
    assert (bh.rolling(y, X, window=60, min_nobs=50).status[60:] == OK).all()


DAYS = np.arange(6).astype("M8[D]")
WEEK = datetime.timedelta(days=7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "an integer"),
        ({"window": 2.5}, "an integer"),
        ({"window": None}, "timedelta"),
        ({"window": 1}, "smaller than the minimum sample size"),
        ({"window": 3, "min_nobs": 4}, "smaller than the minimum sample size"),
        ({"window": WEEK, "time": DAYS}, "min_nobs="),
        ({"window": WEEK, "time": SMALL_X, "min_nobs": 3}, "needs dates"),
        ({"window": -WEEK, "time": DAYS, "min_nobs": 3}, "positive"),
        ({"window": 3, "time": np.r_[SMALL_X[:5], NAN]}, "'time' is missing in row 6"),
        ({"window": 3, "time": [f"{month}/1/2024" for month in range(7, 13)]}, "not ISO 8601"),
        ({"window": 3, "halflife": 0}, "halflife"),
        ({"window": 3, "at": [0, 5]}, "true or false"),
        ({"window": 3, "at": SMALL_X}, "true or false"),
        ({"window": 3, "by": [1, 2]}, "'by' has 2 rows"),
        ({"window": 3, "weights": SMALL_X - 2}, "row 1 .* negative"),
        ({"window": 3, "weights": np.r_[SMALL_X[:5], np.inf]}, "infinite in row 6"),
        ({"window": 3, "weights": np.r_[SMALL_X[:5], NAN], "missing": "raise"}, "missing in row 6"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        bh.rolling(SMALL_Y, SMALL_X, **options)


def test_short_halflife_and_aliased_column_warn():
    y, X = make_regression_data(100, 5)
    with pytest.warns(bh.ShortWindowWarning, match="effective rows"):
        assert np.isnan(bh.expanding(y, X, halflife=2).rsquared_adj[-1])
    with pytest.warns(bh.AliasedWarning, match="every fit.*'x2'"):
        bh.rolling(y, X[:, [0, 0]], window=20)


def test_window_duration_accepts_any_time_unit():
    for window in (np.timedelta64(6, "12h"), pd.Timedelta("3D"), np.timedelta64(49, "h")):
        for time in (DAYS, DAYS.astype("M8[ns]"), pd.period_range("2024", periods=6, freq="D")):
            assert bh.rolling(SMALL_Y, SMALL_X, window=window, time=time, min_nobs=2).nobs[-1] == 3


def test_large_weights_do_not_overflow_in_long_windows():
    y, X = make_regression_data(1000, 1)
    fits = bh.rolling(y, X, window=600, weights=np.full(1000, 1e306))
    assert_allclose(fits.bse[-1], bh.ols(y[400:], X[400:]).bse)


def test_output_larger_than_memory_raises():
    with pytest.raises(ValueError, match=r"64,000.0 GB.*at="):
        bh.rolling(np.broadcast_to(1.0, (10**7, 10**5)), np.broadcast_to(1.0, 10**7), window=9)


def test_data_modified_after_fitting_raises():
    y, X = make_regression_data(500, 1)
    X = 1e18 + 1e6 * X
    fits = bh.rolling(y, X, window=20)
    y[300] += 1e-6
    with pytest.raises(ValueError, match="changed in place"):
        _ = fits.resid


def test_unpickled_fits_are_read_only_and_have_no_residuals():
    fits = bh.rolling("y ~ x", pd.DataFrame(make_panel()), window=4, by="stock")
    loaded = pickle.loads(pickle.dumps(fits))
    assert loaded.to_frame().equals(fits.to_frame())
    assert "6 OK, 6 TOO_FEW_ROWS" in repr(loaded)
    with pytest.raises(ValueError, match="pickled"):
        _ = loaded.resid
    with pytest.raises(ValueError, match="read-only"):
        loaded.params[0] = 0
