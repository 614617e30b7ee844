"""Key columns, which identify groups, clusters, categories or periods, and their factorization."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from betahat._ext import key_encoding as kernels
from betahat.caller import warn
from betahat.data.columns import Array, Integers, LookupColumn, check_row_count
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.key_conversion import (
    MISSING_KEY,
    build_flat_array,
    encode_key_column,
    normalize_key_column,
)
from betahat.data.libraries import get_column_library, get_table_library
from betahat.data.text import describe_level_spellings, may_have_spelling_variants
from betahat.errors import LevelSpellingWarning

_FIRST_SEARCH_ROW_COUNT = 1 << 14


class Key(NamedTuple):
    """A key column and its order-preserving int64 encoding.

    Attributes:
        name: The name to show in results and error messages.
        column: The values, as a NumPy array or as a column of the user's library.
        sort_keys: For each row, an integer that compares as its value does, or MISSING_KEY.
        time_unit: For dates and timestamps, the time unit of `sort_keys`. Otherwise None.
        is_integer: Whether `sort_keys` equals the values themselves.
        distinct_texts: For a text key, its distinct values, including any unused categories.
    """

    name: str
    column: Any
    sort_keys: Integers
    time_unit: np.timedelta64 | None = None
    is_integer: bool = False
    distinct_texts: list[str] | None = None

    def select_rows(self, rows: Integers) -> Key:
        """Return the key restricted to `rows`, without `distinct_texts`."""
        return self._replace(
            column=self.take_native_values(rows),
            sort_keys=self.sort_keys[rows],
            distinct_texts=None,
        )

    def take_native_values(self, rows: Integers) -> Any:
        """Return the values in `rows`, with the library and the dtype of `column`."""
        match get_column_library(self.column):
            case "pandas":
                return self.column.iloc[rows].reset_index(drop=True)
            case "polars":
                return self.column.gather(rows)
        return self.column.take(rows)

    def take_values(self, rows: Integers) -> Array:
        """Return the values in `rows`, which must not be missing, as an array. Times are in UTC."""
        if self.time_unit is not None:
            unit, _ = np.datetime_data(self.time_unit.dtype)
            return self.sort_keys[rows].view(f"M8[{unit}]")
        values = self.take_native_values(rows)
        if type(values) is np.ndarray:
            return values
        return build_flat_array(
            values.to_pylist() if hasattr(values, "to_pylist") else list(values)
        )


class KeyLevels(NamedTuple):
    """The factorization of a key into levels, which are its distinct values.

    Attributes:
        codes: For each row, the int32 code of its level. Codes are in order of first appearance.
        ranks: For each code, the index of its level in sorted order. The missing level is last.
        first_row_indices: For each non-missing level, in sorted order, the index of its first row.
    """

    codes: Array
    ranks: Integers
    first_row_indices: Integers

    @property
    def missing_code(self) -> int:
        """The code of the missing level, or -1 if no value is missing."""
        return int(self.ranks.argmax()) if len(self.ranks) > len(self.first_row_indices) else -1

    def build_presence_column(self) -> LookupColumn:
        """Return a column of ones that is missing wherever the key is missing."""
        return LookupColumn(
            base=None,
            codes=self.codes,
            missing_code=self.missing_code,
            lookup=np.ones(len(self.ranks)),
        )


def encode_key(column: Any, name: str, row_count: int) -> Key:
    """Return the Key of `column`: an array-like, a series, an Arrow array or a one-column table.

    Raises:
        InputError: `column` does not have `row_count` rows.
        InputTypeError: `column` is not 1-D, or its values cannot be sorted or hashed.
    """
    if get_table_library(column):
        table = DataFrameAdapter(column)
        if len(table.names) == 1:
            column = table.get_native_column(table.names[0])
    column = normalize_key_column(column, name)
    check_row_count(name, len(column), row_count)
    return Key(name, column, *encode_key_column(column, name))


def warn_key_spellings(keys: Iterable[Key]) -> None:
    """Issue one LevelSpellingWarning for all the `keys` that have several spellings of a level."""
    descriptions = []
    for key in keys:
        if key.distinct_texts and may_have_spelling_variants(key.distinct_texts):
            # `key.distinct_texts` includes unused categories, which must not cause a warning.
            levels = key.take_values(factorize_key(key.sort_keys).first_row_indices).tolist()
            description = describe_level_spellings(key.name, levels)
            if description and description not in descriptions:
                descriptions.append(description)
    if descriptions:
        warn(
            f"{' '.join(descriptions)} They are treated as separate groups. Give each level one "
            "spelling if they are the same.",
            LevelSpellingWarning,
        )


def factorize_key(sort_keys: Integers) -> KeyLevels:
    """Return the levels of `sort_keys`. Hashes the rows, and sorts only the distinct values."""
    codes, first_rows = kernels.factorize_integers(sort_keys)
    distinct_keys = sort_keys[first_rows]
    sorted_codes = np.argsort(distinct_keys - 1)  # MISSING_KEY - 1 wraps to the largest int64
    ranks = np.empty(len(first_rows), np.int64)
    ranks[sorted_codes] = np.arange(len(first_rows))
    is_present = distinct_keys[sorted_codes] != MISSING_KEY
    return KeyLevels(codes, ranks, first_rows[sorted_codes][is_present])


def compute_dense_codes(sort_keys: Integers) -> tuple[Array, int]:
    """Return an int32 code for each row, and the number of codes.

    The codes are unordered, and some may be unused: if the range of `sort_keys` is small, a code
    is the offset from the minimum, which avoids hashing.
    """
    minimum = int(sort_keys.min())
    maximum = int(sort_keys.max())
    if 32 * (maximum - minimum) < len(sort_keys):
        codes = sort_keys.astype(np.int32)
        codes -= np.int64(minimum).astype(np.int32)  # exact, since both casts wrap modulo 2^32
        return codes, maximum - minimum + 1
    codes, first_rows = kernels.factorize_integers(sort_keys)
    return codes, len(first_rows)


def find_first_valid_rows(levels: KeyLevels, is_valid: Callable[[Integers], Array]) -> Integers:
    """Return the index of the first valid row of each level, or -1, in sorted order of levels.

    Searches geometrically growing row ranges, because most levels have an early valid row.

    Args:
        levels: The factorized key.
        is_valid: Maps an array of row indices to a boolean array.
    """
    first_rows = np.where(is_valid(levels.first_row_indices), levels.first_row_indices, -1)
    first_rows = np.append(first_rows, 0)  # for the missing level, which needs no search
    start = 0
    search_row_count = _FIRST_SEARCH_ROW_COUNT
    while start < len(levels.codes) and first_rows.min() < 0:
        is_unresolved = (first_rows < 0)[levels.ranks]  # indexed by code
        rows = start + np.flatnonzero(is_unresolved[levels.codes[start : start + search_row_count]])
        rows = rows[is_valid(rows)][::-1]  # reversed, so that a level's first row is written last
        first_rows[levels.ranks[levels.codes[rows]]] = rows
        start += search_row_count
        search_row_count *= 8
    return first_rows[:-1]


def get_key_values(keys: list[Key], rows: Integers) -> Array:
    """Return the values of one key in `rows`, or an object array of tuples for several keys."""
    columns = [key.take_values(rows) for key in keys]
    if len(columns) == 1:
        return columns[0]
    # `tolist` would convert nanosecond timestamps to integers.
    value_lists = [
        list(column) if column.dtype.kind == "M" else column.tolist() for column in columns
    ]
    return np.fromiter(zip(*value_lists, strict=True), object, len(rows))


def combine_keys(keys: list[Key]) -> Integers:
    """Return sort keys that order rows lexicographically by `keys`, missing if any key is."""
    sort_keys = keys[0].sort_keys
    for key in keys[1:]:
        major = factorize_key(sort_keys)
        minor = factorize_key(key.sort_keys)
        combined = (major.ranks * len(minor.ranks))[major.codes] + minor.ranks[minor.codes]
        combined[(sort_keys == MISSING_KEY) | (key.sort_keys == MISSING_KEY)] = MISSING_KEY
        sort_keys = combined
    return sort_keys
