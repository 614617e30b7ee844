"""Forward-mode automatic differentiation of elementwise NumPy expressions.

For an expression evaluated on `DualArray` inputs, the result's `tangent` is its derivative.
Operators, NumPy's ufuncs and its selection functions have analytic rules. `differentiate_call`
traces any other function, and uses finite differences if tracing fails. A derivative that does
not exist, or does not converge, is NaN or infinite.

Step functions and comparisons have the derivative 0, also at their jumps. At a kink the
derivative is the mean of the one-sided derivatives.
"""

import datetime
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from betahat.analysis.derivatives.finite_difference import estimate_derivative
from betahat.data.columns import Array, Floats, Integers
from betahat.data.formula.temporal import TemporalArray

_CONSTANT_ATTRIBUTES = frozenset({"shape", "ndim", "size", "dtype"})


class DualArray(NDArrayOperatorsMixin):
    """An array `value` and its `tangent`, which broadcasts to the shape of `value`.

    Give an input a tangent the size of a typical change in it, such as its standard deviation:
    finite differences take their initial step from the tangent.
    """

    def __init__(self, value: Any, tangent: Any) -> None:
        self.value = value
        self.tangent = tangent

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise TypeError("converting to an array would discard the derivative")

    def __bool__(self) -> bool:
        return bool(self.value)

    def __len__(self) -> int:
        return len(self.value)

    def __getattr__(self, name: str) -> Any:
        if name in _CONSTANT_ATTRIBUTES:
            return getattr(self.value, name)
        if name == "dt":
            # A date's calendar fields are step functions. A duration's total_seconds is not.
            if isinstance(self.value, TemporalArray) and self.value.type.is_date:
                return self.value.dt
            raise AttributeError("the .dt of a duration has no derivative. Use the duration itself")
        if not name.startswith("_") and callable(getattr(np.ndarray, name, None)):
            return BoundMethod(self, name)
        raise AttributeError(f"the attribute {name!r} has no derivative")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs or ufunc.signature:
            return NotImplemented
        return differentiate_call(ufunc, args, {}, ufunc(*remove_tangents(args)))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _FUNCTION_RULES:
            return _FUNCTION_RULES[function](*args, **kwargs)
        if function in _PIECEWISE_CONSTANT_FUNCTIONS:
            return function(*remove_tangents(args), **remove_tangents(kwargs))
        return NotImplemented


class BoundMethod(NamedTuple):
    """An array method of a `DualArray`."""

    owner: DualArray
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.name == "astype":
            value = self.owner.value.astype(*args, **kwargs)
            return DualArray(value, self.owner.tangent) if value.dtype.kind == "f" else value
        return getattr(np, self.name)(self.owner, *args, **kwargs)


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each leaf of nested lists, tuples and dicts."""
    if isinstance(tree, BoundMethod):
        return getattr(function(tree.owner), tree.name)
    if type(tree) in (list, tuple):
        return type(tree)(_map_leaves(function, item) for item in tree)
    if type(tree) is dict:
        return {key: _map_leaves(function, item) for key, item in tree.items()}
    return function(tree)


def find_duals(tree: Any) -> Iterator[DualArray]:
    """Yield each DualArray in nested lists, tuples and dicts."""
    if isinstance(tree, DualArray):
        yield tree
    elif type(tree) in (list, tuple, dict, BoundMethod):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from find_duals(item)


def has_duals(tree: Any) -> bool:
    return next(find_duals(tree), None) is not None


def remove_tangents(tree: Any) -> Any:
    """Replace each DualArray in nested lists, tuples and dicts by its value."""
    return _map_leaves(lambda leaf: leaf.value if isinstance(leaf, DualArray) else leaf, tree)


def get_tangent(operand: Any) -> Any:
    return operand.tangent if isinstance(operand, DualArray) else 0.0


def apply_chain_rule(partial_derivative: Any, tangent: Any) -> Any:
    """Return the product, which is 0 where `tangent` is 0 even if the other factor is infinite."""
    product = partial_derivative * tangent
    if np.ndim(tangent) == 0 and tangent == 1:
        return product
    return product if np.isfinite(np.sum(product)) else np.where(tangent == 0, 0.0, product)


def differentiate_call(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], value: Any
) -> Any:
    """Return `value`, the result of an elementwise call, with its tangent by the chain rule.

    The result is a DualArray, a dict of them for a dict `value`, or `value` if the tangent is 0.
    """
    if function in _PIECEWISE_CONSTANT_FUNCTIONS or not _is_floating(value):
        return value
    with np.errstate(all="ignore"):
        if isinstance(function, np.ufunc):
            if function in _UFUNC_RULES and not kwargs:
                return DualArray(value, _apply_ufunc_rule(function, args, value))
        else:
            with suppress(Exception):  # the function does not accept a DualArray
                return _attach_traced_tangent(value, function(*args, **kwargs))
        return differentiate_numerically(function, args, kwargs, value)


def _is_floating(value: Any) -> bool:
    """Whether a result has floats. Integers, booleans and labels are piecewise constant."""
    if isinstance(value, dict):
        return any(map(_is_floating, value.values()))
    array = np.asarray(value)
    if array.dtype == object:
        return any(isinstance(item, float) and not math.isnan(item) for item in array.flat)
    return array.dtype.kind in "fc"


def _convert_duration(operand: Any) -> Any:
    """Return a scalar duration in days, the unit of a date's tangent, or else `operand`."""
    if isinstance(operand, datetime.timedelta):
        return operand / datetime.timedelta(days=1)
    return operand / np.timedelta64(1, "D") if isinstance(operand, np.timedelta64) else operand


