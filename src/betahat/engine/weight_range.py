"""Detect weights whose range exceeds what double-double moments can resolve.

A few rows of very large weight can dominate every norm, so that rank detection mistakes the other
rows for rounding error. Positive weights change neither the rank of a model nor whether it fits
exactly, so the same rows with equal weights reveal that mistake.
"""

import math
from typing import Any, NamedTuple

from betahat.data.columns import Array, ColumnBlock, as_floats
from betahat.engine.factorization import LdlFactorization
from betahat.engine.row_passes import compute_column_ranges
from betahat.engine.runtime.kernels import ColumnTable
from betahat.errors import InputError

# Below this ratio of the largest weight to the smallest, the weights are never the cause.
MAX_UNCHECKED_RATIO = 1e8
# Below this rss / tss, double-double moments give the rss to fewer than 10 digits.
MIN_RSS_RATIO = 1e-22
# Below this, a sum of squares may include terms that underflowed, or a pivot whose inverse
# overflows.
MIN_SQUARES = 1e-270


class WeightRange(NamedTuple):
    """The smallest and largest positive weight."""

    smallest: float = math.inf
    largest: float = 0

    def merge(self, other: WeightRange) -> WeightRange:
        return WeightRange(min(self.smallest, other.smallest), max(self.largest, other.largest))

    @property
    def is_extreme(self) -> bool:
        return self.largest > MAX_UNCHECKED_RATIO * self.smallest

    def make_error(self) -> InputError:
        return InputError(
            f"The weights range from {self.smallest:.3g} to {self.largest:.3g}, which is too wide "
            "for an accurate fit: the rows of small weight are lost to rounding. Cap the largest "
            "weights, or set negligible ones to 0."
        )


def compute_weight_range(weights: ColumnBlock, row_count: int) -> WeightRange:
    ranges = compute_column_ranges(ColumnTable([], weights, row_count))
    _, smallest, largest = ranges[:, 0].tolist()
    return WeightRange(smallest, largest)


def equalize_weights(weights: ColumnBlock) -> Array:
    """Return a weight of 1 for each row whose weight is positive, and 0 for the others."""
    return as_floats(weights) > 0


class PrecisionIndicators(NamedTuple):
    """The results that extreme weights can corrupt: scalars for one fit, or arrays for many."""

    slope_count: Any  # the rank, less 1 if the columns span a constant
    rss_ratio: Any  # rss / tss
    has_overflow: Any  # whether an inverse of the moments is out of range

    @classmethod
    def from_factor(cls, factor: LdlFactorization, tss: float) -> PrecisionIndicators:
        return cls(
            slope_count=factor.rank - factor.spans_constant,
            rss_ratio=factor.rss / tss if tss else math.nan,
            has_overflow=math.isnan(factor.rss) or math.inf in factor.se_factors.tolist(),
        )

    def is_suspect(self, max_slope_count: int) -> Any:
        is_unresolved = self.has_overflow | (self.rss_ratio < MIN_RSS_RATIO)
        return is_unresolved | (self.slope_count < max_slope_count)

    def has_lost_precision(self, unweighted: PrecisionIndicators) -> Any:
        is_rss_lost = self.rss_ratio < MIN_RSS_RATIO
        is_rss_lost &= unweighted.rss_ratio > 1e4 * self.rss_ratio + 1e-24
        is_rank_lost = self.slope_count < unweighted.slope_count
        return is_rss_lost | is_rank_lost | (self.has_overflow > unweighted.has_overflow)
