"""With weights of any range, a fit meets the accuracy guarantee or raises InputError."""

import numpy as np
import pytest

import betahat as bh
import rational_reference
from samples import make_regression_data


def fit_accumulator(y, X, weights, intercept):
    accumulator = bh.Accumulator(intercept=intercept)
    for rows in np.array_split(np.arange(len(y)), 2):
        accumulator.update(y[rows], X[rows], weights=weights[rows])
    return accumulator.fit()


ESTIMATORS = {
    "ols": bh.ols,
    "Accumulator": fit_accumulator,
    "ols_by": lambda y, X, **options: bh.ols_by(y, X, by=np.zeros(len(y)), **options),
    "ols_many": lambda y, X, **options: bh.ols_many(y[:, None], X, **options),
    "rolling": lambda y, X, **options: bh.rolling(y, X, window=len(y), **options),
}
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)


def assert_accurate(estimator, y, X, weights, intercept):
    """Assert the accuracy guarantee for the estimator's last fit.

    Standard errors are checked even if one large weight makes the residuals relatively negligible.
    """
    fit = estimator(y, X, weights=weights, intercept=intercept)
    expected = rational_reference.fit_ols(y, X, weights, intercept=intercept)
    expected.has_negligible_residuals = False
    rational_reference.assert_accuracy_guarantee(
        np.atleast_2d(fit.params)[-1], np.atleast_2d(fit.bse)[-1], expected
    )
    assert np.ravel(fit.nobs)[-1] == len(y)
    if isinstance(fit, bh.Fit):
        log_variance = 2 * np.log(expected.sigma) + np.log(fit.df_resid / len(y))
        expected_llf = (np.log(weights).sum() - len(y) * (np.log(2 * np.pi) + log_variance + 1)) / 2
        assert fit.llf == pytest.approx(expected_llf, rel=1e-9)


@each_estimator
@pytest.mark.parametrize("row_count", [8, 5000])
@pytest.mark.parametrize(("min_weight", "other_weight"), [(1e-310, 1), (5e-324, 1), (5e-324, 1e6)])
def test_subnormal_weight_is_accurate(estimator, row_count, min_weight, other_weight):
    y, X = make_regression_data(row_count, 2)
    weights = np.full(row_count, float(other_weight))
    weights[3] = min_weight
    assert_accurate(estimator, y, X, weights, intercept=True)


@each_estimator
@pytest.mark.parametrize("row_count", [8, 5000])
@pytest.mark.parametrize("intercept", [True, False])
def test_one_weight_of_1e30_is_accurate(estimator, row_count, intercept):
    y, X = make_regression_data(row_count, 1)
    weights = np.ones(row_count)
    weights[3] = 1e30
    assert_accurate(estimator, y, X, weights, intercept)


def test_dominant_weight_does_not_make_a_column_an_implicit_constant():
    y, X = make_regression_data(40, 1)
    weights = np.ones(40)
    weights[3] = 1e39
    assert_accurate(bh.ols, y, X, weights, intercept=False)
    assert bh.ols(y, X, weights=weights, intercept=False).df_model == 1


@each_estimator
@pytest.mark.parametrize("dominant_row_count", [1, 2])
def test_weights_that_cause_numerical_rank_deficiency_raise(estimator, dominant_row_count):
    y, X = make_regression_data(20, 2)
    weights = np.ones(20)
    weights[:dominant_row_count] = 1e60
    with pytest.raises(bh.InputError, match=r"weights range from 1 to 1e\+60.*Cap the largest"):
        estimator(y, X, weights=weights, intercept=True)


def test_weight_that_scaling_would_underflow_raises():
    y, X = make_regression_data(20, 2)
    with pytest.raises(bh.InputError, match="weights range from 1e-300"):
        bh.ols(y, X, weights=[1e-300] + [1e300] * 19)


