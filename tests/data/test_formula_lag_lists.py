"""Lists of lags in formulas, compared with explicit formulas and with shifted columns."""

import pickle
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh

ROW_COUNT = 120
LIST_FORMULA = "y ~ lag(y, [1, 2]) + lag(x, range(3))"
EXPLICIT_FORMULA = "y ~ lag(y, 1) + lag(y, 2) + lag(x, 0) + lag(x, 1) + lag(x, 2)"


def make_table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": rng.normal(size=ROW_COUNT),
            "x": rng.uniform(1, 2, ROW_COUNT),
            "z": rng.normal(size=ROW_COUNT),
            "odd name": rng.normal(size=ROW_COUNT),
            "g": rng.choice(["a", "b", "c"], ROW_COUNT),
            "firm": np.arange(ROW_COUNT) % 3,
            "t": np.arange(ROW_COUNT) // 3,
        }
    )


TABLE = make_table()


def assert_same_fit(actual, expected):
    assert list(actual.names) == list(expected.names)
    assert_array_equal(actual.params, expected.params)
    assert_array_equal(actual.bse, expected.bse)
    assert_array_equal(actual.nobs, expected.nobs)


@pytest.mark.parametrize(
    ("list_terms", "explicit_terms"),
    [
        ("lag(x, [1, 2, 3])", "lag(x, 1) + lag(x, 2) + lag(x, 3)"),
        ("lag(x, range(1, 4))", "lag(x, 1) + lag(x, 2) + lag(x, 3)"),
        ("z + lag(x,(3,1)) + x", "z + lag(x, 3) + lag(x, 1) + x"),
        ("lag(x, [2])", "lag(x, 2)"),
        ("lag(x, range(-1, 2))", "lag(x, -1) + lag(x, 0) + lag(x, 1)"),
        ("lag(x, range(6, 0, -3))", "lag(x, 6) + lag(x, 3)"),
        ("lag(x, [*range(1, 3), 12])", "lag(x, 1) + lag(x, 2) + lag(x, 12)"),
        ("lag(x, list(range(1, 3)) + [12])", "lag(x, 1) + lag(x, 2) + lag(x, 12)"),
        ("lag(x, 4 * np.arange(1, 3))", "lag(x, 4) + lag(x, 8)"),
        ("lag(x, [1, 2, 1]) + lag(x, 2)", "lag(x, 1) + lag(x, 2)"),
        ("lag(x, n=[1, 2])", "lag(x, n=1) + lag(x, n=2)"),
        ("lag(x, offset=[1, 2])", "lag(x, offset=1) + lag(x, offset=2)"),
        ("lag(x, [1, 2], by=firm)", "lag(x, 1, by=firm) + lag(x, 2, by=firm)"),
        ("lag(x, [1, 2], [firm, g])", "lag(x, 1, [firm, g]) + lag(x, 2, [firm, g])"),
        ("diff(x, [1, 4])", "diff(x, 1) + diff(x, 4)"),
        ("lag(log(x) * z, [1, 2])", "lag(log(x) * z, 1) + lag(log(x) * z, 2)"),
        ("lag(diff(x), [1, 2])", "lag(diff(x), 1) + lag(diff(x), 2)"),
        ("lag(`odd name`, [1, 2])", "lag(`odd name`, 1) + lag(`odd name`, 2)"),
        ("lag(g, [1, 2])", "lag(g, 1) + lag(g, 2)"),
        ("lag(x, [1, 2]):g", "lag(x, 1):g + lag(x, 2):g"),
        ("g * lag(x, [1, 2])", "g * (lag(x, 1) + lag(x, 2))"),
        ("lag(x, [1, 2]):lag(z, [0, 1])", "(lag(x, 1) + lag(x, 2)):(lag(z, 0) + lag(z, 1))"),
        ("(lag(x, [1, 2]))**2", "lag(x, 1) * lag(x, 2)"),
        ("lag(x, range(1, 4)) - lag(x, 2)", "lag(x, 1) + lag(x, 3)"),
        ("lag(x, range(1, 5)) - lag(x, [2, 3]) - 1", "0 + lag(x, 1) + lag(x, 4)"),
        ("0 + lag(x, [1, 2])", "0 + lag(x, 1) + lag(x, 2)"),
        (". - t + lag(x, [1, 2])", ". - t + lag(x, 1) + lag(x, 2)"),
        ("log(lag(x, [1, 2]))", "log(lag(x, 1)) + log(lag(x, 2))"),
        ("I(lag(x, [1, 2])**2)", "I(lag(x, 1)**2) + I(lag(x, 2)**2)"),
        ("I(lag(z, [1, 2]) > 0)", "I(lag(z, 1) > 0) + I(lag(z, 2) > 0)"),
        ("np.maximum(0, lag(z, [1, 2]))", "np.maximum(0, lag(z, 1)) + np.maximum(0, lag(z, 2))"),
        ("C(lag(g, [1, 2]), 'b')", "C(lag(g, 1), 'b') + C(lag(g, 2), 'b')"),
        ("lag(diff(x, [1, 2]), -1)", "lag(diff(x, 1), -1) + lag(diff(x, 2), -1)"),
    ],
)
def test_list_equals_explicit_terms(list_terms, explicit_terms):
    assert_same_fit(bh.ols(f"y ~ {list_terms}", TABLE), bh.ols(f"y ~ {explicit_terms}", TABLE))


