"""From one traced pass of a Python function to a loop that is one op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any

import numpy as np

from tinygrad_mlp.core.modes import active_replayer, active_trace, grad_enabled
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.node import Spec
from tinygrad_mlp.core.pending import settle
from tinygrad_mlp.core.tensor import Tensor, constant, wrap
from tinygrad_mlp.ops.elementwise import astype, clone, pow_, sigmoid
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.ops.shape import concatenate, reshape
from tinygrad_mlp.trace.recurrence import Recurrence, is_check, reached
from tinygrad_mlp.trace.script import Script
from tinygrad_mlp.trace.steps import Escape, Event, GradUse, Pass, Step, Value, needed
from tinygrad_mlp.trace.tracer import Policy, Trace
from tinygrad_mlp.transforms.rolled import remembered, run_as_one

Body = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]
"""From the tensors of a carry and of a row to those of the next carry and of the output."""


def traces() -> list[Trace]:
    """The traces that are active, innermost first."""
    found = [active_trace.get()]
    while found[-1] is not None:
        found.append(found[-1].outer)
    return found[:-1]


class Unrollable(BaseException):
    """Each pass has to run as Python. The body's own ``except Exception`` must not stop this."""


class _Repeatable(Policy):
    """Stops at anything that running the same steps again would not repeat."""

    keeps_loops, skips_python, lends_memory = True, True, False
    start = 0

    def evaluate(self, op: Op, operands: Any, args: list[Array], params: dict[str, Any]) -> Array:
        masks = op.family == "index" and any(x.dtype == bool for x in args[1:])
        if op.family == "custom" or masks:
            raise Unrollable
        return super().evaluate(op, operands, args, params)

    def observe(self, event: Event) -> None:
        is_old = type(event) is Pass and any(n.op and n.order < self.start for n in event.order)
        if is_old or type(event) in (Escape, GradUse):
            raise Unrollable

    def refuse(self, *_: Any) -> Any:
        raise Unrollable

    setting = set_up = repeat = note_call = refuse  # type: ignore[assignment]


