"""Distributions that combine the members of another's batch: as one event, or as a mixture."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.categorical import Categorical
from tinygrad_mlp.distributions.distribution import Distribution, Shape
from tinygrad_mlp.distributions.utils import sum_rightmost


class Independent(Distribution):
    """``base_distribution``, with the last ``reinterpreted_batch_ndims`` of its batch as one event.

    So ``Independent(Normal(loc, scale), 1)`` is a normal distribution with a diagonal covariance.
    """

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        batch = base_distribution.batch_shape
        if not 0 <= reinterpreted_batch_ndims <= len(batch):
            raise ValueError(
                f"Independent cannot take {reinterpreted_batch_ndims} dimensions from a batch of "
                f"shape {tuple(batch)}."
            )
        self.base_dist, self.reinterpreted_batch_ndims = (
            base_distribution,
            reinterpreted_batch_ndims,
        )
        self.has_rsample = base_distribution.has_rsample
        cut = len(batch) - reinterpreted_batch_ndims
        self.has_enumerate_support = cut == len(batch) and base_distribution.has_enumerate_support
        super().__init__(batch[:cut], batch[cut:] + base_distribution.event_shape, validate_args)

    @property
    def support(self) -> constraints.Constraint | None:
        support, count = self.base_dist.support, self.reinterpreted_batch_ndims
        return support and constraints.independent(support, count)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        return sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    @composite
    def entropy(self) -> Tensor:
        return sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise self._lacks("enumerate_support")
        return self.base_dist.enumerate_support(expand)


class MixtureSameFamily(Distribution):
    """A draw from one member of the last batch dimension of ``component_distribution``.

    ``mixture_distribution``, a ``Categorical``, chooses which. The components check the values.
    """

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        mixture, components = mixture_distribution, component_distribution
        if not (isinstance(mixture, Categorical) and isinstance(components, Distribution)):
            raise ValueError("MixtureSameFamily needs a Categorical, and then a Distribution.")
        if mixture.param_shape[-1:] != components.batch_shape[-1:]:
            raise ValueError(
                f"The mixture has {mixture.param_shape[-1]} weights, so that must be the last size "
                f"of the components' batch shape, which is {tuple(components.batch_shape)}."
            )
        batch = np.broadcast_shapes(mixture.batch_shape, components.batch_shape[:-1])
        if components.batch_shape[:-1] != batch:
            components = components.expand((*batch, components.batch_shape[-1]))
        self.mixture_distribution, self.component_distribution = mixture, components
        #: Where the components are, in a tensor that has their events.
        self._dim = -1 - len(components.event_shape)
        super().__init__(batch, components.event_shape, validate_args)

    @property
    def support(self) -> constraints.Constraint | None:
        return self.component_distribution.support

    @property
    def mean(self) -> Tensor:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        parts = self.component_distribution
        return self._averaged(parts.variance + (parts.mean - self.mean.unsqueeze(self._dim)) ** 2)

    @composite
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        chosen = self.mixture_distribution.expand(self.batch_shape).sample(sample_shape)
        chosen = chosen.reshape(*chosen.shape, *[1] * -self._dim)
        draws = self.component_distribution.sample(sample_shape)
        return draws.take_along_dim(chosen, self._dim).squeeze(self._dim)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        logs = self.component_distribution.log_prob(as_tensor(value).unsqueeze(self._dim))
        return (logs + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    @composite
    def cdf(self, x: Any) -> Tensor:
        shares = self.component_distribution.cdf(as_tensor(x).unsqueeze(self._dim))
        return (shares * self.mixture_distribution.probs).sum(-1)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Any:
        new = self._get_checked_instance(MixtureSameFamily, _instance)
        new.mixture_distribution = self.mixture_distribution  # whose batch only has to broadcast
        return super().expand(batch_shape, new)

    def _averaged(self, values: Tensor) -> Tensor:
        weights = self.mixture_distribution.probs
        return (values * weights.reshape(*weights.shape, *[1] * (-1 - self._dim))).sum(self._dim)
