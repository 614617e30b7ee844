"""Expand a formula on chunked data, whose levels are known only after the last chunk.

Each chunk is expanded with an indicator for every level that it contains. Each column has a key,
by which the moments of different chunks are added. After the last chunk, `finalize_schema`
expresses the model's regressors as linear combinations of those columns.
"""

from collections.abc import Hashable, Sequence
from functools import partial, reduce
from itertools import chain, compress, product
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from betahat.data.columns import ColumnBlock, Floats, find_valid_rows
from betahat.data.dtypes import has_categorical_dtype
from betahat.data.formula import contrasts, model_matrix
from betahat.data.formula.column_reader import TextSample, check_text_samples
from betahat.data.formula.contrasts import CategoricalFactor
from betahat.data.formula.evaluator import FormulaEvaluator, NumericFactor
from betahat.data.formula.model_matrix import CodedTerm, FactorValues, FormulaSchema
from betahat.data.formula.operator_checks import MAX_COLUMNS
from betahat.data.formula.parser import Factor, Formula
from betahat.data.formula.state import ColumnType, TransformState
from betahat.data.formula.temporal import TemporalType
from betahat.data.keys import encode_key, find_first_valid_rows
from betahat.data.text import get_text_sort_key
from betahat.errors import InputError

# The caller's objects of these types must have the same value in every chunk.
_CONSTANT_TYPES = (str, Number, list, tuple, np.ndarray)


class ObservedLevels(NamedTuple):
    """The levels of a categorical factor in the chunks read so far.

    Attributes:
        levels: The levels that occur in valid rows.
        ranks: Each level's position in the order of a categorical dtype. None for other dtypes,
            or if the chunks disagree on the order.
        contrasts: The `contrasts` argument of `C()`, or None.
        declared_levels: The `levels` argument of `C()`, or None.
    """

    levels: frozenset[Any]
    ranks: dict[Any, int] | None
    contrasts: Any
    declared_levels: Any

    def merge(self, other: ObservedLevels) -> ObservedLevels:
        """Return the union with the levels of later chunks."""
        ranks = None
        if self.ranks is not None and other.ranks is not None:
            level_rank_pairs = {*self.ranks.items(), *other.ranks.items()}
            merged_ranks = dict(level_rank_pairs)
            if len(level_rank_pairs) == len(merged_ranks) == len(set(merged_ranks.values())):
                ranks = merged_ranks  # Levels and ranks are still one-to-one.
        levels = self.levels | other.levels
        if set(map(type, chain(self.levels, other.levels))) == {int, float}:
            # Promote the integers, as concatenating the chunks would.
            levels = frozenset(float(level) if float(level) == level else level for level in levels)
        return self._replace(levels=levels, ranks=ranks)


# The column names of a numeric factor, or the levels of a categorical one.
type _FactorSchema = list[str] | ObservedLevels


class StreamingSchema(NamedTuple):
    """What the chunks read so far determine about a formula's columns.

    Attributes:
        formula: The parsed formula.
        caller_objects: As in TransformState.
        factor_schemas: Each factor's column names or levels.
        column_types: As in TransformState.
        text_samples: By column name, the text values whose check is deferred.
    """

    formula: Formula
    caller_objects: dict[str, Any]
    factor_schemas: dict[Factor, _FactorSchema]
    column_types: dict[str, ColumnType]
    text_samples: dict[str, TextSample]

    def merge(self, other: StreamingSchema) -> StreamingSchema:
        """Return this schema combined with that of later chunks.

        Raises:
            InputError: The chunks differ in a factor's type or in the value of a constant.
        """
        for name, value in self.caller_objects.items():
            other_value = other.caller_objects.get(name, value)
            is_comparable = other_value is not value and isinstance(value, _CONSTANT_TYPES)
            if is_comparable and str(value) != str(other_value):
                raise InputError(
                    f"The formula's variable {name!r} has a different value in some chunks. Keep "
                    "it constant."
                )
        for name, column_type in self.column_types.items():
            other_type = other.column_types.get(name, column_type)
            if isinstance(column_type, TemporalType) and str(column_type) != str(other_type):
                raise InputError(
                    f"{name!r} has {column_type} in some chunks and {other_type} in others. Use "
                    "the same type in every chunk."
                )
        text_samples = other.text_samples | self.text_samples
        for name in self.text_samples.keys() & other.text_samples.keys():
            text_samples[name] = self.text_samples[name].merge(other.text_samples[name], name)
        factor_schemas = dict(self.factor_schemas)
        for factor, first in self.factor_schemas.items():
            second = other.factor_schemas[factor]
            if not _have_same_type(first, second):
                check_text_samples(text_samples)
                raise InputError(
                    f"{factor.name} has different types in different chunks. Use the same type in "
                    "every chunk."
                )
            if isinstance(first, ObservedLevels) and isinstance(second, ObservedLevels):
                factor_schemas[factor] = first.merge(second)
        return StreamingSchema(
            formula=self.formula,
            caller_objects=other.caller_objects | self.caller_objects,
            factor_schemas=factor_schemas,
            column_types=other.column_types | self.column_types,
            text_samples=text_samples,
        )

    @property
    def categorical_factors(self) -> set[Factor]:
        return {
            factor
            for factor, factor_schema in self.factor_schemas.items()
            if isinstance(factor_schema, ObservedLevels)
        }


