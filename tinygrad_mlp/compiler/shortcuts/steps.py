"""Fixed native code that checks, makes and calls Python objects. A routine is a table for it.

A step takes an array of operands. It gives a new reference, or 1 for a check that has passed, or 0
to stop the routine. Only ``run`` owns references, so no step lets go of another's result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum

from tinygrad_mlp.compiler import cpython
from tinygrad_mlp.compiler.codegen.builder import I32, I64, POINTER, FunctionBuilder, Var
from tinygrad_mlp.compiler.codegen.jit import Library, external, host


class Table(IntEnum):
    """The words at the head of a routine's table. Then comes a row for each step.

    A row has the step's address, the register for its result, a count, and that many operands.
    """

    ARGUMENTS = 0
    REGISTERS = 1
    #: The most operands of any step.
    WIDTH = 2
    #: The register of the routine's result.
    RESULT = 3
    STEPS = 4
    SIZE = 5


class Source(IntEnum):
    """The low bits of an operand. The others are an offset in bytes, or else the number itself."""

    NUMBER = 0
    CONSTANT = 1
    ARGUMENT = 2
    REGISTER = 3


class _Step(FunctionBuilder):
    def __init__(self) -> None:
        super().__init__(POINTER, I64, returns="i64")
        self.operands, self.count = self.args

    def __getitem__(self, at: int | Var) -> Var:
        return self.operands.at(at).load()

    def stop_if(self, condition: Var) -> None:
        with self.when(condition):
            self.give(0)

    def share(self, thing: Var) -> Var:
        self.call(external("Py_IncRef"), [thing])
        return thing

    def type_of(self, thing: Var) -> Var:
        return self.pointer(thing).at(cpython.TYPE).load()

    def demand_instance(self) -> None:
        """Stop unless the first operand is an instance of the second."""
        found, wanted = self.type_of(self[0]), self[1]
        with self.when(found.ne(wanted)):
            self.stop_if(self.call(external("PyType_IsSubtype"), [found, wanted], I32).eq(0))

    @contextmanager
    def slots(self, thing: Var, first: int) -> Iterator[tuple[Var, Var]]:
        """Loop over pairs of operands, as the address of a slot and a value for it."""
        with self.loop(first, self.count, 2) as loop:
            yield self.pointer(thing + self[loop.index]), self[loop.index + 1]

    def call_from(self, first: int) -> Var:
        arguments = [self[first], self.operands.at(first + 1), self.count - (first + 1), 0]
        return self.call(external("PyObject_Vectorcall"), arguments, I64)


def _call(f: _Step) -> None:
    f.give(f.call_from(0))


def _attempt(f: _Step) -> None:
    result = f.call_from(1)
    with f.when(result.eq(0)), f.when(f.call(external("PyErr_ExceptionMatches"), [f[0]], I32) > 0):
        f.call(external("PyErr_Clear"), [])
    f.give(result)


def _unless(f: _Step) -> None:
    with f.when(f[0].eq(f[1])):
        f.give(f.share(f[2]))
    f.give(f.call_from(3))


def _attribute(f: _Step) -> None:
    f.give(f.call(external("PyObject_GetAttr"), [f[0], f[1]], I64))


def _item(f: _Step) -> None:
    f.give(f.call(external("PyObject_GetItem"), [f[0], f[1]], I64))


def _set_item(f: _Step) -> None:
    f.give(f.call(external("PyObject_SetItem"), [f[0], f[1], f[2]], I32).eq(0).astype(I64))


def _field(f: _Step) -> None:
    with f.when(f[0].eq(f[3])):
        f.give(f.share(f[0]))
    f.demand_instance()
    f.give(f.share(f.pointer(f[0] + f[2]).load()))  # an empty slot stops the routine


def _holds(f: _Step) -> None:
    f.demand_instance()
    with f.slots(f[0], 2) as (slot, value):
        f.stop_if(slot.load().ne(value))
    f.give(1)


def _same(f: _Step) -> None:
    f.give(f[0].eq(f[1]).astype(I64))


def _differs(f: _Step) -> None:
    f.give(f[0].ne(f[1]).astype(I64))


def _equal(f: _Step) -> None:
    operands = [f[0], f[1], f.number(cpython.EQUAL, I32)]
    f.give(f.call(external("PyObject_RichCompareBool"), operands, I32).eq(1).astype(I64))


def _in_thread(f: _Step) -> None:
    thread = f.call(external("PyThread_get_thread_ident"), [], I64)
    f.give((thread * 8).eq(f[0]).astype(I64))


def _like(f: _Step) -> None:
    f.demand_instance()
    array, ndim = f.pointer(f[0]), (f.count - 3) >> 1
    f.stop_if(array.at(cpython.ARRAY_DTYPE).load().ne(f[2]))
    f.stop_if(array.at(cpython.ARRAY_NDIM).load(I32).astype(I64).ne(ndim))
    with f.loop(0, ndim) as axis:
        for word, first in (cpython.ARRAY_SHAPE, 3), (cpython.ARRAY_STRIDES, ndim + 3):
            found = array.at(word).load(POINTER).at(axis.index).load()
            f.stop_if((found * 8).ne(f[axis.index + first]))
    f.give(1)


def _new(f: _Step) -> None:
    thing = f.call(external("PyType_GenericAlloc"), [f[0], 0], I64)
    f.stop_if(thing.eq(0))
    with f.slots(thing, 1) as (slot, value):
        slot.store(f.share(value))
    f.give(thing)


def _put(f: _Step) -> None:
    f.demand_instance()
    with f.slots(f[0], 2) as (slot, value):
        old = slot.load()
        slot.store(f.share(value))
        f.call(external("Py_DecRef"), [old])
    f.give(1)


def _pack(f: _Step) -> None:
    items = f.call(external("PyTuple_New"), [f.count], I64)
    f.stop_if(items.eq(0))
    with f.loop(0, f.count) as loop:
        f.pointer(items).at(loop.index + cpython.TUPLE_ITEMS).store(f.share(f[loop.index]))
    f.give(items)


def _untrack(f: _Step) -> None:
    with f.loop(0, f.count) as loop:
        f.call(external("PyObject_GC_UnTrack"), [f[loop.index]])
    f.give(1)


def _steps() -> FunctionBuilder:
    """``steps(table, sources, operands)`` says whether it got through them all."""
    f = FunctionBuilder(POINTER, POINTER, POINTER, returns="i64")
    table, sources, operands = f.args
    registers = sources.at(Source.REGISTER).load(POINTER)
    with f.loop(0, table.at(Table.STEPS).load(), carried=[table.at(Table.SIZE)]) as loop:
        (row,) = loop.carried
        step, register, count = (row.at(i).load() for i in range(3))
        with f.loop(0, count) as each:
            place = row.at(each.index + 3)
            source, offset = (word := place.load()) & 7, word & -8
            address = f.pointer(sources.at(source).load() + offset)
            operands.at(each.index).store(source.eq(Source.NUMBER).select(place, address).load())
        result = f.call(step, [operands, count], I64)
        with f.when(result.eq(0)):
            f.give(0)
        registers.at(register).store(result)
        loop.carried = [row.at(count + 3)]
    f.give(1)
    return f


def _run() -> FunctionBuilder:
    """A Python function whose ``self`` is a tuple of a table, None and the other constants."""
    f = FunctionBuilder(POINTER, POINTER, I64, returns="i64")
    constants, arguments, count = f.args[0].at(cpython.TUPLE_ITEMS), *f.args[1:]
    table = constants.load(POINTER).at(cpython.ARRAY_DATA).load(POINTER)
    size, width = table.at(Table.REGISTERS).load(), table.at(Table.WIDTH).load()
    memory = f.call(external("PyMem_Calloc"), [size + width, 8], I64)
    with f.when(memory.eq(0)):
        f.give(f.call(external("PyErr_NoMemory"), [], I64))
    registers, sources, result = f.pointer(memory), f.scratch(I64, len(Source)), f.scratch(I64, 1)
    for source, address in zip(Source, (table, constants, arguments, registers), strict=True):
        sources.at(source).store(address)
    result.store(constants.at(1).load())
    with f.when(count.eq(table.at(Table.ARGUMENTS).load())):
        finished = f.call("steps", [table, sources, registers.at(size)], I64)
        with f.when(finished.ne(0)):
            result.store(registers.at(table.at(Table.RESULT).load()).load())
    with f.when(f.call(external("PyErr_Occurred"), [], I64).ne(0)):
        result.store(0)
    f.call(external("Py_IncRef"), [result.load()])
    with f.loop(1, size) as loop:  # the first takes the results of checks
        f.call(external("Py_DecRef"), [registers.at(loop.index).load()])
    f.call(external("PyMem_Free"), [memory])
    f.give(result.load())
    return f


_EFFECTS = _holds, _same, _differs, _equal, _in_thread, _like, _put, _set_item, _untrack
_RESULTS = _call, _attempt, _unless, _attribute, _item, _field, _new, _pack


@functools.cache
def native_steps() -> tuple[dict[str, int], Callable[[object], Callable[..., object]]]:
    """The address of each step by its name, and what makes a function of a tuple for ``run``."""
    functions = {"steps": _steps(), "run": _run()}
    for write in *_EFFECTS, *_RESULTS:
        write(functions.setdefault(write.__name__, _Step()))  # type: ignore[arg-type]
    addresses = cpython.immortal(Library(functions, host())).addresses
    return addresses, cpython.builtin("shortcut", addresses["run"])