class Rolled:
    """One pass of ``body``, traced on copies of ``carry`` and ``row``, and then undone.

    The tensors from outside that it writes to, such as a generator's counter, are carried too.
    """

    def __init__(self, body: Body, carry: Sequence[Tensor], row: Sequence[Tensor]) -> None:
        inputs = [wrap(np.array(settle(x))) for x in (*carry, *row)]
        for x in inputs:  # any of them may require grad at a later step
            x.requires_grad_(grad_enabled.get() and x.dtype.kind == "f")
        self._trace = trace = Trace(policy := _Repeatable())
        policy.start = trace.start
        try:
            copy_context().run(self._one_pass, body, inputs, len(carry))
        except Exception as error:  # if it is the body's own, a plain pass will raise it again
            raise Unrollable from error
        values = [*trace.inputs, *[step.out for step in trace.steps], *self._outputs]
        is_empty = not (carry or row) or any(0 in value.shape for value in values)
        if is_empty or trace.rebound or trace.script(()).hooks:
            raise Unrollable
        if trace.preparations or trace.hands_out_factors([*self._carry.values(), *self._outputs]):
            raise Unrollable  # its gradient needs the graph outside the loop
        makers = {step.out: step for step in trace.steps}
        self._logits = {x: _logit(x, makers) for x in (*self._carry.values(), *self._outputs)}
        self.draws = any(step.op.family == "random" for step in trace.steps)
        self.may_fail = any(map(_may_fail, trace.steps))

    def _one_pass(self, body: Body, inputs: list[Tensor], count: int) -> None:
        active_trace.set(None)
        active_replayer.set(None)
        with self._trace as trace, trace.journal:
            own = list(map(trace.add_input, inputs))
            copies = list(map(clone, inputs[:count]))
            firsts = list(map(trace.value_of, copies))
            new, outputs = body(copies, inputs[count:])
            self._rows, self._outputs = own[count:], list(map(trace.with_history, outputs))
            self._carry = dict(zip(own[:count], map(trace.with_history, new), strict=True))
            self.written = dict(trace.written)
            self._carry |= {old: trace.with_history(x) for old, x in self.written.items()}

            # A write must not reach anything else, at this step or a later one.
            overwrites = firsts != list(map(trace.value_of, copies))
            shares = any(x._alias and x._alias.path for x in new) or len(set(new)) < len(new)
            outside = set(trace.inputs.values())
            if (overwrites and shares) or ((overwrites or self.written) and outside & {*new}):
                raise Unrollable
            for old, x in self.written.items():
                if old in own or x.requires_grad or not _is_alone(x):
                    raise Unrollable
            if not grad_enabled.get() and any(x.requires_grad for x in (*new, *outputs)):
                raise Unrollable

    def run(
        self, carry: Sequence[Tensor], xs: Sequence[Tensor], length: int, reverse: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The last carry and the stacked outputs. The writes happen too."""
        # What is the same at each step is computed once. Numbers are operands, as they may change.
        varying, before, steps = {*self._carry, *self._rows}, [], []
        for step in self._trace.steps:
            if varying.isdisjoint(step.args):
                before.append(step)
            else:
                steps.append(step)
                varying.add(step.out)

        # A loss on probabilities looks for their sigmoid in the graph, so it follows the loop.
        carried, finals, zeros = dict(self._carry), [], []
        for own, following in self._carry.items():
            if logit := self._logits[following]:
                carried[own := Value(logit.shape, logit.dtype)] = logit
                zeros.append(constant(np.zeros(logit.shape, logit.dtype)))
            finals.append(own)
        outputs = [self._logits[value] or value for value in self._outputs]

        used = [*[x for step in steps for x in _operands(step)], *carried.values(), *outputs]
        fixed = [value for value in dict.fromkeys(used) if value not in varying]
        values = Script(needed(before, fixed), fixed).replay(self._trace.inputs)
        operands = [*carry, *self.written.values(), *zeros, *xs, *values]

        parts = carried, self._rows, fixed, finals, outputs
        loop = _known(_Form(Recurrence(steps, *parts, length, reverse)))
        results = run_as_one(loop, operands)
        for i, end in enumerate([*self._carry.values(), *self._outputs]):
            if self._logits[end]:
                shape = end.shape if i < len(finals) else (length, *end.shape)
                results[i] = sigmoid(results[i]).reshape(shape).clone()
        for x, last in zip(self.written.values(), results[len(carry) :], strict=False):
            assign(x, last)
        return results[: len(carry)], results[len(self._carry) :]


def _logit(value: Value, makers: dict[Value, Step]) -> Value | None:
    """If a result is a sigmoid that gradients reach, in any shape: its operand."""
    while (step := makers.get(value)) and step.op in (clone, reshape):
        value = step.args[0]
    if step and step.op is sigmoid and step.recorded:
        return step.args[0]

    def moved(x: Value) -> list[Value] | None:
        step = makers.get(x)
        moves = step and (step.op.view or step.op in (clone, astype, concatenate))
        return step.args if step and moves else None

    sources = [makers[x] for x in reached([value], moved) if x in makers]
    if any(step.op is sigmoid and step.recorded for step in sources):
        raise Unrollable
    return None


def _is_alone(x: Tensor) -> bool:
    return x._alias is None or not (x._alias.storage.loans or x._alias.storage.tensors()[1:])


def _may_fail(step: Step) -> bool:
    if step.op.family == "loop":
        return any(map(_may_fail, step.params["loop"].steps))
    is_partial = step.op.prepare or (step.op is pow_ and step.out.dtype.kind != "f")
    return bool(is_partial) or is_check(step)


def _operands(step: Step) -> list[Value]:
    """All but a constant exponent, on which the derivative and the native code depend."""
    is_literal = step.op is pow_ and isinstance(step.args[1].data, np.generic)
    return step.args[:1] if is_literal else step.args


class _Form:
    """A loop, as a key that is equal for all loops that do the same."""

    def __init__(self, loop: Recurrence) -> None:
        values = [*loop.inputs, *[step.out for step in loop.steps]]
        numbers: dict[Value, Any] = {value: i for i, value in enumerate(values)}
        steps = [
            (step.op, step.recorded, step.params.get("loop"), repr(step.params), *args)
            for step in loop.steps
            for args in [[numbers.get(x, (x.data,)) for x in step.args]]
        ]
        ends = [
            *map(numbers.get, (*loop.carry.values(), *loop.finals, *loop.outputs)),
            len(loop.carry),
            len(loop.rows),
            loop.length,
        ]
        self.key = (*steps, *ends, loop.reverse, *[Spec(x.shape, x.dtype) for x in loop.inputs])
        self.loop = loop

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Form) and self.key == other.key


@remembered
def _known(form: _Form) -> Recurrence:
    """The first loop of this form. It keeps none of the user's arrays or modules alive."""
    loop = form.loop
    for value in loop.inputs:
        value.data = None
    for step in loop.steps:
        step.scope = None
    return loop
