"""Argument checks, and the formatting of names and row numbers in error messages."""

import numbers
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
lazy import difflib

from betahat.errors import InputError

# The row offset and the partition label of the chunk that is being processed.
_chunk_location = ContextVar("betahat_chunk_location", default=(0, ""))


def validate_integer(value: object, argument: str, minimum: int = 1) -> int:
    """Return `value` as an int, capped at 2**62. Raise InputError if it is below `minimum`."""
    is_integer_subtype = type(value).__name__ in ("bool", "timedelta64")
    if is_integer_subtype or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{argument} must be an integer of at least {minimum}, not {value!r}.")
    return min(int(value), 2**62)


def check_choice(argument: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise InputError unless `value` is one of `choices`."""
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{argument} must be one of {format_names(choices)}, not {value!r}.")


def make_infinite_value_error(name: str, row_index: int) -> InputError:
    return InputError(
        f"{name!r} is infinite in {format_row(row_index)}. "
        "Remove such rows, or set the values to NaN so that the rows are dropped."
    )


def make_no_rows_error() -> InputError:
    return InputError("The data have no rows. Check the filters that produced them.")


def format_names(names: Iterable[object], max_count: int = 12) -> str:
    """Return a comma-separated list of the first `max_count` quoted names."""
    quoted = [repr(name) for name in names]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix


def format_suggestion(name: str, known_names: Iterable[str], plural_noun: str) -> str:
    """Return a sentence that suggests the closest of `known_names`, or else lists them."""
    known_names = list(known_names)
    by_casefold = {candidate.casefold(): candidate for candidate in known_names}
    if matches := difflib.get_close_matches(name.casefold(), by_casefold, n=1):
        return f"Did you mean {by_casefold[matches[0]]!r}?"
    return f"The {plural_noun} are {format_names(known_names)}."


def format_row(row_index: int) -> str:
    """Return a row's one-based number and its zero-based position, for a message."""
    offset, partition_label = _chunk_location.get()
    return f"row {offset + row_index + 1} (position {offset + row_index}){partition_label}"


@contextmanager
def offset_row_numbers(offset: int, partition_label: str) -> Iterator[None]:
    """Make `format_row` report a chunk's rows by their positions in the source."""
    token = _chunk_location.set((offset, partition_label))
    try:
        yield
    finally:
        _chunk_location.reset(token)
