# The variances diag(C G C') and the Wald F statistic, from the meat G in a fit's orthonormal basis.
#
# C is the matrix of `compute_coefficient_map`. Matrices are row-major and k x k, for the k columns
# of [1 X]. Each step costs at most O(k^3).

from libc.math cimport NAN, fabs, floor, pow, sqrt
from libc.string cimport memcpy, memset

from core.lapack cimport decompose_symmetric
from core.memory cimport allocate_zeroed
from solver.basis cimport (
    CONSTANT_RESIDUAL,
    OrthonormalBasis,
    compute_coefficient_map,
    get_factor_row,
    transform_to_basis,
)


cdef struct SandwichWorkspace:
    const OrthonormalBasis* basis
    double residual_variance
    double* meat  # G
    double* score_norms  # the square root of the diagonal of G, with no component subtracted
    double* correction  # the matrix that `clip_eigenvalues` added to G
    double* coefficient_map  # C
    double* variances
    double* variance_bounds  # lower bounds on the variances before any correction
    double* matrix_work
    double* vector_work  # 9 k doubles


cdef inline Py_ssize_t get_default_lags(double nobs) noexcept nogil:
    """Return the Newey-West lag count floor(4 (nobs / 100)^(2/9))."""
    return <Py_ssize_t>floor(4 * pow(nobs / 100, 2.0 / 9) + 1e-9)


cdef inline double get_rounding_error(double magnitude, double residual_variance) noexcept nogil:
    """Bound the rounding error of a variance whose terms' absolute values sum to `magnitude`.

    `residual_variance` is about the classical variance of the same contrast. It bounds the error
    where the residuals or the sums of scores are themselves only rounding error.
    """
    return 1e-14 * magnitude + 1e-22 * residual_variance


cdef inline int init_sandwich(
    SandwichWorkspace* sandwich, const OrthonormalBasis* basis, list allocations
) except -1:
    cdef Py_ssize_t k = basis.column_count - 1
    sandwich.basis = basis
    sandwich.meat = <double*>allocate_zeroed(allocations, (4 * k + 12) * k * sizeof(double))
    sandwich.coefficient_map = sandwich.meat + k * k
    sandwich.matrix_work = sandwich.coefficient_map + k * k
    sandwich.correction = sandwich.matrix_work + k * k
    sandwich.score_norms = sandwich.correction + k * k
    sandwich.variances = sandwich.score_norms + k
    sandwich.variance_bounds = sandwich.variances + k
    sandwich.vector_work = sandwich.variance_bounds + k
    return 0


cdef inline void combine_meats(
    SandwichWorkspace* sandwich,
    const double* meats,
    const double* cluster_counts,
    int meat_count,
    double period_count,
    double residual_variance,
) noexcept nogil:
    """Set G from the upper triangles `meats`: one, or for two-way clustering, M0 + M1 - M2.

    A meat of n clusters is multiplied by n / (n - 1). One with a cluster count of 0 is divided by
    `period_count`, the length of its moving sums. `residual_variance` may be approximate.
    """
    cdef Py_ssize_t k = sandwich.basis.column_count - 1
    cdef double* meat = sandwich.meat
    cdef double factor
    cdef Py_ssize_t i, j
    cdef int index
    sandwich.residual_variance = residual_variance
    memset(meat, 0, k * k * sizeof(double))
    memset(sandwich.score_norms, 0, k * sizeof(double))
    for index in range(meat_count):
        if cluster_counts[index]:
            factor = cluster_counts[index] / (cluster_counts[index] - 1)
        else:
            factor = 1 / period_count
        for i in range(k):
            sandwich.score_norms[i] += factor * meats[i * k + i]
            for j in range(i, k):
                meat[i * k + j] += (-factor if index == 2 else factor) * meats[i * k + j]
                meat[j * k + i] = meat[i * k + j]
        meats += k * k
    for i in range(k):
        sandwich.score_norms[i] = sqrt(sandwich.score_norms[i])


cdef inline void multiply_meat_by_map_row(
    const SandwichWorkspace* sandwich, Py_ssize_t i, double* output
) noexcept nogil:
    """Write G times row i of C."""
    cdef Py_ssize_t k = sandwich.basis.column_count - 1
    cdef double factor
    cdef Py_ssize_t j, m
    memset(output, 0, k * sizeof(double))
    for j in range(i, k):
        factor = sandwich.coefficient_map[i * k + j]
        for m in range(k):
            output[m] += factor * sandwich.meat[j * k + m]


cdef inline double compute_dot(
    const double* left, const double* right, Py_ssize_t count
) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(count):
        total += left[i] * right[i]
    return total


