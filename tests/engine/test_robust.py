"""Robust covariances of one fit, against R, dense formulas and exact arithmetic."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh
import dense_reference
import rational_reference
from samples import (
    SMALL_X,
    SMALL_Y,
    each_frame_library,
    load_oracle,
    make_autocorrelated_data,
    make_ill_conditioned_series,
)

ORACLE = load_oracle("inference")
HC_TYPES = ["HC0", "HC1", "HC2", "HC3"]
# The formula and the weight column for each data set in ORACLE.
ORACLE_MODELS = {
    "belts": ("drivers ~ kms + PetrolPrice + law", None),
    "savings": ("sr ~ pop15 + pop75 + ddpi", "dpi"),
}


def make_covariances(row_count, seed=0):
    """Return each robust covariance option, with random cluster keys for `row_count` rows."""
    rng = np.random.default_rng(seed)
    first_key, second_key = rng.integers(0, max(4, row_count // 8), (2, row_count))
    return [
        *HC_TYPES,
        bh.NeweyWest(),
        bh.NeweyWest(0),
        bh.NeweyWest(row_count // 3),
        bh.Cluster(first_key),
        bh.Cluster(first_key, second_key),
    ]


@pytest.mark.parametrize("name", ORACLE_MODELS)
@pytest.mark.parametrize("cov", [*HC_TYPES, "NW3"])
def test_covariance_matches_r(name, cov):
    formula, weights = ORACLE_MODELS[name]
    expected = ORACLE[name]["errors"][cov]
    fit = bh.ols(
        formula, ORACLE[name]["data"], weights=weights, cov=bh.NeweyWest(3) if cov == "NW3" else cov
    )
    assert_allclose(fit.cov_params(), expected["cov"], rtol=1e-8)
    assert fit.fvalue == pytest.approx(expected["F"], rel=1e-8)


@each_frame_library
def test_clustered_covariance_matches_r(make_frame):
    oracle = ORACLE["chicks"]
    data = make_frame(oracle["data"])
    fit = bh.ols("weight ~ Time + Diet", data, cov=bh.Cluster("Chick"))
    assert_allclose(fit.cov_params(), oracle["one_way"], rtol=1e-8)
    assert_allclose(fit.pvalues, 2 * stats.t.sf(np.abs(fit.tvalues), 49), rtol=1e-9)
    two_way_fit = fit.with_cov(bh.Cluster("Chick", "Time"))
    assert_allclose(two_way_fit.cov_params(), oracle["two_way"], rtol=1e-8)
    assert two_way_fit["Time"].df == 11
    assert "Clustered by Chick and Time (50 and 12 clusters)" in two_way_fit.summary()


@pytest.mark.parametrize(
    ("case", "key", "weights"),
    [
        ("nested", "Chick", None),
        ("nested_in_diet", "Diet", None),
        ("crossed", "Time", None),
        ("weighted", "Chick", "Diet"),
    ],
)
def test_absorbed_standard_errors_match_fixest(case, key, weights):
    oracle = ORACLE["chicks"]
    options = {"absorb": "Chick", "cov": bh.Cluster(key), "weights": weights}
    assert_allclose(
        bh.ols("weight ~ Time + I(Time**2)", oracle["data"], **options).bse, oracle[case], rtol=1e-8
    )
    group_fits = bh.ols_by(
        "weight ~ Time + I(Time**2)", oracle["data"], by=np.zeros(578), **options
    )
    assert_allclose(group_fits.bse[0], oracle[case], rtol=1e-8)


@pytest.mark.parametrize("cov", [*HC_TYPES, bh.NeweyWest(2)])
@pytest.mark.parametrize("weights", [None, "Diet"])
def test_absorbed_covariance_equals_the_dummy_regression(cov, weights):
    data = ORACLE["chicks"]["data"]
    options = {"cov": cov, "weights": weights}
    actual = bh.ols("weight ~ Time + I(Time**2)", data, absorb="Chick", **options)
    expected = bh.ols("weight ~ Time + I(Time**2) + C(Chick)", data, **options)
    assert_allclose(actual.cov_params(), expected.cov_params()[1:3, 1:3], rtol=1e-8)
    assert actual.fvalue == pytest.approx(
        expected.test("Time = 0, I(Time**2) = 0").statistic, rel=1e-8
    )


@pytest.mark.filterwarnings("ignore::betahat.IndefiniteWarning")
@pytest.mark.parametrize(("row_count", "column_count"), [(37, 1), (600, 4), (1300, 17), (900, 270)])
@pytest.mark.parametrize("intercept", [True, False])
def test_covariance_matches_dense_formulas(row_count, column_count, intercept):
    y, X = make_autocorrelated_data(row_count, column_count, seed=row_count)
    y[[0, row_count // 2, row_count // 2 + 1]] = np.nan
    weights = np.random.default_rng(1).uniform(0.5, 2, row_count) if column_count % 2 == 0 else None
    classical_fit = bh.ols(y, X, weights=weights, intercept=intercept)
    columns = dense_reference.add_constant(X, intercept)
    is_valid = ~np.isnan(y)
    for cov in make_covariances(row_count):
        params, raw_cov = dense_reference.compute_covariance(y, columns, cov, weights)
        fit = classical_fit.with_cov(cov)
        expected = dense_reference.clip_eigenvalues(
            raw_cov, columns[is_valid], None if weights is None else weights[is_valid]
        )
        nan_mask = np.where(raw_cov.diagonal() > 0, 1, np.nan)
        assert_allclose(
            fit.cov_params(),
            expected * np.outer(nan_mask, nan_mask),
            rtol=1e-8,
            atol=1e-10 * expected.max(),
        )
        slopes = slice(int(intercept), None)
        if np.linalg.cond(expected) < 1e8:
            assert fit.fvalue == pytest.approx(
                dense_reference.compute_wald_f(params[slopes], expected[slopes, slopes])
            )


@pytest.mark.parametrize("seed", range(40))
def test_robust_standard_errors_meet_the_accuracy_guarantee(seed):
    rng = np.random.default_rng(seed)
    y, X, weights, intercept = make_ill_conditioned_series(rng, 40)
    cov = make_covariances(40, seed)[seed % 8]
    cov = "HC1" if cov in ("HC2", "HC3") else cov  # an outlier has leverage 1
    if not rational_reference.fit_ols(y, X, weights, intercept=intercept).has_negligible_residuals:
        _, exact_cov = dense_reference.compute_covariance(
            y, dense_reference.add_constant(X, intercept), cov, weights=weights, rational=True
        )
        options = {"weights": weights, "intercept": intercept, "cov": cov}
        expected = [rational_reference.compute_sqrt(variance) for variance in exact_cov.diagonal()]
        assert_allclose(bh.ols(y, X, **options).bse, expected, rtol=1e-8)
        assert_allclose(bh.ols_by(y, X, by=np.zeros(40), **options).bse[0], expected, rtol=1e-8)


def test_low_variance_group_preserves_precision():
    rng = np.random.default_rng(0)
    has_high_variance = np.arange(60) % 2
    y = rng.standard_normal(60) * np.where(has_high_variance, 1, 1e-7)
    expected = np.std(y[has_high_variance == 0]) / np.sqrt(30)
    assert bh.ols(y, has_high_variance, cov="HC0").bse[0] == pytest.approx(expected, rel=1e-8)
    assert bh.rolling(y, has_high_variance, window=60, cov="HC0").bse[-1, 0] == pytest.approx(
        expected, rel=1e-8
    )


def test_parallel_reduction_equals_a_single_task():
    y, X = make_autocorrelated_data(150_000, 3)
    y[::1000] = np.nan
    keys = np.arange(150_000) % 977, np.arange(150_000) // 400
    for cov in [
        "HC3",
        bh.NeweyWest(),
        bh.NeweyWest(50_000),
        bh.Cluster(keys[0]),
        bh.Cluster(*keys),
    ]:
        fit = bh.ols(y, X, cov=cov)
        group_fits = bh.ols_by(y, X, by=np.zeros(len(y)), cov=cov)
        assert_allclose(fit.bse, group_fits.bse[0], rtol=1e-9)
        with bh.threads(1):
            assert (bh.ols(y, X, cov=cov).bse == fit.bse).all()


@pytest.mark.parametrize("cov", make_covariances(300), ids=repr)
def test_inference_is_invariant_to_offsets_and_units(cov):
    y, X = make_autocorrelated_data(300, 2)
    X = np.round(X * 1024) / 1024
    expected = bh.ols(y, X, cov=cov)
    actual = bh.ols(y, X * [2.0**-500, 1] + [0, 1.7e9], cov=cov)
    assert_allclose(actual.tvalues[1:], expected.tvalues[1:], rtol=1e-9)
    assert actual.fvalue == pytest.approx(expected.fvalue, rel=1e-9)


def test_newey_west_uses_time_order_and_gaps():
    y, X = make_autocorrelated_data(400, 2)
    rng = np.random.default_rng(0)
    periods = rng.choice([1, 1, 1, 2, 9], 400).cumsum()
    order = rng.permutation(400)
    _, expected = dense_reference.compute_covariance(
        y, dense_reference.add_constant(X), bh.NeweyWest(5), periods=periods
    )
    fit = bh.ols(y[order], X[order], time=periods[order], cov=bh.NeweyWest(5))
    assert_allclose(fit.cov_params(), expected, rtol=1e-9)


def test_derived_inference_uses_the_fit_covariance():
    oracle = ORACLE["chicks"]
    fit = bh.ols("weight ~ Time*C(Diet)", oracle["data"], cov="HC3")
    assert_allclose(bh.anova(fit, by_term=True)["F"][:3], oracle["by_term"], rtol=1e-8)
    restricted_fit = bh.ols("weight ~ I(2*Time + 1) + C(Diet)", oracle["data"])
    assert bh.compare(restricted_fit, fit).statistic == pytest.approx(
        oracle["by_term"][2], rel=1e-8
    )

    fit = bh.ols("weight ~ Time + I(Time**2)", oracle["data"], cov=bh.Cluster("Chick"))
    cov_params = fit.cov_params()
    design_row = np.array([1, 5, 25])
    gradient = np.array([0, 1, 10])
    prediction = fit.prediction({"Time": [5]})
    effect = bh.marginal_effect(fit, "Time", at={"Time": 5})
    assert prediction.se_mean[0] == pytest.approx(np.sqrt(design_row @ cov_params @ design_row))
    assert np.ptp(prediction.conf_int) == pytest.approx(
        2 * stats.t.isf(0.025, 49) * prediction.se_mean[0]
    )
    assert (effect.se, effect.df) == (pytest.approx(np.sqrt(gradient @ cov_params @ gradient)), 49)
    joint_test = fit.test("Time = 0, I(Time**2) = 0")
    assert (joint_test.statistic, joint_test.pvalue) == pytest.approx((fit.fvalue, fit.f_pvalue))
    assert joint_test.df == (2, 49)
    classical_fit = fit.with_cov("classical")
    assert_allclose(bh.partial_correlation(fit), bh.partial_correlation(classical_fit))
    assert (classical_fit.cov, fit.cov) == ("classical", "Clustered by Chick")


def test_f_is_unchanged_if_dummies_span_the_constant():
    data = ORACLE["chicks"]["data"]
    cov = bh.Cluster("Chick")
    fit = bh.ols("weight ~ Time + C(Diet)", data, cov=cov)
    assert bh.ols("weight ~ 0 + Time + C(Diet)", data, cov=cov).fvalue == pytest.approx(fit.fvalue)


def test_cluster_keys_stay_aligned_when_rows_are_dropped():
    y = np.r_[SMALL_Y, np.nan]
    x = np.r_[SMALL_X, 7]
    clusters = [0, 0, 1, 1, 2, 2, 3]
    assert bh.ols(y, x, cov=bh.Cluster(clusters)).bse[1] == pytest.approx(0.101308, abs=1e-6)
    cov_with_missing_key = bh.Cluster(["a", "a", "b", "b", "c", "c", None])
    fit = bh.ols(np.r_[SMALL_Y, 9], x, cov=cov_with_missing_key)
    assert (fit.bse[1], fit.ndropped) == (pytest.approx(0.101308, abs=1e-6), 1)
    with pytest.raises(ValueError, match="missing in row 7"):
        bh.ols(np.r_[SMALL_Y, 9], x).with_cov(cov_with_missing_key)
    with pytest.raises(ValueError, match="missing in row 7"):
        bh.ols(np.r_[SMALL_Y, 9], x, cov=cov_with_missing_key, missing="raise")


def test_indefinite_covariance_is_clipped():
    first_key, second_key = np.divmod(np.arange(36) % 9, 3)
    for seed in range(99):
        y, X = make_autocorrelated_data(36, 2, seed=seed)
        _, raw_cov = dense_reference.compute_covariance(
            y, dense_reference.add_constant(X), bh.Cluster(first_key, second_key)
        )
        if raw_cov.diagonal().min() < 0:
            break
    nan_mask = np.where(raw_cov.diagonal() > 0, 1, np.nan)
    expected = dense_reference.clip_eigenvalues(
        raw_cov, dense_reference.add_constant(X)
    ) * np.outer(nan_mask, nan_mask)
    with pytest.warns(bh.IndefiniteWarning, match="negative eigenvalues"):
        assert_allclose(
            bh.ols(y, X, cov=bh.Cluster(first_key, second_key)).cov_params(), expected, atol=1e-12
        )
    with pytest.warns(bh.IndefiniteWarning, match="In 1 fits"):
        fits = bh.ols_by(y, X, by=np.zeros(36), cov=bh.Cluster(first_key, second_key))
    assert_allclose(fits.bse[0], np.sqrt(expected.diagonal()))


def test_joint_test_requires_more_clusters_than_restrictions():
    y, X = make_autocorrelated_data(60, 3)
    fit = bh.ols(y, X, cov=bh.Cluster(np.arange(60) % 3))
    assert np.isnan(fit.fvalue)
    assert fit.test("x1 = 0, x2 = 0").df == (2, 2)
    with pytest.raises(ValueError, match="singular"):
        fit.test("x1 = 0, x2 = 0, x3 = 0")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "HC3"}, "row 6 .* leverage of 1"),
        ({"cov": bh.Cluster(np.zeros(6))}, "one cluster"),
        ({"cov": bh.Cluster([1, 2])}, "has 2 rows"),
        ({"cov": bh.Cluster("firm")}, "no table"),
        ({"cov": bh.NeweyWest(6)}, "6 lags, but the fit has only 6 rows"),
        ({"cov": bh.NeweyWest(1), "time": [1, 1, 2, 3, 4, 5]}, "repeated"),
        ({"cov": "hc1"}, "cov must be"),
        ({"cov": bh.NeweyWest}, "cov must be"),
    ],
)
def test_invalid_covariance_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        bh.ols(SMALL_Y, np.column_stack([SMALL_X, SMALL_X == 6]), **options)


def test_covariance_handles_aliased_perfect_and_saturated_fits():
    with pytest.warns(bh.AliasedWarning):
        actual = bh.ols(SMALL_Y, np.column_stack([SMALL_X, 2 * SMALL_X, SMALL_X**2]), cov="HC3")
    expected = bh.ols(SMALL_Y, np.column_stack([SMALL_X, SMALL_X**2]), cov="HC3")
    assert_allclose(actual.bse, np.insert(expected.bse, 2, np.nan))
    assert actual.fvalue == pytest.approx(expected.fvalue)
    assert (bh.ols(2 * SMALL_X, SMALL_X, cov="HC1").bse == 0).all()
    assert np.isnan(bh.ols(SMALL_Y[:2], SMALL_X[:2], cov="HC3").bse).all()


def test_with_cov_raises_after_pickling_or_data_modification():
    data = pd.DataFrame({"y": SMALL_Y, "x": SMALL_X, "g": [0, 0, 1, 1, 2, 2]})
    fit = bh.ols("y ~ x", data, cov=bh.Cluster("g"))
    loaded = pickle.loads(pickle.dumps(fit))
    assert loaded.test("x = 1") == fit.test("x = 1")
    with pytest.raises(ValueError, match="pickled"):
        loaded.with_cov("HC1")
    x = SMALL_X.copy()
    fit = bh.ols(SMALL_Y, x)
    x[0] = 0
    with pytest.raises(ValueError, match="changed in place"):
        fit.with_cov("HC1")


def test_panel_data_and_times_without_adjacent_periods_raise():
    y, X = make_autocorrelated_data(240, 1)
    with pytest.raises(ValueError, match="freq=86400"):
        bh.ols(y, time=1_700_000_000 + 86400 * np.arange(240), cov=bh.NeweyWest())
    panel = {"y": y, "x": X[:, 0], "id": np.arange(240) % 10}
    with pytest.raises(ValueError, match="is a panel"):
        bh.ols("y ~ lag(x, by=id)", panel, cov=bh.NeweyWest())
    with pytest.raises(ValueError, match="is a panel"):
        bh.prais_winsten("y ~ lag(x, by=id)", panel)


def test_with_cov_keys_must_align_with_the_fitted_rows():
    y, X = make_autocorrelated_data(90, 1)
    data = pd.DataFrame({"y": y, "x": X[:, 0], "half": np.arange(90) % 2, "g": np.arange(90) // 9})
    group_fit = bh.ols_by("y ~ x", data, by="half")[1]
    expected = bh.ols("y ~ x", data[1::2], cov=bh.Cluster("g"))
    for key in ("g", data["g"], data["g"][1::2]):
        assert_allclose(group_fit.with_cov(bh.Cluster(key)).bse, expected.bse)
    with pytest.raises(ValueError, match="indexes"):
        group_fit.with_cov(bh.Cluster(data["g"][::-1]))
    columns = {name: data[name].to_numpy() for name in data}
    fit = bh.ols("y ~ x", columns)
    columns.update({name: values[::-1] for name, values in columns.items()})
    with pytest.raises(ValueError, match="changed in place"):
        fit.with_cov(bh.Cluster("g"))


def test_cluster_dummies_have_nan_clustered_standard_errors():
    data = {"y": make_autocorrelated_data(60, 1)[0], "g": np.arange(60) % 4}
    fit = bh.ols("y ~ C(g)", data, cov=bh.Cluster("g"))
    fits = bh.ols_by("y ~ C(g)", data, by=np.zeros(60), cov=bh.Cluster("g"))
    assert np.isnan([*fit.bse, fit.fvalue, *fits.bse[0], *fits.fvalue]).all()
    with pytest.raises(ValueError, match="singular"):
        fit.test("C(g) = 0")


def test_contrasts_whose_scores_cancel_have_nan_standard_errors():
    y, X = make_autocorrelated_data(60, 1)
    data = {"y": y, "x": X[:, 0], "g": np.arange(60) % 4}
    fit = bh.ols("y ~ x + C(g)", data, cov=bh.Cluster("g"))
    mean = float(X[::4, 0].mean())
    se = fit.prediction({"x": [mean, mean + 1], "g": [0, 0]}).se_mean
    assert_allclose(se, [np.nan, fit["x"].se])
    assert np.isnan(fit.test(f"Intercept + {mean!r}*x = 0").pvalue)


@pytest.mark.parametrize("cov", ["HC0", "HC1", bh.NeweyWest(2)], ids=repr)
def test_mean_of_a_single_row_has_a_nan_standard_error(cov):
    y, _ = make_autocorrelated_data(60, 1)
    data = {"y": y, "g": np.minimum(np.arange(60), 1)}
    fit = bh.ols("y ~ C(g)", data, cov=cov)
    fits = bh.ols_by("y ~ C(g)", data, by=np.zeros(60), cov=cov)
    for actual in (fit.bse, fits.bse[0], fit.prediction({"g": [0, 1]}).se_mean):
        assert np.isnan(actual).tolist() == [True, False]
    assert np.isnan(fit.test("Intercept = 0").se)
    assert "as with a dummy for a single row" in fit.summary()
