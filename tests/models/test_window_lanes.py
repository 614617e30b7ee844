"""A window's result does not depend on the rows, series or responses in the other SIMD lanes."""

import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
import rational_reference
from samples import make_regression_data

RESULT_ATTRIBUTES = "params bse sigma rsquared nobs status resid predicted".split()
# The kernels sum at most 256 rows in a head, a tail or a block. None is an expanding window.
BOUNDARY_WINDOWS = [255, 256, 257, 258, 512, 513, None]


def fit_windows(y, X, window, **options):
    if window is None:
        return bh.expanding(y, X, **options)
    return bh.rolling(y, X, window=window, **options)


def assert_results_equal(actual, expected, index):
    """Assert that `actual` equals the fits of `expected` at `index`, bit for bit."""
    for name in RESULT_ATTRIBUTES:
        assert_array_equal(getattr(actual, name), getattr(expected, name)[index], err_msg=name)


@pytest.mark.filterwarnings("ignore::betahat.errors.ShortWindowWarning")
@pytest.mark.parametrize("window", [3, *BOUNDARY_WINDOWS])
@pytest.mark.parametrize("halflife", [None, 10])
def test_truncation_does_not_change_earlier_results(window, halflife):
    """Truncation leaves lanes empty, which moves the other epochs to a different solver path."""
    y, X = make_regression_data(5000, 1)
    y[1500:1800] = np.nan
    X[2500] = 1e9  # some windows need double-double
    options = {"window": window, "halflife": halflife, "min_nobs": 3}
    expected = fit_windows(y, X, **options)
    for row_count in (3, 256, 257, 1025, 1700, 2501, 4999):
        actual = fit_windows(y[:row_count], X[:row_count], **options)
        assert_results_equal(actual, expected, slice(row_count))