def test_panel_lags_equal_shifted_columns():
    lags = [-1, 0, 3]
    actual = bh.ols("y ~ lag(x, lags, by=firm)", TABLE, time="t")
    shifted = np.column_stack([TABLE.groupby("firm").x.shift(lag) for lag in lags])
    is_complete = ~np.isnan(shifted).any(axis=1)
    regressors = np.column_stack([np.ones(ROW_COUNT), shifted])[is_complete]
    assert_allclose(actual.params, np.linalg.lstsq(regressors, TABLE.y[is_complete])[0])
    assert actual.nobs == ROW_COUNT - 3 * 4


@pytest.mark.parametrize(
    "lags", [[1, 3], (1, 3), range(1, 4, 2), np.array([1, 3]), pd.Index([1, 3]), pl.Series([1, 3])]
)
def test_variable_may_hold_any_sequence(lags):
    assert_same_fit(bh.ols("y ~ lag(x, lags)", TABLE), bh.ols("y ~ lag(x, 1) + lag(x, 3)", TABLE))


@pytest.mark.parametrize(
    "argument", ["range(1, order + 1)", "[1, order]", "options.lags", "lags_by_term['log(x)']"]
)
def test_variables_are_read_on_every_call(argument):
    for order in (2, 3, 2):
        lags = [1, order] if argument.startswith("[") else range(1, order + 1)
        options = SimpleNamespace(lags=lags)  # noqa: F841
        lags_by_term = {"log(x)": lags}  # noqa: F841
        actual = bh.ols(f"y ~ lag(x, {argument})", TABLE).names
        assert list(actual[1:]) == [f"lag(x, {lag})" for lag in lags]


def test_mutating_a_list_affects_only_later_fits():
    lags = [1]
    first_fit = bh.ols("y ~ lag(y, lags)", TABLE)
    lags.append(2)
    assert_same_fit(bh.ols("y ~ lag(y, lags)", TABLE), bh.ols("y ~ lag(y, 1) + lag(y, 2)", TABLE))
    expected = bh.forecast(bh.ols("y ~ lag(y, 1)", TABLE), steps=3).mean
    assert_array_equal(bh.forecast(first_fit, steps=3).mean, expected)


def test_integer_variable_keeps_its_name():
    for order, expected in [(2, "order"), ([2], "2"), (np.int64(2), "order")]:  # noqa: B007
        fit = bh.ols("y ~ lag(x, order) + lag(z, [1])", TABLE)
        assert list(fit.names[1:]) == [f"lag(x, {expected})", "lag(z, 1)"]


