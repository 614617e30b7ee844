"""Comparisons and logical operations. Results are 0 or 1, and NaN where an operand is missing."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from numbers import Number
from typing import Any

import numpy as np
lazy import pandas

from betahat.data.columns import Array, Floats
from betahat.data.formula.functions import compute_missing_mask
from betahat.data.formula.temporal import (
    DATE_TYPES,
    TEMPORAL_TYPES,
    PeriodColumn,
    TemporalArray,
    TemporalType,
    align_operands,
    convert_date_labels,
    get_days,
    get_first_value,
    is_temporal_operand,
    parse_dates,
    read_temporal,
)

ORDERINGS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
COMPARISONS = ORDERINGS | {"equal": operator.eq, "not_equal": operator.ne}
MEMBERSHIP_TESTS = ("in", "not in")
# Integers that a date may be compared with, as days since 1970. Others, such as 2021 or 20210315,
# are probably years or encoded dates, and raise an error.
_PLAUSIBLE_DAYS = range(2200, 100_000)


def apply_logic(operation: str, operands: Sequence[Any]) -> Floats:
    """Apply NumPy's `logical_and`, `logical_or` or `logical_not`."""
    function = getattr(np, operation)
    result = reduce(function, operands) if len(operands) > 1 else function(*operands)
    return np.asarray(np.where(compute_missing_mask(*operands), np.nan, result))


def convert_dates(operation: str, operands: list[Any], date_type: TemporalType | None) -> list[Any]:
    """Return the operands with their columns as Temporals, if dates or durations are compared.

    That is the case if an operand holds them, or if text is ordered against an ISO 8601 constant.

    Args:
        date_type: The type of the dates that float operands, such as `t + 1`, were computed from.
    """
    operands = [_convert_column(operand) for operand in operands]
    if periods := next((value for value in operands if isinstance(value, PeriodColumn)), None):
        operands = [periods.convert_constant(operand) for operand in operands]
    if date_type and any(
        isinstance(value, DATE_TYPES) or _is_date_text(value) for value in operands
    ):
        operands = [
            TemporalArray.from_days(value, date_type) if _is_float_array(value) else value
            for value in operands
        ]
    temporals = [operand for operand in operands if isinstance(operand, TemporalArray)]
    if not (
        temporals
        or any(isinstance(operand, TEMPORAL_TYPES) for operand in operands)
        or (operation in ORDERINGS and any(map(_is_date_text, operands)))
    ):
        return operands
    zone = temporals[0].type.zone if temporals else None
    return [
        convert_date_labels(value, zone) if is_label_array(value) else value for value in operands
    ]


def compare_operands(
    operation: str, operands: list[Any], precision: np.dtype[Any] | None
) -> Floats:
    """Compare two operands, or for a membership test the first with all the others.

    Args:
        operands: As returned by `convert_dates`.
        precision: A narrow float type to which both sides are rounded first.
    """
    is_membership = operation in MEMBERSHIP_TESTS
    is_missing = compute_missing_mask(*(operands[:1] if is_membership else operands))
    if any(isinstance(operand, TemporalArray) for operand in operands):
        operands = _align_temporals(operands)
    elif any(map(is_label_array, operands)):
        operands = _align_labels(operands, is_missing)
    else:
        operands = _align_numbers(operands, precision)
    if not is_membership:
        return np.asarray(np.where(is_missing, np.nan, COMPARISONS[operation](*operands)))
    column, *items = operands
    if isinstance(column, pandas.Index):
        is_member = column.isin(items)
    else:
        is_member = np.isin(column, np.array(items, object if is_label_array(column) else None))
    return np.asarray(np.where(is_missing, np.nan, is_member ^ (operation == "not in")))


