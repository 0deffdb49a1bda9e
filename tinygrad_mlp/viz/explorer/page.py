"""The HTML explorer: a graph and its backward pass as data, in one page with its scripts."""

from __future__ import annotations

import functools
import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from tinygrad_mlp.export.syntax import formula
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.support.collector import collector_paused
from tinygrad_mlp.viz import formatting
from tinygrad_mlp.viz.formatting import counted, number, printable
from tinygrad_mlp.viz.graph.diagram import Diagram, frames_round, is_bare, is_one_op
from tinygrad_mlp.viz.graph.gradients import Contribution, backpropagate
from tinygrad_mlp.viz.graph.labels import span
from tinygrad_mlp.viz.graph.repeats import RepeatFinder
from tinygrad_mlp.viz.graph.snapshot import Item, Vertex, ops_of, result_of

_BUDGET = 3000  # in large arrays, each some 500 bytes when described
_MOST_OPERANDS = 200
_ROWS, _COLUMNS, _BINS = 4, 5, 20


@collector_paused()
def page(diagram: Diagram, heading: Sequence[str]) -> str:
    """The explorer for the graph of ``diagram``, opened as far as the diagram is."""
    files = resources.files(__package__) / "assets"
    template, style, *scripts = (
        (files / name).read_text("utf-8")
        for name in ("page.html", "explorer.css", "layout.js", "panel.js", "explorer.js")
    )
    data = json.dumps(_PageData(diagram).gathered(heading), separators=(",", ":"))
    # With no "<" in it, nothing in the data can end its script element.
    return Template(template).substitute(
        style=style, script="\n".join(scripts), data=data.replace("<", "\\u003c")
    )


class _PageData:
    """Collects the JSON for the page. Nodes and groups are ``parts``, parents before children."""

    def __init__(self, diagram: Diagram) -> None:
        self.diagram, self.graph = diagram, diagram.graph
        self.outputs = set(diagram.graph.outputs)
        self.kept = _ops_to_show(diagram)
        self.parts: list[dict[str, Any]] = []
        self.ids: dict[Vertex, int] = {}
        self.gap: int | None = None
        self.arrays: dict[str, int] = {}
        self.described: dict[int, tuple[Array, int]] = {}
        self.formula = functools.cache(formula)
        self.finder = RepeatFinder([diagram.culprit] if diagram.culprit else [])
        frames = {frame for box in diagram.boxes for frame in frames_round(box.frame)}
        self.open = {call for frame in frames for call in frame.calls}
        self.folds = any(frame.kind == "repeat" for frame in frames)

    def gathered(self, heading: Sequence[str]) -> dict[str, Any]:
        self.add_all(self.graph.items, None)
        for output in self.graph.outputs:
            if output.op is None and output not in self.ids:
                self.add_vertex(output, None)
        notes = list(heading)
        if self.gap is not None:
            missing = [vertex for vertex in self.graph.ops if vertex not in self.kept]
            read = {self.ids.get(source, self.gap) for op in missing for source in op.inputs}
            self.parts[self.gap]["inputs"] = sorted(i for i in read if i < self.gap)
            self.parts[self.gap]["label"] = f"… {counted(len(missing), 'more op')} …"
            notes.append(f"Left out {len(missing):,} of {len(self.graph.ops):,} ops.")
        steps = self.steps()
        arrays = list(map(json.loads, self.arrays))
        return {"parts": self.parts, "steps": steps, "arrays": arrays, "notes": notes}

    def add(self, **part: Any) -> int:
        self.parts.append({key: value for key, value in part.items() if value is not None})
        return len(self.parts) - 1

    def add_all(self, items: Sequence[Item], parent: int | None) -> None:
        for absent, group in itertools.groupby(items, lambda i: self.kept.isdisjoint(ops_of(i))):
            if not absent:
                self.add_folded(list(group), parent)
            elif self.gap is None:
                self.gap = self.add(kind="gap", parent=parent)

    def add_folded(self, items: list[Item], parent: int | None) -> None:
        done = 0
        for repeat in self.finder.repeats(items) if self.folds else ():
            for item in items[done : repeat.start]:
                self.add_item(item, parent)
            turns = items[repeat.start : repeat.stop]
            label = printable(", ".join(item.label for item in turns[: repeat.period]), 40)
            group = self.add_group("repeat", f"×{repeat.turns:,} {label}", None, parent, False)
            for item in turns:
                self.add_item(item, group)
            self.parts[group]["result"] = self.ids.get(result_of(turns[-1]))
            self.parts[group]["name"] = span([turns[0].name, turns[-1].name])
            done = repeat.stop
        for item in items[done:]:
            self.add_item(item, parent)

    def add_group(
        self, kind: str, label: str, name: str | None, parent: int | None, is_open: bool
    ) -> int:
        label, name = printable(label), name and printable(name)
        return self.add(kind=kind, label=label, name=name, parent=parent, open=is_open)

    def add_item(self, item: Item, parent: int | None) -> None:
        if isinstance(item, Vertex):
            for leaf in item.inputs[:_MOST_OPERANDS]:
                if leaf.op is None and not leaf.internal and leaf not in self.ids:
                    self.add_vertex(leaf, parent)
            self.add_vertex(item, parent)
        elif is_one_op(item) or is_bare(item):
            self.add_all(item.children, parent)
        else:
            name = item.name or (result_of(item).name if item.kind == "function" else None)
            group = self.add_group(item.kind, item.label, name, parent, item in self.open)
            self.add_all(item.children, group)
            self.parts[group]["result"] = self.ids.get(result_of(item))

    def add_vertex(self, vertex: Vertex, parent: int | None) -> None:
        node: Any = vertex.node
        site = node.site if vertex.op else None
        self.ids[vertex] = self.add(
            kind=vertex.kind,
            label=printable(vertex.label),
            name=vertex.name and printable(vertex.name, 500),
            # Data, and what the turns of a loop may share, comes from outside.
            parent=parent if self.belongs(vertex, parent) else None,
            inputs=[self.ids.get(x, x.op and self.gap) for x in vertex.inputs[:_MOST_OPERANDS]],
            shape=formatting.shape_and_dtype(vertex.value),
            value=self.array(vertex.value),
            grad=self.array(vertex.gradient, gradient=True),
            settings=printable(_settings(node.params), 200) if vertex.op else None,
            where=site and f"{os.path.basename(site.file)}:{site.line} in {site.function}",
            line=site and printable(site.text, 200),
            output=vertex in self.outputs or None,
            culprit=vertex is self.diagram.culprit or None,
        )

    def belongs(self, vertex: Vertex, parent: int | None) -> bool:
        if vertex.op or vertex.owned or vertex.kind == "constant":
            return True
        while parent is not None and self.parts[parent]["kind"] != "repeat":
            parent = self.parts[parent].get("parent")
        return parent is not None and self.readers[vertex] == 1

    @functools.cached_property
    def readers(self) -> Counter[Vertex]:
        return Counter(source for vertex in self.graph.ops for source in set(vertex.inputs))

    def steps(self) -> list[dict[str, Any]]:
        steps, skipped = [], 0
        for vertex, incoming, shares, problem in backpropagate(self.graph):
            if vertex not in self.ids:
                skipped += 1
                continue
            steps.append(
                {
                    "node": self.ids[vertex],
                    "incoming": self.array(incoming, gradient=True),
                    "shares": [self.share(vertex, share) for share in shares[:_MOST_OPERANDS]],
                    "problem": problem,
                    "skipped": skipped,
                }
            )
            skipped = 0
        return steps

    def share(self, vertex: Any, share: Contribution) -> dict[str, Any]:
        op, position = vertex.op, share.position
        single = position < len(op.rules) and op.rules[position]
        text, arguments = self.formula(single or op.joint)
        names = arguments[2:] if single else []
        return {
            "position": position,
            "formula": text,
            "names": [
                name for name in names[: len(vertex.inputs)] if name not in vertex.node.params
            ],
            "part": self.array(share.part, gradient=True),
            "total": self.array(share.total, gradient=True),
        }

    def array(self, array: Array, gradient: bool = False) -> int | None:
        """Where the description of ``array`` is. Like arrays share one."""
        if not formatting.has_values(array):
            return None
        if id(array) not in self.described:
            words = json.dumps(_describe(np.asarray(array), gradient))
            self.described[id(array)] = array, self.arrays.setdefault(words, len(self.arrays))
        return self.described[id(array)][1]


