"""Time and peak memory of one call. Both interpreters use this, so it must not import betahat."""

import gc
import time
import timeit
from typing import NamedTuple

from memory import measure_peak_memory

TIME_BUDGET_SECONDS = 0.5
MAX_ROUND_COUNT = 3000
# OpenBLAS threads busy-wait after a call, and would slow the next implementation.
COOLDOWN_SECONDS = 0.2


class Measurement(NamedTuple):
    output: object
    seconds: float
    peak_bytes: float


def time_call(call, round_count):
    """Return the minimum duration of `round_count` calls, with garbage collection enabled."""
    return min(timeit.repeat(call, setup=gc.enable, repeat=round_count, number=1))


def measure_call(call, slow_round_count):
    """Return the output and peak memory of the first call, and the minimum time of a call.

    A call that takes from 0.3 to 1.5 s is repeated `slow_round_count` times.
    """
    gc.collect()
    time.sleep(COOLDOWN_SECONDS)
    start_time = time.perf_counter()
    output, peak_bytes = measure_peak_memory(call)
    seconds = time.perf_counter() - start_time
    if seconds < TIME_BUDGET_SECONDS:  # the first call may have included imports
        seconds = time_call(call, 1)
    if seconds < 0.3:
        min_round_count = 5
    elif seconds < 1.5:
        min_round_count = slow_round_count
    else:
        min_round_count = 1
    budget_round_count = min(MAX_ROUND_COUNT, int(TIME_BUDGET_SECONDS / seconds))
    seconds = min(seconds, time_call(call, max(min_round_count, budget_round_count)))
    return Measurement(output, seconds, peak_bytes)
