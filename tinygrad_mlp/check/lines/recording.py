"""A log of the values that hand-written code computes, and of which it computes from which."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.check.by_hand.objects import attributes, is_object
from tinygrad_mlp.check.lines.forward import CannotTell
from tinygrad_mlp.check.lines.rewriting import Slot, Statement
from tinygrad_mlp.check.lines.running import Hooks, Sources
from tinygrad_mlp.support import tree

_MOST_EVENTS, _MOST_ELEMENTS = 300_000, 60_000_000
#: How many of the things in a container or an object count as variables of a function.
_MOST_PARTS = 64


@dataclass(eq=False)
class Frame:
    """One call of a function."""

    #: The statement that made the call.
    caller: Statement | None
    #: The event that last gave each variable its value.
    variables: dict[str, Event] = field(default_factory=dict)
    #: All that the code could refer to: from when, by what text, and its value.
    scope: list[tuple[int, str, Any]] = field(default_factory=list)
    #: Its loops and branches, also those whose bodies never ran.
    headers: dict[Statement, None] = field(default_factory=dict)
    statement: Statement | None = None
    #: What the present statement has read.
    reads: list[Read] = field(default_factory=list)


@dataclass(eq=False)
class Event:
    """A value that a slot was given. One without a slot is an input, or a part that was read."""

    time: int
    slot: Slot | None
    inputs: list[Event]
    #: A float64 copy of an array of floats or booleans. It is None for any other value.
    value: np.ndarray | None
    frame: Frame
    #: Whether the value was only passed on: it is one that was read, or a view of one.
    passed_on: bool = False
    #: After a slot's last write into an array: all of that array.
    whole: np.ndarray | None = None
    #: For a write into an array: the events that gave the rest of it.
    earlier: list[Event] = field(default_factory=list)
    is_mask: bool = False
    #: Whether it changes all of an array, as ``dx *= 2`` does.
    is_rewrite: bool = False

    @property
    def statements(self) -> list[Statement]:
        """Its statement, and the loops and branches that this is in."""
        found, statement = [], self.slot and self.slot.statement
        while statement:
            found.append(statement)
            statement = statement.parent
        return found


class Read(NamedTuple):
    """A value that a statement has read, and the events that it comes from."""

    value: Any
    events: list[Event]
    #: Whether it was read only to be written into.
    is_target: bool = False


class Recorder(Hooks):
    """Logs every slot of every statement that runs."""

    def __init__(self, sources: Sources) -> None:
        super().__init__(sources, None)
        self.events: list[Event] = []
        self._frames, self._elements = [Frame(None)], 0
        #: By id: each object, which is so kept alive, and the event that last gave it.
        self._latest: dict[int, tuple[Any, Event]] = {}
        #: By the id of an array's memory: that, and each slot's last write into it.
        self._writes: dict[int, tuple[Any, dict[Slot, Event]]] = {}

    @contextlib.contextmanager
    def frame(self, arguments: dict[str, Any]) -> Iterator[None]:
        """Start afresh, with the arguments as they are now."""
        frame = Frame(self._frames[-1].statement)
        self._frames.append(frame)
        for name, value in arguments.items():
            if value is self:
                continue
            self._show(name, value)
            if id(value) in self._latest:
                frame.variables[name] = self._latest[id(value)][1]
        try:
            yield
        finally:
            self._frames.pop()

    def _show(self, text: str, value: Any) -> None:
        parts = [(text, value)]
        if isinstance(value, dict | tuple | list) and len(value) <= _MOST_PARTS:
            parts += [(f"{text}[{key!r}]", x) for key, x in tree.items(value)]
        elif is_object(value):
            parts += [
                (x.label, x.value)
                for x, _ in zip(attributes(value, text), range(_MOST_PARTS), strict=False)
            ]
        self._frames[-1].scope += [
            (len(self.events), *part) for part in parts if "<" not in part[0]
        ]

    def begin(self, statement: int) -> None:
        """Forget the reads of the statement before."""
        frame = self._frames[-1]
        frame.statement, frame.reads = self.things[statement], []
        if hasattr(frame.statement.node, "body"):
            frame.headers[frame.statement] = None

    def iterate(self, statement: int, items: Iterable[Any]) -> Iterator[Any]:
        """Each turn of a loop depends on what its header has read."""
        frame = self._frames[-1]
        reads = frame.reads
        for item in items:
            frame.statement, frame.reads = self.things[statement], list(reads)
            yield item

    def origins(self, value: Any, name: str | None = None) -> list[Event]:
        """The events that a value comes from."""
        event = self._frames[-1].variables.get(name or "")
        if event is None and not isinstance(value, int | str | None):
            event = self._latest.get(id(value), self._latest.get(id(_memory(value)), (0, None)))[1]
        writes = list(self._writes.get(id(_memory(value)), (0, {}))[1].values())
        if event is None or any(w.time > event.time and w.is_rewrite for w in writes):  # type: ignore[union-attr]
            return writes
        return [event, *(write for write in writes if write.time > event.time)]

    def read(self, reference: int, value: Any) -> Any:
        """Note where a value comes from. A slice, or an array written in parts, is an event."""
        text, name, whole, written = self.things[reference]
        if callable(value):
            return value
        frame, events = self._frames[-1], self.origins(value, name)
        if whole and type(value) is np.ndarray and value.dtype.kind == "f":
            is_part = not name and text.endswith("]") and id(value) not in self._latest
            if is_part or len(events) != 1:
                events = [self._add(None, events, value, passed_on=True)]
                if not (is_part or events[0].inputs):
                    self._latest[id(value)] = value, events[0]
        frame.reads.append(Read(value, events, written and not whole))
        if whole and text:
            frame.scope.append((len(self.events), text, value))
        if whole and isinstance(value, tree.CONTAINERS) and len(value) <= _MOST_PARTS:
            items = [
                x for _, x in tree.items(value) if isinstance(x, np.ndarray | np.floating | float)
            ]
            frame.reads += [Read(x, self.origins(x)) for x in items]
        return value

    def mark(self) -> int:
        """How many reads came before an expression."""
        return len(self._frames[-1].reads)

    def made(self, mark: int, slot: int, value: Any) -> Any:
        """Log an expression, which from now on stands for all that it has read."""
        frame = self._frames[-1]
        frame.reads[mark:] = [
            Read(value, [self._log(self.things[slot], value, frame.reads[mark:])])
        ]
        return value

    def assigned(self, slot: int, value: Any) -> Any:
        """Log a variable's new value."""
        place, frame = self.things[slot], self._frames[-1]
        if place.kind == "in place" and type(value) is np.ndarray:
            self._log_write(place, value, value)
        else:
            frame.variables[place.label] = self._log(place, value, frame.reads)
            self._show(place.label, value)
        return value

    def stored(self, slot: int, holder: Any, index: Any) -> None:
        """Log a write to a part of an array, or to an item of a container."""
        if type(holder) is np.ndarray:
            part = holder[index]
            self._log_write(
                self.things[slot], holder, part if _memory(part) is _memory(holder) else None
            )
        elif isinstance(holder, dict | list) and not isinstance(index, slice):
            self.assigned(slot, holder[index])

    def _log(self, slot: Slot, value: Any, reads: list[Read]) -> Event:
        """A value that was only passed on depends on no other arrays that were read."""
        is_array = isinstance(value, np.ndarray | np.floating | float)
        same = [read for read in reads if is_array and read.value is value]
        if is_array and not same and (known := self.origins(value)) and id(value) in self._latest:
            same = [Read(value, known)]  # it has come out of a container, as through ``zip``
        if same or isinstance(value, tree.CONTAINERS):
            reads = same + [
                r for r in reads if not isinstance(r.value, np.ndarray | np.floating | float)
            ]
        is_view = is_array and any(_memory(read.value) is _memory(value) for read in reads)
        if is_array and not is_view and (known := self.origins(value)):
            reads, is_view = [*reads, Read(value, known)], True
        event = self._add(slot, [e for read in reads for e in read.events], value, is_view)
        if not isinstance(value, int | str | None):
            self._latest[id(value)] = value, event
        return event

    def _log_write(self, slot: Slot, array: np.ndarray, part: np.ndarray | None) -> None:
        reads = [r for r in self._frames[-1].reads if part is None or not r.is_target]
        event = self._add(slot, [event for read in reads for event in read.events], part)
        event.earlier, event.is_rewrite = self.origins(array), part is array
        event.whole = event.value if part is array else self._copy(array)
        writes = self._writes.setdefault(id(_memory(array)), (_memory(array), {}))[1]
        if earlier := writes.get(slot):
            event.inputs.append(earlier)
            if earlier.whole is not None and earlier.whole is not earlier.value:
                self._elements -= earlier.whole.size
            earlier.whole = None
        if part is array and array.size == _memory(array).size:
            writes.clear()
        writes[slot] = event

    def _add(
        self, slot: Slot | None, inputs: list[Event], value: Any, passed_on: bool = False
    ) -> Event:
        if len(self.events) > _MOST_EVENTS or self._elements > _MOST_ELEMENTS:
            raise CannotTell("the run is too large to follow. Try smaller inputs")
        inputs = list(dict.fromkeys(inputs))
        event = Event(
            len(self.events), slot, inputs, self._copy(value), self._frames[-1], passed_on
        )
        event.is_mask = getattr(value, "dtype", None) == np.dtype(bool)
        self.events.append(event)
        return event

    def _copy(self, value: Any) -> np.ndarray | None:
        is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fb"
        if not (is_array or isinstance(value, float)):
            return None
        self._elements += np.size(value)
        return np.array(value, np.float64)


def _memory(value: Any) -> Any:
    """The array that owns the memory of a view. Anything else is itself."""
    base = value.base if isinstance(value, np.ndarray) else None
    return base if isinstance(base, np.ndarray) else value


def ancestors(
    events: Iterable[Event], stop: Callable[[Event], bool] = lambda _: False
) -> list[Event]:
    """Some events and all that they come from, nearest first, without going on past a ``stop``."""
    found = list(dict.fromkeys(events))
    seen = set(found)
    for event in found:
        if not stop(event):
            fresh = [earlier for earlier in event.inputs if earlier not in seen]
            found += fresh
            seen.update(fresh)
    return found