cdef inline bint compute_variances(SandwichWorkspace* sandwich) noexcept nogil:
    """Set the variances, and return whether each lost at most 6 digits to cancellation."""
    cdef Py_ssize_t k = sandwich.basis.column_count - 1
    cdef const double* map_row
    cdef bint is_accurate = True
    cdef double norm
    cdef Py_ssize_t i, j
    compute_coefficient_map(sandwich.basis, sandwich.coefficient_map)
    for i in range(k):
        map_row = sandwich.coefficient_map + i * k
        multiply_meat_by_map_row(sandwich, i, sandwich.vector_work)
        sandwich.variances[i] = compute_dot(sandwich.vector_work, map_row, k)
        norm = 0
        for j in range(i, k):
            norm += fabs(map_row[j]) * sandwich.score_norms[j]
        sandwich.variance_bounds[i] = sandwich.variances[i] - get_rounding_error(norm * norm, 0)
        is_accurate &= norm * norm <= 1e6 * fabs(sandwich.variances[i])
    return is_accurate


cdef inline double compute_quadratic_form(
    const double* matrix, const double* vector, Py_ssize_t k
) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(k):
        total += vector[i] * compute_dot(matrix + i * k, vector, k)
    return total


cdef inline bint clip_eigenvalues(SandwichWorkspace* sandwich) noexcept nogil:
    """Set the negative eigenvalues of G to 0, and update the variances from `compute_variances`.

    A change of the regressors' units or offsets only rotates the orthonormal basis, so it does not
    affect this correction. Returns whether G had an eigenvalue below 0 by more than rounding error.
    """
    cdef Py_ssize_t k = sandwich.basis.column_count - 1
    cdef double* eigenvalues = sandwich.vector_work + 8 * k
    cdef double* correction = sandwich.correction
    cdef const double* eigenvector
    cdef Py_ssize_t i, j, m
    memcpy(sandwich.matrix_work, sandwich.meat, k * k * sizeof(double))
    decompose_symmetric(sandwich.matrix_work, k, eigenvalues, sandwich.vector_work)
    if not eigenvalues[0] < -1e-12 * compute_dot(sandwich.score_norms, sandwich.score_norms, k):
        return False
    memset(correction, 0, k * k * sizeof(double))
    for m in range(k):
        if eigenvalues[m] >= 0:
            break
        eigenvector = sandwich.matrix_work + m * k
        for i in range(k):
            for j in range(k):
                correction[i * k + j] -= eigenvalues[m] * (eigenvector[i] * eigenvector[j])
    for i in range(k * k):
        sandwich.meat[i] += correction[i]
    for i in range(k):
        sandwich.variances[i] += compute_quadratic_form(
            correction, sandwich.coefficient_map + i * k, k
        )
    return True


cdef inline double compute_contrast_correction(
    const SandwichWorkspace* sandwich, double* whitened, const double* constant, Py_ssize_t pivot
) noexcept nogil:
    """Return what eigenvalue clipping added to the variance of the contrast with the largest t.

    Reads the Cholesky factor L that `compute_wald_f` left in `matrix_work`, and overwrites the
    `whitened` estimates with that contrast, L'^-1 whitened. Its corrected variance is |whitened|^2.
    """
    cdef Py_ssize_t k = sandwich.basis.column_count - 1
    cdef const double* cholesky = sandwich.matrix_work
    cdef Py_ssize_t i, j
    whitened[0] = 0
    for i in range(k - 1, 0, -1):
        whitened[i] *= cholesky[i * k + i]
        for j in range(1, i):
            whitened[j] -= cholesky[i * k + j] * whitened[i]
    whitened[pivot] = -compute_dot(whitened, constant, k)
    return compute_quadratic_form(sandwich.correction, whitened, k)


