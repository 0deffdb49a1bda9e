"""Ops that run along one axis: running sums and products, and sorting."""

import numpy as np

from tinygrad_mlp.ops.logic import keep_zeros
from tinygrad_mlp.ops.op import Array, Op, declare
from tinygrad_mlp.ops.reductions import LONG_RUN
from tinygrad_mlp.ops.shape import concatenate


def _part(x: Array, axis: int, *bounds: int | None) -> Array:
    return x[(*[slice(None)] * axis, slice(*bounds))]


def flip(x: Array, axis: int) -> Array:
    """``x`` in reverse order."""
    return _part(x, axis, None, None, -1)


def _running(ufunc: np.ufunc, x: Array, axis: int) -> Array:
    """A long run of float32 goes on in float64, so that the errors do not pile up."""
    if x.shape[axis] > LONG_RUN and x.dtype.char == "f":
        wide = x.astype(np.float64)
        return ufunc.accumulate(wide, axis, out=wide).astype(x.dtype)
    return ufunc.accumulate(x, axis)


cumsum: Op = declare(
    "cumsum",
    "along",
    lambda x, axis: _running(np.add, x, axis),
    lambda g, out, x, axis: flip(cumsum(flip(g, axis), axis=axis), axis),
    promotion=None,
)


def ahead(x: Array, axis: int, steps: int = 1) -> Array:
    """For each element, the one that comes ``steps`` later, or 0 past the end."""
    zeros = np.zeros_like(_part(x, axis, steps))
    return concatenate(_part(x, axis, steps, None), zeros, axis=axis)


def product_before(x: Array, axis: int) -> Array:
    """For each element, the product of all the earlier ones."""
    ones = np.ones_like(_part(x, axis, 1))
    return concatenate(ones, cumprod(_part(x, axis, -1), axis=axis), axis=axis)


def _carried_back(g: Array, x: Array, axis: int) -> Array:
    """Solve s[i] = g[i] + x[i + 1] * s[i + 1] by doubling. It never divides, so zeros are fine."""
    factor, reach = ahead(x, axis), 1
    while reach < x.shape[axis]:
        later = ahead(g, axis, reach)
        g = g + keep_zeros(factor * later, later)
        factor = factor * ahead(factor, axis, reach)
        reach *= 2
    return g


def cumprod_gradient(g: Array, x: Array, axis: int) -> Array:
    """An element scales its own product and all later ones, each by the other factors."""
    carried = _carried_back(g, x, axis)
    return keep_zeros(carried * product_before(x, axis), carried)


cumprod = declare(
    "cumprod",
    "along",
    lambda x, axis: _running(np.multiply, x, axis),
    lambda g, out, x, axis: cumprod_gradient(g, x, axis),
    promotion=None,
)


def _split_product(x: Array, axis: int) -> tuple[Array, Array]:
    """The product as a mantissa and a power of two, which neither overflow nor vanish."""
    mantissa, power = np.frexp(x.astype(np.float64))
    total = power.sum(axis, keepdims=True)
    while (count := mantissa.shape[axis]) > 1:
        mantissa, power = np.frexp(np.multiply.reduceat(mantissa, range(0, count, 512), axis))
        total += power.sum(axis, keepdims=True)
    return mantissa, total


def _plain_product(x: Array, axis: int) -> Array | None:
    """The product, or None if it left the range of the dtype on the way."""
    try:
        with np.errstate(over="raise", under="raise"):
            return np.multiply.reduce(x, axis, keepdims=True)
    except FloatingPointError:
        return None


def _prod(x: Array, axis: int) -> Array:
    product = _plain_product(x, axis)
    return np.ldexp(*_split_product(x, axis)).astype(x.dtype) if product is None else product


# The product along an axis, which stays with size 1.
prod = declare(
    "prod",
    "along",
    _prod,
    lambda g, out, x, axis: keep_zeros(g * product_of_others(x, axis=axis), g),
    promotion=None,
)


def product_after(x: Array, axis: int) -> Array:
    """For each element, the product of all the later ones."""
    return flip(product_before(flip(x, axis), axis), axis)


def _product_of_others(x: Array, axis: int) -> Array:
    product = _plain_product(x, axis)
    if product is not None and np.isfinite(product).all() and product.all():
        return product / x
    # Zeros, infinities and NaNs cannot be divided out again, so they are multiplied apart.
    plain = np.isfinite(x) & (x != 0)
    numbers, special = np.where(plain, x, 1), np.where(plain, 1, x)
    mantissa, power = _split_product(numbers, axis)
    own_mantissa, own_power = np.frexp(numbers)
    rest = product_before(special, axis) * product_after(special, axis)
    return np.ldexp(mantissa / own_mantissa * rest, power - own_power).astype(x.dtype)


def _others_rule(g: Array, out: Array, x: Array, axis: int) -> Array:
    def from_later(g: Array, x: Array) -> Array:
        return cumprod_gradient(ahead(g * product_after(x, axis), axis), x, axis)

    return from_later(g, x) + flip(from_later(flip(g, axis), flip(x, axis)), axis)


# For each element, the product of all the others: the slope of ``prod``.
product_of_others: Op = declare("product_of_others", "along", _product_of_others, _others_rule)


def _argsort(x: Array, axis: int, descending: bool, count: int | None) -> Array:
    size = x.shape[axis]
    if count is not None and 0 < count < size // 8:  # a few of many need no full sort
        border = size - count if descending else count - 1
        ranked = np.argpartition(x, border, axis)
        best = _part(ranked, axis, border, None) if descending else _part(ranked, axis, count)
        best = np.sort(best, axis)
        order = _argsort(np.take_along_axis(x, best, axis), axis, descending, None)
        return np.take_along_axis(best, order, axis)
    if descending:  # flipping twice keeps equal elements in their order, and NaN the largest
        order = size - 1 - flip(np.argsort(flip(x, axis), axis, stable=True), axis)
    else:
        order = np.argsort(x, axis, stable=True)
    return _part(order, axis, count)


# The positions of the first ``count`` elements in sorted order, or of all.
argsort = declare(
    "argsort",
    "along",
    _argsort,
    promotion=None,
    settings={"descending": [False, True], "count": [None, 1]},
)


def _leaders(x: Array, axis: int, largest: bool) -> Array:
    best = (np.maximum if largest else np.minimum).accumulate(x, axis)
    positions = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return np.maximum.accumulate(positions * ((x == best) | (x != x)), axis)


# The position of the largest or smallest element so far: the last of equals, or the last NaN.
running_leader = declare(
    "running_leader", "along", _leaders, promotion=None, settings={"largest": [False, True]}
)
