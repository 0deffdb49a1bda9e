"""The HTML explorer: a graph and its two passes as data, in one page with its scripts."""

from __future__ import annotations

import base64
import functools
import html
import json
import math
import zlib
from collections.abc import Iterator
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.support.callsite import Site
from tinygrad_mlp.support.collector import collector_paused
from tinygrad_mlp.support.locks import cached_property
from tinygrad_mlp.viz import formatting, style
from tinygrad_mlp.viz.explorer.arrays import Arrays, magnitude
from tinygrad_mlp.viz.explorer.formulas import Formulas
from tinygrad_mlp.viz.explorer.terms import operands_of
from tinygrad_mlp.viz.formatting import printable
from tinygrad_mlp.viz.graph import findings, labels
from tinygrad_mlp.viz.graph.diagram import parameters_of
from tinygrad_mlp.viz.graph.faults import Faults
from tinygrad_mlp.viz.graph.gradients import BackwardStep, backpropagate
from tinygrad_mlp.viz.graph.items import (
    MADE_FROM,
    Group,
    Item,
    Vertex,
    groups_in,
    holders,
    is_layer,
    members,
)
from tinygrad_mlp.viz.graph.scene import Scene

MOST_OPS = 20_000  # that have their numbers in the page; all have their place
_FEWEST_STAGES, _MOST_STAGES = 8, 400
_MOST_SHOWN = 30  # items that a box shows when it is opened, before they go in stretches
_SCRIPTS = "data", "view", "layout", "canvas", "tensors", "maths", "panel", "strip", "explorer"


@collector_paused()
def page(scene: Scene, text: str, color: bool, max_bytes: float) -> str:
    """The explorer for ``scene``. Without scripts it shows ``text``."""
    files = resources.files(__package__) / "assets"
    template, sheet, *scripts = (
        (files / name).read_text("utf-8")
        for name in ("page.html", "explorer.css", *(f"{script}.js" for script in _SCRIPTS))
    )
    lines = text.splitlines()
    parts = {
        "style": sheet,
        "script": "\n".join(scripts),
        "text": html.escape("\n".join(lines[:200])),
    }
    data = _PageData(scene)
    content = data.gathered()
    if color:
        data.add_shades(content)
    room = max_bytes - len(_packed(content)) - len("".join([template, *parts.values()]).encode())
    data.arrays.add_elements(0.72 * room)  # in base64, three bytes take four
    return Template(template).substitute(parts, data=_packed(content, data.arrays.elements))


