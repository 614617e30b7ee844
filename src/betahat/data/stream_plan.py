"""What a formula needs from a lazy source: its columns, the overlap of its chunks, its times."""

import ast
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from betahat.caller import get_caller_namespace
from betahat.cov import Cov, get_key_arguments
from betahat.data.chunks import ChunkDesignBuilder
from betahat.data.dataframes import make_unknown_column_error
from betahat.data.formula.expressions import (
    TIME_FUNCTIONS,
    compute_max_lag,
    get_syntax_tree,
    list_called_names,
    list_term_variables,
    resolve_unicode_name,
)
from betahat.data.formula.parser import Factor, parse_formula
from betahat.data.formula.state import capture_object
from betahat.data.inputs import ModelInputs
from betahat.data.lazy_sources import LazySource, ScanOptions
from betahat.data.time.arguments import find_index_time, validate_freq
from betahat.data.time.frequency import Frequency
from betahat.data.time.messages import make_panel_error
from betahat.data.time.streaming import StreamTimeIndex
from betahat.data.time.time_index import ROW_FREQUENCY
from betahat.errors import InputError

MAX_OVERLAP_ROWS = 1_000_000


class StreamPlan(NamedTuple):
    """A lazy source, and how to turn its chunks into a model's columns."""

    source: LazySource
    builder: ChunkDesignBuilder
    scan_options: ScanOptions
    time: StreamTimeIndex | None
    freq: Frequency | None
    serial_term: str  # the name of a term that depends on the row order, or ""

    def get_serial_builder(self) -> ChunkDesignBuilder:
        """Return a builder whose chunks have periods, for a serial statistic."""
        if self.time is None or self.serial_term:
            return self.builder
        return self.builder._replace(time=self.time.build_chunk_spec(needs_periods=True))

    def check_single_series(self, evidence: str) -> None:
        """See `TimeIndex.check_single_series`."""
        if self.serial_term and not self.time and self.freq != ROW_FREQUENCY:
            raise make_panel_error(self.serial_term, evidence)

    def extend_scan_options(self, key_names: Sequence[str], lookback: int) -> ScanOptions:
        """Return the options of a pass that also reads `key_names` and `lookback` earlier rows."""
        overlap_row_count = self.scan_options.overlap_row_count + lookback
        _check_overlap(overlap_row_count)
        columns = tuple(dict.fromkeys([*self.scan_options.columns, *key_names]))
        return self.scan_options._replace(columns=columns, overlap_row_count=overlap_row_count)


def build_stream_plan(inputs: ModelInputs, source: LazySource) -> StreamPlan:
    """Validate a formula call against the column names of `source`."""
    assert inputs.formula is not None
    time = inputs.time
    index_names = tuple(name for name, _ in find_index_time(source.pandas_index))
    is_index_time = time is None or (
        isinstance(time, str) and time in index_names and time not in source.column_names
    )
    time_names = index_names if is_index_time else _validate_names([time], "time", source)
    freq = validate_freq(inputs.freq, has_time=bool(time_names))
    weights = [] if inputs.weights is None else [inputs.weights]
    weight_names = _validate_names(weights, "weights", source)
    cluster_key_names = resolve_cluster_key_names(inputs.cov, source)
    argument_names = (*weight_names, *cluster_key_names, *time_names)
    other_names = tuple(name for name in source.column_names if name not in argument_names)
    formula = parse_formula(inputs.formula, other_names, False, argument_names)

    terms = [*formula.responses, *formula.terms]
    factors = [factor for term in terms for factor in term.factors]
    called_names = {name for term in terms for name in list_called_names(term)}
    variables = [
        resolve_unicode_name(name, source.column_names)
        for term in terms
        for name in list_term_variables(term)
    ]
    namespace = get_caller_namespace()
    caller_objects = {
        name: capture_object(namespace[name])
        for name in [*called_names, *variables]
        if name in namespace and name not in source.column_names
    }
    columns = _select_columns(source, factors, {*variables, *argument_names})
    has_trend = bool(called_names & {"trend", "season"})
    # One row of overlap lets a chunk check that its times follow those of the previous chunk.
    checks_time_order = time is not None or bool(time_names and has_trend)
    overlap_row_count = max(_compute_max_lag(factors, caller_objects), int(checks_time_order))
    _check_overlap(overlap_row_count)
    scan_options = ScanOptions(columns, overlap_row_count, needs_row_offsets=has_trend)

    serial_terms = (term.name for term in terms if list_called_names(term) & TIME_FUNCTIONS)
    serial_term = next(serial_terms, "")
    stream_time = (
        StreamTimeIndex(source, time_names[0], is_index_time, freq) if time_names else None
    )
    chunk_time = None
    if stream_time and (serial_term or time is not None):
        chunk_time = stream_time.build_chunk_spec(bool(serial_term), has_trend)
    builder = ChunkDesignBuilder(
        formula=formula,
        caller_objects=caller_objects,
        weights=inputs.weights,
        cluster_key_names=cluster_key_names,
        missing=inputs.missing,
        time=chunk_time,
    )
    return StreamPlan(source, builder, scan_options, stream_time, freq, serial_term)


def resolve_cluster_key_names(cov: Cov, source: LazySource) -> tuple[str, ...]:
    return _validate_names(get_key_arguments(cov), "A cluster key", source)


def _validate_names(values: list[Any], argument: str, source: LazySource) -> tuple[str, ...]:
    """Return `values`. Raise InputError unless each is the name of a column of `source`."""
    for value in values:
        if not isinstance(value, str):
            raise InputError(f"{argument} must name a column when the data are streamed.")
        if value not in source.column_names:
            raise make_unknown_column_error(value, source.column_names)
    return tuple(values)


def _select_columns(source: LazySource, factors: list[Factor], names: set[str]) -> tuple[str, ...]:
    """Return the columns to read: those in `names`, and those that a factor names in a string."""
    for factor in factors:
        if (
            factor.is_column
            and resolve_unicode_name(factor.text, source.column_names) not in source.column_names
        ):
            raise make_unknown_column_error(factor.text, source.column_names)
    constants = {  # such as "firm" in lag(x, by="firm")
        node.value
        for factor in factors
        for node in ast.walk(get_syntax_tree(factor))
        if isinstance(node, ast.Constant)
    }
    columns = tuple(name for name in source.column_names if name in names or name in constants)
    if len(set(columns)) < len(columns):
        duplicate = next(name for name in columns if columns.count(name) > 1)
        raise InputError(f"More than one column is named {duplicate!r}. Rename or drop the others.")
    return columns or source.column_names[:1]


def _compute_max_lag(factors: list[Factor], caller_objects: dict[str, Any]) -> int:
    lags = [compute_max_lag(get_syntax_tree(factor), caller_objects) for factor in factors]
    if math.inf in lags:
        raise InputError(
            f"{factors[lags.index(math.inf)].text} can only be streamed with a constant, "
            "non-negative number of periods. Make it a column of the source."
        )
    return int(max(lags))


def _check_overlap(row_count: int) -> None:
    if row_count > MAX_OVERLAP_ROWS:
        raise InputError(
            f"The lags span {row_count:,} rows, which exceeds the limit of {MAX_OVERLAP_ROWS:,} "
            "for streamed data. Use fewer lags, or collect the data."
        )
