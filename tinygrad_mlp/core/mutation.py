"""Writing to a tensor: compute the new value like any other, then make the tensor show it."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError, user_site
from tinygrad_mlp.core.modes import active_trace, grad_enabled, no_grad
from tinygrad_mlp.core.node import spec_of
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.storage import alias_of, keep, links, store, writable
from tinygrad_mlp.core.tensor import Tensor, as_tensor, wrap
from tinygrad_mlp.core.trace import Trace
from tinygrad_mlp.ops import indexing, logic, shape
from tinygrad_mlp.ops.indexing import ARRAY, Index
from tinygrad_mlp.ops.op import Op

Links = list[tuple[Op, dict[str, Any]]]


def split_index(key: Any) -> tuple[Index, list[Tensor]]:
    """A NumPy index as its fixed part and its arrays (see ``ops.indexing``)."""
    index: list[Any] = []
    arrays = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            index.append(slice(*[None if n is None else n.__index__() for n in bounds]))
        elif part is None or part is ... or type(part) is int:
            index.append(part)
        elif isinstance(part, np.integer):
            index.append(int(part))
        else:
            empty = isinstance(part, list | tuple) and not part
            array = as_tensor(part, np.int64 if empty else None)
            if array.dtype.kind == "f":
                raise IndexError(f"Indices must be integers or booleans, not {array.dtype}.")
            index.append(ARRAY)
            arrays.append(array)
    return (tuple(index) if ... in index else (*index, ...)), arrays


def assign(target: Tensor, new: Tensor, name: str = "an in-place write") -> Tensor:
    """Make ``target`` show the values of ``new``, and take over its history."""
    if new.shape != target.shape:
        raise ShapeError(
            f"{name} at {user_site()} gives shape {new.shape}, which does not fit in the "
            f"tensor's {target.shape}. Write x = x + y rather than x += y."
        )
    if not np.can_cast(new.dtype, target.dtype, "same_kind") and new.dtype.kind != "i":
        raise TypeError(
            f"{name} at {user_site()} gives {new.dtype}, which does not fit in a tensor of "
            f"{target.dtype}. Convert it first, with .float()."
        )
    new = new.astype(target.dtype)
    base = _check_writable(target, name, new.requires_grad)
    if base is None:
        _write(target, new)
    elif base._alias is None:
        _write(base, new)
        _take_history(base, new)
    else:
        storage, start, _ = base._alias
        updated = _put_back(base, links(alias_of(target).path, start), new)
        _write(base, updated)
        _take_history(base, updated)
        for view, alias in storage.tensors():
            if alias.base is base:
                _take_history(view, _follow(base, links(alias.path, start)))
    return target


def set_items(target: Tensor, key: Any, values: Any) -> None:
    """``target[key] = values``."""
    index, arrays = split_index(key)
    values = as_tensor(values, target.dtype)
    name = "assignment to an index"
    if _check_writable(target, name, values.requires_grad) is None and not active_trace.get():
        place = indexing.fill(index, [array._array for array in arrays])
        writable(target)[place] = values._array
    elif index == (ARRAY, ...) and arrays[0].dtype == bool and values.ndim == 0:
        mask = arrays[0]  # as a ``where``, no shape depends on the data
        if mask.shape != target.shape[: mask.ndim]:
            raise IndexError(f"A mask of shape {mask.shape} does not fit {target.shape}.")
        mask = mask.reshape(mask.shape + (1,) * (target.ndim - mask.ndim))
        assign(target, apply(logic.where, mask, values, target), name)
    else:
        assign(target, _with_items(target, values, *arrays, index=index), name)


def set_data(target: Tensor, source: Tensor) -> None:
    """``target.data = source``: from now on ``target`` shows the memory of ``source``."""
    if target.requires_grad and source.dtype.kind != "f":
        raise TypeError(f"A tensor that requires grad cannot take {source.dtype} data.")
    old, new = target._alias, alias_of(source)
    if old and old.storage is new.storage and old.path is new.path:
        return
    trace = active_trace.get()
    if trace is not None:
        trace.note_rebinding(target, source)
    target._array = source._array
    new.storage.join(target, new.path)


def _check_writable(target: Tensor, name: str, brings_history: bool) -> Tensor | None:
    """Refuse a write that cannot be right. Return the tensor whose history it changes, if any."""
    base = target
    if target._alias is not None:
        storage, path, owner = target._alias
        expanded = path is not None and any(op is shape.broadcast_to for op, _ in links(path))
        if expanded or (storage.loans and not storage.array.flags.writeable):
            cause = "is expanded from fewer elements" if expanded else "shows a read-only array"
            raise RuntimeError(f"{name} at {user_site()}: the tensor {cause}. clone() it first.")
        if owner is not None and owner._alias and owner._alias.storage is storage:
            base = owner
    if not (grad_enabled.get() and (brings_history or base.requires_grad)):
        return None
    if base.requires_grad and base.is_leaf:
        raise RuntimeError(
            f"{name} at {user_site()} would overwrite a leaf that requires grad. To update a "
            "parameter, do it inside `with no_grad():`; otherwise clone() it first."
        )
    return base


def _take_history(tensor: Tensor, source: Tensor) -> None:
    old, new = tensor._node, source._node
    if new is not None and old is not None:
        new.name = new.name or old.name
        if old.op is not None and old.retains_grad:
            old.retains_grad, new.retains_grad = False, True
    tensor._node = new


def _write(target: Tensor, new: Tensor) -> None:
    trace = active_trace.get()
    if trace is None:
        store(target, keep(new))
    else:
        _write_traced(target, new, trace)


@no_grad()
def _write_traced(target: Tensor, new: Tensor, trace: Trace) -> None:
    """Write with ops alone, so that the trace sees where every new value comes from."""
    if target._alias is None:
        trace.note_write(target)
        target._array = trace.keep(new)
        return
    storage, path, _ = target._alias
    members = storage.tensors()
    whole = next((t for t, alias in members if alias.path is None), None)
    whole = wrap(storage.array) if whole is None else whole
    trace.note_write(whole)
    updated = wrap(trace.keep(_put_back(whole, links(path), new)))
    if updated._array.strides != storage.array.strides:  # views must stay views
        updated = wrap(trace.copy_of(updated._array, like=storage.array))
    storage.array, storage.held = updated._array, True
    for member, alias in members:
        member._array = _follow(updated, links(alias.path))._array


def _follow(tensor: Tensor, views: Links) -> Tensor:
    for op, params in views:
        tensor = apply(op, tensor, **params)
    return tensor


def _put_back(whole: Tensor, views: Links, part: Tensor) -> Tensor:
    """``whole``, with ``part`` in the place that ``views`` lead to."""
    sources = [whole]
    for op, params in views[:-1]:
        sources.append(apply(op, sources[-1], **params))
    for source, (op, params) in reversed(list(zip(sources, views, strict=False))):
        if op is indexing.getitem:
            part = _with_items(source, part, **params)
        else:  # a reshape or transpose is undone by its own derivative rule
            undo: Any = op.rules[0]
            part = undo(part, None, source, **params)
    return part


def _with_items(x: Tensor, values: Tensor, *arrays: Tensor, index: Index) -> Tensor:
    result = apply(indexing.setitem, x, values, *arrays, index=index)
    if result._node is not None:  # filling n rows must not keep n copies of the whole
        result._node.args[0] = result._node.value = spec_of(x._array)
    return result
