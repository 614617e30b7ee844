"""Incremental fits with `Accumulator`."""

import copy
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import reduce
from itertools import pairwise
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
import rational_reference
from samples import (
    SMALL_FIT_PARAMS,
    SMALL_X,
    SMALL_Y,
    assert_same_fit,
    each_frame_library,
    make_ill_conditioned_series,
    make_mixed_columns,
)


def make_chunk_slices(rng, row_count):
    """Return random slices that cover the rows, including empty and one-row slices."""
    cut_points = rng.integers(0, row_count, rng.integers(1, 12))
    boundaries = sorted([0, 1, *cut_points, *cut_points[:2], *cut_points[:3] + 1, row_count])
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


@pytest.mark.parametrize("seed", range(80))
def test_accuracy_guarantee_holds_for_any_chunking_and_merge_order(seed):
    rng = np.random.default_rng(seed)
    y, X, weights, intercept = make_ill_conditioned_series(rng, 120)
    chunks = make_chunk_slices(rng, 120)
    if seed % 3 == 0:  # constant within each chunk, with drifting offsets
        X = np.column_stack([X, np.zeros(120)])
        for chunk_index, rows in enumerate(chunks):
            X[rows, -1] = 1e9 * (seed % 2) + chunk_index**2
    accumulators = [bh.Accumulator(intercept=intercept) for _ in range(4)]
    for rows in chunks:
        accumulators[rng.integers(4)].update(
            y[rows], X[rows], weights=None if weights is None else weights[rows]
        )
    unpickled = [pickle.loads(pickle.dumps(accumulator)) for accumulator in accumulators]
    fit = reduce(bh.Accumulator.merge, unpickled).fit()
    rational_reference.assert_accuracy_guarantee(
        fit.params, fit.bse, rational_reference.fit_ols(y, X, weights, intercept)
    )
    expected = bh.ols(y, X, weights=weights, intercept=intercept)
    assert (fit.nobs, fit.ndropped) == (expected.nobs, expected.ndropped)
    assert fit.llf == pytest.approx(expected.llf, rel=1e-7)


FORMULAS = [
    "y ~ a + log(w) + g",
    "y ~ a*g + C(h)",
    "y ~ 0 + g:a + C(h, contr.sum) + I(a > 0)",
    "y ~ C(g, 'c')*C(h % 2, contr.helmert) + poly(a, 2, raw=True)",
    "y ~ a + C(high_cardinality)",
    "y ~ .",
    "y ~ 1",
]


@each_frame_library
@pytest.mark.parametrize("formula", FORMULAS)
def test_accumulated_formula_matches_in_memory_fit(make_frame, formula):
    data = make_mixed_columns(500)
    accumulator = bh.Accumulator(formula, weights="w")
    for rows in make_chunk_slices(np.random.default_rng(0), 500):
        accumulator.update(make_frame({name: column[rows] for name, column in data.items()}))
    actual = accumulator.fit()
    expected = bh.ols(formula, make_frame(data), weights="w")
    assert_same_fit(actual, expected)
    assert_allclose(actual.predict(make_frame(data)), expected.predict(make_frame(data)), rtol=1e-9)


def test_categorical_preserves_level_order():
    frame = pd.DataFrame({"y": SMALL_Y, "g": pd.Categorical(list("aabbcc"), list("cab"))})
    accumulator = bh.Accumulator("y ~ g").update(frame[:2]).update(frame[2:])
    assert accumulator.fit().names == ["Intercept", "g[T.a]", "g[T.b]"]


def test_columns_match_by_name():
    frame = pd.DataFrame({"a": SMALL_X, "b": SMALL_X**2})
    accumulator = (
        bh.Accumulator().update(SMALL_Y[:3], frame[:3]).update(SMALL_Y[3:], frame[["b", "a"]][3:])
    )
    assert_same_fit(accumulator.fit(), bh.ols(SMALL_Y, frame))


def accumulate_rows(rows):
    return bh.Accumulator("y ~ x").update({"y": SMALL_Y[rows], "x": SMALL_X[rows]})


def accumulate_shifted(k):
    """Return an Accumulator whose formula reads `k` from this function's namespace."""
    return bh.Accumulator("y ~ I(x - k)").update({"y": SMALL_Y, "x": SMALL_X})


@pytest.mark.parametrize(
    "term",
    [
        "I(x / x.size)",
        "I(x - x[:9].mean())",
        "I(x[::-1])",
        "I(x - np.mean([x, x]))",
        "encode_labels(g)",
    ],
)
def test_non_elementwise_term_raises(term):
    def encode_labels(labels):
        return pd.factorize(labels, sort=True)[0]

    assert encode_labels(np.array(["a"])) == 0
    with pytest.raises(ValueError, match="whole column"):
        bh.Accumulator(f"y ~ {term}").update({"y": [1], "x": [2], "g": ["a"]})


def test_chunk_without_complete_rows_adds_no_observations():
    accumulator = bh.Accumulator("y ~ g").update({"y": SMALL_Y, "g": list("aabbab")})
    assert accumulator.update({"y": [100, np.nan], "g": [None, "a"]}).nobs == 6
    with pytest.raises(ValueError, match="'g' is missing in row 1"):
        bh.Accumulator("y ~ g", missing="raise").update({"y": [1, np.nan], "g": [None, "a"]})


