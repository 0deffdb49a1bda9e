"""The Kullback-Leibler divergence, for the pairs of distributions where it has a closed form."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.distributions.bounded import ContinuousBernoulli
from tinygrad_mlp.distributions.categorical import Categorical, Classes, OneHotCategorical
from tinygrad_mlp.distributions.combined import Independent
from tinygrad_mlp.distributions.continuous import (
    Cauchy,
    Exponential,
    Gumbel,
    Laplace,
    Normal,
    Uniform,
)
from tinygrad_mlp.distributions.counts import Bernoulli, Binomial, Geometric, Poisson, Trials
from tinygrad_mlp.distributions.distribution import Distribution
from tinygrad_mlp.distributions.gamma import Beta, Dirichlet, Gamma, log_beta, mean_log
from tinygrad_mlp.distributions.multivariate_normal import (
    MultivariateNormal,
    half_log_det,
    squared_distance,
)
from tinygrad_mlp.distributions.powers import Pareto
from tinygrad_mlp.distributions.transformed import TransformedDistribution
from tinygrad_mlp.distributions.utils import require, sum_rightmost, weighted
from tinygrad_mlp.functions.matrices import solve_triangular
from tinygrad_mlp.ops.elementwise import softplus

__all__ = ["kl_divergence", "register_kl"]

F = TypeVar("F", bound=Callable[..., Tensor])


def register_kl(type_p: type, type_q: type) -> Callable[[F], F]:
    """Decorate the function that gives ``kl_divergence(p, q)`` for these classes and subclasses."""
    if not all(isinstance(kind, type) for kind in (type_p, type_q)):
        raise TypeError(f"register_kl needs two classes, not {type_p!r} and {type_q!r}.")

    def register(function: F) -> F:
        Distribution._divergences[type_p, type_q] = function
        return function

    return register


@composite
def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The expected value of ``p.log_prob(x) - q.log_prob(x)``, where x is drawn from ``p``.

    Of the functions that are registered, that for the nearest base of ``p`` wins, and then ``q``.
    """
    for first in type(p).__mro__:
        for second in type(q).__mro__:
            if function := Distribution._divergences.get((first, second)):
                return function(p, q)
    raise NotImplementedError(
        f"No KL divergence from {type(p).__name__} to {type(q).__name__} is known. Add one with "
        "register_kl, or estimate it from samples."
    )


