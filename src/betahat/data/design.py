"""A model's description (`ModelSpec`), its columns (`Design`) and its keys (`ModelData`)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.data.columns import Array, ColumnBlock, Integers, drop_first_rows
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.formula.model_matrix import FormulaSchema
from betahat.data.keys import Key, KeyLevels, combine_keys, factorize_key
from betahat.data.libraries import Library
from betahat.data.time.time_index import TimeIndex

INTERCEPT = "Intercept"


class ResponseAxis(NamedTuple):
    """The responses of a model whose results have an axis for them."""

    size: int
    labels: list[Any] | None

    def get_keys(self) -> Array:
        """Return the labels, or the column indices if there are no labels."""
        if self.labels is None:
            return np.arange(self.size)
        return np.fromiter(self.labels, object, self.size)

    def get_names(self) -> list[str]:
        return list(map(str, self.labels or (f"y{index + 1}" for index in range(self.size))))


class ModelSpec(NamedTuple):
    """The description of a model. It holds no rows."""

    response: str
    regressors: tuple[str, ...]
    intercept: bool
    is_weighted: bool = False
    schema: FormulaSchema | None = None  # None for (y, X)
    has_named_regressors: bool = False  # False if the names are the defaults x1, x2, ...
    library: Library | None = None  # of the input, and therefore of the returned data frames
    responses: ResponseAxis | None = None
    absorbed_key_name: str | None = None  # its fixed effects replace the intercept

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the coefficients."""
        return (INTERCEPT, *self.regressors) if self.intercept else self.regressors

    def list_terms(self) -> list[tuple[str, range]]:
        """Return the name of each term, with the indices of its columns in `names`."""
        offset = int(self.intercept)
        if self.schema is None:
            return [(name, range(j, j + 1)) for j, name in enumerate(self.regressors, offset)]
        spans = map(self.schema.get_term_columns, range(len(self.schema.term_stops)))
        return [
            (term.name, range(span.start + offset, span.stop + offset))
            for term, span in zip(self.schema.formula.terms, spans, strict=True)
        ]


class Design(NamedTuple):
    """A model's columns and weights, all of length `row_count`. The intercept is not stored."""

    spec: ModelSpec
    regressors: list[ColumnBlock]
    responses: list[ColumnBlock]
    weights: ColumnBlock | None
    row_count: int

    @property
    def columns(self) -> list[ColumnBlock]:
        """The regressors, then the responses."""
        return [*self.regressors, *self.responses]

    def drop_first_rows(self, count: int) -> Design:
        """Return a view without the first `count` rows."""
        if count == 0:
            return self
        return self._replace(
            regressors=[drop_first_rows(column, count) for column in self.regressors],
            responses=[drop_first_rows(column, count) for column in self.responses],
            weights=None if self.weights is None else drop_first_rows(self.weights, count),
            row_count=self.row_count - count,
        )


class FixedEffectGroups(NamedTuple):
    """The assignment of rows to fixed effects: one for each combination of the `keys`."""

    keys: list[Key]  # the keys of `by`, if any, then the absorbed key
    levels: KeyLevels

    @classmethod
    def from_keys(cls, keys: list[Key]) -> FixedEffectGroups:
        return cls(keys, factorize_key(combine_keys(keys)))


class ModelData(NamedTuple):
    """A Design with the other per-row data of its call."""

    design: Design
    table: DataFrameAdapter | None = None  # in which formulas and arguments look up names
    time_index: TimeIndex | None = None
    effect_groups: FixedEffectGroups | None = None
    cluster_keys: Sequence[Key] = ()
    # For a copy of one group's rows: the data of the whole call, and the rows' indices in it.
    parent_selection: tuple[ModelData, Integers] | None = None
