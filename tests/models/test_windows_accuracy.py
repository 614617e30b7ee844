"""Each window matches the exact fit to its rows, and does not depend on later rows."""

import datetime
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
import rational_reference
from samples import make_ill_conditioned_series, make_regression_data

RESULT_ATTRIBUTES = "params bse sigma rsquared fvalue nobs status resid predicted".split()


class WindowScenario:
    """A random ill-conditioned panel, with random options for `rolling` or `expanding`.

    The arrays are sorted by series and then by day. The estimator receives the rows in
    `input_order`, so its result at index i belongs to row input_order[i].
    """

    def __init__(self, seed):
        rng = self.rng = np.random.default_rng(seed)
        row_count = self.row_count = int(rng.choice([60, 700, 2500]))
        self.y, self.X, self.weights, intercept = make_ill_conditioned_series(rng, row_count)
        param_count = self.X.shape[1] + intercept
        self.series_ids = np.sort(rng.integers(0, rng.choice([1, 3]), row_count))
        self.days = (
            rng.choice([0, 1, 1, 5], row_count).cumsum()
            if rng.random() < 0.5
            else np.arange(row_count)
        )
        self.window_kind = rng.choice(["rows", "rows", "duration", "expanding"])
        self.window_length = param_count + int(rng.choice([2, 10, 60, 255, 300, 900]))
        self.options = {"intercept": intercept, "min_nobs": param_count + 2}
        if rng.random() < 0.3:
            self.options["halflife"] = float(rng.choice([3, 10, 60, 1000]))
        # Odd seeds interleave the series. The stable sort preserves the order of equal days.
        self.input_order = (
            np.argsort(self.days, kind="stable") if seed % 2 else np.arange(row_count)
        )

    def fit_windows(self, y=None, X=None, at=None):
        """Return the window fits. `y` and `X` replace the scenario's data if they are not None."""
        order = self.input_order
        y = self.y if y is None else y
        X = self.X if X is None else X
        options = self.options | {
            "by": self.series_ids[order],
            "time": self.days[order].astype("M8[D]"),
            "weights": None if self.weights is None else self.weights[order],
            "at": None if at is None else at[order],
        }
        if self.window_kind == "expanding":
            return bh.expanding(y[order], X[order], **options)
        window = self.window_length
        if self.window_kind == "duration":
            window = datetime.timedelta(days=window)
        return bh.rolling(y[order], X[order], window=window, **options)

    def find_window_rows(self, row):
        """Return the indices of the rows in the window that ends at `row`."""
        rows = np.flatnonzero(self.series_ids == self.series_ids[row])
        if self.window_kind == "duration":
            ages = self.days[row] - self.days[rows]
            return rows[(ages >= 0) & (ages < self.window_length)]
        rows = rows[rows <= row]
        return rows[-self.window_length :] if self.window_kind == "rows" else rows

    def fit_reference(self, rows):
        """Return (exact fit, df_resid, Wald F) for `rows`.

        The Wald F is None without decay. All three are None with fewer than min_nobs valid rows.
        """
        if len(rows) == 0:
            return None, None, None
        y = self.y[rows]
        X = self.X[rows]
        weights = None if self.weights is None else self.weights[rows]
        intercept = self.options["intercept"]
        *_, is_valid = rational_reference.select_valid_rows(y, X, weights)
        if is_valid.sum() < self.options["min_nobs"]:
            return None, None, None
        if halflife := self.options.get("halflife"):
            return rational_reference.fit_with_decay(
                y, X, ages=rows[-1] - rows, halflife=halflife, weights=weights, intercept=intercept
            )
        fit = rational_reference.fit_ols(y, X, weights, intercept=intercept)
        return fit, fit.nobs - len(fit.params), None


