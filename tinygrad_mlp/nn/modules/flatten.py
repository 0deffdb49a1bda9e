"""Layers that merge and split axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.shape import flatten, unflatten
from tinygrad_mlp.nn.modules.configured import Configured

__all__ = ["Flatten", "Unflatten"]


class Flatten(Configured, function=flatten):
    """Merge the axes from ``start_dim`` to ``end_dim``: by default, all but the batch."""

    start_dim: int = 1
    end_dim: int = -1


class Unflatten(Configured):
    """Split the axis ``dim`` into several."""

    dim: int
    unflattened_size: Sequence[int]

    def forward(self, input: Any) -> Tensor:
        """Split the axis."""
        return unflatten(input, self.dim, self.unflattened_size)
