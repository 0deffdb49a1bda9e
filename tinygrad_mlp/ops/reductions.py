"""Ops that combine the elements along some axes."""

import functools
import math
from typing import Any

import numpy as np

from tinygrad_mlp.ops.elementwise import nonzero_divisor
from tinygrad_mlp.ops.logic import keep_zeros, masked
from tinygrad_mlp.ops.op import Array, declare
from tinygrad_mlp.ops.shape import broadcast_to

Axes = tuple[int, ...]

SHORT_ROW = 32
"""Up to this length, rows are compared faster once they have been turned into columns."""

LONG_RUN = 128
"""Up to this many terms are added one after another. A longer run would lose digits."""

_BLAS_RUN = 4096  # the same for BLAS, which adds several rows at a time
_SLABS = 32


def widened(x: Array) -> Array:
    """float16 as float32. Sums and squares would leave its range, and stall at 2,048."""
    return x.astype(np.float32) if x.dtype.char == "e" else x


def as_axes(axis: int | Axes) -> Axes:
    """One axis or several, as a tuple."""
    return axis if isinstance(axis, tuple) else (axis,)


def count(x: Array, axis: Axes) -> int:
    """How many elements of ``x`` go into each result of a reduction."""
    return math.prod([x.shape[i] for i in axis])


def unreduced(reduced: Array, x: Array, axis: Axes) -> Array:
    """``reduced``, lined up with ``x``: the axes that it lost come back, with size 1."""
    if not reduced.ndim:
        return reduced
    return reduced.reshape(tuple([1 if i in axis else n for i, n in enumerate(x.shape)]))


def times_slopes(g: Array, slopes: Array, axis: Axes, factor: float = 1) -> Array:
    """The chain rule for a reduction. Where ``g`` is zero so is this, whatever the slopes."""
    g = unreduced(g, slopes, axis)
    return keep_zeros((g if factor == 1 else g * factor) * slopes, g)


@functools.lru_cache(maxsize=256)
def _as_matrix(shape: Axes, axis: Axes) -> tuple[Axes, int, Axes, Axes] | None:
    """Restate a reduction that NumPy would do slowly, a row at a time, as one on a tall matrix.

    Return the matrix's shape and axis, and the result's shape without and with ``keepdims``.
    """
    leading = axis == tuple(range(len(axis)))
    edge = len(axis) if leading else len(shape) - len(axis)
    rows, columns = math.prod(shape[:edge]), math.prod(shape[edge:])
    if not axis or rows < 32 or columns < 2:
        return None
    if not leading and (axis[0] != edge or columns > 128):
        return None
    kept = tuple(1 if i in axis else n for i, n in enumerate(shape))
    return (rows, columns), 0 if leading else 1, shape[edge:] if leading else shape[:edge], kept


@functools.lru_cache(maxsize=64)
def _few_ones(size: int, dtype: np.dtype) -> Array:
    return np.ones(size, dtype)


def ones(size: int, dtype: np.dtype) -> Array:
    """A vector of ones, not to be written to. A product with it is a sum at the speed of BLAS."""
    return _few_ones(size, dtype) if size <= _BLAS_RUN else np.ones(size, dtype)


@functools.lru_cache(maxsize=256)
def _long_run(shape: Axes, strides: Axes, axis: Axes) -> int | None:
    """The outermost axis of a sum that would add too many terms one after another, if any.

    NumPy adds pairwise only along the stretch that is innermost in memory.
    """
    order = sorted([i for i, n in enumerate(shape) if n > 1], key=lambda i: -abs(strides[i]))
    while order and order[-1] in axis and strides[order[-1]]:
        inner = order.pop()
        if order and strides[order[-1]] != strides[inner] * shape[inner]:
            break
    run = [i for i in order if i in axis]
    return run[0] if math.prod([shape[i] for i in run]) > LONG_RUN else None


def _in_slabs(x: Array, axis: int) -> Array:
    """Cut ``axis`` into a few slabs and add those up, again and again. It stays, with size 1."""
    if x.shape[axis] <= LONG_RUN:
        return _sum(x, (axis,), True)
    thickness, rest = divmod(x.shape[axis], _SLABS)
    before, whole = (slice(None),) * axis, _SLABS * thickness
    cut = (*x.shape[:axis], _SLABS, thickness, *x.shape[axis + 1 :])
    total = _in_slabs(_sum(x[(*before, slice(whole))].reshape(cut), (axis,), False), axis)
    return total + _sum(x[(*before, slice(whole, None))], (axis,), True) if rest else total


