"""The first few functions on Tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.modes import composite
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant, method
from tinygrad_mlp.ops import TABLE, logic, reductions, shape
from tinygrad_mlp.ops import softmax as softmax_ops

for _name in ("exp", "log", "sqrt", "sigmoid", "tanh", "relu", "sin", "cos", "abs"):
    globals()[_name] = (lambda op: lambda input: apply(op, input))(TABLE[_name])
    setattr(Tensor, _name, globals()[_name])


def _axes(x: Tensor, dim: Any) -> tuple[int, ...]:
    dims = range(x.ndim) if dim is None else np.atleast_1d(dim).tolist()
    return tuple(sorted(d % x.ndim for d in dims))


@method
def sum(
    input: Any, dim: Any = None, keepdim: bool = False, axis: Any = None, keepdims: bool = False
) -> Tensor:
    x = as_tensor(input)
    return apply(
        reductions.sum_,
        x,
        axis=_axes(x, axis if dim is None else dim),
        keepdims=keepdim or keepdims,
    )


@method
@composite
def mean(input: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    return sum(input, dim, keepdim) / math.prod(input.shape[i] for i in _axes(input, dim))


@method
def reshape(input: Any, *sizes: Any) -> Tensor:
    wanted = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    if -1 in wanted:
        wanted = np.broadcast_to(0, input.shape).reshape(wanted).shape
    return apply(shape.reshape, input, shape=wanted)


@method
def softmax(input: Any, dim: int) -> Tensor:
    return apply(softmax_ops.softmax, input, axis=dim % input.ndim)


@method
def log_softmax(input: Any, dim: int) -> Tensor:
    return apply(softmax_ops.log_softmax, input, axis=dim % input.ndim)


def where(condition: Any, input: Any, other: Any) -> Tensor:
    return apply(logic.where, condition, input, other)


def zeros_like(input: Any) -> Tensor:
    return constant(np.zeros(input.shape, input.dtype))


Tensor.mT = property(
    lambda x: apply(shape.transpose, x, axes=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
)
Tensor.T = property(lambda x: apply(shape.transpose, x, axes=tuple(range(x.ndim))[::-1]))

_UFUNCS = {op.ufunc: op for op in TABLE.values() if op.ufunc}
_FUNCTIONS = {np.where: where, np.zeros_like: zeros_like}


def _ufunc(self: Tensor, ufunc: Any, how: str, *args: Any, **kwargs: Any) -> Tensor:
    return (
        args[0].__matmul__(args[1])
        if ufunc is np.matmul and isinstance(args[0], Tensor)
        else args[1].__rmatmul__(args[0])
        if ufunc is np.matmul
        else apply(_UFUNCS[ufunc], *args)
    )


Tensor.__array_ufunc__ = _ufunc
Tensor.__array_function__ = lambda self, f, types, args, kwargs: _FUNCTIONS[f](*args, **kwargs)
