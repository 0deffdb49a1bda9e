"""Finding the Python state that a function can reach, before the function runs.

Starting from the function and its arguments, the scanner follows every reference that their code
could follow, and notes what it finds as facts. It knows a short list of types (see ``allowed``),
and stops with a Refusal at any other. This file looks into objects, and ``code`` into functions.

An attribute is within reach once some code names it, or can ask for attributes by a computed name.
So a list of losses that merely lives beside the model causes no recompiling.
"""

from __future__ import annotations

import abc
import array
import functools
import gc
import operator
import types
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np

from tinygrad_mlp.compiler import cpython
from tinygrad_mlp.compiler.frontend import allowed
from tinygrad_mlp.compiler.frontend.code import CodeScanner
from tinygrad_mlp.compiler.frontend.facts import (
    Fact,
    FactKind,
    TensorFacts,
    fingerprint,
)
from tinygrad_mlp.compiler.frontend.state import ClassOf, Route, State
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.ops.op import Op
from tinygrad_mlp.support.callsite import is_ours

MAX_FACTS = 200_000
MAX_ARRAY_BYTES = 8 * 2**20

_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_BOUND_C_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_GETTERS = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
_METHOD_NAMES = {"amax": "max", "amin": "min", "around": "round"}


class Scanner:
    """Fills ``state`` with all that ``roots`` lead to. Raises a Refusal if that is not all safe."""

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.state = State()
        self.names = self.state.names
        self._code = CodeScanner(self.state)
        self._classes: set[type] = set()
        self.extend(roots)

    def extend(self, roots: Iterable[tuple[str, Any]]) -> None:
        """Add all that more roots lead to."""
        for label, thing in roots:
            self.state.reach(thing, Route(label))
        while self.state.queue:
            while self.state.queue:
                self._visit(*self.state.queue.pop())
            self.names.check_strings()
            for values in self.state.arrays if self.names.user_may_read("base") else ():
                self.state.reach(values.base, Route("the base of an array"))
            for space, route in self.state.attribute_sets:
                for fact, position in self.names.take(space):
                    if _is_inherited(fact) or _is_plain_engine_function(fact.value):
                        self.state.watch(fact)
                    else:
                        self.state.follow(fact, route.to(fact.label, position), way=fact.key)

    def _visit(self, thing: Any, route: Route) -> None:
        kind = type(thing)
        if id(thing) in allowed.CALLABLES:
            self._known_callable(thing, route)
        elif kind is ClassOf:
            self._class(thing.kind, route)
        elif kind is types.FunctionType:
            self._code.scan(thing, route)
        elif kind is types.ModuleType:
            self.state.add_attributes(vars(thing), object, route)
            self.state.read(FactKind.FIELD, thing, cpython.CLASS, f"the class of {route.label}")
        elif issubclass(kind, type):
            self.names.add_construction(thing)
            self._class(thing, route)
            if issubclass(kind, abc.ABCMeta):
                self.state.watch_contents(
                    abc.get_cache_token, f"what is registered as {route.label}"
                )
        elif kind in allowed.PARTS:
            for part in allowed.PARTS[kind]:
                self.state.reach(getattr(thing, part), route)
        elif kind in (*_GETTERS, types.MappingProxyType):
            for held in (*gc.get_referents(thing), kind if kind in _GETTERS else None):
                self.state.reach(held, route)
        elif kind in (np.ndarray, bytearray, array.array):
            self._array(thing, route)
        elif kind in _C_METHODS and id(thing.__objclass__) in allowed.CALLABLES:
            self.names.add(thing.__name__, route.position)
        elif kind in _BOUND_C_METHODS:
            if thing.__self__ is None or type(thing.__self__) is types.ModuleType:
                raise route.refusal("is not known to be pure")
            self.names.add(thing.__name__, route.position)
            self.state.reach(thing.__self__, route)
        elif kind is Op:  # a user's own runs on every call, as a NumPy call
            for name in ("forward", "rules", "joint") if thing.family == "custom" else ():
                self.state.read(
                    FactKind.FIELD, thing, vars(Op)[name], f"the rules of {route.label}"
                )
        elif kind is types.MemberDescriptorType and _is_python_class(thing.__objclass__):
            pass  # each instance's slots are watched
        else:
            self._instance(thing, route)

    def _known_callable(self, thing: Any, route: Route) -> None:
        if id(thing) in allowed.REFLECTIVE:
            self.names.add_reflection(route.position, calls=True)
        if id(thing) in allowed.FORMATTING:
            self.names.add_formatting(route.position)
        if id(thing) in allowed.BY_IDENTITY:
            self.state.identity_test = self.state.identity_test or route
        if thing is type or thing is types.SimpleNamespace:
            self.names.add_construction(None if thing is type else thing)
        if id(thing) in allowed.NUMPY:  # np.sum(x) may call x.sum()
            self.names.add(_METHOD_NAMES.get(thing.__name__, thing.__name__), route.position)

    def _class(self, kind: type, route: Route) -> None:
        if kind in self._classes:
            return
        self._classes.add(kind)
        if id(type(kind)) not in allowed.METACLASSES:
            self._class(type(kind), route)
        for base in kind.__mro__:
            if id(base) not in allowed.CALLABLES:
                if not _is_python_class(base):
                    raise route.refusal("is not known to be pure")
                final = route.final or allowed.is_foreign(allowed.file_of(base))
                label = route.label if final else base.__name__
                if base is kind:
                    self.state.read(
                        FactKind.FIELD, base, cpython.CLASS_NAME, f"the name of {label}"
                    )
                self.state.add_attributes(base, kind, Route(label, route.position, final))

    def _instance(self, thing: Any, route: Route) -> None:
        kind, label = type(thing), route.label
        if not all(id(base) in allowed.BASES or _is_python_class(base) for base in kind.__mro__):
            raise route.refusal(f"is a {kind.__name__}, whose state cannot be watched")
        stands_for = next(
            (vars(b)["__traced_as__"] for b in kind.__mro__ if "__traced_as__" in vars(b)), None
        )
        if stands_for and is_ours[stands_for.__code__.co_filename]:
            if (other := stands_for(thing)) is not None:  # None: it holds nothing that matters
                self.state.reach(other, route)
                self.state.add_attributes(cpython.attributes(thing), object, route)
            return
        if id(kind) not in allowed.BASES:
            self.state.read(FactKind.FIELD, thing, cpython.CLASS, f"the class of {label}")
            self._class(kind, route)
        if kind.__dictoffset__:
            attributes = self.state.read(
                FactKind.FIELD, thing, cpython.DICT, f"the attributes of {label}"
            )
            self.state.add_attributes(attributes, kind, route)
            if allowed.is_record(kind):
                self.names.add_record(kind, attributes)
        for base in kind.__mro__:
            if base is Tensor:
                self._tensor(thing, route)
            elif base in allowed.CONTAINERS:
                self._container(thing, base, route)
            elif base is OrderedDict:
                self._watch_order(thing, base, label)
            elif base is str:
                self.names.add_string(str.__str__(thing))
            else:
                self._slots(thing, base, route)

    def _slots(self, thing: Any, base: type, route: Route) -> None:
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType and not name.startswith("__"):
                fact = Fact.at(FactKind.FIELD, thing, slot, f"{route.label}.{name}")
                self.state.follow(fact, route.to(fact.label))

    def _tensor(self, x: Tensor, route: Route) -> None:
        self.state.tensors[id(x)] = x, TensorFacts.of(x)
        self.state.reach(x._node and x._node.hooks, route.to(f"a hook of {route.label}"))

    def _container(self, thing: Any, base: Any, route: Route) -> None:
        label = route.label
        if base.__len__(thing) + len(self.state.facts) > MAX_FACTS:
            raise route.refusal("holds too many items to watch")
        if base is dict:
            for key in self.state.read(FactKind.KEYS, thing, None, label):
                shown = repr(key) if type(key) in allowed.IMMUTABLE else "..."
                fact = Fact.at(FactKind.ITEM, thing, key, f"{label}[{shown}]")
                self.state.follow(fact, route.to(fact.label))
                self.state.reach(key, route)
        elif base is list:
            for i in range(self.state.read(FactKind.KEYS, thing, None, label)):
                fact = Fact.at(FactKind.ITEM, thing, i, f"{label}[{i}]")
                self.state.follow(fact, route.to(fact.label), way=thing)
        else:
            for i, item in enumerate(list(base.__iter__(thing))):
                self.state.reach(item, route.to(f"{label}[{i}]"))
            if base not in (tuple, frozenset):
                self._watch_order(thing, base, label)

    def _watch_order(self, thing: Any, base: Any, label: str) -> None:
        self.state.watch_contents(lambda: list(map(fingerprint, list(base.__iter__(thing)))), label)

    def _array(self, thing: Any, route: Route) -> None:
        def read() -> Any:
            values = np.asarray(thing)
            return (
                values.shape,
                values.strides,
                values.dtype,
                values.flags.writeable,
                values.tobytes(),
            )

        values = np.asarray(thing)
        if values.dtype.hasobject:
            raise route.refusal("is an array of objects")
        if values.nbytes + sum(other.nbytes for other in self.state.arrays) > MAX_ARRAY_BYTES:
            raise route.refusal(
                "would take too long to check on each call (pass the array as an argument, or "
                "wrap it once with tg.from_numpy)"
            )
        self.state.watch_contents(read, route.label)
        if type(thing) is np.ndarray:  # a view of any other would stop it from growing
            self.state.arrays.append(thing)


