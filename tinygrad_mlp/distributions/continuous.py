"""Distributions of one real number that have a location or a scale."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.distribution import Distribution, Shape
from tinygrad_mlp.distributions.utils import broadcast_all, require
from tinygrad_mlp.functions.sampling import open_uniform
from tinygrad_mlp.functions.special import ndtr, ndtri

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class LocationScale(Distribution):
    """The distribution of ``loc + scale * z``. A subclass describes ``z``."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    has_rsample = True
    _standard_mean, _standard_variance, _standard_entropy = 0.0, 1.0, 0.0

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * self._standard_mean if self._standard_mean else self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * self._standard_variance

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + self.scale * self._draw(self._extended_shape(sample_shape))

    @composite
    def log_prob(self, value: Any) -> Tensor:
        return self._log_density(self._standardised(value)) - self.scale.log()

    @composite
    def cdf(self, value: Any) -> Tensor:
        return self._cdf(self._standardised(value))

    @composite
    def icdf(self, value: Any) -> Tensor:
        return self.loc + self.scale * self._icdf(broadcast_all(value, self.loc)[0])

    @composite
    def entropy(self) -> Tensor:
        return self.scale.log() + self._standard_entropy

    def _standardised(self, value: Any) -> Tensor:
        return (self._value(value, self.loc) - self.loc) / self.scale

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return self._icdf(open_uniform(shape, self.loc.dtype)).astype(self.loc.dtype)

    def _log_density(self, z: Tensor) -> Tensor:
        raise self._lacks("log_prob")

    def _cdf(self, z: Tensor) -> Tensor:
        raise self._lacks("cdf")

    def _icdf(self, p: Tensor) -> Tensor:
        raise self._lacks("icdf")


class Normal(LocationScale):
    """The normal distribution with the mean ``loc`` and the standard deviation ``scale``."""

    _standard_entropy = 0.5 + _LOG_ROOT_TWO_PI

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return tg.randn(shape, dtype=self.loc.dtype)

    def _log_density(self, z: Tensor) -> Tensor:
        return z * z * -0.5 - _LOG_ROOT_TWO_PI

    def _cdf(self, z: Tensor) -> Tensor:
        return ndtr(z)

    def _icdf(self, p: Tensor) -> Tensor:
        return ndtri(p)


class Laplace(LocationScale):
    """The distribution whose density falls as ``exp(-|x - loc| / scale)``."""

    _standard_variance, _standard_entropy = 2.0, 1 + math.log(2)

    def _log_density(self, z: Tensor) -> Tensor:
        return -abs(z) - math.log(2)

    def _cdf(self, z: Tensor) -> Tensor:
        return tg.where(z < 0, z.exp() / 2, 1 - (-z).exp() / 2)

    def _icdf(self, p: Tensor) -> Tensor:
        return tg.where(p < 0.5, (2 * p).log(), -(2 - 2 * p).log())


class Cauchy(LocationScale):
    """The distribution with the median ``loc`` and its quartiles ``scale`` away. It has no mean."""

    _standard_mean, _standard_variance, _standard_entropy = (
        math.nan,
        math.inf,
        math.log(4 * math.pi),
    )

    def _log_density(self, z: Tensor) -> Tensor:
        return -(z * z).log1p() - math.log(math.pi)

    def _cdf(self, z: Tensor) -> Tensor:
        return tg.atan2(1.0, -z) / math.pi

    def _icdf(self, p: Tensor) -> Tensor:
        return (math.pi * (p - 0.5)).tan()


class Gumbel(LocationScale):
    """The distribution of the largest of many draws, with the mode ``loc``."""

    _standard_mean, _standard_variance, _standard_entropy = (
        np.euler_gamma,
        math.pi**2 / 6,
        1 + np.euler_gamma,
    )

    def _log_density(self, z: Tensor) -> Tensor:
        return -z - (-z).exp()

    def _cdf(self, z: Tensor) -> Tensor:
        return (-(-z).exp()).exp()

    def _icdf(self, p: Tensor) -> Tensor:
        return -(-p.log()).log()


class Uniform(Distribution):
    """The uniform distribution from ``low`` up to but not including ``high``."""

    arg_constraints = {"low": constraints.dependent, "high": constraints.dependent}
    has_rsample = True

    def __init__(self, low: Any, high: Any, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, validate_args=validate_args)
        if self._validate_args:
            require(self.low < self.high, "The low of Uniform must be below its high")

    @property
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return self.high * math.nan

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        x = self.icdf(tg.rand(self._extended_shape(sample_shape), dtype=self.low.dtype))
        return x.where(x < self.high, self.low)  # it may have rounded up to high

    @composite
    def log_prob(self, value: Any) -> Tensor:
        x = self._value(value, self.low)
        inside = (x >= self.low) & (x < self.high)
        return inside.astype(self.low.dtype).log() - self.entropy()

    @composite
    def cdf(self, value: Any) -> Tensor:
        return ((self._value(value, self.low) - self.low) / (self.high - self.low)).clamp(0, 1)

    @composite
    def icdf(self, value: Any) -> Tensor:
        return self.low + (self.high - self.low) * value

    @composite
    def entropy(self) -> Tensor:
        return (self.high - self.low).log()


class Exponential(Distribution):
    """The distribution of the wait for an event that comes at a given ``rate``."""

    arg_constraints = {"rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def mode(self) -> Tensor:
        return tg.zeros_like(self.rate)

    @property
    def variance(self) -> Tensor:
        return self.rate**-2

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        draws = open_uniform(self._extended_shape(sample_shape), self.rate.dtype)
        return self.icdf(draws).astype(self.rate.dtype)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        return self.rate.log() - self.rate * self._value(value, self.rate)

    @composite
    def cdf(self, value: Any) -> Tensor:
        return -(-self.rate * self._value(value, self.rate)).expm1()

    @composite
    def icdf(self, value: Any) -> Tensor:
        return -(-broadcast_all(value, self.rate)[0]).log1p() / self.rate

    @composite
    def entropy(self) -> Tensor:
        return 1 - self.rate.log()
