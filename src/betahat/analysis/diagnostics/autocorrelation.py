"""Tests for autocorrelated errors."""

import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
lazy from scipy.fft import dct

from betahat.analysis.diagnostics import quadratic_forms
from betahat.analysis.diagnostics.auxiliary import FitResiduals, get_diagnostic_fit
from betahat.analysis.time_series.lag_polynomials import find_response_lags
from betahat.engine.residual_statistics import (
    SerialSums,
    compute_orthonormal_rows,
    compute_serial_sums,
)
from betahat.engine.runtime.threads import limit_blas_threads
from betahat.errors import InputError
from betahat.report.cells import format_number
from betahat.results import distributions
from betahat.results.base_fit import get_state
from betahat.results.estimate import Test, build_chi_squared_test
from betahat.results.fit import Fit
from betahat.results.state import FitState
from betahat.validation import check_choice, validate_integer

Alternative = Literal["positive", "negative", "two-sided"]

# Above these sizes, the Edgeworth expansion replaces characteristic function inversion.
_MAX_INVERSION_ROWS = 20_000
_MAX_BOUNDS_INVERSION_ROWS = 2_000
MAX_LAGS = 1000
_HYPOTHESIS = "Null of no first-order autocorrelation"


@dataclass(frozen=True, repr=False)
class DurbinWatson(Test):
    """The result of `durbin_watson`: a Test with `bounds` and a `verdict`.

    Args:
        hypothesis: The null hypothesis, as text.
        statistic: The Durbin-Watson statistic d.
        pvalue: The p-value of d for `alternative`, or NaN if the test does not apply.
        df: The fit's residual degrees of freedom.
        alternative: The sign of the autocorrelation: "positive", "negative" or "two-sided".
        alpha: The significance level of `bounds` and `verdict`.
    """

    alpha: float = 0.05
    _distribution: quadratic_forms.RatioDistribution | None = field(default=None, compare=False)
    _bounds_dimensions: tuple[int, int] | None = None  # (n, k), or None if the bounds do not apply
    _no_pvalue_reason: str = ""

    @cached_property
    def bounds(self) -> tuple[float, float] | None:
        """The critical bounds (dL, dU), at alpha / 2 if the test is two-sided.

        None if the series has gaps, or the model has no constant or has a lagged response.
        """
        if self._bounds_dimensions is None:
            return None
        return durbin_watson_bounds(*self._bounds_dimensions, self._get_tail_area(self.alpha))

    @property
    def verdict(self) -> str | None:
        """One of "reject", "inconclusive" and "do not reject"; None if the test does not apply.

        It compares d with `bounds`, or 4 - d for negative autocorrelation. Without bounds, it
        compares the p-value with `alpha`.
        """
        if self.bounds is None:
            if math.isnan(self.pvalue):
                return None
            return "reject" if self.pvalue < self.alpha else "do not reject"
        one_sided_statistics = {"positive": self.statistic, "negative": 4 - self.statistic}
        statistic = one_sided_statistics.get(self.alternative, min(one_sided_statistics.values()))
        lower, upper = self.bounds
        if statistic < lower:
            return "reject"
        return "inconclusive" if statistic <= upper else "do not reject"

    def critical(self, alpha: float = 0.05) -> float:
        """Return the critical value of d for the fit's regressors, or NaN if there is no p-value.

        The test rejects below this value, or above it if `alternative` is "negative".

        Args:
            alpha: The significance level.
        """
        distributions.check_alpha(alpha)
        if self._distribution is None:
            return math.nan
        probability = 1 - alpha if self.alternative == "negative" else self._get_tail_area(alpha)
        return self._distribution.compute_quantile(probability)

    def _get_tail_area(self, alpha: float) -> float:
        return alpha / 2 if self.alternative == "two-sided" else alpha

    @property
    def _statistic_label(self) -> str:
        return "d"

    def __repr__(self) -> str:
        text = super().__repr__()
        if self._no_pvalue_reason:
            text = f"{text.partition(', p =')[0]}; {self._no_pvalue_reason}"
        if self.bounds:
            lower, upper = self.bounds
            text += f"; dL = {format_number(lower, 4)}, dU = {format_number(upper, 4)}"
        return f"{text}: {self.verdict} at {100 * self.alpha:g}%" if self.verdict else text


