"""The shortcut for a whole backward pass. A recorded one also makes the nodes of its own ops."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any
from weakref import ref

import numpy as np

from tinygrad_mlp.compiler.shortcuts.extension import Repetition
from tinygrad_mlp.compiler.shortcuts.routines import Ref
from tinygrad_mlp.core.backward import ancestors
from tinygrad_mlp.core.node import RELEASED, RETAINED, Node, Visited, latest_pass, release_previous
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.lazy.links import NodeGradients
from tinygrad_mlp.lazy.replayer import Replayer
from tinygrad_mlp.lazy.samples import SamplePass
from tinygrad_mlp.ops.elementwise import pow_
from tinygrad_mlp.ops.op import Array


def for_pass(sample: SamplePass) -> Callable[..., Any] | None:
    """``shortcut(stretch, outputs, gradients, targets)``, which stands for ``run_pass``."""
    if not sample.is_repeatable():
        return None
    r = _Pass(sample)
    r.match_graph()
    return r.returning(r.results())


class _Pass(Repetition):
    def __init__(self, sample: SamplePass) -> None:
        super().__init__(sample.span, 4)
        self._pass, self._wanted, self._kind = sample, set(sample.order), sample.kind

    # Checking that the graph is the sample's

    def match_graph(self) -> None:
        sample, targets = self._pass, self.arguments[3]
        self._match_roots()
        oldest = min(node.order for node in sample.targets) if sample.targets else 0
        reached = ancestors(sample.seeds, oldest)
        for node in reached:
            self._match_node(node)
        if sample.targets:
            self.equal(targets, self.call(set, self.pack(*map(self.nodes.get, sample.targets))))
            first = self.call(min, self.pack(*map(self._age, sample.targets)))
        inside = {*reached}
        for node in [node for node in self.nodes if node and node not in inside]:
            self.holds(self.nodes[node], Node, requires_grad=node.requires_grad)
            if node.requires_grad:
                self.same(self.call(operator.lt, self._age(node), first), True)
            elif self._kind.create_graph:  # or its name might be handed on
                self.equal(self.field(self.nodes[node], Node, "name"), node.name)
        # The nodes that the stretch has made differ in their values, and are as old as their slots.
        others = [self.nodes[node] for node in reached if not self.is_result(node.value)]
        self.equal(self.call(len, self.call(set, self.pack(*others))), len(others))
        older = [self._age(node) for node in reached if node.op and not self.is_result(node.value)]
        for younger, elder in itertools.pairwise(older):
            self.same(self.call(operator.gt, younger, elder), True)

    def _age(self, node: Node) -> Ref:
        return self.field(self.nodes[node], Node, "order")

    def _match_roots(self) -> None:
        _, outputs, gradients, _ = self.arguments
        self.equal(self.call(len, outputs), len(self._pass.seeds))
        for i, (root, seed) in enumerate(self._pass.seeds.items()):
            output, gradient = self.item(outputs, i), self.item(gradients, i)
            self.nodes[root] = self.field(output, Tensor, "_node")
            self.alike(self.field(output, Tensor, "_array"), seed)
            if self._pass.gradients[i] is None:  # so the seed is a constant
                self.same(gradient, None)
                continue
            self._note(self.array_of(gradient, seed), seed)
            if self._kind.create_graph:
                self.holds(gradient, Tensor, _node=None)

    def _match_array(self, array: Ref, sample: Array) -> None:
        self._note(self.operand(array, sample), sample)

    def _note(self, array: Ref, sample: Array) -> None:
        self.note(array, sample)
        # What a recorded rule makes of a plain number, it makes with no op: a constant.
        if isinstance(sample, np.generic) and self._kind.create_graph:
            self.equal(array, sample)

    def _match_node(self, sample: Node) -> None:
        node = self.nodes[sample]
        state = {"op": sample.op, "retains_grad": sample.retains_grad, "requires_grad": True}
        if sample.hooks is None:
            state["hooks"] = None
        elif sample in self._wanted:
            self.equal(self.field(node, Node, "hooks"), {})
        self.holds(node, Node, **state)
        if sample.op is None:
            return
        parents, is_own = self.field(node, Node, "parents"), self.is_result(sample.value)
        if not is_own:
            self.equal(self.call(len, parents), len(sample.parents))
        if sample in self._wanted or is_own:
            self.differs(self.field(node, Node, "last_pass"), RELEASED)
            self._match_array(self.field(node, Node, "value"), sample.value)
        if sample in self._wanted and (self._kind.create_graph or not is_own):
            self._match_operands(sample)  # which a value of the stretch would imply
        for i, parent in enumerate(sample.parents):
            if parent in self.nodes:
                self.same(self.item(parents, i), self.nodes[parent])
            else:
                self.nodes[parent] = self.item(parents, i)

    def _match_operands(self, sample: Node) -> None:
        node = self.nodes[sample]
        self.equal(self.field(node, Node, "params"), sample.params)
        args = self.field(node, Node, "args")
        for i, x in enumerate(sample.args):
            self._match_array(self.item(args, i), x)
            if sample.op is pow_ and isinstance(x, np.generic):  # which a program may know
                self.equal(self._arrays[id(x)], x)

    # Making what the pass made

    def results(self) -> Ref:
        sample, end = self._pass, self.sample.tip
        self.make_nodes(sample.results.values(), Replayer.watch_pass)
        found = [self.pack(self.nodes[node], self.result(g)) for node, g in sample.results.items()]
        results = self.call(dict, self.pack(*found))
        nodes = [self.nodes[node] for node in sample.order if node.op is not None]
        marks: dict[str, Any] = {"last_pass": RETAINED}
        if not self._kind.kept:
            previous, marks["last_pass"] = self.call(latest_pass), self._visited(nodes)
        if self._kind.shown:
            ages = self.pack(*[self.field(node, Node, "order") for node in nodes])
            marks["_gradient"] = self.call(NodeGradients, self.stretch, end.first, ages)
        self.commit(end, self.position)
        for node in nodes:
            self.put(node, Node, **marks)
        if not self._kind.kept:
            self.call(release_previous, previous, marks["last_pass"], self._kind.shown)
        return results

    def _visited(self, nodes: list[Ref]) -> Ref:
        held = [self.call(ref, node) for node in nodes]
        self.untrack(*held)
        return self.call(Visited, self.pack(*held))
