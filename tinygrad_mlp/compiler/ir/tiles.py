"""An array that is written a part at a time, such as ``out[t] = h`` in a loop.

A write makes no node. A read of one part gets what was last written there, and the whole array is
put together only if something needs it. So each costs one part, and not the whole.
"""

from __future__ import annotations

import bisect
import operator

from tinygrad_mlp.compiler.ir.graph import IRGraph, IRView, Selection, Shape, c_strides

Box = list[range]
"""The positions that an index takes along each axis."""


class Tiles:
    """One version of ``base``, in which some of the tiles of one shape have been replaced."""

    def __init__(self, base: IRView, tile: Shape, earlier: Tiles | None = None) -> None:
        self.base, self.tile = base, tile
        self.version: int = earlier.version + 1 if earlier else 0
        #: By the corner of each tile: each version that wrote it, and the values. All share this.
        self.writes: dict[Shape, list[tuple[int, IRView]]] = earlier.writes if earlier else {}
        self.is_latest = True

    def corner(self, box: Box) -> Shape | None:
        """Where the tile that holds all of ``box`` starts, if one does."""
        first, last = (
            tuple([taken[end] // n * n for taken, n in zip(box, self.tile, strict=True)])
            for end in (0, -1)
        )
        return first if first == last else None

    def written(self, box: Box, values: IRView) -> Tiles | None:
        """The next version, if ``box`` is a tile. ``values`` has its shape."""
        corner = self.corner(box)
        is_tile = values.shape == self.tile and all(taken[0] <= taken[-1] for taken in box)
        if corner is None or not (is_tile and self.is_latest):
            return None
        self.is_latest, following = False, Tiles(self.base, self.tile, self)
        self.writes.setdefault(corner, []).append((following.version, values))
        return following

    def read(self, box: Box) -> IRView | None:
        """The elements in ``box``, if they lie within one tile."""
        if (corner := self.corner(box)) is None:
            return None
        if (values := self._values(corner)) is None:
            values, corner = self.base, (0,) * len(box)
        for axis, (taken, start) in enumerate(zip(box, corner, strict=True)):
            values = values.slice(axis, range(taken.start - start, taken.stop - start, taken.step))
        return values

    def whole(self, graph: IRGraph) -> IRView:
        """The array, put together."""
        array, strides = graph.copy(self.base), c_strides(self.base.shape)
        for corner in self.writes:
            if values := self._values(corner):
                place = Selection(self.tile, strides, sum(map(operator.mul, corner, strides)))
                array = graph.indexed("put", "store", array, values, place)
        return array

    def _values(self, corner: Shape) -> IRView | None:
        writes = self.writes.get(corner, [])
        count = bisect.bisect(writes, self.version, key=operator.itemgetter(0))
        return writes[count - 1][1] if count else None
