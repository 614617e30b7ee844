# The state of the lane solver: its pending fits and its workspace. See lane_solver.pxd.

from libc.stdint cimport uint8_t
from libc.string cimport memset

from batch.estimability cimport EstimabilityCheck
from batch.fit_records cimport OutputRange, OutputWriter
from batch.robust_covariance cimport RobustCovarianceWorkspace
from core.cancellation cimport CancellationState
from core.double_double cimport DoubleDouble, number
from core.memory cimport allocate, allocate_zeroed
from core.simd cimport LANES, count_vectors, load_doubles, vec
from covariance.combinations cimport CombinationWorkspace
from moments.packed_triangle cimport RowCounts, get_row_offset
from solver.ldl cimport STATE_ARRAY_COUNT, get_workspace_size


cdef enum:
    UNUSED_LANE = -1  # marks a lane that is solved with the others, but writes nothing
    MAX_UNROLLED_COLUMNS = 7  # each p from 3 to this has a specialization with every loop unrolled


# The metadata of a submitted fit.
cdef struct PendingFit:
    RowCounts counts
    double newest_weight  # the decay weight of the newest row, which normalizes the others
    double weight_scale
    OutputRange target
    Py_ssize_t retry_index  # in `retry_flags`; or UNUSED_LANE
    Py_ssize_t start  # the positions of its rows, which only a robust covariance needs
    Py_ssize_t stop


cdef struct LaneSolver:
    Py_ssize_t column_count
    bint has_intercept
    bint has_decay
    int pending_count
    Py_ssize_t lane_stride  # bytes from one lane's input to the next
    char* inputs  # for each lane, its scaling (see `pack_scaling`) and then its packed triangles
    PendingFit pending[8]
    void* workspace  # that of solver/ldl.pxd, 2 rows of work, and under decay the p x p meat
    vec* state_arrays  # those of `init_solver_state`, then the p scales
    double* absorbed_norms  # a row of p for each lane, or NULL; see `SolverState`
    const double* precisions  # see `SolverState`
    CancellationState cancellation
    EstimabilityCheck* estimability  # or NULL
    OutputWriter* output
    RobustCovarianceWorkspace* robust  # or NULL
    CombinationWorkspace* combinations  # or NULL
    uint8_t* retry_flags
    bint has_retried


# The quantities for inference that depend on whether there is decay.
cdef struct LaneInference:
    vec newest_weight
    vec df_resid
    vec variance_divisor  # s^2 = rss / variance_divisor
    vec wald_statistic  # times s^2; only under decay


cdef inline int init_lane_solver(
    LaneSolver* solver,
    Py_ssize_t p,
    bint has_intercept,
    bint has_decay,
    OutputWriter* output,
    list allocations,
) except -1:
    cdef Py_ssize_t layer_count = 2 if has_decay else 1
    cdef Py_ssize_t workspace_size = get_workspace_size(p) + 2 * p + (p * p if has_decay else 0)
    solver.column_count = p
    solver.has_intercept = has_intercept
    solver.has_decay = has_decay
    solver.pending_count = 0
    solver.lane_stride = (
        2 * count_vectors(p) * sizeof(vec) + layer_count * get_row_offset(p) * sizeof(DoubleDouble)
    )
    solver.inputs = <char*>allocate_zeroed(allocations, LANES * solver.lane_stride)
    solver.workspace = allocate(allocations, workspace_size * sizeof(DoubleDouble))
    solver.state_arrays = <vec*>allocate(allocations, (STATE_ARRAY_COUNT + 1) * p * sizeof(vec))
    solver.output = output
    solver.robust = NULL
    solver.combinations = NULL
    solver.estimability = NULL
    solver.absorbed_norms = NULL
    solver.precisions = NULL
    solver.has_retried = False
    memset(solver.pending, 0, sizeof(solver.pending))
    return 0


cdef inline vec* get_next_scaling(const LaneSolver* solver) noexcept nogil:
    return <vec*>(solver.inputs + solver.pending_count * solver.lane_stride)


cdef inline void* get_next_triangles(const LaneSolver* solver, Py_ssize_t p) noexcept nogil:
    return get_next_scaling(solver) + 2 * count_vectors(p)


cdef inline number* get_work_rows(number* workspace, Py_ssize_t p) noexcept nogil:
    return workspace + get_workspace_size(p)


cdef inline number* get_decay_meat(number* workspace, Py_ssize_t p) noexcept nogil:
    return workspace + get_workspace_size(p) + 2 * p


cdef inline vec gather_field(const double* field) noexcept nogil:
    """Return a field of every lane's PendingFit, given its address in lane 0."""
    return load_doubles(<const char*>field, sizeof(PendingFit))
