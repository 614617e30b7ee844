# Writes the COVARIANCES or TESTS output of the solved lanes: R V R' for m combinations R.
#
# V itself is never formed, since R V R' would then cancel for columns with a large offset or near
# collinearity. Each combination is multiplied by T (see solver/ldl.pxd) in the fit's precision. In
# double precision, a fit in which that cancels fails the error bound, and so is retried. The cost
# is O(m p^2) a fit. covariance/combinations.pxd has the steps that take one fit at a time.

from libc.math cimport INFINITY, NAN, sqrt

from batch.estimability cimport mask_inestimable
from batch.fit_records cimport COVARIANCES, copy_record, get_output_slot
from batch.lane_output cimport compute_lane_meat, compute_residual_variance
from batch.lane_state cimport (
    UNUSED_LANE,
    LaneInference,
    LaneSolver,
    PendingFit,
    get_decay_meat,
    get_work_rows,
)
from batch.robust_covariance cimport RobustCovarianceWorkspace, compute_fit_meat
from core.double_double cimport (
    DoubleDouble,
    add,
    invert,
    multiply,
    multiply_add,
    negate,
    number,
    select_number,
    set_number,
    to_double,
    two_product,
)
from core.simd cimport (
    get_lane,
    is_any_true,
    is_equal,
    is_less,
    is_less_equal,
    load_lane,
    mask_and,
    mask_or,
    splat,
    vec,
    vector_abs,
    vector_select,
    vector_sqrt,
)
from covariance.combinations cimport (
    CombinationWorkspace,
    LaneCombination,
    build_score_transform,
    compute_joint_f,
    extract_transformed_covariance,
    is_step_cancelled,
    project_meat,
    raise_min_variances,
)
from covariance.sandwich cimport clip_eigenvalues, get_min_cluster_count
from solver.ldl cimport SolverState, get_inverse_pivots, get_row


cdef inline bint is_lane_true(vec mask, int lane) noexcept nogil:
    return get_lane(mask_and(mask, splat(1)), lane) != 0


cdef inline vec compute_perfect_fit_estimate(
    const double* multipliers, const SolverState* state, const vec* scale
) noexcept nogil:
    """Return the estimate minus the null value, or 0 if that is only rounding error."""
    cdef Py_ssize_t k = state.column_count - 1
    cdef vec total = splat(-multipliers[k]) * scale[k]
    cdef vec magnitude = splat(0)
    cdef vec product
    cdef Py_ssize_t j
    for j in range(k):
        if multipliers[j] != 0:
            product = splat(multipliers[j]) * scale[j] * state.params[j]
            total += product
            magnitude += vector_abs(product)
    return vector_select(
        is_less_equal(vector_abs(total), splat(1e-13) * magnitude), splat(0), total
    )


