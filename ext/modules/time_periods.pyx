"""Converts times to periods, and lags values by period, in linear passes over the rows.

A position indexes the rows in series and time order. `order` holds the row at each position, or is
None for the identity. `offsets` holds the first position of each series, then the end of the last.
"""

import numpy as np

from libc.math cimport NAN, fabs, floor
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t, uint64_t

from packing.column_descriptor cimport get_row_index


cdef enum:
    # Longer steps between period indices are clipped to this. It also separates two series.
    STEP_LIMIT = 1 << 30
    # A series of at least this many periods must have two that are adjacent.
    MIN_SPARSE_LENGTH = 8
    CHECKSUM_LANES = 8
    MAX_BUCKET_COUNT = 1 << 17  # enough for 170 years of days

MAX_STEP = STEP_LIMIT


ctypedef fused time_value:
    int64_t
    double


cdef inline const int64_t* get_pointer(const int64_t[::1] values) noexcept:
    if values is None or values.shape[0] == 0:
        return NULL
    return &values[0]


def measure_steps(const int64_t[::1] values, const int64_t[::1] order, const int64_t[::1] offsets):
    """Return the minimum and maximum step within a series, or None if a step is negative.

    Both are 0 if no series has two rows.
    """
    cdef const int64_t* rows = get_pointer(order)
    cdef Py_ssize_t series, position
    cdef uint64_t min_step = <uint64_t>INT64_MAX
    cdef uint64_t max_step = 0
    cdef uint64_t step
    cdef int64_t previous, value
    cdef bint is_sorted = True
    with nogil:
        for series in range(offsets.shape[0] - 1):
            previous = INT64_MIN
            for position in range(offsets[series], offsets[series + 1]):
                value = values[get_row_index(rows, position)]
                if value < previous:
                    is_sorted = False
                    break
                if position > offsets[series]:
                    step = <uint64_t>value - <uint64_t>previous
                    min_step = min(min_step, step)
                    max_step = max(max_step, step)
                previous = value
            if not is_sorted:
                break
    return (min(min_step, max_step), max_step) if is_sorted else None


def bucket_times(const int64_t[::1] times, int64_t low, int64_t high):
    """Find the distinct times in [low, high], if they are far enough apart for a direct table.

    Time t has the bucket (t - low) >> shift. Returns `shift`, and a row with each bucket's time or
    -1; or None if two distinct times share a bucket.
    """
    cdef uint64_t span = <uint64_t>high - <uint64_t>low
    cdef uint64_t bucket
    cdef uint64_t max_bucket = min(<Py_ssize_t>MAX_BUCKET_COUNT, times.shape[0])
    cdef int shift = 0
    cdef Py_ssize_t row
    cdef bint has_collision = False
    while span >> shift > max_bucket:
        shift += 1
    cdef int64_t[::1] rows = np.full((span >> shift) + 1, -1, np.int64)
    cdef int64_t[::1] bucket_values = np.full(rows.shape[0], INT64_MIN, np.int64)
    with nogil:
        for row in range(times.shape[0]):
            bucket = (<uint64_t>times[row] - <uint64_t>low) >> shift
            if bucket >= <uint64_t>rows.shape[0] or bucket_values[bucket] != times[row]:
                has_collision = bucket >= <uint64_t>rows.shape[0] or rows[bucket] >= 0
                if has_collision:
                    break
                rows[bucket] = row
                bucket_values[bucket] = times[row]
    return None if has_collision else (shift, np.asarray(rows))


def look_up_buckets(
    const int64_t[::1] times, const int64_t[::1] order, Py_ssize_t count, int64_t low, int shift,
    const int64_t[::1] table,
):
    """Return the `table` entry for the bucket of each of `count` positions. See `bucket_times`."""
    cdef const int64_t* rows = get_pointer(order)
    cdef int64_t[::1] entries = np.empty(count, np.int64)
    cdef Py_ssize_t position
    cdef uint64_t time
    with nogil:
        for position in range(count):
            time = times[get_row_index(rows, position)]
            entries[position] = table[(time - <uint64_t>low) >> shift]
    return np.asarray(entries)


