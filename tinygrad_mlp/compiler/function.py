"""``tg.compile``: choosing, for each call, between a program, a new trace and plain Python."""

from __future__ import annotations

import functools
import os
import sysconfig
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.capture.recording import Recording, Refusal, is_array
from tinygrad_mlp.compiler.capture.state import MAX_ITEMS, fingerprint
from tinygrad_mlp.compiler.native import threads
from tinygrad_mlp.compiler.native.runtime import Status
from tinygrad_mlp.compiler.program import MISS, Program
from tinygrad_mlp.compiler.report import Report
from tinygrad_mlp.core import tree
from tinygrad_mlp.core.errors import Site, user_site
from tinygrad_mlp.core.modes import active_trace, grad_enabled
from tinygrad_mlp.core.tensor import Tensor, as_tensor

MAX_PROGRAMS = 32
MAX_FRUITLESS = 12  # traces in a row whose programs were never used again


class CompileWarning(UserWarning):
    """A compiled function is running as plain Python."""


class CompileError(RuntimeError):
    """A function compiled with ``strict=True`` would have to run as plain Python."""


class _Pause:
    """Calls to run as plain Python before tracing is tried again: four times more each time."""

    def __init__(self) -> None:
        self.left, self.length, self.reason = 0, 4, ""

    def begin(self, reason: str) -> None:
        self.length *= 4
        self.left, self.reason = self.length, reason


