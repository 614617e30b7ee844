"""The accuracy guarantee of `ols`, against exact rational arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import betahat as bh
import rational_reference
from samples import make_regression_data


def make_ill_conditioned_problem(rng, row_count):
    """Return (y, X, weights, intercept) with a random condition number of up to 1e9.

    The offsets, scales, noise level, outliers, weights and missing values are also random.
    """
    column_count = int(rng.integers(1, 7))
    basis = np.linalg.qr(rng.standard_normal((row_count, column_count)))[0] * row_count**0.5
    log_condition = rng.choice([0, rng.uniform(0, 3.5), rng.uniform(0, 9)])
    X = (
        basis
        * np.logspace(0, -log_condition, column_count)
        @ np.linalg.qr(rng.standard_normal((column_count, column_count)))[0]
    )
    X /= X.std(axis=0)
    if rng.random() < 0.2 and log_condition < 3:
        X[rng.integers(row_count), rng.integers(column_count)] = 10 ** rng.uniform(2, 9)
    noise_scale = 10 ** -rng.choice([0, rng.uniform(0, 4), rng.uniform(0, 14)])
    y = X @ (
        rng.standard_normal(column_count) * (rng.random(column_count) < 0.8)
    ) + noise_scale * rng.standard_normal(row_count)
    X += 10 ** rng.uniform(-1, 12 - log_condition, column_count) * rng.choice(
        [-1, 0, 1], column_count
    )
    y += 10 ** rng.uniform(-1, 9) * rng.choice([0, 1])
    max_exponent = rng.choice([0, 6, 140])
    X *= 10 ** rng.uniform(-max_exponent, max_exponent, column_count)
    y *= 10 ** rng.uniform(-max_exponent, max_exponent)
    weights = None
    if rng.random() < 0.4:
        weights = 10 ** (rng.uniform(-1, 1, row_count) * rng.choice([1, 5 - log_condition / 2]))
        weights *= 10 ** rng.uniform(-max_exponent, max_exponent) * (rng.random(row_count) < 0.97)
    if rng.random() < 0.3:
        X[rng.random(X.shape) < 0.01] = np.nan
    return y, X, weights, bool(rng.random() < 0.75)


@pytest.mark.parametrize("seed", range(300))
def test_ill_conditioned_problems_meet_the_accuracy_guarantee(seed):
    rng = np.random.default_rng(seed)
    y, X, weights, intercept = make_ill_conditioned_problem(rng, int(rng.choice([20, 300, 2500])))
    fit = bh.ols(y, X, weights=weights, intercept=intercept)
    expected = rational_reference.fit_ols(y, X, weights, intercept=intercept)
    rational_reference.assert_accuracy_guarantee(fit.params, fit.bse, expected)
    assert fit.nobs == expected.nobs
    assert fit.rsquared == pytest.approx(expected.rsquared, abs=1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_large_ill_conditioned_problems_meet_the_accuracy_guarantee(seed):
    """Repeated rows make rounding errors accumulate instead of canceling."""
    rng = np.random.default_rng(1000 + seed)
    row_count = int(rng.choice([16, 32, 101]))
    y, X, weights, intercept = make_ill_conditioned_problem(rng, row_count)
    copy_count = 2_000_000 // row_count
    fit = bh.ols(
        np.tile(y, copy_count),
        np.tile(X, (copy_count, 1)),
        weights=None if weights is None else np.tile(weights, copy_count),
        intercept=intercept,
    )
    rational_reference.assert_accuracy_guarantee(
        fit.params,
        fit.bse,
        rational_reference.fit_ols(y, X, weights, intercept=intercept, copy_count=copy_count),
    )


def test_moderately_correlated_data_use_cholesky():
    rng = np.random.default_rng(0)
    X = 0.95**0.5 * rng.standard_normal((20_000, 1)) + 0.05**0.5 * rng.standard_normal((20_000, 20))
    signal = X @ rng.standard_normal(20)
    y = 1e6 + signal + signal.std() * 0.03 * rng.standard_normal(20_000)
    assert bh.ols(y, X + 1e9).method == "cholesky"
    X_with_constant = np.column_stack([np.ones(len(y)), X + 1e9])
    assert bh.ols(y, X_with_constant, intercept=False).method == "cholesky"


@pytest.mark.parametrize("method", ["auto", "cholesky", "qr"])
@pytest.mark.parametrize("column_count", [*range(1, 28), 49, 100, 254, 255, 262, 271, 300])
def test_every_gram_tile_shape_matches_qr(column_count, method):
    y, X = make_regression_data(1003, column_count, seed=column_count)
    weights = np.random.default_rng(column_count).uniform(0.5, 2, len(y))
    fit = bh.ols(y, X, weights=weights, method=method)
    weighted_rows = np.column_stack([np.ones(len(y)), X, y]) * weights[:, None] ** 0.5
    r_factor = np.linalg.qr(weighted_rows, mode="r")
    r_inverse = np.linalg.inv(r_factor[:-1, :-1])
    assert_allclose(fit.params, r_inverse @ r_factor[:-1, -1], atol=1e-11)
    sigma = abs(r_factor[-1, -1]) / fit.df_resid**0.5
    assert_allclose(fit.bse, sigma * np.linalg.norm(r_inverse, axis=1), rtol=1e-10)


@pytest.mark.parametrize(
    "row_count", [*range(3, 20), 31, 32, 33, 127, 128, 129, 255, 256, 257, 8193]
)
@pytest.mark.parametrize("method", ["auto", "cholesky"])
def test_every_row_block_remainder_is_accurate(row_count, method):
    y, X = make_regression_data(row_count, 2, seed=row_count)
    fit = bh.ols(y, X, method=method)
    expected = rational_reference.fit_ols(y, X)
    rational_reference.assert_accuracy_guarantee(fit.params, fit.bse, expected)
    assert_allclose(fit.resid, rational_reference.compute_residuals(y, X, expected), atol=1e-11)


def test_residuals_of_an_ill_conditioned_fit_are_accurate():
    years = np.arange(1950.0, 2021)
    X = np.column_stack([years**power for power in range(1, 5)])
    y = np.sin(years / 9)
    fit = bh.ols(y, X)
    expected_resid = rational_reference.compute_residuals(y, X, rational_reference.fit_ols(y, X))
    assert_allclose(fit.resid, expected_resid, atol=1e-14)
    assert_allclose(fit.fittedvalues, y - expected_resid, atol=1e-14)
    assert_allclose(fit.predict(X), y - expected_resid, atol=1e-14)


@pytest.mark.parametrize("magnitude", [1e-200, 1e200])
def test_extreme_values_outside_the_scaling_sample_are_accurate(magnitude):
    y, X = make_regression_data(3000, 3)
    X[:, 1] = 0
    X[[1001, 1002], 1] = magnitude, -magnitude
    fit = bh.ols(y, X)
    rational_reference.assert_accuracy_guarantee(
        fit.params, fit.bse, rational_reference.fit_ols(y, X)
    )


def test_zero_weight_rows_do_not_affect_scaling():
    y, X = make_regression_data(3000, 3)
    weights = np.zeros(3000)
    weights[1001:1040] = 1
    X[weights == 0] = 1e300
    fit = bh.ols(y, X * [1, 1e-100, 1], weights=weights)
    rational_reference.assert_accuracy_guarantee(
        fit.params, fit.bse, rational_reference.fit_ols(y, X * [1, 1e-100, 1], weights)
    )


def test_weight_concentrated_in_a_few_rows_is_accurate():
    y, X = make_regression_data(3000, 3)
    weights = np.full(3000, 1e-30)
    weights[1001:1040] = 1
    X[1001:1040] += 1e12
    fit = bh.ols(y, X, weights=weights)
    rational_reference.assert_accuracy_guarantee(
        fit.params, fit.bse, rational_reference.fit_ols(y, X, weights)
    )


def test_forced_cholesky_raises_on_nearly_collinear_columns():
    y, X = make_regression_data(100, 2)
    X[:, 1] = X[:, 0] + 1e-9 * X[:, 1]
    with pytest.raises(ValueError, match="method='auto'"):
        bh.ols(y, X, method="cholesky")
    assert bh.ols(y, X).method == "double-double"
    assert_allclose(
        bh.ols(y, X, method="qr").params, rational_reference.fit_ols(y, X).params, rtol=1e-5
    )


@pytest.mark.parametrize("noise_scale", [0, 1e-7])
def test_forced_cholesky_accepts_a_nearly_perfect_fit(noise_scale):
    disturbances, X = make_regression_data(100, 2)
    y = X @ [2, 3] + noise_scale * disturbances**2
    fit = bh.ols(y, X, method="cholesky")
    assert fit.method == "cholesky"
    assert fit.sigma == pytest.approx(
        rational_reference.fit_ols(y, X).sigma if noise_scale else 0, rel=1e-8, abs=0
    )
