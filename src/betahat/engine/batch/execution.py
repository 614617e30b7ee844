"""Solve a batch, and evaluate its fits on rows.

Only the first pass's outputs are stored. Any other is computed by running the fits again.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from betahat.data.columns import Array, Floats, Integers
from betahat.data.design import Design
from betahat.engine.batch.outputs import DEFAULT_OUTPUTS, OutputSelection
from betahat.engine.batch.problem import BatchDiagnostics, BatchOutput, BatchProblem, OutputMode
from betahat.engine.batch.records import (
    FitRecords,
    Status,
    get_narrow_record_dtype,
    get_record_dtype,
    make_empty_record,
)
from betahat.engine.batch.scheduling import allocate_output, run_batch
from betahat.engine.batch.weight_range import (
    find_extreme_range,
    mask_imprecise_records,
    mask_imprecise_rows,
)
from betahat.engine.covariance.base import CovarianceEstimator
from betahat.engine.covariance.sandwich import compute_small_sample_factor, warn_indefinite
from betahat.engine.fixed_effects import FixedEffects
from betahat.engine.row_passes import build_column_table
from betahat.engine.row_source import InMemoryRows
from betahat.engine.row_validation import check_rows, make_data_modified_error
from betahat.engine.runtime.kernels import batch_kernels
from betahat.errors import InputError

# The limit for robust covariances in windows, on the rows of all windows times (terms + 4)².
MAX_ROBUST_WINDOW_WORK = 5e12
_SELECT_WINDOWS_REMEDY = "Pass at= to keep only the windows that you need, such as month ends."


class BatchSolution(NamedTuple):
    """What is needed to run a solved batch again. It refers to the user's data."""

    rows: InMemoryRows
    problem: BatchProblem
    diagnostics: BatchDiagnostics
    selection_mask: Array | None
    selected_rows: Integers | None
    is_imprecise: Array | None  # see `mask_imprecise_records`
    residuals: Floats | None = None  # by response and selected row, if the first pass wrote them

    def evaluate_training_rows(self, mode: OutputMode) -> Floats:
        """Return residuals or predictions, with the shape (responses, selected rows)."""
        if mode == OutputMode.RESIDUALS and self.residuals is not None:
            return self.residuals
        output = _allocate_row_output(self.problem, mode, self.selection_mask, self.selected_rows)
        self._run_again(output)
        return output.values[..., 0]

    def evaluate_combinations(
        self, mode: OutputMode, combinations: Floats, null_values: Floats
    ) -> Floats:
        """Return the COVARIANCES or TESTS slots, along a last axis after those of the results.

        Each row of `combinations` multiplies the reported coefficients. The caller must apply
        `compute_variance_factor`, and mask the slots that have no fit, which are undefined.
        """
        count, term_count = combinations.shape
        multipliers = np.zeros((count, self.problem.regressor_count + 2))
        multipliers[:, -1 - term_count : -1] = combinations
        multipliers[:, -1] = null_values
        field_count = count * count if mode == OutputMode.COVARIANCES else 1 + (count == 1)
        output = _allocate_fit_output(
            self.problem, mode, field_count, self.selection_mask, self.selected_rows
        )
        problem = _set_max_row_count(self.problem, self.selection_mask)
        self._check_unmodified(run_batch(problem, output._replace(combinations=multipliers)))
        return self.arrange_axes(output.values)

    def compute_full_records(self, estimator: CovarianceEstimator | None) -> FitRecords:
        """Return the records with all their statistics, after a first pass with narrow ones."""
        array, solution = compute_records(self.rows, self.problem, "drop", self.selection_mask)
        self._check_unmodified(solution.diagnostics)
        return _finalize_records(array, self, estimator)

    def arrange_axes(self, array: Array) -> Array:
        """Replace the first two axes, (responses, slots), by those of the results."""
        if self.problem.kind == "responses":
            return array[:, 0]
        return array.swapaxes(0, 1) if self.rows.design.spec.responses else array[0]

    def predict_new_rows(self, design: Design, order: Integers | None, offsets: Integers) -> Floats:
        """Return predictions by response and row. `order` and `offsets` give the rows' groups."""
        table = build_column_table(design)
        remedy = "Predict fewer rows at a time."
        values = allocate_output(self.problem.response_count, design.row_count, 1, remedy)
        output = BatchOutput(OutputMode.PREDICTIONS, values, table, order, offsets)
        diagnostics = self._run_again(output)
        diagnostics = diagnostics._replace(first_invalid_row=diagnostics.first_invalid_output_row)
        check_rows(design.spec, table, diagnostics, raise_on_overflow=True)
        return values[..., 0]

    def _run_again(self, output: BatchOutput) -> BatchDiagnostics:
        output.values.fill(np.nan)
        diagnostics = run_batch(self.problem, output)
        self._check_unmodified(diagnostics)
        mask_imprecise_rows(self.problem, output, diagnostics, self.is_imprecise)
        return diagnostics

    def _check_unmodified(self, diagnostics: BatchDiagnostics) -> None:
        if diagnostics.checksum != self.diagnostics.checksum:
            raise make_data_modified_error()


