"""Expand a formula's terms to columns.

Numeric table columns are not copied, and dummy columns are lookups on the category codes.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from itertools import chain, combinations, compress, product
from typing import Any, NamedTuple

import numpy as np

from betahat.data.columns import (
    Array,
    ColumnBlock,
    Integers,
    LookupColumn,
    as_floats,
    find_valid_rows,
)
from betahat.data.formula import contrasts
from betahat.data.formula.column_reader import check_text_samples
from betahat.data.formula.contrasts import CategoricalFactor, DummyColumn
from betahat.data.formula.evaluator import FormulaEvaluator, NumericFactor
from betahat.data.formula.expressions import get_coded_variable
from betahat.data.formula.operator_checks import MAX_COLUMNS
from betahat.data.formula.parser import Factor, Formula, Term
from betahat.data.formula.state import TransformState
from betahat.data.keys import find_first_valid_rows
from betahat.errors import InputError
from betahat.validation import make_infinite_value_error

# A product of factors that forms consecutive columns of a term, as (factor, is_reduced) pairs. A
# reduced categorical factor is coded by its contrasts, and a full one has a column for each level.
CodedTerm = tuple[tuple[Factor, bool], ...]
FactorValues = dict[Factor, NumericFactor | CategoricalFactor]
# A column's name, its values, and for a DummyColumn the factor whose codes index its lookup table.
type _FactorColumn = tuple[str, ColumnBlock | DummyColumn, CategoricalFactor | None]


class FormulaSchema(NamedTuple):
    """A formula with everything inferred from the training data, to build its columns again.

    Attributes:
        formula: The parsed formula.
        transform_state: The levels, transform parameters and caller's objects.
        coded_terms: For each term, the products that form its columns.
        term_stops: For each term, the index after its last regressor.
    """

    formula: Formula
    transform_state: TransformState
    coded_terms: tuple[tuple[CodedTerm, ...], ...]
    term_stops: tuple[int, ...]

    def get_term_columns(self, term_index: int) -> range:
        """Return the indices of a term's regressors, not counting the intercept."""
        start = self.term_stops[term_index - 1] if term_index else 0
        return range(start, self.term_stops[term_index])

    def get_reference_levels(self) -> dict[str, Any]:
        """Return the reference level of each categorical factor that omits one, by name."""
        reference_levels = {
            factor.name: self.transform_state.category_codings[factor.text].get_reference_level()
            for coded_term in chain.from_iterable(self.coded_terms)
            for factor, is_reduced in coded_term
            if is_reduced
        }
        return {name: level for name, level in reference_levels.items() if level is not None}


def evaluate_response(term: Term, evaluator: FormulaEvaluator) -> ColumnBlock:
    """Return the response `term` as one numeric column, or raise InputError."""
    columns = []
    for factor in term.factors:
        value = evaluator.evaluate_factor(factor)
        if not (isinstance(value, NumericFactor) and len(value.columns) == 1):
            check_text_samples(evaluator.column_reader.text_samples)
            raise InputError(f"The response {term.name!r} must be one numeric column.")
        columns += value.columns
    return _multiply_columns(columns, term.name)


def infer_schema(
    formula: Formula,
    evaluator: FormulaEvaluator,
    responses: list[ColumnBlock],
    weights: ColumnBlock | None,
    required_columns: list[ColumnBlock],
) -> tuple[FormulaSchema, list[str], list[ColumnBlock]]:
    """Evaluate `formula` on training data. Return its schema, regressor names and regressors.

    Levels are inferred from the valid rows: those with a positive weight and no missing value in
    any factor, in `required_columns`, or in the response if there is only one.

    Args:
        required_columns: Columns that are missing wherever an absorbed key is.
    """
    transform_state = evaluator.transform_state
    if bare_layout := _get_bare_column_layout(formula):
        table = evaluator.table
        names = [term.name for term in formula.terms]
        if all(name in table and not table.is_text_or_categorical(name) for name in names):
            schema = FormulaSchema(formula, transform_state, *bare_layout)
            return schema, names, list(map(table.get_numeric_column, names))
    factor_values = evaluate_factors(formula.terms, evaluator)
    categoricals = {
        factor: value
        for factor, value in factor_values.items()
        if isinstance(value, CategoricalFactor)
    }
    if categoricals:
        other_columns = required_columns + responses if len(responses) == 1 else required_columns
        validity_columns = list_validity_columns(factor_values, other_columns)
        check_row_counts(validity_columns, evaluator.time_index.row_count)
        _infer_codings(
            categoricals,
            transform_state,
            get_valid_mask=partial(find_valid_rows, validity_columns, weights),
            has_other_effects=len(categoricals) > 1 or bool(required_columns),
        )
    coded_terms = choose_term_codings(formula, set(categoricals))
    check_expanded_width(coded_terms, factor_values, transform_state)
    names, regressors, term_stops = expand_terms(coded_terms, factor_values, evaluator)
    return FormulaSchema(formula, transform_state, coded_terms, term_stops), names, regressors


