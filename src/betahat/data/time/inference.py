"""Infer a frequency from a sample of the steps between consecutive times of a series."""

from typing import NamedTuple

import numpy as np
lazy from scipy.ndimage import maximum_filter1d

from betahat._ext.key_encoding import factorize_integers
from betahat.data.columns import Array, Integers
from betahat.data.grouping import GroupIndex
from betahat.data.time.calendar_codes import check_calendar_codes
from betahat.data.time.frequency import (
    STEP_TOLERANCE,
    UNIT_NANOSECONDS,
    ApproximateFrequency,
    CalendarFrequency,
    FixedFrequency,
    Frequency,
    RowFrequency,
    convert_to_days,
    get_tick_size,
)
from betahat.data.time.values import TimeValues

SAMPLE_SIZE = 1 << 13
MONDAY_SHIFT = 3  # days from Monday to the weekday of the epoch, a Thursday
_HOUR = UNIT_NANOSECONDS["h"]
_DAY = UNIT_NANOSECONDS["D"]
_MEAN_MONTH_DAYS = 365.2425 / 12
_MONDAY_TO_FRIDAY = "1111100"  # a NumPy weekmask
_JITTER_TOLERANCE = 0.1  # the relative difference up to which two steps are considered equal
# The smallest step is the period if it divides all steps and has at least this share of them.
_MIN_ADJACENT_SHARE = 0.4
# The share of steps whose month count may be wrong, which allows for off-schedule dates.
_MAX_MISMATCH_SHARE = 0.05
_INVERSE_GOLDEN_RATIO = 0.6180339887498949


class StepSample(NamedTuple):
    """Pairs of consecutive distinct times. Row 0 has the earlier times, and row 1 the later."""

    times: Array  # shape (2, pair_count); dates are in UTC
    local_times: Array  # equal to `times` unless the column has a time zone

    @property
    def steps(self) -> Array:
        """The difference within each pair, as a float. For dates, it is in nanoseconds."""
        return np.asarray((self.times[1] - self.times[0]).astype(float) * get_tick_size(self.times))


def sample_steps(time: TimeValues, series: GroupIndex) -> StepSample:
    """Sample up to SAMPLE_SIZE steps within the series, from all parts of the table."""
    position_count = int(series.offsets[-1])
    positions = _sample_indices(position_count)
    is_series_start = series.offsets[np.searchsorted(series.offsets, positions)] == positions
    positions = positions[~is_series_start]
    position_pairs = np.array([positions - 1, positions])
    rows = position_pairs if series.order is None else series.order[position_pairs]
    is_step = np.not_equal(*time.key.sort_keys[rows])
    # If most consecutive times are tied, the table is a panel whose series key is unknown.
    rows = rows[:, is_step] if _is_majority(is_step) else _sample_pooled_steps(time.key.sort_keys)
    return StepSample(time.values[rows], time.get_local_values(rows.ravel()).reshape(rows.shape))


def _sample_indices(count: int) -> Integers:
    """Return up to SAMPLE_SIZE increasing indices below `count`.

    Unlike a constant stride, the golden-ratio sequence cannot alias with a periodic pattern.
    """
    if count <= SAMPLE_SIZE:
        return np.arange(count)
    fractions = np.arange(SAMPLE_SIZE) * _INVERSE_GOLDEN_RATIO % 1
    return np.unique((fractions * count).astype(np.int64))


def _sample_pooled_steps(times: Integers) -> Integers:
    """Return pairs of row indices, of shape (2, pair_count), at consecutive distinct `times`.

    Skips a time as off-schedule if one of the 31 times on either side has over 4 times its rows.
    """
    codes, first_rows = factorize_integers(times)
    time_order = np.argsort(times[first_rows])
    row_counts = np.bincount(codes)[time_order]
    is_common = 4 * row_counts >= maximum_filter1d(row_counts, size=63)
    rows = first_rows[time_order][is_common]
    indices = _sample_indices(max(len(rows) - 1, 0))
    return np.array([rows[indices], rows[indices + 1]])


def infer_frequency(sample: StepSample, name: str) -> Frequency:
    """Return the frequency that fits most of `sample`, or a RowFrequency if none does.

    Integer times always have a period of 1.

    Raises:
        InputError: The times in the column `name` are calendar codes, such as 202412.
    """
    if sample.times.dtype.kind != "M":
        check_calendar_codes(sample.times, name)
    if sample.times.dtype.kind == "i":
        return FixedFrequency(1)
    steps = sample.steps
    if len(steps) == 0:
        return RowFrequency()
    if sample.times.dtype.kind == "M" and _is_calendar_scale(steps):
        frequency = _infer_calendar_frequency(sample.local_times)
        if frequency is not None:
            return frequency
    return _infer_fixed_frequency(sample, steps) or RowFrequency()


