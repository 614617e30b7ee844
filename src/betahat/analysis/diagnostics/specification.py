"""Tests for heteroskedasticity, a misspecified functional form and non-normal errors."""

from itertools import combinations_with_replacement, compress
from typing import Literal

import numpy as np

from betahat.analysis.diagnostics.auxiliary import (
    FitResiduals,
    compute_normalizing_scale,
    get_diagnostic_fit,
)
from betahat.data.columns import (
    ColumnBlock,
    ComputedColumn,
    Floats,
    LookupColumn,
    ScaledColumn,
)
from betahat.engine import prediction
from betahat.engine.covariance.sandwich import apply_covariance
from betahat.errors import InputError
from betahat.results import hypotheses
from betahat.results.base_fit import get_state
from betahat.results.estimate import Test, build_chi_squared_test
from betahat.results.fit import Fit
from betahat.validation import check_choice

MAX_WHITE_COLUMNS = 2000


def breusch_pagan(fit: Fit, on: Literal["regressors", "fitted"] = "regressors") -> Test:
    """Run the Breusch-Pagan test for heteroskedasticity, in Koenker's studentized form.

    The statistic is n R² from an auxiliary regression of the squared residuals.

    Args:
        fit: A fit whose rows are in memory. If it has weights, the weighted residuals are used,
            which tests whether the weights are correct.
        on: The auxiliary regressors: the fit's "regressors", or its "fitted" values.
    """
    check_choice("on", on, ("regressors", "fitted"))
    residuals = FitResiduals(get_diagnostic_fit(fit, "Breusch-Pagan"))
    columns: list[ColumnBlock]
    if on == "fitted":
        columns = [_compute_auxiliary_fitted_values(fit, residuals)]
    else:
        columns = [regressor.column for regressor in _list_scaled_regressors(fit, residuals)]
    return _test_heteroskedasticity("Breusch-Pagan", residuals, columns)


def white(fit: Fit) -> Test:
    """Run White's test: `breusch_pagan` on the regressors, their squares and cross-products.

    Args:
        fit: A fit whose rows are in memory.

    Raises:
        InputError: The auxiliary regression has over 2,000 columns, or no degrees of freedom.
    """
    residuals = FitResiduals(get_diagnostic_fit(fit, "White's test"))
    regressors = _list_scaled_regressors(fit, residuals)
    products: list[ColumnBlock] = []
    for left, right in combinations_with_replacement(regressors, 2):
        if not _are_dummies_of_one_category(left.column, right.column):
            products.append(ComputedColumn(left, right))
        if len(regressors) + len(products) > MAX_WHITE_COLUMNS:
            raise InputError(
                f"White's test would exceed the limit of {MAX_WHITE_COLUMNS:,} columns. Use "
                "breusch_pagan."
            )
    columns = [*(regressor.column for regressor in regressors), *products]
    return _test_heteroskedasticity("White's test", residuals, columns)


def _are_dummies_of_one_category(left: ColumnBlock, right: ColumnBlock) -> bool:
    """Whether both are dummies of one category, so that their product is 0 or equals `left`."""
    return (
        isinstance(left, LookupColumn)
        and isinstance(right, LookupColumn)
        and None not in (left.level_code, right.level_code)
        and left.codes is right.codes
    )


def _list_auxiliary_regressors(residuals: FitResiduals) -> list[ColumnBlock]:
    """Return the fit's regressors, transformed so that the tests do not depend on their offsets.

    Prais-Winsten multiplies the first row of a run by sqrt(1 - rho²). Here the factor is 1 - rho,
    so that adding a constant to a regressor changes every transformed row by the same amount.
    """
    return [
        column._replace(first_row_factor=column.current_factor + column.previous_factor)
        if isinstance(column, ComputedColumn)
        else column
        for column in residuals.regressors
    ]


def _list_scaled_regressors(fit: Fit, residuals: FitResiduals) -> list[ScaledColumn]:
    """Return the non-aliased auxiliary regressors, each shifted and scaled to order 1."""
    solution = residuals.state.solution
    columns = _list_auxiliary_regressors(residuals)
    shifts, scales = solution.scaling[:, 1:-1]
    if effects := solution.fixed_effects:
        shifts = shifts + effects.get_reference_means()
    is_included = ~np.isnan(residuals.fit.params[residuals.state.spec.intercept :])
    if residuals.fit is not fit and get_state(fit).spec.intercept:
        is_included[0] = False  # the whitened intercept is stored as the first regressor
    return list(compress(map(ScaledColumn, columns, shifts, scales, strict=False), is_included))


def _test_heteroskedasticity(
    test_name: str, residuals: FitResiduals, columns: list[ColumnBlock]
) -> Test:
    """Return the n R² test from regressing the squared residuals on a constant and `columns`."""
    nobs = residuals.fit.nobs
    column_count = len(columns) + 1
    solution = None
    if column_count <= nobs:
        solution = residuals.fit_unweighted_model(residuals.build_squares(), columns)
    if solution is None or solution.df_resid == 0:
        raise InputError(
            f"{test_name} has {column_count:,} columns for {nobs:,} rows, so its auxiliary "
            "regression is saturated. Use breusch_pagan(fit, on='fitted')."
        )
    factor = solution.factor
    if factor.rank == 1:
        raise InputError(f"{test_name} requires a non-constant regressor, but the fit has none.")
    # Below this threshold, the squared residuals differ only by rounding error.
    has_variation = solution.unscale_norm(factor.tss) > 1e-9 * np.sqrt(nobs)
    statistic = nobs * max(0.0, 1 - factor.rss / factor.tss) if has_variation else 0.0
    return build_chi_squared_test("Null of equal variances", statistic, factor.rank - 1)


