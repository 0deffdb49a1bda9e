"""Nodes for each step of a loop, for pictures and ``explain``. The graph has one for them all."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

from tinygrad_mlp.core.backward import ancestors, walk
from tinygrad_mlp.core.modes import quiet
from tinygrad_mlp.core.node import Node, clock
from tinygrad_mlp.core.pending import computed
from tinygrad_mlp.core.tensor import Tensor, wrap
from tinygrad_mlp.functions.joining import stack
from tinygrad_mlp.ops.indexing import getitem
from tinygrad_mlp.trace.script import Script


def spelled_out(nodes: list[Node], twins: dict[Node, Node]) -> list[Node]:
    """``nodes``, oldest first, with new nodes for the steps of each loop in place of its own.

    ``twins`` gets the new node that stands for each result of a loop.
    """
    loops = [node for node in nodes if node.op and node.op.family == "loop" and not node.released]
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes if loops else ():
        for parent in node.parents:
            readers[parent].append(node)
    replaced: dict[Node, list[Node]] = {}
    for loop in loops:
        pieces = readers[loop]  # each result is a slice of the loop's value, and then a reshape
        if all(piece.op is getitem and type(piece.params["index"][0]) is slice for piece in pieces):
            results = [result for piece in pieces for result in readers[piece]]
            steps = spelled_out(quiet.copy().run(_unrolled, loop, results, twins), twins)
            for i, step in enumerate(steps):
                step.order = loop.order + i / len(steps)  # type: ignore[assignment]
            replaced |= {loop: steps, **{node: [] for node in pieces + results}}
    return [shown for node in nodes for shown in replaced.get(node, [node])]


def with_each_step(x: Tensor) -> Tensor:
    """``x``, on a copy of its graph if that has loops to spell out. The leaves are the same."""
    twins: dict[Any, Any] = {}
    nodes = spelled_out(ancestors([x._leaf()])[::-1], twins)
    if not twins:
        return x
    copies = {node: copy.copy(node) for node in nodes if node.op}
    copies |= {result: copies[twin] for result, twin in twins.items()}
    for node in set(copies.values()):
        node.parents = [copies.get(parent, parent) for parent in node.parents]
    return wrap(x._array, copies[x._leaf()])


def _unrolled(node: Node, results: list[Node], twins: dict[Node, Node]) -> list[Node]:
    """Run the loop again, step by step, and pass the gradients that its results have back."""
    loop, start = node.params["loop"], next(clock)
    operands = dict(
        zip(loop.inputs, map(wrap, map(computed, node.args), node.parents), strict=True)
    )
    script, values = Script(loop.steps, [*loop.carry.values(), *loop.outputs]), dict(operands)
    outputs: list[list[Tensor]] = []
    for t in range(loop.length)[:: -1 if loop.reverse else 1]:
        ends = script.replay(values | {value: operands[value][t] for value in loop.rows})
        values |= zip(loop.carry, ends, strict=False)
        outputs.append(ends[len(loop.carry) :])
    rows = zip(*outputs[:: -1 if loop.reverse else 1], strict=True)
    tensors = [*[values[value].clone() for value in loop.finals], *map(stack, rows)]
    by_start = {place.start: x for (place, _), x in zip(loop.places, tensors, strict=True)}

    gradients: dict[Any, Any] = {}
    for result in results:
        twin = twins[result] = by_start[result.parents[0].params["index"][0].start]._leaf()
        if (g := computed(result.gradient)) is not None:
            gradients[twin] = gradients.get(twin, 0) + g
    order = ancestors([twins[result] for result in results], start)
    walk(order, gradients, (), shown=True)
    for new in order:
        new.scope, new.position = node.scope, node.position
    return order[::-1]
