"""The series and period of each row, for lags, trends and serial statistics."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from betahat._ext import time_periods as kernels
from betahat.data.columns import Array, Floats, Integers
from betahat.data.grouping import GroupIndex, NamedColumns, group_rows, sort_by_time
from betahat.data.keys import Key, encode_key
from betahat.data.time import messages
from betahat.data.time.frequency import FixedFrequency, Frequency, RowFrequency, SelectedFrequency
from betahat.data.time.inference import sample_steps
from betahat.data.time.options import resolve_frequency
from betahat.data.time.snapshot import ColumnSnapshot
from betahat.data.time.values import TimeValues, decode_time
from betahat.errors import InputError
from betahat.validation import format_row

type RowStructure = Literal["series", "groups", "windows", "chunk", "new"]
type SeriesId = tuple[int | str, ...]  # a cache key; see TimeIndex._compute_series_id

ROW_FREQUENCY = RowFrequency(allows_ties=True)  # the parsed value of freq="rows"


class SortedSeries(NamedTuple):
    """Rows sorted by series and time, with the range of the steps in the time's sort keys."""

    group_index: GroupIndex
    min_step: int
    max_step: int


class PeriodIndex(NamedTuple):
    """The period at each position of `series`."""

    series: GroupIndex
    # Nondecreasing. Differences within a series count periods, and consecutive series are
    # kernels.MAX_STEP apart. None if the positions of each series are consecutive periods.
    period_indices: Integers | None
    gap_count: int = 0
    first_duplicate_position: int = -1  # the first that repeats a period, or -1


