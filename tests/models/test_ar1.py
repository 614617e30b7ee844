"""Cochrane-Orcutt and Prais-Winsten fits, against published results, R and dense formulas."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import betahat as bh
import dense_reference
from samples import SMALL_X, SMALL_Y, load_blaisdell, load_oracle, make_autocorrelated_data

ESTIMATORS = [bh.cochrane_orcutt, bh.prais_winsten]
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS)
SALES_FORMULA = "company_sales ~ industry_sales"


@pytest.mark.parametrize(
    ("estimator", "rho", "published"),
    [
        (bh.cochrane_orcutt, "two-step", "0.6311636 -1.068524 0.1737583 0.0029567"),
        (bh.cochrane_orcutt, "iterate", "0.958820 1.7389 0.160523 0.0068253"),
        (bh.prais_winsten, "iterate", "0.65330 -1.2678 0.174987 0.002385"),
    ],
)
def test_blaisdell_estimates_match_published_values(estimator, rho, published):
    fit = estimator(SALES_FORMULA, load_blaisdell(), rho=rho)
    for actual, text in zip([fit.rho, *fit.params, fit.bse[1]], published.split(), strict=True):
        decimal_count = len(text.partition(".")[2])
        assert actual == pytest.approx(float(text), abs=10.0**-decimal_count)
    assert fit.converged


def test_blaisdell_diagnostics_match_published_values():
    ols_fit = bh.ols(SALES_FORMULA, load_blaisdell())
    fit = bh.cochrane_orcutt(SALES_FORMULA, load_blaisdell())
    durbin_watson = bh.durbin_watson(ols_fit)
    assert (durbin_watson.statistic, durbin_watson.pvalue) == pytest.approx(
        (0.734726, 0.000174837), rel=3e-6
    )
    assert bh.breusch_godfrey(ols_fit).statistic == pytest.approx(7.998, abs=5e-4)
    assert fit.rsquared == pytest.approx(0.9702, abs=5e-5)
    assert bh.durbin_watson(fit).statistic == pytest.approx(1.7244, abs=5e-5)
    assert "Durbin-Watson 1.7244" in " ".join(fit.summary().split())
    durbin_watson_fit = bh.cochrane_orcutt(SALES_FORMULA, load_blaisdell(), rho="durbin-watson")
    assert durbin_watson_fit.rho == pytest.approx(1 - durbin_watson.statistic / 2)


@pytest.mark.parametrize("rho", ["iterate", "two-step"])
def test_prais_winsten_matches_r(rho):
    oracle = load_oracle("inference")["belts"]
    fit = bh.prais_winsten("drivers ~ kms + PetrolPrice + law", oracle["data"], rho=rho)
    for name in ("rho", "params", "bse"):
        assert_allclose(getattr(fit, name), oracle[rho][name], rtol=1e-8)


@each_estimator
@pytest.mark.parametrize(
    ("row_count", "rho"), [(40, 0.5), (3000, 0.95), (3000, -0.95), (60_000, 0.3)]
)
@pytest.mark.parametrize("gap_kind", ["none", "missing", "time"])
@pytest.mark.parametrize("intercept", [True, False])
def test_fit_matches_dense_iteration(estimator, row_count, rho, gap_kind, intercept):
    y, X = make_autocorrelated_data(row_count, 3, rho)
    if not intercept:
        y -= 1
    rng = np.random.default_rng(0)
    periods = None
    order = np.arange(row_count)
    if gap_kind != "none":
        y[rng.integers(0, row_count, row_count // 20)] = np.nan
        X[row_count // 2, 1] = np.nan
    if gap_kind == "time":
        periods = rng.choice([1] * 9 + [3], row_count).cumsum()
        order = rng.permutation(row_count)
    time = None if periods is None else periods[order]
    actual = estimator(y[order], X[order], time=time, intercept=intercept)
    columns = dense_reference.add_constant(X, intercept)
    expected_rho, transformed_y, transformed_X = dense_reference.iterate_ar1(
        y,
        columns,
        keeps_first_row=estimator is bh.prais_winsten,
        iteration_count=40,
        periods=periods,
    )
    expected = bh.ols(transformed_y, transformed_X, intercept=False)
    assert actual.rho == pytest.approx(expected_rho, abs=1e-10)
    for name in ("params", "bse", "sigma", "nobs", "df_resid"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-8, err_msg=name)
    assert_allclose(actual.resid, (y - columns @ actual.params)[order], atol=1e-9)
    innovations = actual.innovations[np.argsort(order)]
    assert_allclose(innovations[~np.isnan(innovations)], expected.resid, atol=1e-8)
    assert_allclose(
        actual.with_cov("HC3").cov_params(), expected.with_cov("HC3").cov_params(), rtol=1e-6
    )
    assert actual.fvalue == pytest.approx(actual.test("x1 = 0, x2 = 0, x3 = 0").statistic)


@each_estimator
@pytest.mark.parametrize("row_count", [50, 5000])
def test_fit_is_invariant_to_offsets_units_and_aliased_columns(estimator, row_count):
    y, X = make_autocorrelated_data(row_count, 2)
    X = np.round(X * 1024) / 1024  # so that adding the offset is exact
    expected = estimator(y, X, cov="HC1")
    rescaled_X = X * [2.0**-400, 1] + [0, 1.7e9]
    with pytest.warns(bh.AliasedWarning, match="x3"):
        actual = estimator(y, np.column_stack([rescaled_X, rescaled_X[:, 1] / 3]), cov="HC1")
    assert actual.rho == pytest.approx(expected.rho, rel=1e-10)
    assert_allclose(actual.tvalues[1:], [*expected.tvalues[1:], np.nan], rtol=1e-8)
    for run_test in (bh.white, bh.breusch_godfrey, bh.durbin_watson, bh.jarque_bera):
        assert run_test(actual).pvalue == pytest.approx(run_test(expected).pvalue, rel=1e-6)


def test_likelihood_equals_the_stationary_process_density():
    y, X = make_autocorrelated_data(30, 1)
    fit = bh.prais_winsten(y, X, rho=0.4)
    cov = linalg.toeplitz(0.4 ** np.arange(30)) * fit.rss / 30 / (1 - 0.16)
    assert fit.llf == pytest.approx(stats.multivariate_normal(cov=cov).logpdf(fit.resid))


@each_estimator
def test_forecast_propagates_the_last_residual(estimator):
    y, X = make_autocorrelated_data(80, 1)
    fit = estimator("y ~ x", {"y": y, "x": X[:, 0]})
    future_x = np.array([0.5, 1, 2])
    rho_powers = fit.rho ** np.arange(1, 4)
    forecast = bh.forecast(fit, {"x": future_x})
    assert_allclose(forecast.mean, fit.predict({"x": future_x}) + rho_powers * fit.resid[-1])
    gradients = dense_reference.add_constant(future_x) - np.outer(rho_powers, [1, X[-1, 0]])
    assert_allclose(forecast.se_mean**2, (gradients @ fit.cov_params() * gradients).sum(axis=1))
    assert_allclose(
        forecast.se_obs**2 - forecast.se_mean**2, fit.scale * np.cumsum((rho_powers / fit.rho) ** 2)
    )
    assert_allclose(bh.forecast(estimator(y, X), future_x).pred_int, forecast.pred_int)
    loaded = pickle.loads(pickle.dumps(fit))
    assert (loaded.rho, loaded.test("x = 1")) == (fit.rho, fit.test("x = 1"))


@each_estimator
@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (SMALL_Y, {"rho": 1}, "differences"),
        (SMALL_Y, {"rho": np.nan}, "between -1 and 1"),
        (SMALL_Y, {"rho": "auto"}, "rho must be"),
        (2 * SMALL_X, {}, "perfect"),
        (SMALL_Y, {"time": [1, 3, 5, 7, 9, 11]}, "No two rows are adjacent.*freq=2"),
        (SMALL_Y, {"time": [1, 1, 2, 3, 4, 5]}, "repeated"),
    ],
)
def test_invalid_input_raises(estimator, y, options, message):
    with pytest.raises(ValueError, match=message):
        estimator(y, SMALL_X, **options)


@each_estimator
@pytest.mark.parametrize("rho", ["iterate", "two-step"])
def test_explosive_series_raises(estimator, rho):
    with pytest.raises(ValueError, match="differences"):
        estimator(1.2 ** np.arange(40), np.arange(40) % 3, rho=rho)


@each_estimator
def test_diagnostics_are_invariant_to_parameterization(estimator):
    y, X = make_autocorrelated_data(90, 1)
    y[[20, 50, 51]] = np.nan
    data = {"y": y, "x": X[:, 0], "g": np.array(list("abccba") * 15)}
    formulas = "y ~ x + g", "y ~ x + g - 1", "I(y + 500) ~ I(x + 99) + C(g, 'c') - 1"
    fits = [estimator(formula, data) for formula in formulas]
    for run_test in (
        bh.breusch_pagan,
        lambda fit: bh.breusch_pagan(fit, "fitted"),
        bh.white,
        bh.reset,
    ):
        expected, *results = map(run_test, fits)
        for actual in results:
            assert actual.df == expected.df
            assert actual.statistic == pytest.approx(expected.statistic, rel=1e-8)


def test_breusch_pagan_uses_quasi_differenced_regressors():
    y, X = make_autocorrelated_data(60, 2)
    fit = bh.prais_winsten(y, X)
    auxiliary_X = np.column_stack([np.ones(60), X - fit.rho * np.vstack([X[0], X[:-1]])])
    squared_innovations = fit.innovations**2
    rss = np.linalg.lstsq(auxiliary_X, squared_innovations)[1][0]
    assert bh.breusch_pagan(fit).statistic == pytest.approx(
        60 - rss / squared_innovations.var(), rel=1e-9
    )


@each_estimator
def test_reset_is_invariant_to_excluded_rows_and_row_order(estimator):
    y, X = make_autocorrelated_data(300, 1)
    y[4::5] = np.nan
    data = pd.DataFrame({"y": y, "x": X[:, 0], "t": np.arange(300)})
    with_outliers = data.assign(x=data.x.where(data.y.notna(), 1e200))
    expected, *actual = (
        bh.reset(estimator("y ~ x", table, time="t")).statistic
        for table in (data, data.dropna(), with_outliers, data.sample(frac=1, random_state=0))
    )
    assert_allclose(actual, expected, rtol=1e-8)
