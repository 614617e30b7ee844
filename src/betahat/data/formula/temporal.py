"""Dates and durations in formula expressions.

Arithmetic among them uses pandas' integer *ticks* (counts of the dtype's unit), without rounding.
Any other operation converts them to float64 days.
"""

import datetime
import operator
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
lazy import narwhals as nw
lazy import pandas

from betahat.data.columns import Array, Floats, Integers, as_floats
from betahat.data.conversion import as_column
from betahat.data.dtypes import is_missing
from betahat.data.libraries import get_column_library, is_instance_by_name

DATE_TYPES = (datetime.date, np.datetime64)
TEMPORAL_TYPES = (*DATE_TYPES, datetime.timedelta, np.timedelta64)

_MICROSECONDS_PER_DAY = 86_400e6
_UTC_OFFSET = datetime.timedelta(0)
# The ufuncs that are evaluated in integer ticks if all their operands are dates or durations.
TICK_OPERATIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.negative: operator.neg,
    np.absolute: operator.abs,
    np.maximum: lambda left, right: _select_extreme(left, right, operator.ge),
    np.minimum: lambda left, right: _select_extreme(left, right, operator.le),
}
_DURATION_RATIOS: dict[np.ufunc, Callable[..., Any]] = {
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
}


class TemporalType(NamedTuple):
    """Whether a column holds dates or durations, and the time zone of dates."""

    is_date: bool
    zone: datetime.tzinfo | None = None

    def __str__(self) -> str:
        zone = f"in the time zone {self.zone}" if self.zone else "without a time zone"
        return f"dates {zone}" if self.is_date else "durations"


