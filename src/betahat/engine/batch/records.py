"""The record that the kernels write for each fit of a batch. See ext/batch/fit_records.pxd."""

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np

from betahat.data.columns import Array, Floats
from betahat.engine.covariance.base import CovarianceEstimator
from betahat.engine.fixed_effects import FixedEffects
from betahat.engine.runtime.kernels import batch_kernels


class Status(IntEnum):
    """The outcome of one of many fits.

    Attributes:
        OK: Every coefficient was estimated.
        TOO_FEW_ROWS: There were fewer than `min_nobs` valid rows. All results are NaN.
        ALIASED: Some coefficients are NaN, because their columns are collinear in this fit.
        EXTREME_WEIGHTS: The weights have too wide a range for an accurate fit. All results are NaN.
    """

    OK = 0
    TOO_FEW_ROWS = 1
    ALIASED = 2
    EXTREME_WEIGHTS = 3


# The bits of the `flags` field.
_SPANS_CONSTANT = batch_kernels.FIT_FLAGS["SPANS_CONSTANT"]
_HAS_ALIASED_TERMS = batch_kernels.FIT_FLAGS["HAS_ALIASED_TERMS"]
_TOO_FEW_ROWS = batch_kernels.FIT_FLAGS["TOO_FEW_ROWS"]
_EXTREME_WEIGHTS = batch_kernels.FIT_FLAGS["EXTREME_WEIGHTS"]
_NO_FIT = _TOO_FEW_ROWS | _EXTREME_WEIGHTS


@lru_cache(maxsize=64)
def get_record_dtype(
    term_count: int, *, has_decay: bool = False, is_robust: bool = False
) -> np.dtype[Any]:
    return np.dtype(
        [
            ("params", np.float64, (term_count,)),
            ("bse", np.float64, (term_count,)),
            *batch_kernels.get_statistics_fields(has_decay=has_decay, is_robust=is_robust),
        ]
    )


@lru_cache(maxsize=64)
def get_narrow_record_dtype(term_count: int) -> np.dtype[Any]:
    """Return the dtype of a record that has only `params`, `nobs`, `rank` and `flags`."""
    count_fields = batch_kernels.get_statistics_fields(has_decay=False, is_robust=False)[:3]
    return np.dtype([("params", np.float64, (term_count,)), *count_fields])


def make_empty_record(dtype: np.dtype[Any], status: Status) -> Any:
    """Return a record without a fit, and with an `nobs` of 0."""
    record = np.full(dtype.itemsize // 8, np.nan).view(dtype)
    record["nobs"] = 0
    record["rank"] = 0
    record["flags"] = _EXTREME_WEIGHTS if status == Status.EXTREME_WEIGHTS else _TOO_FEW_ROWS
    return record[0]


@dataclass(frozen=True)
class FitRecords:
    """A structured array of records, and the statistics that are decoded from it."""

    array: Array
    estimator: CovarianceEstimator | None = None
    # With fixed effects, the kernels fit the demeaned columns and a constant. These two are set
    # when `array` has been converted to the fits with a dummy for each level.
    fixed_effects: FixedEffects | None = None
    demeaned_total_norm: Floats | None = None
    has_decay: bool = False

    def has_field(self, name: str) -> bool:
        return name in (self.array.dtype.names or ())

    @property
    def is_narrow(self) -> bool:
        return not self.has_field("bse")

    @property
    def has_df(self) -> bool:
        """Whether `df_resid` and `df_test` are available. Narrow records can lack their fields."""
        return not self.is_narrow or not (self.has_decay or self.estimator)

    @property
    def params(self) -> Floats:
        return self.array["params"][..., int(self.fixed_effects is not None) :]

    @property
    def bse(self) -> Floats:
        return self.array["bse"][..., int(self.fixed_effects is not None) :]

    @property
    def has_fit(self) -> Array:
        return np.asarray(self.array["flags"] & _NO_FIT == 0)

    @property
    def has_nan_params(self) -> Array:
        """Whether each record has an aliased term, or no fit."""
        return np.asarray(self.array["flags"] & (_HAS_ALIASED_TERMS | _NO_FIT) != 0)

    @property
    def absorbed_df(self) -> Array | int:
        """The number of fixed effects, less the one that the constant stands for."""
        if self.fixed_effects is None:
            return 0
        return np.asarray(self.has_fit * (self.fixed_effects.count_levels() - 1), np.int32)

    @property
    def rank(self) -> Array:
        """The rank, or 0 without a fit."""
        rank = self.array["rank"].astype(np.int32)
        return np.asarray(rank + self.absorbed_df if self.fixed_effects else rank)

    @property
    def df_model(self) -> Floats:
        spans_constant: Array = self.array["flags"] & _SPANS_CONSTANT != 0
        return np.where(self.has_fit, self.rank - spans_constant, np.nan)

    @property
    def df_resid(self) -> Floats:
        if self.has_field("df_resid"):  # under decay it is not an integer
            return self.array["df_resid"]
        nobs: Array = self.array["nobs"]
        return np.where(self.has_fit, nobs - self.rank, np.nan)

    @property
    def df_test(self) -> Floats:
        """The degrees of freedom of t, and of the denominator of F."""
        if self.estimator is None:
            return self.df_resid
        cluster_counts = self.array["cluster_count"]
        cluster_counts = np.where(self.has_fit & (cluster_counts > 1), cluster_counts, np.nan)
        return np.asarray(self.estimator.compute_df(self.df_resid, cluster_counts))

    def compute_status(self) -> Array:
        flags = self.array["flags"].copy()  # a contiguous copy is faster to read three times
        status = np.full(flags.shape, Status.OK, np.int8)
        status[flags & _HAS_ALIASED_TERMS != 0] = Status.ALIASED
        status[flags & _TOO_FEW_ROWS != 0] = Status.TOO_FEW_ROWS
        status[flags & _EXTREME_WEIGHTS != 0] = Status.EXTREME_WEIGHTS
        return status
