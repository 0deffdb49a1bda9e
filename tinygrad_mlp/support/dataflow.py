"""Following a number through the user's program, to the instructions that compute with it.

It is followed through variables, containers, arithmetic and libraries, into calls and out to
callers. Attributes are matched by their names, and so are the methods of objects that are gone.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import inspect
import sys
import sysconfig
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tinygrad_mlp.support.bytecode import Flow, Path, Surroundings, is_key
from tinygrad_mlp.support.callsite import Position, is_ours, user_frame

Stack = tuple[Position, ...]
"""Where each of the user's calls in progress is, from the innermost."""

_COMMON_METHODS = {*dir(dict), *dir(list), *dir(np.ndarray)}


@functools.lru_cache(maxsize=256)
def is_kept(code: CodeType, offset: int) -> bool:
    """Whether a function does anything with the number that one of its instructions makes."""
    flow = Flow(code, Surroundings(), offset).run()
    return bool(flow.uses or flow.is_returned or flow.assigned or flow.filled)


def uses_among(candidates: set[Position], stacks: frozenset[Stack]) -> set[Position]:
    """Those of some instructions that compute with the numbers which were made at ``stacks``."""
    recorders = frozenset(code for code, _ in candidates)
    if candidates.isdisjoint(_possible_uses(stacks, recorders)):
        return set()
    # The variables of the calls in progress can tell a method from its namesakes.
    frames = [frame for frame, _ in traceback.walk_stack(user_frame()[0])]
    variables = {x.f_code: x.f_locals for x in frames[::-1] if not is_ours[x.f_code.co_filename]}
    return candidates & _Program(stacks, recorders, variables).uses()


@functools.lru_cache(maxsize=64)
def _possible_uses(stacks: frozenset[Stack], recorders: frozenset[CodeType]) -> set[Position]:
    return _Program(stacks, recorders, None).uses()


class _Program(Surroundings):
    """The user's functions, and the attributes and outer variables that hold the number.

    ``recorders`` are known to have run ops. Given no ``variables``, it looks into no object.
    """

    def __init__(
        self, stacks: frozenset[Stack], recorders: frozenset[CodeType], variables: Any
    ) -> None:
        self._stacks, self._variables = stacks, variables
        self._places: defaultdict[Path, set[CodeType]] = defaultdict(set)
        #: The functions that return the number without being given it, by their names.
        self._givers: defaultdict[str, set[CodeType]] = defaultdict(set)
        self._flows: dict[Any, Flow] = {}
        running = {code for stack in stacks for code, _ in stack}
        running = {code for code in running if not _is_library(code.co_filename)}
        #: Each function, with its globals.
        self._codes = _reachable(running | recorders)
        self._named: defaultdict[str, list[CodeType]] = defaultdict(list)
        for code in self._codes:
            self._named[code.co_name].append(code)
        #: What a call of an object, or of a function in a variable, may have run.
        self._unnamed = [*recorders, *self._named["forward"], *self._named["__call__"]]

    def uses(self) -> set[Position]:
        """The instructions that compute with the number."""
        while self._follow():
            pass
        return set().union(*[flow.uses for flow in self._flows.values()])

    def _follow(self) -> bool:
        """Run all the flows, and say whether they have found places that others may read."""
        before = self._count()
        self._flows.clear()
        for stack in self._stacks:
            inner = None
            for code, offset in stack:
                inner = self._flows[code, offset, inner] = Flow(code, self, offset, inner).run()
                if not (inner.is_returned or inner.filled):
                    break
        names = {place[1] for place in self._places} | self._givers.keys()
        for code in self._codes:
            made = [inner.co_qualname for inner in code.co_consts if type(inner) is CodeType]
            if names.isdisjoint([*code.co_names, *code.co_freevars, *code.co_cellvars, *made]):
                continue
            if self.flow(code, frozenset()).is_returned:
                self._givers[code.co_name].add(code)
                self._givers[code.co_qualname].add(code)
        for flow in self._flows.values():
            for place in {_place(flow.code, path) for path in flow.assigned | flow.filled} - {()}:
                self._places[place].add(flow.code)
        return self._count() > before

    def _count(self) -> int:
        return sum(map(len, [*self._places.values(), *self._givers.values()]))

    def flow(self, code: CodeType, given: frozenset[Path]) -> Flow:
        if (code, given) not in self._flows:
            self._flows[code, given] = flow = Flow(code, self)  # first, as it may call itself
            flow.run(given)
        return self._flows[code, given]

    def holds(self, code: CodeType, path: Path) -> bool:
        writers = self._places.get(place := _place(code, path), set())
        is_left = writers and (place[0] == "." or writers - {code})  # it knows its own variables
        return bool(is_left) and not callable(self._looked_up(code, path))

    def gives(self, code: CodeType, path: Path) -> bool:
        if path[-1] not in self._givers or not self._variables:
            return path[-1] in self._givers
        if (found := self._looked_up(code, path)) is None:
            return path[-1] not in _COMMON_METHODS
        return not self._givers[path[-1]].isdisjoint(_run_by(found))

    def callees(self, code: CodeType, path: Path) -> Sequence[CodeType]:
        found = self._looked_up(code, path)
        known = [x for x in _run_by(found) if x in self._codes]
        if known or inspect.isroutine(found) or isinstance(found, type | np.ufunc):
            return known
        if found is None and self._named[path[-1]]:
            return self._named[path[-1]]
        is_variable = len(path) == 1 or is_key(path[-1]) or self._is_attribute(path[-1])
        return self._unnamed if is_variable else []

    def _looked_up(self, code: CodeType, path: Path) -> Any:
        """What is at ``path`` now, or None if that may not be what was there."""
        found = None
        if path[0] not in code.co_varnames + code.co_cellvars + code.co_freevars:
            found = self._codes.get(code, {}).get(path[0], vars(builtins).get(path[0]))
        elif self._variables:
            found = self._variables.get(code, {}).get(path[0])
        for name in path[1:]:
            if found is None or not (self._variables or isinstance(found, ModuleType)):
                return None
            found = inspect.getattr_static(found, name, None)
        return None if path[0] in _changing(code) else found

    def _is_attribute(self, name: str) -> bool:
        codes = [code for code in self._codes if name in code.co_names]
        steps = (step for code in codes for step in dis.get_instructions(code))
        return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)


