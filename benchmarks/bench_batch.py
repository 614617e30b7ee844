"""Batches of fits: rolling windows, groups and multiple responses.

betahat computes standard errors and R², whereas most peers compute only coefficients.
"""

import datetime
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest

import betahat as bh
from betahat.engine.runtime.threads import get_thread_count
from cases import BenchmarkCase, parametrize_cases
from implementations import make_array_implementations, make_implementations, select_formats
from regression_data import (
    add_keyword_columns,
    add_missing_responses,
    build_transformed_data,
    generate_normal_data,
)

WINDOW_SIZE = 252
SERIES_LENGTH = 2520
HALFLIFE = 60


def get_slopes(fits):
    # The assertions include lazily computed statistics in the time.
    assert fits.bse.size
    assert fits.rsquared.size
    return fits.params[..., 1:]


def generate_grouped_data(*, group_count, group_size, regressor_count, is_shuffled=False):
    group_ids = np.repeat(np.arange(group_count), group_size)
    if is_shuffled:
        group_ids = np.random.default_rng(0).permutation(group_ids)
    data = generate_normal_data(group_count * group_size, regressor_count)
    return add_keyword_columns(data, by=group_ids)


def generate_multi_response_data(*, response_count, regressor_count):
    data = generate_normal_data(SERIES_LENGTH, regressor_count)
    noise = np.random.default_rng(0).standard_normal((SERIES_LENGTH, response_count))
    return replace(data, y=data.y[:, None] + noise)


def generate_aliased_data(row_count):
    """Return data with three regressors, of which the last two are equal."""
    data = generate_normal_data(row_count, 3)
    data.X[:, 2] = data.X[:, 1]
    return data


def convert_to_random_walks(data):
    """Return `data` with random walks from 10,000 as regressors, and `y` shifted to match."""
    random_walks = 1e4 + data.X.cumsum(axis=0)
    response_shift = (random_walks - data.X).sum(axis=1)
    return replace(data, X=random_walks, y=(data.y.T + response_shift).T)


def add_regressor_weights(data):
    return add_keyword_columns(data, weights=1 + np.abs(data.X[:, 0]))


def add_millisecond_times(data):
    return add_keyword_columns(data, time=np.arange(len(data.y)).astype("M8[ms]"))


class DeferredSlopes:
    """A peer's output, whose conversion to an array of slopes is deferred until after timing."""

    def __init__(self, frame, extract_slopes):
        self.frame = frame
        self.extract_slopes = extract_slopes

    def __array__(self, dtype=None, copy=None):
        return self.extract_slopes(self.frame).to_numpy()


def extract_list_slopes(coefficients):
    """Return a data frame of slopes from a polars-ds list column, whose intercept is last."""
    slope_count = coefficients.list.len().max() - 1
    return pl.DataFrame(
        {str(j): coefficients.list.get(j, null_on_oob=True) for j in range(slope_count)}
    )


def extract_struct_slopes(coefficients):
    """Return a data frame of slopes from a polars-ols struct column, whose intercept is last."""
    return coefficients.struct.unnest()[:, :-1]


def partition_expression(expression, data):
    """Return `expression` evaluated within each group of `data`, if it has groups."""
    return expression.over("by") if "by" in data.keyword_columns else expression


def prepare_polars_covariance(data):
    frame = data.to_polars()
    covariance = pl.rolling_cov("x1", "y", window_size=WINDOW_SIZE)
    slope = partition_expression(covariance / pl.col("x1").rolling_var(WINDOW_SIZE), data)
    return lambda: frame.select(slope).to_series()


def prepare_pandas_covariance(data):
    x = pd.Series(data.X[:, 0])
    y = pd.DataFrame(data.y) if data.y.ndim == 2 else pd.Series(data.y)
    return lambda: y.rolling(WINDOW_SIZE).cov(x).div(x.rolling(WINDOW_SIZE).var(), axis=0)


