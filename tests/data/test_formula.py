"""The formula grammar, and the evaluation of expressions."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from samples import (
    FRAME_CONSTRUCTORS,
    SMALL_X,
    SMALL_Y,
    each_frame_library,
    make_regression_data,
)

DATA = {"y": SMALL_Y, "x": SMALL_X, "rf": SMALL_X % 2, "income": SMALL_X**2}


@each_frame_library
def test_terms_expand_to_the_expected_columns(make_frame):
    y, X = make_regression_data(40, 3)
    a, b, c = X.T
    data = make_frame({"y": np.exp(y), "a": a, "b b": b, "exp": c})
    fit = bh.ols("log(y) ~ a*`b b` + I(exp**2) + exp(`b b` + exp)", data)
    assert fit.names == ["Intercept", "a", "b b", "I(exp ** 2)", "exp(`b b` + exp)", "a:b b"]
    assert_allclose(fit.params, bh.ols(y, np.c_[a, b, c**2, np.exp(b + c), a * b]).params)
    assert_allclose(fit.predict(data), fit.fittedvalues)


@pytest.mark.parametrize(
    ("formula", "expected_names"),
    [
        ("y ~ x - 1", ["x"]),
        ("y ~ 0 + x", ["x"]),
        ("y ~ 1", ["Intercept"]),
        ("y ~ .", ["Intercept", "x", "rf", "income"]),
        ("y ~ . - rf", ["Intercept", "x", "income"]),
        ("y ~ (x + rf)**2", ["Intercept", "x", "rf", "x:rf"]),
    ],
)
def test_operators_select_the_expected_terms(formula, expected_names):
    assert bh.ols(formula, DATA).names == expected_names


def test_arithmetic_is_in_float64():
    actual = bh.ols("y ~ I(x**2)", {"y": SMALL_Y, "x": (10 * SMALL_X).astype(np.int8)})
    assert_allclose(actual.params, bh.ols(SMALL_Y, (10 * SMALL_X) ** 2).params, rtol=1e-15)


def test_a_comparison_with_a_missing_value_is_missing():
    data = {"y": np.r_[SMALL_Y, 9], "x": np.r_[SMALL_X, np.nan]}
    assert_allclose(bh.ols("y ~ I(x > 3)", data).params, [2, 3])
    assert bh.ols("y ~ np.isnan(x)", data).nobs == 7


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y - rf ~ x", r"I\(y - rf\) ~"),
        ("y ~ x + x**2", r"I\(x\*\*2\)"),
        ("y ~ x^2", r"I\(x\*\*2\)"),
        ("y ~ I(x^2)", r"I\(x \*\* 2\)"),
        ("y ~ x - rf", r"I\(x - rf\)"),
        ("y ~ x | rf", "'|'"),
        ("y ~ I(x == 1 | rf == 0)", "parentheses"),
        ("y ~ log(finance - 2.5)", "undefined in row 1"),
        ("y ~ I(x + SMALL_X)", "not a column of the data"),
        ("x + rf", "needs a response"),
        ("y ~ y + x", "both sides"),
        ("y ~ (x", "Cannot parse"),
        ("y ~ incme", "Did you mean 'income'"),
        ("y ~ lg(x)", "Did you mean 'log'"),
        ("y ~ log(x - 1)", r"'log\(x - 1\)' is infinite in row 1"),
        ("y ~ log(2.5 - x)", r"log\(2.5 - x\) is undefined in row 3"),
        ("y ~ (x + rf + income)**40", "limit of 5,000"),
    ],
)
def test_invalid_formulas_raise_with_a_specific_message(formula, message):
    with pytest.raises(ValueError, match=message):
        bh.ols(formula, DATA | {"finance": SMALL_X})


@pytest.mark.parametrize("term", ["(x-3)**2", "(x-1)**2", "x*x", "x:x", "1/x", "(x+rf)/2", "2*x"])
def test_arithmetic_outside_i_raises(term):
    with pytest.raises(ValueError, match=r"write I\("):
        bh.ols(f"y ~ {term}", DATA)


@pytest.mark.parametrize("name", ["1", "return", "m²", "µg", "a:b", "np", "x y", "it's"])
def test_backticks_quote_non_identifier_names(name):
    data = {"y": SMALL_Y, name: SMALL_X}
    for formula in ("y ~ .", f"y ~ `{name}`", f"y ~ exp(log(`{name}`))"):
        assert_allclose(bh.ols(formula, data).params, [0.4, 31 / 35])


def test_logical_results_are_numeric_and_propagate_missing_values():
    assert_allclose(bh.ols("y ~ I((x > 2) + (x > 4))", DATA).params, [2, 1.5])
    for term in (
        "I((x > 3) & ~(x > 9))",
        "I(3 < x < 9)",
        "np.where(x > 3, 1, 0)",
        "C(np.digitize(x, [3.5]))",
        "I((x > 3).astype(int))",
        "np.select([x > 3], [1], 0)",
    ):
        assert_allclose(
            bh.ols(f"y ~ {term}", {"y": np.r_[SMALL_Y, 9], "x": [*SMALL_X, None]}).params, [2, 3]
        )


@pytest.mark.parametrize("term", ["I(x - x.mean())", "I(x / np.max(x))", "center(x)", "scale(x)"])
def test_prediction_reuses_the_training_transform(term):
    assert_allclose(bh.ols(f"y ~ {term}", DATA).predict({"x": [7]}), [6.6])


def test_missing_labels_from_pandas_stay_missing():
    data = {"y": np.r_[SMALL_Y, 9], "x": np.r_[SMALL_X, np.nan]}
    fit = bh.ols("y ~ I(pd.cut(x, [0, 3, 6], labels=['low', 'high']) == 'high')", data)
    assert_allclose(fit.params, [2, 3])
    assert_allclose(fit.predict({"x": [1, None, 5]}), [2, np.nan, 5])


def test_caller_functions_and_constants_are_captured_at_fit_time():
    def compute_hinge(values, knot):
        return np.maximum(values - knot, 0)

    knot = 3
    fit = bh.ols("y ~ compute_hinge(x, knot)", DATA)
    assert_allclose(fit.params, bh.ols(SMALL_Y, compute_hinge(SMALL_X, knot)).params)
    knot = 5
    assert_allclose(fit.predict(DATA), fit.fittedvalues)


def test_a_non_elementwise_function_raises_on_new_data():
    def standardize_column(values):
        return (values - values.mean()) / values.std()

    fit = bh.ols("y ~ standardize_column(x)", DATA)
    assert fit.params[0] == pytest.approx(3.5)
    with pytest.raises(ValueError, match="whole column"):
        fit.predict({"x": [7, 8]})


@pytest.mark.parametrize("make_frame", [*FRAME_CONSTRUCTORS.values(), pl.LazyFrame])
@pytest.mark.parametrize(
    "term",
    [
        "I(dose <= 0.2)",
        "I(not 0.2 < dose)",
        "I(dose in [0.1, 0.2])",
        "I((dose == 0.1) | (dose == 0.2))",
        "I(3 * dose <= 0.6)",
        "np.less_equal(dose, 0.2)",
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_narrow_floats_are_compared_in_their_storage_precision(make_frame, term, dtype):
    dose = np.array([0.1, 0.2, 0.2, 0.3, 0.3, 0.4], dtype)
    fit = bh.ols(f"y ~ {term}", make_frame({"y": SMALL_Y, "dose": dose}))
    assert_allclose(fit.params, [5, -3])
    assert_allclose(fit.predict({"dose": [0.2, 0.3]}), [2, 5])


def test_float32_is_promoted_when_compared_with_a_float64_column():
    data = {"y": SMALL_Y, "a": np.full(6, 0.2, np.float32), "b": np.repeat([0.2, 0.3], 3)}
    assert_allclose(bh.ols("y ~ I(a <= b)", data).params, [2, 3])
    fit = bh.ols("y ~ I(b <= 0.2)", data)
    assert_allclose(fit.predict({"b": np.float32([0.2])}), [2])


@pytest.mark.parametrize("make_frame", [*FRAME_CONSTRUCTORS.values(), pl.LazyFrame])
@pytest.mark.parametrize("name", ["x.T", "Solar.R", "x.1", "x.real.mean", "return", "lambda"])
def test_dotted_names_and_keywords_need_no_quotes(make_frame, name):
    data = {"y": SMALL_Y, "x": SMALL_X[::-1], name: SMALL_X}
    fit = bh.ols(f"y ~ log({name}) + I({name}.clip(3))", make_frame(data))
    assert fit.names == ["Intercept", f"log({name})", f"I({name}.clip(3))"]
    expected = bh.ols(SMALL_Y, np.c_[np.log(SMALL_X), SMALL_X.clip(3)])
    assert_allclose(fit.params, expected.params)
    assert_allclose(fit.predict({name: SMALL_X}), expected.fittedvalues)
    lagged_fit = bh.ols(f"{name} ~ lag({name}) + y", make_frame(data | {name: SMALL_X**3}))
    assert_allclose(
        lagged_fit.params, bh.ols(SMALL_X[1:] ** 3, np.c_[SMALL_X[:-1] ** 3, SMALL_Y[1:]]).params
    )


@pytest.mark.parametrize("name", ["a`b", "`a`", "a')b", 'a"`\\'])
def test_q_accepts_any_name(name):
    for table in (dict, pl.LazyFrame):
        for term in (".", f"Q({name!r})", f"exp(log(Q({name!r})))"):
            fit = bh.ols(f"y ~ {term}", table({"y": SMALL_Y, name: SMALL_X}))
            assert_allclose(fit.predict({name: [7]}), [6.6])


@pytest.mark.parametrize("term", ["_quoted0_", "Q('_quoted0_')", "I(_quoted0_)"])
def test_a_column_can_have_the_name_of_a_parser_placeholder(term):
    y, x, z = np.random.default_rng(0).normal(size=(3, 10))
    fit = bh.ols(f"y ~ {term} + `u v`", {"y": y, "_quoted0_": x, "u v": z})
    assert_allclose(fit.params, np.linalg.lstsq(np.column_stack([np.ones(10), x, z]), y)[0])


@pytest.mark.parametrize("degree", [0, 3])
def test_a_spline_can_be_missing_outside_its_bounds(degree):
    fit = bh.ols(f"y ~ bs(x, df=4, degree={degree}, extrapolation='na')", DATA)
    assert_allclose(
        fit.predict({"x": [0, 2, None, 9]}), [np.nan, fit.fittedvalues[1], np.nan, np.nan]
    )
    bounded_formula = "y ~ bs(x, degree=1, lower_bound=2, extrapolation='na')"
    assert bh.ols(bounded_formula, DATA).nobs == 5


@pytest.mark.parametrize(
    "term",
    [
        "bs(x, df=6000)",
        "bs(x, 6000)",
        "bs(x, knots=np.linspace(2, 3, 6000))",
        "bs(x, degree=6000)",
        "cr(x, df=6000)",
        "cc(x, 6000)",
        "poly(x, 6000)",
        "poly(x, 10**12, raw=True)",
    ],
)
def test_a_wide_basis_raises_before_it_is_evaluated(term, monkeypatch):
    monkeypatch.delattr("betahat.data.formula.transforms.apply_transform")
    with pytest.raises(bh.InputError, match="limit of 5,000"):
        bh.ols(f"y ~ {term}", DATA)


def test_a_polynomial_needs_more_distinct_values_than_its_degree():
    data = {"y": np.sin(np.arange(300)), "x": np.repeat([0.1, 0.7, 1.9], 100)}
    assert bh.ols("y ~ poly(x, 2)", data).rank == 3
    with pytest.raises(bh.InputError, match=r"too few distinct values \(3\) for degree=3"):
        bh.ols("y ~ poly(x, 3)", data)


@pytest.mark.parametrize(
    "term",
    [
        "np.c_[x, x**2][:, 0]",
        "np.mean([x, x], axis=0)",
        "pd.Series(x).abs()",
        "list(map(np.abs, x))",
    ],
)
def test_elementwise_calls_on_containers_support_prediction(term):
    assert_allclose(bh.ols(f"y ~ I({term})", DATA).predict({"x": [7, 0]}), [6.6, 0.4])


@pytest.mark.parametrize("term", ["I(key == 2**60 + 1)", "I(key != lag(key))", "C(lag(key))"])
def test_comparing_integers_that_collide_in_float64_raises(term):
    codes = np.array([0, 1, 1, 0, 0, 1])
    with pytest.raises(bh.InputError, match=r"integers above 2\*\*53"):
        bh.ols(f"y ~ {term}", {"y": SMALL_Y, "key": 2**60 + codes})
    actual = bh.ols(f"y ~ {term}", {"y": SMALL_Y, "key": pd.Categorical(2**60 + codes)})
    expected = bh.ols(f"y ~ {term.replace('2**60 + ', '')}", {"y": SMALL_Y, "key": codes})
    assert_allclose(actual.params, expected.params)


def test_a_dotted_column_may_also_be_named_by_an_argument():
    data = {"y": SMALL_Y, "x": SMALL_X[::-1], "x.T": SMALL_X}
    expected = bh.ols(SMALL_Y, np.log(SMALL_X), weights=SMALL_X).params
    for table in (dict, pl.LazyFrame):
        assert_allclose(bh.ols("y ~ log(x.T)", table(data), weights="x.T").params, expected)
    accumulator = bh.Accumulator("y ~ log(x.T)", weights="x.T")
    assert_allclose(accumulator.update(data).fit().params, expected)


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_absorbed_effects_need_no_regressor(cov):
    data = DATA | {"g": list("aabbcc")}
    actual = bh.ols("y ~ 1", data, absorb="g", cov=cov)
    expected = bh.ols("y ~ g", data, cov=cov)
    assert actual.names == []
    assert actual.rank == 3
    assert actual.df_resid == 3
    assert_allclose(actual.predict(data), [2, 2, 3.5, 3.5, 5, 5])
    assert_allclose([actual.rsquared, actual.aic], [expected.rsquared, expected.aic])
    assert_allclose(actual.prediction(data).se_mean, expected.prediction(data).se_mean)
    assert "Absorbed" in str(actual.summary())
    bh.diagnose(actual)
    unrestricted = bh.ols("y ~ income", data, absorb="g", cov=cov)
    assert bh.compare(actual, unrestricted).statistic == pytest.approx(unrestricted.tvalues[0] ** 2)
    fits = bh.ols_by("y ~ 1", data, by=np.zeros(6), absorb="g", cov=cov)
    assert_allclose(fits.resid, expected.resid)


@pytest.mark.parametrize(
    "impute_missing",
    [
        lambda x: np.where(np.isnan(x), np.nanmean(x), x),
        lambda x: np.where(np.isnan(x), np.nanmin(x), x),
        lambda x: pd.Series(x).ffill().to_numpy(),
        lambda x: pd.Series(x).interpolate().to_numpy(),
    ],
)
def test_imputation_of_rare_missing_values_is_not_elementwise(impute_missing):
    y, x = np.random.default_rng(0).normal(size=(2, 3000))
    x[[500, 1234, 2222]] = np.nan
    data = {"y": y, "x": x}
    fit = bh.ols("y ~ impute_missing(x)", data)
    with pytest.raises(bh.InputError, match="whole column"):
        fit.predict({"x": [np.nan, 0]})
    with pytest.raises(bh.InputError, match="whole column"):
        bh.ols("y ~ impute_missing(x)", pl.LazyFrame(data))
    fit = bh.ols("y ~ np.nan_to_num(x)", data)
    assert_allclose(fit.predict({"x": [np.nan]}), fit.params[0])


@each_frame_library
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("option", ["Treatment(0.2)", "0.2", "levels=[0.2, 0.1]"])
def test_narrow_float_levels_are_matched_as_they_print(make_frame, dtype, option):
    data = make_frame({"y": SMALL_Y, "dose": np.array([0.1, 0.2] * 3, dtype)})
    assert_allclose(bh.ols(f"y ~ C(dose, {option})", data).params[0], np.mean(SMALL_Y[1::2]))


def test_rank_method_errors_suggest_the_valid_syntax():
    data = {"y": SMALL_Y, "x": np.arange(6.0) ** 3}
    for term in ("pd.Series(x).rank()", "x.rank()"):
        with pytest.raises(bh.InputError, match=r"I\(.*\)\.\w+\(\)\)"):
            bh.ols(f"y ~ {term}", data)
    expected = bh.ols(SMALL_Y, np.arange(1.0, 7)).params
    assert_allclose(bh.ols("y ~ I(pd.Series(x).rank())", data).params, expected)