def _apply_ufunc_rule(ufunc: np.ufunc, args: Sequence[Any], value: Any) -> Any:
    operands = list(map(_convert_duration, remove_tangents(args)))
    contributions = [
        apply_chain_rule(rule(value, *operands), argument.tangent)
        for rule, argument in zip(_UFUNC_RULES[ufunc], args, strict=True)
        if isinstance(argument, DualArray)
    ]
    return reduce(np.add, contributions)


def _attach_traced_tangent(value: Any, traced: Any) -> Any:
    """Return `value` with the tangent of `traced`. Raises ValueError if their values differ."""
    if isinstance(value, dict):
        return {key: _attach_traced_tangent(item, traced[key]) for key, item in value.items()}
    traced_value = remove_tangents(traced)
    if traced_value is not value:
        is_different = (traced_value != value) & (value == value)
        if np.any(is_different) and not np.allclose(
            traced_value[is_different], value[is_different], rtol=1e-12, atol=0
        ):
            raise ValueError("tracing changed the function's value")
    return DualArray(value, traced.tangent) if isinstance(traced, DualArray) else value


def _stack_outputs(value: Any) -> Array:
    """Return a result as an array with the shape (output_count, element_count)."""
    if isinstance(value, dict):
        return np.array(list(value.values()), float)
    array = np.asarray(value)
    return np.atleast_2d((array if array.dtype.kind == "f" else array.astype(float)).T)


