"""The dense layer, dropout, embeddings and attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import FLOATS
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.functions.generator import default_generator
from tinygrad_mlp.nn.arguments import check_fraction, floating, whole_numbers
from tinygrad_mlp.nn.functional.activations import delivered
from tinygrad_mlp.ops import linalg
from tinygrad_mlp.ops.indexing import check_range
from tinygrad_mlp.ops.logic import masked, where
from tinygrad_mlp.ops.reductions import widened

__all__ = ["dropout", "embedding", "identity", "linear", "scaled_dot_product_attention"]


def identity(input: Any) -> Any:
    """``input`` itself."""
    return input


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """``input @ weight.T + bias``: each row of ``weight`` belongs to one neuron."""
    if not (isinstance(weight, Tensor) and weight._array.dtype in FLOATS):
        weight = floating(weight)
    dtype, sizes = weight._array.dtype, weight._array.shape
    x = as_tensor(input, dtype)
    bias = None if bias is None else as_tensor(bias, dtype)
    shape = x._array.shape
    fits = len(sizes) == 2 and shape and shape[-1] == sizes[1]
    if not fits or (bias is not None and bias._array.shape != sizes[:1]):
        raise _linear_error(shape, sizes, bias)
    if len(shape) == 2 and bias is not None:
        return apply(linalg.linear, x, weight, bias)
    return linear_(x, weight, bias)


@composite
def linear_(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The cases of ``linear`` that take several ops. Pictures show them as one."""
    rows = x.reshape(math.prod(x.shape[:-1]), weight.shape[1])
    out = rows @ weight.T if bias is None else apply(linalg.linear, rows, weight, bias)
    return out.reshape(*x.shape[:-1], weight.shape[0])


def _linear_error(shape: tuple[int, ...], sizes: tuple[int, ...], bias: Any) -> ShapeError:
    if len(sizes) != 2 or shape[-1:] == sizes[1:]:
        return ShapeError(
            "linear needs a weight of shape (out, in) and a bias of shape (out,), not "
            f"{sizes} and {getattr(bias, 'shape', None)}."
        )
    if sizes[1] == 1 and len(shape) < 2:
        fix = "Make it a column, with x.reshape(-1, 1)."
    elif len(shape) > 2 and math.prod(shape[1:]) == sizes[1]:
        fix = "Put nn.Flatten() in front of the layer."
    elif len(shape) == 2 and shape[0] == sizes[1]:
        fix = f"Samples go in rows: pass x.T, or set in_features={shape[-1]}."
    else:
        fix = f"Set in_features={shape[-1]}, or fix what comes before." if shape else ""
    return ShapeError(
        f"Linear(in_features={sizes[1]}, out_features={sizes[0]}) got input of shape {shape}, "
        f"whose last size must be {sizes[1]}. {fix}".strip()
    )


@composite
def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability ``p``, and scale the rest to keep the mean."""
    check_fraction("The dropout probability", p)
    x = floating(input)
    if not training or p == 0:
        return x
    kept = default_generator.uniform(x.shape, np.dtype(np.float32)) >= p
    return delivered(masked(x, kept) * (1 / (1 - p) if p < 1 else 0), input, inplace)


def padding_row(padding_idx: int, rows: int) -> int:
    """``padding_idx`` counted from the first row."""
    if not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx {padding_idx} is not one of the {rows} embeddings.")
    return padding_idx % rows


@composite
def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Tensor:
    """The rows of ``weight`` that ``input`` names. Row ``padding_idx`` gets no gradient."""
    table = as_tensor(weight)
    if table.ndim != 2:
        raise ShapeError(f"embedding needs a weight of shape (rows, size), not {table.shape}.")
    indices = whole_numbers(input, "The indices of an embedding")
    rows = table[check_range(indices, size=len(table), what="embedding index")]
    if padding_idx is None:
        return rows if indices.ndim else rows.clone()  # one index selects a view
    return where((indices == padding_row(padding_idx, len(table)))[..., None], rows.detach(), rows)


@composite
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """``softmax(query @ key.mT * scale + mask) @ value``, over the last two axes.

    A boolean ``attn_mask`` is True where attention is allowed; a float one is added.
    """
    query = floating(query)
    q = widened(query)
    scores = q @ floating(key, q).mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if is_causal:
        scores = where(constant(np.tri(*scores.shape[-2:], dtype=bool)), scores, -math.inf)
    if attn_mask is not None:
        mask = as_tensor(attn_mask)
        if mask.dtype.kind not in "bf":
            raise TypeError("attn_mask must be boolean (True to attend) or floats to add.")
        boolean = mask.dtype == bool
        scores = where(mask, scores, -math.inf) if boolean else scores + mask.astype(q.dtype)
    return (dropout(scores.softmax(-1), dropout_p) @ floating(value, q)).astype(query.dtype)
