# Reductions over rows [start, stop) of one fit. Lanes hold consecutive rows.
#
# `table` is a `ColumnTable`, and p is its column count plus 1. `scaling` has shape (2, p): the
# shifts, then the scales. Moments have shape (2, p, p): the high and low parts of an upper
# triangle. A reduction returns its result and the fields of
# `betahat.engine.runtime.reduction.RowStats`. `poll` is called during long reductions, and cancels
# them by raising.

cimport numpy as cnp
from libc.math cimport NAN
from libc.stdint cimport int32_t
from libc.string cimport memcpy, memset

from core.cancellation cimport CancellationState, check_cancellation, init_cancellation
from core.double_double cimport DoubleDouble, accumulate_scalar, add, compute_double_double_dot
from core.lapack cimport MAX_QR_BLOCK_SIZE, accumulate_gram_blas, update_qr_factor
from core.memory cimport (
    allocate,
    get_float64_data,
    get_int32_data,
    get_int64_data,
    make_aligned_zeros,
    make_zeros,
)
from core.simd cimport (
    LANES,
    count_vectors,
    is_all_finite,
    is_less,
    muladd,
    outlined,
    splat,
    sum_lanes,
    vec,
    vector_select,
)
from moments.accumulation cimport (
    BLOCKS_PER_FLUSH,
    DoubleDoubleWorkspace,
    accumulate_double_double_block,
    accumulate_double_double_moments,
    accumulate_moments,
    clear_upper_triangle,
    init_double_double_workspace,
    reduce_double_double_sums,
)
from moments.gram_tiles cimport MAX_NARROW_COLUMNS, accumulate_wide_gram
from moments.group_sums cimport accumulate_level_sums
from packing.column_descriptor cimport get_descriptor
from packing.prefetch cimport (
    PrefetchCursor,
    Prefetcher,
    disable_prefetch,
    get_prefetch_cursor,
    plan_prefetch,
    prefetch_next_line,
)
from packing.row_block cimport (
    RowBlock,
    export_row_stats,
    get_column,
    init_range_block,
    load_rows,
    pack_block,
    pack_double_double_block,
    pack_weighted_block,
    validate_rows,
)
from packing.scaling cimport (
    SAMPLE_ROW_COUNT,
    estimate_sample_scaling,
    init_column_ranges,
    set_identity_scaling,
    set_scaling_from_ranges,
    update_column_ranges,
)
from packing.transpose cimport allocate_transposed_rows, transpose_block


cdef cnp.ndarray make_identity_scaling(Py_ssize_t p):
    cdef cnp.ndarray scaling = make_zeros(1, 2, p)
    cdef double* shift = get_float64_data(scaling, 2 * p)
    set_identity_scaling(p, shift, shift + p)
    return scaling


def estimate_scaling(table):
    """Return a scaling from a sample of the rows, or None if no sampled row is valid."""
    cdef Py_ssize_t p = get_descriptor(table).column_count + 1
    cdef Py_ssize_t row_count = get_descriptor(table).row_count
    cdef cnp.ndarray scaling = make_identity_scaling(p)
    cdef double* shift = get_float64_data(scaling, 2 * p)
    cdef RowBlock block
    _allocations = init_range_block(&block, table, scaling, 0, row_count, SAMPLE_ROW_COUNT)
    return scaling if estimate_sample_scaling(&block, shift, shift + p) else None


def compute_column_ranges(table, Py_ssize_t start, Py_ssize_t stop):
    """Return, in shape (3, p), the row of maximum weight and the columns' minima and maxima."""
    cdef Py_ssize_t p = get_descriptor(table).column_count + 1
    cdef cnp.ndarray scaling = make_identity_scaling(p)
    cdef cnp.ndarray result = make_zeros(1, 3, p)
    cdef double* ranges = get_float64_data(result, 3 * p)
    cdef RowBlock block
    _allocations = init_range_block(&block, table, scaling, start, stop)
    with nogil:
        init_column_ranges(p, ranges)
        update_column_ranges(&block, start, stop, ranges)
    return result, export_row_stats(&block)


