# Reductions over a solved fit's rows: the covariance meat, serial sums and influence.
#
# `table` is a `ColumnTable` of the k - 1 regressors and the response, and p = k + 1. `score_spec`
# and `covariance_spec` are a `ScoreSpec` and a `CovarianceSpec` of
# `betahat.engine.covariance.base`. [start, stop) is a range of positions in
# `covariance_spec.order`. As in row_kernels.pyx, a reduction returns its result and the fields of
# `RowStats`.

cimport numpy as cnp
from libc.math cimport NAN
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from core.memory cimport (
    allocate,
    get_float64_data,
    get_int32_data,
    get_int64_data,
    make_aligned_zeros,
    make_zeros,
)
from core.simd cimport LANES, count_vectors, is_less, splat, vec, vector_select, vector_sqrt
from covariance.durbin_watson cimport (
    DifferenceWorkspace,
    compute_differences,
    init_difference_workspace,
)
from covariance.meat cimport (
    BartlettWindow,
    ClusterSums,
    MeatAccumulator,
    accumulate_cluster_sums,
    accumulate_cross_products,
    accumulate_hac_meat,
    accumulate_row_meat,
    compute_scores,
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
    get_rounding_error,
    init_sandwich,
)
from covariance.scores cimport (
    ScoreWorkspace,
    compute_leverage,
    compute_leverage_complement,
    init_score_workspace,
    orthonormalize_block,
    orthonormalize_overlap,
)
from packing.column_descriptor cimport get_descriptor
from packing.row_block cimport RowBlock, export_row_stats, get_checked_scaling, get_column
from solver.basis cimport OrthonormalBasis, count_factor_rows, set_basis


cdef int load_basis(OrthonormalBasis* basis, score_spec) except -1:
    cdef Py_ssize_t p = basis.column_count
    cdef bint use_double_double = score_spec.use_double_double
    cdef Py_ssize_t size = count_factor_rows(p, use_double_double) * p
    cdef const double* packed_factor = get_float64_data(score_spec.packed_factor, size)
    # With fixed effects, `packed_factor` already omits the constant.
    set_basis(basis, packed_factor, use_double_double, omit_constant=False)
    return 0


cdef list init_score_pass(
    ScoreWorkspace* scores, table, score_spec, covariance_spec, Py_ssize_t start, Py_ssize_t stop
):
    """Initialize `scores` for positions [start, stop), and return its allocations."""
    cdef list allocations = []
    init_score_workspace(
        scores,
        table=get_descriptor(table),
        order=get_int64_data(covariance_spec.order),
        scaling=get_checked_scaling(table, score_spec.scaling, start, stop),
        use_double_double=score_spec.use_double_double,
        covariance_spec=covariance_spec,
        halflife=0,
        allocations=allocations,
    )
    load_basis(&scores.basis, score_spec)
    return allocations


cdef cnp.ndarray init_meat_totals(
    MeatAccumulator* meat, score_spec, covariance_spec, Py_ssize_t matrix_count, list allocations
):
    """Initialize `meat`, and return `matrix_count` zero matrices. The first is `meat.total`."""
    cdef Py_ssize_t k = meat.scores.block.column_count - 1
    cdef cnp.ndarray totals = make_zeros(matrix_count, k, k)
    init_meat(meat, covariance_spec.leverage_exponent, allocations)
    meat.total = get_float64_data(totals, matrix_count * k * k)
    if score_spec.score_transform is not None:
        meat.score_transform = get_float64_data(score_spec.score_transform, k * k)
    return totals


def compute_default_lags(double nobs):
    """Return the default number of Newey-West lags."""
    return get_default_lags(nobs)


def get_rounding_tolerances():
    """Return the factors of `magnitude` and `residual_variance` in `get_rounding_error`."""
    return get_rounding_error(1, 0), get_rounding_error(0, 1)


