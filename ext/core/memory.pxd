# Aligned allocation, and checked access to the data of NumPy arrays.
#
# Python owns all of this memory. `allocations` is a list of the objects that own a call's buffers,
# which are freed when the list is.

cimport numpy as cnp
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset


cdef inline void free_capsule(object capsule) noexcept:
    PyMem_RawFree(PyCapsule_GetPointer(capsule, NULL))


cdef inline void* allocate(list allocations, Py_ssize_t byte_count) except NULL:
    """Return uninitialized memory, aligned to a cache line, that `allocations` keeps alive."""
    cdef void* memory = PyMem_RawMalloc(byte_count + 63)
    if memory == NULL:
        raise MemoryError
    allocations.append(PyCapsule_New(memory, NULL, free_capsule))
    return <void*>((<size_t>memory + 63) & ~<size_t>63)


cdef inline void* allocate_zeroed(list allocations, Py_ssize_t byte_count) except NULL:
    return memset(allocate(allocations, byte_count), 0, byte_count)


cdef inline cnp.ndarray make_zeros(
    Py_ssize_t layer_count, Py_ssize_t row_count, Py_ssize_t column_count
):
    """Return a float64 array of zeros, without the first axis if `layer_count` is 1.

    Writes the zeros explicitly: a new page that is read before it is written faults twice, and
    the second fault stalls every thread.
    """
    cdef cnp.npy_intp[3] shape = [layer_count, row_count, column_count]
    cdef int first_axis = layer_count == 1
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(
        3 - first_axis, &shape[first_axis], cnp.NPY_FLOAT64, 0
    )
    cdef Py_ssize_t byte_count = cnp.PyArray_NBYTES(result)
    if byte_count < 1 << 18:
        memset(cnp.PyArray_DATA(result), 0, byte_count)
    else:
        with nogil:
            memset(cnp.PyArray_DATA(result), 0, byte_count)
    return result


cdef inline cnp.ndarray make_aligned_zeros(Py_ssize_t row_count, Py_ssize_t column_count):
    """Return a matrix of zeros aligned to a cache line, so that no vector spans two lines."""
    cdef cnp.ndarray padded = make_zeros(1, 1, row_count * column_count + 7)
    cdef Py_ssize_t offset = -<size_t>cnp.PyArray_DATA(padded) % 64 // sizeof(double)
    return padded[0, offset : offset + row_count * column_count].reshape(row_count, column_count)


cdef inline double* get_float64_data(cnp.ndarray array, Py_ssize_t size) except? NULL:
    """Return the data of `array`, which must be C-contiguous float64 with `size` elements."""
    if not (
        cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64
        and cnp.PyArray_IS_C_CONTIGUOUS(array)
        and cnp.PyArray_SIZE(array) == size
    ):
        raise ValueError(f"a kernel expected a C-contiguous float64 array of size {size}")
    return <double*>cnp.PyArray_DATA(array)


cdef inline const int64_t* get_int64_data(cnp.ndarray array) except? NULL:
    """Return the data of `array`, which must be C-contiguous int64, or NULL if it is None."""
    if array is None:
        return NULL
    if not (
        cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), cnp.NPY_INT64)
        and cnp.PyArray_ISCARRAY_RO(array)
    ):
        raise ValueError("a kernel expected a C-contiguous int64 array")
    return <const int64_t*>cnp.PyArray_DATA(array)


cdef inline const int32_t* get_int32_data(cnp.ndarray array) except? NULL:
    """Return the data of `array`, which must be C-contiguous int32."""
    if array is None or not (
        cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), cnp.NPY_INT32)
        and cnp.PyArray_ISCARRAY_RO(array)
    ):
        raise ValueError("a kernel expected a C-contiguous int32 array")
    return <const int32_t*>cnp.PyArray_DATA(array)


cdef inline const uint8_t* get_byte_data(cnp.ndarray array) except? NULL:
    """Return the data of `array`, which must be C-contiguous bytes, or NULL if it is None."""
    if array is None:
        return NULL
    if cnp.PyArray_ITEMSIZE(array) != 1 or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise ValueError("a kernel expected a C-contiguous array of 1-byte elements")
    return <const uint8_t*>cnp.PyArray_DATA(array)
