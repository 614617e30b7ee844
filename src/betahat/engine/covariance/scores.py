"""Run the kernels that read a fit's scores (ext/modules/covariance_kernels.pyx) on a chunk."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from betahat.engine.covariance.base import CovarianceSpec, ScoreSpec
from betahat.engine.row_passes import build_column_table
from betahat.engine.row_source import InMemoryRows
from betahat.engine.row_validation import check_unmodified
from betahat.engine.runtime.kernels import row_kernels
from betahat.engine.runtime.reduction import Reducer, reduce_rows
from betahat.engine.runtime.threads import limit_blas_threads
from betahat.engine.solution import Solution


def build_score_spec(solution: Solution) -> ScoreSpec:
    """Return the scores of least squares: the solution's own basis and residual."""
    return ScoreSpec(
        packed_factor=solution.factor.packed_factor,
        scaling=solution.scaling,
        use_double_double=solution.method != "cholesky",
        rss=solution.factor.rss,
        expected_row_stats=solution.row_stats,
        has_residual_df=solution.df_resid > 0,
    )


def reduce_scores[T](
    kernel: Callable[..., Any],
    merge: Callable[[T, T], T],
    chunk: InMemoryRows,
    scores: ScoreSpec,
    spec: CovarianceSpec,
    *arguments: Any,
    lookback: int = 0,
    range_cost: float = 0,
) -> T:
    """Run `kernel` in parallel on ranges of `chunk`, and merge the results in order.

    Args:
        arguments: Those of `kernel` between `spec` and the range.
        lookback: The number of rows before a range that `kernel` also reads.
        range_cost: Any further cost of each range, in nanoseconds.

    Raises:
        InputError: The rows were modified after the fit.
    """
    table = build_column_table(chunk.design)
    p = table.column_count + 1
    row_cost = (p + 0.05 * p * p) * (4 if scores.use_double_double else 1)
    range_cost = 6 * p * p + 2 * row_cost * lookback + range_cost
    reducer = Reducer(partial(kernel, table, scores, spec, *arguments), merge, row_cost, range_cost)
    with limit_blas_threads(p if row_kernels.uses_blas(table) else 0):
        result, row_stats = reduce_rows(reducer, table.row_count, chunk.lookback_row_count)
    expected = scores.expected_row_stats
    if expected and not chunk.is_stream_chunk and row_stats.checksum != expected.checksum:
        # The checksum also differs in another row order, or if the fit did not expand dummies.
        check_unmodified(chunk.design, scores.scaling, expected)
    return result


def add_elementwise(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    """Merge results that are tuples of sums. Arrays in `first` are modified in place."""
    return tuple(map(operator.iadd, first, second, strict=True))


def merge_nothing(first: None, second: None) -> None:
    """Merge the results of a kernel that writes to an output array."""
