# Moments of p columns for LANES independent sets of rows, one set in each lane.
#
# They are an array of vectors: the fields of RowCounts (only the first without decay), then the
# lower triangle by rows. Under decay a second triangle follows, without the response's row.

from core.simd cimport is_less, load_doubles, load_lane, mask_and, muladd, splat, unrolled, vec
from moments.packed_triangle cimport RowCounts


# The moments left + right, of columns from which `shift` was subtracted.
cdef struct LaneMomentSum:
    const vec* shift
    const vec* left
    const vec* right


# Rows by lane: column j of row i in a lane is at data[j column_stride + lane lane_stride + i].
cdef struct LaneRows:
    double* data
    Py_ssize_t lane_stride
    Py_ssize_t column_stride


cdef inline Py_ssize_t get_triangle_start(int layer_count) noexcept nogil:
    """Return the index of the first triangle, which is the number of counts."""
    return 3 if layer_count == 2 else 1


cdef inline Py_ssize_t count_lane_entries(Py_ssize_t p, int layer_count) noexcept nogil:
    return get_triangle_start(layer_count) + (p * p if layer_count == 2 else p * (p + 1) // 2)


cdef inline RowCounts get_lane_counts(
    const vec* left, const vec* right, int layer_count, int lane
) noexcept nogil:
    """Return the counts of left + right in one lane."""
    cdef RowCounts counts = RowCounts(load_lane(left, lane) + load_lane(right, lane), 0, 0)
    if layer_count == 2:
        counts.decay_sum = load_lane(left + 1, lane) + load_lane(right + 1, lane)
        counts.squared_decay_sum = load_lane(left + 2, lane) + load_lane(right + 2, lane)
    return counts


cdef inline unrolled add_lane_rows(
    vec* result,
    const vec* addend,
    Py_ssize_t p,
    int layer_count,
    LaneRows rows,
    Py_ssize_t row,
    const vec* shift,
    vec decay,
    vec* z,
) noexcept nogil:
    """Set result = addend + the moments of `row` of each lane. `z` is p vectors of work."""
    cdef const double* values = rows.data + row
    cdef Py_ssize_t lane_bytes = rows.lane_stride * sizeof(double)
    cdef vec weight = load_doubles(<const char*>values, lane_bytes)
    cdef vec is_valid = is_less(splat(0), weight)
    cdef vec factor
    cdef Py_ssize_t index = get_triangle_start(layer_count)
    cdef Py_ssize_t i, j
    cdef int layer
    for j in range(1, p):
        z[j] = load_doubles(<const char*>(values + j * rows.column_stride), lane_bytes) - shift[j]
    result[0] = addend[0] + mask_and(is_valid, splat(1))
    if layer_count == 2:
        result[1] = addend[1] + mask_and(is_valid, decay)
        result[2] = addend[2] + mask_and(is_valid, decay * decay)
    for layer in range(layer_count):
        if layer_count == 2:
            weight *= decay
        result[index] = addend[index] + weight
        index += 1
        for i in range(1, p - layer):
            factor = weight * z[i]
            result[index] = addend[index] + factor
            for j in range(1, i + 1):
                result[index + j] = muladd(factor, z[j], addend[index + j])
            index += i + 1
