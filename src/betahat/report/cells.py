"""Formatting of values for table cells."""

import math
import numbers


def format_number(value: float, digits: int = 6) -> str:
    """Return `value` with `digits` significant digits.

    Magnitudes from 10**digits up to 1e10 are written as integers, to avoid an exponent.
    """
    if math.isnan(value):
        return "NaN"
    if 10**digits <= abs(value) < 1e10:
        return f"{value:.0f}"
    return f"{value + 0.0:.{digits}g}"  # adding 0.0 converts -0.0 to 0.0


def format_pvalue(value: float) -> str:
    """Return a p-value with 4 significant digits, or "<1e-300" if it is below that bound."""
    return "<1e-300" if value < 1e-300 else format_number(value, digits=4)


def format_cell(value: object) -> str:
    """Return `value` as one line of text. NaN becomes an empty string."""
    if isinstance(value, numbers.Integral):
        return str(value)
    if isinstance(value, numbers.Real):
        return "" if math.isnan(value) else format_number(float(value), digits=7)
    return escape_control_characters(str(value))


def escape_control_characters(text: str) -> str:
    """Return `text` with each non-printable character replaced by its Python escape sequence."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
