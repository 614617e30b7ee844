# Built once for each SIMD level, as moment_algebra_<level>.

import numpy as np
from numpy.typing import NDArray

type _Floats = NDArray[np.float64]

FACTOR_ROWS: dict[str, int]
NAMED_ROW_COUNT: int

def add_moments(moments: _Floats, other: _Floats) -> _Floats: ...
def merge_scaled_moments(
    moments: _Floats, scaling: _Floats, other_moments: _Floats, other_scaling: _Floats
) -> tuple[_Floats, _Floats]: ...
def transform_moments(
    moments: _Floats,
    output_count: int,
    rows: NDArray[np.intp],
    columns: NDArray[np.intp],
    values: _Floats,
) -> _Floats: ...
def compute_level_means(sums: _Floats) -> _Floats: ...
def is_in_range(moments: _Floats, scaling: _Floats) -> bool: ...
def recenter_scaling(moments: _Floats, scaling: _Floats) -> bool: ...
def factorize_moments(
    moments: _Floats,
    scaling: _Floats,
    absorbed_norms: _Floats | None,
    nobs: int,
    has_intercept: bool,
    use_double_double: bool,
    precisions: _Floats | None = None,
) -> tuple[_Floats, _Floats, float, float, int, bool, bool, bool, _Floats]: ...
