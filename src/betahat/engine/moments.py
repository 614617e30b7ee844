"""The weighted cross-products of a model's columns, and their algebra."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from betahat.data.columns import Floats, Integers
from betahat.engine.row_passes import make_identity_scaling
from betahat.engine.runtime.kernels import ColumnTable, moment_algebra, row_kernels
from betahat.engine.runtime.reduction import MIN_PARALLEL_COST, Reducer, RowStats, reduce_rows
from betahat.engine.runtime.threads import check_cancellation, limit_blas_threads

# How moments are accumulated. All but "cholesky" are factorized in double-double.
type Method = Literal["cholesky", "double-double", "qr"]

# Each method's kernel, and its cost in nanoseconds for each row and each of the p² products.
_KERNELS = {
    "cholesky": (row_kernels.compute_moments, 0.022),
    "double-double": (row_kernels.compute_double_double_moments, 0.13),
    "qr": (row_kernels.compute_qr_moments, 0.15),
}


class MomentMatrix(NamedTuple):
    """The sums of w z z' over the valid rows, for the scaled columns z of [1 X y]."""

    values: Floats  # shape (2, p, p): the high and low parts of the upper triangle
    scaling: Floats  # see `betahat.engine.row_passes`
    method: Method
    row_stats: RowStats
    nobs: int  # the observations that the sums represent; a transform can change it

    def merge_moments(self, other: MomentMatrix, *, is_weighted: bool) -> MomentMatrix:
        """Return the moments of the rows of both, in a scaling that suits them all."""
        values, scaling = moment_algebra.merge_scaled_moments(
            self.values, self.scaling, other.values, other.scaling
        )
        if not is_weighted:  # the kernels do not scale implicit weights
            values /= scaling.item(1, 0)
            scaling[1, 0] = 1
        row_stats = self._rescale_row_stats(scaling).merge(other._rescale_row_stats(scaling))
        method = self.method if self.method == other.method else "cholesky"
        return MomentMatrix(values, scaling, method, row_stats, self.nobs + other.nobs)

    def _rescale_row_stats(self, scaling: Floats) -> RowStats:
        """Return `row_stats` for the weights as `scaling` scales them."""
        row_stats = self.row_stats
        log_ratio = math.log(scaling.item(1, 0)) - math.log(self.scaling.item(1, 0))
        if log_ratio == 0:
            return row_stats
        change = row_stats.valid_row_count * log_ratio
        return row_stats._replace(log_weight_sum=row_stats.log_weight_sum + change)

    def select_columns(self, indices: Integers) -> MomentMatrix:
        """Return the moments of the columns at `indices`. An index of -1 gives a zero column."""
        upper = np.triu(self.values)
        symmetric = np.pad(upper + np.triu(upper, 1).transpose(0, 2, 1), [(0, 0), (0, 1), (0, 1)])
        scaling = np.hstack([self.scaling, make_identity_scaling(1)])
        return self._replace(
            values=symmetric.take(indices, axis=1).take(indices, axis=2),
            scaling=scaling.take(indices, axis=1),
        )

    def transform_columns(self, *matrix_parts: Floats, scaling: Floats) -> MomentMatrix:
        """Return the moments A M A' of the scaled columns A z, computed in double-double.

        The sparse matrix A is the sum of `matrix_parts`. `scaling` is that of the new columns.
        """
        parts = np.stack(matrix_parts, axis=-1)
        entries = np.nonzero(parts)
        values = moment_algebra.transform_moments(
            self.values, len(parts), entries[0].copy(), entries[1].copy(), parts[entries]
        )
        return self._replace(values=values, scaling=scaling)

    def combine_regressors(self, matrix: Floats) -> MomentMatrix:
        """Return the moments of the new regressors `matrix` @ X, where X is not scaled."""
        matrix = np.pad(matrix, 1)
        matrix[0, 0] = matrix[-1, -1] = 1
        shifts, scales = self.scaling
        new_scales = np.where(matrix != 0, scales, np.inf).min(axis=1)
        new_scales[np.isinf(new_scales)] = 1
        ratios = np.zeros_like(matrix)
        np.divide(new_scales[:, None], scales, out=ratios, where=matrix != 0)
        scaling = np.array([(matrix * shifts).sum(axis=1), new_scales])
        return self.transform_columns(matrix * ratios, scaling=scaling)

    def divide_weights(self, divisor: float) -> MomentMatrix:
        """Return the moments with every weight divided by a power of 4 near `divisor`."""
        scaling = self.scaling.copy()
        scaling[1, 0] = math.ldexp(scaling[1, 0], math.frexp(divisor)[1] & ~1)
        return self._replace(scaling=scaling)

    def is_close(self, other: MomentMatrix) -> bool:
        """Return whether `other` has the same `nobs` and, up to rounding, the same sums."""
        if self.nobs != other.nobs:
            return False
        shifts, scales = self.scaling
        with np.errstate(all="ignore"):
            matrix = np.diag(scales / other.scaling[1])
            matrix[:, 0] = np.append(1, ((other.scaling[0] - shifts) * scales)[1:])
            rescaled = other.transform_columns(matrix, scaling=self.scaling).values.sum(axis=0)
            rescaled *= scales[0] / other.scaling[1, 0]
            differences = np.triu(np.abs(rescaled - self.values.sum(axis=0)))
            norms = np.sqrt(self.values[0].diagonal())
            return bool((differences <= 2.0**-42 * np.outer(norms, norms)).all())


def compute_moments(table: ColumnTable, scaling: Floats, method: Method) -> MomentMatrix:
    """Return the moments of the columns of `table`, in one parallel pass."""
    kernel, product_cost = _KERNELS[method]
    p = table.column_count + 1
    row_count = table.row_count
    row_cost = 0.5 * p + product_cost * p * p
    uses_blas = method == "qr" or (method == "cholesky" and row_kernels.uses_blas(table))
    if row_count * row_cost < MIN_PARALLEL_COST and not uses_blas:
        # `reduce_rows` would also use one range, but building a Reducer is 3% of a small fit.
        values, fields = kernel(table, scaling, check_cancellation, 0, row_count)
        row_stats = RowStats(*fields)
    else:
        range_cost = p * p * (6 + 0.18 * p if method == "qr" else 6)
        read_range = partial(kernel, table, scaling, check_cancellation)
        reducer = Reducer(read_range, moment_algebra.add_moments, row_cost, range_cost)
        with limit_blas_threads() if uses_blas else nullcontext():
            values, row_stats = reduce_rows(reducer, row_count)
    return MomentMatrix(values, scaling, method, row_stats, row_stats.valid_row_count)
