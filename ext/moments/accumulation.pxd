# The moments Z'WZ of a range of rows, with Z = [1 z] of p columns.
#
# They are added to a p x p matrix of double-doubles, stored as the row-major matrices `hi` and
# `lo`. Only the upper triangles are used.

from libc.string cimport memset

from core.cancellation cimport CancellationState, is_cancelled
from core.double_double cimport DoubleDouble, accumulate_lanes, accumulate_scalar
from core.memory cimport allocate
from core.simd cimport LANES, count_vectors, sum_lanes, vec
from moments.gram_tiles cimport accumulate_double_double_gram, accumulate_gram, estimate_tile_count
from packing.prefetch cimport Prefetcher, plan_prefetch
from packing.row_block cimport RowBlock, pack_double_double_block, pack_weighted_block


cdef enum:
    # Blocks summed in double precision before the sums are added to the double-double totals. This
    # bounds the rounding error of the moments independently of the number of rows.
    BLOCKS_PER_FLUSH = 64


cdef struct DoubleDoubleWorkspace:
    DoubleDouble* unweighted  # see `pack_double_double_block`
    DoubleDouble* weighted
    DoubleDouble* sums  # p x p, or NULL
    CancellationState* cancellation  # or NULL


cdef inline void plan_next_block_prefetch(
    Prefetcher* prefetcher, const RowBlock* block, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Plan the prefetch of the block after the one at `start`. Reordered rows get none."""
    start += block.row_capacity
    cdef Py_ssize_t row_count = min(block.row_capacity, stop - start) if block.order == NULL else 0
    plan_prefetch(
        prefetcher, block.table, start, row_count, estimate_tile_count(block.column_count)
    )


cdef inline void clear_upper_triangle(void* sums, Py_ssize_t p, size_t item_size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(p):
        memset(<char*>sums + (i * p + i) * item_size, 0, (p - i) * item_size)


cdef inline void accumulate_moments(
    RowBlock* block, Py_ssize_t start, Py_ssize_t stop, vec* sums, double* hi, double* lo
) noexcept nogil:
    """Add the moments of [start, stop), from products in double. `sums` is p^2 vectors of work."""
    cdef Py_ssize_t p = block.column_count
    cdef Py_ssize_t i, j, index, flush_position
    cdef Prefetcher prefetcher
    while start < stop:
        flush_position = min(stop, start + BLOCKS_PER_FLUSH * block.row_capacity)
        clear_upper_triangle(sums, p, sizeof(vec))
        while start < flush_position:
            pack_weighted_block(block, start, stop)
            plan_next_block_prefetch(&prefetcher, block, start, stop)
            accumulate_gram(block, sums, &prefetcher)
            start += block.row_capacity
        for i in range(p):
            for j in range(i, p):
                index = i * p + j
                accumulate_scalar(sum_lanes(sums[index]), hi + index, lo + index)


cdef inline int init_double_double_workspace(
    DoubleDoubleWorkspace* workspace, const RowBlock* block, list allocations, bint needs_sums
) except -1:
    cdef Py_ssize_t p = block.column_count
    cdef Py_ssize_t byte_count = count_vectors(p) * LANES * block.column_stride * sizeof(
        DoubleDouble
    )
    workspace.unweighted = workspace.weighted = <DoubleDouble*>allocate(allocations, byte_count)
    if block.table.weights != NULL:
        workspace.weighted = <DoubleDouble*>allocate(allocations, byte_count)
    workspace.sums = NULL
    if needs_sums:
        workspace.sums = <DoubleDouble*>allocate(allocations, p * p * sizeof(DoubleDouble))
    workspace.cancellation = NULL
    return 0


cdef inline void reduce_double_double_sums(
    const DoubleDouble* sums, Py_ssize_t p, double* hi, double* lo
) noexcept nogil:
    """Add all lanes of the upper triangle of `sums` to (hi, lo)."""
    cdef Py_ssize_t i, index
    for i in range(p):
        for index in range(i * p + i, i * p + p):
            accumulate_lanes(sums[index], hi + index, lo + index)


cdef inline bint accumulate_double_double_block(
    RowBlock* block,
    const DoubleDouble* weighted,
    const DoubleDoubleWorkspace* workspace,
    Prefetcher* prefetcher,
) noexcept nogil:
    """Add the block's products to `workspace.sums`. Returns False if the work was cancelled.

    A block of thousands of columns would take seconds, so it is processed in slices of rows.
    """
    cdef Py_ssize_t vector_count = block.vector_count
    cdef Py_ssize_t entry_count = block.column_count * block.column_count
    cdef Py_ssize_t offset = 0
    while offset < vector_count:
        block.vector_count = min(vector_count - offset, max(8, (1 << 29) // entry_count))
        accumulate_double_double_gram(
            block, weighted + offset, workspace.unweighted + offset, workspace.sums, prefetcher
        )
        offset += block.vector_count
        if is_cancelled(workspace.cancellation, 4 * block.vector_count * entry_count):
            return False
    block.vector_count = vector_count
    return True


cdef inline void accumulate_double_double_moments(
    RowBlock* block,
    Py_ssize_t start,
    Py_ssize_t stop,
    const DoubleDoubleWorkspace* workspace,
    double* hi,
    double* lo,
) noexcept nogil:
    """Add the moments of [start, stop), with the shift, weights and products in double-double."""
    cdef Prefetcher prefetcher
    cdef Py_ssize_t count
    clear_upper_triangle(workspace.sums, block.column_count, sizeof(DoubleDouble))
    while start < stop:
        count = min(block.row_capacity, stop - start)
        pack_double_double_block(block, start, count, workspace.unweighted, workspace.weighted)
        plan_next_block_prefetch(&prefetcher, block, start, stop)
        if not accumulate_double_double_block(block, workspace.weighted, workspace, &prefetcher):
            return
        start += block.row_capacity
    reduce_double_double_sums(workspace.sums, block.column_count, hi, lo)
