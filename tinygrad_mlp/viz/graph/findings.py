"""What a picture is to point at: the findings of ``explain``, or the report of a check."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_mlp.check import Finding
from tinygrad_mlp.check.diagnose.explanation import findings
from tinygrad_mlp.core.node import Spec
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.support.callsite import Site
from tinygrad_mlp.viz.formatting import number
from tinygrad_mlp.viz.graph.faults import Faults
from tinygrad_mlp.viz.graph.gradients import harmless, stand_in
from tinygrad_mlp.viz.graph.items import Vertex
from tinygrad_mlp.viz.graph.snapshot import Snapshot

CULPRIT = "the check fails here"


@dataclass
class Remark:
    """One thing to tell the reader, and the vertex and the line that it is about."""

    title: str
    details: list[str]
    vertex: Vertex | None = None
    site: Site | None = None
    is_fault: bool = True
    #: Rows of a table, the first its headings. Each comes with the vertex that it is about.
    table: list[tuple[list[str], Vertex | None]] = field(default_factory=list)


def from_findings(found: Any, vertex_of: Any) -> list[Remark]:
    """A remark for each finding of ``explain``."""

    def remark(finding: Finding) -> Remark:
        layer = [f"In {finding.module}."] if finding.module else []
        details = [finding.message, *layer, f"Fix: {finding.fix}"]
        return Remark(finding.kind.capitalize(), details, vertex_of(finding.node), finding.site)

    return list(map(remark, found))


def explained(graph: Snapshot, faults: Faults, gradients: Mapping[Vertex, Array]) -> list[Remark]:
    """What ``explain`` finds, run on the snapshot, so that it calls no hook and retains nothing."""
    outputs = [x for x in graph.outputs if x.op and x in gradients]
    outputs.sort(key=lambda x: (x in faults.values, not x.value.shape, x.index))
    remarks = []
    if outputs and not any(op.released for op in graph.ops):
        twins: dict[Any, Any] = {x.node: x.node for x in gradients}
        with contextlib.ExitStack() as stack:
            for op in graph.ops:
                twins[op.node] = twin = stand_in(op)
                twin.parents = [twins.get(parent, parent) for parent in twin.parents]
                if op.op and op.op.family == "custom":
                    stack.enter_context(harmless(op))
            known = {twins[x.node]: np.asarray(g) for x, g in gradients.items()}
            found = findings(twins[outputs[-1].node], known)
        if outputs[-1].value.shape:  # the gradient of its sum may mean nothing
            found = [
                finding
                for finding in found
                if faults.origins and finding.kind.startswith("not finite")
            ]
        vertices = {twins[op.node]: op for op in graph.ops}
        remarks = from_findings(found, vertices.get)
    # explain names the first cause of one output's fault. The picture may show more.
    pointed_at = {remark.vertex for remark in remarks}
    pointed_at |= {x for vertex in pointed_at if vertex for x in vertex.inputs if x and not x.op}
    further = [x for x in faults.origins if x not in pointed_at][:3]
    return remarks + [
        Remark(
            faults.origins[x], [f"At {x.name or x.label}."], x, x.place.site if x.place else None
        )
        for x in further
    ]


def from_report(report: Any, graph: Snapshot) -> Remark:
    """The verdict of a gradient check, with its culprit and its table of variables."""
    culprit = report.culprit
    remark = Remark(f"Gradient check: {report.verdict}", [report.reason], is_fault=not report)
    if report.variables:
        table = report.variable_table
        vertices = [None, *(graph.vertex_of(variable.node) for variable in report.variables)]
        rows = [list(map(str, row)) for row in (table.columns, *table.rows)]
        remark.table = list(zip(rows, vertices, strict=False))
    if culprit is None:
        return remark
    remark.title += f", at {culprit.variable or culprit.op}"
    where = [] if culprit.argument is None else [f"argument {culprit.argument}"]
    where += [f"element {list(culprit.element)}"] if culprit.element else []
    where += [f"in {culprit.module}"] if culprit.module else []
    remark.details = [f"At {', '.join(where)}."] if where else []
    if culprit.analytic is not None:
        numbers = number(culprit.analytic), number(culprit.numeric)
        remark.details.append("The rule gives {}; the slope is {}.".format(*numbers))
    remark.details.append(culprit.explanation)
    remark.vertex = graph.vertex_of(culprit.node) or _cut(culprit, graph)
    remark.site = culprit.site
    return remark


def _cut(culprit: Any, graph: Snapshot) -> Vertex | None:
    """What cuts a graph leaves no node. Its result is data to the ops that follow, if to any."""
    if culprit.mistake != "cut dependence":
        return None
    site = culprit.site
    readers: dict[Vertex, Site] = {}
    for op in graph.ops:
        for leaf in op.inputs:
            if leaf and not leaf.differentiable and op.place:
                readers.setdefault(leaf, op.place.site)

    def is_on_the_line(leaf: Vertex) -> bool:
        if readers[leaf] == site:
            return leaf.kind == "input"
        assigned = site and site.text.partition("=")[0].strip()
        return site and readers[leaf].function == site.function and leaf.name == assigned

    found = [leaf for leaf in readers if is_on_the_line(leaf)]
    if len(found) != 1:
        graph.outputs.append(cut := Vertex("cut", None, Spec((), np.dtype(float)), culprit.op))
        return cut
    found[0].label, found[0].local = culprit.op, False
    return found[0]