@lru_cache(maxsize=512)
def _get_bare_column_layout(
    formula: Formula,
) -> tuple[tuple[tuple[CodedTerm, ...], ...], tuple[int, ...]] | None:
    """Return `coded_terms` and `term_stops` if every term is a column name, and otherwise None.

    They hold only if those columns are numeric. The result is cached to keep small fits fast.
    """
    if all(term.factors == (Factor(term.name, is_column=True),) for term in formula.terms):
        return choose_term_codings(formula, set()), tuple(range(1, len(formula.terms) + 1))
    return None


def build_regressors(
    schema: FormulaSchema, evaluator: FormulaEvaluator, term_indices: Sequence[int] | None = None
) -> list[ColumnBlock]:
    """Return the columns of the terms `term_indices`, by default all, on the evaluator's table."""
    if term_indices is None:
        term_indices = range(len(schema.coded_terms))
    factor_values = evaluate_factors([schema.formula.terms[i] for i in term_indices], evaluator)
    coded_terms = [schema.coded_terms[i] for i in term_indices]
    _, regressors, _ = expand_terms(coded_terms, factor_values, evaluator)
    return regressors


def check_row_counts(columns: list[ColumnBlock], row_count: int) -> None:
    for column in columns:
        if column.shape[0] != row_count:
            raise InputError(
                f"The formula's columns differ in length: {column.shape[0]:,} and {row_count:,} "
                "rows. Pass columns of equal length."
            )


def evaluate_factors(terms: Sequence[Term], evaluator: FormulaEvaluator) -> FactorValues:
    """Evaluate each distinct factor of `terms` once."""
    factor_values: FactorValues = {}
    for term in terms:
        for factor in term.factors:
            if factor not in factor_values:
                factor_values[factor] = evaluator.evaluate_factor(factor)
    return factor_values


def list_validity_columns(
    factor_values: FactorValues, other_columns: list[ColumnBlock]
) -> list[ColumnBlock]:
    """Return `other_columns`, followed by columns that are missing wherever a factor is."""
    columns = list(other_columns)
    for value in factor_values.values():
        if isinstance(value, NumericFactor):
            columns += value.columns
        else:
            columns.append(value.levels.build_presence_column())
    return columns


def _infer_codings(
    categoricals: dict[Factor, CategoricalFactor],
    transform_state: TransformState,
    get_valid_mask: Callable[[Integers], Array],
    has_other_effects: bool,
) -> None:
    """Store each factor's coding in `transform_state`, omitting levels that have no valid row."""
    for factor, categorical in categoricals.items():
        has_valid_row = find_first_valid_rows(categorical.levels, get_valid_mask) >= 0
        if (level_count := int(has_valid_row.sum())) > MAX_COLUMNS:
            raise _make_width_error(level_count, factor.name)
        transform_state.category_codings[factor.text] = contrasts.infer_coding(
            factor.name,
            list(compress(categorical.list_levels(), has_valid_row)),
            contrasts=categorical.contrasts,
            declared_levels=categorical.declared_levels,
            has_other_effects=has_other_effects,
        )


def choose_term_codings(
    formula: Formula, categorical_factors: set[Factor]
) -> tuple[tuple[CodedTerm, ...], ...]:
    """Code each term so that it adds only the subspaces that earlier terms do not span.

    This is patsy's algorithm. A full coding spans the constant plus the reduced coding, so a term
    is a direct sum with one subspace for each subset of its categorical factors, all reduced. The
    subspaces not yet spanned are kept, and merged into full codings where possible. Codings of one
    variable, such as `g` and `C(g)`, span the same subspace.
    """
    spanned_subspaces: set[frozenset[Factor | str]] = {frozenset()} if formula.intercept else set()
    coded_terms = []
    for term in formula.terms:
        term_categoricals = [factor for factor in term.factors if factor in categorical_factors]
        numeric_factors: frozenset[Factor | str] = frozenset(term.factors) - categorical_factors
        codings: list[dict[Factor, bool]] = []  # Each maps a categorical factor to is_reduced.
        for subset_size in range(len(term_categoricals) + 1):
            for subset in combinations(term_categoricals, subset_size):
                subspace = numeric_factors.union(map(get_coded_variable, subset))
                # A redundant term keeps its last subspace, so that every term has columns.
                would_be_empty = subset_size == len(term_categoricals) and not codings
                if subspace not in spanned_subspaces or would_be_empty:
                    spanned_subspaces.add(subspace)
                    codings.append(_merge_codings(dict.fromkeys(subset, True), codings))
        coded_terms.append(
            tuple(
                tuple(
                    (factor, coding.get(factor, False))
                    for factor in term.factors
                    if factor in coding or factor in numeric_factors
                )
                for coding in codings
            )
        )
    return tuple(coded_terms)


def _merge_codings(
    coding: dict[Factor, bool], earlier_codings: list[dict[Factor, bool]]
) -> dict[Factor, bool]:
    """Return `coding` merged with any of `earlier_codings`, and remove those from the list.

    For any product P, the columns of P and of P:reduced(f) together span P:full(f).
    """
    for earlier_coding, factor in product(earlier_codings, coding):
        remainder = {other: is_reduced for other, is_reduced in coding.items() if other != factor}
        if coding[factor] and earlier_coding == remainder:
            earlier_codings.remove(earlier_coding)
            return _merge_codings(coding | {factor: False}, earlier_codings)
    return coding


