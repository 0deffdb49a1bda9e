"""A small table that prints as text and shows as HTML."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(repr=False)
class Table:
    """Rows under column headings, with an optional note below them."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    note: str = ""

    def _cells(self) -> list[list[str]]:
        return [[f"{x:.3g}" if isinstance(x, float) else str(x) for x in row] for row in self.rows]

    def __repr__(self) -> str:
        cells = [list(self.columns), *self._cells()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*lines, self.note]).rstrip()

    def _repr_html_(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(x)}</{tag}>' for x in row)}</tr>"

        body = "".join(line("td", row) for row in self._cells())
        note = f"<p>{html.escape(self.note)}</p>" if self.note else ""
        return f"<table>{line('th', self.columns)}{body}</table>{note}"


def some_of(names: Sequence[str]) -> str:
    """The first few of some names, and how many more there are."""
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
