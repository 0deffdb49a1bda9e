"""The Python state that a function can reach, as it was before the function ran.

An attribute or a global counts only once some code that names it has been entered. So a list of
losses that merely lives beside the model does not cause recompiling.
"""

from __future__ import annotations

import gc
import struct
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.errors import is_ours
from tinygrad_mlp.core.tensor import Tensor

MAX_ITEMS = 200_000
MAX_ARRAY_BYTES = 8 * 2**20
MISSING = object()
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype)
_EVERY_NAME = "*"


class Fact(NamedTuple):
    """What one place held: a key of a dict, an index of a list, a cell, or (no key) a length."""

    holder: Any
    key: Any
    value: Any
    label: str

    def read(self) -> Any:
        """What the place holds now."""
        if self.key is MISSING:
            return len(self.holder)
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, MISSING)
        if isinstance(self.holder, list):
            return self.holder[self.key] if self.key < len(self.holder) else MISSING
        try:
            return self.holder.cell_contents
        except ValueError:  # not assigned
            return MISSING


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
        self._seen: dict[Any, Any] = {}
        self._array_bytes = 0
        self._queue = list(roots)
        self._drain()

    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """``code`` is about to run, with these globals."""
        self.entered[id(code)] = code, namespace
        names: set[Any] = {*code.co_names, *(c for c in code.co_consts if type(c) is str), id(code)}
        if not is_trusted(namespace.get("__name__")):
            for name in code.co_names:
                if name not in self._seen.setdefault((id(namespace), "globals"), set()):
                    self._seen[id(namespace), "globals"].add(name)
                    if name in namespace:
                        self._note(Fact(namespace, name, namespace[name], name))
            if not names.isdisjoint(("getattr", "setattr", "vars", "__dict__", "attrgetter")):
                names.add(_EVERY_NAME)
        elif is_ours[code.co_filename]:
            names -= {name for name in code.co_names if name[0] == "_" and name in namespace}
            if not names.isdisjoint(("vars", "__dict__")):
                names.add(_every_name_in(namespace["__name__"]))
        for trigger in names - self.names:
            self.names.add(trigger)
            for fact in self._waiting.pop(trigger, ()):
                self._note(fact)
        self._drain()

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
        if isinstance(thing, Tensor):
            self.tensors[id(thing)] = thing, TensorFacts.of(thing)
            if thing._node and thing._node.hooks is not None:
                self._queue.append((f"a hook of {label}", thing._node.hooks))
            self._attributes(label, thing)
        elif isinstance(thing, np.ndarray):
            self._array(label, thing)
        elif isinstance(thing, dict | list | tuple | set | frozenset | deque):
            self._container(label, thing)
            self._attributes(label, thing)
        elif isinstance(thing, types.FunctionType):
            self._function(label, thing)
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
        elif isinstance(thing, weakref.ref):
            self._queue.append((label, thing()))
        elif hasattr(type(thing), "__traced_as__"):
            self._queue.append((label, thing.__traced_as__()))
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
            self._note(Fact(thing, MISSING, len(thing), label))
            for key, item in dict.items(thing) if isinstance(thing, dict) else enumerate(thing):
                shown = repr(key) if isinstance(key, PLAIN) else "..."
                self._note(Fact(thing, key, item, f"{label}[{shown}]"))
                self._queue.append((label, key))
        else:
            self._queue += [(f"{label}[{i}]", item) for i, item in enumerate(thing)]
            if isinstance(thing, set | deque):
                self._watch(self.contents, lambda: list(map(fingerprint, thing)), label)

    def _array(self, label: str, array: np.ndarray) -> None:
        self._array_bytes += array.nbytes
        if self._array_bytes > MAX_ARRAY_BYTES or array.dtype.hasobject:
            self.problem = (
                f"the NumPy array {label} is too large to check on each call (pass it as an "
                "argument, or wrap it once with tg.from_numpy)"
            )
        else:
            self._watch(self.contents, lambda: (array.shape, array.dtype, array.tobytes()), label)

    def _random_state(self, label: str, generator: Any) -> None:
        bits = getattr(generator, "bit_generator", getattr(generator, "_bit_generator", generator))
        self._watch(self.random_states, lambda: frozen(getattr(bits, "state", None)), label)

    def _watch(self, entries: list[Contents], read: Callable[[], Any], label: str) -> None:
        entries.append(Contents(read, read(), label))

    def _function(self, label: str, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._note(Fact(cell, 0, Fact(cell, 0, None, name).read(), name), id(code))
        if not is_ours[code.co_filename]:
            self._queue += [
                (f"a default of {label}", function.__defaults__),
                (label, function.__kwdefaults__),
            ]
            self._namespace(label, vars(function))

    def _namespace(self, label: str, names: dict[str, Any], *triggers: Any) -> None:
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
        if type(attributes) is dict and (attributes or not isinstance(thing, Tensor)):
            self._note(Fact(attributes, MISSING, len(attributes), f"an attribute of {label}"))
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
