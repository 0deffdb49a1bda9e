"""What surrounds a backward walk: seeds, hooks, ``.grad``, and letting go of old graphs."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tinygrad_mlp.core.backward import reverse_order, walk
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import active_trace, current_scope, set_grad_enabled
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.node import RELEASED, Node, Spec
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant, wrap
from tinygrad_mlp.ops.op import Array


class _Pass:
    """One backward pass on plain arrays."""

    def __init__(self, order: list[Node], targets: set[Node] | None, shown: bool) -> None:
        self.targets = targets
        self.shown = shown
        self.results: dict[Node, Array] = {}
        self.nodes: list[weakref.ref[Node]] = []

    def arrived(self, node: Node, g: Array) -> Array:
        if node.hooks:
            for hook in list(node.hooks.values()):
                g = self.hooked(hook, g)
        if node.retains_grad if self.targets is None else node in self.targets:
            self.results[node] = g
        if self.shown and node.op is not None and type(node.value) is not Spec:
            node.gradient = g._array if isinstance(g, Tensor) else g
        return g

    def hooked(self, hook: Any, g: Array) -> Array:
        return keep(_call_hook(hook, wrap(g)))

    def operands(self, node: Node) -> tuple[Array, list[Array]]:
        return node.value, node.args


class _TensorPass(_Pass):
    """A pass whose rules run on Tensors, so that it is recorded or traced like any other code."""

    def hooked(self, hook: Any, g: Array) -> Array:
        return _call_hook(hook, as_tensor(g).clone())

    def operands(self, node: Node) -> tuple[Array, list[Array]]:
        current_scope.set((node, node.scope))
        args = [_as_operand(*pair) for pair in zip(node.args, node.parents, strict=True)]
        return _as_operand(node.value, node), args


def _as_operand(array: Array, node: Node | None) -> Array:
    is_literal = node is None and isinstance(array, np.generic)
    return array if is_literal or isinstance(array, Spec) else wrap(array, node)


def _call_hook(hook: Any, g: Tensor) -> Tensor:
    changed = hook(g)
    if changed is None:
        return g
    changed = as_tensor(changed, g.dtype)
    if changed.shape != g.shape:
        raise ShapeError(f"A hook turned a gradient of shape {g.shape} into {changed.shape}.")
    return changed


class _Visited(list["weakref.ref[Node]"]):
    """The nodes of one pass. They keep this list alive, and it does not keep them."""


_previous: ContextVar[weakref.ref[_Visited] | None] = ContextVar("previous_pass", default=None)
_RETAINED = object()


def _release_previous(order: list[Node], retain_graph: bool) -> None:
    """Keep this pass's graph whole, and let go of the arrays that only the last one held."""
    visited = _Visited()
    mark = _RETAINED if retain_graph else visited
    for node in order:
        if node.op is not None and node.last_pass is not RELEASED:
            node.last_pass = mark
            visited.append(weakref.ref(node))
    if retain_graph:
        return
    previous = (ref := _previous.get()) and ref()
    for old in [ref() for ref in previous or ()]:
        if old is not None and old.last_pass is previous:
            old.release()
    _previous.set(weakref.ref(visited))


def _seed(output: Tensor, gradient: Any) -> Tensor:
    if not output.requires_grad:
        raise RuntimeError(
            "This tensor does not require grad, so there is nothing to differentiate. Create "
            "the inputs with requires_grad=True, and look for no_grad(), detach(), .item() or "
            "an integer result (such as argmax) on the way."
        )
    if gradient is None:
        if output._array.size != 1:
            raise RuntimeError(
                f"A gradient can be implied only for a scalar, but this tensor has shape "
                f"{output.shape}. Reduce it with .sum() or .mean(), or pass the gradient."
            )
        one = output.dtype.type(1)
        return constant(one.reshape(output.shape) if output.ndim else one)
    seed = as_tensor(gradient, output.dtype)
    if seed.shape != output.shape:
        raise ShapeError(f"The gradient has shape {seed.shape}, but its tensor {output.shape}.")
    return seed


