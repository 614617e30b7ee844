"""The result of a regression with AR(1) errors."""

import math
from dataclasses import dataclass
from functools import cached_property

from betahat.data.columns import Floats
from betahat.engine.ar1 import AR1Parameters, apply_ar1_covariance, whiten_rows
from betahat.engine.covariance.base import CovarianceEstimator
from betahat.engine.row_source import InMemoryRows, RowSource
from betahat.engine.solution import Solution
from betahat.engine.solver import solve_least_squares
from betahat.report.cells import format_number
from betahat.results.fit import Fit
from betahat.results.immutable import make_read_only
from betahat.results.state import LeastSquaresState


@dataclass
class AR1State(LeastSquaresState):
    parameters: AR1Parameters

    @property
    def estimator_name(self) -> str:
        return "Prais-Winsten" if self.parameters.keeps_first_rows else "Cochrane-Orcutt"

    @property
    def estimator_description(self) -> str:
        return f"{self.estimator_name}, rho = {format_number(self.parameters.rho)}"

    @property
    def error_std_ratio(self) -> float:
        return 1 / math.sqrt(1 - self.parameters.rho**2)

    def get_whitened(self) -> LeastSquaresState:
        self.check_unmodified()
        return self._whitened

    @cached_property
    def _whitened(self) -> LeastSquaresState:
        rows = whiten_rows(self.get_in_memory_rows(), self.solution, self.parameters)
        return LeastSquaresState(rows.design.spec, solve_least_squares(rows), rows)

    def estimate_covariance(
        self, estimator: CovarianceEstimator | None, rows: RowSource
    ) -> Solution:
        if estimator is None:
            return super().estimate_covariance(estimator, rows)
        assert isinstance(rows, InMemoryRows)
        whitened = self.get_whitened()
        whitened_rows = whitened.get_in_memory_rows().replace_cluster_keys(rows.data.cluster_keys)
        return apply_ar1_covariance(self.solution, whitened.solution, whitened_rows, estimator)


class AR1Fit(Fit):
    """A Fit whose errors are u[t] = rho u[t - 1] + e[t].

    The coefficients and `resid` are on the original scale. `sigma`, the sums of squares, R², F
    and the diagnostics are those of the transformed rows, whose residuals are the `innovations`.
    """

    _state: AR1State

    @property
    def rho(self) -> float:
        """The first-order autocorrelation of the errors."""
        return self._state.parameters.rho

    @property
    def iterations(self) -> int:
        """The number of values of rho that were fitted."""
        return self._state.parameters.iterations

    @property
    def converged(self) -> bool:
        """Always True: an iteration that finds no fixed point raises InputError."""
        return True

    @cached_property
    def innovations(self) -> Floats:
        """The transformed residual of each input row, with NaN where it is undefined."""
        return make_read_only(self._state.get_whitened().compute_residuals())
