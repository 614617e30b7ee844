"""Regressions on rolling and expanding windows."""

import datetime
import math
import numbers
from typing import Any

import numpy as np

from betahat.caller import warn
from betahat.cov import Cov, NeweyWest
from betahat.data.arguments import ArgumentResolver
from betahat.data.columns import Array, ColumnBlock, as_floats
from betahat.data.design_builder import build_model_data
from betahat.data.inputs import MissingPolicy, ModelInputs
from betahat.data.time.calendar_windows import find_calendar_window_starts
from betahat.data.time.durations import Duration, DurationLike, parse_window_duration
from betahat.data.time.frequency import Frequency, get_tick_size
from betahat.data.time.options import Freq
from betahat.data.time.period_ends import find_period_ends, parse_period_alias
from betahat.data.time.time_index import TimeIndex
from betahat.engine.batch.execution import solve_batch
from betahat.engine.batch.outputs import Outputs, select_outputs
from betahat.engine.batch.problem import BatchDiagnostics, BatchProblem, build_batch_problem
from betahat.engine.covariance.registry import build_estimator
from betahat.engine.row_source import InMemoryRows
from betahat.errors import InputError, InputTypeError, ShortWindowWarning
from betahat.models.aliasing import warn_if_always_aliased
from betahat.results.fits import cache_row_outputs
from betahat.results.windows import WindowFits
from betahat.validation import validate_integer

_MIN_HALFLIFE = 0.1
_MAX_WINDOW_LENGTH = 2**63 - 1
_MAX_UNFITTED_PERCENT = 5  # of the full-length windows, without a warning
_DURATION_MESSAGE = "A window that is a duration needs both time= and min_nobs=."


def rolling(
    y: Any,
    X: Any = None,
    *,
    window: int | DurationLike,
    data: Any = None,
    by: Any = None,
    time: Any = None,
    freq: Freq = None,
    min_nobs: int | None = None,
    at: Any = None,
    halflife: float | None = None,
    intercept: bool = True,
    weights: Any = None,
    cov: Cov = "classical",
    missing: MissingPolicy = "drop",
    outputs: Outputs = None,
) -> WindowFits:
    """Fit a regression to the window that ends on each row: `rolling("y ~ x", data, window=252)`.

    Args:
        y: A formula, the response, or a 2-D array or table of responses.
        X: The formula's data, or the regressors, as in `ols`. It must be in memory.
        window: A number of rows, or a duration: a timedelta, a fixed duration such as "90min" or
            "365D", or a calendar duration such as "6M", "1Q" or "1Y". A duration covers
            (t - window, t], including all the rows at time t, and needs `time` and `min_nobs`.
        data: The formula's data, as a keyword argument.
        by: The series of each row: a column, its name, or a list of either.
        time: A column or its name, which orders the rows of each series. The results are in the
            input's order.
        freq: The length of one period for lags and Newey-West, as in `ols`.
        min_nobs: The minimum number of valid rows in a fit. The default is `window`.
        at: A boolean column or its name. Only the windows that end on its true rows are fitted.
            A period such as "W", "M", "Q" or "Y" selects its last row in each series.
        halflife: For exponential weighting: a row that is a rows old has the weight
            2 ** (-a / halflife).
        intercept: Whether `(y, X)` gets an intercept.
        weights: Precision weights, as a column or its name.
        cov: The covariance of each fit, as in `ols`.
        missing: "drop" drops the rows with a missing value; "raise" raises InputError.
        outputs: The attributes to compute in the first pass, such as ["params", "resid"]. Any
            other takes another pass when it is read. The default is all except `resid` and
            `predicted`.
    """
    length: int | Duration
    if isinstance(window, str | datetime.timedelta | np.timedelta64):
        length = parse_window_duration(window)
        if min_nobs is None:
            raise InputError(_DURATION_MESSAGE)
    elif window is None or hasattr(window, "freqstr"):  # a pandas offset
        raise InputError(
            "window must be a number of rows, a timedelta, or a duration such as '30D' or '6M', "
            f"not {window!r}."
        )
    else:
        length = validate_integer(window, "window")
    inputs = ModelInputs(
        y=y,
        X=X,
        data=data,
        intercept=intercept,
        weights=weights,
        cov=cov,
        missing=missing,
        by=by,
        time=time,
        freq=freq,
    )
    return _fit_windows(
        inputs, window=length, min_nobs=min_nobs, at=at, halflife=halflife, outputs=outputs
    )


