# The meat of a robust covariance: the k x k cross-products of the scores q e, or of sums of them.
#
# Individual rows give HC0 to HC3, and sums by cluster give the clustered covariance. For
# Newey-West, the Bartlett-weighted sum over L lags equals the cross-products of moving sums of
# L + 1 periods, divided by L + 1, so its cost does not depend on L.

from libc.math cimport sqrt
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from core.lapack cimport accumulate_gram_blas
from core.memory cimport allocate, allocate_zeroed
from core.simd cimport (
    LANES,
    count_vectors,
    get_lane,
    is_all_true,
    is_less,
    mask_and,
    prefetch,
    splat,
    sum_lanes,
    unrolled,
    vec,
    vector_sqrt,
)
from covariance.scores cimport (
    ScoreWorkspace,
    compute_leverage,
    compute_leverage_complement,
    is_pass_cancelled,
    orthonormalize_block,
    orthonormalize_overlap,
    project_rows,
)
from moments.accumulation cimport BLOCKS_PER_FLUSH
from moments.gram_tiles cimport MAX_NARROW_COLUMNS, accumulate_gram
from packing.column_descriptor cimport get_row_index
from packing.prefetch cimport Prefetcher, disable_prefetch
from packing.row_block cimport RowBlock, get_column
from packing.transpose cimport transpose_block


cdef enum:
    CLUSTER_PREFETCH_DISTANCE = 16  # in rows


cdef struct MeatAccumulator:
    ScoreWorkspace scores
    int leverage_exponent  # the scores are divided by sqrt(1 - leverage) to this power
    Py_ssize_t unit_leverage_position  # the first position whose leverage is 1, or -1
    const double* score_transform  # a k x k upper triangle that multiplies the scores, or NULL
    bint has_effect_scores  # whether score 0, unused with fixed effects, is the effect's score w e
    RowBlock buffer  # sums of scores whose cross-products are pending
    Py_ssize_t buffered_row_count
    vec* lane_sums  # cross-products that are not yet in `total`
    int unreduced_block_count  # the blocks in `lane_sums`
    double* total  # the upper triangle of a k x k matrix


# The scores of the last `period_count` periods, in a ring buffer, and their sum.
cdef struct BartlettWindow:
    int64_t period_count  # lags + 1
    int64_t current_period
    Py_ssize_t capacity
    Py_ssize_t oldest_index
    Py_ssize_t length
    int64_t* expiry_periods  # the period at which each score leaves the sum
    vec* scores
    vec* total


# The sums of the scores by cluster. Each is a padded row whose last entry is its row count.
cdef struct ClusterSums:
    const int32_t* codes  # by row; -1 for a cluster of one row, which needs no sum
    vec* sums
    Py_ssize_t singleton_count
    # Set to store only the clusters that occur. If `slot_by_code` is NULL, codes index `sums`.
    int32_t* slot_by_code  # the index in `sums` plus 1, or 0 if the code has not occurred
    int32_t* code_by_slot
    Py_ssize_t slot_count


cdef inline int init_meat(MeatAccumulator* meat, int leverage_exponent, list allocations) except -1:
    """`meat.scores` must be initialized first. The caller sets `meat.total`."""
    cdef Py_ssize_t k = meat.scores.block.column_count - 1
    meat.leverage_exponent = leverage_exponent
    meat.unit_leverage_position = -1
    meat.score_transform = NULL
    meat.has_effect_scores = False
    meat.buffer = meat.scores.block
    meat.buffer.column_count = k
    meat.buffer.data = <vec*>allocate(allocations, k * meat.buffer.column_stride * sizeof(vec))
    meat.lane_sums = <vec*>allocate_zeroed(
        allocations, k * k * sizeof(vec) if k <= MAX_NARROW_COLUMNS else 0
    )
    meat.buffered_row_count = 0
    meat.unreduced_block_count = 0
    return 0


