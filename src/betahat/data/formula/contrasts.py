"""The levels and contrasts of categorical factors, and their dummy columns as lookup tables."""

from typing import Any, NamedTuple

import numpy as np
lazy from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from betahat.data.columns import Array, Floats, Integers
from betahat.data.key_conversion import normalize_key_value
from betahat.data.keys import Key, KeyLevels, factorize_key
from betahat.data.text import check_level_spellings, check_missing_markers
from betahat.errors import InputError
from betahat.validation import format_names


class CategoricalFactor(NamedTuple):
    """The value of a categorical factor on one table.

    Attributes:
        key: The factor's column, encoded for sorting.
        levels: Each row's code, and each code's index in `distinct_values`.
        distinct_values: The non-missing values, sorted.
        contrasts: The `contrasts` argument of `C()`, if any.
        declared_levels: The `levels` argument of `C()`, if any.
    """

    key: Key
    levels: KeyLevels
    distinct_values: Array
    contrasts: Any = None
    declared_levels: Any = None

    def list_levels(self) -> list[Any]:
        """Return `distinct_values`, normalized to compare equal across data frame libraries."""
        return [normalize_key_value(value) for value in self.distinct_values]


class CategoryCoding(NamedTuple):
    """The levels and contrasts of a categorical factor, as inferred from the training data.

    Attributes:
        levels: The levels that occur in valid rows, in order.
        contrasts: An instance of formulaic's `Contrasts`.
        has_reference_last: Whether an interaction with a column for every level has the reference
            level's column last. If the columns are collinear with other terms, the last is aliased.
    """

    levels: list[Any]
    contrasts: Any
    has_reference_last: bool = False

    def get_reference_level(self) -> Any:
        """Return the level that a reduced coding omits, or None if the contrasts have none."""
        if not isinstance(self.contrasts, TreatmentContrasts):
            return None
        return self.contrasts.get_drop_field(self.levels, reduced_rank=False)


class DummyColumn(NamedTuple):
    """One column of a coded categorical factor.

    Attributes:
        name: The column's name, such as `g[T.b]`.
        lookup_table: The column's value for each code.
        level_code: For a 0/1 indicator, the code at which it is 1, or -1 if the table has no
            such level. None for other contrasts.
    """

    name: str
    lookup_table: Floats
    level_code: int | None


def build_categorical_factor(key: Key) -> CategoricalFactor:
    levels = factorize_key(key.sort_keys)
    return CategoricalFactor(key, levels, key.take_values(levels.first_row_indices))


def build_full_coding(levels: list[Any]) -> CategoryCoding:
    """Return a coding for one indicator per level. Unlike `infer_coding`, it checks nothing."""
    return CategoryCoding(levels, TreatmentContrasts())


def infer_coding(
    name: str, levels: list[Any], *, contrasts: Any, declared_levels: Any, has_other_effects: bool
) -> CategoryCoding:
    """Validate the levels and contrasts of a categorical factor, and return its coding.

    Args:
        name: The factor's name, for error messages.
        levels: The levels that occur in valid rows, in order.
        contrasts: The `contrasts` argument of `C()`, or None.
        declared_levels: The `levels` argument of `C()`, or None.
        has_other_effects: Whether the model has other categorical factors or absorbed effects.
    """
    is_reference_explicit = declared_levels is not None
    if declared_levels is None:
        check_missing_markers(name, levels)
        check_level_spellings(name, levels)
    else:
        declared_levels = _match_levels(declared_levels, levels)
        observed_levels = set(levels)
        if undeclared_levels := observed_levels - set(declared_levels):
            raise InputError(
                f"{name} has values that are not among its levels: "
                f"{format_names(undeclared_levels)}. Add them to levels=."
            )
        levels = [level for level in declared_levels if level in observed_levels]
    if len(levels) < 2:
        raise InputError(
            f"{name} has {'one level' if levels else 'no level'} in the valid rows, so it has no "
            "effect to estimate. Remove it, or check for missing values."
        )
    if callable(contrasts):
        contrasts = contrasts()
    if contrasts is None:
        contrasts = TreatmentContrasts()
    elif not isinstance(contrasts, Contrasts):
        is_level = np.ndim(contrasts) == 0 and not isinstance(contrasts, dict)
        contrasts = TreatmentContrasts(contrasts) if is_level else CustomContrasts(contrasts)
    if not isinstance(contrasts, TreatmentContrasts):
        return CategoryCoding(levels, contrasts)
    if contrasts.base is not TreatmentContrasts().base:
        is_reference_explicit = True
        [reference_level] = _match_levels([contrasts.base], levels)
        contrasts = type(contrasts)(reference_level)
        if reference_level not in levels:
            raise InputError(
                f"The reference level {reference_level!r} of {name} has no valid rows. The levels "
                f"are {format_names(levels)}."
            )
    return CategoryCoding(
        levels, contrasts, has_reference_last=is_reference_explicit and has_other_effects
    )


