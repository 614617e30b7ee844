"""Run the regression of one Polars expression, and build its result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import FrameType, FunctionType
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from betahat.cov import Cluster
from betahat.data.columns import Array
from betahat.data.design import INTERCEPT
from betahat.data.output import deduplicate_names
from betahat.engine.batch.records import Status
from betahat.engine.runtime.threads import threads
from betahat.errors import InputError, InputTypeError
from betahat.models.groups import ols_by
from betahat.models.windows import rolling
from betahat.polars.formula import (
    INTERCEPT_TERM,
    Term,
    build_formula,
    convert_to_floats,
    find_valid_rows,
    flatten_nested,
    is_categorical,
    list_text_names,
)
from betahat.results.fits import get_fits_state
from betahat.validation import format_names

type Method = Literal["resid", "fittedvalues", "params", "rolling"]

_NUMERIC_KEYWORDS = ("weights", "frequency_weights", "at")
COLUMN_KEYWORDS = ("by", "time", "absorb", *_NUMERIC_KEYWORDS)
# The outputs that have a field for each term, with the suffix of the field's name.
_TERM_OUTPUT_SUFFIXES = {"params": "", "bse": "_se", "tvalues": "_t", "pvalues": "_p"}
GROUP_OUTPUTS = (*_TERM_OUTPUT_SUFFIXES, "sigma", "rsquared", "rsquared_adj", "nobs")
WINDOW_OUTPUTS = (*GROUP_OUTPUTS, "resid", "predicted")
PLACEHOLDER_FIELD = "<betahat placeholder>"


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each leaf of nested lists and tuples, preserving the nesting."""
    if type(value) in (list, tuple):
        return type(value)(map_nested(function, item) for item in value)
    return function(value)


class InputReference(NamedTuple):
    """A column argument, which Polars passes to the function as the struct at `input_index`."""

    input_index: int
    description: str
    is_selection: bool  # whether it selects columns without transforming them
    is_multi_column: bool

    def get_columns(self, structs: Sequence[pl.Series]) -> list[pl.Series]:
        columns = structs[self.input_index].struct.unnest().get_columns()
        return [column for column in columns if column.name != PLACEHOLDER_FIELD]


class CallSite:
    """The line that built an expression, to which its warnings are attributed.

    Polars' threads have no user frame. Python would attribute every warning to one line of Polars,
    and its default filter would then show each message only once in a process.
    """

    def __init__(self, stack_frame: FrameType) -> None:
        self._filename = stack_frame.f_code.co_filename
        self._line_number = stack_frame.f_lineno
        # `warnings` adds its record of the warnings already shown to these globals.
        self._globals = {"__name__": stack_frame.f_globals.get("__name__", "__main__")}

    def call_function[T](self, function: Callable[[], T]) -> T:
        """Return `function()`, called from a stack frame with this file name and line number."""
        code = (lambda function: function()).__code__.replace(
            co_filename=self._filename, co_firstlineno=self._line_number, co_name="<expression>"
        )
        result: T = FunctionType(code, self._globals)(function)
        return result


