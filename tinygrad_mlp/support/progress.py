"""A progress bar for work that is usually brief. It appears only if the work goes on."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tinygrad_mlp.support.locks import fork_waits_for, load

T = TypeVar("T")

DELAY_SECONDS = 2.0


@functools.cache
def _tqdm() -> Any:
    module = load("tqdm.std")
    # tqdm also has a lock between processes, which a child that is forked or killed can strand.
    lock = module.TqdmDefaultWriteLock.th_lock
    fork_waits_for(lock)
    return type("tqdm", (module.tqdm,), {"_lock": lock, "monitor_interval": 0})


def bar(**options: Any) -> Any:
    """A tqdm bar on stderr."""
    return _tqdm()(miniters=1, **options)


class _Job:
    """One piece of work, which goes through stages."""

    def __init__(self, title: str) -> None:
        self._title, self._start = title, time.monotonic()
        self._stage, self.steps = "", 0
        self._bar: Any = None

    def note(self, stage: str, done: int, total: int | None) -> None:
        if time.monotonic() - self._start < DELAY_SECONDS:
            return
        if self._bar is not None and stage == self._stage:
            self._bar.total = total  # a stage may come round again
            self._bar.update(done - self._bar.n)
            return
        self.close()
        self._stage, description = stage, f"{self._title}: {stage}"
        self._bar = bar(desc=description, total=total, initial=done, unit="", leave=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Own(threading.local):
    job: _Job | None = None
    hidden = False


_own = _Own()


@contextmanager
def shown(title: str) -> Iterator[None]:
    """Show how far this thread has got, once the block has lasted ``DELAY_SECONDS``."""
    if _own.job or _own.hidden:
        yield
        return
    job = _own.job = _Job(title)
    try:
        yield
    finally:
        _own.job = None
        job.close()


@contextmanager
def hidden() -> Iterator[None]:
    """Show nothing for the work that this thread begins in the block."""
    before, _own.hidden = _own.hidden, True
    try:
        yield
    finally:
        _own.hidden = before


def note(stage: str, done: int, total: int | None = None) -> None:
    """Say how much of a stage is done."""
    if job := _own.job:
        job.note(stage, done, total)


def advance(stage: str) -> None:
    """Count one more step of work whose length is not known."""
    if job := _own.job:
        job.steps += 1
        job.note(stage, job.steps, None)


def counted(stage: str, items: Collection[T]) -> Iterator[T]:
    """Go through ``items`` as a stage of the work."""
    for done, item in enumerate(items):
        note(stage, done, len(items))
        yield item
