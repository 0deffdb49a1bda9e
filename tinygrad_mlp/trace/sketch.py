"""Sketches: traces on made-up values, for code whose ops depend on shapes alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tinygrad_mlp.core.modes import quiet
from tinygrad_mlp.core.tensor import Tensor, wrap
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.trace.steps import Value
from tinygrad_mlp.trace.tracer import Policy, Trace

R = TypeVar("R")


class _MadeUp(Policy):
    """Each op gets operands on which it cannot fail."""

    keeps_loops = True

    def evaluate(self, op: Op, operands: Any, args: list[Array], params: dict[str, Any]) -> Array:
        if op.family == "loop":
            return np.zeros(params["loop"].size, params["loop"].results[0].dtype)
        if op.family == "elementwise" and not op.view:  # one element says it all
            shape = np.broadcast_shapes(*[x.shape for x in args])
            return np.broadcast_to(
                _forward(op, [_harmless((), x.dtype) for x in args], params), shape
            )
        return _forward(
            op, [x if x.dtype == bool else _harmless(x.shape, x.dtype) for x in args], params
        )


def _forward(op: Op, args: list[Array], params: dict[str, Any]) -> Array:
    return op.forward(*(op.prepare(*args) if op.prepare else args), **params)


def _harmless(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.broadcast_to(np.array(dtype.kind == "f", dtype), shape)


def sketch(build: Callable[[Trace], R]) -> R:
    """``build(trace)``, inside that trace and outside every other mode."""

    def traced() -> R:
        with Trace(_MadeUp()) as trace:
            return build(trace)

    return quiet.copy().run(traced)


def stand_in(trace: Trace, like: Value | Any) -> Tensor:
    """A new input with the shape and dtype of ``like``. It requires grad if it can."""
    x = wrap(_harmless(like.shape, like.dtype)).requires_grad_(like.dtype.kind == "f")
    trace.add_input(x)
    return x
