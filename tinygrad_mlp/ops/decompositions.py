"""Factorisations of matrices, and the pseudoinverse.

An op has one result, so the factors come as one matrix, with the rows of each below the last's.
"""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from tinygrad_mlp.ops.elementwise import detach
from tinygrad_mlp.ops.linalg import (
    heavy_diagonal,
    solve_triangular,
    symmetric_part,
    triangle,
    well_conditioned,
)
from tinygrad_mlp.ops.logic import masked
from tinygrad_mlp.ops.op import Array, Limit, declare
from tinygrad_mlp.ops.reductions import amax

_LAPACK_ERROR = 1e-12  # it works in float64, and its error grows with the size of the matrix

Divisor = Callable[[Array], Array]
"""A linear function of a row of eigenvalues or singular values."""


def _finite(a: Array) -> Array:
    if not np.isfinite(a).all():  # on which LAPACK may never return
        raise np.linalg.LinAlgError("The matrix holds NaN or infinity")
    return a


def factors(packed: Array, rows: int) -> tuple[Array, Array, Array]:
    """The first ``rows`` rows, the next one, and the rest."""
    return packed[..., :rows, :], packed[..., rows : rows + 1, :], packed[..., rows + 1 :, :]


def is_rounding(divisor: Array, values: Array) -> Array:
    """Where ``divisor`` is no more than the rounding error of ``values``."""
    if 0 in values.shape:
        return divisor == 0
    largest = amax(np.abs(detach(values)), axis=(values.ndim - 1,), keepdims=True)
    return np.abs(divisor) <= max(16 * np.finfo(values.dtype).eps, _LAPACK_ERROR) * largest


def gaps(row: Array) -> Array:
    """The difference between each two numbers of a row."""
    return row - row.mT


def over(x: Array, divisor: Divisor, values: Array) -> Array:
    """``x / divisor(values)``, but 0 where that divides by zero. A ``Limit`` has those terms."""
    by = divisor(values)
    return x / np.where(is_rounding(by, values), np.inf, by)


def _limit(gradient: Callable[..., Array], *divisors: Divisor) -> Limit:
    """For a rule that is ``gradient(g, out, a, over)``, and that divides by these."""

    def apart(out: Array) -> Array:
        return np.arange(1, out.shape[-1] + 1, dtype=out.dtype)[None]

    def vanishes(divisor: Divisor, values: Array) -> Array:
        return is_rounding(divisor(values), values) & (divisor(apart(values)) != 0)

    def repeats(out: Array, a: Array) -> Array:
        values = factors(out, a.shape[-2])[1]
        found = [vanishes(each, values).any(axis=(-2, -1), keepdims=True) for each in divisors]
        return functools.reduce(operator.or_, found)

    def direction(out: Array, a: Array) -> Array:
        row = np.arange(out.shape[-2])[:, None] == a.shape[-2]
        return np.broadcast_to(row * apart(out), out.shape)

    def term(power: int, slope: Array, out: Array, a: Array) -> Array:
        def in_the_limit(x: Array, divisor: Divisor, values: Array) -> Array:
            rate = divisor(apart(values))
            rate = rate + (rate == 0)
            share = (-divisor(values) / rate) ** (power - 1) / (math.factorial(power) * rate)
            return masked(x * share, vanishes(divisor, values))

        of_values = np.arange(out.shape[-2])[:, None] == a.shape[-2]
        return gradient(masked(slope, ~of_values), out, a, in_the_limit)

    return Limit(repeats, direction, term)


def on_diagonal(row: Array) -> Array:
    """The diagonal matrix that holds the numbers of a row."""
    return np.where(np.eye(row.shape[-1], dtype=bool), row, 0)


def _spaced(values: Array) -> Array:
    """Rising values as a row, moved apart. If none is negative, they move away from zero too."""
    size, start = np.abs(values).max(-1, keepdims=True), np.minimum(values[..., :1], 0)
    gaps = np.maximum(np.diff(values, prepend=start), (size + (size == 0)) / 8)
    return (start + gaps.cumsum(-1))[..., None, :]


def _turned(a: Array) -> Array:
    """``a``, rotated off the zeros and symmetries at which LAPACK's choice of signs jumps."""
    size = a.shape[-2]
    scrambled = np.sin(np.arange(1, 1 + size**2) ** 2).reshape(size, size)
    return np.linalg.qr(scrambled).Q.astype(a.dtype) @ a


