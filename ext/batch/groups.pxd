# Fits one group at a time, with the same row blocks and Gram tiles as a single fit of p columns.

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from batch.fit_records cimport OutputRange, has_row_slots, write_missing_fit
from batch.lane_solver cimport submit_fit
from batch.lane_state cimport LaneSolver, PendingFit, get_next_scaling, get_next_triangles
from batch.task cimport BatchTask, check_task_cancellation
from core.double_double cimport DoubleDouble, number, renormalize
from core.memory cimport allocate
from core.simd cimport LANES, get_lane, splat, vec
from moments.accumulation cimport (
    BLOCKS_PER_FLUSH,
    DoubleDoubleWorkspace,
    accumulate_double_double_moments,
    accumulate_moments,
    init_double_double_workspace,
)
from moments.packed_triangle cimport RowCounts, get_entry_pointer, get_row_offset, pack_scaling
from packing.row_block cimport (
    ColumnScaling,
    RowBlock,
    choose_row_capacity,
    init_row_block,
    update_checksum,
)
from packing.scaling cimport (
    init_column_ranges,
    scale_checksum_coefficients,
    set_identity_scaling,
    set_scaling_from_ranges,
    set_shift_from_first_row,
    update_column_ranges,
)


cdef enum:
    RANGE_SCAN_ROWS = 1 << 14  # rows scanned for column ranges between checks for cancellation


cdef struct GroupAccumulator:
    BatchTask* task
    const int64_t* output_offsets  # the first position that each group evaluates, then the end
    RowBlock block
    DoubleDoubleWorkspace double_double
    double* shift  # the arrays of `block.scaling`
    double* scale
    double* column_ranges  # see `init_column_ranges`
    double* hi  # the moments; see moments/accumulation.pxd
    double* lo


cdef inline int init_group_accumulator(
    GroupAccumulator* accumulator, BatchTask* task, const int64_t* output_offsets, list allocations
) except -1:
    cdef Py_ssize_t p = task.solver.column_count
    cdef RowBlock* block = &accumulator.block
    accumulator.task = task
    accumulator.output_offsets = output_offsets
    accumulator.shift = <double*>allocate(allocations, p * sizeof(double))
    accumulator.scale = <double*>allocate(allocations, p * sizeof(double))
    accumulator.column_ranges = <double*>allocate(allocations, 3 * p * sizeof(double))
    accumulator.hi = <double*>allocate(allocations, 2 * p * p * sizeof(double))
    accumulator.lo = accumulator.hi + p * p
    cdef ColumnScaling scaling = ColumnScaling(accumulator.shift, accumulator.scale)
    init_row_block(block, &task.view.table, scaling, choose_row_capacity(p), allocations)
    scale_checksum_coefficients(block, accumulator.shift, accumulator.scale)
    block.order = task.order
    init_double_double_workspace(&accumulator.double_double, block, allocations, needs_sums=True)
    accumulator.double_double.cancellation = &task.solver.cancellation
    return 0


cdef inline void submit_group(
    GroupAccumulator* accumulator,
    const number* type_tag,
    Py_ssize_t group,
    Py_ssize_t response,
    double nobs,
    Py_ssize_t retry_index,
) noexcept nogil:
    """Submit the accumulator's scaling and moments to the lane solver."""
    cdef BatchTask* task = accumulator.task
    cdef LaneSolver* solver = &task.solver
    cdef Py_ssize_t p = solver.column_count
    cdef OutputRange target = OutputRange(response, group, group + 1)
    if has_row_slots(&task.output):
        target.start = accumulator.output_offsets[group]
        target.stop = accumulator.output_offsets[group + 1]
    if nobs < task.min_nobs:
        write_missing_fit(&task.output, target, p - 2 + solver.has_intercept, nobs)
        return
    cdef number* row = <number*>get_next_triangles(solver, p)
    cdef DoubleDouble value
    cdef Py_ssize_t i, j
    for i in range(p):
        for j in range(i + 1):
            value = renormalize(splat(accumulator.hi[j * p + i]), splat(accumulator.lo[j * p + i]))
            get_entry_pointer(row, j)[0] = get_lane(value.hi, 0)
            if number is DoubleDouble:
                get_entry_pointer(row, j)[LANES] = get_lane(value.lo, 0)
        row += get_row_offset(i + 1) - get_row_offset(i)
    pack_scaling(get_next_scaling(solver), p, accumulator.shift, accumulator.scale)
    if task.absorbed_norms != NULL:
        memcpy(
            solver.absorbed_norms + solver.pending_count * p,
            task.absorbed_norms + group * task.absorbed_norms_stride,
            p * sizeof(double),
        )
    solver.pending[solver.pending_count] = PendingFit(
        counts=RowCounts(nobs, 0, 0),
        newest_weight=1,
        weight_scale=accumulator.scale[0],
        target=target,
        retry_index=retry_index,
        start=task.offsets[group],
        stop=task.offsets[group + 1],
    )
    submit_fit(solver, type_tag)


cdef inline int fit_group(
    GroupAccumulator* accumulator, const number* type_tag, Py_ssize_t group, Py_ssize_t retry_index
) except -1 nogil:
    """Fit `group` for the selected response. `type_tag` only selects the precision.

    In double precision, the shift is the group's first valid row and the scales are 1. In
    double-double, a first pass computes the column ranges for the scaling.
    """
    cdef BatchTask* task = accumulator.task
    cdef RowBlock* block = &accumulator.block
    cdef Py_ssize_t p = task.solver.column_count
    cdef Py_ssize_t start = task.offsets[group]
    cdef Py_ssize_t stop = task.offsets[group + 1]
    cdef Py_ssize_t row_count = 0
    cdef Py_ssize_t position, chunk_stop, j
    set_identity_scaling(p, accumulator.shift, accumulator.scale)
    if number is DoubleDouble:
        init_column_ranges(p, accumulator.column_ranges)
        block.stats.valid_row_count = 0
        position = start
        while position < stop:
            chunk_stop = min(stop, position + RANGE_SCAN_ROWS)
            update_column_ranges(block, position, chunk_stop, accumulator.column_ranges)
            check_task_cancellation(task, chunk_stop - position)
            position = chunk_stop
        row_count = block.stats.valid_row_count  # includes any row whose scaled weight underflows
        set_scaling_from_ranges(
            p,
            accumulator.column_ranges,
            has_weights=task.view.table.weights != NULL,
            shift=accumulator.shift,
            scale=accumulator.scale,
        )
    else:
        set_shift_from_first_row(block, accumulator.shift, start, stop)
        for j in range(1, p):
            update_checksum(block, splat(accumulator.shift[j]), start + j)
    memset(accumulator.hi, 0, 2 * p * p * sizeof(double))
    block.stats.valid_row_count = 0
    while start < stop:
        chunk_stop = min(stop, start + BLOCKS_PER_FLUSH * block.row_capacity)
        if number is DoubleDouble:
            accumulate_double_double_moments(
                block, start, chunk_stop, &accumulator.double_double, accumulator.hi, accumulator.lo
            )
        else:
            accumulate_moments(
                block,
                start,
                chunk_stop,
                <vec*>accumulator.double_double.sums,
                accumulator.hi,
                accumulator.lo,
            )
        check_task_cancellation(task, chunk_stop - start)
        start = chunk_stop
    if number is vec:
        row_count = block.stats.valid_row_count
    submit_group(accumulator, type_tag, group, task.view.response, row_count, retry_index)
    return 0