def expanding(
    y: Any,
    X: Any = None,
    *,
    data: Any = None,
    by: Any = None,
    time: Any = None,
    freq: Freq = None,
    min_nobs: int | None = None,
    at: Any = None,
    halflife: float | None = None,
    intercept: bool = True,
    weights: Any = None,
    cov: Cov = "classical",
    missing: MissingPolicy = "drop",
    outputs: Outputs = None,
) -> WindowFits:
    """Fit a regression to all the rows up to each row: `expanding("y ~ x", data)`.

    Args:
        y: A formula, the response, or a 2-D array or table of responses.
        X: The formula's data, or the regressors, as in `ols`. It must be in memory.
        data: The formula's data, as a keyword argument.
        by: The series of each row: a column, its name, or a list of either.
        time: A column or its name, which orders the rows of each series. The results are in the
            input's order.
        freq: The length of one period for lags and Newey-West, as in `ols`.
        min_nobs: The minimum number of valid rows in a fit. The default is the terms plus one.
        at: A boolean column or its name. Only the windows that end on its true rows are fitted.
            A period such as "W", "M", "Q" or "Y" selects its last row in each series.
        halflife: For exponential weighting: a row that is a rows old has the weight
            2 ** (-a / halflife).
        intercept: Whether `(y, X)` gets an intercept.
        weights: Precision weights, as a column or its name.
        cov: The covariance of each fit, as in `ols`.
        missing: "drop" drops the rows with a missing value; "raise" raises InputError.
        outputs: The attributes to compute in the first pass, such as ["params", "resid"]. Any
            other takes another pass when it is read. The default is all except `resid` and
            `predicted`.
    """
    inputs = ModelInputs(
        y=y,
        X=X,
        data=data,
        intercept=intercept,
        weights=weights,
        cov=cov,
        missing=missing,
        by=by,
        time=time,
        freq=freq,
    )
    return _fit_windows(
        inputs, window=None, min_nobs=min_nobs, at=at, halflife=halflife, outputs=outputs
    )


def _fit_windows(
    inputs: ModelInputs,
    *,
    window: int | Duration | None,
    min_nobs: int | None,
    at: Any,
    halflife: float | None,
    outputs: Outputs,
) -> WindowFits:
    selection = select_outputs(outputs, "windows")
    _check_halflife(halflife)
    arguments = inputs.make_resolver()
    at_frequency = _parse_at_period(at, arguments)
    at_column = None if at_frequency else arguments.resolve_numeric_column(at, "at")
    rows = InMemoryRows.from_data(build_model_data(inputs, "windows", arguments=arguments))
    time_index = rows.data.time_index
    assert time_index
    series = time_index.sorted_groups
    if min_nobs is None and isinstance(window, int):
        min_nobs = window
    estimator = build_estimator(inputs.cov, rows.cluster_key_names)
    problem = build_batch_problem(
        "windows", rows, series, estimator, min_nobs=min_nobs, missing=inputs.missing
    )
    problem = problem._replace(halflife=halflife or 0)
    if isinstance(window, int):
        _check_window_length(window, problem, inputs.cov)
        problem = problem._replace(window_length=window)
    elif window is not None:
        problem = _apply_duration(problem, window, time_index)
    if series.time and problem.times is None and time_index.has_tied_times:
        problem = problem._replace(prediction_times=series.time.sort_keys.copy())

    selection_mask = None
    if at_frequency:
        selection_mask = find_period_ends(time_index, at_frequency, at)
    elif at_column is not None:
        selection_mask = _copy_mask(at_column, rows.design.row_count)
    records, batch = solve_batch(
        rows, problem, estimator, inputs.missing, selection_mask, selection
    )
    if window is not None:
        _warn_if_windows_unfitted(batch.diagnostics, problem)
    if halflife:
        _warn_if_short_halflife(halflife, problem.term_count)
    warn_if_always_aliased(rows.design.spec, records)
    fits = WindowFits(
        records,
        batch,
        series,
        pandas_index=arguments.resolve_pandas_index(),
        has_time_argument=inputs.time is not None,
    )
    return cache_row_outputs(fits, selection)


def _parse_at_period(at: Any, arguments: ArgumentResolver) -> Frequency | None:
    """Return the periods that `at` denotes, or None if it is not a period alias.

    A column of the table takes precedence over an alias with the same name.
    """
    if not isinstance(at, str):
        return None
    table = arguments.table
    if table is None or at not in table:
        frequency = parse_period_alias(at)
        if frequency is None and table is None:
            raise InputError(
                f"at={at!r} is not a period such as 'W', 'M', 'Q' or 'Y', and there is no table "
                "in which it could name a column. Pass a period, or a boolean column."
            )
        return frequency
    if at in ("D", "B", "W", "M", "Q", "Y") and not _is_boolean_column(at, arguments):
        raise InputError(
            f"at={at!r} names a column that is not boolean. For the last row of each period, pass "
            f"at='1{at}'."
        )
    return None


