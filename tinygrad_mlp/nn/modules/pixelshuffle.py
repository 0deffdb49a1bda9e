"""Layers that move pixels between channels and space."""

from __future__ import annotations

from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.modules.configured import Configured

__all__ = ["ChannelShuffle", "PixelShuffle", "PixelUnshuffle"]


class PixelShuffle(Configured, function=F.pixel_shuffle):
    """Enlarge an image by ``upscale_factor``, with pixels from its channels."""

    upscale_factor: int


class PixelUnshuffle(Configured, function=F.pixel_unshuffle):
    """The inverse of ``PixelShuffle``."""

    downscale_factor: int


class ChannelShuffle(Configured, function=F.channel_shuffle):
    """Interleave ``groups`` runs of channels."""

    groups: int
