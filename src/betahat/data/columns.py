"""The column types that the kernels read, and operations on them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from betahat.errors import InputError

type Array = NDArray[Any]
type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]


class ColumnChunk(NamedTuple):
    """Consecutive rows of a ChunkedColumn. The kernels unpack the fields in this order.

    Attributes:
        values: A 1-D array. Its entries in missing rows are arbitrary.
        mask: None if no row is missing, a boolean array that is True in missing rows, or an Arrow
            validity bitmap (uint8, least significant bit first) that is 0 in missing rows.
        bit_offset: For a bitmap, the index of the bit of the first row.
    """

    values: Array
    mask: Array | None
    bit_offset: int = 0

    def decode_mask(self, rows: Integers | None = None) -> Array:
        """Return a boolean array that is True for each of `rows` (default: all) that is masked."""
        row_count = len(self.values if rows is None else rows)
        if self.mask is None:
            return np.zeros(row_count, bool)
        if self.mask.dtype == bool:
            return self.mask if rows is None else self.mask[rows]
        if rows is not None:
            bit_indices = self.bit_offset + rows
            return np.equal((self.mask[bit_indices >> 3] >> (bit_indices & 7)) & 1, 0)
        first_byte, first_bit = divmod(self.bit_offset, 8)
        bits = np.unpackbits(self.mask[first_byte:], bitorder="little")
        return np.equal(bits[first_bit : first_bit + row_count], 0)

    def drop_first_rows(self, row_count: int) -> ColumnChunk:
        """Return a view without the first `row_count` rows."""
        if self.mask is not None and self.mask.dtype == bool:
            return ColumnChunk(self.values[row_count:], self.mask[row_count:])
        return ColumnChunk(self.values[row_count:], self.mask, self.bit_offset + row_count)


class ChunkedColumn(NamedTuple):
    """A column that is stored in several arrays, or whose missing values are marked by masks."""

    chunks: list[ColumnChunk]

    @property
    def shape(self) -> tuple[int]:
        return (sum(len(chunk.values) for chunk in self.chunks),)

    def concatenate(self, fill_value: float, dtype: DTypeLike | None = None) -> Array:
        """Return a copy as one array of `dtype` (default: as stored), `fill_value` where masked."""
        result = np.empty(self.shape, dtype or self.chunks[0].values.dtype)
        start = 0
        for chunk in self.chunks:
            destination = result[start : start + len(chunk.values)]
            destination[:] = chunk.values
            if chunk.mask is not None:
                destination[chunk.decode_mask()] = fill_value
            start += len(chunk.values)
        return result

    def take_floats(self, rows: Integers) -> Floats:
        """Return the values in `rows` as float64, with NaN where masked."""
        # The loop scans `rows` once per chunk, so for many rows a full copy is faster.
        if (8 + len(self.chunks)) * len(rows) > self.shape[0]:
            return self.concatenate(np.nan, np.float64)[rows]
        result = np.empty(len(rows))
        start = 0
        for chunk in self.chunks:
            result_indices = np.flatnonzero((start <= rows) & (rows < start + len(chunk.values)))
            chunk_rows = rows[result_indices] - start
            result[result_indices] = chunk.values[chunk_rows]
            if chunk.mask is not None:
                result[result_indices[chunk.decode_mask(chunk_rows)]] = np.nan
            start += len(chunk.values)
        return result


class LookupColumn(NamedTuple):
    """A virtual column that the packing kernel evaluates from an integer code for each row.

    With a 1-D `lookup`, row i is `base[i] * lookup[codes[i]]`: a dummy variable or its interaction
    with `base`. With a 2-D `lookup`, it is `base[i] - lookup[codes[i], 0] - lookup[codes[i], 1]`:
    `base` minus its fixed effect, which is stored as a sum of two floats to preserve precision.

    Attributes:
        base: A single column, or None for a column of ones.
        codes: A contiguous int32 array of indices into `lookup`.
        missing_code: The code that marks a missing row, or -1.
        lookup: The factor or the fixed effect of each code.
        level_code: For a 0/1 dummy variable, the code at which it is 1, or -1 if it is always 0.
            None for other columns.
    """

    base: ColumnBlock | None
    codes: Array
    missing_code: int
    lookup: Floats
    level_code: int | None = None

    @property
    def shape(self) -> tuple[int]:
        return (len(self.codes),)


class ScaledColumn(NamedTuple):
    """The operand `(column - shift) * scale` of a ComputedColumn. `scale` is a power of 2, or 0."""

    column: ColumnBlock
    shift: float = 0
    scale: float = 1


class ComputedColumn(NamedTuple):
    """A virtual column that the packing kernel evaluates from one or two other columns.

    With `right`, row i is `left[i] * right[i]`. Without it, row i is
    `current_factor * left[i] + previous_factor * left[previous_rows[i]]`, or
    `first_row_factor * left[i]` if it has no previous row.

    Attributes:
        previous_rows: The index of each row's previous row, or -1. None stands for i - 1.
    """

    left: ScaledColumn
    right: ScaledColumn | None = None
    current_factor: float = 1
    previous_factor: float = 0
    first_row_factor: float = 1
    previous_rows: Integers | None = None

    @property
    def shape(self) -> tuple[int]:
        return (self.left.column.shape[0],)


# One column, or all the columns of a 2-D array.
type ColumnBlock = Array | ChunkedColumn | LookupColumn | ComputedColumn


def check_row_count(name: str, row_count: int, expected_row_count: int) -> None:
    """Raise InputError unless the column `name` has `expected_row_count` rows."""
    if row_count != expected_row_count:
        raise InputError(
            f"{name!r} has {row_count:,} rows, but the data have {expected_row_count:,}. Pass "
            "one value for each observation."
        )


def count_columns(block: ColumnBlock) -> int:
    return int(block.shape[1]) if isinstance(block, np.ndarray) and block.ndim != 1 else 1


def split_columns(blocks: list[ColumnBlock]) -> list[ColumnBlock]:
    """Return `blocks` with each 2-D array replaced by views of its columns."""
    return [
        column
        for block in blocks
        for column in (block.T if isinstance(block, np.ndarray) and block.ndim == 2 else [block])
    ]


def drop_first_rows(column: ColumnBlock, row_count: int) -> ColumnBlock:
    """Return a view of `column` without its first `row_count` rows."""
    if isinstance(column, LookupColumn):
        base = None if column.base is None else drop_first_rows(column.base, row_count)
        return column._replace(base=base, codes=column.codes[row_count:])
    if not isinstance(column, ChunkedColumn):
        return np.asarray(column)[row_count:]
    chunks = []
    for chunk in column.chunks:
        if row_count < len(chunk.values):
            chunks.append(chunk.drop_first_rows(row_count))
        row_count = max(0, row_count - len(chunk.values))
    return ChunkedColumn(chunks)


def mask_rows(column: ColumnBlock, mask: Array) -> LookupColumn:
    """Return a view of `column` that is missing in the rows where `mask` is True."""
    return LookupColumn(
        column, mask.astype(np.int32, copy=False), missing_code=1, lookup=np.ones(2)
    )


def find_valid_rows(
    columns: list[ColumnBlock], weights: ColumnBlock | None, rows: Integers | None
) -> Array:
    """Return a mask over `rows` (None for all): True if no value is missing and the weight is > 0.

    The mask is 0-D if there are no columns and no weights.
    """
    is_valid = np.True_ if weights is None else as_floats(weights, rows) > 0
    for column in split_columns(columns):
        is_valid = is_valid & ~np.isnan(as_floats(column, rows))
    return np.asarray(is_valid)


def as_floats(column: ColumnBlock, rows: Integers | None = None) -> Floats:
    """Return `rows` (default: all) of `column` as float64, NaN if missing. It may be a view."""
    if isinstance(column, np.ndarray):
        values = column if rows is None else column[rows]
        return values.astype(np.float64, copy=False).reshape(-1)
    if isinstance(column, ChunkedColumn):
        return column.concatenate(np.nan, np.float64) if rows is None else column.take_floats(rows)
    if isinstance(column, ComputedColumn):
        raise TypeError("column is a ComputedColumn, which only the kernels can evaluate")
    codes = column.codes if rows is None else column.codes[rows]
    base = 1.0 if column.base is None else as_floats(column.base, rows)
    entries = column.lookup[codes]
    values = entries * base if entries.ndim == 1 else base - entries[:, 0] - entries[:, 1]
    return np.where(codes == column.missing_code, np.nan, values)


def as_stored_array(column: ColumnBlock) -> Array:
    """Return an array or a ChunkedColumn as one array of its stored dtype, with 0 where masked."""
    return column.concatenate(0) if isinstance(column, ChunkedColumn) else np.asarray(column)
