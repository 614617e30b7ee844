"""Detect calls whose result for one row depends on other rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
lazy import pandas

from betahat.data.columns import Array, Integers
from betahat.data.formula.contrasts import CategoricalFactor
from betahat.data.formula.functions import Call, has_rows, is_column
from betahat.data.formula.temporal import PeriodColumn, TemporalArray
from betahat.data.key_conversion import MISSING_KEY

_SAMPLE_SIZE = 48
_MISSING_SAMPLE_SIZE = 4


def is_row_aligned(result: Any, row_count: int) -> bool:
    """Return whether a call's result has one entry for each row."""
    if isinstance(result, dict):
        return bool(result) and all(is_row_aligned(value, row_count) for value in result.values())
    return len(result) == row_count if isinstance(result, list) else has_rows(result, row_count)


def is_elementwise(
    call: Call, result: Any, row_count: int, extra_samples: Iterable[Integers] = ()
) -> bool:
    """Return whether `call` on samples of the rows reproduces their entries of `result`.

    This is a heuristic. `extra_samples` has arrays of row indices to test besides the default ones.
    """
    if call.is_known_elementwise:
        return True
    expected = _convert_to_array(result)
    try:
        return all(
            are_close(
                _convert_to_array(call.select_rows(rows, row_count).invoke(len(rows))),
                expected[rows],
            )
            for samples in (_sample_with_missing_rows(call, row_count), extra_samples)
            for rows in samples
        )
    except Exception:  # The function fails without the other rows.
        return False


def _sample_with_missing_rows(call: Call, row_count: int) -> Iterator[Integers]:
    """Yield each sample, then again with rows that have missing values, to detect imputation."""
    missing_rows = [
        np.nonzero(pandas.isna(np.asarray(column)))[0][:_MISSING_SAMPLE_SIZE]
        for column in call.list_inputs()
        if has_rows(column, row_count)
    ]
    for rows in _sample_rows(call, row_count):
        yield rows
        if any(map(len, missing_rows)):
            yield np.concatenate([rows, *missing_rows])


def _sample_rows(call: Call, row_count: int) -> Iterator[Integers]:
    """Yield evenly spaced rows, then the lowest and highest of them in each float argument.

    The first sample has nearly the same quantiles as the column, so it can miss a median split or a
    winsorization. The one-sided samples do not.
    """
    if row_count < 3:
        return
    spaced_rows = np.linspace(row_count // 3, row_count - 1, _SAMPLE_SIZE).astype(np.int64)
    rows = np.unique(spaced_rows)[::-1]  # Reversed, to detect a dependence on row order.
    yield rows
    for column in call.list_inputs():
        if is_column(column, row_count) and column.dtype.kind == "f":
            non_missing_rows = rows[~np.isnan(column[rows])]
            if len(non_missing_rows):
                sorted_rows = non_missing_rows[np.argsort(column[non_missing_rows])]
                tail_size = len(sorted_rows) // 4 + 1
                yield np.append(sorted_rows[:tail_size], np.nanargmin(column))
                yield np.append(sorted_rows[-tail_size:], np.nanargmax(column))


def make_probe_rows(column: Array | TemporalArray, row_count: int) -> Array | TemporalArray:
    """Return `row_count` rows: the column's last value at index 1, between synthetic values."""
    offsets = np.arange(row_count) - 1
    if isinstance(column, PeriodColumn):
        return PeriodColumn(column.periods[[-1] * row_count] + offsets)
    if isinstance(column, TemporalArray):
        return TemporalArray(column.ticks[[-1] * row_count] + offsets * np.timedelta64(37, "h"))
    values = column[[-1] * row_count]
    if values.dtype.kind == "f":  # Scale and shift, so that the values differ even if they are 0.
        return np.asarray(values * (offsets + 2) / 2 + offsets**2 / 4)
    values[0] = "\x01"  # These two labels sort before and after ordinary text.
    values[-1] = "\uffff"
    return values


def extract_row(value: Any, row_index: int) -> Array:
    """Return one row of an expression's value."""
    if isinstance(value, CategoricalFactor):
        is_missing = value.key.sort_keys[row_index] == MISSING_KEY
        return np.array([np.nan]) if is_missing else value.key.take_values(np.array([row_index]))
    array = _convert_to_array(value)
    return array[row_index : row_index + 1] if array.ndim else array


def are_close(actual: Array, expected: Array) -> bool:
    """Return whether numbers agree to 1e-9, or other values wherever `expected` has one."""
    if expected.dtype.kind in "biuf" and actual.dtype.kind in "biuf":
        return np.allclose(actual, expected, rtol=1e-9, atol=0, equal_nan=True)
    return bool(((actual == expected) | pandas.isna(expected)).all())


def _convert_to_array(value: Any) -> Array:
    return np.column_stack(list(value.values())) if isinstance(value, dict) else np.asarray(value)
