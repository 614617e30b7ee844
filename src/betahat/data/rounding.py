"""Detect integers and timestamps whose differences are lost in the conversion to float64."""

import math

import numpy as np

from betahat.data.columns import (
    ChunkedColumn,
    ColumnBlock,
    as_floats,
    as_stored_array,
    split_columns,
)
from betahat.errors import InputError

# The spacing of float64 values may be at most this fraction of a column's range.
_MAX_RELATIVE_SPACING = 1e-6
_MAX_EXACT_INTEGER = 2**53
_FIRST_ROW = np.zeros(1, np.int64)


def check_integer_rounding(name: str, block: ColumnBlock) -> None:
    """Raise InputError if `block` has integers above 2^53 whose range float64 cannot resolve."""
    values = block.chunks[0].values if isinstance(block, ChunkedColumn) and block.chunks else block
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu" or values.size == 0:
        return
    if values is block and values.ndim == 1 and abs(values.item(0)) < _MAX_EXACT_INTEGER:
        return
    for column in split_columns([block]):
        first_value = as_floats(column, _FIRST_ROW)[0]  # NaN if it is missing
        if abs(first_value) < _MAX_EXACT_INTEGER or not _has_narrow_range(column):
            continue
        integers = as_stored_array(column)[~np.isnan(as_floats(column))]
        if integers.min() < integers.max() and abs(int(integers[0])) >= _MAX_EXACT_INTEGER:
            raise InputError(
                f"{name!r} has integers above 2^53 whose differences float64 would round. "
                f"Subtract {integers.min()} from the column before fitting."
            )


def check_timestamp_rounding(name: str, days: ColumnBlock) -> None:
    """Raise InputError if timestamps, converted to `days`, are too close together for float64."""
    if _has_narrow_range(days) and np.nanmin(values := as_floats(days)) < np.nanmax(values):
        raise InputError(
            f"{name!r} has timestamps whose differences float64 would round, as days since "
            "1970. Subtract its minimum from the column before fitting."
        )


def _has_narrow_range(column: ColumnBlock) -> bool:
    """Return whether the range of `column` is too small for the float64 spacing at its maximum.

    Reads every row only if a sample of 16 evenly spaced rows also has such a range.
    """
    row_count = column.shape[0]
    for rows in (np.arange(0, row_count, row_count // 16 + 1), None):
        values = as_floats(column, rows)
        minimum = float(np.fmin.reduce(values, initial=np.nan))
        maximum = float(np.fmax.reduce(values, initial=np.nan))
        if _MAX_RELATIVE_SPACING * (maximum - minimum) >= math.ulp(maximum):
            return False
    return not math.isnan(maximum)