@register_kl(Normal, Normal)
def _normal(p: Normal, q: Normal) -> Tensor:
    ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return (ratio * ratio + shift * shift - 1) / 2 - ratio.log()


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normal(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ValueError(f"The events differ in shape: {p.event_shape} and {q.event_shape}.")
    ours, theirs = p._unbroadcasted_scale_tril, q._unbroadcasted_scale_tril
    spread = solve_triangular(theirs, ours, upper=False).square().sum((-2, -1))
    shift = squared_distance(theirs, q.loc - p.loc)
    return half_log_det(theirs) - half_log_det(ours) + (spread + shift - p.event_shape[0]) / 2


@register_kl(Laplace, Laplace)
def _laplace(p: Laplace, q: Laplace) -> Tensor:
    ratio, gap = p.scale / q.scale, abs(p.loc - q.loc)
    return gap / q.scale + ratio * (-gap / p.scale).exp() - ratio.log() - 1


@register_kl(Normal, Laplace)
def _normal_to_laplace(p: Normal, q: Laplace) -> Tensor:
    z = (p.loc - q.loc) / (p.scale * math.sqrt(2))
    mean_gap = p.scale * math.sqrt(2) * ((-z * z).exp() / math.sqrt(math.pi) + z * z.erf())
    return mean_gap / q.scale + (2 * q.scale).log() - p.entropy()


@register_kl(Cauchy, Cauchy)
def _cauchy(p: Cauchy, q: Cauchy) -> Tensor:
    return (((p.scale + q.scale) ** 2 + (p.loc - q.loc) ** 2) / (4 * p.scale * q.scale)).log()


@register_kl(Gumbel, Gumbel)
def _gumbel(p: Gumbel, q: Gumbel) -> Tensor:
    ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
    tail = ((1 + ratio).lgamma() - shift).exp()
    return shift + np.euler_gamma * (ratio - 1) + tail - ratio.log() - 1


@register_kl(Beta, Normal)
@register_kl(Exponential, Normal)
@register_kl(Gamma, Normal)
@register_kl(Gumbel, Normal)
@register_kl(Laplace, Normal)
@register_kl(Uniform, Normal)
def _to_normal(p: Distribution, q: Normal) -> Tensor:
    return p.variance / (2 * q.variance) - q.log_prob(p.mean) - p.entropy()


@register_kl(Beta, Exponential)
@register_kl(ContinuousBernoulli, ContinuousBernoulli)
@register_kl(Exponential, Exponential)
@register_kl(Gamma, Exponential)
def _to_exponential(p: Distribution, q: Distribution) -> Tensor:
    """The log density of ``q`` is linear, so its mean is its value at the mean."""
    return -q.log_prob(p.mean) - p.entropy()


@register_kl(Beta, Uniform)
@register_kl(Exponential, Uniform)
@register_kl(Gamma, Uniform)
@register_kl(Gumbel, Uniform)
@register_kl(Laplace, Uniform)
@register_kl(Normal, Uniform)
@register_kl(Uniform, Uniform)
def _to_uniform(p: Distribution, q: Uniform) -> Tensor:
    low, high = (
        getattr(p.support, "lower_bound", -math.inf),
        getattr(p.support, "upper_bound", math.inf),
    )
    return (q.entropy() - p.entropy()).where((q.low <= low) & (q.high >= high), math.inf)


@register_kl(Exponential, Gamma)
@register_kl(Gamma, Gamma)
def _to_gamma(p: Gamma | Exponential, q: Gamma) -> Tensor:
    a, b = p.concentration if isinstance(p, Gamma) else tg.ones_like(p.rate), q.concentration
    ratio = q.rate / p.rate
    return (a - b) * a.digamma() + b.lgamma() - a.lgamma() - b * ratio.log() + a * (ratio - 1)


def _between_shares(a: Tensor, b: Tensor) -> Tensor:
    return log_beta(b) - log_beta(a) + ((a - b) * mean_log(a)).sum(-1)


@register_kl(Dirichlet, Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    return _between_shares(p.concentration, q.concentration)


@register_kl(Beta, Beta)
def _beta(p: Beta, q: Beta) -> Tensor:
    return _between_shares(p._pair(), q._pair())


def _outcome(p: Tensor, log_p: Tensor, log_q: Tensor, excluded: Tensor) -> Tensor:
    """One outcome's part of the divergence: 0 if p rules it out, and else infinite if q does."""
    finite = weighted(p, log_p) - weighted(p, log_q)
    return finite.masked_fill(excluded & (p > 0), math.inf)


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _classes(p: Classes, q: Classes) -> Tensor:
    excluded = q._param == (0 if q._given == "probs" else -math.inf)
    return _outcome(p.probs, p.logits, q.logits, excluded).sum(-1)


@register_kl(Bernoulli, Bernoulli)
def _trial(p: Trials, q: Trials) -> Tensor:
    chance, ours, theirs = p.probs, p.logits, q.logits
    never, always = (0, 1) if q._given == "probs" else (-math.inf, math.inf)
    success = _outcome(chance, -softplus(-ours), -softplus(-theirs), q._param == never)
    return success + _outcome(1 - chance, -softplus(ours), -softplus(theirs), q._param == always)


@register_kl(Binomial, Binomial)
def _binomial(p: Binomial, q: Binomial) -> Tensor:
    require(p.total_count >= q.total_count, "This KL divergence needs q to have no more trials")
    return (p.total_count * _trial(p, q)).where(p.total_count == q.total_count, math.inf)


@register_kl(Geometric, Geometric)
def _geometric(p: Geometric, q: Geometric) -> Tensor:
    return _trial(p, q) / p.probs


@register_kl(Pareto, Pareto)
def _pareto(p: Pareto, q: Pareto) -> Tensor:
    ratio = q.alpha / p.alpha
    finite = q.alpha * (p.scale / q.scale).log() + ratio - ratio.log() - 1
    return finite.where(p.scale >= q.scale, math.inf)


@register_kl(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    return tg.xlogy(p.rate, p.rate) - tg.xlogy(p.rate, q.rate) + q.rate - p.rate


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("This KL divergence needs equal reinterpreted_batch_ndims.")
    return sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: Any, q: Any) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise NotImplementedError("This KL divergence needs equal transforms and event shapes.")
    return kl_divergence(p.base_dist, q.base_dist)
