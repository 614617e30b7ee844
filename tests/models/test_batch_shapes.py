"""The axes of batch results, for models at the edges of the usual shapes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import betahat as bh


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=60) for name in ("a", "b", "x")}
    return columns | {"g": np.arange(60) % 3, "h": np.arange(60) % 4}


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_groups_with_only_absorbed_effects_have_no_terms(data, cov):
    fits = bh.ols_by("a ~ 1", data, by="g", absorb="h", cov=cov)
    assert fits.params.shape == fits.pvalues.shape == (3, 0)
    assert len(fits.tidy()["term"]) == 0
    assert_array_equal(fits.df_resid, 20 - 4)


def test_windows_take_several_responses_from_a_formula(data):
    actual = bh.rolling("a + b ~ x", data, window=20)
    expected = bh.rolling(np.column_stack([data["a"], data["b"]]), data["x"], window=20)
    assert actual.keys.tolist() == ["a", "b"]
    assert_array_equal(actual.params, expected.params)
