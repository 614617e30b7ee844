"""Frequency inference and the `freq` argument."""

import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
from samples import each_frame_library

OBSERVED_PERIODS = np.r_[0:9, 12:20, 21:30]  # 30 periods with two gaps


def compute_periods(times, **options):
    """Return each row's zero-based period, recovered from the fitted values of a trend."""
    y = np.random.default_rng(0).normal(size=len(times))
    fit = bh.ols("y ~ trend() - 1", {"y": y}, time=times, **options)
    return np.rint(fit.fittedvalues / fit.params[0]).astype(int) - 1


def get_time_note(times, **options):
    y = np.random.default_rng(0).normal(size=len(times))
    lines = str(bh.ols(y, time=times, **options).summary()).splitlines()
    return next(line for line in lines if line.startswith("Time:"))


def make_dates(freq, start="2021-03-01", **options):
    return pd.date_range(start, periods=30, freq=freq, **options)


def convert_to_naive_utc(dates):
    return dates.tz_convert("UTC").tz_localize(None)


REGULAR_TIMES = {
    "quarter fractions": 2000 + np.arange(30) / 4,
    "month fractions": 2000 + np.arange(30) / 12,
    "rounded month fractions": np.round(2000 + np.arange(30) / 12, 2),
    "float32 month fractions": (2000 + np.arange(30) / 12).astype(np.float32),
    "decimals": np.array([Decimal(j) / 10 for j in range(30)]),
    "durations": np.arange(30).astype("m8[h]"),
    "pandas durations": pd.to_timedelta(np.arange(30) * 5, "min"),
    "times of day": np.array([datetime.time(9, j) for j in range(30)]),
    "nanoseconds": make_dates("100ns"),
    "36 hours": make_dates("36h"),
    "3 days": make_dates("3D", tz="Europe/Berlin"),
    "4 weeks": make_dates("4W"),
    "30 days": make_dates("30D"),
    "semi-months": make_dates("SME"),
    "1st and 15th": make_dates("SMS"),
    "unsigned integers": np.arange(30, dtype=np.uint64) + np.uint64(2**63),
    "ISO times with spaced offsets": make_dates("h", tz="Asia/Kolkata").strftime("%F %T %z"),
    "third Fridays": make_dates("WOM-3FRI"),
    "fiscal quarters": make_dates(pd.offsets.FY5253Quarter(weekday=5, startingMonth=12)),
    "fiscal years": make_dates(pd.offsets.FY5253(weekday=5, startingMonth=12), "1990"),
    "biennial dates": make_dates("2YS", "1950"),
    "hours across the end of daylight saving time": make_dates(
        "h", "2021-10-30 20:00", tz="Europe/Berlin"
    ),
    "local 6 hours": make_dates("6h", "2021-03-27").tz_localize("Europe/London"),
    "local 6 hours in UTC": convert_to_naive_utc(
        make_dates("6h", "2021-10-30").tz_localize("Europe/London")
    ),
    "London midnights in UTC": convert_to_naive_utc(
        make_dates("D", "2021-03-25", tz="Europe/London")
    ),
    "business month starts in UTC": convert_to_naive_utc(make_dates("BMS", tz="Asia/Tokyo")),
    "jittered minutes": make_dates("min")
    + pd.to_timedelta(np.random.default_rng(0).integers(-900, 900, 30), "ms"),
    "daily at varying hours": make_dates("D")
    + pd.to_timedelta(np.random.default_rng(0).integers(6, 20, 30), "h"),
    "weekly periods": pd.period_range("2020", periods=30, freq="W"),
    "minute periods": pd.period_range("2020", periods=30, freq="min"),
    "date objects": make_dates("D").date,
    "aware objects": make_dates("D", "2021-03-20", tz=ZoneInfo("Europe/London")).to_pydatetime(),
    "ISO years": make_dates("YS").strftime("%Y"),
    "ISO dates": make_dates("D").strftime("%Y-%m-%d"),
    "ISO basic dates": make_dates("D", "2021-01-20").strftime("%Y%m%d"),
    "ISO weeks": make_dates("W-MON", "2020-12-01").strftime("%G-W%V"),
    "ISO times": make_dates("15min").strftime("%Y-%m-%d %H:%M"),
    "ISO times in UTC": make_dates("h").strftime("%Y-%m-%dT%H:%M:%SZ"),
    "ISO hours whose offset changes": make_dates("h", "2021-10-30 20:00", tz="Europe/Berlin").map(
        pd.Timestamp.isoformat
    ),
    "ISO days whose offset changes": make_dates("D", "2021-03-20", tz="Europe/London").map(
        pd.Timestamp.isoformat
    ),
    "categorical years": pd.Categorical(np.arange(1990, 2020)),
    "categorical dates": pd.Categorical(make_dates("D", tz="Europe/London"), ordered=True),
    "categorical ISO months": pd.Categorical(make_dates("MS").strftime("%Y-%m")),
    "ordered labels": pd.Categorical.from_codes(
        range(30), [f"wave {j}" for j in range(30)], ordered=True
    ),
}


