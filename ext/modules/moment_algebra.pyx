"""Operations on one fit's moment matrix: merging, linear transformation and factorization.

Moments of p columns have shape (2, p, p): the high and low parts of an upper triangle. A scaling
has shape (2, p): the shifts, then the scales. This module is built with LANES = 1, so `vec` is a
double, and the compiler vectorizes along the rows of the factor.
"""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport NAN, sqrt
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from core.cancellation cimport POLL_INTERVAL
from core.double_double cimport (
    DoubleDouble,
    add,
    invert,
    multiply,
    multiply_add,
    negate,
    number,
    two_sum,
)
from core.memory cimport allocate, get_float64_data, get_int64_data, make_zeros
from core.simd cimport is_all_true, vec
from moments.packed_triangle cimport RowCounts, get_row_offset
from moments.scaled_moments cimport (
    MomentLayout,
    ScaledMoments,
    get_shifts,
    get_triangles,
    init_moment_layout,
    merge_moments,
)
from solver.basis cimport (
    CENTERED_SQUARES,
    COLUMN_MEANS,
    CONSTANT_RESIDUAL,
    FACTOR_ROW_COUNT,
    INTERCEPT_TERMS,
    INVERSE_PIVOTS,
    count_factor_rows,
    export_factor,
    get_factor_row,
)
from solver.ldl cimport (
    STATE_ARRAY_COUNT,
    SolverState,
    get_row,
    get_workspace_size,
    init_solver_state,
)
from solver.least_squares cimport extract_solution, factor_column, init_factorization

cnp.import_array()

# The index of each row of a packed factor, counted from the end of the p rows of T.
FACTOR_ROWS = {
    "INVERSE_PIVOTS": INVERSE_PIVOTS,
    "INTERCEPT_TERMS": INTERCEPT_TERMS,
    "CONSTANT_RESIDUAL": CONSTANT_RESIDUAL,
    "CENTERED_SQUARES": CENTERED_SQUARES,
    "COLUMN_MEANS": COLUMN_MEANS,
}
NAMED_ROW_COUNT = FACTOR_ROW_COUNT


def add_moments(cnp.ndarray moments, cnp.ndarray other):
    """Add `other` to `moments` in place, and return `moments`. Both must use the same scaling."""
    cdef Py_ssize_t p = moments.shape[1]
    cdef Py_ssize_t size = p * p
    cdef double* totals = get_float64_data(moments, 2 * size)
    cdef const double* addends = get_float64_data(other, 2 * size)
    cdef DoubleDouble total
    cdef Py_ssize_t i, index
    with nogil:
        for i in range(p):
            for index in range(i * p + i, i * p + p):
                total = add(
                    DoubleDouble(totals[index], totals[size + index]),
                    DoubleDouble(addends[index], addends[size + index]),
                )
                totals[index] = total.hi
                totals[size + index] = total.lo
    return moments


cdef inline DoubleDouble get_moment(
    const double* moments, Py_ssize_t p, Py_ssize_t i, Py_ssize_t j
) noexcept nogil:
    """Return the normalized entry (i, j) of the symmetric matrix."""
    cdef Py_ssize_t index = min(i, j) * p + max(i, j)
    return add(DoubleDouble(moments[index], 0), DoubleDouble(moments[p * p + index], 0))


cdef ScaledMoments* build_scaled_moments(
    cnp.ndarray moments, cnp.ndarray scaling, const MomentLayout* layout, list allocations
) except NULL:
    cdef Py_ssize_t p = layout.column_count
    cdef const double* moments_data = get_float64_data(moments, 2 * p * p)
    cdef ScaledMoments* result = <ScaledMoments*>allocate(allocations, layout.byte_count)
    cdef Py_ssize_t i, j
    result[0] = ScaledMoments(counts=RowCounts(1, 0, 0), stop=0)  # any row count other than 0
    memcpy(get_shifts(result), get_float64_data(scaling, 2 * p), 2 * p * sizeof(double))
    for i in range(p):
        for j in range(i + 1):
            get_triangles(result, layout)[get_row_offset(i) + j] = get_moment(moments_data, p, i, j)
    return result


def merge_scaled_moments(moments, scaling, other_moments, other_scaling):
    """Return the sum of two nonempty moment matrices, and the scaling chosen for it."""
    cdef Py_ssize_t p = moments.shape[1]
    cdef list allocations = []
    cdef MomentLayout layout
    init_moment_layout(&layout, p, halflife=0, allocations=allocations)
    cdef ScaledMoments* total = build_scaled_moments(moments, scaling, &layout, allocations)
    merge_moments(
        total, build_scaled_moments(other_moments, other_scaling, &layout, allocations), &layout
    )
    cdef cnp.ndarray merged_moments = make_zeros(2, p, p)
    cdef cnp.ndarray merged_scaling = make_zeros(1, 2, p)
    cdef double* output = get_float64_data(merged_moments, 2 * p * p)
    cdef DoubleDouble entry
    cdef Py_ssize_t i, j
    memcpy(get_float64_data(merged_scaling, 2 * p), get_shifts(total), 2 * p * sizeof(double))
    for i in range(p):
        for j in range(i + 1):
            entry = get_triangles(total, &layout)[get_row_offset(i) + j]
            output[j * p + i] = entry.hi
            output[(p + j) * p + i] = entry.lo
    return merged_moments, merged_scaling


