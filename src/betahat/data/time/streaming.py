"""The time column of a streamed source, which must be one series in time order."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from betahat.data.columns import Floats, Integers
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.lazy_sources import LazySource, ScanOptions, TableChunk
from betahat.data.time.arguments import find_index_time
from betahat.data.time.frequency import FixedFrequency, Frequency
from betahat.data.time.inference import SAMPLE_SIZE, StepSample, sample_steps
from betahat.data.time.messages import TimeStep, format_time_note, make_no_adjacent_rows_error
from betahat.data.time.options import resolve_frequency
from betahat.data.time.time_index import TimeIndex
from betahat.errors import InputError
from betahat.validation import make_no_rows_error, offset_row_numbers


class GapTable(NamedTuple):
    """The rows that are not exactly one period after their predecessor, in source order."""

    rows: Integers
    skipped_counts: Integers  # 0, then the cumulative count of skipped periods at each of `rows`

    def get_periods(self, rows: Integers) -> Integers:
        """Return the period of each of `rows`, counting the first row of the source as 0."""
        return np.asarray(rows + self.skipped_counts[np.searchsorted(self.rows, rows, "right")])


class ChunkTimeSpec(NamedTuple):
    """The state needed to build the TimeIndex of a chunk. It is pickled for Dask workers."""

    name: str
    is_index: bool  # whether the time is the pandas index of each chunk
    frequency: Frequency | None = None  # None if no periods are needed
    gap_table: GapTable | None = None  # None unless the formula has a trend or season

    def build_time_index(self, table: DataFrameAdapter, first_row: int) -> TimeIndex:
        """Return the TimeIndex of `table`, which starts at the row index `first_row` of the source.

        Raises InputError if `table` is not sorted by time.
        """
        offset = int(self.gap_table.get_periods(np.array(first_row))) if self.gap_table else 0
        if self.is_index:
            time = find_index_time(table.list_pandas_indexes()[0][1])
        else:
            time = [(self.name, table.get_native_column(self.name))]
        time_index = TimeIndex(
            table.count_rows(), "chunk", time=time, frequency=self.frequency, offset=offset
        )
        time_index.check_order()
        return time_index


class _StepReservoir(NamedTuple):
    """A mergeable sample of steps. Keeping the lowest random `priorities` makes it uniform."""

    steps: StepSample
    priorities: Floats
    is_ordinal: bool
    declared_frequency: str | None

    def merge(self, later: _StepReservoir) -> _StepReservoir:
        if (self.steps.times.dtype.kind == "M") != (later.steps.times.dtype.kind == "M"):
            raise InputError(
                "time contains dates in some chunks and numbers in others. Convert it to one type."
            )
        priorities = np.concatenate([self.priorities, later.priorities])
        kept_indices = np.sort(np.argsort(priorities)[:SAMPLE_SIZE])
        arrays = (
            np.hstack(pair).take(kept_indices, axis=1)
            for pair in zip(self.steps, later.steps, strict=True)
        )
        return self._replace(steps=StepSample(*arrays), priorities=priorities[kept_indices])


class _StepCounts(NamedTuple):
    """Mergeable statistics of the steps between consecutive rows, in periods."""

    adjacent_count: int  # steps of 1
    gap_count: int  # steps above 1
    step_gcd: int  # the greatest common divisor of the steps
    first_gap_text: str  # empty if there is no gap
    # For each chunk, (row indices, steps) where the step is not 1. Only kept for a GapTable.
    irregular_steps: list[tuple[Integers, Integers]]

    def merge(self, later: _StepCounts) -> _StepCounts:
        return _StepCounts(
            adjacent_count=self.adjacent_count + later.adjacent_count,
            gap_count=self.gap_count + later.gap_count,
            step_gcd=int(np.gcd(self.step_gcd, later.step_gcd)),
            first_gap_text=self.first_gap_text or later.first_gap_text,
            irregular_steps=self.irregular_steps + later.irregular_steps,
        )


class StreamTimeIndex:
    """The time column of a source. Its frequency and its gaps each cost one pass, on first use."""

    def __init__(
        self, source: LazySource, name: str, is_index: bool, freq: Frequency | None
    ) -> None:
        self._source = source
        self._name = name
        self._is_index = is_index
        self._freq = freq
        self._step_counts: _StepCounts | None = None

    def build_chunk_spec(self, needs_periods: bool, has_trend: bool = False) -> ChunkTimeSpec:
        """Return the state for a pass. Without `needs_periods`, chunks only check their order."""
        if not needs_periods:
            return ChunkTimeSpec(self._name, self._is_index)
        gap_table = self.gap_table if has_trend else None
        if self._step_counts is None:
            self._count_steps(keeps_irregular_steps=False)
        return ChunkTimeSpec(self._name, self._is_index, self._frequency, gap_table)

    def format_time_note(self) -> str | None:
        """Return the summary's line about the time, or None if that would need another pass."""
        if self._step_counts is None:
            return None
        gap_count = self._step_counts.gap_count
        return format_time_note(
            self._name, self._frequency, gap_count, is_inferred=self._freq is None
        )

    @cached_property
    def gap_table(self) -> GapTable:
        chunk_steps = self._count_steps(keeps_irregular_steps=True).irregular_steps
        rows, steps = map(np.concatenate, zip(*chunk_steps, strict=True))
        return GapTable(rows, np.cumulative_sum(steps - 1, include_initial=True))

    @cached_property
    def _frequency(self) -> Frequency:
        def sample_chunk(time_index: TimeIndex, first_row: int) -> _StepReservoir:
            time = time_index.values
            steps = sample_steps(time, time_index.sorted_groups)
            step_count = steps.times.shape[1]
            # Scale by the sampling rate, as if these were the lowest priorities of all the rows.
            rng = np.random.default_rng(first_row)
            priorities = rng.random(step_count) * step_count / time_index.row_count
            return _StepReservoir(steps, priorities, time.is_ordinal, time.declared_frequency)

        sample = self._reduce_chunks(sample_chunk, _StepReservoir.merge)
        if sample.is_ordinal and self._freq is None:
            return FixedFrequency(1)
        return resolve_frequency(self._freq, sample.steps, self._name, sample.declared_frequency)

    def _count_steps(self, keeps_irregular_steps: bool) -> _StepCounts:
        """Count the steps in one pass. Raises InputError if there are gaps but no steps of 1."""
        frequency = self._frequency

        def count_chunk_steps(time_index: TimeIndex, first_row: int) -> _StepCounts:
            time = time_index.values
            steps = np.diff(frequency.compute_periods(time, time_index.sorted_groups))
            irregular_indices = np.flatnonzero(steps != 1)
            gap_indices = irregular_indices[steps[irregular_indices] > 1]
            adjacent_count = len(steps) - len(irregular_indices)
            first_gap_text = ""
            if len(gap_indices):
                step = TimeStep(time, time_index.sorted_groups, int(gap_indices[0]))
                first_gap_text = step.format_step()
            irregular_steps = []
            if keeps_irregular_steps:
                later_rows = first_row + irregular_indices + 1
                irregular_steps.append((later_rows, steps[irregular_indices]))
            return _StepCounts(
                adjacent_count=adjacent_count,
                gap_count=len(gap_indices),
                step_gcd=1 if adjacent_count else int(np.gcd.reduce(steps)),
                first_gap_text=first_gap_text,
                irregular_steps=irregular_steps,
            )

        counts = self._reduce_chunks(count_chunk_steps, _StepCounts.merge, frequency)
        if counts.gap_count and not counts.adjacent_count:
            raise make_no_adjacent_rows_error(counts.first_gap_text, frequency, counts.step_gcd)
        self._step_counts = counts._replace(irregular_steps=[])
        return counts

    def _reduce_chunks[T](
        self,
        process_index: Callable[[TimeIndex, int], T],
        merge_results: Callable[[T, T], T],
        frequency: Frequency | None = None,
    ) -> T:
        """Merge `process_index(time_index, first_row)` over the chunks.

        Consecutive chunks overlap by one row, so that each step is in exactly one chunk.
        """
        chunk_time = ChunkTimeSpec(self._name, self._is_index, frequency)

        def process_chunk(chunk: TableChunk) -> T:
            with offset_row_numbers(chunk.row_offset, chunk.partition_label):
                time_index = chunk_time.build_time_index(DataFrameAdapter(chunk.table), first_row=0)
                return process_index(time_index, chunk.row_offset)

        columns = () if self._is_index else (self._name,)
        options = ScanOptions(columns, overlap_row_count=1)
        result = self._source.reduce_chunks(options, process_chunk, merge_results)
        if result is None:
            raise make_no_rows_error()
        return result
