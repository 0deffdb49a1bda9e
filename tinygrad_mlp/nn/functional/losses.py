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
    "gaussian_nll_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "poisson_nll_loss",
    "smooth_l1_loss",
]

REDUCTIONS: tuple[str, ...] = ("mean", "sum", "none")


def chosen_reduction(reduction: str, size_average: bool | None, reduce: bool | None) -> str:
    """``reduction``, unless one of the two older arguments is given."""
    if size_average is None and reduce is None:
        return reduction
    for flag in size_average, reduce:
        if not (flag is None or (isinstance(flag, int) and flag in (0, 1))):
            raise TypeError(
                f"size_average and reduce are True or False, not {flag!r}. Give the other "
                "arguments of a loss by keyword, as in reduction='sum'."
            )
    return "none" if reduce == 0 else "sum" if size_average == 0 else "mean"


def reduced(
    losses: Tensor, reduction: str, size_average: bool | None = None, reduce: bool | None = None
) -> Tensor:
    """The mean or the sum of ``losses``, or all of them."""
    if size_average is not None or reduce is not None:
        reduction = chosen_reduction(reduction, size_average, reduce)
    if reduction == "mean":
        return losses.mean()
    check_choice("reduction", reduction, REDUCTIONS)
    return losses.sum() if reduction == "sum" else losses


def weighted_log(probability: Tensor, logarithm: Tensor) -> Tensor:
    """The product, with ``0 * log(0) = 0``."""
    return probability * masked(logarithm, (probability != 0) | (logarithm != -math.inf))


