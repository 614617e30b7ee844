"""Derivatives of formula terms, compared with analytic derivatives."""

import pickle
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special  # noqa: F401 (used in a formula)

import betahat as bh

SMALL_RESPONSE = [2, 1, 5, 3, 9, 4, 8, 6]
rng = np.random.default_rng(0)
X = rng.uniform(1, 9, 80)
Z = rng.uniform(1, 2, 80)
DATA = {"x": X, "z": Z, "y": np.sin(X) + Z + rng.normal(size=80), "g": list("ab") * 40}


def compute_hinge(x, knot):
    return np.maximum(x - knot, 0)


def compute_step(x):
    return np.array([float(value >= 65) for value in x])


def square_entry(columns):
    return np.asarray(columns["x"]) ** 2


def add_large_offset(x):
    return np.asarray(x) + 1e13


def add_float32_offset(x):
    return np.asarray(x, np.float32) + 1e4


def compute_float32_step(x):
    return (np.asarray(x) >= 65).astype(np.float32)


def compute_powers(x):
    return np.array([[value**2, value**3] for value in x])


@pytest.mark.parametrize(
    "step",
    [
        "np.digitize(x, [65])",
        "C(np.digitize(x, [65]))",
        "I(x >= 65)",
        "np.floor(x / 65)",
        "I(x // 65)",
        "np.heaviside(x - 65, 1)",
        "np.where(x < 65, 0, 1)",
        "I((x / 65).astype(int))",
        "compute_step(x)",
        "compute_float32_step(x)",
        "I(np.floor(np.asarray(x / 65)) / 3)",
    ],
)
def test_step_functions_have_no_slope(step):
    fit = bh.ols(f"y ~ x + {step}", {"x": [60, 61, 62, 64, 65, 66, 68, 70], "y": SMALL_RESPONSE})
    assert bh.marginal_effect(fit, "x").estimate == pytest.approx(2 / 47, rel=1e-12)


@pytest.mark.parametrize(
    ("term", "at", "derivative"),
    [
        ("np.sin(2*np.pi*x/24)", 12000, lambda x: 2 * np.pi / 24),
        ("np.maximum(x - 5000, 0)", 5001, lambda x: 1),
        ("np.maximum(x - 5000, 0)", 4999.999, lambda x: 0),
        ("np.maximum(x - 5000, 0)", 5000, lambda x: 0.5),
        ("np.interp(x, [0, 5000, 30000], [0, 0, 25000])", 5001, lambda x: 1),
        ("log(x + 0.0001)", None, lambda x: 1 / (x + 0.0001)),
        ("sqrt(np.maximum(x - 5.5, 0))", None, lambda x: (x > 5) * 0.5 / abs(x - 5.5) ** 0.5),
    ],
)
def test_slope_is_accurate_at_short_periods_kinks_and_domain_boundaries(term, at, derivative):
    x = np.arange(0.0, 24000, 7)
    fit = bh.ols(f"y ~ {term}", {"x": x, "y": np.sqrt(x)})
    actual = bh.marginal_effect(fit, "x", at=None if at is None else {"x": at}).estimate
    assert actual == pytest.approx(fit.params[1] * np.mean(derivative(x)), rel=1e-9)


@pytest.mark.parametrize(
    ("term", "derivatives"),
    [
        ("I(x - x.mean())", [1]),
        ("I((x - np.median(x))**2 / x.std())", [2 * (X - np.median(X)) / X.std()]),
        ("scale(log(x))", [1 / X / np.log(X).std(ddof=1)]),
        ("I(center(x)**3)", [3 * (X - X.mean()) ** 2]),
        ("poly(x, 2, raw=True)", [1, 2 * X]),
        ("x:log(x):z", [Z * (np.log(X) + 1)]),
        ("g:I(x**z)", [Z * X ** (Z - 1) * (np.arange(80) % 2 == level) for level in (0, 1)]),
        ("log(x, base=z)", [1 / X / np.log(Z)]),
        ("exp10(x / 9)", [10 ** (X / 9) * np.log(10) / 9]),
        ("np.select([x < 3, x < 6], [x, x**2], 0)", [(X < 3) + 2 * X * (X >= 3) * (X < 6)]),
        ("x.clip(2, 7)", [(X > 2) * (X < 7)]),
        ("compute_hinge(x, knot=4)", [X > 4]),
        ("compute_powers(x)", [2 * X, 3 * X**2]),
        ("np.column_stack([x, z*x])", [1, Z]),
        ("special.xlogy(x, x*z)", [np.log(X * Z) + 1]),
        ("I(diff(x)**2)", [2 * np.diff(X)]),
        ("I(x * lag(x))", [X[:-1]]),
        ("lag(x, 0) + lag(x, 1)", [1, 0]),
        ("diff(n=2, values=x)", [1]),
        ("square_entry({'x': x})", [2 * X]),
        ("np.float64(x)", [1]),
        ("I(np.column_stack([x, z*x]) @ np.array([1, 2]))", [1 + 2 * Z]),
        ("np.vander(x, 3)[:, 0]", [2 * X]),
    ],
)
def test_term_derivatives_match_analytic_derivatives(term, derivatives):
    fit = bh.ols(f"y ~ {term}", DATA)
    expected = fit.params[1:] @ [np.mean(derivative) for derivative in derivatives]
    assert bh.marginal_effect(fit, "x").estimate == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e12])
