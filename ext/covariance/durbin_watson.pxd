# First differences of the rows of [q e], for the Durbin-Watson statistic and its moments.

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from core.memory cimport allocate_zeroed
from core.simd cimport LANES, is_less, mask_and, muladd, splat, sum_lanes, vec
from covariance.scores cimport ScoreWorkspace
from packing.row_block cimport RowBlock, get_column


cdef struct DifferenceWorkspace:
    # The last row of the previous block.
    double* last_values  # each column, then sqrt(w)
    double* last_differences  # each column's difference, then the pair flag
    vec* pair_flags  # 1 where a row and the previous row are both valid, and adjacent in time
    double* lag_buffer


cdef inline int init_difference_workspace(
    DifferenceWorkspace* differences, const RowBlock* block, list allocations
) except -1:
    cdef Py_ssize_t size = 2 * (block.column_count + 1 + block.row_capacity) + LANES
    differences.pair_flags = <vec*>allocate_zeroed(allocations, size * sizeof(double))
    differences.lag_buffer = <double*>differences.pair_flags + block.row_capacity
    differences.last_values = differences.lag_buffer + block.row_capacity + LANES
    differences.last_differences = differences.last_values + block.column_count + 1
    return 0


cdef inline const vec* lag_column(
    DifferenceWorkspace* differences, const void* column, Py_ssize_t count, double* last_value
) noexcept nogil:
    """Return `column` lagged by one row. `last_value` carries its last row to the next block."""
    differences.lag_buffer[0] = last_value[0]
    memcpy(differences.lag_buffer + 1, column, count * sizeof(double))
    last_value[0] = differences.lag_buffer[count]
    return <const vec*>differences.lag_buffer


cdef inline double sum_lagged_products(
    DifferenceWorkspace* differences,
    const vec* column,
    Py_ssize_t count,
    Py_ssize_t vector_count,
    double* last_value,
) noexcept nogil:
    """Return the sum of column[t] column[t - 1]."""
    cdef const vec* lagged = lag_column(differences, column, count, last_value)
    cdef vec total = splat(0)
    cdef Py_ssize_t v
    for v in range(vector_count):
        total = muladd(column[v], lagged[v], total)
    return sum_lanes(total)


cdef inline void compute_differences(
    DifferenceWorkspace* differences,
    const ScoreWorkspace* scores,
    const int64_t* period_indices,
    Py_ssize_t start,
    Py_ssize_t count,
    vec* output,
    double* sums,
) noexcept nogil:
    """Write the block's first differences to `output`, with 0 where two rows are not adjacent.

    Adds to the three `sums` that `compute_serial_sums` returns.
    """
    cdef const RowBlock* block = &scores.block
    cdef Py_ssize_t p = block.column_count
    cdef Py_ssize_t vector_count = block.vector_count
    cdef const vec* lagged = lag_column(
        differences, scores.sqrt_weights, count, differences.last_values + p
    )
    cdef vec* pair_flags = differences.pair_flags
    cdef const vec* column
    cdef vec zero = splat(0)
    cdef vec pair_count = zero
    cdef vec is_pair
    cdef Py_ssize_t row, v, j
    for v in range(vector_count):
        is_pair = mask_and(is_less(zero, scores.sqrt_weights[v]), is_less(zero, lagged[v]))
        pair_flags[v] = mask_and(is_pair, splat(1))
    if period_indices != NULL:
        for row in range(1 if start == 0 else 0, count):
            if period_indices[start + row] - period_indices[start + row - 1] != 1:
                (<double*>pair_flags)[row] = 0
    for v in range(vector_count):
        pair_count += pair_flags[v]
    sums[0] += sum_lanes(pair_count)
    sums[1] += sum_lagged_products(
        differences, pair_flags, count, vector_count, differences.last_differences + p
    )
    for j in range(p):
        column = <const vec*>get_column(block, j)
        lagged = lag_column(differences, column, count, differences.last_values + j)
        for v in range(vector_count):
            output[v] = (column[v] - lagged[v]) * pair_flags[v]
        if j < p - 1:
            sums[2] += sum_lagged_products(
                differences, output, count, vector_count, differences.last_differences + j
            )
        output += block.column_stride