def _find_median[T: np.generic](values: np.ndarray[tuple[int, ...], np.dtype[T]]) -> T:
    """Return the lower median, which is the majority value if there is one."""
    middle = (len(values) - 1) // 2
    median: T = np.partition(values, middle)[middle]
    return median


def _compute_tick_steps(time_pairs: Array) -> Integers:
    """Return the difference within each pair of datetime64 values, in the unit of their dtype."""
    return np.asarray(np.diff(time_pairs.view(np.int64), axis=0)[0])


def _is_majority(mask: Array) -> bool:
    return bool(2 * mask.sum() > mask.size)


def _find_regular_step(steps: Integers) -> int:
    """Return the majority step, else a frequent step that divides all the others, else 0."""
    median = int(_find_median(steps))
    if _is_majority(steps == median):
        return median
    step = _find_dividing_step(steps)
    return step if np.mean(steps == step) >= _MIN_ADJACENT_SHARE else 0


def _find_dividing_step(steps: Integers) -> int:
    """Return the smallest step if it divides all the others, else 0."""
    step = int(steps.min())
    return step if step > 0 and not (steps % step).any() else 0


def _is_calendar_scale(steps: Array) -> bool:
    """Return whether steps are about a day or more, and not a fixed duration such as 36 hours."""
    median = _find_median(steps)
    remainder = abs(median - _DAY * round(median / _DAY))
    tolerance = _HOUR if median > 2 * _DAY else 0  # allows for daylight saving transitions
    is_day_multiple = remainder <= tolerance
    return bool(median >= 0.8 * _DAY and (is_day_multiple or not _is_majority(steps == median)))


def _find_hour_shift(local_times: Array) -> int:
    """Return the hours to add so that times near midnight fall on one side of it: 2 or 0.

    Another time zone's midnights can fall on both sides, because of daylight saving time.
    """
    hours = (local_times - convert_to_days(local_times, 0)) / np.timedelta64(1, "h")
    is_before_midnight = hours >= 22
    is_after_midnight = hours <= 2
    is_near_midnight = _is_majority(is_before_midnight | is_after_midnight)
    return 2 if is_near_midnight and is_before_midnight.any() and is_after_midnight.any() else 0


def _find_day_shift(days: Array) -> tuple[int, bool]:
    """Return the days to add so that dates near a month boundary fall on one side of it.

    Also returns whether the differences in calendar months then agree with the steps' lengths.
    """
    day_steps = _compute_tick_steps(days)
    month_steps = np.rint(day_steps / _MEAN_MONTH_DAYS)
    is_regular = (month_steps > 0) & (np.abs(day_steps - month_steps * _MEAN_MONTH_DAYS) <= 7)
    mismatch_counts = {
        shift: int(np.sum(is_regular & (_count_month_steps(days, shift) != month_steps)))
        for shift in (0, 10)
    }
    tolerance = max(1, _MAX_MISMATCH_SHARE * len(day_steps))
    shift = 0 if mismatch_counts[0] <= max(tolerance, mismatch_counts[10]) else 10
    return shift, bool(mismatch_counts[shift] <= tolerance)


def _count_month_steps(days: Array, day_shift: int) -> Integers:
    """Return the difference in calendar months within each pair of `days`, after `day_shift`."""
    months = (days + np.timedelta64(day_shift, "D")).astype("M8[M]").view(np.int64)
    return np.asarray(months[1] - months[0])


def _infer_calendar_frequency(local_times: Array) -> CalendarFrequency | None:
    """Try trading days, days, months and weeks, in that order. Return None if none fits."""
    hour_shift = _find_hour_shift(local_times)
    days = convert_to_days(local_times, hour_shift)
    day_steps = _compute_tick_steps(days)
    is_day_multiple = np.abs(np.diff(local_times - days, axis=0)) <= np.timedelta64(3, "h")
    if day_steps.min() == 0 and not _is_majority(is_day_multiple):  # events at any time of day
        return None
    if _find_median(day_steps) < 7 and (weekmask := _find_weekmask(days, day_steps)):
        return CalendarFrequency("trading day", hour_shift=hour_shift, weekmask=weekmask)
    regular_step = _find_regular_step(day_steps)
    if regular_step == 1:
        return CalendarFrequency("day", hour_shift=hour_shift)
    dividing_step = _find_dividing_step(day_steps)
    # Rule out months for steps such as 4 weeks or 30 days: month lengths are not all multiples of
    # 7, and no three consecutive months have the same length.
    is_fixed = dividing_step > 0 and dividing_step % 7 == 0
    is_fixed |= 28 < dividing_step <= 31 and len(np.unique(days[1, day_steps == dividing_step])) > 3
    if not is_fixed and (
        monthly_frequency := _infer_monthly_frequency(days, day_steps, hour_shift)
    ):
        return monthly_frequency
    step = regular_step or dividing_step
    # The threshold excludes semimonthly dates (the 1st and 15th), half of whose steps are 14 days.
    if step and step % 7 == 0 and np.mean(day_steps % 7 == 0) >= 0.7:
        return CalendarFrequency("day", count=step, hour_shift=hour_shift, day_shift=MONDAY_SHIFT)
    return None


