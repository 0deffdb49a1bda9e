"""The launcher: fixed native code that checks a program's guards and then runs its kernels.

A program is data for this code: tables of 64-bit words, which ``Header`` points to. Checking a
hundred facts takes a microsecond here, and ten or more in Python.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from tinygrad_mlp.compiler import cpython
from tinygrad_mlp.compiler.codegen.builder import BOOL, F64, I32, I64, POINTER, FunctionBuilder, Var
from tinygrad_mlp.compiler.codegen.jit import Library, external, host
from tinygrad_mlp.compiler.cpython import immortal
from tinygrad_mlp.compiler.runtime import threads


class Header(IntEnum):
    """The words of a program's header. A list takes two: its start and its end."""

    #: Rows of (function, object, key, what ``function(object, key)`` must give).
    LOOKUPS = 0
    #: Rows of (address, what must be there).
    WORDS = 2
    #: Rows of (dict, key, where to put that float).
    SETTINGS = 4
    #: One row of ``Argument`` for each.
    ARGUMENTS = 6
    #: Rows of (start, end) of memory that is written to, which no argument may share.
    WRITTEN = 8
    #: Rows of ``StepRow``.
    STEPS = 10
    #: Rows of (a kernel's pointer, the slot of the caller's array that it is in, bytes into that).
    LINKS = 12
    POOL = 14
    #: How often to run the steps. It counts down.
    REPEATS = 15
    #: Takes writes that have nowhere to go.
    SPARE = 16
    #: How many arguments the caller passes.
    ARITY = 17
    #: Rows of one tensor each, that the function reaches by itself. No argument may be one.
    OTHERS = 18
    #: As ``WORDS``, but for Python's state and not for the tensors.
    FIELDS = 20
    #: As ``WORDS``, but checked after a run: each ``.grad`` and what it has to become.
    GRADIENTS = 22
    #: ``np.ndarray``. The code holds no addresses, so that it can be kept on disk.
    ARRAY_TYPE = 24
    #: The words of ``threads.Pace``.
    PACE = 25
    SIZE = 25 + threads.Pace.SIZE


class Argument(IntEnum):
    """The words that say what one argument must be."""

    #: If not 0, this very object, and the rest does not apply.
    SAME = 0
    TYPE = 1
    #: If not 0, the argument holds its array in this word, and must hold NODE in NODE_AT.
    HOLDER = 2
    NODE_AT = 3
    DTYPE = 4
    NDIM = 5
    SHAPE = 6
    NBYTES = 7
    #: Where the array's address goes, and how far that moves on with each repeat.
    SLOT = 8
    ADVANCE = 9
    #: The position of the first argument that is the same object.
    TWIN = 10
    NODE = 11
    #: If not 0, the object to look at, which the caller then does not pass. Such rows come last.
    FIXED = 12
    #: A reference to a tensor's array during a run, as another thread may replace that.
    HELD = 13
    #: If not 0, the argument is a tensor that must have no attributes.
    BARE = 14
    SIZE = 15


class StepRow(IntEnum):
    """The words of one step. With no parts it is a check of a flag; with no pointers, a pause."""

    KERNEL = 0
    POINTERS = 1
    PARTS = 2
    SIZE = 3


class Status(IntEnum):
    """How a run ended. A status from 0 up is the step at which it paused."""

    DONE = -1
    STATE_CHANGED = -2
    TENSORS_CHANGED = -3
    OTHER_ARGUMENTS = -4
    OVERLAP = -5
    CHECK_FAILED = -6
    #: Done, but for some ``.grad`` that Python has to set.
    SET_GRADIENTS = -7


@contextmanager
def _rows(header: Var, field: Header, width: int) -> Iterator[Callable[..., Var]]:
    """Loop over a list. The block gets a function that reads a word of the row."""
    f = header.f
    with f.loop(header.at(field).load(), header.at(field + 1).load(), 8 * width) as loop:
        row = f.pointer(loop.index)
        yield lambda word, dtype=I64: row.at(word).load(dtype)


