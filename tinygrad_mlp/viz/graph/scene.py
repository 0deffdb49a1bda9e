"""Everything that is worked out about a graph before it is written as DOT, text or a page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad_mlp.check import Explanation
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.viz.graph import findings
from tinygrad_mlp.viz.graph.diagram import Box
from tinygrad_mlp.viz.graph.faults import Faults
from tinygrad_mlp.viz.graph.gradients import backpropagate
from tinygrad_mlp.viz.graph.inputs import find_inputs
from tinygrad_mlp.viz.graph.items import Vertex
from tinygrad_mlp.viz.graph.naming import callers_variables, name_modules, name_values
from tinygrad_mlp.viz.graph.outline import group_as_written
from tinygrad_mlp.viz.graph.overview import Options, Overview
from tinygrad_mlp.viz.graph.snapshot import Snapshot

_MOST_PINNED = 2


class Scene:
    """The graph behind ``outputs``, in the user's terms, with its faults and its overview.

    ``report`` is the result of ``gradcheck`` or ``explain`` that the picture is about, if any.
    """

    def __init__(self, outputs: Sequence[Tensor], options: Options, report: Any = None) -> None:
        self.graph = graph = Snapshot(outputs)
        variables = callers_variables()
        name_modules(graph, variables)
        find_inputs(graph, variables)
        name_values(graph, variables)
        group_as_written(graph)

        self.faults = Faults(graph, {x: x.gradient for x in (*graph.ops, *graph.leaves())})
        #: What to write on the vertices at which something goes wrong.
        self.flags = dict(self.faults.origins)
        #: What the picture is about. With neither report nor fault, only a page looks further.
        self.remarks: list[findings.Remark] = []
        if isinstance(report, Explanation):
            self.remarks = findings.from_findings(report, graph.vertex_of)
            if report and (vertex := self.remarks[0].vertex) and not self.flags:
                self.flags[vertex] = report[0].kind
        elif report is not None:
            self.remarks = [findings.from_report(report, graph)]
            if culprit := self.remarks[0].vertex:
                self.flags = {culprit: findings.CULPRIT} | self.flags | {culprit: findings.CULPRIT}
        elif self.flags:
            gradients = {step.vertex: step.incoming for step in backpropagate(graph)}
            self.remarks = findings.explained(graph, self.faults, gradients)

        #: The op that first reads each leaf.
        self.first_readers = {
            x: op for op in reversed(graph.ops) for x in op.inputs if x and not x.op
        }
        pinned = [self.first_readers.get(x, x) for x in list(self.flags)[:_MOST_PINNED]]
        self.overview = Overview(graph, options, pinned)
        self.diagram = self.overview.diagram

    def box_of(self, vertex: Vertex) -> Box | None:
        """The box that shows a vertex. A module's parameter is in that of its first reader."""
        return self.diagram.box_of(self.first_readers[vertex] if vertex.owned else vertex)

    def flags_by_box(self) -> dict[Box | None, list[str]]:
        """The flags, each saying which op it means if its box holds several."""
        found: dict[Box | None, dict[str, str]] = {}
        for vertex, words in self.flags.items():
            box = self.box_of(vertex)
            what = (vertex.label == vertex.kind and vertex.name) or vertex.label
            is_alone = box is not None and vertex in box.items
            found.setdefault(box, {}).setdefault(words, words if is_alone else f"{words}: {what}")
        return {box: list(flags.values()) for box, flags in found.items()}

    def notes(self, wants_gradients: bool = False) -> list[str]:
        """What a reader needs to know about the picture as a whole."""
        graph, notes = self.graph, []
        if any(vertex.released for vertex in graph.ops):
            notes.append("A later backward pass released values; retain_graph=True keeps them.")
        elif wants_gradients and not graph.differentiated:
            notes.append("No gradients yet: call backward() first.")
        if not graph.ops and not any(vertex.differentiable for vertex in graph.outputs):
            notes.append("No ops were recorded: that needs an input with requires_grad=True.")
        return notes
