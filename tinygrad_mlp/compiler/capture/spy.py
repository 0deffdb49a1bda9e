"""Watching a function run: which Python code it enters, and whether it touches the outside."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.capture.state import State, frozen, is_trusted
from tinygrad_mlp.core.errors import Site, is_ours
from tinygrad_mlp.core.tensor import Tensor

_IMPURE_BUILTINS = {"print", "input", "open", "now", "today", "utcnow"}
_IMPURE_MODULES = {"time", "posix", "nt", "io", "random", "socket", "queue", "sqlite3", "select"}
_IMPURE_PYTHON = {"os", "logging"}
_NAME_OF_TENSOR = vars(Tensor)["name"].fget.__code__
_OUR_INPUT_AND_OUTPUT = ("tinygrad_mlp.training", "tinygrad_mlp.viz")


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
        sys.setprofile(self._event)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.setprofile(self._previous if callable(self._previous) else None)
        if hasattr(self._previous, "enable"):  # cProfile, which is no function
            self._previous.enable()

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
            if code is _NAME_OF_TENSOR:  # which no program is keyed by
                self._blame(frame.f_back, "it reads the name of a tensor")
            if id(code) in self.state.entered:
                return
            if code.co_filename.startswith("<frozen importlib"):
                self._importing = frame
                return
            module = frame.f_globals.get("__name__") or ""
            if module.partition(".")[0] in _IMPURE_PYTHON:
                self._blame(frame, f"it uses {module}")
            elif not module.startswith("tinygrad_mlp.compiler"):
                if module.startswith(_OUR_INPUT_AND_OUTPUT):
                    self._blame(frame.f_back, f"it calls {code.co_name}()")
                self.state.enter(code, frame.f_globals)
        elif event == "c_call" and not is_ours[frame.f_code.co_filename] and _is_impure(function):
            self._blame(frame, f"it calls {function.__name__}()")

    def _blame(self, frame: FrameType | None, reason: str) -> None:
        """Note an impurity, unless it is the doing of this package rather than the user."""
        while frame and is_trusted(frame.f_globals.get("__name__")):
            if is_ours[frame.f_code.co_filename]:
                return
            frame = frame.f_back
        if frame and not self.impurity:
            self.impurity = reason, Site.at(frame.f_code, frame.f_lasti)


def _is_impure(function: Any) -> bool:
    """Whether a function that is written in C may look at the outside, or change it."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, dict | list | tuple | set | str):
        return False  # the State sees what these do
    module = function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
    listed = function.__name__ in _IMPURE_BUILTINS or module.lstrip("_") in _IMPURE_MODULES
    return listed or isinstance(owner, random.Random) or not is_trusted(module)


def _numpy_random_state() -> Any:
    if "numpy.random" not in sys.modules:  # importing it takes as long as a trace
        return None
    return frozen(np.random.get_state(legacy=False))  # noqa: NPY002
