"""Recomputing instead of storing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_mlp.core.modes import active_trace, grad_enabled
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.interop.graph_array import unwrapped
from tinygrad_mlp.ops.logic import checked
from tinygrad_mlp.support.tree import leaves, map_leaves
from tinygrad_mlp.trace.tracer import Replayable, Trace
from tinygrad_mlp.transforms.arrays import passed_as
from tinygrad_mlp.transforms.custom import attach
from tinygrad_mlp.transforms.derivatives import Linearization

_NOT_REPEATED = (
    "checkpoint ran its function again, but a primitive in it gave other values this time. Call "
    "that primitive outside the checkpoint"
)


def checkpoint(
    function: Callable[..., Any], /, *args: Any, use_reentrant: bool | None = None, **kwargs: Any
) -> Any:
    """``function(*args, **kwargs)``, keeping only its inputs and results for the backward pass.

    That pass runs the same ops again on the same inputs, so random draws repeat and side effects
    do not. With no arguments this is a decorator. In ``compile`` and ``vmap`` it is a plain call.
    """
    if use_reentrant:
        raise ValueError("checkpoint works as use_reentrant=False does. Leave the argument out.")
    if args or kwargs or use_reentrant is not None:
        return _checkpointed(function, args, kwargs)
    return functools.wraps(function, updated=())(lambda *a, **k: _checkpointed(function, a, k))


def _checkpointed(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not grad_enabled.get() or active_trace.get() is not None:
        return function(*args, **kwargs)
    with Trace(Replayable()) as trace:
        trace.results = []
        result = function(*args, **kwargs)
        outputs = {
            id(y): y
            for y in map(unwrapped, leaves(result))
            if isinstance(y, Tensor) and y.grad_fn and y.grad_fn.order > trace.start
        }
        # A result that is a view of an input, or of another result, has to stay that view.
        visible = {*outputs, *map(id, trace.inputs.values())}
        outputs = {key: y for key, y in outputs.items() if not _shares_memory(y, visible)}
        script = trace.script([trace.with_history(y) for y in outputs.values()])
    if not outputs or _needs_its_graph(trace, result) or trace.hands_out_factors(script.results):
        return result
    used = {arg for step in script.steps for arg in step.args}
    sources = [value for value in trace.sources if value in used]
    has_primitives = any(step.op.family == "custom" for step in script.steps)

    def recompute(*operands: Tensor) -> list[Tensor]:
        return script.replay(dict(zip(sources, operands, strict=True)))

    def backward(
        needed: Sequence[bool], gradients: list[Tensor], first: Any, operands: Sequence[Tensor]
    ) -> list[Any]:
        def again(*variables: Tensor | None) -> list[Tensor]:
            pairs = zip(operands, variables, strict=True)
            return recompute(*[x if v is None else v for x, v in pairs])

        wanted = [x if need else None for x, need in zip(operands, needed, strict=True)]
        call = Linearization(again, wanted)
        for old, new in zip(first, call.value, strict=True) if has_primitives else ():
            checked(old, old.isclose(new, 1e-3, 1e-4, equal_nan=True), demand=_NOT_REPEATED)
        return call.pull(gradients)

    operands = list(map(trace.prepared_sources().__getitem__, sources))
    attached = attach("checkpoint", list(outputs.values()), operands, backward, None, recompute)
    new = dict(zip(outputs, attached, strict=True))
    return map_leaves(
        lambda y: passed_as(y, new[key]) if (key := id(unwrapped(y))) in new else y, result
    )


def _needs_its_graph(trace: Trace, result: Any) -> bool:
    """Whether the call has cut a gradient, or stored a tensor away whose gradient may be wanted."""
    returned = [y for y in map(unwrapped, leaves(result)) if isinstance(y, Tensor)]
    known = {*map(id, returned), *[id(y._alias.base) for y in returned if y._alias]}
    alive = [x for made in trace.results or () if (x := made()) is not None]
    is_stored = any(x.grad_fn and id(x) not in known for x in alive)
    return is_stored or any(escape.how == "cut" for escape in trace.escapes)


def _shares_memory(y: Tensor, others: set[int]) -> bool:
    members = y._alias.storage.tensors() if y._alias else ()
    return any(x is not y and id(x) in others for x, _ in members)