def _sum(x: Array, axis: Axes, keepdims: Any) -> Array:
    code = x.dtype.char
    if code == "e":
        return _sum(widened(x), axis, keepdims).astype(x.dtype)
    if x.size < 64 or code not in "fd":
        return np.add.reduce(x, axis, keepdims=keepdims)
    if axis == (0,) and x.ndim == 2 and not keepdims and len(x) <= LONG_RUN and x.strides[0] > 0:
        return _few_ones(len(x), x.dtype).dot(x)  # a bias's gradient: what follows, but sooner
    plan = _as_matrix(x.shape, axis) if x.flags.c_contiguous else None
    if plan and (terms := plan[0][plan[1]]) <= _BLAS_RUN:
        matrix, weights = x.reshape(plan[0]), ones(terms, x.dtype)
        total = matrix.dot(weights) if plan[1] else weights.dot(matrix)
        return total.reshape(plan[2 + keepdims])
    if (
        axis == (x.ndim - 1,)
        and x.size > _BLAS_RUN >= x.shape[-1] > LONG_RUN
        and x.flags.c_contiguous
    ):
        total = np.vecdot(x, ones(x.shape[-1], x.dtype))
        return total[..., None] if keepdims else total
    if x.ndim > 1 and (long := _long_run(x.shape, x.strides, axis)) is not None:
        return _sum(_in_slabs(x, long), axis, keepdims)
    return np.add.reduce(x, axis, keepdims=keepdims)


sum_ = declare(
    "sum",
    "reduction",
    _sum,
    lambda g, out, x, axis, keepdims: broadcast_to(unreduced(g, x, axis), shape=x.shape),
    promotion=None,
)


def sum_along(x: Array, axis: int) -> Array:
    """``x.sum(axis)`` by the op, which keeps its digits however many terms there are."""
    axes = (axis % x.ndim,)
    return _sum(x, axes, False) if type(x) is np.ndarray else sum_(x, axis=axes, keepdims=False)


def _scaled_mean(x: Array, axis: Axes, keepdims: bool) -> Array:
    """Scaling by a power of two is exact, and keeps the sum from overflowing."""
    n = count(x, axis)
    scale = 0.5 ** n.bit_length()
    return sum_(x * scale, axis=axis, keepdims=keepdims) / (n * scale)


def _is_finite(x: Array) -> bool:
    return math.isfinite(np.add.reduce(x, None) if x.ndim else x)


