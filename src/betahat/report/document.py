"""A report that consists of several tables."""

from collections.abc import Sequence
from typing import Self

from betahat.report import render
from betahat.report.render import TextGrid


class Document(str):
    """The plain text of a report, with an HTML representation for notebooks."""

    _html: str

    @classmethod
    def from_grids(cls, grids: Sequence[TextGrid]) -> Self:
        """Return a report of the non-empty `grids`, in order."""
        nonempty_grids = [grid for grid in grids if grid.rows or grid.notes]
        document = cls("\n\n".join(map(render.render_text, nonempty_grids)))
        document._html = "\n".join(map(render.render_html, nonempty_grids))
        return document

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html
