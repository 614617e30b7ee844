"""Duration strings as `window`, and period aliases as `at`, against pandas and Polars."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
from samples import SMALL_X, SMALL_Y

DAYS = np.arange(6).astype("M8[D]")
ZONES = [None, "America/New_York", "Europe/London", "Asia/Kolkata"]


def make_panel(times, series_count=3, seed=0):
    """Return shuffled series whose times are drawn from `times`, with gaps and ties."""
    rng = np.random.default_rng(seed)
    row_count = series_count * len(times)
    return pd.DataFrame(
        {
            "id": rng.integers(series_count, size=row_count),
            "t": times[rng.integers(len(times), size=row_count)],
            "x": rng.normal(size=row_count),
            "y": rng.normal(size=row_count),
        }
    )


def fit_panel(data, window, **options):
    return bh.rolling("y ~ x", data, window=window, by="id", time="t", min_nobs=3, **options)


def count_window_rows(time, window):
    y = np.arange(len(time), dtype=float)
    return bh.rolling(y, window=window, time=time, min_nobs=1).nobs


def assert_matches_polars(data, window, period, convert=pd.DataFrame):
    """Assert that each window has the row count and the mean of Polars' `rolling(period=)`.

    Skips the last days of the months with under 31 days, whose windows start earlier in Polars.
    """
    frame = pl.from_pandas(data)
    windows = (
        frame.sort("id", "t")
        .rolling("t", period=period, group_by="id")
        .agg(nobs=pl.len(), mean=pl.col("y").mean())
        .unique(["id", "t"])
    )
    expected = frame.join(windows, on=["id", "t"], how="left", maintain_order="left")
    actual = bh.rolling("y ~ 1", convert(data), window=window, by="id", time="t", min_nobs=1)
    mask = (~data["t"].dt.is_month_end | (data["t"].dt.day == 31)).to_numpy()
    assert_array_equal(actual.nobs[mask], expected["nobs"].filter(mask))
    assert_allclose(actual.params[mask, 0], expected["mean"].filter(mask), atol=1e-12)


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("90min", 1.5),
        ("1.5h", 1.5),
        ("1h30min", 1.5),
        ("5400s", 1.5),
        ("5400000ms", 1.5),
        ("12h", 12),
        ("D", 24),
        ("1d12h", 36),
        ("30d", 720),
        ("30D", 720),
        ("30 days", 720),
        ("2W", 336),
        ("2w", 336),
    ],
)
@pytest.mark.filterwarnings("ignore::betahat.ShortWindowWarning")
def test_fixed_duration_text_equals_the_timedelta(text, hours):
    data = make_panel(pd.date_range("2024-03-01", periods=2000, freq="30min", tz=ZONES[1]))
    expected = fit_panel(data, datetime.timedelta(hours=hours))
    actual = fit_panel(data, text)
    assert_array_equal(actual.nobs, expected.nobs)
    assert_array_equal(actual.params, expected.params)


def test_fixed_duration_matches_pandas():
    data = pd.DataFrame({"y": np.arange(600.0)}, pd.bdate_range("2023", periods=600))
    actual = bh.rolling("y ~ 1", data, window="365D", min_nobs=1)
    assert_allclose(actual.params[:, 0], data["y"].rolling("365D").mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": "6m"}, "ambiguous.*'6min' for minutes or '6M' for months"),
        ({"window": "252"}, "no unit. Pass window=252"),
        ({"window": "20B"}, "business days.*window=20"),
        ({"window": "0D"}, "positive"),
        ({"window": "0M"}, "positive"),
        ({"window": np.timedelta64(-1, "M")}, "positive"),
        ({"window": np.timedelta64("NaT", "M")}, "positive"),
        ({"window": "-3D"}, "positive duration such as"),
        ({"window": ""}, "such as '90min'"),
        ({"window": "3MS"}, "such as '90min'"),
        ({"window": "1.5M"}, "integer number of months"),
        ({"window": "1mo15d"}, "integer number of months"),
        ({"window": pd.DateOffset(months=6)}, "'6M'"),
        ({"window": "3D", "min_nobs": None}, "min_nobs="),
        ({"window": "1M", "time": None}, "time="),
        ({"window": "1M", "time": SMALL_X}, "needs dates"),
        ({"window": "1M", "time": DAYS - DAYS[0]}, "contains durations"),
        ({"window": "1M", "time": pl.Series(np.arange(6).astype("m8[ms]"))}, "contains durations"),
        ({"at": "m"}, "ambiguous"),
        ({"at": "MS"}, "period starts.*at='M'"),
        ({"at": "monthly"}, "not a period such as"),
        ({"at": "rows"}, "not a period such as"),
        ({"at": "M", "time": None}, "needs time="),
        ({"at": "M", "time": SMALL_X}, "needs dates"),
        ({"halflife": "30D"}, "cannot be a duration"),
        ({"halflife": datetime.timedelta(30)}, "cannot be a duration"),
        ({"halflife": np.timedelta64(30, "D")}, "cannot be a duration"),
        ({"halflife": pd.Timedelta("30D")}, "cannot be a duration"),
    ],
)
def test_invalid_durations_and_periods_raise(options, message):
    with pytest.raises(bh.InputError, match=message):
        bh.rolling(SMALL_Y, SMALL_X, **{"window": 3, "time": DAYS, "min_nobs": 3} | options)


@pytest.mark.parametrize("zone", ZONES[:2])
@pytest.mark.parametrize("alias", ["D", "W", "W-FRI", "M", "Q", "Q-NOV", "Y"])
def test_at_period_selects_the_last_row_of_each_period(alias, zone):
    data = make_panel(pd.date_range("2023-11-01", periods=1500, freq="7h", tz=zone))
    periods = data["t"].dt.tz_localize(None).dt.to_period(alias)
    last_rows = data.assign(period=periods).sort_values("t", kind="stable")
    expected_rows = np.sort(last_rows.groupby(["id", "period"]).tail(1).index)
    actual = fit_panel(data, 30, at=alias)
    assert_array_equal(actual.rows, expected_rows)
    assert_array_equal(actual.params, fit_panel(data, 30).params[expected_rows])


def test_at_period_works_in_expanding_with_an_intraday_period():
    time = pd.date_range("2024-01-01 09:00", periods=6, freq="25min")
    assert_array_equal(bh.expanding(SMALL_Y, SMALL_X, time=time, at="h").rows, [2, 4, 5])


def test_column_name_takes_precedence_over_a_period_alias():
    data = {"Y": SMALL_Y, "x": SMALL_X, "t": DAYS, "M": np.arange(6) == 3, "Q": list("abcdef")}
    assert_array_equal(bh.expanding("Y ~ x", data, time="t", at="M").rows, [3])
    assert_array_equal(bh.expanding("Y ~ x", data, time="t", at="1Y").rows, [5])
    for name in "YQ":
        with pytest.raises(bh.InputError, match=f"not boolean.*at='1{name}'"):
            bh.expanding("Y ~ x", data, time="t", at=name)


@pytest.mark.parametrize(
    ("by", "expected_rows"), [([1, 1, 1, 2, 2, np.nan], [2, 4]), (np.full(6, np.nan), [])]
)
def test_rows_without_a_series_key_are_not_period_ends(by, expected_rows):
    fits = bh.rolling(SMALL_Y, SMALL_X, window="1M", min_nobs=2, by=by, time=DAYS, at="M")
    assert_array_equal(fits.rows, expected_rows)


@pytest.mark.parametrize("series_count", [1, 3])
@pytest.mark.parametrize(
    ("window", "period"),
    [
        ("1M", "1mo"),
        ("6M", "6mo"),
        ("1Q", "1q"),
        ("1Y", "1y"),
        ("1y6mo", "18mo"),
        (np.timedelta64(2, "Y"), "2y"),
    ],
)
def test_calendar_windows_of_dates_match_polars(window, period, series_count):
    data = make_panel(pd.date_range("1967-06-01", "1974-06-01"), series_count)
    assert_matches_polars(data, window, period)


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("month_count", [1, 5, 8, 12])
@pytest.mark.parametrize("step", ["30min", "D"])
def test_calendar_windows_match_polars_across_daylight_saving(step, month_count, zone):
    times = pd.date_range("2023-02-01", "2024-12-15", freq=step, tz=zone)
    data = pd.DataFrame({"id": 0, "t": times, "y": np.sin(np.arange(len(times)))})
    assert_matches_polars(data, f"{month_count}M", f"{month_count}mo")


@pytest.mark.parametrize("zone", ZONES)
def test_calendar_windows_of_an_intraday_panel_match_polars(zone):
    data = make_panel(pd.date_range("2024-01-01", "2024-12-15", freq="h", tz=zone))
    assert_matches_polars(data, "1M", "1mo")


def test_calendar_cutoff_is_clamped_to_the_month_end():
    time = pd.date_range("2023-01-01", "2025-03-31")
    month_counts = pd.Series(count_window_rows(time, "1M"), time)
    assert month_counts[["2024-03-29", "2024-03-31", "2024-04-30"]].tolist() == [29, 31, 30]
    year_counts = pd.Series(count_window_rows(time, "1Y"), time)
    assert year_counts[["2024-02-28", "2024-02-29", "2025-02-28"]].tolist() == [365, 366, 365]


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("month_count", [1, 6, 12])
def test_month_end_window_of_daily_data_contains_complete_months(month_count, zone):
    time = pd.date_range("2022-01-01", "2025-03-31", tz=zone)
    expected = pd.Series(time.day[time.is_month_end]).rolling(month_count, min_periods=1).sum()
    assert_array_equal(count_window_rows(time, f"{month_count}M")[time.is_month_end], expected)


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("month_count", [1, 3, 6, 60])
@pytest.mark.parametrize("freq", ["ME", "BME", "MS", "BMS", "LWOM-FRI"])
def test_window_of_monthly_data_has_one_row_per_month(freq, month_count, zone):
    time = pd.date_range("1965", periods=200, freq=freq, tz=zone)
    expected = np.minimum(np.arange(1, 201), month_count)
    assert_array_equal(count_window_rows(time, f"{month_count}M"), expected)


@pytest.mark.parametrize(
    ("time", "window", "row_count"),
    [
        (pd.date_range("2000", periods=99, freq="WOM-3FRI"), "6M", 6),
        (pd.date_range("2000", periods=99, freq="BQE"), "6M", 2),
        (pd.date_range("2000", periods=99, freq="BYE"), "3Y", 3),
        (pd.date_range("2000", periods=99, freq="MS", tz=ZONES[2]).tz_convert("UTC"), "6M", 6),
    ],
)
def test_window_of_other_monthly_schedules_has_a_constant_row_count(time, window, row_count):
    assert_array_equal(count_window_rows(time, window), np.minimum(np.arange(1, 100), row_count))


def test_business_month_end_panel_matches_periods():
    data = make_panel(pd.date_range("2000", periods=200, freq="BME"), series_count=5)
    expected = fit_panel(data.assign(t=data["t"].dt.to_period("M")), "6M")
    actual = fit_panel(data, "6M")
    assert_array_equal(actual.nobs, expected.nobs)
    assert_allclose(actual.params, expected.params)


def test_calendar_windows_do_not_depend_on_later_rows():
    time = pd.date_range("2022", periods=20, freq="BME").append(
        pd.bdate_range("2023-09", "2023-11")
    )
    expected = count_window_rows(time, "3M")
    for stop in range(1, len(time)):
        assert_array_equal(count_window_rows(time[:stop], "3M"), expected[:stop])


def test_irregular_series_with_two_month_ends_is_not_monthly():
    time = np.array(["2023-12-29", "2024-03-14", "2024-04-15", "2024-05-16", "2024-06-28"], "M8[D]")
    assert count_window_rows(time, "6M")[-1] == 5


def test_listing_and_delisting_dates_do_not_affect_monthly_windows():
    month_ends = pd.date_range("2023-10", periods=20, freq="BME")
    time = month_ends.union(pd.to_datetime(["2023-10-16", "2025-06-12"]))
    assert_array_equal(count_window_rows(time, "3M")[4:-1], 3)


def test_weekly_windows_match_polars():
    data = make_panel(pd.date_range("2000", periods=500, freq="W-FRI"))
    assert_matches_polars(data, "6M", "6mo")


def test_ambiguous_window_of_monthly_data_raises():
    time = pd.date_range("2024", periods=24, freq="WOM-3FRI")
    with pytest.raises(bh.InputError, match=r"2024-02-16.*includes 2024-01-19.*number of rows"):
        count_window_rows(time, "1M")


def test_calendar_windows_accept_every_date_representation():
    times = pd.date_range("2024-02-01", "2024-05-01", freq="5h", tz="America/New_York")
    expected = count_window_rows(times, "1M")
    for time in (
        times.as_unit("ns"),
        times.as_unit("s"),
        pl.Series(times),
        pa.array(times),
        pd.Categorical(times),
        list(times.to_pydatetime()),
        [time.isoformat() for time in times],
    ):
        assert_array_equal(count_window_rows(time, "1M"), expected)
    months = pd.period_range("2024-01", periods=9, freq="M")
    for time in (months, months.to_timestamp().date, np.arange(9).astype("M8[M]")):
        assert_array_equal(count_window_rows(time, "6M"), np.minimum(np.arange(1, 10), 6))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize("zone", ZONES[1:3])
def test_irregular_times_near_transitions_match_polars(zone, convert):
    times = pd.date_range("2024-03-01", "2024-12-15", freq="10min", tz=zone)
    times = times[(times.hour < 5) & times.day.isin([3, 10, 27, 30, 31])]
    for seed in range(8):
        data = make_panel(times, seed=seed).head(100)
        for month_count in (1, 7):
            assert_matches_polars(data, f"{month_count}M", f"{month_count}mo", convert)


@pytest.mark.parametrize("window", ["1000Y", f"{10**25}Y"])
def test_very_long_duration_is_an_expanding_window(window):
    time = np.array(["1700", "1900", "2024", "2250"], "M8[ns]")
    assert_array_equal(count_window_rows(time, window), [1, 2, 3, 4])


@pytest.mark.parametrize("cov", ["classical", "HC1"])
@pytest.mark.parametrize("noise_scale", [1, 1e-7])  # the second requires double-double
def test_calendar_window_results_equal_ols(cov, noise_scale):
    data = make_panel(pd.date_range("2000", periods=5000), series_count=2)
    data["y"] = data["x"] + noise_scale * data["y"]
    fits = fit_panel(data, "1Y", cov=cov)
    month_ends = fit_panel(data, "1Y", cov=cov, at="M")
    assert_allclose(month_ends.bse, fits.bse[month_ends.rows], rtol=1e-7)

    def fit_window(series, end):
        start = end - pd.DateOffset(years=1)
        if end.is_month_end:
            start += pd.offsets.MonthEnd(0)
        is_in_window = series["t"].between(start, end, inclusive="right")
        return bh.ols("y ~ x", series[is_in_window], cov=cov)

    for row in np.flatnonzero(fits.nobs > 10)[::700]:
        series = data[data["id"] == data["id"][row]]
        expected = fit_window(series, data["t"][row])
        assert_allclose(fits.params[row], expected.params, atol=1e-9)
        assert_allclose(fits.bse[row], expected.bse, rtol=1e-7)
        previous = fit_window(series, series["t"][series["t"] < data["t"][row]].max())
        assert fits.predicted[row] == pytest.approx(previous.params @ [1, data["x"][row]])
