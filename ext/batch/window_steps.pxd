# Passes the windows of one step to the lane solver. window_lanes.pxd defines the steps.

from libc.stdint cimport int32_t
from libc.string cimport memcpy

from batch.fit_records cimport PREDICTIONS, OutputRange
from batch.lane_solver cimport flush_fits, solve_lane_moments, submit_lane_moments
from batch.lane_state cimport UNUSED_LANE, LaneSolver, PendingFit
from batch.window_bounds cimport WindowBounds, WindowSpec, has_full_length
from batch.window_output cimport has_enough_rows, prepare_window_fit
from batch.window_state cimport MAX_RUN_ROWS, WindowScanState, get_retry_index, prefetch_output
from core.simd cimport LANES, is_equal, splat, unrolled, vec, vector_select
from moments.lane_moments cimport LaneMomentSum, LaneRows, get_lane_counts
from moments.packed_triangle cimport RowCounts


cdef struct Epoch:
    WindowSpec spec
    WindowBounds window  # the first window
    Py_ssize_t response
    Py_ssize_t head_stop
    Py_ssize_t tail_start  # the end of the first window
    Py_ssize_t stop  # the end of the last window
    Py_ssize_t untied_count  # see `plan_epoch`


cdef struct EpochLanes:
    WindowScanState* scan
    int epoch_count
    Epoch epochs[8]
    int32_t suffix_lengths[8][MAX_RUN_ROWS]  # by lane and step; see `plan_epoch`
    vec lane_indices
    Py_ssize_t entry_count  # vectors in one set of moments
    LaneRows rows  # each head ends, and each tail starts, at row 0
    vec* shift
    vec head_decay  # the decay over the middle
    vec* running_sums  # of the middle and the tail
    vec* suffix_sums  # set r has the moments of the last r rows of the head
    vec* work  # one set of moments


cdef inline bint get_step_window(
    const EpochLanes* lanes, int lane, Py_ssize_t step, WindowBounds* window
) noexcept nogil:
    """Set `window` to the lane's window that ends at `step`. Returns False if there is none."""
    cdef const Epoch* epoch = &lanes.epochs[lane]
    cdef const int32_t* suffix_lengths = lanes.suffix_lengths[lane]
    cdef Py_ssize_t previous_step = step - 1
    window.stop = epoch.tail_start + step
    if window.stop > epoch.stop or suffix_lengths[step] < 0:
        return False
    window.start = epoch.head_stop - suffix_lengths[step]
    window.ties_start = epoch.window.ties_start
    if step:
        while suffix_lengths[previous_step] < 0:
            previous_step -= 1
        window.ties_start = epoch.tail_start + previous_step
    return True


cdef inline vec* get_suffix(const EpochLanes* lanes, int lane, Py_ssize_t step) noexcept nogil:
    """Return the moments whose `lane` has the head's part of that lane's window at `step`."""
    return lanes.suffix_sums + lanes.suffix_lengths[lane][step] * lanes.entry_count


cdef inline const vec* gather_suffixes(const EpochLanes* lanes, Py_ssize_t step) noexcept nogil:
    """Return the head's part of every lane's window at `step`, in `lanes.work`."""
    cdef const vec* suffixes[8]
    cdef vec lane_masks[8]
    cdef vec entry
    cdef Py_ssize_t index
    cdef int lane
    for lane in range(LANES):
        suffixes[lane] = get_suffix(lanes, lane, step)
        lane_masks[lane] = is_equal(lanes.lane_indices, splat(lane))
    for index in range(lanes.entry_count):
        entry = suffixes[0][index]
        for lane in range(1, LANES):
            entry = vector_select(lane_masks[lane], suffixes[lane][index], entry)
        lanes.work[index] = entry
    return lanes.work


cdef inline unrolled solve_step(EpochLanes* lanes, Py_ssize_t step) noexcept nogil:
    """Solve the solver's pending fits, which are the windows of all the lanes at `step`."""
    cdef LaneMomentSum moments = LaneMomentSum(
        lanes.shift, lanes.running_sums, get_suffix(lanes, 0, step)
    )
    cdef int32_t differences = 0
    cdef int lane
    for lane in range(1, LANES):
        differences |= lanes.suffix_lengths[lane][step] ^ lanes.suffix_lengths[0][step]
    if differences:
        moments.right = gather_suffixes(lanes, step)
    solve_lane_moments(&lanes.scan.task.solver, &moments)


