# One fit's factorization exported as doubles, and the orthonormal basis that it defines.
#
# The packed factor is a matrix of p columns. Its rows are the p rows of T (see ldl.pxd), the rows
# of FactorRow and, for a fit in double-double, p rows with the low parts of T. The basis vectors
# are q_j = sqrt(w / D_j) T_j . [1 z], for the k = p - 1 columns of [1 X].

from libc.math cimport sqrt

from core.double_double cimport DoubleDouble, number, to_double
from core.simd cimport get_lane
from solver.ldl cimport get_constant_residual, get_intercept_terms, get_inverse_pivots, get_row


# The rows that follow the p rows of T. `betahat.engine.factorization` also reads them.
cdef enum FactorRow:
    INVERSE_PIVOTS  # 1 / D, or 0 for an aliased column
    INTERCEPT_TERMS  # see `get_intercept_terms`
    CONSTANT_RESIDUAL  # see `get_constant_residual`; 0 for a model with an intercept
    CENTERED_SQUARES  # each column's centered sum of squares; entry 0 is the sum of the weights
    COLUMN_MEANS
    FACTOR_ROW_COUNT


cdef struct OrthonormalBasis:
    Py_ssize_t column_count
    const double* packed_factor
    const double* low_parts  # of T, or NULL
    double* normalizers  # sqrt(1 / D), then 1 for the residual


cdef inline Py_ssize_t count_factor_rows(Py_ssize_t p, bint use_double_double) noexcept nogil:
    return p + FACTOR_ROW_COUNT + (p if use_double_double else 0)


cdef inline double* get_factor_row(
    const double* packed_factor, Py_ssize_t p, FactorRow row
) noexcept nogil:
    return <double*>packed_factor + (p + row) * p


cdef inline double* get_low_parts(const double* packed_factor, Py_ssize_t p) noexcept nogil:
    return <double*>packed_factor + (p + FACTOR_ROW_COUNT) * p


cdef inline void export_factor(
    const number* workspace, Py_ssize_t p, int lane, bint has_intercept, double* packed_factor
) noexcept nogil:
    """Export the factorization in `lane`.

    Does not write the upper triangle of T, CENTERED_SQUARES or COLUMN_MEANS.
    """
    cdef double* inverse_pivots = get_factor_row(packed_factor, p, INVERSE_PIVOTS)
    cdef double* intercept_terms = get_factor_row(packed_factor, p, INTERCEPT_TERMS)
    cdef double* constant_residual = get_factor_row(packed_factor, p, CONSTANT_RESIDUAL)
    cdef const number* row
    cdef Py_ssize_t i, j
    for j in range(p):
        row = get_row(workspace, p, j)
        for i in range(j):
            packed_factor[j * p + i] = get_lane(to_double(row[i]), lane)
            if number is DoubleDouble:
                get_low_parts(packed_factor, p)[j * p + i] = get_lane(row[i].lo, lane)
        packed_factor[j * p + j] = 1
    for j in range(p - 1):
        inverse_pivots[j] = get_lane(to_double(get_inverse_pivots(workspace, p)[j]), lane)
        intercept_terms[j] = (
            get_lane(to_double(get_intercept_terms(workspace, p)[j]), lane) if j else -1
        )
        constant_residual[j] = (
            0
            if has_intercept
            else get_lane(to_double(get_constant_residual(workspace, p)[j]), lane)
        )


cdef inline void set_basis(
    OrthonormalBasis* basis, const double* packed_factor, bint use_double_double, bint omit_constant
) noexcept nogil:
    """Point `basis` to a factor. `omit_constant` is for fixed effects, which span the constant."""
    cdef Py_ssize_t p = basis.column_count
    cdef Py_ssize_t j
    basis.packed_factor = packed_factor
    basis.low_parts = get_low_parts(packed_factor, p) if use_double_double else NULL
    for j in range(p - 1):
        basis.normalizers[j] = sqrt(get_factor_row(packed_factor, p, INVERSE_PIVOTS)[j])
    basis.normalizers[p - 1] = 1
    if omit_constant:
        basis.normalizers[0] = 0


cdef inline void compute_coefficient_map(
    const OrthonormalBasis* basis, double* matrix
) noexcept nogil:
    """Write the k x k upper triangle C that maps coordinates in the basis to coefficients.

    It satisfies (X'WX)^-1 = C C'.
    """
    cdef Py_ssize_t p = basis.column_count
    cdef Py_ssize_t k = p - 1
    cdef const double* intercept_terms = get_factor_row(basis.packed_factor, p, INTERCEPT_TERMS)
    cdef Py_ssize_t i, j
    for j in range(k):
        matrix[j] = -intercept_terms[j] * basis.normalizers[j]
        for i in range(1, k):
            matrix[i * k + j] = (
                basis.packed_factor[j * p + i] * basis.normalizers[j] if i <= j else 0
            )


cdef inline void transform_to_basis(
    const OrthonormalBasis* basis, double* coefficients
) noexcept nogil:
    """Multiply `coefficients` by C^-1 in place, by back substitution."""
    cdef Py_ssize_t p = basis.column_count
    cdef const double* intercept_terms = get_factor_row(basis.packed_factor, p, INTERCEPT_TERMS)
    cdef Py_ssize_t i, j
    for j in range(p - 2, -1, -1):
        if basis.normalizers[j] == 0:
            coefficients[j] = 0
        elif j:
            coefficients[0] += intercept_terms[j] * coefficients[j]
            for i in range(1, j):
                coefficients[i] -= basis.packed_factor[j * p + i] * coefficients[j]
        if basis.normalizers[j]:
            coefficients[j] /= basis.normalizers[j]