def durbin_watson(
    fit: Fit, alternative: Alternative = "positive", alpha: float = 0.05
) -> DurbinWatson:
    """Run the Durbin-Watson test for first-order autocorrelation.

    The p-value is conditional on the fit's regressors. It comes from the finite-sample
    distribution up to 20,000 rows, and from an approximation accurate to 1e-4 above that. It is
    NaN with a lagged response or absorbed fixed effects.

    Args:
        fit: A fit of one time series.
        alternative: The sign of the autocorrelation: "positive", "negative" or "two-sided".
        alpha: The significance level of the result's `bounds` and `verdict`.
    """
    check_choice("alternative", alternative, ("positive", "negative", "two-sided"))
    distributions.check_alpha(alpha)
    diagnostic_fit = get_diagnostic_fit(fit, "Durbin-Watson")
    state = get_state(diagnostic_fit)
    solution = state.solution
    sums = _compute_serial_sums(state, "Durbin-Watson")
    statistic = sums.squared_differences / solution.factor.rss
    nobs = diagnostic_fit.nobs
    has_bounds = sums.pair_count == nobs - 1 and solution.factor.spans_constant
    distribution: quadratic_forms.RatioDistribution | None = None
    pvalue = math.nan
    no_pvalue_reason = ""
    if find_response_lags(fit):
        has_bounds = False
        no_pvalue_reason = "no p-value with a lagged response: use durbin_h or breusch_godfrey"
    elif solution.fixed_effects:
        no_pvalue_reason = (
            "no p-value with absorbed effects: write them as C(key), or use breusch_godfrey"
        )
    else:
        if nobs <= _MAX_INVERSION_ROWS:
            distribution = _build_spectral_distribution(state)
        else:
            distribution = _build_edgeworth_distribution(diagnostic_fit, sums)
        lower_tail, upper_tail = distribution.compute_tail_probabilities(statistic)
        one_sided_pvalues = {"positive": lower_tail, "negative": upper_tail}
        pvalue = one_sided_pvalues.get(alternative, 2 * min(lower_tail, upper_tail))
    return DurbinWatson(
        hypothesis=_HYPOTHESIS,
        statistic=statistic,
        pvalue=pvalue,
        df=diagnostic_fit.df_resid,
        alternative=alternative,
        alpha=alpha,
        _distribution=distribution,
        _bounds_dimensions=(nobs, diagnostic_fit.rank - 1) if has_bounds else None,
        _no_pvalue_reason=no_pvalue_reason,
    )


def _compute_serial_sums(state: FitState, test_name: str) -> SerialSums:
    """Return the sums over adjacent pairs. Raises if there are none."""
    sums = compute_serial_sums(state.solution, state.get_rows(), test_name)
    if sums.pair_count == 0:
        raise InputError(
            f"{test_name} requires observations in adjacent periods, but the fit has none. Rows "
            "on either side of a missing row or a skipped period are not adjacent. Check for "
            "missing values, or pass the length of one period as freq=."
        )
    return sums


def _build_spectral_distribution(state: FitState) -> quadratic_forms.SpectralDistribution:
    """Return the finite-sample null distribution of d for the fit's regressors.

    The differencing matrix has one block for each run of consecutive periods, and the DCT
    diagonalizes each block. Runs of equal length are transformed together.
    """
    periods, rows = compute_orthonormal_rows(state.solution, state.get_rows(), "Durbin-Watson")
    basis = rows[:-1][state.solution.factor.inverse_pivots > 0]
    run_starts = np.flatnonzero(np.diff(periods, prepend=periods[0] - 2) != 1)
    run_lengths = np.diff(run_starts, append=len(periods))
    for run_length in np.unique(run_lengths):
        run_indices = run_starts[run_lengths == run_length][:, None] + np.arange(run_length)
        basis[:, run_indices] = dct(basis[:, run_indices], norm="ortho")
    indices_in_run = np.arange(len(periods)) - np.repeat(run_starts, run_lengths)
    eigenvalues = quadratic_forms.compute_differencing_eigenvalues(
        indices_in_run, np.repeat(run_lengths, run_lengths)
    )
    return quadratic_forms.SpectralDistribution(eigenvalues, basis)


