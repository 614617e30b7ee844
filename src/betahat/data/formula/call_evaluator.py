"""Evaluate function calls, and store the state of those that depend on a whole column."""

import datetime
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from betahat.data.formula import transforms
from betahat.data.formula.elementwise_check import is_elementwise, is_row_aligned
from betahat.data.formula.expressions import compile_expression
from betahat.data.formula.functions import Call, compute_missing_mask, has_rows
from betahat.data.formula.groups import (
    GroupState,
    GroupValues,
    RowGroups,
    broadcast_groups,
    get_group_values,
    is_group_scalar,
)
from betahat.data.formula.reductions import Reduction, identify_reduction
from betahat.data.formula.state import CallId, TransformState
from betahat.data.formula.temporal import TICK_OPERATIONS, TemporalArray, get_days
from betahat.data.time.time_index import TimeIndex
from betahat.errors import InputError

# To test whether a function is elementwise, it is also evaluated on about this many groups.
_PROBED_GROUP_COUNT = 128


class CallEvaluator:
    """Evaluates function calls on one table.

    Args:
        transform_state: In training, a call that depends on a whole column stores its state here,
            for each group if the rows are grouped. Otherwise the stored states are applied.
        time_index: The row count and groups of the table.
        is_training: Whether the table is the training data.
        input_arrays: The current expression may be missing wherever one of these arrays is. Calls
            that introduce missing values append to it.
    """

    def __init__(
        self,
        transform_state: TransformState,
        time_index: TimeIndex,
        is_training: bool,
        input_arrays: list[Any],
    ) -> None:
        self._states = transform_state.call_states
        self._looped_factors = transform_state.looped_factors
        self._group_indices = transform_state.group_indices
        self._time_index = time_index
        self._row_count = time_index.row_count
        self._is_training = is_training
        self._is_grouped = time_index.row_structure == "groups" and bool(time_index.by)
        self._input_arrays = input_arrays
        self._new_groups: RowGroups | None = None

    @cached_property
    def _training_groups(self) -> RowGroups:
        group_index = self._time_index.groups
        return RowGroups.from_offsets(group_index.order, group_index.offsets, self._row_count)

    def evaluate_call(self, call_id: CallId, call: Call) -> Any:
        """Return the result of `call`, using or creating the state stored under `call_id`."""
        if transforms.is_transform(call.function):
            result = self._evaluate_transform(call_id, call)
            self._input_arrays.append(
                next(iter(result.values())) if isinstance(result, dict) else result
            )
            return result
        if call_id in self._states:
            return self._restore_result(call_id)
        if self._is_training and not call.is_known_elementwise:
            reduction = identify_reduction(call, self._row_count)
            if reduction and (reduction.is_temporal_extremum or self._has_state_by_group(call_id)):
                return self._learn_reduction(call_id, reduction)

        inputs = call.list_inputs()
        if any(isinstance(value, TemporalArray) for value in inputs):
            is_tick_operation = any(call.function is ufunc for ufunc in TICK_OPERATIONS)
            if isinstance(call.receiver, TemporalArray) or is_tick_operation:
                return call.function(*call.arguments, **call.keywords)
            call = call.map_inputs(_get_ticks if call.is_from_package("pandas") else get_days)
            inputs = call.list_inputs()
        if group_inputs := [value for value in inputs if isinstance(value, GroupValues)]:
            if not (call.is_known_elementwise and all(map(is_group_scalar, group_inputs))):
                return self._evaluate_by_group(call_id, call, may_be_repeatable=True)
            if isinstance(call.function, np.ufunc) and len(group_inputs) == len(call.arguments):
                return call.function(*call.arguments, **call.keywords)
            call = call.map_inputs(broadcast_groups)

        result = call.invoke(self._row_count)
        if not self._is_training or call.is_known_elementwise:
            return result
        if not any(has_rows(value, self._row_count) for value in inputs):
            return result
        return self._learn_from_result(call_id, call, result)

    def check_whole_column_allowed(self, text: str) -> None:
        """Raise InputError if the estimator requires the factor `text` to be elementwise."""
        consequence = {
            "windows": "so a window would depend on later rows",
            "chunk": "which cannot be streamed",
        }.get(self._time_index.row_structure)
        if consequence:
            raise InputError(
                f"{text} learns from the whole column, {consequence}. Use constants, as in "
                "I(x - 100) or I(x**2)."
            )

    def _has_state_by_group(self, call_id: CallId) -> bool:
        """Return whether the call has a state for each group. Basis parameters are shared."""
        text, call_index = call_id
        return self._is_grouped and call_index not in compile_expression(text).basis_parameter_calls

    def _learn_from_result(self, call_id: CallId, call: Call, result: Any) -> Any:
        """Return the value of `call`, given its `result` on the whole table, and store its state.

        An elementwise call has no state. An aggregate's state is its result, and any other call's
        is None. With grouped rows, a call that is not elementwise is run again for each group.
        """
        is_by_group = self._has_state_by_group(call_id)
        is_aligned = is_row_aligned(result, self._row_count)
        if is_aligned:
            group_rows = self._training_groups.row_indices.values() if is_by_group else ()
            step = len(group_rows) // _PROBED_GROUP_COUNT + 1
            if is_elementwise(call, result, self._row_count, islice(group_rows, 0, None, step)):
                return result
        self.check_whole_column_allowed(call_id[0])
        if is_by_group:
            return self._evaluate_by_group(call_id, call, may_be_repeatable=False)
        is_aggregate = not is_aligned and _is_aggregate(result, self._row_count)
        if is_aggregate and not isinstance(result, tuple | list) and np.size(result) == 1:
            _check_aggregates(call_id, result)
        self._states[call_id] = result if is_aggregate else None
        return result

    def _learn_reduction(self, call_id: CallId, reduction: Reduction) -> Any:
        """Compute `reduction` without a loop over the groups, store it and return it."""
        self.check_whole_column_allowed(call_id[0])
        if not self._has_state_by_group(call_id):
            extremum = reduction.compute_temporal_extremum()
            self._states[call_id] = extremum
            _check_aggregates(call_id, extremum)
            return extremum
        groups = self._training_groups
        if not reduction.skips_missing and reduction.statistic != "size":
            _check_aggregates(call_id, groups.sum_by_group(get_days(reduction.column)))
        self._states[call_id] = GroupState(reduction.compute_by_group(groups), groups.group_count)
        return self._restore_result(call_id)

    def _evaluate_by_group(self, call_id: CallId, call: Call, may_be_repeatable: bool) -> Any:
        """Run `call` in a loop over the groups, and in training store its state.

        Args:
            may_be_repeatable: False if `call` is already known not to be elementwise.
        """
        groups = self._new_groups or self._training_groups
        self._input_arrays.append(groups.presence_column)
        result = groups.apply_call(call)
        if not self._is_training:
            return result
        self._looped_factors.add(call_id[0])
        if isinstance(result, GroupValues):
            values = get_group_values(result)
            if is_group_scalar(result):
                _check_aggregates(call_id, values)
            is_aggregate = is_group_scalar(result) or all(_is_aggregate(value) for value in values)
            self._states[call_id] = GroupState(values, groups.group_count) if is_aggregate else None
        elif not (may_be_repeatable and _is_elementwise_in_largest_group(call, groups)):
            self._states[call_id] = None
        return result

    def _restore_result(self, call_id: CallId) -> Any:
        """Return the stored result of a call, matched to the rows' groups if it has several."""
        state = self._states[call_id]
        if state is None:
            raise InputError(
                f"{call_id[0]} depends on the whole column, so it cannot be evaluated on new "
                "values. Compute it as a column of the data, and fit again."
            )
        if not isinstance(state, GroupState):
            return state
        values = state.values
        text = call_id[0]
        groups = self._find_groups(call_id, state)
        is_looped = text in self._looped_factors
        if (
            is_looped
            and isinstance(groups, RowGroups)
            and isinstance(self._group_indices, int)
            and not compile_expression(text).called_names & {"lag", "diff"}
        ):
            # One group's fit is evaluated on the whole table, but reads only that group's rows.
            # Use its state for every row, and allow the other rows to be missing.
            self._input_arrays.append(
                np.where(groups.group_indices == self._group_indices, 0, np.nan)
            )
            groups = self._group_indices
        if isinstance(groups, int):
            is_temporal = isinstance(values, TemporalArray)
            return TemporalArray(values.ticks[groups]) if is_temporal else values[groups]
        if isinstance(values, list):
            self._input_arrays.append(groups.presence_column)
            return GroupValues(values, groups)
        column = groups.broadcast_to_rows(values)
        self._input_arrays.append(column)
        if isinstance(values, TemporalArray) or not (self._is_training or is_looped):
            return column
        return GroupValues(values, groups)

    def _find_groups(self, call_id: CallId, state: GroupState) -> RowGroups | int:
        """Return the group of each row, or a group index if all the rows are in one group."""
        if self._is_grouped:
            return self._training_groups
        if self._group_indices is None:
            raise InputError(
                f"{call_id[0]} was learned within each group or period, so it has no single value "
                "for new rows. Compute it as a column of the data, and fit again."
            )
        if isinstance(self._group_indices, int):
            return self._group_indices
        if self._new_groups is None:
            self._new_groups = RowGroups(self._group_indices, state.group_count)
        return self._new_groups

    def _evaluate_transform(self, call_id: CallId, call: Call) -> Any:
        """Apply a stateful transform such as `scale` or `bs`. The first call learns its state."""
        is_basis = transforms.is_basis(call.function)
        parameters = transforms.bind_parameters(call) if is_basis else {}
        if is_basis:
            transforms.check_basis_size(call, parameters, self._is_training)
        if not parameters.get("raw"):
            self.check_whole_column_allowed(call_id[0])
        is_scaling = transforms.is_scaling(call.function)
        if call_id not in self._states:
            self._states[call_id] = {}
            if self._has_state_by_group(call_id) and not is_basis:
                group_count = self._training_groups.group_count
                group_states: Any = (
                    transforms.learn_group_scaling(call, self._training_groups)
                    if is_scaling
                    else [{} for _ in range(group_count)]
                )
                self._states[call_id] = GroupState(group_states, group_count)

        state = self._states[call_id]
        if not isinstance(state, GroupState):
            return transforms.apply_transform(call, state, parameters.get("extrapolation"))
        groups = self._find_groups(call_id, state)
        if is_scaling:
            centers, scales = state.values.T
            if isinstance(groups, int):
                return (call.arguments[0] - centers[groups]) / scales[groups]
            return groups.subtract_by_group(call.arguments[0], centers) / groups.broadcast_to_rows(
                scales
            )
        if isinstance(groups, int):
            return transforms.apply_transform(call, state.values[groups])
        return groups.apply_call(
            call,
            lambda group_call, index: transforms.apply_transform(group_call, state.values[index]),
        )


def _get_ticks(value: Any) -> Any:
    return value.ticks if isinstance(value, TemporalArray) else value


def _is_aggregate(result: Any, row_count: int = -1) -> bool:
    """Return whether `result` consists of scalars and arrays with no axis of length `row_count`."""
    if isinstance(result, tuple | list):
        return all(_is_aggregate(item, row_count) for item in result)
    storable_types = (np.ndarray, np.generic, int, float, str, datetime.date, datetime.timedelta)
    return isinstance(result, storable_types) and row_count not in getattr(result, "shape", ())


def _check_aggregates(call_id: CallId, aggregates: Any) -> None:
    if compute_missing_mask(aggregates).any():
        raise InputError(
            f"{call_id[0]} aggregates a column that is empty or has missing values. Use "
            "center(), scale() or a function such as np.nanmean."
        )


def _is_elementwise_in_largest_group(call: Call, groups: RowGroups) -> bool:
    if not groups.row_indices:
        return True
    group_index = max(groups.row_indices, key=lambda index: len(groups.row_indices[index]))
    row_count = len(groups.row_indices[group_index])
    group_call = groups.select_call(call, group_index)
    return is_elementwise(group_call, group_call.invoke(row_count), row_count)
