"""Keeping Python's cycle collector from running for a while."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_was_running: list[bool] = []  # one for each pause in progress, in any thread
_lock = threading.Lock()


@contextmanager
def collector_paused() -> Iterator[None]:
    """The collector is back as it was once the last of all threads' pauses has ended."""
    with _lock:
        _was_running.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _was_running.pop():
                gc.enable()
