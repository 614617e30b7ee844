"""Measures of multicollinearity, computed from a fit's factorization without its rows."""

import math

import numpy as np

from betahat.data.columns import Floats
from betahat.data.design import ModelSpec
from betahat.engine.runtime.threads import limit_blas_threads
from betahat.engine.solution import Solution

# Above this variance inflation factor, a column is reported as nearly collinear.
HIGH_VIF = 30


def _compute_uncentered_norms(solution: Solution) -> Floats:
    """Return the norms of the columns of [1 X], scaled but not shifted."""
    factor = solution.factor
    shifts, scales = solution.scaling[:, :-1]
    mean_norms = (shifts * scales + factor.means) * factor.scaled_weight_sum**0.5
    return np.asarray(np.hypot(np.sqrt(factor.centered_squares), mean_norms))


def compute_vifs(spec: ModelSpec, solution: Solution) -> Floats:
    """Return 1 / (1 - R²) of each regressor on the others, aligned with `spec.names`.

    R² is centered if the others span a constant.
    """
    factor = solution.factor
    scales = solution.scaling[1]
    uncentered = _compute_uncentered_norms(solution)
    is_part_of_constant = np.abs(factor.constant_residual * uncentered)[1:] > 1e-8 * uncentered[0]
    is_centered = factor.spans_constant & ~is_part_of_constant
    norms = np.where(is_centered, np.sqrt(factor.centered_squares[1:]), uncentered[1:])
    if effects := solution.fixed_effects:
        between = [effects.compute_between_norms(index)[0] for index in range(len(norms))]
        norms = np.hypot(norms, between * scales[1:-1] * math.sqrt(scales[0]))
    # The roots of the diagonal of (X'WX)⁻¹, in scaled units.
    inverse_norms = factor.se_factors[spec.intercept :] * (scales[-1] / scales[1:-1])
    vifs = (inverse_norms * norms) ** 2
    return np.append(np.nan, vifs) if spec.intercept else np.asarray(vifs)


def compute_condition_number(spec: ModelSpec, solution: Solution) -> float:
    """Return the condition number of the weighted columns, scaled to unit length."""
    if solution.factor.has_aliased_terms:
        return math.inf
    if not spec.names:  # the model has only fixed effects
        return 1.0
    norms = _compute_uncentered_norms(solution)
    lengths = np.append(norms[: int(spec.intercept)], norms[1:] / solution.scaling[1, 1:-1])
    covariance_root = solution._replace(robust=None).compute_covariance_root()
    with limit_blas_threads(solution.column_count):
        # The singular values of the columns are the reciprocals of this matrix's.
        inverse = covariance_root @ solution.scale_combinations(np.diag(lengths), spec.intercept).T
        return float(np.linalg.cond(inverse))
