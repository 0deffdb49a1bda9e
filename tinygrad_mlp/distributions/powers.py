"""Distributions whose draws are powers of simpler ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.continuous import Exponential
from tinygrad_mlp.distributions.gamma import Beta, Gamma
from tinygrad_mlp.distributions.transformed import TransformedDistribution
from tinygrad_mlp.distributions.transforms import AffineTransform, ExpTransform, PowerTransform
from tinygrad_mlp.distributions.utils import broadcast_all


class _OfOneDtype(TransformedDistribution):
    """Numbers that are given as values take the dtype of the parameters."""

    def _value(self, value: Any, like: Tensor | None = None) -> Tensor:
        return super()._value(value, getattr(self, next(iter(self.arg_constraints))))


class Pareto(_OfOneDtype):
    """The distribution above ``scale`` whose tail falls as ``x ** -alpha``."""

    arg_constraints = {"alpha": constraints.positive, "scale": constraints.positive}

    def __init__(self, scale: Any, alpha: Any, validate_args: bool | None = None) -> None:
        self.scale, self.alpha = broadcast_all(scale, alpha)
        transforms = [ExpTransform(), AffineTransform(0, self.scale)]
        super().__init__(Exponential(self.alpha, False), transforms, validate_args)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.greater_than_eq(self.scale)

    @property
    def mean(self) -> Tensor:
        return (self.scale * self.alpha / (self.alpha - 1)).where(self.alpha > 1, math.inf)

    @property
    def mode(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        a = self.alpha
        return ((self.scale / (a - 1)).square() * a / (a - 2)).where(a > 2, math.inf)

    @composite
    def entropy(self) -> Tensor:
        return (self.scale / self.alpha).log() + 1 + 1 / self.alpha


class Weibull(_OfOneDtype):
    """The distribution of a lifetime whose hazard goes as ``x ** (concentration - 1)``."""

    arg_constraints = {"scale": constraints.positive, "concentration": constraints.positive}
    support = constraints.positive

    def __init__(self, scale: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self.scale, self.concentration = broadcast_all(scale, concentration)
        transforms = [PowerTransform(1 / self.concentration), AffineTransform(0, self.scale)]
        base = Exponential(self.scale.new_ones(self.scale.shape), False)
        super().__init__(base, transforms, validate_args)

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def mode(self) -> Tensor:
        return self.scale * (1 - 1 / self.concentration).clamp_min(0) ** (1 / self.concentration)

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self.mean.square()

    @composite
    def log_prob(self, value: Any) -> Tensor:
        k, log_ratio = self.concentration, (self._value(value) / self.scale).log()
        return (k / self.scale).log() + (k - 1) * log_ratio - (k * log_ratio).exp()

    @composite
    def entropy(self) -> Tensor:
        k = self.concentration
        return np.euler_gamma * (1 - 1 / k) + (self.scale / k).log() + 1

    def _moment(self, n: int) -> Tensor:
        return self.scale**n * (1 + n / self.concentration).lgamma().exp()


class InverseGamma(_OfOneDtype):
    """The distribution of one over a draw from ``Gamma(concentration, rate)``."""

    arg_constraints = Gamma.arg_constraints
    support = constraints.positive

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        base = Gamma(concentration, rate, False)
        self.concentration, self.rate = base.concentration, base.rate
        super().__init__(base, PowerTransform(-self.rate.new_ones(())), validate_args)

    @property
    def mean(self) -> Tensor:
        return (self.rate / (self.concentration - 1)).where(self.concentration > 1, math.inf)

    @property
    def mode(self) -> Tensor:
        return self.rate / (self.concentration + 1)

    @property
    def variance(self) -> Tensor:
        a = self.concentration
        return (self.mean.square() / (a - 2)).where(a > 2, math.inf)

    @composite
    def entropy(self) -> Tensor:
        a = self.concentration
        return a + self.rate.log() + a.lgamma() - (1 + a) * a.digamma()


class Kumaraswamy(_OfOneDtype):
    """A distribution on [0, 1] much like ``Beta``, whose quantiles have a closed form."""

    arg_constraints = Beta.arg_constraints
    support = constraints.unit_interval

    def __init__(
        self, concentration1: Any, concentration0: Any, validate_args: bool | None = None
    ) -> None:
        self.concentration1, self.concentration0 = broadcast_all(concentration1, concentration0)
        flip = [AffineTransform(0, -1), ExpTransform(), AffineTransform(1, -1)]
        transforms = [*flip, PowerTransform(1 / self.concentration1)]
        super().__init__(Exponential(self.concentration0, False), transforms, validate_args)

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def mode(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return (((a - 1) / (a * b - 1)) ** (1 / a)).where((a >= 1) & (b >= 1), math.nan)

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self.mean.square()

    @composite
    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return 1 - 1 / b + (1 - 1 / a) * ((b + 1).digamma() + np.euler_gamma) - (a * b).log()

    def _moment(self, n: int) -> Tensor:
        power, b = 1 + n / self.concentration1, self.concentration0
        return b * (power.lgamma() + b.lgamma() - (power + b).lgamma()).exp()
