"""The definition of a benchmark: a workload, and the implementations to time on it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest

# An implementation is a setup function, which is not timed. It converts the data of a case to its
# input format and returns the call to time. That call returns the values to compare between
# implementations, such as slopes or standard errors, or None to skip the comparison.
type Implementation = Callable[[object], Callable[[], object]]


@dataclass(frozen=True, kw_only=True)
class BenchmarkCase:
    """A workload and its implementations.

    Attributes:
        name: The unique row label in the report.
        build_data: Returns the argument of each implementation. Consecutive cases with the same
            function object share one data set.
        betahat: The implementations that call betahat, by input format.
        peers: The implementations that call other libraries, by name.
        baseline_name: The case to which the report compares betahat's time on this case.
        rtol: The limit on the median relative difference from the output of the first
            implementation. None skips the comparison.
    """

    name: str
    build_data: Callable[[], object]
    betahat: dict[str, Implementation] = field(default_factory=dict)
    peers: dict[str, Implementation] = field(default_factory=dict)
    baseline_name: str | None = None
    rtol: float | None = 1e-6

    @property
    def implementations(self):
        return self.betahat | self.peers


def parametrize_cases(cases):
    """Return a pytest mark that runs a test for each `case` and `implementation_name`.

    The tests of a case are consecutive, so its data are built once.
    """
    parameters = [
        pytest.param(case, name, id=f"{case.name}: {name}")
        for case in cases
        for name in case.implementations
    ]
    return pytest.mark.parametrize(("case", "implementation_name"), parameters)


def assert_outputs_agree(actual, expected, rtol):
    """Assert that the median relative difference, ignoring NaN, is less than `rtol`."""
    actual = np.asarray(actual, float).ravel()
    expected = np.asarray(expected, float).ravel()
    assert np.nanmedian(np.abs(actual / expected - 1)) < rtol
