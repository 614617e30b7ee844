import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh
from samples import SMALL_X, SMALL_Y, make_regression_data


@pytest.fixture(scope="module")
def fit():
    y, X = make_regression_data(30, 3)
    return bh.ols(y, dict(zip("abc", X.T, strict=True)))


@pytest.mark.parametrize(
    ("hypothesis", "multipliers", "null_value"),
    [
        ("a = 0.1", [0, 1, 0, 0], 0.1),
        ("a", [0, 1, 0, 0], 0),
        ("a==-1e-1", [0, 1, 0, 0], -0.1),
        ("a = b", [0, 1, -1, 0], 0),
        ("1 = Intercept + 2*(a - b/4) - c*3", [-1, -2, 0.5, 3], -1),
    ],
)
def test_single_restriction_matches_reference_t_test(fit, hypothesis, multipliers, null_value):
    expected_estimate = fit.params @ multipliers - null_value
    expected_se = (multipliers @ fit.cov_params() @ multipliers) ** 0.5
    expected_t = expected_estimate / expected_se
    distribution = stats.t(26)

    actual = fit.test(hypothesis)
    assert_allclose(
        [actual.estimate, actual.se, actual.statistic], [expected_estimate, expected_se, expected_t]
    )
    assert_allclose(
        actual.conf_int(), expected_estimate + expected_se * np.array(distribution.interval(0.95))
    )
    assert actual.df == 26
    assert actual.critical() == pytest.approx(distribution.ppf(0.975))
    assert actual.pvalue == pytest.approx(2 * distribution.sf(abs(expected_t)))

    upper_tailed = fit.test(hypothesis, alternative="greater")
    lower_tailed = fit.test(hypothesis, alternative="less")
    assert_allclose(upper_tailed.pvalue, distribution.sf(expected_t))
    assert_allclose(lower_tailed.pvalue, distribution.cdf(expected_t))
    assert_allclose(upper_tailed.critical(), distribution.ppf(0.95))
    assert_allclose(lower_tailed.critical(), distribution.ppf(0.05))


@pytest.mark.parametrize(
    "hypothesis", ["a = 0, b = 0, c = 0", "a = b = c = 0", ["a", "b", "c"], "a, b, a + b, c - a"]
)
def test_joint_test_of_all_slopes_equals_overall_f_test(fit, hypothesis):
    actual = fit.test(hypothesis)
    assert_allclose([actual.statistic, actual.pvalue], [fit.fvalue, fit.f_pvalue])
    assert actual.df == (3, 26)
    assert actual.critical(0.01) == pytest.approx(stats.f.ppf(0.99, 3, 26))
    assert "F(3, 26) = " in str(actual)
    assert not hasattr(actual, "estimate")


def test_joint_test_is_accurate_with_extreme_scales_and_collinearity():
    years = np.arange(1950.0, 2021)
    fit = bh.ols(np.cos(years / 9), np.c_[years * 1e-100, years**2, years**3 * 1e100])
    assert fit.test("x1, x2, x3").statistic == pytest.approx(fit.fvalue, rel=1e-8)


def test_term_names_may_contain_operators_digits_and_spaces():
    y, X = make_regression_data(30, 7)
    names = ["a", "a:b", "I(a ** 2)", "x, y = z", "2020", "a-b", "p e"]
    fit = bh.ols(y, dict(zip(names, X.T, strict=True)))
    spellings = ["a", "a : b", "I(a**2)", "x, y = z", "`2020`", "`a-b`", "`p e`"]
    actual = [fit.test(f"{spelling} = 0").statistic for spelling in spellings]
    assert_allclose(actual, fit.tvalues[1:])


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("d = 0", "no term 'd'"),
        ("ab = 0", "no term 'ab'"),
        ("a * b = 0", "linear"),
        ("a = ", "linear"),
        ("", "linear"),
        ("a > 0", "alternative="),
        ("1 = 2", "involve a term"),
        ("a = 0, a = 1", "contradict"),
    ],
)
def test_invalid_hypothesis_raises(fit, hypothesis, message):
    with pytest.raises(ValueError, match=message):
        fit.test(hypothesis)


def test_one_sided_joint_test_raises(fit):
    with pytest.raises(ValueError, match="alternative='greater' requires a single restriction"):
        fit.test("a, b", alternative="greater")


def test_restriction_on_aliased_term_raises():
    with pytest.warns(bh.AliasedWarning):
        aliased_fit = bh.ols(SMALL_Y, np.c_[SMALL_X, SMALL_X])
    with pytest.raises(ValueError, match="'x2' is aliased"):
        aliased_fit.test("x1 + x2 = 0")


def test_a_statistic_that_overflows_is_infinite():
    data = dict(zip("xyz", np.random.default_rng(0).normal(size=(3, 50)), strict=True))
    result = bh.ols("y ~ x + z", data).test("x = 1e308, z = 0")
    assert result.statistic == np.inf
    assert result.pvalue == 0
