"""Quicker ways to what NumPy gives, for the large arrays on which its own way is slow."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tinygrad_mlp.ops.op import Array

Function = TypeVar("Function", bound=Callable[..., Any])

LARGE = 1 << 12
"""Below this many elements, one slow call takes less time than several quick ones."""

BITS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
"""The integers that have the bits of an element, by its size in bytes."""

_SHORT_ROW = 256  # bytes


def instead_of(plain: Callable[..., Array]) -> Callable[[Function], Function]:
    """Mark a function as a quicker way to what ``plain`` gives. Exported source has ``plain``."""

    def marked(function: Function) -> Function:
        function.__wrapped__ = plain  # type: ignore[attr-defined]
        return function

    return marked


@instead_of(np.where)
def where(condition: Array, x: Array, y: Array) -> Array:
    """``np.where``, without its branch on each element, which the processor cannot predict."""
    if type(condition) is not np.ndarray or condition.size < LARGE or condition.dtype != bool:
        return np.where(condition, x, y)
    dtype = np.result_type(x, y)
    if dtype.itemsize not in BITS:
        return np.where(condition, x, y)
    first, second = (np.asarray(each, dtype).view(BITS[dtype.itemsize]) for each in (x, y))
    bits = (first ^ second) * condition
    bits ^= second
    return bits.view(dtype)


def power(x: Array, exponent: float) -> Array:
    """``x ** exponent``. Small whole and half powers are products, with digits to spare."""
    if x.size < LARGE // 8 or exponent in (-1, 0, 0.5, 1, 2):  # NumPy has its own way to these
        return x**exponent
    if x.itemsize == 8:
        return _power_in_two_parts(x, int(exponent)) if exponent in (3, 4) else x**exponent
    halves = 2 * exponent
    if not (abs(halves) <= 32 and halves.is_integer()) or (halves % 2 and not x.min() > 0):
        return x**exponent
    wide = x.astype(np.float64)
    base, count = (np.sqrt(wide), abs(halves)) if halves % 2 else (wide, abs(exponent))
    product = base
    for bit in f"{int(count):b}"[1:]:
        product = product * product
        if bit == "1":
            product *= base
    return (product if exponent > 0 else 1 / product).astype(x.dtype)


def _power_in_two_parts(x: Array, n: int) -> Array:
    """The power of a float64's leading digits, which is exact, and a small correction."""
    head = (x.view(np.int64) & (-1 << (53 - 53 // n))).view(np.float64)
    term, slope = head * head, x + head
    for _ in range(n - 2):  # the slope is (xⁿ - headⁿ) / (x - head)
        slope *= x
        slope += term
        term *= head
    slope *= head - x
    term -= slope
    return x**n if np.isnan(term.max()) else term  # an infinity gives NaN on the way


@instead_of(np.expm1)
def expm1(x: Array) -> Array:
    """``np.expm1``, which takes ten times as long as ``np.exp``. Below -2 nothing cancels."""
    if x.size < LARGE or x.dtype != np.float32 or np.count_nonzero(near := x > -2) > x.size // 4:
        return np.expm1(x)
    out = np.exp(x)
    out -= 1
    out[near] = np.expm1(x[near])
    return out


def _has_short_rows(x: np.ndarray) -> bool:
    """Whether a large array lies in memory as many short rows, with gaps between them."""
    if x.size < LARGE or x.ndim < 2 or x.strides[-1] != x.itemsize or x.dtype.hasobject:
        return False
    return x.strides[-2] != x.shape[-1] * x.itemsize <= _SHORT_ROW


def _row_of(x: Array) -> tuple[Any, ...]:
    return x.dtype, x.shape[-1:], x.strides[-1:]


def _by_rows(x: np.ndarray) -> np.ndarray:
    """Each row as one element, so that NumPy does not start a loop for each."""
    return x.view(f"V{x.shape[-1] * x.itemsize}")


def copy_into(target: np.ndarray, source: Array) -> None:
    """``target[...] = source``."""
    is_slow = target.size >= LARGE and (_has_short_rows(target) or _has_short_rows(source))
    if is_slow and _row_of(source) == _row_of(target):
        target, source = _by_rows(target), _by_rows(source)
    target[...] = source


@instead_of(lambda x: x.copy())
def copy(x: Array) -> Array:
    """``x.copy()``."""
    if not _has_short_rows(x):
        return x.copy()
    copy_into(out := np.empty(x.shape, x.dtype), x)
    return out


def add_into(target: np.ndarray, values: Array) -> None:
    """``target += values``."""
    if _has_short_rows(target):
        total = copy(target)
        total += values
        copy_into(target, total)
    else:
        target += values


def add_to_each_row(target: np.ndarray, row: np.ndarray) -> None:
    """``target += row``. NumPy copies rows that are shorter than its buffer, so join many."""
    if target.size < 16 * LARGE or not target.flags.c_contiguous or row.shape != target.shape[-1:]:
        target += row
        return
    many = np.tile(row, math.ceil(2 * LARGE / len(row)))
    flat, rest = target.reshape(-1), target.size % len(many)
    flat[:rest] += many[:rest]
    joined = flat[rest:].reshape(-1, len(many))
    joined += many


@instead_of(lambda *xs, axis: np.concatenate(xs, axis))
def concatenate(*xs: Array, axis: int) -> Array:
    """``np.concatenate``."""
    first = xs[0]
    if _has_short_rows(first) and axis < first.ndim - 1 and len(set(map(_row_of, xs))) == 1:
        return np.concatenate(list(map(_by_rows, xs)), axis).view(first.dtype)
    return np.concatenate(xs, axis)


def add_rows(target: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """``np.add.at(target, rows, values)``, for a contiguous target and rows in its range."""
    width = math.prod(target.shape[1:])
    target, values = target.reshape(-1, width), values.reshape(-1, width)
    if values.size < 16 * LARGE or not _add_by_rounds(target, rows, values):
        places = (rows * width)[:, None] + np.arange(width)
        np.add.at(target.reshape(-1), places.ravel(), values.ravel())


def _add_by_rounds(target: np.ndarray, rows: np.ndarray, values: np.ndarray) -> bool:
    """Add the first values of all rows at once, then the second of those that have two, and so on.

    Do nothing and return False if the rounds would be many and small.
    """
    shift = len(rows).bit_length()
    keys = np.sort((rows << shift) | np.arange(len(rows)))  # quicker than a stable argsort
    ranked, order = keys >> shift, keys & ((1 << shift) - 1)
    edges = np.flatnonzero(np.concatenate([[True], ranked[1:] != ranked[:-1], [True]]))
    starts, repeats = edges[:-1], edges[1:] - edges[:-1]
    if repeats.max() * LARGE > values.size:
        return False
    starts = starts[np.argsort(-repeats)]
    totals = target.take(named := ranked[starts], 0)
    for turn, left in enumerate(np.bincount(repeats)[:0:-1].cumsum()[::-1].tolist()):
        totals[:left] += values.take(order[starts[:left] + turn], 0)
    target[named] = totals
    return True
