"""The recorder: the one place where an op runs on Tensors, and leaves a node in the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad_mlp.core.dtypes import FLOATS
from tinygrad_mlp.core.errors import explained
from tinygrad_mlp.core.modes import (
    active_replayer,
    active_trace,
    check_thread,
    current_scope,
    grad_enabled,
    private_traces,
    quiet,
)
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.pending import Pending, computed, settle
from tinygrad_mlp.core.promotion import NeedsFloat32, in_float32, promote
from tinygrad_mlp.core.scopes import pass_name_on
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor, wrap
from tinygrad_mlp.core.views import is_position, join_view, unshared
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.support.callsite import user_position
from tinygrad_mlp.support.locks import computing

# Python 3.11 makes a bound method for each call on an imported name, and every op makes these.
_replayer, _trace, _scope = active_replayer.get, active_trace.get, current_scope.get
_is_recording, _quiet = grad_enabled.get, quiet.copy
_NO_SETTINGS: dict[str, Any] = {}


def apply(op: Op, /, *operands: Any, _value: Array = None, **params: Any) -> Tensor:
    """Run ``op`` on tensors, arrays or numbers, and record it if a gradient will be needed.

    A caller that computes the result in its own way passes the array as ``_value``.
    """
    if private_traces:
        check_thread(*operands)
    replayer = _replayer()
    if replayer is not None and _value is None and (stretch := replayer.stretch) is not None:
        shortcut = stretch.tip.expected.get(op)  # replay has met this op here before
        if shortcut is not None and (result := shortcut(stretch, operands, params)) is not None:
            return result
    try:
        inputs = promote(op, operands)
    except NeedsFloat32:
        return in_float32(op, operands, params)

    # Take each operand apart into its values and its history.
    args, parents = [], []
    recorded = shared = pending = False
    for x in inputs:
        if isinstance(x, Tensor):
            args.append(array := x._array)
            parents.append(parent := x._node)
            if parent is not None and parent.requires_grad:
                recorded = True
            if x._alias is not None:
                shared = True
            if type(array) is Pending:
                pending = True
        else:
            args.append(x)
            parents.append(None)
    if recorded and not ((op.rules or op.joint) and _is_recording()):
        recorded = False
    is_view = op.view and (len(args) == 1 or all(map(is_position, args[1:])))
    if shared and recorded and not is_view:  # later writes must not reach what the node keeps
        args = [keep(x) if isinstance(x, Tensor) else x for x in inputs]

    # Compute the result, unless that can be put off.
    position = user_position() if recorded else None
    value, trace = _value, _trace()
    if (
        replayer
        and value is None
        and (pending or not is_view or replayer.defers_views)
        and (trace is None or trace.policy.may_wait)
    ):
        value = replayer.defer(op, inputs, args, params, position)
    if value is None or _value is not None:
        if pending:
            value, args = computed(value), _computed_operands(inputs, args)
        try:
            if value is trace is None and is_view:
                value = op.forward(*args, **params)
            elif value is trace is None and op.family == "elementwise" and not params:
                value = _quiet().run(op.forward, *args)
            elif value is None:
                with computing.lock:  # it may call BLAS, so a fork in another thread waits for it
                    if trace is None:
                        value = _quiet().run(op.forward, *args, **params)
                    else:
                        value = trace.evaluate(op, inputs, args, params)
        except (ValueError, IndexError) as error:
            raise explained(error, op, args) from None
        if shared and not is_view:
            value = unshared(value, inputs)

    # Give it a history.
    if recorded and value.dtype in FLOATS:
        settings = params if params or trace else _NO_SETTINGS  # less for the collector to visit
        node = Node(op, tuple(parents), tuple(args), settings, value, _scope(), position)
        result = wrap(value, node)
    else:
        result = wrap(value)
        if parents[0] is not None and parents[0].name is not None:
            pass_name_on(parents[0], result, op, is_view)
    if is_view:
        join_view(result, op, inputs, params)
    if trace is not None:
        trace.log(op, inputs, params, result)
    return result


def _computed_operands(inputs: Sequence[Any], args: list[Array]) -> list[Array]:
    for x in inputs:
        if isinstance(x, Tensor):
            settle(x)
    return list(map(computed, args))


Tensor.__apply_op__ = staticmethod(apply)  # type: ignore[attr-defined]  # see ``Op.__call__``