cdef inline void reduce_lane_sums(MeatAccumulator* meat) noexcept nogil:
    """Add `lane_sums` to `total`, and clear them."""
    cdef Py_ssize_t k = meat.buffer.column_count
    cdef Py_ssize_t i, index
    if meat.unreduced_block_count == 0:
        return
    for i in range(k):
        for index in range(i * k + i, i * k + k):
            meat.total[index] += sum_lanes(meat.lane_sums[index])
            meat.lane_sums[index] = splat(0)
    meat.unreduced_block_count = 0


cdef inline void accumulate_cross_products(
    MeatAccumulator* meat, vec* columns, Py_ssize_t vector_count, Prefetcher* prefetcher
) noexcept nogil:
    """Add the Gram matrix of `columns`, which have the layout of `meat.buffer`."""
    cdef RowBlock view = meat.buffer
    view.data = columns
    view.vector_count = vector_count
    if view.column_count > MAX_NARROW_COLUMNS:
        accumulate_gram_blas(&view, meat.total, view.column_count)
        return
    accumulate_gram(&view, meat.lane_sums, prefetcher)
    meat.unreduced_block_count += 1
    if meat.unreduced_block_count == BLOCKS_PER_FLUSH:
        reduce_lane_sums(meat)


cdef inline void flush_buffer(MeatAccumulator* meat) noexcept nogil:
    cdef Py_ssize_t vector_count = count_vectors(meat.buffered_row_count)
    cdef Prefetcher prefetcher
    cdef Py_ssize_t row, j
    for j in range(meat.buffer.column_count):
        for row in range(meat.buffered_row_count, vector_count * LANES):
            get_column(&meat.buffer, j)[row] = 0
    if vector_count:
        disable_prefetch(&prefetcher, meat.buffer.table)
        accumulate_cross_products(meat, meat.buffer.data, vector_count, &prefetcher)
    meat.buffered_row_count = 0


cdef inline void append_score_sum(
    MeatAccumulator* meat, const vec* row, double factor
) noexcept nogil:
    """Append `row` times `factor` to the buffer, and flush the buffer if it is full."""
    cdef double* output = get_column(&meat.buffer, 0) + meat.buffered_row_count
    cdef Py_ssize_t stride = meat.buffer.column_stride * LANES
    cdef Py_ssize_t j
    for j in range(meat.buffer.column_count):
        output[j * stride] = (<const double*>row)[j] * factor
    meat.buffered_row_count += 1
    if meat.buffered_row_count == meat.buffer.row_capacity:
        flush_buffer(meat)


cdef inline void flush_meat(MeatAccumulator* meat) noexcept nogil:
    """Add all pending cross-products to `total`."""
    flush_buffer(meat)
    reduce_lane_sums(meat)


