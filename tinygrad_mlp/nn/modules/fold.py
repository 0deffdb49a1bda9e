"""Between an image and its windows."""

from __future__ import annotations

from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.arguments import (
    Sizes,
)
from tinygrad_mlp.nn.modules.configured import Configured

__all__ = ["Fold", "Unfold"]


class Unfold(Configured, function=F.unfold):
    """Each window of an image as a column."""

    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1


class Fold(Configured, function=F.fold):
    """An image made of columns, which add up where they overlap."""

    output_size: Sizes
    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1
