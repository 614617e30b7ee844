"""`Fits.test` and `Fits.cov_params`, against single fits and rational arithmetic."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
from rational_reference import compute_cross_products, compute_sqrt, invert_matrix

ROW_COUNT = 240
COVARIANCES = [
    *("classical", "HC0", "HC1", "HC2", "HC3"),
    *(bh.NeweyWest(3), bh.Cluster("firm"), bh.Cluster(["firm", "year"])),
]
pytestmark = pytest.mark.filterwarnings("ignore::betahat.IndefiniteWarning")


def make_table():
    rng = np.random.default_rng(0)
    table = {name: rng.normal(size=ROW_COUNT) for name in ("a", "b", "c", "y", "z")}
    table["y"] += table["a"]
    table["w"] = rng.uniform(0.5, 2, ROW_COUNT)
    table["group"] = np.arange(ROW_COUNT) // 48
    table["firm"] = rng.integers(8, size=ROW_COUNT)
    table["year"] = rng.integers(6, size=ROW_COUNT)
    table["level"] = np.arange(ROW_COUNT) % 3
    return table


def select_rows(table, rows):
    return {name: column[rows] for name, column in table.items()}


def assert_matches_single_fits(fits, fit_by_index):
    covariances = fits.cov_params()
    t_test = fits.test("a + 2 * b = 0.5")
    one_sided = fits.test("a = c", "less")
    f_test = fits.test(["a = 1", "b = c", "2 * b = 2 * c"])
    for index, fit in fit_by_index.items():
        assert_allclose(covariances[index], fit.cov_params(), rtol=1e-8, atol=1e-13)
        expected = fit.test("a + 2 * b = 0.5")
        for name in ("statistic", "pvalue", "estimate", "se", "df"):
            assert_allclose(getattr(t_test, name)[index], getattr(expected, name), rtol=1e-8)
        assert_allclose(t_test.conf_int(0.1)[index], expected.conf_int(0.1), rtol=1e-8)
        expected = fit.test("a = c", "less")
        assert_allclose(one_sided.pvalue[index], expected.pvalue, rtol=1e-8)
        assert_allclose(one_sided.critical()[index], expected.critical(), rtol=1e-8)
        expected = fit.test("a = 1, b = c")
        assert_allclose(f_test.statistic[index], expected.statistic, rtol=1e-8)
        assert_allclose(f_test.pvalue[index], expected.pvalue, rtol=1e-8)
        assert_allclose(f_test.critical()[index], expected.critical(), rtol=1e-8)


@pytest.mark.parametrize("cov", COVARIANCES, ids=str)
@pytest.mark.parametrize("formula", ["y ~ a + b + c", "y ~ a + b + c - 1"])
class TestAgainstSingleFits:
    def test_groups(self, formula, cov):
        table = make_table()
        for options in ({"weights": "w"}, {"absorb": "level"}):
            fits = bh.ols_by(formula, table, by="group", cov=cov, **options)
            groups = [select_rows(table, table["group"] == key) for key in fits.keys]
            expected = [bh.ols(formula, group, cov=cov, **options) for group in groups]
            assert_matches_single_fits(fits, dict(enumerate(expected)))

    def test_responses(self, formula, cov):
        table = make_table()
        table["z"][7] = np.nan
        fits = bh.ols_many("z + " + formula, table, cov=cov)
        assert_matches_single_fits(fits, dict(enumerate(fits[key] for key in fits.keys)))

    def test_windows(self, formula, cov):
        table = make_table()
        fits = bh.rolling(formula, table, window=50, cov=cov)
        expected = {
            row: bh.ols(formula, select_rows(table, slice(row - 49, row + 1)), cov=cov)
            for row in (49, 100, 171, 239)
        }
        assert_matches_single_fits(fits, expected)
        assert np.isnan(fits.cov_params()[:49]).all()
        assert np.isnan(fits.test("a = b").pvalue[:49]).all()

    def test_selected_windows_of_several_responses(self, formula, cov):
        table = make_table()
        at = np.arange(ROW_COUNT) % 80 == 79
        fits = bh.expanding("z + " + formula, table, at=at, cov=cov)
        assert fits.cov_params().shape == (3, 2, len(fits.names), len(fits.names))
        expected = {
            (index, 1): bh.ols(formula, select_rows(table, slice(row + 1)), cov=cov)
            for index, row in enumerate(fits.rows)
        }
        assert_matches_single_fits(fits, expected)


@pytest.mark.parametrize("cov", ["classical", "HC1", bh.NeweyWest(2)], ids=str)
@pytest.mark.parametrize("formula", ["y ~ a + b + c", "y ~ a + b + c - 1"])
def test_decay_agrees_with_the_records(formula, cov):
    fits = bh.expanding(formula, make_table(), halflife=20, cov=cov, min_nobs=20, weights="w")
    covariances = fits.cov_params()
    assert_allclose(np.diagonal(covariances, axis1=1, axis2=2), fits.bse**2, rtol=1e-9)
    assert_allclose(fits.test("a = b = c = 0").statistic, fits.fvalue, rtol=1e-9)
    assert_allclose(fits.test("c = 0").pvalue, fits.pvalues[:, -1], rtol=1e-9)
    assert_allclose(fits.test("b + c").se ** 2, covariances[:, -2:, -2:].sum((1, 2)), rtol=1e-9)


@pytest.mark.parametrize("options", [{}, {"cov": "HC0"}, {"halflife": 16}], ids=str)
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("offset", "spread"), [(1e9, 1), (1e5, 1), (0, 1e-8), (1e4, 1e-5)])
def test_combinations_match_rational_arithmetic(offset, spread, intercept, options):
    table = select_rows(make_table(), slice(40))
    table["b"] = table["a"] + spread * table["b"] + offset
    table["a"] += offset
    formula = "y ~ a + b" if intercept else "y ~ a + b - 1"
    fits = bh.expanding(formula, table, at=np.arange(40) == 39, **options)

    columns = [np.ones(40)] * intercept + [table["a"], table["b"], table["y"]]
    rows = np.array([[Fraction(value) for value in column] for column in columns]).T
    decay = 2 ** (np.arange(-39, 1) / options.get("halflife", np.inf))
    moments = compute_cross_products(columns, decay)
    inverse = invert_matrix(moments[:-1, :-1])
    params = inverse @ moments[:-1, -1]
    X = rows[:, :-1]
    residuals = rows[:, -1] - X @ params
    weights = np.array([Fraction(value) for value in decay])
    if "cov" in options:
        meat = (X.T * residuals**2) @ X
    else:
        meat = (X.T * weights**2) @ X
        meat *= (weights @ residuals**2) / (weights.sum() - (inverse @ meat).trace())
    covariance = inverse @ meat @ inverse

    multipliers = {"a + b": [0] * intercept + [1, 1]}
    if intercept:
        multipliers[f"Intercept + {offset} * (a + b)"] = [1, int(offset), int(offset)]
    for hypothesis, values in multipliers.items():
        combination = np.array(values, object)
        actual = fits.test(hypothesis)
        expected_se = compute_sqrt(combination @ covariance @ combination)
        assert_allclose(actual.se, expected_se, rtol=1e-9)
        assert_allclose(actual.estimate, float(combination @ params), atol=1e-9 * expected_se)
    expected_f = float(params @ invert_matrix(covariance) @ params) / len(params)
    assert_allclose(fits.test(list(fits.names)).statistic, expected_f, rtol=1e-8)
    assert_allclose(fits.cov_params()[0], covariance.astype(float), rtol=1e-8)


def test_robust_variance_that_cancels_is_recomputed():
    table = make_table()
    table["a"] = (table["level"] == 0) * 1.0
    table["y"] = table["z"] * np.where(table["a"], 1e-6, 1)
    table["b"] = 1 - table["a"]
    fits = bh.ols_by("y ~ b", table, by="group", cov="HC0")
    expected = bh.ols_by("y ~ a + b - 1", table, by="group", cov="HC0").bse[:, 0]
    assert_allclose(fits.cov_params()[:, 0, 0], expected**2, rtol=1e-8)
    actual = bh.ols_by("y ~ a", table, by="group", cov="HC0").test("Intercept + a")
    assert_allclose(actual.se, expected, rtol=1e-8)


@pytest.mark.parametrize("unit", [1e-150, 1e200])
def test_statistics_do_not_depend_on_units(unit):
    table = make_table()
    expected = bh.ols_by("y ~ a + b", table, by="group")
    scaled = table | {"a": table["a"] * unit, "b": table["b"] * unit}
    actual = bh.ols_by("y ~ a + b", scaled, by="group")
    for hypothesis in ("a = b", "a = b = 0"):
        assert_allclose(actual.test(hypothesis).statistic, expected.test(hypothesis).statistic)


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_aliased_terms_are_nan(cov):
    table = make_table()
    table["b"][:48] = 2 * table["a"][:48]
    fits = bh.ols_by("y ~ a + b + c", table, by="group", cov=cov)
    with pytest.warns(bh.AliasedWarning):
        expected = bh.ols("y ~ a + b + c", select_rows(table, slice(48)), cov=cov)
    assert_allclose(fits.cov_params()[0], expected.cov_params())
    assert_allclose(fits.test("a = c").se[0], expected.test("a = c").se)
    for values in (fits.test("a + b").estimate, fits.test("b, c").statistic):
        assert_array_equal(np.isnan(values), [True, False, False, False, False])


def test_term_is_nan_without_its_reference_level():
    table = make_table()
    table["level"][:48] = 1 + np.arange(48) % 2
    fits = bh.ols_by("y ~ a + C(level)", table, by="group")
    assert_array_equal(np.isnan(np.diagonal(fits.cov_params(), 0, 1, 2)), np.isnan(fits.bse))
    actual = fits.test("C(level)").statistic
    assert np.isnan(actual[0])
    assert_allclose(actual[1], fits[1].test("C(level)").statistic)


def test_too_few_clusters_give_nan():
    fits = bh.ols_by("y ~ a + b + c", make_table(), by="group", cov=bh.Cluster("level"))
    assert np.isnan(fits.test("a, b, c").statistic).all()
    assert np.isfinite(fits.test("a, b").statistic).all()


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_perfect_fit_rejects_only_false_hypotheses(cov):
    table = make_table()
    table["y"] = 1 + 2.0 * table["firm"] + 3 * table["year"]
    fits = bh.ols_by("y ~ firm + year", table, by="group", cov=cov)
    for hypothesis in ("firm + year = 5", "firm = 1", "firm = 2, year = 3", "firm = year = 2"):
        assert_array_equal(fits.test(hypothesis).statistic[0], fits[0].test(hypothesis).statistic)


def test_invalid_requests_raise(monkeypatch):
    table = make_table()
    fits = bh.rolling("y ~ a + b", table, window=30)
    with pytest.raises(bh.InputError, match="single restriction"):
        fits.test("a, b", "less")
    with pytest.raises(bh.InputError, match="contradict"):
        fits.test("a = 0, a = 1")
    with pytest.raises(AttributeError, match="only for a t test"):
        fits.test("a, b").conf_int()
    with pytest.raises(bh.InputError, match="pickled"):
        pickle.loads(pickle.dumps(fits)).cov_params()
    table["a"][100] += 1
    with pytest.raises(bh.InputError, match=r"modified|changed"):
        fits.test("a")
    monkeypatch.setattr("os.sysconf", lambda name: 64)
    with pytest.raises(bh.InputError, match="Pass at="):
        fits.cov_params()


@pytest.mark.parametrize("halflife", [None, 20])
def test_degrees_of_freedom_are_read_only(halflife):
    fits = bh.expanding("y ~ a + b", make_table(), halflife=halflife)
    for df in (fits.test("a = 0").df, fits.test("a = 0, b = 0").df[1]):
        with pytest.raises(ValueError, match="read-only"):
            df[-1] = 1
