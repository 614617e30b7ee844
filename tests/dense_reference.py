"""Robust covariances, AR(1) fits and diagnostics from textbook formulas on dense matrices."""

from fractions import Fraction

import numpy as np
from scipy import integrate

import betahat as bh
import rational_reference


def add_constant(X, intercept=True):
    """Return X as a float matrix, with a leading column of ones if `intercept` is true."""
    X = np.asarray(X, float).reshape(len(X), -1)
    return np.column_stack([np.ones(len(X)), X]) if intercept else X


def build_cluster_kernel(keys, scalar_type):
    """Return the weight of each pair of rows under one-way or two-way clustering by `keys`.

    Each key contributes G / (G - 1), for its G clusters, to the pairs that share a cluster. The
    intersection of two keys is subtracted.
    """
    terms = [(1, np.equal.outer(key, key)) for key in keys]
    if len(terms) == 2:
        (_, shares_first), (_, shares_second) = terms
        terms.append((-1, shares_first & shares_second))
    kernel = 0
    for sign, shares_cluster in terms:
        cluster_count = len(np.unique(shares_cluster, axis=0))
        factor = sign * scalar_type(cluster_count) / (cluster_count - 1)
        kernel = kernel + shares_cluster.astype(int) * factor
    return kernel


def compute_covariance(y, X, cov, weights=None, periods=None, rational=False):
    """Return (params, covariance) under the robust estimator `cov`.

    X must include the constant, if there is one. The keys of a `Cluster` must be arrays. `periods`
    are the integer times for Newey-West, by default the row indices. If `rational` is true, the
    arithmetic is exact and the results are Fractions.
    """
    y, X, weights, is_valid = rational_reference.select_valid_rows(y, X, weights)
    scalar_type = Fraction if rational else float
    invert_matrix = rational_reference.invert_matrix if rational else np.linalg.inv
    if rational:
        y, X, weights = map(np.vectorize(Fraction, otypes=[object]), (y, X, weights))
    nobs, rank = X.shape
    df_resid = nobs - rank
    bread = invert_matrix((X.T * weights).dot(X))
    params = bread.dot((X.T * weights).dot(y))
    influence = X.dot(bread) * (weights * (y - X.dot(params)))[:, None]
    # kernel[i, j] is the weight of the product of the scores of rows i and j.
    if isinstance(cov, bh.Cluster):
        keys = [np.asarray(key)[is_valid] for key in cov.keys]
        kernel = build_cluster_kernel(keys, scalar_type) * (scalar_type(nobs - 1) / df_resid)
    elif isinstance(cov, bh.NeweyWest):
        lags = int(4 * (nobs / 100) ** (2 / 9)) if cov.lags is None else cov.lags
        times = np.flatnonzero(is_valid) if periods is None else np.asarray(periods)[is_valid]
        kernel = np.maximum(lags + 1 - np.abs(np.subtract.outer(times, times)), 0)
        kernel = kernel * (scalar_type(nobs) / df_resid / (lags + 1))
    else:
        leverage = (X.dot(bread) * X).sum(axis=1) * weights
        leverage_exponent = {"HC2": 1, "HC3": 2}.get(cov, 0)
        small_sample_factor = scalar_type(nobs) / df_resid if cov == "HC1" else scalar_type(1)
        kernel_diagonal = small_sample_factor / (1 - leverage) ** leverage_exponent
        return params, (influence.T * kernel_diagonal).dot(influence)
    return params, influence.T.dot(kernel).dot(influence)


def compute_wald_f(params, cov):
    """Return the Wald F statistic for the hypothesis that all of `params` are 0."""
    return params @ np.linalg.solve(cov, params) / len(params)


def clip_eigenvalues(cov, X, weights=None):
    """Return `cov` with its negative eigenvalues set to 0 in an orthonormal basis of X."""
    r_factor = np.linalg.qr(X if weights is None else X * np.sqrt(weights)[:, None], mode="r")
    eigenvalues, eigenvectors = np.linalg.eigh(r_factor @ cov @ r_factor.T)
    cov_factor = np.linalg.solve(r_factor, eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)))
    return cov_factor @ cov_factor.T


