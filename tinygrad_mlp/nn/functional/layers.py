"""The dense layers."""

from __future__ import annotations

import math
from typing import Any

from tinygrad_mlp.core.dtypes import FLOATS
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.shape import reshaped
from tinygrad_mlp.nn.arguments import floating
from tinygrad_mlp.ops import linalg

__all__ = ["bilinear", "identity", "linear"]


def identity(input: Any) -> Any:
    """``input`` itself."""
    return input


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """``input @ weight.T + bias``: each row of ``weight`` belongs to one neuron."""
    if isinstance(input, Tensor) and isinstance(weight, Tensor) and isinstance(bias, Tensor):
        rows, w, b = input._array, weight._array, bias._array  # the commonest case, quickly
        fits = w.ndim == 2 and b.ndim == 1 and w.shape == b.shape + rows.shape[1:]
        if fits and rows.dtype is w.dtype is b.dtype in FLOATS:
            return apply(linalg.linear, input, weight, bias)
    if not (isinstance(weight, Tensor) and weight._array.dtype in FLOATS):
        weight = floating(weight)
    dtype, sizes = weight._array.dtype, weight._array.shape
    x = as_tensor(input, dtype)
    bias = None if bias is None else as_tensor(bias, dtype)
    shape = x._array.shape
    fits = len(sizes) == 2 and bool(shape) and shape[-1] == sizes[1]
    if not fits or (bias is not None and bias._array.shape != sizes[:1]):
        raise _linear_error(shape, sizes, bias)
    if len(shape) == 2 and bias is not None:
        return apply(linalg.linear, x, weight, bias)
    return linear_(x, weight, bias)


@composite
def linear_(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The cases of ``linear`` that take several ops. Pictures show them as one."""
    batch, (outputs, inputs) = x._array.shape[:-1], weight._array.shape
    rows = reshaped(x, (math.prod(batch), inputs))
    out = rows @ weight.T if bias is None else apply(linalg.linear, rows, weight, bias)
    return reshaped(out, (*batch, outputs))


def _linear_error(shape: tuple[int, ...], sizes: tuple[int, ...], bias: Any) -> ShapeError:
    if len(sizes) != 2 or shape[-1:] == sizes[1:]:
        return ShapeError(
            "linear needs a weight of shape (out, in) and a bias of shape (out,), not "
            f"{sizes} and {getattr(bias, 'shape', None)}."
        )
    if sizes[1] == 1 and len(shape) < 2:
        fix = "Make it a column, with x.reshape(-1, 1)."
    elif len(shape) > 2 and math.prod(shape[1:]) == sizes[1]:
        fix = "Put nn.Flatten() in front of the layer."
    elif len(shape) == 2 and shape[0] == sizes[1]:
        fix = f"Samples go in rows: pass x.T, or set in_features={shape[-1]}."
    else:
        fix = f"Set in_features={shape[-1]}, or fix what comes before." if shape else ""
    return ShapeError(
        f"Linear(in_features={sizes[1]}, out_features={sizes[0]}) got input of shape {shape}, "
        f"whose last size must be {sizes[1]}. {fix}".strip()
    )


@composite
def bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Tensor:
    """``input1 @ weight[k] @ input2 + bias[k]`` for each output ``k``."""
    w = floating(weight)
    a, b = floating(input1, w), floating(input2, w)
    if w.ndim != 3 or a.shape[:-1] != b.shape[:-1] or a.shape[-1:] + b.shape[-1:] != w.shape[1:]:
        raise ShapeError(
            f"bilinear got inputs of shapes {a.shape} and {b.shape}, and a weight of {w.shape}. "
            "It needs (..., in1), (..., in2) and (out, in1, in2)."
        )
    out = (linear(b, w.flatten(0, 1)).unflatten(-1, w.shape[:2]) * a[..., None, :]).sum(-1)
    return out if bias is None else out + floating(bias, w)
