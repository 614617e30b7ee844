# Transposes a row block to row-major order, for kernels that process one row at a time.
#
# In the result, lanes hold adjacent columns, and each row is padded to a multiple of LANES.

from libc.string cimport memset

from core.memory cimport allocate
from core.simd cimport LANES, count_vectors, load_pair, vec
from packing.row_block cimport RowBlock, get_column


cdef inline vec* allocate_transposed_rows(RowBlock* block, list allocations) except NULL:
    """Return a buffer for the transposed block, and zero the block's padding columns."""
    cdef Py_ssize_t vectors_per_row = count_vectors(block.column_count)
    cdef Py_ssize_t padding_count = vectors_per_row * LANES - block.column_count
    memset(
        get_column(block, block.column_count), 0, padding_count * block.column_stride * sizeof(vec)
    )
    return <vec*>allocate(allocations, (block.row_capacity + 1) * vectors_per_row * sizeof(vec))


cdef inline void transpose_columns(
    const RowBlock* block, Py_ssize_t first_column, Py_ssize_t vectors_per_row, vec* rows
) noexcept nogil:
    """Transpose vectors_per_row * LANES columns from `first_column` into `rows`."""
    cdef Py_ssize_t stride = block.column_stride * sizeof(vec)
    cdef Py_ssize_t pair_count = (block.vector_count * LANES + 1) // 2
    cdef const double* column
    cdef vec* output
    cdef Py_ssize_t pair, v
    for v in range(vectors_per_row):
        column = get_column(block, first_column + v * LANES)
        output = rows + v
        for pair in range(pair_count):
            load_pair(<const char*>(column + 2 * pair), stride, output, output + vectors_per_row)
            output += 2 * vectors_per_row


cdef inline void transpose_block(const RowBlock* block, vec* rows) noexcept nogil:
    transpose_columns(block, 0, count_vectors(block.column_count), rows)
