"""`ols` against textbook examples, the NIST StRD certified values and R."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from samples import count_correct_digits, each_frame_library, load_nist, load_oracle

HOUSES = {
    "price": [245, 312, 279, 308, 199, 219, 405, 324, 319, 255],
    "sqft": [1400, 1600, 1700, 1875, 1100, 1550, 2350, 2450, 1425, 1700],
}
PIES = {
    "sales": [350, 460, 350, 430, 350, 380, 430, 470, 450, 490, 340, 300, 440, 450, 300],
    "price": [5.5, 7.5, 8.0, 8.0, 6.8, 7.5, 4.5, 6.4, 7.0, 5.0, 7.2, 7.9, 5.9, 5.0, 7.0],
    "advertising": [3.3, 3.3, 3.0, 4.5, 3.0, 4.0, 3.0, 3.7, 3.5, 4.0, 3.5, 3.2, 4.0, 3.5, 2.7],
}


def assert_matches_printed(values, printed):
    """Assert that `values` round to the space-separated decimal numbers in `printed`."""
    expected = printed.split()
    decimal_counts = [len(number.partition(".")[2]) for number in expected]
    actual = [
        f"{value:.{decimal_count}f}"
        for value, decimal_count in zip(np.ravel(values), decimal_counts, strict=True)
    ]
    assert actual == expected


def build_coefficient_table(fit):
    return np.column_stack([fit.params, fit.bse, fit.tvalues, fit.pvalues, fit.conf_int()])


def get_fit_statistics(fit):
    """Return the goodness-of-fit and ANOVA statistics in the order of the printed tables."""
    goodness_of_fit = [fit.rsquared**0.5, fit.rsquared, fit.rsquared_adj, fit.sigma]
    return [*goodness_of_fit, fit.ess, fit.rss, fit.tss, fit.fvalue, fit.f_pvalue]


@each_frame_library
def test_house_prices_match_published_values(make_frame):
    fit = bh.ols("price ~ sqft", make_frame(HOUSES))
    assert_matches_printed(
        build_coefficient_table(fit),
        """98.24833 58.03348 1.69296 0.12892 -35.57711 232.07377
           0.10977 0.03297 3.32938 0.01039 0.03374 0.18580""",
    )
    assert_matches_printed(
        get_fit_statistics(fit),
        "0.76211 0.58082 0.52842 41.33032 18934.9348 13665.5652 32600.5 11.0848 0.01039",
    )
    assert_matches_printed(fit.predict(make_frame({"sqft": [2000]})), "317.784")


@pytest.mark.parametrize("method", ["auto", "cholesky", "qr"])
def test_pie_sales_match_published_values(method):
    fit = bh.ols("sales ~ price + advertising", PIES, method=method)
    assert_matches_printed(
        build_coefficient_table(fit),
        """306.52619 114.25389 2.68285 0.01993 57.58834 555.46404
           -24.97509 10.83213 -2.30565 0.03979 -48.57626 -1.37392
           74.13096 25.96732 2.85478 0.01449 17.55303 130.70888""",
    )
    assert_matches_printed(
        get_fit_statistics(fit),
        "0.72213 0.52148 0.44172 47.46341 29460.027 27033.306 56493.333 6.53861 0.01201",
    )
    assert list(bh.anova(fit)["df"]) == [2, 12, 14]


@pytest.mark.parametrize(
    "name",
    ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
    + [f"Wampler{number}" for number in range(1, 6)],
)
def test_fit_matches_nist_certified_values(name):
    y, X, intercept, certified = load_nist(name)
    fit = bh.ols(y, X, intercept=intercept)
    assert fit.rank == len(certified)
    min_digit_count = 7 if name == "Filip" else 13
    assert count_correct_digits(fit.params, certified[:, 0]) >= min_digit_count
    assert count_correct_digits(fit.bse, certified[:, 1]) >= min_digit_count


@pytest.mark.parametrize("method", ["auto", "cholesky", "qr"])
@pytest.mark.parametrize("case", load_oracle("ols"))
def test_fit_matches_r(case, method):
    expected = load_oracle("ols")[case]
    fit = bh.ols(expected["formula"], expected["data"], weights=expected["weights"], method=method)
    for name in (
        "params bse tvalues pvalues sigma rsquared rsquared_adj fvalue llf nobs resid fittedvalues"
    ).split():
        assert_allclose(
            getattr(fit, name), np.array(expected[name], float), rtol=1e-9, err_msg=name
        )
    assert_allclose(fit.conf_int(0.1), expected["conf_int"], rtol=1e-9)
    assert_allclose(fit.cov_params(), expected["cov_params"], rtol=1e-9)
    assert fit.aic == pytest.approx(2 * len(expected["params"]) - 2 * expected["llf"])
    assert fit.bic == pytest.approx(
        np.log(expected["nobs"]) * len(expected["params"]) - 2 * expected["llf"]
    )

    new_data = {name: values[:4] for name, values in expected["data"].items()}
    prediction = fit.prediction(new_data, weights=expected["weights"])
    assert_allclose(np.c_[prediction.mean, prediction.conf_int], expected["mean_int"], rtol=1e-9)
    assert_allclose(np.c_[prediction.mean, prediction.pred_int], expected["pred_int"], rtol=1e-9)
    joint_test = fit.test(expected["joint"])
    assert_allclose([joint_test.statistic, joint_test.pvalue], expected["joint_test"], rtol=1e-9)
