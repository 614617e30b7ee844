"""formulaic's stateful transforms: `center`, `scale`, `poly` and the splines."""

import inspect
from functools import cache, lru_cache
from typing import Any

import numpy as np

from betahat.data.columns import Floats
from betahat.data.formula.functions import Call, get_builtin_functions
from betahat.data.formula.groups import RowGroups, get_group_values, is_group_scalar
from betahat.data.formula.operator_checks import MAX_COLUMNS
from betahat.data.formula.reductions import compute_group_mean_squares, compute_group_means
from betahat.data.formula.rewriter import BASIS_FUNCTIONS

_SCALING_FUNCTIONS = ("center", "scale", "standardize")


def is_transform(function: Any) -> bool:
    """Return whether `function` follows formulaic's protocol for stateful transforms."""
    return bool(getattr(function, "__is_stateful_transform__", False))


@lru_cache(maxsize=64)
def is_basis(function: Any) -> bool:
    """Return whether `function` is `poly` or a spline, which have one basis for all groups."""
    return any(function is get_builtin_functions()[name] for name in BASIS_FUNCTIONS)


@lru_cache(maxsize=64)
def is_scaling(function: Any) -> bool:
    """Return whether `function` is `center`, `scale` or `standardize`."""
    return any(function is get_builtin_functions()[name] for name in _SCALING_FUNCTIONS)


@cache
def _get_defaults(function: Any) -> dict[str, Any]:
    """Return the defaults of the parameters after the column, in order."""
    _, *parameters = inspect.signature(function).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters}


def bind_parameters(call: Call) -> dict[str, Any]:
    """Return the values of a built-in transform's parameters after the column, by name."""
    defaults = _get_defaults(call.function)
    parameters = {**defaults, **call.keywords}
    if len(parameters) > len(defaults):
        raise TypeError(f"it has no parameter {list(parameters)[-1]!r}")
    parameters.update(zip(defaults, call.arguments[1:], strict=False))
    return parameters


def _get_integer_parameter(parameters: dict[str, Any], name: str) -> int:
    """Return the parameter `name`, or 0 if it is absent or not an integer."""
    value = parameters.get(name)
    return int(value) if isinstance(value, int | np.integer) else 0


def check_basis_size(call: Call, parameters: dict[str, Any], is_training: bool) -> None:
    """Raise ValueError if a basis has too many columns, or `poly` too few distinct values."""
    df = _get_integer_parameter(parameters, "df")
    degree = _get_integer_parameter(parameters, "degree")
    knots = parameters.get("knots")
    knot_count = 0 if knots is None else np.size(knots)
    column_count = max(df, degree + knot_count)
    if column_count > MAX_COLUMNS:
        raise ValueError(
            f"it would have {column_count:,} columns, which exceeds the limit of {MAX_COLUMNS:,}. "
            "Use a lower degree or df, or fewer knots"
        )
    if is_training and call.function is get_builtin_functions()["poly"] and not parameters["raw"]:
        column = call.arguments[0]
        if len({value for value in column[: 4 * degree].tolist() if value == value}) > degree:
            return  # The first rows usually suffice, which avoids sorting the column.
        if (distinct_count := len(np.unique(column[~np.isnan(column)]))) > degree:
            return
        raise ValueError(
            f"the column has too few distinct values ({distinct_count}) for degree={degree}. "
            "Use a lower degree"
        )


def apply_transform(call: Call, state: dict[str, Any], extrapolation: Any = None) -> Any:
    """Apply a transform to the non-missing rows, and return a column or a dict of columns.

    If `state` is empty, the transform stores its parameters there. If a spline's `extrapolation`
    is "na", rows outside its bounds are missing too.
    """
    column, *arguments = call.arguments
    is_present = ~np.isnan(column)
    result = call.function(column[is_present], *arguments, _state=state, **call.keywords)
    metadata = getattr(result, "__formulaic_metadata__", None)
    column_names = getattr(metadata, "column_names", None)
    result = getattr(result, "__wrapped__", result)

    is_defined = is_present
    if getattr(extrapolation, "value", extrapolation) == "na":
        is_defined = (state["lower_bound"] <= column) & (column <= state["upper_bound"])
    is_complete = is_defined.all()

    def expand_rows(values: Any) -> Floats:
        """Return `values` at their original rows, with NaN in the others."""
        if is_defined is not is_present:
            values = values[is_defined[is_present]]
        if np.isnan(values).any():
            raise ValueError("the column has too few distinct values for this transform")
        if is_complete:
            return np.ascontiguousarray(values, np.float64)
        expanded = np.full(len(column), np.nan)
        expanded[is_defined] = values
        return expanded

    if np.ndim(result) == 2:
        result = dict(zip(column_names or range(result.shape[1]), result.T, strict=True))
    if isinstance(result, dict):
        return {name: expand_rows(values) for name, values in result.items()}
    return expand_rows(result)


def learn_group_scaling(call: Call, groups: RowGroups) -> Floats:
    """Return each group's center and scale, as a row, for `center`, `scale` or `standardize`.

    A group in which the column is constant has scale 1, so that its term is aliased.
    """
    column = call.arguments[0]
    parameters = bind_parameters(call)
    center = parameters.get("center", True)
    scale = parameters.get("scale", parameters.get("rescale", False))
    for value in (center, scale):
        if not (is_group_scalar(value) or isinstance(value, int | float | np.number)):
            raise ValueError("its center and scale must be True, False or one number")
    scaling = np.empty((groups.group_count, 2))
    if center is True:
        scaling[:, 0] = compute_group_means(column, groups)
    else:
        scaling[:, 0] = get_group_values(center)
    if scale is True:
        variances = compute_group_mean_squares(column, scaling[:, 0], groups, parameters["ddof"])
        scaling[:, 1] = np.where(variances > 0, np.sqrt(variances), 1)
    else:
        scaling[:, 1] = 1 if scale is False else get_group_values(scale)
    return scaling
