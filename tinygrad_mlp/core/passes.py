"""Backward passes: what starts a walk, and what becomes of its results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import Context, copy_context
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.core.backward import reverse_order, walk
from tinygrad_mlp.core.cuts import cuts, refuse_cuts
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import (
    active_replayer,
    active_trace,
    current_scope,
    grad_enabled,
    quiet,
    set_grad_enabled,
)
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.node import (
    Node,
    Spec,
    expect_another_graph,
    previous_pass,
    retain,
    take_over,
)
from tinygrad_mlp.core.scopes import Derivative
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant, method, snapshot, wrap
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.support.locks import computing, process_lock

on_accumulation: list[Callable[[Node], None]] = []
"""These are told when a pass is about to add to a ``.grad`` that is already there."""

before_walk: list[Callable[[list[Node], dict[Node, Array], bool], None]] = []
"""These may add to the gradients that a walk starts from. Each joins when it is first needed."""

_adding = process_lock()  # two threads must not both add to the same old ``.grad``


@method
def backward(
    self: Tensor,
    gradient: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Sequence[Tensor] | None = None,
) -> None:
    """Add this tensor's gradient to the ``.grad`` of every leaf that it depends on.

    The graph stays whole until another graph is differentiated, or for good with
    ``retain_graph``. With ``create_graph`` the gradients can be differentiated in turn.
    """
    add_gradients((self,), (gradient,), retain_graph, create_graph, inputs)


def add_gradients(
    outputs: Sequence[Tensor],
    gradients: Sequence[Any],
    retain_graph: bool | None,
    create_graph: bool,
    inputs: Tensor | Sequence[Tensor] | None,
) -> None:
    """``backward``, with one gradient (or None) for each output."""
    targets = None if inputs is None else set(nodes_of(inputs))
    results = run_pass(outputs, gradients, targets, retain_graph, create_graph, True)
    trace = active_trace.get()
    with _adding:
        for node, g in results.items():
            if trace is not None:
                trace.note_grad(node, reads=True, writes=node.grad is None or create_graph)
            if node.grad is None or node.own_grad().shape != g.shape:
                node.grad = g  # another shape is left from before ``.data`` was replaced
            elif create_graph or node.grad.requires_grad:
                with set_grad_enabled(create_graph):
                    node.grad = node.grad + g
            else:
                for listener in on_accumulation:
                    listener(node)
                assign(node.grad, node.grad + g)


def run_pass(
    outputs: Sequence[Tensor],
    gradients: Sequence[Any],
    targets: set[Node] | None,
    retain_graph: bool | None,
    create_graph: bool,
    shown: bool = False,
    linear: bool = False,
) -> dict[Node, Tensor]:
    """The gradients at ``targets`` (or at all leaves).

    ``shown`` keeps the others for pictures. A ``linear`` pass records only how the results depend
    on ``gradients``.
    """
    if len(outputs) != len(gradients):
        raise ValueError(f"Got {len(gradients)} gradients for {len(outputs)} tensors.")
    if cuts.get():
        refuse_cuts(outputs, targets, is_last=not (create_graph or retain_graph))
    expect_another_graph()
    trace, replayer = active_trace.get(), active_replayer.get()
    if replayer and (trace is not None or replayer.stretch is None):
        replayer = None
    on_tensors = create_graph or trace is not None
    kept = create_graph if retain_graph is None else retain_graph
    kind = create_graph, kept, shown, linear, targets is None
    if replayer and (done := replayer.repeat_pass(outputs, gradients, targets, kind)):
        return done
    context = copy_context()  # the modes that the pass sets end with it
    seeds = context.run(_seeds, outputs, gradients, on_tensors, create_graph)
    order = reverse_order(seeds, targets)
    if trace is not None:
        trace.note_pass(order)
    for amend in before_walk:
        context.run(amend, order, seeds, create_graph)
    retain(order) if kept else take_over(order, tell=shown)
    if replayer and not replayer.suits(order):
        context.run(active_replayer.set, replayer := None)
    if replayer:
        run = partial(_walked, context, replayer.walk, order, seeds, targets, on_tensors, kind)
        return replayer.watch_pass(run, order, gradients, seeds, targets, kind)
    return _walked(context, walk, order, seeds, targets, on_tensors, kind)


def _walked(
    context: Context,
    on_arrays: Callable[..., dict[Node, Array]],
    order: list[Node],
    seeds: dict[Node, Array],
    targets: set[Node] | None,
    on_tensors: bool,
    kind: tuple[bool, ...],
) -> dict[Node, Tensor]:
    create_graph, _, shown, linear, _ = kind
    if not on_tensors:
        with computing.lock:
            found = context.run(on_arrays, order, seeds, targets, shown)
        return {node: wrap(g if g.flags.c_contiguous else g.copy()) for node, g in found.items()}
    scope, roots = current_scope.get(), tuple(seeds)
    found = context.run(walk, order, seeds, targets, shown, partial(as_tensors, linear))
    for node, g in found.items():
        context.run(current_scope.set, (Derivative(roots, node), scope) if create_graph else scope)
        found[node] = context.run(own, g)
    return found


def _seeds(
    outputs: Sequence[Tensor], gradients: Sequence[Any], on_tensors: bool, create_graph: bool
) -> dict[Node, Array]:
    """Enter the modes of a pass, and give the gradients that it starts from."""
    for variable, value in quiet.items():
        variable.set(value)
    previous_pass.set(None)  # a pass within a hook must not release this one
    grad_enabled.set(bool(create_graph))
    seeds: dict[Any, Array] = {}
    for i, output in enumerate(outputs):
        g = _seed(output, gradients[i], on_tensors)
        seeds[output._node] = seeds[output._node] + g if output._node in seeds else g
    return seeds


def _seed(output: Tensor, gradient: Any, on_tensors: bool) -> Array:
    if not (isinstance(output, Tensor) and output.requires_grad):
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
        value = output._array
        one = np.ones(value.shape, value.dtype) if value.ndim else value.dtype.type(1)
        return constant(one) if on_tensors else one
    seed = as_tensor(gradient, output.dtype)
    if seed.shape != output.shape:
        raise ShapeError(f"The gradient has shape {seed.shape}, but its tensor {output.shape}.")
    return snapshot(seed) if on_tensors else keep(seed)


def as_tensors(as_constants: bool, node: Node) -> tuple[Array, list[Array]]:
    """A node's result and operands as Tensors, so that its rules are recorded like other code."""

    def operand(array: Array, history: Node | None) -> Array:
        is_literal = history is None and isinstance(array, np.generic)
        if is_literal or type(array) is Spec:
            return array
        return wrap(array, None if as_constants else history)

    current_scope.set((node, node.scope))
    return operand(node.value, node), list(map(operand, node.args, node.parents))


def own(values: Any) -> Tensor:
    """The values as a contiguous tensor, whose memory and node no other tensor can change."""
    x = as_tensor(values)
    if x.requires_grad or not x._array.flags.c_contiguous:
        return x.clone()
    return wrap(snapshot(x)._array)


def clear_gradients(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    """Set each ``.grad`` to None, or to zeros."""
    unwatched = set_to_none and active_trace.get() is None
    for x in tensors:
        if unwatched and x._node:
            x._node.grad = None
        elif set_to_none:
            x.grad = None
        elif x.grad is not None:
            x.grad = x.grad.detach().zero_()


def nodes_of(inputs: Tensor | Sequence[Tensor]) -> list[Any]:
    """The nodes of the tensors that a pass is to stop at."""
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if not tensors:
        raise ValueError("There are no inputs to differentiate with respect to.")
    for position, x in enumerate(tensors):
        if not (isinstance(x, Tensor) and x.requires_grad):
            raise RuntimeError(f"Input {position} must be a Tensor with requires_grad=True.")
    return [x._node for x in tensors]
