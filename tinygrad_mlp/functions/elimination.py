"""The LU decomposition of matrices or stacks of them, and solving with it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.functions.decompositions import as_matrices, square_matrices
from tinygrad_mlp.functions.matrices import solve_triangular
from tinygrad_mlp.functions.registry import named, public, with_keywords
from tinygrad_mlp.ops import decompositions
from tinygrad_mlp.ops.indexing import check_range
from tinygrad_mlp.ops.shape import concatenate


class PLU(NamedTuple):
    """A matrix as ``P @ L @ U``: a permutation, a lower and an upper triangle."""

    P: Tensor
    L: Tensor
    U: Tensor


class PackedLU(NamedTuple):
    """L and U in one matrix, and the row that each was swapped with, counting from 1."""

    LU: Tensor
    pivots: Tensor


def _row_order(pivots: Any, rows: int) -> Tensor:
    """Which row of the matrix each row of ``L @ U`` is, as a column."""
    swaps = check_range(as_tensor(pivots).long() - 1, size=rows, what="pivot (less 1)")
    return apply(decompositions.row_order, swaps, constant(np.arange(rows))).unsqueeze(-1)


def _permutation(pivots: Any, packed: Tensor) -> Tensor:
    rows = packed.shape[-2]
    return (_row_order(pivots, rows) == constant(np.arange(rows))).mT.astype(packed.dtype)


@with_keywords
@composite
def lu_factor(A: Any, *, pivot: bool = True) -> PackedLU:
    """The LU decomposition with partial pivoting, in the form that ``lu_solve`` takes."""
    if not pivot:
        raise NotImplementedError("An LU decomposition without pivoting is not implemented.")
    a = as_matrices(A, "lu_factor")
    (m, n), pivots = a.shape[-2:], (apply(decompositions.pivots, a) + 1).int()
    a = a.take_along_dim(_row_order(pivots, m), -2)
    packed = apply(decompositions.lu, a[..., :n, :m])
    if n > m:
        rest = solve_triangular(packed, a[..., m:], upper=False, unitriangular=True)
        packed = concatenate(packed, rest, axis=a.ndim - 1)
    elif m > n:  # below a pivot of 0 there are only zeros
        upper = packed.masked_fill((packed == 0) & np.eye(n, dtype=bool), 1)
        rest = solve_triangular(upper, a[..., n:, :], upper=True, left=False)
        packed = concatenate(packed, rest, axis=a.ndim - 2)
    return PackedLU(packed, pivots)


@public()
@named("lu")
def _packed_lu(A: Any, pivot: bool = True) -> PackedLU:
    """``linalg.lu_factor``."""
    return lu_factor(A, pivot=pivot)


@public(method=False)
@composite
def lu_unpack(LU_data: Any, LU_pivots: Any) -> PLU:
    """The three matrices that the results of ``linalg.lu_factor`` stand for."""
    packed = as_matrices(LU_data, "lu_unpack")
    m, k = packed.shape[-2], min(packed.shape[-2:])
    lower = packed[..., :k].tril(-1) + np.eye(m, k, dtype=packed.dtype)
    return PLU(_permutation(LU_pivots, packed), lower, packed[..., :k, :].triu())


@with_keywords
@composite
def lu(A: Any, *, pivot: bool = True) -> PLU:
    """The LU decomposition with partial pivoting. The diagonal of L is ones."""
    return lu_unpack(*lu_factor(A, pivot=pivot))


@with_keywords
@composite
def lu_solve(LU: Any, pivots: Any, B: Any, *, left: bool = True, adjoint: bool = False) -> Tensor:
    """``solve``, given the results of ``lu_factor`` for A, or for its transpose if ``adjoint``."""
    packed, b = square_matrices(LU, "lu_solve"), as_matrices(B, "lu_solve")
    if not left:
        return lu_solve(packed, pivots, b.mT, adjoint=not adjoint).mT
    permutation = _permutation(pivots, packed)
    if adjoint:
        b = solve_triangular(packed.mT, b, upper=False)
        return permutation @ solve_triangular(packed.mT, b, upper=True, unitriangular=True)
    b = solve_triangular(packed, permutation.mT @ b, upper=False, unitriangular=True)
    return solve_triangular(packed, b, upper=True)


@public()
@named("lu_solve")
def _solve_for(input: Any, LU_data: Any, LU_pivots: Any) -> Tensor:
    """``linalg.lu_solve``, with the right-hand side first."""
    return lu_solve(LU_data, LU_pivots, input)
