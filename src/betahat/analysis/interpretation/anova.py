"""Analysis of variance: of one fit, by term, and between nested fits."""

import numpy as np

from betahat.analysis.estimation_sample import EstimationSample
from betahat.analysis.term_identity import align_names
from betahat.data.columns import Floats, as_floats
from betahat.data.design import ModelSpec
from betahat.engine.row_source import InMemoryRows
from betahat.engine.solution import Solution
from betahat.engine.solver import solve_least_squares
from betahat.errors import InputError, InputTypeError
from betahat.results import distributions, hypotheses
from betahat.results.ar1 import AR1Fit
from betahat.results.base_fit import get_least_squares_state, get_state
from betahat.results.distributions import divide_silently
from betahat.results.estimate import Test
from betahat.results.fit import Fit
from betahat.results.statistics import square_silently
from betahat.results.summary import build_anova_table
from betahat.results.table import Table
from betahat.validation import format_names


def anova(fit: Fit, by_term: bool = False) -> Table:
    """Return the analysis of variance table: df, sums of squares, mean squares and F.

    Each F statistic is a Wald test under the fit's `cov`.

    Args:
        fit: A least-squares fit.
        by_term: If False, the rows are the regression, the residual and the total. If True, each
            term has a row with its partial F and partial R². These are type II: a term is adjusted
            for every other term that does not contain it.

    Raises:
        InputError: `by_term` is True and a term is aliased.
    """
    get_least_squares_state(fit)  # raises unless it is a least-squares fit
    if not isinstance(by_term, bool | np.bool_ | int):
        raise InputTypeError(
            f"by_term must be True or False, not {type(by_term).__name__}. To test nested fits, "
            "use compare(small, large)."
        )
    if not by_term:
        return build_anova_table(fit)
    if fit.aliased:
        raise InputError(
            f"by_term=True requires a full-rank design, but {format_names(fit.aliased)} is "
            "aliased, so the tests would depend on the order of the terms. Remove the collinear "
            "terms, or test nested fits with compare."
        )
    return _build_term_table(fit)


def _build_term_table(fit: Fit) -> Table:
    """Return the type II analysis of variance of a full-rank fit."""
    state = get_state(fit)
    spec = state.spec
    terms = spec.list_terms()
    scaled_solution = _convert_to_scaled_units(state.solution, spec.intercept)
    scaled_squares = _compute_type_ii_squares(spec, scaled_solution._replace(robust=None))
    scaled_rss = state.solution.factor.rss
    df = np.array([len(column_indices) for _, column_indices in terms])
    if scaled_solution.meat_root is not None:
        f_statistics = _compute_type_ii_squares(spec, scaled_solution) / df
    else:
        f_statistics = divide_silently(
            scaled_squares / df, divide_silently(scaled_rss, fit.df_resid)
        )
    pvalues = distributions.compute_f_pvalue(f_statistics, df, state.solution.df_test)
    term_squares = [square_silently(state.solution.unscale_norm(value)) for value in scaled_squares]
    sums_of_squares = np.array([*term_squares, fit.rss])
    partial_rsquared = divide_silently(scaled_squares, scaled_squares + scaled_rss)
    columns = {
        "term": np.array([*(name for name, _ in terms), "Residual"]),
        "df": np.append(df, fit.df_resid),
        "sum_sq": sums_of_squares,
        "mean_sq": divide_silently(sums_of_squares, np.append(df, fit.df_resid)),
        "F": np.append(f_statistics, np.nan),
        "pvalue": np.append(pvalues, np.nan),
        "partial_rsquared": np.append(partial_rsquared, np.nan),
    }
    return Table(columns, spec.library)


