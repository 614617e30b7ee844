# The sums of w [1 z] for each level of a category.
#
# They give both the moments of the category's dummies and the group means that absorb it. Each
# level's sums are a row of double-double vectors, with adjacent columns in the lanes.

from libc.stdint cimport int32_t

from core.double_double cimport DoubleDouble, add_unnormalized, number, two_product
from core.simd cimport LANES, count_vectors, load_doubles, prefetch, splat, vec
from packing.prefetch cimport Prefetcher, prefetch_lines
from packing.row_block cimport RowBlock, get_column


cdef enum:
    LEVEL_PREFETCH_DISTANCE = 24  # in rows


cdef inline void accumulate_level_sums(
    const RowBlock* block,
    number* values,
    const int32_t* codes,
    Py_ssize_t row_count,
    Py_ssize_t code_count,
    DoubleDouble* sums,
    Prefetcher* prefetcher,
) noexcept nogil:
    """Add the block's `row_count` rows to the sums of their levels.

    `values` is the result of `transpose_block`, or in double-double the weighted columns of
    `pack_double_double_block`. `code_count` elements of `codes` may be read, for prefetching.
    """
    cdef Py_ssize_t vectors_per_row = count_vectors(block.column_count)
    cdef Py_ssize_t stride = block.column_stride * sizeof(DoubleDouble)
    cdef const double* weights = get_column(block, 0)
    cdef bint has_weights = block.table.weights != NULL
    cdef const char* address
    cdef DoubleDouble* level_sums
    cdef DoubleDouble value = DoubleDouble(splat(0), splat(0))
    cdef Py_ssize_t row, v
    if number is vec and has_weights:
        for row in range(row_count):  # replace [w z] by [1 z]
            (<double*>(values + row * vectors_per_row))[0] = 1
    for row in range(row_count):
        if row % LANES == 0:
            prefetch_lines(prefetcher, block.column_count)
        if row + LEVEL_PREFETCH_DISTANCE < code_count:
            level_sums = sums + codes[row + LEVEL_PREFETCH_DISTANCE] * vectors_per_row
            for v in range(vectors_per_row):
                prefetch(&level_sums[v].hi)
                if LANES == 8:
                    prefetch(&level_sums[v].lo)
        if weights[row] > 0:
            level_sums = sums + codes[row] * vectors_per_row
            for v in range(vectors_per_row):
                if number is vec:
                    value.hi = values[row * vectors_per_row + v]
                    if has_weights:
                        value = two_product(value.hi, splat(weights[row]))
                else:
                    address = <const char*>(<const double*>(values + row // LANES) + row % LANES)
                    address += v * LANES * stride
                    value.hi = load_doubles(address, stride)
                    value.lo = load_doubles(address + sizeof(vec), stride)
                level_sums[v] = add_unnormalized(level_sums[v], value)
