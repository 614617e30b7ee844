"""Conversion of user input to the column types of `betahat.data.columns`.

Float, integer and NumPy boolean columns are viewed without copying. Other dtypes are converted to
floats, with dates and durations in days. `name` is the argument or column name for error messages.
"""

import datetime
import numbers
from typing import Any

import numpy as np
lazy import narwhals as nw
lazy import pandas
lazy import pyarrow

from betahat._ext import arrow_buffers
from betahat.data.arrow_types import make_nested_error, normalize_arrow_column
from betahat.data.columns import (
    Array,
    ChunkedColumn,
    ColumnBlock,
    ColumnChunk,
    Floats,
    count_columns,
)
from betahat.data.dtypes import (
    format_dtype,
    get_time_unit,
    is_missing,
)
from betahat.data.libraries import get_column_library, is_instance_by_name
from betahat.errors import InputError, InputTypeError
from betahat.validation import format_row

_KERNEL_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))
# By Polars or PyArrow dtype name. Arrow packs booleans into bits, so they cannot be viewed.
_VIEWABLE_ARROW_DTYPES: dict[str, np.dtype[Any]] = {
    **{dtype.name: dtype for dtype in _KERNEL_DTYPES if dtype.kind != "b"},
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
}
_EPOCH = np.datetime64(0, "D")
_DAY = np.timedelta64(1, "D")
_SECONDS_PER_DAY = 86400


def as_blocks(value: Any, name: str) -> list[ColumnBlock]:
    """Return the columns of a 1-D or 2-D array-like, a series or an Arrow array."""
    if isinstance(value, np.ma.MaskedArray) and value.ndim == 2:
        return [as_column(column, name) for column in value.T]
    return [_convert_to_block(value, name)]


def as_column(value: Any, name: str) -> ColumnBlock:
    """Return `value` as a single column. Raise InputError if it has several."""
    block = _convert_to_block(value, name)
    if not isinstance(block, np.ndarray) or block.ndim == 1:
        return block
    if block.shape[1] != 1:
        raise InputError(f"{name!r} must be one column, but its shape is {block.shape}.")
    return block[:, 0]


def _convert_to_block(value: Any, name: str) -> ColumnBlock:
    if type(value) is np.ndarray:
        return _convert_array(value, name)
    match get_column_library(value):
        case "pandas":
            return _convert_pandas_series(value, name)
        case "polars":
            return _convert_arrow_column(value, value.dtype, name)
        case "pyarrow":
            if not hasattr(value, "chunks"):  # only a ChunkedArray exports a C stream
                value = pyarrow.chunked_array([value])
            return _convert_arrow_column(value, value.type, name)
    if isinstance(value, np.ma.MaskedArray):
        return _convert_masked_array(value, name)
    if is_instance_by_name(value, "pandas", "Categorical") or is_instance_by_name(
        value, "pandas", "CategoricalIndex"
    ):
        return _convert_pandas_series(pandas.Series(value), name)
    if hasattr(value, "toarray"):
        raise InputTypeError(f"{name!r} is a sparse matrix. Pass it as `matrix.toarray()`.")
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(
            f"The rows of {name!r} differ in length. Give each row the same number of values."
        ) from None
    if array.dtype.kind == "U":  # NumPy casts the numbers of a mixed list to strings
        array = np.asarray(value, dtype=object)
    if array.ndim == 0:
        raise InputTypeError(
            f"{name!r} must be a column, an array or a table, not {type(value).__name__}."
        )
    return _convert_array(array, name)


def _convert_array(array: Array, name: str) -> Array:
    """Return `array` if the kernels can read its dtype and alignment, or else a float copy."""
    if not 1 <= array.ndim <= 2:
        raise InputError(f"{name!r} must have one or two dimensions, but has {array.ndim}.")
    if array.dtype in _KERNEL_DTYPES and array.flags.aligned:
        return array
    match array.dtype.kind:
        case "f" if array.itemsize == 4:  # the rank tolerance depends on the stored precision
            return array.astype(np.float32)
        case "f" | "i" | "u":
            return array.astype(np.float64)
        case "M" | "m":
            return _convert_to_days(array, name)
        case "c":
            raise InputTypeError(
                f"{name!r} is complex. Pass its real and imaginary parts as separate columns."
            )
    return _convert_object_array(array.astype(object, copy=False), name)


def _convert_to_days(array: Array, name: str) -> Floats:
    """Return a datetime64 `array` as days since 1970, or a timedelta64 `array` as days."""
    unit = get_time_unit(array.dtype)
    if unit != np.datetime_data(array.dtype)[0]:  # a day in the original unit can overflow int64
        array = array.astype(f"{array.dtype.kind}8[{unit}]")
    if array.dtype.kind == "M":
        return np.asarray((array - _EPOCH) / _DAY)
    if unit in ("M", "Y"):
        raise InputTypeError(
            f"{name!r} has dtype {array.dtype}, but months and years have no fixed length in "
            "days. Convert it to integers."
        )
    return np.asarray(array / _DAY)


