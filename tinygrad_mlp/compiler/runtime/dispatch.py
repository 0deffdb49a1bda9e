"""Choosing, for each call, between a program, a new trace and replay."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.frontend.arguments import as_leaf, is_simple, key_of
from tinygrad_mlp.compiler.frontend.recording import Recording
from tinygrad_mlp.compiler.frontend.refusal import Refusal, TooLong
from tinygrad_mlp.compiler.frontend.rehearsal import NeedsValues
from tinygrad_mlp.compiler.runtime.launcher import Status
from tinygrad_mlp.compiler.runtime.long_loops import run_loop
from tinygrad_mlp.compiler.runtime.program import MISS, Program
from tinygrad_mlp.compiler.runtime.stretches import compile_stretch, native_code_problem
from tinygrad_mlp.core.modes import (
    active_replayer,
    active_trace,
    check_thread,
    grad_enabled,
    private_traces,
    run_fallible_ops,
)
from tinygrad_mlp.lazy.entries import Entry
from tinygrad_mlp.lazy.replayer import Replayer
from tinygrad_mlp.support import progress, threads, tree
from tinygrad_mlp.support.callsite import Site, is_ours, user_site
from tinygrad_mlp.support.collector import collector_paused

MAX_NUMBERS = 32  # each is a constant of the program, so more are surely data
MAX_PROGRAMS = 32
_EVERY_CALL = None  # as the key of a backoff
MAX_WASTED_TRACES = 12  # traces in a row whose programs were never used again


Strictness = bool | Literal["pure"]


class CompileWarning(UserWarning):
    """This process cannot run native code, or a function has too many ops to compile whole."""


class CompileError(RuntimeError):
    """A function that was compiled with ``strict`` cannot run in the way that it asks for."""


def _warn(message: str) -> None:
    """Unlike ``warnings.warn``, this adds nothing to the user's globals, which guards watch."""
    site = user_site()
    warnings.warn_explicit(message, CompileWarning, site.file, site.line)


@functools.cache
def say_once_that_numpy_runs(problem: str) -> None:
    """Warn that this process cannot run native code, whichever feature first finds that out."""
    _warn(f"Everything runs on NumPy, and so more slowly, as {problem}.")


class Replayed(NamedTuple):
    """A call that was not pure: why, and whether each of its stretches ran natively."""

    reason: str
    stretches: dict[Entry, bool]


class _Backoff:
    """Calls to replay before tracing is tried again: four times more each time."""

    def __init__(self) -> None:
        self.left, self.length, self.reason = 0, 4, ""

    def begin(self, reason: str) -> None:
        self.length *= 4
        self.left, self.reason = self.length, reason


