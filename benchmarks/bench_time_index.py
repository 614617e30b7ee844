"""The cost of the time index: fits with dates, against the same fits with integer periods."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

from cases import BenchmarkCase, parametrize_cases
from implementations import make_formula_implementations

ROW_COUNT = 10_000_000
TIME_ZONE = "America/New_York"


@dataclass(frozen=True)
class TimeLayout:
    """The periods that a data frame contains, and its row order."""

    period_count: int | None = None  # of each series in a panel; None for a single series
    gap_fraction: float = 0
    row_order: str = "series"  # or "time", or "random"

    @property
    def formula(self):
        return "y ~ x + lag(x, by=key)" if self.period_count else "y ~ x + lag(x)"


def build_frame(layout, convert_periods, row_count):
    """Return columns y, x, key and t. `convert_periods` maps integer periods to the values of t."""
    rng = np.random.default_rng(0)
    is_gap = rng.random(row_count) < layout.gap_fraction
    grid_indices = np.arange(row_count) + is_gap.cumsum()
    keys, periods = np.divmod(grid_indices, layout.period_count or grid_indices[-1] + 1)
    x = rng.standard_normal(row_count)
    y = 1 + x + 0.5 * np.roll(x, 1) + rng.standard_normal(row_count)
    frame = pd.DataFrame({"y": y, "x": x, "key": keys, "t": convert_periods(periods)})
    match layout.row_order:
        case "time":
            return frame.sort_values(["t", "key"], ignore_index=True)
        case "random":
            return frame.sample(frac=1, random_state=rng, ignore_index=True)
    return frame


def convert_to_timestamps(unit, periods):
    return (np.datetime64("1980-01-01", unit) + periods.astype(f"m8[{unit}]")).astype("M8[us]")


def convert_to_zoned_minutes(periods):
    return pd.DatetimeIndex(convert_to_timestamps("m", periods), tz="UTC").tz_convert(TIME_ZONE)


def convert_to_zoned_days(periods):
    """Return local midnights, which are 23 to 25 hours apart."""
    return pd.DatetimeIndex(convert_to_timestamps("D", periods), tz=TIME_ZONE)


def convert_to_date32(periods):
    return pd.Series(convert_to_timestamps("D", periods)).astype("date32[pyarrow]")


def convert_to_business_days(periods):
    return np.busday_offset("1980-01-01", periods).astype("M8[us]")


MINUTES = {
    "minutes": partial(convert_to_timestamps, "m"),
    "zoned minutes": convert_to_zoned_minutes,
}
BUSINESS_DAYS = {"business days": convert_to_business_days}
DAYS = {
    "days": partial(convert_to_timestamps, "D"),
    "date32 days": convert_to_date32,
    "zoned days": convert_to_zoned_days,
}
MONTHS = {"months": partial(convert_to_timestamps, "M")}
# Each layout, with the calendars to time on it. A calendar maps integer periods to dates.
LAYOUTS = {
    "single series": (TimeLayout(), MINUTES),
    "single series with 1% gaps": (TimeLayout(gap_fraction=0.01), MINUTES),
    "shuffled series": (TimeLayout(row_order="random"), MINUTES),
    "panel of 2,500 periods": (TimeLayout(period_count=2500), DAYS | BUSINESS_DAYS),
    "panel sorted by time": (TimeLayout(period_count=2500, row_order="time"), BUSINESS_DAYS),
    "shuffled panel": (TimeLayout(period_count=2500, row_order="random"), BUSINESS_DAYS),
    "panel of 500 periods": (TimeLayout(period_count=500), MONTHS),
}


def get_standard_errors(fit):
    return fit.bse


def generate_lag_cases():
    for layout_name, (layout, calendars) in LAYOUTS.items():
        baseline = BenchmarkCase(
            name=f"lag, {layout_name}, integers",
            build_data=partial(build_frame, layout, np.asarray, ROW_COUNT),
            betahat=make_formula_implementations(layout.formula, get_standard_errors, time="t"),
        )
        yield baseline
        for calendar_name, convert_periods in calendars.items():
            yield replace(
                baseline,
                name=f"lag, {layout_name}, {calendar_name}",
                build_data=partial(build_frame, layout, convert_periods, ROW_COUNT),
                baseline_name=baseline.name,
            )


def generate_unused_time_cases():
    """Yield fits without lags, which have no need to decode their time column."""
    baseline = BenchmarkCase(
        name="no lag, no time",
        build_data=partial(build_frame, TimeLayout(), convert_to_zoned_minutes, ROW_COUNT),
        betahat=make_formula_implementations("y ~ x", get_standard_errors),
    )
    yield baseline
    variants = {
        "no lag, time column": make_formula_implementations("y ~ x", get_standard_errors, time="t"),
        "no lag, DatetimeIndex": make_formula_implementations(
            "y ~ x", get_standard_errors, converters={"pandas": lambda frame: frame.set_index("t")}
        ),
    }
    for name, implementations in variants.items():
        yield replace(baseline, name=name, betahat=implementations, baseline_name=baseline.name)


@parametrize_cases([*generate_lag_cases(), *generate_unused_time_cases()])
def test_time_index(run_benchmark, case, implementation_name):
    run_benchmark(case, implementation_name)


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_dates_and_integers_give_equal_fits(layout_name):
    layout, calendars = LAYOUTS[layout_name]
    row_count = 10_000
    implementations = make_formula_implementations(layout.formula, get_standard_errors, time="t")
    for prepare_call in implementations.values():
        expected = prepare_call(build_frame(layout, np.asarray, row_count))()
        for calendar_name, convert_periods in calendars.items():
            actual = prepare_call(build_frame(layout, convert_periods, row_count))()
            np.testing.assert_allclose(actual, expected, rtol=1e-12, err_msg=calendar_name)
