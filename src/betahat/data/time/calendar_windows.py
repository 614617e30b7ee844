"""The first position of each window whose length is a number of calendar months."""

import numpy as np
lazy import narwhals as nw

from betahat.data.columns import Array, Integers
from betahat.data.grouping import GroupIndex
from betahat.data.keys import factorize_key
from betahat.data.time.frequency import UNIT_NANOSECONDS, convert_to_days, get_tick_size
from betahat.data.time.values import TimeValues
from betahat.errors import InputError

_MAX_MONTH_COUNT = 12 * 10**9  # longer than any series, and cannot overflow in days
_MEAN_MONTH_DAYS = 365.2425 / 12
_STEP_TOLERANCE_DAYS = 5  # third Fridays are 28 or 35 days apart
# The largest distance of a monthly time after the cutoff: in the cutoff's month, and in the next.
_SAME_MONTH_TOLERANCE_DAYS = 10
_NEXT_MONTH_TOLERANCE_DAYS = 3
_BOUNDARY_DAY_COUNT = 7  # the first or last days of a month that count as its start or end
# A series is monthly with at least this number and share of monthly steps.
_MIN_MONTHLY_STEP_COUNT = 6
_MIN_MONTHLY_STEP_SHARE = 0.8


def find_calendar_window_starts(time: TimeValues, series: GroupIndex, month_count: int) -> Integers:
    """Return, by position, the first position of the window (t - `month_count` months, t].

    The starts are nondecreasing, as in Polars' `rolling`. The cutoffs alone are not: one month
    before both March 30 16:00 and March 31 09:00 is the last day of February, at those hours.

    Raises:
        InputError: The rows up to a window's end do not determine whether its series is monthly.
    """
    if series.offsets[-1] == 0:
        return np.zeros(0, np.int64)
    # Time zone and calendar conversions are slow, and a panel has few distinct times.
    time_ranks, distinct_rows = _rank_times(time, series)
    local_times = time.get_local_values(distinct_rows).astype(time.values.dtype, copy=False)
    days = convert_to_days(local_times, hour_shift=0)
    cutoff_days = _subtract_months(days, min(month_count, _MAX_MONTH_COUNT))
    start_ranks = _find_start_ranks(time, distinct_rows, local_times, days - cutoff_days)
    # Offsetting the ranks of each series sorts all positions, so that one search covers them.
    series_sizes = np.diff(series.offsets)
    rank_offsets = np.repeat(np.arange(len(series_sizes)) * len(distinct_rows), series_sizes)
    start_keys = start_ranks[time_ranks] + rank_offsets
    np.maximum.accumulate(start_keys, out=start_keys)
    time_keys = time_ranks + rank_offsets
    starts = np.searchsorted(time_keys, start_keys).astype(np.int64, copy=False)
    ends = _find_extra_month_windows(
        time, series, starts=starts, time_ranks=time_ranks, days=days, cutoff_days=cutoff_days
    )
    if len(ends):
        starts[ends] = np.searchsorted(time_keys, time_keys[starts[ends]], side="right")
        np.maximum.accumulate(starts, out=starts)
    return starts


