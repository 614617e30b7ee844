"""The arguments and diagnostics of the batch kernels (ext/modules/batch_kernels.pyx)."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

from betahat.data.columns import Array, ColumnBlock, Floats, Integers
from betahat.data.grouping import GroupIndex, check_no_missing_keys
from betahat.engine.batch.category_roles import build_category_roles
from betahat.engine.covariance.base import CovarianceEstimator, CovarianceSpec
from betahat.engine.precision import build_precision_table
from betahat.engine.row_passes import build_column_table
from betahat.engine.row_source import InMemoryRows
from betahat.engine.runtime.kernels import ColumnTable, batch_kernels
from betahat.errors import InputError
from betahat.validation import validate_integer

MAX_BATCH_TERMS = 1000  # a record stores the rank as int16
MAX_BATCH_ROWS = 2**31 - 1

type BatchKind = Literal["groups", "responses", "windows"]


class BatchProblem(NamedTuple):
    """What to fit. The kernels read these fields."""

    kind: BatchKind
    column_table: ColumnTable  # the regressors, then the responses
    columns: Sequence[ColumnBlock]  # what `column_table` describes, with `weights`
    weights: ColumnBlock | None
    regressor_count: int
    intercept: bool  # also true with fixed effects, for which the constant stands in
    min_nobs: int
    order: Integers | None  # see `GroupIndex`, as for `offsets`
    offsets: Integers
    absorbed_norms: Floats | None  # see `FixedEffects.compute_absorbed_norms`; may be by group
    covariance_spec: CovarianceSpec | None  # None for the classical covariance
    category_roles: Array | None  # see `build_category_roles`
    precisions: Floats | None  # see `betahat.engine.precision`
    max_row_count: int = 0  # of any one fit; only a robust covariance needs it
    strict_columns: Array | None = None  # see ext/batch/estimability.pxd
    # For windows.
    window_length: int = 0  # in rows or in the unit of `times`; 0 for expanding windows
    times: Integers | None = None  # by row, for a window that is a duration
    window_starts: Integers | None = None  # by position, for a calendar duration
    prediction_times: Integers | None = None  # by row, for a window in rows if times are tied
    halflife: float = 0  # 0 for no decay

    @property
    def response_count(self) -> int:
        return self.column_table.column_count - self.regressor_count

    @property
    def term_count(self) -> int:
        return self.regressor_count + self.intercept


class OutputMode(IntEnum):
    """What a slot holds. See ext/batch/fit_records.pxd."""

    RECORDS = batch_kernels.OUTPUT_MODES["RECORDS"]
    COEFFICIENTS = batch_kernels.OUTPUT_MODES["COEFFICIENTS"]
    COVARIANCES = batch_kernels.OUTPUT_MODES["COVARIANCES"]
    TESTS = batch_kernels.OUTPUT_MODES["TESTS"]
    RESIDUALS = batch_kernels.OUTPUT_MODES["RESIDUALS"]
    PREDICTIONS = batch_kernels.OUTPUT_MODES["PREDICTIONS"]


class BatchOutput(NamedTuple):
    """Where the results go. The kernels read these fields. A slot is a group or a row."""

    mode: OutputMode
    values: Floats  # shape (responses, slots, fields)
    # The rows that the results belong to, grouped in the same way as those of the problem.
    column_table: ColumnTable
    order: Integers | None
    offsets: Integers
    # If only some rows have a slot: a flag for each row, and the indices of the flagged rows.
    selection_mask: Array | None = None
    selected_rows: Integers | None = None
    # For COVARIANCES and TESTS, a row for each: the multipliers of [1 X], then the null value.
    combinations: Floats | None = None
    residuals: BatchOutput | None = None  # written in the same pass as records; initially NaN


class BatchDiagnostics(NamedTuple):
    """What the kernels observed. A row index is -1 if there is no such row."""

    first_missing_row: int
    first_invalid_row: int
    first_invalid_output_row: int  # among the rows of the BatchOutput
    checksum: int
    full_window_count: int
    insufficient_window_count: int  # windows of full length with fewer than `min_nobs` valid rows
    double_double_task_count: int  # tasks in which some fit needed double-double


def build_batch_problem(
    kind: BatchKind,
    rows: InMemoryRows,
    groups: GroupIndex,
    estimator: CovarianceEstimator | None,
    *,
    min_nobs: int | None,
    missing: str,
) -> BatchProblem:
    """Check the size limits and describe the fits.

    `min_nobs` is raised to the number of terms. Its default is one more than that.
    """
    design = rows.design
    effects = rows.fixed_effects
    regressor_count = len(design.spec.regressors)
    intercept = design.spec.intercept or effects is not None
    term_count = regressor_count + intercept
    if term_count > MAX_BATCH_TERMS:
        raise InputError(
            f"The model has {term_count:,} terms, which exceeds the limit of "
            f"{MAX_BATCH_TERMS:,} for many fits in one call. Call ols for each."
        )
    if design.row_count > MAX_BATCH_ROWS:
        raise InputError(
            f"Many fits in one call take at most {MAX_BATCH_ROWS:,} rows. Split the data."
        )
    if min_nobs is None:
        min_nobs = term_count + 1
    min_nobs = max(term_count, validate_integer(min_nobs, "min_nobs"))
    if missing == "raise":
        check_no_missing_keys(groups.keys)
    column_table = build_column_table(design)
    precisions = build_precision_table(rows.data, column_table)
    absorbed_norms = None
    if effects and precisions is None:
        absorbed_norms = effects.compute_absorbed_norms()
    elif effects:  # at float32 precision, one group's large values could alias another's column
        absorbed_norms = effects.compute_absorbed_norms_by_group()
    if estimator:
        estimator.check_applicable(rows)
    return BatchProblem(
        kind=kind,
        column_table=column_table,
        columns=design.columns,
        weights=design.weights,
        regressor_count=regressor_count,
        intercept=intercept,
        min_nobs=min_nobs,
        order=groups.order,
        offsets=groups.offsets,
        absorbed_norms=absorbed_norms,
        covariance_spec=estimator.build_kernel_spec(rows) if estimator else None,
        category_roles=build_category_roles(design),
        precisions=precisions,
    )
