# C descriptors of the input columns: address, stride, dtype and missing-value mask.
#
# modules/column_table.pyx builds them, and column_reader.pxd reads through them.

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t


cdef enum MaskKind:
    NO_MASK
    MISSING_BYTES  # NumPy and pandas: a nonzero byte marks a missing value
    VALIDITY_BITS  # Arrow: a set bit marks a value that is not missing


# Rows [start, stop) of one column, stored at a constant stride.
cdef struct ColumnChunk:
    Py_ssize_t start
    Py_ssize_t stop
    const char* values
    Py_ssize_t stride  # in bytes
    char kind  # NumPy's dtype.kind: f, i, u or b
    int item_size
    MaskKind mask_kind
    const uint8_t* mask
    Py_ssize_t mask_stride
    Py_ssize_t first_bit  # the index in a validity bitmap of row `start`


# A virtual column that looks up each row's code in `entries`. Its value is base * entry, or if
# `is_subtracted`, base - entry for an entry that is a double-double (hi, lo).
cdef struct LookupDescriptor:
    const int32_t* codes
    int32_t missing_code  # if `is_subtracted`, its entry must be NaN
    const double* entries
    Py_ssize_t entry_stride  # in doubles
    bint is_subtracted
    ColumnDescriptor* base  # NULL for a column of ones


# A column x, read as z = x scale - scaled_shift.
cdef struct ScaledOperand:
    ColumnDescriptor* column
    double scale
    double scaled_shift


# A virtual column computed from others. If `right.column` is set, it is left * right. Otherwise it
# is the AR(1) transform of z = left: current_factor z[row] + previous_factor z[previous row], or
# first_row_factor z[row] if there is no previous row.
cdef struct ComputedDescriptor:
    ScaledOperand left
    ScaledOperand right
    double current_factor
    double previous_factor
    double first_row_factor
    const int64_t* previous_rows  # by row, with -1 for none; NULL means row - 1


cdef struct ColumnDescriptor:
    # A virtual column shares the chunks of its base or left operand, or else describes its codes.
    ColumnChunk* chunks
    Py_ssize_t chunk_count
    LookupDescriptor* lookup  # or NULL
    ComputedDescriptor* computed  # or NULL


cdef struct TableDescriptor:
    Py_ssize_t row_count
    Py_ssize_t column_count  # excluding the weights
    ColumnDescriptor* columns
    ColumnDescriptor* weights  # or NULL


cdef inline const TableDescriptor* get_descriptor(object table) except NULL:
    """Return the descriptor of a `ColumnTable`. It is valid for the lifetime of `table`."""
    return <const TableDescriptor*>PyCapsule_GetPointer(table.capsule, "betahat.TableDescriptor")


cdef inline Py_ssize_t get_row_index(const int64_t* order, Py_ssize_t position) noexcept nogil:
    """Return the table row at `position` in `order`, where NULL is the identity order."""
    return position if order == NULL else order[position]


cdef inline const ColumnChunk* find_chunk(
    const ColumnDescriptor* column, Py_ssize_t row
) noexcept nogil:
    cdef Py_ssize_t low = 0
    cdef Py_ssize_t high = column.chunk_count - 1
    cdef Py_ssize_t middle
    while low < high:
        middle = (low + high) // 2
        if row < column.chunks[middle].stop:
            high = middle
        else:
            low = middle + 1
    return &column.chunks[low]


cdef inline const char* get_address(const ColumnChunk* chunk, Py_ssize_t row) noexcept nogil:
    return chunk.values + (row - chunk.start) * chunk.stride
