"""Differences of integers above 2^53, such as nanosecond counts, which float64 rounds."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from betahat.data.columns import ChunkedColumn, ColumnBlock, Floats

_MAX_EXACT_INTEGER = 2**53


class RoundingResiduals:
    """The rounding errors of the float64 arrays of 64-bit integer columns and of their lags.

    A residual is an integer minus its float64 value. An array's residuals are computed on first
    use, and are the scalar 0 if no value was rounded.

    Attributes:
        is_enabled: Whether `subtract` applies the residuals.
        was_used: Whether `subtract` has corrected a difference.
        rounded_use_counts: For each column that may be rounded, the number of its uses other than
            in an exact subtraction.
    """

    def __init__(self) -> None:
        self.is_enabled = True
        self.was_used = False
        # Each array, with a function that returns its residuals.
        self._residual_getters: list[tuple[Floats, Callable[[], Any]]] = []
        self.rounded_use_counts: dict[str, int] = {}
        self._column_names: dict[int, str] = {}  # By the id of an array.

    def count_use(self, value: Any, increment: int = 1) -> None:
        """Add to `rounded_use_counts` if `value` is one of its columns, or a lag of one."""
        if self.is_enabled and id(value) in self._column_names:
            self.rounded_use_counts[self._column_names[id(value)]] += increment

    def add_column(self, name: str, floats: Floats, integers: ColumnBlock) -> None:
        """Register `floats`, the float64 conversion of the integer column `name`."""
        if len(floats) and not abs(floats[0]) < _MAX_EXACT_INTEGER:  # Too large, or NaN.
            self.rounded_use_counts[name] = 0
            self._column_names[id(floats)] = name
        self._residual_getters.append((floats, cache(lambda: _compute_residuals(floats, integers))))

    def add_lag(self, lagged: Floats, floats: Any, apply_lag: Callable[[Floats], Floats]) -> None:
        """Register `lagged`, which is `apply_lag(floats)`, if `floats` is an integer column."""
        if get_residuals := self._find_residual_getter(floats):
            if id(floats) in self._column_names:
                self._column_names[id(lagged)] = self._column_names[id(floats)]
            self._residual_getters.append(
                (
                    lagged,
                    lambda: apply_lag(residuals) if np.ndim(residuals := get_residuals()) else 0,
                )
            )

    def subtract(self, left: Any, right: Any) -> Floats | None:
        """Return `left - right` of two integer operands, or None if neither was rounded."""
        if not (self._residual_getters and self.is_enabled):
            return None
        get_left_residuals = self._find_residual_getter(left)
        get_right_residuals = self._find_residual_getter(right)
        if not (get_left_residuals and get_right_residuals):
            return None
        correction = get_left_residuals() - get_right_residuals()
        if np.ndim(correction) == 0:
            return None
        self.was_used = True
        difference = np.subtract(left, right, dtype=np.float64)
        difference += correction
        if not has_wide_values(difference):
            self.count_use(left, -1)
            self.count_use(right, -1)
        return np.asarray(difference)

    def _find_residual_getter(self, value: Any) -> Callable[[], Any] | None:
        """Return a function that returns the residuals of `value`, or None for a non-integer."""
        if isinstance(value, int | np.integer):
            return lambda: float(int(value) - int(float(value)))
        return next((getter for floats, getter in self._residual_getters if floats is value), None)


def has_wide_values(floats: Floats) -> bool:
    """Return whether any value has a magnitude at which float64 rounds integers."""
    largest = max(np.fmax.reduce(floats, initial=0), -np.fmin.reduce(floats, initial=0))
    return bool(largest >= _MAX_EXACT_INTEGER)


def _compute_residuals(floats: Floats, block: ColumnBlock) -> Floats | int:
    if not has_wide_values(floats):
        return 0
    integers = block.concatenate(0) if isinstance(block, ChunkedColumn) else np.asarray(block)
    if integers.dtype.kind not in "iu":  # A masked array has already been converted to floats.
        return 0
    low_bits = integers & 2047  # The other 53 bits are exact in float64.
    return np.asarray(((integers - low_bits).astype(np.float64) - floats) + low_bits)
