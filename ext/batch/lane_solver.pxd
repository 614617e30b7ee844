# Solves many small fits of p columns, one in each SIMD lane, for groups, responses and windows.
#
# The caller writes a fit's scaling, triangles and PendingFit into the next lane, then calls
# `submit_fit`. Moments that are already in lanes skip that copy: see `solve_lane_moments`.
# In double precision, a fit that fails the error bound writes no output and sets its retry flag.
# The caller then submits it again in double-double.

from libc.string cimport memcpy

from batch.combination_output cimport write_combination_lanes
from batch.lane_input cimport load_lanes
from batch.lane_output cimport (
    LaneStatistics,
    compute_lane_inference,
    compute_record_fields,
    write_lanes,
)
from batch.lane_state cimport (
    MAX_UNROLLED_COLUMNS,
    LaneInference,
    LaneSolver,
    PendingFit,
    get_next_scaling,
    get_next_triangles,
)
from core.cancellation cimport MAX_UNPOLLED_COLUMNS
from core.double_double cimport DoubleDouble, number
from core.simd cimport LANES, SPECIALIZE_SMALL_FITS, count_vectors, load_lane, unrolled, vec
from moments.lane_moments cimport LaneMomentSum, get_triangle_start
from moments.packed_triangle cimport get_row_offset
from solver.ldl cimport EXTRA_ROW_COUNT, STATE_ARRAY_COUNT, SolverState, init_solver_state
from solver.least_squares cimport solve_least_squares


cdef inline unrolled solve_lanes(
    LaneSolver* solver,
    const LaneMomentSum* moments,
    Py_ssize_t p,
    number* workspace,
    vec* state_arrays,
    bint is_specialized,
) noexcept nogil:
    """Load, solve and write the pending fits. A specialization omits the rarer outputs."""
    cdef vec* scale = state_arrays + STATE_ARRAY_COUNT * p
    cdef LaneStatistics statistics
    cdef LaneInference inference
    cdef SolverState state
    init_solver_state(&state, p, solver.has_intercept, state_arrays)
    state.precisions = solver.precisions
    state.cancellation = &solver.cancellation
    load_lanes(solver, moments, p, workspace, &state, scale, &inference)
    solve_least_squares(workspace, p, &state)
    if p > MAX_UNPOLLED_COLUMNS and solver.cancellation.is_requested:
        return
    compute_lane_inference(solver, p, workspace, &state, &inference)
    if not is_specialized and solver.combinations != NULL:
        write_combination_lanes(solver, workspace, &state, scale, &inference)
        return
    cdef bint is_robust = not is_specialized and solver.robust != NULL
    compute_record_fields(solver, p, workspace, &state, scale, &inference, &statistics)
    write_lanes(solver, p, workspace, &state, scale, &statistics, is_robust)


cdef inline unrolled solve_small_lanes(
    LaneSolver* solver, const LaneMomentSum* moments, Py_ssize_t p
) noexcept nogil:
    """Run `solve_lanes` for a constant p, with the workspace on the stack."""
    cdef vec workspace[(2 * MAX_UNROLLED_COLUMNS + EXTRA_ROW_COUNT + 2) * MAX_UNROLLED_COLUMNS]
    cdef vec state_arrays[(STATE_ARRAY_COUNT + 1) * MAX_UNROLLED_COLUMNS]
    solve_lanes(solver, moments, p, workspace, state_arrays, True)


cdef inline void solve_pending_fits(
    LaneSolver* solver, const LaneMomentSum* moments, const number* type_tag
) noexcept nogil:
    """Run the specialization of `solve_lanes`. `type_tag` only selects the precision."""
    cdef bint can_specialize = solver.robust == NULL and solver.combinations == NULL
    cdef Py_ssize_t p = solver.column_count
    cdef Py_ssize_t specialization = p if SPECIALIZE_SMALL_FITS and can_specialize else 0
    if solver.estimability != NULL:
        solver.estimability.lane_moments = moments
    if number is DoubleDouble:
        solve_lanes(solver, NULL, p, <number*>solver.workspace, solver.state_arrays, False)
    elif specialization == 3:
        solve_small_lanes(solver, moments, 3)
    elif specialization == 4:
        solve_small_lanes(solver, moments, 4)
    elif specialization == 5:
        solve_small_lanes(solver, moments, 5)
    elif specialization == 6:
        solve_small_lanes(solver, moments, 6)
    elif specialization == 7:
        solve_small_lanes(solver, moments, 7)
    else:
        solve_lanes(solver, moments, p, <number*>solver.workspace, solver.state_arrays, False)
    solver.pending_count = 0


cdef inline void flush_fits(LaneSolver* solver, const number* type_tag) noexcept nogil:
    """Solve the submitted fits."""
    cdef Py_ssize_t p = solver.column_count
    cdef int lane
    if solver.pending_count == 0:
        return
    for lane in range(solver.pending_count, LANES):  # fill the unused lanes with copies of lane 0
        memcpy(solver.inputs + lane * solver.lane_stride, solver.inputs, solver.lane_stride)
        solver.pending[lane] = solver.pending[0]
        if solver.absorbed_norms != NULL:
            memcpy(solver.absorbed_norms + lane * p, solver.absorbed_norms, p * sizeof(double))
    solve_pending_fits(solver, NULL, type_tag)


cdef inline unrolled submit_fit(LaneSolver* solver, const number* type_tag) noexcept nogil:
    """Submit the fit that was written into the next lane. Solves once every lane is in use."""
    solver.pending_count += 1
    if solver.pending_count == LANES:
        flush_fits(solver, type_tag)


cdef inline void submit_lane_moments(
    LaneSolver* solver, const LaneMomentSum* moments, int lane, const PendingFit* fit
) noexcept nogil:
    """Submit `fit`, whose moments are in one `lane` of `moments`."""
    cdef Py_ssize_t p = solver.column_count
    cdef int layer_count = 1 + solver.has_decay
    cdef Py_ssize_t index = get_triangle_start(layer_count)
    cdef double* offsets = <double*>(get_next_scaling(solver) + count_vectors(p))
    cdef vec* triangle = <vec*>get_next_triangles(solver, p)
    cdef double* row
    cdef Py_ssize_t i, j
    cdef int layer
    for j in range(1, p):
        offsets[j] = -load_lane(moments.shift + j, lane)
    for layer in range(layer_count):
        for i in range(p - layer):
            row = <double*>(triangle + get_row_offset(i))
            for j in range(i + 1):
                row[j] = load_lane(moments.left + index + j, lane)
                row[j] += load_lane(moments.right + index + j, lane)
            index += i + 1
        triangle += get_row_offset(p)
    solver.pending[solver.pending_count] = fit[0]
    submit_fit(solver, triangle)


cdef inline unrolled solve_lane_moments(
    LaneSolver* solver, const LaneMomentSum* moments
) noexcept nogil:
    """Solve the LANES fits in `solver.pending`, which must include no submitted fit."""
    solver.pending_count = LANES
    solve_pending_fits(solver, moments, moments.left)
