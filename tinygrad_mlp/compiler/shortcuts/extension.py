"""Routines that take a stretch from one entry to a later one."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any
from weakref import ref

import numpy as np

from tinygrad_mlp.compiler.shortcuts.routines import Ref, Routine
from tinygrad_mlp.core.modes import Scope, current_scope
from tinygrad_mlp.core.node import Node, Spec, clock
from tinygrad_mlp.core.pending import Layout, Pending, computed
from tinygrad_mlp.core.scopes import Derivative
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.lazy.entries import Entry
from tinygrad_mlp.lazy.keeper import Keeper
from tinygrad_mlp.lazy.samples import Span
from tinygrad_mlp.lazy.stretch import Stretch
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.support.callsite import user_frame, user_position


class Extension(Routine):
    """Its first argument is a stretch at ``start``. The ``sample`` has gone on from there.

    All checks come before ``commit``, which is the first step to change anything.
    """

    def __init__(self, sample: Stretch, start: Entry, arguments: int) -> None:
        super().__init__(arguments)
        self.in_this_thread()
        self.sample, self._start, self.stretch = sample, start, self.arguments[0]
        #: The first new slot.
        self.first = start.end
        self._values = self.field(self.stretch, Stretch, "values")
        self._inputs: dict[int, Ref] = {}
        self._results: dict[int, Ref] = {}
        # In a long graph, the collector's walks would take as long as all the rest.
        self._acyclic: list[Ref] = []

    def is_result(self, sample: Array) -> bool:
        """Whether an array of the sample is made by its stretch."""
        return type(sample) is Pending and sample.stretch is self.sample

    def operand(self, array: Ref, sample: Array) -> Ref:
        """Check that an array has the part that ``sample`` had. Give it, computed if an input."""
        if self.is_result(sample):  # each result of each entry has a layout of its own
            self.holds(array, Pending, stretch=self.stretch, flags=sample.flags)
            return array
        if type(sample) is Spec:
            self.equal(array, sample)
            return array
        sample = computed(sample)
        array = self.unless(self.type_of(array), type(sample), array, _input, array, self.stretch)
        slot = self.sample.slots.get(id(sample))
        if slot is not None and (slot < self.first or slot in self._inputs):
            self.same(array, self._inputs.get(slot) or self.item(self._values, slot))
            return array
        if sample.ndim:
            self.like(array, sample)
        else:  # an array or a scalar
            self.alike(array, sample)
        if slot is not None:
            self._inputs[slot] = array
        return array

    def array_of(self, tensor: Ref, sample: Array) -> Ref:
        """The same for the values of a tensor, which later writes to it must not reach."""
        array = self.field(tensor, Tensor, "_array")
        if not self.is_result(sample):
            array = self.unless(self.field(tensor, Tensor, "_alias"), None, array, keep, tensor)
        return self.operand(array, sample)

    def alike(self, array: Ref, sample: Array) -> None:
        """Check only the dtype and the shape, of any kind of array."""
        self.differs(array, None)
        self.equal(self.call(_KIND, array), _KIND(sample))

    def number(self, number: Ref, sample: np.generic) -> Ref:
        """A Python number as the new input that ``sample`` was."""
        scalar = self.call(type(sample), number)
        return self._inputs.setdefault(self.sample.slots[id(sample)], scalar)

    def pending(self, slot: int, layout: Layout) -> Ref:
        """What stands for a new result."""
        if slot not in self._results:
            fields = {"shape": layout.shape, "dtype": layout.dtype, "flags": layout, "array": None}
            self._results[slot] = self.new(Pending, stretch=self.stretch, slot=slot, **fields)
        return self._results[slot]

    def node(self, op: Op | None, parents: list[Any], args: list[Any], **fields: Any) -> Ref:
        """A new node, the youngest so far."""
        fields |= {"parents": self.pack(*parents), "args": self.pack(*args)}
        self._acyclic.append(fields["args"])
        return self.new(Node, **_blank(op) | fields | {"order": self.call(next, clock)})

    def tensor(self, array: Ref, node: Ref | None) -> Ref:
        """As ``wrap``."""
        return self.new(Tensor, _array=array, _node=node, _alias=None)

    def user_position(self, caller: Callable[..., Any]) -> Ref:
        """Seen from ``caller``, the user's code will likely be as far up the stack as it is now."""
        (frame, depth), here = user_frame(), sys._getframe()
        while here.f_code is not caller.__code__ and here.f_back:
            here, depth = here.f_back, depth - 1
        found = self.attempt(ValueError, sys._getframe, max(depth, 0))
        code = self.attribute(found, "f_code")
        usual = self.pack(code, self.attribute(found, "f_lasti"))
        return self.unless(code, frame.f_code, usual, user_position)

    def commit(self, end: Entry, position: Any = None) -> None:
        """Add the entries up to ``end``. The sample's other new inputs are constants.

        From the last check on nothing is allocated, so no finaliser or signal can come between.
        """
        added: list[Any] = [None] * (end.end - self.first)
        entries = end.path(self._start)
        for entry in entries:
            for slot in range(entry.previous.end, entry.first):  # type: ignore[union-attr]
                added[slot - self.first] = self._inputs.get(slot, self.sample.values[slot])
        inputs = {slot: x for slot, x in enumerate(added, self.first) if x is not None}
        addresses = {slot: self.call(id, x) for slot, x in inputs.items()}
        held = {slot: self.call(ref, x) for slot, x in self._results.items()}
        self.untrack(*self._acyclic, *self._results.values(), *held.values())
        values = self.pack(*added) if inputs else tuple(added)
        self.holds(self.stretch, Stretch, tip=self._start)
        self.holds(self.field(self.stretch, Stretch, "replayer"), Keeper, stretch=self.stretch)
        self.put(self.stretch, Stretch, tip=end)
        self.call(list.extend, self._values, values)
        self._fill("slots", {address: slot for slot, address in addresses.items()})
        self._fill("pendings", held)
        self._fill("fallible", {entry: position for entry in entries if entry.fallible})

    def _fill(self, name: str, items: dict[Any, Any]) -> None:
        holder = items and self.field(self.stretch, Stretch, name)
        for key, value in items.items():
            self.set_item(holder, key, value)


