"""The `outputs` keyword changes which pass computes an attribute, and never its value."""

import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import betahat as bh
from betahat.engine.batch import execution

ROW_COUNT = 3000
ATTRIBUTES = [
    *("params", "nobs", "rank", "status", "df_model", "df_resid", "resid", "bse", "pvalues"),
    *("rss", "tss", "sigma", "rsquared", "rsquared_adj", "rsquared_within", "f_pvalue"),
]
FORMULA = "y ~ a + b"
ESTIMATORS = {
    "groups": partial(bh.ols_by, FORMULA, by="group"),
    "absorb": partial(bh.ols_by, FORMULA, by="group", absorb="level", weights="w"),
    "categories": partial(bh.ols_by, "y ~ a + C(level)", by="group"),
    "clusters": partial(bh.ols_by, FORMULA, by="group", cov=bh.Cluster("level")),
    "responses": partial(bh.ols_many, "z + " + FORMULA, cov="HC3"),
    "rolling": partial(bh.rolling, FORMULA, window=30, min_nobs=20),
    "no_intercept": partial(bh.rolling, "z + y ~ a + b - 1", window=400, min_nobs=20),
    "panel": partial(bh.rolling, FORMULA, window=20, min_nobs=9, by="group", at="is_selected"),
    "tied_times": partial(bh.rolling, FORMULA, window="9D", min_nobs=9, time="date"),
    "robust_windows": partial(bh.rolling, FORMULA, window=30, min_nobs=20, cov="HC1"),
    "decay": partial(bh.expanding, "y ~ a + b + rare", halflife=4),
}


def make_table():
    rng = np.random.default_rng(0)
    table = {name: rng.normal(size=ROW_COUNT) for name in ("a", "b", "y", "z")}
    table["b"][500:700] = table["a"][500:700] + 1e-7 * table["b"][500:700]  # needs double-double
    table["b"][900:1000] = 2 * table["a"][900:1000]
    table["y"][::97] = np.nan
    table["w"] = rng.uniform(0.5, 2, ROW_COUNT)
    table["rare"] = (np.arange(ROW_COUNT) % 150 == 1) * 1.0
    table["group"] = rng.integers(40, size=ROW_COUNT).astype(float)
    table["group"][:2] = 99, np.nan
    table["level"] = rng.integers(5, size=ROW_COUNT)
    table["is_selected"] = rng.random(ROW_COUNT) < 0.3
    table["date"] = (np.arange(ROW_COUNT) // 3).astype("datetime64[D]")
    return table


@pytest.fixture
def pass_modes(monkeypatch):
    """The output mode of each kernel pass."""
    modes = []
    run_batch = execution.run_batch

    def record_pass(problem, output):
        modes.append(output.mode)
        return run_batch(problem, output)

    monkeypatch.setattr(execution, "run_batch", record_pass)
    return modes


@pytest.mark.parametrize("outputs", ["params", ["resid"], ["bse", "resid"]], ids=str)
@pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
def test_values_are_bit_identical(estimator, outputs):
    table = make_table()
    expected = estimator(table)
    actual = estimator(table, outputs=outputs)
    assert repr(actual) == repr(expected)
    assert_array_equal(actual.test("a = 1").pvalue, expected.test("a = 1").pvalue)
    for name in ATTRIBUTES:
        assert_array_equal(getattr(actual, name), getattr(expected, name), name, strict=True)


@pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
def test_only_unselected_attributes_take_another_pass(estimator, pass_modes):
    fits = estimator(make_table(), outputs=["params", "resid"])
    for name in ("params", "resid", "nobs", "status", "rank"):
        getattr(fits, name)
    str(fits)
    assert len(pass_modes) == 1
    for name in ATTRIBUTES:
        getattr(fits, name)
    assert len(pass_modes) == 2


def test_narrow_records_hold_only_coefficients_and_counts():
    fits = ESTIMATORS["rolling"](make_table(), outputs=["params"])
    assert fits.params.strides == (8 * 3 + 8, 8)


def test_pickle_keeps_the_selected_outputs():
    table = make_table()
    expected = ESTIMATORS["rolling"](table)
    fits = ESTIMATORS["rolling"](table, outputs=["resid", "predicted"])
    actual = pickle.loads(pickle.dumps(fits))
    for name in ("params", "resid", "predicted"):
        assert_array_equal(getattr(actual, name), getattr(expected, name))
    with pytest.raises(bh.InputError, match="pickled"):
        actual.conf_int()


def test_later_pass_detects_modified_data():
    table = make_table()
    fits = ESTIMATORS["groups"](table, outputs=["params"])
    table["a"][50] += 1
    with pytest.raises(bh.InputError, match=r"modified|changed"):
        fits.conf_int()


def test_extreme_weights_mask_the_same_fits():
    table = make_table()
    table["w"][5] = 1e200
    fit_groups = partial(bh.ols_by, FORMULA, table, by="group", weights="w")
    with pytest.warns(RuntimeWarning, match="EXTREME_WEIGHTS"):
        expected = fit_groups()
    with pytest.warns(RuntimeWarning, match="EXTREME_WEIGHTS"):
        actual = fit_groups(outputs=["resid"])
    for name in ATTRIBUTES:
        assert_array_equal(getattr(actual, name), getattr(expected, name))
    assert_array_equal(np.isnan(actual.test("a = b").se), np.isnan(expected.rsquared))


@pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
def test_invalid_outputs_raise_before_the_data_are_read(estimator):
    with pytest.raises(bh.InputError, match=r"unknown name 'beta'.*params"):
        estimator(None, outputs=["params", "beta"])
    with pytest.raises(TypeError, match="list of attribute names"):
        estimator(None, outputs=[1])


def test_predicted_is_only_for_windows():
    with pytest.raises(bh.InputError, match="unknown name 'predicted'"):
        ESTIMATORS["groups"](make_table(), outputs=["predicted"])