@pytest.mark.parametrize(
    "term",
    [
        "poly(x, 4)",
        "bs(x, df=6, extrapolation='extend')",
        "bs(x, df=4, degree=1, extrapolation='clip')",
        "bs(x, 5, None, 2, extrapolation='extend')",
        "cr(x, df=4, constraints='center')",
        "cc(x, df=4, constraints='center')",
    ],
)
def test_basis_derivatives_match_differences_of_predictions(term, unit):
    fit = bh.ols(f"y ~ {term}", DATA | {"x": X * unit})
    points = np.array([0.5, 1.7, 4.2, 8.1, 9.5]) * unit
    step = 1e-5 * unit
    expected = (fit.predict({"x": points + step}) - fit.predict({"x": points - step})) / (2 * step)
    assert_allclose(bh.marginal_effect(fit, "x", at={"x": points}).estimate, expected, rtol=1e-7)


def test_linear_spline_agrees_with_a_hinge_at_its_knot_and_bounds():
    data = DATA | {"x": np.round(X)}
    spline = bh.ols("y ~ bs(x, knots=[5], degree=1)", data)
    hinge = bh.ols("y ~ x + compute_hinge(x, 5)", data)
    actual, expected = (bh.marginal_effect(fit, "x") for fit in (spline, hinge))
    assert_allclose([actual.estimate, actual.se], [expected.estimate, expected.se], rtol=1e-10)


def test_infinite_derivative_raises_only_on_rows_that_are_used():
    data = DATA | {"x": np.append(0, X[1:])}
    with pytest.raises(bh.InputError, match=r"sqrt\(x\) has no finite derivative.*x = 0 in row 1"):
        bh.marginal_effect(bh.ols("y ~ sqrt(x)", data), "x")
    fit = bh.ols("y ~ sqrt(x)", data, weights=np.arange(80) > 0)
    expected = fit.params[1] * np.mean(0.5 / np.sqrt(X[1:]))
    assert bh.marginal_effect(fit, "x").estimate == pytest.approx(expected)


def test_slope_in_a_date_is_per_day():
    dates = pd.date_range("2021-03-11", periods=80)
    fit = bh.ols("y ~ t + I(t >= '2021-04-15'):t", DATA | {"t": dates.to_numpy()})
    effects = bh.marginal_effect(fit, "t", at={"t": [dates[3], dates[70]]})
    assert_allclose(effects.estimate, np.cumsum(fit.params[1:]))
    assert effects[dates[3]].estimate == effects.estimate[0]


@pytest.mark.parametrize("unit", [1e-12, 1e-3, 1, 1e7, 1e8, 1e15])
@pytest.mark.parametrize("terms", ["poly(x, 2)", "x + I(x**2)", "scale(x) + I(scale(x)**2)"])
def test_turning_point_does_not_depend_on_units(terms, unit):
    expected = bh.turning_point(
        bh.ols("y ~ x + I(x**2)", {"x": range(1, 9), "y": SMALL_RESPONSE}), "x"
    )
    data = {"x": np.arange(1, 9) * unit, "y": SMALL_RESPONSE}
    fit = pickle.loads(pickle.dumps(bh.ols(f"y ~ {terms}", data)))
    actual = bh.turning_point(fit, "x")
    assert_allclose([actual.estimate, actual.se], [7.5 * unit, expected.se * unit], rtol=1e-10)
    with pytest.raises(bh.InputError, match="not a quadratic"):
        bh.turning_point(bh.ols("y ~ poly(x, 3)", data), "x")


