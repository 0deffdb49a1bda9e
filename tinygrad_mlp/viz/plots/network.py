"""The textbook picture of a network: columns of neurons, joined by weighted edges."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

import graphviz
import numpy as np

from tinygrad_mlp.nn import Linear, Module
from tinygrad_mlp.viz import style
from tinygrad_mlp.viz.formatting import counted, finite, number
from tinygrad_mlp.viz.picture import Picture
from tinygrad_mlp.viz.style import ALARM, BLUE, MUTED, NODES, ORANGE, text

_FEW_WEIGHTS = 12  # up to here there is room to write each one on its edge


@dataclass
class _Column:
    size: int
    title: str
    #: The layer that feeds it from the column before, if one does.
    layer: Any = None
    #: The modules that follow that layer, such as its activation.
    after: list[str] = field(default_factory=list)


def draw_network(model: Module, *, max_neurons: int = 8, max_layers: int = 7) -> Picture:
    """The Linear layers of ``model``, in the order in which it holds them.

    Wider layers than ``max_neurons``, and more than ``max_layers``, lose their middle.
    """
    if min(max_neurons, max_layers) < 2:
        raise ValueError("max_neurons and max_layers must be at least 2.")
    columns, notes = _columns(model)
    listing = " → ".join(" ".join([str(column.size), *column.after]) for column in columns)
    size = sum(parameter.numel() for parameter in model.parameters())
    title = f"{type(model).__name__}, {counted(size, 'parameter')}"
    layers = [column.layer for column in columns if column.layer]
    labelled = sum(layer.weight.numel() for layer in layers) <= _FEW_WEIGHTS
    key = text("positive", BLUE, 11) + text(" and ", MUTED, 11) + text("negative", ORANGE, 11)
    key += text(" weights; thicker is larger within a layer", MUTED, 11)
    if labelled and any(layer.bias is not None for layer in layers):
        notes.append("Each neuron holds its bias.")
    caption = [text(title, bold=True), key, *(text(note, MUTED, 11) for note in notes)]
    dot = style.canvas("LR", caption, layout="neato", outputorder="edgesfirst", splines="line")

    across, down = (2.3, 1.1) if labelled else (1.5, 0.48)
    top = down * (min(max(column.size for column in columns), max_neurons + 1) - 1) / 2 + 0.7
    before: dict[int, str] = {}
    for place, i in enumerate(_ends(len(columns), max_layers + 1)):
        x = place * across
        if i is None:
            words = f"… {counted(len(columns) - max_layers - 1, 'more layer')} …"
            _add_text(dot, "skipped", [text(words, MUTED, 11)], x, 0)
            before = {}
            continue
        column = columns[i]
        heading = [text(column.title, bold=True), text(counted(column.size, "unit"), MUTED, 11)]
        heading.append(text(", ".join(column.after), MUTED, 11))
        _add_text(dot, f"title{i}", heading, x, top + 0.1 * labelled)
        kind = "output" if i == len(columns) - 1 else "op" if column.layer else "input"
        units = _ends(column.size, max_neurons)
        neurons = {}
        for row, unit in enumerate(units):
            y = down * ((len(units) - 1) / 2 - row)
            if unit is None:
                _add_text(dot, f"dots{i}", [text("⋮", MUTED, 18)], x, y)
                continue
            neurons[unit] = f"n{i}_{unit}"
            bias = column.layer.bias if labelled and column.layer else None
            label = "" if bias is None else f"<{text(number(bias._array[unit], 2), size=10)}>"
            look = NODES[kind] | {"shape": "circle", "style": "filled", "fixedsize": "true"}
            width = "0.56" if labelled else "0.32"
            dot.node(neurons[unit], label, pos=f"{x},{y}!", width=width, **look)
        if column.layer:
            _add_weights(dot, column.layer.weight._array, before, neurons, labelled)
        before = neurons
    return Picture(dot.source, "\n".join([title, listing]))


def _columns(model: Module) -> tuple[list[_Column], list[str]]:
    """The columns, and notes on what they do not show."""
    columns: list[_Column] = []
    others: list[str] = []
    for _, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear):
            outputs, inputs = module.weight.shape
            if not columns or columns[-1].size != inputs:
                columns.append(_Column(inputs, "input"))
            columns.append(_Column(outputs, "hidden", module))
        elif next(module.children(), None) is None:
            (columns[-1].after if columns else others).append(type(module).__name__)
    if not columns:
        raise ValueError(
            f"{type(model).__name__} has no Linear layers to draw as neurons. Draw its graph "
            "instead, with tg.draw(model(x)), or list its layers with tg.summary(model, x)."
        )
    for column, following in itertools.pairwise([*columns, None]):
        if column and not (following and following.layer):
            column.title = "output"
    notes = [f"Not drawn: {', '.join(dict.fromkeys(others))}."] if others else []
    if not any(kind.__name__ in ("Sequential", "Linear") for kind in type(model).__mro__):
        notes.append("Layers are in the order of definition; tg.draw(model(x)) shows the wiring.")
    return columns, notes


def _ends(count: int, most: int) -> list[int | None]:
    """The positions to show, with None in place of the middle ones."""
    if count <= most + 1:
        return list(range(count))
    return [*range(most - most // 2), None, *range(count - most // 2, count)]


def _add_text(dot: graphviz.Digraph, name: str, rows: list[str], x: float, y: float) -> None:
    dot.node(name, style.lines(rows), pos=f"{x},{y}!", shape="plain", style="")


def _add_weights(
    dot: graphviz.Digraph,
    weights: np.ndarray,
    sources: dict[int, str],
    targets: dict[int, str],
    labelled: bool,
) -> None:
    largest = np.abs(finite(weights[np.ix_(list(targets), list(sources))])).max(initial=0) or 1
    for (column, tail), (row, head) in itertools.product(sources.items(), targets.items()):
        weight = weights[row, column]
        color, strength = (BLUE if weight >= 0 else ORANGE), abs(weight) / largest
        look = {"arrowhead": "none"}
        if not np.isfinite(weight):
            color, strength, look["style"] = ALARM, 1, "dashed"
        look["color"] = f"{color}{round(60 + 170 * strength):02x}"
        look["penwidth"] = f"{0.4 + 2.2 * strength:.2f}"
        if labelled:
            label = style.table([style.cell(text(number(weight, 2), color, 10), bgcolor="white")])
            end = "headlabel" if len(targets) > len(sources) else "taillabel"  # the roomier one
            look |= {end: f"<{label}>", "labeldistance": "4", "labelangle": "0"}
        dot.edge(tail, head, **look)
