"""Least squares with AR(1) errors, from one pass over the pairs of adjacent rows.

The moments of [1, z[t] - z[t - 1], z[t - 1]] give those of z[t] - rho z[t - 1] for any rho, so
each iteration costs O(k³).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import brentq

from betahat.data.columns import (
    ColumnBlock,
    ComputedColumn,
    Floats,
    Integers,
    ScaledColumn,
    split_columns,
)
from betahat.data.design import INTERCEPT, Design
from betahat.engine.covariance.base import CovarianceEstimator
from betahat.engine.covariance.sandwich import apply_covariance
from betahat.engine.covariance.scores import build_score_spec
from betahat.engine.factorization import LdlFactorization
from betahat.engine.moments import Method, MomentMatrix, compute_moments
from betahat.engine.prediction import compute_residuals
from betahat.engine.row_passes import gather_rows, make_identity_scaling
from betahat.engine.row_source import InMemoryRows, RowSource
from betahat.engine.runtime.kernels import ColumnTable, moment_algebra
from betahat.engine.solution import Solution
from betahat.engine.solver import PrecisionError, factorize_moments, solve_moments
from betahat.errors import InputError

_MAX_RHO_STRIDE = 0.02  # the search can skip two fixed points that are closer than this
_MAX_RHO = 1 - 1e-7
_MIN_DOUBLE_PRECISION_RHO = -0.9  # below this, the moments of the differences cancel
_RESIDUAL_SCALING = make_identity_scaling(2)


class AR1Parameters(NamedTuple):
    """The estimated error process."""

    rho: float
    iterations: int
    keeps_first_rows: bool  # True for Prais-Winsten, which rescales the first row of each run


def solve_ar1(
    rows: InMemoryRows, ols: Solution, rho: str | float, *, keeps_first_rows: bool
) -> tuple[Solution, AR1Parameters]:
    """Return the coefficients of the original columns, with the sums of squares of the transformed
    rows. `rho` is a number or the name of its estimator, which starts from `ols`.
    """
    if isinstance(rho, str) and not ols.scaled_sigma > 0:
        raise InputError("The fit is perfect, so it has no residuals from which to estimate rho.")
    previous_rows = _find_previous_rows(rows, ols, keeps_first_rows=keeps_first_rows)
    estimates: list[AR1Parameters] = []

    def estimate_moments(method: Method) -> MomentMatrix:
        lagged = _LaggedMoments(
            rows.design, ols, previous_rows, method, keeps_first_rows=keeps_first_rows
        )
        estimate = lagged.estimate_rho(rho)
        estimates.append(AR1Parameters(estimate, lagged.solve_count + 1, keeps_first_rows))
        return lagged.transform_moments(estimate)

    solution = solve_moments(
        partial(estimate_moments, "cholesky") if ols.method == "cholesky" else None,
        partial(estimate_moments, "double-double"),
        intercept=rows.design.spec.intercept,
        row_count=ols.row_count,
    )
    return solution._replace(precisions=ols.precisions), estimates[-1]


def whiten_rows(rows: InMemoryRows, solution: Solution, parameters: AR1Parameters) -> InMemoryRows:
    """Return a view of the transformed rows, whose errors are the innovations.

    An intercept becomes the first regressor, and the other columns are then shifted.
    """
    design = rows.design
    spec = design.spec
    rho, _, keeps_first_rows = parameters
    previous_rows = _find_previous_rows(rows, solution, keeps_first_rows=keeps_first_rows)
    first_row_factor = math.sqrt(1 - rho * rho) if keeps_first_rows else math.nan
    shifts = solution.scaling[0, 1:] * spec.intercept
    is_in_model = [*~np.isnan(solution.factor.params[spec.intercept :]), True]
    operands = [
        ScaledColumn(column, shift, scale=float(flag))
        for column, shift, flag in zip(
            split_columns(design.columns), shifts, is_in_model, strict=True
        )
    ]
    names = spec.regressors
    if spec.intercept:
        operands.insert(0, ScaledColumn(np.broadcast_to(1.0, design.row_count)))
        names = (INTERCEPT, *names)
    columns: list[ColumnBlock] = [
        ComputedColumn(
            operand,
            previous_factor=-rho,
            first_row_factor=first_row_factor,
            previous_rows=previous_rows,
        )
        for operand in operands
    ]
    spec = spec._replace(regressors=names, intercept=False, schema=None)
    return rows.with_design(
        design._replace(spec=spec, regressors=columns[:-1], responses=columns[-1:])
    )


def apply_ar1_covariance(
    solution: Solution, whitened: Solution, whitened_rows: RowSource, estimator: CovarianceEstimator
) -> Solution:
    """Return `solution` with a robust covariance. Its scores are those of `whitened`, the
    least-squares solution of `whitened_rows`, which has the same basis.
    """
    unit = whitened.response_unit / solution.response_unit
    scores = build_score_spec(whitened)._replace(residual_scale=unit)
    return apply_covariance(solution, whitened_rows, estimator, scores=scores)


def _find_previous_rows(
    rows: InMemoryRows, solution: Solution, *, keeps_first_rows: bool
) -> Integers | None:
    """Return the row of each row's previous period or -1, or None if it is always the row above.

    If that row was dropped, the transformed row is missing too. With `keeps_first_rows` it starts
    a new run instead.
    """
    row_count = rows.design.row_count
    order, periods = rows.get_time_order("an AR(1) fit")
    splits_at_dropped_rows = keeps_first_rows and solution.row_stats.valid_row_count < row_count
    if order is None and periods is None and not splits_at_dropped_rows:
        return None
    order = np.arange(row_count) if order is None else order
    is_adjacent = np.ones(row_count - 1, bool) if periods is None else np.diff(periods) == 1
    if splits_at_dropped_rows:
        is_adjacent &= ~np.isnan(compute_residuals(solution, rows.design)[order[:-1]])
    previous_rows = np.full(row_count, -1)
    previous_rows[order[1:]] = np.where(is_adjacent, order[:-1], -1)
    return previous_rows


class _LaggedMoments:
    """The moments of pairs of adjacent rows.

    Column j of [1 X y] has its difference at index 2j - 1, and its previous value at index 2j.
    With `method` "cholesky", the methods raise PrecisionError if that is not accurate enough.
    """

    def __init__(
        self,
        design: Design,
        ols: Solution,
        previous_rows: Integers | None,
        method: Method,
        *,
        keeps_first_rows: bool,
    ) -> None:
        p = ols.column_count
        self.solve_count = 0
        self._ols = ols
        self._intercept = design.spec.intercept
        self._difference_indices = np.maximum(2 * np.arange(p) - 1, 0)
        self._previous_indices = 2 * np.arange(p)
        self._moments = self._read_pairs(design, previous_rows, method)
        pair_count = self._moments.nobs
        if pair_count < (1 if keeps_first_rows else ols.factor.rank + 1):
            raise InputError(
                f"The fit has {pair_count:,} pairs of adjacent rows, too few for an AR(1) model "
                f"of {ols.factor.rank:,} terms. Rows on either side of a dropped row or a missing "
                "period are not adjacent."
            )
        self._first_row_moments = None
        if keeps_first_rows:
            first_rows = np.zeros(1, np.int64)
            if previous_rows is not None:
                first_rows = np.flatnonzero(previous_rows < 0)
            table = ColumnTable([gather_rows(design, first_rows)[1:].T], None, len(first_rows))
            self._first_row_moments = compute_moments(table, ols.scaling, "double-double")

    def _read_pairs(
        self, design: Design, previous_rows: Integers | None, method: Method
    ) -> MomentMatrix:
        """In double-double, the differences are taken in the moments, where they are exact."""
        use_double_double = method != "cholesky"
        columns: list[ColumnBlock] = []
        for column in split_columns(design.columns):
            difference = ComputedColumn(
                ScaledColumn(column),
                previous_factor=-1,
                first_row_factor=math.nan,
                previous_rows=previous_rows,
            )
            columns.append(column if use_double_double else difference)
            columns.append(difference._replace(current_factor=0, previous_factor=1))
        scaling = np.ascontiguousarray(np.repeat(self._ols.scaling, 2, axis=1)[:, 1:])
        if not use_double_double:
            scaling[0, self._difference_indices] = 0
        moments = compute_moments(ColumnTable(columns, None, design.row_count), scaling, method)
        if not use_double_double:
            return moments
        matrix = np.eye(scaling.shape[1])
        matrix[self._difference_indices[1:], self._previous_indices[1:]] = -1
        scaling[0, self._difference_indices] = 0
        return moments.transform_columns(matrix, scaling=scaling)

    def estimate_rho(self, choice: str | float) -> float:
        ols = self._ols
        if choice == "durbin-watson":
            pair_fraction = self._moments.nobs / (ols.nobs - 1)  # gaps remove terms from d
            squared_differences = self._compute_residual_moments(ols.factor)[0, 0]
            rho = 1 - squared_differences / ols.factor.rss / pair_fraction / 2
        else:
            rho = self._compute_residual_rho(ols.factor) if isinstance(choice, str) else choice
        if choice == "iterate" and abs(rho) < 1:
            rho = _find_fixed_point(self._compute_step, rho)
        if not abs(rho) < 1:
            raise InputError(
                f"rho is {rho:.4g}, but stationary errors need a value between -1 and 1. Fit the "
                "differences instead, as in 'diff(y) ~ diff(x)'."
            )
        return float(rho)

    def transform_moments(self, rho: float) -> MomentMatrix:
        """Return the moments of z[t] - rho z[t - 1], and of any rescaled first rows."""
        if self._moments.method == "cholesky" and rho < _MIN_DOUBLE_PRECISION_RHO:
            raise PrecisionError
        ols = self._ols
        p = ols.column_count
        matrix = np.zeros((p, 2 * p - 1))
        matrix[np.arange(p), self._difference_indices] = 1
        matrix[np.arange(p), self._previous_indices] = 1 - rho
        moments = self._moments.transform_columns(matrix, scaling=ols.scaling)
        moments = moments._replace(row_stats=ols.row_stats)
        if self._first_row_moments:
            factor = math.sqrt(1 - rho * rho)
            first_rows = self._first_row_moments.transform_columns(
                factor * np.eye(p), scaling=ols.scaling
            )
            log_jacobian = 2 * (ols.nobs - moments.nobs) * math.log(factor)
            moments = moments._replace(
                values=moment_algebra.add_moments(moments.values, first_rows.values),
                row_stats=ols.row_stats._replace(log_weight_sum=log_jacobian),
                nobs=ols.nobs,
            )
        if ols.factor.has_aliased_terms:
            # Differencing magnifies rounding, which could hide the dependence. Make it exact.
            matrix = np.eye(p)
            matrix[1:-1][ols.factor.inverse_pivots[1:] == 0, :-1] -= ols.factor.get_null_vectors()
            moments = moments.transform_columns(matrix, scaling=ols.scaling)
        return moments

    def _compute_step(self, rho: float) -> float:
        """Return the change in `rho` after one iteration."""
        factor = factorize_moments(self.transform_moments(rho), self._intercept)
        if self._moments.method == "cholesky" and not factor.meets_error_bound:
            raise PrecisionError
        self.solve_count += 1
        return self._compute_residual_rho(factor) - rho

    def _compute_residual_moments(self, factor: LdlFactorization) -> Floats:
        """Return the 2 x 2 moments of the residual's difference and its previous value."""
        coefficients = factor.residual_coefficients
        matrix_parts = np.zeros((2, 2, self._moments.scaling.shape[1]))
        matrix_parts[:, 0, self._difference_indices[1:]] = coefficients[:, 1:]
        matrix_parts[:, 1, self._previous_indices] = coefficients
        moments = self._moments.transform_columns(*matrix_parts, scaling=_RESIDUAL_SCALING)
        return np.asarray(moments.values.sum(axis=0))

    def _compute_residual_rho(self, factor: LdlFactorization) -> float:
        moments = self._compute_residual_moments(factor)
        return float(1 + moments[0, 1] / moments[1, 1]) if moments[1, 1] > 0 else 0.0


def _find_fixed_point(compute_step: Callable[[float], float], rho: float) -> float:
    """Return the limit of plain iteration from `rho`, or 1 or -1 if it would leave (-1, 1).

    Plain iteration can take thousands of steps. This takes longer strides in its direction until
    the step changes sign, then finds the root in that bracket.
    """
    step = compute_step(rho)
    stride = abs(step)
    while step:
        direction = math.copysign(1, step)
        stride = min(max(abs(step), min(2 * stride, _MAX_RHO_STRIDE)), (1 - direction * rho) / 2)
        next_rho = rho + direction * max(stride, 1e-15)
        if abs(next_rho) > _MAX_RHO:
            return direction
        next_step = compute_step(next_rho)
        if next_step * step < 0:
            return float(brentq(compute_step, rho, next_rho, xtol=1e-14))
        rho = next_rho
        step = next_step
    return rho
