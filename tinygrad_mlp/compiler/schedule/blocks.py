"""Running chains of row-wise nodes a block of rows at a time, so that they stay in the cache.

A cut spreads from the largest node to all that it can reach. Wherever a node needs the whole of an
array that is cut, a new stage begins. Each stage that is worth it becomes one loop. The sizes of
blocks depend on the graph alone, so results do not depend on the number of threads.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.compiler.codegen.elementwise import neutral
from tinygrad_mlp.compiler.ir.graph import IRGraph, IRNode, IRView
from tinygrad_mlp.compiler.ir.loops import Loop
from tinygrad_mlp.compiler.ir.rows import Split, rebuilt, resized, splits
from tinygrad_mlp.compiler.schedule.fuse import SOURCES, fuse

BLOCK_BYTES = 2**16  # of the largest array in a block
LEAST_BLOCKS = 8  # with fewer than this, the arrays fit in the cache anyway
RECOMPUTED_BLOCKS = 32  # an array of more blocks than this is better computed twice than stored
_TRIES = 8

Cut = dict[IRNode, Split]


class _Stage(NamedTuple):
    """Nodes that can share a loop, in order."""

    members: list[IRNode]
    #: Each cut axis is a multiple of this long.
    rows: int
    blocks: int
    #: The bytes that pass from kernel to kernel within the loop.
    saved: int


def run_in_blocks(
    graph: IRGraph, outputs: Collection[IRNode], last: Collection[IRNode], chunks: int
) -> None:
    """Put loops in the graph, each of ``chunks`` chunks. The nodes in ``last`` come after them."""
    tried: set[IRNode] = set()
    search = None
    for _ in range(_TRIES):
        large = [
            node
            for node in graph.nodes
            if node.kind in ("map", "product")
            and node.nbytes >= LEAST_BLOCKS * BLOCK_BYTES
            and not (node in tried or node in last)
        ]
        # Searching takes time for each node, and a long loop of small steps has little to gain.
        if LEAST_BLOCKS * sum(node.nbytes for node in large) <= BLOCK_BYTES * len(graph.nodes):
            return
        search = search or _Search(graph, outputs, last, chunks)
        seed = max(large, key=lambda node: node.nbytes)
        cuts = [search.spread(seed, way) for way in search.splits(seed) if way.axis is not None]
        tried.update([seed], *cuts)
        options = [(cut, search.stages(cut)) for cut in cuts]
        savings = [sum(stage.saved for stage in stages.values()) for _, stages in options]
        if any(savings):
            search.rewrite(*options[savings.index(max(savings))])
            search, tried = None, set()


class _Search:
    def __init__(
        self, graph: IRGraph, outputs: Collection[IRNode], last: Collection[IRNode], chunks: int
    ) -> None:
        self.graph, self.outputs, self.last, self.chunks = graph, outputs, last, chunks
        self.splits = functools.cache(lambda node: [] if node in last else splits(node))
        self.readers: dict[IRNode, list[IRNode]] = defaultdict(list)
        for node in graph.nodes:
            for arg in node.args:
                self.readers[arg.node].append(node)

    @functools.cached_property
    def kernel_of(self) -> dict[IRNode, object]:
        return {node: group for group in fuse(self.graph.nodes, {}) for node in group.nodes}

    def spread(self, seed: IRNode, way: Split) -> Cut:
        """Cut operands as their readers need, and readers as their largest operands allow."""
        cut, new = {seed: way}, [seed]
        while new:
            for node in new:  # which grows
                for source, axis in cut[node].sources(node):
                    for way in self.splits(source) if axis is not None else ():
                        if way.axis == axis and source not in cut:
                            cut[source] = way
                            new.append(source)
            waiting = sorted({reader.index for node in new for reader in self.readers[node]})
            new = []
            while waiting:
                node = self.graph.nodes[heapq.heappop(waiting)]
                if node not in cut and (following := self._following(node, cut)):
                    cut[node] = following
                    new.append(node)
                    for reader in self.readers[node]:
                        heapq.heappush(waiting, reader.index)
        return cut

    def _following(self, node: IRNode, cut: Cut) -> Split | None:
        def matched(way: Split) -> int:
            sources = way.sources(node)
            size = sum(x.nbytes for x, axis in sources if _is_aligned(cut, x, axis))
            # A large product follows its left operand, or else waits to hear from its readers.
            return (
                0
                if node.kind == "product" and way.along[0] is None and 4 * size < node.nbytes
                else size
            )

        best = max(self.splits(node), key=matched, default=None)
        return best if best and matched(best) else None

    def levels(self, cut: Cut) -> dict[IRNode, int]:
        """When each node runs. Odd levels are stages; the nodes that are not cut lie between.

        Chains start as late as they can, and go on at once, so that little has to be stored.
        """
        nodes, gaps = self.graph.nodes, {}
        checks = [node for node in nodes if node.kind in ("check", "call")]
        for node in nodes:  # the least number of levels from each operand to the node
            if node in cut:
                sources = cut[node].sources(node)
                gaps[node] = [
                    (x, 0 if _is_aligned(cut, x, i) else 1 + (x in cut)) for x, i in sources
                ]
            else:
                gaps[node] = [(arg.node, int(arg.node in cut)) for arg in node.args]
        for earlier, later in itertools.pairwise(checks):  # these keep their order
            gaps[later].append((earlier, 0))

        def earliest(floor: dict[IRNode, int]) -> dict[IRNode, int]:
            level: dict[IRNode, int] = {}
            for node in nodes:
                level[node] = max([floor.get(node, 0), *[level[x] + gap for x, gap in gaps[node]]])
                level[node] |= node in cut
            return level

        def latest(level: dict[IRNode, int], kinds: Collection[str]) -> dict[IRNode, int]:
            """Move the nodes of these kinds up to their first readers."""
            limit: dict[IRNode, int] = {}
            end = max(level.values()) + 1
            for node in reversed(nodes):
                if not kinds or (node in cut and node.kind in kinds and node in limit):
                    wanted = limit.get(node, end)
                    if not kinds or self._is_read_at(node, wanted, level):
                        level[node] = wanted - (wanted + (node in cut)) % 2
                for x, gap in gaps[node]:
                    limit[x] = min(limit.get(x, end), level[node] - gap)
            return level

        late = latest(earliest({}), ())
        starts = {node: late[node] for node in cut if all(gap for _, gap in gaps[node])}
        level = latest(earliest(starts), ("map", "blank", "put", "alias"))
        return level | dict.fromkeys(self.last, max(level.values()) + 2 & ~1)

    def _is_read_at(self, node: IRNode, at: int, level: dict[IRNode, int]) -> bool:
        return any(level[reader] == at for reader in self.readers[node])

    def stages(self, cut: Cut) -> dict[int, _Stage]:
        """The stages that are worth a loop, by level."""
        level, members = self.levels(cut), defaultdict(list)
        for node in sorted(cut, key=lambda node: node.index):
            members[level[node]].append(node)
        found = {at: self._stage(nodes, cut) for at, nodes in members.items()}
        return {at: stage for at, stage in found.items() if stage.blocks >= max(2, self.chunks)}

    def _stage(self, members: list[IRNode], cut: Cut) -> _Stage:
        rows, inside = math.gcd(*[cut[node].length for node in members]), set(members)
        passed = [
            node.nbytes
            for node in members
            if node.kind in ("map", "product", "reduce", "blank")
            and any(
                reader in inside and self.kernel_of[reader] is not self.kernel_of[node]
                for reader in self.readers[node]
            )
        ]
        # Each block reads these whole, or adds to them.
        whole = [node for node in members if node.op != "take"]
        shared = {x for node in whole for x, axis in cut[node].sources(node) if axis is None}
        shared |= {node for node in members if cut[node].axis is None}
        blocks = max(passed, default=0) // BLOCK_BYTES
        affordable = sum(passed) // (1 + 2 * sum(node.nbytes for node in shared))
        blocks = min(blocks, affordable, rows) if blocks >= LEAST_BLOCKS else 0
        return _Stage(members, rows, blocks, sum(passed))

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
                _Blocks(graph, cut, stages[at], results, recomputed).build(self.chunks)
                nodes = graph.nodes
            for node in reversed(nodes):
                if node in needed or node.kind in ("check", "call"):
                    needed.update(arg.node for arg in node.args)
                    ordered.append(node)
        graph.restart(ordered[::-1])


def _is_aligned(cut: Cut, source: IRNode, axis: int | None) -> bool:
    """Whether a block that reads ``source`` cut along ``axis`` reads just one block of it."""
    return axis is not None and source in cut and cut[source].axis == axis


def _cheap_and_large(nodes: list[IRNode], cut: Cut) -> set[IRNode]:
    """The large nodes that follow from far smaller ones, as the scores of attention do."""
    found: set[IRNode] = set()
    for node in nodes:
        size = node.nbytes // node.dtype.itemsize
        is_large = 4 * size >= RECOMPUTED_BLOCKS * BLOCK_BYTES
        if (
            is_large
            and node in cut
            and node.kind in ("map", "product")
            and all(
                4 * math.prod(x.shape) <= size
                or (
                    node.kind == "map"
                    and (x.kind in SOURCES or (x in found and _is_aligned(cut, x, axis)))
                )
                for x, axis in cut[node].sources(node)
            )
        ):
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
                if x in allowed and x not in self.inside and _is_aligned(cut, x, axis):
                    self.inside.add(x)
                    waiting.append(x)

    def build(self, chunks: int) -> None:
        graph, rows, most = self.graph, self.stage.rows, self.stage.blocks // chunks
        # A number of blocks that leaves no rows over is best, as they need code of their own.
        counts = sorted(range(most // 2 + 1, 2 * most + 1), key=lambda steps: abs(steps - most))
        steps = next((n for n in counts if rows % (n * chunks) == 0), most)
        block = rows // (steps * chunks)
        done = block * steps * chunks
        arrays = {node: self._blank(node, chunks) for node in self.results}
        arrays = self._loop(Loop(chunks, steps), 0, block, arrays)
        if done < rows:
            arrays = self._loop(Loop(1, 1), done, rows - done, arrays)
        for node, array in arrays.items():
            if self.cut[node].axis is None:
                total = graph.reduce(_combining(node), array, [0])
                graph.replace(node, graph.map("astype", total, dtype=node.dtype))
            else:
                graph.replace(node, array)

    def _blank(self, node: IRNode, chunks: int) -> IRView:
        """Memory for a result: the node's own, or a running total for each chunk."""
        graph = self.graph
        if self.cut[node].axis is not None:
            return graph.new("blank", "", (), node.shape, node.dtype)
        is_sum = (node.kind, node.op, node.dtype) == ("reduce", "add", np.float32)
        dtype = np.dtype(np.float64) if is_sum else node.dtype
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
            by_chunk = rest.cut(axis, chunks, steps * block * unit)
            return by_chunk.cut(axis + 1, steps, block * unit).pick(
                [1, 0, *range(2, len(x.shape) + 2)]
            )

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
                is_inside = x in self.inside and _is_aligned(cut, x, axis)
                source = values[x] if is_inside else read(x, axis)
                if arg is node.args[0] and node.kind == "put":
                    source = (
                        source if is_inside and x.kind in ("blank", "put") else body.copy(source)
                    )
                yield arg._replace(shape=resized(arg.shape, i, block, rows)).through(source)

        values: dict[IRNode, IRView] = {}
        for node in sorted(self.inside, key=lambda node: node.index):
            shape = resized(node.shape, cut[node].axis, block, rows)
            values[node] = rebuilt(body, node, list(operands(node)), shape)
        for node, array in arrays.items():
            if cut[node].axis is None:
                totals = array.slice(0, range(chunks))
                totals = totals.spread(
                    (chunks, steps, *node.shape), [0, *range(2, len(node.shape) + 2)]
                )
                term = body.map("astype", values[node], dtype=array.dtype)
                loop.write(totals, body.map(_combining(node), loop.read(totals), term))
            else:
                loop.write(sliced(array, cut[node].axis), values[node])
        after = loop.finish(self.graph)
        return {node: IRView.of(after[x.node].node, x.shape) for node, x in arrays.items()}


def _combining(node: IRNode) -> str:
    return node.op if node.kind == "reduce" else "add"