class Regression(NamedTuple):
    """The functions that Polars calls for one expression, possibly from several threads.

    Attributes:
        response_name: The response's name, or None if it is a multi-column expression.
        excluded_references: The columns that a multi-column selection of regressors skips.
        options: The estimator's keywords, with an `InputReference` in place of each column.
        outputs: The attributes of `Fits` in the struct, or () if the result is not a struct.
    """

    method: Method
    response_name: str | None
    regressors: list[InputReference]
    excluded_references: list[InputReference]
    options: dict[str, Any]
    outputs: tuple[str, ...]
    thread_count: int
    call_site: CallSite

    @property
    def is_aggregation(self) -> bool:
        return self.method == "params" and "by" not in self.options

    @property
    def has_constant(self) -> bool:
        """Whether the intercept or the absorbed effects span a constant column."""
        return bool(self.options.get("intercept", True)) or "absorb" in self.options

    def build_dummy_struct(self, inputs: Sequence[pl.Series]) -> pl.Series:
        """Return nulls of the result's dtype, given the dtypes of the structs in `inputs[1:]`.

        This must not raise, because Polars would discard the message. `evaluate` raises instead.
        """
        fields = self._list_fields(self._read_regressors(inputs[1:]))
        return pl.Series([None] * len(inputs[0]), dtype=_build_struct_dtype(fields))

    def evaluate(self, inputs: Sequence[pl.Series], return_dtype: Any = None) -> pl.Series:
        """Return the result for the response `inputs[0]` and the structs `inputs[1:]`.

        Polars passes the dtype in the query's schema as `return_dtype`.
        """
        response, *structs = _broadcast_inputs(inputs)
        response = response.alias(self.response_name or response.name or "y")
        regressors = self._read_regressors(structs)
        self._check_regressors(regressors, response, structs)
        fields = self._list_fields(regressors)
        if self.outputs and not fields:
            raise InputError("With absorb= and no regressor, the model has no coefficients.")
        if isinstance(return_dtype, pl.Struct):
            fields = _align_fields(fields, list(return_dtype.to_schema()))
        if response.is_empty():
            return self._build_null_result(fields, row_count=0)

        table = dict(regressors)
        response_name = _add_column(table, response, can_reuse=False)
        options = self._resolve_options(structs, table)
        if is_categorical(response):
            raise InputError(
                f"The response {response.name!r} must be numeric, but its dtype is "
                f"{response.dtype}."
            )
        names = [response_name, *regressors]
        # With absorbed effects, ols_by raises if no row is valid, as in an all-null group.
        needs_valid_row = "absorb" in options and options.get("missing") != "raise"
        if needs_valid_row and not find_valid_rows(table, names, options).any():
            return self._build_null_result(fields, len(response))
        formula, terms = build_formula(
            table, response_name, list(regressors), options, has_constant=self.has_constant
        )
        options.pop("intercept", None)
        options["outputs"] = self.outputs or ["resid"]
        estimator: Callable[..., Any] = rolling
        if self.method != "rolling":
            estimator = ols_by
            options.setdefault("by", np.zeros(len(response), np.int8))
        try:
            with threads(self.thread_count):
                fits = self.call_site.call_function(partial(estimator, formula, table, **options))
                if self.outputs:
                    return self._build_struct(fits, fields, terms, len(response))
                values = fits.resid
        except (InputError, InputTypeError) as error:
            if not any(f"C({name}" in str(error) for name in list_text_names(regressors)):
                raise
            # The text checks suggest formula syntax, which an expression cannot use.
            raise InputError(
                f"{error} In a Polars expression, cast the column to pl.Enum instead of using C()."
            ) from None
        if self.method == "fittedvalues":
            values = convert_to_floats(response) - values
        return pl.Series(values, nan_to_null=True)

    def _build_null_result(self, fields: dict[str, _Field], row_count: int) -> pl.Series:
        dtype = _build_struct_dtype(fields) if self.outputs else pl.Float64()
        return pl.Series(dtype=dtype).clear(1 if self.is_aggregation else row_count)

    def _read_regressors(self, structs: Sequence[pl.Series]) -> dict[str, pl.Series]:
        """Return the regressors by unique name, none of which is the intercept's."""
        regressors = []
        for reference in self.regressors:
            columns = reference.get_columns(structs)
            if reference.is_selection and reference.is_multi_column:
                excluded_names = {
                    column.name
                    for excluded in self.excluded_references
                    for column in excluded.get_columns(structs)
                }
                columns = [column for column in columns if column.name not in excluded_names]
            regressors += [(column.name or "x", column) for column in columns]
        columns_by_name = deduplicate_names([(INTERCEPT, None), *regressors])
        del columns_by_name[INTERCEPT]
        return columns_by_name

    def _check_regressors(
        self, regressors: dict[str, pl.Series], response: pl.Series, structs: Sequence[pl.Series]
    ) -> None:
        for reference in self.regressors:
            if reference.is_multi_column:
                _require_columns(reference, structs)
        if not (regressors or self.has_constant):
            raise InputError("The model has no terms. Give it a regressor or an intercept.")
        for column in regressors.values():
            # With few distinct values, a transform such as a lag can equal the response by chance.
            is_response = column.name == response.name and column.equals(response)
            if is_response and response.drop_nulls().n_unique() > 2:
                raise InputError(
                    f"The response {response.name!r} is also a regressor. Remove it from the "
                    "regressors."
                )
        if self._has_term_outputs and (text_names := list_text_names(regressors)):
            raise InputError(
                f"{self.method} needs a struct field for each level of {text_names[0]!r} before "
                f"the query runs, but its dtype {regressors[text_names[0]].dtype} does not list "
                "the levels. Cast it to pl.Enum, or for params pass it as absorb=."
            )

    @property
    def _has_term_outputs(self) -> bool:
        return any(output in _TERM_OUTPUT_SUFFIXES for output in self.outputs)

    def _resolve_options(
        self, structs: Sequence[pl.Series], table: dict[str, pl.Series]
    ) -> dict[str, Any]:
        """Add the keywords' columns to `table`, and return `options` with their names."""

        def resolve_names(value: Any) -> list[Any]:
            if isinstance(value, InputReference):
                return [_add_column(table, column) for column in _require_columns(value, structs)]
            names: list[Any] = []
            for item in value:  # a nested tuple is an interaction of keys
                names += (
                    [tuple(resolve_names(item))] if type(item) is tuple else resolve_names(item)
                )
            return names

        options = dict(self.options)
        at_period = options.pop("at_period", None)
        for keyword in COLUMN_KEYWORDS:
            if keyword == "at" and at_period and not options["at"].get_columns(structs):
                options["at"] = at_period
            elif keyword in options:
                names = resolve_names(options[keyword])
                if len(names) > 1 and keyword in _NUMERIC_KEYWORDS:
                    raise InputError(f"{keyword} must be one column, not {format_names(names)}.")
                is_tuple = type(options[keyword]) is tuple
                options[keyword] = tuple(names) if is_tuple else names
                if len(names) == 1 and isinstance(names[0], str):
                    options[keyword] = names[0]
        if isinstance(cov := options.get("cov"), Cluster):
            options["cov"] = replace(cov, key=resolve_names(flatten_nested(cov.key)))
        return options

    def _list_fields(self, regressors: dict[str, pl.Series]) -> dict[str, _Field]:
        """Return the struct's fields by name. They depend only on the regressors' dtypes."""
        if not self.outputs:
            return {}
        terms: list[tuple[str, Term]] = []
        has_constant = self.has_constant
        if has_constant and "absorb" not in self.options:
            terms.append((INTERCEPT, INTERCEPT_TERM))
        for name, column in regressors.items():
            if isinstance(column.dtype, pl.Enum):
                prefix = "T." if has_constant else ""
                levels = list(enumerate(column.dtype.categories))[1 if has_constant else 0 :]
                terms += [(f"{name}[{prefix}{level}]", (name, code)) for code, level in levels]
                has_constant = True
            elif is_categorical(column):
                terms.append((f"{name}[unknown levels: cast to pl.Enum]", (name, None)))
            else:
                terms.append((name, (name, None)))
        fields = []
        for output in self.outputs:
            if (suffix := _TERM_OUTPUT_SUFFIXES.get(output)) is None:
                fields.append((output, _Field(output, term=None)))
            else:
                fields += [(name + suffix, _Field(output, term)) for name, term in terms]
        return deduplicate_names(fields)

    def _build_struct(
        self, fits: Any, fields: dict[str, _Field], terms: list[Term | None], row_count: int
    ) -> pl.Series:
        """Return the struct of each row's fit, or of the only fit for an aggregation."""
        arrays = {output: getattr(fits, output) for output in self.outputs}
        term_indices = {term: index for index, term in enumerate(terms)}
        columns = []
        for name, field in fields.items():
            if field.term is None:
                values = arrays[field.output]
            elif field.term in term_indices:
                values = arrays[field.output][:, term_indices[field.term]]
            else:
                values = np.full(len(fits), np.nan)
            columns.append(pl.Series(name, values, dtype=field.dtype, nan_to_null=True))

        has_result = (fits.status == Status.OK) | (fits.status == Status.ALIASED)
        if "predicted" in arrays:  # it comes from an earlier window, so needs no fit on this row
            has_result |= ~np.isnan(arrays["predicted"])
        fit_indices = np.where(has_result, np.arange(len(fits)), -1)
        if not self.is_aggregation:
            fit_indices = self._scatter_to_rows(fits, fit_indices, row_count)
        gather_indices = pl.Series(fit_indices).set(pl.Series(fit_indices < 0), None)
        return pl.DataFrame(columns, height=len(fits)).to_struct().gather(gather_indices)

    def _scatter_to_rows(self, fits: Any, fit_indices: Array, row_count: int) -> Array:
        """Return, for each input row, its fit's element of `fit_indices`, or -1 if it has none."""
        row_values = np.full(row_count, -1)
        if self.method == "rolling":
            row_values[fits.rows] = fit_indices
        else:
            problem = get_fits_state(fits).get_batch().problem
            positions = slice(problem.offsets[-1])
            rows = positions if problem.order is None else problem.order[positions]
            row_values[rows] = np.repeat(fit_indices, np.diff(problem.offsets))
        return row_values


