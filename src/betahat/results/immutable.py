"""Immutability of result objects and their arrays."""

from typing import NoReturn, Self

from betahat.data.columns import Array


def make_read_only[A: Array](array: A) -> A:
    """Clear the `writeable` flag of `array` in place, and return `array`."""
    array.flags.writeable = False
    return array


class Immutable:
    """A base class that prevents the assignment and deletion of attributes.

    Subclasses initialize their attributes through `__dict__`. Copying returns the same object.
    """

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"Cannot set {name!r}: {type(self).__name__} is immutable.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Cannot delete {name!r}: {type(self).__name__} is immutable.")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self
