"""The distribution of a ratio of quadratic forms in normal errors, such as the Durbin-Watson d.

For errors e, the differencing matrix A and the residual projection M, d = e'MAMe / e'Me. So
P(d <= x) = P(e'M(A - x)Me <= 0), where the form is a weighted sum of chi-squared variables.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy import special
lazy from scipy.optimize import brentq

from betahat.data.columns import Array, Floats
from betahat.engine.runtime.threads import limit_blas_threads

_QUADRATURE_STEP = 1 / 8  # the trapezoid rule's error is about exp(-5 / step)


class RatioDistribution(ABC):
    """The null distribution of d, whose support is within [0, 4]."""

    @abstractmethod
    def compute_tail_probabilities(self, x: float) -> tuple[float, float]:
        """Return P(d <= x) and P(d >= x)."""

    def compute_quantile(self, probability: float) -> float:
        """Return the x at which P(d <= x) = `probability`."""

        def compute_cdf_error(x: float) -> float:
            return self.compute_tail_probabilities(x)[0] - probability

        return float(brentq(compute_cdf_error, -1e-9, 4, xtol=1e-11))


@dataclass(frozen=True, eq=False)
class SpectralDistribution(RatioDistribution):
    """The finite-sample distribution, by numerical inversion of the moment generating function.

    With B = I - 2s(A - x), the MGF of the quadratic form is (det B det Q'B⁻¹Q)^(-1/2). The
    integration contour is a vertical line near the saddle point, which preserves the relative
    precision of a small tail probability. Each of about 80 quadrature points costs O(n k²), and no
    n x n matrix is formed.

    Attributes:
        eigenvalues: The n eigenvalues of A.
        basis: Q', of shape (k, n): an orthonormal basis of the regressors, in A's eigenbasis.
    """

    eigenvalues: Floats
    basis: Floats

    def compute_tail_probabilities(self, x: float) -> tuple[float, float]:
        weights = self.eigenvalues - x
        # Integrate the tail that excludes the mean, and take the other as its complement.
        is_lower_tail = weights @ (1 - (self.basis**2).sum(axis=0)) > 0
        with limit_blas_threads():
            tail = self._compute_negative_probability(weights if is_lower_tail else -weights)
        tail = min(1.0, max(0.0, tail))
        return (tail, 1 - tail) if is_lower_tail else (1 - tail, tail)

    def _compute_negative_probability(self, weights: Floats) -> float:
        """Return P(e'M diag(weights) Me < 0), by integrating MGF(s) / -s along Re s = abscissa."""
        if weights.min() >= -1e-13:
            return 0.0
        # Between the MGF's singularity and 0, choose the abscissa with the smallest integrand.
        candidates = 0.95 / (2 * weights.min()) * 0.6 ** np.arange(40)
        log_determinants = np.log1p(-2 * candidates[:, None] * weights).sum(axis=1)
        log_integrands = -0.5 * log_determinants - np.log(-candidates)
        abscissa = candidates[log_integrands.argmin()]
        curvature = 2 * np.sum((weights / (1 - 2 * abscissa * weights)) ** 2)
        peak_width = min(-abscissa, 1 / math.sqrt(curvature))
        log_peak = self._compute_log_mgf(weights, np.array([abscissa + 0j]))[0].real
        # Apply the trapezoid rule in u, where Im s = peak_width sinh(u). u = 0 has weight 1/2.
        total = -0.5 / abscissa
        batch_size = min(40, 1 + 50_000 // (len(weights) + self.basis.size))
        max_point_count = 800 if log_peak > -750 else 0  # exp(-750) underflows to 0
        for start in range(1, max_point_count, batch_size):
            u = _QUADRATURE_STEP * np.arange(start, start + batch_size)
            s = abscissa + 1j * peak_width * np.sinh(u)
            integrand = np.exp(self._compute_log_mgf(weights, s) - log_peak) * np.cosh(u) / -s
            total += integrand.real.sum()
            if abs(integrand[-1] * abscissa) < 1e-14:
                break
        return float(math.exp(log_peak) * total * peak_width * _QUADRATURE_STEP / math.pi)

    def _compute_log_mgf(self, weights: Floats, s: Array) -> Array:
        """Return log MGF(s), for complex points `s` that all have the same real part."""
        # The diagonal of B lies in the right half-plane, so its principal logarithms can be summed.
        real = 1 - 2 * s[0].real * weights
        imaginary = -2 * s.imag[:, None] * weights
        squared_moduli = real * real + imaginary * imaginary
        log_modulus = 0.5 * np.log(squared_moduli).sum(axis=1)
        log_determinants = log_modulus + 1j * np.arctan(imaginary / real).sum(axis=1)
        if len(self.basis):  # add log det Q'B⁻¹Q
            projected_real, projected_imaginary = (
                (self.basis * (part / squared_moduli)[:, None]) @ self.basis.T
                for part in (real, imaginary)
            )
            eigenvalues = np.linalg.eigvals(projected_real - 1j * projected_imaginary)
            log_determinants += np.log(eigenvalues).sum(axis=1)
        return np.asarray(-0.5 * log_determinants)


@dataclass(frozen=True, eq=False)
class EdgeworthDistribution(RatioDistribution):
    """The Edgeworth expansion of the distribution, whose error is O(n^(-3/2)).

    Attributes:
        traces: The traces of powers 0 to 4 of MAM, restricted to the residual space.
    """

    traces: Floats

    def compute_tail_probabilities(self, x: float) -> tuple[float, float]:
        variance = self._compute_cumulant(2, x)
        z = -self._compute_cumulant(1, x) / math.sqrt(variance)
        skewness = self._compute_cumulant(3, x) / variance**1.5
        excess_kurtosis = self._compute_cumulant(4, x) / variance**2
        correction = skewness / 6 * (z * z - 1) + excess_kurtosis / 24 * (z**3 - 3 * z)
        correction += skewness**2 / 72 * (z**5 - 10 * z**3 + 15 * z)
        # Correct the logarithm of the smaller tail, so that the tail remains positive.
        log_normal_tail = float(special.log_ndtr(-abs(z)))
        relative_correction = (
            math.copysign(1, z)
            * correction
            * math.exp(-z * z / 2 - log_normal_tail)
            / math.sqrt(2 * math.pi)
        )
        if abs(relative_correction) < 0.5:
            log_correction = math.log1p(relative_correction)
        else:
            log_correction = math.copysign(0.5, relative_correction)
        tail = math.exp(log_normal_tail + log_correction)
        return (tail, 1 - tail) if z < 0 else (1 - tail, tail)

    def _compute_cumulant(self, order: int, x: float) -> float:
        """Return the cumulant of e'M(A - x)Me of the given order."""
        shifted_trace = sum(
            math.comb(order, j) * self.traces[j] * (-x) ** (order - j) for j in range(order + 1)
        )
        return cast("float", 2 ** (order - 1) * math.factorial(order - 1) * shifted_trace)


def compute_differencing_eigenvalues(indices: Array, run_length: Array | int) -> Floats:
    """Return the eigenvalues at `indices` of A for a run of consecutive periods.

    They increase with the index, and their eigenvectors are the DCT-II basis.
    """
    return np.asarray(4 * np.sin(np.pi * indices / (2 * run_length)) ** 2)


def compute_differencing_traces(nobs: int, pair_count: int, triple_count: int) -> Floats:
    """Return the traces of powers 0 to 4 of A.

    `pair_count` and `triple_count` count the sequences of 2 and 3 consecutive periods. The last
    trace also needs the count for 4 periods, which is extrapolated from those two.
    """
    quadruple_count = triple_count * (triple_count - 1) / max(pair_count - 1, 1)
    traces = [
        nobs,
        2 * pair_count,
        4 * pair_count + 2 * triple_count,
        8 * pair_count + 12 * triple_count,
        16 * pair_count + 50 * triple_count + 4 * quadruple_count,
    ]
    return np.array(traces, float)
