# Packs a cache-sized block of rows for the kernels: loads, validates and weights them.
#
# A block is column-major. Column 0 is each row's scaled weight w (1 if unweighted), and column j is
# z_j = (x_j - shift_j) scale_j. Excluded rows, and the padding up to a multiple of LANES, are zero
# in every column, so the kernels need no masks.

cimport numpy as cnp
from libc.math cimport INFINITY, isinf, isnan, log
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from core.double_double cimport DoubleDouble, multiply_unnormalized, two_sum
from core.memory cimport allocate, get_float64_data
from core.simd cimport (
    LANES,
    add_bits,
    count_vectors,
    get_exponent,
    get_lane,
    get_mantissa,
    is_all_true,
    is_equal,
    is_less,
    mask_and,
    muladd,
    splat,
    sum_lanes,
    unrolled,
    vec,
    vector_abs,
    vector_sqrt,
)
from packing.column_descriptor cimport TableDescriptor, get_descriptor, get_row_index
from packing.column_reader cimport (
    ReadRequest,
    is_interleaved_pair,
    read_column,
    read_interleaved_pair,
)


# The shift and scale of each column of a block. Scales are powers of two, so multiplying by them
# is exact. Entry 0 is for the weights: its shift is 0 and its scale is a power of four.
cdef struct ColumnScaling:
    const double* shift
    const double* scale


# Statistics of all the rows that a block has validated.
cdef struct RowStats:
    Py_ssize_t valid_row_count
    Py_ssize_t first_missing_row  # or -1
    Py_ssize_t first_invalid_row  # infinite after scaling, or of negative weight; or -1
    # By lane, the product of the scaled weights, as mantissa 2^exponent.
    vec weight_mantissas
    vec weight_exponents
    uint64_t checksum  # the sum over blocks of a hash of their values and position


cdef struct RowBlock:
    const TableDescriptor* table
    const int64_t* order  # the table row at each position, or NULL for the identity
    ColumnScaling scaling
    Py_ssize_t column_count  # table.column_count + 1
    Py_ssize_t row_capacity
    Py_ssize_t column_stride  # in vectors
    Py_ssize_t vector_count  # vectors in use in each column
    vec* data
    double* checksum_coefficients  # the factor of each column in a row's checksum value
    RowStats stats


cdef inline double* get_column(const RowBlock* block, Py_ssize_t j) noexcept nogil:
    return <double*>(block.data + j * block.column_stride)


cdef inline Py_ssize_t choose_row_capacity(Py_ssize_t column_count) noexcept nogil:
    """Return the rows in a block. It divides 256, the granularity of the threads' row ranges."""
    return 128 if column_count <= 10 else 256


