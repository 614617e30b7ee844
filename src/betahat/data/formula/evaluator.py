"""Evaluate a formula's factors on a table."""

import operator
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from betahat.data.columns import Array, ColumnBlock, Floats, as_floats
from betahat.data.conversion import as_column
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.dtypes import has_categorical_dtype, is_text_or_categorical
from betahat.data.formula import comparisons, functions
from betahat.data.formula.call_evaluator import CallEvaluator
from betahat.data.formula.column_reader import ColumnReader
from betahat.data.formula.contrasts import CategoricalFactor, build_categorical_factor
from betahat.data.formula.elementwise_check import are_close, extract_row, make_probe_rows
from betahat.data.formula.expressions import (
    TIME_FUNCTIONS,
    compile_expression,
    resolve_unicode_name,
)
from betahat.data.formula.functions import Call
from betahat.data.formula.groups import GroupValues, broadcast_groups
from betahat.data.formula.namespace import resolve_name
from betahat.data.formula.parser import Factor
from betahat.data.formula.rewriter import EVALUATOR_NAME
from betahat.data.formula.state import EvaluationCache, TransformState
from betahat.data.formula.temporal import TemporalArray, get_days
from betahat.data.formula.transforms import is_transform
from betahat.data.key_conversion import MISSING_KEY
from betahat.data.keys import Key, encode_key
from betahat.data.time.time_index import TimeIndex
from betahat.errors import InputError, InputTypeError
from betahat.validation import format_row, format_suggestion

_ALL_ROWS = slice(None)
_NO_ROWS = slice(0)
# The formula functions that are methods of FormulaEvaluator.
_METHOD_NAMES = TIME_FUNCTIONS | {"C", "I", "Q"}
# Maps a substring of an exception's message to the remedy to append.
_ERROR_HINTS = {
    "'shift'": " Formulas pass columns as NumPy arrays: use lag instead of shift.",
    "'rank'": " Formulas pass columns as NumPy arrays: write I(pd.Series(x).rank()).",
    "'numpy.ndarray' object is not callable": " Fields have no parentheses: t.dt.hour.",
}

type _CategoricalLoader = Callable[[], CategoricalFactor]


class NumericFactor(NamedTuple):
    """The value of a numeric factor: one or more named columns."""

    names: list[str]
    columns: list[ColumnBlock]


