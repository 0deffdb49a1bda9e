"""The shortcuts for one op, and for an optimiser's update.

How an op is promoted, whether it can wait and what it gives all follow from its entry.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.shortcuts.extension import Extension
from tinygrad_mlp.core.dtypes import FLOATS, float32, float64, int64
from tinygrad_mlp.core.modes import active_trace, current_scope, grad_enabled
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import pass_name_on
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.core.views import join_view
from tinygrad_mlp.lazy.choice import check_indices, indices_in
from tinygrad_mlp.lazy.entries import Entry
from tinygrad_mlp.lazy.keeper import Keeper
from tinygrad_mlp.lazy.stretch import Stretch
from tinygrad_mlp.ops.elementwise import pow_
from tinygrad_mlp.ops.op import Array

_TRACE, _SCOPE, _GRAD_MODE = active_trace.get, current_scope.get, grad_enabled.get
_IS_NUMBER = {
    float32: frozenset({float, int, np.float64, np.float32}).__contains__,
    float64: frozenset({float, int, np.float64}).__contains__,
    int64: frozenset({int}).__contains__,
}
"""Whether a number of some type simply takes the dtype of the tensors beside it."""


def for_op(
    sample: Stretch, entry: Entry, inputs: Sequence[Any], args: list[Array], recorded: bool
) -> Callable[..., Any] | None:
    """``shortcut(stretch, operands, params)``, which stands for ``apply``; if there can be one.

    ``inputs``, whose arrays are ``args``, have just brought ``sample`` to ``entry``.
    """
    (op, params), layout = entry.function, entry.layouts[0]
    assert entry.previous is not None and layout is not None
    r = Extension(sample, entry.previous, 3)
    _, operands, settings = r.arguments
    r.same(r.call(_TRACE), None)
    r.equal(r.call(len, operands), len(inputs))
    r.equal(settings, params)
    dtypes = {x.dtype for x in inputs[op.promoted or slice(None)] if isinstance(x, Tensor)}
    arrays: list[Any] = []
    parents: list[Any] = []
    for i, (x, array, place) in enumerate(zip(inputs, args, entry.operands, strict=True)):
        given, is_tensor = r.item(operands, i), isinstance(x, Tensor)
        is_exponent = op is pow_ and i and not array.ndim  # which ``Stretch`` tells by its value
        if is_tensor and not is_exponent:
            arrays.append(r.array_of(given, array))
        elif not is_tensor and op.promotion and dtypes == {array.dtype} <= _IS_NUMBER.keys():
            r.same(r.call(_IS_NUMBER[array.dtype], r.type_of(given)), True)
            if is_exponent:
                r.equal(given, array.item())
            arrays.append(r.number(given, array) if type(place) is int else array)
        else:
            return None
        parents.append(r.field(given, Tensor, "_node") if is_tensor else None)

    if (op.rules or op.joint) and layout.dtype in FLOATS:
        r.same(r.call(_GRAD_MODE), _GRAD_MODE())
        _check_recording(r, inputs, parents, recorded)
    else:
        recorded = False
    if indices_in(op, args) and not entry.fallible:
        r.call(check_indices, op, r.pack(*arrays), settings)
    value = r.pending(entry.first, layout)
    position = r.user_position(apply) if recorded or entry.fallible else None
    node = None
    if recorded:
        scope = r.call(_SCOPE)
        node = r.node(
            op, parents, arrays, params=settings, value=value, scope=scope, position=position
        )
    result, is_view = r.tensor(value, node), op.view and len(args) == 1
    r.commit(entry, position)
    if not recorded and parents[0] is not None:
        name = r.field(parents[0], Node, "name")
        r.unless(name, None, None, pass_name_on, parents[0], result, op, is_view)
    if is_view:
        r.call(join_view, result, op, operands, settings)
    return r.returning(result)


def _check_recording(
    r: Extension, inputs: Sequence[Any], parents: list[Any], recorded: bool
) -> None:
    for x, parent in zip(inputs, parents, strict=True):
        if recorded and getattr(x, "requires_grad", False):
            r.holds(parent, Node, requires_grad=True)
            return
        if not recorded and _GRAD_MODE() and parent is not None:
            r.differs(r.field(parent, Node, "requires_grad"), True)


def for_update(sample: Stretch, entry: Entry, operands: list[Array]) -> Callable[..., Any]:
    """``shortcut(stretch, operands)``, which adds an update and gives the replayer, left idle."""
    assert entry.previous is not None
    r = Extension(sample, entry.previous, 2)
    r.equal(r.call(len, r.arguments[1]), len(operands))
    for i, array in enumerate(operands):
        r.operand(r.item(r.arguments[1], i), array)
    r.commit(entry)
    replayer = r.field(r.stretch, Stretch, "replayer")
    r.put(replayer, Keeper, stretch=None)
    return r.returning(replayer)
