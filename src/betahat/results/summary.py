"""The tables of a summary."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from betahat.engine.residual_statistics import compute_serial_sums, find_lagged_response
from betahat.errors import InputError
from betahat.report.cells import escape_control_characters, format_number, format_pvalue
from betahat.report.document import Document
from betahat.report.render import TextGrid
from betahat.results.base_fit import BaseFit, get_least_squares_state, get_state
from betahat.results.distributions import divide_silently
from betahat.results.statistics import square_silently
from betahat.results.summary_notes import build_notes
from betahat.results.table import Table

_SIGNIFICANCE_MARKS = {0.001: "***", 0.01: "** ", 0.05: "*  ", 0.1: ".  "}


def build_summary(
    fit: BaseFit,
    alpha: float,
    extra_statistics: Mapping[str, float] | None = None,
    extra_grids: Sequence[TextGrid] = (),
) -> Document:
    """Return the parts that all estimators share, with the estimator's own among them."""
    state = get_state(fit)
    title = f"{state.estimator_description}: {state.spec.response}, {fit.nobs:,} observations"
    if fit.ndropped:
        title += f" ({fit.ndropped:,} dropped)"
    grids = [
        TextGrid(notes=[title]),
        _build_coefficient_grid(fit, alpha),
        _build_statistics_grid(fit, extra_statistics or {}),
        *extra_grids,
    ]
    if state.solution.robust:
        rows = [
            ["Wald F", format_number(fit.fvalue, 7)],
            ["p of Wald F", format_pvalue(fit.f_pvalue)],
        ]
        grids.append(TextGrid(rows, has_header=False))
    return Document.from_grids([*grids, TextGrid(notes=build_notes(fit))])


def build_least_squares_summary(fit: BaseFit, alpha: float) -> Document:
    statistics = {"Log-likelihood": fit.llf, "AIC": fit.aic, "BIC": fit.bic}
    statistics |= _compute_durbin_watson_entry(fit)
    header = ["", "df", "Sum of squares", "Mean square"]
    if get_state(fit).solution.robust is None:  # a robust F is not a ratio of these mean squares
        header += ["F", "p"]
    anova_rows = [row[: len(header)] for row in build_anova_table(fit).build_grid().rows[1:]]
    return build_summary(fit, alpha, statistics, [TextGrid([header, *anova_rows])])


def build_anova_table(fit: BaseFit) -> Table:
    state = get_least_squares_state(fit)
    solution = state.solution
    within_tss = square_silently(solution.unscale_norm(solution.factor.tss))
    has_effects = solution.fixed_effects is not None
    explained = within_tss * np.nan_to_num(fit.rsquared_within) if has_effects else fit.ess
    df_absorbed = fit.df_model - solution.df_slopes
    df = np.array([df_absorbed, solution.df_slopes, fit.df_resid, fit.df_model + fit.df_resid])
    squares = np.array([fit.tss - float(within_tss), explained, fit.rss, fit.tss])
    columns = {
        "source": np.array(["Absorbed", "Regression", "Residual", "Total"]),
        "df": df,
        "sum_sq": squares,
        "mean_sq": np.where(df * [1, 1, 1, 0], divide_silently(squares, df), np.nan),
        "F": np.array([np.nan, fit.fvalue, np.nan, np.nan]),
        "pvalue": np.array([np.nan, fit.f_pvalue, np.nan, np.nan]),
    }
    if not has_effects:
        columns = {name: values[1:] for name, values in columns.items()}
    note = f"F is the Wald F under the covariance ({fit.cov}), not a ratio of mean squares."
    return Table(columns, state.spec.library, notes=[note] if solution.robust else [])


def _build_coefficient_grid(fit: BaseFit, alpha: float) -> TextGrid:
    columns = fit._build_coefficient_columns(alpha)
    percentage = f"{100 * (1 - alpha):g}%"
    header = ["", "Estimate", "Std. error", "t", "p", ""]
    rows = [[*header, f"Lower {percentage}", f"Upper {percentage}"]]
    for name, estimate, se, t, p, lower, upper in zip(fit.names, *columns.values(), strict=True):
        mark = next((mark for limit, mark in _SIGNIFICANCE_MARKS.items() if p < limit), "")
        cells = [format_number(estimate, 7), format_number(se, 7), format_number(t, 6)]
        cells += [format_pvalue(p), mark, format_number(lower, 7), format_number(upper, 7)]
        if math.isnan(estimate):
            cells = ["aliased"] + [""] * (len(cells) - 1)
        rows.append([escape_control_characters(name), *cells])
    legend = "  ".join(f"{mark.strip()} p < {limit}" for limit, mark in _SIGNIFICANCE_MARKS.items())
    return TextGrid(rows, notes=[legend])


def _build_statistics_grid(fit: BaseFit, extra_statistics: Mapping[str, float]) -> TextGrid:
    solution = get_state(fit).solution
    statistics = {
        "Residual standard error": fit.sigma,
        "Multiple R": math.sqrt(fit.rsquared),
        "R²" if solution.factor.spans_constant else "R² (uncentered)": fit.rsquared,
        "Adjusted R²": fit.rsquared_adj,
    }
    if solution.fixed_effects:
        statistics["Within R²"] = fit.rsquared_within
    statistics |= extra_statistics
    rows = [[name, format_number(value, 7)] for name, value in statistics.items()]
    return TextGrid(rows, has_header=False)


def _compute_durbin_watson_entry(fit: BaseFit) -> dict[str, float]:
    """Return the labeled statistic, or nothing unless the fit is of one series in memory."""
    state = get_least_squares_state(fit)
    try:
        whitened = state.get_whitened()
        solution = whitened.solution
        if solution.fixed_effects or not solution.scaled_sigma > 0:
            return {}
        sums = compute_serial_sums(solution, whitened.get_in_memory_rows(), "Durbin-Watson")
    except InputError:  # there are no rows, they have changed, or they are not one series
        return {}
    label = "Durbin-Watson"
    if find_lagged_response(state.get_rows()) is not None:
        label += " (lagged response: see durbin_h)"
    elif sums.pair_count < 0.99 * (solution.nobs - 1):
        label += " (lowered by gaps)"
    return {label: sums.squared_differences / solution.factor.rss} if sums.pair_count else {}
