# Fits windows in double precision, with one epoch in each SIMD lane.
#
# `add_epoch` copies an epoch's rows and middle into the next lane. `run_epochs` computes the suffix
# sums of all the heads, and then takes steps: step t adds row t - 1 of each tail, and fits the
# windows that end there. No lane depends on another, so neither does a window's result.

from libc.stdint cimport int32_t
from libc.string cimport memcpy

from batch.fit_records cimport OutputWriter, select_response
from batch.lane_solver cimport flush_fits
from batch.lane_state cimport MAX_UNROLLED_COLUMNS
from batch.task cimport check_task_cancellation
from batch.window_bounds cimport find_prediction_stop
from batch.window_state cimport MAX_RUN_ROWS, WindowScanState, compute_middle_sums, plan_epoch
from batch.window_steps cimport Epoch, EpochLanes, count_uniform_steps, fit_step, fit_uniform_step
from core.double_double cimport DoubleDouble
from core.memory cimport allocate_zeroed
from core.simd cimport LANES, SPECIALIZE_SMALL_FITS, splat, store_lane, unrolled, vec
from moments.lane_moments cimport LaneRows, add_lane_rows, count_lane_entries, get_triangle_start
from moments.packed_triangle cimport clear_vectors, get_row_offset, get_triangle_entry
from moments.scaled_moments cimport compute_decay_weight
from packing.row_block cimport get_column
from packing.row_cache cimport RowCache, ensure_rows_cached, init_row_cache


