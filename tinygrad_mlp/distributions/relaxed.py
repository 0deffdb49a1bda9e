"""Smooth stand-ins for discrete distributions (Maddison et al., 2017; Jang et al., 2017)."""

from __future__ import annotations

import math
from typing import Any

from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.categorical import Classes
from tinygrad_mlp.distributions.counts import Trials
from tinygrad_mlp.distributions.distribution import Shape
from tinygrad_mlp.distributions.transformed import TransformedDistribution
from tinygrad_mlp.distributions.transforms import ExpTransform, SigmoidTransform
from tinygrad_mlp.functions.sampling import open_uniform
from tinygrad_mlp.ops.elementwise import softplus


class _Tempered:
    """What the two distributions of logits share."""

    has_rsample = True

    def __init__(
        self: Any,
        temperature: Any,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)  # type: ignore[call-arg]
        self.temperature: Tensor = as_tensor(temperature, self._param.dtype)
        if self._validate_args:
            self._validate("temperature", self.temperature, constraints.positive)


class LogitRelaxedBernoulli(_Tempered, Trials):
    """The logit of a draw from ``RelaxedBernoulli``."""

    support = constraints.real

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        logits = self.logits
        noise = open_uniform(self._extended_shape(sample_shape), logits.dtype).logit()
        return (logits + noise.astype(logits.dtype)) / self.temperature

    @composite
    def log_prob(self, value: Any) -> Tensor:
        gap = self.logits - self._value(value, self._param) * self.temperature
        return self.temperature.log() - softplus(gap) - softplus(-gap)


class ExpRelaxedCategorical(_Tempered, Classes):
    """The logarithm of a draw from ``RelaxedOneHotCategorical``."""

    support = constraints.real_vector

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        logits = self.logits
        noise = -(-open_uniform(self._extended_shape(sample_shape), logits.dtype).log()).log()
        return ((logits + noise.astype(logits.dtype)) / self.temperature).log_softmax(-1)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        scores = self.logits - self._value(value, self._param) * self.temperature
        scale = math.lgamma(self._num_events) + (self._num_events - 1) * self.temperature.log()
        return scores.log_softmax(-1).sum(-1) + scale


class _Relaxed(TransformedDistribution):
    """A distribution of logits, and the transform that makes probabilities of them."""

    base_dist: Any
    _parts: tuple[Any, Any]

    def __init__(
        self,
        temperature: Any,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        base, transform = self._parts
        super().__init__(
            base(temperature, probs, logits, validate_args), transform(), validate_args
        )

    @property
    def temperature(self) -> Tensor:
        """The nearer this is to 0, the nearer the draws are to discrete ones."""
        return self.base_dist.temperature

    @property
    def probs(self) -> Tensor:
        """Those of the discrete distribution."""
        return self.base_dist.probs

    @property
    def logits(self) -> Tensor:
        """Those of the discrete distribution."""
        return self.base_dist.logits


class RelaxedBernoulli(_Relaxed):
    """``Bernoulli``, with differentiable draws between 0 and 1."""

    _parts = LogitRelaxedBernoulli, SigmoidTransform


class RelaxedOneHotCategorical(_Relaxed):
    """``OneHotCategorical``, with differentiable draws that add up to 1: the Gumbel softmax."""

    support = constraints.simplex
    _parts = ExpRelaxedCategorical, ExpTransform
