"""Matrix products and factorisations. Operands are matrices, or stacks of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.ops.logic import keep_zeros, masked
from tinygrad_mlp.ops.op import Array, Op, Rule, declare
from tinygrad_mlp.ops.reductions import norm, sum_along
from tinygrad_mlp.ops.scans import product_of_others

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
    product += bias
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


def _invertible(a: Array, *others: Array) -> tuple[Array, ...]:
    """The matrix with its small singular values raised, so that it is far from singular."""
    u, singular, vh = np.linalg.svd(a)
    largest = singular[..., :1] + (singular[..., :1] == 0)
    return (u * np.maximum(singular, largest / 10)[..., None, :] @ vh, *others)


def _positive_definite(a: Array) -> tuple[Array]:
    """A matrix whose symmetric part is positive definite, and far from singular."""
    u, singular, _ = np.linalg.svd(*_invertible(a))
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
    "solve", np.linalg.solve, "(n,n),(n,k)->(n,k)", joint=_solve_rules, prepare=_invertible
)
inv = _on_square(
    "inv",
    np.linalg.inv,
    "(n,n)->(n,n)",
    lambda g, out, a: -(out.mT @ g @ out.mT),
    prepare=_invertible,
)


def symmetric_part(a: Array) -> Array:
    """The mean of a matrix and its transpose."""
    return a / 2 + a.mT / 2


def _cholesky_rule(g: Array, out: Array, a: Array) -> Array:
    size = a.shape[-1]
    lower = np.tri(size, dtype=bool)
    inner = masked(out.mT @ masked(g, lower), lower) * (1 - np.eye(size, dtype=a.dtype) / 2)
    return symmetric_part(solve(out.mT, solve(out.mT, inner).mT))


# This factors the symmetric part of ``a``, so that the gradient is right for any change to it.
cholesky = _on_square(
    "cholesky",
    lambda a: np.linalg.cholesky(symmetric_part(a)),
    "(n,n)->(n,n)",
    _cholesky_rule,
    prepare=_positive_definite,
)

log_abs_det = _on_square(
    "log_abs_det",
    lambda a: np.linalg.slogdet(a).logabsdet,
    "(n,n)->()",
    lambda g, out, a: per_matrix(g) * inv(a).mT,
    prepare=_invertible,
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
    scale = nonzero_norm(a) / nonzero_norm(g)  # or the SVD would lose the smaller in the larger
    replaced = np.where(row, (g * scale)[..., None, :, :], a[..., None, :, :])
    terms = masked(cofactors_slope(replaced, masked(h[..., None, :, :], ~row)), ~row)
    return sum_along(terms, -3) / scale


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
