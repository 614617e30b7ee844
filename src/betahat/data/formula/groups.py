"""Evaluate calls within the groups of `ols_by` and `fama_macbeth`."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
lazy import pandas

from betahat.data.columns import Array, Floats, Integers
from betahat.data.formula.elementwise_check import is_row_aligned
from betahat.data.formula.functions import Call, has_rows, select_rows
from betahat.data.formula.temporal import TemporalArray, get_days
from betahat.errors import InputError, InputTypeError
from betahat.validation import format_row

_SCALAR_TYPES = (int, float, np.integer, np.floating, np.bool_)


class GroupState(NamedTuple):
    """The state of a call for each group, in the sorted order of the groups' keys."""

    values: Any  # A list, an array or a Temporal.
    group_count: int


class RowGroups:
    """The group index of each row. The index `group_count` denotes a missing or unknown group."""

    def __init__(self, group_indices: Integers, group_count: int) -> None:
        self.group_indices = group_indices
        self.group_count = group_count

    @classmethod
    def from_offsets(cls, order: Integers | None, offsets: Integers, row_count: int) -> RowGroups:
        """Return the groups in which group g has the rows `order[offsets[g]:offsets[g + 1]]`.

        If `order` is None, the rows are already sorted. Rows after `offsets[-1]` have no group.
        """
        group_count = len(offsets) - 1
        group_indices = np.repeat(np.arange(group_count + 1), np.diff(offsets, append=row_count))
        if order is not None:
            group_indices[order] = group_indices.copy()
        return cls(group_indices, group_count)

    @cached_property
    def row_indices(self) -> dict[int, Integers]:
        """The row indices of each nonempty group, in input order, by group index."""
        order = np.argsort(self.group_indices, kind="stable")
        offsets = np.searchsorted(
            self.group_indices[order], np.arange(self.group_count + 1)
        ).tolist()
        return {
            index: order[offsets[index] : offsets[index + 1]]
            for index in range(self.group_count)
            if offsets[index] < offsets[index + 1]
        }

    @cached_property
    def presence_column(self) -> Floats:
        """A column that is 0 in the rows that have a group, and NaN in the others."""
        return np.where(self.group_indices < self.group_count, 0, np.nan)

    def broadcast_to_rows(self, values: Any) -> Any:
        """Return each row's entry of `values`, which has one for each group."""
        if isinstance(values, TemporalArray):
            return values.take(
                np.where(self.group_indices < self.group_count, self.group_indices, -1)
            )
        fill_value = np.array(None) if values.dtype == object else np.nan
        return np.append(values, fill_value).take(self.group_indices)

    def subtract_by_group(self, column: Floats, values: Floats) -> Floats:
        """Return a new array of `column` minus each row's entry of `values`."""
        result: Floats = self.broadcast_to_rows(values)
        return np.subtract(column, result, out=result)

    @cached_property
    def row_counts(self) -> Floats:
        return self.sum_by_group(column=None)

    def sum_by_group(self, column: Array | None) -> Floats:
        """Return each group's sum of `column`, or its row count if `column` is None."""
        return np.bincount(self.group_indices, column, self.group_count + 1)[:-1].astype(np.float64)

    def select_call(self, call: Call, group_index: int) -> Call:
        """Return `call` with its arguments restricted to one group."""

        def select_group(value: Any) -> Any:
            if isinstance(value, GroupValues):
                return get_group_values(value)[group_index]
            return select_rows(value, self.row_indices[group_index], len(self.group_indices))

        return call.map_inputs(select_group)

    def apply_call(self, call: Call, invoke_call: Callable[[Call, int], Any] | None = None) -> Any:
        """Run `call` on each group.

        Args:
            invoke_call: Replaces `Call.invoke`. It receives each group's call and group index.

        Returns:
            A column if each result has an entry for each row of its group, otherwise GroupValues.
        """
        results = {}
        for group_index, rows in self.row_indices.items():
            group_call = self.select_call(call, group_index)
            try:
                if invoke_call:
                    results[group_index] = invoke_call(group_call, group_index)
                else:
                    results[group_index] = group_call.invoke(len(rows))
            except InputError, InputTypeError:
                raise
            except Exception as error:
                raise ValueError(f"in the group of {format_row(int(rows[0]))}, {error}") from error
        if all(is_row_aligned(results[i], len(rows)) for i, rows in self.row_indices.items()):
            return self._scatter_results(list(results.values()))
        return GroupValues.from_list(
            [results.get(i, np.nan) for i in range(self.group_count)], self
        )

    def _scatter_results(self, results: list[Any]) -> Any:
        """Return the groups' `results` in row order, with missing values for rows in no group."""
        if not results:
            return self.presence_column
        if isinstance(results[0], dict):
            return {
                name: self._scatter_results([result[name] for result in results])
                for name in results[0]
            }
        rows = np.concatenate(list(self.row_indices.values()))
        source_indices = np.full(len(self.group_indices), -1)
        source_indices[rows] = np.arange(len(rows))
        # A pandas result keeps its type, to preserve its methods and the order of its categories.
        if not isinstance(results[0], np.ndarray | list):
            series = pandas.concat(map(pandas.Series, results), ignore_index=True)
            return series.reindex(source_indices).reset_index(drop=True)
        values = np.concatenate(results)
        is_numeric = values.dtype.kind in "biuf"
        missing_row = np.full((1, *values.shape[1:]), np.nan if is_numeric else None)
        return np.concatenate([values, missing_row])[source_indices]


