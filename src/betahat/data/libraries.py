"""Identify pandas, Polars and PyArrow objects without importing those libraries."""

import sys
from functools import lru_cache
from typing import Literal

Library = Literal["pandas", "polars", "pyarrow"]

_CLASS_NAMES: dict[str, dict[Library, tuple[str, ...]]] = {
    "table": {
        "pandas": ("DataFrame",),
        "polars": ("DataFrame",),
        "pyarrow": ("Table", "RecordBatch"),
    },
    "column": {
        "pandas": ("Series",),
        "polars": ("Series",),
        "pyarrow": ("ChunkedArray", "Array"),
    },
}


def get_table_library(value: object) -> Library | None:
    """Return the library that defines `value`, or None if it is not an in-memory table."""
    value_type: type = type(value)
    return _find_library(value_type, "table")


def get_column_library(value: object) -> Library | None:
    """Return the library that defines `value`, or None if it is not a series or an Arrow array."""
    value_type: type = type(value)
    return _find_library(value_type, "column")


def is_instance_by_name(value: object, module_name: str, class_name: str) -> bool:
    """Return whether `value` is a `module_name.class_name`, without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


@lru_cache(maxsize=256)
def _find_library(value_type: type, container: Literal["table", "column"]) -> Library | None:
    for library, class_names in _CLASS_NAMES[container].items():
        module = sys.modules.get(library)
        if module and any(issubclass(value_type, getattr(module, name)) for name in class_names):
            return library
    return None
