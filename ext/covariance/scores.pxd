# Transforms a row block to [q e]: the rows in a fit's orthonormal basis, and weighted residuals.
#
# In that basis (see solver/basis.pxd), later sums lose no precision to collinear columns. The block
# has p columns. A row's score is q e, and its leverage is q . q.

cimport numpy as cnp
from libc.math cimport NAN, exp2, sqrt
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from core.cancellation cimport CancellationState, is_cancelled
from core.double_double cimport compute_double_double_dot
from core.memory cimport allocate, allocate_zeroed
from core.simd cimport (
    LANES,
    count_vectors,
    is_less,
    mask_and,
    muladd,
    splat,
    vec,
    vector_select,
    vector_sqrt,
)
from moments.accumulation cimport DoubleDoubleWorkspace, init_double_double_workspace
from packing.column_descriptor cimport (
    ColumnDescriptor,
    TableDescriptor,
    get_descriptor,
    get_row_index,
)
from packing.column_reader cimport ReadRequest, read_column
from packing.prefetch cimport Prefetcher, plan_prefetch, prefetch_lines
from packing.row_block cimport (
    ColumnScaling,
    RowBlock,
    RowStats,
    choose_row_capacity,
    init_row_block,
    pack_block,
    pack_double_double_block,
)
from packing.transpose cimport allocate_transposed_rows
from solver.basis cimport OrthonormalBasis


cdef enum:
    # Vectors of rows that are projected at once. Cython needs it as a literal in a `range` step.
    PROJECTION_VECTORS = 8


cdef struct ScoreWorkspace:
    RowBlock block
    OrthonormalBasis basis
    DoubleDoubleWorkspace double_double
    Prefetcher prefetcher
    vec* sqrt_weights  # 0 for an excluded row
    vec* leverage
    vec* transposed_rows
    # With fixed effects, 1 / the total weight of each row's group; otherwise NULL.
    const ColumnDescriptor* inverse_group_weights
    const uint8_t* singleton_mask  # by row, whether it is excluded as a singleton; or NULL
    double weight_factor  # multiplies every weight
    CancellationState* cancellation  # or NULL
    # Exponential decay.
    double halflife  # 0 for none
    Py_ssize_t window_stop  # the position after the newest row
    double* sqrt_decay_weights  # of a full block that ends at `window_stop`


cdef inline int init_score_workspace(
    ScoreWorkspace* scores,
    const TableDescriptor* table,
    const int64_t* order,
    ColumnScaling scaling,
    bint use_double_double,
    covariance_spec,
    double halflife,
    list allocations,
) except -1:
    """`covariance_spec` is a `betahat.engine.covariance.base.CovarianceSpec`."""
    cdef Py_ssize_t p = table.column_count + 1
    cdef Py_ssize_t row_capacity = choose_row_capacity(p)
    cdef Py_ssize_t i
    init_row_block(&scores.block, table, scaling, row_capacity, allocations)
    memset(
        scores.block.data, 0, count_vectors(p) * LANES * scores.block.column_stride * sizeof(vec)
    )
    scores.transposed_rows = allocate_transposed_rows(&scores.block, allocations)
    scores.block.order = order
    if use_double_double:
        init_double_double_workspace(
            &scores.double_double, &scores.block, allocations, needs_sums=False
        )
    scores.basis.column_count = p
    scores.basis.normalizers = <double*>allocate(allocations, p * sizeof(double))
    scores.sqrt_weights = <vec*>allocate_zeroed(allocations, 2 * row_capacity * sizeof(double))
    scores.leverage = scores.sqrt_weights + row_capacity // LANES
    scores.inverse_group_weights = NULL
    if covariance_spec.inverse_group_weights is not None:
        scores.inverse_group_weights = get_descriptor(covariance_spec.inverse_group_weights).columns
    scores.singleton_mask = NULL
    if covariance_spec.is_singleton is not None:
        scores.singleton_mask = <const uint8_t*>cnp.PyArray_DATA(covariance_spec.is_singleton)
    scores.weight_factor = 1
    scores.cancellation = NULL
    scores.halflife = halflife
    scores.sqrt_decay_weights = <double*>allocate(
        allocations, (row_capacity + LANES) * sizeof(double)
    )
    if halflife:
        for i in range(row_capacity + LANES):
            scores.sqrt_decay_weights[i] = (
                exp2((i + 1 - row_capacity) / (2 * halflife)) if i < row_capacity else 0
            )
    return 0


cdef inline bint is_pass_cancelled(
    const ScoreWorkspace* scores, Py_ssize_t row_count
) noexcept nogil:
    """Count the work of `row_count` rows, up to one block, and return whether to stop."""
    cdef Py_ssize_t row_cost = (scores.block.column_count + 4) * (scores.block.column_count + 4)
    return is_cancelled(scores.cancellation, min(row_count, scores.block.row_capacity) * row_cost)


cdef inline void project_rows(
    const RowBlock* block,
    const double* coefficients,
    Py_ssize_t first_column,
    Py_ssize_t stop_column,
    vec constant,
    Py_ssize_t first_vector,
    vec* output,
) noexcept nogil:
    """Write constant + sum(coefficients[j] z_j) for PROJECTION_VECTORS vectors of rows."""
    cdef vec totals[PROJECTION_VECTORS]
    cdef const vec* column = block.data + first_column * block.column_stride + first_vector
    cdef vec coefficient
    cdef Py_ssize_t j
    cdef int m
    for m in range(PROJECTION_VECTORS):
        totals[m] = constant
    for j in range(first_column, stop_column):
        coefficient = splat(coefficients[j])
        for m in range(PROJECTION_VECTORS):
            totals[m] = muladd(column[m], coefficient, totals[m])
        column += block.column_stride
    for m in range(PROJECTION_VECTORS):
        output[m] = totals[m]


