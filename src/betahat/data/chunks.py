"""The Design of each chunk of a table that is not in memory all at once."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.data.cluster_keys import encode_cluster_keys
from betahat.data.columns import ColumnBlock
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.design import Design, ModelData, ModelSpec
from betahat.data.formula import model_matrix, streaming_schema
from betahat.data.formula.evaluator import FormulaEvaluator
from betahat.data.formula.model_matrix import FactorValues, FormulaSchema
from betahat.data.formula.parser import Formula
from betahat.data.formula.state import TransformState
from betahat.data.formula.streaming_schema import StreamingSchema
from betahat.data.keys import encode_key
from betahat.data.lazy_sources import TableChunk
from betahat.data.time.streaming import ChunkTimeSpec
from betahat.data.time.time_index import TimeIndex


class DesignChunk(NamedTuple):
    """The columns and keys of one chunk."""

    data: ModelData
    column_keys: Sequence[Hashable]  # match its regressors with those of other chunks
    schema: StreamingSchema | None = None  # only in the first pass over a formula's data
    lookback_row_count: int = 0  # leading rows that belong to earlier chunks
    row_offset: int = 0  # the index in the source of the first row after those

    @property
    def design(self) -> Design:
        """The Design without the lookback rows."""
        return self.data.design.drop_first_rows(self.lookback_row_count)


class ChunkDesignBuilder(NamedTuple):
    """Evaluates a formula on chunks. It is pickled and sent to Dask workers."""

    formula: Formula
    caller_objects: dict[str, Any]  # the variables that the formula takes from the user's scope
    weights: Any  # None, a column name or, for a single chunk, a column
    cluster_key_names: tuple[str, ...]  # a row in which one of these keys is missing is dropped
    missing: str
    time: ChunkTimeSpec | None = None

    def build_with_observed_levels(
        self, chunk: TableChunk, get_namespace: Callable[[], Mapping[str, Any]] = dict
    ) -> DesignChunk:
        """Return a first-pass chunk, which has a dummy for each level that occurs in it."""
        transform_state = TransformState(dict(self.caller_objects), {}, {})
        evaluator = self._make_evaluator(chunk, transform_state, get_namespace)
        values, response, weights = self._evaluate_factors(evaluator)
        if chunk.row_offset == 0:
            evaluator.table.check_training_columns()
        schema, column_keys, names, regressors = streaming_schema.expand_all_levels(
            self.formula, values, evaluator, [response], weights
        )
        spec = ModelSpec(
            response=self.formula.responses[0].name,
            regressors=tuple(names),
            intercept=self.formula.intercept,
            is_weighted=self.weights is not None,
            schema=FormulaSchema(self.formula, evaluator.transform_state, (), ()),
            has_named_regressors=True,
            library=evaluator.table.library,
        )
        design = Design(spec, regressors, [response], weights, evaluator.time_index.row_count)
        data = ModelData(design.drop_first_rows(chunk.overlap_row_count))
        row_offset = chunk.row_offset + chunk.overlap_row_count
        return DesignChunk(data, column_keys, schema, row_offset=row_offset)

    def build_for_model(
        self, chunk: TableChunk, spec: ModelSpec, lookback: int, key_names: Sequence[str] = ()
    ) -> DesignChunk:
        """Return a chunk with the columns of the fitted `spec`, up to `lookback` earlier rows, and
        the cluster keys `key_names`.
        """
        assert spec.schema
        evaluator = self._make_evaluator(chunk, spec.schema.transform_state, get_namespace=None)
        values, response, weights = self._evaluate_factors(evaluator)
        _, regressors, _ = model_matrix.expand_terms(spec.schema.coded_terms, values, evaluator)
        row_count = evaluator.time_index.row_count
        lookback_row_count = min(chunk.overlap_row_count, lookback)
        start = chunk.overlap_row_count - lookback_row_count
        design = Design(spec, regressors, [response], weights, row_count).drop_first_rows(start)
        cluster_keys = [
            encode_key(evaluator.table.get_native_column(name), name, row_count)
            for name in key_names
        ]
        if start:
            cluster_keys = [key.select_rows(np.arange(start, row_count)) for key in cluster_keys]
        time_index = None
        if self.time and lookback:
            time_index = self.time.build_time_index(DataFrameAdapter(chunk.table[start:]), 0)
        return DesignChunk(
            ModelData(design, time_index=time_index, cluster_keys=cluster_keys),
            column_keys=range(len(regressors)),
            lookback_row_count=lookback_row_count,
            row_offset=chunk.row_offset + chunk.overlap_row_count,
        )

    def _make_evaluator(
        self,
        chunk: TableChunk,
        transform_state: TransformState,
        get_namespace: Callable[[], Mapping[str, Any]] | None,
    ) -> FormulaEvaluator:
        table = DataFrameAdapter(chunk.table)
        if self.time:
            time_index = self.time.build_time_index(table, chunk.row_offset)
        else:
            time_index = TimeIndex(table.count_rows(), "chunk", offset=chunk.row_offset)
        return FormulaEvaluator(
            table, transform_state, time_index, get_namespace, level_check_rows=slice(0)
        )

    def _evaluate_factors(
        self, evaluator: FormulaEvaluator
    ) -> tuple[FactorValues, ColumnBlock, ColumnBlock | None]:
        """Return the values of the formula's factors, the response and the weights."""
        table = evaluator.table
        response = model_matrix.evaluate_response(self.formula.responses[0], evaluator)
        key_columns = [(name, table.get_native_column(name)) for name in self.cluster_key_names]
        _, (response,) = encode_cluster_keys(key_columns, [response], self.missing)
        weights = self.weights
        if isinstance(weights, str):
            weights = table.get_numeric_column(weights)
        values = model_matrix.evaluate_factors(self.formula.terms, evaluator)
        other_columns = [response] if weights is None else [response, weights]
        columns = model_matrix.list_validity_columns(values, other_columns)
        model_matrix.check_row_counts(columns, evaluator.time_index.row_count)
        return values, response, weights
