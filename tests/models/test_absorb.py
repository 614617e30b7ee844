"""A fit with `absorb` equals the regression on dummies for the absorbed key."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import betahat as bh
import rational_reference
from samples import each_frame_library, make_regression_data

STATISTICS = "nobs rank df_resid df_model rss tss sigma rsquared rsquared_adj".split()


def make_grouped_data(seed, row_count=300):
    """Return columns with effects by `g`, a key `h`, missing `y` and some zero weights `w`."""
    rng = np.random.default_rng(seed)
    y, X = make_regression_data(row_count, 2, seed)
    groups = rng.geometric(0.25, row_count)
    y += np.sin(groups) * 10
    y[rng.random(row_count) < 0.1] = np.nan
    return {
        "y": y,
        "a": X[:, 0] + groups,
        "b": X[:, 1],
        "g": [f"L{level}" for level in groups],
        "h": rng.integers(0, 3, row_count),
        "w": rng.uniform(0, 2, row_count) * (rng.random(row_count) < 0.9),
    }


@each_frame_library
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("row_count", [300, 30_000])
def test_absorbed_fit_equals_the_dummy_regression(make_frame, weights, row_count):
    data = make_grouped_data(0, row_count)
    actual = bh.ols("y ~ a + C(h)*b", make_frame(data), absorb="g", weights=weights)
    expected = bh.ols("y ~ g + a + C(h)*b", make_frame(data), weights=weights)
    param_count = len(actual.names)
    assert actual.names == expected.names[-param_count:]
    assert_allclose(
        [actual.params, actual.bse],
        [expected.params[-param_count:], expected.bse[-param_count:]],
        rtol=1e-9,
    )
    for name in [*STATISTICS, "aic", "resid", "fittedvalues"]:
        assert_allclose(
            getattr(actual, name), getattr(expected, name), rtol=1e-9, atol=1e-11, err_msg=name
        )
    assert actual.fvalue == pytest.approx(expected.test(actual.names).statistic)
    effects_only = bh.ols("y ~ g", make_frame(data), weights=weights)
    assert actual.rsquared_within == pytest.approx(1 - actual.rss / effects_only.rss)
    assert bh.anova(actual)["sum_sq"][0] == pytest.approx(effects_only.ess)
    rows = np.flatnonzero(~np.isnan(actual.resid))[:20]
    new_data = make_frame({name: [values[i] for i in rows] for name, values in data.items()})
    loaded = pickle.loads(pickle.dumps(actual))
    assert_allclose(loaded.predict(new_data), expected.predict(new_data))
    assert_allclose(
        loaded.prediction(new_data, weights=2).pred_int,
        expected.prediction(new_data, weights=2).pred_int,
    )
    assert "Absorbed: g" in actual.summary()


@pytest.mark.parametrize("seed", range(10))
def test_large_effects_preserve_precision(seed):
    rng = np.random.default_rng(seed)
    y, X = make_regression_data(400, 3, seed)
    groups = rng.integers(0, 6, 400)
    X[:, 1] = X[:, 0] + 10.0 ** -(seed % 7) * X[:, 1]
    X += 10.0 ** (9 - seed % 7) * rng.normal(size=(6, 3))[groups]
    y += 1e9 * groups
    actual = bh.ols(y, X, absorb=groups)
    dummies = groups[:, None] == range(6)
    expected = rational_reference.fit_ols(y, np.c_[X, dummies], intercept=False)
    assert_allclose(actual.bse, expected.bse[:3], rtol=1e-8)
    assert (np.abs(actual.params - expected.params[:3]) < 1e-7 * actual.bse).all()


def test_absorbing_two_row_levels_equals_first_differences():
    y, X = make_regression_data(400_000, 2)
    actual = bh.ols(y, X, absorb=np.arange(len(y)) // 2)
    expected = bh.ols(y[::2] - y[1::2], X[::2] - X[1::2], intercept=False)
    assert_allclose([actual.params, actual.bse], [expected.params, expected.bse], rtol=1e-10)


@pytest.mark.parametrize("row_count", [60, 60_000])
def test_columns_collinear_with_the_effects_are_aliased(row_count):
    y, X = make_regression_data(row_count, 2)
    groups = np.arange(row_count) % 7
    start_time = 1.7e9 + 1e6 * groups + X[:, 0]
    with pytest.warns(bh.AliasedWarning):
        fit = bh.ols(
            y, np.c_[0.1 * groups, start_time, start_time + X[:, 1], X[:, 1]], absorb=groups
        )
    assert fit.aliased == ["x1", "x4"]


def test_prediction_requires_a_known_level():
    data = make_grouped_data(1)
    fit = bh.ols("y ~ a", data, absorb="g")
    with pytest.raises(ValueError, match="level 'new'"):
        fit.predict({"a": 1, "g": "new"})
    with pytest.raises(ValueError, match="absorbed key"):
        fit.predict({"a": 1})
    assert_allclose(
        fit.predict([1, 1], absorb=["L1", None]), [*fit.predict({"a": 1, "g": "L1"}), np.nan]
    )


def test_infinite_regressor_raises_with_its_row_number():
    data = make_grouped_data(1)
    for row in (0, 200):
        regressor = np.where(np.arange(300) == row, np.inf, data["a"])
        with pytest.raises(ValueError, match=f"'a' is infinite in row {row + 1}"):
            bh.ols("y ~ a", data | {"a": regressor}, absorb="g")


@pytest.mark.parametrize("weights", [None, "w"])
def test_absorbed_group_fits_equal_separate_fits(weights):
    data = make_grouped_data(2)
    fits = bh.ols_by("y ~ a + b", data, by="h", absorb="g", weights=weights)
    for key in fits.keys:
        is_in_group = data["h"] == key
        group_data = {name: np.array(values)[is_in_group] for name, values in data.items()}
        expected = bh.ols("y ~ a + b", group_data, absorb="g", weights=weights)
        for name in [*STATISTICS, "params", "bse", "pvalues", "fvalue", "rsquared_within"]:
            assert_allclose(
                getattr(fits, name)[key], getattr(expected, name), rtol=1e-9, err_msg=name
            )
        assert_allclose(fits.resid[is_in_group], expected.resid, atol=1e-11)
        assert_allclose(fits[key].bse, expected.bse)
    is_valid = ~np.isnan(fits.resid)
    assert_allclose(fits.predict(data)[is_valid], (data["y"] - fits.resid)[is_valid])


@pytest.mark.parametrize("cov_name", ["classical", "HC1", "cluster"])
@pytest.mark.parametrize("uses_formula", [False, True])
def test_pickle_size_does_not_grow_with_the_row_count(uses_formula, cov_name):
    def measure_pickle_size(row_count):
        y, X = make_regression_data(row_count, 2)
        key = np.arange(row_count) % 10
        cov = bh.Cluster(np.arange(row_count) % 7) if cov_name == "cluster" else cov_name
        options = {"absorb": key, "weights": 1 + X[:, 0] ** 2, "cov": cov}
        if uses_formula:
            fit = bh.ols("y ~ a + b", {"y": y, "a": X[:, 0], "b": X[:, 1]}, **options)
        else:
            fit = bh.ols(y, X, **options)
        assert len(fit.resid) == len(fit.fittedvalues) == row_count  # caches both arrays
        return len(pickle.dumps(fit))

    # The tolerance allows for integers that take more bytes, and for the name of another solver.
    assert measure_pickle_size(50_000) <= measure_pickle_size(500) + 100