def _build_edgeworth_distribution(
    fit: Fit, sums: SerialSums
) -> quadratic_forms.EdgeworthDistribution:
    """Return the large-sample null distribution of d for the fit's regressors.

    Each trace of a power of MAM is that of the differencing matrix A, minus a correction for the
    regressors. The corrections of powers 3 and 4 assume that their span is invariant under A.
    """
    with limit_blas_threads():
        regressor_eigenvalues = np.linalg.eigvalsh(sums.difference_moments)
    corrections = np.array([fit.rank, *(np.sum(regressor_eigenvalues**m) for m in range(1, 5))])
    # For an orthonormal basis Q of the regressors, this is 2 tr(Q'A²Q) - tr((Q'AQ)²).
    corrections[2] = 4 * (corrections[1] - sums.lagged_products) - corrections[2]
    traces = quadratic_forms.compute_differencing_traces(
        fit.nobs, sums.pair_count, sums.consecutive_pair_count
    )
    return quadratic_forms.EdgeworthDistribution(traces - corrections)


def durbin_watson_bounds(n: int, k: int, alpha: float = 0.05) -> tuple[float, float]:
    """Return the critical bounds (dL, dU) of the one-sided Durbin-Watson test.

    Args:
        n: The number of observations: at least k + 3.
        k: The number of regressors, excluding the intercept: at most 100,000.
        alpha: The significance level.
    """
    n = validate_integer(n, "n")
    k = validate_integer(k, "k", 0)
    distributions.check_alpha(alpha)
    if n < k + 3 or k > 100_000:
        raise InputError(
            f"The Durbin-Watson bounds require n >= k + 3 and k <= 100,000, but n={n:,} and "
            f"k={k:,}."
        )
    return _compute_bounds(n, k, alpha)


@lru_cache(maxsize=256)
def _compute_bounds(n: int, k: int, alpha: float) -> tuple[float, float]:
    """Return the `alpha` quantiles of d for the two extreme sets of k regressors.

    d is smallest if they span the eigenvectors of the differencing matrix with the k largest
    eigenvalues, and largest if they span those with the k smallest nonzero eigenvalues.
    """

    def build_distribution(first_index: int) -> quadratic_forms.RatioDistribution:
        """Return the distribution for a constant and the k eigenvectors from `first_index`."""
        spanned_indices = np.arange(first_index, first_index + k)
        if n - k <= _MAX_BOUNDS_INVERSION_ROWS:
            residual_indices = np.delete(np.arange(n), [0, *spanned_indices])
            eigenvalues = quadratic_forms.compute_differencing_eigenvalues(residual_indices, n)
            empty_basis = np.empty((0, len(eigenvalues)))
            return quadratic_forms.SpectralDistribution(eigenvalues, empty_basis)
        eigenvalues = quadratic_forms.compute_differencing_eigenvalues(spanned_indices, n)
        corrections = (np.append(eigenvalues, 0) ** np.arange(5)[:, None]).sum(axis=1)
        traces = quadratic_forms.compute_differencing_traces(n, n - 1, n - 2)
        return quadratic_forms.EdgeworthDistribution(traces - corrections)

    lower = build_distribution(n - k).compute_quantile(alpha)
    upper = build_distribution(1).compute_quantile(alpha)
    return lower, upper


