"""The thread count, the thread pool that runs the kernels, and the limit on BLAS threads."""

import math
import numbers
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

lazy from threadpoolctl import ThreadpoolController

from betahat.errors import InputError

MAX_THREADS = 1024
# BLAS does not parallelize operations on matrices whose dimensions are all at most this.
_MAX_SERIAL_BLAS_DIMENSION = 32


def _validate_thread_count(value: object, description: str) -> int:
    """Return `value` as an int. `description` names it in the error message."""
    if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= MAX_THREADS:
        raise InputError(
            f"{description} must be an integer from 1 to {MAX_THREADS}, not {value!r}."
        )
    return int(value)


def _read_default_thread_count() -> int:
    """Return BETAHAT_NUM_THREADS if it is set, or else the CPU count capped at OMP_NUM_THREADS."""
    if setting := os.environ.get("BETAHAT_NUM_THREADS"):
        value = int(setting) if setting.isdecimal() else setting
        return _validate_thread_count(value, "BETAHAT_NUM_THREADS")
    cpu_count = os.process_cpu_count() or 1
    # joblib limits its workers through OMP_NUM_THREADS, which lists one count per nesting depth.
    openmp_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if openmp_limit.isdecimal() and int(openmp_limit) > 0:
        return min(cpu_count, int(openmp_limit))
    return cpu_count


_global_thread_count = _read_default_thread_count()
_context_thread_count: ContextVar[int | None] = ContextVar("betahat_threads", default=None)


def get_thread_count() -> int:
    """Return the thread count of the enclosing `threads` block, or else the global one."""
    return _context_thread_count.get() or _global_thread_count


def set_threads(n: int) -> None:
    """Set the number of threads for all later calls in this process.

    Results are bit-identical for every thread count. A `threads` block takes precedence.

    Args:
        n: The number of threads, from 1 to 1024, including the calling thread.

    Raises:
        InputError: `n` is not an integer in that range.
    """
    global _global_thread_count
    _global_thread_count = _validate_thread_count(n, "The thread count n")


@contextmanager
def threads(n: int) -> Iterator[None]:
    """Set the number of threads for the calls that the current thread makes in a `with` block.

    Args:
        n: The number of threads, from 1 to 1024, including the calling thread.

    Raises:
        InputError: `n` is not an integer in that range.
    """
    token = _context_thread_count.set(_validate_thread_count(n, "The thread count n"))
    try:
        yield
    finally:
        _context_thread_count.reset(token)


class _ProcessState:
    """The state that all the threads of a process share.

    Attributes:
        pool: The worker threads, which are started on demand.
        blas_condition: Guards the attributes below, and signals changes to them.
        blas_holder_count: The number of threads that are inside `_acquire_blas_limit`.
        is_blas_limit_closing: Whether the thread that set the limit is waiting to remove it.
        blas_limit: Restores the BLAS thread count when it is closed.
    """

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="betahat")
        self.blas_condition = threading.Condition()
        self.blas_holder_count = 0
        self.is_blas_limit_closing = False
        self.blas_limit = ExitStack()


_process_state = _ProcessState()


def _reset_state_after_fork() -> None:
    """Replace the pool and remove the BLAS limit: a child inherits none of the other threads."""
    global _process_state
    inherited_state = _process_state
    _process_state = _ProcessState()
    inherited_state.blas_limit.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_state_after_fork)


class _TaskCancelledError(Exception):
    """Another task of the same `run_tasks` call failed or was interrupted."""


# The exceptions raised so far in the `run_tasks` call whose tasks this thread is running.
_task_errors: ContextVar[Sequence[BaseException]] = ContextVar("betahat_task_errors", default=())


def check_cancellation() -> None:
    """Raise if another task of the current `run_tasks` call has failed or was interrupted."""
    if _task_errors.get():
        raise _TaskCancelledError


def run_tasks(task: Callable[[int, Callable[[], None]], None], task_count: int) -> None:
    """Call `task(task_index, check_cancellation)` in parallel for each index below `task_count`.

    Tasks start in index order. The calling thread also runs tasks, so it receives
    KeyboardInterrupt. After any exception, no more tasks start and the exception is re-raised,
    without waiting for every running task. A long task should therefore call `check_cancellation`
    periodically.
    """
    pending_indices = iter(range(task_count))
    errors: list[BaseException] = []

    def run_pending_tasks() -> None:
        token = _task_errors.set(errors)
        try:
            for task_index in pending_indices:
                check_cancellation()
                task(task_index, check_cancellation)
        except BaseException as error:
            errors.append(error)
        finally:
            _task_errors.reset(token)

    futures = []
    try:
        with suppress(RuntimeError):  # submit raises this after the main thread has exited
            for _ in range(min(get_thread_count(), task_count) - 1):
                futures.append(_process_state.pool.submit(run_pending_tasks))
        run_pending_tasks()
        for future in futures:
            if not errors and not future.cancel():
                future.result()
    except BaseException as error:
        errors.insert(0, error)
    if errors:
        raise errors[0]


@cache
def get_blas_controller() -> Any:
    """Return the threadpoolctl controller of the loaded BLAS libraries."""
    return ThreadpoolController().select(user_api="blas")


def limit_blas_threads(max_dimension: float = math.inf) -> AbstractContextManager[None]:
    """Return a context manager that limits BLAS to one thread. It is not reentrant.

    BLAS results depend on its thread count, and its threads would compete with the pool. Setting
    the limit costs about 100 µs, so it is skipped if `max_dimension`, the largest dimension of the
    matrices, is too small for BLAS to use threads.
    """
    return _acquire_blas_limit() if max_dimension > _MAX_SERIAL_BLAS_DIMENSION else nullcontext()


@contextmanager
def _acquire_blas_limit() -> Iterator[None]:
    """Hold a reference to the process-wide limit of one BLAS thread.

    threadpoolctl requires the thread that set the limit to remove it. On exit, that thread (the
    owner) therefore blocks new holders, and waits until the current ones have exited.
    """
    state = _process_state
    with state.blas_condition:
        state.blas_condition.wait_for(lambda: not state.is_blas_limit_closing)
        is_owner = state.blas_holder_count == 0
        if is_owner:
            state.blas_limit.enter_context(get_blas_controller().limit(limits=1))
        state.blas_holder_count += 1
    try:
        yield
    finally:
        with state.blas_condition:
            state.blas_holder_count -= 1
            state.blas_condition.notify_all()
            if is_owner:
                state.is_blas_limit_closing = True
                try:
                    state.blas_condition.wait_for(lambda: state.blas_holder_count == 0)
                finally:
                    state.blas_limit.close()
                    state.is_blas_limit_closing = False
                    state.blas_condition.notify_all()
