"""The sliding window that convolution and pooling share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.functions.joining import pad, stack
from tinygrad_mlp.functions.shape import along
from tinygrad_mlp.nn.arguments import (
    Sizes,
    per_axis,
)
from tinygrad_mlp.ops.indexing import ARRAY, scatter

MOST_SLICES = 8  # each slice costs a pass over the whole input in the backward pass


class Window(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    dilation: int

    @property
    def span(self) -> int:
        """The distance from the first element to the last, both included."""
        return (self.size - 1) * self.dilation + 1

    def positions(self, length: int) -> np.ndarray:
        """The index of each element (rows) of each window (columns)."""
        starts = np.arange(0, length - self.span + 1, self.stride)
        if not len(starts):
            raise ShapeError(
                f"A window that spans {self.span} does not fit in an axis of {length}, padding "
                "included. Use a smaller kernel, more padding or a larger input."
            )
        return np.arange(0, self.span, self.dilation)[:, None] + starts

    def slices(self, x: Tensor, axis: int) -> list[Tensor]:
        """The first element of every window, then the second of every window, and so on."""
        return [along(x, axis, key) for key in self._keys(x.shape[axis])]

    def _keys(self, length: int) -> list[slice]:
        return [slice(row[0], row[-1] + 1, self.stride) for row in self.positions(length).tolist()]

    def cut(self, x: Tensor, axis: int, at: int) -> Tensor:
        """One place on ``axis`` for each window, and a new axis ``at`` for its elements."""
        if self.size <= MOST_SLICES:
            return stack(self.slices(x, axis), at)
        return along(x, axis, constant(self.positions(x.shape[axis]))).movedim(axis, at)

    def overlap(self, x: Tensor, axis: int, length: int) -> Tensor:
        """The transpose of ``cut``: put the windows back on an axis of ``length``, and add them up.

        The first axis of ``x`` runs over a window's elements. ``axis`` is that of the result.
        """
        before, shape = (
            (slice(None),) * axis,
            (*x.shape[1 : axis + 1], length, *x.shape[axis + 2 :]),
        )
        if self.size > MOST_SLICES:
            places = constant(self.positions(length))
            return scatter(x.movedim(0, axis), places, index=(*before, ARRAY, ...), shape=shape)
        keys = enumerate(self._keys(length))
        parts = (scatter(x[i], index=(*before, key, ...), shape=shape) for i, key in keys)
        return functools.reduce(operator.add, parts)


def windows_of(axes: int, size: Sizes, stride: Sizes, dilation: Sizes) -> list[Window]:
    """The window along each spatial axis."""
    settings = {"kernel_size": size, "stride": stride, "dilation": dilation}
    return list(map(Window, *[per_axis(name, value, axes) for name, value in settings.items()]))


def padded(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    """``pad``, with no op if there is nothing to add."""
    return pad(x, widths, value=value) if any(widths) else x
