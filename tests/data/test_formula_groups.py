"""Transforms that depend on a whole column, within the groups of `ols_by` and `fama_macbeth`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import rankdata  # noqa: F401 (called by the formulas)

import betahat as bh
from betahat.data.formula.groups import RowGroups
from samples import each_frame_library

rng = np.random.default_rng(0)
PANEL = pd.DataFrame({"g": rng.choice(list("cab"), 90), "y": rng.normal(size=90)})
PANEL["x"] = rng.lognormal(size=90) * PANEL.g.map({"a": 1, "b": 10, "c": 100})
PANEL["z"] = rng.normal(size=90)
PANEL["incomplete"] = PANEL.x.mask(rng.random(90) < 0.1)
PANEL["t"] = np.datetime64("2021-03-11", "ns") + (100 * np.arange(90)).astype("m8[ns]")


def compute_hinge(values, knot):
    return np.maximum(values - float(knot), 0)


def split_at_median(values):
    return values > np.median(values)


def winsorize(values):
    return np.clip(values, *np.quantile(values, [0.05, 0.95]))


# Evaluated for all groups at once.
VECTORIZED_TERMS = [
    "center(incomplete)",
    "scale(incomplete)",
    "standardize(x)",
    "scale(x, center=False)",
    "scale(x, np.median(x), 2)",
    "scale(log(x), ddof=0):center(z)",
    "I((x - x.mean()) / x.std(ddof=1))",
    "I(incomplete / np.nansum(incomplete) * len(x))",
    "I(x / np.sqrt(x.var() / x.size))",
    "I((x - x.min()) / (np.max(x) - x.min()))",
    "I(incomplete > np.nanmedian(incomplete))",
    "np.clip(x, np.quantile(x, 0.1), np.percentile(x, q=90))",
    "I(t - t.min())",
]
# Evaluated in a loop over the groups, with a stored state for prediction.
LOOPED_TERMS = [
    "compute_hinge(x, x.mean())",
    "I(x - x[z > 0].mean())",
    "I(x / x[0] / x.shape[0])",
    "I(x - x[:5].mean())",
    "I(x - np.average(x, weights=z**2))",
    "I(x / (x @ x))",
    "I(x / max(x.std(), 5))",
    "C(np.digitize(x, np.quantile(x, [0.3, 0.7])))",
]
# Evaluated in a loop over the groups. They cannot be evaluated on new data.
UNREPEATABLE_TERMS = [
    "rankdata(x)",
    "scale(rankdata(x))",
    "I(x.argsort().argsort())",
    "np.cumsum(x)",
    "I(x[::-1])",
    "split_at_median(x)",
    "winsorize(x)",
    "I(pd.Series(incomplete).rank(pct=True))",
    "I(pd.Series(x).rolling(3, min_periods=1).mean())",
    "C(pd.qcut(x, 3, labels=['low', 'middle', 'high']))",
]


@each_frame_library
def test_scale_uses_the_mean_and_standard_deviation_of_each_group(make_frame):
    x = [1, 4, 2, 8, 50, 70, 30, 60]
    y = [2, 1, 5, 3, 9, 4, 8, 6]
    fits = bh.ols_by("y ~ scale(x)", make_frame({"x": x, "y": y, "g": [0] * 4 + [1] * 4}), by="g")
    assert_allclose(fits.params[0], [2.75, -0.134595], atol=5e-7)


@pytest.mark.parametrize("term", VECTORIZED_TERMS + LOOPED_TERMS + UNREPEATABLE_TERMS)
def test_each_group_equals_ols_on_its_rows(term):
    formula = f"y ~ {term}"
    data = PANEL.assign(g=PANEL.g.mask(PANEL.index % 11 == 0))
    expected = [bh.ols(formula, group_data).params for _, group_data in data.groupby("g")]
    assert_allclose(bh.ols_by(formula, data, by="g").params, expected, rtol=1e-9)
    period_data = data.assign(g=data.g.rank(method="dense")).dropna(subset="g")
    fama_macbeth_fit = bh.fama_macbeth(formula, period_data, by="g", cov="classical")
    assert_allclose(fama_macbeth_fit.params, np.mean(expected, axis=0), rtol=1e-9)


@pytest.mark.parametrize("term", VECTORIZED_TERMS)
def test_common_transforms_do_not_loop_over_groups(term, monkeypatch):
    monkeypatch.delattr(RowGroups, "row_indices")
    bh.ols_by(f"y ~ {term}", PANEL, by="g")


def test_the_response_and_absorbed_fits_are_transformed_by_group():
    data = PANEL.assign(key=np.arange(90) % 4)
    formula = "scale(y) ~ scale(x)"
    expected = [
        bh.ols(formula, group_data, absorb="key").params for _, group_data in data.groupby("g")
    ]
    assert_allclose(bh.ols_by(formula, data, by="g", absorb="key").params, expected)
    data_with_scales = data.assign(y_std=data.y.std(), x_std=data.x.std())
    expected_pooled = bh.ols("I(y / y_std) ~ I(x / x_std)", data_with_scales, absorb="key")
    assert_allclose(bh.ols(formula, data, absorb="key").params, expected_pooled.params)


@pytest.mark.parametrize("term", ["poly(z, 2)", "bs(z, knots=np.quantile(z, [0.5]), degree=1)"])
def test_a_basis_is_shared_by_all_groups(term):
    pooled = bh.ols(f"y ~ 0 + g + g:{term}", PANEL)
    assert_allclose(bh.ols_by(f"y ~ {term}", PANEL, by="g").params, pooled.params.reshape(-1, 3).T)


def test_a_constant_group_has_an_aliased_term():
    data = PANEL.assign(x=PANEL.x.mask(PANEL.g == "a", 0.1))
    data.loc[0, "g"] = "single"
    fits = bh.ols_by("y ~ scale(x)", data, by="g")
    assert list(fits.status) == [bh.Status.ALIASED, 0, 0, bh.Status.TOO_FEW_ROWS]


def test_an_aggregate_of_missing_values_raises():
    with pytest.raises(bh.InputError, match="nanmean"):
        bh.ols_by("y ~ I(incomplete - incomplete.mean())", PANEL, by="g")


@pytest.mark.parametrize(
    "term", ["scale(x)", "I(x / x.mean())", "compute_hinge(x, x.mean() / 100)"]
)
def test_the_marginal_effect_of_a_group_uses_its_state(term):
    actual = bh.marginal_effect(bh.ols_by(f"y ~ {term}", PANEL, by="g")["b"], "x")
    expected = bh.marginal_effect(bh.ols(f"y ~ {term}", PANEL[PANEL.g == "b"]), "x")
    assert_allclose([actual.estimate, actual.se], [expected.estimate, expected.se], rtol=1e-6)


def test_fama_macbeth_does_not_predict_with_the_state_of_another_period():
    fit = bh.fama_macbeth("y ~ scale(x)", PANEL.assign(g=np.arange(90) % 3), by="g")
    with pytest.raises(bh.InputError, match="within each group or period"):
        fit.predict({"x": [1.0]})


@pytest.mark.parametrize("term", UNREPEATABLE_TERMS)
def test_whole_column_functions_raise_on_new_data_and_in_windows(term):
    with pytest.raises(bh.InputError, match="whole column"):
        bh.ols(f"y ~ {term}", PANEL).predict(PANEL[::-1])
    with pytest.raises(bh.InputError, match="whole column"):
        bh.rolling(f"y ~ {term}", PANEL, window=20)


@pytest.mark.parametrize("term", VECTORIZED_TERMS + LOOPED_TERMS)
def test_new_data_use_the_fitted_aggregates(term):
    fit = bh.ols(f"y ~ {term}", PANEL)
    assert_allclose(fit.predict(PANEL[7:10]), fit.fittedvalues[7:10])


@pytest.mark.parametrize("term", VECTORIZED_TERMS + LOOPED_TERMS)
def test_new_rows_use_the_state_of_their_group(term):
    formula = f"y ~ {term}"
    fits = bh.ols_by(formula, PANEL, by="g")
    new_data = PANEL[:12].assign(g=["c", "b", None, "unknown"] * 3)
    expected = np.full(12, np.nan)
    for key in "bc":
        group_data = new_data[new_data.g == key]
        expected[group_data.index] = bh.ols(formula, PANEL[PANEL.g == key]).predict(group_data)
        fit = pickle.loads(pickle.dumps(fits[key]))
        assert_allclose(
            fit.predict(group_data.drop(columns="g")), expected[group_data.index], rtol=1e-9
        )
    assert_allclose(fits.predict(new_data), expected, rtol=1e-9)
    assert_allclose(fits.predict(new_data.assign(g="a"), by=new_data.g), expected, rtol=1e-9)


def test_effects_at_a_point_use_the_state_of_the_group():
    formula = "y ~ scale(x) + I(scale(x)**2) + center(x):center(z)"
    actual = bh.ols_by(formula, PANEL, by="g")["b"]
    expected = bh.ols(formula, PANEL[PANEL.g == "b"])
    for at in ("means", {"x": 3.0}):
        effects = [bh.marginal_effect(fit, "x", at=at).estimate for fit in (actual, expected)]
        assert_allclose(*effects, rtol=1e-9)


@pytest.mark.parametrize(
    "term",
    [
        "np.clip(x, *np.quantile(x, [0.1, 0.9]))",
        "I(x - np.mean(x.tolist()))",
        "I(x - list(x)[-1])",
    ],
)
def test_star_arguments_and_list_conversions_are_evaluated_by_group(term):
    fits = bh.ols_by(f"y ~ {term}", PANEL, by="g")
    for index, (key, group_data) in enumerate(PANEL.groupby("g")):
        expected = bh.ols(f"y ~ {term}", group_data)
        assert_allclose(np.asarray(fits.params)[index], expected.params)
        assert_allclose(fits[key].params, expected.params)
    with pytest.raises(bh.InputError, match="learns from the whole column"):
        bh.rolling(f"y ~ {term}", PANEL, window=20)


def test_star_arguments_are_retained_for_prediction():
    formula = "y ~ np.clip(x, *np.quantile(x, [0.1, 0.9]))"
    fits = bh.ols_by(formula, PANEL, by="g")
    for key, group_data in PANEL.groupby("g"):
        expected = bh.ols(formula, group_data).predict(group_data[:5])
        assert_allclose(fits.predict(group_data[:5]), expected)
        assert_allclose(fits[key].predict(group_data[:5]), expected)
