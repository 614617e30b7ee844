"""Forward-mode differentiation and its finite-difference fallback, against analytic derivatives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import interpolate, special, stats

from betahat.analysis.derivatives import autodiff
from betahat.analysis.derivatives.autodiff import DualArray, differentiate_call, get_tangent


def compute_derivative(function, x, scale=1.0):
    x = np.asarray(x, float)
    with np.errstate(all="ignore"):
        result = differentiate_call(function, [DualArray(x, scale)], {}, function(x))
    return np.broadcast_to(get_tangent(result), x.shape) / scale


def make_untraceable(function):
    """Wrap `function` so that it rejects a DualArray, which forces finite differences."""
    return lambda x: function(np.asarray(x))


@pytest.mark.parametrize("ufunc", autodiff._UFUNC_RULES, ids=lambda ufunc: ufunc.__name__)
def test_ufunc_rules_match_central_differences(ufunc):
    rng = np.random.default_rng(0)
    operands = rng.uniform(0.1, 0.9, (ufunc.nin, 50)) + (ufunc is np.arccosh)
    for direction in np.eye(ufunc.nin)[:, :, None]:
        step = 1e-6 * direction
        expected = (ufunc(*operands + step) - ufunc(*operands - step)) / 2e-6
        actual = ufunc(*map(DualArray, operands, direction, strict=True)).tangent
        assert_allclose(np.broadcast_to(actual, 50), expected, rtol=1e-7, atol=1e-9)


CASES = {
    "sine": (np.sin, np.cos),
    "logistic": (special.expit, lambda x: special.expit(x) * special.expit(-x)),
    "normal cdf": (stats.norm.cdf, stats.norm.pdf),
    "log gamma": (lambda x: special.gammaln(x + 9), lambda x: special.digamma(x + 9)),
    "hinge": (lambda x: np.maximum(x - 1, 0), lambda x: (np.sign(x - 1) + 1) / 2),
    "clip": (lambda x: x.clip(-1, 2), lambda x: (np.sign(x + 1) - np.sign(x - 2)) / 2),
    "sawtooth": (lambda x: x - np.floor(x), np.ones_like),
    "where": (
        lambda x: np.where(x > 0.3, np.log(x), x**2),
        lambda x: np.where(x > 0.3, 1 / x, 2 * x),
    ),
    "polynomial": (lambda x: np.polyval([2, 0, -3, 1], x), lambda x: 6 * x**2 - 3),
}


@pytest.mark.parametrize("scale", [1e-30, 1e-7, 1, 1e9, 1e40])
@pytest.mark.parametrize("is_untraceable", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_derivatives_do_not_depend_on_units(case, is_untraceable, scale):
    function, derivative = CASES[case]
    function = make_untraceable(function) if is_untraceable else function
    scale = 2.0 ** round(np.log2(scale))
    x = np.append(np.random.default_rng(1).uniform(-4, 4, 200), [-1, 1, 2, 1.0001])
    actual = compute_derivative(lambda values: function(values / scale), x * scale, scale) * scale
    assert_allclose(actual, derivative(x), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("seed", range(20))
def test_finite_differences_are_accurate_or_nan(seed):
    rng = np.random.default_rng(seed)
    offset = 10 ** rng.uniform(0, 7)
    frequency = 10 ** rng.uniform(-3, 2)
    x = offset + rng.uniform(0, 1000, 300)
    actual = compute_derivative(make_untraceable(lambda t: np.sin(frequency * t)), x, 256.0)
    has_converged = ~np.isnan(actual)
    assert has_converged.all() or offset * frequency > 1e6
    expected = frequency * np.cos(frequency * x)
    assert_allclose(actual[has_converged], expected[has_converged], rtol=0, atol=1e-6 * frequency)


def test_domain_boundaries_use_one_sided_differences():
    x = np.linspace(0, 1, 11)
    assert_allclose(
        compute_derivative(interpolate.interp1d(x, x**3, "cubic"), x), 3 * x**2, atol=1e-7
    )
    assert_allclose(
        compute_derivative(make_untraceable(lambda v: np.log(v + 1e-9)), x), 1 / (x + 1e-9), 1e-6
    )


def test_finite_difference_is_zero_at_a_stationary_point():
    actual = compute_derivative(make_untraceable(lambda x: np.exp(x) - x), [0.0])
    assert_allclose(actual, 0, atol=1e-9)


@pytest.mark.parametrize(
    "function", [np.sqrt, np.cbrt, lambda x: (x + 1.1).astype(np.float32).astype(float)]
)
def test_infinite_or_noisy_derivatives_do_not_converge(function):
    assert np.isnan(compute_derivative(make_untraceable(function), [0.0])).all()


def test_vector_tangents_give_gradients():
    params = np.array([3.0, 2.0])
    a, b = (DualArray(np.full(2, value), row) for value, row in zip(params, np.eye(2), strict=True))
    assert_allclose((a / b).tangent, [1 / 2, -3 / 4])
    assert_allclose(special.erf(a - b).tangent, np.array([2, -2]) / np.e / np.sqrt(np.pi))
