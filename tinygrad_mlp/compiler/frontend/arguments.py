"""The arguments of a compiled function, which may be nested in lists, tuples and dicts."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.compiler import cpython
from tinygrad_mlp.compiler.frontend.arrays import TracedArray
from tinygrad_mlp.compiler.frontend.facts import ById, fingerprint, strides_of
from tinygrad_mlp.compiler.frontend.refusal import Refusal
from tinygrad_mlp.compiler.frontend.state import ClassOf, State
from tinygrad_mlp.core import dtypes
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.interop.graph_array import GraphArray, unwrapped
from tinygrad_mlp.support import tree
from tinygrad_mlp.trace.journal import Journal


def is_array(leaf: Any) -> bool:
    """Whether an argument is a NumPy array that native code can read."""
    is_plain = type(leaf) in (np.ndarray, np.memmap)
    return is_plain and leaf.dtype.kind in "biuf" and leaf.dtype.isnative


def is_frame(thing: Any) -> bool:
    """Whether this is a pandas DataFrame or Series, or something like one."""
    return hasattr(type(thing), "to_numpy") and hasattr(type(thing), "__array__")


def as_leaf(given: Any) -> Any:
    """An argument as a program takes it: a DataFrame of numbers is its array."""
    if is_frame(given):
        with contextlib.suppress(TypeError, ValueError):
            return dtypes.to_array(given)
    return unwrapped(given)


def _attributes(thing: Any) -> list[tuple[str, Any]]:
    return list(cpython.attributes(thing).items()) if type(thing).__dictoffset__ else []


def is_bare(thing: Any) -> bool:
    """Whether this is a plain Tensor, on which nobody has set an attribute."""
    return type(thing) is Tensor and not vars(thing)


def key_of(arguments: Any) -> tuple[Any, ...]:
    """Equal for arguments that the same program may serve."""
    key: list[Any] = []
    tensors: dict[int, int] = {}
    for path, part in tree.walk(arguments):
        if isinstance(x := unwrapped(part), Tensor):
            array, number = x._array, tensors.setdefault(id(x), len(tensors))
            key.append((array.shape, array.dtype, strides_of(array), x._node is None, number))
        elif isinstance(part, tree.CONTAINERS):
            key.append(tuple(map(fingerprint, part if isinstance(part, dict) else ())))
        elif is_array(leaf := as_leaf(part)):
            key.append((type(part), leaf.shape, leaf.dtype, strides_of(leaf), len(path)))
            continue
        else:
            key.append((fingerprint(part), len(path)))
            continue
        key.append((type(part), len(path), *[(k, fingerprint(x)) for k, x in _attributes(part)]))
    return tuple(key)


def is_simple(argument: Any) -> bool:
    """Whether native guards can check all that ``key_of`` says of an argument."""
    if isinstance(argument, Tensor | GraphArray):
        return is_bare(argument) and argument._array.flags.c_contiguous
    if is_array(argument):
        return bool(argument.flags.c_contiguous)
    return not isinstance(argument, tree.CONTAINERS) and not is_frame(argument)


def roots_in(arguments: tuple[Any, ...]) -> list[tuple[str, Any]]:
    """The Python state that arguments bring with them, beside what is in their key."""
    found: list[Any] = []
    for _, given in tree.walk(arguments):
        if isinstance(part := unwrapped(given), Tensor | dict | list | tuple):
            _check_class(type(part))
            found += [x for _, x in _attributes(part)]
            found += [ClassOf(type(part)), *(part if isinstance(part, dict) else ())]
            found += [part._node.hooks] if isinstance(part, Tensor) and part._node else []
        elif not is_array(as_leaf(part)):
            found.append(part)
    return [("an argument", thing) for thing in found]


def _check_class(kind: type) -> None:
    """An instance must hold no more than its items and its ``__dict__``."""
    for base in kind.__mro__:
        has_fields = any(type(x) is types.MemberDescriptorType for x in vars(base).values())
        if has_fields and base is not Tensor:
            raise Refusal(f"it was given a {kind.__name__}, whose state cannot be watched")


def layout_of(arguments: Any) -> list[Any]:
    """A snapshot of which objects the arguments hold, to tell whether a call has changed that."""
    layout: list[Any] = []
    for _, part in tree.walk(arguments):
        layout.append(ById(part))
        if isinstance(part, Tensor | dict | list | tuple):
            layout += [(name, ById(x)) for name, x in _attributes(part)]
        if isinstance(part, dict | list):
            layout.append([fingerprint(key) for key, _ in tree.items(part)])
    return layout


def journal_of(arguments: Any) -> Journal:
    """How to put back which objects the arguments hold."""
    journal = Journal()
    for _, part in tree.walk(arguments):
        if isinstance(part, Tensor | dict | list | tuple) and type(part).__dictoffset__:
            journal.save_items(cpython.attributes(part))
        if isinstance(part, dict | list):
            journal.save_items(part)
    return journal


def real(leaf: Any) -> Any:
    """What a stand-in stands for. Anything else is itself."""
    return leaf.array if type(leaf) is TracedArray else leaf


def exchange(arguments: Any, swap: Callable[[Any], Any]) -> Any:
    """As ``tree.map_leaves``, but lists and dicts are changed in place: they are the caller's."""
    if not isinstance(arguments, tree.CONTAINERS):
        return swap(arguments)
    old = tree.items(arguments)
    new = [(key, exchange(item, swap)) for key, item in old]
    changed = [(key, x) for (key, x), (_, item) in zip(new, old, strict=True) if x is not item]
    if isinstance(arguments, tuple):
        return tree.like(arguments, new) if changed else arguments
    for key, item in changed:
        arguments[key] = item
    return arguments


def unwrap_items(holder: Any) -> None:
    """Replace the stand-ins that are directly in a list or dict with what they stand for."""
    for key, item in tree.items(holder):
        if type(item) is TracedArray:
            holder[key] = item.array


def check_result(result: Any, state: State, layout: list[Any]) -> None:
    """Refuse a result with a container that could not be made again from its items.

    ``layout`` is that of the arguments, whose own lists and dicts outlive the call too.
    """
    for _, part in tree.walk(result):
        kind = type(part)
        if kind in (list, dict) and (state.has_reached(part) or ById(part) in layout):
            raise Refusal(f"it returns a {kind.__name__} that outlives the call (return a copy)")
        if isinstance(part, tree.CONTAINERS) and kind not in tree.CONTAINERS:
            # Any other constructor than these might not take the items as they are.
            maker = next(base for base in kind.__mro__ if {"__new__", "__init__"} & {*vars(base)})
            if not (maker is tuple or "_fields" in vars(maker)) or _attributes(part):
                raise Refusal(f"it returns a {kind.__name__} (return a plain tuple, list or dict)")
