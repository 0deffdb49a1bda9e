"""The sets that parameters and samples must lie in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.decompositions import eigvalsh


class Constraint:
    """A set of values. One value takes up the last ``event_dim`` dimensions of a tensor."""

    is_discrete = False
    event_dim = 0

    def check(self, value: Tensor) -> Tensor:
        """Whether each value is in the set."""
        raise NotImplementedError(f"{type(self).__name__} has no check.")

    def __repr__(self) -> str:
        """The call that makes it. Tensors are left out, as showing them would read their values."""
        shown = [
            repr(x) if isinstance(x, int | float | Constraint) else "..." for x in self._args()
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _args(self) -> Sequence[Any]:
        return ()


class _Named(Constraint):
    """A set that takes no arguments."""

    def __init__(
        self,
        name: str,
        test: Callable[[Tensor], Tensor],
        event_dim: int = 0,
        discrete: bool = False,
    ) -> None:
        self._name, self._test, self.event_dim, self.is_discrete = name, test, event_dim, discrete

    def check(self, value: Tensor) -> Tensor:
        return self._test(value)

    def __repr__(self) -> str:
        return self._name

    def __reduce__(self) -> str:
        return self._name  # there is one of each


class greater_than(Constraint):
    """The numbers above a bound."""

    def __init__(self, lower_bound: Any) -> None:
        self.lower_bound = lower_bound

    def check(self, value: Tensor) -> Tensor:
        return value > self.lower_bound

    def _args(self) -> Sequence[Any]:
        return (self.lower_bound,)


class greater_than_eq(greater_than):
    """The numbers from a bound upwards."""

    def check(self, value: Tensor) -> Tensor:
        return value >= self.lower_bound


class less_than(Constraint):
    """The numbers below a bound."""

    def __init__(self, upper_bound: Any) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return value < self.upper_bound

    def _args(self) -> Sequence[Any]:
        return (self.upper_bound,)


class interval(Constraint):
    """The numbers between two bounds, and the bounds."""

    def __init__(self, lower_bound: Any, upper_bound: Any) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value <= self.upper_bound)

    def _args(self) -> Sequence[Any]:
        return self.lower_bound, self.upper_bound


class half_open_interval(interval):
    """An interval without its upper bound."""

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value < self.upper_bound)


class integer_interval(interval):
    """The whole numbers of an interval."""

    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return _if_whole(value, super().check(value))


class multinomial(Constraint):
    """Vectors of counts that add up to at most a bound."""

    is_discrete, event_dim = True, 1

    def __init__(self, upper_bound: Any) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)

    def _args(self) -> Sequence[Any]:
        return (self.upper_bound,)


class independent(Constraint):
    """A constraint whose last ``reinterpreted_batch_ndims`` batch dimensions make up one value."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint = base_constraint
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self.is_discrete = base_constraint.is_discrete
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims

    def check(self, value: Tensor) -> Tensor:
        if value.ndim < self.event_dim:
            raise ValueError(f"{self} needs {self.event_dim} dimensions, not {value.ndim}.")
        dims = tuple(range(-self.reinterpreted_batch_ndims, 0))
        return self.base_constraint.check(value).all(dims)

    def _args(self) -> Sequence[Any]:
        return self.base_constraint, self.reinterpreted_batch_ndims


class cat(Constraint):
    """Several constraints, each for a stretch of ``dim``."""

    def __init__(
        self, cseq: Sequence[Constraint], dim: int = 0, lengths: Sequence[int] | None = None
    ) -> None:
        self.cseq, self.dim = list(cseq), dim
        self.lengths = [1] * len(self.cseq) if lengths is None else list(lengths)
        self.is_discrete = any(part.is_discrete for part in self.cseq)
        self.event_dim = max(part.event_dim for part in self.cseq)

    def check(self, value: Tensor) -> Tensor:
        pairs = zip(self.cseq, value.split(self.lengths, self.dim), strict=True)
        return tg.cat([part.check(piece) for part, piece in pairs], self.dim)