def compute_exact_prediction(fit, x, intercept):
    """Return the prediction of the RationalFit `fit` at the regressors `x`, as a Fraction."""
    design_row = [1, *x] if intercept else x
    return fit.rational_params.dot([Fraction(value) for value in design_row])


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.filterwarnings("ignore::betahat.ShortWindowWarning")
def test_windows_meet_the_accuracy_guarantee(seed):
    scenario = WindowScenario(seed)
    fits = scenario.fit_windows()
    intercept = scenario.options["intercept"]
    for index in scenario.rng.integers(0, scenario.row_count, 5):
        row = scenario.input_order[index]
        rows = scenario.find_window_rows(row)
        expected, df_resid, wald_f = scenario.fit_reference(rows)
        if expected is None:
            assert fits.status[index] == bh.Status.TOO_FEW_ROWS
            assert np.isnan([*fits.params[index], fits.sigma[index], fits.resid[index]]).all()
            continue
        if wald_f is not None and df_resid < 0.01:  # effective sample size near the rank
            continue
        assert (fits.status[index], fits.nobs[index]) == (bh.Status.OK, expected.nobs)
        rational_reference.assert_accuracy_guarantee(fits.params[index], fits.bse[index], expected)
        assert fits.df_resid[index] == pytest.approx(df_resid)
        assert fits.rsquared[index] == pytest.approx(expected.rsquared, abs=1e-8)
        if expected.has_negligible_residuals or np.isnan(scenario.X[row]).any():
            continue
        assert fits.sigma[index] == pytest.approx(expected.sigma, rel=1e-8, abs=0)
        assert wald_f is None or fits.fvalue[index] == pytest.approx(wald_f, rel=1e-6)
        if np.isnan(scenario.y[row]) or (
            scenario.weights is not None and scenario.weights[row] == 0
        ):
            assert np.isnan(fits.resid[index])
        else:
            mean = compute_exact_prediction(expected, scenario.X[row], intercept)
            expected_residual = float(Fraction(scenario.y[row]) - mean)
            assert fits.resid[index] == pytest.approx(
                expected_residual, rel=1e-6, abs=1e-6 * expected.sigma
            )

        series_rows = np.flatnonzero(scenario.series_ids == scenario.series_ids[row])
        earlier_rows = series_rows[scenario.days[series_rows] < scenario.days[row]]
        previous_fit, df_resid, _ = scenario.fit_reference(
            scenario.find_window_rows(earlier_rows[-1]) if len(earlier_rows) else earlier_rows
        )
        if previous_fit is None:
            assert np.isnan(fits.predicted[index])
        elif df_resid > 0.01:
            mean = compute_exact_prediction(previous_fit, scenario.X[row], intercept)
            assert fits.predicted[index] == pytest.approx(
                float(mean), rel=1e-7, abs=1e-6 * previous_fit.sigma
            )


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.filterwarnings("ignore::betahat.ShortWindowWarning")
def test_results_do_not_depend_on_later_rows(seed):
    scenario = WindowScenario(seed)
    is_later = scenario.days > scenario.rng.choice(scenario.days)
    y = scenario.y.copy()
    X = scenario.X.copy()
    y[is_later] = scenario.rng.choice([np.nan, 0, 1e150], is_later.sum())
    X[is_later] = scenario.rng.choice([0, 1, -1e200, 1e-200], X[is_later].shape)
    expected = scenario.fit_windows()
    actual = scenario.fit_windows(y, X)
    is_earlier = ~is_later[scenario.input_order]
    for name in RESULT_ATTRIBUTES:
        assert_array_equal(
            getattr(actual, name)[is_earlier], getattr(expected, name)[is_earlier], err_msg=name
        )


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.filterwarnings("ignore::betahat.ShortWindowWarning")
def test_at_selects_a_subset_of_the_full_results(seed):
    scenario = WindowScenario(seed)
    at = scenario.rng.random(scenario.row_count) < 0.1
    all_fits = scenario.fit_windows()
    selected_fits = scenario.fit_windows(at=at)
    rows = np.flatnonzero(at[scenario.input_order])
    assert_array_equal(selected_fits.rows, rows)
    for name in ("params", "bse", "nobs", "status", "resid", "predicted"):
        assert_allclose(
            getattr(selected_fits, name), getattr(all_fits, name)[rows], rtol=1e-7, err_msg=name
        )


