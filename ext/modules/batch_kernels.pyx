# Batches of fits: groups, responses and windows.
#
# `problem` and `output` are a `BatchProblem` and a `BatchOutput` of `betahat.engine.batch.problem`,
# and the `fit_` functions return the fields of its `BatchDiagnostics`. Each call does one thread's
# part of a batch. It fits everything in double precision, then repeats in double-double the fits
# that failed the error bound. `poll` is called periodically, and cancels the call by raising.

cimport numpy as cnp
from cpython.mem cimport PyMem_RawFree
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from batch.estimability cimport CONTRAST, MEMBER, PARENT, UNRELATED, EstimabilityCheck
from batch.fit_records cimport (
    COEFFICIENTS,
    COVARIANCES,
    EXTREME_WEIGHTS,
    HAS_ALIASED_TERMS,
    PREDICTIONS,
    RECORDS,
    RESIDUALS,
    SPANS_CONSTANT,
    TESTS,
    TOO_FEW_ROWS,
    DecayStatistics,
    FitStatistics,
    OutputMode,
    OutputRange,
    OutputWriter,
    ResponseView,
    RobustStatistics,
    has_row_slots,
    select_response,
)
from batch.groups cimport GroupAccumulator, fit_group, init_group_accumulator
from batch.lane_solver cimport flush_fits
from batch.lane_state cimport LaneSolver, get_next_triangles, init_lane_solver
from batch.multi_response cimport (
    MAX_RESPONSES,
    ResponseAccumulator,
    choose_response_count,
    fit_responses,
    init_response_accumulator,
)
from batch.robust_covariance cimport (
    RobustCovarianceWorkspace,
    find_decay_cutoff,
    init_robust_covariance,
)
from batch.row_outputs cimport get_estimability_tolerances
from batch.task cimport BatchTask
from batch.window_bounds cimport WindowBounds, WindowSpec, advance_window, find_window
from batch.window_lanes cimport init_epoch_lanes
from batch.window_state cimport WindowScanState, init_window_scan
from batch.window_steps cimport EpochLanes
from batch.windows cimport scan_windows
from core.cancellation cimport check_cancellation, init_cancellation
from core.double_double cimport DoubleDouble
from core.memory cimport allocate, allocate_zeroed, get_byte_data, get_float64_data, get_int64_data
from core.simd cimport LANES, vec
from covariance.combinations cimport CombinationWorkspace, init_combinations
from packing.column_descriptor cimport (
    ColumnDescriptor,
    TableDescriptor,
    get_descriptor,
    get_row_index,
)
from packing.row_block cimport RowBlock
from packing.row_cache cimport enable_row_access, init_row_cache

RESPONSE_BLOCK_SIZE = MAX_RESPONSES
ESTIMABILITY_TOLERANCES = get_estimability_tolerances()  # the struct converts to a dict
OUTPUT_MODES = {
    "RECORDS": RECORDS,
    "COEFFICIENTS": COEFFICIENTS,
    "COVARIANCES": COVARIANCES,
    "TESTS": TESTS,
    "RESIDUALS": RESIDUALS,
    "PREDICTIONS": PREDICTIONS,
}
COLUMN_ROLES = {"UNRELATED": UNRELATED, "PARENT": PARENT, "CONTRAST": CONTRAST, "MEMBER": MEMBER}
FIT_FLAGS = {
    "SPANS_CONSTANT": SPANS_CONSTANT,
    "HAS_ALIASED_TERMS": HAS_ALIASED_TERMS,
    "TOO_FEW_ROWS": TOO_FEW_ROWS,
    "EXTREME_WEIGHTS": EXTREME_WEIGHTS,
}


def get_statistics_fields(bint has_decay, bint is_robust):
    """Return the (name, type) of each field that follows the standard errors in a record."""
    cdef FitStatistics statistics
    cdef DecayStatistics decay_statistics
    cdef RobustStatistics robust_statistics
    # Cython writes the fields of a struct into the buffer format of an array of it. With --shared,
    # Cython 3.3 compiles these casts only if the module declares a memoryview, such as `view`.
    cdef FitStatistics[::1] view = <FitStatistics[:1]>&statistics
    fields = get_buffer_fields(view.base)
    if has_decay:
        fields += get_buffer_fields(<DecayStatistics[:1]>&decay_statistics)
    if is_robust:
        fields += get_buffer_fields(<RobustStatistics[:1]>&robust_statistics)
    return fields


cdef list get_buffer_fields(buffer):
    return cnp.PyArray_FROM_O(buffer).dtype.descr


