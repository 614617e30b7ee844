"""`ols` on sources that are read in chunks."""

import io
import sys

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster

import betahat as bh
import rational_reference
from betahat.data import lazy_sources
from samples import (
    assert_same_fit,
    make_autocorrelated_data,
    make_ill_conditioned_series,
    make_mixed_columns,
)
from stream_sources import ROW_COUNT, each_source, make_dataset, make_partitions


@each_source
@pytest.mark.parametrize(
    "formula",
    [
        "y ~ a*g + C(high_cardinality)",
        "y ~ lag(a, 3) + diff(lag(y), 2) + C(lag(g))",
        "y ~ a + trend() + season(4)",
    ],
)
def test_streamed_formula_matches_in_memory_fit(make_source, formula):
    frame = pd.DataFrame(make_mixed_columns(ROW_COUNT))
    assert_same_fit(
        bh.ols(formula, make_source(frame), weights="w"), bh.ols(formula, frame, weights="w")
    )


@each_source
@pytest.mark.filterwarnings("ignore::betahat.IndefiniteWarning")
@pytest.mark.parametrize(
    "cov",
    [
        "HC1",
        "HC3",
        bh.NeweyWest(),
        bh.NeweyWest(200),
        bh.Cluster("text"),
        bh.Cluster("high_cardinality", "text"),
    ],
    ids=repr,
)
def test_streamed_robust_covariance_matches_in_memory_fit(make_source, cov):
    frame = pd.DataFrame(make_mixed_columns(ROW_COUNT))
    frame["text"] = [None if row % 50 == 9 else f"firm {row % 31}" for row in range(ROW_COUNT)]
    formula = "y ~ a + lag(a, 2) + lag(g)"
    frame.loc[200:350, "g"] = None
    actual, expected = (
        bh.ols(formula, data, cov=cov, weights="w", freq="rows")
        for data in (make_source(frame), frame)
    )
    assert_same_fit(actual, expected)
    assert_same_fit(actual.with_cov(bh.Cluster("h")), expected.with_cov(bh.Cluster("h")))


@each_source
@pytest.mark.parametrize("row_count", [ROW_COUNT, 30_000])
def test_streamed_durbin_watson_matches_in_memory_test(make_source, row_count, monkeypatch):
    if row_count > ROW_COUNT:
        monkeypatch.undo()
    y, X = make_autocorrelated_data(row_count, 1, rho=0.01)
    y[::40] = np.nan
    frame = pd.DataFrame({"y": y, "a": X[:, 0]})
    actual, expected = (
        bh.durbin_watson(bh.ols("y ~ a", data)) for data in (make_source(frame), frame)
    )
    assert (actual.statistic, actual.pvalue) == pytest.approx(
        (expected.statistic, expected.pvalue), rel=1e-9
    )
    assert np.isnan(bh.durbin_watson(bh.ols("y ~ a + lag(y)", make_source(frame))).pvalue)


@pytest.mark.parametrize("seed", range(30))
def test_streamed_fit_meets_accuracy_guarantee(seed, monkeypatch):
    monkeypatch.setattr(lazy_sources, "_compute_chunk_row_count", lambda column_count: 3000)
    y, X, weights, intercept = make_ill_conditioned_series(np.random.default_rng(seed), 7000)
    frame = pl.DataFrame(X).with_columns(y=y)
    if weights is not None:
        frame = frame.with_columns(w=weights)
    formula = "y ~ ." if intercept else "y ~ . - 1"
    fit = bh.ols(formula, frame.lazy(), weights=None if weights is None else "w")
    rational_reference.assert_accuracy_guarantee(
        fit.params, fit.bse, rational_reference.fit_ols(y, X, weights, intercept)
    )


@pytest.mark.parametrize(
    "scan_parquet_file",
    [
        pl.scan_parquet,
        ds.dataset,
        lambda path: duckdb.connect().read_parquet(str(path)),
        dd.read_parquet,
    ],
)
def test_parquet_supports_special_column_names_and_caller_functions(scan_parquet_file, tmp_path):
    def compute_hinge(x, knot):
        return np.maximum(x - knot, 0)

    names = {"a": 'a."b c', "w": "^w.*$"}
    knot = 0.5
    table = (
        pa.table(make_mixed_columns(ROW_COUNT))
        .rename_columns(names)
        .append_column("unread", [[[1]] * ROW_COUNT])
    )
    pq.write_table(table, tmp_path / "data.parquet", row_group_size=100)
    formula = 'y ~ compute_hinge(`a."b c`, knot) + `^w.*$`'
    assert_same_fit(
        bh.ols(formula, scan_parquet_file(tmp_path / "data.parquet")), bh.ols(formula, table)
    )
    assert compute_hinge(1, knot) == 0.5