def transform_moments(
    cnp.ndarray moments,
    Py_ssize_t output_count,
    cnp.ndarray rows,
    cnp.ndarray columns,
    cnp.ndarray values,
):
    """Return A M A' in double-double: the moments of `output_count` combinations of the columns.

    A is in coordinate format (`rows`, `columns`, `values`), sorted by row. Duplicate entries are
    summed, so two can represent a double-double. Costs 1.5 p multiply-adds for each entry.
    """
    cdef Py_ssize_t p = moments.shape[1]
    cdef Py_ssize_t entry_count = values.size
    cdef Py_ssize_t output_size = output_count * output_count
    cdef const double* moments_data = get_float64_data(moments, 2 * p * p)
    cdef const double* entry_values = get_float64_data(values, entry_count)
    cdef const int64_t* entry_rows = get_int64_data(rows)
    cdef const int64_t* entry_columns = get_int64_data(columns)
    cdef cnp.ndarray result = make_zeros(2, output_count, output_count)
    cdef double* output = get_float64_data(result, 2 * output_size)
    cdef list allocations = []
    cdef DoubleDouble* product_row = <DoubleDouble*>allocate(
        allocations, p * sizeof(DoubleDouble)
    )  # row i of A M
    cdef DoubleDouble total
    cdef Py_ssize_t first_entry = 0
    cdef Py_ssize_t entry, i, j, index
    with nogil:
        while first_entry < entry_count:
            i = entry_rows[first_entry]
            memset(product_row, 0, p * sizeof(DoubleDouble))
            for entry in range(first_entry, entry_count):
                if entry_rows[entry] != i:
                    break
                for j in range(p):
                    total = get_moment(moments_data, p, entry_columns[entry], j)
                    product_row[j] = multiply_add(
                        DoubleDouble(entry_values[entry], 0), total, product_row[j]
                    )
            for entry in range(first_entry, entry_count):
                index = i * output_count + entry_rows[entry]
                total = DoubleDouble(output[index], output[output_size + index])
                total = multiply_add(
                    DoubleDouble(entry_values[entry], 0), product_row[entry_columns[entry]], total
                )
                output[index] = total.hi
                output[output_size + index] = total.lo
                first_entry += entry_rows[entry] == i
    return result


def is_in_range(cnp.ndarray moments, cnp.ndarray scaling):
    """Return whether the moments are far from overflow and underflow."""
    cdef Py_ssize_t p = moments.shape[1]
    cdef const double* hi = get_float64_data(moments, 2 * p * p)
    cdef const double* shift = get_float64_data(scaling, 2 * p)
    cdef double squares
    cdef Py_ssize_t j
    for j in range(p):
        squares = hi[j * p + j]
        if not (2.0 ** -300 < squares < 2.0 ** 300 or (squares == 0 and shift[j] != 0)):
            return False
    return True


def recenter_scaling(cnp.ndarray moments, cnp.ndarray scaling):
    """Set to its column's mean each shift that is over 4 standard deviations from it.

    Modifies `scaling` in place, and returns whether any shift changed.
    """
    cdef Py_ssize_t p = moments.shape[1]
    cdef const double* hi = get_float64_data(moments, 2 * p * p)
    cdef double* shift = get_float64_data(scaling, 2 * p)
    cdef const double* scale = shift + p
    cdef bint has_changed = False
    cdef double mean, new_shift
    cdef Py_ssize_t j
    for j in range(1, p):
        mean = hi[j] / hi[0]
        new_shift = shift[j] + mean / scale[j]
        if 17 * mean * hi[j] > 16 * hi[j * p + j] and new_shift != shift[j]:  # mean^2 > 16 variance
            shift[j] = new_shift
            has_changed = True
    return has_changed