def compute_row_meat(table, score_spec, covariance_spec, Py_ssize_t start, Py_ssize_t stop):
    """Return the scores' cross-products, and the first position of leverage 1, or -1."""
    cdef MeatAccumulator meat
    cdef list allocations = init_score_pass(
        &meat.scores, table, score_spec, covariance_spec, start, stop
    )
    total = init_meat_totals(&meat, score_spec, covariance_spec, 1, allocations)
    with nogil:
        accumulate_row_meat(&meat, start, stop)
        flush_meat(&meat)
    return (total, meat.unit_leverage_position), export_row_stats(&meat.scores.block)


def compute_hac_meat(table, score_spec, covariance_spec, Py_ssize_t start, Py_ssize_t stop):
    """Return the moving sums' cross-products, and those to add if the series ends at `stop`.

    Also reads the `covariance_spec.lags` + 1 positions before `start`.
    """
    cdef MeatAccumulator meat
    cdef BartlettWindow window
    cdef list allocations = init_score_pass(
        &meat.scores, table, score_spec, covariance_spec, start, stop
    )
    cdef const int64_t* period_indices = get_int64_data(covariance_spec.period_indices)
    totals = init_meat_totals(&meat, score_spec, covariance_spec, 2, allocations)
    window.period_count = covariance_spec.lags + 1
    cdef Py_ssize_t overlap_start = max(0, start - window.period_count)
    init_bartlett_window(
        &window, meat.scores.block.column_count, min(window.period_count, stop), allocations
    )
    with nogil:
        accumulate_hac_meat(&meat, &window, period_indices, overlap_start, start, stop)
        flush_meat(&meat)
        meat.total += meat.buffer.column_count * meat.buffer.column_count
        drain_bartlett_window(&meat, &window)
        flush_meat(&meat)
    return totals, export_row_stats(&meat.scores.block)


