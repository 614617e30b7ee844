"""Errors for invalid values in the rows, and for rows that were modified after the fit.

A fit refers to the user's data without copying them. Every pass therefore computes a checksum of
the rows that it packs, which a later pass compares. A stream compares its moments instead, because
its chunk boundaries can change between passes.
"""

import math
from typing import Protocol

import numpy as np

from betahat.data.columns import Floats
from betahat.data.design import Design, ModelSpec
from betahat.engine.categorical_moments import partition_design
from betahat.engine.row_passes import build_column_table, evaluate_linear_combination, gather_rows
from betahat.engine.runtime.kernels import ColumnTable, row_kernels
from betahat.engine.runtime.reduction import RowStats
from betahat.errors import InputError
from betahat.validation import format_row, make_infinite_value_error


class RowDiagnostics(Protocol):
    """The indices of the first rows that failed validation in a pass, or -1."""

    @property
    def first_missing_row(self) -> int: ...
    @property
    def first_invalid_row(self) -> int: ...


def check_rows(
    spec: ModelSpec,
    table: ColumnTable,
    diagnostics: RowDiagnostics,
    missing: str = "drop",
    *,
    raise_on_overflow: bool = False,
) -> None:
    """Raise InputError for an infinity, a negative weight or, under "raise", a missing value.

    An invalid row with none of these overflowed when it was scaled. Unless `raise_on_overflow`,
    the caller must choose another scaling.
    """
    if (row_index := diagnostics.first_invalid_row) >= 0:
        row = _read_named_row(spec, table, row_index)
        for name, value in row:
            if math.isinf(value):
                raise make_infinite_value_error(name, row_index)
        if (weight := row[0][1]) < 0:
            raise InputError(
                f"The weight of {format_row(row_index)} is negative ({weight:g}). Weights must be "
                "positive, or 0 to exclude a row."
            )
        if raise_on_overflow:
            name, value = max(row, key=lambda item: abs(item[1]))
            raise InputError(
                f"{name!r} is too large in {format_row(row_index)}: {value:g} would overflow. "
                "Rescale it."
            )
    if missing == "raise" and (row_index := diagnostics.first_missing_row) >= 0:
        row = _read_named_row(spec, table, row_index)
        name = next(name for name, value in row if math.isnan(value))
        raise InputError(
            f"{name!r} is missing in {format_row(row_index)}. Fill in the value, or pass "
            "missing='drop' to drop such rows."
        )


def _read_named_row(spec: ModelSpec, table: ColumnTable, index: int) -> list[tuple[str, float]]:
    responses = spec.responses.get_names() if spec.responses else [spec.response]
    values = row_kernels.gather_rows(table, np.array([index], np.int64))[:, 0]
    return list(zip(("weights", *spec.regressors, *responses), values.tolist(), strict=False))


def make_too_few_rows_error(nobs: int, term_count: int, design: Design | None = None) -> InputError:
    """Return the error for `nobs` < `term_count`. With `design`, it explains the dropped rows."""
    message = f"There are fewer valid rows ({nobs:,}) than terms ({term_count:,})."
    if design and (dropped_count := design.row_count - nobs):
        row_count = design.row_count
        message += f" {dropped_count:,} of {row_count:,} have a missing value or a weight of zero"
        sample = np.linspace(0, row_count - 1, min(row_count, 256), dtype=np.int64)
        missing_counts = np.isnan(gather_rows(design, sample)).sum(axis=1)
        if missing_counts.any():
            names = ("weights", *design.spec.regressors, design.spec.response)
            message += f", and {names[missing_counts.argmax()]!r} is missing most often"
        message += "."
    return InputError(message + " Use more rows or fewer terms.")


def make_no_valid_rows_error(row_count: int) -> InputError:
    return InputError(
        f"None of the {row_count:,} rows is valid: each has a missing value or a weight of 0."
    )


def make_data_modified_error() -> InputError:
    return InputError(
        "The data were changed in place after the fit, and this result must read them again. "
        "Fit again, or compute the result before changing the data."
    )


def check_row_stats(actual: RowStats, expected: RowStats) -> None:
    """Raise InputError unless two passes over the same columns read the same values."""
    if actual.checksum != expected.checksum or actual.valid_row_count != expected.valid_row_count:
        raise make_data_modified_error()


def check_unmodified(design: Design, scaling: Floats, expected: RowStats) -> None:
    """Repeat the checksum of a fit's first pass, and raise InputError if it has changed."""
    if partition := partition_design(design):
        table = partition.dense_table
        scaling = partition.select_dense_columns(scaling)
    else:
        table = build_column_table(design)
    _, actual = evaluate_linear_combination(table, scaling, np.zeros_like(scaling))
    check_row_stats(actual, expected)
