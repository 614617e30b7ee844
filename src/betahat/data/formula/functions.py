"""The built-in formula functions, and function calls that propagate missing values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
lazy from formulaic.transforms import TRANSFORMS

# NumPy's functions that handle missing values themselves. The others propagate them.
_MISSING_AWARE_FUNCTIONS = frozenset({"isnan", "isfinite", "nan_to_num", "fmax", "fmin"})


def _compute_log(x: Any, base: float | None = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _compute_exp10(x: Any) -> Any:
    return 10.0**x


_ELEMENTWISE_FUNCTIONS = (_compute_log, _compute_exp10, np.where, np.select, np.clip, np.round)


@cache
def get_builtin_functions() -> dict[str, Any]:
    """Return the built-in functions and namespaces, except FormulaEvaluator's methods, by name."""
    formulaic_names = (
        "bs cc cr cs center poly scale standardize contr Treatment Poly Sum Helmert Diff"
    )
    return (
        {name: TRANSFORMS[name] for name in formulaic_names.split()}
        | {name: getattr(np, name) for name in "abs exp exp2 log2 log10 log1p sqrt".split()}
        | {"np": np, "log": _compute_log, "exp10": _compute_exp10}
    )


def compute_missing_mask(*values: Any) -> Any:
    """Return a mask that is True where any of `values`, broadcast together, is NaN, NaT or None."""
    arrays = map(np.asarray, values)
    masks = (
        np.equal(array, np.array(None)) if array.dtype == object else array != array
        for array in arrays
    )
    return reduce(np.logical_or, masks, np.False_)


def is_column(value: object, row_count: int) -> bool:
    """Return whether `value` is a 1-D NumPy array of length `row_count`."""
    return isinstance(value, np.ndarray) and value.shape == (row_count,)


def has_rows(value: object, row_count: int) -> bool:
    """Return whether `value` is an array, pandas object or RowList with `row_count` rows."""
    shape = getattr(value, "shape", None)
    return isinstance(shape, tuple) and shape[:1] == (row_count,)


class RowList(list[Any]):
    """A list with an entry for each row, such as `x.tolist()`, as opposed to a constant list."""

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)


class Call(NamedTuple):
    """A function with its positional and keyword arguments."""

    function: Any
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]

    @property
    def receiver(self) -> Any:
        """The object that `function` is bound to, or None."""
        return getattr(self.function, "__self__", None)

    @property
    def is_known_elementwise(self) -> bool:
        if isinstance(self.function, np.ufunc):
            return self.function.signature is None
        return any(self.function is function for function in _ELEMENTWISE_FUNCTIONS)

    def list_inputs(self) -> list[Any]:
        """Return the function, its receiver and its arguments, with containers flattened."""
        return list(
            _flatten_containers([self.function, self.receiver, self.arguments, self.keywords])
        )

    def map_inputs(self, convert_value: Callable[[Any], Any]) -> Call:
        """Return this call with `convert_value` applied to each value in `list_inputs()`."""
        function = convert_value(self.function)
        if (receiver := convert_value(self.receiver)) is not self.receiver:
            function = getattr(receiver, function.__name__)
        arguments = [_map_nested(convert_value, argument) for argument in self.arguments]
        return Call(function, arguments, _map_nested(convert_value, self.keywords))

    def select_rows(self, row_indices: Any, row_count: int) -> Call:
        return self.map_inputs(lambda value: select_rows(value, row_indices, row_count))

    def invoke(self, row_count: int) -> Any:
        """Call the function. A column that NumPy returns is missing wherever an input is."""
        function, arguments, keywords = self
        columns = [value for value in (self.receiver, *arguments) if is_column(value, row_count)]
        if function is np.select:
            columns = list(arguments[0])
            arguments = [[condition == 1 for condition in columns], *arguments[1:]]
        elif function is np.where:
            columns = [arguments[0]]
        result = function(*arguments, **keywords)
        if isinstance(result, Iterator) or type(result) is list:
            result = list(result)
            is_per_row = len(result) == row_count and any(
                has_rows(value, row_count) for value in self.list_inputs()
            )
            return RowList(result) if is_per_row else result
        is_ufunc = isinstance(function, np.ufunc)
        is_numpy = (
            is_ufunc or isinstance(self.receiver, np.ndarray) or self.is_from_package("numpy")
        )
        if (
            not (is_numpy and is_column(result, row_count))
            or function.__name__ in _MISSING_AWARE_FUNCTIONS
        ):
            return result
        if is_ufunc and function.nin == 1 and result.dtype.kind == "f":
            return result  # The ufunc propagates NaN.
        is_missing = compute_missing_mask(*columns)
        fill_value = np.nan if result.dtype.kind in "biuf" else np.array(None)
        return np.where(is_missing, fill_value, result) if is_missing.any() else result

    def is_from_package(self, package: str) -> bool:
        return str(getattr(self.function, "__module__", "")).startswith(package)


def select_rows(value: Any, row_indices: Any, row_count: int) -> Any:
    """Return the rows `row_indices` of `value`, or `value` itself if it has no rows."""
    if not has_rows(value, row_count):
        return value
    if isinstance(value, RowList):
        return RowList(value[index] for index in row_indices)
    if hasattr(value, "iloc"):
        return value.iloc[row_indices].reset_index(drop=True)
    return value[row_indices]


def _flatten_containers(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _flatten_containers(item)
    else:
        yield value


def _map_nested(convert_value: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {name: _map_nested(convert_value, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_nested(convert_value, item) for item in value)
    return convert_value(value)
