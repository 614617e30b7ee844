# A cache of unscaled packed rows, for kernels that access rows by position.

from libc.stdint cimport int64_t

from core.memory cimport allocate
from core.simd cimport count_vectors, vec
from packing.column_descriptor cimport TableDescriptor
from packing.row_block cimport ColumnScaling, RowBlock, get_column, init_row_block, pack_block
from packing.scaling cimport SAMPLE_ROW_COUNT, scale_checksum_coefficients
from packing.transpose cimport allocate_transposed_rows, transpose_block


cdef struct RowCache:
    RowBlock block
    vec* rows  # the transposed block, or NULL
    Py_ssize_t start  # the cached positions are [start, stop)
    Py_ssize_t stop


cdef inline int init_row_cache(
    RowCache* cache,
    const TableDescriptor* table,
    const int64_t* order,
    Py_ssize_t row_capacity,
    list allocations,
) except -1:
    cdef Py_ssize_t column_count = table.column_count + 1
    cdef double* shift = <double*>allocate(allocations, 2 * column_count * sizeof(double))
    cdef double* scale = shift + column_count
    # `scale_checksum_coefficients` packs a sample into the block.
    row_capacity = max(row_capacity, <Py_ssize_t>SAMPLE_ROW_COUNT)
    init_row_block(&cache.block, table, ColumnScaling(shift, scale), row_capacity, allocations)
    scale_checksum_coefficients(&cache.block, shift, scale)
    cache.block.order = order
    cache.start = cache.stop = 0
    cache.rows = NULL
    return 0


cdef inline int enable_row_access(RowCache* cache, list allocations) except -1:
    """Empty the cache, and transpose its rows from now on, as `get_cached_row` requires."""
    cache.start = cache.stop = 0
    cache.rows = allocate_transposed_rows(&cache.block, allocations)
    return 0


cdef inline void ensure_rows_cached(
    RowCache* cache, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t read_limit
) noexcept nogil:
    """Cache positions [start, stop). On a miss, read ahead as far as `read_limit`."""
    if start < stop and (start < cache.start or stop > cache.stop):
        cache.start = start
        cache.stop = min(start + cache.block.row_capacity, read_limit)
        pack_block(&cache.block, start, cache.stop - start)
        if cache.rows != NULL:
            transpose_block(&cache.block, cache.rows)


cdef inline double get_cached_value(
    const RowCache* cache, Py_ssize_t position, Py_ssize_t j
) noexcept nogil:
    """Return column j at a cached position. Column 0 is the weight, or 0 for an excluded row."""
    return get_column(&cache.block, j)[position - cache.start]


cdef inline const vec* get_cached_row(const RowCache* cache, Py_ssize_t position) noexcept nogil:
    return cache.rows + (position - cache.start) * count_vectors(cache.block.column_count)
