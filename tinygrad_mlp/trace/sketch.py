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
        harmless = [x if x.dtype == bool else _harmless(x) for x in args]
        return op.forward(*(op.prepare(*harmless) if op.prepare else harmless), **params)


def _harmless(like: Any) -> np.ndarray:
    return np.full(like.shape, like.dtype.kind == "f", like.dtype)


def sketch(build: Callable[[Trace], R]) -> R:
    """``build(trace)``, inside that trace and outside every other mode."""

    def traced() -> R:
        with Trace(_MadeUp()) as trace:
            return build(trace)

    return quiet.copy().run(traced)


def stand_in(trace: Trace, like: Value | Any) -> Tensor:
    """A new input with the shape and dtype of ``like``. It requires grad if it can."""
    x = wrap(_harmless(like)).requires_grad_(like.dtype.kind == "f")
    trace.add_input(x)
    return x
