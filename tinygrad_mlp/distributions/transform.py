"""Invertible functions that know how they stretch volume, and ways to combine them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.size import Size
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.constraints import Constraint
from tinygrad_mlp.distributions.distribution import Shape
from tinygrad_mlp.distributions.utils import sum_rightmost


class Transform:
    """A function from ``domain`` to ``codomain``, with an inverse and a Jacobian.

    A subclass sets those two constraints, and defines ``_call``, ``_inverse`` and
    ``log_abs_det_jacobian``. One that changes shapes also defines ``forward_shape`` and
    ``inverse_shape``.

    Args:
        cache_size: If 1, remember the latest input and result, so that the inverse of that very
            result is exact and free.
    """

    bijective = False
    domain: Any
    codomain: Any
    _cache_size = 0
    _cached_x_y: tuple[Any, Any] = (None, None)

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"cache_size must be 0 or 1, not {cache_size!r}.")
        super().__init__()  # a subclass may be a Module too
        self._cache_size = cache_size

    def __call__(self, x: Tensor) -> Tensor:
        """The function of ``x``."""
        if x is self._cached_x_y[0]:
            return self._cached_x_y[1]
        return self._remembered(x, self._call(x))[1]

    @property
    def inv(self) -> Transform:
        """The inverse, as a transform."""
        return _InverseTransform(self)

    @property
    def event_dim(self) -> int:
        """How many dimensions make up one input, and one result."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError("The domain and the codomain differ. Ask either for its event_dim.")
        return self.domain.event_dim

    @property
    def sign(self) -> Any:
        """1 for a rising function of one number, and -1 for a falling one."""
        raise NotImplementedError(f"{type(self).__name__} has no sign.")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """The logarithm of the factor by which volume grows at ``x``, whose result is ``y``."""
        raise NotImplementedError(f"{type(self).__name__} has no log_abs_det_jacobian.")

    def forward_shape(self, shape: Shape) -> Size:
        """The shape of the result, for an input of ``shape``."""
        return Size(shape)

    def inverse_shape(self, shape: Shape) -> Size:
        """The shape of the input, for a result of ``shape``."""
        return Size(shape)

    def with_cache(self, cache_size: int = 1) -> Transform:
        """The same transform with another ``cache_size``."""
        if cache_size == self._cache_size:
            return self
        new = object.__new__(type(self))
        vars(new).update(vars(self), _cache_size=cache_size, _cached_x_y=(None, None))
        return new

    def __eq__(self, other: Any) -> bool:
        own, others = self._settings(), other._settings() if type(other) is type(self) else None
        if own is None or others is None:
            return self is other
        pairs = zip(own, others, strict=True)
        return all(a is b or (tg.equal(a, b) if tg.is_tensor(a) else a == b) for a, b in pairs)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _settings(self) -> Sequence[Any] | None:
        """What makes two transforms of one class equal. With None, no two are."""
        return None

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no _call.")

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no _inverse.")

    def _inv_call(self, y: Tensor) -> Tensor:
        if y is self._cached_x_y[1]:
            return self._cached_x_y[0]
        return self._remembered(self._inverse(y), y)[0]

    def _remembered(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if self._cache_size:
            self._cached_x_y = x, y
        return x, y


class _InverseTransform(Transform):
    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self._inv, self.bijective = transform, transform.bijective

    @property
    def domain(self) -> Constraint:
        return self._inv.codomain

    @property
    def codomain(self) -> Constraint:
        return self._inv.domain

    @property
    def inv(self) -> Transform:
        return self._inv

    @property
    def sign(self) -> Any:
        return self._inv.sign

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._inv.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Shape) -> Size:
        return self._inv.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Size:
        return self._inv.forward_shape(shape)

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self._inv.with_cache(cache_size).inv

    def _settings(self) -> Sequence[Any]:
        return (self._inv,)

    def _call(self, x: Tensor) -> Tensor:
        return self._inv._inv_call(x)


def _cached(transforms: Sequence[Transform], cache_size: int) -> list[Transform]:
    return [each.with_cache(cache_size) if cache_size else each for each in transforms]


