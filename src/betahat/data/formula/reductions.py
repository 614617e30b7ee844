"""Common aggregates, such as `x.mean()`, computed for all groups at once."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
lazy import pandas

from betahat.data.columns import Floats
from betahat.data.formula.functions import Call, is_column
from betahat.data.formula.groups import RowGroups
from betahat.data.formula.temporal import TemporalArray, get_days

_METHOD_NAMES = ("sum", "mean", "var", "std", "min", "max")
_FUNCTION_NAMES = (*_METHOD_NAMES, "median", "quantile", "percentile")
# Maps each function to (statistic, skips_missing).
_STATISTICS: dict[Any, tuple[str, bool]] = (
    {getattr(np, name): (name, False) for name in _FUNCTION_NAMES}
    | {getattr(np, f"nan{name}"): (name, True) for name in _FUNCTION_NAMES}
    | {len: ("size", False), np.size: ("size", False)}
)
# The one keyword argument that the vectorized form of each statistic supports.
_PARAMETER_NAMES = {"quantile": "q", "percentile": "q", "var": "ddof", "std": "ddof"}


class Reduction(NamedTuple):
    """A statistic of one column. `parameter` is the ddof of a variance, or a quantile's q."""

    statistic: str
    column: Floats | TemporalArray
    skips_missing: bool
    parameter: float = 0

    @property
    def is_temporal_extremum(self) -> bool:
        """Whether the result is the minimum or maximum of dates or durations."""
        return isinstance(self.column, TemporalArray) and self.statistic in ("min", "max")

    def compute_temporal_extremum(self) -> TemporalArray:
        assert isinstance(self.column, TemporalArray)
        return TemporalArray(getattr(self.column.ticks, self.statistic)(skipna=self.skips_missing))

    def compute_by_group(self, groups: RowGroups) -> Any:
        """Return each group's statistic in an array, or a Temporal if `is_temporal_extremum`."""
        column = get_days(self.column)
        if self.statistic == "size":
            return groups.row_counts.astype(np.int64)
        if self.statistic == "sum":
            return compute_group_sums(column, groups)[0]
        if self.statistic == "mean":
            return compute_group_means(column, groups)
        if self.statistic in ("var", "std"):
            means = compute_group_means(column, groups)
            variances = compute_group_mean_squares(column, means, groups, self.parameter)
            return variances if self.statistic == "var" else np.sqrt(variances)
        values = getattr(self.column, "ticks", column) if self.is_temporal_extremum else column
        codes = np.where(groups.group_indices < groups.group_count, groups.group_indices, -1)
        keys = pandas.Categorical.from_codes(
            codes, pandas.RangeIndex(groups.group_count), validate=False
        )
        group_by = pandas.Series(values, copy=False).groupby(keys, observed=False)
        if self.statistic == "quantile":
            return group_by.quantile(self.parameter).to_numpy()
        result = group_by.agg(self.statistic)
        return (
            TemporalArray(pandas.Index(result)) if self.is_temporal_extremum else result.to_numpy()
        )


def identify_reduction(call: Call, row_count: int) -> Reduction | None:
    """Return the Reduction that `call` computes, or None if it has no vectorized form."""
    function, arguments, keywords = call
    if isinstance(call.receiver, np.ndarray | TemporalArray) and function.__name__ in _METHOD_NAMES:
        function = getattr(np, function.__name__)
        arguments = [call.receiver, *arguments]
    # Compare by identity, since a caller's function may not be hashable.
    entry = next((entry for key, entry in _STATISTICS.items() if key is function), None)
    if entry is None or not arguments:
        return None
    statistic, skips_missing = entry
    column, *parameters = arguments
    if not is_column(days := get_days(column), row_count) or days.dtype != np.float64:
        return None
    is_quantile = statistic in ("quantile", "percentile")
    if set(keywords) - {_PARAMETER_NAMES.get(statistic)} or (parameters and not is_quantile):
        return None
    parameters += keywords.values()
    if len(parameters) > 1 or not all(isinstance(value, Real) for value in parameters):
        return None
    if is_quantile and not parameters:
        return None
    if statistic == "percentile":
        return Reduction("quantile", column, skips_missing, parameters[0] / 100)
    return Reduction(statistic, column, skips_missing, *parameters)


def compute_group_sums(column: Floats, groups: RowGroups) -> tuple[Floats, Floats]:
    """Return each group's sum and count of its non-missing values."""
    if not np.isnan(column.max(initial=0)):
        return groups.sum_by_group(column), groups.row_counts
    is_present = ~np.isnan(column)
    return groups.sum_by_group(np.where(is_present, column, 0)), groups.sum_by_group(is_present)


def compute_group_means(column: Floats, groups: RowGroups) -> Floats:
    """Return each group's mean of its non-missing values.

    A second pass corrects the rounding error of the first, so the mean of a constant is exact.
    """
    sums, counts = compute_group_sums(column, groups)
    means = sums / counts
    return means + compute_group_sums(groups.subtract_by_group(column, means), groups)[0] / counts


def compute_group_mean_squares(
    column: Floats, centers: Floats, groups: RowGroups, ddof: float
) -> Floats:
    """Return each group's sum of squares about its center, divided by its count minus `ddof`.

    It is NaN where that divisor is not positive.
    """
    deviations = groups.subtract_by_group(column, centers)
    sums, counts = compute_group_sums(np.square(deviations, out=deviations), groups)
    return sums / np.where(counts > ddof, counts - ddof, np.nan)