def check_expanded_width(
    coded_terms: Sequence[Sequence[CodedTerm]],
    factor_values: FactorValues,
    transform_state: TransformState,
) -> None:
    """Raise InputError if the terms would expand to more than MAX_COLUMNS columns."""

    def count_columns(factor: Factor, is_reduced: bool) -> int:
        value = factor_values[factor]
        if isinstance(value, NumericFactor):
            return len(value.columns)
        level_count = len(transform_state.category_codings[factor.text].levels)
        return level_count - 1 if is_reduced else level_count

    if not (transform_state.category_codings or transform_state.call_states):
        return
    column_counts = {
        coded_term: math.prod(count_columns(*coded_factor) for coded_factor in coded_term)
        for coded_term in chain.from_iterable(coded_terms)
    }
    if (column_count := sum(column_counts.values())) > MAX_COLUMNS:
        widest_term = max(column_counts, key=column_counts.__getitem__)
        raise _make_width_error(column_count, ":".join(factor.name for factor, _ in widest_term))


def _make_width_error(column_count: int, widest_term_name: str) -> InputError:
    return InputError(
        f"The formula would expand to {column_count:,} columns or more, which exceeds the limit of "
        f"{MAX_COLUMNS:,}. The widest term is {widest_term_name}. For a key with many levels, pass "
        "absorb= instead."
    )


def expand_terms(
    coded_terms: Sequence[Sequence[CodedTerm]],
    factor_values: FactorValues,
    evaluator: FormulaEvaluator,
) -> tuple[list[str], list[ColumnBlock], tuple[int, ...]]:
    """Return the regressor names, the regressors, and the index after each term's last one.

    Within an interaction, the columns of the first factor vary fastest.
    """
    names: list[str] = []
    regressors: list[ColumnBlock] = []
    term_stops = []
    for term_codings in coded_terms:
        for coded_term in term_codings:
            is_interaction = len(coded_term) > 1
            if len(coded_term) == 1:
                [(factor, _)] = coded_term
                if isinstance(value := factor_values[factor], NumericFactor):
                    names += value.names
                    regressors += value.columns
                    continue
            columns_by_factor = [
                _list_factor_columns(
                    factor,
                    factor_values[factor],
                    evaluator,
                    is_reduced=is_reduced,
                    is_interaction=is_interaction,
                )
                for factor, is_reduced in coded_term
            ]
            for factor_columns in product(*reversed(columns_by_factor)):
                names.append(":".join(name for name, _, _ in reversed(factor_columns)))
                regressors.append(_build_interaction(factor_columns, names[-1]))
        term_stops.append(len(names))
    return names, regressors, tuple(term_stops)


def _list_factor_columns(
    factor: Factor,
    value: NumericFactor | CategoricalFactor,
    evaluator: FormulaEvaluator,
    *,
    is_reduced: bool,
    is_interaction: bool,
) -> list[_FactorColumn]:
    if isinstance(value, NumericFactor):
        return [(name, column, None) for name, column in zip(*value, strict=True)]
    coding = evaluator.transform_state.category_codings.get(factor.text)
    if coding is None:
        raise InputError(
            f"{factor.name} was numeric in the fit, but is categorical in the new data. Convert "
            "it to a numeric type."
        )
    level_indices = contrasts.find_level_indices(
        factor.name, value, coding, evaluator.level_check_rows
    )
    dummies = contrasts.build_dummies(
        factor.name, coding, level_indices, is_reduced=is_reduced, is_interaction=is_interaction
    )
    return [(dummy.name, dummy, value) for dummy in dummies]


def _build_interaction(factor_columns: Sequence[_FactorColumn], name: str) -> ColumnBlock:
    """Return the product of `factor_columns`. Each dummy wraps the product in a LookupColumn."""
    numeric_columns = [
        column for _, column, _ in factor_columns if not isinstance(column, DummyColumn)
    ]
    interaction = _multiply_columns(numeric_columns, name) if numeric_columns else None
    for _, column, categorical in factor_columns:
        if isinstance(column, DummyColumn) and categorical:
            levels = categorical.levels
            level_code = column.level_code if interaction is None else None
            interaction = LookupColumn(
                interaction, levels.codes, levels.missing_code, column.lookup_table, level_code
            )
    assert interaction is not None
    return interaction


def _multiply_columns(columns: list[ColumnBlock], name: str) -> ColumnBlock:
    """Return the elementwise product of `columns`. `name` is for error messages."""
    if len(columns) == 1:
        return columns[0]
    check_row_counts(columns, columns[0].shape[0])
    arrays = [as_floats(column) for column in columns]
    with np.errstate(all="ignore"):
        result = reduce(np.multiply, arrays)
    if np.isnan(result.max(initial=0)):  # Infinity times 0 is NaN, but is not a missing value.
        for is_infinite in map(np.isinf, arrays):
            if is_infinite.any():
                raise make_infinite_value_error(name, int(is_infinite.argmax()))
    return result