@pytest.mark.parametrize(
    "terms", ["poly(x, 2)", "x + np.square(x - x.mean())", "x + center(x):I(x - 1e9)"]
)
def test_turning_point_is_accurate_with_a_large_offset(terms):
    fit = bh.ols(f"y ~ {terms}", {"x": np.arange(1, 9) + 1e9, "y": SMALL_RESPONSE})
    assert bh.turning_point(fit, "x").estimate - 1e9 == pytest.approx(7.5, abs=1e-5)


@pytest.mark.parametrize("term", ["I(x % 5)", "I(x**2.5)", "I(1/x)", "lag(x)", "I(x > 3)"])
def test_turning_point_rejects_other_terms(term):
    with pytest.raises(bh.InputError, match="not a quadratic"):
        bh.turning_point(bh.ols(f"y ~ x + I(x**2) + {term}", DATA), "x")


@pytest.mark.parametrize("term", ["scale(t)", "poly(t, 2)", "bs(t, df=4)", "cr(t, df=3) - 1"])
def test_transforms_of_dates_have_the_slopes_of_day_counts(term):
    days = np.arange(80)
    actual, expected = (
        bh.marginal_effect(bh.ols(f"y ~ {term}", DATA | {"t": t}), "t").estimate
        for t in (np.datetime64("2021-03-11") + days.astype("m8[D]"), days)
    )
    assert actual == pytest.approx(expected, rel=1e-7)


def test_date_arithmetic_has_a_slope_but_duration_fields_raise():
    data = pd.DataFrame(DATA | {"t": pd.date_range("2021-03-11", periods=80)})
    fit = bh.ols("y ~ I((t - t.min()) / np.timedelta64(7, 'D')) + C(t.dt.month)", data)
    assert bh.marginal_effect(fit, "t").estimate == pytest.approx(fit.params[1] / 7)
    with pytest.raises(bh.InputError, match="duration has no derivative"):
        bh.marginal_effect(bh.ols("y ~ I((t - t.min()).dt.total_seconds())", data), "t")


@pytest.mark.parametrize("at", [None, "means", {"x": 3}])
@pytest.mark.parametrize("terms", ["scale(x)*z", "I((x + x.mean())**3 / x.std())"])
def test_group_fit_has_the_derivatives_of_a_separate_fit(terms, at):
    data = pd.DataFrame(DATA)
    fits = bh.ols_by(f"y ~ {terms}", data, by="g")["b"], bh.ols(f"y ~ {terms}", data[1::2])
    actual, expected = (bh.marginal_effect(fit, "x", at) for fit in fits)
    assert_allclose([actual.estimate, actual.se], [expected.estimate, expected.se], rtol=1e-9)


@pytest.mark.parametrize("term", ["add_large_offset(x)", "add_float32_offset(x)"])
def test_slope_that_is_lost_to_rounding_is_not_reported_as_zero(term):
    fit = bh.ols(f"y ~ {term}", DATA)
    for at in [None, *({"x": value} for value in X[:8])]:
        with suppress(bh.InputError):
            assert bh.marginal_effect(fit, "x", at).estimate == pytest.approx(fit.params[1])


def test_variable_in_the_parameter_of_a_transform_raises():
    with pytest.raises(bh.InputError, match="only in its first argument"):
        bh.marginal_effect(bh.ols("y ~ scale(z, center=x)", DATA), "x")


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_turning_point_error_does_not_underflow_or_overflow(unit):
    actual, expected = (
        bh.turning_point(bh.ols("y ~ x + I(x**2)", DATA | {"x": x}), "x") for x in (X * unit, X)
    )
    assert actual.se / unit == pytest.approx(expected.se, rel=1e-9)


def test_difference_of_dates_has_a_slope_per_day():
    dates = np.datetime64("2021-03-11") + np.cumsum(X.astype(int)).astype("m8[D]")
    fit = bh.ols("y ~ diff(t)", DATA | {"t": dates})
    assert bh.marginal_effect(fit, "t").estimate == pytest.approx(fit.params[1])


def test_date_objects_are_evaluation_points():
    dates = list(pd.date_range("2021-03-11", periods=80).date)
    fit = bh.ols("y ~ x*I(t >= '2021-04-15')", DATA | {"t": dates})
    effects = bh.marginal_effect(fit, "x", at={"t": [dates[3], dates[70]]})
    assert_allclose(effects.estimate, np.cumsum(fit.params[[1, 3]]))
