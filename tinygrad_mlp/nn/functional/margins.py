"""Losses with a margin. Their targets are 1 and -1, unless they say otherwise."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn.arguments import (
    floating,
)
from tinygrad_mlp.nn.functional.distances import pairwise_distance
from tinygrad_mlp.nn.functional.losses import (
    binary_cross_entropy_with_logits,
    chosen_reduction,
    factor,
    paired,
    reduced,
)
from tinygrad_mlp.nn.functional.precision import in_float32
from tinygrad_mlp.ops.elementwise import softplus
from tinygrad_mlp.ops.logic import masked
from tinygrad_mlp.ops.reductions import widened

__all__ = [
    "cosine_embedding_loss",
    "hinge_embedding_loss",
    "margin_ranking_loss",
    "multilabel_soft_margin_loss",
    "soft_margin_loss",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
]


@composite
@in_float32
def soft_margin_loss(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The logistic loss, ``log(1 + exp(-y x))``."""
    x, y = paired("soft_margin_loss", input, target)
    return reduced(softplus(-y * x), reduction, size_average, reduce)


@composite
def multilabel_soft_margin_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Binary cross-entropy of logits against targets from 0 to 1, averaged over the last axis."""
    losses = binary_cross_entropy_with_logits(input, target, weight, reduction="none")
    return reduced(losses.mean(-1), reduction, size_average, reduce)


@composite
@in_float32
def hinge_embedding_loss(
    input: Any,
    target: Any,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The distance ``x`` where the target is 1, and ``max(0, margin - x)`` where it is -1."""
    x, y = paired("hinge_embedding_loss", input, target)
    losses = masked(x, y != -1) + masked((margin - x).clamp_min(0), y != 1)
    return reduced(losses, reduction, size_average, reduce)


@composite
def margin_ranking_loss(
    input1: Any,
    input2: Any,
    target: Any,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``max(0, margin - y (x1 - x2))``: a target of 1 asks for the first to be the larger."""
    gap = floating(input1) - floating(input2)
    losses = (margin - factor("target", target, gap) * gap).clamp_min(0)
    return reduced(losses, reduction, size_average, reduce)


@composite
def cosine_embedding_loss(
    input1: Any,
    input2: Any,
    target: Any,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``1 - cosine`` where the target is 1, and ``max(0, cosine - margin)`` where it is -1."""
    a, b = floating(input1), floating(input2)
    squares = [(widened(x) ** 2).sum(-1) + 1e-12 for x in (a, b)]
    cosine = ((widened(a) * b).sum(-1) / squares[0].sqrt() / squares[1].sqrt()).astype(a.dtype)
    y = factor("target", target, cosine)
    losses = masked(1 - cosine, y == 1) + masked((cosine - margin).clamp_min(0), y == -1)
    return reduced(losses, reduction, size_average, reduce)


@composite
def triplet_margin_with_distance_loss(
    anchor: Any,
    positive: Any,
    negative: Any,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """``max(0, margin + d(anchor, positive) - d(anchor, negative))``.

    With ``swap``, the negative is measured from the positive if that is nearer.
    """
    if not margin > 0:
        raise ValueError(f"A triplet loss needs margin > 0, not {margin}.")
    distance = pairwise_distance if distance_function is None else distance_function
    a, near, far = map(floating, (anchor, positive, negative))
    inside, outside = distance(a, near), distance(a, far)
    if swap:
        outside = outside.minimum(distance(near, far))
    return reduced((margin + inside - outside).clamp_min(0), reduction)


@composite
def triplet_margin_loss(
    anchor: Any,
    positive: Any,
    negative: Any,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``triplet_margin_with_distance_loss``, with the ``p``-norm as the distance."""
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=functools.partial(pairwise_distance, p=p, eps=eps),
        margin=margin,
        swap=swap,
        reduction=chosen_reduction(reduction, size_average, reduce),
    )
