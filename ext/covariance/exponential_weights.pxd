# The covariance and Wald statistic under decay weights d, which are not precision weights.
#
# With A = sum(d w x x') and B = sum(d^2 w x x'), the covariance is s^2 A^-1 B A^-1, where
# s^2 = rss / (sum(d) - tr(A^-1 B)). The functions work in the basis of A's factorization (see
# solver/ldl.pxd), in which A is D and B is the meat G = T B T'. `meat` is a p x p matrix, of which
# B and G take the first k = p - 1 rows and columns.

from core.double_double cimport (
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
from core.simd cimport is_less, is_less_equal, mask_and, splat, unrolled, vec, vector_select
from solver.ldl cimport (
    SolverState,
    add_row_multiples,
    get_intercept_terms,
    get_inverse_pivots,
    get_row,
    is_solve_cancelled,
)


cdef inline unrolled add_dot_product(
    number* result, number total, const number* left, const number* right, Py_ssize_t count
) noexcept nogil:
    """Store total + left . right in `result`. Always inlined: a call costs more than the sum."""
    cdef number odd_total
    cdef Py_ssize_t i
    if count % 2:
        total = multiply_add(left[count - 1], right[count - 1], total)
    if count >= 2:
        set_number(&odd_total, splat(0))
        for i in range(0, count - 1, 2):
            total = multiply_add(left[i], right[i], total)
            odd_total = multiply_add(left[i + 1], right[i + 1], odd_total)
        total = add(total, odd_total)
    result[0] = total


cdef inline unrolled transform_decay_meat(
    const number* workspace, Py_ssize_t p, number* meat, number* work, const SolverState* state
) noexcept nogil:
    """Replace B (upper triangle of `meat`) by G (lower triangle). Costs p^3 / 2 multiply-adds."""
    cdef Py_ssize_t k = p - 1
    cdef Py_ssize_t i, j, m
    for j in range(k):
        for i in range(j):
            meat[j * p + i] = meat[i * p + j]
    for j in range(k - 1, -1, -1):
        if is_solve_cancelled(state, p):
            return
        # Entries 0 to j of row j of T B depend only on rows 0 to j of B.
        for i in range(j + 1):
            work[i] = meat[j * p + i]
        for m in range(0, j - j % 4, 4):
            add_row_multiples(work, meat + m * p, p, get_row(workspace, p, j) + m, 4, 0, j + 1)
        for m in range(j - j % 4, j):
            add_row_multiples(work, meat + m * p, p, get_row(workspace, p, j) + m, 1, 0, j + 1)
        for i in range(j + 1):
            add_dot_product(meat + j * p + i, work[i], work, get_row(workspace, p, i), i)


cdef inline unrolled compute_decay_variances(
    const number* workspace,
    Py_ssize_t p,
    const number* meat,
    number* work,
    SolverState* state,
    vec newest_weight,
) noexcept nogil:
    """Replace `state.variances` by the diagonal of A^-1 B A^-1.

    A variance far below that of A^-1 depends on old rows and amplifies rounding error, so in double
    precision it fails the error bound.
    """
    cdef const number* inverse_pivots = get_inverse_pivots(workspace, p)
    cdef Py_ssize_t k = p - 1
    cdef number total, entry
    cdef Py_ssize_t i, j
    for i in range(k):
        if is_solve_cancelled(state, p):
            return
        # `work` is column i of D^-1 T, for the unshifted columns.
        work[i] = inverse_pivots[i]
        for j in range(i + 1, k):
            if i:
                entry = get_row(workspace, p, j)[i]
            else:
                entry = negate(get_intercept_terms(workspace, p)[j])
            work[j] = multiply(inverse_pivots[j], entry)
        set_number(&total, splat(0))
        for j in range(i, k):
            set_number(&entry, splat(0))
            add_dot_product(&entry, entry, meat + j * p + i, work + i, j - i)
            entry = multiply_add(meat[j * p + j], work[j], add(entry, entry))
            total = multiply_add(entry, work[j], total)
        if number is vec:
            state.meets_error_bound = mask_and(
                state.meets_error_bound,
                is_less_equal(state.variances[i] * newest_weight, splat(32) * total),
            )
        state.variances[i] = to_double(total)


cdef inline vec compute_decay_trace(
    const number* workspace, Py_ssize_t p, const number* meat
) noexcept nogil:
    """Return tr(A^-1 B)."""
    cdef vec total = splat(0)
    cdef Py_ssize_t j
    for j in range(p - 1):
        total += to_double(get_inverse_pivots(workspace, p)[j]) * to_double(meat[j * p + j])
    return total


cdef inline unrolled compute_decay_wald(
    const number* workspace,
    Py_ssize_t p,
    number* meat,
    number* work,
    const SolverState* state,
    vec* statistic,
) noexcept nogil:
    """Write s^2 times the Wald statistic for the hypothesis of a constant mean. Overwrites G.

    Row k of `meat` must hold the response's moments with the other columns. Let v be T times that
    row, and u the same for the constant. The statistic is the minimum over c of
    (v - c u)' G^-1 (v - c u), or its value for an unshifted response if the regressors do not span
    a constant. `work` holds 2 p numbers.
    """
    cdef Py_ssize_t k = p - 1
    cdef number* v = meat + k * p
    cdef number* u = work
    cdef number* multipliers = work + p
    cdef number zero, inverse_pivot, factor, response_shift
    cdef number vv, vu, uu  # v' G^-1 v, v' G^-1 u and u' G^-1 u
    cdef vec is_estimated
    cdef Py_ssize_t i, j
    set_number(&zero, splat(0))
    set_number(&response_shift, vector_select(state.spans_constant, splat(0), state.shift[k]))
    for j in range(k - 1, -1, -1):
        add_dot_product(u + j, workspace[j], get_row(workspace, p, j), workspace, j)
        add_dot_product(v + j, v[j], get_row(workspace, p, j), v, j)
        v[j] = multiply_add(response_shift, u[j], v[j])
    vv = vu = uu = zero
    for j in range(k):
        if is_solve_cancelled(state, p):
            return
        # Column j of the LDL' factorization of G, with L D below the diagonal and 1 / D on it.
        for i in range(j):
            multipliers[i] = negate(multiply(meat[j * p + i], meat[i * p + i]))
        for i in range(j, k):
            add_dot_product(meat + i * p + j, meat[i * p + j], multipliers, meat + i * p, j)
        add_dot_product(v + j, v[j], multipliers, v, j)
        add_dot_product(u + j, u[j], multipliers, u, j)
        is_estimated = is_less(splat(0), to_double(get_inverse_pivots(workspace, p)[j]))
        inverse_pivot = select_number(is_estimated, invert(meat[j * p + j]), zero)
        meat[j * p + j] = inverse_pivot
        factor = multiply(v[j], inverse_pivot)
        vv = multiply_add(factor, v[j], vv)
        vu = multiply_add(factor, u[j], vu)
        uu = multiply_add(multiply(u[j], inverse_pivot), u[j], uu)
    factor = negate(multiply(vu, invert(uu)))
    statistic[0] = to_double(select_number(state.spans_constant, multiply_add(factor, vu, vv), vv))
