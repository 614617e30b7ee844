"""Describe a model's categories, so that a batch fit can detect an absent reference level.

The columns of a batch are coded once for the whole table. ext/batch/estimability.pxd reads these
roles.
"""

from collections.abc import Iterator
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import numpy as np

from betahat.data.columns import Array, ColumnBlock, LookupColumn
from betahat.data.design import Design
from betahat.engine.runtime.kernels import batch_kernels


class ColumnRole(IntEnum):
    """How a column relates to one category.

    Attributes:
        UNRELATED: Has none of the following roles.
        PARENT: May be part of what the contrasts sum to without the reference level.
        CONTRAST: Is tested for linear dependence on the constant and the parents.
        MEMBER: Is any other column that the category enters.
    """

    UNRELATED = batch_kernels.COLUMN_ROLES["UNRELATED"]
    PARENT = batch_kernels.COLUMN_ROLES["PARENT"]
    CONTRAST = batch_kernels.COLUMN_ROLES["CONTRAST"]
    MEMBER = batch_kernels.COLUMN_ROLES["MEMBER"]


class _ColumnFactors(NamedTuple):
    categories: frozenset[int]  # the identities of their code arrays
    has_numeric_factor: bool

    @property
    def is_main_effect(self) -> bool:
        return len(self.categories) == 1 and not self.has_numeric_factor


def build_category_roles(design: Design) -> Array | None:
    """Return a row of ColumnRole over [1 X y] for each test, or None without categories.

    A category is tested on its first block of contrasts. Under `absorb` it is tested on every
    block, because demeaning zeroes the main effect of a category that has one level left.
    """
    if design.spec.schema is None or not any(
        isinstance(column, LookupColumn) for column in design.regressors
    ):
        return None
    factors = [_get_column_factors(block) for block in design.regressors]
    has_effects = design.spec.absorbed_key_name is not None
    spans_constant = design.spec.intercept or has_effects
    tested_categories: set[int] = set()
    rows: list[Array] = []
    for block_factors, columns in _iterate_blocks(design, factors):
        # The first main effect of a model without a constant has no reference level.
        has_reference = spans_constant or not block_factors.is_main_effect
        spans_constant |= block_factors.is_main_effect
        for category in block_factors.categories - tested_categories:
            is_member = np.array([category in column.categories for column in factors])
            roles = np.where(is_member, ColumnRole.MEMBER, ColumnRole.UNRELATED)
            if not block_factors.is_main_effect:
                roles[: columns[0]][~is_member[: columns[0]]] = ColumnRole.PARENT
            if has_reference:
                roles[columns] = ColumnRole.CONTRAST
            if has_reference and not has_effects:
                tested_categories.add(category)
            rows.append(np.array([ColumnRole.PARENT, *roles, ColumnRole.UNRELATED], np.uint8))
    return np.array(rows) if rows else None


def _get_column_factors(block: ColumnBlock | None) -> _ColumnFactors:
    categories = set()
    while isinstance(block, LookupColumn):
        if block.lookup.ndim == 1:
            categories.add(id(block.codes))
        block = block.base
    return _ColumnFactors(frozenset(categories), block is not None)


def _iterate_blocks(
    design: Design, factors: list[_ColumnFactors]
) -> Iterator[tuple[_ColumnFactors, list[int]]]:
    """Yield each run of one term's columns that has the same factors, with its column indices."""
    for _, span in design.spec.list_terms():
        indices = (index - design.spec.intercept for index in span)
        for block_factors, columns in groupby(indices, factors.__getitem__):
            yield block_factors, list(columns)
