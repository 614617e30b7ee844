"""A solved regression, without its columns."""

import math
from typing import NamedTuple

import numpy as np

from betahat.data.columns import Array, Floats, Integers
from betahat.engine.covariance.base import RobustCovariance
from betahat.engine.factorization import LdlFactorization
from betahat.engine.fixed_effects import FixedEffects
from betahat.engine.moments import Method
from betahat.engine.runtime.reduction import RowStats
from betahat.engine.runtime.threads import limit_blas_threads


class Solution(NamedTuple):
    """A factorization, with the scaling and the sample that it came from.

    A linear function of the coefficients is represented as the fitted value at a point u of the
    scaled columns [1 z]. That avoids the cancellation that large column offsets would cause.
    """

    factor: LdlFactorization
    scaling: Floats  # see `betahat.engine.row_passes`
    method: Method
    row_stats: RowStats
    row_count: int  # of the input, including dropped rows
    nobs: int
    df_resid: int
    fixed_effects: FixedEffects | None = None
    precisions: Floats | None = None  # see `betahat.engine.precision`
    robust: RobustCovariance | None = None  # None for the classical covariance

    @property
    def column_count(self) -> int:
        """The number of columns in [1 X y]."""
        return int(self.scaling.shape[1])

    @property
    def weight_sum(self) -> float:
        """The sum of the weights of the valid rows."""
        return self.factor.scaled_weight_sum / float(self.scaling[1, 0])

    @property
    def log_weight_sum(self) -> float:
        """The sum of the logarithms of the weights, for the likelihood."""
        row_stats = self.row_stats
        return row_stats.log_weight_sum - row_stats.valid_row_count * math.log(self.scaling[1, 0])

    # Degrees of freedom

    @property
    def df_model(self) -> int:
        return self.factor.rank - self.factor.spans_constant

    @property
    def df_slopes(self) -> int:
        """`df_model` without the fixed effects."""
        effects = self.fixed_effects
        return self.df_model - (effects.level_count - 1 if effects else 0)

    @property
    def df_test(self) -> int:
        """The degrees of freedom of t, and of the denominator of F."""
        return self.robust.df if self.robust else self.df_resid

    @property
    def df_by_term(self) -> Integers | int:
        if self.robust is None or self.robust.df_by_term is None:
            return self.df_test
        return self.robust.df_by_term

    def get_combination_df(self, combinations: Array) -> int:
        """Return the minimum degrees of freedom of the terms that any combination involves."""
        df = np.where(combinations.any(axis=0), self.df_by_term, self.df_test)
        return int(df.min()) if df.size else self.df_test

    # Units

    @property
    def scaled_sigma(self) -> float:
        """The residual standard error, in scaled units."""
        return math.sqrt(self.factor.rss / self.df_resid) if self.df_resid > 0 else math.nan

    @property
    def response_unit(self) -> float:
        """One scaled unit of the response, in the user's units."""
        return 1 / float(self.scaling[1, -1])

    @property
    def residual_norm(self) -> float:
        """The root of the rss, in the user's units."""
        return self.unscale_norm(self.factor.rss)

    def unscale_norm(self, scaled_squares: float) -> float:
        """Return the root of a scaled, weighted sum of squares, in the user's units."""
        return math.sqrt(scaled_squares / float(self.scaling[1, 0])) * self.response_unit

    def scale_combinations(self, combinations: Floats, intercept: bool) -> Floats:
        """Convert rows of multipliers of the coefficients to points u, as rows."""
        constant = combinations[:, :1] if intercept else np.zeros((len(combinations), 1))
        slopes = combinations[:, int(intercept) :]
        shifts, scales = self.scaling[:, 1:-1]
        return np.hstack([constant, slopes * scales - constant * (shifts * scales)])

    # Covariance

    @property
    def meat_root(self) -> Floats | None:
        """The square root of the robust meat, or None if there is none."""
        return self.robust.meat_root if self.robust else None

    @property
    def error_scale(self) -> float:
        """The factor of `compute_covariance_root` in a standard error."""
        return self.scaled_sigma if self.meat_root is None else 1.0

    def compute_covariance_root(self) -> Floats:
        """Return the matrix B for which the standard error at u is |B u| * `error_scale`."""
        basis = self.factor.compute_basis()
        if self.meat_root is None:
            return np.asarray(basis[self.factor.inverse_pivots > 0])
        with limit_blas_threads(self.column_count):
            return np.asarray(self.meat_root @ basis)

    def find_undefined_variances(self, points: Floats) -> Array:
        """Return, for each column u of `points`, whether its robust variance was not positive
        before any eigenvalue repair. Call it under `limit_blas_threads`.
        """
        robust = self.robust
        if robust is None or robust.meat_root is None or robust.variance_floor is None:
            return np.zeros(points.shape[1], bool)
        # The first eigenvalues are the zeros of the columns that are not in the model.
        omitted_count = np.count_nonzero(self.factor.inverse_pivots == 0)
        eigenvalues = np.square(robust.meat_root[omitted_count:]).sum(axis=1)
        if (eigenvalues > robust.variance_floor.trace()).all():
            return np.zeros(points.shape[1], bool)
        coordinates = self.factor.compute_basis() @ points
        magnitudes = np.abs(coordinates).max(axis=0)
        coordinates /= np.where(magnitudes > 0, magnitudes, 1)  # so that no square overflows
        variances = np.square(robust.meat_root @ coordinates).sum(axis=0)
        floors = (coordinates * (robust.variance_floor @ coordinates)).sum(axis=0)
        return np.asarray(variances < floors)
