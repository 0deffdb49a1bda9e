"""Batch normalisation."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.construction import tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn import init
from tinygrad_mlp.nn.arguments import (
    floating,
)
from tinygrad_mlp.nn.modules.normalization import Norm
from tinygrad_mlp.nn.parameter import filled
from tinygrad_mlp.ops.reductions import widened
from tinygrad_mlp.support.absent import absent

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"]


class _NormBase(Norm):
    """A norm of each channel, which may keep running statistics."""

    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    _narrowest_buffer = "float32"
    #: The axes that the input may have, by their number. Without any, all will do.
    _layouts: ClassVar[dict[int, str]] = {}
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
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_features,), affine, bias, device, dtype)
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

    def _check_input_dim(self, x: Tensor) -> None:
        if self._layouts and x.ndim not in self._layouts:
            raise self._shape_error(x)

    def _shape_error(self, x: Tensor) -> ShapeError:
        layouts = " or ".join(self._layouts.values()) or "(batch, features, ...)"
        return ShapeError(
            f"{type(self).__name__}({self.num_features}) got input of shape {x.shape}. It "
            f"needs {layouts}, with {self.num_features} features."
        )


class _BatchNorm(_NormBase):
    def forward(self, input: Any) -> Tensor:
        """Normalise by the batch in training, and by the running statistics in eval mode."""
        x = floating(input, self.weight)
        self._check_input_dim(x)
        if x._array.shape[1:2] != (self.num_features,):
            raise self._shape_error(x)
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


class BatchNorm3d(_BatchNorm):
    """Standardise each channel over the batch and the voxels."""

    _layouts: ClassVar = {5: "(batch, features, depth, height, width)"}


SyncBatchNorm = absent("nn.SyncBatchNorm")  # initialisers test for it
