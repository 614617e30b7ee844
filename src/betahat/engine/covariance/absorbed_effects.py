"""Robust standard errors of predictions from a fit with absorbed effects.

A prediction is its level's mean response plus the slopes times its demeaned regressors. Its
variance needs the meat of the regression with dummies: the slopes' block, and for each level the
diagonal entry and the row beside that block. The fit does not compute these, so they cost one more
pass, which stores the scores. The basis is the fit's, extended by each dummy over the root of its
level's weight. It is orthonormal, since the demeaned regressors are orthogonal to the dummies.
"""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from betahat.data.columns import Array, Floats, Integers
from betahat.data.design import Design
from betahat.engine.covariance.base import CovarianceSpec
from betahat.engine.covariance.sandwich import compute_small_sample_factor, count_non_singleton_rows
from betahat.engine.covariance.scores import build_score_spec, merge_nothing, reduce_scores
from betahat.engine.fixed_effects import FixedEffects
from betahat.engine.prediction import visit_row_blocks
from betahat.engine.row_source import InMemoryRows
from betahat.engine.row_validation import make_data_modified_error
from betahat.engine.runtime.kernels import covariance_kernels
from betahat.engine.runtime.threads import limit_blas_threads
from betahat.engine.solution import Solution
from betahat.errors import InputError

# Two-way clustering takes the eigenvalues of a dense matrix with a row for each level.
MAX_TWO_WAY_LEVELS = 5000

type _SparseMatrix = sparse.csc_array  # an alias is evaluated lazily, so scipy.sparse is too


class MeatBlocks(NamedTuple):
    """The entries of a symmetric matrix over [dummies, slopes] that predictions need."""

    levels: Floats  # the diagonal of the dummies' block, by code
    cross: Floats  # shape (codes, k)
    slopes: Floats  # shape (k, k)

    def evaluate_quadratic_form(self, codes: Array, dummies: Floats, slopes: Floats) -> Floats:
        """Return the form at each column of `slopes`, with `dummies` as its code's coordinate."""
        products = self.slopes @ slopes + 2 * dummies * self.cross[codes].T
        return np.asarray(self.levels[codes] * dummies**2 + (slopes * products).sum(axis=0))

    def scale(self, factor: float) -> MeatBlocks:
        return MeatBlocks(*(block * factor for block in self))

    def add(self, other: MeatBlocks) -> MeatBlocks:
        return MeatBlocks(*map(np.add, self, other, strict=True))


class EffectCovariance(NamedTuple):
    """The robust covariance of the absorbed effects and the slopes."""

    meat: MeatBlocks
    floor: MeatBlocks  # the repair of the meat plus its rounding error, as in `RobustCovariance`
    dummy_coordinates: Floats  # by code: 1 over the root of its weight

    def compute_prediction_errors(self, solution: Solution, new: Design, codes: Array) -> Floats:
        """Return the standard error of the predicted mean of each demeaned row of `new`, whose
        levels are `codes`. It is NaN where the variance before any repair is not positive.
        """
        basis = solution.factor.compute_basis()
        standard_errors = np.empty(new.row_count)

        def write_block(rows: slice, columns: Floats) -> None:
            point = codes[rows], self.dummy_coordinates[codes[rows]], basis @ columns
            variances = self.meat.evaluate_quadratic_form(*point)
            is_positive = variances > self.floor.evaluate_quadratic_form(*point)
            standard_errors[rows] = np.sqrt(np.where(is_positive, variances, np.nan))

        visit_row_blocks(write_block, solution, new)
        return standard_errors * solution.response_unit


class _RowScores(NamedTuple):
    """The scores by position. They are 0 where a row is not used."""

    codes: Array  # of each position's level
    code_count: int
    effects: Floats  # for the dummy of that level
    slopes: Floats  # shape (k, positions)
    is_used: Floats  # 1 or 0