@pytest.mark.parametrize("is_filtered", [False, True])
def test_partitioned_dataset_in_small_fragments_matches_in_memory_fit(
    tmp_path, monkeypatch, is_filtered
):
    monkeypatch.setattr(lazy_sources, "_compute_chunk_row_count", lambda column_count: 64)
    table = pa.table(make_mixed_columns(ROW_COUNT)).append_column(
        "part", [np.arange(ROW_COUNT) % 3]
    )
    ds.write_dataset(
        table,
        tmp_path,
        format="parquet",
        partitioning=["part"],
        partitioning_flavor="hive",
        max_rows_per_group=25,
    )
    source = ds.dataset(tmp_path, partitioning="hive")
    source = source.filter(ds.field("a") > 0) if is_filtered else source
    formula = "y ~ a + lag(a) + C(part)"
    assert_same_fit(bh.ols(formula, source), bh.ols(formula, source.to_table()))


def test_memory_mapped_array_matches_in_memory_fit(tmp_path):
    y, X = make_autocorrelated_data(5000, 3)
    np.save(tmp_path / "data.npy", np.column_stack([y, X]))
    memory_map = np.load(tmp_path / "data.npy", mmap_mode="r")
    assert_same_fit(bh.ols(memory_map[:, 0], memory_map[:, 1:], cov="HC1"), bh.ols(y, X, cov="HC1"))


def test_distributed_fit_matches_in_memory_fit():
    frame = pd.DataFrame(make_mixed_columns(ROW_COUNT))
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    # Port 0 selects a free port. With None, the scheduler would still bind HTTP port 8787.
    with LocalCluster(dashboard_address="127.0.0.1:0", **options) as cluster, Client(cluster):
        for cov in ("classical", bh.NeweyWest(4), bh.Cluster("high_cardinality")):
            fit = bh.ols("y ~ a + lag(a) + g", make_partitions(frame), cov=cov, freq="rows")
            assert_same_fit(fit, bh.ols("y ~ a + lag(a) + g", frame, cov=cov, freq="rows"))
        frame_with_time = frame.assign(t=np.arange(ROW_COUNT) * 9 // 8)
        options = {"time": "t", "cov": bh.NeweyWest(4)}
        fit = bh.ols("y ~ lag(a) + trend()", make_partitions(frame_with_time), **options)
        assert_same_fit(fit, bh.ols("y ~ lag(a) + trend()", frame_with_time, **options))
        frame.loc[150, "a"] = np.inf
        with pytest.raises(ValueError, match=r"'a' is infinite in row 10 .* of partition 6"):
            bh.ols("y ~ a", make_partitions(frame))


def test_unused_columns_are_not_read():
    def raise_if_read(column):
        raise AssertionError

    frame = pl.LazyFrame(make_mixed_columns(ROW_COUNT))
    frame = frame.with_columns(unread=pl.col("a").map_batches(raise_if_read, pl.Float64))
    assert bh.ols("y ~ a", frame).nobs == 584


def test_read_error_in_later_file_propagates(tmp_path):
    for number in range(3):
        pq.write_table(pa.table(make_mixed_columns(ROW_COUNT)), tmp_path / f"{number}.parquet")
    source = ds.dataset(tmp_path)
    (tmp_path / "2.parquet").write_bytes(b"not Parquet")
    with pytest.raises((OSError, pa.ArrowInvalid)):
        bh.ols("y ~ a", source)


@pytest.mark.parametrize("change", ["value", "swap", "level", "rows", "order"])
def test_modified_source_raises_unless_only_reordered(tmp_path, change):
    frame = pd.DataFrame(make_mixed_columns(ROW_COUNT))
    path = tmp_path / "data.parquet"
    frame.to_parquet(path)
    fit = bh.ols("y ~ a + g", duckdb.connect().read_parquet(str(path)))
    if change == "order":  # HC1 does not depend on the row order
        frame[::-1].to_parquet(path)
        assert_same_fit(fit.with_cov("HC1"), bh.ols("y ~ a + g", frame, cov="HC1"))
        return
    match change:
        case "value":
            frame.loc[300, "a"] += 1e-8
        case "swap":
            frame.loc[[1, 2], "y"] = frame.loc[[2, 1], "y"].to_numpy()
        case "level":
            frame.loc[300, "g"] = "new"
        case "rows":
            frame = frame[:-1]
    frame.to_parquet(path)
    with pytest.raises(ValueError, match="different rows"):
        fit.with_cov("HC1")


def test_double_double_pass_detects_modified_source(monkeypatch):
    monkeypatch.undo()
    y, X = make_autocorrelated_data(9000, 2)
    read_counter = iter(range(1000))
    frame = pd.DataFrame({"y": y, "a": X[:, 0], "b": X[:, 0] + X[:, 1] / 1e7})
    assert bh.ols("y ~ a + b", pl.LazyFrame(frame)).method == "double-double"
    changing_source = dd.from_map(lambda _: frame + next(read_counter), [0], meta=frame[:0])
    with dask.config.set(scheduler="sync"), pytest.raises(ValueError, match="different rows"):
        bh.ols("y ~ a + b", changing_source)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a", {"absorb": "g"}, "absorb="),
        ("y ~ a", {"time": "h"}, "not sorted by 'h'"),
        ("y ~ a", {"weights": np.ones(ROW_COUNT)}, "must name a column"),
        ("y ~ a", {"cov": bh.Cluster("firm")}, "no column 'firm'"),
        ("y ~ a", {"missing": "raise"}, "'y' is missing in row 1 "),
        ("y ~ A", {}, "Did you mean 'a'"),
        ("y ~ scale(a)", {}, r"scale\(a\) learns"),
        ("y ~ lag(a, by=g)", {}, "by="),
        ("y ~ lag(a, -1)", {}, "non-negative number of periods"),
        ("y ~ lag(a) + log(450 - trend())", {}, "row 451 "),
        ("y ~ a + I(trend() == 500)", {"cov": "HC3"}, "row 500 "),
    ],
)
def test_invalid_arguments_for_streamed_source_raise(formula, options, message):
    with pytest.raises(ValueError, match=message):
        bh.ols(formula, pl.LazyFrame(make_mixed_columns(ROW_COUNT)), **options)


