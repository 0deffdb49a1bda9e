"""Worker threads for the kernels that are worth sharing out.

Each worker has a mailbox. The caller posts a part to each, does its own part, and then takes
back any that no worker has started. So a sleeping or descheduled worker delays nobody, and the
result does not depend on who did what. Workers spin briefly between jobs, then sleep on a lock.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from enum import IntEnum

import numpy as np

from tinygrad_mlp.compiler.codegen.builder import BOOL, I32, I64, POINTER, FunctionBuilder, Var
from tinygrad_mlp.compiler.codegen.jit import Library, external, host
from tinygrad_mlp.compiler.cpython import api, immortal
from tinygrad_mlp.support.locks import process_lock
from tinygrad_mlp.support.threads import MAX_THREADS

_ROW = 16  # words: the pool's own row, then a mailbox for each worker, on cache lines of their own
_FORK, _BUSY, _WORKERS, _REST = range(4)
_STATE, _KERNEL, _POINTERS, _PART, _ASLEEP, _LOCK, _THREAD = range(7)
_IDLE, _POSTED, _RUNNING = range(3)
_SPINS = 8000  # about 0.1 to 0.3 ms
_FOREVER = 2**62
_SETTLING, _TRIAL = 40, 6  # runs before a trial, and of each way in it
_LONGEST_TRIED = 2**25  # cycles: a longer run is sure to gain by the workers


def _read(word: Var) -> Var:
    return word.f.emit(I64, 1, f"load atomic i64, {word} acquire, align 8")


def _write(word: Var, value: int) -> None:
    word.f.lines.append(f"store atomic i64 {value}, {word} release, align 8")


def _swapped(word: Var, old: int, new: int) -> Var:
    pair = word.f.emit(I64, 1, f"cmpxchg {word}, i64 {old}, i64 {new} acq_rel acquire")
    return word.f.emit(BOOL, 1, f"extractvalue {{ i64, i1 }} {pair.name}, 1")


def _relax(f: FunctionBuilder, spins: Var) -> None:
    """Wait a moment, and now and then let another thread have this CPU."""
    if host().triple.startswith("x86"):
        f.call("llvm.x86.sse2.pause", [])
    windows = os.name == "nt"
    system = ctypes.CDLL("kernel32" if windows else None)
    with f.when((spins & 255).eq(255)):
        f.call(external("SwitchToThread" if windows else "sched_yield", system), [])


def _fork() -> FunctionBuilder:
    """``fork(pool, kernel, pointers, parts)`` returns when all the parts are done."""
    f = FunctionBuilder(POINTER, I64, I64, I64)
    pool, kernel, pointers, parts = f.args

    def alone() -> None:
        with f.loop(0, parts) as part:
            f.call(kernel, [pointers, part.index])
        f.give()

    rest = pool.at(_REST)
    with f.when(now(f) < rest.load()):
        alone()
    with f.when(~_swapped(pool.at(_BUSY), 0, 1)):  # another program has the workers
        alone()
    with f.loop(1, parts) as part:
        mailbox = pool.at(part.index * _ROW)
        for word, value in enumerate((kernel, pointers, part.index), _KERNEL):
            mailbox.at(word).store(value)
        _write(mailbox.at(_STATE), _POSTED)
        asleep = mailbox.at(_ASLEEP)
        with f.when(_read(asleep).ne(0)), f.when(_swapped(asleep, 1, 0)):
            _keep_off_this_cpu(f, mailbox.at(_THREAD).load())
            f.call(external("PyThread_release_lock"), [mailbox.at(_LOCK).load()])
    started = now(f)
    f.call(kernel, [pointers, 0])
    finished = now(f)
    with f.loop(1, parts) as part, f.when(_swapped(pool.at(part.index * _ROW), _POSTED, _IDLE)):
        f.call(kernel, [pointers, part.index])
    waiting = now(f)
    with f.loop(1, parts) as part:
        f.call(f.include(_await_idle()), [pool.at(part.index * _ROW)])
    # A long wait means that a worker lost its CPU to other work. Do without them for a while.
    own, lost = finished - started, now(f) - waiting
    with f.when(lost > own * 4 + 1_000_000):
        rest.store(now(f) + (lost * 2).intrinsic("smin", 10**8))
    _write(pool.at(_BUSY), 0)
    return f


def _keep_off_this_cpu(f: FunctionBuilder, thread: Var) -> None:
    """Linux often wakes a thread on its waker's CPU, and leaves it there for many milliseconds."""
    if sys.platform != "linux":
        return
    system, words = ctypes.CDLL(None), 16
    allowed = f.scratch(I64, words)
    failed = f.call(external("sched_getaffinity", system), [0, 8 * words, allowed], I32)
    cpu = f.call(external("sched_getcpu", system), [], I32).astype(I64)
    with f.when(failed.eq(0) & (cpu >= 0) & (cpu < 64 * words)):
        word = allowed.at(cpu >> 6)
        word.store(word.load() & ~(f.number(1) << (cpu & 63)))
        # If that leaves no CPU, this fails and changes nothing.
        f.call(external("sched_setaffinity", system), [thread, 8 * words, allowed], I32)


