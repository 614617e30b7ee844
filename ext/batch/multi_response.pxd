# Fits several responses on the same k columns [1 X], whose moments are computed once; p = k + 1.
#
# The rows where a response is missing are subtracted from the shared moments. That is done only if
# they hold at most half of each column's sum of squares, which keeps the error within the solver's
# bound. Otherwise the response is fitted separately, as a group.

from libc.math cimport INFINITY, isnan
from libc.string cimport memcpy, memset

from batch.fit_records cimport select_response
from batch.groups cimport GroupAccumulator, fit_group, submit_group
from batch.task cimport BatchTask, check_task_cancellation
from core.cancellation cimport CancellationState, check_cancellation, is_cancelled
from core.double_double cimport accumulate_scalar
from core.memory cimport allocate
from core.simd cimport (
    LANES,
    is_all_finite,
    is_all_true,
    is_less,
    mask_and,
    muladd,
    prefetch,
    splat,
    sum_lanes,
    vec,
    vector_abs,
)
from moments.accumulation cimport BLOCKS_PER_FLUSH
from moments.gram_tiles cimport TILE_SIZE, accumulate_gram, accumulate_rectangle
from packing.column_descriptor cimport (
    ColumnChunk,
    ColumnDescriptor,
    TableDescriptor,
    find_chunk,
    get_address,
)
from packing.prefetch cimport Prefetcher, plan_prefetch
from packing.row_block cimport (
    ColumnScaling,
    RowBlock,
    RowStats,
    get_column,
    init_row_block,
    load_rows,
    pack_weighted_block,
    update_checksum,
)
from packing.scaling cimport (
    scale_checksum_coefficients,
    set_identity_scaling,
    set_shift_from_first_row,
)


cdef enum:
    MAX_RESPONSES = 48  # fitted at a time; a multiple of TILE_SIZE
    RESPONSE_BLOCK_ROWS = 256


cdef struct ResponseAccumulator:
    # One block holds [1 X], an unused weight column and the responses. The next two view it.
    RowBlock block
    RowBlock regressors
    RowBlock responses
    TableDescriptor regressor_table
    TableDescriptor response_table
    double* shift
    double* scale
    # Partial sums by lane.
    vec* response_sums  # for each column of `block`, its products with [1 X] and with itself
    vec* regressor_sums
    # Double-double moments, each a p x p `hi` matrix followed by its `lo` matrix.
    double* response_moments  # by response: its column, and minus the moments of its missing rows
    double* regressor_moments
    double* missing_moments  # p x p workspace
    Py_ssize_t missing_counts[MAX_RESPONSES]
    CancellationState* cancellation


cdef inline Py_ssize_t choose_response_count(const BatchTask* task) noexcept nogil:
    """Return how many responses to fit at a time: many if they are interleaved in memory."""
    cdef const ColumnChunk* chunk = task.view.responses.chunks
    return MAX_RESPONSES if chunk.stride > chunk.item_size or task.solver.column_count > 12 else 12


cdef inline int init_response_accumulator(
    ResponseAccumulator* accumulator, BatchTask* task, list allocations
) except -1:
    cdef Py_ssize_t p = task.solver.column_count
    cdef Py_ssize_t column_count = p + MAX_RESPONSES
    cdef Py_ssize_t matrix_bytes = p * p * sizeof(double)
    cdef RowBlock* block = &accumulator.block
    cdef double* shift = <double*>allocate(allocations, column_count * sizeof(double))
    cdef double* scale = <double*>allocate(allocations, column_count * sizeof(double))
    accumulator.cancellation = &task.solver.cancellation
    accumulator.regressor_table = task.view.table
    accumulator.regressor_table.column_count = p - 2
    accumulator.response_table = TableDescriptor(
        row_count=task.view.table.row_count,
        column_count=column_count - 1,
        columns=NULL,
        weights=NULL,
    )
    accumulator.shift = shift
    accumulator.scale = scale
    init_row_block(
        block,
        &accumulator.response_table,
        ColumnScaling(shift, scale),
        RESPONSE_BLOCK_ROWS,
        allocations,
    )
    memset(block.data, 0, column_count * block.column_stride * sizeof(vec))
    accumulator.regressors = block[0]
    accumulator.regressors.table = &accumulator.regressor_table
    accumulator.regressors.column_count = p - 1
    scale_checksum_coefficients(&accumulator.regressors, shift, scale)
    accumulator.responses = block[0]
    accumulator.responses.data += (p - 1) * block.column_stride
    accumulator.responses.scaling = ColumnScaling(shift + p - 1, scale + p - 1)
    block.column_count = p  # `accumulate_rectangle` uses it only as the row length of the sums
    accumulator.response_sums = <vec*>allocate(allocations, column_count * p * sizeof(vec))
    accumulator.regressor_sums = <vec*>allocate(allocations, p * p * sizeof(vec))
    accumulator.response_moments = <double*>allocate(allocations, MAX_RESPONSES * 2 * matrix_bytes)
    accumulator.regressor_moments = <double*>allocate(allocations, 2 * matrix_bytes)
    accumulator.missing_moments = <double*>allocate(allocations, matrix_bytes)
    return 0


