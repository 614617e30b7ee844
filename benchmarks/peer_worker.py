"""The subprocess side of `external_peers`. It runs on Python 3.14, without betahat or pytest.

Reads a pickled function from stdin, calls it, and writes the pickled result to stdout.
"""

import contextlib
import importlib
import pickle
import platform
import sys
import warnings
from importlib import metadata

import numpy as np
import pandas as pd

from measurement import measure_call


def describe_environment(libraries):
    """Import `libraries`, and return their versions and the interpreter's as text."""
    for library in libraries:
        importlib.import_module(library)
    versions = ", ".join(f"{library} {metadata.version(library)}" for library in libraries)
    return f"{platform.python_implementation()} {platform.python_version()}: {versions}"


def evaluate_prepared_call(prepare):
    return prepare()()


def measure_prepared_call(prepare, slow_round_count):
    return measure_call(prepare(), slow_round_count)


def prepare_feols(library, formula, frame, statistic, terms, options):
    """Return a call that runs `library.feols`, and returns `statistic` of `terms` as an array."""
    feols = importlib.import_module(library).feols
    # Trigger lazy imports, which would otherwise count toward the peak memory of the call.
    warmup_frame = pd.DataFrame({"y": [1.0, 3, 2, 5], "x": [1.0, 2, 3, 4]})
    feols("y ~ x", warmup_frame).se()

    def fit_model():
        fit = feols(formula, frame, **options)
        return np.asarray(getattr(fit, statistic)()[terms])

    return fit_model


def main():
    warnings.simplefilter("ignore")
    task = pickle.load(sys.stdin.buffer)
    with contextlib.redirect_stdout(sys.stderr):
        result = task()
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    main()
