"""Losses that compare each prediction with a target of the same shape."""

from __future__ import annotations

import math
from typing import Any

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn.arguments import check_choice, floating, is_result_of
from tinygrad_mlp.nn.functional.precision import in_float32
from tinygrad_mlp.nn.functional.saturation import probability_losses
from tinygrad_mlp.ops.elementwise import exp, log, logit_cross_entropy, sigmoid, softplus
from tinygrad_mlp.ops.logic import checked, masked, where
from tinygrad_mlp.support.callsite import warn

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "smooth_l1_loss",
]

REDUCTIONS: tuple[str, ...] = ("mean", "sum", "none")


def reduced(losses: Tensor, reduction: str) -> Tensor:
    """The mean or the sum of ``losses``, or all of them."""
    if reduction == "mean":
        return losses.mean()
    check_choice("reduction", reduction, REDUCTIONS)
    return losses.sum() if reduction == "sum" else losses


def weighted_log(probability: Tensor, logarithm: Tensor) -> Tensor:
    """The product, with ``0 * log(0) = 0``."""
    return probability * masked(logarithm, (probability != 0) | (logarithm != -math.inf))


def _paired(loss: str, input: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Both in the input's dtype and shape. A column and a vector pair up row by row."""
    x = floating(input)
    y = as_tensor(target, x.dtype)
    if x.shape == y.shape:
        return x, y
    if x.shape == (*y.shape, 1) or y.shape == (*x.shape, 1):
        return x, y.reshape(x.shape)
    raise ShapeError(
        f"{loss} got input of shape {x.shape} and a target of shape {y.shape}. They must match: "
        "give the last layer one output for each target column, or reshape or expand the target. "
        "For class labels, use cross_entropy."
    )


def _factor(name: str, weight: Any, x: Tensor) -> Tensor:
    """A weight that stretches to the shape of ``x``, and never stretches ``x``."""
    w = as_tensor(weight, x.dtype)
    if w.ndim == 1 and x.shape == (*w.shape, 1):
        return w.reshape(x.shape)
    sizes = zip(w.shape[::-1], x.shape[::-1], strict=False)
    if w.ndim > x.ndim or any(own not in (1, size) for own, size in sizes):
        raise ShapeError(f"{name} has shape {w.shape}, which does not broadcast to {x.shape}.")
    return w


def _weighted(losses: Tensor, weight: Any) -> Tensor:
    return losses if weight is None else losses * _factor("weight", weight, losses)


@composite
@in_float32
def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    x, y = _paired("mse_loss", input, target)
    return reduced((x - y) ** 2, reduction)


@composite
@in_float32
def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    x, y = _paired("l1_loss", input, target)
    return reduced(abs(x - y), reduction)


def _huber(error: Tensor, delta: float) -> Tensor:
    size = abs(error)
    # Squaring the error and not its size keeps the second derivative at zero.
    return where(size < delta, 0.5 * error * error, delta * (size - 0.5 * delta))


@composite
@in_float32
def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to ``delta``, and a line of slope ``delta`` beyond."""
    if not delta > 0:
        raise ValueError(f"huber_loss needs delta > 0, not {delta}.")
    x, y = _paired("huber_loss", input, target)
    return reduced(_huber(x - y, delta), reduction)


@composite
@in_float32
def smooth_l1_loss(
    input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """The absolute error, rounded off within ``beta`` of zero."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss needs beta >= 0, not {beta}.")
    x, y = _paired("smooth_l1_loss", input, target)
    return reduced(_huber(x - y, beta) / beta if beta else abs(x - y), reduction)


@composite
def binary_cross_entropy(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean"
) -> Tensor:
    """``-y log(p) - (1 - y) log(1 - p)`` of probabilities. The logarithms stop at -100.

    If a sigmoid made ``input``, its logits get the gradient ``p - y``, however large they are.
    """
    p, y = _paired("binary_cross_entropy", input, target)
    checked(
        p,
        ~((p < 0) | (p > 1) | (y < 0) | (y > 1)),  # a NaN passes, and shows in the loss
        demand="binary_cross_entropy needs input and target from 0 to 1. For a network without "
        "a final sigmoid, use binary_cross_entropy_with_logits",
    )
    return reduced(_weighted(probability_losses(p, y), weight), reduction)


@composite
@in_float32
def binary_cross_entropy_with_logits(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    reduction: str = "mean",
    pos_weight: Any = None,
) -> Tensor:
    """``binary_cross_entropy`` of ``sigmoid(input)``, exact for logits of any size."""
    x, y = _paired("binary_cross_entropy_with_logits", input, target)
    if is_result_of(x, sigmoid):
        warn(
            "binary_cross_entropy_with_logits applies the sigmoid itself. Give it the logits: "
            "remove the sigmoid from the end of the model."
        )
    if pos_weight is None:
        losses = logit_cross_entropy(x, y)
    else:
        yes = y * _factor("pos_weight", pos_weight, x)
        losses = weighted_log(-yes, -softplus(-x)) + weighted_log(y - 1, -softplus(x))
    return reduced(_weighted(losses, weight), reduction)


@composite
@in_float32
def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """``p (log p - log q)``, where ``input`` is ``log q`` and ``target`` is ``p`` or its log.

    ``reduction="batchmean"`` gives the divergence itself, averaged over the first axis.
    """
    check_choice("reduction", reduction, (*REDUCTIONS, "batchmean"))
    log_q, y = _paired("kl_div", input, target)
    p, log_p = (exp(y), y) if log_target else (y, log(where(y == 0, 1, y)))
    losses = weighted_log(p, log_p) - weighted_log(p, log_q)
    if reduction == "batchmean":
        return losses.sum() / (len(losses) if losses.ndim else 1)
    return reduced(losses, reduction)
