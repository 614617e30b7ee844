"""The pytest options, fixtures and hooks that run the benchmarks and write the report."""

import warnings
from functools import lru_cache
from pathlib import Path

import pytest

from cases import assert_outputs_agree
from external_peers import PEER_PYTHON, ExternalCall, describe_peer_environment
from measurement import measure_call
from report import write_report
from report_update import update_report
from results_store import BenchmarkResults

QUICK_CASE_NAMES = {
    "ols 10M x 5",
    "rolling 1M x 3",
    "10,000 groups of 500 x 5, sorted",
    "HC1, 1M",
    "prais_winsten, 1M",
}

session_results = BenchmarkResults()


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help=f"run only {len(QUICK_CASE_NAMES)} speed benchmarks and the accuracy benchmarks",
    )
    parser.addoption(
        "--out",
        type=Path,
        default=Path(__file__).parent / "results",
        help="output directory for results.md and results.svg",
    )
    parser.addoption(
        "--update",
        action="store_true",
        help="replace only the measured rows of the existing report in the output directory",
    )


def pytest_sessionstart(session):
    report_path = session.config.getoption("out") / "results.md"
    if session.config.getoption("update") and not report_path.is_file():
        raise pytest.UsageError(f"--update needs an existing report, but {report_path} is missing.")
    # A broken peer environment fails here, instead of appearing as "error" in the accuracy table.
    if PEER_PYTHON:
        session_results.peer_environment = describe_peer_environment()


def is_quick_benchmark(item):
    if item.path.name == "bench_accuracy.py":
        return True
    case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
    return case is not None and case.name in QUICK_CASE_NAMES


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = filter(is_quick_benchmark, items)


@lru_cache(maxsize=1)
def load_case_data(build_data):
    """Return `build_data()`, and a dict for the expected outputs on those data, by case name.

    Both can take gigabytes, so only the latest pair is cached.
    """
    return build_data(), {}


@pytest.fixture
def benchmark_results():
    """The BenchmarkResults of this session."""
    return session_results


@pytest.fixture
def add_report_note():
    """A function that appends a line to the report's "Other measurements" section."""
    return session_results.notes.append


@pytest.fixture
def run_benchmark(pytestconfig):
    """A function that measures one implementation of a case, and checks its output."""
    # On a virtual machine, first-touch page faults can slow several consecutive calls tenfold.
    slow_round_count = 2 if pytestconfig.getoption("quick") else 5

    def measure_implementation(case, implementation_name):
        data, expected_outputs = load_case_data(case.build_data)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call = case.implementations[implementation_name](data)
            if isinstance(call, ExternalCall):
                actual, seconds, peak_bytes = call.measure(slow_round_count)
            else:
                actual, seconds, peak_bytes = measure_call(call, slow_round_count)
        session_results.add_measurement(
            case, implementation_name, seconds=seconds, peak_bytes=peak_bytes
        )
        if actual is not None and case.rtol is not None:
            expected = expected_outputs.setdefault(case.name, actual)
            assert_outputs_agree(actual, expected, case.rtol)

    return measure_implementation


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, exitstatus, config):
    terminalreporter.section("benchmark results")
    output_directory = config.getoption("out")
    if not config.getoption("update"):
        print(write_report(session_results, output_directory))
    elif exitstatus == pytest.ExitCode.OK:
        print(update_report(session_results, output_directory))
    else:  # an incomplete run could omit the fastest peer of a case
        print(f"The report in {output_directory} is unchanged: the exit status is {exitstatus}.")
        return
    print(f"Wrote results.md and results.svg to {output_directory}.")
