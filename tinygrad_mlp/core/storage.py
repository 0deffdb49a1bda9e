"""Memory that several tensors share, and the rule that makes mutation safe.

The rule: **an array that a graph may hold is never written to.** A tensor that is written moves
to new memory instead, and takes its views along. Memory that NumPy code outside can see cannot
move, so there it is the graph that takes a copy.

A tensor with no ``Alias`` is the only tensor on its array, and the array counts as held.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from ctypes import addressof, c_char
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinygrad_mlp.core.pending import Pending, computed
from tinygrad_mlp.ops.op import Array, Op

_BYTE = np.dtype(np.uint8)

Tensor: TypeAlias = Any  # only its ``_array`` and ``_alias`` are used here

Link: TypeAlias = "tuple[Op, tuple[Tensor, ...], dict[str, Any]]"
"""One view op, with the 0-d tensors in its index and its settings."""

Path: TypeAlias = "tuple[Path, Link] | None"
"""The view ops that lead from a storage's whole array to one tensor, as a linked list."""


class Storage:
    """An array, and the tensors that show it or parts of it."""

    __slots__ = ("array", "has_copies", "held", "loans", "members", "prune_at")

    def __init__(self, array: np.ndarray, loans: int = 0) -> None:
        self.array = array
        self.held = not loans
        #: How many arrays outside, in the user's hands, share this memory.
        self.loans = loans
        #: Whether a member is a view that no strides can express. Its array is then a copy, which
        #: is made again after each write.
        self.has_copies = False
        self.members: list[weakref.ref[Tensor]] = []
        self.prune_at = 8

    def join(self, tensor: Tensor, path: Path = None, base: Tensor | None = None) -> Alias:
        """Make ``tensor`` a member."""
        if len(self.members) >= self.prune_at:
            self.members = [weakref.ref(member) for member, _ in self.tensors()]
            self.prune_at = 2 * len(self.members) + 8
        self.members.append(weakref.ref(tensor))
        alias = tensor._alias = tuple.__new__(Alias, (self, path, base))  # twice as fast as Alias()
        return alias

    def tensors(self) -> list[tuple[Tensor, Alias]]:
        """The members that are still alive, oldest first."""
        alive = {id(tensor): tensor for ref in self.members if (tensor := ref()) is not None}
        return [(t, t._alias) for t in alive.values() if t._alias and t._alias.storage is self]

    def move(self, array: np.ndarray) -> None:
        """Point every member at ``array``, which must be laid out as the old one is."""
        self.array = array
        follow, members = follower(array, on_array), self.tensors()
        for tensor, alias in members:
            tensor._array = follow(alias.path)
        self.has_copies = self.has_copies and any(
            x._array.size and not np.may_share_memory(x._array, array) for x, _ in members
        )


class Alias(NamedTuple):
    """A tensor's place in a storage."""

    storage: Storage
    path: Path
    #: The tensor whose history a write to this view becomes part of.
    base: Tensor | None


def links(path: Path, start: Path = None) -> list[Link]:
    """The view ops that lead from ``start`` to ``path``, in order."""
    found = []
    while path is not None and path is not start:
        path, link = path
        found.append(link)
    return found[::-1]


def follower(whole: Any, run: Callable[..., Any], start: Path = None) -> Callable[[Path], Any]:
    """A function from a path to that view of ``whole``. It runs each link only once."""
    views = {id(start): whole}

    def follow(path: Any) -> Any:
        missing = []
        while id(path) not in views:
            missing.append(path)
            path = path[0]
        view = views[id(path)]
        for path in reversed(missing):
            op, indices, params = path[1]
            view = views[id(path)] = run(op, view, *indices, **params)
        return view

    return follow


def on_array(op: Op, source: Array, *indices: Tensor, **params: Any) -> np.ndarray:
    """Run a view op on a plain array. On one that is waiting, the op waits too if it can."""
    replayer = getattr(source.stretch, "replayer", None) if type(source) is Pending else None
    view = (
        replayer.defer(op, [source], [source], params, None) if replayer and not indices else None
    )
    if view is not None:
        return view
    return op.forward(computed(source), *[computed(index._array) for index in indices], **params)