class _EffectClusterScores(NamedTuple):
    """The scores summed by cluster, for the dummies as well as the slopes."""

    effects: _SparseMatrix  # shape (clusters, codes)
    slopes: Floats  # shape (k, clusters)
    factor: float  # G / (G - 1)

    def compute_meat(self) -> MeatBlocks:
        levels = self.effects.power(2).sum(axis=0)
        blocks = MeatBlocks(levels, self.effects.T @ self.slopes.T, self.slopes @ self.slopes.T)
        return blocks.scale(self.factor)


def estimate_effect_covariance(solution: Solution, rows: InMemoryRows) -> EffectCovariance:
    """Return the robust covariance of `solution` for the regression with a dummy for each level.

    Every effect counts in its small-sample factor, even if nested in the clusters.

    Raises:
        InputError: The data changed after the fit, or there are two cluster keys and more than
            `MAX_TWO_WAY_LEVELS` levels.
    """
    effects = solution.fixed_effects
    assert effects
    assert solution.robust
    estimator = solution.robust.estimator
    spec = estimator.build_kernel_spec(rows)
    if len(spec.cluster_codes) > 1:
        _check_level_count(effects)
    dummy_coordinates = 1 / np.sqrt(effects.get_positive_weight_sums() * solution.scaling[1, 0])
    row_scores = _read_scores(solution, rows, spec, dummy_coordinates)
    with limit_blas_threads():
        meat, sizes, repair = _compute_meat_blocks(row_scores, spec)
        _check_slope_meat(solution, rows, meat.slopes, sizes.slopes)
    floor = repair.add(_bound_rounding_error(sizes, solution.scaled_sigma**2))
    nobs = count_non_singleton_rows(solution)
    factor = float(estimator.compute_small_sample_factor(nobs, nobs - solution.df_resid))
    return EffectCovariance(meat.add(repair).scale(factor), floor.scale(factor), dummy_coordinates)


def compute_pooled_standard_error(
    solution: Solution, rows: InMemoryRows, slope_gradient: Floats, mean_gradient: float
) -> float:
    """Return the robust standard error of slope_gradient . params + mean_gradient * mean(y).

    The score of the weighted mean is that of one dummy for all the levels. Costs one pass.
    """
    assert solution.robust
    assert solution.fixed_effects
    spec = solution.robust.estimator.build_kernel_spec(rows)
    coordinate = 1 / math.sqrt(solution.factor.scaled_weight_sum)
    coordinates = np.full(len(solution.fixed_effects.weight_sums), coordinate)
    row_scores = _read_scores(solution, rows, spec, coordinates)
    row_scores = row_scores._replace(codes=np.zeros_like(row_scores.codes), code_count=1)
    with limit_blas_threads():
        meat, _, repair = _compute_meat_blocks(row_scores, spec)
    point = solution.scale_combinations(slope_gradient[None], intercept=False).T
    variance = meat.add(repair).evaluate_quadratic_form(
        codes=np.zeros(1, int),
        dummies=np.array([mean_gradient * solution.response_unit * coordinate]),
        slopes=solution.factor.compute_basis() @ point * solution.response_unit,
    )[0]
    return math.sqrt(max(variance, 0) * _compute_fit_factor(solution, rows))


def _compute_fit_factor(solution: Solution, rows: InMemoryRows) -> float:
    """Return the small-sample factor that the slopes' covariance has."""
    assert solution.robust
    estimator = solution.robust.estimator
    factor = compute_small_sample_factor(estimator, rows, solution.nobs, solution.factor.rank)
    return float(factor.item())


def _check_level_count(effects: FixedEffects) -> None:
    level_count = effects.level_count - len(effects.singleton_rows)
    if level_count > MAX_TWO_WAY_LEVELS:
        raise InputError(
            f"Under two-way clusters, prediction takes at most {MAX_TWO_WAY_LEVELS:,} absorbed "
            f"levels, and {effects.key_name!r} has {level_count:,}. Use predict for the means "
            "alone, or with_cov(bh.Cluster(key)) with one key."
        )


