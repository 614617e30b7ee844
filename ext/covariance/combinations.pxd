# The covariance R V R' of m linear combinations of one fit's coefficients, and their Wald F.
#
# A combination is represented by its direction: its k coordinates in the fit's orthonormal basis.
# Its variance is then a quadratic form in the meat, which collinearity does not affect.
# batch/combination_output.pxd computes the directions. Matrices are row-major.

from libc.math cimport NAN, fabs, sqrt
from libc.string cimport memcpy, memset

from core.cancellation cimport MAX_UNPOLLED_COLUMNS, CancellationState, is_cancelled
from core.double_double cimport DoubleDouble
from core.memory cimport allocate
from core.simd cimport vec
from covariance.sandwich cimport (
    SandwichWorkspace,
    compute_dot,
    compute_quadratic_form,
    get_rounding_error,
)


# The properties of one combination, with one fit in each lane.
cdef struct LaneCombination:
    vec is_estimable  # mask
    vec factor  # multiplies the combination, so that its squares cannot overflow
    vec squared_norm  # of its direction
    # What the norm of its direction and its estimate would be without any cancellation.
    vec direction_magnitude
    vec estimate_magnitude


cdef struct CombinationWorkspace:
    Py_ssize_t count  # m
    Py_ssize_t coefficient_count  # k, including the constant
    bint is_joint  # whether the output is the F statistic of all the combinations
    const double* multipliers  # m x p: the multipliers of [1 X], then the null value
    CancellationState* cancellation
    # With one fit in each lane.
    LaneCombination* lanes
    void* projections  # m x p numbers; see `project_combination`
    vec* lane_covariance  # m x m, the lower triangle
    # For one fit.
    double* directions  # m x k
    double* covariance  # m x m, the lower triangle
    double* estimates  # minus the null values
    double* variance_bounds  # lower bounds on the variances before eigenvalue clipping
    double* min_variances  # a variance below this is rounding error
    double* units  # converts each combination to the units of the input; NaN if it is undefined
    double* work  # k doubles


cdef inline int init_combinations(
    CombinationWorkspace* combinations,
    const double* multipliers,
    Py_ssize_t count,
    Py_ssize_t p,
    bint is_joint,
    CancellationState* cancellation,
    list allocations,
) except -1:
    cdef Py_ssize_t k = p - 1
    combinations.count = count
    combinations.coefficient_count = k
    combinations.is_joint = is_joint
    combinations.multipliers = multipliers
    combinations.cancellation = cancellation
    combinations.lanes = <LaneCombination*>allocate(allocations, count * sizeof(LaneCombination))
    combinations.projections = allocate(allocations, count * p * sizeof(DoubleDouble))
    combinations.lane_covariance = <vec*>allocate(allocations, count * count * sizeof(vec))
    combinations.directions = <double*>allocate(
        allocations, (count * (k + count + 4) + k) * sizeof(double)
    )
    combinations.covariance = combinations.directions + count * k
    combinations.estimates = combinations.covariance + count * count
    combinations.variance_bounds = combinations.estimates + count
    combinations.min_variances = combinations.variance_bounds + count
    combinations.units = combinations.min_variances + count
    combinations.work = combinations.units + count
    return 0


cdef inline bint is_step_cancelled(const CombinationWorkspace* combinations) noexcept nogil:
    """Count the O(k^2) work for one combination, and return whether to stop."""
    cdef Py_ssize_t k = combinations.coefficient_count
    return k > MAX_UNPOLLED_COLUMNS and is_cancelled(combinations.cancellation, k * k)


cdef inline bint project_meat(
    CombinationWorkspace* combinations, const SandwichWorkspace* sandwich, bint is_clipped
) noexcept nogil:
    """Set the covariance from the meat. Returns whether each variance lost at most 6 digits."""
    cdef Py_ssize_t k = combinations.coefficient_count
    cdef Py_ssize_t count = combinations.count
    cdef const double* direction
    cdef bint is_accurate = True
    cdef double norm, variance
    cdef Py_ssize_t row, other, j
    for row in range(count):
        if is_step_cancelled(combinations):
            break
        direction = combinations.directions + row * k
        norm = 0
        for j in range(k):
            combinations.work[j] = compute_dot(sandwich.meat + j * k, direction, k)
            norm += fabs(direction[j]) * sandwich.score_norms[j]
        for other in range(row + 1):
            combinations.covariance[row * count + other] = compute_dot(
                combinations.work, combinations.directions + other * k, k
            )
        variance = combinations.covariance[row * count + row]
        is_accurate &= norm * norm <= 1e6 * fabs(variance)
        if is_clipped:
            variance -= compute_quadratic_form(sandwich.correction, direction, k)
        combinations.variance_bounds[row] = variance - get_rounding_error(norm * norm, 0)
        combinations.min_variances[row] = get_rounding_error(
            0, sandwich.residual_variance * compute_dot(direction, direction, k)
        )
    return is_accurate


