import numpy as np
from numpy.typing import NDArray

type _Integers = NDArray[np.int64]
type _Floats = NDArray[np.float64]

MAX_STEP: int

def measure_steps(
    values: _Integers, order: _Integers | None, offsets: _Integers
) -> tuple[int, int] | None: ...
def bucket_times(times: _Integers, low: int, high: int) -> tuple[int, _Integers] | None: ...
def look_up_buckets(
    times: _Integers, order: _Integers | None, count: int, low: int, shift: int, table: _Integers
) -> _Integers: ...
def round_steps(
    times: _Integers | _Floats, offsets: _Integers, scale: float, origin: float, tolerance: float
) -> _Integers: ...
def compute_period_indices(
    periods: _Integers, offsets: _Integers, period_indices: _Integers
) -> tuple[int, int, int, int]: ...
def shift_values(
    values: _Floats, period_indices: _Integers, order: _Integers | None, lag: int
) -> _Floats: ...
def compute_checksum(words: NDArray[np.uint64]) -> list[int]: ...
