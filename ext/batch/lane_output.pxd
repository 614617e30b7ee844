# Computes the inference of the solved lanes, and writes each fit's output.

from libc.math cimport NAN
from libc.stdint cimport int16_t, int32_t

from batch.estimability cimport mask_inestimable
from batch.fit_records cimport (
    COEFFICIENTS,
    HAS_ALIASED_TERMS,
    RECORDS,
    SPANS_CONSTANT,
    DecayStatistics,
    FitStatistics,
    OutputRange,
    copy_record,
    get_output_slot,
    has_row_slots,
)
from batch.lane_state cimport (
    UNUSED_LANE,
    LaneInference,
    LaneSolver,
    PendingFit,
    gather_field,
    get_decay_meat,
    get_work_rows,
)
from batch.robust_covariance cimport (
    RobustCovarianceWorkspace,
    compute_robust_meat,
    write_robust_statistics,
)
from batch.row_outputs cimport write_lane_residuals, write_row_outputs
from core.double_double cimport DoubleDouble, number
from core.simd cimport (
    LANES,
    get_lane,
    is_all_true,
    is_less,
    is_less_equal,
    load_lane,
    mask_and,
    splat,
    unrolled,
    vec,
    vector_select,
    vector_sqrt,
)
from covariance.exponential_weights cimport (
    compute_decay_trace,
    compute_decay_variances,
    compute_decay_wald,
    transform_decay_meat,
)
from solver.basis cimport export_factor
from solver.ldl cimport SolverState, get_row


# The computed fields of FitStatistics and DecayStatistics, with one fit in each lane.
cdef struct LaneStatistics:
    vec flags
    vec residual_norm
    vec total_norm
    vec rsquared
    vec sigma
    vec df_resid
    vec fvalue


cdef inline unrolled compute_lane_inference(
    const LaneSolver* solver,
    Py_ssize_t p,
    number* workspace,
    SolverState* state,
    LaneInference* inference,
) noexcept nogil:
    """Complete `inference` after the solve. Under decay, also replace the variances.

    Every output mode computes the variances, since the error bound depends on them: otherwise the
    modes would retry different fits, and round their coefficients differently.
    """
    cdef const PendingFit* pending = &solver.pending[0]
    cdef number* work = get_work_rows(workspace, p)
    cdef number* meat = get_decay_meat(workspace, p)
    cdef vec decay_sum
    inference.df_resid -= state.rank
    inference.variance_divisor = inference.df_resid
    inference.wald_statistic = splat(0)
    if not solver.has_decay:
        return
    transform_decay_meat(workspace, p, meat, work, state)
    compute_decay_variances(workspace, p, meat, work, state, inference.newest_weight)
    decay_sum = gather_field(&pending.counts.decay_sum)
    inference.variance_divisor = mask_and(
        is_less(splat(0), inference.df_resid), decay_sum - compute_decay_trace(workspace, p, meat)
    )
    inference.df_resid = (
        decay_sum * decay_sum / gather_field(&pending.counts.squared_decay_sum) - state.rank
    )
    if solver.output.mode == RECORDS:
        compute_decay_wald(workspace, p, meat, work, state, &inference.wald_statistic)
    if number is vec:
        state.meets_error_bound = mask_and(
            state.meets_error_bound,
            is_less_equal(decay_sum, splat(1000) * inference.variance_divisor),
        )


cdef inline vec compute_residual_variance(
    const SolverState* state, const LaneInference* inference
) noexcept nogil:
    return vector_select(
        is_less(splat(0), inference.variance_divisor),
        state.rss / inference.variance_divisor,
        splat(NAN),
    )


