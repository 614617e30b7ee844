"""Numerical edge cases of `ols`. Most also run on replicated rows, to reach the Cholesky path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
import rational_reference
from samples import (
    SMALL_FIT_RSQUARED,
    SMALL_FIT_SLOPE_SE,
    SMALL_X,
    SMALL_Y,
    make_regression_data,
)

DUMMY = np.array([0.0, 0, 0, 1, 1, 1])
each_copy_count = pytest.mark.parametrize("copy_count", [1, 5000])


def fit_replicated_rows(copy_count, y, *columns, **options):
    """Return the fit of y on `columns`, with every row repeated `copy_count` times."""
    return bh.ols(
        np.tile(y, copy_count), np.tile(np.column_stack(columns), (copy_count, 1)), **options
    )


@each_copy_count
@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 1), (0, 1e-6), (0, 1e-200), (0, 1e200)])
def test_fit_is_invariant_to_regressor_offset_and_scale(copy_count, offset, scale):
    actual = fit_replicated_rows(copy_count, SMALL_Y, SMALL_X * scale + offset)
    expected = fit_replicated_rows(copy_count, SMALL_Y, SMALL_X)
    assert actual.params[1] * scale == pytest.approx(31 / 35, rel=1e-13)
    assert actual.tvalues[1] == pytest.approx(expected.tvalues[1], rel=1e-12)
    assert actual.test("x1 = 0").statistic == pytest.approx(expected.tvalues[1], rel=1e-12)
    assert actual.rsquared == pytest.approx(SMALL_FIT_RSQUARED, rel=1e-13)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_fit_is_invariant_to_response_scale(scale):
    actual = bh.ols(SMALL_Y * scale, SMALL_X)
    expected = bh.ols(SMALL_Y, SMALL_X)
    for name in ("tvalues", "rsquared", "rsquared_adj", "fvalue"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-13)
    assert actual.sigma / scale == pytest.approx(expected.sigma)
    assert actual.llf == pytest.approx(expected.llf - 6 * np.log(scale))
    assert "0.7844898" in actual.summary()


@each_copy_count
def test_dummy_coefficient_is_accurate_with_a_timestamp_regressor(copy_count):
    step = np.arange(24.0)
    fit = fit_replicated_rows(
        copy_count, 2 * step + 5 * (step % 2), 1.7e9 + step * 30 * 86400, step % 2
    )
    assert fit.params[2] == pytest.approx(5, rel=1e-14)


def test_quartic_in_years_meets_the_accuracy_guarantee():
    years = np.arange(1950.0, 2021)
    powers = np.column_stack([years**power for power in range(1, 5)])
    fit = bh.ols(np.cos(years), powers)
    rational_reference.assert_accuracy_guarantee(
        fit.params, fit.bse, rational_reference.fit_ols(np.cos(years), powers)
    )


@each_copy_count
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("method", ["auto", "qr"])
def test_collinearity_is_detected_despite_a_large_offset(copy_count, intercept, method):
    rng = np.random.default_rng(0)
    start_time = 1.7e9 + rng.uniform(0, 1e6, 30)
    duration = rng.uniform(0, 3600, 30)
    y = rng.random(30)
    options = {"intercept": intercept, "method": method}
    with pytest.warns(bh.AliasedWarning, match="'x3'"):
        fit = fit_replicated_rows(
            copy_count, y, start_time, start_time + duration, duration, **options
        )
    assert fit.aliased == ["x3"]
    expected = rational_reference.fit_ols(
        y, np.c_[start_time, start_time + duration], intercept=intercept, copy_count=copy_count
    )
    rational_reference.assert_accuracy_guarantee(fit.params[:-1], fit.bse[:-1], expected)


@each_copy_count
def test_column_that_varies_only_by_rounding_is_aliased(copy_count):
    with pytest.warns(bh.AliasedWarning):
        fit = fit_replicated_rows(copy_count, SMALL_Y, SMALL_X, np.where(DUMMY, 0.1 + 0.2, 0.3))
    assert fit.aliased == ["x2"]


@each_copy_count
@pytest.mark.parametrize("value", [0, 0.1])
def test_constant_column_is_aliased(copy_count, value):
    with pytest.warns(bh.AliasedWarning, match="'x1'"):
        fit = fit_replicated_rows(copy_count, SMALL_Y, np.full(6, value), SMALL_X)
    assert_allclose(fit.params, [0.4, np.nan, 31 / 35])
    assert (fit.rank, fit.df_model) == (2, 1)


@each_copy_count
def test_complementary_dummy_is_aliased(copy_count):
    with pytest.warns(bh.AliasedWarning, match="'x2'") as recorded_warnings:
        fit = fit_replicated_rows(copy_count, SMALL_Y, DUMMY, 1 - DUMMY)
    assert recorded_warnings[0].filename == __file__
    assert_allclose(fit.params, [2, 3, np.nan])
    assert_allclose(
        fit.cov_params()[:2, :2], fit_replicated_rows(copy_count, SMALL_Y, DUMMY).cov_params()
    )
    assert np.isnan([*fit.cov_params()[2], fit.bse[2], fit.pvalues[2]]).all()
    assert_allclose(fit.predict([[1, 0], [0, 1], [1, 1]]), [5, 2, np.nan])


@each_copy_count
@pytest.mark.parametrize("offset", [0, 1e12])
def test_dummies_that_span_the_constant_give_centered_statistics(copy_count, offset):
    actual = fit_replicated_rows(
        copy_count, SMALL_Y, SMALL_X + offset, DUMMY, 1 - DUMMY, intercept=False
    )
    expected = fit_replicated_rows(copy_count, SMALL_Y, SMALL_X, DUMMY)
    for name in ("rsquared", "rsquared_adj", "fvalue", "df_model", "tss"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=1e-10)
    assert actual.bse[0] == pytest.approx(expected.bse[1], rel=1e-10)
    assert "uncentered" not in actual.summary()


def test_rsquared_is_uncentered_without_a_constant():
    fit = bh.ols(SMALL_Y, SMALL_X, intercept=False)
    assert fit.rsquared == pytest.approx(
        (SMALL_X @ SMALL_Y) ** 2 / (SMALL_X @ SMALL_X) / (SMALL_Y @ SMALL_Y)
    )
    assert "not comparable" in fit.summary()


@each_copy_count
def test_constant_response_has_zero_slope_and_nan_statistics(copy_count):
    fit = fit_replicated_rows(copy_count, np.full(6, 0.1), SMALL_X)
    assert_array_equal(fit.params, [0.1, 0])
    assert np.isnan([fit.rsquared, fit.tvalues[1], fit.fvalue]).all()
    assert fit.rss == fit.ess == fit.tss == 0


def test_perfect_fit_has_zero_rss_and_infinite_f():
    fit = bh.ols(2 * SMALL_X, np.c_[SMALL_X, SMALL_X**2 / 7])
    assert_array_equal(fit.params, [0, 2, 0])
    assert_array_equal(fit.tvalues, [np.nan, np.inf, np.nan])
    assert (fit.rss, fit.rsquared, fit.fvalue, fit.f_pvalue) == (0, 1, np.inf, 0)
    assert "perfect" in fit.summary()


def test_saturated_fit_has_nan_standard_errors():
    fit = bh.ols(*make_regression_data(3, 2))
    assert (fit.df_resid, fit.rsquared) == (0, 1)
    assert np.isnan([*fit.bse, *fit.pvalues, fit.sigma, fit.fvalue, fit.rsquared_adj]).all()
    assert "standard errors are undefined" in fit.summary()


def test_intercept_only_fit_estimates_the_mean():
    fit = bh.ols(SMALL_Y, None)
    assert_allclose([*fit.params, *fit.bse], [3.5, SMALL_Y.std(ddof=1) / 6**0.5])
    assert fit.rsquared == 0
    assert np.isnan(fit.fvalue)
    assert_array_equal(fit.predict({"anything": [1, 2]}), [3.5, 3.5])


def test_weighted_rsquared_matches_reference_value():
    fit = bh.ols(SMALL_Y + 100, SMALL_X, weights=[1, 1, 1, 1, 1, 100])
    assert fit.rsquared == pytest.approx(0.925756, abs=5e-7)


def test_zero_weight_rows_are_excluded():
    fit = bh.ols(np.r_[SMALL_Y, 9, 9, 9, 9], np.r_[SMALL_X, 1, 2, 3, 4], weights=[1] * 6 + [0] * 4)
    assert (fit.nobs, fit.ndropped, fit.df_resid) == (6, 4, 4)
    assert fit.bse[1] == pytest.approx(SMALL_FIT_SLOPE_SE)
    assert fit.llf == pytest.approx(bh.ols(SMALL_Y, SMALL_X).llf)
    assert np.isnan(fit.resid[6:]).all()


def test_columns_that_nearly_span_a_constant_meet_the_accuracy_guarantee():
    y = np.array([0.9999916059507947, 1.0000079222815939, 1.0000116708720324])
    weights = [4e6, 0.25, 6e-5]
    X = [
        [10000000000.902939, 1000000000.7323118],
        [10000000000.835236, 1000000000.3071797],
        [10000000001.418812, 999999999.4977633],
    ]
    fit = bh.ols(y, X, weights=weights, intercept=False)
    rational_reference.assert_accuracy_guarantee(
        fit.params, fit.bse, rational_reference.fit_ols(y, X, weights, intercept=False)
    )
