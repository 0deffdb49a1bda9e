"""One run of consecutive ops, up to the point where Python needs a value.

Its inputs are never written to, so any of its values can be computed at any later time. Native code
stores only those that are likely to be read. NumPy works out the others if they ever are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from weakref import ref

import numpy as np

from tinygrad_mlp.core.node import Node, Spec
from tinygrad_mlp.core.pending import SMALL, Layout, Pending
from tinygrad_mlp.core.storage import leave_if_alone, viewable
from tinygrad_mlp.lazy.entries import Entry, Operand
from tinygrad_mlp.ops.elementwise import pow_
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.support.callsite import Position, Site

_new = object.__new__


class Stretch:
    """The arrays that go with a path in the tree, which ends at ``tip``."""

    __slots__ = (
        "__weakref__",
        "_makers",
        "deferred",
        "fallible",
        "leaves",
        "pendings",
        "rehearsed",
        "replayer",
        "root",
        "slots",
        "tip",
        "values",
        "writes",
    )

    def __init__(self, replayer: Any, root: Entry) -> None:
        #: None once the stretch has ended.
        self.replayer = replayer
        self.root = self.tip = root
        #: The array in each slot, or None.
        self.values: list[Any] = []
        #: The slot of each input, by its id.
        self.slots: dict[int, int] = {}
        self.pendings: dict[int, ref[Pending]] = {}
        self._makers: tuple[Entry, dict[int, Entry]] | None = None
        #: Whether the arithmetic is being put off. If not, the stretch is only being counted.
        self.deferred = True
        #: Whether NumPy has computed some of it all the same, to learn the shapes of new ops.
        self.rehearsed = False
        #: The user's line of each op that may fail.
        self.fallible: dict[Entry, Position] = {}
        #: The leaves that a backward pass has reached since then.
        self.leaves: Sequence[Node] = ()
        #: And the writes since then: when, what was there, and each tensor on it with its node.
        self.writes: Sequence[tuple[int, Any, list[tuple[ref[Any], Node | None]]]] = ()

    # Recording

    def extend_key(self, key: list[Any], op: Op | None, args: list[Array]) -> None:
        """Add what tells these operands from others. Those from outside become inputs."""
        values, slots = self.values, self.slots
        if op is pow_ and _is_simple_exponent(args[1]):
            key.append((args[1],))
            args = args[:1]
        for x in args:
            if type(x) is Pending:
                if x.stretch is self:
                    key.append(x.slot)
                    continue
                x = x.get()
            if (address := id(x)) in slots:
                key.append(slots[address])
            elif type(x) is Spec:
                key.append(x)
            else:
                slots[address] = len(values)
                values.append(x)
                key += x.dtype, x.shape, x.strides

    def operands(self, op: Op | None, args: Iterable[Array]) -> list[Operand]:
        """Where to find operands that ``extend_key`` has seen."""
        found: list[Operand] = []
        for x in args:
            if type(x) is Spec or (op is pow_ and found and _is_simple_exponent(x)):
                found.append((x,))
            elif type(x) is Pending and x.stretch is self:
                found.append(x.slot)
            else:
                found.append(self.slots[id(x.array if type(x) is Pending else x)])
        return found

    def has_used(self, x: Array) -> bool:
        """Whether an array is an operand or a result of one of the entries so far."""
        if type(x) is Pending and x.stretch is self:
            return True
        end = self.tip.end
        return self.slots.get(id(x.array if type(x) is Pending else x), end) < end

    def arguments(self, entry: Entry) -> list[Array]:
        """The operands of an entry, as arrays."""
        if self.deferred:
            self.rehearsed = True
            return [self.value(at) if type(at) is int else at[0] for at in entry.operands]  # type: ignore[index]
        found = entry.arguments(self.values)
        for i, x in enumerate(found):
            if x is None:  # a stretch that is only counted keeps no results alive
                found[i] = self.pendings[entry.operands[i]]().array  # type: ignore[index, union-attr]
        return found

    def pending(self, slot: int, layout: Layout, array: Array = None) -> Pending:
        """What stands for a result."""
        x = _new(Pending)
        x.stretch, x.slot, x.array = self, slot, array
        x.shape, x.dtype, x.flags = layout.shape, layout.dtype, layout
        self.pendings[slot] = ref(x)
        return x

    def makers(self) -> dict[int, Entry]:
        """As ``Entry.makers``. While the stretch grows, only the new entries are looked at."""
        if self.replayer is None:
            return self.tip.makers()
        (start, found), tip = self._makers or (None, {}), self.tip
        found.update(
            {at: entry for entry in tip.path(start) for at in range(entry.first, entry.end)}
        )
        self._makers = tip, found
        return found

    def alive(self) -> Iterator[Pending]:
        """The results that something still refers to."""
        return (x for held in list(self.pendings.values()) if (x := held()) is not None)

    def before_write(self, tensor: Any, new: Array) -> None:
        """An op that may fail is waiting. Note how to undo a write, or else run that op first."""
        leave_if_alone(tensor)
        storage = tensor._alias and tensor._alias.storage
        tensors = [x for x, _ in storage.tensors()] if storage else [tensor]
        old = storage.array if storage else tensor._array
        waits = type(new) is Pending and new.stretch is self
        can_move = old.size <= SMALL and not (storage and storage.loans)
        if any(x.requires_grad and x.is_leaf for x in tensors) or not (waits or can_move):
            (new.get if waits else self.replayer.finish)()
        elif self.deferred:
            if storage and not waits:
                storage.held = True  # so the write goes to a copy
            old = old.slot if type(old) is Pending and old.stretch is self else old
            self.writes = self.writes or []
            self.writes.append((self.tip.first, old, [(ref(x), x._node) for x in tensors]))  # type: ignore[attr-defined]

    # Computing

    def read(self, x: Pending) -> None:
        """Python needs the values of ``x``."""
        if (replayer := self.replayer) is not None:
            replayer.pause(self, x.slot)
        if x.array is None:
            x.array = self.value(x.slot)
        if self.replayer is None and x.stretch is self:
            x.stretch = None
            if (tally := self.tip.tally) is not None:
                tally.note_demand(x.slot)

    def value(self, slot: int) -> Any:
        """What is in a slot. NumPy computes it, and what it needs, if nothing has."""
        values, missing = self.values, [slot]
        makers = self.makers() if values[slot] is None and self.deferred else {}
        while makers and missing:
            entry = makers[missing[-1]]
            needed = [at for at in entry.operands if type(at) is int and values[at] is None]
            if not needed and values[missing.pop()] is None:
                self._compute(entry, values)
            missing += needed
        return values[slot]

    def _compute(self, entry: Entry, values: list[Any]) -> None:
        try:
            results = entry.compute(entry.arguments(values))
        except Exception as error:
            if entry in self.fallible:
                site = Site.at(*self.fallible[entry])
                error.add_note(f"The op was put off, and is from {site}: {site.text}")
            raise
        for slot, result in enumerate(results, entry.first):
            if values[slot] is None:
                values[slot] = result

    def forget_rehearsal(self) -> None:
        """Native code rounds in its own way, and a view of its result must show just that."""
        makers = self.makers()
        self.values = [None if slot in makers else x for slot, x in enumerate(self.values)]

    def catch_up(self) -> None:
        """Compute on NumPy all that has been put off, and put off nothing more."""
        values = self.values
        try:
            for entry in self.tip.path():
                if any(x is None for x in values[entry.first : entry.end]):
                    self._compute(entry, values)
        except Exception:
            self._undo_writes(entry)
            self._withdraw_gradients()
            raise
        for x in self.alive():
            x.array = values[x.slot]
        self.deferred, self.leaves, self.writes = False, (), ()

    def _undo_writes(self, failed: Entry) -> None:
        """In eager mode, the writes after an op that has failed would not have happened."""
        writes, self.writes = self.writes, ()
        for when, old, tensors in reversed(writes):
            if when < failed.first or (type(old) is int and old >= failed.first):
                continue
            array = self.values[old] if type(old) is int else old
            for held, node in tensors:
                if (x := held()) is not None:
                    _restore(x, array, node)

    def _withdraw_gradients(self) -> None:
        """An op has failed, so in eager mode the backward pass after it would not have run."""
        for leaf in self.leaves:
            array = getattr(leaf.grad, "_array", None)
            if type(array) is Pending and array.stretch is self and array.array is None:
                leaf.grad = None
        self.leaves = ()


def _restore(x: Any, old: Array, node: Node | None) -> None:
    """Give a tensor back its history, and all of the memory that it shows the values ``old``."""
    storage = x._alias and x._alias.storage
    whole = storage.array if storage else x._array
    if (whole.shape, whole.strides) != (old.shape, old.strides):
        return
    x._node = node
    if not storage:
        x._array = old
    elif storage.loans:
        whole[...] = old
    else:
        storage.move(viewable(old))
        storage.held = True


def _is_simple_exponent(y: Array) -> bool:
    """Native code multiplies such a power out, and so has to know it."""
    return isinstance(y, np.generic) and y in (-1, 0, 0.5, 1, 2, 3, 4)
