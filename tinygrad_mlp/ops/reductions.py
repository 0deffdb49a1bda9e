"""Ops that combine the elements along some axes."""

import math
from typing import Any

import numpy as np

from tinygrad_mlp.ops.elementwise import nonzero_divisor
from tinygrad_mlp.ops.logic import keep_zeros, masked
from tinygrad_mlp.ops.op import Array, declare
from tinygrad_mlp.ops.shape import broadcast_to

Axes = tuple[int, ...]


def unreduced(reduced: Array, x: Array, axis: Axes) -> Array:
    """Give ``reduced`` back the axes that it lost, with size 1, so that it lines up with ``x``."""
    return reduced.reshape(tuple([1 if i in axis else n for i, n in enumerate(x.shape)]))


def _count(x: Array, axis: Axes) -> int:
    return math.prod([x.shape[i] for i in axis])


def _spread(g: Array, x: Array, axis: Axes) -> Array:
    return broadcast_to(unreduced(g, x, axis) if g.ndim else g, shape=x.shape)


def weighted(g: Array, slopes: Array, axis: Axes) -> Array:
    """A reduction's gradient. A result that nobody uses passes back zeros, whatever its slopes."""
    g = unreduced(g, slopes, axis)
    return keep_zeros(g * slopes, g)


sum_ = declare(
    "sum",
    "reduction",
    np.add.reduce,
    lambda g, out, x, axis, keepdims: _spread(g, x, axis),
    promotion=None,
)


def _scaled_mean(x: Array, axis: Axes, keepdims: bool) -> Array:
    """Scaling by a power of two is exact, and keeps the sum from overflowing."""
    count = _count(x, axis)
    scale = 0.5 ** count.bit_length()
    return sum_(x * scale, axis=axis, keepdims=keepdims) / (count * scale)


def _mean(x: Array, axis: Axes, keepdims: bool) -> Array:
    if x.itemsize == 2:  # even the count can overflow float16
        return _mean(x.astype(np.float32), axis, keepdims).astype(x.dtype)
    result = sum_.forward(x, axis, keepdims=keepdims) / _count(x, axis)
    finite = math.isfinite(np.add.reduce(result, None) if result.ndim else result)
    return result if finite else _scaled_mean(x, axis, keepdims)


mean = declare(
    "mean",
    "reduction",
    _mean,
    lambda g, out, x, axis, keepdims: _spread(g * (1 / max(_count(x, axis), 1)), x, axis),
    expansion=_scaled_mean,
)


def _extreme_rule(g: Array, out: Array, x: Array, axis: Axes, keepdims: bool) -> Array:
    winners = x == unreduced(out, x, axis)
    ties = sum_(winners.astype(g.dtype), axis=axis, keepdims=True)
    g = unreduced(g, x, axis)
    share = keep_zeros(g / ties, g)
    return masked(share, winners | (ties == 0))  # no winner means a NaN, which must show


def _lead(x: Array, axis: Axes, keepdims: bool) -> Array:
    """How far the largest element is ahead of the second largest."""
    ranked = np.sort(np.moveaxis(x, axis, range(len(axis))).reshape(-1, *_others(x, axis)), axis=0)
    return ranked[-1] - ranked[-2] if len(ranked) > 1 else np.inf


def _others(x: Array, axis: Axes) -> list[int]:
    return [n for i, n in enumerate(x.shape) if i not in axis]


amax = declare("amax", "reduction", np.maximum.reduce, _extreme_rule, promotion=None, kinks=_lead)
amin = declare(
    "amin",
    "reduction",
    np.minimum.reduce,
    _extreme_rule,
    promotion=None,
    kinks=lambda x, axis, keepdims: _lead(-x, axis, keepdims),
)


def _position(find: Any) -> Any:
    return lambda x, axis: find(x, axis, keepdims=True)


argmax = declare("argmax", "along", _position(np.argmax), promotion=None)
argmin = declare("argmin", "along", _position(np.argmin), promotion=None)


def _scaled_norm(x: Array, axis: Axes, keepdims: bool) -> Array:
    """Dividing by the largest element keeps the squares from overflowing or vanishing."""
    if 0 in x.shape:
        return sum_(x, axis=axis, keepdims=keepdims)
    limits = np.finfo(x.dtype)
    largest = amax(np.abs(x), axis=axis, keepdims=True)
    scale = np.minimum(np.maximum(largest, limits.tiny), limits.max)
    unit = x / scale
    total = sum_(unit * unit, axis=axis, keepdims=keepdims)
    return np.sqrt(total) * scale.reshape(total.shape)


def _norm(x: Array, axis: Axes, keepdims: bool) -> Array:
    total = sum_.forward(x * x, axis, keepdims=keepdims)
    limits = np.finfo(x.dtype)
    in_range = (total > limits.tiny / limits.eps) & (total < np.inf)
    return np.sqrt(total) if in_range.all() else _scaled_norm(x, axis, keepdims)


def _direction(x: Array, length: Array, axis: Axes) -> Array:
    return x / nonzero_divisor(unreduced(length, x, axis))


# The Euclidean length.
norm = declare(
    "norm",
    "reduction",
    _norm,
    lambda g, out, x, axis, keepdims: weighted(g, _direction(x, out, axis), axis),
    kinks=_norm,
    expansion=_scaled_norm,
)


def _deviations(x: Array, axis: Axes) -> Array:
    """x minus its mean. Measuring from the first element makes that exactly 0 for equal values."""
    x = x - x[tuple([slice(1 if i in axis else None) for i in range(x.ndim)])]
    return x - mean(x, axis=axis, keepdims=True)


def _per_freedom(x: Array, axis: Axes, correction: float) -> float:
    freedom = _count(x, axis) - correction
    return 1 / freedom if freedom > 0 else math.inf


def _var(x: Array, axis: Axes, keepdims: bool, correction: float) -> Array:
    deviations = _deviations(x, axis)
    squares = deviations * (deviations * _per_freedom(x, axis, correction))
    return (
        sum_(squares, axis=axis, keepdims=keepdims)
        if _count(x, axis)
        else mean(x, axis=axis, keepdims=keepdims)
    )


def _std(x: Array, axis: Axes, keepdims: bool, correction: float) -> Array:
    length = norm(_deviations(x, axis), axis=axis, keepdims=keepdims)
    return length * math.sqrt(_per_freedom(x, axis, correction))


def _var_rule(
    g: Array, out: Array, x: Array, axis: Axes, keepdims: bool, correction: float
) -> Array:
    return weighted(g, _deviations(x, axis) * (2 * _per_freedom(x, axis, correction)), axis)


def _std_rule(
    g: Array, out: Array, x: Array, axis: Axes, keepdims: bool, correction: float
) -> Array:
    slopes = _direction(_deviations(x, axis), out, axis)
    return weighted(g, slopes * _per_freedom(x, axis, correction), axis)


_CORRECTIONS = {"correction": [0, 0.5]}
var = declare("var", "reduction", _var, _var_rule, settings=_CORRECTIONS, composed=True)
std = declare("std", "reduction", _std, _std_rule, settings=_CORRECTIONS, composed=True, kinks=_std)
