# The collinearity test: whether a column's residual is only rounding error. Notation: see ldl.pxd.

from core.double_double cimport DoubleDouble, multiply_add
from core.simd cimport is_less_equal, mask_and, mask_or, muladd, splat, vec, vector_abs, vector_sqrt
from solver.ldl cimport (
    SolverState,
    get_constant_residual,
    get_constant_rss,
    get_intercept_terms,
    get_row,
)


cdef inline vec compute_rank_tolerance(
    const DoubleDouble* workspace,
    Py_ssize_t p,
    Py_ssize_t j,
    const SolverState* state,
    bint has_intercept,
    double raw_ulps,
    double centered_ulps,
) noexcept nogil:
    """Return the square of `raw_ulps` ulps of the raw S plus `centered_ulps` of the centered S.

    S is |x_j| + sum |c_i| |x_i|, with c the coefficients of column j on the earlier columns. If
    raw_ulps > 0, each float32 column also adds its epsilon times its term of the raw S.
    """
    cdef const DoubleDouble* row = get_row(workspace, p, j)
    cdef const DoubleDouble* constant_residual = get_constant_residual(workspace, p)
    cdef DoubleDouble intercept_term = get_intercept_terms(workspace, p)[j]
    cdef vec raw_sum = state.raw_norms[j]
    cdef vec centered_sum = state.centered_norms[j]
    cdef bint has_float32 = (
        raw_ulps > 0 and state.precisions != NULL and state.precisions[p + j] > 0
    )
    cdef vec storage_error = splat(state.precisions[j] if has_float32 else 0) * raw_sum
    cdef vec coefficient, tolerance
    cdef Py_ssize_t i
    if has_intercept:
        raw_sum = muladd(
            vector_abs(intercept_term.hi), vector_sqrt(state.shifted_squares[0]), raw_sum
        )
    for i in range(1, j):
        if has_intercept:
            coefficient = vector_abs(row[i].hi)
        else:
            coefficient = vector_abs(multiply_add(intercept_term, constant_residual[i], row[i]).hi)
        raw_sum = muladd(coefficient, state.raw_norms[i], raw_sum)
        centered_sum = muladd(coefficient, state.centered_norms[i], centered_sum)
        if has_float32:
            storage_error += splat(state.precisions[i]) * coefficient * state.raw_norms[i]
    tolerance = splat(raw_ulps) * raw_sum + splat(centered_ulps) * centered_sum
    tolerance = tolerance * splat(2.0 ** -52) + storage_error
    return tolerance * tolerance


cdef inline vec is_collinear(
    const DoubleDouble* workspace, Py_ssize_t p, Py_ssize_t j, SolverState* state
) noexcept nogil:
    """Return a mask: the residual of column j on the constant and the earlier columns counts as 0.

    Also sets `state.rank_tolerances[j]`. The response has a stricter tolerance, so that no true
    residual is reported as 0.

    Without an intercept, the tolerance applies to the residual that excludes the constant. The
    residual that includes it is also 0 if it is within 1000 centered ulps, or if it is both
    negligible in the former and below 1e-9 of the centered S, which double-double cannot resolve.
    """
    cdef vec pivot = get_row(workspace, p, j)[j].hi
    cdef vec is_zero, intercept_term, no_intercept_pivot, squared_ulp
    if j == p - 1:
        state.rank_tolerances[j] = compute_rank_tolerance(
            workspace, p, j, state, has_intercept=True, raw_ulps=0, centered_ulps=16
        )
    else:
        state.rank_tolerances[j] = compute_rank_tolerance(
            workspace, p, j, state, has_intercept=True, raw_ulps=2, centered_ulps=1000
        )
    is_zero = is_less_equal(pivot, state.rank_tolerances[j])
    if state.has_intercept or j == p - 1:
        return is_zero
    intercept_term = get_intercept_terms(workspace, p)[j].hi
    no_intercept_pivot = muladd(
        intercept_term * get_constant_rss(workspace, p)[0].hi, intercept_term, pivot
    )
    is_zero = mask_and(is_zero, is_less_equal(pivot, splat(1e-24) * no_intercept_pivot))
    squared_ulp = compute_rank_tolerance(
        workspace, p, j, state, has_intercept=True, raw_ulps=0, centered_ulps=1
    )
    is_zero = mask_and(is_zero, is_less_equal(pivot, splat(1e-18 * 2.0 ** 104) * squared_ulp))
    is_zero = mask_or(is_zero, is_less_equal(pivot, splat(1e6) * squared_ulp))
    state.rank_tolerances[j] = compute_rank_tolerance(
        workspace, p, j, state, has_intercept=False, raw_ulps=2, centered_ulps=1000
    )
    return mask_or(is_zero, is_less_equal(no_intercept_pivot, state.rank_tolerances[j]))
