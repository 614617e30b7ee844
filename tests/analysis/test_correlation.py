"""Correlations, standardized coefficients, omitted variable bias and `compare`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from samples import each_frame_library, make_regression_data

y, X = make_regression_data(60, 3)
DATA = {"y": y, "a": X[:, 0], "b": X[:, 0] + X[:, 1], "c": X[:, 2], "g": list("pqr") * 20}


def test_partial_correlations_satisfy_the_textbook_identities():
    matrix = bh.correlation(DATA, ["y", "a", "b"])
    assert_allclose([matrix["y"], matrix["a"], matrix["b"]], np.corrcoef([y, DATA["a"], DATA["b"]]))
    r_ya = matrix["y"][1]
    r_yb = matrix["y"][2]
    r_ab = matrix["a"][2]
    r_ya_given_b = (r_ya - r_yb * r_ab) / ((1 - r_yb**2) * (1 - r_ab**2)) ** 0.5
    assert bh.correlation(DATA, ["y", "a"], given=["b"])["y"][1] == pytest.approx(r_ya_given_b)
    fit = bh.ols("y ~ a + b", DATA)
    partial = bh.partial_correlation(fit)
    assert_allclose(partial[:2], [np.nan, r_ya_given_b])
    assert fit.rsquared == pytest.approx(r_ya**2 + (1 - r_ya**2) * partial[2] ** 2)
    assert_allclose(bh.anova(fit, by_term=True)["partial_rsquared"][:2], partial[1:] ** 2)


@each_frame_library
def test_partial_correlation_matches_the_fit_with_missing_values_and_offsets(make_frame):
    data = DATA | {"c": np.r_[np.nan, DATA["c"][1:]], "b": DATA["b"] + 1e6}
    actual = bh.correlation(make_frame(data), ["y", "a"], given=["b", "c"])["y"][1]
    assert actual == pytest.approx(bh.partial_correlation(bh.ols("y ~ a + b + c", data))[1])


def test_standardized_coefficients_equal_those_of_scaled_variables():
    scaled = bh.ols("scale(y) ~ scale(a) + scale(b)", DATA)
    assert_allclose(bh.standardized(bh.ols("y ~ a + b", DATA)), [np.nan, *scaled.params[1:]])


@pytest.mark.parametrize("options", [{}, {"weights": np.abs(y)}, {"absorb": np.arange(60) // 6}])
def test_omitted_term_contributions_sum_to_the_bias(options):
    short = bh.ols("y ~ a", DATA, **options)
    long = bh.ols("y ~ b + g + a", DATA, **options)
    table = bh.omitted_variable_bias(short, long)
    assert_allclose(table["b"], long["b"].estimate * bh.ols("b ~ a", DATA, **options).params)
    assert_allclose(table["b"] + table["g"], table["bias"])
    assert_allclose(table["long"] + table["bias"], short.params)


def test_compare_detects_nesting_without_shared_names():
    large = bh.ols("y ~ a + b", DATA)
    test = bh.compare(bh.ols("y ~ I(a + b)", DATA), large)
    assert test.statistic == pytest.approx(large.test("a = b").statistic ** 2)
    pooled = bh.compare(large, bh.ols("y ~ a + b", DATA, absorb="g"))
    assert pooled.statistic == pytest.approx(bh.ols("y ~ a + b + g", DATA).test("g = 0").statistic)


@pytest.mark.parametrize(
    ("small", "large", "message"),
    [
        ("y ~ c", "y ~ a + b", "not nested"),
        ("y ~ 1", "y ~ a + b - 1", "not nested"),
        ("y ~ a + b", "y ~ a", "smaller"),
        ("c ~ a", "y ~ a + b", "different responses"),
        ("y ~ a", "y ~ a + lag(b)", "different rows"),
    ],
)
def test_compare_rejects_incompatible_fits(small, large, message):
    with pytest.raises(ValueError, match=message):
        bh.compare(bh.ols(small, DATA), bh.ols(large, DATA))


def test_anova_of_two_fits_points_to_compare():
    fit = bh.ols([1, 3, 2, 5], [1, 2, 3, 4])
    with pytest.raises(bh.InputTypeError, match=r"compare\(small, large\)"):
        bh.anova(fit, fit)
