"""Which nodes can be cut into blocks together, and in how many stages.

A cut spreads from one node to all that it can reach. Wherever a node needs the whole of an array
that is cut, as after the statistics of a batch, a new stage begins.
"""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Collection

from tinygrad_mlp.compiler.ir.graph import IRNode, readers_of
from tinygrad_mlp.compiler.ir.rows import Split, splits

Cut = dict[IRNode, Split]
Levels = dict[IRNode, int]
#: For each node: what must come first, and by how many levels.
_Gaps = dict[IRNode, list[tuple[IRNode, int]]]


def is_aligned(cut: Cut, source: IRNode, axis: int | None) -> bool:
    """Whether a block that reads ``source`` cut along ``axis`` reads just one block of it."""
    return axis is not None and source in cut and cut[source].axis == axis


class Cutter:
    """Finds cuts of ``nodes``. Those in ``last`` stay whole, and come after all the others."""

    def __init__(self, nodes: list[IRNode], last: Collection[IRNode]) -> None:
        self.nodes, self.last = nodes, last
        self.splits = functools.cache(lambda node: [] if node in last else splits(node))
        self.readers = readers_of(nodes)

    def cuts(self, seed: IRNode) -> list[Cut]:
        """One cut for each axis of ``seed``."""
        return [self._spread(seed, way) for way in self.splits(seed) if way.axis is not None]

    def _spread(self, seed: IRNode, first: Split) -> Cut:
        """Cut operands as their readers need, and readers as their largest operands allow."""
        cut, new = {seed: first}, [seed]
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
                node = self.nodes[heapq.heappop(waiting)]
                if node not in cut and (following := self._following(node, cut)):
                    cut[node] = following
                    new.append(node)
                    for reader in self.readers[node]:
                        heapq.heappush(waiting, reader.index)
        return cut

    def _following(self, node: IRNode, cut: Cut) -> Split | None:
        def matched(way: Split) -> int:
            size = sum(x.nbytes for x, axis in way.sources(node) if is_aligned(cut, x, axis))
            # A large product follows its left operand, or else waits to hear from its readers.
            by_columns = node.kind == "product" and way.along[0] is None
            return 0 if by_columns and 4 * size < node.nbytes else size

        best = max(self.splits(node), key=matched, default=None)
        return best if best and matched(best) else None

    def levels(self, cut: Cut) -> Levels:
        """When each node runs. Odd levels are stages; the nodes that are not cut lie between.

        So that little has to be stored, a chain starts as late as it can, and then goes on at
        once. But what is cheap to compute waits for its first reader.
        """
        gaps = self._gaps(cut)
        late = _earliest(gaps, cut, {})
        limits = dict.fromkeys(self.nodes, max(late.values()) + 1)
        for node in reversed(self.nodes):
            late[node] = limits[node] - (limits[node] + (node in cut)) % 2
            for x, gap in gaps[node]:
                limits[x] = min(limits[x], late[node] - gap)

        starts = {node: late[node] for node in cut if all(gap for _, gap in gaps[node])}
        level = _earliest(gaps, cut, starts)
        for node in reversed(self.nodes):
            if node in cut and node.kind not in ("product", "reduce") and self.readers[node]:
                waits = [
                    (level[reader] - gap, gap)
                    for reader in self.readers[node]
                    for x, gap in gaps[reader]
                    if x is node
                ]
                first = min(waits)[0]
                level[node] = first if (first, 0) in waits else level[node]
        return level | dict.fromkeys(self.last, (max(level.values()) | 1) + 1)

    def _gaps(self, cut: Cut) -> _Gaps:
        gaps: _Gaps = {}
        for node in self.nodes:
            if node in cut:
                sources = cut[node].sources(node)
                gaps[node] = [
                    (x, 0 if is_aligned(cut, x, i) else 1 + (x in cut)) for x, i in sources
                ]
            else:
                gaps[node] = [(arg.node, int(arg.node in cut)) for arg in node.args]
        checks = [node for node in self.nodes if node.kind in ("check", "call")]
        for earlier, later in itertools.pairwise(checks):  # these keep their order
            gaps[later].append((earlier, 0))
        return gaps


def _earliest(gaps: _Gaps, cut: Cut, floors: Levels) -> Levels:
    level: Levels = {}
    for node, before in gaps.items():
        level[node] = max([floors.get(node, 0), *[level[x] + gap for x, gap in before]])
        level[node] |= node in cut
    return level
