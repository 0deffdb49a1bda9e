"""Backpropagation: the chain rule, applied to each node in reverse topological order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import GradientShapeError, ShapeError
from tinygrad_mlp.core.modes import active_trace
from tinygrad_mlp.core.node import RELEASED, Node, Spec
from tinygrad_mlp.core.patches import Slices, add_patch
from tinygrad_mlp.core.pending import Pending, computed
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor, as_tensor, wrap
from tinygrad_mlp.ops.blocks import SPLIT_RULES_FROM, Blocks, cores_of
from tinygrad_mlp.ops.indexing import Patch
from tinygrad_mlp.ops.logic import has_nan, keep_zeros
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.ops.reductions import sum_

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
    """One link of the chain rule: what each wanted operand gets of ``g``, by position.

    A part that is nearly all zeros, or nearly all ``g``, may come as a ``Patch``.
    """
    op: Any = node.op
    if node.last_pass is RELEASED:
        raise node.released_error()
    given, params = (g, out, *args), node.params
    if (type(out) is Pending or type(g) is Pending) and not op.on_tensors:
        given = tuple(map(computed, given))
    joint = op.joint and op.joint([*map(wanted.__contains__, node.parents)], *given, **params)
    parts, i = [], -1
    for parent in node.parents:
        i += 1
        if parent not in wanted:
            continue
        if joint:
            part = joint[i]
        else:
            rule = op.rules[i]
            part = rule and (rule(*given, **params) if params else rule(*given))
        if part is None:
            continue
        if op.steep and (_may_have_nan(part) if isinstance(part, Tensor) else has_nan(part)):
            part = keep_zeros(part, g)
        arg = args[i]
        if part.shape != arg.shape:
            part = unbroadcast(part, arg.shape, op.name)
        parts.append((i, part if part.dtype is arg.dtype else part.astype(arg.dtype)))
    return parts


def _by_blocks(
    node: Any, g: Array, out: Array, args: Any, wanted: Container[Node | None]
) -> list[tuple[int, Array]]:
    """``local_gradients``, on one block of a large op at a time."""
    rules = partial(local_gradients, node, wanted=wanted)
    cores = cores_of(node.op.signature, len(args))
    blocks = type(g) is np.ndarray is type(out) and Blocks.of(args, cores, node.params)
    return blocks.gradients(rules, g, out, args, cores) if blocks else rules(g, out, args)


def _may_have_nan(part: Tensor) -> bool:
    # A trace must be right for other values too.
    return active_trace.get() is not None or type(part._array) is Pending or has_nan(part._array)


def unbroadcast(gradient: Array, shape: tuple[int, ...], name: str) -> Array:
    """An operand that was stretched to fit was used many times, so its gradients add up."""
    extra = gradient.ndim - len(shape)
    if extra < 0 and shape[:-extra] == (1,) * -extra:
        gradient = gradient.reshape(shape[:-extra] + gradient.shape)
    if (axis := _stretched_axes(shape, gradient.shape)) is None:
        raise GradientShapeError(name, gradient.shape, shape)
    return sum_(gradient, axis=axis, keepdims=True).reshape(shape)


@lru_cache(maxsize=256)
def _stretched_axes(old: tuple[int, ...], new: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes along which broadcasting repeats one shape to give another, if it can."""
    if len(new) < len(old):
        return None
    padded = (1,) * (len(new) - len(old)) + old
    axis = tuple(i for i, n in enumerate(new) if n != padded[i])
    return axis if all(padded[i] == 1 for i in axis) else None


def walk(
    order: list[Node],
    gradients: dict[Node, Array],
    targets: Container[Node] | None = None,
    shown: bool = False,
    operands: Callable[[Node], tuple[Array, Any]] | None = None,
    wanted: set[Node] | None = None,
) -> dict[Node, Array]:
    """Pass ``gradients``, at first those of the outputs, back along ``order``.

    Return the gradients of ``targets``, or of all leaves. With ``shown``, each node keeps its own.
    ``operands`` gives a node's result and operands as Tensors, if the walk is to be recorded.
    ``wanted`` is the whole order, if this is only a part of it.
    """
    wanted, results = wanted or set(order), {}
    private: set[Node] = set()
    for node in order:
        g = gradients.pop(node, None)  # all its consumers have had their turn: it is complete
        if g is None:
            continue
        if type(g) is Slices:
            g = g.total()
        if node.hooks:
            g = _hooked(node, g)
        if node.retains_grad if targets is None else node in targets:
            results[node] = g
        if node.op is None:
            continue
        if shown and type(node.value) is not Spec:
            node._gradient = g._array if isinstance(g, Tensor) else g
        if targets is not None and wanted.isdisjoint(node.parents):
            continue
        try:
            out, args = operands(node) if operands else (node.value, node.args)
            is_split = node.op.costly and type(args[0]) is np.ndarray
            link = _by_blocks if is_split and args[0].size >= SPLIT_RULES_FROM else local_gradients
            for i, part in link(node, g, out, args, wanted):
                parent = node.parents[i]
                if type(part) is Patch:
                    is_kept = node.hooks or node in results or type(node.value) is not Spec
                    add_patch(gradients, private, parent, part, node in private and not is_kept)
                else:
                    gradients[parent] = gradients[parent] + part if parent in gradients else part
        except Exception as error:
            error.add_note(f"While differentiating {node.op.name}, from {node.site}.")
            raise
    return results


def _hooked(node: Node, g: Array) -> Array:
    """What the node's hooks make of its gradient."""
    for hook in list(node.hooks.values() if node.hooks else ()):
        given = g.clone() if isinstance(g, Tensor) else wrap(g)
        changed = hook(given)
        changed = given if changed is None else as_tensor(changed, given.dtype)
        if changed.shape != given.shape:
            raise ShapeError(f"A hook turned a gradient of shape {g.shape} into {changed.shape}.")
        g = changed if isinstance(g, Tensor) else keep(changed)
    return g