@pytest.mark.parametrize("window", [252, 100_000, None])
def test_accuracy_guarantee_holds_at_row_ten_million(window):
    """Periodic data make rounding errors accumulate, and keep the exact fit cheap to compute."""
    rng = np.random.default_rng(0)
    x = 1e4 + rng.standard_normal(1000).cumsum()
    y = 2 * x + rng.standard_normal(1000)
    at = np.zeros(10_000_000, bool)
    at[-1] = True
    repeated_y = np.tile(y, 10_000)
    repeated_x = np.tile(x, 10_000)
    if window is None:
        fits = bh.expanding(repeated_y, repeated_x, at=at)
    else:
        fits = bh.rolling(repeated_y, repeated_x, window=window, at=at)
    window_length = window or len(at)
    last_rows = slice(-min(window_length, 1000), None)
    expected = rational_reference.fit_ols(
        y[last_rows], x[last_rows], copy_count=max(1, window_length // 1000)
    )
    rational_reference.assert_accuracy_guarantee(fits.params[0], fits.bse[0], expected)


@pytest.mark.parametrize("window", [30, 3000, None])
@pytest.mark.parametrize("halflife", [None, 20])
def test_results_are_independent_of_thread_count_and_task_boundaries(window, halflife):
    y, X = make_regression_data(200_000, 2)
    X[::1000, 0] = 1e9
    estimator = partial(bh.rolling, window=window) if window else bh.expanding
    results = []
    for thread_count in (1, 3):
        with bh.threads(thread_count):
            fits = estimator(y, X, halflife=halflife)
            results.append(np.c_[fits.params, fits.bse, fits.resid, fits.predicted])
    assert_array_equal(*results)
    assert np.isfinite(results[0][3000:]).all()
    for row in (99_999, 199_999):
        rows = np.arange(max(0, row + 1 - (window or row + 1)), row + 1)
        weights = 2.0 ** ((rows - row) / (halflife or np.inf))
        assert_allclose(
            fits.params[row], bh.ols(y[rows], X[rows], weights=weights).params, rtol=1e-7
        )


@pytest.mark.parametrize("window", [10, 700])
@pytest.mark.parametrize("outlier", [1e9, 1e200, 1e-200])
def test_outlier_does_not_affect_later_windows(window, outlier):
    y, X = make_regression_data(3000, 1)
    if outlier < 1:
        X *= 1e-100  # the outlier is then 1, in a column whose other values are tiny
    without_outlier = bh.rolling(y, X, window=window)
    X[1000] = 1 if outlier < 1 else outlier
    fits = bh.rolling(y, X, window=window)
    assert_allclose(
        fits.params[1000 + window :], without_outlier.params[1000 + window :], rtol=1e-8
    )
    for row in (1000, 1001, 999 + window):
        rows = slice(row + 1 - window, row + 1)
        rational_reference.assert_accuracy_guarantee(
            fits.params[row], fits.bse[row], rational_reference.fit_ols(y[rows], X[rows])
        )


def test_dummy_is_aliased_once_its_rows_have_decayed():
    y, X = make_regression_data(30_000, 2)
    X[:, 1] = np.arange(len(y)) < 50
    fits = bh.expanding(y, X, halflife=10)
    without_dummy = bh.expanding(y, X[:, 0], halflife=10)
    assert_allclose(fits.params[1000:, :2], without_dummy.params[1000:], rtol=1e-8, atol=1e-9)
    assert_allclose(fits.bse[1000:, :2], without_dummy.bse[1000:], rtol=1e-8)
    assert (fits.status[100:5000] == bh.Status.OK).all()
    assert (fits.status[7000:] == bh.Status.ALIASED).all()


@pytest.mark.parametrize("halflife", [10, 60])
@pytest.mark.parametrize("window", [None, 100])
def test_intervals_under_decay_have_nominal_coverage(halflife, window):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400_000, 2))
    weights = rng.uniform(0.2, 5, len(X))
    y = 1 + X @ [2, -1] + rng.standard_normal(len(X)) / weights**0.5
    options = {"halflife": halflife, "weights": weights, "at": np.arange(len(X)) % 100 == 99}
    fits = bh.rolling(y, X, window=window, **options) if window else bh.expanding(y, X, **options)
    lower, upper = np.moveaxis(fits.conf_int(), -1, 0)
    coverage = ((lower < [1, 2, -1]) & (upper > [1, 2, -1])).mean(axis=0)
    assert ((coverage > 0.93) & (coverage < 0.97)).all()