def _compute_type_ii_squares(spec: ModelSpec, solution: Solution) -> Floats:
    """Return each term's extra sum of squares, in the model without the terms that contain it.

    If `solution` has a robust covariance, the values are Wald statistics.
    """
    term_columns = [column_indices for _, column_indices in spec.list_terms()]
    if spec.schema:
        factor_sets = [frozenset[object](term.factors) for term in spec.schema.formula.terms]
    else:
        factor_sets = [frozenset([name]) for name in spec.regressors]
    extra_squares = []
    for column_indices, factors in zip(term_columns, factor_sets, strict=True):
        higher_order_columns = [
            j
            for other_columns, other_factors in zip(term_columns, factor_sets, strict=True)
            if other_factors > factors
            for j in other_columns
        ]
        extra_squares.append(
            hypotheses.compute_extra_sum_of_squares(
                spec, solution, higher_order_columns, column_indices
            )
        )
    return np.array(extra_squares)


def _convert_to_scaled_units(solution: Solution, has_intercept: bool) -> Solution:
    """Return the solution for the columns as the solver scaled them. The intercept is NaN.

    F statistics are unchanged, and no slope or standard error overflows or is subnormal.
    """
    scaling = solution.scaling.copy()
    scaling[0, 1:] *= scaling[1, 1:]
    scaling[1, 1:] = 1
    slopes = -solution.factor.residual_coefficients.sum(axis=0)[1:-1]
    params = np.append(np.nan, slopes) if has_intercept else slopes
    return solution._replace(scaling=scaling, factor=solution.factor._replace(params=params))


def compare(small: Fit, large: Fit) -> Test:
    """Run the F test of a restricted model against a larger model that nests it.

    Args:
        small: The restricted fit. Its columns must lie in the span of those of `large`.
        large: The unrestricted fit, with the same rows, response and weights. The result is a Wald
            test under its `cov`.

    Raises:
        InputError: The fits are not nested, use different data, or have AR(1) errors.
    """
    small_sample, large_sample = check_nested(small, large)
    small_state = small_sample.state
    large_state = large_sample.state
    _, alignment = align_names([small_state.spec, large_state.spec])
    added_names = [name for name in large.names if alignment[name] not in small.names]
    hypothesis = f"Null that {format_names(added_names) or 'the additional terms'} add nothing"
    if large_state.solution.meat_root is not None:
        restrictions = _build_restrictions(small_sample, large_sample)
        return hypotheses.run_zero_restrictions_test(
            large_state.spec, large_state.solution, restrictions, hypothesis
        )
    df = small.df_resid - large.df_resid
    norm_ratio = divide_silently(
        small_state.solution.residual_norm, large_state.solution.residual_norm
    )
    relative_rss_increase = max(0.0, norm_ratio**2 - 1)
    statistic = float(relative_rss_increase * divide_silently(large.df_resid, df))
    pvalue = float(distributions.compute_f_pvalue(statistic, df, large.df_resid))
    return Test(hypothesis, statistic, pvalue, (df, large.df_resid))


def _build_restrictions(small_sample: EstimationSample, large_sample: EstimationSample) -> Floats:
    """Return a matrix R such that R @ params = 0 reduces the large model to the small one.

    Each column of the small model is expressed as coefficients on the large model's columns. The
    rows of R span the orthogonal complement of those coefficient vectors.
    """
    small = small_sample.fit
    large = large_sample.fit
    small_absorbed_df = small.df_model - small_sample.state.solution.df_slopes
    large_absorbed_df = large.df_model - large_sample.state.solution.df_slopes
    if small_absorbed_df != large_absorbed_df:
        raise InputError(
            "Absorbed effects cannot be tested under a robust covariance. Absorb the same key in "
            "both fits, or compare them with cov='classical'."
        )
    large_columns = _list_design_columns(large_sample)
    small_columns = _list_design_columns(small_sample)
    is_estimated = ~np.isnan(large.params)
    coefficient_vectors = []
    for name, coefficient, column in zip(small.names, small.params, small_columns, strict=True):
        j = large.names.index(name) if name in large.names else None
        if j is not None and is_estimated[j] and np.array_equal(column, large_columns[j]):
            coefficient_vectors.append(np.eye(len(is_estimated))[j])
        elif not np.isnan(coefficient):
            coefficient_vectors.append(regress_on_sample(column, large_sample).factor.params)
    # Scale by the standard errors, so that the SVD does not depend on the columns' units.
    scales = large_sample.state.solution.factor.se_factors[is_estimated]
    subspace = np.reshape(coefficient_vectors, (-1, len(is_estimated)))[:, is_estimated] / scales
    subspace /= np.abs(subspace).max(axis=1, keepdims=True)
    restrictions = np.zeros((large.rank - small.rank, len(is_estimated)))
    restrictions[:, is_estimated] = np.linalg.svd(subspace).Vh[-len(restrictions) :] / scales
    return restrictions


