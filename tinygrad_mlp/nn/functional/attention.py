"""Attention (Vaswani et al., 2017). A query whose keys are all masked gets zeros."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import active_replayer, active_trace
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.functions.joining import cat
from tinygrad_mlp.nn.arguments import (
    floating,
)
from tinygrad_mlp.nn.functional.dropouts import dropout
from tinygrad_mlp.nn.functional.layers import linear
from tinygrad_mlp.nn.functional.sliding import padded
from tinygrad_mlp.ops.logic import where
from tinygrad_mlp.ops.reductions import widened
from tinygrad_mlp.support.locks import load

__all__ = ["multi_head_attention_forward", "scaled_dot_product_attention"]


MOST_SCORES = 1 << 21
"""Eager attention works on blocks of up to this many scores, which stay in the cache."""

LONG = 1024
"""From this many keys on, a block's scores are not kept but computed again in the backward pass."""


def _not_later(queries: int, keys: int, *, first: int = 0) -> Tensor:
    """The causal mask: True where a key comes no later than the query. Those start at ``first``."""
    rows, columns = (np.arange(n, dtype=np.int32) for n in (queries, keys))
    return constant(first + rows[:, None]) >= constant(columns)


def _shares(
    q: Tensor,
    k: Tensor,
    masks: Iterable[Tensor],
    dropout_p: float,
    causal_from: int | None,
    scale: float | None,
) -> Tensor:
    """How much each query takes of each value. A boolean mask is True where it may take any.

    For causal attention, ``causal_from`` is the position of the first query.
    """
    scores = q @ k.mT if scale is None else q @ k.mT * scale
    if causal_from is not None:
        scores = where(_not_later(*scores.shape[-2:], first=causal_from), scores, -math.inf)
    for mask in masks:
        if mask.dtype.kind not in "bf":
            raise TypeError(
                f"An attention mask must be boolean or floats to add, not {mask.dtype}."
            )
        boolean = mask.dtype == bool
        scores = where(mask, scores, -math.inf) if boolean else scores + mask.astype(q.dtype)
    return dropout(scores.softmax(-1), dropout_p)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: list[Tensor],
    dropout_p: float,
    is_causal: bool,
    scale: float,
) -> Tensor:
    """Attention, whose shares are not wanted. The compiler divides the plain ops up itself."""
    causal_from, is_eager = (
        0 if is_causal else None,
        not (active_trace.get() or active_replayer.get()),
    )
    if not is_eager or min(q.ndim, k.ndim, v.ndim) < 2:
        return _shares(q, k, masks, dropout_p, causal_from, scale) @ v
    return _by_blocks([q * scale, k, v, *masks], dropout_p, causal_from)


