"""`time=` and the row order of streamed sources."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from samples import assert_same_fit, make_autocorrelated_data
from stream_sources import ROW_COUNT, each_source, make_partitions

PERIODS = np.sort(np.random.default_rng(0).choice(np.r_[0:400, 430:760], ROW_COUNT, replace=False))
TIMES = {
    "integers": PERIODS,
    "floats": PERIODS / 12,
    "hours": pd.date_range("2021-03-20", periods=760, freq="h", tz="Europe/Berlin")[PERIODS],
    "days": pd.date_range("2021", periods=760, tz="Europe/London")[PERIODS],
    "trading days": pd.bdate_range("2021", periods=760)[PERIODS],
    "ISO months": pd.date_range("1950", periods=760, freq="MS")[PERIODS].strftime("%Y-%m"),
    "events": np.random.default_rng(0).integers(1, 999, ROW_COUNT).cumsum().astype("M8[ms]"),
}


def make_frame(times):
    y, X = make_autocorrelated_data(ROW_COUNT, 1, rho=0.05)
    return pd.DataFrame({"y": y, "x": X[:, 0], "t": times})


@each_source
@pytest.mark.parametrize("name", TIMES)
def test_streamed_periods_match_in_memory_periods(make_source, name):
    frame = make_frame(TIMES[name])
    formula = "y ~ diff(x, 2) + trend() + season(4)"
    actual, expected = (
        bh.ols(formula, data, time="t", cov=bh.NeweyWest(5)) for data in (make_source(frame), frame)
    )
    assert_same_fit(actual, expected)
    assert "Time: t" in str(actual.summary())
    assert str(actual.summary()).splitlines()[-1] == str(expected.summary()).splitlines()[-1]


@each_source
def test_serial_statistics_compute_periods_after_the_fit(make_source):
    frame = make_frame(TIMES["hours"])
    actual, expected = (bh.ols("y ~ .", data, time="t") for data in (make_source(frame), frame))
    assert_same_fit(actual.with_cov(bh.NeweyWest(3)), expected.with_cov(bh.NeweyWest(3)))
    actual_test = bh.durbin_watson(actual)
    expected_test = bh.durbin_watson(expected)
    assert_allclose(
        [actual_test.statistic, actual_test.pvalue], [expected_test.statistic, expected_test.pvalue]
    )


@each_source
def test_explicit_freq_matches_in_memory_fit(make_source):
    frame = make_frame(2 * PERIODS)
    with pytest.raises(bh.InputError, match="freq=2"):
        bh.ols("y ~ lag(x)", make_source(frame), time="t")
    for freq in (2, "rows", "observed"):
        options = {"time": "t", "freq": freq, "cov": bh.NeweyWest(2)}
        actual = bh.ols("y ~ lag(x)", make_source(frame), **options)
        assert_same_fit(actual, bh.ols("y ~ lag(x)", frame, **options))


@each_source
@pytest.mark.parametrize("row", [1, 140, 141, 333])
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ lag(x)"])
def test_unsorted_source_raises(make_source, row, formula):
    times = np.arange(ROW_COUNT)
    times[row:] -= 5
    with pytest.raises(bh.InputError, match=rf"not sorted by 't'.* row {row + 1} .*Sort it"):
        bh.ols(formula, make_source(make_frame(times)), time="t")


@each_source
def test_repeated_time_raises(make_source):
    frame = make_frame(np.r_[0:140, 139 : ROW_COUNT - 1])
    for formula, cov in [("y ~ lag(x)", "classical"), ("y ~ x", bh.NeweyWest(2))]:
        with pytest.raises(bh.InputError, match="repeated time 139 in row 141 "):
            bh.ols(formula, make_source(frame), time="t", cov=cov)


@pytest.mark.parametrize(
    "run_estimator",
    [
        lambda source: bh.ols("y ~ lag(x)", source),
        lambda source: bh.ols("y ~ trend()", source),
        lambda source: bh.ols("y ~ x", source, cov=bh.NeweyWest()),
        lambda source: bh.ols("y ~ x", source).with_cov(bh.NeweyWest()),
        lambda source: bh.durbin_watson(bh.ols("y ~ x", source)),
    ],
)
def test_source_without_a_fixed_order_raises(run_estimator):
    frame = make_frame(PERIODS)
    shifts = iter(range(0, 500, 7))
    source = dd.from_map(
        lambda _: frame.iloc[np.roll(frame.index, next(shifts))], [0], meta=frame[:0]
    )
    with dask.config.set(scheduler="sync"):
        assert_same_fit(bh.ols("y ~ x", source, cov="HC1"), bh.ols("y ~ x", frame, cov="HC1"))
        with pytest.raises(bh.InputError, match="no fixed row order"):
            run_estimator(source)


@pytest.mark.parametrize(("name", "time"), [(None, None), ("t", None), ("t", "t")])
def test_dask_date_index_is_the_time(name, time):
    frame = make_frame(TIMES["days"]).set_index("t").rename_axis(name)
    for formula in ("y ~ x", "y ~ lag(x) + trend()"):
        actual, expected = (
            bh.ols(formula, data, time=time, cov=bh.NeweyWest(3))
            for data in (make_partitions(frame), frame)
        )
        assert_same_fit(actual, expected)
    assert bh.ols("y ~ x", make_partitions(frame[::-1])).nobs == ROW_COUNT
