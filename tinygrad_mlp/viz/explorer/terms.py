"""An op's forward pass and its rules as expression trees, from which formulas are typeset.

A rule is not restated here. It is run under a trace, and the steps that it takes become the tree.
Then the guards against infinities and rounding are taken out, as they are no part of the maths.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.backward import local_gradients
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.tensor import Tensor, wrap
from tinygrad_mlp.ops.indexing import Patch
from tinygrad_mlp.trace.steps import Value
from tinygrad_mlp.trace.tracer import Trace
from tinygrad_mlp.viz.formatting import has_values
from tinygrad_mlp.viz.graph.gradients import harmless, stand_in
from tinygrad_mlp.viz.graph.items import Vertex

RESULT = -1
"""The slot of the result. Operands count from 0."""


class Term(NamedTuple):
    """An op applied to terms. Or a leaf: "value" or "gradient" of a slot, or a "constant"."""

    name: str
    args: tuple[Term, ...]
    #: An op's settings, or the slot, or the constant's array.
    params: Any
    shape: tuple[int, ...]

    @property
    def parts(self) -> tuple[Any, ...]:
        """Its name and then its operands, for ``match``."""
        return self.name, *self.args


def constant(array: Any) -> Term:
    """A number, or an array that an op makes for itself."""
    return Term("constant", (), array, np.shape(array))


_TRUE, _FALSE = constant(np.True_), constant(np.False_)


def operands_of(ops: Sequence[Vertex]) -> list[tuple[Vertex, int]]:
    """The slots of a run of ops: who first reads each value from outside, and as which operand."""
    found: dict[object, tuple[Vertex, int]] = {}
    for op in ops:
        for position, source in enumerate(op.inputs):
            is_own = source is None or source.index >= ops[0].index
            if not (is_own or _is_written_out(op, position, len(ops))):
                found.setdefault(_identity(op, position), (op, position))
    return list(found.values())


def _identity(op: Vertex, position: int) -> object:
    return op.inputs[position], op.portions and op.portions.get(position)


def _is_written_out(op: Any, position: int, count: int) -> bool:
    """An exponent is, so that 2 - 1 can be worked out. So are a function's own constants."""
    source, arg = op.inputs[position], op.args[position]
    if source.kind == "constant":
        return count > 1 or (op.op.name == "pow" and position == 1)
    return count > 1 and source.local and arg.dtype == bool and has_values(arg) and arg.all()


def likeness(ops: Sequence[Any]) -> tuple[Any, ...]:
    """Runs of ops with the same likeness have the same terms."""
    slots: dict[object, int] = {}

    def operand(op: Any, position: int) -> object:
        source, arg = op.inputs[position], op.args[position]
        if source is None or source.index >= ops[0].index:
            return source and source.index - ops[0].index
        if _is_written_out(op, position, len(ops)):
            return arg.shape or repr(arg)
        slot = slots.setdefault(_identity(op, position), len(slots))
        return slot, arg.shape, arg.dtype, source.differentiable

    return tuple(
        (op.op, repr(op.node.params), *(operand(op, i) for i in range(len(op.inputs))))
        for op in ops
    )


class Terms:
    """The result of a run of ops, and the gradient of each slot, in terms of the slots."""

    def __init__(self, ops: Sequence[Any]) -> None:
        self.ops = ops
        self.slots = {_identity(*use): slot for slot, use in enumerate(operands_of(ops))}
        self.values: dict[Vertex, Term] = {}
        for op in ops:
            term = Term(op.op.name, self._args(op), op.node.params, op.value.shape)
            self.values[op] = simplified(term)
        self.forward = self.values[ops[-1]]

    def _args(self, op: Vertex) -> tuple[Term, ...]:
        def term(position: int, source: Any) -> Term:
            arg, slot = op.args[position], self.slots.get(_identity(op, position))
            if source in self.values:
                return self.values[source]
            return constant(arg) if slot is None else Term("value", (), slot, arg.shape)

        return tuple(term(*pair) for pair in enumerate(op.inputs))

    def gradients(self) -> dict[int, Term]:
        """By slot. This is backpropagation, on terms."""
        last = self.ops[-1]
        totals: dict[Any, Term] = {last: Term("gradient", (), RESULT, last.value.shape)}
        for op in reversed(self.ops):
            if op not in totals:
                continue
            out = Term("value", (), RESULT, op.value.shape) if op is last else self.values[op]
            for position, part in _traced_rules(op, totals.pop(op), out, self._args(op)).items():
                source = op.inputs[position]
                key = source if source in self.values else self.slots[_identity(op, position)]
                if key in totals:
                    part = simplified(Term("add", (totals[key], part), {}, part.shape))
                totals[key] = part
        return totals


