"""Instance normalisation (Ulyanov et al., 2016)."""

from __future__ import annotations

from typing import Any, ClassVar

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.arguments import (
    floating,
)
from tinygrad_mlp.nn.modules.batchnorm import _NormBase

__all__ = ["InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"]


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def forward(self, input: Any) -> Tensor:
        """Normalise by the sample itself; in eval mode, by any running statistics."""
        x = floating(input, self.weight)
        self._check_input_dim(x)
        is_single = x.ndim + 1 in self._layouts
        own = self.training or not self.track_running_stats
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        out = F.instance_norm(
            x[None] if is_single else x, *tensors, own, self.momentum or 0, self.eps
        )
        return out[0] if is_single else out


class InstanceNorm1d(_InstanceNorm):
    """Standardise each channel of each sample over the last axis."""

    _layouts: ClassVar = {3: "(batch, features, length)", 2: "one sample"}


class InstanceNorm2d(_InstanceNorm):
    """Standardise each channel of each sample over the last two axes."""

    _layouts: ClassVar = {4: "(batch, features, height, width)", 3: "one sample"}


class InstanceNorm3d(_InstanceNorm):
    """Standardise each channel of each sample over the last three axes."""

    _layouts: ClassVar = {5: "(batch, features, depth, height, width)", 4: "one sample"}