def prepare_rolling_polars_ols(data):
    pytest.importorskip("polars_ols")
    frame = data.to_polars()
    expression = pl.col("y").least_squares.rolling_ols(
        *data.regressor_names,
        window_size=WINDOW_SIZE,
        min_periods=WINDOW_SIZE,
        add_intercept=True,
        mode="coefficients",
    )
    expression = partition_expression(expression, data)
    return lambda: DeferredSlopes(
        frame.select(expression), lambda output: extract_struct_slopes(output.to_series())
    )


def prepare_rolling_polars_ds(data):
    pds = pytest.importorskip("polars_ds")
    frame = data.to_polars()
    expression = pds.rolling_lin_reg(
        *data.regressor_names, target="y", window_size=WINDOW_SIZE, add_bias=True
    )
    expression = partition_expression(expression, data)
    return lambda: DeferredSlopes(
        frame.select(expression), lambda output: extract_list_slopes(output.to_series().struct[0])
    )


def prepare_screamer_regression(class_name, data, **options):
    """Return a call of a screamer operator whose last output columns are the slopes."""
    operator_class = getattr(pytest.importorskip("screamer"), class_name)
    if data.X.shape[1] > 16:
        pytest.skip("screamer accepts at most 16 regressors")
    columns = np.ascontiguousarray(data.X.T)

    def compute_slopes():
        operator = operator_class(n_regressors=len(columns), **options)
        return operator(data.y, *columns)[:, -len(columns) :]

    return compute_slopes


prepare_rolling_screamer = partial(
    prepare_screamer_regression, "RollingMultiRegression", window_size=WINDOW_SIZE
)
prepare_exponential_screamer = partial(
    prepare_screamer_regression, "EwMultiRegression", halflife=HALFLIFE
)


def prepare_panel_screamer(data):
    """Return a call on arrays of shape (dates, series). `data` is balanced and sorted by series."""
    screamer = pytest.importorskip("screamer")
    series_count = data.keyword_columns["by"][-1] + 1
    regressor_count = data.X.shape[1]
    matrices = [
        np.ascontiguousarray(column).reshape(series_count, -1).T for column in (data.y, *data.X.T)
    ]

    def compute_slopes():
        output = screamer.RollingMultiRegression(WINDOW_SIZE, regressor_count)(*matrices)
        return output[..., -regressor_count:].swapaxes(0, 1)

    return compute_slopes


def prepare_multi_response_screamer(data):
    screamer = pytest.importorskip("screamer")
    responses = np.ascontiguousarray(data.y.T)
    x = np.ascontiguousarray(data.X[:, 0])
    # One call for each response is faster than one call on a matrix.
    return lambda: DeferredSlopes(
        [screamer.RollingBeta(WINDOW_SIZE)(y, x) for y in responses],
        lambda slopes: pd.DataFrame(np.column_stack(slopes)),
    )


def prepare_screamer_beta(data):
    screamer = pytest.importorskip("screamer")
    x = np.ascontiguousarray(data.X[:, 0])
    return lambda: screamer.RollingBeta(WINDOW_SIZE)(data.y, x)


def prepare_grouped_duckdb(data):
    """Return a call of `regr_slope` on a DuckDB table, which is faster than a scan of Arrow."""
    duckdb = pytest.importorskip("duckdb")
    connection = duckdb.connect(config={"threads": get_thread_count()})
    connection.from_arrow(data.to_pyarrow()).create("observations")
    query = 'SELECT "by", regr_slope(y, x1) AS slope FROM observations GROUP BY "by"'
    return lambda: DeferredSlopes(
        connection.sql(query).to_arrow_table(), lambda output: output.sort_by("by")["slope"]
    )


def prepare_grouped_polars_ols(data):
    pytest.importorskip("polars_ols")
    frame = data.to_polars()
    expression = pl.col("y").least_squares.ols(
        *data.regressor_names, add_intercept=True, mode="coefficients", solve_method="chol"
    )
    return lambda: DeferredSlopes(
        frame.group_by("by").agg(expression),
        lambda output: extract_struct_slopes(output.sort("by")[:, 1]),
    )


def prepare_grouped_polars_ds(data):
    pds = pytest.importorskip("polars_ds")
    frame = data.to_polars()
    expression = pds.lin_reg(*data.regressor_names, target="y", add_bias=True)
    return lambda: DeferredSlopes(
        frame.group_by("by").agg(expression),
        lambda output: extract_list_slopes(output.sort("by")[:, 1]),
    )


