"""Detect misread CSV headers and spreadsheet totals rows."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from betahat._ext import key_encoding as kernels
from betahat.data.columns import ColumnBlock, Floats, Integers, as_floats

_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "vertical bars", ",": "commas", " ": "spaces"}
# The last three characters are a UTF-8 byte order mark decoded as Latin-1.
_NAME_PADDING = " \t\xa0\"'#\ufeff\u200b\xef\xbb\xbf"
_MAX_UNSAMPLED_ROW_COUNT = 1024
_TOTAL_TOLERANCE = 1e-3  # relative; allows for cells that were rounded on export


def describe_header_problem(name: str, names: Sequence[str]) -> str:
    """Return the likely cause and remedy if `names` lacks `name` due to a misread header, or ""."""
    for candidate in names:
        if candidate.strip(_NAME_PADDING) == name:
            return (
                f"The name {candidate!r} includes white space, quotes, a comment marker or a "
                "byte order mark. Strip them from the column names."
            )
    for candidate in names:
        if "\0" in candidate:
            return "The names contain NUL characters, so the file may be UTF-16. Set its encoding."
        for separator, description in _SEPARATORS.items():
            fields = [field.strip(_NAME_PADDING) for field in candidate.split(separator)]
            if name in fields and (len(names) == 1 or separator not in ", "):
                return (
                    f"The header was read as one name, so the file is separated by {description}. "
                    f"Read it with {separator!r} as the separator."
                )
    # pandas and Polars generate these names for empty header cells.
    is_generated = re.compile(r"Unnamed: \d+|_duplicated_\d+|").fullmatch
    if len(names) == 1 or any(map(is_generated, names[1:])):
        return "If the file has title, comment or empty rows above its header, skip them."
    if any(re.fullmatch(r"-?\d+\.\d+", candidate) for candidate in names):
        return "The names look like data. If the file has no header row, pass names to the reader."
    return ""


def find_total(column: ColumnBlock) -> tuple[slice, int] | None:
    """Find a value of `column` that is the sum of the others.

    The candidates are the last non-missing value, the first, and the one before a final mean.
    A long column is summed only if a value at one end is an outlier relative to 16 sampled rows.

    Returns:
        `(rows, index)` such that `column[rows][index]` is the sum of `column[rows][:index]`, or
        None if there is no such value.
    """
    row_count = column.shape[0]
    values = column if type(column) is np.ndarray and column.dtype == np.float64 else None
    if row_count > _MAX_UNSAMPLED_ROW_COUNT:
        sample = as_floats(column, _get_sample_rows(row_count)) if values is None else values
        if not (kernels.ends_in_outlier(sample) or kernels.ends_in_outlier(sample[::-1])):
            return None
    if values is None:
        values = as_floats(column)
    if (index := kernels.find_sum_row(values, _TOTAL_TOLERANCE)) >= 0:
        return slice(None), index
    if row_count < 4:
        return None
    # These O(1) tests avoid further sums for most columns. They are negated so that NaN passes.
    get_value = values.item
    may_start_with_total = not abs(get_value(0)) < abs(get_value(1)) + abs(get_value(2))
    if may_start_with_total and (index := kernels.find_sum_row(values[::-1], _TOTAL_TOLERANCE)) > 0:
        return slice(None, None, -1), index
    # A total equals the mean times the number of non-missing values, which is at least 3.
    may_end_with_mean = not abs(get_value(-2)) <= (2 + row_count / 20) * abs(get_value(-1))
    if may_end_with_mean:
        last_row = row_count - 1
        while last_row > row_count - 4 and math.isnan(get_value(last_row)):
            last_row -= 1
        if (index := kernels.find_sum_row(values[:last_row], _TOTAL_TOLERANCE)) >= 0:
            return slice(last_row), index
    return None


def is_totals_row(index: int, columns: Iterable[Floats], text_cells: Iterable[object]) -> bool:
    """Return whether row `index`, which has one column's sum, is a totals row, not a coincidence.

    That requires "total" or "sum" in one of its `text_cells`, or two `columns` in which it is the
    sum of the earlier rows and has more than twice the magnitude of any of them.
    """
    if any(re.search(r"(?i)\b(totals?|sum)\b", str(cell)) for cell in text_cells):
        return True
    sum_count = sum(
        kernels.find_sum_row(values, _TOTAL_TOLERANCE) == index
        and bool(abs(values[index]) / 2 > np.nanmax(np.abs(values[:index])))
        for values in columns
    )
    return sum_count >= 2


@lru_cache(maxsize=8)
def _get_sample_rows(row_count: int) -> Integers:
    """Return the first 4 row indices, 12 pseudorandom ones and the last 4."""
    random_rows = np.sort(np.random.default_rng(0).integers(4, row_count - 4, size=12))
    return np.concatenate([np.arange(4), random_rows, np.arange(row_count - 4, row_count)])