def differentiate_numerically(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], value: Any
) -> Any:
    """Return the result of `differentiate_call`, by finite differences in each argument."""
    outputs = _stack_outputs(value)
    element_count = outputs.shape[1]
    call = (function, tuple(args), dict(kwargs))

    def evaluate_at_points(
        variable: DualArray, column_index: int, points: Floats, indices: Integers
    ) -> Array:
        """Evaluate the elements `indices`, with one column of `variable` replaced by `points`."""

        def select_elements(leaf: Any) -> Any:
            if leaf is variable and np.ndim(leaf.value) < 2:
                return points
            array = remove_tangents(leaf)
            shape = getattr(array, "shape", None)
            if not (isinstance(shape, tuple) and shape[:1] == (element_count,)):
                return array
            selected = array[indices]
            if leaf is variable:
                selected[:, column_index] = points
            return selected

        selected_function, arguments, options = _map_leaves(select_elements, call)
        return _stack_outputs(selected_function(*arguments, **options))

    tangents = np.zeros(outputs.shape)
    for variable in {id(dual): dual for dual in find_duals(call)}.values():
        points = np.asarray(variable.value, float)
        if points.ndim > 1 and points.shape[:-1] != (element_count,):
            raise TypeError(f"a function of an array with shape {points.shape} has no derivative")
        point_columns, tangent_columns = map(
            _stack_outputs, np.broadcast_arrays(points, variable.tangent)
        )
        for column_index, (x, tangent) in enumerate(
            zip(point_columns, tangent_columns, strict=True)
        ):
            x = np.broadcast_to(x, element_count)
            tangent = np.broadcast_to(tangent, element_count)
            scale = np.where(np.isfinite(tangent), np.abs(tangent), 0)
            evaluate_column = partial(evaluate_at_points, variable, column_index)
            tangents += estimate_derivative(evaluate_column, x, outputs, scale) * tangent
    if isinstance(value, dict):
        return {key: DualArray(value[key], row) for key, row in zip(value, tangents, strict=True)}
    return DualArray(value, tangents.T.reshape(np.shape(value)))


def _compute_selection_weight(result: Any, selected: Any, other: Any) -> Any:
    """Return the derivative of a maximum or minimum in `selected`: 1/2 at a tie."""
    return (result == selected) * (1 - 0.5 * (selected == other))


def _differentiate_base(result: Any, base: Any, exponent: Any) -> Any:
    derivative = exponent * np.power(base, exponent - 1.0)
    return derivative if np.all(exponent) else np.where(exponent == 0, 0.0, derivative)


_SELECTION_RULES = (_compute_selection_weight, lambda y, a, b: _compute_selection_weight(y, b, a))
_POWER_RULES = (_differentiate_base, lambda y, a, b: np.where(y == 0, 0.0, y * np.log(a)))

# For each argument, the partial derivative as a function of the result y and the arguments.
_UFUNC_RULES: dict[np.ufunc, tuple[Callable[..., Any], ...]] = {
    np.add: (lambda y, a, b: 1.0, lambda y, a, b: 1.0),
    np.subtract: (lambda y, a, b: 1.0, lambda y, a, b: -1.0),
    np.multiply: (lambda y, a, b: b, lambda y, a, b: a),
    np.divide: (lambda y, a, b: np.divide(1.0, b), lambda y, a, b: -y / b),
    np.remainder: (lambda y, a, b: 1.0, lambda y, a, b: np.rint((y - a) / b)),
    np.fmod: (lambda y, a, b: 1.0, lambda y, a, b: np.rint((y - a) / b)),
    np.power: _POWER_RULES,
    np.float_power: _POWER_RULES,
    np.maximum: _SELECTION_RULES,
    np.minimum: _SELECTION_RULES,
    np.fmax: _SELECTION_RULES,
    np.fmin: _SELECTION_RULES,
    np.hypot: (
        lambda y, a, b: np.where(y == 0, 0.0, a / y),
        lambda y, a, b: np.where(y == 0, 0.0, b / y),
    ),
    np.arctan2: (
        lambda y, a, b: np.cos(y) / np.hypot(a, b),
        lambda y, a, b: -np.sin(y) / np.hypot(a, b),
    ),
    np.logaddexp: (lambda y, a, b: np.exp(a - y), lambda y, a, b: np.exp(b - y)),
    np.logaddexp2: (lambda y, a, b: np.exp2(a - y), lambda y, a, b: np.exp2(b - y)),
    np.copysign: (lambda y, a, b: np.sign(a) * np.sign(y), lambda y, a, b: 0.0),
    np.positive: (lambda y, x: 1.0,),
    np.negative: (lambda y, x: -1.0,),
    np.absolute: (lambda y, x: np.sign(x),),
    np.fabs: (lambda y, x: np.sign(x),),
    np.square: (lambda y, x: 2 * x,),
    np.reciprocal: (lambda y, x: -y * y,),
    np.sqrt: (lambda y, x: 0.5 / y,),
    np.cbrt: (lambda y, x: 1 / (3 * y * y),),
    np.exp: (lambda y, x: y,),
    np.exp2: (lambda y, x: y * math.log(2),),
    np.expm1: (lambda y, x: np.exp(x),),
    np.log: (lambda y, x: 1 / x,),
    np.log2: (lambda y, x: 1 / (x * math.log(2)),),
    np.log10: (lambda y, x: 1 / (x * math.log(10)),),
    np.log1p: (lambda y, x: 1 / (1 + x),),
    np.sin: (lambda y, x: np.cos(x),),
    np.cos: (lambda y, x: -np.sin(x),),
    np.tan: (lambda y, x: 1 + y * y,),
    np.arcsin: (lambda y, x: 1 / np.sqrt((1 - x) * (1 + x)),),
    np.arccos: (lambda y, x: -1 / np.sqrt((1 - x) * (1 + x)),),
    np.arctan: (lambda y, x: 1 / (1 + x * x),),
    np.sinh: (lambda y, x: np.cosh(x),),
    np.cosh: (lambda y, x: np.sinh(x),),
    np.tanh: (lambda y, x: np.cosh(x) ** -2,),
    np.arcsinh: (lambda y, x: 1 / np.hypot(1, x),),
    np.arccosh: (lambda y, x: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)),),
    np.arctanh: (lambda y, x: 1 / ((1 - x) * (1 + x)),),
    np.deg2rad: (lambda y, x: math.pi / 180,),
    np.radians: (lambda y, x: math.pi / 180,),
    np.rad2deg: (lambda y, x: 180 / math.pi,),
    np.degrees: (lambda y, x: 180 / math.pi,),
}

