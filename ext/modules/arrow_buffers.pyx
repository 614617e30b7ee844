"""View an Arrow column's buffers as NumPy arrays, through the Arrow C stream interface.

The data frame libraries' `to_numpy` copies a column that has nulls or several chunks.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t

cnp.import_array()


cdef struct ArrowArray:
    int64_t length
    int64_t null_count
    int64_t offset
    int64_t n_buffers
    int64_t n_children
    void** buffers
    ArrowArray** children
    ArrowArray* dictionary
    void (*release)(ArrowArray*) noexcept
    void* private_data


cdef struct ArrowArrayStream:
    void* get_schema
    int (*get_next)(ArrowArrayStream*, ArrowArray*) noexcept
    const char* (*get_last_error)(ArrowArrayStream*) noexcept
    void (*release)(ArrowArrayStream*) noexcept
    void* private_data


cdef class ChunkBuffers:
    """Owns one Arrow chunk, and releases it when its last NumPy view is deleted."""

    cdef ArrowArray array

    def __dealloc__(self):
        if self.array.release != NULL:
            self.array.release(&self.array)

    cdef view_buffer(self, int index, cnp.npy_intp count, int type_number):
        cdef cnp.ndarray result = cnp.PyArray_SimpleNewFromData(
            1, &count, type_number, self.array.buffers[index]
        )
        cnp.PyArray_CLEARFLAGS(result, cnp.NPY_ARRAY_WRITEABLE)
        cnp.set_array_base(result, self)
        return result


def import_chunks(column, cnp.dtype dtype):
    """Return (values, validity bitmap or None, first bit) for each nonempty chunk of `column`."""
    capsule = column.__arrow_c_stream__()
    cdef ArrowArrayStream* stream = <ArrowArrayStream*>PyCapsule_GetPointer(
        capsule, "arrow_array_stream"
    )
    cdef ChunkBuffers buffers
    cdef int64_t start, stop
    chunks = []
    while True:
        buffers = ChunkBuffers.__new__(ChunkBuffers)
        if stream.get_next(stream, &buffers.array) != 0:
            raise ValueError("get_next failed on the Arrow stream of a column")
        if buffers.array.release == NULL:
            return chunks
        if buffers.array.length == 0:
            continue
        start = buffers.array.offset
        stop = start + buffers.array.length
        values = buffers.view_buffer(1, stop, dtype.type_num)
        validity = None
        if buffers.array.null_count != 0 and buffers.array.buffers[0] != NULL:
            validity = buffers.view_buffer(0, (stop + 7) // 8, cnp.NPY_UINT8)
        chunks.append((values[start:] if start else values, validity, start))