cdef int init_response_view(
    ResponseView* view,
    column_table,
    Py_ssize_t regressor_count,
    Py_ssize_t position_count,
    list allocations,
    bint has_response,
) except -1:
    """View the regressors and, if `has_response`, the first response and the weights."""
    cdef const TableDescriptor* table = get_descriptor(column_table)
    cdef Py_ssize_t column_count = regressor_count + has_response
    cdef ColumnDescriptor* columns = <ColumnDescriptor*>allocate(
        allocations, (regressor_count + 2) * sizeof(ColumnDescriptor)
    )
    memcpy(columns, table.columns, column_count * sizeof(ColumnDescriptor))
    view.table = TableDescriptor(
        row_count=position_count, column_count=column_count, columns=columns, weights=NULL
    )
    view.responses = table.columns + regressor_count if has_response else NULL
    view.response = 0
    if has_response and table.weights != NULL:
        columns[column_count] = table.weights[0]
        view.table.weights = columns + column_count
    return 0


cdef int init_estimability_check(
    LaneSolver* solver, cnp.ndarray roles, cnp.ndarray strict_columns, list allocations
) except -1:
    """`solver` must have no pending fit. Each array is contiguous bytes, or None."""
    cdef Py_ssize_t p = solver.column_count
    cdef EstimabilityCheck* check = <EstimabilityCheck*>allocate_zeroed(
        allocations, sizeof(EstimabilityCheck)
    )
    check.column_count = p
    check.has_intercept = solver.has_intercept
    check.cancellation = &solver.cancellation
    if roles is not None:
        check.test_count = roles.size // p
        check.roles = <const uint8_t*>cnp.PyArray_DATA(roles)
        check.work = <vec*>allocate(allocations, p * p * sizeof(vec))
    if strict_columns is not None:
        check.strict_columns = <const uint8_t*>cnp.PyArray_DATA(strict_columns)
    check.moments = <const char*>get_next_triangles(solver, p)
    check.layer_count = 1 + solver.has_decay
    check.lane_stride = solver.lane_stride
    solver.estimability = check
    return 0


cdef int init_output_writer(
    OutputWriter* writer,
    output,
    Py_ssize_t regressor_count,
    Py_ssize_t group_count,
    list allocations,
) except -1:
    cdef cnp.ndarray values = output.values
    writer.mode = <OutputMode><int>output.mode
    writer.values = get_float64_data(values, values.size)
    writer.slot_count = values.shape[1]
    writer.slot_size = values.shape[2]
    writer.order = get_int64_data(output.order)
    writer.selected_rows = get_int64_data(output.selected_rows)
    writer.selection_mask = get_byte_data(output.selection_mask)
    writer.cache.block.stats.first_invalid_row = -1
    writer.row_writer = NULL
    writer.has_group_slots = False
    if output.residuals is not None:
        writer.row_writer = <OutputWriter*>allocate(allocations, sizeof(OutputWriter))
        init_output_writer(
            writer.row_writer, output.residuals, regressor_count, group_count, allocations
        )
    elif has_row_slots(writer):
        writer.row_writer = writer
        init_response_view(
            &writer.view,
            output.column_table,
            regressor_count,
            output.offsets[group_count],
            allocations,
            has_response=writer.mode != PREDICTIONS,
        )
        init_row_cache(&writer.cache, &writer.view.table, writer.order, 256, allocations)
    return 0


