"""Gradients where a rule is 0 / 0, as those of ``eigh`` and ``svd`` are at repeated values.

The rule leaves such terms out. By l'Hôpital's rule each is a quotient of derivatives, along a
direction that moves the values apart. The numerator's is a second derivative of everything that
follows the op, which no rule can see. So the terms are worked out before the walk, by passes of
their own, and join the gradients that it starts from.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.core.backward import reverse_order, walk
from tinygrad_mlp.core.modes import active_replayer, active_trace, grad_enabled
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.passes import as_tensors
from tinygrad_mlp.core.pending import computed, settle
from tinygrad_mlp.core.tensor import Tensor, constant, wrap
from tinygrad_mlp.ops.logic import checked, masked
from tinygrad_mlp.ops.op import Array, Op

_INSTEAD = "Move the values apart, or use matrix_exp, cholesky, solve or pinv"


def add_limits(order: list[Node], seeds: dict[Node, Array], create_graph: bool) -> None:
    """Add to ``seeds`` what the rules of the nodes in ``order`` will leave out."""
    uses: dict[Any, list[Any]] = {n: [] for n in order if n.op and n.op.limit and not n.released}
    for node in order if uses else ():
        if node.parents and node.parents[0] in uses:
            uses[node.parents[0]].append(node.value.shape)
    for node, shapes in uses.items():
        if are_mixed(shapes) and _may_repeat(node) and (source := node.parents[0]) in order:
            part: Array = copy_context().run(_limit, node, seeds, create_graph)
            if not create_graph:
                part = settle(part) if active_trace.get() is None else part.detach()
            seeds[source] = seeds[source] + part if source in seeds else part


def are_mixed(uses: Iterable[tuple[int, ...]]) -> bool:
    """Whether the parts that are taken from a factorisation are its row of values, and others."""
    rows = [shape[-2] for shape in uses]
    return len(rows) > 1 and 1 in rows


def _may_repeat(node: Any) -> bool:
    trace = active_trace.get()
    while trace is not None:
        if trace.start < node.order:  # a trace must be right for other values too
            return True
        trace = trace.outer
    return bool(node.op.limit.repeats(computed(node.value), node.args[0]).any())


def _limit(node: Any, seeds: dict[Node, Array], create_graph: bool) -> Tensor:
    """The series for the missing terms. To be differentiated, it needs a second term."""
    grad_enabled.set(True)
    active_replayer.set(None)
    limit, (out, (a,)) = node.op.limit, as_tensors(False, node)
    repeats, total = limit.repeats(out, a), constant(np.zeros(a.shape, a.dtype))
    direction = constant(limit.direction(out, a))
    starts = {root: g if isinstance(g, Tensor) else wrap(g) for root, g in seeds.items()}
    try:
        slope = _gradient(starts, node)
        for power in range(1, 2 + bool(create_graph)):
            if slope is not None and slope.requires_grad:
                slope = _gradient({slope._leaf(): direction}, node)
                total = total if slope is None else total + limit.term(power, slope, out, a)
            else:
                break
    except (RuntimeError, TypeError) as error:  # what follows has no second derivative
        demand = f"At repeated values, {node.op.name} needs higher derivatives of what follows it"
        checked(out, ~repeats, demand=f"{demand}. {_INSTEAD}. They failed: {error}")
    rest = _rest(out.sum((-2, -1), keepdim=True), repeats, orders=1) if create_graph else 0
    return masked(total, repeats) + rest


def _gradient(seeds: dict[Node, Tensor], node: Node) -> Tensor | None:
    order = [other for other in reverse_order(seeds, [node]) if other.op is not _rest]
    return walk(order, dict(seeds), [node], False, partial(as_tensors, False)).get(node)


def _rest_rule(g: Array, out: Array, x: Array, repeats: Array, orders: int) -> Array:
    if orders:
        return g * _rest(x, repeats, orders=orders - 1)
    demand = f"At repeated values, eigh and svd have no derivative of so high an order. {_INSTEAD}"
    return checked(out, ~repeats, demand=demand)


def _zeros(x: Array, repeats: Array, orders: int) -> Array:
    return np.where(False, x, x.dtype.type(0))


# The rest of the series. It is 0, and so are its first ``orders`` derivatives. Others are unknown.
_rest: Op = Op(
    "rest", "elementwise", _zeros, (_rest_rule, None), promoted=slice(1), expansion=_zeros
)
