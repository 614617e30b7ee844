"""The Newey-West heteroskedasticity- and autocorrelation-consistent covariance."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from betahat.data.columns import Floats
from betahat.engine.covariance.base import CovarianceEstimator, CovarianceSpec, MeatTerms, ScoreSpec
from betahat.engine.covariance.scores import reduce_scores
from betahat.engine.row_source import InMemoryRows, RowSource
from betahat.engine.runtime.kernels import covariance_kernels
from betahat.errors import InputError


@dataclass(frozen=True)
class NeweyWestCovariance(CovarianceEstimator):
    """The Bartlett-weighted meat, as the outer products of moving sums of `lags` + 1 scores."""

    lags: int | None  # None for the default, which depends on the number of observations
    is_serial = True

    @property
    def label(self) -> str:
        return "Newey-West" if self.lags is None else f"Newey-West({self.lags})"

    @property
    def bandwidth(self) -> int:
        """The number of periods in a moving sum."""
        return 1 + (self.lags or 0)

    def resolve_defaults(self, nobs: int) -> Self:
        lags = covariance_kernels.compute_default_lags(nobs) if self.lags is None else self.lags
        if lags >= max(nobs, 1):
            raise InputError(
                f"Newey-West has {lags:,} lags, but the fit has only {nobs:,} rows. Use fewer lags."
            )
        return type(self)(lags)

    def build_kernel_spec(self, rows: InMemoryRows) -> CovarianceSpec:
        order, period_indices = rows.get_time_order("Newey-West")
        return CovarianceSpec.from_rows(
            rows, is_serial=True, lags=self.lags, order=order, period_indices=period_indices
        )

    def compute_meat(self, rows: RowSource, scores: ScoreSpec) -> MeatTerms:
        def read_chunk(chunk: InMemoryRows) -> Floats:
            kernel = covariance_kernels.compute_hac_meat
            spec = self.build_kernel_spec(chunk)
            return reduce_scores(kernel, _merge_sums, chunk, scores, spec, lookback=self.bandwidth)

        sums = rows.reduce_chunks(read_chunk, _merge_sums, lookback=self.bandwidth)
        return MeatTerms(sums.sum(axis=0)[None], divisor=self.bandwidth)


def _merge_sums(first: Floats, second: Floats) -> Floats:
    """Each holds a range's meat, and the part to add if the series ends with that range."""
    return np.array([first[0] + second[0], second[1]])
