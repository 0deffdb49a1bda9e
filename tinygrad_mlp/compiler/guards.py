"""Filling in the tables with which native code checks that a program still applies."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.capture.state import MISSING, Fact
from tinygrad_mlp.compiler.executable import Executable
from tinygrad_mlp.compiler.native import threads
from tinygrad_mlp.compiler.native.runtime import HEAD, Argument, Header, api, digest, runtime
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.tensor import Tensor


def word_at(address: int) -> int:
    """The 64 bits at an address."""
    return ctypes.c_int64.from_address(address).value


@functools.cache
def slot_offset(kind: type, name: str) -> int:
    """Where in an object a slot is, found by putting something there and looking for it."""
    probe: Any = object.__new__(kind)
    setattr(probe, name, MISSING)
    words = range(0, kind.__basicsize__, 8)
    return next(i for i in words if word_at(id(probe) + i) == id(MISSING))


def slots(thing: object, *names: str) -> list[tuple[int, int]]:
    """The address of each of an object's slots, and what is there now."""
    kind: Any = Tensor if isinstance(thing, Tensor) else type(thing)
    return [(id(thing) + slot_offset(kind, name), id(getattr(thing, name))) for name in names]


_DICT_SIZE, _DICT_ITEM = api("PyDict_Size"), api("PyDict_GetItemWithError")
_LIST_SIZE, _LIST_ITEM = api("PyList_Size"), api("PyList_GetItem")


_FUNCTION_PARTS = {
    "__code__": api("PyFunction_GetCode"),
    "__defaults__": api("PyFunction_GetDefaults"),
    "__kwdefaults__": api("PyFunction_GetKwDefaults"),
}


def _lookup(fact: Fact) -> tuple[int, int, int, int]:
    """A list's length comes before its items, so no index is ever out of range."""
    holder, key, value, _ = fact
    is_dict = isinstance(holder, dict)
    if key is MISSING and type(value) is tuple:
        return runtime().digest, id(holder), 0, digest(value)
    if key is MISSING:
        return _DICT_SIZE if is_dict else _LIST_SIZE, id(holder), 0, value
    expected = 0 if value is MISSING else id(value)
    if is_dict:
        return _DICT_ITEM, id(holder), id(key), expected
    if isinstance(holder, list):
        return _LIST_ITEM, id(holder), key, expected
    if key == "__dict__":
        return runtime().attributes, id(holder), 0, expected
    if key in _FUNCTION_PARTS:
        return _FUNCTION_PARTS[key], id(holder), 0, expected
    return runtime().peek, id(holder) + 8 * HEAD, 0, expected  # a cell


class Guards:
    """A program's header. ``enter(*arguments)`` checks, runs, and returns a ``Status``."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._alive: dict[Any, Any] = {}  # whatever the header holds the address of
        self.header = np.zeros(Header.SIZE, np.int64)
        self.address = self.header.ctypes.data
        self.header[Header.REPEATS] = 1
        self._list(Header.STEPS, executable.steps)
        self._list(Header.LINKS, executable.links)
        self.hire()
        self.enter = runtime().entry(self.header)
        self.distrust()

    def hire(self) -> None:
        """See that the worker threads exist."""
        if self._executable.threads > 1:
            self.header[Header.POOL] = threads.pool(self._executable.threads)

    def resume(self, step: int) -> int:
        """Go on after a pause."""
        return runtime().resume(self.address, step)

    def _list(self, field: Header, rows: Any, *alive: Any) -> np.ndarray:
        table = np.asarray(rows, np.int64)
        start = table.ctypes.data
        self.header[field : field + 2] = start, start + table.nbytes
        self._alive[field] = table, alive
        return table

    def expect_facts(self, facts: Sequence[Fact]) -> None:
        """Python's state must be these very objects."""
        self._list(Header.LOOKUPS, [*map(_lookup, facts)], facts)

    def expect_words(self, words: Sequence[tuple[int, int]], alive: Any = None) -> None:
        """Each address must hold its word. ``alive`` keeps what they belong to from being freed."""
        self._list(Header.WORDS, words, alive)

    def distrust(self) -> None:
        """Fail the check of the tensors until ``expect_words`` is called again."""
        self._list(Header.WORDS, [(self.address + 8 * Header.REPEATS, 0)])

    def protect(self, stretches: Sequence[tuple[int, int]]) -> None:
        """No argument may lie in this memory."""
        self._list(Header.WRITTEN, stretches)

    def read_settings(self, settings: Sequence[tuple[dict[str, Any], str, int]]) -> None:
        """Copy each (dict, key) to the input in a slot of the table, before each run."""
        floats = np.zeros(len(settings))
        places = [floats.ctypes.data + 8 * i for i in range(len(settings))]
        self._executable.table[[slot for *_, slot in settings]] = places
        rows = [
            (id(d), id(key), place) for (d, key, _), place in zip(settings, places, strict=True)
        ]
        self._list(Header.SETTINGS, rows, settings, floats)

    def expect_arguments(self, expected: Sequence[Any]) -> None:
        """Each is ``Same(object)`` or ``Like(...)``."""
        rows = [[0] * Argument.SIZE for _ in expected]
        spare, table = self.address + 8 * Header.SPARE, self._executable.table.ctypes.data
        shapes = []
        for position, (row, wanted) in enumerate(zip(rows, expected, strict=True)):
            row[Argument.SLOT], row[Argument.TWIN] = spare, position
            if isinstance(wanted, Same):
                row[Argument.SAME] = id(wanted.thing)
                continue
            shapes.append(np.array(wanted.shape, np.int64))
            row[Argument.TWIN], row[Argument.FIXED] = wanted.twin, id(wanted.fixed)
            row[Argument.TYPE], row[Argument.DTYPE] = id(wanted.kind), id(wanted.dtype)
            row[Argument.NDIM], row[Argument.SHAPE] = len(wanted.shape), shapes[-1].ctypes.data
            row[Argument.NBYTES] = math.prod(wanted.shape) * wanted.dtype.itemsize
            row[Argument.SLOT] = table + 8 * wanted.slot
            if issubclass(wanted.kind, Tensor):
                row[Argument.HOLDER] = slot_offset(Tensor, "_array") // 8
                row[Argument.NODE_AT] = slot_offset(Tensor, "_node") // 8
                row[Argument.NODE] = id(wanted.node)
        self.header[Header.ARITY] = sum(getattr(x, "fixed", None) is None for x in expected)
        self.arguments = self._list(Header.ARGUMENTS, rows, expected, shapes)


class Same(NamedTuple):
    """An argument that must be this very object."""

    thing: Any


class Like(NamedTuple):
    """A C-ordered array, or a Tensor with this node, whose address goes to a slot of the table."""

    kind: type
    shape: tuple[int, ...]
    dtype: np.dtype
    slot: int
    #: The argument that it must be the same object as: itself, or an earlier one.
    twin: int
    node: Node | None = None
    #: The tensor to look at, if it is not passed.
    fixed: Tensor | None = None
