"""Uniform access by column name to pandas, Polars and PyArrow tables, dicts and record arrays."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from betahat.data.columns import Array, ColumnBlock, as_floats
from betahat.data.conversion import as_column
from betahat.data.csv_artifacts import describe_header_problem, find_total, is_totals_row
from betahat.data.dtypes import has_date_dtype, is_text_or_categorical
from betahat.data.lazy_sources import detect_lazy_source
from betahat.data.libraries import Library, get_column_library, get_table_library
from betahat.data.rounding import check_integer_rounding, check_timestamp_rounding
from betahat.errors import InputError, InputTypeError
from betahat.validation import format_row, format_suggestion


def is_table(value: object) -> bool:
    """Return whether `DataFrameAdapter` accepts `value`."""
    if type(value) is np.ndarray:
        return value.dtype.names is not None
    return get_table_library(value) is not None or isinstance(value, Mapping | np.recarray)


def make_unknown_column_error(name: str, names: tuple[str, ...]) -> InputError:
    """Return the error for a `name` that is not among the column `names`, with likely causes."""
    message = f"The data have no column {name!r}. {format_suggestion(name, names, 'columns')}"
    return InputError(f"{message} {describe_header_problem(name, names)}".rstrip())


def _make_table_type_error(value: object) -> InputTypeError:
    message = (
        "The data must be a pandas, Polars or PyArrow table or a dict of arrays, not "
        f"{type(value).__name__}."
    )
    if detect_lazy_source(value) is not None:
        message += " Only ols with a formula streams its data: collect them first."
    return InputTypeError(message)


def _view_float_matrix(frame: Any) -> Array | None:
    """Return a 2-D view of a pandas `frame` that is stored as one float block, or else None.

    Slicing the view is much faster than fetching each column as a Series.
    """
    if frame.shape[1] > 1:
        with suppress(ValueError):  # the conversion would need a copy
            matrix = np.asarray(frame, copy=False)
            if matrix.dtype in (np.float64, np.float32) and matrix.flags.aligned:
                return matrix
    return None


class DataFrameAdapter:
    """Reads the columns of a pandas, Polars or PyArrow table, a dict or a structured array.

    The named levels of a pandas index can be read like columns, but are not among `names`.

    Attributes:
        library: The library of the table, or None for a dict or a structured array.
        labels: The column labels of the table, which need not be strings.
        names: The `str` of each label. Methods identify columns by these names.
    """

    def __init__(self, table: Any) -> None:
        self.library: Library | None = get_table_library(table)
        if not (self.library or is_table(table)):
            raise _make_table_type_error(table)
        self._table = table
        self._pandas_index = None
        match self.library:
            case "pandas":
                labels = table.columns.tolist()
                self._pandas_index = table.index
            case "polars":
                labels = table.columns
            case "pyarrow":
                labels = table.column_names
            case None:
                labels = list(table if isinstance(table, Mapping) else table.dtype.names)
        self.column_labels = labels
        self.names: tuple[str, ...] = tuple(map(str, labels))
        self._column_indices = {name: index for index, name in enumerate(self.names)}
        self._has_duplicate_names = len(self._column_indices) < len(labels)
        self._native_columns: dict[str, Any] = {}  # those that have been read
        # The columns that `check_training_columns` will check, or None after it has run.
        self._unchecked_columns: dict[str, ColumnBlock] | None = {}
        self._float_matrix = None
        if self.library == "pandas" and not self._has_duplicate_names:
            self._float_matrix = _view_float_matrix(table)

    def __contains__(self, name: str) -> bool:
        return name in self._column_indices or name in self._index_level_names

    @cached_property
    def _index_level_names(self) -> list[str | None]:
        names = [] if self._pandas_index is None else self._pandas_index.names
        return [None if name is None else str(name) for name in names]

    def get_native_column(self, name: str) -> Any:
        """Return the column or index level `name`, unconverted. The result is cached.

        Raises:
            InputError: No column has this `name`, or several do.
        """
        if name not in self._native_columns:
            self._native_columns[name] = self._read_column(name)
        return self._native_columns[name]

    def _read_column(self, name: str) -> Any:
        is_column = name in self._column_indices
        if not (is_column or name in self._index_level_names):
            available_names = (*self.names, *filter(None, self._index_level_names))
            raise make_unknown_column_error(name, available_names)
        names = self.names if is_column else self._index_level_names
        if (self._has_duplicate_names or not is_column) and names.count(name) > 1:
            raise InputError(f"More than one column is named {name!r}. Rename or drop the others.")
        if is_column:
            label = self.column_labels[self._column_indices[name]]
            return self._table.get_column(label) if self.library == "polars" else self._table[label]
        index: Any = self._pandas_index
        return index.get_level_values(index.names[names.index(name)]).to_series(index=index)

    def get_numeric_column(self, name: str, needs_check: bool = True) -> ColumnBlock:
        """Return the column `name` for the kernels. If `needs_check`, also schedule its check."""
        if self._float_matrix is not None and name in self._column_indices:
            column: ColumnBlock = self._float_matrix[:, self._column_indices[name]]
        else:
            column = as_column(self.get_native_column(name), name)
        if needs_check:
            self.schedule_column_check(name, column)
        return column

    def get_numeric_blocks(self, names: tuple[str, ...]) -> list[ColumnBlock]:
        """Return the columns `names` for the kernels, as a single 2-D block if possible."""
        if self._float_matrix is not None and names == self.names:
            self.get_numeric_column(names[0])  # schedules the check for a totals row
            return [self._float_matrix]
        return [self.get_numeric_column(name) for name in names]

    def schedule_column_check(self, name: str, column: ColumnBlock) -> None:
        """Add `column` to those that `check_training_columns` checks, unless it has already run."""
        if self._unchecked_columns is not None:
            self._unchecked_columns[name] = column

    def check_training_columns(self) -> None:
        """Check the scheduled columns, of which the first is the response. Later calls do nothing.

        Raises:
            InputError: float64 cannot resolve a column's values, or the table has a totals row.
        """
        columns = self._unchecked_columns or {}
        self._unchecked_columns = None
        for name, column in columns.items():
            if type(column) is not np.ndarray or column.dtype.kind != "f":
                check_integer_rounding(name, column)
            elif (
                # Only a converted copy can contain dates, so views skip the slower dtype lookup.
                column.base is None
                and column is not self._native_columns[name]
                and has_date_dtype(self._native_columns[name])
            ):
                check_timestamp_rounding(name, column)
        response_name = next(iter(columns), None)
        if response_name is not None and (total := find_total(columns[response_name])):
            self._check_totals_row(response_name, columns[response_name].shape[0], *total)

    def _check_totals_row(
        self, response_name: str, row_count: int, rows: slice, total_index: int
    ) -> None:
        """Raise InputError if the other columns confirm the result of `find_total`."""
        total_row = range(row_count)[rows][total_index]
        numeric_columns: list[Array] = []
        text_cells: list[object] = []
        for name in self.names:
            with suppress(InputError, InputTypeError):  # the column is neither numeric nor text
                if self.is_text_or_categorical(name):
                    column = self.get_native_column(name)
                    text_cells.extend(islice(column, total_row, total_row + 1))
                elif len(values := as_floats(self.get_numeric_column(name))) == row_count:
                    numeric_columns.append(values[rows])
        if is_totals_row(total_index, numeric_columns, text_cells):
            raise InputError(
                f"The data have a totals row: {response_name!r} in {format_row(total_row)} is the "
                "sum of the data rows. Remove that row and any other summary rows."
            )

    def is_text_or_categorical(self, name: str) -> bool:
        if self.is_in_float_matrix(name):
            return False
        return is_text_or_categorical(self.get_native_column(name))

    def is_in_float_matrix(self, name: str) -> bool:
        """Return whether `name` is a column, not an index level, of a frame of one float block."""
        return self._float_matrix is not None and name in self._column_indices

    def is_reordered(self) -> bool:
        """Return whether rows were sorted or removed in place after the columns were read.

        That is inferred if every non-constant numeric column that was read differs from the
        table's current column, and there is at least one.
        """
        current_table = DataFrameAdapter(self._table)
        has_changed_column = False
        for name in self.names if self._float_matrix is not None else list(self._native_columns):
            with suppress(InputError, InputTypeError):  # the column was deleted, or is not numeric
                original_values = as_floats(self.get_numeric_column(name))
                current_values = as_floats(current_table.get_numeric_column(name))
                if (original_values[1:] != original_values[0]).any():
                    if np.array_equal(original_values, current_values, equal_nan=True):
                        return False
                    has_changed_column = True
        return has_changed_column

    def list_pandas_indexes(self) -> list[tuple[str, Any]]:
        """Return (description, index) for a pandas table, or for each pandas value of a dict."""
        if self.library == "pandas":
            return [("the table", self._table.index)]
        if self.library is None and isinstance(self._table, Mapping):
            return [
                (repr(label), column.index)
                for label, column in self._table.items()
                if "pandas" in (get_column_library(column), get_table_library(column))
            ]
        return []

    def count_rows(self) -> int:
        """Return the number of rows: for a dict, the length of its first value that has one."""
        if self.library is None and isinstance(self._table, Mapping):
            columns = [column for column in self._table.values() if hasattr(column, "__len__")]
            return len(columns[0]) if columns else 0
        row_count = len(self._table)
        if row_count == 0 and any("\r" in name for name in self.names):
            raise InputError(
                "The data have no rows, and their column names contain '\\r'. Read the file with "
                "'\\r' as the line terminator."
            )
        return row_count