def compute_scaling_from_ranges(table, cnp.ndarray ranges):
    """Return a scaling under which no row within `ranges` can overflow."""
    cdef Py_ssize_t p = get_descriptor(table).column_count + 1
    cdef bint has_weights = get_descriptor(table).weights != NULL
    cdef cnp.ndarray scaling = make_identity_scaling(p)
    cdef double* shift = get_float64_data(scaling, 2 * p)
    set_scaling_from_ranges(p, get_float64_data(ranges, 3 * p), has_weights, shift, shift + p)
    return scaling


def uses_blas(table):
    """Return whether the cross-products of `table` may call BLAS."""
    return get_descriptor(table).column_count + 1 > MAX_NARROW_COLUMNS


cdef int accumulate_wide_moments(
    RowBlock* block,
    Py_ssize_t start,
    Py_ssize_t stop,
    vec* strip,
    double* sums,
    double* hi,
    double* lo,
    CancellationState* cancellation,
) except -1 nogil:
    """The equivalent of `accumulate_moments` for more than MAX_NARROW_COLUMNS columns."""
    cdef Py_ssize_t p = block.column_count
    cdef Py_ssize_t sums_stride = count_vectors(p) * LANES
    cdef Py_ssize_t i, j, flush_position
    while start < stop:
        flush_position = min(stop, start + BLOCKS_PER_FLUSH * block.row_capacity)
        memset(sums, 0, sums_stride * sums_stride * sizeof(double))
        while start < flush_position:
            pack_weighted_block(block, start, stop)
            if LANES >= 4:
                accumulate_wide_gram(block, strip, <vec*>sums)
            else:  # BLAS may use wider vectors than this build
                accumulate_gram_blas(block, sums, sums_stride)
            check_cancellation(cancellation, block.vector_count * p * p)
            start += block.row_capacity
        for i in range(p):
            for j in range(i, p):
                accumulate_scalar(sums[i * sums_stride + j], hi + i * p + j, lo + i * p + j)
    return 0


def compute_moments(table, cnp.ndarray scaling, poll, Py_ssize_t start, Py_ssize_t stop):
    """Return the moments Z'WZ, from products in double precision."""
    cdef Py_ssize_t p = get_descriptor(table).column_count + 1
    cdef bint is_wide = p > MAX_NARROW_COLUMNS
    cdef RowBlock block
    cdef list allocations = init_range_block(&block, table, scaling, start, stop)
    cdef cnp.ndarray result = make_zeros(2, p, p)
    cdef double* hi = get_float64_data(result, 2 * p * p)
    cdef Py_ssize_t vector_count = count_vectors(p) * count_vectors(p) * LANES if is_wide else p * p
    cdef void* sums = allocate(allocations, vector_count * sizeof(vec))
    cdef vec* strip = NULL
    cdef CancellationState cancellation
    if is_wide:
        strip = allocate_transposed_rows(&block, allocations)
        init_cancellation(&cancellation, poll, allocations)
    with nogil:
        if is_wide:
            accumulate_wide_moments(
                &block, start, stop, strip, <double*>sums, hi, hi + p * p, &cancellation
            )
        else:
            accumulate_moments(&block, start, stop, <vec*>sums, hi, hi + p * p)
    return result, export_row_stats(&block)


def compute_double_double_moments(
    table, cnp.ndarray scaling, poll, Py_ssize_t start, Py_ssize_t stop
):
    """Return the moments Z'WZ, from products in double-double."""
    cdef Py_ssize_t p = get_descriptor(table).column_count + 1
    cdef RowBlock block
    cdef DoubleDoubleWorkspace workspace
    cdef list allocations = init_range_block(&block, table, scaling, start, stop)
    cdef cnp.ndarray result = make_zeros(2, p, p)
    cdef double* hi = get_float64_data(result, 2 * p * p)
    cdef CancellationState cancellation
    init_cancellation(&cancellation, poll, allocations)
    init_double_double_workspace(&workspace, &block, allocations, needs_sums=True)
    workspace.cancellation = &cancellation
    with nogil:
        accumulate_double_double_moments(&block, start, stop, &workspace, hi, hi + p * p)
    check_cancellation(&cancellation, 0)
    return result, export_row_stats(&block)


