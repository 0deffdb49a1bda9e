"""The life of a stretch: opening it, and at its end counting, compiling or running it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, Protocol
from weakref import ref

from tinygrad_mlp.core.modes import active_replayer
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.lazy.budget import Budget
from tinygrad_mlp.lazy.entries import Entry, Tally
from tinygrad_mlp.lazy.links import Links
from tinygrad_mlp.lazy.stretch import Stretch
from tinygrad_mlp.support.callsite import user_site
from tinygrad_mlp.support.locks import load

MAX_ENTRIES, MAX_PROGRAMS, MAX_ARENAS = 50_000, 256, 2**31  # before the tree starts afresh
_LONG_STEP = 30_000.0  # microseconds
MAX_KEPT = 4  # ended stretches whose inputs stay alive for the sake of an unread value


class Update(Protocol):
    """An optimiser's rule, with its settings."""

    #: What stands for it in the tree.
    key: Any

    def __call__(self, *given: Tensor) -> Sequence[Tensor]:
        """The new parameters, from the operands and then the state, which it writes to."""

    def is_ready(self) -> bool:
        """Whether it may be traced yet."""

    def refuse(self) -> None:
        """It cannot be compiled."""


class Keeper:
    """One thread's tree and open stretch.

    ``compile(stretch, slots, update)`` makes the program that stores those slots.
    """

    __slots__ = ("__dict__", "stretch")  # which shortcuts read

    def __init__(self, compile: Callable[..., Any], patience: int | None = None) -> None:
        self._compile, self._budget = compile, Budget(patience)
        #: Whether the same bits must come however little has been learnt.
        self.is_reproducible = patience == 0
        self._thread = get_ident()
        self._shortcuts: Any = None
        self.root = Entry()
        self._entries = self._programs = self._arenas = 0
        #: The most ops of any stretch so far, and the most time of any lately.
        self._longest, self._slowest = 0, 0.0
        #: For how long ops are to pass unseen, if at all; and how much of that is left.
        self._sleep = self._left = 0.0
        #: Also None while it is being worked on, so that no finaliser or debugger can add to it.
        self.stretch: Stretch | None = Stretch(self, self.root)
        self._ended: list[ref[Stretch]] = []
        #: If this is a dict, the end of each stretch is added, with whether it ran natively.
        self.log: dict[Entry, bool] | None = None

    def is_own(self) -> bool:
        """Whether it is this thread's. Others see it in a copy of the context, as asyncio makes."""
        return get_ident() == self._thread

    def doze(self) -> None:
        """Sleep until a step ends, unless that is long in coming."""
        self.stretch, self._sleep, self._left, self._slowest = None, 1.0, 0.0, _LONG_STEP

    def wake(self, midway: bool) -> None:
        """Open a stretch. One that begins ``midway`` will not recur, and has a tree of its own."""
        self._budget.note_slept(self._sleep - self._left)
        self._sleep = self._left = 0.0
        if midway:  # no step has ended for so long that the slowest is a thing of the past
            self._slowest = 0.0
        self.stretch = Stretch(self, Entry() if midway else self.root)

    def _keeps_waiting(self, stretch: Stretch) -> bool:
        if stretch.deferred and not (self._budget.at_first_sight and stretch.root is self.root):
            stretch.catch_up()
        return stretch.deferred

    def _add(
        self, stretch: Stretch, key: Any, entry: Entry, ops: int, arrays: Any, weight: float
    ) -> None:
        entry.add_work(ops, arrays, weight)
        inputs = stretch.values[stretch.tip.end :]
        results = [x for x in entry.layouts if x and not x.is_view]
        entry.nbytes += sum([math.prod(x.shape) * x.dtype.itemsize for x in inputs + results])
        stretch.tip.next[key] = entry
        self._entries += ops if stretch.root is self.root else 0
        self._budget.note_new(ops)

    def pause(self, stretch: Stretch, slot: int) -> None:
        """Python needs a value. Another thread computes it for itself, and disturbs nothing."""
        if self.stretch is stretch and self.is_own():
            self.stretch = None
            self._end(stretch, slot)

    def finish(self) -> None:
        """Do all that has been put off. It is a good place for a sleep to end, too."""
        if (stretch := self.stretch) is None:
            if self._sleep and self._left <= 0 and self.is_own():
                self.wake(midway=False)
        elif stretch.tip is not self.root and self.is_own():
            self.stretch = None
            self._end(stretch)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Replay one call of a function. Nothing is left pending afterwards."""
        token = active_replayer.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            active_replayer.reset(token)
            self.finish()

    def _end(self, stretch: Stretch, slot: int | None = None, update: Update | None = None) -> Any:
        end, results = stretch.tip, None
        tally = end.tally
        try:
            if tally is None:
                tally = end.tally = Tally(None if slot is None else user_site())
            tally.runs += 1
            if stretch.root is self.root and (tally.stale or not (tally.program or tally.refusal)):
                self._consider(stretch, tally, slot, update)
            if tally.program and stretch.deferred:
                if stretch.rehearsed:
                    stretch.forget_rehearsal()
                results = tally.program.run(stretch)
            if results is not None:
                stretch.leaves = stretch.writes = ()
                self._budget.note_native(end, tally)
            else:
                self._keep_counting(stretch, tally)
            if self.log is not None:
                self.log[end] = results is not None
        finally:
            stretch.replayer = None
            self.stretch = None if self._sleep else Stretch(self, self.root)
        self._ended.append(ref(stretch))
        if len(self._ended) > 2 * MAX_KEPT:
            self._let_go()
        return results

    def _keep_counting(self, stretch: Stretch, tally: Tally) -> None:
        if stretch.deferred:
            stretch.catch_up()
        self._longest = max(self._longest, stretch.tip.length)
        self._slowest = max(self._slowest, stretch.tip.cost)
        if stretch.root is not self.root:
            stretch.root.clear()
            return
        self._sleep = self._left = max(self._budget.note_counted(stretch.tip, tally), 0)
        if (
            self._entries > MAX_ENTRIES + 3 * self._longest
            or self._programs > MAX_PROGRAMS
            or self._arenas > MAX_ARENAS
        ):
            self.root.clear()
            self.root, self._entries, self._programs, self._arenas = Entry(), 0, 0, 0

    def _recover(self, stretch: Stretch) -> None:
        """After an error, end the stretch as it stands. Its values can still be read."""
        if stretch.replayer is not None:
            stretch.replayer, self.stretch = None, Stretch(self, self.root)
            if stretch.deferred and stretch.fallible:
                stretch.catch_up()  # in eager mode, an earlier error would have come first

    def _consider(self, stretch: Stretch, tally: Tally, slot: int | None, update: Any) -> None:
        """Compile the stretch, if it is time to."""
        end = stretch.tip
        if not (tally.stale or self._budget.is_due(end, tally)):
            return
        wanted = tally.often_read() | {*(tally.program.covered if tally.program else ())}
        wanted |= _likely_read(stretch, self.is_reproducible) | {slot} - {None}  # type: ignore[arg-type]
        tally.stale, made = False, self._compile(stretch, wanted, update)
        if isinstance(made, str):
            tally.refusal = made
            if update:
                update.refuse()
        elif made is not None:
            tally.program, self._shortcuts = made, load("tinygrad_mlp.compiler.shortcuts")
            self._programs += 1
            self._arenas += made.nbytes
            for entry in end.path():
                entry.hot = True

    def _let_go(self) -> None:
        """Compute the unread values of old stretches, so that their inputs can be freed."""
        alive = [stretch for held in self._ended if (stretch := held()) is not None]
        self._ended = list(map(ref, alive[-MAX_KEPT:]))
        for stretch in alive[:-MAX_KEPT]:
            for x in stretch.alive():
                x.get()


def _likely_read(stretch: Stretch, thorough: bool) -> set[int]:
    """The results that are still referred to, but for those that have served their purpose.

    To be ``thorough`` is to store even those of a graph that has been differentiated, so that the
    bits of a result never depend on what has been learnt.
    """
    spent = {
        at
        for entry in stretch.tip.path()
        if entry.function is None or (type(entry.function) is Links and not thorough)
        for at in entry.operands
    }
    return {x.slot for x in stretch.alive() if x.slot not in spent or not x.shape}
