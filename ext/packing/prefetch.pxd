# Software prefetch of the next block's input rows while the current block is processed.
#
# A burst of prefetches would stall the core. Instead, each inner loop obtains a PrefetchCursor and
# calls `prefetch_next_line` once in each iteration.

from core.simd cimport LANES, prefetch
from packing.column_descriptor cimport (
    ColumnChunk,
    ColumnDescriptor,
    TableDescriptor,
    find_chunk,
    get_address,
)


cdef enum:
    # Wider vectors process a block in fewer iterations, so each must prefetch more.
    PREFETCHES_PER_ITERATION = 1 + LANES // 8


# The addresses that one inner loop prefetches.
cdef struct PrefetchCursor:
    const char* address
    Py_ssize_t stride  # in bytes
    Py_ssize_t iteration_count


cdef struct Prefetcher:
    const TableDescriptor* table
    Py_ssize_t start
    Py_ssize_t row_count
    int log2_stride  # of the bytes between two prefetches
    Py_ssize_t next_column  # the weights follow the last column
    # The address range of the current column, and the next address to prefetch in it.
    const char* range_start
    const char* address
    const char* range_stop


cdef inline void plan_prefetch(
    Prefetcher* prefetcher,
    const TableDescriptor* table,
    Py_ssize_t start,
    Py_ssize_t row_count,
    Py_ssize_t loop_count,
) noexcept nogil:
    """Distribute the prefetch of `row_count` rows from `start` over `loop_count` inner loops.

    Each loop has one iteration for each vector of rows.
    """
    cdef Py_ssize_t prefetch_count = PREFETCHES_PER_ITERATION * loop_count
    prefetcher.table = table
    prefetcher.start = start
    prefetcher.row_count = row_count
    prefetcher.log2_stride = 6
    while (
        prefetcher.log2_stride > 0
        and prefetch_count << (prefetcher.log2_stride - 1) >= LANES * 8 * table.column_count
    ):
        prefetcher.log2_stride -= 1
    prefetcher.next_column = 0 if row_count > 0 else table.column_count + 1
    prefetcher.range_start = prefetcher.address = prefetcher.range_stop = NULL


cdef inline void disable_prefetch(
    Prefetcher* prefetcher, const TableDescriptor* table
) noexcept nogil:
    plan_prefetch(prefetcher, table, start=0, row_count=0, loop_count=0)


cdef inline bint advance_prefetch_range(Prefetcher* prefetcher) noexcept nogil:
    """Move to the next column to prefetch, and return whether there is one.

    Skips columns inside the previous range (as in a C-order matrix), and those of large stride.
    """
    cdef const TableDescriptor* table = prefetcher.table
    cdef const ColumnChunk* chunk
    cdef const char* address
    while prefetcher.next_column < table.column_count + (table.weights != NULL):
        chunk = find_chunk(
            <const ColumnDescriptor*>table.columns + prefetcher.next_column, prefetcher.start
        )
        prefetcher.next_column += 1
        address = get_address(chunk, prefetcher.start)
        if (
            0 < chunk.stride <= 16 * table.column_count
            and not prefetcher.range_start <= address < prefetcher.range_stop
        ):
            prefetcher.range_start = prefetcher.address = address
            prefetcher.range_stop = (
                address + min(prefetcher.row_count, chunk.stop - prefetcher.start) * chunk.stride
            )
            return True
    return False


cdef inline PrefetchCursor get_prefetch_cursor(
    Prefetcher* prefetcher, Py_ssize_t iteration_count
) noexcept nogil:
    """Consume the next addresses, for a loop of at most `iteration_count` iterations."""
    if prefetcher.address >= prefetcher.range_stop and not advance_prefetch_range(prefetcher):
        # Nothing remains. Prefetching an address that is in the cache spares the loop a branch.
        return PrefetchCursor(<const char*>prefetcher, 0, iteration_count)
    cdef Py_ssize_t last_index = (
        prefetcher.range_stop - prefetcher.address - 1
    ) >> prefetcher.log2_stride
    iteration_count = min(iteration_count, last_index // PREFETCHES_PER_ITERATION + 1)
    cdef PrefetchCursor cursor = PrefetchCursor(
        prefetcher.address, 1 << prefetcher.log2_stride, iteration_count
    )
    prefetcher.address += iteration_count * PREFETCHES_PER_ITERATION << prefetcher.log2_stride
    return cursor


cdef inline void prefetch_next_line(PrefetchCursor* cursor) noexcept nogil:
    cdef int _index
    for _index in range(PREFETCHES_PER_ITERATION):
        prefetch(cursor.address)
        cursor.address += cursor.stride


cdef inline void prefetch_lines(Prefetcher* prefetcher, Py_ssize_t iteration_count) noexcept nogil:
    """Issue the prefetches of `iteration_count` iterations at once, for code with no inner loop."""
    cdef PrefetchCursor cursor = get_prefetch_cursor(prefetcher, iteration_count)
    cdef Py_ssize_t _iteration
    for _iteration in range(cursor.iteration_count):
        prefetch_next_line(&cursor)
