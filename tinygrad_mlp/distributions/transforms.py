"""The usual transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.size import Size
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.distribution import Distribution, Shape
from tinygrad_mlp.distributions.transform import (
    CatTransform,
    ComposeTransform,
    IndependentTransform,
    StackTransform,
    Transform,
    _InverseTransform,  # noqa: F401 (public code looks for it here)
    identity_transform,
)
from tinygrad_mlp.distributions.utils import broadcast_all, sum_rightmost
from tinygrad_mlp.ops.elementwise import softplus

__all__ = [
    "AbsTransform",
    "AffineTransform",
    "CatTransform",
    "ComposeTransform",
    "CorrCholeskyTransform",
    "CumulativeDistributionTransform",
    "ExpTransform",
    "IndependentTransform",
    "LowerCholeskyTransform",
    "PowerTransform",
    "ReshapeTransform",
    "SigmoidTransform",
    "SoftmaxTransform",
    "SoftplusTransform",
    "StackTransform",
    "StickBreakingTransform",
    "TanhTransform",
    "Transform",
    "identity_transform",
]


class _Fixed(Transform):
    """A transform without settings, so that any two are equal."""

    def _settings(self) -> Sequence[Any] | None:
        has_its_own = type(self).__init__ is not Transform.__init__  # a subclass may
        return None if has_its_own else ()


class _Rising(_Fixed):
    """A rising function of any real number."""

    domain = constraints.real
    bijective = True
    sign = 1


def _within_unit(p: Tensor) -> Tensor:
    limits = np.finfo(p.dtype)
    return p.clamp(float(limits.tiny), 1 - float(limits.eps))


class ExpTransform(_Rising):
    """``exp(x)``."""

    codomain = constraints.positive

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class SigmoidTransform(_Rising):
    """``sigmoid(x)``, kept from rounding to 0 or 1."""

    codomain = constraints.unit_interval

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -softplus(-x) - softplus(x)

    def _call(self, x: Tensor) -> Tensor:
        return _within_unit(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return _within_unit(y).logit()


class SoftplusTransform(_Rising):
    """``log(1 + exp(x))``."""

    codomain = constraints.positive

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -softplus(-x)

    def _call(self, x: Tensor) -> Tensor:
        return softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()


class TanhTransform(_Rising):
    """``tanh(x)``. Results can round to ±1, so use ``cache_size=1`` to invert them."""

    codomain = constraints.interval(-1.0, 1.0)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * (math.log(2) - x - softplus(-2 * x))  # log(1 - y²), even where y has rounded

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()


class AbsTransform(_Fixed):
    """``abs(x)``."""

    domain, codomain = constraints.real, constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return abs(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class _Broadcasting(Transform):
    """An invertible function of each element, whose settings broadcast against the input."""

    bijective = True

    def forward_shape(self, shape: Shape) -> Size:
        return Size(np.broadcast_shapes(shape, *map(np.shape, self._settings() or ())))

    def inverse_shape(self, shape: Shape) -> Size:
        return self.forward_shape(shape)


class PowerTransform(_Broadcasting):
    """``x ** exponent``."""

    domain = codomain = constraints.positive

    def __init__(self, exponent: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        (self.exponent,) = broadcast_all(exponent)

    @property
    def sign(self) -> Tensor:
        return self.exponent.sign()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return abs(self.exponent * y / x).log()

    def _settings(self) -> Sequence[Any]:
        return (self.exponent,)

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent.astype(y.dtype))


class AffineTransform(_Broadcasting):
    """``loc + scale * x``. One input takes up the last ``event_dim`` dimensions."""

    def __init__(self, loc: Any, scale: Any, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = constraints.with_event_dim(constraints.real, event_dim)

    @property
    def sign(self) -> Any:
        return np.sign(self.scale)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        logs = abs(as_tensor(self.scale, y.dtype)).log()
        return sum_rightmost(logs.expand(self.forward_shape(x.shape)), self.event_dim)

    def _settings(self) -> Sequence[Any]:
        return self.loc, self.scale, self.event_dim

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale


class SoftmaxTransform(_Fixed):
    """``softmax(x)`` over the last dimension. Many inputs share a result, so it has no Jacobian."""

    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class StickBreakingTransform(_Fixed):
    """From n numbers to n + 1 shares. Each number breaks a share off what is left."""

    domain, codomain = constraints.real_vector, constraints.simplex
    bijective = True

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (y[..., :-1].log() - softplus(x - self._even_odds(x))).sum(-1)

    def forward_shape(self, shape: Shape) -> Size:
        return Size((*shape[:-1], shape[-1] + 1))

    def inverse_shape(self, shape: Shape) -> Size:
        return Size((*shape[:-1], shape[-1] - 1))

    def _call(self, x: Tensor) -> Tensor:
        odds = x - self._even_odds(x)
        taken, left = _within_unit(odds.sigmoid()), _within_unit((-odds).sigmoid()).cumprod(-1)
        return tg.pad(taken, (0, 1), value=1) * tg.pad(left, (1, 0), value=1)

    def _inverse(self, y: Tensor) -> Tensor:
        left = y[..., 1:].flip(-1).cumsum(-1).flip(-1).clamp_min(float(np.finfo(y.dtype).tiny))
        return y[..., :-1].log() - left.log() + self._even_odds(left)

    def _even_odds(self, x: Tensor) -> Tensor:
        """What is taken off each number, so that zeros give equal shares."""
        return tg.arange(x.shape[-1], 0, -1, dtype=x.dtype).log()


class LowerCholeskyTransform(_Fixed):
    """The lower triangle of a matrix, with the exponential of its diagonal."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + x.diagonal(0, -2, -1).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + y.diagonal(0, -2, -1).log().diag_embed()


