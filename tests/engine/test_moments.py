"""The algebra of MomentMatrix, in comparison with exact sums, and the precision fallback."""

from fractions import Fraction
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_less

import rational_reference
from betahat.data.design import Design, ModelSpec
from betahat.engine.moment_reader import compute_design_moments
from betahat.engine.solver import PrecisionError, solve_moments

ROW_COUNT = 200
# The largest error of a moment, relative to the product of the norms of its two scaled columns.
TOLERANCES = {"cholesky": 1e-14, "double-double": 1e-28}

each_method = pytest.mark.parametrize("method", TOLERANCES)
each_weight_scale = pytest.mark.parametrize("weight_scale", [None, 1.0, 1e-30, 1e30])
convert_to_fractions = np.vectorize(Fraction, otypes=[object])


def make_columns(weight_scale, seed=0):
    """Return ([X y], weights), with large offsets. `weights` is None if `weight_scale` is."""
    rng = np.random.default_rng(seed)
    columns = rng.standard_normal((ROW_COUNT, 4)) * [60, 1e-3, 1e8, 1] + [1.7e9, -1e4, 0, 1e6]
    if weight_scale is None:
        return columns, None
    return columns, weight_scale * 10 ** rng.uniform(-2, 2, ROW_COUNT)


def read_moments(columns, weights, method="double-double", rows=slice(None)):
    """Return the MomentMatrix of the `rows` of `columns`, whose last column is the response."""
    *regressors, response = columns[rows].T.copy()
    names = tuple(f"x{j + 1}" for j in range(len(regressors)))
    design = Design(
        spec=ModelSpec("y", names, intercept=True, is_weighted=weights is not None),
        regressors=regressors,
        responses=[response],
        weights=None if weights is None else weights[rows].copy(),
        row_count=len(response),
    )
    return compute_design_moments(design, method)


def assert_matches_exact_sums(moments, columns, weights, tolerance):
    """Assert that `moments` holds the sums for [1 `columns`], in its own scaling."""
    shifts, scales = convert_to_fractions(moments.scaling)
    scaled_columns = (convert_to_fractions(columns) - shifts[1:]) * scales[1:]
    scaled_columns = np.column_stack([np.ones(len(columns), object), scaled_columns])
    weights = np.ones(len(columns)) if weights is None else weights
    expected = (scaled_columns.T * convert_to_fractions(weights) * scales[0]).dot(scaled_columns)
    actual = convert_to_fractions(np.triu(moments.values)).sum(axis=0)
    differences = np.triu((actual - expected).astype(float))
    norms = np.sqrt(expected.diagonal().astype(float))
    assert_array_less(np.abs(differences), tolerance * np.outer(norms, norms) + 5e-324)


def assert_solution_is_accurate(solution, expected):
    """Assert that `solution` matches the RationalFit `expected` as the manual guarantees."""
    bse = solution.factor.se_factors * solution.scaled_sigma
    rational_reference.assert_accuracy_guarantee(solution.factor.params, bse, expected)


@each_method
@each_weight_scale
@pytest.mark.parametrize("split_row", [1, 70])
def test_merged_moments_are_those_of_all_the_rows(method, weight_scale, split_row):
    columns, weights = make_columns(weight_scale)
    # The two parts differ in their shifts, their scales and the magnitude of their weights.
    columns[split_row:] = columns[split_row:] * [1, 1, 1e5, 1] + [1e7, 3, 0, -2e6]
    if weights is not None:
        weights[split_row:] *= 1000
    first = read_moments(columns, weights, method, slice(split_row))
    second = read_moments(columns, weights, method, slice(split_row, None))
    for left, right in [(first, second), (second, first)]:
        merged = left.merge_moments(right, is_weighted=weights is not None)
        assert_matches_exact_sums(merged, columns, weights, TOLERANCES[method])
        assert merged.method == method
        assert merged.nobs == merged.row_stats.valid_row_count == ROW_COUNT
        if weights is None:
            assert merged.scaling[1, 0] == 1
        else:
            expected = np.log(weights * merged.scaling[1, 0]).sum()
            assert merged.row_stats.log_weight_sum == pytest.approx(expected, rel=1e-12)


def test_merging_two_precisions_reports_the_lower():
    columns, weights = make_columns(1.0)
    first = read_moments(columns, weights, "double-double", slice(70))
    second = read_moments(columns, weights, "cholesky", slice(70, None))
    assert first.merge_moments(second, is_weighted=True).method == "cholesky"
    assert second.merge_moments(first, is_weighted=True).method == "cholesky"


@each_weight_scale
def test_selection_reorders_repeats_and_inserts_zero_columns(weight_scale):
    columns, weights = make_columns(weight_scale)
    selected = read_moments(columns, weights).select_columns(np.array([0, 4, 2, -1, 2, 1]))
    expected_columns = np.insert(columns[:, [3, 1, 1, 0]], 2, 0.0, axis=1)
    assert_matches_exact_sums(selected, expected_columns, weights, TOLERANCES["double-double"])


