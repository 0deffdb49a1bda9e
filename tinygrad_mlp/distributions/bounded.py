"""Exponential families on an interval and on the circle."""

from __future__ import annotations

import math
from typing import Any

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.dtypes import float64
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.counts import Trials
from tinygrad_mlp.distributions.distribution import Distribution, Shape
from tinygrad_mlp.distributions.utils import broadcast_all
from tinygrad_mlp.functions.sampling import open_uniform

_NEAR_ZERO = 0.02  # within this of a logit of 0 the formulas cancel, and their series take over


def _log_mean_exp(z: Tensor) -> Tensor:
    """The logarithm of the mean of ``exp(z * x)``, for x from 0 to 1."""
    wide = z.double()
    size, square = abs(wide), wide * wide
    near = wide / 2 + square * (1 / 24 - square * (1 / 2880 - square / 181440))
    far = wide.relu() + (-(-size).expm1() / size).log()
    return near.where(size < _NEAR_ZERO, far).astype(z.dtype)


class ContinuousBernoulli(Trials):
    """The distribution on [0, 1] whose density goes as ``probs ** x * (1 - probs) ** (1 - x)``.

    ``lims`` changes nothing: the formulas keep their digits near a half.
    """

    support = constraints.unit_interval
    has_rsample = True

    def __init__(
        self,
        probs: Any = None,
        logits: Any = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)

    @property
    def mean(self) -> Tensor:
        z = self.logits.double()
        near = 0.5 + z * (1 / 12 - z * z * (1 / 720 - z * z / 30240))
        return near.where(abs(z) < _NEAR_ZERO, -1 / (-z).expm1() - 1 / z).astype(self._param.dtype)

    @property
    def variance(self) -> Tensor:
        z = self.logits.double()
        near, far = 1 / 12 - z * z * (1 / 240 - z * z / 6048), z**-2 - (2 * (z / 2).sinh()) ** -2
        return near.where(abs(z) < _NEAR_ZERO, far).astype(self._param.dtype)

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        dtype = self._param.dtype
        return self.icdf(open_uniform(self._extended_shape(sample_shape), dtype)).astype(dtype)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        z = self.logits
        return z * self._value(value, z) - _log_mean_exp(z)

    @composite
    def cdf(self, value: Any) -> Tensor:
        z = self.logits
        x = self._value(value, z).clamp(0, 1)
        return x * (_log_mean_exp(z * x) - _log_mean_exp(z)).exp()

    @composite
    def icdf(self, value: Any) -> Tensor:
        share, logits = broadcast_all(value, self.logits)
        u, z = share.double(), logits.double()
        near = u + z * u * (1 - u) * (1 / 2 + z * (1 - 2 * u) / 6)
        far = ((u * z.expm1()).log1p() / z).where(z < 1, 1 + (u + (1 - u) * (-z).exp()).log() / z)
        return near.where(abs(z) < 1e-4, far).clamp(0, 1).astype(share.dtype)

    @composite
    def entropy(self) -> Tensor:
        return _log_mean_exp(self.logits) - self.logits * self.mean


class VonMises(Distribution):
    """The distribution of angles whose density goes as ``exp(concentration * cos(x - loc))``."""

    arg_constraints = {"loc": constraints.real, "concentration": constraints.positive}
    support = constraints.real
    _NODES, _TRIES = 24, 32  # for an error, and a chance that every try fails, below 1e-14

    def __init__(self, loc: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self.loc, self.concentration = broadcast_all(loc, concentration)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        """The mean direction."""
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        """The circular variance: the expected value of ``1 - cos(x - loc)``."""
        drops, weights = self._quadrature()
        return ((drops * weights).sum(-1) / weights.sum(-1)).astype(self.loc.dtype)

    @composite
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Angles from -π to π, by Best and Fisher's method (1979), with all its tries at once."""
        k, shape = self.concentration.detach().double(), self._extended_shape(sample_shape)
        angles, tests = open_uniform((2, self._TRIES, *shape), float64)
        spread = 0.5 / k + (1 + 0.25 / (k * k)).sqrt()
        cosines = (2 * math.pi * angles).cos()
        cosines = (1 + spread * cosines) / (spread + cosines)
        c = k * (spread - cosines)
        first = (tests <= c * (1 - c).exp()).byte().argmax(0, True)
        turns = cosines.clamp(-1, 1).acos().copysign(0.5 - angles).gather(0, first)[0]
        return ((turns + self.loc.detach() + math.pi) % math.tau - math.pi).astype(self.loc.dtype)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        drop = _drop(self._value(value, self.loc) - self.loc)
        return -self.concentration * drop - self._quadrature()[1].sum(-1).log().astype(drop.dtype)

    def _quadrature(self) -> tuple[Tensor, Tensor]:
        """The midpoint rule, on a new last axis, over the angles that have any weight."""
        k = self.concentration.double().unsqueeze(-1)
        step = (13.5 / k.detach().sqrt()).clamp_max(math.pi) / self._NODES
        drops = _drop(step * (tg.arange(self._NODES, dtype=float64) + 0.5))
        return drops, 2 * step * (-k * drops).exp()


def _drop(angle: Tensor) -> Tensor:
    """``1 - cos(angle)``, which keeps its digits near 0."""
    return 2 * (angle / 2).sin().square()
