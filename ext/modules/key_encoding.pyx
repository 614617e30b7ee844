"""Linear-time factorization of keys and counting sort, and scans for suspicious input values."""

import numpy as np

from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.math cimport fabs, fmax, isfinite, isnan
from libc.stdint cimport INT64_MAX, INT64_MIN, int32_t, int64_t, uint64_t


cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)


cdef enum:
    SAMPLE_SIZE = 2048  # rows from which the range of the values is estimated


def factorize_integers(const int64_t[:] values):
    """Return codes in order of first appearance, and the first row that has each code."""
    cdef Py_ssize_t row_count = values.shape[0]
    cdef Py_ssize_t step = row_count // SAMPLE_SIZE + 1
    cdef int64_t low = INT64_MAX
    cdef int64_t high = INT64_MIN
    cdef int64_t value
    cdef Py_ssize_t i
    for i in range((row_count + step - 1) // step):
        value = values[i * step]
        low = min(low, value if value != INT64_MIN else INT64_MAX)
        high = max(high, value)
    cdef uint64_t span = <uint64_t>high - <uint64_t>low
    cdef uint64_t margin = span // 4 + 32
    if low <= high and span < <uint64_t>row_count:
        result = factorize_in_range(values, <uint64_t>low - margin, span + 2 * margin)
        if result is not None:
            return result
    return factorize_by_hashing(values)


cdef tuple factorize_in_range(const int64_t[:] values, uint64_t low, uint64_t span):
    """Factorize with a direct table. Returns None if a value is outside [low, low + span).

    INT64_MIN marks a missing value, and is always accepted.
    """
    cdef Py_ssize_t row_count = values.shape[0]
    cdef Py_ssize_t row
    cdef uint64_t slot
    cdef int32_t count = 0
    cdef int32_t[::1] codes = np.empty(row_count, np.int32)
    cdef int32_t[::1] table = np.zeros(span + 1, np.int32)  # code + 1, or 0 if unused
    cdef int64_t[::1] first_rows = np.empty(span + 1, np.int64)
    with nogil:
        for row in range(row_count):
            slot = <uint64_t>values[row] - low
            if slot >= span:
                if values[row] != INT64_MIN:
                    with gil:
                        return None
                slot = span
            if table[slot] == 0:
                first_rows[count] = row
                count += 1
                table[slot] = count
            codes[row] = table[slot] - 1
    return np.asarray(codes), np.array(first_rows[:count])


cdef tuple factorize_by_hashing(const int64_t[:] values):
    """Factorize with a hash table, which grows fourfold whenever it is half full."""
    cdef Py_ssize_t row_count = values.shape[0]
    cdef Py_ssize_t row = 0
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t slot, mask, i
    cdef int bit_count = 10
    cdef int32_t[::1] codes = np.empty(row_count, np.int32)
    cdef int64_t[::1] first_rows = np.empty(0, np.int64)
    cdef int64_t[:, ::1] table  # open addressing: a value, then its code + 1
    cdef int64_t value
    while True:
        mask = (<Py_ssize_t>1 << bit_count) - 1
        table = np.zeros((mask + 1, 2), np.int64)
        first_rows = np.concatenate(
            [first_rows[:count], np.empty(mask // 2 + 1 - count, np.int64)]
        )
        with nogil:
            for i in range(count):
                slot = find_slot(&table[0, 0], values[first_rows[i]], bit_count)
                table[slot, 0] = values[first_rows[i]]
                table[slot, 1] = i + 1
            while row < row_count and 2 * count < mask:
                value = values[row]
                slot = find_slot(&table[0, 0], value, bit_count)
                if table[slot, 1] == 0:
                    first_rows[count] = row
                    count += 1
                    table[slot, 0] = value
                    table[slot, 1] = count
                codes[row] = <int32_t>(table[slot, 1] - 1)
                row += 1
        if row == row_count:
            return np.asarray(codes), np.asarray(first_rows[:count])
        bit_count += 2


cdef inline Py_ssize_t find_slot(
    const int64_t* table, int64_t value, int bit_count
) noexcept nogil:
    """Return the slot that holds `value`, or else the empty slot for it, by linear probing."""
    cdef Py_ssize_t slot = <uint64_t>value * 0x9E3779B97F4A7C15ULL >> (64 - bit_count)
    while table[2 * slot + 1] != 0 and table[2 * slot] != value:
        slot = (slot + 1) & ((<Py_ssize_t>1 << bit_count) - 1)
    return slot


def factorize_objects(list values):
    """Return codes in order of first appearance, and the distinct (hashable) values."""
    cdef Py_ssize_t row
    cdef int32_t[::1] codes = np.empty(len(values), np.int32)
    cdef dict code_by_value = {}
    for row in range(len(values)):
        code = code_by_value.get(values[row])
        if code is None:
            code = code_by_value[values[row]] = len(code_by_value)
        codes[row] = code
    return np.asarray(codes), list(code_by_value)


def is_nonblank_text(list values):
    """Return whether every value is a str with a character other than white space."""
    for value in values:
        if not isinstance(value, str) or len(<str>value) == 0:
            return False
        if (<str>value)[0].isspace() and value.isspace():
            return False
    return True


def hash_spellings(list texts, normalize):
    """Return an FNV-1a hash of each text that ignores ASCII case and white space.

    `normalize` is first applied to each text that is not ASCII.
    """
    cdef uint64_t[::1] hashes = np.empty(len(texts), np.uint64)
    cdef Py_ssize_t index, offset, size
    cdef const unsigned char* data
    cdef uint64_t state
    cdef unsigned char byte
    for index in range(len(texts)):
        text = texts[index]
        if not isinstance(text, str):
            raise TypeError(f"texts[{index}] is not a str")
        if not PyUnicode_IS_ASCII(text):
            text = normalize(text).encode("ascii", "backslashreplace").decode()
        data = <const unsigned char*>PyUnicode_AsUTF8AndSize(text, &size)
        state = 0xCBF29CE484222325ULL
        for offset in range(size):
            byte = data[offset]
            if byte > 32:
                state = (state ^ (byte | 32 if 65 <= byte <= 90 else byte)) * 0x100000001B3ULL
        hashes[index] = state
    return np.asarray(hashes)


def ends_in_outlier(const double[:] values):
    """Return whether one of the last 4 values is over 4 times the size of 16 evenly spaced others.

    Needs at least 20 values. Ignores NaN.
    """
    cdef Py_ssize_t row_count = values.shape[0]
    cdef Py_ssize_t index
    cdef double tail_max = 0
    cdef double sample_max = 0
    if row_count < 20:
        raise ValueError("values has fewer than 20 elements")
    for index in range(16):
        sample_max = fmax(sample_max, fabs(values[index * ((row_count - 5) // 15)]))
    for index in range(row_count - 4, row_count):
        tail_max = fmax(tail_max, fabs(values[index]))
    return tail_max > 4 * sample_max


def find_sum_row(const double[:] values, double tolerance):
    """Return the index of the last value that is not NaN if it is the sum of the others, or -1.

    The sum must be nonzero, of at least 3 values, and equal within the relative `tolerance`.
    """
    cdef Py_ssize_t last_row = values.shape[0] - 1
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t row
    cdef double total = 0
    while last_row >= 0 and isnan(values[last_row]):
        last_row -= 1
    for row in range(last_row):
        if not isnan(values[row]):
            total += values[row]
            count += 1
    if count < 3 or not isfinite(total):
        return -1
    return last_row if fabs(values[last_row] - total) < tolerance * fabs(total) else -1


def sort_by_code(
    const int32_t[::1] codes, const int64_t[::1] ranks, const int64_t[::1] initial_order
):
    """Sort the rows by `ranks[code]` with a counting sort. Ties keep `initial_order`, if not None.

    Each rank is less than len(ranks). Returns the sorted row indices, and the offset of each rank
    followed by the row count.
    """
    cdef Py_ssize_t row_count = codes.shape[0]
    cdef Py_ssize_t count = ranks.shape[0]
    cdef Py_ssize_t i, row
    cdef int64_t[::1] offsets = np.zeros(count + 1, np.int64)
    cdef int64_t[::1] order = np.empty(row_count, np.int64)
    cdef int64_t[::1] cursors = np.zeros(count, np.int64)  # by code: its count, then its position
    cdef bint is_identity = initial_order is None
    with nogil:
        for i in range(row_count):
            cursors[codes[i]] += 1
        for i in range(count):
            offsets[ranks[i] + 1] = cursors[i]
        for i in range(count):
            offsets[i + 1] += offsets[i]
        for i in range(count):
            cursors[i] = offsets[ranks[i]]
        for i in range(row_count):
            row = i if is_identity else initial_order[i]
            order[cursors[codes[row]]] = row
            cursors[codes[row]] += 1
    return np.asarray(order), np.asarray(offsets)
