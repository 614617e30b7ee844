"""Date literals, date arithmetic and calendar fields in formulas, compared with pandas."""

import datetime
import pickle
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import betahat as bh

Y = np.array([2.0, 1, 5, 3, 9, 4, 8, 6])
BERLIN_FRAME = pd.DataFrame(
    {"y": Y, "t": pd.date_range("2021-03-11", periods=8, tz="Europe/Berlin")}
)
FRAME_CONVERTERS = {
    "pandas": lambda frame: frame,
    "pandas-arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "pyarrow": pa.table,
    "pyarrow-batch": pa.RecordBatch.from_pandas,
    "lists": lambda frame: {name: list(column) for name, column in frame.items()},
    "stream": lambda frame: pl.from_pandas(frame).lazy(),
}
each_frame_library = pytest.mark.parametrize(
    "make_frame", FRAME_CONVERTERS.values(), ids=FRAME_CONVERTERS
)


@each_frame_library
@pytest.mark.parametrize(
    "cutoff",
    [
        "2021-03-15",
        "2021-03-14T23:00Z",
        datetime.date(2021, 3, 15),
        datetime.datetime(2021, 3, 15),
        datetime.datetime(2021, 3, 14, 19, tzinfo=ZoneInfo("America/New_York")),
        pd.Timestamp("2021-03-15"),
        np.datetime64("2021-03-15"),
    ],
    ids=repr,
)
def test_date_constants_use_the_time_zone_of_the_column(make_frame, cutoff):
    for term in ("I(t >= cutoff)", "I(not cutoff > t)", "np.greater_equal(t, cutoff)"):
        assert_allclose(bh.ols(f"y ~ {term}", make_frame(BERLIN_FRAME)).params, [2.75, 4])
    for term in ("I(t == cutoff)", "I(t in [cutoff, '1999-01-01'])", "np.isin(t, [cutoff])"):
        assert_allclose(
            bh.ols(f"y ~ {term}", make_frame(BERLIN_FRAME)).params, [29 / 7, 9 - 29 / 7]
        )


def test_new_data_use_the_time_zone_of_the_fit():
    formula = "y ~ I(t >= '2021-03-15')"
    accumulator = bh.Accumulator(formula).update(BERLIN_FRAME[:3]).update(BERLIN_FRAME[3:])
    streamed = bh.ols(formula, pl.from_pandas(BERLIN_FRAME).lazy(), cov="HC1")
    for fit in (bh.ols(formula, BERLIN_FRAME), accumulator.fit(), streamed):
        fit = pickle.loads(pickle.dumps(fit))
        for t in (BERLIN_FRAME.t[3:5].dt.tz_convert("Asia/Tokyo"), ["2021-03-14", "2021-03-15"]):
            assert_allclose(fit.predict({"t": t}), [2.75, 6.75])
        with pytest.raises(bh.InputError, match="without a time zone"):
            fit.predict({"t": BERLIN_FRAME.t.dt.tz_localize(None)})
    with pytest.raises(bh.InputError, match="Europe/Berlin in some chunks"):
        accumulator.update(BERLIN_FRAME.assign(t=BERLIN_FRAME.t.dt.tz_convert("UTC")))


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t.dt.date,
        lambda t: t.dt.strftime("%Y-%m-%d %H:%M:%S"),
        lambda t: t.astype("category"),
        lambda t: t.dt.as_unit("ns"),
        lambda t: pl.Series(list(t.dt.date)),
        lambda t: pa.array(list(t.dt.date)),
        lambda t: t.dt.tz_localize(None).to_numpy("M8[D]"),
        pd.DatetimeIndex,
    ],
)
def test_date_literals_apply_to_every_date_type(convert):
    data = {"y": Y, "t": convert(BERLIN_FRAME.t)}
    for term in ("I(not t <= '2021-03-14')", "I('2021-03-15' <= t < '9999-12-31')"):
        assert_allclose(bh.ols(f"y ~ {term}", data).params, [2.75, 4])