def test_operations_that_require_in_memory_rows_raise():
    lazy_frame = pl.LazyFrame(make_mixed_columns(ROW_COUNT))
    fit = bh.ols("y ~ a", lazy_frame)
    assert isinstance(fit.tidy(), pl.DataFrame)
    assert "Durbin" not in fit.summary()
    for operation in (
        lambda: fit.resid,
        lambda: bh.white(fit),
        lambda: bh.diagnose(fit),
        lambda: bh.breusch_godfrey(fit),
    ):
        with pytest.raises(ValueError, match="streamed"):
            operation()
    with pytest.raises(TypeError, match="Only ols"):
        bh.rolling("y ~ a", lazy_frame, window=9)
    with pytest.raises(ValueError, match="no rows"):
        bh.ols("y ~ a", lazy_frame.head(0))


@pytest.mark.parametrize("make_source", [make_dataset, make_partitions])
@pytest.mark.parametrize(("is_terminal", "delay_seconds"), [(True, 0), (True, 60), (False, 0)])
def test_progress_bar_appears_only_at_a_terminal_after_the_delay(
    monkeypatch, make_source, is_terminal, delay_seconds
):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(lazy_sources, "_PROGRESS_DELAY_SECONDS", delay_seconds)
    bh.ols("y ~ a", make_source(pd.DataFrame(make_mixed_columns(ROW_COUNT))))
    assert ("betahat" in stderr.getvalue()) == (is_terminal and delay_seconds == 0)


def test_large_uint64_cluster_keys_remain_distinct():
    frame = pl.DataFrame(make_mixed_columns(ROW_COUNT)).with_columns(
        id=np.arange(ROW_COUNT, dtype=np.uint64) // 99 + (2**63 - 3)
    )
    assert bh.ols("y ~ a", frame.lazy(), cov=bh.Cluster("id"))["a"].df == 6


def test_duckdb_enum_preserves_level_order():
    frame = pd.DataFrame(make_mixed_columns(ROW_COUNT))[["y"]]
    frame["q"] = pd.Categorical.from_codes(
        np.arange(ROW_COUNT) % 4 - 1, ["lo", "mid", "hi"], ordered=True
    )
    formula = "y ~ C(q, contr.poly) + lag(q):trend()"
    assert_same_fit(bh.ols(formula, duckdb.from_df(frame)), bh.ols(formula, frame))
