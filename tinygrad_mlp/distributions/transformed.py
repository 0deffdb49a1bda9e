"""The distribution of a function of another's draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.combined import Independent
from tinygrad_mlp.distributions.continuous import Cauchy, Normal
from tinygrad_mlp.distributions.distribution import Distribution, Shape
from tinygrad_mlp.distributions.transform import ComposeTransform, Transform
from tinygrad_mlp.distributions.transforms import AbsTransform, ExpTransform, StickBreakingTransform
from tinygrad_mlp.distributions.utils import derived, sum_rightmost


class TransformedDistribution(Distribution):
    """The draws of ``base_distribution``, passed through one transform or a list of them."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else transforms
        if not isinstance(self.transforms, list) or not all(
            isinstance(each, Transform) for each in self.transforms
        ):
            raise ValueError("TransformedDistribution needs a Transform, or a list of them.")
        base, whole = base_distribution, ComposeTransform(self.transforms)
        base_dims, needed = len(base.event_shape), whole.domain.event_dim
        base_shape = base.batch_shape + base.event_shape
        if len(base_shape) < needed:
            raise ValueError(
                f"The transforms need {needed} dimensions, but the base distribution's draws have "
                f"the shape {tuple(base_shape)}."
            )
        shape = whole.forward_shape(base_shape)
        if (stretched := whole.inverse_shape(shape)) != base_shape:
            base = base.expand(stretched[: len(stretched) - base_dims])
        self.base_dist = Independent(base, needed - base_dims) if needed > base_dims else base
        cut = len(shape) - whole.codomain.event_dim - max(base_dims - needed, 0)
        super().__init__(shape[:cut], shape[cut:], validate_args)

    @derived
    def has_rsample(self) -> bool:  # type: ignore[override]
        """Whether the base distribution has ``rsample``."""
        return self.base_dist.has_rsample

    @derived
    def support(self) -> Any:
        """The codomain of the last transform."""
        if not self.transforms:
            return self.base_dist.support
        codomain = self.transforms[-1].codomain
        return constraints.with_event_dim(codomain, len(self.event_shape))

    @composite
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with no_grad():
            return self._transformed(self.base_dist.sample(sample_shape))

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._transformed(self.base_dist.rsample(sample_shape))

    @composite
    def log_prob(self, value: Any) -> Tensor:
        y, event_dim, stretch = self._value(value), len(self.event_shape), []
        for transform in reversed(self.transforms):
            x = transform.inv(y)
            event_dim += transform.domain.event_dim - transform.codomain.event_dim
            logs = transform.log_abs_det_jacobian(x, y)
            stretch.append(sum_rightmost(logs, event_dim - transform.domain.event_dim))
            y = x
        logs = self.base_dist.log_prob(y)
        total = sum_rightmost(logs, event_dim - len(self.base_dist.event_shape))
        for each in stretch:
            total = total - each
        return total

    @composite
    def cdf(self, value: Any) -> Tensor:
        x = self._value(value)
        for transform in reversed(self.transforms):
            x = transform.inv(x)
        return self._oriented(self.base_dist.cdf(x))

    @composite
    def icdf(self, value: Any) -> Tensor:
        return self._transformed(self.base_dist.icdf(self._oriented(value)))

    def _transformed(self, x: Tensor) -> Tensor:
        for transform in self.transforms:
            x = transform(x)
        return x

    def _oriented(self, p: Any) -> Any:
        """``p``, or ``1 - p`` where the transforms reverse the order of numbers."""
        sign = ComposeTransform(self.transforms).sign
        if isinstance(sign, Tensor):
            return tg.where(sign < 0, 1 - p, p)
        return 1 - p if sign < 0 else p


class LogNormal(TransformedDistribution):
    """The distribution whose logarithm is ``Normal(loc, scale)``."""

    base_dist: Normal
    arg_constraints = Normal.arg_constraints

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, False), ExpTransform(), validate_args)

    @property
    def loc(self) -> Tensor:
        """The mean of the logarithm."""
        return self.base_dist.loc

    @property
    def scale(self) -> Tensor:
        """The standard deviation of the logarithm."""
        return self.base_dist.scale

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale.square() / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.scale.square()).exp()

    @property
    def variance(self) -> Tensor:
        return self.scale.square().expm1() * self.mean.square()

    @composite
    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc

    def _value(self, value: Any, like: Tensor | None = None) -> Tensor:
        return super()._value(value, self.loc)


class LogisticNormal(TransformedDistribution):
    """Shares that add up to 1, made from normal draws by ``StickBreakingTransform``."""

    base_dist: Any
    arg_constraints = Normal.arg_constraints

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        normal = Normal(loc, scale, False)
        vectors = normal if normal.batch_shape else normal.expand((1,))
        super().__init__(vectors, StickBreakingTransform(), validate_args)

    @property
    def loc(self) -> Tensor:
        """The mean of the normal draws."""
        return self.base_dist.base_dist.loc

    @property
    def scale(self) -> Tensor:
        """Their standard deviation."""
        return self.base_dist.base_dist.scale


class _Folded(TransformedDistribution):
    """The size of a draw from a distribution that is symmetric about 0."""

    base_dist: Any
    arg_constraints = {"scale": constraints.positive}
    support = constraints.nonnegative
    _unfolded: type[Normal | Cauchy]
    _standard_mean = _standard_variance = math.inf

    def __init__(self, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(self._unfolded(0, scale, False), AbsTransform(), validate_args)

    @property
    def scale(self) -> Tensor:
        """That of the whole distribution."""
        return self.base_dist.scale

    @property
    def mean(self) -> Tensor:
        return self.scale * self._standard_mean

    @property
    def mode(self) -> Tensor:
        return tg.zeros_like(self.scale)

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * self._standard_variance

    @composite
    def log_prob(self, value: Any) -> Tensor:
        x = self._value(value, self.scale)
        return (self.base_dist.log_prob(x) + math.log(2)).where(x >= 0, -math.inf)

    @composite
    def cdf(self, value: Any) -> Tensor:
        return 2 * self.base_dist.cdf(self._value(value, self.scale)) - 1

    @composite
    def icdf(self, prob: Any) -> Tensor:
        return self.base_dist.icdf((prob + 1) / 2)

    @composite
    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    """The size of a draw from ``Normal(0, scale)``."""

    _unfolded, _standard_mean, _standard_variance = Normal, math.sqrt(2 / math.pi), 1 - 2 / math.pi


class HalfCauchy(_Folded):
    """The size of a draw from ``Cauchy(0, scale)``."""

    _unfolded = Cauchy
