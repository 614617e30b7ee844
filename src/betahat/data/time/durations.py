"""Parse the duration of a time-based window, such as "90min", "365D" or "6M"."""

import datetime
import math
import re
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from betahat.data.time.frequency import UNIT_NANOSECONDS
from betahat.data.time.options import count_nanoseconds
from betahat.errors import InputError

type DurationLike = str | datetime.timedelta | np.timedelta64

# The spellings of pandas and Polars, by NumPy unit.
_FIXED_UNIT_ALIASES = {
    "W": "W w week weeks",
    "D": "D d day days",
    "h": "h H hr hour hours",
    "m": "min T mins minute minutes",
    "s": "s S sec second seconds",
    "ms": "ms",
    "us": "us",
    "ns": "ns",
}
_CALENDAR_UNIT_ALIASES = {
    1: "M ME mo month months",
    3: "Q QE q quarter quarters",
    12: "Y YE y A year years",
}
_NANOSECONDS_BY_ALIAS = {
    alias: UNIT_NANOSECONDS[unit]
    for unit, aliases in _FIXED_UNIT_ALIASES.items()
    for alias in aliases.split()
}
_MONTHS_BY_ALIAS = {
    alias: month_count
    for month_count, aliases in _CALENDAR_UNIT_ALIASES.items()
    for alias in aliases.split()
}
_COMPONENT_PATTERN = r"(\d{1,30}(?:\.\d{1,30})?) ?([A-Za-z]+) ?"


class Duration(NamedTuple):
    """A fixed or a calendar duration. One field is positive, and the other is 0."""

    nanoseconds: int = 0
    month_count: int = 0


def parse_window_duration(window: DurationLike) -> Duration:
    """Return the duration of `window`. Raise InputError unless it is valid and positive."""
    if isinstance(window, str):
        duration = _parse_text(window)
    elif isinstance(window, np.timedelta64) and np.datetime_data(window.dtype)[0] in ("Y", "M"):
        duration = Duration(month_count=int(window.astype("m8[M]").astype(np.int64)))
    else:
        duration = Duration(nanoseconds=count_nanoseconds(window))
    if max(duration) <= 0:
        raise InputError(f"window must be a positive duration, such as '30D', not {window!r}.")
    return duration


def _parse_text(window: str) -> Duration:
    """Sum the components of `window`, such as "1h30min". A unit alone has the count 1."""
    text = window.strip()
    if text.isdecimal():
        raise InputError(
            f"window={window!r} has no unit. Pass window={text} for rows, or add a unit, as in "
            f"'{text}D'."
        )
    if text.isalpha():
        text = f"1{text}"
    if not re.fullmatch(f"(?:{_COMPONENT_PATTERN})+", text):
        raise _make_invalid_text_error(window)
    nanoseconds = month_count = Fraction(0)
    for count, unit in re.findall(_COMPONENT_PATTERN, text):
        if unit in _NANOSECONDS_BY_ALIAS:
            nanoseconds += Fraction(count) * _NANOSECONDS_BY_ALIAS[unit]
        elif unit in _MONTHS_BY_ALIAS:
            month_count += Fraction(count) * _MONTHS_BY_ALIAS[unit]
        elif unit == "m":
            raise InputError(
                f"window={window!r} is ambiguous, because 'm' can mean minutes or months. Write "
                f"'{count}min' for minutes or '{count}M' for months."
            )
        elif unit == "B":
            raise InputError(
                f"window={window!r} counts business days, which are not a duration. Pass "
                f"window={count} for rows, or a duration in calendar days or weeks, such as '4W'."
            )
        else:
            raise _make_invalid_text_error(window)
    if month_count.denominator > 1 or (month_count and nanoseconds):
        raise InputError(
            f"window={window!r} is neither an integer number of months nor a fixed duration. "
            "Write it in months, such as '18M', or in days, such as '45D'."
        )
    return Duration(math.ceil(nanoseconds), int(month_count))


def _make_invalid_text_error(window: str) -> InputError:
    return InputError(
        "window must be a number of rows, a timedelta, or a positive duration such as '90min', "
        f"'12h', '30D', '2W', '6M', '1Q' or '1Y', not {window!r}."
    )
