# Calls to SciPy's BLAS and LAPACK.
#
# Their dimensions are 32-bit integers. That is safe because the operands are only ever one row
# block or a matrix with one row for each column.

from scipy.linalg.cython_blas cimport dsyrk
from scipy.linalg.cython_lapack cimport dsyev, dtpqrt

from core.simd cimport LANES
from packing.row_block cimport RowBlock


cdef enum:
    MAX_QR_BLOCK_SIZE = 32  # the most Householder reflectors that dtpqrt applies at once


cdef inline void accumulate_gram_blas(
    const RowBlock* block, double* sums, int sums_stride
) noexcept nogil:
    """Add Z'Z of the block Z to the upper triangle of the row-major `sums`."""
    cdef int column_count = block.column_count
    cdef int row_count = block.vector_count * LANES
    cdef int column_stride = block.column_stride * LANES
    cdef double one = 1
    dsyrk(
        b"L",
        b"T",
        &column_count,
        &row_count,
        &one,
        <double*>block.data,
        &column_stride,
        &one,
        sums,
        &sums_stride,
    )


cdef inline void update_qr_factor(RowBlock* block, double* triangle, double* work) noexcept nogil:
    """Replace the column-major `triangle` R by the triangular QR factor of [R; Z].

    Overwrites the block Z. `work` holds 2 MAX_QR_BLOCK_SIZE column_count doubles.
    """
    cdef int column_count = block.column_count
    cdef int row_count = block.vector_count * LANES
    cdef int column_stride = block.column_stride * LANES
    cdef int block_size = MAX_QR_BLOCK_SIZE
    cdef int trapezoid_row_count = 0
    cdef int info = 0
    if column_count < 48:
        block_size = min(column_count, 4)
    elif column_count < 200:
        block_size = 8
    dtpqrt(
        &row_count,
        &column_count,
        &trapezoid_row_count,
        &block_size,
        triangle,
        &column_count,
        <double*>block.data,
        &column_stride,
        work,
        &block_size,
        work + block_size * column_count,
        &info,
    )


cdef inline void decompose_symmetric(
    double* matrix, int size, double* eigenvalues, double* work
) noexcept nogil:
    """Replace a symmetric `matrix` by its eigenvectors, as rows, with `eigenvalues` ascending.

    Small eigenvalues are accurate if the large entries come first. `work` holds 8 size doubles.
    """
    cdef int work_size = 8 * size
    cdef int info = 0
    dsyev(b"V", b"L", &size, matrix, &size, eigenvalues, work, &work_size, &info)
