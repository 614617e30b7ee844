"""Streaming fits on temporary Parquet files (about 5 GB), and the Accumulator."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import betahat as bh
from cases import BenchmarkCase, parametrize_cases
from implementations import make_implementations, select_formats
from regression_data import generate_normal_data

PARQUET_ROW_COUNT = int(float(os.environ.get("BETAHAT_BENCH_ROWS", 200e6)))
FILE_COUNT = 40
CHUNK_ROW_COUNT = 100_000
FORMULA = "y ~ x1 + x2 + x3 + x4 + x5"

# The statements that fill SCRIPT_TEMPLATE. A scan reads the columns without fitting.
OPEN_STATEMENTS = {
    "Polars": "import polars as pl; source = pl.scan_parquet(paths)",
    "PyArrow": "import pyarrow.dataset as ds; source = ds.dataset(paths)",
    "DuckDB": "import duckdb; source = duckdb.read_parquet(paths)",
    "Dask": "import dask.dataframe as dd, distributed; source = dd.read_parquet(paths); "
    "client = distributed.Client(threads_per_worker=1, dashboard_address=None, host='127.0.0.1')",
}
SCAN_STATEMENTS = {
    "Polars": "sum(map(len, source.select(columns).collect_batches()))",
    "PyArrow": "sum(map(len, source.to_batches(columns=columns)))",
    "DuckDB": "sum(map(len, source.select(*columns).to_arrow_reader()))",
    "Dask": "source[columns].sum().compute()",
}
FIT_STATEMENT = f"assert abs(bh.ols({FORMULA!r}, source).params[1] - 1) < 0.01"
SCRIPT_TEMPLATE = """
import re, sys, time, betahat as bh
if __name__ == "__main__":
    paths = sys.argv[1:]
    columns = ["y", "x1", "x2", "x3", "x4", "x5"]
    {open_statement}
    durations = []
    for _ in range(2):
        start_time = time.perf_counter()
        {timed_statement}
        durations.append(time.perf_counter() - start_time)
    print(min(durations), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.fixture(scope="module")
def parquet_paths(tmp_path_factory):
    """The paths of FILE_COUNT files. Half are hard links, so that all fit in the page cache."""
    directory = tmp_path_factory.mktemp("parquet")
    rng = np.random.default_rng(0)
    paths = [directory / f"{index:02}.parquet" for index in range(FILE_COUNT)]
    file_paths = paths[: FILE_COUNT // 2]
    link_paths = paths[FILE_COUNT // 2 :]
    for file_path, link_path in zip(file_paths, link_paths, strict=True):
        values = rng.standard_normal((6, PARQUET_ROW_COUNT // FILE_COUNT))  # values[0] is noise
        columns = {f"x{j}": values[j] for j in range(1, 6)} | {"y": values.sum(axis=0)}
        pq.write_table(pa.table(columns), file_path, use_dictionary=False)
        link_path.hardlink_to(file_path)
    yield paths
    for path in paths:
        path.unlink()


def measure_statement(library, timed_statement, paths):
    """Return the seconds that `timed_statement` takes in a new process, and its peak RSS in MB."""
    script = SCRIPT_TEMPLATE.format(
        open_statement=OPEN_STATEMENTS[library], timed_statement=timed_statement
    )
    script_path = paths[0].with_name("measure.py")
    script_path.write_text(script)
    process = subprocess.run([sys.executable, script_path, *paths], capture_output=True, check=True)
    seconds, kilobytes = process.stdout.split()
    return float(seconds), int(kilobytes) / 1000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self")
@pytest.mark.parametrize("library", OPEN_STATEMENTS)
def test_parquet(add_report_note, parquet_paths, library):
    scan_seconds, _ = measure_statement(library, SCAN_STATEMENTS[library], parquet_paths)
    fit_seconds, peak_megabytes = measure_statement(library, FIT_STATEMENT, parquet_paths)
    quarter_paths = parquet_paths[: FILE_COUNT // 4]
    _, quarter_peak_megabytes = measure_statement(library, FIT_STATEMENT, quarter_paths)
    add_report_note(
        f"Streaming {PARQUET_ROW_COUNT / 1e6:.0f}M x 5 from {library}: {fit_seconds:.2f} s, "
        f"{fit_seconds / scan_seconds:.2f}x the scan time of {scan_seconds:.2f} s; "
        f"peak memory {peak_megabytes:.0f} MB, "
        f"or {quarter_peak_megabytes:.0f} MB on a quarter of the rows"
    )


def prepare_accumulator(data, uses_formula):
    """Return a call that fits `data` in chunks: Polars frames if `uses_formula`, else arrays."""
    chunk_starts = range(0, len(data.y), CHUNK_ROW_COUNT)
    frame = data.to_polars()

    def fit_chunks():
        accumulator = bh.Accumulator(data.formula if uses_formula else None)
        for start in chunk_starts:
            rows = slice(start, start + CHUNK_ROW_COUNT)
            if uses_formula:
                accumulator.update(frame[rows])
            else:
                accumulator.update(data.y[rows], data.X[rows])
        return accumulator.fit().params

    return fit_chunks


def generate_accumulator_cases():
    implementations = make_implementations(bh.ols, lambda fit: fit.params)
    baseline = BenchmarkCase(
        name="ols 10M x 5, unchunked",
        build_data=partial(generate_normal_data, 10_000_000, 5),
        betahat=select_formats(implementations, "C order", "polars"),
    )
    yield baseline
    yield BenchmarkCase(
        name="Accumulator, 100 chunks",
        build_data=baseline.build_data,
        betahat={
            "C order": partial(prepare_accumulator, uses_formula=False),
            "polars": partial(prepare_accumulator, uses_formula=True),
        },
        baseline_name=baseline.name,
    )


@parametrize_cases(generate_accumulator_cases())
def test_accumulator(run_benchmark, case, implementation_name):
    run_benchmark(case, implementation_name)
