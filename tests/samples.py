"""Sample data, reference data loaders and assertions that several test modules share."""

import json
import os
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.signal import lfilter

REPOSITORY_ROOT = Path(__file__).parent.parent

# The fit of SMALL_Y on SMALL_X has rational results: intercept 0.4, slope 31/35, rss 132/35.
SMALL_X = np.arange(1.0, 7.0)
SMALL_Y = np.array([1.0, 3, 2, 5, 4, 6])
SMALL_FIT_PARAMS = [0.4, 31 / 35]
SMALL_FIT_SLOPE_SE = (132 / 35 / 4 / 17.5) ** 0.5
SMALL_FIT_RSQUARED = 1 - 132 / 35 / 17.5

FRAME_CONSTRUCTORS = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "pyarrow": pa.table,
    "dict": dict,
}
# Run a test for each data frame library. `make_frame` builds one from a dict of columns.
each_frame_library = pytest.mark.parametrize(
    "make_frame", FRAME_CONSTRUCTORS.values(), ids=FRAME_CONSTRUCTORS
)


def make_regression_data(row_count, column_count, seed=0):
    """Return (y, X) with intercept 1, and with standard normal regressors, slopes and noise."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, column_count))
    return 1 + X @ rng.standard_normal(column_count) + rng.standard_normal(row_count), X


def get_reference_path(name):
    """Return the path of the reference data file `name`, which is stored outside the repository.

    If the file is absent, skip the test, or fail it if BETAHAT_REQUIRE_REFERENCE is set.
    """
    default_directory = REPOSITORY_ROOT.parent / "shared" / "reference"
    directory = Path(os.environ.get("BETAHAT_REFERENCE_DATA", default_directory))
    path = directory / name
    if not path.exists():
        message = f"{name} does not exist in {directory}. Set BETAHAT_REFERENCE_DATA."
        if os.environ.get("BETAHAT_REQUIRE_REFERENCE"):
            pytest.fail(message)
        pytest.skip(message)
    return path


def load_oracle(name):
    """Return the results that the R script tests/oracles/`name`.R stored as JSON."""
    return json.loads((REPOSITORY_ROOT / "tests" / "oracles" / f"{name}.json").read_text())


def make_ill_conditioned_series(rng, row_count, response_count=None):
    """Return (y, X, weights, intercept) for a random ill-conditioned time series regression.

    Columns may be random walks, timestamps or nearly collinear, with scales from 1e-200 to 1e200.
    The data may have outliers, missing values and zero weights. `y` is a vector if
    `response_count` is None, and otherwise has that many columns. `weights` may be None.
    """
    column_count = int(rng.choice([1, 1, 2, 3, 5, 7]))
    X = rng.standard_normal((row_count, column_count))
    for j in range(column_count):
        match rng.integers(6):
            case 0:  # a random walk with an offset
                X[:, j] = 1e4 + X[:, j].cumsum() / 10
            case 1:  # Unix timestamps, with jitter after column 0 to avoid duplicate columns
                jitter = X[:, j] if j else 0
                X[:, j] = 1.7e9 + 60 * np.arange(row_count) + jitter
            case 2 if j:  # nearly collinear with the previous column
                X[:, j] = X[:, j - 1] + 10 ** -rng.uniform(0, 4) * X[:, j]
    shape = (row_count, response_count or 1)
    noise = 10 ** -rng.choice([0, 0, rng.uniform(0, 6)]) * rng.standard_normal(shape)
    y = (X - X[0]) @ rng.standard_normal((column_count, shape[1])) + noise + rng.choice([0, 1e6])
    outlier_count = rng.choice([0, 3])
    for _ in range(outlier_count):
        outlier = 10 ** rng.uniform(3, 12)
        target = X if rng.random() < 0.7 else y
        target[rng.integers(row_count), 0] = outlier
    max_exponent = rng.choice([0, 0, 5, 200])
    X *= 10 ** rng.uniform(-max_exponent, max_exponent, column_count)
    y *= 10 ** (rng.uniform(-max_exponent, max_exponent) / 4)
    weights = None
    if rng.random() < 0.4:
        weights = 10 ** rng.uniform(-2, 2, row_count) * (rng.random(row_count) < 0.95)
    if rng.random() < 0.5:
        y[rng.random(shape) < 0.05] = np.nan
        X[rng.random(row_count) < 0.02, 0] = np.nan
        missing_start = rng.integers(row_count)
        missing_count = rng.integers(row_count // 2 + 1)
        y[missing_start : missing_start + missing_count, 0] = np.nan
    intercept = bool(rng.random() < 0.8)
    return y if response_count else y[:, 0], X, weights, intercept


def make_autocorrelated_data(row_count, column_count, rho=0.6, seed=0):
    """Return (y, X) with AR(1) disturbances whose innovation variance grows with |X[:, 0]|."""
    rng = np.random.default_rng(seed)
    shape = (row_count, column_count)
    X = rng.standard_normal(shape) + rng.standard_normal(shape).cumsum(axis=0) / np.sqrt(row_count)
    innovations = rng.standard_normal(row_count) * (1 + np.abs(X[:, 0]) / 4)
    disturbances = lfilter([1], [1, -rho], innovations)
    return 1 + X @ rng.standard_normal(column_count) + disturbances, X


def load_blaisdell():
    """Return the Blaisdell Company sales data, a textbook example of AR(1) disturbances."""
    return pd.read_csv(get_reference_path("blaisdell.csv"))


def make_mixed_columns(row_count):
    """Return a dict of columns: `y` with missing values, a regressor `a`, weights `w` and keys.

    The keys `g`, `h` and `high_cardinality` have 4, 5 and 15 levels. The reference level of `g`
    occurs only in the last 8 rows.
    """
    y, X = make_autocorrelated_data(row_count, 1)
    rng = np.random.default_rng(1)
    labels = rng.choice(list("bcd"), row_count)
    labels[-8:] = "a"
    y[: row_count - 8 : 37] = np.nan
    codes = rng.integers(0, 15, row_count)
    weights = rng.uniform(0.5, 2, row_count)
    return {
        "y": y,
        "a": X[:, 0],
        "w": weights,
        "g": labels,
        "h": np.arange(row_count) % 5,
        "high_cardinality": codes,
    }


def assert_same_fit(actual, expected):
    """Assert that two fits have the same names, covariance label and statistics."""
    assert (actual.names, actual.cov) == (expected.names, expected.cov)
    for name in "params bse pvalues nobs ndropped rsquared fvalue llf".split():
        np.testing.assert_allclose(
            getattr(actual, name), getattr(expected, name), rtol=1e-8, atol=1e-13, err_msg=name
        )


def load_nist(name):
    """Return (y, X, intercept, certified) for the NIST StRD linear regression data set `name`.

    Each row of `certified` is a coefficient and its standard error. Polynomial terms are computed
    in rational arithmetic and rounded once.
    """
    lines = get_reference_path(f"nist/{name}.dat").read_text().splitlines()
    parameter_rows = [line.split() for line in lines[:60] if re.match(r"\s*B\d+\s", line)]
    certified = np.array([row[1:] for row in parameter_rows], float)
    data = [[Fraction(text) for text in line.split()] for line in lines[60:] if line.strip()]
    y = np.array(data, float)[:, 0]
    X = np.array(data, float)[:, 1:]
    intercept = parameter_rows[0][0] == "B0"
    if X.shape[1] == 1 and intercept:
        X = np.array(
            [[row[1] ** power for power in range(1, len(parameter_rows))] for row in data], float
        )
    return y, X, intercept, certified


def count_correct_digits(actual, certified):
    """Return -log10 of the largest relative error (absolute if certified is 0), at most 16."""
    relative_errors = np.abs(actual - certified) / np.where(certified == 0, 1, np.abs(certified))
    return -np.log10(max(relative_errors.max(), 1e-16))
