"""The heteroskedasticity-consistent covariances HC0 to HC3."""

from dataclasses import dataclass
from typing import Any

from betahat.data.columns import Floats
from betahat.engine.covariance.base import (
    CovarianceEstimator,
    CovarianceSpec,
    MeatTerms,
    ScoreSpec,
    compute_positive_df,
)
from betahat.engine.covariance.scores import reduce_scores
from betahat.engine.row_source import InMemoryRows, RowSource
from betahat.engine.runtime.kernels import covariance_kernels
from betahat.errors import InputError
from betahat.validation import format_row

_LEVERAGE_EXPONENTS = {"HC2": 1, "HC3": 2}

# A meat, and the first row whose leverage is 1: its index or label, or -1 if there is none.
type _RowMeat = tuple[Floats, Any]


@dataclass(frozen=True)
class HeteroskedasticCovariance(CovarianceEstimator):
    """The meat is the sum of each row's outer product of scores."""

    name: str

    @property
    def label(self) -> str:
        return self.name

    @property
    def leverage_exponent(self) -> int:
        return _LEVERAGE_EXPONENTS.get(self.name, 0)

    def compute_small_sample_factor(self, nobs: Any, parameter_count: Any) -> Any:
        df = compute_positive_df(nobs, parameter_count)
        return (nobs if self.name == "HC1" else df) / df

    def build_kernel_spec(self, rows: InMemoryRows) -> CovarianceSpec:
        return CovarianceSpec.from_rows(rows, leverage_exponent=self.leverage_exponent)

    def compute_meat(self, rows: RowSource, scores: ScoreSpec) -> MeatTerms:
        def read_chunk(chunk: InMemoryRows) -> _RowMeat:
            kernel = covariance_kernels.compute_row_meat
            spec = self.build_kernel_spec(chunk)
            meat, row_index = reduce_scores(kernel, _merge_row_meats, chunk, scores, spec)
            return meat, -1 if row_index < 0 else format_row(row_index)

        meat, row_label = rows.reduce_chunks(read_chunk, _merge_row_meats)
        if row_label != -1 and scores.has_residual_df:
            raise InputError(
                f"{self.name} is undefined, because {row_label} has a leverage of 1: the fit must "
                "pass through it, as when a dummy is 1 in that row alone. Remove the row, or use "
                "cov='HC1'."
            )
        return MeatTerms(meat[None])


def _merge_row_meats(first: _RowMeat, second: _RowMeat) -> _RowMeat:
    return first[0] + second[0], second[1] if first[1] == -1 else first[1]