cdef inline int init_row_block(
    RowBlock* block,
    const TableDescriptor* table,
    ColumnScaling scaling,
    Py_ssize_t row_capacity,
    list allocations,
) except -1:
    cdef Py_ssize_t j
    block.table = table
    block.order = NULL
    block.scaling = scaling
    block.column_count = table.column_count + 1
    block.row_capacity = count_vectors(row_capacity) * LANES
    # An odd number of cache lines, so that the columns map to different cache sets.
    block.column_stride = ((block.row_capacity + 7) // 8 | 1) * 8 // LANES
    block.data = <vec*>allocate(
        allocations, count_vectors(block.column_count) * LANES * block.column_stride * sizeof(vec)
    )
    block.checksum_coefficients = <double*>allocate(
        allocations, block.column_count * sizeof(double)
    )
    for j in range(block.column_count):
        block.checksum_coefficients[j] = 1 / (1.6180339887 + 0.0732050807 * j)
    block.stats.valid_row_count = 0
    block.stats.checksum = 0
    block.stats.first_missing_row = -1
    block.stats.first_invalid_row = -1
    block.stats.weight_mantissas = splat(1)
    block.stats.weight_exponents = splat(0)
    return 0


cdef inline ColumnScaling get_checked_scaling(
    table, cnp.ndarray scaling, Py_ssize_t start, Py_ssize_t stop
) except *:
    """Return `scaling` as a struct, after checking its size and the row range against `table`."""
    cdef Py_ssize_t column_count = get_descriptor(table).column_count + 1
    cdef Py_ssize_t row_count = get_descriptor(table).row_count
    cdef const double* shift = get_float64_data(scaling, 2 * column_count)
    if not 0 <= start <= stop <= row_count:
        raise IndexError(f"rows {start} to {stop} are outside a table of {row_count} rows")
    return ColumnScaling(shift, shift + column_count)


cdef inline list init_range_block(
    RowBlock* block,
    table,
    cnp.ndarray scaling,
    Py_ssize_t start,
    Py_ssize_t stop,
    Py_ssize_t row_capacity=0,
):
    """Initialize `block` for rows [start, stop) of a `ColumnTable`, and return its allocations."""
    cdef list allocations = []
    cdef const TableDescriptor* descriptor = get_descriptor(table)
    if row_capacity == 0:
        row_capacity = choose_row_capacity(descriptor.column_count + 1)
    row_capacity = max(1, min(row_capacity, stop - start))
    init_row_block(
        block,
        descriptor,
        get_checked_scaling(table, scaling, start, stop),
        row_capacity,
        allocations,
    )
    return allocations


cdef inline double compute_log_weight_sum(const RowBlock* block) noexcept nogil:
    cdef double product = 1
    cdef int lane
    for lane in range(LANES):
        product *= get_lane(block.stats.weight_mantissas, lane)
    return log(product) + sum_lanes(block.stats.weight_exponents) * 0.6931471805599453  # log(2)


cdef inline tuple export_row_stats(const RowBlock* block):
    """Return the fields of `betahat.engine.runtime.reduction.RowStats`."""
    return (
        block.stats.valid_row_count,
        block.stats.first_missing_row,
        block.stats.first_invalid_row,
        compute_log_weight_sum(block),
        block.stats.checksum,
    )


cdef inline ReadRequest* init_read_request(
    ReadRequest* request,
    const RowBlock* block,
    Py_ssize_t j,
    Py_ssize_t start,
    Py_ssize_t count,
    bint apply_shift,
) noexcept nogil:
    """Set `request` to read column j of the block, and return it."""
    cdef double scale = block.scaling.scale[j]
    request.start = start
    request.row_indices = block.order + start if block.order != NULL else NULL
    request.count = count
    request.scale = scale
    request.scaled_shift = block.scaling.shift[j] * scale if apply_shift else 0
    request.output = get_column(block, j)
    return request


cdef inline void load_rows(
    RowBlock* block, Py_ssize_t start, Py_ssize_t count, bint apply_shift
) noexcept nogil:
    """Read positions [start, start + count) into the block, without validating them."""
    cdef const TableDescriptor* table = block.table
    cdef ReadRequest request, next_request
    cdef bint can_read_pairs = block.order == NULL and count % LANES == 0
    cdef Py_ssize_t i, j
    block.vector_count = count_vectors(count)
    if count % LANES:
        for j in range(block.column_count):
            block.data[j * block.column_stride + block.vector_count - 1] = splat(0)
    if table.weights != NULL:
        read_column(
            table.weights, init_read_request(&request, block, 0, start, count, apply_shift=False)
        )
    else:
        for i in range(count // LANES):
            block.data[i] = splat(1)
        for i in range(count - count % LANES, count):
            get_column(block, 0)[i] = 1
    j = 1
    while j < block.column_count:
        if (
            can_read_pairs
            and j < table.column_count
            and is_interleaved_pair(&table.columns[j - 1], &table.columns[j])
        ):
            read_interleaved_pair(
                table.columns[j - 1].chunks,
                init_read_request(&request, block, j, start, count, apply_shift),
                init_read_request(&next_request, block, j + 1, start, count, apply_shift),
            )
            j += 2
        else:
            read_column(
                &table.columns[j - 1],
                init_read_request(&request, block, j, start, count, apply_shift),
            )
            j += 1


cdef inline void exclude_row(
    RowBlock* block, Py_ssize_t block_row, Py_ssize_t position
) noexcept nogil:
    """Zero a row of the block, and record in `block.stats` whether it is missing or invalid."""
    cdef double* value = get_column(block, 0) + block_row
    cdef bint is_missing = False
    cdef bint is_invalid = value[0] < 0
    cdef bint has_weight = value[0] > 0
    cdef Py_ssize_t row = get_row_index(block.order, position)
    cdef Py_ssize_t _column
    for _column in range(block.column_count):
        is_missing |= isnan(value[0]) != 0
        is_invalid |= isinf(value[0]) != 0
        value[0] = 0
        value += block.column_stride * LANES
    if is_missing and not 0 <= block.stats.first_missing_row < row:
        block.stats.first_missing_row = row
    # A finite row of positive weight gets here only if its checksum value overflowed.
    is_invalid |= has_weight and not is_missing
    if is_invalid and not 0 <= block.stats.first_invalid_row < row:
        block.stats.first_invalid_row = row
    block.stats.valid_row_count -= 1


cdef inline vec exclude_lanes(
    RowBlock* block, vec row_sums, Py_ssize_t vector, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    """Exclude the rows of `vector` that have a non-finite sum or no positive weight.

    Returns `row_sums` with those lanes set to 0.
    """
    cdef vec is_valid = mask_and(
        is_less(vector_abs(row_sums), splat(INFINITY)), is_less(splat(0), block.data[vector])
    )
    cdef vec flags = mask_and(is_valid, splat(1))
    cdef Py_ssize_t lane
    if not is_all_true(is_valid):
        for lane in range(min(<Py_ssize_t>LANES, count - vector * LANES)):
            if get_lane(flags, lane) == 0:
                exclude_row(block, vector * LANES + lane, start + vector * LANES + lane)
    return mask_and(is_valid, row_sums)


cdef inline unrolled validate_vectors(
    RowBlock* block,
    Py_ssize_t first_vector,
    int vector_count,
    Py_ssize_t start,
    Py_ssize_t count,
    vec* checksum,
) noexcept nogil:
    """Validate `vector_count` vectors (the constant 1 or 8), and add them to a Fletcher checksum.

    Both steps use one linear combination of each row, which is finite only if every entry is.
    """
    cdef vec row_sums[8]
    cdef const vec* column = block.data + first_vector
    cdef vec zero = splat(0)
    cdef vec has_weight = is_equal(zero, zero)
    cdef vec coefficient = splat(block.checksum_coefficients[0])
    cdef vec total
    cdef Py_ssize_t j
    cdef int m
    for m in range(vector_count):
        row_sums[m] = column[m] * coefficient
        if block.table.weights != NULL:
            has_weight = mask_and(has_weight, is_less(zero, column[m]))
    for j in range(1, block.column_count):
        column += block.column_stride
        coefficient = splat(block.checksum_coefficients[j])
        for m in range(vector_count):
            row_sums[m] = muladd(column[m], coefficient, row_sums[m])
    total = row_sums[0]
    if vector_count == 8:
        total = ((total + row_sums[1]) + (row_sums[2] + row_sums[3])) + (
            (row_sums[4] + row_sums[5]) + (row_sums[6] + row_sums[7])
        )
    if not is_all_true(mask_and(has_weight, is_less(vector_abs(total), splat(INFINITY)))):
        for m in range(vector_count):
            row_sums[m] = exclude_lanes(block, row_sums[m], first_vector + m, start, count)
    for m in range(vector_count):
        checksum[0] = add_bits(checksum[0], row_sums[m])
        checksum[1] = add_bits(checksum[1], checksum[0])


cdef inline void update_checksum(RowBlock* block, vec values, Py_ssize_t seed) noexcept nogil:
    """Add a hash of the lanes of `values` and of `seed` to the block's checksum."""
    cdef uint64_t word = 0
    cdef uint64_t state = seed
    cdef double value
    cdef int lane
    for lane in range(LANES):
        value = get_lane(values, lane)
        memcpy(&word, &value, sizeof(word))
        state = (state ^ word) * 0x9E3779B97F4A7C15ULL
        state ^= state >> 32
    block.stats.checksum += state


cdef inline void validate_rows(RowBlock* block, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    """Exclude the missing, invalid and zero-weight rows, and add the others to the checksum."""
    cdef vec checksum[2]
    cdef Py_ssize_t unrolled_stop = block.vector_count - block.vector_count % 8
    cdef Py_ssize_t v
    checksum[0] = checksum[1] = splat(0)
    block.stats.valid_row_count += count
    for v in range(0, unrolled_stop, 8):
        validate_vectors(block, v, 8, start, count, checksum)
    for v in range(unrolled_stop, block.vector_count):
        validate_vectors(block, v, 1, start, count, checksum)
    update_checksum(block, add_bits(checksum[0], checksum[1]), start)


cdef inline void pack_block(RowBlock* block, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    """Load and validate positions [start, start + count) as [w z], with z rounded to double."""
    load_rows(block, start, count, apply_shift=True)
    validate_rows(block, start, count)


cdef inline unrolled update_weight_product(
    RowBlock* block, Py_ssize_t first_vector, Py_ssize_t vector_count
) noexcept nogil:
    cdef const vec* weights = block.data + first_vector
    cdef vec product = block.stats.weight_mantissas
    cdef vec exponents = block.stats.weight_exponents
    cdef vec weight
    cdef Py_ssize_t m
    for m in range(vector_count):
        weight = weights[m] * splat(2.0 ** 64)  # the bit operations below need a normal number
        product *= get_mantissa(weight)
        exponents += mask_and(is_less(splat(0), weight), get_exponent(weight) - splat(64))
    block.stats.weight_mantissas = get_mantissa(product)
    block.stats.weight_exponents = exponents + get_exponent(product)


cdef inline unrolled apply_vector_weights(
    RowBlock* block, Py_ssize_t first_vector, int vector_count
) noexcept nogil:
    cdef vec sqrt_weights[4]
    cdef vec* column = block.data + first_vector
    cdef Py_ssize_t column_stride = block.column_stride
    cdef Py_ssize_t _column
    cdef int m
    update_weight_product(block, first_vector, vector_count)
    for m in range(vector_count):
        column[m] = sqrt_weights[m] = vector_sqrt(column[m])
    for _column in range(1, block.column_count):
        column += column_stride
        for m in range(vector_count):
            column[m] *= sqrt_weights[m]


cdef inline void apply_weights(RowBlock* block) noexcept nogil:
    """Replace each row [w z] by sqrt(w) [1 z], whose Gram matrix is the weighted moments."""
    cdef Py_ssize_t unrolled_stop = block.vector_count - block.vector_count % 4
    cdef Py_ssize_t v
    for v in range(0, unrolled_stop, 4):
        apply_vector_weights(block, v, 4)
    for v in range(unrolled_stop, block.vector_count):
        apply_vector_weights(block, v, 1)


cdef inline void pack_weighted_block(
    RowBlock* block, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Pack as many of positions [start, stop) as the block holds, as sqrt(w) [1 z]."""
    pack_block(block, start, min(block.row_capacity, stop - start))
    if block.table.weights != NULL:
        apply_weights(block)


cdef inline void pack_double_double_block(
    RowBlock* block,
    Py_ssize_t start,
    Py_ssize_t count,
    DoubleDouble* unweighted,
    DoubleDouble* weighted,
) noexcept nogil:
    """Pack as `pack_block` does, and also write the rows in double-double, in the block's layout.

    `unweighted` receives [1 z], with the shift subtracted exactly. If the table has weights,
    `weighted` receives w [1 z].
    """
    cdef Py_ssize_t vector_count = count_vectors(count)
    cdef Py_ssize_t previous_valid_count = block.stats.valid_row_count
    cdef const vec* weights = block.data
    cdef vec zero = splat(0)
    cdef vec is_valid, offset
    cdef vec* column
    cdef DoubleDouble* output
    cdef DoubleDouble value
    cdef Py_ssize_t v, j
    load_rows(block, start, count, apply_shift=False)
    for j in range(1, block.column_count):
        offset = splat(-block.scaling.shift[j] * block.scaling.scale[j])
        column = block.data + j * block.column_stride
        output = unweighted + j * block.column_stride
        for v in range(vector_count):
            value = two_sum(column[v], mask_and(is_less(zero, weights[v]), offset))
            output[v] = value
            column[v] = value.hi
    validate_rows(block, start, count)
    for v in range(vector_count):
        unweighted[v] = DoubleDouble(mask_and(is_less(zero, weights[v]), splat(1)), zero)
    if block.stats.valid_row_count - previous_valid_count < count:
        for j in range(1, block.column_count):
            output = unweighted + j * block.column_stride
            for v in range(vector_count):
                is_valid = is_less(zero, weights[v])
                output[v] = DoubleDouble(
                    mask_and(is_valid, output[v].hi), mask_and(is_valid, output[v].lo)
                )
    if block.table.weights != NULL:
        update_weight_product(block, 0, vector_count)
        for j in range(block.column_count):
            for v in range(vector_count):
                value = multiply_unnormalized(
                    unweighted[j * block.column_stride + v], DoubleDouble(weights[v], zero)
                )
                weighted[j * block.column_stride + v] = value