cdef void accumulate_qr_factor_gram(
    RowBlock* block,
    const double* qr_factor,
    const DoubleDoubleWorkspace* workspace,
    double* hi,
    double* lo,
) noexcept nogil:
    """Add R'R in double-double, which preserves the accuracy of the column-major `qr_factor` R."""
    cdef Py_ssize_t p = block.column_count
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t count, v, j
    cdef Prefetcher prefetcher
    disable_prefetch(&prefetcher, block.table)
    clear_upper_triangle(workspace.sums, p, sizeof(DoubleDouble))
    while start < p:
        count = min(block.row_capacity, p - start)
        block.vector_count = count_vectors(count)
        for j in range(p):
            memset(block.data, 0, block.vector_count * sizeof(vec))
            memcpy(block.data, qr_factor + j * p + start, count * sizeof(double))
            for v in range(block.vector_count):
                workspace.unweighted[j * block.column_stride + v] = DoubleDouble(
                    block.data[v], splat(0)
                )
        if not accumulate_double_double_block(block, workspace.unweighted, workspace, &prefetcher):
            return
        start += count
    reduce_double_double_sums(workspace.sums, p, hi, lo)


def compute_qr_moments(table, cnp.ndarray scaling, poll, Py_ssize_t start, Py_ssize_t stop):
    """Return Z'WZ as R'R, with R from Householder QR by blocks. Costs p^2 multiply-adds a row."""
    cdef Py_ssize_t p = get_descriptor(table).column_count + 1
    cdef RowBlock block
    cdef DoubleDoubleWorkspace workspace
    # LAPACK cannot be interrupted, so above 4096 columns each call gets fewer rows.
    cdef Py_ssize_t row_capacity = min(max(256, 16384 // p), max(32, (1 << 30) // (p * p) * 4))
    cdef list allocations = init_range_block(&block, table, scaling, start, stop, row_capacity)
    cdef cnp.ndarray result = make_zeros(2, p, p)
    cdef double* hi = get_float64_data(result, 2 * p * p)
    cdef cnp.ndarray qr_array = make_zeros(1, p, p)
    cdef double* qr_factor = get_float64_data(qr_array, p * p)
    cdef double* work = <double*>allocate(allocations, 2 * MAX_QR_BLOCK_SIZE * p * sizeof(double))
    cdef CancellationState cancellation
    init_cancellation(&cancellation, poll, allocations)
    init_double_double_workspace(&workspace, &block, allocations, needs_sums=True)
    workspace.cancellation = &cancellation
    with nogil:
        while start < stop:
            pack_weighted_block(&block, start, stop)
            update_qr_factor(&block, qr_factor, work)
            check_cancellation(&cancellation, block.vector_count * p * p)
            start += block.row_capacity
        accumulate_qr_factor_gram(&block, qr_factor, &workspace, hi, hi + p * p)
    check_cancellation(&cancellation, 0)
    return result, export_row_stats(&block)


def compute_level_sums(
    table,
    cnp.ndarray scaling,
    cnp.ndarray codes,
    Py_ssize_t level_count,
    bint use_double_double,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Return the double-double sums of w [1 z] by code, with axes (level, vector, part, lane)."""
    cdef Py_ssize_t p = get_descriptor(table).column_count + 1
    cdef Py_ssize_t vectors_per_row = count_vectors(p)
    cdef RowBlock block
    cdef DoubleDoubleWorkspace workspace
    cdef Prefetcher prefetcher
    cdef list allocations = init_range_block(&block, table, scaling, start, stop)
    cdef cnp.ndarray result = make_aligned_zeros(level_count, 2 * vectors_per_row * LANES)
    cdef DoubleDouble* sums = <DoubleDouble*>get_float64_data(result, result.size)
    cdef Py_ssize_t padding_size = (vectors_per_row * LANES - p) * block.column_stride
    cdef vec* rows = allocate_transposed_rows(&block, allocations)
    cdef const int32_t* code_data = get_int32_data(codes)
    cdef Py_ssize_t count, remaining_count
    init_double_double_workspace(&workspace, &block, allocations, needs_sums=False)
    memset(workspace.weighted + p * block.column_stride, 0, padding_size * sizeof(DoubleDouble))
    with nogil:
        while start < stop:
            remaining_count = stop - start
            count = min(block.row_capacity, remaining_count)
            plan_prefetch(
                &prefetcher, block.table, start + count, min(count, remaining_count - count), p
            )
            if use_double_double:
                pack_double_double_block(
                    &block, start, count, workspace.unweighted, workspace.weighted
                )
                accumulate_level_sums(
                    &block,
                    workspace.weighted,
                    code_data + start,
                    count,
                    remaining_count,
                    sums,
                    &prefetcher,
                )
            else:
                pack_block(&block, start, count)
                transpose_block(&block, rows)
                accumulate_level_sums(
                    &block, rows, code_data + start, count, remaining_count, sums, &prefetcher
                )
            start += count
    return result.reshape(level_count, vectors_per_row, 2, LANES), export_row_stats(&block)


def merge_level_sums(cnp.ndarray sums, cnp.ndarray other):
    """Add `other` to `sums` in place, and return `sums`."""
    cdef Py_ssize_t size = sums.size
    cdef DoubleDouble* totals = <DoubleDouble*>get_float64_data(sums, size)
    cdef const DoubleDouble* addends = <const DoubleDouble*>get_float64_data(other, size)
    cdef Py_ssize_t i
    with nogil:
        for i in range(size // (2 * LANES)):
            totals[i] = add(totals[i], addends[i])
    return sums


cdef outlined combine_columns(
    const RowBlock* block, const double* coefficients, vec* totals, Prefetcher* prefetcher
) noexcept nogil:
    """Write coefficients . [1 z] for each row. One loop for each column carries the prefetches."""
    cdef const vec* column
    cdef vec coefficient
    cdef PrefetchCursor cursor
    cdef Py_ssize_t j, v, _iteration
    for v in range(block.vector_count):
        totals[v] = splat(coefficients[0])
    for j in range(1, block.column_count):
        column = block.data + j * block.column_stride
        coefficient = splat(coefficients[j])
        v = 0
        while v < block.vector_count:
            cursor = get_prefetch_cursor(prefetcher, block.vector_count - v)
            for _iteration in range(cursor.iteration_count):
                prefetch_next_line(&cursor)
                totals[v] = muladd(column[v], coefficient, totals[v])
                v += 1


cdef outlined write_rescaled_values(
    const vec* values, Py_ssize_t vector_count, double scale, double offset, vec* output
) noexcept nogil:
    cdef Py_ssize_t v
    for v in range(vector_count):
        output[v] = muladd(values[v], splat(scale), splat(offset))


cdef outlined finalize_values(
    const RowBlock* block, vec* values, double scale, double offset, double* hi, double* lo
) noexcept nogil:
    """Add the sum of w values^2 to (hi, lo). Then rescale `values`, with NaN for excluded rows."""
    cdef const vec* weights = block.data
    cdef vec squares = splat(0)
    cdef vec rescaled
    cdef Py_ssize_t v
    for v in range(block.vector_count):
        squares = muladd(weights[v] * values[v], values[v], squares)
        rescaled = muladd(values[v], splat(scale), splat(offset))
        values[v] = vector_select(is_less(splat(0), weights[v]), rescaled, splat(NAN))
    accumulate_scalar(sum_lanes(squares), hi, lo)


def evaluate_linear_combination(
    table,
    cnp.ndarray scaling,
    cnp.ndarray coefficients,
    bint use_double_double,
    bint collect_stats,
    double output_scale,
    double output_offset,
    cnp.ndarray output,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Evaluate c = coefficients . [1 z] for each row, and return the sum of w c^2.

    `coefficients` has shape (2, p): the high parts, and the low parts for `use_double_double`.
    Unless it is None, `output` receives c output_scale + output_offset, or NaN for an excluded row.
    Without `collect_stats`, the table must have no weights, and the sum and the row statistics are
    incomplete, except for the first invalid row.
    """
    cdef Py_ssize_t p = get_descriptor(table).column_count + 1
    cdef RowBlock block
    cdef DoubleDoubleWorkspace workspace
    cdef Prefetcher prefetcher
    cdef list allocations = init_range_block(&block, table, scaling, start, stop)
    cdef const double* high_parts = get_float64_data(coefficients, 2 * p)
    cdef double* output_data = NULL
    cdef vec* totals = <vec*>allocate(allocations, block.column_stride * sizeof(vec))
    cdef double hi = 0
    cdef double lo = 0
    cdef Py_ssize_t count, v
    if output is not None:
        output_data = get_float64_data(output, block.table.row_count)
    init_double_double_workspace(&workspace, &block, allocations, needs_sums=False)
    with nogil:
        while start < stop:
            count = min(block.row_capacity, stop - start)
            if use_double_double:
                pack_double_double_block(
                    &block, start, count, workspace.unweighted, workspace.weighted
                )
                for v in range(block.vector_count):
                    totals[v] = compute_double_double_dot(
                        workspace.unweighted + v, block.column_stride, high_parts, high_parts + p, p
                    )
            else:
                load_rows(&block, start, count, apply_shift=True)
                if collect_stats:
                    validate_rows(&block, start, count)
                plan_prefetch(
                    &prefetcher, block.table, start + count, min(count, stop - start - count), p
                )
                combine_columns(&block, high_parts, totals, &prefetcher)
                if not collect_stats:
                    # Finite results imply finite rows, so the block needs no validation.
                    if (
                        output_data != NULL
                        and count == block.row_capacity
                        and is_all_finite(totals, block.vector_count)
                    ):
                        write_rescaled_values(
                            totals,
                            block.vector_count,
                            scale=output_scale,
                            offset=output_offset,
                            output=<vec*>(output_data + start),
                        )
                        start += count
                        continue
                    validate_rows(&block, start, count)
            finalize_values(&block, totals, output_scale, output_offset, &hi, &lo)
            if output_data != NULL:
                memcpy(output_data + start, totals, count * sizeof(double))
            start += count
    return hi + lo, export_row_stats(&block)


def pack_rows(table, cnp.ndarray scaling, Py_ssize_t start, Py_ssize_t stop):
    """Return the rows [w z] as the columns of a matrix. An excluded row is all zeros."""
    cdef Py_ssize_t p = get_descriptor(table).column_count + 1
    cdef Py_ssize_t count = stop - start
    cdef RowBlock block
    _allocations = init_range_block(&block, table, scaling, start, stop, count)
    cdef cnp.ndarray result = make_zeros(1, p, count)
    cdef double* output = get_float64_data(result, p * count)
    cdef Py_ssize_t j
    with nogil:
        pack_block(&block, start, count)
        for j in range(p):
            memcpy(output + j * count, get_column(&block, j), count * sizeof(double))
    return result


def gather_rows(table, cnp.ndarray row_indices):
    """Return the unscaled rows [w x] as the columns of a matrix, with NaN for missing values."""
    cdef Py_ssize_t p = get_descriptor(table).column_count + 1
    cdef Py_ssize_t row_count = row_indices.size
    cdef cnp.ndarray scaling = make_identity_scaling(p)
    cdef cnp.ndarray result = make_zeros(1, p, row_count)
    cdef double* output = get_float64_data(result, p * row_count)
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t count, j
    cdef RowBlock block
    _allocations = init_range_block(&block, table, scaling, 0, row_count)
    block.order = get_int64_data(row_indices)
    with nogil:
        while start < row_count:
            count = min(block.row_capacity, row_count - start)
            load_rows(&block, start, count, apply_shift=False)
            for j in range(p):
                memcpy(
                    output + j * row_count + start, get_column(&block, j), count * sizeof(double)
                )
            start += count
    return result
