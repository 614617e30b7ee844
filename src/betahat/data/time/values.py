"""Decode a time column into integers, floats or datetimes."""

import datetime
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import starmap
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
lazy import narwhals as nw
lazy import pandas

from betahat._ext.key_encoding import factorize_objects
from betahat.data.columns import Array, Integers, as_floats
from betahat.data.conversion import as_column
from betahat.data.dtypes import has_categorical_dtype, has_ordered_dtype
from betahat.data.grouping import check_no_missing_keys
from betahat.data.key_conversion import normalize_key_value
from betahat.data.keys import Key, encode_key, factorize_key
from betahat.errors import InputError
from betahat.validation import format_row


class TimeValues(NamedTuple):
    """A time column without missing values."""

    key: Key  # its sort_keys are in time order
    values: Array  # int64, float64, or datetime64 in UTC; durations are added to the epoch
    # Maps row indices to naive local times. None if the column has no time zone.
    localize: Callable[[Integers], Array] | None = None
    is_ordinal: bool = False  # whether `values` index the categories of an ordered categorical
    declared_frequency: str | None = None  # the frequency alias of a pandas Period dtype

    @property
    def has_dates(self) -> bool:
        return self.values.dtype.kind == "M"

    def get_local_values(self, rows: Integers) -> Array:
        """Return the values at `rows`, in local time if the column has a time zone."""
        return self.values[rows] if self.localize is None else self.localize(rows)

    def format_value(self, row_index: int) -> str:
        """Format the time at `row_index` for a message. Dates are in local time."""
        if self.declared_frequency:
            return str(self.key.column.iloc[row_index])
        rows = np.array([row_index])
        is_date = self.key.time_unit is not None
        [value] = self.get_local_values(rows) if is_date else self.key.take_values(rows)
        return str(normalize_key_value(value))


def decode_time(column: Any, name: str, row_count: int) -> TimeValues:
    """Return the TimeValues of a column of any supported library and dtype.

    Raises:
        InputError: A value is missing or infinite, or is not a number, a date or ISO 8601 text.
    """
    if str(getattr(column, "dtype", "")).startswith("period"):
        periods = pandas.PeriodIndex(column)
        start_times = decode_time(periods.to_timestamp().to_numpy(), name, row_count)
        key = start_times.key._replace(column=pandas.Series(column))
        return TimeValues(key, start_times.values, declared_frequency=periods.freqstr)
    key = encode_key(column, name, row_count)
    check_no_missing_keys([key])
    key = key._replace(sort_keys=np.ascontiguousarray(key.sort_keys))
    dtype_name = str(getattr(key.column, "dtype", None) or key.column.type).lower()
    if dtype_name.startswith(("date", "timestamp")) and key.time_unit is not None:
        localize = partial(_localize_column, key) if _has_time_zone(dtype_name) else None
        return TimeValues(key, _view_as_dates(key), localize)
    if key.is_integer and not has_categorical_dtype(key.column):
        return TimeValues(key, key.sort_keys)
    if dtype_name.startswith(("float", "double", "halffloat")):
        values = as_floats(as_column(key.column, name))
        if np.isinf(values).any():
            row_index = int(np.isinf(values).argmax())
            raise InputError(f"{name!r} is infinite in {format_row(row_index)}. Remove the row.")
        return TimeValues(key, values)
    if dtype_name.startswith(("timedelta", "duration")):
        values = _convert_durations(np.asarray(key.column), name)
        return TimeValues(key._replace(sort_keys=values.view(np.int64)), values)
    return _decode_distinct_values(key)


def _view_as_dates(key: Key) -> Array:
    assert key.time_unit is not None
    return key.sort_keys.view(f"M8[{np.datetime_data(key.time_unit.dtype)[0]}]")


def _has_time_zone(dtype_name: str) -> bool:
    """Return whether the lowercase name of a date dtype includes a time zone.

    Examples are "datetime64[us, utc]", "timestamp[us, tz=utc]" and Polars'
    "datetime(time_unit='us', time_zone='utc')". Querying narwhals would cost 15 to 45 microseconds.
    """
    return "," in dtype_name and "time_zone=none" not in dtype_name


def _localize_column(key: Key, rows: Integers) -> Array:
    """Return the naive local times at `rows` of a column that has a time zone."""
    series = nw.from_native(key.take_native_values(rows), series_only=True)
    return np.asarray(series.dt.replace_time_zone(None).to_numpy())


def _convert_durations(durations: Array, name: str) -> Array:
    """Return `durations` as times after the epoch, or as integers for months or years."""
    unit, _ = np.datetime_data(durations.dtype)
    if unit in ("Y", "M", "generic"):
        return durations.astype(np.int64)
    if unit in ("ps", "fs", "as"):
        durations = durations.astype("m8[ns]")
    return _view_as_dates(encode_key(np.datetime64(0, "D") + durations, name, len(durations)))


