"""A fitted model's regressors, evaluated on new data."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.data.arguments import ArgumentResolver, get_column_name
from betahat.data.columns import Integers, count_columns
from betahat.data.conversion import as_blocks
from betahat.data.dataframes import DataFrameAdapter, is_table
from betahat.data.design import Design, ModelSpec
from betahat.data.design_builder import check_row_counts
from betahat.data.formula import model_matrix
from betahat.data.formula.evaluator import FormulaEvaluator
from betahat.data.formula.expressions import list_term_variables
from betahat.data.formula.model_matrix import FormulaSchema
from betahat.data.keys import Key, encode_key
from betahat.data.libraries import get_column_library
from betahat.data.time.time_index import TimeIndex
from betahat.errors import InputError
from betahat.validation import format_names


def build_prediction_design(
    spec: ModelSpec, new: Any, weights: Any = None, ignored_names: Sequence[str] = ()
) -> Design:
    """Return the Design of the rows `new`. It has no response.

    Columns are matched by name if both the model and `new` have names, and otherwise by position
    among the columns that are not in `ignored_names`.
    """
    table = as_table(spec, new)
    arguments = ArgumentResolver(table)
    regressor_count = len(spec.regressors)
    if spec.schema and (table or not _has_only_column_terms(spec.schema)):
        table = table or DataFrameAdapter(new)
        time_index = TimeIndex(table.count_rows(), "new")
        evaluator = FormulaEvaluator(table, spec.schema.transform_state, time_index)
        blocks = model_matrix.build_regressors(spec.schema, evaluator)
    elif table:
        names = spec.regressors
        if not (spec.has_named_regressors or all(name in table for name in names)):
            other_names = [*ignored_names, spec.absorbed_key_name]
            if isinstance(weights, str):
                other_names.append(weights)
            names = tuple(name for name in table.names if name not in other_names)
        blocks = table.get_numeric_blocks(names)
    else:
        name = get_column_name(new)
        is_one_named_regressor = regressor_count == 1 and spec.has_named_regressors
        if is_one_named_regressor and name not in (None, spec.regressors[0]):
            raise InputError(
                f"The new column is {name!r}, but the model's is {spec.regressors[0]!r}. Rename it."
            )
        blocks = as_blocks(new if hasattr(new, "__len__") else [new], "new")
        if regressor_count > 1 and blocks[0].shape == (regressor_count,) and len(blocks) == 1:
            blocks = as_blocks(np.asanyarray(new)[None], "new")  # a 1-D array is one row
    if regressor_count and (column_count := sum(map(count_columns, blocks))) != regressor_count:
        raise InputError(
            f"The new data are {column_count} columns wide, but the model's regressors are "
            f"{format_names(spec.regressors)}. Pass those, without a column for the intercept."
        )
    row_count = 0
    if blocks:
        row_count = blocks[0].shape[0]
    elif table:
        row_count = table.count_rows()
    if np.isscalar(weights) and not isinstance(weights, str):
        weights = np.broadcast_to(np.asarray(weights), row_count)
    weights = arguments.resolve_numeric_column(weights, "weights")
    blocks = blocks if regressor_count else []
    check_row_counts(row_count, "the first column", blocks, spec.regressors, weights)
    arguments.resolve_pandas_index()
    return Design(spec, blocks, [], weights, row_count)


def encode_absorbed_key(design: Design, new: Any, absorb: Any) -> Key:
    """Return the absorbed key of the rows `new`: `absorb`, or the column named as in the fit."""
    name = design.spec.absorbed_key_name
    assert name is not None
    table = as_table(design.spec, new)
    if absorb is None and not (table and name in table):
        raise InputError(
            f"The new rows need their absorbed key: include {name!r}, or pass absorb=."
        )
    column = ArgumentResolver(table).resolve_column(name if absorb is None else absorb, "absorb")
    return encode_key(column, name, design.row_count)


def select_groups(spec: ModelSpec, group_indices: int | Integers) -> ModelSpec:
    """Return `spec` with the transform states of one group of `ols_by`, or of each row's group."""
    if spec.schema is None or not spec.schema.transform_state.call_states:
        return spec
    transform_state = replace(spec.schema.transform_state, group_indices=group_indices)
    return spec._replace(schema=spec.schema._replace(transform_state=transform_state))


def as_table(spec: ModelSpec, new: Any) -> DataFrameAdapter | None:
    """Return `new` as a table, or None if it has no column names.

    One row may be a dict of scalars or a pandas Series.
    """
    if get_column_library(new) == "pandas" and len(new) and isinstance(new.index[0], str):
        variables: Sequence[str] = spec.regressors
        if spec.schema:
            variables = [
                name for term in spec.schema.formula.terms for name in list_term_variables(term)
            ]
        if any(name in new.index for name in variables):
            new = new.to_dict()
    if isinstance(new, dict):
        return DataFrameAdapter(_broadcast_scalars(new))
    return DataFrameAdapter(new) if is_table(new) else None


def _has_only_column_terms(schema: FormulaSchema) -> bool:
    """Return whether each term is a numeric column, so that an array can supply them in order."""
    return not schema.transform_state.category_codings and all(
        len(term.factors) == 1 and term.factors[0].is_column for term in schema.formula.terms
    )


def _broadcast_scalars(columns: dict[Any, Any]) -> dict[Any, Any]:
    def is_column(value: Any) -> bool:
        return (
            isinstance(value, Iterable)
            and not isinstance(value, str)
            and getattr(value, "ndim", 1) > 0
        )

    row_count = max((len(value) for value in columns.values() if is_column(value)), default=1)
    return {
        name: value if is_column(value) else [value] * row_count for name, value in columns.items()
    }
