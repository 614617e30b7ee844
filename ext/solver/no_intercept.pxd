# Converts a factorization with an intercept to one without, in O(p^2). Notation: see ldl.pxd.
#
# Every model is first factored with an intercept, on shifted columns. Unlike factoring the moments
# about zero, this loses no precision to columns with large offsets.

from core.double_double cimport (
    invert,
    multiply,
    multiply_add,
    negate,
    number,
    select_number,
    set_number,
    to_double,
)
from core.simd cimport (
    is_equal,
    is_less_equal,
    mask_and,
    muladd,
    splat,
    unrolled,
    vec,
    vector_select,
)
from solver.ldl cimport (
    SolverState,
    get_constant_residual,
    get_constant_rss,
    get_intercept_terms,
    get_inverse_pivots,
    get_row,
)


cdef inline unrolled init_constant_residual(number* workspace, Py_ssize_t p) noexcept nogil:
    """Set the constant's residual on no regressors: the constant itself."""
    set_number(get_constant_residual(workspace, p), splat(1))
    get_constant_rss(workspace, p)[0] = workspace[0]


cdef inline unrolled remove_intercept_component(
    number* workspace, Py_ssize_t p, Py_ssize_t j, const SolverState* state, bint overwrite_row
) noexcept nogil:
    """Update the constant's residual for column j. If `overwrite_row`, also convert row j.

    The residual of column j without an intercept is its residual with one, plus its intercept term
    times the constant's residual on the earlier regressors. The constant's rss reaches 0 once the
    regressors span a constant.
    """
    cdef number* constant_residual = get_constant_residual(workspace, p)
    cdef number* row = get_row(workspace, p, j)
    cdef number constant_rss = get_constant_rss(workspace, p)[0]
    cdef number intercept_term = get_intercept_terms(workspace, p)[j]
    cdef number cross_product = multiply(constant_rss, intercept_term)
    cdef number pivot = multiply_add(cross_product, intercept_term, row[j])
    cdef vec is_aliased = mask_and(
        is_equal(to_double(row[j]), splat(0)),
        is_less_equal(to_double(pivot), state.rank_tolerances[j]),
    )
    cdef number zero, one, entry
    cdef Py_ssize_t i
    set_number(&zero, splat(0))
    set_number(&one, splat(1))
    cdef number inverse_pivot = select_number(is_aliased, zero, invert(pivot))
    cdef number rss_ratio = select_number(is_aliased, one, multiply(row[j], inverse_pivot))
    cdef number update_coefficient = negate(multiply(cross_product, inverse_pivot))
    for i in range(j):
        entry = row[i]
        if overwrite_row:
            row[i] = multiply_add(intercept_term, constant_residual[i], entry)
        constant_residual[i] = multiply_add(
            update_coefficient, entry, multiply(rss_ratio, constant_residual[i])
        )
    constant_residual[j] = update_coefficient
    get_constant_rss(workspace, p)[0] = multiply(constant_rss, rss_ratio)
    if overwrite_row:
        row[j] = select_number(is_aliased, zero, pivot)
        get_inverse_pivots(workspace, p)[j] = inverse_pivot
        get_intercept_terms(workspace, p)[j] = zero


cdef inline unrolled remove_intercept(
    number* workspace, Py_ssize_t p, SolverState* state
) noexcept nogil:
    """Convert the whole factorization. Uncenters the tss unless the regressors span a constant."""
    cdef number* inverse_pivots = get_inverse_pivots(workspace, p)
    cdef vec response_mean = state.shift[p - 1] + to_double(
        multiply(workspace[p - 1], inverse_pivots[0])
    )
    cdef Py_ssize_t j
    init_constant_residual(workspace, p)
    set_number(inverse_pivots, splat(0))
    for j in range(1, p):
        state.spans_constant = is_equal(to_double(get_constant_rss(workspace, p)[0]), splat(0))
        remove_intercept_component(workspace, p, j, state, True)
    cdef vec uncentered_tss = muladd(
        response_mean * response_mean, state.shifted_squares[0], state.tss
    )
    state.tss = vector_select(state.spans_constant, state.tss, uncentered_tss)
