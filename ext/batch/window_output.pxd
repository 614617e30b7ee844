# Decides what one window writes: nothing, a missing fit, or a fit for the lane solver.

from batch.fit_records cimport PREDICTIONS, OutputRange, is_selected, write_missing_fit
from batch.lane_state cimport PendingFit
from batch.task cimport BatchTask
from batch.window_bounds cimport WindowBounds, WindowSpec, find_prediction_stop, has_full_length
from batch.window_state cimport WindowScanState, get_retry_index
from moments.packed_triangle cimport RowCounts


cdef inline bint has_enough_rows(
    const BatchTask* task, RowCounts counts, double newest_weight
) noexcept nogil:
    """Return whether a window has `min_nobs` valid rows, of which not all have decayed."""
    return counts.row_count >= task.min_nobs and (
        not task.solver.has_decay or counts.decay_sum >= 2.0 ** -300 * newest_weight
    )


cdef inline OutputRange find_output_range(
    const BatchTask* task, const WindowSpec* spec, WindowBounds window, Py_ssize_t response
) noexcept nogil:
    """Return the positions that `window` writes, from the first selected one. It can be empty."""
    cdef OutputRange target = OutputRange(response, window.ties_start, window.stop)
    if task.output.mode == PREDICTIONS:
        target = OutputRange(response, window.stop, find_prediction_stop(spec, window.stop))
    while target.start < target.stop and not is_selected(&task.output, target.start):
        target.start += 1
    return target


cdef inline bint prepare_window_fit(
    WindowScanState* scan,
    const WindowSpec* spec,
    WindowBounds window,
    Py_ssize_t response,
    RowCounts counts,
    double newest_weight,
    PendingFit* fit,
) noexcept nogil:
    """Set `fit` and return True, unless the window is not selected or has too few valid rows.

    In the last case, write a missing fit.
    """
    cdef BatchTask* task = scan.task
    cdef OutputRange target = find_output_range(task, spec, window, response)
    cdef bint is_full = has_full_length(spec, window.start, window.stop)
    if target.start == target.stop:
        return False
    scan.full_window_count += is_full
    if not has_enough_rows(task, counts, newest_weight):
        scan.insufficient_window_count += is_full
        write_missing_fit(
            &task.output,
            target,
            task.solver.column_count - 2 + task.solver.has_intercept,
            counts.row_count,
        )
        return False
    fit[0] = PendingFit(
        counts=counts,
        newest_weight=newest_weight,
        weight_scale=1,
        target=target,
        retry_index=get_retry_index(scan, response, window.ties_start),
        start=window.start,
        stop=window.stop,
    )
    return True
