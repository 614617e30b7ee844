"""Detect in-place modification of a column that a fit references but has not yet decoded."""

import copy
import re
from typing import Any

import numpy as np

from betahat._ext.time_periods import compute_checksum
from betahat.data.libraries import get_column_library, is_instance_by_name

_SAMPLE_SIZE = 4096
# The dtypes of columns that can wrap a NumPy array.
_NUMPY_DTYPE = re.compile(r"u?int(8|16|32|64)|float|double|datetime|timestamp|duration|timedelta")


class ColumnSnapshot:
    """A reference to a column that is either private or fingerprinted.

    A contiguous NumPy array of 8-byte values gets a checksum, which is faster than a copy. A
    pandas, Polars or PyArrow column is immutable or copied on write, unless it wraps a NumPy array;
    a strided sample detects that such an array was sorted, shuffled or shifted. Other sequences
    are copied.
    """

    def __init__(self, column: Any) -> None:
        match get_column_library(column):
            case "pandas":
                column = column.copy(deep=False)
            case "polars":
                column = column.clone()
            case None if not (
                _is_contiguous_64_bit(column) or is_instance_by_name(column, "pandas", "Index")
            ):
                column = copy.copy(column)
        self.column = column
        self._fingerprint = self._compute_fingerprint()

    def is_modified(self) -> bool:
        return self._compute_fingerprint() != self._fingerprint

    def _compute_fingerprint(self) -> object:
        """Return a checksum or sample of the column, or None if it cannot be modified."""
        column = self.column
        if _is_contiguous_64_bit(column):
            return compute_checksum(column.view(np.uint64))
        library = get_column_library(column)
        if library is None:
            return None
        dtype = str(column.type if library == "pyarrow" else column.dtype).lower()
        if not _NUMPY_DTYPE.match(dtype):
            return None
        if library == "pandas":
            if not isinstance(column.dtype, np.dtype):
                return None
            column = column.values
        sample = np.asarray(column[:: len(column) // _SAMPLE_SIZE + 1])
        return sample.tobytes()


def _is_contiguous_64_bit(column: Any) -> bool:
    """Return whether `column` can be viewed as contiguous, aligned uint64 for a checksum."""
    if type(column) is not np.ndarray or column.dtype.kind not in "iufMm":
        return False
    flags = column.flags
    return column.itemsize == 8 and column.ndim == 1 and flags.c_contiguous and flags.aligned
