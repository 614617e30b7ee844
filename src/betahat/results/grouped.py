"""Fits that have a key each: one for each group, or for each response."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from betahat.data.arguments import ArgumentResolver
from betahat.data.columns import Array, Floats, Integers, split_columns
from betahat.data.dataframes import DataFrameAdapter, is_table
from betahat.data.grouping import GroupIndex, group_rows, resolve_key_columns
from betahat.data.key_conversion import normalize_key_value
from betahat.data.keys import get_key_values
from betahat.data.prediction_design import (
    as_table,
    build_prediction_design,
    encode_absorbed_key,
    select_groups,
)
from betahat.engine.batch.problem import OutputMode
from betahat.engine.batch.records import Status
from betahat.engine.covariance.sandwich import apply_covariance
from betahat.engine.row_source import InMemoryRows
from betahat.engine.row_validation import make_data_modified_error
from betahat.engine.solver import solve_least_squares
from betahat.errors import InputError, UnknownKeyError
from betahat.results.fit import Fit
from betahat.results.fits import Fits, FitsState
from betahat.results.immutable import make_read_only
from betahat.results.state import LeastSquaresState
from betahat.validation import format_names


class KeyedFits(Fits):
    """Fits for which `fits[key]` returns one complete Fit."""

    _row_counts: Integers  # of each fit, including dropped rows

    def __init__(self, state: FitsState) -> None:
        super().__init__(state)
        self.__dict__["_row_counts"] = np.diff(state.get_batch().problem.offsets)

    @property
    @abstractmethod
    def keys(self) -> Array:
        """The key of each fit."""

    @property
    def ndropped(self) -> Array:
        """The number of each fit's rows that were dropped."""
        return np.asarray(self._row_counts - self.nobs)

    @abstractmethod
    def _select_rows(self, index: int) -> InMemoryRows:
        """Return the rows of the fit at `index`."""

    @cached_property
    def _index_by_key(self) -> dict[Any, int]:
        return {normalize_key_value(key): index for index, key in enumerate(self.keys)}

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys)

    def __contains__(self, key: object) -> bool:
        return normalize_key_value(key) in self._index_by_key

    def __getitem__(self, key: Any) -> Fit:
        is_hashable = not isinstance(key, list | slice | np.ndarray)
        index = self._index_by_key.get(normalize_key_value(key)) if is_hashable else None
        if index is None:
            raise UnknownKeyError(
                f"There is no fit for {key!r}. The keys are {format_names(self._index_by_key)}."
            )
        if self.status[index] == Status.TOO_FEW_ROWS:
            raise InputError(
                f"{normalize_key_value(key)!r} has too few valid rows for a fit: "
                f"{self.nobs[index]}. Check `status` first."
            )
        if self.status[index] == Status.EXTREME_WEIGHTS:
            raise InputError(
                f"The weights of {normalize_key_value(key)!r} have too wide a range for an "
                "accurate fit. Check `status` first."
            )
        rows = self._select_rows(index)
        solution = solve_least_squares(rows)
        self._check_unmodified(index, Fit(LeastSquaresState(rows.design.spec, solution, rows)))
        solution = apply_covariance(solution, rows, self._state.records.estimator)
        return Fit(LeastSquaresState(rows.design.spec, solution, rows))

    def _check_unmodified(self, index: int, refit: Fit) -> None:
        """Raise InputError unless `refit` agrees with the batch, within the accuracy guarantee.

        The batch's checksum would cost a pass over the rows of all the fits.
        """
        with np.errstate(all="ignore"):
            errors = np.abs(refit.params - self.params[index])
            differs = (errors > 1e-6 * refit.bse) & (errors > 1e-8 * np.abs(refit.params))
        if refit.nobs != self.nobs[index] or (differs.any() and refit.rsquared < 1):
            raise make_data_modified_error()


