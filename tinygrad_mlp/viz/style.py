"""The look that all pictures share, and text made safe for Graphviz."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable
from typing import Any

import graphviz
import numpy as np

from tinygrad_mlp.viz.formatting import number, printable

FONT = "Helvetica,Arial,sans-serif"
INK, MUTED, LINE = "#1f2933", "#55616e", "#8793a1"
BLUE, ORANGE, ALARM = "#0b63a8", "#ad4700", "#c1121f"

#: The fill and the outline of each kind of box. Their shapes differ too, for print in grey.
NODES: dict[str, dict[str, str]] = {
    "op": {"fillcolor": "#ffffff", "color": LINE},
    "closed": {
        "fillcolor": "#f1f4f8",
        "color": MUTED,
        "shape": "box3d",
        "style": "filled",
        "margin": "0.13,0.08",
    },
    "gap": {"fillcolor": "#ffffff", "color": LINE, "style": "rounded,filled,dashed"},
    "parameter": {"fillcolor": "#e1eefb", "color": "#4f8fc9", "style": "filled"},
    "input": {"fillcolor": "#e3f5ea", "color": "#4da375", "shape": "note", "style": "filled"},
    "constant": {"fillcolor": "#eceff2", "color": "#eceff2", "margin": "0.06,0.02"},
    "output": {"fillcolor": "#fff4d1", "color": "#c9971c", "penwidth": "2"},
    "native": {"fillcolor": "#e1eefb", "color": "#4f8fc9", "style": "filled"},
    "repeat": {"fillcolor": "#f6f2fc", "color": "#7e5bb5"},
    "pass": {"fillcolor": "#fff3e8", "color": "#d08a4c"},
    "rule": {"fillcolor": "#fff3e8", "color": "#d08a4c"},
    "cut": {},
    "origin": {"fillcolor": "#ffe0e0", "color": ALARM, "penwidth": "3.5"},
}
FRAMES: dict[str, dict[str, str]] = {
    "module": {"fillcolor": "#7088a510", "color": "#c3ccd6"},
    "function": {"fillcolor": "#7088a508", "color": "#c3ccd6", "style": "rounded,filled,dotted"},
    "pass": {"fillcolor": "#fffaf4", "color": "#ecc5a3"},
    "rule": {"fillcolor": "#feecdb", "color": "#feecdb"},
    "repeat": {"fillcolor": "#f6f2fc", "color": "#7e5bb5", "style": "rounded,filled,dashed"},
}

# From light to dark, so that it reads without colour vision, yet never too dark for black text.
RAMP = np.array([[255, 254, 232], [220, 241, 204], [168, 220, 210], [138, 188, 234]])


class Scale:
    """Colours for sizes of gradient, on a log scale that spans ``sizes``."""

    def __init__(self, sizes: Iterable[float]) -> None:
        logs = [math.log10(size) for size in sizes if size > 0] or [0.0]
        self.low = math.floor(min(logs))
        self.high = max(math.ceil(max(logs)), self.low + 1)

    def __call__(self, size: float) -> str:
        """The colour of ``size``."""
        return self._at(math.log10(size) if size > 0 else self.low)

    def _at(self, log: float) -> str:
        stops = np.linspace(self.low, self.high, len(RAMP))
        return "#" + "".join(f"{round(np.interp(log, stops, c)):02x}" for c in RAMP.T)

    def legend(self) -> str:
        """A strip of the colours, with the sizes at its ends."""
        logs = np.linspace(self.low, self.high, 7)
        strip = "".join(f'<td width="18" bgcolor="{self._at(log)}"></td>' for log in logs)
        low, high = (number(float(f"1e{end}")) for end in (self.low, self.high))
        ends = [cell(text(label, MUTED, 11)) for label in (f"gradient size (rms)  {low}", high)]
        return table([ends[0] + strip + ends[1]], padding=3)


def text(words: object, color: str = INK, size: int = 12, bold: bool = False) -> str:
    """``words`` for an HTML-like label, where they will be shown literally."""
    escaped = html.escape(printable(words, 120)).replace("\\", "\\\\") or " "
    escaped = f"<b>{escaped}</b>" if bold else escaped
    return f'<font color="{color}" point-size="{size}">{escaped}</font>'


def cell(content: str, **attributes: object) -> str:
    """One cell of a table."""
    return "<td" + "".join(f' {k}="{v}"' for k, v in attributes.items()) + f">{content}</td>"


def table(rows: Iterable[str], padding: int = 1) -> str:
    """A table without lines. Each row is a string of cells."""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table border="0" cellspacing="0" cellpadding="{padding}">{body}</table>'


def lines(contents: Iterable[str], padding: int = 1) -> str:
    """A label with each of ``contents`` centred on a line of its own."""
    return f"<{table(map(cell, contents), padding)}>"


def canvas(direction: str, caption: list[str], **attributes: Any) -> graphviz.Digraph:
    """An empty picture, with the lines of ``caption`` below it."""
    settings = {"rankdir": direction, "nodesep": "0.25", "ranksep": "0.3", "pad": "0.15"}
    if caption:
        settings["label"] = lines([text(" ", size=4), *caption], padding=2)
    node = {"shape": "box", "style": "rounded,filled", "margin": "0.1,0.05", "penwidth": "1.2"}
    return graphviz.Digraph(
        "picture",
        graph_attr={"fontname": FONT, **settings, **attributes},
        node_attr={"fontname": FONT, "width": "0.3", "height": "0.25", **node},
        edge_attr={"fontname": FONT, "color": LINE, "arrowsize": "0.7", "penwidth": "1.2"},
    )