_PIECEWISE_CONSTANT_FUNCTIONS: Sequence[Any] = (
    np.floor, np.ceil, np.trunc, np.rint, np.fix, np.round, np.around, np.sign, np.heaviside,
    np.floor_divide, np.digitize, np.searchsorted, np.isin, np.isclose, np.isnan, np.isfinite,
    np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal,
    np.zeros_like, np.ones_like, np.shape, np.ndim, np.size,
)  # fmt: skip


# The parameter names of these rules are NumPy's, because callers can pass them by keyword.
def _differentiate_where(condition: Any, if_true: Any, if_false: Any) -> DualArray:
    return _differentiate_select([condition], [if_true], if_false)


def _differentiate_select(condlist: Any, choicelist: Any, default: Any = 0) -> DualArray:
    masks = [np.asarray(condition, bool) for condition in remove_tangents(condlist)]
    value = np.select(masks, remove_tangents(choicelist), remove_tangents(default))
    return DualArray(
        value, np.select(masks, list(map(get_tangent, choicelist)), get_tangent(default))
    )


def _differentiate_clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    for select, bounds in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        for bound in bounds:
            a = a if bound is None else select(a, bound)
    return a


def _differentiate_nan_to_num(x: DualArray, **kwargs: Any) -> DualArray:
    return DualArray(
        np.nan_to_num(x.value, **kwargs), np.where(np.isfinite(x.value), x.tangent, 0.0)
    )


def _differentiate_stack(function: Any, arrays: Any, *args: Any, **kwargs: Any) -> DualArray:
    tangents = [np.broadcast_to(get_tangent(array), np.shape(array)) for array in arrays]
    value = function(remove_tangents(arrays), *args, **kwargs)
    return DualArray(value, function(tangents, *args, **kwargs))


def _differentiate_polyval(p: Any, x: Any) -> Any:
    return reduce(lambda total, coefficient: total * x + coefficient, p)


_FUNCTION_RULES: dict[Any, Callable[..., Any]] = {
    np.where: _differentiate_where,
    np.select: _differentiate_select,
    np.clip: _differentiate_clip,
    np.nan_to_num: _differentiate_nan_to_num,
    np.polyval: _differentiate_polyval,
    np.column_stack: partial(_differentiate_stack, np.column_stack),
    np.stack: partial(_differentiate_stack, np.stack),
    np.copy: lambda dual: dual,
}
