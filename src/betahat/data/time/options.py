"""Parse the `freq` argument, and resolve it to a Frequency for a given time column."""

import datetime
import re
from numbers import Real
from typing import Any, cast

import numpy as np

from betahat.data.time.frequency import (
    UNIT_NANOSECONDS,
    ApproximateFrequency,
    CalendarFrequency,
    FixedFrequency,
    Frequency,
    ObservedFrequency,
    RowFrequency,
)
from betahat.data.time.inference import (
    MONDAY_SHIFT,
    StepSample,
    infer_frequency,
    make_fixed_frequency,
)
from betahat.errors import InputError

type Freq = str | float | datetime.timedelta | np.timedelta64 | None

_MAX_CALENDAR_UNIT_COUNT = 10**6  # days or months per period
_DURATION_ALIASES = UNIT_NANOSECONDS | {
    "min": UNIT_NANOSECONDS["m"],
    "T": UNIT_NANOSECONDS["m"],
    "H": UNIT_NANOSECONDS["h"],
    "S": UNIT_NANOSECONDS["s"],
    "d": UNIT_NANOSECONDS["D"],
    "w": UNIT_NANOSECONDS["W"],
}
del _DURATION_ALIASES["m"]  # minutes in NumPy and Polars, but often meant as months
_MONTH_COUNTS = {"M": 1, "mo": 1, "Q": 3, "q": 3, "Y": 12, "y": 12, "A": 12}
_WEEKDAYS = "MON TUE WED THU FRI SAT SUN".split()
_MONTHS = "JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC".split()


def parse_freq(freq: Any) -> Frequency | None:
    """Validate `freq`. The result still needs `resolve_frequency` to align it with the times."""
    if freq is None or isinstance(freq, Frequency):
        return freq
    value = getattr(freq, "freqstr", freq)  # a pandas offset
    frequency: Frequency | None = None
    if isinstance(value, str):
        frequency = _parse_alias(value)
    elif isinstance(value, np.timedelta64) and np.datetime_data(value.dtype)[0] in ("Y", "M"):
        frequency = _parse_alias(f"{value.astype('m8[M]').astype(np.int64)}M")
    elif isinstance(value, datetime.timedelta | np.timedelta64):
        frequency = _make_duration_frequency(count_nanoseconds(value))
    elif isinstance(value, Real) and not isinstance(value, bool) and 0 < cast(float, value) < 2**63:
        step = float(value)
        if step.is_integer():
            frequency = FixedFrequency(int(step))
        else:
            frequency = ApproximateFrequency(step, origin=0)
    if frequency is None or getattr(frequency, "count", 1) > _MAX_CALENDAR_UNIT_COUNT:
        raise InputError(
            "freq must be a positive number or timedelta, an alias such as '15min', 'h', 'D', 'B', "
            f"'W', 'M', 'Q' or 'Y', 'observed' or 'rows', not {freq!r}."
        )
    return frequency


def count_nanoseconds(duration: datetime.timedelta | np.timedelta64) -> int:
    """Return `duration` in nanoseconds, or 0 if it is NaT or its unit has no fixed length."""
    if isinstance(duration, datetime.timedelta):
        # The base class's division gives a Python integer even for a pandas Timedelta.
        microseconds = datetime.timedelta.__floordiv__(duration, datetime.timedelta(microseconds=1))
        return 1000 * int(microseconds) + int(getattr(duration, "nanoseconds", 0))
    unit, multiple = np.datetime_data(duration.dtype)
    ticks = 0 if np.isnat(duration) else int(duration.astype(np.int64))
    return ticks * multiple * UNIT_NANOSECONDS.get(unit, 0)


def _make_duration_frequency(nanoseconds: int, last_weekday: int = 6) -> Frequency | None:
    """Return None unless `nanoseconds` is positive. Weeks end on `last_weekday` (0 is Monday)."""
    if nanoseconds <= 0:
        return None
    day_count, remainder = divmod(nanoseconds, UNIT_NANOSECONDS["D"])
    if remainder:
        return FixedFrequency(nanoseconds, is_duration=True)
    day_shift = MONDAY_SHIFT + 6 - last_weekday if day_count % 7 == 0 else 0
    return CalendarFrequency("day", day_count, day_shift=day_shift)


def _parse_alias(alias: str) -> Frequency | None:
    """Parse a pandas-style alias such as "15min" or "Q-NOV". Return None if it is invalid."""
    if alias in ("rows", "observed"):
        return RowFrequency(allows_ties=True) if alias == "rows" else ObservedFrequency()
    match = re.fullmatch(r"([1-9]\d{0,17})? ?([A-Za-z]+)(?:-([A-Z]{3}))?", alias)
    if match is None:
        return None
    count = int(match[1] or 1)
    unit = match[2]
    anchor = match[3]
    if unit == "W" and anchor in _WEEKDAYS:
        return _make_duration_frequency(count * UNIT_NANOSECONDS["W"], _WEEKDAYS.index(anchor))
    if unit in _DURATION_ALIASES and not anchor:
        return _make_duration_frequency(count * _DURATION_ALIASES[unit])
    if unit == "B" and not anchor:
        return CalendarFrequency("business day", count)
    match = re.fullmatch(rf"B?({'|'.join(_MONTH_COUNTS)})([ES]?)", unit)
    if match is None or (anchor and anchor not in _MONTHS):
        return None
    # An anchor is the last month of the year, or the first for an alias such as "QS".
    first_month = _MONTHS.index(anchor) if anchor else 0
    if anchor and match[2] != "S":
        first_month += 1
    return CalendarFrequency("month", count * _MONTH_COUNTS[match[1]], month_shift=-first_month)


def resolve_frequency(
    requested: Frequency | None, sample: StepSample, name: str, dtype_alias: str | None = None
) -> Frequency:
    """Align the `requested` frequency with the sampled times of the column `name`, or infer one.

    `dtype_alias` is the frequency of a pandas Period dtype. It applies if no step is regular.
    """
    if requested is None:
        inferred = infer_frequency(sample, name)
        fallback = None
        if dtype_alias and inferred == RowFrequency():
            fallback = _parse_alias(dtype_alias)
        return fallback or inferred
    if isinstance(requested, RowFrequency | ObservedFrequency):
        return requested
    has_dates = sample.times.dtype.kind == "M"
    if has_dates != getattr(requested, "is_duration", True):
        remedy = "an alias such as 'D', or a timedelta" if has_dates else "a number"
        raise InputError(
            f"{name!r} contains {'dates' if has_dates else 'numbers'}, so a period cannot be "
            f"{requested.label}. Pass freq= as {remedy}, or convert {name!r}."
        )
    if isinstance(requested, CalendarFrequency):
        return requested
    assert isinstance(requested, FixedFrequency | ApproximateFrequency)
    if has_dates:
        return make_fixed_frequency(int(requested.step), sample)
    if sample.times.dtype.kind == "i" and isinstance(requested, FixedFrequency):
        return requested
    origin = sample.times.min() if sample.times.size else 0
    return ApproximateFrequency(float(requested.step), float(origin))
