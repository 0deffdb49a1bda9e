"""Holding Ctrl-C back until an update is whole."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

_INSISTING = 1.0  # seconds after which another Ctrl-C is obeyed at once, as a step may be stuck


class Shield:
    """Inside ``with shield:``, Ctrl-C waits for the block's end. Elsewhere it acts at once."""

    def __init__(self) -> None:
        self._up = False
        self._held: tuple[float, Any] | None = None
        self._handler: Any = signal.getsignal(signal.SIGINT)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Take over the signal. This is done once, as it costs as much as several small steps."""
        # Only the main thread is ever interrupted, and only through a Python handler.
        if threading.current_thread() is not threading.main_thread() or not callable(self._handler):
            yield
            return
        signal.signal(signal.SIGINT, self._receive)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, self._handler)

    @property
    def is_holding(self) -> bool:
        """Whether a Ctrl-C is waiting."""
        return self._held is not None

    def _receive(self, number: int, frame: Any) -> None:
        now = time.monotonic()
        if not self._up or (self._held and now - self._held[0] > _INSISTING):
            self._held = None
            self._handler(number, frame)
        elif self._held is None:
            self._held = now, frame

    def __enter__(self) -> None:
        self._up = True

    def __exit__(self, *exception: object) -> None:
        self._up = False
        if self._held is not None:
            self._receive(signal.SIGINT, self._held[1])
