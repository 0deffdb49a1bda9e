"""Which backward passes and calls can be done again without their Python."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.backward import ancestors
from tinygrad_mlp.core.dtypes import FLOATS
from tinygrad_mlp.core.modes import Scope
from tinygrad_mlp.core.node import RELEASED, Node
from tinygrad_mlp.core.pending import Pending, computed, is_waiting
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.lazy.entries import Call, Entry
from tinygrad_mlp.lazy.stretch import Stretch
from tinygrad_mlp.ops.indexing import setitem
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.support.callsite import user_position
from tinygrad_mlp.support.tree import leaves

_SETTINGS = (type(None), bool, int, float, str, np.dtype)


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


class Span(NamedTuple):
    """What some code has just added to a stretch, with each of its ops put off."""

    stretch: Stretch
    start: Entry
    #: The time, on the nodes' clock, and the scope in which it began.
    began: int
    scope: Scope

    def entries(self) -> list[Entry]:
        """Those that it has added."""
        return self.stretch.tip.path(self.start)

    def has_made(self, x: Array) -> bool:
        """Whether an array is one of its results."""
        return type(x) is Pending and x.stretch is self.stretch and x.slot >= self.start.end

    def nodes_behind(self, results: Iterable[Tensor | None]) -> list[Node]:
        """The nodes that it has recorded on the way to some tensors, oldest first."""
        roots = [x._node for x in results if x is not None and x._node is not None]
        return ancestors(roots, self.began)[::-1]

    def accounts_for(self, results: Sequence[Tensor], given: Iterable[Node | None]) -> bool:
        """Whether the tensors have only new values and plain new nodes, on the ``given`` ones."""
        made, position = self.nodes_behind(results), user_position()
        known = {None, *made, *given}
        return all(self.has_made(x._array) for x in results) and all(
            self.has_made(node.value)
            and node.op.family != "custom"  # type: ignore[union-attr]
            and known.issuperset(node.parents)
            and node.position == position  # or the user's code has run, in a method of theirs
            and not (node.name or getattr(node, "data", None))
            for node in made
        )


class SamplePass(NamedTuple):
    """A backward pass that has just run."""

    span: Span
    kind: PassKind
    order: list[Node]
    #: The caller's gradients, and the arrays that they became.
    gradients: Sequence[Any]
    seeds: dict[Node, Array]
    targets: set[Node] | None
    results: dict[Node, Tensor]

    def is_repeatable(self) -> bool:
        """Whether its results, and all else that it did, follow from the shape of its graph."""
        order, results = self.order, [*self.results.values()]
        if not (
            self.span.accounts_for(results, [*order, *[x for node in order for x in node.parents]])
            and all(g._alias is None for g in results)
            and len(self.seeds) == len(self.gradients)
            and all(g is None or isinstance(g, Tensor) for g in self.gradients)
            and {*order} >= (self.targets or set())
            and not any(node.hooks or (node.op and node.op.limit) for node in order)
        ):
            return False
        if self.kind.create_graph:
            return not self.kind.shown and all(g is None or not g._node for g in self.gradients)
        ops, (entry, *others) = [node for node in order if node.op], self.span.entries()
        is_one_entry = not others and None not in entry.layouts[: len(ops)]
        return is_one_entry and not any(needs_python(node, self.targets) for node in ops)


def is_layer(function: Any) -> bool:
    """Whether a composite function is one of ``nn``'s."""
    return bool(function.__module__.startswith("tinygrad_mlp.nn."))


def hidden_tensors(stretch: Stretch, function: Any, args: Any, kwargs: Any) -> list[Tensor] | None:
    """The tensors of a call, if it cannot see their values without ending the stretch.

    Layers look at no array of floats, and other functions at none of their later parameters.
    """
    tensors: list[Tensor] = []
    given = [*args, *kwargs.values()]
    for x in given:  # the list grows as we go
        if isinstance(x, Tensor):
            if type(array := x._array) is not Pending or array.stretch is not stretch:
                if array.dtype not in FLOATS or array.size < 2:
                    return None
                if x._alias is not None and (x._alias.storage.loans or not x._alias.storage.held):
                    return None  # its ops would take copies, which would pass for constants
                if not (is_layer(function) or (tensors and x.requires_grad and x.is_leaf)):
                    return None
            tensors.append(x)
        elif type(x) is tuple or type(x) is list:
            given += leaves(x)
        elif not isinstance(x, _SETTINGS):
            return None
    return tensors or None


class SampleCall(NamedTuple):
    """A call of a composite function that has just returned."""

    span: Span
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Each of its tensors, with the array and the node that it had.
    before: list[tuple[Tensor, Array, Node | None]]
    result: Any

    @property
    def results(self) -> Sequence[Any]:
        """Its one result, or all of them."""
        return self.result if type(self.result) is tuple else (self.result,)

    def is_repeatable(self) -> bool:
        """Whether all that it did was to make its results, by ops on its arguments."""
        span, entries = self.span, self.span.entries()
        results = [x for x in self.results if x is not None]
        if not all(type(x) is Tensor for x in results):
            return False
        # A shortcut's results are no views. So nothing else may show their memory.
        wholes = [x._alias.storage.array if x._alias else x._array for x in results]
        inputs = [span.stretch.values[at] for e in entries for at in range(e.previous.end, e.first)]  # type: ignore[union-attr]
        given = [computed(array) for _, array, _ in self.before if not is_waiting(array)]
        constants = [x for x in inputs if not any(x is array for array in given)]
        return (
            span.accounts_for(results, [node for _, _, node in self.before])
            and all(map(span.has_made, wholes))
            and len({*map(id, wholes)}) == len(results) > 0
            and all(x._array.flags.writeable for x in results)
            and all(x._array is array and x._node is node for x, array, node in self.before)
            and all(type(e.function) is Call and e.function.op.family != "random" for e in entries)
            # An argument that was written into a new array would pass for a constant.
            and all(x.dtype.kind != "f" or not x.size or x.min() == x.max() for x in constants)
        )