def _traced_rules(op: Any, g: Term, out: Term, args: Sequence[Term]) -> dict[int, Term]:
    """What the rules of ``op`` do to these terms, by the position of the operand."""
    terms: dict[Value, Term] = {}

    def standing_for(term: Term, array: Any) -> Any:
        if term.name == "constant" and not term.shape:
            return np.asarray(array)[()]
        x = wrap(np.asarray(array) if has_values(array) else np.ones(array.shape, array.dtype))
        terms[trace.value_of(x)] = term
        return x

    def term_of(value: Value) -> Term:
        return terms.get(value) or constant(
            trace.inputs[value]._array if value.data is None else value.data
        )

    node = stand_in(op)
    if op.op.family == "custom":  # the user's rules themselves, which the engine calls as one op
        node.op = dataclasses.replace(op.op, joint=None)
    wanted = {source.node for source in op.inputs if source and source.differentiable}
    with harmless(op), no_grad(), np.errstate(all="ignore"), Trace() as trace:
        given = (
            standing_for(g, np.ones(op.value.shape, op.value.dtype)),
            standing_for(out, op.value),
        )
        parts = local_gradients(node, *given, [*map(standing_for, args, op.args)], wanted)
        dense = [(i, part.dense() if isinstance(part, Patch) else part) for i, part in parts]
        results = {i: trace.value_of(x if isinstance(x, Tensor) else wrap(x)) for i, x in dense}
    for step in trace.steps:
        term = Term(step.op.name, tuple(map(term_of, step.args)), step.params, step.out.shape)
        terms[step.out] = simplified(term)
    return {position: term_of(value) for position, value in results.items()}


def bare(term: Term) -> Term:
    """``term`` without the ops round it that only give its elements another shape."""
    while term.name in ("reshape", "broadcast_to") or _only_adds_axes(term):
        term = term.args[0]
    return term


def _only_adds_axes(term: Term) -> bool:
    if term.name != "getitem":
        return False
    return all(part in (None, ..., slice(None)) for part in term.params["index"])


def number_in(term: Term) -> Any:
    """The number that ``term`` is, in whatever shape, or None."""
    array: Any = bare(term).params if bare(term).name == "constant" else None
    is_one_number = has_values(array) and np.size(array) and np.all(array == np.ravel(array)[0])
    return np.ravel(array)[0] if is_one_number else None


def swaps_last_axes(term: Term) -> bool:
    """Whether ``term`` is a matrix transpose."""
    n = len(term.shape)
    return term.name == "transpose" and term.params["axes"] == (*range(n - 2), n - 1, n - 2)


def simplified(term: Term) -> Term:
    """``term``, whose operands are simple already, without guards and needless steps."""
    simpler = _without_guard(term) or _by_algebra(term)
    if simpler is None:
        return term
    if simpler.shape == term.shape:
        return simpler
    return Term("broadcast_to", (simpler,), {"shape": term.shape}, term.shape)


def _applied(name: str, *args: Term) -> Term:
    return simplified(Term(name, args, {}, np.broadcast_shapes(*(x.shape for x in args))))


def _transposed(x: Term) -> Term:
    n, shape = len(x.shape), (*x.shape[:-2], x.shape[-1], x.shape[-2])
    return simplified(Term("transpose", (x,), {"axes": (*range(n - 2), n - 1, n - 2)}, shape))


