"""Comparisons, bit operations and selection: the ops that decide rather than calculate."""

import operator
from typing import Any

import numpy as np

from tinygrad_mlp.ops.op import Array, Op, declare


def _exact(name: str, ufunc: np.ufunc, forward: Any = None) -> Op:
    return declare(name, "elementwise", forward or ufunc, ufunc=ufunc, promotion="common")


eq = _exact("eq", np.equal)
ne = _exact("ne", np.not_equal)
lt = _exact("lt", np.less, operator.lt)
le = _exact("le", np.less_equal, operator.le)
gt = _exact("gt", np.greater, operator.gt)
ge = _exact("ge", np.greater_equal, operator.ge)
bitwise_and = _exact("bitwise_and", np.bitwise_and)
bitwise_or = _exact("bitwise_or", np.bitwise_or)
bitwise_xor = _exact("bitwise_xor", np.bitwise_xor)
bitwise_not = _exact("bitwise_not", np.invert)
right_shift = _exact("right_shift", np.right_shift)

where = declare(
    "where",
    "elementwise",
    np.where,
    None,
    lambda g, out, condition, x, y: masked(g, condition),
    lambda g, out, condition, x, y: masked(g, ~condition),
    promotion="common",
    promoted=slice(1, None),
)


def _masked(x: Array, keep: Array) -> Array:
    # Multiplying the bits is exact for infinity and NaN, and several times faster than np.where.
    return (x.view(_BITS[x.itemsize]) * keep).view(x.dtype)


_BITS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}

masked = declare(
    "masked",
    "elementwise",
    _masked,
    lambda g, out, x, keep: masked(g, keep),
    None,
    promotion="common",
    promoted=slice(1),
    expansion=lambda x, keep: np.where(keep, x, 0),
)


def _poisoned(gradient: Array, incoming: Array) -> Array:
    return (gradient != gradient) & (incoming == 0)


def _keep_zeros(gradient: Array, incoming: Array) -> Array:
    flat = gradient.ravel("K") if gradient.ndim else None
    probe = gradient if flat is None else flat.dot(flat)  # the fastest search for a NaN
    if probe == probe and gradient.shape == incoming.shape:
        return gradient
    return masked(gradient, ~_poisoned(gradient, incoming))


# Where an exactly zero incoming gradient met an infinite or NaN factor, the zero wins. Finite
# products are left alone, so that second derivatives at a minimum are right.
keep_zeros = declare(
    "keep_zeros",
    "elementwise",
    _keep_zeros,
    lambda g, out, gradient, incoming: masked(g, ~_poisoned(gradient, incoming)),
    None,
    expansion=lambda gradient, incoming: np.where(_poisoned(gradient, incoming), 0, gradient),
)