def test_aliased_column_under_decaying_weights_is_not_an_error():
    y, X = make_regression_data(1000, 2)
    X[:, 1] = 2 * X[:, 0]
    weights = 0.5 ** np.arange(1000)
    expected = rational_reference.fit_ols(y, X[:, :1], weights)
    for name in ("ols", "ols_by", "ols_many", "rolling"):
        with pytest.warns(bh.AliasedWarning, match="'x2'"):
            fit = ESTIMATORS[name](y, X, weights=weights)
        params = np.atleast_2d(fit.params)[-1]
        bse = np.atleast_2d(fit.bse)[-1]
        rational_reference.assert_accuracy_guarantee(params[:2], bse[:2], expected)


def make_weighted_problem(rng):
    """Return (y, X, weights, intercept) with few rows, large offsets and extreme weights."""
    column_count = int(rng.integers(1, 4))
    intercept = bool(rng.integers(2))
    row_count = int(rng.choice([column_count + intercept + 1, 8, 40]))
    X = rng.standard_normal((row_count, column_count)) + rng.choice([0, 0, 1e3, 1e10], column_count)
    y = rng.standard_normal(row_count) * rng.choice([1, 1e-5]) + rng.integers(2)
    rows = rng.choice(row_count, min(rng.integers(1, 4), row_count - 1), replace=False)
    weights = np.ones(row_count)
    match rng.integers(4):
        case 0:
            weights[rows] = 10 ** rng.uniform(8, 40)
        case 1:
            weights[rows] = 10 ** rng.uniform(-323, 300)
        case 2:
            weights = 10 ** rng.uniform(-8, 8, row_count)
        case _:  # a dummy that is nonzero only in the rows with tiny weights
            weights[rows] = 10 ** rng.uniform(-323, -20)
            X[:, 0] = np.isin(np.arange(row_count), rows)
    return y, X, weights, intercept


@each_estimator
def test_random_extreme_weights_are_accurate_or_raise(estimator):
    messages = []
    for seed in range(150):
        try:
            assert_accurate(estimator, *make_weighted_problem(np.random.default_rng(seed)))
        except bh.InputError as error:
            messages.append(str(error))
    assert all("weights range" in message for message in messages)
    assert len(messages) < 60


@pytest.mark.parametrize("weight", [1e-310, 1e308])
def test_absorbed_level_with_weights_out_of_range_raises(weight):
    y, X = make_regression_data(24, 1)
    levels = np.arange(24) // 6
    options = {"absorb": levels, "weights": np.where(levels, 1, weight)}
    for name in ("ols", "ols_by"):
        with pytest.raises(bh.InputError, match="weights of each level"):
            ESTIMATORS[name](y, X, **options)


def make_dominant_row_problem():
    """Return (y, X, weights, equal_weights) for 60 rows. `weights` is 1e60 in row 25, else 1."""
    y, X = make_regression_data(60, 2)
    weights = np.ones(60)
    weights[25] = 1e60
    return y, X, weights, np.ones(60)


