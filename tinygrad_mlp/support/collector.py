"""Keeping Python's cycle collector from running for a while."""

from __future__ import annotations

import gc
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter

from tinygrad_mlp.support.locks import process_lock

_pausing: list[int] = []  # the thread of each pause in progress
_was_running = False
_lock = process_lock()
_LONGEST_DELAY = 8  # calls of ``delay_collection``


@contextmanager
def collector_paused() -> Iterator[None]:
    """The collector is back as it was once the last of all threads' pauses has ended."""
    global _was_running
    with _lock:
        _was_running = _was_running if _pausing else gc.isenabled()
        _pausing.append(threading.get_ident())
        gc.disable()
    try:
        yield
    finally:
        _end([threading.get_ident()])


def _end(threads: list[int]) -> None:
    with _lock:
        for thread in threads:
            _pausing.remove(thread)
        if threads and not _pausing and _was_running:
            gc.enable()


class _Delay:
    """Garbage that puts the collector's threshold back when it is collected."""

    # No Python code may run then, as a Ctrl-C that it received would be lost.
    __del__: object = property(attrgetter("end"))

    def __init__(self) -> None:
        self.end = partial(gc.set_threshold, *gc.get_threshold())
        self.calls, self.cycle = 0, self


_delay: weakref.ref[_Delay] | None = None


def delay_collection(objects: int) -> None:
    """Let so many objects be made before the next collection. Later ones come as usual.

    A loop that builds and drops a large graph would have it scanned many times in each step. The
    delay ends after a few calls, as the loop may make real garbage too.
    """
    global _delay
    with _lock:
        if _delay is not None and (delay := _delay()) is not None:
            delay.calls += 1
            if delay.calls >= _LONGEST_DELAY:
                delay.end()
        elif gc.isenabled() and 0 < gc.get_threshold()[0] < objects:
            _delay = weakref.ref(delay := _Delay())
            gc.set_threshold(objects)


if hasattr(os, "register_at_fork"):  # other threads' pauses would never end in the child
    os.register_at_fork(
        after_in_child=lambda: _end([other for other in _pausing if other != threading.get_ident()])
    )
