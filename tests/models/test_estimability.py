"""Which coefficients are NaN in groups and windows, and which periods Fama-MacBeth averages."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
import rational_reference

ROW_COUNT = 30
# A layout is a string with one character for each row of a period: its level of the column c.
SINGLETON_LEVEL_LAYOUTS = {
    "one-row level": "b" + "acd" * 9 + "ac",
    "one-row reference level": "a" + "bcd" * 9 + "bc",
    "one-row last level": "d" + "abc" * 9 + "ab",
}
ALL_LEVELS = "abcd" * 7 + "ab"
NO_REFERENCE_LEVEL = "bcd" * 10


def make_panel(*layouts):
    """Return a panel with one period of ROW_COUNT rows for each layout."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"c": list("".join(layouts))})
    data[["x", "z", "y"]] = rng.standard_normal((len(data), 3))
    data["period"] = data.index // ROW_COUNT
    data["h"] = np.where(data.index // 3 % 2, "u", "v")
    data["level_value"] = data["c"].map({"a": 1.0, "b": 4.0, "c": 2.0, "d": 8.0})
    data["region"] = np.where(data["c"] < "c", "north", "south")
    return data


def fit_last_period(formula, data, **options):
    """Return (names, params, bse) of the last period from each batch estimator."""
    with warnings.catch_warnings(action="ignore", category=bh.AliasedWarning):
        results = [bh.ols_by(formula, data, by="period", **options)]
        if not options:
            is_last = data["period"] == data["period"].max()
            results += [
                bh.rolling(formula, data, window=ROW_COUNT),
                bh.expanding(formula, data, by="period"),
                bh.ols_many(
                    "z + " + formula.replace("z", "w"),
                    data.assign(w=data["z"], z=data["y"], y=data["y"].where(is_last)),
                ),
            ]
    return [(results[0].names, fits.params[-1], fits.bse[-1]) for fits in results]


@pytest.mark.filterwarnings("ignore::betahat.AliasedWarning")
@pytest.mark.parametrize("layout", SINGLETON_LEVEL_LAYOUTS.values(), ids=SINGLETON_LEVEL_LAYOUTS)
@pytest.mark.parametrize("first_x", [0.0, 1.5])
@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x*c",
        "y ~ (x + z)*c",
        "y ~ c + x:c",
        "y ~ 0 + c + x:c",
        "y ~ x*C(c, contr.sum)",
        "y ~ x + c*h",
        "y ~ level_value + c + x",
        "y ~ region + c + x",
    ],
)
def test_batch_fits_have_the_nans_of_ols(formula, first_x, layout):
    data = make_panel(ALL_LEVELS, layout)
    data.loc[ROW_COUNT, "x"] = first_x
    expected = bh.ols(formula, data[ROW_COUNT:])
    for _, params, bse in fit_last_period(formula, data):
        assert_allclose([params, bse], [expected.params, expected.bse], rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("layout", SINGLETON_LEVEL_LAYOUTS.values(), ids=SINGLETON_LEVEL_LAYOUTS)
def test_one_row_level_under_absorb_has_the_nans_of_ols(layout):
    data = make_panel(ALL_LEVELS, layout)
    with pytest.warns(bh.AliasedWarning):
        expected = bh.ols("y ~ x*c", data[ROW_COUNT:], absorb="h")
    ((_, params, bse),) = fit_last_period("y ~ x*c", data, absorb="h")
    assert_allclose([params, bse], [expected.params, expected.bse], rtol=1e-8)


@pytest.mark.parametrize("layout", [NO_REFERENCE_LEVEL, "b" + "cd" * 14 + "c", "c" * ROW_COUNT])
@pytest.mark.parametrize(
    ("formula", "options", "expected_names"),
    [
        ("y ~ z + x*c", {}, ["z"]),
        ("y ~ z + x*c", {"absorb": "h"}, ["z"]),
        ("y ~ z + C(c, contr.sum)", {}, ["z"]),
        ("y ~ z + x + x:c", {}, ["Intercept", "z"]),
        ("y ~ 0 + h + z + c", {}, ["z"]),
        ("y ~ z + level_value + c", {}, ["z"]),
    ],
)
def test_absent_reference_level_masks_its_contrasts(formula, options, expected_names, layout):
    for names, params, _ in fit_last_period(formula, make_panel(ALL_LEVELS, layout), **options):
        assert list(np.compress(~np.isnan(params), names)) == expected_names


def compute_period_params(rows):
    """Return the exact coefficients of the intercept, x and each level present but the first."""
    dummies = pd.get_dummies(rows["c"]).to_numpy(float)[:, 1:]
    return rational_reference.fit_ols(
        rows["y"].to_numpy(), np.column_stack([rows["x"], dummies])
    ).params


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_fama_macbeth_uses_periods_without_the_reference_level(is_shuffled):
    data = make_panel(ALL_LEVELS, NO_REFERENCE_LEVEL, ALL_LEVELS, ALL_LEVELS, NO_REFERENCE_LEVEL)
    period_params = [compute_period_params(rows) for _, rows in data.groupby("period")]
    slopes = np.array([params[1] for params in period_params])
    complete_period_params = np.array([period_params[0], *period_params[2:4]])
    data = data.sample(frac=1, random_state=0) if is_shuffled else data
    with pytest.warns(bh.AliasedWarning, match=r"2 of 5 periods.*'Intercept', 'c\[T.b\]'"):
        fit = bh.fama_macbeth("y ~ x + c", data, by="period", cov="classical")
    expected_params = complete_period_params.mean(axis=0)
    expected_bse = complete_period_params.std(axis=0, ddof=1) / 3**0.5
    expected_params[1] = slopes.mean()
    expected_bse[1] = slopes.std(ddof=1) / 5**0.5
    for actual in (fit, fit.with_cov("HC1"), pickle.loads(pickle.dumps(fit))):
        assert_allclose([actual.params, actual.bse], [expected_params, expected_bse], rtol=1e-10)
        assert (actual["x"].df, actual["Intercept"].df) == (4, 2)
        assert (actual.nperiods, actual.nobs) == (5, 150)
        assert_allclose(actual.predict({"x": [2], "c": ["a"]}), expected_params[:2] @ [1, 2])


def test_fama_macbeth_excludes_only_collinear_coefficients():
    data = make_panel(ALL_LEVELS, ALL_LEVELS, ALL_LEVELS, SINGLETON_LEVEL_LAYOUTS["one-row level"])
    with pytest.warns(bh.AliasedWarning, match="1 of 4 periods"):
        fit = bh.fama_macbeth("y ~ x*c", data, by="period")
    period_params = pd.DataFrame(fit.periods.params, columns=fit.names, copy=True)
    assert list(period_params.columns[period_params.isna().any()]) == ["x:c[T.b]"]
    period_params.loc[3, "c[T.b]"] = np.nan
    assert_allclose(fit.params, period_params.mean())


def test_fama_macbeth_omits_a_term_that_is_always_aliased():
    data = make_panel(ALL_LEVELS, NO_REFERENCE_LEVEL, ALL_LEVELS)
    with pytest.warns(bh.AliasedWarning):
        actual = bh.fama_macbeth("y ~ x + c + I(2*x)", data, by="period")
    slopes = [compute_period_params(rows)[1] for _, rows in data.groupby("period")]
    assert actual["x"].estimate == pytest.approx(np.mean(slopes), rel=1e-10)
    assert actual.aliased == ["I(2 * x)"]