cdef list init_task(BatchTask* task, problem, output, Py_ssize_t fit_count, poll):
    """Initialize `task` with `fit_count` retry flags, and return its allocations."""
    cdef Py_ssize_t regressor_count = problem.regressor_count
    cdef Py_ssize_t p = regressor_count + 2
    cdef LaneSolver* solver = &task.solver
    cdef list allocations = []
    task.group_count = len(problem.offsets) - 1
    task.offsets = get_int64_data(problem.offsets)
    task.order = get_int64_data(problem.order)
    task.min_nobs = problem.min_nobs
    cdef Py_ssize_t position_count = task.offsets[task.group_count]
    init_response_view(
        &task.view,
        problem.column_table,
        regressor_count,
        position_count,
        allocations,
        has_response=True,
    )
    init_lane_solver(
        solver,
        p,
        has_intercept=problem.intercept,
        has_decay=problem.halflife > 0,
        output=&task.output,
        allocations=allocations,
    )
    init_cancellation(&solver.cancellation, poll, allocations)
    task.absorbed_norms = NULL
    if problem.absorbed_norms is not None:
        task.absorbed_norms_stride = p if problem.absorbed_norms.ndim == 2 else 0
        task.absorbed_norms = get_float64_data(
            problem.absorbed_norms, task.absorbed_norms_stride * (task.group_count - 1) + p
        )
        solver.absorbed_norms = <double*>allocate(allocations, LANES * p * sizeof(double))
    if problem.precisions is not None:
        solver.precisions = get_float64_data(problem.precisions, 2 * p)
    if problem.category_roles is not None or problem.strict_columns is not None:
        init_estimability_check(solver, problem.category_roles, problem.strict_columns, allocations)
    solver.retry_flags = <uint8_t*>allocate_zeroed(allocations, fit_count)

    init_output_writer(&task.output, output, regressor_count, task.group_count, allocations)
    if output.residuals is not None:
        task.output.has_group_slots = problem.kind != "windows"
    if output.combinations is not None:
        combination_count = len(output.combinations)
        solver.combinations = <CombinationWorkspace*>allocate(
            allocations, sizeof(CombinationWorkspace)
        )
        init_combinations(
            solver.combinations,
            get_float64_data(output.combinations, combination_count * p),
            combination_count,
            p,
            is_joint=task.output.mode == TESTS and combination_count > 1,
            cancellation=&solver.cancellation,
            allocations=allocations,
        )
    if task.output.mode in (RECORDS, COVARIANCES, TESTS) and problem.covariance_spec is not None:
        solver.robust = <RobustCovarianceWorkspace*>allocate(
            allocations, sizeof(RobustCovarianceWorkspace)
        )
        init_response_view(
            &solver.robust.view,
            problem.column_table,
            regressor_count,
            position_count,
            allocations,
            has_response=True,
        )
        init_robust_covariance(solver.robust, problem, task.output.slot_size, allocations)
        solver.robust.meat.scores.cancellation = &solver.cancellation
    return allocations


cdef tuple export_validation_stats(const RowBlock* block):
    return block.stats.first_missing_row, block.stats.first_invalid_row, block.stats.checksum


cdef tuple collect_diagnostics(
    BatchTask* task,
    list block_stats,
    Py_ssize_t full_window_count=0,
    Py_ssize_t insufficient_window_count=0,
):
    """Return the fields of `BatchDiagnostics`. Raises if the task was cancelled."""
    check_cancellation(&task.solver.cancellation, 0)
    return (
        min([missing_row for missing_row, _, _ in block_stats if missing_row >= 0], default=-1),
        min([invalid_row for _, invalid_row, _ in block_stats if invalid_row >= 0], default=-1),
        task.output.cache.block.stats.first_invalid_row,
        sum([checksum for _, _, checksum in block_stats]),
        full_window_count,
        insufficient_window_count,
        task.solver.has_retried,
    )


def fit_groups(problem, output, Py_ssize_t start, Py_ssize_t stop, poll):
    """Fit groups [start, stop)."""
    cdef BatchTask task
    cdef GroupAccumulator accumulator
    cdef list allocations = init_task(&task, problem, output, stop - start, poll)
    cdef Py_ssize_t group
    init_group_accumulator(&accumulator, &task, get_int64_data(output.offsets), allocations)
    with nogil:
        for group in range(start, stop):
            fit_group(&accumulator, <vec*>NULL, group, group - start)
        flush_fits(&task.solver, <vec*>NULL)
    block_stats = [export_validation_stats(&accumulator.block)]
    with nogil:
        for group in range(start, stop):
            if task.solver.retry_flags[group - start]:
                fit_group(&accumulator, <DoubleDouble*>NULL, group, group - start)
        flush_fits(&task.solver, <DoubleDouble*>NULL)
    return collect_diagnostics(&task, block_stats)


def fit_each_response(problem, output, Py_ssize_t start, Py_ssize_t stop, poll):
    """Fit responses [start, stop), each on all the rows."""
    cdef BatchTask task
    cdef GroupAccumulator group
    cdef ResponseAccumulator accumulator
    cdef list allocations = init_task(&task, problem, output, stop - start, poll)
    cdef Py_ssize_t step = choose_response_count(&task)
    cdef Py_ssize_t response = start
    init_group_accumulator(&group, &task, get_int64_data(output.offsets), allocations)
    init_response_accumulator(&accumulator, &task, allocations)
    with nogil:
        while response < stop:
            fit_responses(
                &accumulator,
                &group,
                first_response=response,
                response_count=min(step, stop - response),
                first_retry_index=response - start,
            )
            response += step
        flush_fits(&task.solver, <vec*>NULL)
    block_stats = [
        export_validation_stats(&accumulator.regressors),
        export_validation_stats(&accumulator.responses),
    ]
    with nogil:
        for response in range(start, stop):
            if task.solver.retry_flags[response - start]:
                select_response(&task.view, response)
                fit_group(&group, <DoubleDouble*>NULL, 0, response - start)
        flush_fits(&task.solver, <DoubleDouble*>NULL)
    return collect_diagnostics(&task, block_stats)


