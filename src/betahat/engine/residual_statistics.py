"""Passes for the diagnostics of a least-squares fit: serial sums and influence measures."""

from typing import Any, NamedTuple

import numpy as np

from betahat.data.columns import Floats, Integers
from betahat.engine.covariance.base import CovarianceSpec
from betahat.engine.covariance.scores import (
    add_elementwise,
    build_score_spec,
    merge_nothing,
    reduce_scores,
)
from betahat.engine.row_passes import gather_rows
from betahat.engine.row_source import InMemoryRows, RowSource
from betahat.engine.runtime.kernels import covariance_kernels
from betahat.engine.solution import Solution

_LAG_SAMPLE_SIZE = 200


class SerialSums(NamedTuple):
    """Sums over pairs of adjacent rows. d is a pair's difference in the orthonormal basis."""

    squared_differences: float  # of the scaled, weighted residuals
    difference_moments: Floats  # d d'
    pair_count: int
    consecutive_pair_count: int  # pairs that directly follow another pair
    lagged_products: float  # d[t] . d[t - 1]


class _BasisRows(NamedTuple):
    positions: Integers  # of the valid rows, from the start of the range
    columns: Floats
    range_length: int


def compute_serial_sums(solution: Solution, rows: RowSource, purpose: str) -> SerialSums:
    """Return the sums behind Durbin-Watson. `purpose` names the statistic in error messages."""
    scores = build_score_spec(solution)

    def read_chunk(chunk: InMemoryRows) -> tuple[Any, ...]:
        kernel = covariance_kernels.compute_serial_sums
        spec = _build_serial_spec(chunk, purpose)
        return reduce_scores(kernel, add_elementwise, chunk, scores, spec, lookback=2)

    upper, counts = rows.reduce_chunks(read_chunk, add_elementwise, lookback=2)
    return SerialSums(
        squared_differences=float(upper[-1, -1]),
        difference_moments=upper[:-1, :-1] + np.triu(upper[:-1, :-1], 1).T,
        pair_count=int(counts[0]),
        consecutive_pair_count=int(counts[1]),
        lagged_products=float(counts[2]),
    )


def compute_orthonormal_rows(
    solution: Solution, rows: RowSource, purpose: str
) -> tuple[Integers, Floats]:
    """Return the periods of the valid rows in time order, and a matrix with a column for each:
    its coordinates in the orthonormal basis, then its residual. For small fits only.
    """
    scores = build_score_spec(solution)

    def read_range(*arguments: Any) -> tuple[_BasisRows, Any]:
        columns, row_stats = covariance_kernels.compute_orthonormal_rows(*arguments)
        positions = np.flatnonzero(columns[-1])
        return _BasisRows(positions, columns[:-1, positions], columns.shape[1]), row_stats

    def concatenate_rows(first: _BasisRows, second: _BasisRows) -> _BasisRows:
        return _BasisRows(
            np.append(first.positions, first.range_length + second.positions),
            np.hstack([first.columns, second.columns]),
            first.range_length + second.range_length,
        )

    def read_chunk(chunk: InMemoryRows) -> _BasisRows:
        spec = _build_serial_spec(chunk, purpose)
        return reduce_scores(read_range, concatenate_rows, chunk, scores, spec)

    positions, columns, _ = rows.reduce_chunks(read_chunk, concatenate_rows)
    return rows.get_periods(positions, purpose), columns


def _build_serial_spec(chunk: InMemoryRows, purpose: str) -> CovarianceSpec:
    order, period_indices = chunk.get_time_order(purpose)
    return CovarianceSpec(is_serial=True, order=order, period_indices=period_indices)


def compute_influence(solution: Solution, rows: InMemoryRows) -> Floats:
    """Return leverage, externally studentized residuals, Cook's distance and DFFITS, as rows."""
    out = np.empty((4, rows.design.row_count))
    effects = rows.fixed_effects
    reduce_scores(
        covariance_kernels.write_influence,
        merge_nothing,
        rows,
        build_score_spec(solution),
        CovarianceSpec(inverse_group_weights=effects.build_leverage_column() if effects else None),
        solution.df_resid,
        solution.factor.rank,
        out,
    )
    return out


def find_lagged_response(rows: RowSource) -> int | None:
    """Return the index of a regressor that equals the previous response in a sample of rows."""
    return rows.map_first_chunk(_find_lagged_response)


def _find_lagged_response(chunk: InMemoryRows) -> int | None:
    design = chunk.data.design
    order, periods = chunk.get_time_order("a serial test")
    positions = np.linspace(0, design.row_count - 1, _LAG_SAMPLE_SIZE).astype(np.int64)
    positions = np.unique(positions)[1:]
    current = gather_rows(design, positions if order is None else order[positions])
    previous = gather_rows(design, positions - 1 if order is None else order[positions - 1])
    is_pair = ~np.isnan(current).any(axis=0) & ~np.isnan(previous[-1])
    if periods is not None:
        is_pair &= periods[positions] - periods[positions - 1] == 1
    is_match = (current[1:-1, is_pair] == previous[-1, is_pair]).all(axis=1)
    return int(is_match.argmax()) if is_match.any() and is_pair.sum() > 2 else None
