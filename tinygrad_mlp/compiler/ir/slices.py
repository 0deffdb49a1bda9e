"""Sums of arrays that are zero but for a slice, as the gradients of windows are.

Each slice is added to one array in place, and that is cleared first only if it has to be.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from tinygrad_mlp.compiler.ir.graph import IRGraph, IRNode, IRView, live_nodes, readers_of


def add_slices_in_place(graph: IRGraph, results: Collection[IRNode]) -> None:
    """Rewrite those sums."""
    if not any(node.kind == "put" for node in graph.nodes):
        return
    readers = readers_of(graph.nodes)
    #: For each such array or sum: the puts whose values it adds up.
    terms: dict[IRNode, list[IRNode]] = {}

    def is_private(x: IRView) -> bool:
        is_read_once = len(readers[x.node]) == 1 and x.node not in results
        return is_read_once and x.is_whole and x.node in terms

    for node in graph.nodes:
        if node.kind == "blank" or (node.op == "copy" and _is_zero(node.args[0])):
            terms[node] = []
        elif node.kind == "put" and len(node.args) == 2 and is_private(node.args[0]):
            earlier = terms[node.args[0].node]
            # Only the parts of a blank array are sure not to overlap.
            if not earlier or earlier[0].args[0].node.kind == "blank":
                terms[node] = terms.pop(node.args[0].node)
                terms[node].append(node)
        elif (node.kind, node.op) == ("map", "add") and all(map(is_private, node.args)):
            terms[node] = [put for arg in node.args for put in terms.pop(arg.node)]

    def summed(graph: IRGraph, node: IRNode) -> IRView | None:
        if node.op != "add" or node not in terms or node in results:
            return None
        puts = [put for put in terms[node] if not _is_zero(put.args[1])]
        if is_tiled := _cover_once(puts, math.prod(node.shape)):
            total = graph.new("blank", "", (), node.shape, node.dtype)
        else:
            total = graph.copy(graph.constant(0, node.dtype).broadcast(node.shape))
        for i, put in enumerate(puts):
            op = "store" if is_tiled or not i else "accumulate"
            total = graph.new("put", op, (total, put.args[1]), node.shape, node.dtype, put.data)
        return total

    if any(node.op == "add" for node in terms):
        graph.rewrite(summed)
        graph.restart(live_nodes(graph, results))


def _is_zero(x: IRView) -> bool:
    return x.literal is not None and x.literal == 0


def _cover_once(puts: list[IRNode], size: int) -> bool:
    """Whether the puts write each of ``size`` elements exactly once."""
    if sum(math.prod(put.args[1].shape) for put in puts) != size:
        return False
    written = np.zeros(size, bool)
    for put in puts:
        np.ndarray(put.args[1].shape, bool, written, *put.data).fill(True)
    return bool(written.all())
