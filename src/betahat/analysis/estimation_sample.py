"""Access to the rows and variables that a Fit was estimated on."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from betahat.data.columns import Array, ColumnBlock, Floats, LookupColumn, as_floats, split_columns
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.formula import model_matrix
from betahat.data.formula.contrasts import CategoryCoding
from betahat.data.formula.evaluator import FormulaEvaluator
from betahat.data.formula.expressions import (
    get_syntax_tree,
    list_factor_variables,
    list_operations,
    list_term_variables,
    split_call,
    unparse_expression,
)
from betahat.data.formula.model_matrix import FormulaSchema
from betahat.data.formula.parser import Factor, Term
from betahat.data.formula.state import EvaluationCache
from betahat.data.formula.temporal import TemporalArray
from betahat.data.key_conversion import normalize_key_value
from betahat.data.keys import factorize_key
from betahat.data.time.time_index import TimeIndex
from betahat.engine.row_validation import make_data_modified_error
from betahat.errors import InputError
from betahat.results.base_fit import BaseFit, get_least_squares_state, get_state
from betahat.results.fit import Fit
from betahat.validation import format_suggestion


def list_variables_by_term(fit: BaseFit) -> list[list[str]]:
    """Return the variable names in each term. Without a formula, each regressor is a term."""
    spec = get_state(fit).spec
    if (schema := spec.schema) is None:
        return [[name] for name in spec.regressors]
    caller_objects = schema.transform_state.caller_objects
    return [
        [name for name in list_term_variables(term) if name not in caller_objects]
        for term in schema.formula.terms
    ]


def list_model_variables(fit: BaseFit) -> list[str]:
    """Return the distinct variable names in the terms, in order of appearance."""
    return list(dict.fromkeys(name for names in list_variables_by_term(fit) for name in names))


def _find_factors(fit: Fit, variable: str) -> list[Factor]:
    """Return the formula's factors that mention `variable`."""
    schema = get_state(fit).spec.schema
    formula_terms = schema.formula.terms if schema else ()
    return [
        factor
        for term in formula_terms
        for factor in term.factors
        if variable in list_factor_variables(factor)
    ]


def _find_category(fit: Fit, variable: str) -> CategoryCoding | None:
    """Return the coding whose levels are the values of `variable`, as in g or C(g)."""
    if (schema := get_state(fit).spec.schema) is None:
        return None
    codings = schema.transform_state.category_codings
    for factor in _find_factors(fit, variable):
        node = get_syntax_tree(factor)
        while split_call(node)[0] in ("C", "I") and split_call(node)[1]:
            node = split_call(node)[1][0]
        is_variable = factor.is_column or unparse_expression(node).strip("`") == variable
        if is_variable and factor.text in codings:
            return codings[factor.text]
    return None


def _has_comparison(factor: Factor) -> bool:
    return "compare" in list_operations(Term("", (factor,)))


def _is_binning(fit: Fit, factor: Factor) -> bool:
    """Whether `factor` is categorical and has no comparison, as in C(x // 10)."""
    schema = get_state(fit).spec.schema
    return bool(
        schema
        and factor.text in schema.transform_state.category_codings
        and not _has_comparison(factor)
    )


def is_only_binned(fit: Fit, variable: str) -> bool:
    """Whether `variable` appears only in categorical factors, as in C(x // 10)."""
    factors = _find_factors(fit, variable)
    return bool(factors) and all(_is_binning(fit, factor) for factor in factors)


def find_terms_using(fit: BaseFit, variable: str) -> list[int]:
    """Return the indices of the terms that use `variable`. Raises InputError if there are none."""
    term_indices = [i for i, names in enumerate(list_variables_by_term(fit)) if variable in names]
    if not term_indices:
        raise InputError(
            f"No term of the model uses {variable!r}. "
            + format_suggestion(str(variable), list_model_variables(fit), "variables")
        )
    return term_indices


