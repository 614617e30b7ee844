"""Classify the dtypes and scalar values of NumPy, pandas, Polars and PyArrow columns."""

import numbers
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

# Prefixes of the result of `format_dtype`.
_CATEGORICAL_PREFIXES = ("categor", "enum", "dictionary")
_LABEL_PREFIXES = ("str", "large_str", *_CATEGORICAL_PREFIXES)
_DATE_PREFIXES = ("date", "timestamp")


def get_dtype(column: Any) -> Any:
    """Return the `dtype` of `column`, its `type` if it is from PyArrow, or None, as for a list."""
    dtype = getattr(column, "dtype", None)
    return getattr(column, "type", None) if dtype is None else dtype


def format_dtype(dtype: Any) -> str:
    """Return the lowercase name of a `dtype` of any library."""
    dtype_class: type = type(dtype)
    return _get_polars_dtype_name(dtype_class) or str(dtype).lower()


@cache
def _get_polars_dtype_name(dtype_class: type) -> str | None:
    """Return None for another library. str() would format all the categories of an Enum."""
    return dtype_class.__name__.lower() if hasattr(dtype_class, "base_type") else None


def get_dtype_name(column: Any) -> str:
    return format_dtype(get_dtype(column))


def has_categorical_dtype(column: Any) -> bool:
    """Return whether the dtype of `column` is categorical, an enum or an Arrow dictionary."""
    return get_dtype_name(column).startswith(_CATEGORICAL_PREFIXES)


def has_date_dtype(column: Any) -> bool:
    """Return whether the dtype of `column` is a date or a timestamp."""
    return get_dtype_name(column).startswith(_DATE_PREFIXES)


def has_ordered_dtype(column: Any) -> bool:
    """Return whether `column` has an ordered categorical dtype. A Polars Enum is ordered."""
    dtype = get_dtype(column)
    dtype = getattr(dtype, "pyarrow_dtype", dtype)
    return bool(getattr(dtype, "ordered", False)) or format_dtype(dtype) == "enum"


def is_text_or_categorical(column: Any) -> bool:
    """Return whether `column` contains text or has a categorical dtype.

    A list or an object column is classified by its first non-missing value.
    """
    dtype = get_dtype(column)
    if isinstance(dtype, np.dtype):
        if dtype.kind != "O":
            return dtype.kind in "UST"
    elif dtype is not None and (dtype_name := format_dtype(dtype)) != "object":
        return dtype_name.startswith(_LABEL_PREFIXES)
    if not isinstance(column, Iterable):
        return False
    first_value = next((value for value in column if not is_missing(value)), None)
    return isinstance(first_value, str | bytes)


def is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN, NA, NaT, or text that is empty or only white space."""
    if isinstance(value, str | bytes):
        return not value.strip()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(value, numbers.Number | np.generic) and bool(value != value)


def get_time_unit(dtype: np.dtype[Any]) -> str:
    """Return the unit of a datetime64 or timedelta64 `dtype`, or "ns" if it is finer than that."""
    unit, _ = np.datetime_data(dtype)
    return "ns" if unit in ("ps", "fs", "as") else unit
