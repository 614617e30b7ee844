"""The factorization of a moment matrix, and the layout in which the kernels exchange it.

For the moments M of [1 X y], T M T' = D with T unit lower triangular and D diagonal. Row j of T
holds the coefficients of column j's residual on the preceding columns.
"""

import math
from typing import NamedTuple

import numpy as np

from betahat.data.columns import Floats
from betahat.engine.runtime.kernels import moment_algebra

# The rows of a packed factor that follow the p rows of T. See ext/solver/basis.pxd.
_INVERSE_PIVOTS = moment_algebra.FACTOR_ROWS["INVERSE_PIVOTS"]
_INTERCEPT_TERMS = moment_algebra.FACTOR_ROWS["INTERCEPT_TERMS"]
_CONSTANT_RESIDUAL = moment_algebra.FACTOR_ROWS["CONSTANT_RESIDUAL"]
_CENTERED_SQUARES = moment_algebra.FACTOR_ROWS["CENTERED_SQUARES"]
_COLUMN_MEANS = moment_algebra.FACTOR_ROWS["COLUMN_MEANS"]


class LdlFactorization(NamedTuple):
    """The result of `moment_algebra.factorize_moments`."""

    params: Floats
    se_factors: Floats  # the classical standard errors for a `scaled_sigma` of 1
    rss: float  # in scaled units, as is `tss`
    tss: float
    rank: int
    spans_constant: bool
    is_well_conditioned: bool  # whether the regressors could be factorized in this precision
    meets_error_bound: bool  # whether the accuracy guarantee holds
    packed_factor: Floats

    def _get_named_row(self, row: int) -> Floats:
        return np.asarray(self.packed_factor[self.packed_factor.shape[1] + row])

    @property
    def inverse_pivots(self) -> Floats:
        """1 / D for [1 X], with 0 for a column that is not in the model."""
        return self._get_named_row(_INVERSE_PIVOTS)[:-1]

    @property
    def scaled_weight_sum(self) -> float:
        return float(self._get_named_row(_CENTERED_SQUARES)[0])

    @property
    def centered_squares(self) -> Floats:
        """`scaled_weight_sum`, then each regressor's centered sum of squares."""
        return self._get_named_row(_CENTERED_SQUARES)[:-1]

    @property
    def centered_tss(self) -> float:
        """The response's centered sum of squares, even if the model has no intercept."""
        return float(self._get_named_row(_CENTERED_SQUARES)[-1])

    @property
    def means(self) -> Floats:
        """0, then the means of the scaled regressors."""
        return self._get_named_row(_COLUMN_MEANS)[:-1]

    @property
    def constant_residual(self) -> Floats:
        """Without an intercept, the coefficients of the constant's residual on the regressors."""
        return self._get_named_row(_CONSTANT_RESIDUAL)[:-1]

    @property
    def residual_coefficients(self) -> Floats:
        """The high and low parts of the c for which c . [1 z] is the scaled residual."""
        row_count, p = self.packed_factor.shape
        has_low_parts = row_count > p + moment_algebra.NAMED_ROW_COUNT
        low_parts = self.packed_factor[-1] if has_low_parts else np.zeros(p)
        return np.array([self.packed_factor[p - 1], low_parts])

    @property
    def has_aliased_terms(self) -> bool:
        return any(map(math.isnan, self.params.tolist()))

    def get_null_vectors(self) -> Floats:
        """Return, for each aliased column, the v with v . [1 z] = 0 on the fitted rows."""
        is_aliased = self.inverse_pivots[1:] == 0
        return self.packed_factor[1 : len(is_aliased) + 1, :-1].compress(is_aliased, axis=0)

    def compute_basis(self) -> Floats:
        """Return the matrix that maps [1 z] to coordinates that are orthonormal over the rows."""
        units = np.sqrt(self.inverse_pivots)
        return np.asarray(self.packed_factor[: len(units), :-1] * units[:, None])

    def replace_intercept(self, level_count: int) -> LdlFactorization:
        """Return the factorization of demeaned columns, with `level_count` fixed effects in place
        of the intercept. Modifies `packed_factor` in place.
        """
        self.inverse_pivots[0] = 0
        rank = self.rank + level_count - 1
        return self._replace(params=self.params[1:], se_factors=self.se_factors[1:], rank=rank)


def pack_factor(basis: Floats, residual_coefficients: Floats, scaling: Floats) -> Floats:
    """Return a packed factor for an estimator that does not factorize moments of its own.

    Args:
        basis: A lower triangle that maps the last len(basis) columns of the scaled [1 X] to the
            regressors of the scores. Its diagonal is positive.
        residual_coefficients: The multipliers of the scaled [1 X] that are added to the scaled
            response to give the residual.
    """
    shifts, scales = scaling
    p = len(scales)
    packed = np.eye(p + moment_algebra.NAMED_ROW_COUNT, p)
    packed[p - 1, :-1] = residual_coefficients
    terms = slice(p - 1 - len(basis), p - 1)
    packed[terms, terms] = basis / basis.diagonal()[:, None]
    packed[p + _INVERSE_PIVOTS, terms] = basis.diagonal() ** 2
    scaled_shifts = np.append(-1, (shifts * scales)[1:-1])
    packed[p + _INTERCEPT_TERMS, :-1] = packed[: p - 1, :-1] @ scaled_shifts
    return packed


def build_factorization(
    params: Floats, basis: Floats, scaling: Floats, *, intercept: bool
) -> LdlFactorization:
    """Represent coefficients that were not estimated by least squares. See `pack_factor`.

    A NaN coefficient is omitted from the model. The sums of squares are set to 1.
    """
    shifts, scales = scaling
    is_estimated = ~np.isnan(params)
    coefficients = np.nan_to_num(params if intercept else np.append(0, params))
    coefficients[0] += coefficients[1:] @ shifts[1:-1]
    factor = LdlFactorization(
        params=params,
        se_factors=0 * params,
        rss=1,
        tss=1,
        rank=int(is_estimated.sum()),
        spans_constant=intercept,
        is_well_conditioned=True,
        meets_error_bound=True,
        packed_factor=pack_factor(basis, -coefficients * scales[-1] / scales[:-1], scaling),
    )
    factor.inverse_pivots[-len(params) :] *= is_estimated
    return factor
