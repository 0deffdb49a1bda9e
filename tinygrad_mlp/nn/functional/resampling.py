"""Resizing images, and moving their pixels between channels and space."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.functions.arguments import listed
from tinygrad_mlp.functions.shape import along
from tinygrad_mlp.nn.arguments import (
    check_choice,
    floating,
    per_axis,
)
from tinygrad_mlp.nn.functional.adaptive import adaptive_average
from tinygrad_mlp.nn.functional.precision import in_float32

__all__ = [
    "channel_shuffle",
    "interpolate",
    "pixel_shuffle",
    "pixel_unshuffle",
    "upsample",
    "upsample_bilinear",
    "upsample_nearest",
]


#: The number of spatial axes that each mode is for. None is any.
_MODES = {
    "nearest": None,
    "nearest-exact": None,
    "area": None,
    "linear": 1,
    "bilinear": 2,
    "bicubic": 2,
    "trilinear": 3,
}


def cubic(distance: Any, a: float = -0.75) -> Any:
    """The weight of a sample at a ``distance`` from 0 to 2, in cubic convolution (Keys, 1981)."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, far)


def _nearest(x: Tensor, axis: int, size: int, step: float, exact: bool) -> Tensor:
    length = x.shape[axis]
    # For images alone, PyTorch ignores a factor that was rounded to one of these sizes.
    if x.ndim == 4 and size in (length, 2 * length) and not exact:
        step = length / size
    # In float32, so that a position on the edge between two pixels falls as it does in PyTorch.
    positions = (np.arange(size, dtype=np.float32) + 0.5 * exact) * np.float32(step)
    indices = np.minimum(positions.astype(np.int64), length - 1)
    if size % length or not np.array_equal(indices, np.arange(size) // (size // length)):
        return along(x, axis, constant(indices))
    shape = (*x.shape[: axis + 1], size // length, *x.shape[axis + 1 :])
    return x.unsqueeze(axis + 1).expand(shape).clone().flatten(axis, axis + 1)


def _taps(length: int, size: int, step: float, is_cubic: bool, aligned: bool) -> tuple[Any, Any]:
    """The indices (rows) that each new element (columns) is mixed from, and their weights."""
    positions: Any = np.arange(size) * step if aligned else (np.arange(size) + 0.5) * step - 0.5
    if not is_cubic:
        positions = np.arange(float(size)) if size == length else positions.clip(0, length - 1)
    reach = 2 if is_cubic else 1
    indices = np.floor(positions) + np.arange(1 - reach, 1 + reach)[:, None]
    distances = abs(indices - positions)
    return indices, cubic(distances) if is_cubic else 1 - distances


def _antialiased_taps(length: int, size: int, step: float, is_cubic: bool) -> tuple[Any, Any]:
    """As ``_taps``, with the filter stretched over all the elements that a new one replaces."""
    centres, width = (np.arange(size) + 0.5) * step, max(step, 1)
    reach = 2 if is_cubic else 1
    starts = np.floor(centres - reach * width + 0.5)
    indices = starts + np.arange(math.ceil(2 * reach * width))[:, None]
    distances = abs(indices + 0.5 - centres) / width
    weights = cubic(distances, -0.5) if is_cubic else 1 - distances
    weights *= (distances < reach) & (indices >= 0) & (indices < length)
    return indices, weights / weights.sum(0)


def _sizes_and_steps(
    lengths: tuple[int, ...], size: Any, scale_factor: Any, recompute: bool | None
) -> list[tuple[int, float]]:
    """For each spatial axis: its new size, and the old elements from one new one to the next."""
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate needs either size or scale_factor.")
    if size is None:
        factors = [float(factor) for factor in listed(scale_factor)]
        factors *= len(lengths) if len(factors) == 1 else 1
        if len(factors) != len(lengths):
            raise ValueError(f"scale_factor must be one or {len(lengths)} numbers: {scale_factor}.")
        size = [math.floor(n * factor) for n, factor in zip(lengths, factors, strict=True)]
    sizes = per_axis("The new size", size, len(lengths))
    if scale_factor is None or recompute:
        return [(new, old / new) for new, old in zip(sizes, lengths, strict=True)]
    return [(new, 1 / factor) for new, factor in zip(sizes, factors, strict=True)]


@composite
@in_float32
def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the axes after (batch, channels), to ``size`` or by ``scale_factor``.

    ``mode`` is "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic" or "trilinear".
    With ``align_corners``, the centres of the corner pixels stay in place, and not their edges.
    """
    check_choice("mode", mode, _MODES)
    x = _movable(input) if "nearest" in mode else floating(input)
    axes = x.ndim - 2
    if axes not in (1, 2, 3) or _MODES[mode] not in (None, axes) or 0 in x.shape[2:]:
        raise ShapeError(
            f"interpolate in mode {mode!r} needs (batch, channels) and {_MODES[mode] or '1 to 3'} "
            f"more axes that are not empty, but got shape {x.shape}."
        )
    if align_corners is not None and _MODES[mode] is None:
        raise ValueError(f"Mode {mode!r} has no align_corners. Leave it out.")
    if antialias and _MODES[mode] != 2:
        raise ValueError(f"antialias is for the modes 'bilinear' and 'bicubic', not {mode!r}.")
    plan = _sizes_and_steps(x.shape[2:], size, scale_factor, recompute_scale_factor)
    if mode == "area":
        return adaptive_average(axes, x, [new for new, _ in plan])
    for axis, (new, step) in reversed(list(enumerate(plan, 2))):
        length = x.shape[axis]
        if "nearest" in mode:
            x = _nearest(x, axis, new, step, mode == "nearest-exact")
            continue
        if align_corners or (antialias and new == length):
            step = (length - 1) / (new - 1) if new > 1 else 0
        if antialias:
            indices, weights = _antialiased_taps(length, new, step, mode == "bicubic")
        else:
            indices, weights = _taps(length, new, step, mode == "bicubic", bool(align_corners))
        samples = along(x, axis, constant(indices.clip(0, length - 1).astype(np.int64)))
        weights = weights.astype(x.dtype)[(..., *[None] * (x.ndim - 1 - axis))]
        x = (samples * constant(weights)).sum(axis)
    return x


def upsample(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """An older name of ``interpolate``."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(input: Any, size: Any = None, scale_factor: Any = None) -> Tensor:
    """``interpolate`` in the mode "nearest"."""
    return interpolate(input, size, scale_factor)


def upsample_bilinear(input: Any, size: Any = None, scale_factor: Any = None) -> Tensor:
    """``interpolate`` in the mode "bilinear", with ``align_corners=True``."""
    return interpolate(input, size, scale_factor, "bilinear", True)


def _movable(input: Any) -> Tensor:
    """A Tensor of any dtype as it is, and other data as floats."""
    return input if isinstance(input, Tensor) else floating(input)


@composite
def pixel_shuffle(input: Any, upscale_factor: int) -> Tensor:
    """From (..., channels × r², height, width) to (..., channels, height × r, width × r)."""
    x, r = _movable(input), upscale_factor
    if x.ndim < 3 or r < 1 or x.shape[-3] % r**2:
        raise ShapeError(f"pixel_shuffle needs channels that {r}² divides, but got {x.shape}.")
    blocks = x.unflatten(-3, (x.shape[-3] // r**2, r, r)).movedim((-4, -3), (-3, -1))
    return blocks.clone().flatten(-2).flatten(-3, -2)


@composite
def pixel_unshuffle(input: Any, downscale_factor: int) -> Tensor:
    """The inverse of ``pixel_shuffle``."""
    x, r = _movable(input), downscale_factor
    if x.ndim < 3 or r < 1 or x.shape[-2] % r or x.shape[-1] % r:
        raise ShapeError(f"pixel_unshuffle needs an image that {r} divides, but got {x.shape}.")
    blocks = x.reshape(*x.shape[:-2], x.shape[-2] // r, r, x.shape[-1] // r, r)
    return blocks.movedim((-3, -1), (-4, -3)).clone().flatten(-5, -3)


@composite
def channel_shuffle(input: Any, groups: int) -> Tensor:
    """Interleave ``groups`` runs of channels (axis 1)."""
    x = _movable(input)
    if x.ndim < 3 or groups < 1 or x.shape[1] % groups:
        raise ShapeError(f"channel_shuffle needs channels that {groups} divides: {x.shape}.")
    return x.unflatten(1, (groups, x.shape[1] // groups)).transpose(1, 2).clone().flatten(1, 2)
