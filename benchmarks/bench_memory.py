"""Peak memory of betahat's calls, excluding their input."""

import sys
import tracemalloc

import numpy as np
import pytest

import betahat as bh
from bench_formulas import CATEGORICAL_FORMULA, generate_frame, get_standard_error
from bench_ols import OLS_IMPLEMENTATIONS
from betahat.engine.runtime.threads import get_thread_count
from implementations import make_formula_implementations
from memory import measure_peak_memory
from regression_data import (
    add_missing_responses,
    add_random_weights,
    convert_to_float32,
    generate_normal_data,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self")

DATA_TRANSFORMS = {
    "float64": lambda data: data,
    "weights and missing values": lambda data: add_missing_responses(add_random_weights(data)),
    "float32": convert_to_float32,
}


def measure_max_peak_bytes(implementations, data, warmup_data):
    """Return the largest peak memory of `implementations` on `data`.

    Each first runs on `warmup_data`, so that lazy imports are not counted.
    """
    peak_bytes = []
    for prepare_call in implementations.values():
        prepare_call(warmup_data)()
        peak_bytes.append(measure_peak_memory(prepare_call(data))[1])
    return max(peak_bytes)


@pytest.mark.parametrize("transform_name", DATA_TRANSFORMS)
def test_ols_memory(add_report_note, transform_name):
    data = DATA_TRANSFORMS[transform_name](generate_normal_data(10_000_000, 5))
    warmup_data = generate_normal_data(1000, 5)
    peak_bytes = measure_max_peak_bytes(OLS_IMPLEMENTATIONS, data, warmup_data)
    input_bytes = data.X.nbytes + data.y.nbytes
    add_report_note(
        f"ols 10M x 5, {transform_name}: "
        f"peak memory is at most {peak_bytes / input_bytes:.2%} of the input size"
    )


@pytest.mark.parametrize(("regressor_count", "window_size"), [(3, 252), (30, 252), (30, 100_000)])
def test_rolling_memory(add_report_note, regressor_count, window_size):
    row_count = 500_000
    data = generate_normal_data(row_count, regressor_count)
    is_selected = np.arange(row_count) % 21 == 0
    # tracemalloc is more precise than the RSS, and it also tracks the kernels' allocations.
    tracemalloc.start()
    bh.rolling(data.y, data.X, window=window_size, at=is_selected)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # The results of a window take 16 bytes for each coefficient, and 32 for its statistics.
    result_bytes = is_selected.sum() * (16 * (regressor_count + 1) + 32)
    megabytes_per_thread = (peak_bytes - result_bytes) / get_thread_count() / 1e6
    add_report_note(
        f"rolling 500k x {regressor_count}, window {window_size}: "
        f"{megabytes_per_thread:.0f} MB per thread, excluding the results"
    )


def test_categorical_memory(add_report_note):
    frame = generate_frame(2_000_000, level_count=50, has_string_levels=True)
    implementations = make_formula_implementations(CATEGORICAL_FORMULA, get_standard_error)
    peak_bytes = measure_max_peak_bytes(implementations, frame, warmup_data=frame[:1000])
    input_bytes = frame.memory_usage(deep=True).sum()
    add_report_note(
        "2M x 5 and 50 string levels: "
        f"peak memory is at most {peak_bytes / input_bytes:.0%} of the input size"
    )
