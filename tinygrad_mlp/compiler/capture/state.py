"""The Python state that a function can reach, as it was before the function ran.

An attribute or a global counts only once some code that names it has been entered. So a list of
losses that merely lives beside the model does not cause recompiling.
"""

from __future__ import annotations

import array
import dis
import gc
import struct
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core import tree
from tinygrad_mlp.core.errors import is_ours
from tinygrad_mlp.core.tensor import Tensor

MAX_ITEMS = 200_000
MAX_ARRAY_BYTES = 8 * 2**20
MISSING = object()
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype)
_EVERY_NAME = "*"
_REFLECTION = {"getattr", "setattr", "vars", "__dict__", "attrgetter", "__reduce_ex__"}
_REFLECTIVE_MODULES = ("dataclasses", "copy", "inspect")


class Fact(NamedTuple):
    """What one place held: a key of a dict, an index of a list, or a part of some other object.

    With no key, it is a length, or the keys of a dict whose order matters.
    """

    holder: Any
    key: Any
    value: Any
    label: str

    def read(self) -> Any:
        """What the place holds now."""
        if self.key is MISSING:
            return len(self.holder) if type(self.value) is int else tuple(dict.keys(self.holder))
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, MISSING)
        if isinstance(self.holder, list):
            return self.holder[self.key] if self.key < len(self.holder) else MISSING
        try:
            return getattr(self.holder, self.key)
        except ValueError:  # a cell that is not assigned
            return MISSING

    def now(self) -> Fact:
        """The same place, with what it holds now."""
        return self._replace(value=self.read())


def fingerprint(value: Any) -> Any:
    """Equal for values that a function cannot tell apart: 1, 1.0 and True all differ."""
    if isinstance(value, float | np.floating):
        return type(value), struct.pack("d", value)
    if isinstance(value, tuple):
        return type(value), *map(fingerprint, value)
    if isinstance(value, slice | range):
        return repr(value)
    if isinstance(value, types.MethodType):  # made afresh on each use
        return id(value.__func__), id(value.__self__)
    return (type(value), value) if isinstance(value, PLAIN) else id(value)


class TensorFacts(NamedTuple):
    """All that a function can see of a tensor without reading its values."""

    kind: type
    shape: tuple[int, ...]
    dtype: np.dtype
    requires_grad: bool
    is_leaf: bool
    hooks: tuple[Any, ...]

    @classmethod
    def of(cls, x: Tensor) -> TensorFacts:
        """The facts as they are now."""
        array, node = x._array, x._node
        if node is None:
            return cls(type(x), array.shape, array.dtype, False, True, ())
        hooks = tuple(node.hooks.values()) if node.hooks else ()
        return cls(type(x), array.shape, array.dtype, node.requires_grad, node.op is None, hooks)


@dataclass
class Contents:
    """Something that cannot be watched by identity, such as an array's values."""

    read: Callable[[], Any]
    value: Any
    label: str


def is_frame(thing: Any) -> bool:
    """Whether this is a pandas DataFrame or Series, or something like one."""
    return hasattr(type(thing), "to_numpy") and hasattr(type(thing), "__array__")


def is_trusted(module: str | None) -> bool:
    """Whether a module is one whose globals nobody changes."""
    package = (module or "").partition(".")[0]
    return package in sys.stdlib_module_names or package in ("numpy", "tinygrad_mlp")