@pytest.mark.filterwarnings("ignore::betahat.errors.ShortWindowWarning")
@pytest.mark.parametrize("window", [1, 2, *BOUNDARY_WINDOWS])
def test_every_window_matches_cumulative_sums(window):
    """Integer data make the cumulative sums of the reference exact."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(1, 100, (2, 5000)).astype(float)
    weights = rng.integers(0, 4, len(y)).astype(float)
    weights[2000:2600] = 0
    sums = np.cumsum([weights > 0, weights * x * y, weights * x * x], axis=1)
    if window:
        sums[:, window:] -= sums[:, :-window].copy()
    row_counts, cross_products, squares = sums
    fits = fit_windows(y, x, window, weights=weights, intercept=False, min_nobs=1)
    has_fit = row_counts > 0
    assert_array_equal(fits.nobs, row_counts)
    assert_allclose(fits.params[has_fit, 0], cross_products[has_fit] / squares[has_fit], rtol=1e-10)
    assert np.isnan(fits.params[~has_fit]).all()


@pytest.mark.parametrize("window", [20, 300, None, datetime.timedelta(days=40)])
@pytest.mark.parametrize("options", [{}, {"halflife": 10}, {"cov": "HC1"}], ids=str)
def test_series_of_unequal_lengths_equal_separate_fits(window, options):
    series_lengths = [1, 700, 3, 25, 257, 2, 40, 19, 300, 6, 21]
    series_ids = np.repeat(np.arange(len(series_lengths)), series_lengths)
    y, X = make_regression_data(len(series_ids), 2)
    X += 1e3 * series_ids[:, None]
    X[series_ids == 3] *= 1e200  # overflows in its lane
    days = np.random.default_rng(0).choice([0, 1, 5], len(y)).cumsum().astype("M8[D]")
    panel_fits = fit_windows(y, X, window, by=series_ids, time=days, min_nobs=5, **options)
    for series_id in np.flatnonzero(np.greater(series_lengths, 5)):
        rows = series_ids == series_id
        actual = fit_windows(y[rows], X[rows], window, time=days[rows], min_nobs=5, **options)
        for name in RESULT_ATTRIBUTES:
            assert_allclose(
                getattr(actual, name), getattr(panel_fits, name)[rows], rtol=1e-7, err_msg=name
            )


@pytest.mark.parametrize("window", [20, 300, None])
@pytest.mark.parametrize("options", [{}, {"halflife": 10}, {"cov": "HC1"}], ids=str)
def test_response_does_not_depend_on_other_responses(window, options):
    y, X = make_regression_data(600, 2)
    responses = y[:, None] + np.random.default_rng(0).standard_normal((len(y), 5))
    expected = fit_windows(responses.copy(), X, window, min_nobs=5, **options)
    responses[::7, 0] = np.nan
    responses[100, 2] = 1e200
    responses[:, 4] = 0
    actual = fit_windows(responses, X, window, min_nobs=5, **options)
    for name in RESULT_ATTRIBUTES:
        assert_array_equal(
            getattr(actual, name)[:, 1::2], getattr(expected, name)[:, 1::2], err_msg=name
        )


@pytest.mark.parametrize("tie_count", [255, 256, 257, 3000])
def test_ties_longer_than_an_epoch_share_one_fit(tie_count):
    y, X = make_regression_data(4 * tie_count, 2)
    days = np.arange(len(y)) // tie_count
    window = datetime.timedelta(days=2)
    fits = bh.rolling(y, X, window=window, time=days.astype("M8[D]"), min_nobs=5)
    for day in range(1, 3):
        in_window = (days == day - 1) | (days == day)
        expected = bh.ols(y[in_window], X[in_window])
        assert_allclose(fits.params[days == day], np.tile(expected.params, (tie_count, 1)))
        assert_allclose(fits.resid[days == day], expected.resid[tie_count:], atol=1e-9)
        assert_allclose(
            fits.predicted[days == day + 1], expected.predict(X[days == day + 1]), atol=1e-9
        )


@pytest.mark.parametrize("regressor_count", [5, 6, 45, 80])
@pytest.mark.parametrize("halflife", [None, 200])
def test_wide_windows_equal_ols(regressor_count, halflife):
    """Up to 5 regressors have unrolled kernels. With 80, the head is shorter than 256 rows."""
    y, X = make_regression_data(900, regressor_count)
    fits = bh.rolling(y, X, window=300, halflife=halflife)
    weights = 2.0 ** (np.arange(300) / (halflife or np.inf))
    for stop in (300, 301, 556, 557, 900):
        rows = slice(stop - 300, stop)
        expected = bh.ols(y[rows], X[rows], weights=weights)
        assert_allclose(fits.params[stop - 1], expected.params, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(
    ("x_scale", "weight_scale"), [(1e-160, 1), (1e160, 1), (1, 1e-310), (1, 1e307)]
)
def test_block_moments_that_underflow_or_overflow_are_recomputed(x_scale, weight_scale):
    y, X = make_regression_data(1500, 1)
    X *= x_scale
    weights = weight_scale * np.random.default_rng(0).uniform(1, 2, len(y))
    fits = bh.rolling(y, X, window=800, weights=weights)
    expected = rational_reference.fit_ols(y[-800:], X[-800:], weights[-800:])
    rational_reference.assert_accuracy_guarantee(fits.params[-1], fits.bse[-1], expected)


@pytest.mark.parametrize("outlier", [1e308, -1.7e308])
@pytest.mark.parametrize("window", [None, 300])
def test_a_response_near_the_float64_maximum_scales_like_any_other(outlier, window):
    x, y = np.random.default_rng(0).standard_normal((2, 1000))
    y[500] = outlier
    expected = fit_windows(y * 2.0**-200, x, window).params * 2.0**200
    assert_allclose(fit_windows(y, x, window).params, expected, rtol=1e-9)


@pytest.mark.filterwarnings("ignore:.*EXTREME_WEIGHTS:RuntimeWarning")
def test_an_extreme_weight_does_not_change_earlier_windows():
    rng = np.random.default_rng(0)
    x, noise = rng.standard_normal((2, 1000))
    y = 1 + x + 1e-9 * noise
    weights = rng.uniform(1, 2, 1000)
    weights[::10] *= 1e6
    weights[-1] = 1e9
    actual = fit_windows(y[:-1], x[:-1], 20, weights=weights[:-1])
    assert_results_equal(actual, fit_windows(y, x, 20, weights=weights), slice(-1))


@pytest.mark.filterwarnings("ignore::betahat.errors.ShortWindowWarning")
@pytest.mark.parametrize("outputs", [None, ["params", "resid"]])
def test_a_window_with_too_few_rows_has_no_results_beside_fitted_lanes(outputs):
    x, y = np.random.default_rng(0).standard_normal((2, 5000))
    y[100::137] = np.nan
    fits = fit_windows(y, x, 20, outputs=outputs)
    expected = np.convolve(np.isfinite(y), np.ones(20))[: len(y)] < 20
    assert_array_equal(fits.status == bh.Status.TOO_FEW_ROWS, expected)
    for values in (fits.params[:, 1], fits.resid, fits.cov_params()[:, 1, 1]):
        assert_array_equal(np.isnan(values), expected)