def _list_design_columns(sample: EstimationSample) -> list[Floats]:
    """Return the column of each coefficient on the rows used, including the intercept."""
    intercept_columns = [np.ones(len(sample.row_indices))] if sample.state.spec.intercept else []
    return [*intercept_columns, *map(sample.get_values, sample.regressors)]


def regress_on_sample(values: Floats, sample: EstimationSample) -> Solution:
    """Regress `values`, one for each row used, on the sample's regressors and fixed effects."""
    response = np.zeros(sample.design.row_count)
    response[sample.row_indices] = values
    design = sample.design._replace(responses=[response], weights=sample.build_row_weights())
    return solve_least_squares(InMemoryRows.from_data(sample.data._replace(design=design)))


def check_nested(small: Fit, large: Fit) -> tuple[EstimationSample, EstimationSample]:
    """Return both samples. Raises InputError unless `small` is nested in `large`, on equal data."""
    small_sample = EstimationSample(small)
    large_sample = EstimationSample(large)
    if isinstance(small, AR1Fit) or isinstance(large, AR1Fit):
        raise InputError(
            "AR(1) fits cannot be compared, because each transforms the response with a different "
            "rho. Test the additional terms of the larger fit with fit.test."
        )
    if small.nobs != large.nobs:
        raise InputError(
            f"The fits use different rows: nobs is {small.nobs:,} and {large.nobs:,}. Refit both "
            "without the rows that have a missing value in either model."
        )
    if not np.array_equal(small_sample.response, large_sample.response):
        raise InputError("The fits have different responses or rows, so they cannot be compared.")
    small_weights = small_sample.build_row_weights()[small_sample.row_indices]
    weights = large_sample.build_row_weights()[large_sample.row_indices]
    if not np.array_equal(small_weights, weights):
        raise InputError("The fits have different weights, so they cannot be compared.")
    if small.rank >= large.rank:
        raise InputError(
            f"The first fit must have a smaller rank than the second, but the ranks are "
            f"{small.rank:,} and {large.rank:,}."
        )
    for column in _build_probe_columns(small_sample):
        solution = regress_on_sample(column, large_sample)
        column_norm = np.sqrt(np.dot(weights * column, column))
        if solution.unscale_norm(solution.factor.rss) > 1e-7 * column_norm:
            raise InputError(
                "The fits are not nested: the columns of the larger fit do not span those of the "
                "smaller. Compare them by aic, bic or rsquared_adj."
            )
    return small_sample, large_sample


def _build_probe_columns(sample: EstimationSample) -> list[Floats]:
    """Return a random combination of the model's columns, and a constant if the model spans one.

    With probability 1, another model spans these only if it spans every column of this model. So
    the nesting check costs at most two regressions.
    """
    rng = np.random.default_rng(0)
    row_count = len(sample.row_indices)
    spans_constant = sample.state.solution.factor.spans_constant
    combination = np.zeros(row_count)
    for column in map(sample.get_values, sample.regressors):
        shifted = column - column[0] if spans_constant else column
        combination += shifted / (np.abs(shifted).max() or 1) * rng.uniform(1, 2)
    if groups := sample.data.effect_groups:
        level_values = groups.levels.build_presence_column()._replace(
            lookup=rng.random(len(groups.levels.ranks))
        )
        combination += as_floats(level_values, sample.row_indices)
    return [combination, np.ones(row_count)] if spans_constant else [combination]