def now(f: FunctionBuilder) -> Var:
    """A count of cycles, on the processors that let programs read one."""
    return (
        f.call("llvm.readcyclecounter", [], I64) if host().triple.startswith("x86") else f.number(0)
    )


class Pace(IntEnum):
    """The words by which a program finds out whether it is quicker without the workers.

    That depends on how far apart the cores are, which can change. The results are the same.
    """

    ALONE = 0
    #: Counts up to a trial, and through it.
    RUN = 1
    #: The best speed of each way in the trial.
    USUAL = 2
    OTHER = 3
    SIZE = 4


def keep_pace(pace: Var, cycles: Var) -> None:
    """Count a run. Now and then, try a few the other way, and keep to the quicker."""
    f, alone, run = pace.f, pace.at(Pace.ALONE), pace.at(Pace.RUN).load()
    run += ((run >= _SETTLING) | (cycles < _LONGEST_TRIED) | alone.load().ne(0)).astype(I64)
    pace.at(Pace.RUN).store(run)
    with f.when((run > _SETTLING) & (cycles > 0)):
        best = pace.at((run > _SETTLING + _TRIAL).select(Pace.OTHER, Pace.USUAL))
        best.store(best.load().intrinsic("smax", f.number(2**50) // cycles))
        with f.when(run.eq(_SETTLING + _TRIAL)):
            alone.store(alone.load() ^ 1)
        with f.when(run.eq(_SETTLING + 2 * _TRIAL)):
            usual, other = (pace.at(word).load() + 1 for word in (Pace.USUAL, Pace.OTHER))
            alone.store(alone.load() ^ (usual >= other).astype(I64))
            # The next trial is so far off that the slower way costs a hundredth of the time.
            faster, slower = usual.intrinsic("smax", other), usual.intrinsic("smin", other)
            wait = (100 * _TRIAL * (faster - slower) // slower).intrinsic("smin", 10_000)
            for word, value in (Pace.RUN, -wait), (Pace.USUAL, 0), (Pace.OTHER, 0):
                pace.at(word).store(value)


def _await_idle() -> FunctionBuilder:
    f = FunctionBuilder(POINTER)
    with f.loop(0, _FOREVER) as spins:
        with f.when(_read(f.args[0]).eq(_IDLE)):
            f.give()
        _relax(f, spins.index)
    return f


def _serve() -> FunctionBuilder:
    """``serve(mailbox)`` does one job, if one comes soon, and says whether it did."""
    f = FunctionBuilder(POINTER, returns="i64")
    (mailbox,) = f.args
    state = mailbox.at(_STATE)
    with f.loop(0, _SPINS) as spins:
        with f.when(_read(state).eq(_POSTED)), f.when(_swapped(state, _POSTED, _RUNNING)):
            kernel, *args = (mailbox.at(word).load() for word in (_KERNEL, _POINTERS, _PART))
            f.call(kernel, args)
            _write(state, _IDLE)
            f.give(1)
        _relax(f, spins.index)
    f.give(0)
    return f


def _work() -> FunctionBuilder:
    """``work(mailbox)`` is a worker's whole life."""
    f = FunctionBuilder(POINTER)
    (mailbox,) = f.args
    if sys.platform == "linux":
        mailbox.at(_THREAD).store(f.call(external("PyThread_get_thread_native_id"), [], I64))
    with f.loop(0, _FOREVER, carried=[f.number(0)]) as loop:
        with f.when(loop.carried[0].eq(0)):
            _write(mailbox.at(_ASLEEP), 1)
            f.call(external("PyThread_acquire_lock"), [mailbox.at(_LOCK).load(), f.number(1, I32)])
        loop.carried = [f.call(f.include(_serve()), [mailbox], I64)]
    return f


@functools.cache
def _library() -> Library:
    return immortal(Library({"fork": _fork(), "work": _work()}, host(), optimise=False))


_pool = immortal(np.zeros(_ROW * MAX_THREADS, np.int64))
_hiring = process_lock()


def pool(threads: int) -> int:
    """The address of the pool, with enough workers for ``threads`` parts."""
    word = ctypes.c_int64
    with _hiring:
        _pool[_FORK] = _library().addresses["fork"]
        for worker in range(_pool[_WORKERS] + 1, threads):
            mailbox = _pool[worker * _ROW :]
            mailbox[_LOCK] = lock = ctypes.PYFUNCTYPE(word)(api("PyThread_allocate_lock"))()
            ctypes.PYFUNCTYPE(None, word, ctypes.c_int)(api("PyThread_acquire_lock"))(lock, 0)
            start = ctypes.PYFUNCTYPE(None, word, word)(api("PyThread_start_new_thread"))
            start(_library().addresses["work"], mailbox.ctypes.data)
            _pool[_WORKERS] = worker
    return _pool.ctypes.data


def _forget_workers() -> None:
    """A forked child has none of its parent's threads."""
    _pool[_BUSY:] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