def prepare_normal_equations(data):
    """Return a call that computes slopes and standard errors for each column of `data.y`."""
    X = np.column_stack([np.ones(len(data.X)), data.X])
    Y = data.y

    def solve_normal_equations():
        inverse_gram = np.linalg.inv(X.T @ X)
        cross_products = X.T @ Y
        params = inverse_gram @ cross_products
        rss = np.einsum("ij,ij->j", Y, Y) - np.einsum("ij,ij->j", params, cross_products)
        residual_variances = rss / (len(X) - len(inverse_gram))
        standard_errors = np.sqrt(np.outer(residual_variances, inverse_gram.diagonal()))
        assert standard_errors.size
        return params[1:].T

    return solve_normal_equations


ROLLING_IMPLEMENTATIONS = make_implementations(bh.rolling, get_slopes, window=WINDOW_SIZE)
PANEL_PEERS = {"polars-ols": prepare_rolling_polars_ols, "polars-ds": prepare_rolling_polars_ds}
ROLLING_PEERS = PANEL_PEERS | {"screamer": prepare_rolling_screamer}
GROUPED_PEERS = {"polars-ols": prepare_grouped_polars_ols, "polars-ds": prepare_grouped_polars_ds}
# With one regressor, the slope is cov(x, y) / var(x).
COVARIANCE_PEERS = {
    "Polars cov / var": prepare_polars_covariance,
    "pandas cov / var": prepare_pandas_covariance,
    "screamer RollingBeta": prepare_screamer_beta,
}

# The data transform and the estimator options of each variant of a case.
UNWINDOWED_VARIANTS = {
    "weights": (add_regressor_weights, {}),
    "1% missing": (add_missing_responses, {}),
    "random walks": (convert_to_random_walks, {}),
}
ROLLING_VARIANTS = {
    "weights": (add_regressor_weights, {"window": WINDOW_SIZE}),
    "1% missing": (add_missing_responses, {"window": WINDOW_SIZE, "min_nobs": 200}),
    "random walks": (convert_to_random_walks, {"window": WINDOW_SIZE}),
    "halflife": (lambda data: data, {"window": WINDOW_SIZE, "halflife": HALFLIFE}),
    "time-based window": (
        add_millisecond_times,
        {"window": datetime.timedelta(milliseconds=WINDOW_SIZE), "min_nobs": WINDOW_SIZE},
    ),
}


def make_c_order_implementations(estimator, **options):
    return select_formats(make_array_implementations(estimator, get_slopes, **options), "C order")


def make_multi_response_implementations(estimator, **options):
    """Return array implementations that vary the memory layout of the matrix `y`, not of `X`."""
    prepare_c_order = make_c_order_implementations(estimator, **options)["C order"]

    def prepare_f_order(data):
        return prepare_c_order(replace(data, y=np.asfortranarray(data.y)))

    return {"C order": prepare_c_order, "F order": prepare_f_order}


def generate_variant_cases(baseline, estimator, variants):
    """Yield a case for each of `variants` of `baseline`, on C-order arrays only."""
    for variant_name, (transform, options) in variants.items():
        yield BenchmarkCase(
            name=f"{baseline.name}, {variant_name}",
            build_data=partial(build_transformed_data, baseline.build_data, transform),
            betahat=make_c_order_implementations(estimator, **options),
            baseline_name=baseline.name,
        )