def test_cached_floats_are_not_mistaken_for_integers():
    lags = [1, 2]
    bh.ols("y ~ lag(x, lags)", TABLE)
    lags = [1.0, 2.0]  # noqa: F841
    with pytest.raises(bh.InputError, match=r"must be an integer, not 1\.0"):
        bh.ols("y ~ lag(x, lags)", TABLE)


def test_column_shadows_a_list_variable():
    lags = [1, 2]  # noqa: F841
    bh.ols("y ~ lag(x, lags)", TABLE)
    with pytest.raises(bh.InputError, match="n must be an integer"):
        bh.ols("y ~ lag(x, lags)", TABLE.assign(lags=1))


def test_analysis_equals_that_of_explicit_terms():
    actual = bh.ols(LIST_FORMULA, TABLE)
    expected = bh.ols(EXPLICIT_FORMULA, TABLE)
    assert actual["lag(x, 2)"].estimate == expected["lag(x, 2)"].estimate
    hypothesis = "lag(x, 1) + lag(x, 2) = 0"
    assert actual.test(hypothesis).pvalue == expected.test(hypothesis).pvalue
    assert_array_equal(
        bh.multipliers(actual, "x", 5).effects, bh.multipliers(expected, "x", 5).effects
    )
    future = {"x": [1.0, 2.0, 1.5]}
    assert_array_equal(bh.forecast(actual, future).mean, bh.forecast(expected, future).mean)
    assert_array_equal(actual.fittedvalues, expected.fittedvalues)
    with pytest.raises(bh.InputError, match="forecast"):  # As for any formula with a lag.
        actual.predict(TABLE)
    assert_same_fit(pickle.loads(pickle.dumps(actual)), expected)


@pytest.mark.parametrize(
    "fit_formula",
    [
        lambda formula: bh.ols(formula, pl.from_dict(TABLE.to_dict("list")).lazy()),
        lambda formula: bh.rolling(formula, TABLE, window=20, min_nobs=18, by="firm", time="t"),
        lambda formula: bh.expanding(formula, TABLE),
        lambda formula: bh.ols_many("z + " + formula, TABLE),
        lambda formula: bh.prais_winsten(formula, TABLE),
    ],
    ids=["stream", "rolling", "expanding", "ols_many", "prais_winsten"],
)
def test_estimators_accept_lists(fit_formula):
    assert_same_fit(fit_formula(LIST_FORMULA), fit_formula(EXPLICIT_FORMULA))


def test_stream_and_groups_read_the_callers_variables():
    order = 2  # noqa: F841
    source = pl.from_dict(TABLE.to_dict("list")).lazy()
    assert_same_fit(
        bh.ols("y ~ lag(x, range(1, order + 1))", source),
        bh.ols("y ~ lag(x, 1) + lag(x, 2)", source),
    )
    assert_same_fit(
        bh.ols_by("y ~ lag(x, [1, order], by=firm)", TABLE, by="firm", time="t"),
        bh.ols_by("y ~ lag(x, 1, by=firm) + lag(x, 2, by=firm)", TABLE, by="firm", time="t"),
    )


