"""The arguments of a compiled function, which may be nested in lists, tuples and dicts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.capture.arrays import TracedArray
from tinygrad_mlp.compiler.capture.state import fingerprint, is_frame
from tinygrad_mlp.core import dtypes, tree
from tinygrad_mlp.core.tensor import Tensor


def is_array(leaf: Any) -> bool:
    """Whether an argument is a NumPy array that native code can read."""
    is_plain = type(leaf) in (np.ndarray, np.memmap)
    return is_plain and leaf.dtype.kind in "biuf" and leaf.dtype.isnative


def as_leaf(given: Any) -> Any:
    """An argument as a program takes it: a DataFrame of numbers is its array."""
    if is_frame(given):
        with contextlib.suppress(TypeError, ValueError):
            return dtypes.to_array(given)
    return given


def key_of(thing: Any) -> Any:
    """Equal for arguments that the same program may serve."""
    if isinstance(thing, Tensor):
        return type(thing), thing.shape, thing.dtype, thing._node is None
    if isinstance(thing, dict | list | tuple):
        attributes = getattr(thing, "__dict__", None)  # with any, it is like no other container
        names = map(fingerprint, thing) if isinstance(thing, dict) else ()
        items = thing.values() if isinstance(thing, dict) else thing
        return type(thing), id(attributes or None), *names, *map(key_of, items)
    thing = as_leaf(thing)
    return (np.ndarray, thing.shape, thing.dtype) if is_array(thing) else fingerprint(thing)


def roots_in(arguments: tuple[Any, ...]) -> list[tuple[str, Any]]:
    """The Python state that arguments bring with them, beside their values."""
    found = [getattr(x, "__dict__", None) for x in arguments if isinstance(x, dict | list | tuple)]
    for leaf in map(as_leaf, tree.leaves(arguments)):
        if isinstance(leaf, Tensor):
            found.append(leaf._node and leaf._node.hooks)
        elif not is_array(leaf):
            found.append(leaf)
    return [("an argument", thing) for thing in found]


def layout_of(arguments: Any) -> list[tuple[str, int]]:
    """Which object is where."""
    return [(label, id(leaf)) for label, leaf in tree.labelled_leaves(arguments)]


def real(leaf: Any) -> Any:
    """What a stand-in stands for. Anything else is itself."""
    return leaf.array if type(leaf) is TracedArray else leaf


def unwrap_items(holder: Any) -> None:
    """Replace the stand-ins in a list or dict with what they stand for."""
    for key, item in list(dict.items(holder) if isinstance(holder, dict) else enumerate(holder)):
        if type(item) is TracedArray:
            holder[key] = item.array


def exchange(thing: Any, swap: Callable[[Any], Any]) -> Any:
    """Swap the leaves of a tree. Lists and dicts stay the caller's own objects."""
    if type(thing) is TracedArray:
        return swap(thing)
    if isinstance(thing, list | dict):
        for key, item in list(thing.items() if isinstance(thing, dict) else enumerate(thing)):
            if (new := exchange(item, swap)) is not item:
                thing[key] = new
        return thing
    if isinstance(thing, tuple):
        items = [exchange(item, swap) for item in thing]
        same = all(new is old for new, old in zip(items, thing, strict=True))
        return thing if same else type(thing)(*items) if hasattr(thing, "_fields") else tuple(items)
    return swap(thing)
