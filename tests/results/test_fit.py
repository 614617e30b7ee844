"""Attributes, prediction, pickling and modification checks of `Fit`."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
from samples import (
    SMALL_FIT_PARAMS,
    SMALL_FIT_SLOPE_SE,
    SMALL_X,
    SMALL_Y,
    each_frame_library,
    make_regression_data,
)


def test_statistics_satisfy_least_squares_identities():
    y, X = make_regression_data(5000, 3)
    fit = bh.ols(y, X)
    assert fit.rsquared == pytest.approx(np.corrcoef(y, fit.fittedvalues)[0, 1] ** 2)
    assert fit.resid.sum() == pytest.approx(0, abs=1e-9)
    assert fit.ess == pytest.approx(((fit.fittedvalues - y.mean()) ** 2).sum())
    assert fit.rss == pytest.approx(fit.resid @ fit.resid)
    assert fit.scale == pytest.approx(fit.rss / 4996)
    assert_allclose(fit.prediction(X[:1]).se_mean, bh.ols(y, X - X[0]).bse[0])


def test_scalars_are_python_numbers():
    fit = bh.ols(SMALL_Y, SMALL_X)
    for name in (
        "rss ess tss sigma scale rsquared rsquared_adj fvalue f_pvalue llf aic bic"
    ).split():
        assert type(getattr(fit, name)) is float
    for name in ("nobs", "ndropped", "rank", "df_model", "df_resid"):
        assert type(getattr(fit, name)) is int


def test_indexing_by_term_returns_its_estimate():
    fit = bh.ols("y ~ I(x+0)", {"y": SMALL_Y, "x": SMALL_X})
    term = fit["I( x+0 )"]
    assert_allclose([term.estimate, term.se], [31 / 35, SMALL_FIT_SLOPE_SE])
    assert (term.t, term.pvalue) == (fit.tvalues[1], fit.pvalues[1])
    assert_array_equal(term.conf_int(0.1), fit.conf_int(0.1)[1])
    with pytest.raises(KeyError, match="Did you mean 'Intercept'"):
        fit["intercept"]


@pytest.mark.parametrize("alpha", [0, 1, 95, np.nan, "0.05"])
def test_invalid_alpha_raises(alpha):
    with pytest.raises(ValueError, match="between 0 and 1"):
        bh.ols(SMALL_Y, SMALL_X).conf_int(alpha)


@each_frame_library
def test_tidy_uses_the_input_library(make_frame):
    data = make_frame({"y": SMALL_Y, "x": SMALL_X})
    fit = bh.ols("y ~ x", data)
    assert type(fit.tidy()) is type(bh.anova(fit).to_frame()) is type(data)
    assert_allclose(np.asarray(fit.tidy()["estimate"]), SMALL_FIT_PARAMS)


def test_tidy_has_the_documented_columns():
    tidy = bh.ols(SMALL_Y, SMALL_X).tidy()
    assert list(tidy) == ["term", "estimate", "se", "t", "pvalue", "lower", "upper"]


def test_fit_is_immutable():
    fit = bh.ols(SMALL_Y, SMALL_X)
    with pytest.raises(AttributeError):
        fit.params = None
    for array in (fit.params, fit.resid):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_pickle_excludes_the_training_rows():
    y, X = make_regression_data(50_000, 2)
    fit = bh.ols("y ~ a + exp(b)", {"y": y, "a": X[:, 0], "b": X[:, 1]})
    assert len(copy.deepcopy(fit).resid) == len(fit.resid)
    serialized = pickle.dumps(fit)
    assert len(serialized) < 2000
    loaded = pickle.loads(serialized)
    new_data = {"a": [1], "b": [2]}
    expected_lines = [line for line in fit.summary().splitlines() if "Durbin-Watson" not in line]
    assert loaded.summary().splitlines() == expected_lines
    assert loaded.test("a = 1") == fit.test("a = 1")
    assert_array_equal(loaded.prediction(new_data).pred_int, fit.prediction(new_data).pred_int)
    with pytest.raises(ValueError, match="pickled"):
        _ = loaded.resid


def swap_rows(y, X, weights):
    for array in (y, X, weights):
        array[[3, 7]] = array[[7, 3]]


MUTATIONS = {
    "overwrite": lambda y, X, weights: X.fill(0),
    "negate": lambda y, X, weights: np.negative(y, out=y),
    "perturb": lambda y, X, weights: X.__setitem__((5, 1), X[5, 1] + 1e-9),
    "set missing": lambda y, X, weights: y.__setitem__(5, np.nan),
    "zero weight": lambda y, X, weights: weights.__setitem__(5, 0),
    "swap rows": swap_rows,
    "swap columns": lambda y, X, weights: X.__setitem__(..., X[:, ::-1].copy()),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
@pytest.mark.parametrize("row_count", [10, 100_000])
def test_data_modified_after_fitting_raises(row_count, mutation):
    y, X = make_regression_data(row_count, 2)
    weights = np.ones(row_count)
    fit = bh.ols(y, X, weights=weights)
    MUTATIONS[mutation](y, X, weights)
    for name in ("resid", "fittedvalues"):
        with pytest.raises(ValueError, match="changed in place"):
            getattr(fit, name)


def test_weighted_prediction_interval_requires_positive_weights():
    fit = bh.ols(SMALL_Y, SMALL_X, weights=np.full(6, 100))
    assert_allclose(fit.prediction([7], weights=100).pred_int, [[2.917, 10.283]], atol=5e-4)
    assert_allclose(fit.prediction([7]).conf_int, bh.ols(SMALL_Y, SMALL_X).prediction([7]).conf_int)
    with pytest.raises(ValueError, match="weights="):
        _ = fit.prediction([7]).pred_int
    with pytest.raises(ValueError, match="positive"):
        fit.prediction([7], weights=0)


def test_prediction_intervals_are_invariant_to_an_offset():
    actual = bh.ols(SMALL_Y, SMALL_X + 1.7e12).prediction(SMALL_X + 1.7e12)
    expected = bh.ols(SMALL_Y, SMALL_X).prediction(SMALL_X)
    assert_allclose(actual.pred_int, expected.pred_int, rtol=1e-13)


def test_aliased_fit_predicts_only_estimable_rows():
    rng = np.random.default_rng(0)
    start_time = 1.7e9 + rng.uniform(0, 1e6, 50)
    duration = rng.uniform(0, 3600, 50)
    X = np.c_[start_time, start_time + duration, duration, 0 * start_time]
    with pytest.warns(bh.AliasedWarning):
        fit = bh.ols(rng.random(50), X)
    assert_array_equal(fit.predict(X), fit.fittedvalues)
    assert np.isnan(fit.predict(X + np.array([0, 0, 1, 0]))).all()
    assert np.isnan(fit.prediction(X + np.array([0, 0, 0, 1e-30])).se_mean).all()


def test_summary_names_each_reference_level():
    data = {"y": SMALL_Y, "g": list("bbaacc"), "h": [1, 2] * 3}
    summary = str(bh.ols("y ~ g + C(h, 2)", data).summary())
    assert "Reference levels: g = 'a', C(h, 2) = 2." in summary
