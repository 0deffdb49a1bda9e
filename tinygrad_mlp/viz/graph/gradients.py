"""The gradient along each edge of a snapshot, computed by the ops' own rules."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.backward import local_gradients
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.nn.preserving import preserved
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.viz.graph.items import Vertex
from tinygrad_mlp.viz.graph.snapshot import Snapshot


class Contribution(NamedTuple):
    """One op's part of an operand's gradient, and the sum of the parts so far."""

    position: int
    part: Array
    total: Array


class BackwardStep(NamedTuple):
    """One step of backpropagation."""

    vertex: Vertex
    incoming: Array
    shares: list[Contribution]
    #: Why the rule could not run.
    problem: str | None = None


def stand_in(vertex: Vertex) -> Node:
    """An op's node as it was at the snapshot. The real one may have let go of its arrays since."""
    node: Any = vertex.node
    pairs = zip(vertex.inputs, node.parents, strict=True)  # they differ after a loop
    parents = [source.node if source and source.op else parent for source, parent in pairs]
    twin = Node(node.op, parents, vertex.args, node.params, vertex.value, node.scope)
    twin.position, twin.order = node.position, node.order
    return twin


def harmless(vertex: Any) -> Any:
    """A context in which to run an op's rules, which undoes what a user's rule does besides."""
    return preserved(vertex.op.joint) if vertex.op.family == "custom" else contextlib.nullcontext()


def operand_gradients(vertex: Vertex, g: Array) -> dict[int, Array]:
    """The gradient for each operand of an op, by position, given the gradient ``g`` of the op."""
    wanted = {source.node for source in vertex.inputs if source and source.differentiable}
    with harmless(vertex), no_grad(), np.errstate(all="ignore"):
        parts = local_gradients(stand_in(vertex), g, vertex.value, list(vertex.args), wanted)
        return {position: np.asarray(part) for position, part in parts}


def backpropagate(graph: Snapshot) -> Iterator[BackwardStep]:
    """The backward pass from the outputs, in the engine's order. No hook is called."""
    # An output that others were computed from is drawn along with them, and starts no pass.
    read = {source for op in graph.ops for source in op.inputs}
    totals = {
        vertex: np.ones(vertex.value.shape, vertex.value.dtype)
        if vertex.gradient is None or vertex.op is None
        else vertex.gradient
        for vertex in graph.outputs
        if vertex.differentiable and vertex not in read
    }
    vertices: list[Any] = [x for x in (*graph.ops, *graph.leaves()) if x.differentiable]
    for vertex in sorted(vertices, key=lambda vertex: -vertex.node.order):
        if vertex not in totals:
            continue
        g = totals.pop(vertex)
        if vertex.node.hooks and vertex.gradient is not None:
            g = vertex.gradient  # what the hooks made of it
        if vertex.released:
            yield BackwardStep(vertex, g, [], "Its values were released by a later backward pass.")
            return
        try:
            parts = operand_gradients(vertex, g) if vertex.op else {}
        except Exception as error:  # a rule that fails is just what a user may be looking for
            yield BackwardStep(vertex, g, [], f"{type(error).__name__}: {error}")
            return
        shares = []
        for position, part in parts.items():
            source = vertex.inputs[position]
            with np.errstate(all="ignore"):
                totals[source] = totals[source] + part if source in totals else part
            shares.append(Contribution(position, part, totals[source]))
        yield BackwardStep(vertex, g, shares)