cdef inline void project_combination(
    CombinationWorkspace* combinations,
    Py_ssize_t row,
    number* workspace,
    const SolverState* state,
    const vec* scale,
) noexcept nogil:
    """Set the projection T z of one combination, and its LaneCombination except the norm.

    z is the combination, with its null value as the response, shifted and scaled like a row of
    data. The last entry of T z is therefore the null value minus the estimate.
    """
    cdef Py_ssize_t p = state.column_count
    cdef const double* multipliers = combinations.multipliers + row * p
    cdef LaneCombination* combination = combinations.lanes + row
    cdef number* projection = <number*>combinations.projections + row * p
    cdef number* z = get_work_rows(workspace, p)
    cdef vec zero = splat(0)
    cdef vec max_magnitude = zero
    cdef vec squared_magnitude = zero
    cdef vec magnitude = zero
    cdef vec is_perfect_fit = is_equal(state.rss, zero)
    cdef DoubleDouble entry
    cdef number factor, total, coefficient
    cdef Py_ssize_t i, j
    combination.is_estimable = is_equal(zero, zero)
    for j in range(p):
        set_number(&entry, splat(multipliers[j]) * scale[j])
        if multipliers[0] != 0:
            entry = add(entry, two_product(splat(-multipliers[0]), state.shift[j]))
        if number is DoubleDouble:
            z[j] = entry
        else:
            z[j] = to_double(entry)
        if j < p - 1:
            magnitude = vector_abs(to_double(entry))
            max_magnitude = vector_select(
                is_less(max_magnitude, magnitude), magnitude, max_magnitude
            )
            if multipliers[j] != 0:
                combination.is_estimable = mask_and(
                    combination.is_estimable, is_less(zero, state.variances[j])
                )
    combination.factor = splat(1) / max_magnitude
    set_number(&factor, combination.factor)
    for j in range(p):
        z[j] = multiply(z[j], factor)
        total = z[j]
        magnitude = vector_abs(to_double(total))
        for i in range(j):
            if multipliers[i] != 0 or multipliers[0] != 0:
                coefficient = get_row(workspace, p, j)[i]
                total = multiply_add(coefficient, z[i], total)
                magnitude += vector_abs(to_double(coefficient) * to_double(z[i]))
        projection[j] = total
        if j < p - 1:
            squared_magnitude += (
                magnitude * to_double(get_inverse_pivots(workspace, p)[j]) * magnitude
            )
    combination.direction_magnitude = vector_sqrt(squared_magnitude)
    combination.estimate_magnitude = magnitude
    if is_any_true(is_perfect_fit):
        magnitude = compute_perfect_fit_estimate(multipliers, state, scale) * combination.factor
        set_number(&total, -magnitude)
        projection[p - 1] = select_number(is_perfect_fit, total, projection[p - 1])


cdef inline number compute_weighted_dot(
    const number* left, const number* weights, const number* right, Py_ssize_t count
) noexcept nogil:
    cdef number total
    cdef Py_ssize_t j
    set_number(&total, splat(0))
    for j in range(count):
        total = multiply_add(multiply(left[j], weights[j]), right[j], total)
    return total


cdef inline void orthogonalize_combination(
    CombinationWorkspace* combinations, Py_ssize_t row, const number* inverse_pivots
) noexcept nogil:
    """Subtract from a combination its projections on the earlier ones. F does not change."""
    cdef Py_ssize_t k = combinations.coefficient_count
    cdef LaneCombination* combination = combinations.lanes + row
    cdef number* projection = <number*>combinations.projections + row * (k + 1)
    cdef const number* earlier
    cdef number multiplier
    cdef vec magnitude
    cdef Py_ssize_t other, j
    for other in range(row):
        earlier = <number*>combinations.projections + other * (k + 1)
        multiplier = multiply(
            negate(compute_weighted_dot(earlier, inverse_pivots, projection, k)),
            invert(compute_weighted_dot(earlier, inverse_pivots, earlier, k)),
        )
        for j in range(k + 1):
            projection[j] = multiply_add(multiplier, earlier[j], projection[j])
        magnitude = vector_abs(to_double(multiplier))
        combination.direction_magnitude += magnitude * combinations.lanes[other].direction_magnitude
        combination.estimate_magnitude += magnitude * combinations.lanes[other].estimate_magnitude


cdef inline void compute_covariance_row(
    const LaneSolver* solver, Py_ssize_t row, number* workspace
) noexcept nogil:
    """Set one row of `lane_covariance`, for a residual variance of 1."""
    cdef CombinationWorkspace* combinations = solver.combinations
    cdef Py_ssize_t p = solver.column_count
    cdef const number* projections = <number*>combinations.projections
    cdef const number* inverse_pivots = get_inverse_pivots(workspace, p)
    cdef const number* meat = get_decay_meat(workspace, p)
    cdef const number* product = projections + row * p
    cdef number* work = get_work_rows(workspace, p)
    cdef Py_ssize_t other, i, j
    if solver.has_decay:  # see covariance/exponential_weights.pxd
        for j in range(p - 1):
            work[p + j] = multiply(product[j], inverse_pivots[j])
        for i in range(p - 1):
            set_number(work + i, splat(0))
            for j in range(p - 1):
                work[i] = multiply_add(meat[max(i, j) * p + min(i, j)], work[p + j], work[i])
        product = work
    for other in range(row + 1):
        combinations.lane_covariance[row * combinations.count + other] = to_double(
            compute_weighted_dot(projections + other * p, inverse_pivots, product, p - 1)
        )