cdef WindowSpec build_window_spec(problem) except *:
    return WindowSpec(
        length=problem.window_length,
        times=get_int64_data(problem.times),
        window_starts=get_int64_data(problem.window_starts),
        order=get_int64_data(problem.order),
        prediction_times=get_int64_data(problem.prediction_times),
        series_start=0,
        series_stop=0,
    )


def fit_windows(
    problem,
    output,
    Py_ssize_t start,
    Py_ssize_t stop,
    Py_ssize_t response_start,
    Py_ssize_t response_stop,
    poll,
):
    """Fit the windows of positions [start, stop), for responses [response_start, response_stop)."""
    cdef BatchTask task
    cdef WindowScanState scan
    cdef EpochLanes lanes
    cdef Py_ssize_t fit_count = (stop - start) * (response_stop - response_start)
    cdef list allocations = init_task(&task, problem, output, fit_count, poll)
    init_window_scan(&scan, &task, problem.halflife, allocations)
    init_epoch_lanes(&lanes, &scan, allocations)
    scan.spec = build_window_spec(problem)
    scan.range = OutputRange(response_start, start, stop)
    scan.queue.items = NULL
    scan.queue.capacity = 0
    try:
        with nogil:
            scan_windows(&lanes, response_stop, <vec*>NULL)
        # These must not depend on which fits are retried.
        block_stats = [export_validation_stats(&scan.recent_rows.block)]
        window_counts = (scan.full_window_count, scan.insufficient_window_count)
        if task.solver.has_retried:
            enable_row_access(&scan.recent_rows, allocations)
            enable_row_access(&scan.old_rows, allocations)
            with nogil:
                scan_windows(&lanes, response_stop, <DoubleDouble*>NULL)
    finally:
        PyMem_RawFree(scan.queue.items)
    return collect_diagnostics(&task, block_stats, window_counts[0], window_counts[1])


def partition_windows(problem, Py_ssize_t min_task_size):
    """Return the positions that divide the windows into tasks of about `min_task_size` positions.

    A task begins by summing a complete window, so long windows get larger tasks. Within a series,
    no boundary depends on a later row.
    """
    cdef WindowSpec spec = build_window_spec(problem)
    cdef const int64_t* offsets = get_int64_data(problem.offsets)
    cdef Py_ssize_t series_count = len(problem.offsets) - 1
    cdef Py_ssize_t min_window_lengths = 2 if spec.length else 1
    cdef Py_ssize_t boundary = 0
    cdef Py_ssize_t series, position
    cdef WindowBounds window
    boundaries = [0]
    for series in range(series_count):
        spec.series_start = offsets[series]
        spec.series_stop = offsets[series + 1]
        position = spec.series_start + min_task_size
        while position < spec.series_stop:
            window = find_window(&spec, position)
            boundary = window.stop
            boundaries.append(boundary)
            position = boundary + max(
                min_task_size, min_window_lengths * (window.stop - window.start)
            )
        if spec.series_stop - boundary >= min_task_size or (
            series == series_count - 1 and spec.series_stop > boundary
        ):
            boundary = spec.series_stop
            boundaries.append(boundary)
    return boundaries


def measure_windows(problem, cnp.ndarray selection_mask):
    """Return the total row count of the selected windows, and the row count of the longest window.

    `selection_mask` is indexed by row, and None selects every window.
    """
    cdef WindowSpec spec = build_window_spec(problem)
    cdef const int64_t* offsets = get_int64_data(problem.offsets)
    cdef Py_ssize_t series_count = len(problem.offsets) - 1
    cdef double halflife = problem.halflife
    cdef double total_row_count = 0
    cdef Py_ssize_t max_row_count = 0
    cdef Py_ssize_t series, position, row_count
    cdef const uint8_t* mask = get_byte_data(selection_mask)
    cdef WindowBounds window
    for series in range(series_count):
        spec.series_start = offsets[series]
        spec.series_stop = offsets[series + 1]
        window = find_window(&spec, spec.series_start)
        while window.ties_start < spec.series_stop:
            row_count = window.stop - find_decay_cutoff(window.start, window.stop, halflife)
            max_row_count = max(max_row_count, row_count)
            for position in range(window.ties_start, window.stop):
                if mask == NULL or mask[get_row_index(spec.order, position)]:
                    total_row_count += row_count
            advance_window(&spec, &window)
    return total_row_count, max_row_count
