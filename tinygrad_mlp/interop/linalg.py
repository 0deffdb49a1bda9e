"""``np.linalg`` and NumPy's products, in terms of ``tg.linalg``."""

from __future__ import annotations

import string
from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp import linalg
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.arguments import floating
from tinygrad_mlp.functions.registry import Function
from tinygrad_mlp.interop.table import Unsupported, enter, means, on_values
from tinygrad_mlp.ops.op import Op


@means(np.einsum)
def _einsum(*operands: Any, optimize: Any = False) -> Tensor:
    if isinstance(operands[0], str):
        return tg.einsum(operands[0], [*operands[1:]])

    def spelled(axes: Any) -> str:  # in this order, the letters sort as the numbers do
        letters = string.ascii_uppercase + string.ascii_lowercase
        return "".join(["..." if axis is ... else letters[axis] for axis in axes])

    equation = ",".join(map(spelled, operands[1::2]))
    if len(operands) % 2:
        equation += f"->{spelled(operands[-1])}"
    return tg.einsum(equation, [*operands[:-1:2]])


@means(np.cross)
def _cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = tg.movedim(a, axisa, -1), tg.movedim(b, axisb, -1)
    in_space = [tg.pad(x, (0, 1)) if x.shape[-1] == 2 else x for x in (a, b)]
    product = linalg.cross(*tg.broadcast_tensors(*in_space))
    return product[..., 2] if a.shape[-1] == b.shape[-1] == 2 else product.movedim(-1, axisc)


@means(np.linalg.solve)
def _solve(a: Any, b: Any) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)  # for NumPy, only a 1-d ``b`` is a vector
    return linalg.solve(a, b[None] if 1 < b.ndim == a.ndim - 1 else b)


@means(np.linalg.cholesky)
def _cholesky(a: Any, *, upper: bool = False) -> Tensor:
    half = as_tensor(a).mT if upper else as_tensor(a)  # NumPy reads one triangle, and we read both
    return linalg.cholesky(half.tril() + half.tril(-1).mT, upper=upper)


def _in_numpys_basis(basis: Tensor, a: Any, numpys: Function) -> Tensor:
    """Orthonormal columns that are not unique, turned to be those that ``numpys(a)`` gives."""
    turn = Op("change_of_basis", "custom", lambda basis, a: basis.mT @ numpys(a))
    return basis @ turn(basis, floating(a))


@means(np.linalg.eigh)
def _eigh(a: Any, UPLO: Any = "L") -> Any:
    found = linalg.eigh(a, UPLO)
    if UPLO.upper() == "L":
        return found
    vectors = _in_numpys_basis(found.eigenvectors, a, lambda a: np.linalg.eigh(a, "U")[1])
    return found._replace(eigenvectors=vectors)


@means(np.linalg.svd)
def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if not compute_uv:
        return linalg.svdvals(a)
    found = linalg.svd(a, full_matrices)
    if found.U.shape[-1] > found.S.shape[-1]:
        return found._replace(U=_in_numpys_basis(found.U, a, lambda a: np.linalg.svd(a).U))
    if found.Vh.shape[-2] > found.S.shape[-1]:
        return found._replace(
            Vh=_in_numpys_basis(found.Vh.mT, a, lambda a: np.linalg.svd(a).Vh.mT).mT
        )
    return found


@means(np.linalg.qr)
def _qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise Unsupported(f"np.linalg.qr with mode={mode!r}")
    return linalg.qr(a).R if mode == "r" else linalg.qr(a, mode)


@means(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, *, rtol: Any = 1e-15) -> Tensor:
    return linalg.pinv(a, rtol=rtol if rcond is None else rcond)


@means(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Tensor, Tensor, Any, Tensor]:
    a, b = floating(a), floating(b)
    eps = float(np.finfo(a.dtype).eps)
    rcond = eps * max(a.shape) if rcond is None else eps if rcond < 0 else rcond
    x, singular = linalg.pinv(a, rtol=rcond) @ b, linalg.svdvals(a)
    rank = on_values(np.count_nonzero)(singular > rcond * singular[:1])
    residuals = tg.atleast_1d((b - a @ x).square().sum(0))
    return x, residuals if rank == a.shape[1] < len(a) else residuals[:0], np.int32(rank), singular


enter(
    {
        "dot": lambda a, b: tg.dot(a, b),
        "vdot": lambda a, b: tg.dot(tg.flatten(a), tg.flatten(b)),
        "inner": tg.inner,
        "outer": lambda a, b: tg.outer(tg.flatten(a), tg.flatten(b)),
        "kron": lambda a, b: tg.kron(a, b),
        "tensordot": lambda a, b, axes=2: tg.tensordot(a, b, axes),
    }
)
enter(
    {
        "matmul": tg.matmul,
        "outer": tg.outer,
        "cross": lambda x1, x2, *, axis=-1: _cross(x1, x2, axis=axis),
        "vecdot": lambda x1, x2, *, axis=-1: (
            tg.movedim(x1, axis, -1) * tg.movedim(x2, axis, -1)
        ).sum(-1),
        "tensordot": lambda x1, x2, *, axes=2: tg.tensordot(x1, x2, axes),
        "multi_dot": lambda arrays: linalg.multi_dot(arrays),
        "matrix_transpose": lambda x: x.mT,
        "diagonal": lambda x, *, offset=0: x.diagonal(offset, -2, -1),
        "trace": lambda x, *, offset=0: x.diagonal(offset, -2, -1).sum(-1),
        "inv": lambda a: linalg.inv(a),
        "det": lambda a: linalg.det(a),
        "slogdet": lambda a: linalg.slogdet(a),
        "matrix_power": lambda a, n: linalg.matrix_power(a, n),
        "eigvalsh": lambda a, UPLO="L": linalg.eigvalsh(a, UPLO),
        "svdvals": lambda x: linalg.svdvals(x),
        "cond": lambda x, p=None: linalg.cond(x, p),
        "matrix_rank": on_values(np.linalg.matrix_rank),
        "norm": lambda x, ord=None, axis=None, keepdims=False: linalg.norm(x, ord, axis, keepdims),
        "vector_norm": linalg.vector_norm,
        "matrix_norm": linalg.matrix_norm,
    },
    np.linalg,
)