class TimeIndex:
    """The `by`, `time` and `freq` of a call. Nothing is decoded or sorted until it is needed.

    Args:
        row_count: The number of rows.
        row_structure: How the rows are used:
            "series": in one fit.
            "groups": in one fit per group of `by`. A group may be a series or a cross-section.
            "windows": in moving windows, with one series per group of `by`.
            "chunk": as consecutive rows of a streamed series.
            "new": for prediction. These rows have no time.
        by: The columns that group the rows.
        time: A list of the time column, or an empty list.
        freq: The parsed `freq` argument, or None to infer the frequency.
        frequency: The frequency, if it has already been resolved on a larger table.
        offset: The number of periods before the first row.
        multi_index: The pandas MultiIndex of the rows, if any, which indicates a panel.
    """

    # Class-level defaults keep construction fast, since most fits never use their TimeIndex.
    _snapshot: ColumnSnapshot | None = None
    _inference_series: GroupIndex | None = None  # the series used to resolve the frequency
    _panel_keys: Sequence[Key] = ()  # the series keys of the first lag that has by=
    _trend_term = ""  # the text of the last trend or season term
    _single_series_term = ""  # the text of the last term that assumed one series in input order

    def __init__(
        self,
        row_count: int,
        row_structure: RowStructure,
        by: NamedColumns | None = None,
        time: NamedColumns | None = None,
        *,
        freq: Frequency | None = None,
        frequency: Frequency | None = None,
        offset: int = 0,
        multi_index: Any = None,
    ) -> None:
        self.row_count = row_count
        self.row_structure = row_structure
        self.by = by or []
        self.time = time or []
        self.freq = freq
        self._frequency = frequency
        self._offset = offset
        self._multi_index = multi_index

    @cached_property
    def _sorted_series(self) -> dict[SeriesId, SortedSeries]:
        return {}

    @cached_property
    def _period_indexes(self) -> dict[SeriesId, PeriodIndex]:
        return {}

    # Order

    def snapshot_time_column(self) -> None:
        """Make later uses of the time column raise if it has been modified in place."""
        self._snapshot = ColumnSnapshot(self.time[0][1])

    @cached_property
    def values(self) -> TimeValues:
        """The decoded time column."""
        name, column = self.time[0]
        self._check_unmodified()
        return decode_time(
            self._snapshot.column if self._snapshot else column, name, self.row_count
        )

    def _check_unmodified(self) -> None:
        if self._snapshot and self._snapshot.is_modified():
            raise InputError(
                f"The time column {self.time[0][0]!r} was changed in place after the fit, so the "
                "row order cannot be recovered. Refit the model."
            )

    @cached_property
    def groups(self) -> GroupIndex:
        """The rows grouped by the call's `by`, in input order within each group."""
        return group_rows(self.by, self.row_count)

    @property
    def _group_keys(self) -> list[Key]:
        return self.groups.keys if self.by else []

    @property
    def sorted_groups(self) -> GroupIndex:
        """The rows grouped by the call's `by`, in time order within each group."""
        return self._sort_series(self._group_keys).group_index

    def check_order(self) -> None:
        """Raise if a chunk is not sorted by time."""
        self._sort_series([])

    @property
    def has_tied_times(self) -> bool:
        return bool(self.time) and self._sort_series(self._group_keys).min_step == 0

    @property
    def has_panel_lags(self) -> bool:
        return bool(self._panel_keys)

    @property
    def series_keys(self) -> list[Key]:
        """The keys of the call's `by`, followed by those of a lag's `by`."""
        return [*self._group_keys, *self._panel_keys] if self.by or self._panel_keys else []

    def _compute_series_id(self, keys: Sequence[Key]) -> SeriesId:
        """Identify each key by its index in the call's `by`, or else by its name in the table."""
        indices = {id(key.column): index for index, key in enumerate(self._group_keys)}
        return tuple(indices.get(id(key.column), key.name) for key in keys)

    def _sort_series(self, keys: Sequence[Key]) -> SortedSeries:
        """Return the rows grouped by `keys` and sorted by time. The result is cached."""
        series_id = self._compute_series_id(keys)
        if series_id not in self._sorted_series:
            is_group_keys = series_id == self._compute_series_id(self._group_keys)
            series = self.groups if is_group_keys else group_rows(keys, self.row_count)
            steps: tuple[int, int] | None = 1, 1
            if self.time:
                series = series._replace(time=self.values.key)
                times = self.values.key.sort_keys
                steps = kernels.measure_steps(times, series.order, series.offsets)
                if steps is None:  # not sorted
                    self._check_sortable()
                    series = sort_by_time(series)
                    steps = kernels.measure_steps(times, series.order, series.offsets)
            assert steps
            self._sorted_series[series_id] = SortedSeries(series, *steps)
        return self._sorted_series[series_id]

    def _check_sortable(self) -> None:
        """Raise for unsorted rows of a stream, which cannot be sorted one chunk at a time."""
        if self.row_structure == "chunk":
            time = self.values
            row = 1 + int(np.argmax(time.key.sort_keys[1:] < time.key.sort_keys[:-1]))
            raise InputError(
                f"The source is not sorted by {time.key.name!r}: {time.format_value(row)} in "
                f"{format_row(row)} follows {time.format_value(row - 1)}. Sort it first."
            )

    # Periods

    def get_frequency(self, series: GroupIndex | None = None) -> Frequency:
        """Return the frequency. The first call resolves it from the steps within `series`."""
        if self._frequency is None:
            series = series or self.sorted_groups
            self._frequency = self._resolve_frequency(series)
            self._inference_series = series
        return self._frequency

    def _resolve_frequency(self, series: GroupIndex) -> Frequency:
        if not self.time:
            return ROW_FREQUENCY
        time = self.values
        if time.is_ordinal and self.freq is None:
            return FixedFrequency(1)
        sample = sample_steps(time, series)
        return resolve_frequency(self.freq, sample, time.key.name, time.declared_frequency)

    def _get_period_index(self, keys: Sequence[Key]) -> PeriodIndex:
        """Return the periods within the series that `keys` identify. The result is cached."""
        series_id = self._compute_series_id(keys)
        if series_id not in self._period_indexes:
            if "values" in self.__dict__:  # the cached values may be a view of the user's array
                self._check_unmodified()
            self._period_indexes[series_id] = self._build_period_index(self._sort_series(keys))
        return self._period_indexes[series_id]

    def _build_period_index(self, sorted_series: SortedSeries) -> PeriodIndex:
        series, min_step, max_step = sorted_series
        is_one_series = len(series.offsets) == 2 and series.offsets[-1] == self.row_count
        if is_one_series and not self.time:
            return PeriodIndex(series, None)
        if series.offsets[-1] == 0:  # every row has a missing key
            return PeriodIndex(series, np.zeros(0, np.int64))
        if not self.time:
            self._check_index_order(series)
        frequency = self.get_frequency(series)
        if is_one_series and (
            frequency == ROW_FREQUENCY
            or min_step == max_step == frequency.get_tick_count(self.values)
        ):
            return PeriodIndex(series, None)
        if frequency == ROW_FREQUENCY:
            periods = np.arange(series.offsets[-1])
        else:
            periods = frequency.compute_periods(self.values, series)
        # Overwrite `periods` in place, unless it is a view of the time column.
        is_view = self.time and np.may_share_memory(periods, self.values.values)
        period_indices = np.empty_like(periods) if is_view else periods
        counts = kernels.compute_period_indices(periods, series.offsets, period_indices)
        adjacent_count, gap_count, first_duplicate_position, first_sparse_series = counts
        if (
            self.row_structure != "chunk"
            and gap_count
            and (first_sparse_series >= 0 or not adjacent_count)
        ):
            steps = np.diff(period_indices)
            steps[series.offsets[1:-1] - 1] = 0  # exclude the steps between series
            start = int(series.offsets[max(first_sparse_series, 0)])
            step = messages.TimeStep(self.values, series, start + int(np.argmax(steps[start:] > 0)))
            raise messages.make_no_adjacent_rows_error(
                step.format_step(), frequency, step_gcd=int(np.gcd.reduce(steps))
            )
        is_consecutive = is_one_series and adjacent_count == self.row_count - 1
        return PeriodIndex(
            series, None if is_consecutive else period_indices, gap_count, first_duplicate_position
        )

    def _check_unique_periods(self, index: PeriodIndex, purpose: str, is_lag: bool) -> None:
        if index.first_duplicate_position >= 0:
            step = messages.TimeStep(self.values, index.series, index.first_duplicate_position - 1)
            raise messages.make_duplicate_period_error(step, self.get_frequency(), purpose, is_lag)

    def get_serial_index(self, purpose: str) -> PeriodIndex:
        """Return the periods within the call's groups. `purpose` names the caller in errors."""
        if not self.by and self._panel_keys:
            raise InputError(
                f"The table is a panel, because a lag has by=, but {purpose} requires one series. "
                "Fit each series separately, or use cov=bh.Cluster(key)."
            )
        if not self.time:
            if not self.by:
                self._check_multi_index(purpose)
            return PeriodIndex(self.groups, None)
        index = self._get_period_index(self._group_keys)
        self._check_unique_periods(index, purpose, is_lag=False)
        return index

    def select_rows(self, rows: Integers) -> TimeIndex:
        """Return a TimeIndex of `rows` as one series, preserving their periods in this index."""
        if not self.time:
            return TimeIndex(len(rows), "series")
        self._check_unmodified()
        frequency = self.get_frequency()
        if not isinstance(frequency, RowFrequency):
            frequency = SelectedFrequency(frequency, self._row_periods[rows])
        time = [(self.values.key.name, self.values.key.take_native_values(rows))]
        return TimeIndex(len(rows), "series", time=time, freq=self.freq, frequency=frequency)

    def get_group_freq(self) -> Frequency | None:
        """Return the `freq` that applies to the first `by` key, when its groups are periods.

        A regular `freq` describes the time column, so it applies only if the key has equal values.
        """
        if self.freq is None or not self.freq.is_regular:
            return self.freq
        name, column = self.time[0]
        times = encode_key(column, name, self.row_count).sort_keys
        return self.freq if np.array_equal(times, self.groups.keys[0].sort_keys) else None

    @cached_property
    def _row_periods(self) -> Integers:
        """The period of each row, in input order."""
        series = self.sorted_groups
        periods = np.zeros(self.row_count, np.int64)
        periods[series.rows] = self.get_frequency().compute_periods(self.values, series)
        return periods

    def format_time_note(self) -> str | None:
        """Return the summary's line about the frequency and gaps, or None without a time column."""
        if not self.time:
            return None
        index = self._get_period_index(self._panel_keys or self._group_keys)
        return messages.format_time_note(
            self.time[0][0], self.get_frequency(), index.gap_count, is_inferred=self.freq is None
        )

    # Panels that the call does not declare

    def check_single_series(self, evidence: str) -> None:
        """Raise if a term assumed one series. `evidence` names what indicates a panel."""
        if self._single_series_term and self.freq != ROW_FREQUENCY:
            raise messages.make_panel_error(self._single_series_term, evidence)

    def _check_multi_index(self, purpose: str) -> None:
        if self._multi_index is not None and self.freq != ROW_FREQUENCY:
            raise messages.make_panel_error(purpose, "the MultiIndex")

    def _check_index_order(self, series: GroupIndex) -> None:
        """Raise if an integer MultiIndex level, such as a year, contradicts the row order.

        Applies only if exactly one level is not a key of `series`.
        """
        if self._multi_index is None or self.freq == ROW_FREQUENCY:
            return
        key_names = [key.name for key in series.keys]
        names = [name for name in self._multi_index.names if str(name) not in key_names]
        if len(names) == 1 and names[0] is not None:
            level = self._multi_index.get_level_values(names[0]).to_numpy()
            if level.dtype.kind in "iu":
                steps = kernels.measure_steps(level.astype(np.int64), series.order, series.offsets)
                if steps is None or steps[0] != steps[1]:
                    raise messages.make_index_order_error(str(names[0]))

    def _get_term_periods(self, lag_keys: list[Key], term: str) -> PeriodIndex:
        """Return the periods for the formula `term`, within the series of `lag_keys`."""
        if self.row_structure == "new":
            raise InputError(
                f"{term} requires a time, but new rows have no time. Use forecast instead."
            )
        keys = [*(self._group_keys if self.row_structure == "windows" else []), *lag_keys]
        if not (keys or self.time):
            self._single_series_term = term
            self._check_multi_index(term)
        if self.row_structure == "groups" and self.time and not lag_keys:
            # Resolve the frequency within the groups, not from the pooled rows.
            self.get_frequency(self._inference_series or self.sorted_groups)
        if lag_keys and not self._panel_keys:
            self._panel_keys = keys
            self._check_inferred_frequency(self._sort_series(keys).group_index, term)
        if (
            self._trend_term
            and not self.time
            and (self.row_structure == "groups" or self._panel_keys)
        ):
            raise InputError(
                f"In a panel, {self._trend_term} would count rows across all the series. Pass "
                "time=."
            )
        return self._get_period_index(keys)

    def _check_inferred_frequency(self, series: GroupIndex, term: str) -> None:
        """Raise if the frequency within `series` differs from the one already inferred."""
        if self._inference_series is None or self._inference_series is series:
            return
        table_label = self.get_frequency().label
        series_label = self._resolve_frequency(series).label
        if table_label != series_label:
            raise InputError(
                f"{self.time[0][0]!r} has steps of {table_label} in the whole table, but of "
                f"{series_label} within the series of {term}. Pass freq= to choose the period."
            )

    # Terms of a formula

    def compute_trend(self, term: str) -> Floats:
        """Return each row's period, counted from 1 at the first period of the table.

        For "windows", each series is counted separately. `term` is the term's text, for errors.
        """
        self._trend_term = term
        series, period_indices, _, _ = self._get_term_periods([], term)
        first_value = 1.0 + self._offset
        has_consecutive_periods = (
            period_indices is None and self._sort_series(series.keys).min_step > 0
        )
        if has_consecutive_periods or not (self.time and series.offsets[-1]):
            if period_indices is None and series.order is None:
                return np.arange(first_value, first_value + self.row_count)
            periods = np.arange(series.offsets[-1])
        else:
            periods = self.get_frequency().compute_periods(self.values, series)
        first_periods = periods[series.offsets[:-1]]
        if len(first_periods) != 1:
            first_periods = np.repeat(first_periods, np.diff(series.offsets))
        trend = np.full(self.row_count, np.nan)
        trend[series.rows] = periods - first_periods + first_value
        return trend

    def lag_values(self, values: Array, n: Any, keys: list[Key], term: str) -> Array:
        """Return each row's value from `n` periods earlier in the series of `keys`.

        The result is NaN or None where that period has no row. `term` is the text for errors.
        """
        if not isinstance(n, int | np.integer) or abs(int(n)) >= kernels.MAX_STEP:
            raise InputError(f"In {term}, n must be an integer with abs(n) < 2**30, not {n!r}.")
        if not all(isinstance(key, Key) for key in keys):
            raise InputError(f"In {term}, by= must name a column.")
        if self.row_structure == "groups" and not keys:
            raise InputError(
                f"{term} requires a series key, because the groups may be cross-sections. Write "
                "lag(x, by=key) or diff(x, by=key)."
            )
        if self.row_structure == "chunk" and keys:
            raise InputError(
                f"{term} cannot be streamed, because it has by=. Precompute it as a column."
            )
        if self.row_structure == "windows" and n < 0:
            raise InputError(
                f"{term} looks ahead (n={n}), so a window would depend on later rows. Use n >= 0."
            )
        index = self._get_term_periods(keys, term)
        self._check_unique_periods(index, term, is_lag=True)
        if values.dtype == np.float64:
            return _shift_floats(values, index, int(n))
        # Other dtypes: lag the row indices as floats, so that NaN marks a missing period.
        source_rows = _shift_floats(np.arange(float(self.row_count)), index, int(n))
        lagged = values.take(np.nan_to_num(source_rows).astype(np.int64))
        lagged[np.isnan(source_rows)] = np.nan if values.dtype.kind == "f" else None
        return lagged


def _shift_floats(values: Floats, index: PeriodIndex, lag: int) -> Floats:
    """Return each row's value from `lag` periods earlier, or NaN. A negative `lag` is a lead."""
    order = index.series.order
    if index.period_indices is not None:
        return kernels.shift_values(values, index.period_indices, order, lag)
    if order is not None:
        return kernels.shift_values(values, np.arange(len(values)), order, lag)
    shifted = np.empty(len(values))
    if lag >= 0:
        shifted[:lag] = np.nan
        shifted[lag:] = values[: -lag or None]
    else:
        shifted[lag:] = np.nan
        shifted[:lag] = values[-lag:]
    return shifted
