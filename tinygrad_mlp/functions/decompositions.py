"""Eigenvalues, singular values and QR of matrices or stacks of them, and what they give."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.limits import add_limits
from tinygrad_mlp.core.modes import stands_in_for_torch
from tinygrad_mlp.core.passes import before_walk
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.arguments import floating
from tinygrad_mlp.functions.registry import named, public, with_keywords
from tinygrad_mlp.ops import decompositions, linalg
from tinygrad_mlp.ops.decompositions import factors
from tinygrad_mlp.ops.op import Op
from tinygrad_mlp.ops.shape import concatenate


class Eigh(NamedTuple):
    """The rising eigenvalues of a symmetric matrix, and its eigenvectors as columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class SVD(NamedTuple):
    """A matrix as ``U @ diag(S) @ Vh``, with falling singular values ``S``."""

    U: Tensor
    S: Tensor
    Vh: Tensor


class TransposedSVD(NamedTuple):
    """A matrix as ``U @ diag(S) @ V.mT``, as ``tg.svd`` gives it."""

    U: Tensor
    S: Tensor
    V: Tensor


class QR(NamedTuple):
    """A matrix as ``Q @ R``, with orthonormal columns in Q and an upper triangular R."""

    Q: Tensor
    R: Tensor


class LeastSquares(NamedTuple):
    """What ``lstsq`` returns. Those that the driver does not give are empty."""

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def as_matrices(A: Any, name: str) -> Tensor:
    """``A`` as floats, which the function ``name`` needs to have at least two axes."""
    a = floating(A)
    if a.ndim < 2:
        raise ShapeError(f"{name} of {a.shape}: it needs a matrix, in the last two axes.")
    return a


def square_matrices(A: Any, name: str) -> Tensor:
    """``A`` as floats, which the function ``name`` needs to be square in the last two axes."""
    a = floating(A)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{name} of {a.shape}: {linalg.inv.hint}")
    return a


def symmetric_matrices(A: Any, name: str, upper: bool = False) -> Tensor:
    """``square_matrices``. For a PyTorch program only one triangle counts, but for the gradient."""
    a = square_matrices(A, name)
    if not stands_in_for_torch():
        return a
    return a + (_from_triangle(a, upper) - a).detach()


def _from_triangle(a: Tensor, upper: bool) -> Tensor:
    return a.where(np.tri(a.shape[-1], dtype=bool) != upper, a.mT)


def _factored(op: Op, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if a.requires_grad:  # until then, no backward pass need spend time on looking for the op
        before_walk[:] = dict.fromkeys([*before_walk, add_limits])
    return factors(apply(op, a), a.shape[-2])


@with_keywords
@composite
def eigh(A: Any, UPLO: str | None = None) -> Eigh:
    """The eigenvalues and eigenvectors of the symmetric part of A.

    With ``UPLO`` of "L" or "U", the matrix is the mirror image of that triangle of A.
    """
    a = symmetric_matrices(A, "eigh") if UPLO is None else square_matrices(A, "eigh")
    if UPLO is not None:
        if UPLO not in ("L", "U", "l", "u"):
            raise ValueError(f'UPLO must be "L" or "U", not {UPLO!r}.')
        a = _from_triangle(a, upper=UPLO in "Uu")
    vectors, values, _ = _factored(decompositions.eigh, a)
    return Eigh(values.squeeze(-2).clone(), vectors.clone())


@with_keywords
@composite
def eigvalsh(A: Any, UPLO: str | None = None) -> Tensor:
    """The eigenvalues of ``eigh``."""
    return eigh(A, UPLO).eigenvalues


def _completed(q: Tensor) -> Tensor:
    """Orthonormal columns, and after them as many more as make a square.

    Any basis would do for those. This one follows ``q`` by the least rotation, so that a function
    of the space which they span has the right derivatives.
    """
    if q.shape[-2] == q.shape[-1]:
        return q
    rest, both = apply(decompositions.complement, q), q + q.detach()
    rest = rest - both @ apply(linalg.solve, q.mT @ both, q.mT @ rest)
    return concatenate(q, rest, axis=q.ndim - 1)


@with_keywords
@composite
def svd(A: Any, full_matrices: bool = True, *, driver: None = None) -> SVD:
    """The singular value decomposition. U and Vh are square, unless not ``full_matrices``."""
    a = as_matrices(A, "svd")
    u, values, v = _factored(decompositions.svd, a)
    u, v = (_completed(u), _completed(v)) if full_matrices else (u, v)
    return SVD(u.clone(), values.squeeze(-2).clone(), v.mT.clone())


@with_keywords
@composite
def svdvals(A: Any, *, driver: None = None) -> Tensor:
    """The singular values, from the largest."""
    return svd(A, False).S


@public()
@named("svd")
def _transposed_svd(input: Any, some: bool = True, compute_uv: bool = True) -> TransposedSVD:
    """``linalg.svd``, but reduced if ``some``, and with V for Vh. Zeros unless ``compute_uv``."""
    u, values, vh = svd(input, not (some and compute_uv))
    if not compute_uv:
        u, vh = u.new_zeros(u.shape), vh.new_zeros(vh.shape)
    return TransposedSVD(u, values, vh.mT)


@with_keywords
@composite
def qr(A: Any, mode: str = "reduced") -> QR:
    """The QR decomposition. Q is square in the mode "complete", and empty in the mode "r"."""
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f'The mode of qr must be "reduced", "complete" or "r", not {mode!r}.')
    a = as_matrices(A, "qr")
    m, n = a.shape[-2:]
    # Further columns are projected on all of Q, which has a derivative only at full rank.
    packed = apply(decompositions.qr, a[..., :m], full_rank=n > m)
    q, r = packed[..., :m, :].clone(), packed[..., m:, :].clone()
    if n > m:
        r = concatenate(r, q.mT @ a[..., m:], axis=a.ndim - 1)
    elif mode == "complete":
        q, r = _completed(q), concatenate(r, a.new_zeros(*a.shape[:-2], m - n, n), axis=a.ndim - 2)
    return QR(a.new_zeros(0) if mode == "r" else q, r)


