"""Factorisations of matrices, and the pseudoinverse.

An op has one result, so the factors come as one matrix, with the rows of each below the last's.
"""

import math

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
from tinygrad_mlp.ops.op import Array, declare
from tinygrad_mlp.ops.reductions import amax


def _finite(a: Array) -> Array:
    if not np.isfinite(a).all():  # on which LAPACK may never return
        raise np.linalg.LinAlgError("The matrix holds NaN or infinity")
    return a


def factors(packed: Array, rows: int) -> tuple[Array, Array, Array]:
    """The first ``rows`` rows, the next one, and the rest."""
    return packed[..., :rows, :], packed[..., rows : rows + 1, :], packed[..., rows + 1 :, :]


def unless_rounding(divisor: Array, values: Array) -> Array:
    """``divisor``, with infinity wherever it is no more than the rounding error of ``values``.

    So the vectors of a repeated value are taken not to turn among themselves. No function that
    depends only on the space which they span can tell.
    """
    if 0 in values.shape:
        return divisor
    largest = amax(np.abs(detach(values)), axis=(values.ndim - 1,), keepdims=True)
    return np.where(np.abs(divisor) <= 16 * np.finfo(values.dtype).eps * largest, np.inf, divisor)


def on_diagonal(row: Array) -> Array:
    """The diagonal matrix that holds the numbers of a row."""
    return np.where(np.eye(row.shape[-1], dtype=bool), row, 0)


def among_equals(turning: Array, g_values: Array, gaps: Array) -> Array:
    """What mixes equal values in the gradient of a matrix function, ``V * f(values) @ V.mT``.

    That is ``f' * G``, where ``G`` is the result's gradient in the basis ``V``. No rule is told
    ``f'``. But ``turning`` holds ``f * G``, and ``g_values`` the diagonal of ``f' * G``, plus a
    constant if the loss also treats the values alike. So a line through the diagonals has the
    slope ``f' / f``. It is flat for a loss that has no matrix function.
    """
    own, equal = np.eye(gaps.shape[-1], dtype=bool), gaps == np.inf
    weights = (equal | own).astype(gaps.dtype)
    weights = weights / weights.sum(-2, keepdims=True)  # ``row @ weights`` averages among equals
    scaled = turning + turning.mT
    x = masked(scaled, own).sum(-2, keepdims=True)
    centred, size = x - x @ weights, (x * x) @ weights
    varies = (centred * centred) @ weights > np.finfo(gaps.dtype).eps * size
    x = np.where(varies, centred, x)  # if the points coincide, the line goes through the origin
    spread = (x * x) @ weights
    slope = (x * g_values) @ weights / np.where(spread > 0, spread, 1)
    return masked(slope * scaled, equal & ~own)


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


def _eigh_rule(g: Array, out: Array, a: Array) -> Array:
    (v, values, _), (g_v, g_values, _) = factors(out, a.shape[-2]), factors(g, a.shape[-2])
    turning, gaps = v.mT @ g_v, unless_rounding(values - values.mT, values)
    inner = (turning - turning.mT) / (2 * gaps) + among_equals(turning, g_values, gaps)
    return v @ (inner + on_diagonal(g_values)) @ v.mT


# The eigenvectors of the symmetric part of ``a``, as columns, above its eigenvalues.
eigh = declare(
    "eigh",
    "stacked",
    _eigh,
    _eigh_rule,
    signature="(n,n)->(p,n)",
    prepare=_with_distinct_eigenvalues,
)


def _svd(a: Array) -> Array:
    u, values, vh = np.linalg.svd(_finite(a), full_matrices=False)
    return np.concatenate([u, values[..., None, :], vh.mT], -2)


def _svd_rule(g: Array, out: Array, a: Array) -> Array:
    (u, s, v), (g_u, g_s, g_v) = factors(out, a.shape[-2]), factors(g, a.shape[-2])
    left, right, gaps = u.mT @ g_u, v.mT @ g_v, unless_rounding(s - s.mT, s)
    turning = left + right
    together = (turning - turning.mT) / (2 * gaps) + among_equals(turning, g_s, gaps)
    apart = (left - right - (left - right).mT) / (2 * unless_rounding(s + s.mT, s))
    gradient = u @ (together + apart + on_diagonal(g_s)) @ v.mT
    if a.shape[-2] > a.shape[-1]:  # the longer vectors can also leave the space that they span
        gradient = gradient + (g_u - u @ left) / unless_rounding(s, s) @ v.mT
    if a.shape[-2] < a.shape[-1]:
        gradient = gradient + u @ ((g_v - v @ right) / unless_rounding(s, s)).mT
    return gradient


# U, the singular values and V of the reduced singular value decomposition.
svd = declare(
    "svd",
    "stacked",
    _svd,
    _svd_rule,
    signature="(m,n)->(p,k)",
    prepare=_with_distinct_singular_values,
)


def _qr_rule(g: Array, out: Array, a: Array) -> Array:
    m = a.shape[-2]
    q, r, g_q, g_r = out[..., :m, :], out[..., m:, :], g[..., :m, :], g[..., m:, :]
    lower = triangle(r @ triangle(g_r, upper=True).mT - g_q.mT @ q, upper=False)
    mirrored = np.where(np.tri(a.shape[-1], dtype=bool), lower, lower.mT)
    return solve_triangular(r, (g_q + q @ mirrored).mT, upper=True).mT


# Q above R, for a matrix that is at least as tall as it is wide.
qr = declare(
    "qr",
    "stacked",
    lambda a: np.concatenate(np.linalg.qr(a), -2),
    _qr_rule,
    signature="(m,n)->(p,n)",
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
