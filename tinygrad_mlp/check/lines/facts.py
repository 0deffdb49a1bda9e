"""What a right backward pass may hold, as the graph of the forward pass tells."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tinygrad_mlp.check.by_hand.matching import fits
from tinygrad_mlp.check.by_hand.names import last_name, stems
from tinygrad_mlp.check.lines.forward import ForwardPass
from tinygrad_mlp.core.backward import local_gradients
from tinygrad_mlp.core.node import Node, Spec

#: How far back a local derivative may reach, in elementwise ops.
_LONGEST_CHAIN = 12


@dataclass(eq=False)
class Fact:
    """An array that is true of a node.

    It is the node's "gradient", a "share" of that from some of its uses, its "value", or the
    "slope" of an elementwise function of it.
    """

    kind: Literal["gradient", "share", "value", "slope"]
    node: Node
    array: np.ndarray
    #: What is the same for the facts that one line of a loop or of a helper would give.
    role: Hashable
    #: Where in the graph it arises: the node, or the op that uses it.
    place: Node
    #: Whether it is a share, and not the only one.
    is_partial: bool = False


class Meaning(NamedTuple):
    """The facts that an array agrees with."""

    #: Gradients before shares, which the array is ``factor`` times.
    gradients: list[Fact]
    factor: float
    #: Values and slopes.
    others: list[Fact]

    @property
    def is_gradient(self) -> bool:
        """Whether the array is just what some gradient or share is."""
        return bool(self.gradients) and self.factor == 1

    @property
    def is_whole(self) -> bool:
        """Whether it is a gradient to which nothing remains to be added."""
        # The gradient of z = w @ x + b is whole, though it is a share in that of b.
        is_own = any(
            f.kind == "gradient" and f.node.op and not f.node.op.view for f in self.gradients
        )
        partial = [f for f in self.gradients if f.is_partial and (f.node.op or not is_own)]
        return self.is_gradient and not partial


NOTHING = Meaning([], 1.0, [])


class Facts:
    """All the facts about a forward pass, to be looked up by value or by place."""

    def __init__(self, forward: ForwardPass, tolerance: float) -> None:
        self.forward, self.tolerance = forward, tolerance
        self.at: dict[Node, list[Fact]] = defaultdict(list)
        self._roles: dict[Hashable, list[Fact]] = defaultdict(list)
        by_size: dict[int, dict[int, list[Fact]]] = defaultdict(lambda: defaultdict(list))
        for fact in itertools.chain(self._gradients(), self._values(), self._slopes()):
            self.at[fact.place].append(fact)
            self._roles[fact.role].append(fact)
            by_size[fact.array.size][id(fact.array)].append(fact)
        self._groups = {size: list(groups.values()) for size, groups in by_size.items()}
        self._signatures = functools.cache(
            lambda size: np.array(
                [_signature(same[0].array) for same in self._groups.get(size, ())]
            )
        )

    def _gradients(self) -> Iterator[Fact]:
        gradients = self.forward.gradients
        shares: dict[Node, list[Fact]] = defaultdict(list)
        for node, g in gradients.items():
            yield Fact("gradient", node, g, ("made", _role(node)), node)
            for i, part in (
                local_gradients(node, g, node.value, node.args, gradients) if node.op else ()
            ):
                parent, use = node.parents[i], (_role(node), i)
                yield Fact("gradient", parent, gradients[parent], ("used", use), node)
                shares[parent].append(Fact("share", parent, np.asarray(part), (use,), node))
        for node, parts in shares.items():
            for part in parts:
                part.is_partial = len(parts) > 1
                yield part
            for some in _groupings(parts):
                role = (len(some), *dict.fromkeys(part.role for part in some))
                total = np.sum([part.array for part in some], axis=0)
                yield Fact("share", node, total, role, some[0].place, is_partial=True)

    def _values(self) -> Iterator[Fact]:
        for node in self.forward.nodes:
            if not isinstance(node.value, Spec):
                yield Fact("value", node, np.asarray(node.value), ("value", _role(node)), node)

    def _slopes(self) -> Iterator[Fact]:
        """The derivative of each variable with respect to those that it follows elementwise."""
        names, gradients = self.forward.names, self.forward.gradients
        for top in [node for node in gradients if node in names and _is_elementwise(node)]:
            pending = {top: np.ones(top.value.shape)}
            for _ in range(_LONGEST_CHAIN):
                if not pending:
                    break
                node = max(pending, key=lambda node: node.order)
                slope = pending.pop(node)
                if node is not top and node in names:
                    distance = top.order - node.order if _is_elementwise(node) else 0
                    yield Fact("slope", node, slope, ("slope", _role(top), distance), node)
                if _is_elementwise(node):
                    wanted = {
                        p
                        for p in node.parents
                        if p in gradients and gradients[p].shape == slope.shape
                    }
                    for i, part in local_gradients(node, slope, node.value, node.args, wanted):
                        pending[node.parents[i]] = pending.get(node.parents[i], 0) + np.asarray(
                            part
                        )

    def meaning(self, array: np.ndarray | None) -> Meaning:
        """The facts that ``array`` is, or is a multiple of. Zeros tell nothing."""
        if array is None or not array.any() or not np.isfinite(array).all():
            return NOTHING
        signature = _signature(array)
        near = abs(self._signatures(array.size) - signature) <= 30 * self.tolerance * abs(signature)
        found: list[tuple[Fact, float]] = []
        for same in (self._groups[array.size][i] for i in np.flatnonzero(near)):
            factors = (self.factor(array, each) for each in layouts(same[0].array, array.shape))
            if factor := min(filter(None, factors), key=lambda f: f != 1, default=None):
                found += [(fact, factor) for fact in same]
        flowing = [pair for pair in found if pair[0].kind in ("gradient", "share")]
        flowing.sort(
            key=lambda pair: (pair[1] != 1, pair[1] < 0, pair[0].kind, -pair[0].place.order)
        )
        factor = flowing[0][1] if flowing else 1.0
        gradients = [fact for fact, f in flowing if abs(f - factor) <= 1e-3 * abs(factor)]
        others = [fact for fact, f in found if f == 1 and fact.kind in ("value", "slope")]
        return Meaning(gradients, factor, others)

    def factor(self, array: np.ndarray, true: np.ndarray) -> float | None:
        """What ``true`` has to be multiplied by to give ``array``, if any number will do."""
        if array.size != true.size:
            return None
        array, true = array.ravel(), true.ravel()
        if abs(array - true).max(initial=0) <= self.tolerance * abs(true).max(initial=0):
            return 1.0
        factor = float(array @ true / (true @ true))
        is_multiple = abs(array - factor * true).max() <= self.tolerance * abs(array).max()
        return factor if is_multiple else None

    def nodes_behind(self, starts: Iterable[Node]) -> Iterator[Node]:
        """Some nodes and all that they come from, the nearest first."""
        nodes = list(dict.fromkeys(starts))
        seen = set(nodes)
        for node in nodes:
            yield node
            fresh = [p for p in dict.fromkeys(node.parents) if p in self.at and p not in seen]
            nodes += fresh
            seen.update(fresh)

    def behind(self, starts: Iterable[Node]) -> Iterator[Fact]:
        """The facts at those nodes."""
        return (fact for node in self.nodes_behind(starts) for fact in self.at.get(node, ()))

    def with_role(self, fact: Fact) -> list[Fact]:
        """The facts that have the same role as this one."""
        return self._roles[fact.role]

    def is_named(self, label: str, node: Node) -> bool:
        """Whether ``label`` reads as the gradient of one of the node's variables."""
        wanted = stems(last_name(label)) | ({last_name(label).lower()} if "[" in label else set())
        return any(last_name(name).lower() in wanted for name in self.forward.names.get(node, ()))

    def name(self, facts: Iterable[Fact], label: str) -> tuple[str | None, Node]:
        """What best to call the node of some facts that agree, and that node."""
        nodes = list(dict.fromkeys(fact.node for fact in facts))
        named = [(name, node) for node in nodes for name in self.forward.names.get(node, ())]
        wanted = stems(last_name(label)) | {last_name(label).lower()}
        return min(
            named,
            key=lambda pair: last_name(pair[0]).lower() not in wanted,
            default=(None, nodes[0]),
        )


