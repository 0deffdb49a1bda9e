"""Convolution layers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, ClassVar

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.arguments import listed
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.arguments import (
    Sizes,
    check_choice,
    floating,
    per_axis,
)
from tinygrad_mlp.nn.functional.convolution import conv_margins, transposed_sizes
from tinygrad_mlp.nn.functional.sliding import Window, windows_of
from tinygrad_mlp.nn.modules.linear import Weighted

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _ConvNd(Weighted):
    _axes: ClassVar[int]
    _convolve: Any
    _shown = ("in_channels", "out_channels", "kernel_size", "stride", "padding")
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes | str,
        dilation: Sizes,
        transposed: bool,
        output_padding: Sizes,
        groups: int,
        bias: bool,
        padding_mode: str,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups={groups} must divide in_channels={in_channels} and "
                f"out_channels={out_channels}."
            )
        modes = ("zeros",) if transposed else ("zeros", "reflect", "replicate", "circular")
        check_choice("padding_mode", padding_mode, modes)
        axes = getattr(self, "_axes", len(listed(kernel_size)))
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis("kernel_size", kernel_size, axes)
        self.stride = per_axis("stride", stride, axes)
        self.dilation = per_axis("dilation", dilation, axes)
        is_named = isinstance(padding, str) and not transposed
        self.padding: Any = padding if is_named else per_axis("padding", padding, axes, 0)
        self.output_padding = per_axis("output_padding", output_padding, axes, 0)
        self.transposed, self.padding_mode = transposed, padding_mode
        conv_margins(self.padding, self._windows())  # refuse a bad one now, not at the first call
        first, second = (in_channels, out_channels) if transposed else (out_channels, in_channels)
        shape = (first, second // groups, *self.kernel_size)
        super().__init__(shape, out_channels, bias, device, dtype)

    def _windows(self) -> list[Window]:
        return windows_of(len(self.kernel_size), self.kernel_size, self.stride, self.dilation)


class _Conv(_ConvNd):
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
        window = kernel_size, stride, padding, dilation
        super().__init__(
            in_channels, out_channels, *window, False, 0, groups, bias, padding_mode, device, dtype
        )

    def _conv_forward(self, input: Any, weight: Any, bias: Any) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            margins = conv_margins(padding, self._windows())
            input, padding = F.pad(input, margins, self.padding_mode), 0
        return type(self)._convolve(
            input, weight, bias, self.stride, padding, self.dilation, self.groups
        )

    def forward(self, input: Any) -> Tensor:
        """Convolve."""
        return self._conv_forward(input, self.weight, self.bias)


class Conv1d(_Conv):
    """Learnt filters that slide over input of shape (batch, channels, length)."""

    _axes, _convolve = 1, F.conv1d


class Conv2d(_Conv):
    """Learnt filters that slide over input of shape (batch, channels, height, width)."""

    _axes, _convolve = 2, F.conv2d


class Conv3d(_Conv):
    """Learnt filters that slide over input of shape (batch, channels, depth, height, width)."""

    _axes, _convolve = 3, F.conv3d


class _ConvTransposeNd(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation, True, output_padding
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )

    def forward(self, input: Any, output_size: Sequence[int] | None = None) -> Tensor:
        """Convolve. ``output_size`` picks one of the sizes that a stride makes possible."""
        extras, weight = self.output_padding, self.weight
        x = floating(input, weight)
        if output_size is not None:
            least = transposed_sizes(x.shape[-self._axes :], self._windows(), self.padding)
            wanted = per_axis("output_size", listed(output_size)[-self._axes :], self._axes)
            extras = tuple(map(operator.sub, wanted, least))
            if not all(0 <= n < stride for n, stride in zip(extras, self.stride, strict=True)):
                raise ValueError(
                    f"output_size={wanted} is out of reach for input of shape {x.shape}: it must "
                    f"be {least}, plus less than the stride."
                )
        return type(self)._convolve(
            x, weight, self.bias, self.stride, self.padding, extras, self.groups, self.dilation
        )


class ConvTranspose1d(_ConvTransposeNd):
    """The transpose of ``Conv1d``. With a stride it enlarges its input."""

    _axes, _convolve = 1, F.conv_transpose1d


class ConvTranspose2d(_ConvTransposeNd):
    """The transpose of ``Conv2d``. With a stride it enlarges its input."""

    _axes, _convolve = 2, F.conv_transpose2d


class ConvTranspose3d(_ConvTransposeNd):
    """The transpose of ``Conv3d``. With a stride it enlarges its input."""

    _axes, _convolve = 3, F.conv_transpose3d
