"""Pooling layers."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.arguments import (
    Sizes,
)
from tinygrad_mlp.nn.modules.configured import Configured

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
]


class _Pool(Configured):
    def __post_init__(self: Any) -> None:
        if self.stride is None:
            self.stride = self.kernel_size


class _MaxPoolNd(_Pool):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False


class MaxPool1d(_MaxPoolNd, function=F.max_pool1d):
    """The largest value in each window of the last axis."""


class MaxPool2d(_MaxPoolNd, function=F.max_pool2d):
    """The largest value in each window of the last two axes."""


class MaxPool3d(_MaxPoolNd, function=F.max_pool3d):
    """The largest value in each window of the last three axes."""


class _MaxUnpoolNd(_Pool):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0

    def forward(self, input: Any, indices: Any, output_size: Any = None) -> Tensor:  # type: ignore[override]
        """Put each value at its index."""
        return type(self)._function(input, indices, output_size=output_size, **self._settings())


class MaxUnpool1d(_MaxUnpoolNd, function=F.max_unpool1d):
    """Zeros, with each value at the place that ``MaxPool1d`` took it from."""


class MaxUnpool2d(_MaxUnpoolNd, function=F.max_unpool2d):
    """Zeros, with each value at the place that ``MaxPool2d`` took it from."""


class MaxUnpool3d(_MaxUnpoolNd, function=F.max_unpool3d):
    """Zeros, with each value at the place that ``MaxPool3d`` took it from."""


class _AvgPoolNd(_Pool):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None


class AvgPool1d(_Pool, function=F.avg_pool1d):
    """The mean of each window of the last axis."""

    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True


class AvgPool2d(_AvgPoolNd, function=F.avg_pool2d):
    """The mean of each window of the last two axes."""


class AvgPool3d(_AvgPoolNd, function=F.avg_pool3d):
    """The mean of each window of the last three axes."""


class _LPPoolNd(Configured):
    norm_type: float
    kernel_size: Sizes
    stride: Sizes | None = None
    ceil_mode: bool = False


class LPPool1d(_LPPoolNd, function=F.lp_pool1d):
    """``sum(x ** p) ** (1 / p)`` over each window of the last axis."""


class LPPool2d(_LPPoolNd, function=F.lp_pool2d):
    """``sum(x ** p) ** (1 / p)`` over each window of the last two axes."""


class LPPool3d(_LPPoolNd, function=F.lp_pool3d):
    """``sum(x ** p) ** (1 / p)`` over each window of the last three axes."""


class _AdaptiveAvgPoolNd(Configured):
    output_size: Any


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd, function=F.adaptive_avg_pool1d):
    """Average the last axis down to ``output_size``, from any size."""


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd, function=F.adaptive_avg_pool2d):
    """Average the last two axes down to ``output_size``, from any size."""


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd, function=F.adaptive_avg_pool3d):
    """Average the last three axes down to ``output_size``, from any size."""


class _AdaptiveMaxPoolNd(Configured):
    output_size: Any
    return_indices: bool = False


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd, function=F.adaptive_max_pool1d):
    """The largest value in each of ``output_size`` bins of the last axis."""


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd, function=F.adaptive_max_pool2d):
    """The largest value in each of ``output_size`` bins of the last two axes."""


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd, function=F.adaptive_max_pool3d):
    """The largest value in each of ``output_size`` bins of the last three axes."""
