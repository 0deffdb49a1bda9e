"""What pictures need to know of a call, to show it as the user wrote it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from tinygrad_mlp.core.modes import active_replayer, active_trace, current_scope
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.ops.elementwise import astype
from tinygrad_mlp.ops.indexing import check_range
from tinygrad_mlp.ops.op import Op

P = ParamSpec("P")
R = TypeVar("R")
_scope, _enter = current_scope.get, current_scope.set
_replayer = active_replayer.get


class Derivative(NamedTuple):
    """The scope of the last op of a recorded backward pass, which gives one gradient."""

    of: Sequence[Node]
    by: Node


def composite(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function made of several ops, so that pictures show it as the user wrote it."""
    name = function.__name__.rstrip("_")

    @functools.wraps(function)
    def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
        outer, replayer = _scope(), _replayer()
        try:
            _enter((name, outer))  # in here, as Ctrl-C may come when it returns
            if replayer is None or replayer.stretch is None:
                result = function(*args, **kwargs)
            else:
                result = replayer.composite(function, args, kwargs)
        finally:
            _enter(outer)
        if args and type(x := args[0]) is Tensor and not (x._node and x._node.requires_grad):
            note_data(result, x)
        return result

    return scoped


def note_data(result: Any, x: Tensor) -> None:
    """Keep the data that a function was given: its nodes hold only what it made of the data."""
    first = result[0] if type(result) is tuple and result else result
    node = first._node if type(first) is Tensor else None
    if node is None or node.op is None or (x._node and x._node.requires_grad):
        return
    scope = current_scope.get()
    if not (scope and type(scope[0]) is str) and active_trace.get() is None:
        node.data = x._node, keep(x)


def pass_name_on(source: Node, result: Tensor, op: Op, viewing: bool) -> None:
    """Ops on data leave no nodes, so a named input hands its name to a layer's cast or view."""
    if source.requires_grad:
        return
    if op in (astype, check_range) or (viewing and op.family == "shape" and current_scope.get()):
        result.name = source.name
