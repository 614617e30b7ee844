"""Find the fits of a batch that lost precision to extreme weights, and mask their results.

`betahat.engine.weight_range` describes the test. It runs only if some fit needed double-double.
"""

import math
import sys
from itertools import pairwise

import numpy as np

from betahat.caller import warn
from betahat.data.columns import Array, Floats, Integers, as_floats
from betahat.engine import weight_range
from betahat.engine.batch.problem import BatchDiagnostics, BatchOutput, BatchProblem, OutputMode
from betahat.engine.batch.records import FitRecords, Status, get_record_dtype, make_empty_record
from betahat.engine.batch.scheduling import allocate_output, run_batch
from betahat.engine.runtime.kernels import ColumnTable
from betahat.engine.weight_range import PrecisionIndicators, WeightRange


def mask_imprecise_records(
    problem: BatchProblem, output: BatchOutput, diagnostics: BatchDiagnostics, records: Array
) -> Array | None:
    """Replace each record that the weights made imprecise by one without a fit, and warn.

    `records` is the structured view of `output.values`. Returns the mask of the replaced records,
    by response and slot, or None if there are none.

    Raises:
        InputError: Every fit is imprecise.
    """
    limits = find_extreme_range(problem, diagnostics)
    if limits is None:
        return None
    is_imprecise = _find_imprecise_fits(problem, output)
    imprecise_count = np.count_nonzero(is_imprecise)
    if imprecise_count == 0:
        return None
    fit_count = np.count_nonzero(FitRecords(records).has_fit)
    if imprecise_count == fit_count:
        raise limits.make_error()
    row_counts = records["nobs"][is_imprecise]
    records[is_imprecise] = make_empty_record(records.dtype, Status.EXTREME_WEIGHTS)
    records["nobs"][is_imprecise] = row_counts
    warn(
        f"{imprecise_count:,} of {fit_count:,} fits are NaN, with status EXTREME_WEIGHTS. "
        f"{limits.make_error()}",
        RuntimeWarning,
    )
    return is_imprecise


def mask_imprecise_rows(
    problem: BatchProblem,
    output: BatchOutput,
    diagnostics: BatchDiagnostics,
    is_imprecise: Array | None,
) -> None:
    """Set to NaN each residual or prediction in `output` that comes from an imprecise fit.

    `is_imprecise` is the result of `mask_imprecise_records` for `problem`.
    """
    values = output.values[..., 0]
    if problem.kind == "windows" and output.mode == OutputMode.PREDICTIONS:
        if find_extreme_range(problem, diagnostics):
            values[_find_imprecise_predictions(problem, output)] = np.nan
    elif is_imprecise is None:
        return
    elif problem.kind == "windows":
        values[is_imprecise] = np.nan
    elif problem.kind == "responses":
        values[is_imprecise[:, 0]] = np.nan
    else:
        positions = np.flatnonzero(np.repeat(is_imprecise[0], np.diff(output.offsets)))
        values[:, positions if output.order is None else output.order[positions]] = np.nan


def find_extreme_range(problem: BatchProblem, diagnostics: BatchDiagnostics) -> WeightRange | None:
    """Return the range of the weights if it may have cost some fit its precision."""
    if problem.weights is None or diagnostics.double_double_task_count == 0:
        return None
    limits = weight_range.compute_weight_range(problem.weights, problem.column_table.row_count)
    return limits if limits.is_extreme else None


def _find_imprecise_predictions(problem: BatchProblem, output: BatchOutput) -> Array:
    """Return, by response and slot, whether the window that predicts the slot is imprecise.

    That window ends at the previous time, and `at=` may have excluded it, so it is fitted here.
    """
    row_count = problem.column_table.row_count
    positions = np.arange(problem.offsets[-1])
    rows = positions if problem.order is None else problem.order[: len(positions)]
    series_starts = np.repeat(problem.offsets[:-1], np.diff(problem.offsets))
    is_first_at_time = np.ones(len(positions), bool)
    times = problem.prediction_times if problem.times is None else problem.times
    if times is not None:
        is_first_at_time[1:] = times[rows[1:]] != times[rows[:-1]]
    previous = np.maximum.accumulate(np.where(is_first_at_time, positions, 0)) - 1
    window_rows = np.full(row_count, -1)
    window_rows[rows] = np.where(previous >= series_starts, rows[previous], -1)
    if output.selected_rows is not None:
        window_rows = window_rows[output.selected_rows]
    has_window = window_rows >= 0
    fitted_rows, slots = np.unique(window_rows[has_window], return_inverse=True)
    is_selected = np.zeros(row_count, bool)
    is_selected[fitted_rows] = True

    problem = problem._replace(covariance_spec=None)
    dtype = get_record_dtype(problem.term_count, has_decay=problem.halflife > 0)
    values = allocate_output(
        problem.response_count,
        len(fitted_rows),
        dtype.itemsize // 8,
        "Fit fewer responses at a time.",
    )
    windows = output._replace(
        mode=OutputMode.RECORDS,
        values=values,
        selection_mask=is_selected,
        selected_rows=fitted_rows,
    )
    run_batch(problem, windows)
    is_imprecise = np.zeros(output.values.shape[:2], bool)
    is_imprecise[:, has_window] = _find_imprecise_fits(problem, windows)[:, slots]
    return is_imprecise