@pytest.mark.parametrize("name", REGULAR_TIMES)
def test_regular_times_have_integer_periods(name):
    rows = np.random.default_rng(1).permutation(OBSERVED_PERIODS)
    assert_array_equal(compute_periods(REGULAR_TIMES[name][rows]), rows)


@pytest.mark.parametrize(
    "convert",
    [
        pl.Series,
        lambda texts: pl.Series(texts).str.to_date(),
        lambda texts: pl.Series(texts).cast(pl.Categorical),
        lambda texts: pl.Series(texts).cast(pl.Enum(texts)),
        lambda texts: pl.Series(texts).str.to_datetime(time_zone="America/Sao_Paulo"),
        lambda texts: pl.Series(texts).str.to_date() - datetime.date(2000, 1, 1),
        lambda texts: pa.array(texts).dictionary_encode(),
        lambda texts: pa.array(texts).cast(pa.date32()).dictionary_encode(),
        lambda texts: pa.array(pd.to_datetime(texts).tz_localize("Europe/London")),
        lambda texts: pd.Series(texts).astype("date32[pyarrow]"),
        lambda texts: pd.Series(texts).astype("timestamp[s][pyarrow]").dt.tz_localize("Asia/Tokyo"),
        lambda texts: [f" {text} " for text in texts],
    ],
)
def test_dates_of_each_library_have_the_same_periods(convert):
    texts = make_dates("D", "2021-03-20").strftime("%Y-%m-%d")[OBSERVED_PERIODS].tolist()
    assert_array_equal(compute_periods(convert(texts)), OBSERVED_PERIODS)


def test_monthly_dates_and_periods_may_mostly_be_gaps():
    periods = np.array([0, 1, 4, 6, 11, 14, 18, 25])
    assert_array_equal(compute_periods(make_dates("ME")[periods]), periods)
    assert_array_equal(compute_periods(make_dates("W-WED")[periods]), periods)
    assert_array_equal(compute_periods(make_dates("D").to_period()[periods]), periods)


def test_off_schedule_time_belongs_to_the_period_that_contains_it():
    fridays = make_dates("W-FRI")[OBSERVED_PERIODS]
    assert_array_equal(
        compute_periods(fridays - pd.to_timedelta(1 * (OBSERVED_PERIODS % 8 == 5), "D")),
        OBSERVED_PERIODS,
    )
    hours = make_dates("h")[OBSERVED_PERIODS] + pd.to_timedelta(40 * (OBSERVED_PERIODS == 8), "min")
    assert_array_equal(compute_periods(hours), OBSERVED_PERIODS)
    assert_array_equal(
        compute_periods(OBSERVED_PERIODS / 4 + 0.15 * (OBSERVED_PERIODS == 8)), OBSERVED_PERIODS
    )


@pytest.mark.parametrize("weekmask", ["Mon Tue Wed Thu Fri", "Sun Mon Tue Wed Thu", "Mon Wed Fri"])
def test_holidays_are_not_gaps_but_a_long_closure_is(weekmask):
    days = pd.bdate_range("2021-01-04", periods=80, freq="C", weekmask=weekmask)
    actual = compute_periods(days[np.r_[0:10, 11:40, 55:80]])
    assert_array_equal(actual, np.r_[0:39, 54:79])


def test_one_missing_weekday_of_daily_dates_is_a_gap():
    periods = np.array([0, 1, 3, 4, 5, 6, 7, 8])
    assert_array_equal(compute_periods(make_dates("D")[periods]), periods)


