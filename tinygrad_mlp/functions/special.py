"""Special functions that have more arguments than their op, or are made of several."""

from __future__ import annotations

import math
import operator
from typing import Any

from tinygrad_mlp.core.dtypes import common_dtype
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.arguments import floating, operand
from tinygrad_mlp.functions.elementwise import arithmetic, clamp, where
from tinygrad_mlp.functions.registry import named, public
from tinygrad_mlp.ops import erf, gamma


@arithmetic
@composite
def logit(input: Any, eps: float | None = None) -> Tensor:
    """The inverse of the sigmoid. With ``eps``, the input is first kept that far from 0 and 1."""
    p = floating(input) if eps is None else clamp(input, eps, 1 - eps)
    return (p / (1 - p)).log()


def _floats(*operands: Any) -> list[Tensor]:
    given = list(map(operand, operands))
    return [as_tensor(each, common_dtype(given, floating=True)) for each in given]


@arithmetic
@composite
def xlogy(input: Any, other: Any) -> Tensor:
    """``input * log(other)``, which is 0 where ``input`` is."""
    x, y = _floats(input, other)
    return x * where((x == 0) & ((y <= 0) | (y == math.inf)), 1.0, y).log()


@composite
def xlog1py(input: Any, other: Any) -> Tensor:
    """``input * log1p(other)``, which is 0 where ``input`` is."""
    x, y = _floats(input, other)
    return x * where((x == 0) & ((y <= -1) | (y == math.inf)), 0.0, y).log1p()


@arithmetic
@composite
def sinc(input: Any) -> Tensor:
    """``sin(pi * input) / (pi * input)``, which is 1 at 0."""
    y = floating(input) * math.pi
    series: Any = 1.0  # near 0, the quotient's derivatives would cancel
    for k in range(12, 0, -2):
        series = 1 - y * y / (k * (k + 1)) * series
    return where(abs(y) < 0.4, series, y.sin() / y)


@composite
def entr(input: Any) -> Tensor:
    """``-input * log(input)``, which is 0 at 0 and -inf below."""
    x = floating(input)
    return where(x < 0, -math.inf, -xlogy(x, x))


def erfcx(input: Any) -> Tensor:
    """``exp(input²) * erfc(input)``, which does not underflow."""
    return apply(erf.erfcx, input)


@composite
def ndtr(input: Any) -> Tensor:
    """The probability that a standard normal variable is below ``input``."""
    return erf.erfc(floating(input) * -math.sqrt(0.5)) / 2


@composite
def log_ndtr(input: Any) -> Tensor:
    """The logarithm of ``ndtr``, exact in both tails."""
    x = floating(input)
    far_below = (erfcx(x * -math.sqrt(0.5)) / 2).log() - x * (x / 2)
    return where(x < -1, far_below, (-ndtr(-x)).log1p())


def ndtri(input: Any) -> Tensor:
    """The inverse of ``ndtr``."""
    return apply(erf.ndtri, input)


@public(method=False)
def polygamma(n: int, input: Any) -> Tensor:
    """The ``n``-th derivative of ``digamma``."""
    if operator.index(n) < 0:
        raise ValueError(f"polygamma needs an order of at least 0, not {n}.")
    return apply(gamma.polygamma, input, n=int(n))


@public(function=False, in_place=True)
@named("polygamma")
def _polygamma(self: Tensor, n: int) -> Tensor:
    """The ``n``-th derivative of ``digamma``."""
    return polygamma(n, self)


@arithmetic
@composite
def mvlgamma(input: Any, p: int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension ``p``."""
    if operator.index(p) < 1:
        raise ValueError(f"mvlgamma needs a dimension of at least 1, not {p}.")
    x = floating(input)
    halves = x.new_tensor([k / 2 for k in range(p)])
    return (x.unsqueeze(-1) - halves).lgamma().sum(-1) + p * (p - 1) / 4 * math.log(math.pi)


@arithmetic
def igamma(input: Any, other: Any) -> Tensor:
    """The probability that a gamma variable of concentration ``input`` is below ``other``."""
    return apply(gamma.incomplete_gamma, input, other, upper=False)


@arithmetic
def igammac(input: Any, other: Any) -> Tensor:
    """``1 - igamma(input, other)``, which keeps its digits where that is small."""
    return apply(gamma.incomplete_gamma, input, other, upper=True)