cdef inline double compute_wald_f(
    SandwichWorkspace* sandwich, bint spans_constant, double cluster_count, bint is_clipped
) noexcept nogil:
    """Return F for the hypothesis of a constant mean, or NaN if G is singular on its restrictions.

    The Wald statistic is the largest t^2 among the tested contrasts. If G `is_clipped`, F is also
    NaN when the contrast that attains it had no positive variance before the correction.
    """
    cdef const OrthonormalBasis* basis = sandwich.basis
    cdef Py_ssize_t p = basis.column_count
    cdef Py_ssize_t k = p - 1
    cdef const double* meat = sandwich.meat
    cdef const double* constant_residual = get_factor_row(basis.packed_factor, p, CONSTANT_RESIDUAL)
    cdef double* cholesky = sandwich.matrix_work
    cdef double* estimates = sandwich.vector_work
    cdef double* constant = estimates + k
    cdef double* row
    cdef Py_ssize_t pivot = 0
    cdef Py_ssize_t restriction_count = 0
    cdef double statistic = 0
    cdef double covariance = 0
    cdef double pivot_value, estimate
    cdef double min_variance = max(
        get_rounding_error(0, sandwich.residual_variance),
        1e-26 * compute_dot(sandwich.score_norms, sandwich.score_norms, k),
    )
    cdef Py_ssize_t i, j
    for j in range(k):
        estimates[j] = -basis.packed_factor[k * p + j]
        constant[j] = constant_residual[j] if spans_constant else 0
    transform_to_basis(basis, estimates)
    transform_to_basis(basis, constant)
    # The constant's direction is not tested, so eliminate its largest coordinate. With an
    # intercept, that is coordinate 0.
    for j in range(1, k):
        pivot = j if fabs(constant[j]) > fabs(constant[pivot]) else pivot
    pivot_value = constant[pivot]
    for j in range(k):
        constant[j] = constant[j] / pivot_value if pivot_value else 0
    for i in range(1, k):
        row = cholesky + i * k
        memset(row, 0, k * sizeof(double))
        if i == pivot or basis.normalizers[i] == 0:
            continue
        # Row i of the Cholesky factor of the restrictions' covariance, with its diagonal inverted.
        for j in range(1, i + 1):
            covariance = meat[i * k + j] - constant[i] * meat[pivot * k + j]
            covariance -= constant[j] * (
                meat[i * k + pivot] - constant[i] * meat[pivot * k + pivot]
            )
            row[j] = covariance - compute_dot(row + 1, cholesky + j * k + 1, j - 1)
            if j < i:
                row[j] *= cholesky[j * k + j]
        if not row[i] > max(min_variance, 1e-12 * covariance):
            return NAN
        row[i] = 1 / sqrt(row[i])
        estimate = estimates[i] - constant[i] * estimates[pivot]
        for j in range(1, i):
            estimate -= row[j] * estimates[j]
        estimates[i] = estimate * row[i]
        statistic += estimates[i] * estimates[i]
        restriction_count += 1
    if is_clipped and statistic < compute_contrast_correction(sandwich, estimates, constant, pivot):
        return NAN
    if restriction_count == 0 or 0 < cluster_count <= restriction_count:
        return NAN
    return statistic / restriction_count


cdef inline double get_min_cluster_count(
    const double* cluster_counts, int meat_count
) noexcept nogil:
    return min(cluster_counts[0], cluster_counts[1]) if meat_count == 3 else cluster_counts[0]


cdef inline double finalize_covariance(
    SandwichWorkspace* sandwich,
    bint spans_constant,
    const double* cluster_counts,
    int meat_count,
    bint* is_clipped,
    bint* is_accurate,
) noexcept nogil:
    """Compute the variances, set the two flags, and return F.

    If not `is_accurate`, the caller must recompute the meat with `coefficient_map` as the score
    transform, and then call `extract_transformed_variances`.
    """
    is_accurate[0] = compute_variances(sandwich)
    is_clipped[0] = meat_count == 3 and clip_eigenvalues(sandwich)
    if is_clipped[0]:
        is_accurate[0] = True
    return compute_wald_f(
        sandwich, spans_constant, get_min_cluster_count(cluster_counts, meat_count), is_clipped[0]
    )


cdef inline void extract_transformed_variances(SandwichWorkspace* sandwich) noexcept nogil:
    """Set the variances to the diagonal of a meat whose scores were multiplied by C."""
    cdef Py_ssize_t k = sandwich.basis.column_count - 1
    cdef double norm
    cdef Py_ssize_t i
    compute_coefficient_map(sandwich.basis, sandwich.coefficient_map)
    for i in range(k):
        norm = sandwich.score_norms[i]
        sandwich.variances[i] = sandwich.meat[i * k + i]
        sandwich.variance_bounds[i] = sandwich.variances[i] - get_rounding_error(norm * norm, 0)


cdef inline double compute_standard_error(
    const SandwichWorkspace* sandwich, const double* scale, Py_ssize_t j
) noexcept nogil:
    """Return the unscaled standard error j, or NaN if its uncorrected variance is not positive."""
    cdef Py_ssize_t k = sandwich.basis.column_count - 1
    cdef const double* map_row = sandwich.coefficient_map + j * k
    cdef double classical_variance = sandwich.residual_variance * compute_dot(map_row, map_row, k)
    if sandwich.variance_bounds[j] < get_rounding_error(0, classical_variance):
        return NAN
    return sqrt(sandwich.variances[j]) * ((scale[j] if j else 1) / scale[k])
