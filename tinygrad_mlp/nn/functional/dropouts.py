"""Dropout of single elements, and of whole channels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.generator import default_generator
from tinygrad_mlp.nn.arguments import (
    check_fraction,
    floating,
)
from tinygrad_mlp.nn.functional.activations import delivered
from tinygrad_mlp.ops.logic import masked, where

__all__ = [
    "alpha_dropout",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "feature_alpha_dropout",
]


def _drop(
    input: Any, p: float, training: bool, inplace: bool, shared: int, fill: Callable[..., Tensor]
) -> Tensor:
    """The last ``shared`` axes are dropped together. ``fill(x, kept, p)`` gives the result."""
    check_fraction("The dropout probability", p)
    x = floating(input)
    if not training or p == 0:
        return x
    shape = x._array.shape[: x.ndim - shared] + (1,) * shared
    kept = default_generator.uniform(shape, np.dtype(np.float32)) >= p
    return delivered(fill(x, kept, p), input, inplace)


def _with_zeros(x: Tensor, kept: Tensor, p: float) -> Tensor:
    return masked(x, kept) * (1 / (1 - p) if p < 1 else 0)


def _with_selu_floor(x: Tensor, kept: Tensor, p: float) -> Tensor:
    floor = -1.7580993408473766  # selu(-inf)
    scale = ((1 - p) * (1 + p * floor**2)) ** -0.5 if p < 1 else 0
    return (where(kept, x, floor) - p * floor) * scale


def _drop_channels(axes: int, input: Any, p: float, training: bool, inplace: bool) -> Tensor:
    ndim = as_tensor(input).ndim
    if ndim < 2 or (axes == 1 and ndim > 3):
        raise ShapeError(f"dropout{axes}d needs channels and {axes} more axes, not {ndim} in all.")
    # As in PyTorch, dropout2d always takes the first axis for the batch.
    has_batch = axes == 2 or ndim == axes + 2
    return _drop(input, p, training, inplace, ndim - 1 - has_batch, _with_zeros)


@composite
def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability ``p``, and scale the rest to keep the mean."""
    return _drop(input, p, training, inplace, 0, _with_zeros)


@composite
def dropout1d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """``dropout`` of whole channels of (batch, channels, length)."""
    return _drop_channels(1, input, p, training, inplace)


@composite
def dropout2d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """``dropout`` of whole channels of (batch, channels, height, width)."""
    return _drop_channels(2, input, p, training, inplace)


@composite
def dropout3d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """``dropout`` of whole channels of (batch, channels, depth, height, width)."""
    return _drop_channels(3, input, p, training, inplace)


@composite
def alpha_dropout(
    input: Any, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """The dropout for SELU, which keeps mean 0 and variance 1 (Klambauer et al., 2017)."""
    return _drop(input, p, training, inplace, 0, _with_selu_floor)


@composite
def feature_alpha_dropout(
    input: Any, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """``alpha_dropout`` of whole channels (axis 1)."""
    return _drop(input, p, training, inplace, max(as_tensor(input).ndim - 2, 0), _with_selu_floor)
