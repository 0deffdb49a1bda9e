"""Products of vectors and matrices."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import composite
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor, as_tensor, method
from tinygrad_mlp.ops import linalg


@method
def matmul(input: Any, other: Any) -> Tensor:
    """The matrix product. Vectors count as a row or a column; leading axes broadcast."""
    a, b = as_tensor(input), as_tensor(other)
    if a.ndim and b.ndim and a.shape[-1] == b.shape[max(b.ndim - 2, 0)]:
        return apply(linalg.matmul, a, b) if a.ndim > 1 and b.ndim > 1 else _with_vector(a, b)
    raise ShapeError(f"matmul of {a.shape} and {b.shape}: {linalg.matmul.hint}")


def _with_vector(a: Tensor, b: Tensor) -> Tensor:
    product = apply(linalg.matmul, a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    return product.reshape(product.shape[:-2] + rows + columns)


_with_vector.__name__ = "matmul"
_with_vector = composite(_with_vector)
