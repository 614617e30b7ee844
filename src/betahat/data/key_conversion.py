"""Convert a key column of any library and dtype to int64 sort keys that compare as its values do.

`name` is the argument or column name to show in error messages.
"""

import datetime
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import pandas
lazy import polars

from betahat._ext import key_encoding as kernels
from betahat.data.arrow_types import make_nested_error, normalize_arrow_column
from betahat.data.columns import Array, ChunkedColumn, Integers, as_floats, as_stored_array
from betahat.data.conversion import as_column
from betahat.data.dtypes import get_dtype_name, get_time_unit, has_date_dtype, is_missing
from betahat.data.libraries import Library, get_column_library, is_instance_by_name
from betahat.data.text import get_text_sort_key
from betahat.errors import InputTypeError

# The sort key of a missing value. NumPy's NaT has the same bit pattern.
MISSING_KEY = np.iinfo(np.int64).min

_PRIMITIVE_DTYPE_PATTERN = r"u?int(8|16|32|64)|float\d*|double"


class KeyEncoding(NamedTuple):
    """The fields of a `Key` that are computed from its column, in the same order."""

    sort_keys: Integers
    time_unit: np.timedelta64 | None = None
    is_integer: bool = False
    distinct_texts: list[str] | None = None


class _Factorization(NamedTuple):
    """The result of a library's factorization of a column.

    Attributes:
        codes: For each row, an index into `levels`, or -1 if the value is null.
        levels: The distinct values.
        is_sorted: Whether `levels` is already in the sort order of the key.
    """

    codes: Array
    levels: Array
    is_sorted: bool


def normalize_key_column(column: Any, name: str) -> Any:
    """Return `column` as a native-endian 1-D array, or as a column that its library can factorize.

    Raises:
        InputTypeError: `column` is not 1-D, or has an unsupported Arrow type.
    """
    match get_column_library(column):
        case "pyarrow":
            return normalize_arrow_column(column, name)
        case "polars":
            return column.to_numpy() if column.dtype == polars.Object else column
        case None:
            column = _convert_array_like(column, name)
    if isinstance(column.dtype, np.dtype):
        return column if column.dtype.isnative else column.astype(column.dtype.newbyteorder("="))
    if isinstance(column.dtype, pandas.ArrowDtype):
        values = normalize_arrow_column(column.array.__arrow_array__(), name)
        return pandas.Series(pandas.arrays.ArrowExtensionArray(values), name=column.name)
    return column


def encode_key_column(column: Any, name: str) -> KeyEncoding:
    """Return the encoding of a result of `normalize_key_column`."""
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype):
        return _encode_array(np.asarray(column), name)
    if is_instance_by_name(dtype, "pandas", "ArrowDtype"):
        column = column.array.__arrow_array__()
    library = get_column_library(column)
    dtype_name = get_dtype_name(column)
    if re.fullmatch(_PRIMITIVE_DTYPE_PATTERN, dtype_name) and len(column):
        block = as_column(column, name)
        encoding = _encode_array(as_stored_array(block), name)
        if isinstance(block, ChunkedColumn) and any(
            chunk.mask is not None for chunk in block.chunks
        ):
            encoding.sort_keys[np.isnan(as_floats(block))] = MISSING_KEY
        return encoding
    if has_date_dtype(column):
        utc_times = column.dt.tz_convert(None) if library == "pandas" else column
        return _encode_array(utc_times.to_numpy(), name)
    if dtype_name == "null":
        return KeyEncoding(np.full(len(column), MISSING_KEY))
    if library == "polars" and column.dtype.is_nested():
        raise make_nested_error(name)
    codes, levels, is_sorted = _FACTORIZERS[library](column)
    encoding = _encode_sorted_levels(levels) if is_sorted else _encode_array(levels, name)
    return encoding._replace(sort_keys=np.append(encoding.sort_keys, MISSING_KEY)[codes])