def _check_slope_meat(solution: Solution, rows: InMemoryRows, meat: Floats, sizes: Floats) -> None:
    """Raise if `meat` is not the fit's, as when a cluster key or the time changed in place."""
    robust = solution.robust
    assert robust
    assert robust.meat_root is not None
    assert robust.variance_floor is not None
    expected = robust.meat_root.T @ robust.meat_root - robust.variance_floor
    expected /= _compute_fit_factor(solution, rows)
    if np.abs(meat - expected).max() > 1e-8 * (sizes.trace() + solution.scaled_sigma**2):
        raise make_data_modified_error()


def _read_scores(
    solution: Solution, rows: InMemoryRows, spec: CovarianceSpec, dummy_coordinates: Floats
) -> _RowScores:
    assert rows.fixed_effects
    codes = rows.fixed_effects.row_codes
    codes = codes if spec.order is None else codes[spec.order]
    # By position: the score for the row's own effect, those for the slopes, and 1 if it is used.
    columns = np.empty((solution.column_count, rows.design.row_count))
    kernel = covariance_kernels.write_effect_scores
    reduce_scores(kernel, merge_nothing, rows, build_score_spec(solution), spec, columns)
    effect_scores = columns[0] * dummy_coordinates[codes]
    columns[0] = 0  # the constant is not in the basis
    return _RowScores(codes, len(dummy_coordinates), effect_scores, columns[:-1], columns[-1])


def _compute_meat_blocks(
    row_scores: _RowScores, spec: CovarianceSpec
) -> tuple[MeatBlocks, MeatBlocks, MeatBlocks]:
    """Return the meat, the sum of its terms with none subtracted, and its eigenvalue repair."""
    if len(spec.cluster_codes) > 1:
        return _compute_two_way_meat(row_scores, spec)
    meat = _compute_meat(row_scores, spec)
    return meat, meat, meat.scale(0)


def _bound_rounding_error(sizes: MeatBlocks, residual_variance: float) -> MeatBlocks:
    size_tolerance, variance_tolerance = covariance_kernels.get_rounding_tolerances()
    levels, slopes = (
        size_tolerance * diagonal + variance_tolerance * residual_variance
        for diagonal in (sizes.levels, sizes.slopes.diagonal())
    )
    return MeatBlocks(levels, np.zeros_like(sizes.cross), np.diag(slopes))


def _compute_meat(row_scores: _RowScores, spec: CovarianceSpec) -> MeatBlocks:
    """Return the meat under HC0 to HC3, Newey-West or one cluster key."""
    if spec.cluster_codes:
        return _sum_by_cluster(row_scores, *spec.cluster_codes[0]).compute_meat()
    codes, code_count, effects, slopes, _ = row_scores
    weighted_effects = effects
    weighted_slopes = slopes
    if spec.is_serial:
        weighted_effects, weighted_slopes = _apply_bartlett_weights(row_scores, spec)
    cross = [np.bincount(codes, effects * column, code_count) for column in weighted_slopes]
    levels = np.bincount(codes, effects * weighted_effects, code_count)
    return MeatBlocks(np.asarray(levels, float), np.transpose(cross), slopes @ weighted_slopes.T)


def _sum_by_cluster(row_scores: _RowScores, clusters: Array, count: int) -> _EffectClusterScores:
    """`clusters` has `count` codes, and -1 for each cluster of one row."""
    is_single = clusters < 0
    clusters = np.where(is_single, count + is_single.cumsum() - 1, clusters)
    count += int(is_single.sum())
    effects = sparse.csc_array(
        (row_scores.effects, (clusters, row_scores.codes)), shape=(count, row_scores.code_count)
    )
    slopes = np.array([np.bincount(clusters, column, count) for column in row_scores.slopes], float)
    used_count = int(np.count_nonzero(np.bincount(clusters, row_scores.is_used)))
    return _EffectClusterScores(effects, slopes, used_count / (used_count - 1))


