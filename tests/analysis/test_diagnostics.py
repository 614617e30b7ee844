"""Specification tests, influence and collinearity measures, and `diagnose`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh
import dense_reference
from samples import SMALL_X, SMALL_Y, load_oracle, make_autocorrelated_data

R_RESULTS = load_oracle("inference")
SPECIFICATION_TESTS = {
    "bp": bh.breusch_pagan,
    "bp_fitted": lambda fit: bh.breusch_pagan(fit, on="fitted"),
    "white": bh.white,
    "reset": bh.reset,
}


def fit_seatbelts_model():
    return bh.ols("drivers ~ kms + PetrolPrice + law", R_RESULTS["belts"]["data"])


@pytest.mark.parametrize("name", SPECIFICATION_TESTS)
def test_specification_tests_match_lmtest(name):
    test = SPECIFICATION_TESTS[name](fit_seatbelts_model())
    assert [test.statistic, test.pvalue] == pytest.approx(R_RESULTS["belts"][name], rel=1e-8)


def test_influence_and_vif_match_r():
    weighted = bh.ols("sr ~ pop15 + pop75 + ddpi", R_RESULTS["savings"]["data"], weights="dpi")
    for fit, expected in [
        (fit_seatbelts_model(), R_RESULTS["belts"]),
        (weighted, R_RESULTS["savings"]),
    ]:
        for name, values in expected["rows"].items():
            assert_allclose(getattr(bh.influence(fit), name), values, rtol=1e-8)
        assert_allclose(bh.vif(fit), [np.nan, *expected["vif"]], rtol=1e-8)
    assert bh.influence(bh.ols(SMALL_Y, SMALL_X, weights=SMALL_X)).leverage.sum() == pytest.approx(
        2
    )


def test_absorbed_effects_match_dummies_with_a_missing_row():
    data = {name: np.array(values, float) for name, values in R_RESULTS["chicks"]["data"].items()}
    data["weight"][5] = np.nan
    absorbed_fit = bh.ols("weight ~ Time", data, absorb="Chick", weights="Diet")
    dummy_fit = bh.ols("weight ~ Time + C(Chick)", data, weights="Diet")
    for name, values in vars(bh.influence(dummy_fit)).items():
        assert_allclose(getattr(bh.influence(absorbed_fit), name), values, rtol=1e-8)
        assert np.flatnonzero(np.isnan(values)).tolist() == [5]
    assert bh.vif(absorbed_fit)[0] == pytest.approx(bh.vif(dummy_fit)[1])
    assert bh.reset(absorbed_fit).statistic == pytest.approx(bh.reset(dummy_fit).statistic)


@pytest.mark.parametrize("row_count", [60, 30_000])
@pytest.mark.parametrize("intercept", [True, False])
def test_weighted_diagnostics_match_dense_formulas(row_count, intercept):
    y, X = make_autocorrelated_data(row_count, 2)
    weights = np.random.default_rng(0).uniform(0.5, 2, row_count) * (np.arange(row_count) % 20 > 0)
    fit = bh.ols(y, X, weights=weights, intercept=intercept)
    is_used = weights > 0
    y = y[is_used]
    X = X[is_used]
    residuals = fit.resid[is_used]
    fitted = fit.fittedvalues[is_used]
    weights = weights[is_used]
    white_columns = np.column_stack([X, X**2, X.prod(axis=1)])
    for name, columns in {"bp": X, "bp_fitted": fitted, "white": white_columns}.items():
        test = SPECIFICATION_TESTS[name](fit)
        assert (test.statistic, test.df) == pytest.approx(
            dense_reference.compute_n_rsquared(weights * residuals**2, columns)
        )
    assert bh.jarque_bera(fit).statistic == pytest.approx(
        stats.jarque_bera(np.sqrt(weights) * residuals)[0]
    )
    for cov in ("classical", "HC1"):
        powers = np.column_stack([X, fitted**2, fitted**3])
        augmented_fit = bh.ols(y, powers, weights=weights, intercept=intercept, cov=cov)
        expected = augmented_fit.test("x3 = 0, x4 = 0").statistic
        assert bh.reset(fit.with_cov(cov)).statistic == pytest.approx(expected)
    columns = dense_reference.add_constant(X, intercept) * np.sqrt(weights)[:, None]
    columns /= np.linalg.norm(columns, axis=0)
    assert bh.condition_number(fit) == pytest.approx(np.linalg.cond(columns))
    if not intercept:
        assert_allclose(bh.vif(fit), np.linalg.inv(columns.T @ columns).diagonal())


@pytest.mark.parametrize("row_count", [50, 20_000])
def test_diagnostics_are_invariant_to_shifts_units_and_duplicate_columns(row_count):
    y, X = (
        np.round(values * 1024) / 1024 for values in make_autocorrelated_data(row_count, 2, 0.1)
    )
    fit = bh.ols(y, X)
    transformed_X = X * [2.0**600, 1] + [0, 1.7e9]
    with pytest.warns(bh.AliasedWarning):
        transformed_fit = bh.ols(
            (y + 1e9) * 2.0**-300, np.column_stack([transformed_X, transformed_X[:, 1]])
        )
    for run_test in [
        *SPECIFICATION_TESTS.values(),
        bh.jarque_bera,
        bh.breusch_godfrey,
        bh.durbin_watson,
    ]:
        assert run_test(transformed_fit).statistic == pytest.approx(
            run_test(fit).statistic, rel=1e-8
        )
        assert run_test(transformed_fit).df == run_test(fit).df
    assert_allclose(bh.vif(transformed_fit), [*bh.vif(fit), np.nan])
    assert_allclose(
        bh.influence(transformed_fit).dffits, bh.influence(fit).dffits, rtol=1e-8, atol=1e-13
    )
    assert bh.condition_number(transformed_fit) == np.inf


def test_diagnostics_count_only_linearly_independent_columns():
    data = R_RESULTS["chicks"]["data"]
    assert bh.white(bh.ols("weight ~ Time + I(Time**2)", data)).df == 4
    assert bh.white(bh.ols("weight ~ Time + C(Diet)", data)).df == 8
    assert bh.breusch_pagan(bh.ols("weight ~ 0 + Time + C(Diet)", data)).df == 4
    implicit_intercept_vif = bh.vif(bh.ols("weight ~ 0 + Time + C(Diet)", data))[0]
    assert implicit_intercept_vif == pytest.approx(
        bh.vif(bh.ols("weight ~ Time + C(Diet)", data))[1]
    )


def test_diagnose_runs_and_interprets_the_applicable_tests():
    table = bh.diagnose(fit_seatbelts_model()).to_frame()
    readings = dict(zip(table["test"], table["reading"], strict=True))
    assert readings["Durbin-Watson"].startswith("Evidence of autocorrelation")
    assert "Durbin's h" not in readings
    assert table["statistic"][list(readings).index("White")] == pytest.approx(
        R_RESULTS["belts"]["white"][0]
    )
    lagged_report = bh.diagnose(bh.ols("drivers ~ kms + lag(drivers)", R_RESULTS["belts"]["data"]))
    assert lagged_report["test"][0] == "Durbin's h"
    panel_report = bh.diagnose(
        bh.ols("weight ~ Time", R_RESULTS["chicks"]["data"], cov=bh.Cluster("Chick"))
    )
    assert panel_report["test"][0] == "Breusch-Pagan"
    assert panel_report["reading"][0].endswith("is robust to it")
    assert "Jarque-Bera" in repr(bh.diagnose(bh.ols(SMALL_Y)))


def test_summary_reports_collinearity():
    y, X = make_autocorrelated_data(100, 2)
    assert "collinear" not in bh.ols(y, X + 1e9).summary()
    X[:, 1] = X[:, 0] + X[:, 1] / 100
    assert "Nearly collinear: 'x1', 'x2'" in bh.ols(y, X).summary()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: bh.white(bh.ols(SMALL_Y, np.column_stack([SMALL_X, np.cos(SMALL_X)]))),
            "regression is saturated",
        ),
        (lambda: bh.breusch_pagan(bh.ols(SMALL_Y)), "non-constant regressor"),
        (lambda: bh.reset(bh.ols(SMALL_Y, SMALL_X > 3)), "RESET is undefined"),
        (lambda: bh.reset(bh.ols(SMALL_Y)), "RESET is undefined"),
        (lambda: bh.jarque_bera(bh.ols(2 * SMALL_X, SMALL_X)), "perfect"),
        (lambda: bh.influence(bh.ols(SMALL_Y[:3], SMALL_X[:3])), "degrees of freedom"),
        (lambda: bh.white(bh.ols(*make_autocorrelated_data(99, 70))), "2,000 columns"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.filterwarnings("ignore::betahat.AliasedWarning")
@pytest.mark.parametrize("cov", ["classical", "HC1"])
@pytest.mark.parametrize(
    ("formula", "options"),
    [("y ~ zero - 1", {}), ("y ~ zero", {}), ("y ~ g", {"absorb": "g"})],
)
def test_diagnostics_are_nan_or_raise_if_every_term_is_aliased(formula, options, cov):
    data = {"y": [2, 1, 5, 3, 9, 4, 8, 6], "zero": [0] * 8, "g": [1, 2] * 4}
    fit = bh.ols(formula, data, cov=cov, **options)
    report = bh.diagnose(fit)
    assert f"Aliased: {fit.aliased[0]!r}" in report["reading"]
    assert np.isnan([bh.vif(fit), bh.standardized(fit), bh.partial_correlation(fit)]).all()
    assert "leverage" in str(bh.influence(fit))
    for run_test in (bh.breusch_pagan, bh.white, bh.reset):
        with pytest.raises(bh.InputError):
            run_test(fit)
