"""Differentiate a formula's terms in one variable, by evaluating them on dual numbers."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, override

import numpy as np

from betahat.analysis.derivatives.autodiff import (
    DualArray,
    apply_chain_rule,
    differentiate_call,
    differentiate_numerically,
    get_tangent,
    has_duals,
    remove_tangents,
)
from betahat.analysis.derivatives.transform_derivatives import (
    differentiate_polynomial_basis,
    differentiate_spline_basis,
)
from betahat.data.columns import Array, ColumnBlock, Floats
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.formula import functions, model_matrix
from betahat.data.formula.contrasts import CategoricalFactor
from betahat.data.formula.evaluator import FormulaEvaluator, NumericFactor
from betahat.data.formula.model_matrix import FormulaSchema
from betahat.data.formula.parser import Factor
from betahat.data.formula.state import TransformState
from betahat.data.formula.transforms import bind_parameters, is_scaling, is_transform
from betahat.data.time.time_index import TimeIndex
from betahat.errors import InputError
from betahat.validation import format_row

_ALL_ROWS = slice(None)


class DifferentiatingEvaluator(FormulaEvaluator):
    """An evaluator that also computes each factor's derivative in `variable`, times `scale`.

    Lags, comparisons, categories and fitted statistics such as `x.mean()` are treated as constants.

    Args:
        table: The data to evaluate on.
        transform_state: The fitted state of the formula's transforms.
        time_index: The time order of the rows of `table`.
        variable: The name of the variable of differentiation.
        scale: A power of two near a typical change in `variable`.
        column_overrides: Columns that replace those of `table`.
        required_rows: The rows on which the derivatives must be finite.
    """

    def __init__(
        self,
        table: DataFrameAdapter,
        transform_state: TransformState,
        time_index: TimeIndex,
        variable: str,
        scale: float = 1.0,
        column_overrides: Mapping[str, Array] | None = None,
        required_rows: slice | Array = _ALL_ROWS,
    ) -> None:
        super().__init__(
            table,
            transform_state,
            time_index,
            column_overrides=column_overrides,
            level_check_rows=required_rows,
        )
        self._variable = variable
        self._scale = scale
        self._required_rows = required_rows
        self._factor_values: dict[Factor, NumericFactor | CategoricalFactor] = {}
        self._factor_tangents: dict[Factor, list[ColumnBlock]] = {}
        self._differentiated_factor: Factor | None = None
        self._factor_text = ""
        self._last_result: Any = None

    def differentiate_term(
        self, schema: FormulaSchema, term_index: int
    ) -> Iterator[list[ColumnBlock]]:
        """Yield the summands of the product rule, each with a block for each column of the term."""
        for factor in schema.formula.terms[term_index].factors:
            self.evaluate_factor(factor)
            if factor in self._factor_tangents:
                self._differentiated_factor = factor
                blocks = model_matrix.build_regressors(schema, self, [term_index])
                self._differentiated_factor = None
                yield blocks

    @override
    def evaluate_factor(self, factor: Factor) -> NumericFactor | CategoricalFactor:
        if factor not in self._factor_values:
            self._factor_text = factor.text
            is_variable = factor.is_column and factor.text == self._variable
            self._last_result = DualArray(None, self._scale) if is_variable else None
            value = self._factor_values[factor] = super().evaluate_factor(factor)
            if isinstance(value, NumericFactor) and has_duals(self._last_result):
                self._factor_tangents[factor] = self._split_tangent(len(value.columns))
        value = self._factor_values[factor]
        if factor == self._differentiated_factor and isinstance(value, NumericFactor):
            return value._replace(columns=self._factor_tangents[factor])
        return value

    def _split_tangent(self, column_count: int) -> list[ColumnBlock]:
        """Return the columns of the latest result's tangent."""
        row_count = self.time_index.row_count
        if isinstance(self._last_result, dict):
            columns = list(map(get_tangent, self._last_result.values()))
        elif np.ndim(self._last_result.value) == 2:
            columns = list(np.broadcast_to(self._last_result.tangent, (row_count, column_count)).T)
        else:
            columns = [self._last_result.tangent]
        return [np.broadcast_to(self._check_finite(column), row_count) for column in columns]

    def _check_finite(self, tangent: Any) -> Any:
        """Return `tangent` with non-finite values set to 0. Raises if a required row has one."""
        is_finite = np.isfinite(tangent)
        if is_finite.all():
            return tangent
        rows = np.arange(self.time_index.row_count)[self._required_rows]
        invalid_rows = rows[~np.broadcast_to(is_finite, self.time_index.row_count)[rows]]
        if len(invalid_rows):
            row = int(invalid_rows[0])
            location = f" in {format_row(row)}" if self.time_index.row_count > 1 else ""
            value = np.asarray(remove_tangents(self.load_variable(self._variable)))[row]
            raise InputError(
                f"{self._factor_text} has no finite derivative that can be computed to 1e-6 at "
                f"{self._variable} = {value:g}{location}. Pass at= with another value, or write "
                "the term with operators and NumPy's ufuncs."
            )
        return np.where(is_finite, tangent, 0.0)

    @override
    def _execute_expression(self, text: str) -> Any:
        self._last_result = super()._execute_expression(text)
        return remove_tangents(self._last_result)

    @override
    def load_variable(self, name: str) -> Any:
        value = super().load_variable(name)
        return DualArray(value, self._scale) if name == self._variable else value

    @override
    def evaluate_comparison(
        self, call_index: int, operation: str, names: tuple[str, ...], left: Any, right: Any
    ) -> Any:
        return super().evaluate_comparison(
            call_index, operation, names, *remove_tangents((left, right))
        )

    @override
    def evaluate_logic(self, operation: str, *operands: Any) -> Any:
        return super().evaluate_logic(operation, *remove_tangents(operands))

    @override
    def lag(self, values: Any, n: int = 1, by: Any = None, *, offset: int | None = None) -> Any:
        if (n if offset is None else offset) == 0:
            return values
        return super().lag(remove_tangents(values), n, remove_tangents(by), offset=offset)

    @override
    def evaluate_call(
        self, call_index: int, function: Any, /, *arguments: Any, **options: Any
    ) -> Any:
        if function in (self.I, self.diff, self.lag):
            return function(*arguments, **options)
        evaluate = partial(super().evaluate_call, call_index, remove_tangents(function))
        value = evaluate(*remove_tangents(arguments), **remove_tangents(options))
        if isinstance(value, CategoricalFactor) or not has_duals((function, arguments, options)):
            return value
        state_key = (self._factor_text, call_index)
        if is_transform(function):
            state = self.transform_state.call_states[state_key]
            return _differentiate_transform(
                function,
                evaluate=evaluate,
                arguments=arguments,
                options=options,
                state=state,
                value=value,
            )
        if state_key in self.transform_state.call_states:  # a fitted statistic, such as x.mean()
            return value
        return differentiate_call(function, arguments, options, value)


