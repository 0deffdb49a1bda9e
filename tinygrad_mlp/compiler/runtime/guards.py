"""Filling in the tables with which native code checks that a program still applies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler import cpython
from tinygrad_mlp.compiler.cpython import api, slot_offset, word_at
from tinygrad_mlp.compiler.frontend.arguments import is_bare
from tinygrad_mlp.compiler.frontend.facts import MISSING, Fact, FactKind
from tinygrad_mlp.compiler.runtime import threads
from tinygrad_mlp.compiler.runtime.executable import Executable
from tinygrad_mlp.compiler.runtime.launcher import Argument, Header, Status, launcher
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.tensor import Tensor


def slots(thing: object, *names: str) -> list[tuple[int, int]]:
    """The address of each of an object's slots, and what is there now."""
    return [slot(thing, name, getattr(thing, name)) for name in names]


def slot(thing: object, name: str, value: object) -> tuple[int, int]:
    """The address of one of an object's slots, and what is there if it holds ``value``."""
    kind: Any = Tensor if isinstance(thing, Tensor) else type(thing)
    return id(thing) + slot_offset(kind, name), id(value)


_DICT_ITEM = api("PyDict_GetItemWithError")
_LIST_SIZE, _LIST_ITEM = api("PyList_Size"), api("PyList_GetItem")


def _rows(facts: Sequence[Fact]) -> tuple[list[Any], list[Any], list[np.ndarray]]:
    """The rows of ``LOOKUPS`` and of ``FIELDS``, and the tables that those point to."""
    lookups: list[Any] = []
    fields: list[Any] = []
    # One walk over a dict whose keys matter is cheaper than looking its items up.
    walked = {
        id(fact.holder): dict.fromkeys(map(id, fact.value), 0)
        for fact in facts
        if fact.kind is FactKind.KEYS and type(fact.value) is tuple
    }
    classes = {fact.holder: None for fact in facts if fact.kind is FactKind.CLASS}
    for kind, holder, key, value, _ in facts:
        expected = 0 if value is MISSING else id(value)
        if kind is FactKind.CLASS:
            continue
        if kind is FactKind.FIELD and key is cpython.DICT:
            lookups.append((launcher().attributes, id(holder), 0, expected))
        elif kind is FactKind.FIELD:
            address = id(holder) + cpython.offset(key)
            is_null = value is None and not word_at(address)  # which some fields show as None
            fields.append((address, 0 if is_null else expected))
        elif issubclass(type(holder), list):  # the length comes first, so no index is out of range
            is_item = kind is FactKind.ITEM
            lookups.append(
                (_LIST_ITEM, id(holder), key, expected)
                if is_item
                else (_LIST_SIZE, id(holder), 0, value)
            )
        elif kind is FactKind.ITEM and id(key) in walked.get(id(holder), ()):
            walked[id(holder)][id(key)] = expected
        elif kind is FactKind.ITEM:
            lookups.append((_DICT_ITEM, id(holder), id(key), expected))
    tables = [np.array([len(items), *chain(*items.items())], np.int64) for items in walked.values()]
    for address, table in zip(walked, tables, strict=True):
        lookups.append((launcher().has_items, address, table.ctypes.data, 1))
    return lookups, [*fields, *map(cpython.version_of, classes)], tables


class Guards:
    """The tables of one program. ``enter(*arguments)`` checks, runs, and returns a ``Status``."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._alive: dict[Any, Any] = {}  # whatever the header holds the address of
        self.header = np.zeros(Header.SIZE, np.int64)
        self.address = self.header.ctypes.data
        self.header[Header.REPEATS], self.header[Header.ARRAY_TYPE] = 1, id(np.ndarray)
        self._list(Header.STEPS, executable.steps)
        self._list(Header.LINKS, executable.links)
        self.start_workers()
        self.enter = launcher().entry(self.header)
        self.invalidate()
        self._list(Header.FIELDS, [(self.address + 8 * Header.REPEATS, 0)])  # until expect_facts

    def start_workers(self) -> None:
        """Start the worker threads, if they are needed and do not exist."""
        if self._executable.threads > 1:
            self.header[Header.POOL] = threads.pool(self._executable.threads)

    def complete(self, status: int) -> int:
        """Do the NumPy calls at which a run pauses, and return how it ends."""
        if status < 0:
            return status
        try:
            while status >= 0:
                fits = self._executable.call(status)
                status = (
                    launcher().resume(self.address, status + 1) if fits else Status.CHECK_FAILED
                )
        finally:
            self.release()
        return status

    def release(self) -> None:
        """Let go of the arguments' arrays, after a run that paused."""
        launcher().release(self.address)

    def _list(self, field: Header, rows: Any, *alive: Any) -> np.ndarray:
        table = np.asarray(rows, np.int64)
        start = table.ctypes.data
        self.header[field : field + 2] = start, start + table.nbytes
        self._alive[field] = table, alive
        return table

    def after_fork(self) -> None:
        """The thread that was running this, if any, is gone, and so are the workers."""
        self.header[Header.REPEATS] = 1
        self.release()
        self.invalidate()

    def expect_facts(self, facts: Sequence[Fact]) -> bool:
        """Return whether ``facts`` hold. If so, guard the objects that are there now."""
        if not all(map(Fact.holds, facts)):
            return False
        present = [fact.now() for fact in facts]
        lookups, fields, tables = _rows(present)
        # Checked last, so that a class that changes meanwhile cannot pass under its new version.
        if not all(
            old.holds() and old.matches(new.value) for old, new in zip(facts, present, strict=True)
        ):
            return False
        self._list(Header.LOOKUPS, lookups, present, tables)
        self._list(Header.FIELDS, fields)
        return True

    def exclude(self, tensors: Sequence[Tensor]) -> None:
        """No argument that is described by a ``Like`` may be one of these tensors."""
        self._list(Header.OTHERS, [*map(id, tensors)], tensors)

    def expect_words(self, words: Sequence[tuple[int, int]], alive: Any = None) -> None:
        """Each address must hold its word. ``alive`` keeps what they belong to from being freed."""
        self._list(Header.WORDS, words, alive)

    def expect_gradients(self, gradients: Sequence[tuple[Node, Any]]) -> None:
        """After a run, tell Python unless each node's ``grad`` is this object already."""
        self._list(Header.GRADIENTS, [slot(node, "grad", grad) for node, grad in gradients])

    def invalidate(self) -> None:
        """Fail the check of the tensors until ``expect_words`` is called again."""
        self._list(Header.WORDS, [(self.address + 8 * Header.REPEATS, 0)])

    def protect(self, ranges: Sequence[tuple[int, int]]) -> None:
        """No argument may lie in this memory."""
        self._list(Header.WRITTEN, ranges)

    def read_settings(self, settings: Sequence[tuple[dict[str, Any], str, int, int]]) -> None:
        """Copy each (dict, key, item) to the input in a slot of the table, before each run."""
        floats = np.zeros(len(settings))
        addresses = [floats.ctypes.data + 8 * i for i in range(len(settings))]
        self._executable.table[[slot for *_, slot in settings]] = addresses
        pairs = zip(settings, addresses, strict=True)
        rows = [(id(d), id(key), at, item) for (d, key, item, _), at in pairs]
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
                row[Argument.BARE] = is_bare(wanted.thing)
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
                row[Argument.BARE] = wanted.fixed is None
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
    #: The first argument that is the same tensor: itself, or an earlier one.
    twin: int
    node: Node | None = None
    #: The tensor to look at, if it is not passed.
    fixed: Tensor | None = None
