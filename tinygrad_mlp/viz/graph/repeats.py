"""Finding the repeated layers, the unrolled loops and the like branches in a sequence of calls."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.viz.graph.items import FRAMED, Group, Item, Vertex, members

LONGEST_PERIOD = 300
FEWEST_TURNS = 3
FEWEST_BRANCHES = 7  # fewer fit side by side


class Repeat(NamedTuple):
    """A pattern of ``period`` items that occurs ``turns`` times in a row, from ``start`` on."""

    start: int
    period: int
    turns: int
    #: Which op of a turn gives the value that the next turn reads. None for parallel branches.
    carried: int | None

    @property
    def stop(self) -> int:
        """The position after the last turn."""
        return self.start + self.period * self.turns


class RepeatFinder:
    """Finds runs of items that do the same thing to the same shapes, and are wired alike.

    A ``pinned`` op is like no other, and so are the groups that hold it.
    """

    def __init__(self, pinned: Collection[Vertex] = ()) -> None:
        self._pinned = pinned
        self._by_key: dict[Hashable, int] = {}
        self._by_item: dict[Item, int] = {}
        self._spans: dict[tuple[int, ...], list[tuple[int, int, int]]] = {}

    def number(self, item: Item) -> int:
        """A number that is the same for items that are alike."""
        if item not in self._by_item:
            self._by_item[item] = self._by_key.setdefault(self._key(item), len(self._by_key))
        return self._by_item[item]

    def _placed(self, item: Any) -> int:
        """Lines that are written out one by one are no loop, however alike, unless of layers."""
        parts = item.children if item.kind == "expression" else [item]
        if not all(part.kind in ("op", "function") for part in parts):
            return self.number(item)
        return self._by_key.setdefault((self.number(item), item.place), len(self._by_key))

    def _key(self, item: Any) -> Hashable:
        if isinstance(item, Group):
            is_one_place = item.kind == "expression" or len({x.place for x in item.children}) == 1
            parts = map(self.number if is_one_place else self._placed, item.children)
            return item.kind, item.kind in FRAMED and item.label, *parts
        if item in self._pinned or item.op is None:
            return item
        # Each turn of a loop reads at another index, but should use the same other settings.
        settings = repr(item.node.params) if item.op.family != "index" else None
        shapes = [arg.shape for arg in item.args]
        return item.op.name, item.value.shape, item.value.dtype, settings, *shapes

    def repeats(self, items: Sequence[Item]) -> list[Repeat]:
        """The repeats among ``items``, in order. Where they overlap, the greater saving wins."""
        if len(items) < FEWEST_TURNS:
            return []
        numbers = tuple(map(self._placed, items))
        if numbers not in self._spans:
            self._spans[numbers] = _periodic_spans(np.array(numbers, np.int32))
        free = np.ones(len(items), bool)
        found = []
        for start, stop, period in self._spans[numbers]:
            gaps = np.flatnonzero(free[start:stop])
            # Earlier choices may have eaten into this span from either end.
            if len(gaps) >= FEWEST_TURNS * period and gaps[-1] - gaps[0] == len(gaps) - 1:
                # Given the choice, a turn starts with its weights, and ends with its activation.
                starts = (start + gaps[: len(gaps) % period + 1]).tolist()
                first = max(starts, key=lambda i: _has_parameters(items[i]))
                for repeat in _wired_alike(items, first, period, len(gaps) // period):
                    free[repeat.start : repeat.stop] = False
                    found.append(repeat)
        return sorted(found, key=lambda repeat: repeat.start)


def _has_parameters(item: Item) -> bool:
    return any(x and x.kind == "parameter" for vertex in members(item) for x in vertex.inputs)


def _periodic_spans(numbers: np.ndarray) -> list[tuple[int, int, int]]:
    """Each ``(start, stop, period)`` within which the numbers repeat, best first."""
    found = []
    for period in range(1, min(LONGEST_PERIOD, len(numbers) // FEWEST_TURNS) + 1):
        breaks = np.flatnonzero(np.r_[True, numbers[period:] != numbers[:-period], True])
        for i in np.flatnonzero(np.diff(breaks) > (FEWEST_TURNS - 1) * period):
            found.append((int(breaks[i]), int(breaks[i + 1]) - 1 + period, period))
    return sorted(found, key=lambda s: (s[0] + s[2] - s[1], s[2], s[0]))


def _wired_alike(items: Sequence[Item], start: int, period: int, turns: int) -> Iterator[Repeat]:
    """The runs of turns with the same arrows within, that each read the turn before, or none."""
    ops = [op for item in items[start : start + period * turns] for op in members(item)]
    size, wiring = len(ops) // turns, None
    links: list[str | None] = []  # how each turn stands to the one before it
    read: list[list[int]] = []  # which ops of that turn it reads
    for turn in range(turns):
        own = ops[turn * size : (turn + 1) * size]
        sources = [x.index - own[0].index if x and x.op else None for op in own for x in op.inputs]
        before, wiring = wiring, [i if i is not None and i >= 0 else None for i in sources]
        earlier = [i + size for i in sources if i is not None and -size * turn <= i < 0]
        read.append([i for i in earlier if i >= 0])
        link = "loop" if read[-1] else None if earlier else "apart"
        links.append(link if wiring == before else None)
    stop = free = 0
    for link, run in itertools.groupby(links):
        first, stop = max(stop - 1, free), stop + len(list(run))
        if link and stop - first >= (FEWEST_TURNS if link == "loop" else FEWEST_BRANCHES):
            sizes = {i: (math.prod(ops[i].value.shape), i) for i in read[stop - 1]}
            carried = max(sizes, key=sizes.__getitem__, default=None)
            yield Repeat(start + first * period, period, stop - first, carried)
            free = stop