@each_weight_scale
def test_transform_applies_the_unrounded_sum_of_its_parts(weight_scale):
    columns, weights = make_columns(weight_scale)
    moments = read_moments(columns, weights)
    high_part = np.array([[1, 0, 0, 0, 0], [0.1, 0.7, 0, -0.3, 0], [0, 0, 1 / 3, 0, 2]])
    low_part = 1e-18 * np.array([[0, 0, 0, 0, 0], [0, 3, 1, 0, 0], [0, 0, -2, 0, 0]])
    scaling = np.array([[0, 0, 0], [moments.scaling[1, 0], 1, 1]])
    transformed = moments.transform_columns(high_part, low_part, scaling=scaling)

    shifts, scales = convert_to_fractions(moments.scaling[:, 1:])
    scaled_columns = (convert_to_fractions(columns) - shifts) * scales
    matrix = (convert_to_fractions(high_part) + convert_to_fractions(low_part))[1:]
    expected_columns = matrix[:, 0] + scaled_columns.dot(matrix[:, 1:].T)
    assert_matches_exact_sums(transformed, expected_columns, weights, TOLERANCES["double-double"])


@each_weight_scale
def test_combined_regressors_have_the_moments_of_the_combined_columns(weight_scale):
    columns, weights = make_columns(weight_scale)
    moments = read_moments(columns, weights)
    # Each new shift is a rounded sum, which is exact for these rows.
    matrix = np.array([[0, 0, 1], [-2, 0, 0], [0, 0, 0]], float)
    expected_columns = np.column_stack([columns[:, :3] @ matrix.T, columns[:, 3]])
    combined = moments.combine_regressors(matrix)
    assert_matches_exact_sums(combined, expected_columns, weights, TOLERANCES["double-double"])


@each_weight_scale
def test_fit_of_combined_regressors_meets_the_accuracy_guarantee(weight_scale):
    columns, weights = make_columns(weight_scale)
    columns[:, :3] = np.round(columns[:, :3] * [1, 1e5, 1])  # integers combine without rounding
    matrix = np.array([[1, -1, 0], [0, 0.5, 3], [1, 1, 0]])
    combined = read_moments(columns, weights).combine_regressors(matrix)
    solution = solve_moments(None, lambda: combined, intercept=True, row_count=ROW_COUNT)
    expected = rational_reference.fit_ols(columns[:, 3], columns[:, :3] @ matrix.T, weights)
    assert_solution_is_accurate(solution, expected)


@each_method
@each_weight_scale
def test_is_close_does_not_depend_on_the_scaling_or_the_row_order(method, weight_scale):
    columns, weights = make_columns(weight_scale)
    moments = read_moments(columns, weights, method)
    first = read_moments(columns, weights, method, slice(70))
    second = read_moments(columns, weights, method, slice(None, 69, -1))
    merged = second.merge_moments(first, is_weighted=weights is not None)
    assert not np.array_equal(merged.scaling, moments.scaling)
    assert moments.is_close(merged)
    assert merged.is_close(moments)


@each_weight_scale
@pytest.mark.parametrize("column_index", range(4))
def test_is_close_detects_a_small_change_despite_the_offset(weight_scale, column_index):
    columns, weights = make_columns(weight_scale)
    moments = read_moments(columns, weights)
    columns[17, column_index] += 1e-4 * columns[:, column_index].std()
    assert not moments.is_close(read_moments(columns, weights))


def test_is_close_detects_other_weights_or_another_sample_size():
    columns, weights = make_columns(1.0)
    moments = read_moments(columns, weights)
    assert not moments.is_close(read_moments(columns, 4 * weights))
    assert not moments.is_close(moments._replace(nobs=ROW_COUNT + 1))


def make_regression(regressor_difference):
    """Return ([X y], weights). The two regressors differ by noise of `regressor_difference`."""
    rng = np.random.default_rng(1)
    x, difference, noise = rng.standard_normal((3, ROW_COUNT))
    columns = np.column_stack([x, x + regressor_difference * difference, 5 + 2 * x + noise])
    return columns, rng.uniform(0.5, 2, ROW_COUNT)


@pytest.mark.parametrize(
    ("regressor_difference", "expected_method"), [(1, "cholesky"), (1e-7, "double-double")]
)
def test_precise_moments_are_read_only_if_the_error_bound_fails(
    regressor_difference, expected_method
):
    columns, weights = make_regression(regressor_difference)
    get_moments = Mock(return_value=read_moments(columns, weights, "cholesky"))
    get_precise_moments = Mock(return_value=read_moments(columns, weights))
    solution = solve_moments(get_moments, get_precise_moments, intercept=True, row_count=ROW_COUNT)
    assert solution.method == expected_method
    assert get_moments.call_count == 1
    assert get_precise_moments.call_count == (expected_method == "double-double")
    assert (solution.nobs, solution.df_resid) == (ROW_COUNT, ROW_COUNT - 3)
    expected = rational_reference.fit_ols(columns[:, 2], columns[:, :2], weights)
    assert_solution_is_accurate(solution, expected)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("get_moments", [None, Mock(side_effect=PrecisionError)])
def test_precise_moments_are_used_if_the_fast_pass_is_absent_or_imprecise(get_moments, intercept):
    columns, weights = make_regression(1)
    moments = read_moments(columns, weights)
    solution = solve_moments(get_moments, lambda: moments, intercept=intercept, row_count=ROW_COUNT)
    assert solution.method == "double-double"
    expected = rational_reference.fit_ols(columns[:, 2], columns[:, :2], weights, intercept)
    assert_solution_is_accurate(solution, expected)


def test_other_exceptions_of_the_fast_pass_propagate():
    get_precise_moments = Mock()
    with pytest.raises(MemoryError):
        solve_moments(
            Mock(side_effect=MemoryError), get_precise_moments, intercept=True, row_count=ROW_COUNT
        )
    get_precise_moments.assert_not_called()