def layouts(true: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The ways in which code may lay out an array in another shape of the same size."""
    if fits(true.shape, shape):
        return [true.reshape(shape)]
    short = true.squeeze()
    orders = itertools.permutations(range(short.ndim)) if short.ndim <= 4 else ()
    turned = [short.transpose(order) for order in orders]
    return [x.reshape(shape) for x in turned if fits(x.shape, shape)] + [true.reshape(shape)]


def _signature(array: np.ndarray) -> float:
    """A number that scaling and reordering leave alone, unless the array is one of equal sizes."""
    sizes = abs(array.ravel())
    top = sizes.max(initial=0)
    return float(sizes.sum() / top if sizes.min(initial=top) < top * (1 - 1e-9) else -top)


def _role(node: Node) -> Hashable:
    return (node.position, node.op.name) if node.op else node


def _is_elementwise(node: Any) -> bool:
    return node.op is not None and node.op.family == "elementwise" and type(node.value) is not Spec


def _groupings(parts: list[Fact]) -> Iterator[list[Fact]]:
    """The sets of a node's shares that a backward pass may add up on its way to the gradient."""
    count = len(parts)
    if count <= 5:
        for size in range(2, count):
            yield from map(list, itertools.combinations(parts, size))
    elif count <= 12:
        yield from (
            parts[i:j] for i in range(count) for j in range(i + 2, count + 1) if j - i < count
        )
    elif count <= 100:
        yield from (parts[:i] for i in range(2, count))
        yield from (parts[i:] for i in range(1, count - 1))