@pytest.mark.parametrize("unit", ["ms", "s", "h", "D"])
def test_irregular_times_have_one_period_per_row(unit):
    steps = np.random.default_rng(0).integers(1, 60, 50)
    times = np.datetime64("2020-01-01") + steps.cumsum().astype(f"m8[{unit}]")
    assert_array_equal(compute_periods(times), np.arange(50))
    assert_array_equal(compute_periods(np.sqrt(steps).cumsum()), np.arange(50))


def test_large_table_is_sampled_throughout():
    periods = np.flatnonzero(np.random.default_rng(0).random(60_000) < 0.8)
    periods -= periods[0]
    assert_array_equal(compute_periods(periods.astype("M8[m]")), periods)
    assert_array_equal(compute_periods(1.7e9 + periods / 1000), periods)


@pytest.mark.parametrize(
    ("times", "freq"),
    [
        (2000 + 2 * np.arange(30), 2),
        (1_700_000_000 + 86_400 * np.arange(30), 86_400),
        (np.arange(30) / 12, 1 / 12),
        (make_dates("15min"), "15min"),
        (make_dates("h"), datetime.timedelta(hours=1)),
        (make_dates("250ns"), pd.Timedelta(250, "ns")),
        (make_dates("D", "2021-03-20", tz="Europe/London"), np.timedelta64(1, "D")),
        (make_dates("B"), "B"),
        (make_dates("B"), pd.offsets.BusinessDay()),
        (make_dates("W-TUE"), "W"),
        (make_dates("2W-TUE"), "2W-TUE"),
        (make_dates("BME"), "M"),
        (make_dates("MS"), np.timedelta64(1, "M")),
        (make_dates("QE-NOV"), "Q"),
        (make_dates("QS-FEB"), "QS-FEB"),
        (make_dates("YE"), "Y"),
    ],
)
def test_explicit_freq_defines_the_periods(times, freq):
    assert_array_equal(compute_periods(times[OBSERVED_PERIODS], freq=freq), OBSERVED_PERIODS)
    for ordinal_freq in ("rows", "observed"):
        assert_array_equal(
            compute_periods(times[OBSERVED_PERIODS], freq=ordinal_freq),
            np.arange(len(OBSERVED_PERIODS)),
        )


@pytest.mark.parametrize("freq", ["W", "W-FRI", "M", "Q-NOV", "Y-JUN"])
def test_longer_frequency_groups_days_as_pandas_does(freq):
    days = pd.date_range("2019-12-20", periods=800)
    expected = days.to_period(freq).asi8
    assert_array_equal(compute_periods(days, freq=freq), expected - expected[0])


@pytest.mark.parametrize(
    ("times", "options", "expected"),
    [
        (make_dates("D")[OBSERVED_PERIODS], {}, "1 day (inferred) and 2 gaps"),
        (make_dates("QE"), {}, "1 quarter (inferred) and no gaps"),
        (make_dates("B"), {}, "1 trading day (inferred) and no gaps"),
        (make_dates("15min").delete(4), {"freq": "15min"}, "15 minutes and 1 gap"),
        (OBSERVED_PERIODS, {"freq": "rows"}, "1 row and no gaps"),
    ],
)
def test_summary_prints_the_period_and_the_gaps(times, options, expected):
    assert get_time_note(times, **options) == f"Time: time, with a period of {expected}."


@pytest.mark.parametrize(
    "codes",
    [
        [f"{date.year}{date.quarter}" for date in make_dates("QS")],
        *(
            make_dates(freq, "2023-12-20").strftime(date_format)
            for freq, date_format in [
                ("MS", "%Y%m"),
                ("MS", "%y%m"),
                ("W", "%G%V"),
                ("D", "%y%m%d"),
                ("D", "%Y%j"),
                ("B", "%Y%m%d"),
                ("h", "%Y%m%d%H"),
                ("5min", "%Y%m%d%H%M"),
            ]
        ),
    ],
)
@pytest.mark.parametrize("dtype", [int, float])
def test_calendar_codes_raise(codes, dtype):
    times = np.array(list(map(int, codes)), dtype)
    with pytest.raises(
        bh.InputError, match=rf"'time' contains calendar codes .* {codes[0]}.*freq="
    ):
        compute_periods(times)
    assert_array_equal(compute_periods(times, freq="observed"), np.arange(30))


@pytest.mark.parametrize("start", [1, 1995, 2001, 20_180, 202_390, 241_220])
def test_counters_are_not_calendar_codes(start):
    assert_array_equal(compute_periods(start + OBSERVED_PERIODS), OBSERVED_PERIODS)


