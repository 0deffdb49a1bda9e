"""Distributions over a number of classes."""

from __future__ import annotations

import math
from typing import Any

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.counts import Binomial
from tinygrad_mlp.distributions.distribution import Distribution, Shape
from tinygrad_mlp.distributions.utils import (
    broadcast_all,
    derived,
    given_once,
    logits_to_probs,
    probs_to_logits,
    require,
    weighted,
)
from tinygrad_mlp.functions.sampling import open_uniform


class Classes(Distribution):
    """A distribution that takes ``probs`` or ``logits`` of classes, along the last dimension.

    Both are normalised, so they may be off by a factor or a constant.
    """

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    _draws_vectors = True

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        self._given, chances = given_once(self, probs=probs, logits=logits)
        (x,) = broadcast_all(chances)
        if not x.ndim:
            raise ValueError(f"The {self._given} of {type(self).__name__} need a dimension.")
        setattr(self, self._given, x / x.sum(-1, True) if logits is None else x.log_softmax(-1))
        self._num_events = x.shape[-1]
        super().__init__(x.shape[:-1], x.shape[-1:] if self._draws_vectors else (), validate_args)

    @derived
    def probs(self) -> Tensor:
        """The probability of each class."""
        return logits_to_probs(self.logits)

    @derived
    def logits(self) -> Tensor:
        """The log probability of each class."""
        return probs_to_logits(self.probs)

    @property
    def param_shape(self) -> tuple[int, ...]:
        """The shape of ``probs`` and of ``logits``."""
        return self._param.shape

    @property
    def _param(self) -> Tensor:
        return self.probs if self._given == "probs" else self.logits

    def _draw_classes(self, sample_shape: Shape) -> Tensor:
        """Class numbers of the shape ``sample_shape + batch_shape``."""
        sizes = self._extended_shape(sample_shape)
        sizes, count = sizes[: len(sizes) - len(self.event_shape)], math.prod(sample_shape)
        if count > 1 and sizes.numel():
            rows = self.probs.reshape(-1, self._num_events)
            return rows.multinomial(count, True).T.reshape(sizes)
        # A race of waiting times takes fewer ops, but a draw for each class.
        waits = -open_uniform((*sizes, self._num_events), self._param.dtype).log()
        speeds = self.probs / waits if self._given == "probs" else self.logits - waits.log()
        return speeds.argmax(-1)

    def _validate(self, name: str, value: Any, constraint: constraints.Constraint) -> None:
        if name != "logits":
            return super()._validate(name, value, constraint)
        demand = f"The logits of {type(self).__name__} must hold no NaN, and not be all -inf"
        return require(value.amax(-1) > -math.inf, demand)

    def _one_hot(self, classes: Tensor) -> Tensor:
        return (classes.unsqueeze(-1) == tg.arange(self._num_events)).astype(self._param.dtype)

    def _class_entropy(self) -> Tensor:
        return -weighted(self.probs, self.logits).sum(-1)


class Categorical(Classes):
    """The number of one class, drawn by ``probs`` or ``logits`` along their last dimension."""

    has_enumerate_support = True
    _draws_vectors = False

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mean(self) -> Tensor:
        return self._param.new_full(self.batch_shape, math.nan)

    @property
    def mode(self) -> Tensor:
        return self._param.argmax(-1)

    @property
    def variance(self) -> Tensor:
        return self.mean

    @composite
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._draw_classes(sample_shape)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        classes, logits = self._value(value).long().unsqueeze(-1), self.logits
        if classes.shape[:-1] != logits.shape[:-1]:
            classes, logits = tg.broadcast_tensors(classes, logits)
            classes = classes[..., :1]
        return logits.gather(-1, classes).squeeze(-1)

    @composite
    def entropy(self) -> Tensor:
        return self._class_entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._for_batch(tg.arange(self._num_events), expand)


class OneHotCategorical(Classes):
    """``Categorical``, with each draw as a vector that is 1 at its class and 0 elsewhere."""

    support = constraints.one_hot
    has_enumerate_support = True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._one_hot(self._param.argmax(-1))

    @property
    def variance(self) -> Tensor:
        p = self.probs
        return p * (1 - p)

    @composite
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._one_hot(self._draw_classes(sample_shape))

    @composite
    def log_prob(self, value: Any) -> Tensor:
        chosen = self._one_hot(self._value(value, self._param).argmax(-1))
        return weighted(chosen, self.logits).sum(-1)

    @composite
    def entropy(self) -> Tensor:
        return self._class_entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._for_batch(tg.eye(self._num_events, dtype=self._param.dtype), expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """``OneHotCategorical``, with an ``rsample`` that passes its gradient on to ``probs``."""

    has_rsample = True

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        p = self.probs
        return self.sample(sample_shape) + (p - p.detach())


class Multinomial(Classes):
    """How often each class comes up in ``total_count`` draws."""

    def __init__(
        self,
        total_count: int = 1,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, int):
            raise NotImplementedError("The total_count of Multinomial must be one Python integer.")
        self.total_count = total_count
        super().__init__(probs, logits, validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    @composite
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        counts = self._param.new_zeros(self._extended_shape(sample_shape))
        classes = self._draw_classes((self.total_count, *sample_shape))
        return counts.scatter_add(-1, classes.movedim(0, -1), 1)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        k = self._value(value, self._param)
        orders = (k.sum(-1) + 1).lgamma() - (k + 1).lgamma().sum(-1)
        return orders + weighted(k, self.logits).sum(-1)

    @composite
    def entropy(self) -> Tensor:
        n, p = self.total_count, self.probs
        k = tg.arange(n + 1, dtype=p.dtype).reshape(n + 1, *[1] * p.ndim)
        log_factorials = (k + 1).lgamma()
        expected = (Binomial(n, p, validate_args=False).log_prob(k).exp() * log_factorials).sum(0)
        return n * self._class_entropy() + expected.sum(-1) - log_factorials.flatten()[-1]
