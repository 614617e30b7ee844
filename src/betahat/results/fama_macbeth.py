"""The result of a Fama-MacBeth regression."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.data.columns import Array, Floats, as_floats, split_columns
from betahat.data.design import Design
from betahat.engine.batch.records import Status
from betahat.engine.covariance.base import CovarianceEstimator
from betahat.engine.fama_macbeth import CoefficientSeries, solve_fama_macbeth
from betahat.engine.row_source import InMemoryRows, RowSource
from betahat.engine.solution import Solution
from betahat.errors import InputError, UnavailableAttributeError
from betahat.report.document import Document
from betahat.results.base_fit import BaseFit
from betahat.results.fit import Fit
from betahat.results.grouped import GroupFits
from betahat.results.state import FitState
from betahat.results.summary import build_summary
from betahat.validation import format_names


@dataclass
class FamaMacBethState(FitState):
    periods: GroupFits
    series: CoefficientSeries

    @property
    def estimator_name(self) -> str:
        return "Fama-MacBeth"

    @property
    def estimator_description(self) -> str:
        return f"Fama-MacBeth, {self.solution.nobs:,} periods"

    @property
    def no_residuals_message(self) -> str:
        return (
            "A Fama-MacBeth fit is a mean of cross-sections, and has no residuals or sums of "
            "squares of its own. Use `periods.resid`, or one period's fit: `periods[key]`."
        )

    def estimate_covariance(
        self, estimator: CovarianceEstimator | None, rows: RowSource
    ) -> Solution:
        assert isinstance(rows, InMemoryRows)
        return solve_fama_macbeth(self.series, rows, estimator)

    def format_time_note(self) -> str | None:
        return self.series.build_time_index()[0].format_time_note()

    def build_prediction_design(self, new: Any, weights: Any = None) -> Design:
        has_omitted_term = np.isnan(self.series.params).all(axis=0).any()
        if has_omitted_term and (self.periods.status == Status.ALIASED).any():
            names = np.array(self.spec.names)[np.isnan(self.solution.factor.params)].tolist()
            raise InputError(f"To predict, fit again without the aliased {format_names(names)}.")
        return super().build_prediction_design(new, weights)

    def compute_prediction_df(self, design: Design) -> Any:
        """Return each row's minimum degrees of freedom among its nonzero terms."""
        max_df = self.solution.df_test
        term_dfs = np.broadcast_to(self.solution.df_by_term, len(self.spec.names))
        df = np.full(design.row_count, term_dfs[0] if self.spec.intercept else max_df)
        slope_dfs = term_dfs[self.spec.intercept :]
        for column, term_df in zip(split_columns(design.regressors), slope_dfs, strict=True):
            if term_df < max_df:
                np.minimum(df, term_df, out=df, where=as_floats(column) != 0)
        return df


@Fit.register  # isinstance(result, Fit) holds for the result of every single-fit estimator
class FamaMacBethFit(BaseFit):
    """The means of the cross-sections' coefficients, with standard errors from their time series.

    Each mean uses the periods in which its coefficient is estimable. `nobs`, the sums of squares
    and `sigma` pool the periods that were used, and R² is their mean. `df_resid` is `nperiods` - 1.
    """

    _state: FamaMacBethState

    if not TYPE_CHECKING:  # so that type checkers still reject unknown attributes

        def __getattr__(self, name: str) -> None:
            if name in ("resid", "fittedvalues"):
                raise UnavailableAttributeError(self._state.no_residuals_message)
            object.__getattribute__(self, name)

    @property
    def periods(self) -> GroupFits:
        """The cross-sectional fits, as `ols_by` returns them."""
        return self._state.periods

    @property
    def nperiods(self) -> int:
        """The number of periods that were used."""
        return self._state.solution.nobs

    @property
    def nobs(self) -> int:
        """The number of rows in the periods that were used."""
        return int(self._sum_periods(self.periods.nobs))

    @property
    def ndropped(self) -> int:
        """The number of rows that are not in `nobs`."""
        return self._state.solution.row_count - self.nobs

    @property
    def sigma(self) -> float:
        """The pooled residual standard error of the cross-sections."""
        return self._residual_norm / math.sqrt(self._sum_periods(self.periods.df_resid) or math.nan)

    @property
    def rsquared(self) -> float:
        """The mean R² of the cross-sections."""
        return self._average_periods(self.periods.rsquared)

    @property
    def rsquared_adj(self) -> float:
        """The mean adjusted R² of the cross-sections."""
        return self._average_periods(self.periods.rsquared_adj)

    def summary(self, alpha: float = 0.05) -> Document:
        return build_summary(self, alpha)

    @property
    def _df_fvalue(self) -> int:
        is_slope = ~np.isnan(self.params)
        is_slope[: self._state.spec.intercept] = False
        return self._state.solution.get_combination_df(is_slope[None])

    @cached_property
    def _is_used(self) -> Array:
        return self._state.series.is_used

    @property
    def _residual_norm(self) -> float:
        return float(np.hypot.reduce(self.periods._residual_norm[self._is_used]))

    @property
    def _total_norm(self) -> float:
        return float(np.hypot.reduce(self.periods._total_norm[self._is_used]))

    @property
    def _within_norm(self) -> float:
        return self._total_norm

    def _sum_periods(self, values: Array) -> float:
        return float(values[self._is_used].sum())

    def _average_periods(self, values: Floats) -> float:
        count = self._sum_periods(np.isfinite(values))
        return self._sum_periods(np.nan_to_num(values)) / (count or math.nan)
