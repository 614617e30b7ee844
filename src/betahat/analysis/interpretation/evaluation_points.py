"""The `at` argument of the effect functions: the values at which variables are fixed."""

import math
from collections.abc import Collection, Mapping
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np

from betahat.analysis.estimation_sample import EstimationSample, find_terms_using
from betahat.data.columns import Array, as_floats
from betahat.data.conversion import as_column
from betahat.data.dtypes import is_missing
from betahat.errors import InputError, InputTypeError

type AtArgument = Mapping[str, Any] | Literal["means"] | None
type EvaluationPoint = dict[str, Array]  # an array of length 1 for each variable that is fixed

MAX_ESTIMATES = 10_000


class EvaluationGrid(NamedTuple):
    """The Cartesian product of the lists in `at`. The last list varies fastest."""

    names: list[str]  # the variables that have a list
    keys: list[tuple[Any, ...]]  # their values at each point, as given
    points: list[EvaluationPoint]


def check_estimate_count(estimate_count: int) -> None:
    if estimate_count > MAX_ESTIMATES:
        raise InputError(
            f"The result would have {estimate_count:,} estimates, more than the limit of "
            f"{MAX_ESTIMATES:,}. Pass fewer values in at."
        )


def compute_mean_point(sample: EstimationSample) -> EvaluationPoint:
    """Return the weighted mean of each numeric variable. Discrete variables are omitted."""
    names = [name for name in sample.variable_names if not sample.is_discrete(name)]
    return {name: np.array([sample.compute_variable_mean(name)]) for name in names}


def build_grid(sample: EstimationSample, at: AtArgument) -> EvaluationGrid:
    """Return the points that `at` describes. Without a list there is one, and `names` is empty."""
    if isinstance(at, str) and at == "means":
        return EvaluationGrid([], [()], [compute_mean_point(sample)])
    if not isinstance(at, Mapping | None):
        raise InputError(f"at must be a dict of values by variable name, or 'means', not {at!r}.")
    at = at or {}
    for name in at:
        find_terms_using(sample.fit, name)
    lists = {name: values for name, values in at.items() if _is_list(values)}
    if empty_names := [name for name, values in lists.items() if len(values) == 0]:
        raise InputError(f"at[{empty_names[0]!r}] is empty. Pass at least one value.")
    check_estimate_count(math.prod(map(len, lists.values())))
    scalar_values = {
        name: _convert_value(sample, name, at[name]) for name in at if name not in lists
    }
    axes = [_convert_list(sample, name, values) for name, values in lists.items()]
    keys = list(product(*axes))
    points = [
        scalar_values
        | {name: axis[value] for name, axis, value in zip(lists, axes, key, strict=True)}
        for key in keys
    ]
    return EvaluationGrid(list(lists), keys, points)


def _is_list(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0
    return not is_scalar and (isinstance(value, Collection) or hasattr(value, "to_pylist"))


def _convert_list(sample: EstimationSample, name: str, values: Any) -> dict[Any, Array]:
    """Return the array for each distinct value."""
    converted = {}
    for value in values.to_pylist() if hasattr(values, "to_pylist") else values:
        array = _convert_value(sample, name, value)
        is_numpy = isinstance(value, np.ndarray | np.number | np.str_ | np.bool)
        converted[value.item() if is_numpy else value] = array
    return converted


def _convert_value(sample: EstimationSample, name: str, value: Any) -> Array:
    """Return one value of the variable `name` as an array of length 1, or raise InputError."""
    error = InputError(
        f"at[{name!r}] must be a finite value of that variable or a list of them, not {value!r}."
    )
    value = value[()] if isinstance(value, np.ndarray) else value
    if _is_list(value) or isinstance(value, Mapping) or is_missing(value):
        raise error
    if sample.has_labels(name):
        return np.fromiter([value], object)
    if isinstance(value, str | bytes):
        raise error
    try:
        column = as_floats(as_column([value], name))
    except InputError, InputTypeError, OverflowError:
        raise error from None
    if not np.isfinite(column[0]):
        raise error
    is_date = isinstance(value, np.datetime64) or hasattr(value, "isoformat")
    if is_date and sample.state.spec.schema and not sample.has_dates(name):
        raise error
    # As a float, a date or a large integer would not compare equal to its level.
    if sample.is_category(name) and (is_date or abs(column[0]) >= 2**53):
        return np.array([value], dtype=None if isinstance(value, int | np.generic) else object)
    return column