def _have_same_type(first: _FactorSchema, second: _FactorSchema) -> bool:
    """Return whether both have the same numeric columns, or both have text or non-text levels."""
    if not (isinstance(first, ObservedLevels) and isinstance(second, ObservedLevels)):
        return first == second
    first_text_flags = {isinstance(level, str) for level in first.levels}
    second_text_flags = {isinstance(level, str) for level in second.levels}
    return not first_text_flags.isdisjoint(second_text_flags)


def _get_level_sort_key(level: Any) -> tuple[bool, Any]:
    """Return a key that sorts numbers before text, since a categorical dtype may have both."""
    return (True, get_text_sort_key(level)) if isinstance(level, str) else (False, level)


def expand_all_levels(
    formula: Formula,
    factor_values: FactorValues,
    evaluator: FormulaEvaluator,
    required_columns: list[ColumnBlock],
    weights: ColumnBlock | None,
) -> tuple[StreamingSchema, list[Hashable], list[str], list[ColumnBlock]]:
    """Expand one chunk, with an indicator for every level that occurs in a valid row.

    A valid row has a positive weight, and no missing value in any factor or in `required_columns`.

    Returns:
        The chunk's schema, and the keys, names and values of its columns.
    """
    transform_state = evaluator.transform_state
    validity_columns = model_matrix.list_validity_columns(factor_values, required_columns)
    get_valid_mask = partial(find_valid_rows, validity_columns, weights)
    factor_schemas: dict[Factor, _FactorSchema] = {}
    labels_by_factor: dict[Factor, Sequence[Any]] = {}
    for factor, value in factor_values.items():
        if isinstance(value, NumericFactor):
            factor_schemas[factor] = value.names
            labels_by_factor[factor] = value.names
            continue
        all_levels = value.list_levels()
        has_valid_row = find_first_valid_rows(value.levels, get_valid_mask) >= 0
        valid_levels = list(compress(all_levels, has_valid_row))
        ranks = None
        if has_categorical_dtype(value.key.column):
            sort_keys = value.key.sort_keys[value.levels.first_row_indices].tolist()
            ranks = dict(zip(all_levels, sort_keys, strict=True))
        factor_schemas[factor] = ObservedLevels(
            frozenset(valid_levels), ranks, value.contrasts, value.declared_levels
        )
        labels_by_factor[factor] = valid_levels
        transform_state.category_codings[factor.text] = contrasts.build_full_coding(valid_levels)
    schema = StreamingSchema(
        formula=formula,
        caller_objects=transform_state.caller_objects,
        factor_schemas=factor_schemas,
        column_types=transform_state.column_types,
        text_samples=evaluator.column_reader.text_samples,
    )
    if not all(labels_by_factor.values()):
        # No row is valid, so a factor has no dummies to mark its missing rows. Return the
        # validity columns instead.
        names = [
            name
            for factor, value in factor_values.items()
            for name in (value.names if isinstance(value, NumericFactor) else [factor.name])
        ]
        return schema, list(names), names, model_matrix.list_validity_columns(factor_values, [])
    coded_terms = list(
        chain.from_iterable(model_matrix.choose_term_codings(formula, schema.categorical_factors))
    )
    full_terms = [[tuple((factor, False) for factor, _ in term) for term in coded_terms]]
    model_matrix.check_expanded_width(full_terms, factor_values, transform_state)
    names, columns, _ = model_matrix.expand_terms(full_terms, factor_values, evaluator)
    column_keys = [key for term in coded_terms for key in _list_column_keys(term, labels_by_factor)]
    return schema, column_keys, names, columns