cdef inline void build_score_transform(
    const CombinationWorkspace* combinations, Py_ssize_t first_row, double* matrix
) noexcept nogil:
    """Write a k x k matrix of zeros, with the directions in its rows from `first_row`."""
    cdef Py_ssize_t k = combinations.coefficient_count
    memset(matrix, 0, k * k * sizeof(double))
    memcpy(matrix + first_row * k, combinations.directions, combinations.count * k * sizeof(double))


cdef inline void extract_transformed_covariance(
    CombinationWorkspace* combinations, const SandwichWorkspace* sandwich, Py_ssize_t first_row
) noexcept nogil:
    """Set the covariance from a meat whose scores were multiplied by `build_score_transform`."""
    cdef Py_ssize_t k = combinations.coefficient_count
    cdef const double* meat_row
    cdef double norm
    cdef Py_ssize_t row
    for row in range(combinations.count):
        meat_row = sandwich.meat + (first_row + row) * k + first_row
        memcpy(
            combinations.covariance + row * combinations.count, meat_row, (row + 1) * sizeof(double)
        )
        norm = sandwich.score_norms[first_row + row]
        combinations.variance_bounds[row] = meat_row[row] - get_rounding_error(norm * norm, 0)


cdef inline void raise_min_variances(CombinationWorkspace* combinations) noexcept nogil:
    """Treat as singular a direction whose meat is below 1e-13 times that of another direction."""
    cdef Py_ssize_t k = combinations.coefficient_count
    cdef double* squared_norms = combinations.work
    cdef const double* direction
    cdef double max_meat = 0
    cdef Py_ssize_t row
    for row in range(combinations.count):
        direction = combinations.directions + row * k
        squared_norms[row] = compute_dot(direction, direction, k)
        max_meat = max(
            max_meat, combinations.covariance[row * (combinations.count + 1)] / squared_norms[row]
        )
    for row in range(combinations.count):
        combinations.min_variances[row] = max(
            combinations.min_variances[row], 1e-13 * max_meat * squared_norms[row]
        )


cdef inline double compute_joint_f(
    CombinationWorkspace* combinations, const double* correction
) noexcept nogil:
    """Return the Wald F, or NaN if the covariance is singular. Overwrites it and the estimates.

    `correction` is the matrix that eigenvalue clipping added to the meat, or NULL. F is also NaN if
    the contrast with the largest t had no positive variance without it, as in `compute_wald_f`.
    """
    cdef Py_ssize_t k = combinations.coefficient_count
    cdef Py_ssize_t count = combinations.count
    cdef double* cholesky = combinations.covariance  # with its diagonal inverted
    cdef double* whitened = combinations.estimates
    cdef double* contrast = combinations.work
    cdef double* row
    cdef double statistic = 0
    cdef double pivot
    cdef Py_ssize_t i, j
    for i in range(count):
        row = cholesky + i * count
        for j in range(i):
            row[j] = (row[j] - compute_dot(row, cholesky + j * count, j)) * cholesky[j * count + j]
        pivot = row[i] - compute_dot(row, row, i)
        if not pivot > max(combinations.min_variances[i], 1e-13 * row[i]):
            return NAN
        if is_step_cancelled(combinations):
            return NAN
        row[i] = 1 / sqrt(pivot)
        whitened[i] = (whitened[i] - compute_dot(row, whitened, i)) * row[i]
        statistic += whitened[i] * whitened[i]
    if correction != NULL:
        memset(contrast, 0, k * sizeof(double))
        for i in range(count - 1, -1, -1):
            whitened[i] *= cholesky[i * count + i]
            for j in range(i):
                whitened[j] -= cholesky[i * count + j] * whitened[i]
            for j in range(k):
                contrast[j] += whitened[i] * combinations.directions[i * k + j]
        if statistic < compute_quadratic_form(correction, contrast, k):
            return NAN
    return statistic / count
