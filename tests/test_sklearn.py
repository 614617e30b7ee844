"""The scikit-learn estimator."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import check_estimator

import betahat as bh
from samples import make_regression_data


@pytest.mark.filterwarnings("ignore::betahat.AliasedWarning")
def test_estimator_passes_scikit_learn_checks():
    results = check_estimator(bh.sklearn.LinearRegression(), on_skip=None)
    assert len(results) > 40


@pytest.mark.parametrize("intercept", [True, False])
def test_pipeline_matches_scikit_learn_linear_regression(intercept):
    y, X = make_regression_data(200, 2)
    frame = pd.DataFrame(X, columns=["a", "b"])
    weights = np.linspace(1, 2, 200)
    actual, expected = (
        make_pipeline(PolynomialFeatures(include_bias=False), estimator)
        .set_output(transform="pandas")
        .fit(frame, y, linearregression__sample_weight=weights)
        for estimator in (
            bh.sklearn.LinearRegression(fit_intercept=intercept, cov="HC3"),
            linear_model.LinearRegression(fit_intercept=intercept),
        )
    )
    assert_allclose(actual.predict(frame), expected.predict(frame))
    assert_allclose(actual[-1].coef_, expected[-1].coef_)
    formula = "y ~ a*b + I(a**2) + I(b**2)"
    if not intercept:
        formula += " - 1"
    formula_fit = bh.ols(formula, frame.assign(y=y), weights=weights, cov="HC3")
    assert actual[-1].fit_["a^2"].se == pytest.approx(formula_fit["I(a**2)"].se)


def test_aliased_column_has_a_zero_coefficient():
    y, X = make_regression_data(30, 1)
    with pytest.warns(bh.AliasedWarning):
        estimator = bh.sklearn.LinearRegression().fit(np.c_[X, 2 * X], y)
    assert_allclose([estimator.intercept_, *estimator.coef_], [*bh.ols(y, X).params, 0])