def compute_standard_errors(contrasts, raw_cov, clipped_cov):
    """Return each contrast's standard error under `clipped_cov`.

    The result is NaN where the contrast's variance under `raw_cov` is not positive.
    """
    raw_variances, clipped_variances = (
        np.vecdot(contrasts @ cov, contrasts) for cov in (raw_cov, clipped_cov)
    )
    return np.sqrt(np.where(raw_variances > 0, clipped_variances, np.nan))


def compute_clipped_wald_f(params, raw_cov, clipped_cov):
    """Return the Wald F under `clipped_cov`.

    The result is NaN if `clipped_cov` is singular, or if the contrast that maximizes the statistic
    has no positive variance under `raw_cov`.
    """
    if np.linalg.cond(clipped_cov) > 1e12:
        return np.nan
    contrast = np.linalg.solve(clipped_cov, params)
    return compute_wald_f(params, clipped_cov) if contrast @ raw_cov @ contrast > 0 else np.nan


def find_adjacent_rows(y, X, periods=None):
    """Return the masks (is_valid, has_predecessor) for rows in time order.

    `has_predecessor` has one entry for each valid row: whether the previous period has a valid row.
    """
    is_valid = ~np.isnan(y) & ~np.isnan(X).any(axis=1)
    valid_periods = (np.arange(len(y)) if periods is None else periods)[is_valid]
    return is_valid, np.diff(valid_periods, prepend=valid_periods[0] - 2) == 1


def apply_quasi_difference(values, has_predecessor, rho, keeps_first_row):
    """Return values[t] - rho * values[t - 1].

    A row without a predecessor is multiplied by sqrt(1 - rho²) if `keeps_first_row` is true
    (Prais-Winsten), and is otherwise dropped (Cochrane-Orcutt).
    """
    transformed = values - rho * np.roll(values, 1, axis=0)
    transformed[~has_predecessor] = np.sqrt(1 - rho**2) * values[~has_predecessor]
    return transformed if keeps_first_row else transformed[has_predecessor]


def iterate_ar1(y, X, keeps_first_row, iteration_count, periods=None):
    """Return (rho, transformed y, transformed X) after unaccelerated fixed-point iteration."""
    is_valid, has_predecessor = find_adjacent_rows(y, X, periods)
    y = y[is_valid]
    X = X[is_valid]
    transformed_y = y
    transformed_X = X
    for _ in range(iteration_count):
        residuals = y - X @ np.linalg.lstsq(transformed_X, transformed_y)[0]
        lagged_residuals = np.roll(residuals, 1)[has_predecessor]
        rho = residuals[has_predecessor] @ lagged_residuals / (lagged_residuals @ lagged_residuals)
        transformed_y, transformed_X = (
            apply_quasi_difference(values, has_predecessor, rho, keeps_first_row)
            for values in (y, X)
        )
    return rho, transformed_y, transformed_X


def compute_durbin_watson(y, X, periods=None):
    """Return the Durbin-Watson statistic and its lower-tail p-value, by Imhof's integral."""
    is_valid, has_predecessor = find_adjacent_rows(y, X, periods)
    y = y[is_valid]
    X = X[is_valid]
    identity = np.eye(is_valid.sum())
    differences = (identity - np.roll(identity, 1, axis=0))[has_predecessor]
    residual_basis = np.linalg.svd(X)[0][:, X.shape[1] :]
    residuals = residual_basis @ (residual_basis.T @ y)
    statistic = np.sum((differences @ residuals) ** 2) / (residuals @ residuals)
    eigenvalues = (
        np.linalg.eigvalsh(residual_basis.T @ differences.T @ differences @ residual_basis)
        - statistic
    )

    def evaluate_integrand(u):
        decay = np.exp(-0.25 * np.log1p((eigenvalues * u) ** 2).sum())
        return np.sin(0.5 * np.arctan(eigenvalues * u).sum()) * decay / u

    return statistic, 0.5 - integrate.quad(evaluate_integrand, 0, np.inf, epsabs=1e-12, limit=500)[
        0
    ] / np.pi


def compute_n_rsquared(y, X):
    """Return (nobs * R², degrees of freedom) for the regression of y on a constant and X."""
    X = add_constant(X)
    params, _, rank, _ = np.linalg.lstsq(X, y)
    return len(y) * (1 - np.var(y - X @ params) / np.var(y)), rank - 1
