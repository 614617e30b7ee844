"""The cluster-robust covariance, for one key or two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from betahat.data.cluster_keys import find_rows_with_missing_key
from betahat.data.columns import Array, Floats
from betahat.data.keys import (
    combine_keys,
    compute_dense_codes,
    encode_key,
    factorize_key,
    warn_key_spellings,
)
from betahat.engine.covariance.base import (
    CovarianceEstimator,
    CovarianceSpec,
    MeatTerms,
    ScoreSpec,
    compute_positive_df,
)
from betahat.engine.covariance.scores import add_elementwise, reduce_scores
from betahat.engine.row_passes import find_valid_rows_at
from betahat.engine.row_source import InMemoryRows, RowSource
from betahat.engine.runtime.kernels import covariance_kernels
from betahat.engine.runtime.threads import limit_blas_threads
from betahat.errors import InputError
from betahat.validation import format_names, format_row


@dataclass(frozen=True)
class ClusteredCovariance(CovarianceEstimator):
    """The meat is the sum of each cluster's outer product of summed scores."""

    key_names: Sequence[str]
    discounts_nested_effects = True

    @property
    def label(self) -> str:
        return "Clustered by " + " and ".join(self.key_names)

    def compute_small_sample_factor(self, nobs: Any, parameter_count: Any) -> Any:
        return (nobs - 1) / compute_positive_df(nobs, parameter_count)

    def compute_df(self, df_resid: Any, cluster_count: Any) -> Any:
        return cluster_count - 1

    def check_applicable(self, rows: RowSource) -> None:
        rows.check_single_series("cov=Cluster")

    def build_kernel_spec(self, rows: InMemoryRows) -> CovarianceSpec:
        return CovarianceSpec.from_rows(rows, cluster_codes=_encode_clusters(rows))

    def compute_meat(self, rows: RowSource, scores: ScoreSpec) -> MeatTerms:
        if isinstance(rows, InMemoryRows):  # needs no labels, and stores one term at a time
            _check_keys_present(rows)
            terms = [_compute_meat_by_code(rows, scores, *term) for term in _encode_clusters(rows)]
        else:
            terms = [term.compute_meat() for term in sum_cluster_scores(rows, scores)]
        matrices, cluster_counts = zip(*terms, strict=True)
        for name, cluster_count in zip(self.key_names, cluster_counts, strict=False):
            if cluster_count == 1:  # it is 0 only if all rows are singletons, with no residuals
                has_singletons = rows.fixed_effects and len(rows.fixed_effects.singleton_rows)
                qualifier = " that are not singletons" if has_singletons else ""
                raise InputError(
                    f"{name!r} has one cluster in the valid rows{qualifier}, and clustered "
                    "standard errors need at least two. Cluster by a finer key, or use cov='HC1'."
                )
        return MeatTerms(np.array(matrices), cluster_counts)


class ClusterScores(NamedTuple):
    """The scores summed by cluster, for one key or for the intersection of two."""

    sums: Floats  # shape (clusters, score_count)
    row_counts: Floats  # a cluster without valid rows has a count of 0
    key_values: Sequence[Array] = ()  # the clusters' values of each key, in sorted order

    def compute_meat(self) -> tuple[Floats, int]:
        """Return the meat and the number of clusters."""
        with limit_blas_threads(max(self.sums.shape)):
            return self.sums.T @ self.sums, int(np.count_nonzero(self.row_counts))


def sum_cluster_scores(rows: RowSource, scores: ScoreSpec) -> list[ClusterScores]:
    """Return the sums for the one key of `rows`, or for both keys and then their intersection."""
    parts_by_term = rows.reduce_chunks(
        lambda chunk: [[term] for term in _sum_chunk(chunk, scores)],
        lambda first, second: list(map(_merge_parts, first, second, strict=True)),
        needs_cluster_keys=True,
    )
    terms = list(map(_combine_parts, parts_by_term))
    # The keys of a stream are checked here, once: a pass with a transform repeats an earlier one.
    if not isinstance(rows, InMemoryRows) and scores.score_transform is None:
        warn_key_spellings(
            encode_key(values, name, len(values))
            for name, term in zip(rows.cluster_key_names, terms, strict=False)
            for values in term.key_values
            if values.dtype == object
        )
    return terms


