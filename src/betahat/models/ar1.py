"""Regression with first-order autoregressive errors."""

import numbers
from typing import Any, Literal

from betahat.cov import Cov
from betahat.data.design_builder import build_model_data
from betahat.data.inputs import MissingPolicy, ModelInputs
from betahat.data.time.options import Freq
from betahat.engine.ar1 import solve_ar1
from betahat.engine.row_source import InMemoryRows
from betahat.engine.solver import solve_least_squares
from betahat.errors import InputError
from betahat.models.aliasing import warn_if_aliased
from betahat.results.ar1 import AR1Fit, AR1State

type Rho = Literal["iterate", "two-step", "durbin-watson"] | float


def cochrane_orcutt(
    y: Any,
    X: Any = None,
    *,
    data: Any = None,
    rho: Rho = "iterate",
    time: Any = None,
    freq: Freq = None,
    intercept: bool = True,
    cov: Cov = "classical",
    missing: MissingPolicy = "drop",
) -> AR1Fit:
    """Regress y[t] - rho y[t - 1] on x[t] - rho x[t - 1], over the pairs of adjacent rows.

    Args:
        y: A formula, or the response.
        X: The formula's data, or the regressors, as in `ols`. It must be in memory.
        data: The formula's data, as a keyword argument.
        rho: "iterate" alternates between the fit and the rho of its residuals until they converge.
            "two-step" takes rho from the OLS residuals. "durbin-watson" takes 1 - d / 2, with d
            scaled up for the pairs that gaps remove. A number between -1 and 1 fixes rho.
        time: A column or its name, which orders the rows. Observations on either side of a missing
            period or a dropped row are not adjacent.
        freq: The length of one period, as in `ols`.
        intercept: Whether `(y, X)` gets an intercept.
        cov: The covariance of the transformed regression, as in `ols`.
        missing: "drop" drops the rows with a missing value; "raise" raises InputError.
    """
    inputs = ModelInputs(
        y=y, X=X, data=data, intercept=intercept, cov=cov, missing=missing, time=time, freq=freq
    )
    return _fit_ar1(inputs, rho, keeps_first_rows=False)


def prais_winsten(
    y: Any,
    X: Any = None,
    *,
    data: Any = None,
    rho: Rho = "iterate",
    time: Any = None,
    freq: Freq = None,
    intercept: bool = True,
    cov: Cov = "classical",
    missing: MissingPolicy = "drop",
) -> AR1Fit:
    """Fit `cochrane_orcutt`, but keep the first row of each run of periods, times sqrt(1 - rho²).

    Args:
        y: A formula, or the response.
        X: The formula's data, or the regressors, as in `ols`. It must be in memory.
        data: The formula's data, as a keyword argument.
        rho: "iterate", "two-step", "durbin-watson" or a number, as in `cochrane_orcutt`.
        time: A column or its name, which orders the rows. A new run starts after each missing
            period or dropped row.
        freq: The length of one period, as in `ols`.
        intercept: Whether `(y, X)` gets an intercept.
        cov: The covariance of the transformed regression, as in `ols`.
        missing: "drop" drops the rows with a missing value; "raise" raises InputError.
    """
    inputs = ModelInputs(
        y=y, X=X, data=data, intercept=intercept, cov=cov, missing=missing, time=time, freq=freq
    )
    return _fit_ar1(inputs, rho, keeps_first_rows=True)


def _fit_ar1(inputs: ModelInputs, rho: Rho, *, keeps_first_rows: bool) -> AR1Fit:
    if isinstance(rho, numbers.Real):
        rho = float(rho)
    elif not (isinstance(rho, str) and rho in ("iterate", "two-step", "durbin-watson")):
        raise InputError(
            f"rho must be 'iterate', 'two-step', 'durbin-watson' or a number, not {rho!r}."
        )
    rows = InMemoryRows.from_data(build_model_data(inputs))
    ols_solution = solve_least_squares(rows, missing=inputs.missing)
    solution, parameters = solve_ar1(rows, ols_solution, rho, keeps_first_rows=keeps_first_rows)
    state = AR1State(rows.design.spec, solution, rows, parameters)
    warn_if_aliased(state.spec, solution)
    return AR1Fit(state.with_covariance(inputs.cov, rows))
