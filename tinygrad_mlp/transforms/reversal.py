"""The derivative of a loop: a loop that runs the other way, and the sums that come after it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tinygrad_mlp.core.backward import ancestors
from tinygrad_mlp.core.passes import run_pass
from tinygrad_mlp.ops.elementwise import add, clone, neg
from tinygrad_mlp.ops.indexing import ARRAY, scatter
from tinygrad_mlp.ops.linalg import matmul
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.ops.reductions import sum_
from tinygrad_mlp.ops.shape import reshape, transpose
from tinygrad_mlp.support.callsite import user_position
from tinygrad_mlp.trace.recurrence import Recurrence
from tinygrad_mlp.trace.script import Script
from tinygrad_mlp.trace.sketch import sketch, stand_in
from tinygrad_mlp.trace.steps import Step, Value
from tinygrad_mlp.trace.tracer import Trace


class Found(NamedTuple):
    """What a reverse loop has given."""

    finals: Mapping[Value, Array]
    stacked: Mapping[Value, Array]


Gradient = Callable[[Found], Array]


class Reversal:
    """The reverse of ``forward``, from the results that are ``seeded`` to the ``needed`` inputs."""

    def __init__(self, forward: Recurrence, needed: Sequence[bool], seeded: Sequence[bool]) -> None:
        self._forward, self._seeded = forward, seeded
        self._needed = [value for value, need in zip(forward.inputs, needed, strict=True) if need]
        #: The input of the reverse loop that takes the gradient of each result, by its position.
        self.seeds: dict[Value, int] = {}
        self._carry: dict[Value, Value] = {}
        self._finals: dict[Value, None] = {}
        self._outputs: dict[Value, None] = {}
        steps, originals, gradients = sketch(self._one_step)

        # Views and masks are made again. Whatever else the forward loop computed is read back.
        cheap = {s.out for s in forward.steps if s.op.view or s.op is clone}
        cheap |= {step.out for step in forward.steps if step.out.dtype.kind != "f"}
        self._makers = {
            step.out: step
            for step in steps
            if step.out not in originals or originals[step.out] in cheap
        }
        kinds = dict.fromkeys(forward.carry, self._final) | dict.fromkeys(
            forward.fixed, self._total
        )
        #: How to get the gradient of each input of the forward loop, or None.
        self.gradients: list[Gradient | None] = [
            kinds.get(value, self._stacked)(gradients[value]) if value in gradients else None
            for value in forward.inputs
        ]
        given = [
            v for v in (*originals, *self.seeds) if not (v in self._makers or v in self._carry)
        ]
        fixed = [value for value in given if originals.get(value) in forward.fixed]
        rows = [value for value in given if value not in fixed]
        body = [*self._makers.values()], self._carry, rows, fixed
        whole = Recurrence(*body, [], [], forward.length, not forward.reverse)
        self.loop = whole.giving(self._finals, self._outputs, checks=False)
        #: The value of the forward loop that each of the other inputs stands for.
        self.sources = {v: originals[v] for v in self.loop.inputs if v in originals}
        #: Those of them that the forward loop has to keep for each step.
        self.saved = [v for v in self.sources.values() if v not in (*forward.rows, *forward.fixed)]

    def _one_step(self, trace: Trace) -> tuple[list[Step], dict[Value, Value], dict[Value, Value]]:
        """Trace the body and a pass back through it.

        Return the steps, the value of the body that each repeats, and the inputs' gradients.
        """
        forward = self._forward
        values = [*forward.inputs, *[step.out for step in forward.steps]]
        inputs = {value: stand_in(trace, value) for value in forward.inputs}
        tensors = dict(zip(values, Script(forward.steps, values).replay(inputs), strict=True))
        originals = {trace.value_of(x): value for value, x in tensors.items()}

        active, count = forward.differentiable(self._needed), len(forward.finals)
        seeded = [i for i, x in enumerate(forward.results) if self._seeded[i] and x in active]
        ends = {i: tensors[forward.results[i]] for i in seeded if i >= count}
        carried = [forward.finals[i] for i in seeded if i < count]
        while True:  # a carry that a gradient reaches passes it on to the step before
            roots = [*ends.values(), *[tensors[forward.carry[value]] for value in carried]]
            behind = set(ancestors([x._node for x in roots if x.requires_grad]))  # type: ignore[misc]
            new = [v for v in forward.carry if forward.carry[v] in active and v not in carried]
            if not (new := [value for value in new if tensors[value]._node in behind]):
                break
            carried += new

        seeds = [stand_in(trace, root) for root in roots]
        pairs = [(x, seed) for x, seed in zip(roots, seeds, strict=True) if x.requires_grad]
        targets = {tensors[value]._leaf(): value for value in (*self._needed, *carried)}
        found = run_pass(*zip(*pairs, strict=True), set(targets), True, True) if pairs else {}  # type: ignore[call-arg]
        gradients = {targets[node]: trace.with_history(g) for node, g in found.items()}

        self.seeds = dict(zip(map(trace.value_of, seeds), ends, strict=False))
        for value, seed in zip(carried, seeds[len(ends) :], strict=True):
            following = gradients.get(value) or trace.value_of(seed.new_zeros(seed.shape))
            gradients[value] = carry = trace.value_of(seed)
            self._carry[carry] = following
            if value in forward.finals and self._seeded[at := forward.finals.index(value)]:
                self.seeds[carry] = at
        for value in [v for v in forward.carry if v in gradients and v not in carried]:
            # Later steps start from values that need no gradient, so only the first one counts.
            carry = Value(value.shape, value.dtype)
            self._carry[carry], gradients[value] = gradients[value], carry
        return trace.steps, originals, {v: gradients[v] for v in self._needed if v in gradients}

    def _final(self, carry: Value) -> Gradient:
        self._finals[carry] = None
        return lambda found: found.finals[carry]

    def _stacked(self, value: Value) -> Gradient:
        while (step := self._makers.get(value)) and step.op is clone:
            value = step.args[0]
        self._outputs[value] = None
        return lambda found: found.stacked[value]

    def _total(self, value: Value) -> Gradient:
        """The sum of ``value`` over the steps."""
        terms, waiting = [], [value]
        while waiting:
            step = self._makers.get(term := waiting.pop())
            if step and step.op in (add, clone) and all(x.shape == term.shape for x in step.args):
                waiting += step.args
            else:
                terms.append((step and self._put_off(step)) or self._running_total(term))
        return lambda found: functools.reduce(add, [term(found) for term in terms])

    def _put_off(self, step: Step) -> Gradient | None:
        """The sum of a step's results, as one op after the loop if there is such an op."""
        op, args, params = step.op, step.args, step.params
        if op in (reshape, transpose, neg, sum_):
            total = self._total(args[0])
            return lambda found: op(total(found), **params)
        if op is matmul and len(step.out.shape) == 2:
            left, right = self._rows_of(args[0], flipped=True), self._rows_of(args[1])
            return lambda found: left(found).mT @ right(found)
        to_rows = op is scatter and params["index"] == (ARRAY, ...)  # as for an embedding
        if to_rows and args[0].shape == args[1].shape + step.out.shape[1:]:
            values, indices = map(self._stacked, args)
            return lambda found: scatter(values(found), indices(found), **params)
        return None

    def _rows_of(self, matrix: Value, flipped: bool = False) -> Gradient:
        """The rows of a matrix, or of its transpose, for one step after another."""
        while (step := self._makers.get(matrix)) and step.params.get("axes") == (1, 0):
            matrix, flipped = step.args[0], not flipped
        stacked = self._stacked(matrix)

        def rows(found: Found) -> Array:
            x = stacked(found).mT if flipped else stacked(found)
            return x.reshape((math.prod(x.shape[:2]), x.shape[2]))

        return rows

    def _running_total(self, term: Value) -> Gradient:
        before, after = Value(term.shape, term.dtype), Value(term.shape, term.dtype)
        self._makers[after] = Step(add, [before, term], {}, after, True, None, user_position())
        self._carry[before] = after
        return self._final(before)
