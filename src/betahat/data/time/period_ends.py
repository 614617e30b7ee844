"""Select the last row of each period in each series, for `at="M"`."""

import re

import numpy as np

from betahat.data.columns import Array
from betahat.data.time.frequency import Frequency
from betahat.data.time.inference import sample_steps
from betahat.data.time.options import parse_freq, resolve_frequency
from betahat.data.time.time_index import TimeIndex
from betahat.errors import InputError

_PERIOD_START_PATTERN = r"(\d* ?B?[MQYA])S(-[A-Z]{3})?"


def parse_period_alias(at: str) -> Frequency | None:
    """Return the periods that the alias `at` denotes, or None if it is not an alias.

    Raises:
        InputError: The unit is the ambiguous "m", or denotes the start of a period, as "MS" does.
    """
    if match := re.fullmatch(r"(\d*) ?m", at):
        raise InputError(
            f"at={at!r} is ambiguous, because 'm' can mean minutes or months. Write "
            f"'{match[1]}min' for minutes or '{match[1]}M' for months."
        )
    if match := re.fullmatch(_PERIOD_START_PATTERN, at):
        raise InputError(
            f"at={at!r} denotes period starts, but at selects the last row of each period. Pass "
            f"at={match[1]!r}, or a boolean column that is true in the first rows."
        )
    try:
        frequency = parse_freq(at)
    except InputError:
        return None
    return frequency if frequency and frequency.is_regular else None


def find_period_ends(time_index: TimeIndex, frequency: Frequency, at: str) -> Array:
    """Return a mask, by row, of the last row of each period in each series of `time_index`.

    The last period of a series counts even if it is incomplete. `at` is the alias, for errors.
    """
    if not time_index.time:
        raise InputError(f"at={at!r} selects the last row of each period, so it needs time=.")
    time = time_index.values
    if not time.has_dates:
        raise InputError(
            f"at={at!r} needs dates, and {time.key.name!r} does not contain dates. Convert it, or "
            "pass at= as a boolean column."
        )
    series = time_index.sorted_groups
    mask = np.zeros(time_index.row_count, bool)
    if series.offsets[-1]:  # otherwise every row has a missing key
        frequency = resolve_frequency(frequency, sample_steps(time, series), time.key.name)
        periods = frequency.compute_periods(time, series)
        is_last = np.append(periods[1:] != periods[:-1], True)
        is_last[series.offsets[1:] - 1] = True
        positions = np.flatnonzero(is_last)
        mask[positions if series.order is None else series.order[positions]] = True
    return mask
