"""Eigenvalue clipping of an indefinite two-way clustered covariance, against dense formulas."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh
import dense_reference

pytestmark = pytest.mark.filterwarnings("ignore::betahat.IndefiniteWarning")

ROW_INDICES = np.arange(100)
CLUSTER_KEYS = {"firm": ROW_INDICES // 5, "year": ROW_INDICES % 5}
TWO_WAY_COV = bh.Cluster("firm", "year")
COLUMN_SCALES = np.logspace(-5, 5, 6)
each_seed = pytest.mark.parametrize("seed", range(12))


def make_formula_and_data(y, X):
    columns = {f"x{index + 1}": column for index, column in enumerate(X.T)}
    return "y ~ " + " + ".join(columns), {"y": y, **columns, **CLUSTER_KEYS}


def make_noise(seed, slope_count=6, row_count=100):
    rng = np.random.default_rng(seed)
    return rng.normal(size=row_count), rng.normal(size=(row_count, slope_count))


def compute_reference(y, columns, weights=None):
    """Return (params, raw covariance, clipped covariance) from the dense formulas."""
    params, raw_cov = dense_reference.compute_covariance(
        y, columns, bh.Cluster(*CLUSTER_KEYS.values()), weights
    )
    return params, raw_cov, dense_reference.clip_eigenvalues(raw_cov, columns, weights)


@each_seed
@pytest.mark.parametrize("slope_count", [1, 3, 6])
def test_every_estimator_is_invariant_to_units_and_offsets(seed, slope_count):
    y, X = make_noise(seed, slope_count)
    params, raw_cov, clipped_cov = compute_reference(y, dense_reference.add_constant(X))
    expected_t = params / dense_reference.compute_standard_errors(
        np.eye(len(params)), raw_cov, clipped_cov
    )
    expected_f = dense_reference.compute_clipped_wald_f(
        params[1:], raw_cov[1:, 1:], clipped_cov[1:, 1:]
    )
    expected_f = expected_f if slope_count < 5 else np.nan  # 5 year clusters allow 4 slopes
    formula, data = make_formula_and_data(y + 7, (X + 100) * COLUMN_SCALES[:slope_count])
    results = [
        (bh.ols(formula, data, cov=TWO_WAY_COV), ()),
        (bh.ols(formula, pl.LazyFrame(data), cov=TWO_WAY_COV), ()),
        (bh.ols_by(formula, data, by=np.zeros(100), cov=TWO_WAY_COV), 0),
        (bh.ols_many(formula, data, cov=TWO_WAY_COV), 0),
        (bh.rolling(formula, data, window=100, cov=TWO_WAY_COV), -1),
    ]
    for result, index in results:
        assert_allclose(result.tvalues[index][1:], expected_t[1:], rtol=1e-8)
        assert_allclose(np.asarray(result.fvalue)[index], expected_f, rtol=1e-8)
    joint_test = results[0][0].test([f"x{index + 1} = 0" for index in range(min(slope_count, 4))])
    if 1 < slope_count < 5:
        assert_allclose(joint_test.statistic, expected_f, rtol=1e-8)


@each_seed
def test_contrasts_with_negative_raw_variance_are_nan(seed):
    y, X = make_noise(seed)
    weights = np.random.default_rng(seed).uniform(0.5, 2, 100)
    columns = dense_reference.add_constant(X)
    _, raw_cov, clipped_cov = compute_reference(y, columns, weights)
    formula, data = make_formula_and_data(y, X * COLUMN_SCALES)
    fit = bh.ols(formula, data, cov=TWO_WAY_COV, weights=weights)
    expected = dense_reference.compute_standard_errors(np.eye(7), raw_cov, clipped_cov) / np.append(
        1, COLUMN_SCALES
    )
    assert_allclose(fit.bse, expected, rtol=1e-8)
    assert_allclose([fit.test(f"{name} = 0").se for name in fit], expected, rtol=1e-8)
    assert_allclose([fit.test(f"{name} = 0").pvalue for name in fit], fit.pvalues, rtol=1e-8)
    assert_allclose(
        [bh.marginal_effect(fit, name).se for name in fit.names[1:]], expected[1:], rtol=1e-6
    )
    assert_allclose(bh.anova(fit, by_term=True)["F"][:6], fit.tvalues[1:] ** 2, rtol=1e-8)
    assert ("not positive before the repair" in fit.summary()) == np.isnan(expected).any()
    min_eigenvector = np.linalg.eigh(raw_cov).eigenvectors[:, 0]
    contrasts = np.vstack([columns, min_eigenvector / min_eigenvector[0]])
    expected = dense_reference.compute_standard_errors(contrasts, raw_cov, clipped_cov)
    assert np.isnan(expected[-1])
    assert_allclose(fit.prediction(contrasts[:, 1:] * COLUMN_SCALES).se_mean, expected, rtol=1e-8)
    joint_test = fit.test([f"{name} = 0" for name in fit.names[1:]])
    assert np.isnan([joint_test.statistic, joint_test.pvalue]).all()


@each_seed
def test_f_is_invariant_to_the_coding_of_the_constant(seed):
    _, data = make_formula_and_data(*make_noise(seed, 2))
    data["g"] = ROW_INDICES % 3 == 0
    actual, expected = (
        bh.ols(f"y ~ {intercept} + x1 + C(g) + x2", data, cov=TWO_WAY_COV) for intercept in (0, 1)
    )
    assert_allclose(actual.fvalue, expected.fvalue, rtol=1e-8)


@each_seed
def test_absorbed_fits_are_invariant_to_units(seed):
    y, X = make_noise(seed)
    expected = bh.ols(*make_formula_and_data(y, X), cov=TWO_WAY_COV, absorb="firm")
    formula, data = make_formula_and_data(y, (X + 100) * COLUMN_SCALES)
    actual = bh.ols(formula, data, cov=TWO_WAY_COV, absorb="firm")
    assert_allclose(actual.tvalues, expected.tvalues, rtol=1e-8)
    group_fits = bh.ols_by(formula, data, by=np.zeros(100), cov=TWO_WAY_COV, absorb="firm")
    assert_allclose(group_fits.tvalues[0], expected.tvalues, rtol=1e-8)


@each_seed
def test_fama_macbeth_is_invariant_to_units_and_offsets(seed):
    y, X = make_noise(seed, row_count=2000)
    period = np.arange(2000) // 20
    cov = bh.Cluster(period // 5, period % 5)
    with pytest.warns(bh.IndefiniteWarning):
        fit = bh.fama_macbeth(y, (X + 100) * COLUMN_SCALES, by=period, cov=cov)
    period_params = bh.ols_by(y, X, by=period).params
    deviations = period_params - period_params.mean(axis=0)
    raw_cov = 0
    for key, sign in [(ROW_INDICES // 5, 1), (ROW_INDICES % 5, 1), (ROW_INDICES, -1)]:
        cluster_sums = np.equal.outer(np.unique(key), key) @ deviations / 100
        raw_cov = (
            raw_cov
            + sign * len(cluster_sums) / (len(cluster_sums) - 1) * cluster_sums.T @ cluster_sums
        )
    whitening = np.linalg.inv(np.linalg.cholesky(deviations.T @ deviations))
    expected = dense_reference.compute_standard_errors(
        np.eye(7), raw_cov, dense_reference.clip_eigenvalues(raw_cov, whitening)
    )
    assert_allclose(fit.bse[1:] * COLUMN_SCALES, expected[1:], rtol=1e-8)