def _convert_masked_array(array: np.ma.MaskedArray[Any, Any], name: str) -> ColumnBlock:
    values = np.asarray(array.data)
    mask = np.ma.getmaskarray(array)
    if values.dtype in _KERNEL_DTYPES and values.ndim == 1:
        return ChunkedColumn([ColumnChunk(_convert_array(values, name), mask)])
    if values.dtype == object:  # a masked entry need not be a number
        values = np.where(mask, np.nan, values)
    return np.where(mask, np.nan, _convert_array(values, name))


def _convert_pandas_series(series: Any, name: str) -> ColumnBlock:
    if isinstance(series.dtype, np.dtype):
        return _convert_array(series.values, name)
    array = series.array
    if isinstance(series.dtype, pandas.PeriodDtype):
        return _convert_array(array.start_time.to_numpy(), name)
    if isinstance(series.dtype, pandas.ArrowDtype):
        return _convert_to_block(array.__arrow_array__(), name)
    if isinstance(array, pandas.arrays.FloatingArray | pandas.arrays.IntegerArray):
        # No public accessor returns the values and the mask without copying.
        return ChunkedColumn([ColumnChunk(_convert_array(array._data, name), array._mask)])
    return _convert_with_narwhals(series, name)


def _convert_arrow_column(column: Any, native_dtype: Any, name: str) -> ColumnBlock:
    """Convert a Polars Series or a PyArrow ChunkedArray, without copying if its dtype allows."""
    dtype = _VIEWABLE_ARROW_DTYPES.get(format_dtype(native_dtype))
    if dtype is None:
        return _convert_with_narwhals(column, name)
    chunks = arrow_buffers.import_chunks(column, dtype)
    if len(chunks) == 1:
        values, bitmap, _ = chunks[0]
        if bitmap is None:
            return _convert_array(values, name)
    return ChunkedColumn(
        [
            ColumnChunk(_convert_array(values, name), bitmap, bit_offset)
            for values, bitmap, bit_offset in chunks
        ]
    )


def _convert_with_narwhals(column: Any, name: str) -> Array:
    """Copy a pandas, Polars or PyArrow column whose dtype the kernels cannot read."""
    if get_column_library(column) == "pyarrow":
        column = normalize_arrow_column(column, name)
    series = nw.from_native(column, series_only=True)
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        series = series.cast(nw.Float64)
    elif isinstance(dtype, nw.Datetime) and dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    elif dtype in (nw.Categorical, nw.Enum):
        raise InputTypeError(
            f"{name!r} is categorical. Convert it to numbers, or use a formula to expand it into "
            "dummy variables."
        )
    array = series.to_numpy()
    if array.ndim != 1:
        raise make_nested_error(name)
    return _convert_array(array, name)


def _convert_object_array(array: Array, name: str) -> Floats:
    values = array.ravel()
    try:
        if set(map(type, values)) <= {float, int, bool, type(None)}:
            return array.astype(np.float64)
        floats = np.fromiter(map(_convert_scalar, values), np.float64, values.size)
    except TypeError:
        raise _make_non_numeric_error(array, name) from None
    except OverflowError:
        raise InputError(f"{name!r} has a value that overflows float64. Rescale it.") from None
    return floats.reshape(array.shape)


def _convert_scalar(value: Any) -> float:
    """Return `value` as a float. Raise TypeError unless it is real, temporal or missing."""
    if isinstance(value, np.timedelta64 | datetime.timedelta):
        return float(np.timedelta64(value) / _DAY)
    if isinstance(value, numbers.Real | np.bool_) or type(value).__name__ == "Decimal":
        return float(value)
    if is_missing(value):
        return np.nan
    if is_instance_by_name(value, "pandas", "Period"):
        value = value.start_time
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return value.timestamp() / _SECONDS_PER_DAY
    if isinstance(value, datetime.date | np.datetime64):
        return float((np.datetime64(value) - _EPOCH) / _DAY)
    raise TypeError


def _make_non_numeric_error(array: Array, name: str) -> InputTypeError:
    """Return an error that quotes a non-numeric value of `array`: "n/a" in preference to "12"."""
    values = array.ravel()
    example_index = None
    for index, value in enumerate(values):
        try:
            _convert_scalar(value)
        except TypeError:
            try:
                float(value)
            except TypeError, ValueError:
                example_index = index
                break
            if example_index is None:
                example_index = index
    assert example_index is not None
    example = values[example_index]
    contents = "text" if isinstance(example, str | bytes) else f"{type(example).__name__} values"
    row = format_row(example_index // count_columns(array))
    return InputTypeError(
        f"{name!r} holds {contents}, such as {example!r} in {row}. "
        "Convert it to numbers, with NaN or null for missing values."
    )
