"""Single fits. betahat computes standard errors, whereas most peers compute only coefficients."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.engine.runtime.threads import get_thread_count
from cases import BenchmarkCase, parametrize_cases
from external_peers import make_fixest_peers
from implementations import make_array_implementations, make_implementations
from regression_data import (
    RegressionData,
    add_missing_responses,
    add_random_weights,
    build_transformed_data,
    convert_to_float32,
    generate_normal_data,
)


def get_slopes(fit):
    assert fit.bse[0] > 0  # includes lazily computed standard errors in the time
    return fit.params[1:]


def build_design_matrix(data, order="F"):
    """Return an intercept column followed by `data.X`, in the memory layout `order`."""
    return np.asarray(np.column_stack([np.ones(len(data.y)), data.X]), order=order)


def prepare_normal_equations(data, order):
    X = build_design_matrix(data, order)
    y = data.y
    return lambda: np.linalg.solve(X.T @ X, X.T @ y)[1:]


def prepare_lstsq(data):
    X = build_design_matrix(data)
    return lambda: np.linalg.lstsq(X, data.y)[0][1:]


def prepare_statsmodels(data):
    sm = pytest.importorskip("statsmodels.api")
    X = build_design_matrix(data)
    return lambda: get_slopes(sm.OLS(data.y, X).fit())


def prepare_scikit_learn(data):
    linear_model = pytest.importorskip("sklearn.linear_model")
    X = np.asfortranarray(data.X)
    return lambda: linear_model.LinearRegression().fit(X, data.y).coef_


def prepare_polars_ds(data):
    pds = pytest.importorskip("polars_ds")
    frame = data.to_polars()
    expression = pds.lin_reg(*data.regressor_names, target="y", add_bias=True)
    return lambda: frame.select(expression).item().to_numpy()[:-1]


def prepare_polars_ols(data):
    pytest.importorskip("polars_ols")
    frame = data.to_polars()
    expression = pl.col("y").least_squares.ols(
        *data.regressor_names, add_intercept=True, mode="coefficients", solve_method="chol"
    )
    return lambda: list(frame.select(expression).item().values())[:-1]


def prepare_memory_read(data):
    """Return a call that reads every value once, on as many threads as betahat uses.

    It is limited by memory bandwidth, so its time is a lower bound for a fit.
    """
    pool = ThreadPoolExecutor(get_thread_count())
    chunks = [*np.array_split(data.X.ravel(), 10), *np.array_split(data.y, 2)]

    def read_chunks():
        list(pool.map(np.max, chunks))

    return read_chunks


def generate_correlated_data(row_count, regressor_count):
    """Return regressors with correlation 0.95 and means from 1e6 to 1e9, and R² = 0.999."""
    rng = np.random.default_rng(3)
    common_factor = 0.95**0.5 * rng.standard_normal((row_count, 1))
    X = common_factor + 0.05**0.5 * rng.standard_normal((row_count, regressor_count))
    signal = X @ rng.standard_normal(regressor_count)
    y = 1e6 + signal + signal.std() * (0.001 / 0.999) ** 0.5 * rng.standard_normal(row_count)
    return RegressionData(y=y, X=X + 1e6 * rng.uniform(1, 1000, regressor_count))


def generate_ill_conditioned_data(row_count, regressor_count):
    """Return data whose first two regressors differ by about 1e-7."""
    data = generate_normal_data(row_count, regressor_count)
    data.X[:, 1] = data.X[:, 0] + 1e-7 * data.X[:, 1]
    return data


OLS_IMPLEMENTATIONS = make_implementations(bh.ols, get_slopes)
OLS_ARRAY_IMPLEMENTATIONS = make_array_implementations(bh.ols, get_slopes)
OLS_PEERS = {
    "NumPy normal equations, C": partial(prepare_normal_equations, order="C"),
    "NumPy normal equations, F": partial(prepare_normal_equations, order="F"),
    "numpy.linalg.lstsq": prepare_lstsq,
    "statsmodels": prepare_statsmodels,
    "scikit-learn": prepare_scikit_learn,
    "polars-ds": prepare_polars_ds,
    "polars-ols": prepare_polars_ols,
    **make_fixest_peers(lambda data: (data.formula, data.to_pandas()), "coef", vcov="iid"),
}
# The shape of X, by case name.
SHAPES = {
    "ols 10M x 5": (10_000_000, 5),
    "ols 2M x 20": (2_000_000, 20),
    "ols 400k x 100": (400_000, 100),
    "ols 50k x 500": (50_000, 500),
    "ols 10k x 10": (10_000, 10),
}
DATA_TRANSFORMS = {
    "weights": add_random_weights,
    "float32": convert_to_float32,
    "1% missing": add_missing_responses,
}


def generate_shape_cases():
    read_case = BenchmarkCase(
        name="memory read of 10M x 5",
        build_data=partial(generate_normal_data, *SHAPES["ols 10M x 5"]),
        peers={"numpy.max": prepare_memory_read},
    )
    yield read_case
    for name, shape in SHAPES.items():
        build_data = partial(generate_normal_data, *shape)
        yield BenchmarkCase(
            name=name,
            build_data=build_data,
            betahat=OLS_IMPLEMENTATIONS,
            peers=OLS_PEERS,
            baseline_name=read_case.name if name == "ols 10M x 5" else None,
        )
        for transform_name, transform in DATA_TRANSFORMS.items():
            yield BenchmarkCase(
                name=f"{name}, {transform_name}",
                build_data=partial(build_transformed_data, build_data, transform),
                betahat=OLS_IMPLEMENTATIONS,
                baseline_name=name,
                rtol=1e-9,
            )
        yield BenchmarkCase(
            name=f"{name}, correlated",
            build_data=partial(generate_correlated_data, *shape),
            betahat=OLS_ARRAY_IMPLEMENTATIONS,
            baseline_name=name,
        )


def generate_cases():
    yield from generate_shape_cases()
    yield BenchmarkCase(
        name="ols 100 x 3",
        build_data=partial(generate_normal_data, 100, 3),
        betahat=OLS_ARRAY_IMPLEMENTATIONS,
        peers={"statsmodels": prepare_statsmodels},
    )
    build_ill_conditioned_data = partial(generate_ill_conditioned_data, 2_000_000, 20)
    yield BenchmarkCase(
        name="ols 2M x 20, ill-conditioned",
        build_data=build_ill_conditioned_data,
        betahat=OLS_IMPLEMENTATIONS,
        peers={"numpy.linalg.lstsq": prepare_lstsq},
    )
    yield BenchmarkCase(
        name="ols 2M x 20, ill-conditioned, qr",
        build_data=build_ill_conditioned_data,
        betahat=make_implementations(bh.ols, get_slopes, method="qr"),
        peers={"numpy.linalg.lstsq": prepare_lstsq},
    )


@parametrize_cases(generate_cases())
def test_ols(run_benchmark, case, implementation_name):
    run_benchmark(case, implementation_name)


def test_import_time(add_report_note):
    script = (
        "import time, scipy.linalg, scipy.special; start_time = time.perf_counter(); "
        "import betahat; print(time.perf_counter() - start_time)"
    )
    seconds = min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5))
    add_report_note(
        f"import betahat, excluding scipy.linalg and scipy.special: {seconds * 1e3:.0f} ms"
    )
