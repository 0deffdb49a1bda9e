"""Layers that resize."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.modules.configured import Configured

__all__ = ["Upsample", "UpsamplingBilinear2d", "UpsamplingNearest2d"]


class Upsample(Configured, function=F.interpolate):
    """Resize the axes after (batch, channels). See ``F.interpolate``."""

    size: Any = None
    scale_factor: Any = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None


class UpsamplingNearest2d(Upsample):
    """``Upsample`` in the mode "nearest"."""

    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """``Upsample`` in the mode "bilinear", with ``align_corners=True``."""

    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)
