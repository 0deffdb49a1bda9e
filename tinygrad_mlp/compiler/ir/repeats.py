"""Finding the Python loops in a trace, so that the body of each is compiled once.

A run of steps is a loop if each turn has the same ops, and each operand comes, at every turn, from
the same step of that turn or of the one before, or is the same value, or is the next row of one
array. What a loop leaves for later steps becomes rows too, so its backward pass is a loop as well.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.ir.graph import BOOL
from tinygrad_mlp.compiler.ir.row_writes import with_writes_last
from tinygrad_mlp.core.node import spec_of
from tinygrad_mlp.ops.elementwise import add, clone
from tinygrad_mlp.ops.indexing import getitem, setitem
from tinygrad_mlp.ops.op import Op
from tinygrad_mlp.ops.shape import reshape, transpose
from tinygrad_mlp.trace.recurrence import Recurrence, reached
from tinygrad_mlp.trace.steps import Step, Value
from tinygrad_mlp.trace.totals import AfterLoop, made_step

LEAST_TURNS = 16
LEAST_STEPS = 256  # of a whole loop
_LEAST_ELEMENTWISE = 4096  # the same, if all its turns could be fused into a few kernels
_WINDOW, _TRIES, _STRIDE = 8, 64, 48  # of the search for a period

repeat = Op("repeat", "loop", NotImplemented)
"""Defines the values in its setting ``results``, as those of the recurrence ``loop``."""


def rolled(steps: list[Step], wanted: Collection[Value]) -> list[Step]:
    """Steps that give the same ``wanted`` values, with each long loop as one ``repeat``."""
    if len(steps) < LEAST_STEPS:
        return steps
    if [step.op for step in steps].count(setitem) >= LEAST_TURNS:
        steps = with_writes_last(steps, wanted)
    codes: dict[Any, str] = {}
    text = "".join([codes.setdefault((s.op, s.out.shape), chr(len(codes))) for s in steps])
    program: _Program | None = None
    found: list[Step] = []
    done = at = 0
    while at < len(steps):
        following = at + _STRIDE
        for start, period, turns in _periods(text, at, done):
            program = program or _Program(steps, wanted)
            shift = _best_start(steps[start + period : start + 3 * period])
            run = _Run(program, start + shift, period, turns - bool(shift))
            following = max(following, start + period * turns)
            if run.is_a_loop():
                found += [*steps[done : run.start], *_Rolling(run).steps]
                following = done = run.stop
                break
        at = following
    return _without_unused_views([*found, *steps[done:]], wanted) if found else steps


def _periods(text: str, at: int, floor: int) -> Iterator[tuple[int, int, int]]:
    """The start, period and turns of the long repeats that go through ``at``, shortest first."""
    window, match, yielded = text[at : at + _WINDOW], at, 0
    for _ in range(_TRIES):
        match = text.find(window, match + 1, at + (len(text) - floor) // LEAST_TURNS + _WINDOW)
        if match < 0 or yielded == 4:  # the ops may repeat sooner than their wiring does
            return
        period, start, stop = match - at, at, match
        while text.startswith(text[at:match], stop):
            stop += period
        if stop == match:
            continue
        while start > floor and text[start - 1] == text[start - 1 + period]:
            start -= 1
        turns = (stop - start) // period
        turns += text.startswith(text[start : start + period], start + turns * period)
        if turns >= LEAST_TURNS and turns * period >= LEAST_STEPS:
            yielded += 1
            yield start, period, turns


def _best_start(two_turns: list[Step]) -> int:
    """Where to start a turn. A term should be in the turn that adds it, or its sum could not be put
    off, and would tie the rows of the batch together."""
    period, parted = len(two_turns) // 2, Counter[int]()
    terms: dict[Value, int] = {}
    for i, step in enumerate(two_turns):
        is_moved = _is_view(step) and step.args[0] in terms
        if step.op.family in ("stacked", "reduction") or is_moved:
            terms[step.out] = terms[step.args[0]] if is_moved else i
        for arg in step.args if step.op is add and i >= period else ():
            parted.update(at % period for at in range(terms.get(arg, i) + 1, i + 1))
    return min(range(period), key=parted.__getitem__)


def _without_unused_views(steps: list[Step], wanted: Collection[Value]) -> list[Step]:
    used, kept = set(wanted), []
    for step in reversed(steps):
        if step.out in used or not _is_view(step):
            used.update(step.args)
            kept.append(step)
    return kept[::-1]


def _is_view(step: Step) -> bool:
    return step.op is clone or (step.op.view and len(step.args) == 1)


def _suits_a_loop(step: Step) -> bool:
    """A loop would copy the whole of an array to write to a small part of it."""
    sizes = [math.prod(value.shape) for value in (*step.args, step.out)]
    is_costly = step.op is setitem and len(sizes) == 3 and sizes[0] > 16 * max(sizes[1], 256)
    return all(sizes) and not is_costly and step.op.family != "custom"


class _Rows(NamedTuple):
    """``array[*before, first + turn * stride, *after]`` at each turn, in some shape."""

    array: Value
    before: tuple[Any, ...]
    after: tuple[Any, ...]
    first: int
    stride: int

    def gives(self, turn: int, array: Value, index: tuple[Any, ...]) -> bool:
        """Whether that is ``array[index]``."""
        at, position = len(self.before), self.first + turn * self.stride
        same = array is self.array and (index[:at], index[at + 1 :]) == (self.before, self.after)
        return same and at < len(index) and _position(index[at]) == position


def _position(key: Any) -> int | None:
    """The one position that a part of an index takes, unless it counts from the end."""
    if type(key) is slice and key.step in (None, 1) and key.stop == (key.start or 0) + 1:
        key = key.stop - 1
    return key if type(key) is int and key >= 0 else None


class _Program:
    """Where each value of a trace comes from, and until when it is needed."""

    def __init__(self, steps: list[Step], wanted: Collection[Value]) -> None:
        self.steps = steps
        self.makers = {step.out: step for step in steps}
        self.last_use = {arg: i for i, step in enumerate(steps) for arg in step.args}
        self.last_use |= dict.fromkeys(wanted, len(steps))

    def original(self, value: Value, ops: tuple[Op, ...] = (clone,)) -> Value:
        """What ``value`` is a copy of."""
        while (step := self.makers.get(value)) and step.op in ops:
            value = step.args[0]
        return value

    def part_of(self, value: Value) -> tuple[Value, tuple[Any, ...]] | None:
        """The array that ``value`` is a slice of, and the index."""
        step = self.makers.get(self.original(value, (clone, reshape)))
        if step is None or step.op is not getitem or len(step.args) > 1:
            return None
        return self.original(step.args[0]), step.params["index"]


class _Source(NamedTuple):
    """Where an operand comes from."""

    kind: Literal["turn", "carry", "fixed", "numbers", "rows"]
    #: Its value at each turn.
    values: Sequence[Value]
    #: The position within a turn of the step that makes it, or the rows.
    detail: Any = None


class _Run:
    """Turns of ``period`` steps that have the same ops. Those at the ends may yet be left out."""

    def __init__(self, program: _Program, start: int, period: int, turns: int) -> None:
        self.program, self.start, self.period = program, start, period
        self.stop = start + period * turns
        self.columns = [program.steps[start + i : self.stop : period] for i in range(period)]
        self.outs = [[step.out for step in column] for column in self.columns]
        self.turns, self.middle = range(turns), turns // 2
        #: The sources of each step's operands. A step that takes the next row has just that.
        self.sources: list[list[_Source] | _Source] = []
        self._places = {
            outs[self.middle - back]: (back, i)
            for i, outs in enumerate(self.outs)
            for back in (0, 1)
        }

    def is_a_loop(self) -> bool:
        """Find the turns that are wired as the middle one is, and say if they are worth rolling."""
        turn = [column[self.middle] for column in self.columns]
        if all(map(_is_view, turn)) or not all(map(_suits_a_loop, turn)):
            return False
        for step, column, outs in zip(turn, self.columns, self.outs, strict=True):
            if step.op is getitem and step.params != column[self.middle + 1].params:
                self.sources.append(self._rows(outs))
            else:
                form = step.params, step.out.dtype, len(step.args)
                alike = [(s.params, s.out.dtype, len(s.args)) == form for s in column]
                self._keep(alike)
                args = [(s if same else step).args for s, same in zip(column, alike, strict=True)]
                self.sources.append([self._source(values) for values in zip(*args, strict=True)])
            if len(self.turns) < LEAST_TURNS:
                return False
        if not {outs[self.turns[0]] for outs in self.outs}.isdisjoint(self._operands()):
            self.turns = self.turns[1:]  # the first turn makes something for all of them
        self.stop = self.start + self.turns.stop * self.period
        self.start += self.turns.start * self.period
        fuses = all(step.op.family not in ("stacked", "reduction", "loop") for step in turn)
        return self.stop - self.start >= (_LEAST_ELEMENTWISE if fuses else LEAST_STEPS)

    def all_sources(self) -> list[_Source]:
        """The sources of all the steps."""
        return [
            x for found in self.sources for x in ([found] if isinstance(found, _Source) else found)
        ]

    def _operands(self) -> Iterator[Value]:
        for kind, values, detail in self.all_sources():
            if kind in ("carry", "fixed", "rows"):
                yield detail.array if kind == "rows" else values[self.turns[0]]

    def _keep(self, alike: list[bool]) -> None:
        """Keep only the unbroken stretch of ``alike`` turns round the middle."""
        alike, middle = [False, *alike, False], self.middle + 1
        stop, start = alike.index(False, middle) - 1, middle - alike[middle::-1].index(False)
        self.turns = range(max(start, self.turns.start), min(stop, self.turns.stop))

    def _source(self, values: Sequence[Value]) -> _Source:
        value, middle = values[self.middle], self.middle
        back, i = self._places.get(value, (None, 0))
        if back == 0:
            self._keep([*map(operator.is_, values, self.outs[i])])
            return _Source("turn", values, i)
        if back == 1:
            alike = [False, *map(operator.is_, values[1:], self.outs[i])]
            first = middle - alike[middle::-1].index(False)  # which may start from anything
            alike[first] = spec_of(values[first]) == spec_of(value)
            self._keep([same and turn >= first for turn, same in enumerate(alike)])
            return _Source("carry", values, i)
        if value.data is not None:
            self._keep([x.data is not None and spec_of(x) == spec_of(value) for x in values])
            found = {x.data.tobytes() for x in {values[turn] for turn in self.turns}}  # type: ignore[union-attr]
            return _Source("numbers" if len(found) > 1 else "fixed", values)
        if values.count(value) < len(values):
            values = (
                [*map(self.program.original, values)] if values[middle + 1] is not value else values
            )
            if values[middle + 1] is not values[middle]:
                return self._rows(values)
            self._keep([x is values[middle] for x in values])
        return _Source("fixed", values)

    def _rows(self, values: Sequence[Value]) -> _Source:
        parts, middle, rows = [*map(self.program.part_of, values)], self.middle, None
        if (a := parts[middle]) and (b := parts[middle + 1]):
            for at, keys in enumerate(zip(a[1], b[1], strict=False)):
                here, following = map(_position, keys)
                if here is not None and following is not None and (stride := following - here):
                    rows = _Rows(a[0], a[1][:at], a[1][at + 1 :], here - middle * stride, stride)
        shape = values[middle].shape
        self._keep(
            [
                bool(rows and part and rows.gives(turn, *part) and values[turn].shape == shape)
                for turn, part in enumerate(parts)
            ]
        )
        return _Source("rows", values, rows)


class _Rolling:
    """Makes the ``steps`` that take the place of a run: its loop, and those before and after."""

    def __init__(self, run: _Run) -> None:
        self._run, self._length, self.steps = run, len(run.turns), list[Step]()
        strides = [x.detail.stride for x in run.all_sources() if x.kind == "rows"]
        self._reverse = sum(strides) < 0
        #: The turn that goes with each row.
        self._order = run.turns[:: -1 if self._reverse else 1]
        #: The value in the body of each step of a turn, and the operand behind each input.
        self._values = [outs[run.middle] for outs in run.outs]
        self._operands: dict[Value, Value] = {}
        self._body: dict[Value, Step] = {}
        self._inputs: dict[Any, Value] = {}
        self._rows: list[Value] = []
        self._carried: dict[Value, int] = {}
        for i in range(run.period):
            self._take_in(i)
        carry = {value: self._values[i] for value, i in self._carried.items()}
        self._after = AfterLoop(self._body, carry, self._length)
        self._after.stacks = {value: self._operands[value] for value in self._rows}
        later = self._for_later_steps(carry)
        self._add_loop(carry)
        self.steps += self._after.steps + later
        run.program.makers |= {step.out: step for step in later}

    def _take_in(self, i: int) -> None:
        """Add a step to the body, or before the loop if it is the same at each turn."""
        step, sources = self._run.columns[i][self._run.middle], self._run.sources[i]
        if isinstance(sources, _Source):
            self._values[i] = self._input(sources)
            return
        args = [self._values[x.detail] if x.kind == "turn" else self._input(x) for x in sources]
        if all(x.data is not None or self._operands.get(x) is x for x in args):
            self._values[i] = out = Value(step.out.shape, step.out.dtype)
            self._operands[out] = out
            self.steps.append(made_step(step.op, args, out, **step.params))
        else:
            self._body[step.out] = dataclasses.replace(step, args=args)

    def _input(self, source: _Source) -> Value:
        kind, values, detail = source
        first = values[self._run.turns[0]]
        if kind == "fixed":
            return first if first.data is not None else self._operands.setdefault(first, first)
        key = (detail.array, repr(detail[1:]), first.shape) if kind == "rows" else tuple(values)
        if key not in self._inputs:
            value = self._inputs[key] = Value(first.shape, first.dtype)
            if kind == "carry":
                self._operands[value], self._carried[value] = first, detail
            else:
                self._operands[value] = self._stacked(source)
                self._rows.append(value)
        return self._inputs[key]

    def _stacked(self, source: _Source) -> Value:
        """One array with a row for each turn."""
        like, rows = source.values[self._run.middle], source.detail
        shape = (self._length, *like.shape)
        if source.kind == "numbers":
            numbers: list[Any] = [source.values[turn].data for turn in self._order]
            return Value(shape, like.dtype, np.stack(numbers))
        start, last = (rows.first + self._order[end] * rows.stride for end in (0, -1))
        stride = rows.stride * self._order.step
        taken = slice(start, None if last + stride < 0 else last + stride, stride)
        x = self._view(getitem, rows.array, index=(*rows.before, taken, *rows.after))
        widths = [part is None or type(part) is slice for part in (*rows.before, *rows.after)]
        axis = sum(widths[: len(rows.before)])
        axis += len(x.shape) - 1 - sum(widths) if ... in rows.before else 0
        others = [i for i in range(len(x.shape)) if i != axis]
        return self._view(reshape, self._view(transpose, x, axes=(axis, *others)), shape=shape)

    def _view(self, op: Op, x: Value, /, **params: Any) -> Value:
        shape = op.forward(np.broadcast_to(False, x.shape), **params).shape
        self.steps.append(made_step(op, [x], Value(shape, x.dtype), **params))
        return self.steps[-1].out

    def _for_later_steps(self, carry: dict[Value, Value]) -> list[Step]:
        """Steps that give those values of the turns that are used after the loop."""
        run, last_use, steps = self._run, self._run.program.last_use, []
        lasts: dict[Value, Value] = {}
        for value, outs, column in zip(self._values, run.outs, run.columns, strict=True):
            used = [turn for turn in run.turns if last_use.get(outs[turn], 0) >= run.stop]
            if value in self._rows:
                value = self._operands[value]
            elif value not in self._body:
                steps += [made_step(clone, [value], outs[turn]) for turn in used]
                continue
            elif used in ([], [run.turns[-1]]):
                lasts.update((value, outs[turn]) for turn in used)
                continue
            else:
                value = self._after.stacked(value)
            for turn in used:
                index = {"index": (self._order.index(turn), ...)}
                steps.append(
                    Step(getitem, [value], index, outs[turn], False, None, column[0].position)
                )
        return steps + [
            made_step(clone, [self._last(value, carry, lasts)], out) for value, out in lasts.items()
        ]

    def _last(self, value: Value, carry: dict[Value, Value], lasts: Collection[Value]) -> Value:
        """A value of the last turn. A sum that no turn reads is put off until after the loop."""
        after = self._after
        own = next((before for before, following in carry.items() if following is value), None)
        if own is None:
            carry[own := Value(value.shape, value.dtype)] = value
        elif (terms := after.terms(value)).count(own) == 1 < len(terms):
            terms.remove(own)
            others = [x for before, x in carry.items() if before is not own]
            others += [*terms, *after.stacks, *[x for x in lasts if x is not value]]
            if own not in reached(others, lambda x: x in self._body and self._body[x].args):
                return after.add(self._operands[own], after.total(*terms))
        return after.final(own)

    def _add_loop(self, carry: dict[Value, Value]) -> None:
        after, operands = self._after, self._operands
        stacks = {x: stack for x, stack in after.stacks.items() if x not in self._rows}
        fixed = [value for value, operand in operands.items() if value is operand]
        parts = [*self._body.values()], carry, self._rows, fixed
        loop = Recurrence(*parts, [], [], self._length, self._reverse).giving(after.finals, stacks)
        args = [
            operands.get(x) or Value(x.shape, x.dtype, np.zeros(x.shape, x.dtype))
            for x in loop.inputs
        ]
        if loop.steps or loop.results:
            results = [*after.finals.values(), *stacks.values()]
            self.steps.append(made_step(repeat, args, Value((), BOOL), loop=loop, results=results))
