"""Least squares in exact rational arithmetic, and an assertion of the accuracy guarantee."""

from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import numpy as np


def _convert_to_integers(column):
    """Return (integers, scale), where integers * scale == column and scale is a power of 2."""
    mantissas, exponents = np.frexp(np.asarray(column, float))
    min_exponent = int(exponents.min()) - 53
    integers = (mantissas * 2.0**53).astype(np.int64).astype(object)
    return integers << (exponents - 53 - min_exponent).astype(object), Fraction(2) ** min_exponent


def compute_cross_products(columns, weights):
    """Return the exact weighted Gram matrix of `columns`, as an array of Fractions."""
    integer_columns = [_convert_to_integers(column) for column in columns]
    integer_weights, weight_scale = _convert_to_integers(weights)
    return np.array(
        [
            [
                (left * integer_weights).dot(right) * weight_scale * left_scale * right_scale
                for right, right_scale in integer_columns
            ]
            for left, left_scale in integer_columns
        ]
    )


def invert_matrix(matrix):
    """Return the inverse of a matrix of Fractions, by Gauss-Jordan elimination without pivoting."""
    size = len(matrix)
    augmented = np.hstack([matrix, np.eye(size, dtype=int).astype(object)])
    for j in range(size):
        augmented[j] = augmented[j] / augmented[j, j]
        for i in range(size):
            if i != j:
                augmented[i] = augmented[i] - augmented[i, j] * augmented[j]
    return augmented[:, size:]


def compute_sqrt(value):
    """Return the square root of a Fraction as a float. `value` may be outside the float range."""
    return float((Decimal(value.numerator) / Decimal(value.denominator)).sqrt())


@dataclass
class RationalFit:
    """The results of an exact fit, rounded to float except for `rational_params`.

    Attributes:
        param_scales: norm(y) / norm(x) for each column x. It sets the absolute tolerance of that
            column's coefficient.
        has_negligible_residuals: Whether the residual norm is at most 1e-11 times the sum of the
            centered norms of y and of the fitted terms. The accuracy guarantee then does not
            cover the standard errors.
        rational_params: The coefficients as Fractions.
    """

    params: np.ndarray
    bse: np.ndarray
    sigma: float
    rsquared: float
    nobs: int
    param_scales: np.ndarray
    has_negligible_residuals: bool
    rational_params: np.ndarray


def select_valid_rows(y, X, weights):
    """Return (y, X, weights, is_valid), excluding rows with a missing value or a zero weight."""
    X = np.asarray(X, float).reshape(len(y), -1)
    weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    is_valid = ~np.isnan(y) & ~np.isnan(X).any(axis=1) & (weights > 0)
    return np.asarray(y, float)[is_valid], X[is_valid], weights[is_valid], is_valid


def fit_ols(y, X, weights=None, intercept=True, copy_count=1):
    """Return the exact weighted fit to the valid rows, each repeated `copy_count` times."""
    y, X, weights, _ = select_valid_rows(y, X, weights)
    gram = compute_cross_products([np.ones(len(y)), *X.T, y], weights) * copy_count
    moments = gram if intercept else gram[1:, 1:]
    inverse_gram = invert_matrix(moments[:-1, :-1])
    params = inverse_gram.dot(moments[:-1, -1])
    rss = moments[-1, -1] - params.dot(moments[:-1, -1])
    *regressor_variations, response_variation = (
        gram[j, j] - gram[0, j] ** 2 / gram[0, 0] for j in range(1, len(gram))
    )
    tss = response_variation if intercept else gram[-1, -1]
    nobs = len(y) * copy_count
    df_resid = nobs - len(params)
    slopes = params[1:] if intercept else params
    centered_norm_sum = compute_sqrt(response_variation) + sum(
        compute_sqrt(slope * slope * variation)
        for slope, variation in zip(slopes, regressor_variations, strict=True)
    )
    if df_resid:
        bse = np.array([compute_sqrt(rss / df_resid * entry) for entry in inverse_gram.diagonal()])
        sigma = compute_sqrt(rss / df_resid)
    else:
        bse = np.full(len(params), np.nan)
        sigma = np.nan
    squared_scales = moments[-1, -1] / moments.diagonal()[:-1]
    return RationalFit(
        params=params.astype(float),
        bse=bse,
        sigma=sigma,
        rsquared=float(1 - rss / tss) if tss else np.nan,
        nobs=nobs,
        param_scales=np.array([compute_sqrt(square) for square in squared_scales]),
        has_negligible_residuals=compute_sqrt(rss) <= 1e-11 * centered_norm_sum,
        rational_params=params,
    )


def compute_residuals(y, X, fit):
    """Return the correctly rounded residuals of `fit`, a RationalFit with an intercept."""
    rows = np.column_stack([np.ones(len(y)), X, y])
    rows = np.vectorize(Fraction, otypes=[object])(rows)
    return (rows[:, -1] - rows[:, :-1].dot(fit.rational_params)).astype(float)


def assert_accuracy_guarantee(params, bse, expected):
    """Assert that `params` and `bse` match the RationalFit `expected` as the manual guarantees."""
    tolerance = np.fmax(
        np.fmax(1e-10 * np.abs(expected.params), 1e-7 * expected.bse), 1e-14 * expected.param_scales
    )
    np.testing.assert_array_less(np.abs(params - expected.params), tolerance + 5e-324)
    if not expected.has_negligible_residuals:
        np.testing.assert_allclose(bse, expected.bse, rtol=1e-8, atol=0)


def fit_with_decay(y, X, ages, halflife, weights=None, intercept=True):
    """Return (fit, df_resid, wald_f) with each weight multiplied by 2 ** (-age / halflife).

    The decay factors are not precisions, so the covariance is a sandwich with squared factors in
    the meat, and `df_resid` is based on the effective sample size.
    """
    y, X, weights, is_valid = select_valid_rows(y, X, weights)
    decay = 2.0 ** (-np.asarray(ages)[is_valid] / halflife)
    fit = fit_ols(y, X, weights * decay, intercept)
    columns = [np.ones(len(y)), *X.T] if intercept else list(X.T)
    moments = compute_cross_products([*columns, y], weights * decay)
    bread = invert_matrix(moments[:-1, :-1])
    meat = compute_cross_products(columns, weights * decay**2)
    rss = moments[-1, -1] - fit.rational_params.dot(moments[:-1, -1])
    variance = rss / (sum(map(Fraction, decay)) - bread.dot(meat).trace())
    cov = bread.dot(meat).dot(bread) * variance
    fit.bse = np.array([compute_sqrt(entry) for entry in cov.diagonal()])
    fit.sigma = compute_sqrt(variance)
    first_slope = int(intercept)
    slopes = fit.rational_params[first_slope:]
    wald_f = slopes.dot(invert_matrix(cov[first_slope:, first_slope:])).dot(slopes) / len(slopes)
    effective_nobs = decay.sum() ** 2 / (decay**2).sum()
    return fit, effective_nobs - len(columns), float(wald_f)
