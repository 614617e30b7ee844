"""Wald tests of linear restrictions.

Each row of a `combinations` matrix holds the multipliers of one linear combination of the
coefficients. Computations use a square root of the covariance matrix, because forming the matrix
itself would square the condition number.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import solve_triangular

from betahat.data.columns import Array, Floats
from betahat.data.design import ModelSpec
from betahat.engine.runtime.threads import limit_blas_threads
from betahat.engine.solution import Solution
from betahat.errors import InputError, InputTypeError
from betahat.results import distributions
from betahat.results.estimate import Estimate, Test
from betahat.results.restrictions import parse_restrictions
from betahat.validation import check_choice, format_names

# A sum is treated as 0 if it is at most this fraction of the magnitude of its terms.
_CANCELLATION_TOLERANCE = 1e-13
# A root of the meat is singular if its smallest singular value is at most the first fraction of
# its largest, or at most the second fraction of the residual standard deviation.
_SINGULAR_VALUE_TOLERANCE = 3e-7
_SIGMA_TOLERANCE = 1e-11


def _factor_covariance(
    spec: ModelSpec, solution: Solution, combinations: Floats
) -> tuple[Floats, Floats]:
    """Return a root of the correlation matrix of `combinations`, and their standard errors.

    The root C has one unit-norm column for each combination, and C'C is the correlation matrix. A
    combination with no variance has a zero column. The standard errors exclude the factor
    `solution.error_scale`.
    """
    covariance_root = solution.compute_covariance_root()
    with limit_blas_threads(solution.column_count):
        root = covariance_root @ solution.scale_combinations(combinations, spec.intercept).T
    column_norms = np.hypot.reduce(root, axis=0, initial=0)
    correlation_root = root / np.where(column_norms > 0, column_norms, np.inf)
    return correlation_root, column_norms * solution.response_unit


def compute_correlation(spec: ModelSpec, solution: Solution) -> Floats:
    """Return the correlation matrix of the coefficients."""
    correlation_root, _ = _factor_covariance(spec, solution, np.eye(len(spec.names)))
    with limit_blas_threads(solution.column_count):
        return np.asarray(correlation_root.T @ correlation_root)


def compute_standard_errors(spec: ModelSpec, solution: Solution, combinations: Floats) -> Floats:
    """Return the standard error of each row of `combinations`.

    It is NaN if the row's robust variance was not positive before eigenvalue clipping.

    Raises:
        InputError: A combination involves an aliased coefficient.
    """
    _check_not_aliased(spec, solution, combinations)
    _, se_factors = _factor_covariance(spec, solution, combinations)
    standard_errors = se_factors * solution.error_scale
    is_undefined = _find_undefined_variances(spec, solution, combinations)
    return np.where(is_undefined, np.nan, standard_errors)


def _find_undefined_variances(spec: ModelSpec, solution: Solution, combinations: Floats) -> Array:
    """Return a mask of the `combinations` whose variance was not positive before clipping."""
    with limit_blas_threads(solution.column_count):
        return solution.find_undefined_variances(
            solution.scale_combinations(combinations, spec.intercept).T
        )


def compute_extra_sum_of_squares(
    spec: ModelSpec,
    solution: Solution,
    excluded_columns: Sequence[int],
    tested_columns: Sequence[int],
) -> float:
    """Return the extra sum of squares of `tested_columns`, in the scaled units of the response.

    This is the decrease in the rss from adding them to a model that has neither them nor
    `excluded_columns`. With a robust covariance, return their Wald statistic instead, or NaN if
    their covariance is singular.
    """
    column_indices = [*excluded_columns, *tested_columns]
    combinations = np.eye(len(spec.names))[column_indices]
    if _is_covariance_singular(spec, solution, combinations):
        return np.nan
    return _compute_wald_statistic(
        spec,
        solution,
        combinations=combinations,
        estimates=solution.factor.params[column_indices],
        conditioning_count=len(excluded_columns),
    )


def _compute_wald_statistic(
    spec: ModelSpec,
    solution: Solution,
    *,
    combinations: Floats,
    estimates: Floats,
    conditioning_count: int = 0,
) -> float:
    """Return the Wald statistic of the `estimates` of `combinations`, for an `error_scale` of 1.

    The first `conditioning_count` combinations are not tested: the statistic of the others is
    conditional on them. The covariance of `combinations` must be nonsingular.

    The statistic is the largest t² among the tested contrasts, so it is NaN if the variance of the
    maximizing contrast was not positive before eigenvalue clipping.
    """
    correlation_root, se_factors = _factor_covariance(spec, solution, combinations)
    with limit_blas_threads(len(correlation_root)), np.errstate(over="ignore"):
        tvalues = estimates / se_factors
        if np.isinf(tvalues).any():
            return np.inf
        triangular_root = np.linalg.qr(correlation_root, mode="r")
        whitened_estimates = solve_triangular(triangular_root, tvalues, trans="T")
        whitened_estimates[:conditioning_count] = 0
        statistic = float(np.sum(whitened_estimates**2))
        if solution.robust is None or not solution.robust.is_clipped:
            return statistic
        contrast = solve_triangular(triangular_root, whitened_estimates) / se_factors @ combinations
    return np.nan if _find_undefined_variances(spec, solution, contrast[None])[0] else statistic


def _is_covariance_singular(spec: ModelSpec, solution: Solution, combinations: Floats) -> bool:
    """Return whether the robust covariance of `combinations` is singular (False if classical)."""
    meat_root = solution.meat_root
    if meat_root is None:
        return False
    assert solution.robust
    # The meat of G clusters has a rank of at most G - 1.
    if any(cluster_count <= len(combinations) for cluster_count in solution.robust.cluster_counts):
        return True
    # Restrict the meat to an orthonormal basis of the tested subspace, so that collinearity of the
    # regressors does not affect its singular values.
    classical_root, _ = _factor_covariance(spec, solution._replace(robust=None), combinations)
    with limit_blas_threads(solution.column_count):
        tested_basis = np.linalg.qr(classical_root).Q
        tested_meat_root = meat_root[:, solution.factor.inverse_pivots > 0] @ tested_basis
        singular_values = np.linalg.svd(tested_meat_root, compute_uv=False)
    tolerance = max(
        _SINGULAR_VALUE_TOLERANCE * singular_values[0], _SIGMA_TOLERANCE * solution.scaled_sigma
    )
    return bool(singular_values[-1] <= tolerance)


def _check_not_aliased(spec: ModelSpec, solution: Solution, combinations: Floats) -> None:
    """Raise InputError if `combinations` has a nonzero multiplier of an aliased coefficient."""
    is_aliased = np.isnan(solution.factor.params) & combinations.any(axis=0)
    if is_aliased.any():
        aliased_names = [spec.names[j] for j in np.flatnonzero(is_aliased)]
        raise InputError(
            f"{format_names(aliased_names)} is aliased, so its coefficient is not estimable."
        )


def run_hypothesis_test(
    spec: ModelSpec, solution: Solution, hypothesis: str | Sequence[str], alternative: str
) -> Test:
    """Parse `hypothesis`, and return its Wald test: t for one restriction, and otherwise F."""
    hypothesis_text, combinations, null_values = parse_hypothesis(
        spec, solution.factor.params, hypothesis, alternative
    )
    return _run_wald_test(
        spec,
        solution,
        combinations=combinations,
        null_values=null_values,
        hypothesis=hypothesis_text,
        alternative=alternative,
    )


def parse_hypothesis(
    spec: ModelSpec, params: Floats, hypothesis: str | Sequence[str], alternative: str
) -> tuple[str, Floats, Floats]:
    """Validate the arguments of a test, and return its text, combinations and null values.

    `params` holds the coefficients of one fit or of many, along its last axis.
    """
    check_choice("alternative", alternative, ("two-sided", "greater", "less"))
    restrictions = hypothesis if isinstance(hypothesis, list | tuple) else [hypothesis]
    if not all(isinstance(restriction, str) for restriction in restrictions):
        raise InputTypeError(
            "hypothesis must be a string, such as 'a = 0, b = c', or a list of strings, "
            f"not {hypothesis!r}."
        )
    hypothesis_text = ", ".join(map(str, restrictions))
    combinations, null_values = parse_restrictions(
        hypothesis_text, spec.names, _map_terms_to_columns(spec, params)
    )
    return hypothesis_text, combinations, null_values


def _map_terms_to_columns(spec: ModelSpec, params: Floats) -> dict[str, list[int]]:
    """Return the estimable column indices of each formula term that is not itself a column.

    With many fits, a column is listed if any fit estimates it. If all the columns of a term are
    aliased, they are all listed, so that its test is undefined.
    """
    if not spec.schema:
        return {}
    term_columns = {}
    for term_name, column_indices in spec.list_terms():
        if len(column_indices) == 1 and spec.names[column_indices[0]] == term_name:
            continue
        estimable_indices = [j for j in column_indices if not np.isnan(params[..., j]).all()]
        term_columns[term_name] = estimable_indices or list(column_indices)
    return term_columns


def _run_wald_test(
    spec: ModelSpec,
    solution: Solution,
    *,
    combinations: Floats,
    null_values: Floats,
    hypothesis: str,
    alternative: str = "two-sided",
) -> Test:
    """Return the test of `combinations @ params = null_values`: t for one restriction, else F."""
    _check_not_aliased(spec, solution, combinations)
    df = solution.get_combination_df(combinations)
    combinations, null_values = reduce_restrictions(
        combinations, null_values, hypothesis, alternative
    )
    restriction_count = len(combinations)
    products = combinations * np.nan_to_num(solution.factor.params)
    differences = products.sum(axis=1) - null_values
    standard_errors = compute_standard_errors(spec, solution, combinations)
    # A perfect fit has standard errors of 0, so rounding error alone would reject the hypothesis.
    tolerances = _CANCELLATION_TOLERANCE * np.abs(products).sum(axis=1)
    differences[(standard_errors == 0) & (np.abs(differences) <= tolerances)] = 0

    if restriction_count == 1:
        difference = Estimate(
            name=hypothesis, estimate=float(differences[0]), se=float(standard_errors[0]), df=df
        )
        return Test(
            hypothesis=hypothesis,
            statistic=difference.t,
            pvalue=float(distributions.compute_t_pvalue(difference.t, df, alternative)),
            df=df,
            alternative=alternative,
            _difference=difference,
        )

    statistic = _compute_f_statistic(
        spec, solution, combinations=combinations, differences=differences, hypothesis=hypothesis
    )
    pvalue = float(distributions.compute_f_pvalue(statistic, restriction_count, df))
    return Test(hypothesis, statistic, pvalue, df=(restriction_count, df))


def _compute_f_statistic(
    spec: ModelSpec,
    solution: Solution,
    *,
    combinations: Floats,
    differences: Floats,
    hypothesis: str,
) -> float:
    """Return the F statistic of linearly independent `combinations`.

    `differences` holds their estimates minus their null values. The statistic is NaN if their
    covariance is singular and the meat's eigenvalues were clipped.

    Raises:
        InputError: Their covariance is singular, and no eigenvalue was clipped.
    """
    if solution.robust and _is_covariance_singular(spec, solution, combinations):
        if solution.robust.is_clipped:
            return np.nan
        raise InputError(
            f"The covariance ({solution.robust.estimator.label}) of the restrictions "
            f"{hypothesis!r} is singular. This occurs with too few clusters, or with a dummy "
            "variable for a single row or cluster. Test fewer restrictions, or use another "
            "covariance estimator."
        )
    scaled_differences = distributions.divide_silently(differences, solution.error_scale)
    if not np.isfinite(scaled_differences).all():  # a perfect fit, or df_resid is 0
        return np.inf if np.isinf(scaled_differences).any() else np.nan
    wald_statistic = _compute_wald_statistic(
        spec, solution, combinations=combinations, estimates=scaled_differences
    )
    return wald_statistic / len(combinations)


def run_zero_restrictions_test(
    spec: ModelSpec, solution: Solution, combinations: Floats, hypothesis: str
) -> Test:
    """Return the F test of `combinations @ params = 0`, labeled `hypothesis`.

    For one restriction, the statistic is t².
    """
    test = _run_wald_test(
        spec,
        solution,
        combinations=combinations,
        null_values=np.zeros(len(combinations)),
        hypothesis=hypothesis,
    )
    if isinstance(test.df, tuple):
        return test
    return Test(hypothesis, test.statistic**2, test.pvalue, df=(1, test.df))


def reduce_restrictions(
    combinations: Floats, null_values: Floats, hypothesis: str, alternative: str
) -> tuple[Floats, Floats]:
    """Return linearly independent restrictions.

    Raises:
        InputError: They are inconsistent, or there are several and `alternative` is one-sided.
    """
    if len(combinations) > 1:
        combinations, null_values = _remove_redundant_restrictions(
            combinations, null_values, hypothesis
        )
    if len(combinations) > 1 and alternative != "two-sided":
        raise InputError(
            f"alternative={alternative!r} requires a single restriction, but {hypothesis!r} has "
            f"{len(combinations)}. Test one restriction, or use alternative='two-sided'."
        )
    return combinations, null_values


def _remove_redundant_restrictions(
    combinations: Floats, null_values: Floats, hypothesis: str
) -> tuple[Floats, Floats]:
    """Return equivalent, linearly independent restrictions, by Gauss-Jordan elimination.

    Elimination also removes any ill-conditioning that is due only to how they were written.

    Raises:
        InputError: The restrictions are inconsistent.
    """
    system = np.column_stack([combinations, null_values])
    independent_rows = []
    for row_index, row in enumerate(system):
        pivot_column = int(np.abs(row[:-1]).argmax())
        if row[pivot_column] == 0:
            if row[-1] != 0:
                raise InputError(f"The restrictions in {hypothesis!r} contradict each other.")
            continue
        independent_rows.append(row_index)
        other_rows = np.flatnonzero(system[:, pivot_column])
        other_rows = other_rows[other_rows != row_index]
        update = np.outer(system[other_rows, pivot_column] / row[pivot_column], row)
        reduced_rows = system[other_rows] - update
        is_rounding_error = np.abs(reduced_rows) <= _CANCELLATION_TOLERANCE * np.abs(update)
        system[other_rows] = np.where(is_rounding_error, 0, reduced_rows)
    return system[independent_rows, :-1], system[independent_rows, -1]
