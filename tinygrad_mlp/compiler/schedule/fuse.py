"""Which nodes share a loop, and in which order the loops run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from tinygrad_mlp.compiler.ir.graph import IRNode, IRView, Shape

MAX_NODES = 120  # LLVM's time grows faster than the length of a loop's body
SOURCES = ("input", "constant", "iota")


@dataclass(eq=False)
class Group:
    """Nodes that are computed together, element by element, over one shape."""

    nodes: list[IRNode]
    #: The groups that must run first, and whether sharing a loop with each would do as well.
    after: dict[Group, bool] = field(default_factory=dict)
    position: int = 0

    @property
    def anchor(self) -> IRNode:
        """The node that decides what sort of kernel this is."""
        for node in self.nodes:
            if node.kind != "map":
                return node
        return self.nodes[0]

    @property
    def shape(self) -> Shape:
        """The shape that the loop runs over."""
        node = self.anchor
        return node.args[node.kind == "put"].shape if node.kind in ("reduce", "put") else node.shape


def elementwise_args(node: IRNode) -> tuple[IRView, ...]:
    """The operands of which each pass of the node's loop reads one element."""
    if node.kind == "put" or node.op == "take":
        return node.args[1:]
    return node.args if node.kind in ("map", "reduce") else ()


def _reads(node: IRNode) -> list[tuple[IRNode, bool]]:
    """Each operand's node, and whether it is read at just the element being computed."""
    first = len(node.args) - len(elementwise_args(node))
    return [(arg.node, i >= first and arg.is_whole) for i, arg in enumerate(node.args)]


def fuse(nodes: list[IRNode], overwrites: dict[IRNode, IRNode | None]) -> list[Group]:
    """Group the nodes, and put the groups in running order.

    ``overwrites`` maps each node that will replace some of the caller's state to the input that
    it replaces, if any. Such a node waits for that input's readers and for anything that can
    fail, so that it can be written in place.
    """
    readers: dict[IRNode, list[tuple[IRNode, bool]]] = defaultdict(list)
    reads = {node: _reads(node) for node in nodes}
    for node in nodes:
        for source, aligned in reads[node]:
            readers[source].append((node, aligned))

    # A value that only one group reads is computed there, and never stored.
    group_of: dict[IRNode, Group] = {}
    for node in reversed(nodes):
        homes = {group_of[reader] if aligned else None for reader, aligned in readers[node]}
        home = homes.pop() if len(homes) == 1 and node.kind == "map" and not node.pinned else None
        if home and _is_running_total(node) and _is_running_total(readers[node][0][0]):
            home = None  # it goes with its product, or every term would have to be stored
        if node.kind not in SOURCES:
            group_of[node] = home if home and len(home.nodes) < MAX_NODES else Group([])
            group_of[node].nodes.append(node)

    depth: dict[Group, int] = {}
    fallible = None
    for node in nodes:
        group = group_of.get(node)
        if group is None or group.nodes[0] is not node:
            continue
        waits = [read for member in group.nodes for read in reads[member]]
        if node in overwrites:
            old = overwrites[node]
            waits += [(fallible, False)] if fallible else []
            waits += [read for read in (readers[old] if old else ()) if group_of[read[0]] in depth]
        if node.kind in ("check", "call"):  # these keep their order
            waits += [(fallible, False)] if fallible else []
            fallible = node
        for source, aligned in waits:
            other = group_of.get(source, group)
            if other is not group:
                fusible = aligned and source.kind in ("map", "product")
                group.after[other] = fusible and group.after.get(other, True)
        depth[group] = 1 + max((depth[other] for other in group.after), default=0)
    # Whatever can fail goes first, so that it does not come between the parts of an update.
    urgent = {group_of[fallible]} if fallible else set()
    for group in reversed(depth):
        urgent.update(group.after if group in urgent else ())
    return _merged(sorted(depth, key=lambda group: (group not in urgent, depth[group])), reads)


def _is_running_total(node: IRNode) -> bool:
    """Whether it adds a product to a sum, as the gradient of a weight in a loop does."""
    return node.op == "add" and {arg.node.op for arg in node.args} == {"add", "matmul"}


def _merged(groups: list[Group], reads: dict[IRNode, list[tuple[IRNode, bool]]]) -> list[Group]:
    """Move each group into the last one that it waits for, or that reads the same array."""
    schedule: list[Group] = []
    merged_into: dict[Group, Group] = {}
    last_reader: dict[IRNode, Group] = {}
    for group in groups:
        after: dict[Group, bool] = {}
        for other, fusible in group.after.items():
            after[merged_into[other]] = fusible and after.get(merged_into[other], True)
        sources = [
            source
            for node in group.nodes
            for source, aligned in reads[node]
            if aligned and (source.shape or source.kind != "constant")
        ]
        siblings = [last_reader[source] for source in sources if source in last_reader]
        earliest = max((other.position for other in after), default=0)
        hosts = (
            other
            for other in (*after, *siblings)
            if other.position >= earliest and after.get(other, True) and _fits(other, group)
        )
        host = merged_into[group] = next(hosts, group)
        if host is group:
            group.position = len(schedule)
            schedule.append(group)
        else:
            host.nodes += group.nodes
        last_reader.update(dict.fromkeys(sources, host))
    for group in schedule:
        group.nodes.sort(key=lambda node: node.index)
    return schedule


def _fits(host: Group, group: Group) -> bool:
    if host.shape != group.shape or len(host.nodes) + len(group.nodes) > MAX_NODES:
        return False
    ours, theirs = host.anchor, group.anchor
    if theirs.kind == "reduce":
        return ours.kind == "map" or (ours.kind == "reduce" and ours.data == theirs.data)
    return theirs.kind == "map" and ours.kind in ("map", "reduce", "product")
