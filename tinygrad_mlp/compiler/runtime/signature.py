"""The inputs and outputs of a traced call, in a form that holds for later calls too.

A *source* says where a call gets a tensor from. Sources are numbered: first the leaves of the
arguments, then the tensors that the function reaches by itself, and last the ``.grad`` of those
tensors whose gradient it reads.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.frontend.allowed import IMMUTABLE
from tinygrad_mlp.compiler.frontend.arguments import is_array
from tinygrad_mlp.compiler.frontend.arrays import TracedArray
from tinygrad_mlp.compiler.frontend.facts import TensorFacts
from tinygrad_mlp.compiler.frontend.recording import Recording
from tinygrad_mlp.compiler.frontend.refusal import Refusal
from tinygrad_mlp.compiler.runtime.differentiation import Compiler, ResultOp
from tinygrad_mlp.compiler.runtime.executable import Output
from tinygrad_mlp.core.modes import grad_enabled
from tinygrad_mlp.core.storage import links
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.interop.graph_array import GraphArray, unwrapped
from tinygrad_mlp.ops.elementwise import detach
from tinygrad_mlp.support import tree
from tinygrad_mlp.trace.steps import Value


class Result(NamedTuple):
    """How to make one leaf of what the function returns."""

    kind: Literal["tensor", "leaf", "array", "item", "source", "view", "grad", "again", "constant"]
    #: Which new array, source or earlier leaf; or the constant itself.
    which: Any


def describe(tensors: Sequence[Any], facts: Any = TensorFacts.of) -> list[Any]:
    """What each source holds, and which is the first source to hold the same tensor."""
    first: dict[int, int] = {}
    return [
        (facts(x), first.setdefault(id(x), i)) if isinstance(x, Tensor) else None
        for i, x in enumerate(tensors)
    ]


class Signature:
    """What a call reads, writes and returns. Its inputs, then its outputs, have a slot each."""

    def __init__(self, recording: Recording, compile: Compiler) -> None:
        self._recording, state = recording, recording.state
        self.actions = recording.actions
        #: The flags to set after each call, with their values.
        self.switches = recording.switches
        self.outputs: list[Output] = []
        #: The tensors that the function reaches by itself, such as parameters.
        self.captured = [tensor for tensor, _ in state.tensors.values()]
        #: Those of them that share memory which is written to, and how they share it.
        self.aliases = recording.derive_views(self.captured)
        self.captured = [*dict.fromkeys([*self.captured, *self.aliases])]

        tensors: list[Any] = [*recording.arguments, *self.captured]
        grads = self._grads_used(tensors)
        #: The sources whose ``.grad`` is a source too.
        self.grad_readers = [owner for owner, (_, read) in grads.items() if read]
        tensors += [grads[owner][0] for owner in self.grad_readers]
        before = {**dict(state.tensors.values()), **recording.facts}
        #: What each source must hold. See ``describe``.
        self.forms = describe(tensors, lambda x: before.get(x) or TensorFacts.of(x))
        self._sources = _first_sources(tensors)
        #: The sources whose ``requires_grad`` the call sets.
        self.flags = {self._sources[x]: x.requires_grad for x in recording.flipped}
        for x, facts in before.items():
            has_new_history = x._node and x._node.op and x._node.order > recording.trace.start
            if has_new_history or TensorFacts.of(x)[-2:] != (facts.name, facts.hooks):
                raise Refusal(
                    "it adds history, a name or a hook to a tensor that outlives the call"
                )

        #: For each source that is written: whether that is by ``.data = ...``.
        self.writes = dict(itertools.starmap(self._write, recording.trace.written.items()))
        #: For each source whose ``.grad`` is replaced: the output that replaces it, or None.
        self.new_grads = {
            owner: self._new_grad(tensors[owner]._node.grad)
            for owner, (old, read) in grads.items()
            if not (read and _same_memory(old, tensors[owner]._node.grad))
        }
        self._grad_owners = {tensors[owner]._node.grad: owner for owner in grads}
        #: The outputs that need new memory on each call.
        self.returned: list[int] = []
        self._leaves: dict[int, int] = {}
        leaves = tree.leaves(recording.traced_result)
        #: The positions of the results that act as arrays.
        self.graph_arrays = [i for i, leaf in enumerate(leaves) if type(leaf) is GraphArray]
        leaves = list(map(unwrapped, leaves))
        self.results = list(itertools.starmap(self._result, enumerate(leaves)))
        self._add_result_ops(leaves, compile)
        #: The sources that Python needs after a run, to make a result or to rebind ``.data``.
        self.needed_as_tensors = {
            *(which for kind, which in self.results if kind == "source"),
            *(which[0] for kind, which in self.results if kind == "view"),
            *(source for result_op in self.result_ops.values() for source in result_op.sources),
            *(source for source, rebinds in self.writes.items() if rebinds),
        }
        #: The result's containers, with None for each leaf.
        self.structure = tree.map_leaves(lambda _: None, recording.traced_result)

        self.inputs = list(recording.trace.inputs)
        live = {setting.tensor: setting for setting in recording.settings}
        slots = list(enumerate(recording.trace.inputs.values()))
        #: The slot of each source that is read, and of each live setting.
        self.reads = {self._source_of(x): slot for slot, x in slots if x not in live}
        self.settings = [(*live[x][:3], slot) for slot, x in slots if x in live]
        special = {*self.writes, *grads, *self.flags}
        special |= {entry[1] for entry in self.forms[len(recording.leaves) :] if entry}
        #: The arguments of which only the values are used: they have no node, and are not written.
        self.plain = [
            source
            for source, entry in enumerate(self.forms[: len(recording.leaves)])
            if entry and entry[1] not in special and tensors[source]._node is None
        ]
        del self._recording, self._sources, self._grad_owners

    def _grads_used(self, tensors: list[Any]) -> dict[int, tuple[Tensor | None, bool]]:
        """``Recording.grads`` by source. Tensors made within the call do not matter."""
        owners = {x._node: source for x, source in _first_sources(tensors).items()}
        used = self._recording.grads
        if any(node not in owners and node.order < self._recording.trace.start for node in used):
            raise Refusal("it uses the gradient of a tensor that it finds in a hidden way")
        grads = [x for node, (old, _) in used.items() for x in (old, node.grad)]
        if any(isinstance(x, Tensor) and vars(x) for x in grads):
            raise Refusal("it uses a .grad that has an attribute")
        return {owners[node]: use for node, use in used.items() if node in owners}

    def _write(self, old: Value, x: Tensor) -> tuple[int, bool]:
        source, recording = self._source_of(x), self._recording
        if source < len(recording.leaves) and is_array(recording.leaves[source]):
            raise Refusal("it writes to an array that was passed to it")
        if x in recording.trace.rebound and x._alias and len(x._alias.storage.tensors()) > 1:
            raise Refusal("it makes one tensor share the memory of another")
        self.outputs.append(Output(recording.final[old], True, old))
        return source, x in recording.trace.rebound

    def _source_of(self, x: Tensor) -> int:
        if x not in self._sources:
            raise Refusal(f"it uses a tensor of shape {x.shape} that it finds in a hidden way")
        return self._sources[x]

    def _new_grad(self, grad: Tensor | None) -> int | None:
        if grad is None:
            return None
        if grad.requires_grad or grad in self._sources:
            raise Refusal(
                "it leaves a .grad that has a history, or that is shared with another tensor"
            )
        self.outputs.append(Output(self._recording.trace.value_of(grad), True))
        return len(self.outputs) - 1

    def _new_array(self, x: Tensor | Value) -> int:
        self.returned.append(len(self.outputs))
        self.outputs.append(
            Output(x if isinstance(x, Value) else self._recording.trace.value_of(x))
        )
        return len(self.returned) - 1

    def _result(self, position: int, leaf: Any) -> Result:
        recording = self._recording
        if recording.item is not None:
            return Result("item", self._new_array(recording.item))
        if self._leaves.setdefault(id(leaf), position) != position:
            return Result("again", self._leaves[id(leaf)])
        if type(leaf) is TracedArray:
            if not isinstance(leaf.array, np.ndarray):
                raise Refusal("it returns a DataFrame")
            source = self._sources.get(leaf.tensor)
            return (
                Result("array", self._new_array(leaf.tensor))
                if source is None
                else Result("source", source)
            )
        if type(leaf) in IMMUTABLE:
            return Result("constant", leaf)
        if not isinstance(leaf, Tensor):
            raise Refusal(
                f"it returns a {type(leaf).__name__} (return tensors, in lists, tuples or dicts)"
            )
        if leaf in self._sources or leaf in self._grad_owners:
            return (
                Result("grad", self._grad_owners[leaf])
                if leaf in self._grad_owners
                else Result("source", self._sources[leaf])
            )
        node = leaf._node
        if vars(leaf) or (
            node and (node.hooks or node.grad is not None or (node.op and node.retains_grad))
        ):
            raise Refusal("it returns a new tensor that has an attribute, a hook or a gradient")
        if view := self._as_view(leaf):
            return Result("view", view)
        if node is not None and node.op is None:
            return Result("leaf", (self._new_array(leaf), node.requires_grad, node.name))
        return Result("tensor", self._new_array(leaf))

    def _as_view(self, leaf: Tensor) -> tuple[int, list[Any]] | None:
        """The source whose memory ``leaf`` shares, and the view ops that lead from there to it."""
        if leaf._alias is None or leaf.name:
            return None
        storage, path, base = leaf._alias
        for member, alias in storage.tensors():
            views = links(path, alias.path)
            leads_there = len(views) + len(links(alias.path)) == len(links(path))
            if member in self._sources and leads_there:
                attached = leaf.requires_grad == member.requires_grad and base is member
                if leaf.requires_grad and not (attached and grad_enabled.get()):
                    continue
                # An index may be another on each call, so it is an output too.
                steps = [(op, [*map(self._new_array, at)], params) for op, at, params in views]
                return self._sources[member], steps if attached else [(detach, [], {}), *steps]
        return None

    def _add_result_ops(self, leaves: list[Any], compile: Compiler) -> None:
        """Add one for each result that requires grad, oldest first: one may depend on another."""
        made = {
            result.which: leaf
            for result, leaf in zip(self.results, leaves, strict=True)
            if result.kind == "tensor" and leaf.requires_grad
        }
        #: The op of each new array that requires grad.
        self.result_ops: dict[int, ResultOp] = {}
        earlier: dict[Value, int] = {}
        for which in sorted(made, key=lambda which: made[which]._node.order):
            result_op = ResultOp(self._recording, made[which], self._sources, earlier, compile)
            self.result_ops[which], earlier[result_op.value] = result_op, which
        if self._recording.trace.hands_out_factors(list(earlier)):
            raise Refusal("it returns what eigh or svd gave, for the caller to differentiate")


def _first_sources(tensors: list[Any]) -> dict[Tensor, int]:
    return {x: i for i, x in reversed(list(enumerate(tensors))) if isinstance(x, Tensor)}


def _same_memory(old: Tensor | None, new: Tensor | None) -> bool:
    if old is None or new is None or old._alias is None or new._alias is None:
        return old is new
    return old._alias.storage is new._alias.storage and old._alias.path is new._alias.path
