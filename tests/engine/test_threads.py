import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import betahat as bh
from betahat.engine.runtime import threads
from samples import make_regression_data

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def compute_fit_outputs(y, X, **options):
    """Return the results of every kind of pass over the rows, in one vector."""
    fit = bh.ols(y, X, **options)
    return np.r_[fit.params, fit.bse, fit.llf, fit.resid, fit.prediction(X[:500]).se_mean]


@pytest.mark.parametrize(("row_count", "regressor_count"), [(300_001, 4), (6001, 270)])
@pytest.mark.parametrize("solver", ["double", "double_double", "qr"])
def test_results_are_bit_identical_for_any_thread_count(row_count, regressor_count, solver):
    y, X = make_regression_data(row_count, regressor_count)
    y[::97] = np.nan
    if solver == "double_double":  # near collinearity triggers the precision fallback
        X[:, 1] = X[:, 0] + 1e-7 * X[:, 1]
    options = {"weights": np.abs(X[:, 2]), "method": "qr" if solver == "qr" else "auto"}
    results = []
    for thread_count in (1, 2, 7):
        blas_controller = threads.get_blas_controller()
        with bh.threads(thread_count), blas_controller.limit(limits=min(thread_count, 2)):
            results.append(compute_fit_outputs(y, X, **options))
    assert_array_equal(results[0], results[1])
    assert_array_equal(results[0], results[2])


def test_concurrent_fits_match_serial_fits_and_restore_blas_threads():
    problems = [
        make_regression_data(100_000, 3),
        make_regression_data(2000, 260),
        make_regression_data(50, 2),
    ] * 4
    initial_blas_info = threads.get_blas_controller().info()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda problem: compute_fit_outputs(*problem), problems))
    for problem, actual in zip(problems, results, strict=True):
        assert_array_equal(actual, compute_fit_outputs(*problem))
    assert threads.get_blas_controller().info() == initial_blas_info


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_fit_in_forked_child_matches_parent():
    problem = make_regression_data(300_000, 4)
    expected = bh.ols(*problem)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        actual = pool.apply_async(bh.ols, problem).get(timeout=120)
    assert_array_equal(actual.params, expected.params)


@posix_only
def test_sigint_cancels_long_fit_and_later_fits_succeed():
    script = """
import signal, numpy as np, betahat as bh
signal.signal(signal.SIGINT, signal.default_int_handler)
X = np.broadcast_to(np.arange(1.0, 201), (10**11, 200))
try:
    print("started", flush=True)
    bh.ols(X[:, 0], X)
except KeyboardInterrupt:
    print(bh.ols([1, 2, 3]).params[0])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=120)[0].strip() == b"2.0"
        finally:
            child.kill()


def test_task_exception_cancels_pending_tasks():
    started_indices = []

    def run_task(task_index, check_cancellation):
        started_indices.append(task_index)
        time.sleep(0.001)
        if task_index == 3:
            raise ZeroDivisionError

    with bh.threads(3), pytest.raises(ZeroDivisionError):
        threads.run_tasks(run_task, 100_000)
    assert len(started_indices) < 100_000


def test_threads_block_temporarily_overrides_set_threads(capsys):
    initial_thread_count = threads.get_thread_count()
    bh.set_threads(5)
    with bh.threads(3):
        bh.show_config()
    bh.show_config()
    bh.set_threads(initial_thread_count)
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if "Threads" in line] == ["Threads: 3", "Threads: 5"]


def test_invalid_thread_count_raises():
    for invalid_count in (0, -1, 1.5, "2"):
        with pytest.raises(ValueError, match="must be an integer"):
            bh.set_threads(invalid_count)