@pytest.mark.parametrize("cov", ["classical", "HC1"])
@pytest.mark.parametrize("groups", [np.arange(60) // 20, np.arange(60) % 3])
def test_extreme_weights_affect_only_their_group(groups, cov):
    y, X, weights, equal_weights = make_dominant_row_problem()
    with pytest.warns(RuntimeWarning, match="1 of 3 fits are NaN"):
        actual = bh.ols_by(y, X, by=groups, weights=weights, cov=cov)
    expected = bh.ols_by(y, X, by=groups, weights=equal_weights, cov=cov)
    assert actual.status.tolist() == [bh.Status.OK, bh.Status.EXTREME_WEIGHTS, bh.Status.OK]
    assert actual.nobs.tolist() == [20, 20, 20]
    for name in ("params", "bse", "rsquared", "fvalue", "df_resid"):
        np.testing.assert_allclose(getattr(actual, name)[::2], getattr(expected, name)[::2])
        assert np.isnan(getattr(actual, name)[1]).all()
    np.testing.assert_allclose(actual.resid, np.where(groups == 1, np.nan, expected.resid))
    np.testing.assert_allclose(
        actual.predict(X[::-1], by=groups[::-1])[::-1],
        np.where(groups == 1, np.nan, y - expected.resid),
    )
    with pytest.raises(bh.InputError, match="too wide a range"):
        actual[1]


def test_extreme_weights_affect_only_their_response():
    y, X, weights, _ = make_dominant_row_problem()
    responses = np.column_stack([y, np.where(weights > 1, np.nan, y)])
    with pytest.warns(RuntimeWarning, match="1 of 2 fits are NaN"):
        actual = bh.ols_many(responses, X, weights=weights)
    np.testing.assert_allclose(actual.params[1], bh.ols(responses[:, 1], X).params)
    assert np.isnan(actual.predict(X)).all(axis=0).tolist() == [True, False]


@pytest.mark.filterwarnings("ignore:.*EXTREME_WEIGHTS:RuntimeWarning")
@pytest.mark.parametrize("at", [None, np.arange(60) % 5 == 0, np.isin(np.arange(60), [35, 50])])
@pytest.mark.parametrize(
    "options",
    [{}, {"time": np.arange(60) // 2}, {"time": np.arange(60)[::-1]}, {"by": np.arange(60) % 2}],
)
def test_extreme_weights_affect_only_their_windows(options, at):
    y, X, weights, equal_weights = make_dominant_row_problem()
    actual = bh.rolling(y, X, window=10, weights=weights, at=at, **options)
    expected = bh.rolling(y, X, window=10, weights=equal_weights, at=at, **options)
    # A window contains row 25 if changing that row's response changes the window's result.
    perturbed = bh.rolling(y + (weights > 1), X, window=10, at=at, **options)
    is_affected = np.abs(perturbed.sigma - expected.sigma) > 1e-9
    np.testing.assert_array_equal(actual.status == bh.Status.EXTREME_WEIGHTS, is_affected)
    np.testing.assert_allclose(actual.resid, np.where(is_affected, np.nan, expected.resid))
    is_affected = np.abs(perturbed.predicted - expected.predicted) > 1e-9
    np.testing.assert_allclose(actual.predicted, np.where(is_affected, np.nan, expected.predicted))


@pytest.mark.parametrize("chunk_count", [1, 2, 100])
@pytest.mark.parametrize("formula", ["y ~ a + b", "y ~ a + b + group"])
def test_accumulator_accepts_aliased_column_under_decaying_weights(formula, chunk_count):
    y, X = make_regression_data(1000, 1)
    table = {"y": y, "a": X[:, 0], "b": 2 * X[:, 0], "w": 0.5 ** np.arange(1000)}
    table["group"] = np.array(["p", "q", "r"])[np.arange(1000) % 3]
    accumulator = bh.Accumulator(formula, weights="w")
    for rows in np.array_split(np.arange(1000), chunk_count):
        accumulator.update({name: column[rows] for name, column in table.items()})
    with pytest.warns(bh.AliasedWarning, match="'b'"):
        actual = accumulator.fit()
    with pytest.warns(bh.AliasedWarning, match="'b'"):
        expected = bh.ols(formula, table, weights="w")
    np.testing.assert_allclose(actual.params, expected.params, rtol=1e-9)
    np.testing.assert_allclose(actual.bse, expected.bse, rtol=1e-9)


def test_accumulator_detects_extreme_weights_across_chunks():
    y, X = make_regression_data(20, 2)
    accumulator = bh.Accumulator().update(y[:1], X[:1], weights=[1e60])
    accumulator.update(y[1:], X[1:], weights=np.ones(19))
    with pytest.raises(bh.InputError, match=r"weights range from 1 to 1e\+60"):
        accumulator.fit()
