"""The results of rolling and expanding regressions."""

from functools import cached_property
from typing import Any

import numpy as np

from betahat.data.columns import Array, Floats, Integers
from betahat.data.grouping import GroupIndex
from betahat.data.keys import Key
from betahat.engine.batch.execution import BatchSolution
from betahat.engine.batch.problem import OutputMode
from betahat.engine.batch.records import FitRecords
from betahat.results.fits import Fits, FitsState
from betahat.results.immutable import make_read_only


class WindowFits(Fits):
    """A fit for each row, in the input's order, on the window that ends there.

    With several responses, they are the second axis.
    """

    _selected_rows: Integers | None
    _has_time_argument: bool  # otherwise any time is the pandas index, which data frames keep

    def __init__(
        self,
        records: FitRecords,
        batch: BatchSolution,
        series: GroupIndex,
        *,
        pandas_index: Any,
        has_time_argument: bool,
    ) -> None:
        selected_rows = batch.selected_rows
        if pandas_index is not None and selected_rows is not None:
            pandas_index = pandas_index[selected_rows]
        state = FitsState(
            spec=batch.rows.design.spec,
            records=records,
            batch=batch,
            group_keys=[_copy_key(key, selected_rows) for key in series.keys],
            time_key=_copy_key(series.time, selected_rows) if series.time else None,
            pandas_index=pandas_index,
        )
        super().__init__(state)
        self.__dict__.update(_selected_rows=selected_rows, _has_time_argument=has_time_argument)

    @cached_property
    def keys(self) -> Array | None:
        """The labels or indices of the responses, if there are several."""
        responses = self._state.spec.responses
        return make_read_only(responses.get_keys()) if responses else None

    @property
    def rows(self) -> Integers:
        """The index in the input of each window's last row."""
        if self._selected_rows is None:
            return np.arange(len(self))
        return make_read_only(self._selected_rows)

    @cached_property
    def resid(self) -> Floats:
        """The residual of each row in its own window."""
        return self._evaluate_rows(OutputMode.RESIDUALS)

    @cached_property
    def predicted(self) -> Floats:
        """The out-of-sample prediction of each row, from the latest window of an earlier time."""
        return self._evaluate_rows(OutputMode.PREDICTIONS)

    def _evaluate_rows(self, mode: OutputMode) -> Floats:
        values = self._state.get_batch().evaluate_training_rows(mode)
        return make_read_only(values[0] if self.keys is None else values.T)

    def _build_key_columns(self, fit_indices: Integers) -> list[tuple[str, Any]]:
        windows = self._get_window_indices(fit_indices)
        keys = list(self._state.group_keys)
        if self._state.time_key and self._has_time_argument:
            keys.append(self._state.time_key)
        columns = [(key.name, key.take_native_values(windows)) for key in keys]
        columns = columns or [("row", self.rows[windows])]
        if self.keys is not None:
            columns.append(("response", self.keys[fit_indices % len(self.keys)]))
        return columns

    def _select_pandas_index(self, fit_indices: Integers) -> Any:
        index = self._state.pandas_index
        return None if index is None else index[self._get_window_indices(fit_indices)]

    def _get_window_indices(self, fit_indices: Integers) -> Integers:
        return fit_indices if self.keys is None else fit_indices // len(self.keys)


def _copy_key(key: Key, selected_rows: Integers | None) -> Key:
    """Return the key of each window, in memory that the user cannot modify."""
    if selected_rows is not None:
        return key.select_rows(selected_rows)
    if not isinstance(key.column, np.ndarray):
        return key
    column = key.column.copy()
    is_own_sort_key = key.column.dtype == np.int64 and np.may_share_memory(
        key.column, key.sort_keys
    )
    return key._replace(
        column=column, sort_keys=column if is_own_sort_key else key.sort_keys.copy()
    )
