"""The dense layer, embeddings, dropout, and layers that only rearrange."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.shape import flatten, unflatten
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn import init
from tinygrad_mlp.nn.arguments import check_fraction, floating
from tinygrad_mlp.nn.functional.layers import padding_row
from tinygrad_mlp.nn.layers.configured import Configured
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.parameter import Parameter, filled

__all__ = ["Dropout", "Embedding", "Flatten", "Identity", "Lambda", "Linear", "Unflatten"]


class Weighted(Module):
    """A layer with a weight whose first axis is its outputs, and perhaps a bias for each."""

    def __init__(self, shape: tuple[int, ...], bias: bool, device: Any, dtype: Any) -> None:
        self.weight = Parameter(filled(shape, 0, device, dtype))
        self.bias: Any = Parameter(filled(shape[:1], 0, device, dtype)) if bias else None
        Weighted.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Draw the weight and the bias uniformly from ``±1 / sqrt(fan_in)``."""
        bound = 1 / math.sqrt(init.fans(self.weight)[0])
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        """The settings, and whether there is a bias."""
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class Linear(Weighted):
    """A layer of neurons before their activation: ``x @ weight.T + bias``."""

    _shown = ("in_features", "out_features")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__((out_features, in_features), bias, device, dtype)
        self.in_features, self.out_features = int(in_features), int(out_features)

    def forward(self, input: Any) -> Tensor:
        """Map the last axis from ``in_features`` to ``out_features``."""
        return F.linear(input, self.weight, self.bias)


class Embedding(Module):
    """A learnt vector for each whole number. That of ``padding_idx`` starts and stays at zero."""

    _shown = ("num_embeddings", "embedding_dim", "padding_idx")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.weight = Parameter(filled((num_embeddings, embedding_dim), 0, device, dtype))
        self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None
    ) -> Embedding:
        """An embedding with a copy of the rows of ``embeddings``."""
        weight = Parameter(floating(embeddings).clone(), requires_grad=not freeze)
        rows, size = weight.shape
        layer = cls(rows, size, padding_idx)
        layer.weight = weight
        return layer

    def reset_parameters(self) -> None:
        """Draw the vectors from the standard normal distribution."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            with no_grad():
                self.weight[self.padding_idx] = 0

    def forward(self, input: Any) -> Tensor:
        """The vector of each index, on a new last axis."""
        return F.embedding(input, self.weight, self.padding_idx)


class Dropout(Configured):
    """In training, zero each element with probability ``p`` and scale up the rest."""

    _shown = ("p",)

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_fraction("The dropout probability", p)
        self.p, self.inplace = p, inplace

    def forward(self, input: Any) -> Tensor:
        """Drop elements, unless the module is in eval mode."""
        return F.dropout(input, self.p, self.training, self.inplace)


class Identity(Module):
    """Pass the input on. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        """The input itself."""
        return input


class Lambda(Module):
    """A function of one tensor as a module, for use in ``Sequential``."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        self.function = function

    def forward(self, input: Any) -> Any:
        """Apply the function."""
        return self.function(as_tensor(input))

    def extra_repr(self) -> str:
        """The name of the function."""
        return getattr(self.function, "__name__", type(self.function).__name__)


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
