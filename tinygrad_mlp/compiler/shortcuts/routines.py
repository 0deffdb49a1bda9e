"""``Routine``: straight-line code on Python objects, written step by step and run natively."""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tinygrad_mlp.compiler import cpython
from tinygrad_mlp.compiler.shortcuts.steps import Source, native_steps

_, _CONSTANT, _ARGUMENT, _REGISTER = map(int, Source)
#: Routines that differ only in their constants, as most of a long loop's do, share a table.
_tables: WeakValueDictionary[bytes, np.ndarray] = WeakValueDictionary()


class Ref(int):
    """Stands for an object that will be there when a routine runs."""

    __slots__ = ()


_TYPE = Ref(8 * cpython.TYPE)
_word = functools.lru_cache(maxsize=1024)(Ref)


@functools.cache
def _offset(kind: type, name: str) -> Ref:
    return Ref(cpython.slot_offset(kind, name))


def _slots(kind: type, slots: dict[str, Any]) -> Iterator[Any]:
    offsets = map(_offset, itertools.repeat(kind), slots)
    return itertools.chain.from_iterable(zip(offsets, slots.values(), strict=True))


class Routine:
    """An operand is a ``Ref``, or any other object as a constant. A failed check gives None."""

    def __init__(self, arguments: int) -> None:
        self.arguments = [Ref(8 * i + _ARGUMENT) for i in range(arguments)]
        self._addresses, self._function_of = native_steps()
        self._rows: list[Any] = []
        self._steps = self._width = 0
        self._registers = 1

    # Getting and making things

    def call(self, function: Any, *args: Any) -> Ref:
        """``function(*args)``."""
        return self._make("_call", function, *args)

    def attempt(self, error: type[Exception], function: Any, *args: Any) -> Ref:
        """``function(*args)``, for which ``error`` is only a failed check."""
        return self._make("_attempt", error, function, *args)

    def unless(self, a: Any, b: Any, usual: Any, function: Any, *args: Any) -> Ref:
        """``usual if a is b else function(*args)``."""
        return self._make("_unless", a, b, usual, function, *args)

    def attribute(self, thing: Any, name: str) -> Ref:
        """``getattr(thing, name)``."""
        return self._make("_attribute", thing, name)

    def item(self, holder: Any, key: Any) -> Ref:
        """``holder[key]``."""
        return self._make("_item", holder, key)

    def field(self, thing: Any, kind: type, name: str) -> Ref:
        """A slot of what is checked to be a ``kind``. Each slot of None is None."""
        return self._make("_field", thing, kind, _offset(kind, name), None)

    def type_of(self, thing: Any) -> Ref:
        """``type(thing)``, or None for None."""
        return self._make("_field", thing, object, _TYPE, None)

    def new(self, kind: type, /, **slots: Any) -> Ref:
        """An object of a Python class, with these slots filled."""
        return self._make("_new", kind, *_slots(kind, slots))

    def pack(self, *items: Any) -> Ref:
        """A tuple."""
        return self._make("_pack", *items)

    # Checks

    def holds(self, thing: Any, kind: type, /, **slots: Any) -> None:
        """It is a ``kind``, with these very objects in its slots."""
        self._add("_holds", 0, (thing, kind, *_slots(kind, slots)))

    def same(self, a: Any, b: Any) -> None:
        """``a is b``."""
        self._add("_same", 0, (a, b))

    def differs(self, a: Any, b: Any) -> None:
        """``a is not b``."""
        self._add("_differs", 0, (a, b))

    def equal(self, a: Any, b: Any) -> None:
        """``a == b``."""
        self._add("_equal", 0, (a, b))

    def in_this_thread(self) -> None:
        """The routine runs in the thread that is writing it."""
        self._add("_in_thread", 0, (Ref(ctypes.c_int64(8 * get_ident()).value),))

    def like(self, thing: Any, sample: np.ndarray) -> None:
        """It is an array with the dtype, shape and strides of ``sample``."""
        sizes = [Ref(8 * n) for n in sample.shape + sample.strides]
        self._add("_like", 0, (thing, np.ndarray, sample.dtype, *sizes))

    # Changing things

    def put(self, thing: Any, kind: type, /, **slots: Any) -> None:
        """Set some slots of a ``kind``."""
        self._add("_put", 0, (thing, kind, *_slots(kind, slots)))

    def set_item(self, holder: Any, key: Any, value: Any) -> None:
        """``holder[key] = value``."""
        self._add("_set_item", 0, (holder, key, value))

    def untrack(self, *things: Ref) -> None:
        """Hide objects that can be in no cycle from the cycle collector."""
        self._add("_untrack", 0, things)

    def returning(self, result: Ref) -> Callable[..., Any]:
        """The finished routine, as a builtin function."""
        assert result & 7 == _REGISTER
        rows, others = self._rows, [None, *[x for x in self._rows if type(x) is not Ref]]
        constants = dict(zip(map(id, others), others, strict=True))
        places = dict(zip(constants, itertools.count(8 + _CONSTANT, 8)))
        head = len(self.arguments), self._registers, self._width, result >> 3, self._steps
        numbers: list[Any] = [*head, *map(places.get, map(id, rows), rows)]
        words = array.array("q", numbers).tobytes()
        if (table := _tables.get(words)) is None:
            table = _tables[words] = np.frombuffer(words, np.int64)
        return self._function_of((table, *constants.values()))

    def _make(self, step: str, *operands: Any) -> Ref:
        register, self._registers = self._registers, self._registers + 1
        self._add(step, register, operands)
        return _word(8 * register + _REGISTER)

    def _add(self, step: str, register: int, operands: tuple[Any, ...]) -> None:
        self._rows += _word(self._addresses[step]), _word(register), _word(len(operands)), *operands
        self._steps += 1
        if len(operands) > self._width:
            self._width = len(operands)
