"""Dynamic multipliers and forecasts of distributed lag models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import betahat as bh


def simulate_series(rng, row_count, ar_coefficient=0.6):
    x = rng.normal(size=row_count)
    seasons = np.resize([0, 1, -1, 2], row_count)
    return {
        "x": x,
        "y": lfilter([1], [1, -ar_coefficient], 1 + 2 * x + seasons + rng.normal(size=row_count)),
    }


DATA = simulate_series(np.random.default_rng(0), 120)


def compute_delta_method_se(fit, function):
    """Return the standard error of `function(params)`, with a central-difference gradient."""
    steps = 1e-6 * np.eye(len(fit.params))
    gradient = (
        np.array([function(fit.params + step) - function(fit.params - step) for step in steps])
        / 2e-6
    )
    return np.sqrt(np.einsum("i...,ij,j...->...", gradient, fit.cov_params(), gradient))


def test_geometric_lag_multipliers_match_the_closed_form():
    fit = bh.ols("y ~ x + lag(y)", DATA)
    actual = bh.multipliers(fit, "x", 5)
    _, slope, ar_coefficient = fit.params
    assert_allclose(actual.effects, slope * ar_coefficient ** np.arange(6))
    assert_allclose(
        actual.se, compute_delta_method_se(fit, lambda p: p[1] * p[2] ** np.arange(6)), rtol=1e-7
    )
    assert actual.long_run.estimate == pytest.approx(slope / (1 - ar_coefficient))
    assert actual.long_run.se == pytest.approx(
        compute_delta_method_se(fit, lambda p: p[1] / (1 - p[2]))
    )


def test_equivalent_formulas_have_equal_multipliers():
    data = DATA | {"u": np.exp(DATA["x"]), "v": np.exp(DATA["y"])}
    expected = bh.multipliers(bh.ols("y ~ x + lag(x) + lag(y) + lag(y, 2)", data), "x", 8)
    for formula, variable in [
        ("y ~ diff(x) + lag(x, n=1) + lag(y) + lag(diff(y))", "x"),
        ("log(v) ~ log(u) + log(lag(u)) + lag(log(v)) + log(lag(v, 2))", "log(u)"),
    ]:
        actual = bh.multipliers(bh.ols(formula, data), variable, 8)
        assert_allclose([actual.effects, actual.se], [expected.effects, expected.se])
        assert actual.long_run.se == pytest.approx(expected.long_run.se)
    differenced_fit = bh.ols("diff(y) ~ x + lag(x) + lag(y) + lag(y, 2)", data)
    assert_allclose(bh.multipliers(differenced_fit, "x", 8).effects.cumsum(), expected.effects)


def test_unstable_model_has_no_long_run_multiplier():
    actual = bh.multipliers(
        bh.ols("y ~ x + lag(y)", simulate_series(np.random.default_rng(0), 60, 1.1)), "x", 3
    )
    assert actual.long_run is None
    assert "not stable" in actual.reason
    assert "not stable" in str(actual)


@pytest.mark.parametrize("formula", ["y ~ x + I(x**2)", "y ~ x*lag(y)", "y ~ x + I(lag(y)**2)"])
def test_nonlinear_dynamics_raise(formula):
    with pytest.raises(ValueError, match="lags"):
        bh.multipliers(bh.ols(formula, DATA), "x", 3)


def test_forecast_of_trend_and_season_equals_the_prediction():
    t = np.arange(1, 127)
    columns = {"t": t, "s": (t - 1) % 4}
    explicit = bh.ols("y ~ t + I(t**2) + C(s)", {"y": np.r_[DATA["y"], [np.nan] * 6]} | columns)
    expected = explicit.prediction({name: values[120:] for name, values in columns.items()})
    actual = bh.forecast(bh.ols("y ~ trend() + I(trend()**2) + season(4)", DATA), steps=6)
    assert_allclose([actual.conf_int, actual.pred_int], [expected.conf_int, expected.pred_int])


def test_forecasts_are_used_recursively_as_lags():
    fit = bh.ols("y ~ x + lag(x) + lag(y) + lag(y, 2)", DATA)
    x = np.r_[DATA["x"][-1], 1, -1, 0.5]

    def compute_path(params):
        y = list(DATA["y"][-2:])
        for t in (1, 2, 3):
            y.append(params @ [1, x[t], x[t - 1], y[-1], y[-2]])
        return np.array(y[2:])

    actual = bh.forecast(fit, {"x": x[1:]})
    first_ar, second_ar = fit.params[3:]
    assert_allclose(actual.mean, compute_path(fit.params))
    assert_allclose(actual.se_mean, compute_delta_method_se(fit, compute_path), rtol=1e-7)
    shock_variances = fit.scale * np.cumsum(np.array([1, first_ar, first_ar**2 + second_ar]) ** 2)
    assert_allclose(actual.se_obs**2, actual.se_mean**2 + shock_variances)
    with pytest.raises(ValueError, match="x is unknown 1 period"):
        bh.forecast(fit, steps=2)
    with pytest.raises(ValueError, match="forecast"):
        fit.predict({"x": [1], "y": [1]})


def test_forecast_uses_time_order_and_starts_after_the_last_fitted_row():
    data = {"y": np.r_[np.nan, DATA["y"][::-1]], "year": np.arange(2020, 1899, -1)}
    formula = "y ~ lag(y) + trend() + season(4)"
    actual = bh.forecast(bh.ols(formula, data, time="year"), steps=3)
    assert_allclose(actual.pred_int, bh.forecast(bh.ols(formula, DATA), steps=3).pred_int)


def test_forecast_intervals_have_nominal_coverage():
    rng = np.random.default_rng(1)
    is_covered = []
    for _ in range(600):
        data = simulate_series(rng, 84)
        fit = bh.ols(
            "y ~ x + lag(y) + season(4)", {name: values[:80] for name, values in data.items()}
        )
        lower, upper = bh.forecast(fit, {"x": data["x"][80:]}, alpha=0.1).pred_int.T
        is_covered.append((lower < data["y"][80:]) & (data["y"][80:] < upper))
    assert_allclose(np.mean(is_covered, axis=0), 0.9, atol=0.035)


def test_forecast_requires_consecutive_future_times():
    months = np.arange("2000-01", "2011-01", dtype="M8[M]")
    order = 2
    fit = bh.ols("y ~ x + lag(y, order)", DATA | {"t": months[:120]}, time="t")
    assert bh.multipliers(fit, "x", order).effects[1] == 0
    new = {"x": [1, 2]}
    assert_allclose(bh.forecast(fit, new | {"t": months[120:122]}).mean, bh.forecast(fit, new).mean)
    for times in (months[121:123], months[121:119:-1]):
        with pytest.raises(ValueError, match="follow"):
            bh.forecast(fit, new | {"t": times})
