"""The interface of a covariance estimator, and the values that it exchanges with the kernels."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np

from betahat.data.columns import Array, Floats, Integers
from betahat.engine.row_source import InMemoryRows, RowSource
from betahat.engine.runtime.kernels import ColumnTable
from betahat.engine.runtime.reduction import RowStats
from betahat.errors import InputError


class ScoreSpec(NamedTuple):
    """Defines a row's scores: its regressors in an orthonormal basis, times its residual.

    The basis and the residual are independent linear functions of the row's columns, which
    `betahat.engine.factorization.pack_factor` packs. The kernels read the first five fields.
    """

    packed_factor: Floats
    scaling: Floats
    use_double_double: bool = False
    rss: float = 1  # scaled; only influence measures use it
    score_transform: Floats | None = None  # maps the scores to another basis
    expected_row_stats: RowStats | None = None  # of the fit's own pass, to detect modified rows
    has_residual_df: bool = True
    residual_scale: float = 1  # converts these residuals to the scaled units of the solution

    @property
    def score_count(self) -> int:
        """The number of columns in [1 X]."""
        return int(self.scaling.shape[1]) - 1


class CovarianceSpec(NamedTuple):
    """How the kernels combine the scores of in-memory rows. They read these fields.

    The scores are combined row by row, with Bartlett weights (`is_serial`) or by cluster
    (`cluster_codes`). The three kinds cannot be mixed.
    """

    # With fixed effects: see `FixedEffects.build_leverage_column` and `build_singleton_mask`.
    inverse_group_weights: ColumnTable | None = None
    is_singleton: Array | None = None
    leverage_exponent: int = 0  # a squared score is divided by (1 - leverage) to this power
    is_serial: bool = False
    lags: int | None = None  # None for the default of each fit
    order: Integers | None = None  # this field and the next are a `TimeOrder`
    period_indices: Integers | None = None
    # For one key, or for two and their intersection: each row's code, and the number of codes.
    # The code of a cluster that has one row may be -1.
    cluster_codes: tuple[tuple[Array, int], ...] = ()

    @classmethod
    def from_rows(cls, rows: InMemoryRows, **fields: Any) -> CovarianceSpec:
        """Return a spec with `fields` and those that the fixed effects of `rows` determine."""
        assert not (fields.get("is_serial") and fields.get("cluster_codes"))
        if (effects := rows.fixed_effects) is None:
            return cls(**fields)
        return cls(effects.build_leverage_column(), effects.build_singleton_mask(), **fields)


class MeatTerms(NamedTuple):
    """The meat of a sandwich: one term, or three for two cluster keys and their intersection."""

    matrices: Floats  # shape (terms, score_count, score_count); only the upper triangles are read
    cluster_counts: tuple[int, ...] = (0,)  # by term: the G of a factor G / (G - 1), or 0
    divisor: float = 1  # of every term


class CovarianceEstimator(ABC):
    """A robust covariance. It holds no rows, so that it can be pickled with a fit."""

    # Whether it allows for autocorrelation, and so depends on the time order of the rows.
    is_serial = False
    # Whether fixed effects that are nested in its clusters count as one parameter.
    discounts_nested_effects = False

    @property
    @abstractmethod
    def label(self) -> str:
        """The value of `Fit.cov`."""

    @abstractmethod
    def compute_meat(self, rows: RowSource, scores: ScoreSpec) -> MeatTerms:
        """Return the meat. `betahat.engine.covariance.scores` runs kernels on the chunks."""

    def compute_small_sample_factor(self, nobs: Any, parameter_count: Any) -> Any:
        """Return the factor of the covariance, except any G / (G - 1). Accepts arrays of fits."""
        return nobs / compute_positive_df(nobs, parameter_count)

    def compute_df(self, df_resid: Any, cluster_count: Any) -> Any:
        """Return the degrees of freedom of t, if the meat has clusters. Accepts arrays of fits."""
        return df_resid

    def check_applicable(self, rows: RowSource) -> None:  # noqa: B027 (optional hook)
        """Raise InputError if the estimator is not valid for these rows."""

    def resolve_defaults(self, nobs: int) -> Self:
        """Return the estimator with the parameters that depend on `nobs` filled in."""
        return self

    def build_kernel_spec(self, rows: InMemoryRows) -> CovarianceSpec:
        """Describe the estimator for batches, and for predictions under `absorb`.

        Those compute the meat themselves, so only an estimator that is exactly one of the three
        kinds of `CovarianceSpec` can override this.
        """
        raise InputError(
            f"The covariance {self.label} does not support many fits in one call, or the standard "
            "errors of absorbed effects. Use another cov."
        )

    @property
    def leverage_exponent(self) -> int:
        """See `CovarianceSpec`."""
        return 0


def compute_positive_df(nobs: Any, parameter_count: Any) -> Any:
    """Return `nobs` - `parameter_count`, or NaN where that is not positive."""
    return np.where(nobs > parameter_count, nobs - parameter_count, np.nan)


class RobustCovariance(NamedTuple):
    """An estimated covariance, in the solution's orthonormal basis.

    A perfect fit has only the first three fields.
    """

    estimator: CovarianceEstimator
    df: int
    cluster_counts: tuple[int, ...]  # for each key
    meat_root: Floats | None = None  # R with meat = R'R: scaled eigenvectors, in ascending order
    bse: Floats | None = None
    fvalue: float = math.nan
    is_clipped: bool = False  # whether negative eigenvalues of the meat were set to 0
    variance_floor: Floats | None = None  # that repair, plus the rounding error of the meat
    df_by_term: Integers | None = None  # for Fama-MacBeth, where each term has its own periods
