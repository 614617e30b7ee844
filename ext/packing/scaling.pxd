# The rules that choose a column's shift (near its center) and scale (near 1 / its range).
#
# Shifts are values from the data, so a constant column packs to exact zeros and differences of
# integers are exact.

from libc.float cimport DBL_MAX
from libc.math cimport INFINITY, fabs, frexp, ldexp
from libc.stdint cimport int64_t

from core.simd cimport LANES, get_lane, is_less, mask_and, splat, vec, vector_select
from packing.row_block cimport RowBlock, RowStats, get_column, load_rows, pack_block


cdef enum:
    SAMPLE_ROW_COUNT = 15


cdef inline double compute_scale(double magnitude) noexcept nogil:
    """Return a power of four near 1 / magnitude."""
    cdef int exponent = 0
    frexp(min(magnitude, DBL_MAX), &exponent)  # a difference or a sum can have overflowed
    return ldexp(1, -(max(-1000, min(1000, exponent)) & ~1))


cdef inline double compute_weight_scale(double max_weight) noexcept nogil:
    """Scale weights down only if they could overflow, since small ones might then underflow."""
    return 1 if 1 <= max_weight <= 2.0 ** 100 else compute_scale(max_weight)


cdef inline double compute_range_scale(double shift, double minimum, double maximum) noexcept nogil:
    """Return the scale of a column with values in [minimum, maximum]."""
    cdef double half_deviation = max(maximum / 2 - shift / 2, shift / 2 - minimum / 2)
    return compute_scale(
        half_deviation if half_deviation > 0 else max(fabs(minimum), fabs(maximum))
    )


cdef inline double compute_deviation_scale(double shift, double deviation) noexcept nogil:
    """Return the scale of a column whose values are within about `deviation` of `shift`.

    A constant column gets a scale under which no later change of its value can underflow.
    """
    if deviation > 0:
        return compute_scale(deviation)
    return compute_scale(fabs(shift)) if shift else 2.0 ** 300


