"""Resolution and encoding of the keys of a clustered covariance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.cov import Cov, get_key_arguments
from betahat.data.arguments import ArgumentResolver
from betahat.data.columns import Array, ColumnBlock, mask_rows, split_columns
from betahat.data.grouping import check_no_missing_keys, resolve_key_columns
from betahat.data.key_conversion import MISSING_KEY
from betahat.data.keys import Key, encode_key
from betahat.errors import InputError


def resolve_cluster_columns(cov: Cov, arguments: ArgumentResolver) -> list[tuple[str, Any]]:
    """Return the name and the values of each column that `cov` clusters by."""
    columns = [
        column
        for key in get_key_arguments(cov)
        for column in resolve_key_columns(key, "cluster", arguments)
    ]
    if len(columns) > 2:
        raise InputError(f"Cluster takes one key or two, not {len(columns)}.")
    return columns


def find_rows_with_missing_key(keys: Sequence[Key]) -> Array | None:
    """Return a mask of the rows in which any key is missing, or None if there are none."""
    masks = [
        key.sort_keys == MISSING_KEY for key in keys if key.sort_keys.min(initial=0) == MISSING_KEY
    ]
    return np.any(masks, axis=0) if masks else None


def encode_cluster_keys(
    columns: list[tuple[str, Any]], responses: list[ColumnBlock], missing: str
) -> tuple[list[Key], list[ColumnBlock]]:
    """Return the encoded keys, and `responses` with a missing value wherever a key is missing."""
    if not (columns and responses):
        return [], responses
    keys = [encode_key(column, name, responses[0].shape[0]) for name, column in columns]
    if missing == "raise":
        check_no_missing_keys(keys)
    if (is_missing := find_rows_with_missing_key(keys)) is None:
        return keys, responses
    mask = is_missing.astype(np.int32)
    return keys, [mask_rows(column, mask) for column in split_columns(responses)]