class State:
    """Collects facts about what ``roots`` lead to, as ``enter`` reports code that runs."""

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.facts: list[Fact] = []
        self.contents: list[Contents] = []
        self.random_states: list[Contents] = []
        self.tensors: dict[int, tuple[Tensor, TensorFacts]] = {}
        #: Why the state cannot be watched, if it cannot.
        self.problem: str | None = None
        self.entered: dict[int, tuple[types.CodeType, dict[str, Any]]] = {}
        self.names: set[Any] = set()
        self._waiting: dict[Any, list[Fact]] = defaultdict(list)
        self._spelled: set[str] = set()  # the names and strings in the user's code
        self._seen: dict[Any, Any] = {}
        #: The NumPy arrays whose values are watched.
        self.arrays: list[np.ndarray] = []
        self._queue = list(roots)
        self._drain()

    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """``code`` is about to run, with these globals."""
        self.entered[id(code)] = code, namespace
        names: set[Any] = {*code.co_names, *(c for c in code.co_consts if type(c) is str), id(code)}
        module = namespace.get("__name__")
        if not is_trusted(module) or module in _REFLECTIVE_MODULES:
            names.update([_EVERY_NAME] if names & _REFLECTION else [])
        if not is_trusted(module):
            self._spelled.update(code.co_names, code.co_freevars)
            self._spelled.update(c for c in tree.leaves(code.co_consts) if type(c) is str)
            self._globals(code, namespace, "globals" in names)
        elif is_ours[code.co_filename]:
            names -= {name for name in code.co_names if name[0] == "_" and name in namespace}
            if not names.isdisjoint(("vars", "__dict__")):
                names.add(_every_name_in(namespace["__name__"]))
        for trigger in names - self.names:
            self.names.add(trigger)
            for fact in self._waiting.pop(trigger, ()):
                self._note(fact)
        self._drain()

    def _globals(self, code: types.CodeType, namespace: dict[str, Any], all_of_them: bool) -> None:
        names = [name for name in namespace if all_of_them and not name.startswith("_")]
        for instruction in dis.get_instructions(code):
            if instruction.opname.endswith("_GLOBAL") or instruction.opname == "LOAD_NAME":
                names.append(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                self._queue.append((instruction.argval, sys.modules.get(instruction.argval)))
        for name in names:
            self._note(Fact(namespace, name, namespace.get(name, MISSING), name))

    def user_may_read(self, holder: Any, key: str) -> bool:
        """Whether the user's code that has run spells both ``key`` and a name that leads to
        ``holder``. An update rule spells only the key, as it is handed a copy."""
        routes, holders = set(), [holder]
        for inner in holders:
            for fact in self.facts:
                if fact.value is inner and isinstance(fact.holder, list):
                    holders.append(fact.holder)
                elif fact.value is inner:
                    routes.add(fact.key if isinstance(fact.holder, dict) else fact.label)
        return key in self._spelled and not routes.isdisjoint(self._spelled)

    def changes(self) -> Iterator[Fact | Contents]:
        """Whatever is no longer as it was."""
        for fact in self.facts:
            now = fact.read()
            if now is not fact.value and fingerprint(now) != fingerprint(fact.value):
                yield fact
        yield from (entry for entry in self.contents if entry.read() != entry.value)

    def _note(self, fact: Fact, *triggers: Any) -> None:
        """Watch a place, now or as soon as one of ``triggers`` is named."""
        if triggers and self.names.isdisjoint(triggers):
            for trigger in triggers:
                self._waiting[trigger].append(fact)
        elif (place := (id(fact.holder), fingerprint(fact.key))) not in self._seen:
            self._seen[place] = None
            self.facts.append(fact)
            if fact.value is not getattr(fact.holder, "__dict__", None):  # that goes by names
                self._queue.append((fact.label, fact.value))

    def _drain(self) -> None:
        while self._queue and not self.problem:
            label, thing = self._queue.pop()
            if (
                not isinstance(thing, PLAIN)
                and thing is not MISSING
                and id(thing) not in self._seen
            ):
                self._seen[id(thing)] = thing
                self._visit(label, thing)

    def _visit(self, label: str, thing: Any) -> None:
        if hasattr(type(thing), "__traced_as__"):
            self._queue.append((label, thing.__traced_as__()))
        elif isinstance(thing, Tensor):
            self.tensors[id(thing)] = thing, TensorFacts.of(thing)
            if thing._node and thing._node.hooks is not None:
                self._queue.append((f"a hook of {label}", thing._node.hooks))
            self._attributes(label, thing)
        elif isinstance(thing, np.ndarray | bytearray | memoryview | array.array) or is_frame(
            thing
        ):
            self._array(label, thing)
        elif isinstance(thing, dict | list | tuple | set | frozenset | deque):
            self._container(label, thing)
            self._attributes(label, thing)
        elif isinstance(thing, types.FunctionType):
            self._function(label, thing)
        elif isinstance(thing, types.CodeType):
            pass
        elif isinstance(thing, types.ModuleType):
            if not is_trusted(thing.__name__):
                self._namespace(label, vars(thing))
        elif isinstance(thing, type):
            for base in thing.__mro__:
                if not is_trusted(base.__module__):
                    self._namespace(base.__name__, gc.get_referents(vars(base))[0], _EVERY_NAME)
        elif type(thing).__module__.startswith("numpy.random"):
            self._random_state(label, thing)
        elif isinstance(thing, Iterator):
            self.problem = f"it can reach the iterator {label}"
        elif isinstance(thing, threading.local | ContextVar):
            self.problem = f"it can reach {label}, which differs from thread to thread"
        elif isinstance(thing, weakref.ref):
            self._queue.append((label, thing()))
        else:
            self._attributes(label, thing)
            if (
                not type(thing).__flags__ & _DEFINED_IN_PYTHON
                or type(thing).__module__ == "functools"
            ):
                own = getattr(thing, "__dict__", None)  # such as a method, a partial or a property
                self._queue += [(label, x) for x in gc.get_referents(thing) if x is not own]

    def _container(self, label: str, thing: Any) -> None:
        if len(thing) + len(self.facts) > MAX_ITEMS:
            self.problem = f"{label} holds too many items to watch"
        elif isinstance(thing, dict | list):
            layout = tuple(dict.keys(thing)) if isinstance(thing, dict) else len(thing)
            self._note(Fact(thing, MISSING, layout, label))
            for key, item in dict.items(thing) if isinstance(thing, dict) else enumerate(thing):
                shown = repr(key) if isinstance(key, PLAIN) else "..."
                self._note(Fact(thing, key, item, f"{label}[{shown}]"))
                self._queue.append((label, key))
        else:
            self._queue += [(f"{label}[{i}]", item) for i, item in enumerate(thing)]
            if isinstance(thing, set | deque):
                self._watch(self.contents, lambda: list(map(fingerprint, thing)), label)

    def _array(self, label: str, thing: Any) -> None:
        def read() -> Any:
            values = np.asarray(thing)
            labels = [list(axis) for axis in getattr(thing, "axes", ())]
            return values.shape, values.dtype, values.tobytes(), labels

        self.arrays.append(np.asarray(thing))
        too_large = sum(values.nbytes for values in self.arrays) > MAX_ARRAY_BYTES
        if too_large or self.arrays[-1].dtype.hasobject:
            self.problem = (
                f"the array {label} would take too long to check on each call (pass it as an "
                "argument, or wrap it once with tg.from_numpy)"
            )
        else:
            self._watch(self.contents, read, label)
        if isinstance(thing, bytearray | array.array):
            self.arrays.pop()  # a view would stop it from growing

    def _random_state(self, label: str, generator: Any) -> None:
        bits = getattr(generator, "bit_generator", getattr(generator, "_bit_generator", generator))
        self._watch(self.random_states, lambda: frozen(getattr(bits, "state", None)), label)

    def _watch(self, entries: list[Contents], read: Callable[[], Any], label: str) -> None:
        entries.append(Contents(read, read(), label))

    def _function(self, label: str, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._note(Fact(cell, "cell_contents", None, name).now(), id(code))
        if not is_ours[code.co_filename] and not is_trusted(function.__module__):
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                fact = Fact(function, part, None, f"{label}.{part}").now()
                if fact.value is not None:
                    self._note(fact, id(code))
            self._namespace(label, vars(function))

    def _namespace(self, label: str, names: dict[str, Any], *triggers: Any) -> None:
        self._note(Fact(names, MISSING, len(names), f"an attribute of {label}"))
        for name, value in list(names.items()):
            if name in ("__wrapped__", "__dict__", "__weakref__", "__annotations__"):
                continue
            fact = Fact(names, name, value, f"{label}.{name}")
            # Python calls methods such as __call__ and __getitem__ without naming them.
            implicit = isinstance(value, types.FunctionType) and name.startswith("__")
            self._note(fact, *() if implicit else (name, *triggers))

    def _attributes(self, label: str, thing: Any) -> None:
        kinds = type(thing).__mro__
        ours = [kind.__module__ for kind in kinds if kind.__module__.startswith("tinygrad_mlp.")]
        triggers = _EVERY_NAME, *map(_every_name_in, ours[:1])
        self._queue.append((label, type(thing)))
        attributes = vars(thing) if type(thing).__dictoffset__ else None
        if type(attributes) is dict:
            if not is_trusted(type(thing).__module__) and not isinstance(thing, dict | list):
                self._note(Fact(thing, "__dict__", attributes, f"the attributes of {label}"))
            self._namespace(label, attributes, *triggers)
        if any(vars(kind).get("__slots__") and not is_trusted(kind.__module__) for kind in kinds):
            self._queue += [(label, held) for held in gc.get_referents(thing)]
            self._watch(
                self.contents, lambda: list(map(fingerprint, gc.get_referents(thing))), label
            )


_DEFINED_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE


def _every_name_in(module: str) -> str:
    """Code of ours that looks through all attributes, as ``parameters()`` does, does so only to
    objects of its own package."""
    return _EVERY_NAME + module.split(".")[1]


def frozen(state: Any) -> Any:
    """The state of a NumPy generator, in a form that compares with ``==``."""
    if isinstance(state, dict):
        return [frozen(value) for value in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
