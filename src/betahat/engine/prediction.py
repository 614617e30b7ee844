"""Per-row values of a Solution: residuals, fitted values and predictions."""

from collections.abc import Callable

import numpy as np

from betahat.data.columns import Floats
from betahat.data.design import Design
from betahat.engine.categorical_moments import partition_design
from betahat.engine.row_passes import build_column_table, evaluate_linear_combination
from betahat.engine.row_validation import check_row_stats, check_rows
from betahat.engine.runtime.kernels import batch_kernels, row_kernels
from betahat.engine.runtime.reduction import RowStats
from betahat.engine.runtime.threads import limit_blas_threads, run_tasks
from betahat.engine.solution import Solution

_BLOCK_ELEMENT_COUNT = 1 << 16


def compute_residuals(solution: Solution, design: Design) -> Floats:
    """Return y - Xb for the fitted rows, with NaN for a dropped row."""
    values, row_stats = _evaluate_rows(solution, design, solution.factor.residual_coefficients)
    check_row_stats(row_stats, solution.row_stats)
    return values


def compute_fitted_values(solution: Solution, design: Design, *, shifted: bool = False) -> Floats:
    """Return Xb for the fitted rows. With `shifted`, it is less the response's shift, which
    preserves precision if that is large.
    """
    values, row_stats = _evaluate_fit(solution, design, shifted=shifted)
    check_row_stats(row_stats, solution.row_stats)
    return values


def evaluate_linear_predictor(solution: Solution, design: Design) -> Floats:
    """Return Xb for rows without a response, with no validation."""
    return _evaluate_fit(solution, design)[0]


def predict_rows(solution: Solution, design: Design) -> Floats:
    """Return Xb for new rows, with NaN where a value is missing or the row is not estimable."""
    values, row_stats = _evaluate_fit(solution, design)
    check_rows(design.spec, build_column_table(design), row_stats, raise_on_overflow=True)
    factor = solution.factor
    null_vectors = factor.get_null_vectors()
    if len(null_vectors) == 0:
        return values
    # A row is estimable if it is orthogonal to each null vector, up to the rounding of the vector
    # and of the unshifted data.
    tolerances = batch_kernels.ESTIMABILITY_TOLERANCES
    shifts = solution.scaling[0, :-1] * solution.scaling[1, :-1]
    magnitudes = np.abs(null_vectors)
    absolute_tolerances = tolerances["vector_rounding"] * (magnitudes.sum(axis=1) - 1)
    absolute_tolerances += tolerances["data_rounding"] * (magnitudes * np.abs(shifts)).sum(axis=1)
    relative_tolerances = tolerances["relative"] * magnitudes
    if solution.precisions is not None:  # float32 rounding, of this row and of the fitted rows
        storage_errors = tolerances["storage_rounding"] * solution.precisions[0, :-1] * magnitudes
        deviations = np.sqrt(factor.centered_squares / factor.scaled_weight_sum)
        sizes = np.abs(shifts) + np.hypot(shifts + factor.means, deviations)
        absolute_tolerances += storage_errors @ sizes
        relative_tolerances += storage_errors

    def mask_inestimable_rows(rows: slice, points: Floats) -> None:
        max_errors = relative_tolerances @ np.abs(points) + absolute_tolerances[:, None]
        values[rows][(np.abs(null_vectors @ points) > max_errors).any(axis=0)] = np.nan

    visit_row_blocks(mask_inestimable_rows, solution, design)
    return values


def compute_prediction_errors(solution: Solution, design: Design) -> Floats:
    """Return the standard error of each row's predicted mean, or NaN if it is undefined."""
    covariance_root = solution.compute_covariance_root()
    unit = solution.error_scale * solution.response_unit
    standard_errors = np.empty(design.row_count)

    def write_block(rows: slice, points: Floats) -> None:
        components = covariance_root @ points
        standard_errors[rows] = np.sqrt(np.einsum("ij,ij->j", components, components)) * unit
        standard_errors[rows][solution.find_undefined_variances(points)] = np.nan

    visit_row_blocks(write_block, solution, design)
    return standard_errors


def visit_row_blocks(
    visit: Callable[[slice, Floats], None], solution: Solution, design: Design
) -> None:
    """Call `visit(rows, points)` in parallel on blocks of new rows.

    `points` has a column of scaled [1 X] values for each row of the block.
    """
    table = build_column_table(design)
    scaling = solution.scaling[:, :-1].copy()
    block_length = max(256, _BLOCK_ELEMENT_COUNT // (table.column_count + 1))

    def run_block(block_index: int, poll: object) -> None:
        start = block_index * block_length
        stop = min(start + block_length, table.row_count)
        visit(slice(start, stop), row_kernels.pack_rows(table, scaling, start, stop))

    with limit_blas_threads(max(solution.column_count, table.row_count)):
        run_tasks(run_block, -(-table.row_count // block_length))


def _evaluate_fit(
    solution: Solution, design: Design, *, shifted: bool = False
) -> tuple[Floats, RowStats]:
    coefficients = -solution.factor.residual_coefficients
    coefficients[:, -1] = 0
    offset = 0.0 if shifted else float(solution.scaling[0, -1])
    return _evaluate_rows(solution, design, coefficients, offset)


def _evaluate_rows(
    solution: Solution, design: Design, coefficients: Floats, offset: float = 0.0
) -> tuple[Floats, RowStats]:
    """Return coefficients . [1 z] + offset for each row, in the units of the response."""
    out = np.empty(design.row_count)
    scaling = solution.scaling
    unit = solution.response_unit
    is_training_data = bool(design.responses)
    if not is_training_data:
        scaling = scaling[:, :-1].copy()
        coefficients = coefficients[:, :-1].copy()
    use_double_double = solution.method == "double-double"
    partition = partition_design(design)
    # In double-double the dummies are expanded: adding large effects afterwards would cancel.
    if partition is None or use_double_double:
        _, row_stats = evaluate_linear_combination(
            build_column_table(design),
            scaling,
            coefficients,
            use_double_double=use_double_double,
            out=out,
            unit=unit,
            offset=offset,
            compute_checksum=is_training_data,
        )
    if partition:  # the fit's checksum is that of the dense columns
        _, row_stats = evaluate_linear_combination(
            partition.dense_table,
            partition.select_dense_columns(scaling),
            partition.select_dense_columns(coefficients),
            out=None if use_double_double else out,
            unit=unit,
            offset=offset,
            compute_checksum=is_training_data,
        )
        if not use_double_double:
            out += partition.evaluate_dummies(coefficients[0] * unit)
    return out, row_stats