cdef inline bint is_singleton(const ScoreWorkspace* scores, Py_ssize_t position) noexcept nogil:
    return scores.singleton_mask[get_row_index(scores.block.order, position)]


cdef inline Py_ssize_t count_singletons(
    const ScoreWorkspace* scores, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t position
    if scores.singleton_mask != NULL:
        for position in range(start, stop):
            count += is_singleton(scores, position)
    return count


cdef inline void compute_sqrt_weights(
    ScoreWorkspace* scores, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    """Set `sqrt_weights` for the packed block, including decay, and 0 for singletons."""
    cdef const vec* sqrt_decay_weights = <const vec*>(
        scores.sqrt_decay_weights + scores.block.row_capacity - count
    )
    cdef bint has_weights = scores.block.table.weights != NULL
    cdef double factor = sqrt(scores.weight_factor)
    cdef vec weight
    cdef Py_ssize_t i
    if scores.halflife:
        factor *= exp2((start + count - scores.window_stop) / (2 * scores.halflife))
    for i in range(scores.block.vector_count):
        weight = scores.block.data[i]
        scores.sqrt_weights[i] = (vector_sqrt(weight) if has_weights else weight) * splat(factor)
        if scores.halflife:
            scores.sqrt_weights[i] *= sqrt_decay_weights[i]
    if scores.singleton_mask != NULL:
        for i in range(count):
            if is_singleton(scores, start + i):
                (<double*>scores.sqrt_weights)[i] = 0


cdef inline Py_ssize_t orthonormalize_block(
    ScoreWorkspace* scores, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Pack the next block of [start, stop) as [q e], and return its row count.

    Costs p^2 / 2 multiply-adds a row.
    """
    cdef RowBlock* block = &scores.block
    cdef Py_ssize_t p = block.column_count
    cdef Py_ssize_t count = min(block.row_capacity, stop - start)
    cdef Py_ssize_t next_count = 0 if block.order else min(count, stop - start - count)
    cdef const double* factor_row
    cdef vec totals[PROJECTION_VECTORS]
    cdef vec* column
    cdef vec total
    cdef Py_ssize_t v, j
    cdef int m
    if scores.basis.low_parts != NULL:
        pack_double_double_block(
            block, start, count, scores.double_double.unweighted, scores.double_double.weighted
        )
    else:
        pack_block(block, start, count)
    compute_sqrt_weights(scores, start, count)
    plan_prefetch(&scores.prefetcher, block.table, start + count, next_count, p + p * p // 24)
    for v in range(0, block.vector_count, 8):
        for j in range(p - 1, -1, -1):  # backward, since column j depends on the earlier columns
            factor_row = scores.basis.packed_factor + j * p
            column = block.data + j * block.column_stride + v
            if scores.basis.low_parts == NULL:
                prefetch_lines(&scores.prefetcher, PROJECTION_VECTORS)
                project_rows(block, factor_row, 1, j + 1, splat(factor_row[0]), v, totals)
                for m in range(PROJECTION_VECTORS):
                    column[m] = (
                        totals[m] * splat(scores.basis.normalizers[j]) * scores.sqrt_weights[v + m]
                    )
            else:
                for m in range(min(<Py_ssize_t>PROJECTION_VECTORS, block.vector_count - v)):
                    total = compute_double_double_dot(
                        scores.double_double.unweighted + v + m,
                        block.column_stride,
                        factor_row,
                        scores.basis.low_parts + j * p,
                        j + 1,
                    )
                    column[m] = (
                        total * splat(scores.basis.normalizers[j]) * scores.sqrt_weights[v + m]
                    )
    return count


cdef inline Py_ssize_t orthonormalize_overlap(
    ScoreWorkspace* scores, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Run `orthonormalize_block` on rows of the preceding range, without updating the RowStats."""
    cdef RowStats saved_stats = scores.block.stats
    cdef Py_ssize_t count = orthonormalize_block(scores, start, stop)
    scores.block.stats = saved_stats
    return count


cdef inline vec compute_leverage_complement(vec leverage) noexcept nogil:
    """Return 1 - leverage, or NaN where that may be only rounding error."""
    cdef vec complement = splat(1) - leverage
    return vector_select(is_less(splat(1e-9), complement), complement, splat(NAN))


cdef inline void compute_leverage(
    ScoreWorkspace* scores, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    """Set `leverage` to q . q, plus each row's fraction of its fixed-effect group's weight."""
    cdef const RowBlock* block = &scores.block
    cdef vec total, q, sqrt_weight
    cdef ReadRequest request
    cdef Py_ssize_t v, j
    if scores.inverse_group_weights != NULL:
        request = ReadRequest(
            start=start,
            row_indices=NULL,
            count=count,
            scale=1 / block.scaling.scale[0],
            scaled_shift=0,
            output=<double*>scores.leverage,
        )
        if block.order != NULL:
            request.row_indices = block.order + start
        read_column(scores.inverse_group_weights, &request)
    for v in range(block.vector_count):
        total = splat(0)
        if scores.inverse_group_weights != NULL:
            sqrt_weight = scores.sqrt_weights[v]
            total = mask_and(
                is_less(splat(0), sqrt_weight), scores.leverage[v] * sqrt_weight * sqrt_weight
            )
        for j in range(block.column_count - 1):
            q = block.data[j * block.column_stride + v]
            total = muladd(q, q, total)
        scores.leverage[v] = total