class Compiled:
    """A function that runs as native code where it can. Make one with ``tg.compile``."""

    def __init__(self, function: Callable[..., Any], strict: bool, warn: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._strict, self._warn = function, strict, warn
        self._lock = threading.Lock()
        #: Each program and the key of its calls, the most recently used last.
        self._programs: dict[Program, Any] = {}
        self._pauses: dict[Any, _Pause] = {}
        self._unsettled: set[Any] = set()
        self._fruitless = 0
        #: The program of the last call, by its grad mode, if the arguments were flat.
        self._recent: dict[bool, Program] = {}
        self._latest: Program | str = "it has not been called yet"
        self._on_rows: Compiled | None = None
        _everyone.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What the plain function would return, with the same effects."""
        if active_trace.get() is None:
            with self._lock:
                program = self._recent.get(grad_enabled.get())
                result = MISS if program is None or kwargs else program.quick(args)
                if result is MISS:
                    result = self._dispatch(args, kwargs, None if kwargs else program)
                else:
                    self._latest, self._fruitless = program, 0  # type: ignore[assignment]
            if result is not MISS:
                return result
        return self._function(*args, **kwargs)

    def _dispatch(self, args: Any, kwargs: Any, tried: Program | None) -> Any:
        leaves = tree.leaves((args, kwargs))
        try:
            if len(leaves) > MAX_ITEMS // 100 or sysconfig.get_config_var("Py_GIL_DISABLED"):
                raise Refusal("it was given a very long list, or Python is running without its GIL")
            key = grad_enabled.get(), threads.get_num_threads(), _key((args, kwargs))
            candidates = [p for p in reversed(self._programs) if self._programs[p] == key]
            for attempt in (Program.quick, Program.run):
                for program in candidates:
                    if attempt is Program.run or program is not tried:
                        result = attempt(program, leaves)
                        if result is not MISS:
                            self._fruitless = 0
                            self._remember(program, key, args, attempt is Program.run)
                            return result
                    if program.status == Status.CHECK_FAILED:
                        return self._after_failed_check(args, kwargs)
                    if program.status == Status.OVERLAP and attempt is Program.run:
                        raise Refusal("it writes to memory that one of its arguments shares")
        except Refusal as refusal:
            return self._give_up(refusal)
        for pause in (self._pauses.get(key), self._pauses.get(None)):
            if pause and pause.left:
                pause.left -= 1
                self._latest = pause.reason
                return MISS
        return self._trace(args, kwargs, key, candidates)

    def _after_failed_check(self, args: Any, kwargs: Any) -> Any:
        """The plain function raises the right error, unless the trouble was a changed shape."""
        result = self._function(*args, **kwargs)
        self._give_up(Refusal("a NumPy function in it gave a result of another shape or dtype"))
        return result

    def _remember(self, program: Program, key: Any, args: Any, settle: bool) -> None:
        self._programs.pop(program, None)
        self._programs[program], self._latest = key, program
        if len(self._programs) > MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        flat = not any(isinstance(arg, list | tuple | dict) for arg in args)
        if flat and len(args) == program.arity:
            self._recent[key[0]] = program
        if settle:
            program.settle()

    def _trace(self, args: Any, kwargs: Any, key: Any, stale: list[Program]) -> Any:
        self._fruitless += 1
        if self._fruitless > MAX_FRUITLESS and (stale or not self._strict):
            change = next((c for program in stale for c in program.state.changes()), None)
            what = change.label if change else "an argument's shape, type or Python value"
            self._fruitless -= 2
            reason = f"{what} keeps changing (a number that changes can be held in a Tensor)"
            return self._give_up(Refusal(reason), pause=True)
        recording = Recording(self._function, args, kwargs)
        try:
            changed = recording.judge()
            if changed and key in self._unsettled:
                raise Refusal(changed)
            if changed:
                self._unsettled.add(key)
            try:
                program = Program(recording)
                result = _rehearsed(program, recording)
            except Refusal:
                if not changed:
                    raise
                return recording.result  # it may be different once it has set itself up
        except Refusal as refusal:
            self._fruitless -= 1
            if self._strict:
                recording.undo()
            self._give_up(refusal, key, pause=True)
            return recording.result
        self._latest = program
        if not changed:
            self._unsettled.discard(key)
            self._remember(program, key, args, result is not MISS)
        return recording.result if result is MISS else result

    def _give_up(self, refusal: Refusal, key: Any = None, pause: bool = False) -> Any:
        code = getattr(self._function, "__code__", None)
        site = refusal.site or (Site.at(code, 0) if code else user_site())
        reason = self._latest = f"{refusal.reason[0].lower()}{refusal.reason[1:]}, at {site}"
        name = getattr(self, "__name__", type(self._function).__name__)
        if self._strict:
            raise CompileError(f"{name} cannot be compiled: {reason}: {site.text}") from None
        if pause:
            if len(self._pauses) > MAX_PROGRAMS:
                self._pauses.clear()
                self._unsettled.clear()
            self._pauses.setdefault(key, _Pause()).begin(reason)
        if self._warn:
            self._warn = False
            message = f"{name} runs as plain Python: {reason}"
            warnings.warn_explicit(message, CompileWarning, site.file, site.line)
        return MISS

    def report(self) -> Report:
        """What the latest call ran: which ops were fused, what fell back to NumPy, and why."""
        latest = self._latest
        return Report([], latest) if isinstance(latest, str) else Report.of(latest.executable.tasks)

    def over_batches(self, arrays: Sequence[np.ndarray], rows: np.ndarray) -> Any:
        """Call the function once for each row of ``rows``, on ``array[row]`` of each array.

        Native code gathers the batches and runs all the calls in one go where it can. The results
        come back as NumPy arrays, stacked on a new first axis.
        """
        rows = np.ascontiguousarray(rows, np.int64)
        if rows.ndim != 2 or not len(rows):
            raise ValueError(f"rows must have the shape (steps, batch), not {rows.shape}.")
        in_place = all(is_array(array) and array.flags.c_contiguous for array in arrays)
        if self._on_rows is None:
            on_rows = functools.partial(_on_rows, self._function)
            self._on_rows = Compiled(
                functools.update_wrapper(on_rows, self._function, updated=()),
                self._strict,
                self._warn,
            )
        gathering, whole = self._on_rows, [as_tensor(array) for array in arrays if in_place]
        pieces, done = [], 0
        while done < len(rows):
            if in_place:
                result = gathering(as_tensor(rows[done]), *whole)
                self._latest = gathering._latest
            else:
                result = self(*[as_tensor(array[rows[done]]) for array in arrays])
            pieces.append([np.asarray(as_tensor(x)._array)[None] for x in tree.leaves(result)])
            done += 1
            program = self._latest
            if (
                in_place
                and done < len(rows)
                and isinstance(program, Program)
                and program in gathering._programs
            ):
                with gathering._lock:
                    count, stacks = program.repeat(
                        [as_tensor(rows[done]), *whole], len(rows) - done
                    )
                pieces += [stacks] if count else []
                done += count
        return tree.rebuild(result, map(np.concatenate, zip(*pieces, strict=True)))

    def __traced_as__(self) -> Callable[..., Any]:
        return self._function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)  # a compiled module keeps its methods

    def __reduce__(self) -> Any:
        if isinstance(self._function, types.FunctionType):
            return self.__qualname__  # type: ignore[attr-defined]
        return Compiled, (self._function, self._strict, self._warn)


def _on_rows(function: Callable[..., Any], rows: Tensor, *arrays: Tensor) -> Any:
    return function(*[array[rows] for array in arrays])


def _key(thing: Any) -> Any:
    """Equal for calls that the same program may serve."""
    if isinstance(thing, Tensor):
        return type(thing), thing.shape, thing.dtype, thing._node is None
    if isinstance(thing, dict):
        return type(thing), *[(fingerprint(name), _key(item)) for name, item in thing.items()]
    if isinstance(thing, list | tuple):
        return type(thing), *map(_key, thing)
    return (np.ndarray, thing.shape, thing.dtype) if is_array(thing) else fingerprint(thing)


def _rehearsed(program: Program, recording: Recording) -> Any:
    """Do the recorded call again natively, so that a first call rounds as later ones do."""
    if any(call.step.op.family == "custom" for call in program.executable.calls):
        return MISS  # the user's own code must not run twice
    actions, program.effects.actions = program.effects.actions, []
    try:
        return recording.again(lambda: program.run(recording.leaves), MISS)
    finally:
        program.effects.actions = actions


def compile(
    function: Callable[..., Any] | None = None, *, strict: bool = False, warn: bool = True
) -> Any:
    """Run a function of tensors, or a module, as native code: ``@tg.compile``.

    A whole training step compiles, with its backward pass and update. The results and effects are
    the plain function's, to rounding. A call that cannot be compiled runs as plain Python.

    Args:
        function: What to compile. Without it, the result is a decorator.
        strict: Raise a ``CompileError`` instead of running as plain Python.
        warn: Say once, with the line and the reason, that it runs as plain Python.
    """
    if function is None:
        return functools.partial(compile, strict=strict, warn=warn)
    if not callable(function):
        raise TypeError(f"tg.compile needs a function or a module, not {type(function).__name__}.")
    return Compiled(function, strict, warn)


_everyone: weakref.WeakSet[Compiled] = weakref.WeakSet()


def set_num_threads(count: int) -> None:
    """Set how many threads compiled code may use. NumPy's BLAS has a setting of its own."""
    threads.set_limit(count)
    for compiled in _everyone:
        compiled._recent = {}


def _after_fork() -> None:
    """A lock may have been held by a thread that the child does not have."""
    for compiled in _everyone:
        compiled._lock, compiled._recent = threading.Lock(), {}
        for program in compiled._programs:
            program.guards.distrust()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