@each_frame_library
@pytest.mark.parametrize(
    "date_format", ["%Y-%b", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%YM%m", "%Y%m"]
)
@pytest.mark.parametrize("freq", [None, "rows"])
def test_non_iso_text_raises(make_frame, date_format, freq):
    data = make_frame(
        {"y": np.arange(30.0) ** 2, "t": make_dates("MS").strftime(date_format).tolist()}
    )
    with pytest.raises(bh.InputError, match=r"'t' contains '.*ISO 8601.*to_datetime"):
        bh.ols("y ~ lag(y)", data, time="t", freq=freq)
    assert_allclose(bh.ols("y ~ 1", data, time="t").params, np.mean(np.arange(30.0) ** 2))


@pytest.mark.parametrize(
    ("times", "freq", "message"),
    [
        (["2020-01-01", "2020-01-02", "today"], None, "'today' in row 3"),
        (["2020-01-30", "2020-01-31", "2020-02-31"], None, "'2020-02-31' in row 3"),
        (["2020-01-01T00:00Z", "2020-01-02T00:00", "2020-01-03T00:00Z"], None, "no UTC offset"),
        (pd.Categorical(["Jan", "Feb", "Mar"]), None, "ordered categorical"),
        ([(2020, 1), (2020, 2), (2020, 3)], None, "not a number, a date"),
        ([1.5, 2.5, np.inf], None, "infinite in row 3"),
        ([2000, 2005, 2015], None, "from 2000 to 2005. Pass freq=5"),
        (make_dates("W"), "D", "No two rows are adjacent.*1 day"),
        (make_dates("D"), 1, "contains dates"),
        (np.arange(5), "D", "contains numbers"),
        *(
            (make_dates("D"), freq, "freq must be")
            for freq in (
                "m",
                "daily",
                "0D",
                10**400,
                0,
                -1,
                True,
                np.nan,
                datetime.timedelta(0),
                [1],
            )
        ),
    ],
)
def test_ambiguous_times_raise(times, freq, message):
    with pytest.raises(bh.InputError, match=message):
        compute_periods(times, freq=freq)


def test_frequency_without_time_raises():
    with pytest.raises(bh.InputError, match="Pass time="):
        bh.ols([1.0, 2, 4], freq="D")


@pytest.mark.parametrize("freq", [None, "M"])
def test_late_date_among_month_starts_stays_in_its_month(freq):
    times = make_dates("MS")[:24] + pd.to_timedelta(27 * (np.arange(24) == 23), "D")
    assert_array_equal(compute_periods(times, freq=freq), np.arange(24))


def test_ten_day_periods_are_inferred():
    times = (make_dates("MS").to_numpy()[:, None] + np.array([0, 10, 20], "m8[D]")).ravel()
    periods = np.r_[0:40, 44:90]
    assert_array_equal(compute_periods(times[periods]), periods)


@pytest.mark.parametrize("seed", range(10))
def test_nearly_half_of_the_periods_may_be_missing(seed):
    periods = np.flatnonzero(np.random.default_rng(seed).permutation(200) >= 90)
    for times in (periods.astype("M8[D]"), periods.astype("M8[h]"), periods / 4 + 0.1):
        assert_array_equal(compute_periods(times), periods - periods[0])


@pytest.mark.parametrize(("periods_per_year", "radix"), [(4, 10), (12, 100)])
def test_decimal_calendar_codes_raise(periods_per_year, radix):
    years, subperiods = np.divmod(np.arange(30), periods_per_year)
    with pytest.raises(bh.InputError, match="calendar codes"):
        compute_periods(1990 + years + (subperiods + 1) / radix)
    assert_array_equal(compute_periods(1990 + OBSERVED_PERIODS / radix), OBSERVED_PERIODS)


def test_explicit_monthly_freq_uses_calendar_months():
    times = np.array(["2020-01-05", "2020-02-25", "2020-04-01"], "M8[D]")
    assert_array_equal(compute_periods(times, freq="M"), [0, 1, 3])


def test_codes_from_the_year_2000_raise():
    for date_format in ("%y%m%d", "%y%m", "%Y%U"):
        times = pd.date_range("2000", periods=150, freq="MS").strftime(date_format).astype(int)
        with pytest.raises(bh.InputError, match="calendar codes"):
            compute_periods(times)