def _by_blocks(
    tensors: list[Tensor], dropout_p: float, causal_from: int | None, is_part: bool = False
) -> Tensor:
    """Attention on scaled queries, keys, values and masks, with memory in proportion to theirs.

    The blocks follow the order of the scores, so dropout draws what it would for the whole.
    """
    q, k, v, *masks = tensors

    def whole() -> Tensor:
        return _shares(q, k, masks, dropout_p, causal_from, None) @ v

    sizes = _rows_of_scores(q, k, masks)
    count = math.prod(sizes) * k.shape[-2]
    if count <= MOST_SCORES or max(sizes) == 1:
        if not is_part or k.shape[-2] < LONG:
            return whole()
        return load("tinygrad_mlp").checkpoint(whole, use_reentrant=False)
    axis, size = next((i - len(sizes) - 1, n) for i, n in enumerate(sizes) if n > 1)
    step, blocks = max(MOST_SCORES * size // count, 1), []
    for start in range(0, size, step):
        block = [
            x.narrow(axis, start, min(step, size - start))
            if x.ndim >= -axis and x.shape[axis] == size and not (axis == -2 and i in (1, 2))
            else x
            for i, x in enumerate(tensors)
        ]
        first = causal_from if causal_from is None or axis != -2 else causal_from + start
        blocks.append(_by_blocks(block, dropout_p, first, True))
    return cat(blocks, axis)


def _rows_of_scores(q: Tensor, k: Tensor, masks: list[Tensor]) -> tuple[int, ...]:
    """The shape of the scores without its last axis, or (1,) if the tensors do not fit together."""
    try:
        return np.broadcast_shapes(q.shape[:-1], (*k.shape[:-2], 1), *[x.shape[:-1] for x in masks])
    except ValueError:  # the op that meets them will say how
        return (1,)


@composite
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """``softmax(query @ key.mT * scale + mask) @ value``, over the last two axes.

    A boolean ``attn_mask`` is True where attention is allowed; a float one is added. With
    ``enable_gqa``, each head (axis -3) of the keys and values serves several of the queries.
    """
    query = floating(query)
    q = widened(query)
    k, v = floating(key, q), floating(value, q)
    if enable_gqa:
        if any(q.shape[-3] % x.shape[-3] for x in (k, v)):
            raise ShapeError(
                f"The heads of {k.shape} and {v.shape} must divide those of {q.shape}."
            )
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    masks = [] if attn_mask is None else [as_tensor(attn_mask)]
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    return _attend(q, k, v, masks, dropout_p, is_causal, scale).astype(query.dtype)


def _masks(
    attn_mask: Any, key_padding_mask: Any, shape: tuple[int, ...], batched: bool, extra: int
) -> Iterator[Tensor]:
    """The masks for scores of ``shape``, and for ``extra`` keys that are never masked."""
    batch, heads, queries, keys = shape
    pairs = {(queries, keys): (queries, keys), (batch * heads, queries, keys): shape}
    padding = {(batch, keys) if batched else (keys,): (batch, 1, 1, keys)}
    forms: list[Any] = [
        ("attn_mask", attn_mask, pairs),
        ("key_padding_mask", key_padding_mask, padding),
    ]
    for name, given, shapes in forms:
        if given is not None:
            mask = as_tensor(given)
            if mask.shape not in shapes:
                raise ShapeError(
                    f"{name} has shape {mask.shape}, but must have "
                    f"{' or '.join(map(str, shapes))}. Is batch_first right?"
                )
            mask = padded(mask.reshape(shapes[mask.shape]), (0, extra))
            yield ~mask if mask.dtype == bool else mask


@composite
def multi_head_attention_forward(
    query: Any,
    key: Any,
    value: Any,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Any,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Any,
    out_proj_bias: Any,
    training: bool = True,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Any = None,
    static_v: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Any]:
    """What ``nn.MultiheadAttention`` computes, on input of shape (length, batch, features).

    Here a boolean mask is True where attention is *not* allowed.
    """
    inputs = [floating(x, floating(out_proj_weight)) for x in (query, key, value)]
    first, second, third = (x.shape for x in inputs)
    fits = len(first) in (2, 3) and first[1:-1] == second[1:-1] and second[:-1] == third[:-1]
    if not fits or first[-1] != embed_dim_to_check or first[-1] % num_heads:
        raise ShapeError(
            f"Attention with embed_dim={embed_dim_to_check} and {num_heads} heads got a query of "
            f"{first}, a key of {second} and a value of {third}, as (length, batch, features). All "
            "need one batch size, and key and value one length. Is batch_first right?"
        )
    batched = len(first) == 3
    batch, size = first[1] if batched else 1, first[-1] // num_heads

    def by_head(x: Tensor) -> Tensor:
        return widened(x).reshape(batch, x.shape[-2], num_heads, size).transpose(1, 2)

    def extended(x: Tensor, static: Any, bias: Any) -> Tensor:
        x = x if static is None else floating(static, x).reshape(batch, num_heads, -1, size)
        if bias is not None:
            x = cat([x, by_head(floating(bias).expand(batch, 1, first[-1]))], 2)
        return padded(x, (0, 0, 0, int(add_zero_attn)))

    separate = q_proj_weight, k_proj_weight, v_proj_weight
    weights = separate if use_separate_proj_weight else floating(in_proj_weight).chunk(3)
    biases = [None] * 3 if in_proj_bias is None else floating(in_proj_bias).chunk(3)
    inputs = [x.transpose(0, -2) for x in inputs]  # each sample's rows stay together
    q, k, v = map(by_head, map(linear, inputs, weights, biases))
    k, v = extended(k, static_k, bias_k), extended(v, static_v, bias_v)

    extra = (bias_k is not None) + add_zero_attn
    shape = (batch, num_heads, first[0], k.shape[2] - extra)
    is_causal = is_causal and attn_mask is None
    if is_causal and (extra or need_weights):
        attn_mask, is_causal = ~_not_later(*shape[2:]), False
    masks = list(_masks(attn_mask, key_padding_mask, shape, batched, extra))
    dropout_p, scale = dropout_p if training else 0.0, 1 / math.sqrt(size)
    if need_weights:
        mixed = (shares := _shares(q, k, masks, dropout_p, None, scale)) @ v
    else:
        mixed = _attend(q, k, v, masks, dropout_p, is_causal, scale)
    mixed = mixed.transpose(1, 2).reshape(inputs[0].shape)
    out = linear(mixed, out_proj_weight, out_proj_bias).transpose(0, -2)
    if not need_weights:
        return out, None
    shares = (shares.mean(1) if average_attn_weights else shares).astype(out.dtype)
    return out, shares if batched else shares[0]
