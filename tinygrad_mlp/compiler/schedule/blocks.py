"""Running chains of row-wise nodes a block of rows at a time, so that they stay in the cache.

Threads then meet once for each chain, and not for each kernel. The largest nodes suggest cuts, and
each stage of a cut that is worth it becomes one loop. The sizes of blocks depend on the graph
alone, so results do not depend on the number of threads.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.compiler.codegen.elementwise import neutral
from tinygrad_mlp.compiler.ir.graph import IRGraph, IRNode, IRView
from tinygrad_mlp.compiler.ir.loops import Loop
from tinygrad_mlp.compiler.ir.rows import rebuilt, resized
from tinygrad_mlp.compiler.schedule.cuts import Cut, Cutter, is_aligned
from tinygrad_mlp.compiler.schedule.fuse import SOURCES, fuse
from tinygrad_mlp.support.locks import cached_property

BLOCK_BYTES = 2**16  # of the largest array in a block
LEAST_BLOCKS = 8  # with fewer than this, the arrays fit in the cache anyway
RECOMPUTED_BLOCKS = 32  # an array of more blocks than this is better computed twice than stored
_TRIES, _MOST_NODES = 32, 3000


class _Stage(NamedTuple):
    """Nodes that can share a loop, in order."""

    members: list[IRNode]
    #: Each cut axis is a multiple of this long.
    rows: int
    blocks: int
    #: Threads share at least so many chunks of them.
    chunks: int
    #: The bytes that never leave the loop, less those that do.
    saved: int


def run_in_blocks(
    graph: IRGraph, outputs: Collection[IRNode], last: Collection[IRNode], chunks: int
) -> None:
    """Put in loops of at least ``chunks`` chunks. The nodes in ``last`` come after them."""
    tried: set[IRNode] = set()
    search = None
    for _ in range(_TRIES):
        fresh = [node for node in graph.nodes if not (node in tried or node in last)]
        if not (seeds := _seeds(fresh, len(graph.nodes), chunks)):
            return
        search = search or _Search(graph, outputs, last, chunks)
        seed = max(seeds, key=lambda node: (node.nbytes, not _is_copy(node)))
        options = [(cut, search.stages(cut)) for cut in search.cuts(seed)]
        savings = [sum(stage.saved for stage in stages.values()) for _, stages in options]
        if any(savings):
            search.rewrite(*options[savings.index(max(savings))])
            search = None
        else:
            tried.update([seed], *[cut for cut, _ in options])


def _seeds(nodes: list[IRNode], count: int, chunks: int) -> list[IRNode]:
    """Those of ``nodes`` from which a search of a graph of ``count`` nodes might pay."""
    large = [
        node
        for node in nodes
        if node.kind in ("map", "product") and node.nbytes >= LEAST_BLOCKS * BLOCK_BYTES
    ]
    # Searching takes time for each node, and a long loop of small steps has little to gain.
    if LEAST_BLOCKS * sum(node.nbytes for node in large) > BLOCK_BYTES * count:
        return large
    products = [node for node in nodes if node.kind == "product"]
    weights = {x.node for node in products for x in node.args if x.node.kind == "input"}
    least = max(2 * BLOCK_BYTES, 6 * sum(node.nbytes for node in weights), 128 * count)
    is_worth_sharing = chunks > 1 and count < _MOST_NODES
    return products if is_worth_sharing and sum(x.nbytes for x in products) >= least else []


class _Search(Cutter):
    def __init__(
        self, graph: IRGraph, outputs: Collection[IRNode], last: Collection[IRNode], chunks: int
    ) -> None:
        super().__init__(graph.nodes, last)
        self.graph, self.outputs, self.chunks = graph, outputs, chunks

    @cached_property
    def kernel_of(self) -> dict[IRNode, object]:
        return {node: group for group in fuse(self.graph.nodes, {}) for node in group.nodes}

    def stages(self, cut: Cut) -> dict[int, _Stage]:
        """The stages that are worth a loop, by level."""
        level, members = self.levels(cut), defaultdict(list)
        for node in sorted(cut, key=lambda node: node.index):
            members[level[node]].append(node)
        recomputed = _cheap_and_large(self.nodes, cut)
        found = {at: self._stage(nodes, cut, recomputed) for at, nodes in members.items()}
        return {at: stage for at, stage in found.items() if stage.blocks >= max(2, stage.chunks)}

    def _stage(self, members: list[IRNode], cut: Cut, recomputed: set[IRNode]) -> _Stage:
        rows, inside = math.gcd(*[cut[node].length for node in members]), set(members)
        passed, saved = [], 0
        for node in members:
            readers, kernel = self.readers[node], self.kernel_of[node]
            is_passed = node.kind in ("map", "product", "reduce", "blank") and any(
                reader in inside and self.kernel_of[reader] is not kernel for reader in readers
            )
            passed += [node.nbytes] * is_passed
            if node in recomputed and _is_copy(node):
                continue  # no saving: without a loop, most products would read through it
            is_private = node in recomputed or (bool(readers) and inside.issuperset(readers))
            saved += node.nbytes * (is_passed if is_private else -(cut[node].axis is not None))
        # Each block reads these whole, or adds to them.
        whole = [node for node in members if node.op != "take"]
        shared = {x for node in whole for x, axis in cut[node].sources(node) if axis is None}
        shared |= {node for node in members if cut[node].axis is None}
        affordable = sum(passed) // (1 + 2 * sum(node.nbytes for node in shared))
        most, blocks = min(affordable, rows) * (saved > 0), max(passed, default=0) // BLOCK_BYTES
        if blocks >= LEAST_BLOCKS and (most >= self.chunks or blocks >= 2 * LEAST_BLOCKS):
            return _Stage(members, rows, min(blocks, most), self.chunks, saved)
        # Small kernels share badly. Each thread had better take some rows through them all.
        total = sum(passed) // (4 * BLOCK_BYTES)
        chunks = min(max(total // 2, 2 * bool(total)), most, affordable // 2, self.chunks)
        chunks = 1 << chunks.bit_length() >> 1
        return _Stage(members, rows, chunks, chunks, saved)

    def rewrite(self, cut: Cut, stages: dict[int, _Stage]) -> None:
        """Turn the stages into loops. The last goes first, as it says what the others must keep."""
        graph, level, by_level = self.graph, self.levels(cut), defaultdict(list)
        for node in graph.nodes:
            by_level[level[node]].append(node)
        recomputed = _cheap_and_large(graph.nodes, cut)
        needed, ordered = set(self.outputs), []
        for at in sorted(by_level, reverse=True):
            nodes = by_level[at]
            if at in stages:
                graph.restart()
                results = [node for node in nodes if node in needed]
                _Blocks(graph, cut, stages[at], results, recomputed).build()
                nodes = graph.nodes
            for node in reversed(nodes):
                if node in needed or node.kind in ("check", "call"):
                    needed.update(arg.node for arg in node.args)
                    ordered.append(node)
        graph.restart(ordered[::-1])


def _is_copy(node: IRNode) -> bool:
    return node.op == "copy" or node.kind == "alias"


def _cheap_and_large(nodes: list[IRNode], cut: Cut) -> set[IRNode]:
    """The large nodes that follow from far smaller ones, as the scores of attention do.

    A mere copy, such as that of a convolution's windows, need only be larger than its source.
    """
    found: set[IRNode] = set()
    for node in nodes:
        size = math.prod(node.shape)
        least, ratio = (LEAST_BLOCKS, 1.5) if _is_copy(node) else (RECOMPUTED_BLOCKS, 4)
        if 4 * size < least * BLOCK_BYTES or node not in cut:  # as float32
            continue
        large = [(x, i) for x, i in cut[node].sources(node) if ratio * math.prod(x.shape) > size]
        are_free = all(
            x.kind in SOURCES or (x in found and is_aligned(cut, x, i)) for x, i in large
        )
        if (node.kind in ("map", "alias") and are_free) or (node.kind == "product" and not large):
            found.add(node)
    return found


class _Blocks:
    """Builds the loop of one stage, and a second for the rows that are left over."""

    def __init__(
        self,
        graph: IRGraph,
        cut: Cut,
        stage: _Stage,
        results: list[IRNode],
        recomputed: set[IRNode],
    ) -> None:
        self.graph, self.cut, self.stage, self.results = graph, cut, stage, results
        allowed = {node for node in recomputed if cut[node].length % stage.rows == 0}
        allowed, waiting = allowed.union(stage.members), list(results)
        self.inside = set(results)
        for node in waiting:  # which grows
            for x, axis in cut[node].sources(node):
                if x in allowed and x not in self.inside and is_aligned(cut, x, axis):
                    self.inside.add(x)
                    waiting.append(x)

    def build(self) -> None:
        graph, (_, rows, wanted, least_chunks, _) = self.graph, self.stage
        # A number of blocks that leaves no rows over is best, as they need code of their own.
        even = [
            (abs(chunks * steps - wanted) + chunks % 2 * wanted / 4, chunks, steps)
            for chunks in range(least_chunks, 2 * least_chunks)
            for steps in range(wanted // (2 * chunks) + 1, 2 * wanted // chunks + 1)
            if rows % (chunks * steps) == 0
        ]
        _, chunks, steps = min(even, default=(0, least_chunks, wanted // least_chunks))
        block = rows // (chunks * steps)
        steps, left = divmod(rows, chunks * block)
        arrays = {node: self._blank(node, chunks, steps) for node in self.results}
        arrays = self._loop(Loop(chunks, steps), 0, block, arrays)
        if left:
            count = left if block == 1 and left <= chunks else 1  # the same code, if it can be
            arrays = self._loop(Loop(count, 1), rows - left, left // count, arrays)
        for node, array in arrays.items():
            if self.cut[node].axis is None:
                total = graph.reduce(_combining(node), array, [0])
                graph.replace(node, graph.map("astype", total, dtype=node.dtype))
            else:
                graph.replace(node, array)

    def _blank(self, node: IRNode, chunks: int, steps: int) -> IRView:
        """Memory for a result: the node's own, or a running total for each chunk."""
        graph = self.graph
        if self.cut[node].axis is not None:
            return graph.new("blank", "", (), node.shape, node.dtype)
        is_sum = (node.kind, node.op, node.dtype) == ("reduce", "add", np.float32)
        dtype = np.dtype(np.float64) if is_sum else node.dtype
        if steps == 1:  # the one term is the total
            return graph.new("blank", "", (), (chunks, *node.shape), dtype)
        start = graph.constant(neutral(_combining(node), dtype), dtype)
        return graph.copy(start.broadcast((chunks, *node.shape)))

    def _loop(
        self, loop: Loop, first: int, block: int, arrays: dict[IRNode, IRView]
    ) -> dict[IRNode, IRView]:
        body, cut, rows, (chunks, steps) = loop.body, self.cut, self.stage.rows, loop.counts

        def sliced(x: IRView, axis: int | None) -> IRView:
            if axis is None:
                return x.broadcast((chunks, steps, *x.shape))
            unit = x.shape[axis] // rows
            rest = x.slice(axis, range(first * unit, x.shape[axis]))
            both = rest.cut(axis, chunks, steps * block * unit).cut(axis + 1, steps, block * unit)
            return both.pick([1, 0, *range(2, len(both.shape))])

        @functools.cache
        def read(source: IRNode, axis: int | None) -> IRView:
            if source.kind != "iota":
                return loop.read(sliced(IRView.of(source), axis))
            if axis is None:
                return body.iota(source.shape, source.dtype)
            shape, slab = resized(source.shape, axis, block, rows), math.prod(source.shape[axis:])
            starts = (first + block * np.arange(chunks * steps)) * (slab // rows)
            start = loop.read(self.graph.dense(self.graph.constant(starts.reshape(loop.counts))))
            outer, inner = (
                body.constant(np.arange(math.prod(part)).reshape(part))
                for part in (shape[:axis], shape[axis:])
            )
            start = body.map("add", body.map("mul", outer, slab).spread(shape, range(axis)), start)
            return body.map("astype", body.map("add", start, inner), dtype=source.dtype)

        def operands(node: IRNode) -> Iterator[IRView]:
            way = cut[node]
            for arg, i, (x, axis) in zip(node.args, way.along, way.sources(node), strict=True):
                is_inside = x in self.inside and is_aligned(cut, x, axis)
                source = values[x] if is_inside else read(x, axis)
                is_written = node.kind == "put" and arg is node.args[0]
                if is_written and not (is_inside and x.kind in ("blank", "put")):
                    source = body.copy(source)
                yield arg._replace(shape=resized(arg.shape, i, block, rows)).through(source)

        values: dict[IRNode, IRView] = {}
        for node in sorted(self.inside, key=lambda node: node.index):
            shape = resized(node.shape, cut[node].axis, block, rows)
            values[node] = rebuilt(body, node, list(operands(node)), shape)
        for node, array in arrays.items():
            if cut[node].axis is None:
                first_chunks, others = array.slice(0, range(chunks)), range(2, len(node.shape) + 2)
                totals = first_chunks.spread((chunks, steps, *node.shape), [0, *others])
                term = body.map("astype", values[node], dtype=array.dtype)
                if array.node.kind != "blank":
                    term = body.map(_combining(node), loop.read(totals), term)
                loop.write(totals, term)
            else:
                loop.write(sliced(array, cut[node].axis), values[node])
        after = loop.finish(self.graph)
        return {node: IRView.of(after[x.node].node, x.shape) for node, x in arrays.items()}


def _combining(node: IRNode) -> str:
    return node.op if node.kind == "reduce" else "add"