cdef inline void compute_scores(
    MeatAccumulator* meat, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    """Replace the block [q e] by the k scores and a column that is 1 for each valid row."""
    cdef ScoreWorkspace* scores = &meat.scores
    cdef RowBlock* block = &scores.block
    cdef Py_ssize_t k = block.column_count - 1
    cdef Py_ssize_t column_stride = block.column_stride
    cdef Py_ssize_t vector_count = block.vector_count
    cdef vec* residuals = block.data + k * column_stride
    cdef vec* column
    cdef vec complement
    cdef Py_ssize_t v, j, lane
    if meat.leverage_exponent:
        compute_leverage(scores, start, count)
        for v in range(vector_count):
            complement = compute_leverage_complement(scores.leverage[v])
            if meat.unit_leverage_position < 0 and not is_all_true(is_less(splat(0), complement)):
                for lane in range(LANES - 1, -1, -1):
                    if not get_lane(complement, lane) > 0:
                        meat.unit_leverage_position = start + v * LANES + lane
            residuals[v] /= complement if meat.leverage_exponent == 2 else vector_sqrt(complement)
    if meat.has_effect_scores:
        memcpy(block.data, scores.sqrt_weights, vector_count * sizeof(vec))
    for j in range(k):  # by column, for sequential memory access
        column = block.data + j * column_stride
        for v in range(vector_count):
            column[v] *= residuals[v]
    for v in range(vector_count):
        residuals[v] = mask_and(is_less(splat(0), scores.sqrt_weights[v]), splat(1))
    if meat.score_transform != NULL:
        flush_buffer(meat)  # the buffer is the workspace for the transform
        for v in range(0, block.vector_count, 8):
            for j in range(k):
                column = meat.buffer.data + j * column_stride
                project_rows(block, meat.score_transform + j * k, j, k, splat(0), v, column + v)
        memcpy(block.data, meat.buffer.data, k * column_stride * sizeof(vec))


cdef inline void accumulate_row_meat(
    MeatAccumulator* meat, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    cdef Py_ssize_t count
    while start < stop and not is_pass_cancelled(&meat.scores, stop - start):
        count = orthonormalize_block(&meat.scores, start, stop)
        compute_scores(meat, start, count)
        accumulate_cross_products(
            meat, meat.scores.block.data, meat.scores.block.vector_count, &meat.scores.prefetcher
        )
        start += count


cdef inline int init_bartlett_window(
    BartlettWindow* window, Py_ssize_t column_count, Py_ssize_t max_length, list allocations
) except -1:
    cdef Py_ssize_t row_bytes = count_vectors(column_count) * sizeof(vec)
    window.capacity = max_length + 1
    window.expiry_periods = <int64_t*>allocate(allocations, window.capacity * sizeof(int64_t))
    window.scores = <vec*>allocate(allocations, window.capacity * row_bytes)
    window.total = <vec*>allocate(allocations, row_bytes)
    return 0


cdef inline void advance_bartlett_window(
    MeatAccumulator* meat, BartlettWindow* window, int64_t period, bint accumulate
) noexcept nogil:
    """Advance to `period`. If `accumulate`, add the sum's cross-products for each period passed."""
    cdef Py_ssize_t vectors_per_row = count_vectors(meat.scores.block.column_count)
    cdef int64_t next_period, duration
    cdef const vec* expired_score
    cdef Py_ssize_t v
    while window.length and window.current_period < period:
        next_period = min(period, window.expiry_periods[window.oldest_index])
        if accumulate:
            duration = next_period - window.current_period  # the sum is constant for this long
            append_score_sum(meat, window.total, 1 if duration == 1 else sqrt(<double>duration))
        window.current_period = next_period
        if next_period == window.expiry_periods[window.oldest_index]:
            expired_score = window.scores + window.oldest_index * vectors_per_row
            for v in range(vectors_per_row):
                window.total[v] -= expired_score[v]
            window.oldest_index = (
                window.oldest_index + 1 if window.oldest_index + 1 < window.capacity else 0
            )
            window.length -= 1
    window.current_period = period


cdef inline void accumulate_hac_meat(
    MeatAccumulator* meat,
    BartlettWindow* bartlett_window,
    const int64_t* period_indices,
    Py_ssize_t overlap_start,
    Py_ssize_t start,
    Py_ssize_t stop,
) noexcept nogil:
    """Add the moving sums from the period of position start - 1 until that of position stop - 1.

    Positions [overlap_start, start) only initialize the sum. `period_indices` is indexed by
    position; if it is NULL, each position is one period.
    """
    cdef const RowBlock* block = &meat.scores.block
    cdef Py_ssize_t vectors_per_row = count_vectors(block.column_count)
    cdef BartlettWindow window = bartlett_window[0]  # a local copy can stay in registers
    cdef Py_ssize_t position = overlap_start
    cdef bint is_in_range
    cdef int64_t period
    cdef vec score
    cdef Py_ssize_t count, row, v, slot
    window.oldest_index = 0
    window.length = 0
    window.current_period = 0
    memset(window.total, 0, vectors_per_row * sizeof(vec))
    while position < stop and not is_pass_cancelled(&meat.scores, stop - position):
        is_in_range = position >= start
        if is_in_range:
            count = orthonormalize_block(&meat.scores, position, stop)
        else:
            count = orthonormalize_overlap(&meat.scores, position, start)
        compute_scores(meat, position, count)
        transpose_block(block, meat.scores.transposed_rows)
        for row in range(count):
            period = period_indices[position + row] if period_indices else position + row
            advance_bartlett_window(meat, &window, period, accumulate=is_in_range)
            slot = window.oldest_index + window.length
            slot -= window.capacity if slot >= window.capacity else 0
            window.expiry_periods[slot] = window.current_period + window.period_count
            window.length += 1
            for v in range(vectors_per_row):
                score = meat.scores.transposed_rows[row * vectors_per_row + v]
                window.scores[slot * vectors_per_row + v] = score
                window.total[v] += score
        position += count
    bartlett_window[0] = window


cdef inline void drain_bartlett_window(
    MeatAccumulator* meat, BartlettWindow* window
) noexcept nogil:
    """Add the moving sums of the periods after the end of the series."""
    advance_bartlett_window(
        meat, window, window.current_period + window.period_count, accumulate=True
    )


cdef inline unrolled add_block_to_clusters(
    MeatAccumulator* meat,
    ClusterSums* clusters,
    Py_ssize_t start,
    Py_ssize_t count,
    Py_ssize_t stop,
    Py_ssize_t vectors_per_row,
) noexcept nogil:
    """Add the transposed scores of positions [start, start + count) to their clusters' sums."""
    cdef const RowBlock* block = &meat.scores.block
    cdef const double* valid_flags = get_column(block, block.column_count - 1)
    cdef const int64_t* order = block.order
    cdef const int32_t* codes = clusters.codes
    cdef const vec* rows = meat.scores.transposed_rows
    cdef vec* sums = clusters.sums
    cdef int32_t* slot_by_code = clusters.slot_by_code
    cdef Py_ssize_t prefetch_stop = (
        0 if order or slot_by_code else stop - start - CLUSTER_PREFETCH_DISTANCE
    )
    cdef Py_ssize_t row, v, code, slot
    for row in range(count):
        if row < prefetch_stop:
            slot = max(0, codes[start + row + CLUSTER_PREFETCH_DISTANCE])
            for v in range(vectors_per_row):
                prefetch(sums + slot * vectors_per_row + v)
        if valid_flags[row] > 0:
            code = codes[get_row_index(order, start + row)]
            if code < 0:
                append_score_sum(meat, rows + row * vectors_per_row, 1)
                clusters.singleton_count += 1
                continue
            slot = code
            if slot_by_code != NULL:
                if slot_by_code[code] == 0:
                    memset(
                        sums + clusters.slot_count * vectors_per_row,
                        0,
                        vectors_per_row * sizeof(vec),
                    )
                    clusters.code_by_slot[clusters.slot_count] = <int32_t>code
                    clusters.slot_count += 1
                    slot_by_code[code] = <int32_t>clusters.slot_count
                slot = slot_by_code[code] - 1
            for v in range(vectors_per_row):
                sums[slot * vectors_per_row + v] += rows[row * vectors_per_row + v]


cdef inline void accumulate_cluster_sums(
    MeatAccumulator* meat, ClusterSums* clusters, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Sum the scores by cluster. Rows of code -1 go directly into the meat."""
    cdef Py_ssize_t vectors_per_row = count_vectors(meat.scores.block.column_count)
    cdef Py_ssize_t count
    while start < stop and not is_pass_cancelled(&meat.scores, stop - start):
        count = orthonormalize_block(&meat.scores, start, stop)
        compute_scores(meat, start, count)
        transpose_block(&meat.scores.block, meat.scores.transposed_rows)
        if vectors_per_row == 1:
            add_block_to_clusters(meat, clusters, start, count, stop, vectors_per_row=1)
        elif vectors_per_row == 2:
            add_block_to_clusters(meat, clusters, start, count, stop, vectors_per_row=2)
        else:
            add_block_to_clusters(meat, clusters, start, count, stop, vectors_per_row)
        start += count
