"""Robust covariances of batch fits: groups, responses and windows, and Fama-MacBeth."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
import dense_reference
from samples import each_frame_library, make_autocorrelated_data, make_ill_conditioned_series

ROW_COUNT = 700
CLUSTER_KEYS = np.random.default_rng(0).integers(0, 40, (2, ROW_COUNT))
COVARIANCES = [
    "HC0",
    "HC1",
    "HC2",
    "HC3",
    bh.NeweyWest(),
    bh.NeweyWest(7),
    bh.Cluster(CLUSTER_KEYS[0]),
    bh.Cluster(*CLUSTER_KEYS),
]
each_cov = pytest.mark.parametrize("cov", COVARIANCES, ids=repr)
pytestmark = pytest.mark.filterwarnings("ignore::betahat.IndefiniteWarning")


def select_cluster_rows(cov, rows):
    """Return `cov` with its cluster keys, if it has any, restricted to `rows`."""
    return bh.Cluster(*(key[rows] for key in cov.keys)) if isinstance(cov, bh.Cluster) else cov


def assert_same_inference(fits, fit_index, expected):
    for name in ("bse", "pvalues", "fvalue", "f_pvalue"):
        assert_allclose(
            getattr(fits, name)[fit_index], getattr(expected, name), rtol=1e-7, err_msg=name
        )


@each_cov
@pytest.mark.parametrize("offset", [0, 1e9])
def test_group_inference_equals_separate_fits(cov, offset):
    y, X = make_autocorrelated_data(ROW_COUNT, 3)
    rng = np.random.default_rng(1)
    X[:, 1] += offset * X[:, 0] / 1e4 + offset
    y[::50] = np.nan
    by = rng.integers(0, 5, ROW_COUNT)
    weights = rng.uniform(1, 3, ROW_COUNT)
    time = rng.permutation(ROW_COUNT)
    fits = bh.ols_by(y, X, by=by, weights=weights, time=time, cov=cov)
    for group in range(5):
        is_in_group = by == group
        expected = bh.ols(
            y[is_in_group],
            X[is_in_group],
            weights=weights[is_in_group],
            time=time[is_in_group],
            cov=select_cluster_rows(cov, is_in_group),
        )
        assert_same_inference(fits, group, expected)
        assert_allclose(fits[group].bse, expected.bse, rtol=1e-8)


@each_cov
def test_response_inference_equals_separate_fits(cov):
    y, X = make_autocorrelated_data(ROW_COUNT, 2)
    Y = np.column_stack([y, y[::-1], np.where(np.arange(ROW_COUNT) % 7, y**2, np.nan)])
    fits = bh.ols_many(Y, X, cov=cov, intercept=False)
    for j in range(3):
        assert_same_inference(fits, j, bh.ols(Y[:, j], X, cov=cov, intercept=False))
    assert fits[2].cov.startswith(fits.cov)


@each_cov
@pytest.mark.parametrize("window", [30, 300, None])
def test_window_inference_equals_separate_fits(cov, window):
    y, X = make_autocorrelated_data(ROW_COUNT, 2)
    y[::41] = np.nan
    Y = np.column_stack([y, -(y**2)])
    if window is None:
        fits = bh.expanding(Y, X, min_nobs=20, cov=cov)
    else:
        fits = bh.rolling(Y, X, window=window, min_nobs=20, cov=cov)
    for stop in (25, 299, 300, 512, ROW_COUNT):
        rows = slice(max(0, stop - (window or ROW_COUNT)), stop)
        for j in range(2):
            assert_same_inference(
                fits, (stop - 1, j), bh.ols(Y[rows, j], X[rows], cov=select_cluster_rows(cov, rows))
            )


@pytest.mark.filterwarnings("ignore::betahat.AliasedWarning")
@pytest.mark.parametrize("seed", range(25))
@pytest.mark.filterwarnings("ignore::betahat.ShortWindowWarning")
def test_ill_conditioned_windows_equal_separate_fits(seed):
    y, X, weights, intercept = make_ill_conditioned_series(np.random.default_rng(seed), 200)
    options = {"intercept": intercept, "cov": "HC1"}
    fits = bh.rolling(y, X, window=40, min_nobs=15, weights=weights, **options)
    for stop in np.flatnonzero(fits.status == bh.Status.OK)[::23] + 1:
        rows = slice(max(0, stop - 40), stop)
        expected = bh.ols(
            y[rows], X[rows], weights=None if weights is None else weights[rows], **options
        )
        assert_allclose(fits.bse[stop - 1], expected.bse, rtol=2e-8)


@pytest.mark.parametrize("offset", [0, 1e5])
def test_inference_under_decay_equals_the_weighted_fit(offset):
    y, X = make_autocorrelated_data(ROW_COUNT, 2)
    X[:, 1] += offset * X[:, 0]
    fits = bh.expanding(y, X, halflife=25, cov="HC3")
    for stop in (40, 300, ROW_COUNT):
        expected = bh.ols(y[:stop], X[:stop], weights=2 ** (np.arange(-stop, 0) / 25), cov="HC3")
        assert_allclose(fits.bse[stop - 1], expected.bse, rtol=1e-8)
        assert fits.fvalue[stop - 1] == pytest.approx(expected.fvalue)


def test_undefined_covariance_affects_only_its_group():
    y, X = make_autocorrelated_data(30, 1)
    by = np.repeat([0, 1, 2], 10)
    # The dummy is 1 in a single row of group 0, so that row has leverage 1.
    dummy = np.arange(30) % 10 < np.repeat([1, 4, 4], 10)
    X = np.column_stack([X, dummy])
    assert np.isnan(bh.ols_by(y, X, by=by, cov="HC3").bse[:, 0]).tolist() == [True, False, False]
    # Group 1 has a single cluster.
    clusters = np.where(by == 1, 0, np.arange(30) % 5)
    fits = bh.ols_by(y, X, by=by, cov=bh.Cluster(clusters))
    assert np.isnan(fits.pvalues[:, 0]).tolist() == [False, True, False]


def test_excessive_window_cost_or_lag_count_raises():
    y = np.random.default_rng(0).standard_normal(1_000_000)
    with pytest.raises(ValueError, match="Pass at="):
        bh.expanding(y, cov="HC0")
    last_window = bh.expanding(y, cov="HC1", at=np.arange(len(y)) == len(y) - 1)
    assert last_window.bse[0, 0] == pytest.approx(y.std(ddof=1) / 1000)
    with pytest.raises(ValueError, match="a window has only 5 rows"):
        bh.rolling(y[:9], window=5, cov=bh.NeweyWest(5))


def make_panel():
    """Return 40 months of 30 rows each. Month 17 is skipped."""
    y, X = make_autocorrelated_data(1200, 2)
    month = np.repeat(np.delete(np.arange(41), 17), 30)
    return {"y": y, "a": X[:, 0], "b": X[:, 1], "month": month, "year": month // 6}


@each_frame_library
@pytest.mark.parametrize(
    "cov", ["classical", "HC0", "HC3", bh.NeweyWest(), bh.Cluster("year")], ids=repr
)
def test_fama_macbeth_matches_dense_formulas(make_frame, cov):
    data = make_panel()
    months = np.unique(data["month"])
    X = dense_reference.add_constant(np.column_stack([data["a"], data["b"]]))
    period_params = np.array(
        [
            np.linalg.lstsq(X[data["month"] == month], data["y"][data["month"] == month])[0]
            for month in months
        ]
    )
    fit = bh.fama_macbeth("y ~ a + b", make_frame(data), by="month", cov=cov)
    if isinstance(cov, bh.Cluster):
        period_cov = bh.Cluster(months // 6)
    elif cov == "classical":
        period_cov = "HC1"  # equal to the classical variance for a mean
    else:
        period_cov = cov

    def compute_se_of_mean(series):
        _, variance = dense_reference.compute_covariance(
            series, np.ones(40), period_cov, periods=months
        )
        return np.sqrt(variance.item())

    assert_allclose(fit.params, period_params.mean(axis=0))
    assert_allclose(fit.bse, [*map(compute_se_of_mean, period_params.T)])
    assert fit.test("a = b").se == pytest.approx(
        compute_se_of_mean(period_params[:, 1] - period_params[:, 2])
    )
    assert fit.fvalue == pytest.approx(fit.test("a = 0, b = 0").statistic)
    assert fit["a"].df == (6 if isinstance(cov, bh.Cluster) else 39)
    assert_allclose(fit.periods.params, period_params)
    assert_allclose(bh.fama_macbeth("y ~ a + b", data, by="month").with_cov(cov).bse, fit.bse)


def test_fama_macbeth_result_is_a_fit_without_residual_attributes():
    fit = bh.fama_macbeth("y ~ a + b", make_panel(), by="month")
    assert isinstance(fit, bh.Fit)
    assert not hasattr(fit, "resid")
    assert not hasattr(fit, "fittedvalues")


def test_fama_macbeth_supports_coefficient_but_not_residual_operations():
    data = make_panel()
    fit = bh.fama_macbeth("y ~ a + b - 1", data, by="month")
    assert (fit.cov, fit.nperiods, fit.nobs, fit.df_resid) == ("Newey-West(3)", 40, 1200, 39)
    assert fit.rsquared == pytest.approx(fit.periods.rsquared.mean())
    assert fit.predict({"a": [2], "b": [1]}) == pytest.approx(fit.params @ [2, 1])
    assert pickle.loads(pickle.dumps(fit)).summary() == fit.summary()
    for operation in (lambda: fit.resid, lambda: bh.anova(fit), lambda: bh.white(fit)):
        with pytest.raises(ValueError, match="mean of cross-sections"):
            operation()
    with pytest.raises(ValueError, match="whole periods"):
        fit.with_cov(bh.Cluster(np.arange(1200) % 9))
    with pytest.raises(ValueError, match="at least two periods"):
        bh.fama_macbeth("y ~ a", data, by=np.zeros(1200))
    data["b"][:30] = 1
    with pytest.warns(bh.AliasedWarning, match="1 of 40 periods"):
        fit = bh.fama_macbeth("y ~ a + b", data, by="month")
    # In the first period, b is aliased with the intercept, so only a is estimable.
    expected = fit.periods.params[1:].mean(axis=0)
    expected[1] = (39 * expected[1] + np.polyfit(data["a"][:30], data["y"][:30], 1)[0]) / 40
    assert_allclose(fit.params, expected)


def test_fama_macbeth_handles_offsets_units_and_rare_levels():
    data = make_panel()
    data["a"] = np.round(data["a"] * 1024) / 1024
    fit = bh.fama_macbeth("y ~ a", data, by="month")
    rescaled_fit = bh.fama_macbeth("I(y * 1e200) ~ I(a + 1e9)", data, by="month")
    actual = rescaled_fit.prediction({"a": [0.5]})
    expected = fit.prediction({"a": [0.5]})
    assert_allclose(actual.conf_int / 1e200, expected.conf_int, rtol=1e-5)
    data["g"] = np.where((data["month"] < 3) & (np.arange(1200) % 2 == 0), "rare", "common")
    rare_level_fit = bh.fama_macbeth("y ~ a + g", data, by="month")
    assert (rare_level_fit["a"].df, rare_level_fit["g[T.rare]"].df) == (39, 2)
    assert rare_level_fit.pvalues[2] == pytest.approx(rare_level_fit["g[T.rare]"].pvalue)
    assert rare_level_fit.test("g[T.rare] = 0").pvalue == pytest.approx(rare_level_fit.pvalues[2])
    assert (rare_level_fit.test("a = 0").df, rare_level_fit.test("a = 0, g = 0").df) == (39, (2, 2))
    assert rare_level_fit.f_pvalue == pytest.approx(rare_level_fit.test("a = 0, g = 0").pvalue)
    expected_intervals = [
        rare_level_fit.test(f"Intercept + a + {dummy}*g[T.rare] = 0").conf_int() for dummy in (0, 1)
    ]
    assert_allclose(
        rare_level_fit.prediction({"a": [1, 1], "g": ["common", "rare"]}).conf_int,
        expected_intervals,
    )
    assert "2 to 39 df" in str(rare_level_fit.summary())
    with pytest.warns(bh.AliasedWarning):
        aliased_fit = bh.fama_macbeth("y ~ a + I(2*a)", data, by="month")
    with pytest.raises(ValueError, match="without the aliased"):
        aliased_fit.predict(data)
    months = pd.Categorical(
        pd.date_range("2000", periods=41, freq="MS").strftime("%b %Y")[data["month"]]
    )
    with pytest.raises(ValueError, match="not ISO 8601"):
        bh.fama_macbeth("y ~ a", data, by=months)


def test_default_lags_under_decay_use_the_full_row_count():
    y, X = make_autocorrelated_data(20_000, 1)
    is_selected = np.arange(20_000) % 5000 == 4999
    actual, expected = (
        bh.expanding(y, X, halflife=2, at=is_selected, cov=bh.NeweyWest(lags))
        for lags in (None, 12)
    )
    assert_allclose(actual.bse[-1], expected.bse[-1], equal_nan=False)
    with pytest.raises(ValueError, match="freq=7"):
        bh.rolling(y, X, window=100, time=7 * np.arange(20_000), cov=bh.NeweyWest())


def test_fama_macbeth_clusters_a_rare_level_over_the_periods_that_contain_it():
    data = pd.DataFrame(make_panel())
    data["year"] = data.month // 3 * 1.0
    data["g"] = np.where((data.month < 9) & (data.index % 2 == 0), "rare", "common")
    data.loc[[0, 35], "year"] = np.nan
    full_fit, early_period_fit = (
        bh.fama_macbeth("y ~ a + g", table, by="month", cov=bh.Cluster("year"))
        for table in (data, data[data.month < 9].dropna())
    )
    slopes = early_period_fit.periods.params[:, 2]
    cluster_sums = (slopes - slopes.mean()).reshape(3, 3).sum(axis=1)
    for fit in (full_fit, pickle.loads(pickle.dumps(full_fit)), early_period_fit):
        assert fit["g[T.rare]"].se == pytest.approx(
            np.sqrt(1.5 * cluster_sums @ cluster_sums) / 9, rel=1e-10
        )
        assert fit["g[T.rare]"].df == 2
    assert (full_fit["a"].df, full_fit.ndropped) == (13, 2)


@pytest.mark.parametrize("cov", ["classical", bh.NeweyWest(2)])
def test_fama_macbeth_is_accurate_with_nearly_collinear_coefficients(cov):
    data = pd.DataFrame(make_panel())
    data["a"] = np.round(data.a * 1024) / 1024
    data["g"] = np.where(data.index % 2, "u", "v")
    for formula, offset in [("y ~ a + g - 1", 1e8), ("y ~ a + g + I(a**2) + I(a**3)", 200)]:
        unshifted_fit, shifted_fit = (
            bh.fama_macbeth(formula, data.assign(a=data.a + shift), by="month", cov=cov)
            for shift in (0, offset)
        )
        assert shifted_fit.fvalue == pytest.approx(unshifted_fit.fvalue, rel=1e-6)
        actual_se = shifted_fit.prediction({"a": [offset], "g": ["u"]}).se_mean
        assert_allclose(
            actual_se, unshifted_fit.prediction({"a": [0], "g": ["u"]}).se_mean, rtol=1e-6
        )


def test_fama_macbeth_f_is_nan_with_too_few_periods():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 4))
    fit = bh.fama_macbeth(X.sum(axis=1) * 100 + rng.normal(size=120), X, by=np.arange(120) // 30)
    assert np.isnan(fit.fvalue)
    classical_cov = fit.with_cov("classical").cov_params()
    assert_allclose(classical_cov, np.cov(fit.periods.params.T) / 4, rtol=1e-8)
