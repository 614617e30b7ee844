# Reads rows of one column, of any dtype and layout, as the doubles x scale - scaled_shift.
#
# Missing values become NaN. Virtual columns are evaluated here, so no later stage sees them.

from libc.math cimport NAN
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from core.simd cimport (
    LANES,
    gather_pair,
    load_doubles,
    load_floats,
    load_pair,
    muladd,
    splat,
    unrolled,
    vec,
)
from packing.column_descriptor cimport (
    MISSING_BYTES,
    NO_MASK,
    ColumnChunk,
    ColumnDescriptor,
    ComputedDescriptor,
    LookupDescriptor,
    ScaledOperand,
    find_chunk,
    get_address,
)


ctypedef fused element:
    double
    float
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t


cdef enum:
    MAX_COMPUTED_ROWS = 256  # rows of a computed column that are evaluated at once


# A request for `count` values: those of `row_indices`, or if that is NULL, the rows from `start`.
cdef struct ReadRequest:
    Py_ssize_t start
    const int64_t* row_indices
    Py_ssize_t count
    double scale
    double scaled_shift
    double* output


cdef inline Py_ssize_t get_requested_row(const ReadRequest* request, Py_ssize_t i) noexcept nogil:
    return request.start + i if request.row_indices == NULL else request.row_indices[i]


cdef inline vec load_elements(
    const element* first, Py_ssize_t row, Py_ssize_t stride
) noexcept nogil:
    if element is double:
        return load_doubles(<const char*>first + row * stride, stride)
    else:
        return load_floats(<const char*>first + row * stride, stride)


