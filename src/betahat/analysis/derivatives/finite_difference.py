"""Adaptive, error-checked finite differences of an elementwise function.

For a step h, the difference quotients q(t) = (f(x + t h) - f(x)) / (t h) at four nodes t are
extrapolated to t = 0. The cubic extrapolation is the estimate. Its distance from the quadratic
one, plus a bound on the rounding error, is the error estimate. Each element has a separate step.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from betahat.data.columns import Array, Floats, Integers

# function(points, indices) evaluates the elements `indices` at `points`. The result has the shape
# (output_count, len(points)).
type ElementwiseFunction = Callable[[Floats, Integers], Array]
type Stencil = tuple[float, ...]

# The ratios of the nodes are irrational, so that no periodic function is constant on them.
_CENTRAL = (-1 / math.e, 1 / math.sqrt(5), -1.0, math.sqrt(2))
_FORWARD = (1 / math.pi, 1 / math.sqrt(2), 1.0, math.sqrt(2.5))
_BACKWARD = tuple(-node for node in _FORWARD)
_RELATIVE_TOLERANCE = 3e-8
_INITIAL_STEP = 2.0**-13
_MAX_ITERATIONS = 40
_BLOCK_SIZE = 1 << 14


def estimate_derivative(
    function: ElementwiseFunction, x: Floats, values: Array, scale: Floats
) -> Floats:
    """Return the derivative of each output at each element of `x`, or NaN if it does not converge.

    At a kink the result is the mean of the one-sided derivatives. At a jump, or at a boundary of
    the domain, it is the one-sided derivative that exists.

    Args:
        function: The function to differentiate.
        x: The evaluation point of each element.
        values: The function's values at `x`, with the shape (output_count, len(x)).
        scale: For each element, the size of a typical change in `x`. It sets the initial step.
            Elements whose scale is 0 or NaN are skipped, and their derivative is 0.
    """
    result = np.zeros(values.shape)
    indices = np.flatnonzero((scale > 0) & np.isfinite(x) & np.isfinite(values).all(axis=0))
    with np.errstate(all="ignore"):
        for start in range(0, len(indices), _BLOCK_SIZE):
            block = indices[start : start + _BLOCK_SIZE]
            search = _StepSearch(function, x=x, values=values, scale=scale, block_size=len(block))
            result[:, block] = search.compute_derivatives(_CENTRAL, block)
            if len(failed_indices := block[np.isnan(result[0, block])]):
                forward = search.compute_derivatives(_FORWARD, failed_indices)
                backward = search.compute_derivatives(_BACKWARD, failed_indices)
                result[:, failed_indices] = (
                    np.fmin(forward, backward) + np.fmax(forward, backward)
                ) / 2
    return result


@cache
def _compute_extrapolation_weights(nodes: Stencil, node_count: int) -> Floats:
    """Return the weights that evaluate the polynomial through the first `node_count` nodes at 0."""
    used_nodes = nodes[:node_count]
    weights = [math.prod(b / (b - a) for b in used_nodes if b != a) for a in used_nodes]
    return np.pad(weights, (0, len(nodes) - node_count))


class _StepSearch:
    """The search for steps that meet the tolerance, for one block of elements."""

    def __init__(
        self,
        function: ElementwiseFunction,
        x: Floats,
        values: Array,
        scale: Floats,
        block_size: int,
    ) -> None:
        self._function = function
        self._x = x
        self._values = values
        self._scale = scale
        self._block_size = block_size
        self._epsilon = np.finfo(values.dtype if values.dtype.kind == "f" else float).eps
        # The block's mean of |derivative| * scale so far. A negligible fraction of it is an
        # acceptable error, since a saturated function has no relative accuracy.
        self._mean_change = 0.0

    def compute_derivatives(self, nodes: Stencil, indices: Integers) -> Floats:
        """Return the derivatives of the elements `indices`, with NaN where no step is accurate."""
        result = np.full((len(self._values), len(indices)), np.nan)
        cubic, quadratic, linear = (_compute_extrapolation_weights(nodes, n) for n in (4, 3, 2))
        weights = np.array([cubic, cubic - quadratic, quadratic - linear])
        amplification = self._epsilon * np.abs(cubic / nodes).sum()
        pending = np.arange(len(indices))
        step = _INITIAL_STEP * self._scale[indices]
        step = np.maximum(step, 2.0**-46 * np.abs(self._x[indices]))
        for iteration in range(_MAX_ITERATIONS):
            active_indices = indices[pending]
            x = self._x[active_indices]
            values = self._values.take(active_indices, axis=1)
            scale = self._scale[active_indices]
            quotients = np.empty((len(nodes), *values.shape))
            for quotient, node in zip(quotients, nodes, strict=True):
                points = x + node * step
                np.divide(
                    self._evaluate_function(points, active_indices) - values,
                    points - x,
                    out=quotient,
                )
            estimate, *corrections = np.einsum("hi,ijk->hjk", weights, quotients)
            last_correction, previous_correction = (
                np.abs(correction).max(axis=0) for correction in corrections
            )
            magnitude = np.abs(estimate).max(axis=0)
            rounding_error = amplification * np.abs(values).max(axis=0) / step
            # The variation of the quotients is the reference at a stationary point.
            reference = magnitude + np.ptp(quotients, axis=0).max(axis=0)
            is_constant = reference == 0
            # The last correction can vanish by chance, so also predict it from the previous one.
            truncation_error = np.maximum(
                last_correction, previous_correction * (previous_correction / reference)
            )
            # The function may round x, as in sin(a * x). That bound is seldom attained.
            noise_bound = rounding_error + amplification * np.abs(x) * magnitude / step
            error = truncation_error + np.maximum(rounding_error, noise_bound / 32)
            has_converged = error < _RELATIVE_TOLERANCE * reference
            self._mean_change += float((magnitude * scale)[has_converged].sum()) / self._block_size
            has_converged |= error * scale < _RELATIVE_TOLERANCE * self._mean_change
            # Rounding makes any function constant over a small enough step.
            has_converged[is_constant] = iteration == 0
            if iteration == 0 and is_constant.any():
                has_converged[is_constant] = self._has_zero_derivative(
                    active_indices[is_constant], rounding_error[is_constant]
                )
            if iteration == 0 and has_converged.all():
                return np.asarray(estimate)
            result[:, pending[has_converged]] = estimate[:, has_converged]

            step = np.where(truncation_error <= 4 * noise_bound, 3 * step, step / 8)
            is_pending = ~(has_converged | is_constant)
            pending = pending[is_pending]
            step = step[is_pending]
            if len(pending) == 0:
                break
        return result

    def _has_zero_derivative(self, indices: Integers, rounding_error: Floats) -> Array:
        """Return whether elements that are constant over the initial step have the derivative 0.

        `rounding_error` bounds the slope that rounding of the values can cancel. It must be
        negligible relative to the secants over `scale`, unless the values are small integers.
        """
        values = self._values.take(indices, axis=1)
        scale = self._scale[indices]
        changes = [
            self._evaluate_function(self._x[indices] + h, indices) - values for h in (-scale, scale)
        ]
        secant = np.fmax(*np.abs(changes)).max(axis=0) / scale
        is_integer = ((values == np.rint(values)) & (np.abs(values) < 2**12)).all(axis=0)
        return np.asarray(is_integer | ~(secant > 0) | (rounding_error < 1e-6 * secant))

    def _evaluate_function(self, points: Floats, indices: Integers) -> Array:
        """Return the function's values. If it raises, return NaN outside the range of x."""
        try:
            return self._function(points, indices)
        except Exception:  # an interpolator raises outside its range, which includes that of x
            clipped = np.clip(points, np.nanmin(self._x), np.nanmax(self._x))
            return np.where(clipped == points, self._function(clipped, indices), np.nan)
