"""Group rows by key columns, and sort each group by time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat._ext import key_encoding as kernels
from betahat.data.arguments import ArgumentResolver, get_column_name
from betahat.data.columns import Integers
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.key_conversion import MISSING_KEY
from betahat.data.keys import Key, combine_keys, encode_key, factorize_key
from betahat.data.libraries import get_table_library
from betahat.errors import InputError
from betahat.validation import format_row

type NamedColumns = list[tuple[str, Any]]

_DUPLICATE_SAMPLE_SIZE = 8192  # values that are checked for duplicates before a comparison sort
_SORTED_PREFIX_SIZE = 1000  # values that are checked for order before the whole column is


class GroupIndex(NamedTuple):
    """A permutation that sorts the rows by group, and the boundaries of the groups.

    A *position* is an index into the sorted rows. Rows with a missing key belong to no group, and
    have the positions from `offsets[-1]` on.
    """

    keys: list[Key]
    time: Key | None  # the sort key within each group; None for input order
    order: Integers | None  # the row index at each position; None for the identity permutation
    offsets: Integers  # group g has the positions offsets[g] to offsets[g + 1] - 1

    @property
    def rows(self) -> Integers:
        """The row index at each position that belongs to a group."""
        position_count = self.offsets[-1]
        return np.arange(position_count) if self.order is None else self.order[:position_count]

    @property
    def first_rows(self) -> Integers:
        """The row index at the first position of each group."""
        return self.offsets[:-1] if self.order is None else self.order[self.offsets[:-1]]


def resolve_key_columns(
    value: Any, parameter_name: str, resolver: ArgumentResolver
) -> NamedColumns:
    """Return the (name, column) pairs of a key argument such as `by`, `time` or `absorb`.

    `value` is a column, a column name, a list of either, or a table. Unnamed columns are named
    after `parameter_name`.
    """
    if get_table_library(value):
        table = DataFrameAdapter(resolver.resolve_column(value, parameter_name))
        return [(name, table.get_native_column(name)) for name in table.names]
    references = value if _is_column_list(value, resolver) else [value]
    columns = []
    for number, reference in enumerate(references, start=1):
        if isinstance(reference, str):
            name = reference
        else:
            default_name = parameter_name if len(references) == 1 else f"{parameter_name}{number}"
            name = get_column_name(reference) or default_name
        columns.append((name, resolver.resolve_column(reference, parameter_name)))
    return columns


def _is_column_list(value: Any, resolver: ArgumentResolver) -> bool:
    """Return whether `value` lists columns or column names, rather than one column's values."""
    if not (isinstance(value, list | tuple) and value):
        return False
    first_item = value[0]
    if isinstance(first_item, str):
        table = resolver.table
        return table is not None and (first_item in table or len(value) != table.count_rows())
    return np.ndim(first_item) == 1 and not isinstance(first_item, tuple)


def group_rows(by: Sequence[Key | tuple[str, Any]], row_count: int) -> GroupIndex:
    """Group the rows by Keys or (name, column) pairs, keeping input order within each group."""
    keys = [key if isinstance(key, Key) else encode_key(key[1], key[0], row_count) for key in by]
    if not keys:
        return GroupIndex(keys, None, None, np.array([0, row_count]))
    order, offsets = _sort_by_key(combine_keys(keys))
    return GroupIndex(keys, None, order, offsets)


def sort_by_time(groups: GroupIndex) -> GroupIndex:
    """Return `groups` with each group stably sorted by `groups.time`."""
    assert groups.time
    order = _argsort_if_distinct(groups.time.sort_keys)
    if order is None:
        order, _ = _sort_by_key(groups.time.sort_keys)
    if groups.keys:
        order, _ = _sort_by_key(combine_keys(groups.keys), initial_order=order)
    return groups._replace(order=order)


def check_no_missing_keys(keys: list[Key]) -> None:
    """Raise InputError at the first missing value of any of `keys`."""
    for key in keys:
        if key.sort_keys.min(initial=0) == MISSING_KEY:
            row_index = int(key.sort_keys.argmin())
            raise InputError(
                f"{key.name!r} is missing in {format_row(row_index)}. Fill the missing values, or "
                "remove those rows."
            )


def _argsort_if_distinct(sort_keys: Integers) -> Integers | None:
    """Return the order of `sort_keys`, or None if any value is repeated.

    For distinct values, NumPy's unstable sort is faster than a counting sort, with the same result.
    """
    sample = sort_keys[:: len(sort_keys) // _DUPLICATE_SAMPLE_SIZE + 1]
    if len(np.unique(sample)) < len(sample):
        return None
    order = np.argsort(sort_keys)
    return order if np.diff(sort_keys[order]).all() else None


def _sort_by_key(
    sort_keys: Integers, initial_order: Integers | None = None
) -> tuple[Integers | None, Integers]:
    """Return the `order` and `offsets` of a GroupIndex, by a stable counting sort.

    Tied rows keep their `initial_order`, which defaults to input order. In that default case,
    sorted input is detected and not sorted again.
    """
    if initial_order is None and len(sort_keys) and sort_keys[0] != MISSING_KEY:
        prefix = sort_keys[:_SORTED_PREFIX_SIZE]
        if (prefix[1:] >= prefix[:-1]).all():
            group_starts = np.flatnonzero(sort_keys[1:] != sort_keys[:-1]) + 1
            if (sort_keys[group_starts] > sort_keys[group_starts - 1]).all():
                return None, np.concatenate([[0], group_starts, [len(sort_keys)]])
    levels = factorize_key(sort_keys)
    order, offsets = kernels.sort_by_code(levels.codes, levels.ranks, initial_order)
    return order, offsets[: len(levels.first_row_indices) + 1]