def test_membership_does_not_truncate_constants():
    data = {"y": Y, "t": np.arange("2021-03-11", "2021-03-19", dtype="M8[D]")}
    fit = bh.ols("y ~ I(t in ['2021-03-15', '2021-03-16 00:00:00.5'])", data)
    assert_allclose(fit.params, [29 / 7, 9 - 29 / 7])


@each_frame_library
@pytest.mark.parametrize(
    "term",
    [
        "I(end - start)",
        "np.subtract(end, start)",
        "abs(start - end)",
        "I(np.maximum(end, start) - start)",
        "I((end - start) / np.timedelta64(1, 'D'))",
        "I((end - '2021-01-01') - (start - '2021-01-01'))",
    ],
)
def test_timestamps_are_subtracted_in_integer_ticks(make_frame, term):
    nanoseconds = 100 * np.array([1, 4, 2, 8, 5, 7, 3, 9])
    start = pd.Series(pd.date_range("2021-03-11", periods=8, unit="ns"))
    frame = pd.DataFrame({"y": Y, "start": start, "end": start + nanoseconds.astype("m8[ns]")})
    fit = bh.ols(f"y ~ {term}", make_frame(frame))
    assert_allclose(fit.params, bh.ols(Y, nanoseconds / 86400e9).params, rtol=1e-12)
    assert_allclose(fit.predict(frame), Y - bh.ols(Y, nanoseconds).resid, rtol=1e-12)


@pytest.mark.parametrize(
    ("term", "compute_expected"),
    [
        ("diff(t)", lambda t: t.diff().dt.as_unit("ns") / pd.Timedelta(days=1)),
        ("I(t - lag(t, 2))", lambda t: t.diff(2) / pd.Timedelta(days=1)),
        ("I(t - np.nanmin(t))", lambda t: (t - t.min()) / pd.Timedelta(days=1)),
        ("I(diff(t) > '250ns')", lambda t: (t.diff().dt.nanoseconds > 250).where(t.diff().notna())),
    ],
)
def test_lags_and_extremes_of_timestamps_preserve_precision(term, compute_expected):
    offsets = 100 * np.array([1, 4, 2, 8, 5, 7, 3, 1]).cumsum()
    t = pd.Series(np.datetime64("2021-03-11", "ns") + offsets.astype("m8[ns]"))
    t[3] = pd.NaT
    expected = bh.ols(Y, compute_expected(t).astype(float))
    assert_allclose(bh.ols(f"y ~ {term}", {"y": Y, "t": t}).params, expected.params, rtol=1e-12)