cdef int solve_and_export(
    number* workspace, const double* moments, SolverState* state, double* packed_factor
) except -1:
    """Run the steps of `solve_least_squares`, checking for signals between groups of columns."""
    cdef Py_ssize_t p = state.column_count
    cdef Py_ssize_t step = max(1, POLL_INTERVAL // (p * p))
    cdef Py_ssize_t start = 1
    cdef Py_ssize_t i, j
    for i in range(p):
        for j in range(i, p):
            if number is DoubleDouble:
                get_row(workspace, p, i)[j] = get_moment(moments, p, i, j)
            else:
                get_row(workspace, p, i)[j] = moments[i * p + j] + moments[p * p + i * p + j]
    init_factorization(workspace, p, state)
    while start < p:
        PyErr_CheckSignals()
        with nogil:
            for j in range(start, min(start + step, p)):
                factor_column(workspace, p, j, state)
        start += step
    extract_solution(workspace, p, state)
    export_factor(workspace, p, 0, state.has_intercept, packed_factor)
    return 0


cdef void write_column_statistics(
    const double* moments, Py_ssize_t p, double* packed_factor
) noexcept:
    """Write the CENTERED_SQUARES and COLUMN_MEANS rows of `packed_factor`."""
    cdef double* centered_squares = get_factor_row(packed_factor, p, CENTERED_SQUARES)
    cdef double* means = get_factor_row(packed_factor, p, COLUMN_MEANS)
    cdef DoubleDouble inverse_weight = invert(get_moment(moments, p, 0, 0))
    cdef DoubleDouble column_sum, mean, squares
    cdef Py_ssize_t j
    centered_squares[0] = get_moment(moments, p, 0, 0).hi
    for j in range(1, p):
        column_sum = get_moment(moments, p, 0, j)
        mean = multiply(column_sum, inverse_weight)
        means[j] = mean.hi
        squares = multiply_add(negate(mean), column_sum, get_moment(moments, p, j, j))
        centered_squares[j] = max(0.0, squares.hi)


def factorize_moments(
    cnp.ndarray moments,
    cnp.ndarray scaling,
    cnp.ndarray absorbed_norms,
    Py_ssize_t nobs,
    bint has_intercept,
    bint use_double_double,
    cnp.ndarray precisions=None,
):
    """Solve the moments, and return the fields of `engine.factorization.LdlFactorization`.

    `absorbed_norms` is None, or the magnitude of the fixed effects removed from each of [1 X y].
    `precisions` is None, or a table of `betahat.engine.precision`.
    """
    cdef Py_ssize_t p = moments.shape[1]
    cdef Py_ssize_t first_column = not has_intercept
    cdef Py_ssize_t coefficient_count = p - 1 - first_column
    cdef const double* moments_data = get_float64_data(moments, 2 * p * p)
    cdef const double* shift = get_float64_data(scaling, 2 * p)
    cdef const double* scale = shift + p
    cdef list allocations = []
    cdef vec* state_arrays = <vec*>allocate(allocations, STATE_ARRAY_COUNT * p * sizeof(vec))
    cdef SolverState state
    cdef Py_ssize_t j
    init_solver_state(&state, p, has_intercept, state_arrays)
    state.nobs = nobs
    state.precisions = NULL if precisions is None else get_float64_data(precisions, 2 * p)
    for j in range(p):
        state.shift[j] = shift[j] * scale[j]
        state.absorbed_norms[j] = (
            0 if absorbed_norms is None else get_float64_data(absorbed_norms, p)[j] * scale[j]
        )

    cdef cnp.ndarray packed_factor = make_zeros(1, count_factor_rows(p, use_double_double), p)
    cdef double* factor_data = get_float64_data(packed_factor, packed_factor.size)
    cdef Py_ssize_t item_size = sizeof(DoubleDouble) if use_double_double else sizeof(vec)
    cdef void* workspace = allocate(allocations, get_workspace_size(p) * item_size)
    write_column_statistics(moments_data, p, factor_data)
    if use_double_double:
        solve_and_export(<DoubleDouble*>workspace, moments_data, &state, factor_data)
    else:
        solve_and_export(<vec*>workspace, moments_data, &state, factor_data)

    cdef cnp.ndarray estimates = make_zeros(1, 2, coefficient_count)
    cdef double* params = get_float64_data(estimates, 2 * coefficient_count)
    cdef double* se_factors = params + coefficient_count
    cdef double unit
    for j in range(first_column, p - 1):
        unit = NAN
        if state.variances[j] > 0:
            unit = (scale[j] if j else 1) / scale[p - 1]
        params[j - first_column] = state.params[j] * unit
        se_factors[j - first_column] = sqrt(state.variances[j]) * unit
    cnp.PyArray_CLEARFLAGS(estimates, cnp.NPY_ARRAY_WRITEABLE)
    return (
        estimates[0],
        estimates[1],
        state.rss,
        state.tss,
        <Py_ssize_t>state.rank,
        is_all_true(state.spans_constant),
        is_all_true(state.is_well_conditioned),
        is_all_true(state.meets_error_bound),
        packed_factor,
    )


def compute_level_means(cnp.ndarray sums):
    """Return double-double means with axes (level, column, part), or 0 for a level of no weight.

    `sums` holds the sums of w [1 x], with axes (part, level, column).
    """
    cdef Py_ssize_t level_count = sums.shape[1]
    cdef Py_ssize_t p = sums.shape[2]
    cdef const double* hi = get_float64_data(sums, 2 * level_count * p)
    cdef const double* lo = hi + level_count * p
    cdef cnp.ndarray result = make_zeros(1, level_count, 2 * (p - 1))
    cdef DoubleDouble* means = <DoubleDouble*>get_float64_data(result, result.size)
    cdef DoubleDouble inverse_weight, mean
    cdef Py_ssize_t level, j
    for level in range(level_count):
        if hi[level * p] > 0:
            inverse_weight = invert(two_sum(hi[level * p], lo[level * p]))
            for j in range(1, p):
                mean = multiply(two_sum(hi[level * p + j], lo[level * p + j]), inverse_weight)
                if abs(mean.lo) < 1e-26 * abs(mean.hi):  # makes the mean of a constant exact
                    mean.lo = 0
                means[level * (p - 1) + j - 1] = mean
    return result.reshape(level_count, p - 1, 2)
