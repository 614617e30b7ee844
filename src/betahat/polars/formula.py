"""Convert the Polars columns of an expression to a formula and its table."""

from typing import Any

import numpy as np
import polars as pl

from betahat.cov import get_key_arguments
from betahat.data.columns import Array, Floats, as_floats
from betahat.data.conversion import as_column
from betahat.data.design import INTERCEPT
from betahat.data.grouping import check_no_missing_keys
from betahat.data.key_conversion import MISSING_KEY
from betahat.data.keys import encode_key

# A regressor's name, and for a dummy the code of its level.
type Term = tuple[str, int | None]

INTERCEPT_TERM: Term = (INTERCEPT, None)


def flatten_nested(value: Any) -> list[Any]:
    """Return the leaves of nested lists and tuples. A named tuple is a leaf."""
    if type(value) in (list, tuple):
        return [leaf for item in value for leaf in flatten_nested(item)]
    return [value]


def is_categorical(column: pl.Series) -> bool:
    return isinstance(column.dtype, pl.String | pl.Categorical | pl.Enum)


def list_text_names(regressors: dict[str, pl.Series]) -> list[str]:
    """Return the names of the categorical regressors whose dtypes do not list their levels."""
    return [
        name
        for name, column in regressors.items()
        if isinstance(column.dtype, pl.String | pl.Categorical)
    ]


def convert_to_floats(column: pl.Series) -> Floats:
    return as_floats(as_column(column, column.name))


def build_formula(
    table: dict[str, pl.Series],
    response_name: str,
    regressor_names: list[str],
    options: dict[str, Any],
    *,
    has_constant: bool,
) -> tuple[str, list[Term | None]]:
    """Return the formula, and the term that each of its coefficients estimates, if any.

    A formula takes its levels from the valid rows, which under `over` are those of one group. It
    would raise for a single level, so such a regressor is omitted. It would also replace an absent
    reference level, so the coefficients whose meaning that changes get the term None. Both match
    the results of `by=` for such a group.

    Modifies `table`: an Enum is replaced by its codes, and the response becomes missing wherever
    an omitted regressor is.
    """
    codes_by_name = {
        name: _encode_levels(table[name], name, options)
        for name in regressor_names
        if is_categorical(table[name])
    }
    if codes_by_name:
        numeric_names = [name for name in regressor_names if name not in codes_by_name]
        is_valid = find_valid_rows(table, [response_name, *numeric_names], options)
        for codes in codes_by_name.values():
            is_valid &= codes != MISSING_KEY

    has_intercept = has_constant
    terms: list[Term | None] = []
    if has_constant and "absorb" not in options:
        terms.append(INTERCEPT_TERM)
    constant_indices = range(len(terms))  # of the coefficients whose columns sum to a constant
    factors = []
    for name in regressor_names:
        if name not in codes_by_name:
            factors.append(f"Q({name!r})")
            terms.append((name, None))
            continue
        codes = codes_by_name[name]
        present_codes = pl.Series(codes[is_valid]).unique().sort().to_list()
        if len(present_codes) < 2:
            masked_response = convert_to_floats(table[response_name])
            table[response_name] = pl.Series(
                np.where(codes == MISSING_KEY, np.nan, masked_response)
            )
        elif isinstance(table[name].dtype, pl.Enum):
            table[name] = table[name].to_physical()
            factors.append(f"C(Q({name!r}))")
        else:
            factors.append(f"Q({name!r})")

        if not has_constant:  # the first categorical regressor has a column for every level
            has_constant = True
            if len(present_codes) < 2:  # its one column is the intercept
                has_intercept = True
                terms.insert(0, (name, present_codes[0]) if present_codes else None)
                constant_indices = range(1)
            else:
                constant_indices = range(len(terms), len(terms) + len(present_codes))
                terms += [(name, code) for code in present_codes]
        elif present_codes[:1] == [0]:
            terms += [(name, code) for code in present_codes[1:]]
        else:
            terms += [None] * len(present_codes[1:])
            for index in constant_indices:
                terms[index] = None
    right_side = " + ".join(["1" if has_intercept else "0", *factors])
    return f"Q({response_name!r}) ~ {right_side}", terms


def _encode_levels(column: pl.Series, name: str, options: dict[str, Any]) -> Array:
    """Return an integer for each row's level, or MISSING_KEY. An Enum's is its category index."""
    if isinstance(column.dtype, pl.Enum):
        column = column.to_physical().cast(pl.Int64)
    key = encode_key(column, name, len(column))
    if options.get("missing") == "raise":
        check_no_missing_keys([key])
    return key.sort_keys


def find_valid_rows(
    table: dict[str, pl.Series], names: list[str], options: dict[str, Any]
) -> Array:
    """Return a mask of the rows with a nonzero weight and no missing value.

    The columns checked are `names`, the weights, and the absorbed and cluster keys in `options`.
    """
    cluster_names = get_key_arguments(options.get("cov", "classical"))
    key_names = flatten_nested([options.get("absorb", []), cluster_names])
    is_valid = np.ones(len(table[names[0]]), bool)
    for name in [*names, *key_names]:
        if name in key_names or is_categorical(table[name]):
            is_valid &= encode_key(table[name], name, len(is_valid)).sort_keys != MISSING_KEY
        else:
            is_valid &= ~np.isnan(convert_to_floats(table[name]))
    for keyword in ("weights", "frequency_weights"):
        if keyword in options:
            is_valid &= np.abs(convert_to_floats(table[options[keyword]])) > 0
    return is_valid
