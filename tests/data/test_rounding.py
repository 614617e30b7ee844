"""Integers and timestamps that float64 cannot resolve raise instead of giving a wrong slope."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from samples import SMALL_FIT_PARAMS, SMALL_Y, each_frame_library

EPOCH_NANOSECONDS = 1_700_000_000_000_000_000


@each_frame_library
@pytest.mark.parametrize("dtype", ["int64", "uint64", "M8[ns]"])
def test_narrow_range_raises(make_frame, dtype):
    x = (EPOCH_NANOSECONDS + 100 * np.arange(1, 7)).astype(dtype)
    with pytest.raises(bh.InputError, match=r"'x' .* float64.* Subtract"):
        bh.ols("y ~ x", make_frame({"y": SMALL_Y, "x": x}))


def test_narrow_range_after_a_null_raises():
    x = [None, *range(EPOCH_NANOSECONDS, EPOCH_NANOSECONDS + 5)]
    with pytest.raises(bh.InputError, match=f"Subtract {EPOCH_NANOSECONDS}"):
        bh.ols("y ~ x", pa.table({"y": SMALL_Y, "x": x}))


@each_frame_library
@pytest.mark.parametrize(("start", "step"), [(EPOCH_NANOSECONDS, 10**12 + 1), (2**40, 1)])
def test_resolvable_integers_are_fitted(make_frame, start, step):
    fit = bh.ols("y ~ x", make_frame({"y": SMALL_Y, "x": start + step * np.arange(1, 7)}))
    assert_allclose(fit.params[1] * step, SMALL_FIT_PARAMS[1], rtol=1e-9)
    assert len(fit.predict({"x": start + np.arange(2)})) == 2


def test_narrow_range_in_a_matrix_raises():
    with pytest.raises(bh.InputError, match="'X' has integers above"):
        bh.ols(SMALL_Y, np.c_[np.arange(6) ** 2, EPOCH_NANOSECONDS + np.arange(6)])


OFFSET_COLUMNS = {
    "y": SMALL_Y,
    "start": 100 * np.arange(6) ** 2,
    "end": 700 * np.array([4, 9, 5, 8, 6, 7]),
}
EPOCH_COLUMNS = OFFSET_COLUMNS | {
    name: OFFSET_COLUMNS[name] + EPOCH_NANOSECONDS for name in ("start", "end")
}


@pytest.mark.parametrize("make_table", [dict, pa.table, pl.LazyFrame])
@pytest.mark.parametrize(
    "term", ["I(end - start)", "diff(start)", "I(end - lag(start))", "I(end - start > 3000)"]
)
def test_exact_subtraction_of_narrow_ranges_is_fitted(make_table, term):
    actual = bh.ols(f"y ~ {term}", make_table(EPOCH_COLUMNS))
    expected = bh.ols(f"y ~ {term}", OFFSET_COLUMNS)
    assert_allclose(actual.params, expected.params)


@pytest.mark.parametrize(
    "terms",
    [
        "start + I(end - start)",
        "I(end - start) + start",
        "diff(start) + center(start)",
        "I((end - start) * start)",
        "I(start - 5)",
        "lag(start)",
    ],
)
def test_rounded_use_of_a_narrow_range_raises(terms):
    with pytest.raises(bh.InputError, match="'start' has integers above"):
        bh.ols(f"y ~ {terms}", EPOCH_COLUMNS)
