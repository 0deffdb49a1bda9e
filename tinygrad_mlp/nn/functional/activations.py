"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.registry import with_keywords
from tinygrad_mlp.nn.arguments import check_choice, floating
from tinygrad_mlp.nn.functional.precision import in_float32
from tinygrad_mlp.ops import elementwise
from tinygrad_mlp.ops.logic import masked, where

__all__ = [
    "elu",
    "gelu",
    "leaky_relu",
    "log_softmax",
    "logsigmoid",
    "mish",
    "prelu",
    "relu",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]


def delivered(result: Tensor, input: Any, inplace: bool) -> Tensor:
    """``result``, written over ``input`` if ``inplace`` asks for that."""
    return assign(as_tensor(input), result, "inplace=True") if inplace else result


def relu(input: Any, inplace: bool = False) -> Tensor:
    """``max(x, 0)``."""
    result = apply(elementwise.relu, input)
    return delivered(result, input, inplace) if inplace else result


def sigmoid(input: Any) -> Tensor:
    """``1 / (1 + exp(-x))``."""
    return apply(elementwise.sigmoid, input)


def tanh(input: Any) -> Tensor:
    """The hyperbolic tangent."""
    return apply(elementwise.tanh, input)


@composite
def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """``x`` where it is positive, and ``negative_slope * x`` elsewhere."""
    x = floating(input)
    return delivered(where(x > 0, x, x * negative_slope), input, inplace)


@composite
def prelu(input: Any, weight: Any) -> Tensor:
    """A leaky ReLU whose slope is a tensor: one number, or one for each channel (axis 1)."""
    slope = as_tensor(weight)
    x = floating(input, slope)
    channels = x.shape[1] if x.ndim > 1 else 1
    if slope.shape not in ((), (1,), (channels,)):
        raise ShapeError(
            f"prelu got slopes of shape {slope.shape} for input of shape {x.shape}. "
            f"Set num_parameters to 1 or {channels}."
        )
    return where(x > 0, x, x * slope.reshape((-1,) + (1,) * (x.ndim - 2) if x.ndim else ()))


@composite
def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """``x`` where it is positive, and ``alpha * (exp(x) - 1)`` elsewhere."""
    x = floating(input)
    positive = x > 0
    below = alpha * elementwise.expm1(masked(x, ~positive))
    return delivered(where(positive, x, below), input, inplace)


@composite
def selu(input: Any, inplace: bool = False) -> Tensor:
    """The ELU scaled to keep mean 0 and variance 1 (Klambauer et al., 2017)."""
    return delivered(1.0507009873554805 * elu(input, 1.6732632423543772), input, inplace)


@in_float32
def _gated(x: Tensor, gate: Callable[[Tensor], Tensor]) -> Tensor:
    """``x * gate(x)``, which is 0 and not NaN at minus infinity."""
    opening = gate(x)
    return masked(x, opening != 0) * opening


@composite
def gelu(input: Any, approximate: str = "none") -> Tensor:
    """``x`` times the normal distribution function of ``x``, or its "tanh" approximation."""
    check_choice("approximation", approximate, ("none", "tanh"))
    x = floating(input)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps the lower tail
        return _gated(x, lambda x: sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))
    return _gated(x, lambda x: 0.5 * elementwise.erfc(x * -math.sqrt(0.5)))


@composite
def silu(input: Any, inplace: bool = False) -> Tensor:
    """``x * sigmoid(x)``, also called swish."""
    return delivered(_gated(floating(input), sigmoid), input, inplace)


@composite
def mish(input: Any, inplace: bool = False) -> Tensor:
    """``x * tanh(softplus(x))``."""
    result = _gated(floating(input), lambda x: tanh(elementwise.softplus(x)))
    return delivered(result, input, inplace)


@composite
def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """``log(1 + exp(beta * x)) / beta``, and ``x`` itself where ``beta * x > threshold``."""
    x = floating(input)
    scaled = x * beta
    return where(scaled > threshold, x, elementwise.softplus(scaled) / beta)


@composite
def logsigmoid(input: Any) -> Tensor:
    """``log(sigmoid(x))``, exact in both tails."""
    return -elementwise.softplus(-floating(input))


def _class_axis(x: Tensor, dim: int | None) -> int:
    if dim is None and x.ndim > 2:
        raise ValueError(f"Say which axis of shape {x.shape} holds the classes, as in dim=-1.")
    return -1 if dim is None else dim


@with_keywords
def softmax(input: Any, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """Probabilities from logits along ``dim``, which a vector or matrix may leave out."""
    x = as_tensor(input, dtype)
    return x.softmax(_class_axis(x, dim))


@with_keywords
def log_softmax(input: Any, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """The logarithm of ``softmax``, exact in the tails."""
    x = as_tensor(input, dtype)
    return x.log_softmax(_class_axis(x, dim))
