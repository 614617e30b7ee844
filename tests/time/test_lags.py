"""`lag`, `diff`, `trend` and `season` in series and panels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from samples import each_frame_library, make_regression_data

y, X = make_regression_data(40, 1)
x = X[:, 0]
FORMULA = "y ~ lag(y) + diff(x, 2) + trend() + season(4)"
TIMES = {
    "integers": np.arange(1990, 2030),
    "integer-valued floats": np.arange(40.0),
    "months": pd.date_range("2000-01-01", periods=40, freq="MS"),
    "business month ends": pd.date_range("2000-01-01", periods=40, freq="BME"),
    "quarters": pd.date_range("2000-01-01", periods=40, freq="QE"),
    "quarters with a time zone": pd.date_range(
        "2000-01-01", periods=40, freq="QS", tz="Europe/London"
    ),
    "periods": pd.period_range("2000", periods=40, freq="Q"),
    "text": pd.date_range("2000-01-01", periods=40, freq="MS").strftime("%Y-%m"),
    "years": pd.date_range("1950-01-01", periods=40, freq="YS"),
}


@pytest.mark.parametrize("time_type", TIMES)
def test_skipped_period_is_a_gap_in_any_row_order(time_type):
    data = pd.DataFrame({"y": y, "x": x, "t": TIMES[time_type]})
    masked_data = data.assign(y=data.y.mask(data.index == 17), x=data.x.mask(data.index == 17))
    actual = bh.ols(FORMULA, data.drop(17)[::-1], time="t")
    expected = bh.ols(FORMULA, masked_data)
    assert actual.nobs == expected.nobs == 35
    assert_allclose(actual.params, expected.params)
    assert_allclose(actual.resid[::-1], np.delete(expected.resid, 17))


def test_weekends_are_not_gaps_in_trading_days():
    data = {"y": y[::-1], "x": x[::-1], "t": pd.bdate_range("2024-01-01", periods=40)[::-1]}
    assert_allclose(
        bh.ols(FORMULA, data, time="t").params, bh.ols(FORMULA, {"y": y, "x": x}).params
    )


def make_panel():
    """Return a shuffled panel with the lag of `y` precomputed as `lagged_y`."""
    data = pd.DataFrame({"y": y, "x": x, "id": list("abcde") * 8, "year": np.repeat(range(8), 5)})
    return data.assign(lagged_y=data.groupby("id").y.shift()).sample(frac=1, random_state=0)


@each_frame_library
def test_lags_stay_within_their_series(make_frame):
    data = make_frame({name: list(values) for name, values in make_panel().items()})
    for estimator, options, lag_term in [
        (bh.ols, {}, "lag(y, by=id)"),
        (bh.ols, {"absorb": "id"}, "lag(y, 1, 'id')"),
        (bh.ols_by, {"by": "year"}, "lag(y, by=id)"),
        (bh.expanding, {"by": "id"}, "lag(y)"),
    ]:
        actual, expected = (
            estimator(f"y ~ {term}", data, time="year", **options)
            for term in (lag_term, "lagged_y")
        )
        assert_allclose(actual.params, expected.params)
        assert_allclose(actual.resid, expected.resid)


@pytest.mark.parametrize(
    ("estimator", "term", "options", "message"),
    [
        (bh.ols_by, "lag(y)", {"by": "year"}, r"lag\(x, by=key\)"),
        (bh.ols, "diff(x)", {"absorb": "id"}, "by=key"),
        (bh.ols, "lag(y)", {"time": "year"}, "repeated"),
        (bh.ols, "lag(y, by=id) + trend()", {}, "Pass time="),
        (
            bh.ols,
            "lag(y)",
            {"time": 200001 + np.arange(40) // 12 * 100 + np.arange(40) % 12},
            "dates",
        ),
        (bh.expanding, "np.cumsum(x)", {}, "later rows"),
        (bh.expanding, "I(x - x[-1])", {}, "later rows"),
        (bh.ols, "lag(y, 0.5)", {}, "must be an integer"),
        (bh.expanding, "lag(x, -1)", {}, "looks ahead"),
        *(
            (bh.expanding, term, {}, "later rows")
            for term in ("center(x)", "poly(x, 2)", "I(x - x.mean())")
        ),
    ],
)
def test_ambiguous_terms_raise(estimator, term, options, message):
    with pytest.raises(ValueError, match=message):
        estimator(f"y ~ {term}", make_panel(), **options)


def test_lag_of_undefined_value_raises():
    with pytest.raises(ValueError, match="undefined"):
        bh.ols("y ~ lag(log(x))", make_panel())


def test_rows_with_missing_series_key_have_no_lags():
    data = {"y": y, "x": x, "t": TIMES["months"], "id": np.full(40, np.nan)}
    fits = bh.expanding("y ~ lag(x) + trend()", data, by="id", time="t")
    assert np.isnan(fits.params).all()
