# The state of one thread's part of a batch, common to groups, responses and windows.

from libc.stdint cimport int64_t

from batch.fit_records cimport OutputWriter, ResponseView
from batch.lane_state cimport LaneSolver
from core.cancellation cimport check_cancellation


cdef struct BatchTask:
    ResponseView view
    const int64_t* order  # the row at each position, or NULL for the identity
    const int64_t* offsets  # the first position of each group or series, then the end of the last
    Py_ssize_t group_count
    Py_ssize_t min_nobs
    LaneSolver solver
    OutputWriter output
    const double* absorbed_norms  # see `SolverState`; or NULL
    Py_ssize_t absorbed_norms_stride  # in doubles, between groups; 0 if they share their norms


cdef inline int check_task_cancellation(BatchTask* task, Py_ssize_t row_count) except -1 nogil:
    """Count the work of `row_count` rows, and raise if the task has been cancelled."""
    return check_cancellation(
        &task.solver.cancellation, row_count * (task.solver.column_count + 4) ** 2
    )


cdef inline Py_ssize_t find_group(
    const int64_t* offsets, Py_ssize_t group_count, Py_ssize_t position
) noexcept nogil:
    """Return the index of the group that contains `position`."""
    cdef Py_ssize_t low = 0
    cdef Py_ssize_t high = group_count - 1
    cdef Py_ssize_t middle
    while low < high:
        middle = (low + high) // 2
        if position < offsets[middle + 1]:
            high = middle
        else:
            low = middle + 1
    return low
