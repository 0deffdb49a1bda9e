"""Layers that learn their input's size from the first call, or from a state dict.

Each takes the arguments of the plain layer, without the first. Until then that size is 0.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from tinygrad_mlp.nn.modules.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from tinygrad_mlp.nn.modules.instancenorm import (
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    _InstanceNorm,
)
from tinygrad_mlp.nn.modules.linear import Linear
from tinygrad_mlp.trace.hooks import setting_up

__all__ = [
    "LazyBatchNorm1d",
    "LazyBatchNorm2d",
    "LazyBatchNorm3d",
    "LazyConv1d",
    "LazyConv2d",
    "LazyConv3d",
    "LazyConvTranspose1d",
    "LazyConvTranspose2d",
    "LazyConvTranspose3d",
    "LazyInstanceNorm1d",
    "LazyInstanceNorm2d",
    "LazyInstanceNorm3d",
    "LazyLinear",
]


class _Lazy(Module):
    #: The attribute that holds the size.
    _size: ClassVar[str]

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)  # type: ignore[call-arg]

    def _input_axis(self, ndim: int) -> int:
        return -1

    def _groups(self) -> int:
        """How many inputs there are for each place on the weight's open axis."""
        return 1

    def has_uninitialized_params(self) -> bool:
        """Whether the size is still open."""
        return not getattr(self, self._size)

    def _grow(self: Any, name: str, size: int) -> None:
        """Give the same tensors their shapes and first values, and become the plain layer."""
        if getattr(self, name):
            return
        if size % getattr(self, "groups", 1):
            raise ShapeError(f"groups={self.groups} must divide the input's {size} channels.")
        for x in *self.parameters(), *self.buffers():
            x.data = x.new_zeros([n or size // self._groups() for n in x.shape])
        setattr(self, name, size)
        self.reset_parameters()
        if type(self).__module__ == "tinygrad_mlp.nn":
            self.__class__ = type(self).__bases__[-1]

    def forward(self, input: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Take the size from ``input``, and go on as the plain layer."""
        plain, shape = super().forward, as_tensor(input).shape
        setting_up(functools.partial(self._grow, self._size, shape[self._input_axis(len(shape))]))
        return plain(input, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        plain = super()._load_from_state_dict
        for name, x in self.state_dict().items():
            shape = np.shape(state_dict.get(prefix + name))
            if 0 in x.shape and len(shape) == x.ndim and 0 not in shape:
                self._grow(self._size, shape[x.shape.index(0)] * self._groups())
                break
        plain(state_dict, prefix, *rest)


class LazyLinear(_Lazy, Linear):
    """``Linear``, without ``in_features``."""

    _size = "in_features"


class _LazyConv(_Lazy):
    _size = "in_channels"

    def _input_axis(self: Any, ndim: int) -> int:
        return -1 - self._axes

    def _groups(self: Any) -> int:
        return 1 if self.transposed else self.groups


class _LazyNorm(_Lazy):
    _size = "num_features"

    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def _input_axis(self, ndim: int) -> int:
        return 0 if isinstance(self, _InstanceNorm) and ndim + 1 in self._layouts else 1


class LazyConv1d(_LazyConv, Conv1d):
    """``Conv1d``, without ``in_channels``."""


class LazyConv2d(_LazyConv, Conv2d):
    """``Conv2d``, without ``in_channels``."""


class LazyConv3d(_LazyConv, Conv3d):
    """``Conv3d``, without ``in_channels``."""


class LazyConvTranspose1d(_LazyConv, ConvTranspose1d):
    """``ConvTranspose1d``, without ``in_channels``."""


class LazyConvTranspose2d(_LazyConv, ConvTranspose2d):
    """``ConvTranspose2d``, without ``in_channels``."""


class LazyConvTranspose3d(_LazyConv, ConvTranspose3d):
    """``ConvTranspose3d``, without ``in_channels``."""


class LazyBatchNorm1d(_LazyNorm, BatchNorm1d):
    """``BatchNorm1d``, without ``num_features``."""


class LazyBatchNorm2d(_LazyNorm, BatchNorm2d):
    """``BatchNorm2d``, without ``num_features``."""


class LazyBatchNorm3d(_LazyNorm, BatchNorm3d):
    """``BatchNorm3d``, without ``num_features``."""


class LazyInstanceNorm1d(_LazyNorm, InstanceNorm1d):
    """``InstanceNorm1d``, without ``num_features``. It is affine and tracks by default."""


class LazyInstanceNorm2d(_LazyNorm, InstanceNorm2d):
    """``InstanceNorm2d``, without ``num_features``. It is affine and tracks by default."""


class LazyInstanceNorm3d(_LazyNorm, InstanceNorm3d):
    """``InstanceNorm3d``, without ``num_features``. It is affine and tracks by default."""
