# Part of simd_kernels_<level>, which is built once for each SIMD level.

import numpy as np
from numpy.typing import NDArray

from betahat._ext.column_table import ColumnTable

type _Floats = NDArray[np.float64]
type _RowStats = tuple[int, int, int, float, int]

def compute_default_lags(nobs: float) -> int: ...
def get_rounding_tolerances() -> tuple[float, float]: ...
def compute_row_meat(
    table: ColumnTable, score_spec: object, covariance_spec: object, start: int, stop: int
) -> tuple[tuple[_Floats, int], _RowStats]: ...
def compute_hac_meat(
    table: ColumnTable, score_spec: object, covariance_spec: object, start: int, stop: int
) -> tuple[_Floats, _RowStats]: ...
def compute_cluster_sums(
    table: ColumnTable,
    score_spec: object,
    covariance_spec: object,
    codes: NDArray[np.int32],
    code_count: int,
    start: int,
    stop: int,
) -> tuple[tuple[_Floats, _Floats, int], _RowStats]: ...
def write_effect_scores(
    table: ColumnTable,
    score_spec: object,
    covariance_spec: object,
    output: _Floats,
    start: int,
    stop: int,
) -> tuple[None, _RowStats]: ...
def assemble_sandwich(
    score_spec: object,
    meats: _Floats,
    cluster_counts: _Floats,
    period_count: float,
    residual_variance: float,
    spans_constant: bool,
) -> tuple[_Floats, _Floats, _Floats, float, bool, _Floats | None]: ...
def compute_orthonormal_rows(
    table: ColumnTable, score_spec: object, covariance_spec: object, start: int, stop: int
) -> tuple[_Floats, _RowStats]: ...
def write_influence(
    table: ColumnTable,
    score_spec: object,
    covariance_spec: object,
    df_resid: float,
    rank: float,
    output: _Floats,
    start: int,
    stop: int,
) -> tuple[None, _RowStats]: ...
def compute_serial_sums(
    table: ColumnTable, score_spec: object, covariance_spec: object, start: int, stop: int
) -> tuple[tuple[_Floats, _Floats], _RowStats]: ...