def _find_imprecise_fits(problem: BatchProblem, output: BatchOutput) -> Array:
    """Return, by response and slot, whether the weights aliased a column or hid the rss."""
    assert problem.weights is not None
    term_count = problem.term_count
    summary = _summarize_records(output.values, term_count)
    is_suspect = (summary.slope_count >= 0) & summary.is_suspect(problem.regressor_count)
    if problem.kind == "windows" and is_suspect.any():
        is_suspect &= _has_extreme_history(problem, output.selected_rows)
    if not problem.intercept and is_suspect.any():
        # One large weight can make the uncentered tss any size.
        rss_ratio = summary.rss_ratio * _compute_tss_ratio(problem, output)
        summary = summary._replace(rss_ratio=rss_ratio)
    if is_suspect.any():
        weights = weight_range.equalize_weights(problem.weights)
        column_table = ColumnTable(problem.columns, weights, problem.column_table.row_count)
        unweighted = output._replace(values=output.values.copy())
        run_batch(problem._replace(column_table=column_table, covariance_spec=None), unweighted)
        is_suspect &= summary.has_lost_precision(_summarize_records(unweighted.values, term_count))
    return np.asarray(is_suspect)


def _has_extreme_history(problem: BatchProblem, selected_rows: Integers | None) -> Array:
    """Return, by slot, whether the weights of its series up to its window's end are extreme.

    The range of all the weights would make a window's status depend on later rows.
    """
    assert problem.weights is not None
    positions = np.arange(problem.offsets[-1])
    rows = positions if problem.order is None else problem.order[: len(positions)]
    weights = as_floats(problem.weights)[rows]
    weights = np.where(weights > 0, weights, np.nan)
    is_extreme = np.zeros(problem.column_table.row_count, bool)
    for start, stop in pairwise(problem.offsets.tolist()):
        history = weights[start:stop]
        with np.errstate(over="ignore"):
            limits = weight_range.MAX_UNCHECKED_RATIO * np.fmin.accumulate(history)
        flags = np.fmax.accumulate(history) > limits
        if problem.times is not None:  # a window includes the later rows of the same time
            times = problem.times[rows[start:stop]]
            flags = flags[np.searchsorted(times, times, side="right") - 1]
        is_extreme[rows[start:stop]] = flags
    return is_extreme if selected_rows is None else is_extreme[selected_rows]


def _compute_tss_ratio(problem: BatchProblem, output: BatchOutput) -> Floats:
    """For a problem without an intercept, return each fit's tss over its centered tss."""
    centered = output._replace(values=np.pad(output.values, [(0, 0), (0, 0), (0, 2)]))
    run_batch(problem._replace(intercept=True, covariance_spec=None), centered)
    norms = _view_records(output.values, problem.regressor_count)["total_norm"]
    centered_norms = _view_records(centered.values, problem.regressor_count + 1)["total_norm"]
    with np.errstate(all="ignore"):
        return np.asarray(np.fmin((norms / centered_norms) ** 2, sys.float_info.max))


def _view_records(values: Floats, term_count: int) -> Array:
    """Return the fields that every kind of record starts with."""
    dtype = get_record_dtype(term_count)
    return values[..., : dtype.itemsize // 8].view(dtype)[..., 0]


def _summarize_records(values: Floats, term_count: int) -> PrecisionIndicators:
    """Summarize each record. One without a fit has a NaN `slope_count`."""
    records = _view_records(values, term_count)
    with np.errstate(all="ignore"):
        norms = records["residual_norm"]
        max_bse = np.where(norms > 0, norms, np.inf) / math.sqrt(weight_range.MIN_SQUARES)
        return PrecisionIndicators(
            slope_count=FitRecords(records).df_model,
            rss_ratio=(norms / records["total_norm"]) ** 2,
            has_overflow=np.isnan(norms) | (records["bse"] > max_bse[..., None]).any(axis=-1),
        )
