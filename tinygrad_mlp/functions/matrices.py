"""Linear systems, determinants, powers and norms, of matrices or stacks of them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.arguments import Dims, axes_in_order, floating, listed
from tinygrad_mlp.functions.decompositions import square_matrices, svdvals, symmetric_matrices
from tinygrad_mlp.functions.registry import public, with_keywords
from tinygrad_mlp.ops import linalg


class SignedLog(NamedTuple):
    """A determinant, as its sign and the logarithm of its size."""

    sign: Tensor
    logabsdet: Tensor


class CheckedFactor(NamedTuple):
    """A Cholesky factor, and the size of the first leading block that has none, or 0."""

    L: Tensor
    info: Tensor


class Solved(NamedTuple):
    """What ``triangular_solve`` returns."""

    solution: Tensor
    cloned_coefficient: Tensor


@with_keywords
@composite
def solve(A: Any, B: Any, *, left: bool = True) -> Tensor:
    """The X with ``A @ X == B``, or with ``X @ A == B`` if not ``left``. B may hold vectors."""
    a, b = square_matrices(A, "solve"), as_tensor(B)
    if not left:
        return solve(a.mT, b.mT).mT
    vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    columns = b.unsqueeze(-1) if vectors else b
    if columns.shape[-2:-1] != a.shape[-1:]:
        raise ShapeError(f"solve of {a.shape} and {b.shape}: B needs as many rows as A.")
    x = apply(linalg.solve, a, columns)
    return x.squeeze(-1) if vectors else x


@with_keywords
@composite
def solve_triangular(
    A: Any, B: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """``solve``, reading one triangle of A. If ``unitriangular``, its diagonal counts as ones."""
    a, b = square_matrices(A, "solve_triangular"), as_tensor(B)
    if b.ndim < 2 or b.shape[-2 if left else -1] != a.shape[-1]:
        raise ShapeError(
            f"solve_triangular of {a.shape} and {b.shape}: B must be a matrix with as many "
            f"{'rows' if left else 'columns'} as A. For a vector, try unsqueeze."
        )
    if unitriangular:
        a = a.masked_fill(np.eye(a.shape[-1], dtype=bool), 1)
    if left:
        return apply(linalg.solve_triangular, a, b, upper=bool(upper))
    return apply(linalg.solve_triangular, a.mT, b.mT, upper=not upper).mT


@public()
@composite
def triangular_solve(
    input: Any, A: Any, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Solved:
    """``linalg.solve_triangular(A, input)``, with A transposed if asked, and a copy of A."""
    a = square_matrices(A, "triangular_solve")
    x = solve_triangular(
        a.mT if transpose else a, input, upper=upper != transpose, unitriangular=unitriangular
    )
    return Solved(x, a.expand(*x.shape[:-2], -1, -1).clone())


@public()
@composite
def cholesky_solve(input: Any, input2: Any, upper: bool = False) -> Tensor:
    """The X with ``A @ X == input``, where ``input2`` is the Cholesky factor of A."""
    factor = square_matrices(input2, "cholesky_solve")
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, input, upper=False), upper=True)


@public()
@composite
def cholesky_inverse(input: Any, upper: bool = False) -> Tensor:
    """The inverse of the matrix whose Cholesky factor is ``input``."""
    factor = square_matrices(input, "cholesky_inverse")
    return cholesky_solve(factor.new_ones(factor.shape[-1]).diag(), factor, upper)


@public()
def inverse(A: Any) -> Tensor:
    """The inverse. To apply it to something, ``solve`` is faster and more exact."""
    return apply(linalg.inv, square_matrices(A, "inv"))


@public()
def cholesky(A: Any, upper: bool = False) -> Tensor:
    """The lower triangular L with ``L @ L.mT == A``, for a symmetric positive definite A."""
    lower = apply(linalg.cholesky, symmetric_matrices(A, "cholesky", upper))
    return lower.mT if upper else lower


@with_keywords
@composite
def cholesky_ex(A: Any, *, upper: bool = False, check_errors: bool = False) -> CheckedFactor:
    """``cholesky``, but a matrix that is not positive definite gives NaN, and says so."""
    a = symmetric_matrices(A, "cholesky_ex", upper)
    info = apply(linalg.indefinite_from, a)
    fine = linalg.per_matrix(info == 0) | check_errors
    factor = cholesky(a.where(fine, np.eye(a.shape[-1], dtype=a.dtype)), upper)
    return CheckedFactor(factor.where(fine, math.nan), info)


@public()
def det(A: Any) -> Tensor:
    """The determinant. Its gradient is right for singular matrices too."""
    return apply(linalg.det, square_matrices(A, "det"))


@public()
def slogdet(A: Any) -> SignedLog:
    """The determinant in a form that does not overflow."""
    a = square_matrices(A, "slogdet")
    return SignedLog(apply(linalg.det_sign, a), apply(linalg.log_abs_det, a))


@public()
@composite
def logdet(A: Any) -> Tensor:
    """The logarithm of the determinant, or NaN if that is negative."""
    sign, size = slogdet(A)
    return size + sign.log()


@public()
@composite
def matrix_power(A: Any, n: int) -> Tensor:
    """A multiplied by itself ``n`` times. A negative ``n`` takes the inverse."""
    square_matrices(A, "matrix_power")
    a = inverse(A) if n < 0 else as_tensor(A)
    result = a.new_ones(a.shape[:-1]).diag_embed()
    for i, bit in enumerate(f"{abs(n):b}"):
        result = result @ result if i else result
        if bit == "1":
            result = result @ a if i else a.clone()
    return result


@public()
def matrix_exp(A: Any) -> Tensor:
    """The matrix exponential, ``I + A + A @ A / 2 + ...``."""
    return apply(linalg.matrix_exp, square_matrices(A, "matrix_exp"))


@with_keywords
def vector_norm(
    x: Any, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """The norm of the elements along ``dim``, or of them all."""
    return as_tensor(x).norm(ord, dim, keepdim, dtype=dtype)


@with_keywords
@composite
def matrix_norm(
    A: Any, ord: Any = "fro", dim: Dims = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """A norm of each matrix: by default Frobenius's.

    ``ord`` ±1 is the extreme sum of a column, ±inf that of a row, ±2 the extreme singular value,
    and "nuc" the sum of the singular values.
    """
    a = floating(A, dtype)
    axes = axes_in_order(dim, a.ndim)
    if len(axes) != 2:
        raise ShapeError(f"A matrix norm needs two dims, but got {dim} of the shape {a.shape}.")
    if ord == "fro":
        return a.norm(2, axes, keepdim)
    if ord in ("nuc", 2, -2):
        sizes = svdvals(a.movedim(axes, (-2, -1))).unsqueeze(-1).movedim((-2, -1), axes)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = abs(a).sum(axes[0 if abs(ord) == 1 else 1], True)
    else:
        raise ValueError(f'A matrix norm\'s order is "fro", "nuc", ±1, ±2 or ±inf, not {ord!r}.')
    if ord == "nuc":
        return sizes.sum(axes, keepdim)
    return sizes.amax(axes, keepdim) if ord > 0 else sizes.amin(axes, keepdim)


@with_keywords
@composite
def cond(A: Any, p: Any = None) -> Tensor:
    """The condition number: the ``p``-norm of A times that of its inverse. By default p is 2."""
    if p not in (None, 2, -2):
        return matrix_norm(A, p) * matrix_norm(inverse(A), p)
    values = svdvals(A)
    return values.amin(-1) / values.amax(-1) if p == -2 else values.amax(-1) / values.amin(-1)


@with_keywords
def norm(
    A: Any, ord: Any = None, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """A vector norm over one dimension, a matrix norm over two. By default the Euclidean."""
    a = as_tensor(A)
    dims = tuple(range(a.ndim)) if dim is None else listed(dim)
    if ord is None or (len(dims) == 1 and ord not in ("fro", "nuc")):
        return a.norm(ord, dims, keepdim, dtype=dtype)
    return matrix_norm(a, ord, dims, keepdim, dtype=dtype)
