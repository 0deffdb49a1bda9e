"""How many threads may be used, and sharing NumPy's work out among them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import os
import sys
import threading
from _queue import SimpleQueue  # ``queue`` would add a millisecond to the import
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from time import perf_counter
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 64
_MOST_HELPERS = 3  # more would only queue for the interpreter's lock
_REST = 20  # times what a call has lost by waiting for a helper whose CPU was busy

settings = {"threads": 0}


def get_num_threads() -> int:
    """How many threads large ops and compiled code may use. At first: this process's CPUs,
    at most 8, or its container's quota or ``OMP_NUM_THREADS`` if those are less."""
    if settings["threads"]:
        return settings["threads"]
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # joblib sets it
    return max(1, min(cpus or 1, 8, cpu_quota(), int(limit) if limit.isdecimal() else 8))


@functools.cache
def cpu_quota(root: str | os.PathLike[str] = "/") -> int:
    """How many CPUs' worth of time Linux's control groups allow this process."""

    def words(*path: str) -> list[str]:
        try:
            with open(os.path.join(root, *path)) as file:
                return file.read().split()
        except OSError:
            return []

    quotas = [MAX_THREADS]
    for line in words("proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        own = group.split("/")
        for depth in range(len(own)):  # a container sees its own group as the root
            folder = "sys/fs/cgroup", controllers, *own[: depth + 1]
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match [word for file in files for word in words(*folder, file)]:
                case [quota, period] if quota.isdecimal():
                    quotas.append(-(-int(quota) // int(period)))
    return min(quotas)


def set_limit(count: int) -> None:
    """Set what ``get_num_threads`` gives."""
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"The number of threads must be from 1 to {MAX_THREADS}, not {count}.")
    settings["threads"] = operator.index(count)


class _Helpers:
    """Threads that sleep until there is a job. They start when they are first needed."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._threads: list[Any] = []
        #: They get no jobs before this time, as lately they have cost more than they saved.
        self.rest_until = 0.0

    def offer(self, jobs: Sequence[Callable[[], None]]) -> None:
        with contextlib.suppress(RuntimeError):  # with no threads to be had, the caller does it all
            while len(self._threads) < len(jobs):
                thread = threading.Thread(target=self._serve, name="tinygrad_mlp", daemon=True)
                thread.start()
                self._threads.append(thread)
        self._keep_off_this_cpu()
        for job in jobs[: len(self._threads)]:
            self._jobs.put(job)

    def _keep_off_this_cpu(self) -> None:
        """While BLAS's threads spin, Linux finds no idle CPU, and wakes ours on their waker's."""
        if sys.platform == "linux":
            others = {*os.sched_getaffinity(0)} - {_system().sched_getcpu()}
            with contextlib.suppress(OSError):  # there is no other, or this is not allowed
                for thread in self._threads:
                    os.sched_setaffinity(thread.native_id, others)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


_helpers = _Helpers()
_system = functools.cache(functools.partial(ctypes.PyDLL, None))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """``function`` of each item, in the caller's context, by as many threads as may be used.

    Each thread takes the next item when it is free, so nobody waits for one that is slow to wake.
    Items should take equally long. When this returns or raises, no call is still running.
    """
    count, start = min(get_num_threads() - 1, len(items) - 1, _MOST_HELPERS), perf_counter()
    if count < 1 or start < _helpers.rest_until:
        return list(map(function, items))
    waiting, results = deque(enumerate(items)), list[Any]([None] * len(items))
    errors: dict[int, BaseException] = {}
    durations: list[float] = []

    def work(busy: threading.Lock) -> None:
        with busy:
            while not errors:
                try:
                    i, item = waiting.popleft()
                except IndexError:
                    return
                try:
                    began = perf_counter()
                    results[i] = function(item)
                    durations.append(perf_counter() - began)
                except BaseException as error:
                    errors[i] = error

    locks = [threading.Lock() for _ in range(count)]
    try:
        _helpers.offer([functools.partial(copy_context().run, work, lock) for lock in locks])
        work(threading.Lock())
    finally:
        waiting.clear()
        for lock in locks:
            with lock:
                pass
    if errors:
        raise errors.pop(min(errors))  # the one that a loop would have met
    lost = perf_counter() - start - min(durations) * len(items)
    _helpers.rest_until = perf_counter() + min(_REST * lost, 1)
    return results
