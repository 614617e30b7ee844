"""The means of several series and their joint covariance, for Fama-MacBeth."""

from dataclasses import dataclass

import numpy as np

from betahat.data.columns import Array, Floats, Integers
from betahat.data.design import Design, ModelData, ModelSpec
from betahat.data.keys import Key
from betahat.data.time.time_index import TimeIndex
from betahat.engine.covariance.base import CovarianceEstimator, ScoreSpec
from betahat.engine.covariance.heteroskedastic import HeteroskedasticCovariance
from betahat.engine.covariance.sandwich import apply_covariance
from betahat.engine.factorization import build_factorization, pack_factor
from betahat.engine.row_passes import build_column_table, make_identity_scaling
from betahat.engine.row_source import InMemoryRows
from betahat.engine.runtime.kernels import row_kernels
from betahat.engine.runtime.reduction import RowStats
from betahat.engine.runtime.threads import limit_blas_threads
from betahat.engine.solution import Solution


@dataclass(frozen=True)
class _IndependentPeriods(HeteroskedasticCovariance):
    """Any covariance of independent periods, for scores that include its correction already."""

    @property
    def leverage_exponent(self) -> int:
        return 0


def estimate_means(
    series: Floats,
    design: Design,
    estimator: CovarianceEstimator | None,
    *,
    time_index: TimeIndex | None,
    cluster_keys: list[Key],
) -> Solution:
    """Return the mean of each column of `series`, omitting its NaNs, as the coefficients of the
    model of `design`. `time_index` and `cluster_keys` describe the rows of `series`.
    """
    intercept = design.spec.intercept
    is_present = ~np.isnan(series)
    is_used = is_present.any(axis=1)
    period_count = int(is_used.sum())
    counts = is_present.sum(axis=0)
    unit_counts = _count_independent_units(is_present, cluster_keys)
    # Each mean has its own number of periods, so its small-sample factor is applied to its scores.
    # For a mean, the leverage is 1 / count, and the classical covariance equals HC1.
    correction = estimator or HeteroskedasticCovariance("HC1")
    with np.errstate(invalid="ignore", divide="ignore"):
        params = np.nansum(series, axis=0) / np.where(counts > 1, counts, np.nan)
        factors = np.sqrt(correction.compute_small_sample_factor(counts, 1))
        factors *= (counts / (counts - 1)) ** (correction.leverage_exponent / 2)
        factors /= counts
        if cluster_keys:  # replace the common G / (G - 1) by each mean's own
            common = _count_independent_units(is_used[:, None], cluster_keys)[0]
            factors *= np.sqrt(unit_counts / np.maximum(unit_counts - 1, 1) * (common - 1) / common)
        scores, uncentered = np.nan_to_num([(series - params) * factors, series * factors])
    if estimator is None or isinstance(estimator, HeteroskedasticCovariance):
        estimator = _IndependentPeriods(estimator.label if estimator else "classical")

    # Take the intercept at typical regressors, which preserves the precision of predictions.
    shifts = np.zeros(len(design.spec.regressors))
    if intercept:
        if (sampled := row_kernels.estimate_scaling(build_column_table(design))) is not None:
            shifts = sampled[0, 1:-1]
        scores[:, 0] += scores[:, 1:] @ shifts
    magnitudes = np.abs(scores).max(axis=0)
    units = np.ldexp(1.0, np.frexp(np.where(magnitudes > 0, magnitudes, 1))[1])
    rounding_errors = 2.0**-48 * np.hypot.reduce(uncentered / units)
    scores, basis = _orthonormalize_scores(scores / units, rounding_errors)

    # In this scaling, each coefficient is measured in its element of `units`.
    response_scale = 1 / units[0] if intercept else 1.0
    scales = [1, *units[int(intercept) :] * response_scale, response_scale]
    scaling = np.array([[0, *shifts, 0], scales])
    solution = Solution(
        factor=build_factorization(params, basis, scaling, intercept=intercept),
        scaling=scaling,
        method="cholesky",
        row_stats=RowStats(period_count, -1, -1, 0, 0),
        row_count=design.row_count,
        nobs=period_count,
        df_resid=period_count - 1,
    )

    # The kernels read the scores as regressors in the identity basis, times residuals of 1.
    k = len(params)
    identity = make_identity_scaling(k + 2)
    score_spec = ScoreSpec(pack_factor(np.eye(k), np.zeros(k + 1), identity), identity)
    residuals = np.where(is_used, 1.0, np.nan)
    spec = ModelSpec("", ("",) * k, intercept=False)
    score_design = Design(spec, [scores], [residuals], None, len(series))
    data = ModelData(score_design, time_index=time_index, cluster_keys=cluster_keys)
    solution = apply_covariance(
        solution, InMemoryRows.from_data(data), estimator, scores=score_spec, small_sample_factor=1
    )
    assert solution.robust
    return solution._replace(robust=solution.robust._replace(df_by_term=unit_counts - 1))


def _count_independent_units(is_present: Array, cluster_keys: list[Key]) -> Integers:
    """Return each column's number of periods, or of clusters under the coarser key."""
    cluster_counts = [
        [len(np.unique(key.sort_keys[mask])) for mask in is_present.T] for key in cluster_keys
    ]
    return np.asarray(np.min([is_present.sum(axis=0), *cluster_counts], axis=0))


def _orthonormalize_scores(scores: Floats, rounding_errors: Floats) -> tuple[Floats, Floats]:
    """Return Q and a lower triangle L with `scores` = Q L, by Gram-Schmidt from the last column.

    The meat of Q loses no precision to collinear scores. A column of Q is 0 if its residual norm
    is within its element of `rounding_errors`, which is modified in place.
    """
    columns = scores.T.copy()
    triangle = np.eye(len(rounding_errors))
    with limit_blas_threads(len(triangle)):
        for j in reversed(range(len(triangle))):
            if (norm := np.linalg.norm(columns[j])) <= rounding_errors[j]:
                columns[j] = 0
                continue
            columns[j] /= norm
            projections = columns[:j] @ columns[j]
            triangle[j, :j] = projections
            triangle[j, j] = norm
            columns[:j] -= np.outer(projections, columns[j])
            propagated = projections * (rounding_errors[j] / norm)
            rounding_errors[:j] = np.hypot(rounding_errors[:j], propagated)
    return columns.T, triangle
