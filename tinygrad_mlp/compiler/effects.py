"""What a recorded call read and wrote, told in terms of places that a later call will have too.

The places are, in order: the leaves of the arguments; the tensors that Python's state leads to;
and the ``.grad`` of those tensors whose gradient the call looked at.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from tinygrad_mlp.compiler.capture.arrays import TracedArray
from tinygrad_mlp.compiler.capture.recording import Recording, Refusal, is_array
from tinygrad_mlp.compiler.capture.state import PLAIN, State, TensorFacts
from tinygrad_mlp.compiler.executable import Output
from tinygrad_mlp.compiler.history import History
from tinygrad_mlp.core import tree
from tinygrad_mlp.core.tensor import Tensor


class Result(NamedTuple):
    """How to make one leaf of what the function returns."""

    kind: Literal["tensor", "array", "item", "place", "grad", "again", "constant"]
    #: Which new array, place or earlier leaf; or the constant itself.
    which: Any
    history: History | None = None


def signature(tensors: Sequence[Any], facts: Any = TensorFacts.of) -> list[Any]:
    """What each place holds, and which is the first place to hold the same tensor."""
    first: dict[int, int] = {}
    return [
        (facts(x), first.setdefault(id(x), i)) if isinstance(x, Tensor) else None
        for i, x in enumerate(tensors)
    ]


class Effects:
    """The inputs and outputs of a call. The table's slots are numbered as those are, in turn."""

    def __init__(self, recording: Recording, state: State) -> None:
        self.fixed = [tensor for tensor, _ in state.tensors.values()]
        tensors = [*recording.arguments, *self.fixed]
        owners = {
            x._node: i for i, x in reversed(list(enumerate(tensors))) if isinstance(x, Tensor)
        }
        grads = {owners[node]: use for node, use in recording.grads.items() if node in owners}
        if any(node not in owners and node.order < recording.start for node in recording.grads):
            raise Refusal(
                "it uses the gradient of a tensor that it reaches in a way we cannot follow"
            )
        #: The places whose ``.grad`` is a place too.
        self.grad_readers = [owner for owner, (_, read) in grads.items() if read]
        tensors += [grads[owner][0] for owner in self.grad_readers]
        before = {**dict(state.tensors.values()), **recording.facts}
        self.signature = signature(tensors, lambda x: before.get(x) or TensorFacts.of(x))
        self._places = {
            x: i for i, x in reversed(list(enumerate(tensors))) if isinstance(x, Tensor)
        }
        self.outputs: list[Output] = []
        self._recording = recording

        #: The places whose ``requires_grad`` the call sets.
        self.flags = {
            self._places[x]: x.requires_grad
            for x in before
            if x.requires_grad != before[x].requires_grad
        }
        for x, facts in before.items():
            now = TensorFacts.of(x)
            if (
                x._node and x._node.op and x._node.order > recording.start
            ) or now.hooks != facts.hooks:
                raise Refusal("it adds history or a hook to a tensor that outlives the call")

        #: For each place that is written: the tensor's slot, and whether it is ``.data = ...``.
        self.writes = {}
        for old, x in recording.written.items():
            place = self._place_of(x)
            if place < len(recording.leaves) and is_array(recording.leaves[place]):
                raise Refusal("it writes to an array that was passed to it")
            self.writes[place] = x in recording.rebound
            self.outputs.append(Output(recording.value_of(x), True, old))
        #: For each place whose ``.grad`` is replaced: the output that replaces it, or None.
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
        self.results = [self._result(i, leaf) for i, leaf in enumerate(leaves)]
        self.form = tree.map_leaves(lambda _: None, recording.traced_result)

        self.inputs = list(recording.inputs)
        live = {setting.tensor: setting for setting in recording.settings}
        #: The slot of each place that is read, and of each live setting.
        self.reads, self.settings = {}, []
        for slot, x in enumerate(recording.inputs.values()):
            if x in live:
                self.settings.append((live[x].settings, live[x].key, slot))
            else:
                self.reads[self._place_of(x)] = slot
        self.actions = recording.actions

        count = len(recording.leaves)
        unusual = {*self.writes, *grads, *self.flags}
        unusual |= {entry[1] for i, entry in enumerate(self.signature) if entry and entry[1] != i}
        #: The arguments that are no more than their values.
        self.plain = {
            i: type(leaf)
            for i, (leaf, x) in enumerate(zip(recording.leaves, tensors[:count], strict=True))
            if i in self.reads and i not in unusual and x._node is None
        }
        del self._recording, self._places, self._grad_owners

    def _place_of(self, x: Tensor) -> int:
        if x not in self._places:
            raise Refusal(
                f"it uses a tensor of shape {x.shape} that it reaches in a way we cannot follow"
            )
        return self._places[x]

    def _new_grad(self, grad: Tensor | None) -> int | None:
        if grad is None:
            return None
        if grad.requires_grad or grad in self._places:
            raise Refusal(
                "it leaves a .grad that has a history, or that is shared with another tensor"
            )
        self.outputs.append(Output(self._recording.value_of(grad), True))
        return len(self.outputs) - 1

    def _new_array(self, x: Tensor) -> int:
        self.returned.append(len(self.outputs))
        self.outputs.append(Output(self._recording.value_of(x)))
        return len(self.returned) - 1

    def _result(self, position: int, leaf: Any) -> Result:
        recording = self._recording
        if recording.item is not None:
            return Result("item", self._new_array(recording.item))
        if self._leaves.setdefault(id(leaf), position) != position:
            return Result("again", self._leaves[id(leaf)])
        if type(leaf) is TracedArray:
            place = self._places.get(leaf.tensor)
            return (
                Result("array", self._new_array(leaf.tensor))
                if place is None
                else Result("place", place)
            )
        if isinstance(leaf, PLAIN):
            return Result("constant", leaf)
        if not isinstance(leaf, Tensor):
            raise Refusal(
                f"it returns a {type(leaf).__name__} (return tensors, in lists, tuples or dicts)"
            )
        if leaf in self._places or leaf in self._grad_owners:
            return (
                Result("grad", self._grad_owners[leaf])
                if leaf in self._grad_owners
                else Result("place", self._places[leaf])
            )
        node = leaf._node
        if node is None or not (node.requires_grad or node.name or node.grad is not None):
            return Result("tensor", self._new_array(leaf))
        if node.op is None or node.hooks or node.retains_grad:
            raise Refusal("it returns a new leaf, or a tensor with a hook or a retained gradient")
        return Result("tensor", self._new_array(leaf), History(recording, leaf, self._places))


def _same_memory(old: Tensor | None, new: Tensor | None) -> bool:
    if old is None or new is None or old._alias is None or new._alias is None:
        return old is new
    return old._alias.storage is new._alias.storage and old._alias.path is new._alias.path