def _differentiate_transform(
    function: Any,
    evaluate: Any,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    state: Any,
    value: Any,
) -> Any:
    """Return `value`, the result of `evaluate`, with its tangent. `state` is the fitted state."""
    operand, *parameters = arguments
    if has_duals((parameters, options)):
        raise ValueError("a transform has a derivative only in its first argument")
    operand = np.asarray(remove_tangents(operand), float)
    tangent = get_tangent(arguments[0])
    library = functions.get_builtin_functions()
    if is_scaling(function):
        # Any secant of an affine function equals its derivative. A large step avoids cancellation.
        step = 2.0**60 * float(np.nanmax(np.abs(operand)) or 1)
        slope = (evaluate(operand + step, *parameters, **options) - value) / step
        return DualArray(value, apply_chain_rule(slope, tangent))
    if function is library["poly"]:
        derivatives = differentiate_polynomial_basis(operand, len(value), state)
    elif function is library["bs"]:
        named_arguments = bind_parameters(functions.Call(function, [operand, *parameters], options))
        derivatives = differentiate_spline_basis(operand, len(value), state, named_arguments)
    else:

        def evaluate_basis(x: Floats) -> Any:
            basis = function(np.asarray(x), *parameters, _state=state, **options)
            return getattr(basis, "__wrapped__", basis)

        return differentiate_numerically(evaluate_basis, arguments[:1], {}, value)
    return {
        key: DualArray(column, apply_chain_rule(derivative, tangent))
        for (key, column), derivative in zip(value.items(), derivatives, strict=True)
    }
