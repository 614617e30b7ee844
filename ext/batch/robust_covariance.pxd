# Robust standard errors for one fit of a batch, from a second pass over its rows.
#
# The fit has p columns [1 X y], and its meat is k x k with k = p - 1.

cimport numpy as cnp
from libc.math cimport NAN, isnan
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from batch.fit_records cimport ResponseView, RobustStatistics, select_response
from core.cancellation cimport MAX_UNPOLLED_COLUMNS
from core.memory cimport allocate, allocate_zeroed, get_int64_data, make_zeros
from core.simd cimport count_vectors, vec
from covariance.meat cimport (
    BartlettWindow,
    ClusterSums,
    MeatAccumulator,
    accumulate_cluster_sums,
    accumulate_hac_meat,
    accumulate_row_meat,
    append_score_sum,
    drain_bartlett_window,
    flush_meat,
    init_bartlett_window,
    init_meat,
)
from covariance.sandwich cimport (
    SandwichWorkspace,
    combine_meats,
    compute_standard_error,
    extract_transformed_variances,
    finalize_covariance,
    get_default_lags,
    get_min_cluster_count,
    init_sandwich,
)
from covariance.scores cimport (
    ScoreWorkspace,
    count_singletons,
    init_score_workspace,
    is_pass_cancelled,
)
from moments.scaled_moments cimport MAX_HALFLIVES
from packing.row_block cimport ColumnScaling
from solver.basis cimport count_factor_rows, set_basis


cdef struct RobustCovarianceWorkspace:
    ResponseView view
    MeatAccumulator meat
    SandwichWorkspace sandwich
    # The current fit.
    double* packed_factor
    double* shift
    double* scale
    Py_ssize_t start  # the positions of its rows, from the decay cutoff
    Py_ssize_t stop
    double residual_variance
    double* meats
    double cluster_counts[3]  # of each meat
    bint has_intercept
    # In doubles. The last two hold F, and the int32 pair (cluster count, whether G was clipped).
    Py_ssize_t record_size
    # Newey-West.
    bint is_serial
    Py_ssize_t lags  # or -1 for the default
    const int64_t* period_indices
    BartlettWindow bartlett_window
    # Clustering.
    int meat_count
    const int32_t* cluster_codes[3]  # the first is NULL without clusters
    ClusterSums clusters


cdef inline Py_ssize_t find_decay_cutoff(
    Py_ssize_t start, Py_ssize_t stop, double halflife
) noexcept nogil:
    """Return the first position of the window [start, stop) whose decay weight is not 0."""
    cdef double max_age = MAX_HALFLIVES * halflife
    return stop - <Py_ssize_t>max_age if 0 < max_age < stop - start else start