def round_steps(
    const time_value[::1] times, const int64_t[::1] offsets, double scale, double origin,
    double tolerance,
):
    """Return the period of each position's time, where `times * scale - origin` counts periods.

    A step within `tolerance` of an integer is rounded to it before it is added to the others.
    """
    cdef int64_t[::1] periods = np.empty(times.shape[0], np.int64)
    cdef Py_ssize_t series, position
    cdef double step, rounded, fraction
    cdef int64_t period, integer_part
    with nogil:
        for series in range(offsets.shape[0] - 1):
            period = 0
            fraction = 0
            for position in range(offsets[series], offsets[series + 1]):
                if position == offsets[series]:
                    step = times[position] * scale - origin
                elif time_value is double:
                    step = (times[position] - times[position - 1]) * scale
                else:
                    step = (<uint64_t>times[position] - <uint64_t>times[position - 1]) * scale
                if fabs(step - 1) <= tolerance:
                    period += 1
                else:
                    step = min(step, <double>STEP_LIMIT) if step > -STEP_LIMIT else -STEP_LIMIT
                    rounded = floor(step + 0.5)
                    fraction += rounded if fabs(step - rounded) <= tolerance else step
                    integer_part = <int64_t>floor(fraction + tolerance)
                    period += integer_part
                    fraction -= integer_part
                periods[position] = period
    return np.asarray(periods)


def compute_period_indices(
    const int64_t[::1] periods, const int64_t[::1] offsets, int64_t[::1] period_indices
):
    """Write increasing indices whose differences count periods, with series MAX_STEP apart.

    `periods` is indexed by position, and may be the same array as `period_indices`. Returns the
    number of steps of one period, the number of longer steps, the first position that repeats a
    period, and the first series of MIN_SPARSE_LENGTH or more periods with none adjacent. The last
    two are -1 if absent.
    """
    cdef Py_ssize_t series, position, series_adjacent_count, series_gap_count
    cdef Py_ssize_t adjacent_count = 0
    cdef Py_ssize_t gap_count = 0
    cdef Py_ssize_t first_repeat = -1
    cdef Py_ssize_t first_sparse_series = -1
    cdef uint64_t step
    cdef int64_t previous
    cdef int64_t period_index = 0
    with nogil:
        for series in range(offsets.shape[0] - 1):
            series_adjacent_count = series_gap_count = 0
            previous = periods[offsets[series]]
            period_index += STEP_LIMIT
            period_indices[offsets[series]] = period_index
            for position in range(offsets[series] + 1, offsets[series + 1]):
                step = <uint64_t>periods[position] - <uint64_t>previous
                # A clock change can move a local time back into the period of the row before.
                step = step if periods[position] > previous else 0
                previous = periods[position]
                period_index += min(step, <uint64_t>STEP_LIMIT)
                period_indices[position] = period_index
                series_adjacent_count += step == 1
                series_gap_count += step > 1
                if step == 0 and first_repeat < 0:
                    first_repeat = position
            if series_adjacent_count == 0 and series_gap_count >= MIN_SPARSE_LENGTH - 1:
                if first_sparse_series < 0:
                    first_sparse_series = series
            adjacent_count += series_adjacent_count
            gap_count += series_gap_count
    return adjacent_count, gap_count, first_repeat, first_sparse_series


def shift_values(
    const double[:] values, const int64_t[::1] period_indices, const int64_t[::1] order,
    int64_t lag,
):
    """Return for each row the value `lag` periods earlier, or NaN if there is none."""
    cdef const int64_t* rows = get_pointer(order)
    cdef Py_ssize_t count = period_indices.shape[0]
    cdef Py_ssize_t source = 0
    cdef Py_ssize_t position
    cdef int64_t target
    result = np.empty(count) if count == values.shape[0] else np.full(values.shape[0], NAN)
    cdef double[::1] shifted = result
    with nogil:
        for position in range(count):
            target = period_indices[position] - lag
            while source < count - 1 and period_indices[source] < target:
                source += 1
            shifted[get_row_index(rows, position)] = (
                values[get_row_index(rows, source)] if period_indices[source] == target else NAN
            )
    return result


def compute_checksum(const uint64_t[::1] words):
    """Return a Fletcher checksum of `words`: their sums, and the sums of their partial sums.

    Word i is added to lane i % CHECKSUM_LANES, which lets the compiler vectorize the loop.
    """
    cdef uint64_t totals[CHECKSUM_LANES]
    cdef uint64_t weighted_totals[CHECKSUM_LANES]
    cdef uint64_t word
    cdef Py_ssize_t block, lane
    cdef Py_ssize_t block_count = words.shape[0] // CHECKSUM_LANES
    for lane in range(CHECKSUM_LANES):
        totals[lane] = weighted_totals[lane] = 0
    with nogil:
        for block in range(block_count):
            for lane in range(CHECKSUM_LANES):
                word = words[block * CHECKSUM_LANES + lane]
                totals[lane] += word ^ (word >> 32)  # floats that hold integers end in zero bits
                weighted_totals[lane] += totals[lane]
    tail = np.asarray(words)[block_count * CHECKSUM_LANES:].tolist()
    return list(totals) + list(weighted_totals) + tail