cdef inline vec has_cancellation_error(
    const LaneCombination* combination, vec estimate, vec residual_variance
) noexcept nogil:
    """Return a mask: double precision is not enough for the direction or for the estimate."""
    cdef vec direction_magnitude = combination.direction_magnitude
    cdef vec estimate_magnitude = combination.estimate_magnitude
    cdef vec variance = residual_variance * combination.squared_norm
    return mask_or(
        is_less(splat(1e6) * combination.squared_norm, direction_magnitude * direction_magnitude),
        mask_and(
            is_less(splat(1e3) * vector_abs(estimate), estimate_magnitude),
            is_less(splat(1e8) * variance, estimate_magnitude * estimate_magnitude),
        ),
    )


cdef inline bint compute_robust_covariance(
    const LaneSolver* solver, bint* is_clipped
) noexcept nogil:
    """Set the covariance from the directions and the meat. Returns False if it is singular."""
    cdef CombinationWorkspace* combinations = solver.combinations
    cdef RobustCovarianceWorkspace* robust = solver.robust
    # A score transform must be upper triangular, so the directions of the last m coefficients go
    # in its last m rows, and a single arbitrary direction goes in its first row.
    cdef Py_ssize_t first_row = 0
    cdef Py_ssize_t row
    is_clipped[0] = robust.meat_count == 3 and clip_eigenvalues(&robust.sandwich)
    cdef bint is_accurate = project_meat(combinations, &robust.sandwich, is_clipped[0])
    if combinations.is_joint:
        raise_min_variances(combinations)
        return not (
            0 < get_min_cluster_count(robust.cluster_counts, robust.meat_count)
            <= combinations.count
        )
    if not is_accurate and not is_clipped[0]:
        if solver.output.mode == COVARIANCES:
            first_row = combinations.coefficient_count - combinations.count
        build_score_transform(combinations, first_row, robust.sandwich.coefficient_map)
        robust.meat.score_transform = robust.sandwich.coefficient_map
        compute_fit_meat(robust, robust.start, robust.stop)
        robust.meat.score_transform = NULL
        extract_transformed_covariance(combinations, &robust.sandwich, first_row)
    for row in range(combinations.count):
        if combinations.variance_bounds[row] < combinations.min_variances[row]:
            combinations.units[row] = NAN
    return True


cdef inline double compute_test_f(
    const LaneSolver* solver, bint is_perfect_fit, bint is_clipped
) noexcept nogil:
    """Return F: NaN if a combination is undefined, and infinite if a perfect fit violates one."""
    cdef CombinationWorkspace* combinations = solver.combinations
    cdef bint has_difference = False
    cdef Py_ssize_t row
    for row in range(combinations.count):
        if not combinations.units[row] >= 0:
            return NAN
        has_difference |= combinations.estimates[row] != 0
    if is_perfect_fit and combinations.covariance[0] == 0:
        return INFINITY if has_difference else NAN
    return compute_joint_f(combinations, solver.robust.sandwich.correction if is_clipped else NULL)


cdef inline void write_fit_combinations(
    const LaneSolver* solver, const PendingFit* fit, bint has_meat, bint is_perfect_fit
) noexcept nogil:
    """Write the slots of `fit`, from the workspace's fields for one fit."""
    cdef CombinationWorkspace* combinations = solver.combinations
    cdef Py_ssize_t count = combinations.count
    cdef double* units = combinations.units
    cdef double* slot = get_output_slot(solver.output, fit.target.response, fit.target.start)
    cdef double estimate = combinations.estimates[0] * units[0]
    cdef bint is_clipped = False
    cdef Py_ssize_t row, other
    if solver.robust != NULL and not (has_meat and compute_robust_covariance(solver, &is_clipped)):
        for row in range(count):
            units[row] = NAN
    if solver.output.mode == COVARIANCES:
        for row in range(count):
            for other in range(row + 1):
                slot[row * count + other] = slot[other * count + row] = (
                    combinations.covariance[row * count + other] * units[row] * units[other]
                )
    elif combinations.is_joint:
        slot[0] = compute_test_f(solver, is_perfect_fit, is_clipped)
    else:
        slot[0] = estimate
        slot[1] = sqrt(combinations.covariance[0]) * units[0]
    copy_record(solver.output, fit.target)


