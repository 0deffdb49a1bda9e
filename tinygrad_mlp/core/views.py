"""Tying the result of a view op to the memory of its operand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.node import Spec, spec_of
from tinygrad_mlp.core.pending import Pending
from tinygrad_mlp.core.storage import alias_of, keep, viewable
from tinygrad_mlp.core.tensor import Tensor, snapshot
from tinygrad_mlp.ops.elementwise import detach
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.ops.shape import reshape


def join_view(view: Tensor, op: Op, operands: Sequence[Tensor], params: dict[str, Any]) -> None:
    """Let writes to a view reach its source, and the other way round."""
    source = operands[0]
    indices = tuple(map(snapshot, operands[1:])) if len(operands) > 1 else ()
    storage, path, base = source._alias or alias_of(source)
    view._array, viewed = viewable(view._array), source._array
    if op is detach:
        storage.join(view, path)
    elif op is not reshape or _shares_memory(view._array, viewed):
        storage.join(view, (path, (op, indices, params)), source if base is None else base)

    node = view._node
    if node is not None and node.op is not None:
        if storage.loans or (source._node and type(source._node.value) is Spec):
            viewed, node.value = spec_of(source._array), spec_of(view._array)
        else:
            storage.held = True
        if indices or viewed is not node.args[0]:
            node.args = (viewed, *[index._array for index in indices])


def _shares_memory(view: Array, viewed: Array) -> bool:
    if type(view) is Pending:
        return view.flags.is_view
    return viewed.size <= 1 or np.may_share_memory(view, viewed)


def apply_view(op: Op, source: Tensor, *indices: Tensor, **params: Any) -> Tensor:
    """Apply a view op. Even a result that has to be a copy stays tied to its source."""
    result = op(source, *indices, **params)
    if result._alias is None:
        storage, path, base = alias_of(source)
        if storage.loans:
            raise ShapeError(
                f"view of {source.shape} as {result.shape}: the layout allows no such view of "
                "memory that is shared with a NumPy array. For a copy, use reshape or clone."
            )
        link = op, tuple(map(snapshot, indices)), params
        storage.join(result, (path, link), source if base is None else base)
        storage.has_copies = storage.held = True
    return result


def is_position(index: Array) -> bool:
    """Whether an array in an index is one integer, and so selects a view."""
    return not index.ndim and index.dtype.kind != "b"


def unshared(result: Array, operands: Sequence[Any]) -> Array:
    """The result of an op that is no view. If it is an operand's array, no write may reach it."""
    for x in operands:
        if isinstance(x, Tensor) and result is x._array:
            return keep(x)
    return result
