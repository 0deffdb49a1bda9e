"""The normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.construction import tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn import init
from tinygrad_mlp.nn.arguments import floating
from tinygrad_mlp.nn.functional.normalization import as_shape
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.parameter import Parameter, filled
from tinygrad_mlp.ops.reductions import widened

__all__ = ["BatchNorm1d", "BatchNorm2d", "GroupNorm", "LayerNorm", "RMSNorm"]


class _Norm(Module):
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


class _BatchNorm(_Norm):
    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    _narrowest_buffer = "float32"
    _layouts: ClassVar[dict[int, str]]
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__((num_features,), affine, affine, device, dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        ones = widened(filled((num_features,), 1, device, dtype))  # a variance outgrows float16
        starts = {"running_mean": 0 * ones, "running_var": ones, "num_batches_tracked": 0}
        for name, start in starts.items():
            self.register_buffer(name, tensor(start) if track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        if self.running_mean is not None:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        """Go back to the state of a new layer."""
        super().reset_parameters()
        self.reset_running_stats()

    def forward(self, input: Any) -> Tensor:
        """Normalise by the batch in training, and by the running statistics in eval mode."""
        x = floating(input, self.weight)
        if x.ndim not in self._layouts or x.shape[1] != self.num_features:
            raise ShapeError(
                f"{type(self).__name__}({self.num_features}) got input of shape {x.shape}. It "
                f"needs {' or '.join(self._layouts.values())}, with {self.num_features} features."
            )
        tracking = self.training and self.track_running_stats
        running = (self.running_mean, self.running_var)
        if self.training and not tracking:
            running = (None, None)
        momentum: Any = self.momentum
        if tracking and momentum is None:  # the plain average of all batches
            momentum = 1 / (self.num_batches_tracked + 1).astype(np.float64)
        by_batch = self.training or self.running_mean is None
        out = F.batch_norm(x, *running, self.weight, self.bias, by_batch, momentum, self.eps)
        if tracking:
            self.num_batches_tracked += 1
        return out


class BatchNorm1d(_BatchNorm):
    """Standardise each feature over the batch (Ioffe and Szegedy, 2015)."""

    _layouts: ClassVar = {2: "(batch, features)", 3: "(batch, features, length)"}


class BatchNorm2d(_BatchNorm):
    """Standardise each channel over the batch and the pixels."""

    _layouts: ClassVar = {4: "(batch, features, height, width)"}


class GroupNorm(_Norm):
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
    ) -> None:
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        super().__init__((num_channels,), affine, affine, device, dtype)

    def forward(self, input: Any) -> Tensor:
        """Normalise, then scale and shift."""
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm(_Norm):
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


class RMSNorm(_Norm):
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