class Dispatcher:
    """The cache of one function's programs. ``latest`` is how the last call ran."""

    def __init__(
        self, function: Callable[..., Any], name: str, strict: Strictness, warn: bool
    ) -> None:
        self._function, self._name, self._strict, self._warn = function, name, strict, warn
        self._lock = threading.RLock()
        #: Each program and the key of its calls, the most recently used last.
        self.programs: dict[Program, Any] = {}
        self._backoffs: dict[Any, _Backoff] = {}
        #: The keys whose last trace changed Python's state, which a first call may do.
        self._unsettled: set[Any] = set()
        self._wasted_traces = 0
        #: The program of the last call, by its grad mode, if the arguments were simple.
        self._recent: dict[bool, Program] = {}
        self.latest: Program | Replayed | str = "it has not been called yet"
        self._own = threading.local()  # each thread's replayer
        #: Why the function is not pure, if no call so far has been.
        self.impurity: str | None = None
        #: Whether a call must give the same bits however many came before it, as ``fit`` needs.
        self.reproducible = False
        _dispatchers.add(self)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """What the plain function would return, with the same effects."""
        if active_trace.get() is not None:
            return self._function(*args, **kwargs)
        if (outer := active_replayer.get()) is not None:
            if outer.log is not None:
                return self._function(*args, **kwargs)  # as part of another compiled call
            run_fallible_ops()
        if private_traces:
            check_thread(*map(as_leaf, tree.leaves((args, kwargs))))
        with self._lock:
            program = self._recent.get(grad_enabled.get())
            result = MISS if program is None or kwargs else program.quick(args)
            if result is not MISS:
                self.latest, self._wasted_traces = program, 0  # type: ignore[assignment]
                return result
            if not self._stays_impure():
                result = self._dispatch(args, kwargs, None if kwargs else program)
            reason = self.impurity
        return self._replay(reason or "", args, kwargs) if result is MISS else result

    def _stays_impure(self) -> bool:
        """Whether to replay without even looking at the arguments."""
        if self.impurity is None or self.reproducible:
            return self.impurity is not None
        if self.programs or not (backoff := self._backoffs.get(_EVERY_CALL)) or not backoff.left:
            return False
        backoff.left -= 1
        return True

    def _replay(self, reason: str, args: Any, kwargs: Any) -> Any:
        if native_code_problem():
            return self._function(*args, **kwargs)
        if (replayer := getattr(self._own, "replayer", None)) is None:
            replayer = self._own.replayer = Replayer(compile_stretch, 0 if self.reproducible else 1)
        replayer.log = {}
        self.latest = Replayed(reason, replayer.log)
        return replayer.call(self._function, args, kwargs)

    def _dispatch(self, args: Any, kwargs: Any, tried: Program | None) -> Any:
        leaves = tuple(map(as_leaf, tree.leaves((args, kwargs))))
        try:
            if sum(isinstance(leaf, int | float) for leaf in leaves) > MAX_NUMBERS:
                raise Refusal("it was given a long list of numbers (pass an array or a tensor)")
            if problem := native_code_problem():
                raise Refusal(problem)
            key = grad_enabled.get(), threads.get_num_threads(), key_of((args, kwargs))
            candidates = [p for p in reversed(self.programs) if self.programs[p] == key]
            for attempt in (Program.quick, Program.run):
                for program in candidates:
                    if attempt is Program.run or program is not tried:
                        result = attempt(program, leaves)
                        if result is not MISS:
                            self._wasted_traces = 0
                            self._remember(program, key, args)
                            return result
                    if program.status == Status.CHECK_FAILED:
                        return self._after_failed_check(args, kwargs)
                    if program.status == Status.OVERLAP and attempt is Program.run:
                        raise Refusal("it writes to memory that one of its arguments shares")
        except Refusal as refusal:
            return self._give_up(refusal)
        for backoff in (self._backoffs.get(key), self._backoffs.get(_EVERY_CALL)):
            if backoff and backoff.left:
                backoff.left -= 1
                self.impurity = backoff.reason
                return MISS
        # Compiling makes many objects and few cycles, so the collector would scan them in vain.
        with collector_paused(), progress.shown(f"Compiling {self._name}"):
            return self._trace(args, kwargs, key, candidates)

    def _after_failed_check(self, args: Any, kwargs: Any) -> Any:
        """Run the plain function to raise the right error. If it raises none, stop compiling."""
        result = self._function(*args, **kwargs)
        self._give_up(Refusal("an op in it failed, or gave a result of another shape or dtype"))
        return result

    def _remember(self, program: Program, key: Any, args: Any) -> None:
        self.programs.pop(program, None)
        self.programs[program], self.latest = key, program
        if len(self.programs) > MAX_PROGRAMS:
            del self.programs[next(iter(self.programs))]
        if len(args) == program.arity and all(map(is_simple, args)):
            self._recent[key[0]] = program

    def _trace(self, args: Any, kwargs: Any, key: Any, stale: list[Program]) -> Any:
        self._wasted_traces += 1
        if self._wasted_traces > MAX_WASTED_TRACES and (stale or self._strict != "pure"):
            change = next((c for program in stale for c in program.state.changes()), None)
            what = change.label if change else "an argument's shape, type or Python value"
            self._wasted_traces -= 2
            reason = f"{what} keeps changing (a number that changes can be held in a Tensor)"
            return self._give_up(Refusal(reason), backoff=True)
        try:
            call = self._function, self._name, args, kwargs, self._too_long, run_loop
            try:
                recording = Recording(*call, may_rehearse=True)
                if recording.is_rehearsal:
                    program, result = _performed(recording)
                    self._remember(program, key, args)
                    return result
            except NeedsValues:
                recording = None
            recording = recording or Recording(*call, may_rehearse=False)
        except Refusal as refusal:
            self._wasted_traces -= 1
            return self._give_up(refusal, key, backoff=True)
        try:
            changed = recording.check()
            again = key in self._unsettled
            if changed:
                self._unsettled.add(key)
            try:
                program = Program(recording, _compile_backward)
                result = _rerun_natively(program, recording)
            except Refusal:
                if not changed:
                    raise
                if again:
                    raise Refusal(changed) from None
                return recording.result  # it may be different once it has set itself up
            if changed and again:
                recording.result = recording.result if result is MISS else result
                raise Refusal(changed)
        except Refusal as refusal:
            self._wasted_traces -= 1
            if self._strict == "pure":
                recording.trace.journal.undo()
            self._give_up(refusal, key, backoff=True)
            return recording.result
        self.latest = program
        if not changed:
            self._unsettled.discard(key)
            self._remember(program, key, args)
        return recording.result if result is MISS else result

    def _too_long(self, refusal: TooLong) -> None:
        """Give the advice at once, as the rest of the call may take long."""
        if self._strict == "pure":
            raise refusal
        if self._warn:
            self._warn = False
            _warn(f"{self._name} will be replayed, and not compiled whole, as {refusal.reason}.")

    def _give_up(self, refusal: Refusal, key: Any = None, backoff: bool = False) -> Any:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        site = refusal.site or (
            Site.at(code, 0) if code and not is_ours[code.co_filename] else user_site()
        )
        reason = f"{refusal.reason[0].lower()}{refusal.reason[1:]}, at {site}"
        unable = native_code_problem()
        self.latest = reason
        if self._strict == "pure" or (self._strict and unable):
            raise CompileError(f"{self._name} cannot be compiled: {reason}: {site.text}") from None
        self.impurity, self.latest = reason, reason if unable else Replayed(reason, {})
        if backoff:
            if len(self._backoffs) > MAX_PROGRAMS:
                self._backoffs.clear()
                self._unsettled.clear()
            self._backoffs.setdefault(key if self.programs else _EVERY_CALL, _Backoff()).begin(
                reason
            )
        if self._warn and unable:
            say_once_that_numpy_runs(unable)
        return MISS

    def repeat(self, leaves: tuple[Any, ...], count: int) -> tuple[int, list[np.ndarray]]:
        """See ``Program.repeat``. It does nothing unless the last call ran a program to keep."""
        with self._lock:
            program = self.latest
            kept = isinstance(program, Program) and program in self.programs
            return program.repeat(leaves, count) if kept else (0, [])  # type: ignore[union-attr]


