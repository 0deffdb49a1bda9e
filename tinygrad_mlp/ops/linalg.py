"""Matrix products, inverses, determinants and exponentials. Operands may be stacks."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.ops.logic import keep_zeros, masked
from tinygrad_mlp.ops.op import Array, Op, Rule, declare
from tinygrad_mlp.ops.reductions import norm, sum_along
from tinygrad_mlp.ops.scans import product_of_others
from tinygrad_mlp.ops.shape import concatenate
from tinygrad_mlp.ops.tuned import add_to_each_row

_SMALL = 1 << 14


def _matmul(a: Array, b: Array) -> Array:
    if a.ndim == 2 == b.ndim:  # on small matrices dot starts sooner; on large ones it may copy
        return a.dot(b) if a.size < _SMALL > b.size else a @ b
    if a.shape[-1] == 1 == b.shape[-2]:
        return np.einsum("...ik,...kj->...ij", a, b)  # matmul is slow on stacks of outer products
    return a @ b


matmul = declare(
    "matmul",
    "stacked",
    _matmul,
    lambda g, out, a, b: g @ b.mT,
    lambda g, out, a, b: a.mT @ g,
    promotion="common",
    signature="(m,k),(k,n)->(m,n)",
    hint="The last size of the first must equal the second-last size of the second; try .T.",
)


def _linear(x: Array, weight: Array, bias: Array) -> Array:
    return x @ weight.mT + bias[..., None, :]


def _tuned_linear(x: Array, weight: Array, bias: Array) -> Array:
    if bias.ndim > 1:
        return _linear(x, weight, bias)
    product = _matmul(x, weight.mT)
    add_to_each_row(product, bias)
    return product


# One node instead of three for the commonest step of all.
linear = declare(
    "linear",
    "stacked",
    _tuned_linear,
    lambda g, out, x, weight, bias: g @ weight,
    lambda g, out, x, weight, bias: g.mT @ x,
    lambda g, out, x, weight, bias: sum_along(g, -2),
    signature="(m,k),(n,k),(n)->(m,n)",
    expansion=_linear,
    hint="The input's last size must equal the layer's in_features.",
)


def well_conditioned(a: Array, *others: Array) -> tuple[Array, ...]:
    """The matrix with its small singular values raised, so that it is far from singular."""
    u, singular, vh = np.linalg.svd(a, full_matrices=False)
    largest = singular[..., :1] + (singular[..., :1] == 0)
    return (u * np.maximum(singular, largest / 10)[..., None, :] @ vh, *others)


def _positive_definite(a: Array) -> tuple[Array]:
    """A matrix whose symmetric part is positive definite, and far from singular."""
    u, singular, _ = np.linalg.svd(*well_conditioned(a))
    return (u * singular[..., None, :] @ u.mT + (a - a.mT) / 2,)


def _on_square(name: str, forward: Any, signature: str, *rules: Rule, **facts: Any) -> Op:
    hint = "The matrix must be square, in the last two axes."
    return declare(name, "stacked", forward, *rules, signature=signature, hint=hint, **facts)


def per_matrix(number: Array) -> Array:
    """One number for each matrix of a stack, lined up with the matrices."""
    return number.reshape((*number.shape, 1, 1))


def _solve_rules(needed: Sequence[bool], g: Array, out: Array, a: Array, b: Array) -> list[Array]:
    back = solve(a.mT, g)
    return [-back @ out.mT if needed[0] else None, back]


solve = _on_square(
    "solve", np.linalg.solve, "(n,n),(n,k)->(n,k)", joint=_solve_rules, prepare=well_conditioned
)
inv = _on_square(
    "inv",
    np.linalg.inv,
    "(n,n)->(n,n)",
    lambda g, out, a: -(out.mT @ g @ out.mT),
    prepare=well_conditioned,
)


def triangle(a: Array, upper: bool) -> Array:
    """Each square matrix, with zeros below the diagonal (``upper``) or above it."""
    lower = np.tri(a.shape[-1], dtype=bool)
    return masked(a, lower.T if upper else lower)


def _substituted(a: Array, b: Array) -> Array:
    """Back substitution by halves. LU finds nothing to pivot or to eliminate in the blocks."""
    half = a.shape[-1] // 2
    if half < 24:
        return np.linalg.solve(np.triu(a), b)
    last = _substituted(a[..., half:, half:], b[..., half:, :])
    first = _substituted(a[..., :half, :half], b[..., :half, :] - a[..., :half, half:] @ last)
    return np.concatenate([first, last], -2)


def _solve_triangular(a: Array, b: Array, upper: bool) -> Array:
    if upper:
        return _substituted(a, b)
    return _substituted(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :].copy()


def _triangular_rules(
    needed: Sequence[bool], g: Array, out: Array, a: Array, b: Array, upper: bool
) -> list[Array]:
    back = solve_triangular(a.mT, g, upper=not upper)
    return [triangle(-back @ out.mT, upper) if needed[0] else None, back]


def heavy_diagonal(a: Array, *others: Array) -> tuple[Array, ...]:
    """A matrix whose triangles and leading blocks are all far from singular."""
    weights = 2 * np.abs(a).sum(-1, keepdims=True) + ~a.any(-1, keepdims=True)
    return a + np.copysign(weights, a) * np.eye(a.shape[-1], dtype=a.dtype), *others


# This reads only one triangle of ``a``.
solve_triangular: Op = _on_square(
    "solve_triangular",
    _solve_triangular,
    "(n,n),(n,k)->(n,k)",
    joint=_triangular_rules,
    settings={"upper": [False, True]},
    prepare=heavy_diagonal,
)


def symmetric_part(a: Array) -> Array:
    """The mean of a matrix and its transpose."""
    return a / 2 + a.mT / 2


def _cholesky_rule(g: Array, out: Array, a: Array) -> Array:
    inner = triangle(out.mT @ triangle(g, upper=False), upper=False)
    inner = inner * (1 - np.eye(a.shape[-1], dtype=a.dtype) / 2)
    half_way = solve_triangular(out.mT, inner, upper=True)
    return symmetric_part(solve_triangular(out.mT, half_way.mT, upper=True))


# This factors the symmetric part of ``a``, so that the gradient is right for any change to it.
cholesky = _on_square(
    "cholesky",
    lambda a: np.linalg.cholesky(symmetric_part(a)),
    "(n,n)->(n,n)",
    _cholesky_rule,
    prepare=_positive_definite,
)


def _first_failure(a: Array) -> Array:
    def factors(size: int) -> bool:
        try:
            return bool(np.isfinite(np.linalg.cholesky(a[:size, :size])).all())
        except np.linalg.LinAlgError:
            return False

    return (
        0 if factors(len(a)) else bisect.bisect(range(len(a)), False, key=lambda k: not factors(k))
    )


# The size of the smallest leading block that is not positive definite, or 0 if there is none.
indefinite_from = _on_square(
    "indefinite_from",
    lambda a: np.vectorize(_first_failure, [np.int32], signature="(n,n)->()")(symmetric_part(a)),
    "(n,n)->()",
)

log_abs_det = _on_square(
    "log_abs_det",
    lambda a: np.linalg.slogdet(a).logabsdet,
    "(n,n)->()",
    lambda g, out, a: per_matrix(g) * inv(a).mT,
    prepare=well_conditioned,
)
det_sign = _on_square("det_sign", lambda a: np.linalg.slogdet(a).sign, "(n,n)->()")
det = _on_square(
    "det",
    np.linalg.det,
    "(n,n)->()",
    lambda g, out, a: keep_zeros(per_matrix(g) * cofactors(a), per_matrix(g)),
)


def _from_diagonal(on_diagonal: Callable[..., Array], a: Array, *directions: Array) -> Array:
    """Cofactors turn with their matrix, so find them where the SVD has made it diagonal."""
    finite = np.isfinite(a).all(axis=(-2, -1), keepdims=True)
    u, singular, vh = np.linalg.svd(np.where(finite, a, 0).astype(np.float64))
    found = on_diagonal(singular, *[u.mT @ h @ vh.mT for h in directions])
    result = per_matrix(np.sign(np.linalg.det(u @ vh))) * (u @ found @ vh)
    return np.where(finite, result, np.nan).astype(a.dtype)


def _diagonal_cofactors(diagonal: Array) -> Array:
    others = product_of_others(diagonal, axis=diagonal.ndim - 1)
    return np.where(np.eye(diagonal.shape[-1], dtype=bool), others[..., None], 0)


def _diagonal_cofactors_slope(diagonal: Array, h: Array) -> Array:
    eye = np.eye(diagonal.shape[-1], dtype=bool)
    # At (i, j), the product of all the diagonal but its elements i and j. It never divides by zero.
    minors = product_of_others(np.where(eye, 1, diagonal[..., None, :]), axis=diagonal.ndim)
    minors = np.where(eye, 0, minors)
    return np.where(eye, minors @ h.diagonal(0, -2, -1)[..., None], -minors * h.mT)


def nonzero_norm(a: Array) -> Array:
    """The norm of each matrix, or 1 for a matrix of zeros."""
    size = norm(a, axis=(a.ndim - 2, a.ndim - 1), keepdims=True)
    return size + (size == 0)


def _cofactors_slope_rule(g: Array, out: Array, a: Array, h: Array) -> Array:
    """A determinant is linear in each row, so put each row of ``g`` into ``a`` in turn."""
    if a.shape[-1] < 3:  # a polynomial of so low a degree is flat at third order
        return np.zeros_like(a)
    row = np.eye(a.shape[-1], dtype=bool)[:, :, None]
    # Give g the size of a, or the SVD would lose the smaller. The ratio of the two could overflow.
    a_size, g_size = nonzero_norm(a), nonzero_norm(g)
    replaced = np.where(row, (g / g_size * a_size)[..., None, :, :], a[..., None, :, :])
    terms = masked(cofactors_slope(replaced, masked(h[..., None, :, :], ~row)), ~row)
    return sum_along(terms, -3) / a_size * g_size


# det(a) * inv(a).T, the derivative of det. Neither it nor its own derivatives need an inverse.
cofactors: Op = _on_square(
    "cofactors",
    lambda a: _from_diagonal(_diagonal_cofactors, a),
    "(n,n)->(n,n)",
    lambda g, out, a: cofactors_slope(a, g),
)
# How the cofactors change as ``a`` moves along ``h``: the Hessian of det, times ``h``.
cofactors_slope: Op = _on_square(
    "cofactors_slope",
    lambda a, h: _from_diagonal(_diagonal_cofactors_slope, a, h),
    "(n,n),(n,n)->(n,n)",
    _cofactors_slope_rule,
    lambda g, out, a, h: cofactors_slope(a, g),
)

# The coefficients of the numerator of Padé's approximation of degree 13 to exp, from the lowest.
_PADE = tuple(math.comb(13, k) / math.perm(26, k) for k in range(14))


def _matrix_exp(a: Array) -> Array:
    """Higham (2005): halve until the norm is below 5.37, approximate, and square as often."""
    finite = np.isfinite(a).all(axis=(-2, -1), keepdims=True)
    x = np.where(finite, a, 0).astype(np.float64)
    size = np.abs(x).sum(-2, keepdims=True).max(-1, keepdims=True, initial=0)
    halvings = np.maximum(np.frexp(size / 5.37)[1], 0)
    x = np.ldexp(x, -halvings)
    square, power = x @ x, np.eye(a.shape[-1])
    even, odd = _PADE[0] * power, _PADE[1] * power
    for k in range(2, 14, 2):
        power = power @ square
        even, odd = even + _PADE[k] * power, odd + _PADE[k + 1] * power
    odd = odd @ x
    result = np.linalg.solve(even - odd, even + odd)
    for done in range(halvings.max(initial=0)):
        result = np.where(done < halvings, result @ result, result)
    return np.where(finite, result, np.nan).astype(a.dtype)


def _matrix_exp_rule(g: Array, out: Array, a: Array) -> Array:
    """The exponential of [[A, G], [0, A]] has the derivative along G in its top right corner."""
    n, axis, scale = a.shape[-1], a.ndim - 1, nonzero_norm(g)  # a large G would cost A its digits
    top = concatenate(a.mT, g / scale, axis=axis)
    bottom = concatenate(np.zeros_like(a), a.mT, axis=axis)
    return matrix_exp(concatenate(top, bottom, axis=axis - 1))[..., :n, n:] * scale


matrix_exp: Op = _on_square("matrix_exp", _matrix_exp, "(n,n)->(n,n)", _matrix_exp_rule)
