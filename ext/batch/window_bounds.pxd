# The positions that each window covers. A position indexes the rows in series and time order.

from libc.stdint cimport int64_t, uint64_t


cdef struct WindowSpec:
    int64_t length  # in rows, or in the unit of `times`; 0 for an expanding window
    const int64_t* times  # by row, or NULL
    # By position, nondecreasing: the start of its window, or NULL. For calendar durations, whose
    # length varies. It requires `times`, and `length` then only has to be positive.
    const int64_t* window_starts
    const int64_t* order  # the row at each position, or NULL for the identity
    const int64_t* prediction_times  # by row; NULL if no window is used to predict tied rows
    Py_ssize_t series_start
    Py_ssize_t series_stop


# The window [start, stop). It is the window of each position in [ties_start, stop): the last
# position, and those that have the same time.
cdef struct WindowBounds:
    Py_ssize_t start
    Py_ssize_t ties_start
    Py_ssize_t stop


cdef inline uint64_t get_elapsed_time(
    const WindowSpec* spec, Py_ssize_t earlier, Py_ssize_t later
) noexcept nogil:
    """Return the time between two positions. Unsigned arithmetic cannot overflow."""
    if spec.order != NULL:
        earlier = spec.order[earlier]
        later = spec.order[later]
    return <uint64_t>spec.times[later] - <uint64_t>spec.times[earlier]


cdef inline Py_ssize_t find_ties_stop(const WindowSpec* spec, Py_ssize_t position) noexcept nogil:
    """Return the first position after `position` that has a later time, or the series' end."""
    cdef Py_ssize_t stop = min(position + 1, spec.series_stop)
    if spec.times != NULL:
        while stop < spec.series_stop and get_elapsed_time(spec, position, stop) == 0:
            stop += 1
    return stop


cdef inline Py_ssize_t find_prediction_stop(
    const WindowSpec* spec, Py_ssize_t window_stop
) noexcept nogil:
    """Return the end of the positions predicted by the window that ends at `window_stop`.

    They are all the rows of the next time, or none if the window contains a row of that time.
    """
    cdef WindowSpec timed_spec = spec[0]
    if spec.prediction_times != NULL:
        timed_spec.times = spec.prediction_times
        if (
            window_stop < spec.series_stop
            and get_elapsed_time(&timed_spec, window_stop - 1, window_stop) == 0
        ):
            return window_stop
    return find_ties_stop(&timed_spec, window_stop)


cdef inline bint has_full_length(
    const WindowSpec* spec, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Return whether [start, stop) is a window that the start of its series does not shorten."""
    return stop - start == spec.length if spec.times == NULL else start > spec.series_start


cdef inline void advance_window(const WindowSpec* spec, WindowBounds* window) noexcept nogil:
    window.ties_start = window.stop
    if spec.times == NULL:
        window.stop += 1
        if spec.length and window.stop - window.start > spec.length:
            window.start += 1
    elif window.ties_start < spec.series_stop:
        window.stop = find_ties_stop(spec, window.ties_start)
        if spec.window_starts != NULL:
            window.start = spec.window_starts[window.ties_start]
            return
        while get_elapsed_time(spec, window.start, window.ties_start) >= <uint64_t>spec.length:
            window.start += 1


cdef inline WindowBounds find_window(const WindowSpec* spec, Py_ssize_t ties_start) noexcept nogil:
    """Return the window of `ties_start`, which is the first position with its time."""
    cdef Py_ssize_t low = spec.series_start
    cdef Py_ssize_t high = ties_start
    cdef Py_ssize_t middle
    if spec.times == NULL and spec.length:
        low = max(low, ties_start + 1 - spec.length)
    elif spec.window_starts != NULL and ties_start < spec.series_stop:
        low = high = spec.window_starts[ties_start]
    while spec.times != NULL and low < high:
        middle = (low + high) // 2
        if get_elapsed_time(spec, middle, ties_start) < <uint64_t>spec.length:
            high = middle
        else:
            low = middle + 1
    return WindowBounds(low, ties_start, find_ties_stop(spec, ties_start))