cdef inline int init_epoch_lanes(
    EpochLanes* lanes, WindowScanState* scan, list allocations
) except -1:
    cdef Py_ssize_t p = scan.layout.column_count
    cdef OutputWriter* output = scan.task.output.row_writer
    cdef int lane
    lanes.scan = scan
    lanes.epoch_count = 0
    lanes.entry_count = count_lane_entries(p, scan.layout.layer_count)
    # Odd numbers of cache lines, so that the lanes and columns map to different cache sets.
    lanes.rows.lane_stride = ((scan.max_head_rows + scan.block_rows + 7) // 8 | 1) * 8
    lanes.rows.column_stride = (LANES * lanes.rows.lane_stride // 8 | 1) * 8
    lanes.rows.data = <double*>allocate_zeroed(
        allocations, p * lanes.rows.column_stride * sizeof(double)
    )
    lanes.rows.data += scan.max_head_rows
    lanes.shift = <vec*>allocate_zeroed(allocations, (p + 2 * lanes.entry_count) * sizeof(vec))
    lanes.running_sums = lanes.shift + p
    lanes.work = lanes.running_sums + lanes.entry_count
    lanes.head_decay = splat(1)
    for lane in range(LANES):
        store_lane(&lanes.lane_indices, lane, lane)
    lanes.suffix_sums = <vec*>scan.suffix_sums
    if output != NULL:  # the lanes alternate, so the cache must hold the rows of all
        init_row_cache(
            &output.cache,
            &output.view.table,
            output.order,
            (2 * LANES + 1) * scan.block_rows,
            allocations,
        )
    return 0


cdef inline unrolled take_steps(
    EpochLanes* lanes, Py_ssize_t p, int layer_count, vec* work
) noexcept nogil:
    """Fit every window of the epochs. Costs O(p^2) a step, without the solve."""
    cdef const double* decay_weights = lanes.scan.decay_weights
    cdef Py_ssize_t entry_count = count_lane_entries(p, layer_count)
    cdef Py_ssize_t uniform_step_count = count_uniform_steps(lanes)
    cdef Py_ssize_t max_head_length = 0
    cdef Py_ssize_t max_tail_length = 0
    cdef LaneRows rows = lanes.rows
    cdef vec* running_sums = lanes.running_sums
    cdef vec* suffix = lanes.suffix_sums
    cdef const Epoch* epoch
    cdef vec decay
    cdef Py_ssize_t row, step
    cdef int lane
    for lane in range(lanes.epoch_count):
        epoch = &lanes.epochs[lane]
        max_head_length = max(max_head_length, epoch.head_stop - epoch.window.start)
        max_tail_length = max(max_tail_length, epoch.stop - epoch.tail_start)
    clear_vectors(suffix, entry_count)
    for row in range(-1, -max_head_length - 1, -1):
        decay = splat(decay_weights[row]) * lanes.head_decay
        add_lane_rows(
            suffix + entry_count, suffix, p, layer_count, rows, row, lanes.shift, decay, work
        )
        suffix += entry_count
    for step in range(max_tail_length + 1):
        if step:
            decay = splat(decay_weights[step - 1])
            add_lane_rows(
                running_sums, running_sums, p, layer_count, rows, step - 1, lanes.shift, decay, work
            )
        if step < uniform_step_count:
            fit_uniform_step(lanes, step)
        else:
            fit_step(lanes, step)


cdef inline unrolled take_small_steps(EpochLanes* lanes, Py_ssize_t p) noexcept nogil:
    """Run the specialization of `take_steps` for a constant p."""
    cdef vec work[MAX_UNROLLED_COLUMNS]
    if lanes.scan.layout.layer_count == 2:
        take_steps(lanes, p, 2, work)
    else:
        take_steps(lanes, p, 1, work)


cdef inline Py_ssize_t find_output_stop(const Epoch* epoch) noexcept nogil:
    """Return a bound on the positions of the residuals or predictions that `epoch` writes."""
    return find_prediction_stop(&epoch.spec, epoch.stop)


cdef inline int run_epochs(EpochLanes* lanes) except -1 nogil:
    """Fit the windows of the added epochs, and empty the lanes."""
    if lanes.epoch_count == 0:
        return 0
    cdef WindowScanState* scan = lanes.scan
    cdef OutputWriter* output = scan.task.output.row_writer
    cdef Py_ssize_t p = scan.layout.column_count
    cdef Py_ssize_t specialization = p if SPECIALIZE_SMALL_FITS else 0
    cdef Py_ssize_t output_stop
    if output != NULL:
        if select_response(&output.view, lanes.epochs[0].response):
            output.cache.stop = 0  # invalidate the cache
        output_stop = find_output_stop(&lanes.epochs[lanes.epoch_count - 1])
        ensure_rows_cached(
            &output.cache, lanes.epochs[0].window.ties_start, output_stop, output_stop
        )
    if specialization == 3:
        take_small_steps(lanes, 3)
    elif specialization == 4:
        take_small_steps(lanes, 4)
    elif specialization == 5:
        take_small_steps(lanes, 5)
    elif specialization == 6:
        take_small_steps(lanes, 6)
    elif specialization == 7:
        take_small_steps(lanes, 7)
    else:
        take_steps(lanes, p, scan.layout.layer_count, lanes.work)
    if output != NULL:
        flush_fits(&scan.task.solver, lanes.work)  # while their rows are cached
    lanes.epoch_count = 0
    return check_task_cancellation(scan.task, LANES * scan.block_rows * p)


cdef inline void copy_rows_to_lane(
    EpochLanes* lanes, const RowCache* cache, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t row
) noexcept nogil:
    """Copy cached positions [start, stop) to the next lane, beginning at its row `row`."""
    cdef double* output = lanes.rows.data + lanes.epoch_count * lanes.rows.lane_stride + row
    cdef Py_ssize_t j
    if start < stop:
        for j in range(cache.block.column_count):
            memcpy(
                output + j * lanes.rows.column_stride,
                get_column(&cache.block, j) + (start - cache.start),
                (stop - start) * sizeof(double),
            )


cdef inline void copy_middle_to_lane(EpochLanes* lanes, Py_ssize_t tail_start) noexcept nogil:
    """Set the running sums of the next lane to the moments of the middle."""
    cdef WindowScanState* scan = lanes.scan
    cdef Py_ssize_t p = scan.layout.column_count
    cdef Py_ssize_t index = get_triangle_start(scan.layout.layer_count)
    cdef vec* sums = lanes.running_sums
    cdef int lane = lanes.epoch_count
    cdef Py_ssize_t i, j
    cdef int layer
    if scan.middle.counts.row_count == 0:
        for i in range(lanes.entry_count):
            store_lane(sums + i, lane, 0)
        return
    cdef const DoubleDouble* triangle = compute_middle_sums(scan, tail_start)
    store_lane(sums, lane, scan.middle_counts.row_count)
    if scan.layout.layer_count == 2:
        store_lane(sums + 1, lane, scan.middle_counts.decay_sum)
        store_lane(sums + 2, lane, scan.middle_counts.squared_decay_sum)
    for layer in range(scan.layout.layer_count):
        for i in range(p - layer):
            for j in range(i + 1):
                store_lane(sums + index, lane, get_triangle_entry(triangle, i, j))
                index += 1
        triangle += get_row_offset(p)


cdef inline int add_epoch(EpochLanes* lanes) except -1 nogil:
    """Add the epoch that `begin_epoch` began, and advance the scan past it. Runs full lanes."""
    cdef WindowScanState* scan = lanes.scan
    cdef const OutputWriter* output = scan.task.output.row_writer
    cdef const Epoch* first = &lanes.epochs[0]
    cdef Epoch epoch = Epoch(
        spec=scan.spec,
        window=scan.window,
        response=scan.task.view.response,
        head_stop=scan.head_stop,
        tail_start=scan.window.stop,
        stop=0,
        untied_count=0,
    )
    cdef int32_t suffix_lengths[MAX_RUN_ROWS]
    cdef Py_ssize_t head_length = epoch.head_stop - epoch.window.start
    cdef Py_ssize_t j
    epoch.untied_count = plan_epoch(scan, suffix_lengths)
    epoch.stop = scan.window.ties_start
    if lanes.epoch_count and output != NULL and (
        epoch.response != first.response
        or find_output_stop(&epoch) - first.window.ties_start > output.cache.block.row_capacity
    ):
        run_epochs(lanes)
    lanes.epochs[lanes.epoch_count] = epoch
    memcpy(
        lanes.suffix_lengths[lanes.epoch_count],
        suffix_lengths,
        (epoch.stop - epoch.tail_start + 1) * sizeof(int32_t),
    )
    copy_rows_to_lane(lanes, scan.head_rows, epoch.window.start, epoch.head_stop, -head_length)
    copy_rows_to_lane(lanes, &scan.recent_rows, epoch.tail_start, epoch.stop, 0)
    copy_middle_to_lane(lanes, epoch.tail_start)
    for j in range(scan.layout.column_count):
        store_lane(lanes.shift + j, lanes.epoch_count, scan.shift[j])
    store_lane(
        &lanes.head_decay,
        lanes.epoch_count,
        compute_decay_weight(&scan.layout, epoch.tail_start - epoch.head_stop),
    )
    lanes.epoch_count += 1
    if lanes.epoch_count == LANES:
        run_epochs(lanes)
    return 0