def _packed(content: dict[str, Any], elements: bytes | bytearray = b"") -> str:
    """JSON, a newline and the arrays' elements. In base64, no text of the user's can be markup."""
    text = json.dumps(content, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(zlib.compress(text.encode() + b"\n" + elements, 4)).decode()


class _PageData:
    """Collects the JSON for the page. Vertices and groups are ``parts``, and go by their number."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.graph = scene, scene.graph
        self.steps = list(backpropagate(self.graph))
        self.gradients = {step.vertex: step.incoming for step in self.steps}
        self.faults = Faults(self.graph, self.gradients)
        self.flags = self.faults.origins | scene.flags
        self.remarks = scene.remarks or findings.explained(self.graph, self.faults, self.gradients)
        self.items = list(self._in_order(scene.overview.outline.root))
        self.ids = {item: i for i, item in enumerate(self.items)}
        self.opened = set(scene.diagram.open_groups)
        self.urgencies = self._urgencies()
        self.arrays, self.formulas = Arrays(), Formulas()
        self.sites: dict[Site, int] = {}
        self.parameters = functools.cache(parameters_of)

    def _in_order(self, item: Item) -> Iterator[Item]:
        """A group comes before its leaves and its children, and a parameter after its reader."""
        yield item
        if isinstance(item, Group):
            for part in (*item.leaves, *item.children):
                yield from self._in_order(part)
            return
        for source in dict.fromkeys(item.inputs):
            if source and source.owned and self.scene.first_readers[source] is item:
                yield source

    def _urgencies(self) -> dict[Vertex, float]:
        """Whose numbers the page holds, and who is first in line for the room that there is."""
        ops, found = self.graph.ops, {}
        for op in ops:
            depth = min(op.index, len(ops) - op.index) / len(ops)  # from the nearer end
            is_named = op.node and op.node.name
            if is_named or depth * len(ops) <= MOST_OPS / 2:
                found[op] = (1 if is_named else 2 if op.name else 3) + depth
        first = [*self.flags, *(remark.vertex for remark in self.remarks), *self.graph.outputs]
        for vertex in filter(None, first[:3] + first[-3:]):
            found |= dict.fromkeys(filter(None, [vertex, *vertex.inputs[:6]]), -1)
        for vertex in filter(None, first):
            found.setdefault(vertex, 0)
        for op, urgency in list(found.items()):
            for leaf in op.inputs:
                if leaf and not leaf.op:
                    own = urgency + 2 * (leaf.owned and urgency >= 0)
                    found[leaf] = min(found.get(leaf, own), own)
        named = [leaf for leaf in self.graph.leaves() if leaf.node and leaf.node.name]
        return dict.fromkeys(named, 1.0) | found

    def gathered(self) -> dict[str, Any]:
        overview = self.scene.overview
        notes = self.scene.notes()
        if self.graph.ops and not self.graph.differentiated and len(self.steps) > 1:
            notes.append("backward() has not run on this graph. The page worked out its gradients.")
        if len(self.graph.ops) > MOST_OPS:
            notes.append(
                f"Of {len(self.graph.ops):,} ops, the {MOST_OPS // 2:,} at each end and the named "
                "and faulty ones have their numbers in this page."
            )
        return {
            "parts": [
                self.vertex(x) if isinstance(x, Vertex) else self.group(x) for x in self.items
            ],
            "steps": [self.step(step.vertex, [step]) for step in self.steps],
            "calls": self.calls(),
            "stages": self.stages(),
            "remarks": list(map(self.remark, self.remarks)),
            "openings": [[self.ids[x] for x in step if x in self.ids] for step in overview.steps],
            "fitsScreen": overview.options.fits_screen,
            "notes": notes,
            "arrays": self.arrays.found,
            "formulas": self.formulas.found,
            "sites": [[labels.where(site), printable(site.text, 200)] for site in self.sites],
        }

    def add_shades(self, content: dict[str, Any]) -> None:
        """The size of each gradient, and the scale of colours for them."""
        sizes = {x: formatting.rms(g) for x, g in self.gradients.items() if x in self.urgencies}
        for vertex, size in sizes.items():
            content["parts"][self.ids[vertex]]["size"] = float(f"{size:.2g}")
        scale = style.Scale(sizes.values())
        content |= {"shades": [scale.low, scale.high], "ramp": style.RAMP.tolist()}

    def array(self, vertex: Vertex, array: Array, delay: int = 0) -> int | None:
        """A value comes before any gradient, and that before the parts of one."""
        urgency = self.urgencies.get(vertex)
        if urgency is None:
            return None
        return self.arrays.number(array, urgency + 2 * delay * (urgency >= 0), gradient=delay > 0)

    def site(self, site: Site | None) -> int | None:
        return site and self.sites.setdefault(site, len(self.sites))

    def part(self, item: Any, **facts: Any) -> dict[str, Any]:
        parent = self.scene.first_readers[item] if getattr(item, "owned", False) else item.parent
        facts |= {"kind": item.kind, "parent": self.ids.get(parent)}
        if item.kind in ("op", "function") or is_layer(item):
            facts["site"] = self.site(item.place and item.place.site)
            facts["code"] = item.place and item.place.text and printable(item.place.text, 200)
        return {key: fact for key, fact in facts.items() if fact is not None and fact is not False}

    def call(self, ops: list[Any]) -> dict[str, Any]:
        """The formulas of an op or a function, and what fills their slots."""
        if ops[-1] not in self.urgencies:
            return {}
        slots = []
        for op, position in operands_of(ops):
            source, portion = op.inputs[position], (op.portions or {}).get(position)
            name = printable(source.name or "input")
            words = f"{name}′" if portion == MADE_FROM else f"{name}{portion}"
            seen = [words, self.array(op, op.args[position])] if portion else []
            slots.append([self.ids[source], *seen])
        return {"formulas": self.formulas.number(ops), "slots": slots}

    def vertex(self, vertex: Any) -> dict[str, Any]:
        recorded = vertex.gradient if self.graph.differentiated or not self.graph.ops else None
        gradient = self.gradients.get(vertex) if recorded is None else recorded
        facts = {}
        if vertex.op:
            settings = ", ".join(f"{key}={value}" for key, value in vertex.node.params.items())
            facts = self.call([vertex]) | {"inputs": [self.ids[x] for x in vertex.inputs if x]}
            facts["settings"] = (vertex.op.family != "index" and printable(settings, 200)) or None
        return self.part(
            vertex,
            title=labels.plain_title([vertex]),
            name=vertex.name and printable(vertex.name, 500),
            label=printable(vertex.label),
            shape=vertex.kind != "cut" and formatting.shape_and_dtype(vertex.value),
            value=self.array(vertex, vertex.value),
            grad=self.array(vertex, gradient, 1),
            omitted=vertex not in self.urgencies,
            output=vertex in self.outputs and vertex.kind != "cut",
            flag=self.flags.get(vertex),
            spoilt=vertex in self.faults.values,
            spoiltGrad=vertex in self.faults.gradients,
            **facts,
        )

    @cached_property
    def outputs(self) -> set[Vertex]:
        return set(self.graph.outputs)

    def group(self, group: Group) -> dict[str, Any]:
        if not group.children:
            return self.part(group, open=True)
        facts = {}
        if _is_outermost_function(group):
            facts = self.call(members(group))
        if group.kind in ("repeat", "branches", "leaves"):
            first = members(group)[0] if group.kind == "leaves" else group.children[0].result
            facts["firstResult"] = self.ids[first]
        if group.kind != "turn" and (parameters := self.parameters(group)):
            facts["holds"] = labels.parameter_count(group, parameters)
            facts["parameters"] = [self.ids[x] for x in parameters[: labels.MOST_PARAMETERS + 1]]
        return self.part(
            group,
            title=labels.plain_title([group]),
            name=group.name and printable(group.name, 500),
            label=printable(group.label, 200),
            result=self.ids[group.result],
            layer=is_layer(group),
            open=group in self.opened or self.opens_with_its_holder(group),
            **facts,
        )

    def opens_with_its_holder(self, group: Any) -> bool:
        """A box that the reader opens shows all its parts, if they are few."""
        if group.kind not in ("stretch", "leaves", "expression", "turn"):
            return False
        holder = next(x for x in holders(group) if x.kind not in ("stretch", "leaves"))
        if holder in self.opened or group.kind == "turn":
            return group.kind == "turn"
        if group.kind == "expression":
            return self.count(holder, ("stretch", "expression")) <= _MOST_SHOWN // 2
        return self.count(holder, ("stretch", "leaves")) <= _MOST_SHOWN

    def count(self, group: Group, through: tuple[str, ...]) -> int:
        """How many items ``group`` shows with these kinds of group open, up to just too many."""
        count, pending = 0, [*group.leaves, *group.children]
        while pending and count <= _MOST_SHOWN:
            item = pending.pop()
            if item.kind in through:
                pending += item.leaves + item.children
            else:
                count += item.kind != "constant"
        return count

    def step(self, item: Item, taken: list[BackwardStep]) -> list[Any]:
        """The part, its gradient, what each source gets and has so far, and any problem."""
        last, shares = taken[0].vertex, dict[Vertex, tuple[Array, Array]]()
        first = members(item)[0].index
        for step in taken if last in self.urgencies else ():
            for position, part, total in step.shares:
                if (source := step.vertex.inputs[position]).index < first:
                    with np.errstate(all="ignore"):  # a source may be read twice, as in x * x
                        part = shares[source][0] + part if source in shares else part
                    shares[source] = part, total
        parts = [
            [self.ids[source], self.array(last, part, 2), self.array(last, total, 3)]
            for source, (part, total) in shares.items()
        ]
        problem = [printable(taken[-1].problem, 1000)] if taken[-1].problem else []
        return [self.ids[item], self.array(last, taken[0].incoming, 1), parts, *problem]

    def calls(self) -> list[list[Any]]:
        """The step of each function as a whole, for as long as it is closed."""
        steps = {step.vertex: step for step in self.steps}
        taken = {
            call: [steps[op] for op in reversed(members(call)) if op in steps]
            for call in filter(_is_outermost_function, self.items)
        }
        return [self.step(call, own) for call, own in taken.items() if own]

    def stages(self) -> list[list[Any]]:
        """The layers or turns in order, with the size of the value and the gradient of each."""
        stages = list(_stages(self.items[0]))
        if len(stages) < _FEWEST_STAGES:
            stages = [x for stage in stages for x in _calls_in(stage)]
        stride = math.ceil(len(stages) / _MOST_STAGES) or 1
        return [
            [self.ids[x], magnitude(x.result.value), magnitude(self.gradients.get(x.result))]
            for x in stages[:-1:stride] + stages[-1:]
        ]

    def remark(self, remark: findings.Remark) -> dict[str, Any]:
        return {
            "title": printable(remark.title, 200),
            "details": [printable(detail, 1000) for detail in remark.details if detail],
            "part": self.ids.get(remark.vertex),  # type: ignore[arg-type]
            "site": self.site(remark.site),
            "isFault": remark.is_fault,
            "table": [[row, self.ids.get(vertex)] for row, vertex in remark.table],  # type: ignore[arg-type]
        }


def _is_outermost_function(item: Item) -> bool:
    return item.kind == "function" and all(x.kind != "function" for x in holders(item))


def _stages(item: Any) -> Iterator[Item]:
    """A loop counts by its turns, a module by its layers, and other code by its statements."""
    if item.kind == "repeat":
        yield from item.children
    elif item.kind != "op" and _has_stages(item):
        for child in item.children:
            yield from _stages(child)
    else:
        yield item


def _has_stages(group: Group) -> bool:
    if group.kind in ("graph", "stretch") or (group.kind == "module" and not is_layer(group)):
        return True
    inner = list(groups_in(group))[1:] if group.kind not in ("pass", "branches") else []
    return any(x.kind in ("module", "repeat") for x in inner)


def _calls_in(item: Any) -> list[Item]:
    if item.kind in ("op", "function", "pass", "turn") or is_layer(item):
        return [item]
    return [x for child in item.children for x in _calls_in(child)]
