"""The arrays that a user's code holds on to: finding them, replacing them, putting them back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.nn.preserving import is_library_file, is_users_class, reachable, save_item
from tinygrad_mlp.support import tree
from tinygrad_mlp.trace.journal import Journal


class Leaf(NamedTuple):
    """Something within nested containers and objects."""

    #: The keys and attribute names that lead to it, and those as Python writes them.
    path: tree.Path
    label: str
    value: Any


def is_object(x: Any) -> bool:
    """Whether ``x`` is an object that may keep weights in its attributes, as a layer does."""
    is_data = isinstance(x, (*tree.CONTAINERS, type, ModuleType, FunctionType))
    return hasattr(x, "__dict__") and not (is_data or hasattr(x, "__array__"))


def attributes(owner: Any, name: str) -> Iterator[Leaf]:
    """The arrays and floats in an object, and in the objects that it holds."""
    pending, seen = [Leaf((name,), name, owner)], {id(owner)}
    for path, label, holder in pending:
        for key, item in vars(holder).items():
            for keys, part in tree.walk(item):
                subscripts = "".join(f"[{key!r}]" for key in keys)
                leaf = Leaf((*path, key, *keys), f"{label}.{key}{subscripts}", part)
                if isinstance(part, np.ndarray | float):
                    yield leaf
                elif is_object(part) and id(part) not in seen:
                    seen.add(id(part))
                    pending.append(leaf)


class Surroundings:
    """All that some functions and objects can reach, with its state when it was found."""

    def __init__(self, functions: Any, owners: list[Any]) -> None:
        found = [item for item, _ in reachable(*functions, *owners)]
        owners = [*owners, *(x for x in found if is_object(x) and is_users_class(type(x)))]
        self.items = [x for x, owned in reachable(*map(vars, owners)) if owned]
        arrays = {id(x): x for x in found + self.items if type(x) is np.ndarray}
        self.arrays = {key: (x, x.copy()) for key, x in arrays.items()}
        holders = [x for x in found + self.items if isinstance(x, dict | list)]
        functions = [x for x in found if isinstance(x, FunctionType)]
        self.functions = [f for f in functions if not is_library_file(f.__code__.co_filename)]
        self._holders = {id(x): x for x in holders + [f.__globals__ for f in functions]}
        self._cells = [cell for f in functions for cell in f.__closure__ or ()]
        self.items = [x for x in self.items if not isinstance(x, np.ndarray)]
        #: The ids of the arrays that the code, or a check, is known to write to.
        self._written: set[int] = set()
        self._places = functools.cache(self._find_places)

    def holds(self, array: Any) -> bool:
        """Whether the code can reach this array's memory by itself. If so, it is looked after."""
        found = any(np.may_share_memory(array, x) for x, _ in self.arrays.values())
        if found and id(array) not in self.arrays:
            self.arrays[id(array)] = array, array.copy()
        return found

    def is_intact(self, array: Any) -> bool:
        """Whether an array holds what it did at first."""
        return (
            id(array) not in self.arrays or array.tobytes() == self.arrays[id(array)][1].tobytes()
        )

    def restore(self, wary: bool) -> None:
        """Put back the arrays that are known to be written to. If ``wary``, look for others."""
        if wary:
            self._written |= {key for key, (x, _) in self.arrays.items() if not self.is_intact(x)}
        for array, original in map(self.arrays.__getitem__, self._written):
            if array.flags.writeable:
                array[...] = original

    def _find_places(self, key: int) -> list[tuple[Any, Any]]:
        places = [(x, k) for x in self._holders.values() for k, v in tree.items(x) if id(v) == key]
        for cell in self._cells:
            with contextlib.suppress(ValueError):  # the cell is still empty
                places += [(cell, None)] * (id(cell.cell_contents) == key)
        return places

    @contextlib.contextmanager
    def replaced(self, values: Mapping[int, Any], wary: bool) -> Iterator[None]:
        """Put ``values`` in the place of the arrays with those ids, for the length of the block.

        What the block does to the objects and the arrays is undone too.
        """
        with Journal() as journal:
            for item in self.items:
                save_item(journal, item, True)
            try:
                for key, value in values.items():
                    self._replace(journal, key, value)
                yield
            finally:
                self.restore(wary)

    def _replace(self, journal: Journal, key: int, value: Any) -> None:
        for holder, name in self._places(key):
            if isinstance(holder, CellType):
                journal.save_attribute(holder, "cell_contents")
                holder.cell_contents = value
            else:
                write = functools.partial(holder.__setitem__, name)
                journal.save((id(holder), name), functools.partial(holder.__getitem__, name), write)
                write(value)
        # Tuples hold on to the array itself, and other arrays may be views of it.
        if key in self.arrays and type(value) is np.ndarray and value.dtype.kind == "f":
            self._written.add(key)
            if (array := self.arrays[key][0]).flags.writeable:
                array[...] = value
