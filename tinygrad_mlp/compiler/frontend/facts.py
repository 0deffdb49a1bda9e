"""Facts about Python's state. A program is valid for as long as its facts hold."""

from __future__ import annotations

import enum
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.frontend.allowed import IMMUTABLE
from tinygrad_mlp.core.tensor import Tensor

MISSING = object()


class FactKind(enum.IntEnum):
    """What a fact is about."""

    #: One value of a dict, or one item of a list.
    ITEM = enum.auto()
    #: The keys of a dict in their order, or the length of a list.
    KEYS = enum.auto()
    #: One entry of a class; with no key, the names of all its entries, and its bases.
    CLASS = enum.auto()
    #: What the descriptor in ``key`` reads: a slot, an object's class, or a cell's contents.
    FIELD = enum.auto()


class Fact(NamedTuple):
    """What one location held. Native code checks these."""

    kind: FactKind
    holder: Any
    key: Any
    value: Any
    label: str

    @classmethod
    def at(cls, kind: FactKind, holder: Any, key: Any, label: str) -> Fact:
        """What a location holds now."""
        return cls(kind, holder, key, None, label).now()

    def read(self) -> Any:
        """What the location holds now. This runs none of the holder's own methods."""
        kind, holder, key, _, _ = self
        if kind is FactKind.FIELD:
            try:
                return key.__get__(holder)
            except (AttributeError, ValueError):  # a slot or a cell that is not assigned
                return MISSING
        if kind is FactKind.CLASS:
            outline = key is None and (holder.__mro__, *vars(holder))
            return outline or vars(holder).get(key, MISSING)
        if issubclass(type(holder), dict):
            return (
                tuple(dict.keys(holder))
                if kind is FactKind.KEYS
                else dict.get(holder, key, MISSING)
            )
        length = list.__len__(holder)
        if kind is FactKind.KEYS:
            return length
        return list.__getitem__(holder, key) if key < length else MISSING

    def now(self) -> Fact:
        """The same location, with what it holds now."""
        return Fact(self.kind, self.holder, self.key, self.read(), self.label)

    def holds(self) -> bool:
        """Whether no function could tell the location from what it was."""
        return self.matches(self.read())

    def matches(self, value: Any) -> bool:
        """Whether no function could tell ``value`` from what the location held."""
        old = self.value
        if value is old:
            return True
        is_pair = type(value) is type(old) is tuple and len(value) == len(old)  # such as of keys
        same_items = is_pair and all(map(operator.is_, value, old))
        return same_items or fingerprint(value) == fingerprint(old)


class Contents(NamedTuple):
    """A copy of an array's values or of a set's items. Python compares these, on each call."""

    read: Callable[[], Any]
    value: Any
    label: str

    def holds(self) -> bool:
        """Whether it is as it was."""
        return bool(self.read() == self.value)


class ById:
    """Compares an object by identity, and keeps its id from being used again."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return type(other) is ById and other.thing is self.thing

    def __hash__(self) -> int:
        return id(self.thing)


def fingerprint(value: Any) -> Any:
    """Equal for values that a function cannot tell apart: 1, 1.0 and True all differ."""
    kind = type(value)
    if kind is str:
        return value
    if kind in IMMUTABLE:  # 0.0 equals -0.0, and one empty range equals another
        return kind, value if kind is int else repr(value)
    if kind is tuple:
        return kind, *map(fingerprint, value)
    if kind is slice:
        return kind, fingerprint((value.start, value.stop, value.step))
    if kind is types.MethodType:  # made afresh on each use
        return kind, ById(value.__func__), ById(value.__self__)
    return ById(value)


def strides_of(array: np.ndarray) -> tuple[int, ...] | None:
    """An array's strides, or None for C order. They decide whether a reshape is a view."""
    return None if array.flags.c_contiguous else array.strides


class TensorFacts(NamedTuple):
    """All that a function can see of a tensor without reading its values."""

    kind: type
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...] | None
    requires_grad: bool = False
    is_leaf: bool = True
    name: str | None = None
    hooks: tuple[Any, ...] = ()

    @classmethod
    def of(cls, x: Tensor) -> TensorFacts:
        """The facts as they are now."""
        array, node = x._array, x._node
        layout = type(x), array.shape, array.dtype, strides_of(array)
        if node is None:
            return cls(*layout)
        hooks = tuple(node.hooks.values()) if node.hooks else ()
        return cls(*layout, node.requires_grad, node.op is None, node.name, hooks)
