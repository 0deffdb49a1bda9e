"""Writing to a tensor: compute the new value like any other, then make the tensor show it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError, explained
from tinygrad_mlp.core.modes import (
    active_trace,
    check_thread,
    fallible_stretch,
    grad_enabled,
    private_traces,
    run_fallible_ops,
)
from tinygrad_mlp.core.node import Spec, spec_of
from tinygrad_mlp.core.pending import SMALL, Pending, is_waiting
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.storage import Link, alias_of, follower, keep, links, positions, store, write
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant, showing
from tinygrad_mlp.core.views import is_position
from tinygrad_mlp.ops import indexing, logic, shape
from tinygrad_mlp.ops.indexing import ARRAY, Index
from tinygrad_mlp.support.callsite import user_site

_PLAIN_BOUNDS = frozenset([int, type(None)])


def split_index(key: Any) -> tuple[Index, list[Tensor]]:
    """A NumPy index as its fixed part and its arrays (see ``ops.indexing``)."""
    if type(key) is int:
        return (key, ...), []
    index: list[Any] = []
    arrays = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, slice):
            bounds = part.start, part.stop, part.step
            if not _PLAIN_BOUNDS.issuperset(map(type, bounds)):
                part = slice(*[None if n is None else n.__index__() for n in bounds])
            index.append(part)
        elif part is None or part is ... or type(part) is int:
            index.append(part)
        elif isinstance(part, np.integer):
            index.append(int(part))
        else:
            empty = isinstance(part, list | tuple) and not part
            array = as_tensor(part, np.int64 if empty else None)
            if array.dtype.kind == "f":
                raise IndexError(f"Indices must be integers or booleans, not {array.dtype}.")
            if is_position(array._array) and active_trace.get() is None:  # a trace must follow it
                index.append(int(array._array))
            else:
                index.append(ARRAY)
                arrays.append(array)
    return (tuple(index) if ... in index else (*index, ...)), arrays


def assign(target: Tensor, new: Tensor, name: str = "an in-place write") -> Tensor:
    """Make ``target`` show the values of ``new``, and take over its history.

    ``new`` must be a fresh result or a leaf: two tensors must not end up with one node.
    """
    if new._array.shape != target._array.shape:
        advice = (
            "Use its result, without out=."
            if "out=" in name
            else "Write x = x + y rather than x += y."
        )
        raise ShapeError(
            f"{name} at {user_site()} gives shape {new.shape}, which does not fit in the "
            f"tensor's {target.shape}. {advice}"
        )
    if new._array.dtype != target._array.dtype:
        if not np.can_cast(new.dtype, target.dtype, "same_kind") and new.dtype.kind != "i":
            raise TypeError(
                f"{name} at {user_site()} gives {new.dtype}, which does not fit in a tensor of "
                f"{target.dtype}. Convert it first, with .float()."
            )
        new = new.astype(target.dtype)
    base = _check_writable(target, name, new)
    if base is not None and new.is_leaf:  # with no history to take over, the write is recorded
        _write(target, base, new, (...,))
    else:
        _write(target, base, new)
    return target


def set_items(target: Tensor, key: Any, values: Any) -> None:
    """``target[key] = values``."""
    index, arrays = split_index(key)
    values = as_tensor(values, target.dtype)
    name = "assignment to an index"
    if _repeats_elements(target) and index != (...,) and all(map(is_position, arrays)):
        set_items(target[key], ..., values)  # a part of it may have no repeats
        return
    base = _check_writable(target, name, values)
    masking = index == (ARRAY, ...) and arrays[0].dtype == bool and values.ndim == 0
    if masking and (base is not None or active_trace.get() is not None):
        mask = arrays[0]  # as a ``where``, no shape depends on the data
        if mask.shape != target.shape[: mask.ndim]:
            raise IndexError(f"A mask of shape {mask.shape} does not fit {target.shape}.")
        mask = mask.reshape(mask.shape + (1,) * (target.ndim - mask.ndim))
        assign(target, apply(logic.where, mask, values, target), name)
    else:
        _write(target, base, values, index, arrays)


def _write(
    target: Tensor,
    base: Tensor | None,
    values: Tensor,
    index: Index | None = None,
    arrays: Sequence[Tensor] = (),
) -> None:
    """Write to the memory. The history of ``base``, and a trace, also need the write as ops."""
    trace = active_trace.get()
    if base is None and trace is None and (index is None or not _is_copied(target)):
        _write_memory(target, values, index, arrays)
        return
    owner = target if base is None else base
    new = values if index is None else _with_items(target, values, *arrays, index=index)
    updated = put_back(owner, _views_between(owner, target), new)
    if trace is None and is_waiting(updated._array):  # writing only a part would end the wait
        _write_memory(owner, updated, None, ())
    elif trace is None:
        _write_memory(target, values, index, arrays)
    else:
        trace.write(owner, updated, partial(_write_memory, target, values, index, arrays))
    if base is not None:
        _take_histories(base, updated)


def _write_memory(target: Tensor, values: Tensor, index: Index | None, arrays: Any) -> None:
    if stretch := fallible_stretch():
        stretch.before_write(target, values._array)
    is_whole = index == (...,) and type(values._array) is Pending and values.shape == target.shape
    if index is None or is_whole:
        store(target, keep(values))
        return
    try:
        write(target, indexing.fill(index, [x._array.copy() for x in arrays]), values._array)
    except (ValueError, IndexError) as error:
        raise explained(error, indexing.setitem, (target, values)) from None


def set_data(target: Tensor, source: Tensor) -> None:
    """``target.data = source``: from now on ``target`` shows the memory of ``source``."""
    if target.requires_grad and source.dtype.kind != "f":
        raise TypeError(f"A tensor that requires grad cannot take {source.dtype} data.")
    check_thread(target, source)
    old, new = target._alias, alias_of(source)
    if old and old.storage is new.storage and old.path is new.path:
        return
    run_fallible_ops()
    trace = active_trace.get()
    target._array = source._array if trace is None else trace.rebind(target, source)
    new.storage.join(target, new.path)


def _check_writable(target: Tensor, name: str, values: Tensor) -> Tensor | None:
    """Refuse a write that cannot be right. Return the tensor whose history it changes, if any."""
    if private_traces:
        check_thread(target, values)
    base, brings_history = target, values.requires_grad
    if (alias := target._alias) is not None:  # read once, as another thread may replace it
        storage, _, owner = alias
        if owner is not None and owner._alias and owner._alias.storage is storage:
            base = owner
    recorded = grad_enabled.get() and (brings_history or base.requires_grad)
    if alias is not None:
        expanded = _repeats_elements(target) or (recorded and _repeats_elements(base))
        if expanded or (storage.loans and not storage.array.flags.writeable):
            cause = "is expanded from fewer elements" if expanded else "shows a read-only array"
            raise RuntimeError(f"{name} at {user_site()}: the tensor {cause}. clone() it first.")
    if not recorded:
        return None
    if base.requires_grad and not target.requires_grad:
        if base.is_leaf and not brings_history:  # a leaf has no history to go wrong
            return None
        raise RuntimeError(
            f"{name} at {user_site()} writes to a view that was made under no_grad, of a tensor "
            "that requires grad. Make the view and the write both inside no_grad, or both outside."
        )
    if base.requires_grad and base.is_leaf:
        raise RuntimeError(
            f"{name} at {user_site()} would overwrite a leaf that requires grad. To update a "
            "parameter, do it inside `with no_grad():`; otherwise clone() it first."
        )
    return base


def _repeats_elements(x: Tensor) -> bool:
    """Whether several elements of ``x`` are one in memory, as after ``expand``."""
    alias = x._alias
    if alias is None or (x._array.flags.writeable and not alias.storage.has_copies):
        return False
    expanded = any(op is shape.broadcast_to for op, _, _ in links(alias.path))
    return expanded and np.unique(positions(alias)).size < x._array.size


def _views_between(base: Tensor, view: Tensor) -> list[Link]:
    return links(view._alias.path, base._alias.path) if view._alias and base._alias else []


def _take_histories(base: Tensor, source: Tensor) -> None:
    """Give ``base`` the history of ``source``, and derive that of its views from it afresh."""
    had_history = base.requires_grad  # then a view with none was made under no_grad, and stays so
    _take_history(base, source)
    if base._alias is not None:
        follow = follower(base, apply, base._alias.path)
        for view, alias in base._alias.storage.tensors():
            if alias.base is base and (view.requires_grad or not had_history):
                _take_history(view, follow(alias.path))


def _take_history(tensor: Tensor, source: Tensor) -> None:
    old, new = tensor._node, source._node
    if new is not None and old is not None:
        new.name = new.name or old.name
        if old.op is not None and old.retains_grad:
            old.retains_grad, new.retains_grad = False, True
    tensor._node = new


def put_back(whole: Tensor, views: list[Link], part: Tensor) -> Tensor:
    """``whole``, with ``part`` in the place that ``views`` lead to."""
    if not views:
        return part
    if any(op in (shape.broadcast_to, shape.diagonal, indexing.strided) for op, _, _ in views):
        # These cannot be undone one by one, so ask where each element came from.
        places = constant(np.arange(whole._array.size).reshape(whole.shape))
        for op, indices, params in views:
            places = apply(op, places, *indices, **params)
        return _with_items(whole.reshape(-1), part, places, index=(ARRAY, ...)).reshape(whole.shape)
    sources = [whole]
    for op, indices, params in views[:-1]:
        sources.append(apply(op, sources[-1], *indices, **params))
    for source, (op, indices, params) in reversed(list(zip(sources, views, strict=False))):
        if op is indexing.getitem:
            part = _with_items(source, part, *indices, **params)
        else:  # a reshape or transpose is undone by its own derivative rule
            undo: Any = op.rules[0]
            part = undo(part, None, source, **params)
    return part


def _is_copied(x: Tensor, *others: Tensor) -> bool:
    """Whether a write to a part of ``x`` is to make a whole new array, so that it can wait."""
    if not (is_waiting(x._array) or any(is_waiting(y._array) for y in others)):
        return False
    storage = x._alias and x._alias.storage
    return (
        not (storage and storage.loans) and (storage.array if storage else x._array).size <= SMALL
    )


def _with_items(x: Tensor, values: Tensor, *arrays: Tensor, index: Index) -> Tensor:
    """``x`` with ``values`` at ``index``. The caller then writes them to the array of ``x``.

    The result shows that same array, and its node keeps no copy of it. So filling n rows does not
    cost n copies of the whole.
    """
    if _is_copied(x, values) and active_trace.get() is None:
        return apply(indexing.setitem, x, values, *arrays, index=index)
    unkept = values._node is not None and type(values._node.value) is Spec
    operands = showing(x._array, x), showing(values._array, values) if unkept else values
    result = apply(indexing.setitem, *operands, *arrays, index=index, _value=x._array)
    if (node := result.grad_fn) is not None:
        node.value, (_, kept, *rest) = spec_of(x._array), node.args
        node.args = (node.value, spec_of(kept) if unkept else kept, *rest)
    return result
