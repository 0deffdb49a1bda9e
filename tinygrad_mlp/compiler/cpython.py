"""All that is known here of how CPython and NumPy lay out their objects.

Native guards read objects directly. ``problem`` checks every assumption once, before any is used.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any

import numpy as np

# In words. Every object starts with a head that ends in its type.
HEAD = object.__basicsize__ // 8
TYPE = HEAD - 1
# NumPy's C API fixes what follows the head of an array.
ARRAY_DATA, ARRAY_NDIM, ARRAY_SHAPE, ARRAY_STRIDES = range(HEAD, HEAD + 4)
ARRAY_DTYPE, ARRAY_FLAGS = HEAD + 5, HEAD + 6
C_CONTIGUOUS = 1
TUPLE_ITEMS = tuple.__basicsize__ // 8
EQUAL = 2  # Py_EQ
_METH_FASTCALL = 0x80
HEAP_TYPE = 1 << 9
_MEMBER_DEFINITION, _MEMBER_OFFSET = HEAD + 3, 2  # in a PyMemberDescrObject, and a PyMemberDef
_TYPE_VERSION = HEAD + 46  # tp_version_tag


def api(name: str) -> int:
    """The address of a function of CPython's C API. In another Python it is 0: see ``problem``."""
    function = getattr(ctypes.pythonapi, name) if hasattr(ctypes, "pythonapi") else 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def word_at(address: int) -> int:
    """The 64 bits at an address."""
    return ctypes.c_int64.from_address(address).value


def _word(thing: object, index: int) -> int:
    return word_at(id(thing) + 8 * index)


def immortal(thing: Any) -> Any:
    """Keep ``thing`` through the interpreter's shutdown, when other threads may still use it."""
    if hasattr(ctypes, "pythonapi"):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def builtin(name: str, address: int) -> Callable[[object], Callable[..., Any]]:
    """What binds the native ``f(self, arguments, count)`` to a ``self``, as a Python function.

    Calling that costs a tenth of what ctypes does.
    """
    word, text = ctypes.c_int64, immortal(ctypes.create_string_buffer(name.encode()))
    definition = immortal((word * 4)(ctypes.addressof(text), address, _METH_FASTCALL, 0))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, word, ctypes.py_object, word)
    bind = make(api("PyCFunction_NewEx"))
    return lambda own: bind(ctypes.addressof(definition), ctypes.py_object(own), 0)


_get_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    api("PyObject_GenericGetDict")
)


def attributes(thing: object) -> dict[str, Any]:
    """An object's real ``__dict__``, whatever its class says."""
    return _get_dict(id(thing), None)


# The descriptors of the fields that guards read, beside slots.
DICT = property(attributes)
CLASS = vars(object)["__class__"]
CLASS_NAME = vars(type)["__name__"]
CELL = vars(types.CellType)["cell_contents"]
FUNCTION_PARTS = tuple(
    vars(types.FunctionType)[name]
    for name in ("__code__", "__defaults__", "__kwdefaults__", "__name__")
)


@functools.cache
def _getset_offsets() -> dict[Any, int]:
    """Each is found by looking for its value in a sample."""

    def sample(first: int = 1, *, second: int = 2) -> None:
        pass

    holders: dict[Any, Any] = dict.fromkeys((CLASS, *FUNCTION_PARTS), sample)
    holders[CELL] = types.CellType(sample)
    holders[CLASS_NAME] = type("Sample", (), {"__qualname__": "another"})
    sample.__name__ = "unlike any other field"
    return {
        field: 8
        * next(
            index
            for index in range(type(holder).__basicsize__ // 8)
            if _word(holder, index) == id(field.__get__(holder))
        )
        for field, holder in holders.items()
    }


def offset(field: Any) -> int:
    """How many bytes into its object is the field that a descriptor reads."""
    if type(field) is types.MemberDescriptorType:
        return word_at(_word(field, _MEMBER_DEFINITION) + 8 * _MEMBER_OFFSET)
    return _getset_offsets()[field]


@functools.cache
def slot_offset(kind: type, name: str) -> int:
    """How many bytes into an instance is the slot of this name."""
    return offset(getattr(kind, name))


def version_of(kind: type) -> tuple[int, int]:
    """The address of a word that changes when a class or a base does, and what is there now.

    If the class has no version, as after very many changes, that word will not match.
    """
    getattr(kind, "__version_of_this_class__", None)  # a lookup gives it one
    address = id(kind) + 8 * _TYPE_VERSION
    word = word_at(address)
    return address, word if word & 0xFFFFFFFF else ~word


def _layout_holds() -> bool:
    class Base:
        __slots__ = ("first", "second")

    class Derived(Base):
        pass

    item, values = Derived(), np.zeros((3, 5))
    item.second = values  # type: ignore[attr-defined]
    address, version = version_of(Derived)
    versioned = word_at(address) == version
    Base.added = True  # type: ignore[attr-defined]
    shape, strides = _word(values, ARRAY_SHAPE), _word(values, ARRAY_STRIDES)
    pair = item, values
    return (
        versioned
        and word_at(address) != version != version_of(Derived)[1]
        and _word(item, TYPE) == id(Derived)
        and _word(vars(Base)["second"], HEAD) == id(Base)
        and word_at(id(item) + slot_offset.__wrapped__(Base, "second")) == id(values)
        and len({offset(part) for part in FUNCTION_PARTS}) == len(FUNCTION_PARTS)
        and _word(values, ARRAY_DATA) == values.ctypes.data
        and _word(values, ARRAY_DTYPE) == id(values.dtype)
        and _word(values, ARRAY_NDIM) & 0xFFFFFFFF == 2
        and (word_at(shape), word_at(shape + 8)) == values.shape
        and (word_at(strides), word_at(strides + 8)) == values.strides
        and _word(pair, TUPLE_ITEMS + 1) == id(values)
        and [_word(a, ARRAY_FLAGS) & C_CONTIGUOUS for a in (values, values.T)] == [1, 0]
    )


@functools.cache
def problem() -> str | None:
    """Why native guards cannot work in this interpreter, if they cannot."""
    if sys.implementation.name != "cpython" or sys.maxsize < 2**32 or sys.byteorder != "little":
        return "this is not a 64-bit, little-endian CPython"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "this Python has no GIL"
    with contextlib.suppress(StopIteration):  # a field is nowhere to be found
        if _layout_holds():
            return None
    return "this Python lays out its objects in an unknown way"
