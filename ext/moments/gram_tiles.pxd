# The Gram matrix Z'Z of a row block, computed in register tiles.
#
# The narrow and double-double kernels put rows in the lanes. Each sum is a vector of partial sums,
# at index i column_count + j for columns i <= j, which the caller reduces. The wide kernel puts
# columns in the lanes, so each sum is one double.

from core.double_double cimport DoubleDouble, accumulate_biased_product, add, two_sum
from core.simd cimport (
    HAS_FMA,
    LANES,
    REGISTER_COUNT,
    count_vectors,
    muladd,
    prefetch,
    splat,
    unrolled,
    vec,
    vector_sqrt,
)
from packing.prefetch cimport PrefetchCursor, Prefetcher, get_prefetch_cursor, prefetch_next_line
from packing.row_block cimport RowBlock, get_column
from packing.transpose cimport transpose_columns


cdef enum:
    TILE_SIZE = 3 + REGISTER_COUNT // 32  # columns that a tile keeps in registers
    BAND_SIZE = 12  # columns that stay in the L1 cache while the others are streamed
    MAX_NARROW_COLUMNS = 256  # with more, the narrow kernel's sums exceed the cache
    MAX_STRIP_VECTORS = 3  # vectors of columns that the wide kernel transposes at a time


cdef inline bint is_in_tile(int m, int n, int left_count, int right_count) noexcept nogil:
    return m < left_count and n < right_count if right_count else m <= n < left_count


cdef inline unrolled accumulate_tile(
    const RowBlock* block,
    vec* sums,
    Prefetcher* prefetcher,
    Py_ssize_t i,
    Py_ssize_t j,
    int left_count,
    int right_count,
) noexcept nogil:
    """Add the products of columns [i, i + left_count) with columns [j, j + right_count).

    If `right_count` is 0, add the upper triangle of the left columns' products with each other.
    Both counts are constants at each call, so the loops unroll and the arrays stay in registers.
    """
    cdef vec accumulators[4][4]
    cdef vec left[4]
    cdef vec right = splat(0)
    cdef Py_ssize_t remaining_count = block.vector_count
    cdef Py_ssize_t column_stride = block.column_stride
    cdef Py_ssize_t column_count = block.column_count
    cdef const vec* left_columns = block.data + i * column_stride
    cdef const vec* right_columns = block.data + j * column_stride
    cdef PrefetchCursor cursor
    cdef Py_ssize_t _iteration
    cdef int m, n
    sums += i * column_count + j
    for m in range(4):
        left[m] = splat(0)
        for n in range(4):
            accumulators[m][n] = splat(0)
            if is_in_tile(m, n, left_count, right_count) and n % 2 == 0:
                prefetch(sums + m * column_count + n + 1)
    while remaining_count:
        cursor = get_prefetch_cursor(prefetcher, remaining_count)
        remaining_count -= cursor.iteration_count
        for _iteration in range(cursor.iteration_count):
            prefetch_next_line(&cursor)
            for m in range(4):
                if m < left_count:
                    left[m] = left_columns[m * column_stride]
            for n in range(4):
                if is_in_tile(0, n, left_count, right_count):
                    right = right_columns[n * column_stride] if right_count else left[n]
                for m in range(4):
                    if is_in_tile(m, n, left_count, right_count):
                        accumulators[m][n] = muladd(left[m], right, accumulators[m][n])
            left_columns += 1
            right_columns += 1
    for m in range(4):
        for n in range(4):
            if is_in_tile(m, n, left_count, right_count):
                sums[m * column_count + n] += accumulators[m][n]


cdef inline void accumulate_rectangle(
    const RowBlock* block,
    vec* sums,
    Prefetcher* prefetcher,
    Py_ssize_t i,
    Py_ssize_t j,
    Py_ssize_t stop,
) noexcept nogil:
    """Add the products of columns [i, i + TILE_SIZE) with columns [j, min(j + 4, stop))."""
    if stop - j == 1:
        accumulate_tile(block, sums, prefetcher, i, j, left_count=TILE_SIZE, right_count=1)
    elif stop - j == 2:
        accumulate_tile(block, sums, prefetcher, i, j, left_count=TILE_SIZE, right_count=2)
    elif stop - j == 3:
        accumulate_tile(block, sums, prefetcher, i, j, left_count=TILE_SIZE, right_count=3)
    else:
        accumulate_tile(block, sums, prefetcher, i, j, left_count=TILE_SIZE, right_count=4)