def _with_distinct_eigenvalues(a: Array) -> tuple[Array]:
    values, vectors = np.linalg.eigh(symmetric_part(a))
    vectors = _turned(vectors)
    return (vectors * _spaced(values) @ vectors.mT + (a - a.mT) / 2,)


def _with_distinct_singular_values(a: Array) -> tuple[Array]:
    u, values, vh = np.linalg.svd(a, full_matrices=False)
    return (_turned(u) * _spaced(values[..., ::-1])[..., ::-1] @ _turned(vh.mT).mT,)


def _eigh(a: Array) -> Array:
    values, vectors = np.linalg.eigh(_finite(symmetric_part(a)))
    return np.concatenate([vectors, values[..., None, :]], -2)


def _eigh_rule(g: Array, out: Array, a: Array, over: Callable[..., Array] = over) -> Array:
    (v, values, _), (g_v, g_values, _) = factors(out, a.shape[-2]), factors(g, a.shape[-2])
    turning = v.mT @ g_v
    return v @ (over(turning - turning.mT, gaps, values) / 2 + on_diagonal(g_values)) @ v.mT


# The eigenvectors of the symmetric part of ``a``, as columns, above its eigenvalues.
eigh = declare(
    "eigh",
    "stacked",
    _eigh,
    _eigh_rule,
    signature="(n,n)->(p,n)",
    prepare=_with_distinct_eigenvalues,
    limit=_limit(_eigh_rule, gaps),
)


def _svd(a: Array) -> Array:
    u, values, vh = np.linalg.svd(_finite(a), full_matrices=False)
    return np.concatenate([u, values[..., None, :], vh.mT], -2)


def _svd_rule(g: Array, out: Array, a: Array, over: Callable[..., Array] = over) -> Array:
    (u, s, v), (g_u, g_s, g_v) = factors(out, a.shape[-2]), factors(g, a.shape[-2])
    left, right = u.mT @ g_u, v.mT @ g_v
    together = over(left + right - (left + right).mT, gaps, s)
    apart = over(left - right - (left - right).mT, lambda s: s + s.mT, s)
    gradient = u @ ((together + apart) / 2 + on_diagonal(g_s)) @ v.mT
    if a.shape[-2] > a.shape[-1]:  # the longer vectors can also leave the space that they span
        gradient = gradient + over(g_u - u @ left, lambda s: s, s) @ v.mT
    if a.shape[-2] < a.shape[-1]:
        gradient = gradient + u @ over(g_v - v @ right, lambda s: s, s).mT
    return gradient


# U, the singular values and V of the reduced singular value decomposition.
svd = declare(
    "svd",
    "stacked",
    _svd,
    _svd_rule,
    signature="(m,n)->(p,k)",
    prepare=_with_distinct_singular_values,
    limit=_limit(_svd_rule, gaps, lambda s: s),
)


def _qr_rule(g: Array, out: Array, a: Array, full_rank: bool) -> Array:
    m = a.shape[-2]
    q, r, g_q, g_r = out[..., :m, :], out[..., m:, :], g[..., :m, :], g[..., m:, :]
    lower = triangle(r @ triangle(g_r, upper=True).mT - g_q.mT @ q, upper=False)
    mirrored = np.where(np.tri(a.shape[-1], dtype=bool), lower, lower.mT)
    if full_rank:  # a pivot that is only a rounding error makes ``r`` singular, which raises
        r = masked(r, ~(is_rounding(r.mT, r.mT) & np.eye(a.shape[-1], dtype=bool)))
    return solve_triangular(r, (g_q + q @ mirrored).mT, upper=True).mT


# Q above R, for a matrix that is at least as tall as it is wide.
qr = declare(
    "qr",
    "stacked",
    lambda a, full_rank: np.concatenate(np.linalg.qr(a), -2),
    _qr_rule,
    signature="(m,n)->(p,n)",
    settings={"full_rank": [False, True]},
    prepare=lambda a: _with_distinct_singular_values(a if a.shape[-2] >= a.shape[-1] else a.mT),
)