def _infer_monthly_frequency(
    days: Array, day_steps: Integers, hour_shift: int
) -> CalendarFrequency | None:
    """Return a frequency of one or more months, or None if the pairs of `days` have none."""
    day_shift, has_consistent_months = _find_day_shift(days)
    month_steps = _count_month_steps(days, day_shift)
    drift = np.abs(day_steps - month_steps * _MEAN_MONTH_DAYS)
    is_regular = drift <= np.where(month_steps == 1, 5, 15)
    month_count = _find_regular_step(np.where(is_regular, month_steps, 0))
    if not month_count and drift.max() < 15:  # every date has about the same day of the month
        month_count = _find_dividing_step(month_steps)
    if not (month_count and has_consistent_months):
        return None
    return CalendarFrequency("month", count=month_count, hour_shift=hour_shift, day_shift=day_shift)


def _find_weekmask(days: Array, day_steps: Integers) -> str | None:
    """Return the weekmask of daily dates that skip the same weekdays each week, or None."""
    weekdays = (days.view(np.int64) + MONDAY_SHIFT) % 7
    weekday_counts = np.bincount(weekdays.ravel(), minlength=7)
    is_trading_weekday = 10 * weekday_counts > weekday_counts.max()
    skips_weekends = not is_trading_weekday[5:].any()
    observed_weekmask = "".join(map(str, is_trading_weekday.astype(int)))
    for weekmask in dict.fromkeys([observed_weekmask, _MONDAY_TO_FRIDAY]):
        business_steps = np.busday_count(days[0], days[1], weekmask)
        if _find_regular_step(business_steps) != 1:
            continue
        # One skipped weekend is sufficient evidence. Other weekdays must be skipped twice.
        if weekmask == _MONDAY_TO_FRIDAY:
            spans_weekend = (day_steps - business_steps == 2) & (business_steps <= 2)
            if skips_weekends and spans_weekend.any():
                return weekmask
        else:
            spans_closure = (business_steps == 1) & (day_steps > 1)
            reopening_days = np.unique(days[1, spans_closure]).view(np.int64)
            if np.bincount(reopening_days % 7, minlength=7).max() >= 2:
                return weekmask
    return None


def _infer_fixed_frequency(sample: StepSample, steps: Array) -> Frequency | None:
    """Return a FixedFrequency if one fits, else an ApproximateFrequency, else None."""
    is_duration = sample.times.dtype.kind == "M"
    multiples = steps / steps.min()
    is_multiple = np.abs(multiples - np.rint(multiples)) < 1e-3
    has_dividing_step = is_multiple.all() and np.mean(multiples < 1.5) >= _MIN_ADJACENT_SHARE
    base_step = steps.min() if has_dividing_step else _find_median(steps)
    deviations = np.abs(steps / base_step - 1)
    is_near = deviations <= _JITTER_TOLERANCE
    tick_count = _find_regular_step(_compute_tick_steps(sample.times)) if is_duration else 0
    if tick_count:
        frequency = make_fixed_frequency(tick_count * get_tick_size(sample.times), sample)
        times = sample.local_times if frequency.uses_local_time else sample.times
        period_steps = np.diff(frequency.convert_values(times), axis=0)[0]
        has_dst_transition = (np.abs(steps - base_step) == _HOUR) & (base_step > 2 * _HOUR)
        # Unless the period divides a day, jitter moves the times relative to its boundaries.
        has_drift = _DAY % frequency.step and deviations[deviations <= STEP_TOLERANCE].any()
        if (period_steps[is_near | has_dst_transition] == 1).all() and not has_drift:
            return frequency
    elif not (has_dividing_step or _is_majority(is_near)):
        return None
    is_equal = deviations < 1e-6
    is_typical = is_equal if is_equal.mean() > 0.9 else deviations <= STEP_TOLERANCE
    origin = sample.times[0, is_near].min()
    if is_duration:
        origin = origin.astype(np.int64) * float(get_tick_size(sample.times))
    return ApproximateFrequency(float(steps[is_typical].mean()), float(origin), is_duration)


def make_fixed_frequency(nanoseconds: int, sample: StepSample) -> FixedFrequency:
    """Return periods of this length, in local time if `sample` is more regular in it than UTC."""

    def count_modal_phase(times: Array) -> int:
        """Return the largest number of `times` that have the same offset within their period."""
        ticks_per_period = min(max(nanoseconds // get_tick_size(times), 1), 2**63 - 1)
        phases = times.view(np.int64).ravel() % ticks_per_period
        return int(np.unique_counts(phases).counts.max(initial=0))

    uses_local_time = count_modal_phase(sample.local_times) > count_modal_phase(sample.times)
    return FixedFrequency(nanoseconds, is_duration=True, uses_local_time=uses_local_time)