cdef inline unrolled convert_strided(
    const element* first, Py_ssize_t stride, const ReadRequest* request
) noexcept nogil:
    """Convert consecutive rows that are `stride` bytes apart, beginning with `first`."""
    cdef const char* address = <const char*>first
    cdef vec scale = splat(request.scale)
    cdef vec offset = splat(-request.scaled_shift)
    cdef vec values[4]
    cdef vec* output = <vec*>request.output
    cdef Py_ssize_t converted_count = 0
    cdef Py_ssize_t i, m
    cdef double value
    if element is double or element is float:
        converted_count = request.count - request.count % (4 * LANES)
        for i in range(converted_count // (4 * LANES)):
            for m in range(4):
                values[m] = load_elements(first, (4 * i + m) * LANES, stride)
            for m in range(4):
                output[4 * i + m] = muladd(values[m], scale, offset)
        for i in range(converted_count // LANES, request.count // LANES):
            output[i] = muladd(load_elements(first, i * LANES, stride), scale, offset)
        converted_count = request.count - request.count % LANES
    for i in range(converted_count, request.count):
        value = <double>(<const element*>(address + i * stride))[0]
        request.output[i] = value * request.scale - request.scaled_shift


cdef inline void convert_values(
    const element* type_tag, const ColumnChunk* chunk, const ReadRequest* request
) noexcept nogil:
    """Convert the requested rows of `chunk`. `type_tag` is NULL, and only selects the dtype."""
    cdef const element* source
    cdef Py_ssize_t i
    if request.row_indices != NULL:
        for i in range(request.count):
            source = <const element*>get_address(chunk, request.row_indices[i])
            request.output[i] = <double>source[0] * request.scale - request.scaled_shift
        return
    source = <const element*>get_address(chunk, request.start)
    if chunk.stride == sizeof(element):
        convert_strided(source, sizeof(element), request)  # a constant stride gives vector loads
    else:
        convert_strided(source, chunk.stride, request)


cdef inline bint is_zero_word(const uint8_t* mask) noexcept nogil:
    """Return whether the 8 bytes at `mask` are all 0."""
    cdef uint64_t word = 0
    memcpy(&word, mask, sizeof(word))
    return word == 0


cdef inline void apply_missing_mask(
    const ColumnChunk* chunk, const ReadRequest* request
) noexcept nogil:
    """Write NaN for the masked rows. Skips up to 8 consecutive unmasked rows at a time."""
    cdef bint is_contiguous = request.row_indices == NULL and chunk.mask_stride == 1
    cdef Py_ssize_t i = 0
    cdef Py_ssize_t index
    while i < request.count:
        index = get_requested_row(request, i) - chunk.start
        if chunk.mask_kind == MISSING_BYTES:
            if is_contiguous and i + 8 <= request.count and is_zero_word(chunk.mask + index):
                i += 7
            elif chunk.mask[index * chunk.mask_stride]:
                request.output[i] = NAN
        else:
            index += chunk.first_bit
            if request.row_indices == NULL and chunk.mask[index >> 3] == 0xFF:
                i += 7 - (index & 7)
            elif not (chunk.mask[index >> 3] >> (index & 7)) & 1:
                request.output[i] = NAN
        i += 1


cdef inline void read_chunk(const ColumnChunk* chunk, const ReadRequest* request) noexcept nogil:
    """Read rows that all lie in `chunk`."""
    if chunk.kind == b"f":
        if chunk.item_size == 8:
            convert_values(<const double*>NULL, chunk, request)
        else:
            convert_values(<const float*>NULL, chunk, request)
    elif chunk.kind == b"i":
        if chunk.item_size == 8:
            convert_values(<const int64_t*>NULL, chunk, request)
        elif chunk.item_size == 4:
            convert_values(<const int32_t*>NULL, chunk, request)
        elif chunk.item_size == 2:
            convert_values(<const int16_t*>NULL, chunk, request)
        else:
            convert_values(<const int8_t*>NULL, chunk, request)
    elif chunk.item_size == 8:
        convert_values(<const uint64_t*>NULL, chunk, request)
    elif chunk.item_size == 4:
        convert_values(<const uint32_t*>NULL, chunk, request)
    elif chunk.item_size == 2:
        convert_values(<const uint16_t*>NULL, chunk, request)
    else:
        convert_values(<const uint8_t*>NULL, chunk, request)
    if chunk.mask_kind != NO_MASK:
        apply_missing_mask(chunk, request)


cdef inline void apply_lookup(
    const LookupDescriptor* descriptor, const ReadRequest* request
) noexcept nogil:
    """Evaluate a lookup column whose unscaled base, if any, is already in `request.output`."""
    cdef LookupDescriptor lookup = descriptor[0]
    cdef double* output = request.output
    cdef vec* output_vectors = <vec*>output
    cdef const int32_t* codes = lookup.codes + request.start
    cdef double scale = request.scale
    cdef double scaled_shift = request.scaled_shift
    cdef Py_ssize_t count = request.count
    cdef Py_ssize_t vectorized_count = 0
    cdef vec hi = splat(0)
    cdef vec lo = hi
    cdef const double* entry
    cdef double value
    cdef int32_t code
    cdef Py_ssize_t i
    if lookup.is_subtracted and request.row_indices == NULL:
        vectorized_count = count - count % LANES
        for i in range(vectorized_count // LANES):
            gather_pair(lookup.entries, codes + i * LANES, lookup.entry_stride, &hi, &lo)
            output_vectors[i] = muladd(
                (output_vectors[i] - hi) - lo, splat(scale), splat(-scaled_shift)
            )
    for i in range(vectorized_count, count):
        code = lookup.codes[get_requested_row(request, i)]
        entry = lookup.entries + code * lookup.entry_stride
        if code == lookup.missing_code:
            value = NAN
        elif lookup.is_subtracted:
            value = (output[i] - entry[0]) - entry[1]
        else:
            value = entry[0] if lookup.base == NULL else entry[0] * output[i]
        output[i] = value * scale - scaled_shift


cdef inline void read_operand(
    const ScaledOperand* operand,
    Py_ssize_t start,
    const int64_t* row_indices,
    Py_ssize_t count,
    double* output,
) noexcept nogil:
    cdef ReadRequest request = ReadRequest(
        start=start,
        row_indices=row_indices,
        count=count,
        scale=operand.scale,
        scaled_shift=operand.scaled_shift,
        output=output,
    )
    read_column(operand.column, &request)


cdef inline Py_ssize_t get_previous_row(
    const ComputedDescriptor* computed, Py_ssize_t row
) noexcept nogil:
    """Return the row that precedes `row` in its series, or -1."""
    return row - 1 if computed.previous_rows == NULL else computed.previous_rows[row]


cdef inline void read_computed_column(
    const ComputedDescriptor* descriptor, ReadRequest request
) noexcept nogil:
    """Evaluate up to MAX_COMPUTED_ROWS rows of a product or an AR(1) transform."""
    cdef ComputedDescriptor computed = descriptor[0]
    cdef double values[MAX_COMPUTED_ROWS + 1]
    cdef int64_t previous_rows[MAX_COMPUTED_ROWS]
    cdef double* output = request.output
    cdef double value
    cdef Py_ssize_t i
    if computed.right.column != NULL:
        read_operand(&computed.left, request.start, request.row_indices, request.count, output)
        read_operand(&computed.right, request.start, request.row_indices, request.count, values)
        for i in range(request.count):
            output[i] = output[i] * values[i] * request.scale - request.scaled_shift
    elif computed.previous_rows == NULL and request.row_indices == NULL and request.start > 0:
        # The rows are consecutive, so one read gives both the current and the previous values.
        read_operand(&computed.left, request.start - 1, NULL, request.count + 1, values)
        for i in range(request.count):
            value = computed.current_factor * values[i + 1] + computed.previous_factor * values[i]
            output[i] = value * request.scale - request.scaled_shift
    else:
        for i in range(request.count):
            previous_rows[i] = max(0, get_previous_row(&computed, get_requested_row(&request, i)))
        read_operand(&computed.left, request.start, request.row_indices, request.count, output)
        read_operand(&computed.left, 0, previous_rows, request.count, values)
        for i in range(request.count):
            if get_previous_row(&computed, get_requested_row(&request, i)) < 0:
                value = computed.first_row_factor * output[i]
            else:
                value = computed.current_factor * output[i] + computed.previous_factor * values[i]
            output[i] = value * request.scale - request.scaled_shift


cdef inline void read_column(const ColumnDescriptor* column, ReadRequest* request) noexcept nogil:
    """Read the requested rows, splitting them at chunk boundaries. Overwrites `request`."""
    cdef Py_ssize_t remaining_count = request.count
    cdef const ColumnChunk* chunk
    cdef ReadRequest base_request
    if column.lookup != NULL:
        if column.lookup.base != NULL:
            base_request = request[0]
            base_request.scale = 1
            base_request.scaled_shift = 0
            read_column(column.lookup.base, &base_request)
        apply_lookup(column.lookup, request)
        return
    while remaining_count > 0:
        chunk = find_chunk(column, get_requested_row(request, 0))
        if column.computed != NULL:
            request.count = min(remaining_count, <Py_ssize_t>MAX_COMPUTED_ROWS)
            read_computed_column(column.computed, request[0])
        else:
            if request.row_indices == NULL:
                request.count = min(remaining_count, chunk.stop - request.start)
            else:
                request.count = remaining_count if column.chunk_count == 1 else 1
                while (
                    request.count < remaining_count
                    and chunk.start <= request.row_indices[request.count] < chunk.stop
                ):
                    request.count += 1
            read_chunk(chunk, request)
        remaining_count -= request.count
        request.output += request.count
        request.start += request.count
        if request.row_indices != NULL:
            request.row_indices += request.count


cdef inline bint is_interleaved_pair(
    const ColumnDescriptor* left, const ColumnDescriptor* right
) noexcept nogil:
    """Return whether two float64 columns are adjacent within each row, as in a C-order matrix."""
    cdef const ColumnChunk* left_chunk = left.chunks
    cdef const ColumnChunk* right_chunk = right.chunks
    return (
        right_chunk.values == left_chunk.values + sizeof(double)
        and left_chunk.stride == right_chunk.stride
        and left.chunk_count == right.chunk_count == 1
        and left_chunk.mask_kind == right_chunk.mask_kind == NO_MASK
        and left.lookup == right.lookup == NULL
        and left.computed == right.computed == NULL
        and left_chunk.kind == right_chunk.kind == b"f"
        and left_chunk.item_size == right_chunk.item_size == 8
    )


cdef inline void read_interleaved_pair(
    const ColumnChunk* left_chunk, const ReadRequest* left, const ReadRequest* right
) noexcept nogil:
    """Read two interleaved columns at once. The rows are consecutive, and a multiple of LANES."""
    cdef const char* address = get_address(left_chunk, left.start)
    cdef Py_ssize_t stride = left_chunk.stride
    cdef vec left_values = splat(0)
    cdef vec right_values = left_values
    cdef vec left_scale = splat(left.scale)
    cdef vec left_offset = splat(-left.scaled_shift)
    cdef vec right_scale = splat(right.scale)
    cdef vec right_offset = splat(-right.scaled_shift)
    cdef vec* left_output = <vec*>left.output
    cdef vec* right_output = <vec*>right.output
    cdef Py_ssize_t i
    for i in range(left.count // LANES):
        load_pair(address + i * LANES * stride, stride, &left_values, &right_values)
        left_output[i] = muladd(left_values, left_scale, left_offset)
        right_output[i] = muladd(right_values, right_scale, right_offset)
