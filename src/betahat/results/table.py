"""The public Table, and the base class of results that are displayed as one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from betahat.data.columns import Array
from betahat.data.libraries import Library
from betahat.data.output import build_result_table
from betahat.report import render
from betahat.report.cells import format_cell, format_pvalue
from betahat.report.render import TextGrid


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Named columns that can be rendered as plain text, Markdown, HTML or LaTeX.

    `table[name]` returns a copy of a column.

    Args:
        _columns: The values of each column, by name, as arrays of equal length.
        _library: The data frame library of `to_frame`, or None for a dict of arrays.
        left_aligned_columns: The names of the left-aligned columns, besides the first.
        notes: Lines of text below the table.
        rule_rows: The indices of the rows with a horizontal rule above. The header is row 0.
    """

    _columns: dict[str, Array]
    _library: Library | None = None
    left_aligned_columns: Sequence[str] = ()
    notes: Sequence[str] = ()
    rule_rows: Sequence[int] = ()

    def __getitem__(self, name: str) -> Array:
        return self._columns[name].copy()

    def to_frame(self) -> Any:
        """Return the columns as a data frame of the input's library, or a dict for array input."""
        return build_result_table(((name, self[name]) for name in self._columns), self._library)

    def build_grid(self) -> TextGrid:
        """Return the formatted header, rows and notes, which are the input of every renderer."""
        formatted_columns = [
            [format_cell(name), *(_format_column_value(name, value) for value in values)]
            for name, values in self._columns.items()
        ]
        text_indices = [
            j for j, name in enumerate(self._columns) if name in self.left_aligned_columns
        ]
        return TextGrid(
            rows=list(zip(*formatted_columns, strict=True)),
            left_aligned_columns=[0, *text_indices],
            rule_rows=self.rule_rows,
            notes=self.notes,
        )

    def to_markdown(self) -> str:
        """Return a Markdown pipe table."""
        return render.render_markdown(self.build_grid())

    def to_html(self) -> str:
        """Return an HTML `<table>`."""
        return render.render_html(self.build_grid())

    def to_latex(self) -> str:
        """Return a LaTeX `tabular` environment that requires no package."""
        return render.render_latex(self.build_grid())

    def __repr__(self) -> str:
        return render.render_text(self.build_grid())

    def _repr_html_(self) -> str:
        return self.to_html()


def _format_column_value(column_name: str, value: Any) -> str:
    """Return the text of one cell. The column named "pvalue" is formatted as p-values."""
    is_pvalue = column_name == "pvalue" and isinstance(value, float) and value >= 0
    return format_pvalue(value) if is_pvalue else format_cell(value)


class TabularResult(ABC):
    """A result whose `repr` and notebook HTML default to those of `_build_table()`."""

    @abstractmethod
    def _build_table(self) -> Table: ...

    def __repr__(self) -> str:
        return repr(self._build_table())

    def _repr_html_(self) -> str:
        return self._build_table().to_html()
