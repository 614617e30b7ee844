"""The internal interface of a single fit.

A result holds its data in a state. `analysis` and `plot` reach it through
`betahat.results.base_fit.get_state`, and read no private attribute.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from betahat.cov import Cov
from betahat.data.columns import Array, Floats
from betahat.data.design import Design, ModelSpec
from betahat.data.prediction_design import build_prediction_design
from betahat.engine import prediction
from betahat.engine.covariance.absorbed_effects import EffectCovariance, estimate_effect_covariance
from betahat.engine.covariance.base import CovarianceEstimator
from betahat.engine.covariance.registry import build_estimator
from betahat.engine.covariance.sandwich import apply_covariance
from betahat.engine.row_source import InMemoryRows, RowSource
from betahat.engine.row_validation import check_unmodified
from betahat.engine.solution import Solution
from betahat.errors import InputError
from betahat.results.distributions import divide_silently


@dataclass
class FitState(ABC):
    """What every estimator of one coefficient vector produces. Treat it as immutable."""

    spec: ModelSpec
    solution: Solution
    rows: RowSource | None  # None after unpickling, and for an Accumulator's fit

    def __getstate__(self) -> dict[str, Any]:
        """Omit the rows and the cached properties."""
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"rows": None}

    @property
    @abstractmethod
    def estimator_name(self) -> str:
        """The name for a table's footer, such as "OLS"."""

    @property
    @abstractmethod
    def estimator_description(self) -> str:
        """The start of a summary's title."""

    @property
    def no_residuals_message(self) -> str:
        """The error for a function that needs a `LeastSquaresState`, if this is not one."""
        return f"This needs a least-squares fit, not {self.estimator_name}."

    @property
    def error_std_ratio(self) -> float:
        """The standard deviation of an error term, as a multiple of `sigma`."""
        return 1.0

    def get_rows(self) -> RowSource:
        if self.rows is None:
            raise InputError(
                "This Fit has no rows, because it was pickled or came from an Accumulator. So it "
                "has no residuals, diagnostics or other covariances. Use predict(data), or fit "
                "again with ols."
            )
        return self.rows

    def get_in_memory_rows(self) -> InMemoryRows:
        rows = self.get_rows()
        if not isinstance(rows, InMemoryRows):
            raise InputError(
                "This needs the rows in memory, but the Fit's rows were streamed. with_cov, "
                "durbin_watson and durbin_h can stream them again; resid, fittedvalues and the "
                "other diagnostics cannot. Use predict on a batch, or fit collected data."
            )
        return rows

    def with_covariance(self, cov: Cov, rows: RowSource) -> Self:
        """Return a copy with the covariance `cov`. `rows` are this fit's, with its keys."""
        estimator = build_estimator(cov, rows.cluster_key_names)
        return replace(self, solution=self.estimate_covariance(estimator, rows), rows=rows)

    @abstractmethod
    def estimate_covariance(
        self, estimator: CovarianceEstimator | None, rows: RowSource
    ) -> Solution: ...

    def format_time_note(self) -> str | None:
        """See `RowSource.format_time_note`."""
        return self.get_rows().format_time_note()

    def build_prediction_design(self, new: Any, weights: Any = None) -> Design:
        return build_prediction_design(self.spec, new, weights)

    def compute_prediction_df(self, design: Design) -> Any:
        """Return the degrees of freedom of the predictions for `design`, overall or by row."""
        return self.solution.df_test

    def compute_prediction_errors(self, design: Design, effect_codes: Array | None) -> Floats:
        """Return the standard errors of the predicted means for `design`. With fixed effects, it
        is demeaned by the levels `effect_codes`.
        """
        return prediction.compute_prediction_errors(self.solution, design)


@dataclass
class LeastSquaresState(FitState):
    """The state of a fit that has residuals."""

    def __getstate__(self) -> dict[str, Any]:
        """Include what `prediction` would compute from the rows.

        Under two-way clusters that takes time cubic in the levels, so it must be cached already.
        """
        state = super().__getstate__()
        solution = self.solution
        if solution.fixed_effects and solution.robust and solution.meat_root is not None:
            is_cheap = len(solution.robust.cluster_counts) < 2
            if is_cheap or "_effect_covariance" in vars(self):
                with suppress(InputError):  # the rows have changed, so `prediction` will raise
                    state["_effect_covariance"] = self._effect_covariance
        return state

    @property
    def estimator_name(self) -> str:
        return "WLS" if self.spec.is_weighted else "OLS"

    @property
    def estimator_description(self) -> str:
        return "Weighted least squares" if self.spec.is_weighted else "Ordinary least squares"

    def compute_residuals(self) -> Floats:
        """Return a new array of `Fit.resid`."""
        return prediction.compute_residuals(self.solution, self.get_in_memory_rows().design)

    def check_unmodified(self) -> None:
        """Raise InputError if the rows have changed since the fit. Costs one pass."""
        design = self.get_in_memory_rows().design
        check_unmodified(design, self.solution.scaling, self.solution.row_stats)

    def get_whitened(self) -> LeastSquaresState:
        """Return the fit whose weighted errors should be independent, which diagnostics test."""
        return self

    def estimate_covariance(
        self, estimator: CovarianceEstimator | None, rows: RowSource
    ) -> Solution:
        return apply_covariance(self.solution, rows, estimator)

    def compute_prediction_errors(self, design: Design, effect_codes: Array | None) -> Floats:
        solution = self.solution
        if solution.fixed_effects is None or effect_codes is None:
            return prediction.compute_prediction_errors(solution, design)
        if solution.meat_root is not None:
            return self._effect_covariance.compute_prediction_errors(solution, design, effect_codes)
        # Under the classical covariance, a level's mean is uncorrelated with the slopes.
        sigma = divide_silently(solution.residual_norm, np.sqrt(solution.df_resid))
        mean_errors = solution.fixed_effects.compute_mean_errors(sigma, effect_codes)
        slope_errors = prediction.compute_prediction_errors(solution, design)
        return np.asarray(np.hypot(slope_errors, mean_errors))

    @cached_property
    def _effect_covariance(self) -> EffectCovariance:
        if self.rows is None:
            raise InputError(
                "prediction needs the robust covariance of the absorbed effects, and this Fit was "
                "pickled without it. Call prediction once before pickling, or use predict for the "
                "means alone."
            )
        return estimate_effect_covariance(self.solution, self.get_in_memory_rows())