def paired(loss: str, input: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Both in the input's dtype and shape. A column and a vector pair up row by row."""
    x = floating(input)
    y = as_tensor(target, x.dtype)
    if x._array.shape == y._array.shape:
        return x, y
    if x.shape == (*y.shape, 1) or y.shape == (*x.shape, 1):
        return x, y.reshape(x.shape)
    raise ShapeError(
        f"{loss} got input of shape {x.shape} and a target of shape {y.shape}. They must match: "
        "give the last layer one output for each target column, or reshape or expand the target. "
        "For class labels, use cross_entropy."
    )


def factor(name: str, weight: Any, x: Tensor) -> Tensor:
    """A weight that stretches to the shape of ``x``, and never stretches ``x``."""
    w = as_tensor(weight, x.dtype)
    if w.ndim == 1 and x.shape == (*w.shape, 1):
        return w.reshape(x.shape)
    sizes = zip(w.shape[::-1], x.shape[::-1], strict=False)
    if w.ndim > x.ndim or any(own not in (1, size) for own, size in sizes):
        raise ShapeError(f"{name} has shape {w.shape}, which does not broadcast to {x.shape}.")
    return w


def weighted(losses: Tensor, weight: Any) -> Tensor:
    """Each loss times its weight, if there are any."""
    return losses if weight is None else losses * factor("weight", weight, losses)


def _weighted_mean(losses: Tensor, weight: Any, reduction: str) -> Tensor:
    """Reduce. A mean divides by the sum of the weights."""
    if weight is None or reduction != "mean":
        return reduced(weighted(losses, weight), reduction)
    w = factor("weight", weight, losses).expand(losses.shape)
    return (losses * w).sum() / w.sum()


@composite
@in_float32
def mse_loss(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Any = None,
) -> Tensor:
    """The squared error. With ``weight``, the mean is a weighted one."""
    x, y = paired("mse_loss", input, target)
    return _weighted_mean((x - y) ** 2, weight, chosen_reduction(reduction, size_average, reduce))


@composite
@in_float32
def l1_loss(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Any = None,
) -> Tensor:
    """The absolute error. With ``weight``, the mean is a weighted one."""
    x, y = paired("l1_loss", input, target)
    return _weighted_mean(abs(x - y), weight, chosen_reduction(reduction, size_average, reduce))


def _huber(error: Tensor, delta: float) -> Tensor:
    size = abs(error)
    # Squaring the error and not its size keeps the second derivative at zero.
    return where(size < delta, 0.5 * error * error, delta * (size - 0.5 * delta))


@composite
@in_float32
def huber_loss(
    input: Any, target: Any, reduction: str = "mean", delta: float = 1.0, weight: Any = None
) -> Tensor:
    """Half the squared error up to ``delta``, and a line of slope ``delta`` beyond."""
    if not delta > 0:
        raise ValueError(f"huber_loss needs delta > 0, not {delta}.")
    x, y = paired("huber_loss", input, target)
    return reduced(weighted(_huber(x - y, delta), weight), reduction)


@composite
@in_float32
def smooth_l1_loss(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The absolute error, rounded off within ``beta`` of zero."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss needs beta >= 0, not {beta}.")
    x, y = paired("smooth_l1_loss", input, target)
    return reduced(
        _huber(x - y, beta) / beta if beta else abs(x - y), reduction, size_average, reduce
    )


@composite
def binary_cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``-y log(p) - (1 - y) log(1 - p)`` of probabilities. The logarithms stop at -100.

    If a sigmoid made ``input``, its logits get the gradient ``p - y``, however large they are.
    """
    p, y = paired("binary_cross_entropy", input, target)
    checked(
        p,
        _are_probabilities(p, y),
        demand="binary_cross_entropy needs input and target from 0 to 1. For a network without "
        "a final sigmoid, use binary_cross_entropy_with_logits",
    )
    return reduced(weighted(probability_losses(p, y), weight), reduction, size_average, reduce)


@composite
def _are_probabilities(p: Tensor, y: Tensor) -> Tensor:
    return ~((p < 0) | (p > 1) | (y < 0) | (y > 1))  # a NaN passes, and shows in the loss


@composite
@in_float32
def binary_cross_entropy_with_logits(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Any = None,
) -> Tensor:
    """``binary_cross_entropy`` of ``sigmoid(input)``, exact for logits of any size."""
    x, y = paired("binary_cross_entropy_with_logits", input, target)
    if is_result_of(x, sigmoid):
        warn(
            "binary_cross_entropy_with_logits applies the sigmoid itself. Give it the logits: "
            "remove the sigmoid from the end of the model."
        )
    if pos_weight is None:
        losses = logit_cross_entropy(x, y)
    else:
        yes = y * factor("pos_weight", pos_weight, x)
        losses = weighted_log(-yes, -softplus(-x)) + weighted_log(y - 1, -softplus(x))
    return reduced(weighted(losses, weight), reduction, size_average, reduce)


@composite
@in_float32
def kl_div(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """``p (log p - log q)``, where ``input`` is ``log q`` and ``target`` is ``p`` or its log.

    ``reduction="batchmean"`` gives the divergence itself, averaged over the first axis.
    """
    reduction = chosen_reduction(reduction, size_average, reduce)
    check_choice("reduction", reduction, (*REDUCTIONS, "batchmean"))
    log_q, y = paired("kl_div", input, target)
    p, log_p = (exp(y), y) if log_target else (y, log(where(y == 0, 1, y)))
    losses = weighted_log(p, log_p) - weighted_log(p, log_q)
    if reduction == "batchmean":
        return losses.sum() / (len(losses) if losses.ndim else 1)
    return reduced(losses, reduction)


@composite
@in_float32
def poisson_nll_loss(
    input: Any,
    target: Any,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``rate - y log(rate)``, where ``input`` is the rate's logarithm, or the rate itself.

    ``full`` adds Stirling's approximation of ``log(y!)``.
    """
    x, y = paired("poisson_nll_loss", input, target)
    losses = exp(x) - weighted_log(y, x) if log_input else x - weighted_log(y, log(x + eps))
    if full:
        losses = losses + masked(y * log(y) - y + 0.5 * log(2 * math.pi * y), y > 1)
    return reduced(losses, reduction, size_average, reduce)


@composite
@in_float32
def gaussian_nll_loss(
    input: Any,
    target: Any,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """``(log(var) + (x - y)² / var) / 2``. ``full`` adds the constant, ``log(2π) / 2``.

    ``var`` may lack the last axis. Below ``eps`` it counts as ``eps``, and still gets a gradient.
    """
    x, y = paired("gaussian_nll_loss", input, target)
    v = as_tensor(var, x.dtype)
    v = factor("var", v[..., None] if x.ndim and v.shape == x.shape[:-1] else v, x)
    checked(v, ~(v < 0), demand="gaussian_nll_loss needs variances that are not negative")
    v = where(v < eps, v - v.detach() + eps, v)
    losses = 0.5 * (log(v) + (x - y) ** 2 / v)
    return reduced(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)
