"""P-values, critical values and intervals of the t, F and chi-squared distributions."""

import math
import numbers
from typing import Any

import numpy as np
from scipy import special

from betahat._ext import student_t
from betahat.data.columns import Floats
from betahat.engine.runtime.threads import run_tasks
from betahat.errors import InputError

_PVALUES_PER_TASK = 20_000


def check_alpha(alpha: object) -> None:
    """Raise InputError unless the significance level `alpha` is in the open interval (0, 1)."""
    if not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < 1):
        raise InputError(
            f"alpha must be between 0 and 1, not {alpha!r}. Use alpha=0.05 for 95% confidence."
        )


def divide_silently(numerator: Any, denominator: Any) -> Any:
    """Return the IEEE 754 quotient without a warning: x / 0 is infinite, and 0 / 0 is NaN."""
    with np.errstate(all="ignore"):
        return np.divide(numerator, denominator)


def compute_t_pvalue(t: Any, df: Any, alternative: str = "two-sided") -> Any:
    """Return the p-values of the statistics `t`, which have `df` degrees of freedom.

    For a batch of fits, `t` has the shape (..., term_count) and `df` has the shape (..., 1).
    """
    if alternative != "two-sided":
        return special.stdtr(df, -t if alternative == "greater" else t)
    if np.ndim(df) == 0 or np.ndim(t) < 2:
        return 2 * special.stdtr(df, -np.abs(t))
    return _compute_batch_t_pvalues(t, df)


def _compute_batch_t_pvalues(t: Floats, df: Any) -> Floats:
    """Return two-sided p-values, computed in parallel by the series in student_t.pyx."""
    fit_count = np.size(df)
    term_count = t.shape[-1]
    t_by_fit = np.reshape(t, (fit_count, term_count))
    df_by_fit = np.ravel(df).astype(float, copy=False)
    pvalues = np.empty(t_by_fit.shape)
    fits_per_task = max(1, _PVALUES_PER_TASK // max(term_count, 1))

    def compute_range(task_index: int, check_cancellation: object) -> None:
        fit_range = slice(task_index * fits_per_task, (task_index + 1) * fits_per_task)
        range_t = t_by_fit[fit_range]
        range_df = df_by_fit[fit_range]
        range_pvalues = pvalues[fit_range]
        student_t.compute_two_sided_pvalues(range_t, range_df, range_pvalues)
        # The kernel writes -1 where its series is inaccurate. Those entries fall back to scipy.
        fit_indices, term_indices = np.nonzero(range_pvalues < 0)
        range_pvalues[fit_indices, term_indices] = compute_t_pvalue(
            range_t[fit_indices, term_indices], range_df[fit_indices]
        )

    run_tasks(compute_range, math.ceil(fit_count / fits_per_task))
    return pvalues.reshape(t.shape)


def compute_t_critical_value(tail_probability: float, df: Any) -> Any:
    """Return the value that t exceeds with `tail_probability`, for each entry of `df`."""
    if np.ndim(df) == 0:
        return -special.stdtrit(df, tail_probability)
    # stdtrit is slow, so evaluate it once for each distinct df. Consecutive fits usually have the
    # same df, so run-length encoding first shrinks the array that np.unique sorts.
    flat_df = np.ravel(df)
    run_starts = np.flatnonzero(np.diff(flat_df, prepend=np.nan) != 0)
    run_lengths = np.diff(run_starts, append=len(flat_df))
    unique_df, inverse_indices = np.unique(flat_df[run_starts], return_inverse=True)
    critical_values = -special.stdtrit(unique_df, tail_probability)[inverse_indices]
    return np.repeat(critical_values, run_lengths).reshape(np.shape(df))


def compute_t_interval(estimate: Any, se: Any, df: Any, alpha: float) -> Floats:
    """Return the lower and upper bounds of the 1 - `alpha` interval, along a new last axis."""
    check_alpha(alpha)
    margin = compute_t_critical_value(alpha / 2, df) * se
    bounds = np.empty((*np.shape(margin), 2))
    np.subtract(estimate, margin, out=bounds[..., 0])
    np.add(estimate, margin, out=bounds[..., 1])
    return bounds


def compute_f_pvalue(statistic: Any, df_numerator: Any, df_denominator: Any) -> Any:
    """Return the probability that F exceeds `statistic`."""
    return special.fdtrc(df_numerator, df_denominator, statistic)


def compute_f_critical_value(
    tail_probability: float, df_numerator: Any, df_denominator: Any
) -> Any:
    """Return the value that F exceeds with `tail_probability`."""
    # Inverting the lower tail of 1 / F avoids the rounding error of 1 - tail_probability.
    value = divide_silently(1, special.fdtri(df_denominator, df_numerator, tail_probability))
    return value if np.ndim(value) else float(value)


def compute_critical_value(alpha: float, df: Any, alternative: str) -> Any:
    """Return the critical value of an F test if `df` is a pair, and otherwise of a t test."""
    check_alpha(alpha)
    if isinstance(df, tuple):
        return compute_f_critical_value(alpha, *df)
    value = compute_t_critical_value(alpha / 2 if alternative == "two-sided" else alpha, df)
    return -value if alternative == "less" else value


def compute_chi_squared_pvalue(statistic: float, df: float) -> float:
    """Return the probability that chi-squared exceeds `statistic`."""
    return float(special.chdtrc(df, statistic))


def compute_chi_squared_critical_value(tail_probability: float, df: float) -> float:
    """Return the value that chi-squared exceeds with `tail_probability`."""
    return float(special.chdtri(df, tail_probability))
