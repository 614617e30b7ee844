"""Auxiliary regressions on a fit's residuals, solved by the same engine as the fit."""

import math
from functools import cached_property

import numpy as np

from betahat.data.columns import (
    ColumnBlock,
    ComputedColumn,
    Floats,
    Integers,
    ScaledColumn,
    as_floats,
    mask_rows,
    split_columns,
)
from betahat.data.design import Design
from betahat.engine.prediction import compute_residuals
from betahat.engine.row_source import InMemoryRows
from betahat.engine.solution import Solution
from betahat.engine.solver import solve_least_squares
from betahat.errors import InputError
from betahat.results.base_fit import get_least_squares_state
from betahat.results.fit import Fit


def get_diagnostic_fit(fit: Fit, test_name: str) -> Fit:
    """Return the fit to run residual diagnostics on: `fit`, or its whitened form if it is AR(1).

    Raises:
        InputError: There are fewer than 2 residual degrees of freedom, or every residual is 0.
            The message names `test_name`.
    """
    state = get_least_squares_state(fit)
    whitened_state = state.get_whitened()
    diagnostic_fit = fit if whitened_state is state else Fit(whitened_state)
    if diagnostic_fit.df_resid < 2:
        raise InputError(
            f"{test_name} requires at least 2 residual degrees of freedom, but df_resid is "
            f"{diagnostic_fit.df_resid}. Use more rows or fewer terms."
        )
    if diagnostic_fit.sigma == 0:
        raise InputError(f"{test_name} is undefined for a perfect fit: every residual is 0.")
    return diagnostic_fit


def compute_normalizing_scale(magnitude: float) -> float:
    """Return a power of two near 1 / `magnitude`. Multiplying by it adds no rounding error."""
    return math.ldexp(1, -math.frexp(magnitude)[1])


class FitResiduals:
    """A fit's residuals, and the auxiliary regressions that use them.

    Attributes:
        state: The internal interface of `fit`.
        values: The unweighted residual of each input row. It is NaN for an excluded row, so the
            auxiliary regressions exclude the same rows as the fit.
        design: The fit's design, before any demeaning by fixed effects.
        regressors: The fit's columns, without the intercept.
    """

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self.state = get_least_squares_state(fit)
        self.values = self.state.compute_residuals()
        self.rows = self.state.get_in_memory_rows()
        self.design = self.rows.data.design
        self.regressors = split_columns(self.design.regressors)

    @cached_property
    def _sqrt_weights(self) -> Floats | None:
        if self.design.weights is None:
            return None
        return np.sqrt(np.where(np.isnan(self.values), np.nan, as_floats(self.design.weights)))

    @cached_property
    def weighted_values(self) -> Floats:
        """The residuals times sqrt(weight), which are homoskedastic if the weights are correct."""
        return self.values if self._sqrt_weights is None else self.values * self._sqrt_weights

    def remove_weighting(self, column: ColumnBlock) -> ColumnBlock:
        """Return `column` / sqrt(weight), which a weighted regression scales back to `column`."""
        return column if self._sqrt_weights is None else as_floats(column) / self._sqrt_weights

    def build_squares(self, center: float = 0) -> ComputedColumn:
        """Return (weighted residual - `center`)², scaled by a power of two near 1 / sigma²."""
        scale = compute_normalizing_scale(self.fit.sigma)
        operand = ScaledColumn(self.weighted_values, center, scale)
        return ComputedColumn(operand, operand)

    def build_padded_series(self, lags: int, test_name: str) -> tuple[Floats, Integers | None]:
        """Return the weighted residuals in time order, and each row's index in that series.

        The series starts with at least `lags` zeros, and is 0 for excluded rows and skipped
        periods. A gap is shortened to `lags` periods, which no lag can cross. The indices are
        None if row i is at index `lags + i`.
        """
        time_order = self.rows.get_time_order(test_name)
        row_count = len(self.values)
        series_indices = None
        if time_order.order is not None or time_order.period_indices is not None:
            if time_order.period_indices is None:
                period_steps = np.ones(row_count, int)
            else:
                period_steps = np.diff(time_order.period_indices, prepend=0)
            series_indices = np.empty(row_count, np.int64)
            row_order = slice(None) if time_order.order is None else time_order.order
            series_indices[row_order] = np.minimum(period_steps, lags + 1).cumsum() + lags
        if series_indices is None:
            series = np.zeros(lags + row_count)
            series[lags:] = self.weighted_values
        else:
            series = np.zeros(series_indices.max() + 1)
            series[series_indices] = self.weighted_values
        series[np.isnan(series)] = 0
        return series, series_indices

    def residualize_regressor(self, regressor_index: int) -> Floats:
        """Return the residuals from regressing one regressor on the others."""
        column = self.regressors[regressor_index]
        if self.fit.ndropped:
            column = mask_rows(column, np.isnan(self.values))
        spec = self.design.spec
        other_indices = [j for j in range(len(self.regressors)) if j != regressor_index]
        other_names = tuple(spec.regressors[j] for j in other_indices)
        design = self.design._replace(
            spec=spec._replace(regressors=other_names, schema=None),
            regressors=[self.regressors[j] for j in other_indices],
            responses=[column],
        )
        rows = self.rows.with_design(design)
        return compute_residuals(solve_least_squares(rows), rows.design)

    def fit_augmented_model(
        self, extra_columns: list[ColumnBlock]
    ) -> tuple[InMemoryRows, Solution]:
        """Regress the residuals on the fit's columns and `extra_columns`, with its weights."""
        names = (*self.design.spec.regressors, *(f"extra {j}" for j in range(len(extra_columns))))
        design = self.design._replace(
            spec=self.design.spec._replace(regressors=names),
            regressors=[*self.regressors, *extra_columns],
            responses=[self.values],
        )
        rows = self.rows.with_design(design)
        return rows, solve_least_squares(rows)

    def fit_unweighted_model(
        self, response: ColumnBlock, regressors: list[ColumnBlock]
    ) -> Solution:
        """Regress `response` on an intercept and `regressors`, without weights or fixed effects."""
        names = tuple(f"column {j + 1}" for j in range(len(regressors)))
        spec = self.design.spec._replace(regressors=names, intercept=True, absorbed_key_name=None)
        design = Design(spec, regressors, [response], None, self.design.row_count)
        return solve_least_squares(InMemoryRows.from_design(design))
