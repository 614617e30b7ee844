"""The storage precision of a model's columns, which sets the tolerance of rank detection.

A precision table has shape (2, p), over [1 X y]. Row 0 is each column's machine epsilon if it is
stored as float32, and otherwise 0. Row 1 is 1 for a column whose rank test allows for row 0, and
otherwise 0. None stands for a model without float32 regressors.
"""

import ast
from collections import Counter

import numpy as np

from betahat.data.columns import Floats
from betahat.data.design import ModelData, ModelSpec
from betahat.data.formula.expressions import get_syntax_tree, list_term_variables
from betahat.data.formula.model_matrix import FormulaSchema
from betahat.engine.row_passes import build_column_table
from betahat.engine.runtime.kernels import ColumnTable

# Functions that preserve a float32 argument's rounding error, although they return float64.
_LINEAR_FUNCTIONS = frozenset({"I", "lag", "diff", "center", "scale"})


def build_precision_table(data: ModelData, column_table: ColumnTable) -> Floats | None:
    """Return the precision table of `data.design`, whose columns `column_table` describes."""
    spec = data.design.spec
    if data.parent_selection:  # a group's rows are copied as float64
        parent_design = data.parent_selection[0].design
        if parent_design.spec.regressors == spec.regressors:
            column_table = build_column_table(parent_design)
    table = column_table.build_precision_table(len(spec.regressors))
    return adjust_for_formula(table, spec) if spec.schema else table


def make_precision_table(float32_indices: list[int], regressor_count: int) -> Floats:
    """Return the table in which the regressors at these indices are float32."""
    table = np.repeat([[0.0], [1.0]], regressor_count + 2, axis=1)
    table[0, np.add(float32_indices, 1, dtype=int)] = np.finfo(np.float32).eps
    return table


def adjust_for_formula(table: Floats | None, spec: ModelSpec) -> Floats | None:
    """Return `table`, which describes the stored columns, adjusted for a formula's terms."""
    schema = spec.schema
    regressor_count = len(spec.regressors)
    if schema is None or schema.term_stops[-1:] != (regressor_count,):
        return table
    if schema.transform_state.column_types and (indices := _find_float32_transforms(schema)):
        transforms = make_precision_table(indices, regressor_count)
        table = transforms if table is None else np.maximum(table, transforms)
    return None if table is None else _exempt_shared_rounding(table, schema)


def _find_float32_transforms(schema: FormulaSchema) -> list[int]:
    """Return the regressors, such as `lag(x)`, that are linear in a float32 variable.

    They are stored as float64 but keep the variable's rounding. The variable must be in no other
    term, because rank detection would count shared rounding as independent.
    """
    terms = schema.formula.terms
    term_counts = Counter(name for term in terms for name in set(list_term_variables(term)))
    indices: list[int] = []
    for index, term in enumerate(terms):
        factor, *other_factors = term.factors
        if other_factors or factor.is_column or len(schema.get_term_columns(index)) != 1:
            continue
        name = _find_linear_variable(get_syntax_tree(factor))
        if (
            name
            and term_counts[name] == 1
            and str(schema.transform_state.column_types.get(name)) == "float32"
        ):
            indices += schema.get_term_columns(index)
    return indices


def _find_linear_variable(node: ast.AST) -> str | None:
    """Return the variable under constant factors and `_LINEAR_FUNCTIONS`, or None."""
    match node:
        case ast.Name(name):
            return name
        case ast.Call(ast.Name(function), [operand, *_]) if function in _LINEAR_FUNCTIONS:
            return _find_linear_variable(operand)
        case (
            ast.UnaryOp(ast.USub(), operand)
            | ast.BinOp(
                operand, ast.Mult() | ast.Div(), ast.Constant() | ast.UnaryOp(_, ast.Constant())
            )
            | ast.BinOp(ast.Constant() | ast.UnaryOp(_, ast.Constant()), ast.Mult(), operand)
        ):
            return _find_linear_variable(operand)
    return None


def _exempt_shared_rounding(table: Floats, schema: FormulaSchema) -> Floats:
    """Clear row 1 for each term that a formula computes from an earlier term's variable.

    `x` and `I(x**3)` come from the same rounded value, so its rounding cannot hide a dependence
    between them. Modifies `table` in place and returns it.
    """
    if all(factor.is_column for term in schema.formula.terms for factor in term.factors):
        return table
    seen_variables: set[str] = set()
    computed_variables: set[str] = set()
    for index, term in enumerate(schema.formula.terms):
        names = set(list_term_variables(term))
        is_computed = any(
            not factor.is_column and factor.text not in schema.transform_state.category_codings
            for factor in term.factors
        )
        if names & (seen_variables if is_computed else computed_variables):
            table[1, np.add(schema.get_term_columns(index), 1, dtype=int)] = 0
        seen_variables |= names
        if is_computed:
            computed_variables |= names
    return table
