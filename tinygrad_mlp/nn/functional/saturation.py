"""Binary cross-entropy of a sigmoid that has saturated.

A float32 sigmoid rounds to 1 from a logit of 17, and its slope ``p * (1 - p)`` to 0. No gradient
passes it then, however wrong the prediction is. So the loss looks for the logits in the graph,
and sends the part of the gradient that the probabilities cannot carry straight to them.

A loss inside a traced function cannot see a sigmoid outside it. It then has the trace prepare
that input, on each call, so that the loss's steepest slope is enough to pass the sigmoid.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import float32, float64
from tinygrad_mlp.core.modes import active_trace, grad_enabled
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.pending import settle
from tinygrad_mlp.core.tensor import Tensor, constant, wrap
from tinygrad_mlp.ops.elementwise import astype, clone, logit_cross_entropy, sigmoid
from tinygrad_mlp.ops.logic import masked, where
from tinygrad_mlp.ops.shape import concatenate
from tinygrad_mlp.ops.softmax import capped_divisor, probability_cross_entropy
from tinygrad_mlp.trace.steps import graft

_TAIL = 1e-7  # within this of 0 or 1, the logit knows more than the probability
#: The gradient of a probability stops at one over this. In float64, more would drown a check.
_LEAST = {float32: 1e-12, float64: 1e-10}


def probability_losses(p: Tensor, y: Tensor) -> Tensor:
    """The binary cross-entropy of each element."""
    history, inputs = _since_sigmoid(p)
    if not history:
        least = max(float(np.finfo(p.dtype).tiny), math.exp(-100))
        _prepare(inputs, p.dtype, least)
        return probability_cross_entropy(p, y, least=least)

    sizes = [node.value.dtype.itemsize for node in history]
    made_in = max(node.value.dtype.itemsize for node in history if node.op is sigmoid)
    narrowest = np.dtype(f"f{min(sizes)}")
    # In float16, or after a cast that rounds, no probability agrees with the sigmoid's slope.
    coarse = min(sizes) == 2 or min(sizes) < made_in
    least = float(np.finfo(narrowest).epsneg) if coarse else _LEAST[narrowest]
    _prepare(inputs, p.dtype, least)
    losses = probability_cross_entropy(p, y, least=least)
    # A trace must suit other values too.
    if active_trace.get() is None and not (coarse or _in_tails(settle(p)).any()):
        return losses

    z = _logits(history)
    again = sigmoid(z).astype(narrowest).astype(p.dtype)
    z = z.astype(np.result_type(z.dtype, p.dtype))
    missed = logit_cross_entropy(z, y) - probability_cross_entropy(again, y, least=least)
    exact = losses + masked(missed, (_in_tails(p) | coarse) & _agree(again, p)).astype(p.dtype)
    # The value is that of the probabilities, as under no_grad. But in float64, gradient checks
    # and line searches need a value whose slope is the gradient.
    return exact if narrowest == float64 else graft(losses, exact)


def _prepare(inputs: list[Node], dtype: np.dtype, least: float) -> None:
    for node in inputs:
        active_trace.get().prepare(node, functools.partial(_steepened, dtype=dtype, least=least))


def _steepened(p: Tensor, dtype: np.dtype, least: float) -> Tensor:
    """``p``, with a sigmoid's slope that cancels the divisors of a loss that works in ``dtype``."""
    history, inputs = _since_sigmoid(p)
    _prepare(inputs, dtype, least)
    if not history:
        return p
    seen = p.detach().astype(dtype)
    is_capped = np.minimum(seen, 1 - seen) < least
    is_cast = any(node.value.dtype != dtype for node in history)
    if active_trace.get() is None and not (is_cast or is_capped.any()):
        return p
    z = _logits(history)
    again = sigmoid(z.detach())
    slope = capped_divisor(seen, least) * capped_divisor(1 - seen, least)
    applies = _agree(again.astype(p.dtype), p) & (abs(seen - 0.5) > 0.25)
    rescaled = p * where(applies & ~is_capped, slope / (again * (1 - again)), 1)
    return graft(p, where(applies & is_capped, z * slope, rescaled).astype(p.dtype))


def _agree(again: Tensor, p: Tensor) -> Tensor:
    """A write that was not recorded leaves the history of ``p`` as it was, but not its values."""
    # Native code and NumPy differ in the last digits of a small probability.
    return abs(again - p) <= 1e-3 * np.minimum(p, 1 - p)


def _in_tails(p: Any) -> Any:
    return (p < _TAIL) | (p > 1 - _TAIL)


def _carriers(node: Node) -> Any:
    """The operands whose elements the node only moves."""
    if node.op in (clone, astype) or (node.op is not None and node.op.view):
        return node.parents[:1]
    return node.parents if node.op is concatenate else ()


def _since_sigmoid(p: Tensor) -> tuple[dict[Node, Any], list[Node]]:
    """The nodes from the sigmoids that made ``p`` up to its own, each after its carriers.

    Then those where the search had to stop, as they are from before a trace.
    """
    if not (p.requires_grad and grad_enabled.get()):
        return {}, []
    trace = active_trace.get()
    start = 0 if trace is None else trace.start  # a replay could not repeat what came before
    found: list[Any] = [p._node]
    carriers: dict[Node, Any] = {}
    history: dict[Node, Any] = {}
    for node in found:  # the list grows as we go
        if node is None or node in carriers or node.order < start or node.released:
            continue
        carriers[node] = _carriers(node)
        found += carriers[node]
        if node.op and node.op.recompute and _may_be_saturated(p, node):
            inner = node.op.recompute(*map(wrap, node.args, node.parents))
            history |= _since_sigmoid(inner)[0]
            carriers[node] = [inner._node]
    for node in sorted(carriers, key=lambda node: node.order):
        if node.op is sigmoid or not history.keys().isdisjoint(carriers[node]):
            history[node] = carriers[node]
    return history, [node for node in found if node and node.order < start and node.requires_grad]


def _may_be_saturated(p: Tensor, node: Node) -> bool:
    """Whether it is worth computing a compiled or checkpointed result again, to see its logits."""
    is_rounded = p.dtype != node.value.dtype or p.dtype.itemsize == 2
    return is_rounded or bool(_in_tails(p._array).any())


def _logits(history: dict[Node, Any]) -> Tensor:
    """The sigmoids' operands, moved as their results were. Other elements are 0."""
    logits: dict[Node, Tensor] = {}
    for node, carriers in history.items():
        op: Any = node.op
        if op is sigmoid:
            logits[node] = wrap(node.args[0], node.parents[0])
        elif op in (clone, astype) or op.recompute:
            logits[node] = logits[carriers[0]]
        else:
            moved = [
                logits[parent] if parent in logits else constant(np.zeros(arg.shape, arg.dtype))
                for parent, arg in zip(carriers, node.args, strict=False)
            ]
            logits[node] = op(*moved, *map(wrap, node.args[len(moved) :]), **node.params)
    return logits[node]