class EstimationSample:
    """The rows used by a Fit.

    The constructor raises InputError unless `fit` is a least-squares fit whose rows are in memory
    and unmodified.

    Attributes:
        state: The internal interface of `fit`.
        data: The columns and keys of all the input rows, before any demeaning. For one group of a
            batch, they are those of the whole call.
        design: `data.design`.
        is_group: Whether the fit has a copy of one group's rows.
        fit_row_indices: The indices of the rows used, among the fit's own rows.
        row_indices: The indices of the same rows in `design`.
        regressors: The columns of `design`, without the intercept.
    """

    def __init__(self, fit: BaseFit) -> None:
        self.state = get_least_squares_state(fit)
        assert isinstance(fit, Fit)
        self.fit = fit
        if fit.ndropped:
            self.fit_row_indices = np.flatnonzero(~np.isnan(self.state.compute_residuals()))
        else:
            self.state.check_unmodified()
            self.fit_row_indices = np.arange(self.state.solution.row_count)
        self.data = self.state.get_in_memory_rows().data
        self.is_group = self.data.parent_selection is not None
        self.row_indices = self.fit_row_indices
        if self.data.parent_selection:
            self.data, parent_rows = self.data.parent_selection
            self.row_indices = parent_rows[self.fit_row_indices]
        self.design = self.data.design
        self.regressors = split_columns(self.design.regressors)
        self._variables: dict[str, Array] = {}

    def get_values(self, column: ColumnBlock) -> Floats:
        """Return the values of `column` on the rows used, as a slice if those are contiguous."""
        first_row, last_row = self.row_indices[[0, -1]]
        if not self.is_group and last_row - first_row < len(self.row_indices):
            return as_floats(column)[first_row : last_row + 1]
        return as_floats(column, self.row_indices)

    @property
    def response(self) -> Floats:
        return self.get_values(self.response_column)

    @property
    def response_column(self) -> ColumnBlock:
        return split_columns(self.design.responses)[0]

    @property
    def weights(self) -> Floats | None:
        return None if self.design.weights is None else self.get_values(self.design.weights)

    def build_row_weights(self) -> Floats:
        """Return a weight for each input row: 0 if the fit excluded the row."""
        weights = np.zeros(self.design.row_count)
        weights[self.row_indices] = 1 if self.weights is None else self.weights
        return weights

    @cached_property
    def _formula_inputs(self) -> tuple[FormulaSchema, DataFrameAdapter, TimeIndex]:
        """The formula's schema, table and time index, verified to reproduce the fitted columns."""
        schema = self.state.spec.schema
        table = self.data.table
        time_index = self.data.time_index
        assert schema
        assert table
        assert time_index
        transform_state = schema.transform_state
        evaluator = FormulaEvaluator(
            table, transform_state, time_index, level_check_rows=self.row_indices
        )
        for term_index, term in enumerate(schema.formula.terms):
            # The constructor has verified the columns that the fit reads directly from the table.
            is_table_column = (
                term.factors == (Factor(term.name, True),)
                and term.name in self.state.spec.regressors
            )
            is_repeatable = all(transform_state.is_repeatable(f.text) for f in term.factors)
            if is_table_column or not is_repeatable:
                continue
            columns = model_matrix.build_regressors(schema, evaluator, [term_index])
            for j, column in zip(schema.get_term_columns(term_index), columns, strict=True):
                expected = self.get_values(self.regressors[j])
                actual = self.get_values(column)
                if np.array_equal(actual, expected):
                    continue
                if not (np.abs(actual - expected) <= 1e-12 * np.abs(expected).max()).all():
                    raise make_data_modified_error()
        return schema, table, time_index

    def make_evaluator(
        self,
        column_overrides: Mapping[str, Array] | None = None,
        evaluation_cache: EvaluationCache | None = None,
    ) -> FormulaEvaluator:
        """Return an evaluator of the formula on the input rows, with the fitted transforms."""
        schema, table, time_index = self._formula_inputs
        return FormulaEvaluator(
            table,
            schema.transform_state,
            time_index,
            column_overrides=column_overrides,
            evaluation_cache=evaluation_cache,
            level_check_rows=self.row_indices,
        )

    def load_variable(self, name: str) -> Array:
        """Return a variable on all the input rows, as floats or labels. The result is cached."""
        if name not in self._variables:
            if self.state.spec.schema is None:
                column = as_floats(self.get_column(name))
            else:
                column = np.asarray(self.make_evaluator().read_values(name))
            self._variables[name] = column
        return self._variables[name]

    def get_column(self, name: str) -> ColumnBlock:
        """Return a numeric variable on all the input rows, without converting it."""
        if self.state.spec.schema is None:
            return self.regressors[self.state.spec.regressors.index(name)]
        table = self._formula_inputs[1]
        return table.get_numeric_column(name) if name in table else self.load_variable(name)

    @property
    def variable_names(self) -> list[str]:
        """The variables that the terms use."""
        return list_model_variables(self.fit)

    def get_nonmissing_values(self, name: str) -> Floats:
        """Return a numeric variable's values on the rows used, without the missing ones."""
        values = self.get_values(self.load_variable(name))
        return values[~np.isnan(values)] if np.isnan(values.max()) else values

    def has_labels(self, name: str) -> bool:
        """Whether a variable has a text or categorical dtype."""
        if self.state.spec.schema is None:
            return False
        table = self._formula_inputs[1]
        if name in table:
            return table.is_text_or_categorical(name)
        return self.load_variable(name).dtype == object

    def has_dates(self, name: str) -> bool:
        """Whether a variable of the formula contains dates, of any dtype."""
        if self.state.spec.schema is None or self.has_labels(name):
            return False
        value = self.make_evaluator().load_variable(name)
        return isinstance(value, TemporalArray) and value.type.is_date

    def is_category(self, name: str) -> bool:
        """Whether a variable has labels, or is coded as categorical by the formula."""
        return self.has_labels(name) or _find_category(self.fit, name) is not None

    def is_binary(self, name: str) -> bool:
        """Whether a variable is numeric, and all its values are 0 or 1."""
        if self.has_labels(name):
            return False
        values = self.get_nonmissing_values(name)
        # The first 100 values rule out most variables without a full pass.
        return all(((part == 0) | (part == 1)).all() for part in (values[:100], values))

    def is_discrete(self, name: str) -> bool:
        """Whether a variable's mean is not a meaningful value at which to evaluate the model."""
        factors = _find_factors(self.fit, name)
        if self.is_category(name) or is_only_binned(self.fit, name):
            return True
        if any(_has_comparison(f) or _is_binning(self.fit, f) for f in factors):
            return self.is_binary(name)
        return False

    def find_levels(self, name: str) -> dict[Any, Array]:
        """Map each observed level to an array of length 1, with the reference level first."""
        key = self.make_evaluator().load_key(name)
        rows = self.row_indices[factorize_key(key.sort_keys[self.row_indices]).first_row_indices]
        values = key.take_values(rows)
        if values.dtype.kind not in "Mm" and self.has_labels(name):
            values = values.astype(object)
        arrays = {normalize_key_value(value): values[i : i + 1] for i, value in enumerate(values)}
        if (category := _find_category(self.fit, name)) is None:
            return arrays
        levels = [level for level in category.levels if level in arrays]
        reference = category.get_reference_level()
        levels.sort(key=lambda level: level != reference)
        return {level: arrays[level] for level in levels}

    def find_mode(self, name: str) -> Any:
        """Return a variable's value with the greatest total weight."""
        key = self.make_evaluator().load_key(name)
        levels = factorize_key(key.sort_keys[self.row_indices])
        level_count = len(levels.first_row_indices)
        totals = np.bincount(levels.ranks[levels.codes], self.weights)[:level_count]
        return key.take_values(self.row_indices[levels.first_row_indices[[totals.argmax()]]])[0]

    @cached_property
    def _normalized_weights(self) -> Floats | None:
        """The weights of the rows used, normalized to sum to 1."""
        if (weights := self.weights) is None:
            return None
        scaled = weights / weights.max()
        return np.asarray(scaled / scaled.sum())

    def compute_variable_mean(self, name: str) -> float:
        """Return the weighted mean of a numeric variable's values that are not missing."""
        values = self.get_values(self.load_variable(name))
        if not math.isnan(mean := self._compute_mean(values)):
            return mean
        return self._compute_mean(np.nan_to_num(values)) / self._compute_mean(~np.isnan(values))

    def compute_means(self, columns: Iterable[ColumnBlock]) -> list[float]:
        """Return each column's weighted mean. The dummies of one category share one pass."""
        means = []
        previous_column = None
        totals = np.zeros(0)
        for column in columns:
            if not (isinstance(column, LookupColumn) and column.lookup.ndim == 1):
                means.append(self._compute_mean(self.get_values(column)))
                continue
            if not (
                previous_column
                and previous_column.codes is column.codes
                and previous_column.base is column.base
            ):
                totals = self._sum_by_code(column)
                previous_column = column
            means.append(float(np.sum(totals * column.lookup)))
        return means

    def _sum_by_code(self, column: LookupColumn) -> Floats:
        """Return each code's contribution to the weighted mean of the column's base."""
        weights = self._normalized_weights
        if column.base is not None:
            base = self.get_values(column.base)
            weights = base if weights is None else base * weights
        totals = np.bincount(column.codes[self.row_indices], weights, len(column.lookup))
        return np.asarray(
            totals / (len(self.row_indices) if self._normalized_weights is None else 1)
        )

    def _compute_mean(self, values: Array) -> float:
        if self._normalized_weights is None:
            return float(values.mean())
        return float(np.sum(values * self._normalized_weights))
