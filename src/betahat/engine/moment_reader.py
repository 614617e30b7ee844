"""Choose a scaling for a Design, validate its rows and accumulate its moments."""

import sys

from betahat.data.design import Design
from betahat.engine import weight_range
from betahat.engine.categorical_moments import partition_design
from betahat.engine.moments import Method, MomentMatrix, compute_moments
from betahat.engine.row_passes import build_column_table, compute_column_ranges
from betahat.engine.row_validation import check_rows
from betahat.engine.runtime.kernels import moment_algebra, row_kernels

_MAX_RECENTERING_PASSES = 4


class MomentReader:
    """Reads the moments of one Design. The constructor makes the first pass, with `method`.

    Attributes:
        table: All the columns.
        nobs: The number of valid rows.

    Raises:
        InputError: A value is infinite, a weight is negative or underflows, or `missing` is
            "raise" and a value is missing.
    """

    __slots__ = ("_dense_moments", "_dense_table", "_partition", "nobs", "table")

    def __init__(self, design: Design, method: Method, missing: str) -> None:
        self.table = build_column_table(design)
        self._partition = partition_design(design)
        table = self._dense_table = self._partition.dense_table if self._partition else self.table

        # Estimate the scaling from a sample. If the sums leave the safe range, use all the rows.
        scaling = row_kernels.estimate_scaling(table)
        is_in_range = False
        if scaling is not None:
            moments = compute_moments(table, scaling, method)
            has_invalid_row = moments.row_stats.first_invalid_row >= 0
            if has_invalid_row or missing == "raise":
                check_rows(design.spec, self.table, moments.row_stats, missing)
            is_in_range = not has_invalid_row and moment_algebra.is_in_range(
                moments.values, scaling
            )
        if not is_in_range:
            scaling = row_kernels.compute_scaling_from_ranges(table, compute_column_ranges(table))
            moments = compute_moments(table, scaling, method)
            check_rows(design.spec, self.table, moments.row_stats, missing)
        if design.weights is not None and (not is_in_range or moments.scaling.item(1, 0) < 1):
            _check_weight_underflow(design, moments, checks_squares=not is_in_range)
        self._dense_moments = moments
        self.nobs = moments.nobs

    def get_first_moments(self) -> MomentMatrix:
        """Return the moments of the first pass."""
        moments = self._dense_moments
        return self._partition.expand_moments(moments) if self._partition else moments

    def compute_centered_moments(self, method: Method) -> MomentMatrix:
        """Return moments whose shifts are near the means, reading the rows again if necessary."""
        moments = self._dense_moments
        scaling = moments.scaling  # `recenter_scaling` modifies it in place
        for _ in range(_MAX_RECENTERING_PASSES):
            if not (self.nobs and moment_algebra.recenter_scaling(moments.values, scaling)):
                break
            moments = compute_moments(self._dense_table, scaling, moments.method)
        if method == "qr":  # needs the expanded dummies; the checksum stays that of the dense table
            scaling = self._partition.expand_scaling(scaling) if self._partition else scaling
            qr_moments = compute_moments(self.table, scaling, method)
            return qr_moments._replace(row_stats=moments.row_stats)
        if method != moments.method:
            row_stats = moments.row_stats
            moments = compute_moments(self._dense_table, scaling, method)
            moments = moments._replace(row_stats=row_stats)
        return self._partition.expand_moments(moments) if self._partition else moments


def compute_design_moments(design: Design, method: Method, missing: str = "drop") -> MomentMatrix:
    """Return the moments of `design`, with shifts that are near the means."""
    return MomentReader(design, method, missing).compute_centered_moments(method)


def _check_weight_underflow(design: Design, moments: MomentMatrix, *, checks_squares: bool) -> None:
    """Raise InputError if a scaled weight underflows or, with `checks_squares`, if a column varies
    only in rows whose weighted squares underflow.
    """
    assert design.weights is not None
    has_underflow = False
    if checks_squares:
        squares = moments.values[0].diagonal()
        has_underflow = ((squares > 0) & (squares < weight_range.MIN_SQUARES)).any()
    weight_scale = moments.scaling.item(1, 0)
    if has_underflow or weight_scale < 1.0:
        limits = weight_range.compute_weight_range(design.weights, design.row_count)
        if has_underflow or limits.smallest * weight_scale < sys.float_info.min:
            raise limits.make_error()
