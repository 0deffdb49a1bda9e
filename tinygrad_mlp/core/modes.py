"""What a thread is doing: whether it records, whether it is traced, and inside which layer."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Generator
from contextvars import Context, ContextVar
from typing import Any, ParamSpec, TypeAlias, TypeVar, overload

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")

Scope: TypeAlias = "tuple[Any, Scope] | None"
"""One call in progress, as ``(owner, enclosing scope)``. Each call makes a new tuple.

The owner is a Module, a composite function's name, the Node whose rule runs, or a Derivative.
"""

grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)
#: The ``trace.Trace`` that is logging this thread's ops, if any.
active_trace: ContextVar[Any] = ContextVar("active_trace", default=None)
#: The ``lazy.Replayer`` that may put off this thread's arithmetic, if any.
active_replayer: ContextVar[Any] = ContextVar("active_replayer", default=None)
current_scope: ContextVar[Scope] = ContextVar("current_scope", default=None)
#: The running traces, of any thread, that would go wrong if another thread used their tensors.
private_traces: list[Any] = []

# Infinities and NaNs are values here, not warnings. Running in a copy of this context costs a
# tenth of what ``np.errstate`` does.
quiet = Context()
quiet.run(np.seterr, all="ignore")


def check_thread(*operands: Any) -> None:
    """Raise if one of these tensors belongs to a private trace of another thread."""
    for trace in private_traces.copy():
        trace.check_thread(operands)


def is_grad_enabled() -> bool:
    """Whether ops in this thread are being recorded."""
    return grad_enabled.get()


class _GradMode:
    """Holds the grad mode for a ``with`` block, or for each call of a decorated function."""

    def __init__(self, mode: bool) -> None:
        self.mode = mode
        self.before: list[bool] = []

    def __enter__(self) -> None:
        self.before.append(grad_enabled.get())
        grad_enabled.set(self.mode)

    def __exit__(self, *exception: object) -> None:
        grad_enabled.set(self.before.pop())

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        mode = self.mode

        @functools.wraps(function)
        def in_mode(*args: P.args, **kwargs: P.kwargs) -> R:
            with _GradMode(mode):
                return function(*args, **kwargs)

        @functools.wraps(function)
        def resumed_in_mode(*args: P.args, **kwargs: P.kwargs) -> Generator[Any, Any, Any]:
            steps: Any = function(*args, **kwargs)
            send, sent = _GradMode(mode)(steps.send), None
            try:
                while True:
                    sent = yield send(sent)
            except StopIteration as stop:
                return stop.value

        return resumed_in_mode if inspect.isgeneratorfunction(function) else in_mode  # type: ignore


@overload
def no_grad(function: None = None) -> _GradMode: ...
@overload
def no_grad(function: Callable[P, R]) -> Callable[P, R]: ...
def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record nothing, in a ``with no_grad():`` block or a function under ``@no_grad()``."""
    return _in_mode(False, function)


@overload
def enable_grad(function: None = None) -> _GradMode: ...
@overload
def enable_grad(function: Callable[P, R]) -> Callable[P, R]: ...
def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record again inside ``no_grad``, as a ``with`` block or a decorator."""
    return _in_mode(True, function)


@overload
def inference_mode(mode: bool = True) -> _GradMode: ...
@overload
def inference_mode(mode: Callable[P, R]) -> Callable[P, R]: ...
def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    """The same as ``no_grad``. As in PyTorch, ``inference_mode(False)`` turns recording on."""
    return no_grad(mode) if callable(mode) else _GradMode(not mode)


def _in_mode(mode: bool, function: Callable[..., Any] | None) -> Any:
    if function is None:
        return _GradMode(mode)
    if not callable(function):
        raise TypeError(f"Got {function!r} for a function. For a flag, use set_grad_enabled.")
    return _GradMode(mode)(function)


class set_grad_enabled(_GradMode):
    """Turn recording on or off: from now on, or for a ``with`` block or decorated function."""

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        pass

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        """Decorate a function, and leave the mode outside it as it was."""
        self.__exit__()
        return super().__call__(function)


def stands_in_for_torch() -> bool:
    """Whether the program calls this package ``torch``, and so means only what PyTorch would."""
    return sys.modules.get("torch") is sys.modules[__name__.partition(".")[0]]


def fallible_stretch() -> Any:
    """This thread's open stretch, if replay has put off an op in it that may yet fail."""
    replayer = active_replayer.get()
    stretch = replayer and replayer.stretch
    return stretch if stretch and stretch.fallible and replayer.is_own() else None


def run_fallible_ops() -> None:
    """Let such an op raise now, before a change that replay could not undo."""
    if stretch := fallible_stretch():
        stretch.replayer.finish()
