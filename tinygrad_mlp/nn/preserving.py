"""Undoing the side effects of a user's code that is run only to be inspected."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.generator import default_generator
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.support.callsite import is_ours
from tinygrad_mlp.trace.journal import Journal

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@contextlib.contextmanager
def preserved(*roots: Any) -> Iterator[None]:
    """Undo what the block does to the tensors, modules and generators that ``roots`` lead to.

    The global generators are put back too. Other Python objects are only if they are among
    ``roots`` or belong to a module, so a log that is kept elsewhere keeps its entries.
    """
    with Journal() as journal:
        save_global_generators(journal)
        for item, owned in reachable(*roots, default_generator):
            save_item(journal, item, owned)
        yield


def reachable(*roots: Any) -> Iterator[tuple[Any, bool]]:
    """All that ``roots`` lead to, each with whether it belongs to them or to a module."""
    seen: dict[tuple[int, bool], Any] = {}
    pending = [(item, True) for item in roots]
    while pending:
        item, owned = pending.pop()
        if not isinstance(item, int | float | str | None) and (id(item), owned) not in seen:
            seen[id(item), owned] = item
            yield item, owned
            pending += _parts(item, owned)


def _parts(item: Any, owned: bool) -> list[tuple[Any, bool]]:
    """The objects that ``item`` refers to, and whether each of those belongs to a module."""
    if isinstance(item, Tensor):
        return [(item._node and item._node.grad, False)]
    if isinstance(item, dict | list | tuple | set | deque):
        return [(part, owned) for part in (item.values() if isinstance(item, dict) else item)]
    if isinstance(item, Module):
        return [(vars(item), True), (type(item), False)]
    if isinstance(item, FunctionType):
        return [(part, False) for part in _used_by(item)]
    if isinstance(item, MethodType):
        return [(item.__self__, False), (item.__func__, False)]
    if isinstance(item, staticmethod | classmethod):
        return [(item.__func__, False)]
    if isinstance(item, functools.partial):
        return [((item.func, item.args, item.keywords), False)]
    if isinstance(item, weakref.ref):
        return [(item(), False)]
    if isinstance(item, type):
        return [
            (part, False)
            for cls in item.__mro__
            if is_users_class(cls)
            for part in vars(cls).values()
        ]
    attributes = getattr(item, "__dict__", {})
    if "__wrapped__" in attributes:
        return [(attributes["__wrapped__"], False)]
    if isinstance(item, SimpleNamespace) or is_users_class(type(item)):
        return [(attributes, owned), (type(item), False)]
    return [(attributes, False)] if is_ours[_file_of(type(item))] else []


def _used_by(function: FunctionType) -> list[Any]:
    """The function's defaults, what it closes over, and the globals that it names."""
    used = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is still empty
            used.append(cell.cell_contents)
    codes = [] if is_library_file(function.__code__.co_filename) else [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        used += map(function.__globals__.get, code.co_names)
        for module in [x for x in used if isinstance(x, ModuleType)]:
            if not is_library_file(getattr(module, "__file__", None) or _LIBRARIES[0]):
                used += map(vars(module).get, code.co_names)
    return used


def _file_of(cls: type) -> str:
    if cls.__module__ == "__main__":  # under a profiler or a debugger, that module is the tool
        return ""
    return getattr(sys.modules.get(cls.__module__), "__file__", None) or ""


def is_users_class(cls: type) -> bool:
    """Whether a class is the user's own: neither this package's nor an installed library's."""
    file = _file_of(cls)
    if not file:  # built in, or of a script or a notebook
        return cls.__module__ not in sys.builtin_module_names
    return not is_library_file(file)


def is_library_file(file: str) -> bool:
    """Whether a source file is this package's, Python's own or an installed library's."""
    return is_ours[file] or file.startswith(_LIBRARIES)


def save_global_generators(journal: Journal) -> None:
    """Have the journal put back the global random state of Python and of NumPy."""
    journal.save("random", random.getstate, random.setstate)
    journal.save("np.random", np.random.get_state, np.random.set_state)


def save_item(journal: Journal, item: Any, owned: bool) -> None:
    """Have the journal put ``item`` itself back to its present state."""
    if isinstance(item, Tensor):
        journal.save_tensor(item)
        if item._node is not None:
            journal.save_grad(item._node)
            journal.save_attribute(item._node, "requires_grad")
    elif isinstance(item, Module):
        journal.save_attribute(item, "__class__")  # a lazy layer changes it
    elif isinstance(item, np.random.Generator):
        journal.save_attribute(item.bit_generator, "state")
    elif isinstance(item, np.random.RandomState):
        journal.save(id(item), functools.partial(item.get_state, legacy=False), item.set_state)
    elif type(item) is random.Random:
        journal.save(id(item), item.getstate, item.setstate)
    elif owned and isinstance(item, np.ndarray) and item.flags.writeable:
        journal.save(id(item), item.copy, functools.partial(np.copyto, item))
    elif owned and isinstance(item, dict | list | set | deque):
        journal.save_items(item)