@each_frame_library
@pytest.mark.parametrize(
    ("term", "compute_expected"),
    [
        ("C(t.dt.hour)", lambda t: t.dt.hour.astype("Int64")),
        ("C(t.dt.day_name())", lambda t: t.dt.day_name()),
        ("C(t.dt.isocalendar().week)", lambda t: t.dt.isocalendar().week),
        ("C(t.dt.is_month_end)", lambda t: t.dt.is_month_end.astype("Int64").where(t.notna())),
        ("C((t - '2021-03-20').dt.days // 7)", lambda t: (t - t[0]).dt.days // 7),
        ("C((t + pd.DateOffset(days=3)).dt.month)", lambda t: (t + pd.DateOffset(days=3)).dt.month),
        ("C(t.astype('M8[M]'))", lambda t: t.dt.month),
    ],
)
def test_calendar_fields_are_in_local_time(make_frame, term, compute_expected):
    t = pd.Series(pd.date_range("2021-03-20", periods=60, freq="8h", tz="Europe/Berlin"))
    t[5] = pd.NaT
    frame = pd.DataFrame({"y": np.sin(np.arange(60)), "t": t})
    fit = bh.ols(f"y ~ {term}", make_frame(frame))
    expected = bh.ols("y ~ C(field)", frame.assign(field=compute_expected(t)))
    assert_allclose(fit.params, expected.params, rtol=1e-9)
    assert_allclose(fit.predict(frame), expected.fittedvalues, rtol=1e-9)


def test_dates_are_days_in_other_arithmetic():
    days = (BERLIN_FRAME.t - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    for term in ("I(t / 7)", "I(t - 18000)", "log(t)", "poly(t, 2)", "I(t - t.mean())"):
        expected = bh.ols(f"y ~ {term}", BERLIN_FRAME.assign(t=days))
        assert_allclose(bh.ols(f"y ~ {term}", BERLIN_FRAME).params, expected.params, rtol=1e-9)


def test_effects_and_forecasts_evaluate_date_expressions():
    fit = bh.ols("y ~ I(t - '2021-03-11') + I(t >= '2021-03-15')", BERLIN_FRAME)
    assert bh.marginal_effect(fit, "t").estimate == pytest.approx(fit.params[1], rel=1e-6)
    new_data = {"t": pd.date_range("2021-03-19", periods=2, tz="Europe/Berlin")}
    assert_allclose(bh.forecast(fit, new_data).mean, fit.params @ [[1, 1], [8, 9], [1, 1]])


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("I(t > '03/04/2021')", "not an ISO 8601 date"),
        ("I(t > 2021)", "compared with the integer 2021"),
        ("I(t > '2021-10-31 02:30')", "occurs twice"),
        ("I(naive > '2021-03-15T00:00+01:00')", "time zone"),
        ("I(t - naive)", "time zone"),
        ("I(x > '2021-03-15')", "compared with numbers"),
        ("I(t - t > '3')", "needs a unit"),
        ("C(t.hour)", r"t\.dt\.hour"),
        ("C(t.dt.hour())", "no parentheses"),
    ],
)
def test_ambiguous_date_expressions_raise(term, message):
    with pytest.raises(bh.InputError, match=message):
        bh.ols(
            f"y ~ {term}", BERLIN_FRAME.assign(x=Y**2, naive=BERLIN_FRAME.t.dt.tz_localize(None))
        )


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize("term", ["q", "I(q)", "C(I(q))"])
def test_date_categorical_predicts_from_non_categorical_dates(term, zone):
    dates = pd.Series(pd.date_range("2021-03-11", periods=2, tz=zone))
    fit = bh.ols(f"y ~ {term}", {"y": Y, "q": dates.repeat(4).astype("category").array})
    assert_allclose(fit.predict({"q": dates}), [2.75, 6.75])


@each_frame_library
@pytest.mark.parametrize("term", ["I(t + 1 >= '2021-03-16')", "I(t - 0.5 > '2021-03-14')"])
def test_shifted_dates_can_be_compared_with_dates(make_frame, term):
    assert_allclose(bh.ols(f"y ~ {term}", make_frame(BERLIN_FRAME)).params, [2.75, 4])


def test_dates_can_be_compared_with_a_count_of_days():
    frame = BERLIN_FRAME.assign(t=BERLIN_FRAME.t.dt.tz_localize(None))
    assert_allclose(bh.ols("y ~ I(t >= 18701)", frame).params, [2.75, 4])
    for term in ("I(t > 20210315)", "I(t > 202103)", "I(t.dt.year > '2021-03-15')"):
        with pytest.raises(bh.InputError, match="compared with"):
            bh.ols(f"y ~ {term}", frame)


FISCAL_QUARTERS = pd.Series(pd.period_range("2020Q2", periods=8, freq="Q-MAR"))
FIFTH_QUARTER = FISCAL_QUARTERS[4]