def run_pass(
    outputs: Sequence[Tensor],
    gradients: Sequence[Any],
    targets: set[Node] | None,
    retain_graph: bool | None,
    create_graph: bool,
    shown: bool = False,
) -> dict[Node, Tensor]:
    """The gradients at ``targets`` (or at all leaves). ``shown`` keeps the rest for pictures."""
    if len(outputs) != len(gradients):
        raise ValueError(f"Got {len(gradients)} gradients for {len(outputs)} tensors.")
    trace = active_trace.get()
    on_tensors = create_graph or trace is not None
    scope = current_scope.get()
    with set_grad_enabled(create_graph), np.errstate(all="ignore"):
        seeds: dict[Any, Array] = {}
        for output, gradient in zip(outputs, gradients, strict=True):
            seed = _seed(output, gradient)
            g = seed if on_tensors else keep(seed)
            seeds[output._node] = seeds[output._node] + g if output._node in seeds else g
        order = reverse_order(seeds, targets)
        if trace is not None:
            trace.note_pass(order)
        visitor = (_TensorPass if on_tensors else _Pass)(order, targets, shown)
        try:
            walk(order, seeds, visitor)
        finally:
            current_scope.set(scope)
        own = _own_tensor if on_tensors else _own_array
        results = {node: own(g) for node, g in visitor.results.items()}
    _release_previous(order, create_graph if retain_graph is None else retain_graph)
    return results


def _own_array(g: Array) -> Tensor:
    return wrap(g if g.flags.c_contiguous else g.copy())


def _own_tensor(g: Array) -> Tensor:
    return as_tensor(g).clone()


def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Sequence[Tensor] | None = None,
) -> None:
    """Add the gradient of ``tensors`` to the ``.grad`` of every leaf, or only of ``inputs``."""
    outputs, gradients = _paired(tensors, grad_tensors)
    targets = None if inputs is None else set(_nodes_of(inputs))
    results = run_pass(outputs, gradients, targets, retain_graph, create_graph, shown=True)
    trace = active_trace.get()
    for node, g in results.items():
        if trace is not None:
            trace.note_grad(node, reads=True, writes=node.grad is None)
        if node.grad is None:
            node.grad = g
        elif create_graph or node.grad.requires_grad:
            with set_grad_enabled(create_graph):
                node.grad = node.grad + g
        else:
            assign(node.grad, node.grad + g)


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of ``outputs`` with respect to each of ``inputs``. No ``.grad`` changes."""
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    nodes = _nodes_of(inputs)
    results = run_pass(*_paired(outputs, grad_outputs), set(nodes), retain_graph, create_graph)
    for position, (x, node) in enumerate(zip(inputs, nodes, strict=True)):
        if node not in results and materialize_grads:
            results[node] = constant(np.zeros(x.shape, x.dtype)).requires_grad_(create_graph)
        elif node not in results and not allow_unused:
            raise RuntimeError(
                f"Input {position} was not used to compute the outputs. If that is intended, "
                "pass allow_unused=True."
            )
    return tuple(results.get(node) for node in nodes)


def _paired(tensors: Tensor | Sequence[Tensor], gradients: Any) -> tuple[list[Tensor], list[Any]]:
    outputs = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if gradients is None:
        return outputs, [None] * len(outputs)
    listed = isinstance(gradients, list | tuple) and all(
        g is None or isinstance(g, Tensor | np.ndarray) for g in gradients
    )
    if listed or (isinstance(gradients, list | tuple) and not isinstance(tensors, Tensor)):
        return outputs, list(gradients)
    return outputs, [gradients]


def _nodes_of(inputs: Tensor | Sequence[Tensor]) -> list[Any]:
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if not tensors:
        raise ValueError("There are no inputs to differentiate with respect to.")
    for position, x in enumerate(tensors):
        if not (isinstance(x, Tensor) and x.requires_grad):
            raise RuntimeError(f"Input {position} must be a Tensor with requires_grad=True.")
    return [x._node for x in tensors]
