"""Whole matrices of derivatives: one batched backward pass for each output."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.support.tree import rebuild
from tinygrad_mlp.transforms.derivatives import Argnums, Linearization, P, of_arguments
from tinygrad_mlp.transforms.vmap import BatchingError, vmap


def jacobian(
    fun: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[P, Any]:
    """The function that gives every derivative of ``fun``, shaped as its output, then its input.

    Nested outputs hold nested inputs in turn. With ``has_aux`` the result is ``(jacobian, aux)``.
    """

    @functools.wraps(fun, updated=())
    def matrix(*args: Any, **kwargs: Any) -> Any:
        call, nested = of_arguments(fun, argnums, args, kwargs, has_aux)
        blocks = [None if y is None else nested(_rows(call, y)) for y in call.outputs]
        found = rebuild(call.value, blocks)
        return (found, call.aux) if has_aux else found

    return matrix


def hessian(fun: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The function that gives every second derivative of ``fun``: its Jacobian's Jacobian."""
    return jacobian(jacobian(fun, argnums, has_aux), argnums, has_aux)


def _rows(call: Linearization, y: Tensor) -> list[Any]:
    """The derivatives of each element of the output ``y``, for each input."""
    if y.dtype.kind != "f":
        raise TypeError(f"An output of {y.dtype} has no Jacobian. Return it with has_aux=True.")

    def row(unit: Tensor) -> list[Any]:
        return call.pull([unit if output is y else None for output in call.outputs])

    size = y.numel()
    units = constant(np.eye(size, dtype=y.dtype).reshape(size, *y.shape))
    if not y.ndim:
        return row(units[0])
    try:
        rows = vmap(row)(units)
    except BatchingError:  # a hook or a Function's backward reads its gradient in Python
        columns = zip(*map(row, units), strict=True)
        rows = [None if parts[0] is None else as_tensor(parts) for parts in columns]
    return [None if block is None else block.reshape(y.shape + block.shape[1:]) for block in rows]
