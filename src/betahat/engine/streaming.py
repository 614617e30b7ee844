"""Fits on a lazy source. Each later pass checks that it read the same rows as the first."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from betahat.cov import Cov
from betahat.data.chunks import DesignChunk
from betahat.data.columns import Integers
from betahat.data.design import Design, ModelData, ModelSpec
from betahat.data.lazy_sources import ScanOptions, TableChunk
from betahat.data.stream_plan import StreamPlan, resolve_cluster_key_names
from betahat.engine.covariance.base import CovarianceEstimator
from betahat.engine.moments import Method
from betahat.engine.row_source import InMemoryRows, RowSource
from betahat.engine.runtime.threads import threads
from betahat.engine.solution import Solution
from betahat.engine.solver import MIN_DOUBLE_PRECISION_WORK
from betahat.engine.sufficient_statistics import SufficientStatistics
from betahat.errors import InputError
from betahat.validation import offset_row_numbers


class _PassStatistics(NamedTuple):
    """What one pass must reproduce in another."""

    rows: SufficientStatistics
    row_order: SufficientStatistics  # see `_measure_row_order`; empty if it was not measured

    @classmethod
    def from_chunk(
        cls, chunk: DesignChunk, method: Method, missing: str, measures_order: bool
    ) -> _PassStatistics:
        rows = SufficientStatistics.from_chunk(chunk, method, missing)
        return cls(rows, _measure_row_order(chunk) if measures_order else SufficientStatistics())

    def merge(self, other: _PassStatistics) -> _PassStatistics:
        return _PassStatistics(self.rows.merge(other.rows), self.row_order.merge(other.row_order))


@dataclass(slots=True)
class StreamedRows(RowSource):
    """The rows of a fitted lazy source."""

    plan: StreamPlan
    spec: ModelSpec
    first_pass: SufficientStatistics
    # Without a time column: `_measure_row_order` of the whole source, once a pass has computed it.
    # Copies of this object share the list.
    row_order_cache: list[SufficientStatistics]
    key_names: tuple[str, ...]
    fixed_effects: None = None

    def reduce_chunks[T](
        self,
        task: Callable[[InMemoryRows], T],
        merge: Callable[[T, T], T],
        *,
        lookback: int = 0,
        needs_cluster_keys: bool = False,
    ) -> T:
        plan = self.plan
        key_names = self.key_names if needs_cluster_keys else ()
        options = plan.extend_scan_options(key_names, lookback)
        builder = plan.get_serial_builder() if lookback else plan.builder
        build_chunk = partial(
            builder.build_for_model, spec=self.spec, lookback=lookback, key_names=key_names
        )
        checks_order = lookback > 0 and plan.time is None

        def read_chunk(chunk: DesignChunk) -> tuple[_PassStatistics, T]:
            statistics = _PassStatistics.from_chunk(chunk, "cholesky", "drop", checks_order)
            return statistics, task(_wrap_chunk(chunk))

        def merge_results(
            first: tuple[_PassStatistics, T], second: tuple[_PassStatistics, T]
        ) -> tuple[_PassStatistics, T]:
            return first[0].merge(second[0]), merge(first[1], second[1])

        result = _reduce_chunks(plan, options, build_chunk, read_chunk, merge_results)
        _check_same_rows(self.first_pass, result[0].rows if result else None)
        assert result
        if checks_order:
            if not self.row_order_cache:
                row_order = _reduce_chunks(
                    plan, options, build_chunk, _measure_row_order, SufficientStatistics.merge
                )
                self.row_order_cache.append(row_order or SufficientStatistics())
            _check_same_rows(self.row_order_cache[0], result[0].row_order)
        return result[1]

    def map_first_chunk[T](self, task: Callable[[InMemoryRows], T]) -> T | None:
        builder = self.plan.get_serial_builder()
        return _reduce_chunks(
            self.plan,
            self.plan.scan_options._replace(max_chunk_count=1),
            partial(builder.build_for_model, spec=self.spec, lookback=1),
            lambda chunk: task(_wrap_chunk(chunk)),
            lambda first, _: first,
        )

    def with_cluster_keys(self, cov: Cov) -> Self:
        return replace(self, key_names=resolve_cluster_key_names(cov, self.plan.source))

    @property
    def cluster_key_names(self) -> Sequence[str]:
        return self.key_names

    def get_periods(self, positions: Integers, purpose: str) -> Integers:
        return self.plan.time.gap_table.get_periods(positions) if self.plan.time else positions

    def format_time_note(self) -> str | None:
        return self.plan.time.format_time_note() if self.plan.time else None

    def check_single_series(self, evidence: str) -> None:
        self.plan.check_single_series(evidence)


def solve_stream(
    plan: StreamPlan, estimator: CovarianceEstimator | None
) -> tuple[StreamedRows, Solution]:
    """Solve in one pass, with a second in double-double if the error bound is not met.

    Without a time column, a formula that depends on the row order always gets a second pass, which
    checks that the order is reproducible. `estimator` is the one that the caller will apply; the
    solution has the classical covariance.
    """
    build_chunk = plan.builder.build_with_observed_levels
    missing = plan.builder.missing
    measures_order = estimator is not None and estimator.is_serial and plan.time is None
    options = plan.scan_options
    if measures_order:
        options = options._replace(needs_row_offsets=True)
    row_order_cache: list[SufficientStatistics] = []

    def read_source(*, use_double_double: bool) -> SufficientStatistics:
        def read_chunk(chunk: DesignChunk) -> _PassStatistics:
            work = chunk.design.row_count * (len(chunk.column_keys) + 1) ** 2
            is_small = work < MIN_DOUBLE_PRECISION_WORK
            method: Method = "double-double" if use_double_double or is_small else "cholesky"
            return _PassStatistics.from_chunk(chunk, method, missing, measures_order)

        result = _reduce_chunks(plan, options, build_chunk, read_chunk, _PassStatistics.merge)
        if result is None:
            return SufficientStatistics()
        if measures_order:
            row_order_cache.append(result.row_order)
        return result.rows.finalize_columns()

    first_pass = read_source(use_double_double=False)
    has_second_pass = estimator is not None

    def read_precisely() -> SufficientStatistics:
        nonlocal has_second_pass
        has_second_pass = True
        second_pass = read_source(use_double_double=True)
        _check_same_rows(first_pass, second_pass)
        return second_pass

    spec, solution = first_pass.solve(read_precisely)
    spec = spec._replace(library=plan.source.library)
    rows = StreamedRows(plan, spec, first_pass, row_order_cache, plan.builder.cluster_key_names)
    if plan.serial_term and not (plan.time or has_second_pass):
        rows.reduce_chunks(lambda chunk: None, lambda first, second: None)
    return rows, solution


def _wrap_chunk(chunk: DesignChunk) -> InMemoryRows:
    return InMemoryRows(
        chunk.data,
        chunk.data.design,
        is_stream_chunk=True,
        lookback_row_count=chunk.lookback_row_count,
    )


def _measure_row_order(chunk: DesignChunk) -> SufficientStatistics:
    """Return the moments of the row number and the response, which a reordering changes."""
    design = chunk.design
    row_numbers = np.arange(float(chunk.row_offset), chunk.row_offset + design.row_count)
    spec = ModelSpec("", ("row",), intercept=True)
    numbered = Design(spec, [row_numbers], design.responses, None, design.row_count)
    return SufficientStatistics.from_chunk(DesignChunk(ModelData(numbered), ("row",)), "cholesky")


def _reduce_chunks[T](
    plan: StreamPlan,
    options: ScanOptions,
    build_chunk: Callable[[TableChunk], DesignChunk],
    task: Callable[[DesignChunk], T],
    merge: Callable[[T, T], T],
) -> T | None:
    """Return the merged results of `task`, or None if the source has no rows."""
    is_parallel = plan.source.is_parallel  # the closure is pickled, so it must not hold `plan`

    def process_chunk(table_chunk: TableChunk) -> T:
        partition_label = table_chunk.partition_label
        with threads(1) if is_parallel else nullcontext():
            with offset_row_numbers(table_chunk.row_offset, partition_label):
                chunk = build_chunk(table_chunk)
            with offset_row_numbers(chunk.row_offset - chunk.lookback_row_count, partition_label):
                return task(chunk)

    return plan.source.reduce_chunks(options, process_chunk, merge)


def _check_same_rows(expected: SufficientStatistics, actual: SufficientStatistics | None) -> None:
    if actual is None or not expected.is_close(actual):
        raise InputError(
            "The source gave different rows when it was read again: its files changed, or its "
            "query samples or has no fixed row order. Sort it and pass time=, or save it to "
            "Parquet and fit that."
        )