cdef inline void fit_step(EpochLanes* lanes, Py_ssize_t step) noexcept nogil:
    """Fit the windows that end at `step`: in their own lanes if each lane has one."""
    cdef WindowScanState* scan = lanes.scan
    cdef LaneSolver* solver = &scan.task.solver
    cdef LaneMomentSum moments = LaneMomentSum(lanes.shift, lanes.running_sums, NULL)
    cdef PendingFit fits[8]
    cdef int fit_lanes[8]
    cdef int fit_count = 0
    cdef WindowBounds window
    cdef RowCounts counts
    cdef int lane, i
    for lane in range(lanes.epoch_count):
        if not get_step_window(lanes, lane, step, &window):
            continue
        prefetch_output(scan, lanes.epochs[lane].response, window.stop)
        counts = get_lane_counts(
            lanes.running_sums, get_suffix(lanes, lane, step), scan.layout.layer_count, lane
        )
        if prepare_window_fit(
            scan,
            &lanes.epochs[lane].spec,
            window,
            lanes.epochs[lane].response,
            counts,
            scan.decay_weights[step - 1],
            &fits[fit_count],
        ):
            fit_lanes[fit_count] = lane
            fit_count += 1
    if fit_count < LANES:
        for i in range(fit_count):
            moments.right = get_suffix(lanes, fit_lanes[i], step)
            submit_lane_moments(solver, &moments, fit_lanes[i], &fits[i])
    else:
        flush_fits(solver, lanes.work)
        memcpy(solver.pending, fits, LANES * sizeof(PendingFit))
        solve_step(lanes, step)


cdef inline Py_ssize_t count_uniform_steps(const EpochLanes* lanes) noexcept nogil:
    """Return the number of initial steps in which every lane's window writes only its last row."""
    cdef const WindowScanState* scan = lanes.scan
    cdef Py_ssize_t step_count = scan.block_rows
    cdef int lane
    if (
        lanes.epoch_count < LANES
        or scan.task.output.selection_mask != NULL
        or scan.task.output.mode == PREDICTIONS
        or scan.task.solver.robust != NULL
    ):
        return 0
    for lane in range(LANES):
        step_count = min(step_count, lanes.epochs[lane].untied_count)
    return step_count


cdef inline Py_ssize_t write_unused_lanes(EpochLanes* lanes, Py_ssize_t step) noexcept nogil:
    """Write a missing fit for each UNUSED_LANE. Returns what that adds to `full_window_count`."""
    cdef WindowScanState* scan = lanes.scan
    cdef Py_ssize_t previous_count = scan.full_window_count
    cdef WindowBounds window
    cdef PendingFit* fit
    cdef int lane
    for lane in range(LANES):
        fit = &scan.task.solver.pending[lane]
        if fit.retry_index == UNUSED_LANE and get_step_window(lanes, lane, step, &window):
            prepare_window_fit(
                scan,
                &lanes.epochs[lane].spec,
                window,
                fit.target.response,
                fit.counts,
                fit.newest_weight,
                fit,
            )
    return scan.full_window_count - previous_count


cdef inline void fit_uniform_step(EpochLanes* lanes, Py_ssize_t step) noexcept nogil:
    """Do what `fit_step` does, for a step that `count_uniform_steps` counts."""
    cdef WindowScanState* scan = lanes.scan
    cdef LaneSolver* solver = &scan.task.solver
    cdef Py_ssize_t full_window_count = 0
    cdef int layer_count = scan.layout.layer_count
    cdef int fit_count = LANES
    cdef const Epoch* epoch
    cdef PendingFit* fit
    cdef Py_ssize_t start, stop
    cdef int lane
    if solver.pending_count:
        flush_fits(solver, lanes.work)
    for lane in range(LANES):
        epoch = &lanes.epochs[lane]
        fit = &solver.pending[lane]
        start = epoch.head_stop - lanes.suffix_lengths[lane][step]
        stop = epoch.tail_start + step
        full_window_count += has_full_length(&epoch.spec, start, stop)
        prefetch_output(scan, epoch.response, stop)
        fit.counts = get_lane_counts(
            lanes.running_sums, get_suffix(lanes, lane, step), layer_count, lane
        )
        fit.target = OutputRange(epoch.response, stop - 1, stop)
        fit.retry_index = get_retry_index(scan, epoch.response, stop - 1)
        if layer_count == 2:
            fit.newest_weight = scan.decay_weights[step - 1]
        if not has_enough_rows(scan.task, fit.counts, fit.newest_weight):
            fit.retry_index = UNUSED_LANE
            fit_count -= 1
    if fit_count < LANES:
        if 2 * fit_count < LANES:  # too few to be worth a solve of their own
            fit_step(lanes, step)
            return
        full_window_count -= write_unused_lanes(lanes, step)
    scan.full_window_count += full_window_count
    solve_step(lanes, step)
