"""Ordered parallel reduction over rows.

Threads reduce contiguous row ranges, and the results are merged in row order. The ranges depend
only on the problem size, so results are independent of the thread count. Costs are estimates in
nanoseconds on one core.
"""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

from betahat.engine.runtime.threads import run_tasks

# Range lengths are multiples of this row count, so every pass packs the same row blocks.
_RANGE_ALIGNMENT = 256
MIN_PARALLEL_COST = 250e3
_TASK_OVERHEAD_COST = 60e3
_MAX_TASK_COST = 500e6  # bounds, approximately, the delay before a cancellation takes effect


class RowStats(NamedTuple):
    """Statistics that ext/packing/row_block.pxd collects while it packs a range of rows.

    Attributes:
        valid_row_count: The number of rows that enter the fit.
        first_missing_row: The index of the first row with a missing value, or -1.
        first_invalid_row: The index of the first row with an infinite packed value or a negative
            weight, or -1.
        log_weight_sum: The sum of the logarithms of the valid rows' scaled weights.
        checksum: The sum, modulo 2**64, of a hash of each row block's values and position. It
            detects data that were modified between passes.
    """

    valid_row_count: int
    first_missing_row: int
    first_invalid_row: int
    log_weight_sum: float
    checksum: int

    def merge(self, later: RowStats) -> RowStats:
        """Return the statistics of this range followed by the range `later`."""
        return RowStats(
            valid_row_count=self.valid_row_count + later.valid_row_count,
            first_missing_row=(
                self.first_missing_row if self.first_missing_row >= 0 else later.first_missing_row
            ),
            first_invalid_row=(
                self.first_invalid_row if self.first_invalid_row >= 0 else later.first_invalid_row
            ),
            log_weight_sum=self.log_weight_sum + later.log_weight_sum,
            checksum=(self.checksum + later.checksum) % 2**64,
        )


class Reducer[T](NamedTuple):
    """The definition of one pass over the rows.

    Attributes:
        read_range: Given `start` and `stop`, returns the result for those rows, and the fields of
            their RowStats.
        merge: `merge(earlier, later)` combines the results of adjacent ranges.
        row_cost: The cost of each row.
        range_cost: The fixed cost of each range.
    """

    read_range: Callable[[int, int], tuple[T, tuple[int, int, int, float, int]]]
    merge: Callable[[T, T], T]
    row_cost: float
    range_cost: float = 0


def choose_task_count(total_cost: float, fixed_task_cost: float = 0) -> int:
    """Return the number of tasks, a power of two, into which to divide `total_cost`.

    Load imbalance falls with the task count, while overhead (scheduling, plus `fixed_task_cost`)
    grows with it. Their sum is smallest near the square root of the ratio of the costs.
    """
    if total_cost < MIN_PARALLEL_COST:
        return 1
    balanced_count = math.sqrt(total_cost / (_TASK_OVERHEAD_COST + 2 * fixed_task_cost))
    task_count = max(balanced_count, total_cost / _MAX_TASK_COST, 1)
    return 1 << round(math.log2(task_count))


def reduce_rows[T](reducer: Reducer[T], stop: int, start: int = 0) -> tuple[T, RowStats]:
    """Return the result of `reducer` for the rows [start, stop), and their statistics.

    The reducer may also read rows before `start`, for lagged products.
    """
    row_count = stop - start
    task_count = choose_task_count(row_count * reducer.row_cost, reducer.range_cost)
    if task_count == 1:
        result, stats_fields = reducer.read_range(start, stop)
        return result, RowStats(*stats_fields)

    range_length = math.ceil(row_count / (task_count * _RANGE_ALIGNMENT)) * _RANGE_ALIGNMENT
    lock = threading.Lock()
    # Results by task index. Entry 0 is the merged result of the tasks before `next_merge_index`.
    results: dict[int, tuple[T, RowStats]] = {}
    next_merge_index = 1

    def reduce_range(task_index: int, check_cancellation: object) -> None:
        nonlocal next_merge_index
        range_start = start + task_index * range_length
        result, stats_fields = reducer.read_range(
            range_start, min(range_start + range_length, stop)
        )
        with lock:
            results[task_index] = result, RowStats(*stats_fields)
            while 0 in results and next_merge_index in results:
                merged_result, merged_stats = results[0]
                next_result, next_stats = results.pop(next_merge_index)
                merged_result = reducer.merge(merged_result, next_result)
                results[0] = merged_result, merged_stats.merge(next_stats)
                next_merge_index += 1

    run_tasks(reduce_range, math.ceil(row_count / range_length))
    return results[0]
