"""The second stage of Fama-MacBeth: from each period's coefficients to their means."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from betahat.caller import warn
from betahat.data.columns import Array, Floats, Integers, find_valid_rows
from betahat.data.keys import Key
from betahat.data.time.frequency import Frequency
from betahat.data.time.time_index import TimeIndex
from betahat.engine.batch.execution import BatchSolution, compute_records
from betahat.engine.batch.records import FitRecords, Status
from betahat.engine.covariance.base import CovarianceEstimator
from betahat.engine.covariance.fama_macbeth import estimate_means
from betahat.engine.row_source import InMemoryRows
from betahat.engine.solution import Solution
from betahat.errors import AliasedWarning, InputError
from betahat.validation import format_names, format_row


class CoefficientSeries(NamedTuple):
    """The coefficients of the cross-sections."""

    params: Floats  # shape (periods, terms), with NaN where a coefficient is not estimable
    period_key: Key
    freq: Frequency | None  # that the user requested for `period_key`

    @property
    def is_used(self) -> Array:
        """Whether each period has any estimable coefficient."""
        return np.asarray(~np.isnan(self.params).all(axis=1))

    def build_time_index(self) -> tuple[TimeIndex, Integers]:
        """Return the time index of the periods, and the indices of those that it contains.

        An unused period may be off the regular cycle. Unused periods are excluded if the others
        have a regular step, which still makes them gaps.
        """
        indices = np.flatnonzero(self.is_used)
        time_index = self._index_periods(indices)
        if len(indices) < len(self.params) and not time_index.get_frequency().is_regular:
            indices = np.arange(len(self.params))
            time_index = self._index_periods(indices)
        return time_index, indices

    def _index_periods(self, indices: Integers) -> TimeIndex:
        time = [(self.period_key.name, self.period_key.take_native_values(indices))]
        return TimeIndex(len(indices), "series", time=time, freq=self.freq)


def build_coefficient_series(
    records: FitRecords, batch: BatchSolution, period_key: Key
) -> CoefficientSeries:
    """Return the estimable coefficients of each period. Warn if some are excluded.

    Raises:
        InputError: Fewer than two periods have a fit.
    """
    is_in_model = ~np.isnan(records.params).all(axis=0)  # a term that is always NaN is omitted
    is_aliased = records.compute_status() == Status.ALIASED
    params = _select_estimable(records.params, is_aliased, is_in_model, batch)
    series = CoefficientSeries(params, period_key, freq=None)
    if (used_count := series.is_used.sum()) < 2:
        raise InputError(
            f"Fama-MacBeth needs at least two periods that can be fitted, but has {used_count} of "
            f"{len(params):,}. Check `by`, and the rows in each period."
        )
    is_excluded = np.isnan(params) & is_in_model & is_aliased[:, None]
    if period_count := int(is_excluded.any(axis=1).sum()):
        names = format_names(compress(batch.rows.design.spec.names, is_excluded.any(axis=0)))
        warn(
            f"In {period_count:,} of {len(params):,} periods, a term is aliased or a reference "
            f"level has no rows. The means of {names} use only the periods in which they are "
            "estimable. See `periods.status`.",
            AliasedWarning,
        )
    time_index = batch.rows.data.time_index
    assert time_index
    return series._replace(freq=time_index.get_group_freq())


def _select_estimable(
    params: Floats, is_aliased: Array, is_in_model: Array, batch: BatchSolution
) -> Floats:
    """Return `params` with NaN for each coefficient that is in a period's linear dependence."""
    params = np.array(params)
    needs_refit = is_aliased & (np.isnan(params) & is_in_model).any(axis=1)
    if not needs_refit.any():
        return params
    problem = batch.problem
    spec = batch.rows.design.spec
    sizes = np.diff(problem.offsets)
    positions = np.flatnonzero(np.repeat(needs_refit, sizes))
    problem = problem._replace(
        order=positions if problem.order is None else problem.order[positions],
        offsets=np.append(0, sizes[needs_refit].cumsum()),
        strict_columns=np.pad(is_in_model[spec.intercept :], 1),
    )
    strict_records, _ = compute_records(batch.rows, problem, "drop")
    is_inestimable = np.isnan(strict_records["params"][0])
    params[needs_refit] = np.where(is_inestimable, np.nan, params[needs_refit])
    return params


def solve_fama_macbeth(
    series: CoefficientSeries, rows: InMemoryRows, estimator: CovarianceEstimator | None
) -> Solution:
    """Return the means of `series`, which was estimated on `rows`, with their covariance."""
    params = series.params
    time_index = None
    cluster_keys = [_select_period_clusters(key, rows) for key in rows.data.cluster_keys]
    if estimator and estimator.is_serial:
        time_index, indices = series.build_time_index()
        params = params[indices]
        cluster_keys = [key.select_rows(indices) for key in cluster_keys]
    return estimate_means(
        params, rows.design, estimator, time_index=time_index, cluster_keys=cluster_keys
    )


def _select_period_clusters(key: Key, rows: InMemoryRows) -> Key:
    """Return `key` with one row for each period. Raise InputError if it varies within one."""
    assert rows.data.time_index
    periods = rows.data.time_index.groups
    row_indices = periods.rows
    sizes = np.diff(periods.offsets)
    first_rows = row_indices[periods.offsets[:-1]]

    def find_mismatches() -> Array:
        return np.asarray(key.sort_keys[row_indices] != np.repeat(key.sort_keys[first_rows], sizes))

    if find_mismatches().any():  # perhaps only in dropped rows: compare with the first valid one
        is_valid = find_valid_rows(rows.design.columns, rows.design.weights, row_indices)
        period_indices = np.repeat(np.arange(len(sizes)), sizes)
        first_rows[period_indices[is_valid][::-1]] = row_indices[is_valid][::-1]
        if (is_mismatch := is_valid & find_mismatches()).any():
            raise InputError(
                f"Fama-MacBeth can only cluster whole periods, but {key.name!r} changes within "
                f"one, in {format_row(int(row_indices[is_mismatch.argmax()]))}. Use a key such as "
                "the year."
            )
    return key.select_rows(first_rows)
