# Part of simd_kernels_<level>, which is built once for each SIMD level.

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from betahat._ext.column_table import ColumnTable

type _Floats = NDArray[np.float64]
type _RowStats = tuple[int, int, int, float, int]
type _Poll = Callable[[], None]

def estimate_scaling(table: ColumnTable) -> _Floats | None: ...
def compute_column_ranges(
    table: ColumnTable, start: int, stop: int
) -> tuple[_Floats, _RowStats]: ...
def compute_scaling_from_ranges(table: ColumnTable, ranges: _Floats) -> _Floats: ...
def uses_blas(table: ColumnTable) -> bool: ...
def compute_moments(
    table: ColumnTable, scaling: _Floats, poll: _Poll, start: int, stop: int
) -> tuple[_Floats, _RowStats]: ...
def compute_double_double_moments(
    table: ColumnTable, scaling: _Floats, poll: _Poll, start: int, stop: int
) -> tuple[_Floats, _RowStats]: ...
def compute_qr_moments(
    table: ColumnTable, scaling: _Floats, poll: _Poll, start: int, stop: int
) -> tuple[_Floats, _RowStats]: ...
def evaluate_linear_combination(
    table: ColumnTable,
    scaling: _Floats,
    coefficients: _Floats,
    use_double_double: bool,
    collect_stats: bool,
    output_scale: float,
    output_offset: float,
    output: _Floats | None,
    start: int,
    stop: int,
) -> tuple[float, _RowStats]: ...
def pack_rows(table: ColumnTable, scaling: _Floats, start: int, stop: int) -> _Floats: ...
def gather_rows(table: ColumnTable, row_indices: NDArray[np.int64]) -> _Floats: ...
def compute_level_sums(
    table: ColumnTable,
    scaling: _Floats,
    codes: NDArray[np.int32],
    level_count: int,
    use_double_double: bool,
    start: int,
    stop: int,
) -> tuple[_Floats, _RowStats]: ...
def merge_level_sums(sums: _Floats, other: _Floats) -> _Floats: ...