class GroupFits(KeyedFits):
    """A fit for each group, in the sorted order of `keys`."""

    @cached_property
    def keys(self) -> Array:
        """Each group's key, or its tuple of keys."""
        return make_read_only(get_key_values(list(self._state.group_keys), np.arange(len(self))))

    @cached_property
    def resid(self) -> Floats:
        """The residual of each input row in its group's fit, or NaN."""
        values = self._state.get_batch().evaluate_training_rows(OutputMode.RESIDUALS)
        return make_read_only(values.ravel())

    def predict(self, new: Any, by: Any = None, absorb: Any = None) -> Floats:
        """Return Xb for new rows, each from its group's fit, or NaN if there is no such fit.

        Args:
            new: The rows, as in `Fit.predict`.
            by: The rows' group keys, if `new` has no columns of the names that they had.
            absorb: The rows' absorbed key, if `new` has no column of the name that it had.
        """
        spec = self._state.spec
        key_names = [key.name for key in self._state.group_keys]
        arguments = ArgumentResolver(DataFrameAdapter(new) if is_table(new) else None)
        if by is None and not (arguments.table and all(n in arguments.table for n in key_names)):
            raise InputError(
                f"The new rows need their groups: include {format_names(key_names)}, or pass by=."
            )
        key_columns = resolve_key_columns(key_names if by is None else by, "by", arguments)
        arguments.resolve_pandas_index()
        table = as_table(spec, new)
        row_count = table.count_rows() if table else build_prediction_design(spec, new).row_count
        new_groups = group_rows(key_columns, row_count)
        # Rows with an unknown key sort last, after the end of the last group.
        fit_indices = np.repeat(self._find_fit_indices(new_groups), np.diff(new_groups.offsets))
        positions = np.argsort(fit_indices, kind="stable")
        fit_indices = fit_indices[positions]
        order = positions if new_groups.order is None else new_groups.order[positions]
        offsets = np.searchsorted(fit_indices, np.arange(len(self) + 1))
        if spec.schema and spec.schema.transform_state.call_states:  # they were learned by group
            group_indices = np.full(row_count, len(self))
            group_indices[order] = fit_indices
            spec = select_groups(spec, group_indices)
        design = build_prediction_design(spec, new, ignored_names=arguments.referenced_names)
        if design.row_count != row_count:
            raise InputError("The new columns differ in length. Make them equal.")
        level_means = np.zeros(1)
        if effects := self._state.records.fixed_effects:
            keys = [*new_groups.keys, encode_absorbed_key(design, new, absorb)]
            codes = effects.find_codes(keys, allow_unknown=True)
            design = effects.demean(design, codes)
            level_means = effects.get_response_means(codes)
        values = self._state.get_batch().predict_new_rows(design, order, offsets)
        return values.ravel() + level_means

    def _find_fit_indices(self, groups: GroupIndex) -> Integers:
        """Return the index of the fit for each of `groups`, or `len(self)` if there is none."""
        keys = list(map(normalize_key_value, get_key_values(groups.keys, groups.first_rows)))
        if keys and len(self):
            fitted_key = normalize_key_value(self.keys[0])
            if _flag_text_parts(keys[0]) != _flag_text_parts(fitted_key):
                raise InputError(
                    f"The new rows have keys like {keys[0]!r}, but the groups have keys like "
                    f"{fitted_key!r}. Give them the same columns and types."
                )
        return np.array([self._index_by_key.get(key, len(self)) for key in keys], np.int64)

    def _build_key_columns(self, fit_indices: Integers) -> list[tuple[str, Any]]:
        return [(key.name, key.take_native_values(fit_indices)) for key in self._state.group_keys]

    def _select_rows(self, index: int) -> InMemoryRows:
        batch = self._state.get_batch()
        order = batch.problem.order
        start, stop = batch.problem.offsets[index : index + 2]
        data = batch.rows.select_rows(
            np.arange(start, stop) if order is None else order[start:stop]
        )
        design = data.design._replace(spec=select_groups(data.design.spec, index))
        return InMemoryRows.from_data(data._replace(design=design))


def _flag_text_parts(key: Any) -> list[bool]:
    """Return, for each part of a normalized key, whether it is text. Dates normalize to text."""
    return [isinstance(part, str) for part in (key if isinstance(key, tuple) else [key])]


class ResponseFits(KeyedFits):
    """A fit for each response."""

    @cached_property
    def keys(self) -> Array:
        """The column labels of the responses, or their indices."""
        assert self._state.spec.responses
        return make_read_only(self._state.spec.responses.get_keys())

    @cached_property
    def resid(self) -> Floats:
        """The residuals, with the shape (rows, responses)."""
        values = self._state.get_batch().evaluate_training_rows(OutputMode.RESIDUALS)
        return make_read_only(values.T)

    def predict(self, new: Any) -> Floats:
        """Return Xb for new rows, with the shape (rows, responses).

        Args:
            new: The rows, as in `Fit.predict`.
        """
        design = build_prediction_design(self._state.spec, new)
        offsets = np.array([0, design.row_count])
        return self._state.get_batch().predict_new_rows(design, order=None, offsets=offsets).T

    def _build_key_columns(self, fit_indices: Integers) -> list[tuple[str, Any]]:
        return [("response", self.keys[fit_indices])]

    def _select_rows(self, index: int) -> InMemoryRows:
        rows = self._state.get_batch().rows
        spec = self._state.spec
        assert spec.responses
        spec = spec._replace(response=spec.responses.get_names()[index], responses=None)
        if schema := spec.schema:
            formula = schema.formula._replace(responses=(schema.formula.responses[index],))
            spec = spec._replace(schema=schema._replace(formula=formula))
        response = split_columns(rows.design.responses)[index]
        return rows.with_design(rows.design._replace(spec=spec, responses=[response]))
