"""The state that a formula retains from its training data, for evaluating new data."""

from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from betahat.data.columns import Integers
from betahat.data.formula.contrasts import CategoryCoding
from betahat.data.formula.temporal import TemporalType

# A factor's text, and the index of a call within it.
type CallId = tuple[str, int]
type ColumnType = TemporalType | np.dtype[Any]


@dataclass(slots=True)
class TransformState:
    """The values that a formula retains from its training data and its caller's namespace.

    Attributes:
        caller_objects: The caller's functions and constants. Modules are stored by name.
        call_states: For each call that depends on a whole column, its result or its transform's
            parameters. None if the call cannot be evaluated on new data.
        category_codings: The levels and contrasts of each categorical factor, by its text.
        column_types: The type of each date, duration, float32 or float16 column that an expression
            reads.
        looped_factors: The text of each factor with a call that is run in a loop over the groups.
        group_indices: To apply per-group states to new rows: the group index of all the rows, or of
            each row. An index equal to the group count denotes an unknown group.
    """

    caller_objects: dict[str, Any] = field(default_factory=dict)
    call_states: dict[CallId, Any] = field(default_factory=dict)
    category_codings: dict[str, CategoryCoding] = field(default_factory=dict)
    column_types: dict[str, ColumnType] = field(default_factory=dict)
    looped_factors: set[str] = field(default_factory=set)
    group_indices: int | Integers | None = None

    def is_repeatable(self, text: str) -> bool:
        """Return whether the factor `text` can be evaluated on new data."""
        return all(
            state is not None
            for (factor_text, _), state in self.call_states.items()
            if factor_text == text
        )


class EvaluationCache(NamedTuple):
    """Intermediate results that later evaluations reuse, so they stay fixed as a variable changes.

    Attributes:
        values: The results of `lag` and `trend`, by expression text and order of evaluation.
        includes_comparisons: Whether `values` also stores comparisons and logical operations.
    """

    values: dict[CallId, Any]
    includes_comparisons: bool


class _ModuleName(str):
    """A module's name, which unlike the module can be pickled."""


def capture_object(value: Any) -> Any:
    """Return `value` in the picklable form that `TransformState.caller_objects` stores."""
    return _ModuleName(value.__name__) if isinstance(value, ModuleType) else value


def restore_object(value: Any) -> Any:
    """Return the object that `capture_object` converted to `value`."""
    return import_module(value) if isinstance(value, _ModuleName) else value
