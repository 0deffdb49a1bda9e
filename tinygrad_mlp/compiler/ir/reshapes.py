"""Products that read through a reshape, so that it needs no copy.

The windows of a convolution are a strided view with many axes. As a matrix they would have to be
copied, and would be several times the size of the image.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from tinygrad_mlp.compiler.ir.graph import IRGraph, IRNode, IRView, Shape, live_nodes, readers_of

Groups = tuple[Shape, ...]
"""For each axis of a stack of matrices: the sizes of the view's axes that it runs over."""


def ungrouped(x: IRView) -> Groups:
    """The groups of a view that is a stack of matrices already."""
    return tuple([(n,) for n in x.shape])


def read_through_reshapes(graph: IRGraph, results: Collection[IRNode]) -> None:
    """Drop the copies that only products read. Those get the groups of each operand as ``data``.

    Nothing but planning may follow, as an operand's shape is then no longer that of its matrices.
    """
    readers, changed = readers_of(graph.nodes), False
    for alias in graph.nodes:
        if alias.kind != "alias" or alias in results:
            continue
        copy, products = alias.args[0].node, readers[alias]
        is_private = copy.op == "copy" and readers[copy] == [alias] and copy not in results
        if not is_private or any(node.kind != "product" for node in products):
            continue
        uses = [(node, i) for node in products for i in (0, 1) if node.args[i].node is alias]
        found = [_behind(node.args[i], copy.args[0]) for node, i in uses]
        for (node, i), both in zip(uses, found, strict=True):
            if both and all(found):
                args, groups = list(node.args), list(node.data or map(ungrouped, node.args))
                args[i], groups[i] = both
                node.args, node.data, changed = tuple(args), tuple(groups), True
    if changed:
        graph.restart(live_nodes(graph, results))


def _behind(x: IRView, source: IRView) -> tuple[IRView, Groups] | None:
    """``x`` as a view of ``source``, if its node is that with some neighbouring axes merged."""
    merged, start = [], 0
    for size in x.node.shape:
        ends = range(start + 1, len(source.shape) + 1)
        stop = next((i for i in ends if math.prod(source.shape[start:i]) == size), None)
        if stop is None:
            return None
        merged.append(range(start, stop))
        start = stop
    shown = sorted((axis, n) for axis, n in zip(x.axes, x.shape, strict=True) if axis)
    if shown != [((i, 1), n) for i, n in enumerate(x.node.shape)] or source.node.kind == "iota":
        return None
    groups = [
        [(source.shape[i], source.axes[i]) for i in merged[axis[0]]] if axis else [(n, None)]
        for n, axis in zip(x.shape, x.axes, strict=True)
    ]
    shape, axes = zip(*[pair for group in groups for pair in group], strict=True)
    sizes = tuple(tuple(n for n, _ in group) for group in groups)
    return source._replace(shape=shape, axes=axes), sizes
