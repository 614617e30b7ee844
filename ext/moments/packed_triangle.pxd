# Moments of p columns in a layout for rank-1 updates, with adjacent columns in the lanes.
#
# A packed triangle is the lower half of a symmetric matrix, stored by rows, with each row padded to
# a multiple of LANES. Under exponential decay there are two layers: the second triangle follows the
# first, and has the decay weights squared.

from core.double_double cimport (
    DoubleDouble,
    accumulate_product,
    add,
    multiply_unnormalized,
    number,
    set_number,
    two_sum,
)
from core.simd cimport LANES, count_vectors, splat, vec


# The number of valid rows in a set, and the sums of their decay weights.
cdef struct RowCounts:
    double row_count
    double decay_sum
    double squared_decay_sum


cdef inline RowCounts add_row_counts(RowCounts total, RowCounts other, double decay) noexcept nogil:
    """Return total + other, with the decay weights of `other` multiplied by `decay`."""
    total.row_count += other.row_count
    total.decay_sum += other.decay_sum * decay
    total.squared_decay_sum += other.squared_decay_sum * decay * decay
    return total


cdef inline Py_ssize_t get_row_offset(Py_ssize_t i) noexcept nogil:
    """Return the offset of row i, in vectors. A triangle has get_row_offset(p) vectors."""
    cdef Py_ssize_t full_vectors = i // LANES
    return (
        LANES * full_vectors * (full_vectors + 1) // 2
        + (i - full_vectors * LANES) * (full_vectors + 1)
    )


cdef inline Py_ssize_t get_entry_byte_offset(
    Py_ssize_t i, Py_ssize_t j, Py_ssize_t part_count
) noexcept nogil:
    """Return the offset of entry (i, j <= i). `part_count` is 2 in double-double, otherwise 1."""
    return (get_row_offset(i) + j // LANES) * part_count * sizeof(vec) + j % LANES * sizeof(double)


cdef inline double* get_entry_pointer(const number* row, Py_ssize_t j) noexcept nogil:
    """Return the address of entry j of `row`. A double-double's low part is at index LANES."""
    return <double*>(row + j // LANES) + j % LANES


cdef inline double get_triangle_entry(
    const DoubleDouble* triangle, Py_ssize_t i, Py_ssize_t j
) noexcept nogil:
    """Return the high part of entry (i, j <= i)."""
    return get_entry_pointer(triangle + get_row_offset(i), j)[0]


cdef inline void set_entry(DoubleDouble* row, Py_ssize_t j, DoubleDouble value) noexcept nogil:
    """Set entry j of `row` to lane 0 of `value`."""
    get_entry_pointer(row, j)[0] = get_entry_pointer(&value, 0)[0]
    get_entry_pointer(row, j)[LANES] = get_entry_pointer(&value, 0)[LANES]


cdef inline DoubleDouble broadcast_entry(const DoubleDouble* row, Py_ssize_t j) noexcept nogil:
    """Return entry j of `row` in every lane."""
    cdef const double* entry = get_entry_pointer(row, j)
    return DoubleDouble(splat(entry[0]), splat(entry[LANES]))


cdef inline void clear_vectors(number* vectors, Py_ssize_t vector_count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(vector_count):
        set_number(vectors + i, splat(0))


cdef inline void add_triangles(
    DoubleDouble* total,
    const DoubleDouble* left,
    const DoubleDouble* right,
    Py_ssize_t vector_count,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(vector_count):
        total[i] = add(left[i], right[i])


cdef inline void pack_scaling(
    vec* packed_scaling, Py_ssize_t p, const double* shift, const double* scale
) noexcept nogil:
    """Write two padded rows, scales then offsets, such that [w x] scales + offsets = [1 z]."""
    cdef Py_ssize_t padded_count = count_vectors(p) * LANES
    cdef double* output = <double*>packed_scaling
    cdef Py_ssize_t j
    for j in range(padded_count):
        output[j] = scale[j] if 0 < j < p else 0
        output[padded_count + j] = -shift[j] * scale[j] if 0 < j < p else 0
    output[padded_count] = 1


cdef inline void add_outer_product(
    DoubleDouble* result,
    const DoubleDouble* addend,
    Py_ssize_t p,
    int layer_count,
    const vec* row,
    const vec* packed_scaling,
    double weight,
    double decay,
    DoubleDouble* work,
) noexcept nogil:
    """Set result = addend + weight decay [1 z][1 z]', where z is `row` after `packed_scaling`.

    The result is unnormalized until the next `add`. `work` holds two padded rows.
    """
    cdef Py_ssize_t vectors_per_row = count_vectors(p)
    cdef DoubleDouble* z = work
    cdef DoubleDouble* weighted = work + vectors_per_row
    cdef DoubleDouble factor
    cdef Py_ssize_t offset = 0
    cdef Py_ssize_t i, v
    cdef int _layer
    for v in range(vectors_per_row):
        z[v] = two_sum(row[v] * packed_scaling[v], packed_scaling[vectors_per_row + v])
    for _layer in range(layer_count):
        weight *= decay
        for v in range(vectors_per_row):
            weighted[v] = multiply_unnormalized(z[v], DoubleDouble(splat(weight), splat(0)))
        for i in range(p):
            factor = broadcast_entry(weighted, i)
            for v in range(i // LANES + 1):
                result[offset + v] = accumulate_product(addend[offset + v], factor, z[v])
            offset += i // LANES + 1
