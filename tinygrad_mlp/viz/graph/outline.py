"""The outline of a graph: a tree in which no group has more parts than fit on a screen.

The snapshot has groups for modules, functions and passes. This adds the user's own calls and
expressions, loops and branches, and where those are not enough, plain stretches.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from tinygrad_mlp.viz.formatting import counted
from tinygrad_mlp.viz.graph.items import (
    Group,
    GroupKind,
    Item,
    Vertex,
    groups_in,
    holders,
    is_library_module,
    members,
)
from tinygrad_mlp.viz.graph.places import Place, UserCode
from tinygrad_mlp.viz.graph.repeats import RepeatFinder
from tinygrad_mlp.viz.graph.snapshot import Snapshot

MOST_PARTS = 6


def group_as_written(graph: Snapshot) -> None:
    """Add a group for each expression of several ops, and each call of a plain function."""
    written = [
        group
        for group in groups_in(graph.root)
        if group.kind == "graph" or (group.kind == "module" and not is_library_module(group))
    ]
    runs = {group: _runs(_expressions(group.children)) for group in written}
    # A function counts if it always runs to its end with no other code of the user's in between.
    ends = defaultdict(set)
    for code, items in itertools.chain(*runs.values()):
        ends[code].add(code and items[-1].place.offset)
    for group, found in runs.items():
        group.children = []
        for code, items in found:
            name = code.code.co_name if code else ""
            is_call = code and len(ends[code]) == 1 and not code.has_loop and len(found) > 1
            if is_call and len(items) > 1 and name.isidentifier() and name != "forward":
                items = [Group("call", name, items)]
            group.children += items


def _place(item: Any) -> Place | None:
    """Where the user called ``item``. That is not known for a module of the user's own."""
    if item.kind == "module" and not all(map(is_library_module, _modules_in(item))):
        return None
    return None if item.kind == "pass" else item.place


def _modules_in(call: Group) -> list[Group]:
    return [group for group in groups_in(call) if group.kind == "module"]


def _expressions(items: list[Any]) -> list[Item]:
    found: list[Any] = []
    places: list[Place | None] = []
    for item in items:
        place, start = _place(item), len(found)
        # Within one expression the offsets go up. A step back is another turn of a loop.
        while place and start and (part := places[start - 1]) and place.encloses(part):
            if start < len(found) and part.offset >= places[start].offset:  # type: ignore[union-attr]
                break
            start -= 1
        if start < len(found):
            parts = [x for y in found[start:] for x in (y.children if _is_expression(y) else [y])]
            item = Group("expression", "", [*parts, item])
        found[start:], places[start:] = [item], [place]
    for item in filter(_is_expression, found):
        item.label = item.place.text or _listing(item.children)
    return found


def _is_expression(item: Any) -> Any:
    return item.kind == "expression"


def _runs(items: list[Item]) -> list[tuple[UserCode | None, list[Any]]]:
    """The items in runs, within each of which one function of the user's goes straight on."""
    runs: list[tuple[UserCode | None, list[Any]]] = []
    last = None
    for item in items:
        place = _place(item)
        if not (place and last and place.code is last.code and place.offset >= last.offset):
            runs.append((place.code if place else None, []))
        runs[-1][1].append(item)
        last = place
    return runs


class Outline:
    """Folds the repeats of ``graph``, cuts long lists, and gives each leaf a group.

    Only lists of more than ``fold_above`` items are folded, and ``pinned`` ops never. The graph's
    own groups are left as they are.
    """

    def __init__(self, graph: Snapshot, fold_above: float, pinned: Collection[Vertex]) -> None:
        self.graph, self.fold_above = graph, fold_above
        self.finder = RepeatFinder(pinned)
        self.root = self._arranged(graph.root)
        for group in groups_in(self.root):
            for child in group.children:
                child.parent = group
        self._place_leaves()
        self._reads: dict[Item, list[tuple[Vertex, int]]] = {}

    def reads(self, item: Item) -> list[tuple[Vertex, int]]:
        """Each op within ``item`` that reads a value from outside it, and as which operand."""
        if isinstance(item, Vertex):
            return [(item, i) for i, x in enumerate(item.inputs) if x is not None and not x.owned]
        if item not in self._reads:
            ops = members(item)
            self._reads[item] = [
                (op, i)
                for op in ops
                for i, x in enumerate(op.inputs)
                if x is not None and not x.owned
                if (x.index < ops[0].index if x.op else item not in holders(x))
            ]
        return self._reads[item]

    def _arranged(self, item: Any) -> Any:
        if isinstance(item, Vertex):
            return item
        children = self._shortened(item.children)
        return Group(item.kind, item.label, children, item.name, item.owner, [], item.carried)

    def _shortened(self, items: list[Any]) -> list[Any]:
        return _in_stretches(list(map(self._arranged, self._folded(items))), "stretch")

    def _folded(self, items: list[Any]) -> list[Any]:
        """Again and again, as a loop may be short enough to find once its body has been folded."""
        is_long = len(items) > self.fold_above and not _are_turns(items)
        while is_long and (repeats := self.finder.repeats(items)):
            folded, done = [], 0
            for start, period, turns, carried in repeats:
                stop = start + period * turns
                bodies = [items[i : i + period] for i in range(start, stop, period)]
                folded += [*items[done:start], _repeat(bodies, carried)]
                done = stop
            items = folded + items[done:]
        return items

    def _place_leaves(self) -> None:
        readers = defaultdict(list)
        for op in self.graph.ops:
            for position, source in enumerate(op.inputs):
                if source is not None and source.op is None and not source.owned:
                    readers[source].append((op, position))
        homes = {leaf: _home(leaf, [op for op, _ in uses]) for leaf, uses in readers.items()}
        # What only one turn reads at some operand, as an RNN's first state, is not of the loop.
        slots = {
            leaf: (home.parent, readers[leaf][0][0].index - _first(home).index, readers[leaf][0][1])
            for leaf, home in homes.items()
            if home.kind == "turn" and leaf.kind != "constant"
        }
        counts = Counter(slots.values())
        for leaf, slot in slots.items():
            if counts[slot] == 1:
                homes[leaf] = _nearest(slot[0].parent, _HOLD_DATA)
        homes |= {x: self.root for x in self.graph.outputs if x.op is None and x not in homes}
        for leaf, home in homes.items():
            home.leaves.append(leaf)
        for home in set(homes.values()):
            home.leaves = _bundled(home.leaves)
            _adopt(home, home.leaves)