def _stop_if(condition: Var, status: Any) -> None:
    with condition.f.when(condition):
        condition.f.give(status)


def _steps() -> FunctionBuilder:
    """``steps(header, first)`` runs the steps from ``first`` on. It does not need the GIL."""
    f = FunctionBuilder(POINTER, I64, returns="i64")
    header, first = f.args
    with f.when(first.eq(0)), _rows(header, Header.LINKS, 3) as word:
        word(0, POINTER).store(word(1, POINTER).load() + word(2))
    start, width = header.at(Header.STEPS).load(), 8 * StepRow.SIZE
    pace, started = header.at(Header.PACE), threads.now(f)
    with f.loop(start + first * width, header.at(Header.STEPS + 1).load(), width) as loop:
        kernel, pointers, parts = (f.pointer(loop.index).at(i).load() for i in range(StepRow.SIZE))
        is_shared = (parts > 1) & pace.at(threads.Pace.ALONE).load().eq(0)
        with f.when(~is_shared), f.loop(0, parts) as part:
            f.call(kernel, [pointers, part.index])
        with f.when(is_shared):
            pool = header.at(Header.POOL).load(POINTER)
            f.call(pool.load(), [pool, kernel, pointers, parts])
        with f.when(parts.eq(0)):
            _stop_if(pointers.eq(0), (loop.index - start) // width)
            _stop_if(f.pointer(pointers).load(POINTER).load(BOOL), Status.CHECK_FAILED)
    with f.when(first.eq(0)):
        threads.keep_pace(pace, threads.now(f) - started)
    f.give(Status.DONE)
    return f


def _has_items() -> FunctionBuilder:
    """``has_items(dict, table)``. The table has a length, then each key and its value (0: any)."""
    f = FunctionBuilder(I64, POINTER, returns="i64")
    holder, table = f.args
    _stop_if(f.call(external("PyDict_Size"), [holder], I64).ne(table.load()), 0)
    position, key, value = (f.scratch(I64, 1) for _ in range(3))
    position.store(0)
    with f.loop(0, table.load()) as item:
        f.call(external("PyDict_Next"), [holder, position, key, value], I32)
        wanted_key, wanted = (table.at(item.index * 2 + word).load() for word in (1, 2))
        _stop_if(key.load().ne(wanted_key) | (wanted.ne(0) & wanted.ne(value.load())), 0)
    f.give(1)
    return f


def _attributes() -> FunctionBuilder:
    f = FunctionBuilder(I64, returns="i64")
    found = f.call(external("PyObject_GenericGetDict"), [f.args[0], 0], I64)
    f.call(external("Py_DecRef"), [found])
    f.give(found)
    return f


def _guards() -> FunctionBuilder:
    """``guards(header, arguments, count)`` checks everything, and binds the arguments."""
    f = FunctionBuilder(POINTER, POINTER, I64, returns="i64")
    header, arguments, count = f.args
    rows = header.at(Header.ARGUMENTS).load()
    total = (header.at(Header.ARGUMENTS + 1).load() - rows) // (8 * Argument.SIZE)
    _stop_if(count.ne(header.at(Header.ARITY).load()), Status.OTHER_ARGUMENTS)
    with _rows(header, Header.LOOKUPS, 4) as word:
        _stop_if(f.call(word(0), [word(1), word(2)], I64).ne(word(3)), Status.STATE_CHANGED)
    with _rows(header, Header.FIELDS, 2) as word:
        _stop_if(word(0, POINTER).load().ne(word(1)), Status.STATE_CHANGED)
    with f.loop(0, total) as loop:
        row = f.pointer(rows).at(loop.index * Argument.SIZE)
        passed = loop.index < count
        argument = passed.select(arguments.at(loop.index), row.at(Argument.FIXED))
        with f.when(passed & row.at(Argument.HOLDER).load().ne(0)):
            _check_identity(header, arguments, loop.index, row.at(Argument.TWIN).load())
        _bind(header, row, argument.load())
    with _rows(header, Header.WORDS, 2) as word:
        _stop_if(word(0, POINTER).load().ne(word(1)), Status.TENSORS_CHANGED)
    with _rows(header, Header.SETTINGS, 4) as word:
        setting = f.call(external("PyDict_GetItemWithError"), [word(0), word(1)], I64)
        _stop_if(setting.eq(0), Status.STATE_CHANGED)
        with f.when(word(3).eq(-1)):
            word(2, POINTER).store(f.call(external("PyFloat_AsDouble"), [setting], F64))
        with f.when(word(3).ne(-1)):
            item = f.call(external("PyTuple_GetItem"), [setting, word(3)], I64)
            _stop_if(item.eq(0), Status.STATE_CHANGED)
            word(2, POINTER).store(f.call(external("PyFloat_AsDouble"), [item], F64))
        _stop_if(f.call(external("PyErr_Occurred"), [], I64).ne(0), Status.STATE_CHANGED)
    f.give(Status.DONE)
    return f


def _check_identity(header: Var, arguments: Var, position: Var, twin: Var) -> None:
    """A tensor must be the same object as those that it was at first, and as no others."""
    tensor = arguments.at(position).load()
    _stop_if(arguments.at(twin).load().ne(tensor), Status.OTHER_ARGUMENTS)
    with header.f.loop(0, twin) as earlier:
        _stop_if(arguments.at(earlier.index).load().eq(tensor), Status.OTHER_ARGUMENTS)
    with _rows(header, Header.OTHERS, 1) as word:
        _stop_if(word(0).eq(tensor), Status.OTHER_ARGUMENTS)


def _bind(header: Var, row: Var, argument: Var) -> None:
    f = header.f

    def demand(found: Any, word: Argument) -> None:
        _stop_if(row.at(word).load().ne(found), Status.OTHER_ARGUMENTS)

    same = row.at(Argument.SAME).load()
    _stop_if(same.ne(0) & same.ne(argument), Status.OTHER_ARGUMENTS)
    with f.when(same.eq(0)):
        given, holder = f.pointer(argument), row.at(Argument.HOLDER).load()
        demand(given.at(cpython.TYPE).load(), Argument.TYPE)
        history = given.at(row.at(Argument.NODE_AT).load()).load()
        array = f.pointer(holder.eq(0).select(argument, given.at(holder).load()))
        foreign = history.ne(row.at(Argument.NODE).load()) | array.at(cpython.TYPE).load().ne(
            header.at(Header.ARRAY_TYPE).load()
        )
        _stop_if(holder.ne(0) & foreign, Status.OTHER_ARGUMENTS)
        _stop_if(
            (array.at(cpython.ARRAY_FLAGS).load(I32) & cpython.C_CONTIGUOUS).eq(0),
            Status.OTHER_ARGUMENTS,
        )
        demand(array.at(cpython.ARRAY_DTYPE).load(), Argument.DTYPE)
        ndim = array.at(cpython.ARRAY_NDIM).load(I32).astype(I64)
        demand(ndim, Argument.NDIM)
        with f.loop(0, ndim) as axis:
            size = array.at(cpython.ARRAY_SHAPE).load(POINTER).at(axis.index).load()
            wanted = row.at(Argument.SHAPE).load(POINTER).at(axis.index).load()
            _stop_if(size.ne(wanted), Status.OTHER_ARGUMENTS)
        start, nbytes = array.at(cpython.ARRAY_DATA).load(), row.at(Argument.NBYTES).load()
        with f.when(nbytes > 0), _rows(header, Header.WRITTEN, 2) as word:
            _stop_if((start < word(1)) & (word(0) < start + nbytes), Status.OVERLAP)
        row.at(Argument.SLOT).load(POINTER).store(start)
        with f.when(holder.ne(0)):
            f.call(external("Py_IncRef"), [array])
            row.at(Argument.HELD).store(array)
    with f.when(row.at(Argument.BARE).load().ne(0)):
        attributes = f.call("attributes", [argument], I64)
        _stop_if(f.call(external("PyDict_Size"), [attributes], I64).ne(0), Status.OTHER_ARGUMENTS)


def _release() -> FunctionBuilder:
    """``release(header)`` lets go of the arguments' arrays."""
    f = FunctionBuilder(POINTER)
    start, stop = (f.args[0].at(Header.ARGUMENTS + i).load() for i in range(2))
    with f.loop(start, stop, 8 * Argument.SIZE) as loop:
        held = f.pointer(loop.index).at(Argument.HELD)
        array = held.load()
        held.store(0)
        f.call(external("Py_DecRef"), [array])
    return f


def _enter() -> FunctionBuilder:
    """A Python function whose ``self`` is a header: guards, then the steps without the GIL."""
    f = FunctionBuilder(POINTER, POINTER, I64, returns="i64")
    header = f.args[0].at(cpython.ARRAY_DATA).load(POINTER)
    status = f.scratch(I64, 1)
    status.store(f.call("guards", [header, *f.args[1:]], I64))
    failed = f.call(external("PyErr_Occurred"), [], I64).ne(0)
    with f.when(status.load().eq(Status.DONE) & ~failed):
        thread = f.call(external("PyEval_SaveThread"), [], I64)
        status.store(f.call("repeat", [header], I64))
        f.call(external("PyEval_RestoreThread"), [thread])
    with f.when(status.load() < 0):  # after a pause, Python lets go of them
        f.call("release", [header])
    with f.when(status.load().eq(Status.DONE)), _rows(header, Header.GRADIENTS, 2) as word:
        is_set = word(0, POINTER).load().eq(word(1))
        status.store(is_set.select(status.load(), f.number(Status.SET_GRADIENTS)))
    _stop_if(failed, 0)
    f.give(f.call(external("PyLong_FromLongLong"), [status.load()], I64))
    return f


def _repeat() -> FunctionBuilder:
    f = FunctionBuilder(POINTER, returns="i64")
    (header,) = f.args
    repeats = header.at(Header.REPEATS)
    with f.loop(0, repeats.load() - 1):
        status = f.call("steps", [header, 0], I64)
        _stop_if(status.ne(Status.DONE), status)
        repeats.store(repeats.load() - 1)
        with _rows(header, Header.ARGUMENTS, Argument.SIZE) as word:
            slot = word(Argument.SLOT, POINTER)
            slot.store(slot.load() + word(Argument.ADVANCE))
    f.give(f.call("steps", [header, 0], I64))
    return f


class Launcher:
    """This module's functions as machine code."""

    def __init__(self) -> None:
        functions = {"steps": _steps(), "guards": _guards(), "repeat": _repeat()}
        functions |= {"enter": _enter(), "has_items": _has_items(), "attributes": _attributes()}
        self._library = Library(functions | {"release": _release()}, host())
        word = ctypes.c_int64
        #: ``resume(address of header, first step)``, after a pause.
        self.resume = ctypes.CFUNCTYPE(word, word, word)(self._library.addresses["steps"])
        #: ``release(address of header)``, at the end of a run that paused.
        self.release = ctypes.PYFUNCTYPE(None, word)(self._library.addresses["release"])
        #: A function for ``Header.LOOKUPS`` that compares a dict with a table.
        self.has_items = self._library.addresses["has_items"]
        #: And one that gives an object's ``__dict__``.
        self.attributes = self._library.addresses["attributes"]
        #: ``entry(header)`` is a builtin function that runs a program.
        self.entry = cpython.builtin("run_program", self._library.addresses["enter"])


@functools.cache
def launcher() -> Launcher:
    """The one Launcher."""
    return immortal(Launcher())