def _list_column_keys(
    coded_term: CodedTerm, labels_by_factor: dict[Factor, Sequence[Any]]
) -> list[Hashable]:
    """Return a key for each fully coded column of `coded_term`, in the order of `expand_terms`.

    Args:
        labels_by_factor: Each factor's levels, or its column names if it is numeric.
    """
    factor_labels = (labels_by_factor[factor] for factor, _ in reversed(coded_term))
    return [(coded_term, labels) for labels in product(*factor_labels)]


def finalize_schema(
    schema: StreamingSchema, column_keys: Sequence[Hashable], evaluator: FormulaEvaluator
) -> tuple[FormulaSchema, list[str], Floats]:
    """Choose each factor's coding, after the last chunk.

    Args:
        schema: The merged schema of all the chunks.
        column_keys: The keys of the accumulated columns.
        evaluator: An evaluator on an empty table. Its `transform_state` is replaced.

    Returns:
        The formula's schema, its regressor names, and a matrix whose row i has the coefficients of
        regressor i as a linear combination of the accumulated columns.
    """
    check_text_samples(schema.text_samples)
    transform_state = TransformState(dict(schema.caller_objects), column_types=schema.column_types)
    evaluator.transform_state = transform_state
    categorical_factors = schema.categorical_factors
    empty_values: FactorValues = {}
    labels_by_factor: dict[Factor, Sequence[Any]] = {}
    for factor, factor_schema in schema.factor_schemas.items():
        if isinstance(factor_schema, ObservedLevels):
            ranks = factor_schema.ranks
            get_sort_key = ranks.__getitem__ if ranks else _get_level_sort_key
            coding = contrasts.infer_coding(
                factor.name,
                sorted(factor_schema.levels, key=get_sort_key),
                contrasts=factor_schema.contrasts,
                declared_levels=factor_schema.declared_levels,
                has_other_effects=len(categorical_factors) > 1,
            )
            transform_state.category_codings[factor.text] = coding
            labels_by_factor[factor] = coding.levels
            empty_key = encode_key(np.zeros(0), factor.text, 0)
            empty_values[factor] = contrasts.build_categorical_factor(empty_key)
        else:
            labels_by_factor[factor] = factor_schema
            empty_values[factor] = NumericFactor(factor_schema, [np.zeros(0)] * len(factor_schema))
    coded_terms = model_matrix.choose_term_codings(schema.formula, categorical_factors)
    model_matrix.check_expanded_width(coded_terms, empty_values, transform_state)
    names, _, term_stops = model_matrix.expand_terms(coded_terms, empty_values, evaluator)

    def build_coding_matrix(factor: Factor, is_reduced: bool, is_interaction: bool) -> Floats:
        """Return the matrix that maps the factor's fully coded columns to its final ones."""
        if not isinstance(empty_values[factor], CategoricalFactor):
            return np.eye(len(labels_by_factor[factor]))
        coding = transform_state.category_codings[factor.text]
        level_indices = np.arange(len(coding.levels))
        dummies = contrasts.build_dummies(
            factor.name, coding, level_indices, is_reduced=is_reduced, is_interaction=is_interaction
        )
        return np.array([dummy.lookup_table for dummy in dummies])

    # The extra last column receives the combinations of levels that occur in no row.
    coefficients = np.zeros((len(names), len(column_keys) + 1))
    indices_by_key = {key: index for index, key in enumerate(column_keys)}
    row_start = 0
    for coded_term in chain.from_iterable(coded_terms):
        coding_matrices: list[Any] = [
            build_coding_matrix(factor, is_reduced, is_interaction=len(coded_term) > 1)
            for factor, is_reduced in reversed(coded_term)
        ]
        term_matrix = reduce(np.kron, coding_matrices)
        term_keys = _list_column_keys(coded_term, labels_by_factor)
        column_indices = [indices_by_key.get(key, -1) for key in term_keys]
        coefficients[row_start : row_start + len(term_matrix), column_indices] = term_matrix
        row_start += len(term_matrix)
    formula_schema = FormulaSchema(schema.formula, transform_state, coded_terms, term_stops)
    return formula_schema, names, coefficients[:, :-1]


def check_column_count(column_keys: Sequence[Hashable]) -> None:
    """Raise InputError if more than MAX_COLUMNS columns have been accumulated."""
    if len(column_keys) > MAX_COLUMNS:
        raise InputError(
            f"The categorical terms have expanded to {len(column_keys):,} columns so far, which "
            f"exceeds the limit of {MAX_COLUMNS:,}. Use a key with fewer levels."
        )