cdef inline void set_identity_scaling(
    Py_ssize_t column_count, double* shift, double* scale
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(column_count):
        shift[j] = 0
        scale[j] = 1


cdef inline bint estimate_sample_scaling(
    RowBlock* block, double* shift, double* scale
) noexcept nogil:
    """Set the scaling from the medians and ranges of a stratified sample of rows.

    `shift` and `scale` must be the arrays of `block.scaling`. Returns False, with the identity
    scaling, if no sampled row is valid.
    """
    cdef Py_ssize_t row_count = block.table.row_count
    cdef Py_ssize_t sample_size = min(row_count, <Py_ssize_t>SAMPLE_ROW_COUNT)
    cdef int64_t row_indices[SAMPLE_ROW_COUNT]
    cdef double sorted_values[SAMPLE_ROW_COUNT]
    cdef double value
    cdef Py_ssize_t i, j, index, valid_count, stratum_size
    set_identity_scaling(block.column_count, shift, scale)
    if sample_size == 0:
        return False
    stratum_size = row_count // sample_size
    for i in range(sample_size):
        # Irregular offsets within the strata avoid aliasing with periodic data.
        row_indices[i] = i * stratum_size + (i * i * 7919) % stratum_size
    block.order = row_indices
    pack_block(block, 0, sample_size)
    block.order = NULL
    if block.stats.valid_row_count == 0:
        return False
    for j in range(block.column_count):
        valid_count = 0
        for i in range(sample_size):  # insertion sort of the valid rows
            if get_column(block, 0)[i] > 0:
                value = get_column(block, j)[i]
                index = valid_count
                while index > 0 and sorted_values[index - 1] > value:
                    sorted_values[index] = sorted_values[index - 1]
                    index -= 1
                sorted_values[index] = value
                valid_count += 1
        if j > 0:
            shift[j] = sorted_values[valid_count // 2]
            scale[j] = compute_range_scale(
                shift[j], sorted_values[0], sorted_values[valid_count - 1]
            )
        elif block.table.weights != NULL:
            scale[0] = compute_weight_scale(sorted_values[valid_count - 1])
    return True


cdef inline void scale_checksum_coefficients(
    RowBlock* block, double* shift, double* scale
) noexcept nogil:
    """Equalize the columns' contributions to the checksum of a block that is packed unscaled.

    Otherwise a large column would hide changes in the others. `shift` and `scale` must be the
    arrays of `block.scaling`, and are set to the identity.
    """
    cdef RowStats saved_stats = block.stats
    cdef Py_ssize_t j
    if estimate_sample_scaling(block, shift, scale):
        for j in range(block.column_count):
            block.checksum_coefficients[j] *= min(
                2.0 ** 100, compute_scale(fabs(shift[j]) + 1 / scale[j])
            )
    set_identity_scaling(block.column_count, shift, scale)
    block.stats = saved_stats


cdef inline void set_shift_from_first_row(
    RowBlock* block, double* shift, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Set `shift` to the first valid row of [start, stop), if any. The block's scales must be 1."""
    cdef Py_ssize_t count = 1
    cdef double total
    cdef Py_ssize_t i, j
    while start < stop:
        load_rows(block, start, count, apply_shift=False)
        for i in range(count):
            total = 0
            for j in range(1, block.column_count):
                total += get_column(block, j)[i]
            if total - total == 0 and get_column(block, 0)[i] > 0:  # finite, with positive weight
                for j in range(1, block.column_count):
                    shift[j] = get_column(block, j)[i]
                return
        start += count
        count = min(4 * count, block.row_capacity, stop - start)


cdef inline void init_column_ranges(Py_ssize_t column_count, double* ranges) noexcept nogil:
    """Initialize the three rows of `ranges`: the row of maximum weight, the minima, the maxima."""
    cdef Py_ssize_t j
    for j in range(column_count):
        ranges[j] = 0
        ranges[column_count + j] = INFINITY
        ranges[2 * column_count + j] = -INFINITY


cdef inline void update_column_ranges(
    RowBlock* block, Py_ssize_t start, Py_ssize_t stop, double* ranges
) noexcept nogil:
    """Extend `ranges` by the valid rows of [start, stop). The block must be unscaled."""
    cdef Py_ssize_t column_count = block.column_count
    cdef double* minima = ranges + column_count
    cdef double* maxima = minima + column_count
    cdef vec minimum, maximum, is_valid, value
    cdef Py_ssize_t i, j
    while start < stop:
        pack_block(block, start, min(block.row_capacity, stop - start))
        start += block.row_capacity
        for i in range(block.vector_count * LANES):
            if get_column(block, 0)[i] > ranges[0]:
                for j in range(column_count):
                    ranges[j] = get_column(block, j)[i]
        for j in range(column_count):
            minimum = splat(minima[j])
            maximum = splat(maxima[j])
            for i in range(block.vector_count):
                is_valid = is_less(splat(0), block.data[i])
                value = block.data[j * block.column_stride + i]
                minimum = vector_select(mask_and(is_valid, is_less(value, minimum)), value, minimum)
                maximum = vector_select(mask_and(is_valid, is_less(maximum, value)), value, maximum)
            for i in range(LANES):
                minima[j] = min(minima[j], get_lane(minimum, i))
                maxima[j] = max(maxima[j], get_lane(maximum, i))


cdef inline void set_scaling_from_ranges(
    Py_ssize_t column_count, const double* ranges, bint has_weights, double* shift, double* scale
) noexcept nogil:
    """Set a scaling under which no row within `ranges` can overflow."""
    cdef Py_ssize_t j
    set_identity_scaling(column_count, shift, scale)
    if ranges[0] > 0:
        scale[0] = compute_weight_scale(ranges[0]) if has_weights else 1
        for j in range(1, column_count):
            shift[j] = ranges[j]
            scale[j] = compute_range_scale(
                shift[j], ranges[column_count + j], ranges[2 * column_count + j]
            )
