"""Products of vectors and matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite, note_data
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.arguments import axis_of
from tinygrad_mlp.functions.contractions import tensordot
from tinygrad_mlp.functions.registry import named, public, with_keywords
from tinygrad_mlp.functions.shape import broadcast_tensors, reshaped
from tinygrad_mlp.ops import elementwise, linalg


def matmul(input: Any, other: Any) -> Tensor:
    """The matrix product. Vectors count as a row or a column; leading axes broadcast."""
    a, b = as_tensor(input), as_tensor(other)
    left, right = a._array.shape, b._array.shape
    if not (left and right and left[-1] == right[-2:][0]):
        raise ShapeError(f"matmul of {a.shape} and {b.shape}: {linalg.matmul.hint}")
    if len(left) == 2 == len(right) or (len(left) > 1 and len(right) > 2):
        return apply(linalg.matmul, a, b)
    note_data(product := _as_matrices(a, b), b)
    return product


public()(matmul)


@composite
@named("matmul")
def _as_matrices(a: Tensor, b: Tensor) -> Tensor:
    """A stack times one matrix is one tall product, and its gradient needs no stack of copies."""
    (*batch, inner), right = a._array.shape, b._array.shape
    rows = reshaped(a, (math.prod(batch), inner))
    product = apply(linalg.matmul, rows, b if len(right) > 1 else reshaped(b, (inner, 1)))
    return reshaped(product, (*right[:-2], *batch, *right[1:][-1:]))


def _with_dims(name: str, a: Any, b: Any, *ndims: int) -> tuple[Tensor, Tensor]:
    a, b = as_tensor(a), as_tensor(b)
    if (a.ndim, b.ndim) != ndims:
        raise ShapeError(
            f"{name} of {a.shape} and {b.shape}: it needs {ndims[0]} and {ndims[1]} dimensions. "
            "matmul (@) takes any."
        )
    return a, b


@public()
def mm(input: Any, mat2: Any) -> Tensor:
    """The product of two matrices."""
    return matmul(*_with_dims("mm", input, mat2, 2, 2))


@public()
def mv(input: Any, vec: Any) -> Tensor:
    """The product of a matrix and a vector."""
    return matmul(*_with_dims("mv", input, vec, 2, 1))


@public()
def bmm(input: Any, mat2: Any) -> Tensor:
    """The products of two equally long stacks of matrices."""
    a, b = _with_dims("bmm", input, mat2, 3, 3)
    if len(a) != len(b):
        raise ShapeError(f"bmm of {a.shape} and {b.shape}: the stacks must be equally long.")
    return matmul(a, b)


def _blended(input: Any, product: Tensor, beta: float, alpha: float) -> Tensor:
    return (product * alpha).add(input, alpha=beta) if beta else product * alpha


@public(in_place=True)
@composite
def addmm(input: Any, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """``beta * input + alpha * mat1 @ mat2``."""
    return _blended(input, mm(mat1, mat2), beta, alpha)


@public(in_place=True)
@composite
def addmv(input: Any, mat: Any, vec: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """``beta * input + alpha * mat @ vec``."""
    return _blended(input, mv(mat, vec), beta, alpha)


@public(in_place=True)
@composite
def addr(input: Any, vec1: Any, vec2: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """``beta * input + alpha * outer(vec1, vec2)``."""
    return _blended(input, outer(vec1, vec2), beta, alpha)


@public(in_place=True)
@composite
def baddbmm(input: Any, batch1: Any, batch2: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """``beta * input + alpha * bmm(batch1, batch2)``."""
    return _blended(input, bmm(batch1, batch2), beta, alpha)


@public(in_place=True)
@composite
def addbmm(input: Any, batch1: Any, batch2: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """``beta * input + alpha * bmm(batch1, batch2).sum(0)``."""
    return _blended(input, bmm(batch1, batch2).sum(0), beta, alpha)


@public()
@composite
def dot(input: Any, tensor: Any) -> Tensor:
    """The inner product of two vectors. On other shapes, NumPy's ``dot``."""
    a, b = as_tensor(input), as_tensor(tensor)
    if not (a.ndim and b.ndim):
        return apply(elementwise.mul, input, tensor)
    return matmul(a, b) if b.ndim < 3 else tensordot(a, b, ([-1], [-2]))


@public()
@composite
def inner(input: Any, other: Any) -> Tensor:
    """The sum of products over the last dimension of each."""
    a, b = as_tensor(input), as_tensor(other)
    return tensordot(a, b, ([-1], [-1])) if a.ndim and b.ndim else dot(input, other)


@public("ger")
@composite
def outer(input: Any, vec2: Any) -> Tensor:
    """The matrix of all products of an element of one vector with one of the other."""
    a, b = _with_dims("outer", input, vec2, 1, 1)
    return a.unsqueeze(1) * b


@public()
@composite
def kron(input: Any, other: Any) -> Tensor:
    """The Kronecker product."""
    a, b = as_tensor(input), as_tensor(other)
    pairs = list(
        zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape, strict=True)
    )
    left = a.reshape([size for n, _ in pairs for size in (n, 1)])
    right = b.reshape([size for _, n in pairs for size in (1, n)])
    return (left * right).reshape([m * n for m, n in pairs])


@public(method=False)
@composite
def cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """The distance from each row of ``x1`` to each row of ``x2``, from their differences."""
    return (as_tensor(x1).unsqueeze(-2) - as_tensor(x2).unsqueeze(-3)).norm(p, -1)


@with_keywords
@composite
def vecdot(x: Any, y: Any, *, dim: int = -1) -> Tensor:
    """The dot products of the vectors along ``dim``, after broadcasting."""
    return (as_tensor(x) * as_tensor(y)).sum(dim)


@with_keywords
@composite
def multi_dot(tensors: Sequence[Any]) -> Tensor:
    """The product of several matrices, in a cheap order. The first and the last may be vectors."""
    xs = [as_tensor(x) for x in tensors]
    if len(xs) < 2:
        raise ValueError(f"multi_dot needs at least two tensors, but got {len(xs)}.")
    while len(xs) > 1:  # the longest shared side goes first
        i = max(range(len(xs) - 1), key=lambda i: xs[i].size(-1))
        xs[i : i + 2] = [matmul(xs[i], xs[i + 1])]
    return xs[0]


@public()
@composite
def cross(input: Any, other: Any, dim: int | None = None) -> Tensor:
    """The cross products of the vectors along ``dim``: by default the first of size 3."""
    a, b = broadcast_tensors(input, other)
    dim = (a.shape.index(3) if 3 in a.shape else -1) if dim is None else dim
    shapes, from_end = (np.shape(input), np.shape(other)), axis_of(dim, a.ndim) - a.ndim
    if any(len(shape) < -from_end or shape[from_end:][:1] != (3,) for shape in shapes):
        raise ShapeError(f"cross of {shapes[0]} and {shapes[1]}: dim {dim} must have size 3.")
    return (a * b.roll(-1, dim) - a.roll(-1, dim) * b).roll(-1, dim)


@with_keywords
@named("cross")
def linalg_cross(input: Any, other: Any, *, dim: int = -1) -> Tensor:
    """The cross products of the vectors along ``dim``."""
    return cross(input, other, dim)
