"""Two-sided p-values of Student's t for millions of fits, where SciPy's would dominate the time.

With T = df / 2 - 1/4 and x = log(1 + t^2 / df), the p-value is the fraction beyond x of the
integral of exp(-T s) s^(-1/2) g(s), where g(s) = (sinh(s/2) / (s/2))^(-1/2). Each term of the power
series of g gives an incomplete gamma function, and those follow from erfc by a recurrence.
"""

from libc.math cimport M_1_PI, erfc, exp, fabs, log1p, sqrt


cdef enum:
    TERM_COUNT = 11  # enough for 15 digits where df >= 24 and x <= 1

cdef double series_coefficients[TERM_COUNT]  # of g, in powers of s^2


cdef void init_series_coefficients() noexcept:
    """Raise the power series of sinh(s/2) / (s/2) to the power -1/2."""
    cdef double base[TERM_COUNT]
    cdef int k, j
    base[0] = series_coefficients[0] = 1
    for k in range(1, TERM_COUNT):
        base[k] = base[k - 1] / (8 * k * (2 * k + 1))
        series_coefficients[k] = 0
        for j in range(1, k + 1):
            series_coefficients[k] += (0.5 * j - k) * base[j] * series_coefficients[k - j] / k


init_series_coefficients()


cdef inline double compute_tail_probability(double x, double rate) noexcept nogil:
    """Return the fraction of the integral beyond x, for T = rate."""
    cdef double inverse_rate = 1 / rate
    cdef double scaled_x = rate * x
    cdef double x_power = 1
    cdef double gamma_shape = 0.5
    # Each term's complete integral, and the part of its tail that erfc does not account for.
    cdef double complete_term = 1
    cdef double complete_sum = 1
    cdef double remainder_term = 0
    cdef double remainder_sum = 0
    cdef int k, _step
    for k in range(1, TERM_COUNT):
        for _step in range(2):
            remainder_term = remainder_term * (gamma_shape * inverse_rate) + x_power * inverse_rate
            complete_term *= gamma_shape * inverse_rate
            x_power *= x
            gamma_shape += 1
        complete_sum += series_coefficients[k] * complete_term
        remainder_sum += series_coefficients[k] * remainder_term
        if fabs(series_coefficients[k]) * (complete_term + x_power) < 1e-17:
            break
    return (
        erfc(sqrt(scaled_x))
        + exp(-scaled_x) * sqrt(scaled_x * M_1_PI) * remainder_sum / complete_sum
    )


def compute_two_sided_pvalues(const double[:, :] t, const double[:] df, double[:, ::1] output):
    """Write the p-values of `t`, with df[i] for row i. Writes -1 where the series is inaccurate."""
    cdef Py_ssize_t i, j
    cdef double x
    with nogil:
        for i in range(t.shape[0]):
            for j in range(t.shape[1]):
                x = log1p(t[i, j] * t[i, j] / df[i])
                if x <= 1 and df[i] >= 24:
                    output[i, j] = compute_tail_probability(x, df[i] / 2 - 0.25)
                else:
                    output[i, j] = -1