class ComposeTransform(Transform):
    """Several transforms, one after another."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = _cached(parts, cache_size)
        self.bijective = all(part.bijective for part in self.parts)

    @property
    def domain(self) -> Constraint:
        """That of the first part, with as many dimensions as any part needs."""
        event_dim = 0
        for part in reversed(self.parts):
            event_dim = part.domain.event_dim + max(event_dim - part.codomain.event_dim, 0)
        first = self.parts[0].domain if self.parts else constraints.real
        return constraints.with_event_dim(first, event_dim)

    @property
    def codomain(self) -> Constraint:
        """That of the last part, with as many dimensions as any part gives."""
        return self.inv.domain

    @property
    def inv(self) -> Transform:
        return ComposeTransform([part.inv for part in reversed(self.parts)])

    @property
    def sign(self) -> Any:
        return math.prod([part.sign for part in self.parts])

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms, event_dim = [], self.domain.event_dim
        for i, part in enumerate(self.parts):
            result = y if i == len(self.parts) - 1 else part(x)
            logs = part.log_abs_det_jacobian(x, result)
            terms.append(sum_rightmost(logs, event_dim - part.domain.event_dim))
            x, event_dim = result, event_dim + part.codomain.event_dim - part.domain.event_dim
        return functools.reduce(operator.add, terms) if terms else tg.zeros_like(x)

    def forward_shape(self, shape: Shape) -> Size:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return Size(shape)

    def inverse_shape(self, shape: Shape) -> Size:
        return self.inv.forward_shape(shape)

    def with_cache(self, cache_size: int = 1) -> Transform:
        return ComposeTransform([part.with_cache(cache_size) for part in self.parts], cache_size)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parts})"

    def _settings(self) -> Sequence[Any]:
        return (self.parts,)

    def _call(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x


identity_transform = ComposeTransform([])


class IndependentTransform(Transform):
    """``base_transform``, with ``reinterpreted_batch_ndims`` more dimensions in one input."""

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.base_transform, self.bijective = base_transform, base_transform.bijective
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self.domain = constraints.independent(base_transform.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(base_transform.codomain, reinterpreted_batch_ndims)

    @property
    def sign(self) -> Any:
        return self.base_transform.sign

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        logs = self.base_transform.log_abs_det_jacobian(x, y)
        return sum_rightmost(logs, self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Shape) -> Size:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: Shape) -> Size:
        return self.base_transform.inverse_shape(shape)

    def _settings(self) -> Sequence[Any]:
        return self.base_transform, self.reinterpreted_batch_ndims

    def _call(self, x: Tensor) -> Tensor:
        return self.base_transform(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.base_transform.inv(y)


class CatTransform(Transform):
    """Several transforms, each for a stretch of ``dim`` that has one of the ``lengths``."""

    def __init__(
        self,
        tseq: Sequence[Transform],
        dim: int = 0,
        lengths: Sequence[int] | None = None,
        cache_size: int = 0,
    ) -> None:
        super().__init__(cache_size)
        self.transforms, self.dim = list(tseq), dim
        self.bijective = all(each.bijective for each in self.transforms)
        self.domain = constraints.cat([each.domain for each in self.transforms], dim, lengths)
        self.codomain = constraints.cat([each.codomain for each in self.transforms], dim, lengths)
        self.lengths = self.domain.lengths

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        event_dim, axis = self.domain.event_dim, self.dim % x.ndim
        pieces = [x.split(self.lengths, axis), y.split(self.lengths, axis)]
        logs = [
            sum_rightmost(each.log_abs_det_jacobian(*pair), event_dim - each.domain.event_dim)
            for each, *pair in zip(self.transforms, *pieces, strict=True)
        ]
        return tg.cat(logs, axis) if axis < x.ndim - event_dim else tg.stack(logs).sum(0)

    def _call(self, x: Tensor) -> Tensor:
        return self._piecewise(self.transforms, x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._piecewise([each.inv for each in self.transforms], y)

    def _piecewise(self, functions: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
        pairs = zip(functions, x.split(self.lengths, self.dim), strict=True)
        return tg.cat([function(piece) for function, piece in pairs], self.dim)


class StackTransform(Transform):
    """Several transforms, each for one index of ``dim``."""

    def __init__(self, tseq: Sequence[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.transforms, self.dim = list(tseq), dim
        self.bijective = all(each.bijective for each in self.transforms)
        self.domain = constraints.stack([each.domain for each in self.transforms], dim)
        self.codomain = constraints.stack([each.codomain for each in self.transforms], dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._slicewise([each.log_abs_det_jacobian for each in self.transforms], x, y)

    def _call(self, x: Tensor) -> Tensor:
        return self._slicewise(self.transforms, x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._slicewise([each.inv for each in self.transforms], y)

    def _slicewise(self, functions: Sequence[Callable[..., Tensor]], *xs: Tensor) -> Tensor:
        rows = zip(functions, *[x.unbind(self.dim) for x in xs], strict=True)
        return tg.stack([function(*slices) for function, *slices in rows], self.dim)
