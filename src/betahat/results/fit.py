"""The result of one least-squares regression."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Self

from betahat.cov import Cov
from betahat.data.columns import Floats
from betahat.engine.prediction import compute_fitted_values
from betahat.report.document import Document
from betahat.results.base_fit import BaseFit
from betahat.results.immutable import make_read_only
from betahat.results.state import LeastSquaresState
from betahat.results.summary import build_least_squares_summary


class Fit(BaseFit):
    """A fitted regression. It is immutable, and refers to the data without copying them.

    Start with `summary`, `params`, `bse`, `test` and `predict`. `fit["x"]` is the `Estimate` of the
    term "x". A pickled Fit omits its rows: it can test and predict, but has no residuals.
    """

    _state: LeastSquaresState

    def with_cov(self, cov: Cov) -> Self:
        if isinstance(cov, str) and cov == "classical" and self._state.rows is None:
            solution = self._state.solution._replace(robust=None)
            return type(self)(replace(self._state, solution=solution))
        return super().with_cov(cov)

    @property
    def nobs(self) -> int:
        return self._state.solution.nobs

    @property
    def ndropped(self) -> int:
        solution = self._state.solution
        return solution.row_count - solution.row_stats.valid_row_count

    @property
    def _residual_norm(self) -> float:
        return self._state.solution.residual_norm

    @property
    def _within_norm(self) -> float:
        solution = self._state.solution
        return solution.unscale_norm(solution.factor.tss)

    @cached_property
    def _total_norm(self) -> float:
        if (effects := self._state.solution.fixed_effects) is None:
            return self._within_norm
        return math.hypot(self._within_norm, effects.compute_between_norms()[0])

    @property
    def llf(self) -> float:
        """The Gaussian log-likelihood."""
        if self._residual_norm == 0:
            return math.inf
        log_variance = 2 * math.log(self._residual_norm) - math.log(self.nobs)
        deviance = self.nobs * (math.log(2 * math.pi) + 1 + log_variance)
        return (self._state.solution.log_weight_sum - deviance) / 2

    @cached_property
    def resid(self) -> Floats:
        """The residual y - Xb of each input row, with NaN for a dropped row."""
        return make_read_only(self._state.compute_residuals())

    @cached_property
    def fittedvalues(self) -> Floats:
        """The fitted value Xb of each input row, with NaN for a dropped row."""
        rows = self._state.get_in_memory_rows()
        values = compute_fitted_values(self._state.solution, rows.design)
        if effects := rows.fixed_effects:
            values += effects.get_response_means(effects.row_codes)
        return make_read_only(values)

    def summary(self, alpha: float = 0.05) -> Document:
        return build_least_squares_summary(self, alpha)