# Orthonormal columns for all that the columns of ``a`` do not span.
complement = declare(
    "complement",
    "stacked",
    lambda a: np.linalg.qr(a, "complete").Q[..., a.shape[-1] :],
    signature="(m,n)->(m,k)",
    prepare=well_conditioned,
)


def _pinv_rule(g: Array, out: Array, a: Array, rtol: float) -> Array:
    """Golub and Pereyra (1973). It holds for changes that leave the rank as it is."""
    wide = a.shape[-2] < a.shape[-1]  # transposed, so that no product is larger than ``a``
    g, p, a = (g.mT, out.mT, a.mT) if wide else (g, out, a)
    beside_columns, beside_rows = g.mT, g
    for _ in range(2):  # what rounding leaves of one projection grows with the condition number
        beside_columns = beside_columns - a @ (p @ beside_columns)
        beside_rows = beside_rows - (p @ a) @ beside_rows
    gradient = beside_columns @ (p @ p.mT) + p.mT @ (p @ beside_rows.mT - g @ p.mT)
    return gradient.mT if wide else gradient


# The pseudoinverse. Singular values of at most ``rtol`` times the largest count as zeros.
pinv = declare(
    "pinv",
    "stacked",
    lambda a, rtol: np.linalg.pinv(_finite(a), rtol),
    _pinv_rule,
    signature="(m,n)->(n,m)",
    settings={"rtol": [1e-7]},
    prepare=well_conditioned,
)


def _eliminated(a: Array, pivoting: bool) -> tuple[Array, Array]:
    """Gaussian elimination: L and U in one matrix, and the row that each step swapped with."""
    stack, (m, n) = a.shape[:-2], a.shape[-2:]
    x = a.astype(np.float64).reshape(math.prod(stack), m, n)
    each, swaps = np.arange(len(x)), np.zeros((len(x), min(m, n)), np.int64)
    for k in range(min(m, n)):
        swaps[:, k] = best = k + pivoting * np.abs(x[:, k:, k]).argmax(-1)
        x[each, k], x[each, best] = x[each, best], x[each, k]
        x[:, k + 1 :, k] /= x[:, k, k, None] + (x[:, k, k, None] == 0)
        x[:, k + 1 :, k + 1 :] -= x[:, k + 1 :, k, None] * x[:, None, k, k + 1 :]
    return x.reshape(a.shape).astype(a.dtype), swaps.reshape(*stack, min(m, n))


def _row_order(swaps: Array, rows: Array) -> Array:
    stack = np.broadcast_shapes(swaps.shape[:-1], rows.shape[:-1])
    order = np.broadcast_to(rows, (*stack, rows.shape[-1])).copy()
    for k in range(swaps.shape[-1]):
        other = np.broadcast_to(swaps[..., k : k + 1], (*stack, 1))
        held, order[..., k] = (
            order[..., k : k + 1].copy(),
            np.take_along_axis(order, other, -1)[..., 0],
        )
        np.put_along_axis(order, other, held, -1)
    return order


def _lu_rule(g: Array, out: Array, a: Array) -> Array:
    upper = np.tri(a.shape[-1], dtype=bool).T
    lower, u = np.where(upper, np.eye(a.shape[-1], dtype=a.dtype), out), masked(out, upper)
    inner = np.where(upper, masked(g, upper) @ u.mT, lower.mT @ masked(g, ~upper))
    return solve_triangular(u, solve_triangular(lower.mT, inner, upper=True).mT, upper=True).mT


# The row that each step of elimination swaps with, so as to divide by the largest element.
pivots = declare("pivots", "stacked", lambda a: _eliminated(a, True)[1], signature="(m,n)->(k)")
# ``rows``, after the first has changed places with that at the first of ``swaps``, and so on.
row_order = declare(
    "row_order",
    "stacked",
    _row_order,
    signature="(k),(m)->(m)",
    promotion=None,
    kinds="ii",
    prepare=lambda swaps, rows: (swaps[..., : rows.shape[-1]] % rows.shape[-1], rows),
)
# L below the diagonal and U from there up, without swapping rows. The diagonal of L is ones.
lu = declare(
    "lu",
    "stacked",
    lambda a: _eliminated(a, False)[0],
    _lu_rule,
    signature="(n,n)->(n,n)",
    prepare=heavy_diagonal,
)
