# The state of a scan over sliding windows of p columns, and the setup of each epoch.
#
# An epoch is a run of consecutive windows that share one scaling. Each window's moments are the sum
# of three parts:
#   the head, a suffix of the oldest rows, from suffix sums computed when the epoch begins;
#   the middle, which only long windows have, from the moments of blocks, merged in double-double;
#   the tail, a running sum of the rows added since the epoch began.
# Nothing is subtracted, so a row that has left the window leaves no rounding error. No result
# depends on a later row, even through the scaling. windows.pxd scans the epochs.

from libc.math cimport exp2
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from batch.fit_records cimport OutputRange, OutputWriter, get_output_slot
from batch.task cimport BatchTask, check_task_cancellation
from batch.window_bounds cimport WindowBounds, WindowSpec, advance_window, find_window
from batch.window_queue cimport (
    MomentQueue,
    clear_queue,
    dequeue_moments,
    enqueue_moments,
    merge_queue,
)
from core.double_double cimport DoubleDouble, number
from core.memory cimport allocate
from core.simd cimport count_vectors, prefetch, unrolled, vec
from moments.centered_block cimport CenteredBlock, compute_centered_moments, init_centered_block
from moments.lane_moments cimport count_lane_entries
from moments.packed_triangle cimport RowCounts, add_row_counts, clear_vectors
from moments.scaled_moments cimport (
    MomentLayout,
    ScaledMoments,
    add_rescaled_moments,
    clear_moments,
    compute_block_moments,
    compute_decay_weight,
    get_scales,
    get_shifts,
    get_triangles,
    init_moment_layout,
    merge_moments,
)
from packing.row_cache cimport RowCache, ensure_rows_cached, get_cached_value, init_row_cache
from packing.scaling cimport set_identity_scaling


cdef enum:
    # The most rows in a head or a tail, which bounds the rounding error of their sums in double.
    MAX_RUN_ROWS = 256
    MAX_HEAD_BYTES = 1 << 23
    PREFETCH_DISTANCE = 8  # in positions


cdef struct WindowScanState:
    BatchTask* task
    WindowSpec spec
    MomentLayout layout
    OutputRange range  # the task's positions, and its first response
    Py_ssize_t stop  # the end of the positions to fit in the current series
    Py_ssize_t max_head_rows
    Py_ssize_t block_rows  # the rows in a block of the middle, and the most in a tail
    const double* decay_weights  # [i] is the weight i rows after the row of weight 1; i may be < 0
    RowCache recent_rows
    RowCache old_rows  # the head of a long window
    # The middle: complete blocks from `queue_start`, then a partial block up to `queue_stop`.
    MomentQueue queue
    Py_ssize_t queue_start
    Py_ssize_t queue_stop
    CenteredBlock centered_block
    ScaledMoments* partial_block
    ScaledMoments* middle
    ScaledMoments* work_moments  # during a double-double epoch, those of its first window
    # The current epoch.
    WindowBounds window
    const RowCache* head_rows
    Py_ssize_t head_stop
    Py_ssize_t max_start  # of its windows
    Py_ssize_t max_stop
    double* shift
    double* scale
    void* suffix_sums  # in the layout of the precision
    vec* packed_scaling  # this and `suffix_counts` are only for double-double
    RowCounts* suffix_counts
    RowCounts middle_counts
    # The selected windows of full length, and those of them with too few valid rows.
    Py_ssize_t full_window_count
    Py_ssize_t insufficient_window_count


