"""The rarer functions that treat each element on its own. All are made of other functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.arguments import floating
from tinygrad_mlp.functions.elementwise import arithmetic, sub, where
from tinygrad_mlp.functions.registry import public


@public(method=False)
def rsub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    """``other - alpha * input``."""
    return sub(other, input, alpha=alpha)


@arithmetic
def sgn(input: Any) -> Tensor:
    """The same as ``sign``, as the elements are real."""
    return as_tensor(input).sign()


@public()
@composite
def signbit(input: Any) -> Tensor:
    """Which elements have a minus sign, as -0.0 has."""
    x = as_tensor(input).detach()
    return (x < 0) | (1 / x < 0)


@arithmetic
@composite
def heaviside(input: Any, values: Any) -> Tensor:
    """0 below zero, 1 above it, and ``values`` at it."""
    x = as_tensor(input)
    return where(x == 0, values, (x > 0).astype(x.dtype))


@public()
@composite
def fmax(input: Any, other: Any) -> Tensor:
    """The larger of each pair, or the one that is not NaN."""
    x, y = as_tensor(input), as_tensor(other)
    return where((x >= y) | y.isnan(), x, y)


@public()
@composite
def fmin(input: Any, other: Any) -> Tensor:
    """The smaller of each pair, or the one that is not NaN."""
    x, y = as_tensor(input), as_tensor(other)
    return where((x <= y) | y.isnan(), x, y)


@public()
@composite
def float_power(input: Any, exponent: Any) -> Tensor:
    """``input ** exponent``, in float64."""
    return as_tensor(input, np.float64) ** as_tensor(exponent, np.float64)


@public()
def isposinf(input: Any) -> Tensor:
    """Which elements are infinite and positive."""
    return floating(input) == math.inf


@public()
def isneginf(input: Any) -> Tensor:
    """Which elements are infinite and negative."""
    return floating(input) == -math.inf
