"""A whole loop as one op. Its derivative is a loop the other way, and its batch a wider loop.

A node has one value, so the op gives the results joined end to end. After them come the values of
the body that its derivative reads.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.modes import grad_enabled
from tinygrad_mlp.core.patches import Parts
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.ops.elementwise import clone
from tinygrad_mlp.ops.logic import has_nan, keep_zeros
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.ops.shape import concatenate, reshape
from tinygrad_mlp.trace.recurrence import Recurrence
from tinygrad_mlp.trace.script import Script
from tinygrad_mlp.trace.sketch import sketch, stand_in
from tinygrad_mlp.trace.steps import Step, Value
from tinygrad_mlp.trace.totals import made_step
from tinygrad_mlp.trace.tracer import Trace
from tinygrad_mlp.transforms.batching import RULES, Batch, moved, stretched
from tinygrad_mlp.transforms.reversal import Reversal

Flags = tuple[bool, ...]

# Replay knows a loop by its identity, so what is derived from one has to be the same each time.
remembered = functools.lru_cache(maxsize=256)
_reversal = remembered(Reversal)
_giving = remembered(Recurrence.giving)


def run_as_one(loop: Recurrence, operands: Sequence[Tensor]) -> list[Tensor]:
    """The results of a loop, each with memory and a node of its own."""
    return [x.clone() for x in run(loop, dict(zip(loop.inputs, operands, strict=True)))]


def run(loop: Recurrence, given: Mapping[Value, Array]) -> list[Array]:
    """The results of a loop, given an array or a Tensor for each of its inputs."""
    flags = [isinstance(x := given[value], Tensor) and x.requires_grad for value in loop.inputs]
    results = [given[value] if value in loop.rows else None for value in loop.results]
    for part, wanted in _parts(loop, tuple(flags) if grad_enabled.get() else ()):
        joined = scan_op(*[given[value] for value in part.inputs], loop=part)
        for i, (place, shape), detached in wanted:
            results[i] = reshape((joined.detach() if detached else joined)[place], shape=shape)
    return results


@remembered
def _parts(loop: Recurrence, flags: Flags) -> list[tuple[Recurrence, list[tuple[int, Any, bool]]]]:
    """A loop for each dtype, with the number and place of each result and whether to detach it."""
    active = loop.differentiable(v for v, flag in zip(loop.inputs, flags, strict=False) if flag)
    count, parts = len(loop.finals), []
    computed = [(i, v) for i, v in enumerate(loop.results) if i < count or v not in loop.rows]
    for dtype in dict.fromkeys(value.dtype for _, value in computed):
        own = {i: value for i, value in computed if value.dtype == dtype}
        finals = [loop.finals[i] for i in own if i < count]
        outputs = [value for i, value in own.items() if i >= count]
        part = loop.giving(finals, outputs)
        if not active.isdisjoint(part.results):
            saved = _reversal(part, _floats(part.inputs), _floats(part.results)).saved
            outputs += [value for value in saved if value.dtype == dtype and value not in outputs]
            part = part.giving(finals, outputs)
        recorded = not active.isdisjoint(part.inputs)
        detached = [recorded and value not in active for value in own.values()]
        parts.append((part, list(zip(own, part.places, detached, strict=False))))
    return parts


def _floats(values: Sequence[Value]) -> Flags:
    return tuple([value.dtype.kind == "f" for value in values])


def _gradients(
    needed: Sequence[bool], g: Array, out: Array, *operands: Array, loop: Recurrence
) -> list[Array | None]:
    """Pass the gradients back through the body, from the last step to the first."""
    parts = g if type(g) is Parts else Parts(g)
    seeds = [parts.at(place) for place, _ in loop.places]
    back = _reversal(loop, tuple(needed), tuple([seed is not None for seed in seeds]))

    known = dict(zip(loop.inputs, operands, strict=True))
    outputs = zip(loop.outputs, loop.places[len(loop.finals) :], strict=True)
    saved = {
        v: reshape(out[place], shape=shape) for v, (place, shape) in outputs if v in back.saved
    }
    if missing := tuple([value for value in back.saved if value not in saved]):
        saved |= zip(missing, run(_giving(loop, (), missing, False), known), strict=True)

    given = {v: saved[x] if x in saved else known[x] for v, x in back.sources.items()}
    given |= {value: seeds[i].reshape(loop.places[i][1]) for value, i in back.seeds.items()}  # type: ignore[union-attr]
    for value in back.loop.carry.keys() - given.keys():
        zeros = np.zeros(value.shape, value.dtype)
        given[value] = constant(zeros) if isinstance(out, Tensor) else zeros
    # As in the walk, zeros need keeping only where there is a NaN, and on arrays we can look.
    results = None if isinstance(out, Tensor) else run(_without_keep_zeros(back.loop), given)
    if results is None or any(map(has_nan, results)):
        results = run(back.loop, given)
    found = dict(zip(back.results, results, strict=True))
    for step in back.after:
        found[step.out] = step.op(*[found[arg] for arg in step.args], **step.params)
    return [found[back.gradients[x]] if x in back.gradients else None for x in loop.inputs]


@remembered
def _without_keep_zeros(loop: Recurrence) -> Recurrence:
    steps = [made_step(clone, s.args[:1], s.out) if s.op is keep_zeros else s for s in loop.steps]
    return dataclasses.replace(loop, steps=steps)


scan_op = Op("scan", "loop", lambda *xs, loop: loop.on_arrays(xs), joint=_gradients, promotion=None)


def _batched(step: Step, args: list[Any], batched: Sequence[bool], size: int) -> Array:
    """Each pass works on all the examples. The steps stay the first axis of the rows."""
    loop: Recurrence = step.params["loop"]
    if not size:
        return np.zeros((0, *step.out.shape), step.out.dtype)
    wide, given = _widened(loop, tuple(batched), size), {}
    for old, new, x, varies in zip(loop.inputs, wide.inputs, args, batched, strict=True):
        if old in loop.carry and not varies:
            x = stretched(x, size)
        given[new] = moved(x, 0, 1) if varies and old in loop.rows else x
    results, count = run(wide, given), len(loop.finals)
    results[count:] = [moved(x, 1, 0) for x in results[count:]]
    return concatenate(*[x.reshape((size, -1)) for x in results], axis=1)


@remembered
def _widened(loop: Recurrence, batched: Flags, size: int) -> Recurrence:
    varying = {value for value, varies in zip(loop.inputs, batched, strict=True) if varies}
    batch = Batch(size, {*varying, *loop.carry})

    def build(trace: Trace) -> Recurrence:
        inputs = {
            v: stand_in(trace, Value((size, *v.shape), v.dtype) if v in batch.values else v)
            for v in loop.inputs
        }
        ends = [*loop.carry.values(), *loop.outputs]
        played = Script(loop.steps, ends).replay(inputs, lambda *a: as_tensor(batch.run(*a)))
        wide = {
            value: trace.with_history(x if value in batch.values else stretched(x, size))
            for value, x in zip(ends, played, strict=True)
        }
        new = {value: trace.value_of(x) for value, x in inputs.items()}
        carry = {new[value]: wide[following] for value, following in loop.carry.items()}
        rows, fixed, finals = ([new[v] for v in vs] for vs in (loop.rows, loop.fixed, loop.finals))
        outputs = [wide[value] for value in loop.outputs]
        return Recurrence(
            trace.steps, carry, rows, fixed, finals, outputs, loop.length, loop.reverse
        )

    return sketch(build)


RULES["loop"] = _batched
