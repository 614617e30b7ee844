"""Combine an estimator's meat with a solution's bread."""

from typing import Any

import numpy as np

from betahat.caller import warn
from betahat.data.columns import Floats
from betahat.engine.covariance.base import (
    CovarianceEstimator,
    MeatTerms,
    RobustCovariance,
    ScoreSpec,
)
from betahat.engine.covariance.scores import build_score_spec
from betahat.engine.row_source import InMemoryRows, RowSource
from betahat.engine.runtime.kernels import covariance_kernels
from betahat.engine.runtime.threads import limit_blas_threads
from betahat.engine.solution import Solution
from betahat.errors import IndefiniteWarning


def apply_covariance(
    solution: Solution,
    rows: RowSource,
    estimator: CovarianceEstimator | None,
    *,
    scores: ScoreSpec | None = None,
    small_sample_factor: float | None = None,
) -> Solution:
    """Return a copy of `solution` with its covariance estimated by `estimator`.

    If a variance loses precision to cancellation, the meat is computed a second time, with the
    scores transformed to the basis of the coefficients.

    Args:
        estimator: None for the classical covariance, which reads no rows.
        scores: By default those of least squares. Otherwise, their last coordinates must be
            those of the orthonormal basis of `solution`, and any earlier ones are ignored.
        small_sample_factor: Replaces the estimator's.
    """
    if estimator is None:
        return solution._replace(robust=None) if solution.robust else solution
    estimator = estimator.resolve_defaults(count_non_singleton_rows(solution))
    estimator.check_applicable(rows)
    bread = build_score_spec(solution)
    scores = scores or bread
    offset = scores.score_count - bread.score_count

    def compute_meat(transform: Floats | None) -> MeatTerms:
        padded = None if transform is None else np.pad(transform, (offset, 0))
        meat = estimator.compute_meat(rows, scores._replace(score_transform=padded))
        return meat._replace(matrices=meat.matrices[:, offset:, offset:] * scores.residual_scale**2)

    matrices, term_cluster_counts, divisor = compute_meat(None)
    cluster_counts = tuple(count for count in term_cluster_counts[:2] if count)
    df = solution.df_resid
    if cluster_counts:
        df = estimator.compute_df(df, min(cluster_counts))
    if not solution.scaled_sigma > 0:
        return solution._replace(robust=RobustCovariance(estimator, df, cluster_counts))

    factor = small_sample_factor
    if factor is None:
        factor = compute_small_sample_factor(estimator, rows, solution.nobs, solution.factor.rank)
        factor = float(factor.item())
    options = (
        np.array(term_cluster_counts, float),
        divisor,
        solution.scaled_sigma**2,
        solution.factor.spans_constant,
    )
    with limit_blas_threads(solution.column_count):
        bse, meat, floor, fvalue, is_clipped, transform = covariance_kernels.assemble_sandwich(
            bread, matrices, *options
        )
        eigenvalues, eigenvectors = np.linalg.eigh(meat * factor)
    if transform is not None:
        bse, *_ = covariance_kernels.assemble_sandwich(
            bread._replace(score_transform=transform), compute_meat(transform).matrices, *options
        )
    if is_clipped:
        warn_indefinite("The two-way clustered covariance")
    params = solution.factor.params
    robust = RobustCovariance(
        estimator=estimator,
        df=df,
        cluster_counts=cluster_counts,
        meat_root=eigenvectors.T * np.sqrt(np.maximum(eigenvalues, 0))[:, None],
        bse=np.where(np.isnan(params), np.nan, bse[len(bse) - len(params) :] * np.sqrt(factor)),
        fvalue=float(fvalue / factor),
        is_clipped=is_clipped,
        variance_floor=floor * factor,
    )
    return solution._replace(robust=robust)


def count_non_singleton_rows(solution: Solution) -> int:
    """Return the n of a robust covariance: `nobs` less the singletons."""
    effects = solution.fixed_effects
    return solution.nobs - (len(effects.singleton_rows) if effects else 0)


def compute_small_sample_factor(
    estimator: CovarianceEstimator, rows: RowSource, nobs: Any, rank: Any
) -> Any:
    """Return the factor of one fit or of each in a batch, allowing for any fixed effects."""
    if effects := rows.fixed_effects:
        assert isinstance(rows, InMemoryRows)
        nobs = nobs - effects.count_singletons()
        cluster_keys = rows.data.cluster_keys if estimator.discounts_nested_effects else ()
        rank = rank - effects.count_redundant_levels(rows.design, cluster_keys)
    return estimator.compute_small_sample_factor(nobs, rank)


def warn_indefinite(subject: str) -> None:
    warn(
        f"{subject} gave some combination of the coefficients a negative variance, so its "
        "negative eigenvalues were set to 0. A coefficient or contrast whose own variance was not "
        "positive has a NaN standard error. There may be too few clusters: consider one key.",
        IndefiniteWarning,
    )
