"""Ops that combine the elements along some axes."""

from typing import Any

import numpy as np

from tinygrad_mlp.ops.logic import masked
from tinygrad_mlp.ops.op import Array, declare
from tinygrad_mlp.ops.shape import broadcast_to

Axes = tuple[int, ...]


def unreduced(reduced: Array, x: Array, axis: Axes) -> Array:
    """Give ``reduced`` back the axes that it lost, with size 1, so that it lines up with ``x``."""
    return reduced.reshape(tuple([1 if i in axis else n for i, n in enumerate(x.shape)]))


sum_ = declare(
    "sum",
    "reduction",
    np.add.reduce,
    lambda g, out, x, axis, keepdims: broadcast_to(unreduced(g, x, axis), shape=x.shape),
    promotion=None,
)


def _extreme_rule(g: Array, out: Array, x: Array, axis: Axes, keepdims: bool) -> Array:
    winners = x == unreduced(out, x, axis)
    ties = sum_(winners.astype(g.dtype), axis=axis, keepdims=True)
    share = unreduced(g, x, axis) / ties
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