def _mean(x: Array, axis: Axes, keepdims: bool) -> Array:
    total = _sum(x, axis, keepdims)
    result = total / (x.size // (total.size or 1))
    return result if _is_finite(result) else _scaled_mean(x, axis, keepdims)


def _mean_rule(g: Array, out: Array, x: Array, axis: Axes, keepdims: bool) -> Array:
    return broadcast_to(unreduced(g, x, axis) / (count(x, axis) or 1), shape=x.shape)


mean = declare("mean", "reduction", _mean, _mean_rule, expansion=_scaled_mean)


def _extreme_rule(g: Array, out: Array, x: Array, axis: Axes, keepdims: bool) -> Array:
    g, out = unreduced(g, x, axis), unreduced(out, x, axis)
    winners = x == out
    ties = sum_(winners.astype(g.dtype), axis=axis, keepdims=True)
    undefined = ties == 0  # no winner means a NaN, which must show
    share = keep_zeros(g / np.where(undefined, np.nan, ties), g)
    return masked(share, winners | undefined)


def _margin(x: Array, axis: Axes, keepdims: bool) -> Array:
    """How far the largest element is ahead of the second largest."""
    others = [n for i, n in enumerate(x.shape) if i not in axis]
    ranked = np.sort(np.moveaxis(x, axis, range(len(axis))).reshape(-1, *others), axis=0)
    return ranked[-1] - ranked[-2] if len(ranked) > 1 else np.inf


def _extreme(choose: Any) -> Any:
    def forward(x: Array, axis: Axes, keepdims: bool) -> Array:
        plan = _as_matrix(x.shape, axis)
        if plan is None or not plan[1] or (plan[0][1] > SHORT_ROW and not x.flags.c_contiguous):
            return choose.reduce(x, axis, keepdims=keepdims)
        if plan[0][1] > SHORT_ROW:  # this starts on each row sooner than ``reduce`` does
            starts = np.arange(0, x.size, plan[0][1])
            return choose.reduceat(x.ravel(), starts).reshape(plan[2 + keepdims])
        return choose.reduce(x.reshape(plan[0]).T.copy()).reshape(plan[2 + keepdims])

    return forward


amax = declare(
    "amax", "reduction", _extreme(np.maximum), _extreme_rule, promotion=None, kinks=_margin
)
amin = declare(
    "amin",
    "reduction",
    _extreme(np.minimum),
    _extreme_rule,
    promotion=None,
    kinks=lambda x, axis, keepdims: _margin(-x, axis, keepdims),
)


argmax = declare("argmax", "along", lambda x, axis: x.argmax(axis, keepdims=True), promotion=None)
argmin = declare("argmin", "along", lambda x, axis: x.argmin(axis, keepdims=True), promotion=None)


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


def _sum_of_squares(x: Array, axis: Axes, keepdims: bool) -> Array:
    if axis == (x.ndim - 1,) and SHORT_ROW < x.shape[-1] <= _BLAS_RUN:  # with no array of squares
        return np.vecdot(x, x)[..., None] if keepdims else np.vecdot(x, x)
    return _sum(x * x, axis, keepdims)


def _mean_square(x: Array, axis: Axes, keepdims: bool) -> Array:
    result = _sum_of_squares(x, axis, keepdims) / count(x, axis)
    return result if _is_finite(result) else _mean(x * x, axis, keepdims)


mean_square = declare(
    "mean_square",
    "reduction",
    _mean_square,
    lambda g, out, x, axis, keepdims: times_slopes(g, x, axis, 2 / (count(x, axis) or 1)),
    expansion=lambda x, axis, keepdims: mean(x * x, axis=axis, keepdims=keepdims),
)


def _norm(x: Array, axis: Axes, keepdims: bool) -> Array:
    total, limits = _sum_of_squares(x, axis, keepdims), np.finfo(x.dtype)
    in_range = (total > limits.tiny / limits.eps) & (total < np.inf)
    return np.sqrt(total) if in_range.all() else _scaled_norm(x, axis, keepdims)


def direction(x: Array, length: Array, axis: Axes) -> Array:
    """``x / length``, or zeros where the length is zero."""
    return x / nonzero_divisor(unreduced(length, x, axis))


# The Euclidean length.
norm = declare(
    "norm",
    "reduction",
    _norm,
    lambda g, out, x, axis, keepdims: times_slopes(g, direction(x, out, axis), axis),
    kinks=_norm,
    expansion=_scaled_norm,
)


def centred(x: Array, axis: int | Axes) -> Array:
    """``x`` minus its mean."""
    return x - mean(x, axis=as_axes(axis), keepdims=True)


# x minus its mean, over one axis or several. Far from zero, the rounding of the mean can outweigh
# the spread. Taking the mean off a second time removes that, and leaves equal values exactly 0.
deviations = declare(
    "deviations",
    "along",
    lambda x, axis: centred(centred(x, axis), axis),
    lambda g, out, x, axis: centred(g, axis),
    composed=True,
)


def per_freedom(x: Array, axis: Axes, correction: float) -> float:
    """One over the degrees of freedom, ``n - correction``. Infinity if there are none."""
    freedom = count(x, axis) - correction
    return 1 / freedom if freedom > 0 else math.inf


def _var(x: Array, axis: Axes, keepdims: bool, correction: float) -> Array:
    if not count(x, axis):
        return mean(x, axis=axis, keepdims=keepdims)
    d = deviations(x, axis=axis)
    return sum_(d * (d * per_freedom(x, axis, correction)), axis=axis, keepdims=keepdims)


def _std(x: Array, axis: Axes, keepdims: bool, correction: float) -> Array:
    length = norm(deviations(x, axis=axis), axis=axis, keepdims=keepdims)
    return length * math.sqrt(per_freedom(x, axis, correction))


def _var_rule(
    g: Array, out: Array, x: Array, axis: Axes, keepdims: bool, correction: float
) -> Array:
    return times_slopes(g, deviations(x, axis=axis), axis, 2 * per_freedom(x, axis, correction))


def _std_rule(
    g: Array, out: Array, x: Array, axis: Axes, keepdims: bool, correction: float
) -> Array:
    slopes = direction(deviations(x, axis=axis), out, axis)
    return times_slopes(g, slopes, axis, per_freedom(x, axis, correction))


_CORRECTIONS = {"correction": [0, 0.5]}
var = declare("var", "reduction", _var, _var_rule, settings=_CORRECTIONS, composed=True)
std = declare("std", "reduction", _std, _std_rule, settings=_CORRECTIONS, composed=True, kinks=_std)
