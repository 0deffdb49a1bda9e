"""Reading an image at computed positions, as a spatial transformer does."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.nn.arguments import (
    check_choice,
    floating,
    per_axis,
)
from tinygrad_mlp.nn.functional.precision import in_float32
from tinygrad_mlp.nn.functional.resampling import cubic
from tinygrad_mlp.ops.logic import masked, where

__all__ = ["affine_grid", "grid_sample"]


def _clipped(position: Tensor, length: int) -> Tensor:
    return where(position <= 0, 0, where(position >= length - 1, length - 1, position))


def _within(position: Tensor, length: int, padding_mode: str, aligned: bool) -> Tensor:
    """A position outside the image, moved to the one inside that ``padding_mode`` gives it."""
    if padding_mode == "reflection":
        edge, span = (0, length - 1) if aligned else (-0.5, length)
        if span:
            position = edge + span - abs(abs(position - edge) % (2 * span) - span)
    return position if padding_mode == "zeros" else _clipped(position, length)


def _taps(
    coordinate: Tensor, length: int, mode: str, padding_mode: str, aligned: bool
) -> list[tuple[Tensor, Any]]:
    """Along one axis: the pixels that are mixed, and their weights."""
    half = (coordinate + 1) / 2
    position = half * (length - 1) if aligned else half * length - 0.5
    if mode == "bicubic":
        start = position.detach().floor()
        pixels = [start + offset for offset in (-1, 0, 1, 2)]
        distances = [position - pixel for pixel in pixels[:2]] + [
            pixel - position for pixel in pixels[2:]
        ]
        inside = [_within(pixel, length, padding_mode, aligned) for pixel in pixels]
        return list(zip(inside, map(cubic, distances), strict=True))
    position = _within(position, length, padding_mode, aligned)
    if mode == "nearest":
        return [(position.detach().round(), 1 + 0 * position)]
    start = position.detach().floor()
    return [(start, start + 1 - position), (start + 1, position - start)]


@composite
@in_float32
def grid_sample(
    input: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """``input`` (batch, channels, height, width) at the points ``grid`` (batch, rows, columns, 2).

    A point is (x, y), and the image spans -1 to 1. Volumes take (x, y, z). ``mode`` is "bilinear",
    "nearest" or "bicubic", and ``padding_mode`` is "zeros", "border" or "reflection".
    """
    check_choice("mode", mode, ("bilinear", "nearest", "bicubic"))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    x = floating(input)
    points, axes = floating(grid, x), x.ndim - 2
    if axes not in (2, 3) or (points.ndim, len(points), points.shape[-1]) != (x.ndim, len(x), axes):
        raise ShapeError(
            f"grid_sample got input of shape {x.shape} and a grid of {points.shape}. It needs "
            "(batch, channels, height, width) and (batch, rows, columns, 2), or their 3-d forms."
        )
    lengths, taps = x.shape[2:], []
    for coordinate, length in zip(points.unbind(-1)[::-1], lengths, strict=True):
        found = _taps(coordinate, length, mode, padding_mode, bool(align_corners))
        taps.append([_guarded(pixel, weight, length) for pixel, weight in found])
    image, batch = x.movedim(1, -1), constant(np.arange(len(x)).reshape(-1, *[1] * axes))
    terms = []
    for corner in itertools.product(*taps):
        indices, weights, insides = zip(*corner, strict=True)
        values = masked(
            image[(batch, *indices)], functools.reduce(operator.and_, insides)[..., None]
        )
        terms.append(values * functools.reduce(operator.mul, weights)[..., None])
    return functools.reduce(operator.add, terms).movedim(-1, 1).contiguous()


def _guarded(pixel: Tensor, weight: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """An index that is safe to read, its weight, and whether the pixel is inside the image."""
    inside = (pixel >= 0) & (pixel <= length - 1)
    return masked(pixel, inside).astype(np.int64), weight, inside


@composite
def affine_grid(theta: Any, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for ``grid_sample`` that moves an image of ``size`` by the matrices ``theta``.

    ``theta`` is (batch, 2, 3) for images, and (batch, 3, 4) for volumes.
    """
    matrices, axes = floating(theta), len(size) - 2
    if axes not in (2, 3) or matrices.shape != (size[0], axes, axes + 1):
        raise ShapeError(
            f"affine_grid got theta of shape {matrices.shape} for the size {tuple(size)}. It needs "
            "(batch, 2, 3) for (batch, channels, height, width), or their 3-d forms."
        )
    lengths = per_axis("size", tuple(size[2:]), axes)
    ticks = [
        np.linspace(-1, 1, n) * (n - 1) / (max(n - 1, 1) if align_corners else n) for n in lengths
    ]
    points = np.stack([*np.meshgrid(*ticks, indexing="ij")[::-1], np.ones(lengths)], -1)
    flat = constant(points.reshape(-1, axes + 1).astype(matrices.dtype))
    return (flat @ matrices.mT).reshape(len(matrices), *lengths, axes)
