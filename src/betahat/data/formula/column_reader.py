"""Read a table's columns for a formula, decoding each at most once."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from betahat.data.columns import Array, ChunkedColumn, ColumnBlock, as_floats
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.dtypes import has_categorical_dtype
from betahat.data.formula.contrasts import CategoricalFactor, build_categorical_factor
from betahat.data.formula.state import ColumnType
from betahat.data.formula.temporal import (
    TemporalArray,
    TemporalType,
    convert_date_labels,
    get_days,
    read_temporal,
)
from betahat.data.formula.wide_integers import RoundingResiduals, has_wide_values
from betahat.data.keys import Key, encode_key
from betahat.data.text import check_misread_numbers
from betahat.errors import InputError, InputTypeError
from betahat.validation import make_infinite_value_error

# The number of distinct values used to decide whether a streamed text column holds numbers.
TEXT_SAMPLE_SIZE = 1000


class TextSample(NamedTuple):
    """The distinct values of a streamed text column, collected until there are enough to check."""

    values: tuple[Any, ...]
    is_categorical: bool

    def check_values(self, name: str) -> None:
        """Raise InputTypeError if the column `name` holds numbers stored as text."""
        check_misread_numbers(name, self.values, None, self.is_categorical)

    def merge(self, other: TextSample, name: str) -> TextSample:
        """Return the union with `other`, checked if it first exceeds TEXT_SAMPLE_SIZE values."""
        if len(self.values) > TEXT_SAMPLE_SIZE:  # It has already been checked.
            return self
        merged = self._replace(values=tuple(dict.fromkeys(self.values + other.values)))
        if len(merged.values) > TEXT_SAMPLE_SIZE:
            merged.check_values(name)
        return merged


def check_text_samples(text_samples: dict[str, TextSample]) -> None:
    """Run the deferred check of each column in `text_samples`."""
    for name, sample in text_samples.items():
        sample.check_values(name)


class ColumnReader:
    """Reads and caches columns as arrays, keys or categorical factors.

    Args:
        column_overrides: Arrays that replace the table's columns.
        column_types: Filled in if `is_training`. Otherwise columns are converted to these types.

    Attributes:
        arrays: The results of `read_array` so far, by column name.
        text_samples: The columns whose `check_text` was deferred.
        residuals: The rounding errors of the 64-bit integer columns in `arrays`.
    """

    def __init__(
        self,
        table: DataFrameAdapter,
        row_count: int,
        column_overrides: Mapping[str, Array],
        column_types: dict[str, ColumnType],
        is_training: bool,
    ) -> None:
        self.table = table
        self._column_overrides = column_overrides
        self.arrays: dict[str, Array | TemporalArray] = {}
        self.text_samples: dict[str, TextSample] = {}
        self.residuals = RoundingResiduals()
        self._row_count = row_count
        self._column_types = column_types
        self._is_training = is_training
        self._precisions: dict[str, np.dtype[Any]] = {}
        self._keys: dict[str, Key] = {}
        self._categoricals: dict[str, CategoricalFactor] = {}
        self._checked_text_names: set[str] = set()
        self._wide_integer_names: set[str] = set()

    def read_key(self, name: str) -> Key:
        if name not in self._keys:
            column = (
                self._column_overrides[name]
                if name in self._column_overrides
                else self.table.get_native_column(name)
            )
            self._keys[name] = encode_key(column, name, self._row_count)
        return self._keys[name]

    def read_categorical(self, name: str) -> CategoricalFactor:
        if name not in self._categoricals:
            self._categoricals[name] = build_categorical_factor(self.read_key(name))
        return self._categoricals[name]

    def read_label_array(self, name: str) -> Array:
        """Return the column as an object array, with None for missing values."""
        categorical = self._read_text(name)
        values = categorical.distinct_values
        # tolist would convert nanosecond times to integers.
        labels = np.fromiter(
            [*(values if values.dtype.kind in "Mm" else values.tolist()), None], object
        )
        return np.asarray(labels[categorical.levels.ranks][categorical.levels.codes])

    def read_array(self, name: str) -> Array | TemporalArray:
        """Return the column as a Temporal, or as a read-only array of floats or of labels."""
        if name not in self.arrays:
            array = self._decode_column(name)
            if not self._is_training:
                array = self._convert_to_training_type(name, array)
            self.arrays[name] = array
        return self.arrays[name]

    def check_text(self, name: str, may_defer: bool = False) -> None:
        """Raise InputTypeError if the text column `name` holds numbers stored as text.

        With `may_defer`, a column with few distinct values is added to `text_samples` instead.
        """
        if name in self._checked_text_names:
            return
        categorical = self._read_text(name)
        values = categorical.distinct_values.tolist()
        is_categorical = has_categorical_dtype(categorical.key.column)
        if may_defer and len(values) <= TEXT_SAMPLE_SIZE:
            self.text_samples[name] = TextSample(tuple(values), is_categorical)
        else:
            first_row_indices = categorical.levels.first_row_indices
            check_misread_numbers(name, values, first_row_indices, is_categorical)
            self._checked_text_names.add(name)

    def check_integers_are_distinct(self, name: str) -> None:
        """Raise ValueError if float64 rounds two of an integer column's values to one."""
        if name not in self._wide_integer_names or not has_wide_values(get_days(self.arrays[name])):
            return
        values = self.read_categorical(name).distinct_values.astype(np.float64)
        if (values[1:] == values[:-1]).any():
            raise ValueError(
                f"{name!r} has integers above 2**53 that are equal in float64. Convert it to a "
                "categorical, or subtract its minimum"
            )

    def schedule_rounding_checks(self) -> None:
        """Schedule the precision check of each integer column that was used after rounding."""
        for name, use_count in self.residuals.rounded_use_counts.items():
            if use_count > 0:
                self.table.get_numeric_column(name)  # Reading the column schedules its check.

    def _read_text(self, name: str) -> CategoricalFactor:
        """Return `read_categorical(name)`, with a specific error for mixed text and numbers."""
        try:
            return self.read_categorical(name)
        except InputTypeError:
            if not has_categorical_dtype(self.table.get_native_column(name)):
                self.table.get_numeric_column(name)  # Its error names the non-numeric cell.
            raise

    def _decode_column(self, name: str) -> Array | TemporalArray:
        if name in self._column_overrides:
            return _make_read_only(self._column_overrides[name])
        # Fetching a native column of a float matrix is slow, and its type is already known.
        is_float_matrix = self.table.is_in_float_matrix(name)
        native_column = None if is_float_matrix else self.table.get_native_column(name)
        dtype = (
            None
            if isinstance(native_column, TemporalArray)
            else getattr(native_column, "dtype", None)
        )
        if not (is_float_matrix or (isinstance(dtype, np.dtype) and dtype.kind in "biuf")):
            if (temporal := read_temporal(native_column)) is not None:
                self._check_length(name, len(temporal.ticks))
                self._record_type(name, temporal.type)
                return temporal
            if self.table.is_text_or_categorical(name):
                return _make_read_only(self.read_label_array(name))
        block = self.table.get_numeric_column(name, needs_check=False)
        column = _make_read_only(as_floats(block))
        self._check_length(name, len(column))
        if not isinstance(dtype, np.dtype):
            dtype = _get_storage_type(block, native_column)
        if dtype.kind == "f" and dtype.itemsize < 8:
            self._record_type(name, dtype)
        elif dtype.kind in "iu" and dtype.itemsize == 8:
            self._wide_integer_names.add(name)
            self.residuals.add_column(name, column, block)
        if name not in self.residuals.rounded_use_counts:
            self.table.schedule_column_check(name, block)
        is_finite = dtype.kind in "biu" or math.isfinite(np.add.reduce(column))
        if not is_finite and (is_infinite := np.isinf(column)).any():
            raise make_infinite_value_error(name, int(is_infinite.argmax()))
        return column

    def _check_length(self, name: str, length: int) -> None:
        if length != self._row_count:
            raise InputError(
                f"{name!r} differs in length from the other columns: {length:,} rows instead of "
                f"{self._row_count:,}. Pass columns of equal length."
            )

    def _record_type(self, name: str, column_type: ColumnType) -> None:
        if isinstance(column_type, np.dtype):
            self._precisions[name] = column_type
        if self._is_training:
            self._column_types[name] = column_type

    def find_date_type(self, names: tuple[str, ...]) -> TemporalType | None:
        """Return the type of the first column in `names` that was read as dates."""
        columns = [self.arrays[name] for name in names]
        types = (column.type for column in columns if isinstance(column, TemporalArray))
        return next((column_type for column_type in types if column_type.is_date), None)

    def get_precision(self, name: str) -> np.dtype[Any] | None:
        """Return float32 or float16 if the column has that dtype here or in training, else None."""
        column_type = self._column_types.get(name)
        return column_type if isinstance(column_type, np.dtype) else self._precisions.get(name)

    def _convert_to_training_type(
        self, name: str, array: Array | TemporalArray
    ) -> Array | TemporalArray:
        training_type = self._column_types.get(name)
        if not isinstance(training_type, TemporalType):
            return array
        try:
            if isinstance(array, np.ndarray):
                if array.dtype != object:
                    return TemporalArray.from_days(array, training_type)
                array = convert_date_labels(array, training_type.zone)
            return array.convert_to(training_type, "it")
        except ValueError as error:
            raise InputError(
                f"The new column {name!r} does not match the training data: {error}."
            ) from None


def _make_read_only(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        array = array.view()
        array.setflags(write=False)
    return array


def _get_storage_type(block: ColumnBlock, native_column: Any) -> np.dtype[Any]:
    """Return a numeric column's original dtype. In `block`, float16 has been widened."""
    dtype = getattr(native_column, "dtype", None) or getattr(native_column, "type", "")
    if str(dtype).lower().startswith(("float16", "halffloat")):
        return np.dtype(np.float16)
    values = block.chunks[0][0] if isinstance(block, ChunkedColumn) and block.chunks else block
    return getattr(values, "dtype", np.dtype(np.float64))
