"""``tg.accelerate``: replay for ordinary code."""

from __future__ import annotations

import threading
from typing import Any

from tinygrad_mlp.core.modes import active_replayer
from tinygrad_mlp.support.locks import load

_FIRST_OPS, _ELEMENTS_AN_OP = 1000, 3000


def _compile(*stretch: Any) -> Any:
    # A program that ends at once need not pay for importing the compiler.
    compiler = load("tinygrad_mlp.compiler")
    if problem := compiler.runtime.stretches.native_code_problem():
        compiler.runtime.dispatch.say_once_that_numpy_runs(problem)
    return compiler.runtime.stretches.compile_stretch(*stretch)


class _Dormant:
    """Stands in for a replayer at first, so that a program that ends at once does not load one."""

    stretch = log = None
    defers_views = False

    def __init__(self) -> None:
        self._ops, self._thread = 0.0, threading.get_ident()

    def defer(self, op: Any, inputs: Any, args: Any, params: Any, position: Any) -> None:
        self._ops += 1 + args[0].size / _ELEMENTS_AN_OP
        if self._ops > _FIRST_OPS and self.is_own():
            if type(_own.replayer) is _Dormant:
                _own.replayer = load("tinygrad_mlp.lazy.replayer").Replayer(_compile)
                _own.replayer.doze()
            active_replayer.set(_own.replayer)

    def finish(self) -> None:
        pass

    def is_own(self) -> bool:
        return threading.get_ident() == self._thread


class _Own(threading.local):
    """Each thread keeps what it has learnt, from one ``with`` block to the next."""

    def __init__(self) -> None:
        self.replayer: Any = _Dormant()


_own = _Own()


class accelerate:
    """Run recurring stretches of this thread's ops as native code: from now on, or in a block.

    Your Python still runs, every time, and the results are eager mode's, to rounding. Only the
    arithmetic is put off, until a value is read. ``accelerate(False)`` turns that off again.
    """

    def __init__(self, mode: bool = True) -> None:
        if callable(mode):
            raise TypeError("accelerate takes True or False. For a function, use tg.compile.")
        before = self._before = active_replayer.get()
        replayer = before if before and before.is_own() else _own.replayer
        _switch(replayer if mode else None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _switch(self._before)


def _switch(replayer: Any) -> None:
    before = active_replayer.get()
    active_replayer.set(replayer)
    if before is not None and before is not replayer:
        before.finish()


accelerate.__module__ = "tinygrad_mlp"