def _is_inherited(fact: Fact) -> bool:
    """Whether a class only restates what a base has, as with ``__hash__ = object.__hash__``."""
    if fact.kind is not FactKind.CLASS or type(fact.value) not in _C_METHODS:
        return False
    return fact.value.__name__ == fact.key and fact.value.__objclass__ in fact.holder.__mro__


def _is_plain_engine_function(thing: Any) -> bool:
    """Such a function holds nothing to look into. Tensor has hundreds."""
    is_plain = type(thing) is types.FunctionType and thing.__closure__ is None
    return is_plain and allowed.trust_in_file(thing.__code__.co_filename) is allowed.Trust.ENGINE


@functools.lru_cache(maxsize=256)
def _is_python_class(kind: type) -> bool:
    """A class that is written in C has methods or fields of its own in C. It may be a heap type."""
    entries = vars(kind)
    for name, entry in entries.items():
        if type(entry) in (*_C_METHODS, *_FIELDS) and entry.__objclass__ is kind:
            is_slot = type(entry) is types.MemberDescriptorType and "__slots__" in entries
            if not is_slot and name not in ("__dict__", "__weakref__"):
                return False
        elif type(entry) is types.BuiltinMethodType and entry.__self__ is kind:
            return False
    return bool(kind.__flags__ & cpython.HEAP_TYPE)