def compute_cluster_sums(
    table,
    score_spec,
    covariance_spec,
    cnp.ndarray codes,
    Py_ssize_t code_count,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Return the sums by code, and the cross-products and count of the rows whose code is -1.

    Each row of the sums holds the k summed scores, the cluster's row count, and padding.
    """
    cdef MeatAccumulator meat
    cdef list allocations = init_score_pass(
        &meat.scores, table, score_spec, covariance_spec, start, stop
    )
    cdef Py_ssize_t vectors_per_row = count_vectors(meat.scores.block.column_count)
    cdef cnp.ndarray sums = make_aligned_zeros(code_count, vectors_per_row * LANES)
    cdef ClusterSums clusters = ClusterSums(
        codes=get_int32_data(codes),
        sums=<vec*>get_float64_data(sums, sums.size),
        singleton_count=0,
        slot_by_code=NULL,
        code_by_slot=NULL,
        slot_count=0,
    )
    total = init_meat_totals(&meat, score_spec, covariance_spec, 1, allocations)
    with nogil:
        accumulate_cluster_sums(&meat, &clusters, start, stop)
        flush_meat(&meat)
    return (sums, total, clusters.singleton_count), export_row_stats(&meat.scores.block)


def write_effect_scores(
    table, score_spec, covariance_spec, cnp.ndarray output, Py_ssize_t start, Py_ssize_t stop
):
    """Write the scores of a fit with fixed effects into `output`, of shape (p, row_count).

    Each position's column holds the score w e of its fixed effect, the scores of the slopes, and 1
    if its row is valid.
    """
    cdef MeatAccumulator meat
    cdef list allocations = init_score_pass(
        &meat.scores, table, score_spec, covariance_spec, start, stop
    )
    cdef const RowBlock* block = &meat.scores.block
    cdef Py_ssize_t p = block.column_count
    cdef Py_ssize_t row_count = block.table.row_count
    cdef double* output_data = get_float64_data(output, p * row_count)
    cdef Py_ssize_t count, j
    init_meat(&meat, covariance_spec.leverage_exponent, allocations)
    meat.has_effect_scores = True
    with nogil:
        while start < stop:
            count = orthonormalize_block(&meat.scores, start, stop)
            compute_scores(&meat, start, count)
            for j in range(p):
                memcpy(
                    output_data + j * row_count + start,
                    get_column(block, j),
                    count * sizeof(double),
                )
            start += count
    return None, export_row_stats(block)


def assemble_sandwich(
    score_spec,
    cnp.ndarray meats,
    cnp.ndarray cluster_counts,
    double period_count,
    double residual_variance,
    bint spans_constant,
):
    """Combine a stack of `meats` into a covariance. See `combine_meats` for the arguments.

    Returns:
        The standard errors of [1 X]; the meat G; its floor; F; whether eigenvalues were clipped;
        and None, or the score transform with which the meats must be recomputed for accuracy.

        The floor is the eigenvalue correction of G plus its rounding error: a contrast z has a
        positive uncorrected variance only if z'Gz exceeds z' floor z.
    """
    cdef Py_ssize_t k = meats.shape[1]
    cdef int meat_count = meats.shape[0]
    cdef list allocations = []
    cdef const double* scale = get_float64_data(score_spec.scaling, 2 * k + 2) + k + 1
    cdef const double* counts_data = get_float64_data(cluster_counts, meat_count)
    cdef const double* meats_data = get_float64_data(meats, meat_count * k * k)
    cdef cnp.ndarray standard_errors = make_zeros(1, 1, k)
    cdef cnp.ndarray meat = make_zeros(1, k, k)
    cdef cnp.ndarray meat_floor = make_zeros(1, k, k)
    cdef cnp.ndarray score_transform = None
    cdef double* floor_data = get_float64_data(meat_floor, k * k)
    cdef bint is_transformed = score_spec.score_transform is not None
    cdef bint is_clipped = False
    cdef bint is_accurate = True
    cdef double fvalue = NAN
    cdef double norm
    cdef OrthonormalBasis basis
    cdef SandwichWorkspace sandwich
    cdef Py_ssize_t j
    basis.column_count = k + 1
    basis.normalizers = <double*>allocate(allocations, (k + 1) * sizeof(double))
    load_basis(&basis, score_spec)
    init_sandwich(&sandwich, &basis, allocations)
    with nogil:
        combine_meats(
            &sandwich, meats_data, counts_data, meat_count, period_count, residual_variance
        )
        if is_transformed:
            extract_transformed_variances(&sandwich)
        else:
            fvalue = finalize_covariance(
                &sandwich, spans_constant, counts_data, meat_count, &is_clipped, &is_accurate
            )
    if is_clipped:
        memcpy(floor_data, sandwich.correction, k * k * sizeof(double))
    for j in range(k):
        get_float64_data(standard_errors, k)[j] = compute_standard_error(&sandwich, scale, j)
        norm = sandwich.score_norms[j]
        floor_data[j * k + j] += get_rounding_error(norm * norm, residual_variance)
    memcpy(get_float64_data(meat, k * k), sandwich.meat, k * k * sizeof(double))
    if not is_accurate:
        score_transform = make_zeros(1, k, k)
        memcpy(
            get_float64_data(score_transform, k * k),
            sandwich.coefficient_map,
            k * k * sizeof(double),
        )
    return standard_errors[0], meat, meat_floor, fvalue, is_clipped, score_transform


def compute_orthonormal_rows(table, score_spec, covariance_spec, Py_ssize_t start, Py_ssize_t stop):
    """Return the columns [q e sqrt(w)] as the rows of a matrix."""
    cdef ScoreWorkspace scores
    _allocations = init_score_pass(&scores, table, score_spec, covariance_spec, start, stop)
    cdef Py_ssize_t p = scores.block.column_count
    cdef Py_ssize_t row_count = stop - start
    cdef cnp.ndarray result = make_zeros(1, p + 1, row_count)
    cdef double* output = get_float64_data(result, result.size)
    cdef Py_ssize_t count, j
    with nogil:
        while start < stop:
            count = orthonormalize_block(&scores, start, stop)
            for j in range(p):
                memcpy(output + j * row_count, get_column(&scores.block, j), count * sizeof(double))
            memcpy(output + p * row_count, scores.sqrt_weights, count * sizeof(double))
            output += count
            start += count
    return result, export_row_stats(&scores.block)


def write_influence(
    table,
    score_spec,
    covariance_spec,
    double df_resid,
    double rank,
    cnp.ndarray output,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Write 4 rows of `output`: leverage, externally studentized residual, Cook's distance, DFFITS.

    All are NaN for an excluded row, and the last three are NaN for a row of leverage 1.
    """
    cdef ScoreWorkspace scores
    _allocations = init_score_pass(&scores, table, score_spec, covariance_spec, start, stop)
    cdef Py_ssize_t row_count = scores.block.table.row_count
    cdef double* output_data = get_float64_data(output, 4 * row_count)
    cdef const vec* residuals = <const vec*>get_column(&scores.block, scores.block.column_count - 1)
    cdef vec rss = splat(score_spec.rss)
    cdef vec zero = splat(0)
    cdef vec measures[4]
    cdef vec leverage, inverse_complement, rss_contribution, deleted_rss
    cdef double* destination
    cdef Py_ssize_t count, v
    cdef int m
    with nogil:
        while start < stop:
            count = orthonormalize_block(&scores, start, stop)
            compute_leverage(&scores, start, count)
            for v in range(scores.block.vector_count):
                leverage = vector_select(
                    is_less(zero, scores.sqrt_weights[v]), scores.leverage[v], splat(NAN)
                )
                inverse_complement = splat(1) / compute_leverage_complement(leverage)
                rss_contribution = residuals[v] * residuals[v] * inverse_complement
                deleted_rss = vector_select(
                    is_less(rss, rss_contribution), zero, rss - rss_contribution
                )
                measures[0] = leverage
                measures[1] = residuals[v] * vector_sqrt(
                    inverse_complement * splat(df_resid - 1) / deleted_rss
                )
                measures[2] = (
                    rss_contribution
                    * leverage
                    * inverse_complement
                    * (splat(df_resid / rank) / rss)
                )
                measures[3] = measures[1] * vector_sqrt(leverage * inverse_complement)
                for m in range(4):
                    destination = output_data + m * row_count + start + v * LANES
                    if (v + 1) * LANES <= count:
                        (<vec*>destination)[0] = measures[m]
                    else:
                        memcpy(destination, measures + m, count % LANES * sizeof(double))
            start += count
    return None, export_row_stats(&scores.block)


def compute_serial_sums(table, score_spec, covariance_spec, Py_ssize_t start, Py_ssize_t stop):
    """Return the cross-products of d, the differences of adjacent rows of [q e], and three sums.

    The sums are the number of adjacent pairs, the number of pairs that directly follow another,
    and the sum of d[t] . d[t - 1] over the columns q. Also reads the 2 positions before `start`.
    """
    cdef MeatAccumulator meat
    cdef ScoreWorkspace* scores = &meat.scores
    cdef list allocations = init_score_pass(scores, table, score_spec, covariance_spec, start, stop)
    cdef Py_ssize_t p = scores.block.column_count
    cdef Py_ssize_t overlap_start = max(0, start - 2)
    cdef const int64_t* period_indices = get_int64_data(covariance_spec.period_indices)
    cdef cnp.ndarray products = make_zeros(1, p, p)
    cdef cnp.ndarray sums = make_zeros(1, 1, 3)
    cdef double* sums_data = get_float64_data(sums, 3)
    cdef DifferenceWorkspace differences
    cdef Py_ssize_t count
    scores.block.column_count += 1  # so that the meat includes the residual column
    init_meat(&meat, leverage_exponent=0, allocations=allocations)
    scores.block.column_count -= 1
    meat.total = get_float64_data(products, p * p)
    init_difference_workspace(&differences, &scores.block, allocations)
    with nogil:
        if overlap_start < start:
            count = orthonormalize_overlap(scores, overlap_start, start)
            compute_differences(
                &differences,
                scores,
                period_indices,
                overlap_start,
                count,
                meat.buffer.data,
                sums_data,
            )
            memset(sums_data, 0, 3 * sizeof(double))
        while start < stop:
            count = orthonormalize_block(scores, start, stop)
            compute_differences(
                &differences, scores, period_indices, start, count, meat.buffer.data, sums_data
            )
            accumulate_cross_products(
                &meat, meat.buffer.data, scores.block.vector_count, &scores.prefetcher
            )
            start += count
        flush_meat(&meat)
    return (products, sums[0]), export_row_stats(&scores.block)
