"""Correct digits of the least accurate slope, against rational arithmetic on the same inputs."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pytest

import rational_reference
from bench_batch import ROLLING_IMPLEMENTATIONS, ROLLING_PEERS, WINDOW_SIZE
from bench_ols import OLS_IMPLEMENTATIONS, OLS_PEERS
from cases import Implementation
from regression_data import RegressionData
from samples import count_correct_digits, load_nist

MIN_BETAHAT_DIGITS = 9


class AccuracyTable(NamedTuple):
    data_builders: dict[str, Callable[[], RegressionData]]  # by data set name
    implementations: dict[str, Implementation]
    reference_rows: slice  # the rows of the fit whose slopes are checked


def generate_noise(row_count, column_count):
    return np.random.default_rng(0).standard_normal((row_count, column_count))


def simulate_response(X):
    """Return RegressionData with a response to which each column of `X` contributes equally."""
    noise = np.random.default_rng(1).standard_normal(len(X)) / 10
    return RegressionData(y=(X - X[0]) @ (1 / X.std(axis=0)) + noise, X=X)


def generate_well_conditioned_data(row_count, regressor_count):
    return simulate_response(generate_noise(row_count, regressor_count))


def generate_random_walk_data(row_count):
    return simulate_response(1e4 + generate_noise(row_count, 2).cumsum(axis=0) / 100)


def generate_timestamp_data(row_count, step_seconds):
    timestamps = 1.7e9 + step_seconds * np.arange(row_count)
    return simulate_response(np.column_stack([timestamps, generate_noise(row_count, 1)]))


def generate_quartic_data():
    years = np.arange(1950.0, 2021)
    return simulate_response(years[:, None] ** [1, 2, 3, 4])


def generate_nearly_collinear_data(row_count):
    return simulate_response(generate_noise(row_count, 2) @ [[1, 1], [0, 1e-7]])


def generate_outlier_data(row_count):
    """Return data with 1e9 in the first row, which corrupts sums updated by subtraction."""
    data = generate_well_conditioned_data(row_count, 2)
    data.X[0, 0] = 1e9
    return data


def load_nist_data(name):
    y, X = load_nist(name)[:2]
    return RegressionData(y=np.ascontiguousarray(y), X=np.ascontiguousarray(X))


TABLES = {
    "single fit": AccuracyTable(
        data_builders={
            "Well-conditioned": partial(generate_well_conditioned_data, 50_000, 3),
            "Random walks near 10,000": partial(generate_random_walk_data, 50_000),
            "Unix timestamps": partial(generate_timestamp_data, 50_000, step_seconds=1),
            "Quartic in calendar year": generate_quartic_data,
            "Columns that differ by 1e-7": partial(generate_nearly_collinear_data, 50_000),
            "NIST Longley": partial(load_nist_data, "Longley"),
            "NIST Wampler5": partial(load_nist_data, "Wampler5"),
            "NIST Filip": partial(load_nist_data, "Filip"),
        },
        implementations={"betahat": OLS_IMPLEMENTATIONS["C order"]} | OLS_PEERS,
        reference_rows=slice(None),
    ),
    f"last rolling window of {WINDOW_SIZE} rows": AccuracyTable(
        data_builders={
            "Well-conditioned": partial(generate_well_conditioned_data, 3000, 2),
            "Random walks near 10,000": partial(generate_random_walk_data, 3000),
            "Unix timestamps": partial(generate_timestamp_data, 3000, step_seconds=60),
            "Outlier before the window": partial(generate_outlier_data, 3000),
        },
        implementations={"betahat": ROLLING_IMPLEMENTATIONS["C order"]} | ROLLING_PEERS,
        reference_rows=slice(-WINDOW_SIZE, None),
    ),
}
TEST_PARAMETERS = [
    (title, dataset_name, implementation_name)
    for title, table in TABLES.items()
    for dataset_name in table.data_builders
    for implementation_name in table.implementations
    if not implementation_name.endswith(", F")  # one memory layout for each library
]


@cache
def load_reference(title, dataset_name):
    """Return the data set, and its slopes computed in rational arithmetic."""
    table = TABLES[title]
    data = table.data_builders[dataset_name]()
    rows = table.reference_rows
    return data, rational_reference.fit_ols(data.y[rows], data.X[rows]).params[1:]


def describe_accuracy(call, expected):
    """Return the number of correct digits in the last fit of `call`, from 0 to 16, as text.

    Returns "error" if `call` raises, and "dropped" if a slope is absent or not finite.
    """
    try:
        actual = np.atleast_2d(np.asarray(call(), float))[-1]
    except Exception:
        return "error"
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return "dropped"
    return f"{np.clip(count_correct_digits(actual, expected), 0, 16):.1f}"


@pytest.mark.parametrize(("title", "dataset_name", "implementation_name"), TEST_PARAMETERS)
def test_accuracy(benchmark_results, title, dataset_name, implementation_name):
    data, expected = load_reference(title, dataset_name)
    call = TABLES[title].implementations[implementation_name](data)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        accuracy_text = describe_accuracy(call, expected)
    library = implementation_name.partition(",")[0]
    benchmark_results.accuracy[title][dataset_name][library] = accuracy_text
    if library == "betahat":
        assert float(accuracy_text) >= MIN_BETAHAT_DIGITS
