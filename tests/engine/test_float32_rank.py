"""Rank detection tolerates the rounding error of each float32 column, and no larger error."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
import rational_reference
from samples import each_frame_library

FIRST_ADDEND = np.array([1, 4, 2, 8, 5, 7, 3, 6], np.float32)
SECOND_ADDEND = np.array([2, 1, 5, 3, 9, 4, 8, 6], np.float32)


def fit_with_each_estimator(formula, data):
    """Yield (params, bse) for all the rows of `data` from each estimator."""
    row_count = len(data)
    data_with_key = data.assign(key=0)
    accumulator = bh.Accumulator(formula)
    for start in range(0, row_count, row_count // 4):
        accumulator.update(data[start : start + row_count // 4])
    with warnings.catch_warnings(action="ignore", category=bh.AliasedWarning):
        group_fits = bh.ols_by(formula, data_with_key, by="key")
        single_fits = [
            bh.ols(formula, data),
            bh.ols(formula, pl.from_pandas(data).lazy()),
            accumulator.fit(),
            group_fits[0],
        ]
        batches = [
            group_fits,
            bh.ols_many(formula, data),
            bh.rolling(formula, data, window=row_count),
            bh.expanding(formula, data),
        ]
    yield from ((fit.params, fit.bse) for fit in single_fits)
    yield from ((fits.params[-1], fits.bse[-1]) for fits in batches)


def make_rounded_sum(row_count, offset=0.0, dtypes=("f4", "f4", "f4")):
    """Return columns y, a, b and total = a + b. The last three are then rounded to `dtypes`."""
    rng = np.random.default_rng(0)
    a, b, y = rng.standard_normal((3, row_count))
    columns = {"a": a + offset, "b": b, "total": a + offset + b}
    return pd.DataFrame(columns).astype(dict(zip(columns, dtypes, strict=True))).assign(y=y)


@each_frame_library
def test_float32_sum_is_aliased(make_frame):
    a = FIRST_ADDEND / np.float32(7)
    b = SECOND_ADDEND / np.float32(3)
    y = np.arange(8.0) ** 2
    with pytest.warns(bh.AliasedWarning, match="'total'"):
        fit = bh.ols(y, make_frame({"a": a, "b": b, "total": a + b}))
    rational_reference.assert_accuracy_guarantee(
        fit.params[:3], fit.bse[:3], rational_reference.fit_ols(y, np.column_stack([a, b]))
    )


@pytest.mark.parametrize(("row_count", "offset"), [(12, 0), (3000, 0), (3000, 1e5)])
@pytest.mark.parametrize("dtypes", [("f4", "f4", "f4"), ("f4", "f8", "f8"), ("f8", "f8", "f4")])
@pytest.mark.parametrize("intercept", [True, False])
def test_rounded_sum_is_aliased_in_every_estimator(row_count, offset, dtypes, intercept):
    data = make_rounded_sum(row_count, offset, dtypes)
    expected = rational_reference.fit_ols(
        data["y"].to_numpy(), data[["a", "b"]], intercept=intercept
    )
    for params, bse in fit_with_each_estimator(f"y ~ {int(intercept)} + a + b + total", data):
        assert np.isnan(params[-1])
        rational_reference.assert_accuracy_guarantee(params[:-1], bse[:-1], expected)


@pytest.mark.parametrize("offset", [0, 1e5])
def test_rounded_sum_is_aliased_after_a_transform(offset):
    data = make_rounded_sum(3000, offset).assign(key=np.arange(3000) % 5, firm=np.arange(3000) % 7)
    for estimator, options in [
        (bh.prais_winsten, {}),
        (bh.ols, {"absorb": "firm"}),
        (bh.ols, {"method": "qr"}),
        (bh.ols_by, {"by": "key", "absorb": "firm"}),
        (bh.fama_macbeth, {"by": "key"}),
    ]:
        with pytest.warns(bh.AliasedWarning, match="'total'"):
            actual = estimator("y ~ a + b + total", data, **options)
        expected = estimator("y ~ a + b", data, **options)
        assert_allclose(actual.params[..., :-1], expected.params, rtol=1e-7)


@pytest.mark.parametrize("template", ["I({} / 100)", "I(-2 * {})"])
def test_rescaled_rounded_sum_is_aliased_in_every_estimator(template):
    formula = "y ~ " + " + ".join(map(template.format, ["a", "b", "total"]))
    for params, _ in fit_with_each_estimator(formula, make_rounded_sum(200, 100)):
        assert_array_equal(np.isnan(params), [False, False, False, True])


@pytest.mark.parametrize(
    "template", ["lag({})", "lag({}, 2)", "diff({})", "center({})", "scale({})"]
)
def test_rounded_sum_is_aliased_under_a_linear_function(template):
    data = make_rounded_sum(200)
    terms = [template.format(name) for name in ("a", "b", "total")]
    with pytest.warns(bh.AliasedWarning, match="total"):
        actual = bh.ols("y ~ " + " + ".join(terms), data)
    expected = bh.ols("y ~ " + " + ".join(terms[:2]), data)
    assert_allclose(actual.params[:-1], expected.params, rtol=1e-9)


def test_float64_copies_of_float32_values_use_the_float64_tolerance():
    data = make_rounded_sum(12).astype(float)
    fit = bh.ols("y ~ a + b + total", data)
    rational_reference.assert_accuracy_guarantee(
        fit.params, fit.bse, rational_reference.fit_ols(data["y"].to_numpy(), data.iloc[:, :3])
    )


@pytest.mark.parametrize("row_count", [40, 3000])
def test_independent_columns_with_large_offsets_are_kept(row_count):
    rng = np.random.default_rng(0)
    # The standard deviations are 16 ulps.
    X = ([1e6, 1.7e9, -1e-3] + rng.standard_normal((row_count, 3)) * [1, 2048, 2e-9]).astype("f4")
    data = pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=rng.standard_normal(row_count))
    expected = rational_reference.fit_ols(data["y"].to_numpy(), X)
    for params, bse in fit_with_each_estimator("y ~ a + b + c", data):
        rational_reference.assert_accuracy_guarantee(params, bse, expected)


@pytest.mark.parametrize(("column_count", "offset"), [(5, 0), (5, 1e6), (200, 1e5)])
def test_float32_fits_stay_in_double_precision(column_count, offset):
    X = np.random.default_rng(0).standard_normal((4000, column_count + 1)) + offset
    X = X.astype(np.float32)
    assert bh.ols(X[:, 0], X[:, 1:]).method == "cholesky"


@pytest.mark.parametrize("terms", ["t + I(t**2) + I(t**3)", "I(t**3) + I(t**2) + t"])
def test_powers_of_a_float32_column_are_kept(terms):
    years = np.arange(2000.0, 2020)
    data = pd.DataFrame({"t": years.astype(np.float32), "y": np.sin(years)})
    powers = years[:, None] ** ([1, 2, 3] if terms.startswith("t") else [3, 2, 1])
    for params, bse in fit_with_each_estimator(f"y ~ {terms}", data):
        rational_reference.assert_accuracy_guarantee(
            params, bse, rational_reference.fit_ols(np.sin(years), powers)
        )


@pytest.mark.parametrize("is_sorted", [True, False])
def test_absorbed_effects_of_one_group_do_not_alias_another(is_sorted):
    data = make_rounded_sum(400).assign(key=np.arange(400) // 200, firm=np.arange(400) % 4)
    data["a"] = np.where(data["key"], 1e10 + 1e9 * data["a"], data["a"]).astype(np.float32)
    data = data if is_sorted else data.sample(frac=1, random_state=0)
    fits = bh.ols_by("y ~ a", data, by="key", absorb="firm")
    assert_array_equal(fits.status, [bh.Status.OK] * 2)


def test_group_fits_predict_only_estimable_rows():
    data = make_rounded_sum(200).assign(key=np.arange(200) % 2)
    with pytest.warns(bh.AliasedWarning):
        fits = bh.ols_by("y ~ a + b + total", data, by="key")
    assert_allclose(fits.predict(data), data["y"] - fits.resid)
    assert np.isnan(fits.predict(data.assign(total=data["total"] + 1e-4))).all()


@pytest.mark.parametrize("offset", [0, 100])
def test_single_fits_predict_only_estimable_rows(offset):
    data = make_rounded_sum(200, offset)
    expected = bh.ols("y ~ a + b", data).fittedvalues
    with pytest.warns(bh.AliasedWarning):
        fits = bh.ols("y ~ a + b + total", data), bh.Accumulator("y ~ .").update(data).fit()
    for fit in fits:
        assert_allclose(fit.predict(data), expected, atol=1e-12)
        assert np.isnan(fit.predict(data.assign(total=data["total"] + 1e-2))).all()