def _find_extra_month_windows(
    time: TimeValues,
    series: GroupIndex,
    *,
    starts: Integers,
    time_ranks: Integers,
    days: Array,
    cutoff_days: Array,
) -> Integers:
    """Return the end positions of the monthly windows whose first time is one month too early.

    The day of a monthly time can vary. Six months before Friday, June 28, 2024 is December 28,
    which precedes December's last business day. Only the steps up to a window's end determine
    whether its series is monthly, so later rows cannot change the result.

    Args:
        starts: By position, the first position after the cutoff.
        time_ranks: By position, the index into `days` and `cutoff_days`, which are local dates.

    Raises:
        InputError: A series is monthly, but the steps up to such a window do not show it.
    """
    series_starts = series.offsets[:-1]
    day_steps = np.diff(days.view(np.int64)[time_ranks], prepend=0)
    day_steps[series_starts] = 0
    is_monthly_step = day_steps >= _MEAN_MONTH_DAYS - _STEP_TOLERANCE_DAYS
    long_steps = day_steps[is_monthly_step]
    residuals = long_steps - np.rint(long_steps / _MEAN_MONTH_DAYS) * _MEAN_MONTH_DAYS
    is_monthly_step[is_monthly_step] = np.abs(residuals) <= _STEP_TOLERANCE_DAYS
    if not is_monthly_step.any():
        return np.zeros(0, np.int64)
    is_step = np.diff(time_ranks, prepend=0) != 0
    step_totals = is_step.cumsum()
    monthly_totals = is_monthly_step.cumsum()

    months = days.astype("M8[M]")
    is_month_start = (days - months).astype(np.int64) < _BOUNDARY_DAY_COUNT
    is_month_end = (_get_last_days(months) - days).astype(np.int64) < _BOUNDARY_DAY_COUNT
    first_ranks = time_ranks[starts]
    is_cutoff_month = months[first_ranks] == cutoff_days.astype("M8[M]")[time_ranks]
    tolerances = np.where(is_cutoff_month, _SAME_MONTH_TOLERANCE_DAYS, _NEXT_MONTH_TOLERANCE_DAYS)
    distances = (days[first_ranks] - cutoff_days[time_ranks]).view(np.int64)
    ends = np.flatnonzero(distances <= tolerances)
    series_indices = np.searchsorted(series.offsets, ends, side="right") - 1
    origins = series_starts[series_indices]

    def count_steps(positions: Integers) -> tuple[Integers, Integers]:
        """Return the numbers of monthly steps and of all steps from `origins` to `positions`."""
        return (
            monthly_totals[positions] - monthly_totals[origins],
            step_totals[positions] - step_totals[origins],
        )

    monthly_counts, step_counts = count_steps(ends)
    is_monthly = _is_monthly_series(monthly_counts, step_counts)
    # Fewer steps suffice if all times are month starts, or all are month ends. The first time of a
    # series is exempt, because it can be a listing date.
    is_candidate = is_cutoff_month[ends] & (2 * monthly_counts >= step_counts)
    for is_boundary in (is_month_start, is_month_end):
        mismatch_totals = (is_step & ~is_boundary[time_ranks]).cumsum()
        has_no_mismatch = mismatch_totals[ends] == mismatch_totals[origins]
        is_monthly |= is_candidate & has_no_mismatch & is_boundary[first_ranks[ends]]
    series_ends = series.offsets[series_indices + 1] - 1
    is_ambiguous = ~is_monthly & _is_monthly_series(*count_steps(series_ends))
    if is_ambiguous.any():
        end = ends[is_ambiguous.argmax()]
        first_row, last_row = series.rows[[starts[end], end]]
        raise InputError(
            f"{time.key.name!r} is monthly or coarser, but its day of the month varies, so it is "
            f"ambiguous whether the window that ends at {time.format_value(last_row)} includes "
            f"{time.format_value(first_row)}. Pass window as a number of rows, or convert the "
            "times to month starts, e.g. with .dt.to_period('M') or .dt.truncate('1mo')."
        )
    return ends[is_monthly]


def _is_monthly_series(monthly_counts: Integers, step_counts: Integers) -> Array:
    """Return whether enough of the `step_counts` steps are an integer number of months."""
    min_counts = np.maximum(_MIN_MONTHLY_STEP_COUNT, _MIN_MONTHLY_STEP_SHARE * step_counts)
    return np.asarray(monthly_counts >= min_counts)


def _rank_times(time: TimeValues, series: GroupIndex) -> tuple[Integers, Integers]:
    """Return the dense rank of the time at each position, and a row index for each rank."""
    rows = series.rows
    if len(series.offsets) == 2:  # one series is already sorted
        times = time.key.sort_keys[rows]
        is_new_time = np.append(True, times[1:] != times[:-1])
        return is_new_time.cumsum() - 1, rows[is_new_time]
    levels = factorize_key(time.key.sort_keys)
    return levels.ranks[levels.codes[rows]].astype(np.int64), levels.first_row_indices