def generate_single_series_cases():
    for regressor_count in (1, 3, 5, 10, 30):
        case = BenchmarkCase(
            name=f"rolling 1M x {regressor_count}",
            build_data=partial(generate_normal_data, 1_000_000, regressor_count),
            betahat=ROLLING_IMPLEMENTATIONS,
            peers=ROLLING_PEERS | COVARIANCE_PEERS if regressor_count == 1 else ROLLING_PEERS,
        )
        yield case
        yield from generate_variant_cases(case, bh.rolling, ROLLING_VARIANTS)
    for regressor_count in (1, 3, 10):
        yield BenchmarkCase(
            name=f"expanding 1M x {regressor_count}, halflife {HALFLIFE}",
            build_data=partial(generate_normal_data, 1_000_000, regressor_count),
            betahat=make_implementations(bh.expanding, get_slopes, halflife=HALFLIFE),
            peers={"screamer": prepare_exponential_screamer},
        )
    for window_size in (20, 1000, 100_000):
        yield BenchmarkCase(
            name=f"rolling 1M x 3, window {window_size}",
            build_data=partial(generate_normal_data, 1_000_000, 3),
            betahat=make_c_order_implementations(bh.rolling, window=window_size),
            baseline_name="rolling 1M x 3",
        )
    aliased_case = BenchmarkCase(
        name="rolling 100k x 3, aliased regressor",
        build_data=partial(generate_aliased_data, 100_000),
        betahat=select_formats(ROLLING_IMPLEMENTATIONS, "C order"),
        rtol=None,
    )
    yield aliased_case
    yield replace(
        aliased_case,
        name="rolling 1M x 3, aliased regressor",
        build_data=partial(generate_aliased_data, 1_000_000),
        baseline_name=aliased_case.name,
    )


def generate_multi_series_cases():
    panel_case = BenchmarkCase(
        name="rolling 2,000 groups of 2,520 x 3",
        build_data=partial(
            generate_grouped_data, group_count=2000, group_size=SERIES_LENGTH, regressor_count=3
        ),
        betahat=ROLLING_IMPLEMENTATIONS,
        peers=PANEL_PEERS | {"screamer": prepare_panel_screamer},
    )
    multi_response_case = BenchmarkCase(
        name="rolling 2,520 x 1, 2,000 responses",
        build_data=partial(generate_multi_response_data, response_count=2000, regressor_count=1),
        betahat=make_multi_response_implementations(bh.rolling, window=WINDOW_SIZE),
        peers={
            "pandas cov / var": prepare_pandas_covariance,
            "screamer RollingBeta": prepare_multi_response_screamer,
        },
    )
    for case in (panel_case, multi_response_case):
        yield case
        yield from generate_variant_cases(case, bh.rolling, ROLLING_VARIANTS)


def generate_grouped_cases():
    build_small_groups = partial(
        generate_grouped_data, group_count=100_000, group_size=30, regressor_count=3
    )
    data_builders = {
        "100,000 groups of 30 x 3, sorted": build_small_groups,
        "100,000 groups of 30 x 3, shuffled": partial(build_small_groups, is_shuffled=True),
        "10,000 groups of 500 x 5, sorted": partial(
            generate_grouped_data, group_count=10_000, group_size=500, regressor_count=5
        ),
    }
    for name, build_data in data_builders.items():
        case = BenchmarkCase(
            name=name,
            build_data=build_data,
            betahat=make_implementations(bh.ols_by, get_slopes),
            peers=GROUPED_PEERS,
        )
        yield case
        yield from generate_variant_cases(case, bh.ols_by, UNWINDOWED_VARIANTS)
    yield BenchmarkCase(
        name="30,000 groups of 100 x 1, shuffled",
        build_data=partial(
            generate_grouped_data,
            group_count=30_000,
            group_size=100,
            regressor_count=1,
            is_shuffled=True,
        ),
        betahat=make_implementations(bh.ols_by, get_slopes),
        peers=GROUPED_PEERS | {"DuckDB": prepare_grouped_duckdb},
    )


def generate_cases():
    yield from generate_single_series_cases()
    yield from generate_multi_series_cases()
    yield from generate_grouped_cases()
    multi_response_case = BenchmarkCase(
        name="2,520 x 3, 5,000 responses",
        build_data=partial(generate_multi_response_data, response_count=5000, regressor_count=3),
        betahat=make_multi_response_implementations(bh.ols_many),
        peers={"NumPy normal equations": prepare_normal_equations},
    )
    yield multi_response_case
    yield from generate_variant_cases(multi_response_case, bh.ols_many, UNWINDOWED_VARIANTS)


@parametrize_cases(generate_cases())
def test_batch_fits(run_benchmark, case, implementation_name):
    run_benchmark(case, implementation_name)
