"""Frequency classes, which map each time to an integer period number."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from betahat._ext import key_encoding as key_kernels
from betahat._ext import time_periods as kernels
from betahat.data.columns import Array, Integers
from betahat.data.grouping import GroupIndex
from betahat.data.keys import factorize_key
from betahat.data.time.values import TimeValues

UNIT_NANOSECONDS = {
    "W": 7 * 86_400 * 10**9,
    "D": 86_400 * 10**9,
    "h": 3_600 * 10**9,
    "m": 60 * 10**9,
    "s": 10**9,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}
_UNIT_NAMES = {"W": "week", "D": "day", "h": "hour", "m": "minute", "s": "second"}
_LARGER_UNITS = {"day": {7: "week"}, "month": {12: "year", 3: "quarter"}}
_MAX_HOLIDAY_DAYS = 14  # a longer step between trading days is a gap
# A step within this many periods of an integer is rounded to that integer.
STEP_TOLERANCE = 0.25
_UNIT_TOLERANCE = 0.05  # an approximate step of 59 seconds is formatted in minutes


def get_tick_size(values: Array) -> int:
    """Return the nanoseconds per unit of a datetime64 or timedelta64 array, or 1 for numbers."""
    return UNIT_NANOSECONDS[np.datetime_data(values.dtype)[0]] if values.dtype.kind in "Mm" else 1


def _format_count(count: float, unit: str) -> str:
    return f"1 {unit}" if count == 1 else f"{count:g} {unit}s"


def _format_step(step: float, is_duration: bool) -> str:
    """Format `step`, which is in nanoseconds if `is_duration`. A float step is approximate."""
    is_approximate = isinstance(step, float)
    if not is_duration:
        return f"{step:g}" if is_approximate else f"{step:,}"
    # Use the largest unit that divides an integer step, or that an approximate step reaches.
    for unit, unit_size in UNIT_NANOSECONDS.items():
        if is_approximate:
            is_suitable = unit != "W" and step >= unit_size * (1 - _UNIT_TOLERANCE)
        else:
            is_suitable = step % unit_size == 0
        if is_suitable:
            break
    count = float(f"{step / unit_size:.3g}") if is_approximate else step // unit_size
    return _format_count(count, _UNIT_NAMES[unit]) if unit in _UNIT_NAMES else f"{count:g} {unit}"


def _sort_by_position(values: Array, series: GroupIndex) -> Array:
    """Return `values`, which are indexed by row, in the position order of `series`."""
    return values[: series.offsets[-1]] if series.order is None else values.take(series.rows)


def _map_distinct_times(
    time: TimeValues, series: GroupIndex, compute_row_periods: Callable[[Integers], Integers]
) -> Integers:
    """Return the period at each position of `series`, computing it once per distinct time.

    `compute_row_periods` receives one row index for each distinct time. Uses a direct lookup table
    if the times are far enough apart, and hashing otherwise.
    """
    times = time.key.sort_keys
    last_positions = series.offsets[1:] - 1
    last_rows = last_positions if series.order is None else series.order[last_positions]
    min_time = int(times[series.first_rows].min())
    max_time = int(times[last_rows].max())
    if (buckets := kernels.bucket_times(times, min_time, max_time)) is None:
        codes, first_rows = key_kernels.factorize_integers(times)
        return compute_row_periods(first_rows).take(_sort_by_position(codes, series))
    bit_shift, lookup_table = buckets
    # Replace the row index in each occupied bucket by the period of that row.
    is_occupied = lookup_table >= 0
    lookup_table[is_occupied] = compute_row_periods(lookup_table[is_occupied])
    return kernels.look_up_buckets(
        times, series.order, series.offsets[-1], min_time, bit_shift, lookup_table
    )


class Frequency(ABC):
    """A mapping from times to period numbers. Adjacent periods differ by 1."""

    @property
    def is_regular(self) -> bool:
        """Whether the period of a time is independent of the other times in the table."""
        return True

    @property
    @abstractmethod
    def label(self) -> str:
        """The length of a period, such as "1 day", for messages and summaries."""

    @abstractmethod
    def compute_periods(self, time: TimeValues, series: GroupIndex) -> Integers:
        """Return the period at each position of `series`, possibly as a view of `time.values`."""

    def allows_future(self, past: TimeValues, future: TimeValues) -> bool:
        """Return whether `future` can follow `past`, given that their periods are consecutive."""
        return True

    def get_tick_count(self, time: TimeValues) -> int | None:
        """Return the step in `time.values` that always advances one period, or None."""
        return None


@dataclass(frozen=True)
class RowFrequency(Frequency):
    """Each distinct time of a series is a period, so there are no gaps.

    With `allows_ties`, rows at the same time are consecutive periods for lags.
    """

    allows_ties: bool = False

    @property
    def is_regular(self) -> bool:
        return False

    @property
    def label(self) -> str:
        return "1 row"

    def compute_periods(self, time: TimeValues, series: GroupIndex) -> Integers:
        times = _sort_by_position(time.key.sort_keys, series)
        return np.cumulative_sum(times[1:] != times[:-1], dtype=np.int64, include_initial=True)


@dataclass(frozen=True)
class ObservedFrequency(Frequency):
    """Each distinct time of the table is a period."""

    @property
    def is_regular(self) -> bool:
        return False

    @property
    def label(self) -> str:
        return "1 observed time"

    def compute_periods(self, time: TimeValues, series: GroupIndex) -> Integers:
        times = time.key.sort_keys
        return _map_distinct_times(time, series, lambda rows: np.argsort(np.argsort(times[rows])))


@dataclass(frozen=True)
class FixedFrequency(Frequency):
    """Periods of constant length `step`, aligned with 0 or the epoch.

    If `is_duration`, `step` is in nanoseconds. If `uses_local_time`, the periods follow local time
    across daylight saving transitions, rather than UTC.
    """

    step: int
    is_duration: bool = False
    uses_local_time: bool = False

    @property
    def label(self) -> str:
        return _format_step(self.step, self.is_duration)

    def compute_periods(self, time: TimeValues, series: GroupIndex) -> Integers:
        if self.uses_local_time:
            values = time.get_local_values(np.arange(len(time.values)))
        else:
            values = time.values
        return self.convert_values(_sort_by_position(values, series))

    def get_tick_count(self, time: TimeValues) -> int | None:
        tick_count, remainder = divmod(self.step, get_tick_size(time.values))
        return None if remainder or time.values.dtype.kind == "f" else tick_count

    def convert_values(self, values: Array) -> Integers:
        """Return the period of each value, `floor(value / step)`."""
        if values.dtype.kind == "f":  # a chunk of a stream whose sampled times were integers
            return np.asarray(values // self.step, np.int64)
        ticks = values.view(np.int64)
        step = Fraction(self.step, get_tick_size(values))
        if step.denominator > 1:
            ticks = ticks * step.denominator
        return ticks if step.numerator == 1 else ticks // min(step.numerator, 2**63 - 1)


@dataclass(frozen=True)
class ApproximateFrequency(Frequency):
    """Periods of constant length, for floats and for dates whose steps vary slightly.

    Each step is rounded separately, so that errors in `step` do not accumulate. `origin` is the
    start of a period. For dates, both are in nanoseconds.
    """

    step: float
    origin: float
    is_duration: bool = False

    @property
    def label(self) -> str:
        step_text = _format_step(self.step, self.is_duration)
        return f"about {step_text}" if self.is_duration else step_text

    def compute_periods(self, time: TimeValues, series: GroupIndex) -> Integers:
        values = _sort_by_position(time.values, series)
        periods_per_tick = get_tick_size(values) / self.step
        values = np.ascontiguousarray(values.view(np.int64) if self.is_duration else values)
        return kernels.round_steps(
            values, series.offsets, periods_per_tick, self.origin / self.step, STEP_TOLERANCE
        )


@dataclass(frozen=True)
class CalendarFrequency(Frequency):
    """Periods of `count` days, business days, months or trading days, in local time.

    Trading days are the dates that occur in the table. The `*_shift` fields are added to each time
    first, to move the period boundaries away from the data or onto an anchor such as Monday.
    """

    unit: Literal["day", "business day", "month", "trading day"]
    count: int = 1
    hour_shift: int = 0
    day_shift: int = 0
    month_shift: int = 0
    weekmask: str = "1111100"  # the weekdays that are business or trading days, from Monday

    @property
    def is_regular(self) -> bool:
        return self.unit != "trading day"

    @property
    def label(self) -> str:
        for unit_count, name in _LARGER_UNITS.get(self.unit, {}).items():
            if self.count % unit_count == 0:
                return _format_count(self.count // unit_count, name)
        return _format_count(self.count, self.unit)

    def compute_periods(self, time: TimeValues, series: GroupIndex) -> Integers:
        if self.unit == "day" and time.localize is None:
            return self.convert_values(_sort_by_position(time.values, series))
        # Time zone and calendar conversions are slow, and a panel has few distinct times.
        return _map_distinct_times(
            time, series, lambda rows: self.convert_values(time.get_local_values(rows))
        )

    def get_tick_count(self, time: TimeValues) -> int | None:
        ticks_per_day = UNIT_NANOSECONDS["D"] // get_tick_size(time.values)
        return self.count * ticks_per_day if self.unit == "day" else None

    def convert_values(self, local_times: Array) -> Integers:
        """Return the periods of `local_times`. Trading days need every date of the table."""
        days = convert_to_days(local_times, self.hour_shift)
        if self.day_shift:
            days = days + np.timedelta64(self.day_shift, "D")
        match self.unit:
            case "day":
                units = days.view(np.int64)
            case "month":
                units = days.astype("M8[M]").view(np.int64) + self.month_shift
            case "business day":  # a weekend belongs to the Friday before it
                epoch = np.datetime64(0, "D")
                weekdays = np.busday_offset(days, 0, "backward", self.weekmask)
                units = np.busday_count(epoch, weekdays, self.weekmask)
            case "trading day":
                units = self._compute_trading_day_numbers(days)
        return units if self.count == 1 else units // self.count

    def allows_future(self, past: TimeValues, future: TimeValues) -> bool:
        """Check trading days, whose periods would be consecutive across any short closure.

        Future dates must be in `weekmask`, and a holiday may not exceed the longest past holiday
        or 2 business days, whichever is longer.
        """
        if self.unit != "trading day":
            return True
        past_days = self._find_distinct_days(past)
        future_days = self._find_distinct_days(future)
        past_steps = np.busday_count(past_days[:-1], past_days[1:], self.weekmask)
        days = np.append(past_days[past_days < future_days[0]][-1:], future_days)
        steps = np.busday_count(days[:-1], days[1:], self.weekmask)
        is_trading_day = np.is_busday(future_days, self.weekmask) | np.isin(future_days, past_days)
        return bool(is_trading_day.all() and steps.max(initial=0) <= past_steps.max(initial=3))

    def _find_distinct_days(self, time: TimeValues) -> Array:
        local_times = time.get_local_values(np.arange(len(time.values)))
        return np.unique(convert_to_days(local_times, self.hour_shift))

    def _compute_trading_day_numbers(self, days: Array) -> Integers:
        """Number the distinct `days` consecutively, but count business days across long gaps."""
        levels = factorize_key(days.view(np.int64))
        distinct_days = days[levels.first_row_indices]
        gap_indices = np.flatnonzero(np.diff(distinct_days.view(np.int64)) > _MAX_HOLIDAY_DAYS)
        steps = np.ones(len(distinct_days), np.int64)
        steps[gap_indices + 1] = np.busday_count(
            distinct_days[gap_indices], distinct_days[gap_indices + 1], self.weekmask
        )
        return np.asarray(steps.cumsum()[levels.ranks][levels.codes])


def convert_to_days(times: Array, hour_shift: int) -> Array:
    """Return the date of each time, after adding `hour_shift` hours."""
    if hour_shift:
        times = times + np.timedelta64(hour_shift, "h")
    ticks_per_day = UNIT_NANOSECONDS["D"] // get_tick_size(times)
    return times if ticks_per_day == 1 else (times.view(np.int64) // ticks_per_day).view("M8[D]")


@dataclass(frozen=True, eq=False)
class SelectedFrequency(Frequency):
    """Precomputed periods of a subset of rows, taken from the table that contains them."""

    parent: Frequency
    row_periods: Integers  # indexed by row of the subset

    @property
    def label(self) -> str:
        return self.parent.label

    def compute_periods(self, time: TimeValues, series: GroupIndex) -> Integers:
        return self.row_periods[series.rows]
