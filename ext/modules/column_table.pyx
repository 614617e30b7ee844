"""Builds the descriptors of packing/column_descriptor.pxd from Python columns, without copying."""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from libc.float cimport FLT_EPSILON
from libc.stdint cimport int32_t, uint8_t

from core.memory cimport allocate_zeroed, get_float64_data, get_int64_data, make_zeros
from packing.column_descriptor cimport (
    MISSING_BYTES,
    VALIDITY_BITS,
    ColumnChunk,
    ColumnDescriptor,
    ComputedDescriptor,
    LookupDescriptor,
    ScaledOperand,
    TableDescriptor,
)

cnp.import_array()


cdef void init_chunk(
    ColumnChunk* chunk, cnp.ndarray values, Py_ssize_t column_index, Py_ssize_t start
):
    chunk.start = start
    chunk.stop = start + values.shape[0]
    chunk.values = cnp.PyArray_BYTES(values)
    if column_index:
        chunk.values += column_index * values.strides[1]
    chunk.stride = values.strides[0]
    chunk.kind = values.descr.kind
    chunk.item_size = cnp.PyArray_ITEMSIZE(values)


cdef void set_chunk_mask(ColumnChunk* chunk, cnp.ndarray mask, Py_ssize_t first_bit):
    chunk.mask_kind = MISSING_BYTES if mask.descr.kind == b"b" else VALIDITY_BITS
    chunk.mask = <const uint8_t*>cnp.PyArray_BYTES(mask)
    chunk.mask_stride = mask.strides[0]
    chunk.first_bit = first_bit


cdef inline Py_ssize_t count_columns(object block) noexcept:
    if cnp.PyArray_Check(block) and cnp.PyArray_NDIM(<cnp.ndarray>block) == 2:
        return cnp.PyArray_DIM(<cnp.ndarray>block, 1)
    return 1


cdef bint is_float32(const ColumnDescriptor* column) noexcept:
    """Return whether `column`, or the base of a lookup column, is stored as float32."""
    cdef Py_ssize_t i
    if column.computed != NULL:
        return False
    for i in range(column.chunk_count):
        if column.chunks[i].kind == b"f" and column.chunks[i].item_size == 4:
            return True
    return False


