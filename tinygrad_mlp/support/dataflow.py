"""Following a number through the user's program, to the instructions that compute with it.

It is followed through variables, containers, arithmetic and libraries, into calls and out to
callers. The objects that a program had in hand are gone by then, so attributes and methods are
matched by their names.
"""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tinygrad_mlp.support.bytecode import Flow, Path, Surroundings, is_key
from tinygrad_mlp.support.callsite import Position, is_ours

Stack = tuple[Position, ...]
"""Where each of the user's calls in progress is, from the innermost."""

_COMMON_METHODS = {*dir(dict), *dir(list), *dir(np.ndarray)}


@functools.lru_cache(maxsize=256)
def is_kept(code: CodeType, offset: int) -> bool:
    """Whether a function does anything with the number that one of its instructions makes."""
    flow = Flow(code, Surroundings(), offset).run()
    return bool(flow.uses or flow.is_returned or flow.assigned or flow.filled)


@functools.lru_cache(maxsize=64)
def uses_of(stacks: frozenset[Stack], recorders: frozenset[CodeType]) -> set[Position]:
    """The instructions that compute with the numbers which were made at ``stacks``.

    ``recorders`` are the functions that are known to have run ops since.
    """
    program = _Program({code for stack in stacks for code, _ in stack}, recorders)
    while program.follow(stacks):
        pass
    return program.uses


class _Program(Surroundings):
    """The user's functions, and the attributes and outer variables that hold the number."""

    def __init__(self, running: set[CodeType], recorders: frozenset[CodeType]) -> None:
        self.uses: set[Position] = set()
        self._places: defaultdict[Path, set[CodeType]] = defaultdict(set)
        self._givers: set[str] = set()
        self._flows: dict[Any, Flow] = {}
        #: Each function, with its globals.
        self._codes = _reachable(
            {*recorders, *[x for x in running if not _is_library(x.co_filename)]}
        )
        self._named: defaultdict[str, list[CodeType]] = defaultdict(list)
        for code in self._codes:
            self._named[code.co_name].append(code)
        #: What a call of an object, or of a function in a variable, may have run.
        self._unnamed = [*recorders, *self._named["forward"], *self._named["__call__"]]

    def follow(self, stacks: frozenset[Stack]) -> bool:
        """Run all the flows, and say whether they have found places that others may read."""
        before = sum(map(len, self._places.values())), len(self._givers)
        self._flows.clear()
        for stack in stacks:
            inner = None
            for code, offset in stack:
                inner = self._flows[code, offset, inner] = Flow(code, self, offset, inner).run()
                if not (inner.is_returned or inner.filled):
                    break
        names = {place[1] for place in self._places} | self._givers
        for code in self._codes:
            made = [inner.co_qualname for inner in code.co_consts if type(inner) is CodeType]
            if names.isdisjoint([*code.co_names, *code.co_freevars, *code.co_cellvars, *made]):
                continue
            if self.flow(code, frozenset()).is_returned and code.co_name not in _COMMON_METHODS:
                self._givers |= {code.co_name, code.co_qualname}
        for flow in self._flows.values():
            self.uses |= flow.uses
            for place in {_place(flow.code, path) for path in flow.assigned | flow.filled} - {()}:
                self._places[place].add(flow.code)
        return before != (sum(map(len, self._places.values())), len(self._givers))

    def flow(self, code: CodeType, given: frozenset[Path]) -> Flow:
        if (code, given) not in self._flows:
            self._flows[code, given] = flow = Flow(code, self)  # first, as it may call itself
            flow.run(given)
        return self._flows[code, given]

    def holds(self, code: CodeType, path: Path) -> bool:
        writers = self._places.get(place := _place(code, path), set())
        # A function follows its own variables exactly.
        return bool(writers and (place[0] == "." or writers - {code}))

    def gives(self, name: str) -> bool:
        return name in self._givers

    def callees(self, code: CodeType, path: Path) -> Sequence[CodeType]:
        found = None
        if path[0] not in code.co_varnames + code.co_cellvars + code.co_freevars:
            found = self._codes.get(code, {}).get(path[0], vars(builtins).get(path[0]))
        for name in path[1:]:
            found = vars(found).get(name) if isinstance(found, ModuleType) else None
        if hasattr(found, "__name__"):  # a function or a class, and not an object such as a layer
            function: Any = found.__init__ if isinstance(found, type) else inspect.unwrap(found)  # type: ignore[misc, arg-type]
            known = getattr(function, "__code__", None)
            return [known] if known in self._codes else []
        if found is None and self._named[path[-1]]:
            return self._named[path[-1]]
        is_variable = len(path) == 1 or is_key(path[-1]) or self._is_attribute(path[-1])
        return self._unnamed if is_variable else []

    def _is_attribute(self, name: str) -> bool:
        codes = [code for code in self._codes if name in code.co_names]
        steps = (step for code in codes for step in dis.get_instructions(code))
        return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)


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