def _run_by(thing: Any) -> list[CodeType]:
    """The Python code that a function, a property, a class or another object starts with."""
    with contextlib.suppress(Exception):  # of an object's own ``__getattr__``
        parts: list[Any] = [getattr(type(thing), name, None) for name in ("__call__", "forward")]
        if isinstance(thing, type | property):
            parts = [getattr(thing, "__init__" if isinstance(thing, type) else "fget")]
        return [x.__code__ for x in map(inspect.unwrap, [thing, *parts]) if hasattr(x, "__code__")]
    return []


@functools.lru_cache(maxsize=256)
def _changing(code: CodeType) -> set[Any]:
    """The variables that a function assigns more than once, or by a ``for``."""
    stored: Counter[str] = Counter()
    is_target = False
    for step in dis.get_instructions(code):
        if step.opname.startswith(("STORE_FAST", "STORE_NAME", "STORE_DEREF")):
            names = [step.argval] if isinstance(step.argval, str) else [*step.argval]
            stored.update(names[: step.opname.count("STORE")] * (1 + is_target))
        elif not step.opname.startswith(("UNPACK", "EXTENDED")):
            is_target = step.opname == "FOR_ITER"
    return {name for name, count in stored.items() if count > 1}


def _reachable(codes: set[CodeType]) -> dict[CodeType, dict[str, Any]]:
    """Some code, and all else in its modules and in those of the user's that they refer to."""
    modules = [vars(x) for x in sys.modules.copy().values() if type(x) is ModuleType]
    by_file = {names.get("__file__"): names for names in modules}
    main = vars(sys.modules["__main__"])  # a notebook's cells have no file
    found: dict[CodeType, dict[str, Any]] = {}
    pending: list[tuple[Any, Any]] = [(x, by_file.get(x.co_filename, main)) for x in codes]
    files, seen = {code.co_filename for code in codes}, {}
    for x, names in pending:  # the list grows as we go
        if id(x) in seen:
            continue
        seen[id(x)], kind = x, type(x)
        parts: Iterable[Any] = ()
        if kind is CodeType and (x.co_filename in files or not _is_library(x.co_filename)):
            found[x], parts = names, [*x.co_consts, names]
        elif kind is FunctionType:
            names, parts = x.__globals__, [x.__code__, vars(x).get("__wrapped__")]
        elif kind is ModuleType and not _is_library(vars(x).get("__file__") or "<frozen>"):
            names, parts = vars(x), [vars(x)]
        elif x is names:
            parts = [*x.values()]
        elif issubclass(kind, type):
            parts = [*vars(x).values(), *x.__bases__]
        elif kind in (property, staticmethod, classmethod):
            parts = [x.fget if kind is property else x.__func__]
        pending += [(part, names) for part in parts]
    return found


def _place(code: CodeType, path: Path) -> Path:
    """How all functions know a place: by a scope or a dot, a name, and keys. None know a local."""
    last = max([i for i, part in enumerate(path) if not is_key(part)], default=0)
    if last:
        return ".", *path[last:]
    if path[0] in code.co_cellvars + code.co_freevars:
        return code.co_filename + code.co_qualname.partition(".<locals>")[0], *path
    return () if path[0] in ("", *code.co_varnames) else (code.co_filename, *path)


@functools.cache
def _is_library(file: str) -> bool:
    folders = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
    return is_ours[file] or file.startswith(("<frozen", *folders))
