"""Resolution of per-row arguments, each of which is a column or the name of one."""

from typing import Any

import numpy as np

from betahat.data.columns import ColumnBlock, check_row_count
from betahat.data.conversion import as_column
from betahat.data.dataframes import DataFrameAdapter
from betahat.data.libraries import get_column_library, get_table_library
from betahat.errors import InputError, InputTypeError


class ArgumentResolver:
    """Looks up one call's per-row arguments in its table, and checks that their rows align."""

    def __init__(self, table: DataFrameAdapter | None) -> None:
        self.table = table
        self.library = table.library if table else None
        self.referenced_names: list[str] = []
        self._pandas_indexes = table.list_pandas_indexes() if table else []

    def resolve_column(self, value: Any, argument: str) -> Any:
        """Return the column that `value` is or names, in its library's own type."""
        if isinstance(value, str):
            if self.table is None:
                raise InputError(
                    f"{argument}={value!r} names a column, but there is no table. Pass the "
                    "column itself."
                )
            self.referenced_names.append(value)
            return self.table.get_native_column(value)
        if type(value) is np.ndarray:
            return value
        if type(value).__name__ in ("Expr", "Expression"):  # pl.col, pd.col or pc.field
            raise InputTypeError(
                f"{argument} is the expression {value}, which has no values. Pass a column or "
                "its name."
            )
        if library := get_column_library(value) or get_table_library(value):
            if get_table_library(value) and value.shape[1] == 0:
                raise InputError(f"{argument} is a table with no columns. Pass a column.")
            self.library = self.library or library
            if library == "pandas":
                self._pandas_indexes.append((argument, value.index))
        return value

    def resolve_numeric_column(self, value: Any, argument: str) -> ColumnBlock | None:
        """Return the numeric column that `value` is or names, or None if `value` is None."""
        if value is None:
            return None
        column = as_column(self.resolve_column(value, argument), argument)
        if self.table and self.table.names:
            check_row_count(argument, column.shape[0], self.table.count_rows())
        return column

    def get_unreferenced_names(self) -> tuple[str, ...]:
        """Return the table's column names that no argument has referred to."""
        names = self.table.names if self.table else ()
        if not self.referenced_names:
            return names
        return tuple(name for name in names if name not in self.referenced_names)

    def add_response_table(self, table: DataFrameAdapter) -> None:
        """Record the library and the pandas index of a table that was passed as `y`."""
        self.library = self.library or table.library
        self._pandas_indexes += [("y", index) for _, index in table.list_pandas_indexes()]

    def resolve_pandas_index(self) -> Any:
        """Return the arguments' common pandas index, or None. Raise InputError if they differ."""
        if not self._pandas_indexes:
            return None
        first_argument, first_index = self._pandas_indexes[0]
        for argument, index in self._pandas_indexes[1:]:
            if not first_index.equals(index):
                raise InputError(
                    f"The pandas indexes of {first_argument} and {argument} differ, so their rows "
                    "may not match. Align them first, or use .to_numpy() to match by position."
                )
        return first_index


def get_column_name(column: Any) -> str | None:
    name = getattr(column, "name", None)
    return None if name is None else str(name) or None
