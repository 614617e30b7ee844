"""Long kernels poll for cancellation within one task, so that Ctrl-C stops them promptly."""

import threading

import numpy as np
import pytest

import betahat as bh
from betahat.engine import moments
from betahat.engine.batch import scheduling
from betahat.engine.row_passes import make_identity_scaling
from betahat.engine.runtime import threads
from betahat.engine.runtime.kernels import ColumnTable
from samples import make_regression_data


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("method", ["cholesky", "double-double", "qr"])
def test_moment_kernels_poll_within_a_task(method, monkeypatch):
    y, X = make_regression_data(1024, 800)
    table = ColumnTable([X, y], None, len(y))
    monkeypatch.setattr(moments, "check_cancellation", raise_interrupt)
    monkeypatch.setattr(moments, "reduce_rows", lambda reducer, stop: reducer.read_range(0, stop))
    with pytest.raises(KeyboardInterrupt):
        moments.compute_moments(table, make_identity_scaling(802), method)


@pytest.mark.parametrize(
    "fit_batch",
    [
        lambda y, X: bh.ols_by(y, X, by=np.zeros(len(y))),
        lambda y, X: bh.ols_many(y[:, None], X),
        lambda y, X: bh.expanding(y, X, at=np.arange(len(y)) == len(y) - 1),
    ],
    ids=["ols_by", "ols_many", "expanding"],
)
def test_batch_solve_polls_and_propagates_the_exception(fit_batch, monkeypatch):
    # With one fit of 600 columns, the last poll occurs during the solve.
    y, X = make_regression_data(602, 600)
    poll_count = 0

    def run_with_poll(poll):
        monkeypatch.setattr(
            scheduling, "run_tasks", lambda task, task_count: task(task_count - 1, poll)
        )
        fit_batch(y, X)

    def count_poll():
        nonlocal poll_count
        poll_count += 1

    def interrupt_last_poll():
        nonlocal poll_count
        poll_count -= 1
        if poll_count == 0:
            raise KeyboardInterrupt

    run_with_poll(count_poll)
    # The solve's 600³ multiply-adds exceed 3 poll intervals, and reading the rows adds more.
    assert poll_count >= 4
    with pytest.raises(KeyboardInterrupt):
        run_with_poll(interrupt_last_poll)


def test_robust_pass_polls_for_each_response(monkeypatch):
    _, X = make_regression_data(3000, 150)
    polls = []
    monkeypatch.setattr(
        scheduling,
        "run_tasks",
        lambda task, task_count: [
            task(index, lambda: polls.append(None)) for index in range(task_count)
        ],
    )
    bh.ols_many(make_regression_data(3000, 12, seed=1)[1], X, cov="HC1")
    assert len(polls) >= 12


def test_failure_cancels_a_running_task_on_another_thread():
    started = threading.Event()
    finished = threading.Event()

    def run_task(index, poll):
        if threading.current_thread() is threading.main_thread():
            assert started.wait(timeout=120)
            raise KeyboardInterrupt
        started.set()
        try:
            while not finished.wait(timeout=0.001):
                threads.check_cancellation()
        finally:
            finished.set()

    try:
        with bh.threads(2), pytest.raises(KeyboardInterrupt):
            threads.run_tasks(run_task, 2)
        assert finished.wait(timeout=120)
    finally:
        finished.set()
    threads.check_cancellation()


@pytest.mark.parametrize("cov", ["HC1", bh.NeweyWest(2), bh.Cluster(np.arange(40_000) // 4)])
def test_robust_pass_of_one_large_group_polls_and_stops(cov, monkeypatch):
    y, X = make_regression_data(40_000, 100)
    polls = []
    max_poll_count = np.inf

    def poll_until_limit():
        polls.append(None)
        if len(polls) > max_poll_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(scheduling, "run_tasks", lambda task, task_count: task(0, poll_until_limit))
    bh.ols_by(y, X, by=np.zeros(len(y)))
    # The robust pass takes more than 6 poll intervals, so the interrupt occurs within it.
    max_poll_count = len(polls) + 3
    polls.clear()
    with pytest.raises(KeyboardInterrupt):
        bh.ols_by(y, X, by=np.zeros(len(y)), cov=cov)
    assert len(polls) == max_poll_count + 1
