"""Absorbed fixed effects. `covariance/absorbed_effects.py` has their robust standard errors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import norm

from betahat.data.columns import (
    Array,
    ColumnBlock,
    Floats,
    Integers,
    LookupColumn,
    as_floats,
    find_valid_rows,
    split_columns,
)
from betahat.data.design import Design, FixedEffectGroups
from betahat.data.grouping import check_no_missing_keys
from betahat.data.key_conversion import normalize_key_value
from betahat.data.keys import Key, combine_keys, find_first_valid_rows, get_key_values
from betahat.engine import row_passes
from betahat.engine.row_validation import make_no_valid_rows_error
from betahat.engine.runtime.kernels import ColumnTable, moment_algebra
from betahat.errors import InputError
from betahat.validation import format_names


@dataclass(frozen=True)
class FixedEffects:
    """The effects of one absorbed key, which are removed by subtracting each level's means.

    In `ols_by`, each group has its own levels. A single fit is one group, so a method that
    returns a value for each group returns an array of length 1.
    """

    row_codes: Array  # each row's code; empty after unpickling
    # Indexed by level. These are the levels that have valid rows, in sorted order.
    keys: list[Key]
    level_codes: Array
    first_rows: Array  # the first valid row
    level_groups: Array
    # Indexed by code.
    weight_sums: Floats
    is_singleton: Array  # whether the level has one valid row, which its effect fits exactly
    # The weighted means of [X y], with the shape (code, column, high and low part). They are NaN
    # for a missing key, and for an extra last code that stands for an unknown level.
    means: Floats
    group_count: int = 1

    @classmethod
    def estimate(cls, design: Design, groups: FixedEffectGroups, missing: str) -> FixedEffects:
        """Compute the level means in one pass.

        They are in double-double, so a column that is constant within levels demeans to exactly 0
        and large effects cause no cancellation.
        """
        levels = groups.levels
        if missing == "raise":
            check_no_missing_keys(groups.keys)
        columns = split_columns(design.columns)
        required_columns = [*columns, levels.build_presence_column()]
        is_valid = partial(find_valid_rows, required_columns, design.weights)
        first_rows = find_first_valid_rows(levels, is_valid)
        first_rows = first_rows[first_rows >= 0]
        if len(first_rows) == 0:
            raise make_no_valid_rows_error(design.row_count)
        codes = levels.codes[first_rows]
        sums = row_passes.compute_level_sums(
            row_passes.build_column_table(design),
            row_passes.make_identity_scaling(len(columns) + 1),
            levels.codes,
            len(levels.ranks),
            use_double_double=False,
        )
        sums = np.ascontiguousarray(sums)
        means = moment_algebra.compute_level_means(sums)
        weight_sums = sums[:, :, 0].sum(axis=0)
        if design.weights is not None:
            _check_weight_sums(weight_sums[codes], groups.keys[-1].name)
        means[[levels.missing_code, -1]] = np.nan
        weight_sums[levels.missing_code] = 0
        # A singleton's weight sum is its first row's weight. The low part keeps any tiny weight.
        first_weights = 1.0 if design.weights is None else as_floats(design.weights, first_rows)
        is_singleton = np.zeros(len(weight_sums), bool)
        is_singleton[codes] = (sums[0, codes, 0] == first_weights) & (sums[1, codes, 0] == 0)
        return cls(
            row_codes=levels.codes,
            keys=[key.select_rows(first_rows) for key in groups.keys],
            level_codes=codes,
            first_rows=first_rows,
            level_groups=np.zeros(len(codes), np.int8),
            weight_sums=weight_sums,
            is_singleton=is_singleton,
            means=means,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"row_codes": np.zeros(0, np.int32)}

    def assign_groups(self, group_keys: list[Key]) -> FixedEffects:
        """Return a copy whose levels belong to the groups of `ols_by`, given one key row each."""
        group_count = len(group_keys[0].sort_keys)
        joined_keys = [
            key._replace(sort_keys=np.concatenate([key.sort_keys, level_key.sort_keys]))
            for key, level_key in zip(group_keys, self.keys, strict=False)
        ]
        sort_keys = combine_keys(joined_keys)
        level_groups = np.searchsorted(sort_keys[:group_count], sort_keys[group_count:])
        return replace(self, level_groups=level_groups, group_count=group_count)

    @property
    def key_name(self) -> str:
        return self.keys[-1].name

    # Demeaning and prediction

    def demean(self, design: Design, codes: Array) -> Design:
        """Return a view of `design` less the means of the rows' `codes`. The kernels subtract."""
        regressors = split_columns(design.regressors)
        columns: list[ColumnBlock] = [
            LookupColumn(column, codes, -1, self.means[:, index])
            for index, column in enumerate([*regressors, *split_columns(design.responses)])
        ]
        count = len(regressors)
        return design._replace(regressors=columns[:count], responses=columns[count:])

    def find_codes(self, keys: list[Key], *, allow_unknown: bool) -> Array:
        """Return the code of each new row, given its `keys`. An unknown level gets the last."""
        fitted_values = get_key_values(self.keys, np.arange(self.level_count))
        code_by_value: dict[Any, int] = dict(
            zip(map(normalize_key_value, fitted_values), self.level_codes.tolist(), strict=True)
        )
        levels = FixedEffectGroups.from_keys(keys).levels
        values = list(map(normalize_key_value, get_key_values(keys, levels.first_row_indices)))
        if not allow_unknown and (unknown := [v for v in values if v not in code_by_value]):
            raise InputError(
                f"{self.key_name!r} has the level {format_names(unknown)}, which is not in the "
                "fitted rows, so there is no fixed effect to predict with."
            )
        unknown_code = len(self.means) - 1
        codes = [code_by_value.get(value, unknown_code) for value in values]
        return np.asarray(np.array([*codes, unknown_code], np.int32)[levels.ranks][levels.codes])

    def get_response_means(self, codes: Array) -> Floats:
        """Return what must be added to the predictions for demeaned rows with these `codes`."""
        return np.asarray(self.means[:, -1].sum(axis=1)[codes])

    def get_reference_means(self) -> Floats:
        """Return the regressors' means in one level, which are typical of their magnitudes."""
        return np.asarray(self.means[self.level_codes[0], :-1, 0])

    def is_constant_within_levels(self, values: Array, row_indices: Integers) -> bool:
        """Return whether the effects span a variable that has these `values` at `row_indices`."""
        codes = self.row_codes[row_indices]
        level_values = np.empty(len(self.means), values.dtype)
        level_values[codes] = values
        return bool((level_values[codes] == values).all())

    def compute_mean_errors(self, sigma: float, codes: Array) -> Floats:
        """Return the classical standard errors of `get_response_means`."""
        with np.errstate(all="ignore"):
            return np.asarray(sigma / np.sqrt(self.weight_sums[codes]))

    # Degrees of freedom

    @property
    def level_count(self) -> int:
        return len(self.level_codes)

    @property
    def singleton_rows(self) -> Array:
        """The indices of the rows that are the only valid row of their level."""
        return np.asarray(self.first_rows[self.is_singleton[self.level_codes]])

    def count_levels(self) -> Integers:
        """Return each group's absorbed degrees of freedom."""
        return np.bincount(self.level_groups, minlength=self.group_count)

    def count_singletons(self) -> Integers:
        groups = self.level_groups[self.is_singleton[self.level_codes]]
        return np.bincount(groups, minlength=self.group_count)

    def count_redundant_levels(self, design: Design, cluster_keys: Sequence[Key]) -> Integers:
        """Return each group's levels that a robust small-sample factor does not count: the
        singletons and, if the others are nested in the clusters of one key, all of them but one.
        """
        singleton_counts = self.count_singletons()
        nested_counts = np.maximum(self.count_levels() - singleton_counts - 1, 0)
        is_nested = self._find_nested_groups(design, cluster_keys)
        return np.asarray(singleton_counts + is_nested * nested_counts)

    def _find_nested_groups(self, design: Design, cluster_keys: Sequence[Key]) -> Array:
        """Return, for each group, whether each of its levels lies in one cluster of some key."""
        is_nested = np.zeros(self.group_count, bool)
        group_by_code = np.zeros(len(self.means), np.int64)
        group_by_code[self.level_codes] = self.level_groups
        for key in cluster_keys:
            cluster_by_code = np.zeros(len(self.means), np.int64)
            cluster_by_code[self.level_codes] = key.sort_keys[self.first_rows]
            mismatches = np.flatnonzero(key.sort_keys != cluster_by_code[self.row_codes])
            is_nested_in_key = np.ones(self.group_count, bool)
            for rows in (mismatches[:1000], mismatches[1000:]):  # the first rows usually decide
                if is_nested_in_key.any():
                    valid_rows = rows[row_passes.find_valid_rows_at(design, rows)]
                    is_nested_in_key[group_by_code[self.row_codes[valid_rows]]] = False
            is_nested |= is_nested_in_key
        return is_nested

    # Leverage

    def get_positive_weight_sums(self) -> Floats:
        """Return `weight_sums`, with infinity for a code that has no valid rows."""
        return np.where(self.weight_sums > 0, self.weight_sums, np.inf)

    def build_leverage_column(self) -> ColumnTable:
        """Return the column of 1 / `weight_sums`: the leverage of the effects per unit weight."""
        column = LookupColumn(None, self.row_codes, -1, 1 / self.get_positive_weight_sums())
        return ColumnTable([column], None, len(self.row_codes))

    def build_singleton_mask(self) -> Array | None:
        """Return a mask of the singleton rows, or None if there are none."""
        if len(singleton_rows := self.singleton_rows) == 0:
            return None
        mask = np.zeros(len(self.row_codes), bool)
        mask[singleton_rows] = True
        return mask

    # Sums of squares

    def compute_absorbed_norms(self) -> Floats:
        """Return the root mean square of the subtracted means, for each column of [1 X y].

        Rank detection allows for rounding error of that size.
        """
        fractions = np.sqrt(self.weight_sums / self.weight_sums.sum())[self.level_codes, None]
        weighted_means = fractions * self.means[self.level_codes, :, 0]
        return np.array([0, *(norm(column, check_finite=False) for column in weighted_means.T)])

    def compute_absorbed_norms_by_group(self) -> Floats:
        """Return `compute_absorbed_norms` for each group, with the shape (group_count, p)."""
        groups = self.level_groups
        weights = self.weight_sums[self.level_codes]
        fractions = np.sqrt(weights / np.bincount(groups, weights)[groups])
        norms = np.zeros((self.group_count, self.means.shape[1] + 1))
        np.hypot.at(norms[:, 1:], groups, fractions[:, None] * self.means[self.level_codes, :, 0])
        return norms

    def compute_between_norms(self, column_index: int = -1) -> Floats:
        """Return each group's root of the between-level sum of squares of a column of [X y]."""
        groups = self.level_groups
        count = self.group_count
        weights = self.weight_sums[self.level_codes]
        high, low = self.means[self.level_codes, column_index].T
        first_levels = np.minimum(np.searchsorted(groups, np.arange(count)), len(groups) - 1)
        means = (high - high[first_levels][groups]) + low
        with np.errstate(invalid="ignore"):
            group_means = np.bincount(groups, weights * means, count)
            group_means /= np.bincount(groups, weights, count)
        deviations = np.sqrt(weights) * (means - group_means[groups])
        scale = np.abs(deviations).max() + 5e-324  # so that no square overflows
        return np.asarray(scale * np.sqrt(np.bincount(groups, (deviations / scale) ** 2, count)))


def _check_weight_sums(weight_sums: Floats, key_name: str) -> None:
    """Raise InputError if dividing by a level's weight would give NaN, and so drop its rows."""
    if not (weight_sums.min() > 1e-300 and weight_sums.max() < 1e300):
        raise InputError(
            f"The weights of each level of {key_name!r} must sum to between 1e-300 and 1e300. "
            "Rescale the weights, or set negligible ones to 0."
        )