def normalize_key_value(value: Any) -> Any:
    """Return `value` in a form whose equality and hash do not depend on its library.

    A date, a timestamp or the start of a pandas Period becomes an ISO 8601 string in UTC.
    """
    if isinstance(value, tuple):
        return tuple(map(normalize_key_value, value))
    value = getattr(value, "start_time", value)
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, datetime.date | np.datetime64):
        value = value.to_datetime64() if hasattr(value, "to_datetime64") else np.datetime64(value)
        return np.datetime_as_string(value, unit="auto").item()
    return value.item() if isinstance(value, np.generic) else value


def build_flat_array(values: list[Any]) -> Array:
    """Return `values` as a 1-D array, of objects unless all are floats, booleans or integers."""
    value_types = set(map(type, values))
    if value_types in ({float}, {bool}) or (value_types == {int} and max(values) < 2**63):
        return np.array(values)
    return np.fromiter(values, object, len(values))


def _convert_array_like(column: Any, name: str) -> Any:
    """Return a pandas Index or extension array as a Series, and anything else as a 1-D array."""
    if is_instance_by_name(column, "pandas", "MultiIndex"):
        column = column.to_flat_index()
    if type(column).__module__.startswith("pandas") and getattr(column, "ndim", 0) == 1:
        return pandas.Series(column)
    if isinstance(column, np.ma.MaskedArray):
        column = column.tolist()
    if isinstance(column, list | tuple | range):
        return build_flat_array(list(column))
    array = np.asarray(column)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise InputTypeError(f"{name} must be a column or the name of one.")
    return array


def _encode_array(array: Array, name: str) -> KeyEncoding:
    match array.dtype.kind:
        case "M":
            unit = get_time_unit(array.dtype)
            if unit in ("Y", "M", "W", "generic"):
                unit = "D"
            sort_keys = array.astype(f"=M8[{unit}]", copy=False).view(np.int64)
            return KeyEncoding(sort_keys, time_unit=np.ones(1, f"m8[{unit}]")[0])
        case "u" if array.max(initial=0) >= 2**63:
            return _encode_objects(array.tolist(), name)
        case "i" | "u" | "b" | "m":
            sort_keys = array.astype(np.int64, copy=False)
            return KeyEncoding(sort_keys, is_integer=array.dtype.kind != "m")
        case "f":
            return _encode_floats(array)
    return _encode_objects(array.tolist(), name)


def _encode_floats(array: Array) -> KeyEncoding:
    """Encode floats by value if all are integers below 2^53, and otherwise by bit pattern."""
    values = np.add(array, 0.0, dtype=np.float64)  # a copy, with 0.0 for -0.0
    is_nan = np.isnan(array)
    values[is_nan] = 0
    is_integer = bool(np.abs(values).max(initial=0) < 2**53 and (values == np.rint(values)).all())
    if is_integer:
        sort_keys = values.astype(np.int64)
    else:
        bits = values.view(np.int64)
        sort_keys = np.where(bits < 0, MISSING_KEY - bits, bits)  # sign-magnitude to signed integer
    sort_keys[is_nan] = MISSING_KEY
    return KeyEncoding(sort_keys, is_integer=is_integer)


def _encode_objects(values: list[Any], name: str) -> KeyEncoding:
    """Encode Python dates and integers by value, and other objects by the rank of their level."""
    try:
        codes, levels = kernels.factorize_objects(values)
        present_codes, texts = _find_present_levels(levels)
        if all(map(str.isascii, texts)):
            sorted_codes = sorted(present_codes, key=levels.__getitem__)
        else:
            sorted_codes = sorted(present_codes, key=lambda code: get_text_sort_key(levels[code]))
    except TypeError:
        raise InputTypeError(
            f"The values of {name!r} cannot be sorted or hashed. Convert them to one scalar type, "
            "such as str."
        ) from None
    encoding = KeyEncoding(np.arange(len(sorted_codes)), distinct_texts=texts)
    if sorted_codes and not texts:
        sorted_levels = [levels[code] for code in sorted_codes]
        first_level = sorted_levels[0]
        is_period = hasattr(first_level, "start_time")
        if is_period or isinstance(first_level, datetime.date | np.datetime64):
            dates = np.array([normalize_key_value(level) for level in sorted_levels], "M8")
            encoding = _encode_array(dates, name)
        elif all(isinstance(level, int) and abs(level) < 2**63 for level in sorted_levels):
            encoding = KeyEncoding(np.array(sorted_levels, np.int64), is_integer=True)
    level_sort_keys = np.full(len(levels), MISSING_KEY)
    level_sort_keys[sorted_codes] = encoding.sort_keys
    return encoding._replace(sort_keys=level_sort_keys[codes])