class Repetition(Extension):
    """Makes what some code of ours made in the sample: ops, their nodes, and the results."""

    def __init__(self, span: Span, arguments: int) -> None:
        super().__init__(span.stretch, span.start, arguments)
        self._span = span
        #: What stands for each of the sample's nodes; and, by their ids, for arrays and scopes.
        self.nodes: dict[Node | None, Any] = {None: None}
        self._arrays: dict[int, Ref] = {}
        self._scopes: dict[int, Ref] = {}
        self.position: Ref | None = None

    def note(self, array: Ref, sample: Array) -> None:
        """``array`` has been checked, and takes the place of ``sample``."""
        self._arrays[self._identity(sample)] = array

    def make_nodes(self, results: Iterable[Tensor | None], caller: Callable[..., Any]) -> None:
        """Make the nodes behind the results."""
        made, entries = self._span.nodes_behind(results), self._span.entries()
        if made or any(entry.fallible for entry in entries):
            self.position = self.user_position(caller)
        for node in made:
            parents, args = [self.nodes[x] for x in node.parents], [*map(self._array, node.args)]
            fields = {"value": self._array(node.value), "scope": self._scope(node.scope)}
            self.nodes[node] = self.node(
                node.op, parents, args, params=node.params, position=self.position, **fields
            )

    def result(self, sample: Tensor) -> Ref:
        """A new tensor in the place of one."""
        return self.tensor(self._array(sample._array), self.nodes[sample._node])

    def _identity(self, sample: Array) -> int:
        return id(sample if self.is_result(sample) else computed(sample))

    def _array(self, sample: Array) -> Any:
        if self._span.has_made(sample):
            return self.pending(sample.slot, sample.flags)
        if self.is_result(sample):
            return self._arrays[id(sample)]
        return self._arrays.get(self._identity(sample), sample)

    def _scope(self, sample: Scope) -> Ref:
        if id(sample) not in self._scopes:
            owner = sample and sample[0]
            if sample is self._span.scope or sample is None:
                scope = self.call(current_scope.get)
            elif type(owner) is Node:  # whose rule this is
                scope = self.pack(self.nodes[owner], self.field(self.nodes[owner], Node, "scope"))
            elif type(owner) is Derivative:
                roots = self.pack(*map(self.nodes.get, owner.of))
                owner = self.call(Derivative, roots, self.nodes[owner.by])
                scope = self.pack(owner, self._scope(sample[1]))
            else:
                scope = self.pack(owner, self._scope(sample[1]))
            self._scopes[id(sample)] = scope
        return self._scopes[id(sample)]


_KIND = operator.attrgetter("dtype", "shape")


def _input(array: Array, stretch: Stretch) -> Array:
    """An array's values, if it can be an input of the stretch."""
    if type(array) is Pending:
        return None if array.stretch is stretch else array.get()
    return array if isinstance(array, np.ndarray | np.generic) else None


@functools.cache
def _blank(op: Op | None) -> dict[str, Any]:
    node = Node(op)
    names = [name for name in Node.__slots__ if hasattr(node, name) and name != "__weakref__"]
    return {name: getattr(node, name) for name in names}
