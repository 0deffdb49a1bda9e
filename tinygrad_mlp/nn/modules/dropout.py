"""The dropout layers. They do nothing in eval mode."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.arguments import (
    check_fraction,
)
from tinygrad_mlp.nn.modules.configured import Configured

__all__ = ["AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout"]


class _DropoutNd(Configured):
    p: float = 0.5
    inplace: bool = False

    def __post_init__(self) -> None:
        check_fraction("The dropout probability", self.p)

    def forward(self, input: Any) -> Tensor:
        """Drop, unless the module is in eval mode."""
        return type(self)._function(input, self.p, self.training, self.inplace)

    def extra_repr(self) -> str:
        """The probability."""
        return f"p={self.p!r}"


class Dropout(_DropoutNd, function=F.dropout):
    """In training, zero each element with probability ``p`` and scale up the rest."""


class Dropout1d(_DropoutNd, function=F.dropout1d):
    """Dropout of whole channels of (batch, channels, length)."""


class Dropout2d(_DropoutNd, function=F.dropout2d):
    """Dropout of whole channels of (batch, channels, height, width)."""


class Dropout3d(_DropoutNd, function=F.dropout3d):
    """Dropout of whole channels of (batch, channels, depth, height, width)."""


class AlphaDropout(_DropoutNd, function=F.alpha_dropout):
    """The dropout for SELU, which keeps mean 0 and variance 1."""


class FeatureAlphaDropout(_DropoutNd, function=F.feature_alpha_dropout):
    """``AlphaDropout`` of whole channels."""