class TemporalArray(NDArrayOperatorsMixin):
    """A column or scalar of dates or durations.

    Sums, differences and comparisons with other dates and durations use integer ticks. Every
    other operation uses `days`.

    Args:
        ticks: A pandas DatetimeIndex, TimedeltaIndex, Timestamp or Timedelta.
        source_days: The floats that `ticks` were rounded from, if any. Arithmetic then uses
            these, so that small perturbations of them are preserved.
    """

    def __init__(self, ticks: Any, source_days: Floats | None = None) -> None:
        self.ticks = ticks
        self.source_days = source_days

    @classmethod
    def from_days(cls, days: Floats, temporal_type: TemporalType) -> TemporalArray:
        """Return the inverse of `days`, with the ticks rounded to microseconds."""
        dtype = "M8[us]" if temporal_type.is_date else "m8[us]"
        with np.errstate(invalid="ignore"):
            ticks = pandas.Index(np.rint(days * _MICROSECONDS_PER_DAY).astype(dtype))
        return cls(_convert_from_utc(ticks, temporal_type.zone), days)

    @cached_property
    def type(self) -> TemporalType:
        return TemporalType(hasattr(self.ticks, "tz"), getattr(self.ticks, "tz", None))

    @cached_property
    def days(self) -> Any:
        """Days since 1970-01-01 UTC, or the duration in days, with NaN for missing values."""
        if self.source_days is not None:
            return self.source_days
        days = as_floats(as_column(np.atleast_1d(self.to_numpy()), "date"))
        days.flags.writeable = False
        return days if np.ndim(self.ticks) else days[0]

    @property
    def _utc_ticks(self) -> Any:
        """The ticks without a time zone: in UTC if they have one, and otherwise unchanged."""
        return self.ticks.tz_convert(None) if self.type.zone else self.ticks

    def to_numpy(self) -> Any:
        """Return the ticks as datetime64 in UTC, or as timedelta64."""
        return self._utc_ticks.to_numpy()

    @property
    def dt(self) -> _DatetimeAccessor:
        return _DatetimeAccessor(pandas.Series(self.ticks).dt, np.isnan(self.days))

    def astype(self, dtype: Any) -> Any:
        """Cast to another calendar unit, in local time, or else cast `days`."""
        if np.dtype(dtype).kind not in "mM":
            return self.days.astype(dtype)
        local = self.ticks.tz_localize(None) if self.type.zone else self.ticks
        return read_temporal(local.to_numpy().astype(dtype))

    def take(self, row_indices: Integers) -> TemporalArray:
        """Return the given rows. The index -1 gives a missing value."""
        ticks = self.ticks.take(row_indices, allow_fill=True, fill_value=pandas.NaT)
        if self.source_days is None:
            return TemporalArray(ticks)
        return TemporalArray(ticks, np.append(self.source_days, np.nan)[row_indices])

    def convert_to(self, temporal_type: TemporalType, description: str) -> TemporalArray:
        """Return the same instants in the time zone of `temporal_type`.

        Raises ValueError, which starts with `description`, if one type is a date and the other a
        duration, or if one has no time zone and the other has a zone other than UTC.
        """
        zones = self.type.zone, temporal_type.zone
        if self.type.is_date != temporal_type.is_date or (
            None in zones and any(zone and zone.utcoffset(None) != _UTC_OFFSET for zone in zones)
        ):
            raise ValueError(
                f"{description} has {self.type}, but {temporal_type} are required. Convert them "
                "to the same type and time zone"
            )
        if self.type == temporal_type:
            return self
        return TemporalArray(
            _convert_from_utc(self._utc_ticks, temporal_type.zone), self.source_days
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.days, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options:
            if ufunc is np.add or ufunc is np.subtract:
                for offset in inputs:
                    if isinstance(offset, pandas.offsets.BaseOffset):
                        ticks = [offset if value is offset else self.ticks for value in inputs]
                        return TemporalArray(TICK_OPERATIONS[ufunc](*ticks))
            if all(map(is_temporal_operand, inputs)):
                return _apply_ufunc(ufunc, align_operands(inputs))
        return getattr(ufunc, method)(*map(get_days, inputs), **options)

    def __getattr__(self, name: str) -> Any:
        """Forward ndarray's methods to `days`."""
        if name.startswith("_") or name in ("ticks", "source_days", "periods"):
            raise AttributeError(name)
        if not hasattr(np.ndarray, name):
            raise AttributeError(
                f"dates have no attribute {name!r}. Use the .dt accessor, as in t.dt.hour"
            )
        return getattr(self.days, name)

    def min(self) -> TemporalArray:
        return TemporalArray(self.ticks.min(skipna=False))

    def max(self) -> TemporalArray:
        return TemporalArray(self.ticks.max(skipna=False))


class PeriodColumn(TemporalArray):
    """A column of pandas Periods, whose ticks are their start times.

    As in pandas, `.dt` has the fields of the periods, and adding an integer shifts by periods.
    """

    def __init__(self, periods: Any) -> None:
        super().__init__(periods.start_time)
        self.periods = periods

    @property
    def dt(self) -> _DatetimeAccessor:
        return _DatetimeAccessor(pandas.Series(self.periods).dt, self.periods.isna())

    def take(self, row_indices: Integers) -> PeriodColumn:
        return PeriodColumn(self.periods.take(row_indices, allow_fill=True, fill_value=pandas.NaT))

    def convert_constant(self, value: Any) -> Any:
        """Return the start of the period that a Period or text names, or else `value`."""
        if isinstance(value, str):
            value = pandas.Period(value, self.periods.freq)
        if not isinstance(value, pandas.Period):
            return value
        if value.freq != self.periods.freq:
            raise ValueError(f"{value!r} does not have the frequency {self.periods.freqstr!r}")
        return value.start_time

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        is_shift = ufunc is np.add or (ufunc is np.subtract and inputs[0] is self)
        if is_shift and method == "__call__":
            other = inputs[1] if inputs[0] is self else inputs[0]
            if isinstance(other, int | np.integer):
                return PeriodColumn(TICK_OPERATIONS[ufunc](self.periods, other))
            if np.asarray(other).dtype.kind == "f" and not isinstance(other, TemporalArray):
                raise ValueError("periods can be shifted only by an integer constant")
        inputs = tuple(map(self.convert_constant, inputs))
        return super().__array_ufunc__(ufunc, method, *inputs, **options)


class _DatetimeAccessor:
    """pandas' `Series.dt`, with results converted for use in an expression."""

    def __init__(self, accessor: Any, is_missing_row: Array) -> None:
        self._accessor = accessor
        self._is_missing_row = is_missing_row

    def __getattr__(self, name: str) -> Any:
        result = getattr(self._accessor, name)
        if callable(result):
            return lambda *arguments, **options: self._convert(result(*arguments, **options))
        return self._convert(result)

    def _convert(self, result: Any) -> Any:
        if isinstance(result, pandas.DataFrame):  # isocalendar() and components
            return _DatetimeAccessor(result, self._is_missing_row)
        if not isinstance(result, pandas.Series):
            return result
        if result.dtype.kind in "biuf":
            return np.where(self._is_missing_row, np.nan, result.to_numpy(float, na_value=np.nan))
        is_period = isinstance(result.dtype, pandas.PeriodDtype)
        if not is_period and (temporal := read_temporal(result)) is not None:
            return temporal
        return np.where(self._is_missing_row, np.array(None), result.to_numpy(object))


def read_temporal(column: Any) -> TemporalArray | None:
    """Return a column of any library as a Temporal, or None if it holds other values."""
    if isinstance(column, TemporalArray):
        return column
    dtype = getattr(column, "dtype", None) or getattr(column, "type", np.dtype(object))
    if isinstance(dtype, np.dtype):
        if dtype.kind == "O":
            return _read_object_column(column)
        return _read_numpy_column(column) if dtype.kind in "mM" else None
    type_name = str(dtype).lower()
    if type_name.startswith("period"):
        return PeriodColumn(pandas.PeriodIndex(column))
    if not type_name.startswith(("date", "timestamp", "duration")):
        return None
    series = nw.from_native(
        column if get_column_library(column) else pandas.Series(column),
        series_only=True,
        pass_through=True,
    )
    if not isinstance(series, nw.Series):  # a PyArrow Array
        return read_temporal(column.to_pandas())
    if zone := getattr(series.dtype, "time_zone", None):
        utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return TemporalArray(
            _convert_from_utc(pandas.DatetimeIndex(utc), getattr(dtype, "tz", zone))
        )
    return read_temporal(series.to_numpy())


def _read_numpy_column(column: Any) -> TemporalArray | None:
    """Convert datetime64 or timedelta64 values to a unit that pandas supports, if possible."""
    values = np.asarray(column)
    unit, _ = np.datetime_data(values.dtype)
    if values.ndim != 1 or (values.dtype.kind == "m" and unit in ("M", "Y")):
        return None
    if unit not in ("s", "ms", "us", "ns"):
        unit = "ns" if unit in ("ps", "fs", "as") else "s"
    values = values.astype(f"={values.dtype.kind}8[{unit}]", copy=False)
    if isinstance(column, np.ma.MaskedArray):
        values = np.where(np.ma.getmaskarray(column), np.array("NaT", values.dtype), values)
    return TemporalArray(pandas.Index(values, copy=False))


def _read_object_column(column: Any) -> TemporalArray | None:
    """Convert Python dates, durations or Periods. Dates use the first value's time zone."""
    first_value = get_first_value(column)
    if is_instance_by_name(first_value, "pandas", "Period"):
        return PeriodColumn(pandas.PeriodIndex(list(column)))
    if not isinstance(first_value, TEMPORAL_TYPES):
        return None
    values = pandas.Index(np.fromiter(column, object), dtype=object)
    if not all(isinstance(value, TEMPORAL_TYPES) for value in values.dropna().unique()):
        return None
    if not isinstance(first_value, DATE_TYPES):
        return TemporalArray(pandas.to_timedelta(values))
    zone = getattr(first_value, "tzinfo", None)
    return TemporalArray(
        _convert_from_utc(pandas.to_datetime(values, utc=True).tz_convert(None), zone)
    )


def get_first_value(column: Any) -> Any:
    """Return the first value that is not missing, or None."""
    if not hasattr(column, "__iter__"):
        return None
    return next((value for value in column if np.ndim(value) or not is_missing(value)), None)


def parse_dates(texts: Any) -> Any:
    """Parse ISO 8601 text, or an array of it, with pandas."""
    try:
        dates = pandas.to_datetime(texts, format="ISO8601")
    except ValueError:
        dates = pandas.NaT
    if dates is pandas.NaT:
        description = repr(texts) if isinstance(texts, str) else "the text column"
        raise ValueError(
            f"{description} is not an ISO 8601 date, such as '2021-03-15' or '2021-03-15 09:30'"
        )
    return dates


def convert_date_labels(labels: Array, zone: datetime.tzinfo | None) -> TemporalArray:
    """Return an object array of dates or ISO 8601 text as a Temporal. Text is local to `zone`."""
    if (temporal := read_temporal(labels)) is not None:
        return temporal
    dates = parse_dates(labels)
    return TemporalArray(dates.tz_localize(zone) if zone and not dates.tz else dates)


def is_temporal_operand(value: Any) -> bool:
    """Return whether `value` can be combined with a Temporal in integer ticks."""
    return isinstance(value, (TemporalArray, str, *TEMPORAL_TYPES))


def align_operands(operands: Any) -> list[TemporalArray]:
    """Return the operands as Temporals, with all dates in the time zone of the first column.

    A date constant without a time zone is a local time in that zone.
    """
    columns = [operand for operand in operands if isinstance(operand, TemporalArray)]
    date_type = next((column.type for column in columns if column.type.is_date), None)
    aligned = []
    for operand in operands:
        if not isinstance(operand, TemporalArray):
            operand = TemporalArray(_convert_constant(operand, date_type))
        if date_type and operand.type.is_date:
            operand = operand.convert_to(date_type, "one operand")
        aligned.append(operand)
    return aligned


def _convert_constant(value: Any, date_type: TemporalType | None) -> Any:
    """Return a Timestamp or Timedelta. Text is a duration if `date_type` is None."""
    if isinstance(value, str) and date_type is None:
        if not any(map(str.isalpha, value)):  # pandas would read "3" as nanoseconds
            raise ValueError(f"the duration {value!r} needs a unit, as in '3 days'")
        return pandas.Timedelta(value)
    if not isinstance(value, (str, *DATE_TYPES)):
        return pandas.Timedelta(value)
    date = parse_dates(value) if isinstance(value, str) else pandas.Timestamp(value)
    if date is pandas.NaT or date.tz or not (date_type and date_type.zone):
        return date
    local = date.tz_localize(date_type.zone, ambiguous="NaT", nonexistent="shift_forward")
    if local is pandas.NaT:
        raise ValueError(f"{date} occurs twice in {date_type.zone}. Add its UTC offset")
    return local


def _apply_ufunc(ufunc: np.ufunc, operands: list[TemporalArray]) -> Any:
    """Evaluate `ufunc` in ticks if it is defined for the operand types, and otherwise in days."""
    days = (operand.days for operand in operands)
    operation = TICK_OPERATIONS.get(ufunc)
    date_count = sum(operand.type.is_date for operand in operands)
    if date_count == 0:
        operation = operation or _DURATION_RATIOS.get(ufunc)
    elif date_count == len(operands) and ufunc in (np.add, np.negative, np.absolute):
        operation = None
    if operation is None:
        return ufunc(*days)
    result = operation(*(operand.ticks for operand in operands))
    source_days = None
    if any(operand.source_days is not None for operand in operands):
        source_days = ufunc(*days)
    if ufunc is np.divide or ufunc is np.floor_divide:
        return np.asarray(result, float) if source_days is None else source_days
    return TemporalArray(result, source_days)


def _select_extreme(left: Any, right: Any, prefers_left: Callable[[Any, Any], Any]) -> Any:
    """Return the elementwise maximum or minimum of ticks. NaT in a column propagates."""
    if np.ndim(left) == 0:
        left, right = right, left
    if np.ndim(left) == 0:
        return left if prefers_left(left, right) else right
    return left.where(prefers_left(left, right) | left.isna(), right)


def _convert_from_utc(ticks: Any, zone: Any) -> Any:
    """Convert naive UTC `ticks` to `zone`, or return them unchanged if it is None."""
    return ticks if zone is None else ticks.tz_localize("UTC").tz_convert(zone)


def get_days(value: Any) -> Any:
    """Return a Temporal as float64 days, and any other value unchanged."""
    return value.days if isinstance(value, TemporalArray) else value
