"""The statistics that are derived in the same way for one fit and for an array of fits."""

from abc import ABC, abstractmethod
from typing import Any, cast

import numpy as np

from betahat.data.columns import Floats
from betahat.results import distributions
from betahat.results.distributions import divide_silently


class CoefficientInference(ABC):
    """t tests and confidence intervals, from the coefficients and their standard errors."""

    @property
    @abstractmethod
    def params(self) -> Floats:
        """The coefficients, in the order of `names`. That of an aliased term is NaN."""

    @property
    @abstractmethod
    def bse(self) -> Floats:
        """The standard errors of the coefficients, under `cov`."""

    @property
    @abstractmethod
    def _df_by_term(self) -> Any:
        """The degrees of freedom of t, in a shape that broadcasts with `params`."""

    @property
    def tvalues(self) -> Floats:
        """Each coefficient divided by its standard error."""
        return cast(Floats, divide_silently(self.params, self.bse))

    @property
    def pvalues(self) -> Floats:
        """The two-sided p-values for coefficients of 0."""
        return cast(Floats, distributions.compute_t_pvalue(self.tvalues, self._df_by_term))

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the confidence intervals, with the lower and upper bounds along the last axis.

        Args:
            alpha: The significance level: 0.05 gives 95% intervals.
        """
        return distributions.compute_t_interval(self.params, self.bse, self._df_by_term, alpha)

    def _build_coefficient_columns(self, alpha: float) -> dict[str, Floats]:
        bounds = self.conf_int(alpha)
        columns = {"estimate": self.params, "se": self.bse, "t": self.tvalues}
        columns |= {"pvalue": self.pvalues, "lower": bounds[..., 0], "upper": bounds[..., 1]}
        return {name: values.flatten() for name, values in columns.items()}


class FitStatistics[Real, Count](CoefficientInference):
    """Adds the statistics of the residuals.

    They are computed from norms, the roots of the sums of squares, which do not overflow in any
    units. `Real` and `Count` are float and int for one fit, and arrays for many.
    """

    @property
    @abstractmethod
    def df_resid(self) -> Count:
        """The residual degrees of freedom."""

    @property
    @abstractmethod
    def df_model(self) -> Count:
        """The rank, less one if the columns span a constant."""

    @property
    @abstractmethod
    def _df_slopes(self) -> Any:
        """`df_model` without any fixed effects."""

    @property
    @abstractmethod
    def _df_fvalue(self) -> Any:
        """The denominator degrees of freedom of `fvalue`."""

    @property
    @abstractmethod
    def _wald_fvalue(self) -> Any:
        """F under a robust covariance or decay, or else None."""

    @property
    @abstractmethod
    def _residual_norm(self) -> Any: ...

    @property
    @abstractmethod
    def _total_norm(self) -> Any: ...

    @property
    @abstractmethod
    def _within_norm(self) -> Any:
        """The total norm after any fixed effects are removed."""

    @property
    def rss(self) -> Real:
        """The residual sum of squares."""
        return self._to_real(square_silently(self._residual_norm))

    @property
    def tss(self) -> Real:
        """The total sum of squares: about the mean if the columns span a constant, else about 0."""
        return self._to_real(square_silently(self._total_norm))

    @property
    def ess(self) -> Real:
        """The explained sum of squares, tss - rss."""
        fraction = np.where(self._total_norm == 0, 0, 1 - self._compute_rss_ratio(self._total_norm))
        return self._to_real(square_silently(self._total_norm * np.sqrt(fraction)))

    @property
    def sigma(self) -> Real:
        """The residual standard error."""
        root_df = np.sqrt(cast(Any, self.df_resid))
        return self._to_real(divide_silently(self._residual_norm, root_df))

    @property
    def scale(self) -> Real:
        """The residual variance, sigma²."""
        return self._to_real(square_silently(self.sigma))

    @property
    def rsquared(self) -> Real:
        """R², 1 - rss / tss. It is NaN if the response is constant."""
        return self._to_real(1 - self._compute_rss_ratio(self._total_norm))

    @property
    def rsquared_within(self) -> Real:
        """The R² of the variation within the absorbed levels. Without `absorb`, it is R²."""
        return self._to_real(1 - self._compute_rss_ratio(self._within_norm))

    @property
    def rsquared_adj(self) -> Real:
        """R², adjusted for the degrees of freedom."""
        df = cast(Any, self.df_resid)
        with np.errstate(invalid="ignore"):
            correction = divide_silently(df + self.df_model, np.where(df > 0, df, np.nan))
            return self._to_real(1 - self._compute_rss_ratio(self._total_norm) * correction)

    @property
    def fvalue(self) -> Real:
        """F for the hypothesis that all the slopes are 0. Under a robust `cov` it is a Wald F."""
        rss_ratio = self._compute_rss_ratio(self._within_norm)
        with np.errstate(invalid="ignore"):
            value = divide_silently(1 - rss_ratio, rss_ratio)
            value = value * divide_silently(self.df_resid, self._df_slopes)
        if (wald_fvalue := self._wald_fvalue) is not None:
            value = np.where(self._residual_norm > 0, wald_fvalue, value)
        return self._to_real(np.where(self._df_slopes > 0, value, np.nan))

    @property
    def f_pvalue(self) -> Real:
        """The p-value of `fvalue`."""
        pvalue = distributions.compute_f_pvalue(self.fvalue, self._df_slopes, self._df_fvalue)
        return self._to_real(pvalue)

    def _compute_rss_ratio(self, norm: Any) -> Any:
        """Return rss / `norm`², capped at 1."""
        return np.minimum(divide_silently(self._residual_norm, norm) ** 2, 1)

    def _to_real(self, value: Any) -> Real:
        return cast(Real, value if np.ndim(value) else float(value))


def square_silently(value: Any) -> Any:
    """Return the square of `value`, which may overflow to infinity without a warning."""
    with np.errstate(over="ignore"):
        return np.square(value)
