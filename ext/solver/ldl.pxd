# The LDL' factorization of the moments M of the p columns [1 X y]: workspace and elimination.
#
# Each lane holds an independent fit, in either precision. The triangular factor is inverted as it
# is computed, giving a unit lower triangle T with T M T' = D. Row j of T holds the coefficients
# that form the residual of column j on the earlier columns, and the pivot D_j is that residual's
# sum of squares. The last row is therefore minus the regression coefficients, its pivot is the rss,
# and (X'X)^-1 = T' D^-1 T over the other rows.
#
# The workspace is a row-major p x p matrix, followed by the EXTRA_ROW_COUNT rows that the accessors
# below name. M is in the upper triangle. T is written below the diagonal, and D on it. All values
# are in shifted and scaled units. least_squares.pxd runs the complete solve.

from core.cancellation cimport MAX_UNPOLLED_COLUMNS, CancellationState, is_cancelled
from core.double_double cimport multiply, multiply_add, negate, number, to_double
from core.simd cimport muladd, unrolled, vec


cdef enum:
    EXTRA_ROW_COUNT = 3  # rows of the workspace after the matrix
    STATE_ARRAY_COUNT = 8  # arrays of p vectors in a SolverState


# Entry 0 of each array belongs to the constant column.
cdef struct SolverState:
    Py_ssize_t column_count
    bint has_intercept
    # Inputs.
    vec* shift  # multiplied by the scale
    vec* absorbed_norms  # the magnitude of the fixed effects removed from each column
    vec nobs
    const double* precisions  # or NULL; see `betahat.engine.precision`
    CancellationState* cancellation  # or NULL
    # Results.
    vec* params
    vec* variances  # the diagonal of (X'X)^-1; 0 for an aliased column
    vec rss
    vec tss
    vec rank
    vec spans_constant  # mask
    vec is_well_conditioned  # mask: the regressors allow a solve in double precision
    vec meets_error_bound  # mask: the accuracy guarantee holds
    vec error_amplification  # gamma^2 Q n; see `check_error_bound`
    # Column magnitudes.
    vec* shifted_squares  # the diagonal of M; entry 0 is the sum of the weights
    vec* centered_norms
    vec* raw_norms  # about zero
    vec* rank_tolerances  # the sum of squares below which a residual is rounding error


cdef inline unrolled init_solver_state(
    SolverState* state, Py_ssize_t p, bint has_intercept, vec* arrays
) noexcept nogil:
    """Point the arrays of `state` into `arrays`, which holds STATE_ARRAY_COUNT p vectors."""
    state.column_count = p
    state.has_intercept = has_intercept
    state.shift = arrays
    state.params = arrays + p
    state.variances = arrays + 2 * p
    state.shifted_squares = arrays + 3 * p
    state.centered_norms = arrays + 4 * p
    state.raw_norms = arrays + 5 * p
    state.rank_tolerances = arrays + 6 * p
    state.absorbed_norms = arrays + 7 * p
    state.precisions = NULL
    state.cancellation = NULL


cdef inline bint is_solve_cancelled(const SolverState* state, Py_ssize_t p) noexcept nogil:
    """Count one of the p steps of an O(p^3) operation, and return whether to stop."""
    return p > MAX_UNPOLLED_COLUMNS and is_cancelled(state.cancellation, p * p)


cdef inline Py_ssize_t get_workspace_size(Py_ssize_t p) noexcept nogil:
    """Return the number of elements in the workspace."""
    return (p + EXTRA_ROW_COUNT) * p


cdef inline number* get_row(const number* workspace, Py_ssize_t p, Py_ssize_t j) noexcept nogil:
    """Return row j: T before the diagonal, and D_j on it once column j is factored."""
    return <number*>workspace + j * p


cdef inline number* get_inverse_pivots(const number* workspace, Py_ssize_t p) noexcept nogil:
    """Return 1 / D by column, with 0 for an aliased column."""
    return <number*>workspace + p * p


cdef inline number* get_intercept_terms(const number* workspace, Py_ssize_t p) noexcept nogil:
    """Return, by column, the intercept of its regression on the earlier columns, all unshifted."""
    return <number*>workspace + (p + 1) * p


cdef inline number* get_constant_residual(const number* workspace, Py_ssize_t p) noexcept nogil:
    """Return the p - 1 coefficients that form the constant's residual on the regressors so far.

    Only a model without an intercept has them. See no_intercept.pxd.
    """
    return <number*>workspace + (p + 2) * p


cdef inline number* get_constant_rss(const number* workspace, Py_ssize_t p) noexcept nogil:
    """Return the address of the sum of squares of the residual of `get_constant_residual`."""
    return <number*>workspace + (p + 3) * p - 1


cdef inline unrolled add_row_multiples(
    number* row,
    const number* sources,
    Py_ssize_t p,
    const number* multipliers,
    int source_count,
    Py_ssize_t start,
    Py_ssize_t stop,
) noexcept nogil:
    """Add to row[start:stop] the sum of multipliers[m] times row m of `sources`.

    `source_count` is a constant of at most 4.
    """
    cdef number local_multipliers[4]
    cdef number value
    cdef Py_ssize_t i
    cdef int m
    for m in range(source_count):
        local_multipliers[m] = multipliers[m]
    for i in range(start, stop):
        value = row[i]
        for m in range(source_count):
            value = multiply_add(local_multipliers[m], sources[m * p + i], value)
        row[i] = value


cdef inline unrolled eliminate_columns(
    number* workspace, Py_ssize_t p, Py_ssize_t j, Py_ssize_t first, int count
) noexcept nogil:
    """Subtract from column j its projections on the residuals of columns [first, first + count)."""
    cdef number* row = get_row(workspace, p, j)
    cdef const number* sources = get_row(workspace, p, first)
    cdef const number* inverse_pivots = get_inverse_pivots(workspace, p)
    cdef int m
    for m in range(count):
        row[first + m] = negate(multiply(sources[m * p + j], inverse_pivots[first + m]))
    add_row_multiples(row, sources, p, row + first, count, j, p)
    add_row_multiples(row, sources, p, row + first, count, 0, first)
    for m in range(1, count):
        add_row_multiples(row, sources + m * p, p, row + first + m, 1, first, first + m)


cdef inline unrolled compute_inverse_diagonal(
    const number* workspace, Py_ssize_t p, vec* diagonal
) noexcept nogil:
    """Write the diagonal of T' D^-1 T over the first p - 1 columns."""
    cdef vec inverse_pivot, entry
    cdef Py_ssize_t i, j
    for j in range(p - 1):
        inverse_pivot = to_double(get_inverse_pivots(workspace, p)[j])
        diagonal[j] = inverse_pivot
        for i in range(j):
            entry = to_double(get_row(workspace, p, j)[i])
            diagonal[i] = muladd(entry * inverse_pivot, entry, diagonal[i])
