"""Distributions of counts, most of them of trials that succeed or fail."""

from __future__ import annotations

import math
from typing import Any

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.distribution import Distribution, Shape
from tinygrad_mlp.distributions.gamma import Gamma
from tinygrad_mlp.distributions.utils import (
    broadcast_all,
    derived,
    given_once,
    logits_to_probs,
    probs_to_logits,
    weighted,
)
from tinygrad_mlp.functions.sampling import open_uniform
from tinygrad_mlp.ops.elementwise import logit_cross_entropy, softplus


class Trials(Distribution):
    """A distribution that takes the chance of success as ``probs`` or as log odds, ``logits``."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        self._given, chance = given_once(self, probs=probs, logits=logits)
        setattr(self, self._given, broadcast_all(chance)[0])
        super().__init__(self._param.shape, validate_args=validate_args)

    @derived
    def probs(self) -> Tensor:
        """The probability of success."""
        return logits_to_probs(self.logits, is_binary=True)

    @derived
    def logits(self) -> Tensor:
        """The log odds of success."""
        return probs_to_logits(self.probs, is_binary=True)

    @property
    def param_shape(self) -> tuple[int, ...]:
        """The shape of ``probs`` and of ``logits``."""
        return self._param.shape

    @property
    def _param(self) -> Tensor:
        return self.probs if self._given == "probs" else self.logits

    def _log_sequence(self, successes: Tensor, failures: Tensor) -> Tensor:
        """The log probability of one sequence of so many successes and failures."""
        logits = self.logits
        return -weighted(successes, softplus(-logits)) - weighted(failures, softplus(logits))


class Bernoulli(Trials):
    """1 with the probability ``probs``, or with the log odds ``logits``, and otherwise 0."""

    support = constraints.boolean
    has_enumerate_support = True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        p = self.probs
        return (p > 0.5).astype(p.dtype).where(p != 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        p = self.probs
        return p * (1 - p)

    @composite
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.probs.detach().expand(self._extended_shape(sample_shape)).bernoulli()

    @composite
    def log_prob(self, value: Any) -> Tensor:
        return -logit_cross_entropy(self.logits, self._value(value, self._param))

    @composite
    def entropy(self) -> Tensor:
        return logit_cross_entropy(self.logits, self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._for_batch(tg.arange(2, dtype=self._param.dtype), expand)


class _CountedTrials(Trials):
    """Trials of which a number, ``total_count``, is fixed."""

    def __init__(
        self, total_count: Any, probs: Any, logits: Any, validate_args: bool | None
    ) -> None:
        name, chance = given_once(self, probs=probs, logits=logits)
        self.total_count, chance = broadcast_all(total_count, chance)
        super().__init__(**{name: chance}, validate_args=validate_args)


class Binomial(_CountedTrials):
    """The number of successes in ``total_count`` trials."""

    arg_constraints = {"total_count": constraints.nonnegative_integer, **Trials.arg_constraints}
    has_enumerate_support = True

    def __init__(
        self,
        total_count: Any = 1,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(total_count, probs, logits, validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def mode(self) -> Tensor:
        return ((self.total_count + 1) * self.probs).floor().clamp_max(self.total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    @composite
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return tg.binomial(self.total_count.expand(self._extended_shape(sample_shape)), self.probs)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        return self._log_prob(self._value(value, self._param))

    @composite
    def entropy(self) -> Tensor:
        logs = self._log_prob(self.enumerate_support(False))
        return -weighted(logs.exp(), logs).sum(0)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        most = int(self.total_count.max())
        if self.total_count.min() != most:
            raise NotImplementedError("This needs one total_count for the whole batch.")
        return self._for_batch(tg.arange(most + 1, dtype=self._param.dtype), expand)

    def _log_prob(self, k: Tensor) -> Tensor:
        n = self.total_count
        orders = (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
        return orders + self._log_sequence(k, n - k)


class NegativeBinomial(_CountedTrials):
    """The number of successes before there have been ``total_count`` failures."""

    arg_constraints = {
        "total_count": constraints.nonnegative,
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    def __init__(
        self,
        total_count: Any,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(total_count, probs, logits, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return ((self.total_count - 1) * self.logits.exp()).floor().clamp_min(0)

    @property
    def variance(self) -> Tensor:
        return self.mean / (-self.logits).sigmoid()

    @composite
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        rates = Gamma(self.total_count, (-self.logits).exp(), False).sample(sample_shape)
        return tg.poisson(rates.where(self.total_count > 0, 0))

    @composite
    def log_prob(self, value: Any) -> Tensor:
        n, k = self.total_count, self._value(value, self._param)
        orders = (n + k).lgamma() - (k + 1).lgamma() - n.lgamma()
        return orders.where(n + k != 0, 0) + self._log_sequence(k, n)


class Geometric(Trials):
    """The number of failures before the first success."""

    support = constraints.nonnegative_integer

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args)
        if self._validate_args and probs is not None:
            self._validate("probs", self.probs, constraints.positive)

    @property
    def mean(self) -> Tensor:
        return 1 / self.probs - 1

    @property
    def mode(self) -> Tensor:
        return tg.zeros_like(self._param)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    @composite
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        p = self.probs.detach()
        draws = open_uniform(self._extended_shape(sample_shape), p.dtype)
        return (draws.log() / (-p).log1p()).floor().astype(p.dtype)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        k = self._value(value, self._param)
        if self._given == "probs":  # which may be smaller than ``logits`` lets it be
            return weighted(k, (-self.probs).log1p()) + self.probs.log()
        return self._log_sequence(tg.ones_like(k), k)

    @composite
    def entropy(self) -> Tensor:
        return logit_cross_entropy(self.logits, self.probs) / self.probs


class Poisson(Distribution):
    """The number of events that come independently, ``rate`` of them on average."""

    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    @property
    def variance(self) -> Tensor:
        return self.rate

    @composite
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return tg.poisson(self.rate.expand(self._extended_shape(sample_shape)))

    @composite
    def log_prob(self, value: Any) -> Tensor:
        k = self._value(value, self.rate)
        return tg.xlogy(k, self.rate) - self.rate - (k + 1).lgamma()
