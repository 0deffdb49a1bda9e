"""A progress line for checks that take long."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

#: How many seconds a check runs before it shows anything.
PATIENCE = 3.0


class _Progress:
    def __init__(self) -> None:
        self.start, self.calls = time.monotonic(), 0
        self.bar: Any = None

    def advance(self, stage: str) -> None:
        self.calls += 1
        if self.bar is not None:
            self.bar.desc = f"gradcheck: {stage}"
            self.bar.update()
        elif time.monotonic() - self.start >= PATIENCE:
            from tqdm import tqdm

            self.bar = tqdm(
                desc=f"gradcheck: {stage}", initial=self.calls, unit=" calls", leave=False
            )


_current: ContextVar[_Progress | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Count the calls of the user's function within the block, on the standard error stream."""
    progress = _Progress()
    token = _current.set(progress)
    try:
        yield
    finally:
        _current.reset(token)
        if progress.bar is not None:
            progress.bar.close()


def advance(stage: str) -> None:
    """Note one more call, and what it is for."""
    if progress := _current.get():
        progress.advance(stage)
