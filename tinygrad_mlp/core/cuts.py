"""Tensors that became plain numbers unasked, as in ``array[i] = x`` and ``math.exp(x)``.

That is how a log is kept, and it is harmless unless the number is used in what is differentiated
next. So the cut is noted, and the next backward pass refuses a graph to which an instruction has
added that the number goes to.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from tinygrad_mlp.core.backward import ancestors
from tinygrad_mlp.core.modes import active_trace, stands_in_for_torch
from tinygrad_mlp.core.node import Node, clock
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.support.callsite import Position, Site, user_position, user_stack, warn
from tinygrad_mlp.support.dataflow import Stack, is_kept, uses_among

_ADVICE = (
    "To keep the gradient, use tg.exp for math.exp, tg.stack for a list of tensors, and a tensor "
    "(tg.zeros) for a buffer. If only the number is wanted, say so with .item() or .detach()."
)


class DroppedGradient(TypeError):
    """A gradient would be wrong, because a value that it depends on has become a plain number."""


@dataclass
class Cut:
    """What one instruction has cut off since the last ``backward()``."""

    first: int = field(default_factory=clock.__next__)
    latest: int = 0
    #: The calls by which the program has come to it.
    stacks: set[Stack] = field(default_factory=set)
    #: The nodes that the numbers depend on.
    sources: weakref.WeakSet[Node] = field(default_factory=weakref.WeakSet)


cuts: ContextVar[dict[Position, Cut] | None] = ContextVar("cuts", default=None)


def note_cut(x: Tensor) -> None:
    """The user's current instruction is taking the values of ``x`` without their history."""
    trace = active_trace.get()
    if x._leaf().is_spent or (trace is not None and not trace.policy.refuses_cuts):
        return
    if not is_kept(*user_position()):
        return
    if trace is not None:  # a script would hide from the pass the instructions that use it
        trace.escape("it keeps a value that has lost its gradient", how="cut")
    noted, stack = cuts.get() or {}, user_stack()
    cut = noted.setdefault(stack[0], Cut())
    for node in ancestors([x._leaf()], cut.latest):
        cut.sources.update([node, *[p for p in node.parents if p and p.requires_grad]])
    cut.latest = next(clock)
    cut.stacks.add(stack)
    cuts.set(noted)


def refuse_cuts(outputs: Sequence[Tensor], targets: Collection[Node] | None, is_last: bool) -> None:
    """Raise if the gradient of ``outputs`` would lack the part that goes through a cut.

    The last pass through a graph is followed by an update, and then its cuts are of other weights.
    """
    noted = cuts.get() or {}
    roots = [y._leaf() for y in outputs if getattr(y, "requires_grad", False)]
    for position, cut in list(noted.items()):
        if targets is not None and cut.sources and cut.sources.isdisjoint(targets):
            continue
        if is_last or targets is None or not cut.sources:
            noted.pop(position, None)
        later = [n for n in ancestors(roots, cut.first) if n.order > cut.first and _has_constant(n)]
        lines = {node.position for node in later if node.position and cut.sources}
        uses = uses_among(lines, frozenset(cut.stacks)) if lines else ()
        if use := next((node for node in later if node.position in uses), None):
            noted.pop(position, None)
            message = (
                f"At {Site.at(*position)} a tensor that requires grad became a plain number, which "
                f"is used at {use.site}: its gradient would be lost. {_ADVICE}"
            )
            if not stands_in_for_torch():
                raise DroppedGradient(message)
            warn(message)  # a program that was written for PyTorch may mean it as a detach()


def _has_constant(node: Node) -> bool:
    operands = zip(node.args, node.parents, strict=True)
    return any(x.dtype.kind == "f" and not (p and p.requires_grad) for x, p in operands)
