"""The rows of a fit, for the passes that follow the solve.

A pass is written once, as a task on a chunk in memory and a function that merges the results of
two chunks. In-memory data are a single chunk; `betahat.engine.streaming` supplies many.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from betahat.cov import Cov, get_key_arguments
from betahat.data.arguments import ArgumentResolver
from betahat.data.cluster_keys import resolve_cluster_columns
from betahat.data.columns import Integers
from betahat.data.design import Design, FixedEffectGroups, ModelData
from betahat.data.keys import Key, encode_key, warn_key_spellings
from betahat.data.time.time_index import TimeIndex
from betahat.engine.fixed_effects import FixedEffects
from betahat.engine.row_passes import gather_rows
from betahat.engine.row_validation import make_data_modified_error


class TimeOrder(NamedTuple):
    """The rows in time order. A position is an index in that order."""

    order: Integers | None = None  # the row at each position, or None if the rows are sorted
    period_indices: Integers | None = None  # by position, or None if the periods are consecutive


class RowSource(ABC):
    """A model's rows, which can be read any number of times."""

    __slots__ = ()
    fixed_effects: FixedEffects | None

    @abstractmethod
    def reduce_chunks[T](
        self,
        task: Callable[[InMemoryRows], T],
        merge: Callable[[T, T], T],
        *,
        lookback: int = 0,
        needs_cluster_keys: bool = False,
    ) -> T:
        """Run `task` on each chunk, and merge the results in order.

        `task` and `merge` may be pickled, so they must not refer to this object.

        Args:
            lookback: The number of earlier rows that each chunk needs, with their periods.
            needs_cluster_keys: Whether `task` reads the chunk's cluster keys.
        """

    @abstractmethod
    def map_first_chunk[T](self, task: Callable[[InMemoryRows], T]) -> T | None:
        """Return the result of `task` on the first chunk, with its periods."""

    @abstractmethod
    def with_cluster_keys(self, cov: Cov) -> Self:
        """Return these rows with the keys that `cov` clusters by."""

    @property
    @abstractmethod
    def cluster_key_names(self) -> Sequence[str]: ...

    @abstractmethod
    def get_periods(self, positions: Integers, purpose: str) -> Integers:
        """Return the periods at `positions` in time order, up to an additive constant."""

    @abstractmethod
    def format_time_note(self) -> str | None:
        """Return the frequency and the number of gaps for a summary, if they are known."""

    @abstractmethod
    def check_single_series(self, evidence: str) -> None:
        """See `TimeIndex.check_single_series`."""


@dataclass(slots=True)
class InMemoryRows(RowSource):
    """All the rows of a fit, or one chunk of a stream."""

    data: ModelData
    design: Design  # `data.design`, demeaned if there are fixed effects
    fixed_effects: FixedEffects | None = None
    is_stream_chunk: bool = False
    lookback_row_count: int = 0  # leading rows that belong to earlier chunks

    @classmethod
    def from_data(cls, data: ModelData, missing: str = "drop") -> InMemoryRows:
        """Return the rows of `data` with any fixed effects absorbed, which costs one pass."""
        if data.effect_groups is None:
            return cls(data, data.design)
        effects = FixedEffects.estimate(data.design, data.effect_groups, missing)
        return cls(data, effects.demean(data.design, effects.row_codes), effects)

    @classmethod
    def from_design(cls, design: Design) -> InMemoryRows:
        return cls(ModelData(design), design)

    def with_design(self, design: Design) -> InMemoryRows:
        """Return other columns of the same rows, with the same times and keys. They must not be
        demeaned yet.
        """
        return InMemoryRows.from_data(self.data._replace(design=design))

    def select_rows(self, row_indices: Integers) -> ModelData:
        """Return a copy of some rows of a model with one response, before any demeaning."""
        data = self.data
        weights, *regressors, response = gather_rows(data.design, row_indices)
        design = data.design._replace(
            regressors=regressors,
            responses=[response],
            weights=None if data.design.weights is None else weights,
            row_count=len(row_indices),
        )
        effect_groups = None
        if data.effect_groups:
            absorbed_key = data.effect_groups.keys[-1].select_rows(row_indices)
            effect_groups = FixedEffectGroups.from_keys([absorbed_key])
        return ModelData(
            design,
            effect_groups=effect_groups,
            cluster_keys=[key.select_rows(row_indices) for key in data.cluster_keys],
            parent_selection=(data, row_indices),
        )

    def reduce_chunks[T](
        self,
        task: Callable[[InMemoryRows], T],
        merge: Callable[[T, T], T],
        *,
        lookback: int = 0,
        needs_cluster_keys: bool = False,
    ) -> T:
        return task(self)

    def map_first_chunk[T](self, task: Callable[[InMemoryRows], T]) -> T:
        return task(self)

    # Cluster keys

    def with_cluster_keys(self, cov: Cov) -> Self:
        """For one group of a batch, a key may have the group's rows or those of the whole call."""
        call_data, row_indices = self.data.parent_selection or (self.data, None)
        call_row_count = call_data.design.row_count
        if get_key_arguments(cov) and call_data.table and call_data.table.is_reordered():
            raise make_data_modified_error()
        arguments = ArgumentResolver(call_data.table)
        checks_index = True
        keys = []
        for name, column in resolve_cluster_columns(cov, arguments):
            if row_indices is not None and len(column) == call_row_count:
                keys.append(encode_key(column, name, call_row_count).select_rows(row_indices))
            else:
                keys.append(encode_key(column, name, self.design.row_count))
                checks_index = row_indices is None
        if checks_index:
            arguments.resolve_pandas_index()
        warn_key_spellings(keys)
        return self.replace_cluster_keys(keys)

    def replace_cluster_keys(self, keys: Sequence[Key]) -> Self:
        return replace(self, data=self.data._replace(cluster_keys=keys))

    @property
    def cluster_key_names(self) -> Sequence[str]:
        return tuple(key.name for key in self.data.cluster_keys)

    # Time

    def get_time_index(self) -> TimeIndex | None:
        if self.data.parent_selection is None:
            return self.data.time_index
        parent, row_indices = self.data.parent_selection
        return parent.time_index.select_rows(row_indices) if parent.time_index else None

    def get_time_order(self, purpose: str) -> TimeOrder:
        """Return the rows' order and periods. `purpose` names the statistic in error messages."""
        if (time_index := self.get_time_index()) is None:
            return TimeOrder()
        index = time_index.get_serial_index(purpose)
        return TimeOrder(index.series.order, index.period_indices)

    def get_periods(self, positions: Integers, purpose: str) -> Integers:
        periods = self.get_time_order(purpose).period_indices
        return positions if periods is None else np.asarray(periods[positions])

    def format_time_note(self) -> str | None:
        time_index = self.get_time_index()
        return time_index.format_time_note() if time_index else None

    def check_single_series(self, evidence: str) -> None:
        if self.data.time_index:
            self.data.time_index.check_single_series(evidence)
