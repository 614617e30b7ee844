"""Least squares from moments: in double precision if that is accurate, else in double-double."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from betahat.data.columns import Floats
from betahat.engine import weight_range
from betahat.engine.factorization import LdlFactorization
from betahat.engine.fixed_effects import FixedEffects
from betahat.engine.moment_reader import MomentReader
from betahat.engine.moments import Method, MomentMatrix
from betahat.engine.precision import build_precision_table
from betahat.engine.row_passes import evaluate_linear_combination
from betahat.engine.row_source import InMemoryRows
from betahat.engine.row_validation import make_too_few_rows_error
from betahat.engine.runtime.kernels import moment_algebra
from betahat.engine.solution import Solution
from betahat.engine.weight_range import PrecisionIndicators
from betahat.errors import InputError

# Below this value of n k², double-double costs so little that every fit uses it.
MIN_DOUBLE_PRECISION_WORK = 20_000
# Below this rss / tss, even double-double moments give the rss to too few digits.
_NEARLY_PERFECT_FIT = 1e-18
# Below this rss / tss, the residuals are rounding error.
_PERFECT_FIT = (16 * 2.0**-52) ** 2
_FALLBACK_METHODS: dict[str, Method] = {"auto": "double-double", "cholesky": "cholesky", "qr": "qr"}


class PrecisionError(Exception):
    """Double precision is not accurate enough. `solve_moments` catches it."""


def solve_moments(
    get_moments: Callable[[], MomentMatrix] | None,
    get_precise_moments: Callable[[], MomentMatrix],
    *,
    intercept: bool,
    row_count: int,
    fixed_effects: FixedEffects | None = None,
    precisions: Floats | None = None,
) -> Solution:
    """Regress the last column of a moment matrix on the others, with the precision fallback.

    Args:
        get_moments: Returns the moments of a fast pass, or raises PrecisionError. None skips it.
        get_precise_moments: Returns moments in double-double. It is called only if the first
            moments do not meet the error bound.
        intercept: Whether the constant column is in the model.
        row_count: The number of input rows.
        fixed_effects: Those that were removed from the columns.
        precisions: See `betahat.engine.precision`.
    """
    absorbed_norms = fixed_effects.compute_absorbed_norms() if fixed_effects else None
    # Demeaned columns have means of 0, so the constant stands in for the fixed effects.
    has_constant = intercept or fixed_effects is not None
    factor = None
    if get_moments:
        try:
            moments = get_moments()
            factor = factorize_moments(moments, has_constant, precisions, absorbed_norms)
        except PrecisionError:
            pass
    if factor is None or not factor.meets_error_bound:
        moments = get_precise_moments()
        factor = factorize_moments(moments, has_constant, precisions, absorbed_norms)
    if fixed_effects:
        factor = factor.replace_intercept(fixed_effects.level_count)
    _, scaling, method, row_stats, nobs = moments
    df_resid = nobs - factor.rank
    return Solution(
        factor, scaling, method, row_stats, row_count, nobs, df_resid, fixed_effects, precisions
    )


def factorize_moments(
    moments: MomentMatrix,
    intercept: bool,
    precisions: Floats | None = None,
    absorbed_norms: Floats | None = None,
) -> LdlFactorization:
    """Factorize `moments` in the precision in which they were accumulated."""
    values, scaling, method, _, nobs = moments
    use_double_double = method != "cholesky"
    return LdlFactorization(
        *moment_algebra.factorize_moments(
            values, scaling, absorbed_norms, nobs, intercept, use_double_double, precisions
        )
    )


def solve_least_squares(
    rows: InMemoryRows,
    method: str = "auto",
    missing: str = "drop",
    *,
    allow_underdetermined: bool = False,
) -> Solution:
    """Return the least-squares solution, with the classical covariance.

    With `allow_underdetermined`, the terms in excess of the number of rows are aliased.
    """
    design = rows.design
    spec = design.spec
    regressor_count = len(spec.regressors)
    has_constant = spec.intercept or rows.fixed_effects is not None
    term_count = regressor_count + has_constant
    # A small fit always ends in double-double, so it starts there and reads its rows once.
    is_small = design.row_count * (regressor_count + 1) ** 2 < MIN_DOUBLE_PRECISION_WORK
    first_method: Method = "double-double" if is_small and method == "auto" else "cholesky"
    reader = MomentReader(design, first_method, missing)
    if reader.nobs < (1 if allow_underdetermined else term_count):
        raise make_too_few_rows_error(reader.nobs, term_count, design)
    tries_double = method == "cholesky" or (
        method == "auto" and reader.nobs * term_count**2 >= MIN_DOUBLE_PRECISION_WORK
    )
    solution = solve_moments(
        reader.get_first_moments if tries_double else None,
        partial(reader.compute_centered_moments, _FALLBACK_METHODS[method]),
        intercept=spec.intercept,
        row_count=design.row_count,
        fixed_effects=rows.fixed_effects,
        precisions=build_precision_table(rows.data, reader.table),
    )
    factor = solution.factor
    if solution.method == "cholesky" and factor.meets_error_bound:
        return solution
    if not factor.is_well_conditioned:
        raise InputError(
            "The regressors are too nearly collinear for method='cholesky'. Use method='auto', "
            "which solves such problems in higher precision."
        )
    # Without an intercept the tss is uncentered, and one large weight can make it any size.
    centered_tss = factor.tss if has_constant else factor.centered_tss
    if not factor.meets_error_bound or 0 < factor.rss < _NEARLY_PERFECT_FIT * centered_tss:
        rss, _ = evaluate_linear_combination(
            reader.table, solution.scaling, factor.residual_coefficients, use_double_double=True
        )
        is_perfect = not (rss > _PERFECT_FIT * centered_tss and solution.df_resid)
        factor = factor._replace(rss=0.0 if is_perfect else rss)
        solution = solution._replace(factor=factor)
    if design.weights is not None and (
        solution.df_slopes < regressor_count
        or not factor.rss >= weight_range.MIN_RSS_RATIO * centered_tss
    ):
        _check_weight_range(rows, PrecisionIndicators.from_factor(factor, centered_tss))
    return solution


def _check_weight_range(rows: InMemoryRows, summary: PrecisionIndicators) -> None:
    """Raise InputError if a column is aliased, or the rss is lost, only because of the weights."""
    design = rows.design
    assert design.weights is not None
    limits = weight_range.compute_weight_range(design.weights, design.row_count)
    if limits.is_extreme:
        unweighted = design._replace(weights=weight_range.equalize_weights(design.weights))
        unweighted_rows = replace(rows, design=unweighted)
        expected = solve_least_squares(unweighted_rows, allow_underdetermined=True).factor
        if summary.has_lost_precision(PrecisionIndicators.from_factor(expected, expected.tss)):
            raise limits.make_error()
