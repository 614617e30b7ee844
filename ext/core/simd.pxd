# The SIMD vector type and its operations.
#
# Cython treats `vec` as a double, so ordinary arithmetic on it compiles to full-width instructions.
# Constants need `splat`, and comparisons return masks instead of booleans.

from libc.math cimport INFINITY
from libc.stdint cimport int32_t


cdef extern from "core/simd.h" nogil:
    ctypedef double vec
    # The return type `void`, for a function that is always inlined so that its loops over constant
    # arguments unroll.
    ctypedef void unrolled "UNROLLED"
    # The return type `void`, for a function that is never inlined, because its loops would spill
    # registers in a large caller.
    ctypedef void outlined "OUTLINED"

    enum:
        LANES
        HAS_FMA
        REGISTER_COUNT
        SPECIALIZE_SMALL_FITS

    vec splat(double value)
    double get_lane(vec vector, Py_ssize_t lane)
    vec load_doubles(const char* address, Py_ssize_t stride)
    vec load_floats(const char* address, Py_ssize_t stride)
    void load_pair(const char* address, Py_ssize_t stride, vec* first, vec* second)
    void gather_pair(
        const double* table, const int32_t* codes, Py_ssize_t stride, vec* first, vec* second
    )
    void prefetch(const void* address)

    vec muladd(vec a, vec b, vec c)
    vec vector_sqrt(vec vector)
    vec vector_abs(vec vector)
    vec add_bits(vec a, vec b)
    vec get_mantissa(vec vector)
    vec get_exponent(vec vector)

    vec is_less(vec a, vec b)
    vec is_less_equal(vec a, vec b)
    vec is_equal(vec a, vec b)
    vec mask_and(vec a, vec b)
    vec mask_or(vec a, vec b)
    vec vector_select(vec mask, vec if_true, vec if_false)
    bint is_all_true(vec mask)


cdef inline bint is_any_true(vec mask) noexcept nogil:
    return not is_all_true(is_equal(mask_and(mask, splat(1)), splat(0)))


cdef inline double load_lane(const vec* vector, int lane) noexcept nogil:
    """Return one lane by a scalar load. With a variable lane, `get_lane` can copy the vector."""
    return (<const double*>vector)[lane]


cdef inline void store_lane(vec* vector, int lane, double value) noexcept nogil:
    (<double*>vector)[lane] = value


cdef inline double sum_lanes(vec vector) noexcept nogil:
    cdef double total = get_lane(vector, 0)
    cdef int lane
    for lane in range(1, LANES):
        total += get_lane(vector, lane)
    return total


cdef inline Py_ssize_t count_vectors(Py_ssize_t value_count) noexcept nogil:
    """Return the number of vectors needed to hold `value_count` doubles."""
    return (value_count + LANES - 1) // LANES


cdef inline bint is_all_finite(const vec* values, Py_ssize_t vector_count) noexcept nogil:
    cdef vec is_finite = is_equal(splat(0), splat(0))
    cdef Py_ssize_t i
    for i in range(vector_count):
        is_finite = mask_and(is_finite, is_less(vector_abs(values[i]), splat(INFINITY)))
    return is_all_true(is_finite)
