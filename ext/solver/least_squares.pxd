# The least-squares solve, from the moments of [1 X y] to coefficients, variances, rss and rank.
#
# It runs `init_factorization`, `factor_column` for each column, and `extract_solution`. Notation:
# see ldl.pxd.

from core.double_double cimport (
    DoubleDouble,
    add,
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
    is_less,
    is_less_equal,
    mask_and,
    mask_or,
    muladd,
    splat,
    unrolled,
    vec,
    vector_abs,
    vector_select,
    vector_sqrt,
)
from solver.error_bound cimport check_error_bound
from solver.ldl cimport (
    SolverState,
    compute_inverse_diagonal,
    eliminate_columns,
    get_intercept_terms,
    get_inverse_pivots,
    get_row,
    is_solve_cancelled,
)
from solver.no_intercept cimport (
    init_constant_residual,
    remove_intercept,
    remove_intercept_component,
)
from solver.rank_detection cimport is_collinear


cdef inline unrolled init_factorization(
    number* workspace, Py_ssize_t p, SolverState* state
) noexcept nogil:
    """Invert the constant's pivot, and compute the column norms before M is overwritten."""
    cdef number* inverse_pivots = get_inverse_pivots(workspace, p)
    cdef const number* column_sums = get_row(workspace, p, 0)
    cdef number mean, diagonal
    cdef vec zero = splat(0)
    cdef vec centered_squares, offset
    cdef Py_ssize_t j
    inverse_pivots[0] = invert(column_sums[0])
    if number is DoubleDouble and not state.has_intercept:
        init_constant_residual(workspace, p)
    state.shifted_squares[0] = to_double(column_sums[0])
    state.is_well_conditioned = is_equal(zero, zero)
    state.tss = zero
    state.error_amplification = zero
    for j in range(1, p):
        diagonal = get_row(workspace, p, j)[j]
        state.shifted_squares[j] = to_double(diagonal)
        if number is DoubleDouble or j == p - 1:
            mean = multiply(column_sums[j], inverse_pivots[0])
            centered_squares = to_double(multiply_add(negate(mean), column_sums[j], diagonal))
            centered_squares = vector_select(
                is_less(centered_squares, zero), zero, centered_squares
            )
            state.tss = centered_squares  # the last column is the response
            if number is DoubleDouble:
                offset = vector_abs(state.shift[j] + to_double(mean)) + state.absorbed_norms[j]
                state.centered_norms[j] = vector_sqrt(centered_squares)
                state.raw_norms[j] = vector_sqrt(
                    muladd(offset * offset, state.shifted_squares[0], centered_squares)
                )


cdef inline unrolled factor_column(
    number* workspace, Py_ssize_t p, Py_ssize_t j, SolverState* state
) noexcept nogil:
    """Compute row j of T and the pivot D_j. Costs about j (p - j / 2) multiply-adds."""
    cdef number* row = get_row(workspace, p, j)
    cdef number intercept_term, shift, zero
    cdef vec is_aliased
    cdef Py_ssize_t remainder = j % 4 if p > 7 else j
    cdef Py_ssize_t i
    # The remainder comes first, where no entries of T precede it.
    if number is vec and p > 7 and remainder == 3:
        eliminate_columns(workspace, p, j, 0, 3)
    elif number is vec and p > 7 and remainder == 2:
        eliminate_columns(workspace, p, j, 0, 2)
    else:
        for i in range(remainder):
            eliminate_columns(workspace, p, j, i, 1)
    for i in range(remainder, j, 4):
        eliminate_columns(workspace, p, j, i, 4)

    set_number(&shift, state.shift[j])
    intercept_term = add(shift, negate(row[0]))
    for i in range(1, j):
        set_number(&shift, state.shift[i])
        intercept_term = multiply_add(row[i], shift, intercept_term)
    get_intercept_terms(workspace, p)[j] = intercept_term

    if number is DoubleDouble:
        is_aliased = is_collinear(workspace, p, j, state)
    else:
        # In double precision, drop column j only if it is constant: its shifted sum of squares is
        # 0, and |shift[j]| > 2^-200 rules out underflow. Other rank decisions use double-double.
        state.rank_tolerances[j] = splat(0)
        is_aliased = mask_and(
            is_equal(state.shifted_squares[j], splat(0)),
            is_less(splat(2.0 ** -200), vector_abs(state.shift[j])),
        )
        if j < p - 1:
            state.is_well_conditioned = mask_and(
                state.is_well_conditioned, mask_or(is_aliased, is_less(splat(2.0 ** -400), row[j]))
            )
    set_number(&zero, splat(0))
    row[j] = select_number(is_aliased, zero, row[j])
    if j < p - 1:
        get_inverse_pivots(workspace, p)[j] = select_number(is_aliased, zero, invert(row[j]))
        if number is DoubleDouble and not state.has_intercept:
            # `is_collinear` needs the constant's residual for the next column.
            remove_intercept_component(workspace, p, j, state, False)


