"""Convolution and pooling layers."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Any, ClassVar

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.arguments import check_choice
from tinygrad_mlp.nn.functional.convolution import Sizes, conv_margins, per_axis
from tinygrad_mlp.nn.layers.basic import Weighted
from tinygrad_mlp.nn.layers.configured import Configured

__all__ = [
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "Conv1d",
    "Conv2d",
    "MaxPool1d",
    "MaxPool2d",
]


class _Conv(Weighted):
    _axes: ClassVar[int]
    _function: Any
    _shown = ("in_channels", "out_channels", "kernel_size", "stride", "padding")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups={groups} must divide in_channels={in_channels} and "
                f"out_channels={out_channels}."
            )
        check_choice("padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis("kernel_size", kernel_size, self._axes)
        self.stride = per_axis("stride", stride, self._axes)
        self.dilation = per_axis("dilation", dilation, self._axes)
        self.padding, self.padding_mode = padding, padding_mode
        self._margins()  # refuse a bad padding now, and not at the first call
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        super().__init__(shape, bias, device, dtype)

    def _margins(self) -> list[int]:
        return conv_margins(self.padding, self.kernel_size, self.stride, self.dilation)

    def forward(self, input: Any) -> Tensor:
        """Convolve."""
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._margins(), self.padding_mode), 0
        return type(self)._function(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


class Conv1d(_Conv):
    """Learnt filters that slide along input of shape (batch, channels, length)."""

    _axes, _function = 1, F.conv1d


class Conv2d(_Conv):
    """Learnt filters that slide over input of shape (batch, channels, height, width)."""

    _axes, _function = 2, F.conv2d


class _Pool(Configured):
    def __post_init__(self: Any) -> None:
        if self.stride is None:
            self.stride = self.kernel_size


class _MaxPool(_Pool):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    dilation: Sizes = 1
    _: KW_ONLY
    ceil_mode: bool = False


class MaxPool1d(_MaxPool, function=F.max_pool1d):
    """The largest value in each window of the last axis."""


class MaxPool2d(_MaxPool, function=F.max_pool2d):
    """The largest value in each window of the last two axes."""


class _AvgPool(_Pool):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True


class AvgPool1d(_AvgPool, function=F.avg_pool1d):
    """The mean of each window of the last axis."""


class AvgPool2d(_AvgPool, function=F.avg_pool2d):
    """The mean of each window of the last two axes."""


class AdaptiveAvgPool2d(Configured, function=F.adaptive_avg_pool2d):
    """Average the last two axes down to ``output_size``, whatever their sizes."""

    output_size: Sizes
