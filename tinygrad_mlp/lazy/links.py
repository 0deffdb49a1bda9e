"""A part of a backward pass as one entry of a stretch."""

from __future__ import annotations

from collections.abc import Container, Sequence
from itertools import chain, starmap
from operator import attrgetter, call
from typing import Any, NamedTuple

from tinygrad_mlp.core.backward import walk
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.passes import own
from tinygrad_mlp.core.pending import Pending
from tinygrad_mlp.core.tensor import Tensor, wrap
from tinygrad_mlp.lazy.entries import Entry, Operand, frozen
from tinygrad_mlp.lazy.stretch import Stretch
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.support.callsite import Position


class _Link(NamedTuple):
    """A node without its arrays. Its parents are numbers, or None."""

    op: Op
    params: dict[str, Any]
    parents: list[int | None]
    position: Position | None


class Links:
    """The chain rule along some nodes, as a function of their arrays and of incoming gradients.

    The nodes are numbered from 0, and then come their other parents: the *frontier*.
    """

    def __init__(self, nodes: list[Node], numbers: dict[Node, int], seeded: list[int]) -> None:
        self._links = [
            _Link(node.op, node.params, [*map(numbers.get, node.parents)], node.position)  # type: ignore[arg-type]
            for node in nodes
        ]
        self._count, self._seeded = len(numbers), seeded

    def __call__(self, *arrays: Array) -> list[Array | None]:
        """The gradient of each node and of the frontier, in order."""
        nodes, given = [Node() for _ in range(self._count)], iter(arrays)
        for node, (op, params, parents, position) in zip(nodes, self._links, strict=False):
            node.op, node.params, node.position = op, params, position
            node.parents = [None if at is None else nodes[at] for at in parents]
            node.value, node.args = next(given), [next(given) for _ in parents]
        gradients = {nodes[at]: next(given) for at in self._seeded}
        inner, frontier = nodes[: len(self._links)], nodes[len(self._links) :]
        found = walk(nodes, gradients, set(frontier), shown=True)
        if isinstance(arrays[-1], Tensor):
            return [
                *[None] * len(inner),
                *[own(found[n]) if n in found else None for n in frontier],
            ]
        outer = [
            g if g is None or g.flags.c_contiguous else g.copy() for g in map(found.get, frontier)
        ]
        return [*[node.gradient for node in inner], *outer]


def describe(
    stretch: Stretch, nodes: list[Node], gradients: dict[Node, Array], wanted: Container[Node]
) -> tuple[tuple[Any, ...], dict[Node, int]]:
    """The key of the links along ``nodes``, and the number of each node that they touch."""
    key: list[Any] = []
    numbers = {node: number for number, node in enumerate(nodes)}
    for node in nodes:
        value = node.value
        if type(value) is Pending and value.stretch is stretch:
            key.append(value.slot)  # which implies the op and its operands
        else:
            key += frozen(node.op, node.params), len(node.args)  # type: ignore[arg-type]
            stretch.extend_key(key, None, [value])
            stretch.extend_key(key, node.op, node.args)  # type: ignore[arg-type]
        for parent in node.parents:
            key.append(numbers.setdefault(parent, len(numbers)) if parent in wanted else None)
    for node, number in numbers.items():
        if node in gradients:
            key.append((number,))
            stretch.extend_key(key, None, [gradients[node]])
    return tuple(key), numbers


def operands_of(stretch: Stretch, nodes: list[Node], seeds: Sequence[Array]) -> list[Operand]:
    """Where ``Links`` finds its arrays."""
    makers, found = stretch.tip.makers(), []
    for node in nodes:
        value = node.value
        if type(value) is Pending and value.stretch is stretch:
            found += [value.slot, *makers[value.slot].operands]
        else:
            found += [*stretch.operands(None, [value]), *stretch.operands(node.op, node.args)]
    return found + stretch.operands(None, seeds)


class NodeGradients:
    """Works out the gradient of one of the nodes, which only a picture would ask for."""

    __slots__ = ("_first", "_orders", "_stretch")

    def __init__(self, stretch: Stretch, first: int, nodes: list[Node]) -> None:
        self._stretch, self._first = stretch, first
        self._orders: Any = [*map(_AGE, nodes)]

    def __call__(self, node: Node) -> Array:
        """The gradient."""
        if type(self._orders) is list:
            self._orders = {order: slot for slot, order in enumerate(self._orders, self._first)}
        return self._stretch.value(self._orders[node.order])


_AGE, _PARENTS = attrgetter("order"), attrgetter("parents")
_STATE_OF_OP, _PLAIN_OP = attrgetter("hooks", "retains_grad", "last_pass"), (None, False, None)
_STATE_OF_LEAF, _PLAIN_LEAF = attrgetter("op", "hooks", "requires_grad"), (None, None, True)


class KnownPass:
    """A whole ``loss.backward()`` that has been one entry before, with all its ops in the stretch.

    Checking that a graph is the same again takes a third of the time of describing it.
    """

    def __init__(self, entry: Entry, nodes: list[Node], numbers: dict[Node, int]) -> None:
        self._entry, self._slots = entry, [node.value.slot for node in nodes]
        self._seed = [nodes[0].value.dtype.type(1), *[None] * len(entry.layouts)]
        places = [numbers.get(parent) for node in nodes for parent in node.parents]
        self._unwanted = [i for i, number in enumerate(places) if number is None]
        firsts = {number: i for i, number in reversed(list(enumerate(places)))}
        self._leaves = [firsts[number] for number in range(len(nodes), len(numbers))]
        # Where each parent is among the nodes, then the leaves, then the parents themselves.
        self._pattern = [len(numbers) + i if at is None else at for i, at in enumerate(places)]
        self._results = list(enumerate(entry.layouts, entry.first))[len(nodes) :]

    def repeat(
        self, replayer: Any, stretch: Stretch, root: Node
    ) -> tuple[list[Node], dict[Node, Array]] | None:
        """The nodes of the pass and the gradients of its leaves, unless the graph is another."""
        try:
            nodes: Any = [*map(call, map(stretch.nodes.__getitem__, self._slots))]
            parents = [*chain.from_iterable(map(_PARENTS, nodes))]
            leaves = [*map(parents.__getitem__, self._leaves)]
            is_same = (
                nodes[0] is root
                and parents == [*map((nodes + leaves + parents).__getitem__, self._pattern)]
                and [*map(_STATE_OF_OP, nodes)].count(_PLAIN_OP) == len(nodes)
                and [*map(_STATE_OF_LEAF, set(leaves))].count(_PLAIN_LEAF) == len(leaves)
            )
        except (KeyError, AttributeError):  # an op that no hit made, or a node that is gone
            return None
        for i in self._unwanted:
            is_same = is_same and (parents[i] is None or not parents[i].requires_grad)
        entry, values = self._entry, stretch.values
        if not is_same or stretch.tip is not entry.previous or replayer.stretch is not stretch:
            return None
        stretch.tip, values[entry.first - 1 :] = entry, self._seed  # in one step, as in a hit
        found = NodeGradients(stretch, entry.first, nodes)
        for node in nodes:
            node._gradient = found
        if stretch.fallible:
            stretch.leaves = [*stretch.leaves, *leaves]
        gradients = starmap(stretch.pending, self._results)
        return nodes, dict(zip(leaves, map(wrap, gradients)))  # noqa: B905  (a keyword costs time)
