"""Partition a batch into tasks, and run them on the thread pool."""

import math
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import numpy as np

from betahat.data.columns import Floats
from betahat.engine.batch.problem import BatchDiagnostics, BatchOutput, BatchProblem
from betahat.engine.runtime.kernels import batch_kernels, row_kernels
from betahat.engine.runtime.reduction import choose_task_count
from betahat.engine.runtime.threads import limit_blas_threads, run_tasks
from betahat.errors import InputError

_MIN_WINDOWS_PER_TASK = 2048

# Takes the function that polls for cancellation, and returns the fields of BatchDiagnostics.
type _Task = Callable[[Callable[[], None]], tuple[int, ...]]


def allocate_output(response_count: int, slot_count: int, field_count: int, remedy: str) -> Floats:
    """Return `BatchOutput.values`. Raise InputError with `remedy` if it exceeds the memory."""
    byte_count = 8 * response_count * slot_count * field_count
    if hasattr(os, "sysconf"):
        memory_size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if byte_count > memory_size:
            raise InputError(
                f"The results of {response_count * slot_count:,} fits would take "
                f"{byte_count / 1e9:,.1f} GB, and this machine has {memory_size / 1e9:,.1f} GB. "
                f"{remedy}"
            )
    return np.empty((response_count, slot_count, field_count))


def run_batch(problem: BatchProblem, output: BatchOutput) -> BatchDiagnostics:
    """Fit `problem`, and write the results to `output`."""
    tasks = _PLANNERS[problem.kind](problem, output)
    results: list[tuple[int, ...]] = []

    def run_task(task_index: int, poll: Callable[[], None]) -> None:
        results.append(tasks[task_index](poll))

    spec = problem.covariance_spec
    uses_lapack = spec is not None and (
        len(spec.cluster_codes) > 1 or row_kernels.uses_blas(problem.column_table)
    )
    with limit_blas_threads() if uses_lapack else nullcontext():
        run_tasks(run_task, len(tasks))
    # The first three fields are row indices, and the others are sums.
    fields = list(zip(*results, strict=True)) or [()] * len(BatchDiagnostics._fields)
    first_rows = [min((row for row in rows if row >= 0), default=-1) for rows in fields[:3]]
    return BatchDiagnostics(*first_rows, *(sum(values) % 2**64 for values in fields[3:]))


def _plan_groups(problem: BatchProblem, output: BatchOutput) -> list[_Task]:
    """Give each task consecutive groups of about equal total cost, in nanoseconds."""
    p = problem.regressor_count + 2
    group_count = len(problem.offsets) - 1
    row_cost = (0.5 * p + 0.022 * p * p) * (1 if problem.covariance_spec is None else 3)
    group_cost = 200 + 4 * p * p + 0.03 * p**3
    cumulative_costs = problem.offsets * row_cost + np.arange(group_count + 1) * group_cost
    total_cost = cumulative_costs[-1]
    thresholds = np.linspace(0, total_cost, choose_task_count(total_cost) + 1)[1:-1]
    bounds = sorted({0, *np.searchsorted(cumulative_costs, thresholds).tolist(), group_count})
    return [partial(batch_kernels.fit_groups, problem, output, *pair) for pair in pairwise(bounds)]


def _plan_responses(problem: BatchProblem, output: BatchOutput) -> list[_Task]:
    """Give each task consecutive responses, in whole kernel blocks if there are many."""
    count = problem.response_count
    row_cost = 0.8 + 0.05 * problem.regressor_count
    task_size = math.ceil(
        count / choose_task_count(count * problem.column_table.row_count * row_cost)
    )
    block_size = batch_kernels.RESPONSE_BLOCK_SIZE
    if count >= 8 * block_size:
        task_size = math.ceil(task_size / block_size) * block_size
    else:
        task_size = max(task_size, math.ceil(count / 4))
    return [
        partial(batch_kernels.fit_each_response, problem, output, *pair)
        for pair in pairwise([*range(0, count, task_size), count])
    ]


def _plan_windows(problem: BatchProblem, output: BatchOutput) -> list[_Task]:
    """Give each task a range of windows and of responses, the longest ranges first.

    Rounding depends on where a series is split, so the task size depends only on the model.
    """
    p = problem.regressor_count + 2
    task_size = _MIN_WINDOWS_PER_TASK
    if problem.covariance_spec is None:
        task_size = max(task_size, int(2e6 / (15 + p * p + 0.03 * p**3)))
    window_bounds = batch_kernels.partition_windows(problem, task_size)
    window_ranges = sorted(pairwise(window_bounds), key=lambda pair: pair[0] - pair[1])
    count = problem.response_count
    responses_per_task = max(1, task_size // max(1, int(problem.offsets[-1])))
    return [
        partial(batch_kernels.fit_windows, problem, output, *window_range, *response_range)
        for response_range in pairwise([*range(0, count, responses_per_task), count])
        for window_range in window_ranges
    ]


_PLANNERS = {"groups": _plan_groups, "responses": _plan_responses, "windows": _plan_windows}
