"""Covariance matrices and Wald tests for each fit of a batch, from another pass of the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.data.columns import Floats
from betahat.data.design import ModelSpec
from betahat.engine.batch.execution import BatchSolution, compute_variance_factor
from betahat.engine.batch.problem import OutputMode
from betahat.engine.batch.records import FitRecords
from betahat.errors import UnavailableAttributeError
from betahat.report.cells import escape_control_characters
from betahat.results import distributions, hypotheses
from betahat.results.immutable import make_read_only

# Returns records that have the degrees of freedom. That can take a pass, so it is called last.
type _RecordsGetter = Callable[[], FitRecords]


@dataclass(frozen=True, eq=False, repr=False)
class BatchTest:
    """A t or F test in each of many fits. Its arrays have the leading axes of the fits.

    A t test also has `estimate`, `se` and `conf_int()`.

    Args:
        hypothesis: The null hypothesis, as text.
        statistic: The test statistics, with NaN where the test is undefined.
        df: The degrees of freedom: an array for t, and a (numerator, array) pair for F.
        alternative: The alternative hypothesis: "two-sided", "greater" or "less".
        _difference: The pair (`estimate`, `se`), for a t test.
    """

    hypothesis: str
    statistic: Floats
    df: Floats | tuple[int, Floats]
    alternative: str = "two-sided"
    _difference: tuple[Floats, Floats] | None = None

    @cached_property
    def pvalue(self) -> Floats:
        """The p-values of `statistic` for `alternative`."""
        if isinstance(self.df, tuple):
            pvalues = distributions.compute_f_pvalue(self.statistic, *self.df)
        else:
            pvalues = distributions.compute_t_pvalue(
                self.statistic[..., None], self.df[..., None], self.alternative
            )[..., 0]
        return make_read_only(np.asarray(pvalues))

    @property
    def estimate(self) -> Floats:
        """The estimates of the restriction's left side minus its right side."""
        return self._get_difference()[0]

    @property
    def se(self) -> Floats:
        """The standard errors of `estimate`."""
        return self._get_difference()[1]

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the two-sided intervals of `estimate`, with the bounds along the last axis.

        Args:
            alpha: The significance level. The confidence level is 1 - `alpha`.
        """
        return distributions.compute_t_interval(self.estimate, self.se, self.df, alpha)

    def critical(self, alpha: float = 0.05) -> Floats:
        """Return the critical values of `statistic`, as in `Test.critical`.

        Args:
            alpha: The significance level.
        """
        return np.asarray(distributions.compute_critical_value(alpha, self.df, self.alternative))

    def _get_difference(self) -> tuple[Floats, Floats]:
        if self._difference is None:
            raise UnavailableAttributeError(
                "estimate, se and conf_int are defined only for a t test of one linear "
                f"restriction, not for the F test of {self.hypothesis!r}."
            )
        return self._difference

    def __repr__(self) -> str:
        title = escape_control_characters(self.hypothesis)
        if self.alternative != "two-sided":
            title += f" (alternative: {self.alternative})"
        label = "F" if isinstance(self.df, tuple) else "t"
        return f"<{label} tests of {title}, shape {self.statistic.shape}>"


def compute_batch_covariances(
    spec: ModelSpec, batch: BatchSolution, get_records: _RecordsGetter
) -> Floats:
    """Return the covariance matrix of each fit's coefficients, along the last two axes."""
    term_count = len(spec.names)
    values = batch.evaluate_combinations(
        OutputMode.COVARIANCES, np.eye(term_count), np.zeros(term_count)
    )
    records = get_records()
    values[~records.has_fit] = np.nan
    if (factor := compute_variance_factor(records, batch.rows)) is not None:
        with np.errstate(over="ignore"):
            values *= factor[..., None]
    return values.reshape(*values.shape[:-1], term_count, term_count)


def run_batch_test(
    spec: ModelSpec,
    batch: BatchSolution,
    params: Floats,
    get_records: _RecordsGetter,
    *,
    hypothesis: str | Sequence[str],
    alternative: str,
) -> BatchTest:
    """Parse `hypothesis`, and return its Wald tests: t for one restriction, and otherwise F."""
    text, combinations, null_values = hypotheses.parse_hypothesis(
        spec, params, hypothesis, alternative
    )
    combinations, null_values = hypotheses.reduce_restrictions(
        combinations, null_values, text, alternative
    )
    values = batch.evaluate_combinations(OutputMode.TESTS, combinations, null_values)
    records = get_records()
    values[~records.has_fit] = np.nan
    factor = compute_variance_factor(records, batch.rows)
    df: Any = make_read_only(records.df_test)  # under decay, this is a view of the records
    if len(combinations) > 1:
        statistic = values[..., 0]
        if factor is not None:
            statistic /= factor
        return BatchTest(text, make_read_only(statistic), df=(len(combinations), df))
    estimate, se = values[..., 0], values[..., 1]
    if factor is not None:
        se *= np.sqrt(factor)
    return BatchTest(
        hypothesis=text,
        statistic=make_read_only(distributions.divide_silently(estimate, se)),
        df=df,
        alternative=alternative,
        _difference=(make_read_only(estimate), make_read_only(se)),
    )
