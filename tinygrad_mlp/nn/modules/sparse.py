"""Embeddings. As all gradients here are dense, ``sparse=True`` changes nothing."""

from __future__ import annotations

from typing import Any, Self

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn import init
from tinygrad_mlp.nn.arguments import (
    floating,
)
from tinygrad_mlp.nn.functional.embeddings import padding_row
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.parameter import Parameter, filled

__all__ = ["Embedding", "EmbeddingBag"]


class _Table(Module):
    """A row of weights for each whole number."""

    _shown = ("num_embeddings", "embedding_dim", "padding_idx")
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False

    def __init__(
        self, shape: tuple[int, int], padding_idx: int | None, weight: Any, device: Any, dtype: Any
    ) -> None:
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, shape[0])
        self.weight = Parameter(filled(shape, 0, device, dtype) if weight is None else weight)
        if self.weight.shape != shape:
            raise ShapeError(f"The weight has shape {self.weight.shape}, and not {shape}.")
        if weight is None:
            _Table.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Draw the vectors from the standard normal distribution."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            with no_grad():
                self.weight[self.padding_idx] = 0

    @classmethod
    def _holding(cls: Any, embeddings: Any, freeze: bool, **settings: Any) -> Any:
        weight = floating(embeddings).detach().clone()
        if weight.ndim != 2:
            raise ShapeError(f"The embeddings must be a matrix, not of shape {weight.shape}.")
        return cls(*weight.shape, _weight=weight, **settings).requires_grad_(not freeze)

    def _settings(self) -> dict[str, Any]:
        names = "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq"
        return {name: getattr(self, name) for name in names}


class Embedding(_Table):
    """A learnt vector for each whole number. That of ``padding_idx`` starts and stays at zero."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Any = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__((num_embeddings, embedding_dim), padding_idx, _weight, device, dtype)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.weight.requires_grad = not _freeze

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """An embedding with a copy of the rows of ``embeddings``."""
        return cls._holding(
            embeddings,
            freeze,
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
        )

    def forward(self, input: Any) -> Tensor:
        """The vector of each index, on a new last axis."""
        return F.embedding(input, self.weight, **self._settings())


class EmbeddingBag(_Table):
    """The sum, mean or maximum of the embeddings in each bag. See ``F.embedding_bag``."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Any = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__((num_embeddings, embedding_dim), padding_idx, _weight, device, dtype)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """A layer with a copy of the rows of ``embeddings``."""
        return cls._holding(
            embeddings,
            freeze,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            mode=mode,
            sparse=sparse,
            include_last_offset=include_last_offset,
            padding_idx=padding_idx,
        )

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        """One vector for each bag."""
        return F.embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            **self._settings(),
        )
