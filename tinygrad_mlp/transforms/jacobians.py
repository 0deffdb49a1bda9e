"""Whole matrices of derivatives: one batched pass for each output, or for each input."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.support.tree import rebuild
from tinygrad_mlp.transforms.derivatives import Argnums, Function, Linearization, P, of_arguments
from tinygrad_mlp.transforms.vmap import BatchingError, vmap

_FEW = 64  # outputs, whose rows cost less than setting forward mode up


def jacobian(
    fun: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[P, Any]:
    """The function that gives every derivative of ``fun``, shaped as its output, then its input.

    Nested outputs hold nested inputs in turn. With ``has_aux`` the result is ``(jacobian, aux)``.
    """

    @functools.wraps(fun, updated=())
    def matrix(*args: Any, **kwargs: Any) -> Any:
        call, nested = of_arguments(fun, argnums, args, kwargs, has_aux)
        found = rebuild(call.value, [None if row is None else nested(row) for row in blocks(call)])
        return call.returned((found, call.aux) if has_aux else found, args, kwargs)

    return matrix


def hessian(fun: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The function that gives every second derivative of ``fun``: its Jacobian's Jacobian."""
    return jacobian(jacobian(fun, argnums, has_aux), argnums, has_aux)


def blocks(call: Linearization) -> list[Any]:
    """For each output, a list of its derivatives in each input. None stays None."""
    for y in call.outputs:
        if y is not None and y.dtype.kind != "f":
            raise TypeError(f"An output of {y.dtype} has no Jacobian. Return it with has_aux=True.")
    if _forward_is_cheaper(call):
        # Forward mode differentiates the rules, which a primitive's may not allow.
        with contextlib.suppress(RuntimeError):
            return _by_columns(call)
    return [None if y is None else _on_units(call.pull, call.outputs, y) for y in call.outputs]


def _forward_is_cheaper(call: Linearization) -> bool:
    """It takes a pass for each input rather than each output, but each costs about twice as much.

    A hook or a Function's ``backward`` need not be linear, and then has no forward mode.
    """
    inputs, outputs = ([x for x in xs if x is not None] for xs in (call.inputs, call.outputs))
    if not inputs or sum(y.numel() for y in outputs) <= _FEW + 2 * sum(x.numel() for x in inputs):
        return False
    return not call.has_own_backward()


def _by_columns(call: Linearization) -> list[Any]:
    push = call.pushforward()
    columns: list[Any] = [
        None if x is None else _on_units(push, call.inputs, x) for x in call.inputs
    ]

    def block(x: Tensor, column: Tensor) -> Tensor:
        outputs_first = column.permute(*range(x.ndim, column.ndim), *range(x.ndim))
        return outputs_first.astype(x.dtype).contiguous()

    pairs = list(zip(call.inputs, columns, strict=True))
    return [
        None if y is None else [None if x is None else block(x, parts[i]) for x, parts in pairs]
        for i, y in enumerate(call.outputs)
    ]


def _on_units(linear: Function, places: list[Any], chosen: Tensor) -> list[Any]:
    """What a linear function gives for each unit vector in the place ``chosen``, stacked."""

    def on(unit: Tensor) -> list[Any]:
        return linear([unit if place is chosen else None for place in places])

    size, shape = chosen.numel(), chosen.shape
    units = constant(np.eye(size, dtype=chosen.dtype).reshape(size, *shape))
    if not shape:
        return on(units[0])
    stacks = batched(on, units)
    return [None if stack is None else stack.reshape(shape + stack.shape[1:]) for stack in stacks]


def batched(linear: Function, *seeds: Tensor) -> Any:
    """A backward pass for each row of the seeds, with each of its results stacked."""
    try:
        return vmap(linear)(*seeds)
    except BatchingError:  # a hook or a Function's backward reads its gradient in Python
        results = zip(*map(linear, *seeds), strict=True)
        return [None if parts[0] is None else as_tensor(parts) for parts in results]
