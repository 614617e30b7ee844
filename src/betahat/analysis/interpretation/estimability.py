"""Estimability of linear combinations of the coefficients, in a fit with aliased terms.

A combination is estimable if it is orthogonal to the null space of the design. Its value then does
not depend on which of the collinear columns were dropped.
"""

import numpy as np

from betahat.analysis.estimation_sample import EstimationSample
from betahat.data.columns import Array, Floats
from betahat.errors import InputError
from betahat.results import hypotheses
from betahat.results.base_fit import BaseFit, get_state
from betahat.results.estimate import Estimate
from betahat.validation import format_names

# Columns that are collinear up to float32 rounding have null vectors with errors near 1e-7.
_TOLERANCE = 1e-6


def _find_violations(fit: BaseFit, combinations: Floats) -> Array:
    """Return a mask of shape (combination, aliased term): the pairs that are not orthogonal."""
    state = get_state(fit)
    null_vectors = state.solution.factor.get_null_vectors()
    scaled = state.solution.scale_combinations(combinations, state.spec.intercept)
    magnitudes = np.abs(null_vectors)
    # Each vector has one entry of exactly 1. The others' errors are proportional to their sum.
    error_bounds = np.outer(np.abs(scaled).max(axis=1), magnitudes.sum(axis=1) - 1)
    error_bounds += np.einsum("ij,kj->ik", np.abs(scaled), magnitudes)
    products = np.einsum("ij,kj->ik", scaled, null_vectors)
    return np.asarray(np.abs(products) > _TOLERANCE * error_bounds)


def find_estimable_coefficients(fit: BaseFit) -> Array:
    """Return a mask, aligned with `names`, of the coefficients that are individually estimable."""
    if not fit.aliased:
        return np.ones(len(fit.names), bool)
    return np.asarray(~_find_violations(fit, np.eye(len(fit.names))).any(axis=1))


def check_estimable(fit: BaseFit, combinations: Floats, description: str) -> None:
    """Raise InputError unless each row of `combinations` is estimable."""
    if fit.aliased and (violations := _find_violations(fit, combinations).any(axis=0)).any():
        names = [
            name for name, is_violated in zip(fit.aliased, violations, strict=True) if is_violated
        ]
        raise InputError(
            f"{description} is not estimable: {format_names(names)} is aliased, and the result "
            "would depend on which of the collinear columns is dropped. Remove the redundant terms "
            "from the model."
        )


def check_not_absorbed(sample: EstimationSample, variable: str) -> None:
    """Raise InputError if `variable` is constant within each level of the absorbed key.

    The fixed effects then contain its main effect, so no coefficient estimates it.
    """
    effects = sample.state.solution.fixed_effects
    if effects is None:
        return
    values = sample.load_variable(variable)[sample.row_indices]
    if effects.is_constant_within_levels(values, sample.fit_row_indices):
        key_name = effects.key_name
        raise InputError(
            f"The effect of {variable!r} is not estimable: it is constant within the levels of "
            f"{key_name!r}, whose absorbed effects include it. For the effect of that key, write "
            f"C({key_name}) in the formula instead of absorb=."
        )


def evaluate_combination(fit: BaseFit, combination: Floats) -> float:
    """Return the value of an estimable combination of the coefficients."""
    return float(combination @ np.nan_to_num(fit.params))


def compute_standard_errors(fit: BaseFit, gradients: Floats, description: str) -> Floats:
    """Return the delta-method standard error for each row of `gradients`, if all are estimable."""
    state = get_state(fit)
    check_estimable(fit, gradients, description)
    retained_gradients = np.where(np.isnan(fit.params), 0.0, gradients)
    return hypotheses.compute_standard_errors(state.spec, state.solution, retained_gradients)


def build_estimate(fit: BaseFit, name: str, value: float, gradient: Floats) -> Estimate:
    """Return the Estimate of a function of the coefficients, given its value and its gradient."""
    se = compute_standard_errors(fit, gradient[None], name)[0]
    retained_gradient = np.where(np.isnan(fit.params), 0.0, gradient)
    df = get_state(fit).solution.get_combination_df(retained_gradient[None])
    return Estimate(name, float(value), float(se), df)