_HOLD_DATA = ("graph", "turn", "stretch", "branches")


def _home(leaf: Vertex, readers: list[Vertex]) -> Group:
    """The group that hides a leaf: a constant goes with its op, and data lies outside of calls."""
    home = readers[0].parent
    if len(readers) > 1:
        outer = set(holders(readers[-1]))
        home = next(group for group in holders(readers[0]) if group in outer)
    if leaf.kind == "constant" or leaf.local or home.kind == "rule":
        return home.parent if home.kind == "repeat" else home
    home = _nearest(home, _HOLD_DATA)
    while home.kind != "turn" and any(x.kind in ("module", "function") for x in holders(home)):
        home = _nearest(home.parent, _HOLD_DATA)
    return home


def _nearest(group: Group, kinds: tuple[str, ...]) -> Group:
    return next(outer for outer in (group, *holders(group)) if outer.kind in kinds)


def _first(item: Any) -> Vertex:
    while isinstance(item, Group):
        item = item.children[0]
    return item


def _adopt(group: Group, leaves: list[Any]) -> None:
    for leaf in leaves:
        leaf.parent = group
        if isinstance(leaf, Group):
            _adopt(leaf, leaf.children)


def _bundled(leaves: list[Vertex]) -> list[Any]:
    """Many leaves of one kind become one group."""
    bundled: list[Any] = []
    for kind in ("input", "parameter", "constant", "cut"):
        like = [leaf for leaf in leaves if leaf.kind == kind]
        is_many = len(like) > (2 * MOST_PARTS if kind == "constant" else MOST_PARTS // 2)
        bundled += [_stretch("leaves", _in_stretches(like, "leaves"))] if is_many else like
    return bundled


def _are_turns(items: list[Any]) -> bool:
    return bool(items) and items[0].kind in ("turn", "stretch")


def _repeat(bodies: list[list[Item]], carried: int | None) -> Group:
    count, what = len(bodies), _listing(bodies[0])
    if carried is None:
        branches = [_stretch("stretch", body) for body in bodies]
        return Group("branches", f"{count:,} branches: {what}", branches)
    turns = [Group("turn", what, body) for body in bodies]
    for turn in turns:
        turn.carried = members(turn)[carried]
    return Group("repeat", f"×{count:,} {what}", turns)


def _in_stretches(items: list[Any], kind: GroupKind) -> list[Any]:
    """At most MOST_PARTS items, or else stretches of them. One with much of the work stays out."""
    if len(items) <= MOST_PARTS or items[0].kind == "turn":
        return items
    sizes = [len(members(item)) for item in items]
    heavy = [i for i, size in enumerate(sizes) if 3 * size > sum(sizes)] if len(items) < 100 else []
    if heavy:
        edges = sorted({0, *heavy, *(i + 1 for i in heavy), len(items)})
    else:
        most = MOST_PARTS ** math.floor(math.log(len(items) - 0.5, MOST_PARTS))  # in a stretch
        count = math.ceil(len(items) / most)
        edges = [len(items) * i // count for i in range(count + 1)]
    runs = [items[start:stop] for start, stop in itertools.pairwise(edges)]
    return [run[0] if len(run) == 1 else _stretch(kind, _in_stretches(run, kind)) for run in runs]


def _stretch(kind: GroupKind, items: list[Any]) -> Group:
    group = Group(kind, "", items)
    inside = members(group)
    if kind == "leaves":
        group.label = counted(len(inside), inside[0].kind)
    elif items[0].kind == "stretch":
        group.label = counted(len(inside), "op")
    else:
        group.label = f"{counted(len(inside), 'op')}: {_listing(items)}"
    return group


def _listing(items: Sequence[Any]) -> str:
    """The labels of the first few items."""
    labels = [
        x.label for item in items for x in (item.children if _is_expression(item) else [item])
    ]
    return ", ".join(labels[:4]) + (", …" if len(labels) > 4 else "")
