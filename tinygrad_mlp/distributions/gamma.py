"""The gamma distribution, and those that are made of its draws."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.continuous import LocationScale
from tinygrad_mlp.distributions.distribution import Distribution, Shape
from tinygrad_mlp.distributions.utils import broadcast_all
from tinygrad_mlp.functions.sampling import log_gamma_draws, standard_gamma
from tinygrad_mlp.functions.special import xlog1py


def _share(x: Tensor, dtype: np.dtype) -> Tensor:
    """``x`` in ``dtype``, where it must not round to 0 or 1."""
    limits = np.finfo(dtype)
    return x.astype(dtype).clamp(float(limits.tiny), 1 - float(limits.epsneg))


def log_beta(concentration: Tensor) -> Tensor:
    """The logarithm of the beta function of the last dimension."""
    return concentration.lgamma().sum(-1) - concentration.sum(-1).lgamma()


def mean_log(concentration: Tensor) -> Tensor:
    """The expected logarithm of each share of a Dirichlet draw."""
    return concentration.digamma() - concentration.sum(-1, True).digamma()


def _dirichlet_entropy(concentration: Tensor) -> Tensor:
    return log_beta(concentration) - ((concentration - 1) * mean_log(concentration)).sum(-1)


def _dirichlet_mode(concentration: Tensor) -> Tensor:
    excess = (concentration - 1).clamp_min(0)
    corner = concentration.argmax(-1, True) == tg.arange(concentration.shape[-1])
    in_corner = (concentration < 1).all(-1, True)
    return tg.where(in_corner, corner, excess / excess.sum(-1, True))


class Gamma(Distribution):
    """The distribution whose density goes as ``x ** (concentration - 1) * exp(-rate * x)``."""

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return ((self.concentration - 1) / self.rate).clamp_min(0)

    @property
    def variance(self) -> Tensor:
        return self.concentration / self.rate.square()

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        draws = standard_gamma(self.concentration.expand(self._extended_shape(sample_shape)))
        return (draws / self.rate).clamp_min(float(np.finfo(draws.dtype).tiny))

    @composite
    def log_prob(self, value: Any) -> Tensor:
        a, x = self.concentration, self._value(value, self.rate)
        return a * self.rate.log() + tg.xlogy(a - 1, x) - self.rate * x - a.lgamma()

    @composite
    def cdf(self, value: Any) -> Tensor:
        return tg.igamma(self.concentration, self.rate * self._value(value, self.rate))

    @composite
    def entropy(self) -> Tensor:
        a = self.concentration
        return a - self.rate.log() + a.lgamma() + (1 - a) * a.digamma()


class Chi2(Gamma):
    """The distribution of the sum of the squares of ``df`` standard normal draws."""

    def __init__(self, df: Any, validate_args: bool | None = None) -> None:
        super().__init__(broadcast_all(df)[0] / 2, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        """The degrees of freedom."""
        return self.concentration * 2


class Dirichlet(Distribution):
    """A distribution of shares that add up to 1, along the last dimension of ``concentration``."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True

    def __init__(self, concentration: Any, validate_args: bool | None = None) -> None:
        (self.concentration,) = broadcast_all(concentration)
        if not (shape := self.concentration.shape):
            raise ValueError("The concentration of Dirichlet needs at least one dimension.")
        super().__init__(shape[:-1], shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, True)

    @property
    def mode(self) -> Tensor:
        return _dirichlet_mode(self.concentration)

    @property
    def variance(self) -> Tensor:
        mean = self.mean
        return mean * (1 - mean) / (self.concentration.sum(-1, True) + 1)

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        logs = log_gamma_draws(self.concentration, self._extended_shape(sample_shape))
        return _share(logs.softmax(-1), self.concentration.dtype)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        a = self.concentration
        return tg.xlogy(a - 1, self._value(value, a)).sum(-1) - log_beta(a)

    @composite
    def entropy(self) -> Tensor:
        return _dirichlet_entropy(self.concentration)


class Beta(Distribution):
    """A distribution on [0, 1]. ``concentration1`` draws it towards 1, and the other towards 0."""

    arg_constraints = {
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
    }
    support = constraints.unit_interval
    has_rsample = True

    def __init__(
        self, concentration1: Any, concentration0: Any, validate_args: bool | None = None
    ) -> None:
        self.concentration1, self.concentration0 = broadcast_all(concentration1, concentration0)
        super().__init__(self.concentration1.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    def mode(self) -> Tensor:
        return _dirichlet_mode(self._pair())[..., 0]

    @property
    def variance(self) -> Tensor:
        total = self.concentration1 + self.concentration0
        return self.concentration1 * self.concentration0 / (total.square() * (total + 1))

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        logs = log_gamma_draws(self._pair(), (*self._extended_shape(sample_shape), 2))
        return _share((logs[..., 0] - logs[..., 1]).sigmoid(), self.concentration1.dtype)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        a, b, x = self.concentration1, self.concentration0, self._value(value, self.concentration1)
        return tg.xlogy(a - 1, x) + xlog1py(b - 1, -x) - log_beta(self._pair())

    @composite
    def entropy(self) -> Tensor:
        return _dirichlet_entropy(self._pair())

    def _pair(self) -> Tensor:
        """The concentration of the same distribution as a Dirichlet."""
        return tg.stack([self.concentration1, self.concentration0], -1)


class StudentT(LocationScale):
    """Student's t distribution with ``df`` degrees of freedom, shifted and scaled."""

    arg_constraints = {"df": constraints.positive, **LocationScale.arg_constraints}

    def __init__(
        self, df: Any, loc: Any = 0.0, scale: Any = 1.0, validate_args: bool | None = None
    ) -> None:
        self.df, loc, scale = broadcast_all(df, loc, scale)
        super().__init__(loc, scale, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc.where(self.df > 1, math.nan)

    @property
    def variance(self) -> Tensor:
        finite = self.scale.square() * self.df / (self.df - 2)
        return finite.where(self.df > 2, math.inf).where(self.df > 1, math.nan)

    @composite
    def entropy(self) -> Tensor:
        half = self.df / 2
        spread = (half + 0.5) * ((half + 0.5).digamma() - half.digamma())
        return self.scale.log() + spread + self._log_normaliser()

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        half = self.df / 2
        spread = (log_gamma_draws(half, shape) / -2).exp().astype(half.dtype) * half.sqrt()
        return tg.randn(shape, dtype=half.dtype) * spread

    def _log_density(self, z: Tensor) -> Tensor:
        return (self.df + 1) / -2 * (z * z / self.df).log1p() - self._log_normaliser()

    def _log_normaliser(self) -> Tensor:
        half = self.df.double() / 2  # for a large df the two log gammas nearly cancel
        found = (2 * math.pi * half).log() / 2 + half.lgamma() - (half + 0.5).lgamma()
        return found.astype(self.df.dtype)
