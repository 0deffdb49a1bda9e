"""Convolution and pooling: cut out the windows, then multiply or reduce them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.functions.joining import pad, stack
from tinygrad_mlp.functions.shape import along
from tinygrad_mlp.nn.arguments import check_choice, floating
from tinygrad_mlp.nn.functional.precision import in_float32
from tinygrad_mlp.ops.logic import masked, where

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "conv1d",
    "conv2d",
    "max_pool1d",
    "max_pool2d",
]

Sizes: TypeAlias = int | Sequence[int]
"""One number for all the spatial axes, or one for each."""

_MOST_SLICES = 8  # each slice costs a pass over the whole input in the backward pass


def _padded(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    return pad(x, widths, value=value) if any(widths) else x


def per_axis(name: str, sizes: Sizes, axes: int, least: int = 1) -> tuple[int, ...]:
    """A setting as one whole number for each spatial axis."""
    given = np.atleast_1d(sizes)
    if given.shape not in ((1,), (axes,)) or given.dtype.kind not in "iu" or given.min() < least:
        raise ValueError(f"{name} must be one or {axes} whole numbers from {least}, not {sizes!r}.")
    return tuple(np.broadcast_to(given, axes).tolist())


class _Window(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, length: int) -> np.ndarray:
        """The index of each element (rows) of each window (columns)."""
        starts = np.arange(0, length - self.span + 1, self.stride)
        if not len(starts):
            raise ShapeError(
                f"A window that spans {self.span} does not fit in an axis of {length}, padding "
                "included. Use a smaller kernel, more padding or a larger input."
            )
        return np.arange(0, self.span, self.dilation)[:, None] + starts

    def slices(self, x: Tensor, axis: int) -> list[Tensor]:
        """The first element of every window, then the second of every window, and so on."""
        rows = self.positions(x.shape[axis])
        return [along(x, axis, slice(row[0], row[-1] + 1, self.stride)) for row in rows]

    def cut(self, x: Tensor, axis: int, at: int) -> Tensor:
        """One place on ``axis`` for each window, and a new axis ``at`` for its elements."""
        if self.size <= _MOST_SLICES:
            return stack(self.slices(x, axis), at)
        return along(x, axis, constant(self.positions(x.shape[axis]))).movedim(axis, at)

    def largest(self, x: Tensor, axis: int) -> Tensor:
        """The first largest element of each window, or its NaN."""
        if self.size > _MOST_SLICES:
            return self.cut(x, axis, at=0).max(0).values
        best, *others = self.slices(x, axis)
        for other in others:
            best = where((other > best) | (other != other), other, best)
        return best if others else best.clone()


def _windows(axes: int, size: Sizes, stride: Sizes, dilation: Sizes) -> list[_Window]:
    settings = {"kernel_size": size, "stride": stride, "dilation": dilation}
    return list(map(_Window, *[per_axis(name, value, axes) for name, value in settings.items()]))


def conv_margins(
    padding: Sizes | str, kernel: Sequence[int], stride: Sizes, dilation: Sizes
) -> list[int]:
    """A convolution's ``padding`` as the widths that ``pad`` takes."""
    windows = _windows(len(kernel), kernel, stride, dilation)
    if isinstance(padding, str):
        check_choice("padding", padding, ("valid", "same"))
        if padding == "same" and any(window.stride > 1 for window in windows):
            raise ValueError("padding='same' needs a stride of 1. Give the padding as a number.")
        totals = [window.span - 1 if padding == "same" else 0 for window in windows]
    else:
        totals = [2 * n for n in per_axis("padding", padding, len(kernel), least=0)]
    return [n for total in reversed(totals) for n in (total // 2, total - total // 2)]


def _check_layout(layer: str, x: Tensor, axes: int) -> None:
    if x.ndim - axes not in (1, 2):
        spatial = "length" if axes == 1 else "height, width"
        raise ShapeError(
            f"{layer} needs input of shape (batch, channels, {spatial}), or one sample without "
            f"the batch axis, not {x.shape}."
        )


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
    _check_layout(f"conv{axes}d", x, axes)
    if w.ndim != axes + 2 or len(w) % groups or x.shape[-axes - 1] != w.shape[1] * groups:
        raise ShapeError(
            f"conv{axes}d got input of shape {x.shape}, with {x.shape[-axes - 1]} channels, and a "
            f"weight of shape {w.shape} in {groups} group(s). Set in_channels to match; channels "
            "come right after the batch axis, so use x[:, None] to add one, or permute."
        )
    # With channels first, all the windows of the batch form one matrix for each group.
    columns = x.transpose(0, 1) if x.ndim == axes + 2 else x[:, None]
    columns = _padded(columns, conv_margins(padding, w.shape[2:], stride, dilation))
    for i, window in enumerate(_windows(axes, w.shape[2:], stride, dilation)):
        columns = window.cut(columns, columns.ndim - axes + i, at=1 + i)
    places, depth = columns.shape[1 + axes :], math.prod(w.shape[1:])
    grouped = (groups,) if groups > 1 else ()
    out = w.reshape(*grouped, -1, depth) @ columns.reshape(*grouped, depth, math.prod(places))
    if bias is not None:
        out = out + floating(bias, w).reshape(*out.shape[:-1], 1)
    out = out.reshape(len(w), *places)
    return out.transpose(0, 1) if x.ndim == axes + 2 else out[:, 0]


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
    """Slide ``weight`` (out, in / groups, size) along ``input`` (batch, in, length)."""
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
    """Slide ``weight`` (out, in / groups, rows, columns) over (batch, in, height, width)."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


def _pool_plan(
    x: Tensor,
    axes: int,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[tuple[int, _Window, int, int]]:
    """For each axis, last first: its number, its window, and the padding before and after."""
    _check_layout("Pooling", x, axes)
    windows = _windows(axes, size, size if stride is None else stride, dilation)
    margins = per_axis("padding", padding, axes, least=0)
    plan = []
    for axis, window, margin in zip(range(x.ndim - axes, x.ndim), windows, margins, strict=True):
        if 2 * margin > window.size:
            raise ValueError(f"The padding, {margin}, must be at most half of the kernel size.")
        reach = x.shape[axis] + 2 * margin - window.span
        extra = -reach % window.stride if ceil_mode else 0
        starts_inside = reach + extra < x.shape[axis] + margin
        plan.append((axis, window, margin, margin + extra * starts_inside))
    return plan[::-1]


def _widths(x: Tensor, axis: int, before: int, after: int) -> tuple[int, ...]:
    return (0, 0) * (x.ndim - 1 - axis) + (before, after)


def _max_pool(axes: int, input: Any, *settings: Any) -> Tensor:
    x = floating(input)
    # Rows before columns: of equal values, the first in reading order takes the gradient.
    for axis, window, before, after in _pool_plan(x, axes, *settings):
        x = window.largest(_padded(x, _widths(x, axis, before, after), -math.inf), axis)
    return x


def _avg_pool(axes: int, input: Any, count_include_pad: bool, *settings: Any) -> Tensor:
    x = floating(input)
    counts = np.ones((), x.dtype)
    for axis, window, before, after in _pool_plan(x, axes, *settings):
        length = x.shape[axis]
        positions = window.positions(before + length + after) - before
        border = before if count_include_pad else 0
        counted = (positions >= -border) & (positions < length + border)
        counts = np.multiply.outer(counted.sum(0, x.dtype), counts)
        x = window.cut(_padded(x, _widths(x, axis, before, after)), axis, at=0).sum(0)
    return x / constant(counts)


@composite
def max_pool1d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value in each window of the last axis."""
    return _max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode)


@composite
def max_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value in each window of the last two axes."""
    return _max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode)


@composite
@in_float32
def avg_pool1d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of the last axis."""
    return _avg_pool(1, input, count_include_pad, kernel_size, stride, padding, 1, ceil_mode)


@composite
@in_float32
def avg_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of the last two axes."""
    return _avg_pool(2, input, count_include_pad, kernel_size, stride, padding, 1, ceil_mode)


def _averaged(x: Tensor, axis: int, size: int) -> Tensor:
    """The means of ``size`` evenly spread stretches of ``axis``."""
    length = x.shape[axis]
    if length % size == 0:
        return x.unflatten(axis, (size, length // size)).mean(axis + 1)
    edges = np.arange(size + 1)[:, None] * length
    starts, stops = edges[:-1] // size, -(-edges[1:] // size)
    places = starts + np.arange((stops - starts).max())
    trailing = (..., *[None] * (x.ndim - 1 - axis))
    stretches = along(x, axis, constant(np.minimum(places, length - 1)))
    total = masked(stretches, constant((places < stops)[trailing])).sum(axis + 1)
    return total / constant((stops - starts)[:, 0].astype(x.dtype)[trailing])


@composite
@in_float32
def adaptive_avg_pool2d(input: Any, output_size: Sizes) -> Tensor:
    """Average the last two axes down to ``output_size``, whatever their sizes."""
    x = floating(input)
    _check_layout("adaptive_avg_pool2d", x, 2)
    rows, columns = per_axis("output_size", output_size, 2)
    return _averaged(_averaged(x, x.ndim - 1, columns), x.ndim - 2, rows)
