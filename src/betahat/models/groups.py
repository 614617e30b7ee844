"""One regression for each group of rows, or for each of several responses."""

from dataclasses import replace
from typing import Any

from betahat.cov import Cov, NeweyWest
from betahat.data.design import ModelData
from betahat.data.design_builder import build_model_data
from betahat.data.grouping import group_rows, resolve_key_columns
from betahat.data.inputs import MissingPolicy, ModelInputs
from betahat.data.time.options import Freq
from betahat.engine.batch.execution import solve_batch
from betahat.engine.batch.outputs import DEFAULT_OUTPUTS, Outputs, OutputSelection, select_outputs
from betahat.engine.batch.problem import build_batch_problem
from betahat.engine.covariance.registry import build_estimator
from betahat.engine.fama_macbeth import build_coefficient_series, solve_fama_macbeth
from betahat.engine.row_source import InMemoryRows
from betahat.errors import InputError
from betahat.models.aliasing import warn_if_always_aliased
from betahat.results.fama_macbeth import FamaMacBethFit, FamaMacBethState
from betahat.results.fits import FitsState, cache_row_outputs
from betahat.results.grouped import GroupFits, ResponseFits


def ols_by(
    y: Any,
    X: Any = None,
    *,
    by: Any,
    data: Any = None,
    intercept: bool = True,
    weights: Any = None,
    cov: Cov = "classical",
    missing: MissingPolicy = "drop",
    time: Any = None,
    freq: Freq = None,
    min_nobs: int | None = None,
    absorb: Any = None,
    outputs: Outputs = None,
) -> GroupFits:
    """Fit a regression to each group of rows: `ols_by("y ~ x", data, by="month")`.

    Args:
        y: A formula, or the response.
        X: The formula's data, or the regressors, as in `ols`. It must be in memory.
        by: The group of each row: a column, its name, or a list of either. The rows may be in any
            order. A row with a missing key is dropped.
        data: The formula's data, as a keyword argument.
        intercept: Whether `(y, X)` gets an intercept.
        weights: Precision weights, as a column or its name.
        cov: The covariance of each fit, as in `ols`.
        missing: "drop" drops the rows with a missing value; "raise" raises InputError.
        time: A column or its name, which orders the rows for lags and Newey-West.
        freq: The length of one period, as in `ols`.
        min_nobs: The minimum number of valid rows in a fit. The default is the terms plus one.
        absorb: A key whose fixed effects are absorbed within each group.
        outputs: The attributes to compute in the first pass, such as ["params", "resid"]. Any
            other takes another pass when it is read. The default is all except `resid`.
    """
    selection = select_outputs(outputs, "groups")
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
        absorb=absorb,
    )
    _check_by(by)
    state = _fit_groups(build_model_data(inputs, "groups"), cov, min_nobs, missing, selection)
    return cache_row_outputs(GroupFits(state), selection)


