"""Build result tables in the library of the input data."""

import datetime
from collections.abc import Iterable
from typing import Any
lazy from decimal import Decimal

import numpy as np
lazy import pandas
lazy import polars
lazy import pyarrow

from betahat.data.columns import Array
from betahat.data.dtypes import get_dtype_name, is_missing
from betahat.data.libraries import Library, get_column_library

# The NumPy time dtypes that both Polars and PyArrow accept.
_ARROW_TIME_DTYPES = ("M8[D]", "M8[ms]", "M8[us]", "M8[ns]", "m8[ms]", "m8[us]", "m8[ns]")


def build_result_table(
    columns: Iterable[tuple[str, Any]], library: Library | None, index: Any = None
) -> Any:
    """Return a table of `library`. In Polars and PyArrow tables, NaN is replaced by null.

    Args:
        columns: Pairs of a name and a column of any library.
        library: The library of the result, or None for a dict of NumPy arrays.
        index: The row index of a pandas result. Other libraries ignore it.
    """
    columns_by_name = deduplicate_names(columns)
    for name, column in columns_by_name.items():
        if get_column_library(column) != library:
            columns_by_name[name] = _cast_to_supported_dtype(as_numpy(column), library)
    match library:
        case "pandas":
            frame = pandas.DataFrame(columns_by_name)
            return frame if index is None else frame.set_axis(index)
        case "polars":
            return polars.DataFrame(columns_by_name).fill_nan(None)
        case "pyarrow":
            return pyarrow.table(
                {name: _replace_nan_with_null(column) for name, column in columns_by_name.items()}
            )
    return columns_by_name


def deduplicate_names(columns: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return `columns` as a dict, appending underscores to a repeated name until it is unique."""
    columns_by_name: dict[str, Any] = {}
    for name, column in columns:
        while name in columns_by_name:
            name += "_"
        columns_by_name[name] = column
    return columns_by_name


def as_numpy(column: Any) -> Array:
    """Return `column` as an array. Polars' 128-bit integers become Python integers."""
    if get_column_library(column) == "polars" and get_dtype_name(column) in ("int128", "uint128"):
        return np.array(column.to_list(), object)
    return np.asarray(column)


def _replace_nan_with_null(column: Any) -> Any:
    """Return `column` as a PyArrow column, with null for NaN."""
    if get_column_library(column) is None:
        return pyarrow.array(column, from_pandas=True)
    if pyarrow.types.is_floating(column.type):
        return pyarrow.array(np.asarray(column), from_pandas=True)
    return column


def _cast_to_supported_dtype(array: Array, library: Library | None) -> Array | list[Any]:
    """Return `array` with a dtype that `library` supports, or as a list of Python values."""
    if library is None:
        return array
    is_temporal = array.dtype.kind in "Mm"
    if is_temporal:
        unit, multiplier = np.datetime_data(array.dtype)
        if multiplier > 1:  # as in "M8[10s]"
            array = array.astype(f"{array.dtype.kind}8[{unit}]")
    if library == "pandas":
        return array
    if is_temporal and array.dtype.str[1:] not in _ARROW_TIME_DTYPES:
        return array.astype(f"{array.dtype.kind}8[ms]")
    if array.dtype == np.longdouble:
        return array.astype(np.float64)
    return _convert_objects(array.tolist()) if array.dtype.kind in "OV" else array


def _convert_objects(values: list[Any]) -> list[Any]:
    """Return `values` with None for missing ones, and as strings unless one Arrow type fits all."""
    distinct_values = set(values)
    missing_values = {
        value for value in distinct_values if not isinstance(value, str) and is_missing(value)
    }
    present_values = distinct_values - missing_values
    replacements: dict[Any, str | None] = dict.fromkeys(missing_values)
    if not _has_common_arrow_type(present_values):
        replacements |= {value: str(value) for value in present_values}
    return [replacements.get(value, value) for value in values] if replacements else values


def _has_common_arrow_type(values: set[Any]) -> bool:
    if any(isinstance(value, int) and abs(value) >= 2**63 for value in values):
        return False
    temporal_types = (datetime.date, datetime.time, datetime.timedelta)
    return any(
        all(isinstance(value, scalar_type) for value in values)
        for scalar_type in (str, bytes, int | float, Decimal, *temporal_types)
    )