class stack(cat):
    """Several constraints, each for one index of ``dim``."""

    def __init__(self, cseq: Sequence[Constraint], dim: int = 0) -> None:
        super().__init__(cseq, dim)
        self.event_dim += -self.event_dim <= dim < 0

    def check(self, value: Tensor) -> Tensor:
        pairs = zip(self.cseq, value.unbind(self.dim), strict=True)
        return tg.stack([part.check(piece) for part, piece in pairs], self.dim)


def _if_whole(x: Tensor, holds: Tensor) -> Tensor:
    return holds & (x - x.floor() == 0) if x.dtype.kind == "f" else holds


def _is_boolean(x: Tensor) -> Tensor:
    return (x == 0) | (x == 1)


def _is_simplex(x: Tensor) -> Tensor:
    slack = max(1e-6, 8 * float(np.finfo(x.dtype).eps)) if x.dtype.kind == "f" else 0
    return (x >= 0).all(-1) & (abs(x.sum(-1) - 1) <= slack)


def _is_square(x: Tensor) -> Tensor:
    return tg.full(x.shape[:-2], x.shape[-2] == x.shape[-1])


def _is_symmetric(x: Tensor) -> Tensor:
    if x.shape[-2] != x.shape[-1]:
        return _is_square(x)
    sizes = abs(x.diagonal(0, -2, -1)).sqrt()  # an element rounds at the size of its variances
    slack = 1e-6 + 1e-5 * sizes.unsqueeze(-1) * sizes.unsqueeze(-2)
    return (abs(x - x.mT) <= slack).all((-2, -1))


def _is_lower(x: Tensor) -> Tensor:
    return (x.tril() == x).all((-2, -1))


def _is_factor(x: Tensor) -> Tensor:
    return _is_lower(x) & (x.diagonal(0, -2, -1) > 0).all(-1)


def _is_correlation_factor(x: Tensor) -> Tensor:
    slack = 10 * x.shape[-1] * float(np.finfo(x.dtype).eps)
    return _is_factor(x) & (abs(x.detach().norm(dim=-1) - 1) <= slack).all(-1)


def _is_definite(x: Tensor, strictly: bool) -> Tensor:
    values = eigvalsh(x.nan_to_num(0, 0, 0))
    return _is_symmetric(x) & (values > 0 if strictly else values >= 0).all(-1)


def _undecided(x: Tensor) -> Tensor:
    raise ValueError("A dependent constraint cannot be checked by itself.")


dependent = _Named("dependent", _undecided)
real = _Named("real", lambda x: x == x)
real_vector = independent(real, 1)
positive = greater_than(0.0)
nonnegative = greater_than_eq(0.0)
unit_interval = interval(0.0, 1.0)
boolean = _Named("boolean", _is_boolean, discrete=True)
nonnegative_integer = _Named("nonnegative_integer", lambda x: _if_whole(x, x >= 0), 0, True)
positive_integer = _Named("positive_integer", lambda x: _if_whole(x, x >= 1), 0, True)
one_hot = _Named("one_hot", lambda x: _is_boolean(x).all(-1) & (x.sum(-1) == 1), 1, True)
simplex = _Named("simplex", _is_simplex, 1)
square = _Named("square", _is_square, 2)
symmetric = _Named("symmetric", _is_symmetric, 2)
lower_triangular = _Named("lower_triangular", _is_lower, 2)
lower_cholesky = _Named("lower_cholesky", _is_factor, 2)
corr_cholesky = _Named("corr_cholesky", _is_correlation_factor, 2)
positive_definite = _Named("positive_definite", lambda x: _is_definite(x, True), 2)
positive_semidefinite = _Named("positive_semidefinite", lambda x: _is_definite(x, False), 2)


def with_event_dim(constraint: Constraint, event_dim: int) -> Constraint:
    """``constraint``, made ``independent`` if one of its values has fewer dimensions than that."""
    lacking = event_dim - constraint.event_dim
    return independent(constraint, lacking) if lacking > 0 else constraint


def is_dependent(constraint: Any) -> bool:
    """Whether this is ``dependent``, which stands for a set that other parameters decide."""
    return constraint is dependent


def dependent_property(
    fn: Callable[[Any], Constraint] | None = None, *, is_discrete: Any = None, event_dim: Any = None
) -> Any:
    """``property``, for a support that depends on the parameters. That states the rest itself."""
    return property if fn is None else property(fn)