def durbin_h(fit: Fit, alternative: Alternative = "two-sided") -> Test:
    """Run Durbin's h test for first-order autocorrelation in a model with a lagged response.

    h = (1 - d / 2) sqrt(n / (1 - n v)) is asymptotically standard normal. d is the Durbin-Watson
    statistic, and v is the classical variance of the coefficient on the response's first lag.

    Args:
        fit: A fit of one time series, with the response's first lag among its regressors.
        alternative: The sign of the autocorrelation: "positive", "negative" or "two-sided".

    Raises:
        InputError: The first lag is not a regressor, or n v >= 1.
    """
    check_choice("alternative", alternative, ("positive", "negative", "two-sided"))
    diagnostic_fit = get_diagnostic_fit(fit, "Durbin's h")
    if (lag_index := find_response_lags(fit).get(1)) is None:
        raise InputError(
            "Durbin's h requires the response's first lag among the regressors, as in "
            "'y ~ x + lag(y)'. Use durbin_watson or breusch_godfrey."
        )
    solution = get_state(fit).solution
    diagnostic_state = get_state(diagnostic_fit)
    sums = _compute_serial_sums(diagnostic_state, "Durbin's h")
    nobs = diagnostic_fit.nobs
    lag_se = solution.factor.se_factors[lag_index] * solution.scaled_sigma
    variance_factor = 1 - nobs * lag_se**2
    if not variance_factor > 0:
        raise InputError(
            "Durbin's h is undefined: nobs times the variance of the coefficient on "
            f"{fit.names[lag_index]} is at least 1. Use breusch_godfrey."
        )
    # Each gap removes one squared difference from the numerator of d.
    adjacent_fraction = sums.pair_count / (nobs - 1)
    durbin_watson_statistic = sums.squared_differences / diagnostic_state.solution.factor.rss
    rho = 1 - durbin_watson_statistic / adjacent_fraction / 2
    statistic = rho * math.sqrt(nobs / (variance_factor + 1 / adjacent_fraction - 1))
    t_alternative = {"positive": "greater", "negative": "less"}.get(alternative, alternative)
    return Test(
        hypothesis=_HYPOTHESIS,
        statistic=statistic,
        pvalue=float(distributions.compute_t_pvalue(statistic, math.inf, t_alternative)),
        df=math.inf,
        alternative=t_alternative,
    )


def breusch_godfrey(fit: Fit, lags: int = 1) -> Test:
    """Run the Breusch-Godfrey test for autocorrelation of order up to `lags`.

    The statistic is n R² from regressing the residuals on the regressors and the lagged residuals.
    A lagged residual is 0 before the first period and in a gap.

    Args:
        fit: A fit of one time series.
        lags: The highest order to test: less than `fit.df_resid`, and at most 1,000.
    """
    lags = validate_integer(lags, "lags")
    diagnostic_fit = get_diagnostic_fit(fit, "Breusch-Godfrey")
    if lags > (max_lags := min(diagnostic_fit.df_resid - 1, MAX_LAGS)):
        raise InputError(
            f"lags={lags:,} is too large: Breusch-Godfrey accepts at most {max_lags:,} lags for a "
            f"fit with {diagnostic_fit.df_resid:,} residual degrees of freedom."
        )
    residuals = FitResiduals(diagnostic_fit)
    series, series_indices = residuals.build_padded_series(lags, "Breusch-Godfrey")
    lagged_residuals = [
        series[lags - lag : -lag] if series_indices is None else series[series_indices - lag]
        for lag in range(1, lags + 1)
    ]
    extra_columns = [residuals.remove_weighting(column) for column in lagged_residuals]
    _, solution = residuals.fit_augmented_model(extra_columns)
    if (df := solution.factor.rank - diagnostic_fit.rank) < 1:
        raise InputError(
            "Breusch-Godfrey requires observations in adjacent periods, but the fit has none."
        )
    statistic = solution.nobs * max(0.0, 1 - solution.factor.rss / solution.factor.tss)
    return build_chi_squared_test(f"Null of no autocorrelation up to lag {lags}", statistic, df)