def _by_algebra(term: Term) -> Term | None:
    two = constant(np.int8(2))
    match term.parts:
        case "clone" | "astype" | "detach", x:
            return x
        case "mul" | "div" | "pow" | "masked" | "bitwise_and", x, y if number_in(y) == 1:
            return x
        case "mul" | "bitwise_and", x, y if number_in(x) == 1:
            return y
        case "bitwise_or", x, y if number_in(y) == 0:
            return x
        case "bitwise_and", x, y if 0 in (number_in(x), number_in(y)):
            return _FALSE
        case "where", condition, x, y if number_in(condition) is not None:
            return x if number_in(condition) else y
        case "mul", x, y if None not in (number_in(x), number_in(y)):
            return constant(np.float64(number_in(x)) * number_in(y))
        case "mul", c, Term("mul", (x, y)) if number_in(c) is not None and _has_number(x):
            return _applied("mul", _applied("mul", c, x), y)
        case "neg", Term("mul", (c, x)) if number_in(c) is not None:
            return _applied("mul", constant(-np.float64(number_in(c))), x)
        case "mul", x, y if number_in(y) is not None and number_in(x) is None:
            return _applied("mul", y, x)  # a number goes first
        case "mul", x, Term("mul", (c, y)) if number_in(c) is not None and number_in(x) is None:
            return _applied("mul", _applied("mul", c, x), y)
        case "mul", x, y if _are_equal(x, y):
            return _applied("pow", x, two)
        case "add", x, y if _are_equal(x, y):
            return _applied("mul", two, x)
        case "add", x, Term("neg", (y,)):
            return _applied("sub", x, y)
        case "neg", Term("neg", (x,)):
            return x
        case "bitwise_not", Term("lt" | "gt" | "eq" as name, args):
            return _applied({"lt": "ge", "gt": "le", "eq": "ne"}[name], *args)
        case "transpose", x if swaps_last_axes(term) and swaps_last_axes(x):
            return x.args[0]
        case "transpose", Term("matmul", (x, y)) if swaps_last_axes(term) and swaps_last_axes(x):
            return Term("matmul", (_transposed(y), _transposed(x)), {}, term.shape)
    return None


def _without_guard(term: Term) -> Term | None:
    match term.parts:
        case "keep_zeros" | "check_range" | "checked", x, *_:
            return x
        case "eq", x, y if _are_equal(x, y):  # not NaN
            return _TRUE
        case "ne", x, y if _is_infinite(y) or (_is_probability(x) and number_in(y) == 1):
            return _TRUE
        case "eq", Term("sum", (Term("eq"),)), y if number_in(y) == 0:  # nothing is the largest
            return _FALSE
        case "ne", Term("sub", (x, Term("sub", (y, _)))), _ if _are_equal(x, y):  # 1 rounds away
            return _FALSE
        case "where", _, x, y if _is_infinite(x) and _is_guarded_size(term.args[0], y):
            return y
        case "where", Term("lt", (x, least)), _, y if _are_equal(x, y) and _is_tiny(least):
            return y
        case "add", x, Term("bitwise_and", (Term("eq", (y, _)), _)) if _are_equal(x, y):  # log 0
            return x
        # Two differences that are arranged so that no digits cancel.
        case "where", hit, Term("expm1", (Term("neg"),)), Term("softmax") as p:
            return _applied("sub", p, hit)
        case "sub", Term("mul", (p, Term("sub", (g, total)))), Term("mul", (h, Term("expm1"))):
            is_softmax = p.name == "exp" and _are_equal(g, h)
            return _applied("sub", g, _applied("mul", p, total)) if is_softmax else None
    return None


def _has_number(x: Term) -> bool:
    """Whether ``x`` is a number, or a product that starts with one."""
    return number_in(x) is not None or (x.name == "mul" and _has_number(x.args[0]))


def _is_infinite(x: Term) -> bool:
    return x.name == "constant" and not x.shape and not np.isfinite(x.params)


def _is_guarded_size(condition: Term, x: Term) -> bool:
    """Whether ``x`` is a length or a count, which is kept from dividing where it is 0."""
    return condition.name in ("eq", "constant") and bare(x).name in (
        "value",
        "hypot",
        "norm",
        "sum",
    )


def _is_tiny(x: Term) -> bool:
    return number_in(x) is not None and 0 <= number_in(x) < 1e-6


def _is_probability(x: Term) -> bool:
    return x.name == "softmax" or (x.name == "value" and x.params == RESULT)


def _are_equal(x: Term, y: Term) -> bool:
    if x is y or (x.name, x.shape, len(x.args)) != (y.name, y.shape, len(y.args)):
        return x is y
    return x.name != "constant" and x.params == y.params and all(map(_are_equal, x.args, y.args))


def size(term: Term, most: int) -> int:
    """How many ops and leaves ``term`` has when written out, counted no further than ``most``."""
    count, pending = 0, [term]
    while pending and count <= most:
        count += 1
        pending += bare(pending.pop()).args
    return count
