"""Locks and ``fork``. A child has only the thread that forked, so others' locks would stay held."""

from __future__ import annotations

import functools
import importlib
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from types import ModuleType
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_importers: list[int] = []  # the threads that are in ``load``
_imports = threading.Condition()
_awaited: list[Any] = []
_taken = ExitStack()
_thread_locks: WeakSet[Any] = WeakSet()
_PATIENCE = (0.05, 0.5, 5.0)  # seconds that ``fork`` waits for a thread, at each attempt


class _Computing(threading.local):
    """Each thread holds its own ``lock`` while it runs ops, and ``fork`` waits for them all.

    OpenBLAS stops its workers before a fork, and hangs if they are busy for another thread.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        with _imports:
            _thread_locks.add(self.lock)


computing = _Computing()


def process_lock() -> threading.RLock:
    """A lock for the life of the process, which is free again in a forked child."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


class cached_property(functools.cached_property[T]):  # noqa: TID251
    """A property that is computed once. Python 3.11's own holds one lock for all instances."""

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = nullcontext()


def fork_waits_for(lock: Any) -> None:
    """Have ``fork`` wait for a lock, under which work is done that must not be left half done."""
    _awaited.append(lock)


def load(module: str) -> ModuleType:
    """Import a module on first use. A child that was forked meanwhile could never import it."""
    with _imports:
        _importers.append(threading.get_ident())
    try:
        return importlib.import_module(module)
    finally:
        with _imports:
            _importers.remove(threading.get_ident())
            _imports.notify_all()


def _take(lock: Any, seconds: float) -> bool:
    if taken := lock.acquire(timeout=seconds):
        _taken.callback(lock.release)
    return taken


def _take_all() -> None:
    first: list[Any] = []
    for seconds in _PATIENCE:
        _imports.acquire()
        _imports.wait_for(lambda: set(_importers) <= {threading.get_ident()})
        late = next((lock for lock in [*first, *_thread_locks] if not _take(lock, seconds)), None)
        if late is None or seconds == _PATIENCE[-1]:
            break
        # That thread may be waiting for one that we have stopped. Let all go on, and stop it first.
        first.insert(0, late)
        _release_all()
        time.sleep(seconds / 10)
    for lock in _awaited:
        _taken.enter_context(lock)


def _release_all() -> None:
    _taken.close()
    _imports.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
