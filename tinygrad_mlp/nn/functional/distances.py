"""How near vectors are to each other."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.functions.registry import with_keywords
from tinygrad_mlp.nn.arguments import (
    floating,
)
from tinygrad_mlp.nn.functional.normalization import normalize
from tinygrad_mlp.ops.reductions import widened

__all__ = ["cosine_similarity", "pairwise_distance", "pdist"]


@with_keywords
@composite
def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors that lie along ``dim``."""
    a, b = floating(x1), floating(x2)
    shape = np.broadcast_shapes(a.shape, b.shape)
    first, second = (normalize(widened(x).expand(shape), 2, dim, eps) for x in (a, b))
    return (first * second).sum(dim).astype(np.result_type(a.dtype, b.dtype))


@composite
def pairwise_distance(
    x1: Any, x2: Any, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The ``p``-norm of ``x1 - x2 + eps`` along the last axis."""
    return (floating(x1) - floating(x2) + eps).norm(p, -1, keepdim)


@composite
def pdist(input: Any, p: float = 2) -> Tensor:
    """The distance between each two rows: the upper triangle of ``cdist(x, x)``, row by row."""
    x = floating(input)
    if x.ndim != 2:
        raise ShapeError(f"pdist needs a matrix, not shape {x.shape}.")
    first, second = map(constant, np.triu_indices(len(x), 1))
    return (x[first] - x[second]).norm(p, -1)
