"""Moments of a category with many levels, computed from sums by level without its dummies."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from betahat.data.columns import Array, Floats, Integers, LookupColumn
from betahat.data.design import Design
from betahat.engine.moments import MomentMatrix
from betahat.engine.row_passes import build_column_table, compute_level_sums, make_identity_scaling
from betahat.engine.runtime.kernels import ColumnTable

_MIN_DUMMY_COUNT = 12  # it is faster to expand fewer dummies than this


class CategoricalPartition(NamedTuple):
    """A Design's columns, split into the dummies of its largest category and the dense rest.

    The first dummy is among the dense columns, so that a row with a missing level is dropped.
    """

    dense_table: ColumnTable
    dense_indices: Integers  # in [1 X y], as are `dummy_indices`
    dummy_indices: Integers
    dummy_codes: Integers  # the code at which each dummy is 1, or -1 if no row has its level
    row_codes: Array
    code_count: int

    def expand_scaling(self, dense_scaling: Floats) -> Floats:
        """Return the scaling of all the columns. Dummies are not shifted or scaled."""
        scaling = make_identity_scaling(len(self.dense_indices) + len(self.dummy_indices))
        scaling[:, self.dense_indices] = dense_scaling
        return scaling

    def select_dense_columns(self, array: Floats) -> Floats:
        return np.ascontiguousarray(array[:, self.dense_indices])

    def expand_moments(self, moments: MomentMatrix) -> MomentMatrix:
        """Return the moments of all the columns from those of the dense ones. Costs one pass."""
        sums = compute_level_sums(
            self.dense_table,
            moments.scaling,
            self.row_codes,
            self.code_count,
            use_double_double=moments.method != "cholesky",
        )[:, self.dummy_codes]
        dense = self.dense_indices
        dummies = self.dummy_indices
        p = len(dense) + len(dummies)
        values = np.zeros((2, p, p))
        values[:, dense[:, None], dense] = moments.values
        values[:, dummies[:, None], dense] = sums
        values[:, dense[:, None], dummies] = sums.transpose(0, 2, 1)
        values[:, dummies, dummies] = sums[..., 0]
        return moments._replace(values=values, scaling=self.expand_scaling(moments.scaling))

    def evaluate_dummies(self, coefficients: Floats) -> Floats:
        """Return the dummies' contribution to coefficients . [1 z] in each row."""
        by_code = np.zeros(self.code_count + 1)
        by_code[self.dummy_codes] = coefficients[self.dummy_indices]
        return by_code[self.row_codes]


def partition_design(design: Design) -> CategoricalPartition | None:
    """Return None unless `design` comes from a formula with a category of many levels."""
    columns = design.regressors  # a formula has one block for each column
    if len(columns) < _MIN_DUMMY_COUNT or design.spec.schema is None:
        return None

    def get_category_id(index: int) -> int:
        column = columns[index]
        if isinstance(column, LookupColumn) and column.level_code is not None:
            return id(column.codes)
        return 0

    runs = [list(run) for key, run in groupby(range(len(columns)), get_category_id) if key]
    longest_run = max(runs, key=len, default=[])
    if len(longest_run) < _MIN_DUMMY_COUNT:
        return None
    start = longest_run[1]
    stop = longest_run[-1] + 1
    dummies = [column for column in columns[start:stop] if isinstance(column, LookupColumn)]
    dummy_indices = np.arange(start, stop) + 1
    dense_design = design._replace(regressors=columns[:start] + columns[stop:])
    return CategoricalPartition(
        dense_table=build_column_table(dense_design),
        dense_indices=np.delete(np.arange(1 + len(design.columns)), dummy_indices),
        dummy_indices=dummy_indices,
        dummy_codes=np.array([dummy.level_code for dummy in dummies]),
        row_codes=dummies[0].codes,
        code_count=len(dummies[0].lookup),
    )
