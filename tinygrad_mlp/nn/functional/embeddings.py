"""Looking up the rows of a table."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.functions.creation import zeros
from tinygrad_mlp.nn.arguments import (
    check_choice,
    floating,
    whole_numbers,
)
from tinygrad_mlp.ops.indexing import check_range
from tinygrad_mlp.ops.logic import checked, where

__all__ = ["embedding", "embedding_bag"]


def padding_row(padding_idx: int, rows: int) -> int:
    """``padding_idx`` counted from the first row."""
    if not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx {padding_idx} is not one of the {rows} embeddings.")
    return padding_idx % rows


def _uses(indices: Tensor, rows: int) -> Tensor:
    """How many times each row is named."""
    flat = indices.flatten()
    return zeros(rows, dtype=np.int64).index_add(0, flat, flat.new_ones(flat.shape))


@no_grad()
def _limit_norms(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> None:
    norms = table.norm(norm_type, 1, keepdim=True)
    too_long = (norms > max_norm) & (_uses(indices, len(table)) > 0)[:, None]
    assign(table, where(too_long, table * (max_norm / (norms + 1e-7)), table))


@composite
def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of ``weight`` that ``input`` names. Row ``padding_idx`` gets no gradient.

    Named rows longer than ``max_norm`` are first shortened, in place. The gradient is dense,
    whatever ``sparse`` says.
    """
    table = as_tensor(weight)
    if table.ndim != 2:
        raise ShapeError(f"embedding needs a weight of shape (rows, size), not {table.shape}.")
    indices = whole_numbers(input, "The indices of an embedding")
    indices = check_range(indices, size=len(table), what="embedding index")
    if max_norm is not None:
        _limit_norms(table, indices, max_norm, norm_type)
    rows = table[indices]
    if scale_grad_by_freq:
        fixed = rows.detach()
        rows = fixed + (rows - fixed) / _uses(indices, len(table))[indices][..., None]
    if padding_idx is None:
        return rows if indices.ndim else rows.clone()  # one index selects a view
    return where((indices == padding_row(padding_idx, len(table)))[..., None], rows.detach(), rows)


def _bags(indices: Tensor, offsets: Any) -> tuple[Tensor, int]:
    """The bag of each index, and the number of bags."""
    if indices.ndim == 2 and offsets is None:
        return constant(np.arange(len(indices)).repeat(indices.shape[1])), len(indices)
    if indices.ndim != 1 or offsets is None or as_tensor(offsets).ndim != 1:
        raise ShapeError(
            "embedding_bag needs a matrix with a row for each bag, or a vector and a vector of "
            f"offsets, but got shape {indices.shape} with{'out' * (offsets is None)} offsets."
        )
    starts = whole_numbers(offsets, "The offsets of embedding_bag")
    in_order = (starts[:1] == 0).all() & (starts[:-1] <= starts[1:]).all()
    starts = checked(starts, in_order, demand="The offsets must start at 0, and never decrease")
    starts = check_range(starts, size=len(indices) + 1, what="offset")
    return _uses(starts, len(indices) + 1)[:-1].cumsum(0) - 1, len(starts)


@composite
def embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the embeddings in each bag. An empty bag gives zeros.

    A bag is a row of ``input``, or the part of a vector from one of ``offsets`` to the next.
    """
    check_choice("mode", mode, ("sum", "mean", "max"))
    indices, table = whole_numbers(input, "The indices of an embedding"), floating(weight)
    bags, count = _bags(indices, offsets)
    flat = indices.flatten()
    rows = embedding(flat, table, None, max_norm, norm_type, scale_grad_by_freq)
    if per_sample_weights is not None:
        factors = floating(per_sample_weights, table)
        if mode != "sum" or factors.shape != indices.shape:
            raise ValueError(f"per_sample_weights needs mode='sum' and the shape {indices.shape}.")
        rows = rows * factors.flatten()[:, None]
    if padding_idx is not None:  # into a spare bag
        bags = where(flat == padding_row(padding_idx, len(table)), count, bags)
    out, sizes = rows.new_zeros((count + 1, table.shape[1])), _uses(bags, count + 1)[:, None]
    if mode == "max":
        out = out.scatter_reduce(
            0, bags[:, None].expand(rows.shape), rows, "amax", include_self=False
        )
    else:
        out = out.index_add(0, bags, rows)
    out = out / sizes.clamp_min(1) if mode == "mean" else out
    return out[: count - 1 if include_last_offset and offsets is not None else count]
