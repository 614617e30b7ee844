"""Converters from a pandas DataFrame to each type of streamed source."""

from itertools import pairwise

import dask.dataframe as dd
import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from dask import delayed

ROW_COUNT = 600
# Uneven chunks, including an empty chunk and chunks of one row.
CHUNK_STARTS = [0, 1, 1, 2, 5, 140, 141, 400, 592]


def make_partitions(frame):
    partitions = [frame[start:stop] for start, stop in pairwise([*CHUNK_STARTS, len(frame)])]
    return dd.from_delayed(
        [delayed(partition) for partition in partitions], meta=frame[:0], verify_meta=False
    )


def make_dataset(frame):
    table = pa.Table.from_pandas(frame)
    return ds.dataset([table[start:stop] for start, stop in pairwise([*CHUNK_STARTS, len(frame)])])


SOURCES = {
    "polars": lambda frame: pl.from_pandas(frame).lazy(),
    "dataset": make_dataset,
    "duckdb": lambda frame: duckdb.connect().from_arrow(pa.Table.from_pandas(frame)),
    "dask": make_partitions,
}
each_source = pytest.mark.parametrize("make_source", SOURCES.values(), ids=SOURCES)
