"""Ordinary and weighted least squares."""

from typing import Any, Literal

from betahat.cov import Cov
from betahat.data.design_builder import build_model_data
from betahat.data.inputs import MissingPolicy, ModelInputs
from betahat.data.lazy_sources import LazySource, detect_lazy_source
from betahat.data.stream_plan import build_stream_plan
from betahat.data.time.options import Freq
from betahat.engine.covariance.registry import build_estimator
from betahat.engine.row_source import InMemoryRows, RowSource
from betahat.engine.solution import Solution
from betahat.engine.solver import solve_least_squares
from betahat.engine.streaming import StreamedRows, solve_stream
from betahat.errors import InputError
from betahat.models.aliasing import warn_if_aliased
from betahat.results.fit import Fit
from betahat.results.state import LeastSquaresState
from betahat.validation import check_choice


def ols(
    y: Any,
    X: Any = None,
    *,
    data: Any = None,
    intercept: bool = True,
    weights: Any = None,
    cov: Cov = "classical",
    missing: MissingPolicy = "drop",
    method: Literal["auto", "cholesky", "qr"] = "auto",
    time: Any = None,
    freq: Freq = None,
    absorb: Any = None,
) -> Fit:
    """Fit a linear regression by least squares: `ols("y ~ a + b", data)` or `ols(y, X)`.

    Args:
        y: A formula, or the response.
        X: With a formula, its data: a pandas, Polars or PyArrow table or a dict of arrays; or a
            LazyFrame, PyArrow Dataset, DuckDB relation or Dask DataFrame, which is streamed. With
            a response, the regressors: a table, a 2-D array, one column, or None for no regressor.
        data: The formula's data, as a keyword argument.
        intercept: Whether `(y, X)` gets the term "Intercept". A formula uses "- 1" instead.
        weights: Precision weights, as a column or its name. A row of weight 0 is dropped.
        cov: The covariance: "classical", "HC0" to "HC3", `NeweyWest(lags)` or `Cluster(key)`.
        missing: "drop" drops and counts the rows with NaN or null; "raise" raises InputError.
        method: "auto" uses Cholesky where that is accurate, and otherwise double-double
            arithmetic. "cholesky" raises InputError instead. "qr" is Householder QR.
        time: A column or its name, which gives each row its period for lags, trends and serial
            statistics. The default is a pandas index of dates, or else the row order.
        freq: The length of one period: a number, a timedelta, an alias such as "h", "D", "B" or
            "M", "observed" or "rows". The default is inferred from `time`.
        absorb: A key whose fixed effects are absorbed, as a column or its name.
    """
    inputs = ModelInputs(
        y=y,
        X=X,
        data=data,
        intercept=intercept,
        weights=weights,
        cov=cov,
        missing=missing,
        time=time,
        freq=freq,
        absorb=absorb,
    )
    check_choice("method", method, ("auto", "cholesky", "qr"))
    rows: RowSource
    if inputs.formula is not None and (source := detect_lazy_source(inputs.X)):
        rows, solution = _solve_lazy_source(inputs, source, method)
        spec = rows.spec
    else:
        rows = InMemoryRows.from_data(build_model_data(inputs), missing)
        solution = solve_least_squares(rows, method, missing)
        spec = rows.design.spec
    state = LeastSquaresState(spec, solution, rows)
    if cov != "classical":
        state = state.with_covariance(cov, rows)
    warn_if_aliased(spec, solution)
    return Fit(state)


def _solve_lazy_source(
    inputs: ModelInputs, source: LazySource, method: str
) -> tuple[StreamedRows, Solution]:
    if inputs.absorb is not None:
        raise InputError(
            "absorb= cannot be used with streamed data. Write C(key), or collect the data."
        )
    if method != "auto":
        raise InputError(
            "method= cannot be used with streamed data. The default is as accurate as any."
        )
    plan = build_stream_plan(inputs, source)
    return solve_stream(plan, build_estimator(inputs.cov, plan.builder.cluster_key_names))