def _compute_auxiliary_fitted_values(fit: Fit, residuals: FitResiduals) -> Floats:
    """Return the fitted values of `residuals.fit`, up to a shift if the model spans a constant.

    The shift preserves the precision of fitted values with a large offset.
    """
    solution = residuals.state.solution
    design = residuals.rows.design
    if residuals.fit is not fit:
        design = design._replace(regressors=_list_auxiliary_regressors(residuals), responses=[])
        fitted_values = prediction.evaluate_linear_predictor(solution, design)
        return np.where(np.isnan(residuals.values), np.nan, fitted_values)
    if solution.fixed_effects or not solution.factor.spans_constant:
        return fit.fittedvalues
    return prediction.compute_fitted_values(solution, design, shifted=True)


def reset(fit: Fit) -> Test:
    """Run Ramsey's RESET: an F test of the squared and cubed fitted values as extra regressors.

    Args:
        fit: A fit whose rows are in memory. The test uses its `cov`.

    Raises:
        InputError: The powers are collinear with the regressors, or leave no degrees of freedom.
    """
    state = get_state(fit)
    diagnostic_fit = get_diagnostic_fit(fit, "RESET")
    residuals = FitResiduals(diagnostic_fit)
    cluster_keys = state.get_in_memory_rows().data.cluster_keys
    fitted_values = _compute_auxiliary_fitted_values(fit, residuals)
    center = 0.0
    if state.solution.factor.spans_constant:
        # The test is invariant to the center, except under Prais-Winsten or a two-way cluster
        # covariance with clipped eigenvalues. Otherwise the median of a subsample is sufficient.
        if diagnostic_fit is not fit or len(cluster_keys) == 2:
            center = float(np.nanmedian(fitted_values))
        else:
            center = float(np.nanmedian(_subsample_nonmissing(fitted_values)))
    rows, solution = residuals.fit_augmented_model(_build_powers(fitted_values, center))
    # The indices, counted from the end, of the powers that are not aliased.
    power_indices = np.flatnonzero(~np.isnan(solution.factor.params[-2:])) - 2
    has_constant_fit = not diagnostic_fit.rsquared > 1e-24
    if has_constant_fit or len(power_indices) == 0 or solution.df_resid == 0:
        raise InputError(
            "RESET is undefined: the powers of the fitted values are collinear with the "
            "regressors, as in a model of dummies only, or leave no residual degrees of freedom."
        )
    if robust := state.solution.robust:
        solution = apply_covariance(
            solution, rows.replace_cluster_keys(cluster_keys), robust.estimator
        )
    restrictions = np.eye(len(rows.design.spec.names))[power_indices]
    return hypotheses.run_zero_restrictions_test(
        rows.design.spec, solution, restrictions, "Null of no omitted nonlinearity"
    )


def _build_powers(values: Floats, center: float) -> list[ColumnBlock]:
    """Return the square and the cube of `values` - `center`, scaled so that neither overflows."""
    max_deviation = max(np.nanmax(values) - center, center - np.nanmin(values))
    square = (values - center) * compute_normalizing_scale(max_deviation)
    cube = square.copy()
    square *= square
    cube *= square
    return [square, cube]


def _subsample_nonmissing(values: Floats) -> Floats:
    """Return the non-NaN values among about 100 evenly spaced ones, or among all if none."""
    for stride in (len(values) // 101 + 1, 1):
        subsample = values[::stride][~np.isnan(values[::stride])]
        if len(subsample):
            break
    return subsample


def jarque_bera(fit: Fit) -> Test:
    """Run the Jarque-Bera test for normal errors: n (skewness² + (kurtosis - 3)² / 4) / 6.

    Args:
        fit: A fit whose rows are in memory. If it has weights, the weighted residuals are used.
    """
    diagnostic_fit = get_diagnostic_fit(fit, "Jarque-Bera")
    residuals = FitResiduals(diagnostic_fit)
    state = residuals.state
    has_zero_mean = state.solution.factor.spans_constant and not state.spec.is_weighted
    mean = 0 if has_zero_mean else float(np.nanmean(residuals.weighted_values))
    squares = residuals.build_squares(mean)
    # One regression of e² on the centered residuals e gives the central moments m2, m3 and m4:
    # its intercept is m2, its slope is m3 / m2, and its total sum of squares is n (m4 - m2²).
    centered = squares._replace(right=ScaledColumn(np.broadcast_to(1.0, squares.shape)))
    solution = residuals.fit_unweighted_model(squares, [centered])
    variance, slope = solution.factor.params
    nobs = diagnostic_fit.nobs
    skewness = slope / np.sqrt(variance)
    kurtosis = 1 + (solution.unscale_norm(solution.factor.tss) / variance) ** 2 / nobs
    statistic = nobs * (skewness**2 + (kurtosis - 3) ** 2 / 4) / 6
    return build_chi_squared_test("Null of normal errors", statistic, 2)
