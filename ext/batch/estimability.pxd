# Which coefficients of a batch fit are reported as NaN, besides those of aliased columns.
#
# A batch codes each category once for the whole table. In a fit that lacks the reference level,
# the remaining contrasts would be measured from another level than their names say. Every other
# linear dependence gives NaN for the aliased column alone, as in a single fit. Notation: see
# solver/ldl.pxd.

from libc.stdint cimport uint8_t

from core.cancellation cimport CancellationState
from core.double_double cimport number, to_double
from core.simd cimport (
    is_any_true,
    is_equal,
    is_less,
    is_less_equal,
    load_doubles,
    mask_and,
    mask_or,
    muladd,
    splat,
    vec,
    vector_abs,
    vector_select,
)
from moments.lane_moments cimport LaneMomentSum, get_triangle_start
from moments.packed_triangle cimport get_entry_byte_offset
from solver.ldl cimport (
    SolverState,
    get_intercept_terms,
    get_inverse_pivots,
    get_row,
    init_solver_state,
    is_solve_cancelled,
)


# `betahat.engine.batch.category_roles.ColumnRole` describes these values.
cdef enum ColumnRole:
    UNRELATED
    PARENT
    CONTRAST
    MEMBER


cdef struct EstimabilityCheck:
    Py_ssize_t column_count
    bint has_intercept
    CancellationState* cancellation
    Py_ssize_t test_count
    const uint8_t* roles  # a row of ColumnRole over [1 X y] for each test
    # Flags over [1 X y], or NULL. If a flagged column is aliased, every coefficient in its
    # dependence is NaN, whatever the cause.
    const uint8_t* strict_columns
    # The unfactored moments: `lane_moments`, or if it is NULL a packed triangle for each lane.
    const LaneMomentSum* lane_moments
    int layer_count
    const char* moments  # of lane 0
    Py_ssize_t lane_stride  # in bytes
    vec* work  # p^2 vectors


cdef inline vec is_zero_column(const SolverState* state, Py_ssize_t j) noexcept nogil:
    return is_equal(state.shifted_squares[j] + vector_abs(state.shift[j]), splat(0))


cdef inline vec is_dependent_column(
    const number* workspace, const SolverState* state, Py_ssize_t j
) noexcept nogil:
    """Return a mask: column j is aliased but not identically zero."""
    cdef vec inverse_pivot = to_double(get_inverse_pivots(workspace, state.column_count)[j])
    return vector_select(is_zero_column(state, j), splat(0), is_equal(inverse_pivot, splat(0)))


cdef inline vec load_moment(
    const EstimabilityCheck* check, Py_ssize_t i, Py_ssize_t j, Py_ssize_t part_count
) noexcept nogil:
    """Return the unfactored moment (i, j <= i). `part_count` is 2 in double-double, otherwise 1."""
    cdef Py_ssize_t index = get_triangle_start(check.layer_count) + i * (i + 1) // 2 + j
    if check.lane_moments != NULL:
        return check.lane_moments.left[index] + check.lane_moments.right[index]
    return load_doubles(check.moments + get_entry_byte_offset(i, j, part_count), check.lane_stride)


cdef inline vec is_reference_absent(
    const EstimabilityCheck* check,
    const uint8_t* roles,
    const number* workspace,
    const SolverState* state,
) noexcept nogil:
    """Return a mask: a nonzero contrast depends on the parents and the other contrasts.

    Takes the LDL' factorization of those columns alone, so that a dependence on any other column
    is not counted. Row i of `check.work` holds L D, then 1 / D. Costs at most p^3 / 3.
    """
    cdef Py_ssize_t p = state.column_count
    cdef Py_ssize_t part_count = sizeof(number) // sizeof(vec)
    cdef vec* work = check.work
    cdef vec is_absent = splat(0)
    cdef vec value = splat(0)
    cdef vec is_singular
    cdef Py_ssize_t i, j, m
    for i in range(p - 1):
        if roles[i] != PARENT and roles[i] != CONTRAST:
            continue
        if is_solve_cancelled(state, p):
            break
        for j in range(i + 1):
            if roles[j] != PARENT and roles[j] != CONTRAST:
                continue
            value = load_moment(check, i, j, part_count)
            for m in range(j):
                if roles[m] == PARENT or roles[m] == CONTRAST:
                    value -= work[i * p + m] * work[m * p + m] * work[j * p + m]
            work[i * p + j] = value
        is_singular = is_less_equal(value, splat(1e-10) * state.shifted_squares[i])
        work[i * p + i] = vector_select(is_singular, splat(0), splat(1) / value)
        if roles[i] == CONTRAST:
            is_singular = mask_and(is_singular, is_dependent_column(workspace, state, i))
            is_absent = mask_or(is_singular, is_absent)
    return is_absent


cdef inline void mask_dependence(
    const number* workspace, SolverState* state, Py_ssize_t j, vec lane_mask
) noexcept nogil:
    """In `lane_mask`, zero the variance of each coefficient in the dependence of column j."""
    cdef Py_ssize_t p = state.column_count
    cdef vec threshold = splat(1e-14) * state.shifted_squares[j]
    cdef vec coefficient, squared_norm, is_involved
    cdef Py_ssize_t i
    lane_mask = mask_and(lane_mask, is_dependent_column(workspace, state, j))
    if not is_any_true(lane_mask):
        return
    threshold = vector_select(
        is_less(threshold, state.rank_tolerances[j]), state.rank_tolerances[j], threshold
    )
    for i in range(j):
        if i:
            coefficient = to_double(get_row(workspace, p, j)[i])
        else:
            coefficient = to_double(get_intercept_terms(workspace, p)[j])
        squared_norm = state.shifted_squares[i]
        if not state.has_intercept:
            squared_norm = muladd(
                state.shift[i] * state.shift[i], state.shifted_squares[0], squared_norm
            )
        is_involved = is_less(threshold, coefficient * coefficient * squared_norm)
        state.variances[i] = vector_select(
            mask_and(lane_mask, is_involved), splat(0), state.variances[i]
        )


cdef inline vec mask_inestimable(
    const EstimabilityCheck* check, const number* workspace, vec* state_arrays
) noexcept nogil:
    """Zero the variances of the coefficients to report as NaN.

    Returns the number of category columns that are zero, as those of absent levels are.
    `state_arrays` is the memory given to `init_solver_state`.
    """
    cdef Py_ssize_t p = check.column_count
    cdef SolverState state
    init_solver_state(&state, p, check.has_intercept, state_arrays)
    state.cancellation = check.cancellation
    cdef const uint8_t* roles
    cdef vec absent_count = splat(0)
    cdef vec lane_mask
    cdef bint has_dependence
    cdef Py_ssize_t test, j
    for test in range(check.test_count):
        roles = check.roles + test * p
        has_dependence = False
        for j in range(1, p - 1):
            if roles[j] == CONTRAST:
                has_dependence |= is_any_true(is_dependent_column(workspace, &state, j))
        if has_dependence:
            lane_mask = is_reference_absent(check, roles, workspace, &state)
            for j in range(1, p - 1):
                if roles[j] >= CONTRAST:
                    mask_dependence(workspace, &state, j, lane_mask)
    for j in range(1, p - 1):
        if check.strict_columns != NULL and check.strict_columns[j]:
            mask_dependence(workspace, &state, j, is_equal(splat(0), splat(0)))
        for test in range(check.test_count):
            if check.roles[test * p + j] >= CONTRAST:
                absent_count += mask_and(is_zero_column(&state, j), splat(1))
                break
    return absent_count