class FormulaEvaluator:
    """Evaluates factors on one table.

    Compiled expressions call back into this object. `rewriter` refers to those methods by string,
    so a renamed method must be renamed there too.

    A subclass may override `evaluate_factor`, `_execute_expression`, `load_variable`,
    `evaluate_call`, `evaluate_comparison`, `evaluate_logic` and `lag`, and may use every public
    member. All other private members belong to this class.

    Args:
        table: The columns that the factors refer to.
        transform_state: Filled in if `table` is training data, and otherwise only read.
        time_index: The row count, groups and periods of `table`.
        get_caller_namespace: Returns the caller's variables. Pass it only for training data.
        column_overrides: Arrays that replace the table's columns of the same names.
        evaluation_cache: Stores lags, and optionally comparisons, for later evaluators to reuse.
        level_check_rows: The rows in which a level absent from the training data is an error.
    """

    def __init__(
        self,
        table: DataFrameAdapter,
        transform_state: TransformState,
        time_index: TimeIndex,
        get_caller_namespace: Callable[[], Mapping[str, Any]] | None = None,
        column_overrides: Mapping[str, Array] | None = None,
        evaluation_cache: EvaluationCache | None = None,
        level_check_rows: slice | Array = _ALL_ROWS,
    ) -> None:
        self.table = table
        self.transform_state = transform_state
        self.time_index = time_index
        self.is_training = get_caller_namespace is not None
        self.level_check_rows = _NO_ROWS if self.is_training else level_check_rows
        self._get_caller_namespace = get_caller_namespace
        self._column_overrides = column_overrides or {}
        self._evaluation_cache = evaluation_cache
        self._expression_text = ""  # The expression that is being evaluated.
        self._cache_index = 0  # The number of its cacheable operations so far.
        # Its result may be missing only in rows where one of these arrays is.
        self._input_arrays: list[Any] = []
        # Label arrays and their lags, each with a function that returns its CategoricalFactor.
        # That preserves the order of the levels, and avoids factorizing the column again.
        self._categorical_loaders: list[tuple[Array, _CategoricalLoader]] = []

    @cached_property
    def column_reader(self) -> ColumnReader:
        return ColumnReader(
            table=self.table,
            row_count=self.time_index.row_count,
            column_overrides=self._column_overrides,
            column_types=self.transform_state.column_types,
            is_training=self.is_training,
        )

    @cached_property
    def _call_evaluator(self) -> CallEvaluator:
        return CallEvaluator(
            self.transform_state, self.time_index, self.is_training, self._input_arrays
        )

    def evaluate_factor(self, factor: Factor) -> NumericFactor | CategoricalFactor:
        """Return the value of `factor` on the table. A numeric column is not copied."""
        text = factor.text
        if not factor.is_column:
            return self._evaluate_expression(factor)
        name = resolve_unicode_name(text, self.table.names)
        if text in self.transform_state.category_codings:
            return self.column_reader.read_categorical(name)
        if name in self._column_overrides:
            return NumericFactor([text], [self._column_overrides[name]])
        if self.is_training and self.table.is_text_or_categorical(name):
            self.column_reader.check_text(name, may_defer=self.time_index.row_structure == "chunk")
            return self.column_reader.read_categorical(name)
        return NumericFactor([text], [self.table.get_numeric_column(name)])

    def read_values(self, name: str) -> Any:
        """Return the column `name` as a read-only array of floats or labels, or else an object."""
        return get_days(self.load_variable(name))

    def read_labels(self, name: str) -> Array:
        """Return the column `name`, of any type, as an object array."""
        return self.column_reader.read_label_array(resolve_unicode_name(name, self.table.names))

    def _execute_expression(self, text: str) -> Any:
        """Execute the expression `text`, and return its result before conversion to columns."""
        self._expression_text = text
        self._cache_index = 0
        self._input_arrays.clear()
        with np.errstate(all="ignore"):
            return broadcast_groups(
                eval(compile_expression(text).code, {EVALUATOR_NAME: self, "__builtins__": {}})
            )

    def _run_on_chunk(self, text: str) -> Any:
        """Execute the expression `text`, and raise InputError if it is not elementwise.

        A chunk may be too short or too uniform for a sample of its rows to detect that. So the
        last row is evaluated again between synthetic rows, and must give the same result.
        """
        self._evaluation_cache = EvaluationCache({}, includes_comparisons=False)
        result = self._execute_expression(text)
        row_count = self.time_index.row_count
        # The counts must differ, so that an expression that uses len(x) is detected.
        probe_row_count = 5 if row_count == 4 else 4
        probe_columns = {
            name: make_probe_rows(array, probe_row_count)
            for name, array in self.column_reader.arrays.items()
        }
        probe_lags = {
            cache_key: make_probe_rows(array, probe_row_count)
            for cache_key, array in self._evaluation_cache.values.items()
        }
        probe_state = TransformState(
            caller_objects=self.transform_state.caller_objects,
            column_types=self.transform_state.column_types,
        )
        probe_evaluator = FormulaEvaluator(
            DataFrameAdapter(probe_columns),
            probe_state,
            TimeIndex(probe_row_count, "new"),
            evaluation_cache=EvaluationCache(probe_lags, includes_comparisons=False),
        )
        try:
            actual = probe_evaluator._execute_expression(text)
        except Exception:  # It rejects the synthetic values, or reads a column only as a key.
            return result
        expected = self._run_rounded(text) if self.column_reader.residuals.was_used else result
        if not are_close(extract_row(actual, 1), extract_row(expected, row_count - 1)):
            self._call_evaluator.check_whole_column_allowed(text)
        return result

    def _run_rounded(self, text: str) -> Any:
        """Execute `text` with its integers rounded to float64, as the synthetic rows are."""
        self.column_reader.residuals.is_enabled = False
        try:
            return self._execute_expression(text)
        finally:
            self.column_reader.residuals.is_enabled = True

    def _evaluate_expression(self, factor: Factor) -> NumericFactor | CategoricalFactor:
        text = factor.text
        is_training_chunk = self.is_training and self.time_index.row_structure == "chunk"
        try:
            result = (
                self._run_on_chunk(text) if is_training_chunk else self._execute_expression(text)
            )
        except InputError, InputTypeError:
            raise
        except Exception as error:
            # A numeric column that was read as text is a likely cause, with a better message.
            for name in self._find_text_columns(compile_expression(text).uncoded_names):
                self.column_reader.check_text(name)
            reason = str(error).rstrip(".")
            hints = "".join(hint for pattern, hint in _ERROR_HINTS.items() if pattern in reason)
            raise InputError(f"Cannot evaluate {factor.name}: {reason}.{hints}") from error
        self.column_reader.schedule_rounding_checks()
        if self._categorical_loaders:
            for name in self._find_text_columns(compile_expression(text).operand_names):
                self.column_reader.check_text(name, may_defer=is_training_chunk)
        return self._convert_result(factor, result, is_training_chunk)

    def _convert_result(
        self, factor: Factor, result: Any, is_training_chunk: bool
    ) -> NumericFactor | CategoricalFactor:
        """Convert the result of the expression `factor` to named columns or category codes."""
        if isinstance(result, CategoricalFactor):
            return result
        name = factor.name
        is_categorical = factor.text in self.transform_state.category_codings
        if type(result) is np.ndarray and result.ndim == 1 and result.dtype.kind == "f":
            if is_categorical:
                return self.C(result)
            return NumericFactor([name], [self._convert_to_floats(result)])
        if isinstance(result, dict):
            return NumericFactor(
                [f"{name}[{key}]" for key in result],
                [*map(self._convert_to_floats, result.values())],
            )
        if np.ndim(result) == 2:
            columns: list[ColumnBlock] = [*map(self._convert_to_floats, np.asarray(result).T)]
            return NumericFactor([f"{name}[{j}]" for j in range(len(columns))], columns)
        is_categorical = is_categorical or self._find_categorical_loader(result) is not None
        if not np.ndim(result) or not (is_categorical or is_text_or_categorical(get_days(result))):
            return NumericFactor([name], [self._convert_to_floats(result)])
        categorical = self.C(result)
        for column_name in self._find_text_columns(compile_expression(factor.text).argument_names):
            # A function that preserves the level count is assumed not to have parsed the text.
            argument = self.column_reader.read_categorical(column_name)
            if len(argument.distinct_values) == len(categorical.distinct_values):
                self.column_reader.check_text(column_name, may_defer=is_training_chunk)
        return categorical

    def _find_text_columns(self, names: tuple[str, ...]) -> list[str]:
        """Return those of `names` that were read as labels from training data."""
        names = tuple(resolve_unicode_name(name, self.table.names) for name in names)
        arrays = self.column_reader.arrays
        return [name for name in names if self._find_categorical_loader(arrays.get(name))]

    def _find_categorical_loader(self, value: Any) -> _CategoricalLoader | None:
        for array, load_categorical in self._categorical_loaders:
            if array is value:
                return load_categorical
        return None

    def _convert_to_floats(self, value: Any) -> Floats:
        """Return `value` as a float64 column.

        Raises:
            InputError: It has the wrong length, or is NaN in a row where no input is missing,
                unless the expression itself contains `nan`.
        """
        for array in self._input_arrays:
            if array is value and type(array) is np.ndarray and array.dtype == np.float64:
                return array
        row_count = self.time_index.row_count
        text = self._expression_text
        if type(value) is not np.ndarray or value.ndim == 0:
            value = broadcast_groups(get_days(value))
            value = np.broadcast_to(value, row_count) if np.ndim(value) == 0 else value
        column = as_floats(as_column(value, text))
        if len(column) != row_count:
            raise InputError(
                f"{text} returned {len(column):,} values for {row_count:,} rows. It must return "
                "one value for each row."
            )
        if np.isnan(column.max(initial=0)) and not re.search(r"\bnan\b", text):
            is_undefined = np.isnan(column) & ~functions.compute_missing_mask(*self._input_arrays)
            if is_undefined.any():
                raise InputError(
                    f"{text} is undefined in {format_row(int(is_undefined.argmax()))}. "
                    "Remove such rows, or set them to NaN to have them dropped."
                )
        return column

    def _compute_cached(self, compute_value: Callable[[], Any]) -> Any:
        """Return `compute_value()`, or its cached result for this position in the expression."""
        self._cache_index += 1
        if self._evaluation_cache is None:
            return compute_value()
        cached_values = self._evaluation_cache.values
        cache_key = (self._expression_text, self._cache_index)
        if cache_key not in cached_values:
            cached_values[cache_key] = compute_value()
        return cached_values[cache_key]

    # The methods that compiled expressions call.

    def load_variable(self, name: str) -> Any:
        """Return the column `name` as an array or Temporal, or else the caller's object."""
        name = resolve_unicode_name(name, self.table.names)
        if name in self.transform_state.caller_objects or not (
            name in self.table or name in self._column_overrides
        ):
            value = self._resolve_name(name, is_called=False)
            if value is None:
                return self.table.get_native_column(name)  # Raises the unknown-column error.
            return value
        array = self.column_reader.read_array(name)
        if self.is_training and isinstance(array, np.ndarray) and array.dtype == object:
            load_categorical = partial(self.column_reader.read_categorical, name)
            self._categorical_loaders.append((array, load_categorical))
        self._input_arrays.append(array)
        self.column_reader.residuals.count_use(array)
        return array

    def load_key(self, name: str) -> Key:
        """Return the column `name` as a Key, for `C()` and `by=`."""
        return self.column_reader.read_key(resolve_unicode_name(name, self.table.names))

    def load_function(self, name: str) -> Any:
        """Return the built-in or caller's function `name`. Columns do not shadow functions."""
        if name in _METHOD_NAMES:
            return getattr(self, name)
        if (function := self._resolve_name(name, is_called=True)) is None:
            builtin_names = [*functions.get_builtin_functions(), *sorted(_METHOD_NAMES)]
            raise InputError(
                f"{self._expression_text} calls {name!r}, which is not defined. "
                + format_suggestion(name, builtin_names, "functions")
            )
        return function

    def _resolve_name(self, name: str, is_called: bool) -> Any:
        return resolve_name(
            name,
            is_called=is_called,
            caller_objects=self.transform_state.caller_objects,
            get_caller_namespace=self._get_caller_namespace,
            row_count=self.time_index.row_count,
            expression_text=self._expression_text,
        )

    def evaluate_call(
        self, call_index: int, function: Any, /, *arguments: Any, **keywords: Any
    ) -> Any:
        """Call `function`. `call_index` identifies the call's state within the expression."""
        if getattr(function, "__self__", None) is self:
            return function(*arguments, **keywords)
        if is_transform(function):
            arguments = (self._convert_to_floats(arguments[0]), *arguments[1:])
        call_id = (self._expression_text, call_index)
        return self._call_evaluator.evaluate_call(call_id, Call(function, arguments, keywords))

    def evaluate_comparison(
        self, call_index: int, operation: str, names: tuple[str, ...], left: Any, right: Any
    ) -> Any:
        """Return the comparison of `left` and `right` as 0, 1 or NaN.

        Args:
            operation: A name in `comparisons.COMPARISONS` or `comparisons.MEMBERSHIP_TESTS`.
            names: The variables that the operands are computed from. Their types determine how
                dates, text and narrow floats are compared.
        """
        reader = self.column_reader
        is_membership = operation in comparisons.MEMBERSHIP_TESTS
        is_ordering = operation in comparisons.ORDERINGS
        if not is_membership:
            operands = [broadcast_groups(left), broadcast_groups(right)]
        elif isinstance(right, GroupValues) or functions.has_rows(right, self.time_index.row_count):
            return self.evaluate_call(
                call_index, np.isin, left, right, invert=operation == "not in"
            )
        else:
            operands = [broadcast_groups(left), *comparisons.list_items(get_days(right))]
        names = tuple(resolve_unicode_name(name, self.table.names) for name in names)
        column_names = tuple(name for name in names if name in reader.arrays)
        # Arithmetic on dates gives days since 1970, but their `.dt` fields are plain numbers.
        date_type = None if ".dt." in self._expression_text else reader.find_date_type(column_names)
        operands = comparisons.convert_dates(operation, operands, date_type)
        if is_ordering and any(map(comparisons.is_label_array, operands)):
            self._check_text_ordering(column_names)
        difference = None if is_membership else reader.residuals.subtract(*operands)
        if difference is not None:
            operands = [difference, 0]
        if not is_ordering:
            for name in column_names:
                reader.check_integers_are_distinct(name)
        precisions = set(map(reader.get_precision, column_names))
        precision = precisions.pop() if len(precisions) == 1 else None
        return self._compute_indicator(
            partial(comparisons.compare_operands, operation, operands, precision)
        )

    def _check_text_ordering(self, names: tuple[str, ...]) -> None:
        """Raise if one of the columns `names` is categorical, or is numbers stored as text."""
        for name in self._find_text_columns(names):
            self.column_reader.check_text(name, may_defer=self.time_index.row_structure == "chunk")
            if has_categorical_dtype(self.table.get_native_column(name)):
                raise InputError(
                    f"{self._expression_text} would order the labels of {name!r} as text. List "
                    f"the levels instead, as in I({name} in ['a', 'b'])."
                )

    def evaluate_logic(self, operation: str, *operands: Any) -> Any:
        """Return NumPy's logical function `operation` of the operands as 0, 1 or NaN."""
        arrays = [broadcast_groups(get_days(operand)) for operand in operands]
        return self._compute_indicator(partial(comparisons.apply_logic, operation, arrays))

    def _compute_indicator(self, compute_value: Callable[[], Any]) -> Any:
        """Return `compute_value()`, through the evaluation cache if that includes comparisons."""
        is_cached = (
            self._evaluation_cache is not None and self._evaluation_cache.includes_comparisons
        )
        return self._compute_cached(compute_value) if is_cached else compute_value()

    def subtract(self, left: Any, right: Any) -> Any:
        """Return `left - right`, corrected for the rounding of integers above 2^53."""
        difference = self.column_reader.residuals.subtract(left, right)
        return left - right if difference is None else difference

    get_item = staticmethod(operator.getitem)

    # The functions that users write in formulas. Their names and parameters are public.

    def I(self, value: Any) -> Any:  # noqa: E743
        """Return `value` unchanged. Operators inside `I()` are Python's, not the formula's.

        Args:
            value: Any expression.
        """
        return value

    def Q(self, *_: Any) -> Any:
        """Raise InputError. A valid `Q('name')` is replaced before compilation."""
        raise InputError(
            f"In {self._expression_text}, Q requires a column name in quotes: Q('odd name')."
        )

    def C(
        self, values: Any, contrasts: Any = None, *, levels: Any = None, **unknown_keywords: Any
    ) -> CategoricalFactor:
        """Return `values` as a categorical factor.

        Args:
            values: A column or expression of any type.
            contrasts: A reference level, one of formulaic's contrasts, or a contrast matrix. The
                default is treatment coding against the first level.
            levels: The permitted levels, in order.
            **unknown_keywords: Any other keyword raises InputError.
        """
        text = self._expression_text
        if unknown_keywords or (isinstance(contrasts, list) and np.ndim(contrasts) == 1):
            raise InputError(
                f"{text} has invalid arguments. Set the reference level with C(g, 'level'), or "
                "the order of the levels with C(g, levels=[...])."
            )
        if isinstance(values, Key):
            categorical = self.column_reader.read_categorical(values.name)
        elif load_categorical := self._find_categorical_loader(values):
            categorical = load_categorical()
        else:
            for name in compile_expression(text).variable_names:
                if name in self.column_reader.arrays:
                    self.column_reader.check_integers_are_distinct(name)
            is_date = isinstance(values, TemporalArray) and values.type.is_date
            values = values.to_numpy() if is_date else broadcast_groups(get_days(values))
            key = encode_key(values, text, self.time_index.row_count)
            if key.is_integer:  # Arithmetic converts to floats, but the level names are integers.
                key = key._replace(column=key.sort_keys)
            categorical = build_categorical_factor(key)
        return categorical._replace(contrasts=contrasts, declared_levels=levels)

    def lag(self, values: Any, n: int = 1, by: Any = None, *, offset: int | None = None) -> Any:
        """Return `values` from `n` periods earlier, or a missing value if that period is absent.

        Args:
            values: A column or expression.
            n: The number of periods. A negative number gives a lead. The parser expands a list
                or range to one call for each item.
            by: A column, or a list of columns, that identifies each row's series.
            offset: formulaic's name for `n`. It takes precedence.
        """
        text = self._expression_text
        time_index = self.time_index
        if isinstance(values, CategoricalFactor | dict):
            raise InputError(
                f"In {text}, lag cannot be applied to the result of C or of a "
                "basis. Apply it to the argument: C(lag(g)), poly(lag(x), 2)."
            )
        if not isinstance(values, TemporalArray) and np.asarray(values).dtype != object:
            values = self._convert_to_floats(values)
        if by is None:
            by = []
        elif not isinstance(by, list):
            by = [by]
        keys = [self.load_key(key) if isinstance(key, str) else key for key in by]
        periods = n if offset is None else offset
        compute_lag = partial(self._lag_values, values, periods, keys)
        # Lag 0 is not cached: it is the current value, so it must change with its variable.
        lagged = compute_lag() if np.array_equal(periods, 0) else self._compute_cached(compute_lag)
        self._input_arrays.append(lagged)
        self.column_reader.residuals.add_lag(
            lagged, values, lambda residuals: time_index.lag_values(residuals, periods, keys, text)
        )
        if load_categorical := self._find_categorical_loader(values):
            load_lagged = partial(self._lag_categorical, load_categorical, periods, keys)
            self._categorical_loaders.append((lagged, load_lagged))
        return lagged

    def _lag_values(self, values: Any, periods: int, keys: list[Key]) -> Any:
        if isinstance(values, TemporalArray):
            return values.take(self._find_lagged_rows(periods, keys))
        return self.time_index.lag_values(np.asarray(values), periods, keys, self._expression_text)

    def _lag_categorical(
        self, load_categorical: _CategoricalLoader, periods: int, keys: list[Key]
    ) -> CategoricalFactor:
        row_indices = self._find_lagged_rows(periods, keys)
        key = load_categorical().key.select_rows(np.maximum(row_indices, 0))
        sort_keys = np.where(row_indices < 0, MISSING_KEY, key.sort_keys)
        return build_categorical_factor(key._replace(sort_keys=sort_keys))

    def _find_lagged_rows(self, periods: int, keys: list[Key]) -> Array:
        """Return the index of the row `periods` before each row, or -1."""
        row_indices = self._lag_values(np.arange(float(self.time_index.row_count)), periods, keys)
        return np.asarray(np.nan_to_num(row_indices, nan=-1), np.int64)

    def diff(self, values: Any, n: int = 1, by: Any = None) -> Any:
        """Return `values - lag(values, n, by)`.

        Args:
            values: A column or expression.
            n: The number of periods, or a list of them as for `lag`.
            by: A column, or a list of columns, that identifies each row's series.
        """
        self.column_reader.residuals.count_use(values)  # It is loaded once but used twice.
        return self.subtract(values, self.lag(values, n, by))

    def trend(self) -> Floats:
        """Return each row's period number, counting from 1."""
        trend = self._compute_cached(lambda: self.time_index.compute_trend(self._expression_text))
        self._input_arrays.append(trend)
        return np.asarray(trend)

    def season(self, period: int) -> CategoricalFactor:
        """Return a categorical factor that cycles through 1, ..., `period`.

        Args:
            period: The length of the cycle, at least 2.
        """
        if not isinstance(period, int | np.integer) or period < 2:
            raise InputError(
                f"The period of {self._expression_text} must be an integer, 2 or more."
            )
        trend = self.trend()
        return self.C(trend - period * np.floor((trend - 1) / period))  # Much faster than %.