def positions(alias: Alias) -> np.ndarray:
    """For each element of a view, its position in the storage's flattened array."""
    whole = alias.storage.array
    return follower(np.arange(whole.size).reshape(whole.shape), on_array)(alias.path)


def viewable(array: Array) -> Array:
    """A NumPy scalar as a 0-d array, which can have views."""
    return array if type(array) is Pending else np.asarray(array)


def alias_of(tensor: Tensor) -> Alias:
    """The tensor's place in its storage, which is made if there is none yet."""
    if tensor._alias is not None:
        return tensor._alias
    tensor._array = viewable(tensor._array)
    return Storage(tensor._array).join(tensor)


def leave_if_alone(tensor: Tensor) -> None:
    """Make a view an ordinary tensor, if nothing else shows its memory any more."""
    alias, array = tensor._alias, tensor._array
    if alias is None or alias.path is None or alias.storage.loans or not array.flags.writeable:
        return
    if all((member := ref()) is None or member is tensor for ref in alias.storage.members):
        tensor._alias = None


def keep(tensor: Tensor) -> Array:
    """The tensor's values, in an array that nobody will write to."""
    if tensor._alias is None:
        return tensor._array
    storage = tensor._alias.storage
    # A row of a tensor that is being filled must not pin a whole copy of it for each write.
    if storage.loans or (not storage.held and 2 * tensor._array.size <= storage.array.size):
        return tensor._array.copy("K")
    storage.held = True
    return tensor._array


def writable(tensor: Tensor) -> np.ndarray:
    """The tensor's own memory, which no graph holds."""
    storage = alias_of(tensor).storage
    if storage.held:
        storage.move(storage.array.copy("K"))
        storage.held = False
    return tensor._array


def write(tensor: Tensor, place: Any, values: Array) -> None:
    """``tensor[place] = values``, in the memory that it shares with its views."""
    array, alias = writable(tensor), alias_of(tensor)
    storage = alias.storage
    if array.flags.writeable and not storage.has_copies:
        array[place] = values
    else:  # it is part of an expanded tensor, or there are copies to bring up to date
        array = array.copy()
        array[place] = values
        storage.array.flat[positions(alias).ravel()] = array.ravel()
        storage.move(storage.array)


def store(tensor: Tensor, array: Array) -> None:
    """Give a tensor and its views new values. ``array`` may be adopted: never write to it again."""
    leave_if_alone(tensor)
    alias, is_pending = tensor._alias, type(array) is Pending
    in_place = alias and (
        alias.path or alias.storage.loans or not (alias.storage.held or is_pending)
    )
    if in_place or array.strides != tensor._array.strides:
        write(tensor, ..., array)  # the layout stays, so that reshapes are still views
    elif alias is None or len(alias.storage.tensors()) == 1:
        tensor._array, tensor._alias = array, None  # with its views gone, it is on its own again
    else:
        alias.storage.move(viewable(array))
        alias.storage.held = True


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A new array that starts on a cache line, so that no vector straddles two."""
    block: Any = np.empty(math.prod(shape) * dtype.itemsize + 64, _BYTE)
    return np.ndarray(shape, dtype, block, -addressof(c_char.from_buffer(block)) % 64)


class _Loan:
    """The base of an array that is handed out. It dies with the last view of that array."""

    def __init__(self, array: np.ndarray, storage: Storage) -> None:
        self.__array_interface__ = array.__array_interface__
        self.array, self.storage = array, storage
        storage.loans += 1

    def __del__(self) -> None:
        self.storage.loans -= 1


def lend(tensor: Tensor) -> np.ndarray:
    """An array that shares the tensor's memory for as long as it lives."""
    storage = alias_of(tensor).storage
    if storage.has_copies:
        storage.move(storage.array)  # which finds out if any are left
    array = np.asarray(_Loan(writable(tensor), storage))
    if storage.has_copies:  # which a write to this array would not reach
        array.flags.writeable = False
    return array
