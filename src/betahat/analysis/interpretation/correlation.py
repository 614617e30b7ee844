"""Standardized coefficients, correlations and omitted variable bias."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.analysis.interpretation.anova import check_nested, regress_on_sample
from betahat.analysis.interpretation.estimability import find_estimable_coefficients
from betahat.data.columns import ColumnBlock, Floats, find_valid_rows, mask_rows, split_columns
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.design import Design, ModelSpec
from betahat.data.design_builder import check_row_counts
from betahat.engine import prediction
from betahat.engine.moment_reader import compute_design_moments
from betahat.engine.row_source import InMemoryRows
from betahat.engine.solver import solve_least_squares
from betahat.errors import InputError
from betahat.results.base_fit import get_least_squares_state
from betahat.results.distributions import divide_silently
from betahat.results.fit import Fit
from betahat.results.table import Table
from betahat.validation import format_names


def standardized(fit: Fit) -> Floats:
    """Return the standardized (beta) coefficients b sd(x) / sd(y), aligned with `fit.names`.

    They are NaN for the intercept, and for a coefficient that is not individually estimable.

    Args:
        fit: A fit whose rows are in memory. The standard deviations use its weights.
    """
    state = get_least_squares_state(fit)
    is_excluded = np.isnan(state.compute_residuals())
    design = state.get_in_memory_rows().data.design
    response = mask_rows(split_columns(design.responses)[0], is_excluded)
    moments = compute_design_moments(design._replace(responses=[response]), "cholesky")
    # The moments are those of the columns [1, X, y].
    _, scales = moments.scaling
    sums = moments.values[0, 0]
    sums_of_squares = moments.values[0].diagonal()
    centered_norms = np.sqrt(np.maximum(sums_of_squares - sums**2 / sums[0], 0)) / scales
    centered_norms[0] = np.nan
    params = np.where(find_estimable_coefficients(fit), fit.params, np.nan)
    regressor_norms = centered_norms[1 - state.spec.intercept : -1]
    return np.asarray(divide_silently(params * regressor_norms, centered_norms[-1]))


def partial_correlation(fit: Fit) -> Floats:
    """Return the partial correlation of the response with each regressor, given the others.

    The result is aligned with `fit.names`. It is NaN for the intercept, and for a regressor that
    is collinear with the others.

    Args:
        fit: A least-squares fit. Its `cov` does not affect the result.
    """
    state = get_least_squares_state(fit)
    classical_se = state.solution.factor.se_factors * state.solution.scaled_sigma
    t_statistics = divide_silently(fit.params, classical_se)
    # This is t / sqrt(t² + df), in a form that is also valid for an infinite t.
    correlations = np.sin(np.arctan2(t_statistics, np.sqrt(fit.df_resid)))
    correlations[: int(state.spec.intercept)] = np.nan
    return np.asarray(np.where(find_estimable_coefficients(fit), correlations, np.nan))


def correlation(
    data: Any, columns: Sequence[str] | None = None, given: Sequence[str] = ()
) -> Table:
    """Return the matrix of correlations, or of partial correlations, of a table's columns.

    Rows with a missing value in any of `columns` or `given` are dropped.

    Args:
        data: A data frame, or a dict of columns.
        columns: The names of two or more numeric columns. The default is all that are not `given`.
        given: The names of the columns to partial out.
    """
    table = DataFrameAdapter(data)
    given = [given] if isinstance(given, str) else list(given)
    columns = [name for name in table.names if name not in given] if columns is None else columns
    if (
        isinstance(columns, str)
        or len(set(columns)) < max(2, len(columns))
        or {*columns} & {*given}
    ):
        raise InputError(
            f"columns must be two or more distinct names that are not in given={given!r}, not "
            f"{columns!r}."
        )
    blocks = [table.get_numeric_column(name) for name in (*columns, *given)]
    row_count = blocks[0].shape[0]
    check_row_counts(row_count, repr(columns[0]), blocks, [*columns, *given], None)
    is_valid = find_valid_rows(blocks, None, None)

    def compute_unit_residuals(name: str, column: ColumnBlock) -> Floats:
        """Return the residuals of `column` on a constant and `given`, scaled to unit norm."""
        spec = ModelSpec(
            response=name,
            regressors=tuple(given),
            intercept=True,
            is_weighted=True,
            schema=None,
            has_named_regressors=True,
            library=None,
        )
        design = Design(
            spec=spec,
            regressors=blocks[len(columns) :],
            responses=[column],
            weights=is_valid,
            row_count=row_count,
        )
        solution = solve_least_squares(InMemoryRows.from_design(design))
        values = prediction.compute_residuals(solution, design)[is_valid]
        return np.asarray(values / (solution.unscale_norm(solution.factor.rss) or np.nan))

    unit_residuals = np.array(list(map(compute_unit_residuals, columns, blocks, strict=False)))
    matrix = np.clip(np.einsum("in,jn->ij", unit_residuals, unit_residuals), -1, 1)
    np.fill_diagonal(matrix, np.round(matrix.diagonal()))
    label_column = "variable_" if "variable" in columns else "variable"
    return Table(
        {label_column: np.array(columns), **dict(zip(columns, matrix, strict=True))}, table.library
    )


def omitted_variable_bias(short: Fit, long: Fit) -> Table:
    """Decompose the difference between the coefficients of two nested fits by omitted term.

    An omitted column contributes its coefficient in `long`, times the coefficients from regressing
    it on the columns of `short`.

    Args:
        short: The fit that omits some terms.
        long: The fit with all the terms, on the same rows, response, weights and absorbed key.

    Returns:
        A Table with a row for each coefficient of `short`. Its columns are "term", "short", "long",
        "bias" (short minus long), and the contribution of each omitted term.
    """
    short_sample, long_sample = check_nested(short, long)
    short_level_count, long_level_count = (
        effects.level_count if (effects := sample.state.solution.fixed_effects) else None
        for sample in (short_sample, long_sample)
    )
    if (
        not set(short.names) <= set(long.names)
        or short_level_count != long_level_count
        or short.aliased
        or long.aliased
    ):
        raise InputError(
            f"long must contain each of {format_names(short.names)} under the same name and have "
            "the same absorbed key as short, and neither fit can have an aliased term."
        )
    long_params = long.params[[long.names.index(name) for name in short.names]]
    columns = {
        "term": np.array(short.names),
        "short": short.params,
        "long": long_params,
        "bias": short.params - long_params,
    }
    long_spec = long_sample.state.spec
    terms = long_spec.list_terms()
    regressors = long_sample.regressors
    if long_spec.intercept:
        terms = [("Intercept", range(1)), *terms]
        regressors = [np.ones(long_sample.design.row_count), *regressors]
    for name, column_indices in terms:
        if omitted_indices := [j for j in column_indices if long.names[j] not in short.names]:
            contribution = sum(
                long.params[j] * long_sample.get_values(regressors[j]) for j in omitted_indices
            )
            solution = regress_on_sample(np.asarray(contribution), short_sample)
            columns[f"{name}_" if name in columns else name] = solution.factor.params
    return Table(columns, short_sample.state.spec.library)
