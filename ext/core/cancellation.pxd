# Cooperative cancellation of kernels that run without the GIL.
#
# A kernel counts its work with `is_cancelled`, which polls every few tens of milliseconds. If the
# poll raises, the exception is stored and the kernel returns early, with its results undefined.
# The caller raises that exception with `check_cancellation`.

from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport PyObject


cdef enum:
    POLL_INTERVAL = 1 << 26  # in multiply-adds
    MAX_UNPOLLED_COLUMNS = 64  # a solve of up to this many columns is too short to need polling


cdef struct CancellationState:
    PyObject* poll  # a callable that raises if the work should stop
    PyObject* exceptions  # a list of the exceptions that `poll` raised
    Py_ssize_t operation_count  # multiply-adds since the last poll
    bint is_requested


cdef inline int init_cancellation(
    CancellationState* cancellation, poll, list allocations
) except -1:
    cdef list exceptions = []
    allocations.append((poll, exceptions))
    cancellation[0] = CancellationState(
        poll=<PyObject*>poll,
        exceptions=<PyObject*>exceptions,
        operation_count=0,
        is_requested=False,
    )
    return 0


cdef inline void run_poll(CancellationState* cancellation) noexcept with gil:
    try:
        PyErr_CheckSignals()
        (<object>cancellation.poll)()
    except BaseException as exception:
        (<list>cancellation.exceptions).append(exception)
        cancellation.is_requested = True


cdef inline bint is_cancelled(
    CancellationState* cancellation, Py_ssize_t operation_count
) noexcept nogil:
    """Count `operation_count` multiply-adds and return whether to stop. NULL never cancels."""
    if cancellation == NULL:
        return False
    cancellation.operation_count += operation_count
    if cancellation.operation_count > POLL_INTERVAL and not cancellation.is_requested:
        cancellation.operation_count = 0
        run_poll(cancellation)
    return cancellation.is_requested


cdef inline int check_cancellation(
    CancellationState* cancellation, Py_ssize_t operation_count
) except -1 nogil:
    """Count `operation_count` multiply-adds, and raise the stored exception if there is one."""
    if is_cancelled(cancellation, operation_count):
        with gil:
            raise (<list>cancellation.exceptions).pop()
    return 0