cdef inline void load_lane_combinations(
    const LaneSolver* solver,
    const number* workspace,
    double response_scale,
    double residual_variance,
    int lane,
) noexcept nogil:
    """Copy `lane` to the workspace's fields for one fit."""
    cdef CombinationWorkspace* combinations = solver.combinations
    cdef Py_ssize_t p = solver.column_count
    cdef Py_ssize_t count = combinations.count
    cdef const LaneCombination* combination
    cdef const number* projection
    cdef Py_ssize_t row, j
    for row in range(count):
        combination = combinations.lanes + row
        projection = <number*>combinations.projections + row * p
        combinations.estimates[row] = 0 - get_lane(to_double(projection[p - 1]), lane)
        combinations.min_variances[row] = 0
        combinations.units[row] = NAN
        if is_lane_true(combination.is_estimable, lane):
            combinations.units[row] = 1 / (load_lane(&combination.factor, lane) * response_scale)
        if solver.robust == NULL:
            for j in range(row * count, row * count + row + 1):
                combinations.covariance[j] = (
                    load_lane(combinations.lane_covariance + j, lane) * residual_variance
                )
        else:
            for j in range(p - 1):
                combinations.directions[row * (p - 1) + j] = (
                    get_lane(to_double(projection[j]), lane)
                    * solver.robust.sandwich.basis.normalizers[j]
                )


cdef inline void write_combination_lanes(
    LaneSolver* solver,
    number* workspace,
    SolverState* state,
    const vec* scale,
    const LaneInference* inference,
) noexcept nogil:
    """Write the output of each pending fit, or set its retry flag if it failed the error bound."""
    cdef CombinationWorkspace* combinations = solver.combinations
    cdef Py_ssize_t p = solver.column_count
    cdef const number* inverse_pivots = get_inverse_pivots(workspace, p)
    cdef vec residual_variance = compute_residual_variance(state, inference)
    cdef vec needs_retry = splat(0)
    cdef vec variance
    cdef LaneCombination* combination
    cdef const number* projection
    cdef bint has_meat
    cdef Py_ssize_t row
    cdef int lane
    if solver.estimability != NULL:
        mask_inestimable(solver.estimability, workspace, state.shift)
    for row in range(combinations.count):
        if is_step_cancelled(combinations):
            return
        combination = combinations.lanes + row
        projection = <number*>combinations.projections + row * p
        project_combination(combinations, row, workspace, state, scale)
        if combinations.is_joint:
            orthogonalize_combination(combinations, row, inverse_pivots)
        combination.squared_norm = to_double(
            compute_weighted_dot(projection, inverse_pivots, projection, p - 1)
        )
        if solver.robust == NULL:
            compute_covariance_row(solver, row, workspace)
        if number is vec:
            needs_retry = mask_or(
                needs_retry,
                has_cancellation_error(combination, projection[p - 1], residual_variance),
            )
            if solver.has_decay and solver.robust == NULL:  # as in `compute_decay_variances`
                variance = combinations.lane_covariance[row * (combinations.count + 1)]
                needs_retry = mask_or(
                    needs_retry,
                    is_less(
                        splat(32) * variance, combination.squared_norm * inference.newest_weight
                    ),
                )
    for lane in range(solver.pending_count):
        if solver.pending[lane].retry_index == UNUSED_LANE:
            continue
        if is_lane_true(needs_retry, lane) or not is_lane_true(state.meets_error_bound, lane):
            solver.retry_flags[solver.pending[lane].retry_index] = True
            solver.has_retried = True
            continue
        has_meat = solver.robust != NULL and compute_lane_meat(
            solver, workspace, state, scale, lane
        )
        if solver.cancellation.is_requested:
            return
        load_lane_combinations(
            solver,
            workspace,
            response_scale=load_lane(scale + p - 1, lane),
            residual_variance=get_lane(residual_variance, lane),
            lane=lane,
        )
        write_fit_combinations(
            solver, solver.pending + lane, has_meat, is_perfect_fit=load_lane(&state.rss, lane) == 0
        )
