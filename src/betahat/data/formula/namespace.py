"""Resolve the names in an expression that are not columns."""

import builtins
from collections.abc import Callable, Mapping
from typing import Any

from betahat.data.formula import functions
from betahat.data.formula.expressions import NAMESPACES
from betahat.data.formula.state import capture_object, restore_object
from betahat.data.libraries import get_table_library
from betahat.errors import InputError


def resolve_name(
    name: str,
    *,
    is_called: bool,
    caller_objects: dict[str, Any],
    get_caller_namespace: Callable[[], Mapping[str, Any]] | None,
    row_count: int,
    expression_text: str,
) -> Any:
    """Return the built-in function or the caller's object that `name` refers to, or None.

    Args:
        is_called: Whether the expression calls `name`, so that it may be a built-in function.
        caller_objects: The objects resolved so far. A newly resolved one is added.
        get_caller_namespace: Returns the caller's variables. None except for training data.
        expression_text: The expression that contains `name`, for error messages.

    Raises:
        InputError: The object is a table or has `row_count` rows, so it should be part of the data.
    """
    builtin_functions = functions.get_builtin_functions()
    if name in builtin_functions and (is_called or name in NAMESPACES):
        return builtin_functions[name]
    if name not in caller_objects and get_caller_namespace is not None:
        may_be_python_builtin = is_called or name in ("int", "float", "bool")
        default = getattr(builtins, name, None) if may_be_python_builtin else None
        value = get_caller_namespace().get(name, default)
        if get_table_library(value) or getattr(value, "shape", None) == (row_count,):
            raise InputError(
                f"{expression_text} uses {name!r}, which is not a column of the data, so its rows "
                "may not be aligned with the data's. Add its values to the data as a column."
            )
        if value is not None:
            caller_objects[name] = capture_object(value)
    return restore_object(caller_objects.get(name))