def _find_start_ranks(
    time: TimeValues, distinct_rows: Integers, local_times: Array, window_lengths: Array
) -> Integers:
    """Return, for each distinct time, the rank of the first time after its cutoff.

    The cutoff has the same local time of day, `window_lengths` days earlier. If a daylight saving
    transition repeats that local time, the cutoff keeps the UTC offset of the window's end. If a
    transition skips it, the cutoff has the other offset. Both rules are those of Polars.
    """
    times = time.values[distinct_rows]
    ticks = times.view(np.int64)
    ticks_per_day = UNIT_NANOSECONDS["D"] // get_tick_size(times)
    # Any cutoff before the first time is equivalent, and a much earlier one could overflow.
    utc_days = ticks // ticks_per_day
    day_counts = np.minimum(window_lengths.view(np.int64), utc_days - utc_days[0] + 3)
    # The product can wrap around for nanoseconds, but the difference is in range.
    cutoffs = ticks - day_counts * ticks_per_day
    if time.localize is not None:
        utc_offsets = (local_times - times).view(np.int64)
        cutoffs += utc_offsets - _find_cutoff_offsets(time, distinct_rows, utc_offsets, cutoffs)
    return np.asarray(np.searchsorted(ticks, cutoffs, side="right"))


def _subtract_months(days: Array, month_count: int) -> Array:
    """Return the sorted `days` minus `month_count` months, clamped to the end of the month.

    The last day of a month maps to the last day of the earlier month.
    """
    # Convert each run of equal days once, because NumPy's month conversions are slow.
    run_starts = np.flatnonzero(np.append(True, days[1:] != days[:-1]))
    run_days = days[run_starts]
    months = run_days.astype("M8[M]")
    target_months = months - np.timedelta64(month_count, "M")
    last_days = _get_last_days(target_months)
    target_days = np.minimum(target_months + (run_days - months), last_days)
    target_days = np.where(run_days == _get_last_days(months), last_days, target_days)
    return np.repeat(target_days, np.diff(run_starts, append=len(days)))


def _get_last_days(months: Array) -> Array:
    next_months = months + np.timedelta64(1, "M")
    return np.asarray(next_months.astype("M8[D]") - np.timedelta64(1, "D"))


def _find_cutoff_offsets(
    time: TimeValues, distinct_rows: Integers, utc_offsets: Integers, cutoffs: Integers
) -> Integers:
    """Return the UTC offset in effect at the cutoff of each of `distinct_rows`, in ticks.

    It is that of the nearest time, unless the times on either side have different `utc_offsets`.
    The zone of the dtype then decides, if there is one: ISO 8601 text has only offsets.
    """
    ticks = time.values[distinct_rows].view(np.int64)
    next_ranks = np.searchsorted(ticks, cutoffs)  # in range, because a cutoff precedes its time
    previous_ranks = np.maximum(next_ranks - 1, 0)
    is_next_nearer = ticks[next_ranks] - cutoffs <= cutoffs - ticks[previous_ranks]
    offsets = utc_offsets[np.where(is_next_nearer, next_ranks, previous_ranks)]
    ranks = np.flatnonzero(utc_offsets[previous_ranks] != utc_offsets[next_ranks])
    column = time.key.take_native_values(distinct_rows[ranks])
    ends = nw.from_native(column, series_only=True, pass_through=True)
    if len(ranks) and isinstance(ends, nw.Series) and isinstance(ends.dtype, nw.Datetime):
        unit, _ = np.datetime_data(time.values.dtype)
        lengths = (ticks[ranks] - cutoffs[ranks]).view(f"m8[{unit}]")
        zoned_cutoffs = ends - nw.new_series("length", lengths, backend=ends.implementation)
        local_cutoffs = zoned_cutoffs.dt.replace_time_zone(None).to_numpy()
        offsets[ranks] = local_cutoffs.astype(time.values.dtype).view(np.int64) - cutoffs[ranks]
    return offsets
