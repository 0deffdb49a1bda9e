"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.generator import default_generator
from tinygrad_mlp.functions.registry import with_keywords
from tinygrad_mlp.nn.arguments import check_choice, floating
from tinygrad_mlp.nn.functional.precision import in_float32
from tinygrad_mlp.ops import elementwise
from tinygrad_mlp.ops.logic import masked, where
from tinygrad_mlp.ops.softmax import one_hot

__all__ = [
    "celu",
    "celu_",
    "elu",
    "elu_",
    "gelu",
    "glu",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hardtanh_",
    "leaky_relu",
    "leaky_relu_",
    "log_softmax",
    "logsigmoid",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "relu_",
    "rrelu",
    "rrelu_",
    "selu",
    "selu_",
    "sigmoid",
    "silu",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
    "threshold_",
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
    if isinstance(negative_slope, Tensor) or x.dtype == np.float16:  # a number may not fit in that
        return delivered(where(x > 0, x, x * negative_slope), input, inplace)
    return delivered(apply(elementwise.leaky_relu, x, slope=float(negative_slope)), input, inplace)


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


@composite
def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """``alpha * elu(x / alpha)``, whose slope is continuous for every ``alpha``."""
    if alpha == 0:
        raise ValueError("The alpha of celu must not be 0.")
    x = floating(input)
    below = alpha * elementwise.expm1(masked(x, ~(x > 0)) / alpha)
    return delivered(where(x > 0, x, below), input, inplace)


@composite
def rrelu(
    input: Any,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """A leaky ReLU with random slopes from ``lower`` to ``upper``; out of training, their mean."""
    if not lower <= upper:
        raise ValueError(f"rrelu needs lower <= upper, not {lower} and {upper}.")
    x = floating(input)
    share = default_generator.uniform(x.shape, x.dtype) if training else 0.5
    return delivered(where(x > 0, x, x * (lower + (upper - lower) * share)), input, inplace)


@composite
def threshold(input: Any, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """``x`` where it is above ``threshold``, and ``value`` elsewhere."""
    x = floating(input)
    return delivered(where(x <= threshold, value, x), input, inplace)


@composite
def hardtanh(
    input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """``x`` limited to a range. Unlike ``clamp``, it has the slope 0 at the ends."""
    if not min_val <= max_val:
        raise ValueError(f"hardtanh needs min_val <= max_val, not {min_val} and {max_val}.")
    result = apply(elementwise.hardtanh, floating(input), low=float(min_val), high=float(max_val))
    return delivered(result, input, inplace)


@composite
def relu6(input: Any, inplace: bool = False) -> Tensor:
    """``min(max(x, 0), 6)``."""
    return hardtanh(input, 0.0, 6.0, inplace)


@composite
def hardsigmoid(input: Any, inplace: bool = False) -> Tensor:
    """A line from 0 at -3 to 1 at 3, and flat beyond."""
    return delivered((hardtanh(input, -3.0, 3.0) + 3) / 6, input, inplace)


@composite
def hardshrink(input: Any, lambd: float = 0.5) -> Tensor:
    """0 within ``lambd`` of zero, and ``x`` elsewhere."""
    x = floating(input)
    return masked(x, ~(abs(x) <= lambd))


@composite
def softshrink(input: Any, lambd: float = 0.5) -> Tensor:
    """``x`` moved towards zero by ``lambd``, and no further."""
    if not lambd >= 0:
        raise ValueError(f"softshrink needs lambd >= 0, not {lambd}.")
    x = floating(input)
    return x - x.clamp(-lambd, lambd)


@composite
def tanhshrink(input: Any) -> Tensor:
    """``x - tanh(x)``."""
    x = floating(input)
    return x - tanh(x)


@composite
def softsign(input: Any) -> Tensor:
    """``x / (1 + |x|)``."""
    x = floating(input)
    return x / (1 + abs(x))


@composite
def glu(input: Any, dim: int = -1) -> Tensor:
    """The first half of ``dim``, times the sigmoid of the second."""
    x = floating(input)
    if x.size(dim) % 2:
        raise ShapeError(f"glu halves dim {dim}, whose size must be even, but got {x.shape}.")
    values, gates = x.chunk(2, dim)
    return values * sigmoid(gates)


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
    return _gated(x, lambda x: 0.5 * (x * -math.sqrt(0.5)).erfc())


@composite
def silu(input: Any, inplace: bool = False) -> Tensor:
    """``x * sigmoid(x)``, also called swish."""
    return delivered(_gated(floating(input), sigmoid), input, inplace)


@composite
def hardswish(input: Any, inplace: bool = False) -> Tensor:
    """``x * hardsigmoid(x)``."""
    return delivered(_gated(floating(input), hardsigmoid), input, inplace)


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
def softmax(input: Any, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    """Probabilities from logits along ``dim``, which a vector or matrix may leave out."""
    x = as_tensor(input, dtype)
    return x.softmax(_class_axis(x, dim))


@with_keywords
def log_softmax(
    input: Any, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    """The logarithm of ``softmax``, exact in the tails."""
    x = as_tensor(input, dtype)
    return x.log_softmax(_class_axis(x, dim))


@composite
def softmin(input: Any, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    """``softmax(-x)``."""
    return softmax(-floating(as_tensor(input, dtype)), dim)


@composite
def gumbel_softmax(
    logits: Any, tau: Any = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """A differentiable draw from the categories along ``dim``, at the temperature ``tau``.

    With ``hard`` the values are one-hot, and the gradient is still that of the soft draw.
    ``eps`` has no effect, as in PyTorch.
    """
    x = floating(logits)
    uniform = default_generator.uniform(x.shape, np.dtype(np.float64)).clamp_min(2**-54)
    soft = ((x - (-uniform.log()).log().astype(x.dtype)) / tau).softmax(dim)
    if not hard:
        return soft
    chosen = one_hot(soft.argmax(dim), soft.shape[dim]).movedim(-1, dim)
    return chosen.astype(x.dtype) + (soft - soft.detach())


def _in_place(function: Any) -> Callable[..., Tensor]:
    def in_place(*args: Any, **kwargs: Any) -> Tensor:
        return function(*args, **kwargs, inplace=True)

    in_place.__name__ = in_place.__qualname__ = f"{function.__name__}_"
    in_place.__doc__ = f"``{function.__name__}``, written over its input."
    return in_place


relu_, leaky_relu_, rrelu_ = map(_in_place, (relu, leaky_relu, rrelu))
elu_, selu_, celu_ = map(_in_place, (elu, selu, celu))
hardtanh_, threshold_ = map(_in_place, (hardtanh, threshold))
