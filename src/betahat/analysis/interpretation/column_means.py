"""Weighted means of a fit's columns, and of their derivatives, with some variables fixed."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from betahat.analysis.derivatives.formula_derivatives import DifferentiatingEvaluator
from betahat.analysis.estimation_sample import EstimationSample, list_variables_by_term
from betahat.analysis.interpretation.evaluation_points import EvaluationPoint
from betahat.data.columns import Array, ColumnBlock, Floats, as_floats
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.formula import model_matrix
from betahat.data.formula.evaluator import FormulaEvaluator
from betahat.data.formula.expressions import TIME_FUNCTIONS, list_called_names
from betahat.data.formula.state import EvaluationCache
from betahat.data.time.time_index import TimeIndex
from betahat.errors import InputError


class ColumnAverager:
    """Computes rows of means, aligned with the fit's `names` and 0 outside the selected terms.

    A term whose variables are all fixed by `point` is constant, so it is evaluated on one row.
    """

    def __init__(self, sample: EstimationSample) -> None:
        self._sample = sample
        self._schema = sample.state.spec.schema
        self._term_columns = sample.state.spec.list_terms()
        self._term_variables = list_variables_by_term(sample.fit)

    def average_columns(
        self,
        term_indices: Sequence[int],
        point: EvaluationPoint,
        lag_cache: EvaluationCache | None = None,
    ) -> Floats:
        """Return the mean of each column. `lag_cache` is a result of `record_lags`."""
        row = np.zeros(len(self._sample.fit.names))
        for term_index in term_indices:
            is_constant = self._is_constant(term_index, point)
            if not point.keys() & self._term_variables[term_index]:
                offset = self._sample.state.spec.intercept
                blocks = [
                    self._sample.regressors[j - offset] for j in self._term_columns[term_index][1]
                ]
            elif self._schema is None:
                is_constant = True
                blocks = [point[self._term_variables[term_index][0]]]
            elif is_constant:
                evaluator = FormulaEvaluator(
                    DataFrameAdapter(point), self._schema.transform_state, TimeIndex(1, "new")
                )
                blocks = model_matrix.build_regressors(self._schema, evaluator, [term_index])
            else:
                evaluator = self._sample.make_evaluator(self._broadcast_point(point), lag_cache)
                blocks = model_matrix.build_regressors(self._schema, evaluator, [term_index])
            self._add_means(row, term_index, blocks, is_constant)
        return row

    def record_lags(self, term_indices: Sequence[int], point: EvaluationPoint) -> EvaluationCache:
        """Return a cache of the lags at `point`, to keep them fixed while a variable changes."""
        lag_cache = EvaluationCache({}, includes_comparisons=False)
        if self._schema and (time_term_indices := [i for i in term_indices if self._uses_time(i)]):
            model_matrix.build_regressors(
                self._schema,
                self._sample.make_evaluator(self._broadcast_point(point), lag_cache),
                time_term_indices,
            )
        return lag_cache

    def average_derivatives(
        self, term_indices: Sequence[int], variable: str, point: EvaluationPoint
    ) -> Floats:
        """Return the mean derivative of each column in `variable`."""
        row = np.zeros(len(self._sample.fit.names))
        if self._schema is None:
            row[[self._term_columns[term_index][1][0] for term_index in term_indices]] = 1
            return row
        transform_state = self._schema.transform_state
        scale = self._estimate_scale(variable)
        sample_evaluator = self._sample.make_evaluator()
        all_rows_evaluator = DifferentiatingEvaluator(
            table=sample_evaluator.table,
            transform_state=transform_state,
            time_index=sample_evaluator.time_index,
            variable=variable,
            scale=scale,
            column_overrides=self._broadcast_point(point),
            required_rows=self._sample.row_indices,
        )
        one_row_evaluator = DifferentiatingEvaluator(
            table=DataFrameAdapter(point),
            transform_state=transform_state,
            time_index=TimeIndex(1, "new"),
            variable=variable,
            scale=scale,
        )
        for term_index in term_indices:
            is_constant = self._is_constant(term_index, point)
            evaluator = one_row_evaluator if is_constant else all_rows_evaluator
            for blocks in evaluator.differentiate_term(self._schema, term_index):
                self._add_means(row, term_index, blocks, is_constant)
        return row / scale

    def _estimate_scale(self, variable: str) -> float:
        """Return a power of two near the variable's mean absolute deviation."""
        values = self._sample.get_nonmissing_values(variable)
        subsample = values[:: len(values) // 1000 + 1]
        deviation = np.abs(subsample - np.median(subsample)).mean()
        scale = deviation or np.ptp(values) or abs(values[0]) or 1.0
        return math.ldexp(0.5, math.frexp(scale)[1])

    def _uses_time(self, term_index: int) -> bool:
        return bool(
            self._schema
            and list_called_names(self._schema.formula.terms[term_index]) & TIME_FUNCTIONS
        )

    def _is_constant(self, term_index: int, point: EvaluationPoint) -> bool:
        """Whether `point` alone determines the term's value, so that one row is sufficient."""
        names = self._term_variables[term_index]
        if not names or self._uses_time(term_index) or not point.keys() >= set(names):
            return False
        if self._sample.is_group:  # transform state is by group
            return False
        # A fixed date is a number of days. Its type and time zone come from the fit's table.
        return not any(map(self._sample.has_dates, names))

    def _broadcast_point(self, point: EvaluationPoint) -> dict[str, Array]:
        row_count = self._sample.design.row_count
        return {name: np.broadcast_to(value, row_count) for name, value in point.items()}

    def _add_means(
        self, row: Floats, term_index: int, blocks: Iterable[ColumnBlock], is_constant: bool
    ) -> None:
        """Add the mean of each of a term's `blocks` to its entry in `row`."""
        name, columns = self._term_columns[term_index]
        with np.errstate(all="ignore"):
            if is_constant:
                means = [as_floats(block)[0] for block in blocks]
            else:
                means = self._sample.compute_means(blocks)
        if not np.isfinite(means).all():
            raise InputError(
                f"{name} is missing or infinite where the effect is evaluated. Pass at= with "
                "values inside its domain."
            )
        row[list(columns)] += means
