"""Build the TimeIndex of a call from its `time` and `freq`, or from a pandas index."""

import datetime
import re
from typing import Any

lazy import pandas

from betahat.data.columns import check_row_count
from betahat.data.grouping import NamedColumns
from betahat.data.time.frequency import Frequency
from betahat.data.time.options import Freq, parse_freq
from betahat.data.time.time_index import ROW_FREQUENCY, RowStructure, TimeIndex
from betahat.errors import InputError

_DEFAULT_INDEX_NAME = "index"
_ISO_DATE = re.compile(r"\d{4}-(0[1-9]|1[0-2])(-\d\d([ T]\d\d:.*)?)?")


def build_time_index(
    row_count: int,
    row_structure: RowStructure,
    by: NamedColumns,
    time: NamedColumns,
    freq: Freq,
    pandas_index: Any,
) -> TimeIndex:
    """Validate `time` and `freq`. If `time` is empty, a `pandas_index` of dates is the time."""
    if (
        not time
        and freq is None
        and (pandas_index is None or type(pandas_index) is pandas.RangeIndex)
    ):
        return TimeIndex(row_count, row_structure, by)
    if len(time) > 1:
        raise InputError(
            f"time must be one column, not {len(time)}. Combine them into one date or number."
        )
    for name, column in time:
        if not hasattr(column, "__len__") or getattr(column, "shape", None) == ():
            raise InputError(f"time must be a column or a column name, not {column!r}.")
        check_row_count(name, len(column), row_count)
    time = time or find_index_time(pandas_index)
    return TimeIndex(
        row_count,
        row_structure,
        by=by,
        time=time,
        freq=validate_freq(freq, has_time=bool(time)),
        multi_index=pandas_index if getattr(pandas_index, "nlevels", 1) > 1 else None,
    )


def validate_freq(freq: Freq, has_time: bool) -> Frequency | None:
    """Parse `freq`. Without a time column, only None and "rows" are valid."""
    frequency = parse_freq(freq)
    if not has_time and frequency not in (None, ROW_FREQUENCY):
        raise InputError(f"freq={freq!r} requires a time column. Pass time=, or omit freq=.")
    return frequency


def find_index_time(index: Any) -> NamedColumns:
    """Return a pandas index of dates, or the only date level of a MultiIndex, as a time column.

    Returns an empty list if there is no such level, or more than one.
    """
    if index is None:
        return []
    levels = index.levels if index.nlevels > 1 else [index]
    date_level_indices = [i for i, level in enumerate(levels) if _is_date_index(level)]
    if len(date_level_indices) != 1:
        return []
    [level_index] = date_level_indices
    name = index.names[level_index]
    column = index
    if index.nlevels > 1:
        # Unlike get_level_values, a Categorical shares the level's codes without copying.
        column = pandas.Categorical.from_codes(
            index.codes[level_index], levels[level_index], validate=False
        )
    return [(_DEFAULT_INDEX_NAME if name is None else str(name), column)]


def _is_date_index(index: Any) -> bool:
    """Return whether `index` has a date dtype, or starts with a date or an ISO 8601 string."""
    if index.dtype.kind == "M" or isinstance(index, pandas.PeriodIndex):
        return True
    if index.dtype.kind not in "OU" or len(index) == 0:
        return False
    first_label = index[0]
    if isinstance(first_label, str):
        return bool(_ISO_DATE.fullmatch(first_label))
    return isinstance(first_label, datetime.date)