def _decode_distinct_values(key: Key) -> TimeValues:
    """Decode text, Python objects or categories, converting each distinct value once."""
    levels = factorize_key(key.sort_keys)
    labels = key._replace(time_unit=None).take_values(levels.first_row_indices)
    try:
        values, local_values = _convert_labels(labels)
    except _InvalidLabelError as error:
        if has_ordered_dtype(key.column):
            return TimeValues(key, key.sort_keys, is_ordinal=True)
        row_index = int(levels.first_row_indices[error.index])
        raise InputError(
            f"{key.name!r} contains {labels[error.index]!r} in {format_row(row_index)}, which "
            f"{error}. Convert the column to numbers, to an ordered categorical, or to dates, e.g. "
            f"with pd.to_datetime(data[{key.name!r}], format=...) or "
            f"pl.col({key.name!r}).str.to_datetime(format)."
        ) from None
    label_indices = levels.ranks[levels.codes]
    decoded = decode_time(values[label_indices], key.name, len(label_indices))
    key = decoded.key._replace(column=key.column)
    if local_values is None:
        return decoded._replace(key=key)
    return decoded._replace(key=key, localize=lambda rows: local_values[label_indices[rows]])


class _InvalidLabelError(Exception):
    """The label at `index` is not a time. The message completes "which ..."."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


def _convert_labels(labels: Array) -> tuple[Array, Array | None]:
    """Return the labels as numbers or times, and their local times if they have a time zone."""
    if labels.dtype.kind in "bifMm" or (labels.dtype.kind == "u" and labels.max() < 2**63):
        return labels, None
    items = labels.tolist()
    types = set(map(type, items))

    def has_only_types(*bases: type) -> bool:
        return all(issubclass(item_type, bases) for item_type in types)

    if has_only_types(str):
        texts = np.strings.strip(labels.astype(np.dtypes.StringDType()))
        with suppress(ValueError):
            return _parse_extended_format(texts)
        return _convert_datetimes(list(starmap(_parse_datetime, enumerate(texts.tolist()))))
    if has_only_types(datetime.datetime):
        return _convert_datetimes(items)
    if has_only_types(datetime.date, np.datetime64) or hasattr(items[0], "start_time"):
        return np.array([normalize_key_value(item) for item in items], "M8"), None
    if has_only_types(datetime.timedelta, np.timedelta64):
        return np.array(items, "m8"), None
    if has_only_types(datetime.time):
        epoch = datetime.date(1970, 1, 1)
        return _convert_datetimes([datetime.datetime.combine(epoch, item) for item in items])
    if has_only_types(Integral):
        origin = min(items) if max(items) >= 2**63 else 0  # shifts uint64 values into int64
        if min(items) - origin > -(2**63) and max(items) - origin < 2**63:
            return np.array([int(item) - origin for item in items]), None
    elif has_only_types(Real, Decimal):
        return np.array(items, float), None
    raise _InvalidLabelError(0, "is not a number, a date or ISO 8601 text")


def _parse_extended_format(texts: Array) -> tuple[Array, Array | None]:
    """Parse ISO 8601's extended format with NumPy, which is faster than `fromisoformat`.

    Returns the same pair as `_convert_labels`. Raises ValueError for any other format.
    """
    years = np.strings.slice(texts, 4)
    has_year = np.strings.isdecimal(years) & (np.strings.str_len(years) == 4)
    separators = np.strings.slice(texts, 4, 5)
    if not (has_year & ((separators == "") | (separators == "-"))).all():
        raise ValueError  # NumPy would read "20240131" as a year, and "today" as a date
    # NumPy warns about UTC offsets, so parse them separately. They follow the 10-character date.
    offset_starts = np.max([np.strings.rfind(texts, sign, 10) for sign in "Z+-"], axis=0)
    has_offset = offset_starts >= 0
    local_ends = np.where(has_offset, offset_starts, np.strings.str_len(texts))
    local_texts = np.strings.rstrip(np.strings.slice(texts, 0, local_ends))
    if (
        has_offset.any() != has_offset.all()
        or np.strings.lstrip(local_texts, "0123456789-:.T ").any()
    ):
        raise ValueError
    local_values = np.array(local_texts.tolist(), "M8")
    if not has_offset.any():
        return local_values, None
    codes, suffixes = factorize_objects(np.strings.slice(texts, local_ends, None).tolist())
    offsets = [datetime.time.fromisoformat(f"00:00{suffix}").utcoffset() for suffix in suffixes]
    return local_values - np.array(offsets, "m8[us]").astype("m8[s]")[codes], local_values


def _parse_datetime(index: int, text: str) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(text)
    except ValueError:
        raise _InvalidLabelError(index, "is not ISO 8601 text such as '2024-01-31'") from None


def _convert_datetimes(items: list[datetime.datetime]) -> tuple[Array, Array | None]:
    """Return the UTC and local times of aware `items`, or the times and None of naive ones."""
    offsets = np.array([item.utcoffset() for item in items], "m8[us]")
    is_naive = np.isnat(offsets)
    if is_naive.any() and not is_naive.all():
        raise _InvalidLabelError(int(is_naive.argmax()), "has no UTC offset, unlike other rows")
    local_values = np.array(
        [normalize_key_value(item.replace(tzinfo=None)) for item in items], "M8"
    )
    return (local_values, None) if is_naive.all() else (local_values - offsets, local_values)
