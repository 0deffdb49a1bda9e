"""Random draws. All are made of uniform ones, so compiled code draws what eager code does."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import common_dtype, dtype_or_default, float32, float64, int64
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor, method
from tinygrad_mlp.functions.arguments import floating, operand
from tinygrad_mlp.functions.creation import add_like, factory, leaf, new_shape
from tinygrad_mlp.functions.generator import Generator, default_generator
from tinygrad_mlp.functions.registry import public
from tinygrad_mlp.functions.shape import broadcast_tensors
from tinygrad_mlp.ops import random
from tinygrad_mlp.ops.gamma import log_gamma_quantile
from tinygrad_mlp.ops.logic import checked

# Not the grad mode: a finite difference must meet the same draws as the gradient that it checks.
_is_differentiable = ContextVar("is_differentiable", default=True)


def _uniform(shape: tuple[int, ...], dtype: Any, generator: Generator | None) -> Tensor:
    return (generator or default_generator).uniform(shape, dtype)


def _float_dtype(dtype: Any) -> np.dtype:
    dtype = dtype_or_default(dtype)
    if dtype.kind != "f":
        raise TypeError(f"This draws floats, not {dtype}. For whole numbers use randint.")
    return dtype


@factory
def rand(
    *sizes: Any,
    size: Any = None,
    generator: Generator | None = None,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    """Uniform draws from [0, 1)."""
    return leaf(_uniform(new_shape(sizes, size), _float_dtype(dtype), generator), **options)


@factory
@composite
def randn(
    *sizes: Any,
    size: Any = None,
    generator: Generator | None = None,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    """Draws from the normal distribution with mean 0 and variance 1."""
    shape, dtype = new_shape(sizes, size), _float_dtype(dtype)
    # Box and Muller's method: a radius and an angle.
    u, v = (_uniform(shape, np.promote_types(dtype, float32), generator) for _ in range(2))
    draws = (-2 * (1 - u).log()).sqrt() * (2 * math.pi * v).cos()
    return leaf(draws.astype(dtype), **options)


add_like(rand)
add_like(randn)


@factory
@composite
def randint(
    low: Any = 0,
    high: Any = None,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    """Whole numbers from ``low`` (or 0) up to but not including ``high``."""
    if size is None and isinstance(high, tuple | list):
        high, size = None, high
    if size is None:
        raise TypeError("randint needs a size, as in randint(10, (3,)).")
    low, high = (0, int(low)) if high is None else (int(low), int(high))
    if not 0 < high - low <= 2**63:
        raise ValueError(f"randint needs low < high, at most 2**63 apart, not {low} and {high}.")
    dtype = int64 if dtype is None else dtype_or_default(dtype)
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max + 1:
        raise ValueError(f"randint: the numbers from {low} to {high - 1} do not fit in {dtype}.")
    shape, span = new_shape((size,)), high - low
    draws = _uniform(shape, float64, generator)
    if span <= 2**32:
        whole = (draws * span).long()
    else:  # one draw has too few bits to be fair to so many numbers
        fine = (_uniform(shape, float64, generator) * 2**10).long()
        whole = (draws * 2**53).long() * 2**10 + fine
        whole = whole % span if span < 2**63 else whole
    return leaf((whole + low).astype(dtype), **options)


@factory
def randint_like(
    input: Any, low: int = 0, high: int | None = None, *, dtype: Any = None, **options: Any
) -> Tensor:
    """``randint``, with the shape and dtype of ``input``."""
    x = as_tensor(input)
    return randint(low, high, x.shape, dtype=x.dtype if dtype is None else dtype, **options)


@factory
@composite
def randperm(
    n: int, *, generator: Generator | None = None, dtype: Any = None, **options: Any
) -> Tensor:
    """The numbers from 0 to ``n - 1`` in a random order."""
    order = _uniform(new_shape((n,)), float64, generator).argsort()
    return leaf(as_tensor(order, dtype), **options)


@factory
@composite
def normal(
    mean: Any = 0.0,
    std: Any = 1.0,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    """Normal draws. No gradient flows to ``mean`` or ``std``: for that, scale ``randn``."""
    both = [operand(mean), operand(std)]
    dtype = common_dtype(both, floating=True) if dtype is None else _float_dtype(dtype)
    mean, std = (as_tensor(x, dtype).detach() for x in both)
    std = checked(std, std >= 0, demand="The standard deviation must be at least 0")
    shape = np.broadcast_shapes(mean.shape, std.shape) if size is None else size
    return leaf(randn(shape, generator=generator, dtype=dtype) * std + mean, **options)


def open_uniform(shape: tuple[int, ...], dtype: Any, generator: Generator | None = None) -> Tensor:
    """Uniform draws that are neither 0 nor 1, in at least float32."""
    dtype = np.promote_types(dtype, float32)
    return _uniform(tuple(shape), dtype, generator).clamp_min(float(np.finfo(dtype).eps) / 4)


def without_gradient(draw: Callable[..., Tensor], *args: Any) -> Tensor:
    """``draw(*args)``, which is not recorded, and may use samplers that have no derivative."""
    token = _is_differentiable.set(False)
    try:
        with no_grad():
            return draw(*args)
    finally:
        _is_differentiable.reset(token)


def log_gamma_draws(
    concentration: Tensor, shape: tuple[int, ...], generator: Generator | None = None
) -> Tensor:
    """The logarithms of gamma draws, in at least float32. Small concentrations underflow draws."""
    a = concentration.astype(np.promote_types(concentration.dtype, float32))
    if _is_differentiable.get():
        return log_gamma_quantile(a, open_uniform(shape, a.dtype, generator))
    return random.log_gamma(_uniform((), float64, generator), a.expand(shape).flatten()).view(shape)


@composite
def standard_gamma(input: Any, generator: Generator | None = None) -> Tensor:
    """Positive gamma draws, which are differentiable functions of their concentrations."""
    a = floating(input)
    draws = log_gamma_draws(a, a.shape, generator).exp()
    return draws.astype(a.dtype).clamp_min(float(np.finfo(a.dtype).tiny))


def _probabilities(input: Any) -> Tensor:
    p = floating(input).detach()
    return checked(p, (p >= 0) & (p <= 1), demand="Probabilities must be from 0 to 1")


def _flips(p: Any, shape: tuple[int, ...], generator: Generator | None) -> Tensor:
    p = _probabilities(p)
    return _uniform(shape, np.promote_types(p.dtype, float32), generator) < p


@public()
@composite
def bernoulli(input: Any, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """1 with each element's probability, or with ``p`` if that is given, and otherwise 0."""
    x = as_tensor(input)
    return _flips(x if p is None else p, x.shape, generator).astype(x.dtype)


