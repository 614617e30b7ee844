"""Parallel passes over a Design's columns, other than the pass for the moments.

A scaling is an array of shape (2, p) over [weights X y]: each column's shift, then its scale,
which is a power of two. The kernels work on the scaled columns z = (x - shift) * scale.
"""

import operator
from functools import partial

import numpy as np

from betahat.data.columns import Array, Floats, Integers
from betahat.data.design import Design
from betahat.engine.runtime.kernels import ColumnTable, row_kernels
from betahat.engine.runtime.reduction import Reducer, RowStats, reduce_rows


def build_column_table(design: Design) -> ColumnTable:
    return ColumnTable([*design.regressors, *design.responses], design.weights, design.row_count)


def make_identity_scaling(column_count: int) -> Floats:
    return np.repeat([[0.0], [1.0]], column_count, axis=1)


def gather_rows(design: Design, row_indices: Integers) -> Floats:
    """Return [weights X y] at `row_indices`, with the shape (p, len(row_indices))."""
    return row_kernels.gather_rows(build_column_table(design), row_indices)


def find_valid_rows_at(design: Design, row_indices: Integers) -> Array:
    """Return whether each of these rows has a positive weight and no missing value."""
    values = gather_rows(design, row_indices)
    return np.asarray((values[0] > 0) & ~np.isnan(values).any(axis=0))


def compute_column_ranges(table: ColumnTable) -> Floats:
    """Return the valid row of largest weight, then the minima and maxima of [weights X y]."""

    def merge_ranges(first: Floats, second: Floats) -> Floats:
        heaviest_row = first[0] if first[0, 0] >= second[0, 0] else second[0]
        minima = np.minimum(first[1], second[1])
        return np.array([heaviest_row, minima, np.maximum(first[2], second[2])])

    read_range = partial(row_kernels.compute_column_ranges, table)
    return reduce_rows(Reducer(read_range, merge_ranges, table.column_count), table.row_count)[0]


def evaluate_linear_combination(
    table: ColumnTable,
    scaling: Floats,
    coefficients: Floats,
    *,
    use_double_double: bool = False,
    out: Floats | None = None,
    unit: float = 1,
    offset: float = 0,
    compute_checksum: bool = True,
) -> tuple[float, RowStats]:
    """Return the weighted sum of squares of c = coefficients . [1 z].

    `coefficients` has shape (2, p): high and low parts. `out` receives c * unit + offset by row.
    """
    read_range = partial(
        row_kernels.evaluate_linear_combination,
        table,
        scaling,
        coefficients,
        use_double_double,
        compute_checksum,
        unit,
        offset,
        out,
    )
    row_cost = (table.column_count + 2) * (2 if use_double_double else 0.6)
    return reduce_rows(Reducer(read_range, operator.add, row_cost), table.row_count)


def compute_level_sums(
    table: ColumnTable, scaling: Floats, codes: Array, code_count: int, *, use_double_double: bool
) -> Floats:
    """Return the sums of w [1 z] by code, with the shape (2, code_count + 1, p).

    The first axis holds the high and low parts. The sums of the extra, last code are 0.
    """
    p = table.column_count + 1
    read_range = partial(
        row_kernels.compute_level_sums, table, scaling, codes, code_count + 1, use_double_double
    )
    row_cost = p * (3 if use_double_double else 1.5)
    reducer = Reducer(read_range, row_kernels.merge_level_sums, row_cost, 30 * code_count * p)
    sums, _ = reduce_rows(reducer, table.row_count)
    # Transposing whole SIMD vectors is faster than transposing their elements.
    vectors = sums.view(f"V{sums.strides[2]}")[..., 0]
    return np.ascontiguousarray(vectors.transpose(2, 0, 1)).view(np.float64)[..., :p]
