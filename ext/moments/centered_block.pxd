# The ScaledMoments of a block of cached rows, from products in double precision.
#
# The shift is the block's weighted mean, about which the column norms are smallest. After any
# change of shift, the rounding error is therefore still small beside the shifted norms, as
# solver/error_bound.pxd requires. The scale is 1: a fit that overflows fails the error bound.

from libc.string cimport memcpy

from core.memory cimport allocate
from core.simd cimport (
    count_vectors,
    is_less,
    mask_and,
    muladd,
    splat,
    sum_lanes,
    vec,
    vector_sqrt,
)
from moments.accumulation cimport clear_upper_triangle
from moments.gram_tiles cimport accumulate_gram
from moments.packed_triangle cimport RowCounts, clear_vectors, get_entry_pointer, get_row_offset
from moments.scaled_moments cimport (
    MomentLayout,
    ScaledMoments,
    clear_moments,
    find_max_weight_position,
    get_scales,
    get_shifts,
    get_triangles,
)
from packing.column_descriptor cimport TableDescriptor
from packing.prefetch cimport Prefetcher, plan_prefetch
from packing.row_block cimport ColumnScaling, RowBlock, get_column, init_row_block
from packing.row_cache cimport RowCache, get_cached_value
from packing.scaling cimport set_identity_scaling


cdef struct CenteredBlock:
    RowBlock block  # sqrt(w d) [1 z], where d is the decay weight
    vec* decays  # d
    vec* sums  # p^2 vectors, for `accumulate_gram`


cdef inline int init_centered_block(
    CenteredBlock* centered, const TableDescriptor* table, Py_ssize_t row_capacity, list allocations
) except -1:
    cdef Py_ssize_t p = table.column_count + 1
    init_row_block(&centered.block, table, ColumnScaling(NULL, NULL), row_capacity, allocations)
    centered.decays = <vec*>allocate(allocations, count_vectors(row_capacity) * sizeof(vec))
    centered.sums = <vec*>allocate(allocations, p * p * sizeof(vec))
    return 0


cdef inline void copy_padded(vec* output, const double* values, Py_ssize_t count) noexcept nogil:
    """Copy `count` values to `output`, and pad them with zeros to a whole vector."""
    output[count_vectors(count) - 1] = splat(0)
    memcpy(output, values, count * sizeof(double))


cdef inline RowCounts apply_decay(CenteredBlock* centered) noexcept nogil:
    """Multiply the weights in column 0 by their decay, and return the counts of the valid rows."""
    cdef vec* weights = centered.block.data
    cdef vec row_count = splat(0)
    cdef vec decay_sum = splat(0)
    cdef vec squared_decay_sum = splat(0)
    cdef vec is_valid, decay
    cdef Py_ssize_t v
    for v in range(centered.block.vector_count):
        is_valid = is_less(splat(0), weights[v])
        decay = mask_and(is_valid, centered.decays[v])
        row_count += mask_and(is_valid, splat(1))
        decay_sum += decay
        squared_decay_sum += decay * decay
        weights[v] *= decay
    return RowCounts(sum_lanes(row_count), sum_lanes(decay_sum), sum_lanes(squared_decay_sum))


cdef inline void center_columns(RowBlock* block, double* shift) noexcept nogil:
    """Move `shift` to the weighted means, and replace each row [w x] by sqrt(w) [1 z].

    `shift` must be the row of maximum weight. The shift of a constant column does not change.
    """
    cdef vec* weights = block.data
    cdef vec* column
    cdef vec total = splat(0)
    cdef vec offset
    cdef Py_ssize_t j, v
    for v in range(block.vector_count):
        total += weights[v]
    cdef double weight_sum = sum_lanes(total)
    for j in range(1, block.column_count):
        column = <vec*>get_column(block, j)
        offset = splat(shift[j])
        total = splat(0)
        for v in range(block.vector_count):
            total = muladd(weights[v], column[v] - offset, total)
        shift[j] += sum_lanes(total) / weight_sum
    for v in range(block.vector_count):
        weights[v] = vector_sqrt(weights[v])
    for j in range(1, block.column_count):
        column = <vec*>get_column(block, j)
        offset = splat(shift[j])
        for v in range(block.vector_count):
            column[v] = (column[v] - offset) * weights[v]


cdef inline void apply_second_decay(CenteredBlock* centered) noexcept nogil:
    """Multiply each row by sqrt(d) again, for the second layer."""
    cdef RowBlock* block = &centered.block
    cdef vec factor
    cdef Py_ssize_t j, v
    for v in range(block.vector_count):
        factor = vector_sqrt(centered.decays[v])
        for j in range(block.column_count):
            block.data[j * block.column_stride + v] *= factor


cdef inline void compute_centered_moments(
    ScaledMoments* result,
    const MomentLayout* layout,
    CenteredBlock* centered,
    const RowCache* cache,
    Py_ssize_t start,
    Py_ssize_t stop,
    const double* decay_weights,
) noexcept nogil:
    """Compute the moments of cached positions [start, stop), as `compute_block_moments` does."""
    cdef Py_ssize_t p = layout.column_count
    cdef Py_ssize_t row_count = stop - start
    cdef Py_ssize_t max_weight_position = find_max_weight_position(
        cache, start, stop, decay_weights
    )
    cdef RowBlock* block = &centered.block
    cdef double* shift = get_shifts(result)
    cdef Prefetcher prefetcher
    cdef Py_ssize_t offset, i, j
    cdef int layer
    clear_moments(result)
    result.stop = stop
    if max_weight_position < 0:
        return
    set_identity_scaling(p, shift, get_scales(result, layout))
    block.vector_count = count_vectors(row_count)
    copy_padded(centered.decays, decay_weights - row_count, row_count)
    for j in range(p):
        copy_padded(
            <vec*>get_column(block, j),
            get_column(&cache.block, j) + (start - cache.start),
            row_count,
        )
    for j in range(1, p):
        shift[j] = get_cached_value(cache, max_weight_position, j)
    result.counts = apply_decay(centered)
    center_columns(block, shift)

    plan_prefetch(&prefetcher, block.table, start, row_count=0, loop_count=1)
    clear_vectors(get_triangles(result, layout), layout.vector_count)
    for layer in range(layout.layer_count):
        if layer:
            apply_second_decay(centered)
        clear_upper_triangle(centered.sums, p, sizeof(vec))
        accumulate_gram(block, centered.sums, &prefetcher)
        for i in range(p):
            offset = layer * get_row_offset(p) + get_row_offset(i)
            for j in range(i + 1):
                get_entry_pointer(get_triangles(result, layout) + offset, j)[0] = sum_lanes(
                    centered.sums[j * p + i]
                )
