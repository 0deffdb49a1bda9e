"""Long sums and products as sums of short ones."""

from __future__ import annotations

import math

import numpy as np

from tinygrad_mlp.compiler.ir.graph import IRGraph, IRNode, IRView

_LONGEST_SUM, _TERMS = 1024, 128  # terms of float64 in a whole sum, and in a piece of a longer one
_ELEMENTS = 40_000  # of both operands, in one piece of a long product


def in_pieces(graph: IRGraph, node: IRNode, is_shared: bool) -> IRView | None:
    """What to compute in place of ``node``, if it is long. Threads may share it, or not."""
    if node.kind == "product" and not node.data:
        pieces = _pieces(*node.args) or 4 * (is_shared and _sums_down_an_input(*node.args))
        return _product(graph, node.args[0], node.args[1], pieces) if pieces else None
    if node.kind == "reduce" and node.op == "add" and node.dtype.kind == "f":
        x, axes = node.args[0], list(node.data)
        # Kernels add up float32 in float64. But they pass down the columns a vector at a time.
        is_tall = len(x.shape) - 1 not in axes and math.prod(x.shape) > 2 * _ELEMENTS
        if _is_long(x, axes) and (node.dtype == np.float64 or is_tall):
            return _sum(graph, x, axes)
    return None


def _pieces(a: IRView, b: IRView) -> int:
    (m, depth), n = a.shape[-2:], b.shape[-1]
    shortest = max(128, 6 * m * n // (m + n))  # or adding up the pieces would cost too much
    return min(depth * (m + n) // _ELEMENTS, depth // shortest) // 4 * 4


def _sums_down_an_input(a: IRView, b: IRView) -> bool:
    """Whether the sum runs over the rows of an input that is far larger than the other operand.

    In pieces, each thread reads only the rows that it reads in other products, and writes.
    """
    return len(a.shape) == 2 and any(
        x.node.kind == "input"
        and x.axes[0] == (0, 1)
        and math.prod(x.shape) > _ELEMENTS // 4
        and x.shape[0] >= 4 * other
        for x, other in ((a.pick((1, 0)), b.shape[1]), (b, a.shape[0]))
    )


def _product(graph: IRGraph, a: IRView, b: IRView, pieces: int) -> IRView:
    """Short products stay in the cache, and suit threads."""
    if not pieces:
        return graph.product(a, b)
    depth, last = a.shape[-1], len(a.shape) - 1
    length = depth // pieces
    length -= length % 16 if pieces > 4 else 0  # whole cache lines, unless that leaves much over
    stacked = graph.product(a.cut(last, pieces, length), b.cut(last - 1, pieces, length))
    total = graph.reduce("add", stacked, [0]).pick(range(1, last + 2))
    if rest := range(pieces * length, depth):
        a, b = a.slice(last, rest), b.slice(last - 1, rest)
        return graph.map("add", total, _product(graph, a, b, _pieces(a, b)))
    return total


def _is_long(x: IRView, axes: list[int]) -> bool:
    return math.prod(x.shape[i] for i in axes) > _LONGEST_SUM


def _sum(graph: IRGraph, x: IRView, axes: list[int]) -> IRView:
    """In short sums, rounding errors do not pile up."""
    if not _is_long(x, axes):
        return graph.reduce("add", x, axes)
    axis = max(axes, key=x.shape.__getitem__)
    pieces = x.shape[axis] // _TERMS
    if pieces < 2:
        return _sum(graph, graph.reduce("add", x, [axis]), axes)
    partial = graph.reduce("add", x.cut(axis, pieces, _TERMS), [axis + 1])
    total = _sum(graph, partial, [0, *[i + 1 for i in axes]])
    total = total.pick(range(1, len(total.shape)))
    if rest := range(pieces * _TERMS, x.shape[axis]):
        return graph.map("add", total, _sum(graph, x.slice(axis, rest), axes))
    return total
