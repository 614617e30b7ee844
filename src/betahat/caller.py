"""Access to the first stack frame outside betahat, for warnings and for names in formulas."""

import os
import sys
import warnings
from collections import ChainMap
from collections.abc import Mapping
from types import FrameType, LazyImportType
from typing import Any

_INTERNAL_FILENAME_PREFIXES = (os.path.dirname(__file__) + os.sep, "<formula>")


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning that is attributed to the user's call."""
    warnings.warn(message, category, stacklevel=_find_caller()[1])


def get_caller_namespace() -> Mapping[str, Any]:
    """Return the local and global variables that are in scope at the user's call."""
    stack_frame, _ = _find_caller()
    return _CallerNamespace(dict(stack_frame.f_locals), stack_frame.f_globals)


class _CallerNamespace(ChainMap[str, Any]):
    """A namespace that resolves the names bound by `lazy import`."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value.resolve() if isinstance(value, LazyImportType) else value


def _find_caller() -> tuple[FrameType, int]:
    """Return the first stack frame outside betahat, and its `stacklevel`."""
    stack_frame = sys._getframe(1)
    stack_level = 1
    while stack_frame.f_back and stack_frame.f_code.co_filename.startswith(
        _INTERNAL_FILENAME_PREFIXES
    ):
        stack_frame = stack_frame.f_back
        stack_level += 1
    return stack_frame, stack_level
