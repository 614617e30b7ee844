"""Analytic derivatives of the fitted `poly` and `bs` bases."""

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy from scipy.interpolate import BSpline

from betahat.data.columns import Floats


def differentiate_polynomial_basis(
    x: Floats, degree: int, state: Mapping[str, Any]
) -> list[Floats]:
    """Return the derivative of each column of `poly`. An empty `state` means raw powers.

    The orthogonal basis is P[k] / sqrt(norms2[k]), where
    P[k + 1] = (x - alpha[k]) P[k] - P[k - 1] norms2[k] / norms2[k - 1].
    """
    if not state:
        return [power * x ** (power - 1) for power in range(1, degree + 1)]
    alpha = state["alpha"]
    squared_norms = state["norms2"]
    values: list[Any] = [1.0, x - alpha[0]]
    derivatives: list[Any] = [0.0, np.broadcast_to(1.0, x.shape)]
    for k in range(1, degree):
        shifted = x - alpha[k]
        ratio = squared_norms[k] / squared_norms[k - 1]
        derivatives.append(values[k] + shifted * derivatives[k] - ratio * derivatives[k - 1])
        values.append(shifted * values[k] - ratio * values[k - 1])
    return [derivatives[k] / np.sqrt(squared_norms[k]) for k in range(1, degree + 1)]


def differentiate_spline_basis(
    x: Floats, column_count: int, state: Mapping[str, Any], options: Mapping[str, Any]
) -> list[Floats]:
    """Return the derivative of each column of `bs`, whose arguments by name are `options`."""
    knots = np.array(state["knots"])
    degree = options.get("degree", 3)
    basis = BSpline(knots, np.eye(len(knots) - degree - 1)[:, -column_count:], degree)
    lower, upper = knots[[0, -1]]
    # Repeated boundary knots leave empty intervals, so move the bounds into the adjacent ones.
    clipped_x = np.clip(x, np.nextafter(lower, upper), np.nextafter(upper, lower))
    extrapolation = options.get("extrapolation", "raise")
    is_extended = getattr(extrapolation, "value", extrapolation) == "extend"
    derivatives = basis(
        np.where((x < lower) | (x > upper), x, clipped_x) if is_extended else clipped_x, 1
    )
    if not is_extended:
        derivatives[(x < lower) | (x > upper)] = 0
    interior_knots, multiplicities = np.unique(
        knots[(lower < knots) & (knots < upper)], return_counts=True
    )
    is_at_kink = np.isin(x, interior_knots[multiplicities >= degree])
    derivatives[is_at_kink] = (
        derivatives[is_at_kink] + basis(np.nextafter(x[is_at_kink], lower), 1)
    ) / 2
    return list(derivatives.T)