def solve_batch(
    rows: InMemoryRows,
    problem: BatchProblem,
    estimator: CovarianceEstimator | None,
    missing: str,
    selection_mask: Array | None = None,
    outputs: OutputSelection = DEFAULT_OUTPUTS,
) -> tuple[FitRecords, BatchSolution]:
    """Fit every group, response or selected window. The records have the axes of the results."""
    array, solution = compute_records(rows, problem, missing, selection_mask, outputs)
    return _finalize_records(array, solution, estimator), solution


def compute_variance_factor(records: FitRecords, rows: InMemoryRows) -> Floats | None:
    """Return the factor of each fit's covariance that the kernels omit, or None if it is 1."""
    if records.estimator is None and records.fixed_effects is None:
        return None
    df_resid = records.df_resid
    if records.estimator:
        # Under decay, df_resid + rank is the effective number of observations.
        rank = records.rank
        factor = compute_small_sample_factor(records.estimator, rows, df_resid + rank, rank)
    else:
        with np.errstate(all="ignore"):
            factor = (df_resid + records.absorbed_df) / df_resid
    return np.asarray(np.where(df_resid > 0, factor, np.nan))


def _finalize_records(
    array: Array, solution: BatchSolution, estimator: CovarianceEstimator | None
) -> FitRecords:
    """Apply the fixed effects and the variance factor, in place, to the kernels' records."""
    rows = solution.rows
    array = solution.arrange_axes(array)
    records = FitRecords(
        array, estimator, rows.fixed_effects or None, has_decay=solution.problem.halflife > 0
    )
    if records.is_narrow:
        return records
    if rows.fixed_effects:
        records = _include_fixed_effects(records, rows.fixed_effects)
    if (factor := compute_variance_factor(records, rows)) is not None:
        array["bse"] *= np.sqrt(factor)[..., None]
        if estimator:
            array["wald_fvalue"] /= factor
    if estimator and (clipped_count := np.count_nonzero(array["is_clipped"][records.has_fit])):
        warn_indefinite(f"In {clipped_count:,} fits, the two-way clustered covariance")
    return records


