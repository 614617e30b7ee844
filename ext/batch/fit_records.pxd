# The output of a batch: a slot for each fit, or a residual or prediction for each row.

from libc.math cimport NAN
from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t
from libc.string cimport memcpy

from packing.column_descriptor cimport ColumnDescriptor, TableDescriptor, get_row_index
from packing.row_cache cimport RowCache


cdef enum OutputMode:
    # A slot for each fit.
    RECORDS
    COEFFICIENTS  # a narrow record: the coefficients, and FitStatistics up to `flags`
    COVARIANCES  # of the last m coefficients, an m x m matrix
    TESTS  # the estimate and standard error of one restriction, or the F statistic of several
    # A slot for each row.
    RESIDUALS
    PREDICTIONS


cdef enum FitFlag:
    SPANS_CONSTANT = 1  # the constant is in the span of the regressors
    HAS_ALIASED_TERMS = 2
    # With either of these, there is no fit: the rank is 0, and every double is NaN.
    TOO_FEW_ROWS = 4
    EXTREME_WEIGHTS = 8  # only set by Python


# A record holds the coefficients, their standard errors, and then the following structs in order.
# Python derives its dtype from them. The size of each must be a multiple of 8, without padding.
cdef struct FitStatistics:
    int32_t nobs  # the number of valid rows
    int16_t rank
    int16_t flags  # a combination of FitFlag
    double residual_norm  # sqrt(rss)
    double total_norm  # sqrt(tss)
    double rsquared


# Present only under decay.
cdef struct DecayStatistics:
    double sigma
    double df_resid
    double fvalue


# Present only with a robust covariance.
cdef struct RobustStatistics:
    double wald_fvalue
    int32_t cluster_count
    int32_t is_clipped  # whether negative eigenvalues of the covariance were clipped


# A table of the regressors followed by one of several responses.
cdef struct ResponseView:
    TableDescriptor table
    const ColumnDescriptor* responses  # NULL if the table has no response
    Py_ssize_t response  # the index of the selected one


cdef struct OutputWriter:
    OutputMode mode
    double* values  # shape (responses, slot_count, slot_size)
    Py_ssize_t slot_size
    Py_ssize_t slot_count
    const int64_t* order  # the row at each position, or NULL for the identity
    const uint8_t* selection_mask  # by row, whether it has a slot; NULL if all do
    const int64_t* selected_rows  # the rows in `selection_mask`, ascending
    # The writer of residuals or predictions: this one, a second one for the residuals that
    # accompany records, or NULL. The second one's `values` must be initialized to NaN.
    OutputWriter* row_writer
    bint has_group_slots  # if so, a second writer evaluates all the rows of each fit
    # The rows to evaluate. For predictions they have no response and no weights.
    ResponseView view
    RowCache cache


# The output positions [start, stop) that one fit writes.
cdef struct OutputRange:
    Py_ssize_t response
    Py_ssize_t start
    Py_ssize_t stop


cdef inline bint select_response(ResponseView* view, Py_ssize_t response) noexcept nogil:
    """Make `response` the view's last column, and return whether that changed the view."""
    if view.responses == NULL or view.response == response:
        return False
    view.table.columns[view.table.column_count - 1] = view.responses[response]
    view.response = response
    return True


cdef inline bint has_row_slots(const OutputWriter* output) noexcept nogil:
    return output.mode >= RESIDUALS


cdef inline bint is_selected(const OutputWriter* output, Py_ssize_t position) noexcept nogil:
    return (
        output.selection_mask == NULL
        or output.selection_mask[get_row_index(output.order, position)]
    )


cdef inline Py_ssize_t find_selected_slot(
    const OutputWriter* output, Py_ssize_t row
) noexcept nogil:
    """Return the index of `row` in `selected_rows`, by binary search."""
    cdef Py_ssize_t low = 0
    cdef Py_ssize_t high = output.slot_count - 1
    cdef Py_ssize_t middle
    while low < high:
        middle = (low + high) // 2
        if output.selected_rows[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline double* get_output_slot(
    const OutputWriter* output, Py_ssize_t response, Py_ssize_t position
) noexcept nogil:
    """Return the address of the output for a selected `position`."""
    cdef Py_ssize_t slot = get_row_index(output.order, position)
    if output.selection_mask != NULL:
        slot = find_selected_slot(output, slot)
    return output.values + (response * output.slot_count + slot) * output.slot_size


cdef inline void copy_record(const OutputWriter* output, OutputRange target) noexcept nogil:
    """Copy the record of the first position of `target` to its other selected positions."""
    cdef const double* record = get_output_slot(output, target.response, target.start)
    cdef Py_ssize_t byte_count = output.slot_size * sizeof(double)
    cdef Py_ssize_t position
    for position in range(target.start + 1, target.stop):
        if is_selected(output, position):
            memcpy(get_output_slot(output, target.response, position), record, byte_count)


cdef inline void write_missing_fit(
    const OutputWriter* output, OutputRange target, Py_ssize_t coefficient_count, double nobs
) noexcept nogil:
    """Write NaN for a fit with too few rows. A record still gets its `nobs`."""
    cdef FitStatistics statistics = FitStatistics(
        nobs=<int32_t>nobs,
        rank=0,
        flags=TOO_FEW_ROWS,
        residual_norm=NAN,
        total_norm=NAN,
        rsquared=NAN,
    )
    cdef double* slot
    cdef Py_ssize_t position, j
    for position in range(target.start, target.stop):
        if is_selected(output, position):
            slot = get_output_slot(output, target.response, position)
            for j in range(output.slot_size):
                slot[j] = NAN
            if output.mode == RECORDS:
                memcpy(slot + 2 * coefficient_count, &statistics, sizeof(statistics))
            elif output.mode == COEFFICIENTS:
                memcpy(slot + coefficient_count, &statistics, sizeof(double))
