# Scans the series of a task epoch by epoch, to fit each sliding window.
#
# window_state.pxd defines the epochs, and the head, middle and tail of a window. window_lanes.pxd
# fits them in double precision, and window_retries.pxd in double-double.

from batch.fit_records cimport select_response
from batch.lane_solver cimport flush_fits
from batch.lane_state cimport PendingFit
from batch.task cimport check_task_cancellation, find_group
from batch.window_bounds cimport advance_window, find_window
from batch.window_lanes cimport add_epoch, run_epochs
from batch.window_output cimport prepare_window_fit
from batch.window_retries cimport needs_retry, retry_epoch
from batch.window_state cimport WindowScanState, begin_epoch, prefetch_output
from batch.window_steps cimport EpochLanes
from core.double_double cimport DoubleDouble, number
from core.simd cimport vec
from moments.packed_triangle cimport RowCounts
from packing.row_cache cimport ensure_rows_cached, get_cached_value


cdef inline void skip_short_windows(WindowScanState* scan) noexcept nogil:
    """Write missing fits while the window grows to `min_nobs` rows. They need no moments."""
    cdef Py_ssize_t start = scan.window.start
    cdef Py_ssize_t position = start
    cdef RowCounts counts = RowCounts(0, 0, 0)
    cdef PendingFit unused_fit
    while (
        scan.window.ties_start < scan.stop
        and scan.window.start == start
        and scan.window.stop - start < scan.task.min_nobs
    ):
        while position < scan.window.stop:
            ensure_rows_cached(&scan.recent_rows, position, position + 1, scan.stop)
            counts.row_count += get_cached_value(&scan.recent_rows, position, 0) > 0
            position += 1
        prefetch_output(scan, scan.task.view.response, position)
        prepare_window_fit(
            scan, &scan.spec, scan.window, scan.task.view.response, counts, 1, &unused_fit
        )
        advance_window(&scan.spec, &scan.window)


cdef inline int fit_series(EpochLanes* lanes) except -1 nogil:
    """Add the epochs from `scan.window` to `scan.stop` to the lanes."""
    cdef WindowScanState* scan = lanes.scan
    skip_short_windows(scan)
    while scan.window.ties_start < scan.stop:
        begin_epoch(scan, <vec*>NULL)
        add_epoch(lanes)
    return 0


cdef inline int retry_series(WindowScanState* scan) except -1 nogil:
    """Refit the failed windows from `scan.window` to `scan.stop`."""
    cdef Py_ssize_t epoch_start
    while scan.window.ties_start < scan.stop:
        if not needs_retry(scan):
            advance_window(&scan.spec, &scan.window)
            continue
        epoch_start = scan.window.ties_start
        begin_epoch(scan, <DoubleDouble*>NULL)
        retry_epoch(scan)
        check_task_cancellation(
            scan.task, (scan.window.ties_start - epoch_start) * scan.layout.column_count
        )
    return 0


cdef inline int scan_response(EpochLanes* lanes, const number* type_tag) except -1 nogil:
    """Scan the task's positions for the selected response. Epochs and fits can remain pending."""
    cdef WindowScanState* scan = lanes.scan
    cdef Py_ssize_t start = scan.range.start
    cdef Py_ssize_t series = find_group(scan.task.offsets, scan.task.group_count, start)
    scan.recent_rows.stop = scan.old_rows.stop = 0  # invalidate the caches
    while start < scan.range.stop:
        scan.spec.series_start = scan.task.offsets[series]
        scan.spec.series_stop = scan.task.offsets[series + 1]
        scan.stop = min(scan.range.stop, scan.spec.series_stop)
        scan.window = find_window(&scan.spec, start)
        scan.queue_stop = -1
        if number is DoubleDouble:
            retry_series(scan)
        else:
            fit_series(lanes)
        start = scan.stop
        series += 1
    return 0


cdef inline int scan_windows(
    EpochLanes* lanes, Py_ssize_t response_stop, const number* type_tag
) except -1 nogil:
    """Fit the task's windows. In double-double, fit only those that failed the error bound."""
    cdef WindowScanState* scan = lanes.scan
    cdef Py_ssize_t response
    for response in range(scan.range.response, response_stop):
        select_response(&scan.task.view, response)
        scan_response(lanes, type_tag)
    run_epochs(lanes)
    flush_fits(&scan.task.solver, type_tag)
    return 0
