# A two-stack queue of ScaledMoments, which gives the total of a sliding range without subtraction.

from cpython.mem cimport PyMem_RawRealloc
from libc.string cimport memcpy, memmove

from moments.scaled_moments cimport MomentLayout, ScaledMoments, clear_moments, merge_moments


# The moments of blocks of rows, oldest first. Each of the first `front_length` items is the total
# of its block and the later blocks of the front stack. `back_total` is the total of the others.
cdef struct MomentQueue:
    char* items  # from PyMem_RawRealloc; the caller frees it
    Py_ssize_t capacity
    Py_ssize_t first_index
    Py_ssize_t front_length
    Py_ssize_t length
    ScaledMoments* back_total


cdef inline ScaledMoments* get_queue_item(
    const MomentQueue* queue, const MomentLayout* layout, Py_ssize_t index
) noexcept nogil:
    return <ScaledMoments*>(queue.items + (queue.first_index + index) * layout.byte_count)


cdef inline void clear_queue(MomentQueue* queue) noexcept nogil:
    queue.first_index = queue.front_length = queue.length = 0
    clear_moments(queue.back_total)


cdef inline int enqueue_moments(
    MomentQueue* queue, const MomentLayout* layout, const ScaledMoments* moments
) except -1 nogil:
    cdef void* resized
    if queue.first_index + queue.length == queue.capacity:
        if queue.first_index > queue.length // 8:
            memmove(queue.items, get_queue_item(queue, layout, 0), queue.length * layout.byte_count)
            queue.first_index = 0
        else:
            queue.capacity += queue.capacity // 4 + 4
            resized = PyMem_RawRealloc(queue.items, queue.capacity * layout.byte_count)
            if resized == NULL:
                with gil:
                    raise MemoryError
            queue.items = <char*>resized
    memcpy(get_queue_item(queue, layout, queue.length), moments, layout.byte_count)
    queue.length += 1
    merge_moments(queue.back_total, moments, layout)
    return 0


cdef inline void dequeue_moments(MomentQueue* queue, const MomentLayout* layout) noexcept nogil:
    """Remove the oldest block. If the front stack is empty, first move the back stack to it."""
    cdef Py_ssize_t i
    if queue.front_length == 0:
        for i in range(queue.length - 2, 0, -1):
            merge_moments(
                get_queue_item(queue, layout, i), get_queue_item(queue, layout, i + 1), layout
            )
        queue.front_length = queue.length
        clear_moments(queue.back_total)
    queue.first_index += 1
    queue.front_length -= 1
    queue.length -= 1


cdef inline void merge_queue(
    ScaledMoments* total, const MomentQueue* queue, const MomentLayout* layout
) noexcept nogil:
    """Merge all the queued blocks into `total`."""
    merge_moments(total, queue.back_total, layout)
    if queue.front_length:
        merge_moments(total, get_queue_item(queue, layout, 0), layout)
