"""Watching a function run: which Python code it enters, and whether it touches the outside."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.capture.state import State, frozen, is_trusted
from tinygrad_mlp.core.errors import Site, is_ours

_IMPURE_BUILTINS = {"print", "input", "open", "now", "today", "utcnow"}
_IMPURE_MODULES = {"time", "posix", "nt", "io", "random", "socket", "queue", "sqlite3", "select"}


class Spy:
    """A profiler that reports to a State, inside ``with Spy(state) as spy:``."""

    def __init__(self, state: State) -> None:
        self.state = state
        #: The first call whose effect or result lies outside Python's objects, and its line.
        self.impurity: tuple[str, Site] | None = None
        self._importing: FrameType | None = None

    def __enter__(self) -> Spy:
        self._numpy_before = _numpy_random_state()
        self._previous: Any = sys.getprofile()
        self._collecting = gc.isenabled()
        gc.disable()  # or other objects' finalisers would be taken for the function's work
        sys.setprofile(self._event)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.setprofile(self._previous if callable(self._previous) else None)
        if hasattr(self._previous, "enable"):  # cProfile, which is no function
            self._previous.enable()
        if self._collecting:
            gc.enable()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Look away from code that will run again on each call anyway."""
        watching = sys.getprofile()
        sys.setprofile(None)
        unchanged = self._numpy_before == _numpy_random_state()
        try:
            yield
        finally:
            if unchanged:
                self._numpy_before = _numpy_random_state()
            sys.setprofile(watching)

    def drew_from_numpy(self) -> bool:
        """Whether any of NumPy's generators has moved. Their calls are hidden from profilers."""
        moved = any(entry.read() != entry.value for entry in self.state.random_states)
        return moved or self._numpy_before != _numpy_random_state()

    def _event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._importing is not None:
            if event == "return" and frame is self._importing:
                self._importing = None
        elif event == "call":
            code = frame.f_code
            if id(code) in self.state.entered:
                return
            if code.co_filename.startswith("<frozen importlib"):
                self._importing = frame
            elif not frame.f_globals.get("__name__", "").startswith("tinygrad_mlp.compiler"):
                self.state.enter(code, frame.f_globals)
        elif event == "c_call" and not is_ours[frame.f_code.co_filename] and not self.impurity:
            self._judge(frame, function)

    def _judge(self, frame: FrameType, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        module = (
            function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
        )
        impure = function.__name__ in _IMPURE_BUILTINS or module.lstrip("_") in _IMPURE_MODULES
        inherited = function.__module__ is None and isinstance(
            owner, dict | list | tuple | set | str
        )
        if not (impure or isinstance(owner, random.Random)) and (inherited or is_trusted(module)):
            return
        caller: FrameType | None = frame
        while caller and is_trusted(caller.f_globals.get("__name__")):
            if is_ours[caller.f_code.co_filename]:
                return
            caller = caller.f_back
        if caller:
            self.impurity = (
                f"it calls {function.__name__}()",
                Site.at(caller.f_code, caller.f_lasti),
            )


def _numpy_random_state() -> Any:
    if "numpy.random" not in sys.modules:  # importing it takes as long as a trace
        return None
    return frozen(np.random.get_state(legacy=False))  # noqa: NPY002
