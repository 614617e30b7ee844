"""Singletons and predictions under `absorb` with a robust covariance."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
import dense_reference

pytestmark = pytest.mark.filterwarnings("ignore::betahat.IndefiniteWarning")

PANEL = {
    "g": [1, 1, 1, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 5],
    "x": [2, 5, 3, 8, 1, 4, 9, 6, 2, 7, 5, 3, 8, 4, 7, 1],
    "y": [3, 7, 4, 12, 5, 6, 14, 6, 1, 9, 8, 7, 10, 9, 11, 2],
}
SINGLETONS = {"g": [6, 7, 8], "x": [3, 6, 2], "y": [4, 9, 1]}
COVARIANCES = [
    "HC0",
    "HC1",
    "HC2",
    "HC3",
    bh.NeweyWest(),
    bh.NeweyWest(40),
    bh.Cluster("g"),
    bh.Cluster("region"),
    bh.Cluster("year"),
    bh.Cluster("pair"),
    bh.Cluster("g", "year"),
    bh.Cluster("pair", "year"),
]
each_cov = pytest.mark.parametrize("cov", COVARIANCES, ids=repr)
each_weights = pytest.mark.parametrize("weights", [None, "w"])


def make_panel(row_count=400, singleton_count=0):
    """Return a panel in random time order, with skipped periods and missing values.

    Each of the first `singleton_count` rows is the only row of its level of `g`.
    """
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 12, row_count)
    groups[:singleton_count] = 100 + np.arange(singleton_count)
    data = pd.DataFrame({"g": groups, "region": groups // 2, "year": rng.integers(0, 9, row_count)})
    data["pair"] = rng.integers(0, row_count, row_count)
    data["t"] = rng.permutation(rng.choice([1, 1, 1, 3], row_count).cumsum())
    data["a"] = rng.normal(size=row_count) + groups % 12
    data["b"] = rng.normal(size=row_count)
    data["y"] = data.a + np.sin(groups) + rng.normal(size=row_count) * (1 + groups % 3 + data.b**2)
    data["w"] = rng.uniform(10, 90, row_count)
    data.loc[singleton_count::23, "y"] = np.nan
    return data


def test_inference_with_singletons_matches_reference_values():
    data = {name: PANEL[name] + SINGLETONS[name] for name in PANEL}
    fit = bh.ols("y ~ x", data, absorb="g", cov=bh.Cluster("g"))
    assert (fit.nobs, fit.singleton_count, bh.ols("y ~ x", data).singleton_count) == (19, 3, 0)
    assert_allclose([fit.bse[0], fit.pvalues[0]], [0.156585, 0.001305], atol=5e-7)
    assert fit.with_cov("HC1").bse[0] == pytest.approx(0.141793, abs=5e-7)
    assert_allclose(fit.with_cov("HC3").bse, bh.ols("y ~ x + C(g)", PANEL, cov="HC3").bse[1])
    assert_allclose(fit.predict(SINGLETONS), SINGLETONS["y"])


@each_cov
@each_weights
def test_singletons_do_not_affect_robust_inference(cov, weights):
    data = make_panel(singleton_count=180)  # enough to change the default lag count
    data["half"] = data.index % 2
    without_singletons = data.assign(y=data.y.where(data.g < 100))
    options = {"absorb": "g", "cov": cov, "weights": weights, "time": "t"}
    actual, expected = (
        bh.ols("y ~ a + b", table, **options) for table in (data, without_singletons)
    )
    actual_fits, expected_fits = (
        bh.ols_by("y ~ a + b", table, by="half", **options) for table in (data, without_singletons)
    )
    for name in ("bse", "pvalues", "fvalue", "f_pvalue"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-9)
        assert_allclose(getattr(actual_fits, name), getattr(expected_fits, name), rtol=1e-9)
        assert_allclose(getattr(actual_fits, name)[1], getattr(actual_fits[1], name), rtol=1e-9)
    assert np.isfinite(actual.bse).all()
    assert (actual.singleton_count, actual.nobs) == (180, expected.nobs + 180)
    assert_array_equal(actual_fits.singleton_count, [90, 90])
    new_data = data[200:]
    assert_allclose(
        actual.prediction(new_data).conf_int, expected.prediction(new_data).conf_int, rtol=1e-8
    )


def test_singletons_are_counted_among_valid_rows():
    data = {name: [*values, 1, 2, 3, 4, 5, 6] for name, values in PANEL.items()}
    data["g"][16:] = [6, 6, 7, 7, 8, 8]
    data["y"][16] = np.nan
    weights = [*[0.1] * 18, 0, 0.3, 1, 1e-20]
    fit = bh.ols("y ~ x", data, absorb="g", weights=weights)
    assert fit.singleton_count == 2
    assert_allclose(bh.influence(fit).leverage[[17, 19]], 1)


@pytest.mark.filterwarnings("ignore::betahat.AliasedWarning")
@pytest.mark.parametrize("cov", ["HC3", bh.NeweyWest(), bh.Cluster("g")], ids=repr)
def test_standard_errors_are_nan_if_every_row_is_a_singleton(cov):
    options = {"absorb": np.arange(16), "cov": cov}
    assert np.isnan(bh.ols("y ~ x", PANEL, **options).bse).all()
    assert np.isnan(bh.ols_by("y ~ x", PANEL, by=np.zeros(16), **options).bse).all()


def test_one_cluster_besides_singletons_raises():
    with pytest.raises(bh.InputError, match=r"one cluster .* not singletons"):
        bh.ols("y ~ x", PANEL, absorb=[0] * 14 + [1, 2], cov=bh.Cluster([0] * 14 + [1, 2]))


def test_prediction_standard_error_matches_reference_value():
    fit = bh.ols("y ~ x", PANEL, absorb="g", cov="HC1")
    assert fit.prediction(PANEL).se_mean[0] == pytest.approx(0.480761, abs=5e-7)


@each_cov
@each_weights
@pytest.mark.parametrize("row_count", [90, 400])
def test_prediction_equals_the_dummy_regression(cov, weights, row_count):
    data = make_panel(row_count)
    options = {"cov": cov, "weights": weights, "time": "t"}
    actual = bh.ols("y ~ a + b", data, absorb="g", **options).prediction(data, weights=2)
    expected = bh.ols("y ~ a + b + C(g)", data, **options).prediction(data, weights=2)
    assert_allclose(actual.pred_int, expected.pred_int, rtol=1e-8)

    columns = np.column_stack([data.a, data.b, np.equal.outer(data.g.values, np.unique(data.g))])
    array_cov = bh.Cluster(*(data[key] for key in cov.keys)) if isinstance(cov, bh.Cluster) else cov
    row_weights = np.ones(row_count) if weights is None else data.w.values
    _, raw_cov = dense_reference.compute_covariance(
        data.y.values, columns, array_cov, weights=row_weights, periods=data.t.values
    )
    is_valid = data.y.notna().values
    clipped_cov = dense_reference.clip_eigenvalues(
        raw_cov, columns[is_valid], row_weights[is_valid]
    )
    assert_allclose(
        actual.se_mean,
        dense_reference.compute_standard_errors(columns, raw_cov, clipped_cov),
        rtol=1e-8,
    )


@each_cov
def test_prediction_is_the_same_after_with_cov_grouping_and_pickling(cov):
    data = make_panel()
    expected = bh.ols("y ~ a + b + C(g)", data, cov=cov).prediction(data).se_mean
    fit = bh.ols("y ~ a + b", data, absorb="g", cov="HC0")
    fit.prediction(data)
    fit = fit.with_cov(cov)
    loaded = pickle.loads(pickle.dumps(fit))
    if isinstance(cov, bh.Cluster) and len(cov.keys) == 2:
        with pytest.raises(bh.InputError, match="before pickling"):
            loaded.prediction(data)
        fit.prediction(data)
        loaded = pickle.loads(pickle.dumps(fit))
    group_fit = bh.ols_by("y ~ a + b", data, by=np.zeros(400), absorb="g", cov=cov)[0]
    for result in (fit, loaded, pickle.loads(pickle.dumps(loaded)), group_fit):
        assert_allclose(result.prediction(data).se_mean, expected, rtol=1e-8)


@pytest.mark.parametrize("cov", ["HC3", bh.NeweyWest(), bh.Cluster("g", "year")], ids=repr)
def test_prediction_is_invariant_to_threads_units_and_offsets(cov):
    data = make_panel(120_000)
    data.loc[5, "g"] = np.nan
    new_data = data[:50]
    expected = bh.ols("y ~ a + b + C(g)", data, cov=cov).prediction(new_data).se_mean
    formula = "I(y * 1e100) ~ I(a + 1e5) + I(b * 1e-100)"
    actual = bh.ols(formula, data, absorb="g", cov=cov).prediction(new_data).se_mean
    assert_allclose(actual / 1e100, expected, rtol=1e-8)
    with bh.threads(1):
        single_threaded = bh.ols(formula, data, absorb="g", cov=cov).prediction(new_data).se_mean
    assert_array_equal(single_threaded, actual)


def test_prediction_of_a_singleton_row_has_a_nan_standard_error():
    data = {name: PANEL[name] + SINGLETONS[name] for name in PANEL}
    actual = bh.ols("y ~ x", data, absorb="g", cov="HC0").prediction(data)
    expected = bh.ols("y ~ x + C(g)", data, cov="HC0").prediction(data)
    assert_allclose([actual.mean, actual.se_mean], [expected.mean, expected.se_mean])
    assert np.isnan(actual.se_mean[16:]).all()


@pytest.mark.parametrize("name", ["a", "year"])
def test_prediction_raises_if_the_data_changed(name):
    data = {name: column.to_numpy(copy=True) for name, column in make_panel().items()}
    fit = bh.ols("y ~ a + b", data, absorb="g", cov=bh.Cluster("year"))
    data[name][:] = data[name][::-1].copy()
    loaded = pickle.loads(pickle.dumps(fit))
    with pytest.raises(bh.InputError, match="changed in place"):
        fit.prediction(data)
    with pytest.raises(bh.InputError, match="pickled"):
        loaded.prediction(data)


def test_two_way_prediction_with_too_many_levels_raises():
    data = make_panel(12_000).assign(g=np.arange(12_000) // 2)
    fit = bh.ols("y ~ b", data, absorb="g", cov=bh.Cluster("g", "year"))
    with pytest.raises(bh.InputError, match="at most 5,000 absorbed levels"):
        fit.prediction(data[2:4])
