"""The mergeable state of a fit whose rows arrive in chunks. Its size is O(k²)."""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from betahat.data.chunks import DesignChunk
from betahat.data.columns import Floats
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.design import INTERCEPT, ModelSpec
from betahat.data.formula import streaming_schema
from betahat.data.formula.evaluator import FormulaEvaluator
from betahat.data.formula.state import TransformState
from betahat.data.formula.streaming_schema import StreamingSchema
from betahat.data.time.time_index import TimeIndex
from betahat.engine import weight_range
from betahat.engine.factorization import LdlFactorization
from betahat.engine.moment_reader import MomentReader, compute_design_moments
from betahat.engine.moments import Method, MomentMatrix
from betahat.engine.precision import adjust_for_formula, make_precision_table
from betahat.engine.row_validation import make_no_valid_rows_error, make_too_few_rows_error
from betahat.engine.solution import Solution
from betahat.engine.solver import factorize_moments, solve_moments
from betahat.engine.weight_range import PrecisionIndicators, WeightRange
from betahat.errors import InputError
from betahat.validation import make_no_rows_error


class KeyedMoments(NamedTuple):
    """Moments whose regressors have keys, so that chunks with different columns can be merged."""

    spec: ModelSpec  # of the first chunk, until the columns are finalized
    schema: StreamingSchema | None  # a formula's observed levels, until the columns are finalized
    column_keys: Sequence[Hashable]
    float32_keys: frozenset[Hashable]  # of the regressors that are stored as float32
    moments: MomentMatrix
    weight_limits: WeightRange  # of the chunks that were read in double-double
    # If those limits are extreme, the moments of the same rows under moderate weights. They
    # replace the unweighted fit of `betahat.engine.weight_range`, which would need the rows.
    reference_moments: MomentMatrix | None

    def merge(self, other: KeyedMoments) -> KeyedMoments:
        keys = self.column_keys
        if other.column_keys != keys:
            keys = [*dict.fromkeys([*keys, *other.column_keys])]
        schema = self.schema.merge(other.schema) if self.schema and other.schema else None
        if schema:
            streaming_schema.check_column_count(keys)

        def merge_aligned(first: MomentMatrix, second: MomentMatrix) -> MomentMatrix:
            return self._align_columns(first, keys).merge_moments(
                other._align_columns(second, keys), is_weighted=self.spec.is_weighted
            )

        moments = merge_aligned(self.moments, other.moments)
        weight_limits = self.weight_limits.merge(other.weight_limits)
        reference = None
        if weight_limits.is_extreme and moments.method != "cholesky":
            reference = merge_aligned(self._get_reference(), other._get_reference())
        return KeyedMoments(
            spec=self.spec,
            schema=schema,
            column_keys=keys,
            float32_keys=self.float32_keys | other.float32_keys,
            moments=moments,
            weight_limits=weight_limits,
            reference_moments=reference,
        )

    def _align_columns(self, moments: MomentMatrix, keys: Sequence[Hashable]) -> MomentMatrix:
        """Return `moments` with the regressors `keys`. One that is absent is a zero column."""
        if keys == self.column_keys:
            return moments
        indices = {key: index for index, key in enumerate(self.column_keys, 1)}
        regressor_indices = [indices.get(key, -1) for key in keys]
        return moments.select_columns(np.array([0, *regressor_indices, len(indices) + 1]))

    def _get_reference(self) -> MomentMatrix:
        return self.reference_moments or self.moments.divide_weights(self.weight_limits.largest)

    def finalize_columns(self) -> KeyedMoments:
        """Return the moments of the model's own regressors, now that all the levels are known."""
        spec = self.spec
        moments = self.moments
        reference = self.reference_moments
        is_float32 = np.array([key in self.float32_keys for key in self.column_keys], bool)
        if self.schema:
            evaluator = FormulaEvaluator(
                DataFrameAdapter({}), TransformState({}, {}, {}), TimeIndex(0, "new")
            )
            schema, names, matrix = streaming_schema.finalize_schema(
                self.schema, self.column_keys, evaluator
            )
            spec = spec._replace(regressors=tuple(names), schema=schema)
            moments = moments.combine_regressors(matrix)
            reference = reference.combine_regressors(matrix) if reference else None
            is_float32 = matrix[:, is_float32].any(axis=1)
        return self._replace(
            spec=spec,
            schema=None,
            column_keys=range(len(spec.regressors)),
            float32_keys=frozenset(np.flatnonzero(is_float32).tolist()),
            moments=moments,
            reference_moments=reference,
        )

    def build_precision_table(self) -> Floats | None:
        """See `betahat.engine.precision`."""
        keys = self.column_keys
        indices = [index for index, key in enumerate(keys) if key in self.float32_keys]
        table = make_precision_table(indices, len(keys)) if indices else None
        return adjust_for_formula(table, self.spec)

    def check_weight_range(self, factor: LdlFactorization) -> None:
        """Raise InputError if extreme weights cost `factor`, from these moments, its precision."""
        if reference := self.reference_moments:
            precisions = self.build_precision_table()
            reference_factor = factorize_moments(reference, self.spec.intercept, precisions)
            expected = _summarize_fit(reference, reference_factor)
            if _summarize_fit(self.moments, factor).has_lost_precision(expected):
                raise self.weight_limits.make_error()


