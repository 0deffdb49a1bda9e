"""A loss as a sum of means, each with the count that it divides by.

A mean over the labels that count, or over their class weights, cannot be averaged by rows. The
divisor is read from the loss's graph, so the loss may be wrapped or written by hand.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tinygrad_mlp.core.modes import active_trace, enable_grad
from tinygrad_mlp.core.tensor import Tensor, constant, wrap
from tinygrad_mlp.ops import elementwise, reductions, shape

Term = tuple[Tensor, Tensor]
"""A value and its weight."""


def terms_of(loss: Tensor, rows: int, mend: bool = True) -> list[Term]:
    """Terms whose values add up to ``loss``.

    With ``mend``, a term of weight 0 is not divided by it, so it and its gradient stay finite.
    """
    return _means_in(loss, rows, mend) or [(loss, _count(rows))]


def summands(loss: Callable[[], Tensor], is_mean: bool) -> Tensor | None:
    """The tensor of which ``loss()`` is the sum or the mean, if its graph can tell."""
    if active_trace.get() is not None:
        return None
    with enable_grad():
        node = loss()._node
    if node is None or node.op is not (reductions.mean if is_mean else reductions.sum_):
        return None
    return wrap(node.args[0], node.parents[0])


def is_opaque(loss: Tensor) -> bool:
    """Whether a node that hides its ops is among the single numbers that make up ``loss``."""
    pending, seen = [loss._node], set()
    while pending:
        node = pending.pop()
        if node and node.op and node not in seen and math.prod(node.value.shape) == 1:
            if node.op.family == "custom":
                return True
            seen.add(node)
            pending += node.parents
    return False


def _means_in(x: Tensor, rows: int, mend: bool) -> list[Term]:
    """The terms of ``x``, or none if it holds no mean."""
    op = x._node and x._node.op
    if op is reductions.mean:
        count = x._leaf().args[0].size
        return [(x if count else _operands(x)[0].sum(), _count(count))]
    if op is elementwise.add or op is elementwise.sub:
        parts = [(part, sign, _means_in(part, rows, mend)) for part, sign in _addends(x)]
        if not any(means for _, _, means in parts):
            return []
        return [
            (value if sign > 0 else -value, weight)
            for part, sign, means in parts
            for value, weight in means or [(part, _count(rows))]
        ]
    if op is elementwise.mul:
        left, right = _operands(x)
        if means := _means_in(right, rows, mend):
            return [(left * value, weight) for value, weight in means]
        return [(value * right, weight) for value, weight in _means_in(left, rows, mend)]
    if op is elementwise.div:
        total, divisor = _operands(x)
        if means := _means_in(total, rows, mend):
            return [(value / divisor, weight) for value, weight in means]
        if divisor.requires_grad:
            return []
        if not mend or (active_trace.get() is None and divisor.item()):
            return [(x, divisor)]
        return [(total / (divisor + (divisor == 0)), divisor)]
    if op is elementwise.neg:
        return [(-value, weight) for value, weight in _means_in(_operands(x)[0], rows, mend)]
    if op is elementwise.astype or op is shape.reshape:
        source = x._node.parents[0]  # type: ignore[union-attr]
        return _means_in(wrap(source.value, source), rows, mend) if source.op else []
    return []


def _addends(x: Tensor) -> list[tuple[Tensor, int]]:
    """What a chain of + and - adds up, with signs. It may be too long for recursion."""
    found, pending = [], [(x, 1)]
    while pending:
        x, sign = pending.pop()
        op = x._node and x._node.op
        if op is elementwise.add or op is elementwise.sub:
            left, right = _operands(x)
            pending += [(right, sign if op is elementwise.add else -sign), (left, sign)]
        else:
            found.append((x, sign))
    return found


def _operands(x: Tensor) -> list[Tensor]:
    node, trace = x._leaf(), active_trace.get()
    return [
        wrap(array, parent) if trace is None or trace.known(array) else constant(np.asarray(array))
        for array, parent in zip(node.args, node.parents, strict=True)
    ]


def _count(number: int) -> Tensor:
    return constant(np.asarray(number))
