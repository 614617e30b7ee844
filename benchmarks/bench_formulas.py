"""Formula fits and predictions on data frames, including the construction of the design matrix."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import betahat as bh
from cases import BenchmarkCase, parametrize_cases
from external_peers import make_fixest_peers
from implementations import PANDAS_CONVERTERS, make_formula_implementations

ROW_COUNT = 2_000_000
TRAINING_ROW_COUNT = 100_000
SMALL_FORMULA = "y ~ a + b + c"
LINEAR_FORMULA = "y ~ a + b + c + d + e"
TRANSFORM_FORMULA = "y ~ a*b + I(c**2) + exp(d)"
CATEGORICAL_FORMULA = f"{LINEAR_FORMULA} + C(g)"


def generate_frame(row_count, *, level_count=0, has_string_levels=False):
    """Return the columns a to e and y, and a key g with `level_count` levels if that is nonzero."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((row_count, 6)), columns=list("abcdey")).copy()
    frame["y"] += frame["a"]
    if level_count:
        codes = rng.integers(0, level_count, row_count)
        if has_string_levels:
            frame["g"] = np.array([f"L{j:02}" for j in range(level_count)], object)[codes]
        else:
            frame["g"] = codes
    return frame


def get_standard_error(fit):
    return fit["a"].se


def make_feols_peers(formula):
    return make_fixest_peers(lambda frame: (formula, frame), "se", terms="a", vcov="iid")


def make_formula_peers(formula):
    """Return the fereg, pyfixest and statsmodels implementations of `formula`."""

    def prepare_statsmodels(frame):
        smf = pytest.importorskip("statsmodels.formula.api")
        return lambda: smf.ols(formula, frame).fit().bse["a"]

    return make_feols_peers(formula) | {"statsmodels": prepare_statsmodels}


def prepare_prediction(convert_frame, pandas_frame):
    fit = bh.ols(LINEAR_FORMULA, pandas_frame[:TRAINING_ROW_COUNT])
    frame = convert_frame(pandas_frame)
    return lambda: fit.predict(frame)


def prepare_matrix_product(frame):
    X = np.asfortranarray(np.column_stack([np.ones(len(frame)), frame[list("abcde")]]))
    params = bh.ols(LINEAR_FORMULA, frame[:TRAINING_ROW_COUNT]).params
    return lambda: X @ params


CASES = [
    BenchmarkCase(
        name="formula, 100 x 3",
        build_data=partial(generate_frame, 100),
        betahat=make_formula_implementations(SMALL_FORMULA, get_standard_error),
        peers=make_formula_peers(SMALL_FORMULA),
    ),
    BenchmarkCase(
        name="formula, 2M with transforms",
        build_data=partial(generate_frame, ROW_COUNT),
        betahat=make_formula_implementations(TRANSFORM_FORMULA, get_standard_error),
        peers=make_formula_peers(TRANSFORM_FORMULA.replace("exp", "np.exp")),
    ),
    BenchmarkCase(
        name="2M x 5 and 50 string levels",
        build_data=partial(generate_frame, ROW_COUNT, level_count=50, has_string_levels=True),
        betahat=make_formula_implementations(CATEGORICAL_FORMULA, get_standard_error),
        peers=make_feols_peers(CATEGORICAL_FORMULA),
    ),
    BenchmarkCase(
        name="2M x 5 and 20,000 absorbed levels",
        build_data=partial(generate_frame, ROW_COUNT, level_count=20_000),
        betahat=make_formula_implementations(LINEAR_FORMULA, get_standard_error, absorb="g"),
        peers=make_feols_peers(f"{LINEAR_FORMULA} | g"),
    ),
    BenchmarkCase(
        name="predict, 2M x 5",
        build_data=partial(generate_frame, ROW_COUNT),
        betahat={
            name: partial(prepare_prediction, convert_frame)
            for name, convert_frame in PANDAS_CONVERTERS.items()
        },
        peers={"X @ b": prepare_matrix_product},
    ),
]


@parametrize_cases(CASES)
def test_formulas(run_benchmark, case, implementation_name):
    run_benchmark(case, implementation_name)
