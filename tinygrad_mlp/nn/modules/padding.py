"""Layers that add a border.

``padding`` is one width, or (before, after) for the last axis, then for the one before it.
"""

from __future__ import annotations

from typing import Any, ClassVar

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.arguments import (
    Sizes,
    floating,
)
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.modules.utils import _ntuple

__all__ = [
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
]


class _PadNd(Module):
    _axes: ClassVar[int]
    _mode: ClassVar[str]
    _shown: ClassVar[tuple[str, ...]] = ("padding",)
    value: float | None = None

    def __init__(self, padding: Sizes) -> None:
        self.padding = _ntuple(2 * self._axes)(padding)

    def forward(self, input: Any) -> Tensor:
        """Add the border."""
        x = input if isinstance(input, Tensor) else floating(input)
        return F.pad(x, self.padding, self._mode, self.value)


class _ConstantPadNd(_PadNd):
    _mode, _shown = "constant", ("padding", "value")

    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPadNd):
    """A border of ``value`` on the last axis."""

    _axes = 1


class ConstantPad2d(_ConstantPadNd):
    """A border of ``value`` on the last two axes."""

    _axes = 2


class ConstantPad3d(_ConstantPadNd):
    """A border of ``value`` on the last three axes."""

    _axes = 3


class ZeroPad1d(_PadNd):
    """A border on the last axis, of zeros."""

    _axes, _mode = 1, "constant"


class ZeroPad2d(_PadNd):
    """A border on the last two axes, of zeros."""

    _axes, _mode = 2, "constant"


class ZeroPad3d(_PadNd):
    """A border on the last three axes, of zeros."""

    _axes, _mode = 3, "constant"


class ReflectionPad1d(_PadNd):
    """A border on the last axis that mirrors the input."""

    _axes, _mode = 1, "reflect"


class ReflectionPad2d(_PadNd):
    """A border on the last two axes that mirrors the input."""

    _axes, _mode = 2, "reflect"


class ReflectionPad3d(_PadNd):
    """A border on the last three axes that mirrors the input."""

    _axes, _mode = 3, "reflect"


class ReplicationPad1d(_PadNd):
    """A border on the last axis that repeats the edge."""

    _axes, _mode = 1, "replicate"


class ReplicationPad2d(_PadNd):
    """A border on the last two axes that repeats the edge."""

    _axes, _mode = 2, "replicate"


class ReplicationPad3d(_PadNd):
    """A border on the last three axes that repeats the edge."""

    _axes, _mode = 3, "replicate"


class CircularPad1d(_PadNd):
    """A border on the last axis that wraps round."""

    _axes, _mode = 1, "circular"


class CircularPad2d(_PadNd):
    """A border on the last two axes that wraps round."""

    _axes, _mode = 2, "circular"


class CircularPad3d(_PadNd):
    """A border on the last three axes that wraps round."""

    _axes, _mode = 3, "circular"