cdef inline unrolled compute_record_fields(
    const LaneSolver* solver,
    Py_ssize_t p,
    const number* workspace,
    SolverState* state,
    const vec* scale,
    const LaneInference* inference,
    LaneStatistics* statistics,
) noexcept nogil:
    """Write the `statistics` of the records, in the units of the input.

    Also unscale `state.params`, and replace `state.variances` by the standard errors. Both are NaN
    for a coefficient that is not estimable. Only what the output mode needs is computed.
    """
    cdef const PendingFit* pending = &solver.pending[0]
    cdef Py_ssize_t coefficient_count = p - 1 if solver.has_intercept else p - 2
    cdef vec zero = splat(0)
    cdef vec one = splat(1)
    cdef bint has_statistics = solver.output.mode == RECORDS
    cdef vec residual_variance = zero
    cdef vec absent_count = zero
    cdef vec unit = one
    cdef vec unit_or_nan
    cdef Py_ssize_t j
    if has_row_slots(solver.output):
        return
    if has_statistics:
        residual_variance = compute_residual_variance(state, inference)
    if solver.estimability != NULL:
        absent_count = mask_inestimable(solver.estimability, workspace, state.shift)
    for j in range(p - 1):
        if number is DoubleDouble:
            unit = scale[j] / scale[p - 1]
        unit_or_nan = vector_select(is_less(zero, state.variances[j]), unit, splat(NAN))
        state.params[j] *= unit_or_nan
        if has_statistics:
            state.variances[j] = vector_sqrt(state.variances[j] * residual_variance) * unit_or_nan
    cdef vec has_aliased_terms = is_less(state.rank + absent_count, splat(coefficient_count))
    statistics.flags = mask_and(state.spans_constant, splat(<int>SPANS_CONSTANT))
    statistics.flags += mask_and(has_aliased_terms, splat(<int>HAS_ALIASED_TERMS))
    if not has_statistics:
        return
    if number is DoubleDouble:
        unit = one / (vector_sqrt(gather_field(&pending.weight_scale)) * scale[p - 1])
    cdef vec constant_count = mask_and(state.spans_constant, one)
    cdef vec unexplained_fraction = state.rss / state.tss
    if solver.has_decay:
        statistics.sigma = vector_sqrt(residual_variance) * unit
        statistics.df_resid = inference.df_resid
        statistics.fvalue = inference.wald_statistic / (
            residual_variance * (state.rank - constant_count)
        )
        unit = unit / vector_sqrt(inference.newest_weight)
    statistics.residual_norm = vector_sqrt(state.rss) * unit
    statistics.total_norm = vector_sqrt(state.tss) * unit
    statistics.rsquared = vector_select(
        is_less(one, unexplained_fraction), zero, one - unexplained_fraction
    )


cdef inline unrolled write_counts(
    const LaneSolver* solver,
    const SolverState* state,
    const LaneStatistics* statistics,
    int lane,
    FitStatistics* output,
) noexcept nogil:
    """Write the fields of FitStatistics that a narrow record also has."""
    output.nobs = <int32_t>solver.pending[lane].counts.row_count
    output.rank = <int16_t>load_lane(&state.rank, lane)
    output.flags = <int16_t>load_lane(&statistics.flags, lane)


cdef inline unrolled write_statistics(
    const LaneSolver* solver,
    const SolverState* state,
    const LaneStatistics* statistics,
    int lane,
    FitStatistics* output,
) noexcept nogil:
    """Write the FitStatistics of `lane`, followed under decay by its DecayStatistics."""
    cdef DecayStatistics* decay_output = <DecayStatistics*>(output + 1)
    write_counts(solver, state, statistics, lane, output)
    output.residual_norm = load_lane(&statistics.residual_norm, lane)
    output.total_norm = load_lane(&statistics.total_norm, lane)
    output.rsquared = load_lane(&statistics.rsquared, lane)
    if solver.has_decay:
        decay_output.sigma = load_lane(&statistics.sigma, lane)
        decay_output.df_resid = load_lane(&statistics.df_resid, lane)
        decay_output.fvalue = load_lane(&statistics.fvalue, lane)


