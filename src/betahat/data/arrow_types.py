"""Cast Arrow columns to the types that PyArrow's compute functions and NumPy support."""

from itertools import accumulate
from typing import Any

import numpy as np
lazy import pyarrow

from betahat.errors import InputTypeError

_INTERVAL_LAYOUT = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
_MICROSECONDS_PER_DAY = 86_400_000_000


def normalize_arrow_column(column: Any, name: str) -> Any:
    """Return an Array or ChunkedArray as a ChunkedArray of a supported type with equal values.

    Raises:
        InputTypeError: The type is nested or an extension, or a cast would change a value.
    """
    if not isinstance(column, pyarrow.ChunkedArray):
        column = pyarrow.chunked_array([column])
    types = pyarrow.types
    is_dictionary = types.is_dictionary(column.type)
    value_type = column.type.value_type if is_dictionary else column.type
    if types.is_nested(value_type):
        raise make_nested_error(name)
    if isinstance(value_type, pyarrow.BaseExtensionType):
        raise InputTypeError(
            f"{name!r} has the Arrow type {value_type}. Cast it to numbers or text."
        )
    if types.is_null(value_type):
        return pyarrow.chunked_array([pyarrow.nulls(len(column))])
    if types.is_interval(value_type):
        return _convert_intervals(column.cast(value_type), name)

    column = _cast_values(column, value_type, name)
    return _merge_dictionaries(column) if is_dictionary else column


def make_nested_error(name: str) -> InputTypeError:
    """Return the error for a column `name` of lists, structs or maps."""
    return InputTypeError(f"{name!r} has nested values. Unnest it into columns of scalars.")


def _convert_intervals(column: Any, name: str) -> Any:
    """Return month-day-nanosecond intervals, which DuckDB exports, as durations."""
    array = column.combine_chunks()
    is_null = array.is_null().to_numpy(zero_copy_only=False)
    byte_offset = array.offset * _INTERVAL_LAYOUT.itemsize
    fields = np.frombuffer(
        array.buffers()[1], _INTERVAL_LAYOUT, count=len(array), offset=byte_offset
    )
    microseconds, extra_nanoseconds = np.divmod(fields["nanoseconds"], 1000)
    if (fields["months"] | extra_nanoseconds)[~is_null].any():
        raise InputTypeError(
            f"{name!r} has intervals with months, which have no fixed length, or with fractions "
            "of a microsecond. Convert it to numbers."
        )
    microseconds += fields["days"].astype(np.int64) * _MICROSECONDS_PER_DAY
    return pyarrow.chunked_array([pyarrow.array(microseconds.view("m8[us]"), mask=is_null)])


def _cast_values(column: Any, value_type: Any, name: str) -> Any:
    """Return `column` with a `value_type` that supports take, dictionary_encode and to_numpy."""
    types = pyarrow.types
    if types.is_string_view(value_type):
        target_type = pyarrow.large_string()
    elif types.is_binary_view(value_type):
        target_type = pyarrow.large_binary()
    elif types.is_decimal32(value_type) or types.is_decimal64(value_type):
        target_type = pyarrow.decimal128(value_type.precision, value_type.scale)
    elif value_type == pyarrow.time64("ns"):
        target_type = pyarrow.time64("us")
    else:
        return column
    if types.is_dictionary(column.type):
        target_type = pyarrow.dictionary(column.type.index_type, target_type, column.type.ordered)
    try:
        return column.cast(target_type)
    except pyarrow.ArrowInvalid as error:
        raise InputTypeError(
            f"{name!r} has {value_type} values that {target_type} cannot represent. "
            "Cast it to numbers."
        ) from error


def _merge_dictionaries(column: Any) -> Any:
    """Return a dictionary column as one chunk whose dictionary has no nulls.

    `unify_dictionaries` raises if a dictionary has nulls, or the result overflows the index type.
    """
    dictionaries = [chunk.dictionary for chunk in column.chunks]
    if len(dictionaries) == 1 and dictionaries[0].null_count == 0:
        return column
    entries = pyarrow.chunked_array(dictionaries, column.type.value_type)
    entries = entries.combine_chunks().dictionary_encode()
    index_type = column.type.index_type
    if len(entries.dictionary) > 2 ** (index_type.bit_width - 1):
        index_type = entries.indices.type
    entry_indices = entries.indices.cast(index_type)
    offsets = accumulate(map(len, dictionaries), initial=0)
    chunk_indices = [
        entry_indices.slice(offset).take(chunk.indices)
        for offset, chunk in zip(offsets, column.chunks, strict=False)
    ]
    indices = pyarrow.chunked_array(chunk_indices, index_type).combine_chunks()
    merged = pyarrow.DictionaryArray.from_arrays(
        indices, entries.dictionary, ordered=column.type.ordered, safe=False
    )
    return pyarrow.chunked_array([merged])
