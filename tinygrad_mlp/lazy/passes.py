"""Which backward passes can be done again without a walk."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tinygrad_mlp.core.backward import ancestors
from tinygrad_mlp.core.modes import Scope
from tinygrad_mlp.core.node import RELEASED, Node
from tinygrad_mlp.core.pending import Pending
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.lazy.entries import Entry
from tinygrad_mlp.lazy.stretch import Stretch
from tinygrad_mlp.ops.indexing import setitem
from tinygrad_mlp.ops.op import Array


class PassKind(NamedTuple):
    """The settings of ``run_pass``."""

    create_graph: bool
    kept: bool
    shown: bool
    linear: bool
    to_all_leaves: bool


def needs_python(node: Node, targets: set[Node] | None) -> bool:
    """Whether the walk has more to do at the node of an op than to apply one of our rules."""
    return bool(
        node.hooks
        or (node.retains_grad if targets is None else node in targets)
        or node.op.family == "custom"  # type: ignore[union-attr]
        or node.last_pass is RELEASED
    )


def is_only_ops(order: list[Node]) -> bool:
    """Whether a recorded pass runs no code of the user's, and writes to nothing."""
    return not any(
        node.hooks or node.op is setitem or (node.op and node.op.family == "custom")
        for node in order
    )


class SamplePass(NamedTuple):
    """A pass that has just taken a stretch on from ``start``, with each of its ops put off."""

    stretch: Stretch
    start: Entry
    kind: PassKind
    order: list[Node]
    #: The caller's gradients, and the arrays that they became.
    gradients: Sequence[Any]
    seeds: dict[Node, Array]
    targets: set[Node] | None
    results: dict[Node, Tensor]
    #: The time, on the nodes' clock, and the scope in which it began.
    began: int
    scope: Scope

    def made(self) -> list[Node]:
        """The nodes that it has recorded, oldest first."""
        roots = [g._node for g in self.results.values() if g._node is not None]
        return ancestors(roots, self.began)[::-1]

    def is_repeatable(self) -> bool:
        """Whether its results, and all else that it did, follow from the shape of its graph."""
        end, first = self.stretch.tip, self.start.end

        def is_new(x: Array) -> bool:
            return type(x) is Pending and x.stretch is self.stretch and x.slot >= first

        if not all(is_new(g._array) and g._alias is None for g in self.results.values()):
            return False
        if len(self.seeds) != len(self.gradients) or not {*self.order} >= (self.targets or set()):
            return False
        if any(node.hooks or (node.op and node.op.limit) for node in self.order):
            return False
        if not all(g is None or isinstance(g, Tensor) for g in self.gradients):
            return False
        if not self.kind.create_graph:
            ops = [node for node in self.order if node.op is not None]
            is_one_entry = end.previous is self.start and None not in end.layouts[: len(ops)]
            return is_one_entry and not any(needs_python(node, self.targets) for node in ops)
        made = self.made()
        known = {None, *made, *self.order, *[x for node in self.order for x in node.parents]}
        return (
            not self.kind.shown
            and all(g is None or g._node is None for g in self.gradients)
            and all(is_new(node.value) and known.issuperset(node.parents) for node in made)
            and not any(node.name or getattr(node, "data", None) for node in made)
        )