class CorrCholeskyTransform(_Fixed):
    """From n (n - 1) / 2 numbers to the Cholesky factor of an n by n correlation matrix.

    The ``tanh`` of each number is the part that its element takes of what is left of a unit row.
    """

    domain, codomain = constraints.real_vector, constraints.corr_cholesky
    bijective = True

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        _, shrinking, left = self._triangles(x)
        return (shrinking + left.tril(-1) / 2).sum((-2, -1))

    def forward_shape(self, shape: Shape) -> Size:
        n = (1 + math.isqrt(1 + 8 * shape[-1])) // 2
        if n * (n - 1) != 2 * shape[-1]:
            raise ValueError(f"{shape[-1]} numbers do not fill a triangle.")
        return Size((*shape[:-1], n, n))

    def inverse_shape(self, shape: Shape) -> Size:
        return Size((*shape[:-2], shape[-1] * (shape[-1] - 1) // 2))

    def _call(self, x: Tensor) -> Tensor:
        numbers, _, left = self._triangles(x)
        return (numbers.tanh() + tg.eye(left.shape[-1], dtype=x.dtype)) * (left / 2).exp()

    def _inverse(self, y: Tensor) -> Tensor:
        (rows, columns), squares = tg.tril_indices(y.shape[-2], y.shape[-1], -1), y * y
        return (y / (1 + squares - squares.cumsum(-1)).sqrt())[..., rows, columns].atanh()

    def _triangles(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The numbers as a matrix; log(1 - tanh²) of each; the sum of those to its left."""
        n = self.forward_shape(x.shape)[-1]
        row, column = tg.arange(n).unsqueeze(1), tg.arange(n)
        places = (row * (row - 1) // 2 + column + 1).tril(-1)
        numbers = tg.pad(x, (1, 0))[..., places]
        shrinking = 2 * (math.log(2) - numbers - softplus(-2 * numbers))
        return numbers, shrinking, shrinking.cumsum(-1) - shrinking


def _with_ending(shape: Shape, old: Size, new: Size) -> Size:
    cut = len(shape) - len(old)
    if cut < 0 or tuple(shape[cut:]) != old:
        raise ValueError(f"The shape {tuple(shape)} does not end in {tuple(old)}.")
    return Size((*shape[:cut], *new))


class ReshapeTransform(Transform):
    """The last dimensions, reshaped from ``in_shape`` to ``out_shape``."""

    bijective = True

    def __init__(self, in_shape: Shape, out_shape: Shape, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        if math.prod(in_shape) != math.prod(out_shape):
            raise ValueError(f"The shapes {in_shape} and {out_shape} differ in their size.")
        self.domain = constraints.independent(constraints.real, len(in_shape))
        self.codomain = constraints.independent(constraints.real, len(out_shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(x.shape[: x.ndim - len(self.in_shape)])

    def forward_shape(self, shape: Shape) -> Size:
        return _with_ending(shape, self.in_shape, self.out_shape)

    def inverse_shape(self, shape: Shape) -> Size:
        return _with_ending(shape, self.out_shape, self.in_shape)

    def _settings(self) -> Sequence[Any]:
        return self.in_shape, self.out_shape

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))


class CumulativeDistributionTransform(Transform):
    """The ``cdf`` of a distribution."""

    codomain = constraints.unit_interval
    bijective = True
    sign = 1

    def __init__(self, distribution: Distribution, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution, self.domain = distribution, distribution.support

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)
