import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from betahat.results.distributions import compute_t_pvalue


def test_batch_pvalues_match_scipy():
    rng = np.random.default_rng(0)
    df = np.append(10 ** rng.uniform(0, 9, 9000), [24] * 999 + [np.nan])[:, None]
    t = rng.standard_normal((10_000, 5)) * [1e-9, 0.1, 1, 4, 15]
    t[::7, 0] = 0
    t[1::7, 0] = -np.inf
    t[2::7, 0] = np.nan
    expected = 2 * stats.t.sf(np.abs(t), df)
    assert_allclose(compute_t_pvalue(t, df), expected, rtol=2e-12, atol=1e-300)


def test_batch_pvalues_have_the_shape_of_the_statistics():
    critical_value = 2.042272456301238  # two-sided, for alpha=0.05 and df=30
    for shape in [(0, 2), (3, 4, 2)]:
        df = np.full((*shape[:-1], 1), 30)
        actual = compute_t_pvalue(np.full(shape, critical_value), df)
        assert_allclose(actual, np.full(shape, 0.05))
