"""A picture: it shows itself in a notebook, and saves itself in several formats."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import pygraphviz

_FORMATS = (".svg", ".png", ".pdf", ".dot", ".html")
_DOTS_PER_INCH = 144
_MOST_PIXELS = 16_000  # along one side; Graphviz's bitmaps fail at twice that
_graphviz_lock = threading.Lock()  # its layout code keeps global state


class Picture:
    """What ``tg.draw`` returns. ``source`` is its text in Graphviz's DOT language."""

    def __init__(self, source: str, text: str, page: Callable[[], str] | None = None) -> None:
        self.source = source
        self._text = text
        self._page = page

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a .svg, .png, .pdf, .dot or .html file, as the name says, and return its path."""
        path = Path(path)
        suffix = path.suffix.lower()
        if suffix not in _FORMATS:
            raise ValueError(f"Cannot save {path.name!r}: end the name in {', '.join(_FORMATS)}.")
        if suffix in (".png", ".pdf"):
            content = self._render(suffix[1:])
        else:
            write = {".svg": self.svg, ".html": self.html, ".dot": lambda: self.source}[suffix]
            content = write().encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    def svg(self) -> str:
        """The picture as an ``<svg>`` element."""
        document = self._render("svg").decode()
        return document[document.index("<svg") :]

    def html(self) -> str:
        """A web page that needs no network: for a graph, the explorer."""
        if self._page:
            return self._page()
        return f'<!doctype html>\n<meta charset="utf-8">\n<title>Picture</title>\n{self.svg()}'

    def text(self) -> str:
        """The picture as plain text, for terminals. ``print(picture)`` shows it."""
        return self._text

    def _render(self, format: str) -> bytes:
        with _graphviz_lock:
            if sys.platform == "linux":
                _load_fonts_quietly()
            graph = pygraphviz.AGraph(string=self.source)
            if format == "png":
                inches = _MOST_PIXELS // _DOTS_PER_INCH
                graph.graph_attr.update(dpi=_DOTS_PER_INCH, size=inches)
            return graph.draw(format=format, prog="dot")  # or the engine that the source names

    def __getstate__(self) -> dict[str, object]:
        """A copy holds the finished page in place of the graph."""
        return vars(self) | {"_page": self._page and functools.partial(str, self._page())}

    def _repr_svg_(self) -> str:
        return self.svg()

    def __repr__(self) -> str:
        return self.text()


@functools.cache
def _load_fonts_quietly() -> None:
    """The bundled Fontconfig warns of newer entries in the system's settings as it starts.

    It writes from C and has no switch for that, so it is started once with stderr silenced.
    """
    with open(os.devnull, "w") as nowhere, open(os.dup(2), "w") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            pygraphviz.AGraph(string="graph { word }").draw(format="svg", prog="dot")
        finally:
            os.dup2(stderr.fileno(), 2)