cdef inline int init_window_scan(
    WindowScanState* scan, BatchTask* task, double halflife, list allocations
) except -1:
    cdef Py_ssize_t p = task.solver.column_count
    cdef Py_ssize_t i
    init_moment_layout(&scan.layout, p, halflife, allocations)
    cdef Py_ssize_t suffix_bytes = max(
        scan.layout.vector_count * sizeof(DoubleDouble),
        count_lane_entries(p, scan.layout.layer_count) * sizeof(vec),
    )
    cdef Py_ssize_t max_head_rows = max(
        4, min(<Py_ssize_t>MAX_RUN_ROWS, MAX_HEAD_BYTES // suffix_bytes)
    )
    scan.task = task
    scan.block_rows = max_head_rows
    if halflife:
        # Keep the shift recent, and the decay weights far from overflow.
        scan.block_rows = <Py_ssize_t>min(<double>scan.block_rows, 16 * halflife)
        max_head_rows = <Py_ssize_t>min(<double>max_head_rows, 200 * halflife)
    scan.max_head_rows = max_head_rows
    cdef double* decay_weights = <double*>allocate(allocations, 2 * max_head_rows * sizeof(double))
    for i in range(2 * max_head_rows):
        decay_weights[i] = exp2((i - max_head_rows) / halflife) if halflife else 1
    scan.decay_weights = decay_weights + max_head_rows
    init_row_cache(&scan.recent_rows, &task.view.table, task.order, 6 * max_head_rows, allocations)
    init_row_cache(&scan.old_rows, &task.view.table, task.order, max_head_rows, allocations)
    init_centered_block(&scan.centered_block, &task.view.table, scan.block_rows, allocations)
    scan.queue.back_total = <ScaledMoments*>allocate(allocations, scan.layout.byte_count)
    scan.partial_block = <ScaledMoments*>allocate(allocations, scan.layout.byte_count)
    scan.middle = <ScaledMoments*>allocate(allocations, scan.layout.byte_count)
    scan.work_moments = <ScaledMoments*>allocate(allocations, scan.layout.byte_count)
    scan.shift = <double*>allocate(allocations, p * sizeof(double))
    scan.scale = <double*>allocate(allocations, p * sizeof(double))
    scan.packed_scaling = <vec*>allocate(allocations, 2 * count_vectors(p) * sizeof(vec))
    scan.suffix_sums = allocate(allocations, (max_head_rows + 1) * suffix_bytes)
    scan.suffix_counts = <RowCounts*>allocate(allocations, (max_head_rows + 1) * sizeof(RowCounts))
    scan.full_window_count = 0
    scan.insufficient_window_count = 0
    return 0


cdef inline Py_ssize_t get_retry_index(
    const WindowScanState* scan, Py_ssize_t response, Py_ssize_t ties_start
) noexcept nogil:
    """Return the index of a window's retry flag."""
    cdef Py_ssize_t position_count = scan.range.stop - scan.range.start
    return (response - scan.range.response) * position_count + ties_start - scan.range.start


cdef inline unrolled prefetch_output(
    const WindowScanState* scan, Py_ssize_t response, Py_ssize_t position
) noexcept nogil:
    """Prefetch the output of a later position if the rows are reordered, which scatters it.

    Always inlined, because GCC removes a call whose only effect is a prefetch.
    """
    cdef const OutputWriter* output = &scan.task.output
    cdef const double* slot
    position += PREFETCH_DISTANCE
    if output.order != NULL and output.selection_mask == NULL and position < scan.range.stop:
        slot = get_output_slot(output, response, position)
        prefetch(slot)
        prefetch(slot + output.slot_size - 1)


cdef inline Py_ssize_t get_block_stop(
    const WindowScanState* scan, Py_ssize_t position
) noexcept nogil:
    """Return the end of the block that contains `position`. Blocks align with the series' start."""
    return position + scan.block_rows - (position - scan.spec.series_start) % scan.block_rows


cdef inline int update_middle(
    WindowScanState* scan, Py_ssize_t start, Py_ssize_t stop, const number* type_tag
) except -1 nogil:
    """Set `scan.middle` to the moments of [start, stop).

    `start` must begin a block, and neither bound may decrease between calls.
    """
    cdef const MomentLayout* layout = &scan.layout
    cdef Py_ssize_t next_stop
    if start >= scan.queue_stop:
        clear_queue(&scan.queue)
        clear_moments(scan.partial_block)
        scan.queue_start = scan.queue_stop = start
    while scan.queue_start < start:
        dequeue_moments(&scan.queue, layout)
        scan.queue_start += scan.block_rows
    while scan.queue_stop < stop:
        # An expanding window removes no rows, so it needs neither aligned blocks nor the queue.
        next_stop = min(stop, scan.queue_stop + scan.block_rows)
        if scan.spec.length:
            next_stop = min(stop, get_block_stop(scan, scan.queue_stop))
        ensure_rows_cached(&scan.recent_rows, scan.queue_stop, next_stop, scan.stop)
        if number is DoubleDouble:
            compute_block_moments(
                scan.work_moments,
                layout,
                &scan.recent_rows,
                scan.queue_stop,
                next_stop,
                scan.decay_weights,
            )
        else:
            compute_centered_moments(
                scan.work_moments,
                layout,
                &scan.centered_block,
                &scan.recent_rows,
                scan.queue_stop,
                next_stop,
                scan.decay_weights,
            )
        merge_moments(scan.partial_block, scan.work_moments, layout)
        if scan.spec.length and next_stop == get_block_stop(scan, scan.queue_stop):
            enqueue_moments(&scan.queue, layout, scan.partial_block)
            clear_moments(scan.partial_block)
        check_task_cancellation(scan.task, next_stop - scan.queue_stop)
        scan.queue_stop = next_stop
    memcpy(scan.middle, scan.partial_block, layout.byte_count)
    merge_queue(scan.middle, &scan.queue, layout)
    return 0


cdef inline bint set_shift_from_cache(
    WindowScanState* scan, const RowCache* cache, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t step
) noexcept nogil:
    """Set the shift to the first valid row in range(start, stop, step). Returns False if none."""
    cdef Py_ssize_t j
    while start != stop and get_cached_value(cache, start, 0) == 0:
        start += step
    if start != stop:
        for j in range(1, scan.layout.column_count):
            scan.shift[j] = get_cached_value(cache, start, j)
    return start != stop


cdef inline int begin_epoch(WindowScanState* scan, const number* type_tag) except -1 nogil:
    """Choose the head, the middle and the scaling for `scan.window`, and cache the epoch's rows."""
    cdef const MomentLayout* layout = &scan.layout
    cdef Py_ssize_t p = layout.column_count
    cdef Py_ssize_t start = scan.window.start
    cdef Py_ssize_t stop = scan.window.stop
    cdef Py_ssize_t recent_start = max(start, stop - scan.max_head_rows)
    cdef Py_ssize_t tail_stop = min(stop + scan.block_rows, scan.stop)
    clear_moments(scan.middle)
    scan.head_rows = &scan.recent_rows
    scan.head_stop = stop
    if recent_start > start:
        scan.head_rows = &scan.old_rows
        scan.head_stop = get_block_stop(scan, start) if scan.spec.length else start
        update_middle(scan, scan.head_stop, stop, type_tag)
        ensure_rows_cached(&scan.old_rows, start, scan.head_stop, scan.head_stop)
    ensure_rows_cached(&scan.recent_rows, recent_start, tail_stop, scan.stop)
    scan.max_start = max(start, scan.head_stop - 1)
    scan.max_stop = stop + scan.block_rows - 1

    set_identity_scaling(p, scan.shift, scan.scale)
    if number is DoubleDouble:
        compute_block_moments(
            scan.work_moments, layout, scan.head_rows, start, scan.head_stop, scan.decay_weights
        )
        merge_moments(scan.work_moments, scan.middle, layout)
        memcpy(scan.shift, get_shifts(scan.work_moments), p * sizeof(double))
        memcpy(scan.scale, get_scales(scan.work_moments, layout), p * sizeof(double))
    elif not set_shift_from_cache(scan, &scan.recent_rows, stop - 1, recent_start - 1, step=-1):
        if scan.middle.counts.row_count:
            memcpy(scan.shift, get_shifts(scan.middle), p * sizeof(double))
        elif not set_shift_from_cache(scan, scan.head_rows, scan.head_stop - 1, start - 1, step=-1):
            # A later row is safe here, since every window that ends before it is empty.
            set_shift_from_cache(scan, &scan.recent_rows, stop, tail_stop, step=1)
    return 0


cdef inline DoubleDouble* compute_middle_sums(
    WindowScanState* scan, Py_ssize_t tail_start
) noexcept nogil:
    """Return the middle's triangles in the epoch's scaling, and set `scan.middle_counts`.

    The next `begin_epoch` overwrites them.
    """
    cdef const MomentLayout* layout = &scan.layout
    cdef double decay = compute_decay_weight(layout, tail_start - scan.middle.stop)
    cdef DoubleDouble* sums = get_triangles(layout.merged, layout)
    clear_vectors(sums, layout.vector_count)
    add_rescaled_moments(sums, scan.shift, scan.scale, scan.middle, layout, decay)
    scan.middle_counts = add_row_counts(RowCounts(0, 0, 0), scan.middle.counts, decay)
    return sums


cdef inline bint is_in_epoch(const WindowScanState* scan, WindowBounds window) noexcept nogil:
    """Return whether `window` is in the epoch: the head is not used up, nor the tail full."""
    return (
        window.ties_start < scan.stop
        and window.start <= scan.max_start
        and window.stop <= scan.max_stop
    )


cdef inline Py_ssize_t plan_epoch(WindowScanState* scan, int32_t* suffix_lengths) noexcept nogil:
    """Advance `scan.window` past the epoch, and return the number of windows before any tied rows.

    `suffix_lengths[t]` receives the rows of the head in the window that has t rows of the tail, or
    -1 if no window ends there.
    """
    cdef WindowSpec spec = scan.spec
    cdef WindowBounds window = scan.window
    cdef Py_ssize_t head_stop = scan.head_stop
    cdef Py_ssize_t tail_start = window.stop
    cdef Py_ssize_t stop = min(scan.stop, scan.max_stop)
    cdef Py_ssize_t untied_count = 0
    cdef Py_ssize_t step
    if spec.times == NULL:
        if spec.length:
            stop -= max(0, stop - scan.max_start - spec.length)
        for step in range(stop - tail_start + 1):
            if spec.length:
                window.start = max(window.start, tail_start + step - spec.length)
            suffix_lengths[step] = head_stop - window.start
        scan.window = find_window(&spec, stop)
        return stop - tail_start + 1
    while is_in_epoch(scan, window):
        for step in range(max(0, window.ties_start + 1 - tail_start), window.stop - tail_start):
            suffix_lengths[step] = -1
        step = window.stop - tail_start
        suffix_lengths[step] = head_stop - window.start
        untied_count += step == untied_count and window.stop == window.ties_start + 1
        advance_window(&spec, &window)
    scan.window = window
    return untied_count