cdef inline void accumulate_triangle(
    const RowBlock* block, vec* sums, Prefetcher* prefetcher, Py_ssize_t i, Py_ssize_t stop
) noexcept nogil:
    """Add the products of columns [i, stop) with each other."""
    cdef Py_ssize_t j
    while stop - i > 4:
        accumulate_tile(block, sums, prefetcher, i, i, left_count=TILE_SIZE, right_count=0)
        for j in range(i + TILE_SIZE, stop, 4):
            accumulate_rectangle(block, sums, prefetcher, i, j, stop)
        i += TILE_SIZE
    if stop - i == 1:
        accumulate_tile(block, sums, prefetcher, i, i, left_count=1, right_count=0)
    elif stop - i == 2:
        accumulate_tile(block, sums, prefetcher, i, i, left_count=2, right_count=0)
    elif stop - i == 3:
        accumulate_tile(block, sums, prefetcher, i, i, left_count=3, right_count=0)
    else:
        accumulate_tile(block, sums, prefetcher, i, i, left_count=4, right_count=0)


cdef inline Py_ssize_t estimate_tile_count(Py_ssize_t column_count) noexcept nogil:
    return column_count * (column_count + 1) // (8 * TILE_SIZE) + 1


cdef inline void accumulate_gram(
    const RowBlock* block, vec* sums, Prefetcher* prefetcher
) noexcept nogil:
    """Add Z'Z to `sums`. Costs column_count^2 / 2 multiply-adds a row."""
    cdef Py_ssize_t column_count = block.column_count
    cdef Py_ssize_t band_start = 0
    cdef Py_ssize_t tile, j
    while column_count - band_start > BAND_SIZE:
        accumulate_triangle(block, sums, prefetcher, band_start, band_start + BAND_SIZE)
        for j in range(band_start + BAND_SIZE, column_count, 4):
            for tile in range(BAND_SIZE // TILE_SIZE):
                accumulate_rectangle(
                    block, sums, prefetcher, band_start + tile * TILE_SIZE, j, column_count
                )
        band_start += BAND_SIZE
    accumulate_triangle(block, sums, prefetcher, band_start, column_count)


cdef inline unrolled accumulate_double_double_tile(
    const RowBlock* block,
    const DoubleDouble* left,
    const DoubleDouble* right,
    const vec* left_norm,
    const vec* right_norms,
    DoubleDouble* sums,
    Prefetcher* prefetcher,
    int right_count,
) noexcept nogil:
    """Add the products of the column `left` with `right_count` columns from `right`.

    Each accumulator starts at a bias of 4 |left| |right|, which no partial sum can halve. The
    difference of successive totals is then exact, so a product takes 6 operations instead of 10.
    """
    cdef DoubleDouble accumulators[3]
    cdef vec biases[3]
    cdef Py_ssize_t column_stride = block.column_stride
    cdef Py_ssize_t vector_count = block.vector_count
    cdef PrefetchCursor cursor = get_prefetch_cursor(prefetcher, vector_count)
    cdef Py_ssize_t v
    cdef int n
    for n in range(right_count):
        biases[n] = splat(4 * HAS_FMA) * left_norm[0] * right_norms[n * column_stride]
        accumulators[n] = DoubleDouble(biases[n], splat(0))
    for v in range(vector_count):
        prefetch_next_line(&cursor)
        for n in range(right_count):
            accumulators[n] = accumulate_biased_product(
                accumulators[n], left[v], right[n * column_stride + v]
            )
    for n in range(right_count):
        sums[n] = add(sums[n], two_sum(accumulators[n].hi - biases[n], accumulators[n].lo))


cdef inline void accumulate_double_double_gram(
    const RowBlock* block,
    const DoubleDouble* weighted,
    const DoubleDouble* unweighted,
    DoubleDouble* sums,
    Prefetcher* prefetcher,
) noexcept nogil:
    """Add Z'WZ to `sums`, from `pack_double_double_block`. Costs about 5 times `accumulate_gram`.

    Three columns of W Z stay in the L1 cache while the columns of Z are streamed. Overwrites the
    first vector of each of the block's columns with its weighted norm.
    """
    cdef Py_ssize_t column_count = block.column_count
    cdef Py_ssize_t column_stride = block.column_stride
    cdef const DoubleDouble* left
    cdef const DoubleDouble* right
    cdef const vec* left_norm
    cdef const vec* right_norms
    cdef DoubleDouble* output
    cdef vec even_sum, odd_sum
    cdef Py_ssize_t i, v, first, stop
    for i in range(column_count):
        left = unweighted + i * column_stride
        right = weighted + i * column_stride
        even_sum = splat(0)
        odd_sum = left[0].hi * right[0].hi if block.vector_count % 2 else even_sum
        for v in range(block.vector_count % 2, block.vector_count, 2):
            even_sum = muladd(left[v].hi, right[v].hi, even_sum)
            odd_sum = muladd(left[v + 1].hi, right[v + 1].hi, odd_sum)
        block.data[i * column_stride] = vector_sqrt(even_sum + odd_sum)
    for stop in range(column_count, 0, -3):  # backward, so the partial tile has the least work
        for i in range(stop):
            first = max(i, stop - 3)
            left = unweighted + i * column_stride
            right = weighted + first * column_stride
            left_norm = block.data + i * column_stride
            right_norms = block.data + first * column_stride
            output = sums + i * column_count + first
            if stop - first == 3:
                accumulate_double_double_tile(
                    block, left, right, left_norm, right_norms, output, prefetcher, right_count=3
                )
            elif stop - first == 2:
                accumulate_double_double_tile(
                    block, left, right, left_norm, right_norms, output, prefetcher, right_count=2
                )
            else:
                accumulate_double_double_tile(
                    block, left, right, left_norm, right_norms, output, prefetcher, right_count=1
                )


cdef inline unrolled accumulate_wide_tile(
    const RowBlock* block, Py_ssize_t i, const vec* strip, int strip_vectors, vec* sums
) noexcept nogil:
    """Add the products of columns [i, i + LANES) with a transposed strip of constant width."""
    cdef vec accumulators[8][MAX_STRIP_VECTORS]
    cdef vec left
    cdef Py_ssize_t column_stride = block.column_stride * LANES
    cdef Py_ssize_t sums_stride = count_vectors(block.column_count)
    cdef const double* left_columns = get_column(block, i)
    cdef const double* next_tile_columns = left_columns + LANES * column_stride
    cdef Py_ssize_t _row
    cdef int m, n
    for m in range(LANES):
        for n in range(strip_vectors):
            accumulators[m][n] = splat(0)
            prefetch(sums + m * sums_stride + n)
    for _row in range(block.vector_count * LANES):
        prefetch(next_tile_columns)
        next_tile_columns += LANES
        for m in range(LANES):
            left = splat(left_columns[m * column_stride])
            for n in range(strip_vectors):
                accumulators[m][n] = muladd(left, strip[n], accumulators[m][n])
        left_columns += 1
        strip += strip_vectors
    for m in range(LANES):
        for n in range(strip_vectors):
            sums[m * sums_stride + n] += accumulators[m][n]


cdef inline void accumulate_wide_gram(const RowBlock* block, vec* strip, vec* sums) noexcept nogil:
    """Add Z'Z, as outer products of the rows, to the upper triangle of `sums`.

    `sums` is a square matrix padded to a multiple of LANES. `strip` is workspace.
    """
    cdef Py_ssize_t sums_stride = count_vectors(block.column_count)
    cdef Py_ssize_t stop = sums_stride
    cdef Py_ssize_t first, i
    cdef vec* output
    while stop > 0:  # backward, so the partial strip has the least work
        first = max(0, stop - MAX_STRIP_VECTORS)
        transpose_columns(block, first * LANES, stop - first, strip)
        for i in range(stop):
            output = sums + i * LANES * sums_stride + first
            if stop - first == 3:
                accumulate_wide_tile(block, i * LANES, strip, 3, output)
            elif stop - first == 2:
                accumulate_wide_tile(block, i * LANES, strip, 2, output)
            else:
                accumulate_wide_tile(block, i * LANES, strip, 1, output)
        stop = first