def _sum_chunk(chunk: InMemoryRows, scores: ScoreSpec) -> list[ClusterScores]:
    _check_keys_present(chunk)
    all_keys = list(chunk.data.cluster_keys)
    terms = []
    for keys in [all_keys] if len(all_keys) == 1 else [all_keys[:1], all_keys[1:], all_keys]:
        levels = factorize_key(combine_keys(keys))
        term, _, _ = _sum_by_code(chunk, scores, levels.codes, len(levels.ranks))
        codes = levels.codes[levels.first_row_indices]
        key_values = [key.take_values(levels.first_row_indices) for key in keys]
        terms.append(ClusterScores(term.sums[codes], term.row_counts[codes], key_values))
    return terms


def _sum_by_code(
    chunk: InMemoryRows, scores: ScoreSpec, codes: Array, code_count: int
) -> tuple[ClusterScores, Floats, int]:
    """Return the sums by code, then the meat and the number of the rows whose code is -1."""
    k = scores.score_count
    sums, single_row_meat, single_row_count = reduce_scores(
        covariance_kernels.compute_cluster_sums,
        add_elementwise,
        chunk,
        scores,
        CovarianceSpec.from_rows(chunk),
        codes,
        code_count,
        range_cost=20.0 * code_count * k,
    )
    return ClusterScores(sums[:, :k], sums[:, k]), single_row_meat, single_row_count


def _compute_meat_by_code(
    rows: InMemoryRows, scores: ScoreSpec, codes: Array, code_count: int
) -> tuple[Floats, int]:
    sums, single_row_meat, single_row_count = _sum_by_code(rows, scores, codes, code_count)
    meat, cluster_count = sums.compute_meat()
    return single_row_meat + meat, single_row_count + cluster_count


def _check_keys_present(rows: InMemoryRows) -> None:
    """Raise InputError if a fitted row has no cluster, which `with_cov` can cause."""
    if (is_missing := find_rows_with_missing_key(rows.data.cluster_keys)) is not None:
        row_indices = np.flatnonzero(is_missing)
        row_indices = row_indices[find_valid_rows_at(rows.design, row_indices)]
        if len(row_indices):
            raise InputError(
                f"A cluster key ({format_names(rows.cluster_key_names)}) is missing in "
                f"{format_row(int(row_indices[0]))}, which the fit used. Fit again with cov=, "
                "which drops such rows."
            )


def _encode_clusters(rows: InMemoryRows) -> tuple[tuple[Array, int], ...]:
    """Return `CovarianceSpec.cluster_codes`."""
    terms = [compute_dense_codes(key.sort_keys) for key in rows.data.cluster_keys]
    if len(terms) == 2:
        (first_codes, _), (second_codes, second_count) = terms
        terms.append(compute_dense_codes(first_codes * np.int64(second_count) + second_codes))
    return tuple(_omit_single_row_clusters(*term) for term in terms)


def _omit_single_row_clusters(codes: Array, code_count: int) -> tuple[Array, int]:
    """If the clusters are tiny, give those of one row the code -1, which needs no storage."""
    if 4 * code_count < len(codes):
        return codes, code_count
    if code_count == len(codes):
        return np.full(code_count, -1, np.int32), 0
    has_several_rows = np.bincount(codes) > 1
    new_codes = np.where(has_several_rows, has_several_rows.cumsum(dtype=np.int32) - 1, -1)
    return new_codes[codes], int(has_several_rows.sum())


def _merge_parts(first: list[ClusterScores], second: list[ClusterScores]) -> list[ClusterScores]:
    """Concatenate, and combine only when the size has doubled, so the total cost is linear."""
    parts = first + second
    total_size = sum(len(part.sums) for part in parts)
    return [_combine_parts(parts)] if total_size > 2 * len(parts[0].sums) + 50_000 else parts


def _combine_parts(parts: list[ClusterScores]) -> ClusterScores:
    """Add up the sums of the clusters that have equal keys."""
    sums = np.concatenate([part.sums for part in parts])
    row_counts = np.concatenate([part.row_counts for part in parts])
    values_by_key = zip(*(part.key_values for part in parts), strict=True)
    key_values = [_concatenate_values(arrays) for arrays in values_by_key]
    keys = [encode_key(values, "cluster", len(sums)) for values in key_values]
    levels = factorize_key(combine_keys(keys))
    ranks = levels.ranks[levels.codes]
    return ClusterScores(
        np.array([np.bincount(ranks, column) for column in sums.T], float).T,
        np.asarray(np.bincount(ranks, row_counts), float),
        [values[levels.first_row_indices] for values in key_values],
    )


def _concatenate_values(arrays: tuple[Array, ...]) -> Array:
    nonempty = [array for array in arrays if len(array)] or arrays[:1]
    # Promoting mixed dtypes could round large integers.
    has_mixed_dtypes = len({array.dtype.kind for array in nonempty}) > 1
    return np.concatenate(nonempty, dtype=object if has_mixed_dtypes else None)
