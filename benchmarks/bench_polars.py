"""Residuals by group as a Polars expression, timed through `DataFrame.select`."""

from functools import partial

import polars as pl
import pytest

import betahat.polars  # noqa: F401 (registers Expr.betahat)
from bench_batch import generate_grouped_data
from cases import BenchmarkCase, parametrize_cases


def prepare_betahat(data):
    frame = data.to_polars()
    expression = pl.col("y").betahat.resid(*data.regressor_names, by="by")
    return lambda: frame.select(expression).to_series()


def prepare_polars_ds(data):
    pds = pytest.importorskip("polars_ds")
    frame = data.to_polars()
    output = pds.lin_reg(*data.regressor_names, target="y", add_bias=True, return_pred=True)
    expression = output.over("by").struct.field("resid")
    return lambda: frame.select(expression).to_series()


def prepare_polars_ols(data):
    pytest.importorskip("polars_ols")
    frame = data.to_polars()
    expression = pl.col("y").least_squares.ols(
        *data.regressor_names, add_intercept=True, mode="residuals", solve_method="chol"
    )
    return lambda: frame.select(expression.over("by")).to_series()


def generate_cases():
    for order in ["sorted", "shuffled"]:
        yield BenchmarkCase(
            name=f"Polars resid, 100,000 groups of 30 x 3, {order}",
            build_data=partial(
                generate_grouped_data,
                group_count=100_000,
                group_size=30,
                regressor_count=3,
                is_shuffled=order == "shuffled",
            ),
            betahat={"Polars": prepare_betahat},
            peers={"polars-ds": prepare_polars_ds, "polars-ols": prepare_polars_ols},
        )


@parametrize_cases(generate_cases())
def test_polars_expressions(run_benchmark, case, implementation_name):
    run_benchmark(case, implementation_name)
