"""Noticing values that depend on some tensors in a way that the graph does not show.

A user's derivative rule may use such a value, and still be right. But to a second derivative the
value would look like a constant.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tinygrad_mlp.core.modes import active_trace
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.ops.elementwise import detach, floor, floor_divide, round_, sign
from tinygrad_mlp.trace.steps import Escape, Event, Step, Value
from tinygrad_mlp.trace.tracer import Policy, Trace

_PIECEWISE_CONSTANT = (sign, floor, round_, floor_divide)
_FILLING = ("append", "extend", "insert", "update")
_active: ContextVar[Sequence[Dependents]] = ContextVar("dependents", default=())


class Dependents:
    """The float values of a trace that have been computed from ``sources``."""

    def __init__(self, trace: Trace, sources: Iterable[Tensor]) -> None:
        self._trace = trace
        #: For each of them: whether a step on the way to it went unrecorded.
        self._hidden = weakref.WeakKeyDictionary({trace.value_of(x): False for x in sources})
        #: Whether one went where it cannot be followed, such as to Python or NumPy.
        self.escaped = False

    def __contains__(self, x: Tensor) -> bool:
        return self._trace.value_of(x) in self._hidden

    def is_hidden(self, x: Tensor) -> bool:
        """Whether the history of ``x`` misses some of its dependence on the sources."""
        value = self._trace.value_of(x)
        return value in self._hidden and (self._hidden[value] or not x.requires_grad)

    def left_hidden(self, others: Iterable[Any]) -> bool:
        """Whether such a tensor is still alive, besides ``others``."""
        known = {self._trace.value_of(x) for x in others if isinstance(x, Tensor)}
        return any(self._hidden.get(value) for value in self._trace.alive() - known)

    def add(self, result: Value, operands: Iterable[Value], recorded: bool) -> None:
        """``result`` was computed from ``operands``."""
        used = [self._hidden[value] for value in operands if value in self._hidden]
        if used and result.dtype.kind == "f":
            self._hidden[result] = not recorded or any(used)

    def observe(self, event: Event) -> None:
        """Follow one event of the trace."""
        if self not in _active.get():
            return
        if type(event) is Step and event.op not in _PIECEWISE_CONSTANT:
            self.add(event.out, event.args, event.recorded and event.op is not detach)
        elif type(event) is Escape and event.kind != "text":
            self.escaped |= event.value in self._hidden


class _OnlyObserved(Policy):
    keeps_log = False  # a forward function may run a million ops
    may_wait = True


class following:
    """Follow what a block computes from each group of tensors, in place of any other groups."""

    def __init__(self, *groups: Iterable[Tensor]) -> None:
        active = active_trace.get()
        self._own = Trace(_OnlyObserved()) if groups and active is None else None
        trace: Any = active or self._own
        self._trace, self._found = trace, [Dependents(trace, group) for group in groups]

    def __enter__(self) -> list[Dependents]:
        if self._own:
            self._own.__enter__()
        for dependents in self._found:
            self._trace.observers.append(dependents.observe)
        self._token = _active.set(self._found)
        return self._found

    def __exit__(self, *exception: object) -> None:
        _active.reset(self._token)
        for dependents in self._found:
            self._trace.observers.remove(dependents.observe)
        if self._own:
            self._own.__exit__()


@contextlib.contextmanager
def as_one_op(operands: Sequence[Any]) -> Iterator[list[Any]]:
    """To whoever is following, the block is one op. It puts its results in the list."""
    results: list[Any] = []
    token = _active.set(())
    try:
        yield results
    finally:
        _active.reset(token)
    for group in _active.get():
        value_of = group._trace.value_of
        values = [value_of(x) for x in operands if isinstance(x, Tensor)]
        for y in results:
            if isinstance(y, Tensor):
                group.add(value_of(y), values, y.requires_grad)


@functools.lru_cache(maxsize=256)
def handed_over(writer: Callable[..., Any], reader: Callable[..., Any]) -> frozenset[str]:
    """The globals, closures and attributes in which one function may leave values for another."""
    codes = [getattr(inspect.unwrap(f), "__code__", None) for f in (writer, reader)]
    if codes[0] is None or codes[1] is None:
        return frozenset()
    written, read = [list(dis.get_instructions(code)) for code in codes if code]
    names = {i.argval for i in written if i.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    if any(i.opname == "STORE_SUBSCR" or i.argval in _FILLING for i in written):
        outside = inspect.getclosurevars(inspect.unwrap(writer))
        shared = {**outside.globals, **outside.nonlocals}
        names |= {name for name, x in shared.items() if isinstance(x, list | dict | np.ndarray)}
    loads = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
    names -= {*codes[0].co_cellvars}  # the writer's own variables
    return frozenset(names & {i.argval for i in read if i.opname in loads})
