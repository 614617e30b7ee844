# The acceptance test for a solve in double precision. Notation: see ldl.pxd.
#
# A fit that fails the test is recomputed in double-double.

from core.simd cimport (
    is_all_true,
    is_equal,
    is_less,
    is_less_equal,
    mask_and,
    muladd,
    splat,
    unrolled,
    vec,
    vector_abs,
    vector_sqrt,
)
from solver.ldl cimport SolverState, get_inverse_pivots, get_row, init_solver_state


cdef inline vec exceeds_storage_error(
    const vec* workspace, Py_ssize_t p, const double* precisions, vec* state_arrays
) noexcept nogil:
    """Return a mask: every pivot is safely above the float32 term of the rank tolerance.

    Takes the arrays of `init_solver_state`, because passing the SolverState itself would keep the
    caller's copy out of registers. Costs p^2 / 2 multiply-adds.
    """
    cdef vec is_above = is_equal(splat(0), splat(0))
    cdef vec error
    cdef Py_ssize_t i, j
    cdef SolverState state
    init_solver_state(&state, p, has_intercept=True, arrays=state_arrays)
    cdef vec* column_errors = state.raw_norms  # otherwise unused in double precision
    for j in range(1, p - 1):
        error = vector_abs(state.shift[j]) + state.absorbed_norms[j]
        error *= vector_sqrt(state.shifted_squares[0])
        error = splat(precisions[j]) * (error + vector_sqrt(state.shifted_squares[j]))
        column_errors[j] = error
        for i in range(1, j):
            error = muladd(vector_abs(get_row(workspace, p, j)[i]), column_errors[i], error)
        if precisions[p + j] > 0:
            is_above = mask_and(
                is_above, is_less(error * error * get_inverse_pivots(workspace, p)[j], splat(0.5))
            )
    return is_above


cdef inline unrolled check_error_bound(
    const vec* workspace, Py_ssize_t p, SolverState* state
) noexcept nogil:
    """Set `is_well_conditioned`, `meets_error_bound` and `error_amplification` in `state`.

    The error of each moment is at most gamma = 2^-47 times the shifted norms of its two columns.
    Let K be the sum of the shifted columns' variance inflation factors, and Q the corresponding
    factor of the response. A variance then has a relative error of at most gamma (K + Q), and any
    combination of the coefficients an error of at most gamma sqrt(K Q n) standard errors. A small
    multiple of each column's offset is added to its norm, so that a column that the collinearity
    test might drop never passes.

    That test has a wider tolerance for float32. By Cauchy-Schwarz, its square is at most
    p 2^-46 sum(variance_i |x_i|^2) times each pivot, which accepts ordinary data in O(p).
    """
    cdef const vec* response_row = get_row(workspace, p, p - 1)
    cdef const vec* shifted_squares = state.shifted_squares
    cdef vec gamma = splat(2.0 ** -47)
    cdef vec tolerance = splat(5e-9)
    cdef vec offset_weight = shifted_squares[0] * splat(p * 2.0 ** -76)
    cdef vec trace = shifted_squares[0]
    cdef vec regressor_inflation = state.variances[0] * trace  # K
    cdef vec response_inflation = muladd(
        response_row[0] * response_row[0], trace, shifted_squares[p - 1]
    )  # Q
    cdef vec offset_inflation = splat(0)
    cdef vec offset, squared_norm, total_inflation
    cdef Py_ssize_t i
    for i in range(1, p - 1):
        offset = vector_abs(state.shift[i]) + state.absorbed_norms[i]
        squared_norm = muladd(offset * offset, offset_weight, shifted_squares[i])
        trace += squared_norm
        regressor_inflation = muladd(state.variances[i], squared_norm, regressor_inflation)
        response_inflation = muladd(
            response_row[i] * response_row[i], shifted_squares[i], response_inflation
        )
    response_inflation = response_inflation / response_row[p - 1]
    total_inflation = regressor_inflation + response_inflation
    state.error_amplification = (
        gamma
        * gamma
        * (response_inflation if state.has_intercept else total_inflation)
        * state.nobs
    )
    state.is_well_conditioned = mask_and(
        state.is_well_conditioned, is_less_equal(gamma * regressor_inflation, tolerance)
    )
    if state.precisions != NULL:
        for i in range(1, p - 1):
            offset = vector_abs(state.shift[i]) + state.absorbed_norms[i]
            offset_inflation = muladd(offset * offset, state.variances[i], offset_inflation)
        offset_inflation *= shifted_squares[0]
        if not is_all_true(is_less(offset_inflation, splat(0.2 * 2.0 ** 46 / p))):
            state.is_well_conditioned = mask_and(
                state.is_well_conditioned,
                exceeds_storage_error(workspace, p, state.precisions, state_arrays=state.shift),
            )
    cdef vec has_accurate_variances = is_less_equal(gamma * total_inflation, tolerance)
    cdef vec has_accurate_params = is_less_equal(
        regressor_inflation * state.error_amplification, splat(1e-14)
    )
    cdef vec is_in_range = mask_and(
        is_less(splat(2.0 ** -400), response_row[p - 1]),
        is_less(trace + shifted_squares[p - 1], splat(2.0 ** 400)),
    )
    state.meets_error_bound = mask_and(
        mask_and(state.is_well_conditioned, has_accurate_variances),
        mask_and(has_accurate_params, is_in_range),
    )
