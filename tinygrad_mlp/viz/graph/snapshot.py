"""A snapshot of the engine's graph, grouped into the calls that made it.

Everything else in this package works from the snapshot, so a picture changes nothing, and
nothing that happens later changes the picture.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.backward import ancestors
from tinygrad_mlp.core.modes import Scope
from tinygrad_mlp.core.node import Node, Spec
from tinygrad_mlp.core.pending import computed
from tinygrad_mlp.core.scopes import Derivative
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.transforms.custom import Attached
from tinygrad_mlp.transforms.unrolling import spelled_out
from tinygrad_mlp.viz.graph.items import Group, Item, Vertex, groups_in
from tinygrad_mlp.viz.graph.places import Places


class Snapshot:
    """The ops and leaves that ``outputs`` were computed from, with values and gradients."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self.ops: list[Vertex] = []
        self.root = Group("graph", "graph")
        self.places = Places()
        self._vertices: dict[Node | int, Vertex] = {}
        self._twins: dict[Any, Node] = {}

        nodes = ancestors(x.grad_fn for x in outputs if x.grad_fn)[::-1]
        for node in spelled_out(nodes, self._twins):
            if node.op:
                self._add_op(node)
        results = [self.operand(x._node, np.array(x._array)) for x in outputs]
        self.outputs = list(dict.fromkeys(results))
        self.differentiated = any(vertex.gradient is not None for vertex in self.ops)
        for leaf in self.leaves():
            # Until this graph is differentiated, .grad is left over from another one, or zeroed.
            if leaf.node and leaf.node.grad is not None and (self.differentiated or not self.ops):
                leaf.gradient = np.array(leaf.node.grad._array)
        _ScopeTree(self.root).add_all(self.ops)
        for group in groups_in(self.root):
            if group.kind in ("graph", "module"):
                group.children = _library_calls(group.children)

    def leaves(self) -> list[Vertex]:
        """The values that no recorded op made, in the order of their first use."""
        used = itertools.chain((x for op in self.ops for x in op.inputs), self.outputs)
        return [x for x in dict.fromkeys(used) if x is not None and x.op is None]

    def vertex_of(self, node: Any) -> Vertex | None:
        """The vertex that stands for one of the engine's nodes."""
        return self._vertices.get(node)

    def operand(self, node: Node | None, array: Array) -> Vertex:
        """The vertex of a value. Each use of a plain number has one of its own."""
        node = self._twins.get(node, node)
        if node is None and not array.shape:
            return Vertex("constant", None, array, "constant")
        vertex = self._vertices.get(key := node or id(array))
        if vertex is None:
            kind: Any = "parameter" if node and node.requires_grad else "input"
            vertex = self._vertices[key] = Vertex(
                kind, node, array, kind, node.name if node else None
            )
        elif type(vertex.value) is Spec:
            vertex.value = array  # a consumer may hold what the node itself does not
        return vertex

    def _add_op(self, node: Any) -> None:
        value, args = computed(node.value), list(map(computed, node.args))
        inputs: list[Any] = list(map(self.operand, node.parents, args))
        if isinstance(node.op, Attached):
            inputs[0] = None
        vertex = Vertex(
            "op", node, value, node.op.name, node.name, computed(node.gradient), node.op
        )
        vertex.inputs, vertex.args, vertex.released = inputs, args, node.released
        vertex.place, vertex.index = self.places(node.position), len(self.ops)
        for source in filter(None, inputs):
            source.last_use = vertex.index
        self._vertices[node] = vertex
        self.ops.append(vertex)


class _ScopeTree:
    """Puts ops into a group for each call of a module or function, and for each pass and rule."""

    def __init__(self, root: Group) -> None:
        self.running: list[tuple[Scope, Group]] = [(None, root)]

    def add_all(self, ops: list[Vertex]) -> None:
        rules: list[tuple[Any, Vertex]] = []  # of a pass, whose own scope shows only at its end
        for vertex in ops:
            scope = vertex.node.scope  # type: ignore[union-attr]
            if scope and isinstance(scope[0], Derivative):
                self._add_pass(rules, scope[1]).owner.append(scope[0])
                self._children(scope[1])[-1].children.append(vertex)
            elif rule := _rule_scope(scope):
                rules.append((rule, vertex))
                continue
            else:
                if rules:
                    self._add_pass(rules, scope)
                self._children(scope).append(vertex)
            rules = []
        if rules:
            self._add_pass(rules, None)

    def _children(self, scope: Scope) -> list[Any]:
        """The list that the next op of ``scope`` goes in."""
        if scope is self.running[-1][0]:
            return self.running[-1][1].children
        calls = []
        while scope is not None and not isinstance(scope[0], Node):
            calls.append(scope)
            scope = scope[1]
        for depth, entered in enumerate(reversed(calls), 1):
            if depth >= len(self.running) or self.running[depth][0] is not entered:
                owner = entered[0]
                if isinstance(owner, str):
                    call = Group("function", owner)
                else:
                    call = Group("module", type(owner).__name__, owner=owner)
                self.running[depth - 1][1].children.append(call)
                self.running[depth:] = [(entered, call)]
        del self.running[len(calls) + 1 :]
        return self.running[-1][1].children

    def _add_pass(self, rules: list[tuple[Any, Vertex]], scope: Scope) -> Group:
        siblings = self._children(scope)
        if not rules and siblings and siblings[-1].kind == "pass":
            return siblings[-1]  # a further gradient of the same pass
        siblings.append(backward := Group("pass", "backward pass", owner=[]))
        # The rules of the ops within a function such as ``cross_entropy`` share a group.
        keyed = [(_outermost_function(rule[1]) or rule, vertex) for rule, vertex in rules]
        for _, run in itertools.groupby(keyed, lambda pair: id(pair[0])):
            (owner, _), vertices = (pairs := list(run))[0][0], [vertex for _, vertex in pairs]
            label = owner if isinstance(owner, str) else owner.op.name
            backward.children.append(Group("rule", f"∂ {label}", vertices))
        return backward


def _rule_scope(scope: Scope) -> Scope:
    """The scope of the derivative rule that was running, if any."""
    while scope is not None and not isinstance(scope[0], Node):
        scope = scope[1]
    return scope


def _outermost_function(scope: Scope) -> Scope:
    """The scope of the outermost composite function that is running within the nearest rule."""
    found = None
    while scope is not None and not isinstance(scope[0], Node):
        found, scope = scope if isinstance(scope[0], str) else found, scope[1]
    return found


def _library_calls(items: list[Any]) -> list[Item]:
    """Ops that ran at one instruction of the user's are one call, or else a loop's turns."""
    found: list[Item] = []
    for place, group in itertools.groupby(
        items, lambda i: i.kind in ("op", "function") and i.place
    ):
        run: list[Any] = [_unwrapped(item) for item in group]
        if len(run) > 1 and place and place.callee:
            are_unlike = len({item.label for item in run}) > 1  # as those of log_prob are
            custom = [
                item.label for item in run if item.kind == "op" and item.op.family == "custom"
            ]
            if are_unlike or run[0].label == "getitem":  # the pieces that split gives
                run = [Group("function", custom[0] if len(custom) == 1 else place.callee, run)]
        found += run
    return found


def _unwrapped(item: Any) -> Item:
    """A function that does nothing but call the op of the same name is that op."""
    while item.kind == "function" and [child.label for child in item.children] == [item.label]:
        item = item.children[0]
    return item