def fama_macbeth(
    y: Any,
    X: Any = None,
    *,
    by: Any,
    data: Any = None,
    intercept: bool = True,
    weights: Any = None,
    cov: Cov = NeweyWest(),  # noqa: B008 (it is immutable)
    missing: MissingPolicy = "drop",
    time: Any = None,
    freq: Freq = None,
    min_nobs: int | None = None,
) -> FamaMacBethFit:
    """Fit each period's cross-section, and average: `fama_macbeth("y ~ x", data, by="month")`.

    Args:
        y: A formula, or the response.
        X: The formula's data, or the regressors, as in `ols`. It must be in memory.
        by: The period of each row, as a column or its name. It orders the periods in time.
        data: The formula's data, as a keyword argument.
        intercept: Whether `(y, X)` gets an intercept.
        weights: Precision weights within a cross-section, as a column or its name.
        cov: The covariance of the means, from the time series of the coefficients. "classical"
            and "HC0" to "HC3" treat the periods as independent. A Cluster must hold whole periods.
        missing: "drop" drops the rows with a missing value; "raise" raises InputError.
        time: A column or its name, which orders the rows for lags. The default is `by`.
        freq: The length of one period of `time`, as in `ols`.
        min_nobs: The minimum number of valid rows in a period. The default is the terms plus one.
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
        time=by if time is None else time,
        freq=freq,
    )
    _check_by(by)
    arguments = inputs.make_resolver()
    if len(resolve_key_columns(by, "by", arguments)) > 1:
        raise InputError("by must be one column. Combine its parts into a date or a number.")
    model_data = build_model_data(inputs, "groups", arguments=arguments)
    periods = _fit_groups(model_data, "classical", min_nobs, missing)
    batch = periods.get_batch()
    series = build_coefficient_series(periods.records, batch, periods.group_keys[0])
    rows = batch.rows
    solution = solve_fama_macbeth(series, rows, build_estimator(cov, rows.cluster_key_names))
    return FamaMacBethFit(
        FamaMacBethState(periods.spec, solution, rows, GroupFits(periods), series)
    )


def _check_by(by: Any) -> None:
    if by is None:
        raise InputError("by must be a column or the name of one. For a single fit, call ols.")


def _fit_groups(
    data: ModelData,
    cov: Cov,
    min_nobs: int | None,
    missing: str,
    outputs: OutputSelection = DEFAULT_OUTPUTS,
) -> FitsState:
    assert data.time_index
    groups = data.time_index.groups
    group_keys = [key.select_rows(groups.first_rows) for key in groups.keys]
    rows = InMemoryRows.from_data(data, missing)
    if rows.fixed_effects:
        rows = replace(rows, fixed_effects=rows.fixed_effects.assign_groups(group_keys))
    estimator = build_estimator(cov, rows.cluster_key_names)
    problem = build_batch_problem(
        "groups", rows, groups, estimator, min_nobs=min_nobs, missing=missing
    )
    records, batch = solve_batch(rows, problem, estimator, missing, outputs=outputs)
    warn_if_always_aliased(data.design.spec, records)
    return FitsState(data.design.spec, records, batch, group_keys)


def ols_many(
    Y: Any,
    X: Any = None,
    *,
    data: Any = None,
    intercept: bool = True,
    weights: Any = None,
    cov: Cov = "classical",
    missing: MissingPolicy = "drop",
    time: Any = None,
    freq: Freq = None,
    outputs: Outputs = None,
) -> ResponseFits:
    """Fit several responses on the same regressors: `ols_many(Y, X)`.

    Args:
        Y: A table or 2-D array with a column for each response, or a formula such as "a + b ~ x".
        X: The regressors, or the formula's data, as in `ols`. It must be in memory.
        data: The formula's data, as a keyword argument.
        intercept: Whether `(Y, X)` gets an intercept.
        weights: Precision weights, as a column or its name.
        cov: The covariance of each fit, as in `ols`.
        missing: "drop" drops a row only from the fits in which it has a missing value; "raise"
            raises InputError.
        time: A column or its name, which orders the rows for lags and Newey-West.
        freq: The length of one period, as in `ols`.
        outputs: The attributes to compute in the first pass, such as ["params", "resid"]. Any
            other takes another pass when it is read. The default is all except `resid`.
    """
    selection = select_outputs(outputs, "responses")
    inputs = ModelInputs(
        y=Y,
        X=X,
        data=data,
        intercept=intercept,
        weights=weights,
        cov=cov,
        missing=missing,
        time=time,
        freq=freq,
    )
    rows = InMemoryRows.from_data(build_model_data(inputs, "responses"))
    estimator = build_estimator(cov, rows.cluster_key_names)
    one_group = group_rows([], rows.design.row_count)
    problem = build_batch_problem(
        "responses", rows, one_group, estimator, min_nobs=None, missing=missing
    )
    records, batch = solve_batch(rows, problem, estimator, missing, outputs=selection)
    warn_if_always_aliased(rows.design.spec, records)
    return cache_row_outputs(ResponseFits(FitsState(rows.design.spec, records, batch)), selection)
