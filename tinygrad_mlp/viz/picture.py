"""A picture: it shows itself in a notebook, and saves itself in several formats."""

from __future__ import annotations

import functools
import html
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinygrad_mlp.support.callsite import warn
from tinygrad_mlp.support.locks import process_lock
from tinygrad_mlp.viz.formatting import for_console

_FORMATS = (".svg", ".png", ".pdf", ".dot", ".html")
_DOTS_PER_INCH = 144
_MOST_PIXELS = 16_000  # along one side; Graphviz's bitmaps fail at twice that
_INSTALLING = (
    "Run: pip install pygraphviz. Where that has no wheel, first run: apk add build-base "
    "python3-dev graphviz-dev (Alpine), or apt install gcc libgraphviz-dev (Debian)"
)
_LIBRARIES = (
    "On Debian and Ubuntu, run: apt install libglib2.0-0 libexpat1 libx11-6 libxext6 libxrender1 "
    "fonts-dejavu-core. On Fedora: dnf install glib2 expat libX11 libXext libXrender"
)
_graphviz_lock = process_lock()  # its layout code keeps global state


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

    def explore(self, height: int = 640) -> Explorer:
        """The explorer, ``height`` pixels tall, as the result of a notebook's cell."""
        if not (isinstance(height, int) and height > 0):
            raise ValueError(f"height must be a whole number of pixels, not {height!r}.")
        return Explorer(self.html(), height)

    def text(self) -> str:
        """The picture as plain text, for terminals. ``print(picture)`` shows it."""
        return for_console(self._text)

    def _render(self, format: str) -> bytes:
        with _graphviz_lock:
            graph = _graphviz().AGraph(string=self.source)
            if format == "png":
                inches = graph.graph_attr.get("size") or _MOST_PIXELS // _DOTS_PER_INCH
                graph.graph_attr.update(dpi=_DOTS_PER_INCH, size=inches)
            return graph.draw(format=format, prog="dot")  # or the engine that the source names

    def __getstate__(self) -> dict[str, object]:
        """A copy holds the finished page in place of the graph."""
        return vars(self) | {"_page": self._page and functools.partial(str, self._page())}

    def _repr_svg_(self) -> str | None:
        try:
            return self.svg()
        except ImportError as error:  # the notebook then shows the text
            warn(str(error))
            return None

    def __repr__(self) -> str:
        return self.text()


@dataclass(repr=False)
class Explorer:
    """What ``picture.explore()`` returns. A notebook shows its ``page`` in a frame."""

    page: str
    height: int

    def _repr_html_(self) -> str:
        # The frame keeps the page's keys and styles apart from the notebook's.
        return (
            f'<iframe title="Compute graph" sandbox="allow-scripts" height="{self.height}" '
            f'style="width: 100%; border: 1px solid #8888" srcdoc="{html.escape(self.page)}">'
            "</iframe>"
        )

    def __repr__(self) -> str:
        return '<Explorer: a notebook shows it. Elsewhere, open picture.save("graph.html").>'


@functools.cache
def _graphviz() -> Any:
    """pygraphviz, which only SVG, PNG and PDF need."""
    try:
        import pygraphviz
    except ImportError as error:
        mend = _INSTALLING if isinstance(error, ModuleNotFoundError) else _LIBRARIES
        raise ImportError(
            f"SVG, PNG and PDF need Graphviz, which failed to load: {error}. {mend}. A graph's "
            "text, .dot and .html need none of that."
        ) from error
    if sys.platform == "linux":
        # The bundled Fontconfig warns of newer entries in the system's settings as it starts. It
        # writes from C and has no switch for that, so it is started once with stderr silenced.
        with open(os.devnull, "w") as nowhere, open(os.dup(2), "w") as stderr:
            os.dup2(nowhere.fileno(), 2)
            try:
                pygraphviz.AGraph(string="graph { word }").draw(format="svg", prog="dot")
            finally:
                os.dup2(stderr.fileno(), 2)
    return pygraphviz
