"""Rewriting steps as the simpler ones that their ops' expansions give."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tinygrad_mlp.core.node import Spec
from tinygrad_mlp.core.tensor import as_tensor
from tinygrad_mlp.ops.elementwise import clone
from tinygrad_mlp.ops.op import Op
from tinygrad_mlp.trace.sketch import sketch, stand_in
from tinygrad_mlp.trace.steps import Step, Value
from tinygrad_mlp.trace.tracer import Trace


def expanded(steps: Iterable[Step], wanted: Callable[[Step], bool] = bool) -> Iterator[Step]:
    """The steps, with each ``wanted`` one that has an expansion replaced by that, all the way."""
    for step in steps:
        if step.op.expansion is None or not wanted(step):
            yield step
            continue
        specs = tuple([Spec(arg.shape, arg.dtype) for arg in step.args])
        find = _template.__wrapped__ if step.op.family == "custom" else _template
        inputs, parts = find(step.op, specs, tuple(step.params.items()))
        yield from expanded(_filled_in(step, inputs, parts), wanted)


@functools.lru_cache(maxsize=1024)
def _template(op: Op, specs: tuple[Spec, ...], params: Any) -> tuple[list[Value], list[Step]]:
    """The inputs and steps of an expansion, traced on made-up operands. The last is the result."""

    def build(trace: Trace) -> tuple[list[Value], list[Step]]:
        operands = [stand_in(trace, spec).requires_grad_(False) for spec in specs]
        inputs = list(map(trace.value_of, operands))
        result = as_tensor(op.expansion(*operands, **dict(params)))  # type: ignore[misc]
        if not trace.steps or trace.steps[-1].out is not trace.value_of(result):
            result = clone(result)
        return inputs, trace.steps

    return sketch(build)


def _filled_in(step: Step, inputs: list[Value], parts: list[Step]) -> Iterator[Step]:
    values = dict(zip(inputs, step.args, strict=True))
    for part in parts:
        out = step.out if part is parts[-1] else Value(part.out.shape, part.out.dtype)
        args, values[part.out] = [values.get(arg, arg) for arg in part.args], out
        yield Step(part.op, args, part.params, out, step.recorded, step.scope, step.position)