def _compile_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    return Dispatcher(function, "backward", strict=False, warn=False).call


def _performed(rehearsal: Recording) -> tuple[Program, Any]:
    """Undo a rehearsal, and do the call natively. Raise NeedsValues if that cannot be done."""
    try:
        program = None if rehearsal.check() else Program(rehearsal, _compile_backward)
    except Refusal:
        program = None
    finally:
        rehearsal.take_back()
    if program is None or (result := program.run(rehearsal.leaves)) is MISS:
        raise NeedsValues
    return program, result


def _rerun_natively(program: Program, recording: Recording) -> Any:
    """Do the recorded call again natively, so that a first call rounds as later ones do."""
    if any(call.step.op.family == "custom" for call in program.executable.calls):
        return MISS  # the user's own code must not run twice
    actions = program.signature.actions
    program.signature.actions = [lambda: None] * len(actions)  # those have been done
    try:
        return recording.rerun(lambda: program.run(recording.leaves), MISS)
    finally:
        program.signature.actions = actions


_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def set_num_threads(count: int) -> None:
    """Set how many threads large ops and compiled code may use. BLAS has a setting of its own."""
    threads.set_limit(count)
    for dispatcher in _dispatchers:
        dispatcher._recent = {}


def _after_fork() -> None:
    """A lock may have been held by a thread that the child does not have."""
    for dispatcher in _dispatchers:
        dispatcher._lock, dispatcher._recent = threading.RLock(), {}
        for program in dispatcher.programs:
            program.guards.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