def test_accumulator_from_another_process_can_be_merged():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        future = pool.submit(
            bh.Accumulator.update,
            accumulate_rows(slice(0, 2)),
            {"y": SMALL_Y[2:4], "x": SMALL_X[2:4]},
        )
    assert_allclose(
        accumulate_rows(slice(4, 6)).merge(future.result()).fit().params, SMALL_FIT_PARAMS
    )


def test_pickled_size_is_independent_of_row_count():
    accumulator = bh.Accumulator("y ~ x")
    sizes = set()
    for _ in range(20):
        sizes.add(len(pickle.dumps(accumulator.update({"y": SMALL_Y, "x": SMALL_X}))))
    assert max(sizes) < min(sizes) + 50


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        ({"y": [1, np.inf], "x": [1, 2]}, "infinite in row 2"),
        ({"y": [1, 2], "z": [1, 2]}, "no column 'x'"),
        ({"y": [1, 2], "x": ["a", "b"]}, "same type"),
        ({"y": [1, 2], "x": [1]}, "differ in length"),
    ],
)
def test_invalid_chunk_leaves_state_unchanged(chunk, message):
    accumulator = accumulate_rows(slice(None))
    expected_state = pickle.dumps(accumulator)
    with pytest.raises(ValueError, match=message):
        accumulator.update(chunk)
    assert pickle.dumps(accumulator) == expected_state


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda: accumulate_rows(slice(None)).fit().resid, "Accumulator"),
        (lambda: accumulate_rows(slice(None)).fit().with_cov("HC1"), "Accumulator"),
        (lambda: accumulate_rows(slice(None)).fit(cov="HC1"), "keeps no rows"),
        (lambda: accumulate_rows(slice(1)).fit(), "fewer valid rows"),
        (lambda: bh.Accumulator().fit(), "no rows"),
        (lambda: bh.Accumulator("y ~ lag(x)"), r"lag\(x\) needs"),
        (
            lambda: bh.Accumulator("y ~ center(x)").update({"y": SMALL_Y, "x": SMALL_X}),
            r"center\(x\) learns",
        ),
        (lambda: bh.Accumulator("y ~ I(x - x.mean())").update({"y": [1], "x": [1]}), "learns"),
        (lambda: bh.Accumulator("y ~ np.cumsum(x)").update({"y": [1], "x": [1]}), "learns"),
        (lambda: bh.Accumulator("y ~ a + b").merge(bh.Accumulator("y ~ b + a")), "order"),
        (lambda: accumulate_shifted(0).merge(accumulate_shifted(100)), "'k' has a different value"),
        (
            lambda: (
                bh.Accumulator("y ~ C(x)")
                .update({"y": SMALL_Y, "x": SMALL_X})
                .update({"y": [1], "x": ["a"]})
            ),
            "same type",
        ),
        (
            lambda: (
                bh.Accumulator().update(SMALL_Y, SMALL_X).update(SMALL_Y, np.c_[SMALL_X, SMALL_Y])
            ),
            "models differ",
        ),
        (
            lambda: (
                bh.Accumulator().update(SMALL_Y, SMALL_X).update(SMALL_Y, SMALL_X, weights=SMALL_X)
            ),
            "weights",
        ),
        (
            lambda: accumulate_rows(slice(3)).merge(
                bh.Accumulator("x ~ y").update({"y": SMALL_Y, "x": SMALL_X})
            ),
            "differ",
        ),
    ],
)
def test_unsupported_operations_raise(operation, message):
    with pytest.raises(ValueError, match=message):
        operation()


def test_levels_that_are_integers_in_only_one_chunk_match():
    data = pd.DataFrame({"s": [2, 4, 2, 4, 1, 3, 1, 3], "y": np.sqrt(np.arange(8))})
    accumulator = bh.Accumulator("y ~ C(s/2)").update(data[:4]).update(data[4:])
    assert_same_fit(accumulator.fit(), bh.ols("y ~ C(s/2)", data))


@pytest.mark.parametrize("formula", [None, "y ~ x + g"])
def test_concurrent_update_merge_and_fit_count_every_chunk(formula):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.standard_normal((6000, 2)), columns=["y", "x"])
    data["g"] = np.where(rng.random(6000) < 0.5, "a", "b")
    chunks = [data[start : start + 20] for start in range(0, 6000, 20)]
    shared_accumulator = bh.Accumulator(formula)

    def add_chunk(index):
        arguments = [chunks[index]] if formula else [chunks[index]["y"], chunks[index]["x"]]
        if index % 3:
            shared_accumulator.update(*arguments)
        else:
            shared_accumulator.merge(bh.Accumulator(formula).update(*arguments))
        return shared_accumulator.fit().nobs

    with ThreadPoolExecutor(8) as pool:
        row_counts = list(pool.map(add_chunk, range(len(chunks))))
    assert shared_accumulator.nobs == max(row_counts) == 6000
    regressors = np.column_stack([data["x"], data["g"] == "b"])[:, : 2 if formula else 1]
    fit = shared_accumulator.fit()
    rational_reference.assert_accuracy_guarantee(
        fit.params, fit.bse, rational_reference.fit_ols(data["y"].to_numpy(), regressors)
    )


@pytest.mark.parametrize(
    "make_copy", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_copy_is_independent_of_the_original(make_copy):
    original = bh.Accumulator().update(SMALL_Y, SMALL_X)
    actual = make_copy(original).update(SMALL_Y, SMALL_X)
    assert (original.nobs, actual.merge(actual).nobs) == (6, 24)
    assert_allclose(actual.fit().params, SMALL_FIT_PARAMS)