def list_items(container: Any) -> list[Any]:
    """Return the values on the right of `in`. A scalar, as in `g in ('a')`, is one value."""
    if isinstance(container, str) or not isinstance(container, Iterable):
        return [container]
    if hasattr(container, "to_pylist"):
        return list(container.to_pylist())
    return list(container.ravel() if isinstance(container, np.ndarray) else container)


def is_label_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "OUT"


def _is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "f"


def _convert_column(operand: Any) -> Any:
    """Return a column of any library as a Temporal or NumPy array, and a scalar unchanged."""
    if isinstance(operand, TemporalArray) or not getattr(operand, "shape", ()):
        return operand
    if (temporal := read_temporal(operand)) is not None:
        return temporal
    array = np.asarray(operand)
    if array is not operand and array.dtype == object:  # pandas uses NaN for missing labels.
        return np.where(pandas.isna(array), np.array(None), array)
    return array


def _is_date_text(value: Any) -> bool:
    if not isinstance(value, str) or "-" not in value[1:]:
        return False
    try:
        parse_dates(value)
    except ValueError:
        return False
    return True


def _align_temporals(operands: list[Any]) -> list[Any]:
    """Return the operands as ticks in one time zone, or as float days if any is numeric."""
    if all(map(is_temporal_operand, operands)):
        temporals = align_operands(operands)
        non_missing = [temporal for temporal in temporals if temporal.ticks is not pandas.NaT]
        if len({temporal.type.is_date for temporal in non_missing}) > 1:
            raise ValueError("a date is compared with a duration")
        return [temporal.ticks for temporal in temporals]
    if any(isinstance(operand, TemporalArray) and operand.type.is_date for operand in operands):
        for operand in operands:
            if isinstance(operand, int | np.integer) and int(operand) not in _PLAUSIBLE_DAYS:
                raise ValueError(
                    f"dates are compared with the integer {operand}. Write a date such as "
                    "'2021-03-15', or compare a field such as t.dt.year"
                )
    return _align_numbers([get_days(operand) for operand in operands], precision=None)


def _align_labels(operands: list[Any], is_missing: Array) -> list[Any]:
    """Return the operands with label arrays that can be compared elementwise.

    Missing labels are replaced by a value of the same type. Labels that are compared with text,
    such as intervals, are converted with `str`.
    """
    first_values = [
        get_first_value(value) if is_label_array(value) else value for value in operands
    ]
    has_text = any(isinstance(first_value, str) for first_value in first_values)
    aligned_operands = []
    for operand, first_value in zip(operands, first_values, strict=True):
        if is_label_array(operand):
            if isinstance(first_value, str):
                _check_text_operands(first_values)
            elif has_text and first_value is not None:
                codes, levels = pandas.factorize(operand)
                operand = np.array([*map(str, levels), None], object)[codes]
            if is_missing.any():
                operand = np.where(is_missing, np.array("" if has_text else first_value), operand)
        aligned_operands.append(operand)
    return aligned_operands


def _check_text_operands(first_values: list[Any]) -> None:
    if any(isinstance(first_value, Number | np.ndarray) for first_value in first_values):
        raise ValueError("a column of text is compared with numbers")


def _align_numbers(operands: list[Any], precision: np.dtype[Any] | None) -> list[Any]:
    """Check that the operands are numeric, and round them to `precision` unless it is None."""
    if any(np.ndim(operand) for operand in operands):
        for operand in operands:
            if isinstance(operand, (str, *TEMPORAL_TYPES)):
                description = "text" if isinstance(operand, str) else "a date or duration"
                raise ValueError(f"{operand!r} is {description}, but it is compared with numbers")
    if precision is None:
        return operands
    return [_round_to_precision(operand, precision) for operand in operands]


def _round_to_precision(values: Any, precision: np.dtype[Any]) -> Any:
    """Round to a narrow float type, except where that would overflow or underflow to 0."""
    values = np.asarray(values, np.float64)
    rounded = values.astype(precision)
    return np.where(np.isfinite(rounded) & (rounded != 0), rounded, values)
