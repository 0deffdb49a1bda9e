"""Choosing the groups to open, so that a picture shows as much as fits on a screen."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tinygrad_mlp.viz.graph import labels
from tinygrad_mlp.viz.graph.diagram import Box, Diagram, Frame, frames_round, parameters_of
from tinygrad_mlp.viz.graph.items import Group, Vertex, groups_in, holders, is_layer, members
from tinygrad_mlp.viz.graph.outline import Outline
from tinygrad_mlp.viz.graph.snapshot import Snapshot

SCREEN = 1300, 1000  # in points
LARGE_SCREEN = 1500, 1300  # for a picture that would otherwise hide its fault, or most of its ops
SMALL_SCREEN = 1300, 700  # for the ops of an expression, which its own text tells as well
LARGEST = 1780  # each way, with its caption
FOLD_ABOVE = 30
MAX_NODES = 100
_PAGE = 950  # the width up to which a small graph runs from left to right
_MOST_FAILURES = 40

Layout: TypeAlias = Literal["beside", "below", "across"]
"""Downwards, with the numbers of a box beside or below its title; or from left to right."""

_LAYOUTS: tuple[Layout, ...] = "beside", "below", "across"


@dataclass(frozen=True)
class Options:
    """The options of ``draw`` that say how much to show."""

    depth: int | None = None
    fold: bool | None = None
    expand: bool = False
    max_nodes: int | None = None

    @property
    def fits_screen(self) -> bool:
        """Whether the screen is the limit, as it is unless the user has asked for more."""
        asked = self.depth is not None or self.expand or self.max_nodes or self.fold is False
        return not asked

    @property
    def most_nodes(self) -> int | None:
        """The limit on boxes."""
        return self.max_nodes or (None if self.fold is False else MAX_NODES)


class Overview:
    """The outline of ``graph``, and the groups of it to open. Those round ``pinned`` go first."""

    def __init__(self, graph: Snapshot, options: Options, pinned: Collection[Vertex] = ()) -> None:
        self.options = options
        #: What was opened, step by step. The later a step, the better it can be spared.
        self.steps: list[list[Group]] = []
        self._opened: set[Group] = set()
        self._size = functools.cache(labels.box_size)
        is_small = False
        if options.fold is None and len(graph.ops) <= 100 * FOLD_ABOVE:
            self.outline = Outline(graph, FOLD_ABOVE, pinned)
            whole = Diagram(self.outline, set(self._all_wanted()), sketch=True)
            is_small = len(whole.boxes) <= FOLD_ABOVE and self._fits(whole, SCREEN)
            is_small &= all(group.kind != "repeat" for group in whole.open_groups)
        if not is_small:
            self.outline = Outline(graph, math.inf if options.fold is False else 0, pinned)

        if options.most_nodes is None or is_small:
            self.steps = [[group] for group in self._all_wanted()]
            self._opened.update(self._all_wanted())
        else:
            self._open_round(pinned)
            self._open_the_rest()
        self.diagram = Diagram(self.outline, self._opened)

    def left_closed(self) -> bool:
        """Whether some group is closed only for lack of room."""
        return any(self._wants(box.items[0]) for box in self.diagram.boxes)

    def layout(self, direction: str | None) -> Layout:
        """The first layout that fits a screen, or else the one that comes nearest."""
        if direction == "LR" or (direction is None and self._is_short()):
            return "across"

        def excess(layout: Layout) -> float:
            width, height = self._extent(self.diagram, layout)
            return max(width / SCREEN[0], height / SCREEN[1], 1)

        is_free = direction is None and self.options.fits_screen
        return min(_LAYOUTS if is_free else _LAYOUTS[:2], key=excess)

    def _is_short(self) -> bool:
        return len(self.diagram.boxes) <= 16 and self._extent(self.diagram, "across")[0] <= _PAGE

    def _wants(self, item: Any) -> bool:
        """Whether to open ``item``, if there is room."""
        options = self.options
        if isinstance(item, Vertex):
            return False
        if item.kind == "function":
            return options.expand
        if item.kind not in ("module", "pass", "rule"):
            return True
        if options.depth is not None:
            level = sum(outer.kind in ("module", "pass", "rule") for outer in holders(item))
            if level >= options.depth:
                return False
        if item.kind != "module":
            return options.expand or options.depth is not None
        is_one_call = len(item.children) == 1 and item.children[0].kind in ("op", "function")
        if is_one_call:
            return options.expand and item.children[0].kind == "function"
        return options.expand or options.depth is not None or not is_layer(item)

    def _all_wanted(self) -> Iterable[Group]:
        for group in groups_in(self.outline.root):
            if self._wants(group):
                yield group
            for leaves in group.leaves:
                yield from groups_in(leaves) if isinstance(leaves, Group) else ()

    def _open_round(self, pinned: Collection[Vertex]) -> None:
        for vertex in pinned:
            for group in list(holders(vertex))[-2::-1]:
                if group in self._opened:
                    continue
                is_pass = group.kind in ("pass", "rule") and self.options.depth is None
                if not ((is_pass or self._wants(group)) and self._try([group], LARGE_SCREEN)):
                    break

    def _open_the_rest(self) -> None:
        """Outer groups before inner ones, and like groups together."""
        failed: set[Group] = set()
        ops, failures = len(self.outline.graph.ops), 0
        while failures < _MOST_FAILURES:
            boxes = Diagram(self.outline, self._opened, sketch=True).boxes
            closed = [box.items[0] for box in boxes if self._wants(box.items[0])]
            closed = [x for x in closed if x not in failed and x not in self._opened]
            if not closed:
                return
            # A long list opens from its two ends.
            turn = {x: (_urgency(x), min(i, len(closed) - 1 - i)) for i, x in enumerate(closed)}
            first = min(closed, key=turn.__getitem__)
            is_list = first.kind in ("stretch", "leaves")
            like = [first] if is_list else self._like(first, closed)
            is_main = not is_list and len(boxes) < 16 and 2 * _op_count(boxes, first) > ops
            is_plain = first.kind == "expression" and not parameters_of(first)
            room = SMALL_SCREEN if is_plain else LARGE_SCREEN if is_main else SCREEN
            if self._try([x for group in like for x in _with_stretches(group)], room):
                continue
            if not ((is_list or is_main) and self._try(like, SCREEN)):
                failed.update(like)
                failures += 1

    def _like(self, first: Group, groups: list[Group]) -> list[Group]:
        if len(groups) == 1:
            return groups
        number = self.outline.finder.number
        return [x for x in groups if x.kind == first.kind and number(x) == number(first)]

    def _try(self, groups: list[Group], room: tuple[int, int]) -> bool:
        """Open ``groups``, if the picture still fits then."""
        if len(groups) > (self.options.most_nodes or 0):
            return False
        sketch = Diagram(self.outline, self._opened.union(groups), sketch=True)
        if fits := self._fits(sketch, room):
            self._opened.update(groups)
            self.steps.append(groups)
        return fits

    def _fits(self, diagram: Diagram, room: tuple[int, int]) -> bool:
        if len(diagram.boxes) > (self.options.most_nodes or len(diagram.boxes)):
            return False
        if not self.options.fits_screen:
            return True
        extents = (self._extent(diagram, layout) for layout in _LAYOUTS)
        return any(width <= room[0] and height <= room[1] for width, height in extents)

    def _extent(self, diagram: Diagram, layout: Layout) -> tuple[float, float]:
        """About how wide and tall Graphviz will make the picture."""
        # Rows follow each other in the direction of the arrows, and are as long as their boxes.
        depths: dict[int, float] = defaultdict(float)
        lengths: dict[Frame | None, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        rows, turn = diagram.rows, -1 if layout == "across" else 1
        for box, row in rows.items():
            length, depth = self._size(box.items[0], len(box.items) > 1, layout == "beside")[::turn]
            lengths[box.frame][row] += length + 20
            depths[row] = max(depths[row], depth + 26)
        for arrow in diagram.arrows:
            first, last = sorted([rows[arrow.tail], rows[arrow.head]])
            for row in range(first + 1, last):
                lengths[arrow.head.frame][row] += 50 if arrow.loops else 20
        # A frame is as long as its longest row, in all of its rows.
        frames = {frame for box in rows for frame in frames_round(box.frame)}
        tops = set()
        for frame in sorted(frames, key=lambda frame: -len([*frames_round(frame)])):
            own = lengths[frame]
            tops.add((min(own), len([*frames_round(frame)])))
            for row in range(min(own), max(own) + 1):
                lengths[frame.parent][row] += max(own.values()) + 20
        length, depth = 1.1 * max(lengths[None].values()), sum(depths.values()) + 32 * len(tops)
        return (depth, length) if layout == "across" else (length, depth)


def _op_count(boxes: list[Box], group: Group) -> int:
    """The ops that the box of ``group`` stands for, over all the turns of the loops round it."""
    frames = frames_round(next(box.frame for box in boxes if box.items[0] is group))
    return len(members(group)) * math.prod(x.turns for x in frames if x.kind == "repeat")


def _urgency(group: Group) -> tuple[bool, int]:
    depth = sum(outer.kind not in ("stretch", "turn", "leaves") for outer in holders(group))
    return group.kind not in ("stretch", "leaves"), depth + 2 * (group.kind == "expression")


def _with_stretches(group: Group) -> list[Group]:
    """A group and the stretches into which its own list was cut."""
    found = [group]
    for outer in found:  # the list grows as we go
        parts = outer.children[:1] if outer.kind == "repeat" else outer.children
        found += [x for x in parts if x.kind in ("stretch", "turn", "leaves")]
    return found
