"""Renderers of a TextGrid.

Each renderer escapes the special characters of its format, so that user-supplied names are never
interpreted as markup.
"""

import html
import re
from collections.abc import Sequence
from typing import NamedTuple

from betahat.report.cells import escape_control_characters


class TextGrid(NamedTuple):
    """A table of formatted cells, independent of the output format.

    Attributes:
        rows: The text of each cell, by row. Markdown and LaTeX require at least one row.
        has_header: Whether HTML renders `rows[0]` as a header. Markdown and LaTeX always do.
        left_aligned_columns: The indices of the left-aligned columns. The rest are right-aligned.
        rule_rows: The indices in `rows` of the rows that have a horizontal rule above them.
        notes: Lines of text below the table.
    """

    rows: Sequence[Sequence[str]] = ()
    has_header: bool = True
    left_aligned_columns: Sequence[int] = (0,)
    rule_rows: Sequence[int] = ()
    notes: Sequence[str] = ()


_LATEX_ESCAPES = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "`": r"\textasciigrave{}",
        "²": r"\textsuperscript{2}",
    }
)


def _pad_cells(
    rows: Sequence[Sequence[str]], left_aligned_columns: Sequence[int]
) -> list[list[str]]:
    """Return `rows` with each cell padded to the width of its column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [
            cell.ljust(widths[j]) if j in left_aligned_columns else cell.rjust(widths[j])
            for j, cell in enumerate(row)
        ]
        for row in rows
    ]


def render_text(grid: TextGrid) -> str:
    """Return `grid` as aligned plain text."""
    lines = []
    for row_index, row in enumerate(_pad_cells(grid.rows, grid.left_aligned_columns)):
        line = "  ".join(row)
        if row_index in grid.rule_rows:
            lines.append("-" * len(line))
        lines.append(line.rstrip())
    lines.extend(map(escape_control_characters, grid.notes))
    return "\n".join(lines)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)


def render_markdown(grid: TextGrid) -> str:
    """Return `grid` as a Markdown pipe table, followed by one paragraph for each note."""
    # A cell of the delimiter row needs 2 characters: a colon and a hyphen.
    escaped_rows = [[_escape_markdown(cell).ljust(2) for cell in row] for row in grid.rows]
    header, *body_rows = _pad_cells(escaped_rows, grid.left_aligned_columns)
    delimiter_row = [
        ":".ljust(len(cell), "-") if j in grid.left_aligned_columns else ":".rjust(len(cell), "-")
        for j, cell in enumerate(header)
    ]
    table = "\n".join(f"| {' | '.join(row)} |" for row in [header, delimiter_row, *body_rows])
    notes = [_escape_markdown(escape_control_characters(note)) for note in grid.notes]
    return "\n\n".join([table, *notes])


def escape_html(text: str) -> str:
    """Return `text` escaped for HTML and for the MathJax renderer of notebooks."""
    # MathJax typesets the text between two dollar signs, unless they are in different elements.
    return html.escape(escape_control_characters(text)).replace("$", "<span>$</span>")


def _render_html_row(grid: TextGrid, row_index: int, cell_tag: str) -> str:
    cells = []
    for column_index, cell in enumerate(grid.rows[row_index]):
        if column_index in grid.left_aligned_columns:
            style = "text-align: left"
        else:
            style = "text-align: right; white-space: nowrap"
        if row_index in grid.rule_rows:
            style += "; border-top: 1px solid"
        cells.append(f'<{cell_tag} style="{style}">{escape_html(cell)}</{cell_tag}>')
    return f"<tr>{''.join(cells)}</tr>\n"


def render_html(grid: TextGrid) -> str:
    """Return `grid` as an HTML `<table>`, followed by a paragraph of its notes."""
    elements = []
    if grid.rows:
        header = ""
        first_body_row = 0
        if grid.has_header:
            header = f"<thead>\n{_render_html_row(grid, row_index=0, cell_tag='th')}</thead>\n"
            first_body_row = 1
        body = "".join(
            _render_html_row(grid, row_index, cell_tag="td")
            for row_index in range(first_body_row, len(grid.rows))
        )
        elements.append(f"<table>\n{header}<tbody>\n{body}</tbody>\n</table>")
    if grid.notes:
        elements.append(f"<p>{'<br>'.join(map(escape_html, grid.notes))}</p>")
    return "\n".join(elements)


def _escape_latex(text: str) -> str:
    # A negative number, with or without significance stars, needs a minus sign, not a hyphen.
    if re.fullmatch(r"-[\d.]+(e[-+]\d+)?\**\s*", text):
        return "$-$" + text[1:].translate(_LATEX_ESCAPES)
    return text.translate(_LATEX_ESCAPES).replace("--", "-{}-")  # prevents the en dash ligature


def render_latex(grid: TextGrid) -> str:
    """Return `grid` as a LaTeX `tabular` environment that requires no package."""
    column_count = len(grid.rows[0])
    alignments = "".join(
        "l" if j in grid.left_aligned_columns else "r" for j in range(column_count)
    )
    escaped_rows = [[_escape_latex(cell) for cell in row] for row in grid.rows]
    lines = [rf"\begin{{tabular}}{{{alignments}}}"]
    for row_index, row in enumerate(_pad_cells(escaped_rows, grid.left_aligned_columns)):
        if row_index < 2 or row_index in grid.rule_rows:  # the header has a rule above and below
            lines.append(r"\hline")
        lines.append(" & ".join(row) + r" \\")
    lines.append(r"\hline")
    for note in grid.notes:
        escaped_note = _escape_latex(escape_control_characters(note))
        lines.append(rf"\multicolumn{{{column_count}}}{{l}}{{\footnotesize {escaped_note}}} \\")
    lines.append(r"\end{tabular}")
    return "\n".join(lines)
