"""The diagram of an outline with some groups open: its boxes, their frames, and the arrows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from tinygrad_mlp.support.locks import cached_property
from tinygrad_mlp.viz.graph.items import FRAMED, Group, Item, Vertex, holders, members
from tinygrad_mlp.viz.graph.outline import MOST_PARTS, Outline


@dataclass(eq=False, slots=True)
class Frame:
    """An outline round the boxes of an open call, or round the body of a folded loop."""

    kind: str
    parent: Frame | None
    #: The group, and in a folded loop one for each turn.
    groups: list[Group]

    @property
    def turns(self) -> int:
        """How many turns a loop has."""
        return len(self.groups[0].children)


@dataclass(eq=False)
class Box:
    """One node of the picture. In a folded loop it has an item for each turn."""

    items: list[Any]
    frame: Frame | None
    #: Its place in the order of execution. Leaves have none.
    rank: int = -1

    @cached_property
    def ends(self) -> list[Vertex]:
        """The value that it gives: in the first turn and in the last, if there are several."""
        first, last = self.items[0], self.items[-1]
        if first.kind in ("repeat", "leaves", "branches"):
            first = members(first)[0] if first.kind == "leaves" else first.children[0]
        return list(dict.fromkeys([first.result, last.result]))

    @cached_property
    def parameters(self) -> list[list[Vertex]]:
        """The modules' parameters that it reads, in the first turn and in the last."""
        return [parameters_of(item) for item in (self.items[0], self.items[-1])]


@dataclass(eq=False, slots=True)
class Arrow:
    """An edge from the box that gives a value to a box that reads it."""

    tail: Box
    head: Box
    #: Whether it leads to a later turn of a loop.
    loops: bool
    #: The head's item, the op within that which reads the value, and as which operand.
    uses: list[tuple[Item, Vertex, int]] = field(default_factory=list)
    #: The fewest rows that it goes down.
    length: int = 1


class Diagram:
    """The boxes and arrows of ``outline``. In a loop, the groups of the first turn speak for all.

    A ``sketch`` looks at only a few turns of each loop, which is enough to tell its size.
    """

    def __init__(self, outline: Outline, opened: Container[Group], sketch: bool = False) -> None:
        self.outline, self.graph = outline, outline.graph
        self._opened, self._sketch = opened, sketch
        self.boxes: list[Box] = []
        #: Every group that is open, in whichever turn.
        self.open_groups: list[Group] = []
        self._box_of: dict[Item, Box] = {}
        self._leaves: dict[Item, tuple[Frame | None, int]] = {}
        self._place_parts([outline.root], None)
        for rank, box in enumerate(self.boxes):
            box.rank = rank
        self.arrows = self._connect()
        self.rows = self._assign_rows()

    def box_of(self, vertex: Vertex) -> Box | None:
        """The box that stands for an op or a leaf, other than a module's parameter."""
        return self._box_of.get(self._item_of(vertex))  # type: ignore[arg-type]

    def _assign_rows(self) -> dict[Box, int]:
        """Each box lies below what it reads, and as near as it can to what reads it."""
        rows = {box: 0 for box in self.boxes}
        arrows = sorted((a for a in self.arrows if not a.loops), key=lambda a: a.head.rank)
        bottoms: dict[Frame, int] = {}
        for arrow in arrows:
            # What leaves a frame goes below it, and not beside it, which would take much width.
            around = set(frames_round(arrow.head.frame))
            left = [x for x in frames_round(arrow.tail.frame) if x not in around]
            above = max(rows[arrow.tail], bottoms.get(left[-1], 0) if left else 0)
            arrow.length = above + 1 - rows[arrow.tail]
            rows[arrow.head] = max(rows[arrow.head], above + 1)
            for frame in around:
                bottoms[frame] = max(bottoms.get(frame, 0), rows[arrow.head])
        lowest: dict[Box, int] = {}
        for arrow in reversed(arrows):
            row = lowest.get(arrow.head, rows[arrow.head]) - arrow.length
            lowest[arrow.tail] = min(lowest.get(arrow.tail, row), row)
        return rows | lowest

    def _item_of(self, item: Any) -> Item | None:
        while item is not None and item not in self._box_of and item not in self._leaves:
            item = item.parent
        return item

    def _place(self, column: list[Any], frame: Frame | None) -> None:
        """Make the boxes for a column, which holds the same item of each turn of a loop."""
        first = column[0]
        if isinstance(first, Vertex) or first not in self._opened:
            self.boxes.append(box := Box(column, frame))
            self._box_of.update(dict.fromkeys(column, box))
            return
        if first.kind in FRAMED:
            frame = Frame(first.kind, frame, column)
        if first.kind == "repeat":
            self.open_groups += column
            few = [x.children[:2] + x.children[2:][-1:] for x in column] if self._sketch else None
            column = [turn for turns in few or [x.children for x in column] for turn in turns]
        self._place_parts(column, frame)

    def _place_parts(self, groups: list[Group], frame: Frame | None) -> None:
        self.open_groups += groups
        for group in groups:
            self._note_leaves(group.leaves, frame, len(groups))
        for column in zip(*[group.children for group in groups], strict=True):
            self._place(list(column), frame)

    def _note_leaves(self, leaves: list[Any], frame: Frame | None, turns: int) -> None:
        for leaf in leaves:
            is_few = turns > 1 and len(members(leaf)) <= MOST_PARTS
            if isinstance(leaf, Group) and (is_few or (turns == 1 and leaf in self._opened)):
                self.open_groups.append(leaf)
                self._note_leaves(leaf.children, frame, turns)
            else:
                self._leaves[leaf] = frame, turns

    def _connect(self) -> list[Arrow]:
        """An arrow for each use of a value. Leaves with the same use in each turn share a box."""
        arrows: dict[tuple[Box, Box, bool, int], Arrow] = {}
        leaves: dict[object, Box] = {}
        for head in self.boxes:
            for item in head.items:
                repeats: Counter[Item] = Counter()
                for slot, (reader, position) in enumerate(self.outline.reads(item)):
                    source = self._item_of(reader.inputs[position])
                    if source is None:  # in a turn that a sketch skips
                        continue
                    if source not in self._box_of:
                        frame, turns = self._leaves[source]
                        key = (head, slot, frame, source.kind) if turns > 1 else source
                        self._box_of[source] = leaves.setdefault(key, Box([], frame))
                        self._box_of[source].items.append(source)
                    tail = self._box_of[source]
                    repeats[source] += item is reader  # x * x has two arrows
                    loops = len(tail.items) > 1 and _are_turns_apart(source, item)
                    ends = tail, head, loops, min(repeats[source], 2)
                    if ends not in arrows:
                        arrows[ends] = Arrow(tail, head, loops)
                    arrows[ends].uses.append((item, reader, position))
        for leaf in self._leaves.keys() - self._box_of.keys():  # an output that no op reads
            self._box_of[leaf] = Box([leaf], self._leaves[leaf][0])
        self.boxes[:0] = dict.fromkeys(self._box_of[leaf] for leaf in self._leaves)
        return list(arrows.values())


def _are_turns_apart(source: Item, reader: Item) -> bool:
    """Whether two items lie in different turns of one loop."""
    outer = set(holders(reader))
    return next(group for group in holders(source) if group in outer).kind == "repeat"


def parameters_of(item: Item) -> list[Vertex]:
    """The modules' parameters that the ops of ``item`` read."""
    found = (x for op in members(item) for x in op.inputs if x is not None and x.owned)
    return list(dict.fromkeys(found))


def frames_round(frame: Frame | None) -> Iterator[Frame]:
    """``frame`` and the frames that hold it, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.parent