class GroupValues(NDArrayOperatorsMixin):
    """One value for each group, such as its mean. In arithmetic with a column it is broadcast.

    `values` is an array if the values are scalars, and otherwise a list.
    """

    def __init__(self, values: Any, groups: RowGroups) -> None:
        self._values = values
        self._groups = groups

    @classmethod
    def from_list(cls, values: list[Any], groups: RowGroups) -> GroupValues:
        if all(isinstance(value, _SCALAR_TYPES) for value in values):
            return cls(np.array(values), groups)
        if all(isinstance(value, str) for value in values):
            return cls(np.array(values, object), groups)
        return cls(values, groups)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if not is_group_scalar(self):
            raise ValueError("it does not return one value for each row of each group")
        return np.asarray(self._groups.broadcast_to_rows(self._values), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        call = Call(getattr(ufunc, method), [get_days(value) for value in inputs], keywords)
        group_inputs = [value for value in inputs if isinstance(value, GroupValues)]
        other_inputs = [value for value in call.arguments if not isinstance(value, GroupValues)]
        if method == "__call__" and all(map(is_group_scalar, group_inputs)):
            if all(np.ndim(value) == 0 for value in other_inputs):
                operands = (get_group_values(value) for value in call.arguments)
                return GroupValues(ufunc(*operands, **keywords), self._groups)
            if any(has_rows(value, len(self._groups.group_indices)) for value in other_inputs):
                return ufunc(*map(broadcast_groups, call.arguments), **keywords)
        return self._groups.apply_call(call)

    def __iter__(self) -> Iterator[GroupValues]:
        """Unpack each group's sequence, as in `np.clip(x, *np.quantile(x, [0.05, 0.95]))`."""
        sequences = {group: value for group, value in enumerate(self._values) if np.ndim(value)}
        lengths = set(map(len, sequences.values()))
        if len(lengths) != 1:
            raise ValueError(
                "unpacking with * requires a sequence of the same length in every group"
            )
        for index in range(lengths.pop()):
            items = [
                sequences[group][index] if group in sequences else np.nan
                for group in range(self._groups.group_count)
            ]
            yield GroupValues.from_list(items, self._groups)

    def __getattr__(self, name: str) -> Any:
        """Return the attribute of each group's value, as for the method in `x[x > 0].mean()`."""
        if name.startswith("_") or name in ("shape", "ndim", "dtype"):
            raise AttributeError(name)
        return self._groups.apply_call(Call(getattr, [self, name], {}))


def get_group_values(value: Any) -> Any:
    """Return the array or list in a GroupValues, and any other value unchanged."""
    return value._values if isinstance(value, GroupValues) else value


def is_group_scalar(value: Any) -> bool:
    """Return whether `value` is a GroupValues with one scalar for each group."""
    return isinstance(value, GroupValues) and isinstance(value._values, np.ndarray)


def broadcast_groups(value: Any) -> Any:
    """Return GroupValues as a column, and any other value unchanged."""
    return np.asarray(value) if isinstance(value, GroupValues) else value