def _compute_two_way_meat(
    row_scores: _RowScores, spec: CovarianceSpec
) -> tuple[MeatBlocks, MeatBlocks, MeatBlocks]:
    """See `_compute_meat_blocks`. The repair costs O((levels + k)^3)."""
    terms = [_sum_by_cluster(row_scores, *term) for term in spec.cluster_codes]
    first, second, intersection = (term.compute_meat() for term in terms)
    meat = first.add(second).add(intersection.scale(-1))
    codes = np.flatnonzero(np.bincount(row_scores.codes, row_scores.is_used))
    level_count = len(codes)
    level_block = np.zeros((level_count, level_count))
    for term, sign in zip(terms, (1, 1, -1), strict=True):
        sums = term.effects[:, codes]
        level_block += (sign * term.factor * (sums.T @ sums)).toarray()
    cross = meat.cross[codes]
    eigenvalues, vectors = np.linalg.eigh(np.block([[level_block, cross], [cross.T, meat.slopes]]))
    root = vectors[:, eigenvalues < 0] * np.sqrt(-eigenvalues[eigenvalues < 0])
    level_root = np.zeros((row_scores.code_count, root.shape[1]))
    level_root[codes] = root[:level_count]
    slope_root = root[level_count:]
    repair = MeatBlocks(
        np.vecdot(level_root, level_root), level_root @ slope_root.T, slope_root @ slope_root.T
    )
    return meat, first.add(second).add(intersection), repair


def _apply_bartlett_weights(row_scores: _RowScores, spec: CovarianceSpec) -> tuple[Floats, Floats]:
    """Return each position's Bartlett-weighted sums of the scores near it in time: of the effect
    scores of its own level, and of the slope scores of every level.
    """
    bandwidth = 1 + (spec.lags or 0)
    periods = (
        np.arange(len(row_scores.codes)) if spec.period_indices is None else spec.period_indices
    )
    periods = np.minimum(
        np.diff(periods, prepend=periods[0]), bandwidth
    ).cumsum()  # bounds the gaps
    slopes = _convolve_bartlett(row_scores.slopes, periods, bandwidth)
    # Put the levels one after another, `bandwidth` periods apart, so that no sum mixes two of them.
    order = np.argsort(row_scores.codes, kind="stable")
    steps = np.where(np.diff(row_scores.codes[order]) == 0, np.diff(periods[order]), bandwidth)
    level_periods = np.append(0, np.minimum(steps, bandwidth).cumsum())
    effects = np.empty(len(order))
    effects[order] = _convolve_bartlett(row_scores.effects[order][None], level_periods, bandwidth)[
        0
    ]
    return effects, slopes


def _convolve_bartlett(series: Floats, periods: Integers, bandwidth: int) -> Floats:
    """Return, for each row v of `series`, the sums over j of k(t_i - t_j) v_j, where k(d) is
    max(1 - |d| / `bandwidth`, 0).

    The `periods` t must increase. The result is a moving sum of moving sums, so its cost does not
    depend on `bandwidth`.
    """
    edges = np.sort(np.append(periods, periods + bandwidth), kind="stable")  # where a sum changes
    lengths = np.diff(edges, append=edges[-1])
    stops = np.searchsorted(periods, edges, side="right")
    starts = np.searchsorted(periods + bandwidth, edges, side="right")
    entries = np.searchsorted(edges, periods)
    exits = np.searchsorted(edges, periods + bandwidth)
    result = np.empty_like(series)
    for index, values in enumerate(series):
        totals = np.cumulative_sum(values, include_initial=True)
        integrals = np.cumulative_sum(
            (totals[stops] - totals[starts]) * lengths, include_initial=True
        )
        result[index] = (integrals[exits] - integrals[entries]) / bandwidth
    return result