cdef inline unrolled extract_solution(
    number* workspace, Py_ssize_t p, SolverState* state
) noexcept nogil:
    """Set the results in `state` from the completed factorization."""
    cdef const number* response_row = get_row(workspace, p, p - 1)
    cdef const number* inverse_pivots = get_inverse_pivots(workspace, p)
    cdef const number* intercept_terms = get_intercept_terms(workspace, p)
    cdef vec* no_intercept_variances = state.params  # free until the coefficients are written
    cdef vec zero = splat(0)
    cdef vec inverse_pivot, intercept_term, squared_error, is_perfect_fit, contribution, threshold
    cdef Py_ssize_t j
    compute_inverse_diagonal(workspace, p, state.variances)
    state.spans_constant = is_equal(zero, zero)
    if number is DoubleDouble:
        state.meets_error_bound = state.is_well_conditioned
    else:
        check_error_bound(workspace, p, state)
    if not state.has_intercept:
        remove_intercept(workspace, p, state)
        compute_inverse_diagonal(workspace, p, no_intercept_variances)
        for j in range(1, p - 1):
            if number is vec:
                # A large drop in a variance indicates cancellation in its coefficient.
                squared_error = state.variances[j] * state.error_amplification
                state.meets_error_bound = mask_and(
                    state.meets_error_bound,
                    is_less_equal(squared_error, splat(1e-14) * no_intercept_variances[j]),
                )
            state.variances[j] = no_intercept_variances[j]

    state.rss = to_double(response_row[p - 1])
    state.params[0] = to_double(intercept_terms[p - 1])
    state.variances[0] = to_double(inverse_pivots[0])
    state.rank = splat(state.has_intercept)
    for j in range(1, p - 1):
        inverse_pivot = to_double(inverse_pivots[j])
        intercept_term = to_double(intercept_terms[j])
        state.params[j] = zero - to_double(response_row[j])
        state.variances[0] = muladd(
            intercept_term * inverse_pivot, intercept_term, state.variances[0]
        )
        state.rank += mask_and(is_less(zero, inverse_pivot), splat(1))

    if number is DoubleDouble:
        # In a perfect fit, zero any coefficient that is rounding error, as its t would be infinite.
        is_perfect_fit = is_equal(state.rss, zero)
        threshold = splat(2.0 ** -50) * state.centered_norms[p - 1]
        for j in range(p - 1):
            contribution = vector_abs(state.params[j]) * (
                state.raw_norms[j] if j else vector_sqrt(state.shifted_squares[0])
            )
            state.params[j] = vector_select(
                mask_and(is_perfect_fit, is_less_equal(contribution, threshold)),
                zero,
                state.params[j],
            )


cdef inline unrolled solve_least_squares(
    number* workspace, Py_ssize_t p, SolverState* state
) noexcept nogil:
    """Run the complete solve, unless it is cancelled. Costs about p^3 / 3 multiply-adds."""
    cdef Py_ssize_t j
    init_factorization(workspace, p, state)
    for j in range(1, p):
        if is_solve_cancelled(state, p):
            break
        factor_column(workspace, p, j, state)
    extract_solution(workspace, p, state)
