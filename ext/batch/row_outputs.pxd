# Residuals and predictions of one fit of a batch, from its factorization (see solver/ldl.pxd).

from libc.math cimport NAN, fabs, sqrt

from batch.fit_records cimport (
    RESIDUALS,
    OutputRange,
    OutputWriter,
    get_output_slot,
    is_selected,
    select_response,
)
from batch.lane_state cimport UNUSED_LANE, PendingFit
from core.cancellation cimport CancellationState, is_cancelled
from core.double_double cimport DoubleDouble, multiply_add, number, set_number, to_double, two_sum
from core.simd cimport LANES, get_lane, load_doubles, load_lane, muladd, splat, vec
from packing.column_descriptor cimport get_row_index
from packing.row_block cimport get_column
from packing.row_cache cimport RowCache, ensure_rows_cached, get_cached_value
from solver.ldl cimport get_inverse_pivots, get_row


# The errors that the estimability test allows in the product of a row with a null vector.
cdef struct EstimabilityTolerances:
    double relative  # times the magnitude of a shifted value
    double data_rounding  # times the magnitude of a column's shift
    double vector_rounding  # absolute, for each computed entry of the null vector
    double storage_rounding  # times the rounding error of a float32 column


cdef inline EstimabilityTolerances get_estimability_tolerances() noexcept nogil:
    return EstimabilityTolerances(
        relative=1e-9, data_rounding=2.0 ** -48, vector_rounding=1e-11, storage_rounding=4
    )


cdef inline bint is_row_estimable(
    const number* workspace,
    Py_ssize_t p,
    const number* z,
    const vec* shift,
    const vec* raw_norms,
    const double* precisions,
    int lane,
) noexcept nogil:
    """Return whether the row z satisfies each linear dependence of the fit in `lane`.

    The tolerance covers the rounding error of the factorization and of the unshifted data, as in
    `betahat.engine.prediction.predict_rows`. Only a fit in double-double has `raw_norms`.
    """
    cdef EstimabilityTolerances tolerances = get_estimability_tolerances()
    cdef double residual, tolerance, coefficient, value, shift_magnitude, error, magnitude
    cdef Py_ssize_t i, j
    for j in range(1, p - 1):
        if get_lane(to_double(get_inverse_pivots(workspace, p)[j]), lane) == 0:
            residual = 0
            tolerance = 0
            for i in range(j + 1):
                coefficient = get_lane(to_double(get_row(workspace, p, j)[i]), lane) if i < j else 1
                value = get_lane(to_double(z[i]), lane)
                residual += coefficient * value
                shift_magnitude = fabs(get_lane(shift[i], lane))
                error = tolerances.relative * fabs(value)
                error += tolerances.data_rounding * shift_magnitude
                if i < j:
                    error += tolerances.vector_rounding
                if number is DoubleDouble and precisions != NULL and precisions[i] > 0:
                    magnitude = fabs(value) + shift_magnitude
                    magnitude += get_lane(raw_norms[i], lane) / sqrt(
                        get_lane(to_double(workspace[0]), lane)
                    )
                    error += tolerances.storage_rounding * precisions[i] * magnitude
                tolerance += fabs(coefficient) * error
            if not fabs(residual) <= tolerance:
                return False
    return True


cdef inline vec gather_doubles(const double* values, const Py_ssize_t* indices) noexcept nogil:
    cdef double gathered[8]
    cdef int lane
    for lane in range(LANES):
        gathered[lane] = values[indices[lane]]
    return load_doubles(<const char*>gathered, sizeof(double))


cdef inline bint write_lane_residuals(
    OutputWriter* output, const PendingFit* fits, const vec* response_row, const vec* shift
) noexcept nogil:
    """Do what `write_row_outputs` does for LANES windows in double precision, with its rounding.

    Returns False, and writes nothing, unless each writes the residual of one cached row.
    """
    cdef const RowCache* cache = &output.cache
    cdef Py_ssize_t k = cache.block.column_count - 1
    cdef Py_ssize_t response = output.view.response
    cdef Py_ssize_t indices[8]
    cdef const double* column
    cdef double* residuals
    cdef double total
    cdef Py_ssize_t j
    cdef int lane
    if output.mode != RESIDUALS or output.selection_mask != NULL:
        return False
    for lane in range(LANES):
        if (
            fits[lane].retry_index == UNUSED_LANE
            or fits[lane].target.response != response
            or fits[lane].target.stop != fits[lane].target.start + 1
            or not cache.start <= fits[lane].target.start < cache.stop
        ):
            return False
        indices[lane] = fits[lane].target.start - cache.start
    cdef vec totals = response_row[0]
    for j in range(1, k):
        totals = muladd(
            gather_doubles(get_column(&cache.block, j), indices) - shift[j], response_row[j], totals
        )
    totals += gather_doubles(get_column(&cache.block, k), indices) - shift[k]
    column = get_column(&cache.block, 0)
    residuals = output.values + response * output.slot_count
    for lane in range(LANES):
        total = load_lane(&totals, lane) if column[indices[lane]] > 0 else NAN
        residuals[get_row_index(output.order, cache.start + indices[lane])] = total
    return True


cdef inline void write_row_outputs(
    OutputWriter* output,
    OutputRange target,
    const number* workspace,
    Py_ssize_t p,
    const vec* shift,
    const vec* scale,
    const vec* raw_norms,
    const double* precisions,
    bint has_aliased,
    int lane,
    number* z,
    CancellationState* cancellation,
) noexcept nogil:
    """Write the residuals or predictions of `target` under the fit in `lane`.

    `z` is workspace for one shifted and scaled row.
    """
    cdef const number* response_row = get_row(workspace, p, p - 1)
    cdef number total
    cdef double result
    cdef vec value
    cdef Py_ssize_t position, j
    if select_response(&output.view, target.response):
        output.cache.stop = 0  # invalidate the cache
    set_number(z, splat(1))
    for position in range(target.start, target.stop):
        if not is_selected(output, position):
            continue
        if position % 4096 == 4095 and is_cancelled(cancellation, 4096 * 16 * p):
            return
        ensure_rows_cached(&output.cache, position, position + 1, output.view.table.row_count)
        result = NAN
        if get_cached_value(&output.cache, position, 0) > 0:
            total = response_row[0]
            for j in range(1, output.cache.block.column_count):
                value = splat(get_cached_value(&output.cache, position, j))
                if number is DoubleDouble:
                    z[j] = two_sum(value * scale[j], -shift[j])
                else:
                    z[j] = muladd(value, scale[j], -shift[j])
                # The response's coefficient is z[0] = 1: the diagonal of the workspace holds D.
                total = multiply_add(z[j], response_row[j] if j < p - 1 else z[0], total)
            if output.mode == RESIDUALS:
                result = get_lane(to_double(total), lane) / get_lane(scale[p - 1], lane)
            elif not has_aliased or is_row_estimable(
                workspace, p, z, shift, raw_norms, precisions, lane
            ):
                result = get_lane(shift[p - 1] - to_double(total), lane)
                result /= get_lane(scale[p - 1], lane)
        get_output_slot(output, target.response, position)[0] = result