cdef class ColumnTable:
    """The columns of `blocks`, each of `row_count` rows, and their `weights` or None.

    A block is an aligned, native-endian array of one or two dimensions, or a chunked, lookup or
    computed column (see `betahat.data.columns`).
    """

    cdef TableDescriptor descriptor
    cdef list allocations
    cdef readonly object capsule

    def __cinit__(self, blocks, weights, Py_ssize_t row_count):
        cdef Py_ssize_t column_count = 0
        cdef Py_ssize_t j
        blocks = (*blocks,) if weights is None else (*blocks, weights)
        self.allocations = [blocks]
        self.descriptor.row_count = row_count
        for block in blocks:
            column_count += count_columns(block)
        cdef ColumnDescriptor* column = <ColumnDescriptor*>allocate_zeroed(
            self.allocations, column_count * (sizeof(ColumnDescriptor) + sizeof(ColumnChunk))
        )
        cdef ColumnChunk* chunk = <ColumnChunk*>(column + column_count)
        self.descriptor.columns = column
        for block in blocks:
            for j in range(count_columns(block)):
                self.init_column(column, chunk, block, j)
                column += 1
                chunk += 1
        self.descriptor.column_count = column_count - (weights is not None)
        self.descriptor.weights = NULL if weights is None else column - 1
        self.capsule = PyCapsule_New(&self.descriptor, "betahat.TableDescriptor", NULL)

    cdef int init_column(
        self, ColumnDescriptor* column, ColumnChunk* chunk, block, Py_ssize_t column_index
    ) except -1:
        """Describe one column of `block`. `chunk` is the storage for a column of a single chunk."""
        cdef Py_ssize_t row_count = 0
        column.chunks = chunk
        column.chunk_count = 1
        if cnp.PyArray_Check(block):
            init_chunk(chunk, block, column_index, start=0)
            row_count = chunk.stop
        elif hasattr(block, "chunks"):
            column.chunk_count = len(block.chunks)
            chunk = <ColumnChunk*>allocate_zeroed(
                self.allocations, column.chunk_count * sizeof(ColumnChunk)
            )
            column.chunks = chunk
            for values, mask, first_bit in block.chunks:
                init_chunk(chunk, values, column_index=0, start=row_count)
                if mask is not None:
                    set_chunk_mask(chunk, mask, first_bit)
                row_count = chunk.stop
                chunk += 1
        elif hasattr(block, "codes"):
            self.init_lookup_column(column, chunk, block)
            row_count = len(block.codes)
        else:
            self.init_computed_column(column, block)
            row_count = self.descriptor.row_count
        if row_count != self.descriptor.row_count:
            raise ValueError(
                f"a column has {row_count} rows, but row_count is {self.descriptor.row_count}"
            )
        return 0

    cdef int init_lookup_column(
        self, ColumnDescriptor* column, ColumnChunk* chunk, block
    ) except -1:
        cdef cnp.ndarray codes = block.codes
        cdef cnp.ndarray entries = block.lookup
        cdef LookupDescriptor* lookup = <LookupDescriptor*>allocate_zeroed(
            self.allocations, sizeof(LookupDescriptor) + sizeof(ColumnDescriptor)
        )
        if cnp.PyArray_ITEMSIZE(codes) != 4 or not cnp.PyArray_IS_C_CONTIGUOUS(codes):
            raise ValueError("codes must be a C-contiguous int32 array")
        lookup.codes = <const int32_t*>cnp.PyArray_DATA(codes)
        lookup.missing_code = block.missing_code
        lookup.entries = <const double*>cnp.PyArray_DATA(entries)
        lookup.entry_stride = entries.strides[0] // <Py_ssize_t>sizeof(double)
        lookup.is_subtracted = entries.ndim == 2
        if block.base is None:
            init_chunk(chunk, codes, column_index=0, start=0)
        else:
            lookup.base = <ColumnDescriptor*>(lookup + 1)
            self.init_column(lookup.base, chunk, block.base, 0)
            column[0] = lookup.base[0]
        column.lookup = lookup
        return 0

    cdef int init_operand(self, ScaledOperand* operand, source) except -1:
        operand.column = <ColumnDescriptor*>allocate_zeroed(
            self.allocations, sizeof(ColumnDescriptor) + sizeof(ColumnChunk)
        )
        operand.scale = source.scale
        operand.scaled_shift = source.shift * source.scale
        return self.init_column(
            operand.column, <ColumnChunk*>(operand.column + 1), source.column, 0
        )

    cdef int init_computed_column(self, ColumnDescriptor* column, block) except -1:
        cdef ComputedDescriptor* computed = <ComputedDescriptor*>allocate_zeroed(
            self.allocations, sizeof(ComputedDescriptor)
        )
        self.init_operand(&computed.left, block.left)
        if block.right is not None:
            self.init_operand(&computed.right, block.right)
        computed.current_factor = block.current_factor
        computed.previous_factor = block.previous_factor
        computed.first_row_factor = block.first_row_factor
        computed.previous_rows = get_int64_data(block.previous_rows)
        column.chunks = computed.left.column.chunks
        column.chunk_count = computed.left.column.chunk_count
        column.computed = computed
        return 0

    def build_precision_table(self, Py_ssize_t regressor_count):
        """Return the table of `betahat.engine.precision` for the first `regressor_count` columns.

        Returns None if none of them is float32.
        """
        cdef Py_ssize_t entry_count = regressor_count + 2
        cdef double* entries = NULL
        cdef Py_ssize_t j
        result = None
        for j in range(min(regressor_count, self.descriptor.column_count)):
            if is_float32(self.descriptor.columns + j):
                if entries == NULL:
                    result = make_zeros(1, 2, entry_count)
                    entries = get_float64_data(result, 2 * entry_count)
                entries[1 + j] = FLT_EPSILON
        if entries != NULL:
            for j in range(entry_count):
                entries[entry_count + j] = 1
        return result

    @property
    def row_count(self):
        return self.descriptor.row_count

    @property
    def column_count(self):
        return self.descriptor.column_count