def _match_levels(values: Any, levels: list[Any]) -> list[Any]:
    """Return, for each of `values`, the level that equals it or prints as it, or else itself."""
    with np.errstate(over="ignore", under="ignore"):
        levels_by_alias: dict[Any, Any] = {
            float(str(dtype(level))): level  # The float32 0.2 is the level 0.20000000298...
            for level in levels
            for dtype in (np.float16, np.float32)
            if isinstance(level, float) and float(dtype(level)) == level
        }
    levels_by_alias |= {str(level): level for level in levels}
    levels_by_alias |= {level: level for level in levels}
    return [levels_by_alias.get(value, value) for value in map(normalize_key_value, values)]


def find_level_indices(
    name: str, categorical: CategoricalFactor, coding: CategoryCoding, checked_rows: slice | Array
) -> Integers:
    """Return the index in `coding.levels` of each code of `categorical`, or -1 if it has none.

    Raises:
        InputError: One of `checked_rows` has a level that is not in `coding.levels`.
    """
    indices_by_level = {level: index for index, level in enumerate(coding.levels)}
    levels = categorical.list_levels()
    ranks = categorical.levels.ranks
    unseen_ranks = [rank for rank, level in enumerate(levels) if level not in indices_by_level]
    if unseen_ranks:
        checked_ranks = ranks[categorical.levels.codes[checked_rows]]
        unseen_ranks = np.intersect1d(unseen_ranks, checked_ranks).tolist()
    if unseen_levels := [levels[rank] for rank in unseen_ranks]:
        raise InputError(
            f"{name} has the level {format_names(unseen_levels)}, which the fit has not seen. Its "
            f"levels are {format_names(coding.levels)}."
        )
    return np.array([*(indices_by_level.get(level, -1) for level in levels), -1])[ranks]


def build_dummies(
    name: str,
    coding: CategoryCoding,
    level_indices: Integers,
    *,
    is_reduced: bool,
    is_interaction: bool,
) -> list[DummyColumn]:
    """Return the columns of the categorical factor `name`.

    Args:
        level_indices: The index in `coding.levels` of each code, or -1.
        is_reduced: Whether to apply the contrasts, rather than return an indicator for each level.
        is_interaction: Whether the columns will be multiplied by another factor.
    """
    levels, contrasts, has_reference_last = coding
    is_reduced = is_reduced or isinstance(contrasts, CustomContrasts)
    if is_reduced:
        column_labels = contrasts.get_coding_column_names(levels, reduced_rank=True)
    elif has_reference_last and is_interaction:
        reference_level = coding.get_reference_level()
        column_labels = [*(level for level in levels if level != reference_level), reference_level]
    else:
        column_labels = levels
    name_format = contrasts.get_factor_format(levels, is_reduced)
    column_names = [name_format.format(name=name, field=label) for label in column_labels]
    if is_reduced and not isinstance(contrasts, TreatmentContrasts):
        coding_matrix = np.asarray(contrasts.get_coding_matrix(levels, reduced_rank=True), float)
        return [
            DummyColumn(column_name, column[level_indices], level_code=None)
            for column_name, column in zip(column_names, coding_matrix.T, strict=True)
        ]

    # Each lookup table is a slice of one array that has a single 1, so memory is O(levels).
    code_count = len(level_indices)
    one_hot = np.zeros(3 * code_count + 1)
    one_hot[code_count] = 1
    codes_by_level = {
        levels[index]: code for code, index in enumerate(level_indices.tolist()) if index >= 0
    }
    column_codes = [codes_by_level.get(label, -1) for label in column_labels]
    return [
        DummyColumn(column_name, one_hot[code_count - code : 2 * code_count - code], code)
        for column_name, code in zip(column_names, column_codes, strict=True)
    ]
