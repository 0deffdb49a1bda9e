"""The normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn import init
from tinygrad_mlp.nn.functional.normalization import as_shape
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.modules.configured import Configured
from tinygrad_mlp.nn.parameter import Parameter, filled

__all__ = ["GroupNorm", "LayerNorm", "LocalResponseNorm", "RMSNorm"]


class Norm(Module):
    """A layer that may scale and shift what it has normalised."""

    def __init__(
        self, shape: tuple[int, ...], weight: bool, bias: bool, device: Any, dtype: Any
    ) -> None:
        ones = filled(shape, 1, device, dtype)
        self.weight = Parameter(ones) if weight else None
        self.bias = Parameter(0 * ones) if weight and bias else None

    def reset_parameters(self) -> None:
        """Go back to scaling by one and shifting by zero."""
        for parameter, value in (self.weight, 1), (self.bias, 0):
            if parameter is not None:
                init.constant_(parameter, value)


class GroupNorm(Norm):
    """Standardise each sample within groups of its channels (Wu and He, 2018)."""

    _shown = ("num_groups", "num_channels", "eps", "affine")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        super().__init__((num_channels,), affine, bias, device, dtype)

    def forward(self, input: Any) -> Tensor:
        """Normalise, then scale and shift."""
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm(Norm):
    """Standardise each sample over its last axes (Ba et al., 2016)."""

    _shown = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = as_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Any) -> Tensor:
        """Normalise, then scale and shift."""
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Norm):
    """Divide each sample by its root mean square (Zhang and Sennrich, 2019)."""

    _shown = LayerNorm._shown

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = as_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, input: Any) -> Tensor:
        """Normalise, then scale."""
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class LocalResponseNorm(Configured, function=F.local_response_norm):
    """Divide by a power of the mean square of ``size`` neighbouring channels."""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
