"""An array that is written a part at a time, such as ``out[t] = h`` in a loop.

A write makes no copy of the array. A read of a part gets what was last written there, and the whole
is put together only if something needs it. So each costs about as much as its part.
"""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Sequence

from tinygrad_mlp.compiler.ir.graph import IRGraph, IRView, Selection, Shape, c_strides

Box = Sequence[range]
"""The positions that an index takes along each axis."""

_MOST_TILES = 8  # a box over more than this is left to the whole array


class Tiles:
    """One version of ``base``, in which some of the tiles of one shape have been replaced."""

    def __init__(self, graph: IRGraph, base: IRView, tile: Shape) -> None:
        self.graph, self.base, self.tile = graph, base, tile
        self.version, self.is_latest = 0, True
        #: By the corner of each tile: each version that wrote it, and the values. All share this.
        self.writes: dict[Shape, list[tuple[int, IRView]]] = {}

    def written(self, box: Box, values: IRView) -> Tiles | None:
        """The next version, unless ``box`` does not suit the tiles. ``values`` has its shape."""
        pieces = self._pieces(box)
        if not (pieces and self.is_latest) or (len(pieces) > 1 and not self.version):
            return None
        following = Tiles(self.graph, self.base, self.tile)
        following.version, following.writes, self.is_latest = self.version + 1, self.writes, False
        for corner, in_box, in_tile in pieces:
            old, new = self._tile(corner), _part(values, in_box)
            if in_tile != tuple(map(range, old.shape)):
                new = self._put(self.graph.copy(old), in_tile, new)
            self.writes.setdefault(corner, []).append((following.version, new))
        return following

    def read(self, box: Box) -> IRView | None:
        """The elements in ``box``, unless it does not suit the tiles."""
        parts = [(at, _part(self._tile(corner), part)) for corner, at, part in self._pieces(box)]
        if len(parts) < 2:
            return parts[0][1] if parts else None
        array = self.graph.new("blank", "", (), tuple(map(len, box)), self.base.dtype)
        for place, values in parts:
            array = self._put(array, place, values)
        return array

    def whole(self) -> IRView:
        """The array, put together."""
        array = self.graph.copy(self.base)
        for corner, writes in self.writes.items():
            if writes[0][0] <= self.version:
                array = self._put(array, self._box(corner), self._tile(corner))
        return array

    def _box(self, corner: Shape) -> Box:
        ends = map(min, map(operator.add, corner, self.tile), self.base.shape)
        return list(map(range, corner, ends))

    def _tile(self, corner: Shape) -> IRView:
        writes = self.writes.get(corner, [])
        count = bisect.bisect(writes, self.version, key=operator.itemgetter(0))
        return writes[count - 1][1] if count else _part(self.base, self._box(corner))

    def _pieces(self, box: Box) -> list[tuple[Shape, Box, Box]]:
        """For each tile that ``box`` touches: its corner, and their overlap within each."""
        corners = [
            range(min(at[0], at[-1]) // n * n, max(at[0], at[-1]) + 1, n)
            for at, n in zip(box, self.tile, strict=True)
        ]
        is_even = all(at.step == 1 or len(c) == 1 for at, c in zip(box, corners, strict=True))
        if not is_even or math.prod(map(len, corners)) > _MOST_TILES:
            return []
        return [
            (corner, *zip(*map(_overlap, box, corner, self.tile), strict=True))  # type: ignore[misc]
            for corner in itertools.product(*corners)
        ]

    def _put(self, array: IRView, box: Box, values: IRView) -> IRView:
        pairs = list(zip(box, c_strides(array.shape), strict=True))
        strides, start = tuple(at.step * n for at, n in pairs), sum(at[0] * n for at, n in pairs)
        place = Selection(values.shape, strides, start)
        return self.graph.indexed("put", "store", array, values, place)


def _overlap(taken: range, corner: int, size: int) -> tuple[range, range]:
    in_box = range(len(taken))
    if taken.step == 1:
        in_box = in_box[max(corner - taken.start, 0) : corner + size - taken.start]
    inside = taken[in_box.start : in_box.stop]
    return in_box, range(inside.start - corner, inside.stop - corner, inside.step)


def _part(x: IRView, box: Box) -> IRView:
    for axis, taken in enumerate(box):
        x = x.slice(axis, taken)
    return x
