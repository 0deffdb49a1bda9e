"""Convolution: cut out the windows, then multiply them. Its transpose runs that backwards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn.arguments import (
    Sizes,
    check_choice,
    check_layout,
    floating,
    per_axis,
)
from tinygrad_mlp.nn.functional.sliding import Window, padded, windows_of

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "fold",
    "unfold",
]


def conv_margins(padding: Sizes | str, windows: Sequence[Window]) -> list[int]:
    """A convolution's ``padding`` as the widths that ``pad`` takes."""
    if isinstance(padding, str):
        check_choice("padding", padding, ("valid", "same"))
        if padding == "same" and any(window.stride > 1 for window in windows):
            raise ValueError("padding='same' needs a stride of 1. Give the padding as a number.")
        totals = [window.span - 1 if padding == "same" else 0 for window in windows]
    else:
        totals = [2 * n for n in per_axis("padding", padding, len(windows), least=0)]
    return [n for total in reversed(totals) for n in (total // 2, total - total // 2)]


def _channels_first(x: Tensor, axes: int) -> Tensor:
    return x.transpose(0, 1) if x.ndim == axes + 2 else x[:, None]


def _laid_out_like(x: Tensor, out: Tensor) -> Tensor:
    """Batch first, and contiguous as in PyTorch, so that a write to its reshape reaches it."""
    return (out.transpose(0, 1) if x.ndim == out.ndim else out[:, 0]).contiguous()


def _columns(x: Tensor, windows: Sequence[Window], at: int) -> Tensor:
    """The windows of the last axes, with new axes from ``at`` on for their elements."""
    for i, window in enumerate(windows):
        x = window.cut(x, x.ndim - len(windows) + i, at + i)
    return x


def _overlapped(x: Tensor, windows: Sequence[Window], sizes: Sequence[int]) -> Tensor:
    """The transpose of ``_columns`` with ``at=0``."""
    for i, (window, size) in enumerate(zip(windows, sizes, strict=True)):
        x = window.overlap(x, x.ndim - 1 - len(windows) + i, size)
    return x


def _inner(x: Tensor, margins: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return x[(..., *[slice(m, m + n) for m, n in zip(margins, sizes, strict=True)])]


def _convolve(
    axes: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    w = floating(weight)
    x = floating(input, w)
    check_layout(f"conv{axes}d", x, axes)
    if w.ndim != axes + 2 or len(w) % groups or x.shape[-axes - 1] != w.shape[1] * groups:
        raise ShapeError(
            f"conv{axes}d got input of shape {x.shape}, with {x.shape[-axes - 1]} channels, and a "
            f"weight of shape {w.shape} in {groups} group(s). Set in_channels to match; channels "
            "come right after the batch axis, so use x[:, None] to add one, or permute."
        )
    # With channels first, all the windows of the batch form one matrix for each group.
    windows = windows_of(axes, w.shape[2:], stride, dilation)
    image = padded(_channels_first(x, axes), conv_margins(padding, windows))
    columns = _columns(image.contiguous(), windows, 1)  # or their reshape would copy them again
    places, depth = columns.shape[1 + axes :], math.prod(w.shape[1:])
    grouped = (groups,) if groups > 1 else ()
    out = w.reshape(*grouped, -1, depth) @ columns.reshape(*grouped, depth, math.prod(places))
    if bias is not None:
        out = out + floating(bias, w).reshape(*out.shape[:-1], 1)
    return _laid_out_like(x, out.reshape(len(w), *places))


@composite
def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide ``weight`` (out, in / groups, ...) over (batch, in, length)."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


@composite
def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide ``weight`` (out, in / groups, ...) over (batch, in, height, width)."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


@composite
def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide ``weight`` (out, in / groups, ...) over (batch, in, depth, height, width)."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


def transposed_sizes(
    lengths: Sequence[int], windows: Sequence[Window], padding: Sizes
) -> list[int]:
    """The spatial sizes of a transposed convolution's result, before ``output_padding``."""
    each = zip(lengths, windows, per_axis("padding", padding, len(windows), 0), strict=True)
    return [(n - 1) * window.stride + window.span - 2 * margin for n, window, margin in each]


def _convolve_transposed(
    axes: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    name, w = f"conv_transpose{axes}d", floating(weight)
    x = floating(input, w)
    check_layout(name, x, axes)
    if w.ndim != axes + 2 or len(w) % groups or x.shape[-axes - 1] != len(w):
        raise ShapeError(
            f"{name} got input of shape {x.shape}, with {x.shape[-axes - 1]} channels, and a "
            f"weight of shape {w.shape} in {groups} group(s). Set in_channels to match."
        )
    windows, lengths = windows_of(axes, w.shape[2:], stride, dilation), x.shape[-axes:]
    extras = per_axis("output_padding", output_padding, axes, 0)
    if any(n >= max(each.stride, each.dilation) for n, each in zip(extras, windows, strict=True)):
        raise ValueError(f"output_padding={output_padding} must be less than stride or dilation.")
    sizes = np.add(transposed_sizes(lengths, windows, padding), extras).tolist()
    if min(sizes) < 1:
        raise ShapeError(f"{name} of {x.shape} would have the sizes {sizes}. Use less padding.")

    # Each input element weighs a copy of the kernel, and the copies overlap.
    rows, depth = _channels_first(x, axes), len(w) // groups
    kernels = w.reshape(groups, depth, -1).mT
    copies = kernels @ rows.reshape(groups, depth, math.prod(rows.shape[1:]))
    copies = copies.reshape(groups * w.shape[1], *w.shape[2:], *rows.shape[1:]).movedim(0, axes)
    out = _overlapped(copies, windows, transposed_sizes(lengths, windows, 0))
    out = padded(out, [n for extra in reversed(extras) for n in (0, extra)])
    out = _inner(out, per_axis("padding", padding, axes, 0), sizes)
    if bias is not None:
        out = out + floating(bias, w).reshape(len(out), *[1] * (axes + 1))
    return _laid_out_like(x, out)


@composite
def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of ``conv1d``. ``weight`` has the shape (in, out / groups, ...)."""
    return _convolve_transposed(
        1, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


@composite
def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of ``conv2d``. ``weight`` has the shape (in, out / groups, ...)."""
    return _convolve_transposed(
        2, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


@composite
def conv_transpose3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of ``conv3d``. ``weight`` has the shape (in, out / groups, ...)."""
    return _convolve_transposed(
        3, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


@composite
def unfold(
    input: Any, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Each window of an image as a column: (batch, channels × window's area, windows)."""
    x, windows = floating(input), windows_of(2, kernel_size, stride, dilation)
    check_layout("unfold", x, 2)
    columns = _columns(padded(x, conv_margins(padding, windows)), windows, x.ndim - 2)
    return columns.flatten(-2).flatten(-4, -2)


@composite
def fold(
    input: Any,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """The transpose of ``unfold``: an image made of columns, which add up where they overlap."""
    x, windows = floating(input), windows_of(2, kernel_size, stride, dilation)
    sizes, margins = per_axis("output_size", output_size, 2), per_axis("padding", padding, 2, 0)
    lengths = [n + 2 * margin for n, margin in zip(sizes, margins, strict=True)]
    kernel, counts = zip(
        *[w.positions(n).shape for w, n in zip(windows, lengths, strict=True)], strict=True
    )
    area, count = math.prod(kernel), math.prod(counts)
    if x.ndim not in (2, 3) or x.shape[-2] % area or x.shape[-1] != count:
        raise ShapeError(
            f"fold needs input of shape (batch, channels * {area}, {count}) here, not {x.shape}."
        )
    columns = x.reshape(*x.shape[:-2], x.shape[-2] // area, *kernel, *counts)
    image = _overlapped(columns.movedim((-4, -3), (0, 1)), windows, lengths)
    return _inner(image, margins, sizes).contiguous()
