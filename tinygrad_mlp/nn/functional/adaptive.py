"""Adaptive pooling, whose windows follow from the size of the result."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.functions.arguments import listed
from tinygrad_mlp.functions.shape import along
from tinygrad_mlp.nn.arguments import (
    check_layout,
    floating,
    per_axis,
)
from tinygrad_mlp.nn.functional.pooling import largest_and_place, places_in_channel
from tinygrad_mlp.nn.functional.precision import in_float32
from tinygrad_mlp.ops.logic import masked

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
]


def _targets(x: Tensor, axes: int, output_size: Any) -> list[tuple[int, int]]:
    """Each spatial axis, last first, with its new size. None keeps the old one."""
    check_layout("Adaptive pooling", x, axes)
    given = listed(output_size)
    if len(given) == axes:
        given = tuple(
            old if n is None else n for n, old in zip(given, x.shape[-axes:], strict=True)
        )
    return list(enumerate(per_axis("output_size", given, axes), x.ndim - axes))[::-1]


def _bins(length: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices in each of ``size`` even bins, and which count. A short bin repeats its last."""
    edges = np.arange(size + 1)[:, None] * length
    starts, stops = edges[:-1] // size, -(-edges[1:] // size)
    places = starts + np.arange((stops - starts).max())
    return np.minimum(places, stops - 1), places < stops


def _binned(x: Tensor, axis: int, size: int) -> Tensor:
    """``x`` with ``size`` bins on ``axis``, and their elements on the next."""
    length = x.shape[axis]
    if length % size == 0:
        return x.unflatten(axis, (size, length // size))
    return along(x, axis, constant(_bins(length, size)[0]))


def adaptive_average(axes: int, input: Any, output_size: Any) -> Tensor:
    """The means of evenly spread bins of the last ``axes`` axes."""
    x = floating(input)
    for axis, size in _targets(x, axes, output_size):
        counted = _bins(x.shape[axis], size)[1][(..., *[None] * (x.ndim - 1 - axis))]
        x = _binned(x, axis, size)
        if counted.all():
            x = x.mean(axis + 1)
        else:
            x = masked(x, constant(counted)).sum(axis + 1) / constant(counted.sum(1, x.dtype))
    return x


def _adaptive_max(axes: int, input: Any, output_size: Any, return_indices: bool) -> Any:
    x = floating(input)
    targets = _targets(x, axes, output_size)
    places: Any = places_in_channel(x, axes) if return_indices else None
    for axis, size in targets:
        x = _binned(x, axis, size)
        if return_indices:
            x, places = largest_and_place(x, _binned(places, axis, size), axis + 1)
        else:
            x = x.max(axis + 1).values
    return (x, places) if return_indices else x


@composite
@in_float32
def adaptive_avg_pool1d(input: Any, output_size: Any) -> Tensor:
    """Average the last axis down to ``output_size``, from any size."""
    return adaptive_average(1, input, output_size)


@composite
@in_float32
def adaptive_avg_pool2d(input: Any, output_size: Any) -> Tensor:
    """Average the last two axes down to ``output_size``, from any size."""
    return adaptive_average(2, input, output_size)


@composite
@in_float32
def adaptive_avg_pool3d(input: Any, output_size: Any) -> Tensor:
    """Average the last three axes down to ``output_size``, from any size."""
    return adaptive_average(3, input, output_size)


@composite
def adaptive_max_pool1d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    """The largest value in each of ``output_size`` bins of the last axis."""
    return _adaptive_max(1, input, output_size, return_indices)


@composite
def adaptive_max_pool2d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    """The largest value in each of ``output_size`` bins of the last two axes."""
    return _adaptive_max(2, input, output_size, return_indices)


@composite
def adaptive_max_pool3d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    """The largest value in each of ``output_size`` bins of the last three axes."""
    return _adaptive_max(3, input, output_size, return_indices)