@pytest.mark.parametrize("dtype", [FISCAL_QUARTERS.dtype, object])
@pytest.mark.parametrize(
    ("term", "expected_column"),
    [
        ("I(p.dt.quarter)", FISCAL_QUARTERS.dt.quarter),
        ("I(p >= '2021Q2')", FISCAL_QUARTERS >= "2021Q2"),
        ("I(p in [FIFTH_QUARTER])", FISCAL_QUARTERS == FIFTH_QUARTER),
        ("I(p + 1 > FIFTH_QUARTER)", FISCAL_QUARTERS + 1 > FIFTH_QUARTER),
        (
            "I(p - FIFTH_QUARTER)",
            (FISCAL_QUARTERS.dt.start_time - FIFTH_QUARTER.start_time).dt.days,
        ),
    ],
)
def test_period_expressions_match_pandas(term, expected_column, dtype):
    frame = pd.DataFrame({"y": Y, "p": FISCAL_QUARTERS.astype(dtype), "x": expected_column})
    expected = bh.ols("y ~ x", frame)
    actual = bh.ols(f"y ~ {term}", frame)
    assert_allclose(actual.params, expected.params)
    assert_allclose(actual.predict(frame[5:]), expected.predict(frame[5:]))
    accumulator = bh.Accumulator(f"y ~ {term}")
    accumulator.update(frame[:3])
    accumulator.update(frame[3:])
    assert_allclose(accumulator.fit().params, expected.params)


def test_lagged_periods_keep_their_fields():
    frame = pd.DataFrame({"y": Y, "p": FISCAL_QUARTERS, "x": FISCAL_QUARTERS.dt.quarter})
    expected = bh.ols("y ~ lag(x)", frame)
    assert_allclose(bh.ols("y ~ I(lag(p).dt.quarter)", frame).params, expected.params)


@pytest.mark.parametrize("term", ["I(p > month)", "I(p + y)"])
def test_ambiguous_period_operands_raise(term):
    month = pd.Period("2021-03")  # noqa: F841 (the formula reads it)
    with pytest.raises(bh.InputError, match=r"frequency|integer constant"):
        bh.ols(f"y ~ {term}", {"y": Y, "p": FISCAL_QUARTERS})


@pytest.mark.parametrize("table_name", ["pandas", "pandas-arrow", "polars", "pyarrow", "stream"])
@pytest.mark.parametrize("dtype", ["Int64", "UInt64"])
@pytest.mark.parametrize(
    ("term", "reference_term"),
    [
        ("I(end - start)", "elapsed"),
        ("I(end > start)", "I(elapsed > 0)"),
        ("I(end == start)", "I(elapsed == 0)"),
        ("I(diff(end) - diff(start))", "diff(elapsed)"),
        ("I(end > 1700001000000000406)", "I(y != 2 + 0 * elapsed)"),
    ],
)
def test_large_integers_are_subtracted_before_rounding(table_name, dtype, term, reference_term):
    elapsed = pd.array([1, 400, 0, -8, 5, 700, 3, None], "Int64")
    start = pd.array(1_700_000_000_000_000_007 + 10**12 * np.arange(8), "Int64")
    frame = pd.DataFrame({"y": Y, "elapsed": elapsed, "start": start, "end": start + elapsed})
    frame = frame.astype({"start": dtype, "end": dtype})
    expected = bh.ols(f"y ~ {reference_term}", frame).params[1:]
    assert_allclose(bh.ols(f"y ~ {term}", FRAME_CONVERTERS[table_name](frame)).params[1:], expected)


@pytest.mark.parametrize("dtype", ["period[Q]", object])
@pytest.mark.parametrize("formula", ["y ~ p", "y ~ x*p"])
def test_bare_period_is_its_start_time(formula, dtype):
    periods = pd.Series(pd.period_range("2020Q1", periods=8, freq="Q")).shift()
    data = pd.DataFrame({"y": [2, 1, 5, 3, 9, 4, 8, 6], "x": [1, 4, 2, 8, 5, 7, 3, 6]})
    actual = bh.ols(formula, data.assign(p=periods.astype(dtype)))
    expected = bh.ols(formula, data.assign(p=periods.dt.start_time))
    assert_allclose(actual.params, expected.params)
    assert str(bh.marginal_effect(actual, "p")) == str(bh.marginal_effect(expected, "p"))
