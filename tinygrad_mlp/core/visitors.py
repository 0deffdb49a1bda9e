"""What happens at each node of a backward walk: hooks run, gradients are kept, rules apply."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.backward import local_gradients
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import active_trace, current_scope
from tinygrad_mlp.core.node import Node, Spec
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor, as_tensor, wrap
from tinygrad_mlp.ops.indexing import fill, getitem, setitem
from tinygrad_mlp.ops.op import Array

Parts = Sequence[tuple[int, Array]]


class OnArrays:
    """Runs the rules on plain arrays, which is fast and leaves no record."""

    def __init__(
        self,
        order: list[Node],
        gradients: dict[Node, Array],
        targets: set[Node] | None,
        shown: bool,
    ) -> None:
        self.wanted: set[Node | None] = set(order)
        self.gradients = gradients
        self.targets = targets
        self.shown = shown
        self.on_tensors = isinstance(self, OnTensors)
        self.results: dict[Node, Array] = {}
        #: The nodes whose unfinished gradient nothing else refers to.
        self.private: set[Node | None] = set()

    def visit(self, node: Node, g: Array) -> Parts:
        """Take note of the node's complete gradient, and share it out among its operands."""
        if node.hooks:
            self.private.discard(node)
            for hook in list(node.hooks.values()):
                g = self.hooked(hook, g)
        op, targets = node.op, self.targets
        if node.retains_grad if targets is None else node in targets:
            self.results[node] = g
            self.private.discard(node)
        if op is None:
            return ()
        out, args = node.value, node.args
        if self.shown and type(out) is not Spec:
            node.gradient = g._array if self.on_tensors and isinstance(g, Tensor) else g
        if targets is not None and self.wanted.isdisjoint(node.parents):
            return ()
        if self.on_tensors:
            out, args = self.operands(node)
        try:
            if op.family == "index" and (parts := self.piecewise(node, g, out, args)) is not None:
                return parts
            return local_gradients(node, g, out, args, self.wanted)
        except Exception as error:
            error.add_note(f"While differentiating {op.name}, from {node.site}.")
            raise

    def hooked(self, hook: Callable[..., Any], g: Array) -> Array:
        """What a hook makes of a gradient."""
        return keep(_call_hook(hook, wrap(g)))

    def operands(self, node: Node) -> tuple[Array, Sequence[Array]]:
        """The result and the operands of the node, as its rules take them."""
        return node.value, node.args

    def piecewise(self, node: Node, g: Array, out: Array, args: Sequence[Array]) -> Parts | None:
        """Deal with a read or a write of a small piece in place, if that is possible.

        The rules make an array of the whole size, so n rows would take n squared steps.
        """
        whole = node.parents[0]
        if node.op is getitem and whole not in self.gradients:  # the first read makes the array
            return None
        if whole not in self.wanted or node.released or active_trace.get() is not None:
            return None
        arrays = args[2 if node.op is setitem else 1 :]
        repeats = any(array.ndim for array in arrays)
        if repeats and (node.op is setitem or isinstance(g, Tensor)):
            return None
        place = fill(node.params["index"], arrays)
        small = 4 * math.prod(g.shape) <= math.prod(args[0].shape) > 1
        if node.op is getitem and small:
            if whole not in self.private:
                self.gradients[whole] = _copy(self.gradients[whole])
                self.private.add(whole)
            if repeats:
                np.add.at(self.gradients[whole], place, g)
            else:
                self.gradients[whole][place] += g
            return ()
        if node.op is setitem and type(node.value) is Spec and node.parents[1] is not whole:
            written = local_gradients(node, g, out, args, self.wanted & {node.parents[1]})
            parts = [(i, _copy(part)) for i, part in written]
            rest = g if node in self.private and g.ndim else _copy(g)
            rest[place] = 0
            self.private.add(whole)
            return [(0, rest), *parts]
        return None


class OnTensors(OnArrays):
    """Runs the rules on Tensors, so that the pass is recorded or traced like any other code."""

    def hooked(self, hook: Callable[..., Any], g: Array) -> Array:
        """What a hook makes of a gradient."""
        return _call_hook(hook, as_tensor(g).clone())

    def operands(self, node: Node) -> tuple[Array, Sequence[Array]]:
        """The result and the operands of the node, each with its history."""
        current_scope.set((node, node.scope))
        return self.operand(node.value, node), list(map(self.operand, node.args, node.parents))

    def operand(self, array: Array, node: Node | None) -> Array:
        """One array of the graph as a Tensor."""
        is_literal = node is None and isinstance(array, np.generic)
        return array if is_literal or type(array) is Spec else wrap(array, node)


class OnConstants(OnTensors):
    """Takes the graph's values as constants, so that the results depend on the seeds alone."""

    def operand(self, array: Array, node: Node | None) -> Array:
        """One array of the graph as a Tensor with no history."""
        operand = super().operand(array, node)
        return wrap(array) if isinstance(operand, Tensor) else operand


def _copy(g: Array) -> Array:
    return g.clone() if isinstance(g, Tensor) else np.array(g)


def _call_hook(hook: Callable[..., Any], g: Tensor) -> Tensor:
    changed = hook(g)
    if changed is None:
        return g
    changed = as_tensor(changed, g.dtype)
    if changed.shape != g.shape:
        raise ShapeError(f"A hook turned a gradient of shape {g.shape} into {changed.shape}.")
    return changed