@public(method=False)
@composite
def poisson(input: Any, generator: Generator | None = None) -> Tensor:
    """Counts from the Poisson distribution, with each element as the rate."""
    rate = floating(input).detach()
    rate = checked(
        rate, (rate >= 0) & (rate.double() < 1e18), demand="Rates must be from 0 to 1e18"
    )
    return random.poisson(_uniform((), float64, generator), rate.flatten()).reshape(rate.shape)


@public(method=False)
@composite
def binomial(count: Any, prob: Any, generator: Generator | None = None) -> Tensor:
    """How many of ``count`` trials succeed, each with the probability ``prob``."""
    n, p = broadcast_tensors(as_tensor(count).detach(), _probabilities(prob))
    n = checked(n, (n >= 0) & (n.double() < 1e18), demand="Counts must be from 0 to 1e18")
    draw = _uniform((), float64, generator)
    return random.binomial(draw, n.flatten(), p.flatten()).reshape(p.shape)


@public()
@composite
def multinomial(
    input: Any, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices into each row of weights, drawn in proportion to the weights."""
    weights = as_tensor(input).detach().double()
    if weights.ndim not in (1, 2) or not weights.shape[-1] or num_samples < 1:
        raise ShapeError(
            f"multinomial needs a vector or matrix of weights and at least one sample, but got "
            f"the shape {weights.shape} and {num_samples}."
        )
    valid = (weights >= 0) & weights.isfinite()
    weights = checked(weights, valid, demand="Weights must be finite and at least 0")
    enough = (weights > 0).sum(-1, True) >= (1 if replacement else num_samples)
    weights = checked(weights, enough, demand="There are too few positive weights to draw from")
    if not replacement:  # a race of exponential waiting times
        waits = -(1 - _uniform(weights.shape, float64, generator)).log()
        speeds = (weights.log() - waits.log()).masked_fill(weights == 0, -math.inf)
        return speeds.topk(num_samples).indices
    edges = (weights / weights.amax(-1, True)).cumsum(-1)
    draws = _uniform((*weights.shape[:-1], num_samples), float64, generator) * edges[..., -1:]
    found, last = draws.new_zeros(draws.shape, dtype=int64), weights.shape[-1] - 1
    for bit in reversed(range(last.bit_length())):  # a binary search, for all the draws at once
        further = (found + 2**bit).clamp_max(last)
        found = further.where(edges.take_along_dim(further - 1, -1) <= draws, found)
    return found


@method
def uniform_(
    self: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with uniform draws from ``a`` to ``b``."""
    if not a <= b:
        raise ValueError(f"uniform_ needs a <= b, but got {a} and {b}.")
    draws = rand(self.shape, generator=generator, dtype=self.dtype)
    return assign(self, draws * (b - a) + a, "uniform_")


@method
def normal_(
    self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with normal draws."""
    draws = normal(mean, std, self.shape, generator=generator, dtype=self.dtype)
    return assign(self, draws, "normal_")


@method
def bernoulli_(self: Tensor, p: Any = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones, each with probability ``p``, and zeros."""
    return assign(self, _flips(p, self.shape, generator).astype(self.dtype), "bernoulli_")


@method
def exponential_(self: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with exponential draws, whose mean is ``1 / lambd``."""
    if not lambd > 0:
        raise ValueError(f"exponential_ needs a positive rate, not {lambd}.")
    draws = rand(self.shape, generator=generator, dtype=self.dtype)
    return assign(self, (-draws).log1p() / -lambd, "exponential_")


@method
def random_(
    self: Tensor,
    low: int | None = None,
    to: int | None = None,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Fill with whole numbers from ``low`` up to but not including ``to``, or from 0 to ``low``.

    With neither, they go from 0 as far as the dtype holds every whole number.
    """
    if low is None and to is None:
        to = _largest_count(self.dtype) + 1
    return assign(self, randint_like(self, low or 0, to, generator=generator), "random_")


def _largest_count(dtype: np.dtype) -> int:
    if dtype.kind == "f":
        return 2 ** (np.finfo(dtype).nmant + 1)
    return 1 if dtype.kind == "b" else np.iinfo(dtype).max


@method
def log_normal_(
    self: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws whose logarithms are normal."""
    return self.normal_(mean, std, generator=generator).exp_()


@method
def cauchy_(
    self: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from Cauchy's distribution."""
    angles = (rand(self.shape, generator=generator, dtype=float64) - 0.5) * math.pi
    return assign(self, angles.tan() * sigma + median, "cauchy_")


@method
def geometric_(self: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill with the number of trials up to the first success, which has the probability ``p``."""
    if not 0 < p < 1:
        raise ValueError(f"geometric_ needs a probability between 0 and 1, not {p}.")
    draws = rand(self.shape, generator=generator, dtype=float64)
    return self.copy_(((-draws).log1p() / math.log1p(-p)).floor() + 1)
