"""Peers without a Python 3.15 build, run in a subprocess under $BETAHAT_PEER_PYTHON."""

import os
import pickle
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import pytest

import peer_worker
from betahat.engine.runtime.threads import get_thread_count

PEER_PYTHON = os.environ.get("BETAHAT_PEER_PYTHON")
FIXEST_LIBRARIES = ("fereg", "pyfixest")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


def run_in_subprocess(function, *args):
    """Return `function(*args)`, evaluated by PEER_PYTHON with betahat's thread count.

    Raises:
        CalledProcessError: The subprocess failed. Its traceback is on stderr.
    """
    process = subprocess.run(
        [PEER_PYTHON, "-E", peer_worker.__file__],  # -E ignores this interpreter's PYTHONPATH
        input=pickle.dumps(partial(function, *args)),
        stdout=subprocess.PIPE,
        env=os.environ | dict.fromkeys(THREAD_VARIABLES, str(get_thread_count())),
        check=True,
    )
    return pickle.loads(process.stdout)


@cache
def describe_peer_environment():
    """Return the versions of PEER_PYTHON and its libraries. Raises if one cannot be imported."""
    libraries = (*FIXEST_LIBRARIES, "numpy", "pandas")
    return run_in_subprocess(peer_worker.describe_environment, libraries)


@dataclass(frozen=True)
class ExternalCall:
    """A benchmark call that runs in the subprocess.

    `prepare` is a `partial` of a function in `peer_worker`, and returns the call to time.
    """

    prepare: Callable[[], Callable[[], object]]

    def __call__(self):
        return run_in_subprocess(peer_worker.evaluate_prepared_call, self.prepare)

    def measure(self, slow_round_count):
        return run_in_subprocess(peer_worker.measure_prepared_call, self.prepare, slow_round_count)


def make_fixest_peers(build_model, statistic, terms=slice(1, None), **options):
    """Return the implementations that call `feols` of fereg and of pyfixest.

    Args:
        build_model: Maps the data of a case to a formula and a pandas DataFrame.
        statistic: The method of the fit that returns the values to compare: "coef" or "se".
        terms: An index into that method's Series. The default omits the intercept.
        **options: Keyword arguments of `feols`.
    """

    def prepare_call(library, data):
        if not PEER_PYTHON:
            pytest.skip(f"{library} needs BETAHAT_PEER_PYTHON: see docs/benchmarks.md")
        thread_options = {"nthreads": get_thread_count()} if library == "fereg" else {}
        formula, frame = build_model(data)
        prepare_feols = partial(
            peer_worker.prepare_feols,
            library=library,
            formula=formula,
            frame=frame,
            statistic=statistic,
            terms=terms,
            options=options | thread_options,
        )
        return ExternalCall(prepare_feols)

    return {library: partial(prepare_call, library) for library in FIXEST_LIBRARIES}
