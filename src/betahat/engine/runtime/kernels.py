"""Import the kernels of the highest SIMD level that was built and that the CPU supports."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from betahat._ext import cpu_features
from betahat._ext.column_table import ColumnTable
from betahat.errors import InputError
from betahat.validation import format_names

__all__ = [
    "AVAILABLE_SIMD_LEVELS",
    "SIMD_LEVEL",
    "ColumnTable",
    "batch_kernels",
    "covariance_kernels",
    "moment_algebra",
    "row_kernels",
]

AVAILABLE_SIMD_LEVELS = [
    simd_level
    for simd_level in cpu_features.get_simd_levels()
    if find_spec(f"betahat._ext.simd_kernels_{simd_level}")
]
if not AVAILABLE_SIMD_LEVELS:
    raise ImportError("This CPU lacks the SIMD level of this build. Rebuild it without -Dsimd.")
SIMD_LEVEL = os.environ.get("BETAHAT_SIMD") or AVAILABLE_SIMD_LEVELS[-1]
if SIMD_LEVEL not in AVAILABLE_SIMD_LEVELS:
    raise InputError(
        f"BETAHAT_SIMD is {SIMD_LEVEL!r}, but the available SIMD levels are "
        f"{format_names(AVAILABLE_SIMD_LEVELS)}. Choose one of those, or unset it."
    )

if TYPE_CHECKING:
    from betahat._ext import batch_kernels, covariance_kernels, moment_algebra, row_kernels
else:
    moment_algebra = import_module(f"betahat._ext.moment_algebra_{SIMD_LEVEL}")
    # One compiled module holds these three, each of which has its own source file and stub.
    batch_kernels = covariance_kernels = row_kernels = import_module(
        f"betahat._ext.simd_kernels_{SIMD_LEVEL}"
    )