cdef inline void subtract_missing_rows(
    ResponseAccumulator* accumulator, Py_ssize_t response, Py_ssize_t start
) noexcept nogil:
    """Zero `response` where it is not finite, and subtract those rows from its moments."""
    cdef Py_ssize_t k = accumulator.regressors.column_count
    cdef Py_ssize_t p = k + 1
    cdef Py_ssize_t stride = accumulator.block.column_stride * LANES
    cdef double* values = get_column(&accumulator.responses, 1 + response)
    cdef double* moments = accumulator.response_moments + response * 2 * p * p
    cdef double* missing_moments = accumulator.missing_moments
    cdef RowStats* stats = &accumulator.responses.stats
    cdef const double* regressor_row
    cdef Py_ssize_t v, row, i, j, index
    memset(missing_moments, 0, p * p * sizeof(double))
    for v in range(accumulator.block.vector_count):
        if is_all_true(is_less(vector_abs((<vec*>values)[v]), splat(INFINITY))):
            continue
        for row in range(v * LANES, (v + 1) * LANES):
            if -INFINITY < values[row] < INFINITY:
                continue
            if not isnan(values[row]) and not 0 <= stats.first_invalid_row < start + row:
                stats.first_invalid_row = start + row
            if isnan(values[row]) and not 0 <= stats.first_missing_row < start + row:
                stats.first_missing_row = start + row
            values[row] = 0
            regressor_row = get_column(&accumulator.regressors, 0) + row
            accumulator.missing_counts[response] += regressor_row[0] > 0
            accumulator.cancellation.operation_count += k * k
            for i in range(k):
                for j in range(i, k):
                    missing_moments[i * p + j] -= (
                        regressor_row[i * stride] * regressor_row[j * stride]
                    )
    for i in range(k):
        for index in range(i * p + i, i * p + k):
            accumulate_scalar(missing_moments[index], moments + index, moments + p * p + index)


cdef inline void prepare_response(
    ResponseAccumulator* accumulator, Py_ssize_t response, Py_ssize_t start
) noexcept nogil:
    """Validate and weight `response`, and add it to its sum of squares and to the checksum."""
    cdef const RowBlock* block = &accumulator.block
    cdef Py_ssize_t p = block.column_count
    cdef vec* values = accumulator.responses.data + (1 + response) * block.column_stride
    cdef const vec* sqrt_weights = accumulator.regressors.data
    cdef vec squares[4]
    cdef vec checksums[4]
    cdef vec multiplier = splat(0.9993819660112501)  # makes the checksum depend on the row order
    cdef vec total, checksum, weighted
    cdef Py_ssize_t v
    cdef int m
    while True:
        for m in range(4):
            squares[m] = checksums[m] = splat(0)
        for v in range(0, block.vector_count, 4):
            for m in range(4):
                weighted = values[v + m] * sqrt_weights[v + m]
                squares[m] = muladd(weighted, weighted, squares[m])
                checksums[m] = muladd(checksums[m], multiplier, values[v + m])
        checksum = muladd(checksums[0], splat(0.71), checksums[1])
        checksum = muladd(checksum, splat(1.31), muladd(checksums[2], splat(0.71), checksums[3]))
        if (
            is_all_true(is_less(vector_abs(checksum), splat(INFINITY)))
            or is_all_finite(values, block.vector_count)
        ):
            break
        subtract_missing_rows(accumulator, response, start)
    total = (squares[0] + squares[1]) + (squares[2] + squares[3])
    accumulator.response_sums[(p + response) * p + p - 1] += total
    update_checksum(&accumulator.responses, checksum, start * MAX_RESPONSES + response)
    if accumulator.regressor_table.weights != NULL:
        for v in range(block.vector_count):
            values[v] = mask_and(is_less(splat(0), sqrt_weights[v]), values[v] * sqrt_weights[v])


