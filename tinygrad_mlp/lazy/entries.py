"""The tree of all the op sequences seen so far. A path from its root describes one stretch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.errors import explained
from tinygrad_mlp.core.modes import quiet
from tinygrad_mlp.core.pending import Layout
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.support.callsite import Site
from tinygrad_mlp.support.locks import computing

Operand = int | tuple[Any, ...]
"""The slot of a value, or a tuple that starts with a constant."""

# Roughly what NumPy takes, in microseconds. Only counts decide anything, never a clock.
PER_OP, PER_ELEMENT = 3.0, 0.001
BACKWARD = 3  # times what the op itself takes

_NOTHING: Any = MappingProxyType({})


class Call(NamedTuple):
    """One op with its settings."""

    op: Op
    params: dict[str, Any]

    def __call__(self, *args: Array) -> tuple[Array]:
        """Its one result, from arrays or from Tensors."""
        try:
            return (self.op(*args, **self.params),)
        except (ValueError, IndexError) as error:
            raise explained(error, self.op, args) from None

    def on_arrays(self, args: list[Array]) -> np.ndarray:
        """The same by NumPy, with less to go through."""
        op, params = self
        try:
            with computing.lock:
                return np.asarray(quiet.copy().run(op.forward, *args, **params))
        except (ValueError, IndexError) as error:
            raise explained(error, op, args) from None


class Tally:
    """What is known of the stretches that have ended at one entry."""

    __slots__ = ("demands", "makers", "program", "refusal", "runs", "since", "site", "stale")

    def __init__(self, site: Site | None) -> None:
        #: The user's line that asked for a value, if that is what ended the first of them.
        self.site = site
        self.runs = 0
        #: The time that had been watched, and the time slept, when the first of them ended.
        self.since = 0.0, 0.0
        #: How often each slot has been read after the stretch had ended.
        self.demands: Counter[int] = Counter()
        self.program: Any = None
        #: Why there will never be a program.
        self.refusal: str | None = None
        self.makers: dict[int, Entry] | None = None
        #: Whether the program fails to store a value that is often read.
        self.stale = False

    def note_demand(self, slot: int) -> None:
        """Python has read a value that native code did not hand over."""
        self.demands[slot] += 1
        if self.program is not None and slot not in self.program.covered:
            self.stale |= self.demands[slot] > 1 + self.runs // 32

    def often_read(self) -> set[int]:
        """The slots that are worth storing."""
        return {slot for slot, count in self.demands.items() if count > self.runs // 32}


class Entry:
    """An op, a part of a backward pass or an optimiser's step, after one sequence of others.

    Each array of a stretch has a numbered slot, whether it is an input or a result.
    """

    __slots__ = (
        "cost",
        "differentiated",
        "expected",
        "fallible",
        "first",
        "function",
        "hot",
        "layouts",
        "length",
        "nbytes",
        "next",
        "opening",
        "operands",
        "previous",
        "recorded",
        "shortcuts",
        "tally",
    )

    def __init__(
        self,
        previous: Entry | None = None,
        function: Any = None,
        operands: Sequence[Operand] = (),
        first: int = 0,
    ) -> None:
        self.previous = previous
        #: The entries that have followed this one, by their keys.
        self.next: dict[Any, Entry] = {}
        #: From the operands to the results, on arrays or on Tensors.
        self.function: Any = function
        self.operands = operands
        #: The slot of the first result. The others follow it.
        self.first = first
        self.layouts: Sequence[Layout | None] = ()
        #: Whether a stretch that has a program goes through here, so that it pays to wait.
        self.hot = False
        #: The native ways to this entry, each with how often Python has had to come instead.
        self.shortcuts: dict[Any, tuple[Any, int]] = _NOTHING
        #: The shortcut to try, for each op, pass or update that has lately followed this entry.
        self.expected: dict[Any, Any] = _NOTHING
        #: Whether it may fail for some values.
        self.fallible = False
        self.tally: Tally | None = None
        #: The first op on the path.
        self.opening: Op | None = previous and previous.opening  # type: ignore[assignment]
        #: Whether there is a ``backward()`` on the path.
        self.differentiated: bool = previous.differentiated if previous else False
        #: Whether there is an op on the path that a ``backward()`` may follow.
        self.recorded: bool = previous.recorded if previous else False
        # Totals from the root: ops, memory, and microseconds on NumPy.
        self.length: int = previous.length if previous else 0
        self.nbytes: int = previous.nbytes if previous else 0
        self.cost: float = previous.cost if previous else 0

    @property
    def end(self) -> int:
        """The slot after its last result."""
        return self.first + len(self.layouts)

    def add_work(self, ops: int, arrays: Sequence[Array], weight: float = 1) -> None:
        """Count ``ops`` ops that make ``arrays``, each ``weight`` times as costly as usual."""
        elements = sum([math.prod(x.shape) for x in arrays if x is not None])
        self.length += ops
        self.cost += weight * (ops * PER_OP + elements * PER_ELEMENT)

    def arguments(self, values: Sequence[Array]) -> list[Array]:
        """The operands, given what is in each slot."""
        return [values[at] if type(at) is int else at[0] for at in self.operands]  # type: ignore[index]

    def compute(self, args: Sequence[Array]) -> list[Any]:
        """The results, by NumPy."""
        with computing.lock:
            results = quiet.copy().run(self.function, *args)
        return [None if x is None else np.asarray(x) for x in results]

    def expect(self, key: Any, end: Entry, variant: Any, make: Callable[[], Any]) -> None:
        """When ``key`` next comes here, try a shortcut to ``end``, where Python has just gone.

        One that keeps failing is made afresh, but ever more seldom.
        """
        shortcut, misses = end.shortcuts.get(variant, (None, 0))
        if misses & (misses - 1) == 0:
            shortcut = make()
        end.shortcuts = {**end.shortcuts, variant: (shortcut, misses + 1)}
        if shortcut is not None:
            self.expected = {**self.expected, key: shortcut}

    def path(self, start: Entry | None = None) -> list[Entry]:
        """The entries after ``start``, or the root, up to this one."""
        found, entry = [], self
        while entry.previous is not None and entry is not start:
            found.append(entry)
            entry = entry.previous
        return found[::-1]

    def clear(self) -> None:
        """Take the tree below this apart, so that it is freed without the cycle collector."""
        entries = [self]
        while entries:
            entry = entries.pop()
            entries += entry.next.values()
            entry.next, entry.tally, entry.shortcuts, entry.expected = {}, None, _NOTHING, _NOTHING

    def makers(self) -> dict[int, Entry]:
        """The entry that fills each slot that is no input."""
        if self.tally and self.tally.makers:
            return self.tally.makers
        found = {e.first + i: e for e in self.path() for i in range(len(e.layouts))}
        if self.tally and self.hot:
            self.tally.makers = found
        return found


def frozen(op: Op, params: dict[str, Any]) -> Any:
    """An op and its settings as a key. Before Python 3.12, a slice cannot be hashed."""
    if op.family != "index":
        return (op, *params.items())
    index = [(at.start, at.stop, at.step) if type(at) is slice else at for at in params["index"]]
    return op, params.get("shape"), *index
