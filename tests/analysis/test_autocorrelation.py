"""The Durbin-Watson, Durbin's h and Breusch-Godfrey tests."""

import numpy as np
import pandas as pd
import pytest

import betahat as bh
import dense_reference
from betahat.analysis.diagnostics import autocorrelation
from samples import SMALL_X, SMALL_Y, get_reference_path, load_oracle, make_autocorrelated_data


@pytest.mark.parametrize(("row_count", "regressor_count"), [(7, 1), (20, 3), (99, 2), (400, 12)])
@pytest.mark.parametrize("rho", [-0.3, 0, 0.15, 0.9])
@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
def test_durbin_watson_matches_the_dense_eigenvalue_reference(
    row_count, regressor_count, rho, has_gaps, intercept
):
    y, X = make_autocorrelated_data(row_count, regressor_count, rho, seed=row_count)
    if not intercept:
        y -= 1
    periods = (
        np.random.default_rng(0).choice([1, 1, 1, 2], row_count).cumsum() if has_gaps else None
    )
    if has_gaps:
        y[row_count // 2] = np.nan
    expected_statistic, lower_tail = dense_reference.compute_durbin_watson(
        y, dense_reference.add_constant(X, intercept), periods
    )
    fit = bh.ols(y, X, intercept=intercept, time=periods)
    for alternative, expected_pvalue in [
        ("positive", lower_tail),
        ("negative", 1 - lower_tail),
        ("two-sided", 2 * min(lower_tail, 1 - lower_tail)),
    ]:
        actual = bh.durbin_watson(fit, alternative)
        assert actual.statistic == pytest.approx(expected_statistic, rel=1e-10)
        assert actual.pvalue == pytest.approx(expected_pvalue, abs=1e-9)
    assert (actual.bounds is None) == (has_gaps or not intercept)


@pytest.mark.parametrize(
    ("regressor_count", "missing_fraction", "seed"),
    [(2, 0, 0), (12, 0, 1), (3, 0.6, 2), (3, 0.05, 3)],
)
def test_edgeworth_pvalue_matches_numerical_inversion(
    monkeypatch, regressor_count, missing_fraction, seed
):
    row_count = int(20_500 / (1 - missing_fraction))
    y, X = make_autocorrelated_data(row_count, regressor_count, 0.005, seed)
    X[:, 1:] = X[:, 1:].cumsum(axis=0)
    y = np.where(
        np.random.default_rng(0).random(row_count) < missing_fraction,
        np.nan,
        make_autocorrelated_data(row_count, 1, 0.005, seed)[0],
    )
    fit = bh.ols(
        y, np.column_stack([make_autocorrelated_data(row_count, 1, 0.005, seed)[1], X[:, 1:]])
    )
    approximate = bh.durbin_watson(fit).pvalue
    monkeypatch.setattr(autocorrelation, "_MAX_INVERSION_ROWS", row_count)
    assert 0.001 < approximate < 0.999
    assert approximate == pytest.approx(bh.durbin_watson(fit).pvalue, abs=2e-6)


def test_bounds_match_the_savin_white_table():
    table = pd.read_csv(get_reference_path("durbin_watson_1pct.csv"))
    for _, row_count, regressor_count, lower, upper in table.itertuples(index=False):
        assert bh.durbin_watson_bounds(row_count, regressor_count, 0.01) == pytest.approx(
            (lower, upper), abs=0.0015
        )


def test_bounds_are_accurate_for_large_samples_and_reject_small_ones(monkeypatch):
    approximate = bh.durbin_watson_bounds(2100, 5)
    monkeypatch.setattr(autocorrelation, "_MAX_BOUNDS_INVERSION_ROWS", 3000)
    assert autocorrelation._compute_bounds.__wrapped__(2100, 5, 0.05) == pytest.approx(
        approximate, abs=1e-6
    )
    assert bh.durbin_watson_bounds(10**9, 3) == pytest.approx([2 - 2 * 1.644854 / 10**4.5] * 2)
    with pytest.raises(ValueError, match="k \\+ 3"):
        bh.durbin_watson_bounds(5, 3)


def test_verdict_is_consistent_with_the_bounds_and_pvalue():
    verdicts = set()
    for seed in range(40):
        is_negative = seed % 2 == 1
        fit = bh.ols(*make_autocorrelated_data(25, 3, -0.4 if is_negative else 0.4, seed))
        test = bh.durbin_watson(fit, "negative" if is_negative else "positive")
        statistic = 4 - test.statistic if is_negative else test.statistic
        lower, upper = test.bounds
        if statistic < lower:
            expected = "reject"
        elif statistic <= upper:
            expected = "inconclusive"
        else:
            expected = "do not reject"
        verdicts.add(test.verdict)
        assert test.verdict == expected
        assert test.verdict == "inconclusive" or (test.verdict == "reject") == (test.pvalue < 0.05)
        assert test.critical(test.pvalue) == pytest.approx(test.statistic, abs=1e-7)
        assert test.verdict in repr(test)
    assert len(verdicts) == 3


def test_statistics_match_lmtest():
    expected = load_oracle("inference")["belts"]
    fit = bh.ols("drivers ~ kms + PetrolPrice + law", expected["data"])
    assert bh.durbin_watson(fit).statistic == pytest.approx(expected["dw"], rel=1e-10)
    test = bh.breusch_godfrey(fit, 4)
    assert [test.statistic, test.pvalue] == pytest.approx(expected["bg"], rel=1e-8)
    assert (test.df, test.critical()) == (4, pytest.approx(9.487729))


def test_weighted_fit_has_the_pvalues_of_its_scaled_rows():
    y, X = make_autocorrelated_data(90, 2, 0.2)
    sqrt_weights = np.random.default_rng(0).uniform(0.5, 3, 90)
    fit = bh.ols(y, X, weights=sqrt_weights**2)
    scaled = bh.ols(
        y * sqrt_weights, dense_reference.add_constant(X) * sqrt_weights[:, None], intercept=False
    )
    for run_test in (bh.durbin_watson, bh.breusch_godfrey, bh.jarque_bera):
        assert run_test(fit).pvalue == pytest.approx(run_test(scaled).pvalue)


def test_reversed_rows_are_tested_in_time_order():
    y, X = make_autocorrelated_data(40, 1)
    data = pd.DataFrame({"y": y, "x": X[:, 0], "t": pd.date_range("2001", periods=40, freq="QS")})
    formula = "y ~ x + trend() + season(4)"
    reversed_fit = bh.ols(formula, data.drop(index=9)[::-1], time="t")
    data.loc[9, "y"] = np.nan
    for run_test in (bh.durbin_watson, lambda fit: bh.breusch_godfrey(fit, 3)):
        assert run_test(reversed_fit).pvalue == pytest.approx(
            run_test(bh.ols(formula, data)).pvalue
        )


def test_lagged_response_has_durbin_h_but_no_durbin_watson_pvalue():
    y, X = make_autocorrelated_data(200, 1)
    data = {"y": y, "x": X[:, 0]}
    for fit in (bh.ols("y ~ x + lag(y)", data), bh.ols(y[1:], np.column_stack([X[1:], y[:-1]]))):
        test = bh.durbin_watson(fit)
        assert np.isnan(test.pvalue)
        assert test.verdict is None
        assert "lagged response: see durbin_h" in fit.summary()
        assert "durbin_h or breusch_godfrey" in repr(test)
        expected_h = (1 - test.statistic / 2) * np.sqrt(199 / (1 - 199 * fit.bse[2] ** 2))
        assert bh.durbin_h(fit).statistic == pytest.approx(expected_h)
        assert bh.durbin_h(fit).critical() == pytest.approx(1.959964)
    assert np.isnan(bh.durbin_watson(bh.ols("log(y + 20) ~ lag(y, 2)", data)).pvalue)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bh.durbin_h(bh.ols(SMALL_Y, SMALL_X)), "first lag"),
        (lambda: bh.durbin_h(bh.ols("y ~ lag(y)", {"y": [1, 3, 2, 2, 4, 9.0]})), "undefined"),
        (lambda: bh.breusch_godfrey(bh.ols(SMALL_Y, SMALL_X), 4), "at most 3 lags"),
        (lambda: bh.durbin_watson(bh.ols(2 * SMALL_X, SMALL_X)), "perfect"),
        (lambda: bh.durbin_watson(bh.ols(SMALL_Y, SMALL_X, time=2 * SMALL_X)), "adjacent"),
        (lambda: bh.breusch_godfrey(bh.ols(SMALL_Y, SMALL_X, time=2 * SMALL_X)), "adjacent"),
        (lambda: bh.durbin_watson(bh.ols(SMALL_Y, SMALL_X, time=SMALL_X // 2)), "repeated"),
        (lambda: bh.durbin_watson(bh.ols(SMALL_Y, SMALL_X), "less"), "alternative"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
