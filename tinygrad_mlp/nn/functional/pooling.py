"""Pooling: one number for each window."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.functions.arguments import listed
from tinygrad_mlp.functions.joining import pad
from tinygrad_mlp.nn.arguments import (
    Sizes,
    check_layout,
    floating,
    per_axis,
    whole_numbers,
)
from tinygrad_mlp.nn.functional.precision import in_float32
from tinygrad_mlp.nn.functional.sliding import MOST_SLICES, Window, padded, windows_of
from tinygrad_mlp.ops.logic import checked, masked, where

__all__ = [
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
]


def _pool_plan(
    x: Tensor,
    axes: int,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[tuple[int, Window, int, int]]:
    """For each axis, last first: its number, its window, and the padding before and after."""
    check_layout("Pooling", x, axes)
    windows = windows_of(axes, size, size if stride is None else stride, dilation)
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


def _largest(window: Window, x: Tensor, axis: int) -> Tensor:
    """The first largest element of each window, or its NaN."""
    if window.size > MOST_SLICES:
        return window.cut(x, axis, at=0).max(0).values
    # Each slice is read several times, which is quicker once it is contiguous.
    best, *others = (part.clone() for part in window.slices(x, axis))
    for other in others:
        best = where((other > best) | (other != other), other, best)
    return best


def largest_and_place(candidates: Tensor, places: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The first largest candidate along ``axis``, and its entry in ``places``."""
    best, which = candidates.max(axis)
    return best, places.take_along_dim(which.unsqueeze(axis), axis).squeeze(axis)


def places_in_channel(x: Tensor, axes: int) -> Tensor:
    """The position of each element within its channel."""
    sizes = x.shape[-axes:]
    return constant(np.arange(math.prod(sizes)).reshape(sizes)).expand(x.shape)


def _max_pool(axes: int, input: Any, return_indices: bool, *settings: Any) -> Any:
    x = floating(input)
    plan = _pool_plan(x, axes, *settings)
    places: Any = places_in_channel(x, axes) if return_indices else None
    # Rows before columns: of equal values, the first in reading order takes the gradient.
    for axis, window, before, after in plan:
        widths = _widths(x, axis, before, after)
        x = padded(x, widths, -math.inf)
        if return_indices:
            both = x, pad(places, widths, "replicate")
            candidates, places = (window.cut(each, axis, at=0) for each in both)
            x, places = largest_and_place(candidates, places, 0)
        else:
            x = _largest(window, x, axis)
    return (x, places) if return_indices else x


def _avg_pool(
    axes: int, input: Any, count_include_pad: bool, divisor: int | None, *settings: Any
) -> Tensor:
    if divisor == 0:
        raise ValueError("divisor_override must not be 0.")
    x = floating(input)
    counts = np.ones((), x.dtype)
    for axis, window, before, after in _pool_plan(x, axes, *settings):
        length = x.shape[axis]
        positions = window.positions(before + length + after) - before
        border = before if count_include_pad else 0
        counted = (positions >= -border) & (positions < length + border)
        counts = np.multiply.outer(counted.sum(0, x.dtype), counts)
        x = window.cut(padded(x, _widths(x, axis, before, after)), axis, at=0).sum(0)
    return x / (constant(counts) if divisor is None else divisor)


def _lp_pool(
    axes: int, input: Any, p: float, size: Sizes, stride: Sizes | None, ceil_mode: bool
) -> Tensor:
    if p == 0:
        raise ValueError("The norm_type of LP pooling must not be 0.")
    x = floating(input)
    if math.isinf(p):
        sign = math.copysign(1, p)
        return sign * _max_pool(axes, sign * abs(x), False, size, stride, 0, 1, ceil_mode)
    means = _avg_pool(axes, x**p, True, None, size, stride, 0, 1, ceil_mode)
    total = means * math.prod(per_axis("kernel_size", size, axes))
    return masked(total, total != 0) ** (1 / p)  # a window of zeros gets no gradient


def _max_unpool(
    axes: int,
    input: Any,
    indices: Any,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    output_size: Any,
) -> Tensor:
    x, places = floating(input), whole_numbers(indices, "The indices of max_unpool")
    check_layout("max_unpool", x, axes)
    if places.shape != x.shape:
        raise ShapeError(f"max_unpool got input of {x.shape}, but indices of {places.shape}.")
    if output_size is None:
        windows = windows_of(axes, size, size if stride is None else stride, 1)
        each = zip(x.shape[-axes:], windows, per_axis("padding", padding, axes, 0), strict=True)
        output_size = [(n - 1) * window.stride + window.size - 2 * p for n, window, p in each]
    sizes, outer = per_axis("output_size", listed(output_size)[-axes:], axes), x.shape[:-axes]
    demand = f"max_unpool got an index outside its result, {sizes}. Give it output_size"
    places = checked(places, (places >= 0) & (places < math.prod(sizes)), demand=demand)
    blank = x.new_zeros((*outer, math.prod(sizes)))
    return blank.scatter(-1, places.flatten(-axes), x.flatten(-axes)).reshape(*outer, *sizes)


@composite
def max_pool1d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window of the last axis, and its place if asked."""
    return _max_pool(1, input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


@composite
def max_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window of the last two axes, and its place if asked."""
    return _max_pool(2, input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


@composite
def max_pool3d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window of the last three axes, and its place if asked."""
    return _max_pool(3, input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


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
    return _avg_pool(1, input, count_include_pad, None, kernel_size, stride, padding, 1, ceil_mode)


@composite
@in_float32
def avg_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of the last two axes."""
    return _avg_pool(
        2, input, count_include_pad, divisor_override, kernel_size, stride, padding, 1, ceil_mode
    )


@composite
@in_float32
def avg_pool3d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of the last three axes."""
    return _avg_pool(
        3, input, count_include_pad, divisor_override, kernel_size, stride, padding, 1, ceil_mode
    )


@composite
@in_float32
def lp_pool1d(
    input: Any,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """``sum(x ** p) ** (1 / p)`` over each window of the last axis."""
    return _lp_pool(1, input, norm_type, kernel_size, stride, ceil_mode)


@composite
@in_float32
def lp_pool2d(
    input: Any,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """``sum(x ** p) ** (1 / p)`` over each window of the last two axes."""
    return _lp_pool(2, input, norm_type, kernel_size, stride, ceil_mode)


@composite
@in_float32
def lp_pool3d(
    input: Any,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """``sum(x ** p) ** (1 / p)`` over each window of the last three axes."""
    return _lp_pool(3, input, norm_type, kernel_size, stride, ceil_mode)


@composite
def max_unpool1d(
    input: Any,
    indices: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Any = None,
) -> Tensor:
    """Zeros, with each value at the place that ``max_pool1d`` took it from."""
    return _max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


@composite
def max_unpool2d(
    input: Any,
    indices: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Any = None,
) -> Tensor:
    """Zeros, with each value at the place that ``max_pool2d`` took it from."""
    return _max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


@composite
def max_unpool3d(
    input: Any,
    indices: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Any = None,
) -> Tensor:
    """Zeros, with each value at the place that ``max_pool3d`` took it from."""
    return _max_unpool(3, input, indices, kernel_size, stride, padding, output_size)
