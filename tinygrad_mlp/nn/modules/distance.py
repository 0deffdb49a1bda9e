"""Layers that compare two inputs."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.modules.configured import Configured

__all__ = ["CosineSimilarity", "PairwiseDistance"]


class _Comparison(Configured):
    def forward(self, x1: Any, x2: Any) -> Tensor:  # type: ignore[override]
        """Compare the vectors in pairs."""
        return type(self)._function(x1, x2, **self._settings())


class CosineSimilarity(_Comparison, function=F.cosine_similarity):
    """The cosine of the angle between vectors that lie along ``dim``."""

    dim: int = 1
    eps: float = 1e-8


class PairwiseDistance(_Comparison, function=F.pairwise_distance):
    """The ``p``-norm of ``x1 - x2 + eps`` along the last axis."""

    p: float = 2.0
    eps: float = 1e-6
    keepdim: bool = False
