"""Transforms from all real numbers into a constraint, for optimising a constrained parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_mlp.distributions import constraints, transforms
from tinygrad_mlp.distributions.constraints import Constraint
from tinygrad_mlp.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    Transform,
)


class ConstraintRegistry:
    """Called with a constraint, gives a transform whose results are in it."""

    def __init__(self) -> None:
        self._registry: dict[Any, Callable[[Any], Transform]] = {}

    def register(self, constraint: Any, factory: Callable[[Any], Transform] | None = None) -> Any:
        """Have ``factory(constraint)`` serve a constraint, or a class of them. Also a decorator."""
        if factory is None:
            return lambda factory: self.register(constraint, factory)
        self._registry[constraint] = factory
        return factory

    def __call__(self, constraint: Constraint) -> Transform:
        """The transform for ``constraint``."""
        factory = self._registry.get(constraint) or self._registry.get(type(constraint))
        if factory is None:
            raise NotImplementedError(f"No transform leads into {constraint}.")
        return factory(constraint)


def _above(bounds: Any) -> Transform:
    return ComposeTransform([ExpTransform(), AffineTransform(bounds.lower_bound, 1)])


def _below(bounds: Any) -> Transform:
    return ComposeTransform([ExpTransform(), AffineTransform(bounds.upper_bound, -1)])


def _between(bounds: Any) -> Transform:
    stretch = AffineTransform(bounds.lower_bound, bounds.upper_bound - bounds.lower_bound)
    return ComposeTransform([transforms.SigmoidTransform(), stretch])


def _with_the_usual() -> ConstraintRegistry:
    into = ConstraintRegistry()
    into._registry |= {
        constraints.real: lambda _: transforms.identity_transform,
        constraints.greater_than: _above,
        constraints.greater_than_eq: _above,
        constraints.less_than: _below,
        constraints.interval: _between,
        constraints.half_open_interval: _between,
        constraints.independent: lambda c: transforms.IndependentTransform(
            into(c.base_constraint), c.reinterpreted_batch_ndims
        ),
        constraints.cat: lambda c: transforms.CatTransform([*map(into, c.cseq)], c.dim, c.lengths),
        constraints.stack: lambda c: transforms.StackTransform([*map(into, c.cseq)], c.dim),
    }
    return into


#: Its transforms are one to one, and so have a Jacobian.
biject_to = _with_the_usual()
biject_to.register(constraints.simplex, lambda _: transforms.StickBreakingTransform())

#: Its transforms may take more numbers than they need, and are easier to optimise through.
transform_to = _with_the_usual()
transform_to.register(constraints.simplex, lambda _: transforms.SoftmaxTransform())
transform_to.register(constraints.lower_cholesky, lambda _: transforms.LowerCholeskyTransform())
for _into in biject_to, transform_to:
    _into.register(constraints.corr_cholesky, lambda _: transforms.CorrCholeskyTransform())
