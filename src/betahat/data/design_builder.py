"""Build the `ModelData` of a call, from a formula and its table or from (y, X)."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

from betahat.caller import get_caller_namespace
from betahat.data.arguments import ArgumentResolver, get_column_name
from betahat.data.cluster_keys import encode_cluster_keys, resolve_cluster_columns
from betahat.data.columns import ColumnBlock, count_columns
from betahat.data.conversion import as_blocks
from betahat.data.dataframes import DataFrameAdapter, is_table
from betahat.data.design import (
    INTERCEPT,
    Design,
    FixedEffectGroups,
    ModelData,
    ModelSpec,
    ResponseAxis,
)
from betahat.data.formula import model_matrix
from betahat.data.formula.evaluator import FormulaEvaluator
from betahat.data.formula.parser import parse_formula
from betahat.data.formula.state import TransformState
from betahat.data.grouping import resolve_key_columns
from betahat.data.inputs import ModelInputs
from betahat.data.keys import encode_key, warn_key_spellings
from betahat.data.rounding import check_integer_rounding
from betahat.data.time.arguments import build_time_index
from betahat.data.time.time_index import TimeIndex
from betahat.errors import InputError
from betahat.validation import make_no_rows_error

MAX_TERMS = 10_000

# What a call fits: one regression, or one for each group, response or window.
type FitKind = Literal["single", "groups", "responses", "windows"]


def build_model_data(
    inputs: ModelInputs,
    kind: FitKind = "single",
    *,
    arguments: ArgumentResolver | None = None,
    allow_empty: bool = False,
) -> ModelData:
    """Validate `inputs` and return the model's columns and keys. Numeric data are not copied.

    A column of X that another argument refers to by name is not a regressor.

    Args:
        arguments: The call's resolver, if the estimator has per-row arguments of its own.
        allow_empty: Whether (y, X) may have no rows.
    """
    arguments = arguments or inputs.make_resolver()
    # Absent arguments are tested here, because each call is 1% of a 100-row fit.
    weights = inputs.weights
    if weights is not None:
        weights = arguments.resolve_numeric_column(weights, "weights")
    by = [] if inputs.by is None else resolve_key_columns(inputs.by, "by", arguments)
    time = [] if inputs.time is None else resolve_key_columns(inputs.time, "time", arguments)
    absorb = []
    if inputs.absorb is not None:
        absorb = resolve_key_columns(inputs.absorb, "absorb", arguments)
    cluster_columns = []
    if not isinstance(inputs.cov, str):
        cluster_columns = resolve_cluster_columns(inputs.cov, arguments)
    if len(absorb) > 1:
        raise InputError("absorb takes one key. Put the others in the formula, as C(key).")
    row_structure: Literal["series", "groups", "windows"] = "groups" if by or absorb else "series"
    if kind == "windows":
        row_structure = "windows"

    table = arguments.table
    intercept = inputs.intercept
    schema = None
    effect_groups = None
    time_index: TimeIndex | None = None
    names: Sequence[str]
    response_labels: list[Any] | None
    if inputs.formula is not None and table:
        formula = parse_formula(
            inputs.formula,
            arguments.get_unreferenced_names(),
            kind in ("responses", "windows"),
            arguments.referenced_names,
        )
        if (row_count := table.count_rows()) == 0:
            raise make_no_rows_error()
        time_index = build_time_index(
            row_count, row_structure, by, time, inputs.freq, arguments.resolve_pandas_index()
        )
        evaluator = FormulaEvaluator(
            table, TransformState({}, {}, {}), time_index, get_caller_namespace
        )
        responses = [model_matrix.evaluate_response(term, evaluator) for term in formula.responses]
        response_labels = [term.name for term in formula.responses]
        intercept = formula.intercept
        required_columns: list[ColumnBlock] = []
        if absorb:
            effect_groups = _build_effect_groups([*by, *absorb], row_count)
            required_columns.append(effect_groups.levels.build_presence_column())
            # The fixed effects span a constant, so categories are coded as with an intercept.
            formula = formula._replace(intercept=True)
        cluster_keys, responses = encode_cluster_keys(cluster_columns, responses, inputs.missing)
        schema, names, regressors = model_matrix.infer_schema(
            formula, evaluator, responses, weights, required_columns
        )
        is_response_1d = len(responses) == 1
        has_named_regressors = True
    else:
        responses, response_labels, is_response_1d = _read_responses(inputs.y, arguments)
        names, regressors, has_named_regressors = _read_regressors(inputs.X, arguments)
        cluster_keys = []
        if cluster_columns:
            cluster_keys, responses = encode_cluster_keys(
                cluster_columns, responses, inputs.missing
            )

    response_axis = None
    if not is_response_1d or kind == "responses":
        response_axis = _build_response_axis(responses, response_labels, kind)
    response_name = str(response_labels[0]) if response_labels else "y"
    row_count = responses[0].shape[0]
    check_row_counts(row_count, repr(response_name), regressors, names, weights)
    time_index = time_index or build_time_index(
        row_count, row_structure, by, time, inputs.freq, arguments.resolve_pandas_index()
    )
    if row_count == 0 and not allow_empty:
        raise make_no_rows_error()
    if absorb:
        effect_groups = effect_groups or _build_effect_groups([*by, *absorb], row_count)
        intercept = False
    elif not (names or intercept):
        raise InputError("The model has no terms. Give it a regressor or an intercept.")
    if intercept and INTERCEPT in names:
        raise InputError(
            f"A column is already named {INTERCEPT!r}. Drop it, or fit without an intercept."
        )
    if time_index.time and kind != "windows":  # windows read the times during the call
        time_index.snapshot_time_column()
    if table:
        table.check_training_columns()
    if cluster_keys or absorb or by or schema:
        effect_keys = effect_groups.keys if effect_groups else ()
        if encoded_keys := [*cluster_keys, *effect_keys, *time_index.series_keys]:
            warn_key_spellings(encoded_keys)
    is_weighted = weights is not None
    absorbed_key_name = absorb[0][0] if absorb else None
    spec = ModelSpec(
        response_name,
        tuple(names),
        intercept,
        is_weighted,
        schema,
        has_named_regressors,
        arguments.library,
        response_axis,
        absorbed_key_name,
    )
    design = Design(spec, regressors, responses, weights, row_count)
    return ModelData(design, table, time_index, effect_groups, cluster_keys)


def _build_effect_groups(columns: list[tuple[str, Any]], row_count: int) -> FixedEffectGroups:
    keys = [encode_key(column, name, row_count) for name, column in columns]
    return FixedEffectGroups.from_keys(keys)


def _build_response_axis(
    responses: list[ColumnBlock], labels: list[Any] | None, kind: FitKind
) -> ResponseAxis | None:
    """Validate the columns of a 2-D response. Return None if `kind` has no response axis."""
    axis = ResponseAxis(sum(map(count_columns, responses)), labels)
    if axis.size == 0:
        raise InputError("The response has no columns. Check the selection that produced it.")
    if kind in ("single", "groups"):
        if axis.size > 1:
            raise InputError(
                f"The response has {axis.size} columns, but must have one. The order is (y, X): "
                "the response first, then the regressors. For several responses, call ols_many."
            )
        return None
    if len(responses) > 1:
        names = axis.get_names()
        check_row_counts(responses[0].shape[0], repr(names[0]), responses, names, weights=None)
    return axis


def _read_responses(
    y: Any, arguments: ArgumentResolver
) -> tuple[list[ColumnBlock], list[Any] | None, bool]:
    """Return the columns of `y`, their labels if they have any, and whether `y` is 1-D."""
    if is_table(y):
        table = DataFrameAdapter(y)
        arguments.add_response_table(table)
        return table.get_numeric_blocks(table.names), table.column_labels, False
    name = get_column_name(y)
    blocks = as_blocks(arguments.resolve_column(y, "y"), name or "y")
    check_integer_rounding(name or "y", blocks[0])
    return blocks, [name] if name else None, len(blocks) == len(blocks[0].shape) == 1


def _read_regressors(
    X: Any, arguments: ArgumentResolver
) -> tuple[Sequence[str], list[ColumnBlock], bool]:
    """Return the names and the columns of `X`, and whether `X` supplied the names."""
    if X is None:
        return (), [], False
    if arguments.table:
        names = arguments.get_unreferenced_names()
        _check_column_count(len(names))
        return names, arguments.table.get_numeric_blocks(names), True
    name = get_column_name(X)
    blocks = as_blocks(arguments.resolve_column(X, "X"), name or "X")
    check_integer_rounding(name or "X", blocks[0])
    column_count = sum(map(count_columns, blocks))
    if name and column_count == 1:
        return (name,), blocks, True
    return _make_default_names(column_count), blocks, False


@lru_cache(maxsize=32)
def _make_default_names(count: int) -> tuple[str, ...]:
    _check_column_count(count)
    return tuple(f"x{number}" for number in range(1, count + 1))


def _check_column_count(count: int) -> None:
    if count > MAX_TERMS:
        raise InputError(
            f"X has {count:,} columns, which exceeds the limit of {MAX_TERMS:,}. Rows must be "
            "observations: transpose X if they are not."
        )


def check_row_counts(
    row_count: int,
    reference_label: str,
    blocks: list[ColumnBlock],
    names: Sequence[str],
    weights: ColumnBlock | None,
) -> None:
    """Raise InputError unless `blocks` and `weights` have the `row_count` of `reference_label`."""
    for index, block in enumerate(blocks if weights is None else [*blocks, weights]):
        if block.shape[0] != row_count:
            if block is weights:
                name = "weights"
            else:
                name = names[index] if count_columns(block) == 1 else "X"
            raise InputError(
                f"{name!r} has {block.shape[0]:,} rows, but {reference_label} has {row_count:,}. "
                "Each needs one row for each observation."
            )
