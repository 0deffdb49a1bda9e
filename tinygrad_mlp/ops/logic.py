"""Comparisons, bit operations and selection: the ops that decide rather than calculate."""

import functools
import operator
from typing import Any

import numpy as np

from tinygrad_mlp.ops import tuned
from tinygrad_mlp.ops.op import Array, Op, declare


def _exact(name: str, ufunc: np.ufunc, forward: Any, kinds: str, *aliases: str) -> Op:
    facts: dict[str, Any] = {"ufunc": ufunc, "kinds": kinds, "public": (name, *aliases)}
    return declare(name, "elementwise", forward, promotion="common", **facts)


eq = _exact("eq", np.equal, np.equal, "ff")
ne = _exact("ne", np.not_equal, np.not_equal, "ff", "not_equal")
lt = _exact("lt", np.less, operator.lt, "ff", "less")
le = _exact("le", np.less_equal, operator.le, "ff", "less_equal")
gt = _exact("gt", np.greater, operator.gt, "ff", "greater")
ge = _exact("ge", np.greater_equal, operator.ge, "ff", "greater_equal")
bitwise_and = _exact("bitwise_and", np.bitwise_and, np.bitwise_and, "ii")
bitwise_or = _exact("bitwise_or", np.bitwise_or, np.bitwise_or, "ii")
bitwise_xor = _exact("bitwise_xor", np.bitwise_xor, np.bitwise_xor, "ii")
bitwise_not = _exact("bitwise_not", np.invert, np.invert, "i")
right_shift = _exact("right_shift", np.right_shift, np.right_shift, "ii", "bitwise_right_shift")
left_shift = _exact("left_shift", np.left_shift, np.left_shift, "ii", "bitwise_left_shift")

where = declare(
    "where",
    "elementwise",
    tuned.where,
    None,
    lambda g, out, condition, x, y: masked(g, condition),
    lambda g, out, condition, x, y: masked(g, ~condition),
    promotion="common",
    promoted=slice(1, None),
    kinds="bff",
)


def _masked(x: Array, keep: Array) -> Array:
    if x.size >= tuned.LARGE and x.shape == keep.shape and x.flags.c_contiguous and keep.all():
        return x
    # Multiplying the bits is exact for infinity and NaN, and several times faster than np.where.
    return (x.view(tuned.BITS[x.itemsize]) * keep).view(x.dtype)


masked: Op = declare(
    "masked",
    "elementwise",
    _masked,
    lambda g, out, x, keep: masked(g, keep),
    None,
    promotion="common",
    promoted=slice(1),
    kinds="fb",
    expansion=lambda x, keep: np.where(keep, x, x.dtype.type(0)),
)


def nan_from_zero(gradient: Array, incoming: Array) -> Array:
    """Where a zero ``incoming``, times an infinite or NaN factor, has given a NaN."""
    return (gradient != gradient) & (incoming == 0)


def has_nan(x: Array) -> bool:
    """Whether an array holds a NaN."""
    if x.ndim:  # the fastest searches: a NaN counts as the largest element
        is_small = 0 < x.size < 4 * tuned.LARGE
        x = x.item(x.argmax()) if is_small else np.maximum.reduce(x, None, initial=0)
    return x != x


_broadcast_shape = functools.lru_cache(maxsize=256)(np.broadcast_shapes)


def _keep_zeros(gradient: Array, incoming: Array) -> Array:
    if _broadcast_shape(gradient.shape, incoming.shape) == gradient.shape and not has_nan(gradient):
        return gradient
    return masked(gradient, ~nan_from_zero(gradient, incoming))


# Where an exactly zero incoming gradient met an infinite or NaN factor, the zero wins. Finite
# products are left alone, so that second derivatives at a minimum are right.
keep_zeros = declare(
    "keep_zeros",
    "elementwise",
    _keep_zeros,
    lambda g, out, gradient, incoming: masked(g, ~nan_from_zero(gradient, incoming)),
    None,
    expansion=lambda x, incoming: np.where((x != x) & (incoming == 0), 0, x),
)


def _checked(x: Array, holds: Array, demand: str) -> Array:
    if not holds.all():
        raise ValueError(demand)
    return x.copy() if x.shape == holds.shape else x * np.ones_like(holds)


# The same values, once it is certain that ``holds`` is true everywhere.
checked = declare(
    "checked",
    "elementwise",
    _checked,
    promotion=None,
    kinds="fb",
    settings={"demand": ["It must hold"]},
    prepare=lambda x, holds: (x, holds | True),
)