cdef inline void prefetch_response_rows(
    const ResponseAccumulator* accumulator, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Prefetch rows of interleaved responses, whose stride the hardware prefetcher misses."""
    cdef const ColumnDescriptor* columns = accumulator.response_table.columns
    cdef Py_ssize_t row_bytes = accumulator.response_table.column_count * columns.chunks.item_size
    cdef const char* address
    cdef Py_ssize_t row, line
    if columns.chunks.stride >= row_bytes and columns.lookup == NULL:
        for row in range(start, min(stop, accumulator.response_table.row_count)):
            address = get_address(find_chunk(columns, row), row)
            for line in range(row_bytes // 64 + 1):
                prefetch(address + 64 * line)


cdef inline void accumulate_response_block(
    ResponseAccumulator* accumulator, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Add the next block of rows [start, stop) to the partial sums."""
    cdef RowBlock* block = &accumulator.block
    cdef Py_ssize_t k = accumulator.regressors.column_count
    cdef Py_ssize_t response_count = accumulator.response_table.column_count
    cdef Py_ssize_t row_count = min(<Py_ssize_t>RESPONSE_BLOCK_ROWS, stop - start)
    cdef Py_ssize_t next_start = start + row_count
    cdef Py_ssize_t prefetch_rows = RESPONSE_BLOCK_ROWS // response_count + 1  # for each response
    cdef Prefetcher prefetcher
    cdef Py_ssize_t response, tile, j, v
    pack_weighted_block(&accumulator.regressors, start, stop)
    load_rows(&accumulator.responses, start, row_count, apply_shift=True)
    block.vector_count = accumulator.regressors.vector_count
    # `prepare_response` reads 4 vectors at a time.
    for v in range(block.vector_count, (block.vector_count + 3) // 4 * 4):
        for j in range(k + 1 + response_count):
            block.data[j * block.column_stride + v] = splat(0)
    plan_prefetch(
        &prefetcher,
        &accumulator.response_table,
        start=next_start,
        row_count=min(row_count, stop - next_start),
        loop_count=response_count // 3,
    )
    accumulate_gram(&accumulator.regressors, accumulator.regressor_sums, &prefetcher)
    for tile in range((response_count + TILE_SIZE - 1) // TILE_SIZE):
        for response in range(tile * TILE_SIZE, min(response_count, (tile + 1) * TILE_SIZE)):
            prefetch_response_rows(
                accumulator,
                start=next_start + response * prefetch_rows,
                stop=next_start + min(row_count, (response + 1) * prefetch_rows),
            )
            prepare_response(accumulator, response, start)
        if is_cancelled(accumulator.cancellation, TILE_SIZE * row_count * (k + 4)):
            return
        for j in range(0, k, 4):
            accumulate_rectangle(
                block, accumulator.response_sums, &prefetcher, k + 1 + tile * TILE_SIZE, j, k
            )


cdef inline void reduce_response_sums(ResponseAccumulator* accumulator) noexcept nogil:
    """Add the partial sums to the double-double moments."""
    cdef Py_ssize_t k = accumulator.regressors.column_count
    cdef Py_ssize_t p = k + 1
    cdef double* hi
    cdef const vec* sums
    cdef Py_ssize_t i, j, response
    for i in range(k):
        for j in range(i, k):
            hi = accumulator.regressor_moments + i * p + j
            accumulate_scalar(sum_lanes(accumulator.regressor_sums[i * k + j]), hi, hi + p * p)
    for response in range(accumulator.response_table.column_count):
        sums = accumulator.response_sums + (p + response) * p
        for i in range(p):
            hi = accumulator.response_moments + response * 2 * p * p + i * p + k
            accumulate_scalar(sum_lanes(sums[i]), hi, hi + p * p)


cdef inline int fit_responses(
    ResponseAccumulator* accumulator,
    GroupAccumulator* group,
    Py_ssize_t first_response,
    Py_ssize_t response_count,
    Py_ssize_t first_retry_index,
) except -1 nogil:
    """Fit up to MAX_RESPONSES responses in double precision. `group` submits each of them."""
    cdef BatchTask* task = group.task
    cdef Py_ssize_t p = task.solver.column_count
    cdef Py_ssize_t k = p - 1
    cdef Py_ssize_t row_count = task.view.table.row_count
    cdef Py_ssize_t padded_response_count = (
        response_count + TILE_SIZE - 1
    ) // TILE_SIZE * TILE_SIZE
    cdef ColumnDescriptor* columns = <ColumnDescriptor*>task.view.responses + first_response
    cdef double* shift = accumulator.shift
    cdef double* regressor_moments = accumulator.regressor_moments
    cdef const double* moments
    cdef bint is_accurate
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t flush_position, nobs, m, i, index
    set_identity_scaling(p + MAX_RESPONSES, shift, accumulator.scale)
    set_shift_from_first_row(&accumulator.regressors, shift, 0, row_count)
    # Each response is shifted by its own first valid value, so view them one at a time.
    accumulator.response_table.column_count = 1
    accumulator.responses.column_count = 2
    for m in range(response_count):
        accumulator.response_table.columns = columns + m
        set_shift_from_first_row(&accumulator.responses, shift + k + m, 0, row_count)
        update_checksum(&accumulator.responses, splat(shift[p + m]), first_response + m)
        accumulator.missing_counts[m] = 0
    accumulator.response_table.columns = columns
    accumulator.response_table.column_count = response_count
    accumulator.responses.column_count = response_count + 1
    accumulator.regressors.stats.valid_row_count = 0
    memset(accumulator.response_moments, 0, response_count * 2 * p * p * sizeof(double))
    memset(regressor_moments, 0, 2 * p * p * sizeof(double))

    while start < row_count:
        flush_position = min(row_count, start + BLOCKS_PER_FLUSH * RESPONSE_BLOCK_ROWS)
        memset(accumulator.regressor_sums, 0, k * k * sizeof(vec))
        memset(accumulator.response_sums + p * p, 0, padded_response_count * p * sizeof(vec))
        while start < flush_position:
            accumulate_response_block(accumulator, start, row_count)
            check_cancellation(accumulator.cancellation, RESPONSE_BLOCK_ROWS * k * k)
            start += RESPONSE_BLOCK_ROWS
        reduce_response_sums(accumulator)

    for m in range(response_count):
        check_task_cancellation(task, 1)
        moments = accumulator.response_moments + m * 2 * p * p
        memcpy(group.hi, moments, 2 * p * p * sizeof(double))
        is_accurate = True
        for i in range(k):
            is_accurate &= -2 * moments[i * p + i] <= regressor_moments[i * p + i]
            for index in range(i * p + i, i * p + k):
                accumulate_scalar(regressor_moments[index], group.hi + index, group.lo + index)
                group.lo[index] += regressor_moments[p * p + index]
        if is_accurate:
            set_identity_scaling(p, group.shift, group.scale)
            memcpy(group.shift, shift, k * sizeof(double))
            group.shift[k] = shift[p + m]
            nobs = accumulator.regressors.stats.valid_row_count - accumulator.missing_counts[m]
            submit_group(group, <vec*>NULL, 0, first_response + m, nobs, first_retry_index + m)
        else:
            select_response(&task.view, first_response + m)
            fit_group(group, <vec*>NULL, 0, first_retry_index + m)
    return 0