cdef inline int init_robust_covariance(
    RobustCovarianceWorkspace* robust, problem, Py_ssize_t record_size, list allocations
) except -1:
    """`robust.view` must be initialized first."""
    covariance_spec = problem.covariance_spec
    cdef Py_ssize_t p = robust.view.table.column_count + 1
    cdef Py_ssize_t max_row_count = problem.max_row_count
    cdef Py_ssize_t max_code_count = 0
    cdef Py_ssize_t max_lags, max_cluster_count
    robust.packed_factor = <double*>allocate_zeroed(
        allocations, count_factor_rows(p, use_double_double=True) * p * sizeof(double)
    )
    robust.shift = <double*>allocate(allocations, 2 * p * sizeof(double))
    robust.scale = robust.shift + p
    robust.has_intercept = problem.intercept
    robust.record_size = record_size
    robust.is_serial = covariance_spec.is_serial
    order = covariance_spec.order if robust.is_serial else problem.order
    init_score_workspace(
        &robust.meat.scores,
        table=&robust.view.table,
        order=get_int64_data(order),
        scaling=ColumnScaling(robust.shift, robust.scale),
        use_double_double=True,
        covariance_spec=covariance_spec,
        halflife=problem.halflife,
        allocations=allocations,
    )
    init_meat(&robust.meat, covariance_spec.leverage_exponent, allocations)
    init_sandwich(&robust.sandwich, &robust.meat.scores.basis, allocations)

    robust.lags = -1 if covariance_spec.lags is None else covariance_spec.lags
    robust.period_indices = get_int64_data(covariance_spec.period_indices)
    # nobs can exceed `max_row_count`, since it includes the rows before the decay cutoff.
    max_lags = max(robust.lags, get_default_lags(robust.view.table.row_count))
    init_bartlett_window(&robust.bartlett_window, p, min(max_row_count, max_lags + 1), allocations)

    robust.meat_count = max(1, len(covariance_spec.cluster_codes))
    robust.meats = <double*>allocate(allocations, robust.meat_count * p * p * sizeof(double))
    robust.cluster_codes[0] = NULL
    for index, (codes, code_count) in enumerate(covariance_spec.cluster_codes):
        robust.cluster_codes[index] = <const int32_t*>cnp.PyArray_DATA(codes)
        max_code_count = max(max_code_count, code_count)
    max_cluster_count = min(max_code_count, max_row_count)
    slot_by_code = make_zeros(1, 1, max_code_count // 2 + 1)  # two int32 in each double
    allocations.append(slot_by_code)
    robust.clusters.slot_by_code = <int32_t*>cnp.PyArray_DATA(slot_by_code)
    robust.clusters.code_by_slot = <int32_t*>allocate(
        allocations, max_cluster_count * sizeof(int32_t)
    )
    robust.clusters.sums = <vec*>allocate(
        allocations, max_cluster_count * count_vectors(p) * sizeof(vec)
    )
    return 0


cdef inline bint compute_fit_meat(
    RobustCovarianceWorkspace* robust, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Set the sandwich's meat from positions [start, stop).

    Returns False if a row has leverage 1, there is only one cluster, or the pass was cancelled.
    """
    cdef MeatAccumulator* meat = &robust.meat
    cdef ClusterSums* clusters = &robust.clusters
    cdef Py_ssize_t k = meat.buffer.column_count
    cdef double period_count = robust.bartlett_window.period_count if robust.is_serial else 1
    cdef Py_ssize_t slot
    cdef int index
    memset(robust.meats, 0, robust.meat_count * k * k * sizeof(double))
    meat.unit_leverage_position = -1
    for index in range(robust.meat_count):
        meat.total = robust.meats + index * k * k
        robust.cluster_counts[index] = 0
        if robust.is_serial:
            accumulate_hac_meat(
                meat,
                &robust.bartlett_window,
                robust.period_indices,
                overlap_start=start,
                start=start,
                stop=stop,
            )
            drain_bartlett_window(meat, &robust.bartlett_window)
        elif robust.cluster_codes[0] == NULL:
            accumulate_row_meat(meat, start, stop)
        else:
            clusters.codes = robust.cluster_codes[index]
            clusters.slot_count = 0
            clusters.singleton_count = 0
            accumulate_cluster_sums(meat, clusters, start, stop)
            for slot in range(clusters.slot_count):
                if k <= MAX_UNPOLLED_COLUMNS or not is_pass_cancelled(&meat.scores, 1):
                    append_score_sum(meat, clusters.sums + slot * count_vectors(k + 1), 1)
                clusters.slot_by_code[clusters.code_by_slot[slot]] = 0
            robust.cluster_counts[index] = clusters.slot_count + clusters.singleton_count
        flush_meat(meat)
    if is_pass_cancelled(&meat.scores, 1):
        return False
    combine_meats(
        &robust.sandwich,
        robust.meats,
        robust.cluster_counts,
        robust.meat_count,
        period_count,
        robust.residual_variance,
    )
    return (
        meat.unit_leverage_position < 0
        and get_min_cluster_count(robust.cluster_counts, robust.meat_count) != 1
    )


cdef inline bint compute_robust_meat(
    RobustCovarianceWorkspace* robust,
    bint use_double_double,
    double rss,
    Py_ssize_t start,
    Py_ssize_t stop,
    double nobs,
    double newest_weight,
    Py_ssize_t response,
) noexcept nogil:
    """Set the basis and the meat of a fit, and return whether the meat is defined.

    The caller sets `packed_factor`, `shift` and `scale`.
    """
    cdef ScoreWorkspace* scores = &robust.meat.scores
    cdef Py_ssize_t p = scores.block.column_count
    cdef Py_ssize_t lags
    select_response(&robust.view, response)
    set_basis(
        &scores.basis,
        robust.packed_factor,
        use_double_double,
        omit_constant=scores.inverse_group_weights != NULL,
    )
    scores.basis.normalizers[p - 1] = rss > 0  # the residuals of a perfect fit are exactly 0
    robust.residual_variance = rss / nobs
    scores.weight_factor = newest_weight * (1 if robust.view.table.weights else robust.scale[0])
    scores.window_stop = stop
    start = find_decay_cutoff(start, stop, scores.halflife)
    nobs -= count_singletons(scores, start, stop)
    lags = get_default_lags(nobs) if robust.lags < 0 else robust.lags
    robust.bartlett_window.period_count = lags + 1
    robust.cluster_counts[0] = robust.cluster_counts[1] = 0
    robust.start = start
    robust.stop = stop
    return (not robust.is_serial or lags + 1 <= nobs) and compute_fit_meat(robust, start, stop)


cdef inline void write_robust_statistics(
    RobustCovarianceWorkspace* robust, bint has_meat, bint spans_constant, double* record
) noexcept nogil:
    """Write the robust standard errors, F and the cluster count into `record`.

    `has_meat` is the result of `compute_robust_meat`. Python applies the small-sample factor.
    """
    cdef Py_ssize_t p = robust.meat.scores.block.column_count
    cdef Py_ssize_t first_column = not robust.has_intercept
    cdef double* standard_errors = record + p - 1 - first_column
    cdef RobustStatistics* statistics = <RobustStatistics*>(record + robust.record_size) - 1
    cdef double fvalue = NAN
    cdef bint is_clipped = False
    cdef bint is_accurate = True
    cdef Py_ssize_t j
    if has_meat:
        fvalue = finalize_covariance(
            &robust.sandwich,
            spans_constant,
            robust.cluster_counts,
            robust.meat_count,
            &is_clipped,
            &is_accurate,
        )
    if not is_accurate:
        robust.meat.score_transform = robust.sandwich.coefficient_map
        compute_fit_meat(robust, robust.start, robust.stop)
        extract_transformed_variances(&robust.sandwich)
        robust.meat.score_transform = NULL
    for j in range(first_column, p - 1):
        if not isnan(standard_errors[j - first_column]):
            standard_errors[j - first_column] = (
                compute_standard_error(&robust.sandwich, robust.scale, j) if has_meat else NAN
            )
    statistics.wald_fvalue = fvalue
    statistics.cluster_count = <int32_t>get_min_cluster_count(
        robust.cluster_counts, robust.meat_count
    )
    statistics.is_clipped = is_clipped