def _is_boolean_column(name: str, arguments: ArgumentResolver) -> bool:
    try:
        column = arguments.resolve_numeric_column(name, "at")
        assert column is not None
        _copy_mask(column, column.shape[0])
    except InputError, InputTypeError:
        return False
    return True


def _check_halflife(halflife: object) -> None:
    if isinstance(halflife, str | datetime.timedelta | np.timedelta64):
        raise InputError(
            f"halflife must be a number of rows, and cannot be a duration or text: {halflife!r}. "
            "Pass the number of rows in that duration, such as halflife=21 for a month of "
            "trading days."
        )
    if halflife is not None and not (
        isinstance(halflife, numbers.Real)
        and not isinstance(halflife, bool)
        and _MIN_HALFLIFE <= float(halflife) < math.inf
    ):
        raise InputError(
            f"halflife must be a number of rows, at least {_MIN_HALFLIFE}, not {halflife!r}."
        )


def _check_window_length(window: int, problem: BatchProblem, cov: Cov) -> None:
    if problem.min_nobs > window:
        raise InputError(
            f"window={window} is smaller than the minimum sample size of {problem.min_nobs:,}, "
            f"which is the larger of min_nobs and the {problem.term_count:,} coefficients. Set "
            f"window to at least {problem.min_nobs:,}."
        )
    if isinstance(cov, NeweyWest) and (cov.lags or 0) >= window:
        raise InputError(
            f"Newey-West has {cov.lags:,} lags, but a window has only {window:,} rows. Use fewer "
            "lags."
        )


def _warn_if_windows_unfitted(diagnostics: BatchDiagnostics, problem: BatchProblem) -> None:
    """Warn if many windows of full length, in rows or in time, have no fit."""
    unfitted_count = diagnostics.insufficient_window_count
    full_count = diagnostics.full_window_count
    if 100 * unfitted_count <= _MAX_UNFITTED_PERCENT * full_count:
        return
    cause = "missing values" if problem.weights is None else "missing values or zero weights"
    window_label = f"window={problem.window_length}"
    if problem.times is not None:
        cause = f"the spacing of the times or {cause}"
        window_label = "the window"
    remedy = "Pass a smaller min_nobs"
    if problem.min_nobs == problem.term_count:
        remedy = "Pass a larger window"
    elif problem.min_nobs == problem.window_length:
        remedy += " (the default is window)"
    warn(
        f"{unfitted_count:,} of the {full_count:,} full-length windows "
        f"({unfitted_count / full_count:.1%}) have NaN results, because {cause} leave fewer than "
        f"min_nobs={problem.min_nobs} valid rows in {window_label}. {remedy}, or "
        "fill or remove the invalid rows.",
        ShortWindowWarning,
    )


def _warn_if_short_halflife(halflife: float, term_count: int) -> None:
    effective_nobs = 1 / math.tanh(math.log(2) / halflife / 2)
    if effective_nobs <= term_count:
        warn(
            f"halflife={halflife:g} gives about {effective_nobs:.1f} effective rows for "
            f"{term_count} terms, so p-values and intervals are NaN. Increase halflife.",
            ShortWindowWarning,
        )


def _apply_duration(problem: BatchProblem, window: Duration, time_index: TimeIndex) -> BatchProblem:
    """Return `problem` with the time-based windows (t - `window`, t]."""
    if not time_index.time:
        raise InputError(_DURATION_MESSAGE)
    time = time_index.values
    if not time.has_dates:
        raise InputError(
            f"A window that is a duration needs dates, and {time.key.name!r} does not contain "
            "dates. Convert it, or give the window in rows."
        )
    problem = problem._replace(times=time.key.sort_keys.copy())
    if window.nanoseconds:
        # Rounding up to the unit of the times keeps the same rows in each window.
        tick_count = -(-window.nanoseconds // get_tick_size(time.values))
        return problem._replace(window_length=min(tick_count, _MAX_WINDOW_LENGTH))
    if time.key.time_unit is None:
        raise InputError(
            f"A window in calendar months needs dates, and {time.key.name!r} contains durations. "
            "Pass a fixed duration, such as window='30D'."
        )
    starts = find_calendar_window_starts(time, time_index.sorted_groups, window.month_count)
    return problem._replace(window_length=_MAX_WINDOW_LENGTH, window_starts=starts)


def _copy_mask(at: ColumnBlock, row_count: int) -> Array:
    """Return `at` as a new boolean array, with False for a missing value."""
    if at.shape[0] == row_count:
        if isinstance(at, np.ndarray) and at.dtype == bool:
            return at.copy()
        values = np.nan_to_num(as_floats(at))
        if ((values == 0) | (values == 1)).all():
            return np.asarray(values == 1)
    raise InputError(f"at must be a true or false for each of the {row_count:,} rows.")
