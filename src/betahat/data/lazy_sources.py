"""Chunked, repeatable scans of Polars, PyArrow, DuckDB and Dask sources."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial, reduce
from itertools import batched, chain, islice, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

lazy import distributed
lazy import narwhals as nw
lazy import polars
lazy import pyarrow
lazy from dask.base import get_scheduler
lazy from dask.delayed import delayed
lazy from pyarrow import dataset as arrow_dataset
lazy from tqdm import tqdm
lazy from tqdm.dask import TqdmCallback

from betahat.data.libraries import Library, get_table_library, is_instance_by_name

_CHUNK_VALUE_COUNT = 1 << 22  # 32 MB of float64, which amortizes the overhead of a chunk
_MIN_CHUNK_ROW_COUNT = 1 << 14
_MERGE_FAN_IN = 8  # results merged by one node of a Dask reduction tree
_PROGRESS_DELAY_SECONDS = 2


class TableChunk(NamedTuple):
    """Consecutive rows of a source."""

    table: Any
    overlap_row_count: int = 0  # leading rows of `table` that repeat the end of earlier chunks
    row_offset: int = 0  # the row index of the first row of `table`, including the overlap
    partition_label: str = ""  # names the partition, if `offset` is relative to one


class ScanOptions(NamedTuple):
    """The parameters of one pass over a source."""

    columns: tuple[str, ...]
    overlap_row_count: int = 0  # the maximum number of preceding rows to prepend to each chunk
    needs_row_offsets: bool = False  # whether chunk offsets must be relative to the whole source
    max_chunk_count: int | None = None  # None reads every chunk


class LazySource(ABC):
    """A table that is read in chunks, and can be read more than once."""

    library: Library  # of the chunks
    column_names: tuple[str, ...]
    pandas_index: Any = (
        None  # an empty pandas Index of the type that the chunks have, if they have one
    )
    is_parallel = False  # whether `reduce` processes chunks concurrently

    @abstractmethod
    def reduce_chunks[T](
        self,
        options: ScanOptions,
        process_chunk: Callable[[TableChunk], T],
        merge_results: Callable[[T, T], T],
    ) -> T | None:
        """Process each nonempty chunk, and merge the results in row order.

        Returns None if the source has no rows.
        """


def detect_lazy_source(data: Any) -> LazySource | None:
    """Wrap a Polars LazyFrame, PyArrow Dataset, DuckDB relation or Dask DataFrame.

    Returns None for any other `data`.
    """
    if get_table_library(data):
        return None
    if is_instance_by_name(data, "polars", "LazyFrame"):
        names = data.collect_schema().names()
        return _BatchSource("polars", names, partial(_read_polars_batches, data))
    if is_instance_by_name(data, "pyarrow.dataset", "Dataset"):
        return _BatchSource("pyarrow", data.schema.names, partial(_read_dataset_batches, data))
    if is_instance_by_name(data, "duckdb", "DuckDBPyRelation"):
        return _BatchSource("pyarrow", data.columns, partial(_read_duckdb_batches, data))
    if is_instance_by_name(data, "dask.dataframe", "DataFrame"):
        return _DaskSource(data)
    return None


# Sequential sources


class _BatchSource(LazySource):
    """A source whose batches are processed in order. Its library prefetches on other threads.

    `read_batches(columns, batch_size)` is a generator of tables.
    """

    def __init__(
        self, library: Library, names: Iterable[str], read_batches: Callable[..., Any]
    ) -> None:
        self.library = library
        self.column_names = tuple(names)
        self._read_batches = read_batches

    def reduce_chunks[T](
        self,
        options: ScanOptions,
        process_chunk: Callable[[TableChunk], T],
        merge_results: Callable[[T, T], T],
    ) -> T | None:
        total = None
        prefix = _SourcePrefix()
        chunk_row_count = _compute_chunk_row_count(len(options.columns))
        with (
            closing(self._read_batches(options.columns, chunk_row_count)) as batches,
            _create_progress_bar(unit=" rows", unit_scale=True) as progress_bar,
        ):
            batch_groups = _group_batches(batches, min_row_count=chunk_row_count // 4)
            for tables in islice(batch_groups, options.max_chunk_count):
                chunk = _build_chunk(prefix, tables)
                result = process_chunk(chunk)
                total = result if total is None else merge_results(total, result)
                prefix = _SourcePrefix(
                    last_rows=_get_last_rows(chunk.table, options.overlap_row_count),
                    row_count=chunk.row_offset + len(chunk.table),
                )
                progress_bar.update(len(chunk.table) - chunk.overlap_row_count)
        return total


def _compute_chunk_row_count(column_count: int) -> int:
    return max(_MIN_CHUNK_ROW_COUNT, _CHUNK_VALUE_COUNT // column_count)


def _group_batches(
    batches: Iterable[Any], min_row_count: int, count_rows: Callable[[Any], int] = len
) -> Iterator[list[Any]]:
    """Yield lists of consecutive nonempty batches. Only the last may have under `min_row_count`."""
    group = []
    row_count = 0
    for batch in filter(count_rows, batches):
        group.append(batch)
        row_count += count_rows(batch)
        if row_count >= min_row_count:
            yield group
            group = []
            row_count = 0
    if group:
        yield group


def _read_polars_batches(frame: Any, columns: tuple[str, ...], batch_size: int) -> Iterator[Any]:
    # Select by index, because Polars interprets a name such as "^x.*$" as a regular expression.
    column_indices = map(frame.collect_schema().names().index, columns)
    yield from frame.select(polars.nth(*column_indices)).collect_batches(chunk_size=batch_size)


def _read_dataset_batches(dataset: Any, columns: tuple[str, ...], batch_size: int) -> Iterator[Any]:
    """Yield the batches of a PyArrow Dataset.

    A scanner buffers up to 1 GB ahead of its consumer. To limit memory, Parquet files are split
    into fragments of about `batch_size` rows, of which at most two are scanned at a time.
    """
    options = {"batch_size": batch_size, "batch_readahead": 2, "fragment_readahead": 1}
    fields = {name: arrow_dataset.field(name) for name in columns}
    fragments = iter([dataset])
    if isinstance(getattr(dataset, "format", None), arrow_dataset.ParquetFileFormat):
        # pre_buffer=True would keep each entire file in memory.
        options["fragment_scan_options"] = arrow_dataset.ParquetFragmentScanOptions(
            pre_buffer=False
        )
        with suppress(ValueError):  # get_fragments() raises for a filtered dataset
            fragments = _split_parquet_files(dataset.get_fragments(), batch_size)
            options["schema"] = dataset.schema
    readers = (fragment.scanner(columns=fields, **options).to_reader() for fragment in fragments)
    # pairwise starts the next scan before the current one is consumed.
    for reader, _next_reader in pairwise(chain(readers, [None])):
        yield from map(pyarrow.table, reader or ())


def _split_parquet_files(files: Iterable[Any], min_row_count: int) -> Iterator[Any]:
    """Yield fragments that each cover consecutive row groups of one file."""
    for file in files:
        for row_groups in _group_batches(file.row_groups, min_row_count, attrgetter("num_rows")):
            yield file.subset(row_group_ids=[row_group.id for row_group in row_groups])


def _read_duckdb_batches(relation: Any, columns: tuple[str, ...], batch_size: int) -> Iterator[Any]:
    projection = ", ".join('"{}"'.format(name.replace('"', '""')) for name in columns)
    with relation.project(projection).to_arrow_reader(batch_size) as reader:
        schema = pyarrow.schema([_mark_dictionary_ordered(field) for field in reader.schema])
        yield from (pyarrow.table(batch).cast(schema) for batch in reader)


def _mark_dictionary_ordered(field: Any) -> Any:
    """Set the `ordered` flag, which DuckDB omits when it exports an ENUM as a dictionary."""
    if not pyarrow.types.is_dictionary(field.type):
        return field
    return field.with_type(
        pyarrow.dictionary(field.type.index_type, field.type.value_type, ordered=True)
    )


# Overlap between chunks


class _SourcePrefix(NamedTuple):
    """What a chunk needs of the rows that precede it."""

    last_rows: Any = None  # the table to prepend as overlap, or None
    row_count: int = 0  # of all the preceding rows


def _build_chunk(prefix: _SourcePrefix, tables: list[Any]) -> TableChunk:
    """Return the chunk of the `tables` that follow `prefix`, with the overlap prepended."""
    overlap_row_count = 0 if prefix.last_rows is None else len(prefix.last_rows)
    return TableChunk(
        _concatenate_tables([prefix.last_rows, *tables]),
        overlap_row_count,
        row_offset=prefix.row_count - overlap_row_count,
    )


def _concatenate_tables(tables: list[Any]) -> Any:
    """Concatenate the rows of the `tables` that are not None."""
    frames = [nw.from_native(table, eager_only=True) for table in tables if table is not None]
    return (frames[0] if len(frames) == 1 else nw.concat(frames)).to_native()


def _get_last_rows(table: Any, row_count: int) -> Any:
    """Return at most `row_count` trailing rows, or None if `row_count` is 0."""
    return table[max(0, len(table) - row_count) :] if row_count else None


# Dask


class _DaskSource(LazySource):
    """A Dask DataFrame, reduced as a tree. Workers exchange only results and overlap rows."""

    library = "pandas"
    is_parallel = True

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.column_names = tuple(map(str, frame.columns))
        self.pandas_index = frame._meta.index

    def reduce_chunks[T](
        self,
        options: ScanOptions,
        process_chunk: Callable[[TableChunk], T],
        merge_results: Callable[[T, T], T],
    ) -> T | None:
        overlap_row_count = options.overlap_row_count

        def summarize_partition(table: Any) -> _SourcePrefix:
            last_rows = table.tail(overlap_row_count).copy() if overlap_row_count else None
            return _SourcePrefix(last_rows, len(table))

        def extend_prefix(prefix: _SourcePrefix, partition: _SourcePrefix) -> _SourcePrefix:
            last_rows = None
            if overlap_row_count:
                table = _concatenate_tables([prefix.last_rows, partition.last_rows])
                last_rows = table.tail(overlap_row_count)
            return _SourcePrefix(last_rows, prefix.row_count + partition.row_count)

        def process_partition(table: Any, index: int, prefix: _SourcePrefix | None) -> T | None:
            if len(table) == 0:
                return None
            if prefix is None:
                return process_chunk(TableChunk(table, partition_label=f" of partition {index}"))
            return process_chunk(_build_chunk(prefix, [table]))

        def merge_nodes(*results: T | None) -> T | None:
            nonempty_results = [result for result in results if result is not None]
            return reduce(merge_results, nonempty_results) if nonempty_results else None

        labels = [self._frame.columns[self.column_names.index(name)] for name in options.columns]
        partitions = self._frame[labels].to_delayed()[: options.max_chunk_count]
        # Without a prefix, no partition depends on another.
        prefix = _SourcePrefix() if overlap_row_count or options.needs_row_offsets else None
        nodes = []
        for index, partition in enumerate(partitions):
            nodes.append(delayed(process_partition)(partition, index, prefix))
            if prefix is not None:
                prefix = delayed(extend_prefix)(prefix, delayed(summarize_partition)(partition))

        first_merge_nodes = None
        while len(nodes) > 1:
            node_groups = batched(nodes, _MERGE_FAN_IN, strict=False)
            nodes = [delayed(merge_nodes)(*group) for group in node_groups]
            first_merge_nodes = first_merge_nodes or nodes
        # Convert to bool on the workers, so that tracking progress transfers no results.
        progress_tasks = [delayed(bool)(node) for node in first_merge_nodes or nodes]
        total: T | None = _compute_with_progress(nodes[0], progress_tasks)
        return total


def _compute_with_progress(root_task: Any, progress_tasks: list[Any]) -> Any:
    """Compute `root_task` on the active Dask scheduler.

    With a distributed client, the progress bar counts completed `progress_tasks`.
    """
    client = getattr(get_scheduler(), "__self__", None)  # type: ignore[no-untyped-call]
    if not is_instance_by_name(client, "distributed", "Client"):
        with TqdmCallback(tqdm_class=_create_progress_bar):
            return root_task.compute()
    root_future, *futures = client.compute([root_task, *progress_tasks])  # type: ignore[union-attr]
    with _create_progress_bar(total=len(futures)) as progress_bar:
        for future in distributed.as_completed(futures):  # type: ignore[no-untyped-call]
            future.result()
            progress_bar.update()
    return root_future.result()


def _create_progress_bar(**options: Any) -> Any:
    """Return a bar that appears after _PROGRESS_DELAY_SECONDS, at a terminal or in a notebook."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    options |= {
        "disable": False if is_notebook else None,  # None disables it unless stderr is a TTY
        "delay": _PROGRESS_DELAY_SECONDS,
        "leave": False,
    }
    return tqdm(desc="betahat", **options)
