"""Backpropagation: the chain rule, applied to each node in reverse topological order."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import GradientShapeError
from tinygrad_mlp.core.modes import active_trace
from tinygrad_mlp.core.node import RELEASED, Node
from tinygrad_mlp.ops.logic import has_nan, keep_zeros
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.ops.reductions import sum_

_SCALARS = (np.float32, np.float64)
_AGE = attrgetter("order")


def ancestors(roots: Iterable[Node], oldest: int = 0) -> list[Node]:
    """``roots`` and the nodes behind them that need a gradient, youngest first."""
    found = list(dict.fromkeys(roots))
    seen = {None, *found}
    for node in found:  # the list grows as we go, so there is no recursion
        for parent in node.parents:
            if parent not in seen and parent.requires_grad and parent.order >= oldest:
                seen.add(parent)
                found.append(parent)
    return sorted(found, key=_AGE, reverse=True)


def reverse_order(roots: Iterable[Node], targets: Collection[Node] | None = None) -> list[Node]:
    """The nodes on the way from ``roots`` to ``targets`` (or all leaves), consumers first."""
    if targets is None:
        return ancestors(roots)
    order = ancestors(roots, min(node.order for node in targets))
    useful = set(targets)
    for node in reversed(order):
        if not useful.isdisjoint(node.parents):
            useful.add(node)
    return [node for node in order if node in useful]


def local_gradients(
    node: Node, g: Array, out: Array, args: Any, wanted: Container[Node | None]
) -> list[tuple[int, Array]]:
    """One link of the chain rule: what each wanted operand gets of ``g``, by position."""
    op: Any = node.op
    if node.last_pass is RELEASED:
        raise node.released_error()
    given, params = (g, out, *args), node.params
    joint = op.joint and op.joint([p in wanted for p in node.parents], *given, **params)
    parts = []
    for i, parent in enumerate(node.parents):
        if parent not in wanted:
            continue
        if joint:
            part = joint[i]
        else:
            rule = op.rules[i]
            part = rule and (rule(*given, **params) if params else rule(*given))
        arg = args[i]
        if type(part) is type(arg) in _SCALARS and part == part:
            parts.append((i, part))  # an ordinary number needs nothing more
        elif part is not None:
            # A trace must be right for other values too; otherwise only a NaN needs a look.
            if op.steep and (active_trace.get() or has_nan(getattr(part, "_array", part))):
                part = keep_zeros(part, g)
            if part.shape != arg.shape:
                part = unbroadcast(part, arg.shape, op.name)
            parts.append((i, part if part.dtype is arg.dtype else part.astype(arg.dtype)))
    return parts


def unbroadcast(gradient: Array, shape: tuple[int, ...], name: str) -> Array:
    """An operand that was stretched to fit was used many times, so its gradients add up."""
    extra = gradient.ndim - len(shape)
    if extra < 0 and shape[:-extra] == (1,) * -extra:
        gradient, extra = gradient.reshape(shape[:-extra] + gradient.shape), 0
    padded = (1,) * extra + shape
    axis = tuple([i for i, n in enumerate(gradient.shape) if n != padded[i]])
    if extra < 0 or any(padded[i] != 1 for i in axis):
        raise GradientShapeError(name, gradient.shape, shape)
    return sum_(gradient, axis=axis, keepdims=True).reshape(shape)


def walk(order: list[Node], gradients: dict[Node, Array], visitor: Any) -> None:
    """Pass ``gradients``, which start as those of the outputs, back along ``order``.

    When a node's turn comes, all its consumers have had theirs, so its gradient is complete.
    The ``visitor`` sees that gradient, and has ``local_gradients`` run on arrays or on Tensors.
    """
    for node in order:
        if node in gradients:
            for i, part in visitor.visit(node, gradients.pop(node)):
                parent = node.parents[i]
                gradients[parent] = gradients[parent] + part if parent in gradients else part
