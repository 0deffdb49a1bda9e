"""The derivative of a loop: a loop that runs the other way, and the sums that come after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad_mlp.core.backward import ancestors
from tinygrad_mlp.core.passes import run_pass
from tinygrad_mlp.ops.elementwise import clone
from tinygrad_mlp.trace.recurrence import Recurrence
from tinygrad_mlp.trace.script import Script
from tinygrad_mlp.trace.sketch import sketch, stand_in
from tinygrad_mlp.trace.steps import Step, Value
from tinygrad_mlp.trace.totals import AfterLoop
from tinygrad_mlp.trace.tracer import Trace


class Reversal:
    """The reverse of ``forward``, from the results that are ``seeded`` to the ``needed`` inputs."""

    def __init__(self, forward: Recurrence, needed: Sequence[bool], seeded: Sequence[bool]) -> None:
        self._forward, self._seeded = forward, seeded
        self._needed = [value for value, need in zip(forward.inputs, needed, strict=True) if need]
        #: The input of the reverse loop that takes the gradient of each result, by its position.
        self.seeds: dict[Value, int] = {}
        self._carry: dict[Value, Value] = {}
        steps, originals, gradients = sketch(self._one_step)

        # Views and masks are made again. Whatever else the forward loop computed is read back.
        cheap = {s.out for s in forward.steps if s.op.view or s.op is clone}
        cheap |= {step.out for step in forward.steps if step.out.dtype.kind != "f"}
        body = {s.out: s for s in steps if s.out not in originals or originals[s.out] in cheap}
        after = AfterLoop(body, self._carry, forward.length)
        kinds: dict[Value, Any] = dict.fromkeys(forward.carry, after.final)
        kinds |= dict.fromkeys(forward.fixed, after.total)
        #: The gradient of each input of the forward loop that has one, which ``after`` gives.
        self.gradients = {x: kinds.get(x, after.stacked)(g) for x, g in gradients.items()}
        self.after = after.steps
        given = [x for x in (*originals, *self.seeds) if not (x in body or x in self._carry)]
        fixed = [value for value in given if originals.get(value) in forward.fixed]
        parts = [*body.values()], self._carry, [x for x in given if x not in fixed], fixed
        whole = Recurrence(*parts, [], [], forward.length, not forward.reverse)
        self.loop = whole.giving(after.finals, after.stacks, checks=False)
        #: What ``after`` calls the results of the reverse loop.
        self.results = [*after.finals.values(), *after.stacks.values()]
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