@public()
@named("qr")
def _qr(input: Any, some: bool = True) -> QR:
    """``linalg.qr``, reduced if ``some``."""
    return qr(input, "reduced" if some else "complete")


def _rounding(a: Tensor) -> float:
    """The share of the largest singular value below which one cannot be told from zero."""
    return float(np.finfo(a.dtype).eps) * max(a.shape[-2:])


def _significant(a: Tensor, values: Tensor, atol: Any, rtol: Any) -> Tensor:
    """Which singular values are above both tolerances."""
    floor = as_tensor(0.0 if atol is None else atol, a.dtype).unsqueeze(-1)
    if rtol is None:
        share = (floor == 0).astype(a.dtype) * _rounding(a)
    else:
        share = as_tensor(rtol, a.dtype).unsqueeze(-1)
    return (values > floor) & (values > share * values[..., :1])


def _mirrored(a: Tensor, hermitian: bool, name: str) -> Tensor:
    return linalg.symmetric_part(symmetric_matrices(a, name)) if hermitian else a


@with_keywords
@composite
def matrix_rank(
    A: Any, tol: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Tensor:
    """How many singular values are above ``atol`` (or ``tol``), and ``rtol`` times the largest."""
    a = _mirrored(as_matrices(A, "matrix_rank").detach(), hermitian, "matrix_rank")
    return _significant(a, svdvals(a), tol if atol is None else atol, rtol).sum(-1)


@with_keywords
@composite
def pinv(
    A: Any, rcond: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Tensor:
    """The pseudoinverse, without the singular values that ``matrix_rank`` would not count.

    ``rcond`` is another name for ``rtol``.
    """
    a, rtol = _mirrored(as_matrices(A, "pinv"), hermitian, "pinv"), rcond if rtol is None else rtol
    cutoff = _rounding(a)
    is_small = isinstance(rtol, int | float) and rtol <= max(cutoff, 100 * np.finfo(a.dtype).eps)
    if atol is None and is_small:
        cutoff = float(rtol)
    elif atol is not None or rtol is not None:  # what is left out is more than rounding
        u, values, _ = svd(a, False)
        kept = u * _significant(a, values, atol, rtol).unsqueeze(-2)
        a = kept @ (kept.mT @ a)
    return apply(decompositions.pinv, a, rtol=cutoff)


@public()
def pinverse(input: Any, rcond: float = 1e-15) -> Tensor:
    """``linalg.pinv``."""
    return pinv(input, rcond)


@with_keywords
@composite
def lstsq(A: Any, b: Any, rcond: float | None = None, *, driver: str | None = None) -> LeastSquares:
    """The shortest X for which ``A @ X`` is nearest to ``b``, which may hold vectors.

    The ``driver`` only chooses the other results, as in PyTorch. "gelsy" gives the rank, "gels"
    the residuals of tall matrices, and "gelsd" and "gelss" also the singular values.
    """
    if driver not in (None, "gels", "gelsy", "gelsd", "gelss"):
        raise ValueError(f'driver must be "gels", "gelsy", "gelsd" or "gelss", not {driver!r}.')
    a, b = as_matrices(A, "lstsq"), as_tensor(b)
    vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    columns = b.unsqueeze(-1) if vectors else b
    if columns.shape[-2:-1] != a.shape[-2:-1]:
        raise ShapeError(f"lstsq of {a.shape} and {b.shape}: b needs as many rows as A.")
    rcond = float(np.finfo(a.dtype).eps) if rcond is not None and rcond < 0 else rcond
    inverse = pinv(a, rcond)
    x = inverse @ columns
    x = x + inverse @ (columns - a @ x)  # this wins back the digits that an inverse loses
    values, empty = svdvals(a), a.new_zeros(0)
    rank = _significant(a, values, None, rcond).sum(-1)
    has_all = driver in ("gelsd", "gelss")
    has_residuals = a.shape[-2] > a.shape[-1] and (
        driver == "gels" or (has_all and bool((rank == a.shape[-1]).all()))
    )
    return LeastSquares(
        x.squeeze(-1) if vectors else x,
        (a @ x - columns).square().sum(-2) if has_residuals else empty,
        empty.long() if driver == "gels" else rank,
        values if has_all else empty,
    )