def _encode_sorted_levels(levels: Array) -> KeyEncoding:
    """Encode each of `levels` by its index, or by MISSING_KEY if it is a missing value."""
    sort_keys = np.arange(len(levels))
    if levels.dtype.kind != "O":
        return KeyEncoding(np.where(levels == levels, sort_keys, MISSING_KEY))  # NaN, NaT
    present_indices, texts = _find_present_levels(levels.tolist())
    if len(present_indices) < len(sort_keys):
        sort_keys[~np.isin(sort_keys, present_indices)] = MISSING_KEY
    return KeyEncoding(sort_keys, distinct_texts=texts)


def _find_present_levels(levels: list[Any]) -> tuple[Sequence[int], list[str]]:
    """Return the indices of the non-missing `levels`, and those among them that are strings."""
    if kernels.is_nonblank_text(levels):
        return range(len(levels)), levels
    indices = [index for index, level in enumerate(levels) if not is_missing(level)]
    return indices, [levels[index] for index in indices if isinstance(levels[index], str)]


def _factorize_pandas(column: Any) -> _Factorization:
    if column.dtype.name == "category":
        categories = column.cat.categories.to_numpy()
        return _Factorization(column.cat.codes.to_numpy(), categories, is_sorted=True)
    codes, levels = column.factorize()
    return _Factorization(codes, levels.to_numpy(), is_sorted=False)


def _factorize_polars(column: Any) -> _Factorization:
    if column.dtype in (polars.String, polars.Categorical):
        categorical = polars.first()
        if column.dtype == polars.String:  # private Categories leave the global ones unchanged
            categorical = categorical.cast(polars.Categorical(polars.Categories.random()))
        category_ids = categorical.to_physical().cast(polars.Int64).fill_null(-1)
        frame = column.to_frame().lazy().select(category_ids).collect(engine="streaming")
        codes, first_rows = kernels.factorize_integers(frame[:, 0].to_numpy())
        levels = np.array(column.gather(first_rows).to_list(), object)
        return _Factorization(codes, levels, is_sorted=False)
    if column.dtype == polars.Enum:
        codes = column.to_physical().cast(polars.Int64).fill_null(-1).to_numpy()
        return _Factorization(codes, column.dtype.categories.to_numpy(), is_sorted=True)
    distinct_values = column.unique().drop_nulls().sort()
    codes = distinct_values.search_sorted(column).cast(polars.Int64).to_numpy()
    codes = np.where(column.is_null().to_numpy(), -1, codes)
    if column.dtype.is_integer():  # NumPy has no 128-bit integers
        levels = np.array(distinct_values.to_list(), object)
    else:
        levels = distinct_values.to_numpy()
    # Times must keep Polars' order, because `to_numpy` truncates them to microseconds.
    return _Factorization(codes, levels, is_sorted=column.dtype == polars.Time)


def _factorize_pyarrow(column: Any) -> _Factorization:
    encoded = column.dictionary_encode().combine_chunks()
    codes = encoded.indices.cast("int64").fill_null(-1).to_numpy()
    levels = encoded.dictionary.to_numpy(zero_copy_only=False)
    return _Factorization(codes, levels, is_sorted=encoded.type.ordered)


_FACTORIZERS: dict[Library | None, Callable[[Any], _Factorization]] = {
    "pandas": _factorize_pandas,
    "polars": _factorize_polars,
    "pyarrow": _factorize_pyarrow,
}