class _Field(NamedTuple):
    """A struct field: an attribute of `Fits`, and its term if it has a value for each term."""

    output: str
    term: Term | None

    @property
    def dtype(self) -> pl.DataType:
        return pl.Int64() if self.output == "nobs" else pl.Float64()


def _align_fields(fields: dict[str, _Field], declared_names: list[str]) -> dict[str, _Field]:
    """Return `fields` with a null field for each other name in the query's schema.

    In `group_by().agg()`, a selector skips the group keys, but includes them in `dtype_of`.
    """
    extra_names = [name for name in declared_names if name not in fields]
    is_subsequence = list(fields) == [name for name in declared_names if name in fields]
    if not is_subsequence or any(name.endswith("_") for name in extra_names):
        raise InputError(
            f"The struct's fields are {format_names(declared_names)} in the schema, but "
            f"{format_names(fields)} in the groups. Exclude the group keys from the selector."
        )
    null_field = _Field("params", term=("", None))  # no regressor has an empty name
    return {name: fields.get(name, null_field) for name in declared_names}


def _build_struct_dtype(fields: dict[str, _Field]) -> pl.Struct:
    return pl.Struct({name: field.dtype for name, field in fields.items()})


def _broadcast_inputs(inputs: Sequence[pl.Series]) -> list[pl.Series]:
    """Return `inputs` with each scalar repeated to the length of the others."""
    lengths = {len(series) for series in inputs} - {1}
    if len(lengths) > 1:
        raise InputError(
            f"The response, regressors and keyword columns differ in length: {min(lengths):,} and "
            f"{max(lengths):,} rows. Filter the frame instead of the individual expressions."
        )
    row_count = max(lengths, default=1)
    return [
        series if len(series) == row_count else series.new_from_index(0, row_count)
        for series in inputs
    ]


def _require_columns(reference: InputReference, structs: Sequence[pl.Series]) -> list[pl.Series]:
    if columns := reference.get_columns(structs):
        return columns
    raise InputError(f"{reference.description} matches no columns. Check the selector.")


def _add_column(table: dict[str, pl.Series], column: pl.Series, *, can_reuse: bool = True) -> str:
    """Add `column` under a unique name and return it, or if `can_reuse` that of an equal column."""
    name = column.name or "x"
    while name in table:
        # A categorical regressor is not reused, because `build_formula` may recode it.
        is_reusable = can_reuse and not is_categorical(column)
        if is_reusable and table[name].equals(column, check_dtypes=True):
            return name
        name += "_"
    table[name] = column
    return name
