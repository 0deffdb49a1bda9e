"""A part of a backward pass as one entry of a stretch."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from tinygrad_mlp.core.backward import walk
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.passes import own
from tinygrad_mlp.core.pending import Pending
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.lazy.entries import Operand, frozen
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
    makers, found = stretch.makers(), []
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

    def __init__(self, stretch: Stretch, first: int, orders: Sequence[int]) -> None:
        self._stretch, self._first = stretch, first
        self._orders: Any = orders

    def __call__(self, node: Node) -> Array:
        """The gradient."""
        if type(self._orders) is not dict:
            self._orders = {order: slot for slot, order in enumerate(self._orders, self._first)}
        return self._stretch.value(self._orders[node.order])
