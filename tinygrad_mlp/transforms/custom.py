"""Giving values that are already computed a backward function of their own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor, as_tensor, wrap
from tinygrad_mlp.ops import elementwise, shape
from tinygrad_mlp.ops.op import Array, Op

Backward = Callable[..., Sequence[Tensor | None]]


class Attached(Op):
    """Passes its first operand on, and sends gradients to the others.

    ``backward(needed, g, out, *others)`` works on Tensors. It must find all the tensors that it
    uses among its arguments, so that the op can be replayed and batched like any other.
    """

    __slots__ = ("backward",)

    def __init__(self, name: str, backward: Backward) -> None:
        def joint(needed: Sequence[bool], g: Array, out: Array, _: Array, *others: Array) -> Any:
            if isinstance(out, Tensor):
                return [None, *backward(needed[1:], *map(as_tensor, (g, out, *others)))]
            parts = backward(needed[1:], *map(wrap, (g, out, *others)))
            return [None, *[None if part is None else keep(part) for part in parts]]

        super().__init__(name, "custom", lambda x, *_: x, joint=joint, promotion=None)
        self.expansion = lambda x, *_: elementwise.clone(x)
        self.backward, self.on_tensors = backward, True


def attach(
    name: str,
    values: Sequence[Tensor],
    operands: Sequence[Tensor],
    backward: Backward,
    source: Callable[..., Any] | None = None,
    recompute: Callable[..., list[Tensor]] | None = None,
) -> list[Tensor]:
    """``values`` as results of one op, with ``backward(needed, gradients, results, operands)``.

    A node has one value, so several results travel through it joined end to end. Pictures quote
    ``source`` as the rule. ``recompute(*operands)`` gives the values again (see ``Op``).
    """
    if not values:
        return []
    specs = [(value.shape, value.dtype) for value in values]
    edges = list(itertools.accumulate((math.prod(size) for size, _ in specs), initial=0))

    def split(joined: Tensor) -> list[Tensor]:
        if len(specs) == 1:
            return [joined]
        return [
            joined[start:stop].reshape(size).astype(dtype).clone()
            for (size, dtype), (start, stop) in zip(specs, itertools.pairwise(edges), strict=True)
        ]

    def join(parts: list[Tensor]) -> Tensor:
        if len(specs) == 1:
            return parts[0]
        dtype = np.result_type(*[dtype for _, dtype in specs])
        return apply(shape.concatenate, *[x.reshape(-1).astype(dtype) for x in parts], axis=0)

    op = Attached(name, lambda needed, g, out, *args: backward(needed, split(g), split(out), args))
    if source is not None:
        op.joint.__wrapped__ = source  # type: ignore[union-attr]
    if recompute is not None:
        op.recompute = lambda _, *args: join(recompute(*args))
    return split(apply(op, join([value.detach() for value in values]), *operands))