def _settings(params: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in params.items())


def _ops_to_show(diagram: Diagram) -> set[Vertex]:
    """All the ops, or as many from each end as fit in the page's budget."""
    kept = {vertex for vertex, _ in diagram.origins} | {
        diagram.culprit,
        *diagram.graph.outputs[:20],
    }
    for ops in (diagram.graph.ops, diagram.graph.ops[::-1]):
        room = _BUDGET / 2
        for vertex in ops:
            arrays = [vertex.value, *vertex.args[:_MOST_OPERANDS]]
            room -= sum(2 if math.prod(array.shape) > 12 else 1 for array in arrays)
            kept.add(vertex)
            if room < 0:
                break
    return {vertex for vertex in kept if vertex is not None}


def _describe(array: np.ndarray, gradient: bool) -> dict[str, Any]:
    """An array's corner, and for a large one its statistics and histogram."""
    words: dict[str, Any] = {"brief": formatting.brief(array, gradient), "rows": []}
    if not array.size:
        return words
    if formatting.not_finite(array):
        words["faults"] = formatting.non_finite_counts(array)
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    corner = rows if array.size <= 12 else rows[:_ROWS, :_COLUMNS]
    words["rows"] = [list(map(number, row)) for row in corner]
    if corner.size < array.size:
        words["more"] = f"the first {corner.size} of {array.size:,}"
    flat = formatting.finite(array)
    if flat.size > 1:
        low, high = flat.min(), flat.max()
        places = (flat / 2 - low / 2) / ((high / 2 - low / 2) or 1)  # halves cannot overflow
        words["histogram"] = np.histogram(places, _BINS, (0, 1))[0].tolist()
        words["stats"] = list(map(number, (low, *formatting.mean_and_std(flat), high)))
    return words
