"""Backpropagation: the chain rule, applied to each node in reverse topological order."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable
from operator import attrgetter
from typing import Any

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.node import RELEASED, Node
from tinygrad_mlp.ops.logic import keep_zeros
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.ops.reductions import sum_


def reverse_order(roots: Iterable[Node], targets: Collection[Node] | None = None) -> list[Node]:
    """The nodes on the way from ``roots`` to ``targets`` (or all leaves), consumers first."""
    oldest = min(node.order for node in targets) if targets else 0
    found = set(roots)
    stack = list(found)
    while stack:
        for parent in stack.pop().parents:
            if parent and parent not in found and parent.requires_grad and parent.order >= oldest:
                found.add(parent)
                stack.append(parent)
    order = sorted(found, key=attrgetter("order"), reverse=True)
    if targets is None:
        return order
    useful = set(targets)
    for node in reversed(order):
        if not useful.isdisjoint(node.parents):
            useful.add(node)
    return [node for node in order if node in useful]


def local_gradients(
    node: Node, g: Array, out: Array, args: list[Array], wanted: Container[Node | None]
) -> list[tuple[int, Array]]:
    """One link of the chain rule: what each wanted operand gets of ``g``, by position."""
    op = node.op
    assert op is not None
    if node.last_pass is RELEASED:
        raise RuntimeError(
            f"The values of {op.name} at {node.site} were released when a later backward pass "
            "ran. Compute it again, pass retain_graph=True to the backward() that first used "
            "it, or detach() it if no gradient should flow through it."
        )
    joint: Any = op.joint and op.joint(
        [parent in wanted for parent in node.parents], g, out, *args, **node.params
    )
    parts = []
    for i, parent in enumerate(node.parents):
        if parent not in wanted:
            continue
        part = joint[i] if joint else (rule := op.rules[i]) and rule(g, out, *args, **node.params)
        if part is None:
            continue
        if op.steep:
            part = keep_zeros(part, g)
        arg = args[i]
        if part.shape != arg.shape:
            part = unbroadcast(part, arg.shape, node)
        parts.append((i, part if part.dtype == arg.dtype else part.astype(arg.dtype)))
    return parts


def unbroadcast(gradient: Array, shape: tuple[int, ...], node: Node) -> Array:
    """An operand that was stretched to fit was used many times, so its gradients add up."""
    extra = gradient.ndim - len(shape)
    if extra < 0 and shape[:-extra] == (1,) * -extra:
        gradient, extra = gradient.reshape(shape[:-extra] + gradient.shape), 0
    padded = (1,) * extra + shape
    axis = tuple([i for i, n in enumerate(gradient.shape) if n != padded[i]])
    if extra < 0 or any(padded[i] != 1 for i in axis):
        raise ShapeError(
            f"The rule of {node!r} at {node.site} gave a gradient of shape {gradient.shape} "
            f"for an operand of shape {shape}."
        )
    return sum_(gradient, axis=axis, keepdims=True).reshape(shape)


def walk(order: list[Node], seeds: dict[Node, Array], visitor: Any) -> None:
    """Pass the gradients in ``seeds`` back along ``order``.

    When a node's turn comes, all its consumers have had theirs, so its gradient is complete.
    The ``visitor`` sees that gradient, and decides whether rules run on arrays or on Tensors.
    """
    gradients = dict(seeds)
    wanted = set(order)
    for node in order:
        if node not in gradients:
            continue
        g = visitor.arrived(node, gradients.pop(node))
        if node.op is None or wanted.isdisjoint(node.parents):
            continue
        out, args = visitor.operands(node)
        for i, part in local_gradients(node, g, out, args, wanted):
            parent: Any = node.parents[i]
            gradients[parent] = gradients[parent] + part if parent in gradients else part