def test_windows_reject_a_lead_in_a_list():
    with pytest.raises(bh.InputError, match=r"lag\(x, -1\) looks ahead"):
        bh.rolling("y ~ lag(x, [1, -1])", TABLE, window=20)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ lag(x, [])", "list of lags is empty"),
        (
            "y ~ lag(`odd name`, range(1, 1))",
            r"lag\(`odd name`, range\(1, 1\)\), the list .* empty",
        ),
        ("y ~ lag(x, [1, 2.5])", r"must be an integer, not 2\.5"),
        ("y ~ lag(x, [True])", "must be an integer, not True"),
        ("y ~ lag(x, ['1'])", "must be an integer, not '1'"),
        ("y ~ lag(x, [[1, 2]])", "flat list"),
        ("y ~ lag(x, {1, 2})", r"not set\. Convert it with sorted"),
        ("y ~ lag(x, iter([1, 2]))", "not list_iterator"),
        ("y ~ lag(x, np.array([1, 2, 1]))", "cannot vary by row"),
        ("y ~ lag(x, range(1.5))", "Cannot evaluate the lags .* integer"),
        ("y ~ lag(x, range(1, 3, 0))", "Cannot evaluate the lags .* zero"),
        ("y ~ lag(x, range(undefined))", "variable 'undefined' is not defined"),
        ("y ~ lag(x, [undefined(1)])", "function 'undefined' is not defined"),
        ("y ~ lag(x, undefined)", "undefined"),
        ("y ~ lag(x, [firm, g])", "'firm' is a column"),
        ("y ~ lag(x, [1, 2^3])", "not exponentiation"),
        ("y ~ lag(x, [k for k in (1, 2)])", "comprehension"),
        ("lag(y, [1, 2]) ~ x", "response .* has a list of lags"),
        ("log(lag(y, [1])) ~ x", "response .* has a list of lags"),
        ("lag(y, 1) ~ lag(y, [1, 2])", "on both sides"),
        ("y ~ I(lag(x, [1, 2]) * lag(z, [1, 2]))", "more than one list"),
        ("y ~ lag(diff(x, [1, 2]), [1, 2])", "more than one list"),
        ("y ~ np.sum(lag(x, [1, 2]))", "ambiguous.* one term for each lag"),
        ("y ~ poly(lag(x, [1, 2]), 2)", "ambiguous"),
        ("y ~ I(lag(x, [1, 2])[0])", "ambiguous"),
        ("y ~ I(lag(x, [1, 2]).mean())", "ambiguous"),
        ("y ~ I(lag(x, [1, 2]) @ [1, 1])", "ambiguous"),
        ("y ~ lag(x, [1, 2])**2", r"write I\(lag\(x, \[1, 2\]\)\*\*2\)"),
        ("y ~ lag(x, [1, 2]) - lag(x, 3)", "not among the terms"),
        ("y ~ lag(x, range(80)):lag(z, range(80))", "6,400 terms"),
        ("y ~ lag(x, range(200)):lag(z, range(200))", "limit of 5,000"),
    ],
)
def test_invalid_list_raises(formula, message):
    with pytest.raises(bh.InputError, match=message):
        bh.ols(formula, TABLE)


@pytest.mark.parametrize(
    "argument",
    ["range(5001)", "range(10**30)", "[*range(10**7)]", "np.arange(10**7)", "long_range"],
)
def test_too_many_lags_raise_before_allocation(argument):
    long_range = range(10**30)  # noqa: F841
    bh.ols(LIST_FORMULA, TABLE)  # Imports the parser before allocations are traced.
    tracemalloc.start()
    try:
        with pytest.raises(bh.InputError, match="more lags than the limit of 5,000"):
            bh.ols(f"y ~ lag(x, {argument})", TABLE)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1_000_000


@pytest.mark.parametrize(
    ("formula", "lag"),
    [
        ("y ~ lag(y, range(3))", 0),
        ("y ~ x + lag(y, n=[1, 0])", 0),
        ("`a b` ~ lag(`a b`, range(3))", 0),
        ("y ~ log(lag(y, range(3)))", 0),
        ("log(y) ~ log(lag(y, range(3)))", 0),
        ("diff(y) ~ lag(diff(y), range(3))", 0),
        ("diff(y) ~ diff(y, [1, 12])", 1),
        ("lag(y, n=-1) ~ lag(y, [0, -1])", -1),
    ],
)
def test_list_that_includes_the_response_raises(formula, lag):
    data = dict(zip(["x", "y", "a b"], np.random.default_rng(0).random((3, 40)), strict=True))
    with pytest.raises(bh.InputError, match=f"n={lag} puts the response .* on both sides"):
        bh.ols(formula, data)


@pytest.mark.parametrize("response", ["lag(y, -1)", "I(x - y)"])
def test_lag_zero_of_a_variable_in_the_response_is_allowed(response):
    data = dict(zip("xy", np.random.default_rng(0).random((2, 40)), strict=True))
    actual = bh.ols(f"{response} ~ lag(y, range(2))", data)
    assert_allclose(actual.params, bh.ols(f"{response} ~ y + lag(y)", data).params)
