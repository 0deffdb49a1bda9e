"""Computing a node a block of rows at a time. Any axis may play the part of the rows."""

from __future__ import annotations

import math
from typing import NamedTuple

from tinygrad_mlp.compiler.ir.graph import (
    IRGraph,
    IRNode,
    IRView,
    Selection,
    Shape,
    c_strides,
    long_axes,
)


class Split(NamedTuple):
    """One way to cut a node's work into independent blocks."""

    #: The node's axis that is cut. With None, each block gives a term of the whole node.
    axis: int | None
    length: int
    #: For each operand: the axis of its view that is cut, or None if every block reads it all.
    along: tuple[int | None, ...]

    def sources(self, node: IRNode) -> list[tuple[IRNode, int | None]]:
        """Each operand's node, and its axis that is cut."""
        return [
            (arg.node, None if i is None or (axis := arg.axes[i]) is None else axis[0])
            for arg, i in zip(node.args, self.along, strict=True)
        ]


def splits(node: IRNode) -> list[Split]:
    """All the ways to cut ``node``."""
    return [
        split
        for split in _candidates(node)
        if all(
            i is None or _is_unbroken(arg, i) for arg, i in zip(node.args, split.along, strict=True)
        )
    ]


def _is_unbroken(view: IRView, i: int) -> bool:
    """Whether a view repeats along its axis ``i``, or shows the whole of a node's axis in order."""
    axis = view.axes[i]
    return axis is None or (axis[1] == 1 and view.shape[i] == view.node.shape[axis[0]])


def _candidates(node: IRNode) -> list[Split]:
    axes, args = list(enumerate(node.shape)), node.args
    if node.op == "take":
        return [Split(i, n, (None, i)) for i, n in axes if not node.data[1][i]]
    if node.kind in ("map", "blank"):
        return [Split(i, n, (i,) * len(args)) for i, n in axes]
    if node.kind == "reduce":
        kept = [i for i in range(len(args[0].shape)) if i not in node.data]
        return [
            Split(kept.index(i) if i in kept else None, n, (i,))
            for i, n in enumerate(args[0].shape)
        ]
    if node.kind == "product":
        a, b = args
        shape, m, n = (*a.shape[:-1], b.shape[-1]), len(a.shape) - 2, len(a.shape) - 1
        return [
            Split(axis, shape[i], (None if i == n else i, None if i == m else i))
            for axis, i in enumerate(long_axes(shape))
        ] + [Split(None, a.shape[n], (n, m))]
    if node.kind == "alias":  # two axes match if the same number of slabs comes before each
        source = args[0].shape
        before = {math.prod(source[:i]): i for i in range(len(source))}
        found = [(i, n, before.get(math.prod(node.shape[:i]))) for i, n in axes]
        return [Split(i, math.gcd(n, source[j]), (j,)) for i, n, j in found if j is not None]
    if node.kind == "put" and len(args) == 2:
        written = {pair: i for i, pair in enumerate(zip(args[1].shape, node.data[1], strict=True))}
        pairs = zip(node.shape, c_strides(node.shape), long_axes(args[0].shape), strict=True)
        return [
            Split(i, n, (axis, written[n, stride]))
            for i, (n, stride, axis) in enumerate(pairs)
            if (n, stride) in written
        ]
    return []


def resized(shape: Shape, axis: int | None, block: int, rows: int) -> Shape:
    """The shape of ``block`` out of ``rows`` equal parts along ``axis``."""
    return tuple([n // rows * block if i == axis else n for i, n in enumerate(shape)])


def rebuilt(graph: IRGraph, node: IRNode, args: list[IRView], shape: Shape) -> IRView:
    """The work of ``node`` on blocks of its operands, which gives a block of ``shape``."""
    if node.kind == "blank":
        return graph.new("blank", "", (), shape, node.dtype)
    if node.kind == "put":
        start, *strides = (_moved(n, node.shape, shape) for n in (node.data[0], *node.data[1]))
        place = Selection(args[1].shape, tuple(strides), start)
        result = graph.indexed("put", node.op, args[0], args[1], place)
    elif node.op == "take":
        place = Selection(shape, node.data[1], node.data[0], args[1])
        result = graph.indexed("map", "take", graph.dense(args[0]), None, place)
    elif node.kind == "reduce":
        result = graph.reduce(node.op, args[0], node.data)
    elif node.kind == "product":
        result = graph.product(*args)
    elif node.kind == "alias" or node.op == "copy":
        result = args[0]
    else:
        result = graph.map(node.op, *args, dtype=node.dtype)
    return graph.reshape(result, shape)


def _moved(offset: int, old: Shape, new: Shape) -> int:
    """An offset within a C-ordered array, for an array of another shape."""
    places = zip(old, c_strides(old), c_strides(new), strict=True)
    moved = sum(abs(offset) // stride % n * new_stride for n, stride, new_stride in places)
    return -moved if offset < 0 else moved
