# Loads the moments of the pending fits into the lane solver's workspace.

from batch.lane_state cimport LaneInference, LaneSolver, PendingFit, gather_field, get_decay_meat
from core.double_double cimport DoubleDouble, number
from core.simd cimport LANES, count_vectors, load_doubles, load_pair, splat, unrolled, vec
from moments.lane_moments cimport LaneMomentSum, get_triangle_start
from moments.packed_triangle cimport get_entry_byte_offset, get_row_offset
from solver.ldl cimport SolverState, get_row


cdef inline unrolled transpose_to_lanes(
    number* matrix, Py_ssize_t p, const char* triangle, Py_ssize_t lane_stride
) noexcept nogil:
    """Gather one packed triangle from each lane's input into the upper triangle of `matrix`."""
    cdef Py_ssize_t part_count = sizeof(number) // sizeof(vec)
    cdef const char* address
    cdef vec* output
    cdef Py_ssize_t i, j, pair, part
    for i in range(p):
        for pair in range(i // 2 + 1):
            j = 2 * pair
            for part in range(part_count):
                address = triangle + get_entry_byte_offset(i, j, part_count) + part * sizeof(vec)
                output = <vec*>(matrix + j * p + i) + part
                if j == i:
                    output[0] = load_doubles(address, lane_stride)
                elif LANES > 1:
                    load_pair(address, lane_stride, output, output + p * part_count)
                else:
                    output[0] = load_doubles(address, lane_stride)
                    output[p * part_count] = load_doubles(address + sizeof(number), lane_stride)


cdef inline unrolled load_submitted_moments(
    const LaneSolver* solver, Py_ssize_t p, number* workspace, SolverState* state, vec* scale
) noexcept nogil:
    """Transpose the submitted fits' scalings and moments into the lanes."""
    cdef Py_ssize_t padded_count = count_vectors(p) * LANES
    cdef const double* scales = <const double*>solver.inputs
    cdef const double* offsets = scales + padded_count
    cdef const char* triangles = <const char*>(offsets + padded_count)
    cdef Py_ssize_t j
    for j in range(1, p):
        state.shift[j] = -load_doubles(<const char*>(offsets + j), solver.lane_stride)
        if number is DoubleDouble:
            scale[j] = load_doubles(<const char*>(scales + j), solver.lane_stride)
    transpose_to_lanes(workspace, p, triangles, solver.lane_stride)
    if solver.has_decay:
        triangles += get_row_offset(p) * sizeof(number)
        transpose_to_lanes(get_decay_meat(workspace, p), p, triangles, solver.lane_stride)


cdef inline unrolled load_moment_sum(
    const LaneMomentSum* moments, Py_ssize_t p, int layer_count, vec* workspace, vec* shift
) noexcept nogil:
    """Write `moments` where `load_submitted_moments` writes those of submitted fits."""
    cdef const vec* left = moments.left + get_triangle_start(layer_count)
    cdef const vec* right = moments.right + get_triangle_start(layer_count)
    cdef vec* meat = get_decay_meat(workspace, p)
    cdef Py_ssize_t i, j
    for j in range(1, p):
        shift[j] = moments.shift[j]
    for i in range(p):
        for j in range(i + 1):
            workspace[j * p + i] = left[j] + right[j]
        left += i + 1
        right += i + 1
    if layer_count == 2:
        for i in range(p - 1):
            for j in range(i + 1):
                meat[j * p + i] = left[j] + right[j]
            left += i + 1
            right += i + 1


cdef inline unrolled load_lanes(
    const LaneSolver* solver,
    const LaneMomentSum* moments,
    Py_ssize_t p,
    number* workspace,
    SolverState* state,
    vec* scale,
    LaneInference* inference,
) noexcept nogil:
    """Load the pending fits. Their moments are `moments`, or if it is NULL the submitted ones."""
    cdef const PendingFit* pending = &solver.pending[0]
    cdef number* meat = get_decay_meat(workspace, p)
    cdef Py_ssize_t j
    state.shift[0] = splat(0)
    for j in range(p):
        scale[j] = splat(1)  # fits in double precision are shifted, but not scaled
        state.absorbed_norms[j] = splat(0)
    if number is DoubleDouble or moments == NULL:
        load_submitted_moments(solver, p, workspace, state, scale)
    else:
        load_moment_sum(moments, p, 1 + solver.has_decay, <vec*>workspace, state.shift)
    if solver.absorbed_norms != NULL:
        for j in range(1, p):
            state.absorbed_norms[j] = load_doubles(
                <const char*>(solver.absorbed_norms + j), p * sizeof(double)
            )
            state.absorbed_norms[j] *= scale[j]
    state.nobs = gather_field(&pending.counts.row_count)
    inference.newest_weight = splat(1)
    inference.df_resid = state.nobs  # `compute_lane_inference` subtracts the rank
    if solver.has_decay:
        for j in range(p - 1):  # for `compute_decay_wald`
            meat[(p - 1) * p + j] = get_row(workspace, p, j)[p - 1]
        inference.newest_weight = gather_field(&pending.newest_weight)
        state.nobs = gather_field(&pending.counts.decay_sum) / inference.newest_weight
