"""Sums over the steps of a loop, such as a weight's gradient, as a few large ops after it."""

from __future__ import annotations

import functools
from typing import Any

from tinygrad_mlp.ops.elementwise import add, clone, neg
from tinygrad_mlp.ops.indexing import ARRAY, scatter
from tinygrad_mlp.ops.linalg import matmul
from tinygrad_mlp.ops.op import Op
from tinygrad_mlp.ops.reductions import sum_
from tinygrad_mlp.ops.shape import reshape, transpose
from tinygrad_mlp.support.callsite import user_position
from tinygrad_mlp.trace.steps import Step, Value

_LONG_PRODUCT = 128  # terms


class AfterLoop:
    """Builds the ``steps`` that follow a loop, and notes which results of the loop they need.

    ``body`` has the step that makes each value. It and ``carry`` may gain running totals, which
    start from zeros.
    """

    def __init__(self, body: dict[Value, Step], carry: dict[Value, Value], length: int) -> None:
        self._body, self._carry, self._length = body, carry, length
        self.steps: list[Step] = []
        #: What stands for the last value of a carry, and for all the values of an output.
        self.finals: dict[Value, Value] = {}
        self.stacks: dict[Value, Value] = {}

    def final(self, carry: Value) -> Value:
        """A carry, as it is at the end."""
        return self.finals.setdefault(carry, Value(carry.shape, carry.dtype))

    def stacked(self, value: Value) -> Value:
        """A value of the body, for all the steps."""
        while (step := self._body.get(value)) and is_identity(step):
            value = step.args[0]
        return self.stacks.setdefault(value, Value((self._length, *value.shape), value.dtype))

    def total(self, *values: Value) -> Value:
        """The sum of some values of the body, over the steps."""
        terms = [term for value in values for term in self.terms(value)]
        return functools.reduce(self.add, [self._put_off(x) or self._running(x) for x in terms])

    def terms(self, value: Value) -> list[Value]:
        """The values of the body that add up to this one."""
        found, waiting, seen = [], [value], set()
        while waiting:
            step = None if (term := waiting.pop()) in seen else self._body.get(term)
            seen.add(term)
            if step and step.op in (add, clone) and all(x.shape == term.shape for x in step.args):
                waiting += step.args
            else:
                found.append(term)
        return found

    def add(self, a: Value, b: Value) -> Value:
        """``a + b``, after the loop."""
        return self._step(add, [a, b], a.shape)

    def _step(self, op: Op, args: list[Value], out: tuple[int, ...], /, **params: Any) -> Value:
        self.steps.append(made_step(op, args, Value(out, args[0].dtype), **params))
        return self.steps[-1].out

    def _put_off(self, term: Value) -> Value | None:
        if (step := self._body.get(term)) is None:
            return None
        op, args = step.op, step.args
        if op in (reshape, transpose, neg, sum_) and args[0].dtype == term.dtype:
            return self._step(op, [self.total(args[0])], term.shape, **step.params)
        if op is matmul and len(term.shape) == 2:
            return self._products(*args)
        to_rows = op is scatter and step.params["index"] == (ARRAY, ...)  # as for an embedding
        if to_rows and args[0].shape == args[1].shape + term.shape[1:]:
            return self._step(op, [*map(self.stacked, args)], term.shape, **step.params)
        return None

    def _products(self, a: Value, b: Value) -> Value:
        """The sum of ``a @ b``: one long product, unless each step's is long enough as it is."""
        (m, depth), n, length = a.shape, b.shape[1], self._length
        left, right = self._matrices(a, flipped=True), self._matrices(b, flipped=False)
        if depth >= max(_LONG_PRODUCT, 4 * min(m, n)):
            each = self._step(matmul, [self._transposed(left), right], (length, m, n))
            return self._step(sum_, [each], (m, n), axis=(0,), keepdims=False)
        left = self._step(reshape, [left], (length * depth, m), shape=(length * depth, m))
        right = self._step(reshape, [right], (length * depth, n), shape=(length * depth, n))
        return self._step(matmul, [self._transposed(left), right], (m, n))

    def _matrices(self, matrix: Value, flipped: bool) -> Value:
        """A matrix of the body, or its transpose, for all the steps."""
        while (step := self._body.get(matrix)) and step.params.get("axes") == (1, 0):
            matrix, flipped = step.args[0], not flipped
        return self._transposed(self.stacked(matrix)) if flipped else self.stacked(matrix)

    def _transposed(self, x: Value) -> Value:
        *stack, m, n = range(len(x.shape))
        axes = (*stack, n, m)
        return self._step(transpose, [x], tuple([x.shape[i] for i in axes]), axes=axes)

    def _running(self, term: Value) -> Value:
        before, after = Value(term.shape, term.dtype), Value(term.shape, term.dtype)
        self._body[after], self._carry[before] = made_step(add, [before, term], after), after
        return self.final(before)


def made_step(op: Op, args: list[Value], out: Value, /, **params: Any) -> Step:
    """A step that no trace has logged."""
    return Step(op, args, params, out, True, None, user_position())


def is_identity(step: Step) -> bool:
    """Whether a step gives just the values of its operand."""
    return step.op in (clone, reshape) and step.out.shape == step.args[0].shape