def compute_records(
    rows: InMemoryRows,
    problem: BatchProblem,
    missing: str,
    selection_mask: Array | None = None,
    outputs: OutputSelection = DEFAULT_OUTPUTS,
) -> tuple[Array, BatchSolution]:
    """Return the records as the kernels write them, with the shape (responses, slots)."""
    if outputs.has_statistics:
        problem = _set_max_row_count(problem, selection_mask)
        mode = OutputMode.RECORDS
        dtype = get_record_dtype(
            problem.term_count,
            has_decay=problem.halflife > 0,
            is_robust=problem.covariance_spec is not None,
        )
    else:
        mode = OutputMode.COEFFICIENTS
        dtype = get_narrow_record_dtype(problem.term_count)
    selected_rows = None if selection_mask is None else np.flatnonzero(selection_mask)
    output = _allocate_fit_output(problem, mode, dtype.itemsize // 8, selection_mask, selected_rows)
    records = output.values.view(dtype)[..., 0]
    residuals = None
    if "resid" in outputs.row_names:
        residuals = _allocate_row_output(
            problem, OutputMode.RESIDUALS, selection_mask, selected_rows
        )
        residuals.values.fill(np.nan)
    # The kernels do not write the slots of rows whose series key is missing.
    if output.order is not None and len(slots := output.order[problem.offsets[-1] :]):
        if selected_rows is not None and selection_mask is not None:
            slots = np.searchsorted(selected_rows, slots[selection_mask[slots]])
        records[:, slots] = make_empty_record(dtype, Status.TOO_FEW_ROWS)
    diagnostics = run_batch(problem, output._replace(residuals=residuals))
    check_rows(rows.design.spec, problem.column_table, diagnostics, missing, raise_on_overflow=True)
    is_imprecise = None
    if outputs.has_statistics:
        is_imprecise = mask_imprecise_records(problem, output, diagnostics, records)
    elif find_extreme_range(problem, diagnostics):  # finding the imprecise fits needs statistics
        outputs = outputs._replace(has_statistics=True)
        return compute_records(rows, problem, missing, selection_mask, outputs)
    solution = BatchSolution(
        rows, problem, diagnostics, selection_mask, selected_rows, is_imprecise
    )
    if residuals is not None:
        mask_imprecise_rows(problem, residuals, diagnostics, is_imprecise)
        solution = solution._replace(residuals=residuals.values[..., 0])
    return records, solution


def _allocate_row_output(
    problem: BatchProblem,
    mode: OutputMode,
    selection_mask: Array | None,
    selected_rows: Integers | None,
    field_count: int = 1,
    remedy: str = "Fit fewer responses at a time.",
) -> BatchOutput:
    """Return an uninitialized output with a slot for each selected row."""
    slot_count = problem.column_table.row_count if selected_rows is None else len(selected_rows)
    return BatchOutput(
        mode=mode,
        values=allocate_output(problem.response_count, slot_count, field_count, remedy),
        column_table=problem.column_table,
        order=problem.order,
        offsets=problem.offsets,
        selection_mask=selection_mask,
        selected_rows=selected_rows,
    )


def _allocate_fit_output(
    problem: BatchProblem,
    mode: OutputMode,
    field_count: int,
    selection_mask: Array | None,
    selected_rows: Integers | None,
) -> BatchOutput:
    """Return an uninitialized output with a slot for each group or selected window."""
    if problem.kind == "windows":
        return _allocate_row_output(
            problem, mode, selection_mask, selected_rows, field_count, _SELECT_WINDOWS_REMEDY
        )
    group_count = len(problem.offsets) - 1
    remedy = "Fit fewer at a time."
    values = allocate_output(problem.response_count, group_count, field_count, remedy)
    return BatchOutput(mode, values, problem.column_table, order=None, offsets=problem.offsets)


def _set_max_row_count(problem: BatchProblem, selection_mask: Array | None) -> BatchProblem:
    """Return `problem` with `max_row_count`, if it has a robust covariance."""
    if problem.covariance_spec is None or problem.max_row_count:
        return problem
    return problem._replace(max_row_count=_find_max_row_count(problem, selection_mask))


def _find_max_row_count(problem: BatchProblem, selection_mask: Array | None) -> int:
    """Return the most rows in one fit. Raise InputError if robust windows would take too long."""
    if problem.kind != "windows":
        return int(np.diff(problem.offsets).max(initial=1))
    flags = None if selection_mask is None else selection_mask.view(np.uint8)
    total_row_count, max_row_count = batch_kernels.measure_windows(problem, flags)
    total_row_count *= problem.response_count
    if total_row_count * (problem.term_count + 4) ** 2 > MAX_ROBUST_WINDOW_WORK:
        raise InputError(
            "A robust covariance reads every row of every window, and these windows contain "
            f"{total_row_count:.2g} rows in total. {_SELECT_WINDOWS_REMEDY}"
        )
    return max_row_count


def _include_fixed_effects(demeaned: FitRecords, effects: FixedEffects) -> FitRecords:
    """Convert the tss and R², in place, to those of the fits with a dummy for each level."""
    array = demeaned.array
    within_norm = array["total_norm"].copy()
    array["total_norm"] = np.hypot(within_norm, effects.compute_between_norms())
    with np.errstate(all="ignore"):
        array["rsquared"] = 1 - (array["residual_norm"] / array["total_norm"]) ** 2
    return replace(demeaned, demeaned_total_norm=within_norm)