def _summarize_fit(moments: MomentMatrix, factor: LdlFactorization) -> PrecisionIndicators:
    summary = PrecisionIndicators.from_factor(factor, factor.centered_tss)
    # A scale this large may come from weights that underflowed in a merge.
    shifts, scales = moments.scaling[:, 1:]
    max_scale = (np.maximum(np.abs(shifts), 1) * scales).max()
    has_underflow = max_scale * math.sqrt(weight_range.MIN_SQUARES) > 1
    return summary._replace(has_overflow=summary.has_overflow or has_underflow)


class SufficientStatistics(NamedTuple):
    """All that a classical fit needs from its rows."""

    row_count: int = 0
    keyed_moments: KeyedMoments | None = None  # None until there is a valid row

    @classmethod
    def from_chunk(
        cls, chunk: DesignChunk, method: Method, missing: str = "drop"
    ) -> SufficientStatistics:
        design = chunk.design
        reader = MomentReader(design, method, missing)
        moments = reader.compute_centered_moments(method)
        if moments.nobs == 0:
            return cls(design.row_count)
        keys = chunk.column_keys
        precisions = reader.table.build_precision_table(len(keys))
        float32_keys = () if precisions is None else compress(keys, precisions[0, 1:])
        weight_limits = WeightRange()
        reference = None
        if design.weights is not None and method != "cholesky":
            weight_limits = weight_range.compute_weight_range(design.weights, design.row_count)
            if weight_limits.is_extreme:
                unweighted = design._replace(weights=weight_range.equalize_weights(design.weights))
                reference = compute_design_moments(unweighted, method, missing)
        keyed_moments = KeyedMoments(
            spec=design.spec._replace(schema=None) if design.spec.schema else design.spec,
            schema=chunk.schema,
            column_keys=keys,
            float32_keys=frozenset(float32_keys),
            moments=moments,
            weight_limits=weight_limits,
            reference_moments=reference,
        )
        return cls(design.row_count, keyed_moments)

    @property
    def nobs(self) -> int:
        return self.keyed_moments.moments.nobs if self.keyed_moments else 0

    def merge(self, other: SufficientStatistics) -> SufficientStatistics:
        first = self.keyed_moments
        second = other.keyed_moments
        merged = first.merge(second) if first and second else first or second
        return SufficientStatistics(self.row_count + other.row_count, merged)

    def finalize_columns(self) -> SufficientStatistics:
        """See `KeyedMoments.finalize_columns`."""
        if self.keyed_moments is None:
            return self
        return self._replace(keyed_moments=self.keyed_moments.finalize_columns())

    def is_close(self, other: SufficientStatistics) -> bool:
        """Return whether two finalized passes read the same rows, judging by their moments."""
        first = self.keyed_moments
        second = other.keyed_moments
        if first is None or second is None or self.row_count != other.row_count:
            return False
        return first.spec.names == second.spec.names and first.moments.is_close(second.moments)

    def solve(
        self, read_precisely: Callable[[], SufficientStatistics] | None = None
    ) -> tuple[ModelSpec, Solution]:
        """Solve finalized statistics.

        `read_precisely` returns those of a pass in double-double, for the precision fallback. It
        is not needed if every chunk was read in double-double.
        """
        if self.row_count == 0:
            raise make_no_rows_error()
        if self.keyed_moments is None:
            raise make_no_valid_rows_error(self.row_count)
        keyed = self.keyed_moments
        spec = keyed.spec
        if not spec.names or (spec.intercept and INTERCEPT in spec.regressors):
            raise InputError(f"The model must have a term, and only one named {INTERCEPT!r}.")
        if self.nobs < len(spec.names):
            raise make_too_few_rows_error(self.nobs, len(spec.names))

        def get_precise_moments() -> MomentMatrix:
            nonlocal keyed
            if read_precisely:
                keyed = read_precisely().keyed_moments or keyed
            return keyed.moments

        solution = solve_moments(
            lambda: keyed.moments,
            get_precise_moments,
            intercept=spec.intercept,
            row_count=self.row_count,
            precisions=keyed.build_precision_table(),
        )
        keyed.check_weight_range(solution.factor)
        return keyed.spec, solution