cdef inline bint compute_lane_meat(
    const LaneSolver* solver,
    const number* workspace,
    const SolverState* state,
    const vec* scale,
    int lane,
) noexcept nogil:
    """Run `compute_robust_meat` for the fit in `lane`."""
    cdef RobustCovarianceWorkspace* robust = solver.robust
    cdef const PendingFit* fit = solver.pending + lane
    cdef Py_ssize_t p = solver.column_count
    cdef Py_ssize_t j
    export_factor(workspace, p, lane, solver.has_intercept, robust.packed_factor)
    for j in range(p):
        robust.scale[j] = get_lane(scale[j], lane)
        robust.shift[j] = get_lane(state.shift[j], lane) / robust.scale[j]
    if number is DoubleDouble:
        robust.scale[0] = fit.weight_scale
    return compute_robust_meat(
        robust,
        use_double_double=number is DoubleDouble,
        rss=get_lane(state.rss, lane),
        start=fit.start,
        stop=fit.stop,
        nobs=fit.counts.row_count,
        newest_weight=fit.newest_weight if solver.has_decay else 1,
        response=fit.target.response,
    )


cdef inline unrolled write_lanes(
    LaneSolver* solver,
    Py_ssize_t p,
    number* workspace,
    const SolverState* state,
    const vec* scale,
    const LaneStatistics* statistics,
    bint is_robust,
) noexcept nogil:
    """Write the output of each pending fit, or set its retry flag if it failed the error bound."""
    cdef const PendingFit* pending = &solver.pending[0]
    cdef Py_ssize_t first_column = not solver.has_intercept
    cdef Py_ssize_t coefficient_count = p - 1 - first_column
    cdef bint all_meet_bound = is_all_true(state.meets_error_bound)
    cdef bint is_narrow = solver.output.mode == COEFFICIENTS
    cdef bint has_unwritten_rows = solver.output.row_writer != NULL
    cdef OutputRange target
    cdef double* record
    cdef Py_ssize_t j
    cdef int lane
    if number is vec:
        if (
            has_unwritten_rows
            and all_meet_bound
            and solver.pending_count == LANES
            and not solver.output.has_group_slots
            and write_lane_residuals(
                solver.output.row_writer, pending, get_row(workspace, p, p - 1), state.shift
            )
        ):
            if has_row_slots(solver.output):
                return
            has_unwritten_rows = False
    for lane in range(solver.pending_count):
        if pending[lane].retry_index == UNUSED_LANE:
            continue
        if not all_meet_bound and get_lane(mask_and(state.meets_error_bound, splat(1)), lane) == 0:
            solver.retry_flags[pending[lane].retry_index] = True
            solver.has_retried = True
            continue
        if has_unwritten_rows:
            target = pending[lane].target
            if solver.output.has_group_slots:
                target = OutputRange(target.response, pending[lane].start, pending[lane].stop)
            # Given the constant p, the compiler would inline a copy in each specialization.
            write_row_outputs(
                solver.output.row_writer,
                target,
                workspace,
                solver.column_count,
                state.shift,
                scale,
                state.raw_norms,
                solver.precisions,
                get_lane(state.rank, lane) < coefficient_count,
                lane,
                get_work_rows(workspace, p),
                &solver.cancellation,
            )
            if has_row_slots(solver.output):
                continue
        record = get_output_slot(
            solver.output, pending[lane].target.response, pending[lane].target.start
        )
        for j in range(p - 1):
            if j >= first_column:
                record[j - first_column] = load_lane(state.params + j, lane)
        if is_narrow:
            write_counts(
                solver, state, statistics, lane, <FitStatistics*>(record + coefficient_count)
            )
        else:
            for j in range(p - 1):
                if j >= first_column:
                    record[coefficient_count + j - first_column] = load_lane(
                        state.variances + j, lane
                    )
            write_statistics(
                solver, state, statistics, lane, <FitStatistics*>(record + 2 * coefficient_count)
            )
        if is_robust:
            write_robust_statistics(
                solver.robust,
                has_meat=compute_lane_meat(solver, workspace, state, scale, lane),
                spans_constant=get_lane(mask_and(state.spans_constant, splat(1)), lane) > 0,
                record=record,
            )
            if solver.cancellation.is_requested:
                return
        if pending[lane].target.stop > pending[lane].target.start + 1:
            copy_record(solver.output, pending[lane].target)
