# Refits in double-double the windows that failed the error bound, one epoch at a time.
#
# The lanes hold adjacent columns, since few windows usually need it.

from libc.string cimport memcpy

from batch.lane_solver cimport submit_fit
from batch.lane_state cimport LaneSolver, get_next_scaling, get_next_triangles
from batch.window_bounds cimport advance_window
from batch.window_output cimport prepare_window_fit
from batch.window_state cimport WindowScanState, compute_middle_sums, get_retry_index, is_in_epoch
from core.double_double cimport DoubleDouble
from core.simd cimport count_vectors, vec
from moments.packed_triangle cimport (
    RowCounts,
    add_outer_product,
    add_row_counts,
    add_triangles,
    clear_vectors,
    get_triangle_entry,
    pack_scaling,
)
from moments.scaled_moments cimport compute_decay_weight, get_triangles
from packing.row_cache cimport RowCache, get_cached_row, get_cached_value


cdef inline bint needs_retry(const WindowScanState* scan) noexcept nogil:
    """Return whether `scan.window` failed the error bound."""
    return scan.task.solver.retry_flags[
        get_retry_index(scan, scan.task.view.response, scan.window.ties_start)
    ]


cdef inline void add_cached_row(
    const WindowScanState* scan,
    DoubleDouble* result,
    const DoubleDouble* addend,
    RowCounts* counts,
    const RowCache* cache,
    Py_ssize_t position,
    double decay,
) noexcept nogil:
    """Set result = addend + the moments of the row at `position`, and add the row to `counts`."""
    cdef double weight = get_cached_value(cache, position, 0)
    add_outer_product(
        result,
        addend,
        scan.layout.column_count,
        scan.layout.layer_count,
        get_cached_row(cache, position),
        scan.packed_scaling,
        weight * scan.scale[0],
        decay,
        scan.layout.work,
    )
    if weight > 0:
        counts[0] = add_row_counts(counts[0], RowCounts(1, 1, 1), decay)


cdef inline void compute_suffix_sums(const WindowScanState* scan) noexcept nogil:
    """Write the moments and counts of every suffix of the head, indexed by its length."""
    cdef Py_ssize_t vector_count = scan.layout.vector_count
    cdef double head_decay = compute_decay_weight(&scan.layout, scan.window.stop - scan.head_stop)
    cdef DoubleDouble* suffix = <DoubleDouble*>scan.suffix_sums
    cdef Py_ssize_t length
    clear_vectors(suffix, vector_count)
    scan.suffix_counts[0] = RowCounts(0, 0, 0)
    for length in range(1, scan.head_stop - scan.window.start + 1):
        scan.suffix_counts[length] = scan.suffix_counts[length - 1]
        add_cached_row(
            scan,
            suffix + vector_count,
            suffix,
            &scan.suffix_counts[length],
            scan.head_rows,
            scan.head_stop - length,
            scan.decay_weights[-length] * head_decay,
        )
        suffix += vector_count


cdef inline bint is_scaling_accurate(
    const WindowScanState* scan, const DoubleDouble* triangle
) noexcept nogil:
    """Return whether the scaling of the epoch's first window suits a later window's `triangle`.

    It does not if a moment is near overflow or underflow, or if centering would cancel 14 bits.
    """
    cdef const DoubleDouble* first_triangle = get_triangles(scan.work_moments, &scan.layout)
    cdef double weight_sum = get_triangle_entry(triangle, 0, 0)
    cdef double mean_square, mean
    cdef Py_ssize_t j
    for j in range(1, scan.layout.column_count):
        mean_square = get_triangle_entry(triangle, j, j) / weight_sum
        mean = get_triangle_entry(triangle, j, 0) / weight_sum
        if mean_square == 0 and get_triangle_entry(first_triangle, j, j) == 0:
            continue
        if not (
            2.0 ** -300 < mean_square < 2.0 ** 300 and mean * mean < (1 - 2.0 ** -14) * mean_square
        ):
            return False
    return 2.0 ** -320 < weight_sum < 2.0 ** 300


cdef inline void retry_epoch(WindowScanState* scan) noexcept nogil:
    """Refit the failed windows until the epoch ends or its scaling is inaccurate."""
    cdef LaneSolver* solver = &scan.task.solver
    cdef Py_ssize_t p = scan.layout.column_count
    cdef Py_ssize_t vector_count = scan.layout.vector_count
    cdef Py_ssize_t tail_start = scan.window.stop
    cdef Py_ssize_t position = tail_start
    cdef DoubleDouble* running_sums = compute_middle_sums(scan, tail_start)
    cdef RowCounts running_counts = scan.middle_counts
    cdef DoubleDouble* triangles
    cdef Py_ssize_t suffix_length
    pack_scaling(scan.packed_scaling, p, scan.shift, scan.scale)
    compute_suffix_sums(scan)
    while is_in_epoch(scan, scan.window):
        while position < scan.window.stop:
            add_cached_row(
                scan,
                running_sums,
                running_sums,
                &running_counts,
                &scan.recent_rows,
                position,
                scan.decay_weights[position - tail_start],
            )
            position += 1
        suffix_length = scan.head_stop - scan.window.start
        if needs_retry(scan) and prepare_window_fit(
            scan,
            &scan.spec,
            scan.window,
            scan.task.view.response,
            add_row_counts(running_counts, scan.suffix_counts[suffix_length], 1),
            scan.decay_weights[position - 1 - tail_start],
            &solver.pending[solver.pending_count],
        ):
            triangles = <DoubleDouble*>get_next_triangles(solver, p)
            add_triangles(
                triangles,
                running_sums,
                <const DoubleDouble*>scan.suffix_sums + suffix_length * vector_count,
                vector_count,
            )
            if position > tail_start and not is_scaling_accurate(scan, triangles):
                return
            memcpy(
                get_next_scaling(solver), scan.packed_scaling, 2 * count_vectors(p) * sizeof(vec)
            )
            solver.pending[solver.pending_count].weight_scale = scan.scale[0]
            submit_fit(solver, running_sums)
        advance_window(&scan.spec, &scan.window)
